"""What each covariate does to the average site, on the scale of the data."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from mixedstate import lags
from mixedstate.arrays import Flag, Host, Numeric, detached, unchecked_copy
from mixedstate.families.base import AbstractFamily
from mixedstate.families.mixed import MixedState
from mixedstate.fields import Fields
from mixedstate.inference import site_laws
from mixedstate.inference.restriction import existing
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.table import Table, Tabular
from mixedstate.terms import SiteTerm
from mixedstate.verdict import small_shape

_SAMPLED_SITES = 512
"""Effects are averaged over this many sites, at most."""


class Covariate(NamedTuple):
    """Terms that share a covariate.

    Attributes:
        spread: Its standard deviation, or None if it is only ever 0 or 1.
    """

    name: str
    terms: list[SiteTerm]
    spread: float | None

    @property
    def step(self) -> str:
        """The change in it whose effect is shown."""
        return "0 to 1" if self.spread is None else f"+{self.spread:.3g} (1 sd)"


@dataclasses.dataclass(frozen=True, repr=False)
class Effects(Tabular):
    """The average marginal effect of each covariate.

    Each site keeps its other covariates, and its neighbours and its past are held at
    their means. The last axis of each array holds the probability of an atom, and the
    mean off the atoms.

    Attributes:
        steps: The change in each covariate: from 0 to 1, or one standard deviation.
        levels: The average over the sites, as they are.
        changes: What each step adds to it.
        stderr: The standard error of that.
        has_atoms: Whether the family has any.
    """

    steps: dict[str, str]
    levels: Float[Host, " 2"]
    changes: Float[Host, "covariates 2"]
    stderr: Float[Host, "covariates 2"]
    has_atoms: bool

    @property
    def _headings(self) -> dict[int, str]:
        return {0: "P(atom)", 1: "mean off it"} if self.has_atoms else {1: "mean"}

    def to_table(self) -> Table:
        """A row for the levels, then one for each covariate."""
        columns: dict[str, list[object]] = {
            "covariate": ["(average site)", *self.steps],
            "step": [None, *self.steps.values()],
        }
        for k, heading in self._headings.items():
            columns[heading] = [float(self.levels[k]), *self.changes[:, k].tolist()]
            columns[f"± {heading}"] = [None, *self.stderr[:, k].tolist()]
        return Table(dict(columns))

    def sentences(self) -> list[str]:
        """The same in words."""
        headings = self._headings.items()
        levels = ", ".join(f"{text} {self.levels[k]:.3g}" for k, text in headings)
        lines = [f"On average, a site has {levels}. The covariates add:"]
        for (name, step), change, error in zip(
            self.steps.items(), self.changes, self.stderr
        ):
            parts = [
                f"{text} {change[k]:+.3g} ± {error[k]:.2g}" for k, text in headings
            ]
            lines.append(f"  {name}, {step}: {', '.join(parts)}")
        return lines


def observed_sites(model: AutoModel, fields: Fields) -> Bool[Host, "..."] | None:
    """The sites that effects average over, unless they are all, or there are none."""
    is_complete = fields.present is None and fields.missing is None
    if is_complete or all(term.weight is None for term in model.terms):
        return None
    observed = np.asarray(fields.observed)
    if model.replicates:
        return observed.reshape(*fields.batch, *fields.shape)
    return np.asarray(observed.any(axis=0))


def _counted(model: AutoModel, observed: Flag | None) -> Bool[Host, "..."]:
    """Which sites of which replicates count."""
    if observed is not None:
        return np.asarray(observed)
    sites = model.shape or small_shape(model.graph, model.terms)
    return np.broadcast_to(existing(model, sites), (*model.replicates, *sites))


def covariates_of(model: AutoModel, observed: Flag | None) -> list[Covariate]:
    """The covariates of the free site terms that all sites share, lags aside."""
    groups: dict[Hashable, list[SiteTerm]] = {}
    for term in model.terms:
        if not isinstance(term, SiteTerm) or term.weight is None or term.lag:
            continue
        if term.shared and not term.fixed:
            groups.setdefault(np.asarray(term.weight).tobytes(), []).append(term)

    covariates = []
    for terms in groups.values():
        name = " and ".join(term.name for term in terms)
        if column := terms[0].labels.column:
            name = column.label
        counted = _counted(model, observed)
        values = np.broadcast_to(np.asarray(terms[0].weight), counted.shape)[counted]
        if np.ptp(values) == 0:
            continue
        spread = None if np.isin(values, (0, 1)).all() else float(values.std())
        covariates.append(Covariate(name, terms, spread))
    return covariates


def effects_of(
    model: AutoModel,
    means: Float[Host, " statistics"],
    roots: Mapping[str, Float[Host, " _"]],
    observed: Flag | None,
) -> Effects:
    """The effects in a fitted model.

    Args:
        model: The model.
        means: The data's mean statistics.
        roots: Each shared term's row of a matrix R, with R Rᵀ the covariance.
        observed: The result of `observed_sites`.
    """
    family = model.family
    sites = _Sample.of(_counted(model, observed))
    theta = _parameters(model, means, sites)
    covariates = covariates_of(model, observed)
    points = [theta[None]]
    for covariate in covariates:
        slopes = _slopes(family, covariate.terms, roots)[:, None]
        if covariate.spread is None:
            start = theta - _of_categories(model, covariate, sites)
            points += [start + 0 * slopes, start + slopes]
        else:
            half_step = covariate.spread / 2 * slopes
            points += [theta - half_step, theta + half_step]

    with jax.enable_x64(True):
        laws = np.asarray(_averages(detached(family), np.concatenate(points)))
    levels, *ends = np.split(laws, np.cumsum([len(part) for part in points])[:-1])
    changes = [high - low for low, high in zip(ends[::2], ends[1::2])]
    # Row 0 is at the estimate, and each further pair one standard error either way.
    errors = [np.linalg.norm(own[1::2] - own[2::2], axis=0) / 2 for own in changes]
    return Effects(
        {covariate.name: covariate.step for covariate in covariates},
        levels[0],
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


class _Sample(NamedTuple):
    """Some of the sites of all the replicates, by their row-major numbers."""

    exists: Bool[Host, "*whole"]
    numbers: Integer[Host, " sample"]

    @classmethod
    def of(cls, exists: Bool[Host, "*whole"]) -> "_Sample":
        numbers = np.flatnonzero(exists)
        size = min(len(numbers), _SAMPLED_SITES)
        return cls(
            exists, np.random.default_rng(0).choice(numbers, size, replace=False)
        )

    def of_array(self, per_site: Numeric) -> Float[Host, " sample"]:
        return np.asarray(
            np.broadcast_to(per_site, self.exists.shape).flat[self.numbers]
        )


def _of_categories(
    model: AutoModel, covariate: Covariate, sites: _Sample
) -> Float[Host, "sample statistics"]:
    """What a covariate adds to θ, with the other categories of its column."""
    own = covariate.terms[0].labels.column
    terms = covariate.terms
    if own is not None:
        of_tables = [
            t for t in model.terms if isinstance(t, SiteTerm) and t.labels.column
        ]
        terms = [
            t for t in of_tables if getattr(t.labels.column, "name", "") == own.name
        ]
    parts = [
        np.outer(sites.of_array(t.strength), _direction(model.family, t)) for t in terms
    ]
    return np.asarray(np.sum(parts, axis=0))


def _parameters(
    model: AutoModel, means: Float[Host, " statistics"], sites: _Sample
) -> Float[Host, "sample statistics"]:
    """θ, with every neighbour and lag at the data's mean."""
    family = model.family
    pasts = {lag: np.asarray(means[family.index(lag.statistic)]) for lag in model.lags}
    natural = NaturalParameters.of(lags.bound(model.terms, pasts), family, model.graph)
    if model.centred:  # whose neighbours, at their means, add nothing
        natural = unchecked_copy(natural, beta=(), tables={})
    exists = existing(model, sites.exists.shape[-model.ndim :])
    with jax.enable_x64(True):
        theta = natural.conditional(model.graph, [mean * exists for mean in means])
    return np.column_stack(
        [sites.of_array(theta.get(u, 0.0)) for u in range(len(means))]
    )


@jax.jit
def _averages(
    family: AbstractFamily, points: Float[Array, "points sample statistics"]
) -> Float[Array, "points 2"]:
    """A step may leave some sites with no law, and they are then left out."""
    theta = tuple(jnp.moveaxis(points, 2, 0))
    has_law = jnp.isfinite(family.log_normalizer(theta))
    valid = site_laws.harmless_except(has_law, family, theta)
    atom, _ = site_laws.atoms_of(family, valid)
    parts = (atom, site_laws.mean_off_atoms(family, valid))
    return jnp.column_stack([part.mean(axis=1, where=has_law) for part in parts])
