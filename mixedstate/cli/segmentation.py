"""`mixedstate segment` and `layers`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from mixedstate.cli import options, outputs, runtime
from mixedstate.cli.options import PresetName

if TYPE_CHECKING:
    from mixedstate.io.frames import Frames
    from mixedstate.models.motion_texture.segmentation import Segmented

Folder = Annotated[
    Path, Option("--output", "-o", metavar="FOLDER", help="Where to write the results.")
]
Count = Annotated[
    str, Option("-n", "--count", metavar="N|auto", help="How many regions.")
]


def _one_clip(paths: list[str]) -> Any:
    from mixedstate.io.selection import as_clips

    clip, *more = as_clips(paths)
    if more:
        raise typer.BadParameter("this command takes one clip")
    return clip


def segment(
    paths: options.Clips,
    count: Count = "auto",
    output: Folder = Path("segments"),
    model: Annotated[
        list[Path] | None,
        Option(metavar="MODEL.json", help="A known class; repeat it for each."),
    ] = None,
    history: Annotated[
        bool, Option("--history", help="Also find the changes within each region.")
    ] = False,
    recognizer: Annotated[
        Path | None,
        Option(metavar="RECOGNIZER.json", help="Also name each region over time."),
    ] = None,
    preset: options.Preset = PresetName.default,
    downscale: options.Downscale = 1,
    roi: options.Roi = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Split a clip into dynamic textures. Writes label images, an overlay video and each region's model.

    Example: mixedstate segment pond.avi -n 2 -o pond/
    """
    import numpy as np

    from mixedstate import io
    from mixedstate.io import files, images
    from mixedstate.models import motion_texture
    from mixedstate.models.motion_texture import fitting, segmentation, space_time
    from mixedstate.models.video.pairs import pairs_of

    source, measure = _one_clip(paths), motion_texture.Measurement()
    clip = options.selection(downscale, roi, start, stop, stride).frames(source)
    settings, known = (
        fitting.settings_of(clip, measure),
        [io.load(path) for path in model or ()],
    )
    for path in model or ():
        fitting.require_same_settings(
            io.load_measurement(path), settings, f"{path} and {clip.name}"
        )
    namer = recognizer and motion_texture.Recognizer.load(recognizer)
    pattern = r"labels_\d+\.png|region_\d+\.json|overlay\.mp4|history\.csv"
    results = outputs.ResultFolder(
        output, pattern, runtime.flattened([source], recognizer, model), overwrite
    )
    totals = np.zeros((2, 256))

    def written(steps: Iterator["Segmented"]) -> Iterator["Segmented"]:
        with contextlib.ExitStack() as stack:
            append = None
            for step in steps:
                rate = 1 / (step.pair.interval or 0.04)
                append = append or stack.enter_context(
                    io.video_writer(results.path("overlay.mp4"), rate, overwrite=True)
                )
                append(images.overlay(step.pair.first, step.labels))
                io.write_labels(
                    results.path(f"labels_{step.pair.frame:05}.png"),
                    step.labels,
                    overwrite=True,
                )
                totals[:] += segmentation.region_totals(
                    step.labels, measure(step.pair), 256
                )
                yield step

    def maps(frames: "Frames") -> Iterator[tuple[Any, Any]]:
        for pair in pairs_of(frames):
            if not pair.repeated:
                yield (
                    measure(pair),
                    images.read_labels(results.path(f"labels_{pair.frame:05}.png")),
                )

    with results, runtime.counted(clip) as frames, files.naming(clip.name):
        n_textures: Any = options.count_or_auto(count, "--count")
        steps = written(
            motion_texture.segment_pairs(
                frames, n_textures, preset=preset.value, models=known or None, seed=seed
            )
        )
        story = (
            space_time.history_of(clip, steps, namer or None, preset.value, seed)
            if history or namer
            else None
        )
        for _ in steps:
            pass
        sizes, zeros = totals[:, : np.flatnonzero(totals[0])[-1] + 1]
        for label, fitted in enumerate(
            segmentation.region_models(lambda: maps(frames), len(sizes))
        ):
            if fitted is not None:
                io.save(
                    results.path(f"region_{label}.json"),
                    fitted,
                    measurement=settings,
                    overwrite=True,
                )
        if story is not None:
            files.write_text(
                results.path("history.csv"), story.to_table().to_csv(), overwrite=True
            )
    runtime.show(segmentation.region_table(sizes, zeros))
    if story is not None:
        runtime.show(story)


def layers(
    paths: options.Clips,
    count: Count = "auto",
    output: Folder = Path("layers"),
    json: options.Json = False,
    preset: options.Preset = PresetName.default,
    downscale: options.Downscale = 1,
    roi: options.Roi = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Split frames into layers that each move as one. Writes label images, .flo files and a figure.

    Example: mixedstate layers before.png after.png -n 3 -o layers/
    """
    import mixedstate as ms

    source = _one_clip(paths)
    clip = options.selection(downscale, roi, start, stop, stride).frames(source)
    results = outputs.ResultFolder(
        output,
        r"labels_\d+\.png|flow_\d+\.flo|layers\.png",
        runtime.flattened([source]),
        overwrite,
    )
    n_clusters: Any = options.count_or_auto(count, "--count")
    with results, runtime.counted(clip) as frames:
        for number, found in zip(
            clip.numbers,
            ms.models.motion_clusters.stream(
                frames, n_clusters, preset=preset.value, seed=seed
            ),
        ):
            ms.io.write_labels(
                results.path(f"labels_{number:05}.png"), found.labels[0], overwrite=True
            )
            ms.io.write_flo(
                results.path(f"flow_{number:05}.flo"), found.flow[0], overwrite=True
            )
            table = ms.Table(
                {k: v for k, v in found.to_table().columns.items() if k != "pair"},
                f"Frame {number}",
            )
            runtime.show(
                {"frame": number, "clusters": table.rows(), "motions": found.motions[0]}
                if json
                else table,
                json,
            )
            if number == clip.numbers[0]:
                with outputs.figure(results.path("layers.png"), 1, 2, (6, 4.2)) as axes:
                    ms.plot.overlay(
                        next(iter(clip)), found.labels[0], axes[0]
                    ).set_title(f"Layers in frame {number}")
                    ms.plot.flow(found.flow[0], axes[1]).set_title("Flow")
