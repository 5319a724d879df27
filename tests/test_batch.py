import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster
from media import write_video
from PIL import Image

import mixedstate as ms
from mixedstate import io
from mixedstate.models import motion_texture as mt


@dataclasses.dataclass(frozen=True)
class Length:
    factor: int = 1

    def __call__(self, path):
        with open(Path(path).with_name("calls"), "a") as calls:
            calls.write(Path(path).name)
        return {"length": self.factor * len(Path(path).read_text())}


def test_a_rerun_skips_what_is_done_and_unchanged(tmp_path):
    paths, results = [tmp_path / name for name in "abcd"], tmp_path / "results.jsonl"
    for path in paths[:3]:
        path.write_text("x")
    first = list(io.process(Length(), paths, results=results))
    assert [record.get("length") for record in first] == [1, 1, 1, None]
    assert "No such file" in first[3]["error"]
    paths[1].write_text("longer")
    paths[3].write_text("new")
    with results.open("a") as journal:
        journal.write('{"file": "cut off by a cra')
    assert [
        record["length"] for record in io.process(Length(), paths, results=results)
    ] == [1, 6, 1, 3]
    assert [
        record["length"] for record in io.process(Length(2), paths[:1], results=results)
    ] == [2]
    assert (tmp_path / "calls").read_text() == "abcd" + "bd" + "a"
    assert len([json.loads(line) for line in results.read_text().splitlines()]) == 7


def test_a_rerun_sees_a_changed_mask_and_more_frames(tmp_path):
    clip, mask = mt.render("steam", 3, (32, 32)), tmp_path / "mask.npy"
    job, sites = mt.FitJob(io.Selection(mask=str(mask))), []
    for frames, rows in (([0, 1], 16), ([], 24), ([2], None)):
        for t in frames:
            Image.fromarray(clip[t]).save(tmp_path / f"f{t}.png")
        if rows:
            np.save(mask, np.indices((32, 32))[0] < rows)
        sites += [
            record["sites"]
            for record in io.process(
                job, [tmp_path / "f*.png"], results=tmp_path / "r.jsonl"
            )
        ]
    assert sites == [16 * 32, 24 * 32, 48 * 32]


def test_another_kind_of_file_is_not_appended_to(tmp_path):
    (results := tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(ms.DataError, match="not a result"):
        list(io.process(Length(), [results], results=results))
    assert results.read_text() == "my notes"


def test_a_cluster_gives_the_local_results_though_a_worker_dies(tmp_path):
    paths = [
        write_video(tmp_path / f"{n}.mp4", mt.render("waves", 3, (48, 64), seed=n))
        for n in range(6)
    ]
    (broken := tmp_path / "broken.mp4").write_text("no video")
    paths.insert(2, broken)
    job, marker = mt.FitJob(), tmp_path / "died"

    def dying(path):
        if path.endswith("3.mp4") and not marker.exists():
            marker.touch()
            os._exit(1)
        return job(path)

    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        remote = list(
            io.process(dying, paths, results=tmp_path / "r.jsonl", executor=client)
        )
    assert marker.exists()
    for theirs, ours in zip(remote, io.process(job, paths), strict=True):
        assert {**theirs, "key": 0} == {**ours, "key": 0}
    assert [
        json.loads(line)["file"]
        for line in (tmp_path / "r.jsonl").read_text().splitlines()
    ] == list(map(str, paths))
