"""Temporary files that tasks write into a staging directory. Each ends with a CRC-32 of its content."""

import posixpath
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from isal import isal_zlib

from milmd_dask.errors import StoreError
from milmd_dask.io.files.lazy import make_unshared_error
from milmd_dask.io.files.paths import get_filesystem, write_atomically
from milmd_dask.parallel.blocks import Window
from milmd_dask.parallel.windows import find_overlaps, get_window_shape
from milmd_dask.types import Values

type _ChunkOverlap = tuple[str, tuple[tuple[int, int], Window], Window]

_CHECKSUM_BYTES = 4


def write_part_file(path: str, segments: Sequence[Any]) -> None:
    """Write the buffers ``segments`` and their checksum."""
    checksum = 0
    for segment in segments:
        checksum = isal_zlib.crc32(segment, checksum)
    try:  # a task may run twice at once, so the temporary name is random
        write_atomically(path, f"{path}.{uuid.uuid4().hex}", *segments, checksum.to_bytes(_CHECKSUM_BYTES))
    except FileNotFoundError as error:
        raise make_unshared_error(posixpath.dirname(path)) from error


def read_part_file(path: str) -> bytes | None:
    """Return the content of a file with its checksum, or None if it is missing or corrupt."""
    try:
        content: bytes = get_filesystem(path).cat_file(path)
    except FileNotFoundError:
        return None
    checksum = isal_zlib.crc32(memoryview(content)[:-_CHECKSUM_BYTES])
    is_valid = len(content) > _CHECKSUM_BYTES and checksum == int.from_bytes(content[-_CHECKSUM_BYTES:])
    return content if is_valid else None


@dataclass(frozen=True)
class StagedBands:
    """Uncompressed bands of shape (y, x), in one file for each chunk. ``edges`` delimits the chunks."""

    directory: str
    edges: tuple[list[int], list[int]]
    dtypes: tuple[np.dtype[Any], ...]

    def write(self, window: Window, *bands: Values) -> bool:
        """Write the chunks that make up ``window``, and return True."""
        for path, _, target in self._list_chunks(window):
            arrays = zip(bands, self.dtypes, strict=True)
            write_part_file(
                path, [np.ascontiguousarray(band[target], dtype).view("u1") for band, dtype in arrays]
            )
        return True

    def verify(self, window: Window) -> bool | None:
        """Return True if all chunks of ``window`` are valid, and otherwise None."""
        return all(read_part_file(path) for path, _, _ in self._list_chunks(window)) or None

    def read(self, window: Window) -> list[Values]:
        """Return each band's values in ``window``."""
        bands = [np.empty(get_window_shape(window), dtype) for dtype in self.dtypes]
        for path, (shape, source), target in self._list_chunks(window):
            if (content := read_part_file(path)) is None:
                raise StoreError(f"The part file {path} is missing or damaged. Run the job again.")
            offset = 0
            for band in bands:
                chunk = np.ndarray(shape, band.dtype, content, offset)
                band[target] = chunk[source]
                offset += chunk.nbytes
        return bands

    def _list_chunks(self, window: Window) -> list[_ChunkOverlap]:
        """Return each overlapping chunk's path, its shape and overlap, and the overlap within ``window``."""
        row_edges, column_edges = self.edges
        rows = find_overlaps(row_edges, window[0].start, window[0].stop)
        columns = find_overlaps(column_edges, window[1].start, window[1].stop)
        chunks: list[_ChunkOverlap] = []
        for i, j in product(rows, columns):
            shape = row_edges[i + 1] - row_edges[i], column_edges[j + 1] - column_edges[j]
            source, target = zip(rows[i], columns[j], strict=True)
            chunks.append((f"{self.directory}/bands-{i}-{j}", (shape, source), target))
        return chunks
