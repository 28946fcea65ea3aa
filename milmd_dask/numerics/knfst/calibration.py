"""Per-class score calibration, and the threshold for any false alarm rate.

Both are estimated from the leave-one-group-out scores of a subset of the training samples.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.numerics.knfst.region import KernelConfig, Region, SampleArrays
from milmd_dask.numerics.knfst.routing import group_indices
from milmd_dask.numerics.knfst.scores import Measurements, compute_novelty_scores
from milmd_dask.numerics.sampling import hash_to_uniform
from milmd_dask.types import Floats, Ints, Values

LOG_ODDS = np.linspace(-16, 6, 221)  # of the false alarm rates whose thresholds are stored
CALIBRATION_BLOCK_SIZE = 20  # side of the pixel blocks that are left out, and sampled, as a unit

_REFERENCE_RATE = 0.05  # the false alarm rate at which classes are equalised
_KNEE_RATE = 0.25  # scores below the threshold for this rate are not adjusted
_PRIOR_COUNT = 2  # weight, in samples, that shrinks a class's allowance towards 0
_ITERATION_COUNT = 3
_MIN_RANK = 0.2
_LOG_EPSILON = 1e-300
_TOTAL_SAMPLES = 100_000
_MIN_SAMPLES_PER_CLASS = 200
_MAX_SAMPLES_PER_CLASS = 20_000


def compute_sampling_fractions(class_counts: Ints) -> Floats:
    """Return the fraction of each class used for calibration, which never rises as samples are added."""
    quota = min(max(_TOTAL_SAMPLES / len(class_counts), _MIN_SAMPLES_PER_CLASS), _MAX_SAMPLES_PER_CLASS)
    return np.minimum(1.0, quota / class_counts)


@dataclass(frozen=True)
class CalibrationSamples(SampleArrays):
    """Leave-one-group-out results of samples whose random key is below their class's sampling fraction."""

    distances: Floats  # to the nearest class, in the null space
    neighbour_distances: Floats  # to the nearest sample of another group
    labels: Values
    predicted_labels: Values
    random_keys: Floats
    leaves: Ints
    positions: Ints
    guides: Floats  # for the context filter

    @classmethod
    def from_region(
        cls,
        region: Region,
        config: KernelConfig,
        leaf: int,
        classes: Values,
        fractions: Floats,
        guide_axes: Floats,
    ) -> Self:
        """Draw ``fractions`` of each class. A pixel block has one key, so neighbours are drawn together."""
        samples = region.samples
        distances, neighbour_distances, _ = region.leave_out_results.T
        block_shape = [1, CALIBRATION_BLOCK_SIZE, CALIBRATION_BLOCK_SIZE]
        block_ids = (samples.positions // block_shape) @ [2**42, 2**21, 1]
        sampling_ids = np.where(block_ids < 0, leaf * 2**24 + np.arange(len(samples)), block_ids)
        random_keys = hash_to_uniform(sampling_ids, config.seed + 1)
        guides = np.zeros((len(samples), guide_axes.shape[1]), np.float32)
        if guide_axes.any():
            guides[:] = config.embedding(samples.rows) @ guide_axes
        candidates = cls(
            distances,
            neighbour_distances,
            samples.labels,
            region.predicted_labels,
            random_keys,
            np.full(len(samples), leaf),
            samples.positions,
            guides,
        )
        is_drawn = random_keys < fractions[np.searchsorted(classes, samples.labels)]
        return candidates[is_drawn & np.isfinite(neighbour_distances)]


@dataclass(frozen=True)
class Calibration:
    """Reduces high scores near a wide or rare class, until its false alarm rate matches the other classes'.

    Log scores up to ``knee`` are unchanged. Those above ``reference_level`` plus the class's allowance are
    reduced by that allowance, with a linear ramp in between. Scaling all of a class's scores instead would
    rank novel samples near a wide class below the typical samples of a compact one.
    """

    offset: float  # added to the null-space distance
    allowances: Floats  # (class,)
    log_thresholds: Floats  # at each of LOG_ODDS
    knee: float = 0.0
    reference_level: float = 1.0  # the log threshold for _REFERENCE_RATE
    median_neighbour_distance: float = 0.0

    @classmethod
    def from_samples(
        cls, samples: CalibrationSamples, classes: Values, weights: Floats, optimism: Floats
    ) -> tuple[Self, Floats]:
        """Return the calibration, and the calibrated log scores of ``samples``.

        ``weights`` is the number of training samples that each one represents. ``optimism`` is the downward
        bias of each class's log scores that results from learning the metric on the same samples.
        """
        allowances = np.zeros(len(classes))
        if not len(weights):  # the model has a single training sample, so any other sample is novel
            return cls(1.0, allowances, np.full(len(LOG_ODDS), np.log(1e-12))), np.empty(0)
        codes, predicted_codes = np.searchsorted(classes, [samples.labels, samples.predicted_labels])
        offset = float(np.median(samples.distances)) or 1.0
        scores = compute_novelty_scores(samples.distances, samples.neighbour_distances, offset)
        log_scores = np.log(scores + _LOG_EPSILON) + optimism[codes]
        class_levels, left_out_levels = _compute_class_levels(
            log_scores, codes, predicted_codes, len(classes)
        )
        class_counts = np.bincount(codes, minlength=len(classes))
        shrinkage = class_counts / (class_counts + _PRIOR_COUNT)
        calibrated = log_scores
        # Reducing the scores of wide classes lowers the reference level, which raises their allowances.
        for _ in range(_ITERATION_COUNT):
            knee, level = _compute_upper_quantiles(
                calibrated, weights, np.array([_KNEE_RATE, _REFERENCE_RATE])
            )
            knee = min(knee, level - 1e-6)
            allowances = shrinkage * (class_levels - level).clip(0)
            sample_allowances = shrinkage[predicted_codes] * (left_out_levels - level).clip(0)
            calibrated = log_scores - _compute_reductions(log_scores, sample_allowances, knee, level)
        thresholds = compute_log_thresholds(calibrated, weights)
        median_distance = float(np.median(samples.neighbour_distances))
        return cls(offset, allowances, thresholds, float(knee), float(level), median_distance), calibrated

    def compute_scores(self, measurements: Measurements) -> Floats:
        """Return the calibrated novelty scores, of shape (sample,)."""
        scores = compute_novelty_scores(measurements.distances, measurements.neighbour_distances, self.offset)
        high = np.flatnonzero(scores > np.exp(self.knee))
        allowances = self.allowances[measurements.classes[high]]
        reductions = _compute_reductions(np.log(scores[high]), allowances, self.knee, self.reference_level)
        scores[high] *= np.exp(-reductions)
        return scores

    def compute_threshold(self, rate: float) -> float:
        """Return the score that the fraction ``rate`` of known samples exceeds."""
        return float(np.exp(np.interp(np.log(rate / (1 - rate)), LOG_ODDS, self.log_thresholds)))


def compute_log_thresholds(log_scores: Floats, weights: Floats) -> Floats:
    """Return the log threshold for the false alarm rate at each of LOG_ODDS."""
    return _compute_upper_quantiles(log_scores, weights, 1 / (1 + np.exp(-LOG_ODDS)))


def _compute_reductions(log_scores: Floats, allowances: Floats, knee: float, level: float) -> Floats:
    return np.asarray(allowances * ((log_scores - knee) / (level + allowances - knee)).clip(0, 1))


def _compute_class_levels(
    log_scores: Floats, codes: Ints, predicted_codes: Ints, class_count: int
) -> tuple[Floats, Floats]:
    """Return each class's log threshold for _REFERENCE_RATE, and that of each sample's predicted class.

    The latter is computed without the sample, so that an outlier does not raise its own allowance.
    """
    levels = np.full(class_count, -np.inf)
    left_out_levels = np.full(len(log_scores), np.nan)
    for code, indices in group_indices(codes):
        indices = indices[np.argsort(-log_scores[indices])]
        expected_rank = _REFERENCE_RATE * (len(indices) + 1)
        rank = max(expected_rank * np.exp(-(expected_rank**-0.5)), _MIN_RANK)  # less one standard error
        levels[code] = _interpolate_ranks(log_scores[indices], rank)
        if len(indices) > 1:
            highest = indices[: max(1, round(rank))]
            highest = highest[predicted_codes[highest] == code]
            left_out_levels[highest] = _interpolate_ranks(log_scores[indices[1:]], rank)
    return levels, np.where(np.isnan(left_out_levels), levels[predicted_codes], left_out_levels)


def _compute_upper_quantiles(values: Floats, weights: Floats, rates: Floats) -> Floats:
    """Return the values exceeded at ``rates``. A new value exceeds the k-th highest of n at k / (n + 1)."""
    order = np.argsort(-values)
    exceedance = np.append(0, weights[order].cumsum()) / (weights.sum() + weights.mean())
    return _interpolate_ranks(values[order], np.interp(rates, exceedance, np.arange(len(exceedance))))


def _interpolate_ranks(descending: Floats, ranks: Floats | float) -> Floats:
    """Return the values at fractional, 1-based ``ranks``. Below rank 1, extrapolate an exponential tail."""
    tail = descending[: 1 + max(3, int(len(descending) ** 0.5))]
    excess = (tail - tail[-1]).sum() / max(1, len(tail) - 1) * np.maximum(0, -np.log(ranks))
    return np.asarray(np.interp(ranks, np.arange(1, len(descending) + 1), descending) + excess)
