"""Uncommon ENVI headers, and files and metadata written by GDAL."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from cube_files import NORTH_UP, WAVELENGTHS, format_envi_list, make_values, write_envi, write_tiff
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.enums import ColorInterp

import milmd_dask as md
from milmd_dask.io.geo.grid import get_grid

MAP_INFO = "map info = {UTM, 1, 1, 5e5, 4e6, 5, 5, 11, North, WGS-84}"
BANDS = (
    format_envi_list("wavelength", WAVELENGTHS),
    format_envi_list("fwhm", [7] * 5),
    "wavelength units = Nanometers",
)


@pytest.fixture(autouse=True)
def tiny_blocks_in_empty_directory(monkeypatch, tmp_path):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 80)
    monkeypatch.chdir(tmp_path)


def run_gdal(command):
    if not shutil.which(command.split()[0]):
        pytest.skip("GDAL's commands are not installed")
    subprocess.run(command.split(), check=True, capture_output=True)


@pytest.mark.parametrize(
    ("interleave", "order"), [("bsq", (2, 0, 1)), ("bil", (0, 2, 1)), ("bip", (0, 1, 2))]
)
@pytest.mark.parametrize(("major", "minor"), [((3, 8), (0, 0)), ((0, 0), (1, 2)), ((4, 0), (0, 6))])
@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_envi_skips_frame_offsets(tmp_path, interleave, order, major, minor):
    def pad_frame(content, offsets):
        return b"\xff" * offsets[0] + content + b"\xff" * offsets[1]

    lines = format_envi_list("major frame offsets", major), format_envi_list("minor frame offsets", minor)
    path = write_envi(tmp_path, make_values(), *lines, interleave=interleave, offset=5)
    frames = (
        b"".join(pad_frame(run.tobytes(), minor) for run in frame) for frame in make_values().transpose(order)
    )
    path.write_bytes(bytes(5) + b"".join(pad_frame(frame, major) for frame in frames))
    assert_array_equal(md.open_cube(path), make_values())
    if interleave != "bsq" and not any(minor):  # the only frame offsets that GDAL supports
        with rasterio.open(path) as raster:
            assert_array_equal(raster.read().transpose(1, 2, 0), make_values())


@pytest.mark.parametrize("line", ["data type = 1", "lines = 6", "samples = 8", "bands = 4"])
def test_envi_rejects_binary_longer_than_declared(tmp_path, line):
    with pytest.raises(md.InputError, match="630 bytes"):
        md.open_cube(write_envi(tmp_path, make_values(), line))


def test_envi_accepts_few_trailing_bytes(tmp_path):
    path = write_envi(tmp_path, make_values())
    path.write_bytes(path.read_bytes() + bytes(16))
    assert_array_equal(md.open_cube(path), make_values())


def test_envi_requires_interleave_for_multiple_bands(tmp_path):
    def remove_interleave(text):
        return text.replace("interleave = bsq\n", "")

    with pytest.raises(md.InputError, match="interleave"):
        md.open_cube(write_envi(tmp_path, make_values(), reformat=remove_interleave))
    assert_array_equal(
        md.open_raster(write_envi(tmp_path, make_values()[..., :1], reformat=remove_interleave)),
        make_values()[..., 0],
    )


@pytest.mark.parametrize(
    ("template", "divisor"), [("Band 1 ({:g} Nanometers)", 1), ("{:g}nm", 1), ("b_{:g} µm", 1e3)]
)
def test_envi_reads_wavelengths_from_band_names(tmp_path, template, divisor):
    names = format_envi_list("band names", map(template.format, WAVELENGTHS / divisor))
    assert_allclose(md.open_cube(write_envi(tmp_path, make_values(), names)).wavelength, WAVELENGTHS)


def test_envi_reads_gdal_sidecars(tmp_path):
    path = write_envi(tmp_path, make_values(), MAP_INFO)
    with rasterio.open(path, "r+") as raster:
        raster.write_mask(make_values()[..., 0] > 10)
        for band, centre in enumerate(WAVELENGTHS, 1):
            raster.update_tags(band, wavelength=centre)
    assert_array_equal(md.open_cube(path), np.where(make_values()[..., :1] > 10, make_values(), np.nan))
    assert_array_equal(md.open_cube(path).wavelength, WAVELENGTHS)


@pytest.mark.parametrize("opened_name", ["scene.tif", "scene.hdr"])
@pytest.mark.parametrize("file_type", ["TIFF", "ENVI Standard"])
def test_tiff_uses_envi_sidecar_header(tmp_path, opened_name, file_type):
    lines = f"file type = {file_type}", "reflectance scale factor = 100", "data ignore value = 3"
    write_envi(tmp_path, make_values(), *BANDS, *lines).unlink()
    write_tiff("scene.tif", make_values())
    cube = md.open_cube(opened_name)
    assert_allclose(cube, np.where(make_values() == 3, np.nan, make_values() / 100), 1e-6)
    assert_array_equal([cube.wavelength, cube.fwhm], [WAVELENGTHS, [7] * 5])
    assert get_grid(cube).transform == NORTH_UP


def test_npy_uses_envi_sidecar_wavelengths(tmp_path):
    write_envi(tmp_path, make_values(), *BANDS).unlink()
    np.save("scene.npy", make_values())
    assert_array_equal(md.open_cube("scene.npy").wavelength, WAVELENGTHS)


def test_write_map_warns_on_ground_control_points(tmp_path):
    write_envi(tmp_path, make_values(), "geo points = {1, 1, 50, 10, 9, 1, 50, 10.1, 1, 7, 49.9, 10}")
    rasterio.shutil.copy("scene.img", "a.tif", "GTiff")
    for number, name in enumerate(("scene.img", "a.tif")):
        with pytest.warns(md.DataWarning, match="ground control points"):
            md.write_map(md.open_cube(name).mean("band"), f"map{number}.tif")


def test_tiff_ignores_header_of_envi_binary(tmp_path):
    write_envi(tmp_path, make_values(), "reflectance scale factor = 100")
    assert_array_equal(md.open_cube(write_tiff("scene.tif", make_values())), make_values())


@pytest.mark.parametrize("alpha_index", [2, 5])
def test_open_cube_uses_alpha_band_as_mask(alpha_index):
    opaque = make_values()[..., 0] > 10
    with rasterio.open(
        write_tiff("a.tif", np.insert(make_values("u2"), alpha_index, 65535 * opaque, 2)), "r+"
    ) as raster:
        raster.colorinterp = [
            ColorInterp.alpha if i == alpha_index else ColorInterp.undefined for i in range(6)
        ]
    assert_array_equal(md.open_cube("a.tif"), np.where(opaque[..., None], make_values(), np.nan))


def test_open_cube_keeps_non_alpha_fourth_band():
    image = make_values("u1", (7, 9, 4))
    assert_array_equal(md.open_cube(write_tiff("a.tif", image)), image)
    image[..., 3] = 255
    assert_array_equal(md.open_cube(write_tiff("b.tif", image)), image[..., :3])


@pytest.mark.parametrize(
    "name", ["a.vrt", "a.nc", "a.nc -co FORMAT=NC4", "a.zarr -of Zarr", "a.tif", "a.bil -of ENVI"]
)
def test_open_cube_reads_gdal_translate_output(tmp_path, name):
    write_envi(
        tmp_path,
        make_values(),
        *BANDS,
        MAP_INFO,
        "data ignore value = 3",
        format_envi_list("data gain values", range(1, 6)),
    )
    run_gdal(f"gdal_translate scene.img {name}")
    cube = md.open_cube(name.split()[0]).sortby("y", ascending=False)
    assert_array_equal(cube, np.where(make_values() == 3, np.nan, make_values() * np.arange(1, 6)))
    assert_array_equal(cube.wavelength, WAVELENGTHS)
    assert get_grid(cube).transform == (5, 0, 5e5, 0, -5, 4e6)
    assert rasterio.CRS.from_wkt(get_grid(cube).crs).to_epsg() == 32611


@pytest.mark.parametrize(
    ("driver", "options"),
    [("netCDF", {}), ("Zarr", {}), ("JP2OpenJPEG", {"REVERSIBLE": "YES", "QUALITY": 100})],
)
@pytest.mark.parametrize("map_info", [[], [MAP_INFO]])
def test_open_cube_reads_rasterio_copy_output(tmp_path, driver, options, map_info):
    name = {"netCDF": "a.nc", "Zarr": "a.zarr", "JP2OpenJPEG": "a.jp2"}[driver]
    rasterio.shutil.copy(write_envi(tmp_path, make_values(), *BANDS, *map_info), name, driver, **options)
    cube = md.open_cube(name)
    assert_array_equal(cube.sortby("y", ascending=False) if map_info else cube, make_values())
    assert_array_equal(cube.wavelength, WAVELENGTHS)
    assert bool(get_grid(cube).crs) == bool(map_info)


def test_vrt_inherits_source_wavelengths_and_fingerprint(tmp_path):
    write_envi(tmp_path, make_values(), *BANDS, MAP_INFO)
    run_gdal("gdalbuildvrt -b 4 -b 2 inner.vrt scene.img")
    run_gdal("gdalbuildvrt outer.vrt inner.vrt")
    cube = md.open_cube("outer.vrt")
    assert_array_equal(cube, make_values()[..., [3, 1]])
    assert_array_equal([cube.wavelength, cube.fwhm], [WAVELENGTHS[[3, 1]], [7, 7]])
    write_envi(tmp_path, make_values() + 1, *BANDS, MAP_INFO, offset=2)
    assert md.open_cube("outer.vrt").data.name != cube.data.name
    (tmp_path / "scene.img").unlink()
    with pytest.raises(md.StoreError, match=r"scene\.img, which does not exist"):
        md.open_cube("outer.vrt")


@pytest.mark.parametrize("name", ["a.vrt", "a.nc"])
def test_open_cube_masks_per_band_nodata(name):
    image = make_values()[..., :3]
    for band in range(3):
        write_tiff(
            f"{band}.tif", image[..., band].astype("f4" if band else "i2"), nodata=int(image[3, 4, band])
        )
    run_gdal("gdalbuildvrt -separate a.vrt 0.tif 1.tif 2.tif")
    run_gdal("gdal_translate -ot Float32 a.vrt a.nc")
    cube = md.open_cube(name).sortby("y", ascending=False)
    assert_array_equal(cube, np.where(image == image[3, 4], np.nan, image))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((7, 9, 5), {"blockysize": 3, "endianness": "big"}),
        ((21, 37, 5), {"tiled": True, "blockxsize": 16, "blockysize": 16}),
        ((7, 9, 5), {"nbits": 7}),
        ((2100, 2, 5), {"blockysize": 2100}),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_uncompressed_tiff_matches_written_values(shape, options, dtype, monkeypatch):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", np.prod(shape) // 3)
    image = make_values(dtype, shape)
    options = options | ({"nbits": 12} if "nbits" in options and dtype == "uint16" else {})
    assert_array_equal(md.open_cube(write_tiff("a.tif", image, **options), nodata=False), image)


def test_uncompressed_tiff_with_unordered_or_absent_strips():
    image = make_values()
    profile = {"width": 9, "height": 7, "count": 5, "dtype": "int16", "transform": rasterio.Affine(*NORTH_UP)}
    rasterio.open("a.tif", "w", blockysize=1, sparse_ok=True, **profile).close()
    expected = np.zeros_like(image)
    for row in (0, 4, 2, 3, 1, 5, 6):
        with rasterio.open("a.tif", "r+") as raster:
            raster.write(image[row].T[:, None], window=((row, row + 1), (0, 9)))
        expected[row] = image[row]
        if row >= 5:
            assert_array_equal(md.open_cube("a.tif", nodata=False), expected)


def test_remote_raster_is_read_with_its_header(tmp_path):
    rasterio.shutil.copy(write_tiff("a.tif", make_values()), "b.bil", "EHdr")
    with zipfile.ZipFile("b.zip", "w") as archive:
        archive.write("b.bil", "day/b.bil")
        archive.write("b.hdr", "day/b.hdr")
    assert_array_equal(md.open_cube(f"zip://day/b.bil::{tmp_path}/b.zip"), make_values())


def test_files_without_fingerprint_get_distinct_task_names(monkeypatch):
    monkeypatch.setattr("milmd_dask.io.cubes.formats.envi.compute_source_fingerprint", lambda *_: None)
    cubes = []
    for name, values in (("first", make_values()), ("second", make_values() + 1)):
        Path(name).mkdir()
        cubes.append(md.open_cube(write_envi(Path(name), values)))
    assert_array_equal(cubes[1] - cubes[0], 1)


def test_large_tile_is_read_once(monkeypatch):
    for module in ("files.windows", "files.lazy"):
        monkeypatch.setattr(f"milmd_dask.io.{module}.BLOCK_BYTES", 400)
    image = make_values(shape=(32, 32, 5))
    cube = md.open_cube(write_tiff("a.tif", image, tiled=True, blockxsize=16, blockysize=16))
    reads = [key for key in cube.data.dask if "read" in key[0]]
    assert len(reads) == 4 < cube.data.npartitions
    assert_array_equal(cube, image)


@pytest.mark.parametrize(
    ("content", "file_type"),
    [
        (b"", "an empty file"),
        (b"a,b\n1,2\n", "a text file"),
        ("a,b\n".encode("utf-16"), "a text file"),
        (b'{"type": "FeatureCollection"}', "a JSON document"),
        (b"<!DOCTYPE html><title>Log in</title>", "a web page"),
        (b"\x0e\x03\x13\x01\0", "an HDF4 file"),
        (bytes(range(256)), "a binary file, with no ENVI header"),
    ],
)
def test_open_cube_error_names_file_type(tmp_path, content, file_type):
    (tmp_path / "scene.tif").write_bytes(content)
    with pytest.raises(md.InputError, match=f"scene.tif is {file_type}"):
        md.open_cube("scene.tif")


def test_open_cube_error_suggests_unpacking_archive():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(write_tiff("a.tif", make_values()))
    with pytest.raises(md.InputError, match=r"ZIP archive.*Unpack"):
        md.open_cube("a.zip")


@pytest.mark.parametrize(
    "options", [{}, {"endianness": "big"}, {"tiled": True, "blockxsize": 16, "blockysize": 16}]
)
def test_uncompressed_tiff_is_read_exactly_and_rejected_if_truncated(tmp_path, monkeypatch, options):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 4000)
    values = make_values(shape=(60, 40, 5))
    path = write_tiff(tmp_path / "cube.tif", values, **options)
    assert_array_equal(md.open_cube(path), values)
    path.write_bytes(path.read_bytes()[:-8000])
    with pytest.raises(md.StoreError, match="its header describes"):
        md.open_cube(path, nodata=False).compute()
