"""Hypothesis strategies for families, graphs, valid parameters, models and fields."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from hypothesis import strategies as st
from jax import Array

import mixedstate as ms
from mixedstate.arrays import Host, Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import AbstractGraph
from mixedstate.inference.exact.table import draw_sites
from mixedstate.inference.fitting.coordinates import Coordinates, Summary
from mixedstate.inference.fitting.estimate import Estimator
from mixedstate.inference.restriction import existing
from mixedstate.model import AutoModel
from mixedstate.terms import SiteTerm

seeds = st.integers(0, 2**31 - 1)
"""Seeds for NumPy or JAX."""
_unit = st.integers(-100, 100).map(
    lambda hundredths: hundredths / 100
)  # round values make readable counterexamples


def continuous_families() -> st.SearchStrategy[ms.AbstractContinuous]:
    """Each continuous family that the library ships, and some transformed ones."""
    plain = [
        ms.Gaussian(),
        ms.PositiveGaussian(),
        ms.Exponential(),
        ms.TruncatedExponential(2.0),
        ms.Gamma(),
    ]
    others = [
        ms.LogNormal(),
        ms.Beta(),
        ms.VectorGaussian(2),
        ms.Transformed(ms.PositiveGaussian(), ms.Sqrt()),
    ]
    return st.sampled_from(
        [*plain, *others, ms.Transformed(ms.Gaussian(), ms.Asinh(0.5))]
    )


def families() -> st.SearchStrategy[AbstractFamily]:
    """Families with no atom, one, several, or atoms only."""
    atoms = st.sampled_from([(0.0,), (0.0, 1.0), (0.0, "other")])
    mixed = st.builds(ms.MixedState, continuous_families(), atoms)
    return (
        mixed
        | continuous_families()
        | st.builds(ms.Categorical, st.integers(2, 4))
        | st.just(ms.Bernoulli())
    )


@st.composite
def lattices(draw: st.DrawFn, ndim: int = 2, reach: int = 1) -> ms.Lattice:
    """Free or periodic lattices with any set of offsets up to a reach."""
    box = [
        e
        for e in itertools.product(range(-reach, reach + 1), repeat=ndim)
        if e > (0,) * ndim
    ]
    return ms.Lattice(
        draw(st.lists(st.sampled_from(box), min_size=1, max_size=6, unique=True)),
        periodic=draw(st.booleans()),
    )


@st.composite
def sparse_graphs(draw: st.DrawFn, max_sites: int = 8) -> ms.Graph:
    """Graphs with edges in either direction, and perhaps isolated sites."""
    n = draw(st.integers(2, max_sites))
    return ms.Graph.from_edges(
        draw(
            st.lists(
                st.sampled_from(list(itertools.permutations(range(n), 2))), min_size=1
            )
        ),
        n,
    )


def graphs() -> st.SearchStrategy[AbstractGraph]:
    """Chains, lattices and sparse graphs."""
    return lattices() | lattices(ndim=1, reach=2) | sparse_graphs()


def small_shape(model: AutoModel) -> Shape:
    """The model's own shape, or the smallest in which some site has all its neighbours."""
    return model.shape or tuple(2 * r + 1 for r in model.graph.reach)  # type: ignore[attr-defined]


@st.composite
def natural_parameters(draw: st.DrawFn, family: AbstractFamily) -> tuple[float, ...]:
    """A valid θ for one site, from typical to far into the tails."""
    law = family.continuous if isinstance(family, ms.MixedState) else family
    raw = np.array([draw(_unit) for _ in law.names])
    reach = 2.0 if law.indicators else 4.1
    for shrink in 0.5 ** np.arange(12):
        # Positive parameters range from 0.4 to 12 times typical; the others up to ±30.
        stretched = np.where(
            [u in law.positive for u in law.names],
            np.exp(np.where(raw > 0, 2.5, 0.9) * raw * shrink),
            1,
        )
        theta = np.array(law.typical()) * stretched + [
            u not in law.positive for u in law.names
        ] * np.sinh(reach * raw * shrink)
        with jax.enable_x64(True):  # a tenth further out must be valid too
            mass, beyond = np.asarray(
                _log_normalizer(
                    law,
                    np.stack([theta, 1.1 * theta - 0.1 * np.array(law.typical())], 1),
                )
            )
        if math.isfinite(mass + beyond) and _representable(law, theta):
            break
    if not isinstance(family, ms.MixedState):
        return tuple(theta.tolist())
    odds = [3 * draw(_unit) for _ in family.atoms]
    return (*odds[:-1], odds[-1] - float(mass), *theta.tolist())


def _representable(law: AbstractFamily, theta: Host) -> bool:
    """Whether draws stay far inside the range of float32, which a logarithmic transform may not."""
    with jax.enable_x64(True):
        sizes = np.abs(
            np.asarray(draw_sites(law, jax.random.key(0), np.tile(theta, (64, 1))))
        )
    return not (np.median(sizes) > 1e8 or 0 < np.median(sizes) < 1e-8)


@jax.jit
def _log_normalizer(law: AbstractFamily, theta: Array) -> Array:
    return law.log_normalizer(tuple(theta))


def parameters(
    model: AutoModel, shape: Sequence[int] | None = None, *, nearness: float = 0.98
) -> st.SearchStrategy[AutoModel]:
    """The model with valid values for its unset terms, up to a share `nearness` of the way to the edge.

    The edge is that of the family's integrability condition. If the family has none, couplings stay weak.
    """
    unset = [term for term in model.terms if term.value is None]
    if not unset:
        return st.just(model)
    family, sites = model.family, tuple(shape or small_shape(model))
    held = model.fix(
        {term.name: term.value for term in model.terms if term.value is not None}
    )
    # These totals describe data of unit size with every state equally common.
    states = len(family.atoms) + 1 if isinstance(family, ms.MixedState) else 1
    coordinates = Coordinates(
        held, sites, Summary(100.0 * states, 0.0, np.full(len(family.names), 100.0))
    )
    centre = Estimator(coordinates, 0.0).feasible(coordinates.start)
    positive = coordinates.spread(
        [
            isinstance(t, SiteTerm) and t.statistics[0][0] in family.positive
            for t in unset
        ]
    )
    known = coordinates.model_at(centre).integrability().known
    widths = coordinates.spread(
        [1.0 if known or isinstance(term, SiteTerm) else 0.1 for term in unset]
    )

    @functools.lru_cache(maxsize=1024)
    def build(raw: tuple[float, ...], seed: int) -> AutoModel:
        rng = np.random.default_rng(seed)
        move = coordinates.spread(raw) * widths
        move *= np.where(
            coordinates.spread([term.shared for term in unset]),
            1,
            rng.uniform(0, 1.5, len(move)),
        )
        move = np.where(positive & (centre > 0), centre * np.expm1(0.6 * move), move)
        edge = Estimator(coordinates, 0.0).feasible(centre + move)
        share = nearness
        # The edge of a lone positive parameter is zero, where no number could follow the law.
        while (
            positive & (centre > 0) & (centre + share * (edge - centre) < 0.3 * centre)
        ).any():
            share *= 0.8
        return model.with_params(
            coordinates.unflatten(coordinates.values(centre + share * (edge - centre)))
        )

    return st.builds(
        build,
        st.tuples(*[_unit] * len(unset)),
        st.just(0) if all(t.shared for t in unset) else seeds,
    )


@st.composite
def models(
    draw: st.DrawFn,
    family: st.SearchStrategy[AbstractFamily] | None = None,
    graph: st.SearchStrategy[AbstractGraph] | None = None,
) -> AutoModel:
    """Default models with valid values."""
    return draw(
        parameters(
            AutoModel(
                draw(families() if family is None else family),
                draw(graphs() if graph is None else graph),
            )
        )
    )


def random_fields(model: AutoModel, shape: Shape, count: int, seed: int) -> Host:
    """Fields of independent typical values, whatever the model's parameters."""
    family, size = model.family, count * math.prod(shape)
    with jax.enable_x64(True):
        values = np.asarray(
            draw_sites(
                family, jax.random.key(seed), np.tile(family.typical(), (size, 1))
            )
        )
    values = values.reshape(count, *shape, *family.event_shape)
    return np.where(family.per_event(existing(model, shape)), values, family.vacant)


def fields(
    model: AutoModel, shape: Sequence[int] | None = None
) -> st.SearchStrategy[Host]:
    """Fields in the model's support, with atoms and continuous values."""
    sites = tuple(shape or small_shape(model))
    return seeds.map(lambda seed: random_fields(model, sites, 1, seed)[0])
