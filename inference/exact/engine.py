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
from mixedstate.arrays import AnyArray, Host, Numeric, Shape, is_traced
from mixedstate.errors import LimitError, ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.fields import Fields
from mixedstate.inference.exact import (
    likelihood,
    ordering,
    quadrature,
    states,
    supports,
)
from mixedstate.inference.exact.solution import Solved
from mixedstate.inference.factors import Factors
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import (
    EdgeTables,
    Restriction,
    existing,
    on_all_sites,
)
from mixedstate.inference.results import Estimate, Marginals, Mode
from mixedstate.inference.sampling.chains import AbstractChains, Observer
from mixedstate.inference.structure import require_one_field
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.natural import tables_by_class
from mixedstate.noise import Words, generator
from mixedstate.terms import EdgeTerm, SiteTerm

CHEAP = 2**30
"""The operations of a few seconds. Within them, `Exact` is a verb's default engine."""
INSTANT = 2**24
"""So few operations that exact draws are as quick as a run of chains."""

# Python's share of the time for one site is worth this many operations.
_WORK_PER_SITE = 2**16
_MOST_WORK = 2**38


@dataclasses.dataclass(frozen=True)
class Exact:
    """Exact answers, in float64 whatever JAX's setting.

    It serves labels by variable elimination, at a cost that follows the graph's width:
    a binary strip may be 23 sites wide, and of any length. So it does a mixed state
    whose couplings are all between indicators, and a discrete family of few values.
    Otherwise it takes 16 sites of a mixed Gaussian, 2,048 of a plain Gaussian, and 3 of
    any other family (2 if values are 2-vectors). It refuses more at once. It runs on
    the host, outside `jit` and `vmap`.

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
        """The most free sites that the engine takes, however they are coupled."""
        if isinstance(family, AbstractFinite):
            return ordering.widest_table(family.n_labels)
        return supports.site_limit(family) or quadrature.site_limit(family)

    @staticmethod
    def is_cheap(model: AutoModel, shape: Shape, work: int = CHEAP) -> bool:
        """Whether the engine solves a model with about this many operations at most."""
        if is_traced(model):
            return False
        n_sites = _count_sites(model, shape)
        most_sites = work // _WORK_PER_SITE
        if not states.might_suit(model):
            most_sites = supports.site_limit(model.family) or 0
        if not 0 < n_sites <= most_sites:
            return False
        with jax.core.eval_context():
            law = Restriction.whole(model, shape)
            plan = states.plan_for(law)
        if plan is not None:
            return plan.work <= work
        # Quadrature is left out: a Monte Carlo answer states its error, and it cannot.
        return supports.suits(law) and supports.work(law) <= work

    def solve(self, law: Restriction) -> Solved:
        """The exact law of some sites."""
        plan = states.plan_for(law)
        if plan is not None:
            what = "entries in all the tables of an exact elimination"
            limits.require(plan.work, _MOST_WORK, what)
            return states.ByElimination(law, plan)
        if states.count(law) is not None and len(law.alpha) > self.site_limit(
            law.family
        ):
            raise LimitError(
                "the graph is too wide for the exact engine: eliminating its sites "
                f"needs a table past the limit of {ordering.LARGEST_TABLE:,} entries"
            )
        if supports.suits(law):
            return supports.BySupports(law)
        return quadrature.solve(law)

    def log_partition(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None = None
    ) -> Estimate:
        """log Z."""
        return Estimate(self._solve_whole(model, shape).log_partition)

    def moments(
        self, model: AutoModel, shape: Sequence[int] | None = None
    ) -> dict[str, float | Host]:
        """The expected statistic of each term."""
        require_one_field(model, "Exact.moments")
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
        probabilities = on_all_sites(model, shape, solved.probabilities, 0.0)
        means = on_all_sites(model, shape, solved.means, 0.0)
        return Marginals(probabilities, means, solved.log_partition)

    def mode(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: object = None,
    ) -> Mode:
        """The most probable labelling."""
        law = self._whole(model, shape)
        best = self.solve(law).best
        if best is None:
            raise ModelError("only a finite family has a mode")
        energy = -Factors.of_labels(law).log_density(best.astype(int))
        labels = on_all_sites(model, shape, best, -1.0)
        return Mode(labels.astype(np.int32), energy, lower_bound=energy)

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
        unset = {term.name: None for term in model.terms if not term.fixed}
        _require_few_sites(model.holding(unset), _count_sites(model, fields.shape))
        return likelihood.maximise(self, model, fields, settings)

    def _whole(self, model: AutoModel, shape: Shape) -> Restriction:
        with on_host(self, model):
            # The size is checked first, so that nothing large is ever allocated.
            _require_few_sites(model, _count_sites(model, shape))
            return Restriction.whole(model, shape)

    def _solve_whole(self, model: AutoModel, shape: Shape) -> Solved:
        law = self._whole(model, shape)
        with on_host(self, model):
            return self.solve(law)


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
        rng = generator(seed)
        _require_few_sites(model, int(free.reshape(len(free), -1).sum(1).max()))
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


def _count_sites(model: AutoModel, shape: Shape) -> int:
    if model.graph.mask is None:
        return math.prod(shape)
    return int(model.graph.mask.sum())


def _require_few_sites(model: AutoModel, n_sites: int) -> None:
    limit = ordering.SITES
    if not states.might_suit(model):
        limit = Exact.site_limit(model.family)
    limits.require(n_sites, limit, "sites for the exact engine on this model")


def _site_means(
    model: AutoModel, shape: Shape, solved: Solved, term: SiteTerm
) -> Float[Host, "*sites"]:
    """The mean of a term's statistic at each site, without its weight."""
    means = np.zeros(len(solved.means))
    for name, coefficient in term.statistics:
        means += coefficient * solved.means[:, model.family.index(name)]
    return on_all_sites(model, shape, means, 0.0)


def _edge_means(
    model: AutoModel, shape: Shape, solved: Solved, term: EdgeTerm
) -> Float[Host, "*edges"]:
    """The mean of a term's statistic on each edge, shaped like its weight."""
    graph = model.graph
    index = model.family.index
    # The oracle lists the existing edges class after class.
    slots = [graph.edges(k, shape).slots for k in range(len(graph.classes))]
    by_class = np.split(solved.products, np.cumsum(list(map(len, slots)))[:-1])
    classes = graph.select(term.offsets)
    per_edge = np.zeros(model.term_shape(term, shape))
    for row, k in zip(per_edge.reshape(len(classes), -1), classes):
        for (u, v), coefficient in term.statistics:
            row[slots[k]] += coefficient * by_class[k][:, index(u), index(v)]
        if term.table is not None:
            table = tables_by_class(term, 1.0, graph)[k]
            entries = EdgeTables.of(table, slots[k]).dense()
            finite = np.where(np.isneginf(entries), 0, entries)
            row[slots[k]] = (finite * by_class[k]).sum((1, 2))
    return per_edge
