"""Label sources: rasters with fill values or other grids, frames, labels for many scenes, and reviews."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr

import milmd_dask as md
from milmd_dask.cli import main
from milmd_dask.cli.inputs import parse_labelled_files
from milmd_dask.io.geo.grid import Grid

pyogrio, pyproj, rasterio, shapely = map(pytest.importorskip, ("pyogrio", "pyproj", "rasterio", "shapely"))

UTM = "EPSG:32633"
INDEX = np.arange(400).reshape(20, 20)
CUBE = INDEX[..., None] + np.array([0, 0.5], np.float32)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def georeference(values, left=400_000, top=5_800_000, size=10, crs=UTM, **attrs):
    grid = Grid(values.shape[:2], pyproj.CRS(crs).to_wkt(), (size, 0.0, left, 0.0, -size, top))
    return xr.DataArray(values, grid.to_coords(), ("y", "x", "band")[: values.ndim], attrs=attrs)


def write_geotiff(name, image, left=400_000, **options):
    bands, transform = (
        np.atleast_3d(image).transpose(2, 0, 1),
        rasterio.Affine(10, 0, left, 0, -10, 5_800_000),
    )
    with rasterio.open(
        name, "w", "GTiff", *bands.shape[::-1], UTM, transform, bands.dtype, **options
    ) as file:
        file.write(bands)
    return name


def make_box(left, top, right, bottom):
    return shapely.box(
        400_000 + 10 * left, 5_800_000 - 10 * bottom, 400_000 + 10 * right, 5_800_000 - 10 * top
    )


def write_polygons(path, shapes, fields, **options):
    columns = [np.array(values, object) for values in fields.values()]
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), columns, list(fields), crs=UTM, geometry_type="Polygon", **options
    )
    return path


def get_bag_pixels(bags, label):
    return sorted(np.asarray(bags.X)[bags.labels[np.asarray(bags.codes)] == label, 0].astype(int).tolist())


def get_indices(window):
    return INDEX[window].ravel().tolist()


def test_undeclared_255_is_rejected_or_reported():
    labels = np.zeros((20, 20), "u1")
    labels[2, 2], labels[:, 10:] = 1, 255
    with pytest.raises(md.InputError, match="255"):
        md.class_samples(CUBE, labels)
    with pytest.warns(md.DataWarning, match="Left out class 255"):
        assert len(get_bag_pixels(md.make_bags(CUBE, labels, positive=1, tile=1), 0)) == 199
    assert get_bag_pixels(md.make_bags(CUBE, labels, negative=255, tile=1), 0) == get_indices(np.s_[:, 10:])
    assert get_bag_pixels(md.make_bags(CUBE, (labels == 1) * np.uint8(255), tile=1), 1) == [42]


def test_zero_nodata_is_background_if_requested_or_no_other_class_is():
    labels = np.zeros((20, 20), "u1")
    labels[2:4, 2:4], labels[12:14, 12:14] = 1, 2
    paths = write_geotiff("scene.tif", CUBE), write_geotiff("labels.tif", labels, nodata=0)
    assert np.bincount(md.make_bags(*paths, positive=[1, 2], negative=0).labels).tolist() == [14, 2]
    assert get_bag_pixels(md.make_bags(*paths, positive=1), 0) == get_indices(labels == 2)
    with pytest.warns(md.DataWarning, match="treated as unmarked"):
        assert np.bincount(md.make_bags(*paths).labels).tolist() == [14, 2]


@pytest.mark.parametrize(("yes", "no"), [("true", "false"), ("Yes", "no")])
def test_boolean_names_select_classes(yes, no):
    points = pd.DataFrame({"row": [5, 10, 15], "col": [5, 10, 2], "seen": [yes, no, no]})
    assert get_bag_pixels(md.make_bags(CUBE, points, positive=yes, negative=no), 0) == [210, 302]
    assert get_bag_pixels(md.make_bags(CUBE, points, positive=no, negative=yes), 0) == [105]
    assert (
        len(get_bag_pixels(md.make_bags(CUBE, points, positive=yes, negative=[no, "unmarked"], guard=0), 0))
        == 399
    )
    raster = xr.DataArray(1 * (INDEX == 7) + 2 * (INDEX == 9), attrs={"class_names": ["", yes, no]})
    assert get_bag_pixels(md.make_bags(CUBE, raster, positive=yes, negative=no, tile=1), 0) == [9]


@pytest.mark.parametrize(
    ("yes", "no"),
    [("yes", "no"), ("Y", "N"), ("T", "F"), ("Ja", "Nein"), ("tarp", "Background"), ("positive", "negative")],
)
def test_negative_class_names_are_negative_by_default(yes, no):
    points = pd.DataFrame({"row": [5, 10], "col": [5, 10], "class": [yes, no]})
    assert get_bag_pixels(md.make_bags(CUBE, points), 1) == [105]
    raster = xr.DataArray(1 * (INDEX == 7) + 2 * (INDEX == 9), attrs={"class_names": ["", yes, no]})
    assert get_bag_pixels(md.make_bags(CUBE, raster, tile=1), 1) == [7]


@pytest.mark.parametrize("letters", ["AFT", "FNF"])
def test_letter_classes_are_all_positive(letters):
    points = pd.DataFrame({"row": [5, 10, 15], "col": [5, 10, 2], "class": list(letters)})
    assert get_bag_pixels(md.make_bags(CUBE, points), 1) == [105, 210, 302]


@pytest.mark.parametrize("lazy", [False, True])
def test_regridding_finer_raster_keeps_small_target(lazy):
    to_mercator = pyproj.Transformer.from_crs(UTM, 3857, always_xy=True).transform
    left, top = to_mercator(399_950, 5_800_050)
    x, y = to_mercator(*Grid((20, 20), None, (10, 0, 400_000, 0, -10, 5_800_000)).get_centres())
    rows, columns = ((top - y) / 2).astype(int), ((x - left) / 2).astype(int)
    fine = np.zeros((260, 260), "u1")
    fine[60:110, 70:125] = fine[rows[17, 3] + 2, columns[17, 3] + 2] = 1
    cube = georeference(CUBE).chunk(y=7, x=9) if lazy else georeference(CUBE)
    bags = md.make_bags(cube, georeference(fine, left, top, 2, 3857), tile=1)
    assert (
        get_bag_pixels(bags, 1) == [*get_indices(fine[rows, columns] == 1), INDEX[17, 3]] and len(bags) == 400
    )


def test_radius_is_in_metres_in_web_mercator():
    cube = georeference(CUBE, 1_500_000, 8_399_738, crs=3857)  # at 60 degrees, a pixel is 5 m
    assert md.make_bags(cube, pd.DataFrame({"row": [10], "col": [10]}), radius=26).sizes[0] == 89


def test_radius_is_in_metres_on_float32_swath():
    rows, columns = np.mgrid[:120, :120]
    coordinates = {"lat": 34.2 - rows / 110_920, "lon": -118.2 + columns / 92_170}  # pixels of 1 m
    coords = {name: (("y", "x"), values.astype("f4")) for name, values in coordinates.items()}
    cube = xr.DataArray(np.random.default_rng(0).random((120, 120, 3)), coords, ("y", "x", "band"))
    bags = md.make_bags(cube, pd.DataFrame({"row": [20, 60, 100], "col": [60, 100, 20]}), radius=5.2)
    assert bags.sizes[:3].tolist() == [89] * 3


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("encoding", ["UTF-8", "ISO-8859-1"])
def test_shapefile_without_cpg_is_decoded(tmp_path, encoding, zipped):
    (tmp_path / "shapes").mkdir()
    path = write_polygons("shapes/a.shp", [make_box(1, 1, 2, 2)], {"class": ["Gewässer"]}, encoding=encoding)
    (tmp_path / "shapes/a.cpg").unlink()
    path = shutil.make_archive("shapes", "zip", "shapes") if zipped else path
    assert md.class_samples(georeference(CUBE), path)[1].tolist() == ["Gewässer"]


def test_make_bags_accepts_geometries_and_frames():
    shapes, expected = [make_box(1, 1, 3, 2), make_box(8, 8, 9, 9)], [21, 22, 168]
    frame = pd.DataFrame({"geometry": shapes, "class": "tarp"}, index=[4, 4])
    wkt_frame = pd.DataFrame({"WKT": shapely.to_wkt(shapes)})
    for labels in (shapes, np.array(shapes), shapely.union_all(shapes), frame, frame.geometry, wkt_frame):
        assert get_bag_pixels(md.make_bags(georeference(CUBE), labels), 1) == expected
    assert (
        get_bag_pixels(
            md.make_bags([georeference(CUBE[:, :5]), georeference(CUBE[:, 5:], 400_050)], shapes), 1
        )
        == expected
    )
    with pytest.raises(md.InputError, match="'x' of the labels must be numeric"):
        md.make_bags(CUBE, pd.DataFrame({"x": ["west"], "y": [1]}))


def test_geodataframe_crs_is_used():
    geopandas = pytest.importorskip("geopandas")
    frame = geopandas.GeoDataFrame(
        {"class": ["a", "b"]}, geometry=[make_box(1, 1, 3, 2), make_box(8, 8, 9, 9)], crs=UTM
    )
    frame = frame.to_crs(4326).rename_geometry("outline")
    assert md.class_samples(georeference(CUBE), frame)[1].tolist() == ["a", "a", "b"]
    assert get_bag_pixels(md.make_bags(georeference(CUBE), frame.geometry), 1) == [21, 22, 168]


def test_layer_is_selected_by_name():
    write_polygons("two.gpkg", [make_box(1, 1, 2, 2)], {}, layer="plots")
    write_polygons("two.gpkg", [make_box(3, 3, 4, 4)], {}, layer="roads")
    main(["bags", write_geotiff("scene.tif", CUBE), "two.gpkg", "bags.zarr", "--layer", "Roads"])
    assert get_bag_pixels(md.load("bags.zarr"), 1) == [63]
    with pytest.raises(md.InputError, match=r"no layer 'lakes'.*'plots', 'roads'"):
        md.make_bags("scene.tif", "two.gpkg", layer="lakes")


@pytest.fixture
def tiles(tmp_path):
    (tmp_path / "tiles").mkdir()
    return [write_geotiff(f"tiles/t{i}.tif", CUBE[:, 5 * i : 5 * i + 5], 400_000 + 50 * i) for i in range(4)]


def test_tiles_with_shared_labels_match_mosaic(tiles):
    path = write_polygons(
        "labels.gpkg", [make_box(3, 3, 7, 5), make_box(11, 9, 12, 11)], {"class": ["tarp", "roof"]}
    )
    mosaic_bags = md.make_bags(georeference(CUBE), path, positive="tarp", guard=0)
    for cubes in (tiles, "tiles", "tiles/t*.tif"):
        with pytest.warns(md.DataWarning, match=r"no label.*\(1\): 't3'") as caught:
            bags = md.make_bags(cubes, path, positive="tarp", guard=0)
        assert len(caught) == 1 and bags.sizes[bags.labels == 1].tolist() == [8]
        assert [get_bag_pixels(bags, label) for label in (0, 1)] == [
            get_bag_pixels(mosaic_bags, label) for label in (0, 1)
        ]
    location = bags.locate(np.flatnonzero(np.asarray(bags.X[:, 0]) == 66)).iloc[0].tolist()
    assert location == ["t1.tif", 3, 1, 400_065, 5_799_965]
    X, y = md.class_samples(tiles[:3], path)
    assert len(set(X["group"].to_numpy()[y == "tarp"])) == 1


def test_shared_raster_labels_only_overlapping_tiles(tiles):
    labels = np.full((20, 15), 9, "u1")
    labels[2, 2], labels[3, 7], labels[4, 12] = 1, 2, 2
    with pytest.warns(md.DataWarning, match="does not overlap.*'t3'") as caught:
        bags = md.make_bags(tiles, write_geotiff("labels.tif", labels, nodata=9), positive=1, tile=1)
    assert len(caught) == 1 and (get_bag_pixels(bags, 1), get_bag_pixels(bags, 0)) == ([42], [67, 92])


def test_make_bags_rejects_labels_with_ambiguous_scene(tiles):
    points = pd.DataFrame({"row": [5, 9], "col": [1, 1]})
    with pytest.raises(md.InputError, match="which scene"):
        md.make_bags(tiles[:2], points)
    assert get_bag_pixels(md.make_bags(tiles[:2], points.assign(scene=["t1", "t0.tif"])), 1) == [106, 181]
    with pytest.raises(md.InputError, match="only if it and they are georeferenced"):
        md.make_bags([CUBE, CUBE], INDEX == 5)
    with pytest.raises(md.InputError, match=r"^t1: The label raster has the shape"):
        md.make_bags(tiles[:2], [INDEX[:, :5] == 0, INDEX == 0])


@pytest.mark.parametrize(
    "sources",
    [
        "tiles tiles/labels.tif",
        "tiles/*.tif tiles/labels.tif",
        "tiles/t0.tif tiles/t1.tif tiles/t2.tif tiles/t3.tif tiles/labels.tif",
        "tiles/labels.tif tiles/t0.tif tiles/t1.tif tiles/t2.tif tiles/t3.tif tiles/labels.tif",
        " ".join(f"tiles/t{i}.tif tiles/labels.tif" for i in range(4)),
    ],
)
def test_bags_command_accepts_multiple_cubes(tiles, sources, capsys):
    write_geotiff("tiles/labels.tif", (INDEX == 47).astype("u1"))
    main(["bags", *sources.split(), "tiles/bags.zarr", "--json"])
    output = json.loads(capsys.readouterr().out)
    assert (output["positive_pixels"], output["negative_pixels"], output["notes"]) == (25, 375, [])


def write_review(suffix, verdicts, scores):
    """Write the objects in ``scores``, then add ``verdicts`` as an external program would."""
    md.write_objects(md.find_objects(scores, threshold=0.5), f"objects{suffix}")
    if suffix == ".csv":
        pd.read_csv("objects.csv").assign(verdict=verdicts).to_csv("objects.csv", sep=";", index=False)
    elif suffix == ".geojson":
        collection = json.loads(Path("objects.geojson").read_text())
        for feature, verdict in zip(collection["features"], verdicts, strict=True):
            feature["properties"]["verdict"] = verdict
        Path("objects.geojson").write_text(json.dumps(collection))
    else:
        meta, _, shapes, columns = pyogrio.raw.read("objects.gpkg")
        columns[list(meta["fields"]).index("verdict")] = np.array(
            [v if v is None else str(v) for v in verdicts], object
        )
        with warnings.catch_warnings(action="ignore"):
            pyogrio.raw.write(
                "objects.gpkg", shapes, columns, meta["fields"], crs=meta["crs"], geometry_type="MultiPolygon"
            )
    return f"objects{suffix}"


OBJECTS = [np.s_[1:3, 3:7], np.s_[4:6, 3:5], np.s_[10:11, 10:13], np.s_[15:17, 1:2]]
SCORES = np.zeros((20, 20))
for rank, window in enumerate(OBJECTS):
    SCORES[window] = 9 - rank


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".csv"])
@pytest.mark.parametrize(
    "verdicts", [[True, False, None, True], [" Yes", "FALSCH", "?", "y."], [1, 0, None, 1]]
)
def test_review_uses_only_objects_with_verdicts(tiles, suffix, verdicts):
    bags = md.make_bags(tiles, write_review(suffix, verdicts, georeference(SCORES)))
    assert dict(zip(bags.names, bags.labels, strict=True)) == {"object 1": 1, "object 2": 0, "object 4": 1}
    assert (get_bag_pixels(bags, 1), get_bag_pixels(bags, 0)) == (
        get_indices(OBJECTS[0]) + get_indices(OBJECTS[3]),
        get_indices(OBJECTS[1]),
    )


@pytest.mark.parametrize("suffix", [".gpkg", ".csv"])
def test_review_matches_ungeoreferenced_scenes_by_name(suffix):
    np.save("a.npy", CUBE)
    np.save("b.npy", CUBE + 400)
    path = write_review(
        suffix, ["n", "y", None], {"a": SCORES == 8, "b": np.where(SCORES < 8, SCORES / 10, 0)}
    )
    bags = md.make_bags(["a.npy", "b.npy"], path)
    assert (get_bag_pixels(bags, 0), get_bag_pixels(bags, 1)) == (get_indices(OBJECTS[1]), [610, 611, 612])


@pytest.mark.parametrize(("verdict", "label"), [("true", 1), ("false", 0)])
def test_concat_accepts_review_with_one_label(verdict, label):
    path = write_review(".csv", [None, verdict, None, None], georeference(SCORES))
    first, second = (
        md.make_bags(georeference(CUBE), INDEX == 0),
        md.make_bags(georeference(CUBE), path, positive=1, negative=0),
    )
    assert md.Bags.concat([first, second]).labels.tolist() == [*first.labels, label]


@pytest.mark.parametrize(
    ("verdicts", "message"),
    [(["true", "ture", "x", None], "'ture', 'x' are neither"), ([None] * 4, "Mark some")],
)
def test_review_rejects_unknown_or_missing_verdicts(verdicts, message):
    path = write_review(".csv", verdicts, georeference(SCORES))
    for options in ({}, {"positive": "true"}):
        with pytest.raises(md.InputError, match=message):
            md.make_bags(georeference(CUBE), path, **options)


def test_class_outside_scene_is_accepted(tiles):
    labels = np.zeros((20, 20), "u1")
    labels[2, 2], labels[3, 17], labels[:, 5:8] = 1, 2, 255
    assert get_bag_pixels(
        md.make_bags(tiles[0], write_geotiff("labels.tif", labels), positive=[1, 2], tile=1), 1
    ) == [42]
    with pytest.raises(md.InputError, match="No label has the class 3"):
        md.make_bags(tiles[0], "labels.tif", positive=[1, 3])
    with pytest.raises(md.InputError, match="255, which may mean no-data"):
        md.make_bags(tiles[1], "labels.tif")
    path = write_polygons(
        "labels.gpkg", [make_box(2, 2, 3, 3), make_box(17, 3, 18, 4)], {"class": ["tarp", "roof"]}
    )
    with pytest.warns(md.DataWarning, match="off the scene"):
        assert get_bag_pixels(md.make_bags(tiles[0], path, positive=["tarp", "roof"]), 1) == [42]


def test_files_with_cube_and_labels_are_paired():
    for name in ("a.mat", "b.mat"):
        scipy.io.savemat(name, {"data": CUBE, "map": (INDEX == 5).astype("u1")})
    assert parse_labelled_files(["a.mat", "a.mat", "b.mat", "b.mat"], None) == (["a.mat", "b.mat"],) * 2
    parsed = parse_labelled_files(["a.mat", "b.mat", "points.csv"], None)
    assert (len(parsed.cubes), parsed.labels) == (2, "points.csv")
