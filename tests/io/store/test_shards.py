"""Stores with many chunks, whose files are shards."""

import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import milmd_dask as md
from milmd_dask.io.files.lazy import make_lazy_array
from milmd_dask.io.store import integrity, stores
from milmd_dask.io.store.manifest import read_manifest

VALUES = np.random.default_rng(0).integers(2**62, size=(23, 27))  # incompressible, so edits keep the size


@pytest.fixture(autouse=True)
def shard_small_stores(monkeypatch):
    monkeypatch.setattr(stores, "_MIN_SHARD_COUNT", 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "map.zarr"


def write_values(path, **options):
    md.write_map(make_lazy_array(VALUES, 5, "values"), path, **options)


def flip_byte(file, offset):
    content = bytearray(file.read_bytes())
    content[offset] ^= 1
    file.write_bytes(content)


def test_sharded_map_is_read_by_xarray_and_can_be_replaced(path):
    write_values(path)
    write_values(path, overwrite=True)
    array = zarr.open_array(path / "score")
    assert (array.chunks, array.shards) == ((5, 5), (10, 10))
    assert_array_equal(xr.open_zarr(path)["score"], VALUES)
    assert_array_equal(md.open_map(path)["score"], VALUES)
    assert integrity.is_intact(str(path), read_manifest(str(path)))


def test_ingest_shards_cube_and_mask(tmp_path, monkeypatch):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 27 * 6 * 4)
    cube = np.random.default_rng(0).random((23, 27, 6), np.float32)
    md.ingest(cube, tmp_path / "cube.zarr", mask=VALUES % 2)
    assert zarr.open_array(tmp_path / "cube.zarr/cube").shards == (4, 27, 6)
    assert_array_equal(md.open_cube(tmp_path / "cube.zarr"), np.where(VALUES[..., None] % 2, cube, np.nan))


@pytest.mark.parametrize("offset", [30, -10, None], ids=["chunk", "index", "missing"])
def test_damaged_shard_is_detected_and_replaceable(path, offset):
    write_values(path)
    shard = path / "score/c/1/1"
    shard.unlink() if offset is None else flip_byte(shard, offset)
    assert not integrity.is_intact(str(path), read_manifest(str(path)))
    with pytest.raises(md.StoreError, match="damaged"):
        md.open_map(path).compute()
    write_values(path, overwrite=True)


def test_edit_of_equal_size_is_not_overwritten(path):
    write_values(path)
    size = (path / "score/c/0/0").stat().st_size
    zarr.open_array(path / "score")[0, 0] = VALUES[5, 5]
    assert (path / "score/c/0/0").stat().st_size == size
    with pytest.raises(md.StoreError, match="was edited"):
        write_values(path, overwrite=True)


def test_resume_on_other_workers_rewrites_only_damaged_shards(path, monkeypatch):
    def interrupt(*_):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(stores, "verify_staged_store", interrupt)
        write_values(path)
    (chunks,) = path.parent.glob("map.zarr.partial/*/score/c")
    flip_byte(chunks / "2/2", -10)  # the index of a shard at the edge
    flip_byte(chunks / "2/0", 30)
    (chunks / "0/1").unlink()
    (chunks / "1/2").write_bytes(b"cut")
    modified = (chunks / "0/0").stat().st_mtime_ns
    with dask.config.set(num_workers=5):
        write_values(path)
    assert (path / "score/c/0/0").stat().st_mtime_ns == modified
    assert_array_equal(md.open_map(path)["score"], VALUES)
