"""A Gaussian field seen through a monotone map, whose flat parts are the atoms."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from mixedstate import limits
from mixedstate.arrays import AnyArray, Data, Host, Numeric, Shape, namespace
from mixedstate.errors import DataError, ModelError
from mixedstate.latent.amplitude import Amplitude
from mixedstate.latent.kernel import Kernel
from mixedstate.latent.marginal import Marginal
from mixedstate.table import Column, Table, Tabular

INTERCEPT = "intercept"


class LatentField(Tabular, eqx.Module):
    """x = Q(Φ(t)), where Q is the data's quantile function and t a Gaussian field.

    The flat parts of Q are the atoms, and any rounding. Unlike an auto-model, it can be
    smooth over dozens of sites, so it suits simulation and the filling of gaps. It has
    no density, so the verbs that need one refuse it.

    Give the first four arguments to declare a model. `fit` supplies the others.

    Args:
        atoms: The values that keep their exact share however rare they are. Common
            values do so in any case.
        ndim: The number of axes of a lattice, from 1 to 3.
        coordinates: In place of a lattice, the place of each station, with axes
            (station, coordinate). Data then has the stations along its last axis.
        covariates: Arrays by name, which shift the mean of t. Each has the shape of
            the sites, or of the data with its replicates.
        marginal: Q.
        kernel: The covariance of t.
        coefficients: The effect of each covariate on t, and an "intercept".
        amplitude: A second field, by which the amplitude of t varies.
        station_covariance: What takes the kernel's place among stations that have a
            long record.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> from scipy import ndimage
        >>> from mixedstate import inference, models
        >>> noise = np.random.default_rng(0).normal(size=(96, 96))
        >>> rain = np.maximum(ndimage.gaussian_filter(noise, 2), 0)
        >>> fitted = inference.fit(models.LatentField(), rain)
        >>> showers = fitted.simulate(jax.random.key(0), (96, 96))
        >>> bool(abs((showers == 0).mean() - (rain == 0).mean()) < 0.05)
        True
    """

    atoms: tuple[float, ...] = eqx.field(static=True)
    ndim: int = eqx.field(static=True)
    coordinates: Float[AnyArray, "stations axes"] | None
    covariates: dict[str, AnyArray]
    marginal: Marginal | None
    kernel: Kernel | None
    coefficients: dict[str, Numeric]
    amplitude: Amplitude | None
    station_covariance: Float[AnyArray, "stations stations"] | None

    def __init__(
        self,
        atoms: Iterable[Numeric] = (0.0,),
        *,
        ndim: int = 2,
        coordinates: Data | None = None,
        covariates: Mapping[str, Data] | None = None,
        marginal: Marginal | None = None,
        kernel: Kernel | None = None,
        coefficients: Mapping[str, Numeric] | None = None,
        amplitude: Amplitude | None = None,
        station_covariance: Data | None = None,
    ) -> None:
        self.atoms = tuple(map(float, atoms))
        self.ndim = ndim if coordinates is None else 1
        self.coordinates = None if coordinates is None else _as_places(coordinates)
        self.covariates = _as_covariates(covariates or {})
        self.marginal = marginal
        self.kernel = kernel
        self.coefficients = dict(coefficients or {})
        self.amplitude = amplitude
        self.station_covariance = None
        if station_covariance is not None:
            self.station_covariance = np.asarray(station_covariance, float)

    def __check_init__(self) -> None:
        if self.ndim not in (1, 2, 3):
            raise ModelError(f"a latent field has 1 to 3 axes, not {self.ndim}")
        if self.amplitude is not None and not self.is_stationary:
            raise ModelError("an amplitude needs a lattice without covariates")
        if self.kernel is None:
            return
        n_axes = self.ndim if self.coordinates is None else self.coordinates.shape[1]
        if self.kernel.ndim != n_axes:
            raise ModelError(
                f"the kernel has {self.kernel.ndim} axes, but the sites have {n_axes}"
            )
        if self.coordinates is None and not math.isfinite(self.kernel.reach):
            raise ModelError("on a lattice, the kernel needs a finite reach")

    @property
    def name(self) -> str:
        """A title for summaries."""
        return "LatentField"

    @property
    def is_stationary(self) -> bool:
        """Whether the model is on a lattice, and the same everywhere."""
        return self.coordinates is None and not self.covariates

    @property
    def params(self) -> dict[str, Any]:
        """The coefficients, and the numbers of the covariance, by name."""
        params = dict(self.coefficients)
        for part in (self.kernel, self.amplitude):
            if part is not None:
                params |= part.params
        if namespace(params) is np:
            return {name: float(value) for name, value in params.items()}
        return params

    @property
    def shape(self) -> Shape | None:
        """The shape of the sites, if stations or a covariate fix it."""
        if self.coordinates is not None:
            return (len(self.coordinates),)
        if not self.covariates:
            return None
        return self.shape_of_mean[-self.ndim :]

    @property
    def shape_of_mean(self) -> Shape:
        """The shape to which the covariates broadcast."""
        shapes = [covariate.shape for covariate in self.covariates.values()]
        try:
            return np.broadcast_shapes((1,) * self.ndim, *shapes)
        except ValueError as error:
            raise DataError(f"the covariates' shapes {shapes} do not agree") from error

    def resolve_shape(self, shape: Data | None) -> Shape:
        """Check a requested shape of the sites, or supply the model's own."""
        own = self.shape
        if shape is None and own is None:
            raise DataError(
                "this model fits a lattice of any size, so it needs a shape"
            )
        sites = own or ()
        if shape is not None:
            sites = tuple(int(n) for n in np.atleast_1d(shape))
        if len(sites) != self.ndim or min(sites) < 1:
            raise DataError(f"the sites need {self.ndim} axes, not the shape {sites}")
        if own is not None and any(n not in (1, m) for n, m in zip(own, sites)):
            raise DataError(f"the model's sites have shape {own}, not {sites}")
        limits.require(math.prod(sites), limits.SITES, "sites")
        return sites

    def parts(self) -> tuple[Marginal, Kernel]:
        """The marginal and the kernel, which must be set."""
        if self.marginal is None or self.kernel is None:
            raise ModelError("the latent field has no marginal or no kernel: fit it")
        unset = self.covariates.keys() - self.coefficients.keys()
        if unset:
            raise ModelError(f"the covariate {min(unset)!r} has no coefficient: fit it")
        return self.marginal, self.kernel

    def mean(self) -> Numeric:
        """The mean of t."""
        total = self.coefficients.get(INTERCEPT, 0.0)
        shape = self.shape_of_mean
        for name, covariate in self.covariates.items():
            spread = namespace(covariate).broadcast_to(covariate, shape)
            total = total + self.coefficients[name] * spread
        return total

    def with_covariates(
        self, covariates: Mapping[str, Data] | None = None, /, **more: Data
    ) -> "LatentField":
        """A copy with new values for the named covariates, such as other days'."""
        new = _as_covariates({**(covariates or {}), **more})
        unknown = new.keys() - self.covariates.keys()
        if unknown:
            raise ModelError(
                f"the model has no covariate {min(unknown)!r}; "
                f"it has {list(self.covariates)}"
            )
        return self.replace(covariates=self.covariates | new)

    def replace(self, **fields: object) -> "LatentField":
        """A copy with other fields, unchecked, for engines that keep them valid."""
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed

    def to_table(self) -> Table:
        """One row for each parameter."""
        sites = f"a lattice of {self.ndim} axes"
        if self.coordinates is not None:
            sites = f"{len(self.coordinates):,} stations"
        params = self.params
        columns: dict[str, Column] = {
            "parameter": list(params),
            "value": list(params.values()),
        }
        notes = [] if params else ["It has not been fitted."]
        return Table(columns, f"{self.name} on {sites}", notes)


def _as_places(coordinates: Data) -> Float[Host, "stations axes"]:
    places = np.asarray(coordinates, float)
    if places.ndim == 1:
        places = places[:, None]
    if places.ndim != 2 or not 1 <= places.shape[1] <= 3 or len(places) < 2:
        raise ModelError(
            "coordinates need axes (station, coordinate), with at least 2 stations and "
            f"1 to 3 coordinates, not shape {places.shape}"
        )
    if not np.isfinite(places).all():
        raise ModelError("every station needs finite coordinates")
    return places


def _as_covariates(covariates: Mapping[str, Data]) -> dict[str, AnyArray]:
    if INTERCEPT in covariates:
        raise ModelError(f"the model adds its own {INTERCEPT!r}; rename that covariate")
    return {name: np.asarray(values, float) for name, values in covariates.items()}
