"""Affine motions: as flow, and fitted to matches.

A motion has shape (2, 3): the flow to the right and downward is motion @ (1, x, y), where x and y
are measured from the frame's centre in units of half its longer side.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mixedstate.arrays import Host, Shape
from mixedstate.models.motion_clusters.matching import Matches
from mixedstate.models.video.imaging import grid

_POINTS = 2000
_CANDIDATES = 96
product = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def basis(shape: Shape, step: int = 1) -> Array:
    """(1, x, y) at every `step`-th pixel."""
    x, y = (g[::step, ::step] for g in grid(shape))
    half = max(shape) / 2
    return jnp.stack(
        [
            jnp.ones_like(x),
            (x - (shape[1] - 1) / 2) / half,
            (y - (shape[0] - 1) / 2) / half,
        ]
    )


def flows(motions: Array, terms: Array) -> Array:
    """The flow of each motion at the points of a basis: axes (motion, 2, ...)."""
    spread = motions.reshape(*motions.shape, *[1] * (terms.ndim - 1))
    return spread[:, :, 0] + spread[:, :, 1] * terms[1] + spread[:, :, 2] * terms[2]


def in_pixels(motions: Host, shape: Shape) -> Host:
    """The same motions as matrices that multiply (1, column, row)."""
    half = max(shape) / 2
    return np.asarray(
        motions
        @ np.array(
            [[half, 0, 0], [-(shape[1] - 1) / 2, 1, 0], [-(shape[0] - 1) / 2, 0, 1]]
        )
        / half
    )


class _Points:
    """A thinned set of matches."""

    def __init__(self, matches: Matches, shape: Shape) -> None:
        self.half = max(shape) / 2
        self.step = max(round((matches.trust.size / _POINTS) ** 0.5), 1)
        self.terms = basis(shape, 2 * self.step).reshape(3, -1)
        self.flow, self.trust = (
            a[..., :: self.step, :: self.step].reshape(*a.shape[:-2], -1)
            for a in matches
        )

    def squared_errors(self, motions: Array) -> Array:
        errors = flows(motions, self.terms) - self.flow
        return errors[:, 0] ** 2 + errors[:, 1] ** 2

    def costs(self, motions: Array) -> Array:
        """What each match costs under each motion.

        The square seeks out objects that move distinctly, and the root the finer layers; errors past
        10 pixels all cost alike. Strain costs too, or one motion would stretch across two objects.
        """
        strain = jnp.linalg.norm(motions[:, :, 1:], axis=(1, 2))[:, None] / self.half
        errors = jnp.minimum(self.squared_errors(motions) + (10 * strain) ** 2, 100)
        return self.trust * (errors + 5 * jnp.sqrt(errors + 0.01))

    def refitted(self, motions: Array, weights: Array, scale: float) -> Array:
        """One robust least-squares step for each motion."""
        weights = weights * self.trust / (1 + self.squared_errors(motions) / scale**2)
        return self.fitted(weights, motions)

    def fitted(self, weights: Array, fallback: Array) -> Array:
        outer = (
            self.terms[:, None] * jnp.concatenate([self.terms, self.flow])
        ).reshape(15, -1)
        sums = product("kn,an->ka", weights, outer).reshape(-1, 3, 5)
        ridge = 0.0002 * sums[:, :1, :1] * jnp.diag(
            jnp.array([0.0, 1.0, 1.0], jnp.float32)
        ) + 1e-5 * jnp.eye(3, dtype=jnp.float32)
        return jnp.swapaxes(
            jnp.linalg.solve(
                sums[..., :3] + ridge, sums[..., 3:] + 1e-5 * fallback.swapaxes(1, 2)
            ),
            1,
            2,
        )

    def settled(self, motions: Array) -> Array:
        """Alternate between giving each match to its best motion and refitting."""

        def step(_: Array, motions: Array) -> Array:
            nearest = self.squared_errors(motions).argmin(0)
            return self.refitted(
                motions,
                (nearest == jnp.arange(len(motions))[:, None]).astype(jnp.float32),
                0.5,
            )

        return lax.fori_loop(0, 6, step, motions)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(1, 2))
def propose(
    matches: Matches, shape: Shape, count: int, key: Array, previous: Array | None
) -> Array:
    """Motions that together explain the matches: many local fits, chosen greedily and then exchanged.

    The previous pair's motions, carried on, are kept unless a fresh choice is clearly better.
    """
    points, (place, size) = _Points(matches, shape), jax.random.split(key)
    centres = jax.random.choice(
        place, len(points.trust), (_CANDIDATES,), p=points.trust + 1e-6
    )
    radii = 0.06 * 10 ** jax.random.uniform(size, (_CANDIDATES, 1), jnp.float32)
    near = jnp.exp(
        -sum((points.terms[a] - points.terms[a, centres, None]) ** 2 for a in (1, 2))
        / (2 * radii**2)
    )
    shifts = (
        jnp.zeros((_CANDIDATES, 2, 3), jnp.float32)
        .at[:, :, 0]
        .set(points.flow[:, centres].T)
    )
    candidates = lax.fori_loop(
        0, 4, lambda _, motions: points.refitted(motions, near, 0.7), shifts
    )
    candidates = jnp.concatenate([candidates, shifts])
    costs = points.costs(candidates)

    def choose(turn: Array, chosen: Array) -> Array:
        slots = jnp.arange(count)
        others = jnp.where(
            ((slots != turn % count) & (slots < turn))[:, None], costs[chosen], jnp.inf
        ).min(0)
        return chosen.at[turn % count].set(
            jnp.minimum(costs, others).sum(1).argmin().astype(jnp.int32)
        )

    fresh = points.settled(
        candidates[lax.fori_loop(0, 3 * count, choose, jnp.zeros(count, jnp.int32))]
    )
    if previous is None:
        return fresh
    carried = points.settled(previous)
    excess = [points.costs(motions).min(0).sum() for motions in (carried, fresh)]
    return jnp.where(excess[0] < 1.1 * excess[1], carried, fresh)
