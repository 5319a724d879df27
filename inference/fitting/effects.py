"""What each covariate does to a typical site, on the scale of the data."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate import lags
from mixedstate.arrays import Host, Shape, detached, unchecked_copy
from mixedstate.families.base import AbstractFamily
from mixedstate.families.mixed import MixedState
from mixedstate.inference import site_laws
from mixedstate.inference.restriction import existing
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.table import Table, Tabular
from mixedstate.terms import SiteTerm
from mixedstate.verdict import small_shape


class Covariate(NamedTuple):
    """Terms that share a covariate, and the step in it whose effect is shown.

    Attributes:
        low: Where the step starts, measured from the covariate's mean.
        high: Where it ends.
    """

    name: str
    terms: list[SiteTerm]
    step: str
    low: float
    high: float


@dataclasses.dataclass(frozen=True, repr=False)
class Effects(Tabular):
    """How a typical site changes with each covariate.

    That site has the mean of every covariate, and neighbours at their means. The last
    axis of each array holds the probability of an atom, and the mean off the atoms.

    Attributes:
        steps: The change in each covariate: from 0 to 1, or one standard deviation.
        typical: The site itself.
        changes: What each step adds.
        stderr: The standard error of that.
        has_atoms: Whether the family has any.
    """

    steps: dict[str, str]
    typical: Float[Host, " 2"]
    changes: Float[Host, "covariates 2"]
    stderr: Float[Host, "covariates 2"]
    has_atoms: bool

    @property
    def _headings(self) -> dict[int, str]:
        return {0: "P(atom)", 1: "mean off it"} if self.has_atoms else {1: "mean"}

    def to_table(self) -> Table:
        """A row for the typical site, then one for each covariate."""
        columns: dict[str, list[object]] = {
            "covariate": ["(typical site)", *self.steps],
            "step": [None, *self.steps.values()],
        }
        for k, heading in self._headings.items():
            columns[heading] = [float(self.typical[k]), *self.changes[:, k].tolist()]
            columns[f"± {heading}"] = [None, *self.stderr[:, k].tolist()]
        return Table(dict(columns))

    def sentences(self) -> list[str]:
        """The same in words."""
        headings = self._headings.items()
        levels = ", ".join(f"{text} {self.typical[k]:.3g}" for k, text in headings)
        lines = [f"A typical site has {levels}. Each covariate changes that:"]
        for (name, step), change, error in zip(
            self.steps.items(), self.changes, self.stderr
        ):
            parts = [
                f"{text} {change[k]:+.3g} ± {error[k]:.2g}" for k, text in headings
            ]
            lines.append(f"  {name}, {step}: {', '.join(parts)}")
        return lines


def covariates_of(model: AutoModel) -> list[Covariate]:
    """The covariates of the free site terms that all sites share, lags aside."""
    groups: dict[Hashable, list[SiteTerm]] = {}
    for term in model.terms:
        if not isinstance(term, SiteTerm) or term.weight is None or term.lag:
            continue
        if term.shared and not term.fixed and np.ptp(term.weight) > 0:
            groups.setdefault(np.asarray(term.weight).tobytes(), []).append(term)

    covariates = []
    for terms in groups.values():
        name = " and ".join(term.name for term in terms)
        if column := terms[0].labels.column:
            name = column.label
        values = np.asarray(terms[0].weight)
        mean = float(values.mean())
        spread = float(values.std())
        if np.isin(values, (0, 1)).all():
            covariates.append(Covariate(name, terms, "0 to 1", -mean, 1 - mean))
        else:
            step = f"+{spread:.3g} (1 sd)"
            covariates.append(Covariate(name, terms, step, -spread / 2, spread / 2))
    return covariates


def effects_of(
    model: AutoModel,
    means: Float[Host, " statistics"],
    roots: Mapping[str, Float[Host, " _"]],
) -> Effects:
    """The effects in a fitted model.

    Args:
        model: The model.
        means: The data's mean statistics.
        roots: Each shared term's row of a matrix R, with R Rᵀ the covariance.
    """
    family = model.family
    centre = _typical_parameters(model, means)
    covariates = covariates_of(model)
    points = [centre[None]]
    for covariate in covariates:
        slopes = _slopes(family, covariate.terms, roots)
        # The other categories of a column count as its first one.
        start = centre - _of_other_levels(model, covariate)
        points += [start + covariate.low * slopes, start + covariate.high * slopes]

    with jax.enable_x64(True):
        laws = np.asarray(_summaries(detached(family), np.concatenate(points)))
    typical, *ends = np.split(laws, np.cumsum([len(part) for part in points])[:-1])
    changes = [high - low for low, high in zip(ends[::2], ends[1::2])]
    # Row 0 is at the estimate, and each further pair one standard error either way.
    errors = [np.linalg.norm(own[1::2] - own[2::2], axis=0) / 2 for own in changes]
    return Effects(
        {covariate.name: covariate.step for covariate in covariates},
        typical[0],
        np.reshape([own[0] for own in changes], (-1, 2)),
        np.reshape(errors, (-1, 2)),
        isinstance(family, MixedState),
    )


def _direction(family: AbstractFamily, term: SiteTerm) -> Float[Host, " statistics"]:
    factors = dict(term.statistics)
    return np.array([factors.get(name, 0.0) for name in family.names])


def _slopes(
    family: AbstractFamily, terms: Sequence[SiteTerm], roots: Mapping[str, Host]
) -> Float[Host, "points statistics"]:
    """dθ/d(covariate): at the estimate, then off it along each axis of its error."""
    directions = np.array([_direction(family, term) for term in terms])
    values = np.array([term.value for term in terms], float)
    root = np.array([roots[term.name] for term in terms])
    axes, lengths, _ = np.linalg.svd(np.nan_to_num(root), full_matrices=False)
    moves = [sign * move for move in (axes * lengths).T for sign in (1, -1)]
    return np.asarray((values + np.array([0 * values, *moves])) @ directions)


def _of_other_levels(
    model: AutoModel, covariate: Covariate
) -> Float[Host, " statistics"]:
    """What the other categories of a covariate's column add to the typical θ."""
    own = covariate.terms[0].labels.column
    total = np.zeros(len(model.family.names))
    for term in model.terms:
        if own is None or not isinstance(term, SiteTerm) or not term.labels.column:
            continue
        column = term.labels.column
        if column.name == own.name and column.level != own.level:
            total += np.mean(term.strength) * _direction(model.family, term)
    return total


def _typical_parameters(
    model: AutoModel, means: Float[Host, " statistics"]
) -> Float[Host, " statistics"]:
    """The mean of θ over the sites, with every neighbour and lag at the data's mean."""
    family = model.family
    sites: Shape = model.shape or small_shape(model.graph, model.terms)
    exists = existing(model, sites)
    pasts = {lag: np.asarray(means[family.index(lag.statistic)]) for lag in model.lags}
    terms = lags.bound(model.terms, pasts)
    natural = NaturalParameters.of(terms, family, model.graph)
    if model.centred:  # whose neighbours, at their means, add nothing
        natural = unchecked_copy(natural, beta=(), tables={})
    with jax.enable_x64(True):
        theta = natural.conditional(model.graph, [mean * exists for mean in means])
    components = [np.asarray(theta.get(u, 0.0)) * exists for u in range(len(means))]
    return np.array([component.mean() / exists.mean() for component in components])


@jax.jit
def _summaries(
    family: AbstractFamily, points: Float[Array, "points statistics"]
) -> Float[Array, "points 2"]:
    theta = tuple(points.T)
    atom, _ = site_laws.atoms_of(family, theta)
    return jnp.column_stack([atom, site_laws.mean_off_atoms(family, theta)])
