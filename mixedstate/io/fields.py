"""The one reader and writer of fields, whatever they are stored as."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.io import codes, netcdf, rasters, tiff
from mixedstate.io.field_options import FieldOptions
from mixedstate.io.files import (
    PathLike,
    atomic,
    choose_array,
    local_file,
    naming,
    reading,
)
from mixedstate.names import Names

if TYPE_CHECKING:
    from xarray import DataArray

TEXT = (".csv", ".tsv", ".txt")
NETCDF = (".nc", ".nc4", ".cdf", ".h5", ".hdf5", ".hdf", ".he5")
SUFFIXES = (".npy", ".npz", *TEXT, *NETCDF, *rasters.DRIVERS)


def read_field(
    path: PathLike,
    variable: str | None = None,
    *,
    header: bool | None = None,
    label_columns: int | None = None,
    totals: bool | None = None,
    missing: Data | None = None,
) -> "Host | DataArray":
    """Read a field, in which NaN is missing.

    Where a file leaves doubt, it is refused unless one of these options settles that.

    Args:
        path: A `.npy`, `.npz` or CSV file; NetCDF or HDF5, with the `xarray` extra; or
            GeoTIFF, ESRI ASCII or GRIB, with the `rasters` extra.
        variable: Which array to read from a file that holds several, with "group/name"
            within a group; or which column of a long table.
        header: Whether a table's first row is labels even though they are numbers.
        label_columns: How many of its leading columns are labels.
        totals: Whether a last row or column that sums up the rest is to be left out.
        missing: Values that stand for no data, though the file does not say so. With
            `()`, every value is data.

    Returns:
        A NumPy array, or for a file with coordinates a `DataArray` whose axes are in
        the order (time, rows, cols).
    """
    declared = None if missing is None else np.array(missing, float).ravel().tolist()
    options = FieldOptions(variable, header, label_columns, totals, declared)
    field: Host | DataArray = read_with(path, options)
    return field


def read_with(path: PathLike, options: FieldOptions, sites: Names | None = None) -> Any:
    """`read_field`. Given the names of a graph's sites, a table keeps its labels."""
    file = local_file(path)
    with reading(path, "a field"):
        field = _read(file, options, sites)
        values = np.asarray(field)
        if options.missing is None:
            codes.refuse_undeclared(values, _type_limits(field))
        if not options.missing:
            return field
        is_gap = codes.is_among(values, options.missing)
        if isinstance(field, np.ndarray):
            return np.where(is_gap, np.nan, field)
        return field.where(~is_gap)


def _read(file: Path, options: FieldOptions, sites: Names | None = None) -> Any:
    suffix = _suffix(file)
    if suffix in TEXT:
        # pandas is slow to import, and only tables need it.
        from mixedstate.io.tables.sheet import Sheet

        sheet = Sheet.read(file, options)
        return sheet.values() if sites is None else sheet.with_sites(sites)
    if suffix in NETCDF:
        return netcdf.read_netcdf(file, options.variable)
    if suffix in tiff.SUFFIXES and not tiff.is_located(file):
        return tiff.read_values(file)
    if suffix in rasters.DRIVERS:
        return rasters.read_raster(file, options.variable)
    if suffix == ".npy":
        return _read_npy(file)
    return _read_npz(file, options.variable)


def _type_limits(field: Any) -> list[float]:
    """The ends of the integer type in which a field was stored, other than zero."""
    if "limits" in getattr(field, "encoding", {}):
        return list(field.encoding["limits"])
    return codes.type_limits(np.asarray(field).dtype)


def holds_fields(path: PathLike) -> bool:
    """Whether a path is of a file that `read_field` takes, and not of pictures."""
    suffix = Path(path).suffix.lower()
    if suffix in tiff.SUFFIXES:
        with reading(path, "an image"):
            return Path(path).is_file() and tiff.is_raster(local_file(path))
    return suffix in SUFFIXES


def write_field(
    path: PathLike,
    values: Data,
    *,
    like: PathLike | None = None,
    header: bool | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write a field in the format that the suffix names.

    Args:
        path: Where to write.
        values: The field.
        like: A table whose labels are kept, if the output is a table too; or a raster
            whose georeference is, if the output is a raster.
        header: As for `read_field`, for `like`.
        overwrite: Whether to replace an existing file.
        **options: Any further options of `read_field`, for `like`.
    """
    suffix = check_format(path, np.ndim(values), like)
    like_options = FieldOptions(header=header, **options)
    if suffix in rasters.DRIVERS:
        source = None
        has_coordinates = _suffix_of(like) in (*NETCDF, *rasters.DRIVERS)
        if like is not None and has_coordinates and not hasattr(values, "dims"):
            source = read_with(like, dataclasses.replace(like_options, missing=()))
        rasters.write_raster(Path(path), values, source, overwrite)
        return

    with atomic(path, overwrite) as temporary:
        if suffix in TEXT:
            with naming(path):
                table = _table(np.atleast_2d(values), suffix, like, like_options)
            temporary.write_bytes(table)
        elif suffix in NETCDF:
            netcdf.write_netcdf(temporary, values)
        else:
            # Given a path, NumPy would add ".npy" to a name that ends in ".NPY".
            with temporary.open("wb") as file:
                if suffix == ".npy":
                    np.save(file, np.asarray(values))
                else:
                    np.savez_compressed(file, field=np.asarray(values))


def _table(
    values: Host, suffix: str, like: PathLike | None, options: FieldOptions
) -> bytes:
    from mixedstate.io.tables.cells import Dialect
    from mixedstate.io.tables.sheet import Sheet

    if values.dtype == bool:
        values = values.astype(int)
    dialect = Dialect("\t" if suffix == ".tsv" else ",")
    if like is None or _suffix_of(like) not in TEXT:
        return dialect.encoded(map(dialect.cell, row) for row in values)
    sheet = Sheet.read(Path(like), options)
    # In another format, the punctuation does not carry over.
    dialect = dataclasses.replace(dialect, encoding=sheet.dialect.encoding)
    if _suffix_of(like) == suffix:
        dialect = sheet.dialect
    return dialect.encoded(sheet.rows_with(values, dialect))


def check_format(path: PathLike, ndim: int, like: PathLike | None = None) -> str:
    """Check that a path's format can hold that many axes, and return its suffix."""
    with naming(path):
        suffix = _suffix(Path(path))
        driver = rasters.DRIVERS.get(suffix)
        if driver == "GRIB":
            raise DataError("GRIB cannot be written; use .tif or .nc")
        most = {"AAIGrid": 2, "GTiff": 3}.get(str(driver), math.inf)
        # A long table may have more axes, and checks the shape itself.
        if suffix in TEXT and _suffix_of(like) not in TEXT:
            most = 2
        if ndim > most:
            raise DataError(
                f"{suffix} holds {most} axes, but the result has {ndim}; "
                "use .npy or .nc"
            )
        return suffix


def _suffix_of(path: PathLike | None) -> str:
    return "" if path is None else Path(path).suffix.lower()


def _suffix(file: Path) -> str:
    if _suffix_of(file) not in SUFFIXES:
        raise DataError(f"a field's file name ends in one of {', '.join(SUFFIXES)}")
    return _suffix_of(file)


def _read_npy(file: Path) -> Host:
    # The file is mapped and not loaded, so the limit applies to one field of a stack.
    array: Host = np.load(file, mmap_mode="r", allow_pickle=False)
    limits.require(math.prod(array.shape[-2:]), limits.SITES, "sites")
    return array


def _read_npz(file: Path, variable: str | None) -> Host:
    with np.load(file, allow_pickle=False) as archive:
        name = choose_array(archive.files, variable)
        unpacked_bytes = archive.zip.getinfo(f"{name}.npy").file_size
        max_bytes = np.dtype(np.float64).itemsize * limits.SITES
        limits.require(unpacked_bytes, max_bytes, "bytes in an array")
        return np.asarray(archive[name])
