"""Hypothesis strategies for families, graphs, valid parameters, models and fields."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from hypothesis import strategies as st
from jaxtyping import Float

import mixedstate as ms
from mixedstate.arrays import AnyArray, Host, Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import AbstractGraph
from mixedstate.inference.exact.quadrature import draw_sites
from mixedstate.inference.fitting.columns import Columns
from mixedstate.inference.fitting.coordinates import Covariates, FreeTerms
from mixedstate.inference.fitting.loss import Standardised
from mixedstate.inference.fitting.region import Region
from mixedstate.inference.fitting.scaling import Summary, compiled_log_normalizer
from mixedstate.inference.restriction import existing
from mixedstate.inference.support import is_discrete, off_atoms
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm
from mixedstate.testing.strong import state_couplings, with_phases

seeds = st.integers(0, 2**31 - 1)
"""Seeds for NumPy or JAX."""
# Numbers from −1 to 1. Round ones make readable counterexamples.
_unit = st.integers(-100, 100).map(lambda hundredths: hundredths / 100)
_LARGEST_DRAW = 1e8  # far inside the range of float32
_LARGEST_COUNT = 1000  # far inside what a sum over whole numbers covers
# The sum of the couplings around a site, in strongly coupled models.
_pulls = st.sampled_from([12, 8, 20, 6, 10, 16, 32, -10, -20])

Draw = Callable[..., Any]
"""What Hypothesis gives a composite strategy, to draw from others."""


def continuous_families() -> st.SearchStrategy[ms.AbstractContinuous]:
    """Each continuous family that the library ships, and some transformed ones."""
    return st.sampled_from(
        [
            ms.Gaussian(),
            ms.PositiveGaussian(),
            ms.TwoSidedGaussian(),
            ms.Exponential(),
            ms.TruncatedExponential(2.0),
            ms.Gamma(),
            ms.LogNormal(),
            ms.Beta(),
            ms.VectorGaussian(2),
            ms.Transformed(ms.PositiveGaussian(), ms.Sqrt()),
            ms.Transformed(ms.Gaussian(), ms.Asinh(0.5)),
        ]
    )


def families() -> st.SearchStrategy[AbstractFamily]:
    """Families with no atom, one, several, or atoms only."""
    atoms = st.sampled_from([(0.0,), (0.0, 1.0), (0.0, "other")])
    mixed = st.builds(ms.MixedState, continuous_families(), atoms)
    categorical = st.builds(ms.Categorical, st.integers(2, 4))
    return mixed | continuous_families() | categorical | st.just(ms.Bernoulli())


@st.composite
def lattices(draw: Draw, ndim: int = 2, reach: int = 1) -> ms.Lattice:
    """Free or periodic lattices with any set of offsets up to a reach."""
    box = itertools.product(range(-reach, reach + 1), repeat=ndim)
    forward = st.sampled_from([offset for offset in box if offset > (0,) * ndim])
    offsets = draw(st.lists(forward, min_size=1, max_size=6, unique=True))
    return ms.Lattice(offsets, periodic=draw(st.booleans()))


@st.composite
def sparse_graphs(draw: Draw, max_sites: int = 8) -> ms.Graph:
    """Graphs with edges in either direction, and perhaps isolated sites."""
    n_sites = draw(st.integers(2, max_sites))
    edge = st.sampled_from(list(itertools.permutations(range(n_sites), 2)))
    return ms.Graph.from_edges(draw(st.lists(edge, min_size=1)), n_sites)


def graphs() -> st.SearchStrategy[AbstractGraph]:
    """Small lattices and sparse graphs."""
    return lattices() | lattices(ndim=1, reach=2) | sparse_graphs()


def small_shape(model: AutoModel) -> Shape:
    """The model's own shape, or the least in which a site has all its neighbours."""
    if model.shape is not None:
        return model.shape
    assert isinstance(model.graph, ms.Lattice)
    return tuple(2 * reach + 1 for reach in model.graph.reach)


@st.composite
def natural_parameters(draw: Draw, family: AbstractFamily) -> tuple[float, ...]:
    """A valid θ for one site, from typical to far into the tails."""
    law = off_atoms(family)
    direction = np.array([draw(_unit) for _ in law.names])
    typical = np.array(law.typical())
    for share in 0.5 ** np.arange(12):
        theta = _away_from_typical(law, share * direction)
        # A tenth further out must be valid too.
        both = np.stack([theta, 1.1 * theta - 0.1 * typical], axis=1)
        with jax.enable_x64(True):
            log_mass, further = np.asarray(compiled_log_normalizer(law, both))
        if math.isfinite(log_mass + further) and _is_representable(law, theta):
            break
    if not isinstance(family, ms.MixedState):
        return tuple(theta.tolist())
    *atom_odds, continuous_odds = (3 * draw(_unit) for _ in family.atoms)
    return (*atom_odds, continuous_odds - float(log_mass), *theta.tolist())


def _away_from_typical(law: AbstractFamily, move: Host) -> Host:
    """θ for a move whose entries lie between −1 and 1.

    Positive parameters range from 0.4 to 12 times typical. The others range up to ±30,
    or up to ±3.6 if they are log odds.
    """
    typical = np.array(law.typical())
    stretched = typical * np.exp(np.where(move > 0, 2.5, 0.9) * move)
    reach = 2.0 if law.indicators else 4.1
    shifted = typical + np.sinh(reach * move)
    theta: Host = np.where(np.isin(law.names, law.positive), stretched, shifted)
    return theta


def _is_representable(law: AbstractFamily, theta: Host) -> bool:
    """Whether draws are of moderate size, as under a logarithm they may not be."""
    with jax.enable_x64(True):
        draws = np.asarray(draw_sites(law, jax.random.key(0), np.tile(theta, (64, 1))))
    if is_discrete(law):
        # Draws that hardly ever vary say nothing about the moments.
        return bool(np.ptp(draws) > 0 and np.abs(draws).max() < _LARGEST_COUNT)
    size = np.median(np.abs(draws))
    return not (size > _LARGEST_DRAW or 0 < size < 1 / _LARGEST_DRAW)


def parameters(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    nearness: float = 0.98,
    strong: bool | None = None,
) -> st.SearchStrategy[AutoModel]:
    """The model with valid values for its unset terms.

    They lie up to the share `nearness` of the way to the edge of the family's condition
    for integrability. If the family has none, couplings stay weak.

    With `strong`, the couplings between states are strong enough for several phases,
    and those are about equally likely. By default some of the examples are so.
    """
    sites = tuple(shape or small_shape(model))
    moderate = _moderate_parameters(model, sites, nearness)
    unset = [term.name for term in model.terms if term.value is None]
    if strong is False or not state_couplings(model, unset):
        return moderate

    def strengthened(base: AutoModel, pull: int, lean: float) -> AutoModel:
        return with_phases(base, sites, unset, float(pull), 3 * lean)

    several_phases = st.builds(strengthened, moderate, _pulls, _unit)
    return several_phases if strong else moderate | several_phases


def _moderate_parameters(
    model: AutoModel, shape: Shape, nearness: float
) -> st.SearchStrategy[AutoModel]:
    unset = [term for term in model.terms if term.value is None]
    if not unset:
        return st.just(model)
    region = _region_of_unset(model, shape)
    coordinates = region.coordinates
    free = coordinates.free

    def model_at(point: AnyArray) -> AutoModel:
        return model.with_params(free.unflatten(coordinates.rounded_values(point)))

    centre = region.nearest(coordinates.start)
    has_condition = model_at(centre).integrability().known
    on_sites = free.repeat([isinstance(term, SiteTerm) for term in unset])
    widths = np.where(on_sites | has_condition, 1.0, 0.1)
    is_shared = free.repeat([term.shared for term in unset])
    positive = set(model.family.positive)
    is_scale = free.repeat(
        [bool(positive & dict(term.statistics).keys()) for term in unset]
    )
    is_scale &= centre > 0

    @functools.lru_cache(maxsize=1024)
    def build(direction: tuple[float, ...], seed: int) -> AutoModel:
        variation = np.random.default_rng(seed).uniform(0, 1.5, free.size)
        move = free.repeat(direction) * widths * np.where(is_shared, 1, variation)
        move = np.where(is_scale, centre * np.expm1(0.6 * move), move)
        move = nearness * (region.nearest(centre + move) - centre)
        # The edge of a lone positive parameter is zero, where no draw is a number.
        while (is_scale & (centre + move < 0.3 * centre)).any():
            move *= 0.8
        return model_at(centre + move)

    directions = st.tuples(*[_unit] * len(unset))
    return st.builds(build, directions, st.just(0) if free.shared else seeds)


def _region_of_unset(model: AutoModel, shape: Shape) -> Region:
    """The region that a fit of the unset terms to data of unit size would search."""
    family = model.family
    # Labels have no conditions, so a table matters here only for its value's bounds.
    terms = list(model.terms)
    for position, term in enumerate(terms):
        if isinstance(term, EdgeTerm) and term.table is not None:
            first = family.names[0]
            terms[position] = term.replace(statistics=(first, first), table=None)
    held = AutoModel(family, model.graph, terms)
    held = held.fix({t.name: t.value for t in terms if t.value is not None})
    columns = Columns.of(held, centred=False)
    n_statistics = len(family.names)
    # Every state is equally common in these totals.
    n_states = len(family.atoms) + 1 if isinstance(family, ms.MixedState) else 1
    summary = Summary(
        sites=100.0 * n_states,
        log_base=0.0,
        magnitudes=np.full(n_statistics, 100.0),
        origin=np.zeros(n_statistics),
    )
    covariates = Covariates.scaled_only(held, columns, np.zeros(n_statistics))
    free = FreeTerms.of(held, shape)
    units = Standardised.of(family, free, columns, covariates, summary)
    return Region(held, units.coordinates)


@st.composite
def models(
    draw: Draw,
    family: st.SearchStrategy[AbstractFamily] | None = None,
    graph: st.SearchStrategy[AbstractGraph] | None = None,
) -> AutoModel:
    """Default models with valid values."""
    if family is None:
        family = families()
    if graph is None:
        graph = graphs()
    model: AutoModel = draw(parameters(AutoModel(draw(family), draw(graph))))
    return model


def random_fields(
    model: AutoModel, shape: Shape, count: int, seed: int
) -> Float[Host, "count ..."]:
    """Fields of independent typical values, whatever the model's parameters."""
    family = model.family
    theta = np.tile(family.typical(), (count * math.prod(shape), 1))
    with jax.enable_x64(True):
        values = np.asarray(draw_sites(family, jax.random.key(seed), theta))
    values = values.reshape(count, *shape, *family.event_shape)
    return np.where(family.per_event(existing(model, shape)), values, family.vacant)


def fields(
    model: AutoModel, shape: Sequence[int] | None = None
) -> st.SearchStrategy[Host]:
    """Fields in the model's support, with atoms and continuous values."""
    sites = tuple(shape or small_shape(model))
    return seeds.map(lambda seed: random_fields(model, sites, 1, seed)[0])
