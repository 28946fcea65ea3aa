"""Georeferencing, scaling and wavelengths in the conventions of other programs."""

import h5netcdf
import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
import zarr
from cube_files import format_envi_list, make_values, write_envi, write_tiff
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md
from milmd_dask.io.geo.grid import get_grid
from milmd_dask.numerics.spectral.wavelengths import extract_wavelengths

VALUES = make_values()
TRANSFORM = (2, 0, 500_000, 0, -2, 4_000_000)
WAVENUMBERS = np.array([800, 1000, 1250, 2000, 2500])


@pytest.fixture(autouse=True)
def _use_empty_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def make_coords(pixel_offset=0.5, west=500_000):
    return {
        "y": 4_000_000 - 2.0 * (np.arange(7) + pixel_offset),
        "x": west + 2.0 * (np.arange(9) + pixel_offset),
    }


def get_georeference(data):
    grid = get_grid(data)
    return grid.crs and pyproj.CRS(grid.crs).to_epsg(), grid.transform


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("path", ["groups.nc", "groups.zarr"])
def test_variable_uses_metadata_of_its_own_group(path):
    def make_group(first_wavelength, west, epsg):
        coords = make_coords(west=west) | {"wavelength": ("band", first_wavelength + 10.0 * np.arange(5))}
        mapping = {"crs": ((), 0, {"crs_wkt": pyproj.CRS(epsg).to_wkt()})}
        return xr.Dataset({"r": (("y", "x", "band"), VALUES, {"grid_mapping": "crs"}), **mapping}, coords)

    groups = {"a": (400, 500_000, 32633), "b": (1000, 700_000, 32634)}
    datasets = {name: make_group(*arguments) for name, arguments in groups.items()}
    tree = xr.DataTree.from_dict(datasets | {"c": xr.Dataset({"r": (("y", "x", "band"), VALUES)})})
    tree.to_netcdf(path, engine="h5netcdf") if path.endswith(".nc") else tree.to_zarr(path)
    for name, (wavelength, west, epsg) in groups.items():
        cube = md.open_cube(path, variable=f"{name}/r")
        assert cube.wavelength[0] == wavelength
        assert get_georeference(cube) == (epsg, (2, 0, west, 0, -2, 4_000_000))
    undeclared = md.open_cube(path, variable="c/r")
    assert "wavelength" not in undeclared.coords and get_georeference(undeclared) == (None, None)


@pytest.mark.parametrize("dims", [("lines", "control_points"), ("pixels", "lines")])
def test_geolocation_may_have_other_dimensions(dims):
    lat, lon = np.meshgrid(np.linspace(30, 31, 7), np.linspace(-80, -79, 9), indexing="ij")
    with h5netcdf.File("pace.nc", "w") as file:
        file.dimensions = {"lines": 7, "pixels": 9, "control_points": 9, "wavelength_3d": 5}
        file.create_variable("geophysical_data/Rrs", ("lines", "pixels", "wavelength_3d"), data=VALUES)
        for name, degrees in {"latitude": lat, "longitude": lon}.items():
            file.create_variable(
                f"navigation_data/{name}", dims, data=degrees.T if dims[0] == "pixels" else degrees
            )
    cube = md.open_cube("pace.nc")
    assert_array_equal([cube.lat, cube.lon], [lat, lon])


def test_aviris_3_map_is_orthorectified():
    samples, lines = np.indices((9, 7)) + 1
    samples[0, 0] = lines[0, 0] = 0
    samples[3, 4] *= -1  # nearest-neighbour infill
    lines[3, 4] *= -1
    with h5netcdf.File("radiance.nc", "w") as file:
        file.dimensions = {"lines": 7, "samples": 9, "wavelength": 5, "northing": 9, "easting": 7}
        mapping = file.create_variable("transverse_mercator", (), "S1")
        mapping.attrs.update(spatial_ref=pyproj.CRS(32633).to_wkt(), GeoTransform="500000 2 0 4000000 0 -2")
        for name, indices in {"line": lines, "sample": samples}.items():
            file.create_variable(f"geolocation_lookup_table/{name}", ("northing", "easting"), data=indices)
        file.create_variable("radiance/radiance", ("lines", "samples", "wavelength"), data=VALUES)
    md.write_map(md.open_cube("radiance.nc").mean("band"), "map.tif")
    scores = md.open_map("map.tif")["score"]
    assert get_georeference(scores) == (32633, TRANSFORM)
    assert_allclose(scores, np.where(lines == 0, np.nan, VALUES.mean(2).T), 1e-6)


@pytest.mark.parametrize("on_group", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [
        {"proj:code": "EPSG:32633", "spatial:transform": TRANSFORM},
        {"proj:wkt2": pyproj.CRS(32633).to_wkt(), "spatial:bbox": [500_000, 3_999_986, 500_018, 4_000_000]},
        {
            "proj:projjson": pyproj.CRS(32633).to_json_dict(),
            "spatial:transform": (2, 0, 500_001, 0, -2, 3_999_999),
            "spatial:registration": "node",
        },
    ],
)
def test_geozarr_attributes_are_applied(attributes, on_group):
    group = zarr.open_group("a.zarr", mode="w", attributes=attributes if on_group else {})
    group.create_array(
        "r", data=VALUES, dimension_names=["y", "x", "band"], attributes={} if on_group else attributes
    )
    for source in ("a.zarr", xr.open_zarr("a.zarr", consolidated=False)):
        assert get_georeference(md.open_cube(source)) == (32633, TRANSFORM)


@pytest.mark.parametrize("pixel_offset", [0, 0.5])
def test_corner_coordinates_are_recognized(pixel_offset):
    attributes = {"crs": "epsg:32633", "transform": TRANSFORM}
    stack = xr.DataArray(VALUES, make_coords(pixel_offset), ("y", "x", "band"), "r", attributes)
    stack = stack.expand_dims(time=np.array(["2024-01-01"], "M8[s]"))
    stack.to_netcdf("a.nc", engine="h5netcdf")
    scores = md.RX().fit(stack).map(stack)
    assert_array_equal(scores.x, stack.x)
    for data in (scores, md.open_cube(stack), md.open_cube("a.nc")):
        assert get_georeference(data) == (32633, TRANSFORM)
    assert get_grid(md.open_cube(stack[:, 1:, 3:])).transform == (2, 0, 500_006, 0, -2, 3_999_998)


def test_coarsened_centres_are_not_corners():
    array = xr.DataArray(VALUES, make_coords(), ("y", "x", "band")).coarsen(y=2, x=2, boundary="trim").mean()
    cube = md.open_cube(array.assign_attrs(crs="epsg:32633", transform=TRANSFORM))
    assert get_grid(cube).transform == (4, 0, 500_000, 0, -4, 4_000_000)


@pytest.mark.parametrize("nodata", [0, 3])
def test_gdal_zarr_v3_fill_value_is_nodata(nodata):
    stored = VALUES % 7
    write_tiff("a.tif", stored, nodata=nodata)
    rasterio.shutil.copy("a.tif", "a.zarr", driver="Zarr", FORMAT="ZARR_V3", SINGLE_ARRAY="NO")
    assert_array_equal(md.open_cube("a.zarr"), np.where(stored == nodata, np.nan, stored))


def test_per_band_scales_follow_band_selection():
    scales = np.linspace(1e-4, 5e-4, 5)
    offsets = np.linspace(-0.1, 0, 5)
    array = xr.DataArray(VALUES, dims=("y", "x", "band"), attrs={"scales": scales, "offsets": offsets})
    expected = VALUES * scales + offsets
    assert_allclose(md.open_cube(array), expected, atol=1e-7)
    numbered = array.assign_coords(band=np.arange(1, 6))
    assert_allclose(md.open_cube(numbered[..., [3, 1]]), expected[..., [3, 1]], atol=1e-7)
    with pytest.raises(md.InputError, match="2 bands but 5 values in its attribute 'scales'"):
        md.open_cube(array[..., :2])


@pytest.mark.parametrize(
    "lines",
    [
        ["z plot titles = {Wavenumber (cm-1), Absorbance}", format_envi_list("wavelength", WAVENUMBERS)],
        ["wavelength units = Wavenumber [1/cm]", format_envi_list("wavelength", WAVENUMBERS)],
        [format_envi_list("band names", [f"{number} cm-1" for number in WAVENUMBERS])],
        [format_envi_list("wavelength", [f"{1e7 / number} nm" for number in WAVENUMBERS])],
    ],
)
def test_envi_spectral_units_are_converted(tmp_path, lines):
    assert_allclose(md.open_cube(write_envi(tmp_path, VALUES, *lines)).wavelength, 1e7 / WAVENUMBERS)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Band_450", "Band_550"], [450, 550]),
        (["Band 1 (450.5)", "Band 2 (1550)"], [450.5, 1550]),
        (["wl_0.45", "wl_0.55"], [450, 550]),
        (["Band_201", "Band_202"], None),
        (["ndvi_2019", "ndvi_2020"], None),
        (["depth_0.5", "depth_1.5"], None),
        (["S2_20240101", "S2_20240201"], None),
        (["red_650", "height_900"], None),
    ],
)
def test_wavelengths_are_extracted_from_unitless_names(names, expected):
    wavelengths = extract_wavelengths(names)
    assert (wavelengths if wavelengths is None else wavelengths.tolist()) == expected


@pytest.mark.parametrize("terms", ["500000 2 0 4000000 -2", "0 0 0 0 0 0", "unknown"])
def test_malformed_geotransform_is_ignored(terms):
    mapping = {"crs": ((), 0, pyproj.CRS(32633).to_cf() | {"GeoTransform": terms})}
    dataset = xr.Dataset(
        {"r": (("y", "x", "band"), VALUES, {"grid_mapping": "crs"}), **mapping}, make_coords()
    )
    dataset.to_netcdf("a.nc", engine="h5netcdf")
    for source in (dataset, "a.nc"):
        assert get_georeference(md.open_cube(source)) == (32633, TRANSFORM)


def test_malformed_descriptive_fields_do_not_block_envi(tmp_path):
    lines = format_envi_list("wavelength", WAVENUMBERS), "fwhm = {1, 2}", "data ignore value = none"
    with pytest.warns(md.DataWarning, match="Ignored the fwhm"):
        cube = md.open_cube(write_envi(tmp_path, VALUES, *lines))
    assert_array_equal(cube, VALUES)
    assert_array_equal(cube.wavelength, WAVENUMBERS)


@pytest.mark.parametrize("gains", [np.full(5, 0.5), np.arange(1, 6) / 4])
def test_ingested_store_is_decoded_through_xarray(tmp_path, gains):
    lines = format_envi_list("data gain values", gains), format_envi_list("wavelength", WAVENUMBERS)
    keep = VALUES[..., 0] > 30
    md.ingest(write_envi(tmp_path, VALUES, *lines, "data ignore value = 3"), "cube.zarr", mask=keep)
    dataset = xr.open_zarr("cube.zarr")
    unmasked = np.where(VALUES == 3, np.nan, VALUES * gains)
    assert_allclose(dataset["cube"] * dataset["cube"].coords.get("scale", 1), unmasked)
    expected = np.where(keep[..., None], unmasked, np.nan)
    for source in (dataset, dataset["cube"], xr.open_zarr("cube.zarr", decode_cf=False)):
        cube = md.open_cube(source)
        assert_allclose(cube, expected)
        assert_array_equal(cube.wavelength, WAVENUMBERS)
    assert_allclose(md.open_cube(dataset["cube"][2:, :, ::-2]), expected[2:, :, ::-2])
