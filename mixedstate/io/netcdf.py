"""Fields in NetCDF and HDF5, under the conventions of CF, ODIM and KNMI's radar."""

import contextlib
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.io.axes import time_then_space
from mixedstate.io.codes import type_limits, unpacked
from mixedstate.io.files import choose_array, import_extra

if TYPE_CHECKING:
    from xarray import DataArray

# The first bytes of a classic NetCDF file, as opposed to one that is built on HDF5.
_CLASSIC_SIGNATURE = b"CDF"
_MASKING = {"_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"}
# ODIM's rain rate and accumulation, which are zero where nothing was detected.
_RAIN_QUANTITIES = ("RATE", "ACRR")
_KNMI_FORMULA = re.compile(r"GEO *= *(?P<step>[\d.e+-]+) *\* *PV *\+? *(?P<offset>\S+)")


def read_netcdf(file: Path, variable: str | None) -> "DataArray":
    """One array, with its gaps as NaN and its axes in the order of a field's.

    If nothing declares its gaps, its encoding has the `limits` of its integer type.
    """
    xarray = import_extra("xarray", "xarray", "NetCDF and HDF5")
    netcdf = import_extra("netCDF4", "xarray", "NetCDF and HDF5")
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        # Of xarray's reading only the coordinates are kept.
        warnings.simplefilter("ignore", xarray.SerializationWarning)
        groups = xarray.open_groups(
            file.resolve(), engine="netcdf4", decode_coords="all", decode_times=False
        )
        arrays: dict[str, DataArray] = {}
        for path, group in groups.items():
            stack.enter_context(group)
            for name, array in group.data_vars.items():
                if array.ndim > 0 and array.dtype.kind in "biuf":
                    arrays[f"{path}/{name}".lstrip("/")] = array
        name = choose_array(list(arrays), variable)
        limits.require(arrays[name].size, limits.SITES, "values in an array")
        _check_not_truncated(file, arrays.values())

        dataset = stack.enter_context(netcdf.Dataset(file.resolve()))
        values, suspects = _values_of(dataset, dataset[name])
        field = arrays[name].copy(data=values).load()

    field.attrs = {key: field.attrs[key] for key in field.attrs if key not in _MASKING}
    field.encoding["limits"] = suspects
    attributes = [field[dim].attrs for dim in field.dims]
    order = time_then_space(list(map(str, field.dims)), attributes)
    field = field.transpose(*(field.dims[axis] for axis in order))
    # Dates are a convenience, and some units, such as months, have none.
    with contextlib.suppress(ValueError, OverflowError, ImportError):
        field = field.assign_coords(xarray.decode_cf(field.coords.to_dataset()).coords)
    return field


def _values_of(root: Any, variable: Any) -> tuple[Host, list[float]]:
    """What the stored numbers stand for, and the limits that may be codes."""
    variable.set_auto_scale(False)
    own = vars(variable)
    group = variable.group()
    # The conventions give bytes no default fill value, though the library has one.
    declares_gaps = not _MASKING.isdisjoint(own)
    variable.set_auto_mask(declares_gaps or variable.dtype.itemsize > 1)
    masked = variable[...]
    stored = np.ma.getdata(masked)
    is_gap = np.ma.getmaskarray(masked)
    if "missing_value" in own and "add_offset" in own and "_FillValue" not in own:
        # Packing then uses the type's whole range, the default fill value included.
        is_gap = is_gap & (stored != variable.get_fill_value())
        is_gap |= np.isin(stored, own["missing_value"])
    if str(own.get("_Unsigned")).lower() == "true":
        stored = stored.view(stored.dtype.str.replace("i", "u"))
    step = own.get("scale_factor", 1)
    offset = own.get("add_offset", 0)
    is_dry = np.False_

    if str(vars(root).get("Conventions")).startswith("ODIM"):
        # The `what` beside the data overrides the one a level up.
        what = _attributes(group.parent, "what") | _attributes(group, "what")
        step = what.get("gain", 1)
        offset = what.get("offset", 0)
        declares_gaps = "nodata" in what
        is_gap = stored == what.get("nodata", np.nan)
        if what.get("quantity") in _RAIN_QUANTITIES:
            is_dry = stored == what.get("undetect", np.nan)
    calibration = _attributes(group, "calibration")
    if formula := _KNMI_FORMULA.fullmatch(str(calibration.get("calibration_formulas"))):
        step = float(formula["step"])
        offset = float(formula["offset"])
        keys = ("calibration_missing_data", "calibration_out_of_image")
        is_gap = np.isin(stored, [calibration.get(key, np.nan) for key in keys])

    step = float(step)
    offset = float(offset)
    suspects = [] if declares_gaps else type_limits(stored.dtype, step, offset)
    values = stored
    if step != 1 or offset != 0:
        values = unpacked(stored, step, offset)
    if is_gap.any():
        values = np.where(is_gap, np.nan, values)
    return np.where(is_dry, values.dtype.type(0), values), suspects


def _attributes(group: Any, name: str) -> dict[str, Any]:
    """Those of a subgroup, if there is one."""
    if group is None or name not in group.groups:
        return {}
    return dict(vars(group.groups[name]))


def _check_not_truncated(file: Path, arrays: "Iterable[DataArray]") -> None:
    """Refuse a short classic NetCDF file, whose lost end would be read as zeros."""
    declared_bytes = 0
    for array in arrays:
        stored_dtype = np.dtype(array.encoding.get("dtype", array.dtype))
        declared_bytes += array.size * stored_dtype.itemsize
    with file.open("rb") as content:
        is_classic = content.read(len(_CLASSIC_SIGNATURE)) == _CLASSIC_SIGNATURE
    if is_classic and file.stat().st_size < declared_bytes:
        raise DataError("truncated: it is shorter than the arrays that it declares")


def write_netcdf(file: Path, values: Data) -> None:
    """Write an array, with its coordinates if it has any."""
    xarray = import_extra("xarray", "xarray", "NetCDF and HDF5")
    if not hasattr(values, "dims"):
        values = np.asarray(values)
    array = xarray.DataArray(values)
    mapping = array.encoding.get("grid_mapping")
    array = array.rename(array.name or "field")
    # The source's packing into integers would round the new values, or wrap them
    # around. Of its encoding, only the map projection is kept.
    array.encoding = {} if mapping is None else {"grid_mapping": mapping}
    array.to_netcdf(file, engine="netcdf4")
