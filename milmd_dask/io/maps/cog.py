"""Byte layout of a cloud-optimised GeoTIFF (COG) whose tiles are compressed by separate tasks.

The layout is that of GDAL's COG driver with planar bands: all image file directories (IFDs), then the tiles
from the smallest overview to the full image. GDAL itself encodes the CRS and the metadata.
"""

import math
import struct
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from milmd_dask.errors import import_optional
from milmd_dask.io.geo.gdal import open_gdal
from milmd_dask.io.geo.grid import Grid
from milmd_dask.types import Floats, Ints

TILE_SIZE = 256

type TiffField = tuple[int, bytes]  # a TIFF field type, and its little-endian values

_ASCII = 2
_SHORT = 3
_LONG = 4
_DOUBLE = 12
_LONG8 = 16
_ITEM_BYTES = {_ASCII: 1, _SHORT: 2, _LONG: 4, _DOUBLE: 8, _LONG8: 8}
_CONTROL_POINTS_PER_SIDE = 32
_FIRST_PRIVATE_TAG = 32768  # GeoTIFF and GDAL tags are private tags
_GDAL_METADATA_TAG = 42112
_GDAL_NODATA_TAG = 42113
_FRAME_BYTES = 4  # of each tile's leader and trailer, which let a reader fetch the tile in one request
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 1  # larger files need BigTIFF's 64-bit offsets
# GDAL's name for planar bands that are stored tile by tile is INTERLEAVE=TILE.
_INTERLEAVE_ITEM = b'<Item name="INTERLEAVE" domain="IMAGE_STRUCTURE">TILE</Item></GDALMetadata>'
_STRUCTURAL_METADATA = (
    "LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    "BLOCK_TRAILER=LAST_4_BYTES_REPEATED\n{interleave}KNOWN_INCOMPATIBLE_EDITION=NO\n "
)


def compute_level_shapes(shape: tuple[int, int]) -> list[tuple[int, int]]:
    """Return the shape of an image and of each overview, down to the first that fits in one tile."""
    shapes = [shape]
    while max(shapes[-1]) > TILE_SIZE:
        height, width = shapes[-1]
        shapes.append((math.ceil(height / 2), math.ceil(width / 2)))
    return shapes


def compress_tile(values: Floats) -> bytes:
    """Pad one band's tile to full size and return it compressed, with its leader and trailer.

    Scores are mostly noise, so higher compression levels and predictors gain little.
    """
    if values.shape != (TILE_SIZE, TILE_SIZE):
        padded = np.full((TILE_SIZE, TILE_SIZE), np.nan, values.dtype)
        padded[: values.shape[0], : values.shape[1]] = values
        values = padded
    compressed = isal_zlib.compress(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data, 1)
    leader = len(compressed).to_bytes(_FRAME_BYTES, "little")
    return b"".join((leader, compressed, compressed[-_FRAME_BYTES:]))


def _list_control_points(grid: Grid) -> list[Any]:
    """Return ground control points on a regular lattice of a swath's pixels; none for any other grid."""
    if grid.positions is None or grid.crs is None:
        return []
    axes = (np.unique(np.linspace(0, n - 1, _CONTROL_POINTS_PER_SIDE).astype(int)) for n in grid.shape)
    rows, columns = (indices.ravel() for indices in np.meshgrid(*axes))
    points = np.column_stack([rows + 0.5, columns + 0.5, *grid.get_centres_at(rows, columns)])
    control_point = import_optional("rasterio.control", "geo").GroundControlPoint
    return [control_point(*point) for point in points[np.isfinite(points).all(axis=1)].tolist()]


def encode_geo_fields(
    grid: Grid, bands: Sequence[tuple[str, Mapping[str, str]]], tags: Mapping[str, str]
) -> dict[int, TiffField]:
    """Return GDAL's TIFF fields for a grid, NaN as no-data, each band's name and tags, and image tags."""
    transform = grid.transform and import_optional("rasterio", "geo").Affine(*grid.transform)
    profile = {"height": 1, "width": 1, "count": len(bands), "dtype": "float32", "nodata": np.nan}
    profile |= {"crs": grid.crs, "transform": transform, "gcps": _list_control_points(grid)}
    with tempfile.TemporaryDirectory() as directory:
        stub = Path(directory, "stub.tif")
        with open_gdal(str(stub), "w", driver="GTiff", endianness="little", **profile) as raster:
            raster.update_tags(**tags)
            for band_number, (name, band_tags) in enumerate(bands, 1):
                raster.set_band_description(band_number, name)
                raster.update_tags(band_number, **band_tags)
        content = stub.read_bytes()
    (ifd_offset,) = struct.unpack_from("<I", content, 4)
    (entry_count,) = struct.unpack_from("<H", content, ifd_offset)
    fields = {}
    for entry in range(ifd_offset + 2, ifd_offset + 2 + 12 * entry_count, 12):
        tag, field_type, item_count, offset = struct.unpack_from("<HHII", content, entry)
        if tag >= _FIRST_PRIVATE_TAG:
            size = item_count * _ITEM_BYTES[field_type]
            fields[tag] = field_type, content[entry + 8 if size <= 4 else offset :][:size]
    if len(bands) > 1:  # GDAL's GTiff driver has no option that writes this item
        metadata = fields[_GDAL_METADATA_TAG][1]
        fields[_GDAL_METADATA_TAG] = _ASCII, metadata.replace(b"</GDALMetadata>", _INTERLEAVE_ITEM)
    return fields


@dataclass(frozen=True)
class TileLayout:
    """The sizes of a COG's compressed tiles, from which its header follows."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    tile_sizes: Sequence[Ints]  # bytes; for each level, shape (row, column, band)
    geo_fields: Mapping[int, TiffField]

    def encode_header(self) -> bytes:
        """Return all bytes before the first tile."""
        body_size = sum(int(sizes.sum()) for sizes in self.tile_sizes)
        header_size = len(self._encode_ifds(0, False)) if body_size < _MAX_CLASSIC_TIFF_BYTES else 0
        if is_bigtiff := header_size + body_size >= _MAX_CLASSIC_TIFF_BYTES:
            header_size = len(self._encode_ifds(0, is_bigtiff))
        return self._encode_ifds(header_size, is_bigtiff)

    def _encode_ifds(self, data_offset: int, is_bigtiff: bool) -> bytes:
        metadata = b""
        # GDAL will not update a file with structural metadata, and a single tile gains nothing from it.
        if len(self.tile_sizes) > 1:
            is_multiband = self.tile_sizes[0].shape[2] > 1
            text = _STRUCTURAL_METADATA.format(interleave="INTERLEAVE=TILE\n" if is_multiband else "")
            metadata = _pad_to_even(f"GDAL_STRUCTURAL_METADATA_SIZE={len(text):06d} bytes\n{text}".encode())
        magic = b"II+\0\x08\0\0\0" if is_bigtiff else b"II*\0"
        offset = struct.Struct("<Q" if is_bigtiff else "<I")
        count = struct.Struct("<Q" if is_bigtiff else "<H")
        entry = struct.Struct("<HHQ8s" if is_bigtiff else "<HHI4s")
        ifds = bytearray(magic + offset.pack(len(magic) + offset.size + len(metadata)) + metadata)
        levels = [self._build_fields(level, data_offset, is_bigtiff) for level in range(len(self.tile_sizes))]
        ifds_end = len(ifds) + sum(count.size + len(fields) * entry.size + offset.size for fields in levels)
        values = bytearray()
        for fields in levels:
            ifds += count.pack(len(fields))
            for tag, (field_type, data) in sorted(fields.items()):
                is_inline = len(data) <= offset.size
                payload = data if is_inline else offset.pack(ifds_end + len(values))
                ifds += entry.pack(tag, field_type, len(data) // _ITEM_BYTES[field_type], payload)
                if not is_inline:
                    values += _pad_to_even(data)
            ifds += offset.pack(0 if fields is levels[-1] else len(ifds) + offset.size)
        return bytes(ifds + values)

    def _build_fields(self, level: int, data_offset: int, is_bigtiff: bool) -> dict[int, TiffField]:
        sizes = self.tile_sizes[level]
        height, width = compute_level_shapes(self.shape)[level]
        band_count = sizes.shape[2]
        start = data_offset + sum(int(overview.sum()) for overview in self.tile_sizes[level + 1 :])
        offsets = start + sizes.cumsum().reshape(sizes.shape) - sizes + _FRAME_BYTES
        fields = {
            254: _encode_field(_LONG, level > 0),  # NewSubfileType: 1 for an overview
            256: _encode_field(_LONG, width),  # ImageWidth
            257: _encode_field(_LONG, height),  # ImageLength
            258: _encode_field(_SHORT, [8 * self.dtype.itemsize] * band_count),  # BitsPerSample
            259: _encode_field(_SHORT, 8),  # Compression: Deflate
            262: _encode_field(_SHORT, 1),  # PhotometricInterpretation: greyscale
            277: _encode_field(_SHORT, band_count),  # SamplesPerPixel
            284: _encode_field(_SHORT, 1 if band_count == 1 else 2),  # PlanarConfiguration: separate bands
            322: _encode_field(_SHORT, TILE_SIZE),  # TileWidth
            323: _encode_field(_SHORT, TILE_SIZE),  # TileLength
            324: _encode_field(_LONG8 if is_bigtiff else _LONG, offsets.transpose(2, 0, 1)),  # TileOffsets
            325: _encode_field(_LONG, sizes.transpose(2, 0, 1) - 2 * _FRAME_BYTES),  # TileByteCounts
            339: _encode_field(_SHORT, [3] * band_count),  # SampleFormat: floating point
        }
        if band_count > 1:
            fields[338] = _encode_field(_SHORT, [0] * (band_count - 1))  # ExtraSamples: unspecified
        if level:
            return fields | {_GDAL_NODATA_TAG: self.geo_fields[_GDAL_NODATA_TAG]}
        return fields | dict(self.geo_fields)


def _encode_field(field_type: int, values: Any) -> TiffField:
    return field_type, np.asarray(values).astype(f"<u{_ITEM_BYTES[field_type]}").tobytes()


def _pad_to_even(data: bytes) -> bytes:
    return data + bytes(len(data) % 2)
