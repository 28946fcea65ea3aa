"""Writing, reading and resuming Zarr stores."""

import errno
import json
import shutil
import threading
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import milmd_dask as md
from milmd_dask.io.store.arrays import ZarrArray

VALUES = np.arange(64.0).reshape(8, 8)


def make_lazy(values=VALUES):
    return da.from_array(values, 4)


def read_scores(path):
    return md.open_map(path)["score"].to_numpy()


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_xarray_reads_map_with_uneven_chunks(tmp_path, client):
    md.write_map(da.from_array(VALUES, ((1, 4, 3), (5, 1, 2))), tmp_path / "map")
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "map")["score"], VALUES)
    assert [path.name for path in tmp_path.iterdir()] == ["map"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_write_map_replaces_only_milmd_store_of_same_kind(tmp_path, overwrite, monkeypatch):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.txt").write_text("years of work")
    zarr.create_array(tmp_path / "foreign", data=VALUES)
    md.ingest(np.ones((2, 2, 2)), tmp_path / "cube")
    before = read_all_files(tmp_path)
    monkeypatch.chdir(tmp_path / "thesis")
    for path in (
        "",
        ".",
        "..",
        "draft.txt",
        tmp_path / "foreign",
        tmp_path / "cube",
        tmp_path / "cube" / "inner",
    ):
        with pytest.raises(md.StoreError):
            md.write_map(VALUES, path, overwrite=overwrite)
    assert read_all_files(tmp_path) == before


def test_overwrite_keeps_old_store_until_new_one_is_complete(tmp_path):
    def fail_after_first_block(block):
        if block.size and block[0, 0] > 0:
            raise ZeroDivisionError
        return block

    md.write_map(VALUES, tmp_path / "map")
    with pytest.raises(md.StoreError, match="already exists"):
        md.write_map(-VALUES, tmp_path / "map")
    with pytest.raises(ZeroDivisionError):
        md.write_map(make_lazy().map_blocks(fail_after_first_block), tmp_path / "map", overwrite=True)
    np.testing.assert_array_equal(read_scores(tmp_path / "map"), VALUES)
    md.write_map(-make_lazy(), tmp_path / "map", overwrite=True)
    np.testing.assert_array_equal(read_scores(tmp_path / "map"), -VALUES)
    assert [path.name for path in tmp_path.iterdir()] == ["map"]


def test_write_map_rejects_output_that_overlaps_input(tmp_path):
    zarr.create_array(tmp_path / "in" / "cube", data=np.random.default_rng(0).normal(size=(9, 9, 2)))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    cube = md.open_cube(tmp_path / "in" / "cube")
    scores = md.ACE([1, 1]).fit(cube).decision_function(cube)
    for path in ("in/cube", "in/cube/map", "in", "link/cube/map"):
        with pytest.raises(md.StoreError, match="overlaps the input"):
            md.write_map(scores, tmp_path / path, overwrite=True)


def test_missing_chunk_raises_even_among_fill_chunks(tmp_path):
    md.write_map(make_lazy(np.where(VALUES < 32, np.nan, VALUES)), tmp_path / "map")
    assert np.isnan(read_scores(tmp_path / "map")[:4]).all()
    (tmp_path / "map/score/c/0/1").unlink()
    with pytest.raises(md.StoreError, match=r"c/0/1.* is missing"):
        read_scores(tmp_path / "map")


def test_local_path_is_not_parsed_as_chained_url(tmp_path):
    for values in (VALUES, VALUES + 1):
        md.write_map(values, tmp_path / "run::1.zarr", overwrite=True)
    assert (read_scores(tmp_path / "run::1.zarr") == VALUES + 1).all()


def test_foreign_store_may_be_sparse(tmp_path):
    sparse = zarr.create_array(
        tmp_path / "cube", shape=(4, 4, 2), chunks=(2, 2, 2), dtype="f4", fill_value=np.nan
    )
    sparse[:2, :2] = 1
    assert int(md.open_cube(tmp_path / "cube").notnull().sum()) == 8


def test_checksum_detects_bit_flips_and_truncation(tmp_path):
    md.write_map(make_lazy(), tmp_path / "map")
    chunk = tmp_path / "map/score/c/1/1"
    rng = np.random.default_rng(0)
    original = chunk.read_bytes()
    flips = [(offset, 1 << rng.integers(8)) for offset in rng.integers(len(original), size=20)]
    for damaged in [
        original[:offset] + bytes([original[offset] ^ bit]) + original[offset + 1 :] for offset, bit in flips
    ] + [
        original[:9],
        b"",
    ]:
        chunk.write_bytes(damaged)
        with pytest.raises(md.StoreError, match="damaged"):
            read_scores(tmp_path / "map")


def test_rewritten_store_gives_new_data_and_invalidates_old_arrays(tmp_path, client):
    md.write_map(make_lazy(), tmp_path / "map")
    old = md.open_map(tmp_path / "map")["score"]
    persisted = md.open_map(tmp_path / "map")["score"].persist()
    assert float(persisted.sum()) == VALUES.sum()
    md.write_map(-make_lazy(), tmp_path / "map", overwrite=True)
    np.testing.assert_array_equal(read_scores(tmp_path / "map"), -VALUES)
    with pytest.raises(md.StoreError, match="replaced after it was opened"):
        old.data.compute(scheduler="threads")


def test_rewritten_zarr_array_gives_new_scores(tmp_path, client):
    array = zarr.create_array(tmp_path / "Ks", data=np.ones((2, 3)))
    persisted = md.null_space_distances(array, np.ones((2, 1)), [[0.0]]).persist()
    assert persisted.compute().tolist() == [2, 2, 2]
    array[:] = 4
    assert md.null_space_distances(array, np.ones((2, 1)), [[0.0]]).compute().tolist() == [8, 8, 8]


def test_relative_paths_resolve_on_workers_with_other_directory(tmp_path, client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    array = zarr.create_array("Ks", data=VALUES, chunks=(4, 4), fill_value=0)
    md.write_map(md.null_space_distances(array, np.ones((8, 1)), [[0.0]]), "map")
    np.testing.assert_array_equal(read_scores("map"), VALUES.sum(axis=0))


def test_read_error_names_inaccessible_store(tmp_path, client):
    md.write_map(make_lazy(), tmp_path / "map")
    scores = md.open_map(tmp_path / "map")["score"]
    shutil.rmtree(tmp_path / "map")
    with pytest.raises(md.StoreError, match="does not share that file system"):
        scores.compute()


@pytest.mark.parametrize(
    ("change", "message"), [({"complete": False}, "not a complete"), ({"format": 99}, "Upgrade")]
)
def test_load_rejects_incomplete_and_newer_stores(tmp_path, change, message):
    md.write_map(VALUES, tmp_path / "map")
    metadata = json.loads((tmp_path / "map/zarr.json").read_text())
    metadata["attributes"]["milmd"] |= change
    (tmp_path / "map/zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(md.StoreError, match=message):
        md.load(tmp_path / "map")


def test_write_map_rejects_invalid_attributes_before_computing(tmp_path):
    failing = make_lazy().map_blocks(lambda block: 1 / 0, meta=np.empty((0, 0)))
    with pytest.raises(md.InputError, match="JSON"):
        md.write_map(xr.Dataset({"score": (("y", "x"), failing)}, attrs={"gain": np.nan}), tmp_path / "map")
    assert not list(tmp_path.iterdir())


def test_concurrent_write_to_same_output_is_rejected(tmp_path):
    started = threading.Event()
    proceed = threading.Event()

    def wait_in_task(block):
        started.set()
        assert proceed.wait(30)
        return block

    first = threading.Thread(
        target=md.write_map, args=(make_lazy().map_blocks(wait_in_task, meta=VALUES), tmp_path / "map")
    )
    first.start()
    assert started.wait(30)
    with pytest.raises(md.StoreError, match="Another job"):
        md.write_map(-VALUES, tmp_path / "map", overwrite=True)
    proceed.set()
    first.join()
    np.testing.assert_array_equal(read_scores(tmp_path / "map"), VALUES)


def fill_disk_after(monkeypatch, count):
    """Fail with ENOSPC after ``count`` chunks of scores. Return the list of the written windows."""
    written = []
    write = ZarrArray.write

    def write_until_full(self, window, block):
        if self.location.endswith("score"):
            if len(written) >= count:
                raise OSError(errno.ENOSPC, "No space left on device")
            written.append(window)
        write(self, window, block)

    monkeypatch.setattr(ZarrArray, "write", write_until_full)
    return written


@pytest.mark.parametrize("change", [None, "input", "model", "untraceable"])
def test_write_resumes_only_if_job_is_unchanged(tmp_path, change):
    values = np.random.default_rng(0).normal(size=(12, 12, 3))
    md.ingest(da.from_array(values, (4, 4, 3)), tmp_path / "cube")
    model = md.ACE(values[0, 0]).fit(values)

    def run_job():
        cube = (
            da.from_zarr(tmp_path / "cube" / "cube")
            if change == "untraceable"
            else md.open_cube(tmp_path / "cube")
        )
        md.write_map(
            model.decision_function(cube.rechunk(4) if change == "untraceable" else cube.chunk(4)),
            tmp_path / "map",
        )

    with pytest.MonkeyPatch.context() as patch, pytest.raises(md.StoreError, match="Not enough space"):
        before = fill_disk_after(patch, 2)
        run_job()
    if change == "input":
        md.ingest(da.from_array(values := values[::-1], (4, 4, 3)), tmp_path / "cube", overwrite=True)
    if change == "model":
        model = md.ACE(values[1, 1]).fit(values)
    with pytest.MonkeyPatch.context() as patch:
        after = fill_disk_after(patch, 99)
        run_job()
    total = md.open_map(tmp_path / "map")["score"].data.npartitions
    assert total > 2 and len(after) == (total if change else total - len(before))
    np.testing.assert_allclose(read_scores(tmp_path / "map"), model.decision_function(values))


def test_load_reads_format_1_stores(tmp_path):
    """Version 0.1.0 wrote the archive from this cube. It must never be regenerated."""
    shutil.unpack_archive(Path(__file__).parents[2] / "data" / "stores" / "format-1.zip", tmp_path)
    values = (np.arange(600) ** 2 % 251).reshape(10, 12, 5)
    cube, bags, maps = (md.load(tmp_path / name) for name in ("cube", "bags", "map"))
    np.testing.assert_array_equal(cube, values)
    assert cube["wavelength"].to_numpy().tolist() == bags.wavelengths.tolist() == [400, 500, 600, 700, 800]
    np.testing.assert_array_equal(bags.X, values.reshape(-1, 5))
    assert (bags.labels.tolist(), bags.sizes.tolist()) == ([1] * 3 + [0] * 7, [12] * 10)
    for name in ("ACE", "SMF", "MIACE", "MILMD", "KNFST"):
        np.testing.assert_allclose(md.load(tmp_path / name).decision_function(cube), maps[name], atol=1e-9)
