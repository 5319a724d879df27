"""Fields in NetCDF, HDF5 and rasters, written here by each format's own library."""

import itertools

import netCDF4
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import xarray
from media import rain

import mixedstate as ms
from mixedstate import io

FIELD = rain((12, 16))
GAPS = np.isnan(FIELD)
TENTHS = np.round(np.nan_to_num(FIELD) * 10)
TRANSFORM = rasterio.Affine(0.25, 0, 4, 0, -0.25, 53)


def assert_is_the_field(read, field=FIELD, tolerance=1e-6):
    """Zeros and gaps are exact, and the rest is within a tolerance."""
    np.testing.assert_allclose(read, field, atol=tolerance)
    np.testing.assert_array_equal(np.asarray(read) == 0, field == 0)


def add_variable(group, name, stored, **attributes):
    """Store numbers as they are, without the library's packing."""
    for axis, length in zip("yx", stored.shape):
        group.createDimension(axis, length)
    variable = group.createVariable(name, stored.dtype, ("y", "x"))
    variable.set_auto_scale(False)
    variable[:] = stored
    variable.setncatts(attributes)


def write_netcdf(path, stored, **attributes):
    with netCDF4.Dataset(path, "w") as file:
        add_variable(file, "rain", stored, **attributes)
    return path


def write_raster(path, driver, values, nodata=None):
    height, width = values.shape
    profile = {"width": width, "height": height, "count": 1, "dtype": values.dtype}
    place = {"transform": TRANSFORM, "crs": "EPSG:4326", "nodata": nodata}
    with rasterio.open(path, "w", driver, **profile, **place) as file:
        file.write(values, 1)
    return path


def test_fill_values_are_gaps_and_coordinates_are_kept(tmp_path):
    variable = (("y", "x"), TENTHS / 4 + FIELD * 0)
    data = xarray.Dataset({"rain": variable, "snow": variable}, {"x": np.arange(16)})
    packing = {"dtype": "int16", "scale_factor": 0.25, "_FillValue": -999}
    path = tmp_path / "a.nc"
    data.to_netcdf(path, encoding={"rain": packing})
    xarray.testing.assert_equal(io.read_field(path, "rain"), data.rain)
    with pytest.raises(ms.DataError, match="name one with --variable"):
        io.read_field(path)


def test_zeros_survive_packing_with_an_offset(tmp_path):
    step = np.nanmax(FIELD) / 65530
    offset = np.nanmax(FIELD) / 2 + step / 3
    stored = np.where(GAPS, -32768, np.round((FIELD - offset) / step)).astype("i2")
    packing = {"scale_factor": step, "add_offset": offset}
    path = write_netcdf(tmp_path / "a.nc", stored, missing_value=-32768, **packing)
    assert_is_the_field(io.read_field(path), tolerance=step)


def test_the_lowest_packed_value_is_data_if_another_stands_for_gaps(tmp_path):
    """A range is often packed from -32767, which is also the default fill value."""
    stored = np.where(GAPS, -32768, TENTHS - 32767).astype("i2")
    packing = {"scale_factor": 0.1, "add_offset": 3276.7, "missing_value": -32768}
    path = write_netcdf(tmp_path / "a.nc", stored, **packing)
    assert_is_the_field(io.read_field(path))


def test_values_outside_the_valid_range_are_gaps(tmp_path):
    stored = np.where(GAPS, 30001, TENTHS).astype("i2")
    limits = np.array([0, 30000], "i2")
    path = write_netcdf(tmp_path / "a.nc", stored, scale_factor=0.1, valid_range=limits)
    assert_is_the_field(io.read_field(path))


def test_values_that_were_never_written_are_gaps(tmp_path):
    stored = np.where(GAPS, netCDF4.default_fillvals["i2"], TENTHS).astype("i2")
    path = write_netcdf(tmp_path / "a.nc", stored, scale_factor=0.1)
    assert_is_the_field(io.read_field(path))


@pytest.mark.parametrize("order", list(itertools.permutations(["time", "lat", "lon"])))
@pytest.mark.parametrize("units", ["days since 2000-01-01", "months since 2000-01-01"])
def test_named_axes_in_any_order(order, units, tmp_path):
    stack = rain((3, 4, 5))
    time = ("time", [0, 1, 2], {"units": units})
    array = xarray.DataArray(stack, {"time": time}, ("time", "lat", "lon"), "rain")
    array.transpose(*order).to_netcdf(tmp_path / "a.nc")
    np.testing.assert_array_equal(io.read_field(tmp_path / "a.nc"), stack)


@pytest.mark.parametrize("place", ["dataset1/what", "dataset1/data1/what"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_odim_radar(place, is_packed, tmp_path):
    what = {"gain": 1.0, "offset": 0.0, "nodata": -9999000.0, "undetect": -8888000.0}
    stored = FIELD
    if is_packed:
        what = {"gain": 0.1, "offset": -0.5, "nodata": 255.0, "undetect": 0.0}
        stored = TENTHS + 5
    stored = np.select([GAPS, FIELD == 0], [what["nodata"], what["undetect"]], stored)
    with netCDF4.Dataset(tmp_path / "a.hdf", "w") as file:
        file.Conventions = "ODIM_H5/V2_2"
        group = file.createGroup("dataset1/data1")
        add_variable(group, "data", stored.astype("u1" if is_packed else "f8"))
        file.createGroup(place).setncatts({"quantity": "RATE", **what})
    assert_is_the_field(io.read_field(tmp_path / "a.hdf"))


def test_knmi_radar(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.h5", "w") as file:
        stored = np.where(GAPS, 65535, TENTHS * 10).astype("u2")
        add_variable(file.createGroup("image1"), "image_data", stored)
        calibration = file.createGroup("image1/calibration")
        calibration.calibration_formulas = "GEO=0.01*PV+0.0"
        calibration.calibration_missing_data = 65535
    assert_is_the_field(io.read_field(tmp_path / "a.h5"))


@pytest.mark.parametrize(("code", "dtype"), [(255, "u1"), (-99900, "f4")])
def test_a_code_that_no_convention_declares_is_refused(code, dtype, tmp_path):
    path = write_netcdf(tmp_path / "a.nc", np.where(GAPS, code, TENTHS).astype(dtype))
    with pytest.raises(ms.DataError, match=f"--missing={code} "):
        io.read_field(path)
    assert_is_the_field(io.read_field(path, missing=code) / 10)


@pytest.mark.parametrize(("name", "driver"), [("a.tif", "GTiff"), ("a.asc", "AAIGrid")])
@pytest.mark.parametrize("output", ["b.tif", "b.asc"])
def test_rasters_keep_their_place_on_the_map(name, driver, output, tmp_path):
    stored = np.nan_to_num(FIELD, nan=-1).astype("f4")
    path = write_raster(tmp_path / name, driver, stored, nodata=-1)
    assert_is_the_field(io.read_field(path))
    with pytest.raises(ms.DataError, match="a field of values, and not video"):
        io.read_frames(path)

    io.write_field(tmp_path / output, FIELD + 1, like=path)
    with rasterio.open(tmp_path / output) as file:
        assert file.transform == TRANSFORM
        assert file.crs.is_geographic
        assert_is_the_field(file.read(1, masked=True).filled(np.nan), FIELD + 1)


def test_grib(tmp_path):
    stored = np.nan_to_num(FIELD, nan=9999)
    source = write_raster(tmp_path / "a.tif", "GTiff", stored, nodata=9999)
    path = tmp_path / "a.grib2"
    rasterio.shutil.copy(source, path, driver="GRIB", DECIMAL_SCALE_FACTOR=1)
    assert_is_the_field(io.read_field(path))


def test_a_plain_tiff_of_floats_is_a_field(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", FIELD)
    assert io.fields.holds_fields(tmp_path / "a.tif")
    assert_is_the_field(io.read_field(tmp_path / "a.tif"))


def test_pickled_arrays_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(ms.DataError, match=r"a\.npy"):
        io.read_field(tmp_path / "a.npy")
