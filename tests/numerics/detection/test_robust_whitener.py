"""The robust whitener, against a known shape matrix."""

import numpy as np

from milmd_dask.numerics.detection.background import Whitening, compute_robust_whitener, compute_whitener


def test_robust_whitener_discounts_pixels_of_large_norm():
    rows = np.random.default_rng(0).normal(size=(10_000, 20))
    rows[:100, 0] *= 20
    whitening = Whitening(np.arange(20), np.zeros(20), compute_whitener(np.zeros(20), np.cov(rows.T)))
    assert np.linalg.cond(whitening.matrix) > 2
    assert np.linalg.cond(compute_robust_whitener(whitening, rows)) < 1.25
