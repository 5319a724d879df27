"""The verbs that summarise a model site by site."""

import dataclasses
import math
import typing
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Real

from mixedstate.arrays import (
    AnyArray,
    Data,
    Shape,
    default_key,
    first_index,
    is_traced,
)
from mixedstate.errors import DataError, ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.budget import Budget
from mixedstate.inference.guarantee import Engine, Guarantee
from mixedstate.inference.labels.graph_cut import GraphCut
from mixedstate.inference.labels.local import site_laws
from mixedstate.inference.labels.propagation import BeliefPropagation
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Marginals, Mode
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.sample import trace
from mixedstate.model import AutoModel
from mixedstate.terms import NaturalParameters, SiteTerm

_CHAINS = Budget(sites=2**14, least=8, most=256)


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


@dataclasses.dataclass(frozen=True)
class RaoBlackwell:
    """Marginals as the mean of each site's conditional law over a sampler's draws.

    Args:
        sampler: The engine that draws.
        draws: How many successive fields of each chain are averaged.
        chains: How many independent chains run: 8 to 256 by default. Their scatter
            gives the error.
    """

    sampler: Sampler = dataclasses.field(default_factory=Gibbs)
    draws: int = 400
    chains: Budget = _CHAINS

    @property
    def guarantee(self) -> Guarantee:
        """What the engine promises."""
        return Guarantee.CONSISTENT

    def marginals(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: Data | None = None,
    ) -> Marginals:
        """The averages. `init` is the `state` of an earlier result."""
        n_chains = self.chains.count(shape)
        recorded = trace(
            default_key(key),
            model,
            shape,
            draws=self.draws,
            observe=_conditional_laws,
            average=True,
            chains=n_chains,
            init="half" if init is None else init,
            engine=self.sampler,
        )
        probabilities, means = recorded.values
        return Marginals(
            probabilities.mean(0),
            means.mean(0),
            stderr=probabilities.std(0, ddof=1) / math.sqrt(n_chains),
            state=recorded.state,
            steps=recorded.sweeps,
        )


def _conditional_laws(
    model: AutoModel, fields: Float[Array, "chains *field"]
) -> tuple[Array, Array]:
    theta = model.conditionals(fields)
    return site_laws(model, theta, np.shape(theta[0]))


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
            By default it is `BeliefPropagation()` for a finite family, and otherwise
            `Gibbs()`.
        init: The `state` of an earlier result from the same engine, to go on from.
        key: A random key, for engines that draw.

    Example:
        >>> import numpy as np
        >>> from mixedstate import inference, models
        >>> field = models.Potts(np.log([[[0.9, 0.1], [0.5, 0.5]]]), coupling=np.log(3))
        >>> round(float(inference.marginals(field).probabilities[0, 1, 0]), 3)
        0.7
    """
    sites = _check_model(model, shape)
    if engine is None:
        finite = isinstance(model.family, AbstractFinite)
        engine = BeliefPropagation() if finite else Gibbs()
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
        engine: A `Maximiser`. It is `GraphCut()` by default.
        init: Labels to start from. A site with −1 starts from its best unary.
        key: A random key, for engines that draw.
    """
    family = model.family
    if not isinstance(family, AbstractFinite):
        raise ModelError(
            "only a finite family has a mode: between an atom and a density it depends "
            "on the unit"
        )
    sites = _check_model(model, shape)
    if engine is None:
        engine = GraphCut()
    if not hasattr(engine, "mode"):
        raise ModelError(f"{type(engine).__name__} does not compute a mode")
    labels = None if init is None else _check_labels(family, sites, init)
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


def _check_model(model: AutoModel, shape: Sequence[int] | None) -> Shape:
    """The shape of the sites, once the model is known to have a law on them."""
    sites = model.resolve_shape(shape)
    model.require_integrable(sites)
    if isinstance(model.family, AbstractFinite):
        _require_an_allowed_label(model, model.family, sites)
    return sites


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
