"""Operations on (pixel, band) arrays: validity masks, centring, normalisation, lookup and products."""

from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

from milmd_dask.numerics.jit import compile_kernel
from milmd_dask.types import Bools, Floats, Ints, Values


def find_band_runs(bands: Ints) -> Ints:
    """Return band indices as (start, stop) runs. A loop over a run vectorises, unlike a gather."""
    edges = [0, *(np.flatnonzero(bands[1:] - bands[:-1] != 1) + 1), len(bands)]
    return np.array([(bands[start], bands[stop - 1] + 1) for start, stop in pairwise(edges)], np.int64)


def find_finite_bands(rows: Values) -> Bools:
    """Return a mask of the bands that are finite in at least one row."""
    if len(rows) and np.isfinite(rows[len(rows) // 2]).all():
        return np.ones(rows.shape[1], bool)
    return np.asarray(np.isfinite(rows).any(axis=0))


def select_finite_rows(rows: Values) -> Values:
    """Return the rows of (pixel, band) that have no NaN or infinity."""
    return np.asarray(rows[np.isfinite(rows).all(axis=1)])


def compute_squared_distances(points: Floats, others: Floats) -> Floats:
    """Return (point, other) from one matrix product: on hundreds of features, ten times ``cdist``'s speed."""
    distances: Floats = points @ (-2 * others.T)
    distances += np.einsum("ij,ij->i", points, points)[:, None]
    distances += np.einsum("ij,ij->i", others, others)
    return distances


def find_valid_rows(rows: Values, bands: Ints) -> Bools:
    """Return a mask of the rows that are finite in all of ``bands``."""
    if rows.dtype.kind != "f" or not len(bands):
        return np.full(len(rows), len(bands) > 0)
    return _find_finite_rows(rows, find_band_runs(bands))


@compile_kernel
def _find_finite_rows(rows: Floats, runs: Ints) -> Bools:
    is_valid = np.empty(len(rows), np.bool_)
    for i in range(len(rows)):
        invalid_count = 0
        for run in range(len(runs)):
            start = np.uint64(runs[run, 0])
            for j in range(np.uint64(runs[run, 1]) - start):
                invalid_count += not abs(rows[i, start + j]) < np.inf
        is_valid[i] = invalid_count == 0
    return is_valid


@compile_kernel
def centre_and_project(
    rows: Values, runs: Ints, mean: Floats, filters: Floats, products: Floats, centred: Floats
) -> None:
    """Write ``rows[:, bands] - mean`` to ``centred`` and its float64 ``filters`` products to ``products``.

    ``runs`` is ``find_band_runs(bands)``. ``centred`` may be float32, or empty to compute only the products.
    """
    row = np.empty(len(mean))
    for i in range(len(rows)):
        offset = np.uint64(0)  # unsigned indices need no wraparound check, so the loop vectorises
        for run in range(len(runs)):
            start = np.uint64(runs[run, 0])
            length = np.uint64(runs[run, 1] - runs[run, 0])
            for j in range(length):
                row[offset + j] = rows[i, start + j] - mean[offset + j]
            offset += length
        for k in range(len(filters)):
            total = 0.0
            for band in range(len(row)):
                total += row[band] * filters[k, band]
            products[i, k] = total
        if len(centred):
            for band in range(len(row)):
                centred[i, band] = row[band]


def centre_rows(rows: Values, runs: Ints, mean: Floats, out: Floats | None = None) -> Floats:
    """Return ``rows[:, bands] - mean`` in float64, stored in the first rows of ``out`` if it is not None."""
    centred = np.empty((len(rows), len(mean))) if out is None else out[: len(rows)]
    centre_and_project(rows, runs, mean, np.empty((0, len(mean))), np.empty((0, 0)), centred)
    return centred


def normalise_rows(rows: Floats, dtype: DTypeLike | None = None) -> Floats:
    """Return the rows scaled to unit norm. A zero row stays zero."""
    norms = np.sqrt(np.einsum("...i,...i->...", rows, rows))[..., None]
    out = None if dtype is None else np.empty(rows.shape, dtype)
    return np.asarray(np.divide(rows, np.where(norms > 0, norms, 1), out=out))


def find_first_occurrences(rows: Floats) -> Ints:
    """Return for each row the index of the first row that equals it."""
    canonical = np.ascontiguousarray(rows + 0.0)  # -0 becomes 0
    keys = canonical.view(f"V{canonical[0].nbytes}").ravel()  # much faster than np.unique(axis=0)
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def take_block_rows(indices: Ints, window: tuple[slice, ...], block: Values) -> list[Floats]:
    """Return one block's rows at the sorted global ``indices``, in float64, in a list that ``+`` extends."""
    start, stop = np.searchsorted(indices, [window[0].start, window[0].stop])
    return [np.asarray(block[indices[start:stop] - window[0].start], np.float64)]
