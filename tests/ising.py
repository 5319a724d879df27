"""The Ising model on a square torus, and its exact solutions."""

import numpy as np
from scipy import special

import mixedstate as ms
from mixedstate import models

CRITICAL = np.log(1 + np.sqrt(2)) / 2
TORUS = ms.Lattice([(0, 1), (1, 0)], periodic=True)


def as_bernoulli(coupling, field=0.0):
    """exp(K Σσσ′ + h Σσ), up to a constant, in x = (σ + 1) / 2."""
    terms = [
        ms.SiteTerm("a", "x", 2 * field - 8 * coupling),
        ms.EdgeTerm("d", ("x", "x"), 4 * coupling),
    ]
    return ms.AutoModel(ms.Bernoulli(), TORUS, terms)


def as_mixed_gaussian(coupling, field=0.0):
    """The same in the indicator s. With b = π the continuous state has unit mass."""
    terms = [
        ms.SiteTerm("a", "s", 2 * field - 8 * coupling),
        ms.SiteTerm("b", "-x^2", np.pi),
        ms.EdgeTerm("d", ("s", "s"), 4 * coupling),
    ]
    return ms.AutoModel(ms.MixedState(ms.Gaussian()), TORUS, terms)


def as_potts(coupling, side):
    """The same without a field. Its log Z is larger by 4K for each site."""
    return models.Potts(np.zeros((side, side, 2)), 2 * coupling, graph=TORUS)


def kaufman(coupling, side):
    """log Z of `as_bernoulli` without a field (Kaufman 1949)."""
    k = 2 * coupling
    angles = np.pi * np.arange(2 * side) / side
    gammas = np.arccosh(np.maximum(np.cosh(k) / np.tanh(k) - np.cos(angles), 1))
    gammas[0] = k + np.log(np.tanh(coupling))
    logs = []
    signs = []
    for chosen in (gammas[::2], gammas[1::2]):
        for factors in (np.cosh(side * chosen / 2), np.sinh(side * chosen / 2)):
            logs.append(np.log(np.maximum(2 * np.abs(factors), 1e-300)).sum())
            signs.append(np.prod(np.sign(factors)))
    n_sites = side**2
    of_spins = n_sites / 2 * np.log(2 * np.sinh(k)) + special.logsumexp(logs, b=signs)
    return of_spins - np.log(2) - k * n_sites


def yang(coupling):
    """The spontaneous magnetisation of the infinite lattice (Yang 1952)."""
    return (1 - np.sinh(2 * coupling) ** -4) ** (1 / 8)
