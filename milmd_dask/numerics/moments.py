"""The mean and scatter matrix of pixels, in float64, or twice as fast in float32 where that is accurate.

Adjacent bands are so correlated that whitening would amplify float32's rounding errors to about 1e-3. So the
float32 products are those of each band's residual from its regression on the next band. If the residuals are
far from collinear, the error is small in every direction, and it stays so in any sum of such matrices.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.numerics.jit import compile_kernel
from milmd_dask.numerics.rows import find_band_runs
from milmd_dask.types import Floats, Ints, Values

_TILE_ROWS = 2048
_PILOT_ROWS = 64
_MIN_EIGENVALUE = 2e-4  # of the residuals' correlation matrix. Most real scenes have 1e-3 or more.
_MIN_EIGENVALUE_RATIO = 400  # to the measured rounding error, which bright outliers increase
_MIN_FLOAT32_PRODUCT = 1e-25  # the terms of a smaller sum may have underflowed


@dataclass(frozen=True)
class Moments:
    """Count, mean and centred scatter matrix. Adding two merges them (Chan, Golub and LeVeque, 1979)."""

    count: int
    mean: Floats
    scatter: Floats

    @classmethod
    def from_rows(cls, rows: Values, bands: Ints, allow_float32: bool = False) -> Self:
        """Return the moments of ``rows[:, bands]``, which must be finite."""
        if not len(rows):
            return cls(0, np.zeros(len(bands)), np.zeros((len(bands), len(bands))))
        # An approximate mean is enough to prevent cancellation, and saves a pass.
        pilot = rows[:: max(1, len(rows) // _PILOT_ROWS), bands].astype(np.float64)
        shift = pilot.mean(axis=0)
        sums = _sum_float32_products(rows, bands, shift, pilot - shift) if allow_float32 else None
        (total, _), products = sums or _sum_products(rows, bands, shift, np.zeros(len(bands) - 1), np.float64)
        offset = total / len(rows)
        return cls(len(rows), shift + offset, products - np.outer(total, offset))

    def __add__(self, other: Self) -> Self:
        if not (self.count and other.count):
            return self if self.count else other
        count = self.count + other.count
        delta = other.mean - self.mean
        scatter = self.scatter + other.scatter + np.outer(delta, delta * (self.count * other.count / count))
        return type(self)(count, self.mean + delta * (other.count / count), scatter)

    @property
    def covariance(self) -> Floats:
        return self.scatter / max(1, self.count - 1)


def _sum_float32_products(
    rows: Values, bands: Ints, shift: Floats, centred_pilot: Floats
) -> tuple[Floats, Floats] | None:
    """Return ``_sum_products`` without regression, computed in float32; None if it may be inaccurate."""
    from scipy.linalg import lapack

    squares = (centred_pilot**2).sum(axis=0)
    slopes = (centred_pilot[:, :-1] * centred_pilot[:, 1:]).sum(axis=0) / squares[1:].clip(1e-300)
    totals, products = _sum_products(rows, bands, shift, slopes, np.float32)
    diagonal = products.diagonal()
    is_constant = (squares == 0) & (diagonal == 0)
    error = (np.abs(diagonal - totals[1]) / totals[1].clip(1e-300)).max()
    min_eigenvalue = max(_MIN_EIGENVALUE_RATIO * error, _MIN_EIGENVALUE)
    floor = np.where(is_constant, -1, min_eigenvalue * diagonal + _MIN_FLOAT32_PRODUCT)
    if not np.isfinite(floor).all() or lapack.dpotrf((products - np.diag(floor)).T, overwrite_a=True)[1]:
        return None
    _undo_regression(slopes, products)
    return totals, products


def _sum_products(
    rows: Values, bands: Ints, shift: Floats, slopes: Floats, dtype: type
) -> tuple[Floats, Floats]:
    """Return the sums of x = ``rows[:, bands] - shift`` and of its squared residuals, and their products."""
    runs = find_band_runs(bands)
    buffer: Floats = np.empty((min(_TILE_ROWS, len(rows)), len(bands)), dtype)
    totals = np.zeros((2, len(bands)))
    products = np.zeros((len(bands), len(bands)))
    for start in range(0, len(rows), _TILE_ROWS):
        tile = buffer[: len(rows) - start]
        _fill_residuals(rows[start:], runs, shift, slopes, totals, tile)
        products += tile.T @ tile
    return totals, products


@compile_kernel
def _fill_residuals(
    rows: Values, runs: Ints, shift: Floats, slopes: Floats, totals: Floats, tile: Floats
) -> None:
    """Fill ``tile`` with the residuals of the first ``rows``, and add to the float64 ``totals``."""
    centred = np.empty(len(shift))
    for i in range(len(tile)):
        offset = np.uint64(0)  # unsigned indices need no wraparound check, so the loop vectorises
        for run in range(len(runs)):
            start = np.uint64(runs[run, 0])
            length = np.uint64(runs[run, 1] - runs[run, 0])
            for j in range(length):
                centred[offset + j] = rows[i, start + j] - shift[offset + j]
                totals[0, offset + j] += centred[offset + j]
            offset += length
        for band in range(len(slopes)):
            residual = centred[band] - slopes[band] * centred[band + 1]
            tile[i, band] = residual
            totals[1, band] += residual * residual
        tile[i, -1] = centred[-1]
        totals[1, -1] += centred[-1] ** 2


@compile_kernel
def _undo_regression(slopes: Floats, products: Floats) -> None:
    """Convert the ``products`` of the residuals to those of the bands, in place."""
    for band in range(len(slopes) - 1, -1, -1):
        for other in range(len(products)):
            products[band, other] += slopes[band] * products[band + 1, other]
    for band in range(len(slopes) - 1, -1, -1):
        for other in range(len(products)):
            products[other, band] += slopes[band] * products[other, band + 1]
