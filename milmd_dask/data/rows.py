"""Selection, stacking and packing of NumPy or Dask arrays that have one row per instance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import add, call, or_
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize

from milmd_dask.data.inputs import Pixels, match_band_indices
from milmd_dask.errors import InputError
from milmd_dask.numerics.bag_reductions import BagCounts
from milmd_dask.numerics.rows import find_finite_bands
from milmd_dask.numerics.spectral.decoding import Decoder
from milmd_dask.parallel.blocks import Array, Window, reduce_blocks
from milmd_dask.parallel.task_names import CONTENT_KEY_PREFIX, wrap_constant
from milmd_dask.parallel.windows import stack_blocks
from milmd_dask.types import Bools, Floats, Ints, Values


def stack_rows(parts: Sequence[Array], like: Array | None = None) -> Array:
    """Concatenate ``parts`` along axis 0. A lazy result has whole rows, in the row chunks of ``like``."""
    rows: Any = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if isinstance(rows, da.Array):
        row_chunks = like.chunks[0] if isinstance(like, da.Array) else rows.chunks[0]
        rows = rows.rechunk((row_chunks, *(-1,) * (rows.ndim - 1)), method="tasks")
    stacked: Array = rows
    return stacked


def map_row_blocks(
    function: Any, argument: object, rows: Array, dtype: Any, width: int | None = None
) -> Array:
    """Return ``function(argument, rows)``, blockwise if ``rows`` is lazy. It must preserve the row count."""
    if not isinstance(rows, da.Array):
        return np.asarray(function(argument, rows))
    axes = "ij"[: rows.ndim]
    meta = np.empty((0,) * rows.ndim, dtype)
    widths = None if width is None else {"j": width}
    result: da.Array = da.blockwise(
        function, axes, wrap_constant(argument), None, rows, axes, adjust_chunks=widths, meta=meta
    )
    return result


def make_lazy_codes(codes: Ints, chunks: tuple[int, ...]) -> da.Array:
    """Return ``codes`` as a Dask array, run-length encoded in the graph: a bag's rows are mostly adjacent."""
    name = f"{CONTENT_KEY_PREFIX}codes-{tokenize(codes, chunks)}"
    graph = {}
    for index, block in enumerate(np.split(codes, np.cumsum(chunks)[:-1])):
        starts = np.flatnonzero(np.diff(block, prepend=-1))
        lengths = np.diff(starts, append=len(block)).astype(np.int32)
        graph[name, index] = Task((name, index), np.repeat, block[starts], lengths)
    return da.Array(graph, name, (chunks,), codes.dtype)


def renumber_codes(codes: Array, kept: Bools) -> Array:
    """Return ``codes`` as indices into the bags for which ``kept`` is True."""
    if kept.all():
        return codes
    return map_row_blocks(np.take, np.cumsum(kept, dtype=np.int32) - 1, codes, np.int32)


def select_bag_rows(code_map: Ints, codes: Array, *arrays: Array) -> list[Array]:
    """Return the non-negative values of ``code_map[codes]``, followed by those rows of each array."""
    if isinstance(codes, np.ndarray):
        return [_select_codes(codes, code_map), *(_select_rows(rows, codes, code_map) for rows in arrays)]
    sizes = {"i": reduce_blocks(partial(_count_selected, code_map), add, codes, label="Selecting bags")}
    inputs = (codes, "i", wrap_constant(code_map), None)
    return [
        da.blockwise(_select_codes, "i", *inputs, adjust_chunks=sizes, meta=codes),
        *(
            da.blockwise(_select_rows, "ij", rows, "ij", *inputs, adjust_chunks=sizes, meta=rows)
            for rows in arrays
        ),
    ]


def _count_selected(code_map: Ints, _: Window, codes: Ints) -> tuple[int, ...]:
    return (len(_select_codes(codes, code_map)),)


def _select_rows(rows: Any, codes: Any, code_map: Ints) -> Values:
    return np.asarray(rows.compress(code_map[codes] >= 0, axis=0))


def _select_codes(codes: Any, code_map: Ints) -> Ints:
    new_codes: Ints = code_map[codes]
    return new_codes[new_codes >= 0]


def iter_bag_rows(rows: Array, codes: Array, sizes: Ints) -> Iterator[Array]:
    """Yield the rows of each bag after one pass over ``codes``. A lazy bag reads only its own blocks."""
    if isinstance(codes, np.ndarray):
        order = np.argsort(codes, kind="stable")
        yield from (rows[order[start:stop]] for start, stop in pairwise(np.cumsum([0, *sizes])))
        return
    bag_block_counts: list[dict[tuple[int, ...], int]] = [{} for _ in sizes]
    for index, block in enumerate(reduce_blocks(_count_bag_rows, add, codes, label="Finding bags")):
        for code, count in zip(block.codes.tolist(), block.counts.tolist(), strict=True):
            bag_block_counts[code][index,] = count
    arrays: Any = stack_rows([rows]), codes
    meta = np.empty((0, rows.shape[1]), rows.dtype)
    for code, counts in enumerate(bag_block_counts):
        yield stack_blocks(partial(_take_bag_rows, code), arrays, counts, meta, "bag") if counts else rows[:0]


def _count_bag_rows(_: Window, codes: Ints) -> tuple[BagCounts, ...]:
    return (BagCounts.from_codes(codes),)


def _take_bag_rows(code: int, rows: Values, codes: Ints) -> Values:
    return rows.compress(codes == code, axis=0)


def drop_row_ranges(ranges: Ints, rows: Array) -> Array:
    """Return ``rows`` without ``ranges``, an array of sorted, disjoint (start, stop) pairs."""
    if not len(ranges):
        return rows
    if not isinstance(rows, da.Array):
        return _drop_ranges_from_block(rows, ranges.ravel())
    counts: dict[tuple[int, ...], int] = {}
    bounds: dict[tuple[int, ...], Ints] = {}
    for index, (start, stop) in enumerate(pairwise(np.cumsum([0, *rows.chunks[0]]).tolist())):
        in_block = slice(np.searchsorted(ranges[:, 1], start, "right"), np.searchsorted(ranges[:, 0], stop))
        block_ranges = ranges[in_block].clip(start, stop) - start
        if count := stop - start - int(np.diff(block_ranges).sum()):
            counts[index,] = count
            bounds[index,] = block_ranges.ravel()
    meta = np.empty((0, *rows.shape[1:]), rows.dtype)
    return stack_blocks(_drop_ranges_from_block, [rows], counts, meta, "valid", bounds)


def _drop_ranges_from_block(rows: Any, bounds: Ints) -> Values:
    kept = np.repeat(np.arange(len(bounds) + 1) % 2 == 0, np.diff(bounds, prepend=0, append=len(rows)))
    return np.asarray(rows if kept.all() else rows.compress(kept, axis=0))


def scan_finite_bands(rows: Array) -> Bools:
    """Return ``find_finite_bands`` of ``rows``, which may be lazy."""
    return reduce_blocks(_find_finite_in_block, or_, rows, label="Finding bad bands")


def _find_finite_in_block(_: Window, rows: Values) -> Bools:
    return find_finite_bands(rows)


def take_bands(rows: Array, bands: Ints, invalid: Bools | None = None) -> Array:
    """Return the columns ``bands`` of ``rows``, with NaN in those where the mask ``invalid`` is True."""
    nan_bands = np.empty(0, int) if invalid is None else np.flatnonzero(invalid)
    if not len(nan_bands) and np.array_equal(bands, np.arange(rows.shape[1])):
        return rows
    dtype = np.result_type(rows.dtype, np.float32) if len(nan_bands) else rows.dtype
    return map_row_blocks(_take_block_bands, (bands, nan_bands, dtype), rows, dtype, len(bands))


def mask_bands(rows: Array, invalid: Bools) -> Array:
    """Return ``rows`` with NaN in the bands where ``invalid`` is True."""
    return take_bands(rows, np.arange(len(invalid)), invalid)


def _take_block_bands(options: tuple[Ints, Ints, np.dtype[Any]], rows: Values) -> Values:
    bands, nan_bands, dtype = options
    result = rows.take(bands, axis=1).astype(dtype, copy=False)
    if len(nan_bands):
        result[:, nan_bands] = np.nan
    return result


def match_common_bands(parts: Sequence[Pixels], names: Sequence[str]) -> tuple[Pixels, list[Ints]]:
    """Return the first part with wavelengths, else with band names, and its bands' indices in each part."""
    reference = max(parts, key=lambda part: (part.wavelengths is not None, part.columns is not None))
    band_indices = []
    for part, name in zip(parts, names, strict=True):
        try:
            band_indices.append(match_band_indices(reference, part))
        except InputError as error:
            raise InputError(f"{name} does not have the bands of the others. {error}") from error
    return reference, band_indices


@dataclass(frozen=True)
class PackedRows:
    """Instances as the integers of their source file, which take half the bytes of floats.

    Physical values are ``stored * scale + offset``. The scale of a bad band is NaN.
    """

    stored: Array  # (instance, band)
    scale: Floats
    offset: Floats

    @classmethod
    def stack(cls, parts: Sequence[Self | None], like: Array) -> Self | None:
        """Concatenate ``parts``, or return None unless all have one dtype, scale and offset in good bands."""
        packed = [part for part in parts if part is not None]
        if len(packed) < len(parts) or len({part.stored.dtype for part in packed}) > 1:
            return None
        coefficients = np.array([(part.scale, part.offset) for part in packed])
        good_bands = np.isfinite(coefficients).all(axis=(0, 1))
        if (coefficients != coefficients[0])[..., good_bands].any():
            return None
        scale, offset = coefficients[0]
        stored = stack_rows([part.stored for part in packed], like)
        return cls(stored, np.where(good_bands, scale, np.nan), offset)

    def unpack(self) -> Array:
        """Return the physical values, identical to those of the decoded cube."""
        decoder = Decoder.from_metadata(self.stored.dtype, self.scale, self.offset)
        return map_row_blocks(call, decoder, self.stored, decoder.scale.dtype)
