"""Whether a fitted model, left alone, comes to the statistics of its data."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mixedstate.arrays import Shape
from mixedstate.errors import ConvergenceError
from mixedstate.inference.budget import Budget
from mixedstate.inference.restriction import existing
from mixedstate.inference.sampling.chains import statistic_totals
from mixedstate.inference.sampling.sample import trace
from mixedstate.inference.sampling.starts import Start
from mixedstate.model import AutoModel
from mixedstate.target import Target

_CHAINS = Budget(sites=2**14, least=1, most=64)
_SWEEPS = 400
_DRAWS = 20
_THIN = 10
# A share may be off by this much, and the size of the values by this share of itself,
# besides so many standard deviations of one field's.
_SHARE_TOLERANCE = 0.03
_SIZE_TOLERANCE = 0.2
_SPREADS = 1.0


def holds_by_itself(
    key: PRNGKeyArray, model: AutoModel, shape: Shape, target: Target
) -> bool:
    """Whether chains reach the target, both from all atoms and from none."""
    if model.integrability(shape).failures:
        return False
    family = model.family
    means = target.pooled_means
    allowed = np.where(
        np.isin(family.names, family.indicators), _SHARE_TOLERANCE, np.inf
    )
    is_size = np.isin(family.names, family.positive)
    allowed = np.where(is_size, _SIZE_TOLERANCE * np.abs(means), allowed)
    starts: tuple[Start, ...] = ("atoms", "continuous")
    for start, own_key in zip(starts, jax.random.split(key)):
        try:
            totals = trace(
                own_key,
                model,
                shape,
                draws=_DRAWS,
                observe=statistic_totals,
                sweeps=_SWEEPS,
                chains=_CHAINS.count(shape),
                thin=_THIN,
                init=start,
            ).values
        except ConvergenceError:
            return False
        found = np.asarray(totals, float) / existing(model, shape).sum()
        spreads = found.std(axis=1).mean(axis=0)
        if (np.abs(found.mean((0, 1)) - means) > allowed + _SPREADS * spreads).any():
            return False
    return True
