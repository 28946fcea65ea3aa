"""Select a detector's stages, and derive its thresholds and accuracy estimates, from held-out scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from milmd_dask.numerics.bag_reductions import BagMaxima
from milmd_dask.numerics.bilateral import compute_guide_axes, estimate_guide_scale
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.detection.scorer import BilateralFilter
from milmd_dask.numerics.detection.tail import TailDistribution
from milmd_dask.numerics.learning.bag_classifier import BagClassifier, BagSummaries
from milmd_dask.numerics.learning.cross_validation import (
    assign_segments,
    compute_positive_ranks,
    count_detected_bags,
)
from milmd_dask.numerics.learning.materials import compute_components
from milmd_dask.numerics.learning.probability import LabelledScores
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.types import Floats, Ints

_PIXEL_RATE = 0.01  # the false alarm rate at which target pixels are counted
_MIN_BACKGROUND_FRACTION = 0.02
_MIN_EXTENDED_PIXELS = 3  # per positive bag; targets with fewer are small
_CLASSIFIER_AUC_TOLERANCE = 0.06  # held-out folds underestimate the classifier, which needs many bags
_SUFFICIENT_AUC = 0.97  # at or above this AUC of bag maxima, no bag classifier is tried
_MIN_CLASSIFIER_BAGS = 10  # per class
_N_TREES = 300
_N_FOLD_TREES = 50
_MAX_SIZE_RATIO = 4  # extremes grow with bag size, so bags much larger than in training would score high


@dataclass(frozen=True)
class HeldOutResults:
    """The statistics of the selected stages. Each pixel was scored by a model fitted without its fold."""

    labelled_scores: LabelledScores
    has_positives: bool  # False if all positive bags are in one fold, so that none was held out
    bag_scores: Floats  # the maximum map score of each positive bag
    auc: float
    bag_classifier: BagClassifier | None = None


def select_stages(
    model: DetectorModel,
    make_plain_model: Callable[[], DetectorModel],
    sample: PixelSample,
    folds: Ints,
    plain: Floats,
    rescored: Floats | None,
    log_odds: Floats | None,
    has_whole_bags: bool,
    seed: int,
) -> tuple[DetectorModel, HeldOutResults]:
    """Return the calibrated ``model`` or its plain form, by their held-out ``rescored`` and ``plain`` scores.

    If a material is common, negatives with ``log_odds`` above 0 are targets and not false alarms, and any
    ``rescored`` scores are those log odds. ``has_whole_bags``: no bag was subsampled.
    """
    n_positive = sample.n_positive
    context = None
    pixel_scores = map_scores = plain
    is_rescored = False
    if rescored is not None:
        candidate_filter, filtered = _filter_scores(model, sample, rescored)
        if is_rescored := log_odds is not None or not _harms_small_targets(sample, plain, filtered):
            context = candidate_filter
            pixel_scores = rescored
            map_scores = filtered

    negative_scores = pixel_scores[n_positive:]
    scores_by_label = pixel_scores[:n_positive], negative_scores
    if log_odds is not None:
        negative_scores = negative_scores[_find_background(log_odds[n_positive:])]
        background = _find_background((map_scores if is_rescored else log_odds)[n_positive:])
        kept = np.append(np.arange(n_positive), n_positive + background)
        sample = sample[kept]
        folds, pixel_scores, map_scores = (values[kept] for values in (folds, pixel_scores, map_scores))
        if is_rescored:
            negative_scores = np.minimum(negative_scores, 0)
            map_scores[n_positive:] = np.minimum(map_scores[n_positive:], 0)
    model = replace(model if is_rescored else make_plain_model(), background_scores=np.sort(negative_scores))
    segments = assign_segments(sample)
    is_positive = np.arange(segments.max() + 1) <= segments[n_positive - 1]
    pixel_maxima, map_maxima = BagMaxima.from_rows(
        segments, np.column_stack([pixel_scores, map_scores])
    ).values.T
    auc = float(compute_positive_ranks(map_maxima, is_positive).mean())
    bag_scores = map_maxima[is_positive]
    if context is not None:
        context = context.calibrate(map_scores[n_positive:], model.tail)
        model = replace(model, context=context)
        bag_scores = context.to_pixel_scale(bag_scores)
    neg_log_p = model.tail.compute_neg_log_p(pixel_maxima, np.bincount(segments))
    labelled = LabelledScores(scores_by_label, (neg_log_p[is_positive], neg_log_p[~is_positive]))
    results = HeldOutResults(labelled, bool(np.ptp(folds[:n_positive])), bag_scores, auc)
    if rescored is not None and has_whole_bags and not sample.has_positions and auc < _SUFFICIENT_AUC:
        results = _try_bag_classifier(results, sample, folds[sample.bag_starts], seed)
    return model, results


def _find_background(log_odds: Floats) -> Ints:
    """Return the indices of the ``log_odds`` up to 0; or of the lowest, if materials fill a scene."""
    return np.flatnonzero(
        log_odds <= np.maximum(0, np.quantile(log_odds, _MIN_BACKGROUND_FRACTION, method="higher"))
    )


def _harms_small_targets(sample: PixelSample, plain: Floats, staged: Floats) -> bool:
    """Return whether the targets are small, and the ``staged`` scores detect fewer bags than ``plain`` ones.

    Extended targets keep the stages regardless: bag maxima cannot measure the gain on their other pixels.
    """
    starts = sample.positive_bag_starts
    sizes = sample.bag_sizes[: len(starts)]
    plain_ranks, staged_ranks = (
        compute_positive_ranks(scores, sample.is_positive) for scores in (plain, staged)
    )
    target_count = (plain_ranks > 1 - _PIXEL_RATE).sum() - _PIXEL_RATE * sample.n_positive
    plain_count, staged_count = (
        count_detected_bags(np.maximum.reduceat(ranks, starts), sizes)
        for ranks in (plain_ranks, staged_ranks)
    )
    # The loss of one bag may be sampling noise.
    return bool(target_count < _MIN_EXTENDED_PIXELS * len(starts) and staged_count < plain_count - 1)


def _filter_scores(
    model: DetectorModel, sample: PixelSample, scores: Floats
) -> tuple[BilateralFilter | None, Floats]:
    """Return an uncalibrated filter and its scores, or None and ``scores`` if neighbours are too few."""
    if not sample.has_positions:
        return None, scores
    guides = compute_components(sample.rows, model.mean, compute_guide_axes(model.covariance)).T
    tail = TailDistribution(np.sort(scores[sample.n_positive :]))
    context = BilateralFilter.from_background(estimate_guide_scale(guides, sample.positions), tail)
    filtered = context.filter_scattered(scores, guides, sample.positions)
    if np.isnan(filtered[sample.n_positive :]).mean() > 0.5:
        return None, scores
    return context, np.nan_to_num(filtered, nan=-np.inf)  # a pixel without neighbours must not favour it


def _try_bag_classifier(
    baseline: HeldOutResults, sample: PixelSample, folds: Ints, seed: int
) -> HeldOutResults:
    """Return the results of a bag classifier, or ``baseline`` if it is clearly better on the bags' folds."""
    is_positive = sample.is_positive[sample.bag_starts]
    if np.bincount(is_positive).min() < _MIN_CLASSIFIER_BAGS:
        return baseline
    bands = np.arange(sample.rows.shape[1])
    columns = BagSummaries.from_rows(bands, None, sample.rows, sample.bag_indices).columns
    scores = np.empty(len(folds))
    for is_test in folds == np.unique(folds)[:, None]:
        classifier = BagClassifier.fit(columns[:, ~is_test], is_positive[~is_test], _N_FOLD_TREES, seed)
        scores[is_test] = classifier(columns[:, is_test])
    auc = float(compute_positive_ranks(scores, is_positive).mean())
    if auc < baseline.auc - _CLASSIFIER_AUC_TOLERANCE:
        return baseline
    classifier = replace(
        BagClassifier.fit(columns, is_positive, _N_TREES, seed),
        negative_scores=np.sort(scores[~is_positive]),
        max_bag_size=_MAX_SIZE_RATIO * int(sample.bag_sizes.max()),
    )
    labelled = replace(baseline.labelled_scores, classifier=(scores[is_positive], classifier.negative_scores))
    return HeldOutResults(labelled, baseline.has_positives, scores[is_positive], auc, classifier)
