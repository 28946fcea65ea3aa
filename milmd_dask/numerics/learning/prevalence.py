"""Decide from held-out scores whether a material is common among the unmarked pixels.

If a threshold passes the fraction p of a material's pixels and the fraction u of the negatives, at most u / p
of the negatives can be that material (Blanchard, Lee and Scott, 2010). Every threshold gives such a bound.
"""

from typing import NamedTuple

import numpy as np

from milmd_dask.numerics.bag_reductions import find_run_starts
from milmd_dask.numerics.learning.cross_validation import compute_positive_ranks
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.types import Floats, Ints

_MIN_PREVALENCE = 0.01  # the default threshold already detects a rarer material
# Of the regression's extent to the signatures' bound. The bound is noisy, and too high for a small target.
_MAX_EXTENT_RATIO = 15
_MAX_SMALL_TARGET_EXTENT_RATIO = 5
_MIN_BAG_COUNT = 3  # this and the next: the bags that must support the signatures' bound
_MIN_BAG_FRACTION = 0.1
_MIN_AUC = 0.6  # this and the next: of the pixels of a material's bags against the negatives
_HIGH_AUC = 0.8
MIN_UNLABELLED_RATIO = 2  # of a material's unlabelled pixels to its labelled ones, if labels are examples
_MAX_BOUND_RATIO = 2  # between two thresholds, if the negatives contain the material and no look-alikes


class MaterialType(NamedTuple):
    """Whether a material is common, and which terms its log odds have."""

    is_common: bool
    uses_regression: bool
    uses_signatures: bool
    median_bound: float  # of the prevalence; 0 unless the material fills its bags


def classify_material(
    sample: PixelSample,
    material: int,
    log_odds: Floats,
    signature_scores: Floats,
    extent: float,
    unmarked_ratio: float,
) -> MaterialType:
    """Classify a material from the held-out scores of the regression and of its signatures.

    ``extent`` is the fraction of the negatives that the regression assigns to it.
    """
    is_own = sample.classes == material
    is_compared = is_own | ~sample.is_positive
    rates, signature_rates = (
        1 - compute_positive_ranks(scores[is_compared], is_own[is_compared])
        for scores in (log_odds, signature_scores)
    )
    auc = 1 - float(rates.mean())
    signature_rates += 1 / (len(is_own) - sample.n_positive)  # the resolution of a rate
    tail_bound = _compute_tail_bound(signature_rates, sample.bag_codes[is_own])
    fills_bags = 1 - signature_rates.mean() >= _HIGH_AUC
    median_bound = min(2 * float(np.median(rates)), extent) if fills_bags and auc >= _HIGH_AUC else 0.0
    if extent > tail_bound * (_MAX_EXTENT_RATIO if fills_bags else _MAX_SMALL_TARGET_EXTENT_RATIO):
        # The regression has learned the surroundings of a rare target, such as the sea around ships.
        return MaterialType(False, auc >= _HIGH_AUC, True, median_bound)
    strict_bound, loose_bound = np.quantile(rates, [0.25, 0.75]) / [0.25, 0.75]
    bound = min(strict_bound, np.quantile(signature_rates, 0.25) / 0.25, extent)
    # Look-alikes also raise the bounds of a completely labelled material, but the loose one far more.
    has_duplicates = unmarked_ratio > 0 and auc >= _HIGH_AUC and loose_bound <= _MAX_BOUND_RATIO * bound
    is_incomplete = has_duplicates or bound * unmarked_ratio >= MIN_UNLABELLED_RATIO
    is_common = is_incomplete and auc >= _MIN_AUC and bound > _MIN_PREVALENCE
    return MaterialType(bool(is_common), True, not is_common, median_bound)


def _compute_tail_bound(rates: Floats, bag_codes: Ints) -> float:
    """Return the bound at the highest threshold that enough bags reach. ``rates`` is u at each pixel."""
    bag_rates = np.sort(np.minimum.reduceat(rates, find_run_starts(bag_codes)))
    rate = bag_rates[: max(_MIN_BAG_COUNT, int(_MIN_BAG_FRACTION * len(bag_rates)))][-1]
    return float(rate / (rates <= rate).mean())
