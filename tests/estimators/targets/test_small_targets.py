"""MILMD on targets of a few pixels that are often hidden, and on targets whose fine structure changes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import milmd_dask as md

GRASS, SOIL, TARP = 0.1 + 0.4 * np.random.default_rng(1).random((3, 32))


def make_background(seed, size):
    rng = np.random.default_rng(seed)
    grass_fraction = rng.random((size, size, 1))
    return grass_fraction * GRASS + (1 - grass_fraction) * SOIL + rng.normal(0, 0.01, (size, size, 32))


def make_surveyed_scene(seed, fraction):
    """Return a cube, labels of 5 x 5 pixels at 36 sites, and a 1 x 3 target at every third site."""
    cube = make_background(seed, 120)
    labels, is_target = np.zeros((2, 120, 120), bool)
    for index, (row, column) in enumerate(20 * np.argwhere(np.ones((6, 6)))):
        labels[row : row + 5, column : column + 5] = True
        is_target[row + 2, column + 1 : column + 4] = index % 3 == 0
    cube[is_target] += fraction * (TARP - cube[is_target])
    return cube, labels, is_target


@pytest.mark.parametrize("seed", range(2))
def test_milmd_matches_miace_if_most_targets_are_hidden(seed):
    cube, labels, _ = make_surveyed_scene(seed, 0.08)
    test_cube, _, is_target = make_surveyed_scene(seed + 10, 0.08)
    model, peer = (learner().fit(md.make_bags(cube, labels)) for learner in (md.MILMD, md.MIACE))
    actual, expected = (
        roc_auc_score(is_target.ravel(), fitted.map(test_cube)["score"].values.ravel(), max_fpr=0.001)
        for fitted in (model, peer)
    )
    assert actual > expected - 0.02


def test_spectrum_excludes_bags_without_visible_target():
    cube, labels, is_target = make_surveyed_scene(0, 0.5)
    model = md.MILMD(1).fit(md.make_bags(cube, labels))
    assert_allclose(model.spectra_[0], cube[is_target].mean(axis=0), atol=1e-6)


def test_rescoring_detects_target_without_its_narrow_features():
    is_target = (np.indices((60, 60)) // 10).sum(axis=0) % 5 == 0
    ripple = 0.05 * (-1) ** np.arange(32)
    cube, test_cube = make_background(0, 60), make_background(1, 60)
    target = 1.4 * GRASS - 0.4 * SOIL + np.random.default_rng(2).normal(0, 0.01, (is_target.sum(), 32))
    cube[is_target] = target + ripple
    test_cube[is_target] = target - ripple
    model = md.MILMD().fit(md.make_bags(cube, is_target))
    assert roc_auc_score(is_target.ravel(), model.transform(test_cube).max(axis=2).ravel()) < 0.5
    assert roc_auc_score(is_target.ravel(), model.decision_function(test_cube).ravel()) > 0.95


def test_bag_score_is_independent_of_oversized_bag():
    rng = np.random.default_rng(0)
    labels = np.arange(120) % 2
    training, test = ([rng.normal(size=(10, 10)) + 0.35 * label for label in labels] for _ in range(2))
    model = md.MILMD(1).fit(md.Bags.from_list(training, labels))
    oversized = [rng.normal(size=(400, 10)), rng.normal(size=(400, 10))]
    bags = md.Bags.from_list(test, labels)
    all_bags = md.Bags.from_list([*test, *oversized], [*labels, 0, 0])
    scores = model.decision_function(all_bags)
    assert "whole bags" in model.stages_
    assert_allclose(scores[:120], model.decision_function(bags))
    assert_allclose(scores[120], model.decision_function(md.Bags.from_list(oversized[:1], [0]))[0])
    assert_array_equal(model.predict(all_bags), [*model.predict(bags), 0, 0])
