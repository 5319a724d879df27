"""The one reader and writer of fields, whatever they are stored as."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.io.files import (
    PathLike,
    atomic,
    local_file,
    naming,
    reading,
    write_text,
)
from mixedstate.io.spreadsheet import Sheet
from mixedstate.names import Names

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray

TEXT = (".csv", ".tsv", ".txt")
NETCDF = (".nc", ".nc4", ".cdf", ".h5", ".hdf5")
SUFFIXES = (".npy", ".npz", *TEXT, *NETCDF)

# NetCDF puts this in cells that were never written, even when no attribute names it.
_DEFAULT_FILL_VALUE = np.float32(9.96921e36)
# The first bytes of a classic NetCDF file, as opposed to one that is built on HDF5.
_CLASSIC_SIGNATURE = b"CDF"


def read_field(
    path: PathLike, variable: str | None = None, *, header: bool | None = None
) -> "Host | DataArray":
    """Read a field, in which NaN is missing.

    Args:
        path: A `.npy`, `.npz` or CSV file, or NetCDF or HDF5, which need the `xarray`
            extra.
        variable: Which array to read from a file that holds several; "group/name"
            within a group.
        header: For CSV, whether the first row is labels even though they are numbers.

    Returns:
        A NumPy array, or for NetCDF and HDF5 a `DataArray` with fill values as NaN.
    """
    file = local_file(path)
    with reading(path, "a field"):
        suffix = _suffix(file)
        if suffix in TEXT:
            return _read_sheet(file, header).values()
        if suffix in NETCDF:
            return _read_netcdf(file, variable)
        if suffix == ".npy":
            return _read_npy(file)
        return _read_npz(file, variable)


def read_named_sites(path: PathLike, ids: Names, header: bool | None) -> "DataFrame":
    """A CSV file with the labels that name its sites, for a graph that has these."""
    import pandas

    with reading(path, "a field"):
        sheet = _read_sheet(local_file(path), header)
        values = sheet.values()
    rows, columns = sheet.labels()
    if rows is not None and Names(rows).has_members_of(ids):
        return pandas.DataFrame(values, index=rows)
    return pandas.DataFrame(values, columns=columns)


def write_field(
    path: PathLike,
    values: Data,
    *,
    like: PathLike | None = None,
    header: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Write a field in the format that the suffix names.

    Args:
        path: Where to write.
        values: The field.
        like: A CSV file whose labels are kept, if the output is CSV too.
        header: Whether the first row of `like` is labels even though they are numbers.
        overwrite: Whether to replace an existing file.
    """
    suffix = check_format(path, np.ndim(values))
    if suffix in TEXT:
        sheet = _output_sheet(suffix, like, header)
        write_text(path, sheet.text(np.atleast_2d(values)), overwrite=overwrite)
        return

    with atomic(path, overwrite) as temporary:
        if suffix in NETCDF:
            _write_netcdf(temporary, values)
            return
        # Given a path and not a file, NumPy would add ".npy" to a name ending ".NPY".
        with temporary.open("wb") as file:
            if suffix == ".npy":
                np.save(file, np.asarray(values))
            else:
                np.savez_compressed(file, field=np.asarray(values))


def check_format(path: PathLike, ndim: int) -> str:
    """Check that a path's format can hold that many axes, and return its suffix."""
    with naming(path):
        suffix = _suffix(Path(path))
        if suffix in TEXT and ndim > 2:
            raise DataError(
                f"CSV holds two axes, but the result has {ndim}; use .npy or .nc"
            )
        return suffix


def _suffix(file: Path) -> str:
    suffix = file.suffix.lower()
    if suffix not in SUFFIXES:
        raise DataError(f"a field's file name ends in one of {', '.join(SUFFIXES)}")
    return suffix


def _choose_array(names: Sequence[str], variable: str | None) -> str:
    """The name of the array to read: the one asked for, or else the only one."""
    if variable is None:
        if len(names) != 1:
            raise DataError(f"holds the arrays {list(names)}: name one with --variable")
        return names[0]
    if variable not in names:
        raise DataError(f"holds the arrays {list(names)}: none is called {variable!r}")
    return variable


def _read_npy(file: Path) -> Host:
    # The file is mapped and not loaded, so the limit applies to one field of a stack.
    array: Host = np.load(file, mmap_mode="r", allow_pickle=False)
    limits.require(math.prod(array.shape[-2:]), limits.SITES, "sites")
    return array


def _read_npz(file: Path, variable: str | None) -> Host:
    with np.load(file, allow_pickle=False) as archive:
        name = _choose_array(archive.files, variable)
        unpacked_bytes = archive.zip.getinfo(f"{name}.npy").file_size
        max_bytes = np.dtype(np.float64).itemsize * limits.SITES
        limits.require(unpacked_bytes, max_bytes, "bytes in an array")
        return np.asarray(archive[name])


def _read_sheet(file: Path, header: bool | None) -> Sheet:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{file}: not UTF-8 text; save it as 'CSV UTF-8'") from error
    return Sheet.parse(text, header)


def _output_sheet(suffix: str, like: PathLike | None, header: bool | None) -> Sheet:
    """The labels and the punctuation of a text file that is to be written."""
    sheet = Sheet([])
    if like is not None:
        like_suffix = Path(like).suffix.lower()
        if like_suffix in TEXT:
            sheet = _read_sheet(Path(like), header)
        if like_suffix == suffix:
            return sheet
    # In another format, only the labels carry over.
    sheet.delimiter = "\t" if suffix == ".tsv" else ","
    sheet.decimal = "."
    return sheet


def _import_xarray() -> ModuleType:
    try:
        import xarray
    except ImportError as error:
        raise DataError(
            "NetCDF and HDF5 need the xarray extra: pip install '.[xarray]'"
        ) from error
    return xarray


def _read_netcdf(file: Path, variable: str | None) -> "DataArray":
    xarray = _import_xarray()
    tree = xarray.open_datatree(file.resolve(), engine="netcdf4", decode_coords="all")
    with tree:
        arrays: dict[str, DataArray] = {}
        for group in tree.subtree:
            for name, array in group.to_dataset().data_vars.items():
                if array.ndim > 0:
                    arrays[f"{group.path}/{name}".lstrip("/")] = array
        field = arrays[_choose_array(list(arrays), variable)]
        limits.require(field.size, limits.SITES, "values in an array")
        _check_not_truncated(file, arrays.values())
        field = field.load()
    if field.dtype.kind == "f":
        return field.where(field != _DEFAULT_FILL_VALUE)
    return field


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


def _write_netcdf(file: Path, values: Data) -> None:
    xarray = _import_xarray()
    if not hasattr(values, "dims"):
        values = np.asarray(values)
    array = xarray.DataArray(values)
    # The source's packing into integers would round the new values, or wrap them
    # around. Of its encoding, only the map projection is kept.
    unpacked = array.drop_encoding().rename(array.name or "field")
    if "grid_mapping" in array.encoding:
        unpacked.encoding["grid_mapping"] = array.encoding["grid_mapping"]
    unpacked.to_netcdf(file)
