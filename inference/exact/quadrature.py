"""Any family, by a table over every combination of a few sites' quadrature nodes."""

import functools
import math

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import ConvergenceError
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.exact.nodes import Window, nodes_of
from mixedstate.inference.exact.solution import Solved, normalised
from mixedstate.inference.restriction import Restriction, host_statistics
from mixedstate.noise import Noise

# The points along each axis of an integral of so many dimensions. They keep its table
# within 2²² entries.
_POINTS = {1: 4000, 2: 400, 3: 120, 4: 44}
# Four scalar sites would leave too few points for a family with a sharp peak.
_SCALAR_SITES = 3

# A coarse rule finds where the mass lies. It has half the points, within these limits,
# and is refitted at most so many times.
_COARSE_POINTS = (30, 200)
_REFITS = 30
# The fine rule is trusted if its log Z is this close to that of the coarse one.
_AGREEMENT = 2e-3


def site_limit(family: AbstractFamily) -> int:
    """The most sites that this oracle takes."""
    n_coordinates = math.prod(family.event_shape)
    return min(max(_POINTS) // n_coordinates, _SCALAR_SITES)


def solve(law: Restriction) -> Solved:
    """Integrate, or sum, by rules that are fitted to where the mass lies."""
    family = law.family
    n_sites = len(law.alpha)
    what = f"sites for exact inference on {type(family).__name__}"
    limits.require(n_sites, site_limit(family), what)
    windows = [Window.standard(family)] * n_sites
    points = _POINTS[n_sites * math.prod(family.event_shape)]
    coarse_points = int(np.clip(points // 2, *_COARSE_POINTS))
    for _ in range(_REFITS):
        coarse = _Table(law, windows, coarse_points)
        previous = windows
        windows = [
            window.refitted(coarse.nodes[site], coarse.marginal(site), coarse_points)
            for site, window in enumerate(previous)
        ]
        if all(map(Window.near, previous, windows)):
            break
    fine = _Table(law, windows, points)
    if not abs(fine.log_partition - coarse.log_partition) < _AGREEMENT:
        raise ConvergenceError(
            "quadrature did not converge: the model is not integrable, or is very "
            "nearly so"
        )
    return fine


class _Table(Solved):
    """The probability of every combination of nodes, with one axis for each site."""

    def __init__(self, law: Restriction, windows: list[Window], points: int) -> None:
        self.law = law
        self.sites = list(range(len(windows)))
        self.nodes = [nodes_of(law.family, window, points) for window in windows]

        log_weights = np.zeros([len(nodes.values) for nodes in self.nodes])
        for site, (nodes, alpha) in enumerate(zip(self.nodes, law.alpha)):
            unary = nodes.log_weights + nodes.statistics @ alpha
            log_weights += self._along(unary, site)
        for (head, tail), beta in zip(law.pairs.tolist(), law.matrices()):
            pair = self.nodes[head].statistics @ beta @ self.nodes[tail].statistics.T
            log_weights += self._along(pair if head < tail else pair.T, head, tail)
        self._log_partition, self._joint = normalised(log_weights)

    def _along(self, array: Host, *sites: int) -> Host:
        """An array over some sites, with axes of length one for all the others."""
        others = [site for site in self.sites if site not in sites]
        return np.expand_dims(array, others)

    def marginal(self, *sites: int) -> Host:
        """The joint probabilities of the nodes of some sites."""
        return np.asarray(np.einsum(self._joint, self.sites, list(sites)))

    @property
    def log_partition(self) -> float:
        return self._log_partition

    @property
    def means(self) -> Float[Host, "sites statistics"]:
        return np.array(
            [self.marginal(site) @ self.nodes[site].statistics for site in self.sites]
        )

    @functools.cached_property
    def products(self) -> Float[Host, "edges statistics statistics"]:
        products = np.zeros_like(self.law.matrices())
        for edge, (head, tail) in enumerate(self.law.pairs.tolist()):
            at_head = self.nodes[head].statistics
            at_tail = self.nodes[tail].statistics
            products[edge] = at_head.T @ self.marginal(head, tail) @ at_tail
        return products

    @property
    def probabilities(self) -> Float[Host, "sites states"]:
        states = []
        for site, nodes in enumerate(self.nodes):
            at_atoms, at_points = np.split(self.marginal(site), [nodes.n_atoms])
            states.append(np.append(at_atoms, at_points.sum()))
        return np.array(states)

    def draw(self, rng: np.random.Generator, count: int) -> Host:
        entries = rng.choice(self._joint.size, count, p=self._joint.ravel())
        indices = np.unravel_index(entries, self._joint.shape)
        by_site = [nodes.values[index] for nodes, index in zip(self.nodes, indices)]
        return _redraw_each_site(self.law, np.stack(by_site, axis=1), rng)


def _redraw_each_site(
    law: Restriction, values: Float[Host, "draws sites ..."], rng: np.random.Generator
) -> Float[Host, "draws sites ..."]:
    """Redraw each site from its conditional law, in place.

    That keeps the joint law, and moves the values off the grid of nodes.
    """
    for site, alpha in enumerate(law.alpha):
        theta = np.tile(alpha, (len(values), 1))
        for (head, tail), beta in zip(law.pairs, law.matrices()):
            if site == head:
                theta += host_statistics(law.family, values[:, tail]) @ beta.T
            elif site == tail:
                theta += host_statistics(law.family, values[:, head]) @ beta
        with jax.enable_x64(True):
            key = jax.random.key(rng.integers(2**31))
            values[:, site] = draw_sites(law.family, key, theta)
    return values


@jax.jit
def draw_sites(
    family: AbstractFamily, key: PRNGKeyArray, theta: Float[Array, "sites statistics"]
) -> Float[Array, "sites *event"]:
    """One value for each row of natural parameters."""
    noise = Noise.from_key(key, theta.shape[:1], theta.dtype)
    return family.sample(noise, tuple(theta.T))
