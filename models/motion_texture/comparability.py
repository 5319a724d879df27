"""The settings that are saved with a model or a recogniser, and when they agree."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mixedstate.errors import DataError
from mixedstate.io.frames import Frames
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.video.format import Format

Settings = Mapping[str, Any]


def settings_of(
    frames: Frames, measurement: Measurement | None, stabilise: bool
) -> dict[str, Any]:
    """How a clip is measured, as plain data."""
    flow = {} if measurement is None else dataclasses.asdict(measurement)
    return {**flow, **Format.of(frames).to_record(), "stabilise": stabilise}


def measurement_in(settings: Settings) -> Measurement:
    """The settings of normal flow among them."""
    names = [field.name for field in dataclasses.fields(Measurement)]
    return Measurement(**{name: settings[name] for name in names if name in settings})


def require_same_settings(
    ours: Settings | None, theirs: Settings | None, what: str
) -> None:
    """Raise if two records differ. What only one of them records agrees with anything.

    Clips may differ in size and rate. Where they agree in one, it does not matter how
    they were reduced to it.
    """
    if ours is None or theirs is None:
        return
    free = {"size", "rate"}
    if ours.get("size") is not None and ours["size"] == theirs.get("size"):
        free.add("downscale")
    if ours.get("rate") and theirs.get("rate") and not rates_differ(ours, theirs):
        free.add("stride")
    differences = [
        f"{key} {ours[key]} against {theirs[key]}"
        for key in ours
        if key in theirs and key not in free and ours[key] != theirs[key]
    ]
    if differences:
        raise DataError(
            f"{what} were measured with different settings ({', '.join(differences)}), "
            "so they cannot be compared"
        )


def rates_differ(ours: Settings | None, theirs: Settings | None) -> bool:
    """Whether two records have frame rates, and different ones."""
    if not (ours and theirs and ours.get("rate") and theirs.get("rate")):
        return False
    return not Format.from_record(ours).has_rate_of(Format.from_record(theirs))
