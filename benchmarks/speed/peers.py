"""Baseline implementations in NumPy and SciPy."""

from itertools import combinations

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist


def compute_objective_values(candidates, bags, size, alpha=1.0, lam=1.0):
    """Return the objective of every combination, vectorised over the last candidate of each prefix."""
    is_positive = bags.labels[bags.codes] == 1
    weights = 1 / ((bags.labels == 0).sum() * bags.sizes[bags.codes[~is_positive]])
    table = np.ascontiguousarray(candidates @ bags.X[~is_positive].T * weights)
    maxima = np.full((len(bags), len(candidates)), -np.inf)
    np.maximum.at(maxima, bags.codes[is_positive], bags.X[is_positive] @ candidates.T)
    gram = candidates @ candidates.T
    gains = (maxima[bags.labels == 1].mean(axis=0) - lam * np.abs(np.diag(gram) - 1)) / size
    pairs = gram * 2 * alpha / (size * (size - 1))
    values = []
    for prefix in map(list, combinations(range(len(candidates) - 1), size - 1)):
        last_candidates = slice(prefix[-1] + 1, None)
        negative = np.maximum(table[prefix].max(axis=0), table[last_candidates]).sum(axis=1)
        prefix_value = gains[prefix].sum() - np.triu(pairs[np.ix_(prefix, prefix)], 1).sum()
        values.append(
            prefix_value + gains[last_candidates] - pairs[prefix, last_candidates].sum(axis=0) - negative
        )
    return np.concatenate(values)


def fit_knfst_by_eigenvectors(K, y):
    """Fit KNFST as published: kernel PCA, then the null space of the within-class scatter."""
    centred = K - K.mean(axis=0) - K.mean(axis=1, keepdims=True) + K.mean()
    values, vectors = np.linalg.eigh(centred)
    basis = vectors[:, values > 1e-12] / np.sqrt(values[values > 1e-12])
    basis -= basis.mean(axis=0)
    indicators = (y[:, None] == np.unique(y)).astype(float)
    class_means = K @ (indicators / indicators.sum(axis=0))
    within = basis.T @ (K - class_means @ indicators.T)
    projection = basis @ np.linalg.eigh(within @ within.T).eigenvectors[:, : indicators.shape[1] - 1]
    return projection, class_means.T @ projection


def score_knfst(kernel, X, samples, projection, targets):
    """Return null-space distances, in blocks that keep the kernel matrix near 400 MB."""
    blocks = np.array_split(X, max(1, len(X) * len(samples) // 50_000_000))
    return np.concatenate(
        [cdist(kernel(block, samples) @ projection, targets).min(axis=1) for block in blocks]
    )


def fit_mi_ace(X, y, ids):
    """Return one MI-ACE signature as published: start from the best positive pixel and iterate."""
    negatives = X[y == 0]
    root = scipy.linalg.cholesky(np.cov(negatives.T), lower=True)
    Z = scipy.linalg.solve_triangular(root, (X - negatives.mean(axis=0)).T, lower=True).T
    Z /= np.linalg.norm(Z, axis=1, keepdims=True)
    positives = [Z[ids == bag] for bag in np.unique(ids[y == 1])]
    negative_mean = Z[y == 0].mean(axis=0)
    candidates = Z[y == 1]
    signature = candidates[
        (
            np.mean([(bag @ candidates.T).max(axis=0) for bag in positives], axis=0)
            - candidates @ negative_mean
        ).argmax()
    ]
    for _ in range(1000):
        step = np.mean([bag[(bag @ signature).argmax()] for bag in positives], axis=0) - negative_mean
        if np.array_equal(signature, signature := step / np.linalg.norm(step)):
            break
    return signature
