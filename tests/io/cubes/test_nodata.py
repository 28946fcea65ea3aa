"""Declared no-data, and detection of undeclared fill borders."""

import json

import dask.array as da
import h5netcdf
import numpy as np
import pytest
import rasterio
import scipy.io
import xarray as xr
from click.testing import CliRunner
from cube_files import write_envi, write_tiff
from helpers import no_computing
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md
from milmd_dask.cli import milmd
from milmd_dask.data.inputs import as_pixels
from milmd_dask.io.cubes.open import open_or_load_cube
from milmd_dask.io.files.windows import FlatArray

TARGET = np.array([6000.0, 1000, 3000, 500])
ROWS, COLUMNS = np.mgrid[:30, :34]
BORDERS = {
    "left": COLUMNS < 12,
    "one column": COLUMNS == 33,
    "last row": ROWS == 29,
    "rotated flight line": abs(ROWS - 15) + abs(COLUMNS - 17) > 18,
    "notch": (abs(ROWS - 15) < 5) & (COLUMNS < 4),
    "all but the centre": np.hypot(ROWS - 15, COLUMNS - 17) > 6,
}
FILLS = [(0, "i2"), (-9999, "i2"), (65535, "u2"), ([-9799, -10099, -9999, -10299], "f4")]
FILL_INDICES = ([5, 9, 20], [7, 11, 13], [0, 2, 3])


def make_scene(dtype="i2", shape=(30, 34, 4)):
    return np.random.default_rng(0).integers(500, 5000, shape).astype(dtype)


def make_filled_scene(where, fill, dtype="i2"):
    stored = make_scene(dtype)
    stored[where] = fill
    return stored


def find_missing(cube):
    return np.isnan(np.asarray(as_pixels(cube).data))


def assert_only_fill_indices_are_missing(cube):
    assert_array_equal(np.nonzero(find_missing(cube)), FILL_INDICES)


@pytest.mark.parametrize(("fill", "dtype"), FILLS)
@pytest.mark.parametrize("border", BORDERS)
def test_undeclared_border_is_masked_for_every_input_type(border, fill, dtype, tmp_path):
    stored = make_filled_scene(BORDERS[border], fill, dtype)
    for source in (stored, da.from_array(stored, (7, 9, 2)), write_envi(tmp_path, stored)):
        with pytest.warns(md.DataWarning, match=rf"hold (the spectrum )?{np.ravel(fill)[0]}\b"):
            assert_array_equal(
                find_missing(source), np.broadcast_to(BORDERS[border][..., None], stored.shape)
            )


@pytest.mark.parametrize(("fill", "dtype"), FILLS)
def test_all_fill_tile_is_masked(fill, dtype):
    with pytest.warns(md.DataWarning, match="border"):
        assert find_missing(make_filled_scene(..., fill, dtype)).all()


def test_two_border_fills_are_detected():
    stored = make_filled_scene(BORDERS["left"], 0)
    stored[-3:] = -9999
    with pytest.warns(md.DataWarning, match="0 in every band or -9999|-9999 in every band or 0"):
        assert_array_equal(find_missing(stored)[..., 0], BORDERS["left"] | (ROWS >= 27))


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
@pytest.mark.parametrize("on_cluster", [False, True])
def test_border_detection_is_deferred_for_dask_input(on_cluster, request):
    if on_cluster:
        request.getfixturevalue("client")
    stored = make_filled_scene(BORDERS["left"], 0)
    model, lazy = md.ACE(TARGET).fit(stored), da.from_array(stored, (7, 9, 4))
    expected = np.full(stored.shape[:2], np.nan)
    expected[:, 12:] = md.ACE(TARGET).fit(stored[:, 12:]).decision_function(stored[:, 12:])
    with no_computing():
        scores = model.decision_function(lazy)
    assert_allclose(scores, expected, atol=1e-5)
    assert_allclose(model.decision_function(lazy.persist()), expected, atol=1e-5)


def test_border_detection_keeps_real_pixels():
    rng, scene = np.random.default_rng(0), make_scene()
    photograph = rng.integers(0, 255, (30, 34, 3)).astype("u1")
    photograph[:10] = (90, 150, 250)  # sky
    for cube in (
        scene.repeat(10, axis=0).repeat(10, axis=1),
        np.tile(scene[:3, :3], (12, 12, 1)),
        np.pad(scene, ((9, 9), (9, 9), (0, 0)), "edge"),
        make_filled_scene((abs(ROWS - 15) < 9) & (abs(COLUMNS - 17) < 9), 0),  # away from the edge
        make_filled_scene(BORDERS["left"], 0).reshape(-1, 4),  # a table
        make_filled_scene(BORDERS["left"], 0)[..., :1],
        photograph,
        np.ones((4, 4, 3)),
    ):
        assert not find_missing(cube).any()


def test_border_is_detected_only_in_real_scene_with_fill(shared_data):
    missing_counts = {}
    for path in (shared_data / "scenes").glob("*.mat"):
        for cube in scipy.io.loadmat(path).values():
            if np.ndim(cube) == 3:
                with pytest.warns(md.DataWarning) if "image_sub" in path.name else np.errstate():
                    missing_counts[path.name] = int(find_missing(cube).all(axis=2).sum())
    assert missing_counts.pop("an_hsi_image_sub_for_demo.mat") == 604
    assert len(missing_counts) > 6 and not any(missing_counts.values())


def test_border_detection_reads_few_rows_of_large_file(tmp_path, monkeypatch):
    model = md.ACE(np.arange(200.0) + 900).fit(make_scene(shape=(30, 30, 200)))
    stored = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "i2", (20_000, 1000, 200))  # sparse
    stored[10_000] = make_scene(shape=(1000, 200))
    read, rows = FlatArray.__getitem__, []
    monkeypatch.setattr(
        FlatArray, "__getitem__", lambda s, w: rows.append(w[0].stop - w[0].start) or read(s, w)
    )
    with pytest.warns(md.DataWarning, match="0 in every band"):
        model.decision_function(md.open_cube(tmp_path / "a.npy"))
    assert 0 < sum(rows) < 200


def test_nodata_sets_fill_or_disables_border_detection(tmp_path):
    stored = make_filled_scene(BORDERS["left"], 7)
    stored[FILL_INDICES] = 0
    path = write_envi(tmp_path, stored)
    assert_only_fill_indices_are_missing(md.open_cube(path, nodata=0))
    kept = md.open_cube(path, nodata=False)
    md.ingest(path, tmp_path / "kept.zarr", nodata=False)
    for cube in (kept, kept[2:], kept.load(), md.open_cube(stored, nodata=False), tmp_path / "kept.zarr"):
        assert not find_missing(cube).any()
    with pytest.raises(md.InputError, match="nodata"):
        md.open_cube(path, nodata=True)


def test_ingest_saves_border_and_stored_values(tmp_path):
    stored = make_filled_scene(BORDERS["left"], 0)
    with pytest.warns(md.DataWarning, match="border"):
        md.ingest(stored, tmp_path / "cube.zarr")
    assert_array_equal(find_missing(tmp_path / "cube.zarr")[..., 0], BORDERS["left"])
    assert_array_equal(md.open_cube(tmp_path / "cube.zarr", nodata=False), stored)


@pytest.mark.parametrize(("option", "count"), [([], 360), (["--nodata", "none"], 0), (["--nodata", "0"], 3)])
@pytest.mark.filterwarnings("always::milmd_dask.errors.DataWarning")
def test_ingest_command_applies_nodata_option(option, count, tmp_path):
    stored = make_filled_scene(BORDERS["left"], 7)
    stored[[5, 9, 20], 20, 0] = 0
    paths = [str(write_envi(tmp_path, stored)), str(tmp_path / "cube.zarr")]
    result = CliRunner().invoke(milmd, ["ingest", *paths, "--json", *option])
    assert any("border" in note for note in json.loads(result.stdout)["notes"]) == (not option)
    assert find_missing(paths[1]).any(axis=2).sum() == count


@pytest.mark.parametrize("declared", [-3.40282e38, -3.4e38, float(np.finfo("f4").min)])
def test_huge_fill_matches_rounded_declaration(declared, tmp_path):
    with rasterio.open(
        write_tiff(tmp_path / "a.tif", make_filled_scene(FILL_INDICES, np.finfo("f4").min, "f4")), "r+"
    ) as file:
        file.nodata = declared
    assert_only_fill_indices_are_missing(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "attrs",
    [
        {"_FillValue": -9999},
        {"missing_value": [1, 2, -9999]},
        {"nodata": -9999.0},
        {"nodatavals": (-9999,) * 4},
        {"data_ignore_value": "-9999"},
        {"valid_range": [0, 10_000]},
    ],
)
def test_nodata_attributes_are_applied(attrs):
    stored = make_filled_scene(FILL_INDICES, -9999).transpose(2, 0, 1)
    assert_only_fill_indices_are_missing(xr.DataArray(stored, dims=("band", "y", "x"), attrs=attrs))


@pytest.mark.parametrize(
    ("fill", "dtype", "attrs"),
    [
        (9.969209968386869e36, "f4", {}),
        (-32767, "i2", {"scale_factor": 1e-4}),
        (65535, "u2", {}),
        (20_000, "f4", {"valid_range": [-2000.0, 16_000]}),
        (20_000, "i2", {"valid_range": np.int16([500, 4999]), "scale_factor": np.float32(1e-4)}),
        (20_000, "i2", {"valid_range": [0.0, 1.0], "scale_factor": 1e-4}),
        (20_000, "i2", {"valid_range": [0.0, 16_000.0], "scale_factor": 1e-4}),
        (-1, "i2", {"_Unsigned": "true", "_FillValue": np.int16(-1), "add_offset": 5.0}),
    ],
)
def test_netcdf_default_fill_and_valid_range_are_applied(fill, dtype, attrs, tmp_path):
    with h5netcdf.File(tmp_path / "a.nc", "w") as file:
        file.dimensions = {"y": 30, "x": 34, "band": 4}
        file.create_variable(
            "r", ("y", "x", "band"), data=make_filled_scene(FILL_INDICES, fill, dtype)
        ).attrs.update(attrs)
    md.ingest(tmp_path / "a.nc", tmp_path / "a.zarr")
    with xr.open_dataset(tmp_path / "a.nc", engine="h5netcdf") as by_xarray:
        for cube in (tmp_path / "a.nc", tmp_path / "a.zarr", by_xarray):
            assert_only_fill_indices_are_missing(cube)
            assert_allclose(
                np.where(find_missing(cube), by_xarray["r"], as_pixels(cube).data), by_xarray["r"], 1e-6
            )


def test_stale_packed_valid_range_is_ignored():
    unpacked = xr.DataArray(make_scene() / 1e4, attrs={"valid_range": np.uint16([1, 10_000])})
    assert not find_missing(unpacked).any()


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_info_and_eager_load_detect_same_border(tmp_path):
    path = write_envi(tmp_path, make_filled_scene(BORDERS["left"], 0))
    assert (
        json.loads(CliRunner().invoke(milmd, ["info", str(path), "--json"]).stdout)["border"]
        == "0 in every band"
    )
    small, large = (open_or_load_cube(path, max_bytes, mask=ROWS > 3) for max_bytes in (10**6, 10))
    assert small.chunks is None and large.chunks
    xr.testing.assert_identical(small, large)


def test_loaded_cube_reads_only_its_part_of_mask(tmp_path):
    def make_mask_block(block_id=None):
        assert block_id[0] == 0, "a block outside the scene was read"
        return (ROWS > 3).astype("u1")

    height, width = ROWS.shape
    mosaic = md.open_raster(write_tiff(tmp_path / "mosaic.tif", np.ones((2 * height, width), "u1")))
    blocks = da.map_blocks(make_mask_block, chunks=((height, height), (width,)), meta=np.empty((0, 0), "u1"))
    cube = open_or_load_cube(
        write_tiff(tmp_path / "a.tif", make_scene()), 10**6, mask=mosaic.copy(data=blocks)
    )
    assert_array_equal(find_missing(cube)[..., 0], ROWS <= 3)


def test_border_added_after_open_is_detected(tmp_path):
    cube = md.open_cube(write_envi(tmp_path, make_scene()))
    with pytest.warns(md.DataWarning, match="0 in every band"):
        assert_array_equal(find_missing(cube.where(cube.x > 12, 0))[..., 0], BORDERS["left"])


def test_persisted_cube_is_scored_on_cluster(client, tmp_path):
    np.save(tmp_path / "a.npy", make_scene("f4"))
    model, expected = md.ACE(TARGET).fit(make_scene()), make_scene()
    for nodata in (None, False):
        persisted = md.open_cube(tmp_path / "a.npy", nodata=nodata).persist()
        for source in (persisted, persisted.data):
            assert_allclose(model.decision_function(source), model.decision_function(expected), atol=1e-5)
