"""`mixedstate train`, `recognize` and `changes`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mixedstate.cli import options, outputs, runtime
from mixedstate.cli.options import PresetName
from mixedstate.errors import DataError

if TYPE_CHECKING:
    from mixedstate import Table
    from mixedstate.io.batch import Record
    from mixedstate.io.selection import Clip
    from mixedstate.models.motion_texture import Changes, ChangesJob

_RECOGNIZER = Path("recognizer.json")


def train(
    folder: Annotated[Path, Argument(help="One subfolder of clips for each class.")],
    output: Annotated[
        Path, Option("--output", "-o", help="Where to save the recogniser.")
    ] = _RECOGNIZER,
    json: options.Json = False,
    preset: options.Preset = PresetName.default,
    downscale: options.Downscale = 1,
    roi: options.Roi = None,
    mask: options.Mask = None,
    pick: options.Pick = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    stabilise: options.Stabilise = True,
    results: options.Results = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Learn to recognise dynamic textures, and score held-out clips. A clip that cannot
    be read is reported and left out.

    Example: mixedstate train clips/ -o recognizer.json
    """
    from mixedstate.io.selection import labelled_clips
    from mixedstate.models import motion_texture

    class_of = labelled_clips(folder)
    clips = list(class_of)
    outputs.claim(runtime.flattened(clips, mask, results), overwrite, output)
    selection = options.selection(downscale, roi, start, stop, stride, mask, pick=pick)

    job = motion_texture.DescribeJob(selection, preset.value, seed, stabilise)
    records = list(runtime.each_file(job, clips, results, scheduler, fail=False))
    usable = [record for record in records if "error" not in record]
    classes = [class_of[record["file"]] for record in usable]
    empty_classes = set(class_of.values()) - set(classes)
    if empty_classes:
        subfolder = folder / min(empty_classes)
        raise DataError(f"{subfolder}: none of the class's clips could be used")

    descriptors = [motion_texture.Described.from_record(record) for record in usable]
    recognizer = motion_texture.Recognizer(
        preset.value, downscale=downscale, seed=seed, stabilise=stabilise
    )
    recognizer.fit(descriptors, classes)
    scores = motion_texture.held_out(recognizer, descriptors, classes)
    recognizer.save(output, overwrite=overwrite)

    runtime.show_table(scores, json)
    runtime.tell(f"Saved {output}")
    if len(usable) < len(records):
        raise typer.Exit(1)


def recognize(
    recognizer: Annotated[
        Path, Argument(metavar="RECOGNIZER.json", help="What `train` saved.")
    ],
    paths: options.Clips,
    json: options.Json = False,
    top: Annotated[
        int, Option(min=1, help="How many classes to list in the table.")
    ] = 3,
    choose: Annotated[
        bool, Option("--choose", help='Always name a class, never "none of these".')
    ] = False,
    roi: options.Roi = None,
    mask: options.Mask = None,
    pick: options.Pick = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    results: options.Results = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Name the texture in each clip, or answer "none of these". Clips are brought to
    the size and frame rate of those in training.

    Example: mixedstate recognize recognizer.json new/*.mp4
    """
    from mixedstate.io.selection import as_clips
    from mixedstate.models import motion_texture

    trained = motion_texture.Recognizer.load(recognizer)
    selection = options.selection(1, roi, start, stop, 1, mask, pick=pick)

    clips = as_clips(paths, selection.pick)
    job = motion_texture.RecognizeJob(trained, selection, choose=choose)
    for record in runtime.each_file(job, clips, results, scheduler):
        if json:
            runtime.show(record, as_json=True)
        elif "error" not in record:
            runtime.show(_ranking_table(record, top))


def _ranking_table(record: "Record", top: int) -> "Table":
    """The classes nearest to a clip, under a title that gives the answer."""
    from mixedstate import Table

    answer = record["class"]
    if answer is None:
        answer = "none of these"
    nearest = record["ranking"][:top]
    classes = [entry["class"] for entry in nearest]
    distances = [entry["distance"] for entry in nearest]
    title = f"{record['file']}: {answer}"
    return Table({"class": classes, "distance": distances}, title)


def changes(
    paths: options.Clips,
    json: options.Json = False,
    csv: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Save every pair's distances and score."),
    ] = None,
    plot: options.Plot = None,
    sensitivity: Annotated[
        float, Option(min=0.01, help="Above 1 finds more changes, and more false ones.")
    ] = 1.0,
    preset: options.Preset = PresetName.default,
    downscale: options.Downscale = 1,
    roi: options.Roi = None,
    mask: options.Mask = None,
    pick: options.Pick = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    stabilise: options.Stabilise = True,
    results: options.Results = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Report the first frame after each change of texture, as the clip is read.

    Example: mixedstate changes river.mp4 --csv river.csv --plot river.png
    """
    import mixedstate as ms
    from mixedstate.io.files import write_text
    from mixedstate.io.selection import as_clips
    from mixedstate.models import motion_texture

    selection = options.selection(downscale, roi, start, stop, stride, mask, pick=pick)
    clips = as_clips(paths, selection.pick)
    outputs.claim(runtime.flattened(clips, mask), overwrite, csv, figure=plot)
    saves_readings = csv is not None or plot is not None
    is_batch = results is not None or scheduler is not None
    if saves_readings and (len(clips) > 1 or is_batch):
        raise typer.BadParameter("--csv and --plot need one file")
    job = motion_texture.ChangesJob(
        selection, preset.value, sensitivity, seed, stabilise
    )

    def watch_one(clip: "Clip") -> None:
        found = _watched(clip, job, json, keeps_all=saves_readings)
        if plot:
            with outputs.figure(plot, rows=1, columns=1, size=(9, 4)) as (ax,):
                ms.plot.changes(found, ax)
        if csv:
            write_text(csv, found.to_table().to_csv(), overwrite=overwrite)

    if is_batch:
        for record in runtime.each_file(job, clips, results, scheduler):
            runtime.show(record, as_json=True)
    else:
        runtime.in_turn(clips, watch_one, json)


def _watched(
    clip: "Clip", job: "ChangesJob", as_json: bool, keeps_all: bool
) -> "Changes":
    """Print a clip's changes as they come, and return them or all its readings."""
    from mixedstate.io.files import naming
    from mixedstate.models import motion_texture

    found = motion_texture.Changes([])
    with runtime.counted(job.selection.frames(clip)) as frames, naming(frames.name):
        for reading in job.readings(frames, job.selection.region(clip)):
            # Keeping only the changes lets a clip of any length fit in memory.
            if reading.change or keeps_all:
                found.readings.append(reading)
            if reading.change and not as_json:
                runtime.show(_change_line(reading.frame, reading.time))
                runtime.tell(f"  mostly in {reading.where}")
    if as_json:
        runtime.show({"file": frames.name, **found.to_record()}, as_json=True)
    elif not found.frames:
        runtime.show("no change")
    return found


def _change_line(frame: int, time: float | None) -> str:
    if time is None:
        return f"change at frame {frame}"
    return f"change at frame {frame}, {time:.3f} s"
