"""Counter-based random numbers that fuse with the update that consumes them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import DTypeLike

from mixedstate.arrays import Numeric, Shape

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_BLOCKS_PER_ATTEMPT = 256

Words = tuple[Array, Array]


def threefry(key: Words, counter: tuple[Numeric, Numeric]) -> Words:
    """Threefry-2x32 with 20 rounds, equal bit for bit to JAX's.

    JAX's own is a loop on the CPU, which XLA cannot fuse with the arithmetic around it.
    """
    schedule = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    left, right = counter[0] + schedule[0], counter[1] + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = lax.add(left, right)
            high, low = np.uint32(bits), np.uint32(32 - bits)
            rotated = lax.bitwise_or(
                lax.shift_left(right, high), lax.shift_right_logical(right, low)
            )
            right = lax.bitwise_xor(left, rotated)
        left = lax.add(left, schedule[group % 3])
        right = lax.add(right, lax.add(schedule[(group + 1) % 3], np.uint32(group)))
    return left, right


_threefry = jax.jit(threefry)  # traced once per shape, however many colours use it


def key_words(key: Array) -> Words:
    """The two words that seed a `Noise`, from a JAX key of any kind."""
    data = jax.random.key_data(key)
    if data.shape != (2,):
        data = jax.random.bits(key, (2,), jnp.uint32)
    return data[0], data[1]


def fold(words: Words, number: Numeric) -> Words:
    """An independent seed for each number. Its counter is one that no `Noise` reaches."""
    folded: Words = _threefry(
        words, (jnp.asarray(number).astype(jnp.uint32), np.uint32(0xFFFFFFFF))
    )
    return folded


class Noise:
    """The random numbers of one draw at many sites.

    Each call returns a fresh array with one value per site. The value depends only on the seed, the
    site's number and how many calls came before, so it is the same however the sites are laid out.
    """

    def __init__(
        self, words: Words, sites: Array, dtype: DTypeLike, block: Numeric = 0
    ) -> None:
        self._words, self._sites, self._block = words, sites, block
        self._spare: list[Array] = []
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.shape: Shape = sites.shape

    @classmethod
    def from_key(
        cls, key: Array, shape: Shape, dtype: DTypeLike = np.float32
    ) -> "Noise":
        """Noise for an array of sites of the given shape."""
        return cls(
            key_words(key),
            jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape),
            dtype,
        )

    def bits(self) -> Array:
        """32 random bits."""
        if not self._spare:
            block = jnp.broadcast_to(
                jnp.asarray(self._block).astype(jnp.uint32), self.shape
            )
            self._spare = list(_threefry(self._words, (self._sites, block)))
            self._block = self._block + 1
        return self._spare.pop()

    def uniform(self) -> Array:
        """Uniform on the open interval (0, 1), resolved to 2⁻³¹ near zero."""
        steps = (self.bits() >> 1).astype(jnp.int32).astype(self.dtype)
        return jnp.minimum(
            (steps + 0.5) * 2.0**-31, 1 - float(np.finfo(self.dtype).epsneg)
        )

    def normal(self) -> Array:
        """Standard normal."""
        steps = (self.bits() >> 8).astype(jnp.int32) - (1 << 23)
        return math.sqrt(2) * lax.erf_inv((steps.astype(self.dtype) + 0.5) * 2.0**-23)

    def attempt(self, number: Numeric) -> "Noise":
        """A separate stream for each round of a rejection loop; `number` may be traced."""
        return Noise(
            self._words, self._sites, self.dtype, (number + 1) * _BLOCKS_PER_ATTEMPT
        )

    def split(self) -> "Noise":
        """An independent stream, for a sampler that runs more than one rejection loop."""
        self._block = self._block + 1
        return Noise(
            fold(self._words, self._block + (1 << 30)), self._sites, self.dtype
        )

    def key(self) -> Array:
        """A JAX key, for samplers written with `jax.random`. Draw arrays of shape `self.shape`."""
        words = fold(self.split()._words, self._sites.ravel()[0])
        key: Array = jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")
        return key
