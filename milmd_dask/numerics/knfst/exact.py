"""One exact null-space model: its fit with leave-one-group-out results, and the projection of new samples."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from milmd_dask.numerics.connected_components import find_linked_groups
from milmd_dask.numerics.knfst import null_space
from milmd_dask.numerics.knfst.kernels import Kernel
from milmd_dask.types import Floats, Ints

# The built-in ``map``, or an equivalent that runs on threads.
type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

NO_GROUP = 0

_TILE_ROWS = 256
_SCORING_TILE_ROWS = 512  # BLAS packs the training samples once per tile
_STRIP_BYTES = 2**19  # of a tile, which stay in the L2 cache between the steps that follow the product
_DUPLICATE_SEARCH_NEIGHBOURS = 96  # per sample; the farther half gives the intrinsic dimension
_MIN_GAP_SIGNIFICANCE = np.log(1000)  # the negative log probability of a gap between neighbour distances
_MIN_LOG_GAP = np.log(1.25)


@dataclass(frozen=True)
class ReferenceSet:
    """Training samples prepared for a kernel. The first ``artificial_count`` never count as neighbours."""

    kernel: Kernel
    table: Floats  # one row per sample, so that selecting samples is fast
    offsets: Floats | None
    artificial_count: int = 0

    @classmethod
    def from_points(
        cls, kernel: Kernel, points: Floats, artificial_count: int = 0, dtype: str = "float64"
    ) -> Self:
        table = np.ascontiguousarray(kernel.prepare_columns(points).T, dtype)
        return cls(kernel, table, kernel.compute_column_offsets(points), artificial_count)

    def select(self, indices: Ints, artificial_count: int) -> Self:
        offsets = None if self.offsets is None else self.offsets[indices]
        return type(self)(self.kernel, self.table.take(indices, axis=0), offsets, artificial_count)

    def compute_similarities(self, tile: Floats) -> Floats:
        """Return the real samples' columns of a filled tile, offset so that the nearest is the highest."""
        real = np.s_[..., self.artificial_count :]
        return tile[real] if self.offsets is None else tile[real] - self.offsets[real]

    def to_distances(self, rows: Floats, similarities: Floats) -> Floats:
        """Convert ``similarities`` of shape (..., row) to non-negative distances."""
        distances = self.kernel.to_distances(rows, similarities.astype(np.float64))
        return np.maximum(np.broadcast_to(distances, similarities.shape), 0)

    def project(self, rows: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return the kernel values of ``rows`` times ``weights``, and their nearest-neighbour distances."""
        dtype = self.table.dtype
        rows = rows.astype(dtype, copy=False)
        buffer = np.empty((min(_SCORING_TILE_ROWS, len(rows)), len(self.table)), dtype)
        projections = np.empty((len(rows), weights.shape[1]), dtype)
        max_similarities = np.empty(len(rows), dtype)
        weights = np.asfortranarray(weights)
        strip_rows = max(1, _STRIP_BYTES // (len(self.table) * dtype.itemsize))
        for part in _slice_tiles(0, len(rows), _SCORING_TILE_ROWS):
            tile = buffer[: part.stop - part.start]
            self.kernel.fill_tile(rows[part], self.table.T, tile)
            for strip in _slice_tiles(0, len(tile), strip_rows):
                max_similarities[part][strip] = self.compute_similarities(tile[strip]).max(axis=1)
                self.kernel.finalize_tile(tile[strip])
                np.matmul(tile[strip], weights, out=projections[part][strip])
        return projections, self.to_distances(rows, max_similarities)


@dataclass(frozen=True)
class ExactFit:
    """A model's weights, and the leave-one-group-out results of its last samples."""

    weights: Floats  # (sample, class)
    classes: Ints  # the predicted class
    distances: Floats  # to the nearest class, in the null space
    neighbour_distances: Floats  # to the nearest sample of another group


def fit_exact_model(
    reference: ReferenceSet,
    rows: Floats,
    classes: Ints,
    groups: Ints,
    ridge: float,
    left_out_count: int,
    map_function: MapFunction = map,
) -> ExactFit:
    """Fit ``rows``, the samples of ``reference``, and cross-validate the last ``left_out_count`` of them.

    Every class index must occur in ``classes``. An artificial class has the highest index.
    """
    kernel = reference.kernel
    matrix = np.empty((len(rows), len(rows)))
    first_left_out = len(rows) - left_out_count
    tiles = _slice_tiles(0, len(rows))
    list(map_function(lambda part: kernel.fill_tile(rows[part], reference.table.T, matrix[part]), tiles))
    groups = _group_near_duplicates(reference, rows, matrix, classes, groups, first_left_out)

    def measure_other_groups(part: slice) -> Floats:
        is_other = groups[part, None] != groups[reference.artificial_count :]
        similarities = np.where(is_other, reference.compute_similarities(matrix[part]), -np.inf)
        return reference.to_distances(rows[part], similarities.max(axis=1))

    distances_by_tile = map_function(measure_other_groups, _slice_tiles(first_left_out, len(rows)))
    neighbour_distances = np.concatenate([np.empty(0), *distances_by_tile])
    list(map_function(lambda part: kernel.finalize_tile(matrix[part]), tiles))
    factor = null_space.factorise_kernel_matrix(matrix, ridge)
    weights = null_space.solve_class_weights(factor, classes)
    projections = weights[:0]
    if left_out_count:
        projections = null_space.project_left_out(factor, weights, classes, groups, left_out_count)
    gains = null_space.compute_class_gains(classes[reference.artificial_count :])
    return ExactFit(weights, *null_space.find_nearest_class(projections, gains), neighbour_distances)


def _group_near_duplicates(
    reference: ReferenceSet, rows: Floats, matrix: Floats, classes: Ints, groups: Ints, start: int
) -> Ints:
    """Return groups numbered from 0. From row ``start`` on, ungrouped samples join their near-duplicates."""
    _, first_members, codes = np.unique(groups, return_index=True, return_inverse=True)
    grouped = np.flatnonzero(groups != NO_GROUP)
    ungrouped = start + np.flatnonzero(groups[start:] == NO_GROUP)
    links = [np.stack([grouped, first_members[codes[grouped]]])]
    count = min(_DUPLICATE_SEARCH_NEIGHBOURS + 1, len(rows) - reference.artificial_count)
    if len(ungrouped):
        highest = np.empty((len(ungrouped), count))
        for part in _slice_tiles(0, len(ungrouped)):
            similarities = reference.compute_similarities(matrix[ungrouped[part]])
            highest[part] = np.partition(similarities, -count, axis=1)[:, -count:]
        highest = np.sort(highest, axis=1)[:, ::-1]  # column 0 is the sample itself
        squared_distances = reference.to_distances(rows[ungrouped], highest[:, 1:].T).T
        duplicate_counts = _count_near_duplicates(squared_distances, np.bincount(classes)[classes[ungrouped]])
        for index in np.flatnonzero(duplicate_counts):
            similarities = reference.compute_similarities(matrix[ungrouped[index]])
            duplicates = np.flatnonzero(similarities >= highest[index, duplicate_counts[index]])
            duplicates += reference.artificial_count
            links.append(np.stack([np.full(len(duplicates), ungrouped[index]), duplicates]))
    return find_linked_groups(len(rows), np.hstack(links))[1]


def _count_near_duplicates(squared_distances: Floats, class_sizes: Ints) -> Ints:
    """Return each sample's number of near-duplicates, from ascending (sample, neighbour) squared distances.

    In m dimensions, the next neighbour is r times as far as the previous one with probability at most r^-m.
    A far less probable gap ends the duplicates. With the sample, they make up at most half of its class.
    """
    sample_count, neighbour_count = squared_distances.shape
    if neighbour_count < 3:
        return np.zeros(sample_count, np.int64)
    log_distances = np.log(np.maximum(squared_distances, 1e-12 * squared_distances[:, -1:] + 1e-300)) / 2
    gaps = np.diff(log_distances, axis=1)
    ranks = np.arange(1, neighbour_count)
    # Hill's estimator: the k-th gap has the mean 1 / (k m).
    inverse_dimension = np.median((gaps * ranks)[:, neighbour_count // 2 :].mean(axis=1))
    is_boundary = gaps > max(_MIN_GAP_SIGNIFICANCE * inverse_dimension, _MIN_LOG_GAP)
    return np.asarray((ranks * (is_boundary & (2 * (ranks + 1) <= class_sizes[:, None]))).max(axis=1))


def _slice_tiles(start: int, stop: int, size: int = _TILE_ROWS) -> list[slice]:
    return [slice(offset, min(offset + size, stop)) for offset in range(start, stop, size)]
