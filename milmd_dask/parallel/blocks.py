"""Blockwise maps and reductions over NumPy and Dask arrays. Reductions merge in a fixed order."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial, reduce
from itertools import zip_longest
from operator import itemgetter
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.task_spec import Alias
from numpy.typing import DTypeLike

from milmd_dask.parallel.batches import Merge, add_merge_tasks
from milmd_dask.parallel.dask_internals import make_block_windows, mark_pixelwise
from milmd_dask.parallel.execution import (
    call_with_serial_blas,
    get_local_thread_count,
    iter_in_threads,
    map_in_threads,
)
from milmd_dask.parallel.regions import BlockReduction, build_block_graph
from milmd_dask.parallel.task_names import compute_digest, make_unique_name, wrap_constant
from milmd_dask.types import Floats, Values

type Array = Values | da.Array
type Window = tuple[slice, ...]  # the slices of a block within its array

BLOCK_BYTES = 16 * 2**20

_FAN_IN = 4
_MIN_THREADED_OPERATIONS = 1e8


def map_pixels(
    function: Callable[[Values], Values],
    pixels: Array,
    dtype: DTypeLike,
    width: int | None = None,
    operations: float = 0,
) -> Array:
    """Apply ``function``, from (n, band) to (n,) or (n, width), to ``pixels`` of shape (..., band).

    The result has the input's array type. ``operations``, the cost per pixel, decides on using threads.
    """
    if isinstance(pixels, np.ndarray):
        shape = pixels.shape[:-1] if width is None else (*pixels.shape[:-1], width)
        return _map_in_memory(function, pixels, np.empty(shape, dtype), operations)
    return map_blocks(partial(_map_block_rows, function, np.dtype(dtype)), pixels, None, dtype, width)


def map_blocks(
    function: Callable[[Values, Any], Values],
    pixels: da.Array,
    mask: da.Array | None,
    dtype: DTypeLike,
    width: int | None,
) -> da.Array:
    """Apply ``function``, from a block (..., band) and its ``mask`` block (...) to (..., width or 1)."""
    axes = tuple(range(pixels.ndim))
    # The band axis is one chunk. Declaring it broadcast, not contracted, lets Dask fuse reading and scoring.
    result: da.Array = da.blockwise(
        call_with_serial_blas,
        axes,
        *(wrap_constant(function), None, pixels, axes, mask, None if mask is None else axes[:-1]),
        adjust_chunks={axes[-1]: width or 1},
        meta=np.empty((0,) * pixels.ndim, dtype),
        token="score",
    )
    if result.ndim == 3:
        mark_pixelwise(result)
    return result if width is not None else _take_lazy_column(result, 0)


def take_column(columns: Array, index: int) -> Array:
    """Return ``columns[..., index]``. Indexing a Dask array would build a task for each of its blocks."""
    return _take_lazy_column(columns, index) if isinstance(columns, da.Array) else columns[..., index]


def take_columns(columns: Array, span: slice) -> Array:
    """Return ``columns[..., span]``, like ``take_column``."""
    if not isinstance(columns, da.Array):
        return columns[..., span]
    chunks = (*columns.chunks[:-1], (len(range(columns.shape[-1])[span]),))
    meta = np.empty((0,) * columns.ndim, columns.dtype)
    return mark_pixelwise(da.map_blocks(itemgetter((..., span)), columns, chunks=chunks, meta=meta))


def _take_lazy_column(columns: da.Array, index: int) -> da.Array:
    axes = tuple(range(columns.ndim))
    meta = np.empty((0,) * len(axes[:-1]), columns.dtype)
    column: Any = da.blockwise(
        _take_block_column, axes[:-1], columns, axes, index, None, meta=meta, token="column"
    )
    return mark_pixelwise(column)


def _take_block_column(blocks: list[Values], index: int) -> Values:
    (block,) = blocks  # the last axis is one chunk
    return block[..., index]


def _map_block_rows(function: Callable[[Values], Values], dtype: DTypeLike, block: Values, _: None) -> Values:
    result = function(as_rows(block))
    return result.astype(dtype, copy=False).reshape(*block.shape[:-1], math.prod(result.shape[1:]))


def _map_in_memory(
    function: Callable[[Values], Values], pixels: Values, output: Values, operations: float
) -> Values:
    source = pixels
    target = output
    if pixels.flags.c_contiguous:
        source = as_rows(pixels)
        target = output.reshape(len(source), *output.shape[pixels.ndim - 1 :])
    elif pixels.ndim == 1:
        source = pixels[None]
        target = output[None]

    def fill_rows(rows: slice) -> None:
        target[rows] = function(as_rows(source[rows])).reshape(target[rows].shape)

    block_count = math.ceil(pixels.nbytes / BLOCK_BYTES)
    if block_count > 1 or math.prod(pixels.shape[:-1]) * operations > _MIN_THREADED_OPERATIONS:
        thread_count = get_local_thread_count()
        map_in_threads(
            fill_rows, _split_range(len(source), math.ceil(block_count / thread_count) * thread_count)
        )
    else:
        fill_rows(slice(None))
    return output


def map_elementwise(function: Callable[..., Values], *arrays: Array) -> Array:
    """Apply an inexpensive elementwise ``function`` to arrays of one shape, lazily for Dask arrays."""
    if not isinstance(arrays[0], da.Array):
        return function(*arrays)
    meta = function(*(np.empty((0,) * array.ndim, array.dtype) for array in arrays))
    return mark_pixelwise(da.map_blocks(function, *arrays, meta=meta))


def as_rows(block: Values) -> Values:
    """Return a (..., band) block as contiguous (pixel, band) rows, in a data type that numba supports."""
    rows = block.reshape(math.prod(block.shape[:-1]), block.shape[-1])
    if rows.dtype.kind == "b" or rows.dtype.char in "eg":  # numba has no half or extended precision
        return np.ascontiguousarray(rows, np.float64)
    return np.ascontiguousarray(rows, rows.dtype.newbyteorder("="))


def apply_to_rows[Summary](
    function: Callable[..., Summary], window: Window, block: Values, *others: Values
) -> Summary:
    """Return ``function(window, rows, *others)``, where ``rows`` is ``block`` in shape (pixel, band)."""
    return function(window, as_rows(block), *others)


def get_block_row_count(rows: Array) -> int:
    """Return the maximum number of rows in one block of ``rows``."""
    if isinstance(rows, da.Array):
        return int(rows.chunksize[0])
    return min(len(rows), max(1, BLOCK_BYTES // max(1, rows[:1].nbytes)))


def _split_range(length: int, slice_count: int) -> list[slice]:
    size = max(1, math.ceil(length / max(1, slice_count)))
    return [slice(start, min(start + size, length)) for start in range(0, max(1, length), size)]


def as_lazy(*arrays: Array) -> list[da.Array]:
    """Return ``arrays`` as Dask arrays with equal chunks on their leading axes."""
    lazy_arrays = [array for array in arrays if isinstance(array, da.Array)]
    chunks = lazy_arrays[0].chunks if lazy_arrays else (get_block_row_count(arrays[0]),)
    return [
        array.rechunk(_match_chunks(chunks, array.shape))
        if isinstance(array, da.Array)
        else da.from_array(array, _match_chunks(chunks, array.shape), name=False)
        for array in arrays
    ]


def _match_chunks(chunks: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Return ``chunks`` for an array of ``shape``, with one chunk on each axis whose length differs."""
    axes = zip_longest(chunks[: len(shape)], shape, fillvalue=-1)
    return tuple(sizes if isinstance(sizes, int) or sum(sizes) == length else -1 for sizes, length in axes)


def reduce_blocks[Summary](
    summarize: Callable[..., Summary],
    merge: Merge[Summary],
    *arrays: Array,
    label: str,
    summary_bytes: int = 0,
) -> Summary:
    """Merge ``summarize(window, *blocks)`` over all blocks, in an order that depends only on the chunks.

    Blocks are enlarged to ``summary_bytes``, so that the summaries never take more memory than the data.
    """
    if not any(isinstance(array, da.Array) for array in arrays):
        # Small blocks let mid-sized arrays use every core, and large ones have less overhead.
        block_bytes = min(max(int(arrays[0].nbytes) // 32, BLOCK_BYTES // 4), BLOCK_BYTES)
        return _reduce_in_memory(summarize, merge, arrays, max(block_bytes, summary_bytes))
    first, *others = as_lazy(*arrays)
    if summary_bytes > BLOCK_BYTES:
        first = first.rechunk({0: "auto"}, block_size_limit=summary_bytes, method="tasks")
    return BlockReduction(summarize, merge).run([first, *others], label, label.lower().replace(" ", "_"))


def reduce_blocks_lazily(
    summarize: Callable[..., Any] | Delayed, merge: Callable[..., Any], *arrays: Array
) -> Delayed:
    """Return a delayed ``reduce_blocks``. It reads its own copy of each block, so none waits in memory."""
    graph, leaves = build_block_graph(summarize, as_lazy(*arrays), "block")
    root = make_unique_name("reduce")
    graph[root] = Alias(root, add_merge_tasks(graph, leaves, merge))
    shared_graph = summarize.dask if isinstance(summarize, Delayed) else {}
    name = make_unique_name("own")
    new_keys = {
        key: (name, index) for index, key in enumerate(graph) if key != root and key not in shared_graph
    }
    tasks = {
        new_keys.get(key, key): task.substitute(new_keys, new_keys.get(key)) for key, task in graph.items()
    }
    return Delayed(root, tasks)


def add_tuples(left: Any, right: Any) -> Any:
    """Return the elementwise sum of two tuples, which merges two summaries."""
    return tuple(a + b for a, b in zip(left, right, strict=True))


def _reduce_in_memory[Summary](
    summarize: Callable[..., Summary],
    merge: Merge[Summary],
    arrays: Sequence[Array],
    block_bytes: int,
) -> Summary:
    def summarize_rows(rows: slice) -> Summary:
        window = (rows, *(slice(0, length) for length in arrays[0].shape[1:]))
        return summarize(window, *(array[rows] for array in arrays))

    slices = _split_range(len(arrays[0]), math.ceil(arrays[0].nbytes / block_bytes))
    if len(slices) == 1:
        return summarize_rows(slices[0])
    # The buffer limits the summaries that await merging.
    buffer_size = get_local_thread_count() * max(1, 4 * BLOCK_BYTES // block_bytes)
    with closing(iter_in_threads(summarize_rows, slices, buffer_size)) as summaries:
        return reduce(merge, summaries)


def multiply_transposed(matrix: Array, factor: Floats) -> Array:
    """Return ``matrix.T @ factor``. A Dask ``matrix`` may be chunked on both axes, and is not rechunked."""
    if isinstance(matrix, np.ndarray):
        return _multiply_in_slabs(matrix, factor)
    partial_products = da.blockwise(
        _multiply_block,
        "ijk",
        *(wrap_constant(factor), None, make_block_windows(matrix.chunks), "ij", matrix, "ij"),
        new_axes={"k": factor.shape[1]},
        adjust_chunks={"i": 1},
        align_arrays=False,
        meta=np.empty((0, 0, 0)),
        name=f"product-{compute_digest((matrix.name, factor))}",
    )
    product: da.Array = partial_products.sum(axis=0, split_every=_FAN_IN)
    return product


def _multiply_block(factor: Floats, window: Window, block: Values) -> Floats:
    return call_with_serial_blas(_multiply_in_slabs, block, factor[window[0]])[None]


def _multiply_in_slabs(matrix: Values, factor: Floats) -> Floats:
    """Multiply a range of columns at a time, so that the whole matrix is never cast to float64."""
    width = max(1024, BLOCK_BYTES // (8 * len(matrix)))
    starts = range(0, max(1, matrix.shape[1]), width)
    return np.ascontiguousarray(
        np.hstack([factor.T @ matrix[:, start : start + width] for start in starts]).T
    )
