"""The exact engine, which serves every verb."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Real

from mixedstate import limits
from mixedstate.arrays import AnyArray, Host, Numeric, Shape, detached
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
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.noise import Words
from mixedstate.terms import EdgeTerm, SiteTerm


@dataclasses.dataclass(frozen=True)
class Exact:
    """Exact answers on a few sites, in float64 whatever JAX's setting.

    It takes 16 sites of a mixed Gaussian, 2,048 of a plain Gaussian, 2²² configurations
    of a finite family, and 3 sites of any other (2 if values are 2-vectors). It refuses
    more at once. It runs on the host, outside `jit` and `vmap`.

    Example:
        Four independent sites have log Z = 4 log(1 + √π).

        >>> from mixedstate import inference, models
        >>> model = models.MotionTexture(a=0, b=1, c=0, d=(0,) * 4, h=(0,) * 4)
        >>> log_z = inference.log_partition(model, (2, 2), engine=inference.Exact())
        >>> round(log_z.value, 6)
        4.078931
    """

    guarantee: ClassVar[Guarantee] = Guarantee.EXACT
    dtype: ClassVar[str] = "float64"

    @staticmethod
    def site_limit(family: AbstractFamily) -> int:
        """The most free sites that the engine takes."""
        limit = supports.site_limit(family)
        if limit is None:
            return table.site_limit(family)
        return limit

    def solve(self, law: Restriction) -> Solved:
        """The exact law of some sites."""
        if supports.suits(law):
            return supports.solve(law)
        return table.solve(law)

    def log_partition(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None = None
    ) -> Estimate:
        """log Z."""
        return Estimate(self._solve_whole(model, shape).log_partition)

    def moments(
        self, model: AutoModel, shape: Sequence[int] | None = None
    ) -> dict[str, float | Host]:
        """The expected statistic of each term."""
        sites = model.resolve_shape(shape)
        solved = self._solve_whole(model, sites)
        moments: dict[str, float | Host] = {}
        for term in model.terms:
            if isinstance(term, SiteTerm):
                local = _site_means(model, sites, solved, term)
            else:
                local = _edge_means(model, sites, solved, term)
            if term.weight is not None:
                local = local * np.asarray(term.weight)
            moments[term.name] = float(local.sum()) if term.shared else local
        return moments

    def mean_statistics(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None = None
    ) -> dict[str, Float[Host, "1 ..."]]:
        """The moments, as the single replicate of an `Averager`."""
        moments = self.moments(model, shape)
        return {name: np.asarray(value)[None] for name, value in moments.items()}

    def marginals(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: object = None,
    ) -> Marginals:
        """The law of each site."""
        solved = self._solve_whole(model, shape)
        probabilities = _on_all_sites(model, shape, solved.probabilities, 0.0)
        means = _on_all_sites(model, shape, solved.means, 0.0)
        return Marginals(probabilities, means, solved.log_partition)

    def mode(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: object = None,
    ) -> Mode:
        """The most probable labelling."""
        best = self._solve_whole(model, shape).best
        if best is None:
            raise ModelError("only a finite family has a mode")
        labels = _on_all_sites(model, shape, best, -1.0)
        with on_host(self, model), jax.enable_x64(True):
            energy = float(detached(model).energy(labels))
        return Mode(labels.astype(np.int32), energy)

    def start(
        self,
        model: AutoModel,
        fields: Real[AnyArray, "chains *field"],
        free: Bool[AnyArray, "#chains *sites"] | None,
    ) -> "IndependentDraws":
        """Chains whose every sweep is an independent draw, given the clamped sites."""
        values = np.asarray(fields, float)
        shape = values.shape[1 : 1 + model.graph.ndim]
        drawn = existing(model, shape)
        if free is not None:
            drawn = drawn & np.asarray(free)
        drawn = np.broadcast_to(drawn, (len(values), *shape))
        return IndependentDraws(model, values, drawn, self)

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: PRNGKeyArray | None = None,
    ) -> Fit:
        """Maximum likelihood, by Newton's method on the exact moments."""
        return likelihood.maximise(self, model, fields, settings)

    def _solve_whole(self, model: AutoModel, shape: Shape) -> Solved:
        with on_host(self, model):
            # The size is checked first, so that nothing large is ever allocated.
            n_sites = math.prod(shape)
            if model.graph.mask is not None:
                n_sites = int(model.graph.mask.sum())
            _require_few_sites(model.family, n_sites)
            return self.solve(Restriction.whole(model, shape))


class IndependentDraws(AbstractChains):
    """The exact engine as a sampler. It runs on the host, outside `jit`.

    Attributes:
        values: The current fields.
        free: The sites that exist and are not clamped.
    """

    model: AutoModel
    values: Float[Host, "chains *field"]
    free: Bool[Host, "chains *sites"]
    engine: Exact = eqx.field(static=True)

    def fields(self) -> Float[Array, "chains *field"]:
        return jnp.asarray(self.values)

    def sweep(self, seed: Words) -> "IndependentDraws":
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
    ) -> tuple["IndependentDraws", PyTree]:
        drawn = self._draw(seed, draws)

        def by_chain(observations: AnyArray) -> AnyArray:
            by_draw = observations.reshape(len(drawn), draws, *observations.shape[1:])
            return by_draw.mean(1) if average else by_draw

        all_fields = jnp.asarray(drawn.reshape(-1, *drawn.shape[2:]))
        observations = jax.tree.map(by_chain, observe(self.model, all_fields))
        return dataclasses.replace(self, values=drawn[:, -1]), observations

    def _draw(self, seed: Words, draws: int) -> Float[Host, "chains draws *field"]:
        """So many independent fields for each chain."""
        model = self.model
        family = model.family
        free = self.free
        rng = np.random.default_rng([int(word) for word in seed])
        _require_few_sites(family, int(free.reshape(len(free), -1).sum(1).max()))
        clamped = existing(model, free.shape[1:]) & ~free
        given = np.where(family.per_event(clamped), self.values, family.vacant)

        # Chains that are clamped alike share one solution.
        groups = collections.defaultdict(list)
        for chain in range(len(given)):
            groups[given[chain].tobytes(), free[chain].tobytes()].append(chain)

        drawn = np.repeat(given[:, None], draws, axis=1)
        for chains in groups.values():
            first = chains[0]
            if not free[first].any():
                continue
            law = Restriction.of(model, given[first][None], free[first][None])
            values = self.engine.solve(law).draw(rng, len(chains) * draws)
            group = drawn[chains]
            group[:, :, free[first]] = values.reshape(-1, draws, *values.shape[1:])
            drawn[chains] = group
        return drawn


def _require_few_sites(family: AbstractFamily, n_sites: int) -> None:
    what = "sites for the exact engine on this family"
    limits.require(n_sites, Exact.site_limit(family), what)


def _on_all_sites(model: AutoModel, shape: Shape, values: Host, fill: float) -> Host:
    """Spread rows for the existing sites over the field, with `fill` elsewhere."""
    field = np.full((*shape, *values.shape[1:]), fill, float)
    field[existing(model, shape)] = values
    return field


def _site_means(
    model: AutoModel, shape: Shape, solved: Solved, term: SiteTerm
) -> Float[Host, "*sites"]:
    """The mean of a term's statistic at each site, without its weight."""
    means = np.zeros(len(solved.means))
    for name, coefficient in term.statistics:
        means += coefficient * solved.means[:, model.family.index(name)]
    return _on_all_sites(model, shape, means, 0.0)


def _edge_means(
    model: AutoModel, shape: Shape, solved: Solved, term: EdgeTerm
) -> Float[Host, "*edges"]:
    """The mean of a term's statistic on each edge, shaped like its weight."""
    graph = model.graph
    index = model.family.index
    means = np.zeros(len(solved.products))
    for (u, v), coefficient in term.statistics:
        means += coefficient * solved.products[:, index(u), index(v)]

    # The oracle lists the existing edges class after class.
    slots = [graph.edges(k, shape).slots for k in range(len(graph.classes))]
    by_class = np.split(means, np.cumsum(list(map(len, slots)))[:-1])
    classes = graph.select(term.offsets)
    per_edge = np.zeros(model.term_shape(term, shape))
    for row, k in zip(per_edge.reshape(len(classes), -1), classes):
        row[slots[k]] = by_class[k]
    return per_edge
