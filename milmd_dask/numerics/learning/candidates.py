"""Candidate signatures: initialised from the positive bags, then refined independently."""

import numpy as np

from milmd_dask.numerics.jit import compile_finite_kernel, compile_kernel
from milmd_dask.numerics.learning.instances import Instances, StandardisedInstances
from milmd_dask.numerics.rows import normalise_rows
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.types import Floats, Ints

MAX_RESPONSES = 2**22  # entries of one (bag, probe) matrix

_LLOYD_ITERATIONS = 10
_MAX_PROBES = 2500
_RESPONSES_PER_BATCH = 2**21  # fits in the cache
_REFINEMENT_STEPS = 3
_DUPLICATE_COSINE = 0.8
_TOP_BAG_FRACTION = 0.25  # the other positive bags may contain another target, or none that is visible


def initialise_candidates(data: StandardisedInstances, count: int) -> Floats:
    """Return candidates: half k-means centres, for targets that fill their bags, and half single pixels."""
    centres = normalise_rows(compute_kmeans_centres(data.positives, (count + 1) // 2))
    return np.vstack([centres, _select_covering_pixels(data, count // 2)])


def compute_kmeans_centres(rows: Floats, count: int) -> Floats:
    """Return at most ``count`` k-means centres, initialised with evenly spaced rows.

    An empty cluster keeps its centre, whereas scikit-learn's ``KMeans`` would move it to an outlier.
    """
    centres = rows[select_evenly_spaced(len(rows), count)]
    for _ in range(_LLOYD_ITERATIONS):
        nearest = (rows @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
        members = (nearest == np.arange(len(centres))[:, None]).astype(rows.dtype)
        sizes = members.sum(axis=1, keepdims=True)
        centres = np.where(sizes > 0, members @ rows / np.maximum(sizes, 1), centres)
    return centres


def _select_covering_pixels(data: StandardisedInstances, count: int) -> Floats:
    """Return pixels that jointly respond in all bags. In its own bag a pixel scores its norm's z-score."""
    limit = max(count, min(_MAX_PROBES, MAX_RESPONSES // len(data.bag_starts)))
    outliers = np.argsort(-data.norm_zscores, kind="stable")[: limit // 10]
    indices = np.union1d(select_evenly_spaced(len(data.positives), limit - len(outliers)), outliers)
    probes = normalise_rows(data.positives[indices])
    responses = compute_bag_responses(data, probes)
    responses[data.bag_indices[indices], np.arange(len(indices))] = data.norm_zscores[indices]
    return probes[select_greedy_cover(np.maximum(responses, 0), probes, count)]


def compute_bag_responses(data: Instances, probes: Floats) -> Floats:
    """Return (bag, probe): each probe's maximum response in a bag."""
    pixels = data.positives.astype(np.float32, copy=False)
    probes = probes.astype(np.float32, copy=False)
    maxima = np.full((len(data.bag_starts), len(probes)), -np.inf, np.float32)
    batch_size = max(1, _RESPONSES_PER_BATCH // len(probes))
    for start in range(0, len(pixels), batch_size):
        batch = slice(start, start + batch_size)
        _update_maxima(pixels[batch] @ probes.T, data.bag_indices[batch], maxima)
    return maxima


@compile_finite_kernel
def _update_maxima(values: Floats, bag_indices: Ints, maxima: Floats) -> None:
    for i in range(len(values)):
        bag_maxima = maxima[bag_indices[i]]
        for k in range(len(bag_maxima)):
            bag_maxima[k] = max(bag_maxima[k], values[i, k])


def select_greedy_cover(responses: Floats, probes: Floats, count: int, alpha: float = 0.0) -> list[int]:
    """Select probes greedily by the bags' mean maximum response, minus ``alpha`` times mean similarity."""
    covered = np.full((len(responses), 1), -np.inf, responses.dtype)
    selected: list[int] = []
    for _ in range(min(count, len(probes))):
        gains = np.maximum(responses, covered).mean(axis=0)
        if alpha and selected:
            gains -= alpha * probes @ probes[selected].mean(axis=0)
        gains[selected] = -np.inf
        selected.append(int(gains.argmax()))
        covered = np.maximum(covered, responses[:, selected[-1:]])
    return selected


def refine_candidates(data: StandardisedInstances, signatures: Floats) -> tuple[Ints, Floats, Floats]:
    """Move each signature to the mean softmax-weighted pixel of its highest-scoring bags.

    Return the indices of the distinct results, those, and their positive terms of J from held-out scores.
    """
    scores: Floats = data.positives @ signatures.T
    for _ in range(_REFINEMENT_STEPS):
        scores += data.norm_prior
        maxima = data.max_by_bag(scores)
        weights = data.softmax_by_bag(scores) * data.repeat_by_bag(maxima >= _select_top_bags(maxima)[0])
        signatures, scores = sum_and_score_held_out(data, weights)
    signatures = normalise_rows(signatures)
    positive_terms = average_top_bags(data.max_by_bag(scores))
    indices = _select_distinct_signatures(signatures, positive_terms)
    return indices, signatures[indices], positive_terms[indices]


def average_top_bags(bag_scores: Floats) -> Floats:
    """Return J's positive term for each signature: the mean of its highest (bag, signature) scores."""
    return np.asarray(_select_top_bags(bag_scores).mean(axis=0, dtype=np.float64))


def _select_top_bags(bag_scores: Floats) -> Floats:
    return np.sort(bag_scores, axis=0)[-max(1, round(len(bag_scores) * _TOP_BAG_FRACTION)) :]


def _select_distinct_signatures(signatures: Floats, scores: Floats) -> Ints:
    """Return the indices of the best among near-duplicates, which would displace weaker targets in J."""
    selected: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        if (signatures[selected] @ signatures[index] < _DUPLICATE_COSINE).all():
            selected.append(index)
    return np.sort(selected)


def sum_and_score_held_out(data: StandardisedInstances, weights: Floats) -> tuple[Floats, Floats]:
    """Return the pixel sums under ``weights`` (pixel, signature), and each pixel's leave-one-bag-out score.

    In-sample scores would be biased high. In a signature's only bag, a pixel scores its norm's z-score.
    """
    sums = np.zeros((weights.shape[1], data.positives.shape[1]), np.float32)
    _add_weighted_pixels(data.positives, weights, 1.0, sums)
    scores = np.empty_like(weights)
    edges = np.append(data.bag_starts, len(weights))
    _score_leave_one_bag_out(data.positives, weights, edges, sums, np.empty_like(sums), scores)
    is_member = data.sum_by_bag(weights) > 0
    is_only_bag = data.repeat_by_bag(is_member & (is_member.sum(axis=0) == 1))
    return sums, np.where(is_only_bag, data.norm_zscores[:, None], scores)


@compile_kernel
def _add_weighted_pixels(pixels: Floats, weights: Floats, sign: float, sums: Floats) -> None:
    """Add ``sign * weights.T @ pixels`` to ``sums``. Most weights are 0, so this is faster than BLAS."""
    for i in range(len(pixels)):
        for k in range(len(sums)):
            weight = np.float32(sign * weights[i, k])
            if weight != 0:
                for j in range(pixels.shape[1]):
                    sums[k, j] += weight * pixels[i, j]


@compile_kernel
def _score_leave_one_bag_out(
    pixels: Floats, weights: Floats, edges: Ints, sums: Floats, signatures: Floats, scores: Floats
) -> None:
    """Fill ``scores``, for the bags between ``edges``. ``signatures`` is a buffer like ``sums``."""
    count, rank = sums.shape
    for bag in range(len(edges) - 1):
        start, stop = edges[bag], edges[bag + 1]
        for k in range(count):
            for j in range(rank):
                signatures[k, j] = sums[k, j]
        _add_weighted_pixels(pixels[start:stop], weights[start:stop], -1.0, signatures)
        for k in range(count):
            squared_norm = np.float32(1e-30)
            for j in range(rank):
                squared_norm += signatures[k, j] * signatures[k, j]
            scale = np.float32(1) / np.sqrt(squared_norm)
            for j in range(rank):
                signatures[k, j] *= scale
        for i in range(start, stop):
            for k in range(count):
                product = np.float32(0)
                for j in range(rank):
                    product += pixels[i, j] * signatures[k, j]
                scores[i, k] = product
