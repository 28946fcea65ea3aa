"""Test whether the last axis of an unlabelled 3-D array holds its bands.

Two correlations are high along the band axis only: of its lines, because spectra share much of their shape,
and of its slices, because all bands show the same scene.
"""

import numpy as np

from milmd_dask.types import Floats, Values

MAX_BANDS = 1024  # a longer axis is more likely the rows or columns

_MIN_BANDS = 3
_MIN_IMAGE_SIDE = 16
_LARGE_SIDE = 64
_TYPICAL_MAX_BANDS = 300
_MIN_MARGIN = 0.4  # by which another axis must exceed the last in the sum of both correlations
_NOISE_CORRELATION = 0.1
_MIN_NORM = 1e-12  # less is rounding error


def list_candidate_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes before the last that may hold the bands, given only the ``shape``."""
    if len(shape) != 3 or shape[0] == shape[1] or shape[2] < _MIN_IMAGE_SIDE:
        return []
    may_be_image = shape[2] >= _LARGE_SIDE or shape[1] == shape[2]
    max_lengths = (MAX_BANDS if may_be_image else shape[2], min(shape[2], MAX_BANDS))
    return [a for a in (0, 1) if _MIN_BANDS <= shape[a] <= max_lengths[a] and shape[1 - a] >= _MIN_IMAGE_SIDE]


def find_misplaced_band_axis(shape: tuple[int, ...], sample: Values) -> int | None:
    """Return the candidate axis that appears to hold the bands, or None if the last axis does.

    ``sample`` is a strided sample of the whole array, which has the given ``shape``.
    """
    values = np.where(np.isfinite(sample), sample, np.nan).astype(np.float64)
    values /= np.nanmax(np.abs(values), initial=1e-300)  # so that no square overflows
    values[(values == values[..., :1]).all(axis=2)] = np.nan  # constant lines are fill
    axes = list_candidate_axes(shape)
    lines = {axis: _compute_line_correlation(values, axis) for axis in (*axes, 2)}
    if np.isnan(lines[2]):
        return None
    residuals = _subtract_axis_means(values)
    slices = {axis: _compute_slice_correlation(residuals, axis) for axis in (*axes, 2)}
    for axis in axes:
        margin = lines[axis] + slices[axis] - lines[2] - slices[2]
        # Stripes of different materials correlate the slices along them, but not the lines.
        if margin > _MIN_MARGIN and lines[axis] > _NOISE_CORRELATION:
            return axis
    # No axis has spectral structure, as in noise or whitened data, so only a typical shape decides.
    is_square = shape[1] == shape[2] >= _LARGE_SIDE
    is_wide = max(shape[0], _LARGE_SIDE) < min(shape[1:]) and shape[2] > _TYPICAL_MAX_BANDS
    is_noise = max(lines[2], slices[2]) < _NOISE_CORRELATION
    return 0 if 0 in axes and is_noise and (is_square or is_wide) else None


def _compute_mean(values: Floats, axis: int | tuple[int, ...]) -> Floats:
    """Return the mean without NaN, keeping the dimensions. It is 0 where all values are NaN."""
    counts = np.isfinite(values).sum(axis, keepdims=True).clip(1)
    return np.asarray(np.nansum(values, axis, keepdims=True) / counts)


def _subtract_axis_means(values: Floats) -> Floats:
    for axes in ((0, 1), (0, 2), (1, 2)):
        values = values - _compute_mean(values, axes)
    return values


def _normalize_rows(rows: Floats) -> Floats:
    """Return the rows that vary, centred and of unit length, with 0 for NaN."""
    rows = np.nan_to_num(rows - _compute_mean(rows, 1))
    norms = np.linalg.norm(rows, axis=1)
    return np.asarray(rows[norms > _MIN_NORM] / norms[norms > _MIN_NORM, None])


def _compute_line_correlation(values: Floats, axis: int) -> float:
    """Return the mean correlation of all pairs of lines along ``axis``; NaN if under two lines vary."""
    lines = _normalize_rows(np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis]))
    total = lines.sum(axis=0)
    return float(total @ total / len(lines) - 1) / (len(lines) - 1) if len(lines) > 1 else np.nan


def _compute_slice_correlation(values: Floats, axis: int) -> float:
    """Return the mean squared correlation of all pairs of slices across ``axis``; 0 if under two vary."""
    slices = _normalize_rows(np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1))
    count = len(slices)
    return float(np.sum((slices @ slices.T) ** 2) / count - 1) / (count - 1) if count > 1 else 0.0
