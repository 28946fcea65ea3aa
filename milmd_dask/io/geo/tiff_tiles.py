"""Direct access to the bytes of a GeoTIFF's tiles or strips, to verify them or to read them without GDAL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from os import SEEK_END
from pathlib import Path
from typing import Any, Self

import numpy as np
from isal import isal_zlib

from milmd_dask.errors import StoreError
from milmd_dask.io.files.paths import get_filesystem, is_remote
from milmd_dask.io.files.tiff import read_tiff_header
from milmd_dask.parallel.blocks import Window
from milmd_dask.types import Ints, Values


def _list_tile_indices(window: Window, tile_shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the (row, column) of each tile that ``window`` intersects."""
    spans = zip(window, tile_shape, strict=False)
    return list(product(*(range(span.start // size, math.ceil(span.stop / size)) for span, size in spans)))


def _get_tile_tag(raster: Any, key: str, row: int, column: int, band: int = 1) -> int:
    """Return the "OFFSET" or "SIZE" of a tile in bytes, which is 0 if a sparse file omits the tile."""
    return int(raster.get_tag_item(f"BLOCK_{key}_{column}_{row}", "TIFF", band) or 0)


def list_tile_ranges(raster: Any, window: Window) -> dict[tuple[int, ...], tuple[int, int]]:
    """Return the offset and size of the tiles that ``window`` intersects, by (row, column, band)."""
    bands = [1] if raster.interleaving.name == "pixel" else raster.indexes
    tiles = [(*index, band) for index in _list_tile_indices(window, raster.block_shapes[0]) for band in bands]
    return {
        tile: (_get_tile_tag(raster, "OFFSET", *tile), _get_tile_tag(raster, "SIZE", *tile)) for tile in tiles
    }


def verify_deflate_tiles(raster: Any, location: str, window: Window) -> None:
    """Raise ``StoreError`` if a tile in ``window`` fails its Adler-32 checksum. GDAL reads some as valid."""
    if raster.profile.get("compress") != "deflate":
        return
    with get_filesystem(location).open(location, "rb") as file:
        for (row, column, band), (offset, size) in list_tile_ranges(raster, window).items():
            file.seek(offset)
            try:
                if size:
                    isal_zlib.decompress(file.read(size))
            except isal_zlib.error as error:  # type: ignore[misc]  # its stub declares an instance
                raise StoreError(
                    f"{location} is damaged: tile ({row}, {column}) of band {band} fails its checksum. "
                    "Write it again with --overwrite (overwrite=True)."
                ) from error


@dataclass(frozen=True)
class UncompressedTiff:
    """A local TIFF of shape (y, x, band) whose tiles hold whole, uncompressed spectra.

    GDAL would split each tile into its bands, which takes several times as long as copying its bytes.
    """

    location: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tile_shape: tuple[int, int]
    offsets: Ints  # (tile row, tile column)

    @classmethod
    def from_raster(cls, raster: Any, location: str) -> Self | None:
        """Return the array of a rasterio dataset, or None if GDAL must decode it."""
        # Compression, a bit depth and a colour space to convert are each declared in this domain.
        structure = raster.tags(ns="IMAGE_STRUCTURE") | raster.tags(1, ns="IMAGE_STRUCTURE")
        structure.pop("LAYOUT", None)
        if raster.driver != "GTiff" or structure != {"INTERLEAVE": "PIXEL"} or is_remote(location):
            return None
        if (header := read_tiff_header(location)).has_reversed_bits:  # GDAL does not report this tag
            return None
        tile_shape = raster.block_shapes[0]
        counts = [math.ceil(length / size) for length, size in zip(raster.shape, tile_shape, strict=True)]
        offsets = np.reshape([_get_tile_tag(raster, "OFFSET", *tile) for tile in np.ndindex(*counts)], counts)
        dtype = np.dtype(raster.dtypes[0]).newbyteorder(header.byte_order)
        return (
            cls(location, (*raster.shape, raster.count), dtype, tile_shape, offsets)
            if offsets.all()
            else None
        )

    def __getitem__(self, window: Window) -> Values:
        rows, columns, bands = window
        height, width = self.tile_shape
        first_column = columns.start // width
        tile_count = math.ceil(columns.stop / width) - first_column
        block = np.empty((tile_count, rows.stop - rows.start, width, self.shape[2]), self.dtype)
        with Path(self.location).open("rb") as file:
            for row, column in _list_tile_indices(window, self.tile_shape):
                top = max(rows.start, row * height)
                part = block[column - first_column, top - rows.start : (row + 1) * height - rows.start]
                start = self.offsets[row, column] + (top - row * height) * part[0].nbytes
                end = file.seek(start) + part.nbytes
                if file.readinto(part.view(np.uint8)) < part.nbytes:
                    size = file.seek(0, SEEK_END)
                    raise EOFError(f"it has {size:,} bytes, but its header describes at least {end:,}")
        joined = block.swapaxes(0, 1).reshape(block.shape[1], -1, self.shape[2])
        return joined[:, columns.start - first_column * width : columns.stop - first_column * width, bands]
