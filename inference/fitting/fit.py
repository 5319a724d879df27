"""The verb that estimates a model's parameters."""

import dataclasses
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mixedstate.arrays import (
    Data,
    Observations,
    Sparse,
    as_numbers,
    default_key,
    is_traced,
)
from mixedstate.control import is_being_staged
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.fields import Fields, check_fields, per_site_option
from mixedstate.inference.fitting import tables
from mixedstate.inference.fitting.criteria import checksum_of
from mixedstate.inference.fitting.effects import observed_sites
from mixedstate.inference.fitting.lagged import as_regression
from mixedstate.inference.fitting.optimisers import Optimiser
from mixedstate.inference.fitting.pseudo import PseudoLikelihood
from mixedstate.inference.fitting.result import Fit, Model
from mixedstate.inference.fitting.robust import Errors
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.targets import (
    calibrated,
    suits_site_targets,
    target_of,
)
from mixedstate.inference.guarantee import Engine, Guarantee
from mixedstate.inference.restriction import host_log_base_measure
from mixedstate.inference.scores import split_scores
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm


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


_Check = Callable[[AutoModel, Observations], Fields]
"""Checks data against a model, with the call's mask, weights and groups."""


def fit(
    model: Model | Callable[[PyTree], Model],
    x: Observations | Stream | Iterator[Data],
    *,
    mask: Data | None = None,
    weights: Data | None = None,
    init: PyTree | None = None,
    engine: Engine | None = None,
    errors: str | Data = "robust",
    optimizer: Optimiser | None = None,
    max_steps: int | None = None,
    ridge: float = 0.0,
    key: PRNGKeyArray | None = None,
) -> Fit[Model]:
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
        engine: A `Fitter`, and by default `PseudoLikelihood()`. A latent field has
            `LatentLikelihood()`, or `LatentCorrelations()` if its data is signed.
        errors: "robust" standard errors and criteria allow for a wrong model, through
            the scatter between blocks of replicates or of space. "model" trusts it. An
            array labels the sites or the replicates with independent groups.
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
    settings = Settings(optimizer, max_steps, ridge, _kind_of(errors))
    _point_out_absent_atoms(model, x)

    def check(model: AutoModel, x: Observations) -> Fields:
        fields = check_fields(model, x, mask, weights)
        if settings.errors != "groups":
            return fields
        is_by_site = np.shape(errors)[-1] == fields.shape[-1]
        labels = (
            per_site_option(model, errors, "the groups", x) if is_by_site else errors
        )
        return fields.grouped(labels)

    if isinstance(model, LatentField):
        from mixedstate.inference.latent import verbs

        if weights is not None or init is not None or isinstance(x, Stream | Iterator):
            raise ModelError("a latent field takes no weights, no init and no stream")
        data = x.toarray() if isinstance(x, Sparse) else x
        latent: Fit[Any] = verbs.fit(
            model, data, mask, engine, settings, default_key(key)
        )
        return latent
    fitted: Fit[Any] = _fit_auto_model(model, init, x, check, engine, settings, key)
    return fitted


def _point_out_absent_atoms(model: object, x: object) -> None:
    """Warn of data with no atoms, which a change of units has often taken away."""
    atoms: tuple[float, ...] = ()
    if isinstance(model, LatentField):
        atoms = model.atoms
    elif isinstance(model, AutoModel) and isinstance(model.family, MixedState):
        atoms = model.family.codes
    if not atoms or not hasattr(x, "__array__") or is_traced(x):
        return
    values = as_numbers(x)
    candidates = {*atoms, *np.array(atoms, np.float32).tolist()}
    if not any((values == atom).any() for atom in candidates):
        warnings.warn(
            f"no value is exactly {' or '.join(f'{atom:g}' for atom in atoms)}, so "
            "the data has no atoms; an offset or interpolation may have moved them",
            stacklevel=3,
        )


def _fit_auto_model(
    model: object,
    init: PyTree | None,
    x: Observations | Stream | Iterator[Data],
    check: _Check,
    engine: Engine | None,
    settings: Settings,
    key: PRNGKeyArray | None,
) -> Fit:
    if engine is None:
        engine = PseudoLikelihood()
    if not hasattr(engine, "fit"):
        raise ModelError(f"{type(engine).__name__} does not fit auto-models")
    engine = typing.cast(Fitter, engine)
    if not isinstance(model, AutoModel):
        return _fit_function(model, init, x, check, engine, settings)
    if init is not None:
        raise ModelError(
            "init= is for a function that builds a model; start a model from other "
            "values with model.with_params(...)"
        )

    if not tables.has_table(model):
        return _fit_model(model, x, check, engine, settings, key)
    products = tables.as_products(model)
    if tables.has_table(products):
        start = tables.starting_values(model)
        build = eqx.Partial(AutoModel.holding, model)
        fitted = _fit_function(build, start, x, check, engine, settings)
    else:
        fitted = _fit_model(products, x, check, engine, settings, key)
    values = {term.name: term.value for term in fitted.model.terms}
    return fitted.replace(model=model.holding(values), _arguments=None)


def _kind_of(errors: str | Data) -> Errors:
    if np.ndim(errors) > 0:
        return "groups"
    if errors not in ("robust", "model"):
        raise DataError(f"errors is 'robust', 'model' or some groups, not {errors!r}")
    return typing.cast(Errors, errors)


def _fit_model(
    model: AutoModel,
    x: Observations | Stream | Iterator[Data],
    check: _Check,
    engine: Fitter,
    settings: Settings,
    key: PRNGKeyArray | None,
) -> Fit:
    data = _pooled(model, x)
    if isinstance(data, Stream):
        return _fit_stream(model, data, check, engine, settings)
    model = calibrated(model, data)
    regression, fields = as_regression(model, check(model, data), key)
    fitted = _fit_checked(regression, fields, engine, settings, key)
    values = {term.name: term.value for term in fitted.model.terms}
    return fitted.replace(model=model.holding(values))


def _fit_checked(
    model: AutoModel,
    fields: Fields,
    engine: Fitter,
    settings: Settings,
    key: PRNGKeyArray | None,
) -> Fit:
    # Without edges or weights, pseudo-likelihood is the likelihood itself.
    is_regression = not any(isinstance(term, EdgeTerm) for term in model.terms)
    if is_regression and fields.weights is None and settings.errors == "model":
        settings = dataclasses.replace(settings, by_information=True)
    if not isinstance(engine, PseudoLikelihood) and is_traced((model, fields, key)):
        raise ModelError(
            f"{type(engine).__name__} runs on the host, so it cannot be placed under "
            "jit, vmap or grad; PseudoLikelihood can"
        )
    family, transform = split_scores(model.family)
    if transform is None or is_traced((model, fields)) or is_being_staged():
        return _with_record(engine.fit(model, fields, settings, key), fields)

    of_scores = model.replace(family=family)
    scores = fields._replace(values=np.asarray(transform.forward(fields.values)))
    fitted = _with_record(engine.fit(of_scores, scores, settings, key), scores)
    if fitted.log_likelihood is None:
        return fitted
    jacobian = _log_base_measure(model, fields) - _log_base_measure(of_scores, scores)
    return fitted.replace(log_likelihood=fitted.log_likelihood + jacobian)


def _log_base_measure(model: AutoModel, fields: Fields) -> float:
    """The weighted sum of log k(x) over the sites that count."""
    weights = np.asarray(fields.conditional_weights(model.graph), float)
    values = np.asarray(fields.values)[weights > 0]
    return float(weights[weights > 0] @ host_log_base_measure(model.family, values))


def _fit_stream(
    model: AutoModel, data: Stream, check: _Check, engine: Fitter, settings: Settings
) -> Fit:
    if not isinstance(engine, PseudoLikelihood) or settings.errors == "groups":
        raise ModelError(
            "only PseudoLikelihood fits streams, and fields of differing sizes; and it "
            "takes no groups for them"
        )
    if not model.family.is_calibrated:
        model = calibrated(model, next(iter(data.source())))

    def read() -> Iterator[Fields]:
        for field in data.source():
            fields = check(model, field)
            if is_traced((model, fields)):
                raise ModelError(
                    "streams, and fields of differing sizes, are fitted on the "
                    "host; under jit, pad the fields to one size and pass mask="
                )
            yield fields

    return engine.fit_stream(model, read, settings)


def _with_record(fitted: Fit, fields: Fields) -> Fit:
    """The fit with what it must remember of its data, whichever engine made it."""
    if is_traced(fitted) or is_being_staged():
        return fitted
    model = fitted.model
    target = fitted.target
    is_tapered = target is not None and target.taper is not None
    if target is None or (suits_site_targets(model, fields) and not is_tapered):
        target = target_of(model, fields)
    return fitted.replace(
        target=target,
        _checksum=checksum_of(model.graph, fields),
        _observed=observed_sites(model, fields),
    )


def _pooled(
    model: AutoModel, x: Observations | Stream | Iterator[Data]
) -> Observations | Stream:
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
    x: Observations | Stream | Iterator[Data],
    check: _Check,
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

    fitted = parametric.fit(
        build, init, lambda model: check(model, x), settings, engine.dtype
    )
    return _with_record(fitted, check(fitted.model, x))
