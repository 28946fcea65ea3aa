"""Objects, compared with SciPy's connected components and with the mosaic of several scenes."""

import dask.array as da
import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio
import rasterio.features
import rasterio.warp
import shapely
import xarray as xr
from scipy import ndimage

import milmd_dask as md
from milmd_dask.io.geo.grid import WGS84, Grid
from milmd_dask.io.maps.materials import label_materials

UTM = rasterio.CRS.from_epsg(32633).to_wkt()
NORTH_UP = (30.0, 0.0, 365_000.0, 0.0, -30.0, 5_810_000.0)
ROTATED = (0.27, 0.13, 365_000.1, 0.13, -0.27, 5_810_000.7)
WAVELENGTHS = np.linspace(450, 900, 10)


def make_blob_scene(seed=0, shape=(41, 53), transform=NORTH_UP, crs=UTM):
    """Return a map with holes, islands, corner contacts and no-data, and its cube."""
    rng = np.random.default_rng(seed)
    score = ndimage.gaussian_filter(rng.normal(size=shape), 1.5) * 5 + rng.normal(size=shape) * 0.5
    score[rng.random(shape) < 0.02] = np.nan
    coords = Grid(shape, crs, transform).to_coords()
    layers = {
        "score": (("y", "x"), score),
        "signature": (("y", "x"), rng.integers(3, size=shape), {"names": ["a", "b", "c"]}),
        "fraction": (("y", "x"), rng.random(shape)),
    }
    bands = {"wavelength": ("band", WAVELENGTHS, {"units": "nm"})}
    cube = xr.DataArray(rng.random((*shape, 10)), coords | bands, ("y", "x", "band"))
    return xr.Dataset(layers, coords, {"threshold": 0.4}), cube


def assert_objects_equal(actual, expected, ignore=("scene", "row", "column")):
    scalar_tables = [
        t.drop(columns=["geometry", "spectrum", *ignore], errors="ignore") for t in (actual, expected)
    ]
    pd.testing.assert_frame_equal(*scalar_tables, rtol=1e-7)
    difference_areas = shapely.area(
        shapely.symmetric_difference(actual["geometry"], expected["geometry"], grid_size=1e-4)
    )
    assert (difference_areas <= 1e-3 * actual["area"]).all()
    if "spectrum" in actual:
        np.testing.assert_allclose(md.object_spectra(actual), md.object_spectra(expected), rtol=1e-5)


@pytest.mark.parametrize("min_pixels", [1, 4])
def test_find_objects_matches_scipy_components(min_pixels):
    layers, cube = make_blob_scene()
    objects = md.find_objects(layers, min_pixels=min_pixels, cubes=cube)
    labels, _ = ndimage.label(layers["score"] > 0.4, np.ones((3, 3)))
    assert len(objects) == (np.bincount(labels.ravel())[1:] >= min_pixels).sum() > 5
    assert objects["score"].is_monotonic_decreasing
    assert objects["id"].tolist() == list(range(1, len(objects) + 1))
    for record in objects.itertuples():
        mask = labels == labels[record.row, record.column]
        rows, columns = np.nonzero(mask)
        score, fraction, signature = (layers[n].data[mask] for n in ("score", "fraction", "signature"))
        assert (record.pixels, record.area, record.geometry.area) == (mask.sum(), *[900 * mask.sum()] * 2)
        assert record.score == score.max() == layers["score"][record.row, record.column]
        assert (record.mean_score, record.fraction) == pytest.approx((score.mean(), fraction.mean()))
        assert (record.x, record.y) == pytest.approx(
            (layers.x.data[columns].mean(), layers.y.data[rows].mean()), abs=1e-6
        )
        assert record.signature == "abc"[np.bincount(signature).argmax()]
        np.testing.assert_allclose(record.spectrum, cube.data[mask].mean(axis=0), rtol=1e-6)
        rasterized = rasterio.features.rasterize(
            [record.geometry], mask.shape, transform=rasterio.Affine(*NORTH_UP)
        )
        assert record.geometry.is_valid
        assert (rasterized == mask).all()


@pytest.mark.parametrize("chunks", [(7, 53), (41, 5), (6, 9), (1, 30)])
def test_find_objects_is_independent_of_chunks(chunks):
    layers, cube = make_blob_scene(1)
    expected = md.find_objects(layers, min_pixels=2, cubes=cube)
    sizes = dict(zip("yx", chunks, strict=True))
    for objects in (
        md.find_objects(layers.chunk(sizes), min_pixels=2, cubes=cube),
        md.find_objects(layers.chunk(y=20), min_pixels=2, cubes=cube.chunk(sizes)),
    ):
        assert_objects_equal(objects, expected, ignore=())
        assert shapely.equals_exact(objects["geometry"], expected["geometry"]).all()


@pytest.mark.parametrize("density", [0.2, 0.5, 0.8])
def test_outlines_of_noise_are_valid_and_exact(density):
    is_detected = np.random.default_rng(0).random((50, 60)) < density
    outlines = md.find_objects(da.from_array(is_detected, (20, 25)), 0.5)["geometry"]
    rows, columns = np.nonzero(is_detected)
    assert shapely.is_valid(outlines).all()
    assert shapely.area(outlines).sum() == len(rows)
    assert shapely.union_all(outlines).equals(
        shapely.union_all(shapely.box(columns, rows, columns + 1, rows + 1))
    )


def test_find_objects_reads_spectra_from_cube_with_x_before_y():
    layers, cube = make_blob_scene(shape=(20, 20))
    objects = md.find_objects(layers, cubes=cube.transpose("x", "y", "band"))
    assert_objects_equal(objects, md.find_objects(layers, cubes=cube))


def test_find_objects_computes_each_block_once():
    calls = []

    def record_call(block):
        calls.append(block.shape)
        return block

    md.find_objects(da.ones((20, 20), chunks=10).map_blocks(record_call, meta=np.empty((0, 0))), threshold=0)
    assert len(calls) == 4


def split_into_tiles(mosaic, margin=0):
    windows = [
        (slice(y, y + 14 + margin), slice(x, x + 18 + margin)) for y in (0, 14, 28) for x in (0, 18, 36)
    ]
    return [mosaic.isel(y=rows, x=columns) for rows, columns in windows]


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED])
def test_tiled_objects_equal_mosaic_objects(transform):
    layers, cube = make_blob_scene(2, transform=transform)
    objects = md.find_objects(split_into_tiles(layers), min_pixels=3, cubes=split_into_tiles(cube))
    assert_objects_equal(objects, md.find_objects(layers, min_pixels=3, cubes=cube))
    for record in objects.itertuples():
        assert (
            split_into_tiles(layers)[int(record.scene) - 1]["score"][record.row, record.column]
            == record.score
        )


def test_find_objects_counts_scene_overlap_once():
    layers, _ = make_blob_scene(3)
    objects = md.find_objects(split_into_tiles(layers, margin=6))
    expected = md.find_objects(layers)
    pd.testing.assert_frame_equal(objects[["pixels", "area", "score"]], expected[["pixels", "area", "score"]])
    assert shapely.equals(objects["geometry"], expected["geometry"]).all()


def make_square_map(crs, transform, value=1.0, **layers):
    score = np.pad(np.full((4, 4), value), 3)
    variables = {"score": (("y", "x"), score)} | layers
    return xr.Dataset(variables, Grid((10, 10), crs, transform).to_coords(), {"threshold": 0.5})


def test_find_objects_merges_scenes_across_utm_zones():
    zone_32 = rasterio.CRS.from_epsg(32632)
    (x,), (y,) = rasterio.warp.transform(UTM, zone_32, [365_030.0], [5_810_000.0])
    maps = {
        "east": make_square_map(UTM, NORTH_UP),
        "west": make_square_map(zone_32.to_wkt(), (30, 0, x, 0, -30, y), 2.0),
    }
    (record,) = (objects := md.find_objects(maps)).itertuples()
    assert (record.scene, record.score, objects.attrs["crs"]) == ("west", 2, UTM)
    assert 16 < record.pixels < 28
    assert record.area == pytest.approx(record.geometry.area, rel=0.01)


def test_find_objects_does_not_merge_scenes_without_crs():
    assert md.find_objects([np.eye(3), np.eye(3)], 0.5)["scene"].tolist() == ["1", "2"]
    with pytest.warns(md.DataWarning, match="'2' have no outline"):
        objects = md.find_objects([make_square_map(UTM, NORTH_UP), make_square_map(None, None)])
    assert objects["geometry"].isna().tolist() == objects["x"].isna().tolist() == [False, True]


def test_find_objects_merges_signatures_by_name():
    def make_signature_map(names):
        return make_square_map(
            UTM, NORTH_UP, signature=(("y", "x"), np.zeros((10, 10), int), {"names": names})
        )

    objects = md.find_objects(
        [make_signature_map(["a", "b"]), make_signature_map(["b", "a"]), make_signature_map(["b"])],
        by="signature",
    )
    assert objects["signature"].tolist() == ["a", "b"]


def test_find_objects_splits_by_layer_code():
    layers, _ = make_blob_scene(4)
    objects = md.find_objects(layers.chunk(y=9, x=11), by="signature")
    for code, name in enumerate("abc"):
        labels, _ = ndimage.label((layers["score"] > 0.4) & (layers["signature"] == code), np.ones((3, 3)))
        assert sorted(objects["pixels"][objects["signature"] == name]) == sorted(
            np.bincount(labels.ravel())[1:]
        )


def make_class_indices(shape):
    return np.digitize(ndimage.gaussian_filter(np.random.default_rng(1).normal(size=shape), 2), [-0.05, 0.05])


def assert_objects_are_components(objects, column, masks):
    assert set(objects[column]) == set(masks)
    for name, mask in masks.items():
        labels, _ = ndimage.label(mask, np.ones((3, 3)))
        assert sorted(objects["pixels"][objects[column] == name]) == sorted(np.bincount(labels.ravel())[1:])


def test_objects_of_material_map_are_the_regions_of_each_material():
    layers, _ = make_blob_scene(6)
    indices = make_class_indices(layers["score"].shape) - 1
    layers = label_materials(layers.assign(material=(("y", "x"), indices)), np.array(["roof", "tree"]))
    masks = {"roof": layers["material"].data == 1, "tree": layers["material"].data == 2}
    assert_objects_are_components(md.find_objects(split_into_tiles(layers)), "material", masks)
    assert md.find_objects(layers, 0.4)["pixels"].sum() == (layers["score"] > 0.4).sum()


def test_objects_by_class_cover_known_and_unknown_classes():
    codes = np.array([-5, 0, 255])[make_class_indices((41, 53))]
    legend = {"names": ["oak", "ash", "unknown"], "codes": [-5, 0, 255], "unknown": 255}
    variables = {"score": (("y", "x"), 1.0 * (codes == 255)), "class": (("y", "x"), codes, legend)}
    layers = xr.Dataset(variables, attrs={"threshold": 0.5})
    masks = {name: codes == code for name, code in zip(legend["names"], legend["codes"], strict=True)}
    assert_objects_are_components(md.find_objects(layers, by="class"), "class", masks)
    assert_objects_are_components(md.find_objects(layers), "class", {"unknown": masks["unknown"]})


def test_geodataframe_has_crs_and_is_written_after_reprojection(tmp_path):
    layers, cube = make_blob_scene()
    objects = md.find_objects(layers, cubes=cube)
    frame = md.to_geodataframe(objects)
    assert frame.crs.to_epsg() == 32633 and "spectrum" not in frame
    np.testing.assert_allclose(frame.geometry.area, objects["area"])
    peaks = md.to_geodataframe(md.find_detections(layers, threshold=0.4))
    assert len(peaks.sjoin(frame)) == len(peaks) > 0
    md.write_objects(frame.to_crs(3035), tmp_path / "objects.gpkg")
    assert pyogrio.read_info(tmp_path / "objects.gpkg")["crs"] == "EPSG:3035"
    assert md.to_geodataframe(objects[:0]).crs == frame.crs


@pytest.mark.parametrize("is_swath", [False, True])
def test_find_objects_reports_square_metres_for_geographic_crs(is_swath):
    layers = make_square_map(WGS84, (0.001, 0, 13.0, 0, -0.001, 52.4))
    if is_swath:
        lon, lat = np.meshgrid(layers.x, layers.y)
        layers = layers.drop_vars(layers.coords).assign_coords(lon=(("y", "x"), lon), lat=(("y", "x"), lat))
    (record,) = md.find_objects(layers).itertuples()
    assert record.geometry.bounds == pytest.approx((13.003, 52.393, 13.007, 52.397))
    equal_area = shapely.geometry.shape(rasterio.warp.transform_geom(WGS84, "EPSG:3035", record.geometry))
    assert record.area == pytest.approx(equal_area.area, rel=1e-3)


def test_find_objects_empty_result_has_all_columns():
    layers, cube = make_blob_scene()
    library = cube[0, :4].rename(x="spectrum")
    full, empty = (
        md.find_objects(split_into_tiles(layers), t, cubes=split_into_tiles(cube), library=library)
        for t in (0, 99)
    )
    assert empty.empty
    assert list(empty) == list(full)


def test_library_match_is_not_dominated_by_bright_pixels():
    water = [0.03, 0.02, 0.005, 0.002]
    crop = [0.04, 0.05, 0.5, 0.3]
    library = xr.DataArray([water, crop], {"spectrum": ["water", "crop"]}, ("spectrum", "band"))
    cube = np.tile(crop, (20, 20, 1))
    scores = np.zeros((20, 20))
    cube[3:17, 3:17] = water
    scores[2:18, 2:18] = 1
    cube += np.random.default_rng(0).normal(0, 1e-4, cube.shape)
    assert md.find_objects(scores, 0.5, cubes=cube, library=library)["match_1"].tolist() == ["water"]


def test_library_matches_have_smallest_spectral_angles():
    layers, cube = make_blob_scene(5)
    library_wavelengths = np.linspace(400, 1000, 25)
    values = np.random.default_rng(0).random((6, 25))
    values[5, 5:] = np.nan  # two of the cube's bands, over which any spectrum fits well
    coords = {"spectrum": list("uvwxyz"), "wavelength": ("band", library_wavelengths / 1000, {"units": "um"})}
    library = xr.DataArray(values * 10_000, coords, ("spectrum", "band"))
    entries = np.array([np.interp(WAVELENGTHS, library_wavelengths, entry) for entry in values[:5]])
    for record in md.find_objects(layers, cubes=cube, library=library).itertuples():
        pixels = cube.data[shapely.contains_xy(record.geometry, *np.meshgrid(cube["x"], cube["y"]))]
        shape = (pixels / np.linalg.norm(pixels, axis=1, keepdims=True)).mean(axis=0)
        cosines = entries @ shape / np.linalg.norm(entries, axis=1) / np.linalg.norm(shape)
        order = np.argsort(-cosines)[:3]
        assert [record.match_1, record.match_2, record.match_3] == ["uvwxy"[i] for i in order]
        angles = np.degrees(np.arccos(cosines[order]))
        assert [record.angle_1, record.angle_2, record.angle_3] == pytest.approx(angles, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"map": np.eye(3)}, "no threshold attribute"),
        ({"map": np.eye(3), "threshold": np.nan}, "not nan"),
        ({"map": np.eye(3), "threshold": 0, "min_pixels": 0}, "at least 1"),
        ({"map": np.eye(3), "threshold": 0, "cubes": np.ones((4, 3, 2))}, "its cube has"),
        ({"map": [np.eye(3)] * 2, "threshold": 0, "cubes": np.ones((3, 3, 2))}, "2 maps but 1 cubes"),
        ({"map": np.eye(3), "threshold": 0, "library": np.ones((2, 2))}, "Pass the cubes"),
        ({"map": np.eye(3), "threshold": 0, "by": "score"}, "integer layer"),
        ({"map": []}, "no map"),
    ],
)
def test_find_objects_rejects_invalid_input(arguments, message):
    with pytest.raises(md.InputError, match=message):
        md.find_objects(**arguments)


@pytest.mark.parametrize("threshold", [0.4, 99])
@pytest.mark.parametrize("suffix", ["gpkg", "geojson", "csv"])
def test_write_objects_round_trips_with_empty_verdict(tmp_path, suffix, threshold):
    layers, cube = make_blob_scene()
    objects = md.find_objects({"=Süd": layers}, threshold, cubes=[cube])
    md.write_objects(objects, path := tmp_path / f"objects.{suffix}")
    metadata, _, outlines, fields = pyogrio.raw.read(path)
    assert len(outlines) == len(objects)
    if objects.empty:
        return
    columns = dict(zip(metadata["fields"], fields, strict=True))
    assert not any(columns["verdict"])
    assert set(columns["scene"]) == {"'=Süd" if suffix == "csv" else "=Süd"}
    for name in ("id", "pixels", "area", "x", "score", "fraction"):
        np.testing.assert_allclose(columns[name].astype(float), objects[name])
    crs = columns["crs"][0] if suffix == "csv" else metadata["crs"]
    assert crs == ("EPSG:4326" if suffix == "geojson" else "EPSG:32633")
    for outline, expected in zip(shapely.from_wkb(outlines), objects["geometry"], strict=True):
        reprojected = shapely.geometry.shape(rasterio.warp.transform_geom(crs, UTM, outline))
        assert reprojected.hausdorff_distance(expected) < 1e-3


def test_write_objects_requires_crs_only_for_geojson(tmp_path):
    objects = md.find_objects(np.eye(3), 0.5)
    with pytest.raises(md.InputError, match="no CRS"):
        md.write_objects(objects, tmp_path / "objects.geojson")
    md.write_objects(objects, tmp_path / "objects.gpkg")
    assert pyogrio.read_info(tmp_path / "objects.gpkg")["total_bounds"] == (0, 0, 3, 3)


def test_write_objects_does_not_overwrite_edited_file(tmp_path):
    objects = md.find_objects(np.eye(3), 0.5)
    path = tmp_path / "objects.csv"
    md.write_objects(objects, path)
    md.write_objects(objects, path, overwrite=True)
    pd.read_csv(path).assign(verdict=True).to_csv(path, index=False)
    with pytest.raises(md.StoreError, match="edited"):
        md.write_objects(objects, path, overwrite=True)
