"""Platt scaling of a detector's scores to probabilities, learned from bag labels alone.

The logistic functions take scores relative to the background's distribution, so they remain valid when the
thresholds are adapted to another scene.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.numerics.detection.tail import TailDistribution
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.types import Floats, Ints

type ByLabel = tuple[Floats, Floats]  # the values of the positive samples, and of the negative ones

_BIN_COUNT = 128
_MAX_SLOPE = 50
_MAX_WITNESS_RATE = 1 - 1e-6


@dataclass(frozen=True)
class PlattScaling:
    """A logistic function that never decreases."""

    intercept: float
    slope: float

    def __call__(self, values: Floats) -> Floats:
        """Return the probabilities of background and of target, as (..., 2)."""
        probabilities = 0.5 + 0.5 * np.tanh((self.intercept + self.slope * values) / 2)
        return np.stack([1 - probabilities, probabilities], axis=-1)

    @classmethod
    def fit(
        cls, values: ByLabel, negative_weight: float, min_witness_rate: float = 1, prevalence: float = 0
    ) -> Self:
        """Maximise the labels' likelihood. In the prior, each negative counts ``negative_weight`` times.

        The labels may be noisy, as those of the pixels of bags are. An unknown fraction of the positives, at
        least ``min_witness_rate``, are targets, and so is the fraction ``prevalence`` of the negatives.
        """
        from scipy.optimize import minimize
        from scipy.special import expit

        counts = np.array([len(part) for part in values])
        bins = [_bin_values(part) for part in values]
        means, weights = np.hstack(bins)
        weights /= counts.min()
        # Platt's smoothed labels keep the slope finite if the labels are separable.
        smoothed = (counts[0] + 1) / (counts[0] + 2), 1 / (counts[1] + 2)
        labels = np.repeat(smoothed, [part.shape[1] for part in bins])

        def count_by_truth(witness_rate: float) -> Floats:
            """Return the sample counts, as (background or target, positive or negative)."""
            target_rates = np.array([witness_rate, prevalence])
            return np.asarray(counts * np.array([1 - target_rates, target_rates]))

        def compute_loss_and_gradient(parameters: Floats) -> tuple[float, list[float]]:
            intercept, slope, log_witness_rate = parameters
            table = count_by_truth(np.exp(log_witness_rate))
            low, high = table[:, 0] / table.sum(axis=1)  # P(positive label | background or target)
            targets = expit(intercept + slope * means)
            unclipped = low + (high - low) * targets
            predicted = unclipped.clip(1e-12, 1 - 1e-12)
            loss = -weights @ (labels * np.log(predicted) + (1 - labels) * np.log1p(-predicted))
            errors = weights * (predicted - labels) / (predicted * (1 - predicted)) * (predicted == unclipped)
            by_logit = errors * (high - low) * targets * (1 - targets)
            by_low = (1 - targets) * low * (1 - low) / np.expm1(-log_witness_rate)
            by_rate = targets * high * (1 - high) - by_low
            return loss, [by_logit.sum(), by_logit @ means, errors @ by_rate]

        rate_bounds = np.log(np.minimum([max(min_witness_rate, prevalence), 1], _MAX_WITNESS_RATE))
        start = [-np.quantile(values[1], 0.9 * (1 - prevalence)), 1, rate_bounds.mean()]
        bounds = [(None, None), (0, _MAX_SLOPE), rate_bounds]
        solution = minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds)
        intercept, slope, log_witness_rate = solution.x
        table = count_by_truth(np.exp(log_witness_rate))
        background_gain, target_gain = table @ [1, negative_weight] / table.sum(axis=1)
        return cls(float(intercept + np.log(target_gain / background_gain)), float(slope))


def _bin_values(values: Floats) -> Floats:
    """Return the mean and the count of each occupied bin of a histogram, as (2, bin)."""
    low, high = np.quantile(values, [0.001, 0.999])
    edges = np.linspace(low, high, _BIN_COUNT)
    bins = np.searchsorted(edges, values)
    counts = np.bincount(bins)
    return np.array([np.bincount(bins, values) / np.maximum(counts, 1), counts])[:, counts > 0]


@dataclass(frozen=True)
class LabelledScores:
    """The scores from which probabilities are calibrated. They should be held out."""

    pixels: ByLabel
    bag_neg_log_p: ByLabel  # of each bag's best pixel
    classifier: ByLabel | None = None  # of a bag classifier

    @classmethod
    def from_training(cls, tail: TailDistribution, sample: PixelSample, positive_scores: Floats) -> Self:
        """Use the training scores of the positives, and negative bags of their size with uniform p-values."""
        starts = sample.positive_bag_starts
        sizes = sample.bag_sizes[: len(starts)]
        positives = tail.compute_neg_log_p(np.maximum.reduceat(positive_scores, starts), sizes)
        p_values = np.linspace(0, 1, int(len(tail.scores) / sizes.mean()) + 3)[1:-1]
        return cls((positive_scores, tail.scores), (positives, -np.log(p_values)))


@dataclass(frozen=True)
class ProbabilityModel:
    """The calibration of each kind of score. The priors are those of the training data."""

    pixel: PlattScaling  # of ``standardise_scores``
    bag: PlattScaling  # of sqrt(-log p), which is about linear in a Gaussian score
    classifier: PlattScaling  # of a bag classifier's score; unused without one

    @classmethod
    def fit(
        cls, scores: LabelledScores, tail: TailDistribution, negative_ratio: float, prevalence: float
    ) -> Self:
        """Calibrate on ``scores``, a sample of bags with ``negative_ratio`` negative pixels per positive."""
        positives, negatives = (standardise_scores(tail, part) for part in scores.pixels)
        weight = negative_ratio * len(positives) / len(negatives)
        positive_bags, negative_bags = (np.sqrt(np.abs(part)) for part in scores.bag_neg_log_p)
        pixel = PlattScaling.fit(
            (positives, negatives), weight, len(positive_bags) / len(positives), prevalence
        )
        bag = PlattScaling.fit((positive_bags, negative_bags), weight)
        return cls(
            pixel, bag, bag if scores.classifier is None else PlattScaling.fit(scores.classifier, weight)
        )

    def predict_pixels(self, tail: TailDistribution, scores: Floats) -> Floats:
        """Return the (..., 2) probabilities of pixels with ``scores``."""
        return self.pixel(standardise_scores(tail, scores))

    def predict_bags(self, tail: TailDistribution, maxima: Floats, sizes: Ints) -> Floats:
        """Return the (bag, 2) probabilities of bags whose best pixels score ``maxima``."""
        return self.bag(np.sqrt(np.abs(tail.compute_neg_log_p(maxima, sizes))))


def standardise_scores(tail: TailDistribution, scores: Floats) -> Floats:
    """Return ``scores`` on a scale where the background's median is 0 and its 99th percentile is 1."""
    median, high = tail.compute_threshold([0.5, 0.01])
    return np.asarray((scores - median) / (high - median if high > median else 1))
