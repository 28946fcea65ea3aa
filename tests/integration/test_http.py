"""Inputs on a loopback web server that behaves like an object store, and chained URLs."""

import base64
import json
import logging
import os
import pickle
import re
import shutil
import traceback
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from cube_files import make_values, write_envi, write_tiff
from numpy.testing import assert_array_equal
from servers import KeepAliveHandler, start_server

import milmd_dask as md
from milmd_dask.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

SECRET = "dummy-secret-0123"
QUERY = f"credential=a%2Fb%3A&signature={SECRET}%3D"
BASIC_TOKEN = base64.b64encode(f"user:{SECRET}".encode()).decode()
VALUES = np.random.default_rng(0).random((30, 30, 4), "float32")
LABELS = np.pad(np.full((5, 5), 2, "uint8"), (5, 20), constant_values=1)
CLEAR_SECRETS = "from milmd_dask.io.files import urls; urls._urls_by_origin.clear()"


class RangeHandler(KeepAliveHandler):
    """Serves the working directory with byte ranges and without listings."""

    def do_GET(self):
        server = self.server
        path, _, query = self.path[1:].partition("?")
        server.queries.add(query)
        if server.forced_status:
            return self.respond(server.forced_status)
        if server.is_private and query != QUERY and self.headers["Authorization"] != f"Basic {BASIC_TOKEN}":
            return self.respond(403)
        if path == "download":
            path = query.removeprefix("name=")
        if not Path(path).is_file():
            return self.respond(403)  # as on S3 without permission to list
        content = Path(path).read_bytes()
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(byte_range[1]), int(byte_range[2]) + 1) if byte_range else (0, len(content))
        body = content[start:stop]
        headers = {"ETag": Path(path).stat().st_mtime_ns}
        if byte_range:
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        return self.respond(206 if byte_range else 200, headers, body)

    do_HEAD = do_GET


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(fsspec.config.conf, "http", {"retry_wait": 0})
    with start_server(RangeHandler) as server:
        server.queries = set()
        server.is_private = False
        server.forced_status = None
        yield server


@pytest.fixture(params=["password", "signature"])
def make_url(request, server):
    server.is_private = True
    if request.param == "password":
        return lambda name: f"http://user:{SECRET}@{server.host}/{name}"
    return lambda name: f"http://{server.host}/{name}?{QUERY}"


def has_secret(text):
    return SECRET in text or BASIC_TOKEN in text


def list_files_with_secret():
    files = filter(Path.is_file, Path().rglob("*"))
    return [path for path in files if has_secret(path.read_text("latin-1"))]


def write_cube(name):
    dataset = xr.Dataset({"reflectance": (("y", "x", "band"), VALUES)})
    writers = {
        "scene.tif": lambda: write_tiff(Path(name), VALUES),
        "scene.img": lambda: write_envi(Path(), VALUES),
        "scene.nc": lambda: dataset.to_netcdf(name, engine="h5netcdf"),
        "v2.zarr": lambda: dataset.to_zarr(name, zarr_format=2, consolidated=True),
        "v3.zarr": lambda: dataset.to_zarr(name, zarr_format=3, consolidated=True),
        "cube.zarr": lambda: md.ingest(VALUES, name),
    }
    writers[name]()
    return name


@pytest.mark.parametrize("name", ["scene.tif", "scene.img", "scene.nc", "v2.zarr", "v3.zarr", "cube.zarr"])
def test_private_cube_opens_without_listing(make_url, server, name, caplog):
    caplog.set_level(logging.DEBUG)
    cube = md.open_cube(make_url(write_cube(name)))
    assert_array_equal(cube, VALUES)
    assert server.queries <= {QUERY, ""}
    assert not has_secret(f"{cube!r} {cube.encoding} {dict(cube.data.dask)} {caplog.text}")
    assert md.list_scenes(make_url(name))[0].endswith(f"{server.host}/{name}")


def test_worker_processes_receive_secrets(make_url, client):
    for name in ("scene.img", "cube.zarr", "scene.tif"):
        client.run(exec, CLEAR_SECRETS, {})
        assert_array_equal(md.open_cube(make_url(write_cube(name))), VALUES)
    table = pd.DataFrame(VALUES[0], columns=list("abcd"))
    table.to_csv("table.csv", index=False)
    table.to_parquet("table.parquet")
    for name in ("table.csv", "table.parquet"):
        client.run(exec, CLEAR_SECRETS, {})
        np.testing.assert_allclose(md.read_samples(make_url(name)).X, VALUES[0], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*Left out 25 pixels")
def test_campaign_on_workers_reads_private_scenes_and_mask(make_url, client, two_workers):
    shutil.copy(write_cube("scene.tif"), "other.tif")
    write_tiff(Path("mask.tif"), LABELS[..., None] % 2)
    mask = make_url("mask.tif").replace("127.0.0.1", "localhost")  # a tag of its own
    client.run(exec, CLEAR_SECRETS, {})
    scheduler = f"--scheduler={two_workers.scheduler_address}"
    main(["anomalies", make_url("scene.tif"), make_url("other.tif"), "maps/", f"--mask={mask}", scheduler])
    assert_array_equal(md.open_map("maps/other.tif")["score"].isnull(), LABELS == 2)
    assert list_files_with_secret() == []


def test_sidecar_mask_is_found_without_listing(make_url):
    path = write_tiff(Path("scene.tif"), make_values())
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as raster:
        raster.write_mask(make_values()[..., 0] > 10)
    expected = np.where(make_values()[..., :1] > 10, make_values(), np.nan)
    assert_array_equal(md.open_cube(make_url("scene.tif")), expected)


def test_query_selects_the_file(server):
    for index in range(2):
        np.save(f"{index}.npy", VALUES + index)
    cubes = [md.open_cube(f"http://{server.host}/download?name={index}.npy") for index in range(2)]
    assert_array_equal(cubes[1] - cubes[0], (VALUES + 1) - VALUES)


def test_commands_write_and_print_no_secret(make_url, capsys):
    cube = make_url(write_cube("scene.tif"))
    write_tiff(Path("labels.tif"), LABELS[..., None])
    labels = make_url("labels.tif")
    for command in (
        f"info {cube}",
        f"bags {cube} {labels} bags.zarr --positive 2 --mask={labels}",
        f"anomalies {cube} map.tif --report report.html --json",
        f"evaluate {make_url('map.tif')} {labels} --positive 2 --json",
        f"info {make_url('bags.zarr')}",
    ):
        main(command.split())
    with pytest.raises(SystemExit):
        main(["info", cube, cube])
    output = "".join(capsys.readouterr())
    assert "scene.tif" in output and not has_secret(output)
    assert list_files_with_secret() == []


def test_saved_bags_and_pickled_model_have_no_secret(make_url):
    url = make_url(write_cube("scene.tif"))
    foreign = xr.DataArray(VALUES, dims=("y", "x", "band"))
    foreign.encoding["source"] = url  # as xarray and rioxarray record it
    for index, source in enumerate((url, foreign)):
        md.make_bags(source, LABELS, positive=[2]).save(f"bags{index}.zarr")
    Path("model.pickle").write_bytes(pickle.dumps(md.ACE(VALUES[0, :1]).fit(md.open_cube(url))))
    assert list_files_with_secret() == []


@pytest.mark.parametrize("status", [401, 403, 404, 503])
def test_failed_requests_reveal_no_secret(make_url, server, status, caplog):
    caplog.set_level(logging.DEBUG)
    url = make_url(write_cube("scene.tif"))
    cube = md.open_cube(url)
    server.forced_status = status
    for action in (cube.compute, lambda: md.open_cube(url)):
        with pytest.raises(md.StoreError, match=r"scene\.tif") as caught:
            action()
        assert not has_secret("".join(traceback.format_exception(caught.value)) + caplog.text)
    assert ("does not exist" if status == 404 else f"HTTP {status}") in str(caught.value)


def test_forbidden_chunk_is_not_read_as_fill(server):
    Path(write_cube("v3.zarr"), "reflectance/c/0/0/0").unlink()
    with pytest.raises(md.StoreError, match="HTTP 403"):
        md.open_cube(f"http://{server.host}/v3.zarr").compute()


def test_unconsolidated_group_needs_a_listing(server):
    xr.Dataset({"cube": (("y", "x", "band"), VALUES)}).to_zarr("scene.zarr", consolidated=False)
    url = f"http://{server.host}/scene.zarr"
    with pytest.raises(md.StoreError, match="consolidate_metadata"):
        md.open_cube(url)
    assert_array_equal(md.open_cube(f"{url}/cube"), VALUES)
    with start_server(SimpleHTTPRequestHandler) as listing_server:
        assert_array_equal(md.open_cube(f"http://{listing_server.host}/scene.zarr"), VALUES)


def test_vector_labels_are_read_from_a_private_url(make_url):
    point = {"type": "Point", "coordinates": [2.5, 1.5]}
    feature = {"type": "Feature", "properties": {"class": "tarp"}, "geometry": point}
    Path("labels.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    X, y = md.class_samples(VALUES, make_url("labels.geojson"), crs="scene")
    assert_array_equal(X, VALUES[1, 2:3])
    assert y.tolist() == ["tarp"]


@pytest.fixture
def archives(server):
    Path("flight/day").mkdir(parents=True)
    write_envi(Path("flight/day"), VALUES)
    write_tiff(Path("flight/top.tif"), VALUES)
    md.ingest(VALUES, "flight/cube.zarr")
    shutil.make_archive("flight", "zip", "flight")
    shutil.make_archive("flight", "gztar", ".", "flight")
    shutil.make_archive("cube", "zip", "flight/cube.zarr")


@pytest.mark.usefixtures("archives")
@pytest.mark.parametrize(
    "pattern",
    [
        "zip://top.tif::flight.zip",
        "zip::cube.zip",
        "tar://flight/day/scene.hdr::flight.tar.gz",
        "zip://day/scene.img::http://{host}/flight.zip?{query}",
        "zip://cube.zarr::simplecache::http://{host}/flight.zip?{query}",
        "simplecache::zip://top.tif::http://{host}/flight.zip?{query}",
        "filecache::http://{host}/flight/day/scene.img?{query}",
        "blockcache::http://{host}/flight/top.tif?{query}",
    ],
)
def test_chained_url_opens(server, pattern):
    server.is_private = True
    cube = md.open_cube(pattern.format(host=server.host, query=QUERY))
    assert_array_equal(cube, VALUES)
    assert not has_secret(cube.encoding["source"])


@pytest.mark.usefixtures("archives")
def test_scenes_are_listed_inside_an_archive():
    root = f"zip::file://{Path.cwd().as_posix()}/flight.zip!"
    assert md.list_scenes("zip://*.tif::flight.zip") == [f"{root}/top.tif"]
    assert md.list_scenes("zip::flight.zip") == [f"{root}/cube.zarr", f"{root}/top.tif"]


@pytest.mark.parametrize("pattern", ["zip://a.npy::a.zip", "simplecache::http://{}/data/a.npy"])
def test_chained_url_follows_a_changed_source(server, pattern):
    Path("data").mkdir()
    for offset in range(2):
        np.save("data/a.npy", VALUES + offset)
        os.utime(shutil.make_archive("a", "zip", "data"), (offset, offset))
        assert_array_equal(md.open_cube(pattern.format(server.host)), VALUES + offset)
