"""Selection of a metric by the kind of data, and the bias of its in-sample scores."""

from collections.abc import Callable
from functools import partial

import numpy as np

from milmd_dask.numerics.knfst.exact import NO_GROUP, ReferenceSet, fit_exact_model
from milmd_dask.numerics.knfst.kernels import RbfKernel
from milmd_dask.numerics.knfst.metric import (
    Metric,
    compute_class_residuals,
    fit_direction_metric,
    fit_spectral_metric,
    fit_spread_metric,
)
from milmd_dask.numerics.knfst.null_space import compute_class_gains, find_nearest_class
from milmd_dask.numerics.knfst.scores import compute_novelty_scores
from milmd_dask.numerics.sampling import draw_stratified_order, hash_to_uniform
from milmd_dask.types import Floats, Ints

type MetricLearner = Callable[[Floats, Ints], Metric]

_FOLD_COUNT = 4
_MAX_VALIDATION_SAMPLES = 4000
_TRIAL_SAMPLES = 600  # in each of the small models that measure the optimism
_TRIAL_RIDGE = 0.01
_PRIOR_COUNT = 5  # weight, in samples, of the pooled optimism in each class's estimate
_MIN_EMBEDDING_DIMENSIONS = 15
_MIN_WITHIN_CLASS_DIMENSIONS = 20
_MAX_DIMENSION_RATIO = 0.93  # to the dimension that independent features would have
_MIN_NONNEGATIVE_FRACTION = 0.9  # of the values of spectra; principal components or embeddings have half


def choose_kernel_width(class_count: int, metric: Metric | None) -> float:
    """Return gamma times the data's spread. One class constrains the null space least, so it is largest."""
    if class_count == 1:
        return 3.0
    return 0.4 if metric is None or metric.log_length is None else 1.0


def learn_metric(
    samples: Floats, classes: Ints, groups: Ints, is_image: bool, allow_reduction: bool, seed: int
) -> tuple[Metric, Floats]:
    """Return the metric, and its optimism: the downward bias of each class's in-sample log scores."""
    order = draw_stratified_order(classes, seed)[:_MAX_VALIDATION_SAMPLES]
    subset = samples[order]
    subset_classes, codes = np.unique(classes[order], return_inverse=True)
    learner: MetricLearner = partial(fit_spread_metric, allow_reduction=allow_reduction)
    if is_image and np.mean(subset >= 0) > _MIN_NONNEGATIVE_FRACTION:
        learner = partial(fit_spectral_metric, allow_reduction=allow_reduction)
    elif _is_embedding_like(subset, codes):
        learner = fit_direction_metric
    folds = _assign_folds(codes, groups[order], seed)
    optimism = np.zeros(classes.max() + 1)
    optimism[subset_classes] = _estimate_optimism(learner, subset, codes, folds) * len(subset) / len(samples)
    return learner(samples, classes), optimism


def _assign_folds(classes: Ints, groups: Ints, seed: int) -> Ints:
    """Return each sample's fold. Whole groups are assigned round-robin, class by class."""
    units = np.where(groups == NO_GROUP, np.arange(len(groups)), groups)
    _, first_members, codes = np.unique(units, return_index=True, return_inverse=True)
    order = np.lexsort((hash_to_uniform(first_members, seed), classes[first_members]))
    return np.asarray(np.argsort(order)[codes] % _FOLD_COUNT)


def _is_embedding_like(samples: Floats, classes: Ints) -> bool:
    """Return whether ``samples`` span many dimensions, but fewer than independent features would."""
    if samples.shape[1] <= _MIN_EMBEDDING_DIMENSIONS:
        return False
    samples = samples[:_TRIAL_SAMPLES]
    classes = _renumber_classes(classes[:_TRIAL_SAMPLES])
    scaled = (samples - samples.mean(axis=0)) * fit_direction_metric(samples, classes).scale
    residuals = compute_class_residuals(scaled, classes)[1]
    degrees_of_freedom = len(samples) - classes.max() - 1
    if degrees_of_freedom < 2 or not residuals.any():
        return False
    variances = residuals.var(axis=0)
    independent_dimension = 1 / ((variances**2).sum() / variances.sum() ** 2 + 1 / degrees_of_freedom)
    within_dimension = _estimate_dimension(residuals)
    is_high_dimensional = (
        within_dimension > _MIN_WITHIN_CLASS_DIMENSIONS
        or _estimate_dimension(scaled) > _MIN_EMBEDDING_DIMENSIONS
    )
    return bool(is_high_dimensional and within_dimension < _MAX_DIMENSION_RATIO * independent_dimension)


def _estimate_dimension(centred: Floats) -> float:
    """Return the participation ratio: the principal variances' squared sum over their sum of squares."""
    gram = centred @ centred.T
    return float(np.trace(gram) ** 2 / (gram**2).sum())


def _estimate_optimism(learner: MetricLearner, samples: Floats, classes: Ints, folds: Ints) -> Floats:
    """Return each class's mean rise in held-out log score when the metric is learned without the samples."""
    full_metric = learner(samples, classes)
    is_in_trial = np.arange(len(samples)) < _TRIAL_SAMPLES
    class_count = classes.max() + 1
    sums = np.zeros(class_count)
    counts = np.zeros(class_count)
    for fold in range(_FOLD_COUNT):
        is_held_out = folds == fold
        is_training = ~is_held_out & is_in_trial
        is_test = is_held_out & np.isin(classes, classes[is_training])
        if is_training.sum() > 1 and is_test.any():
            fold_metric = learner(samples[~is_held_out], _renumber_classes(classes[~is_held_out]))
            split = samples[is_training], _renumber_classes(classes[is_training]), samples[is_test]
            differences = (_score_trial(fold_metric, *split) - _score_trial(full_metric, *split)).clip(-3, 3)
            sums += np.bincount(classes[is_test], differences, class_count)
            counts += np.bincount(classes[is_test], None, class_count)
    pooled = sums.sum() / max(1, counts.sum())
    shrunk = (sums + _PRIOR_COUNT * pooled) / (counts + _PRIOR_COUNT)
    return np.asarray(np.maximum(0, shrunk) * (1 - 1 / _FOLD_COUNT))


def _score_trial(metric: Metric, training: Floats, classes: Ints, test_samples: Floats) -> Floats:
    """Return the log scores of ``test_samples`` under one exact model of ``training``."""
    points = metric.embedding(training)
    kernel = RbfKernel(RbfKernel().estimate_gamma(points, choose_kernel_width(classes.max() + 1, metric)))
    reference = ReferenceSet.from_points(kernel, points)
    fit = fit_exact_model(reference, points, classes, np.full(len(points), NO_GROUP), _TRIAL_RIDGE, 0)
    projections, neighbour_distances = reference.project(metric.embedding(test_samples), fit.weights)
    distances = find_nearest_class(projections, compute_class_gains(classes))[1]
    scores = compute_novelty_scores(distances, neighbour_distances, float(np.median(distances)))
    return np.asarray(np.log(scores + 1e-12))


def _renumber_classes(classes: Ints) -> Ints:
    return np.unique(classes, return_inverse=True)[1]
