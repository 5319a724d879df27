"""A model's free parameters as one vector, in units that the data sets."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Host, Numeric, Shape
from mixedstate.errors import DataError, ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.mixed import MixedState
from mixedstate.model import AutoModel
from mixedstate.terms import SiteTerm, Term


class Summary(NamedTuple):
    """Totals over the sites that a fit uses."""

    sites: float
    log_base: float
    magnitudes: Host
    """Σ|S| for each statistic."""

    @classmethod
    def of(cls, totals: Host) -> "Summary":
        """From the output of `summarise`."""
        return cls(float(totals[0]), float(totals[1]), totals[2:])


@jax.jit
def summarise(family: AbstractFamily, values: Array, used: Array) -> Array:
    """The totals behind a `Summary`, which add up over parts of the data."""
    parts = (
        1.0,
        family.log_base_measure(values),
        *map(jnp.abs, family.site_statistics(values)),
    )
    return jnp.stack([jnp.where(used, part, 0).sum() for part in parts])


class Coordinates:
    """Maps between a model's free values and a vector whose entries are of order one.

    Attributes:
        columns: Where each free term lies in the vector.
        scale: The vector is the values times this.
        gain: With `shift`, takes θ to that of the standardised data: gain·θ + shift.
        start: The vector of a model with independent sites that roughly fits.
    """

    def __init__(self, model: AutoModel, shape: Shape, summary: Summary) -> None:
        self.model, self.shape, self.summary = model, shape, summary
        family = model.family
        self.free = [term for term in model.terms if not term.fixed]
        if not self.free:
            raise ModelError(
                "every term of the model is fixed, so there is nothing to fit"
            )
        self.shapes = {
            t.name: () if t.shared else model.term_shape(t, shape) for t in self.free
        }
        stops = list(
            itertools.accumulate(map(math.prod, self.shapes.values()), initial=0)
        )
        self.columns = dict(zip(self.shapes, map(slice, stops, stops[1:])))
        self._counts = np.diff(stops)
        self._size = _typical_sizes(family, summary)
        self.gain, self.shift = np.ones(len(family.names)), np.zeros(len(family.names))
        if family.degrees is not None:
            top = [
                u
                for u in family.positive or family.names[-1:]
                if family.degrees[family.index(u)]
            ]
            unit = np.mean(
                [self._size[u] ** (1 / family.degrees[family.index(u)]) for u in top]
            )
            self.gain, self.shift = (
                unit ** np.array(family.degrees),
                np.array(family.unit_shift(math.log(unit))),
            )
            self._size = dict(zip(family.names, self.gain))
        self.term_scale = {term.name: self._term_scale(term) for term in self.free}
        self.scale = self.spread([self.term_scale[term.name] for term in self.free])
        self.lower, self.upper = (
            self.spread([t.bounds[end] for t in self.free]) * self.scale
            for end in (0, 1)
        )
        self.start = np.clip(self._independent() * self.scale, self.lower, self.upper)

    def spread(self, per_term: Any) -> Host:
        """A vector that repeats one number for each free term."""
        return np.repeat(np.asarray(per_term), self._counts)

    def discrete(self) -> Host:
        """Which entries multiply indicators only."""
        indicators = set(self.model.family.indicators)
        return self.spread(
            [
                all(set(used) <= indicators for used in _products(term))
                for term in self.free
            ]
        )

    def flatten(self, values: Mapping[str, Numeric], batch: Shape = ()) -> Host:
        """One vector, or a batch of them, from an array for each free term."""
        parts = [
            np.broadcast_to(values[name], batch + shape)
            for name, shape in self.shapes.items()
        ]
        return np.concatenate(
            [part.reshape(*batch, -1) for part in parts], axis=-1, dtype=float
        )

    def unflatten(self, vector: Host) -> dict[str, Host]:
        """The inverse of `flatten`."""
        return {
            name: vector[at].reshape(self.shapes[name])
            for name, at in self.columns.items()
        }

    def values(self, point: Host) -> Host:
        """The flat values that a vector stands for, exactly within their bounds."""
        lower, upper = (
            self.spread([term.bounds[end] for term in self.free]) for end in (0, 1)
        )
        return np.asarray(np.clip(point / self.scale, lower, upper))

    def model_at(self, point: Host) -> AutoModel:
        """The model that a vector stands for."""
        return self.model.with_unchecked(self.unflatten(self.values(point)))

    def given(self) -> Host | None:
        """The vector of the model's own values, if they are all set."""
        if any(term.value is None for term in self.free):
            return None
        return self.flatten({term.name: term.value for term in self.free}) * self.scale

    def _term_scale(self, term: Term) -> float:
        sizes = [
            math.prod(self._size[u] for u in used) * abs(c)
            for used, c in _products(term).items()
        ]
        weight = (
            1.0
            if term.weight is None or not term.weight.size
            else math.sqrt(np.mean(term.weight**2))
        )
        return float(max(sizes) * weight) or 1.0

    def _independent(self) -> Host:
        family = self.model.family
        law = family.continuous if isinstance(family, MixedState) else family
        theta = dict(zip(law.names, law.typical()))
        if family.degrees is None:
            theta |= {u: theta[u] / self._size[u] for u in family.positive}
        if isinstance(family, MixedState):
            counts = self.summary.magnitudes[: len(family.atoms)]
            odds = np.log((counts + 0.5) / (self.summary.sites - counts.sum() + 0.5))
            odds[-1] -= _log_mass(law, tuple(theta.values()))
            theta |= dict(zip(family.indicators, odds))
        wanted = (np.array([theta[u] for u in family.names]) - self.shift) / self.gain
        start = dict.fromkeys(self.columns, 0.0)
        for u, value in zip(family.names, wanted):
            own = [
                t
                for t in self.free
                if isinstance(t, SiteTerm) and t.statistics[0][0] == u
            ]
            plain = [term for term in own if term.weight is None][:1]
            # With no intercept, covariates that are never negative, such as groups, stand in for one.
            chosen = plain or [
                term
                for term in own
                if term.weight is not None and (term.weight >= 0).all()
            ]
            total = sum(
                t.statistics[0][1] * (1.0 if t.weight is None else t.weight.mean())
                for t in chosen
            )
            start |= {term.name: value / total for term in chosen if total}
        return self.spread(list(start.values()))


def _products(term: Term) -> dict[tuple[str, ...], float]:
    return {
        (used,) if isinstance(used, str) else used: c for used, c in term.statistics
    }


def _typical_sizes(family: AbstractFamily, summary: Summary) -> dict[str, float]:
    """The mean magnitude of each statistic where it is not zero by design; 1 for indicators."""
    count = (
        summary.magnitudes[family.index("s")]
        if isinstance(family, MixedState)
        else summary.sites
    )
    if summary.sites == 0:
        raise DataError(
            "no site can be used: each one is masked, missing, or next to a missing one"
        )
    if count == 0:
        assert isinstance(family, MixedState)
        what = "all zeros" if family.atoms == (0.0,) else f"all atoms {family.atoms}"
        raise DataError(
            f"the data is {what}, so it says nothing about the continuous values"
        )
    if not np.isfinite(summary.magnitudes).all():
        raise DataError(
            "the data's statistics overflow float32; divide the values by a constant"
        )
    sizes = zip(family.names, summary.magnitudes / count)
    return {
        u: 1.0 if u in family.indicators else float(size) or 1.0 for u, size in sizes
    }


@functools.lru_cache(maxsize=64)
def _log_mass(law: AbstractFamily, theta: tuple[float, ...]) -> float:
    return float(_log_normalizer(law, tuple(np.array(theta, np.float32))))


@jax.jit
def _log_normalizer(law: AbstractFamily, theta: tuple[Array, ...]) -> Array:
    return law.log_normalizer(theta)
