"""Converged draws of some sites given the rest.

The free sites fall into gaps that do not touch, and each may have phases of its own.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse import csgraph

from mixedstate.arrays import Host
from mixedstate.errors import ConvergenceError
from mixedstate.inference.exact.engine import INSTANT, Exact
from mixedstate.inference.restriction import Restriction
from mixedstate.inference.runaway import require_no_runaway
from mixedstate.inference.sampling.burn_in import BurnIn
from mixedstate.inference.sampling.chains import AbstractChains, Sampler
from mixedstate.inference.sampling.equilibrium import equilibrate
from mixedstate.inference.sampling.gaps import GapBurnIn
from mixedstate.inference.sampling.gibbs import OVER_RELAXED
from mixedstate.inference.sampling.opposites import opposite_values, uniform_fields
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, generator

# Weighing a gap's phases takes seconds, so only this many gaps may need it.
_MOST_WEIGHED_GAPS = 16


def draw_gaps(
    seed: Words, law: Restriction, draws: int, engine: Sampler | None, rule: GapBurnIn
) -> Float[Host, "draws sites ..."]:
    """Independent draws from a law, by `engine` or else by the default ones."""
    model = law.model()
    if engine is None and Exact.is_cheap(model, law.shape, INSTANT):
        return Exact().solve(law).draw(generator(seed), draws)

    gap_of_site = _gap_of_site(law)
    chains = _from_opposite_starts(seed, model, draws, engine or OVER_RELAXED, rule)
    fields, stuck, _ = rule.run(chains, fold(seed, 1), gap_of_site)

    drawn = np.array(fields[:draws])
    gaps = {gap: law.among(gap_of_site == gap) for gap in np.flatnonzero(stuck)}
    hard = [g for g, own in gaps.items() if not Exact.is_cheap(own.model(), own.shape)]
    if len(hard) > _MOST_WEIGHED_GAPS:
        raise ConvergenceError(
            f"{len(hard)} gaps can each be filled in several phases, which is too many "
            "to weigh. Pass sweeps= to take what a fixed run gives."
        )
    for gap, own in gaps.items():
        own_seed = fold(seed, 2 + gap)
        if gap in hard:
            settled = equilibrate(
                own_seed, own.model(), own.shape, draws, None, BurnIn()
            )
            values = np.asarray(settled.draw(fold(own_seed, 0xFFFF)))
        else:
            values = Exact().solve(own).draw(generator(own_seed), draws)
        drawn[:, gap_of_site == gap] = values
    return drawn


def settling_sweeps(seed: Words, law: Restriction, engine: Sampler) -> int | None:
    """The sweeps in which chains forget their start, or None if some stay stuck."""
    rule = GapBurnIn()
    chains = _from_opposite_starts(seed, law.model(), 1, engine, rule)
    _, stuck, sweeps = rule.run(chains, fold(seed, 1), _gap_of_site(law))
    return None if stuck.any() else sweeps


def _from_opposite_starts(
    seed: Words, model: AutoModel, least: int, engine: Sampler, rule: GapBurnIn
) -> AbstractChains:
    shape = model.resolve_shape(None)
    require_no_runaway(model, shape)
    n_chains = max(least, rule.fewest_chains(shape[0]))
    values = np.resize(opposite_values(model, shape), n_chains)
    starts = uniform_fields(fold(seed, 0), model, values, shape, engine.dtype)
    return engine.start(model, starts, None)


def _gap_of_site(law: Restriction) -> Int[Host, " sites"]:
    n_sites = len(law.alpha)
    ones = np.ones(len(law.pairs), bool)
    adjacency = sparse.csr_array((ones, tuple(law.pairs.T)), (n_sites, n_sites))
    _, gaps = csgraph.connected_components(adjacency, directed=False)
    return np.asarray(gaps)
