"""Reference values, computed independently of this library.

The exact ones come from 40-digit site-by-site elimination. The six textures are the
fitted rows of Crivelli et al. (2013), with figures from long raster-scan Gibbs runs on
a 64×64 torus.
"""

import contextlib
from typing import NamedTuple

import jax
import jaxtyping
import numpy as np

import mixedstate as ms
from mixedstate import models

NAMES = ("a", "b", "c", "d_H", "h_H", "d_V", "h_V", "d_D", "h_D", "d_AD", "h_AD")
PHI_A = (-0.8, 1.5, 0.3, 0.4, 0.5, 0.2, 0.3, -0.1, 0.15, 0.3, 0.05)
PHI_B = (0.5, 0.8, -0.4, -0.3, -0.35, 0.6, 0.25, 0.1, 0.1, -0.2, -0.15)


def texture(phi, periodic=False):
    """The 11-parameter model, with h free in sign."""
    model = models.MotionTexture(periodic=periodic)
    unbounded = (-np.inf, np.inf)
    terms = []
    for term, value in zip(model.terms, phi):
        terms.append(term.replace(bounds=unbounded, value=value))
    return ms.AutoModel(model.family, model.graph, terms)


def published(phi, periodic=True):
    """The same model as published, with h ≥ 0."""
    return models.MotionTexture(*phi[:3], d=phi[3::2], h=phi[4::2], periodic=periodic)


class Case(NamedTuple):
    model: ms.AutoModel
    shape: tuple
    log_z: float
    first_zero: float
    moments: tuple


# fmt: off
EXACT = {
    "A free": Case(
        texture(PHI_A), (3, 3), 5.627575392750, 0.530239369685,
        (4.824754385125, -1.759705724689, 0.658695538766,
         1.952155173206, 0.165456903490, 1.867987441351, 0.115528928039,
         1.180249557496, 0.057419999422, 1.348577534300, 0.047538671725),
    ),
    "A torus": Case(
        texture(PHI_A, periodic=True), (3, 4), 8.928717605330, 0.331187587089,
        (8.025748954931, -3.222276940914, 1.582067187641,
         5.652907833025, 0.669029387284, 5.538362784669, 0.547690306246,
         5.380016741255, 0.434324693933, 5.584260510524, 0.385207323070),
    ),
    "B free": Case(
        texture(PHI_B), (2, 3), 9.301119532782, 0.172619394815,
        (4.759996954397, -3.518603085888, -1.104628859922,
         2.424052805635, -0.302979765500, 1.945637039238, 0.356133723773,
         1.253671704610, 0.058389020412, 1.189685286537, -0.086953124119),
    ),
}
# fmt: on
DIVERGENCE_AB = 3.746267187355  # symmetrised, on the whole 3×3 free lattice


class Row(NamedTuple):
    phi: tuple
    zeros: float
    variance: float
    log_z_per_site: float


ROWS = {
    "Leaves": Row(
        (-5.06, 1.98, -0.004, 0.27, 0.79, 2.20, 0.59, 1.03, 0.16, 1.12, 0.41),
        zeros=0.990,
        variance=0.255,
        log_z_per_site=0.009,
    ),
    "Grass": Row(
        (1.34, 60.15, -0.03, 1.92, 32.6, 1.39, 11.2, 0.17, 0, -0.04, 1.12),
        zeros=0.0011,
        variance=0.0104,
        log_z_per_site=3.355,
    ),
    "Ocean": Row(
        (-0.10, 10.53, 0.02, 1.03, 10.43, 0.43, 0, 0.11, 0, 0.06, 0),
        zeros=0.043,
        variance=0.278,
        log_z_per_site=1.243,
    ),
    "Steam": Row(
        (-0.15, 2.38, 0.03, 0.21, 1.07, 0.13, 0.46, 0.23, 0.35, 0.11, 0.47),
        zeros=0.249,
        variance=0.264,
        log_z_per_site=0.971,
    ),
    "Front tree": Row(
        (-2.29, 15.9, -0.06, 1.09, 7.92, 1.12, 7.89, 0.28, 0, 0.21, 0),
        zeros=0.912,
        variance=0.034,
        log_z_per_site=0.060,
    ),
    "Back tree": Row(
        (-1.23, 5.24, 0.01, 0.64, 2.42, 0.69, 2.76, 0.22, 0, 0.18, 0),
        zeros=0.232,
        variance=0.138,
        log_z_per_site=0.494,
    ),
}


def within(draws, expected, z=4.5):
    """Whether the mean of independent draws, on axis 0, is within z standard errors."""
    draws = np.asarray(draws, float)
    stderr = draws.std(0, ddof=1) / np.sqrt(len(draws))
    return bool(np.all(np.abs(draws.mean(0) - expected) <= z * stderr + 1e-9))


def vector(mapping, axis=-1):
    """The 11 entries of a mapping, in the paper's order."""
    return np.stack([np.asarray(mapping[name], float) for name in NAMES], axis)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry each time XLA compiles."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def unchecked_annotations():
    """Let an argument of the wrong type reach the library's check, as a user's does."""
    previous = jaxtyping.config.jaxtyping_disable
    jaxtyping.config.update("jaxtyping_disable", True)
    try:
        yield
    finally:
        jaxtyping.config.update("jaxtyping_disable", previous)
