"""KNFST's false alarm calibration, metric selection and context filter."""

from copy import copy

import dask.array as da
import numpy as np
import pytest
from novelty_samples import compute_flagged_fraction, make_blobs
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise, roc_auc_score
from sklearn.preprocessing import normalize

import milmd_dask as md
from milmd_dask.numerics.knfst.exact import ReferenceSet, fit_exact_model
from milmd_dask.numerics.knfst.kernels import RbfKernel


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("left_out_count", [40, 15])
def test_leave_one_group_out_results_match_refit(left_out_count):
    X, y = make_blobs(40, 3)
    groups = np.r_[1:21, np.arange(20) // 4 + 17]
    fit = fit_exact_model(ReferenceSet.from_points(RbfKernel(0.1), X), X, y, groups, 0.01, left_out_count)
    K = pairwise.rbf_kernel(X, gamma=0.1)
    E = np.eye(3)[y]
    for index, i in enumerate(range(40 - left_out_count, 40)):
        is_training = groups != groups[i]
        projection = K[i, is_training] @ np.linalg.solve(
            K[np.ix_(is_training, is_training)] + 0.01 * np.eye(is_training.sum()), E[is_training]
        )
        assert fit.distances[index] == pytest.approx(cdist([projection], np.eye(3)).min())
        assert fit.neighbour_distances[index] == pytest.approx(
            0.1 * cdist(X[[i]], X[is_training], "sqeuclidean").min()
        )


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("local_size", ["auto", 300])
def test_false_alarm_rate_holds_without_refit(local_size, labelled):
    X, y = make_blobs(1200, 1)
    model = md.KNFST(local_size=local_size).fit(X, y if labelled else None)
    X_test = make_blobs(4000, 2)[0]
    for rate in (0.05, 0.2, 0.5):
        assert compute_flagged_fraction(model.set_params(false_alarm_rate=rate), X_test) == pytest.approx(
            rate, rel=0.3
        )
        assert model.summary()["threshold"] == model.threshold(rate)
    assert compute_flagged_fraction(model.set_params(false_alarm_rate=1e-4), X_test) < 1e-3


@pytest.mark.parametrize(
    ("duplicate_count", "noise", "n_features"), [(4, 0.05, 6), (4, 0, 6), (20, 0.02, 3), (3, 0.5, 64)]
)
def test_false_alarm_rate_holds_with_near_duplicates(rng, duplicate_count, noise, n_features):
    X = rng.normal(size=(1200 // duplicate_count, n_features)).repeat(duplicate_count, axis=0)
    model = md.KNFST().fit(X + noise * rng.normal(size=X.shape))
    assert (
        0.005
        < compute_flagged_fraction(model, np.hypot(1, noise) * rng.normal(size=(3000, n_features)))
        < 0.12
    )


def test_false_alarm_rate_holds_for_new_groups(rng):
    def simulate_subjects(count):
        groups = np.arange(count).repeat(10)
        return rng.normal(size=(count, 8))[groups] + 0.6 * rng.normal(size=(len(groups), 8)), groups

    X, groups = simulate_subjects(100)
    X_test, _ = simulate_subjects(400)
    assert compute_flagged_fraction(md.KNFST().fit(X), X_test) > 0.15
    assert (
        0.02
        < compute_flagged_fraction(md.KNFST().fit(X, groups=[f"subject {g}" for g in groups]), X_test)
        < 0.09
    )


def test_single_group_class_does_not_raise_threshold():
    X, y = make_blobs(300, 1)
    assert md.KNFST().fit(X, y, groups=y).threshold_ == md.KNFST().fit(X, y).threshold_


@pytest.mark.parametrize(("count", "spread"), [(20, 1), (50, 1), (300, 2)])
def test_calibration_limits_false_alarms_of_rare_or_wide_class(rng, count, spread):
    centres = 3 * rng.normal(size=(3, 16))
    y = np.repeat(range(3), [1000, 1000, count])
    X = centres[y] + np.array([1, 1, spread])[y, None] * rng.normal(size=(len(y), 16))
    assert (
        compute_flagged_fraction(md.KNFST().fit(X, y), centres[2] + spread * rng.normal(size=(1000, 16)))
        < 0.15
    )


def test_threshold_corrects_metric_bias_with_few_samples(rng):
    centres = 0.7 * rng.normal(size=(10, 200))
    y = np.arange(1050) % 10
    X = centres[y] + rng.normal(size=(1050, 200))
    assert compute_flagged_fraction(md.KNFST().fit(X[:50], y[:50]), X[50:]) < 0.12


def simulate_embeddings(rng, y):
    """Return vectors in many correlated dimensions, with random lengths that are independent of ``y``."""
    latent = 0.5 * rng.normal(size=(y.max() + 1, 40))[y] + rng.normal(size=(len(y), 40))
    return latent @ rng.normal(size=(40, 128)) * rng.lognormal(0, 0.3, (len(y), 1))


@pytest.mark.parametrize("kind", ["table", "one class", "embeddings"])
def test_learned_metric_is_invariant_to_feature_units(rng, kind):
    X, y = make_blobs(500, 1, 5, 9)
    X = simulate_embeddings(rng, y) if kind == "embeddings" else X
    known = np.flatnonzero(y[:300] < 3)
    units = 10.0 ** rng.integers(-9, 9, X.shape[1])
    labels = None if kind == "one class" else y[known]
    unscaled, scaled = (md.KNFST().fit(Z[known], labels).decision_function(Z[300:]) for Z in (X, X * units))
    np.testing.assert_allclose(scaled, unscaled, rtol=1e-6)


@pytest.mark.parametrize("n_known", [1, 5])
def test_direction_metric_beats_cosine_nearest_neighbour_on_embeddings(rng, n_known):
    y = np.arange(3000) % 10
    X = simulate_embeddings(rng, y)
    known = np.flatnonzero(y[:1500] < n_known)
    model = md.KNFST().fit(X[known], y[known])
    baseline_scores = cdist(normalize(X[1500:]), normalize(X[known])).min(axis=1)
    assert model.summary()["metric"] == "direction"
    assert roc_auc_score(y[1500:] >= n_known, model.novelty_score(X[1500:])) > roc_auc_score(
        y[1500:] >= n_known, baseline_scores
    )
    assert compute_flagged_fraction(model, 100 * X[known]) == 1


def test_predict_flags_long_vectors_of_independent_features(rng):
    model = md.KNFST().fit(rng.normal(size=(300, 64)))
    assert compute_flagged_fraction(model, 1.5 * rng.normal(size=(300, 64))) > 0.9


@pytest.fixture(scope="module")
def fields():
    """Return a noisy cube of four classes, its class image, and a model of three from the upper half."""
    rng = np.random.default_rng(0)
    classes = np.kron(np.arange(16).reshape(4, 4) * 5 // 4 % 4 + 1, np.ones((20, 20), int))
    cube = 10 + 0.8 * rng.normal(size=(5, 8))[classes] + rng.normal(size=(80, 80, 8))
    cube[70, 5:9] = np.nan
    labels = np.where((classes < 4) & (np.arange(80) < 40)[:, None], classes, 0)
    return cube, classes, md.KNFST().fit(*md.class_samples(cube, labels))


def test_context_improves_map_auc_and_accuracy(fields):
    cube, classes, model = fields
    test_area = np.s_[44:70]
    maps = [copy(model).set_params(context=context).map(cube) for context in (False, True)]
    pixel_auc, context_auc = (
        roc_auc_score(classes[test_area].ravel() == 4, layers["score"].data[test_area].ravel())
        for layers in maps
    )
    np.testing.assert_array_equal(maps[0]["score"], model.novelty_score(cube))
    assert context_auc > pixel_auc + 0.05
    accuracies = [
        (layers["class"].data == classes)[test_area][classes[test_area] < 4].mean() for layers in maps
    ]
    assert accuracies[1] > max(accuracies[0], 0.9)
    assert (np.isnan(maps[1]["score"]) == np.isnan(cube[..., 0])).all() and (
        maps[1]["class"][70, 5:9] == -1
    ).all()


def test_context_keeps_classes_that_change_between_pixels(rng):
    classes = rng.integers(1, 4, (40, 80))
    cube = rng.normal(size=(4, 8))[classes] + 0.6 * rng.normal(size=(40, 80, 8))
    model = md.KNFST().fit(*md.class_samples(cube[:, :40], classes[:, :40]))
    layers = model.map(cube[:, 40:], threshold=1e30)
    pixel_accuracy = (model.nearest_class(cube[:, 40:]) == classes[:, 40:]).mean()
    assert layers.attrs["settings"]["context"]
    assert (layers["class"] == classes[:, 40:]).mean() > pixel_accuracy - 0.005


def test_context_keeps_isolated_novel_pixels(fields):
    cube, _, model = fields
    cube = cube.copy()
    novel_pixels = np.s_[5:40:10, 5::10]
    cube[novel_pixels] += 9 * np.random.default_rng(1).choice([-1, 1], (4, 8, 8)) / 8**0.5
    assert (model.map(cube)["class"].data[novel_pixels] == 255).mean() > 0.9


def test_map_is_independent_of_chunks_and_storage(fields, tmp_path):
    cube, _, model = fields
    model.save(tmp_path / "model.zarr")
    lazy = md.load(tmp_path / "model.zarr").map(da.from_array(cube, (9, 50, 8))).compute()
    in_memory = model.map(cube)
    np.testing.assert_allclose(lazy["score"], in_memory["score"], rtol=1e-4)
    assert (lazy["class"] == in_memory["class"]).all()


def test_map_is_finite_with_isolated_training_pixels():
    rng = np.random.default_rng(0)
    cube = rng.normal(size=(60, 60, 8))
    labels = np.zeros((60, 60), int)
    cube[:, 30:] += 4
    labels[:12, :12] = 1
    labels[:12, 40:52] = 2
    labels[30::10, 5] = 1
    layers = md.KNFST().fit(*md.class_samples(cube, labels)).map(cube)
    assert layers.attrs["settings"]["context"] and np.isfinite(layers["score"]).all()
    assert (layers["class"] == 1 + (np.arange(60) >= 30)).mean() > 0.85


@pytest.mark.parametrize(("gap", "min_accuracy", "max_accuracy"), [(0, 0.3, 0.55), (4, 0.99, 1)])
def test_report_shows_held_out_accuracy(tmp_path, gap, min_accuracy, max_accuracy):
    cube = np.random.default_rng(0).normal(size=(20, 40, 8))
    labels = 1 + (np.indices((20, 40))[1] >= 20)
    cube[labels == 2] += gap
    layers = md.KNFST().fit(*md.class_samples(cube, labels)).map(cube)
    assert min_accuracy <= layers.attrs["held_out_accuracy"] <= max_accuracy
    md.write_report(layers, tmp_path / "page.html")
    assert "nearest to their own class" in (tmp_path / "page.html").read_text()
