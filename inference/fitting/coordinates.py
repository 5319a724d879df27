"""A model's free values as one point, in coordinates that the data sets.

The coefficients of the standardised columns are an affine function of the values. An
uncentred covariate, or data far from zero, makes that function badly conditioned and
nothing else. The coordinates are an orthonormal basis of its range, so the solver sees
the same problem whatever the origins and units are.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import AnyArray, Host, Numeric, Shape, namespace
from mixedstate.errors import ModelError
from mixedstate.inference.fitting.columns import Columns
from mixedstate.inference.fitting.curvature import scaled_rows
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.scaling import Scaling
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, Term


class FreeTerm(NamedTuple):
    """A term that a fit estimates.

    Attributes:
        discrete: Whether it multiplies indicators alone.
    """

    name: str
    shape: Shape
    bounds: tuple[float, float]
    on_edges: bool
    discrete: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FreeTerms:
    """A model's free terms, and where their values lie in one flat vector.

    Attributes:
        terms: In the model's order.
        sites: The shape of the sites, or None if the model suits any.
    """

    terms: tuple[FreeTerm, ...]
    sites: Shape | None

    @classmethod
    def of(cls, model: AutoModel, sites: Shape | None) -> "FreeTerms":
        """The free terms of a model."""
        indicators = set(model.family.indicators)
        terms = []
        for term in model.terms:
            if term.fixed:
                continue
            shape: Shape = ()
            if not term.shared:
                assert sites is not None
                shape = model.term_shape(term, sites)
            discrete = _statistics_of(term) <= indicators
            on_edges = isinstance(term, EdgeTerm)
            terms.append(FreeTerm(term.name, shape, term.bounds, on_edges, discrete))
        if not terms:
            raise ModelError(
                "every term of the model is fixed, so there is nothing to fit"
            )
        return cls(tuple(terms), sites)

    @functools.cached_property
    def slices(self) -> dict[str, slice]:
        """Where each term lies in the vector."""
        counts = [math.prod(term.shape) for term in self.terms]
        ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return {term.name: slice(*pair) for term, pair in zip(self.terms, ends)}

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self.slices[self.terms[-1].name].stop or 0

    @property
    def shared(self) -> bool:
        """Whether every term is a single number."""
        return not any(term.shape for term in self.terms)

    @functools.cached_property
    def lower(self) -> Float[Host, " parameters"]:
        """The lower bound of each value."""
        return np.asarray(self.repeat([float(t.bounds[0]) for t in self.terms]))

    @functools.cached_property
    def upper(self) -> Float[Host, " parameters"]:
        """The upper bound of each value."""
        return np.asarray(self.repeat([float(t.bounds[1]) for t in self.terms]))

    def repeat(self, per_term: AnyArray | Sequence[float | bool]) -> AnyArray:
        """A vector that repeats one number for each term."""
        xp = namespace(per_term)
        vector: AnyArray = xp.asarray(per_term)
        if not self.shared:
            counts = np.array([math.prod(term.shape) for term in self.terms])
            vector = xp.repeat(vector, counts)
        return vector

    def flatten(self, values: Mapping[str, Numeric], batch: Shape = ()) -> AnyArray:
        """One vector, or a batch of them, from an array for each term."""
        xp = namespace(values)
        if self.shared and not batch:
            scalars: AnyArray = xp.array([values[t.name] for t in self.terms], float)
            return scalars
        parts = []
        for term in self.terms:
            whole = xp.broadcast_to(values[term.name], batch + term.shape)
            parts.append(whole.reshape(*batch, -1))
        vector: AnyArray = xp.concatenate(parts, axis=-1, dtype=float)
        return vector

    def unflatten(self, vector: AnyArray) -> dict[str, AnyArray]:
        """An array for each term, from one vector."""
        return {
            term.name: vector[where].reshape(term.shape)
            for term, where in zip(self.terms, self.slices.values())
        }


def _statistics_of(term: Term) -> set[str]:
    if isinstance(term, EdgeTerm):
        return {name for pair, _ in term.statistics for name in pair}
    return {name for name, _ in term.statistics}


class Covariates(NamedTuple):
    """What was taken out of the features when they were stored.

    Attributes:
        centres: The mean that each feature has lost.
        spreads: What each was then divided by.
        offsets: The constant part of what the fixed terms add to each θᵤ.
    """

    centres: Float[AnyArray, " features"]
    spreads: Float[AnyArray, " features"]
    offsets: Float[AnyArray, " statistics"]

    @classmethod
    def scaled_only(
        cls, model: AutoModel, columns: Columns, offsets: AnyArray
    ) -> "Covariates":
        """No centring, and each covariate's root mean square as its spread."""
        free = [term for term in model.terms if not term.fixed]
        spreads = np.ones(len(columns.features))
        for row, feature in enumerate(columns.features):
            weight = free[feature.term].weight
            if weight is not None and weight.any():
                spreads[row] = math.sqrt(np.mean(weight**2))
        return cls(np.zeros_like(spreads), spreads, offsets)


class Coordinates(NamedTuple):
    """Maps between a point, the free values, and the columns' coefficients.

    Attributes:
        free: The free terms.
        basis: The values are this matrix times the point. A vector is a diagonal.
        inverse: The inverse of `basis`, in the same form.
        directions: The change in the coefficients for a unit move of each term.
        constants: The coefficients where the point is zero.
        start: The point of independent sites that roughly fit.
    """

    free: FreeTerms
    basis: AnyArray
    inverse: AnyArray
    directions: Float[AnyArray, "columns terms"]
    constants: Float[AnyArray, " columns"]
    start: Point

    @classmethod
    def of(
        cls,
        free: FreeTerms,
        columns: Columns,
        scaling: Scaling,
        covariates: Covariates,
    ) -> "Coordinates":
        """The coordinates of a model's terms for some standardised data."""
        xp = namespace(scaling)
        slopes, constants = _coefficient_map(free, columns, scaling, covariates)
        has_covariates = any(not feature.pulls for feature in columns.features)
        if free.shared and (columns.centred or has_covariates):
            directions, inverse = _orthonormalised(slopes, columns)
            basis = xp.linalg.inv(inverse)
        else:  # no two terms share a column, so they are orthogonal already
            lengths = _column_lengths(slopes)
            directions = slopes / lengths[None, :]
            inverse = free.repeat(lengths)
            basis = 1 / inverse

        is_constant = ~columns.selection.any(axis=1)
        wanted = xp.where(is_constant, scaling.typical[np.array(columns.components)], 0)
        start = free.repeat((wanted - constants) @ directions)
        return cls(free, basis, inverse, directions, constants, start)

    def coefficients(self, point: Point) -> Float[AnyArray, " columns"]:
        """The coefficient of each column, if every term is shared."""
        return self.directions @ point + self.constants

    def values(self, point: AnyArray) -> AnyArray:
        """The flat values at a point, or for each column of a matrix of moves."""
        return _apply(self.basis, point)

    def point(self, values: AnyArray) -> Point:
        """The point of some flat values."""
        return _apply(self.inverse, values)

    def normals(self, rows: Float[AnyArray, "rows parameters"]) -> AnyArray:
        """Linear functions of the values, as functions of the point."""
        return _apply(self.basis.T, rows.T).T

    @property
    def units(self) -> Float[AnyArray, " parameters"]:
        """How much each value can change when the point moves by one."""
        if self.basis.ndim == 1:
            return self.basis
        return _column_lengths(self.basis.T)

    @property
    def resolution(self) -> float:
        """The distance between points below which they differ only by rounding."""
        return 1e-7 if self.basis.dtype == np.float64 else 1e-5

    def rounded_values(self, point: Point) -> Float[AnyArray, " parameters"]:
        """The values within their bounds, and exactly on one that they all but reach.

        A coupling that is all but zero becomes zero, as a sign condition may demand.
        """
        xp = namespace(point)
        free = self.free
        values = self.values(point)
        near = self.resolution * self.units
        on_edges = free.repeat([term.on_edges for term in free.terms])
        values = xp.where(on_edges & (xp.abs(values) < near), 0, values)
        values = xp.where(values < free.lower + near, free.lower, values)
        rounded: AnyArray = xp.where(values > free.upper - near, free.upper, values)
        return rounded


def _apply(matrix: AnyArray, array: AnyArray) -> AnyArray:
    """A dense matrix, or a diagonal one, times a vector or a matrix."""
    if matrix.ndim == 1:
        return scaled_rows(matrix, array)
    return matrix @ array


def _column_lengths(matrix: AnyArray) -> AnyArray:
    """Euclidean lengths that do not overflow. An empty column counts as 1."""
    xp = namespace(matrix)
    largest = xp.abs(matrix).max(axis=0)
    empty = largest == 0
    largest = xp.where(empty, 1, largest)
    squares = ((matrix / largest[None, :]) ** 2).sum(axis=0)
    lengths: AnyArray = largest * xp.where(empty, 1, squares) ** 0.5
    return lengths


def _coefficient_map(
    free: FreeTerms, columns: Columns, scaling: Scaling, covariates: Covariates
) -> tuple[Float[AnyArray, "columns terms"], Float[AnyArray, " columns"]]:
    """The slopes and the constants that take the values to the coefficients."""
    xp = namespace(scaling)
    each_component = np.eye(len(scaling.gains))
    each_term = np.eye(len(free.terms))
    features = columns.features
    feature_terms = each_term[[feature.term for feature in features]]
    feature_components = each_component[[feature.component for feature in features]]

    # A constant column collects the intercepts, and the means that the features lost.
    intercepts = np.zeros((len(each_component), len(each_term)))
    for feature in columns.intercepts:
        intercepts[feature.component, feature.term] = feature.constant
    means = feature_components.T @ scaled_rows(covariates.centres, feature_terms)
    of_constants = scaling.mixing @ (intercepts + means)

    # Any other column is a feature, whose scale its coefficient must undo.
    components = np.array(columns.components)
    selection = columns.selection
    sizes = selection @ (scaling.feature_sizes * covariates.spreads)
    gains = scaling.mixing[components] @ feature_components.T
    of_features = (np.array(columns.shares) * gains * sizes[:, None]) @ feature_terms

    is_constant = selection.sum(axis=1) == 0
    slopes = xp.where(is_constant[:, None], of_constants[components], of_features)
    fixed = scaling.mixing @ covariates.offsets + scaling.shift
    return slopes, xp.where(is_constant, fixed[components], 0)


def _orthonormalised(
    slopes: Float[AnyArray, "columns terms"], columns: Columns
) -> tuple[Float[AnyArray, "columns terms"], Float[AnyArray, "terms terms"]]:
    """Q and R with slopes = Q @ R. Intercepts go first, to absorb others' means."""
    xp = namespace(slopes)
    intercepts = {feature.term for feature in columns.intercepts}
    order = np.argsort(
        [t not in intercepts for t in range(slopes.shape[1])], stable=True
    )
    q, r = xp.linalg.qr(slopes[:, order])
    signs = xp.sign(r.diagonal())
    back = np.argsort(order)
    return (q * signs[None, :])[:, back], (signs[:, None] * r)[back][:, back]
