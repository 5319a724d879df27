"""Quadrature rules that stand for one site's base measure."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from mixedstate.arrays import Host
from mixedstate.families.base import AbstractContinuous, AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.restriction import host_statistics

_REACH = 4.2  # the rule spans sinh(4.2) ≈ 33 widths each way


class Nodes(NamedTuple):
    """The atoms, then points of the continuous part, with their weights under the base measure.

    Attributes:
        line: For each continuous point, its coordinates before the real line is mapped to the support.
    """

    values: Host
    log_weights: Host
    statistics: Host
    n_atoms: int
    line: Host


class Window(NamedTuple):
    """Where on the real line a rule is dense, for each coordinate."""

    centre: Host
    width: Host

    @classmethod
    def standard(cls, family: AbstractFamily) -> "Window":
        """A first guess."""
        size = math.prod(family.event_shape)
        return cls(np.zeros(size), np.ones(size))

    def refitted(self, nodes: Nodes, probabilities: Host, count: int) -> "Window":
        """Moved onto the mass that a rule of `count` points a coordinate found."""
        shares = probabilities[nodes.n_atoms :]
        if not shares.sum() > 0:
            return self
        centre = np.average(nodes.line, 0, shares)
        spread = np.sqrt(np.average((nodes.line - centre) ** 2, 0, shares))
        gap = np.hypot(self.width, centre - self.centre) * 2 * _REACH / count
        return Window(centre, np.maximum(spread, gap / 2))

    def near(self, other: "Window") -> bool:
        """Whether refitting has settled."""
        moved, stretched = (
            np.abs(self.centre - other.centre) / self.width,
            np.log(self.width / other.width),
        )
        return bool((moved < 0.2).all() and (np.abs(stretched) < 0.2).all())


def continuous_part(family: AbstractFamily) -> AbstractContinuous:
    """The family itself, or the law of a mixed state off its atoms."""
    law = family.continuous if isinstance(family, MixedState) else family
    assert isinstance(law, AbstractContinuous)
    return law


def nodes_of(family: AbstractFamily, window: Window, count: int) -> Nodes:
    """A double-exponential rule, whose error falls exponentially with `count`."""
    if isinstance(family, AbstractFinite):
        labels = np.arange(family.n_labels, dtype=float)
        return Nodes(
            labels,
            0 * labels,
            host_statistics(family, labels),
            len(labels),
            np.zeros((0, 1)),
        )
    law = continuous_part(family)
    steps = (
        np.linspace(-_REACH, _REACH, count) + 1e-3
    )  # off centre, so that no node lands on an atom
    grid = np.array(list(itertools.product(steps, repeat=len(window.centre))))
    line = window.centre + window.width * np.sinh(grid)
    values, log_slope = to_support(law, line)
    log_weights = (
        log_slope + np.log(window.width * np.cosh(grid) * (steps[1] - steps[0]))
    ).sum(1)
    values = values.reshape(-1, *family.event_shape)
    with jax.enable_x64(True):
        log_weights = log_weights + np.asarray(_log_base_measure(law, values))
    atoms = np.array(family.codes if isinstance(family, MixedState) else ())
    values = np.concatenate(
        [np.multiply.outer(atoms, np.ones(family.event_shape)), values]
    )
    statistics, log_weights = (
        host_statistics(family, values),
        np.concatenate([0 * atoms, log_weights]),
    )
    good = np.isfinite(log_weights) & (np.abs(statistics) < 1e100).all(1)
    good[len(atoms) :] &= law.contains(values[len(atoms) :])
    good[: len(atoms)] = True
    return Nodes(
        values[good],
        log_weights[good],
        statistics[good],
        len(atoms),
        line[good[len(atoms) :]],
    )


def to_support(law: AbstractContinuous, line: Host) -> tuple[Host, Host]:
    """A smooth map from the real line onto the support, and the log of its slope."""
    lower, upper = law.support
    if math.isfinite(lower) and math.isfinite(upper):
        slope = (
            math.log(upper - lower) + special.log_expit(line) + special.log_expit(-line)
        )
        return lower + (upper - lower) * special.expit(line), slope
    if math.isinf(lower) and math.isinf(upper):
        return np.sinh(np.clip(line / 4, -200, 200)) * 4, np.logaddexp(
            line / 4, -line / 4
        ) - math.log(2)
    distance = np.exp(np.minimum(line, 700))
    return lower + distance if math.isfinite(lower) else upper - distance, line


@jax.jit
def _log_base_measure(law: AbstractFamily, values: Array) -> Array:
    return jnp.broadcast_to(law.log_base_measure(values), values.shape[:1])
