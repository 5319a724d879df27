"""The laws that every auto-model obeys."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Host
from mixedstate.declare import terms_from_conditionals
from mixedstate.errors import ModelError
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.restriction import Restriction, existing, host_statistics
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.io.saved import load, save
from mixedstate.model import AutoModel
from mixedstate.table import Table
from mixedstate.testing import strategies
from mixedstate.testing.cases import ModelCase, Patch, cases
from mixedstate.testing.laws import (
    Broken,
    NotApplicable,
    require,
    require_close,
    require_mean,
    verify,
)

_BATCH = 32


def check_model(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    examples: int = 8,
    seed: int = 0,
    only: Collection[str] | None = None,
) -> Table:
    """Test that a model's conditionals, joint density, sampler and estimator agree with the theory.

    Args:
        model: The model. Valid values are drawn for its unset terms, up to the edge of integrability.
        shape: The shape of the sites; by default the model's own, or a small one.
        examples: How many examples each law is tried on.
        seed: Chooses them.
        only: Check just the laws whose names hold one of these words.

    Returns:
        The laws that held.

    Raises:
        LawViolation: With the law in words and a shrunk counterexample.
        NotIntegrableError: If the model's own values fail its family's condition.
    """
    strategy = cases(model, shape)
    if all(term.value is not None for term in model.terms):
        model.require_integrable(
            model.resolve_shape(shape or strategies.small_shape(model))
        )
    return verify(LAWS, strategy, f"{model.name} obeys every law", examples, seed, only)


@jax.jit
def _describe(model: AutoModel, x: Array) -> tuple[Array, Array, Array]:
    theta = jnp.stack(model.conditionals(x), axis=-1)
    return (
        model.energy(x),
        model.conditional_log_prob(x).reshape(len(x), -1),
        theta.reshape(len(x), -1, theta.shape[-1]),
    )


def _evaluate(
    case: ModelCase, flat: Host, model: AutoModel | None = None
) -> tuple[Host, Host, Host]:
    """Each field's energy, conditional log probabilities and θ. Batches are of one size, to compile once."""
    padded = np.resize(flat, (-(-len(flat) // _BATCH) * _BATCH, *flat.shape[1:]))
    parts = [
        _describe(model or case.model, case.shaped(part))
        for part in np.split(padded, len(padded) // _BATCH)
    ]
    energy, log_prob, theta = (
        np.concatenate(column)[: len(flat)] for column in zip(*parts)
    )
    return energy, log_prob, theta


def _mixtures(case: ModelCase, taken: Sequence[Sequence[int] | Host]) -> Host:
    """For each set of sites, one field with those sites taken from another."""
    base, other = case.fields(2)
    fields = np.repeat(base[None], len(taken), axis=0)
    for field, sites in zip(fields, taken):
        field[list(sites)] = other[list(sites)]
    return fields


def _finite(*energies: Host) -> None:
    if not all(np.isfinite(energy).all() for energy in energies) and not any(
        np.isnan(e).any() for e in energies
    ):
        raise NotApplicable  # the fields hold a forbidden label


def _ratios(case: ModelCase) -> None:
    sites = case.sites(_BATCH - 1)
    energy, log_prob, _ = _evaluate(case, _mixtures(case, [[], *sites[:, None]]))
    _finite(energy)
    found = log_prob[1 + np.arange(len(sites)), sites] - log_prob[0, sites]
    require_close(
        "The change in a site's conditional log probability",
        found,
        energy[0] - energy[1:],
    )


def _brook(case: ModelCase) -> None:
    sites = case.sites(_BATCH - 1)
    steps = np.arange(len(sites))
    energy, log_prob, _ = _evaluate(
        case, _mixtures(case, [sites[:k] for k in range(len(sites) + 1)])
    )
    _finite(energy)
    chained = np.sum(log_prob[steps + 1, sites] - log_prob[steps, sites])
    require_close(
        "The log ratio of two fields, chained through the conditionals,",
        chained,
        energy[0] - energy[-1],
    )


def _markov(case: ModelCase) -> None:
    sites, near = case.sites(_BATCH - 1), case.neighbours()
    theta = _evaluate(
        case, _mixtures(case, [[], *(np.flatnonzero(~near[i]) for i in sites)])
    )[2]
    require_close(
        "θ after every site but the neighbours changed",
        theta[1 + np.arange(len(sites)), sites],
        theta[0, sites],
    )


def _pairs(case: ModelCase) -> list[tuple[int, int]]:
    sites = case.sites(5)
    return [(int(i), int(j)) for k, i in enumerate(sites) for j in sites[:k]]


def _changes(case: ModelCase) -> Host:
    base, other = (
        host_statistics(case.model.family, field) for field in case.fields(2)
    )
    return np.asarray(other - base)


def _transposes(case: ModelCase) -> None:
    change = _changes(case)
    for i, j in _pairs(case):
        theta = np.nan_to_num(
            _evaluate(case, _mixtures(case, [[], [i], [j]]))[2], nan=np.nan, neginf=0
        )
        from_j, from_i = (
            (theta[2, i] - theta[0, i]) @ change[i],
            (theta[1, j] - theta[0, j]) @ change[j],
        )
        require_close(
            f"ΔSᵀ β ΔS as site {i} feels it from site {j}, against the reverse,",
            from_j,
            from_i,
        )


def _moebius(case: ModelCase) -> None:
    law, change = Restriction.whole(case.model, case.shape), _changes(case)
    numbers = np.flatnonzero(existing(case.model, case.shape))[law.pairs]
    declared = {
        frozenset(pair): change[pair[0]] @ beta @ change[pair[1]]
        for pair, beta in zip(numbers, law.matrices())
    }
    for i, j in _pairs(case):
        energy = _evaluate(case, _mixtures(case, [[], [i], [j], [i, j]]))[0]
        _finite(energy)
        recovered = energy[1] + energy[2] - energy[0] - energy[3]
        require_close(
            f"The interaction of sites {i} and {j}",
            recovered,
            declared.get(frozenset((i, j)), 0.0),
        )
    if len(three := case.sites(3)) == 3:
        subsets = [three[[bool(bits >> k & 1) for k in range(3)]] for bits in range(8)]
        energy = _evaluate(case, _mixtures(case, subsets))[0]
        signs = np.array([(-1) ** len(subset) for subset in subsets])
        require_close(
            f"The interaction of the three sites {three}",
            signs @ energy / (1 + np.abs(energy).max()),
            0.0,
        )


def _rebuilt(case: ModelCase) -> None:
    model, graph = case.model, case.model.graph
    if not (isinstance(graph, Lattice) and model.homogeneous):
        raise NotApplicable
    lattice, centre, family = (
        Lattice(graph.offsets),
        np.array(graph.reach),
        model.family,
    )

    def conditional(neighbours: Mapping[Offset, Array]) -> list[Host]:
        window = np.full(
            (
                len(next(iter(neighbours.values()))),
                *(2 * centre + 1),
                *family.event_shape,
            ),
            family.vacant,
        )
        window = np.nan_to_num(window, nan=getattr(family, "interior", 0.0))
        for offset, values in neighbours.items():
            window[(slice(None), *(centre + offset))] = values
        return [
            np.asarray(theta)[(slice(None), *centre)]
            for theta in _conditionals(model.on(lattice), window)
        ]

    try:
        terms = terms_from_conditionals(family, lattice, conditional)
    except ModelError as error:
        raise Broken(
            f"The construction refused the model's own conditionals: {error}"
        ) from error
    # Labels are measured against the first, which changes the energy by a constant only on a torus.
    sides = tuple(2 * centre + 1)
    x, energies = strategies.random_fields(model.on(lattice), sides, 4, case.seed), []
    for each in (model.terms, terms):
        law = Restriction.whole(
            AutoModel(family, Lattice(graph.offsets, periodic=True), each), sides
        )
        s = host_statistics(family, x.reshape(-1, *family.event_shape)).reshape(
            4, len(law.alpha), -1
        )
        energies.append(
            np.einsum("fiu,iu->f", s, law.alpha)
            + np.einsum(
                "feu,euv,fev->f",
                s[:, law.pairs[:, 0]],
                law.matrices(),
                s[:, law.pairs[:, 1]],
            )
        )
    require_close(
        "The rebuilt log density",
        energies[1] - energies[1][0],
        energies[0] - energies[0][0],
        1e-6,
    )


@jax.jit
def _conditionals(model: AutoModel, x: Array) -> tuple[Array, ...]:
    return model.conditionals(x)


def _colouring(case: ModelCase) -> None:
    colours = case.model.graph.colouring(case.shape).ravel()
    for i, j in np.argwhere(case.neighbours() & (colours[:, None] == colours))[:1]:
        raise Broken(f"The neighbours {i} and {j} both have colour {colours[i]}.")


def _invariance(case: ModelCase) -> None:
    Patch.of(case).require_kept_by(Gibbs(), sweeps=4)


@jax.jit
def _slopes(
    model: AutoModel, x: Array, counted: Array, direction: dict[str, Array]
) -> tuple[Array, Array]:
    """The first two derivatives of each field's negative log pseudo-likelihood along a direction."""

    def loss(t: Array) -> Array:
        moved = model.with_unchecked(
            {name: model.params[name] + t * step for name, step in direction.items()}
        )
        return -jnp.where(
            counted, moved.conditional_log_prob(x).reshape(len(x), -1), 0
        ).sum(1)

    return jax.jvp(lambda t: jax.jvp(loss, (t,), (1.0,))[1], (0.0,), (1.0,))


def _pseudo_likelihood(case: ModelCase) -> None:
    patch, rng = Patch.of(case), np.random.default_rng(case.seed)
    for term in rng.permutation(len(case.model.terms))[:6]:
        direction = {
            t.name: rng.normal(size=np.shape(t.value)) * (1.0 if k == term else 0.1)
            for k, t in enumerate(case.model.terms)
        }
        score, curvature = map(
            np.asarray,
            _slopes(case.model, case.shaped(patch.draws), patch.free, direction),
        )
        name = case.model.terms[term].name
        require(
            curvature >= -1e-8 * (1 + np.abs(curvature).max()),
            f"The loss curves down, by {curvature.min():.3g}, near {name!r}.",
        )
        require_mean(f"The expected score, mostly along {name!r},", score, 0.0)


def _round_trip(case: ModelCase) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder) / "model.json", case.model)
        loaded = load(path, like=case.model)
    for mine, theirs in zip(case.model.terms, loaded.terms, strict=True):
        require(
            bool(eqx.tree_equal(mine, theirs)),
            f"Term {mine.name!r} came back as {theirs}.",
        )
    fields = case.fields(4)
    require_close(
        "The loaded model's energy",
        _evaluate(case, fields, loaded)[0],
        _evaluate(case, fields)[0],
        0.0,
    )


LAWS = {
    "neighbours never share a colour": _colouring,
    "β_ji is the transpose of β_ij": _transposes,
    "the conditionals equal ratios of the joint density": _ratios,
    "Brook's lemma recovers the joint from the conditionals": _brook,
    "the Markov property: only neighbours change a conditional": _markov,
    "Möbius inversion of the energy gives the declared pair potentials and no others": _moebius,
    "the Hammersley–Clifford construction rebuilds the model from its conditionals": _rebuilt,
    "a Gibbs sweep leaves the joint law invariant": _invariance,
    "the pseudo-likelihood is convex, with zero expected score": _pseudo_likelihood,
    "saving and loading change nothing": _round_trip,
}
