"""Simulation that holds the share of atoms at a given value."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from mixedstate.arrays import Numeric, is_traced
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.inference.sampling.chains import AbstractChains, Sampler
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.model import AutoModel
from mixedstate.noise import Words

HELD_SWEEPS = 1000


def check_share(model: AutoModel, engine: Sampler, share: Numeric) -> None:
    """Raise unless the share can be held."""
    if not isinstance(model.family, MixedState) or not isinstance(engine, Gibbs):
        raise ModelError("atom_share needs a MixedState family and the Gibbs engine")
    if not is_traced(share) and not 0 < share < 1:
        raise DataError(
            f"the share of atoms must lie strictly between 0 and 1, not {share}"
        )


class HeldChains(AbstractChains):
    """Gibbs chains whose α of `s` is steered, sweep by sweep, to keep the share of atoms on target.

    Only that one parameter moves, so on a large field this samples the model given its number of atoms.
    """

    gibbs: GibbsChains
    share: Array
    atoms: Array
    settled: Array
    tilt: Array

    @classmethod
    def of(cls, chains: AbstractChains, share: Numeric) -> "HeldChains":
        """Start steering."""
        assert isinstance(chains, GibbsChains)
        zero = jnp.zeros(len(fields := chains.fields()), fields.dtype)
        return cls(chains, jnp.asarray(share, fields.dtype), _atoms(chains), zero, zero)

    @property
    def model(self) -> AutoModel:
        return self.gibbs.model

    def fields(self) -> Array:
        return self.gibbs.fields()

    def sweep(self, seed: Words) -> Self:
        gibbs, mask = self.gibbs.sweep(seed, tilt=self.tilt), self.model.graph.mask
        atoms, dtype = _atoms(gibbs), self.tilt.dtype
        sites = atoms.shape[1] if mask is None else mask.sum().astype(dtype)
        excess = (
            atoms.sum(1).astype(dtype) - (atoms.shape[1] - sites) - self.share * sites
        )
        # Half the sites that flipped is how many more would per unit of tilt, so this push would cancel
        # the excess in one sweep. Part of it acts at once, and a smaller part builds up.
        push = jnp.clip(
            excess / ((atoms != self.atoms).sum(1).astype(dtype) / 2 + 2), -3, 3
        )
        settled = self.settled + 0.1 * push
        return type(self)(gibbs, self.share, atoms, settled, settled + 0.4 * push)


def _atoms(chains: GibbsChains) -> Array:
    assert isinstance(chains.model.family, MixedState)
    fields = chains.fields()
    return jnp.reshape(chains.model.family.is_atom(fields), (len(fields), -1))
