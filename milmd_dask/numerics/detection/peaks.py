"""Local maxima of an image."""

import numpy as np

from milmd_dask.numerics.jit import compile_ordered_kernel
from milmd_dask.types import Bools, Floats, Ints


def mark_local_maxima(radii: tuple[int, int], threshold: float, padded: Floats) -> Bools:
    """Return a mask of the pixels that reach ``threshold`` and are the maximum within ``radii`` (y, x).

    The first pixel in row-major order wins a tie, and NaN is never a maximum. ``padded`` has the shape
    (y, x, 1), with a halo of ``radii`` whose pixels only suppress others. The mask excludes the halo.
    """
    is_peak = np.zeros(np.subtract(padded.shape[:2], np.multiply(2, radii)), bool)
    _mark_peaks(np.ascontiguousarray(padded[..., 0]), radii, threshold, is_peak)
    return is_peak[..., None]


def rank_peaks(scores: Floats, rows: Ints, columns: Ints, limit: int | None) -> Ints:
    """Return the indices of the ``limit`` highest scores, descending, with ties in row-major order."""
    cutoff = -np.inf if limit is None or len(scores) <= limit else np.partition(scores, -limit)[-limit]
    top = np.flatnonzero(scores >= cutoff)
    return top[np.lexsort((columns[top], rows[top], -scores[top]))[:limit]]


@compile_ordered_kernel
def _mark_peaks(scores: Floats, radii: tuple[int, int], threshold: float, is_peak: Bools) -> None:
    top, left = radii
    for row in range(top, scores.shape[0] - top):
        for column in range(left, scores.shape[1] - left):
            is_peak[row - top, column - left] = (
                scores[row, column] >= threshold
                and _is_maximum(scores, row, column, (1, 1))  # early rejection
                and _is_maximum(scores, row, column, radii)
            )


@compile_ordered_kernel
def _is_maximum(scores: Floats, row: int, column: int, radii: tuple[int, int]) -> bool:
    score = scores[row, column]
    for i in range(row - radii[0], row + radii[0] + 1):
        for j in range(column - radii[1], column + radii[1] + 1):
            if scores[i, j] > score or (scores[i, j] == score and (i, j) < (row, column)):
                return False
    return True
