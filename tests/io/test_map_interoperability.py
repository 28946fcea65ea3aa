"""Maps as other programs read them: xarray, NetCDF, rasterio and GeoZarr readers."""

import json

import numpy as np
import pytest
import rasterio
import xarray as xr
from cube_files import NORTH_UP, ROTATED, make_values, write_tiff
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED])
@pytest.mark.parametrize(("top", "left", "steps"), [(0, 0, (1, 1)), (3, 2, (1, 1)), (0, 0, (2, 4))])
def test_zarr_map_of_slice_states_its_own_grid(tmp_path, transform, top, left, steps):
    cube = md.open_cube(write_tiff(tmp_path / "cube.tif", make_values(shape=(12, 16, 3)), transform))
    md.write_map(cube.mean("band"), tmp_path / "whole.zarr")
    layers = md.open_map(tmp_path / "whole.zarr")
    md.write_map(layers["score"][top :: steps[0], left :: steps[1]], tmp_path / "map.zarr")
    parent = rasterio.Affine(*transform)
    offset = rasterio.Affine.translation(left + (1 - steps[1]) / 2, top + (1 - steps[0]) / 2)
    expected = parent @ offset @ rasterio.Affine.scale(*steps[::-1])

    stored = xr.open_zarr(tmp_path / "map.zarr")
    grid_mapping = stored[stored["score"].attrs["grid_mapping"]].attrs
    assert_allclose(np.array(grid_mapping["GeoTransform"].split(), float), expected.to_gdal(), atol=1e-6)
    for attrs in (stored.attrs, stored["score"].attrs):
        assert_allclose(attrs["spatial:transform"], expected[:6], atol=1e-6)
        assert (attrs["proj:code"], attrs["spatial:dimensions"]) == ("EPSG:32633", ["y", "x"])
        assert attrs["spatial:shape"] == list(stored["score"].shape)
        assert [convention["name"] for convention in attrs["zarr_conventions"]] == ["spatial", "proj"]

    md.write_map(md.open_map(tmp_path / "map.zarr"), tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert_allclose(raster.transform[:6], expected[:6], atol=1e-6)
        assert transform == ROTATED or np.allclose(stored.attrs["spatial:bbox"], raster.bounds, rtol=0)
    assert "spatial:transform" not in layers.attrs | layers["score"].attrs


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_multiband_geotiff_declares_its_tile_order(tmp_path):
    md.write_map(np.random.default_rng(0).random((300, 600, 2), "f4"), tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert raster.tags(ns="IMAGE_STRUCTURE")["INTERLEAVE"] == "TILE"
        offsets = [
            int(raster.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", band + 1))
            for row, column, band in np.ndindex(2, 3, 2)
        ]
    assert offsets == sorted(offsets)


@pytest.mark.filterwarnings("ignore:The spectra cover")
@pytest.mark.parametrize("name", [None, "map.tif", "map.zarr"])
@pytest.mark.parametrize("estimator", ["ACE", "RX", "KNFST"])
def test_map_round_trips_through_netcdf(tmp_path, estimator, name):
    values = make_values("f4", (20, 20, 5))
    values[..., 2] = np.nan
    cube = md.open_cube(write_tiff(tmp_path / "cube.tif", values, nodata=np.nan)).compute()
    model = md.ACE(cube[0, 0]) if estimator == "ACE" else getattr(md, estimator)()
    layers = model.fit(cube).map(cube)
    if name:
        md.write_map(layers, tmp_path / name)
        layers = md.open_map(tmp_path / name)
    layers.isel(y=slice(5)).to_netcdf(tmp_path / "map.nc", engine="h5netcdf")
    stored = xr.load_dataset(tmp_path / "map.nc", engine="h5netcdf")
    assert_array_equal(stored["score"], layers["score"][:5])
    assert isinstance(layers.attrs["settings"], dict)
    assert json.loads(stored.attrs["settings"]) == layers.attrs["settings"]
    if estimator == "ACE":
        assert json.loads(stored.attrs["spectra"]) == layers.attrs["spectra"]
