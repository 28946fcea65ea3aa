"""Outputs under faults: a full disk, concurrent jobs, and corrupt or edited files."""

import resource
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from cube_files import write_envi, write_tiff

import milmd_dask as md
from milmd_dask.io.store import chunk_writes
from milmd_dask.io.store.overwrite_policy import plan_output
from milmd_dask.io.store.transaction import open_output

SCORES = np.random.default_rng(0).random((60, 60), "f4")


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def limit_file_size(byte_count):
    """Fail each write past ``byte_count``, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def overwrite_bytes(path, offset, content):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize("suffix", ["geojson", "gpkg", "csv"])
def test_full_disk_keeps_previous_object_list(suffix):
    objects = md.find_objects(md.open_cube(write_tiff(Path("scores.tif"), SCORES))[..., 0], threshold=0.95)
    md.write_objects(objects, reference := Path(f"reference.{suffix}"))
    md.write_objects(objects.head(2), path := Path(f"objects.{suffix}"))
    previous = path.read_bytes()
    with limit_file_size(reference.stat().st_size - 20), pytest.raises(md.StoreError, match="space"):
        md.write_objects(objects, path, overwrite=True)
    assert path.read_bytes() == previous


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("open_scores", [lambda path: md.open_map(path)["score"], md.open_cube])
def test_corrupt_geotiff_tile_raises_on_read(open_scores):
    md.write_map(SCORES, path := Path("map.tif"))
    original = path.read_bytes()
    with rasterio.open(path) as raster:
        offset = int(raster.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1))
    for start in range(500, 8500, 1000):
        path.write_bytes(original)
        overwrite_bytes(path, offset + start, bytes(4096))
        with pytest.raises(md.StoreError, match=r"damaged: tile \(0, 0\) of band 1"):
            open_scores(path).compute()


def test_full_disk_keeps_previous_manifest_file():
    objects = md.find_objects(SCORES, threshold=0.95)
    md.write_objects(objects.head(1), "objects.csv")
    with limit_file_size(150), pytest.raises(md.StoreError, match="space"):
        md.write_objects(objects.head(0), "objects.csv", overwrite=True)
    md.write_objects(objects, "objects.csv", overwrite=True)
    assert len(Path("objects.csv").read_text().splitlines()) == len(objects) + 1


@pytest.mark.parametrize("name", ["map.tif", "map.zarr"])
def test_corrupt_map_is_not_up_to_date(name):
    md.write_map(SCORES, plan_output(name, "map", "job", overwrite=False))
    assert plan_output(name, "map", "job", overwrite=False).is_up_to_date
    file = Path(name) if name == "map.tif" else Path(name, "score/c/0/0")
    overwrite_bytes(file, file.stat().st_size - 2000, bytes(8))
    with pytest.raises(md.StoreError, match=r"damaged.*--overwrite"):
        plan_output(name, "map", "job", overwrite=False)
    plan = plan_output(name, "map", "job", overwrite=True)
    assert not plan.is_up_to_date
    md.write_map(SCORES, plan)
    np.testing.assert_array_equal(md.open_map(name)["score"], SCORES)


@pytest.mark.parametrize("name", ["map.tif", "map.zarr", "objects.csv"])
def test_planned_write_replaces_only_output_of_same_job(name):
    kind, write = name.partition(".")[0], md.write_map if name.startswith("map") else md.write_objects
    content = SCORES if kind == "map" else md.find_objects(SCORES, threshold=0.95)
    first, second = (plan_output(name, kind, job, overwrite=False) for job in ("first", "second"))
    write(content, second)
    write(content, second)  # as a retried task does
    with pytest.raises(md.StoreError, match="already exists"):
        write(content, first)
    assert plan_output(name, kind, "second", overwrite=False).is_up_to_date


@pytest.mark.parametrize("node", ["", "score"])
def test_overwrite_keeps_store_with_edited_attributes(node):
    md.write_map(SCORES, "map.zarr")
    zarr.open("map.zarr", path=node).attrs["reviewed"] = True
    with pytest.raises(md.StoreError, match="was edited"):
        md.write_map(SCORES, "map.zarr", overwrite=True)
    del zarr.open("map.zarr", path=node).attrs["reviewed"]
    md.write_map(SCORES + 1, "map.zarr", overwrite=True)
    Path("map.zarr/score/zarr.json").write_text("{")  # corruption is not an edit
    md.write_map(SCORES, "map.zarr", overwrite=True)


def test_store_with_missing_chunk_is_not_published(monkeypatch):
    write_arrays = chunk_writes.write_arrays

    def write_and_lose_chunk(*arguments):
        counts = write_arrays(*arguments)
        next(Path().glob("map.zarr.partial/*/score/c/1/0")).unlink()
        return counts

    monkeypatch.setattr("milmd_dask.io.store.stores.write_arrays", write_and_lose_chunk)
    with pytest.raises(md.StoreError, match="3 of its 4 chunks"):
        md.write_map(da.from_array(SCORES, 30), "map.zarr")
    assert not list(Path().iterdir())


def test_rejected_job_keeps_directory_of_running_job():
    with open_output("map.tif", "map", "job") as output:
        with pytest.raises(md.StoreError, match="Another job"), open_output("map.tif", "map", "job"):
            pass
        output.stage_file().write_bytes(b"map")
    assert Path("map.tif").read_bytes() == b"map"


@pytest.mark.parametrize("name", ["../../notes", "..", ""])
def test_layer_name_that_is_a_path_is_rejected(name):
    Path("notes").mkdir()
    Path("notes/draft.txt").touch()
    with pytest.raises(md.InputError, match="cannot hold an array named"):
        md.write_map(xr.Dataset({"score": (("y", "x"), SCORES), name: (("y", "x"), SCORES)}), "map.zarr")
    assert Path("notes/draft.txt").exists()


@pytest.mark.parametrize("suffix", ["", ".dat"])
def test_binary_without_header_is_reported(tmp_path, suffix):
    write_envi(tmp_path, np.random.default_rng(0).random((30, 30, 4), "f4"), name=f"scene{suffix}")
    Path(f"lost{suffix}").write_bytes(Path(f"scene{suffix}").read_bytes())
    Path("README").write_text("Flight notes\n" * 100)
    with pytest.warns(md.DataWarning, match="'lost' failed"):
        assert list(md.map_scenes(md.RX(), tmp_path, "maps").failures) == ["lost"]
    Path(f"lost{suffix}").rename("lost.raw")
    with pytest.warns(md.DataWarning, match="without an ENVI header.*lost.raw"):
        assert len(md.list_scenes(tmp_path)) == 1
