"""Checking the data of a latent field."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixedstate.arrays import (
    Data,
    Host,
    Numeric,
    Shape,
    as_numbers,
    first_index,
    is_traced,
)
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import as_mask
from mixedstate.latent.field import LatentField
from mixedstate.latent.marginal import Intervals


class Readings(NamedTuple):
    """Replicates of a field, with their sites flattened.

    Attributes:
        values: The data, with NaN at missing and absent sites.
        missing: Which existing sites are unobserved.
        batch: The leading axes that the replicates came in.
        shape: The shape of the sites.
    """

    values: Float[Host, "replicates sites"]
    missing: Bool[Host, "replicates sites"]
    batch: Shape
    shape: Shape

    @classmethod
    def of(cls, model: LatentField, x: Data, mask: Data | None = None) -> "Readings":
        """Validate data, whose leading axes are replicates."""
        if is_traced((model, x, mask)):
            raise ModelError(
                "a latent field reads its data on the host, outside jit, vmap and grad"
            )
        if isinstance(x, list | tuple) and len(set(map(np.shape, x))) > 1:
            raise DataError("the replicates of a latent field must all have one shape")
        values = as_numbers(x)
        if values.ndim < model.ndim or not values.size:
            raise DataError(
                f"the data has shape {values.shape}, but the model's sites take "
                f"{model.ndim} axes"
            )
        batch = values.shape[: -model.ndim]
        shape = model.resolve_shape(values.shape[-model.ndim :])
        for name, covariate in model.covariates.items():
            axes = zip(covariate.shape[::-1], values.shape[::-1])
            if covariate.ndim > values.ndim or any(n not in (1, m) for n, m in axes):
                raise DataError(
                    f"the covariate {name!r} has shape {covariate.shape}, but the data "
                    f"has shape {values.shape}; see with_covariates"
                )

        missing = np.isnan(values)
        if mask is not None:
            present = as_mask(mask, values.shape)
            missing &= present
            values = np.where(present, values, np.nan)
        if np.isinf(values).any():
            raise DataError(
                f"the data is infinite at index {first_index(np.isinf(values))}; "
                "mark a missing value with NaN"
            )
        flat = (-1, np.prod(shape))
        return cls(values.reshape(flat), missing.reshape(flat), batch, shape)

    def spread(self, array: Numeric) -> Float[Host, "replicates sites"]:
        """A covariate, or a mean, at every site of every replicate."""
        whole = np.broadcast_to(array, (*self.batch, *self.shape))
        return np.asarray(whole.reshape(self.values.shape))

    def intervals(
        self, model: LatentField, resolution: float | None = None
    ) -> Intervals:
        """The normal scores that each reading allows. They are NaN where it is."""
        marginal, _ = model.parts()
        self._require_within_atoms(model)
        return marginal.intervals(self.values, resolution)

    def _require_within_atoms(self, model: LatentField) -> None:
        """An atom at an end of the marginal, such as no rain, bounds the values."""
        marginal, _ = model.parts()
        for end, is_beyond in (
            (marginal.values.min(), np.less),
            (marginal.values.max(), np.greater),
        ):
            outside = is_beyond(self.values, np.asarray(end, self.values.dtype))
            if end in model.atoms and outside.any():
                at = first_index(outside.reshape(*self.batch, *self.shape))
                raise DataError(
                    f"the value {self.values[outside][0]:g} at index {at} is outside "
                    f"the support, which ends at the atom {end:g}"
                )


def places_of(model: LatentField, shape: Shape) -> Host:
    """The coordinates of every site, with axes (site, coordinate)."""
    if model.coordinates is not None:
        return np.asarray(model.coordinates)
    return np.indices(shape, np.int32).reshape(len(shape), -1).T
