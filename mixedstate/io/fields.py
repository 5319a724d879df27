"""The one reader and writer of fields, whatever they are stored as."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Numeric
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

TEXT = (".csv", ".tsv", ".txt")
LABELLED = (".nc", ".nc4", ".cdf", ".h5", ".hdf5")
SUFFIXES = (".npy", ".npz", *TEXT, *LABELLED)


def read_field(
    path: PathLike, variable: str | None = None, *, header: bool | None = None
) -> Any:
    """Read a field, in which NaN is missing.

    Args:
        path: A `.npy`, `.npz` or CSV file, or NetCDF or HDF5, which need the `xarray` extra.
        variable: Which array to read from a file that holds several; "group/name" within a group.
        header: For CSV, whether the first row is labels even though they are numbers.

    Returns:
        A NumPy array, or for NetCDF and HDF5 a `DataArray` with fill values as NaN.
    """
    file = local_file(path)
    with reading(path, "a field"):
        suffix = _suffix(file)
        if suffix in TEXT:
            return _sheet(file, header).values()
        if suffix in LABELLED:
            return _read_labelled(file, variable)
        if suffix == ".npy":
            array = np.load(file, mmap_mode="r", allow_pickle=False)
            limits.require(math.prod(array.shape[-2:]), limits.SITES, "sites")
            return array
        with np.load(file, allow_pickle=False) as archive:
            name = _choose(archive.files, variable)
            limits.require(
                archive.zip.getinfo(f"{name}.npy").file_size,
                8 * limits.SITES,
                "bytes in an array",
            )
            return archive[name]


def write_field(
    path: PathLike,
    values: Numeric,
    *,
    like: PathLike | None = None,
    header: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Write a field in the format that the suffix names. CSV keeps the labels of the CSV file `like`."""
    suffix = check_format(path, np.ndim(values))
    if suffix in TEXT:
        labelled = like is not None and Path(like).suffix.lower() in TEXT
        sheet = _sheet(Path(like), header) if like and labelled else Sheet([])
        if like is None or Path(like).suffix.lower() != suffix:
            sheet.delimiter, sheet.decimal = "\t" if suffix == ".tsv" else ",", "."
        write_text(path, sheet.text(np.atleast_2d(values)), overwrite=overwrite)
        return
    with atomic(path, overwrite) as temporary:
        if suffix in LABELLED:
            array = _xarray().DataArray(
                values if hasattr(values, "dims") else np.asarray(values)
            )
            # The source's packing into integers would round the new values, or wrap them around.
            plain = array.drop_encoding().rename(array.name or "field")
            plain.encoding = {
                key: value
                for key, value in array.encoding.items()
                if key == "grid_mapping"
            }
            plain.to_netcdf(temporary)
        else:
            with temporary.open("wb") as file:
                np.save(
                    file, np.asarray(values)
                ) if suffix == ".npy" else np.savez_compressed(
                    file, field=np.asarray(values)
                )


def check_format(path: PathLike, ndim: int) -> str:
    """The suffix of a path, if its format can hold an array with that many axes."""
    with naming(path):
        suffix = _suffix(Path(path))
        if suffix in TEXT and ndim > 2:
            raise DataError(
                f"CSV holds two axes, but the result has {ndim}; use .npy or .nc"
            )
        return suffix


def _suffix(file: Path) -> str:
    if (suffix := file.suffix.lower()) not in SUFFIXES:
        raise DataError(f"a field's file name ends in one of {', '.join(SUFFIXES)}")
    return suffix


def _sheet(file: Path, header: bool | None) -> Sheet:
    try:
        return Sheet.parse(file.read_text(encoding="utf-8-sig"), header)
    except UnicodeDecodeError as error:
        raise DataError(f"{file}: not UTF-8 text; save it as 'CSV UTF-8'") from error


def _choose(names: Sequence[str], variable: str | None) -> str:
    if variable in names or (variable is None and len(names) == 1):
        return variable or names[0]
    wanted = (
        "name one with --variable"
        if variable is None
        else f"none is called {variable!r}"
    )
    raise DataError(f"holds the arrays {list(names)}: {wanted}")


def _xarray() -> Any:
    try:
        import xarray
    except ImportError as error:
        raise DataError(
            "NetCDF and HDF5 need the xarray extra: pip install '.[xarray]'"
        ) from error
    return xarray


def _read_labelled(file: Path, variable: str | None) -> Any:
    xarray = _xarray()
    with xarray.open_datatree(
        file.resolve(), engine="netcdf4", decode_coords="all"
    ) as tree:
        arrays = {
            f"{node.path}/{name}".lstrip("/"): array
            for node in tree.subtree
            for name, array in node.to_dataset().data_vars.items()
            if array.ndim
        }
        array = arrays[_choose(list(arrays), variable)]
        limits.require(array.size, limits.SITES, "values in an array")
        # The library reads the lost end of a classic NetCDF file as zeros.
        stored = sum(
            a.size * np.dtype(a.encoding.get("dtype", a.dtype)).itemsize
            for a in arrays.values()
        )
        with file.open("rb") as content:
            if content.read(3) == b"CDF" and file.stat().st_size < stored:
                raise DataError(
                    "truncated: it is shorter than the arrays that it declares"
                )
        array = array.load()
    # Cells that were never written hold this fill value, even when no attribute names it.
    return (
        array.where(array != np.float32(9.96921e36))
        if array.dtype.kind == "f"
        else array
    )
