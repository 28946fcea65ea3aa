"""Combinations addressed by lexicographic rank, so that a task can enumerate any range of them."""

from math import comb

import numpy as np

from milmd_dask.numerics.jit import compile_kernel
from milmd_dask.types import Ints


def unrank_combinations(ranks: Ints, n: int, size: int) -> Ints:
    """Return the combinations of ``range(n)`` with these zero-based ranks, of shape (..., size).

    The rank counted from the end is ``sum_i comb(n - 1 - k_i, size - i)``, which is inverted greedily.
    """
    total = comb(n, size)
    dtype = np.int64 if total <= np.iinfo(np.int64).max else object
    remainders = total - 1 - ranks.astype(dtype).ravel()
    members = np.empty((ranks.size, size), np.int64)
    for position in range(size):
        counts = np.array([min(total, comb(offset, size - position)) for offset in range(n)], dtype)
        offsets = np.searchsorted(counts, remainders, side="right") - 1
        members[:, position] = n - 1 - offsets
        remainders = remainders - counts[offsets]
    return members.reshape(*ranks.shape, size)


def list_combinations(start: int, stop: int, n: int, size: int) -> Ints:
    """Return the combinations with ranks in ``[start, stop)``, of shape (stop - start, size)."""
    return _enumerate_from(unrank_combinations(np.array(start), n, size).astype(np.int32), n, stop - start)


@compile_kernel
def _enumerate_from(first: Ints, n: int, count: int) -> Ints:
    size = len(first)
    rows = np.empty((count, size), np.int32)
    for i in range(size):
        rows[0, i] = first[i]
    for row in range(1, count):
        pivot = size - 1
        while rows[row - 1, pivot] == n - size + pivot:
            pivot -= 1
        for i in range(size):
            rows[row, i] = rows[row - 1, i] if i < pivot else rows[row - 1, pivot] + 1 + i - pivot
    return rows
