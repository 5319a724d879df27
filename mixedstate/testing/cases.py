"""Small instances of a model, on which laws can be checked against the oracle."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from hypothesis import strategies as st
from jaxtyping import Bool, Float, Integer

from mixedstate import limits
from mixedstate.arrays import Host, Shape, detached
from mixedstate.errors import ConvergenceError, ModelError, NotIntegrableError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.exact.engine import Exact
from mixedstate.inference.exact.solution import Solved
from mixedstate.inference.restriction import Restriction, existing, host_statistics
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.sample import sample
from mixedstate.inference.structure import require_one_field
from mixedstate.model import AutoModel
from mixedstate.testing import strategies
from mixedstate.testing.laws import Broken, NotApplicable, require_mean

_MAX_SITES = 1024
"""The laws use dense matrices over the sites, so a model may have only this many."""
_PATCH_SITES = 9
_PATCH_BITS = 16
"""A patch has at most that many sites, and fewer than 2¹⁶ configurations."""
_PATCH_DRAWS = 2**14
_PATCH_VALUES = 2**20
"""A patch has at most that many draws, which hold at most this many values in all."""


class ModelCase(NamedTuple):
    """A model with values, and a seed for its fields."""

    model: AutoModel
    shape: Shape
    seed: int

    def fields(self, count: int) -> Float[Host, "fields sites *event"]:
        """Arbitrary fields, with their sites flattened."""
        drawn = strategies.random_fields(self.model, self.shape, count, self.seed)
        return drawn.reshape(count, -1, *self.model.family.event_shape)

    def shaped(self, flat: Float[Host, "fields ..."]) -> Float[Host, "fields ..."]:
        """Flattened fields in the shape of the sites."""
        return flat.reshape(len(flat), *self.shape, *self.model.family.event_shape)

    def neighbours(self) -> Bool[Host, "sites sites"]:
        """The adjacency matrix."""
        return np.asarray(self.model.graph.adjacency(self.shape).toarray() > 0)

    def sites(self, count: int) -> Integer[Host, " chosen"]:
        """A tightly connected set of that many sites, or of all if there are fewer."""
        rng = np.random.default_rng(self.seed)
        neighbours = self.neighbours()
        numbers = np.flatnonzero(existing(self.model, self.shape))
        candidates = rng.permutation(numbers).tolist()
        chosen: list[int] = []
        # Start at any site with a neighbour, then add the one with most links so far.
        while candidates and len(chosen) < count:
            if chosen:
                scores = neighbours[np.ix_(candidates, chosen)].sum(1)
            else:
                scores = neighbours[candidates].any(1)
            chosen.append(candidates.pop(int(np.argmax(scores))))
        return np.array(chosen, int)

    def __repr__(self) -> str:
        return f"{self.model!r}\nshape {self.shape}, seed {self.seed}"


def cases(
    model: AutoModel,
    shape: Sequence[int] | None,
    nearness: float = 0.98,
    strong: bool | None = None,
) -> st.SearchStrategy[ModelCase]:
    """The model on a small shape, with values drawn for its unset terms.

    The other arguments are those of `strategies.parameters`.
    """
    if not isinstance(model, AutoModel):
        raise ModelError(f"the checks take an AutoModel, not {model!r}")
    require_one_field(model, "a check")
    model.graph.require_joint("a check of the laws")
    sites = model.resolve_shape(shape or strategies.small_shape(model))
    what = "sites for a check (build the same model on a small graph)"
    limits.require(math.prod(sites), _MAX_SITES, what)
    models = strategies.parameters(
        detached(model), sites, nearness=nearness, strong=strong
    )
    return st.builds(ModelCase, models, st.just(sites), strategies.seeds)


def oracle_sites(family: AbstractFamily, most: int, bits: int) -> int:
    """How many sites the oracle solves quickly: under 2^bits states, up to `most`."""
    n_states = family.n_labels if isinstance(family, AbstractFinite) else 2
    # The hundredth makes the bound strict, and keeps it finite for a single label.
    affordable = int(bits / math.log2(n_states + 0.01))
    return min(most, affordable, Exact.site_limit(family))


def solved(case: ModelCase, law: Restriction) -> Solved:
    """The oracle's answer.

    A model that it finds divergent breaks the law only if it was called integrable.
    """
    try:
        return Exact().solve(law)
    except NotIntegrableError as error:
        if case.model.integrability(case.shape):
            raise Broken(f"The family's conditions hold, yet {error}.") from error
        raise NotApplicable from error
    except ConvergenceError as error:
        raise NotApplicable from error


class Patch(NamedTuple):
    """A few free sites in a clamped field, by which the oracle judges any model.

    Attributes:
        case: The model and the seed.
        free: Which sites are free.
        law: Their law, given the rest.
        truth: The oracle's solution of that law.
        draws: Copies of the field, whose free sites are independent exact draws.
    """

    case: ModelCase
    free: Bool[Host, " sites"]
    law: Restriction
    truth: Solved
    draws: Float[Host, "draws sites *event"]

    @classmethod
    def of(cls, case: ModelCase) -> "Patch":
        """A patch of as many sites as the oracle takes quickly."""
        field = case.fields(1)
        n_sites = field.shape[1]
        n_free = oracle_sites(case.model.family, _PATCH_SITES, _PATCH_BITS)
        free = np.isin(np.arange(n_sites), case.sites(n_free))
        law = Restriction.of(
            case.model, case.shaped(field), free.reshape(1, *case.shape)
        )
        truth = solved(case, law)
        n_draws = min(_PATCH_DRAWS, _PATCH_VALUES // n_sites)
        draws = np.repeat(field, n_draws, axis=0)
        draws[:, free] = truth.draw(np.random.default_rng(case.seed), n_draws)
        return cls(case, free, law, truth, draws)

    def require_kept_by(
        self,
        engine: Sampler,
        sweeps: int,
        start: Float[Host, "draws sites *event"] | None = None,
    ) -> None:
        """Run a sampler, by default from the exact draws, and check its moments."""
        case = self.case
        family = case.model.family
        if start is None:
            start = self.draws
        fields = sample(
            jax.random.key(case.seed),
            case.model,
            sweeps=sweeps,
            init=case.shaped(start),
            clamp=~self.free.reshape(case.shape),
            engine=engine,
        )
        values = np.asarray(fields, float).reshape(self.draws.shape)[:, self.free]
        flat = host_statistics(family, values.reshape(-1, *family.event_shape))
        # The axes are (draw, free site, statistic).
        statistics = flat.reshape(*values.shape[:2], -1)

        what = f"The mean over (site, statistic of {family.names})"
        sizes = sizes_off_atoms(family, self.truth.means)
        require_mean(what, statistics, self.truth.means, sizes)
        numbers = np.flatnonzero(self.free)
        for (i, j), expected in zip(self.law.pairs, self.truth.products):
            sites = f"sites {numbers[i]} and {numbers[j]}"
            products = statistics[:, i, :, None] * statistics[:, j, None]
            what = f"The mean product of {family.names} at {sites}"
            require_mean(what, products, expected, np.outer(sizes[i], sizes[j]))


def sizes_off_atoms(
    family: AbstractFamily, means: Float[Host, "sites statistics"]
) -> Float[Host, "sites statistics"]:
    """The size of each statistic's mean given that its site is off atoms, from 1 up."""
    if not isinstance(family, MixedState):
        return np.ones_like(means)
    chances = np.maximum(means[:, [family.index("s")]], np.finfo(float).tiny)
    is_indicator = np.isin(family.names, family.indicators)
    return np.where(is_indicator, 1, np.maximum(np.abs(means) / chances, 1))
