"""`mixedstate segment` and `layers`."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from mixedstate.cli import options, outputs, runtime
from mixedstate.cli.options import PresetName
from mixedstate.errors import DataError

if TYPE_CHECKING:
    from mixedstate.arrays import Host
    from mixedstate.io.frames import Frames
    from mixedstate.io.selection import Clip, Selection
    from mixedstate.model import AutoModel
    from mixedstate.models.motion_texture import FitJob
    from mixedstate.models.motion_texture.segmentation import RegionTotals, Segmented

# The seconds between the overlay's frames, for a source that has no times.
_USUAL_INTERVAL = 1 / 25

Folder = Annotated[
    Path, Option("--output", "-o", metavar="FOLDER", help="Where to write the results.")
]
Count = Annotated[
    str, Option("-n", "--count", metavar="N|auto", help="How many regions.")
]


def _one_clip(paths: list[str], selection: "Selection") -> "Clip":
    from mixedstate.io.selection import as_clips

    clip, *more = as_clips(paths, selection.pick)
    if more:
        raise typer.BadParameter("this command takes one clip")
    return clip


def segment(
    paths: options.Clips,
    count: Count = "auto",
    output: Folder = Path("segments"),
    json: options.Json = False,
    example: Annotated[
        list[str] | None,
        Option(
            metavar="LEFT,TOP,WIDTH,HEIGHT",
            help="A box around some of a class in the first frame; repeat it for each.",
        ),
    ] = None,
    scribbles: Annotated[
        Path | None,
        Option(
            metavar="IMAGE",
            help="Strokes over the first frame, in a colour for each class.",
        ),
    ] = None,
    model: Annotated[
        list[Path] | None,
        Option(metavar="MODEL.json", help="A known class; repeat it for each."),
    ] = None,
    template: Annotated[
        Path | None,
        Option(metavar="MODEL.json", help="The model to fit to each class's flow."),
    ] = None,
    dead_band: Annotated[
        float | None,
        Option(min=0, help="Speeds below this, in pixels a frame, are zero."),
    ] = None,
    stabilise: options.Stabilise = True,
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
    mask: options.Mask = None,
    pick: options.Pick = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Split a clip into dynamic textures.

    Writes label images, an overlay video and each region's model.

    Example: mixedstate segment pond.avi -n 2 -o pond/
    """
    from mixedstate.io import files
    from mixedstate.models import motion_texture
    from mixedstate.models.motion_texture import space_time

    n_textures = options.count_or_auto(count, "--count")
    selection = options.selection(downscale, roi, start, stop, stride, mask, pick=pick)
    source = _one_clip(paths, selection)
    examples = _examples(source, selection, example, scribbles)
    job = motion_texture.FitJob(selection, stabilise=stabilise)
    if model:
        job = _measuring_like(job, model)
    if dead_band is not None:
        measurement = dataclasses.replace(job.measurement, dead_band=dead_band)
        job = dataclasses.replace(job, measurement=measurement)
    clip, region = job.inputs(source)
    known = _known_models(model, job.settings(clip), clip.name) if model else None
    is_own_measurement = (
        dead_band is not None or job.measurement != motion_texture.Measurement()
    )
    flow_model = _auto_model(template) if template else None
    namer = motion_texture.Recognizer.load(recognizer) if recognizer else None
    pattern = r"labels_\d+\.png|region_\d+\.json|overlay\.mp4|history\.csv"
    inputs = runtime.flattened([source], recognizer, model, template, mask, scribbles)
    results = outputs.ResultFolder(output, pattern, inputs, overwrite)

    with results, runtime.counted(clip) as frames, files.naming(clip.name):
        steps = motion_texture.segment_pairs(
            frames,
            n_textures,
            preset=preset.value,
            examples=examples,
            mask=region,
            models=known,
            template=flow_model,
            measurement=job.measurement if is_own_measurement else None,
            stabilise=job.stabilise,
            seed=seed,
        )
        writer = _SegmentWriter(results)
        written = writer.passing(steps)
        story = None
        if history or namer is not None:
            story = space_time.history_of(clip, written, namer, preset.value, seed)
            text = story.to_table().to_csv()
            files.write_text(results.path("history.csv"), text, overwrite=True)
        else:
            # Reading the steps is what writes them.
            for _ in written:
                pass
        writer.save_models(frames, job)
    regions = writer.totals.to_table()
    if json:
        record = {"file": clip.name, "regions": regions.rows()}
        if story is not None:
            record["episodes"] = story.to_table().rows()
        runtime.show(record, as_json=True)
        return
    runtime.show(regions)
    if story is not None:
        runtime.show(story)


def _examples(
    source: "Clip", selection: "Selection", boxes: list[str] | None, path: Path | None
) -> "list[Host] | None":
    """A mask for each class, cut and reduced as the frames are."""
    import numpy as np

    from mixedstate.io.frames import crop
    from mixedstate.io.images import read_scribbles

    if boxes and path:
        raise typer.BadParameter("give either --example or --scribbles")
    if not boxes and not path:
        return None
    shape = selection.whole_shape(source)
    masks = read_scribbles(path) if path else []
    for text in boxes or []:
        masks.append(np.zeros(shape, bool))
        crop(masks[-1], options.box(text, "--example"), "--example")[:] = True
    name = str(path or "--example")
    # A stroke may be thinner than a reduced pixel.
    return [selection.coverage(mask, shape, name) > 0 for mask in masks]


def _measuring_like(job: "FitJob", models: list[Path]) -> "FitJob":
    """The job that measures as for the first model of video, if there is one."""
    from mixedstate import io

    for path in models:
        if "downscale" in (io.load_measurement(path) or {}):
            return job.measuring_like(path)
    return job


def _known_models(
    paths: list[Path], settings: dict[str, Any], clip_name: str
) -> "list[AutoModel]":
    """The saved models, which must have been measured as the clip will be."""
    from mixedstate import io
    from mixedstate.models.motion_texture.comparability import require_same_settings

    models = [_auto_model(path) for path in paths]
    for path in paths:
        saved = io.load_measurement(path)
        require_same_settings(saved, settings, f"{path} and {clip_name}")
    return models


class _SegmentWriter:
    """Writes a segmentation to its folder a pair at a time, and totals its regions."""

    def __init__(self, results: outputs.ResultFolder) -> None:
        import numpy as np

        from mixedstate import limits
        from mixedstate.models.motion_texture.segmentation import RegionTotals

        self._results = results
        self._totals = RegionTotals(*np.zeros((2, limits.REGIONS), int))

    @property
    def totals(self) -> "RegionTotals":
        """The totals of the regions up to the last one that has any pixels."""
        (used,) = self._totals.sizes.nonzero()
        return self._totals.first(int(used[-1]) + 1)

    def _labels_path(self, frame: int) -> Path:
        return self._results.path(f"labels_{frame:05}.png")

    def passing(self, steps: "Iterator[Segmented]") -> "Iterator[Segmented]":
        """The same steps, each after its labels and its overlay are written."""
        from mixedstate import io
        from mixedstate.io import images
        from mixedstate.models.motion_texture.segmentation import RegionTotals

        first = next(steps)
        rate = 1 / (first.pair.interval or _USUAL_INTERVAL)
        video = self._results.path("overlay.mp4")
        count = len(self._totals.sizes)
        with io.video_writer(video, rate, overwrite=True) as append:
            for step in itertools.chain([first], steps):
                append(images.overlay(step.pair.first, step.labels))
                path = self._labels_path(step.pair.frame)
                io.write_labels(path, step.labels, overwrite=True)
                self._totals += RegionTotals.of(step.labels, step.motion, count)
                yield step

    def save_models(self, frames: "Frames", job: "FitJob") -> None:
        """Fit and save each region's model, reading the clip and its labels again."""
        from mixedstate import io
        from mixedstate.models.motion_texture.segmentation import region_models
        from mixedstate.models.video.pairs import pairs_of

        def labelled_maps() -> "Iterator[tuple[Host, Host]]":
            for pair in pairs_of(frames, stabilise=job.stabilise):
                if not pair.repeated:
                    labels = io.read_labels(self._labels_path(pair.frame))
                    yield job.measurement(pair), labels

        settings = job.settings(frames)
        models = region_models(labelled_maps, len(self.totals.sizes))
        for label, model in enumerate(models):
            if model is not None:
                path = self._results.path(f"region_{label}.json")
                io.save(path, model, measurement=settings, overwrite=True)


def layers(
    paths: options.Clips,
    count: Count = "auto",
    output: Folder = Path("layers"),
    json: options.Json = False,
    preset: options.Preset = PresetName.default,
    downscale: options.Downscale = 1,
    roi: options.Roi = None,
    mask: options.Mask = None,
    pick: options.Pick = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Split frames into layers that each move as one.

    Writes label images, .flo files and a figure.

    Example: mixedstate layers before.png after.png -n 3 -o layers/
    """
    from mixedstate import io
    from mixedstate.models import motion_clusters
    from mixedstate.table import Table

    selection = options.selection(downscale, roi, start, stop, stride, mask, pick=pick)
    source = _one_clip(paths, selection)
    clip = selection.frames(source)
    region = selection.region(source)
    pattern = r"labels_\d+\.png|flow_\d+\.flo|layers\.png"
    results = outputs.ResultFolder(
        output, pattern, runtime.flattened([source], mask), overwrite
    )
    n_clusters = options.count_or_auto(count, "--count")
    with results, runtime.counted(clip) as frames:
        steps = motion_clusters.stream(
            frames, n_clusters, preset=preset.value, mask=region, seed=seed
        )
        for number, found in zip(clip.numbers, steps):
            (labels,) = found.labels
            (flow,) = found.flow
            labels_path = results.path(f"labels_{number:05}.png")
            io.write_labels(labels_path, labels, overwrite=True)
            io.write_flo(results.path(f"flow_{number:05}.flo"), flow, overwrite=True)

            columns = dict(found.to_table().columns)
            del columns["pair"]
            table = Table(columns, f"Frame {number}")
            if json:
                (motions,) = found.motions
                record = {
                    "file": clip.name,
                    "frame": number,
                    "clusters": table.rows(),
                    "motions": motions,
                }
                runtime.show(record, as_json=True)
            else:
                runtime.show(table)
            if number == clip.numbers[0]:
                _draw_layers(results.path("layers.png"), clip, labels, flow)


def _draw_layers(path: Path, clip: "Frames", labels: "Host", flow: "Host") -> None:
    """Save a figure of the layers and the flow of a clip's first pair."""
    from mixedstate import plot

    with outputs.figure(path, 1, 2, (6, 4.2)) as (left, right):
        title = f"Layers in frame {clip.numbers[0]}"
        plot.overlay(next(iter(clip)), labels, left).set_title(title)
        plot.flow(flow, right).set_title("Flow")


def _auto_model(path: Path) -> "AutoModel":
    from mixedstate import io
    from mixedstate.model import AutoModel

    model = io.load(path)
    if not isinstance(model, AutoModel):
        raise DataError(
            f"{path}: this holds a latent field, but classes are auto-models"
        )
    return model
