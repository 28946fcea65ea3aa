"""Bilateral filtering of a novelty map's scores and classes over spectrally similar neighbours."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.numerics import bilateral
from milmd_dask.numerics.knfst.calibration import Calibration, CalibrationSamples, compute_log_thresholds
from milmd_dask.numerics.knfst.scores import Measurements
from milmd_dask.types import Floats

_PASS_COUNT = 3
CONTEXT_HALO = _PASS_COUNT * bilateral.FILTER_RADIUS
MAX_FILTERED_CLASSES = 32  # with more classes, only the score is filtered

# A pixel whose unfiltered score exceeds the threshold for _OUTLIER_RATE stays flagged at _DEFAULT_RATE.
_OUTLIER_RATE = 0.005
_DEFAULT_RATE = 0.05
# Scores are clipped from below at this rate's threshold, or a training pixel's log(0) would dominate.
_MIN_SCORE_RATE = 0.99


@dataclass(frozen=True)
class ContextFilter:
    """The filter, with a quantile mapping from filtered to unfiltered scores so both share one threshold."""

    guide_axes: Floats  # (embedded feature, guide)
    min_log_score: float
    max_reduction: float  # of a log score by the filter
    filtered_quantiles: Floats  # of the log scores of known pixels
    unfiltered_quantiles: Floats  # at the same probabilities
    class_strength: float = 1.0  # the weight of the filtered class values against a pixel's own

    @classmethod
    def from_samples(
        cls,
        samples: CalibrationSamples,
        log_scores: Floats,
        weights: Floats,
        calibration: Calibration,
        guide_axes: Floats,
    ) -> Self | None:
        """Return the filter, or None if too few ``samples`` are adjacent to estimate the guide scale."""
        has_position = samples.positions[:, 0] >= 0
        if not has_position.any():
            return None
        guides = samples.guides[has_position]
        positions = samples.positions[has_position]
        scale = bilateral.estimate_guide_scale(guides, positions)
        if np.isnan(scale):
            return None
        min_log_score = float(np.log(calibration.compute_threshold(_MIN_SCORE_RATE)))
        unfiltered = np.maximum(log_scores[has_position], min_log_score)
        # One pass only: training pixels lack the novel neighbours that raise known pixels in a real map.
        filtered = bilateral.filter_scattered_pixels(unfiltered, guides * scale, positions)
        filtered = np.where(np.isnan(filtered), unfiltered, filtered)  # a sample may have no neighbour
        thresholds = compute_log_thresholds(filtered, weights[has_position])
        quantiles, indices = np.unique(thresholds, return_index=True)
        max_ratio = calibration.compute_threshold(_OUTLIER_RATE) / calibration.compute_threshold(
            _DEFAULT_RATE
        )
        max_reduction = float(np.log(max_ratio))
        strength = _choose_class_strength(samples[has_position], scale, weights[has_position])
        unfiltered_quantiles = calibration.log_thresholds[indices]
        return cls(
            guide_axes * scale, min_log_score, max_reduction, quantiles, unfiltered_quantiles, strength
        )

    def make_layers(self, calibration: Calibration, measurements: Measurements) -> Floats:
        """Return the filter's (pixel, layer) input: class, log score, any class values, and guides."""
        log_scores = np.maximum(np.log(calibration.compute_scores(measurements)), self.min_log_score)
        guides = measurements.embedded @ self.guide_axes.astype(measurements.embedded.dtype)
        return np.column_stack([measurements.classes, log_scores, measurements.values, guides])

    def __call__(self, block: Floats) -> Floats:
        """Return the score and class as (y, x, 2), from a block of ``make_layers`` with ``CONTEXT_HALO``."""
        layers = block[..., 1:]
        inner = np.s_[bilateral.FILTER_RADIUS : -bilateral.FILTER_RADIUS]
        for _ in range(_PASS_COUNT - 1):
            layers = np.dstack([bilateral.filter_image(layers), layers[inner, inner, -bilateral.N_GUIDES :]])
        layers = bilateral.filter_image(layers)
        unfiltered = block[CONTEXT_HALO:-CONTEXT_HALO, CONTEXT_HALO:-CONTEXT_HALO]
        own_values = unfiltered[..., 2 : -bilateral.N_GUIDES]
        values = self.class_strength * layers[..., 1:] + (1 - self.class_strength) * own_values
        classes = values.argmax(axis=2) if values.shape[2] else unfiltered[..., 0]
        log_scores = layers[..., 0].astype(np.float64)
        clipped = log_scores.clip(self.filtered_quantiles[0], self.filtered_quantiles[-1])
        log_scores += np.interp(clipped, self.filtered_quantiles, self.unfiltered_quantiles) - clipped
        with np.errstate(over="ignore"):
            scores = np.exp(np.maximum(log_scores, unfiltered[..., 1] - self.max_reduction))
        return np.dstack([scores, classes])


def _choose_class_strength(samples: CalibrationSamples, guide_scale: float, weights: Floats) -> float:
    """Return 1 where neighbours share their class, falling to 0 where they are as often wrong as the model.

    Filtering removes the errors of single pixels, and adds those of neighbours from another class.
    """
    mixing = bilateral.measure_label_mixing(samples.labels, samples.guides * guide_scale, samples.positions)
    has_neighbours = ~np.isnan(mixing)
    mixing_rate = np.average(mixing[has_neighbours], weights=weights[has_neighbours])
    error_rate = np.average(samples.labels != samples.predicted_labels, weights=weights)
    return float(1 - (mixing_rate / max(error_rate, mixing_rate, 1e-12)) ** 2)
