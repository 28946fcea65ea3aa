"""The commands from end to end, and their errors."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir

import naive
import numpy as np
import pandas as pd
import psutil
import pytest
import rasterio
import xarray as xr
from scipy.io import savemat

import milmd_dask as md
from milmd_dask.cli import main

pytestmark = pytest.mark.filterwarnings("default::milmd_dask.errors.DataWarning")

GEOREFERENCING = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 400_000, 0, -30, 5_800_000)}


@pytest.fixture
def run_milmd(capsys, tmp_path, monkeypatch):
    """Return a command runner, which returns the JSON or, with ``expect_error``, the one error line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MILMD_DEBUG", raising=False)

    def run(command_line, expect_error=False):
        if not expect_error:
            main([*command_line.split(), "--json"])
            return json.loads(capsys.readouterr().out)
        with pytest.raises(SystemExit) as exit_info:
            main(command_line.split())
        captured = capsys.readouterr()
        status_prefixes = ("Note", "Learning", "Search")
        errors = [text for text in captured.err.splitlines() if not text.startswith(status_prefixes)]
        assert (
            exit_info.value.code and not captured.out and len(errors) == 1 and "MILMD_DEBUG" not in errors[0]
        )
        return errors[0]

    return run


def write_scene(directory):
    """Write a georeferenced cube with two classes and 24 target pixels, and its label rasters."""
    rng = np.random.default_rng(0)
    cube = rng.normal(3000, 100, (60, 50, 12))
    fields = 1 + (np.indices((60, 50))[1] >= 25)
    cube[fields == 2, :4] += 900
    targets = np.zeros((60, 50), np.uint8)
    targets[4::10, 6::12] = 1
    cube[targets == 1, 8] += 1200
    for name, values in (
        ("cube", cube.astype(np.int16)),
        ("targets", targets[..., None]),
        ("fields", fields[..., None].astype(np.uint8)),
    ):
        shape = {"height": 60, "width": 50, "count": values.shape[2], "dtype": values.dtype}
        with rasterio.open(directory / f"{name}.tif", "w", **shape, **GEOREFERENCING) as raster:
            raster.write(np.moveaxis(values, 2, 0))
    return cube.astype(np.int16), targets


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path)


@pytest.fixture(scope="module")
def fitted_directory(tmp_path_factory):
    write_scene(directory := tmp_path_factory.mktemp("fitted"))
    with chdir(directory):
        main(["bags", "cube.tif", "targets.tif", "bags.zarr"])
        main(["fit", "bags.zarr", "model.zarr", "-k", "1"])
    return directory


@pytest.fixture
def fitted_model(fitted_directory, tmp_path):
    """Copy the scene, its bags and its model to the test's directory."""
    shutil.copytree(fitted_directory, tmp_path, dirs_exist_ok=True)


def test_pipeline_from_ingest_to_evaluate(run_milmd, scene, tmp_path):
    assert run_milmd("ingest cube.tif cube.zarr")["crs"] == "WGS 84 / UTM zone 33N"
    bags_summary = run_milmd("bags cube.zarr targets.tif bags.zarr")
    assert (bags_summary["positive_bags"], bags_summary["negative_pixels"]) == (24, 2400)
    assert run_milmd("fit bags.zarr model.zarr")["search"]["gap"] == 0
    run_milmd("detect model.zarr cube.zarr map.tif --detections top.csv --detections top.geojson --limit 24")
    assert (
        run_milmd("evaluate map.tif targets.tif --report report.html --cube cube.zarr --roc roc.csv")["auc"]
        > 0.999
    )

    with rasterio.open("map.tif") as raster:
        assert (raster.crs, raster.transform) == (GEOREFERENCING["crs"], GEOREFERENCING["transform"])
        assert {"score", "detected", "fraction"} <= set(raster.descriptions) and raster.dtypes[0] == "float32"
        np.testing.assert_allclose(raster.read(1), md.load("model.zarr").map(scene[0])["score"], atol=1e-5)
    detections = pd.read_csv("top.csv")
    assert scene[1][detections["row"], detections["column"]].sum() >= 22
    assert len(json.loads((tmp_path / "top.geojson").read_text())["features"]) == 24
    page = (tmp_path / "report.html").read_text()
    assert (
        page.count('class="card"') == 10
        and "n candidates" in page
        and "http" not in page.replace("http-equiv", "")
    )
    assert pd.read_csv("roc.csv")["detection_rate"].iloc[-1] == 1
    assert [run_milmd(f"info {name}.zarr")["kind"] for name in ("cube", "bags", "model")] == [
        "cube",
        "bags",
        "model",
    ]


def test_commands_accept_npy_and_matlab_inputs_on_workers(run_milmd, scene):
    np.save("cube.npy", scene[0])
    savemat("labels.mat", {"labels": scene[1]})
    threads = os.environ.get("OMP_NUM_THREADS")
    run_milmd("bags cube.npy labels.mat cube.npy labels.mat bags.zarr --by region --radius 1")
    run_milmd("fit bags.zarr model.zarr --method miace --detector smf --background cube.npy")
    run_milmd("detect model.zarr cube.npy map.zarr --workers 2")
    assert os.environ.get("OMP_NUM_THREADS") == threads
    expected = md.load("model.zarr").decision_function(scene[0])
    np.testing.assert_allclose(xr.open_zarr("map.zarr")["score"], expected, atol=1e-9)
    assert run_milmd("evaluate map.zarr labels.mat --halo 1")["targets"] == 24


def test_detect_accepts_exported_signatures_as_library(run_milmd, fitted_model, scene):
    spectra = md.load("model.zarr").spectra_
    for library in ("found.csv", "found.sli"):
        run_milmd(f"export model.zarr {library}")
        run_milmd(f"detect {library} cube.tif map.zarr --detector smf --overwrite")
        expected = naive.smf(scene[0], spectra, scene[0].reshape(-1, 12).astype(float))[..., 0]
        np.testing.assert_allclose(md.open_map("map.zarr")["score"], expected, atol=1e-4)
    assert "units differ" in run_milmd(
        "detect found.csv cube.tif other.zarr --spectra-scale 1e-4", expect_error=True
    )


def test_detect_with_novelty_model_marks_novel_detections(run_milmd, fitted_model, scene):
    assert run_milmd("novelty fit cube.tif fields.tif known.zarr --classes 1,2 --max-samples 50")[
        "classes"
    ] == [
        1,
        2,
    ]
    np.save("ground.npy", 1 - scene[1])
    run_milmd("novelty fit cube.tif fields.tif known.zarr --mask ground.npy --max-samples 500 --overwrite")
    run_milmd("novelty score known.zarr cube.tif novelty.tif")
    assert run_milmd("evaluate novelty.tif targets.tif --positive 1")["auc"] > 0.99
    run_milmd(
        "detect model.zarr cube.tif map.zarr --novelty known.zarr --detections top.csv --report report.html"
    )
    detections = pd.read_csv("top.csv")
    assert set(detections["detection"][scene[1][detections["row"], detections["column"]] == 1]) == {"novel"}
    assert "known class" in set(detections["detection"])


def test_commands_read_and_write_csv_tables(run_milmd):
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(300, 3)), columns=["a", "b", "c"]).assign(bag=np.arange(300) // 10)
    table["label"] = np.where(table["bag"] < 10, "=ore", "rock")
    table.loc[:99, "b"] += 9
    table.to_csv("train.csv", index=False, sep=";", decimal=",")
    pd.DataFrame({"site": ["p", "q", "r"], "c": [0, 0, 40], "b": [9, 0, 0], "a": 0}).to_csv(
        "new.csv", index=False
    )
    assert run_milmd("info train.csv")["shape"] == [300, 3]
    run_milmd("novelty fit train.csv known.zarr")
    run_milmd("novelty score known.zarr new.csv novel.csv")
    assert pd.read_csv("novel.csv")[["site", "class"]].to_numpy().tolist() == [
        ["p", "'=ore"],
        ["q", "rock"],
        ["r", "unknown"],
    ]
    run_milmd("bags train.csv bags.zarr --positive =ore")
    run_milmd("fit bags.zarr model.zarr -k 1")
    run_milmd("detect model.zarr new.csv found.csv")
    assert pd.read_csv("found.csv")["score"].argmax() == 0


def test_fit_dry_run_reads_no_chunks_and_writes_nothing(run_milmd, fitted_model, tmp_path):
    for chunk in (tmp_path / "bags.zarr/X/c").rglob("0"):
        if chunk.is_file():
            chunk.unlink()
    assert run_milmd("fit bags.zarr other.zarr -k 4 --candidates 100 --dry-run")["combinations"] == 3_921_225
    assert "is missing" in run_milmd("fit bags.zarr other.zarr", expect_error=True)
    assert not list(tmp_path.glob("other*"))


def test_bags_reports_excluded_pixel_count(run_milmd, scene):
    np.save("cube.npy", np.where(np.indices(scene[0].shape)[0] < 5, np.nan, scene[0]))
    assert "250" in " ".join(run_milmd("bags cube.npy targets.tif bags.zarr")["notes"])


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("ingest nothing.tif out.zarr", "does not exist"),
        ("ingest cube.tif bags.zarr --overwrite", "holds a bags store"),
        ("ingest cube.tif out.zarr --drop red", "ranges in nanometres"),
        ("bags cube.tif targets.tif cube.tif --overwrite", "overlaps the input"),
        ("bags cube.tif targets.tif cube.tif out.zarr", "CUBE LABELS"),
        ("bags cube.tif targets.tif out.zarr --positive 7", "7"),
        ("fit bags.zarr model.zarr", "already exists"),
        ("fit model.zarr out.zarr", "a bags store is needed"),
        ("fit bags.zarr out.zarr -k 0", "0 is not in the range"),
        ("fit bags.zarr out.zarr -k 50", "only 40 candidates"),
        ("fit bags.zarr out.zarr --method miace --time-limit 3", "does not apply"),
        ("fit bags.zarr out.zarr --workers 2 --scheduler tcp://127.0.0.1:9", "not both"),
        ("fit bags.zarr out.zarr --scheduler gone.json", "does not exist"),
        ("detect model.zarr targets.tif out.zarr", "expecting 12"),
        ("detect model.zarr cube.tif cube.tif --overwrite", "overlaps the input"),
        ("detect model.zarr cube.tif out.tif --report out.tif", "overlaps"),
        ("detect model.zarr cube.tif out.tif --detections out.xlsx", ".geojson or .csv"),
        ("detect model.zarr cube.tif out.tif --novelty model.zarr", "a novelty model"),
        ("novelty score model.zarr cube.tif out.zarr", "a novelty model"),
        ("evaluate model.zarr targets.tif", "a map store is needed"),
        ("fit", "Missing argument"),
        ("fti", "No such command"),
    ],
)
def test_invalid_input_prints_one_error_line_and_changes_no_file(
    run_milmd, fitted_model, tmp_path, command_line, message
):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert message in run_milmd(command_line, expect_error=True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_demo_detects_targets_and_writes_to_new_directory(run_milmd, tmp_path):
    (tmp_path / "milmd-demo").mkdir()
    result = run_milmd("demo --size 150 --bands 40 --workers 0")
    assert result["detection_auc"] > 0.95 and result["novelty_auc"] > 0.9
    assert (tmp_path / "milmd-demo-2" / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_demo_reaches_expected_auc_on_indian_pines(run_milmd):
    result = run_milmd("demo --scene indian-pines --workers 0")
    assert result["detection_auc"] > 0.95 and result["novelty_auc"] > 0.8


def test_help_loads_no_heavy_library():
    script = "import sys; from milmd_dask.cli import main; main(['fit', '--help']); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "click" in loaded and not {"numpy", "dask", "rich"} & set(loaded)


def test_local_cluster_listens_on_loopback_only():
    with md.local_cluster(1):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = {
            connection.laddr.ip
            for process in processes
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
    assert hosts == {"127.0.0.1"}
