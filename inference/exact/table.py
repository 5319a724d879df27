"""Any family, by a table over every combination of the sites' labels or nodes."""

import math

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import ConvergenceError, ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.exact.nodes import Window, nodes_of
from mixedstate.inference.exact.solution import Solved, normalised
from mixedstate.inference.restriction import Restriction, host_statistics
from mixedstate.noise import Noise

CONFIGURATIONS = 2**22
"""The most entries in a table."""

# The points along each axis of an integral of so many dimensions. They keep its table
# within `CONFIGURATIONS`.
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
    if isinstance(family, AbstractFinite):
        return int(math.log2(CONFIGURATIONS) / math.log2(max(family.n_labels, 2)))
    n_coordinates = math.prod(family.event_shape)
    return min(max(_POINTS) // n_coordinates, _SCALAR_SITES)


def solve(law: Restriction) -> Solved:
    """Enumerate a finite family, or integrate another by rules fitted to its mass."""
    family = law.family
    n_sites = len(law.alpha)
    what = f"sites for exact inference on {type(family).__name__}"
    limits.require(n_sites, site_limit(family), what)
    windows = [Window.standard(family)] * n_sites
    if isinstance(family, AbstractFinite):
        return _Table(law, windows, 0).solved()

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
    return fine.solved()


class _Table:
    """The probability of every combination of nodes, with one axis for each site."""

    def __init__(self, law: Restriction, windows: list[Window], points: int) -> None:
        self.law = law
        self.sites = list(range(len(windows)))
        self.nodes = [nodes_of(law.family, window, points) for window in windows]

        log_weights = np.zeros([len(nodes.values) for nodes in self.nodes])
        for site, (nodes, alpha) in enumerate(zip(self.nodes, law.alpha)):
            # A forbidden label's α of −∞ must not meet the zeros of other labels.
            safe_alpha = np.where(nodes.statistics == 0, 0, alpha)
            unary = nodes.log_weights + (nodes.statistics * safe_alpha).sum(1)
            log_weights += self._along(unary, site)
        for (head, tail), beta in zip(law.pairs.tolist(), law.matrices()):
            pair = self.nodes[head].statistics @ beta @ self.nodes[tail].statistics.T
            log_weights += self._along(pair if head < tail else pair.T, head, tail)
        if log_weights.max() == -np.inf:
            raise ModelError("every configuration is forbidden")
        self.log_partition, self.probabilities = normalised(log_weights)

    def _along(self, array: Host, *sites: int) -> Host:
        """An array over some sites, with axes of length one for all the others."""
        others = [site for site in self.sites if site not in sites]
        return np.expand_dims(array, others)

    def marginal(self, *sites: int) -> Host:
        """The joint probabilities of the nodes of some sites."""
        return np.asarray(np.einsum(self.probabilities, self.sites, list(sites)))

    def _values(self, entries: Int[Host, " draws"]) -> Float[Host, "draws sites ..."]:
        """The configurations at some entries of the flattened table."""
        indices = np.unravel_index(entries, self.probabilities.shape)
        by_site = [nodes.values[index] for nodes, index in zip(self.nodes, indices)]
        return np.stack(by_site, axis=1)

    def _draw(
        self, rng: np.random.Generator, count: int
    ) -> Float[Host, "draws sites ..."]:
        flat = self.probabilities.ravel()
        values = self._values(rng.choice(len(flat), count, p=flat))
        if isinstance(self.law.family, AbstractFinite):
            return values
        return _redraw_each_site(self.law, values, rng)

    def solved(self) -> Solved:
        """The law that the table describes."""
        finite = isinstance(self.law.family, AbstractFinite)
        means = []
        states = []
        for site, nodes in enumerate(self.nodes):
            marginal = self.marginal(site)
            means.append(marginal @ nodes.statistics)
            if finite:
                states.append(marginal)
            else:
                at_atoms, at_points = np.split(marginal, [nodes.n_atoms])
                states.append(np.append(at_atoms, at_points.sum()))

        products = np.zeros_like(self.law.matrices())
        for edge, (head, tail) in enumerate(self.law.pairs.tolist()):
            at_head = self.nodes[head].statistics
            at_tail = self.nodes[tail].statistics
            products[edge] = at_head.T @ self.marginal(head, tail) @ at_tail

        best = None
        if finite:
            (best,) = self._values(np.array([self.probabilities.argmax()]))
        return Solved(
            log_partition=self.log_partition,
            means=np.array(means),
            products=products,
            probabilities=np.array(states),
            draw=self._draw,
            best=best,
        )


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
