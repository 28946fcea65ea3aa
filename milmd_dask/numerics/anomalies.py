"""Anomaly scores of a pixel: against the whole scene, and against its neighbourhood.

With z a pixel's leading principal components at unit variance, and q its residual energy divided by the
scene's mean residual energy:

    global  |z|^2 + q
    local   d / (median(d) + k / 2),   d = |(z - median(z)) / s|^2 + q

k is the number of components, and s is the spread of each about its local median in the fitted scene.
Medians are separable over a square window: first down its columns, then along the row.
median(d) estimates the local clutter, and k / 2 limits the score of small variations in uniform areas.
"""

from dataclasses import dataclass

import numpy as np

from milmd_dask.numerics.jit import compile_finite_kernel, compile_kernel
from milmd_dask.numerics.projection import project_rows
from milmd_dask.numerics.rows import centre_rows, find_band_runs
from milmd_dask.types import Floats, Ints, Values

_TILE_ROWS = 1024
_LANE_COUNT = 512  # medians computed together; their working set fits in the L1 cache
_RANK_TOLERANCE = 1e-11  # relative to the largest variance
_MIN_SPREAD = 1e-4  # relative to a component's standard deviation; for noise-free synthetic scenes


def compute_principal_axes(covariance: Floats, count: int) -> tuple[Floats, Floats]:
    """Return up to ``count`` whitening principal axes as (band, component), and their variances.

    The variances have one more entry: the total variance of the remaining axes, or 0 if it is negligible.
    """
    variances, axes = (array[..., ::-1] for array in np.linalg.eigh(covariance))
    variances = variances[variances > _RANK_TOLERANCE * variances[0]]
    leading = variances[:count]
    axes = axes[:, : len(leading)]
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(leading))])  # LAPACK's are arbitrary
    return axes * signs / np.sqrt(leading), np.append(leading, variances[count:].sum())


@dataclass(frozen=True)
class ComponentProjection:
    """Maps raw rows to z and q. With a whitener as ``axes`` and no ``variances``, |z|^2 is the global RX."""

    bands: Ints
    mean: Floats
    axes: Floats
    variances: Floats | None

    def __call__(self, rows: Values) -> Floats:
        """Return z and q as float32 of shape (pixel, component + 1), with q last."""
        out = np.empty((len(rows), self.axes.shape[1] + 1), np.float32)
        for start in range(0, len(rows), _TILE_ROWS):
            tile = slice(start, start + _TILE_ROWS)
            out[tile, :-1], out[tile, -1] = self._project_tile(rows[tile])
        return out

    def compute_global_scores(self, rows: Values) -> Floats:
        """Return |z|^2 + q, of shape (pixel,)."""
        # The whitener of a full-rank background is triangular, and its product takes half the work.
        if len(self.axes) == self.axes.shape[1] and not np.triu(self.axes, 1).any():
            _, scores = project_rows(rows, self.bands, self.mean, self.axes[:0], self.axes.T)
            return np.where(np.isinf(scores), np.nan, scores)
        out = np.empty(len(rows))
        for start in range(0, len(rows), _TILE_ROWS):
            tile = slice(start, start + _TILE_ROWS)
            z, q = self._project_tile(rows[tile])
            out[tile] = np.einsum("ij,ij->i", z, z) + q
        return out

    def _project_tile(self, rows: Values) -> tuple[Floats, Floats]:
        centred = centre_rows(rows, find_band_runs(self.bands), self.mean)
        energy = np.einsum("ij,ij->i", centred, centred)
        centred[~np.isfinite(energy)] = np.nan  # infinity is also no-data
        z = centred @ self.axes
        if self.variances is None or not self.variances[-1]:
            return z, z[:, 0] * 0
        return z, np.maximum(energy - z**2 @ self.variances[:-1], 0) / self.variances[-1]


def compute_local_residuals(window: int, block: Floats) -> Floats:
    """Return z - median(z), from a block of z and q with a halo of ``window // 2``."""
    return (_trim_halo(block, window) - compute_window_medians(block, window))[..., :-1]


def estimate_spreads(residuals: Floats) -> Floats:
    """Return s from (pixel, component) ``residuals``, by their mean magnitude, which resists outliers."""
    magnitudes: Floats = np.abs(residuals).mean(axis=0, dtype=np.float64)
    return np.asarray(np.maximum(magnitudes * np.sqrt(np.pi / 2), _MIN_SPREAD))


def compute_local_distances(window: int, spreads: Floats, block: Floats) -> Floats:
    """Return d as (y, x, 1), from a block of z and q with a halo of ``window // 2``."""
    residuals = compute_local_residuals(window, block) / spreads.astype(np.float32)
    q = _trim_halo(block, window)[..., -1]
    return np.asarray((np.einsum("ijk,ijk->ij", residuals, residuals) + q)[..., None])


def compute_local_scores(window: int, component_count: int, block: Floats) -> Floats:
    """Return the local score, from a block of d with a halo of ``window // 2``."""
    clutter = compute_window_medians(block, window)
    return _trim_halo(block, window) / (clutter + np.float32(component_count / 2))


def compute_window_medians(block: Floats, window: int) -> Floats:
    """Return the separable median of each layer of (y, x, layer), for pixels whose window is in the block.

    NaN is ignored. The median of an even number of values is the lower of the middle two.
    """
    height, width, depth = block.shape
    row_count = height - window + 1
    vertical = np.empty(block.size, np.float32)
    _fill_medians(np.ascontiguousarray(block, np.float32).ravel(), window, width * depth, vertical)
    medians = np.empty(row_count * width * depth, np.float32)
    _fill_medians(vertical[: len(medians)], window, depth, medians)
    return medians.reshape(row_count, width, depth)[:, : width - window + 1]


def _trim_halo(block: Floats, window: int) -> Floats:
    halo = window // 2
    return block[halo:-halo, halo:-halo]


@compile_kernel
def _fill_medians(values: Floats, window: int, stride: int, out: Floats) -> None:
    """Set ``out[i]`` to the median of ``values[i + stride * k]`` for k in range(window), where all exist.

    Missing values are replaced alternately by a very low and a very high one, which preserves the median.
    """
    sentinel = np.float32(3e38)
    rank = window // 2 + 1
    lowest = np.empty((rank, _LANE_COUNT), np.float32)
    incoming = np.empty(_LANE_COUNT, np.float32)
    substitutes = np.empty(_LANE_COUNT, np.float32)
    count = len(values) - stride * (window - 1)
    for start in range(0, count, _LANE_COUNT):
        lane_count = min(_LANE_COUNT, count - start)
        lowest[:] = sentinel
        substitutes[:] = -sentinel
        for k in range(window):
            source = values[start + k * stride :]
            for i in range(lane_count):
                is_valid = abs(source[i]) < sentinel
                incoming[i] = source[i] if is_valid else substitutes[i]
                substitutes[i] = substitutes[i] if is_valid else -substitutes[i]
            for index in range(min(k + 1, rank)):
                _compare_exchange(lowest[index], incoming, lane_count)
        medians = lowest[rank - 1]
        target = out[start:]
        for i in range(lane_count):
            target[i] = medians[i] if abs(medians[i]) < sentinel else np.nan


@compile_finite_kernel
def _compare_exchange(low: Floats, high: Floats, lane_count: int) -> None:
    for i in range(lane_count):
        low[i], high[i] = min(low[i], high[i]), max(low[i], high[i])
