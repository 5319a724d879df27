"""Standardising the data, so that neither its unit nor its origin changes a fit."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Components, Numeric, namespace
from mixedstate.errors import DataError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.mixed import MixedState
from mixedstate.inference.fitting.columns import Columns

PerStatistic = Float[AnyArray, " statistics"]


class Summary(NamedTuple):
    """Weighted totals over the sites that a fit uses.

    Attributes:
        sites: Their number.
        log_base: The sum of log k(x).
        magnitudes: The sum of |S| for each statistic, after any centring.
        origin: What each statistic was centred at.
        mean_weight: Σw² / Σw, over the sites' weights w.
        totals: The sum of S, if it was taken.
    """

    sites: Numeric
    log_base: Numeric
    magnitudes: PerStatistic
    origin: PerStatistic
    mean_weight: Numeric = 1.0
    totals: PerStatistic | None = None

    def continuous_sites(self, family: AbstractFamily) -> Numeric:
        """How many of the sites are not on atoms."""
        if isinstance(family, MixedState):
            return self.magnitudes[family.names.index("s")]
        return self.sites

    def require_usable(self, family: AbstractFamily) -> None:
        """Raise if the data says nothing about the family's parameters."""
        if self.sites == 0:
            raise DataError(
                "no site can be used: each one is masked, missing, or next to a "
                "missing one"
            )
        if isinstance(family, MixedState) and self.continuous_sites(family) == 0:
            what = f"all atoms {family.atoms}"
            if family.atoms == (0.0,):
                what = "all zeros"
            raise DataError(
                f"the data is {what}, so it says nothing about the continuous values"
            )


def should_centre(family: AbstractFamily, dtype: str) -> bool:
    """Whether a fit that can be repeated in float64 centres the data.

    Only a Gaussian-type law keeps its form. With atoms, centring adds columns, and
    matters only where the parameters need float64 in any case.
    """
    if not family.squares():
        return False
    return dtype == "float64" or not isinstance(family, MixedState)


def origin_of(family: AbstractFamily, sites: Numeric, totals: AnyArray) -> PerStatistic:
    """The mean of each Gaussian value off the atoms, and 0 for other statistics."""
    xp = namespace(totals)
    values = {factor for pair in family.squares().values() for factor in pair}
    is_value = np.array([name in values for name in family.names])
    count = Summary(sites, 0.0, totals, totals).continuous_sites(family)
    origin: AnyArray = xp.where(is_value, totals / xp.where(count > 0, count, 1), 0)
    return origin


def centred_statistics(
    family: AbstractFamily, statistics: Components, origin: AnyArray
) -> Components:
    """The statistics of the values less their origin. Atoms stay atoms."""
    named = dict(zip(family.names, statistics))
    off_atoms = named["s"] if isinstance(family, MixedState) else 1
    squares = family.squares()
    for name in {factor for pair in squares.values() for factor in pair}:
        named[name] = named[name] - origin[family.names.index(name)] * off_atoms
    for name, (first, second) in squares.items():
        named[name] = -named[first] * named[second]
    return tuple(named.values())


class SiteScaling(NamedTuple):
    """The parts of a `Scaling` that act on each site. Multiplying beats dividing."""

    origin: PerStatistic
    inverse_gains: PerStatistic
    mixing: Float[AnyArray, "statistics statistics"]
    inverse_sizes: Float[AnyArray, " features"]


class Scaling(NamedTuple):
    """How the data is standardised, and what that does to the natural parameters.

    The standardised statistics are the centred ones over `gains`. Their natural
    parameters are mixing @ θ + shift.

    Attributes:
        origin: What each statistic is centred at.
        gains: What each is then divided by.
        mixing: Diagonal, unless the data is centred.
        shift: What the change of unit adds to the odds against the atoms.
        feature_sizes: What each feature is divided by.
        typical: The standardised θ of independent sites that roughly fit.
    """

    origin: PerStatistic
    gains: PerStatistic
    mixing: Float[AnyArray, "statistics statistics"]
    shift: PerStatistic
    feature_sizes: Float[AnyArray, " features"]
    typical: PerStatistic

    @classmethod
    def of(
        cls, family: AbstractFamily, columns: Columns, summary: Summary
    ) -> "Scaling":
        """The scaling that gives the data a size of about one."""
        xp = namespace(summary)
        sizes = _mean_magnitudes(family, summary)
        gains = xp.ones_like(sizes)
        shift = xp.zeros_like(sizes)
        typical: AnyArray = np.array(_continuous_typical(family))
        if family.degrees is None:
            is_positive = np.isin(family.names, family.positive)
            typical = xp.where(is_positive, typical / sizes, typical)
        else:
            degrees = np.array(family.degrees, float)
            unit = _unit(family, sizes)
            gains = unit**degrees
            shift = xp.log(unit) * np.array(family.unit_shift(1.0))
            sizes = (unit + xp.abs(summary.origin).max()) ** degrees
        if isinstance(family, MixedState):
            typical = _with_observed_odds(family, typical, summary)

        mixing = xp.diag(gains)
        if columns.centred:
            mixing = mixing @ _translation(family, summary.origin)
        feature_sizes = _feature_sizes(columns, sizes)
        return cls(summary.origin, gains, mixing, shift, feature_sizes, typical)

    def for_sites(self, dtype: str) -> "SiteScaling":
        """What the tiles multiply by, in their own precision."""
        parts = (self.origin, 1 / self.gains, self.mixing, 1 / self.feature_sizes)
        return SiteScaling(*(part.astype(dtype) for part in parts))

    def log_likelihood_gain(self, family: AbstractFamily, summary: Summary) -> Numeric:
        """The log likelihood of the data, less that of its standardised statistics."""
        gain: Numeric = summary.log_base - self.shift @ summary.magnitudes
        if family.degrees is None or isinstance(family, MixedState):
            return gain
        # With no atom to set the scale, a change of unit adds a constant to Ψ.
        in_data_units = _log_normalizer(family, self.typical / self.gains)
        constant = in_data_units - _log_normalizer(family, self.typical)
        return gain - summary.sites * constant


def _mean_magnitudes(family: AbstractFamily, summary: Summary) -> PerStatistic:
    """The mean of |S| off the atoms; 1 for indicators, and where that mean is 0."""
    xp = namespace(summary)
    means = summary.magnitudes / summary.continuous_sites(family)
    is_indicator = np.isin(family.names, family.indicators)
    sizes: AnyArray = xp.where(is_indicator | (means == 0), 1, means)
    return sizes


def _unit(family: AbstractFamily, sizes: PerStatistic) -> Numeric:
    """The unit in which the statistics that set the scale have a size of one."""
    assert family.degrees is not None
    setting_the_scale = family.positive or family.names[-1:]
    units = [
        size ** (1 / degree)
        for name, degree, size in zip(family.names, family.degrees, sizes)
        if degree and name in setting_the_scale
    ]
    mean: Numeric = sum(units) / len(units)
    return mean


def _continuous_typical(family: AbstractFamily) -> tuple[float, ...]:
    """The family's typical θ, with zeros for the odds of any atoms."""
    if isinstance(family, MixedState):
        return (0.0,) * len(family.atoms) + tuple(family.continuous.typical())
    return tuple(map(float, family.typical()))


def _with_observed_odds(
    family: MixedState, typical: PerStatistic, summary: Summary
) -> PerStatistic:
    """θ with the odds of each state set to the data's, smoothed by half a count."""
    xp = namespace(summary)
    n_atoms = len(family.atoms)
    counts = summary.magnitudes[:n_atoms]
    on_reference = xp.maximum(summary.sites - counts.sum(), 0)
    log_odds = xp.log((counts + 0.5) / (on_reference + 0.5))
    continuous = xp.asarray(typical[n_atoms:])
    log_mass = _log_normalizer(family.continuous, continuous)
    theta: AnyArray = xp.concatenate(
        [log_odds[:-1], log_odds[-1:] - log_mass, continuous]
    )
    return theta


def _log_normalizer(family: AbstractFamily, theta: AnyArray) -> Numeric:
    """Ψ at one θ, in the namespace of θ."""
    if namespace(theta) is jnp:
        return family.log_normalizer(tuple(theta))
    with jax.enable_x64(True):
        return float(compiled_log_normalizer(family, theta.copy()))


@jax.jit
def compiled_log_normalizer(family: AbstractFamily, theta: Array) -> Array:
    """Ψ, for a θ whose components lie along the first axis."""
    return family.log_normalizer(tuple(theta))


def _translation(
    family: AbstractFamily, origin: PerStatistic
) -> Float[AnyArray, "statistics statistics"]:
    """The matrix that takes θ to the natural parameters of the centred statistics.

    With y = y′ + m, the terms c·y − b·y² are (c − 2bm)·y′ − b·y′² + (cm − bm²)·s.
    """
    index = family.names.index
    unit = np.eye(len(family.names))

    def entry(row: int, column: int) -> np.ndarray:
        return np.outer(unit[row], unit[column])

    matrix: AnyArray = namespace(origin).asarray(unit)
    for name, factors in family.squares().items():
        square = index(name)
        first, second = map(index, factors)
        matrix = matrix - origin[second] * entry(first, square)
        matrix = matrix - origin[first] * entry(second, square)
        if isinstance(family, MixedState):
            matrix = matrix - origin[first] * origin[second] * entry(index("s"), square)
    if isinstance(family, MixedState):
        matrix = matrix + unit[index("s")][:, None] * origin[None, :]
    return matrix


def _feature_sizes(columns: Columns, sizes: PerStatistic) -> AnyArray:
    """The largest factor in each feature, times the size of what it multiplies."""
    factors = np.zeros((len(columns.features), len(sizes)))
    constants = np.zeros(len(columns.features))
    for row, feature in enumerate(columns.features):
        constants[row] = math.fabs(feature.constant)
        for pull in feature.pulls:
            largest = max(factors[row, pull.statistic], math.fabs(pull.factor))
            factors[row, pull.statistic] = largest
    xp = namespace(sizes)
    found = constants + (factors * sizes[None, :]).max(axis=1)
    feature_sizes: AnyArray = xp.where(found == 0, 1, found)
    return feature_sizes
