"""Where chains begin."""

import functools
import typing
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import Shape, add_batch_axes, cast
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.sampling.layout import numbered
from mixedstate.model import AutoModel
from mixedstate.noise import Noise, Words

Start = Literal["half", "atoms", "continuous"]
STARTS: tuple[Start, ...] = typing.get_args(Start)

# Each band of a half start is about this many sites wide: enough to hold a phase, and
# few enough for a front to cross it quickly.
_BAND_WIDTH = 32


@functools.partial(jax.jit, static_argnames=("shape", "start", "dtype"))
def initial_fields(
    seed: Words, model: AutoModel, shape: Shape, start: Start, dtype: str
) -> Float[Array, "chains *field"]:
    """Fields on the reference atom, or continuous, or half of each.

    Continuous values are drawn without the couplings. The halves alternate in bands.
    Flat fronts favour neither phase of a model that has two, so the stable one tends to
    advance, and it has no further to go on a large lattice than on a small one.

    For a finite family the opposite starts are the first and the last label, and
    "half" is random.

    Args:
        seed: The random seed.
        model: The model.
        shape: The shape (chains, *sites).
        start: Which of the three starts.
        dtype: The precision.
    """
    family = model.family
    noise = Noise(seed, numbered(shape), dtype)
    theta = uncoupled_parameters(model, shape, dtype)

    if isinstance(family, AbstractFinite) and start != "half":
        label = 0 if start == "atoms" else family.n_labels - 1
        allowed = family.logits(theta)[label] > -jnp.inf
        return jnp.where(allowed, label, family.sample(noise, theta))
    if not isinstance(family, MixedState):
        return family.sample(noise, theta).astype(dtype)

    continuous_theta = theta[len(family.atoms) :]
    values = family.continuous.sample(noise, continuous_theta).astype(dtype)
    if start == "continuous":
        return values
    if start == "atoms":
        return jnp.full_like(values, family.vacant)
    return jnp.where(family.per_event(_odd_bands(shape)), values, family.vacant)


def independent_fields(
    seed: Words, model: AutoModel, shape: Shape, dtype: str
) -> Float[Array, "chains *field"]:
    """Fields of shape (chains, *sites) that are drawn without the couplings."""
    noise = Noise(seed, numbered(shape), dtype)
    theta = uncoupled_parameters(model, shape, dtype)
    return model.family.sample(noise, theta).astype(dtype)


def uncoupled_parameters(
    model: AutoModel, shape: Shape, dtype: DTypeLike
) -> tuple[Array, ...]:
    """θ = α, for fields of shape (chains, *sites)."""
    alpha = cast(model, dtype).explicit(shape[1:]).natural_parameters().alpha
    like = jax.ShapeDtypeStruct(shape, dtype)
    return tuple(
        add_batch_axes(jnp.asarray(alpha.get(u, 0), dtype), like)
        for u in range(len(model.family.names))
    )


def _odd_bands(shape: Shape) -> Bool[Array, "chains *sites"]:
    """True in every second of an even number of bands across the longest axis."""
    site_axes = range(1, len(shape))
    longest = max(reversed(site_axes), key=lambda axis: shape[axis])
    n_bands = 2 * max(1, round(shape[longest] / (2 * _BAND_WIDTH)))
    centres = lax.broadcasted_iota(jnp.float32, shape, longest) + 0.5
    band = (centres * (n_bands / shape[longest])).astype(jnp.int32)
    return band % 2 == 1
