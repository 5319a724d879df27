"""Classes that score a motion map pixel by pixel, each with one auto-model."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float

from mixedstate import inference
from mixedstate.arrays import Host
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.families.mixed_gaussian import MixedGaussianLaw
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel
from mixedstate.models.motion_texture.motion import Image
from mixedstate.models.motion_texture.settings import Energy

# Stands for an infinite log ratio. It is finite so that every site keeps some label.
_CERTAIN = 1e3
# The tori on which a model's log Z, and its share of zeros, are simulated.
_PARTITION_SHAPE = (28, 28)
_SAMPLE_SHAPE = (128, 128)

_conditional_log_prob = jax.jit(AutoModel.conditional_log_prob)
_site_potentials = jax.jit(AutoModel.site_potentials)
_edge_potentials = jax.jit(AutoModel.edge_potentials)


def lattice_of(model: AutoModel) -> Lattice:
    """The lattice of a model of motion maps."""
    if not isinstance(model, AutoModel):
        raise ModelError(f"a class's model must be an AutoModel, not {model!r}")
    if not isinstance(model.graph, Lattice) or model.graph.ndim != 2:
        raise ModelError("class models must be on a 2-D lattice")
    return model.graph


@dataclasses.dataclass(frozen=True, eq=False)
class PixelClass:
    """One texture.

    Attributes:
        model: Its model, which may not be fitted yet.
        zeros: Its share of zeros, if that was measured and the model has an atom.
        still: Whether its motion is zero everywhere. No values of a model say that, so
            `model` then only serves to start the next fit.
    """

    model: AutoModel
    zeros: float | None = None
    still: bool = False

    @property
    def has_atom(self) -> bool:
        """Whether the model gives zero a probability, and not only a density."""
        return isinstance(self.model.family, MixedState)

    @property
    def ready(self) -> bool:
        """Whether the class can score a map."""
        return self.still or all(term.value is not None for term in self.model.terms)

    def refitted(
        self,
        x: Float[Host, "*maps rows cols"],
        region: Bool[Host, "rows cols"],
        energy: Energy,
    ) -> "PixelClass":
        """The class that fits a region of one map, or of several."""
        values = x[..., region]
        if values.size < energy.fewest_sites:
            return self
        zeros = None
        if self.has_atom:
            zeros = float(MixedGaussianLaw.of(values).rho)
        if not values.any():
            return PixelClass(self.model, zeros, still=True)
        fitted = inference.fit(self.model, x, mask=region, ridge=energy.ridge)
        return PixelClass(fitted.model, zeros)

    def log_scores(self, x: Image, form: str) -> Image:
        """What each site adds to the log likelihood, apart from the joint's edges."""
        if self.still:
            # Zero is certain. Beside the densities of models with no atom, that wins.
            at_zero = 0.0 if self.has_atom else _CERTAIN
            return np.where(x == 0, np.float32(at_zero), np.float32(-_CERTAIN))
        if form == "conditional":
            return np.asarray(_conditional_log_prob(self.model, x))
        potentials = np.asarray(_site_potentials(self.model, x))
        if form == "published" and self.has_atom:
            log_normaliser = -math.log(self._share_of_zeros)
        else:
            log_normaliser = self._log_partition_per_site
        return np.asarray(-potentials - log_normaliser)

    @property
    def _on_torus(self) -> AutoModel:
        return self.model.on(Lattice(lattice_of(self.model).offsets, periodic=True))

    @functools.cached_property
    def _share_of_zeros(self) -> float:
        if self.zeros is not None:
            return self.zeros
        key = jax.random.key(0)
        draw = inference.sample(key, self._on_torus, _SAMPLE_SHAPE, sweeps=500)
        return float(MixedGaussianLaw.of(draw).rho)

    @functools.cached_property
    def _log_partition_per_site(self) -> float:
        engine = inference.ThermodynamicIntegration(nodes=15, updates=2**24)
        total = inference.log_partition(self._on_torus, _PARTITION_SHAPE, engine=engine)
        return float(total.value) / math.prod(_PARTITION_SHAPE)


@dataclasses.dataclass(frozen=True, eq=False)
class PixelClasses:
    """The classes of `inference.alternate` for one motion map.

    Attributes:
        members: The textures.
        energy: How they are scored and fitted.
        known: Whether their models were given, and so are never refitted.
    """

    members: tuple[PixelClass, ...]
    energy: Energy
    known: bool = False

    @classmethod
    def unfitted(
        cls, template: AutoModel, count: int, energy: Energy
    ) -> "PixelClasses":
        """Classes that are yet to be fitted to their regions."""
        return cls((PixelClass(template),) * count, energy)

    @classmethod
    def of(cls, models: Sequence[AutoModel | None], energy: Energy) -> "PixelClasses":
        """Known classes. None stands for a still one, and not all may be None."""
        any_model = next(model for model in models if model is not None)
        members = []
        for model in models:
            if model is None:
                members.append(PixelClass(any_model, still=True))
            else:
                members.append(PixelClass(model))
        return cls(tuple(members), energy, known=True)

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return len(self.members)

    @property
    def graph(self) -> Lattice:
        """The graph of the labels: the first model's offsets, with a free boundary."""
        return Lattice(lattice_of(self.members[0].model).offsets)

    def refitted(
        self, x: Image, weights: Float[Host, "classes rows cols"]
    ) -> "PixelClasses":
        """The classes, each fitted to the sites that more probably than not are its."""
        if self.known:
            return self
        members = [
            member.refitted(x, weight > 0.5, self.energy)
            for member, weight in zip(self.members, weights)
        ]
        return PixelClasses(tuple(members), self.energy)

    def log_scores(self, x: Image) -> Float[Host, "classes rows cols"]:
        """The score of each site under each class; −∞ for a class with no model yet."""
        ready = [k for k, member in enumerate(self.members) if member.ready]
        if not ready:
            raise DataError(
                f"no region has the {self.energy.fewest_sites} pixels that a fit needs"
            )
        form = self.energy.form
        own = np.array([self.members[k].log_scores(x, form) for k in ready])
        if form == "conditional":
            own += self._marginal_scores(x, ready)
            own = np.maximum(own, own.max(0) - self.energy.most_cost)
        scores = np.full((self.n_classes, *x.shape), -np.inf, np.float32)
        scores[ready] = own
        return scores

    def _marginal_scores(self, x: Image, ready: list[int]) -> Host:
        """The weighted log probability of being zero or not, if all have measured it.

        A model with two phases explains a patch of zeros as well as a still class does,
        but its share of zeros does not.
        """
        shares = [self.members[k].zeros for k in ready]
        if None in shares:
            return np.zeros((), np.float32)
        zeros = np.array(shares, np.float32)[:, None, None]
        log_probs = np.where(x == 0, np.log(zeros), np.log1p(-zeros))
        return self.energy.marginal_weight * log_probs

    def coupling(self, x: Image) -> float | Float[Host, "offsets rows cols classes"]:
        """What neighbours gain by agreeing. The joint forms add the class's edges."""
        if self.energy.form == "conditional":
            return float(self.energy.smoothness)
        shape = (len(self.graph.offsets), *x.shape, self.n_classes)
        gains = np.full(shape, self.energy.smoothness, np.float32)
        for k, member in enumerate(self.members):
            if member.ready and not member.still:
                gains[..., k] -= np.asarray(_edge_potentials(member.model, x))
        return gains
