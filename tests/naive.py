"""Slow reference implementations of the published formulas, independent of the package.

A function has the name of the formula, or of the public function that it checks.
"""

from itertools import combinations

import numpy as np
from scipy.linalg import null_space


def objective_terms(signatures, X, y, ids, alpha, lam):
    bag_terms = {1: [], 0: []}
    for bag in np.unique(ids):
        products = X[ids == bag] @ signatures.T
        label = int(y[ids == bag][0])
        bag_terms[label].append(products.max(axis=0).mean() if label else products.max(axis=1).mean())
    pairs = [a @ b for a, b in combinations(signatures, 2)]
    return {
        "positive": np.mean(bag_terms[1]),
        "negative": np.mean(bag_terms[0]),
        "diversity": alpha * np.mean(pairs) if pairs else 0.0,
        "constraint": lam * np.mean([abs(s @ s - 1) for s in signatures]),
    }


def objective(signatures, X, y, ids, alpha, lam):
    terms = objective_terms(signatures, X, y, ids, alpha, lam)
    return terms["positive"] - terms["negative"] - terms["diversity"] - terms["constraint"]


def objective_values(candidates, X, y, ids, n_targets, alpha=1.0, lam=1.0):
    subsets = list(combinations(range(len(candidates)), n_targets))
    return subsets, np.array([objective(candidates[list(s)], X, y, ids, alpha, lam) for s in subsets])


def best_combination(candidates, X, y, ids, n_targets, alpha=1.0, lam=1.0):
    subsets, values = objective_values(candidates, X, y, ids, n_targets, alpha, lam)
    first = np.flatnonzero(values >= values.max() - 2e-15 * max(1, abs(values.max())))[0]
    return list(subsets[first]), values[first]


def smf(X, spectra, background):
    mean = background.mean(axis=0)
    precision = np.linalg.pinv(np.cov(background.T), 1e-12, hermitian=True)
    targets = spectra - mean
    return (X - mean) @ precision @ targets.T / np.sqrt(np.diag(targets @ precision @ targets.T))


def ace(X, spectra, background):
    centred = X - background.mean(axis=0)
    precision = np.linalg.pinv(np.cov(background.T), 1e-12, hermitian=True)
    return smf(X, spectra, background) / np.sqrt(((centred @ precision) * centred).sum(axis=-1))[..., None]


def knfst(K, y):
    """Return the projection and target points from the two eigendecompositions of Bodesheim et al. (2013)."""
    n = len(K)
    centring = np.eye(n) - 1 / n
    values, vectors = np.linalg.eigh(centring @ K @ centring)
    basis = centring @ (vectors[:, values > 1e-12] / np.sqrt(values[values > 1e-12]))
    same_class = (y[:, None] == y).astype(float)
    within = basis.T @ K @ (np.eye(n) - same_class / same_class.sum(axis=1))
    projection = basis @ null_space(within @ within.T, 1e-13)
    return projection, np.array([(K[y == c] @ projection).mean(axis=0) for c in np.unique(y)])


def null_space_distances(Ks, projection, target_points):
    return np.array([min(np.linalg.norm(k @ projection - t) for t in target_points) for k in Ks.T])
