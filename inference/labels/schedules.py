"""The orders in which messages are updated."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mixedstate.arrays import Tree, add_batch_axes
from mixedstate.errors import DataError
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice, opposite
from mixedstate.inference.labels.field import Coupling, LabelField
from mixedstate.inference.labels.messages import Algebra, ByLabel


class EdgeMessages(NamedTuple):
    """The messages on one class of edges, with axes (label, *edges).

    On a lattice they are indexed by the site that receives them, and on a graph by
    edge.

    Attributes:
        forward: From each edge's head to its tail.
        backward: From its tail to its head.
    """

    forward: Array
    backward: Array


Messages = list[EdgeMessages]
"""The messages on each class of edges."""


class _EdgeCouplings(NamedTuple):
    """The coupling of one class as each end sees it, indexed like the senders."""

    forward: Coupling
    backward: Coupling


class Network:
    """A label field prepared for passing messages in one algebra."""

    def __init__(self, field: LabelField, algebra: Algebra) -> None:
        self.graph = field.graph
        self.algebra = algebra
        self._unary = algebra.from_log(field.unary)
        self._couplings = []
        for k, coupling in enumerate(field.couplings):
            forward = algebra.prepare(coupling)
            backward = algebra.prepare(coupling.reversed())
            if isinstance(self.graph, Lattice):
                to_tails = functools.partial(_moved_to_tails, self.graph, k)
                backward = jax.tree.map(to_tails, backward)
            self._couplings.append(_EdgeCouplings(forward, backward))

    def uniform_messages(self) -> Messages:
        """Messages that favour no label."""
        per_edge, _ = self.graph.ends(0, self._unary)
        uniform = jnp.full_like(per_edge, self.algebra.neutral)
        return [EdgeMessages(uniform, uniform) for _ in self._couplings]

    def restore(self, state: object) -> Messages:
        """Messages from the state of an earlier result, which holds logarithms."""
        expected, structure = jax.tree.flatten(self.uniform_messages())
        given = jax.tree.leaves(state)
        if list(map(jnp.shape, given)) != list(map(jnp.shape, expected)):
            raise DataError(
                "init must be the `state` of a result with the same graph, shape and "
                "labels"
            )
        # An earlier model's couplings may have been too strong for this algebra.
        floor = self.algebra.log_floor(degree=len(given))

        def restored(log_message: Array) -> Array:
            relative = log_message - log_message.max(0, keepdims=True)
            return self.algebra.from_log(jnp.maximum(relative, floor))

        messages: Messages = jax.tree.unflatten(structure, map(restored, given))
        return messages

    def beliefs(self, messages: Messages) -> Float[Array, "labels *sites"]:
        """Each site's unary times all the messages that arrive there."""
        if isinstance(self.graph, Lattice):
            return self._lattice_cavity(messages, ())
        # A sparse graph always uses logarithms, so that its messages can be added up.
        ((forward, backward),) = messages
        return jnp.asarray(self._unary + self.graph.collect(0, backward, forward))

    def parallel(self, messages: Messages, damping: float | int) -> Messages:
        """One sweep that updates every message at once."""
        if isinstance(self.graph, Lattice):
            sent = self._sent_on_lattice(self.graph, messages)
        else:
            sent = self._sent_on_graph(messages)
        return _damped(damping, messages, sent)

    def sequential(self, messages: Messages, damping: float | int) -> Messages:
        """One sweep in which each update sees those before it."""
        if isinstance(self.graph, Lattice) and not self.graph.periodic:
            return self._direction_by_direction(self.graph, messages, damping)
        return self._colour_by_colour(messages, damping)

    def _lattice_cavity(
        self, messages: Messages, excluded: Collection[Offset]
    ) -> Float[Array, "labels *sites"]:
        """Beliefs without the messages that travel in the excluded directions.

        Leaving a message out of the product is safer than dividing by it afterwards.
        """
        assert isinstance(self.graph, Lattice)
        cavity = self._unary
        for offset, (forward, backward) in zip(self.graph.offsets, messages):
            if offset not in excluded:
                cavity = self.algebra.combine(cavity, forward)
            if opposite(offset) not in excluded:
                cavity = self.algebra.combine(cavity, backward)
        return cavity

    def _sent_on_lattice(self, lattice: Lattice, messages: Messages) -> Messages:
        def send(direction: Offset, coupling: Coupling) -> Array:
            cavity = self._lattice_cavity(messages, [opposite(direction)])
            leaving = self.algebra.send(cavity, coupling)
            arriving = lattice.shift(leaving, opposite(direction), self.algebra.neutral)
            return jnp.asarray(arriving)

        sent = []
        for offset, couplings in zip(lattice.offsets, self._couplings):
            forward = send(offset, couplings.forward)
            backward = send(opposite(offset), couplings.backward)
            sent.append(EdgeMessages(forward, backward))
        return sent

    def _sent_on_graph(self, messages: Messages) -> Messages:
        (old,) = messages
        (couplings,) = self._couplings
        at_heads, at_tails = self.graph.ends(0, self.beliefs(messages))
        forward = self.algebra.send(at_heads - old.backward, couplings.forward)
        backward = self.algebra.send(at_tails - old.forward, couplings.backward)
        return [EdgeMessages(forward, backward)]

    def _colour_by_colour(self, messages: Messages, damping: float | int) -> Messages:
        """Let the sites of each colour send in turn."""
        graph = self.graph
        colouring, n_colours = graph.colours(self._unary.shape[1:])
        colours = jnp.asarray(colouring)
        sender_colours: list[EdgeMessages] = []
        if isinstance(graph, Lattice):
            for offset in graph.offsets:
                behind = graph.shift(colours, opposite(offset))
                ahead = graph.shift(colours, offset)
                sender_colours.append(EdgeMessages(behind, ahead))
        else:
            sender_colours.append(EdgeMessages(*graph.ends(0, colours)))

        def turn(colour: Array, old: Messages) -> Messages:
            def choose(sender: Array, before: Array, after: Array) -> Array:
                sends = jnp.asarray(sender, colour.dtype) == colour
                return jnp.where(add_batch_axes(sends, after), after, before)

            new = self.parallel(old, damping)
            chosen: Messages = jax.tree.map(choose, sender_colours, old, new)
            return chosen

        swept: Messages = lax.fori_loop(0, n_colours, turn, messages)
        return swept

    def _direction_by_direction(
        self, lattice: Lattice, messages: Messages, damping: float | int
    ) -> Messages:
        """For each offset in turn, solve its chains of sites exactly, both ways."""
        messages = list(messages)
        for k, offset in enumerate(lattice.offsets):
            couplings = self._couplings[k]
            unary = self._lattice_cavity(messages, [offset, opposite(offset)])
            forward = self._scan(lattice, unary, couplings.forward, offset)
            backward = self._scan(lattice, unary, couplings.backward, opposite(offset))
            messages[k] = _damped(damping, messages[k], EdgeMessages(forward, backward))
        return messages

    def _scan(
        self, lattice: Lattice, unary: ByLabel, coupling: Coupling, step: Offset
    ) -> ByLabel:
        """The messages that travel by `step`, each computed from the one before it.

        The lattice is cut across the first axis along which the step moves, into slabs
        as thick as the step. Each slab then sends only to the next, after a shift by
        the rest of the step.
        """
        algebra = self.algebra
        site_axis = next(axis for axis, distance in enumerate(step) if distance)
        thickness = abs(step[site_axis])
        sideways = list(opposite(step))
        sideways[site_axis] = 0
        # Counted from the end, the axis is the same in unaries and in tables.
        axis = site_axis - lattice.ndim
        side = unary.shape[axis]

        def slabs(array: Array) -> Array:
            if array.shape[axis] == 1 and side > 1:
                return array[None]  # All slabs share it.
            return _cut_into_slabs(array, axis, thickness, algebra.neutral)

        unary_slabs = slabs(unary)
        coupling_slabs = jax.tree.map(slabs, coupling)
        n_slabs = len(unary_slabs)
        positions = jnp.arange(n_slabs * thickness)
        inside = positions.reshape(n_slabs, thickness, *[1] * (-axis - 1)) < side

        def send(arrived: Array, i: Array) -> tuple[Array, Array]:
            local = jax.tree.map(lambda c: c[i if len(c) > 1 else 0], coupling_slabs)
            sent = algebra.send(algebra.combine(unary_slabs[i], arrived), local)
            if side % thickness:
                # The sites that pad the last slab must say nothing.
                sent = jnp.where(add_batch_axes(inside[i], sent), sent, algebra.neutral)
            if any(sideways):
                sent = lattice.shift(sent, tuple(sideways), algebra.neutral)
            return sent, arrived

        uniform = jnp.full_like(unary_slabs[0], algebra.neutral)
        backwards = step[site_axis] < 0
        _, arrivals = lax.scan(send, uniform, jnp.arange(n_slabs), reverse=backwards)
        return _join_slabs(arrivals, axis, side)


def _cut_into_slabs(array: Array, axis: int, thickness: int, fill: float) -> Array:
    """Slabs across an axis that is counted from the end, along a new first axis."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % thickness)
    padded = jnp.pad(array, widths, constant_values=fill)
    before = padded.shape[:axis]
    after = padded.shape[axis:][1:]
    return jnp.moveaxis(padded.reshape(*before, -1, thickness, *after), axis - 1, 0)


def _join_slabs(slabs: Array, axis: int, side: int) -> Array:
    """The inverse of `_cut_into_slabs`, for an axis that had the length `side`."""
    position = slabs.ndim + axis - 1
    joined = lax.collapse(jnp.moveaxis(slabs, 0, position), position, position + 2)
    return lax.slice_in_dim(joined, 0, side, axis=position)


def _moved_to_tails(lattice: Lattice, k: int, per_edge: Array) -> Array:
    """Index the edges of class k by their tails, where a lattice uses their heads."""
    if all(side == 1 for side in per_edge.shape[-lattice.ndim :]):
        return per_edge
    return jnp.asarray(lattice.shift(per_edge, opposite(lattice.offsets[k])))


def _damped(damping: float | int, old: Tree, new: Tree) -> Tree:
    """New messages that keep a share of the old."""
    if damping == 0:
        return new
    mixed: Tree = jax.tree.map(lambda a, b: damping * a + (1 - damping) * b, old, new)
    return mixed
