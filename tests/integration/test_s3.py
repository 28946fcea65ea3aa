"""Inputs and outputs on S3, served by moto on the loopback interface."""

import json
import os
import uuid
from dataclasses import dataclass

import boto3
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import s3fs
from moto.server import create_backend_app
from servers import KeepAliveHandler, start_server
from werkzeug.test import EnvironBuilder, run_wsgi_app

import milmd_dask as md
from milmd_dask.cli import main
from milmd_dask.io.store.checkpoint import Checkpoint
from milmd_dask.io.store.lock import hold_lock
from milmd_dask.io.store.transaction import open_output


class MotoHandler(KeepAliveHandler):
    """Passes each request to moto's application. moto's own server closes every connection."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = f"http://{self.server.host}"
        request = EnvironBuilder(self.path, url, method=self.command, headers=self.headers.items(), data=body)
        chunks, status, headers = run_wsgi_app(self.server.application, request.get_environ(), buffered=True)
        self.respond(int(status[:3]), headers, b"".join(chunks))

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


@pytest.fixture(scope="module")
def s3():
    """A separate client, whose writes do not update the package's cached listings."""
    with pytest.MonkeyPatch.context() as patch, start_server(MotoHandler) as server:
        server.application = create_backend_app("s3")
        patch.setenv("AWS_ENDPOINT_URL", f"http://{server.host}")
        s3fs.S3FileSystem.clear_instance_cache()
        yield boto3.resource("s3", region_name="us-east-1")
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(s3):
    return s3.create_bucket(Bucket=uuid.uuid4().hex)


@pytest.fixture
def root(bucket):
    return f"s3://{bucket.name}"


def list_keys(bucket):
    return {entry.key for entry in bucket.objects.all()}


@pytest.fixture
def milmd(capsys):
    def run_command(command):
        main([*command.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    return run_command


@pytest.fixture
def scene(bucket, tmp_path):
    cube, classes = md.simulated_scene(80, bands=12)
    for name, array in {"scene.npy": cube, "labels.npy": classes}.items():
        np.save(tmp_path / name, array)
        bucket.upload_file(tmp_path / name, name)
    return cube.compute()


def test_pipeline_runs_entirely_on_s3(milmd, bucket, root, scene, tmp_path):
    cube = f"{root}/cube.zarr"
    labels = f"{root}/labels.npy"
    targets = "--positive 7,8,9"
    milmd(f"ingest {root}/scene.npy {cube}")
    milmd(f"bags {cube} {labels} {root}/bags.zarr {targets}")
    milmd(f"fit {root}/bags.zarr {root}/model.zarr -k 3 --refine none")
    expected = md.load(f"{root}/model.zarr").decision_function(scene.values)
    auc = md.evaluate(expected, tmp_path / "labels.npy", positive=[7, 8, 9]).auc
    for name in ("map.zarr", "map.tif"):
        milmd(f"detect {root}/model.zarr {cube} {root}/{name}")
        np.testing.assert_allclose(md.open_map(f"{root}/{name}")["score"], expected, atol=1e-5)
        assert milmd(f"evaluate {root}/{name} {labels} {targets}")["auc"] == pytest.approx(auc, abs=1e-3)
    milmd(f"novelty fit {cube} {labels} {root}/known.zarr --classes 1,2,3 --max-samples 150")
    milmd(f"novelty score {root}/known.zarr {cube} {root}/novelty.zarr")

    stores = {f"{name}.zarr" for name in ("cube", "bags", "model", "map", "known", "novelty")}
    assert all(milmd(f"info {root}/{name}") for name in stores)
    assert {key.split("/")[0] for key in list_keys(bucket)} == stores | {"scene.npy", "labels.npy", "map.tif"}


def test_worker_processes_read_and_write_s3(milmd, root, scene, tmp_path):
    model = md.ACE(scene.values[0, :1]).fit(scene)
    model.save(tmp_path / "model.zarr")
    with dask.config.set({"distributed.nanny.environ": {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}}):
        milmd(f"ingest {root}/scene.npy {root}/cube.zarr --workers 1")
        milmd(f"detect {tmp_path}/model.zarr {root}/cube.zarr {root}/map.tif --workers 1")
    expected = model.decision_function(scene)
    np.testing.assert_allclose(md.open_map(f"{root}/map.tif")["score"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["map.zarr", "map.tif"])
def test_overwrite_is_required_and_keeps_sibling_prefixes(bucket, root, name):
    bucket.put_object(Key=f"{name}2/notes.txt", Body=b"user data")
    md.write_map(da.zeros((4, 4), chunks=2), f"{root}/{name}")
    assert md.open_map(f"{root}/{name}")["score"].sum() == 0
    with pytest.raises(md.StoreError, match="already exists"):
        md.write_map(da.ones((2, 2)), f"{root}/{name}")
    md.write_map(da.ones((2, 2)), f"{root}/{name}", overwrite=True)
    assert md.open_map(f"{root}/{name}")["score"].sum() == 4
    assert f"{name}2/notes.txt" in list_keys(bucket)
    assert f"{name}/score/c/1/1" not in list_keys(bucket)


@pytest.mark.parametrize("key", ["cube.zarr", "cube.zarr/notes.txt", "cube.zarr/zarr.json"])
def test_overwrite_rejects_foreign_objects(milmd, bucket, root, scene, key, capsys):
    bucket.put_object(Key=key, Body=b"user data")
    before = list_keys(bucket)
    with pytest.raises(SystemExit):
        milmd(f"ingest {root}/scene.npy {root}/cube.zarr --overwrite")
    assert "not overwritten" in capsys.readouterr().err
    assert list_keys(bucket) == before


@dataclass
class Count:
    value: int


def test_checkpoint_round_trips_on_s3(root):
    Checkpoint(f"{root}/fit").save("step", "inputs", Count(3))
    assert Checkpoint(f"{root}/fit").load("step", "inputs", Count) == Count(3)


def test_missing_bucket_is_reported_and_not_created(s3):
    with pytest.raises(OSError, match="bucket"):
        md.write_map(np.ones((2, 2)), "s3://absent/map.zarr")
    with pytest.raises(OSError, match="bucket"):
        Checkpoint("s3://absent/fit").save("step", "inputs", Count(3))
    assert "absent" not in [bucket.name for bucket in s3.buckets.all()]


def test_output_url_with_glob_pattern_is_rejected(bucket, root):
    md.write_map(np.ones((2, 2)), f"{root}/map1.zarr")
    before = list_keys(bucket)
    with pytest.raises(md.StoreError, match="cannot contain"):
        md.write_map(np.zeros((2, 2)), f"{root}/map[1].zarr", overwrite=True)
    assert list_keys(bucket) == before


def test_concurrent_write_to_s3_is_rejected(root):
    with open_output(f"{root}/list.csv", "detections") as output:
        with pytest.raises(md.StoreError, match="Another job"):
            md.write_detections(pd.DataFrame({"score": [1]}), f"{root}/list.csv")
        output.stage_file().write_text("score\n2\n")


def test_hold_lock_keeps_other_lease_after_conflict_error(root, monkeypatch):
    def raise_conflict(self):
        raise OSError("ConditionalRequestConflict")

    with hold_lock(f"{root}/lock", "the output") as confirm_lease:
        monkeypatch.setattr(s3fs.S3File, "commit", raise_conflict)
        with pytest.raises(md.StoreError, match="Another job"), hold_lock(f"{root}/lock", "the output"):
            pass
        confirm_lease()


def test_hold_lock_detects_lost_lease(bucket, root):
    with hold_lock(f"{root}/lock", "the output") as confirm_lease:
        bucket.put_object(Key="lock", Body=json.dumps({"host": "elsewhere", "pid": 1}))
        with pytest.raises(md.StoreError, match="elsewhere"):
            confirm_lease()
    assert list_keys(bucket) == {"lock"}


def test_interrupted_copy_reads_as_incomplete_and_resumes(bucket, root, monkeypatch, capsys):
    md.write_map(da.ones((4, 4), chunks=2), f"{root}/first.zarr")
    scores = md.open_map(f"{root}/first.zarr")
    copy = s3fs.S3FileSystem._cp_file

    async def copy_except_metadata(self, source, target, **options):
        if target.endswith("second.zarr/zarr.json"):
            raise ConnectionError
        await copy(self, source, target, **options)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(s3fs.S3FileSystem, "_cp_file", copy_except_metadata)
        md.write_map(scores, f"{root}/second.zarr")
    with pytest.raises(md.StoreError, match="not a complete"):
        md.open_map(f"{root}/second.zarr")
    with md.progress():
        md.write_map(scores, f"{root}/second.zarr")
    assert "Resuming with the chunks" in capsys.readouterr().err
    assert md.open_map(f"{root}/second.zarr")["score"].sum() == 16


@pytest.mark.parametrize("name", ["labels.gpkg", "labels.shp"])
def test_vector_labels_are_read_through_fsspec(bucket, root, tmp_path, monkeypatch, name):
    pyogrio = pytest.importorskip("pyogrio")
    shapely = pytest.importorskip("shapely")
    shapes = shapely.to_wkb([shapely.box(1, 1, 3, 2)])
    classes = [np.array(["tarp"], object)]
    pyogrio.raw.write(tmp_path / name, shapes, classes, ["class"], geometry_type="Polygon", crs="EPSG:32633")
    for file in tmp_path.iterdir():
        bucket.upload_file(file, file.name)
    list_layers = pyogrio.list_layers

    def list_local_layers(path):  # GDAL would send a URL to AWS, bypassing the endpoint
        assert "://" not in path and not path.startswith("/vsi")
        return list_layers(path)

    monkeypatch.setattr(pyogrio, "list_layers", list_local_layers)
    cube = np.arange(32.0).reshape(4, 4, 2)
    X, y = md.class_samples(cube, f"{root}/{name}", crs="scene")
    assert X[:, 0].to_numpy().tolist() == [10, 12] and y.tolist() == ["tarp"] * 2
    with pytest.raises(md.InputError, match="The labels have a CRS"):
        md.class_samples(cube, f"{root}/{name}")


@pytest.mark.parametrize("output", ["scored.parquet", "scored/"])
def test_parquet_parts_are_scored_on_s3(bucket, root, milmd, output, tmp_path):
    X = np.random.default_rng(0).normal(size=(60, 3))
    table = pd.DataFrame({"key": range(60), "embedding": list(X)})
    for part in range(2):
        content = table[30 * part : 30 * part + 30].to_parquet()
        bucket.put_object(Key=f"rows/year={2020 + part}/part.parquet", Body=content)
    md.KNFST().fit(X).save(model := tmp_path / "model.zarr")
    for threshold in (1, 2):
        milmd(f"novelty score {model} {root}/rows {root}/{output} --threshold {threshold} --overwrite")
    scored = md.read_samples(f"{root}/{output}", features=["key", "year"])
    np.testing.assert_array_equal(scored.X, np.c_[np.arange(60), np.repeat([2020, 2021], 30)])
