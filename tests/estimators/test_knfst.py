import pickle
import shutil
from pathlib import Path

import dask.array as da
import naive
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import KINDS, as_kind, golden, golden_names, no_computing
from novelty_samples import make_blobs
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import milmd_dask as md
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.numerics.knfst.kernels import apply_scaled_arccos, exponentiate_float64


@pytest.mark.parametrize("chunks", [(7, 1000), (1000, 4), (9, 6)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", golden_names("knfst"))
def test_null_space_distances_match_matlab(name, kind, chunks, tmp_path):
    case = golden(name)
    Ks = as_kind(kind, case["Ks"], chunks, tmp_path)
    with no_computing():
        scores = md.null_space_distances(Ks, case["projection"], case["target_points"])
    assert isinstance(scores, np.ndarray if kind == "numpy" else da.Array)
    np.testing.assert_allclose(scores, case["scores"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", golden_names("knfst"))
def test_fit_from_features_matches_matlab(name):
    case = golden(name)
    model = md.KNFST(str(case["kernel"]), case["gamma"], ridge=0, artificial_class="artificial" in name)
    model.fit(case["X"], None if "one_class" in name else case["y"])
    np.testing.assert_allclose(model.null_space_distance(case["X_test"]), case["scores"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", [name for name in golden_names("knfst") if "artificial" not in name])
def test_fit_from_kernel_matrix_matches_matlab(name):
    case = golden(name)
    model = md.KNFST("precomputed", ridge=0).fit(case["K"], None if "one_class" in name else case["y"])
    np.testing.assert_allclose(model.null_space_distance(case["Ks"].T), case["scores"], rtol=0, atol=1e-9)


REFERENCE_KERNELS = {
    "rbf": lambda A, B: pairwise.rbf_kernel(A, B, 0.3),
    "linear": pairwise.linear_kernel,
    "polynomial": lambda A, B: pairwise.polynomial_kernel(A, B, 3, 0.3, 1),
    "intersection": lambda A, B: np.minimum(A[:, None], B).sum(axis=2),
    "exp_intersection": lambda A, B: pairwise.laplacian_kernel(A, B, 0.3),
    "chi2": lambda A, B: pairwise.chi2_kernel(A.copy(), B.copy(), 0.3),
    "spectral_angle": lambda A, B: np.exp(-0.3 * np.arccos(np.clip(1 - cdist(A, B, "cosine"), -1, 1))),
}


@pytest.mark.parametrize("kernel", REFERENCE_KERNELS)
def test_null_space_distance_matches_reference_for_each_kernel(kernel):
    rng = np.random.default_rng(1)
    X = rng.random((18, 25))
    y = np.arange(18) % 3
    X_test = rng.random((300, 25))
    reference_kernel = REFERENCE_KERNELS[kernel]
    expected = naive.null_space_distances(
        reference_kernel(X, X_test), *naive.knfst(reference_kernel(X, X), y)
    )
    for kernel_argument in (kernel, reference_kernel):
        model = md.KNFST(kernel_argument, gamma=0.3, ridge=0).fit(X, y)
        np.testing.assert_allclose(model.null_space_distance(X_test), expected, atol=1e-6)


def test_vectorised_exp_and_arccos_match_numpy():
    exponents = -np.geomspace(1e-12, 700, 5001)
    exponentiate_float64(result := exponents.copy())
    np.testing.assert_allclose(result, np.exp(exponents), rtol=1e-15)
    cosines = np.linspace(-1, 1, 5001)
    apply_scaled_arccos(result := cosines.copy(), 1.0)
    np.testing.assert_allclose(result, np.arccos(cosines), rtol=2e-15)


@pytest.mark.parametrize("kernel", REFERENCE_KERNELS)
def test_novelty_score_ranking_is_scale_invariant(kernel):
    X, y = make_blobs(90, 1)
    X_test, _ = make_blobs(50, 2, n_classes=5)
    scores = [md.KNFST(kernel).fit(X * s, y).novelty_score(X_test * s) for s in (1, 10_000)]
    assert np.array_equal(*map(np.argsort, scores))


@pytest.mark.parametrize(
    "parameters", [{"kernel": name} for name in REFERENCE_KERNELS] + [{"artificial_class": True}]
)
def test_predict_flags_distant_samples(parameters):
    X, y = make_blobs(90, 1)
    X[:, 4] = 3.0
    model = md.KNFST(**parameters).fit(X, None if "artificial_class" in parameters else y)
    offsets = np.vstack([np.eye(5), -np.eye(5)])
    distant_samples = np.vstack([X[0] + distance * offsets for distance in (1e3, 1e9, 1e200)] + [-X[:3]])
    assert (model.predict(distant_samples) == -1).all()


@pytest.mark.parametrize(
    ("names", "markers"),
    [
        (["b", "a", "=c"], ["unknown", "no data"]),
        ([7, 300, 2], [-1, -2]),
        ([-1, 0, 5], [-2, -3]),
        (["unknown", "x", "y"], ["(unknown)", "no data"]),
    ],
)
def test_classify_returns_class_or_marker(names, markers):
    X, y = make_blobs(90, 1)
    model = md.KNFST().fit(X, np.array(names)[y])
    X_test = np.vstack([X[:3], X[0] + 100, np.full(5, np.nan)])
    for array in (X_test, da.from_array(X_test, 2)):
        assert np.asarray(model.classify(array)).tolist() == [*names, *markers]
        assert np.asarray(model.predict(array)).tolist() == [1, 1, 1, -1, 0]


@pytest.mark.parametrize(
    ("labels", "codes"),
    [
        ([1, 2, 5], [1, 2, 5, 255]),
        ([0.0, 7.0, 255.0], [0, 7, 255, 511]),
        (["a", "b", "c"], [1, 2, 3, 255]),
        ([-1, 0, 1], [1, 2, 3, 255]),
        ([0.5, 1, 2], [1, 2, 3, 255]),
    ],
)
def test_map_keeps_integer_class_labels_as_codes(labels, codes, tmp_path):
    X, y = make_blobs(90, 1)
    model = md.KNFST().fit(X, np.array(labels)[y])
    stripes = np.vstack([X[:3], X[0] * [3, 1, 3, 1, 3], np.full(5, np.nan)]).repeat(9, axis=0)
    md.write_map(model.map(np.tile(stripes, (9, 1, 1))), tmp_path / "classes.tif")
    layer = md.open_map(tmp_path / "classes.tif")["class"]
    assert layer.values[4, 4::9].tolist() == [*codes, -1]
    assert (layer.attrs["codes"], layer.attrs["unknown"]) == (codes, codes[-1])


def test_fit_accepts_duplicates_and_singleton_classes():
    X, y = make_blobs(60, 1)
    singleton = X[:1] + 40
    model = md.KNFST().fit(np.vstack([X, X[:20], X[:1], singleton]), [*y, *y[:20], 1, 9])
    assert model.classify(singleton).tolist() == [9]
    assert md.KNFST().fit(X[:1]).predict(X[:2]).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("parameters", "rows", "labels"),
    [({"kernel": "linear"}, slice(None), np.arange(30) % 3), ({}, [0, 0, 1, 2], [0, 1, 0, 1])],
)
def test_fit_rejects_singular_kernel_matrix_without_ridge(parameters, rows, labels):
    with pytest.raises(InputError, match="no null space"):
        md.KNFST(ridge=0, **parameters).fit(make_blobs(30, 1)[0][rows], labels)


@pytest.mark.parametrize(
    "parameters",
    [{}, {"gamma": 0.1, "ridge": 0}, {"kernel": "linear"}, {"kernel": "chi2"}],
)
def test_partial_fit_matches_full_fit(parameters, tmp_path):
    X, y = make_blobs(120, 1, n_classes=4)
    X_test, _ = make_blobs(30, 2, n_classes=6)
    order = np.r_[np.flatnonzero(y > 0), np.flatnonzero(y == 0), 0:5]
    X = X[order]
    y = y[order]
    model = md.KNFST(**parameters).partial_fit(X[:40], y[:40]).partial_fit(X[40:100], y[40:100])
    model.save(tmp_path / "model")
    full_fit = md.KNFST(**{**parameters, "gamma": model.gamma_, "metric": model.metric_}).fit(X, y)
    for updated in (model, md.load(tmp_path / "model")):
        updated.partial_fit(X[100:], y[100:]).partial_fit(X[:0:-60], y[:0:-60])
        np.testing.assert_allclose(
            updated.null_space_distance(X_test), full_fit.null_space_distance(X_test), rtol=1e-7
        )
        assert updated.classes_.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("change", [{"kernel": "linear"}, {"degree": 2}, {"artificial_class": True}])
def test_partial_fit_rejects_another_kernel(change):
    X = make_blobs(30, 1)[0]
    with pytest.raises(InputError, match="cannot change"):
        md.KNFST("poly").fit(X).set_params(**change).partial_fit(X + 1)


def test_kernel_matrix_with_duplicates_matches_features():
    X, y = make_blobs(40, 1)
    X = np.vstack([X, X[:5]])
    y = np.r_[y, y[:4], 0]
    matrix = pairwise.rbf_kernel(X[:40], gamma=0.1)[np.ix_(np.r_[:40, :5], np.r_[:40, :5])]
    model = md.KNFST("precomputed").fit(matrix, y)
    expected = md.KNFST(gamma=0.1).fit(X, y).null_space_distance(X + 1)
    np.testing.assert_allclose(model.null_space_distance(pairwise.rbf_kernel(X + 1, X, 0.1)), expected)
    assert model.summary()["samples"] == 41


def test_failed_partial_fit_leaves_model_unchanged():
    X, y = make_blobs(30, 1)
    model = md.KNFST(gamma=0.3, ridge=0).fit(X, y)
    expected = model.novelty_score(X + 1)
    with pytest.raises(InputError, match="singular"):
        model.partial_fit(X[:1], [7])
    assert model.classes_.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(model.novelty_score(X + 1), expected)


def test_max_samples_keeps_every_class():
    X, y = make_blobs(1000, 1)
    y[5] = 9
    model = md.KNFST(max_samples=100).fit(da.from_array(X, 64), y)
    assert len(model.samples_) == 100 and model.classes_.tolist() == [0, 1, 2, 9]


def test_map_keeps_coordinates_and_checks_scale():
    X, y = make_blobs(120, 1)
    model = md.KNFST().fit(X, np.array(["a", "b", "c"])[y])
    values = X[:24].reshape(4, 6, 5).copy()
    values[0, 0, 1] = np.nan
    values[1, 1] = 40 + np.arange(5)
    cube = xr.DataArray(values, {"y": [4, 3, 2, 1]}, ("y", "x", "band")).transpose("band", ...).chunk(2)
    maps = model.map(cube).compute()
    assert maps["y"].values.tolist() == [4, 3, 2, 1] and maps["class"].attrs["names"][-1] == "unknown"
    assert np.isnan(maps["score"][0, 0]) and maps["class"].values[[0, 1, 0], [0, 1, 2]].tolist() == [
        -1,
        255,
        3,
    ]
    with pytest.raises(InputError, match="units differ"):
        model.novelty_score(values * 10_000)


def test_fit_drops_nan_features_and_invalid_rows():
    X, y = make_blobs(60, 1)
    invalid = np.insert(X, 2, np.nan, axis=1)
    invalid[0, 0] = np.inf
    with pytest.warns(DataWarning, match="Left out 1 "):
        model = md.KNFST().fit(invalid, y)
    expected = md.KNFST().fit(X[1:], y[1:]).novelty_score(X[1:] + 1)
    np.testing.assert_allclose(model.novelty_score(invalid[1:] + 1), expected)


def test_novelty_score_matches_features_by_name(tmp_path):
    X, y = make_blobs(60, 1)
    frame = pd.DataFrame(X, columns=list("abcde"))
    md.KNFST().fit(frame, y).save(tmp_path / "model")
    model = md.load(tmp_path / "model")
    np.testing.assert_allclose(model.novelty_score(frame[list("edcba")] + 1), model.novelty_score(X + 1))
    with pytest.raises(InputError, match="'a'"):
        model.novelty_score(frame.rename(columns={"a": "z"}))


@pytest.mark.parametrize(
    "parameters", [{}, {"artificial_class": True, "memory_budget": 8 * 40**2}, {"kernel": "precomputed"}]
)
def test_loaded_and_unpickled_models_keep_scores(parameters, tmp_path):
    X = make_blobs(60, 1)[0]
    X = X @ X.T if parameters.get("kernel") else X
    model = md.KNFST(**parameters).fit(X)
    model.save(tmp_path / "model")
    for restored in (md.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(restored.decision_function(X + 1), model.decision_function(X + 1))
        assert restored.get_params() == model.get_params()


@pytest.mark.parametrize("kernel", REFERENCE_KERNELS)
def test_float32_scores_approximate_float64(kernel):
    X, y = make_blobs(300, 1)
    X_test, _ = make_blobs(300, 2, n_classes=5)
    float64_scores, float32_scores = (
        md.KNFST(kernel, precision=p).fit(X, y).novelty_score(X_test) for p in ("float64", "float32")
    )
    np.testing.assert_allclose(float32_scores, float64_scores, atol=1e-3 * float64_scores.max())


def test_fit_rejects_oversized_input_before_reading():
    with no_computing():
        with pytest.raises(InputError, match="max_samples"):
            md.KNFST().fit(da.zeros((10**10, 64), chunks=(10**8, 64)))
        with pytest.raises(InputError, match="memory_budget"):
            md.KNFST("precomputed").fit(da.zeros((10**6, 10**6), chunks=(10**5, -1)))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"memory_budget": budget}, "memory_budget") for budget in (-1, "-1GB", "unlimited", np.inf, None)]
    + [({"gamma": 1e200}, "gamma"), ({"ridge": 1e200}, "ridge"), ({"local_size": 0}, "local_size")],
)
def test_fit_names_invalid_parameter(parameters, message):
    with pytest.raises(InputError, match=message):
        md.KNFST(**parameters).fit(*make_blobs(30, 1))


def test_fit_reports_overflowing_training_value():
    X, y = make_blobs(30, 1)
    X[3, 2] = -1e200
    with pytest.raises(InputError, match=r"1e\+200"):
        md.KNFST().fit(X, y)


@pytest.mark.parametrize("name", ["single", "sharded", "one_class", "artificial_sharded"])
def test_format_1_models_keep_scores(name, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "data/stores/knfst-0.1.0.zip", tmp_path)
    expected = np.load(tmp_path / "expected.npz")
    released = md.load(tmp_path / f"{name}.zarr")
    released.save(tmp_path / "resaved.zarr")
    X_test = expected["tests"]
    for model in (released, md.load(tmp_path / "resaved.zarr")):
        methods = model.novelty_score, model.null_space_distance, model.decision_function, model.classify
        actual = [method(X_test) for method in methods] + [
            model.map(X_test.reshape(4, 6, 4))["score"].data.ravel()
        ]
        np.testing.assert_allclose(np.column_stack(actual), expected[name], rtol=1e-9)
    with pytest.raises(InputError, match="Fit it again"):
        released.threshold(0.01)
    released.partial_fit(X_test[:3], None if len(released.classes_) == 1 else [0, 1, 2])
    assert len(released.samples_) == 63 and released.threshold(0.01) > released.threshold(0.1)


def test_transform_returns_published_coordinates():
    X, y = make_blobs(60, 1)
    X_test, _ = make_blobs(20, 2, n_classes=5)
    model = md.KNFST(gamma=0.1).fit(X, y)
    np.testing.assert_allclose(
        model.transform(X_test), pairwise.rbf_kernel(X_test, X, 0.1) @ model.projection_
    )
    np.testing.assert_array_equal(model.score_samples(X_test), -model.novelty_score(X_test))


@pytest.mark.parametrize("local_size", [None, 60])
def test_class_scores_agree_with_nearest_class(local_size):
    X, y = make_blobs(300, 1)
    X_test, y_test = make_blobs(90, 2)
    model = md.KNFST(local_size=local_size).fit(X, np.array(["c", "b", "a"])[y])
    assert (model.nearest_class(X_test) == np.array(["c", "b", "a"])[y_test]).mean() > 0.95
    X_test = np.vstack([X_test, X_test + 9])
    assert (model.nearest_class(X_test) == model.classes_[model.class_scores(X_test).argmax(axis=1)]).all()
    distances = cdist(model.transform(X_test), model.target_points_).min(axis=1)
    np.testing.assert_allclose(model.null_space_distance(X_test), distances)


@pytest.mark.parametrize("lazy", [False, True])
def test_fit_predict_flags_training_outliers(lazy):
    X, y = make_blobs(300, 1)
    X[7] += 6
    X[9, 0] = np.nan
    with pytest.warns(DataWarning, match="Left out 1 "):
        predictions = np.asarray(md.KNFST().fit_predict(da.from_array(X, 100) if lazy else X, y))
    assert predictions[[7, 9]].tolist() == [-1, 0] and 0.03 < (predictions == -1).mean() < 0.08


@pytest.mark.parametrize("labelled", [True, False])
def test_grid_search_selects_informative_metric(labelled):
    X, y = make_blobs(240, 1, n_classes=4)
    uninformative = np.array([[1.0, 0, 0, 0, 0]]).T
    informative = np.ones((5, 1))
    search = GridSearchCV(md.KNFST(), {"metric": [uninformative, informative]}, cv=2).fit(
        X, y if labelled else None
    )
    assert search.best_params_["metric"] is informative and search.best_score_ > 0.75


def test_score_returns_auc_for_unseen_classes():
    model = md.KNFST().fit(*make_blobs(90, 1))
    X_test, y_test = make_blobs(200, 2, n_classes=5)
    assert model.score(X_test, y_test) == pytest.approx(
        roc_auc_score(y_test > 2, model.novelty_score(X_test))
    )


@parametrize_with_checks([md.KNFST()])
def test_knfst_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("threshold", [np.nan, np.inf, -1e200])
@pytest.mark.parametrize("model", [md.KNFST(), md.RX(), md.ACE(np.ones(4))])
def test_map_rejects_non_finite_or_huge_threshold(model, threshold):
    X = np.random.default_rng(0).random((50, 4))
    with pytest.raises(md.InputError, match="threshold must be"):
        model.fit(X).map(X, threshold=threshold)


def test_refit_samples_with_current_random_state():
    X = make_blobs(300, 1)[0]
    refitted = md.KNFST(max_samples=50).fit(X).set_params(random_state=5).fit(X)
    np.testing.assert_array_equal(refitted.samples_, md.KNFST(max_samples=50, random_state=5).fit(X).samples_)
    first, second = (md.KNFST(max_samples=50, random_state=None).fit(X) for _ in range(2))
    assert not np.array_equal(first.samples_, second.samples_)
