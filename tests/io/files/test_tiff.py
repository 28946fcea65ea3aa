"""The TIFF header reader, against GDAL."""

import struct
from contextlib import suppress

import numpy as np
import pytest
import rasterio

from milmd_dask import open_cube
from milmd_dask.io.files.tiff import read_tiff_header

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
TEXT = '{"names": ["R&D", "<b>", "&amp;", "&copy", "it\'s", "żółw"]}'


def write_tagged_tiff(path, **options):
    with rasterio.open(path, "w", "GTiff", 2, 2, 5, dtype="uint8", **options) as raster:
        raster.update_tags(ITEM=TEXT)
        raster.update_tags(1, BAND_ITEM="1")
    return str(path)


@pytest.mark.parametrize("bigtiff", ["YES", "NO"])
@pytest.mark.parametrize("endianness", ["little", "big"])
def test_read_tiff_header_matches_gdal(tmp_path, bigtiff, endianness):
    location = write_tagged_tiff(tmp_path / "a.tif", bigtiff=bigtiff, endianness=endianness)
    header = read_tiff_header(location)
    assert (header.byte_order, header.band_count) == (endianness, 5)
    assert header.find_item("ITEM") == TEXT
    assert header.find_item("BAND_ITEM") is None


def test_read_tiff_header_raises_only_value_error_for_damaged_header(tmp_path):
    location = write_tagged_tiff(path := tmp_path / "a.tif", bigtiff="YES")
    content = path.read_bytes()
    for offset in range(0, len(content), 3):
        path.write_bytes(content[:offset] + b"\xff" + content[offset + 1 :])
        with suppress(ValueError):
            read_tiff_header(location)
    path.write_bytes(content[:20])
    with pytest.raises(ValueError, match="ends within its TIFF header"):
        read_tiff_header(location)


def test_open_cube_restores_bit_order_of_uncompressed_tiff(tmp_path):
    values = np.arange(1, 37, dtype=np.uint8).reshape(3, 4, 3)
    pixels = np.packbits(np.unpackbits(values), bitorder="little").tobytes()
    # An RGB image of one strip, whose FillOrder (266) is 2.
    tags = {256: 4, 257: 3, 258: 8, 262: 2, 266: 2, 273: 8, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path = tmp_path / "reversed.tif"
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + directory)
    np.testing.assert_array_equal(open_cube(path), values)
