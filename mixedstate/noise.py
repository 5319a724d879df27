"""Counter-based random numbers that fuse with the update that consumes them."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from mixedstate.arrays import Numeric, Shape
from mixedstate.elementary import erf_inv

Words: TypeAlias = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]
"""Two 32-bit words: a seed of Threefry, or its output."""

# The constants of Threefry-2x32.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)

# A counter is (site, block). These keep the uses of one seed on separate counters.
_BLOCKS_PER_ATTEMPT = 256
_FOLDING_BLOCK = np.uint32(0xFFFFFFFF)
_FIRST_SPLIT = 1 << 30


def threefry(key: Words, counter: tuple[Numeric, Numeric]) -> Words:
    """Threefry-2x32 with 20 rounds, equal bit for bit to JAX's.

    JAX's own is a loop on the CPU, which XLA cannot fuse with the arithmetic around it.
    """
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    left = schedule[0] + counter[0]
    right = schedule[1] + counter[1]
    # Each group is four rounds of mixing, and then an injection of the key.
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            left = lax.add(left, right)
            right = lax.bitwise_xor(left, _rotate_left(right, distance))
        left = lax.add(left, schedule[group % 3])
        right = lax.add(right, lax.add(schedule[(group + 1) % 3], np.uint32(group)))
    return left, right


def _rotate_left(word: UInt32[Array, "..."], distance: int) -> UInt32[Array, "..."]:
    high = lax.shift_left(word, np.uint32(distance))
    low = lax.shift_right_logical(word, np.uint32(32 - distance))
    return lax.bitwise_or(high, low)


# This is traced once per shape, however many colours use it.
_threefry = jax.jit(threefry)


def key_words(key: PRNGKeyArray) -> Words:
    """The two words that seed a `Noise`, from a JAX key of any kind."""
    data = jax.random.key_data(key)
    if data.shape != (2,):
        data = jax.random.bits(key, (2,), jnp.uint32)
    return data[0], data[1]


def fold(words: Words, number: Numeric) -> Words:
    """An independent seed for each number. No `Noise` reaches its counter."""
    counter = (jnp.asarray(number).astype(jnp.uint32), _FOLDING_BLOCK)
    folded: Words = _threefry(words, counter)
    return folded


def generator(words: Words) -> np.random.Generator:
    """A NumPy generator with this seed, for draws on the host."""
    return np.random.default_rng([int(word) for word in words])


class Noise:
    """The random numbers of one draw at many sites.

    Each call returns a fresh array with one value per site. The value depends only on
    the seed, the site's number and how many calls came before, so it is the same
    however the sites are laid out.

    Args:
        words: The seed.
        sites: The number of each site.
        dtype: The precision of the draws.
        block: The first block of the stream. A block gives two calls their bits.
    """

    def __init__(
        self,
        words: Words,
        sites: UInt32[Array, "*sites"],
        dtype: DTypeLike,
        block: Numeric = 0,
    ) -> None:
        self._words = words
        self._sites = sites
        self._block = block
        self._unused_bits: list[Array] = []
        self.dtype: np.dtype[np.floating] = np.dtype(dtype)
        self.shape: Shape = sites.shape

    @classmethod
    def from_key(
        cls, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = np.float32
    ) -> "Noise":
        """Noise for an array of sites of the given shape."""
        sites = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return cls(key_words(key), sites, dtype)

    def bits(self) -> UInt32[Array, "*sites"]:
        """32 random bits."""
        if not self._unused_bits:
            block = jnp.asarray(self._block).astype(jnp.uint32)
            counter = (self._sites, jnp.broadcast_to(block, self.shape))
            self._unused_bits = list(_threefry(self._words, counter))
            self._block = self._block + 1
        return self._unused_bits.pop()

    def uniform(self) -> Float[Array, "*sites"]:
        """Uniform on the open interval (0, 1), resolved to 2⁻³¹ near zero."""
        steps = (self.bits() >> 1).astype(jnp.int32).astype(self.dtype)
        # The highest steps round up to 1 in float32.
        below_one = 1 - float(np.finfo(self.dtype).epsneg)
        return jnp.minimum((steps + 0.5) * 2.0**-31, below_one)

    def normal(self) -> Float[Array, "*sites"]:
        """Standard normal, by inverting the distribution function."""
        # With 24 bits, every point of this grid on (−1, 1) is exact in float32.
        steps = (self.bits() >> 8).astype(jnp.int32) - (1 << 23)
        symmetric = (steps.astype(self.dtype) + 0.5) * 2.0**-23
        return math.sqrt(2) * erf_inv(symmetric)

    def attempt(self, number: Numeric) -> "Noise":
        """A separate stream for a round of a rejection loop. `number` may be traced."""
        first_block = (number + 1) * _BLOCKS_PER_ATTEMPT
        return Noise(self._words, self._sites, self.dtype, first_block)

    def split(self) -> "Noise":
        """An independent stream, for a sampler that runs several rejection loops."""
        self._block = self._block + 1
        words = fold(self._words, self._block + _FIRST_SPLIT)
        return Noise(words, self._sites, self.dtype)

    def key(self) -> PRNGKeyArray:
        """A key for a sampler from `jax.random`, which should draw `shape` values."""
        # The first site's number tells apart the colours that share a seed.
        words = fold(self.split()._words, self._sites.ravel()[0])
        key: Array = jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")
        return key
