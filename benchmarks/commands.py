"""The command line, as whole processes."""

import tempfile
from pathlib import Path

import numpy as np
from timing import process

from mixedstate import io
from mixedstate.models import motion_texture

FOLDER = tempfile.TemporaryDirectory()
HERE = Path(FOLDER.name)


def command(*arguments, cache="cache"):
    return process(
        "-m", "mixedstate", *arguments, env={"XDG_CACHE_HOME": str(HERE / cache)}
    )


def clip(name, frames):
    (HERE / name).parent.mkdir(parents=True, exist_ok=True)
    with io.video_writer(HERE / name) as write:
        for frame in frames:
            write(frame)
    return HERE / name


def per_frame(data):
    """Each pair of a 720p clip. The NumPy and SciPy script is timed on its first 10 pairs, less its start-up."""
    fire, script = (
        data / "video/other/fire.avi",
        Path(__file__).parent / "baselines" / "scipy_fit.py",
    )
    theirs = (
        process(script, fire, 10, env={"OPENBLAS_NUM_THREADS": "1"})[0]
        - process(script, fire, 0)[0]
    ) / 10
    for run in ("first", "second"):
        spent, _, output = command(
            "fit", fire, "--per-frame", "--downscale", 1, "--json"
        )
        rate = len(output.splitlines()) / spent
        yield {
            "run": run,
            "seconds": spent,
            "pairs a second": rate,
            "script, seconds a pair": theirs,
            "×": rate * theirs,
        }


def start_up():
    """Seconds on a 12-frame 120×160 clip, with an empty and a full cache, against importing JAX and one operation."""
    bare = min(
        process("-c", "import jax.numpy as jnp; (jnp.ones(3) + 1).block_until_ready()")[
            0
        ]
        for _ in range(3)
    )
    video, model, gaps = (
        clip("classes/a/1.mp4", motion_texture.render_scene()[0]),
        HERE / "model.json",
        HERE / "gaps.npy",
    )
    clip("classes/b/1.mp4", motion_texture.render("steam"))
    np.save(
        gaps, np.where(np.eye(120, 160), np.nan, motion_texture.normal_flow(video)[0])
    )
    replace = ["--overwrite", "-o"]
    commands = [
        ["--help"],
        ["fit", video, *replace, model],
        ["simulate", model, "--sweeps", 100],
        ["compare", model, model],
        ["fill", gaps, "--model", model, *replace, HERE / "filled.npy"],
        ["train", HERE / "classes", *replace, HERE / "recognizer.json"],
        ["recognize", HERE / "recognizer.json", video],
        ["changes", video],
        ["segment", video, "-n", 2, *replace, HERE / "segments"],
        ["layers", video, "-n", 2, "--stop", 2, *replace, HERE / "layers"],
        ["demo", *replace, HERE / "demo.png"],
    ]
    for arguments in commands:
        first, *later = (
            command(*arguments, cache=f"cache{arguments[0]}")[0] for _ in range(3)
        )
        yield {
            "command": arguments[0],
            "first": first,
            "second": min(later),
            "× JAX alone": min(later) / bare,
        }


def streaming():
    """Peak megabytes on a 240×320 clip, and on one ten times longer."""
    frames = motion_texture.render_scene(frames=30, shape=(240, 320))[0]
    videos = [
        clip(f"{n}.mp4", np.tile(np.concatenate([frames, frames[::-1]]), (n, 1, 1)))
        for n in (1, 10)
    ]
    out = ["--overwrite", "-o", HERE / "out"]
    for name, *options in (
        ["fit"],
        ["fit", "--per-frame"],
        ["changes"],
        ["segment", "-n", 2, *out],
        ["layers", "-n", 2, *out],
    ):
        _, short, long = (
            command(name, video, *options)[1] for video in (videos[0], *videos)
        )
        yield {
            "command": " ".join(
                [name, *map(str, options[:1] if name == "fit" else [])]
            ),
            "60 frames": short,
            "600 frames": long,
        }
