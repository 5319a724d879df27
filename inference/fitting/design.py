"""What the pseudo-likelihood needs from a data set, however it is stored."""

import abc
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

from mixedstate.arrays import Components, Host
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.optimise import Evaluation
from mixedstate.model import AutoModel
from mixedstate.terms import SiteTerm, Term

Item = TypeVar("Item")
WORKERS = min(
    len(os.sched_getaffinity(0))
    if hasattr(os, "sched_getaffinity")
    else os.cpu_count() or 1,
    16,
)


class AbstractDesign(abc.ABC):
    """A data set, ready for its pseudo-likelihood to be evaluated at any point.

    Attributes:
        dtype: The precision that sites are evaluated in; sums over tiles are always float64.
    """

    coordinates: Coordinates
    dtype: str

    @abc.abstractmethod
    def evaluate(self, point: Host) -> Evaluation:
        """The negative log pseudo-likelihood of the standardised data, and its derivatives."""

    @abc.abstractmethod
    def score_covariance(self, point: Host) -> tuple[Host, bool]:
        """The covariance J of the gradient and False, or a root R with J = R Rᵀ and True."""

    def pilots(self) -> list[tuple[Callable[[Host], Evaluation], float]]:
        """Cheaper objectives from growing subsamples, with their numbers of sites."""
        return []

    @property
    def shift(self) -> Components:
        """The constant part of each standardised θ."""
        return tuple(self.coordinates.shift.astype(self.dtype))


def columns_of(model: AutoModel) -> list[tuple[int, Term]]:
    """Each component of θ that each term acts on, ordered by component."""
    return [
        (u, term)
        for u, name in enumerate(model.family.names)
        for term in model.terms
        if _acts(term, name)
    ]


def _acts(term: Term, name: str) -> bool:
    return any(
        used == name if isinstance(term, SiteTerm) else name in used
        for used, _ in term.statistics
    )


def in_parallel(
    function: Callable[[Item], jax.Array], items: Iterable[Item]
) -> list[Host]:
    """Call a compiled function on each item. XLA runs small tiles on one core, so threads fill the rest."""
    items, wide = list(items), jax.config.read("jax_enable_x64")
    if jax.default_backend() != "cpu" or len(items) == 1:
        return [np.asarray(result, np.float64) for result in list(map(function, items))]
    queue, results = iter(enumerate(items)), {}

    def work() -> None:
        with jax.enable_x64(wide):
            for k, item in queue:
                results[k] = np.asarray(function(item), np.float64)

    helpers = [_pool().submit(work) for _ in range(min(WORKERS, len(items)) - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return [results[k] for k in range(len(items))]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(WORKERS - 1, 1), "mixedstate")
