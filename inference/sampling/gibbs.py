"""Chromatic Gibbs sampling."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Real

from mixedstate.arrays import AnyArray, cast
from mixedstate.errors import DataError
from mixedstate.graphs.graph import Graph
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.blocks import Blocks
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.layout import (
    AbstractLayout,
    Placement,
    SweepOptions,
    from_lanes,
    to_lanes,
)
from mixedstate.inference.sampling.planes import Planes
from mixedstate.inference.scores import split_scores
from mixedstate.model import AutoModel
from mixedstate.noise import Words
from mixedstate.terms import EdgeTerm


class GibbsChains(AbstractChains):
    """A batch of Gibbs chains, in the layout that suits the model's graph.

    Attributes:
        clamped: If the layout holds normal scores, the free sites and the fields as
            they came, since the way back from a score is not exact.
    """

    model: AutoModel
    layout: AbstractLayout
    relaxation: float = eqx.field(static=True)
    clamped: tuple[Array, Array] | None = None

    def fields(self) -> Float[Array, "chains *field"]:
        values = from_lanes(self.layout.read(), self.layout.shape)
        family, transform = split_scores(self.model.family)
        if transform is None:
            return values
        if self.clamped is None:
            return transform.inverse(values)
        free, given = self.clamped
        return jnp.where(family.per_event(free), transform.inverse(values), given)

    def sweep(
        self,
        seed: Words,
        *,
        coupling_scale: Float[Array, " chains"] | None = None,
        alpha_shifts: dict[int, Float[Array, " chains"]] | None = None,
        placement: Placement | None = None,
    ) -> "GibbsChains":
        """Update every free site once. `SweepOptions` describes the options."""
        options = SweepOptions(
            coupling_scale=jax.tree.map(self._in_lanes, coupling_scale),
            alpha_shifts=jax.tree.map(self._in_lanes, alpha_shifts or {}),
            relaxation=self.relaxation,
            placement=placement or Placement(),
        )
        return dataclasses.replace(self, layout=self.layout.sweep(seed, options))

    def _in_lanes(self, per_chain: Array) -> Array:
        """One number a chain, shaped to broadcast against the layout's sites."""
        sites = self.layout.shape
        with_site_axes = per_chain.reshape(-1, *[1] * len(sites))
        return to_lanes(with_site_axes, sites, len(per_chain))


class Gibbs(eqx.Module):
    """Redraws all the sites of one colour at once, each from its conditional law.

    Args:
        dtype: "float32", or "float64" where JAX has it enabled.
        relaxation: The strength r of Adler's over-relaxation, from 0 to below 1.
            Gaussian-type values then overshoot their conditional mean by this share,
            which keeps the law and speeds up smooth fields by up to (1 + r) / (1 − r).
    """

    dtype: str = eqx.field(static=True, default="float32")
    relaxation: float = eqx.field(static=True, default=0.0)
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __check_init__(self) -> None:
        if self.dtype not in ("float32", "float64") or not 0 <= self.relaxation < 1:
            raise DataError(
                f"need dtype 'float32' or 'float64' and 0 ≤ relaxation < 1, not {self}"
            )

    def start(
        self,
        model: AutoModel,
        fields: Real[AnyArray, "chains *field"],
        free: Bool[AnyArray, "#chains *sites"] | None,
    ) -> GibbsChains:
        """Chains that begin at `fields`, and change only where `free` is true."""
        chains: GibbsChains = _start(self, model, fields, free)
        return chains


OVER_RELAXED = Gibbs(relaxation=0.9)
"""The sampler for gaps and blocks, whose slow modes are smooth."""


@jax.jit
def _start(
    engine: Gibbs, model: AutoModel, fields: Array, free: Array | None
) -> GibbsChains:
    model = cast(model, engine.dtype)
    family, transform = split_scores(model.family)
    graph = model.graph
    n_chains = len(fields)
    shape = fields.shape[1 : 1 + graph.ndim]

    fields = fields.astype(engine.dtype)
    if graph.mask is not None:
        # An absent site is clamped at the vacant value, whose statistics are zero.
        exists = jnp.asarray(graph.mask)[None]
        fields = jnp.where(family.per_event(exists), fields, family.vacant)
        free = exists if free is None else free & exists
    clamped = None
    if transform is not None:
        clamped = None if free is None else (free, fields)
        fields = transform.forward(fields)
    fields = to_lanes(fields, shape, n_chains)
    if free is not None:
        free = to_lanes(free, shape, n_chains)

    natural = cast(model.explicit(shape).natural_parameters(), engine.dtype)

    def in_lanes(alpha: Array) -> Array:
        if not alpha.ndim:
            return alpha
        # Covariates that vary by replicate give each chain an α of its own.
        return to_lanes(alpha.reshape(-1, *shape), shape, n_chains)

    natural = dataclasses.replace(natural, alpha=jax.tree.map(in_lanes, natural.alpha))
    layout: AbstractLayout
    if isinstance(graph, Lattice):
        layout = Planes.of(family, graph, shape, natural, fields, free)
    else:
        assert isinstance(graph, Graph)
        edge_terms = [term for term in model.terms if isinstance(term, EdgeTerm)]
        symmetric = all(term.symmetric for term in edge_terms)
        layout = Blocks.of(family, graph, natural, symmetric, fields, free)
    return GibbsChains(model, layout, engine.relaxation, clamped)
