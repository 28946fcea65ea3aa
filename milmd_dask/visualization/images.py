"""Downsampling, band selection and contrast stretching, for displaying maps and cubes of any size."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from milmd_dask.data.inputs import Pixels, as_pixels, sample_pixel_rows
from milmd_dask.io.cubes.arrays import BORDER_ATTRIBUTE
from milmd_dask.io.cubes.decoding import BORDER_NOT_CHECKED
from milmd_dask.numerics.rows import find_finite_bands
from milmd_dask.parallel.blocks import Array
from milmd_dask.types import Floats, Ints, Values

FALSE_COLOUR = (830, 660, 550)  # nanometres: near infrared, red, green

_NATURAL_COLOUR = (640, 550, 470)
_FALLBACK_BAND_FRACTIONS = np.array([0.3, 0.15, 0.08])  # false colour's position in a typical sensor
_MAX_GAP_RATIO = 3  # a line breaks at a gap wider than this multiple of the median band spacing


def pool_image(image: Array, stride: int, reducer: np.ufunc) -> Array:
    """Reduce each ``stride`` x ``stride`` cell of ``image`` to one pixel with ``reducer``.

    A cell that spans Dask chunks is reduced within each chunk first, so chunking does not affect the result.
    """
    if stride == 1:
        return image
    if not isinstance(image, da.Array):
        return _reduce_cells(reducer, [np.arange(0, length, stride) for length in image.shape], image)
    edges = [np.cumsum((0, *sizes)) for sizes in image.chunks]
    starts = [np.union1d(edge[:-1], np.arange(0, edge[-1], stride)) for edge in edges]
    chunks = [tuple(np.diff(np.searchsorted(*pair)).tolist()) for pair in zip(starts, edges, strict=True)]
    partial_cells = image.map_blocks(partial(_pool_block, reducer, stride), chunks=chunks, meta=image[:0, :0])
    cell_starts = [np.flatnonzero(start % stride == 0) for start in starts]
    shape = [(len(indices),) for indices in cell_starts]
    pooled: Array = partial_cells.rechunk(-1).map_blocks(
        partial(_reduce_cells, reducer, cell_starts), chunks=shape, dtype=image.dtype, token="pool"
    )
    return pooled


def _pool_block(reducer: np.ufunc, stride: int, block: Values, block_info: Any = None) -> Values:
    spans = block_info[0]["array-location"]
    starts = [np.union1d(np.arange(-start % stride, stop - start, stride), [0]) for start, stop in spans]
    return _reduce_cells(reducer, starts, block) if block.size else np.empty(block_info[None]["chunk-shape"])


def _reduce_cells(reducer: np.ufunc, starts: Sequence[Ints], image: Values) -> Values:
    return reducer.reduceat(reducer.reduceat(image, starts[1], axis=1), starts[0], axis=0)


def select_rgb_bands(pixels: Pixels, rgb_wavelengths: Sequence[float] = _NATURAL_COLOUR) -> Ints:
    """Return the red, green and blue band indices, skipping blank bands. An opened file is not read again."""
    is_usable = find_finite_bands(sample_pixel_rows(pixels, np.arange(pixels.n_bands))) & pixels.good_bands
    usable_bands = np.flatnonzero(is_usable if is_usable.any() else pixels.good_bands)
    if pixels.wavelengths is not None:
        nearest = usable_bands[
            np.abs(pixels.wavelengths[usable_bands, None] - rgb_wavelengths).argmin(axis=0)
        ]
        if len(set(nearest)) == 3:
            return np.asarray(nearest)
    fallback = (len(usable_bands) * _FALLBACK_BAND_FRACTIONS).astype(int)
    return usable_bands[::-1] if len(usable_bands) == 3 else usable_bands[fallback]


def extract_rgb_cube(cube: xr.DataArray) -> xr.DataArray:
    """Return the blue, green and red bands of an opened (y, x, band) cube, which are drawn like ``cube``."""
    bands = select_rgb_bands(as_pixels(cube))[::-1]
    rgb = cube.drop_vars([name for name, coord in cube.coords.items() if "band" in coord.dims])[..., bands]
    return rgb.assign_attrs({BORDER_ATTRIBUTE: BORDER_NOT_CHECKED})


def compute_stretch_limits(values: Values, low_percentile: float, high_percentile: float) -> Floats:
    """Return two percentiles of each band, shape (2, ...). The upper limit always exceeds the lower."""
    rows = values.reshape(-1, *values.shape[2:])
    rows = rows[np.isfinite(rows).reshape(len(rows), -1).all(axis=1)]
    percentiles = [low_percentile, high_percentile]
    lower, upper = np.percentile(rows, percentiles, axis=0) if len(rows) else np.zeros((2, *rows.shape[1:]))
    return np.stack([lower, np.where(upper > lower, upper, lower + np.maximum(1, np.abs(lower)))])


def apply_stretch(values: Values, limits: Floats) -> Floats:
    """Scale ``values`` linearly from ``limits`` to [0, 1], with clipping."""
    return np.asarray(np.clip((values - limits[0]) / (limits[1] - limits[0]), 0, 1))


def insert_band_gaps(positions: Values, spectra: Floats) -> tuple[Floats, Floats]:
    """Return sorted ``positions`` and ``spectra`` as (position, spectrum), with NaN at band gaps."""
    order = np.argsort(positions)
    x = positions[order].astype(float)
    y = spectra[:, order].T.astype(float)
    breaks: Any = (
        np.flatnonzero(np.diff(x) > _MAX_GAP_RATIO * np.median(np.diff(x))) + 1 if len(x) > 1 else []
    )
    return np.insert(x, breaks, np.nan), np.insert(y, breaks, np.nan, axis=0)
