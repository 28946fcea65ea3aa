"""Compute the cells of a GeoTIFF map, and write their part files.

A cube's blocks are not aligned with the cells. Region tasks therefore stage the bands of a lazy map, and
further tasks compress them, so that no block is scored twice and no pixel passes between workers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import and_, attrgetter
from typing import Any, Self

import dask.array as da
import numpy as np

from milmd_dask.io.files.paths import get_filesystem
from milmd_dask.io.geo.swath_lookup import SwathLookup
from milmd_dask.io.maps.metadata import count_scores
from milmd_dask.io.maps.part_files import StagedBands
from milmd_dask.io.maps.pyramid import OverviewCell, PartIndex, Pyramid
from milmd_dask.io.maps.schema import NODATA_CODE
from milmd_dask.parallel.batches import map_in_batches
from milmd_dask.parallel.blocks import Array, Window, as_lazy
from milmd_dask.parallel.execution import map_in_threads
from milmd_dask.parallel.progress import log_status
from milmd_dask.parallel.regions import BlockReduction
from milmd_dask.parallel.windows import list_edges, merge_chunks
from milmd_dask.types import Floats, Ints, Values

type _ReadBands = Callable[[Window], list[Values]]


@dataclass(frozen=True)
class _CellSource:
    """The window of the map that a cell reads and, for a swath, each output pixel's index in that window."""

    window: Window
    indices: tuple[Ints, Ints] | None = None  # rows and columns; the row is negative outside the swath

    @classmethod
    def from_window(cls, window: Window, lookup: SwathLookup | None) -> Self:
        if lookup is None:
            return cls(window)
        rows = lookup.rows[window]
        columns = lookup.columns[window]
        is_valid = (rows >= 0) & (columns >= 0)
        row_span, column_span = (
            slice(int(axis[is_valid].min()), int(axis[is_valid].max()) + 1) if is_valid.any() else slice(0, 1)
            for axis in (rows, columns)
        )
        indices = np.where(is_valid, rows - row_span.start, -1), columns - column_span.start
        return cls((row_span, column_span), indices)


@dataclass(frozen=True)
class CellWriter:
    """Writes the part file of a full-resolution cell from the bands of the map."""

    pyramid: Pyramid
    score_bands: tuple[int, ...]
    threshold: float | None

    def __call__(self, cell: OverviewCell, source: _CellSource, read_bands: _ReadBands) -> PartIndex:
        bands = self._stack_bands(read_bands(source.window))
        if source.indices is not None:
            rows, columns = source.indices
            is_valid = rows >= 0
            swath = bands
            bands = np.full((len(swath), *is_valid.shape), np.nan, swath.dtype)
            bands[:, is_valid] = swath[:, rows[is_valid], columns[is_valid]]
        counts = np.sum([count_scores(self.threshold, bands[index]) for index in self.score_bands], axis=0)
        return self.pyramid.write_part(cell, bands, counts.tolist())

    def _stack_bands(self, bands: Sequence[Values]) -> Floats:
        """Return an array of shape (band, y, x), with NaN as no-data."""
        stack = np.stack(bands, dtype=self.pyramid.dtype)
        for target, band in zip(stack, bands, strict=True):
            if band.dtype.kind == "i":
                np.copyto(target, np.nan, where=band == NODATA_CODE)
        return stack


def write_parts(
    writer: CellWriter, bands: list[Array], lookup: SwathLookup | None
) -> dict[OverviewCell, PartIndex]:
    """Write each part file that an earlier run did not complete, and return the indexes of all."""
    pyramid = writer.pyramid
    is_lazy = any(isinstance(band, da.Array) for band in bands)
    is_resumed = is_lazy and _has_files(pyramid.directory)
    if is_resumed:
        log_status("Resuming with the parts of the GeoTIFF that an earlier run wrote.")
    read_bands = _stage_bands(pyramid, bands, is_resumed).read if is_lazy else partial(_slice_bands, bands)
    write_cell = partial(_write_cell, writer, read_bands, is_resumed)
    parts: dict[OverviewCell, PartIndex] = {}
    for stage, group in groupby(pyramid.list_cells(), attrgetter("stage")):
        cells = list(group)
        items = (
            (cell, None if stage else _CellSource.from_window(pyramid.get_window(cell), lookup))
            for cell in cells
        )
        if len(cells) == 1:
            indexes = list(map(write_cell, items))
        elif is_lazy:
            indexes = map_in_batches(write_cell, items, len(cells), "Compressing tiles")
        else:
            indexes = map_in_threads(write_cell, items)
        parts |= zip(cells, indexes, strict=True)
    return parts


def _has_files(directory: str) -> bool:
    filesystem = get_filesystem(directory)
    return bool(filesystem.exists(directory) and filesystem.ls(directory, detail=False))


def _slice_bands(bands: list[Any], window: Window) -> list[Values]:
    return [band[window] for band in bands]


def _stage_bands(pyramid: Pyramid, bands: list[Array], is_resumed: bool) -> StagedBands:
    arrays = merge_chunks(as_lazy(*bands))
    row_edges, column_edges = map(list_edges, arrays[0].chunks)
    # A block that spans several cells is split, so that each cell reads little besides its own pixels.
    column_edges = sorted({*column_edges, *range(0, column_edges[-1], pyramid.cell_shape[1])})
    staged = StagedBands(pyramid.directory, (row_edges, column_edges), tuple(band.dtype for band in bands))
    reduction = BlockReduction(staged.write, and_, staged.verify if is_resumed else None, is_ordered=False)
    reduction.run(arrays, "Writing the map", "write-map")
    return staged


def _write_cell(
    writer: CellWriter,
    read_bands: _ReadBands,
    is_resumed: bool,
    item: tuple[OverviewCell, _CellSource | None],
) -> PartIndex:
    cell, source = item
    if is_resumed and (index := writer.pyramid.verify_part(cell)) is not None:
        return index
    return writer.pyramid.write_overview_part(cell) if source is None else writer(cell, source, read_bands)
