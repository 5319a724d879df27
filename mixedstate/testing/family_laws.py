"""The laws that every family obeys."""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jaxtyping import Array, Float
from scipy import special, stats

from mixedstate.arrays import Host
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.exact.nodes import to_support
from mixedstate.inference.support import continuous_part, is_discrete
from mixedstate.table import Table
from mixedstate.testing import domain_laws, strategies
from mixedstate.testing.family_case import N_DRAWS, FamilyCase, moments_at
from mixedstate.testing.laws import (
    NotApplicable,
    require,
    require_close,
    require_mean,
    verify,
)

_TAIL_LEVELS = np.array([1e-5, 1e-4, 1e-3, 0.01, 0.1, 0.3, 0.5])
"""The shares of the continuous mass beyond which draws are counted, on either side."""
_QUADRATURE_ERROR = 0.01
"""The relative error allowed to a probability that a count is compared with."""
_FALSE_ALARM = 1e-9
"""How often a correct sampler may fail one count."""
_RELAXATION = 0.9
"""The strength at which over-relaxation is tested."""


def check_family(
    family: AbstractFamily,
    *,
    examples: int = 15,
    seed: int = 0,
    only: Collection[str] | None = None,
) -> Table:
    """Test that a family's formulas, support, sampler and conditions agree.

    Args:
        family: The family.
        examples: How many parameters each law is tried at.
        seed: Chooses them.
        only: Check just the laws whose names hold one of these words.

    Returns:
        The laws that held.

    Raises:
        LawViolation: With the law in words and a shrunk counterexample.
    """
    if not isinstance(family, AbstractFamily):
        raise ModelError(f"check_family takes an instance of a family, not {family!r}")
    parameters = strategies.natural_parameters(family)
    cases = st.builds(FamilyCase, st.just(family), parameters, strategies.seeds)
    title = f"{type(family).__name__} obeys every law"
    return verify(LAWS, cases, title, examples, seed, only)


def _well_formed(case: FamilyCase) -> None:
    names = case.family.names
    value = jnp.asarray(case.draws(np.float64)[:1])
    n_statistics = len(case.family.statistics(value))
    require(
        n_statistics == len(names),
        f"There are {n_statistics} statistics, but the names are {names}.",
    )
    require(
        np.isfinite(case.moments().log_normalizer),
        "The log-normaliser is not finite; is `positive` complete?",
    )


def _atoms(family: AbstractFamily) -> Float[Host, "atoms *event"]:
    if not isinstance(family, MixedState):
        raise NotApplicable
    return np.multiply.outer(family.codes, np.ones(family.event_shape))


def _reference(case: FamilyCase) -> None:
    statistics = case.statistics(_atoms(case.family))
    require_close("S at the reference atom", statistics[0], 0.0)


@jax.jit
def _gradients(
    family: AbstractFamily, theta: Float[Array, " size"], values: Array
) -> tuple[Float[Array, " size"], Array]:
    def log_likelihood(theta: Array, values: Array) -> Array:
        return family.log_prob(values, tuple(theta)).sum()

    in_theta, in_values = jax.grad(log_likelihood, (0, 1))(theta, values)
    return in_theta, in_values


def _finite_gradients(case: FamilyCase) -> None:
    gradients = _gradients(case.family, np.array(case.theta), _atoms(case.family))
    for variable, gradient in zip(("θ", "x"), gradients):
        evidence = f"The gradient in {variable} at the atoms is {gradient}."
        require(np.isfinite(gradient), evidence)


def _normalised(case: FamilyCase) -> None:
    _, log_masses = case.quadrature()
    log_total = special.logsumexp(log_masses) - case.moments().log_normalizer
    # The rule for vectors has fewer points along each axis.
    tolerance = 1e-3 if case.family.event_shape else 1e-5
    require_close("The total mass", np.exp(log_total), 1.0, tolerance)


def _in_support(case: FamilyCase) -> None:
    for dtype in (np.float32, np.float64):
        values = case.draws(dtype)
        inside = case.family.contains(values)
        outlier = values[np.argmin(inside)]
        require(inside, f"In {dtype.__name__} the sampler drew {outlier}.")


def _moments(case: FamilyCase, relaxation: float = 0.0) -> None:
    names = case.family.names
    _, mean, covariance = map(np.asarray, case.moments())
    statistics = case.statistics(case.draws(np.float64, relaxation)).T
    # The floor serves a statistic that is constant.
    sd = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    for u, name in enumerate(names):
        what = f"The mean of {name!r}, in standard deviations,"
        require_mean(what, statistics[u] / sd[u], mean[u] / sd[u])
        for v in range(u + 1):
            scale = sd[u] * sd[v]
            products = (statistics[u] - mean[u]) * (statistics[v] - mean[v])
            what = f"The scaled covariance of {name!r} and {names[v]!r}"
            require_mean(what, products / scale, covariance[u, v] / scale)


def _tails(case: FamilyCase) -> None:
    """Count float32 draws at each atom, and in both tails of each coordinate."""
    family = case.family
    values = case.draws(np.float32)
    nodes, log_masses = case.quadrature()
    shares = special.softmax(log_masses)

    continuous = np.ones(N_DRAWS, bool)
    for atom, share in zip(nodes.values[: nodes.n_atoms], shares):
        at_atom = (values == atom.astype(np.float32)).all(family.event_axes)
        count = int(at_atom.sum())
        _require_count(f"exactly {atom}", count, count, share)
        continuous &= ~at_atom
    if isinstance(family, AbstractFinite):
        return

    coordinates = values[continuous].reshape(continuous.sum(), -1).T
    for line, draws in zip(nodes.line.T, coordinates):
        cuts, masses = _marginal(family, line, shares[nodes.n_atoms :])
        _require_tail("below", draws, cuts, masses)
        _require_tail("above", draws, cuts[::-1], masses[::-1])


def _marginal(
    family: AbstractFamily, line: Float[Host, " nodes"], shares: Float[Host, " nodes"]
) -> tuple[Float[Host, " cuts"], Float[Host, " cuts+1"]]:
    """Increasing cuts between the nodes of one coordinate, and the masses between."""
    grid, cells = np.unique(line, return_inverse=True)
    masses = np.bincount(cells, shares)
    cuts = (grid[1:] + grid[:-1]) / 2
    if not is_discrete(family):
        cuts, _ = to_support(continuous_part(family), cuts)
    if cuts[-1] >= cuts[0]:
        return cuts, masses
    return cuts[::-1], masses[::-1]


def _require_tail(
    side: str,
    draws: Float[Host, " draws"],
    cuts: Float[Host, " cuts"],
    masses: Float[Host, " cuts+1"],
) -> None:
    """Check the counts "below" or "above" some cuts, which start from that side."""
    beyond = np.cumsum(masses)[:-1]
    positions = np.searchsorted(beyond, _TAIL_LEVELS * masses.sum())
    typical_size = np.median(np.abs(draws[:99]))
    for position in np.minimum(positions, len(beyond) - 1):
        cut = cuts[position]
        excess = draws.astype(float) - cut
        if side == "below":
            excess = -excess
        # float32 cannot place a value more finely than this.
        blur = 4e-7 * abs(cut) + 1e-7 * typical_size
        fewest = int((excess > blur).sum())
        most = int((excess > -blur).sum())
        _require_count(f"{side} {cut:.6g}", fewest, most, beyond[position])


def _require_count(what: str, fewest: int, most: int, probability: float) -> None:
    """A two-sided binomial test of a count that is known to lie in a range."""
    highest = min(probability * (1 + _QUADRATURE_ERROR), 1)
    lowest = probability * (1 - _QUADRATURE_ERROR)
    so_many = stats.binom.sf(fewest - 1, N_DRAWS, highest)
    so_few = stats.binom.cdf(most, N_DRAWS, lowest)
    require(
        min(so_many, so_few) > _FALSE_ALARM,
        f"{fewest} of {N_DRAWS} float32 draws were {what}, "
        f"where {probability * N_DRAWS:.1f} were expected.",
    )


def _units(case: FamilyCase) -> None:
    family = case.family
    if family.degrees is None:
        raise NotApplicable
    unit = 3.0
    powers = unit ** np.array(family.degrees)
    rescaled = np.array(case.theta) * powers + family.unit_shift(math.log(unit))
    found = moments_at(family, rescaled).mean
    expected = case.moments().mean / powers
    require_close(f"The mean of S after dividing x by {unit:g}", found, expected, 1e-6)


def _relaxation(case: FamilyCase) -> None:
    law = case.without_atoms().family
    if type(law).relax is AbstractFamily.relax:
        raise NotApplicable
    _moments(case, _RELAXATION)


def _squares(case: FamilyCase) -> None:
    """Each square is minus its product, and the factors y are jointly Gaussian.

    With log density c·y − Σ bᵤᵥ·yᵤ·yᵥ, their precision P has bᵤᵥ off its diagonal and
    2bᵤᵤ on it, and their mean is P⁻¹c.
    """
    squares = case.family.squares()
    if not squares:
        raise NotApplicable
    continuous = case.without_atoms()
    names = continuous.family.names
    factors = sorted(set().union(*squares.values()))
    require(
        sorted([*squares, *factors]) == sorted(names),
        f"The squares {squares} must use each of the statistics {names}, "
        "either as a square or as a factor.",
    )

    statistics = dict(zip(case.family.names, case.statistics(case.draws(np.float64)).T))
    theta = dict(zip(names, continuous.theta))
    precision = np.zeros((len(factors), len(factors)))
    for square, (u, v) in squares.items():
        what = f"The statistic {square!r}, as minus the product of {u!r} and {v!r},"
        require_close(what, statistics[square], -statistics[u] * statistics[v])
        precision[factors.index(u), factors.index(v)] += theta[square]
        precision[factors.index(v), factors.index(u)] += theta[square]

    _, mean, covariance = continuous.moments()
    positions = np.array([names.index(name) for name in factors])
    linear = [theta[name] for name in factors]
    require_close(
        f"The precision times the covariance of {factors}",
        precision @ covariance[np.ix_(positions, positions)],
        np.eye(len(factors)),
        1e-6,
    )
    what = f"The precision times the mean of {factors}"
    require_close(what, precision @ mean[positions], linear, 1e-6)


LAWS = {
    "each statistic has a name, and valid parameters have a finite log-normaliser": (
        _well_formed
    ),
    "the reference atom has S = 0": _reference,
    "gradients are finite at the atoms": _finite_gradients,
    "the density integrates to 1 against its base measure": _normalised,
    "samples lie in the support": _in_support,
    "the support is long enough to hold all the mass": domain_laws.support,
    "∇Ψ and ∇²Ψ equal the sampler's moments": _moments,
    "samples follow the law far into the tails": _tails,
    "the declared degrees describe a change of units": _units,
    "over-relaxation keeps the law": _relaxation,
    "the declared squares describe a Gaussian law": _squares,
    "a model that meets the conditions has a finite Z": domain_laws.conditions,
}
