"""Scores, probabilities and explanations of bags that have no labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit

import milmd_dask as md
from milmd_dask.cli import milmd
from milmd_dask.numerics.learning.probability import PlattScaling

SHIFT = 3.5  # of a target instance, in standard deviations


def make_instances(seed, bag_count):
    """Return X, y, ids and the target mask. A third of the bags have two targets among their 5 to 14 rows."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(5, 15, bag_count)
    ids = np.arange(bag_count).repeat(sizes)
    y = ids % 3 == 0
    is_target = y & (np.arange(len(ids)) - (sizes.cumsum() - sizes)[ids] < 2)
    X = rng.normal(size=(len(ids), 6))
    X[is_target, 0] += SHIFT
    return X, y, ids, is_target


@pytest.fixture(scope="module", params=[md.MILMD, md.MIACE])
def model(request):
    return request.param(1, detector="smf").fit(md.Bags(*make_instances(0, 150)[:3]))


def test_probabilities_of_new_pixels_and_bags_are_calibrated(model):
    X, y, ids, is_target = make_instances(1, 1500)
    for data, truth in ((X, is_target), (md.Bags(X, None, ids), md.Bags(X, y, ids).labels)):
        probabilities = model.predict_proba(data)
        assert_allclose(probabilities.sum(axis=1), 1)
        bins = (probabilities[:, 1] * 4.999).astype(int)
        assert np.abs(np.bincount(bins, probabilities[:, 1] - truth)).sum() < 0.3 * truth.sum()
        assert np.mean((probabilities[:, 1] - truth) ** 2) < 0.3 * truth.var()


@pytest.mark.parametrize(("witness_rate", "prevalence"), [(1, 0), (0.2, 0), (0.7, 0.3)])
def test_platt_scaling_of_noisy_labels_is_the_gaussian_posterior(witness_rate, prevalence):
    rng = np.random.default_rng(0)
    values = tuple(
        rng.normal(size=20_000) + 3 * (rng.random(20_000) < rate) for rate in (witness_rate, prevalence)
    )
    scaling = PlattScaling.fit(values, 4, 0.01, prevalence)
    grid = np.linspace(-2, 6)
    expected = expit(logit((witness_rate + 4 * prevalence) / 5) + 3 * grid - 4.5)
    assert_allclose(scaling(grid)[:, 1], expected, atol=0.05)


def test_probabilities_are_stored_and_lazy_with_nan_for_no_data(model, tmp_path):
    cube = md.open_cube(make_instances(1, 20)[0][:100].reshape(10, 10, 6))
    cube = cube.where(cube["x"] > 1)
    model.save(tmp_path / "model.zarr")
    probabilities = md.load(tmp_path / "model.zarr").predict_proba(cube)
    assert probabilities.chunks
    assert np.isnan(probabilities[:, 0]).all()
    assert_allclose(probabilities, model.predict_proba(cube.to_numpy()))


@pytest.mark.parametrize("method", ["decision_function", "predict", "predict_proba"])
def test_unlabelled_bags_and_lists_are_scored_like_labelled_bags(model, method):
    X, y, ids, _ = make_instances(1, 9)
    score = getattr(model, method)
    expected = score(md.Bags(X, y, ids))
    assert_allclose(score(md.Bags(X, None, ids)), expected)
    assert_allclose(score([X[ids == index] for index in range(9)]), expected)
    assert_allclose(score([X[ids == 0]] * 2), expected[[0, 0]])


def test_explain_lists_the_best_instance_of_each_new_bag(model):
    X, _, ids, _ = make_instances(1, 9)
    table = model.explain(md.Bags(X, None, ids))
    scores = pd.Series(model.decision_function(X)).groupby(ids)
    assert table["pixel"].tolist() == scores.idxmax().tolist()
    assert_allclose(table["score"], scores.max())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_detect_adds_the_scores_of_each_rows_bag(model, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if suffix == "parquet":
        monkeypatch.setattr("milmd_dask.io.tables.partitions.LAZY_BYTES", 0)
    X, _, ids, _ = make_instances(1, 9)
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(slide=ids, label=None)
    getattr(frame, f"to_{suffix}")(f"rows.{suffix}", index=False)
    model.save("model.zarr")
    for command in ("detect model.zarr", "anomalies"):
        milmd.main(f"{command} rows.{suffix} {command[0]}.csv --bag slide".split(), standalone_mode=False)
    scored = pd.read_csv("d.csv")
    bags = md.Bags(X, None, ids)
    assert_allclose(scored["bag_score"], model.decision_function(bags)[ids], atol=1e-5)
    assert_allclose(scored["bag_detected"], model.predict(bags)[ids])
    assert_allclose(scored["bag_probability"], model.predict_proba(bags)[ids, 1], atol=1e-5)
    scored = pd.read_csv("a.csv")
    assert_allclose(scored["bag_score"], scored.groupby("slide")["score"].transform("max"))


def test_fit_rejects_unlabelled_bags():
    X, y, ids, _ = make_instances(1, 9)
    with pytest.raises(md.InputError, match="9 bags have no label"):
        md.MIACE().fit(md.Bags.concat([md.Bags(X, y, ids), md.Bags(X, None, ids)]))
