"""The laws that tie a model's conditionals to its joint density."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Host
from mixedstate.declare import Conditional, terms_from_conditionals
from mixedstate.errors import ModelError
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.restriction import Restriction, existing, host_statistics
from mixedstate.model import AutoModel
from mixedstate.testing import strategies
from mixedstate.testing.cases import ModelCase
from mixedstate.testing.laws import Broken, NotApplicable, require_close

_BATCH = 32
"""Fields are evaluated in batches of this one size, so that a model compiles once."""
_PAIRED_SITES = 5
"""The laws about two sites try every pair among this many."""

_conditionals = jax.jit(lambda model, x: model.conditionals(x))


class Evaluation(NamedTuple):
    """What a model says about some fields, with their sites flattened."""

    energy: Float[AnyArray, " fields"]
    log_prob: Float[AnyArray, "fields sites"]
    theta: Float[AnyArray, "fields sites size"]


@jax.jit
def _evaluate_batch(model: AutoModel, x: Float[Array, "fields ..."]) -> Evaluation:
    theta = jnp.stack(model.conditionals(x), axis=-1)
    return Evaluation(
        energy=model.energy(x),
        log_prob=model.conditional_log_prob(x).reshape(len(x), -1),
        theta=theta.reshape(len(x), -1, theta.shape[-1]),
    )


def evaluate(case: ModelCase, flat: Float[Host, "fields sites *event"]) -> Evaluation:
    """Each field's energy, conditional log probabilities and θ, as NumPy arrays."""
    n_batches = math.ceil(len(flat) / _BATCH)
    padded = np.resize(flat, (n_batches * _BATCH, *flat.shape[1:]))
    batches = np.split(case.shaped(padded), n_batches)
    parts = [_evaluate_batch(case.model, batch) for batch in batches]
    return Evaluation(*(np.concatenate(part)[: len(flat)] for part in zip(*parts)))


def _after_changing(
    case: ModelCase, site_sets: Sequence[Sequence[int] | Host]
) -> Evaluation:
    """For each set of sites, evaluate a field with those sites taken from another."""
    base, other = case.fields(2)
    fields = np.repeat(base[None], len(site_sets), axis=0)
    for field, sites in zip(fields, site_sets):
        field[list(sites)] = other[list(sites)]
    return evaluate(case, fields)


def _skip_if_forbidden(energy: Float[AnyArray, " fields"]) -> None:
    """An infinite energy means a forbidden label. NaN is a fault, for a law to find."""
    if np.isinf(energy).any() and not np.isnan(energy).any():
        raise NotApplicable


def _pairs(case: ModelCase) -> list[tuple[int, int]]:
    pairs = []
    sites = case.sites(_PAIRED_SITES).tolist()
    for position, site in enumerate(sites):
        pairs += [(site, earlier) for earlier in sites[:position]]
    return pairs


def _statistic_changes(case: ModelCase) -> Float[Host, "sites size"]:
    """ΔS at each site that `_after_changing` changes."""
    base, other = case.fields(2)
    family = case.model.family
    return np.asarray(host_statistics(family, other) - host_statistics(family, base))


def ratios(case: ModelCase) -> None:
    """Changing one site changes its conditional and the joint by the same factor."""
    sites = case.sites(_BATCH - 1)
    energy, log_prob, _ = _after_changing(case, [[], *sites[:, None]])
    _skip_if_forbidden(energy)
    changed = 1 + np.arange(len(sites))
    require_close(
        "The change in a site's conditional log probability",
        log_prob[changed, sites] - log_prob[0, sites],
        energy[0] - energy[changed],
    )


def brook(case: ModelCase) -> None:
    """Those factors, one site after another, multiply to the ratio of two fields."""
    sites = case.sites(_BATCH - 1)
    prefixes = [sites[:length] for length in range(len(sites) + 1)]
    energy, log_prob, _ = _after_changing(case, prefixes)
    _skip_if_forbidden(energy)
    steps = np.arange(len(sites))
    require_close(
        "The log ratio of two fields, chained through the conditionals,",
        np.sum(log_prob[steps + 1, sites] - log_prob[steps, sites]),
        energy[0] - energy[-1],
    )


def markov(case: ModelCase) -> None:
    """θᵢ depends on the neighbours of i only."""
    sites = case.sites(_BATCH - 1)
    neighbours = case.neighbours()
    non_neighbours = [np.flatnonzero(~neighbours[site]) for site in sites]
    theta = _after_changing(case, [[], *non_neighbours]).theta
    changed = 1 + np.arange(len(sites))
    what = "θ after every site but the neighbours changed"
    require_close(what, theta[changed, sites], theta[0, sites])


def transposes(case: ModelCase) -> None:
    """ΔSᵢᵀ βᵢⱼ ΔSⱼ is the same whether it is read from θᵢ or from θⱼ."""
    change = _statistic_changes(case)
    for i, j in _pairs(case):
        theta = _after_changing(case, [[], [i], [j]]).theta
        # The −∞ of a forbidden label is the same in all three fields.
        base, i_changed, j_changed = np.nan_to_num(theta, nan=np.nan, neginf=0)
        at_i = (j_changed[i] - base[i]) @ change[i]
        at_j = (i_changed[j] - base[j]) @ change[j]
        what = f"ΔSᵀ β ΔS as site {i} feels it from site {j}, against the reverse,"
        require_close(what, at_i, at_j)


def moebius(case: ModelCase) -> None:
    """Second differences of the energy give the declared β, and third ones vanish."""
    declared = _declared_interactions(case)
    for i, j in _pairs(case):
        energy = _after_changing(case, [[], [i], [j], [i, j]]).energy
        _skip_if_forbidden(energy)
        neither, only_i, only_j, both = energy
        require_close(
            f"The interaction of sites {i} and {j}",
            only_i + only_j - neither - both,
            declared.get(frozenset((i, j)), 0.0),
        )

    three = case.sites(3)
    if len(three) < 3:
        return
    subsets = [three[list(kept)] for kept in itertools.product([False, True], repeat=3)]
    energy = _after_changing(case, subsets).energy
    signs = np.array([(-1) ** len(subset) for subset in subsets])
    interaction = signs @ energy / (1 + np.abs(energy).max())
    require_close(f"The interaction of the three sites {three}", interaction, 0.0)


def _declared_interactions(case: ModelCase) -> dict[frozenset[int], float]:
    """ΔSᵢᵀ βᵢⱼ ΔSⱼ for each edge, from the terms."""
    law = Restriction.whole(case.model, case.shape)
    change = _statistic_changes(case)
    numbers = np.flatnonzero(existing(case.model, case.shape))
    interactions = {}
    for (i, j), beta in zip(numbers[law.pairs].tolist(), law.matrices()):
        interactions[frozenset((i, j))] = change[i] @ beta @ change[j]
    return interactions


def hammersley_clifford(case: ModelCase) -> None:
    """The terms that are recovered from the conditionals give the same density."""
    graph = case.model.graph
    if not isinstance(graph, Lattice) or not case.model.homogeneous:
        raise NotApplicable
    lattice = Lattice(graph.offsets)
    model = case.model.on(lattice)
    try:
        conditional = _conditional_of(model, lattice)
        terms = terms_from_conditionals(model.family, lattice, conditional)
    except ModelError as error:
        raise Broken(
            f"The construction refused the model's own conditionals: {error}"
        ) from error

    # Recovered labels are measured against the first. That changes the energy by a
    # constant only where all sites have the same neighbours, so compare on a torus.
    torus = Lattice(graph.offsets, periodic=True)
    sides = tuple(2 * reach + 1 for reach in graph.reach)
    fields = strategies.random_fields(model, sides, 4, case.seed)
    expected = _host_log_density(model.on(torus), fields)
    found = _host_log_density(AutoModel(model.family, torus, terms), fields)
    what = "The rebuilt log density"
    require_close(what, found - found[0], expected - expected[0], 1e-6)


def _conditional_of(model: AutoModel, lattice: Lattice) -> Conditional:
    """θ as a function of the neighbours, read at the centre of a small window."""
    family = model.family
    centre = np.array(lattice.reach)
    # The sites that are not neighbours have no effect, but NaN would mark them missing.
    filler = family.vacant
    if math.isnan(filler):
        filler = getattr(family, "interior", 0.0)

    def conditional(neighbours: Mapping[Offset, Array]) -> list[Host]:
        count = len(neighbours[lattice.offsets[0]])
        windows = np.full((count, *(2 * centre + 1), *family.event_shape), filler)
        for offset, values in neighbours.items():
            windows[(slice(None), *(centre + offset))] = values
        at_centre = (slice(None), *centre)
        return [np.asarray(theta)[at_centre] for theta in _conditionals(model, windows)]

    return conditional


def _host_log_density(
    model: AutoModel, fields: Float[Host, "fields ..."]
) -> Float[Host, " fields"]:
    """Σᵢ αᵢ·Sᵢ + Σᵢⱼ Sᵢᵀ βᵢⱼ Sⱼ, from the oracle's own list of edges."""
    family = model.family
    law = Restriction.whole(model, fields.shape[1 : 1 + model.graph.ndim])
    flat = host_statistics(family, fields.reshape(-1, *family.event_shape))
    statistics = flat.reshape(len(fields), len(law.alpha), -1)
    heads, tails = law.pairs.T
    of_sites = np.einsum("fiu,iu->f", statistics, law.alpha)
    of_edges = np.einsum(
        "feu,euv,fev->f", statistics[:, heads], law.matrices(), statistics[:, tails]
    )
    return np.asarray(of_sites + of_edges)
