"""Fitting MILMD and MIACE: correctness, invariances, storage and input validation."""

import dask
import dask.array as da
import naive
import numpy as np
import pytest
from helpers import as_kind, golden
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score

import milmd_dask as md

TARGETS = 7 * np.eye(12)[[2, 7]]
LEARNERS = [md.MILMD, md.MIACE]


def make_planted_data(seed=0, n_bags=120, size=15):
    """Return X, y, ids and the target rows. Every third bag has one pixel of one of two targets."""
    rng = np.random.default_rng(seed)
    X = 20 + rng.normal(size=(n_bags * size, 12))
    ids = np.arange(n_bags * size) // size
    target_rows = np.arange(0, n_bags, 3) * size + rng.integers(size, size=n_bags // 3)
    X[target_rows] += TARGETS[np.arange(len(target_rows)) % 2]
    return X, (ids % 3 == 0).astype(int), ids, target_rows


def compute_pixel_auc(model):
    X, _, _, target_rows = make_planted_data(99)
    return roc_auc_score(np.isin(np.arange(len(X)), target_rows), model.decision_function(X))


@pytest.mark.parametrize("kind", ["numpy", "zarr"])
@pytest.mark.parametrize("detector", ["ace", "smf"])
def test_miace_with_one_signature_matches_matlab(detector, kind, tmp_path):
    case = golden("miace")
    bags = md.Bags(as_kind(kind, case["X"], (17, 10), tmp_path), case["y"], case["bags"])
    model = md.MIACE(detector=detector).fit(bags)
    np.testing.assert_allclose(model.signatures_[0], case[f"{detector}_signature"], rtol=0, atol=1e-9)
    np.testing.assert_allclose(model.decision_function(case["X_test"]), case[f"{detector}_scores"], atol=1e-9)


@pytest.mark.parametrize("detector", ["ace", "smf"])
@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_recovers_target_spectra_in_data_units(learner, detector):
    model = learner(n_targets=2, detector=detector).fit(md.Bags(*make_planted_data()[:3]))
    np.testing.assert_allclose(
        model.spectra_[np.argsort(model.signatures_.argmax(axis=1))], 20 + TARGETS, atol=1.3
    )
    assert compute_pixel_auc(model) > 0.995


@pytest.mark.parametrize("step", ["milmd.train_detector", "learner._find_best_pixels"])
def test_interrupted_refit_keeps_previous_model(step, monkeypatch):
    def interrupt_fit(*_):
        raise KeyboardInterrupt

    X, y, ids, _ = make_planted_data(n_bags=30)
    model = md.MILMD(1, plain=True).fit(md.Bags(X, np.where(y, "tarp", "soil"), ids, positive="tarp"))
    expected = model.predict_proba(X)
    monkeypatch.setattr(f"milmd_dask.estimators.targets.{step}", interrupt_fit)
    with pytest.raises(KeyboardInterrupt):
        model.fit(md.Bags(X[:, ::-1], np.where(y, "roof", "soil"), ids, positive="roof"))
    assert model.materials_.tolist() == ["tarp"]
    np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_fit_reports_size_of_actual_search(capsys):
    bags = md.Bags(*make_planted_data(n_bags=30)[:3])
    with md.progress():
        model = md.MILMD(plain=True).fit(bags)
    messages = capsys.readouterr().err
    assert f"Searched {model.search_.n_combinations:,} combinations" in messages
    assert f"{model.plan(bags).combinations:,}" not in messages


def whiten_pixels(model, X):
    Z = (X - model.mean_) @ model.whitener_
    return Z / np.linalg.norm(Z, axis=1, keepdims=True) if model.detector == "ace" else Z


@pytest.mark.parametrize("detector", ["ace", "smf"])
def test_search_and_ascent_optimise_published_objective(detector):
    X, y, ids, _ = make_planted_data()
    settings = {"n_targets": 2, "n_candidates": 10, "alpha": 0.5, "detector": detector}
    search_model, ascent_model = (
        md.MILMD(refine=refine, **settings).fit(md.Bags(X, y, ids)) for refine in ("none", "ascent")
    )
    for model in (search_model, ascent_model):
        directions = model.signatures_ @ model.whitener_
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        assert naive.objective(directions, whiten_pixels(model, X), y, ids, 0.5, 1) == pytest.approx(
            model.history_[-1]
        )
    assert search_model.history_.tolist() == [search_model.search_.objective]
    assert ascent_model.history_[0] == pytest.approx(search_model.search_.objective)
    assert len(ascent_model.history_) > 3 and (np.diff(ascent_model.history_) > 0).all()


@pytest.mark.parametrize("learner", LEARNERS)
def test_fit_is_invariant_to_row_order_chunking_and_scheduler(learner, tmp_path, request):
    X, y, ids, _ = make_planted_data()
    expected = learner(n_targets=2).fit(md.Bags(X, y, ids)).signatures_
    order = np.random.default_rng(1).permutation(len(X))
    shuffled = md.Bags(da.from_array(X[order], (111, 5)), 2 * y[order] - 1, ids[order])
    np.testing.assert_allclose(learner(n_targets=2).fit(shuffled).signatures_, expected, atol=1e-4)
    request.getfixturevalue("client")
    with dask.config.set({"milmd.table-memory": 0}):
        cluster_model = learner(n_targets=2).fit(md.Bags(as_kind("zarr", X, (400, 12), tmp_path), y, ids))
    np.testing.assert_allclose(cluster_model.signatures_, expected, atol=1e-5)


@pytest.mark.parametrize("learner", LEARNERS)
def test_explain_lists_mislabelled_bag_first(learner):
    X, y, ids, target_rows = make_planted_data()
    y[ids == 10] = 1
    table = learner(n_targets=2).fit(md.Bags(X, y, ids)).explain()
    assert table["bag"][0] == 10 and table["chance"][0] > 0.1 > table["chance"][1:].median()
    correct_bags = table[1:].sort_values("bag")
    assert (correct_bags["pixel"].to_numpy() == target_rows).mean() > 0.9
    assert (
        correct_bags["signature"].to_numpy()[::2] != correct_bags["signature"].to_numpy()[1::2]
    ).mean() > 0.9


def test_milmd_scores_and_predicts_each_bag():
    model = md.MILMD(2, false_alarm_rate=0.1).fit(md.Bags(*make_planted_data(0, n_bags=600)[:3]))
    X, y, ids, _ = make_planted_data(5, n_bags=900)
    bags = md.Bags(da.from_array(X, (1000, 12)), y, ids)
    np.testing.assert_allclose(
        model.decision_function(bags), model.decision_function(X).reshape(900, 15).max(axis=1)
    )
    predictions = model.predict(bags)
    assert predictions[bags.labels == 1].mean() > 0.9
    assert predictions[bags.labels == 0].mean() == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("kind", ["numpy", "dask"])
def test_sklearn_cross_validation_splits_by_bag(kind, tmp_path):
    X, y, ids, _ = make_planted_data()
    bags = md.Bags(as_kind(kind, X, (500, 12), tmp_path), y, ids)
    assert cross_val_score(md.MILMD(2), bags, cv=md.BagKFold(3)).min() > 0.9
    assert cross_val_score(md.MIACE(2), bags, bags.labels, cv=3, scoring="roc_auc").min() > 0.9
    assert GridSearchCV(md.MIACE(), {"n_targets": [1, 2]}, cv=md.BagKFold(3)).fit(bags).best_params_ == {
        "n_targets": 2
    }


@pytest.mark.parametrize("learner", LEARNERS)
def test_background_parameter_selects_covariance_source(learner, tmp_path):
    X, y, ids, _ = make_planted_data()
    scene = 20 + 2 * np.random.default_rng(2).normal(size=(30, 30, 12))
    for source, pixels in (("negative", X[y == 0]), ("all", X), (scene, scene.reshape(-1, 12))):
        learner(n_targets=2, background=source).fit(md.Bags(X, y, ids)).save(
            tmp_path / "model", overwrite=True
        )
        model = md.load(tmp_path / "model")
        np.testing.assert_allclose(model.covariance_, np.cov(pixels.T), atol=1e-12)
        assert compute_pixel_auc(model) > 0.99


def test_with_background_compensates_scene_offset():
    X, y, ids, _ = make_planted_data()
    model = md.MILMD(2).fit(md.Bags(X, y, ids))
    adapted = model.with_background(X[y == 0] + 9)
    # The alignment is estimated from samples, so the offset is not removed exactly.
    assert np.abs(adapted.transform(X + 9) - model.transform(X)).mean() < 0.03
    assert np.abs(model.transform(X + 9) - model.transform(X)).mean() > 0.2


@pytest.mark.parametrize("learner", LEARNERS)
def test_fit_handles_degenerate_bands_and_invalid_pixels(learner):
    X, y, ids, target_rows = make_planted_data()
    corrupted = np.column_stack([X, np.full(len(X), np.nan), np.full(len(X), 3.0), X[:, 0] + X[:, 1]])
    is_invalid = np.isin(ids, [3, 4]) | (np.arange(len(X)) == 100)
    corrupted[is_invalid, 5] = np.nan
    with pytest.warns(md.DataWarning) as caught:
        model = learner(n_targets=2).fit(md.Bags(corrupted, y, ids))
    messages = " ".join(str(warning.message) for warning in caught)
    assert "Left out 31 pixels" in messages and "spans 12 of 14" in messages
    scores = model.decision_function(corrupted)
    assert np.isnan(scores[is_invalid]).all() and np.isnan(model.signatures_[:, 12]).all()
    assert roc_auc_score(np.isin(np.arange(len(X)), target_rows)[~is_invalid], scores[~is_invalid]) > 0.995
    assert model.explain()["bag"][0] == 3


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
@pytest.mark.parametrize("learner", LEARNERS)
def test_fit_handles_duplicates_and_fewer_negatives_than_bands(learner):
    X = make_planted_data()[0]
    bags = md.Bags.from_list([X[:15], X[:15], X[45:60], X[15:21], X[:3]], [1, 1, 1, 0, 0])
    assert np.isfinite(learner(n_targets=2).fit(bags).decision_function(X)).all()


def test_milmd_subsamples_huge_bags(monkeypatch):
    monkeypatch.setattr("milmd_dask.numerics.learning.sample._MAX_PIXELS", 3000)
    rng = np.random.default_rng(3)
    arrays = [20 + rng.normal(size=(size, 12)) for size in [4000] * 6 + [2] * 4 + [100_000]]
    for index, bag in enumerate(arrays[:10]):
        bag[-1] += 1.5 * TARGETS[index % 2]
    model = md.MILMD(2).fit(md.Bags.from_list([da.from_array(bag) for bag in arrays], [1] * 10 + [0]))
    assert compute_pixel_auc(model) > 0.99


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_nodata_does_not_displace_valid_pixels_from_the_sample(monkeypatch):
    monkeypatch.setattr("milmd_dask.numerics.learning.sample._MAX_PIXELS", 300)
    valid, negatives = np.split(np.random.default_rng(0).normal(size=(230, 4)), [30])
    padded = np.vstack([np.full((400, 4), np.nan), valid])
    model, expected = (md.MIACE().fit(md.Bags.from_list([bag, negatives], [1, 0])) for bag in (padded, valid))
    np.testing.assert_allclose(model.signatures_, expected.signatures_)


def test_milmd_fits_float32_with_a_positive_pixel_whose_square_overflows():
    X, y, ids, target_rows = make_planted_data()
    X = np.hstack([X, np.random.default_rng(1).normal(size=(len(X), 8))]).astype(np.float32)
    X[np.setdiff1d(np.flatnonzero(y), target_rows)[0]] = 1e30
    model = md.MILMD(2, plain=True).fit(md.Bags(X, y, ids))
    assert np.median(model.decision_function(X[target_rows])) > model.threshold_


def test_milmd_round_trips_through_store(tmp_path):
    X, y, ids, _ = make_planted_data()
    model = md.MILMD().fit(md.Bags(X, y, [f"=bag {i}" for i in ids], wavelengths=400 + np.arange(12)))
    model.save(tmp_path / "model")
    loaded = md.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.transform(X), model.transform(X))
    assert loaded.explain().equals(model.explain()) and loaded.summary() == model.summary()
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.decision_function(X), model.decision_function(X))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_targets": 41}, "only 40 candidates"),
        ({"n_targets": "many"}, "n_targets must be an integer"),
        ({"detector": "rx"}, "'ace', 'smf'"),
        ({"refine": "newton"}, "'anneal'"),
        ({"false_alarm_rate": 5}, "between 0 and 1"),
        ({"background": np.ones((9, 3))}, "3 bands"),
        ({"n_candidates": 2000, "n_targets": 12}, "time limit"),
        ({"time_limit": -1}, "seconds"),
        ({"alpha": np.nan}, "alpha"),
    ],
)
def test_milmd_rejects_invalid_parameters(settings, message):
    with pytest.raises(md.InputError, match=message):
        md.MILMD(**settings).fit(md.Bags(*make_planted_data()[:3]))


@pytest.mark.parametrize("learner", LEARNERS)
def test_fit_rejects_invalid_bags(learner):
    X, y, ids, _ = make_planted_data()
    for bags, message in (
        (X, "Expected Bags"),
        (md.Bags(X, y * 0, ids), "no positive bag"),
        (md.Bags(X, y * 0 + 1, ids), "no negative bag"),
        (md.Bags(np.where(y[:, None] == 1, np.nan, X), y, ids), "No positive bag has a valid pixel"),
        (md.Bags(np.where(y[:, None] == 0, 1.0, X), y, ids), "no variance"),
    ):
        with pytest.raises(md.InputError, match=message):
            learner().fit(bags)


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_constant_bands_do_not_affect_fit_with_few_negatives():
    X, y, ids, _ = make_planted_data(n_bags=9)
    padded = np.insert(X, [0, 3, 3, 8], 0.0, axis=1)
    plain, model = (md.MILMD(2).fit(md.Bags(rows, y, ids)) for rows in (X, padded))
    np.testing.assert_allclose(model.transform(padded), plain.transform(X), atol=1e-4)


def test_model_with_scene_background_saves_and_refits(tmp_path):
    X, y, ids, _ = make_planted_data()
    model = md.MILMD(2, background=X, time_limit=np.inf, random_state=None).fit(md.Bags(X, y, ids))
    md.write_map(model.map(X.reshape(40, 45, 12)), tmp_path / "map.zarr")
    model.save(tmp_path / "model.zarr")
    with pytest.raises(md.InputError, match="not stored"):
        md.load(tmp_path / "model.zarr").fit(md.Bags(X, y, ids))
    assert (
        compute_pixel_auc(md.load(tmp_path / "model.zarr").set_params(background=X).fit(md.Bags(X, y, ids)))
        > 0.99
    )


def test_fit_rejects_covariance_larger_than_worker_memory():
    bags = md.Bags(da.zeros((400, 5000), chunks=(100, -1)), np.arange(400) < 200, np.arange(400) // 10)
    assert md.MILMD().plan(bags).memory > 2e9
    with md.local_cluster(1, memory_limit="1GB"):
        for learner in LEARNERS:
            with pytest.raises(md.InputError, match="more memory"):
                learner().fit(bags)
