"""Whitened training instances, and the assignment of positive bags to signatures, as in MI-ACE."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from milmd_dask.numerics.bag_reductions import find_run_starts
from milmd_dask.numerics.detection.ace_smf import compute_leverage_complement
from milmd_dask.numerics.rows import normalise_rows
from milmd_dask.types import Bools, Floats, Ints, Values

_MIN_LOG_NORM_STD = 0.05  # the log norms are nearly constant if there are very few negatives
_NORM_PRIOR_WEIGHT = 0.3  # a higher weight lets background outliers dominate
_MAX_MIACE_ITERATIONS = 1000
_MIN_TARGET_RESPONSE = 0.6  # relative to the weighted median of the bags' maxima


@dataclass(frozen=True)
class Instances:
    """Positive pixels, sorted by bag."""

    positives: Floats
    bag_indices: Ints  # of each positive pixel: 0, 1, ...

    @cached_property
    def bag_starts(self) -> Ints:
        return find_run_starts(self.bag_indices)

    def sum_by_bag(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.bag_starts)

    def max_by_bag(self, values: Floats) -> Floats:
        return np.maximum.reduceat(values, self.bag_starts)

    def repeat_by_bag(self, bag_values: Values) -> Values:
        """Return the row of ``bag_values`` for each positive pixel."""
        return bag_values.take(self.bag_indices, axis=0)

    def softmax_by_bag(self, logits: Floats) -> Floats:
        weights = np.exp(logits - self.repeat_by_bag(self.max_by_bag(logits)))
        return np.asarray(weights / self.repeat_by_bag(self.sum_by_bag(weights)))


@dataclass(frozen=True)
class StandardisedInstances(Instances):
    """Instances on which a unit-norm signature scores the negatives with mean 0 and variance about 1."""

    negatives: Floats
    norm_zscores: Floats  # of each positive pixel's log whitened norm, to which ACE is invariant
    matrix: Floats  # ``signatures @ matrix.T`` is in whitened coordinates

    @classmethod
    def from_whitened(cls, statistic: str, pixels: Floats, bag_indices: Ints, background_count: int) -> Self:
        """Standardise whitened ``pixels``, which are overwritten: a positive per bag index, then negatives.

        The negatives are among the ``background_count`` pixels to which the whitening was fitted.
        """
        n_positive = len(bag_indices)
        rank = pixels.shape[1]
        squares = np.einsum("ij,ij->i", pixels, pixels)
        is_overflow = ~np.isfinite(squares)
        pixels[is_overflow] = squares[is_overflow] = 0
        positive_squares, negative_squares = np.split(squares.astype(np.float64) + 1, [n_positive])
        # In-sample norms are biased low, so the reference uses leave-one-out norms.
        reference = np.log(negative_squares / compute_leverage_complement(negative_squares, background_count))
        zscores = (np.log(positive_squares) - reference.mean()) / max(reference.std(), _MIN_LOG_NORM_STD)
        pixels /= np.sqrt(np.where(squares > 0, squares, 1))[:, None] if statistic == "ace" else rank**0.5
        pixels = pixels.astype(np.float32, copy=False)
        # After normalisation the negatives are no longer centred or white.
        pixels -= pixels[n_positive:].mean(axis=0)
        positives, negatives = np.split(pixels, [n_positive])
        covariance = (negatives.T @ negatives / len(negatives) + np.eye(rank) / rank) / 2
        matrix = np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
        negatives = (matrix.T @ negatives.T).T  # products with a few signatures are faster in column order
        return cls(positives @ matrix, bag_indices, negatives, zscores.astype(np.float32), matrix)

    @cached_property
    def norm_prior(self) -> Floats:
        """The (positive pixel, 1) term that is added to scores in favour of pixels with a large norm."""
        return _NORM_PRIOR_WEIGHT * np.maximum(self.norm_zscores, 0)[:, None]

    def select_bags(self, is_selected: Bools) -> Self:
        """Return these instances with only the selected positive bags, which are renumbered."""
        if is_selected.all():
            return self
        is_kept = is_selected[self.bag_indices]
        return replace(
            self,
            positives=self.positives[is_kept],
            bag_indices=(is_selected.cumsum() - 1)[self.bag_indices[is_kept]],
            norm_zscores=self.norm_zscores[is_kept],
        )

    def to_whitened(self, signatures: Floats) -> Floats:
        """Return the whitened unit-norm directions that are equivalent to ``signatures``."""
        return normalise_rows(signatures.astype(np.float64) @ self.matrix.T)


def assign_bags(bag_scores: Floats) -> tuple[Ints, Floats]:
    """Return each bag's best signature, and the (bag, signature) weights that average a signature's bags.

    Signatures without a bag are removed, and the others renumbered.
    """
    _, indices, counts = np.unique(bag_scores.argmax(axis=1), return_inverse=True, return_counts=True)
    return indices, np.diag(1 / counts).astype(bag_scores.dtype)[indices]


def find_target_pixels(data: Instances, smf: Floats, bag_signatures: Ints | None = None) -> Bools:
    """Return a (positive pixel, signature) mask of the strong responses in each signature's own bags.

    By default a bag belongs to its highest ``smf``. A signature without a bag uses its best one.
    """
    maxima = data.max_by_bag(smf)
    if bag_signatures is None:
        bag_signatures = maxima.argmax(axis=1)
    is_assigned = bag_signatures[:, None] == np.arange(smf.shape[1])
    is_assigned |= ~is_assigned.any(axis=0) & (maxima == maxima.max(axis=0))
    # Bags count in proportion to their response, so that those without a visible target have little effect.
    weights = is_assigned * np.maximum(maxima, 1e-9)
    medians = np.quantile(maxima, 0.5, axis=0, weights=weights, method="inverted_cdf")
    thresholds = np.minimum(medians, _MIN_TARGET_RESPONSE * medians)
    return np.asarray(data.repeat_by_bag(is_assigned) & (smf >= thresholds))


def estimate_target_spectra(
    data: Instances, rows: Values, smf: Floats, bag_signatures: Ints | None = None
) -> Floats:
    """Return the (signature, band) means of the ``rows`` that ``find_target_pixels`` selects."""
    masks = find_target_pixels(data, smf, bag_signatures).T
    return np.array([rows[mask].mean(axis=0, dtype=np.float64) for mask in masks])


def optimise_miace(
    data: Instances, signatures: Floats, negative_mean: Floats, alpha: float
) -> tuple[Floats, Ints]:
    """Return the signatures of MI-ACE (Zare, Jiao and Glenn, 2018) at its first cycle, and that of each bag.

    Several ``signatures`` give its multi-target form (Meerdink et al., 2022).
    """
    visited = set()
    for _ in range(_MAX_MIACE_ITERATIONS):
        scores = data.positives @ signatures.T
        maxima = scores.max(axis=1)
        tied_pixels = np.flatnonzero(maxima == data.repeat_by_bag(data.max_by_bag(maxima)))
        best_pixels = tied_pixels[np.searchsorted(tied_pixels, data.bag_starts)]
        bag_signatures, weights = assign_bags(scores[best_pixels])
        targets = weights.T @ data.positives[best_pixels] - negative_mean
        if 1 < len(targets) == len(signatures):
            targets -= alpha * (signatures.sum(axis=0) - signatures) / (len(signatures) - 1)
        signatures = normalise_rows(targets)
        if (state := (best_pixels.tobytes(), bag_signatures.tobytes())) in visited:
            break
        visited.add(state)
    return signatures, bag_signatures
