"""Evaluation of a novelty model without novel samples, by leaving out classes or groups."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from sklearn.base import clone

from milmd_dask.data.inputs import Pixels, to_numpy
from milmd_dask.errors import InputError
from milmd_dask.estimators.novelty.state import FittedState
from milmd_dask.numerics.knfst.region import LabelledSamples
from milmd_dask.numerics.knfst.scores import Measurements
from milmd_dask.numerics.rows import find_first_occurrences, find_valid_rows
from milmd_dask.parallel.blocks import Array, as_rows
from milmd_dask.types import Bools, Floats, Ints

_FOLD_COUNT = 3
_MAX_REFIT_SAMPLES = 10_000


def compute_novelty_auc(
    model: Any, load_samples: Callable[[int], LabelledSamples], pixels: Pixels, bands: Ints, y: Any
) -> float:
    """Return the AUC that ``KNFST.score`` documents. ``load_samples(n)`` returns about n training samples."""
    rows = as_rows(to_numpy(pixels.data))
    is_valid = find_valid_rows(rows, bands)
    classes = model.classes_
    labels = classes[:1].repeat(len(rows)) if y is None else to_numpy(y).reshape(-1)
    if len(labels) != len(rows):
        raise InputError(f"y must have one label for each of the {len(rows):,} samples; got {len(labels):,}.")
    labels = labels[is_valid]
    is_known = np.isin(labels, classes)

    def score_rows(data: Floats) -> Floats:
        return np.asarray(model.novelty_score(Pixels(data[is_valid], pixels.wavelengths, pixels.columns)))

    if is_known.any() and not is_known.all():
        return _compute_auc(~is_known, score_rows(rows))
    if model.kernel == "precomputed":
        raise InputError(
            "With kernel='precomputed', score requires y to hold both known and unknown classes."
        )
    folds = [classes[index::_FOLD_COUNT] for index in range(_FOLD_COUNT)]
    folds = [fold for fold in folds if 0 < np.isin(labels, fold).mean() < 1]
    if not folds:
        shuffled = rows.copy()
        shuffled[is_valid] = np.random.default_rng(0).permuted(rows[is_valid], axis=0)
        scores = np.append(score_rows(rows), score_rows(shuffled))
        return _compute_auc(np.repeat([False, True], len(labels)), scores)
    samples = load_samples(_MAX_REFIT_SAMPLES)
    test_rows = rows[is_valid][:, bands]
    aucs = []
    for novel_classes in folds:
        training = samples[~np.isin(samples.labels, novel_classes)]
        scores = clone(model).fit(training.rows, training.labels).novelty_score(test_rows)
        aucs.append(_compute_auc(np.isin(labels, novel_classes), scores))
    return float(np.mean(aucs))


def _compute_auc(is_novel: Bools, scores: Floats) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(is_novel, np.nan_to_num(scores)))


def compute_left_out_scores(state: FittedState, X: Array, bands: Ints, scores: Array) -> Array:
    """Return the ``scores`` of ``X``, with leave-one-group-out scores for the training samples."""
    regions = [handle.load() for handle in state.regions.values()]
    distances, neighbour_distances = np.vstack([region.leave_out_results[:, :2] for region in regions]).T
    labels = np.concatenate([region.predicted_labels for region in regions])
    predicted = np.searchsorted(state.classes, labels)
    measurements = Measurements(np.empty(0), distances, neighbour_distances, predicted, np.empty(0))
    samples = LabelledSamples.concatenate([region.samples for region in regions])
    codes = np.searchsorted(state.classes, samples.labels)
    bias_factors = np.exp(state.class_statistics.mean_optimism)[codes]
    left_out_scores = state.calibration.compute_scores(measurements) * bias_factors
    rows = as_rows(to_numpy(X))[:, bands]
    training_rows = samples.rows
    if training_rows.shape[1] != rows.shape[1]:  # a precomputed kernel stores each sample as its index
        training_rows = rows[training_rows[:, 0].astype(np.intp)]
    count = len(training_rows)
    indices = find_first_occurrences(np.vstack([training_rows, rows]))[count:]
    result = np.where(indices < count, left_out_scores[indices.clip(max=count - 1)], to_numpy(scores).ravel())
    result = result.reshape(scores.shape)
    return result if isinstance(scores, np.ndarray) else da.from_array(result, scores.chunks)
