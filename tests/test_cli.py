import contextlib
import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
import tifffile
from media import cut_short, write_video
from PIL import Image
from reference import NAMES, PHI_A, published

import mixedstate as ms
from mixedstate import cli, io
from mixedstate.models import motion_clusters
from mixedstate.models import motion_texture as mt

pytestmark = pytest.mark.usefixtures("optimised")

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


class Printed(NamedTuple):
    """What a command wrote to standard output and to standard error."""

    out: str
    err: str

    def record(self):
        return json.loads(self.out)

    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in a folder that holds sea.mp4."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.runtime, "set_up", lambda: None)
    write_video("sea.mp4", mt.render("waves", 5, (64, 80)))

    def call(line, status=0):
        monkeypatch.setattr(sys, "argv", ["mixedstate", *shlex.split(line)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        printed = Printed(*capsys.readouterr())
        assert end.value.code == status, printed.err
        return printed

    return call


@contextlib.contextmanager
def interrupts_handled():
    """A background job ignores SIGINT, and its children would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def spawn(folder, line, python_flags=()):
    """Run a command line in a process of its own, with its cache in `folder`.

    The process is killed if it outlasts the block, or five minutes.
    """
    env = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache")}
    # A developer's own cache settings would take precedence over the command's.
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    env.pop("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", None)
    with interrupts_handled():
        process = subprocess.Popen(
            [sys.executable, *python_flags, "-m", "mixedstate", *shlex.split(line)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=env,
            cwd=folder,
        )
    watchdog = threading.Timer(300, process.kill)
    watchdog.start()
    with process:
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


def write_truncated_video(name, frames):
    cut_short(write_video(Path(name), frames, "mpeg4", options={}))


def test_help_loads_no_jax_and_has_examples(run, tmp_path):
    with spawn(tmp_path, "--help", python_flags=["-X", "importtime"]) as process:
        out, imports = process.communicate()
    assert "jax" not in imports
    assert "--install-completion" in out
    for command in COMMANDS:
        assert f"Example: mixedstate {command}" in run(f"{command} --help").out
    assert run("--version").out.startswith("mixedstate 0.")


def test_fit_then_simulate(run):
    record = run("fit sea.mp4 --json -o m.json --plot m.png --downscale 2").record()
    direct = mt.fit_clip(io.read_frames("sea.mp4", downscale=2))
    assert tuple(record["params"]) == tuple(record["stderr"]) == NAMES
    assert record["params"] == io.load("m.json").params == direct.params
    assert io.load_measurement("m.json")["downscale"] == 2
    assert Image.open("m.png").width > 1000
    assert "std. error" in run("fit sea.mp4").out

    pairs = run("fit sea.mp4 --per-frame --json --start 1").records()
    assert [pair["frame"] for pair in pairs] == [1, 2, 3]

    simulate = "simulate m.json --shape 32x40 --sweeps 9 --seed 3"
    run(f"{simulate} -o a.npy --plot a.png")
    run(f"{simulate} -o b.csv --plot b.png")
    from_npy = io.read_field("a.npy")
    np.testing.assert_allclose(from_npy, io.read_field("b.csv"), atol=1e-6)


def test_compare_needs_equal_settings(run):
    shifted = (*PHI_A[:2], 1.0, *PHI_A[3:])
    io.save("a.json", published(PHI_A, periodic=False), measurement={"window": 3})
    io.save("b.json", published(shifted, periodic=False), measurement={"window": 3})
    io.save("c.json", published(PHI_A, periodic=False), measurement={"window": 5})
    record = run("compare a.json b.json --json").record()
    assert record["divergence"] > 20 * record["stderr"] > 0
    assert "window 3 against 5" in run("compare a.json c.json", status=1).err
    records = run("compare a.json b.json b.json --against-first --json").records()
    assert [record["first"] for record in records] == ["a.json", "a.json"]


def test_arrays_are_frames_or_fields_and_gaps_are_filled(run):
    flow = mt.normal_flow("sea.mp4")
    np.save("flow.npy", flow)
    assert "--as frames or --as fields" in run("fit flow.npy", status=1).err
    as_fields = run("fit flow.npy --as fields --model motion-texture --json").record()
    as_video = run("fit sea.mp4 --json").record()
    assert as_fields["params"] == pytest.approx(as_video["params"], abs=1e-3)

    flow[0, 5:9, 5:9] = np.nan
    io.write_field("gaps.csv", flow[0])
    assert "Filled 16 of" in run("fill gaps.csv -o filled.csv --plot f.png").err
    filled = io.read_field("filled.csv")
    known = np.isfinite(flow[0])
    assert np.isfinite(filled).all()
    np.testing.assert_array_equal(filled[known], io.read_field("gaps.csv")[known])


def test_video_takes_a_latent_field_that_simulates_and_compares(run, monkeypatch):
    # A model is as far from itself on a few patches as on many.
    monkeypatch.setattr("mixedstate.inference.latent.assessment._PATCHES", 20)
    run("fit sea.mp4 --model latent-field -o latent.json --plot latent.png")
    run("simulate latent.json --shape 40x50 -o field.npy")
    share = np.mean(mt.normal_flow("sea.mp4") == 0)
    assert np.mean(np.load("field.npy") == 0) == pytest.approx(share, abs=0.02)
    assert run("compare latent.json latent.json --json").record()["divergence"] == 0
    assert (
        "--model is motion-texture" in run("fit sea.mp4 --model latent", status=1).err
    )


def test_train_and_recognize_with_awkward_names(run):
    for kind, name in (("waves", "=vagues é $x$"), ("leaves", "[red]leaves")):
        folder = Path("clips", name)
        folder.mkdir(parents=True)
        write_video(folder / "a.mp4", mt.render(kind, 4, (64, 80), seed=1))
    Path("clips/[red]leaves/bad.mp4").write_text("x")
    assert "bad.mp4" in run("train clips -o r.json", status=1).err

    out = run("recognize r.json sea.mp4").out
    assert out.startswith("sea.mp4: =vagues é $x$")
    assert "[red]leaves" in out
    records = run("recognize r.json gone.mp4 sea.mp4 --json", status=1).records()
    assert ["error" in record for record in records] == [True, False]


def test_changes(run):
    waves = mt.render("waves", 10, (64, 80), seed=0)
    leaves = mt.render("leaves", 10, (64, 80), seed=1)
    write_video("cut.mp4", np.concatenate([waves, leaves]))
    out = run("changes cut.mp4 --csv c.csv --plot c.png").out
    assert out == "change at frame 10, 0.400 s\n"
    assert len(Path("c.csv").read_text().splitlines()) == 20
    records = run("changes cut.mp4 sea.mp4 --json").records()
    assert [record["frames"] for record in records] == [[10], []]


@pytest.mark.parametrize("command", ["fit", "fit --per-frame", "changes"])
def test_two_files_print_what_each_would_alone(command, run):
    shutil.copy("sea.mp4", "copy.mp4")
    names = ["sea.mp4", "copy.mp4"]
    alone = [run(f"{command} {name} --json").out for name in names]
    assert run(f"{command} sea.mp4 copy.mp4 --json").out == "".join(alone)
    text = run(f"{command} sea.mp4").out
    both = run(f"{command} gone.mp4 sea.mp4", status=1).out
    assert both == f"==> gone.mp4 <==\n==> sea.mp4 <==\n{text}"


def test_a_clip_is_brought_to_the_size_and_rate_of_a_model(run):
    frames = mt.render("waves", 9, (128, 160))
    write_video("large.mp4", frames)
    run("fit large.mp4 --downscale 2 --stride 2 --dead-band 0.1 -o m.json")
    saved = io.load_measurement("m.json")
    assert (saved["size"], saved["rate"]) == ([64, 80], 12.5)
    alike = run("fit large.mp4 --like m.json --json").record()
    assert alike["params"] == io.load("m.json").params

    # One that is small already needs no reducing.
    run("fit sea.mp4 --like m.json -o sea.json")
    run("compare m.json sea.json")
    run("segment large.mp4 --model m.json --model sea.json --stop 3 -o out")
    assert io.read_labels("out/labels_00000.png").shape == (64, 80)


def test_segment_from_boxes_or_scribbles_within_a_mask(run):
    scene, truth = mt.render_scene(frames=3)
    write_video("scene.mp4", scene)
    row, col = np.argwhere(truth[0]).mean(0).astype(int)
    boxes = f"--example {col - 8},{row - 8},16,16 --example 0,0,20,20"
    mask = np.indices(truth[0].shape)[0] < 100
    Image.fromarray(mask).save("mask.png")
    run(f"segment scene.mp4 {boxes} --mask mask.png -o boxes")
    labels = io.read_labels("boxes/labels_00000.png")
    assert (labels[~mask] == 255).all()
    assert np.mean((labels == truth[0])[mask]) < 0.08

    drawing = np.repeat(scene[0, ..., None], 3, axis=-1)
    drawing[4:6, 4:60] = (237, 28, 36)
    drawing[row : row + 2, col - 12 : col + 12] = (0, 162, 232)
    Image.fromarray(drawing).save("strokes.png")
    run("segment scene.mp4 --scribbles strokes.png -o strokes")
    assert np.mean(io.read_labels("strokes/labels_00000.png") != truth[0]) < 0.08


def test_segment(run):
    scene, truth = mt.render_scene(frames=4)
    write_video("scene.mp4", scene)
    record = run("segment scene.mp4 -n 2 -o out --history --json").record()
    assert record["regions"][1]["share"] == pytest.approx(truth.mean(), abs=0.06)
    assert [episode["region"] for episode in record["episodes"]] == [0, 1]
    assert np.mean(io.read_labels("out/labels_00002.png") != truth[2]) < 0.06
    assert np.asarray(io.read_frames("out/overlay.mp4")).shape == truth.shape
    background = io.load("out/region_0.json")
    disc = io.load("out/region_1.json")
    assert disc.params["b"] > background.params["b"]

    # The saved models serve as known classes.
    known = "--model out/region_0.json --model out/region_1.json"
    run(f"segment scene.mp4 {known} -o known --stop 2")
    opening = io.read_frames("scene.mp4", stop=2)
    direct = mt.segment(opening, models=[background, disc]).labels[0]
    np.testing.assert_array_equal(io.read_labels("known/labels_00000.png"), direct)
    assert direct[truth[0] == 1].mean() > direct[truth[0] == 0].mean()

    # Results are replaced only on request, and only by a run that succeeds.
    assert "already exists" in run("segment scene.mp4 -o out", status=1).err
    before = contents("out")
    write_truncated_video("half.avi", np.tile(scene, (8, 1, 1)))
    run("segment half.avi -n 2 -o out --overwrite", status=1)
    assert contents("out") == before
    refusal = run("fit out/l*.png --plot out/labels_00000.png --overwrite", status=1)
    assert "never overwritten" in refusal.err

    # A shorter run removes all of the earlier results, and nothing else.
    Path("out/notes.txt").write_text("mine")
    run("segment scene.mp4 -n 1 -o out --stop 2 --overwrite")
    expected = ["labels_00000.png", "notes.txt", "overlay.mp4", "region_0.json"]
    assert sorted(os.listdir("out")) == expected


def test_layers(run):
    frames, truth = motion_clusters.crossing_figures()
    Image.fromarray(frames[0]).save("before.png")
    Image.fromarray(frames[1]).save("after.png")
    record = run("layers before.png after.png -n 3 --json").record()
    speeds = [round(cluster["right"]) for cluster in record["clusters"]]
    assert sorted(speeds) == [-3, 0, 3]

    # A .flo file holds a tag, the width, the height and then the vectors.
    flo = np.fromfile("layers/flow_00000.flo", "<f4")
    assert flo[0] == 202021.25
    assert flo[1:3].view("<i4").tolist() == [160, 120]
    vectors = flo[3:].reshape(120, 160, 2)
    velocity = np.median(vectors[truth[0] == 1], axis=0)
    assert velocity == pytest.approx([3, 0], abs=0.05)


def test_demo(run):
    assert "h_AD" in run("demo").out
    assert np.asarray(Image.open("mixedstate-demo.png")).std() > 20


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit gone.mp4", "gone.mp4: no such file"),
        ("fit half.avi", "half.avi: "),
        ("fit sea.mp4 --stop 1", "sea.mp4: motion needs at least two frames"),
        ("fit sea.mp4 --roi 0,0,999,9", "does not lie within"),
        ("fit sea.mp4 -o sea.mp4 --overwrite", "never overwritten"),
        ("fit sea.mp4 -o half.avi", "already exists"),
        ("fit sea.mp4 -o no/m.json", "does not exist"),
        ("simulate sea.mp4", "sea.mp4: cannot be read as a model"),
        ("segment half.avi -o a/b", "half.avi: "),
        ("train .", "one subfolder"),
    ],
)
def test_bad_input_gives_one_line_and_harms_nothing(line, message, run, tmp_path):
    write_truncated_video("half.avi", mt.render("waves", 12, (64, 80)))
    before = contents(tmp_path)
    out, err = run(line, status=1)
    assert out == ""
    assert err.count("\n") == 1
    assert message in err
    assert contents(tmp_path) == before


@pytest.mark.usefixtures("unoptimised_children")
def test_interruptions_and_a_damaged_cache(tmp_path):
    clip = mt.render("waves", 10, (64, 80))
    write_video(tmp_path / "long.mp4", np.tile(clip, (60, 1, 1)))

    def interrupt(process):
        process.send_signal(signal.SIGINT)

    def close_pipe(process):
        process.stdout.close()

    first_records = []
    for stop in (interrupt, close_pipe):
        with spawn(tmp_path, "fit long.mp4 --per-frame --json") as process:
            first_records.append(json.loads(process.stdout.readline()))
            stop(process)
            assert process.stderr.read().strip() == ""
            assert process.wait() in (1, 130)
        # The second run starts from the cache that the first one leaves damaged.
        entries = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        assert any(entry.read_bytes() != b"damaged" for entry in entries)
        for entry in entries:
            entry.write_bytes(b"damaged")
    assert first_records[0] == first_records[1]


@pytest.mark.usefixtures("unoptimised_children")
def test_termination_leaves_no_partial_file(tmp_path):
    np.save(
        tmp_path / "long.npy", np.tile(mt.render("waves", 10, (32, 32)), (200, 1, 1))
    )
    with spawn(tmp_path, "segment long.npy -n 1") as process:
        while not any(tmp_path.glob("segments/.partial-*")):
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert not any(tmp_path.glob("segments/.partial-*"))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "out of memory"),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "out of mem"),
        (OSError(errno.ENOSPC, "No space left on device"), "m.json: cannot be written"),
    ],
)
def test_running_out_of_memory_or_disk_gives_one_line(error, message, run, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(Path, "write_text", fail)
    (line,) = run("fit sea.mp4 -o m.json", status=1).err.splitlines()
    assert message in line


def test_fill_takes_a_code_and_labels_that_are_numbers(run):
    graph = ms.Graph.complete(["A", "B"])
    terms = [ms.SiteTerm("a", "x", np.array([40.0, -40]), shared=False)]
    io.save("model.json", ms.AutoModel(ms.Bernoulli(), graph, terms))
    Path("gaps.csv").write_text("year,A,B\n1990,1,0\n1989,-99,-99\n")
    line = "fill gaps.csv --model model.json -o filled.csv --missing=-99"
    assert "--label-columns 1" in run(line, status=1).err
    assert "Filled 2 of 4" in run(f"{line} --label-columns 1").err
    assert Path("filled.csv").read_text() == "year,A,B\n1990,1,0\n1989,1.0,0.0\n"


def test_a_channel_is_picked_on_the_command_line(run):
    clip = mt.render("waves", 5, (64, 80))
    tifffile.imwrite("one.tif", clip)
    both = np.stack([clip[::-1], clip], axis=1)
    tifffile.imwrite("two.tif", both, imagej=True, metadata={"axes": "TCYX"})
    assert "--pick channel=0" in run("fit two.tif", status=1).err
    assert run("fit two.tif --pick channel=1").out == run("fit one.tif").out


def test_fill_matches_the_columns_to_the_names_of_the_sites(run):
    graph = ms.Graph.complete(["Ala", "Bra", "Cles"])
    terms = [ms.SiteTerm("a", "x", np.array([40.0, -40, -40]), shared=False)]
    io.save("model.json", ms.AutoModel(ms.Bernoulli(), graph, terms))
    Path("gaps.csv").write_text("Cles,Ala,Bra\n0,1,0\nNA,NA,NA\n")
    run("fill gaps.csv --model model.json -o filled.csv")
    assert io.read_field("filled.csv").tolist() == [[0, 1, 0], [0, 1, 0]]
