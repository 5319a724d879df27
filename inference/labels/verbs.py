"""The verbs that summarise a model site by site."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jax import Array

from mixedstate.arrays import Numeric, Shape, default_key, first_index, is_traced
from mixedstate.errors import DataError, ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.guarantee import Guarantee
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

_DRAWS = 400


@runtime_checkable
class Marginaliser(Protocol):
    """An engine for `marginals`."""

    @property
    def guarantee(self) -> Guarantee:
        """What the engine promises."""

    def marginals(
        self, model: AutoModel, shape: Shape, key: Array | None, init: Any
    ) -> Marginals:
        """The law of each site of a checked model."""


@runtime_checkable
class Maximiser(Protocol):
    """An engine for `mode`."""

    @property
    def guarantee(self) -> Guarantee:
        """What the engine promises."""

    def mode(
        self, model: AutoModel, shape: Shape, key: Array | None, init: Any
    ) -> Mode:
        """A labelling of low energy for a checked model."""


def marginals(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Marginaliser | Sampler | None = None,
    init: Any = None,
    key: Array | None = None,
) -> Marginals:
    """The law of each site on its own.

    Args:
        model: A model with all its values set.
        shape: The shape of the sites, unless the model fixes it.
        engine: By default `BeliefPropagation()` for a finite family, and otherwise `Gibbs()`. With a
            sampler, each site's conditional law is averaged over 400 draws of several chains.
        init: The `state` of an earlier result from the same engine, to go on from.
        key: A random key, for engines that draw.

    Example:
        >>> import numpy as np
        >>> from mixedstate import inference, models
        >>> field = models.Potts(np.log([[[0.9, 0.1], [0.5, 0.5]]]), coupling=np.log(3))
        >>> round(float(inference.marginals(field).probabilities[0, 1, 0]), 3)
        0.7
    """
    sites = _checked(model, shape)
    engine = engine or (
        BeliefPropagation() if isinstance(model.family, AbstractFinite) else Gibbs()
    )
    if hasattr(engine, "marginals"):
        return engine.marginals(model, sites, key, init)
    if not hasattr(engine, "start"):
        raise ModelError(f"{type(engine).__name__} does not compute marginals")
    chains = int(np.clip(2**14 // math.prod(sites), 8, 256))
    start = "half" if init is None else init
    seen = trace(
        default_key(key),
        model,
        sites,
        draws=_DRAWS,
        observe=_conditional_laws,
        average=True,
        chains=chains,
        init=start,
        engine=engine,
    )
    probabilities, means = seen.values
    stderr = probabilities.std(0, ddof=1) / math.sqrt(chains)
    return Marginals(
        probabilities.mean(0),
        means.mean(0),
        None,
        stderr,
        seen.state,
        steps=seen.sweeps,
    )


def _conditional_laws(model: AutoModel, fields: Array) -> tuple[Array, Array]:
    theta = model.conditionals(fields)
    return site_laws(model, theta, theta[0].shape)


def mode(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Maximiser | None = None,
    init: Numeric = None,
    key: Array | None = None,
) -> Mode:
    """The most probable labelling of a finite family, or the best that the engine finds.

    Args:
        model: A model with all its values set.
        shape: The shape of the sites, unless the model fixes it.
        engine: `GraphCut()` by default.
        init: Labels to start from; −1 leaves a site to its own best.
        key: A random key, for engines that draw.
    """
    if not isinstance(family := model.family, AbstractFinite):
        raise ModelError(
            "only a finite family has a mode: between an atom and a density it depends on the unit"
        )
    sites, engine = _checked(model, shape), engine or GraphCut()
    if not hasattr(engine, "mode"):
        raise ModelError(f"{type(engine).__name__} does not compute a mode")
    if init is not None and not is_traced(init):
        init = np.asarray(init)
        if init.shape != sites or not (family.contains(init) | (init == -1)).all():
            raise DataError(
                f"init must have shape {sites} and hold labels from 0 to {family.n_labels - 1}"
            )
        init = init.astype(np.int32)
    return engine.mode(model, sites, key, init)


def _checked(model: AutoModel, shape: Sequence[int] | None) -> Shape:
    sites = model.resolve_shape(shape)
    model.require_integrable(sites)
    own = [term for term in model.terms if isinstance(term, SiteTerm)]
    if isinstance(model.family, AbstractFinite) and not is_traced((own, model.graph)):
        alpha = NaturalParameters.of(own, model.family, model.graph).alpha
        stuck = existing(model, sites) & (len(alpha) == model.family.n_labels)
        for value in alpha.values():
            if not (stuck := stuck & (value == -np.inf)).any():
                return sites
        if stuck.any():
            raise ModelError(f"every label is forbidden at site {first_index(stuck)}")
    return sites
