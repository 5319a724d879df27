"""A model's free terms as the columns of a regression.

Given its neighbours, a site has natural parameters θᵤ = Σ coefficient · feature, over
the columns of each component u. A feature is a constant, a covariate, or a sum of the
neighbours' statistics. Everything here is structure: nothing depends on values or data.
"""

import dataclasses
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.terms import SiteTerm, Term


class Pull(NamedTuple):
    """One statistic of the neighbours along one class of edges, times a factor.

    Attributes:
        forward: Whether the neighbour is at the edge's tail, and the site at its head.
    """

    edge_class: int
    forward: bool
    statistic: int
    factor: float


class Feature(NamedTuple):
    """What a free term of value 1 adds to one component of θ, before its weight.

    Attributes:
        term: The term's position among the free terms.
        component: The component of θ.
        constant: For a site term, its factor on that statistic.
        pulls: For an edge term, the neighbours' statistics that are added up.
    """

    term: int
    component: int
    constant: float = 0.0
    pulls: tuple[Pull, ...] = ()


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns of a model's regression.

    Attributes:
        intercepts: For each component that has one, its first site term without a
            covariate. These act through the constant columns.
        features: The other ways in which free terms act on θ.
        by_component: For each component, the positions of its features. Its columns
            are the constant 1, and then those.
        shares: For each column, the multiple of it that each feature contains.
        centred: Whether the data is centred as well as scaled. Centring mixes the
            components of θ, so that a feature can then act on several. One that is a
            combination of others there gets no column of its own.
    """

    intercepts: tuple[Feature, ...]
    features: tuple[Feature, ...]
    by_component: tuple[tuple[int, ...], ...]
    shares: tuple[tuple[float, ...], ...]
    centred: bool

    @classmethod
    def of(cls, model: AutoModel, centred: bool) -> "Columns":
        """The columns of a model."""
        intercepts: dict[int, Feature] = {}
        features = []
        free = [term for term in model.terms if not term.fixed]
        for position, term in enumerate(free):
            plain = isinstance(term, SiteTerm) and term.weight is None
            for feature in features_of(model, term, position):
                if plain and feature.component not in intercepts:
                    intercepts[feature.component] = feature
                else:
                    features.append(feature)

        ingredients = np.eye(len(features))
        if centred:
            ingredients = _ingredients(features, free)
        by_component = []
        shares = []
        for sources in mixing_pattern(model.family, centred):
            acting = np.array([f.component in sources for f in features], bool)
            positions, combinations = _independent(ingredients * acting)
            by_component.append(tuple(positions))
            shares += [np.zeros(len(features)), *combinations]
        return cls(
            tuple(intercepts.values()),
            tuple(features),
            tuple(by_component),
            tuple(tuple(row.tolist()) for row in shares),
            centred,
        )

    @property
    def components(self) -> tuple[int, ...]:
        """The component of each column."""
        widths = [1 + len(positions) for positions in self.by_component]
        return tuple(np.repeat(range(len(widths)), widths).tolist())

    @property
    def selection(self) -> Float[Host, "columns features"]:
        """A row for each column, with a 1 at its feature. A constant's row is zero."""
        each_feature = np.eye(len(self.features))
        constant = np.zeros((1, len(self.features)))
        blocks = [[constant, each_feature[list(own)]] for own in self.by_component]
        return np.concatenate(list(itertools.chain(*blocks)))


def features_of(model: AutoModel, term: Term, position: int) -> list[Feature]:
    """One feature for each component of θ that a term acts on."""
    index = model.family.names.index
    if isinstance(term, SiteTerm):
        return [Feature(position, index(u), factor) for u, factor in term.statistics]
    if term.table is not None:
        raise ModelError(
            f"the table of term {term.name!r} forbids pairs or varies by edge, "
            "so only `fit` can estimate this model"
        )
    pulls: dict[int, list[Pull]] = {}
    for k in model.graph.select(term.offsets):
        for (u, v), factor in term.statistics:
            pulls.setdefault(index(u), []).append(Pull(k, True, index(v), factor))
            pulls.setdefault(index(v), []).append(Pull(k, False, index(u), factor))
    return [Feature(position, u, pulls=tuple(own)) for u, own in pulls.items()]


def _ingredients(
    features: list[Feature], free: list[Term]
) -> Float[Host, "ingredients features"]:
    """How much of each statistic of each neighbour goes into each feature.

    A feature with a covariate, or with many values, is an ingredient by itself.
    """
    amounts: dict[object, Host] = defaultdict(lambda: np.zeros(len(features)))
    for position, feature in enumerate(features):
        term = free[feature.term]
        if term.weight is not None or not term.shared or not feature.pulls:
            amounts[position][position] = 1
            continue
        for edge_class, forward, statistic, factor in feature.pulls:
            amounts[edge_class, forward, statistic][position] += factor
    return np.reshape(list(amounts.values()), (len(amounts), len(features)))


def _independent(matrix: Host) -> tuple[list[int], Host]:
    """Columns that span a matrix, and how they combine into each of its columns."""
    chosen: list[int] = []
    remainder = matrix.copy()
    for position, column in enumerate(remainder.T):
        length = np.linalg.norm(column)
        if length > 1e-9 * np.linalg.norm(matrix[:, position]):
            chosen.append(position)
            direction = column / length
            remainder -= np.outer(direction, direction @ remainder)
    combinations = np.linalg.lstsq(matrix[:, chosen], matrix, rcond=None)[0]
    return chosen, combinations.round(12)


def fixed_parameters(model: AutoModel) -> NaturalParameters:
    """The α and β of the fixed terms alone."""
    fixed = [term for term in model.terms if term.fixed]
    return NaturalParameters.of(fixed, model.family, model.graph)


def mixing_pattern(family: AbstractFamily, centred: bool) -> list[set[int]]:
    """For each component of the standardised θ, those of θ that it is made from."""
    sources = [{u} for u in range(len(family.names))]
    if not centred:
        return sources
    index = family.names.index
    for square, factors in family.squares().items():
        for factor in factors:
            sources[index(factor)].add(index(square))
            if "s" in family.indicators:
                sources[index("s")] |= {index(square), index(factor)}
    return sources
