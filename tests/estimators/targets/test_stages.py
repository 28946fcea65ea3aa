"""Rescoring, context, thresholds and adaptation, on seeded scenes with known ground truth."""

import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import milmd_dask as md
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.learning import stage_selection
from milmd_dask.numerics.learning.sample import PixelSample

GRASS, SOIL, WATER, TARP = 0.1 + 0.4 * np.random.default_rng(1).random((4, 30))


def make_background(seed, size=60):
    rng = np.random.default_rng(seed)
    grass_fraction = rng.random((size, size, 1))
    return grass_fraction * GRASS + (1 - grass_fraction) * SOIL + rng.normal(0, 0.01, (size, size, 30))


def make_lake_scene(seed, *squares):
    cube = make_background(seed)
    is_lake = np.zeros((60, 60), bool)
    for corner, side in squares:
        is_lake[corner : corner + side, corner : corner + side] = True
    cube[is_lake] = 0.1 * WATER + np.random.default_rng(seed + 50).normal(0, 0.01, (is_lake.sum(), 30))
    return cube, is_lake


def make_mixed_scene(seed, is_target, fraction):
    cube = make_background(seed, len(is_target))
    cube[is_target] += fraction * (TARP - cube[is_target])
    return cube


FIELDS = (np.indices((60, 60)) // 12).sum(axis=0) % 4 == 0


@pytest.fixture(scope="module")
def field_model():
    return md.MILMD().fit(md.make_bags(make_mixed_scene(0, FIELDS, 0.03), FIELDS))


def test_context_improves_auc_of_faint_fields(field_model):
    cube = make_mixed_scene(1, FIELDS, 0.03)
    pixel_scores = field_model.decision_function(cube)
    map_scores = field_model.map(cube)["score"].values
    assert field_model.stages_ == ["ace", "rescoring", "context"]
    assert (
        roc_auc_score(FIELDS.ravel(), pixel_scores.ravel())
        < 0.98
        < roc_auc_score(FIELDS.ravel(), map_scores.ravel())
    )


def test_threshold_applies_to_pixel_and_map_scores(field_model):
    cube = make_background(2, 200)
    for scores in (field_model.decision_function(cube), field_model.map(cube)["score"].values):
        assert 0.005 < (scores > field_model.threshold(0.05)).mean() < 0.09


def test_map_is_invariant_to_chunks_workers_and_storage(field_model, client, tmp_path):
    cube = make_mixed_scene(3, FIELDS, 0.03).astype(np.float32)
    cube[20:23, 10:50] = np.nan
    field_model.save(tmp_path / "model.zarr")
    loaded = md.load(tmp_path / "model.zarr")
    eager = field_model.map(cube)
    lazy = loaded.map(da.from_array(cube, (7, 25, 30))).compute()
    assert loaded.summary() == field_model.summary() and loaded.explain().equals(field_model.explain())
    assert_array_equal(np.isnan(eager["score"]), np.isnan(cube[..., 0]))
    assert_array_equal(
        eager["detected"], np.where(np.isnan(cube[..., 0]), -1, eager["score"] > loaded.threshold_)
    )
    for name in ("score", "signature", "fraction"):
        assert_allclose(lazy[name], eager[name], atol=1e-3)


def test_isolated_faint_targets_disable_later_stages():
    is_target = np.random.default_rng(0).random((80, 80)) < 0.012
    model = md.MILMD().fit(md.make_bags(make_mixed_scene(0, is_target, 0.05), is_target))
    cube = make_mixed_scene(1, is_target, 0.05)
    assert model.stages_ == ["ace"]
    assert_allclose(model.map(cube)["score"], model.transform(cube).max(axis=2))


@pytest.mark.parametrize("detector", ["ace", "smf"])
def test_plain_parameter_disables_later_stages(detector):
    cube = make_mixed_scene(0, FIELDS, 0.03)
    model = md.MILMD(2, detector=detector, plain=True).fit(md.make_bags(cube, FIELDS))
    for scores in (model.decision_function(cube), model.map(cube)["score"]):
        assert_allclose(scores, model.transform(cube).max(axis=2))
    assert (model.transform(cube).max() > 1) == (detector == "smf")


def test_search_result_matches_final_signatures():
    X = np.random.default_rng(0).normal(size=(3000, 40))
    ids = np.arange(3000) // 20
    X[np.arange(0, 900, 20), np.arange(45) % 3] += 9
    model = md.MILMD().fit(md.Bags(X, ids < 45, ids))
    directions = model.signatures_ @ model.whitener_
    cosines = (model.search_.signatures * directions).sum(axis=1) / np.linalg.norm(directions, axis=1)
    assert len(directions) == 3 and cosines.min() > 0.9 and model.history_[0] == model.search_.objective
    assert md.MILMD(1, n_candidates=3).fit(md.Bags(X, ids < 45, ids)).search_.n_combinations <= 3


def test_held_out_metrics_are_at_chance_on_noise():
    X = np.random.default_rng(0).normal(size=(4000, 60))
    ids = np.arange(4000) // 20
    held_out = md.MILMD(2).fit(md.Bags(X, ids < 80, ids)).held_out_
    assert abs(held_out["auc"] - 0.5) < 0.12 and held_out["detection_rate"] < 1.5 * (1 - 0.99**20)


def test_unlabelled_targets_are_excluded_from_background():
    cube, is_lake = make_lake_scene(0, (5, 15), (30, 22))
    model = md.MILMD().fit(md.make_bags(cube, is_lake & (np.arange(60) < 25)))
    assert model.likely_targets_ == pytest.approx(22**2, rel=0.03)
    flagged = model.map(cube)["detected"].values
    assert flagged[is_lake].mean() > 0.99 and flagged[~is_lake].mean() < 0.05


def test_target_surroundings_remain_in_background():
    cube, is_lake = make_lake_scene(0, (0, 28))
    ships = is_lake & (np.random.default_rng(0).random((60, 60)) < 0.03)
    cube[ships] += 0.1 * TARP
    model = md.MILMD().fit(md.make_bags(cube, ships))
    assert model.likely_targets_ == 0 and model.predict(cube)[is_lake & ~ships].mean() < 0.2


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_milmd_learns_from_six_point_labels():
    cube, is_lake = make_lake_scene(0, (5, 15), (30, 22))
    points = pd.DataFrame({"row": [6, 9, 12, 15, 18, 10], "column": [7, 17, 9, 14, 6, 12]})
    model = md.MILMD().fit(md.make_bags(cube, points))
    assert model.predict(cube)[is_lake].mean() > 0.95
    assert sorted(model.explain()["row"]) == sorted(points["row"])


def test_milmd_learns_from_single_outline():
    cube, is_lake = make_lake_scene(0, (10, 25))
    model = md.MILMD().fit(md.make_bags(cube, is_lake, by="region"))
    assert_allclose(model.spectra_.mean(axis=0), 0.1 * WATER, atol=0.005)
    assert model.held_out_["auc"] > 0.99


@pytest.mark.parametrize("make_model", [md.MILMD, md.MIACE, lambda: md.ACE(0.1 * WATER)])
def test_with_background_detects_abundant_target(make_model):
    model = make_model()
    (cube, is_lake) = make_lake_scene(1, (10, 30))
    model.fit(
        make_background(0) if isinstance(model, md.ACE) else md.make_bags(*make_lake_scene(0, (10, 10)))
    )
    flagged = model.with_background(1.03 * cube).predict(1.03 * cube)
    assert flagged[is_lake].mean() > 0.9 and flagged[~is_lake].mean() < 0.03


def test_with_background_detects_faint_part_of_abundant_target():
    fields = (np.indices((60, 60)) // 12).sum(axis=0) % 2 == 0
    model = md.MILMD().fit(md.make_bags(make_mixed_scene(0, FIELDS, 0.4), FIELDS))
    fractions = np.linspace(0.08, 0.4, fields.sum())
    cube = make_mixed_scene(1, fields, fractions[:, None])
    flagged = model.with_background(cube).predict(cube)
    assert flagged[fields][fractions < 0.15].mean() > 0.9 and flagged[~fields].mean() < 0.03


def test_with_background_keeps_faint_target_scores_and_drops_empty_bands(field_model):
    cube = make_mixed_scene(4, FIELDS, 0.03)
    adapted = field_model.with_background(cube)
    assert_allclose(adapted.decision_function(cube), field_model.decision_function(cube), atol=1e-9)
    cube[..., [3, 17]] = np.nan
    scores = field_model.with_background(cube).map(cube)["score"].values
    assert roc_auc_score(FIELDS.ravel(), scores.ravel()) > 0.98


def make_planted_bags(seed, n_bags, size):
    X = np.random.default_rng(seed).normal(size=(n_bags * size, 10))
    ids = np.arange(n_bags * size) // size
    X[: 30 * size : size, 3] += 8
    return md.Bags(X, ids < 30, ids)


def test_threshold_extrapolates_below_sample_resolution():
    model = md.MILMD(1, detector="smf").fit(make_planted_bags(0, 130, 20))
    scores = model.decision_function(np.random.default_rng(1).standard_normal((1_000_000, 10), "f4"))
    assert model.threshold(1e-6) > model.threshold(1e-5) > model.threshold(1e-4)
    assert (scores > model.threshold(1e-5)).mean() < 1e-4


@pytest.mark.parametrize("learner", [md.MILMD, md.MIACE])
def test_predict_rarely_flags_large_negative_bags(learner):
    negatives = np.random.default_rng(1).standard_normal((30, 20_000, 10), "f4")
    assert (
        learner(1).fit(make_planted_bags(0, 440, 100)).predict(md.Bags.from_list(negatives, [0] * 30)).mean()
        < 0.1
    )


def test_bag_classifier_separates_bags_by_their_distribution(tmp_path):
    def make_low_variance_bags(seed):
        X = np.random.default_rng(seed).normal(size=(3000, 10))
        ids = np.arange(3000) // 15
        X[ids < 100, :3] *= 0.45  # no positive instance is an outlier
        return md.Bags(X, ids < 100, ids)

    md.MILMD(1, false_alarm_rate=0.1).fit(make_low_variance_bags(0)).save(tmp_path / "model.zarr")
    model = md.load(tmp_path / "model.zarr")
    test_bags = make_low_variance_bags(1)
    flagged = model.predict(
        md.Bags(da.from_array(test_bags.X, (700, 10)), test_bags.labels[test_bags.codes], test_bags.codes)
    )
    assert "whole bags" in model.stages_ and model.score(test_bags) > 0.98
    assert flagged[:100].mean() > 0.9 and flagged[100:].mean() < 0.2


def test_bag_classifier_folds_stay_aligned_after_unlabelled_targets_are_removed(monkeypatch):
    rng = np.random.default_rng(0)
    codes = np.arange(240) // 4
    classes = np.where(codes < 20, 0, -1)
    sample = PixelSample(rng.normal(size=(240, 2)), codes, np.empty((240, 0), int), classes)
    log_odds = np.where(np.arange(240) % 4 == 0, 5, -5) + rng.random(240)  # one target in each bag
    model = DetectorModel("ace", np.zeros(2), np.eye(2), np.eye(2), contrasts=np.eye(2), spectra=np.eye(2))
    log_odds[:40] = -9  # undetected positive bags lower the AUC, so that the classifier is tried
    calls = []
    monkeypatch.setattr(stage_selection, "_try_bag_classifier", lambda *arguments: calls.append(arguments))
    stage_selection.select_stages(
        model, lambda: model, sample, codes % 3, log_odds, log_odds, log_odds, has_whole_bags=True, seed=0
    )
    ((_, retained, bag_folds, _),) = calls
    assert len(retained.rows) < len(sample.rows)
    assert_array_equal(bag_folds, np.unique(retained.bag_codes) % 3)


def test_ace_default_threshold_flags_only_present_spectrum():
    is_target = np.zeros((60, 60), bool)
    assert md.ACE(TARP).fit(make_background(0)).predict(make_background(0)).sum() <= 1
    is_target[::6, ::6] = True  # more than 1% of the scene
    cube = make_mixed_scene(0, is_target, 0.5)
    assert_array_equal(md.ACE(TARP).fit(cube).predict(cube)[is_target], 1)


@pytest.mark.parametrize("fraction", [0.1, 0.35, 0.8])
def test_fraction_matches_implanted_fraction(fraction):
    is_target = np.random.default_rng(0).random((60, 60)) < 0.05
    fractions = (
        md.ACE(TARP).fit(make_background(0)).map(make_mixed_scene(1, is_target, fraction))["fraction"].values
    )
    assert_allclose(fractions[is_target], fraction, atol=0.06)


def test_learned_spectrum_matches_class_mean():
    cube, classes = md.indian_pines()
    wheat = cube.values[classes.values == 13].astype(float)
    spectrum = md.MILMD(1).fit(md.make_bags(cube, classes, positive=13)).spectra_[0]
    distances = np.linalg.norm(np.vstack([spectrum, wheat]) - wheat.mean(axis=0), axis=1)
    assert distances[0] < np.median(distances[1:])


@pytest.mark.parametrize(("has_nodata", "passes"), [(False, 2), (True, 3)])
def test_fit_reads_each_block_once_per_documented_pass(has_nodata, passes):
    X = np.random.default_rng(0).normal(size=(2000, 10))
    ids = np.arange(2000) // 20
    read_counts = []
    X[:600:20, 3] += 8
    X[1001] = np.nan if has_nodata else X[1001]

    def count_reads(block):
        read_counts.append(len(block))
        return block

    bags = md.Bags(da.from_array(X, (500, -1)).map_blocks(count_reads, meta=X[:0]), ids < 30, ids)
    with warnings.catch_warnings(action="ignore", category=md.DataWarning):
        lazy, eager = (md.MILMD(1).fit(variant) for variant in (bags, md.Bags(X, ids < 30, ids)))
    assert sum(read_counts) == passes * len(X)
    np.testing.assert_allclose(lazy.signatures_, eager.signatures_, atol=1e-4)
