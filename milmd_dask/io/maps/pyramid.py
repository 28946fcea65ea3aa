"""A map's compressed tiles at every overview level, written by tasks to part files.

A task compresses the tiles of one cell of the image and of its first overview, and saves the cell downsampled
by 4. The next stage does the same with those downsampled cells, until one tile holds the image.

A part file contains: the tiles, the downsampled cell (``.npy``), a JSON index, its length, and a CRC-32.
"""

import io
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from milmd_dask.errors import StoreError
from milmd_dask.io.files.paths import get_filesystem
from milmd_dask.io.maps.cog import TILE_SIZE, compress_tile, compute_level_shapes
from milmd_dask.io.maps.part_files import read_part_file, write_part_file
from milmd_dask.parallel.blocks import Window
from milmd_dask.types import Floats, Ints

_LEVELS_PER_STAGE = 2
_STAGE_SCALE = 2**_LEVELS_PER_STAGE
# The minimum that the tiles allow, so that writing keeps up with scoring and a killed job loses little.
_CELL_ROWS = TILE_SIZE * 2 ** (_LEVELS_PER_STAGE - 1)
_CELL_BYTES = 16 * 2**20
_UINT32_BYTES = 4


class OverviewCell(NamedTuple):
    """A cell of the first level of a stage."""

    stage: int
    row: int
    column: int

    @property
    def file_name(self) -> str:
        return f"part-{self.stage}-{self.row}-{self.column}"


class PartIndex(NamedTuple):
    """The index of a part file."""

    tile_sizes: list[list[list[list[int]]]]  # bytes, by level, row, column and band
    counts: list[int]  # from ``count_scores``; empty after the first stage


@dataclass(frozen=True)
class Pyramid:
    """The part files of one map, in ``directory``."""

    directory: str
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    uses_max: tuple[bool, ...]  # per band: whether overviews keep the maximum, or else the top-left pixel

    @cached_property
    def levels(self) -> list[tuple[int, int]]:
        return compute_level_shapes(self.shape)

    @cached_property
    def cell_shape(self) -> tuple[int, int]:
        """The height and width of a cell."""
        square_bytes = _CELL_ROWS**2 * len(self.uses_max) * self.dtype.itemsize
        return _CELL_ROWS, _CELL_ROWS * max(1, _CELL_BYTES // square_bytes)

    def list_cells(self) -> list[OverviewCell]:
        """Return all cells, each after its source cells."""
        cell_height, cell_width = self.cell_shape
        return [
            OverviewCell(stage, *index)
            for stage, (height, width) in enumerate(self.levels[::_LEVELS_PER_STAGE])
            for index in np.ndindex(math.ceil(height / cell_height), math.ceil(width / cell_width))
        ]

    def get_window(self, cell: OverviewCell) -> Window:
        """Return the rows and columns of a cell in its level."""
        axes = zip(cell[1:], self.cell_shape, self.levels[cell.stage * _LEVELS_PER_STAGE], strict=True)
        return tuple(slice(index * size, min((index + 1) * size, length)) for index, size, length in axes)

    def get_source_cells(self, cell: OverviewCell) -> list[list[OverviewCell]]:
        """Return the cells of the previous stage that ``cell`` is downsampled from, row by row."""
        rows, columns = (
            range(span.start * _STAGE_SCALE // size, math.ceil(span.stop * _STAGE_SCALE / size))
            for span, size in zip(self.get_window(cell), self.cell_shape, strict=True)
        )
        return [[OverviewCell(cell.stage - 1, row, column) for column in columns] for row in rows]

    def write_part(self, cell: OverviewCell, bands: Floats, counts: Sequence[int] = ()) -> PartIndex:
        """Write the part file of a cell from its values of shape (band, y, x)."""
        segments = []
        sizes = []
        first_level = cell.stage * _LEVELS_PER_STAGE
        for level in range(first_level, min(first_level + _LEVELS_PER_STAGE, len(self.levels))):
            tops, lefts = (range(0, length, TILE_SIZE) for length in bands.shape[1:])
            tiles = [
                compress_tile(band[top : top + TILE_SIZE, left : left + TILE_SIZE])
                for top, left, band in product(tops, lefts, bands)
            ]
            segments += tiles
            sizes.append(np.reshape(list(map(len, tiles)), (len(tops), len(lefts), len(bands))).tolist())
            bands = self._downsample(bands) if level + 1 < len(self.levels) else bands[:0]
        downsampled = io.BytesIO()
        np.save(downsampled, bands)
        index = PartIndex(sizes, list(counts))
        encoded_index = json.dumps(index).encode()
        segments += [downsampled.getvalue(), encoded_index, len(encoded_index).to_bytes(_UINT32_BYTES)]
        write_part_file(self._get_path(cell), segments)
        return index

    def write_overview_part(self, cell: OverviewCell) -> PartIndex:
        """Write the part file of a cell after the first stage, from the part files of its source cells."""
        blocks = [list(map(self._read_downsampled, row)) for row in self.get_source_cells(cell)]
        return self.write_part(cell, np.block(blocks))

    def verify_part(self, cell: OverviewCell) -> PartIndex | None:
        """Return the index of an earlier run's part file, or None if it is missing or corrupt."""
        content = read_part_file(self._get_path(cell))
        return None if content is None else _read_index(io.BytesIO(content))

    def collect_tile_sizes(self, parts: dict[OverviewCell, PartIndex]) -> list[Ints]:
        """Return each level's tile sizes in bytes, of shape (row, column, band)."""
        sizes = []
        for level in range(len(self.levels)):
            rows = [
                np.hstack([parts[cell].tile_sizes[level % _LEVELS_PER_STAGE] for cell in row])
                for row in self._get_cell_rows(level)
            ]
            sizes.append(np.vstack(rows))
        return sizes

    def iter_tile_rows(self, parts: dict[OverviewCell, PartIndex]) -> Iterator[bytes]:
        """Yield the compressed tiles in COG order, one tile row of one cell at a time."""
        for level in reversed(range(len(self.levels))):
            for row in self._get_cell_rows(level):
                cell_ranges = [_get_row_byte_ranges(parts[cell], level % _LEVELS_PER_STAGE) for cell in row]
                for byte_ranges in zip(*cell_ranges, strict=True):
                    yield from map(self._read_byte_range, row, byte_ranges, strict=True)

    def _read_byte_range(self, cell: OverviewCell, byte_range: tuple[int, int]) -> bytes:
        start, end = byte_range
        content: bytes = get_filesystem(self.directory).cat_file(self._get_path(cell), start=start, end=end)
        if len(content) != end - start:
            raise StoreError(f"The part file {self._get_path(cell)} is damaged. Run the job again.")
        return content

    def _get_cell_rows(self, level: int) -> list[list[OverviewCell]]:
        cells = (cell for cell in self.list_cells() if cell.stage == level // _LEVELS_PER_STAGE)
        return [list(row) for _, row in groupby(cells, lambda cell: cell.row)]

    def _downsample(self, bands: Floats) -> Floats:
        """Halve the height and width of an array of shape (band, y, x)."""
        overviews = bands[:, ::2, ::2].copy()
        for band, overview, uses_max in zip(bands, overviews, self.uses_max, strict=True):
            for top, left in ((0, 1), (1, 0), (1, 1)) if uses_max else ():
                shifted = band[top::2, left::2]
                overlap = overview[: shifted.shape[0], : shifted.shape[1]]
                np.fmax(overlap, shifted, out=overlap)
        return overviews

    def _get_path(self, cell: OverviewCell) -> str:
        return f"{self.directory}/{cell.file_name}"

    def _read_downsampled(self, cell: OverviewCell) -> Floats:
        with get_filesystem(self.directory).open(self._get_path(cell), "rb", cache_type="none") as file:
            file.seek(sum(int(np.sum(sizes)) for sizes in _read_index(file).tile_sizes))
            downsampled: Floats = np.load(io.BytesIO(file.read()))
        return downsampled


def _read_index(file: BinaryIO) -> PartIndex:
    file.seek(-2 * _UINT32_BYTES, io.SEEK_END)
    length = int.from_bytes(file.read(_UINT32_BYTES))
    file.seek(-2 * _UINT32_BYTES - length, io.SEEK_END)
    return PartIndex(*json.loads(file.read(length)))


def _get_row_byte_ranges(index: PartIndex, level: int) -> list[tuple[int, int]]:
    """Return the start and end, in a part file, of each tile row of one of its levels."""
    lengths = np.sum(index.tile_sizes[level], axis=(1, 2))
    ends = sum(int(np.sum(sizes)) for sizes in index.tile_sizes[:level]) + lengths.cumsum()
    return list(zip((ends - lengths).tolist(), ends.tolist(), strict=True))
