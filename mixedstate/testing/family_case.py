"""A family at one parameter: its draws, its moments and its mass by quadrature."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

from mixedstate.arrays import AnyArray, Data, Host
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.exact.nodes import Nodes, Window, nodes_of
from mixedstate.noise import Noise
from mixedstate.testing.laws import NotApplicable, require

N_DRAWS = 2**18
"""Enough draws that a probability of 10⁻⁵ is seen a few times."""
_POINTS = {1: 20001, 2: 301, 3: 61}
"""The points of the quadrature along each axis, by the number of coordinates."""
_ROUGH_POINTS = 201
_MAX_REFITS = 30
"""The window is found on that many points in all, in at most this many steps."""


class Moments(NamedTuple):
    """Ψ, and the mean and covariance of S that the family derives from it."""

    log_normalizer: Float[AnyArray, ""]
    mean: Float[AnyArray, " size"]
    covariance: Float[AnyArray, "size size"]


class FamilyCase(NamedTuple):
    """A parameter to test at, and a seed for draws."""

    family: AbstractFamily
    theta: tuple[float, ...]
    seed: int

    def draws(
        self, dtype: type[np.floating], relaxation: float = 0.0
    ) -> Float[Host, "draws *event"]:
        """Independent draws, each moved once by over-relaxation if that is asked."""
        key = jax.random.key(self.seed)
        theta = np.array(self.theta, dtype)
        values = np.asarray(_draw(self.family, key, theta, relaxation))
        require(
            values.shape == (N_DRAWS, *self.family.event_shape),
            f"The sampler returned shape {values.shape} "
            f"for noise of shape {(N_DRAWS,)}.",
        )
        return values

    def without_atoms(self) -> "FamilyCase":
        """The case of a mixed-state family's continuous part, or else this one."""
        if not isinstance(self.family, MixedState):
            return self
        theta = self.theta[len(self.family.atoms) :]
        return FamilyCase(self.family.continuous, theta, self.seed)

    def moments(self) -> Moments:
        """The moments at this parameter."""
        return moments_at(self.family, self.theta)

    def statistics(
        self, values: Float[Host, "values *event"]
    ) -> Float[Host, "values size"]:
        """S at some values."""
        return np.asarray(_statistics(self.family, values))

    def quadrature(self) -> tuple[Nodes, Float[Host, " nodes"]]:
        """Nodes fitted to the law, and the log of the unnormalised mass at each."""
        n_coordinates = math.prod(self.family.event_shape)
        if n_coordinates not in _POINTS:
            raise NotApplicable
        n_points = _POINTS[n_coordinates]
        window = self.window(min(n_points, _ROUGH_POINTS // n_coordinates))
        nodes = nodes_of(self.family, window, n_points)
        return nodes, self._log_masses(nodes)

    def _log_masses(self, nodes: Nodes) -> Float[Host, " nodes"]:
        log_masses: Host = nodes.log_weights + nodes.statistics @ self.theta
        return log_masses

    def window(self, n_points: int) -> Window:
        """Where the continuous mass lies, by refitting a rough rule till it settles."""
        window = Window.standard(self.family)
        if isinstance(self.family, AbstractFinite):
            return window
        for _ in range(_MAX_REFITS):
            nodes = nodes_of(self.family, window, n_points)
            log_masses = self._log_masses(nodes)
            log_masses[: nodes.n_atoms] = -np.inf
            previous = window
            window = window.refitted(nodes, special.softmax(log_masses), n_points)
            if previous.near(window):
                break
        return window

    def __repr__(self) -> str:
        rounded = np.round(self.theta, 6).tolist()
        return f"θ = {dict(zip(self.family.names, rounded))}, seed {self.seed}"


def moments_at(family: AbstractFamily, theta: Data) -> Moments:
    """A family's moments at one θ, as NumPy arrays."""
    moments: Moments = jax.tree.map(np.asarray, _moments(family, np.array(theta)))
    return moments


@functools.partial(jax.jit, static_argnames="relaxation")
def _draw(
    family: AbstractFamily,
    key: PRNGKeyArray,
    theta: Float[Array, " size"],
    relaxation: float,
) -> Array:
    noise = Noise.from_key(key, (N_DRAWS,), theta.dtype)
    values = family.sample(noise, tuple(theta))
    if relaxation:
        _, values = family.relax(noise.split(), tuple(theta), values, relaxation)
    return values


@jax.jit
def _moments(family: AbstractFamily, theta: Float[Array, " size"]) -> Moments:
    components = tuple(theta)
    return Moments(
        family.log_normalizer(components),
        jnp.array(family.mean(components)),
        jnp.array(family.fisher(components)),
    )


@jax.jit
def _statistics(
    family: AbstractFamily, values: Float[Array, "values *event"]
) -> Float[Array, "values size"]:
    return jnp.stack(family.statistics(values), axis=-1)
