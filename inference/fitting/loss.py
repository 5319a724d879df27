"""The negative log pseudo-likelihood, as a function of the solver's point."""

import dataclasses
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import AnyArray, Count, Numeric, namespace
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.fitting import tiles
from mixedstate.inference.fitting.columns import Columns
from mixedstate.inference.fitting.coordinates import Coordinates, Covariates, FreeTerms
from mixedstate.inference.fitting.design import unpack
from mixedstate.inference.fitting.parts import Parts
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.robust import RunScores
from mixedstate.inference.fitting.scaling import Scaling, Summary, origin_of
from mixedstate.inference.fitting.solver import Evaluation

Source = tiles.AbstractTiles | Parts


class Scores(NamedTuple):
    """How the gradient of a loss varies between data sets.

    With neither matrix, its covariance is the Hessian, as for a true likelihood.

    Attributes:
        covariance: The gradient's covariance J. On a small field it may be indefinite.
        root: In place of that, a matrix R with J = R Rᵀ.
        mean_weight: Σw² / Σw. J grows with the squares of the weights w, and H with w.
        runs: The gradient within each run of sites, for each way of cutting them.
    """

    covariance: Float[AnyArray, "parameters parameters"] | None = None
    root: Float[AnyArray, "parameters clusters"] | None = None
    mean_weight: Numeric = 1.0
    runs: tuple[RunScores, ...] = ()


class Standardised(NamedTuple):
    """All that the data sets for a fit, before any step is taken."""

    summary: Summary
    scaling: Scaling
    coordinates: Coordinates

    @classmethod
    def of(
        cls,
        family: AbstractFamily,
        free: FreeTerms,
        columns: Columns,
        covariates: Covariates,
        summary: Summary,
    ) -> "Standardised":
        """The scaling and the coordinates for data with this summary."""
        scaling = Scaling.of(family, columns, summary)
        return cls(summary, scaling, Coordinates.of(free, columns, scaling, covariates))


@runtime_checkable
class Loss(Protocol):
    """A model's loss on some data."""

    @property
    def standardised(self) -> Standardised:
        """The units that it is in."""

    @property
    def dtype(self) -> str:
        """The precision in which sites are evaluated."""

    def evaluate(self, point: Point, stride: Count = 1) -> Evaluation:
        """The loss of the standardised data, estimated from every `stride`-th tile."""

    def scores(self, point: Point) -> Scores:
        """The covariance of the gradient."""


def summary_of(
    source: Source, family: AbstractFamily, columns: Columns, dtype: str
) -> Summary:
    """The totals over some tiles that standardise them."""
    origin: AnyArray = np.zeros(len(family.names))
    if columns.centred:
        totals = source.summed(tiles.statistic_totals, None)
        # The tiles must be able to subtract exactly this number.
        origin = origin_of(family, totals[0], totals[1:]).astype(dtype)
        origin = origin.astype(totals.dtype)
    totals = source.summed(tiles.summary_totals, None, origin)
    magnitudes, sums = totals[3:].reshape(2, -1)
    return Summary(
        sites=totals[0],
        mean_weight=totals[1] / totals[0],
        log_base=totals[2],
        magnitudes=magnitudes,
        origin=namespace(totals).asarray(origin),
        totals=sums,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TiledLoss:
    """The loss of a model whose free terms are shared, summed over tiles.

    Attributes:
        run_counts: How many runs each way of cutting the sites has.
    """

    source: Source
    standardised: Standardised
    n_replicates: Count
    run_counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    columns: Columns = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})

    def evaluate(self, point: Point, stride: Count = 1) -> Evaluation:
        """The loss of the standardised data, estimated from every `stride`-th tile."""
        totals = self._summed(tiles.derivative_totals, stride, point)
        totals = totals * namespace(totals).asarray(stride, totals.dtype)
        value, gradient, hessian = unpack(totals, self.columns.components)
        directions = self.standardised.coordinates.directions
        return Evaluation(
            value, gradient @ directions, directions.T @ hessian @ directions
        )

    def scores(self, point: Point) -> Scores:
        """The covariance of the gradient."""
        totals = self._summed(tiles.score_totals, None, point, self.n_replicates)
        directions = self.standardised.coordinates.directions
        size = len(directions)
        half = directions.T @ totals[: size**2].reshape(size, size) @ directions
        by_run = totals[size**2 :].reshape(-1, size + 1)
        ends = np.cumsum(self.run_counts)[:-1].tolist()
        runs = tuple(
            RunScores(part[:, :-1] @ directions, part[:, -1])
            for part in namespace(totals).split(by_run, ends)
        )
        mean_weight = self.standardised.summary.mean_weight
        return Scores(half + half.T, mean_weight=mean_weight, runs=runs)

    def _summed(
        self, kernel: tiles.Kernel, stride: Count | None, point: Point, *more: Count
    ) -> AnyArray:
        _, scaling, coordinates = self.standardised
        coefficients = coordinates.coefficients(point).astype(self.dtype)
        return self.source.summed(
            kernel, stride, scaling.for_sites(self.dtype), coefficients, *more
        )
