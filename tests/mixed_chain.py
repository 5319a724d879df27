"""A small mixed Gaussian model on a chain, which several tests of fitting share."""

import numpy as np

import mixedstate as ms

GAUSSIAN = ms.MixedState(ms.Gaussian())
TERMS = [
    ms.SiteTerm("a", "s", -0.5),
    ms.SiteTerm("b", "-x^2", 1.0),
    ms.EdgeTerm("d", ("s", "s"), 0.6),
    ms.EdgeTerm("h", ("x", "x"), 0.6),
]
CHAIN = ms.AutoModel(GAUSSIAN, ms.Lattice([1]), TERMS)


def values(mapping):
    """The entries of a mapping, in the order of the terms."""
    return np.array([mapping[term.name] for term in TERMS])
