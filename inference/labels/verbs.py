"""The verbs that summarise a model site by site."""

import typing
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, PRNGKeyArray, Real

from mixedstate.arrays import (
    AnyArray,
    Data,
    Shape,
    first_index,
    is_traced,
)
from mixedstate.errors import DataError, ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.guarantee import Engine
from mixedstate.inference.labels.defaults import default_marginals, default_mode
from mixedstate.inference.labels.rao_blackwell import RaoBlackwell
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Marginals, Mode
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.structure import require_one_field
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.terms import SiteTerm


@runtime_checkable
class Marginaliser(Engine, Protocol):
    """An engine for `marginals`."""

    def marginals(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None, init: Any
    ) -> Marginals:
        """The law of each site of a checked model. `init` is the engine's own state."""


@runtime_checkable
class Maximiser(Engine, Protocol):
    """An engine for `mode`."""

    def mode(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None,
        init: Real[AnyArray, "*sites"] | None,
    ) -> Mode:
        """A labelling of low energy for a checked model."""


def marginals(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Engine | None = None,
    init: Any = None,
    key: PRNGKeyArray | None = None,
) -> Marginals:
    """The law of each site on its own.

    Args:
        model: A model with all its values set.
        shape: The shape of the sites, unless the model fixes it.
        engine: A `Marginaliser`, or a sampler, which stands for `RaoBlackwell(engine)`.
            By default it is `Exact()` where that is cheap, and otherwise simulation.
            Labels get `BeliefPropagation()`, whose status is "approximate", under `jit`
            or where simulation would take long or cannot settle.
        init: The `state` of an earlier result from the same engine, to go on from.
        key: A random key, for engines that draw.

    Example:
        >>> import numpy as np
        >>> from mixedstate import inference, models
        >>> field = models.Potts(np.log([[[0.9, 0.1], [0.5, 0.5]]]), coupling=np.log(3))
        >>> round(float(inference.marginals(field).probabilities[0, 1, 0]), 3)
        0.7
    """
    require_one_field(model, "marginals")
    model, sites = _checked(model, shape)
    if engine is None:
        return default_marginals(model, sites, key, init)
    if hasattr(engine, "marginals"):
        return typing.cast(Marginaliser, engine).marginals(model, sites, key, init)
    if hasattr(engine, "start"):
        averaging = RaoBlackwell(typing.cast(Sampler, engine))
        return averaging.marginals(model, sites, key, init)
    raise ModelError(f"{type(engine).__name__} does not compute marginals")


def mode(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Engine | None = None,
    init: Data | None = None,
    key: PRNGKeyArray | None = None,
) -> Mode:
    """The most probable labelling of a finite family, or the best that is found.

    Args:
        model: A model with all its values set.
        shape: The shape of the sites, unless the model fixes it.
        engine: A `Maximiser`. By default it is `Exact()` where that is cheap,
            `GraphCut()` for attractive Potts couplings, and otherwise
            `TreeReweighted()`, followed by `Annealing` if its bound stays far off.
        init: Labels to start from. A site with −1 starts from its best unary.
        key: A random key, for engines that draw.
    """
    require_one_field(model, "mode")
    family = model.family
    if not isinstance(family, AbstractFinite):
        raise ModelError(
            "only a finite family has a mode: between an atom and a density it depends "
            "on the unit"
        )
    model, sites = _checked(model, shape)
    labels = None if init is None else _check_labels(family, sites, init)
    if engine is None:
        return default_mode(model, sites, key, labels)
    if not hasattr(engine, "mode"):
        raise ModelError(f"{type(engine).__name__} does not compute a mode")
    return typing.cast(Maximiser, engine).mode(model, sites, key, labels)


def _check_labels(family: AbstractFinite, sites: Shape, init: Data) -> AnyArray:
    """Starting labels as integers. Traced ones pass unchecked."""
    if is_traced(init):
        return typing.cast(Array, init)
    labels = np.asarray(init)
    if labels.shape != sites or not np.all(family.contains(labels) | (labels == -1)):
        raise DataError(
            f"init must have shape {sites} and hold labels from 0 to "
            f"{family.n_labels - 1}"
        )
    return labels.astype(np.int32)


def _checked(model: AutoModel, shape: Sequence[int] | None) -> tuple[AutoModel, Shape]:
    """The model as engines take it, and its sites, once it has a law on them."""
    sites = model.resolve_shape(shape)
    model.require_integrable(sites)
    model = model.explicit(sites)
    if isinstance(model.family, AbstractFinite):
        _require_an_allowed_label(model, model.family, sites)
    return model, sites


def _require_an_allowed_label(
    model: AutoModel, family: AbstractFinite, sites: Shape
) -> None:
    """Raise if α is −∞ for every label at some site. Traced values pass unchecked."""
    site_terms = [term for term in model.terms if isinstance(term, SiteTerm)]
    if is_traced((site_terms, model.graph)):
        return
    alpha = NaturalParameters.of(site_terms, family, model.graph).alpha
    if len(alpha) < family.n_labels:
        return  # A label without a term is allowed everywhere.
    all_forbidden = existing(model, sites)
    for value in alpha.values():
        all_forbidden = all_forbidden & (np.asarray(value) == -np.inf)
        if not all_forbidden.any():
            return
    raise ModelError(f"every label is forbidden at site {first_index(all_forbidden)}")
