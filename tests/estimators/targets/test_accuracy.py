"""The accuracy of MILMD on seeded Gaussian data, where each target lies along one band."""

import numpy as np
import pytest

import milmd_dask as md


def make_gaussian_bags(n_targets, bags_per_target, strength, bands=64, n_negatives=2000, seed=0):
    """Return bags of 25 pixels. The first pixel of each positive bag contains a target."""
    n_positive = n_targets * bags_per_target
    X = np.random.default_rng(seed).normal(size=(25 * n_positive + n_negatives, bands))
    X[25 * np.arange(n_positive), np.arange(n_positive) % n_targets] += strength
    ids = np.arange(len(X)) // 25
    return md.Bags(X, ids < n_positive, ids)


def assert_one_signature_per_target(model, n_targets, min_cosine):
    assert len(model.signatures_) == n_targets
    assert model.signatures_[:, :n_targets].max(axis=0).min() > min_cosine


@pytest.mark.parametrize("n_targets", range(1, 7))
@pytest.mark.parametrize("has_known_count", [True, False])
def test_milmd_learns_one_signature_per_target(n_targets, has_known_count):
    model = md.MILMD(n_targets if has_known_count else "auto").fit(
        make_gaussian_bags(n_targets, 8, 15, bands=100)
    )
    assert_one_signature_per_target(model, n_targets, 0.9)


@pytest.mark.parametrize("seed", range(3))
def test_milmd_finds_weak_targets_in_many_bags(seed):
    assert_one_signature_per_target(md.MILMD(3).fit(make_gaussian_bags(3, 50, 5, seed=seed)), 3, 0.85)


@pytest.mark.parametrize("n_targets", [1, 2, 3])
def test_milmd_finds_single_bag_target_by_its_norm(n_targets):
    model = md.MILMD(n_targets).fit(make_gaussian_bags(n_targets, 1, 20))
    assert_one_signature_per_target(model, n_targets, 0.85)
    assert model.bag_pixels_.tolist() == [25 * bag for bag in range(n_targets)]


@pytest.mark.parametrize("n_negatives", [600, 5000])
def test_milmd_false_alarm_rate_holds_on_new_pixels(n_negatives):
    test_pixels = np.random.default_rng(99).normal(size=(20_000, 64))
    models = [
        md.MILMD(1).fit(make_gaussian_bags(1, 20, 6, n_negatives=n_negatives, seed=seed)) for seed in range(8)
    ]
    assert (
        0.004 < np.mean([model.predict(test_pixels).mean() for model in models]) < 0.014
    )  # a fold has less data
