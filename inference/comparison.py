"""How far apart fits are, where their data lies."""

import itertools
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate.arrays import AnyArray, Host, Shape
from mixedstate.errors import ModelError
from mixedstate.inference.assessment import log_score
from mixedstate.inference.budget import Budget
from mixedstate.inference.divergences import site_divergence
from mixedstate.inference.replicates import standard_error
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Estimate
from mixedstate.inference.simulation import simulate
from mixedstate.inference.structure import require_one_field
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.target import Target

_DEFAULT_SITES = 96**2
_CHAINS = Budget(sites=2**15, least=4, most=512)
_SWEEPS = 300

Model = AutoModel | LatentField


def conditional_divergences(
    key: PRNGKeyArray,
    models: Sequence[Model],
    targets: Sequence[Target | None],
    shape: Sequence[int] | None = None,
) -> Estimate:
    """The symmetrised divergence of a site's law given the rest, for every two fits.

    It is averaged over fields that `simulate` draws from both. So it suits fits to real
    data, whose joint laws, which `divergence` compares, may be far from that data. The
    models may differ in kind.

    Args:
        key: A JAX random key.
        models: The fitted models.
        targets: The `target` of each.
        shape: The shape of the sites. By default it is the models' own, or about 96².
    """
    sites = _shape_to_compare(models, shape)
    parts = np.zeros((len(models), len(models)))
    variances = np.zeros_like(parts)
    for i, (model, target) in enumerate(zip(models, targets, strict=True)):
        fields = simulate(
            jax.random.fold_in(key, i),
            model,
            sites,
            target=target,
            chains=_CHAINS.count(sites),
            sweeps=None if target is None else _SWEEPS,
        )
        for j in itertools.chain(range(i), range(i + 1, len(models))):
            replicates = _part(model, models[j], fields, sites) / 2
            parts[i, j] = replicates.mean()
            variances[i, j] = standard_error(replicates) ** 2
    return Estimate(np.maximum(parts + parts.T, 0), np.sqrt(variances + variances.T))


def _shape_to_compare(models: Sequence[Model], shape: Sequence[int] | None) -> Shape:
    if len(models) < 2:
        raise ModelError("there must be two models to compare")
    ndim = models[0].ndim
    own = [model.shape for model in models if model.shape is not None]
    sites = tuple(
        shape or next(iter(own), [round(_DEFAULT_SITES ** (1 / ndim))] * ndim)
    )
    for model in models:
        if isinstance(model, AutoModel):
            require_one_field(model, "conditional_divergences")
        model.resolve_shape(sites)
    return sites


def _part(
    own: Model, other: Model, fields: AnyArray, sites: Shape
) -> Float[Host, " _"]:
    """Independent estimates of the divergence, on fields from `own`."""
    if (
        isinstance(own, AutoModel)
        and isinstance(other, AutoModel)
        and eqx.tree_equal(own.family, other.family)
    ):
        # Within one family, each site's part has a closed form.
        by_site = np.asarray(_by_site(own, other, fields), float)
        return np.asarray(by_site[:, existing(own, sites)].mean(axis=1))
    parts = np.array_split(np.asarray(fields), _CHAINS.least)
    return np.array(
        [float(log_score(own, x)) - float(log_score(other, x)) for x in parts]
    )


@jax.jit
def _by_site(first: AutoModel, second: AutoModel, fields: Array) -> Array:
    thetas = (model.conditionals(fields) for model in (first, second))
    return site_divergence(first.family, *thetas)
