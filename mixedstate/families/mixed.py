"""Atoms added to a continuous family, or a hurdle to one of counts."""

import functools
import math
import operator
from collections.abc import Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixedstate.arrays import (
    AnyArray,
    Components,
    Data,
    Host,
    Numeric,
    Shape,
    namespace,
)
from mixedstate.errors import ModelError
from mixedstate.families.base import (
    AbstractContinuous,
    AbstractFamily,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.discrete import ZeroTruncated
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_SYMBOL_STEP = -(2.0**100)
"""Symbolic atoms are held as multiples of this: exact in float32, and far from data."""


class MixedState(AbstractFamily):
    """A value that is exactly one of some atoms, or else follows a continuous family.

    The statistics are an indicator `x=z` for each atom z but the first, the indicator
    `s` of the continuous state, and the continuous family's statistics, which are zero
    on the atoms. The first atom is the reference: all its statistics are zero.

    Args:
        continuous: The law of the values that are not atoms. A family of counts makes
            a hurdle model: its one atom is 0, and the family is truncated there.
        atoms: Numbers, or strings for symbolic states. Fields hold a symbolic atom as a
            reserved number, which `encode` and `decode` translate. A vector is at an
            atom when all its coordinates are.

    Example:
        >>> import mixedstate as ms
        >>> ms.MixedState(ms.Beta(), atoms=(0.0, 1.0)).names
        ('x=1', 's', 'log x', 'log(1-x)')
    """

    continuous: AbstractContinuous | ZeroTruncated
    atoms: tuple[float | str, ...] = eqx.field(static=True)

    def __init__(
        self,
        continuous: AbstractFamily,
        atoms: Iterable[Numeric | str] = (0.0,),
    ) -> None:
        self.continuous = _law_off_atoms(continuous)
        self.atoms = tuple(z if isinstance(z, str) else float(z) for z in atoms)

    def __check_init__(self) -> None:
        if isinstance(self.continuous, ZeroTruncated) and self.atoms != (0.0,):
            raise ModelError(f"the one atom of a hurdle is 0, not {self.atoms}")
        if not self.atoms:
            raise ModelError(
                "MixedState needs an atom; "
                "for none, use the continuous family by itself"
            )
        finite = all(map(math.isfinite, self.codes))
        n_distinct = len(set(np.array(self.codes, np.float32)))
        if not finite or n_distinct < len(self.atoms):
            raise ModelError(
                f"atoms must be finite and distinct, but they are {self.atoms}"
            )

    @property
    def codes(self) -> tuple[float, ...]:
        """The number that stands for each atom in a field."""
        codes = []
        for position, atom in enumerate(self.atoms, 1):
            if isinstance(atom, str):
                codes.append(_SYMBOL_STEP * position)
            else:
                codes.append(atom)
        return tuple(codes)

    @property
    def indicators(self) -> tuple[str, ...]:
        names = []
        for atom in self.atoms[1:]:
            if isinstance(atom, str):
                names.append(f"x={atom}")
            else:
                names.append(f"x={atom:g}")
        return (*names, "s")

    @property
    def names(self) -> tuple[str, ...]:
        return self.indicators + tuple(self.continuous.names)

    @property
    def positive(self) -> tuple[str, ...]:
        return self.continuous.positive

    @property
    def degrees(self) -> tuple[int, ...] | None:
        inner = self.continuous.degrees
        if inner is None:
            return None
        return (0,) * len(self.atoms) + inner

    @property
    def event_shape(self) -> Shape:
        return self.continuous.event_shape

    @property
    def vacant(self) -> float:
        return self.codes[0]

    def at_atoms(self, x: AnyArray) -> list[Bool[AnyArray, "..."]]:
        """For each atom, where x equals it."""
        matches = []
        for code in self.codes:
            equal = x == code
            # An atom such as 0.1 must still be found in float32 data that was widened.
            rounded = float(np.float32(code))
            if rounded != code:
                equal = equal | (x == rounded)
            if self.event_shape:
                equal = namespace(x).all(equal, self.event_axes)
            matches.append(equal)
        return matches

    def is_atom(self, x: AnyArray) -> Bool[AnyArray, "..."]:
        """Where x equals any atom."""
        return functools.reduce(operator.or_, self.at_atoms(x))

    def contains(self, x: AnyArray) -> Bool[AnyArray, "..."]:
        return functools.reduce(
            operator.or_, self.at_atoms(x), self.continuous.contains(x)
        )

    def statistics(self, x: Values) -> Statistics:
        on_atom = self.is_atom(x)
        states = [*self.at_atoms(x)[1:], ~on_atom]
        indicators = [jnp.asarray(state, x.dtype) for state in states]
        inner = self.continuous.statistics(self._off_atoms(x, on_atom))
        return (*indicators, *(jnp.where(on_atom, 0, s) for s in inner))

    def log_base_measure(self, x: Values) -> PerSite:
        on_atom = self.is_atom(x)
        inner = self.continuous.log_base_measure(self._off_atoms(x, on_atom))
        return jnp.where(on_atom, 0.0, inner)

    def _off_atoms(self, x: Values, on_atom: Bool[AnyArray, "..."]) -> Values:
        """x, with a value of the continuous family in place of each atom.

        Selecting only after the continuous family has seen an atom would leave NaN in
        the gradients.
        """
        return jnp.where(self.per_event(on_atom), self.continuous.interior, x)

    def _continuous_part(self, theta: Components) -> Components:
        """The parameters of the continuous family, which follow the indicators'."""
        return theta[len(self.atoms) :]

    def _logits(self, theta: Components) -> tuple[Components, PerSite]:
        """The log odds against the reference of each other atom, and of no atom."""
        *of_atoms, of_state = theta[: len(self.atoms)]
        log_mass = self.continuous.log_normalizer(self._continuous_part(theta))
        return tuple(of_atoms), jnp.add(of_state, log_mass)

    def logits(self, theta: Components) -> list[PerSite]:
        """The unnormalised log probability of each atom, then of being off them."""
        atom_logits, continuous_logit = self._logits(theta)
        reference = jnp.zeros((), continuous_logit.dtype)
        return [reference, *map(jnp.asarray, atom_logits), continuous_logit]

    def states(self, x: Values) -> Int[Array, "..."]:
        """The position of each value among the `logits`."""
        states = jnp.int32(len(self.atoms))
        for position, at_atom in enumerate(self.at_atoms(x)):
            states = jnp.where(at_atom, position, states)
        return jnp.asarray(states)

    def log_normalizer(self, theta: Components) -> PerSite:
        # Ψ = log(1 + Σ exp(logit)), with one state added at a time.
        atom_logits, continuous_logit = self._logits(theta)
        total = _softplus(continuous_logit)
        for logit in atom_logits:
            total = total + _softplus(jnp.subtract(logit, total))
        return total

    def probabilities(self, theta: Components) -> tuple[PerSite, ...]:
        """The probability of each atom, then that of the continuous state."""
        total = self.log_normalizer(theta)
        atom_logits, continuous_logit = self._logits(theta)
        others = [jnp.exp(logit - total) for logit in (*atom_logits, continuous_logit)]
        return (jnp.exp(-total), *others)

    def sample(self, noise: Noise, theta: Components) -> Values:
        on_atom, atom = self._draw_state(noise, theta)
        values = self.continuous.sample(noise, self._continuous_part(theta))
        return jnp.where(on_atom, atom, values).astype(noise.dtype)

    def relax(
        self, noise: Noise, theta: Components, x: Values, strength: float
    ) -> tuple[Values, Values]:
        on_atom, atom = self._draw_state(noise, theta)
        was_atom = self.is_atom(x)
        start = self._off_atoms(x, was_atom)
        inner = self._continuous_part(theta)
        fresh, moved = self.continuous.relax(noise, inner, start, strength)
        # A site that leaves an atom has no continuous value to move from.
        moved = jnp.where(self.per_event(was_atom), fresh, moved)
        return jnp.where(on_atom, atom, fresh), jnp.where(on_atom, atom, moved)

    def _draw_state(
        self, noise: Noise, theta: Components
    ) -> tuple[Bool[Array, "..."], Values | float]:
        """Whether each site lands on an atom, and on which one if so."""
        atom_logits, continuous_logit = self._logits(theta)
        atom: Values | float = self.codes[0]
        if atom_logits:
            # Each atom in turn replaces the choice so far, with its share of their sum.
            log_total = jnp.zeros((), noise.dtype)
            for code, logit in zip(self.codes[1:], atom_logits):
                replaces = noise.uniform() < jax.nn.sigmoid(logit - log_total)
                atom = jnp.where(replaces, code, atom)
                log_total = jnp.logaddexp(log_total, logit)
            atom = self.per_event(jnp.asarray(atom))
            continuous_logit = continuous_logit - log_total
        # NaN fails this comparison, so invalid parameters give NaN and not an atom.
        on_atom = noise.uniform() * (1 + jnp.exp(continuous_logit)) < 1
        return self.per_event(on_atom), atom

    def squares(self) -> dict[str, StatisticPair]:
        return self.continuous.squares()

    def conditions(self, joint: Couplings) -> list[Condition] | None:
        return self.continuous.conditions(joint)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return super().couplings() | self.continuous.couplings()

    def typical(self) -> tuple[float, ...]:
        inner = self.continuous.untransformed
        # The atoms' odds are even, and so are those of the continuous state.
        odds = (0.0,) * (len(self.atoms) - 1) + (-_typical_log_mass(inner),)
        return (*odds, *inner.typical())

    @property
    def is_calibrated(self) -> bool:
        return self.continuous.is_calibrated

    def calibrated(self, x: Host) -> "MixedState":
        continuous = self.continuous.calibrated(x[~self.is_atom(x)])
        return MixedState(continuous, self.atoms)

    def unit_shift(self, log_unit: float) -> tuple[float, ...]:
        # The Jacobian of the change of unit scales the continuous state's mass only.
        shift = [0.0] * len(self.names)
        shift[self.index("s")] = math.prod(self.event_shape) * log_unit
        return tuple(shift)

    def encode(self, values: Data) -> Float[Host, "..."]:
        """A field of numbers, from an array of numbers and names of symbolic atoms."""
        field = np.array(values, dtype=object)
        for atom, code in zip(self.atoms, self.codes):
            field[field == atom] = code
        return field.astype(np.float64)

    def decode(self, x: Data) -> Host:
        """An object array in which symbolic atoms have their names again."""
        field = np.array(x, dtype=object)
        for atom, code in zip(self.atoms, self.codes):
            field[np.asarray(x) == code] = atom
        return field


def _law_off_atoms(family: object) -> AbstractContinuous | ZeroTruncated:
    if isinstance(family, AbstractContinuous | ZeroTruncated):
        return family
    has_atoms = isinstance(family, MixedState | AbstractFinite)
    if has_atoms or not isinstance(family, AbstractFamily):
        raise ModelError(
            "MixedState needs a continuous family such as Gaussian(), or counts such "
            f"as Poisson(), not {family!r}"
        )
    return ZeroTruncated(family)


@functools.cache
def _typical_log_mass(family: AbstractFamily) -> float:
    theta = tuple(np.array(family.typical(), np.float32))
    with jax.ensure_compile_time_eval():
        return float(jax.jit(family.log_normalizer)(theta))


# Softplus and its first two derivatives are written with the same exponential, which
# XLA then computes once. They also keep their digits where a probability is close to 1.


@jax.custom_jvp
def _softplus(z: PerSite) -> PerSite:
    return jnp.maximum(z, 0) + jnp.log(1 + jnp.exp(-jnp.abs(z)))


@jax.custom_jvp
def _sigmoid(z: PerSite) -> PerSite:
    small = jnp.exp(-jnp.abs(z))
    return jnp.where(z > 0, 1, small) / (1 + small)


def _sigmoid_slope(z: PerSite) -> PerSite:
    small = jnp.exp(-jnp.abs(z))
    return small / (1 + small) ** 2


_softplus.defjvps(lambda tangent, _, z: tangent * _sigmoid(z))
_sigmoid.defjvps(lambda tangent, _, z: tangent * _sigmoid_slope(z))
