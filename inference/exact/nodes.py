"""Quadrature rules that stand for one site's base measure.

They are double-exponential rules. Evenly spaced steps t give the points
centre + width · sinh(t) on the real line, which `to_support` maps onto the support. The
error falls exponentially with the number of points. The nodes of a discrete family are
the whole numbers in its support.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.families.base import AbstractContinuous, AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.restriction import host_log_base_measure, host_statistics
from mixedstate.inference.support import continuous_part, is_discrete, whole_numbers

# The steps span this much each way, and so the points span sinh(4.2) ≈ 33 widths.
_REACH = 4.2
# The steps lie this far off centre, so that no node lands on an atom.
_OFF_CENTRE = 1e-3
# A window has settled once it moves and stretches by less than this share of its width.
_SETTLED = 0.2
# The map onto the whole real line is nearly the identity within this distance of zero.
_LINEAR_RANGE = 4

# Beyond these, a product of two statistics, sinh or exp would overflow in float64.
_LARGEST_STATISTIC = 1e100
_LARGEST_SINH_ARGUMENT = 200
_LARGEST_EXPONENT = 700


class Nodes(NamedTuple):
    """The atoms of one site, followed by points of its continuous part.

    Attributes:
        values: The value at each node.
        log_weights: The log of its weight under the base measure.
        statistics: S at each node.
        n_atoms: How many of the nodes are atoms.
        line: Each continuous point on the real line, before the map to the support.
    """

    values: Float[Host, "nodes *event"]
    log_weights: Float[Host, " nodes"]
    statistics: Float[Host, "nodes statistics"]
    n_atoms: int
    line: Float[Host, "points coordinates"]


class Window(NamedTuple):
    """Where on the real line a rule is dense, for each coordinate of a value."""

    centre: Float[Host, " coordinates"]
    width: Float[Host, " coordinates"]

    @classmethod
    def standard(cls, family: AbstractFamily) -> "Window":
        """A first guess."""
        size = math.prod(family.event_shape)
        return cls(np.zeros(size), np.ones(size))

    def refitted(
        self, nodes: Nodes, probabilities: Float[Host, " nodes"], count: int
    ) -> "Window":
        """The window moved onto the mass that a rule of `count` steps found."""
        shares = probabilities[nodes.n_atoms :]
        if not shares.sum() > 0:
            return self
        centre = np.average(nodes.line, 0, shares)
        spread = np.sqrt(np.average((nodes.line - centre) ** 2, 0, shares))
        # A peak between two nodes seems to have no spread, so the window shrinks no
        # further than half the gap between the nodes there.
        gap = np.hypot(self.width, centre - self.centre) * 2 * _REACH / count
        return Window(centre, np.maximum(spread, gap / 2))

    def near(self, other: "Window") -> bool:
        """Whether refitting has settled."""
        shift = np.abs(self.centre - other.centre) / self.width
        stretch = np.abs(np.log(self.width / other.width))
        return bool((shift < _SETTLED).all() and (stretch < _SETTLED).all())


def all_values(family: AbstractFamily) -> Nodes | None:
    """The whole support of a discrete family, if it has no more values than labels."""
    values = whole_numbers(family)
    if len(values) > limits.LABELS:
        return None
    return _discrete_nodes(family, values)


def _discrete_nodes(family: AbstractFamily, values: Float[Host, " values"]) -> Nodes:
    """Any atom, followed by these values."""
    atoms = family.codes if isinstance(family, MixedState) else ()
    with_atoms = np.append(atoms, values)
    log_weights = host_log_base_measure(family, with_atoms)
    statistics = host_statistics(family, with_atoms)
    return Nodes(with_atoms, log_weights, statistics, len(atoms), values[:, None])


def nodes_of(family: AbstractFamily, window: Window, count: int) -> Nodes:
    """All the labels, or else any atoms and `count` points for each coordinate."""
    if isinstance(family, AbstractFinite):
        labels = np.arange(family.n_labels, dtype=float)
        statistics = host_statistics(family, labels)
        no_points = np.zeros((0, 1))
        return Nodes(labels, np.zeros_like(labels), statistics, len(labels), no_points)

    if is_discrete(family):
        values = whole_numbers(family)
        nearest = np.argsort(np.abs(values - window.centre), kind="stable")[:count]
        return _discrete_nodes(family, values[np.sort(nearest)])

    law = continuous_part(family)
    line, points, log_weights = _continuous_rule(law, window, count)
    statistics = host_statistics(family, points)
    # Far out, a point may overflow, or be rounded onto an end of the support.
    usable = np.isfinite(log_weights) & np.asarray(law.contains(points))
    usable &= (np.abs(statistics) < _LARGEST_STATISTIC).all(1)

    codes = np.array(family.codes if isinstance(family, MixedState) else ())
    atoms = np.multiply.outer(codes, np.ones(family.event_shape))
    return Nodes(
        values=np.concatenate([atoms, points[usable]]),
        log_weights=np.concatenate([np.zeros(len(atoms)), log_weights[usable]]),
        statistics=np.concatenate([host_statistics(family, atoms), statistics[usable]]),
        n_atoms=len(atoms),
        line=line[usable],
    )


def _continuous_rule(
    law: AbstractContinuous, window: Window, count: int
) -> tuple[Host, Host, Host]:
    """A product rule's points on the real line and in the support, and log weights."""
    steps = np.linspace(-_REACH, _REACH, count) + _OFF_CENTRE
    grid = np.array(list(itertools.product(steps, repeat=len(window.centre))))
    line = window.centre + window.width * np.sinh(grid)
    log_spacing = np.log(window.width * np.cosh(grid) * (steps[1] - steps[0]))
    coordinates, log_slope = to_support(law, line)
    points = coordinates.reshape(-1, *law.event_shape)
    log_base_measure = host_log_base_measure(law, points)
    return line, points, (log_slope + log_spacing).sum(1) + log_base_measure


def to_support(
    law: AbstractContinuous, line: Float[Host, "*points"]
) -> tuple[Float[Host, "*points"], Float[Host, "*points"]]:
    """A smooth map from the real line onto the support, and the log of its slope."""
    lower, upper = law.support
    if math.isfinite(lower) and math.isfinite(upper):
        length = upper - lower
        log_slope = math.log(length) + special.log_expit(line)
        log_slope += special.log_expit(-line)
        return lower + length * special.expit(line), log_slope
    if math.isinf(lower) and math.isinf(upper):
        scaled = line / _LINEAR_RANGE
        safe = np.clip(scaled, -_LARGEST_SINH_ARGUMENT, _LARGEST_SINH_ARGUMENT)
        log_cosh = np.logaddexp(scaled, -scaled) - math.log(2)
        return np.sinh(safe) * _LINEAR_RANGE, log_cosh
    distance = np.exp(np.minimum(line, _LARGEST_EXPONENT))
    if math.isfinite(lower):
        return lower + distance, line
    return upper - distance, line
