"""Swendsen–Wang moves, which change the states of whole clusters of sites at once.

A site's state is its label, or else its atom or its being continuous. A move pairs the
states off at random, and so offers each site one other. Which sites take the offer is
then an Ising model, on which one step of Swendsen and Wang (1987) is run: an edge of
capacity c > 0 is bonded with probability 1 − e⁻ᶜ, and each cluster of bonded sites
switches with probability 1 / (1 + exp(its total cost)).

An atom is offered a fresh continuous value, drawn without the couplings. The density of
that draw cancels the site's own, which leaves the total mass of its continuous state.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real

from mixedstate.arrays import AnyArray, cast
from mixedstate.errors import DataError, ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.base import AbstractGraph
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.field import pick
from mixedstate.inference.labels.moves import edge_changes
from mixedstate.inference.sampling.chains import AbstractChains, Sampler
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.layout import numbered
from mixedstate.inference.sampling.starts import uncoupled_parameters
from mixedstate.inference.structure import coupled_statistics, forbids_pairs
from mixedstate.model import AutoModel
from mixedstate.noise import Noise, Words, fold

# A cluster move takes about as long as this many Gibbs sweeps.
_COST_OF_A_MOVE = 28


@dataclasses.dataclass(frozen=True)
class SwendsenWang:
    """Cluster moves between Gibbs sweeps, for labels and for mixed states.

    The moves keep the law for couplings of any sign, but not for a table that forbids
    pairs. They cross between phases, and remove most of the slowing down near a
    critical point, where the couplings are between indicators and are not frustrated.
    Elsewhere they gain little, and one costs as much as dozens of Gibbs sweeps.

    Args:
        gibbs: The engine for the sweeps.
        sweeps: How many of those come before each cluster move. Together they count as
            one sweep of this engine.
    """

    gibbs: Gibbs = dataclasses.field(default_factory=Gibbs)
    sweeps: int = 4
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if self.sweeps < 1:
            raise DataError(f"sweeps must be at least 1, not {self.sweeps}")

    @property
    def dtype(self) -> str:
        """The precision of its fields."""
        return self.gibbs.dtype

    @staticmethod
    def helps(model: AutoModel) -> bool:
        """Whether the moves are valid, and the states of neighbours are coupled."""
        indicators = set(model.family.indicators)
        return _is_valid(model) and bool(coupled_statistics(model) & indicators)

    def start(
        self,
        model: AutoModel,
        fields: Real[AnyArray, "chains *field"],
        free: Bool[AnyArray, "#chains *sites"] | None,
    ) -> "ClusterChains":
        """Chains that begin at `fields`, and change only where `free` is true."""
        if not _is_valid(model):
            raise ModelError(
                "SwendsenWang needs labels or a MixedState family, and no table that "
                "forbids pairs; use Gibbs"
            )
        gibbs = self.gibbs.start(model, fields, free)
        return ClusterChains(gibbs.model, gibbs.fields(), free, self)


def cost_of_a_sweep(sampler: Sampler) -> int:
    """About how many Gibbs sweeps one sweep of a sampler is worth, in time."""
    if isinstance(sampler, SwendsenWang):
        return sampler.sweeps + _COST_OF_A_MOVE
    return 1


def _is_valid(model: AutoModel) -> bool:
    has_states = isinstance(model.family, AbstractFinite | MixedState)
    return has_states and not forbids_pairs(model)


class ClusterChains(AbstractChains):
    """Chains that are laid out afresh for the Gibbs sweeps between cluster moves."""

    model: AutoModel
    values: Float[Array, "chains *field"]
    free: Bool[AnyArray, "#chains *sites"] | None
    engine: SwendsenWang = eqx.field(static=True)

    def fields(self) -> Float[Array, "chains *field"]:
        return self.values

    def sweep(self, seed: Words) -> "ClusterChains":
        gibbs = self.engine.gibbs.start(self.model, self.values, self.free)
        swept = gibbs.advance(fold(seed, 0), self.engine.sweeps).fields()
        moved = _cluster_move(fold(seed, 1), self.model, swept, self.free)
        return dataclasses.replace(self, values=moved)


def _cluster_move(
    seed: Words,
    model: AutoModel,
    x: Float[Array, "chains *field"],
    free: Bool[AnyArray, "#chains *sites"] | None,
) -> Float[Array, "chains *field"]:
    family = model.family
    graph = model.graph
    natural = cast(model.natural_parameters(), x.dtype)
    shape = x.shape[: 1 + graph.ndim]
    noise = Noise(fold(seed, 0), numbered(shape), x.dtype)

    theta = uncoupled_parameters(model, shape, x.dtype)
    offer, costs = _offers(fold(seed, 1), noise, model, theta, x)
    # A site that may not change is offered its own value, and so is bonded to none.
    if graph.mask is not None:
        offer = jnp.where(family.per_event(graph.mask[None]), offer, x)
    if free is not None:
        offer = jnp.where(family.per_event(free), offer, x)

    current = family.site_statistics(x)
    offered = family.site_statistics(offer)
    bonds = []
    for k in range(len(graph.classes)):
        heads, tails = zip(*(graph.ends(k, s) for s in current))
        new_heads, new_tails = zip(*(graph.ends(k, s) for s in offered))
        changes = edge_changes(
            neither=natural.on_edges(k, heads, tails),
            head_only=natural.on_edges(k, new_heads, tails),
            tail_only=natural.on_edges(k, heads, new_tails),
            both=natural.on_edges(k, new_heads, new_tails),
        )
        costs += graph.collect(k, changes.head_costs, changes.tail_costs)
        edges = numbered(changes.capacities.shape)
        uniform = Noise(fold(seed, 2 + k), edges, x.dtype).uniform()
        bonds.append(uniform > jnp.exp(-changes.capacities))

    roots = _components(graph, shape, bonds)
    totals = jax.ops.segment_sum(costs.ravel(), roots.ravel(), roots.size)
    switches = noise.uniform().ravel() < jax.nn.sigmoid(-totals)
    return jnp.where(family.per_event(switches[roots]), offer, x)


def _offers(
    seed: Words,
    noise: Noise,
    model: AutoModel,
    theta: tuple[Array, ...],
    x: Float[Array, "chains *field"],
) -> tuple[Float[Array, "chains *field"], Float[Array, "chains *sites"]]:
    """The value on offer at each site, and its cost without the couplings."""
    family = model.family
    assert isinstance(family, AbstractFinite | MixedState)
    logits = jnp.stack([jnp.broadcast_to(z, noise.shape) for z in family.logits(theta)])
    n_states = len(logits)
    states = family.states(x)

    # Reflecting the states about a point, which each chain picks, pairs them off.
    mirror: Array | int = 1
    if n_states > 2:
        chains = numbered((len(x), *[1] * model.graph.ndim))
        mirror = (n_states * Noise(seed, chains, x.dtype).uniform()).astype(jnp.int32)
    others = (mirror - states) % n_states
    costs = pick(logits, states) - pick(logits, others)

    offer = others.astype(x.dtype)
    if isinstance(family, MixedState):
        offer = family.continuous.sample(noise, theta[len(family.atoms) :])
        for state, code in enumerate(family.codes):
            offer = jnp.where(family.per_event(others == state), code, offer)
    return jnp.where(family.per_event(others == states), x, offer), costs


def _components(
    graph: AbstractGraph, shape: tuple[int, ...], bonds: list[Array]
) -> Int[Array, "chains *sites"]:
    """For each site, the lowest number of any site in its cluster.

    Each round hooks the root of every tree onto the lowest root that a bond leads to,
    and then points every site straight at its new root (Shiloach and Vishkin 1982).
    """

    def ends_of_bonds(roots: Array) -> Iterator[tuple[Array, Array]]:
        """The higher and the lower root at each edge. They are equal without a bond."""
        for k, bonded in enumerate(bonds):
            at_heads, at_tails = graph.ends(k, roots)
            higher = jnp.maximum(at_heads, at_tails)
            yield higher, jnp.where(bonded, jnp.minimum(at_heads, at_tails), higher)

    def unfinished(roots: Array) -> Array:
        joins = [jnp.any(higher != lower) for higher, lower in ends_of_bonds(roots)]
        return jnp.stack(joins).any()

    def one_round(roots: Array) -> Array:
        parents = roots.ravel()
        for higher, lower in ends_of_bonds(roots):
            parents = parents.at[higher].min(lower, mode="promise_in_bounds")
        # Each jump doubles the reach of every pointer.
        _, parents = lax.while_loop(
            lambda pair: jnp.any(pair[0] != pair[1]),
            lambda pair: (_jump(pair[1]), _jump(_jump(pair[1]))),
            (parents, _jump(parents)),
        )
        return parents.reshape(shape)

    roots: Array = lax.while_loop(
        unfinished, one_round, numbered(shape).astype(jnp.int32)
    )
    return roots


def _jump(parents: Int[Array, " sites"]) -> Int[Array, " sites"]:
    """The parent of each site's parent."""
    return parents.at[parents].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
