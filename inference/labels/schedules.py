"""The orders in which messages are updated."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from mixedstate.errors import DataError
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice, opposite
from mixedstate.inference.labels.field import Coupling, LabelField
from mixedstate.inference.labels.messages import Algebra

Messages = list[tuple[Array, Array]]
"""For each class of edges, the messages that arrive at tails, then at heads.

On a lattice they are indexed by the site that receives them, and on a graph by edge.
"""


class Network:
    """A label field in one algebra."""

    def __init__(self, field: LabelField, algebra: Algebra) -> None:
        self.graph, self.algebra, self._unary = (
            field.graph,
            algebra,
            algebra.from_log(field.unary),
        )
        self._couplings = [
            (algebra.prepare(c), algebra.prepare(c.reversed())) for c in field.couplings
        ]
        if isinstance(
            graph := field.graph, Lattice
        ):  # index each backward coupling by the site that sends
            for k, (forward, backward) in enumerate(self._couplings):
                self._couplings[k] = (
                    forward,
                    jax.tree.map(
                        functools.partial(_moved, graph, opposite(graph.offsets[k])),
                        backward,
                    ),
                )

    def silence(self) -> Messages:
        """Messages that say nothing."""
        blank = jnp.full_like(self.graph.ends(0, self._unary)[0], self.algebra.neutral)
        return [(blank, blank) for _ in self._couplings]

    def restore(self, log_messages: Messages) -> Messages:
        """Messages from the state of an earlier result."""
        if jax.tree.map(jnp.shape, log_messages) != jax.tree.map(
            jnp.shape, self.silence()
        ):
            raise DataError(
                "init must be the `state` of a result with the same graph, shape and labels"
            )
        # An earlier model's couplings may have been stronger than this algebra can hold.
        floor = -60.0 / (2 * len(log_messages)) if self.algebra.neutral else -jnp.inf
        restored: Messages = jax.tree.map(
            lambda m: self.algebra.from_log(jnp.maximum(m - m.max(0), floor)),
            log_messages,
        )
        return restored

    def beliefs(
        self, messages: Messages, without: tuple[tuple[int, int], ...] = ()
    ) -> Array:
        """Each site's unary with what arrives there; on a lattice, less the (class, side) in `without`."""
        if isinstance(self.graph, Lattice):
            arriving = (
                m
                for k, pair in enumerate(messages)
                for side, m in enumerate(pair)
                if (k, side) not in without
            )
            return functools.reduce(self.algebra.combine, arriving, self._unary)
        ((at_tails, at_heads),) = messages
        return jnp.asarray(self._unary + self.graph.collect(0, at_heads, at_tails))

    def _sent(self, messages: Messages) -> Messages:
        send, graph = self.algebra.send, self.graph
        if not isinstance(graph, Lattice):
            (heads, tails), ((at_tails, at_heads),) = (
                graph.ends(0, self.beliefs(messages)),
                messages,
            )
            return [
                (
                    send(heads - at_heads, self._couplings[0][0]),
                    send(tails - at_tails, self._couplings[0][1]),
                )
            ]

        def along(k: int, side: int) -> Array:
            step = graph.offsets[k] if side else opposite(graph.offsets[k])
            return jnp.asarray(
                graph.shift(
                    send(
                        self.beliefs(messages, ((k, 1 - side),)),
                        self._couplings[k][side],
                    ),
                    step,
                    self.algebra.neutral,
                )
            )

        return [(along(k, 0), along(k, 1)) for k in range(len(messages))]

    def parallel(self, messages: Messages, damping: float) -> Messages:
        """Every message at once."""
        damped: Messages = jax.tree.map(
            functools.partial(_damp, damping), messages, self._sent(messages)
        )
        return damped

    def sequential(self, messages: Messages, damping: float) -> Messages:
        """Along each direction of a free lattice in turn, or else from each colour in turn."""
        graph, messages = self.graph, list(messages)
        if isinstance(graph, Lattice) and not graph.periodic:
            for k, offset in enumerate(graph.offsets):
                rest = self.beliefs(messages, ((k, 0), (k, 1)))
                ahead, back = (
                    self._carry(graph, rest, c, e)
                    for c, e in zip(self._couplings[k], (offset, opposite(offset)))
                )
                messages[k] = (
                    _damp(damping, messages[k][0], ahead),
                    _damp(damping, messages[k][1], back),
                )
            return messages
        colours, count = graph.colours(self._unary.shape[1:])
        if isinstance(graph, Lattice):
            senders = [
                (graph.shift(colours, opposite(e)), graph.shift(colours, e))
                for e in graph.offsets
            ]
        else:
            senders = [graph.ends(0, colours)]

        def turn(colour: Array, old: Messages) -> Messages:
            chosen: Messages = jax.tree.map(
                lambda who, a, b: jnp.where(who == colour, b, a),
                senders,
                old,
                self.parallel(old, damping),
            )
            return chosen

        swept: Messages = lax.fori_loop(0, count, turn, messages)
        return swept

    def _carry(
        self, lattice: Lattice, rest: Array, coupling: Coupling, step: Offset
    ) -> Array:
        """The messages along one direction, each computed from the one before it."""
        axis = next(a for a, e in enumerate(step) if e)
        stride, n, place = abs(step[axis]), rest.shape[1 + axis], axis - lattice.ndim
        across = tuple(0 if a == axis else -e for a, e in enumerate(step))

        def slabs(array: Array) -> Array:
            """Axis 0 counts slabs as thick as the step, so that each slab sends to the next."""
            if array.shape[place] == 1 and n > 1:
                return array[None]
            widths = [
                (0, -n % stride if a == array.ndim + place else 0)
                for a in range(array.ndim)
            ]
            padded = jnp.pad(array, widths, constant_values=self.algebra.neutral)
            split = padded.reshape(
                *padded.shape[:place], -1, stride, *padded.shape[place:][1:]
            )
            return jnp.moveaxis(split, place - 1, 0)

        rests, couplings = slabs(rest), jax.tree.map(slabs, coupling)
        inside = (
            jnp.arange(len(rests) * stride).reshape(-1, stride, *[1] * (-place - 1)) < n
        )

        def send(arrived: Array, i: Array) -> tuple[Array, Array]:
            local = jax.tree.map(lambda c: c[i if len(c) > 1 else 0], couplings)
            sent = self.algebra.send(self.algebra.combine(rests[i], arrived), local)
            sent = (
                jnp.where(inside[i], sent, self.algebra.neutral) if n % stride else sent
            )
            return lattice.shift(sent, across, self.algebra.neutral) if any(
                across
            ) else sent, arrived

        _, arrivals = lax.scan(
            send,
            jnp.full_like(rests[0], self.algebra.neutral),
            jnp.arange(len(rests)),
            reverse=step[axis] < 0,
        )
        merged = lax.collapse(jnp.moveaxis(arrivals, 0, place - 1), 1 + axis, 3 + axis)
        return lax.slice_in_dim(merged, 0, n, axis=1 + axis)


def _moved(lattice: Lattice, offset: Offset, array: Array) -> Array:
    uniform = all(n == 1 for n in array.shape[-lattice.ndim :])
    return array if uniform else jnp.asarray(lattice.shift(array, offset))


def _damp(damping: float, old: Array, new: Array) -> Array:
    return new if damping == 0 else damping * old + (1 - damping) * new
