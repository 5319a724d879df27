"""The law of one site of a latent field, as a map from normal scores to values."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import DTypeLike

from mixedstate.arrays import AnyArray, Data, Host, namespace
from mixedstate.errors import DataError

FAR = 40.0
"""A normal score that stands for infinity."""

# Knots lie at this many evenly spaced scores, and on and beside each of the commonest
# values. Every marginal has one length, so that all share their compiled code.
_GRID = 96
_COMMONEST = 64
_KNOTS = 512
# The tails go on to this score, through so many knots. Their slope is that of the data
# over its last unit of score.
_LAST_SCORE = 6.0
_TAIL_KNOTS = 8
# A value is common if it repeats, and has at least this share of the data.
_COMMON_SHARE = 1e-3
# Values count as equal within this relative distance, which covers float32.
_ROUNDING = 2e-7
# Rounding to a type may move a value by this share of the range of all values.
_TOLERATED_ERROR = 1e-5


class Intervals(NamedTuple):
    """What readings say about their normal scores. A missing one allows any."""

    lower: Float[Host, "..."]
    upper: Float[Host, "..."]


class Marginal(eqx.Module):
    """A piecewise linear quantile function, whose flat parts are the atoms.

    Attributes:
        scores: The normal score of each knot. A leading axis gives each station a
            marginal of its own.
        values: The value there. Neither array ever decreases.
        resolution: The step to which values are rounded, or 0.
    """

    scores: Float[AnyArray, "*stations knots"]
    values: Float[AnyArray, "*stations knots"]
    resolution: float = eqx.field(static=True, default=0.0)

    @classmethod
    def of(cls, data: Data, atoms: Sequence[float] = (0.0,)) -> "Marginal":
        """The law of the finite values in some data, with tails that go beyond them.

        The `atoms`, and any other value that is common, keep their exact share. If all
        values are multiples of one step, then so are draws.
        """
        from scipy.special import ndtri

        values = np.asarray(data)
        distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        distinct = distinct.astype(float)
        if len(distinct) < 2:
            what = f"all {distinct[0]:g}" if len(distinct) else "all missing"
            raise DataError(f"the data is {what}, so it has no law to learn")
        is_atom = np.zeros(len(distinct), bool)
        for atom in atoms:
            matches = np.abs(distinct - atom) <= _ROUNDING * abs(atom)
            distinct[matches] = atom
            is_atom |= matches
        is_flat = is_atom | _is_common(counts)

        ends = np.cumsum(counts) / counts.sum()
        middles = ndtri(ends - counts / counts.sum() / 2)
        edges = ndtri(np.append(0, ends)).clip(-_LAST_SCORE, _LAST_SCORE)
        first_scores = np.where(is_flat, edges[:-1], middles)
        last_scores = np.where(is_flat, edges[1:], middles)

        chosen = _chosen_knots(middles, is_flat)
        scores = np.column_stack([first_scores, last_scores])[chosen].ravel()
        knots = np.repeat(distinct[chosen], 2)
        scores, knots = _with_upper_tail(scores, knots, atoms)
        # The lower tail is the upper one of the mirror image.
        mirrored = _with_upper_tail(-scores[::-1], -knots[::-1], [-z for z in atoms])
        scores, knots = (_padded(0.0 - array[::-1]) for array in mirrored)
        return cls(scores, knots, _resolution(distinct, counts))

    @classmethod
    def constant(cls, value: float) -> "Marginal":
        """The law of a site that always has one value."""
        return cls(np.array([-_LAST_SCORE, _LAST_SCORE]), np.array([value, value]))

    @classmethod
    def stacked(cls, laws: Sequence["Marginal"], resolution: float) -> "Marginal":
        """One marginal from that of each station."""
        length = max(len(law.scores) for law in laws)

        def rows(knots: list[AnyArray]) -> Host:
            return np.array([np.pad(k, (0, length - len(k)), "edge") for k in knots])

        scores = rows([law.scores for law in laws])
        return cls(scores, rows([law.values for law in laws]), resolution)

    @property
    def by_station(self) -> bool:
        """Whether each station has its own law."""
        return self.scores.ndim > 1

    def quantile(
        self, scores: Float[AnyArray, "..."], stations: Host | None = None
    ) -> Float[AnyArray, "..."]:
        """The value at each normal score.

        Args:
            scores: Any stations lie along its last axis.
            stations: The number of the station at each place on that axis, unless they
                are all there in order.
        """
        values = _interpolate(scores, self.scores, self.values, stations)
        if not self.resolution:
            return values
        per_unit = 1 / self.resolution
        # Adding zero turns −0 into 0.
        rounded: AnyArray = namespace(values).round(values * per_unit) / per_unit + 0.0
        return rounded

    def survives(self, dtype: DTypeLike) -> bool:
        """Whether the values stay apart when they are rounded to this type."""
        values = np.asarray(self.values, float)
        with np.errstate(over="ignore"):
            errors = np.abs(values.astype(dtype) - values)
        return bool(errors.max() <= _TOLERATED_ERROR * np.ptp(values))

    def normal_scores(self, x: Data) -> Float[Host, "..."]:
        """The normal score at the middle of each value's share, as for a covariate."""
        from scipy.special import ndtr, ndtri

        lower, upper = self.intervals(np.asarray(x, float))
        middles = ndtri((ndtr(lower) + ndtr(upper)) / 2)
        return np.asarray(np.clip(middles, -_LAST_SCORE, _LAST_SCORE))

    def intervals(
        self, x: Float[Host, "..."], resolution: float | None = None
    ) -> Intervals:
        """The normal scores that give each reading, at this or the law's own step."""
        readings = np.asarray(x, float)
        slack = self.slack(readings, resolution)
        scores = np.asarray(self.scores, float)
        values = np.asarray(self.values, float)
        lower = np.asarray(_interpolate(readings - slack, values, scores))
        upper = np.asarray(_interpolate(readings + slack, values, scores))
        # Scores past the last knots give the same values as those do.
        return Intervals(
            np.where(lower <= -_LAST_SCORE, -FAR, lower),
            np.where(upper >= _LAST_SCORE, FAR, upper),
        )

    def slack(
        self, x: Float[Host, "..."], resolution: float | None = None
    ) -> Float[Host, "..."]:
        """How far the true value may lie on either side of each reading."""
        step = self.resolution if resolution is None else resolution
        sizes = np.abs(np.asarray(x, float))
        # Values that lie close together, far from zero, must not count as equal.
        rounding = _ROUNDING * np.minimum(sizes, np.ptp(np.asarray(self.values)))
        least = np.maximum(np.spacing(sizes), max(step / 2, 1e-100))
        # The sum and difference leave a slack that can be added without error.
        return np.asarray((sizes + np.maximum(rounding, least)) - sizes)

    def is_flat(self, x: Float[Host, "..."]) -> Bool[Host, "..."]:
        """Which readings lie on a flat part, and so have a probability of their own."""
        readings = np.asarray(x, float)
        slack = self.slack(readings, 0.0)
        values = np.asarray(self.values, float)
        repeats = np.diff(values, prepend=np.nan) == 0
        advances = np.diff(np.asarray(self.scores), prepend=np.nan) > 0
        flats_so_far = np.cumsum(repeats & advances, axis=-1)
        before = _interpolate(readings - slack, values, flats_so_far)
        after = _interpolate(readings + slack, values, flats_so_far)
        return np.asarray(after > before)


def _interpolate(
    x: AnyArray, knots: AnyArray, heights: AnyArray, stations: Host | None = None
) -> AnyArray:
    """Linear interpolation, with its own knots for each station if they have rows."""
    if knots.ndim == 1:
        xp = namespace(x)
        knots = xp.asarray(knots, x.dtype)
        result: AnyArray = xp.interp(x, knots, xp.asarray(heights, x.dtype))
        return result
    if stations is None:
        stations = np.arange(len(knots))
    by_station = np.empty(x.shape)
    for station, own in enumerate(zip(knots, heights)):
        places = np.flatnonzero(stations == station)
        by_station[..., places] = np.interp(x[..., places], *own)
    return by_station


def _is_common(counts: Host) -> Host:
    least = max(2, _COMMON_SHARE * counts.sum())
    if len(counts) > _COMMONEST:
        least = max(least, np.partition(counts, -_COMMONEST)[-_COMMONEST] + 1)
    return np.asarray(counts >= least)


def _chosen_knots(scores: Float[Host, " distinct"], is_flat: Host) -> Host:
    """The positions of the distinct values that become knots."""
    grid = np.searchsorted(scores, np.linspace(scores[0], scores[-1], _GRID))
    # A knot beside an atom keeps a hole empty, such as that of a dead band.
    is_alone = is_flat & ~(np.roll(is_flat, 1) & np.roll(is_flat, -1))
    beside = np.add.outer(np.flatnonzero(is_alone), [-1, 1]).ravel()
    wanted = np.concatenate([grid, np.flatnonzero(is_flat), beside])
    return np.unique(wanted.clip(0, len(scores) - 1))


def _with_upper_tail(
    scores: Host, values: Host, atoms: Sequence[float]
) -> tuple[Host, Host]:
    """Knots that go on linearly in the signed square root, up to any atom beyond."""
    roots = np.sign(values) * np.sqrt(np.abs(values))
    slope = roots[-1] - np.interp(scores[-1] - 1, scores, roots)
    further = np.linspace(scores[-1], _LAST_SCORE, _TAIL_KNOTS + 1)[1:]
    tail = roots[-1] + slope * (further - scores[-1])
    limits = [atom for atom in atoms if atom >= values[-1]]
    beyond = np.clip(tail * np.abs(tail), values[-1], min(limits, default=np.inf))
    return np.append(scores, further), np.append(values, beyond)


def _padded(knots: Host) -> Host:
    """The knots, with the last repeated up to a multiple of the standard length."""
    return np.pad(knots, (0, -len(knots) % _KNOTS), "edge")


def _resolution(distinct: Host, counts: Host) -> float:
    """The step of which all values are multiples, if most of them repeat; or 0."""
    if 2 * len(distinct) > counts.sum():
        return 0.0
    rough = np.diff(distinct).min()
    # Rounding has spoiled the last digits of a difference.
    step = float(f"{rough:.3g}")
    multiples = distinct / step
    if np.abs(multiples - np.round(multiples)).max() > 0.01:
        return 0.0
    return step
