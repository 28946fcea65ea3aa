"""The survival function of background scores: empirical within the sample, and extrapolated beyond it.

Above the highest few scores the rate decays exponentially, with their mean excess as its scale (peaks over a
threshold; Pickands, 1975). That is conservative for Gaussian tails, and fits the heavier tails of real data.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from milmd_dask.types import Floats

_MAX_PEAKS = 50
_MAX_PEAK_FRACTION = 0.25
_MAX_COSINE = 1 - 1e-12
_MATCHED_RATES = np.array([0.9, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 1e-3, 1e-4, 1e-6, 1e-9])
_EXTRAPOLATION_RANGE = 1e4


@dataclass(frozen=True)
class TailDistribution:
    """The distribution of ascending ``scores``. Cosines are extrapolated in their Fisher transform."""

    scores: Floats
    is_cosine: bool = False

    def compute_threshold(self, rates: ArrayLike) -> Floats:
        """Return the scores that these fractions of the background exceed."""
        rates = np.asarray(rates, float)
        start, start_rate, scale = self._fit_exponential()
        extrapolated = start + scale * np.log(start_rate / np.maximum(rates, 1e-300))
        if self.is_cosine:
            extrapolated = np.tanh(extrapolated)
        empirical = np.interp(-rates, -self.rates, self.scores)
        return np.asarray(np.where(rates < start_rate, extrapolated, empirical))

    def compute_rate(self, scores: ArrayLike) -> Floats:
        """Return the fractions of the background that exceed ``scores``."""
        scores = np.asarray(scores, float)
        start, start_rate, scale = self._fit_exponential()
        excess = self._to_unbounded(scores) - start
        extrapolated = start_rate * np.exp(-np.maximum(excess, 0) / max(scale, 1e-300))
        return np.asarray(np.where(excess > 0, extrapolated, np.interp(scores, self.scores, self.rates)))

    def compute_neg_log_p(self, maxima: ArrayLike, sizes: ArrayLike) -> Floats:
        """Return -log of the probability that the best of ``sizes`` independent scores reaches ``maxima``."""
        p_values = -np.expm1(np.asarray(sizes) * np.log1p(-self.compute_rate(maxima)))
        return np.asarray(-np.log(np.maximum(p_values, 1e-300)))

    @property
    def rates(self) -> Floats:
        """The empirical exceedance rate of each of ``scores``."""
        return np.arange(len(self.scores), 0, -1) / (len(self.scores) + 1)

    def _fit_exponential(self) -> tuple[float, float, float]:
        """Return the score at which extrapolation starts, its rate, and the mean excess over it."""
        count = min(_MAX_PEAKS, int(_MAX_PEAK_FRACTION * len(self.scores)) + 1, len(self.scores) - 1)
        peaks = self._to_unbounded(self.scores[-count - 1 :])
        mean_excess = float((peaks - peaks[0]).sum() / max(1, count))
        return float(peaks[0]), (count + 1) / (len(self.scores) + 1), mean_excess

    def _to_unbounded(self, scores: Floats) -> Floats:
        if not self.is_cosine:
            return scores
        return np.asarray(np.arctanh(np.clip(scores, -_MAX_COSINE, _MAX_COSINE, dtype=float)))


def match_quantiles(source: TailDistribution, target: TailDistribution, min_rate: float = 0.0) -> Floats:
    """Return the (2, level) scores of equal rates, for ``np.interp``. The slope is 1 beyond both ends."""
    rates = _MATCHED_RATES[min_rate <= _MATCHED_RATES]
    levels = np.array([source.compute_threshold(rates), target.compute_threshold(rates)])
    levels += np.arange(levels.shape[1]) * 1e-9  # tied scores would make the mapping discontinuous
    return np.hstack([levels[:, :1] - _EXTRAPOLATION_RANGE, levels, levels[:, -1:] + _EXTRAPOLATION_RANGE])
