"""Variable elimination: exact sums, marginals, draws and optima of a few states a site.

The steps of a plan form a tree of products of two factors. Going up the tree gives Z.
Going back down gives the marginals, by the chain rule of differentiation, or else a
configuration, one group of sites at a time.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host
from mixedstate.errors import ModelError
from mixedstate.inference.exact.ordering import Plan, Step, merged
from mixedstate.inference.exact.semirings import (
    LOG_SUM,
    MAX_SUM,
    SUM_PRODUCT,
    Factor,
    Semiring,
    Underflow,
)
from mixedstate.inference.exact.solution import normalised
from mixedstate.inference.factors import Factors
from mixedstate.inference.progress import Progress

Result = TypeVar("Result")

# The way down needs the factors of the way up. It holds this many entries at a time,
# and computes the others again from checkpoints.
_STORED_ENTRIES = 2**26
# Steps are merged until their own sites and edges make a table of this many entries.
_MERGED_ENTRIES = 2**9
# Configurations are chosen this many at a time, which bounds the memory.
_DRAWS_AT_A_TIME = 2**13


class Beliefs(NamedTuple):
    """The law of each site, and of the two ends of each edge if that was asked for."""

    sites: Float[Host, "sites states"]
    edges: Float[Host, "edges states states"] | None


class Elimination:
    """The exact law of some factors."""

    def __init__(self, factors: Factors, plan: Plan) -> None:
        self._factors = factors
        self._steps = plan.steps

    @functools.cached_property
    def log_partition(self) -> float:
        """log Z."""
        return self._summed(_Tree.log_total)

    def beliefs(self, with_edges: bool) -> Beliefs:
        """The marginal laws."""
        return self._summed(lambda tree: tree.beliefs(with_edges))

    def draw(self, rng: np.random.Generator, count: int) -> Int[Host, "draws sites"]:
        """Independent configurations."""

        def at_random(log_weights: Host) -> Host:
            weights = np.exp(log_weights - log_weights.max(1, keepdims=True))
            cumulative = weights.cumsum(1)
            levels = rng.random((len(weights), 1)) * cumulative[:, -1:]
            return np.asarray((cumulative <= levels).sum(1))

        return self._summed(lambda tree: tree.configurations(at_random, count))

    def best(self) -> Int[Host, " sites"]:
        """The most probable configuration."""
        tree = _Tree(self._factors, self._steps, MAX_SUM)
        (states,) = tree.configurations(lambda weights: weights.argmax(1), 1)
        return np.asarray(states)

    def _summed(self, compute: Callable[["_Tree"], Result]) -> Result:
        """A result from plain weights if they can hold it, or else from logarithms."""
        n_states = max(self._factors.unary.shape[1], 2)
        most_sites = int(math.log2(_MERGED_ENTRIES) / math.log2(n_states))
        try:
            steps = merged(self._steps, most_sites)
            return compute(_Tree(self._factors, steps, SUM_PRODUCT))
        except Underflow:
            return compute(_Tree(self._factors, self._steps, LOG_SUM))


class _Product(NamedTuple):
    """A node of the tree. An operand is an earlier node's number, or a step's table."""

    left: int | Step
    right: int | Step
    keep: set[int]


_ONE = Step(sites=[], edges=[], local=set(), children=[], separator=set())
"""The step whose table is the number one."""


class _Tree:
    """The products that some steps call for, in one arithmetic."""

    def __init__(self, factors: Factors, steps: list[Step], semiring: Semiring) -> None:
        self._factors = factors
        self._semiring = semiring
        self._nodes: list[_Product] = []
        self._progress = Progress("Eliminating")

        node_of_step: list[int] = []
        total: int | Step = _ONE
        for step in steps:
            # The smaller factors are multiplied first.
            children = sorted(step.children, key=lambda k: len(steps[k].separator))
            product: int | Step = step
            scope = step.local
            for child in children[:-1]:
                scope = scope | steps[child].separator
                product = self._add(product, node_of_step[child], scope)
            last = node_of_step[children[-1]] if children else _ONE
            node_of_step.append(self._add(product, last, step.separator))
            if not step.separator:  # It completes a connected component.
                total = self._add(total, node_of_step[-1], set())

    def _add(self, left: int | Step, right: int | Step, keep: set[int]) -> int:
        self._nodes.append(_Product(left, right, keep))
        return len(self._nodes) - 1

    def log_total(self) -> float:
        """The log of the total weight."""
        pending: dict[int, Factor] = {}
        for number in range(len(self._nodes)):
            self._evaluate(number, pending)
        return self._log_total_of(pending)

    def beliefs(self, with_edges: bool) -> Beliefs:
        """Each step's marginals: its table, times the derivative of Z in that table."""
        n_sites, n_states = self._factors.unary.shape
        pairs = self._factors.pairs
        contract = self._semiring.contract
        on_sites = np.empty((n_sites, n_states))
        on_edges = np.empty((len(pairs), n_states, n_states)) if with_edges else None

        def record(step: Step, table: Factor, derivative: Factor) -> None:
            joint = contract(table, derivative, table.scope)
            _, shares = normalised(self._semiring.to_log(joint.values))
            axes = list(range(shares.ndim))
            axis_of = joint.scope.index
            for site in step.sites:
                on_sites[site] = np.einsum(shares, axes, [axis_of(site)])
            if on_edges is not None:
                for edge in step.edges:
                    ends = list(map(axis_of, pairs[edge]))
                    on_edges[edge] = np.einsum(shares, axes, ends)

        derivatives = {len(self._nodes) - 1: self._table(_ONE)}
        for number, left, right in self._downward():
            node = self._nodes[number]
            above = derivatives.pop(number)
            sides = [(node.left, left, right), (node.right, right, left)]
            for operand, own, other in sides:
                if isinstance(operand, int):
                    derivatives[operand] = contract(other, above, own.scope)
                elif operand is not _ONE:
                    record(operand, own, contract(other, above, own.scope))
        return Beliefs(on_sites, on_edges)

    def configurations(
        self, choose: Callable[[Host], Host], count: int
    ) -> Int[Host, "draws sites"]:
        """Configurations, by a rule that picks a column in each row of log weights."""
        n_sites, n_states = self._factors.unary.shape
        states = np.zeros((count, n_sites), np.int32)
        for number, left, right in self._downward():
            summed = sorted({*left.scope, *right.scope} - self._nodes[number].keep)
            if not summed:
                continue
            for first in range(0, count, _DRAWS_AT_A_TIME):
                batch = states[first : first + _DRAWS_AT_A_TIME]
                weights = self._semiring.multiply(
                    _given(left, summed, batch), _given(right, summed, batch)
                )
                shape = (n_states,) * len(summed)
                weights = np.broadcast_to(weights, (len(batch), *shape))
                chosen = choose(self._semiring.to_log(weights.reshape(len(batch), -1)))
                batch[:, summed] = np.column_stack(np.unravel_index(chosen, shape))
        return states

    def _downward(self) -> Iterator[tuple[int, Factor, Factor]]:
        """Each node's number and operands, from the root to the leaves."""
        pending: dict[int, Factor] = {}
        checkpoints = [(0, pending.copy())]
        stored: list[tuple[int, Factor, Factor]] = []
        n_entries = 0
        for number in range(len(self._nodes)):
            if n_entries > _STORED_ENTRIES:
                checkpoints.append((number, pending.copy()))
                stored = []
                n_entries = 0
            left, right = self._evaluate(number, pending)
            stored.append((number, left, right))
            n_entries += left.values.size + right.values.size
        self._log_total_of(pending)  # This raises if nothing is allowed.

        self._progress = Progress("Going back over the eliminated sites")
        end = len(self._nodes)
        for start, pending in reversed(checkpoints):
            if not stored:
                for number in range(start, end):
                    stored.append((number, *self._evaluate(number, pending)))
            while stored:
                yield stored.pop()
            end = start

    def _evaluate(
        self, number: int, pending: dict[int, Factor]
    ) -> tuple[Factor, Factor]:
        """Replace a node's operands in `pending` by its result, and return them."""
        node = self._nodes[number]

        def factor_of(operand: int | Step) -> Factor:
            if isinstance(operand, int):
                return pending.pop(operand)
            return self._table(operand)

        left = factor_of(node.left)
        right = factor_of(node.right)
        pending[number] = self._semiring.contract(left, right, node.keep)
        self._progress.report(f"at table {number + 1:,} of {len(self._nodes):,}")
        return left, right

    def _log_total_of(self, pending: dict[int, Factor]) -> float:
        (root,) = pending.values()
        log_total = float(self._semiring.to_log(root.values)) + root.log_scale
        if log_total == -math.inf:
            raise ModelError("every configuration is forbidden")
        return log_total

    def _table(self, step: Step) -> Factor:
        """The product of the factors of a step's own sites and edges."""
        unary, pairs, tables = self._factors
        n_states = unary.shape[1]
        scope = tuple(sorted(step.local))

        def along(log_weights: Host, *sites: int) -> Host:
            shape = [n_states if site in sites else 1 for site in scope]
            return log_weights.reshape(shape)

        total = np.zeros((n_states,) * len(scope))
        for site in step.sites:
            total += along(unary[site], site)
        if step.edges:
            ends = pairs[step.edges].tolist()
            for (head, tail), table in zip(ends, tables.dense(step.edges)):
                total += along(table if head < tail else table.T, head, tail)
        return self._semiring.from_log(scope, total)


def _given(
    factor: Factor, summed: list[int], states: Int[Host, "draws sites"]
) -> Float[Host, "#draws ..."]:
    """A factor at the states chosen so far, with an axis for each site in `summed`."""
    known = [site for site in factor.scope if site not in summed]
    unknown = [site for site in summed if site in factor.scope]
    values = factor.values.transpose([factor.scope.index(s) for s in known + unknown])
    rows = values[tuple(states[:, known].T)] if known else values[None]
    lacking = [1 + k for k, site in enumerate(summed) if site not in unknown]
    return np.expand_dims(rows, lacking)
