"""Checking the fields that users pass in."""

from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Host, Numeric, Shape, first_index
from mixedstate.errors import DataError
from mixedstate.model import AutoModel


class Fields(NamedTuple):
    """Replicates of a field, checked against a model.

    Attributes:
        values: Shape (replicates, *sites, *event). Absent and missing sites hold the vacant value.
        present: Which sites exist, or None if all do.
        missing: Which existing sites are unobserved, or None if none is.
        batch: The leading axes that the replicates came in.
        shape: The shape of the sites.
        imputed: Which sites hold drawn values: they serve as neighbours, but are not observed.
    """

    values: Host
    present: Host | None
    missing: Host | None
    batch: Shape
    shape: Shape
    imputed: Host | None = None

    @property
    def observed(self) -> Host:
        """Which sites exist and have a value."""
        present = (
            np.broadcast_to(True, (len(self.values), *self.shape))
            if self.present is None
            else self.present
        )
        unseen = self.imputed if self.missing is None else self.missing
        return present if unseen is None else present & ~unseen


def as_numbers(x: Numeric, what: str = "the data") -> Host:
    """An array of floats in which masked entries are NaN."""
    try:
        array = (
            np.ma.getdata(x, subok=False) if np.ma.isMaskedArray(x) else np.asarray(x)
        )
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(
                np.float32 if array.dtype.itemsize <= 2 else np.float64
            )
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must be an array of real numbers: {error}") from error
    return (
        np.where(np.ma.getmaskarray(x), np.nan, array)
        if np.ma.isMaskedArray(x)
        else array
    )


def check_fields(model: AutoModel, x: Numeric, mask: Numeric = None) -> Fields:
    """Validate data, whose leading axes are replicates. NaN is missing; outside `mask` is absent."""
    family, values = model.family, as_numbers(x)
    site_axes = values.ndim - len(family.event_shape)
    if site_axes < model.graph.ndim or values.shape[site_axes:] != family.event_shape:
        event = (
            f", followed by {family.event_shape} for each value"
            if family.event_shape
            else ""
        )
        raise DataError(
            f"the data has shape {values.shape}, but the model's sites take {model.graph.ndim} "
            f"{'axis' if model.graph.ndim == 1 else 'axes'}{event}"
        )
    if values.size == 0:
        raise DataError(f"the data is empty: its shape is {values.shape}")
    batch = values.shape[: site_axes - model.graph.ndim]
    shape = model.resolve_shape(values.shape[len(batch) : site_axes])
    present = None
    for region in (model.graph.mask, mask):
        if region is not None:
            region = as_mask(region, (*batch, *shape))
            present = region if present is None else present & region
    usable = family.contains(values)
    missing = None
    if not usable.all():
        wrong = ~usable if present is None else ~usable & present
        missing = wrong & np.isnan(values).any(family.event_axes)
        if (wrong := wrong & ~missing).any():
            raise DataError(_outside_support(model, values, first_index(wrong)))
    if missing is not None or present is not None:
        keep = usable if present is None else usable & present
        values = np.where(
            family.per_event(keep), values, values.dtype.type(family.vacant)
        )

    def flat(flags: Host | None) -> Host | None:
        return None if flags is None else flags.reshape(-1, *shape)

    missing = missing if missing is not None and missing.any() else None
    return Fields(
        values.reshape(-1, *shape, *family.event_shape),
        flat(present),
        flat(missing),
        batch,
        shape,
    )


def as_mask(mask: Numeric, shape: Shape, what: str = "the mask") -> Host:
    """A boolean array of the given shape, from one whose shape is its trailing part."""
    flags = np.asarray(mask, bool)
    if flags.shape != shape[len(shape) - flags.ndim :]:
        raise DataError(
            f"{what} has shape {flags.shape}, but the sites have shape {shape}"
        )
    return np.broadcast_to(flags, shape)


def _outside_support(model: AutoModel, values: Host, at: tuple[int, ...]) -> str:
    family, value = model.family, values[at]
    if np.isinf(value).any():
        return f"the data is infinite at index {at}; mark a missing value with NaN"
    law = getattr(family, "continuous", family)
    allowed = [f"the atom {atom!r}" for atom in getattr(family, "atoms", ())]
    if hasattr(law, "support"):
        allowed.append("values in ({:g}, {:g})".format(*law.support))
    else:
        allowed.append(f"the labels 0 to {getattr(law, 'n_labels', 1) - 1}")
    kind = "negative value" if np.all(value < 0) else "value"
    return f"the {kind} {value!s} at index {at} is outside the support: the family allows {' and '.join(allowed)}"
