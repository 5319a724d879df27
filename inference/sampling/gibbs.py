"""Chromatic Gibbs sampling."""

import dataclasses
from typing import ClassVar, Self

import equinox as eqx
import jax
from jax import Array

from mixedstate.arrays import cast
from mixedstate.errors import DataError
from mixedstate.graphs.graph import Graph
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.blocks import Blocks
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.layout import (
    AbstractLayout,
    Adjustment,
    Place,
    from_lanes,
    to_lanes,
)
from mixedstate.inference.sampling.planes import Planes
from mixedstate.model import AutoModel
from mixedstate.noise import Words
from mixedstate.terms import EdgeTerm


class Gibbs(eqx.Module):
    """Redraws all the sites of one colour at once, each from its conditional law.

    Args:
        dtype: "float32", or "float64" where JAX has it enabled.
        relaxation: From 0 to below 1. Gaussian-type values then overshoot their conditional mean by this
            share, which keeps the law and speeds up smooth fields by up to (1 + r) / (1 − r).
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
        self, model: AutoModel, fields: Array, free: Array | None
    ) -> "GibbsChains":
        """Chains that begin at `fields` and change only where `free` is true."""
        chains: GibbsChains = _start(self, model, fields, free)
        return chains


OVER_RELAXED = Gibbs(relaxation=0.9)
"""The sampler for gaps and blocks, whose slow modes are smooth."""


class GibbsChains(AbstractChains):
    """Gibbs chains."""

    model: AutoModel
    layout: AbstractLayout
    relaxation: float = eqx.field(static=True)

    def fields(self) -> Array:
        return from_lanes(self.layout.read(), self.layout.shape)

    def sweep(
        self,
        seed: Words,
        heat: Array | None = None,
        tilt: Array | None = None,
        place: Place | None = None,
    ) -> Self:
        """Update every free site once. `heat` and `tilt` hold one number a chain, as in `Adjustment`."""
        shape = self.layout.shape
        heat, tilt = jax.tree.map(
            lambda a: to_lanes(a.reshape(-1, *[1] * len(shape)), shape, len(a)),
            (heat, tilt),
        )
        return dataclasses.replace(
            self,
            layout=self.layout.sweep(
                seed, Adjustment(heat, tilt, self.relaxation, place or Place())
            ),
        )


@jax.jit
def _start(
    engine: Gibbs, model: AutoModel, fields: Array, free: Array | None
) -> GibbsChains:
    model, fields = cast(model, engine.dtype), fields.astype(engine.dtype)
    family, graph, chains = model.family, model.graph, len(fields)
    shape = fields.shape[1 : 1 + graph.ndim]
    if graph.mask is not None:
        fields = jax.numpy.where(family.per_event(graph.mask), fields, family.vacant)
        free = graph.mask[None] if free is None else free & graph.mask
    fields, free = (
        to_lanes(fields, shape, chains),
        None if free is None else to_lanes(free, shape, chains),
    )
    natural = model.natural_parameters()
    if isinstance(graph, Lattice):
        return GibbsChains(
            model,
            Planes.of(family, graph, shape, natural, fields, free),
            engine.relaxation,
        )
    assert isinstance(graph, Graph)
    symmetric = all(
        term.symmetric for term in model.terms if isinstance(term, EdgeTerm)
    )
    return GibbsChains(
        model,
        Blocks.of(family, graph, natural, symmetric, fields, free),
        engine.relaxation,
    )
