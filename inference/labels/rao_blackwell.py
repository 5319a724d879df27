"""Marginals by simulation."""

import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate.arrays import Data, Shape, default_key
from mixedstate.inference.budget import Budget
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.local import site_laws
from mixedstate.inference.replicates import standard_error
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Marginals
from mixedstate.inference.sampling.averages import averages
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.model import AutoModel

_CHAINS = Budget(sites=2**16, least=8, most=64)


@dataclasses.dataclass(frozen=True)
class RaoBlackwell:
    """Marginals as the mean of each site's conditional law over a sampler's draws.

    Args:
        sampler: The engine that draws. By default it is that of `sample`.
        draws: How many successive fields of each chain are averaged.
        chains: How many independent chains run: 8 to 64 by default. Their scatter
            gives the error.
    """

    sampler: Sampler | None = None
    draws: int = 400
    chains: Budget = _CHAINS
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def marginals(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: Data | None = None,
    ) -> Marginals:
        """The averages. `init` is the `state` of an earlier result."""
        n_chains = self.chains.count(shape)
        recorded = averages(
            default_key(key),
            model,
            shape,
            _conditional_laws,
            chains=n_chains,
            draws=self.draws,
            init="half" if init is None else init,
            engine=self.sampler,
        )
        probabilities, means = recorded.values
        # An event that no chain saw may still have a chance of about one in all draws.
        unseen = existing(model, shape)[..., None] / (n_chains * self.draws)
        return Marginals(
            probabilities.mean(0),
            means.mean(0),
            stderr=np.hypot(standard_error(probabilities), unseen),
            state=recorded.state,
            steps=recorded.sweeps,
        )


def _conditional_laws(
    model: AutoModel, fields: Float[Array, "chains *field"]
) -> tuple[Array, Array]:
    theta = model.conditionals(fields)
    return site_laws(model, theta, np.shape(theta[0]))
