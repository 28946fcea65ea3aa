"""Packing and units of wavelengths, band widths and coordinates."""

import numpy as np
import pyproj
import pytest
import xarray as xr
from cube_files import NORTH_UP, write_tiff
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md
from milmd_dask.data.inputs import as_cube, as_pixels
from milmd_dask.io.geo.grid import get_grid

VALUES = np.random.default_rng(0).random((6, 7, 3))
CENTRES, WIDTHS = np.array([450.5, 550.5, 650.5]), np.array([10.0, 12, 14])
UTM = pyproj.CRS(32633)


def make_cube(attrs=None, **coords):
    return xr.DataArray(VALUES, coords, ("y", "x", "band"), "r", attrs)


def open_in_every_form(array, directory, **encoding):
    """Return pixels from the array, a NetCDF file, a store, and xarray with and without CF decoding."""
    array.to_netcdf(directory / "a.nc", engine="h5netcdf", encoding=encoding)
    md.ingest(array, directory / "a.zarr")
    opened = (
        xr.load_dataset(directory / "a.nc", engine="h5netcdf", decode_cf=flag) for flag in (True, False)
    )
    return map(as_cube, (array, directory / "a.nc", directory / "a.zarr", *opened))


@pytest.mark.parametrize(
    ("centres", "widths", "units", "width_units"),
    [
        (CENTRES / 1e3, WIDTHS / 1e3, "micrometres", None),
        (CENTRES / 1e3, WIDTHS, "µm", "nm"),
        (CENTRES / 1e3, WIDTHS / 1e3, None, None),
        (CENTRES / 1e9, WIDTHS / 1e9, "metre", "m"),
        (CENTRES / 1e9, WIDTHS / 1e9, None, None),
        (1e7 / CENTRES, 1e7 * WIDTHS / CENTRES**2, "cm^-1", "1/cm"),
    ],
)
def test_wavelength_and_fwhm_units_are_converted_to_nanometres(centres, widths, units, width_units, tmp_path):
    attributes = [{"units": value} if value else {} for value in (units, width_units)]
    array = make_cube(wavelength=("band", centres, attributes[0]), fwhm=("band", widths, attributes[1]))
    for pixels in open_in_every_form(array, tmp_path):
        assert_allclose(pixels.wavelengths, CENTRES)
        assert_allclose(pixels.band_widths, WIDTHS)


def test_packed_wavelengths_are_unpacked(tmp_path):
    packing = {"dtype": "int16", "scale_factor": 0.1, "_FillValue": -1}
    for pixels in open_in_every_form(make_cube(wavelength=("band", CENTRES)), tmp_path, wavelength=packing):
        assert_allclose(pixels.wavelengths, CENTRES)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([450, 550, 650], [450, 550, 650]),
        ([0.45, 0.55, 0.65], [450, 550, 650]),
        ([1, 2, 3], None),
        ([410, 411, 412], None),
    ],
)
def test_band_coordinate_is_wavelengths_unless_band_numbers(labels, expected):
    wavelengths = as_pixels(make_cube(band=labels)).wavelengths
    assert (wavelengths if wavelengths is None else wavelengths.round(6).tolist()) == expected


def test_wavelength_attribute_of_wrong_length_is_ignored():
    array = make_cube({"wavelength": CENTRES})
    assert_allclose(as_pixels(array).wavelengths, CENTRES)
    assert as_pixels(array[..., :2]).wavelengths is None


def test_model_matches_band_names_after_ingest(tmp_path):
    array = make_cube(band=["red", "green", "blue"])
    md.ingest(array[..., ::-1], tmp_path / "a.zarr")
    md.ACE(VALUES[0, 0]).fit(array).save(tmp_path / "model.zarr")
    model = md.load(tmp_path / "model.zarr")
    assert_allclose(
        model.decision_function(md.open_cube(tmp_path / "a.zarr")), model.decision_function(VALUES)
    )


def test_ingest_applies_axes_and_variable_to_arrays(tmp_path):
    band = ("band", CENTRES / 1e9, {"units": "m"})
    array = xr.DataArray(VALUES.transpose(2, 0, 1), {"wavelength": band}, ("band", "row", "col"))
    for number, (source, options) in enumerate(
        [
            (array, {}),
            (array.values, {"axes": "band,y,x"}),
            (xr.DataArray(array.values), {"axes": "band,y,x"}),
            (xr.Dataset({"r": array, "noise": array * 0}), {"variable": "r"}),
        ]
    ):
        md.ingest(source, tmp_path / f"{number}.zarr", **options)
        assert_array_equal(md.open_cube(tmp_path / f"{number}.zarr"), VALUES)
    with pytest.raises(md.InputError, match="several arrays"):
        md.open_cube(xr.Dataset({"r": array, "noise": array * 0}))


@pytest.mark.parametrize("units", ["m", "km"])
def test_grid_is_read_from_packed_coordinates_without_wkt(units, tmp_path):
    mapping = {key: value for key, value in UTM.to_cf().items() if key != "crs_wkt"}
    metres_per_unit = {"m": 1, "km": 1000}[units]
    y, x = (
        (4_000_000 - 30 * (np.arange(6) + 0.5)) / metres_per_unit,
        (500_000 + 30 * (np.arange(7) + 0.5)) / metres_per_unit,
    )
    axes = {"y": ("y", y, {"units": units}), "x": ("x", x, {"units": units})}
    packing = {"dtype": "int32", "scale_factor": 5 / metres_per_unit, "_FillValue": -1}
    for pixels in open_in_every_form(
        make_cube({"grid_mapping": "utm"}, utm=((), 0, mapping), **axes), tmp_path, x=packing
    ):
        assert_allclose(pixels.grid.transform, (30, 0, 500_000, 0, -30, 4_000_000), atol=1e-6)
        assert pyproj.CRS(pixels.grid.crs).to_epsg() == 32633


def test_map_inherits_crs_and_transform_attributes():
    array = make_cube({"crs": "EPSG:32633", "transform": NORTH_UP})
    grid = get_grid(md.ACE(VALUES[0, 0]).fit(array).map(array)["score"])
    assert grid.transform == NORTH_UP and pyproj.CRS(grid.crs) == UTM


@pytest.mark.parametrize("mapping", [{}, {"utm": ((), 0, {"grid_mapping_name": "home_made"})}])
def test_write_map_warns_on_unsupported_grid_mapping(mapping, tmp_path):
    array = make_cube({"grid_mapping": "utm"}, **mapping)
    array.to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    md.ingest(array, tmp_path / "a.zarr")
    for source in (array, md.open_cube(tmp_path / "a.nc"), md.open_cube(tmp_path / "a.zarr")):
        with pytest.warns(md.DataWarning, match="not georeferenced.*grid mapping"):
            md.write_map(md.ACE(VALUES[0, 0]).fit(source).map(source), tmp_path / "map.tif", overwrite=True)


def test_open_cube_reprojects_mask_from_other_crs(tmp_path):
    scene = md.open_cube(write_tiff(tmp_path / "a.tif", VALUES))
    grid = get_grid(scene)
    lon, lat = pyproj.Transformer.from_crs(grid.crs, 4326, always_xy=True).transform(*grid.get_centres())
    fine_lon, fine_lat = (np.linspace(value.min() - 1e-3, value.max() + 1e-3, 400) for value in (lon, lat))
    boundary = (lon[:, 2].max() + lon[:, 3].min()) / 2
    mask = xr.DataArray(np.broadcast_to(fine_lon > boundary, (400, 400)), {"lat": fine_lat, "lon": fine_lon})
    assert_array_equal(np.isfinite(md.open_cube(tmp_path / "a.tif", mask=mask)[..., 0]), lon > boundary)
    with pytest.raises(md.InputError, match="does not overlap the scene"):
        md.open_cube(tmp_path / "a.tif", mask=mask.assign_coords(lon=fine_lon + 6))


def test_as_pixels_reads_rioxarray_wavelengths():
    with_long_names = make_cube(
        {"long_name": tuple(f"band {i} ({w} Nanometers)" for i, w in enumerate(CENTRES))}
    )
    attributes = [{"wavelength": centre / 1e3, "wavelength_units": "Micrometers"} for centre in CENTRES]
    layers = xr.Dataset({f"band_{i}": (("y", "x"), VALUES[..., i], attributes[i]) for i in range(3)})
    for array in (with_long_names, layers):
        assert_allclose(as_pixels(array).wavelengths, CENTRES)
