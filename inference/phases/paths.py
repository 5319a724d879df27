"""Paths from a law whose log Z is known to one phase of a model.

At the position τ, from 0 to 1, the log density is

    Σᵢ (αᵢ + (1 − τ)·tiltᵢ)·S(xᵢ) + (κ + (1 − κ)·τ)·U(x),

where U is the model's pair log density. So d log Z / dτ = E[(1 − κ)·U − Σᵢ
tiltᵢ·S(xᵢ)].

Most paths have κ = 0, and as their tilt the field that a site feels from its
neighbours' means in one phase. They start from independent sites that already resemble
that phase, and the fading tilt holds the chains in it while the couplings take over.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mixedstate.arrays import (
    AnyArray,
    Host,
    Numeric,
    Shape,
    cast,
    detached,
    materialised,
)
from mixedstate.compilation import jit_wide
from mixedstate.families.mixed import MixedState
from mixedstate.inference.phases.gaussian import GaussianField
from mixedstate.inference.restriction import existing
from mixedstate.inference.sampling.chains import (
    AbstractChains,
    Sampler,
    pair_log_density,
)
from mixedstate.inference.structure import tilted
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.noise import Words, fold
from mixedstate.terms import EdgeTerm

# A Gaussian path starts where a whole field has an atom with a chance of about e⁻¹².
_NO_ATOMS = 12.0
# A visit settles for this share of its recorded sweeps, before it records.
_SETTLING = 0.25
# It observes the chains this many times at most. An observation costs about a sweep.
_MOST_DRAWS = 32


class Path(NamedTuple):
    """A path, and its start.

    Attributes:
        tilt: What is added to α at the start.
        coupling: κ, the factor on the couplings there.
        log_partition: log Z there.
        fields: Where the chains begin.
    """

    tilt: Float[AnyArray, "statistics *sites"]
    coupling: Numeric
    log_partition: float
    fields: Float[AnyArray, "chains ..."]

    @classmethod
    def toward(
        cls,
        model: AutoModel,
        means: Float[Host, "statistics *sites"],
        fields: Float[AnyArray, "chains ..."],
    ) -> "Path":
        """The path from independent sites to the phase with these mean statistics."""
        with jax.enable_x64(True):
            tilt, per_site = jax.device_get(_mean_field(detached(model), means))
        log_partition = per_site[existing(model, means.shape[1:])].sum()
        return cls(jnp.asarray(tilt, float), 0.0, float(log_partition), fields)

    @classmethod
    def from_gaussian(cls, model: AutoModel, gaussian: GaussianField) -> "Path":
        """The path that lets atoms into a Gaussian field, by lowering the α of `s`."""
        family = model.family
        assert isinstance(family, MixedState)
        fields = jnp.asarray(gaussian.fields, float)
        exists = existing(model, fields.shape[1:])
        odds = np.asarray(_log_odds_against_atoms(model, fields))[:, exists]
        shift = max(_NO_ATOMS + np.log(exists.sum()) - odds.min(), 0)

        tilt = np.zeros((len(family.names), *exists.shape), np.float32)
        tilt[family.index("s")] = shift
        log_partition = gaussian.log_partition + tilt[:, exists].sum(dtype=float)
        return cls(jnp.asarray(tilt, float), 1.0, float(log_partition), fields)

    @classmethod
    def staying(cls, model: AutoModel, shape: Shape, fields: AnyArray) -> "Path":
        """The path that is the model itself throughout. Its log Z is not known."""
        tilt = jnp.zeros((len(model.family.names), *shape))
        return cls(tilt, 1.0, np.nan, fields)


class Visit(NamedTuple):
    """What chains did at one position of a path.

    Attributes:
        fields: Where they ended.
        slopes: The statistic whose mean is d log Z / dτ.
        totals: Σᵢ S(xᵢ).
        means: The mean of S at each site, over the draws.
        squares: The mean of Σᵢ S(xᵢ)², over the draws.
    """

    fields: Float[AnyArray, "chains ..."]
    slopes: Float[AnyArray, "chains draws"]
    totals: Float[AnyArray, "chains draws statistics"]
    means: Float[AnyArray, "chains statistics *sites"]
    squares: Float[AnyArray, "chains statistics"]


def visit(
    sampler: Sampler,
    model: AutoModel,
    path: Path,
    position: float,
    sweeps: int,
    seed: Words,
) -> Visit:
    """Run the path's chains at one position, for about so many sweeps."""
    recorded = sweeps / (1 + _SETTLING)
    thin = math.ceil(recorded / _MOST_DRAWS)
    draws = max(round(recorded / thin), 2)
    settling = math.ceil(_SETTLING * draws * thin)
    seen: Visit = _visit(sampler, model, path, position, settling, draws, thin, seed)
    slopes = np.asarray(seen.slopes, float)[:, :draws]
    totals = np.asarray(seen.totals, float)[:, :draws]
    return seen._replace(slopes=slopes, totals=totals)


@functools.partial(jit_wide, static_argnames="sampler")
def _visit(
    sampler: Sampler,
    model: AutoModel,
    path: Path,
    position: Array,
    settling: Array,
    draws: Array,
    thin: Array,
    seed: Words,
) -> Visit:
    """The same with room for the most draws, so that their number may be traced."""
    model = cast(model, sampler.dtype)
    tilt = jnp.asarray(path.tilt, sampler.dtype)
    coupling = jnp.asarray(path.coupling, sampler.dtype)
    position = position.astype(sampler.dtype)
    share = 1 / draws.astype(sampler.dtype)
    site_axes = tuple(range(2, 1 + tilt.ndim))

    def observe(
        draw: Array, carry: tuple[AbstractChains, Visit]
    ) -> tuple[AbstractChains, Visit]:
        chains, seen = carry
        sweeps = thin + jnp.where(draw == 0, settling, 0)
        chains = chains.advance(fold(seed, draw), sweeps)
        x = materialised(lambda: chains.fields(), seed[0])
        statistics = jnp.stack(model.family.site_statistics(x), axis=1)
        of_tilt = (tilt[None] * statistics).reshape(len(x), -1).sum(1)
        slopes = (1 - coupling) * pair_log_density(model, x) - of_tilt
        return chains, Visit(
            fields=x,
            slopes=jnp.asarray(seen.slopes).at[:, draw].set(slopes),
            totals=jnp.asarray(seen.totals).at[:, draw].set(statistics.sum(site_axes)),
            means=seen.means + share * statistics,
            squares=seen.squares + share * (statistics**2).sum(site_axes),
        )

    here = _at(model, (1 - position) * tilt, coupling + (1 - coupling) * position)
    fields = jnp.asarray(path.fields, sampler.dtype)
    zeros = functools.partial(jnp.zeros, dtype=sampler.dtype)
    nothing_seen = Visit(
        fields=fields,
        slopes=zeros((len(fields), _MOST_DRAWS)),
        totals=zeros((len(fields), _MOST_DRAWS, len(tilt))),
        means=zeros((len(fields), *tilt.shape)),
        squares=zeros((len(fields), len(tilt))),
    )
    start = (sampler.start(here, fields, None), nothing_seen)
    seen: Visit = lax.fori_loop(0, draws, observe, start)[1]
    return seen


def _at(
    model: AutoModel, tilt: Float[Array, "statistics *sites"], coupling: Array
) -> AutoModel:
    """The model with a tilt added to α, and its couplings scaled."""
    scaled = {
        term.name: coupling * jnp.asarray(term.value)
        for term in model.terms
        if isinstance(term, EdgeTerm)
    }
    return tilted(model.holding(scaled), tilt)


@jax.jit
def _mean_field(
    model: AutoModel, means: Float[Array, "statistics *sites"]
) -> tuple[Float[Array, "statistics *sites"], Float[Array, "*sites"]]:
    """Σⱼ βᵢⱼ meansⱼ, and Ψ of α plus that."""
    natural = model.natural_parameters()
    couplings = NaturalParameters({}, natural.beta, natural.tables)
    sums = couplings.conditional(model.graph, list(means))
    zeros = jnp.zeros_like(means[0])
    tilt = jnp.stack([zeros + sums.get(u, 0.0) for u in range(len(means))])
    # The chains will see the tilt rounded to float32, so log Z must see it so too.
    tilt = tilt.astype(jnp.float32).astype(means.dtype)
    theta = tuple(natural.alpha.get(u, 0.0) + part for u, part in enumerate(tilt))
    return tilt, model.family.log_normalizer(theta)


@jax.jit
def _log_odds_against_atoms(
    model: AutoModel, fields: Float[Array, "chains *sites"]
) -> Float[Array, "chains *sites"]:
    family = model.family
    assert isinstance(family, MixedState)
    *atoms, continuous = family.logits(model.conditionals(fields))
    return continuous - functools.reduce(jnp.logaddexp, atoms)
