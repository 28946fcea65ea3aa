"""Extraction of the spectra and positions of labelled pixels. Counting them does not read the cube."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef

from milmd_dask.data.inputs import Pixels, to_numpy
from milmd_dask.data.rows import PackedRows, map_row_blocks, mask_bands, stack_rows, take_bands
from milmd_dask.data.scene_bags import UnfilteredPixels, pack_finite_mask
from milmd_dask.errors import InputError
from milmd_dask.labels.bag_rules import BagRule, ClassRule, StripSelection
from milmd_dask.labels.regions import Regions
from milmd_dask.labels.strips import StripResults, apply_to_strips, cache_rows, collect_strips, stack_nodes
from milmd_dask.parallel.blocks import BLOCK_BYTES, Array
from milmd_dask.parallel.execution import map_in_threads
from milmd_dask.parallel.task_names import compute_digest, wrap_constant
from milmd_dask.parallel.windows import get_window_shape, rechunk_image, stack_blocks
from milmd_dask.types import Ints, Values


class _StripSummary(NamedTuple):
    key_counts: Ints  # (2, key) each key and its pixel count
    chunk_row: int
    chunk_columns: list[int]  # of the chunks that contain selected pixels


@dataclass(frozen=True)
class PixelSelection:
    """The pixels that a rule selected in one scene."""

    cube: Pixels
    strips: StripResults  # of StripSelection
    summaries: dict[int, _StripSummary]  # of the non-empty strips, by index
    keys: Ints  # sorted
    sizes: Ints  # (key,)
    ranks: Ints | None = None  # (pixel,) the index in row-major order, if the pixels are to be cached

    def map_strips(self, function: Callable[[StripSelection], Values], meta: Values) -> Array:
        """Concatenate ``function(strip)`` over the strips."""
        if isinstance(self.strips, list):
            return np.concatenate(map_in_threads(function, (self.strips[index] for index in self.summaries)))
        return self._cache(stack_blocks(function, [self.strips], self._row_counts, meta, "pixels"))

    def get_positions(self, scene_index: int) -> Array:
        """Return the (pixel, 3) scene index, row and column."""
        return self.map_strips(partial(_get_positions, scene_index), np.empty((0, 3), np.int32))

    def take_pixels(self, image: Array) -> Array:
        """Return the selected pixels of ``image``, of shape (row, column, ...). No other chunk is read."""
        meta = np.empty((0, *image.shape[2:]), image.dtype)
        if not (isinstance(self.cube.data, da.Array) and isinstance(self.strips, da.Array)):
            return self.map_strips(lambda strip: _take_pixels(strip.pixels, image[strip.window]), meta)
        source = rechunk_image(da.asarray(image), self.cube.data.chunks)
        tops, lefts = (np.cumsum([0, *sizes]) for sizes in source.chunks[:2])
        name = f"pixels-{compute_digest((self.strips.name, source.name))}"
        tasks = []
        for number, (index, (_, row, columns)) in enumerate(self.summaries.items()):
            chunks = (TaskRef((source.name, row, column, 0)[: 1 + source.ndim]) for column in columns)
            arguments = TaskRef((self.strips.name, index)), tops[row], lefts[columns], *chunks
            tasks.append(Task((name, number, 0)[: 1 + meta.ndim], _take_from_chunks, *arguments))
        return self._cache(stack_nodes(name, tasks, [self.strips, source], self._row_counts.values(), meta))

    @property
    def _row_counts(self) -> dict[tuple[int, ...], int]:
        return {(index,): int(summary.key_counts[1].sum()) for index, summary in self.summaries.items()}

    def _cache(self, rows: da.Array) -> da.Array:
        block_rows = BLOCK_BYTES // (self.cube.n_bands * self.cube.data.dtype.itemsize)
        return rows if self.ranks is None else cache_rows(rows, self.ranks, block_rows)

    @property
    def stored_bytes(self) -> int:
        """The size of the selected pixels before decoding."""
        stored = self.cube.data if self.cube.raw_cube is None else self.cube.raw_cube.stored
        return int(self.sizes.sum() * self.cube.n_bands * stored.dtype.itemsize)

    @property
    def bytes_to_read(self) -> int:
        """The approximate size of the chunks that a pass over the pixels reads; 0 if they are in memory."""
        data = self.cube.data
        if not isinstance(data, da.Array) or self.ranks is not None:
            return 0
        chunks = {(row, column) for _, row, columns in self.summaries.values() for column in columns}
        return int(data.nbytes * len(chunks) / data.npartitions)

    def with_cache(self) -> PixelSelection:
        """Return a copy whose arrays are computed once and then held in memory, in row-major order."""
        if not (isinstance(self.strips, da.Array) and self.summaries):
            return self
        return replace(self, ranks=np.argsort(np.lexsort(to_numpy(self.get_positions(0)).T[::-1])))


def select_labelled_pixels(cube: Pixels, regions: Regions, rule: BagRule | ClassRule) -> PixelSelection:
    """Apply ``rule`` to the ``regions`` of ``cube``, in the strips where it can select a pixel."""
    boxes = regions.boxes
    if rule.selects_unmarked and boxes is not None:
        boxes = None if regions.sample_boxes is None else np.concatenate([boxes, regions.sample_boxes])
    strips = apply_to_strips(rule, regions, cube.data, boxes, rule.margin)
    heights, widths = cube.data.chunks[:2] if isinstance(cube.data, da.Array) else ((), ())
    summarize = partial(_summarize_strip, np.cumsum(heights), np.cumsum(widths))
    all_summaries = collect_strips(summarize, strips, "Selecting pixels")
    summaries = {index: summary for index, summary in enumerate(all_summaries) if summary.key_counts.size}
    keys, sizes = np.hstack([np.empty((2, 0), int), *(summary.key_counts for summary in summaries.values())])
    keys, inverse = np.unique(keys, return_inverse=True)
    return PixelSelection(cube, strips, summaries, keys, np.bincount(inverse, sizes).astype(np.int64))


def _summarize_strip(row_stops: Ints, column_stops: Ints, strip: StripSelection) -> _StripSummary:
    rows, columns = strip.window
    used_columns = np.flatnonzero(np.bincount(strip.pixels % (columns.stop - columns.start))) + columns.start
    chunk_columns = np.unique(np.searchsorted(column_stops, used_columns, "right")).tolist()
    chunk_row = int(np.searchsorted(row_stops, rows.start, "right"))
    return _StripSummary(np.array(np.unique(strip.keys, return_counts=True)), chunk_row, chunk_columns)


def extract_pixels(
    selections: Sequence[PixelSelection], bands: Sequence[Ints], codes: Sequence[Ints]
) -> UnfilteredPixels:
    """Concatenate the selected pixels of all scenes, given each scene's band indices and code per key."""
    nonempty = {index: selection for index, selection in enumerate(selections) if len(selection.keys)}
    if not nonempty:
        raise InputError("No pixel is labelled.")
    scene_good_bands = {index: selections[index].cube.good_bands[bands[index]] for index in nonempty}
    good_bands = np.all(list(scene_good_bands.values()), axis=0)
    parts = []
    for index, selection in nonempty.items():
        values, packed = _extract_spectra(selection, bands[index])
        values = mask_bands(values, scene_good_bands[index] & ~good_bands)
        look_up_codes = partial(_look_up_codes, selection.keys, codes[index].astype(np.int32))
        pixel_codes = selection.map_strips(look_up_codes, np.empty(0, np.int32))
        parts.append((values, packed, pixel_codes, selection.get_positions(index)))
    value_parts, packed_parts, code_parts, position_parts = zip(*parts, strict=True)
    X = stack_rows(value_parts)
    sizes = np.bincount(np.concatenate(codes), np.concatenate([selection.sizes for selection in selections]))
    finite = None
    if any(_can_contain_nodata(selection.cube) for selection in nonempty.values()):
        finite = map_row_blocks(pack_finite_mask, None, X, np.uint8, -(-X.shape[1] // 8))
    return UnfilteredPixels(
        X,
        stack_rows(code_parts, X),
        stack_rows(position_parts, X),
        sizes.astype(np.int64),
        good_bands,
        finite,
        PackedRows.stack(packed_parts, X),
    )


def _can_contain_nodata(cube: Pixels) -> bool:
    if (source := cube.raw_cube) is None:
        return bool(cube.data.dtype.kind == "f")
    decoder = source.decoder
    masks_values = len(decoder.fills) or len(decoder.border) or np.isfinite(decoder.limits).any()
    return bool(masks_values or source.keep is not None or source.stored.dtype.kind == "f")


def _extract_spectra(selection: PixelSelection, bands: Ints) -> tuple[Array, PackedRows | None]:
    """Return physical values, decoding only the selected pixels, and those of a lazy integer cube packed."""
    cube = selection.cube
    source = cube.raw_cube
    if source is None or source.stored is cube.data or not isinstance(source.stored, da.Array):
        return take_bands(selection.take_pixels(cube.data), bands, ~cube.good_bands[bands]), None
    decoder = source.decoder
    stored = selection.take_pixels(source.stored)
    valid = None if source.keep is None else selection.take_pixels(source.keep)
    inputs = (stored, "ij", valid, None if valid is None else "i")
    meta = np.empty((0, 0), decoder.scale.dtype)
    values = take_bands(da.blockwise(call, "ij", wrap_constant(decoder), None, *inputs, meta=meta), bands)
    if stored.dtype.kind not in "iu":
        return values, None
    if valid is not None:  # masked values must not be copied into a store
        stored = da.blockwise(_zero_masked_rows, "ij", *inputs, meta=stored)
    return values, PackedRows(take_bands(stored, bands), decoder.scale[bands], decoder.offset[bands])


def _take_from_chunks(strip: StripSelection, top: int, lefts: Ints, *chunks: Values) -> Values:
    """Return the strip's pixels from ``chunks``, which start at row ``top`` and at the columns ``lefts``."""
    rows, columns = strip.window
    parts = [chunk[rows.start - top : rows.stop - top] for chunk in chunks]
    block = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    pixels = strip.pixels
    if block.shape[1] < (width := columns.stop - columns.start):
        pairs = zip(lefts - columns.start, parts, strict=True)
        present = np.concatenate([left + np.arange(part.shape[1]) for left, part in pairs])
        pixels = pixels // width * block.shape[1] + np.searchsorted(present, pixels % width)
    return _take_pixels(pixels, block)


def _take_pixels(pixels: Ints, block: Values) -> Values:
    if not block.flags.c_contiguous:  # as in BIL and BSQ files. Only the selected pixels are transposed.
        return np.ascontiguousarray(block[np.divmod(pixels, block.shape[1])])
    rows = block.reshape(-1, *block.shape[2:])
    return rows if np.array_equal(pixels, np.arange(len(rows))) else rows.take(pixels, axis=0)


def _zero_masked_rows(stored: Any, valid: Any) -> Values:
    return np.asarray(stored * valid[:, None])


def _get_positions(scene_index: int, strip: StripSelection) -> Ints:
    positions = np.full((len(strip.pixels), 3), scene_index, np.int32)
    for axis, indices in enumerate(np.divmod(strip.pixels, get_window_shape(strip.window)[1])):
        positions[:, axis + 1] = indices + strip.window[axis].start
    return positions


def _look_up_codes(keys: Ints, codes: Ints, strip: StripSelection) -> Ints:
    return codes[np.searchsorted(keys, strip.keys)]
