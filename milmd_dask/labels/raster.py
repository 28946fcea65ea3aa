"""Regions from a raster of classes, in which 0 is unmarked and no-data is unknown."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np

from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.geo.projection import RADIUS_TOLERANCE, compute_metres_per_pixel, compute_pixel_radii
from milmd_dask.io.geo.regrid import find_overlap, match_array_type
from milmd_dask.labels.regions import (
    RegionPixels,
    Regions,
    compute_label_chunks,
    compute_panel_chunks,
    crop_pixel_indices,
    format_positions,
    split_into_strips,
)
from milmd_dask.numerics.scanlines import expand_runs
from milmd_dask.parallel.blocks import Array, Window, reduce_blocks
from milmd_dask.parallel.windows import get_window_shape, make_relative_window, map_patches
from milmd_dask.types import Bools, Ints, Values

_UNMARKED = -1
_UNKNOWN = -2
_MAX_CLASSES = 2**20


@dataclass(frozen=True, eq=False)
class LabelRaster:
    """Labels as an image of class numbers."""

    values: Array  # (row, column)
    grid: Grid
    nodata: float | None
    class_names: Mapping[Any, str]
    can_be_mask: bool = True  # False if the raster of another scene has several classes

    @cached_property
    def _unique_values(self) -> Values:
        return _find_unique_values(self.values)

    def list_classes(self) -> list[Any]:
        """Return the classes of the whole raster, which is read on the first call only."""
        return list(self._unique_values[~_is_nodata(self._unique_values, self.nodata)].tolist())

    @cached_property
    def is_mask(self) -> bool:
        """Whether the whole raster has only one class and no-data, which then means unmarked."""
        classes = self.list_classes()
        if not (self.can_be_mask and len(classes) == 1 and len(self._unique_values) > 1 and classes[0] > 0):
            return False
        message = "The label raster has only one class and no-data, so its no-data is treated as unmarked."
        warnings.warn(message, DataWarning, stacklevel=2)
        return True


def make_raster_regions(
    raster: LabelRaster, grid: Grid, scene: Array, radius: float, split_components: bool
) -> Regions:
    """Return a region per class, or per connected component with ``split_components``, on ``grid``."""
    overlap = find_overlap(raster.grid, grid, "The label raster")
    chunks = compute_label_chunks(scene) if isinstance(scene, da.Array) else None
    values = match_array_type(raster.values[overlap.window], chunks)
    classes, nodata_code = _find_classes(raster, values)
    encode = partial(_encode_classes, classes, raster.nodata, nodata_code)
    if isinstance(values, da.Array):
        encoded: Array = map_patches(encode, compute_panel_chunks(values), values, None, np.int32, "classes")
    else:
        encoded = encode((), values)
    layer = overlap.resample(encoded, chunks, _UNKNOWN, keep_small_regions=True)
    class_numbers = [int(value) for value in classes]
    names = np.array([raster.class_names.get(value, f"class {value}") for value in class_numbers], str)
    codes: Ints = np.arange(len(classes))
    if split_components:
        from milmd_dask.labels.components import label_raster_components

        layer, first_pixels, codes = label_raster_components(split_into_strips(layer))
        positions = format_positions(*np.divmod(first_pixels, grid.shape[1]))
        names = np.strings.add(np.strings.add(names, " at ")[codes], positions)
    disc = _make_disc(grid, radius)
    return Regions(
        names,
        codes,
        class_numbers,
        partial(_rasterize_layer, disc),
        layer,
        (disc.shape[0] // 2, disc.shape[1] // 2),
        raster.class_names,
        list_all_classes=raster.list_classes,
        zero_is_nodata=raster.nodata == 0,
    )


def make_unknown_regions() -> Regions:
    """Return the regions of a scene outside the raster: none, with every pixel unknown."""
    return Regions(np.empty(0, str), np.empty(0, int), [], _rasterize_unknown)


def _rasterize_unknown(window: Window, _: None) -> RegionPixels:
    return RegionPixels(window, np.empty(0, int), np.empty(0, int), np.zeros(get_window_shape(window), bool))


def _is_nodata(values: Values, nodata: float | None) -> Bools:
    return np.asarray((values != values) if nodata is None else (values != values) | (values == nodata))


def _find_classes(raster: LabelRaster, values: Array) -> tuple[Values, int]:
    """Return the classes in ``values``, a window of ``raster``, and the code to assign to no-data."""
    unique = _find_unique_values(values)
    classes = unique[~_is_nodata(unique, raster.nodata)]
    if len(invalid := classes[~np.isfinite(classes) | (classes != np.round(classes + 0))]):
        raise InputError(f"Labels must be integer class numbers; got {invalid[0]:g}. Threshold them first.")
    can_be_mask = len(classes) < min(2, len(unique)) and raster.nodata != 0
    return classes, _UNMARKED if can_be_mask and raster.is_mask else _UNKNOWN


def _find_unique_values(values: Array) -> Values:
    return reduce_blocks(_find_unique_in_block, _merge_unique_values, values, label="Reading labels")


def _find_unique_in_block(_: Window, block: Values) -> Values:
    flat = block.ravel()
    return _merge_unique_values(flat[:1], flat[1:][flat[1:] != flat[:-1]])  # sort only one value per run


def _merge_unique_values(first: Values, second: Values) -> Values:
    if len(merged := np.union1d(first, second)) > _MAX_CLASSES:
        raise InputError(f"The labels have over {_MAX_CLASSES:,} unique values. Expected class numbers.")
    return merged


def _encode_classes(
    classes: Values, nodata: float | None, nodata_code: int, _: Window, values: Values
) -> Ints:
    """Return each pixel's index into ``classes``. 0 is unmarked, even if it is declared as no-data."""
    codes = np.full(values.shape, _UNMARKED, np.int32)
    is_marked = values != 0
    marked = values[is_marked]
    codes[is_marked] = np.where(_is_nodata(marked, nodata), nodata_code, np.searchsorted(classes, marked))
    return codes


def _make_disc(grid: Grid, radius: float) -> Bools:
    """Return the structuring element of the pixels whose centres are within ``radius`` of the middle."""
    if not radius:
        return np.ones((1, 1), bool)
    scale = compute_metres_per_pixel(grid)[0]
    half_width, half_height = np.minimum(compute_pixel_radii(scale, radius), grid.shape[::-1]).astype(int)
    rows, columns = np.mgrid[-half_height : half_height + 1, -half_width : half_width + 1]
    return np.asarray(np.hypot(*np.tensordot(scale, [columns, rows], 1)) <= radius * RADIUS_TOLERANCE)


def _rasterize_layer(disc: Bools, window: Window, codes: Ints) -> RegionPixels:
    """Return the regions in ``window``, dilated by ``disc``. ``codes`` covers the window and its halo."""
    origin = [max(0, part.start - side // 2) for part, side in zip(window, disc.shape, strict=True)]
    patch = tuple(slice(start, start + length) for start, length in zip(origin, codes.shape, strict=True))
    inner_codes = codes[make_relative_window(window, patch)]
    unmarked = inner_codes == _UNMARKED
    if disc.size == 1:
        marked = np.flatnonzero(inner_codes >= 0)
        return RegionPixels(window, marked, inner_codes.ravel()[marked], unmarked)
    dilated, regions = _dilate_regions(codes, disc)
    pixels, inside = crop_pixel_indices(dilated, patch, window)
    unmarked.flat[pixels] = False
    return RegionPixels(window, pixels, regions[inside], unmarked)


def _dilate_regions(codes: Ints, disc: Bools) -> tuple[Ints, Ints]:
    """Return flat pixel indices and their regions after dilation by ``disc``, computed on row runs."""
    height, width = codes.shape
    changes = np.diff(codes, axis=1, prepend=_UNKNOWN, append=_UNKNOWN) != 0
    rows, starts = np.nonzero(changes[:, :-1] & (codes >= 0))
    stops = np.nonzero(changes[:, 1:] & (codes >= 0))[1] + 1
    chords = np.flatnonzero(disc.any(axis=1))
    left, right = (side[chords].argmax(axis=1) - disc.shape[1] // 2 for side in (disc, disc[:, ::-1]))
    dilated_rows = rows[:, None] + chords - len(disc) // 2
    is_inside = (dilated_rows >= 0) & (dilated_rows < height)
    runs = np.broadcast_arrays(
        codes[rows, starts, None],
        dilated_rows,
        (starts[:, None] + left).clip(0, width),
        (stops[:, None] - right).clip(0, width),
    )
    return expand_runs(np.array([values[is_inside] for values in runs], np.int64), codes.shape)
