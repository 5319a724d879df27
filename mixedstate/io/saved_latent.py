"""A latent field as plain data, for `saved`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mixedstate.errors import DataError
from mixedstate.io.files import describe_numbers
from mixedstate.latent.amplitude import Amplitude
from mixedstate.latent.field import LatentField
from mixedstate.latent.kernel import Kernel
from mixedstate.latent.marginal import Marginal


def describe(part: Any) -> Any:
    """A latent field, or by recursion one of its parts."""
    if isinstance(part, LatentField | Amplitude | Kernel | Marginal):
        part = {
            field.name: getattr(part, field.name) for field in dataclasses.fields(part)
        }
    if isinstance(part, dict):
        return {name: describe(value) for name, value in part.items()}
    return describe_numbers(part)


def build(description: Mapping[str, Any]) -> LatentField:
    """The latent field that `describe` described."""
    parts = dict(description)
    for name, builder in _BUILDERS.items():
        if parts[name] is not None:
            parts[name] = builder(parts[name])
    return LatentField(**parts)


def _marginal(description: Mapping[str, Any]) -> Marginal:
    scores, values = (
        np.array(description[name], float) for name in ("scores", "values")
    )
    resolution = float(description["resolution"])
    knots = np.array([scores, values])
    is_valid = np.isfinite(knots).all() and (np.diff(knots) >= 0).all()
    if not is_valid or not 0 <= resolution < math.inf:
        raise DataError("its marginal is not a quantile function")
    return Marginal(scores, values, resolution)


def _kernel(description: Mapping[str, Any]) -> Kernel:
    numbers = {name: float(description[name]) for name in ("nugget", "reach")}
    return Kernel(**{**description, **numbers})


def _amplitude(description: Mapping[str, Any]) -> Amplitude:
    names = ("sigma", "shared", "offset")
    numbers = {name: np.array(float(description[name])) for name in names}
    kernel = _kernel(description["kernel"])
    return Amplitude(**{**description, **numbers, "kernel": kernel})


def _coefficients(description: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in description.items()}


_BUILDERS = {
    "marginal": _marginal,
    "kernel": _kernel,
    "amplitude": _amplitude,
    "coefficients": _coefficients,
}
