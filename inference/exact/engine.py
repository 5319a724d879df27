"""The exact engine, which serves every verb."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate import limits
from mixedstate.arrays import Host, Numeric, Shape, detached
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.fields import Fields
from mixedstate.inference.exact import likelihood, supports, table
from mixedstate.inference.exact.solution import Solved
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import Restriction, existing
from mixedstate.inference.results import Estimate, Marginals, Mode
from mixedstate.inference.sampling.chains import AbstractChains, Observer
from mixedstate.model import AutoModel
from mixedstate.noise import Words
from mixedstate.terms import SiteTerm


@dataclasses.dataclass(frozen=True)
class Exact:
    """Exact answers on a few sites, in float64 whatever JAX's setting.

    It takes 16 sites of a mixed Gaussian, 2,048 of a plain Gaussian, 2²² configurations of a finite
    family, and 3 sites of any other (2 if values are 2-vectors), and refuses more at once.

    Example:
        >>> from mixedstate import inference, models
        >>> model = models.MotionTexture(a=0, b=1, c=0, d=(0,) * 4, h=(0,) * 4)
        >>> round(inference.log_partition(model, (2, 2), engine=inference.Exact()).value, 6)  # 4 log(1 + √π)
        4.078931
    """

    guarantee: ClassVar[Guarantee] = Guarantee.EXACT
    dtype: ClassVar[str] = "float64"

    @staticmethod
    def site_limit(family: AbstractFamily) -> int:
        """The most free sites that the engine takes."""
        return supports.site_limit(family) or table.site_limit(family)

    def solve(self, law: Restriction) -> Solved:
        """The exact law of some sites."""
        return supports.solve(law) if supports.suits(law) else table.solve(law)

    def _whole(self, model: AutoModel, shape: Shape) -> Solved:
        self._require_small(
            model,
            math.prod(shape)
            if model.graph.mask is None
            else int(model.graph.mask.sum()),
        )
        return self.solve(Restriction.whole(model, shape))

    def _require_small(self, model: AutoModel, sites: int) -> None:
        limits.require(
            sites,
            self.site_limit(model.family),
            "sites for the exact engine on this family",
        )

    def log_partition(
        self, model: AutoModel, shape: Shape, key: Array | None = None
    ) -> Estimate:
        """log Z."""
        return Estimate(self._whole(model, shape).log_partition)

    def moments(
        self, model: AutoModel, shape: Sequence[int] | None = None
    ) -> dict[str, Any]:
        """The expected statistic of each term."""
        sites = model.resolve_shape(shape)
        return _expected_statistics(model, sites, self._whole(model, sites))

    def mean_statistics(
        self, model: AutoModel, shape: Shape, key: Array | None = None
    ) -> dict[str, Host]:
        """The moments, as the one replicate that `divergence` averages."""
        return {
            name: np.asarray(value)[None]
            for name, value in self.moments(model, shape).items()
        }

    def marginals(
        self, model: AutoModel, shape: Shape, key: Array | None = None, init: Any = None
    ) -> Marginals:
        """The law of each site."""
        solved = self._whole(model, shape)
        probabilities, means = (
            _on_sites(model, shape, part, 0.0)
            for part in (solved.probabilities, solved.means)
        )
        return Marginals(probabilities, means, solved.log_partition)

    def mode(
        self, model: AutoModel, shape: Shape, key: Array | None = None, init: Any = None
    ) -> Mode:
        """The most probable labelling."""
        state = _on_sites(model, shape, self._whole(model, shape).best, -1).astype(
            np.int32
        )
        with jax.enable_x64(True):
            return Mode(state, float(detached(model).energy(state.astype(float))))

    def start(
        self, model: AutoModel, fields: Array, free: Array | None
    ) -> "IndependentDraws":
        """A sampler whose every sweep is an independent draw, given the sites that are not free."""
        return IndependentDraws(
            model,
            np.asarray(fields, float),
            None if free is None else np.asarray(free),
            self,
        )

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: Array | None = None,
    ) -> Fit:
        """Maximum likelihood, by Newton's method on the exact moments."""
        return likelihood.maximise(self, model, fields, settings)


class IndependentDraws(AbstractChains):
    """The exact engine as a sampler. It runs on the host, outside `jit`."""

    model: AutoModel
    values: Host
    free: Host | None
    engine: Exact = eqx.field(static=True)

    def fields(self) -> Array:
        return jnp.asarray(self.values)

    def sweep(self, seed: Words) -> Self:
        return dataclasses.replace(self, values=self._draw(seed, 1)[:, 0])

    def record(
        self,
        seed: Words,
        burn: Numeric,
        thin: Numeric,
        *,
        draws: int,
        observe: Observer,
        average: bool = False,
    ) -> tuple[Self, Any]:
        drawn = self._draw(seed, draws)
        seen = observe(self.model, jnp.asarray(drawn.reshape(-1, *drawn.shape[2:])))
        seen = jax.tree.map(
            lambda leaf: leaf.reshape(*drawn.shape[:2], *leaf.shape[1:]), seen
        )
        return dataclasses.replace(self, values=drawn[:, -1]), jax.tree.map(
            lambda a: a.mean(1), seen
        ) if average else seen

    def _draw(self, seed: Words, draws: int) -> Host:
        """Fields with axes (chain, draw, ...). Chains that are clamped alike share one solution."""
        model, rng = self.model, np.random.default_rng([int(word) for word in seed])
        shape = self.values.shape[1 : 1 + model.graph.ndim]
        exists = existing(model, shape)
        free = np.broadcast_to(
            exists if self.free is None else self.free & exists,
            (len(self.values), *shape),
        )
        self.engine._require_small(model, int(free.reshape(len(free), -1).sum(1).max()))
        given = np.where(
            model.family.per_event(free | ~exists), model.family.vacant, self.values
        )
        drawn = np.repeat(given[:, None], draws, axis=1)
        groups: dict[bytes, list[int]] = {}
        for chain in range(len(given)):
            groups.setdefault(
                given[chain].tobytes() + free[chain].tobytes(), []
            ).append(chain)
        for chains in groups.values():
            if free[first := chains[0]].any():
                solved = self.engine.solve(
                    Restriction.of(model, given[first][None], free[first][None])
                )
                block = drawn[chains]
                values = solved.draw(rng, len(chains) * draws)
                block[:, :, free[first]] = values.reshape(
                    len(chains), draws, *values.shape[1:]
                )
                drawn[chains] = block
        return drawn


def _on_sites(model: AutoModel, shape: Shape, values: Host | None, fill: float) -> Host:
    if values is None:
        raise ModelError("only a finite family has a mode")
    full = np.full((*shape, *values.shape[1:]), fill, float)
    full[existing(model, shape)] = values
    return full


def _expected_statistics(
    model: AutoModel, shape: Shape, solved: Solved
) -> dict[str, Any]:
    graph, index, means = (
        model.graph,
        model.family.index,
        _on_sites(model, shape, solved.means, 0.0),
    )
    slots = [graph.edges(k, shape).slots for k in range(len(graph.classes))]
    products = np.split(solved.products, np.cumsum(list(map(len, slots)))[:-1])
    expected = {}
    for term in model.terms:
        if isinstance(term, SiteTerm):
            local = sum(c * means[..., index(u)] for u, c in term.statistics)
        else:
            classes = graph.select(term.offsets)
            local = np.zeros(model.term_shape(term, shape))
            for row, k in zip(local.reshape(len(classes), -1), classes):
                row[slots[k]] = sum(
                    c * products[k][:, index(u), index(v)]
                    for (u, v), c in term.statistics
                )
        local = local if term.weight is None else local * term.weight
        expected[term.name] = float(np.sum(local)) if term.shared else local
    return expected
