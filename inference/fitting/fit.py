"""The verb that estimates a model's parameters."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np
import optax
from jax import Array

from mixedstate.arrays import Numeric
from mixedstate.errors import ModelError
from mixedstate.fields import Fields, check_fields
from mixedstate.inference.fitting.pseudo import PseudoLikelihood
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.guarantee import Guarantee
from mixedstate.model import AutoModel


class Fitter(Protocol):
    """An engine for `fit`."""

    @property
    def guarantee(self) -> Guarantee:
        """What the engine promises."""

    def fit(
        self, model: AutoModel, fields: Fields, settings: Settings, key: Array | None
    ) -> Fit:
        """Estimate the model's free terms from checked data."""


@dataclasses.dataclass(frozen=True)
class Stream:
    """Replicates too many to hold in memory. `source()` must yield the same fields at each call."""

    source: Callable[[], Iterable[Numeric]]


def fit(
    model: AutoModel,
    x: Numeric | Stream,
    *,
    mask: Numeric = None,
    engine: Fitter | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    ridge: float = 0.0,
    key: Array | None = None,
) -> Fit:
    """Estimate the terms of a model that are not fixed.

    Args:
        model: The model. If all its values are set, they serve as the start.
        x: The data. Leading axes are replicates, and NaN or a masked entry is missing. A list of
            fields of differing sizes, or a `Stream`, is pooled.
        mask: True at the sites to fit, for all replicates or for each. The others are absent.
        engine: `PseudoLikelihood()` by default.
        optimizer: Any optax optimiser, in place of Newton's method.
        max_steps: The most steps to take.
        ridge: The precision, in standardised units, of a penalty toward independent sites.
        key: A random key, for engines that draw.

    Raises:
        DataError: If the data has the wrong shape, is infinite or outside the support, or is all atoms.

    Example:
        >>> import jax
        >>> from mixedstate import inference, models
        >>> truth = models.MotionTexture(a=0, b=2, c=0, d=(0.2,) * 4, h=(0.3,) * 4)
        >>> x = inference.sample(jax.random.key(0), truth, (128, 128), sweeps=100)
        >>> fitted = inference.fit(models.MotionTexture(), x)
        >>> abs(fitted.params["b"] - 2) < 4 * fitted.stderr["b"]
        True
    """
    if not isinstance(model, AutoModel):
        raise ModelError(
            f"fit takes an AutoModel, such as models.MotionTexture(), not {model!r}"
        )
    engine, settings = (
        engine or PseudoLikelihood(),
        Settings(optimizer, max_steps, ridge),
    )
    if isinstance(x, Iterator):
        x = list(x)
    if (
        isinstance(x, list | tuple)
        and all(np.ndim(f) == model.graph.ndim for f in x)
        and len(set(map(np.shape, x))) > 1
    ):
        x = Stream(x.__iter__)
    if not isinstance(x, Stream):
        return engine.fit(model, check_fields(model, x, mask), settings, key)
    if not isinstance(engine, PseudoLikelihood):
        raise ModelError(
            "only PseudoLikelihood fits streams, and fields of differing sizes"
        )
    source = x.source
    return engine.fit_stream(
        model,
        lambda: (check_fields(model, field, mask) for field in source()),
        settings,
    )
