"""The engines for full and block-conditional likelihoods."""

import dataclasses
import math
from typing import ClassVar

from jaxtyping import PRNGKeyArray

from mixedstate.arrays import default_key
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import Fields
from mixedstate.inference.fitting import blocks
from mixedstate.inference.fitting.approximation import Run
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.held import LEAST_HELD_SITES
from mixedstate.model import AutoModel
from mixedstate.noise import generator, key_words
from mixedstate.target import Target

_METHOD = "Monte Carlo likelihood"


@dataclasses.dataclass(frozen=True)
class MaximumLikelihood:
    """Monte Carlo maximum likelihood, whose simulations match the data's statistics.

    A model that is only roughly true often matches them just in an unstable state, and
    leaves that from a cold start. On fields of 256 sites or more it is then tapered, as
    the fit's `method` says. A tapered model is drawn with `simulate`, and need not be
    integrable by itself.

    It takes 300 steps by default. Standard errors include the Monte Carlo error.

    Args:
        sweeps: Gibbs sweeps between steps.
        tapered_sweeps: The same with a taper, under which chains mix faster.
        taper: True or False, to make the choice yourself.
    """

    sweeps: int = 10
    tapered_sweeps: int = 4
    taper: bool | None = None
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: PRNGKeyArray | None,
    ) -> Fit:
        """Fit checked data."""
        _require_simulable(self, model, fields, settings)
        # A taper holds all the replicates to one mean, through the terms' statistics.
        can_taper = not model.replicates and not model.centred
        if self.taper and not can_taper:
            raise ModelError(
                "a model that is centred, or that varies by replicate, has no taper"
            )
        run = Run(model, fields, settings, default_key(key))
        if self.taper:
            return run.tapered(self.tapered_sweeps)
        whole = blocks.whole(model, fields)
        is_small = math.prod(fields.shape) < LEAST_HELD_SITES
        if self.taper is False or is_small or not can_taper:
            return run.plain(whole, self.sweeps, _METHOD)

        # The quick fit tells which of the two is likely to be needed.
        if run.holds_by_itself(run.pseudo_model):
            fitted = run.plain(whole, self.sweeps, _METHOD)
            if run.holds_by_itself(fitted.model):
                return fitted
        fitted = run.tapered(self.tapered_sweeps)
        if run.holds_by_itself(fitted.model):
            return fitted.replace(method=_METHOD, target=Target(run.target.means))
        return fitted


@dataclasses.dataclass(frozen=True)
class BlockLikelihood:
    """Maximises the probability of blocks of sites given their rims.

    Where the model is only roughly true, this fits the scale of the blocks, and so
    fills gaps of that size better than pseudo-likelihood does. A field no larger than
    a block gets the full likelihood. It takes 300 steps by default.

    Args:
        sites: The number of sites in a block.
        blocks: The most blocks that are taken from a lattice.
        sweeps: Gibbs sweeps between steps.
    """

    sites: int = 256
    blocks: int = 256
    sweeps: int = 20
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: PRNGKeyArray | None,
    ) -> Fit:
        """Fit checked data."""
        if min(self.sites, self.blocks, self.sweeps) < 1:
            raise DataError(f"the settings of {self} must be at least 1")
        _require_simulable(self, model, fields, settings)
        key = default_key(key)
        rng = generator(key_words(key))
        chosen = blocks.cut(model, fields, self.sites, self.blocks, rng)
        run = Run(model, fields, settings, key)
        return run.plain(chosen, self.sweeps, "block likelihood")


def _require_simulable(
    engine: object, model: AutoModel, fields: Fields, settings: Settings
) -> None:
    name = type(engine).__name__
    model.graph.require_joint(name)
    if fields.weights is not None:
        raise ModelError(f"{name} cannot weight single sites; use mask=")
    settings.require_no_loss_needed(name)
