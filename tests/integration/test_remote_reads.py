"""The bytes fetched for one block of a file on S3, counted by a loopback server."""

import numpy as np
import pytest
import rasterio.shutil
from cube_files import WAVELENGTHS, format_envi_list, make_values, write_envi, write_tiff
from moto.s3.responses import S3Response
from numpy.testing import assert_array_equal
from test_s3 import bucket, root, s3  # noqa: F401

import milmd_dask as md

pytestmark = pytest.mark.usefixtures("s3")

IMAGE = np.random.default_rng(0).integers(1, 30_000, (256, 256, 40), "i2")
TILES = {"tiled": True, "blockxsize": 64, "blockysize": 64}


def make_hdf5_writer(order=(0, 1, 2), **options):
    def write_hdf5(directory):
        import h5py

        with h5py.File(directory / "a.h5", "w") as file:
            array = file.create_dataset("cube", data=IMAGE.transpose(order), **options)
            for axis, role in zip(array.dims, order, strict=True):
                axis.label = ("y", "x", "band")[role]
        return directory / "a.h5"

    return write_hdf5


def make_tiff_writer(**options):
    return lambda directory: write_tiff(directory / "a.tif", IMAGE, **options)


def write_cog(directory):
    rasterio.shutil.copy(make_tiff_writer()(directory), directory / "cog.tif", "COG", blocksize=128)
    return directory / "cog.tif"


LAYOUTS = {
    "strips": make_tiff_writer(),
    "strips by band": make_tiff_writer(interleave="band"),
    "tiles": make_tiff_writer(**TILES, compress="deflate"),
    "tiles by band": make_tiff_writer(**TILES, interleave="band"),
    "cloud optimised": write_cog,
    "HDF5": make_hdf5_writer(),
    "HDF5 by band": make_hdf5_writer((2, 0, 1)),
    "HDF5 in chunks": make_hdf5_writer(chunks=(32, 32, 8), compression="gzip"),
    "ENVI": lambda directory: write_envi(directory, IMAGE),
}


@pytest.fixture
def response_sizes(monkeypatch):
    """The body length of each response to a GET request for an object."""
    lengths = []
    respond = S3Response.key_response

    def record_response(self, request, *arguments):
        status, headers, body = respond(self, request, *arguments)
        if request.method == "GET":
            lengths.append(len(body))
        return status, headers, body

    monkeypatch.setattr(S3Response, "key_response", record_response)
    return lengths


@pytest.fixture
def upload(request, tmp_path):
    def upload_directory(path):
        for file in tmp_path.iterdir():
            request.getfixturevalue("bucket").upload_file(file, f"flight/{file.name}")
        return f"{request.getfixturevalue('root')}/flight/{path.name}"

    return upload_directory


@pytest.mark.parametrize("layout", LAYOUTS)
def test_block_read_fetches_less_than_twice_its_size(layout, upload, response_sizes, tmp_path, monkeypatch):
    for module in ("files.lazy", "files.windows"):
        monkeypatch.setattr(f"milmd_dask.io.{module}.BLOCK_BYTES", 2**19)
    cube = md.open_cube(upload(LAYOUTS[layout](tmp_path)), nodata=False)  # reads no edges to find a border
    rows, columns, _ = cube.data.chunksize
    response_sizes.clear()
    block = cube.data.blocks[1, 0].compute()
    assert_array_equal(block, IMAGE[rows : 2 * rows, :columns])
    assert 0.5 < sum(response_sizes) / (block.size * IMAGE.itemsize) < 2
    assert len(response_sizes) < 2 * IMAGE.shape[2]


def test_open_cube_finds_sidecar_files_and_vrt_sources_at_url(upload, tmp_path):
    write_envi(
        tmp_path, make_values(), "file type = TIFF", format_envi_list("wavelength", WAVELENGTHS)
    ).unlink()
    path = write_tiff(tmp_path / "scene.tif", make_values())
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as raster:
        raster.write_mask(make_values()[..., 0] > 10)
    rasterio.shutil.copy(path, tmp_path / "scene.vrt", "VRT")
    for name in ("scene.tif", "scene.vrt"):
        cube = md.open_cube(upload(tmp_path / name))
        assert_array_equal(cube, np.where(make_values()[..., :1] > 10, make_values(), np.nan))
        assert_array_equal(cube.wavelength, WAVELENGTHS)
