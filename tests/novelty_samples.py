"""Synthetic samples for the tests of KNFST."""

import numpy as np


def make_blobs(sample_count, seed, n_classes=3, n_features=5):
    """Return positive samples of Gaussian classes, and their labels. ``seed`` does not affect the centres."""
    centres = np.random.default_rng(0).uniform(8, 16, (8, n_features))
    y = np.arange(sample_count) % n_classes
    return centres[y] + np.random.default_rng(seed).normal(size=(sample_count, n_features)), y


def compute_flagged_fraction(model, X):
    """Return the fraction of ``X`` that ``model`` predicts to be novel."""
    return (np.asarray(model.predict(X)) == -1).mean()
