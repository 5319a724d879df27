"""Small instances of a model, on which laws can be checked against the oracle."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from hypothesis import strategies as st

from mixedstate import limits
from mixedstate.arrays import Host, Shape, detached
from mixedstate.errors import ConvergenceError, ModelError, NotIntegrableError
from mixedstate.inference.exact.engine import Exact
from mixedstate.inference.exact.solution import Solved
from mixedstate.inference.restriction import Restriction, existing, host_statistics
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.sample import sample
from mixedstate.model import AutoModel
from mixedstate.testing import strategies
from mixedstate.testing.laws import Broken, NotApplicable, require_mean

_SITES = 1024
_PATCH = 9


class ModelCase(NamedTuple):
    """A model with values, and a seed for its fields."""

    model: AutoModel
    shape: Shape
    seed: int

    def fields(self, count: int) -> Host:
        """Arbitrary fields with axes (field, site, *event)."""
        drawn = strategies.random_fields(self.model, self.shape, count, self.seed)
        return drawn.reshape(count, -1, *self.model.family.event_shape)

    def shaped(self, flat: Host) -> Host:
        """Flat fields in the shape of the sites."""
        return flat.reshape(len(flat), *self.shape, *self.model.family.event_shape)

    def neighbours(self) -> Host:
        """The adjacency matrix."""
        return np.asarray(self.model.graph.adjacency(self.shape).toarray() > 0)

    def sites(self, count: int) -> Host:
        """A tightly connected set of that many sites, or of all if there are fewer."""
        rng, near = np.random.default_rng(self.seed), self.neighbours()
        left, chosen = (
            rng.permutation(np.flatnonzero(existing(self.model, self.shape))).tolist(),
            list[int](),
        )
        while left and len(chosen) < count:
            chosen.append(
                left.pop(
                    int(
                        np.argmax(
                            near[np.ix_(left, chosen)].sum(1)
                            if chosen
                            else near[left].any(1)
                        )
                    )
                )
            )
        return np.array(chosen)

    def __repr__(self) -> str:
        return f"{self.model!r}\nshape {self.shape}, seed {self.seed}"


def cases(
    model: AutoModel, shape: Sequence[int] | None, nearness: float = 0.98
) -> st.SearchStrategy[ModelCase]:
    """The model on a small shape, with values drawn for its unset terms."""
    if not isinstance(model, AutoModel):
        raise ModelError(f"the checks take an AutoModel, not {model!r}")
    sites = model.resolve_shape(shape or strategies.small_shape(model))
    limits.require(
        math.prod(sites),
        _SITES,
        "sites for a check (build the same model on a small graph)",
    )
    return st.builds(
        ModelCase,
        strategies.parameters(detached(model), sites, nearness=nearness),
        st.just(sites),
        strategies.seeds,
    )


def solved(case: ModelCase, law: Restriction) -> Solved:
    """The oracle's answer. A model that it finds divergent breaks the law only if it was called integrable."""
    try:
        return Exact().solve(law)
    except NotIntegrableError as error:
        if case.model.integrability(case.shape):
            raise Broken(f"The family's conditions hold, yet {error}.") from error
        raise NotApplicable from error
    except ConvergenceError as error:
        raise NotApplicable from error


class Patch(NamedTuple):
    """A few free sites within a clamped field, with their exact law and independent draws from it."""

    case: ModelCase
    free: Host
    law: Restriction
    truth: Solved
    draws: Host

    @classmethod
    def of(cls, case: ModelCase) -> "Patch":
        """As many sites as the oracle takes quickly. This lets it judge a model of any size."""
        family, field = case.model.family, case.fields(1)
        count = min(
            _PATCH,
            Exact.site_limit(family),
            int(16 / math.log2(getattr(family, "n_labels", 2) + 0.01)),
        )
        free = np.isin(np.arange(field.shape[1]), case.sites(count))
        law = Restriction.of(
            case.model, case.shaped(field), free.reshape(1, *case.shape)
        )
        truth, draws = (
            solved(case, law),
            np.repeat(field, min(2**14, 2**20 // len(free)), axis=0),
        )
        draws[:, free] = truth.draw(np.random.default_rng(case.seed), len(draws))
        return cls(case, free, law, truth, draws)

    def require_kept_by(
        self, engine: Sampler, sweeps: int, start: Host | None = None
    ) -> None:
        """Run a sampler from the exact draws, or from `start`, and compare its moments with the truth."""
        case, names = self.case, self.case.model.family.names
        init, clamp = (
            case.shaped(self.draws if start is None else start),
            ~self.free.reshape(case.shape),
        )
        moved = np.asarray(
            sample(
                jax.random.key(case.seed),
                case.model,
                sweeps=sweeps,
                init=init,
                clamp=clamp,
                engine=engine,
            ),
            float,
        )
        values = moved.reshape(self.draws.shape)[:, self.free]
        statistics = host_statistics(
            case.model.family, values.reshape(-1, *values.shape[2:])
        ).reshape(*values.shape[:2], -1)
        require_mean(
            f"The mean over (site, statistic of {names})", statistics, self.truth.means
        )
        numbers = np.flatnonzero(self.free)
        for (i, j), expected in zip(self.law.pairs, self.truth.products):
            products = statistics[:, i, :, None] * statistics[:, j, None]
            require_mean(
                f"The mean product of {names} at sites {numbers[i]} and {numbers[j]}",
                products,
                expected,
            )
