"""The distribution function and the mean of a site's law, for any family of scalars.

A family states neither. A few of its own draws locate each law, and the density is then
integrated, or summed, around them. That is precise to about 10⁻⁵ in float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractContinuous, AbstractFamily, PerSite
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.families.transformed import Transformed
from mixedstate.inference.support import off_atoms
from mixedstate.noise import Noise, fold, key_words

Theta = tuple[PerSite, ...]
"""The natural parameters of some sites, all in one shape."""

_LOCATING_DRAWS = 16
_NODES = 96
# An integral covers this much of z, where a value lies sinh(z) spreads from the centre.
_SPAN = 5.0
# A sum covers this many spreads on either side.
_SPREADS = 60


def require_scalars(family: AbstractFamily, purpose: str) -> None:
    """Refuse a family of vectors."""
    if family.event_shape:
        raise ModelError(f"{purpose} need a family of scalars, and not of vectors")


def has_numbers(family: AbstractFamily) -> bool:
    """Whether the family's values are single numbers, whose mean means something."""
    has_labels = isinstance(family, AbstractFinite) and family.n_labels > 2
    return not has_labels and not family.event_shape


def require_numbers(family: AbstractFamily, purpose: str) -> None:
    """Raise unless the family's values are such numbers."""
    if not has_numbers(family):
        raise ModelError(
            f"{purpose} need a family of numbers; for labels or vectors, use marginals"
        )


def distribution_function(
    family: AbstractFamily, theta: Theta, x: PerSite
) -> tuple[PerSite, PerSite]:
    """P(X < x) and P(X = x)."""
    if not isinstance(family, MixedState):
        return _off_atoms_distribution(family, theta, x)

    *of_atoms, of_rest = family.probabilities(theta)
    inner = theta[len(family.atoms) :]
    below, at = (
        of_rest * p for p in _off_atoms_distribution(family.continuous, inner, x)
    )
    for code, is_at, probability in zip(family.codes, family.at_atoms(x), of_atoms):
        below += jnp.where((code < x) & ~is_at, probability, 0)
        at += jnp.where(is_at, probability, 0)
    return below, at


def harmless_except(where: Array, family: AbstractFamily, theta: Theta) -> Theta:
    """θ at those sites, and a typical law at the rest, which then give no NaN."""
    pairs = zip(theta, family.typical())
    return tuple(jnp.where(where, own, other) for own, other in pairs)


def atoms_of(family: AbstractFamily, theta: Theta) -> tuple[PerSite, PerSite]:
    """The probability of any atom, and what the atoms add to the mean."""
    probability = total = jnp.zeros_like(theta[0])
    if isinstance(family, MixedState):
        for atom, own in zip(family.atoms, family.probabilities(theta)):
            probability += own
            total += own * (math.nan if isinstance(atom, str) else atom)
    return probability, total


def off_atoms_part(family: AbstractFamily, theta: Theta) -> Theta:
    """The parameters of the law off any atoms."""
    return theta[len(family.atoms) :] if isinstance(family, MixedState) else theta


def mean_off_atoms(family: AbstractFamily, theta: Theta) -> PerSite:
    """E[X], given that X is on no atom."""
    law = off_atoms(family)
    theta = off_atoms_part(family, theta)
    if not isinstance(law, AbstractContinuous):
        centre, spread = _located(law, theta, lambda x: x)
        return _sum_below(law, theta, centre, spread, jnp.inf, lambda x: x)
    line = _Line.of(law, theta)
    middle = jnp.zeros_like(line.centre)
    return line.tail(middle, 1.0, lambda x: x) + line.tail(middle, -1.0, lambda x: x)


def _off_atoms_distribution(
    law: AbstractFamily, theta: Theta, x: PerSite
) -> tuple[PerSite, PerSite]:
    if not isinstance(law, AbstractContinuous):
        centre, spread = _located(law, theta, lambda x: x)
        below = _sum_below(law, theta, centre, spread, x, jnp.ones_like)
        return below, jnp.exp(law.log_prob(x, theta))

    line = _Line.of(law, theta)
    z = jnp.arcsinh((_to_line(law, x) - line.centre) / line.spread)
    # The nearer tail is the smaller one, so it keeps its digits.
    outward = jnp.where(z > 0, 1.0, -1.0)
    tail = line.tail(z, outward, jnp.ones_like)
    is_increasing = _from_line(law, jnp.ones(())) > _from_line(law, jnp.zeros(()))
    below = jnp.where((z > 0) == is_increasing, 1 - tail, tail)
    lower, upper = law.support
    below = jnp.where(x <= lower, 0, jnp.where(x >= upper, 1, below))
    return below, jnp.zeros_like(below)


def _located(
    law: AbstractFamily, theta: Theta, scale: Callable[[PerSite], PerSite]
) -> tuple[PerSite, PerSite]:
    """Roughly the mean and the standard deviation of each law, on some scale."""
    seed = key_words(jax.random.key(0))
    # All sites get the same random numbers, so that equal laws give equal results.
    same_site = jnp.zeros(theta[0].shape, jnp.uint32)

    def add(number: Array, sums: tuple[PerSite, PerSite]) -> tuple[PerSite, PerSite]:
        mean, squares = sums
        noise = Noise(fold(seed, number), same_site, theta[0].dtype)
        value = scale(law.sample(noise, theta))
        moved = mean + (value - mean) / (number + 1).astype(mean.dtype)
        return moved, squares + (value - mean) * (value - moved)

    zeros = jnp.zeros_like(theta[0])
    mean, squares = lax.fori_loop(0, _LOCATING_DRAWS, add, (zeros, zeros))
    return mean, jnp.sqrt(squares / (_LOCATING_DRAWS - 1))


def _sum_below(
    law: AbstractFamily,
    theta: Theta,
    centre: PerSite,
    spread: PerSite,
    end: PerSite | float,
    function: Callable[[PerSite], PerSite],
) -> PerSite:
    """Σ function(x)·P(x), over the whole numbers x < end."""
    reach = _SPREADS * (spread + 1)
    first = jnp.minimum(end - 1, jnp.ceil(centre + reach))

    def add(state: tuple[PerSite, PerSite]) -> tuple[PerSite, PerSite]:
        x, total = state
        return x - 1, total + function(x) * jnp.exp(law.log_prob(x, theta))

    def unfinished(state: tuple[PerSite, PerSite]) -> Array:
        x, _ = state
        has_run_out = (x < centre) & ~law.contains(x)
        return jnp.any((x > centre - reach) & ~has_run_out)

    _, total = lax.while_loop(unfinished, add, (first, jnp.zeros_like(first)))
    return total


class _Line(NamedTuple):
    """Continuous laws, seen on a scale on which their support is the whole line."""

    law: AbstractContinuous
    theta: Theta
    centre: PerSite
    spread: PerSite

    @classmethod
    def of(cls, law: AbstractContinuous, theta: Theta) -> "_Line":
        return cls(law, theta, *_located(law, theta, lambda x: _to_line(law, x)))

    def tail(
        self,
        start: PerSite,
        direction: PerSite | float,
        function: Callable[[PerSite], PerSite],
    ) -> PerSite:
        """∫ function(x)·p(x) dx, from z = start on in one direction."""
        base = _base_of(self.law)

        def value_at(z: PerSite) -> PerSite:
            return _from_line(base, self.centre + self.spread * jnp.sinh(z))

        def add(total: PerSite, node: Float[Array, " 2"]) -> tuple[PerSite, None]:
            # Steps of u² crowd the nodes near the start, where a far tail has its mass.
            u = (node[0] + 1) / 2
            z = start + direction * _SPAN * u**2
            y, slope = jax.jvp(value_at, (z,), (jnp.ones_like(z),))
            mass = jnp.exp(base.log_prob(y, self.theta)) * jnp.abs(slope)
            x = _from_line(self.law, self.centre + self.spread * jnp.sinh(z))
            part = jnp.where(mass > 0, function(x) * mass, 0)
            return total + _SPAN * u * node[1] * part, None

        nodes = np.column_stack(np.polynomial.legendre.leggauss(_NODES))
        total, _ = lax.scan(add, jnp.zeros_like(start), jnp.asarray(nodes, start.dtype))
        return total


def _base_of(law: AbstractContinuous) -> AbstractContinuous:
    """The law before any transforms, whose density is smoother."""
    return _base_of(law.base) if isinstance(law, Transformed) else law


def _to_line(law: AbstractContinuous, x: PerSite) -> PerSite:
    if isinstance(law, Transformed):
        return _to_line(law.base, law.transform.forward(x))
    lower, upper = law.support
    if not math.isfinite(lower) and not math.isfinite(upper):
        return x
    from_lower = jnp.log(x - lower) if math.isfinite(lower) else 0.0
    from_upper = jnp.log(upper - x) if math.isfinite(upper) else 0.0
    return jnp.subtract(from_lower, from_upper)


def _from_line(law: AbstractContinuous, t: PerSite) -> PerSite:
    if isinstance(law, Transformed):
        return law.transform.inverse(_from_line(law.base, t))
    lower, upper = law.support
    if math.isfinite(lower) and math.isfinite(upper):
        return lower + (upper - lower) * jax.nn.sigmoid(t)
    if math.isfinite(lower):
        return lower + jnp.exp(t)
    if math.isfinite(upper):
        return upper - jnp.exp(-t)
    return t
