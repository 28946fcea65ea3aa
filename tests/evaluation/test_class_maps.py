"""Metrics of class maps and of campaigns, and the clustering of unknown pixels."""

import json

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from sklearn import metrics

import milmd_dask as md
from milmd_dask.io.geo.grid import Grid

pyproj = pytest.importorskip("pyproj")
shapely = pytest.importorskip("shapely")

UTM = pyproj.CRS.from_epsg(32633).to_wkt()
LEGEND = {"names": ["1", "2", "5", "unknown"], "codes": [1, 2, 5, 255], "unknown": 255}


def georeference(values, crs=UTM, transform=(2.0, 0.0, 400_000.0, 0.0, -2.0, 5_800_000.0), **attrs):
    dims = ("y", "x", "band")[: values.ndim]
    return xr.DataArray(values, Grid(values.shape[:2], crs, transform).to_coords(), dims, attrs=attrs)


def make_class_map(codes, legend=LEGEND, **grid_options):
    score = georeference(np.where(codes < 0, np.nan, codes == 255), **grid_options)
    return xr.Dataset(
        {"score": score, "class": georeference(codes, **grid_options, **legend)}, attrs={"threshold": 0.5}
    )


@pytest.fixture
def labels_and_codes():
    """Labels with unlabelled pixels and two classes missing from the map, and class codes with errors."""
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 2, 5, 7, 9], (40, 60))
    correct_codes = np.where(np.isin(labels, [1, 2, 5]), labels, 255)
    return labels, np.where(
        rng.random(labels.shape) < 0.7, correct_codes, rng.choice([-1, 1, 2, 5, 255], labels.shape)
    )


@pytest.mark.parametrize("form", ["memory", "lazy", "map.tif", "map.zarr", "version 0.1", "classify"])
def test_evaluate_classes_matches_scikit_learn(labels_and_codes, form, tmp_path):
    labels, codes = labels_and_codes
    class_map = make_class_map(codes)
    if form == "lazy":
        class_map = class_map.chunk(y=7, x=25)
    elif form == "version 0.1":
        indices = np.where(codes < 0, -1, np.searchsorted(LEGEND["codes"], codes))
        class_map = make_class_map(indices, {"names": LEGEND["names"]})
    elif form == "classify":
        class_map = georeference(np.select([codes == 255, codes == -1], [-1, -2], codes))
    elif form != "memory":
        md.write_map(class_map, class_map := tmp_path / form)
    result = md.evaluate_classes(class_map, labels)
    is_evaluated = (labels > 0) & (codes > 0)
    truth = np.where(labels > 5, 255, labels)[is_evaluated]
    mapped = codes[is_evaluated]
    assert list(result.confusion) == list(result.confusion.index) == LEGEND["names"]
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(truth, mapped))
    assert result.accuracy == pytest.approx(metrics.accuracy_score(truth, mapped))
    assert result.mean_recall == pytest.approx(metrics.balanced_accuracy_score(truth, mapped))
    assert result.kappa == pytest.approx(metrics.cohen_kappa_score(truth, mapped))
    np.testing.assert_allclose(
        result.by_class["precision"], metrics.precision_score(truth, mapped, average=None)
    )
    np.testing.assert_allclose(result.areas, [4 * (codes == code).sum() for code in LEGEND["codes"]])
    assert (result.unknown_classes, result.n_skipped) == (["7", "9"], ((labels > 0) & (codes < 0)).sum())
    assert json.loads(json.dumps(result.summary(), allow_nan=False))["confusion"]["5"]["unknown"] > 0


def test_evaluate_classes_computes_geodesic_areas():
    grid_options = {"crs": pyproj.CRS.from_epsg(4326).to_wkt(), "transform": (0.1, 0, 10, 0, -0.1, 70)}
    codes = np.repeat([1, 2], 100)[:, None].repeat(5, 1)
    boxes = (shapely.box(10, south, 10.5, south + 10).segmentize(0.1) for south in (60, 50))
    expected_areas = [abs(pyproj.Geod(ellps="WGS84").geometry_area_perimeter(box)[0]) for box in boxes]
    np.testing.assert_allclose(
        md.evaluate_classes(make_class_map(codes, **grid_options), codes).areas[:2], expected_areas, 1e-3
    )


def write_boxes(path, boxes):
    features = [
        {"type": "Feature", "properties": {"cover": name}, "geometry": shapely.box(*box).__geo_interface__}
        for name, box in boxes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def test_evaluate_classes_matches_polygons_by_name_and_skips_conflicts(tmp_path):
    codes = np.array([[1, 1, 2, 2, 255, 255]] * 2)
    legend = {"names": ["Oak", "ash", "unknown"], "codes": [1, 2, 255], "unknown": 255}
    boxes = [("oak ", (0, 0, 3, 2)), ("OAK", (0, 0, 1, 2)), ("ash", (2, 0, 4, 2)), ("tarp", (4, 0, 6, 1))]
    class_map = make_class_map(codes, legend, crs=None, transform=None)
    result = md.evaluate_classes(
        class_map, write_boxes(tmp_path / "a.geojson", boxes), field="cover", crs="scene"
    )
    np.testing.assert_array_equal(result.confusion, np.diag([4, 2, 2]))
    assert (result.n_skipped, result.unknown_classes, result.areas) == (2, ["tarp"], None)


def test_evaluate_classes_treats_sample_label_zero_as_class():
    result = md.evaluate_classes(np.array([0, 0, 1, -1, -2]), [0, 1, 1, 4, 1])
    assert result.confusion.to_numpy().tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda class_map, labels: md.evaluate_classes(class_map[["score"]], labels), "no layer 'class'"),
        (lambda class_map, labels: md.evaluate_classes(class_map["score"] + 0.5, labels), "not classes"),
        (
            lambda class_map, labels: md.evaluate_classes(class_map, np.where(labels, labels + 10, 0)),
            "none of the map's",
        ),
        (lambda class_map, labels: md.evaluate_classes(class_map, 0 * labels), "nothing to evaluate"),
        (lambda class_map, labels: md.evaluate_classes(np.ones(5), labels), "one label for each"),
    ],
)
def test_evaluate_classes_rejects_invalid_input(labels_and_codes, call, message):
    with pytest.raises(md.InputError, match=message):
        call(make_class_map(labels_and_codes[1]), labels_and_codes[0])


def make_overlapping_tiles(mosaic, lazy):
    """Return three tiles. The first has no-data in part of its overlap with the second."""
    first = mosaic.isel(x=slice(0, 35)).copy(deep=True)
    for name, layer in first.items():
        layer[:10, 30:] = -1 if name == "class" else np.nan
    tiles = [
        first,
        mosaic.isel(x=slice(25, 60), y=slice(0, 22)),
        mosaic.isel(x=slice(30, 60), y=slice(18, 40)),
    ]
    return [tile.chunk(y=9) if lazy else tile for tile in tiles]


@pytest.mark.parametrize("lazy", [False, True])
def test_campaign_metrics_equal_mosaic_metrics(labels_and_codes, lazy):
    labels = georeference(labels_and_codes[0])
    mosaic = make_class_map(labels_and_codes[1])
    mosaic["score"] += np.random.default_rng(1).normal(size=labels.shape)
    tiles = make_overlapping_tiles(mosaic, lazy)
    mosaic_result, tiled_result = (md.evaluate_classes(maps, labels) for maps in (mosaic, tiles))
    np.testing.assert_array_equal(tiled_result.confusion, mosaic_result.confusion)
    np.testing.assert_allclose(tiled_result.areas, mosaic_result.areas)
    mosaic_result, tiled_result = (md.evaluate(maps, labels, positive=[7, 9]) for maps in (mosaic, tiles))
    assert (tiled_result.auc, tiled_result.n_background, tiled_result.at_threshold) == (
        mosaic_result.auc,
        mosaic_result.n_background,
        mosaic_result.at_threshold,
    )
    scores = mosaic["score"].to_numpy()
    is_target = labels_and_codes[0] > 5
    fractions = [
        (subset[~np.isnan(subset)] > 0.5).mean() for subset in (scores[is_target], scores[~is_target])
    ]
    assert tiled_result.at_threshold == pytest.approx(fractions)


@pytest.mark.parametrize("lazy", [False, True])
def test_measure_areas_counts_overlap_of_named_classes_once(lazy):
    mosaic = georeference(np.tile(["oak", "oak", "ash", "ash", "ash"], (4, 1)).astype("U7"))
    first = mosaic[:, :4].copy()
    first[0, 2:] = "no data"
    tiles = [tile.chunk(y=3) if lazy else tile for tile in (first, mosaic[:, 1:])]
    assert md.measure_areas(tiles)["pixels"].to_dict() == {"ash": 12, "oak": 8, "unknown": 0}


def test_evaluate_counts_target_across_tile_edge_once(tmp_path):
    scores = np.zeros((10, 30))
    scores[4, 11] = 1
    tiles = [georeference(scores).isel(x=slice(left, left + 10)) for left in (0, 10, 20)]
    labels = write_boxes(tmp_path / "a.geojson", [("tarp", (400_016, 5_799_990, 400_024, 5_799_994))])
    with pytest.warns(md.DataWarning, match="no label"):
        result = md.evaluate(tiles, labels, halo=0, crs="scene")
    assert (result.n_targets, result.n_background, result.auc) == (1, 292, 1)


@pytest.fixture
def materials():
    """Three materials of decreasing area, two of which touch, on a background of a known class."""
    rng = np.random.default_rng(0)
    wavelengths = np.linspace(400, 1000, 12)
    library = 0.1 + rng.random((5, 12))
    material_ids = np.zeros((60, 80), int)
    material_ids[5:25, 10:30] = 1
    material_ids[5:25, 30:42] = 2
    material_ids[40:46, 35:45] = 3
    material_ids[50:52, 60:62] = 3
    cube = library[material_ids] * rng.uniform(0.9, 1.1, (60, 80, 1)) + rng.normal(0, 0.01, (60, 80, 12))
    bands = {"wavelength": ("band", wavelengths)}
    names = {"spectrum": ["grass", "tarp", "paint", "glass", "lead"]}
    library = xr.DataArray(library, bands | names, ("spectrum", "band"))
    return (
        material_ids,
        georeference(cube).assign_coords(bands),
        make_class_map(np.where(material_ids, 255, 1)),
        library,
    )


@pytest.mark.parametrize("form", ["memory", "lazy", "lazy map", "tiles"])
def test_group_unknowns_recovers_materials(materials, form):
    material_ids, cube, layers, library = materials
    cubes = cube.chunk(y=17, x=33) if form == "lazy" else cube
    layers = layers.chunk(y=25) if "lazy" in form else layers
    if form == "tiles":
        layers, cubes = (
            [image.isel(x=slice(left, left + 40)) for left in (0, 40)] for image in (layers, cube)
        )
        cubes[1] = cubes[1].isel(band=slice(None, None, -1))
    kinds = md.group_unknowns(layers, cubes, library=library)
    assert kinds.table[["match_1", "objects", "pixels", "area"]].to_numpy().tolist() == [
        ["tarp", 1, 400, 1600],
        ["paint", 1, 240, 960],
        ["glass", 2, 64, 256],
    ]
    np.testing.assert_allclose(
        kinds.spectra, [cube.data[material_ids == n].mean(axis=0) for n in (1, 2, 3)], 1e-5
    )
    layer = np.hstack([kind_map["kind"] for kind_map in kinds.maps.values()])
    np.testing.assert_array_equal(layer, np.where(material_ids, material_ids, -1))
    assert sorted(kinds.objects["kind"]) == ["kind 1", "kind 2", "kind 3", "kind 3"]


def test_group_unknowns_applies_options_and_handles_no_unknowns(materials, client):
    material_ids, cube, layers, library = materials
    cube = cube.copy(data=da.from_array(cube.data, (30, 40, -1)))
    assert md.group_unknowns(layers, cube, 2, min_pixels=5).table["pixels"].sum() == 700
    assert (
        md.group_unknowns(make_class_map(np.where(material_ids == 1, 255, 1)), cube).table["pixels"].sum()
        == 400
    )
    empty_result = md.group_unknowns(make_class_map(np.ones_like(material_ids)), cube, library=library)
    assert (len(empty_result.table), len(empty_result.objects), empty_result.spectra.shape) == (0, 0, (0, 12))
    with pytest.raises(md.InputError, match="n_kinds"):
        md.group_unknowns(layers, cube, 0)
