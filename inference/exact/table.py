"""Any family, by a table over every combination of the sites' labels or quadrature nodes."""

import math

import jax
import numpy as np
from jax import Array

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import ConvergenceError, ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.exact.nodes import Nodes, Window, nodes_of
from mixedstate.inference.exact.solution import Solved, normalised
from mixedstate.inference.restriction import Restriction, host_statistics
from mixedstate.noise import Noise

CONFIGURATIONS = 2**22
_POINTS = {
    1: 4000,
    2: 400,
    3: 120,
    4: 44,
}  # along each axis of an integral with this many dimensions
_AGREEMENT = 2e-3


def site_limit(family: AbstractFamily) -> int:
    """The most sites that this oracle takes."""
    if isinstance(family, AbstractFinite):
        return int(math.log2(CONFIGURATIONS) / math.log2(max(family.n_labels, 2)))
    size = math.prod(family.event_shape)
    return 3 if size == 1 else max(_POINTS) // size


def solve(law: Restriction) -> Solved:
    """Enumerate a finite family, or integrate any other with rules fitted to where its mass lies."""
    family, n = law.family, len(law.alpha)
    limits.require(
        n, site_limit(family), f"sites for exact inference on {type(family).__name__}"
    )
    windows = [Window.standard(family)] * n
    if isinstance(family, AbstractFinite):
        return _Table(law, windows, 0).solved()
    points = _POINTS[n * math.prod(family.event_shape)]
    rough = min(max(points // 2, 30), 200)
    for _ in range(30):
        coarse = _Table(law, windows, rough)
        moved = [
            w.refitted(coarse.nodes[i], coarse.marginal(i), rough)
            for i, w in enumerate(windows)
        ]
        if all(map(Window.near, windows, moved)):
            break
        windows = moved
    fine = _Table(law, moved, points)
    if not abs(fine.log_total - coarse.log_total) < _AGREEMENT:
        raise ConvergenceError(
            "quadrature did not converge: the model is not integrable, or is very nearly so"
        )
    return fine.solved()


class _Table:
    def __init__(self, law: Restriction, windows: list[Window], points: int) -> None:
        self.law, self.axes = law, range(len(windows))
        self.nodes: list[Nodes] = [
            nodes_of(law.family, window, points) for window in windows
        ]
        table = np.zeros([len(nodes.values) for nodes in self.nodes])
        for i, (nodes, alpha) in enumerate(zip(self.nodes, law.alpha)):
            linear = (nodes.statistics * np.where(nodes.statistics == 0, 0, alpha)).sum(
                1
            )
            table += np.expand_dims(nodes.log_weights + linear, self._others(i))
        for (i, j), beta in zip(law.pairs, law.matrices()):
            pair = self.nodes[i].statistics @ beta @ self.nodes[j].statistics.T
            table += np.expand_dims(pair if i < j else pair.T, self._others(i, j))
        if table.max() == -np.inf:
            raise ModelError("every configuration is forbidden")
        self.log_total, self.shares = normalised(table)

    def _others(self, *sites: int) -> tuple[int, ...]:
        return tuple(axis for axis in self.axes if axis not in sites)

    def marginal(self, *sites: int) -> Host:
        return np.asarray(
            np.einsum(self.shares, list(self.axes), [int(site) for site in sites])
        )

    def _values(self, flat: Host) -> Host:
        chosen = np.unravel_index(flat, self.shares.shape)
        return np.stack(
            [nodes.values[at] for nodes, at in zip(self.nodes, chosen)], axis=1
        )

    def solved(self) -> Solved:
        law, nodes, finite = (
            self.law,
            self.nodes,
            isinstance(self.law.family, AbstractFinite),
        )
        singles, size = [self.marginal(i) for i in self.axes], len(law.family.names)
        products = [
            nodes[i].statistics.T @ self.marginal(i, j) @ nodes[j].statistics
            for i, j in law.pairs
        ]
        states = [
            p if finite else [*p[: n.n_atoms], p[n.n_atoms :].sum()]
            for p, n in zip(singles, nodes)
        ]

        def draw(rng: np.random.Generator, count: int) -> Host:
            values = self._values(
                rng.choice(self.shares.size, count, p=self.shares.ravel())
            )
            return values if finite else _off_the_grid(law, values, rng)

        return Solved(
            self.log_total,
            np.array([p @ n.statistics for p, n in zip(singles, nodes)]),
            np.reshape(products, (-1, size, size)),
            np.array(states),
            draw,
            self._values(np.array([self.shares.argmax()]))[0] if finite else None,
        )


def _off_the_grid(law: Restriction, values: Host, rng: np.random.Generator) -> Host:
    """Redraw each site from its conditional, which keeps the law and makes the values continuous."""
    for i, alpha in enumerate(law.alpha):
        theta = np.tile(alpha, (len(values), 1))
        for (head, tail), beta in zip(law.pairs, law.matrices()):
            if i in (head, tail):
                theta += host_statistics(law.family, values[:, head + tail - i]) @ (
                    beta.T if i == head else beta
                )
        with jax.enable_x64(True):
            values[:, i] = draw_sites(
                law.family, jax.random.key(rng.integers(2**31)), theta
            )
    return values


@jax.jit
def draw_sites(family: AbstractFamily, key: Array, theta: Array) -> Array:
    """One value for each row of natural parameters."""
    return family.sample(
        Noise.from_key(key, theta.shape[:1], theta.dtype), tuple(theta.T)
    )
