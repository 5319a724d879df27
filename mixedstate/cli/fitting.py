"""`mixedstate fit`."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from mixedstate.cli import fields, options, outputs, runtime
from mixedstate.errors import DataError

if TYPE_CHECKING:
    from mixedstate.io.frames import Frames
    from mixedstate.models.motion_texture.jobs import FitJob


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
    start: options.Start = 0,
    stop: options.Stop = None,
    stride: options.Stride = 1,
    dead_band: Annotated[
        float, Option(min=0, help="Speeds below this, in pixels a frame, are zero.")
    ] = 0.05,
    kind: Annotated[
        Kind | None,
        Option(
            "--as",
            help="Whether an array file holds frames, or fields to fit as they are.",
        ),
    ] = None,
    model: fields.Model = None,
    variable: options.Variable = None,
    header: options.Header = None,
    results: options.Results = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit the 11-parameter motion-texture model to video, or a model to a field.

    Example: mixedstate fit river.mp4 --downscale 2 -o river.json --plot river.png
    """
    from mixedstate import io
    from mixedstate.io.selection import as_clips
    from mixedstate.models import motion_texture
    from mixedstate.models.motion_texture.fitting import settings_of

    clips, selection = (
        as_clips(paths),
        options.selection(downscale, roi, start, stop, stride, mask, variable),
    )
    outputs.claim(
        runtime.flattened(clips, mask, model, results), overwrite, output, figure=plot
    )
    many = len(clips) > 1 or results is not None or scheduler is not None
    if (many or per_frame) and (output or plot):
        raise typer.BadParameter("--output and --plot need one file, fitted as a whole")
    arrays = {path: _array_kind(path, kind, variable, header) for path in paths}
    if Kind.fields in arrays.values():
        if many or per_frame:
            raise typer.BadParameter("fields are fitted one file at a time, as a whole")
        data, region = selection.fields(
            io.read_field(paths[0], variable, header=header), paths[0]
        )
        fitted, settings = fields.fit_field(paths[0], data, model, seed, region), None
    else:
        if model is not None:
            raise typer.BadParameter(
                "--model is for fields; video is fitted with the motion-texture model"
            )
        job = motion_texture.FitJob(
            selection, motion_texture.Measurement(dead_band=dead_band), per_frame
        )
        if many:
            for record in runtime.each_file(job, clips, results, scheduler):
                runtime.show(record, as_json=True)
            return
        source = clips[0]
        with runtime.counted(selection.frames(source)) as frames:
            if per_frame:
                _each_pair(job, frames, selection.region(source), json)
                return
            fitted = motion_texture.fit_clip(
                frames, mask=selection.region(source), measurement=job.measurement
            )
        settings = settings_of(frames, job.measurement)
    runtime.show(
        {**fitted.to_record(), "measurement": settings} if json else fitted, json
    )
    if output:
        io.save(output, fitted.model, measurement=settings, overwrite=overwrite)
    if plot:
        frame, field = (
            (None, data.reshape(-1, *data.shape[-2:])[0])
            if settings is None
            else _first_motion(job, frames)
        )
        with outputs.figure(plot, 1, 3 if frame is None else 4) as axes:
            outputs.draw_fit(axes, frame, field, fitted.model, seed)


def _array_kind(
    path: str, kind: Kind | None, variable: str | None, header: bool | None
) -> Kind:
    """Only an array with an axis of time could be either, and then the user must say."""
    from mixedstate.io.fields import SUFFIXES, read_field

    if Path(path).suffix.lower() not in SUFFIXES:
        return kind or Kind.frames
    if kind is None and (shape := read_field(path, variable, header=header).shape)[:-2]:
        raise DataError(
            f"{path}: an array of shape {shape} could be either; say --as frames or --as fields"
        )
    return kind or Kind.fields


def _each_pair(job: "FitJob", frames: "Frames", mask: Any, as_json: bool) -> None:
    from mixedstate import models

    for n, pair in enumerate(
        models.motion_texture.fit_pairs(frames, mask=mask, measurement=job.measurement)
    ):
        if as_json:
            runtime.show(pair.to_record(), as_json=True)
            continue
        if n == 0:
            runtime.show(
                "frame"
                + "".join(f"{name:>11}" for name in models.MotionTexture().params)
            )
        values = (
            "  no motion"
            if pair.fit is None
            else "".join(f"{value:11.4g}" for value in pair.fit.params.values())
        )
        runtime.show(f"{pair.frame:5}{values}")


def _first_motion(job: "FitJob", frames: "Frames") -> tuple[Any, Any]:
    from mixedstate.models.video.pairs import pairs_of

    return next(
        (pair.first, flow)
        for pair in pairs_of(frames)
        if (flow := job.measurement(pair)).any()
    )
