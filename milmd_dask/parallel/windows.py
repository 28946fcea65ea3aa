"""Maps over spatial windows of an image, with results that do not depend on its chunks."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from operator import call
from typing import Any

import dask.array as da
import numpy as np
from dask.array.api import normalize_chunks
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from numpy.typing import DTypeLike

from milmd_dask.parallel.blocks import BLOCK_BYTES, Array, Window
from milmd_dask.parallel.dask_internals import Crop, OnDemandLayer, crop_inputs, make_block_windows
from milmd_dask.parallel.execution import call_with_serial_blas, get_local_thread_count, map_in_threads
from milmd_dask.parallel.task_names import compute_digest, wrap_constant
from milmd_dask.types import Floats, Values

type Chunks = tuple[tuple[int, ...], ...]
type Margins = tuple[int, int]  # of rows and of columns
type Overlap = tuple[slice, slice]  # along one axis: a slice of a block, and its slice of the padded window

_MIN_MERGED_CHUNKS = 64  # so many tasks can write concurrently
_MAX_MERGED_BLOCKS = 16


def list_chunk_windows(chunks: Chunks) -> list[Window]:
    """Return the (rows, columns) slices of each block, in row-major order."""
    slices = ([slice(*bounds) for bounds in pairwise(list_edges(sizes))] for sizes in chunks[:2])
    return list(product(*slices))


def expand_window(window: Window, margins: Sequence[int], shape: Sequence[int]) -> Window:
    """Return ``window`` extended by ``margins`` on both sides of each axis, and clipped to ``shape``."""
    return tuple(
        slice(min(max(part.start - margin, 0), length), min(max(part.stop + margin, 0), length))
        for part, margin, length in zip(window, margins, shape, strict=False)
    )


def make_relative_window(window: Window, outer: Window) -> Window:
    """Return ``window`` relative to the origin of ``outer``."""
    axes = zip(window, outer, strict=True)
    return tuple(slice(part.start - origin.start, part.stop - origin.start) for part, origin in axes)


def get_window_shape(window: Window) -> tuple[int, int]:
    """Return the height and width of ``window``."""
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def list_edges(sizes: Sequence[int]) -> list[int]:
    """Return the start of each chunk, followed by the end of the last."""
    return [0, *accumulate(sizes)]


def find_overlaps(edges: list[int], start: int, stop: int) -> dict[int, Overlap]:
    """Return the overlap of the range [start, stop) with each block that it intersects, by block index."""
    first = bisect_right(edges, max(start, 0)) - 1
    last = bisect_left(edges, min(stop, edges[-1]))
    return {
        index: _intersect_ranges(edges[index], edges[index + 1], start, stop) for index in range(first, last)
    }


def _intersect_ranges(block_start: int, block_stop: int, start: int, stop: int) -> Overlap:
    low = max(block_start, start)
    high = min(block_stop, stop)
    return slice(low - block_start, high - block_start), slice(low - start, high - start)


def _make_array(
    name: str, graph: Mapping[Any, Task], inputs: list[Any], chunks: Chunks, meta: Values
) -> da.Array:
    return da.Array(HighLevelGraph.from_collections(name, graph, inputs), name, chunks, meta=meta)


class _PatchSource:
    """The block structure of an image, from which a task can assemble any window of it."""

    def __init__(self, image: da.Array) -> None:
        self._name = image.name
        self._dtype = image.dtype
        self._edges = [list_edges(sizes) for sizes in image.chunks[:2]]
        self._trailing_shape = image.shape[2:]  # in one chunk

    def make_task(
        self, key: Key | None, window: Window, margins: Margins = (0, 0)
    ) -> tuple[Task, dict[Key, Crop]]:
        """Return the task for ``window`` padded by ``margins``, and the crop that it takes of each block."""
        overlaps = [
            find_overlaps(edges, part.start - margin, part.stop + margin)
            for edges, part, margin in zip(self._edges, window, margins, strict=False)
        ]
        crops: dict[Key, Crop] = {}
        targets = []
        for index in product(*overlaps):
            source, target = zip(*map(dict.__getitem__, overlaps, index, strict=True), strict=True)
            whole = tuple(
                slice(0, edges[i + 1] - edges[i]) for edges, i in zip(self._edges, index, strict=True)
            )
            crops[self._name, *index, *(0,) * len(self._trailing_shape)] = None if source == whole else source
            targets.append(target)
        shape = *_pad_shape(get_window_shape(window), margins), *self._trailing_shape
        return Task(
            key, _assemble_patch, self._dtype, shape, any(margins), targets, *map(TaskRef, crops)
        ), crops


def _assemble_patch(
    dtype: DTypeLike, shape: tuple[int, ...], is_padded: bool, targets: list[Window], *parts: Values
) -> Values:
    """Return an array of ``shape`` with each part at its target. They cover it, or else it is NaN-padded."""
    if is_padded:  # in the memory layout of the parts, so that planar blocks stay planar
        patch = np.full_like(parts[0], np.nan, shape=shape)
    elif len(parts) == 1:
        return parts[0]
    else:
        patch = np.empty(shape, dtype)
    for target, part in zip(targets, parts, strict=True):
        patch[target] = part
    return patch


def map_patches(
    function: Callable[[Window, Any], Any],
    chunks: Chunks,
    image: da.Array | None,
    get_input_window: Callable[[Window], Window] | None,
    dtype: Any,
    label: str,
) -> da.Array:
    """Return an array whose blocks are ``function(window, image[get_input_window(window)])``.

    An input window lies within ``image``, and an empty patch is passed as None. Each task slices its patch
    from whole blocks, because a rechunk would add a task for every slice.
    """
    windows = list_chunk_windows(chunks)
    input_windows = windows if get_input_window is None else list(map(get_input_window, windows))
    constant = wrap_constant(function)
    inputs = [constant] if image is None else [constant, image]
    name = f"{label}-{compute_digest((constant.key, chunks, input_windows, getattr(image, 'name', None)))}"
    source = None if image is None else _PatchSource(image)
    graph: dict[Any, Task] = {}
    for index, window, input_window in zip(
        np.ndindex(*map(len, chunks)), windows, input_windows, strict=True
    ):
        is_empty = min(get_window_shape(input_window)) <= 0
        patch = None if source is None or is_empty else crop_inputs(*source.make_task(None, input_window))
        graph[name, *index] = Task((name, *index), call, TaskRef(constant.key), window, patch)
    return _make_array(name, graph, inputs, chunks, np.empty((0,) * len(chunks), dtype))


def rechunk_image(image: da.Array, chunks: Chunks) -> da.Array:
    """Return ``image`` in the (y, x) ``chunks`` and one chunk on other axes, with one task per block."""
    target = (*chunks[:2], *((length,) for length in image.shape[2:]))
    if image.chunks[2:] != target[2:]:
        image = image.rechunk((*image.chunks[:2], *target[2:]), method="tasks")
    return image if image.chunks == target else _map_windows(None, image, target, (0, 0), image.dtype, "cut")


def merge_chunks(
    layers: Sequence[da.Array], min_count: int = _MIN_MERGED_CHUNKS, max_bytes: int = BLOCK_BYTES
) -> list[da.Array]:
    """Return the layers of a large map in regular chunks that span several blocks, since theirs are small.

    At least ``min_count`` chunks remain, of at most ``max_bytes`` over all layers.
    The chunks depend only on the layers, so that a job resumes on any number of workers.
    """
    if len({layer.chunks[:2] for layer in layers}) != 1 or not all(layer.size > 0 for layer in layers):
        return list(layers)
    chunks = layers[0].chunks[:2]
    shape = layers[0].shape[:2]
    sizes = list(map(max, chunks))
    pixel_bytes = sum(layer.nbytes for layer in layers) / math.prod(shape)
    block_count = math.prod(map(len, chunks))
    max_factor = min(
        _MAX_MERGED_BLOCKS, block_count / min_count, max_bytes / (math.prod(sizes) * pixel_bytes)
    )
    if max_factor < 2:
        return list(layers)
    for _ in range(int(max_factor).bit_length() - 1):
        axis = min(range(len(sizes)), key=lambda axis: (sizes[axis] >= shape[axis], sizes[axis]))
        sizes[axis] *= 2
    return [rechunk_image(layer, normalize_chunks(tuple(sizes), shape)) for layer in layers]


def stack_blocks(
    function: Callable[..., Values],
    arrays: Sequence[da.Array],
    counts: Mapping[tuple[int, ...], int],
    meta: Values,
    label: str,
    extras: Mapping[tuple[int, ...], Any] | None = None,
) -> da.Array:
    """Stack ``function(*blocks[, extras[index]])``, of ``counts[index]`` rows, for each index of a block."""
    constant = wrap_constant(function)
    name = f"{label}-{compute_digest((constant.key, [array.name for array in arrays], counts, extras))}"
    graph: dict[Any, Task] = {}
    for output_index, index in enumerate(counts):
        key = (name, output_index, *(0,) * (meta.ndim - 1))
        blocks = [TaskRef((array.name, *index, *(0,) * (array.ndim - len(index)))) for array in arrays]
        graph[key] = Task(key, call, TaskRef(constant.key), *blocks, *([extras[index]] if extras else []))
    chunks = (tuple(counts.values()), *((length,) for length in meta.shape[1:]))
    return _make_array(name, graph, [constant, *arrays], chunks, meta)


def map_with_margin(
    function: Callable[[Floats], Values],
    image: Array,
    margin: int | Margins,
    dtype: DTypeLike,
    width: int,
    name: str = "neighbours",
) -> Array:
    """Apply ``function`` to each block of a (y, x, layer) float image, padded by a halo of ``margin``.

    ``function`` maps (h + 2 margin, w + 2 margin, layer) to (h, w, width). Outside the image the halo is NaN.
    The result has the input's array type. A Dask result keeps the chunks, with one task ``name`` for each.
    """
    margins = margin if isinstance(margin, tuple) else (margin, margin)
    if isinstance(image, np.ndarray):
        return _map_with_margin_in_memory(
            function, image, margins, np.empty((*image.shape[:2], width), dtype)
        )
    source: da.Array = image.rechunk({2: -1})
    return _map_windows(function, source, (*source.chunks[:2], (width,)), margins, dtype, name)


def _map_windows(
    function: Callable[[Floats], Values] | None,
    image: da.Array,
    chunks: Chunks,
    margins: Margins,
    dtype: DTypeLike,
    label: str,
) -> da.Array:
    constant = (
        None if function is None else wrap_constant(partial(_apply_to_padded, function, np.dtype(dtype)))
    )
    key = None if constant is None else constant.key
    name = f"{label}-{compute_digest((key, image.name, chunks, margins))}"
    layer = _WindowLayer(name, key, image, chunks, margins)
    inputs = [image] if constant is None else [constant, image]
    return _make_array(name, layer, inputs, chunks, np.empty((0,) * len(chunks), dtype))


class _WindowLayer(OnDemandLayer):
    """Each block is a function, or the identity, of the same window of ``image`` padded by ``margins``."""

    def __init__(
        self, name: str, function_key: Key | None, image: da.Array, chunks: Chunks, margins: Margins
    ) -> None:
        super().__init__(name, tuple(map(len, chunks)))
        self._function_key = function_key
        self._source = _PatchSource(image)
        self._windows = make_block_windows(chunks[:2])
        self._margins = margins

    def make_task(self, key: Any, crop: Crop) -> tuple[Task, dict[Key, Crop]]:
        window = self._windows[key[1:3]]
        if crop is not None:
            axes = zip(window, crop, strict=True)
            window = tuple(slice(block.start + part.start, block.start + part.stop) for block, part in axes)
        patch, crops = self._source.make_task(key, window, self._margins)
        if self._function_key is None:
            return patch, crops
        return Task(key, call, TaskRef(self._function_key), patch), {self._function_key: None, **crops}


def _pad_shape(shape: tuple[int, int], margins: Margins) -> tuple[int, int]:
    return shape[0] + 2 * margins[0], shape[1] + 2 * margins[1]


def _apply_to_padded(function: Callable[[Floats], Values], dtype: DTypeLike, padded: Floats) -> Values:
    return np.asarray(call_with_serial_blas(function, padded), dtype)


def _map_with_margin_in_memory(
    function: Callable[[Floats], Values], image: Floats, margins: Margins, output: Values
) -> Values:
    height, width = image.shape[:2]
    rows_per_block = BLOCK_BYTES // max(1, image[:1].nbytes)
    strip_height = max(4 * margins[0], 1, min(rows_per_block, math.ceil(height / get_local_thread_count())))
    columns = _intersect_ranges(0, width, -margins[1], width + margins[1])

    def fill_strip(top: int) -> None:
        bottom = min(top + strip_height, height)
        rows = _intersect_ranges(0, height, top - margins[0], bottom + margins[0])
        shape = *_pad_shape((bottom - top, width), margins), image.shape[2]
        padded = _assemble_patch(image.dtype, shape, True, [(rows[1], columns[1])], image[rows[0]])
        output[top:bottom] = function(padded)

    map_in_threads(fill_strip, range(0, height, strip_height))
    return output
