"""The cost of creating and saving bags, measured in tasks, reads and bytes."""

import pickle
import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.optimization import cull

import milmd_dask as md
from milmd_dask.labels import from_scenes, regions
from milmd_dask.parallel.task_names import is_content_addressed


def count_tasks(width):
    cube = da.random.default_rng(0).integers(9, size=(512, width, 100), chunks=(128, 128, -1), dtype="i2")
    labels = np.zeros(cube.shape[:2], "u1")
    labels[5, 5] = 1
    X = md.make_bags(cube, labels, tile=64).X
    assert X.blocks[0].nbytes <= 32 * 2**20
    return len(cull(dict(X.dask), [key for (key,) in X.__dask_keys__()])[0])


def test_make_bags_task_count_is_linear_in_scene_width():
    assert count_tasks(10_240) < 12 * count_tasks(1024)


@pytest.mark.parametrize("options", [{"guard": 2}, {"by": "region", "radius": 2}])
def test_make_bags_gives_same_bags_for_panels_and_whole_rows(monkeypatch, options):
    monkeypatch.setattr(regions, "_MAX_PANEL_BYTES", 8 * 14 * 16)
    monkeypatch.setattr(regions, "_MAX_STRIP_PIXELS", 60)
    rng = np.random.default_rng(0)
    cube, labels = rng.random((16, 31, 2)), rng.random((16, 31)) < 0.03
    in_memory, panels = (
        md.make_bags(item, labels, **options) for item in (cube, da.from_array(cube, (8, 7, 2)))
    )
    assert np.asarray(panels.positions[:70, 2]).max() == 13  # the first panel comes first
    rows = [np.column_stack(da.compute(bags.codes, bags.positions, bags.X)) for bags in (in_memory, panels)]
    np.testing.assert_array_equal(*(np.unique(np.asarray(item), axis=0) for item in rows))
    assert (
        in_memory.names.tolist() == panels.names.tolist()
        and in_memory.sizes.tolist() == panels.sizes.tolist()
    )


def test_class_samples_does_not_copy_class_names_per_sample():
    labels = xr.DataArray(np.ones((400, 500), "u1"), attrs={"class_names": ["", "Deciduous forest " * 4]})
    cube = np.random.default_rng(0).integers(999, size=(400, 500, 4), dtype="i2")
    tracemalloc.start()
    y = md.class_samples(cube, labels)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (y == "Deciduous forest " * 4).all() and y.nbytes <= 8 * len(y) and peak < 130 * len(y)


def make_tracked_scene(reads, dtype, seed=0, bad_band=None):
    """Return a scaled cube with fill values that logs block reads in ``reads``, and its decoded values."""
    stored = np.random.default_rng(seed).integers(500, 5000, (40, 30, 11)).astype(dtype)
    stored[:10], stored[21, 3:9, 2], stored[35:, :5, 9] = -9999, -9999, -9999
    if bad_band is not None:
        stored[..., bad_band] = -9999

    def record_read(block, block_id=None):
        reads.append((seed, block_id))
        return block

    lazy = da.from_array(stored, (10, 30, 11)).map_blocks(record_read, meta=stored)
    cube = xr.DataArray(lazy, dims=("y", "x", "band"), attrs={"_FillValue": -9999, "scale_factor": 1e-4})
    return cube, np.where(stored == -9999, np.nan, stored * 1e-4)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("scene_count", [1, 2])
def test_save_reads_cube_once_and_keeps_dtype(tmp_path, monkeypatch, dtype, deferred, scene_count):
    monkeypatch.setattr(from_scenes, "_MAX_EAGER_BYTES", 0 if deferred else np.inf)
    reads, labels = [], np.zeros((40, 30), int)
    labels[[2, 22], [3, 20]] = 1
    cubes, values = zip(
        *(make_tracked_scene(reads, dtype, seed, [4, 7][seed]) for seed in range(scene_count)), strict=True
    )
    with warnings.catch_warnings(record=True, action="always") as expected_warnings:
        expected = md.make_bags(list(values), [labels] * scene_count)
    with warnings.catch_warnings(record=True, action="always") as caught:
        bags = md.make_bags(list(cubes), [labels] * scene_count)
        reads.clear()
        bags.save(tmp_path / "bags")
    assert (
        bags.summary() == expected.summary() and len(reads) == len(set(reads)) == (3 + deferred) * scene_count
    )
    assert [str(item.message) for item in caught] == [str(item.message) for item in expected_warnings] != []
    assert zarr.open_array(tmp_path / "bags/X").dtype == dtype
    stored = md.load(tmp_path / "bags")
    np.testing.assert_array_equal(stored.X, bags.X)
    np.testing.assert_allclose(stored.X, expected.X, 1e-6)
    assert stored.X.chunks[0] == stored.codes.chunks[0] == stored.positions.chunks[0]
    for name in ("codes", "positions", "labels", "names", "sizes", "good_bands"):
        np.testing.assert_array_equal(getattr(stored, name), getattr(expected, name))


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_save_leaves_no_store_if_all_targets_are_nodata(tmp_path, monkeypatch):
    monkeypatch.setattr(from_scenes, "_MAX_EAGER_BYTES", 0)
    bags = md.make_bags(make_tracked_scene([], "int16")[0], np.arange(1200).reshape(40, 30) == 5)
    with pytest.raises(md.InputError, match="no positive bag"):
        bags.save(tmp_path / "bags")
    assert not (tmp_path / "bags").exists()
    with pytest.raises(md.InputError, match="no positive bag"):
        len(bags)


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_save_writes_reassigned_instances(tmp_path, monkeypatch):
    monkeypatch.setattr(from_scenes, "_MAX_EAGER_BYTES", 0)
    bags = md.make_bags(make_tracked_scene([], "int16")[0], np.arange(1200).reshape(40, 30) == 500)
    bags.X = bags.X * 2
    bags.save(tmp_path / "bags")
    np.testing.assert_array_equal(md.load(tmp_path / "bags").X, bags.X)


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_deferred_bags_are_resumable_picklable_and_omit_masked_values(tmp_path, monkeypatch):
    monkeypatch.setattr(from_scenes, "_MAX_EAGER_BYTES", 0)
    stored, mask = np.random.default_rng(0).integers(1, 999, (20, 30, 4), "u2"), np.ones((20, 30), bool)
    mask[4:9, 3:] = False
    np.save(tmp_path / "cube.npy", stored)
    bags = md.make_bags(md.open_cube(tmp_path / "cube.npy", mask=mask), np.eye(20, 30))
    pixels = bags._unfiltered
    assert all(
        map(is_content_addressed, (pixels.packed.stored, pixels.finite, pixels.codes, pixels.positions))
    )
    pickle.loads(pickle.dumps(bags)).save(tmp_path / "bags")
    np.testing.assert_array_equal(
        zarr.open_array(tmp_path / "bags/X")[:], (stored * mask[..., None]).reshape(-1, 4)
    )
    np.testing.assert_array_equal(md.load(tmp_path / "bags").X, stored[mask])
