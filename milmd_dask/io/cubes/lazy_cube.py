"""Open an array in a file as a Dask array of shape (y, x, band), chunked to suit its storage layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from milmd_dask.io.cubes.axes import CUBE_AXES, AxisRoles, FileVariable
from milmd_dask.io.files.lazy import ArraySource, choose_pixel_chunks
from milmd_dask.io.files.windows import choose_read_chunks, make_lazy_file_array
from milmd_dask.parallel.blocks import BLOCK_BYTES, Window
from milmd_dask.parallel.task_names import is_content_addressed
from milmd_dask.types import Values

MAX_WHOLE_READ_BYTES = 2**30  # per task, for formats without windowed reads

_MAX_TILE_BYTES = 16 * BLOCK_BYTES  # the largest tile, other than a whole image, that one task reads


@dataclass(frozen=True)
class _ReorderedArray:
    """``source``, whose axes have the roles ``layout``, read as (y, x, band)."""

    source: ArraySource
    layout: AxisRoles
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, window: Window) -> Values:
        spans = dict(zip(CUBE_AXES, window, strict=True))
        file_window = []
        lengths = {"band": 1}
        crops = dict.fromkeys(CUBE_AXES, slice(None))
        for roles in self.layout.roles:
            span = spans[roles[0]] if roles else slice(0, 1)
            step = math.prod(self.layout.sizes[role] for role in roles[1:])
            file_window.append(slice(span.start * step, span.stop * step))
            lengths |= zip(roles, (span.stop - span.start, step), strict=False)
            crops |= {role: spans[role] for role in roles[1:]}  # a flattened axis is read in whole lines
        order = [*dict.fromkeys([*self.layout.order, "band"])]
        block = self.source[tuple(file_window)].reshape([lengths[role] for role in order])
        return block.transpose([*map(order.index, CUBE_AXES)])[tuple(crops.values())]


def open_variable(
    location: str, image: FileVariable, layout: AxisRoles, token: str | None, by_row: bool = False
) -> da.Array:
    """Return ``image`` as (y, x, band). With ``by_row``, a chunk is one row if the file allows it."""
    shape = tuple(layout.sizes[role] for role in CUBE_AXES)
    source = _ReorderedArray(image.source, layout, shape, image.source.dtype)
    tile_shape = _get_tile_shape(image, layout)
    array_key = image.name, source.dtype, layout
    if by_row and tile_shape[0] == 1:
        chunks = choose_read_chunks(shape, source.dtype, tile_shape)
        return make_lazy_file_array(location, source, (1, *chunks[1:]), token, array_key)
    return create_lazy_cube(location, source, tile_shape, token, array_key)


def create_lazy_cube(
    location: str, source: ArraySource, tile_shape: Sequence[int], token: str | None, array_key: object = ""
) -> da.Array:
    """Return a Dask array over ``source`` (y, x, band). A tile of several blocks is read once, then split."""
    height, width = map(min, tile_shape, source.shape[:2], strict=True)
    tile = height, width, source.shape[2]
    tile_bytes = math.prod(tile) * source.dtype.itemsize
    max_bytes = MAX_WHOLE_READ_BYTES if tile == source.shape else _MAX_TILE_BYTES
    chunks = choose_read_chunks(source.shape, source.dtype, (height, width))
    if height == 1 or math.prod(tile) <= math.prod(chunks) or tile_bytes > max_bytes:
        return make_lazy_file_array(location, source, chunks, token, array_key)
    part_count = 2 ** math.ceil(math.log2(height / choose_pixel_chunks(tile, source.dtype)[0]))
    tiles = make_lazy_file_array(location, source, tile, token, array_key)
    blocks: da.Array = tiles.rechunk({0: math.ceil(height / part_count)}, method="tasks")
    return blocks


def open_layer(location: str, layer: FileVariable, cube: da.Array, transpose: bool = False) -> da.Array:
    """Return ``layer`` (y, x), or (x, y) with ``transpose``, chunked like the ``cube`` of the same file."""
    chunks: Any = cube.chunks[1::-1] if transpose else cube.chunks[:2]
    token = cube.name if is_content_addressed(cube) else None
    array = make_lazy_file_array(location, layer.source, chunks, token, layer.name)
    return array.T if transpose else array


def rechunk_pixels(array: da.Array) -> da.Array:
    """Return ``array`` in blocks of whole spectra and of the usual size, aligned with its chunks."""
    blocks: da.Array = array.rechunk(
        choose_pixel_chunks(array.shape, array.dtype, array.chunksize), method="tasks"
    )
    return blocks


def _get_tile_shape(image: FileVariable, layout: AxisRoles) -> tuple[int, int]:
    """Return the (rows, columns) of the unit that is cheapest to read."""
    if image.chunks == image.shape:
        return layout.sizes["y"], layout.sizes["x"]
    y = layout.find_axis("y")
    x = layout.find_axis("x")
    if image.chunks and y is not None and x is not None:
        return image.chunks[y], image.chunks[x]
    slower_role = next(role for role in layout.order if role != "band")
    is_row_major = (slower_role == "y") != (image.column_major and y is not None)
    if is_row_major:
        return 1, layout.sizes["x"]
    if y is None:  # a flattened pixel axis is read in whole columns
        return layout.sizes["y"], 1
    # Long columns are split; otherwise one row of chunks would be the whole scene.
    row_bytes = layout.sizes["x"] * layout.sizes["band"] * image.source.dtype.itemsize
    return math.ceil(MAX_WHOLE_READ_BYTES / 2 / max(1, row_bytes)), 1
