"""Checks that pixels have data in the bands in use, and the value scale of a model or of each other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import add

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from milmd_dask.data.inputs import Pixels, defer_inspection, sample_pixel_rows
from milmd_dask.errors import InputError
from milmd_dask.io.cubes.decoding import is_costly_to_sample
from milmd_dask.numerics.spectral.value_scale import ScaleHistogram, ValueScale, check_scales_match
from milmd_dask.parallel.blocks import Array, Window, apply_to_rows, as_rows, reduce_blocks
from milmd_dask.parallel.dask_internals import make_block_windows, mark_pixelwise
from milmd_dask.parallel.task_names import wrap_constant
from milmd_dask.types import Ints, Values

_MIN_CHECKED_PIXELS = 16  # fewer pixels may all be targets, so their scale is not checked
_PIXELS_PER_BLOCK_CHECK = 1024
_SAMPLED_BLOCK_COUNT = 16
_CONFIRMING_BLOCK_COUNT = 256  # one bright pixel can show that a dark scene has the expected scale

type _BlockCheck = Callable[[Values], None]


def check_scale(
    pixels: Pixels,
    bands: Ints,
    expected: ValueScale | None,
    reference_name: str,
    error_hint: str = "",
    *,
    defer: bool = False,
    sample: Values | None = None,
) -> Pixels:
    """Raise if one of ``bands`` has no data in ``pixels``, or if their scale differs from ``expected``.

    An edge sample decides nearly every case, and otherwise a few blocks do. If those hold no data, ``sample``
    (pixel, band) decides, which a caller has from its own pass. With ``defer``, the check runs when the
    returned pixels are computed if they are a user's Dask array, or if those blocks hold no data.
    """
    if not math.prod(pixels.data.shape[:-1]) >= _MIN_CHECKED_PIXELS:  # a lazy frame's length is NaN
        return pixels
    if expected and (np.isnan(expected.median) or not dask.config.get("milmd.check_scale", True)):
        expected = None
    check = partial(_check_scene, bands, expected, reference_name, error_hint)
    has_edge_sample = pixels.raw_cube and pixels.raw_cube.edge_sample
    if defer and is_costly_to_sample(pixels.data) and not has_edge_sample:
        return _check_blocks(*defer_inspection(pixels, check))
    if (check_block := check(pixels)) is None or expected is None:
        return pixels
    if sample is not None:
        check_scales_match(ValueScale.from_rows(sample), expected, reference_name)
        return pixels
    return _check_blocks(pixels, wrap_constant(check_block))


def check_same_scale(scenes: Sequence[Pixels], bands: Sequence[Ints], titles: Sequence[str]) -> None:
    """Raise if ``scenes`` that are fitted together differ in scale. ``bands`` has one array per scene."""
    if len(scenes) < 2 or not dask.config.get("milmd.check_scale", True):
        return
    sampled = {
        index: ValueScale.from_rows(sample_pixel_rows(scene, bands[index]))
        for index, scene in enumerate(scenes)
        if math.prod(scene.data.shape[:-1]) >= _MIN_CHECKED_PIXELS
    }
    indices = [index for index, scale in sampled.items() if not np.isnan(scale.median)]

    @cache
    def measure_scale(index: int) -> ValueScale:
        return _compute_histogram(scenes[index].data, bands[index], _CONFIRMING_BLOCK_COUNT).value_scale

    for index in indices[1:]:
        if not sampled[index].is_close_to(sampled[first := indices[0]]):
            try:
                check_scales_match(measure_scale(index), measure_scale(first), f"those of {titles[first]}")
            except InputError as error:
                raise InputError(f"{titles[index]}: {error}") from None


def _list_sampled_blocks(data: da.Array, block_count: int) -> list[Window]:
    """Return the windows of blocks that are spread evenly over the rows, and over the columns of an image."""
    order = np.arange(block_count)
    indices = (
        ((order * 13**axis % len(order) + 0.5) * count / len(order)).astype(int).tolist()
        for axis, count in enumerate(data.numblocks)
    )
    windows = make_block_windows(data.chunks)
    return [windows[index] for index in sorted(set(zip(*indices, strict=True)))]


def _compute_histogram(data: Array, bands: Ints, max_blocks: int) -> ScaleHistogram:
    if isinstance(data, da.Array) and data.npartitions > max_blocks:
        windows = _list_sampled_blocks(data, max_blocks)
        data = da.concatenate([data[window].reshape(-1, data.shape[-1]) for window in windows])
    summarize_block = partial(apply_to_rows, partial(ScaleHistogram.from_block, bands))
    histogram: ScaleHistogram = reduce_blocks(summarize_block, add, data, label="Checking the scene")
    return histogram


def _check_scene(
    bands: Ints, expected: ValueScale | None, reference_name: str, error_hint: str, pixels: Pixels
) -> _BlockCheck | None:
    """Raise if the check fails. If no sampled pixel has a scale, return the check that each block needs."""
    rows = sample_pixel_rows(pixels, bands)
    if ValueScale.from_rows(rows).is_close_to(expected) if expected else np.isfinite(rows).any(axis=0).all():
        return None
    histogram = _compute_histogram(pixels.data, bands, _SAMPLED_BLOCK_COUNT)
    if isinstance(pixels.data, da.Array) and pixels.data.npartitions > _SAMPLED_BLOCK_COUNT:
        if not histogram.histogram.any():
            return partial(_check_block_scale, bands, expected, reference_name) if expected else None
        if not histogram.has_data.all() or (expected and expected.exceeds(histogram.value_scale)):
            histogram = _compute_histogram(pixels.data, bands, _CONFIRMING_BLOCK_COUNT)
    if histogram.has_data.any() and len(empty := bands[~histogram.has_data]):
        raise InputError(
            f"The model uses {len(empty)} band(s) that hold no data here, from index {empty[0]}. {error_hint}"
        )
    if expected:
        check_scales_match(histogram.value_scale, expected, reference_name)
    return None


def _check_block_scale(bands: Ints, expected: ValueScale, reference_name: str, block: Values) -> None:
    rows = block.reshape(-1, block.shape[-1])
    step = 1 + len(rows) // _PIXELS_PER_BLOCK_CHECK
    histogram = ScaleHistogram.from_block(bands, None, as_rows(rows[::step]))
    if histogram.histogram.sum() >= _MIN_CHECKED_PIXELS:
        check_scales_match(histogram.value_scale, expected, reference_name)


def _check_blocks(pixels: Pixels, check: Delayed) -> Pixels:
    """Return ``pixels``, with each block passed to the delayed ``check`` unless that evaluates to None."""
    axes = tuple(range(pixels.data.ndim))
    meta = np.empty((0,) * len(axes), pixels.data.dtype)
    data = da.blockwise(_apply_block_check, axes, check, None, pixels.data, axes, meta=meta, token="check")
    return replace(pixels, data=mark_pixelwise(data), raw_cube=None)


def _apply_block_check(check: _BlockCheck | None, block: Values) -> Values:
    if check:
        check(block)
    return block
