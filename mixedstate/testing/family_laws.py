"""The laws that every family obeys."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import Array
from scipy import special, stats

from mixedstate.arrays import Host
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.exact.nodes import (
    Nodes,
    Window,
    continuous_part,
    nodes_of,
    to_support,
)
from mixedstate.noise import Noise
from mixedstate.table import Table
from mixedstate.testing import strategies
from mixedstate.testing.laws import (
    NotApplicable,
    require,
    require_close,
    require_mean,
    verify,
)

_DRAWS = 2**18
_POINTS = {1: 20001, 2: 301, 3: 61}
_LEVELS = np.array([1e-5, 1e-4, 1e-3, 0.01, 0.1, 0.3, 0.5])


class FamilyCase(NamedTuple):
    """A parameter to test at, and a seed for draws."""

    family: AbstractFamily
    theta: tuple[float, ...]
    seed: int

    def __repr__(self) -> str:
        return f"θ = {dict(zip(self.family.names, np.round(self.theta, 6).tolist()))}, seed {self.seed}"


def check_family(
    family: AbstractFamily,
    *,
    examples: int = 15,
    seed: int = 0,
    only: Collection[str] | None = None,
) -> Table:
    """Test a family's statistics, log-normaliser, base measure, support and sampler against each other.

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
    cases = st.builds(
        FamilyCase,
        st.just(family),
        strategies.natural_parameters(family),
        strategies.seeds,
    )
    return verify(
        LAWS, cases, f"{type(family).__name__} obeys every law", examples, seed, only
    )


@functools.partial(jax.jit, static_argnums=3)
def _draw(
    family: AbstractFamily, key: Array, theta: Array, relaxation: float = 0.0
) -> Array:
    noise = Noise.from_key(key, (_DRAWS,), theta.dtype)
    values = family.sample(noise, tuple(theta))
    return (
        family.relax(noise.split(), tuple(theta), values, relaxation)[1]
        if relaxation
        else values
    )


def _sample(case: FamilyCase, dtype: type, relaxation: float = 0.0) -> Host:
    values = np.asarray(
        _draw(
            case.family,
            jax.random.key(case.seed),
            np.array(case.theta, dtype),
            relaxation,
        )
    )
    shape = (_DRAWS, *case.family.event_shape)
    require(
        values.shape == shape,
        f"The sampler returned shape {values.shape} for noise of shape {shape[:1]}.",
    )
    return values


@jax.jit
def _theory(family: AbstractFamily, theta: Array) -> tuple[Array, Array, Array]:
    return (
        family.log_normalizer(tuple(theta)),
        jnp.array(family.mean(tuple(theta))),
        jnp.array(family.fisher(tuple(theta))),
    )


@jax.jit
def _statistics(family: AbstractFamily, values: Array) -> Array:
    return jnp.stack(family.statistics(values), axis=-1)


def _quadrature(case: FamilyCase) -> tuple[Nodes, Host]:
    """Nodes fitted to the law, and the log of the mass at each before normalising."""
    family, size = case.family, math.prod(case.family.event_shape)
    if size not in _POINTS:
        raise NotApplicable
    window, rough = Window.standard(family), min(_POINTS[size], 201 // size)
    for _ in range(0 if isinstance(family, AbstractFinite) else 30):
        nodes = nodes_of(family, window, rough)
        masses = nodes.log_weights + nodes.statistics @ case.theta
        masses[: nodes.n_atoms] = -np.inf
        previous, window = (
            window,
            window.refitted(nodes, special.softmax(masses), rough),
        )
        if previous.near(window):
            break
    nodes = nodes_of(family, window, _POINTS[size])
    return nodes, nodes.log_weights + nodes.statistics @ case.theta


def _well_formed(case: FamilyCase) -> None:
    family = case.family
    count = len(family.statistics(jnp.asarray(_sample(case, np.float64)[:1])))
    require(
        count == len(family.names),
        f"There are {count} statistics, but the names are {family.names}.",
    )
    require(
        np.isfinite(_theory(family, np.array(case.theta))[0]),
        "The log-normaliser is not finite; is `positive` complete?",
    )


def _normalised(case: FamilyCase) -> None:
    total = np.exp(
        special.logsumexp(_quadrature(case)[1])
        - float(_theory(case.family, np.array(case.theta))[0])
    )
    require_close(
        "The total mass", total, 1.0, 1e-3 if case.family.event_shape else 1e-5
    )


def _in_support(case: FamilyCase) -> None:
    for dtype in (np.float32, np.float64):
        values = _sample(case, dtype)
        inside = case.family.contains(values)
        require(
            inside, f"In {dtype.__name__} the sampler drew {values[np.argmin(inside)]}."
        )


def _moments(case: FamilyCase, relaxation: float = 0.0) -> None:
    _, mean, fisher = map(np.asarray, _theory(case.family, np.array(case.theta)))
    statistics = np.asarray(
        _statistics(case.family, _sample(case, np.float64, relaxation))
    ).T
    for u, name in enumerate(case.family.names):
        spread = math.sqrt(max(fisher[u, u], 1e-300))
        require_mean(
            f"The mean of {name!r}, in standard deviations,",
            statistics[u] / spread,
            mean[u] / spread,
        )
        for v, other in enumerate(case.family.names[: u + 1]):
            scale = spread * math.sqrt(max(fisher[v, v], 1e-300))
            products = (statistics[u] - mean[u]) * (statistics[v] - mean[v]) / scale
            require_mean(
                f"The scaled covariance of {name!r} and {other!r}",
                products,
                fisher[u, v] / scale,
            )


def _require_count(what: str, fewest: int, most: int, chance: float) -> None:
    """A binomial count, known to lie in a range, against its probability with 1% to spare."""
    surprise = min(
        stats.binom.sf(fewest - 1, _DRAWS, min(chance * 1.01, 1)),
        stats.binom.cdf(most, _DRAWS, chance * 0.99),
    )
    require(
        surprise > 1e-9,
        f"{fewest} of {_DRAWS} float32 draws were {what}, where {chance * _DRAWS:.1f} were expected.",
    )


def _tails(case: FamilyCase) -> None:
    family, values, (nodes, masses) = (
        case.family,
        _sample(case, np.float32),
        _quadrature(case),
    )
    shares, continuous = special.softmax(masses), np.ones(_DRAWS, bool)
    for atom, share in zip(nodes.values[: nodes.n_atoms], shares):
        hits = (values == atom.astype(np.float32)).all(family.event_axes)
        _require_count(f"exactly {atom}", hits.sum(), hits.sum(), share)
        continuous &= ~hits
    if isinstance(family, AbstractFinite):
        return
    for line, drawn in zip(
        nodes.line.T, values[continuous].reshape(continuous.sum(), -1).T
    ):
        grid, cell = np.unique(line, return_inverse=True)
        mass, cuts = (
            np.bincount(cell, shares[nodes.n_atoms :]),
            to_support(continuous_part(family), (grid[1:] + grid[:-1]) / 2)[0],
        )
        order = slice(None, None, 1 if cuts[-1] > cuts[0] else -1)
        for sign, side, way in (
            (1, "below", order),
            (-1, "above", slice(None, None, -order.step)),
        ):
            reached = np.cumsum(mass[way])[:-1]
            for at in np.minimum(
                np.searchsorted(reached, _LEVELS * mass.sum()), len(reached) - 1
            ):
                cut = cuts[way][at]
                # float32 cannot place a value more finely than this.
                gaps, blur = (
                    sign * (cut - drawn.astype(float)),
                    4e-7 * abs(cut) + 1e-7 * np.median(np.abs(drawn[:99])),
                )
                _require_count(
                    f"{side} {cut:.6g}",
                    (gaps > blur).sum(),
                    (gaps > -blur).sum(),
                    reached[at],
                )


def _atoms(family: AbstractFamily) -> Host:
    if not isinstance(family, MixedState):
        raise NotApplicable
    return np.multiply.outer(family.codes, np.ones(family.event_shape))


def _reference(case: FamilyCase) -> None:
    require_close(
        "S at the reference atom", _statistics(case.family, _atoms(case.family))[0], 0.0
    )


@jax.jit
def _gradients(
    family: AbstractFamily, theta: Array, values: Array
) -> tuple[Array, Array]:
    return jax.grad(lambda t, x: family.log_prob(x, tuple(t)).sum(), (0, 1))(
        theta, values
    )  # type: ignore[no-any-return]


def _finite_gradients(case: FamilyCase) -> None:
    for name, gradient in zip(
        "θx", _gradients(case.family, np.array(case.theta), _atoms(case.family))
    ):
        require(
            np.isfinite(gradient), f"The gradient in {name} at the atoms is {gradient}."
        )


def _units(case: FamilyCase) -> None:
    family, unit = case.family, 3.0
    if family.degrees is None:
        raise NotApplicable
    scaled = np.array(case.theta) * unit ** np.array(
        family.degrees
    ) + family.unit_shift(math.log(unit))
    expected = _theory(family, np.array(case.theta))[1] / unit ** np.array(
        family.degrees
    )
    require_close(
        "The mean of S after dividing x by 3",
        _theory(family, scaled)[1],
        expected,
        1e-6,
    )


def _relaxation(case: FamilyCase) -> None:
    law = case.family.continuous if isinstance(case.family, MixedState) else case.family
    if type(law).relax is AbstractFamily.relax:
        raise NotApplicable
    _moments(case, 0.9)


LAWS = {
    "each statistic has a name, and valid parameters have a finite log-normaliser": _well_formed,
    "the reference atom has S = 0": _reference,
    "gradients are finite at the atoms": _finite_gradients,
    "the density integrates to 1 against its base measure": _normalised,
    "samples lie in the support": _in_support,
    "∇Ψ and ∇²Ψ equal the sampler's moments": _moments,
    "samples follow the law far into the tails": _tails,
    "the declared degrees describe a change of units": _units,
    "over-relaxation keeps the law": _relaxation,
}
