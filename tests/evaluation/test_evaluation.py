"""ROC evaluation of score maps, and cross-validation of bags."""

import json

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from scipy import ndimage
from sklearn.base import BaseEstimator
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import GridSearchCV

from milmd_dask.data.bags import Bags
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.evaluation.score_maps import evaluate
from milmd_dask.evaluation.splits import BagKFold
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.maps.map_io import write_map
from milmd_dask.numerics.detection import roc


def make_scores_and_truth(shape=(30, 40), decimals=9, target_fraction=0.1):
    rng = np.random.default_rng(0)
    truth = rng.random(shape) < target_fraction
    return (rng.normal(size=shape) + 2 * truth).round(decimals), truth


def georeference(values):
    crs = pytest.importorskip("rasterio").CRS.from_epsg(32633).to_wkt()
    grid = Grid(values.shape, crs, (2.0, 0.0, 400_000.0, 0.0, -2.0, 5_800_000.0))
    return xr.DataArray(values, grid.to_coords(), ("y", "x"), "score")


@pytest.mark.parametrize("decimals", [0, 1, 9])
@pytest.mark.parametrize("shape", [(1200,), (30, 40), (5, 12, 20)])
@pytest.mark.parametrize(
    "convert",
    [np.asarray, lambda a: da.from_array(a, 7), xr.DataArray, lambda a: zarr.create_array({}, data=a)],
)
def test_evaluate_matches_scikit_learn_and_naive_nauc(decimals, shape, convert):
    scores, truth = make_scores_and_truth(shape, decimals)
    result = evaluate(convert(scores), convert(truth))
    rates, detection_rates, _ = roc_curve(truth.ravel(), scores.ravel(), drop_intermediate=False)
    contributions = [max(0, 1 - (scores[~truth] >= score).mean() / 0.05) for score in scores[truth]]
    assert result.auc == pytest.approx(roc_auc_score(truth.ravel(), scores.ravel()), abs=1e-12)
    assert result.auc_error == 0
    assert result.nauc(0.05) == pytest.approx(np.mean(contributions), abs=1e-12)
    for rate in (0, 0.01, 0.3, 1):
        assert result.detection_rate(rate) == detection_rates[rates <= rate].max()


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2", "i2", "?"])
def test_evaluate_rates_match_each_threshold(dtype):
    scores, truth = make_scores_and_truth(decimals=1)
    scores = scores.astype(dtype)
    result = evaluate(scores, truth)
    assert (np.diff(result.thresholds) < 0).all()
    assert result.detection_rates.tolist() == [(scores[truth] >= t).mean() for t in result.thresholds]
    assert result.false_alarm_rates.tolist() == [(scores[~truth] >= t).mean() for t in result.thresholds]


def test_auc_error_bounds_sampled_thresholds_for_any_chunks(monkeypatch):
    monkeypatch.setattr(roc, "MAX_THRESHOLDS", 100)
    scores, truth = make_scores_and_truth((100, 100), target_fraction=0.5)
    result = evaluate(scores, truth)
    assert abs(result.auc - roc_auc_score(truth.ravel(), scores.ravel())) <= result.auc_error < 0.01
    assert evaluate(da.from_array(scores, 9), truth).summary() == result.summary()


def test_evaluate_skips_nan_scores_and_nodata_truth():
    scores, truth = make_scores_and_truth()
    scores[0] = np.nan
    labels = truth.astype(np.uint8)
    labels[1] = 255
    result = evaluate(scores, xr.DataArray(labels, attrs={"nodata": 255}))
    assert result.auc == pytest.approx(roc_auc_score(truth[2:].ravel(), scores[2:].ravel()))
    assert (result.n_skipped, result.n_targets + result.n_background) == (40, 28 * 40)


def test_evaluate_ranks_infinite_scores():
    result = evaluate([np.inf, 1, -np.inf, 0, -np.inf], [1, 0, 1, 0, 0])
    assert result.auc == pytest.approx((3 + 0.5) / 6)
    json.dumps(result.summary(), allow_nan=False)


def test_evaluate_accepts_equivalent_truth_encodings():
    scores, truth = make_scores_and_truth()
    expected = evaluate(scores, truth).summary()
    assert evaluate(scores, np.where(truth, 1, -1)).summary() == expected
    assert evaluate(scores, np.where(truth, 3.0, 7.0), positive="3").summary() == expected
    transposed = xr.DataArray(truth.T, dims=("x", "y"))
    assert evaluate(xr.DataArray(scores, dims=("y", "x")), transposed).summary() == expected


@pytest.mark.parametrize("chunks", [None, (1, 40), (7, 9)])
@pytest.mark.parametrize("halo", [0, 1.5, 4])
def test_evaluate_halo_matches_naive_loop(chunks, halo):
    scores, truth = make_scores_and_truth(target_fraction=0.02)
    regions, count = ndimage.label(truth, np.ones((3, 3)))
    halos = [ndimage.distance_transform_edt(regions != i + 1) <= halo for i in range(count)]
    max_scores = [scores[inside].max() for inside in halos]
    background = scores[~np.any(halos, axis=0)]
    result = evaluate(da.from_array(scores, chunks) if chunks else scores, truth, halo=halo)
    assert (result.n_targets, result.n_background) == (count, len(background))
    assert result.auc == pytest.approx(
        roc_auc_score([1] * count + [0] * len(background), [*max_scores, *background])
    )


def test_evaluate_points_against_stored_map_on_cluster(tmp_path, client):
    scores = np.zeros((20, 20), np.float32)
    scores[5, 7] = 9
    scores[15, 15] = 1
    scores[0, 19] = 5
    scores[8:13, :3] = np.nan

    write_map(georeference(scores), tmp_path / "map.zarr")
    pixels = {"a": (5, 5), "b": (5, 8), "c": (15, 15), "lost": (10, 0)}
    lines = [f"{name},{400_001 + 2 * column},{5_799_999 - 2 * row}" for name, (row, column) in pixels.items()]
    (tmp_path / "truth.csv").write_text("\n".join(["name,x,y", *lines]))
    with pytest.warns(DataWarning, match="all NaN.*'lost'"):
        result = evaluate(tmp_path / "map.zarr", tmp_path / "truth.csv", halo=4)
    assert (result.n_targets, result.pixel_area, result.n_skipped) == (3, pytest.approx(4), 15)
    assert result.n_background == 400 - 15 - 3 * 13 + 2  # two of the halos share two pixels
    assert result.detection_rate(0) == pytest.approx(2 / 3)
    assert result.nauc(0.005, per="m2") == pytest.approx(result.nauc(0.02))


def test_nauc_of_constant_map_is_zero():
    assert evaluate(np.zeros((20, 20)), np.eye(20)).nauc() == 0


def test_evaluation_summary_repr_and_html():
    result = evaluate(*make_scores_and_truth(), pixel_area=4)
    assert json.loads(json.dumps(result.summary(0.001, "m2"), allow_nan=False))["nauc"] == result.nauc(0.004)
    assert f"auc={result.auc:.4f}" in repr(result)
    assert "background pixels</th>" in result._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, t: evaluate(s, t[1:]), r"\(29, 40\).*\(30, 40\)"),
        (lambda s, t: evaluate(s.ravel(), t), "shape"),
        (lambda s, t: evaluate(s, t & False), "no target"),
        (lambda s, t: evaluate(s * np.nan, t), "no target"),
        (lambda s, t: evaluate(s, t | True), "no background"),
        (lambda s, t: evaluate(t, s), "integer class numbers"),
        (lambda s, t: evaluate(s, t, halo=-1), "0 or more"),
        (lambda s, t: evaluate(s.ravel(), t.ravel(), halo=1), "rows and columns"),
        (lambda s, t: evaluate(xr.Dataset({"other": xr.DataArray(s)}), t), "no variable 'score'"),
        (lambda s, t: evaluate(s, t).nauc(0), "above 0"),
        (lambda s, t: evaluate(s, t).nauc(2), "at most 1"),
        (lambda s, t: evaluate(s, t).nauc(per="m2"), "pixel_area"),
    ],
)
def test_evaluate_rejects_invalid_input(call, message):
    with pytest.raises(InputError, match=message):
        call(*make_scores_and_truth())


class PositiveFractionEstimator(BaseEstimator):
    def __init__(self, weight=1):
        self.weight = weight

    def fit(self, bags, y=None):
        return self

    def score(self, bags, y=None):
        return self.weight * bags.labels.mean()


def test_bag_kfold_is_stratified_deterministic_and_works_in_grid_search():
    ids = np.repeat(np.arange(20), 3)
    bags = Bags(np.ones((60, 2)), ids < 5, ids)
    tests = [test.tolist() for _, test in BagKFold().split(bags)]
    assert sorted(index for test in tests for index in test) == list(range(20))
    assert tests == [test.tolist() for _, test in BagKFold().split(bags)]
    assert (
        GridSearchCV(PositiveFractionEstimator(), {"weight": [1, 2]}, cv=BagKFold()).fit(bags).best_score_
        == 0.5
    )
    with pytest.raises(InputError, match="5 positive and 15 negative"):
        BagKFold(6).split(bags)
