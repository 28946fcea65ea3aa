"""The forest and the tail distribution, checked against scikit-learn and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from milmd_dask.numerics.detection.forest import Forest
from milmd_dask.numerics.detection.tail import TailDistribution


@pytest.mark.parametrize("count", [5, 3000])
def test_forest_matches_sklearn_probabilities(count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, 7)).astype("f4")
    X_test = rng.normal(size=(777, 7)).astype("f4")
    y = X[:, 0] * X[:, 1] > np.median(X[:, 0] * X[:, 1])
    trees = [
        ExtraTreeClassifier(max_depth=9, min_samples_leaf=2, class_weight="balanced", random_state=seed)
        for seed in np.random.default_rng(4).integers(2**31, size=6).tolist()
    ]
    expected = np.mean([tree.fit(X, y).predict_proba(X_test)[:, 1] for tree in trees], axis=0)
    assert_allclose(
        expit(Forest.fit(X.T, y, 6, 2, 4).predict_log_odds(X_test.T)), 0.01 + 0.98 * expected, atol=1e-5
    )


@pytest.mark.parametrize(("distribution", "min_ratio"), [(stats.expon, 0.1), (stats.norm, 1e-4)])
def test_tail_extrapolation_is_accurate_or_conservative(distribution, min_ratio):
    tail = TailDistribution(np.sort(distribution.rvs(size=5000, random_state=0)))
    rates = np.array([0.3, 0.01, 1e-4, 1e-6])
    ratios = distribution.sf(tail.compute_threshold(rates)) / rates
    assert (min_ratio < ratios).all() and (ratios < 3).all()
    assert_allclose(tail.compute_rate(tail.compute_threshold(rates)), rates)


def test_regressor_matches_scikit_learn_trees():
    training, test = np.random.default_rng(0).random((2, 6, 500))
    targets = training[[2, 0]]
    random_state = np.random.RandomState(0)
    tree = ExtraTreeRegressor(max_depth=9, min_samples_leaf=3, max_features=2, random_state=random_state)
    expected = [sum(tree.fit(training.T, target).predict(test.T) for _ in range(4)) for target in targets]
    forest = Forest.fit_regressor(training, targets, 4, 3, 0)
    np.testing.assert_allclose(forest.sum_votes(test, 2), expected, rtol=1e-5)
