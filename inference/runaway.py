"""A numerical test that Z is infinite, for models whose family cannot say.

Any law with independent sites gives a lower bound on log Z, which mean-field updates
only raise. They follow the mean path of a Gibbs chain. If, from a start far out, the
bound runs away, then so would the chain, and Z is infinite. A chain from an ordinary
start may stay near a local peak for ever, and never show it.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import Numeric, Shape, add_batch_axes, detached
from mixedstate.errors import NotIntegrableError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.structure import couples_only_indicators
from mixedstate.inference.support import continuous_part, is_discrete, whole_numbers
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters

_SWEEPS = 200
# The starts lie this far out toward an open end of the support, and this near a closed
# one.
_FAR = (1e3, 1e9)
_NEAR = 1e-12
# The bound has run away if it passes its ordinary size by this factor.
_RUNAWAY = 1e4
# A large lattice with the same terms throughout is tested on a piece of this many
# sites.
_PIECE = 2**12


def require_no_runaway(model: AutoModel, shape: Shape) -> None:
    """Raise if a model whose family states no condition is found to diverge."""
    if isinstance(model.family, AbstractFinite) or model.integrability(shape).known:
        return
    evidence = runaway(model, shape)
    if evidence is not None:
        raise NotIntegrableError(
            f"the model is not integrable: {evidence}. Its family could refuse such "
            "values at once, by stating its `conditions`."
        )


def runaway(model: AutoModel, shape: Shape) -> str | None:
    """What shows that Z is infinite, in words, or None if nothing does."""
    if couples_only_indicators(model):
        return None
    graph = model.graph
    if isinstance(graph, Lattice) and model.shape is None:
        side = max(round(_PIECE ** (1 / graph.ndim)), 2 * max(graph.reach) + 1)
        shape = tuple(n if n <= side else side + (n - side) % 2 for n in shape)
    far = _far_values(model)
    # Each value fills the whole field, and then one colour of it beside every other
    # one.
    colours = graph.colouring(shape)
    starts = [np.where(colours == 0, first, rest) for first in far for rest in far]
    ones = np.ones(model.family.event_shape)
    with jax.enable_x64(True):
        fields = np.multiply.outer(np.stack(starts), ones)
        bounds, left_domain = jax.device_get(_ascend(detached(model), fields))

    ordinary, *from_far = bounds
    for start, bound, left in zip(starts, from_far, left_domain[1:]):
        beside = f"from values of {start.flat[0]:.3g} and {start.flat[-1]:.3g}"
        if left:
            return f"{beside}, a site's own law has infinite mass"
        if bound > _RUNAWAY * (math.prod(shape) + min(abs(ordinary), 1e300)):
            return f"{beside}, the chain runs away, and log Z passes {bound:.3g}"
    return None


def _far_values(model: AutoModel) -> list[float]:
    """Values toward both ends of the support."""
    family = model.family
    if is_discrete(family):
        values = whole_numbers(family)
        return [float(values[0]), float(values[-1])]
    lower, upper = continuous_part(family).support
    far = []
    for end, inward in ((lower, 1), (upper, -1)):
        if math.isfinite(end):
            far.append(end + inward * _NEAR * max(abs(end), 1))
        else:
            far += [-inward * distance for distance in _FAR]
    return far


@jax.jit
def _ascend(
    model: AutoModel, fields: Float[Array, "starts ..."]
) -> tuple[Float[Array, " runs"], Bool[Array, " runs"]]:
    """The highest bound of each run, and whether its θ ever left the family's domain.

    The first run is an ordinary one, from independent sites. The others start at
    `fields`.
    """
    family = model.family
    graph = model.graph
    natural = model.natural_parameters()
    couplings = NaturalParameters({}, natural.beta)
    statistics = jnp.stack(family.site_statistics(fields))
    statistics = jnp.pad(statistics, [(0, 0), (1, 0), *[(0, 0)] * graph.ndim])
    shape = statistics.shape[2:]
    colours, n_colours = graph.colours(shape)
    exists = jnp.ones(shape, bool) if graph.mask is None else jnp.asarray(graph.mask)
    total = functools.partial(jnp.sum, axis=tuple(range(-graph.ndim, 0)))

    def stacked(parts: dict[int, Numeric]) -> Array:
        zeros = jnp.zeros_like(statistics[0])
        rows = [
            add_batch_axes(parts.get(u, 0.0), zeros) for u in range(len(statistics))
        ]
        return jnp.stack([zeros + row for row in rows])

    alpha = stacked(natural.alpha)
    is_positive = np.isin(family.names, family.positive)

    def update(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        means, own, highest, left_domain = state
        field = stacked(couplings.conditional(graph, list(means)))
        theta = alpha + field
        chosen = (exists & (jnp.asarray(colours, int) == step % n_colours))[None]
        new_means = jnp.stack(jnp.broadcast_arrays(*family.mean(tuple(theta))))
        # A site's own part of the bound is its entropy plus α·E[S].
        new_own = family.log_normalizer(tuple(theta)) - (field * new_means).sum(0)
        own = jnp.where(chosen, new_own, own)
        means = jnp.where(chosen[None], new_means, means)

        induced = stacked(couplings.conditional(graph, list(means)))
        bound = total(own + (means * induced).sum(0) / 2)
        # Until every site has been updated, the start's values are no law.
        highest = jnp.where(step >= n_colours - 1, jnp.fmax(highest, bound), highest)
        overflows = (jnp.isposinf(new_means) & jnp.isfinite(theta)).any(0)
        highest = jnp.where(total(chosen & overflows) > 0, jnp.inf, highest)
        is_outside = chosen & (theta[is_positive] <= 0).any(0)
        return means, own, highest, left_domain | (total(is_outside) > 0)

    n_runs = statistics.shape[1]
    start = (
        jnp.where(exists[None, None], statistics, 0),
        jnp.zeros_like(statistics[0]),
        jnp.full(n_runs, -jnp.inf),
        jnp.zeros(n_runs, bool),
    )
    _, _, highest, left_domain = lax.fori_loop(0, _SWEEPS * n_colours, update, start)
    return highest, left_domain
