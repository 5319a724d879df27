"""The command line, as whole processes."""

import tempfile
from pathlib import Path

import numpy as np
from timing import process

from mixedstate import io
from mixedstate.models import motion_texture

# The folder is deleted when this object is, at the end of the process.
TEMPORARY = tempfile.TemporaryDirectory()
WORK = Path(TEMPORARY.name)


def command(*arguments, cache="cache"):
    """Run `mixedstate`, with its compiled code kept in the folder named `cache`."""
    # An installed copy has its bytecode, so a checkout must be allowed to keep it too.
    env = {"XDG_CACHE_HOME": str(WORK / cache), "PYTHONDONTWRITEBYTECODE": ""}
    return process("-m", "mixedstate", *arguments, env=env)


def write_clip(name, frames):
    path = WORK / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with io.video_writer(path) as write:
        for frame in frames:
            write(frame)
    return path


def per_frame(data):
    """Each pair of a 720p clip.

    The NumPy and SciPy script is timed on its first 10 pairs, less its start-up.
    """
    fire = data / "video/other/fire.avi"
    script = Path(__file__).parent / "baselines" / "scipy_fit.py"
    one_thread = {"OPENBLAS_NUM_THREADS": "1"}
    ten_pairs = process(script, fire, 10, env=one_thread)
    no_pairs = process(script, fire, 0, env=one_thread)
    script_seconds = (ten_pairs.seconds - no_pairs.seconds) / 10

    for run in ("first", "second"):
        ours = command("fit", fire, "--per-frame", "--downscale", 1, "--json")
        n_pairs = len(ours.output.splitlines())
        rate = n_pairs / ours.seconds
        yield {
            "run": run,
            "seconds": ours.seconds,
            "pairs a second": rate,
            "script, seconds a pair": script_seconds,
            "×": rate * script_seconds,
        }


def start_up():
    """Seconds on a 12-frame 120×160 clip, with an empty and a full cache.

    The last column compares the second with importing JAX and one operation.
    """
    one_operation = "import jax.numpy as jnp; (jnp.ones(3) + 1).block_until_ready()"
    jax_alone = min(process("-c", one_operation).seconds for _ in range(3))

    scene, _ = motion_texture.render_scene()
    video = write_clip("classes/a/1.mp4", scene)
    write_clip("classes/b/1.mp4", motion_texture.render("steam"))
    motion_map = motion_texture.normal_flow(video)[0]
    gaps = WORK / "gaps.npy"
    np.save(gaps, np.where(np.eye(120, 160), np.nan, motion_map))

    # Later commands read these two files, which `fit` and `train` write.
    model = WORK / "model.json"
    recognizer = WORK / "recognizer.json"
    save_as = ["--overwrite", "-o"]
    commands = [
        ["--help"],
        ["fit", video, *save_as, model],
        ["simulate", model, "--sweeps", 100],
        ["compare", model, model],
        ["fill", gaps, "--model", model, *save_as, WORK / "filled.npy"],
        ["train", WORK / "classes", *save_as, recognizer],
        ["recognize", recognizer, video],
        ["changes", video],
        ["segment", video, "-n", 2, *save_as, WORK / "segments"],
        ["layers", video, "-n", 2, "--stop", 2, *save_as, WORK / "layers"],
        ["demo", *save_as, WORK / "demo.png"],
    ]
    for name, *arguments in commands:
        # Each command has a cache of its own, so its first run starts with nothing.
        cache = f"cache{name}"
        first = command(name, *arguments, cache=cache).seconds
        second = min(command(name, *arguments, cache=cache).seconds for _ in range(2))
        yield {
            "command": name,
            "first": first,
            "second": second,
            "× JAX alone": second / jax_alone,
        }


def streaming():
    """Peak megabytes on a 240×320 clip, and on one ten times longer."""
    frames, _ = motion_texture.render_scene(frames=30, shape=(240, 320))
    # Played forward and then backward, the scene can repeat without a cut.
    loop = np.concatenate([frames, frames[::-1]])
    short_clip = write_clip("1.mp4", loop)
    long_clip = write_clip("10.mp4", np.tile(loop, (10, 1, 1)))

    output = ["--overwrite", "-o", WORK / "out"]
    commands = {
        "fit": ["fit"],
        "fit --per-frame": ["fit", "--per-frame"],
        "changes": ["changes"],
        "segment": ["segment", "-n", 2, *output],
        "layers": ["layers", "-n", 2, *output],
    }
    for title, (name, *options) in commands.items():
        # A first run fills the cache, so that compiling counts in neither figure.
        command(name, short_clip, *options)
        short_run = command(name, short_clip, *options)
        long_run = command(name, long_clip, *options)
        yield {
            "command": title,
            "60 frames": short_run.peak_megabytes,
            "600 frames": long_run.peak_megabytes,
        }
