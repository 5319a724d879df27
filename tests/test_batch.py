import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster
from media import write_video
from PIL import Image

import mixedstate as ms
from mixedstate import io
from mixedstate.models import motion_texture as mt

# Workers compile with optimisations, and must give the same digits.
pytestmark = pytest.mark.usefixtures("optimised")


@dataclasses.dataclass(frozen=True)
class Length:
    """A job that logs each of its calls in a file beside its input."""

    factor: int = 1

    def __call__(self, path):
        with open(Path(path).with_name("calls"), "a") as calls:
            calls.write(Path(path).name)
        return {"length": self.factor * len(Path(path).read_text())}


def lengths(job, paths, results):
    return [record["length"] for record in io.process(job, paths, results=results)]


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_rerun_skips_what_is_done_and_unchanged(tmp_path):
    paths = [tmp_path / name for name in "abcd"]
    results = tmp_path / "results.jsonl"
    for path in paths[:3]:
        path.write_text("x")
    first = list(io.process(Length(), paths, results=results))
    assert [record.get("length") for record in first] == [1, 1, 1, None]
    assert "No such file" in first[3]["error"]

    paths[1].write_text("longer")
    paths[3].write_text("new")
    with results.open("a") as file:
        file.write('{"file": "cut off by a cra')
    assert lengths(Length(), paths, results) == [1, 6, 1, 3]
    assert lengths(Length(2), paths[:1], results) == [2]
    assert (tmp_path / "calls").read_text() == "abcd" + "bd" + "a"
    assert len(read_records(results)) == 7


def test_runs_that_share_a_results_file_lose_nothing(tmp_path):
    paths = [tmp_path / str(n) for n in range(400)]
    for path in paths:
        path.write_text("x")
    results = tmp_path / "results.jsonl"
    # Each short run starts while others are appending.
    shares = [paths[n::40] for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda own: lengths(Length(), own, results), shares))
    assert sorted(record["file"] for record in read_records(results)) == sorted(
        map(str, paths)
    )


def test_a_run_appends_after_another_has_crashed(tmp_path):
    paths = [tmp_path / name for name in "ab"]
    for path in paths:
        path.write_text("x")
    results = tmp_path / "results.jsonl"
    for _ in io.process(Length(), paths, results=results):
        assert read_records(results)[-1]["length"] == 1
        with results.open("a") as file:
            file.write('{"file": "cut off by a cra')


def test_a_rerun_sees_a_changed_mask_and_more_frames(tmp_path):
    clip = mt.render("steam", 3, (32, 32))
    mask = tmp_path / "mask.npy"
    job = mt.FitJob(io.Selection(mask=str(mask)))

    def add_frame(t):
        Image.fromarray(clip[t]).save(tmp_path / f"f{t}.png")

    def select_rows(count):
        rows, _ = np.indices((32, 32))
        np.save(mask, rows < count)

    def fitted_sites():
        (record,) = io.process(job, [tmp_path / "f*.png"], results=tmp_path / "r.jsonl")
        return record["sites"]

    add_frame(0)
    add_frame(1)
    select_rows(16)
    assert fitted_sites() == 16 * 32
    select_rows(24)
    assert fitted_sites() == 24 * 32
    add_frame(2)
    assert fitted_sites() == 48 * 32


def test_another_kind_of_file_is_not_appended_to(tmp_path):
    results = tmp_path / "notes.txt"
    results.write_text("my notes")
    with pytest.raises(ms.DataError, match="not a result"):
        list(io.process(Length(), [results], results=results))
    assert results.read_text() == "my notes"


def test_a_cluster_gives_the_local_results_though_a_worker_dies(tmp_path):
    paths = []
    for n in range(6):
        clip = mt.render("waves", 3, (48, 64), seed=n)
        paths.append(write_video(tmp_path / f"{n}.mp4", clip))
    broken = tmp_path / "broken.mp4"
    broken.write_text("no video")
    paths.insert(2, broken)

    job = mt.FitJob()
    marker = tmp_path / "died"

    def dying_once(path):
        if path.endswith("3.mp4") and not marker.exists():
            marker.touch()
            os._exit(1)
        return job(path)

    results = tmp_path / "r.jsonl"
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster) as client:
        remote = list(io.process(dying_once, paths, results=results, executor=client))

    assert marker.exists()
    for theirs, ours in zip(remote, io.process(job, paths), strict=True):
        # The two jobs differ, and so do their keys.
        assert {**theirs, "key": 0} == {**ours, "key": 0}
    recorded = [record["file"] for record in read_records(results)]
    assert recorded == [str(path) for path in paths]
