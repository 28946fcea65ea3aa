"""Classify a whole bag from the minimum, maximum and mean of each of its features.

For tables such as molecular conformations or image segments, these are more informative than any instance.
The score is the log odds of a forest, which uses few features, plus a kernel regression, which uses all.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.numerics.bag_reductions import find_run_starts
from milmd_dask.numerics.detection.forest import Forest
from milmd_dask.numerics.detection.tail import TailDistribution
from milmd_dask.numerics.rows import compute_squared_distances, find_valid_rows
from milmd_dask.numerics.sampling import draw_stratified_order
from milmd_dask.types import Bools, Floats, Ints, Values

_MAX_ANCHORS = 500
_RIDGE = 0.3
_BAGS_PER_BATCH = 4096


@dataclass(frozen=True)
class BagSummaries:
    """Feature statistics of each bag that has valid rows. Adding two merges them."""

    codes: Ints
    maxima: Floats  # (bag, feature)
    minima: Floats
    sums: Floats
    counts: Ints

    @classmethod
    def from_rows(cls, bands: Ints, _: object, rows: Values, codes: Ints) -> Self:
        """Summarise the rows of one block that are valid in ``bands``."""
        is_valid = find_valid_rows(rows, bands)
        values = rows[is_valid].take(bands, axis=1).astype(np.float64, copy=False)
        return cls(codes[is_valid], values, values, values, np.ones(len(values), int))._reduce()

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))._reduce()

    def _reduce(self) -> Self:
        order = np.argsort(self.codes, kind="stable")
        starts = find_run_starts(self.codes[order])
        fields = zip((np.maximum, np.maximum, np.minimum, np.add, np.add), vars(self).values(), strict=True)
        return type(self)(*(ufunc.reduceat(array[order], starts) for ufunc, array in fields))

    @property
    def columns(self) -> Floats:
        """The classifier's input, of shape (3 * feature, bag)."""
        return np.vstack([self.maxima.T, -self.minima.T, self.sums.T / self.counts])


@dataclass(frozen=True)
class KernelRidge:
    """Gaussian kernel ridge regression on labels of +1 and -1, with the median distance as the bandwidth."""

    mean: Floats  # (feature,)
    scales: Floats  # (feature,) standardise each feature and divide by the bandwidth
    anchors: Floats  # (bag, feature) centred and scaled
    weights: Floats  # (bag,)

    @classmethod
    def fit(cls, rows: Floats, is_positive: Bools, seed: int) -> Self:
        selected = draw_stratified_order(is_positive.astype(int), seed)[:_MAX_ANCHORS]
        mean = rows.mean(axis=0)
        stds = rows.std(axis=0)
        scales = 1 / np.where(stds > 1e-12 * np.abs(mean), stds, np.inf)
        anchors = (rows[selected] - mean) * scales
        squares = compute_squared_distances(anchors, anchors)
        median_square = max(float(np.median(squares)), 1e-12)
        gram = np.exp(-squares / median_square) + _RIDGE * np.eye(len(anchors))
        weights = np.linalg.solve(gram, np.where(is_positive[selected], 1.0, -1.0))
        return cls(mean, scales / median_square**0.5, anchors / median_square**0.5, weights)

    def __call__(self, rows: Floats) -> Floats:
        batches = np.array_split((rows - self.mean) * self.scales, len(rows) // _BAGS_PER_BATCH + 1)
        return np.concatenate(
            [np.exp(-compute_squared_distances(batch, self.anchors)) @ self.weights for batch in batches]
        )


@dataclass(frozen=True)
class BagClassifier:
    """The forest and the regression, with their scores of held-out negative bags."""

    forest: Forest
    ridge: KernelRidge
    negative_scores: Floats  # ascending
    max_bag_size: int  # for which the scores are valid

    @classmethod
    def fit(cls, columns: Floats, is_positive: Bools, n_trees: int, seed: int) -> Self:
        """Return an uncalibrated classifier of ``BagSummaries.columns``."""
        forest = Forest.fit(columns, is_positive, n_trees, 1, seed)
        return cls(forest, KernelRidge.fit(columns.T, is_positive, seed), np.empty(0), 0)

    def __call__(self, columns: Floats) -> Floats:
        return self.forest.predict_log_odds(columns) + self.ridge(columns.T)

    @property
    def tail(self) -> TailDistribution:
        return TailDistribution(self.negative_scores)
