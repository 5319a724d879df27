"""The verb that estimates a model's parameters."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, runtime_checkable

import equinox as eqx
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mixedstate.arrays import Data, is_traced
from mixedstate.errors import ModelError
from mixedstate.fields import Fields, check_fields
from mixedstate.inference.fitting import tables
from mixedstate.inference.fitting.optimisers import Optimiser
from mixedstate.inference.fitting.pseudo import PseudoLikelihood
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.guarantee import Guarantee
from mixedstate.model import AutoModel


@runtime_checkable
class Fitter(Protocol):
    """An engine for `fit`."""

    @property
    def guarantee(self) -> Guarantee:
        """What the engine promises."""

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: PRNGKeyArray | None,
    ) -> Fit:
        """Estimate the model's free terms from checked data."""


@dataclasses.dataclass(frozen=True)
class Stream:
    """Replicates that are too many to hold in memory.

    Attributes:
        source: Yields the same fields each time that it is called.
    """

    source: Callable[[], Iterable[Data]]


def fit(
    model: AutoModel | Callable[[PyTree], AutoModel],
    x: Data | Stream | Iterator[Data],
    *,
    mask: Data | None = None,
    weights: Data | None = None,
    init: PyTree | None = None,
    engine: Fitter | None = None,
    optimizer: Optimiser | None = None,
    max_steps: int | None = None,
    ridge: float = 0.0,
    key: PRNGKeyArray | None = None,
) -> Fit:
    """Estimate the terms of a model that are not fixed.

    With the default engine this is a JAX function: `jit`, `vmap` and `grad` go through
    it. Where the eager call would raise an error about the data, a traced one returns
    NaN with the status `FAILED`. A traced call never imputes gaps: it leaves out their
    neighbours.

    Args:
        model: The model. If all its values are set, they serve as the start. It may
            also be a pure function from any pytree of parameters to a model.
        x: The data. Leading axes are replicates, and NaN or a masked entry is missing.
            A list of fields of differing sizes, or a `Stream`, is pooled.
        mask: True at the sites to fit, for all replicates or for each. The others are
            absent.
        weights: How much each site's own law counts, in the same shapes. A site of
            weight zero still serves as a neighbour.
        init: The parameters to start from, if `model` is a function.
        engine: `PseudoLikelihood()` by default.
        optimizer: Any optax optimiser, in place of Newton's method.
        max_steps: The most steps to take.
        ridge: The precision, in standardised units, of a penalty toward independent
            sites. For a function, it is a penalty on the parameters toward `init`.
        key: A random key, for engines that draw.

    Raises:
        DataError: If the data has the wrong shape, is infinite or outside the support,
            or is all atoms.

    Example:
        >>> import jax
        >>> from mixedstate import inference, models
        >>> truth = models.MotionTexture(a=0, b=2, c=0, d=(0.2,) * 4, h=(0.3,) * 4)
        >>> x = inference.sample(jax.random.key(0), truth, (128, 128), sweeps=100)
        >>> fitted = inference.fit(models.MotionTexture(), x)
        >>> abs(fitted.params["b"] - 2) < 4 * fitted.stderr["b"]
        True
    """
    settings = Settings(optimizer, max_steps, ridge)
    if engine is None:
        engine = PseudoLikelihood()
    if not isinstance(model, AutoModel):
        return _fit_function(model, init, x, mask, weights, engine, settings)
    if init is not None:
        raise ModelError(
            "init= is for a function that builds a model; start a model from other "
            "values with model.with_params(...)"
        )

    if not tables.has_table(model):
        return _fit_model(model, x, mask, weights, engine, settings, key)
    products = tables.as_products(model)
    if tables.has_table(products):
        start = tables.starting_values(model)
        build = eqx.Partial(AutoModel.holding, model)
        fitted = _fit_function(build, start, x, mask, weights, engine, settings)
    else:
        fitted = _fit_model(products, x, mask, weights, engine, settings, key)
    values = {term.name: term.value for term in fitted.model.terms}
    return _with_model(fitted, model.holding(values))


def _fit_model(
    model: AutoModel,
    x: Data | Stream | Iterator[Data],
    mask: Data | None,
    weights: Data | None,
    engine: Fitter,
    settings: Settings,
    key: PRNGKeyArray | None,
) -> Fit:
    data = _pooled(model, x)
    if isinstance(data, Stream):
        if not isinstance(engine, PseudoLikelihood):
            raise ModelError(
                "only PseudoLikelihood fits streams, and fields of differing sizes"
            )

        def read() -> Iterator[Fields]:
            for field in data.source():
                if is_traced((model, field, mask, weights)):
                    raise ModelError(
                        "streams, and fields of differing sizes, are fitted on the "
                        "host; under jit, pad the fields to one size and pass mask="
                    )
                yield check_fields(model, field, mask, weights)

        return engine.fit_stream(model, read, settings)

    if not hasattr(engine, "fit"):
        raise ModelError(f"{type(engine).__name__} does not fit models")
    fields = check_fields(model, data, mask, weights)
    if not isinstance(engine, PseudoLikelihood) and is_traced((model, fields, key)):
        raise ModelError(
            f"{type(engine).__name__} runs on the host, so it cannot be placed under "
            "jit, vmap or grad; PseudoLikelihood can"
        )
    return engine.fit(model, fields, settings, key)


def _with_model(fitted: Fit, model: AutoModel) -> Fit:
    """The same fit, as one of another model that has the same terms' names."""
    return Fit(
        model,
        stderr=fitted.stderr,
        status=fitted.status,
        steps=fitted.steps,
        method=fitted.method,
        n_sites=fitted.n_sites,
        undetermined=fitted.is_undetermined,
        constrained=fitted.is_constrained,
        log_likelihood=fitted.log_likelihood,
        effective_parameters=fitted.effective_parameters,
        covariance=fitted.covariance,
    )


def _pooled(model: AutoModel, x: Data | Stream | Iterator[Data]) -> Data | Stream:
    """A list of fields of differing sizes as a stream, and other data as it is."""
    if isinstance(x, Iterator):
        x = list(x)
    if not isinstance(x, list | tuple):
        return x
    shapes = {np.shape(field) for field in x}
    if len(shapes) > 1 and all(len(shape) == model.graph.ndim for shape in shapes):
        return Stream(x.__iter__)
    return x


def _fit_function(
    build: object,
    init: PyTree | None,
    x: Data | Stream | Iterator[Data],
    mask: Data | None,
    weights: Data | None,
    engine: Fitter,
    settings: Settings,
) -> Fit:
    if not callable(build) or init is None:
        raise ModelError(
            "fit takes an AutoModel, such as models.MotionTexture(), or a function "
            f"that builds one together with init=, not {build!r}"
        )
    if not isinstance(engine, PseudoLikelihood) or engine.impute or engine.mesh:
        raise ModelError(
            f"{engine!r} cannot fit a function, nor a table that forbids pairs or "
            "varies by edge; PseudoLikelihood can, on one device and without imputing"
        )
    if isinstance(x, Stream | Iterator):
        raise ModelError("a function is fitted to one array, not to a stream")
    from mixedstate.inference.fitting import parametric

    return parametric.fit(build, init, x, mask, weights, settings, engine.dtype)
