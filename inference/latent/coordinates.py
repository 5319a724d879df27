"""Kernels as points in an open space, in which a fit can move freely."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import Host, Shape
from mixedstate.latent.kernel import Kernel

PRIOR_SD = 3.0
"""That of a weak prior about the start, which keeps a spare component finite."""

_EXPONENTS = (0.2, 2.0)
# The nugget never falls below this share, so that every matrix can be factorised.
_LEAST_NUGGET = 1e-4
# The components start with lengths from this many spacings up to this share of the
# field's extent.
_SHORTEST = 2.0
_LONGEST = 1 / 6
# Their log weights, against the nugget's, start in this range.
_LOG_WEIGHTS = (3.0, 5.0)
# A kernel's reach is the side of the data, up to that of a cube of this many sites.
_MOST_SITES_IN_REACH = 2**16


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class KernelCoordinates:
    """A component has a log weight, a logit of its exponent, log lengths and shears.

    The kernels have unit variance, and the log weight of their nugget is zero.
    """

    components: int
    ndim: int
    reach: float

    @classmethod
    def on_lattice(cls, components: int, shape: Shape) -> "KernelCoordinates":
        """For fields of a shape. The reach is a power of two, to share compilations."""
        reach = 2 ** math.ceil(math.log2(max(*shape, 8)))
        most = round(_MOST_SITES_IN_REACH ** (1 / len(shape)))
        return cls(components, len(shape), float(min(reach, most)))

    @property
    def size(self) -> int:
        """The length of a point."""
        return self.components * (2 + self.ndim + math.comb(self.ndim, 2))

    def start(self, spacing: float, extent: float) -> Float[Host, " size"]:
        """Isotropic components whose lengths span the scales."""
        longest = max(_LONGEST * extent, 2 * _SHORTEST * spacing)
        lengths = np.geomspace(_SHORTEST * spacing, longest, self.components)
        rows = np.zeros((self.components, self.size // self.components))
        rows[:, 0] = np.linspace(*_LOG_WEIGHTS, self.components)
        rows[:, 1] = 1.0
        rows[:, 2 : 2 + self.ndim] = np.log(lengths)[:, None]
        return rows.ravel()

    def kernel(
        self, point: Float[Array, " size"], variance: Array | float = 1.0
    ) -> Kernel:
        """The kernel at a point, times a variance."""
        rows = point.reshape(self.components, -1)
        shares = (1 - _LEAST_NUGGET) * jax.nn.softmax(jnp.append(rows[:, 0], 0.0))
        roughest, smoothest = _EXPONENTS
        return Kernel(
            weights=variance * shares[:-1],
            lengths=jnp.exp(rows[:, 2 : 2 + self.ndim]),
            exponents=roughest + (smoothest - roughest) * jax.nn.sigmoid(rows[:, 1]),
            shears=rows[:, 2 + self.ndim :],
            nugget=variance * (shares[-1] + _LEAST_NUGGET),
            reach=self.reach,
        )
