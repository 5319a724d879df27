"""`mixedstate fit`."""

import dataclasses
import enum
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from mixedstate.cli import fields, options, outputs, runtime, templates
from mixedstate.errors import DataError
from mixedstate.io.field_options import FieldOptions

if TYPE_CHECKING:
    from mixedstate.arrays import Host
    from mixedstate.inference import Fit
    from mixedstate.io.frames import Frames
    from mixedstate.io.selection import Clip, Selection
    from mixedstate.models.motion_texture import FitJob


class Kind(enum.StrEnum):
    """What an array holds."""

    frames = "frames"
    fields = "fields"


def fit(
    paths: options.Clips,
    per_frame: Annotated[
        bool,
        Option("--per-frame", help="Fit each pair of frames, and not the whole clip."),
    ] = False,
    json: options.Json = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="MODEL.json", help="Save the model."),
    ] = None,
    plot: options.Plot = None,
    downscale: options.Downscale = 1,
    roi: options.Roi = None,
    mask: options.Mask = None,
    pick: options.Pick = None,
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    dead_band: Annotated[
        float | None,
        Option(min=0, help="Speeds below this, in pixels a frame, are zero: 0.05."),
    ] = None,
    stabilise: options.Stabilise = True,
    like: Annotated[
        Path | None,
        Option(
            metavar="MODEL.json",
            help="Measure as for this model, at its size and frame rate.",
        ),
    ] = None,
    kind: Annotated[
        Kind | None,
        Option(
            "--as",
            help="Whether an array file holds frames, or fields to fit as they are.",
        ),
    ] = None,
    model: templates.Model = None,
    variable: options.Variable = None,
    header: options.Header = None,
    label_columns: options.LabelColumns = None,
    totals: options.Totals = None,
    missing: options.Missing = None,
    results: options.Results = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a model to video or to a field. For video it has 11 parameters by default.

    Example: mixedstate fit river.mp4 --downscale 2 -o river.json --plot river.png
    """
    from mixedstate.io.selection import as_clips
    from mixedstate.models import motion_texture

    selection = options.selection(
        downscale, roi, start, stop, stride, mask, variable, pick
    )
    reading = FieldOptions(
        variable, header, label_columns, totals, options.codes(missing)
    )
    clips = as_clips(paths, selection.pick)
    inputs = runtime.flattened(clips, mask, model, like, results)
    outputs.claim(inputs, overwrite, output, figure=plot)
    is_batch = results is not None or scheduler is not None
    if (len(clips) > 1 or is_batch or per_frame) and (output or plot):
        raise typer.BadParameter("--output and --plot need one file, fitted as a whole")
    is_other_model = model not in (None, templates.MOTION_TEXTURE)
    if is_other_model and (is_batch or per_frame):
        raise typer.BadParameter("another --model cannot be fitted by pair or in batch")

    job = motion_texture.FitJob(selection, per_frame=per_frame, stabilise=stabilise)
    if like is not None:
        job = job.measuring_like(like)
    if dead_band is not None:
        measurement = dataclasses.replace(job.measurement, dead_band=dead_band)
        job = dataclasses.replace(job, measurement=measurement)
    report = _Report(json, output, plot, seed, overwrite)

    def holds_fields(clip: "Clip") -> bool:
        if isinstance(clip, list):
            return False
        return _kind_of(clip, kind, reading) is Kind.fields

    def fit_one(clip: "Clip") -> None:
        if holds_fields(clip):
            _fit_fields(str(clip), selection, reading, model, report)
        elif per_frame:
            _fit_each_pair(clip, job, json)
        else:
            _fit_whole_clip(clip, job, model if is_other_model else None, report)

    if (is_batch or per_frame) and any(map(holds_fields, clips)):
        raise typer.BadParameter("fields cannot be fitted by pair or in batch")
    if is_batch:
        for record in runtime.each_file(job, clips, results, scheduler):
            runtime.show(record, as_json=True)
    else:
        runtime.in_turn(clips, fit_one, json)


@dataclasses.dataclass(frozen=True)
class _Report:
    """What the options ask to be done with a single fit."""

    as_json: bool
    output: Path | None
    plot: Path | None
    seed: int
    overwrite: bool

    def save_and_show(
        self, name: str, fitted: "Fit[Any]", settings: Mapping[str, Any] | None
    ) -> None:
        """Save the fit to a file's data with its measurement, and print it."""
        from mixedstate import io

        if self.output:
            io.save(self.output, fitted, measurement=settings, overwrite=self.overwrite)
        if self.as_json:
            record = {"file": name, **fitted.to_record(), "measurement": settings}
            runtime.show(record, as_json=True)
        else:
            runtime.show(fitted)


def _kind_of(path: str, stated: Kind | None, reading: FieldOptions) -> Kind:
    """What a file holds. An array with an axis of time could hold either kind."""
    from mixedstate.io.fields import holds_fields, read_with
    from mixedstate.io.frames import ARRAYS

    if stated is not None:
        return stated
    if not holds_fields(path):
        return Kind.frames
    if Path(path).suffix.lower() not in ARRAYS:
        return Kind.fields
    shape = read_with(path, dataclasses.replace(reading, missing=())).shape
    if len(shape) > 2:
        raise DataError(
            f"{path}: an array of shape {shape} could be either; "
            "say --as frames or --as fields"
        )
    return Kind.fields


def _fit_fields(
    path: str,
    selection: "Selection",
    reading: FieldOptions,
    model: str | None,
    report: _Report,
) -> None:
    from mixedstate.io.fields import read_with

    data, region = selection.fields(read_with(path, reading), path)
    fitted = fields.fit_field(path, data, model, report.seed, region)
    if report.plot:
        first_field = data.reshape(-1, *data.shape[-2:])[0]
        with outputs.figure(report.plot, rows=1, columns=3) as axes:
            outputs.draw_fit(axes, first_field, fitted, report.seed, "Data")
    report.save_and_show(path, fitted, settings=None)


def _fit_whole_clip(
    clip: "Clip", job: "FitJob", model: str | None, report: _Report
) -> None:
    import jax

    from mixedstate import inference
    from mixedstate.models import motion_texture
    from mixedstate.models.video.framing import scene_of

    whole, mask = job.inputs(clip)
    scene, mask = scene_of(whole, mask, job.stabilise)
    with runtime.counted(scene) as frames:
        fitted: Fit[Any]
        if model is None:
            fitted = motion_texture.fit_clip(frames, mask=mask, **job.options)
        else:
            template, engine = templates.template_and_engine(model)
            maps = motion_texture.some_maps(frames, **job.options)
            key = jax.random.key(report.seed)
            fitted = inference.fit(template, maps, mask=mask, engine=engine, key=key)
    if report.plot:
        frame, motion_map = _first_motion(scene, job)
        with outputs.figure(report.plot, rows=1, columns=4) as axes:
            outputs.draw_frame(axes[0], frame)
            outputs.draw_fit(
                axes[1:], motion_map, fitted, report.seed, outputs.MOTION_MAP
            )
    report.save_and_show(whole.name, fitted, job.settings(whole))


def _first_motion(frames: "Frames", job: "FitJob") -> "tuple[Host, Host]":
    """The first frame after which anything moves, and its motion map."""
    from mixedstate.models.video.pairs import pairs_of

    for pair in pairs_of(frames, stabilise=job.stabilise):
        motion_map = job.measurement(pair)
        if motion_map.any():
            return pair.first, motion_map
    raise AssertionError("a clip that could be fitted has motion")


def _fit_each_pair(clip: "Clip", job: "FitJob", as_json: bool) -> None:
    """Print a line for each pair of frames, as soon as it is fitted."""
    from mixedstate.models import motion_texture

    whole, mask = job.inputs(clip)
    with runtime.counted(whole) as frames:
        pairs = motion_texture.fit_pairs(frames, mask=mask, **job.options)
        for n, pair in enumerate(pairs):
            if as_json:
                runtime.show({"file": frames.name, **pair.to_record()}, as_json=True)
                continue
            # The heading waits for the first fit, so that a bad clip prints nothing.
            if n == 0:
                runtime.show(_table_heading())
            runtime.show(_table_row(pair.frame, pair.fit))


def _table_heading() -> str:
    from mixedstate import models

    names = models.MotionTexture().params
    return "frame" + "".join(f"{name:>11}" for name in names)


def _table_row(frame: int, fitted: "Fit | None") -> str:
    if fitted is None:
        return f"{frame:5}  no motion"
    values = "".join(f"{value:11.4g}" for value in fitted.params.values())
    return f"{frame:5}{values}"
