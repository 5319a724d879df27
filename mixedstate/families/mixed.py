"""Atoms added to a continuous family."""

import functools
import math
import operator
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Components, Host, Numeric, Shape, namespace
from mixedstate.errors import ModelError
from mixedstate.families.base import (
    AbstractContinuous,
    AbstractFamily,
    Interval,
    StatisticPair,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_SYMBOL_STEP = -(2.0**100)  # exact in float32, and far from any measurement


class MixedState(AbstractFamily):
    """A value that is exactly one of some atoms, or else drawn from a continuous family.

    The statistics are an indicator `x=z` for each atom z but the first, the indicator `s` of the
    continuous state, and the continuous family's statistics, which are zero on the atoms. The first
    atom is the reference: all its statistics are zero.

    Args:
        continuous: The law of the values that are not atoms.
        atoms: Numbers, or strings for symbolic states. Fields hold a symbolic atom as a reserved
            number; `encode` and `decode` translate. A vector is at an atom when all its coordinates are.

    Example:
        >>> import mixedstate as ms
        >>> ms.MixedState(ms.Beta(), atoms=(0.0, 1.0)).names
        ('x=1', 's', 'log x', 'log(1-x)')
    """

    continuous: AbstractContinuous
    atoms: tuple[float | str, ...] = eqx.field(static=True)

    def __init__(
        self, continuous: AbstractContinuous, atoms: Sequence[float | str] = (0.0,)
    ) -> None:
        self.continuous = continuous
        self.atoms = tuple(
            atom if isinstance(atom, str) else float(atom) for atom in atoms
        )

    def __check_init__(self) -> None:
        if not isinstance(self.continuous, AbstractContinuous):
            raise ModelError(
                f"MixedState needs a continuous family such as Gaussian(), not {self.continuous!r}"
            )
        if not self.atoms:
            raise ModelError(
                "MixedState needs an atom; for none, use the continuous family by itself"
            )
        if not all(map(math.isfinite, self.codes)) or len(
            set(np.array(self.codes, np.float32))
        ) < len(self.atoms):
            raise ModelError(
                f"atoms must be finite and distinct, but they are {self.atoms}"
            )

    @property
    def codes(self) -> tuple[float, ...]:
        """The number that stands for each atom in a field."""
        return tuple(
            _SYMBOL_STEP * (k + 1) if isinstance(z, str) else z
            for k, z in enumerate(self.atoms)
        )

    @property
    def indicators(self) -> tuple[str, ...]:
        return (
            *(f"x={z}" if isinstance(z, str) else f"x={z:g}" for z in self.atoms[1:]),
            "s",
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.indicators + tuple(self.continuous.names)

    @property
    def positive(self) -> tuple[str, ...]:
        return self.continuous.positive

    @property
    def degrees(self) -> tuple[int, ...] | None:
        inner = self.continuous.degrees
        return None if inner is None else (0,) * len(self.atoms) + inner

    @property
    def event_shape(self) -> Shape:
        return self.continuous.event_shape

    @property
    def vacant(self) -> float:
        return self.codes[0]

    def at_atoms(self, x: Numeric) -> list[Numeric]:
        """For each atom, where x equals it."""
        xp = namespace(x)
        equal = [x == code for code in self.codes]
        # An atom such as 0.1 must still be found in float32 data that was widened afterwards.
        equal = [
            hit
            if code == float(np.float32(code))
            else hit | (x == float(np.float32(code)))
            for hit, code in zip(equal, self.codes)
        ]
        return [
            xp.all(hit, self.event_axes) if self.event_shape else hit for hit in equal
        ]

    def is_atom(self, x: Numeric) -> Numeric:
        """Where x equals any atom."""
        return functools.reduce(operator.or_, self.at_atoms(x))

    def statistics(self, x: Array) -> Components:
        atom = self.is_atom(x)
        flags = (hit.astype(x.dtype) for hit in (*self.at_atoms(x)[1:], ~atom))
        values = self.continuous.statistics(self._off_atoms(x, atom))
        return (*flags, *(jnp.where(atom, 0, value) for value in values))

    def log_base_measure(self, x: Array) -> Numeric:
        atom = self.is_atom(x)
        return jnp.where(
            atom, 0, self.continuous.log_base_measure(self._off_atoms(x, atom))
        )

    def _off_atoms(self, x: Array, atom: Array) -> Array:
        # Selecting only afterwards would leave NaN in the gradients.
        return jnp.where(self.per_event(atom), self.continuous.interior, x)

    def contains(self, x: Numeric) -> Numeric:
        return self.is_atom(x) | self.continuous.contains(x)

    def _logits(self, theta: Components) -> list[Array]:
        """Log odds against the reference atom: each other atom, then the continuous state."""
        k = len(self.atoms)
        return [
            *theta[: k - 1],
            theta[k - 1] + self.continuous.log_normalizer(theta[k:]),
        ]

    def log_normalizer(self, theta: Components) -> Array:
        *others, last = self._logits(theta)
        total = _softplus(last)
        for logit in others:
            total = total + _softplus(logit - total)
        return total

    def probabilities(self, theta: Components) -> Components:
        """The probability of each atom, then that of the continuous state."""
        total = self.log_normalizer(theta)
        return jnp.exp(-total), *(
            jnp.exp(logit - total) for logit in self._logits(theta)
        )

    def sample(self, noise: Noise, theta: Components) -> Array:
        on_atom, atom = self._draw_state(noise, theta)
        return jnp.where(
            on_atom, atom, self.continuous.sample(noise, theta[len(self.atoms) :])
        ).astype(noise.dtype)

    def relax(
        self, noise: Noise, theta: Components, x: Array, strength: float
    ) -> tuple[Array, Array]:
        (on_atom, atom), was_atom = self._draw_state(noise, theta), self.is_atom(x)
        fresh, moved = self.continuous.relax(
            noise, theta[len(self.atoms) :], self._off_atoms(x, was_atom), strength
        )
        moved = jnp.where(self.per_event(was_atom), fresh, moved)
        return jnp.where(on_atom, atom, fresh), jnp.where(on_atom, atom, moved)

    def _draw_state(self, noise: Noise, theta: Components) -> tuple[Array, Numeric]:
        """Whether each site lands on an atom, and on which if so."""
        logits = self._logits(theta)
        others, last = logits[:-1], logits[-1]
        atom: Numeric = self.codes[0]
        if others:
            total = jnp.zeros((), noise.dtype)
            for k, logit in enumerate(others, 1):
                atom = jnp.where(
                    noise.uniform() < jax.nn.sigmoid(logit - total), self.codes[k], atom
                )
                total = jnp.logaddexp(total, logit)
            last, atom = last - total, self.per_event(atom)
        # Written as "not an atom", so that invalid parameters give NaN and not a silent atom.
        return self.per_event(noise.uniform() * (1 + jnp.exp(last)) < 1), atom

    def squares(self) -> dict[str, StatisticPair]:
        return self.continuous.squares()

    def conditions(self, joint: Couplings) -> list[Condition] | None:
        return self.continuous.conditions(joint)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return super().couplings() | self.continuous.couplings()

    def typical(self) -> tuple[float, ...]:
        return _even_odds(self)

    def unit_shift(self, log_unit: float) -> tuple[float, ...]:
        shift = [0.0] * len(self.names)
        shift[self.index("s")] = math.prod(self.event_shape) * log_unit
        return tuple(shift)

    def encode(self, values: Numeric) -> Host:
        """A field of numbers from an array that mixes numbers with the names of symbolic atoms."""
        field = np.array(values, dtype=object)
        for atom, code in zip(self.atoms, self.codes):
            field[field == atom] = code
        return field.astype(np.float64)

    def decode(self, x: Numeric) -> Host:
        """An object array in which symbolic atoms have their names again."""
        field = np.array(x, dtype=object)
        for atom, code in zip(self.atoms, self.codes):
            field[np.asarray(x) == code] = atom
        return field


@functools.cache
def _even_odds(family: MixedState) -> tuple[float, ...]:
    inner = family.continuous.typical()
    with jax.ensure_compile_time_eval():
        mass = float(
            jax.jit(family.continuous.log_normalizer)(
                tuple(np.array(inner, np.float32))
            )
        )
    return (0.0,) * (len(family.atoms) - 1) + (-mass, *inner)


@jax.custom_jvp
def _softplus(z: Array) -> Array:
    return jnp.maximum(z, 0) + jnp.log(1 + jnp.exp(-jnp.abs(z)))


@jax.custom_jvp
def _sigmoid(z: Array) -> Array:
    small = jnp.exp(-jnp.abs(z))
    return jnp.where(z > 0, 1, small) / (1 + small)


def _sigmoid_slope(z: Array) -> Array:
    small = jnp.exp(-jnp.abs(z))
    return small / (1 + small) ** 2


# These derivatives share one exponential, and keep their digits where a probability is close to 1.
_softplus.defjvps(lambda tangent, _, z: tangent * _sigmoid(z))
_sigmoid.defjvps(lambda tangent, _, z: tangent * _sigmoid_slope(z))
