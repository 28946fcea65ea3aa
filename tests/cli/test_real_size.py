"""Every command and option on one large lazy scene, with each command run twice.

The scene has several chunks, over 2,048 columns, over 1,024 rows and over 2**21 pixels, which exceeds every
size threshold that selects a code path. It has few bands to keep the test fast.
"""

import json
import re
import shlex
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.transform

import milmd_dask as md
from milmd_dask import cli

pytestmark = pytest.mark.filterwarnings("default::milmd_dask.errors.DataWarning")

SHAPE = (1030, 2060)
BANDS = 10
GEOREFERENCING = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 400_000, 0, -2, 5_800_000)}
TARGETS = [(row, column) for row in range(10, SHAPE[0], 125) for column in range(22, SHAPE[1], 250)]

COMMANDS = [
    "ingest scene.npy plain.zarr --axes y,x,band --nodata 0",
    "ingest scene.tif cube.zarr --drop 890-910 --mask mask.tif",
    "info cube.zarr",
    "bags cube.zarr targets.tif tiles.zarr --by tile --tile 8 --positive 1 --negative 0 --guard 1",
    "bags cube.zarr points.gpkg bags.zarr --by region --radius 5 --field name --layer points",
    "fit bags.zarr model.zarr --n-targets 1 --n-candidates 8 --alpha 0.2 --time-limit 100 --refine none",
    "fit bags.zarr unused.zarr --dry-run --plain",
    "fit tiles.zarr miace.zarr --method miace --detector smf --background cube.zarr --false-alarm-rate 0.001",
    "fit scene.tif points.gpkg direct.zarr --radius 5 --n-targets 1 --max-background-pixels 20000",
    "detect direct.zarr scene.tif aligned/ --align --shard 0/1",
    "export model.zarr spectra.csv",
    "bags scene.tif points.gpkg whole.zarr --radius 5",
    "search candidates.npy whole.zarr ranking.csv --n-targets 2 --alpha 0 --lam 0.5 --top 3 --time-limit 100 "
    "--values values.zarr",
    "novelty fit cube.zarr fields.tif known.zarr --classes 1,2 --max-samples 150 --kernel rbf --ridge 0.02",
    "novelty fit cube.zarr targets.tif one.zarr --one-class --artificial-class --max-samples 150 "
    "--gamma 1e-6 --memory-budget 1GB --local-size 600",
    "detect model.zarr cube.zarr map.tif --false-alarm-rate 1e-5 --detections peaks.geojson --limit 500 "
    "--separation 4 --objects objects.gpkg --min-pixels 4 --library spectra.csv --spectra found.sli "
    "--report report.html --title Panels",
    "detect miace.zarr cube.zarr adapted.zarr --adapt --novelty known.zarr",
    "detect spectra.csv cube.zarr maps/ --format zarr --spectrum 'signature 1' --spectra-scale 1",
    "anomalies cube.zarr local.tif --window 5 --components 3 --false-alarm-rate 1e-4 --objects odd.csv",
    "anomalies cube.zarr global.zarr --global --background cube.zarr",
    "anomalies cube.zarr stored.zarr --model rx.zarr --threshold 50",
    "novelty score known.zarr cube.zarr classes.tif --precision float32 --false-alarm-rate 0.01 --kinds 2 "
    "--no-context --min-pixels 4 --objects unknown.geojson --report unknown.html",
    "evaluate map.tif targets.tif --positive 1 --roc roc.csv --report checked.html --cube cube.zarr",
    "evaluate adapted.zarr points.gpkg --crs EPSG:32633 --halo 6 --per m2 --pixel-area 4",
    "evaluate classes.tif fields.tif --as-classes --confusion confusion.csv --report classes.html",
    "areas classes.tif --table areas.csv",
]
# Options for tables, class libraries, multi-array files, check points and the scheduler.
OPTIONS_TESTED_ELSEWHERE = {
    "--class-column",
    "--colors",
    "--sample",
    "--random-sample",
    "--label",
    "--bag",
    "--ignore",
    "--header",
    "--comments",
    "--variable",
    "--scheduler",
    "--workers",
    "--memory-limit",
}


def write_raster(path, values):
    values = np.atleast_3d(values)
    profile = {"height": SHAPE[0], "width": SHAPE[1], "count": values.shape[2], "dtype": values.dtype}
    with rasterio.open(path, "w", tiled=True, **profile, **GEOREFERENCING) as raster:
        raster.write(np.moveaxis(values, 2, 0))
        if values.shape[2] > 1:
            raster.descriptions = [f"{400 + 100 * band} nm" for band in range(BANDS)]


@pytest.fixture
def scene(tmp_path, monkeypatch):
    """Write a scene with two classes and 4 x 4 targets, some of which cross tile edges."""
    pyogrio = pytest.importorskip("pyogrio")
    shapely = pytest.importorskip("shapely")
    monkeypatch.chdir(tmp_path)
    cube = np.random.default_rng(0).integers(2800, 3200, (*SHAPE, BANDS), np.int16)
    fields = np.ones(SHAPE, np.uint8)
    targets = np.zeros(SHAPE, np.uint8)
    mask = np.ones(SHAPE, np.uint8)
    fields[:, 1100:] = 2
    mask[-5:] = 0
    cube[:, 1100:, :3] += 900
    for row, column in TARGETS:
        targets[row : row + 4, column : column + 4] = 1
    cube[targets == 1, 8] += 4000
    np.save("scene.npy", cube)
    np.save("candidates.npy", cube[0, :6])
    for name, values in {
        "scene": cube,
        "fields": fields * (1 - targets),
        "targets": targets,
        "mask": mask,
    }.items():
        write_raster(f"{name}.tif", values)
    points = shapely.to_wkb(
        shapely.points(*rasterio.transform.xy(GEOREFERENCING["transform"], *(np.transpose(TARGETS) + 2)))
    )
    names = [np.full(len(TARGETS), "panel", object)]
    pyogrio.raw.write(
        "points.gpkg", points, names, ["name"], geometry_type="Point", crs=GEOREFERENCING["crs"]
    )
    md.RX(window=None).fit(md.open_cube("scene.tif", drop=[(890, 910)])[:100]).save("rx.zarr")


def get_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}


def test_commands_run_on_large_lazy_scene_and_skip_when_repeated(scene, capsys):
    summaries = {}
    for command_line in COMMANDS:
        before = get_modification_times()
        cli.main(
            [
                *shlex.split(command_line),
                "--json",
                *([] if command_line.startswith("info") else ["--overwrite"]),
            ]
        )
        summaries[" ".join(command_line.split()[:2])] = json.loads(capsys.readouterr().out)
        if (after := get_modification_times()) != before:
            cli.main(shlex.split(command_line))
            assert "Already up to date" in capsys.readouterr().err and get_modification_times() == after, (
                command_line
            )
    assert md.open_cube("cube.zarr").data.npartitions > 2
    assert (
        summaries["evaluate map.tif"]["auc"] > 0.999 and summaries["evaluate classes.tif"]["accuracy"] > 0.9
    )
    assert summaries["detect model.zarr"]["no_data"] == 5 * SHAPE[1]
    object_count = pytest.importorskip("pyogrio").read_info("objects.gpkg")["features"]
    assert object_count == len(TARGETS) <= len(pd.read_csv("odd.csv"))
    assert all(path.stat().st_size < 5e6 for path in Path().glob("*.html"))


def test_command_list_covers_every_option():
    def list_options(command):
        if isinstance(command, click.Group):
            return [option for subcommand in command.commands.values() for option in list_options(subcommand)]
        return [param.opts for param in command.params if isinstance(param, click.Option)]

    used = {*re.findall(r"--[\w-]+", " ".join(COMMANDS)), "--json", "--overwrite", *OPTIONS_TESTED_ELSEWHERE}
    commands = [cli.milmd.commands[name] for name in {command_line.split()[0] for command_line in COMMANDS}]
    assert not [names for command in commands for names in list_options(command) if used.isdisjoint(names)]
