"""Running chains until they have forgotten their start."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import to_host
from mixedstate.errors import ConvergenceError
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold

MOST_SWEEPS = 2**18
_LOOKS = 32
_CORRELATION = 0.6


def summaries(model: AutoModel, fields: Array) -> Array:
    """The total of each of the family's statistics over each field: the slow modes of a sampler."""
    totals = [
        s.reshape(len(fields), -1).sum(1) for s in model.family.site_statistics(fields)
    ]
    return jnp.stack(totals, axis=1)


def converge(chains: AbstractChains, seed: Words) -> tuple[AbstractChains, int]:
    """Run in rounds of doubling length until a round shows neither drift nor long memory.

    Each round looks at the chains 32 times. It passes when successive looks at every summary are
    only weakly correlated, so that it spans well over ten autocorrelation times.

    Returns:
        The chains and the number of sweeps run.
    """
    done, thin = 0, 2
    while done < MOST_SWEEPS:
        chains, seen = chains.record(
            fold(seed, thin), thin, thin, draws=_LOOKS, observe=summaries
        )
        done, looks = done + _LOOKS * thin, to_host(seen).astype(float)
        require_finite(looks)
        # Drift stands out in the mean over chains, and slow mixing within each chain.
        if max(_memory(looks), _memory(looks.mean(0, keepdims=True))) < _CORRELATION:
            return chains, done
        thin *= 2
    raise ConvergenceError(
        f"the sampler was still drifting after {done:,} sweeps: the model is very near a phase "
        "transition or the edge of integrability. Pass sweeps= to take what a fixed run gives."
    )


def _memory(looks: np.ndarray) -> float:
    """The largest correlation between successive looks."""
    centred = looks - looks.mean(1, keepdims=True)
    steps, spread = (
        (np.diff(centred, axis=1) ** 2).sum((0, 1)),
        (centred**2).sum((0, 1)),
    )
    return float(
        np.max(np.where(spread > 0, 1 - steps / (2 * np.maximum(spread, 1e-300)), 0))
    )


def require_finite(values: np.ndarray | Array) -> None:
    """Raise if chains have run off to infinity."""
    if not np.isfinite(values).all():
        raise ConvergenceError(
            "the sampler's values overflowed: the model is not integrable, or its parameters leave the "
            "family's domain for some neighbours"
        )
