"""A second Gaussian field w, which makes the first one's amplitude vary.

The field that is seen is y = exp(σw)·(z + μ). Any function f of y has the expansion
Σ Aₘₙ hₘ(z) hₙ(w) in normalised Hermite polynomials, so its covariance between two sites
is Σ A²ₘₙ ρ_zᵐ ρ_wⁿ over (m, n) ≠ 0 (Mehler's formula).
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Data, Numeric, add_batch_axes, as_parameter
from mixedstate.latent.kernel import Kernel

# The trapezoid rule over w. For smooth integrands it is as good as Gauss–Hermite.
_NODES = np.linspace(-5, 5, 81)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
# The law of y is tabulated at these multiples of its smallest amplitude.
_TABLE = np.sinh(np.linspace(-1, 1, 1025) * 24) / 4

ORDERS = (200, 12)
"""The expansion has this many orders m of z, and n of w."""
# What variance is left over counts as one term of this order in z.
_LEFTOVER_ORDER = 800


class Amplitude(eqx.Module):
    """The law of w, and how it acts.

    Args:
        sigma: σ, the standard deviation of the log of the amplitude.
        kernel: The correlation of w within a field, whose variance is one.
        shared: The share of w's variance that is constant over each field.
        offset: μ, which makes one sign more common than the other.
    """

    sigma: Float[AnyArray, ""] = eqx.field(converter=as_parameter)
    kernel: Kernel
    shared: Float[AnyArray, ""] = eqx.field(converter=as_parameter, default=0.0)
    offset: Float[AnyArray, ""] = eqx.field(converter=as_parameter, default=0.0)

    def correlation(self, lags: Data) -> Float[Array, "..."]:
        """ρ_w."""
        return jnp.asarray(self.shared + (1 - self.shared) * self.kernel(lags))

    def scores(self, z: Float[Array, "..."], w: Float[Array, "..."]) -> Array:
        """The normal score of y."""
        y = jnp.exp(self.sigma * w) * (z + self.offset)
        return jnp.interp(y, *law_of_y(self.sigma, self.offset))

    @property
    def params(self) -> dict[str, Numeric]:
        """Each number by name."""
        own = {"sigma": self.sigma, "shared": self.shared, **self.kernel.params}
        return {f"amplitude.{name}": value for name, value in own.items()}


def law_of_y(
    sigma: Numeric, offset: Numeric
) -> tuple[Float[Array, " points"], Float[Array, " points"]]:
    """Increasing values of y, and their normal scores."""
    gains = jnp.exp(-sigma * jnp.asarray(_NODES, float))
    y = jnp.asarray(_TABLE, float) * jnp.exp(-3 * sigma)
    thresholds = jnp.outer(y, gains) - offset
    weights = jnp.asarray(_WEIGHTS, float)
    # Each tail keeps its digits only when it is summed from its own end.
    below = jnp.maximum(ndtr(thresholds) @ weights, 1e-30)
    above = jnp.maximum(ndtr(-thresholds) @ weights, 1e-30)
    return y, jnp.where(below < above, ndtri(below), -ndtri(above))


def spectrum_of(
    sigma: Numeric,
    offset: Numeric,
    edges: Float[AnyArray, " edges"],
    levels: Float[AnyArray, "features bins"],
) -> Float[Array, "features m n"]:
    """A²ₘₙ / Var f, for features that are constant within bins of the normal score."""
    y, scores = law_of_y(sigma, offset)
    nodes = jnp.asarray(_NODES, float)
    thresholds = (
        jnp.outer(jnp.interp(edges, scores, y), jnp.exp(-sigma * nodes)) - offset
    )
    thresholds = jnp.clip(thresholds, -12, 12)

    # E[1(z > a)·hₘ(z)] is 1 − Φ(a) for m = 0, and then hₘ₋₁(a)·φ(a) / √m.
    density = jnp.exp(-(thresholds**2) / 2) / math.sqrt(2 * math.pi)
    orders = jnp.arange(1.0, ORDERS[0])[:, None, None]
    tails = _hermite(thresholds, ORDERS[0] - 1, density) / jnp.sqrt(orders)
    tails = jnp.concatenate([ndtr(-thresholds)[None], tails])
    of_w = _hermite(nodes, ORDERS[1], jnp.asarray(_WEIGHTS, float))
    jumps = jnp.diff(jnp.asarray(levels, float))
    coefficients = jnp.einsum("fe,mew,nw->fmn", jumps, tails, of_w)

    shares = jnp.diff(ndtr(jnp.asarray(edges, float)), prepend=0.0, append=1.0)
    variances = levels**2 @ shares - (levels @ shares) ** 2
    return (coefficients**2).at[:, 0, 0].set(0) / variances[:, None, None]


def _hermite(x: Array, count: int, factor: Array) -> Float[Array, "orders ..."]:
    """A factor times each of the first normalised Hermite polynomials."""

    def raised(
        pair: tuple[Array, Array], m: Array
    ) -> tuple[tuple[Array, Array], Array]:
        previous, current = pair
        following = (x * current - jnp.sqrt(m) * previous) / jnp.sqrt(m + 1)
        return (current, following), current

    start = (jnp.zeros_like(x), factor)
    return jax.lax.scan(raised, start, jnp.arange(float(count)))[1]


def correlations(
    spectrum: Float[Array, "features m n"],
    of_z: Float[Array, " lags"],
    of_w: Float[Array, " lags"],
) -> Float[Array, "features lags"]:
    """The correlation of each feature, given ρ_z and ρ_w, which are not negative."""

    def powers(rho: Array, count: int) -> Array:
        logs = jnp.log(jnp.maximum(rho, 1e-30))
        return jnp.exp(jnp.outer(jnp.arange(float(count)), logs))

    n_z, n_w = spectrum.shape[1:]
    by_order = jnp.einsum("fmn,ml->fnl", spectrum, powers(of_z, n_z))
    total = jnp.sum(by_order * add_batch_axes(powers(of_w, n_w), by_order), axis=1)
    leftover = 1 - spectrum.sum((1, 2))
    return total + jnp.outer(leftover, of_z**_LEFTOVER_ORDER)
