"""What simulations of a fit are held to."""

import equinox as eqx
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import AnyArray, Host


class Target(eqx.Module):
    """The statistics of the data that a model was fitted to.

    Attributes:
        means: The mean of each of the family's statistics. With many replicates on
            fixed sites, each site has its own.
        taper: Λ, if the model was fitted with −(N/2)(t̄ − means)ᵀΛ(t̄ − means) added to
            its log density, where t̄ is the mean of the statistics over N sites.
    """

    means: Float[AnyArray, "statistics *sites"]
    taper: Float[AnyArray, "statistics statistics"] | None = None

    @property
    def by_site(self) -> bool:
        """Whether each site has its own means."""
        return np.ndim(self.means) > 1

    @property
    def pooled_means(self) -> Float[Host, " statistics"]:
        """The means over all the sites."""
        by_site = np.asarray(self.means, float).reshape(len(self.means), -1)
        return np.asarray(by_site.mean(axis=1))
