"""Fits that the host drives: graphs, covariates, large fields, streams and meshes.

They evaluate the same designs and take the same steps as a fit that is compiled whole.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import AnyArray, Host, Shape, detached, namespace, unchecked_copy
from mixedstate.fields import Fields
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.fitting import robust
from mixedstate.inference.fitting.centred import CentredLoss
from mixedstate.inference.fitting.columns import Columns, fixed_parameters
from mixedstate.inference.fitting.coordinates import FreeTerms
from mixedstate.inference.fitting.estimate import Estimator, Solution
from mixedstate.inference.fitting.loss import Loss, Standardised, TiledLoss, summary_of
from mixedstate.inference.fitting.parts import Parts
from mixedstate.inference.fitting.region import Region
from mixedstate.inference.fitting.scaling import should_centre
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.solver import Evaluation
from mixedstate.inference.fitting.stages import SCHEDULE, Optimum, Stages
from mixedstate.inference.fitting.stencil import (
    Stencil,
    stencil_covariates,
    stretches_of,
    suits_stencil,
)
from mixedstate.inference.fitting.stored import Sites, Stored
from mixedstate.inference.fitting.tiles import AbstractTiles
from mixedstate.inference.progress import Progress
from mixedstate.model import AutoModel
from mixedstate.terms import Term


@dataclasses.dataclass(frozen=True)
class Template:
    """What a fit needs of a model, with the values to start from set apart.

    Attributes:
        model: The model with its free terms unset. It lacks what cannot matter, so that
            more fits share a compilation: terms fixed at zero, and a stencil's mask.
        free: The free terms.
        given: Their flat values, or NaN if any is unset.
    """

    model: AutoModel
    free: FreeTerms
    given: Float[AnyArray, " parameters"]

    @classmethod
    def of(cls, model: AutoModel, sites: Shape | None) -> "Template":
        """The template of a model, for sites of some shape."""
        acting = [term for term in model.terms if not _is_fixed_at_zero(term)]
        if len(acting) < len(model.terms):
            model = unchecked_copy(model, terms=tuple(acting))
        graph = model.graph
        if suits_stencil(model):
            assert isinstance(graph, Lattice)
            sites = None
            if graph.mask is not None:  # the fields carry it
                model = model.on(Lattice(graph.offsets, periodic=graph.periodic))
        free = FreeTerms.of(model, sites)

        values = {t.name: t.value for t in model.terms if not t.fixed}
        known = {name: value for name, value in values.items() if value is not None}
        given: AnyArray = np.full(free.size, np.nan)
        if len(known) == len(values):
            given = free.flatten(known)
        if known:
            model = model.holding(dict.fromkeys(known))
        return cls(model, free, given)

    @property
    def tolerance(self) -> float:
        """The relative size of a fit's last step."""
        if suits_stencil(self.model):
            return SCHEDULE.lattice_tolerance
        if self.model.centred:
            return SCHEDULE.centred_tolerance
        return SCHEDULE.tolerance


def _is_fixed_at_zero(term: Term) -> bool:
    return term.fixed and namespace(term) is np and not np.any(term.strength)


@dataclasses.dataclass(frozen=True)
class FieldReader:
    """Fields for the host to read.

    Attributes:
        read: Returns the fields each time that it is called.
        stream: Whether they may be too many to keep in memory.
        devices: If given, the sites are shared among these.
        grouped: Whether they carry the user's groups.
    """

    read: Callable[[], Iterable[Fields]]
    stream: bool = False
    devices: Sequence[jax.Device] = ()
    grouped: bool = False

    @classmethod
    def of(cls, fields: Fields, devices: Sequence[jax.Device] = ()) -> "FieldReader":
        """Fields that are in memory."""
        return cls(lambda: [fields], devices=devices, grouped=fields.groups is not None)


def loss_of(
    template: Template, data: FieldReader, dtype: str, units: Standardised | None = None
) -> Loss:
    """The pseudo-likelihood of some data, in the given units or else in its own."""
    model = template.model
    if model.centred:
        (fields,) = data.read()
        if units is None:
            # The two forms agree at independent sites, so they can share their units.
            ordinary = dataclasses.replace(template, model=model.replace(centred=False))
            units = loss_of(ordinary, data, "float64").standardised
        return CentredLoss.of(model, Sites.of(model, fields, "float64"), units)
    if not template.free.shared:
        from mixedstate.inference.fitting.sparse import SparseLoss

        (fields,) = data.read()
        return SparseLoss.of(model, fields, dtype, units)

    columns = Columns.of(model, should_centre(model.family, dtype))
    counts = _Counts()
    if suits_stencil(model) and not data.grouped:
        covariates = stencil_covariates(model, columns)
        fixed = fixed_parameters(model).beta

        def read() -> Iterator[Sequence[AbstractTiles]]:
            replicates = 0
            for fields in data.read():
                stretches = stretches_of(model, fields, dtype, replicates)
                yield [Stencil(model.family, columns, fixed, s) for s in stretches]
                replicates += len(fields.values)
            counts.replicates = replicates

        parts = Parts(read, data.stream, data.devices)
    else:
        (fields,) = data.read()
        with jax.enable_x64(True):
            sites = Sites.of(model, fields, dtype)
            stored, covariates = _stored(detached(model), columns, sites, dtype)
        covariates = jax.device_get(covariates)
        parts = Parts(lambda: [[stored]])
        counts.runs = sites.run_counts

    # This first pass also counts the replicates of a stream.
    summary = summary_of(parts, model.family, columns, dtype)
    if units is None:
        summary.require_usable(model.family)
        units = Standardised.of(
            model.family, template.free, columns, covariates, summary
        )
    return TiledLoss(parts, units, counts.replicates, counts.runs, columns, dtype)


@dataclasses.dataclass
class _Counts:
    replicates: int = 0
    runs: tuple[int, ...] = (robust.RUNS,)


_stored = jax.jit(Stored.of, static_argnums=(1, 3))


def independent_values(
    template: Template, data: FieldReader
) -> Float[Host, " parameters"]:
    """The values of a valid model that roughly fits, with its sites independent."""
    coordinates = loss_of(template, data, "float64").standardised.coordinates
    region = Region(template.model, coordinates)
    return np.asarray(coordinates.rounded_values(region.nearest(coordinates.start)))


@dataclasses.dataclass(frozen=True)
class HostFit:
    """A pseudo-likelihood fit, with what another engine needs to go on from it."""

    estimator: Estimator
    optimum: Optimum
    solution: Solution


def _reporting(evaluate: Callable[..., Evaluation]) -> Callable[..., Evaluation]:
    """The same objective, which shows progress if the fit takes a while."""
    progress = Progress("Fitting")
    passes = itertools.count(1)

    def reported(*arguments: object) -> Evaluation:
        progress.report(f"pass {next(passes)} over the data")
        return evaluate(*arguments)

    return reported


def solve(
    template: Template, data: FieldReader, settings: Settings, dtype: str
) -> HostFit:
    """Minimise the loss, in float64 if `dtype` proves too coarse for the data."""
    # A trial point may lie outside the family's domain, and the solver then retreats.
    with np.errstate(all="ignore"):
        loss = loss_of(template, data, dtype)
        dtype = loss.dtype
        estimator = Estimator(template.model, loss.standardised, dtype, settings)
        pilots = []
        if isinstance(loss, TiledLoss) and isinstance(loss.source, Parts):
            parts = loss.source
            pilots = SCHEDULE.pilot_strides(parts.n_tiles, parts.least_stride)
        if np.isfinite(template.given).all():
            # The smaller samples would only lead away from a good start.
            pilots = pilots[-1:]
        stages = Stages.of(pilots, settings, template.tolerance)
        start = estimator.start(template.given)
        problem = estimator.problem(_reporting(loss.evaluate))
        optimum = problem.solve(stages, start, estimator.region.first_rows())
        solution = estimator.pseudo_solution(optimum, loss.scores(optimum.point))
    if solution.imprecise and dtype != "float64":
        return solve(template, data, settings, "float64")
    return HostFit(estimator, optimum, solution)
