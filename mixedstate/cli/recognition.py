"""`mixedstate train`, `recognize` and `changes`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mixedstate.cli import options, outputs, runtime
from mixedstate.cli.options import PresetName
from mixedstate.errors import DataError

_RECOGNIZER = Path("recognizer.json")


def train(
    folder: Annotated[Path, Argument(help="One subfolder of clips for each class.")],
    output: Annotated[
        Path, Option("--output", "-o", help="Where to save the recogniser.")
    ] = _RECOGNIZER,
    preset: options.Preset = PresetName.default,
    downscale: options.Downscale = 1,
    roi: options.Roi = None,
    mask: options.Mask = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    results: options.Results = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Learn to recognise dynamic textures. A clip that cannot be read is reported and left out.

    Example: mixedstate train clips/ -o recognizer.json
    """
    from mixedstate import Table
    from mixedstate.io.selection import labelled_clips
    from mixedstate.models import motion_texture

    classes = labelled_clips(folder)
    outputs.claim(runtime.flattened(classes, mask, results), overwrite, output)
    job = motion_texture.DescribeJob(
        options.selection(downscale, roi, start, stop, stride, mask), preset.value, seed
    )
    records = list(
        runtime.each_file(job, list(classes), results, scheduler, fail=False)
    )
    usable = [record for record in records if "error" not in record]
    names = [classes[record["file"]] for record in usable]
    if lost := sorted(set(classes.values()) - set(names)):
        raise DataError(f"{folder / lost[0]}: none of the class's clips could be used")
    recognizer = motion_texture.Recognizer(preset.value, downscale=downscale, seed=seed)
    recognizer.fit(map(motion_texture.Described.from_record, usable), names).save(
        output, overwrite=overwrite
    )
    runtime.show(
        Table(
            {
                "class": sorted(set(names)),
                "clips": [names.count(name) for name in sorted(set(names))],
            }
        )
    )
    runtime.tell(f"Saved {output}")
    raise typer.Exit(int(len(usable) < len(records)))


def recognize(
    recognizer: Annotated[
        Path, Argument(metavar="RECOGNIZER.json", help="What `train` saved.")
    ],
    paths: options.Clips,
    json: options.Json = False,
    top: Annotated[
        int, Option(min=1, help="How many classes to list in the table.")
    ] = 3,
    roi: options.Roi = None,
    mask: options.Mask = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    results: options.Results = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Name the texture in each clip, or answer "none of these". Frames are reduced as in training.

    Example: mixedstate recognize recognizer.json new/*.mp4
    """
    from mixedstate import Table
    from mixedstate.io.selection import as_clips
    from mixedstate.models import motion_texture

    trained = motion_texture.Recognizer.load(recognizer)
    selection = options.selection(
        trained.settings_["downscale"],
        roi,
        start,
        stop,
        trained.settings_["stride"],
        mask,
    )
    for record in runtime.each_file(
        motion_texture.RecognizeJob(trained, selection),
        as_clips(paths),
        results,
        scheduler,
    ):
        if json:
            runtime.show(record, as_json=True)
        elif "error" not in record:
            answer = "none of these" if record["class"] is None else record["class"]
            columns = {
                key: [entry[key] for entry in record["ranking"][:top]]
                for key in ("class", "distance")
            }
            runtime.show(Table(dict(columns), f"{record['file']}: {answer}"))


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
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    results: options.Results = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Report the first frame after each change of texture, as the clip is read.

    Example: mixedstate changes river.mp4 --csv river.csv --plot river.png
    """
    import mixedstate as ms
    from mixedstate.io.files import naming, write_text
    from mixedstate.io.selection import as_clips
    from mixedstate.models import motion_texture

    clips, selection = (
        as_clips(paths),
        options.selection(downscale, roi, start, stop, stride, mask),
    )
    outputs.claim(runtime.flattened(clips, mask), overwrite, csv, figure=plot)
    if len(clips) > 1 or results or scheduler:
        if csv or plot:
            raise typer.BadParameter("--csv and --plot need one file")
        for record in runtime.each_file(
            motion_texture.ChangesJob(selection, preset.value, sensitivity, seed),
            clips,
            results,
            scheduler,
        ):
            runtime.show(record, as_json=True)
        return
    found = motion_texture.Changes([])
    with runtime.counted(selection.frames(clips[0])) as frames, naming(frames.name):
        region = selection.region(clips[0])
        for reading in motion_texture.watch(
            frames, preset=preset.value, mask=region, sensitivity=sensitivity, seed=seed
        ):
            if reading.change or csv or plot:
                found.readings.append(reading)
            if reading.change and not json:
                runtime.show(
                    f"change at frame {reading.frame}"
                    + ("" if reading.time is None else f", {reading.time:.3f} s")
                )
    if json or not found.frames:
        runtime.show(
            {"file": frames.name, "frames": found.frames, "times": found.times}
            if json
            else "no change",
            json,
        )
    if csv:
        write_text(csv, found.to_table().to_csv(), overwrite=overwrite)
    if plot:
        with outputs.figure(plot, 1, 1, (9, 4)) as (ax,):
            ms.plot.changes(found, ax)
