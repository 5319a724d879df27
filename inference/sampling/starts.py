"""Where chains begin."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from mixedstate.arrays import Shape, cast
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.sampling.layout import numbered
from mixedstate.model import AutoModel
from mixedstate.noise import Noise, Words

Start = Literal["half", "atoms", "continuous"]
STARTS = ("half", "atoms", "continuous")
_BAND = 32


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def initial_fields(
    seed: Words, model: AutoModel, shape: Shape, kind: Start, dtype: str
) -> Array:
    """Fields of shape (chain, *sites): on the reference atom, continuous, or half of each.

    The halves alternate in bands. Flat fronts favour neither phase of a model that has two, so the
    stable one advances, and it has no further to go on a large lattice than on a small one.
    For a finite family the opposite starts are the first and last labels, and "half" is random.
    """
    family, noise = model.family, Noise(seed, numbered(shape), dtype)
    alpha = cast(model, dtype).natural_parameters().alpha
    theta = tuple(alpha.get(u, jnp.zeros((), dtype)) for u in range(len(family.names)))
    if isinstance(family, AbstractFinite) and kind != "half":
        label = 0 if kind == "atoms" else family.n_labels - 1
        allowed = family.logits(theta)[label] > -jnp.inf
        return jnp.where(allowed, label, family.sample(noise, theta))
    if not isinstance(family, MixedState):
        return family.sample(noise, theta).astype(dtype)
    values = family.continuous.sample(noise, theta[len(family.atoms) :]).astype(dtype)
    if kind == "half":
        axis = max(range(1, len(shape)), key=lambda a: (shape[a], a))
        bands = 2 * max(1, round(shape[axis] / (2 * _BAND)))
        band = (jax.lax.broadcasted_iota(jnp.float32, shape, axis) + 0.5) * (
            bands / shape[axis]
        )
        return jnp.where(
            family.per_event(band.astype(jnp.int32) % 2 == 1), values, family.vacant
        )
    return values if kind == "continuous" else jnp.full_like(values, family.vacant)
