"""Which draws can be differentiated.

JAX differentiates a draw along its path, with the random numbers held fixed. The mean
of that derivative is the derivative of the mean only if the draw is a continuous
function of the parameters. A choice of atom or label, a rejection and a swap of
replicas are all jumps, which the pathwise derivative misses.
"""

from mixedstate.arrays import Tree, is_traced
from mixedstate.families.base import AbstractFamily
from mixedstate.families.exponential import Exponential
from mixedstate.families.gaussian import Gaussian
from mixedstate.families.log_normal import LogNormal
from mixedstate.families.positive_gaussian import PositiveGaussian
from mixedstate.families.transformed import Transformed
from mixedstate.families.vector_gaussian import VectorGaussian
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.sharded import Sharded
from mixedstate.inference.tracing import refuse_derivative

# `TruncatedExponential` is left out because its draws jump at a rate of zero.
_REPARAMETERISED = (Exponential, Gaussian, LogNormal, PositiveGaussian, VectorGaussian)


def refuse_biased_derivative(
    inputs: Tree, family: AbstractFamily, engine: Sampler
) -> Tree:
    """A sampler's inputs, which raise when differentiated if its draws can jump."""
    if not is_traced(inputs) or _is_continuous(family, engine):
        return inputs
    return refuse_derivative(
        inputs,
        f"draws of {type(family).__name__} by {type(engine).__name__} cannot be "
        "differentiated: a derivative along the path misses jumps between atoms or "
        "labels, rejections and swaps. Put the model and any given fields under "
        "jax.lax.stop_gradient; for mean statistics, differentiate log_partition.",
    )


def _is_continuous(family: AbstractFamily, engine: Sampler) -> bool:
    """Whether the draws are known to be continuous in the model and the start."""
    if isinstance(engine, Sharded):
        engine = engine.gibbs
    if not isinstance(engine, Gibbs):
        return False
    while isinstance(family, Transformed):
        family = family.base
    if isinstance(family, PositiveGaussian) and engine.relaxation:
        return False  # Its over-relaxed move is rejected below zero.
    # A subclass may draw in another way, so a family of the user's has to declare it.
    declared: bool = getattr(family, "reparameterised", False)
    return declared or type(family) in _REPARAMETERISED
