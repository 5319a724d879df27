"""What a fit takes from its data besides the terms' values."""

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host, Observations, as_numbers, is_traced
from mixedstate.errors import ModelError
from mixedstate.fields import Fields
from mixedstate.inference.restriction import host_statistics
from mixedstate.model import AutoModel
from mixedstate.target import Target

# Sites have their own targets if they are no more than this many, and each is seen in
# this many replicates on average.
_MOST_SITES = 2**12
_LEAST_REPLICATES = 30
# Statistics are taken for about this many sites at a time, which bounds the memory.
_BATCH_SITES = 2**20


def calibrated(model: AutoModel, x: Observations) -> AutoModel:
    """The model, with any transform that is learnt from data set from this data."""
    if model.family.is_calibrated:
        return model
    if is_traced(x):
        raise ModelError(
            "under jit a transform cannot be learnt from the data; build it "
            "beforehand, as with NormalScore.of(data)"
        )
    family = model.family.calibrated(as_numbers(x))
    return model.replace(family=family)


def suits_site_targets(model: AutoModel, fields: Fields) -> bool:
    """Whether the data is a long record at a few fixed sites, such as gauges."""
    if model.shape is None or np.prod(fields.shape) > _MOST_SITES:
        return False
    return len(fields.values) >= _LEAST_REPLICATES


def target_of(model: AutoModel, fields: Fields) -> Target:
    """The mean statistics of the observed sites."""
    weights = np.asarray(fields.observed, float)
    if fields.weights is not None:
        weights = weights * np.asarray(fields.weights)
    totals = _totals_by_site(model, np.asarray(fields.values), weights)
    counts = weights.sum(axis=0)
    pooled = totals.reshape(len(totals), -1).sum(axis=1) / counts.sum()
    if not suits_site_targets(model, fields):
        return Target(pooled)
    # One pooled reading stands in at a site that has none.
    pooled = pooled.reshape(-1, *[1] * counts.ndim)
    return Target((totals + pooled) / (counts + 1))


def _totals_by_site(
    model: AutoModel, values: Host, weights: Float[Host, "replicates *sites"]
) -> Float[Host, "statistics *sites"]:
    family = model.family
    step = max(_BATCH_SITES // weights[0].size, 1)
    totals = np.zeros((*weights.shape[1:], len(family.names)))
    for first in range(0, len(values), step):
        batch = slice(first, first + step)
        flat = host_statistics(family, values[batch].reshape(-1, *family.event_shape))
        statistics = flat.reshape(*weights[batch].shape, -1)
        totals += np.sum(weights[batch][..., None] * statistics, axis=0)
    return np.moveaxis(totals, -1, 0)
