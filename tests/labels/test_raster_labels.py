import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import milmd_dask as md
from milmd_dask.data.bags import Bags
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.geo.grid import Grid
from milmd_dask.labels import regions
from milmd_dask.labels.from_scenes import class_samples, make_bags
from milmd_dask.parallel.task_names import is_content_addressed

SHAPE = (23, 17)
INDEX = np.arange(23 * 17).reshape(SHAPE)
CHUNKS = [None, (6, 17, 3), (8, 7, 2)]


@pytest.fixture(autouse=True)
def use_small_strips(monkeypatch):
    monkeypatch.setattr(regions, "_MAX_STRIP_PIXELS", 3 * SHAPE[1])


def make_index_cube(chunks=None):
    """Return a cube whose first band is the flat index of each pixel."""
    cube = INDEX[..., None] + np.array([0, 0.25, 0.5], np.float32)
    return da.from_array(cube, chunks) if chunks else cube


def draw_classes(*fractions):
    return np.random.default_rng(0).choice(len(fractions) + 1, SHAPE, p=[1 - sum(fractions), *fractions])


def get_bag_contents(bags):
    pixels, codes = np.asarray(bags.X)[:, 0].astype(int), np.asarray(bags.codes)
    assert bags.sizes.tolist() == np.bincount(codes).tolist()
    return {str(name): (bags.labels[i], pixels[codes == i].tolist()) for i, name in enumerate(bags.names)}


def georeference(values, left=0.0, top=0.0, size=10.0, **attrs):
    grid = Grid(values.shape[:2], None, (size, 0.0, left, 0.0, -size, top))
    return xr.DataArray(values, grid.to_coords(), ("y", "x", "band")[: values.ndim], attrs=attrs)


@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("guard", [0, 1])
def test_tile_bags_match_reference_loop(chunks, guard):
    labels = draw_classes(0.02, 0.3)
    outside_guard = ndimage.distance_transform_cdt(labels != 1) > guard
    expected = {}
    for row in range(0, 23, 5):
        for column in range(0, 17, 5):
            tile = np.s_[row : row + 5, column : column + 5]
            positive = (labels[tile] == 1).any()
            expected[f"row {row} column {column}"] = (
                positive,
                INDEX[tile][outside_guard[tile] | positive].tolist(),
            )
    bags = make_bags(make_index_cube(chunks), labels, positive="1", guard=guard)
    assert isinstance(bags.X, da.Array if chunks else np.ndarray)
    assert get_bag_contents(bags) == expected
    assert (np.diff(np.asarray(bags.X)[:, 0]) > 0).all()


@pytest.mark.parametrize("chunks", CHUNKS)
def test_region_bags_are_connected_across_strips(chunks):
    labels = draw_classes(0.35, 0.3)
    expected = {"background": (0, INDEX[labels == 0].tolist())}
    for value in (1, 2):
        regions, count = ndimage.label(labels == value, np.ones((3, 3)))
        for pixels in (INDEX[regions == i + 1].tolist() for i in range(count)):
            expected["class {} at row {} column {}".format(value, *divmod(pixels[0], 17))] = (
                value == 1,
                pixels,
            )
    lazy = da.from_array(labels, (6, 4))
    bags = make_bags(make_index_cube(chunks), lazy, positive=1, by="region", guard=0)
    assert get_bag_contents(bags) == expected
    in_memory = make_bags(make_index_cube(), labels, positive=1, by="region", guard=0)
    assert np.array_equal(np.asarray(bags.X), in_memory.X)
    assert np.array_equal(np.asarray(bags.codes), in_memory.codes)


@pytest.mark.parametrize("chunks", CHUNKS)
def test_background_bag_excludes_guard_ring(chunks):
    labels = np.zeros(SHAPE, bool)
    labels[10, 8] = True
    actual = get_bag_contents(
        make_bags(georeference(make_index_cube(chunks)), labels, by="region", radius=20)
    )
    disc = ndimage.distance_transform_edt(~labels) <= 2
    assert actual["class 1 at row 10 column 8"] == (1, INDEX[disc].tolist())
    assert actual["background"] == (0, INDEX[ndimage.distance_transform_cdt(~disc) > 2].tolist())


def test_classes_are_selected_by_number_or_name():
    labels = xr.DataArray(draw_classes(0.1, 0.1, 0.1), attrs={"class_names": ["none", "Corn", "Hay", "Road"]})
    bags = make_bags(make_index_cube(), labels, positive=["corn ", "2.0"], negative="Road", tile=1)
    assert bags.X[:, 0].tolist() == INDEX[labels > 0].tolist()
    assert bags.labels.tolist() == (labels.values[labels > 0] < 3).tolist()
    X, y = class_samples(make_index_cube((4, 5, 3)), labels, classes=[1, "road"])
    assert (X.dims, X.chunks is None) == (("sample", "band"), False)
    assert X.values[:, 0].tolist() == INDEX[labels.isin([1, 3])].tolist()
    assert y.tolist() == [labels.class_names[value] for value in labels.values[labels.isin([1, 3])]]


@pytest.mark.parametrize("chunks", CHUNKS)
def test_make_bags_keeps_bad_bands_and_reports_nodata_pixels(chunks):
    cube = make_index_cube()
    cube[..., 1] = np.nan
    cube[:5, :5], cube[7, :, 2], cube[9, 9, 0] = np.nan, np.nan, np.inf
    with pytest.warns(DataWarning) as caught:
        bags = make_bags(da.from_array(cube, chunks) if chunks else cube, INDEX == 200)
    assert "43 pixels" in str(caught[0].message)
    assert "(1): 'row 0 column 0'" in str(caught[1].message)
    assert np.array_equal(np.asarray(bags.X), cube[np.isfinite(cube[..., ::2]).all(axis=2)], equal_nan=True)
    assert len(get_bag_contents(bags)) == 19


def test_empty_bag_warning_truncates_names():
    cube = make_index_cube()
    cube[:20] = np.nan
    with pytest.warns(DataWarning) as caught:
        make_bags(cube, INDEX == 390, tile=1)
    assert str(caught[1].message).endswith("and 328 more.")


def test_nodata_labels_are_unknown_unless_raster_is_mask():
    labels = draw_classes(0.2, 0.2)
    bags = make_bags(make_index_cube(), xr.DataArray(labels, attrs={"nodata": 2}), tile=1)
    assert bags.X[:, 0].tolist() == INDEX[labels != 2].tolist()
    with pytest.warns(DataWarning, match="treated as unmarked"):
        bags = make_bags(make_index_cube(), np.where(labels == 1, 1, np.nan), tile=1)
    assert bags.labels.tolist() == (labels == 1).ravel().tolist()


@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize(("row_shift", "column_shift"), [(-4, -3), (8, 6), (-20, 2)])
def test_make_bags_aligns_shifted_raster(chunks, row_shift, column_shift):
    labels = draw_classes(0.3)
    expected = ndimage.shift(labels, (row_shift, column_shift), order=0, cval=-1)
    bags = make_bags(
        georeference(make_index_cube(chunks)),
        georeference(labels, 10 * column_shift, -10 * row_shift),
        tile=1,
    )
    assert np.asarray(bags.X)[:, 0].tolist() == INDEX[expected >= 0].tolist()
    assert bags.labels.tolist() == expected[expected >= 0].tolist()


def test_make_bags_matches_wavelengths_and_propagates_bad_bands():
    def make_scene(cube, wavelengths):
        return xr.DataArray(cube, {"wavelength": ("band", wavelengths)}, ("y", "x", "band"))

    second = make_index_cube()[..., ::-1].copy()
    second[..., 0] = np.nan
    cubes = [make_scene(make_index_cube((4, 5, 3)), [400, 500, 600]), make_scene(second, [0.6, 0.5, 0.4])]
    bags = make_bags(cubes, [INDEX == 0, INDEX < 0], by="region")
    assert bags.names.tolist() == [
        "scene 1: class 1 at row 0 column 0",
        "scene 1: background",
        "scene 2: background",
    ]
    assert np.array_equal(
        np.asarray(bags[2]), make_index_cube().reshape(-1, 3) * [1, 1, np.nan], equal_nan=True
    )
    assert np.isnan(np.asarray(bags.X)[:, 2]).all()
    with pytest.raises(InputError, match="wavelengths differ"):
        make_bags([cubes[0], make_scene(second, [700, 800, 900])], [INDEX == 0] * 2)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (INDEX < 0, {}, "no positive bag"),
        (INDEX >= 0, {}, "no negative bag"),
        (INDEX.T == 0, {}, r"\(17, 23\).*\(23, 17\)"),
        (INDEX / 2, {}, "integer class numbers"),
        (INDEX % 3 - 1, {}, "negative classes"),
        (INDEX == 0, {"positive": "corn"}, "'corn'.*classes are: '0', '1'"),
        (INDEX == 0, {"positive": 0}, "unmarked"),
        (INDEX == 0, {"positive": 1, "negative": 1}, "positive and negative"),
        (INDEX == 0, {"tile": 0}, "tile must be"),
        (INDEX == 0, {"by": "row"}, "by must be"),
        (INDEX == 0, {"field": "class"}, "points and polygons"),
        (INDEX == 0, {"tile": 10**20}, "tile must be at most"),
        (INDEX == 0, {"guard": 10**20}, "guard must be at most"),
        (INDEX == 0, {"tile": 10**6}, "no negative bag"),
        (INDEX == 0, {"radius": 1e200}, "no negative bag"),
        (np.where(INDEX > 200, 255, INDEX == 0), {}, "255, which may mean no-data"),
        (georeference(INDEX == 0, left=1000), {}, "does not overlap"),
    ],
)
def test_make_bags_rejects_invalid_input(labels, options, message):
    with pytest.raises(InputError, match=message):
        make_bags(georeference(make_index_cube()), labels, **options)


def test_make_bags_rejects_all_nodata_scene():
    with pytest.raises(InputError, match="All 391 labelled pixels are no-data"):
        make_bags(make_index_cube() * np.nan, INDEX == 0)


def test_class_samples_compute_reads_only_labelled_chunks():
    reads = []

    def record_read(block):
        reads.append(200 in block)
        return block

    cube = make_index_cube((1, 17, 3)).map_blocks(record_read, meta=make_index_cube())
    X = class_samples(cube, INDEX == 200)[0]
    reads.clear()  # of the edge sample and the scene sample
    assert X.values.tolist() == [[200, 200.25, 200.5]]
    assert reads == [True]


def test_large_negative_bag_streams_on_cluster_with_stable_task_names(tmp_path, client, monkeypatch):
    monkeypatch.setattr(regions, "_MAX_STRIP_PIXELS", 50 * 300)
    cube = np.random.default_rng(0).random((400, 300, 4), np.float32)
    labels = np.zeros((400, 300), np.uint8)
    labels[48:52, 7] = labels[300, 200] = 1
    np.save(tmp_path / "cube.npy", cube)
    np.save(tmp_path / "labels.npy", labels)
    bags, repeated = (
        make_bags(tmp_path / "cube.npy", tmp_path / "labels.npy", by="region") for _ in range(2)
    )
    assert is_content_addressed(bags.X)
    assert is_content_addressed(bags.codes)
    assert (bags.X.name, bags.codes.name) == (repeated.X.name, repeated.codes.name)
    assert max(bags.X.chunks[0]) <= 50 * 300
    assert len(pickle.dumps(dict(bags.X.dask))) < labels.nbytes / 4
    bags.save(tmp_path / "bags.zarr")
    stored, in_memory = Bags.open(tmp_path / "bags.zarr"), make_bags(cube, labels, by="region")
    assert np.array_equal(stored.X.compute(), in_memory.X)
    assert np.array_equal(stored.codes.compute(), in_memory.codes)


def test_raster_labels_need_no_extras_and_tasks_no_heavy_imports():
    script = """
import sys
sys.modules.update(dict.fromkeys(["rasterio", "shapely", "pyogrio"]))
import milmd_dask.evaluation.curves, milmd_dask.labels.bag_rules, milmd_dask.labels.raster
assert not {"xarray", "sklearn"} & set(sys.modules)
import numpy as np
from milmd_dask.labels.from_scenes import make_bags
make_bags(np.ones((9, 9, 2)), np.eye(9), by="region", radius=1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_raster_labels_on_real_enmap_tiles(shared_data):
    rasterio = pytest.importorskip("rasterio")
    cubes = [shared_data / f"formats/enmap/tile_{name}.tif" for name in ("96_0", "128_128")]
    labels = [path.with_stem(f"{path.stem}_labels") for path in cubes]
    expected = []
    for path in labels:
        with rasterio.open(path) as file:
            expected += [value for value in file.read(1).ravel() if value]
    X, y = class_samples(cubes, labels)
    assert y.tolist() == expected
    assert np.isnan(X.values).any(axis=0).sum() == np.isnan(X.values).all(axis=0).sum() >= 6
    assert make_bags(cubes, labels, positive=1).sizes.sum() == 2 * 32 * 32
    with pytest.raises(InputError, match="does not overlap"):
        make_bags(cubes[0], labels[1])


@pytest.mark.parametrize("seed", range(5))
def test_dilate_regions_matches_binary_dilation(seed):
    from scipy.ndimage import binary_dilation

    from milmd_dask.labels.raster import _dilate_regions

    rng = np.random.default_rng(seed)
    codes = np.where(rng.random((14, 17)) < 0.25, rng.integers(-2, 4, (14, 17)), -1)
    rows, columns = np.mgrid[-3:4, -4:5]
    sheared = np.hypot(rows * rng.uniform(0.8, 2), columns + rows * rng.uniform(-1, 1)) <= 2.5
    expected = {
        (pixel, region)
        for region in range(4)
        for pixel in np.flatnonzero(binary_dilation(codes == region, sheared))
    }
    assert sorted(zip(*_dilate_regions(codes, sheared), strict=True)) == sorted(expected)


@pytest.mark.parametrize("order", "CF")
def test_open_cube_limits_chunk_height_of_large_file(order, tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f4", (4000, 3000, 200), order == "F")  # sparse
    assert md.open_cube(tmp_path / "a.npy", nodata=False).data.chunksize[0] <= 4000 / 16


def test_simulated_scene_chunks_span_whole_rows():
    assert md.simulated_scene(3000, bands=200)[0].data.numblocks[1] == 1


def test_single_class_raster_is_not_mask_if_other_scene_has_several():
    cubes, labels = np.random.default_rng(0).random((2, 10, 10, 3)), np.full((2, 10, 10), np.nan)
    labels[0, :5, :5], labels[0, 5:, 5:], labels[1, :5, :5] = 1, 0, 1
    assert make_bags(list(cubes), list(labels)).labels.tolist() == [1, 0, 1]
