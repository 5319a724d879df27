"""The pseudo-likelihood of a tile of sites, as a generalised linear model.

With θ = features · coefficients, a site's loss is Ψ(θ) − θ·S. Its gradient in θ is
E[S] − S and its Hessian is Cov[S], so that both sums over sites are products of small
matrices. Sites are taken a tile at a time, so that those matrices stay in the cache.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Components, Host, Numeric, materialised
from mixedstate.families.base import AbstractFamily

LANE_GROUPS = 8
"""A tile's length is a multiple of this."""
CPU_TILE = 2048
"""The length of a tile on the CPU."""
_FEW_PRODUCTS = 256
_NEARLY_CERTAIN = 3e-4  # where the two ways to form a residual are equally precise


class Design(NamedTuple):
    """Sites whose θᵤ is offsetᵤ + coefficientsᵤ · featuresᵤ, for each component u.

    Each stage of the arithmetic is held in memory, as a few stacked arrays. XLA would
    otherwise repeat it in every consumer, or compile a kernel for each row.

    Attributes:
        family: The law of one site.
        features: For each component, the feature of each of its columns in a row. None
            stands for a single column of ones, whose θᵤ then stays a scalar.
        offsets: What fixed terms add, for the components that they act on.
        statistics: Computes the sites' own statistics.
        weights: How much each site counts. Masks, regions and responsibilities are
            all weights.
        witness: A traced scalar for `materialised`, which `vmap` does not batch.
    """

    family: AbstractFamily
    features: Sequence[Float[Array, "_ sites"] | None]
    offsets: Mapping[int, Numeric]
    statistics: Callable[[], Components]
    weights: Float[Array, " sites"]
    witness: Array

    def natural_parameters(self, coefficients: Float[Array, " columns"]) -> Components:
        """θ at every site."""

        def compute() -> Components:
            remaining = iter(coefficients)
            theta = []
            for u, rows in enumerate(self.features):
                total = jnp.asarray(self.offsets.get(u, 0), coefficients.dtype)
                for row in [1.0] if rows is None else rows:
                    total += next(remaining) * row
                theta.append(total)
            return tuple(theta)

        return materialised(compute, self.witness)

    def scores(
        self, coefficients: Float[Array, " columns"]
    ) -> Float[Array, "columns sites"]:
        """The slope of each site's weighted loss in each coefficient."""
        theta = self.natural_parameters(coefficients)

        def stacked_residuals() -> Array:
            return jnp.stack(self._residuals(theta, self.family.fisher(theta)))

        residuals = materialised(stacked_residuals, self.witness)

        def compute() -> Array:
            blocks = [self._times_features(r, u) for u, r in enumerate(residuals)]
            return jnp.concatenate(blocks)

        return materialised(compute, self.witness)

    def derivatives(self, coefficients: Float[Array, " columns"]) -> list[Array]:
        """Partial sums of the loss, its gradient and its Hessian.

        They add up over tiles. `packed` finishes them, and `unpack` takes that apart.
        """
        theta = self.natural_parameters(coefficients)
        components = range(len(theta))
        pairs = list(itertools.combinations_with_replacement(components, 2))

        def of_each_site() -> tuple[Array, Numeric, Array, Array]:
            fisher = self.family.fisher(theta)
            residuals = self._residuals(theta, fisher)
            information = [self._weighted(fisher[u][v]) for u, v in pairs]
            # XLA would share one long formula among threads, at a loss for a tile.
            psi = self.family.log_normalizer(theta)
            linear = linear_term(theta, self.statistics())
            return psi, linear, jnp.stack(residuals), jnp.stack(information)

        psi, linear, residuals, information = materialised(of_each_site, self.witness)
        losses = self._weighted(psi - linear)

        def multipliers() -> list[Array]:
            """For each u: its residual, then Covᵤᵥ times the features of each v ≥ u."""
            stacks = []
            for u in components:
                rows = [residuals[u][None]]
                for v in components[u:]:
                    covariance = information[pairs.index((u, v))]
                    rows.append(self._times_features(covariance, v))
                stacks.append(jnp.concatenate(rows))
            return stacks

        sums = [lane_sums(losses[None])]
        for own, other in zip(self.features, materialised(multipliers, self.witness)):
            sums.append(lane_sums(other) if own is None else lane_products(own, other))
        return sums

    def _times_features(self, per_site: Array, u: int) -> Float[Array, "_ sites"]:
        rows = self.features[u]
        if rows is None:
            return per_site[None]
        return per_site[None] * rows

    def _weighted(self, values: Numeric) -> Array:
        # A site that does not count may hold anything, so its value is not multiplied.
        return jnp.where(self.weights != 0, values, 0) * self.weights

    def _residuals(
        self, theta: Components, fisher: Sequence[Components]
    ) -> list[Array]:
        """The weighted E[S] − S."""
        family = self.family
        means = family.mean(theta)
        residuals = []
        for u, (mean, observed) in enumerate(zip(means, self.statistics())):
            residual = mean - observed
            if family.names[u] in family.indicators:
                # p − 1 rounds to zero where the variance p(1 − p) keeps its digits.
                nearly_certain = (observed == 1) & (mean > 1 - _NEARLY_CERTAIN)
                residual = jnp.where(nearly_certain, -fisher[u][u], residual)
            residuals.append(self._weighted(residual))
        return residuals


def linear_term(theta: Components, statistics: Components) -> Numeric:
    """θ·S, where a forbidden label has θ = −∞ and a statistic of 0."""
    return sum(jnp.where(s == 0, 0, t) * s for t, s in zip(theta, statistics))


def stacked(rows: Sequence[Numeric], like: Array) -> Float[Array, "rows sites"]:
    """Rows, some of which may be scalars, in the shape and type of `like`."""
    typed = [jnp.asarray(row, like.dtype) for row in rows]
    return jnp.stack([jnp.broadcast_to(row, like.shape) for row in typed])


def lane_sums(rows: Float[Array, "*rows sites"]) -> Float[Array, "*rows lanes"]:
    """Partial sums over the sites. XLA vectorises these, and not a whole sum."""
    if jax.default_backend() != "cpu" or rows.shape[-1] % LANE_GROUPS:
        return rows.sum(axis=-1, keepdims=True)
    return functools.reduce(lax.add, jnp.split(rows, LANE_GROUPS, axis=-1))


def lane_products(
    left: Float[Array, "left sites"], right: Float[Array, "right sites"]
) -> Float[Array, "left right lanes"]:
    """Partial sums of left @ rightᵀ."""
    few = len(left) * len(right) <= _FEW_PRODUCTS
    if few and jax.default_backend() == "cpu":
        # A matrix product would spend most of its time packing so few rows.
        return lane_sums(left[:, None] * right[None, :])
    # Reduced-precision products on a GPU would put a floor of 1e-3 under every fit.
    return jnp.matmul(left, right.T, precision=lax.Precision.HIGHEST)[..., None]


def packed(sums: Sequence[Array]) -> Float[Array, " totals"]:
    """Finish partial sums, as one vector in the precision of the parameters."""
    lanes = max(part.shape[-1] for part in sums)
    rows = [part.reshape(-1, part.shape[-1]) for part in sums]
    padded = [jnp.pad(row, [(0, 0), (0, lanes - row.shape[1])]) for row in rows]
    return lane_sums(jnp.concatenate(padded)).sum(axis=1, dtype=float)


def unpack(
    totals: Float[AnyArray, "*batch totals"], components: tuple[int, ...]
) -> tuple[
    Float[AnyArray, "*batch"],
    Float[AnyArray, "*batch columns"],
    Float[AnyArray, "*batch columns columns"],
]:
    """The loss, the gradient and the Hessian, from the packed `derivatives`."""
    gradient, hessian = _positions(components)
    return totals[..., 0], totals[..., gradient], totals[..., hessian]


@functools.cache
def _positions(components: tuple[int, ...]) -> tuple[Host, Host]:
    """Where each entry of the gradient and of the Hessian lies in the packed vector."""
    size = len(components)
    gradient = np.zeros(size, np.int32)
    hessian = np.zeros((size, size), np.int32)
    position = 1
    for row, u in enumerate(components):
        # A row holds its gradient, then its products with its own and later components.
        first = components.index(u)
        gradient[row] = position
        hessian[row, first:] = position + 1 + np.arange(size - first)
        position += 1 + size - first
    return gradient, np.triu(hessian) + np.triu(hessian, 1).T
