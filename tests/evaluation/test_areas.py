"""Class areas and their intervals, and the evaluation of named classes and materials."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from material_maps import make_material_map
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import milmd_dask as md
from milmd_dask.numerics.stratified import estimate_class_areas

CLASSES = np.array(["soil", "roof", "tree"])


def make_check_points(true_indices, pixels):
    rows, columns = np.unravel_index(pixels, true_indices.shape)
    return pd.DataFrame({"row": rows, "column": columns, "class": CLASSES[true_indices[rows, columns]]})


@pytest.fixture
def scene():
    """Return each pixel's true index into CLASSES, and a map of roof and tree with errors."""
    rng = np.random.default_rng(0)
    true_indices = rng.choice(3, (40, 60), p=[0.5, 0.1, 0.4])
    scores = np.eye(3)[true_indices, 1:] + rng.normal(0, 0.3, (40, 60, 2))
    return true_indices, make_material_map(scores, CLASSES[1:])


def test_estimates_match_the_example_of_olofsson_et_al():
    """Section 5 of the paper: deforestation, forest gain, stable forest and stable non-forest."""
    mapped_by_true = [[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]]
    pixels = pd.Series([200_000, 150_000, 3_200_000, 6_450_000])
    result = md.ClassEvaluation(pd.DataFrame(mapped_by_true).T, pixels, 900.0 * pixels, [], 0, True)
    table = result.by_class
    np.testing.assert_allclose(table["estimated_m2"] / 1e4, [21_158, 11_686, 285_770, 581_386], atol=0.5)
    for margins in (table["upper_m2"] - table["estimated_m2"], table["estimated_m2"] - table["lower_m2"]):
        np.testing.assert_allclose(margins / 1e4, [6_158, 3_756, 15_510, 16_282], atol=1)
    np.testing.assert_allclose(table["precision"], [0.88, 0.73, 0.93, 0.96], atol=0.005)
    np.testing.assert_allclose(table["recall"], [0.75, 0.85, 0.93, 0.96], atol=0.005)
    assert result.accuracy == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize("design", ["simple", "stratified"])
@pytest.mark.parametrize("point_count", [90, 600])
def test_intervals_cover_the_true_areas(design, point_count):
    """The rare class is half omitted, in a large stratum: the case in which sample variances are often 0."""
    population = np.array([[10, 2, 8], [2, 330, 50], [3, 53, 542]]) / 1000  # (true class, mapped class)
    sizes = population.sum(axis=0)
    true_sizes = population.sum(axis=1)
    rng = np.random.default_rng(0)
    results = []
    for _ in range(2000):
        allocation = rng.multinomial(point_count, sizes) if design == "simple" else [point_count // 3] * 3
        results.append(estimate_class_areas(rng.multinomial(allocation, (population / sizes).T).T, sizes))
    estimates, lower, upper = np.transpose(results, (1, 0, 2))
    coverage = ((lower <= true_sizes) & (true_sizes <= upper)).mean(axis=0)
    assert coverage[1:] == pytest.approx(0.95, abs=0.02)
    assert coverage[0] > 0.85  # the normal approximation is poor for the few points that reveal omissions
    np.testing.assert_allclose(estimates.mean(axis=0), true_sizes, atol=0.003)


@pytest.mark.parametrize("form", ["memory", "map.tif", "overlapping tiles"])
def test_measure_areas_counts_each_material_once(scene, form, tmp_path):
    _, layers = scene
    expected = [4.0 * (layers["material"] == code).sum() for code in (1, 2, 0)]
    if form == "map.tif":
        md.write_map(layers, layers := tmp_path / form)
    elif form == "overlapping tiles":
        layers = [layers.isel(x=slice(0, 35)), layers.isel(x=slice(25, None))]
    table = md.measure_areas(layers)
    assert table.index.tolist() == ["roof", "tree", "other"]
    np.testing.assert_allclose(table["area_m2"], expected)
    np.testing.assert_allclose(table["fraction"], np.divide(expected, 4 * 2400))


def test_dates_are_measured_separately_and_evaluated_one_at_a_time(scene):
    true_indices, layers = scene
    dates = pd.Index(pd.to_datetime(["2022-07-24", "2022-08-24"]), name="time")
    maps = [layers[["score", "material"]], layers[["score", "material"]].clip(max=0, keep_attrs=True)]
    stack = xr.concat(maps, dates)
    table = md.measure_areas(stack)
    pd.testing.assert_frame_equal(table.loc["2022-07-24"], md.measure_areas(layers))
    assert table.loc["2022-08-24"]["pixels"].tolist() == [0, 0, 2400]
    points = make_check_points(true_indices, np.arange(0, 2400, 7))
    for function in (md.evaluate, md.evaluate_classes, md.measure_areas):
        function(stack.isel(time=[0]), points)
        with pytest.raises(md.InputError, match="date"):
            function(stack, points)


def test_sample_of_every_pixel_gives_the_true_areas(scene):
    true_indices, layers = scene
    points = make_check_points(true_indices, np.arange(true_indices.size))
    table = md.measure_areas(layers, points)
    np.testing.assert_allclose(table["estimated_m2"], 4 * np.bincount(true_indices.ravel())[[1, 2, 0]])
    detections = md.measure_areas(layers[["score"]], points.assign(**{"class": points["class"] != "soil"}))
    assert detections.loc["target", "pixels"] == (layers["score"] > 0.5).sum()
    assert detections.loc["target", "estimated_m2"] == pytest.approx(4 * (true_indices > 0).sum())


def test_unsampled_class_widens_every_interval_and_polygons_are_rejected(scene):
    true_indices, layers = scene
    points = make_check_points(true_indices, np.flatnonzero(layers["material"] != 1))
    with pytest.warns(md.DataWarning, match="'roof' have fewer than 2"):
        table = md.measure_areas(layers, points)
    assert (table["upper_m2"] - table["estimated_m2"] >= table.loc["roof", "area_m2"]).all()
    polygons = pd.DataFrame({"geometry": [shapely.box(0, 0, 5, 5)], "class": "roof"})
    with pytest.raises(md.InputError, match="must consist of points"):
        md.measure_areas(layers, polygons)


def test_evaluate_uses_other_check_classes_as_background(scene):
    true_indices, layers = scene
    points = make_check_points(true_indices, np.arange(0, 2400, 7))
    scores = layers["score"].data.ravel()[::7]
    result = md.evaluate(layers["score"], points, positive="tree")
    assert result.auc == pytest.approx(roc_auc_score(points["class"] == "tree", scores))
    assert (result.target_classes, sorted(result.background_classes)) == (["tree"], ["roof", "soil"])
    for options in ({"negative": ["unmarked", "roof", "soil"]}, {"halo": 0.5}):
        result = md.evaluate(layers["score"], points, positive="tree", **options)
        assert result.n_background + result.n_targets == 2400
        assert result.background_classes[-1] == "unlabelled"


def test_evaluate_selects_materials_and_their_scores(scene):
    true_indices, layers = scene
    points = make_check_points(true_indices, np.arange(0, 2400, 7))
    expected = roc_auc_score(points["class"] != "soil", layers["score"].data.ravel()[::7])
    assert md.evaluate(layers, points).auc == pytest.approx(expected)
    roof_scores = layers["material_score"].sel(material="roof").data.ravel()[::7]
    expected = roc_auc_score(points["class"] == "roof", roof_scores)
    assert md.evaluate(layers.chunk(y=15), points, positive="Roof").auc == pytest.approx(expected)
    numbered = make_material_map(layers["material_score"].data, [1, 2])
    assert md.evaluate(numbered, true_indices > 0).auc == md.evaluate(layers["score"], true_indices > 0).auc


@pytest.mark.parametrize("overlap", [0, 9])
@pytest.mark.parametrize("is_shared", [True, False])
def test_raster_patch_that_spans_maps_is_one_target(scene, overlap, is_shared):
    scores = scene[1]["score"]
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=scores.shape), 1.2)
    truth = xr.DataArray((noise > 0.2) * (1 + (np.arange(60) >= 45)), scores.coords, scores.dims)
    windows = [np.s_[y : y + 20 + overlap, x : x + 15 + overlap] for y in (0, 20) for x in (0, 15, 30, 45)]
    tiles = [scores[window] for window in windows]
    tiles[1] = tiles[1].copy(data=da.from_array(tiles[1].data, 8))
    expected = md.evaluate(scores, truth, halo=0)
    actual = md.evaluate(tiles, truth if is_shared else [truth[window] for window in windows], halo=0)
    assert (actual.n_targets, actual.auc) == (expected.n_targets, pytest.approx(expected.auc))
