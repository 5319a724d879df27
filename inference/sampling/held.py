"""Simulation that holds the share of atoms at a given value."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import Numeric, is_traced
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.inference.sampling.chains import AbstractChains, Sampler
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.model import AutoModel
from mixedstate.noise import Words


@dataclasses.dataclass(frozen=True)
class Steering:
    """The proportional–integral controller that holds a share of atoms.

    After each sweep, a Newton step gives the shift in the α of `s` that would cancel
    the excess of atoms: excess / (flips / 2 + damping). Here `flips` counts the sites
    that moved on or off an atom, and half of it estimates how many atoms a unit shift
    removes.

    Args:
        sweeps: How many sweeps run if `sample` is given no number.
        proportional_gain: The share of the step that acts on the next sweep alone.
        integral_gain: The share that is kept for all later sweeps.
        damping: It keeps the step small when few sites flip.
        max_step: The largest step in either direction.
    """

    sweeps: int = 1000
    proportional_gain: float = 0.4
    integral_gain: float = 0.1
    damping: float = 2.0
    max_step: float = 3.0


def check_share(model: AutoModel, engine: Sampler, share: Numeric) -> None:
    """Raise unless the share can be held."""
    if not isinstance(model.family, MixedState) or not isinstance(engine, Gibbs):
        raise ModelError("atom_share needs a MixedState family and the Gibbs engine")
    if not is_traced(share) and not 0 < share < 1:
        raise DataError(
            f"the share of atoms must lie strictly between 0 and 1, not {share}"
        )


class HeldChains(AbstractChains):
    """Gibbs chains whose α of `s` is steered to keep the share of atoms on target.

    Only that one parameter moves, so on a large field this samples the model given its
    number of atoms.

    Attributes:
        share: The target.
        on_atom: Which sites were on an atom after the last sweep.
        integral: The lasting part of the shift.
        alpha_shift: The shift for the next sweep.
    """

    gibbs: GibbsChains
    share: Float[Array, ""]
    on_atom: Bool[Array, "chains sites"]
    integral: Float[Array, " chains"]
    alpha_shift: Float[Array, " chains"]
    steering: Steering = eqx.field(static=True)

    @classmethod
    def of(
        cls, chains: AbstractChains, share: Numeric, steering: Steering
    ) -> "HeldChains":
        """Start steering some Gibbs chains."""
        assert isinstance(chains, GibbsChains)
        fields = chains.fields()
        zeros = jnp.zeros(len(fields), fields.dtype)
        target = jnp.asarray(share, fields.dtype)
        return cls(chains, target, _on_atom(chains), zeros, zeros, steering)

    @property
    def model(self) -> AutoModel:
        return self.gibbs.model

    def fields(self) -> Float[Array, "chains *field"]:
        return self.gibbs.fields()

    def sweep(self, seed: Words) -> "HeldChains":
        steering = self.steering
        gibbs = self.gibbs.sweep(seed, alpha_shift=self.alpha_shift)
        on_atom = _on_atom(gibbs)

        flips = (on_atom != self.on_atom).sum(1).astype(self.share.dtype)
        step = self._excess(on_atom) / (flips / 2 + steering.damping)
        step = jnp.clip(step, -steering.max_step, steering.max_step)
        integral = self.integral + steering.integral_gain * step
        alpha_shift = integral + steering.proportional_gain * step
        return HeldChains(gibbs, self.share, on_atom, integral, alpha_shift, steering)

    def _excess(self, on_atom: Bool[Array, "chains sites"]) -> Float[Array, " chains"]:
        """How many more atoms each chain has than its target."""
        dtype = self.share.dtype
        n_sites = on_atom.shape[1]
        n_atoms = on_atom.sum(1).astype(dtype)
        mask = self.model.graph.mask
        if mask is None:
            return n_atoms - self.share * n_sites
        # Absent sites hold the reference atom, and do not count.
        n_existing = jnp.sum(mask).astype(dtype)
        return n_atoms - (n_sites - n_existing) - self.share * n_existing


def _on_atom(chains: GibbsChains) -> Bool[Array, "chains sites"]:
    family = chains.model.family
    assert isinstance(family, MixedState)
    fields = chains.fields()
    return jnp.reshape(family.is_atom(fields), (len(fields), -1))
