"""log Z of a mixed-state field, from the probability that it is all atoms.

The field that is on the reference atom everywhere has zero energy, so its probability
is 1 / Z. By the chain rule,

    log Z = −Σᵢ log P(xᵢ is the reference atom | all earlier sites are).
"""

import dataclasses
import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mixedstate.arrays import Host, Numeric, Shape, default_key
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.burn_in import BurnIn
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.starts import initial_fields
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words


@dataclasses.dataclass(frozen=True)
class ClampingWindow:
    """The small lattice that stands in for a large one in `ClampedSite`.

    Args:
        rows: Its number of rows. A one-dimensional window has only columns.
        columns: Its number of columns. A torus must be this long on every side.
        max_reach: The longest edge, along any axis, for which the window is trusted.
        whole_up_to: A field with no more sites than this is simulated whole.
    """

    rows: int = 14
    columns: int = 28
    max_reach: int = 2
    whole_up_to: int = 512

    def __post_init__(self) -> None:
        if self.rows < 1 or self.columns < 2:
            raise DataError(f"need rows ≥ 1 and columns ≥ 2: {self}")

    def suits(self, model: AutoModel, shape: Shape) -> bool:
        """Whether the field is small, or regular enough for the window to stand in."""
        if math.prod(shape) <= self.whole_up_to:
            return True
        graph = model.graph
        if not isinstance(graph, Lattice) or graph.mask is not None or len(shape) > 2:
            return False
        if graph.periodic and min(shape) < self.columns:
            return False
        return model.homogeneous and max(graph.reach) <= self.max_reach

    def reduce(
        self, model: AutoModel, shape: Shape
    ) -> tuple[AutoModel, Int[Host, "*window"]]:
        """The model to simulate, and how many real sites each of its sites stands for.

        A real site is matched to the one that is as far from each nearby boundary.
        """
        if math.prod(shape) <= self.whole_up_to:
            return model, existing(model, shape).astype(int)
        assert isinstance(model.graph, Lattice)
        sides = np.minimum(shape, (self.rows, self.columns)[-len(shape) :])
        middle = self.columns // 2 - 1

        if model.graph.periodic:
            # Every site of a large torus is far from any boundary.
            counts = np.zeros(sides, int)
            first_row = counts.reshape(-1, sides[-1])[0]
            first_row[middle] = math.prod(shape)
            return model.on(Lattice(model.graph.offsets)), counts

        # Earlier rows are all clamped, so only the distance to the last row matters,
        # and the first row stands for all those that the window lacks.
        row_counts = np.ones(sides[0], int)
        row_counts[0] += shape[0] - sides[0]
        if len(shape) == 1:
            return model, row_counts
        column_counts = np.ones(sides[1], int)
        column_counts[min(middle, sides[1] - 1)] += shape[1] - sides[1]
        return model, np.outer(row_counts, column_counts)


@dataclasses.dataclass(frozen=True)
class ClampedSite:
    """log Z = −Σᵢ log P(xᵢ is the reference atom | all earlier sites are), by Gibbs.

    On a large 1-D or 2-D lattice with shared terms, every site is matched to one in a
    small window, so the cost does not grow with the size. It ignores longer ranges, and
    measures whichever phase the clamped sites hold. Neither is in the standard error,
    so its status is "approximate". On the published motion textures it is within 0.002
    a site, but on a model with several phases it can be far off.

    Args:
        sweeps: How many sweeps are averaged.
        chains: The total number of chains. They are shared among the window's sites by
            how many real sites each stands for, but each gets at least two.
        thin: The number of sweeps between the draws that are averaged.
        window: The lattice that stands in for a large one.
        burn_in: The test of convergence.
    """

    sweeps: int = 1000
    chains: int = 1024
    thin: int = 2
    window: ClampingWindow = ClampingWindow()
    burn_in: BurnIn = dataclasses.field(default_factory=BurnIn)
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    @staticmethod
    def suits(model: AutoModel, shape: Shape, window: ClampingWindow = window) -> bool:
        """Whether the estimator applies."""
        return isinstance(model.family, MixedState) and window.suits(model, shape)

    def log_partition(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None = None
    ) -> Estimate:
        """The estimate."""
        if not self.suits(model, shape, self.window):
            raise ModelError(
                "ClampedSite needs a MixedState family, on at most "
                f"{self.window.whole_up_to} sites or on an unmasked 1-D or 2-D lattice "
                "with shared terms and short edges; use ThermodynamicIntegration"
            )
        with on_host(self, (model, key)):
            window_model, counts = self.window.reduce(model, shape)
            sites = np.flatnonzero(counts)
            weights = counts.ravel()[sites]
            fair_shares = np.round(self.chains * weights / weights.sum())
            n_chains = np.maximum(2, fair_shares).astype(int)
            targets = np.repeat(sites, n_chains)
            by_chain = self._simulate(window_model, counts.shape, targets, key)

        by_site = np.split(by_chain, np.cumsum(n_chains)[:-1])
        means = np.array([chains.mean() for chains in by_site])
        variances = np.array([chains.var(ddof=1) for chains in by_site]) / n_chains
        # By the delta method, the log of a mean has this variance, and is too low by
        # half of it.
        log_variances = variances / means**2
        value = -weights @ (np.log(means) + log_variances / 2)
        stderr = math.sqrt(weights**2 @ log_variances)
        return Estimate(float(value), stderr, approximate=True)

    def _simulate(
        self,
        model: AutoModel,
        shape: Shape,
        targets: Int[Host, " chains"],
        key: PRNGKeyArray | None,
    ) -> Float[Host, " chains"]:
        """One chain for each target site, with all the sites before it clamped."""
        family = model.family
        seed = key_words(default_key(key))
        free = (np.arange(math.prod(shape)) >= targets[:, None]).reshape(-1, *shape)
        fields = initial_fields(fold(seed, 0), model, free.shape, "half", "float32")
        fields = jnp.where(family.per_event(free), fields, family.vacant)
        chains = Gibbs().start(model, fields, jnp.asarray(free))
        settled = self.burn_in.run(chains, fold(seed, 1), math.prod(shape)).chains
        draws = self.sweeps // self.thin
        means = _mean_atom_probability(
            settled, fold(seed, 2), draws, self.thin, targets
        )
        return np.asarray(means, float)


@functools.partial(jax.jit, static_argnames="thin")
def _mean_atom_probability(
    chains: AbstractChains,
    seed: Words,
    draws: Int[Array, ""],
    thin: int,
    targets: Int[Array, " chains"],
) -> Float[Array, " chains"]:
    """The mean of exp(−Ψ(θ)), which is the target's conditional chance of the atom."""
    model = chains.model

    def at_targets(per_site: Numeric) -> Array:
        by_chain = jnp.reshape(per_site, (len(targets), -1))
        return by_chain[jnp.arange(len(targets)), targets]

    def add_draw(
        i: Array, carry: tuple[AbstractChains, Array]
    ) -> tuple[AbstractChains, Array]:
        chains, total = carry
        chains = chains.advance(fold(seed, i), thin)
        theta = tuple(map(at_targets, model.conditionals(chains.fields())))
        return chains, total + jnp.exp(-model.family.log_normalizer(theta))

    zeros = jnp.zeros(len(targets), jnp.float32)
    _, total = lax.fori_loop(0, draws, add_draw, (chains, zeros))
    return jnp.asarray(total / draws)
