"""Maximum pseudo-likelihood."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from mixedstate.arrays import detached, is_traced
from mixedstate.control import is_being_staged
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import Fields
from mixedstate.inference.fitting import compiled, host
from mixedstate.inference.fitting.estimate import Estimator, Solution
from mixedstate.inference.fitting.host import FieldReader, Template
from mixedstate.inference.fitting.loss import Scores, Standardised
from mixedstate.inference.fitting.report import fit_of
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.scaling import should_centre
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.stages import SCHEDULE, Optimum, Stages
from mixedstate.inference.fitting.stencil import (
    Stretch,
    fits_one_stretch,
    stretches_of,
    suits_stencil,
    suits_stretches,
)
from mixedstate.inference.fitting.stored import Sites
from mixedstate.inference.guarantee import Guarantee
from mixedstate.model import AutoModel

METHOD = "pseudo-likelihood"


@dataclasses.dataclass(frozen=True)
class PseudoLikelihood:
    """Maximises the sum of each site's log probability given its neighbours.

    It is fast, and the problem is convex. This is the engine that `jit`, `vmap` and
    `grad` go through.

    Args:
        impute: What to do about the neighbours of missing sites. True draws the missing
            values during the fit, and False leaves those neighbours out. By default
            they are imputed when leaving them out would lose more than a tenth of the
            observed sites. A traced fit, and a fit to a stream, always leave them out.
        dtype: The precision of the first attempt. Data that float32 cannot resolve is
            fitted again in float64. A traced fit has one attempt, which is in float64
            only if JAX's x64 mode is on too.
        mesh: Share the sites of a lattice model with shared terms among these devices,
            in stretches with halos. Every process must pass the same data.
    """

    impute: bool | None = None
    dtype: str = "float32"
    mesh: Mesh | None = None
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if self.dtype not in ("float32", "float64"):
            raise DataError(f"dtype is 'float32' or 'float64', not {self.dtype!r}")

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: PRNGKeyArray | None,
    ) -> Fit:
        """Fit checked data, by one of four routes that share a design and a solver.

        1. A traced fit is `compiled.solve`, as part of the caller's computation.
        2. Scattered gaps are imputed between the steps, by `incomplete.fit`.
        3. A lattice model with shared terms, on up to 2¹⁷ sites, is `compiled.solve`
           again, followed by validation. One compilation serves all those sizes.
        4. Otherwise `host.solve` takes the steps, and only the sums over sites are
           compiled. It shares a large lattice among cores or devices.
        """
        template = Template.of(model, fields.shape)
        if is_traced((model, fields)) or is_being_staged():
            solution = self._solve_traced(template, fields, settings)
        elif self._imputes(model, fields):
            from mixedstate.inference.fitting import incomplete

            return incomplete.fit(model, fields, settings, key, self.dtype)
        elif self._shares_a_compilation(template.model, fields):
            solution = _solve_eagerly(template, fields, settings, self.dtype)
        else:
            data = FieldReader.of(fields, self._devices(template))
            solution = self._solve_on_host(template, data, settings)
        return fit_of(model, template.free, solution, METHOD)

    def fit_stream(
        self, model: AutoModel, read: Callable[[], Iterable[Fields]], settings: Settings
    ) -> Fit:
        """Fit fields that are read again for each pass."""
        template = None
        if all(term.shared or term.fixed for term in model.terms):
            template = Template.of(model, model.shape)
        if template is None or not suits_stencil(template.model):
            raise ModelError(
                "fields of differing sizes, and streams, need a lattice model with "
                "shared terms"
            )
        data = FieldReader(read, stream=True, devices=self._devices(template))
        solution = self._solve_on_host(template, data, settings)
        return fit_of(model, template.free, solution, METHOD)

    def _solve_on_host(
        self, template: Template, data: FieldReader, settings: Settings
    ) -> Solution:
        # Each device gets work of its own, which a mesh set by the caller would forbid.
        with jax.set_mesh(None):
            return host.solve(template, data, settings, self.dtype).solution

    def _imputes(self, model: AutoModel, fields: Fields) -> bool:
        if fields.missing is None or self.impute is False:
            return False
        from mixedstate.inference.fitting import incomplete

        return bool(self.impute) or incomplete.is_scattered(model, fields)

    def _shares_a_compilation(self, model: AutoModel, fields: Fields) -> bool:
        """A loop that is compiled for one graph, or one size, would seldom repay it."""
        if self.mesh is not None or not suits_stretches(model, fields):
            return False
        return fits_one_stretch(model, fields)

    def _devices(self, template: Template) -> list[jax.Device]:
        if self.mesh is None:
            return []
        if not suits_stencil(template.model):
            raise ModelError(
                "a fit is shared among devices only for a lattice model with shared "
                "terms"
            )
        return list(self.mesh.devices.ravel())

    def _solve_traced(
        self, template: Template, fields: Fields, settings: Settings
    ) -> Solution:
        if self.impute or self.mesh is not None:
            raise ModelError(
                "impute=True and mesh= need the host, so they cannot be used under "
                "jit, vmap or grad"
            )
        if not template.free.shared:
            raise ModelError(
                "a model with a free value for each site or edge is fitted on the "
                "host. Under jit, vmap or grad, pass the function "
                "`model.with_params` in its place, with `init=`"
            )
        dtype = jax.dtypes.canonicalize_dtype(self.dtype).name
        fields = fields._replace(values=jnp.asarray(fields.values))
        model = template.model
        # No second attempt in float64 can follow, so the data is centred at once.
        centred = bool(model.family.squares())
        found = _compiled(model, template, fields, settings, dtype, centred)
        standardised, optimum, scores = found
        with jax.default_matmul_precision("highest"):
            estimator = Estimator(model, standardised, dtype, settings)
            return estimator.pseudo_solution(optimum, scores)


def _solve_eagerly(
    template: Template, fields: Fields, settings: Settings, dtype: str
) -> Solution:
    """The compiled fit with float64 parameters, and with float64 sites if need be."""
    model = template.model
    centred = should_centre(model.family, dtype)
    with jax.enable_x64(True):
        found = _compiled(detached(model), template, fields, settings, dtype, centred)
        standardised, optimum, scores = jax.tree.map(np.asarray, found)
    standardised.summary.require_usable(model.family)
    # The standard errors are a few small matrix products, which NumPy does at once and
    # XLA would take a second to compile.
    with np.errstate(all="ignore"):
        estimator = Estimator(model, standardised, dtype, settings)
        solution = estimator.pseudo_solution(optimum, scores)
    if solution.imprecise and dtype != "float64":
        return _solve_eagerly(template, fields, settings, "float64")
    return solution


def _compiled(
    model: AutoModel,
    template: Template,
    fields: Fields,
    settings: Settings,
    dtype: str,
    centred: bool,
) -> tuple[Standardised, Optimum, Scores]:
    data: Stretch | Sites
    if suits_stretches(model, fields):
        (data,) = stretches_of(model, fields, dtype)
    else:
        data = Sites.of(model, fields, dtype)
    pilots = SCHEDULE.pilot_strides(int(data.n_tiles))
    if not is_traced(data):
        # Fields of all sizes share a compilation if each has exactly one pilot stage.
        # A stride of 1 marks one that is skipped.
        pilots = pilots[-1:] or [1]
    stages = Stages.of(pilots, settings, template.tolerance)
    found: tuple[Standardised, Optimum, Scores] = compiled.solve(
        model,
        data,
        np.int32(len(fields.values)),
        template.given.copy(),
        stages,
        settings,
        dtype,
        centred,
    )
    return found
