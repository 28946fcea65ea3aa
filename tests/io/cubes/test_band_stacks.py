"""Cubes with a page, variable or file for each band, and the further formats that GDAL reads."""

from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
import spectral
import xarray as xr
from cube_files import WAVELENGTHS, make_values, write_envi, write_tiff
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import milmd_dask as md

VALUES = make_values("u2")


@pytest.fixture(autouse=True)
def _use_tiny_blocks_in_empty_directory(monkeypatch, tmp_path):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 200)
    monkeypatch.chdir(tmp_path)


def write_pages(path, images):
    pages = [Image.fromarray(np.ascontiguousarray(image)) for image in images]
    pages[0].save(path, save_all=True, append_images=pages[1:])
    return path


def test_tiff_pages_are_bands(tmp_path):
    write_pages("a.tif", VALUES.transpose(2, 0, 1))
    assert_array_equal(md.open_cube("a.tif"), VALUES)
    assert_array_equal(md.open_cube(f"local://{tmp_path}/a.tif"), VALUES)
    assert md.list_scenes(tmp_path) == [str(tmp_path / "a.tif")]
    assert_array_equal(md.open_raster("a.tif", "3"), VALUES[..., 2])
    with pytest.raises(md.InputError, match="has 5 pages"):
        md.open_cube("a.tif", variable="6")


def test_tiff_thumbnail_is_skipped_with_warning():
    write_pages("a.tif", [VALUES[:2, :2, 0], *VALUES.transpose(2, 0, 1)])
    with pytest.warns(md.DataWarning, match=r"Skipped the pages .* not \(7, 9\)"):
        assert_array_equal(md.open_cube("a.tif"), VALUES)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("form", ["scipy", "h5netcdf", "zarr", "dataset"])
def test_variables_with_wavelengths_are_bands(form):
    stored = VALUES.astype("i2")
    dims = ("time", "y", "x")
    variables = {"flags": (dims, stored[None, ..., 0])}
    for index, wavelength in enumerate(WAVELENGTHS):
        packing = {"scale_factor": index + 1.0, "_FillValue": stored[0, 0, index]}
        variables[f"rhos_{wavelength:.0f}"] = (dims, stored[None, ..., index], packing)
        variables[f"rhot_{wavelength:.0f}"] = (dims, stored[None, ..., index], {"wavelength": wavelength})
    source = dataset = xr.Dataset(variables)
    if form != "dataset":
        source = "scene"
        dataset.to_zarr(source) if form == "zarr" else dataset.to_netcdf(source, engine=form)
    with pytest.raises(md.InputError, match=r"several series.*rhos.*rhot"):
        md.open_cube(source)
    scaled = np.where(stored == stored[0, 0], np.nan, stored * np.arange(1, 6))
    for variable, expected in (("rhos", scaled), ("rhot", stored)):
        cube = md.open_cube(source, variable=variable)
        assert_array_equal(cube, expected)
        assert_allclose(cube.wavelength, WAVELENGTHS)


def test_unsigned_variables_with_different_fills_keep_large_values():
    expected = (VALUES[..., :2] + 40_000).astype("u2")
    layers = {
        f"B{band}": (("y", "x"), expected[..., band].view("i2"), {"_Unsigned": "true", "nodata": band})
        for band in range(2)
    }
    xr.Dataset(layers).to_netcdf("a.nc", engine="scipy")
    assert_array_equal(md.open_cube("a.nc"), expected)


def test_variables_without_wavelengths_are_named_bands():
    names = ["B1", "B2", "B8", "B8A", "B11"]
    xr.Dataset({name: (("y", "x"), VALUES[..., i]) for i, name in enumerate(names)}).to_netcdf(
        "a.nc", engine="h5netcdf"
    )
    cube = md.open_cube("a.nc")
    assert_array_equal(cube, VALUES)
    assert cube.band.values.tolist() == names


def test_files_are_bands():
    Path("bands").mkdir()
    paths = [f"bands/scene_{wavelength:.0f}.tif" for wavelength in WAVELENGTHS]
    for index, path in enumerate(paths):
        write_tiff(path, VALUES[..., index], nodata=int(VALUES[0, 0, index]))
    md.ingest("bands", "cube.zarr")
    for source in (paths, "bands", "bands/*.tif", "cube.zarr"):
        cube = md.open_cube(source)
        assert_array_equal(cube, np.where(VALUES[0, 0] == VALUES, np.nan, VALUES))
        assert_allclose(cube.wavelength, WAVELENGTHS)
    with pytest.raises(md.InputError, match="not on the grid"):
        md.open_cube([*paths, write_tiff("small.tif", VALUES[1:, :, 0])])
    with pytest.raises(md.InputError, match="has 5 bands"):
        md.open_cube([*paths, write_tiff("cube.tif", VALUES)])


def test_esri_header_is_read():
    VALUES.transpose(0, 2, 1).tofile("scan.bil")
    Path("scan.hdr").write_text("BYTEORDER I\nLAYOUT BIL\nNROWS 7\nNCOLS 9\nNBANDS 5\nNBITS 16\nNODATA 3\n")
    for name in ("scan.bil", "scan.hdr"):
        assert_array_equal(md.open_cube(name), np.where(VALUES == 3, np.nan, VALUES))


@pytest.mark.parametrize(("driver", "name"), [("HFA", "a.img"), ("PCIDSK", "a.pix"), ("NITF", "a.ntf")])
def test_other_gdal_formats_are_read(driver, name):
    rasterio.shutil.copy(write_tiff("a.tif", VALUES), name, driver)
    assert_array_equal(md.open_cube(name), VALUES)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
def test_png_is_a_mask(mode):
    keep = VALUES[..., 0] > 30
    Image.fromarray(keep).convert(mode).save("mask.png")
    assert_array_equal(md.open_cube(VALUES, mask="mask.png").notnull()[..., 0], keep)


def test_png_colours_are_classes():
    picture = np.zeros((7, 9, 3), "u1")
    picture[:2, :3] = (255, 0, 0)
    picture[4:, 5:] = (0, 0, 255)
    Image.fromarray(picture).save("labels.png")
    bags = md.make_bags(VALUES, "labels.png", positive="#ff0000", by="region")
    assert bags.sizes[bags.labels == 1].tolist() == [6]
    Image.fromarray(picture).save("labels.jpg")
    with pytest.raises(md.InputError, match="Save them as PNG"):
        md.open_raster("labels.jpg")


def test_unsupported_object_is_named(tmp_path):
    write_envi(tmp_path, VALUES)
    with pytest.raises(md.InputError, match=r"BsqFile\. Pass the file's path"):
        md.open_cube(spectral.open_image("scene.hdr"))
