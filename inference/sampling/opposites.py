"""Starts that lie as far apart as a model's phases can.

Each is a field that has one value at every site: a label, an atom, or a value at which
the density of such uniform fields peaks. One more start has independent sites.
States that repel have several chequerboards, and a sweep would lead all those starts to
the same one, so they get a scrambled start too.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import Host, Numeric, Shape, add_batch_axes
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.restriction import host_log_base_measure, host_statistics
from mixedstate.inference.sampling.layout import numbered
from mixedstate.inference.sampling.starts import independent_fields
from mixedstate.inference.structure import acting_edge_terms
from mixedstate.inference.support import continuous_part, is_discrete, whole_numbers
from mixedstate.model import AutoModel
from mixedstate.noise import Noise, Words, fold

INDEPENDENT = math.nan
"""Stands for the start whose sites are drawn without the couplings."""
SCRAMBLED = math.inf
"""The same, with a random half of the sites put in the first state."""

_MOST_LABELS = 16
# Peaks are looked for among this many values, from 10⁻⁹ to 10⁹ away from zero or from
# an end of the support.
_GRID_POINTS = 2000
_GRID_DECADES = 9
# A second peak counts if the valley before it is this many nats a site deep.
_LEAST_PROMINENCE = 0.05


def opposite_values(model: AutoModel, shape: Shape) -> list[float]:
    """The value of each start. The first two are the most likely to disagree."""
    family = model.family
    alpha, beta = _averages(model, shape)
    disordered = [SCRAMBLED, INDEPENDENT] if _states_repel(model) else [INDEPENDENT]
    if isinstance(family, AbstractFinite):
        densities = np.zeros(family.n_labels)
        densities[family.label_of(0) :] = alpha + beta.diagonal()
        best_first = np.argsort(-densities, kind="stable")[:_MOST_LABELS]
        labels = best_first.astype(float).tolist()
        return [*labels[:2], *disordered, *labels[2:]]

    values, statistics, log_weights = _grid(family)
    densities = log_weights + statistics @ alpha
    densities += np.sum(statistics @ beta * statistics, axis=1)
    peaks = values[_peaks(densities)].tolist()
    if isinstance(family, MixedState):
        reference, *others = family.codes
        return [reference, *peaks, *others, *disordered]
    return [*peaks, INDEPENDENT]


def fewest_starts(model: AutoModel, values: list[float]) -> int:
    """How many of the starts a first look must try, to tell if there is one phase."""
    if isinstance(model.family, AbstractFinite):
        return min(len(values), 3)
    if model.homogeneous:
        # Independent sites would only fall into one of the others' phases.
        return max(len(values) - 1, 2)
    return len(values)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def uniform_fields(
    seed: Words,
    model: AutoModel,
    values: Float[Array, " chains"],
    shape: Shape,
    dtype: str,
) -> Float[Array, "chains *field"]:
    """One field for each value. A site that forbids it is drawn instead."""
    family = model.family
    drawn = independent_fields(seed, model, (len(values), *shape), dtype)
    wanted = values.astype(dtype).reshape(-1, *[1] * (drawn.ndim - 1))
    uniform = jnp.where(jnp.isnan(wanted), drawn, wanted)
    first_state = 0.0 if isinstance(family, AbstractFinite) else family.vacant
    sites = numbered((len(values), *shape))
    coins = family.per_event(Noise(fold(seed, 1), sites, dtype).uniform() < 0.5)
    uniform = jnp.where(
        wanted == SCRAMBLED, jnp.where(coins, first_state, drawn), uniform
    )
    if not isinstance(family, AbstractFinite):
        return uniform
    for u, alpha in model.natural_parameters().alpha.items():
        is_forbidden = add_batch_axes(jnp.isneginf(alpha), uniform)
        uniform = jnp.where(
            is_forbidden & (uniform == family.label_of(u)), drawn, uniform
        )
    return uniform


def _states_repel(model: AutoModel) -> bool:
    """Whether any coupling between indicators can be negative."""
    indicators = set(model.family.indicators)
    for term in acting_edge_terms(model):
        if term.table is not None:
            return True
        for pair, coefficient in term.statistics:
            if set(pair) <= indicators and np.any(coefficient * term.strength < 0):
                return True
    return False


def _averages(
    model: AutoModel, shape: Shape
) -> tuple[Float[Host, " statistics"], Float[Host, "statistics statistics"]]:
    """α and β of a typical site: their sums over the field, divided by its size."""
    size = len(model.family.names)
    natural = model.natural_parameters()
    alpha = np.zeros(size)
    for u, value in natural.alpha.items():
        alpha[u] = _finite_mean(value)

    beta = np.zeros((size, size))
    for k, matrix in enumerate(natural.beta):
        edges_per_site = _edges_per_site(model, k, shape)
        for uv, value in matrix.items():
            beta[uv] += edges_per_site * _finite_mean(value)
        if k in natural.tables and edges_per_site:
            entries, scale = natural.tables[k]
            tables = np.reshape(entries, (-1, size, size))
            beta += (
                edges_per_site
                * np.mean(scale)
                * np.nan_to_num(tables, neginf=0).mean(0)
            )
    return alpha, beta


def _edges_per_site(model: AutoModel, k: int, shape: Shape) -> float:
    graph = model.graph
    if not isinstance(graph, Lattice):
        return graph.edge_shape(1, shape)[0] / math.prod(shape)
    if graph.periodic:
        return 1.0
    steps = np.abs(graph.offsets[k])
    return float(np.prod(np.maximum(1 - steps / shape, 0)))


def _finite_mean(values: Numeric) -> float:
    array = np.asarray(values)
    finite = np.isfinite(array)
    return float(array.sum(where=finite) / max(finite.sum(), 1))


def _grid(family: AbstractFamily) -> tuple[Host, Host, Host]:
    """Increasing values off the atoms, their statistics, and their log base measure.

    Near an end of the support that measure is of a logarithmic scale, on which a
    density that is infinite there has no peak.
    """
    if is_discrete(family):
        values = whole_numbers(family)[:_GRID_POINTS]
        log_scale = np.zeros_like(values)
    else:
        values, log_scale = _spread_over(*continuous_part(family).support)
    points = np.multiply.outer(values, np.ones(family.event_shape))
    statistics = host_statistics(family, points)
    log_weights = log_scale + host_log_base_measure(family, points)
    usable = np.isfinite(statistics).all(1) & np.isfinite(log_weights)
    if isinstance(family, MixedState):
        usable &= ~family.is_atom(points.astype(np.float32))
    return values[usable], statistics[usable], log_weights[usable]


def _spread_over(lower: float, upper: float) -> tuple[Host, Host]:
    """Increasing values within an interval, and the log of the scale around each."""
    distances = np.logspace(-_GRID_DECADES, _GRID_DECADES, _GRID_POINTS)
    if math.isfinite(lower) and math.isfinite(upper):
        # Nearer to an end than this, float32 could not tell a value from it.
        shares = np.clip(distances / (1 + distances), 1e-6, 1 - 1e-6)
        return lower + (upper - lower) * shares, np.log(shares * (1 - shares))
    if math.isfinite(lower):
        return lower + distances, np.log(distances)
    if math.isfinite(upper):
        return upper - distances[::-1], np.log(distances[::-1])
    return np.concatenate([-distances[::-1], distances]), np.zeros(2 * _GRID_POINTS)


def _peaks(densities: Float[Host, " points"]) -> list[int]:
    """The highest point, and the next most prominent one if it stands clear."""
    top = int(densities.argmax())
    valleys = np.concatenate(
        [
            np.minimum.accumulate(densities[top::-1])[::-1],
            np.minimum.accumulate(densities[top:])[1:],
        ]
    )
    prominences = densities - valleys
    # Rounding makes ripples where the density is huge.
    prominences -= 1e-9 * np.abs(densities)
    if prominences.max() < _LEAST_PROMINENCE:
        return [top]
    return [top, int(prominences.argmax())]
