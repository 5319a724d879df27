"""Fields in GeoTIFF, ESRI ASCII and GRIB, through rasterio."""

import shutil
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.io.codes import type_limits, unpacked
from mixedstate.io.files import atomic, choose_array, import_extra

if TYPE_CHECKING:
    from xarray import DataArray

# Naming the driver keeps GDAL from following a file that only points to others.
DRIVERS = {
    **dict.fromkeys((".tif", ".tiff"), "GTiff"),
    ".asc": "AAIGrid",
    **dict.fromkeys((".grib", ".grib2", ".grb", ".grb2"), "GRIB"),
}
# GDAL would round ESRI's digits to float32, change GRIB's units, and leave side files.
_SETTINGS = {
    "AAIGRID_DATATYPE": "Float64",
    "GRIB_NORMALIZE_UNITS": "NO",
    "GDAL_PAM_ENABLED": "NO",
}
_ESRI_NO_DATA = -9999.0
_WHAT = "GeoTIFF, ESRI ASCII and GRIB"


def read_raster(file: Path, variable: str | None) -> "DataArray":
    """The bands of one quantity, with their georeference, and their gaps as NaN."""
    import_extra("rioxarray", "rasters", _WHAT)
    import rasterio

    with warnings.catch_warnings(), rasterio.Env(**_SETTINGS):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        driver = DRIVERS[file.suffix.lower()]
        with rasterio.open(file.resolve(), driver=driver) as source:
            bands = _choose_bands(source, variable)
            size = len(bands) * source.height * source.width
            limits.require(size, limits.SITES, "values in an array")
            stored = source.read(bands, masked=True)
            packings = [(source.scales[n - 1], source.offsets[n - 1]) for n in bands]
            values = np.ma.getdata(stored)
            if set(packings) != {(1, 0)}:
                values = np.array(
                    [unpacked(band, *own) for band, own in zip(values, packings)]
                )
            if np.ma.is_masked(stored):
                values = np.where(np.ma.getmaskarray(stored), np.nan, values)
            field = _located(values, source.transform, source.crs)
            declares_gaps = np.ma.is_masked(stored) or source.nodata is not None
    field.encoding["limits"] = []
    if not declares_gaps:
        field.encoding["limits"] = type_limits(stored.dtype, *packings[0])
    field.name = variable
    return field.isel(band=0) if len(bands) == 1 else field


def _located(bands: Host, transform: Any, projection: Any) -> "DataArray":
    """Bands with the map coordinates of their cells' centres."""
    import xarray

    field = xarray.DataArray(bands, dims=("band", "y", "x"))
    is_upright = transform.b == 0 and transform.d == 0
    if is_upright:
        _, height, width = bands.shape
        field = field.assign_coords(
            x=transform.c + transform.a * (np.arange(width) + 0.5),
            y=transform.f + transform.e * (np.arange(height) + 0.5),
        )
    if projection:
        field = field.rio.write_crs(projection)
    located: DataArray = field.rio.write_transform(transform)
    return located


def _choose_bands(source: Any, variable: str | None) -> list[int]:
    """A GRIB file may hold several quantities, each with a band for every time."""
    if source.driver != "GRIB":
        return list(source.indexes)
    tags = [source.tags(band) for band in source.indexes]
    names = [own["GRIB_ELEMENT"] for own in tags]
    with_levels = [f"{own['GRIB_ELEMENT']}/{own['GRIB_SHORT_NAME']}" for own in tags]
    if len(set(with_levels)) > len(set(names)):
        names = with_levels
    chosen = choose_array(list(dict.fromkeys(names)), variable)
    return [band for band, name in zip(source.indexes, names) if name == chosen]


def write_raster(
    path: Path, values: Data, like: "DataArray | None", overwrite: bool
) -> None:
    """Write a field, with the georeference of `like` or else its own, if it has one."""
    import_extra("rioxarray", "rasters", _WHAT)
    import rasterio

    bands = np.asarray(values)
    bands = bands.reshape(-1, *np.atleast_2d(bands).shape[-2:])
    if bands.dtype.kind != "f":
        bands = bands.astype(float)
    count, height, width = bands.shape
    profile = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    profile |= _georeference(like if like is not None else values)
    driver = DRIVERS[path.suffix.lower()]
    if driver == "AAIGrid":
        if (bands == _ESRI_NO_DATA).any():
            raise DataError(
                f"{path}: the value {_ESRI_NO_DATA:g} would be read as a gap"
            )
        bands = np.where(np.isnan(bands), _ESRI_NO_DATA, bands)
        profile |= {"nodata": _ESRI_NO_DATA, "significant_digits": 17}
        profile.setdefault("transform", rasterio.Affine(1, 0, 0, 0, -1, height))
    else:
        profile |= {
            "nodata": np.nan,
            "compress": "deflate",
            "photometric": "minisblack",
        }

    # ESRI's projection is a second file, which is named after the first.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        draft = Path(folder, f"field{path.suffix}")
        with (
            rasterio.Env(**_SETTINGS),
            rasterio.open(draft, "w", driver, **profile) as target,
        ):
            target.write(bands)
        for part in sorted(Path(folder).iterdir(), key=lambda part: part == draft):
            with atomic(path.with_suffix(part.suffix), overwrite) as temporary:
                shutil.copyfile(part, temporary)


def _georeference(source: Any) -> dict[str, Any]:
    """The transform and the projection of a `DataArray` that has map coordinates."""
    if not hasattr(source, "rio") or source.ndim < 2:
        return {}
    rows, cols = source.dims[-2:]
    if cols not in source.coords and source.rio.grid_mapping not in source.coords:
        return {}
    located = source.rio.set_spatial_dims(cols, rows)
    return {"transform": located.rio.transform(), "crs": located.rio.crs}
