"""Residuals that are uniform under the model, whatever its family."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate.arrays import Data, Observations, detached
from mixedstate.fields import check_fields, for_each_replicate, labelled_like_data
from mixedstate.inference import site_laws
from mixedstate.inference.structure import require_auto_model
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.noise import generator, key_words

# Residuals stay this far inside (0, 1), so that their normal scores are finite.
_NEAREST = 1e-15


def residuals(
    key: PRNGKeyArray, model: AutoModel, x: Observations, *, mask: Data | None = None
) -> Any:
    """Each value's place in its law given the other sites, as a number from 0 to 1.

    That is the conditional distribution function at the value, drawn uniformly across
    the step of an atom or a count. Under the model, each residual is uniform, and those
    of sites that are not neighbours are independent. `plot.residuals` shows them.

    Args:
        key: A JAX random key.
        model: A model with all its values set.
        x: The data. Leading axes are replicates, and NaN is missing.
        mask: True at the sites that exist.

    Returns:
        An array like `x`, with its labels if it has any. It is NaN where a site or a
        neighbour is missing, and where a lag is unknown.

    Example:
        >>> import jax
        >>> import mixedstate as ms
        >>> from mixedstate import inference
        >>> terms = [ms.SiteTerm("b", "-x^2", 0.5)]
        >>> normal = ms.AutoModel(ms.Gaussian(), ms.Lattice([1]), terms)
        >>> inference.residuals(jax.random.key(0), normal, [0, 1.96]).round(3).tolist()
        [0.5, 0.975]
    """
    require_auto_model(model, "residuals")
    site_laws.require_scalars(model.family, "residuals")
    model.require_values()
    with on_host(residuals, (key, model, x)):
        regression, fields = for_each_replicate(model, check_fields(model, x, mask))
        regression = regression.explicit(fields.shape, fields.present)
        known = np.asarray(fields.conditional_weights(model.graph))
        with jax.enable_x64(True):
            values = np.asarray(fields.values, float)
            below, at = jax.device_get(_steps(detached(regression), values, known))
        uniform = generator(key_words(key)).uniform(size=below.shape)
    found = np.where(
        known, np.clip(below + uniform * at, _NEAREST, 1 - _NEAREST), np.nan
    )
    return labelled_like_data(model, x, found.reshape(*fields.batch, *fields.shape))


@jax.jit
def _steps(
    model: AutoModel, values: Float[Array, "replicates *sites"], known: Array
) -> tuple[Array, Array]:
    family = model.family
    natural = model.natural_parameters()
    theta = natural.conditional(model.graph, family.site_statistics(values))
    # The other sites take a harmless law, so that no sampler loops on them.
    valid = tuple(
        jnp.where(known, theta.get(u, 0.0), typical).astype(values.dtype)
        for u, typical in enumerate(family.typical())
    )
    return site_laws.distribution_function(family, valid, values)
