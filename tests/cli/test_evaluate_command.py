"""Evaluation of class maps and clustering of unknown pixels from the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
from material_maps import make_material_map

import milmd_dask as md
from milmd_dask.cli import main

LAND_COVER = np.repeat([1, 2, 5, 8], 10)[:, None].repeat(40, axis=1)  # the model learns 1 and 2


def write_tiff(path, values, left=0):
    bands = np.moveaxis(np.atleast_3d(values), 2, 0)
    georeferencing = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(10, 0, 400_000 + 10 * left, 0, -10, 5_800_000),
    }
    with rasterio.open(path, "w", "GTiff", *bands.shape[::-1], dtype=bands.dtype, **georeferencing) as raster:
        raster.write(bands)


@pytest.fixture
def run_milmd(tmp_path, monkeypatch, capsys):
    """Write two tiles, labels and a model, and return a command runner that returns stdout."""
    monkeypatch.chdir(tmp_path)
    cube = (1 + np.eye(9)[LAND_COVER] + np.random.default_rng(0).normal(0, 0.02, (40, 40, 9))).astype("f4")
    Path("tiles").mkdir()
    for left in (0, 20):
        write_tiff(f"tiles/tile{left}.tif", cube[:, left : left + 20], left)
    write_tiff("labels.tif", LAND_COVER.astype("u1"))
    model = md.KNFST(false_alarm_rate=0.01).fit(*md.class_samples(cube, LAND_COVER, classes=[1, 2]))
    model.save("known.zarr")

    def run(command_line):
        main(command_line.split())
        return capsys.readouterr().out

    return run


def test_evaluate_uses_class_metrics_for_class_maps_by_default(run_milmd, capsys):
    run_milmd("novelty score known.zarr tiles maps")
    summary = json.loads(
        run_milmd("evaluate maps labels.tif --confusion c.csv --report r.html --cube tiles --json")
    )
    assert summary["maps"] == 2 and summary["accuracy"] > 0.95 and "auc" not in summary
    assert summary["confusion"]["unknown"] == {"1": 0, "2": 0, "unknown": 800}
    assert sum(row["area_m2"] for row in summary["classes"].values()) == pytest.approx(160_000)
    assert pd.read_csv("c.csv", index_col=0).to_dict("index") == summary["confusion"]
    assert "Land cover" in Path("r.html").read_text("utf-8")
    assert run_milmd("evaluate maps/*0.tif labels.tif").splitlines()[-1].split() == [
        "unknown",
        "0",
        "0",
        "800",
    ]
    assert json.loads(run_milmd("evaluate maps labels.tif --positive 5,8 --json"))["auc"] == 1
    assert json.loads(run_milmd("evaluate labels.tif labels.tif --as-classes --json"))["accuracy"] == 1
    assert json.loads(run_milmd("info maps/tile0.tif --json"))["class_codes"] == [
        "1: 1",
        "2: 2",
        "255: unknown",
    ]
    for command_line, message in [
        ("evaluate maps labels.tif --roc roc.csv", "--positive"),
        ("evaluate tiles labels.tif", "no map in"),
        ("evaluate maps labels.tif --report s.html --cube tiles/tile0.tif", "tile20"),
    ]:
        with pytest.raises(SystemExit):
            run_milmd(command_line)
        assert message in capsys.readouterr().err


def test_areas_writes_table_and_polygons_of_every_class(run_milmd):
    run_milmd("novelty score known.zarr tiles maps")
    run_milmd("areas maps --table areas.csv --objects polygons.csv")
    areas = pd.read_csv("areas.csv", index_col="class")["area_m2"]
    assert areas.index.tolist() == ["1", "2", "unknown"] and areas.sum() == pytest.approx(160_000)
    assert pd.read_csv("polygons.csv").groupby("class")["area"].sum().tolist() == pytest.approx(list(areas))


def test_evaluate_and_areas_name_materials(tmp_path, monkeypatch, capsys):
    def run_json(command_line):
        main([*command_line.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    md.write_map(make_material_map(np.eye(9)[LAND_COVER, 1:3], ["roof", "tree"]), "map.zarr")
    classes = np.repeat(["roof", "tree", "soil", "water"], 10)
    pd.DataFrame({"row": range(40), "column": 3, "class": classes}).to_csv("points.csv", index=False)
    assert run_json("evaluate map.zarr points.csv")["confusion"]["other"] == {
        "roof": 0,
        "tree": 0,
        "other": 20,
    }
    summary = run_json("evaluate map.zarr points.csv --positive tree")
    assert (summary["auc"], summary["target_classes"]) == (1, ["tree"])
    assert summary["background_classes"] == ["roof", "soil", "water"]
    for command_line in (
        "evaluate map.zarr points.csv --random-sample",
        "areas map.zarr --sample points.csv",
    ):
        roof = run_json(command_line)["classes"]["roof"]
        assert roof["lower_m2"] < roof["estimated_m2"] == 1600 < roof["upper_m2"]


def test_detect_totals_common_materials_by_name(run_milmd):
    points = {"row": np.repeat([4, 14], 6), "column": np.tile(np.arange(4, 40, 6), 2)}
    pd.DataFrame(points | {"class": np.repeat(["roof", "tree"], 6)}).to_csv("points.csv", index=False)
    write_tiff("scene.tif", np.hstack([md.open_cube(f"tiles/tile{left}.tif") for left in (0, 20)]))
    run_milmd("fit scene.tif points.csv model.zarr --radius 15")
    summary = json.loads(run_milmd("detect model.zarr scene.tif map.tif --objects objects.csv --json"))
    areas = {name: row["area_m2"] for name, row in summary["objects_by_material"].items()}
    assert areas == pytest.approx({"roof": 40_000, "tree": 40_000}, rel=0.1)
    assert summary["notes"] == []


def test_novelty_score_clusters_unknown_pixels_and_matches_library(run_milmd):
    spectra = {"band": range(9), "tarp": 1 + np.eye(9)[5], "paint": 1 + np.eye(9)[8], "oak": 1 + np.eye(9)[1]}
    pd.DataFrame(spectra).to_csv("lab.csv", index=False)
    output_options = "--min-pixels 20 --library lab.csv --objects all.csv --spectra means.csv --report r.html"
    kinds = json.loads(
        run_milmd(f"novelty score known.zarr tiles maps --kinds auto {output_options} --json")
    )["kinds"]
    assert {"tarp", "paint"} == {kind["match_1"] for kind in kinds.values()}
    assert [kind["objects"] for kind in kinds.values()] == [1, 1]
    assert sorted(pd.read_csv("all.csv")["kind"]) == list(kinds)
    assert md.read_spectra("means.csv")["spectrum"].data.tolist() == [*kinds, "object 1", "object 2"]
    assert "Kinds of unknown" in Path("r.html").read_text("utf-8")


def test_info_describes_campaign_directories_and_objects(run_milmd):
    n_objects = json.loads(run_milmd("novelty score known.zarr tiles maps --objects all.gpkg --json"))[
        "objects"
    ]
    tiles, maps, objects = (
        json.loads(run_milmd(f"info {path} --json")) for path in ("tiles", "maps", "all.gpkg")
    )
    assert (tiles["kind"], maps["kind"], objects["kind"]) == ("scenes", "maps", "shapes")
    assert tiles["names"] == maps["names"] == ["tile0", "tile20"]
    assert (objects["count"], objects["crs"]) == (n_objects, "EPSG:32633") and "area" in objects["fields"]


def test_evaluate_report_omits_input_directories(run_milmd, tmp_path):
    run_milmd("novelty score known.zarr tiles maps")
    run_milmd(f"evaluate {tmp_path}/maps/tile0.tif {tmp_path}/labels.tif --report page.html")
    page = Path("page.html").read_text("utf-8")
    assert "tile0.tif" in page and "labels.tif" in page and tmp_path.name not in page
