"""Labels aligned to a scene's grid, as named regions that each have a class.

Regions are rasterized in strips of rows, so that pixels are in row-major order for any chunking.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning
from milmd_dask.parallel.blocks import BLOCK_BYTES, Array, Window
from milmd_dask.parallel.windows import Chunks, expand_window, get_window_shape, map_patches, rechunk_image
from milmd_dask.types import Bools, Ints, Values

_MAX_STRIP_PIXELS = 2**21  # processing labels takes tens of bytes per pixel
_MAX_STRIP_BYTES = 2 * BLOCK_BYTES  # a block of 16-bit integers after decoding
_MAX_PANEL_BYTES = 8 * BLOCK_BYTES


@dataclass(frozen=True)
class LazyStrips:
    """Strips that are computed when indexed: the in-memory counterpart of a Dask array of strips."""

    compute_window: Callable[[Window], Any]
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> Any:
        return self.compute_window((rows, slice(0, self.shape[1])))


# A Dask array whose blocks may be any object, or ``LazyStrips``. Block reductions accept both.
type Strips = Any


def split_into_strips(image: Array) -> Array:
    """Return ``image``, of shape (row, column, ...), with whole rows in each chunk."""
    if not isinstance(image, da.Array):
        return image
    return rechunk_image(image, _compute_strip_chunks(image, (image.shape[1],)))


def compute_panel_chunks(image: Array) -> Chunks:
    """Return chunks for strips of whole rows or, if a row of chunks is too large, of narrower panels."""
    if not isinstance(image, da.Array):
        height = max(1, min(BLOCK_BYTES // _get_pixel_bytes(image), _MAX_STRIP_PIXELS) // image.shape[1])
        return _split_evenly(len(image), height), image.shape[1:2]
    max_width = _MAX_PANEL_BYTES // (image.chunksize[0] * _get_pixel_bytes(image))
    widths = [0]
    for width in image.chunks[1]:
        if widths[-1] and widths[-1] + width > max_width:
            widths.append(0)
        widths[-1] += width
    return _compute_strip_chunks(image, tuple(widths))


def compute_label_chunks(scene: da.Array) -> Chunks:
    """Return chunks for a label raster: as wide as the panels of ``scene``, and as tall as allowed."""
    widths = compute_panel_chunks(scene)[1]
    return _split_evenly(len(scene), max(1, _MAX_STRIP_PIXELS // max(widths))), widths


def _compute_strip_chunks(image: da.Array, widths: tuple[int, ...]) -> Chunks:
    """Split row chunks without merging any, so that a strip depends on only one row of chunks."""
    max_height = max(1, min(_MAX_STRIP_BYTES // _get_pixel_bytes(image), _MAX_STRIP_PIXELS) // max(widths))
    return tuple(height for chunk in image.chunks[0] for height in _split_evenly(chunk, max_height)), widths


def _get_pixel_bytes(image: Array) -> int:
    return int(math.prod(image.shape[2:]) * image.dtype.itemsize)


def _split_evenly(length: int, max_size: int) -> tuple[int, ...]:
    count = math.ceil(length / max_size)
    return tuple((length + index) // count for index in range(count))


@dataclass(frozen=True)
class RegionPixels:
    """The labels in a window. A pixel is listed once for each region that contains it."""

    window: Window
    pixels: Ints  # flat row-major indices into the window
    regions: Ints  # the region of each entry of ``pixels``
    unmarked: Bools  # (row, column) known to be in no region

    def to_mask(self, selected: Bools) -> Bools:
        """Return a (row, column) mask of the pixels in any of the ``selected`` regions."""
        mask = np.zeros(self.unmarked.size, bool)
        mask[self.pixels[selected[self.regions]]] = True
        return mask.reshape(self.unmarked.shape)


type StripRule = Callable[[Window, RegionPixels], Any]  # takes a strip, and the labels in it and its margin
type Rasterizer = Callable[[Window, Any], RegionPixels]  # takes a window, and the layer in it and its halo


@dataclass(frozen=True)
class Regions:
    """Named regions, which may overlap. They are rasterized inside tasks, one strip at a time."""

    names: Values  # (region,)
    codes: Ints  # (region,) index into ``classes``
    classes: list[Any]  # numbers or strings
    rasterize: Rasterizer
    layer: Array | None = None  # for a label raster, the region index of each pixel
    layer_halo: tuple[int, int] = (0, 0)  # rows and columns that ``rasterize`` needs on each side
    class_names: Mapping[Any, str] = field(default_factory=dict)
    list_all_classes: Callable[[], list[Any]] = list  # includes those that occur only outside the scene
    feature_indices: Ints | None = None  # (region,) index into the points and polygons of the source
    is_review: bool = False  # the regions are detections with verdicts, and all other pixels are unknown
    zero_is_nodata: bool = False  # if so, a raster's unmarked pixels may be background or unknown
    boxes: Ints | None = None  # (box, 4) left, top, right and bottom; pixels outside all boxes are unmarked
    sample_boxes: Ints | None = None  # if the unmarked pixels are sampled, the patches that are kept

    @property
    def class_labels(self) -> list[Any]:
        """The name of each of ``classes``, or its value if it has none."""
        return [self.class_names.get(value, value) for value in self.classes]

    @property
    def is_raster(self) -> bool:
        """Whether the source is a raster, in which class 0 means unmarked and has no pixels."""
        return self.layer is not None

    def map_strips(self, rule: StripRule, scene: Array, margin: int = 0) -> Strips:
        """Apply ``rule`` lazily to each strip of ``scene``, with ``margin`` pixels of labels around it."""
        if isinstance(scene, da.Array):
            return self.map_chunks(rule, scene.chunks[:2], margin)
        return LazyStrips(partial(self.apply_rule, rule, margin, scene.shape[:2]), scene.shape)

    def map_chunks(self, rule: StripRule, chunks: Chunks, margin: int) -> da.Array:
        """Return a Dask array whose blocks are the results of ``rule`` for the strips ``chunks``."""
        shape = tuple(map(sum, chunks))
        apply_rule = partial(_apply_rule, rule, self.rasterize, margin, shape)
        layer: Any = self.layer
        find_patch = partial(self._find_patch, margin, shape)
        return map_patches(apply_rule, chunks, layer, find_patch, np.int32, "labels")

    def apply_rule(self, rule: StripRule, margin: int, shape: tuple[int, ...], window: Window) -> Any:
        """Return the result of ``rule`` for one strip of a scene of ``shape``. ``layer`` must not be lazy."""
        patch = None if self.layer is None else self.layer[self._find_patch(margin, shape, window)]
        return _apply_rule(rule, self.rasterize, margin, shape, window, patch)

    def _find_patch(self, margin: int, shape: tuple[int, ...], window: Window) -> Window:
        return expand_window(window, [halo + margin for halo in self.layer_halo], shape)


def _apply_rule(
    rule: StripRule, rasterize: Rasterizer, margin: int, shape: tuple[int, ...], window: Window, patch: Any
) -> Any:
    return rule(window, rasterize(expand_window(window, (margin, margin), shape), patch))


def crop_pixel_indices(pixels: Ints, outer: Window, inner: Window) -> tuple[Ints, Any]:
    """Convert flat indices from ``outer`` to ``inner``. Return those inside, and an indexer for them."""
    if outer == inner:
        return pixels, slice(None)
    height, width = get_window_shape(inner)
    rows, columns = np.divmod(pixels, get_window_shape(outer)[1])
    rows -= inner[0].start - outer[0].start
    columns -= inner[1].start - outer[1].start
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return (rows * width + columns)[inside], inside


def format_positions(rows: Ints, columns: Ints) -> Values:
    """Return strings such as "row 3 column 7", in a dtype no wider than their digits require."""

    def add_prefix(prefix: str, numbers: Ints) -> Values:
        unique, inverse = np.unique(numbers, return_inverse=True)
        return np.array([f"{prefix}{number}" for number in unique.tolist()], str)[inverse]

    return np.asarray(np.strings.add(add_prefix("row ", rows), add_prefix(" column ", columns)))


def warn_excluded(description: str, names: Any) -> None:
    """Warn that the items ``names`` were excluded, unless there are none."""
    if len(names):
        message = f"Left out {description} ({len(names):,}): {format_names(names)}."
        warnings.warn(message, DataWarning, stacklevel=3)
