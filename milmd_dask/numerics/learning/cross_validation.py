"""Cross-validation folds of a pixel sample, and the bag-level statistics of held-out scores."""

import math

import numpy as np

from milmd_dask.numerics.bag_reductions import rank_within_groups
from milmd_dask.numerics.learning.sample import PixelSample, compute_block_keys
from milmd_dask.numerics.sampling import hash_to_uniform
from milmd_dask.types import Bools, Floats, Ints

N_FOLDS = 3

_MIN_COMPARED_PIXELS = 250


def _find_oversized_negatives(sample: PixelSample) -> Bools:
    """Return a pixel mask of negative bags too large to hold out whole or to compare with positive bags."""
    sizes = sample.bag_sizes
    is_large = sizes > (len(sample.rows) - sample.n_positive) / (N_FOLDS + 1)
    if sample.has_positions:
        is_large |= sizes > 2 * sizes[sample.is_positive[sample.bag_starts]].max()
    return np.asarray(is_large.repeat(sizes) & ~sample.is_positive)


def assign_segments(sample: PixelSample) -> Ints:
    """Return each pixel's segment: its bag, or a positive-bag-sized part of an oversized negative bag."""
    segments = sample.bag_indices
    oversized = np.flatnonzero(_find_oversized_negatives(sample))
    segment_size = int(np.median(sample.bag_sizes[sample.is_positive[sample.bag_starts]]))
    count = max(math.ceil(len(oversized) / segment_size), min(len(oversized), N_FOLDS**2))
    ranks = np.arange(len(oversized))
    if sample.has_positions:
        order = np.argsort(compute_block_keys(sample.positions[oversized]), kind="stable")
        segments[oversized[order]] = len(segments) + ranks * count // max(1, len(oversized))
    else:
        segments[oversized] = len(segments) + ranks % max(1, count)
    return np.unique(segments, return_inverse=True)[1]


def assign_sample_folds(sample: PixelSample, seed: int) -> Ints:
    """Return each pixel's fold. Bags and blocks stay whole, stratified by their material."""
    if sample.has_positions:
        blocks = compute_block_keys(sample.positions)
        first_blocks = blocks[sample.bag_starts].repeat(sample.bag_sizes)
        keys = np.where(_find_oversized_negatives(sample), blocks, first_blocks)
    else:
        keys = assign_segments(sample)
    keys, groups = np.unique(keys, return_inverse=True)
    strata = np.zeros(len(keys), int)
    np.maximum.at(strata, groups, sample.classes + 1)
    return rank_within_groups(strata, hash_to_uniform(keys, seed + 1))[groups] % N_FOLDS


def select_training_pixels(sample: PixelSample, is_held_out: Bools) -> Bools:
    """Return ``~is_held_out``, plus any material that it lacks, and the negatives if its own are constant."""
    negatives = sample.rows[~is_held_out & ~sample.is_positive]
    needs_negatives = not (negatives != negatives[:1]).any()
    needs_positives = ~np.isin(sample.classes, sample.classes[~is_held_out & sample.is_positive])
    return np.asarray(~is_held_out | np.where(sample.is_positive, needs_positives, needs_negatives))


def count_detected_bags(ranks: Floats, bag_sizes: Ints) -> float:
    """Return the expected number of bags whose best pixel outscores all of many background pixels.

    ``ranks`` are the fractions of the background below those pixels. This is a partial AUC. The whole AUC is
    unsuitable for model selection, because it is dominated by bags in which no target is visible.
    """
    return float((ranks ** np.maximum(bag_sizes, _MIN_COMPARED_PIXELS)).sum())


def compute_positive_ranks(scores: Floats, is_positive: Bools) -> Floats:
    """Return the fraction of negatives that each positive outscores, with ties as half. The mean is AUC."""
    negatives = np.sort(scores[~is_positive])
    left, right = (np.searchsorted(negatives, scores[is_positive], side) for side in ("left", "right"))
    return np.asarray((left + right) / (2 * len(negatives)))
