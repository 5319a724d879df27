import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from media import cut_short, write_video
from PIL import Image
from reference import NAMES, PHI_A, published

from mixedstate import cli, io
from mixedstate.models import motion_clusters
from mixedstate.models import motion_texture as mt

COMMANDS = [
    "demo",
    "fit",
    "simulate",
    "compare",
    "fill",
    "train",
    "recognize",
    "changes",
    "segment",
    "layers",
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in a folder that holds a clip. Returns its output and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.runtime, "set_up", lambda: None)
    write_video("sea.mp4", mt.render("waves", 5, (64, 80)))

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["mixedstate", *arguments])
        with pytest.raises(SystemExit) as end:
            cli.main()
        out, err = capsys.readouterr()
        assert end.value.code == status, err
        return out, err

    return call


def spawn(tmp_path, *arguments, flags=()):
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [sys.executable, *flags, "-m", "mixedstate", *map(str, arguments)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=env,
        cwd=tmp_path,
    )


def test_help_loads_no_jax_and_has_examples(run, tmp_path):
    out, imports = spawn(tmp_path, "--help", flags=["-X", "importtime"]).communicate()
    assert "jax" not in imports
    assert "--install-completion" in out
    for command in COMMANDS:
        assert f"Example: mixedstate {command}" in run(command, "--help")[0]
    assert run("--version")[0].startswith("mixedstate 0.")


def test_fit_then_simulate(run):
    record = json.loads(
        run(
            "fit",
            "sea.mp4",
            "--json",
            "-o",
            "m.json",
            "--plot",
            "m.png",
            "--downscale",
            "2",
        )[0]
    )
    assert tuple(record["params"]) == tuple(record["stderr"]) == NAMES
    assert (
        record["params"]
        == io.load("m.json").params
        == mt.fit_clip(io.read_frames("sea.mp4", downscale=2)).params
    )
    assert io.load_measurement("m.json")["downscale"] == 2
    assert "std. error" in run("fit", "sea.mp4")[0]
    assert [
        json.loads(line)["frame"]
        for line in run("fit", "sea.mp4", "--per-frame", "--json", "--start", "1")[
            0
        ].splitlines()
    ] == [1, 2, 3]
    for name in ("a.npy", "b.csv"):
        run(
            "simulate",
            "m.json",
            "--shape",
            "32x40",
            "--sweeps",
            "9",
            "--seed",
            "3",
            "-o",
            name,
            "--plot",
            f"{name}.png",
        )
    np.testing.assert_allclose(
        io.read_field("a.npy"), io.read_field("b.csv"), atol=1e-6
    )
    assert Image.open("m.png").width > 1000


def test_compare_needs_equal_settings(run):
    for name, phi, window in (
        ("a", PHI_A, 3),
        ("b", (*PHI_A[:2], 1.0, *PHI_A[3:]), 3),
        ("c", PHI_A, 5),
    ):
        io.save(f"{name}.json", published(phi), measurement={"window": window})
    record = json.loads(run("compare", "a.json", "b.json", "--json")[0])
    assert record["divergence"] > 20 * record["stderr"] > 0
    assert "window 3 against 5" in run("compare", "a.json", "c.json", status=1)[1]


def test_arrays_are_frames_or_fields_and_gaps_are_filled(run):
    flow = mt.normal_flow("sea.mp4")
    np.save("flow.npy", flow)
    assert "--as frames or --as fields" in run("fit", "flow.npy", status=1)[1]
    as_fields, as_video = (
        json.loads(run("fit", *a, "--json")[0])["params"]
        for a in (["flow.npy", "--as", "fields"], ["sea.mp4"])
    )
    assert as_fields == pytest.approx(as_video, abs=1e-3)
    flow[0, 5:9, 5:9] = np.nan
    io.write_field("gaps.csv", flow[0])
    assert (
        "Filled 16 of"
        in run("fill", "gaps.csv", "-o", "filled.csv", "--plot", "f.png")[1]
    )
    filled, known = io.read_field("filled.csv"), np.isfinite(flow[0])
    assert np.isfinite(filled).all()
    np.testing.assert_array_equal(filled[known], io.read_field("gaps.csv")[known])


def test_train_and_recognize_with_awkward_names(run, tmp_path):
    for kind, name in (("waves", "=vagues é $x$"), ("leaves", "[red]leaves")):
        (tmp_path / "clips" / name).mkdir(parents=True)
        write_video(
            tmp_path / "clips" / name / "a.mp4", mt.render(kind, 4, (64, 80), seed=1)
        )
    (tmp_path / "clips" / name / "bad.mp4").write_text("x")
    assert "bad.mp4" in run("train", "clips", "-o", "r.json", status=1)[1]
    out = run("recognize", "r.json", "sea.mp4")[0]
    assert out.startswith("sea.mp4: =vagues é $x$")
    assert "[red]leaves" in out
    out, _ = run("recognize", "r.json", "gone.mp4", "sea.mp4", "--json", status=1)
    assert ["error" in json.loads(line) for line in out.splitlines()] == [True, False]


def test_changes(run, tmp_path):
    write_video(
        "cut.mp4",
        np.concatenate(
            [
                mt.render(kind, 10, (64, 80), seed=n)
                for n, kind in enumerate(("waves", "leaves"))
            ]
        ),
    )
    assert (
        run("changes", "cut.mp4", "--csv", "c.csv", "--plot", "c.png")[0]
        == "change at frame 10, 0.400 s\n"
    )
    assert len((tmp_path / "c.csv").read_text().splitlines()) == 20
    assert [
        json.loads(line)["frames"]
        for line in run("changes", "cut.mp4", "sea.mp4")[0].splitlines()
    ] == [[10], []]


def test_segment(run, tmp_path):
    scene, truth = mt.render_scene(frames=4)
    write_video("scene.mp4", scene)
    run("segment", "scene.mp4", "-n", "2", "-o", "out", "--history")
    assert np.mean(io.read_labels("out/labels_00002.png") != truth[2]) < 0.06
    assert np.asarray(io.read_frames("out/overlay.mp4")).shape == truth.shape
    assert (
        io.load("out/region_1.json").params["b"]
        > io.load("out/region_0.json").params["b"]
    )
    assert "already exists" in run("segment", "scene.mp4", "-o", "out", status=1)[1]
    run(
        "segment",
        "scene.mp4",
        "--model",
        "out/region_0.json",
        "--model",
        "out/region_1.json",
        "-o",
        "known",
        "--stop",
        "2",
    )
    direct = mt.segment(
        "scene.mp4", models=[io.load(f"out/region_{k}.json") for k in (0, 1)]
    ).labels[0]
    np.testing.assert_array_equal(io.read_labels("known/labels_00000.png"), direct)
    assert direct[truth[0] == 1].mean() > direct[truth[0] == 0].mean()
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    cut_short(
        write_video(
            tmp_path / "half.avi", np.tile(scene, (8, 1, 1)), "mpeg4", options={}
        )
    )
    run("segment", "half.avi", "-n", "2", "-o", "out", "--overwrite", status=1)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
    assert (
        "never overwritten"
        in run(
            "fit",
            "out/l*.png",
            "--plot",
            "out/labels_00000.png",
            "--overwrite",
            status=1,
        )[1]
    )
    (tmp_path / "out" / "notes.txt").write_text("mine")
    run("segment", "scene.mp4", "-n", "1", "-o", "out", "--stop", "2", "--overwrite")
    assert sorted(os.listdir("out")) == [
        "labels_00000.png",
        "notes.txt",
        "overlay.mp4",
        "region_0.json",
    ]


def test_layers(run):
    frames, truth = motion_clusters.crossing_figures()
    for name, frame in zip(("before.png", "after.png"), frames):
        Image.fromarray(frame).save(name)
    record = json.loads(
        run("layers", "before.png", "after.png", "-n", "3", "--json")[0]
    )
    assert sorted(round(cluster["right"]) for cluster in record["clusters"]) == [
        -3,
        0,
        3,
    ]
    flo = np.fromfile("layers/flow_00000.flo", "<f4")
    assert (flo[0], *flo[1:3].view("<i4")) == (202021.25, 160, 120)
    assert np.median(
        flo[3:].reshape(120, 160, 2)[truth[0] == 1], axis=0
    ) == pytest.approx([3, 0], abs=0.05)


def test_demo(run):
    assert "h_AD" in run("demo")[0]
    assert np.asarray(Image.open("mixedstate-demo.png")).std() > 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "gone.mp4"], "gone.mp4: no such file"),
        (["fit", "half.avi"], "half.avi: "),
        (
            ["fit", "sea.mp4", "--stop", "1"],
            "sea.mp4: motion needs at least two frames",
        ),
        (["fit", "sea.mp4", "--roi", "0,0,999,9"], "does not lie within"),
        (["fit", "sea.mp4", "-o", "sea.mp4", "--overwrite"], "never overwritten"),
        (["fit", "sea.mp4", "-o", "half.avi"], "already exists"),
        (["fit", "sea.mp4", "-o", "no/m.json"], "does not exist"),
        (["simulate", "sea.mp4"], "sea.mp4: cannot be read as a model"),
        (["train", "."], "one subfolder"),
    ],
)
def test_bad_input_gives_one_line_and_harms_nothing(arguments, message, run, tmp_path):
    cut_short(
        write_video(
            tmp_path / "half.avi", mt.render("waves", 12, (64, 80)), "mpeg4", options={}
        )
    )
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    out, err = run(*arguments, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_interruptions_and_a_damaged_cache(tmp_path):
    write_video(
        tmp_path / "long.mp4", np.tile(mt.render("waves", 10, (64, 80)), (60, 1, 1))
    )
    firsts = []
    for stop in (
        lambda process: process.send_signal(signal.SIGINT),
        lambda process: process.stdout.close(),
    ):
        with spawn(tmp_path, "fit", "long.mp4", "--per-frame", "--json") as process:
            firsts.append(json.loads(process.stdout.readline()))
            stop(process)
            assert process.stderr.read().strip() == ""
            assert process.wait() in (1, 130)
        entries = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        assert entries
        for entry in entries:
            entry.write_bytes(b"damaged")
    assert firsts[0] == firsts[1]
