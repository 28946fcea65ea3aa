"""Scoring of samples by their local models, and conversion of the scores to labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from milmd_dask.numerics.knfst.exact import ReferenceSet
from milmd_dask.numerics.knfst.metric import Embedding
from milmd_dask.numerics.knfst.null_space import compute_class_gains, find_nearest_class
from milmd_dask.numerics.knfst.region import KernelConfig, Region
from milmd_dask.numerics.knfst.routing import find_nearest_centres, group_indices
from milmd_dask.numerics.rows import find_valid_rows
from milmd_dask.types import Floats, Ints, Values

BATCH_BYTES = 2**27  # of embedded rows; large, because each local model is gathered once per batch

_EMBEDDING_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Measurements:
    """A model's raw outputs for a batch of samples."""

    embedded: Floats
    distances: Floats  # to the nearest class, in the null space
    neighbour_distances: Floats  # to the nearest training sample
    classes: Ints  # the predicted class
    values: Floats  # (sample, class): near 1 for the sample's class, else 0. No columns unless requested.


def compute_novelty_scores(distances: Floats, neighbour_distances: Floats, offset: float) -> Floats:
    """Return uncalibrated scores. The null-space distance is bounded, and can be 0 far from the data."""
    return (distances + offset) * neighbour_distances


class CellScorer(NamedTuple):
    """A local model in the precision used for scoring."""

    columns: Ints  # indices into the region's reference set
    weights: Floats
    classes: Ints  # of the columns of ``weights``; an artificial class is last
    gains: Floats


@dataclass(frozen=True)
class RegionScorer:
    """A region, embedded and converted to the precision used for scoring."""

    reference: ReferenceSet
    centres: Floats
    cells: list[CellScorer]

    @classmethod
    def from_region(cls, region: Region, config: KernelConfig, classes: Values, dtype: str) -> Self:
        sample_count = len(region.samples)
        codes = np.searchsorted(classes, region.samples.labels)
        cells = []
        for cell in region.cells:
            cell_classes, local_codes = np.unique(codes[cell.members], return_inverse=True)
            if config.has_artificial_class:
                cell_classes = np.append(cell_classes, len(classes))
            columns = config.to_column_indices(cell.members, sample_count)
            weights = cell.weights.astype(dtype, copy=False)
            cells.append(CellScorer(columns, weights, cell_classes, compute_class_gains(local_codes)))
        points = config.embed_training_rows(region.samples.rows)
        reference = ReferenceSet.from_points(config.kernel, points, len(points) - sample_count, dtype)
        return cls(reference, region.centres, cells)

    @property
    def nbytes(self) -> int:
        return self.reference.table.nbytes + sum(array.nbytes for cell in self.cells for array in cell)

    def measure(self, indices: Ints, points: Floats, out: Measurements, apply_gains: bool) -> None:
        """Fill the rows ``indices`` of ``out``, each by the model of the cell of its routing point."""
        for cell, selection in group_indices(find_nearest_centres(points, self.centres)):
            columns, weights, classes, gains = self.cells[cell]
            rows = indices[selection]
            reference = self.reference
            if len(self.cells) > 1:
                reference = reference.select(columns, len(columns) // 2 if reference.artificial_count else 0)
            values, out.neighbour_distances[rows] = reference.project(
                out.embedded.take(rows, axis=0), weights
            )
            local_codes, out.distances[rows] = find_nearest_class(values, gains)
            out.classes[rows] = classes[local_codes]
            if out.values.shape[1]:
                values = values[:, : len(gains)] * gains if apply_gains else values
                out.values[rows[:, None], classes[: values.shape[1]]] = values


class OutputSpec(NamedTuple):
    """A function from measurements to ``width`` columns, and the class values that it needs."""

    function: Callable[[Measurements], Floats]
    width: int
    value_count: int = 0
    apply_gains: bool = False  # makes the real classes' values comparable; else they are null-space points
    dtype: type = np.float64


@dataclass(frozen=True)
class NoveltyScorer:
    """Maps raw rows to the columns of ``spec``. No-data rows give NaN."""

    embedding: Embedding
    measure: Callable[[Floats, OutputSpec], Measurements]
    spec: OutputSpec
    dtype: str

    def __call__(self, rows: Values) -> Floats:
        results = np.full((len(rows), self.spec.width), np.nan)
        valid = np.flatnonzero(find_valid_rows(rows, self.embedding.bands))
        row_bytes = np.dtype(self.dtype).itemsize * (self.embedding.width + self.spec.value_count)
        batch_size = max(1, BATCH_BYTES // row_bytes)
        for start in range(0, len(valid), batch_size):
            batch = valid[start : start + batch_size]
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                outputs = self.spec.function(self.measure(self._embed_rows(rows, batch), self.spec))
            outputs[np.isnan(outputs)] = np.inf  # a valid row gives NaN only if its distance overflows
            results[batch] = outputs.reshape(len(batch), -1)
        return results

    def _embed_rows(self, rows: Values, indices: Ints) -> Floats:
        embedded = np.empty((len(indices), self.embedding.width), self.dtype)
        for start in range(0, len(indices), _EMBEDDING_BATCH_ROWS):
            part = slice(start, start + _EMBEDDING_BATCH_ROWS)
            embedded[part] = self.embedding(rows[part] if len(indices) == len(rows) else rows[indices[part]])
        return embedded


def predict_inliers(threshold: float, scores: Floats) -> Ints:
    """Return +1 for a known sample, -1 for a novel one, and 0 for no-data."""
    return (scores <= threshold).astype(np.int64) - (scores > threshold)


def assign_open_set_labels(table: Values, threshold: float, scores: Floats, classes: Floats) -> Values:
    """Return each sample's entry of ``table``, which lists the classes, then unknown, then no-data."""
    return table[np.where(scores <= threshold, classes, np.where(np.isnan(scores), -1, -2)).astype(np.intp)]
