"""Joint refinement of unit-norm signatures: annealing, or gradient ascent on the published objective J.

Annealing weights each bag's pixels, assigns the bag to a signature, averages, and repeats. The weights widen
in stages, from a softmax to all pixels above the background. Held-out bag scores select the stage.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from milmd_dask.numerics.bag_reductions import TopRowsPerBag
from milmd_dask.numerics.detection.ace_smf import Detector, normalise_for_statistic
from milmd_dask.numerics.detection.background import Whitening
from milmd_dask.numerics.learning.candidates import sum_and_score_held_out
from milmd_dask.numerics.learning.cross_validation import count_detected_bags
from milmd_dask.numerics.learning.instances import StandardisedInstances, assign_bags
from milmd_dask.numerics.rows import centre_rows, find_band_runs, find_valid_rows, normalise_rows
from milmd_dask.numerics.search.objective import compute_pair_weight
from milmd_dask.types import Floats, Ints, Values

_ANNEALING_THRESHOLDS = (50.0, 4.0, 2.0, 0.0)  # background standard deviations; the first gives a softmax
_STEPS_PER_THRESHOLD = 3
_SCORE_WEIGHT = 0.01
_MIN_SIGNATURE_COST = 0.1  # bags
_POLISH_STEPS = 10
_POLISH_STEP_SIZE = 0.05
_POLISH_INVERSE_TEMPERATURE = 2.0
_MAX_ASCENT_EVALUATIONS = 100
_MIN_ASCENT_STEP = 1e-4  # radians


@dataclass(frozen=True)
class AnnealingStage:
    """The mean target vectors after one stage of annealing, and their leave-one-bag-out scores."""

    targets: Floats  # (signature, dimension)
    bag_signatures: Ints
    bag_scores: Floats  # (bag, signature)
    held_out_auc: float
    detected_count: float  # of the bags, at a low false alarm rate

    @property
    def selection_score(self) -> float:
        """The model selection criterion. Each further signature must detect more than one further bag.

        If no bag is left to detect, a further signature must raise the scores instead.
        """
        cost = np.clip(len(self.bag_scores) - self.detected_count, _MIN_SIGNATURE_COST, 1)
        net_count = self.detected_count - float(cost) * (len(self.targets) - 1)
        return net_count / len(self.bag_scores) + _SCORE_WEIGHT * float(self.bag_scores.max(axis=1).mean())


def anneal_signatures(data: StandardisedInstances, signatures: Floats) -> list[AnnealingStage]:
    """Return each stage of annealing from ``signatures``. A signature with no assigned bag is dropped."""
    scores: Floats = data.positives @ signatures.astype(np.float32).T
    bag_sizes = np.bincount(data.bag_indices)
    stages = []
    for threshold in _ANNEALING_THRESHOLDS:
        for _ in range(_STEPS_PER_THRESHOLD):
            scores += data.norm_prior
            # The weights are sigmoid(score - threshold). ``np.logaddexp`` would take five times as long.
            logits = scores - threshold
            weights = data.softmax_by_bag(np.minimum(logits, 0) - np.log(1 + np.exp(-np.abs(logits))))
            bag_scores = data.sum_by_bag(weights * scores)
            bag_signatures, bag_weights = assign_bags(bag_scores)
            weights = np.take_along_axis(weights, data.repeat_by_bag(bag_scores.argmax(axis=1))[:, None], 1)
            targets, scores = sum_and_score_held_out(data, weights * data.repeat_by_bag(bag_weights))
        negative_scores = np.sort((normalise_rows(targets) @ data.negatives.T).max(axis=0))
        bag_scores = data.max_by_bag(scores)
        ranks = np.searchsorted(negative_scores, bag_scores.max(axis=1)) / len(negative_scores)
        # A signature's only bag is scored by its norm, which must not outweigh scores backed by other bags.
        is_singleton = np.bincount(bag_signatures)[bag_signatures] == 1
        bag_scores[is_singleton] = np.minimum(bag_scores[is_singleton], negative_scores[-1])
        auc = float(np.mean(ranks**bag_sizes))
        detected_count = count_detected_bags(ranks, bag_sizes)
        stages.append(AnnealingStage(targets, bag_signatures, bag_scores, auc, detected_count))
    return stages


def polish_signatures(targets: Floats, negatives: Floats) -> Floats:
    """Return unit-norm signatures, each rotated slightly away from its highest-scoring ``negatives``."""
    signatures = normalise_rows(targets)
    for _ in range(_POLISH_STEPS):
        logits = _POLISH_INVERSE_TEMPERATURE * signatures @ negatives.T
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        gradient = targets - weights @ negatives / weights.sum(axis=1, keepdims=True)
        gradient -= signatures * (gradient * signatures).sum(axis=1, keepdims=True)
        signatures = normalise_rows(signatures + _POLISH_STEP_SIZE * gradient)
    return signatures


def find_active_set(
    statistic: str,
    whitening: Whitening,
    weights: Floats,
    signatures: Floats,
    _: object,
    rows: Values,
    codes: Ints,
) -> tuple[TopRowsPerBag, Floats]:
    """Return each signature's best pixel in each positive bag of a block, and the sum of its negatives.

    J is linear in these. ``weights`` is that of each bag's pixels in the negative term, or 0 for a positive.
    """
    is_valid = find_valid_rows(rows, whitening.bands)
    pixels = normalise_for_statistic(statistic, whitening(rows[is_valid]))
    codes = codes[is_valid]
    scores = pixels @ signatures.T
    count = len(signatures)
    negative_sums = (weights[codes] * (scores.argmax(axis=1) == np.arange(count)[:, None])) @ pixels
    positives = np.flatnonzero(weights[codes] == 0)
    pair_codes = (codes[positives, None].astype(np.int64) * count + np.arange(count)).ravel()
    best = TopRowsPerBag.from_rows(pair_codes, scores[positives].ravel(), positives.repeat(count), 1)
    return replace(best, rows=pixels[best.rows]), negative_sums


def sum_negatives(detector: Detector, weights: Floats, _: object, rows: Values, codes: Ints) -> Floats:
    """Return the weighted sum of one block's centred negatives, each normalised as ``detector`` does."""
    is_used = (weights[codes] > 0) & find_valid_rows(rows, detector.bands)
    rows = rows[is_used]
    factors = weights[codes[is_used]] / detector.compute_responses(rows).norms
    return np.asarray(factors @ centre_rows(rows, find_band_runs(detector.bands), detector.mean))


def compute_objective_and_gradient(
    signatures: Floats, alpha: float, best_pixels: TopRowsPerBag, negative_sums: Floats
) -> tuple[float, Floats]:
    """Return J and its gradient, from the merged results of ``find_active_set``."""
    linear = best_pixels.rows.reshape(-1, *signatures.shape).mean(axis=0) / len(signatures) - negative_sums
    diversity = compute_pair_weight(alpha, len(signatures)) * (signatures.sum(axis=0) - signatures)
    return float((signatures * (linear - diversity / 2)).sum()), linear - diversity


def ascend_objective(
    signatures: Floats, evaluate: Callable[[Floats], tuple[float, Floats]]
) -> tuple[Floats, Floats]:
    """Maximise J on the unit sphere, accepting only improving steps. Return signatures and J's history."""
    value, gradient = evaluate(signatures)
    history = [value]
    step_size = 0.5
    for _ in range(_MAX_ASCENT_EVALUATIONS):
        tangent = gradient - signatures * (gradient * signatures).sum(axis=1, keepdims=True)
        if step_size < _MIN_ASCENT_STEP or not tangent.any():
            break
        proposal = normalise_rows(signatures + step_size * tangent / np.linalg.norm(tangent, axis=1).max())
        value, proposal_gradient = evaluate(proposal)
        if value > history[-1]:
            signatures = proposal
            gradient = proposal_gradient
            step_size *= 1.25
            history.append(value)
        else:
            step_size /= 2
    return signatures, np.array(history)
