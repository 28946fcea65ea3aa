"""Multi-scene jobs by command and in Python: joined objects, skipped outputs and failed scenes."""

import json
import os
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from cube_files import write_emit, write_envi

import milmd_dask as md
from milmd_dask.cli import main
from milmd_dask.io.cubes.scenes import derive_scene_names
from milmd_dask.io.geo.tiff_tiles import UncompressedTiff
from milmd_dask.pipeline import scene_mapping

pytestmark = pytest.mark.filterwarnings("default::milmd_dask.errors.DataWarning")

TILES = {f"tile{number}": (30 * (number // 2), 30 * (number % 2)) for number in range(4)}
WAVELENGTHS = np.arange(12) * 40.0 + 450


def write_image(path, values, top=0, left=0, wavelengths=WAVELENGTHS):
    height, width, count = np.atleast_3d(values).shape
    transform = rasterio.Affine(30, 0, 400_000 + 30 * left, 0, -30, 5_800_000 - 30 * top)
    shape = {"height": height, "width": width, "count": count, "dtype": values.dtype}
    Path(path).parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", driver="GTiff", crs="EPSG:32633", transform=transform, **shape) as raster:
        raster.write(np.moveaxis(np.atleast_3d(values), 2, 0))
        for band, wavelength in enumerate(wavelengths if count > 1 else (), 1):
            raster.update_tags(band, wavelength=wavelength, wavelength_units="Nanometers")


def write_inputs():
    """Write a mosaic and its 4 tiles, with a 16-pixel target at the centre and a 6-pixel one in tile0."""
    cube = np.random.default_rng(0).normal(3000, 100, (60, 60, 12)).astype(np.int16)
    cube[28:32, 28:32, 8] += 2500
    cube[5:7, 10:13, 8] += 2500
    write_image("mosaic.tif", cube)
    for name, (top, left) in TILES.items():
        write_image(f"tiles/{name}.tif", cube[top : top + 30, left : left + 30], top, left)
    opened = md.open_cube("mosaic.tif").compute()
    spectra = opened[[29, 50], 29].rename(y="spectrum").assign_coords(spectrum=["patch", "ground"])
    md.write_spectra(spectra, "library.csv")
    md.ACE(spectra[:1]).fit(opened[35:]).save("model.zarr")
    return cube


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("template")):
        return directory, write_inputs()


@pytest.fixture
def cube(template, tmp_path, monkeypatch):
    """Copy the inputs to the working directory, and return the mosaic's values."""
    directory, values = template
    monkeypatch.chdir(shutil.copytree(directory, tmp_path, dirs_exist_ok=True))
    return values.copy()


@pytest.fixture
def run_milmd(capsys):
    """Return a function that runs a command and returns its JSON, exit status and stderr."""

    def run(command_line):
        status = 0
        try:
            main([*command_line.split(), "--json"])
        except SystemExit as exit_info:
            status = exit_info.code
        captured = capsys.readouterr()
        return json.loads(captured.out or "{}") | {"status": status, "stderr": captured.err}

    return run


@pytest.fixture(params=["loaded in a task", "blockwise in a task", "region tasks"])
def execution_path(request, monkeypatch):
    if request.param == "blockwise in a task":
        monkeypatch.setattr(scene_mapping, "SMALL_SCENE_BYTES", 0)
    if request.param == "region tasks":
        monkeypatch.setattr("milmd_dask.pipeline.campaign.SMALL_SCENE_BYTES", 0)
        monkeypatch.setattr("milmd_dask.pipeline.campaign.REGION_BYTES", 0)


def get_modification_times(pattern):
    return {path.name: path.stat().st_mtime_ns for path in Path().glob(pattern)}


@pytest.mark.usefixtures("execution_path")
def test_detect_on_tiles_matches_maps_and_objects_of_mosaic(cube, run_milmd):
    options = "--threshold 0.9 --min-pixels 5 --library library.csv"
    mosaic_result = run_milmd(f"detect model.zarr mosaic.tif map.tif --objects whole.csv {options}")
    output_options = "--objects all.csv --spectra spectra.csv --detections peaks.csv"
    tiled_result = run_milmd(f"detect model.zarr tiles maps {output_options} {options}")
    assert (tiled_result["scenes"], tiled_result["objects"], tiled_result["area_m2"]) == (4, 2, 22 * 900)
    assert tiled_result["above_threshold"] == mosaic_result["above_threshold"] >= 22
    objects = pd.read_csv("all.csv")
    expected = pd.read_csv("whole.csv")
    shared_columns = objects.columns.drop(["scene", "row", "column", "WKT"])
    assert shapely.equals(shapely.from_wkt(objects["WKT"]), shapely.from_wkt(expected["WKT"])).all()
    pd.testing.assert_frame_equal(objects[shared_columns], expected[shared_columns], rtol=1e-4, atol=0.05)
    assert objects.set_index("pixels")["scene"][6] == "tile0"
    assert set(objects["match_1"]) == {"patch"}
    largest = md.read_spectra("spectra.csv")[objects["pixels"].argmax()]
    np.testing.assert_allclose(largest, cube[28:32, 28:32].mean(axis=(0, 1)), rtol=1e-6)
    peaks = pd.read_csv("peaks.csv")
    assert set(peaks["scene"]) == set(TILES)
    assert peaks["score"].is_monotonic_decreasing
    last = md.open_map("maps/tile3.tif")
    np.testing.assert_allclose(last["score"], md.open_map("map.tif")["score"][30:, 30:], atol=1e-5)
    np.testing.assert_array_equal(last["detected"], last["score"] > 0.9)


@pytest.mark.usefixtures("cube", "execution_path")
def test_rerun_writes_only_missing_outputs(run_milmd):
    command_line = "anomalies tiles tiles/maps --objects tiles/all.gpkg --spectra spectra.csv"
    first = run_milmd(command_line)
    initial_times = get_modification_times("tiles/maps/*.tif")
    second = run_milmd(command_line)
    assert (second["status"], second["above_threshold"]) == (0, first["above_threshold"])
    assert "Already up to date" in second["stderr"]
    assert get_modification_times("tiles/maps/*.tif") == initial_times
    for path in ("tiles/all.gpkg", "tiles/maps/tile1.tif", "spectra.csv"):
        Path(path).unlink()
    assert run_milmd(command_line)["objects"] == first["objects"]
    assert [
        name
        for name, modified in get_modification_times("tiles/maps/*.tif").items()
        if modified != initial_times[name]
    ] == ["tile1.tif"]


def test_changed_scene_or_setting_invalidates_maps(cube, run_milmd):
    run_milmd("detect model.zarr tiles maps")
    initial_times = get_modification_times("maps/*.tif")
    for other in ("model.zarr tiles maps --threshold 0.5", "library.csv tiles maps"):
        assert "--overwrite" in run_milmd(f"detect {other}")["stderr"]
    write_image("tiles/tile2.tif", cube[:30, :30], 30, 0)
    assert "tile2.tif already exists" in run_milmd("detect model.zarr tiles maps")["stderr"]
    assert run_milmd("detect model.zarr tiles maps --overwrite")["status"] == 0
    assert [
        name
        for name, modified in get_modification_times("maps/*.tif").items()
        if modified != initial_times[name]
    ] == ["tile2.tif"]


@pytest.mark.usefixtures("execution_path")
def test_detect_reports_failed_scenes_and_maps_the_others(cube, run_milmd):
    shutil.copy("tiles/tile1.tif", "whole.tif")
    os.truncate("tiles/tile1.tif", 9000)
    write_image("tiles/other.tif", cube[:9, :9, :5], wavelengths=WAVELENGTHS[:5])
    command_line = "detect model.zarr tiles maps --objects all.csv --threshold 0.9 --min-pixels 3"
    result = run_milmd(command_line)
    assert (result["status"], result["scenes"], result["failed"]) == (1, 3, ["other", "tile1"])
    assert all(text in result["stderr"] for text in ("'tile1' failed", "'other' failed", "2 of 5 scenes"))
    assert sorted(get_modification_times("maps/*.tif")) == ["tile0.tif", "tile2.tif", "tile3.tif"]
    assert pd.read_csv("all.csv")["pixels"].max() == 12
    shutil.copy("whole.tif", "tiles/tile1.tif")
    Path("tiles/other.tif").unlink()
    assert run_milmd(command_line)["status"] == 0
    assert pd.read_csv("all.csv")["pixels"].max() == 16


@pytest.mark.usefixtures("cube")
def test_run_without_objects_removes_stale_spectra(run_milmd):
    command_line = "anomalies tiles maps --objects all.csv --spectra mean.sli --report page.html --overwrite"
    assert run_milmd(command_line)["objects"]
    assert run_milmd(f"{command_line} --min-pixels 900")["objects"] == 0
    assert not get_modification_times("mean.*")


@pytest.mark.usefixtures("cube")
@pytest.mark.parametrize("job_arguments", ["tiles maps --shard {}/5", "tiles/tile{}.tif maps/"])
def test_job_array_ends_with_objects_of_single_run(run_milmd, job_arguments):
    run_milmd("detect model.zarr tiles reference --threshold 0.9 --objects expected.csv")
    for index in range(5 if "shard" in job_arguments else 4):
        assert run_milmd(f"detect model.zarr {job_arguments.format(index)} --threshold 0.9")["notes"] == []
    initial_times = get_modification_times("maps/*.tif")
    result = run_milmd("detect model.zarr tiles maps --threshold 0.9 --objects all.csv")
    assert (result["status"], result["notes"]) == (0, [])
    assert len(initial_times) == 4 and get_modification_times("maps/*.tif") == initial_times
    pd.testing.assert_frame_equal(pd.read_csv("all.csv"), pd.read_csv("expected.csv"))
    assert pd.read_csv("all.csv")["pixels"].max() == 16  # the object that spans all four tiles


def test_map_of_envi_header_is_up_to_date_for_its_binary(cube, run_milmd, tmp_path):
    Path("lines").mkdir()
    write_envi(tmp_path / "lines", cube)
    run_milmd("anomalies lines/scene.hdr maps/ --global")
    assert "Already up to date" in run_milmd("anomalies lines maps --global")["stderr"]


@pytest.mark.parametrize("change", ["model", "name", "removal"])
def test_stale_map_is_reported(cube, run_milmd, change):
    run_milmd("anomalies tiles maps --global")
    arguments = "tiles maps --global"
    if change == "model":
        arguments = "tiles/tile[123].tif maps --overwrite"
    elif change == "name":
        write_image("more/tile0.tif", cube[:30, :30], 90, 0)
        arguments = f"more {arguments}"
    else:
        Path("tiles/tile0.tif").unlink()
    (note,) = run_milmd(f"anomalies {arguments}")["notes"]
    assert "stale maps" in note and "'tile0.tif'." in note
    if change != "removal":
        write_image("labels.tif", (cube[..., 8] > 4500).astype(np.uint8))
        result = run_milmd("evaluate maps labels.tif")
        assert result["status"] == 1 and "'tile0.tif'" in result["stderr"] and "stale" in result["stderr"]


def test_scene_warning_lists_scene_names(cube, run_milmd):
    for name in ("flat1", "flat2"):
        write_image(f"tiles/{name}.tif", np.where(np.arange(12) == 3, np.int16(7), cube[:30, :30]))
    (note,) = run_milmd("anomalies tiles maps --global")["notes"]
    assert note.startswith("Scenes 'flat1', 'flat2': The background spans 11 of 12")


def test_similar_scene_warnings_are_merged(cube, run_milmd):
    for count in range(1, 6):
        with_nodata = cube[:30, :30].astype(np.float32)
        with_nodata[5, 5 : 5 + count] = np.nan
        write_image(f"holed/{count}.tif", with_nodata)
    (note,) = run_milmd("anomalies holed maps")["notes"]
    assert note.startswith("Scene '1': Left out 1 ")
    assert note.endswith("Likewise '2', '3', '4', '5'.")


@pytest.mark.usefixtures("execution_path")
@pytest.mark.parametrize("extra_options", ["", "--spectra mean.csv"])
def test_swath_objects_are_georeferenced(cube, run_milmd, extra_options):
    lon, lat = write_emit("swath.nc", cube[:20, :20, 4:9].astype("f4"))
    write_emit("plain.nc", cube[40:, 40:, 4:9].astype("f4"))
    run_milmd(f"anomalies swath.nc plain.nc maps --objects all.csv --threshold 8 {extra_options}")
    (swath_object,) = pd.read_csv("all.csv").itertuples()
    assert (swath_object.scene, swath_object.pixels) == ("swath", 6)
    assert (swath_object.x, swath_object.y) == pytest.approx(
        (lon[5:7, 10:13].mean(), lat[5:7, 10:13].mean()), abs=1e-6
    )
    if extra_options:
        assert md.read_spectra("mean.csv")[0, -1] == pytest.approx(cube[5:7, 10:13, 8].mean())


def test_novelty_score_accepts_glob_and_writes_one_report(cube, run_milmd):
    md.KNFST().fit(cube[40:, :10].reshape(-1, 12)).save("known.zarr")
    result = run_milmd(
        "novelty score known.zarr tiles/tile[01].tif maps --format zarr --objects new.csv --report r.html"
    )
    assert (result["status"], result["scenes"]) == (0, 2)
    assert pd.read_csv("new.csv")["class"][0] == "unknown"
    assert md.open_map("maps/tile1.zarr")["score"].shape == (30, 30)
    assert "tile0" in Path("r.html").read_text()


@pytest.mark.usefixtures("cube")
def test_anomalies_applies_shared_background_to_all_scenes(run_milmd):
    (model := md.RX(window=None).fit(md.open_cube("mosaic.tif"))).save("rx.zarr")
    run_milmd("anomalies tiles fitted --global --background mosaic.tif")
    run_milmd("anomalies tiles/tile0.tif stored/ --model rx.zarr")
    expected = model.map(md.open_cube("tiles/tile0.tif"))["score"]
    for directory in ("fitted", "stored"):
        np.testing.assert_allclose(md.open_map(f"{directory}/tile0.tif")["score"], expected, rtol=1e-5)


@pytest.mark.usefixtures("cube")
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("anomalies tiles map.tif", "need an output directory"),
        ("anomalies tiles tiles", "overlaps the input"),
        ("anomalies tiles/*.hdr maps", "no cube"),
        ("anomalies tiles maps --shard 2/2", "INDEX < COUNT"),
        ("anomalies tiles maps --shard 0/2 --objects all.csv", "without --shard"),
        ("anomalies tiles maps --window 4", "must be odd"),
        ("anomalies tiles maps --library library.csv", "without --objects"),
        (
            "anomalies tiles maps --objects library.csv --library library.csv --overwrite",
            "overlaps the input",
        ),
        ("anomalies tiles maps --objects all.shp", ".gpkg"),
        ("anomalies tiles maps --model model.zarr", "an RX model"),
        ("detect model.zarr tiles maps --threshold 1 --false-alarm-rate 0.1", "with --threshold"),
        ("detect model.zarr tiles maps --threshold nan", "threshold"),
        ("detect model.zarr tiles maps --threshold 1e200", "from -1e+30 to 1e+30"),
    ],
)
def test_invalid_arguments_fail_before_writing_maps(run_milmd, command_line, message):
    result = run_milmd(command_line)
    assert result["status"]
    assert message in result["stderr"]
    assert len(result["stderr"].splitlines()) == 1
    assert not Path("maps").exists()


def test_map_scenes_on_cluster_reports_failures_and_skips_current_maps(cube, client):
    Path("tiles/empty.tif").touch()
    model = md.load("model.zarr")
    with pytest.warns(md.DataWarning, match="'empty' failed"):
        campaign = md.map_scenes(model, "tiles", "maps", threshold=0.9)
        objects = md.find_objects(campaign.maps, min_pixels=5, cubes=campaign.cubes)
    assert (list(campaign.maps), list(campaign.failures)) == (list(TILES), ["empty"])
    assert sum(campaign.flagged.values()) == (model.decision_function(cube) > 0.9).sum()
    assert sorted(objects["pixels"]) == [6, 16]
    initial_times = get_modification_times("maps/*.tif")
    md.map_scenes(model, "tiles/tile*", "maps", threshold=0.9)
    assert get_modification_times("maps/*.tif") == initial_times


def test_list_scenes_excludes_sidecars_and_milmd_outputs(cube):
    md.map_scenes(md.RX(), "tiles/tile0.tif", "maps")
    shutil.copy("maps/tile0.tif", "tiles/map.tif")
    shutil.copytree("model.zarr", "tiles/model.zarr")
    md.ingest("mosaic.tif", "tiles/store.zarr")
    md.write_spectra(md.read_spectra("library.csv"), "tiles/library.sli")
    write_image("tiles/labels.tif", np.ones((30, 30), np.uint8))
    for name in ("X-SPECTRAL_IMAGE.TIF", "X-QL_PIXELMASK.TIF"):
        write_image(f"tiles/product/{name}", cube)
    Path("tiles/line.hdr").write_text("ENVI\nsamples = 1\nlines = 1\nbands = 8\ndata type = 1\n")
    for name in (
        "line",
        "tile0.tif.aux.xml",
        "tile0.tif.ovr",
        "._tile0.tif",
        "README",
        "product/X-METADATA.XML",
    ):
        Path("tiles", name).write_bytes(bytes(8))
    expected = ["line", "X-SPECTRAL_IMAGE", "store", *TILES]
    for sources in ("tiles", "tiles/*", [path for path in Path("tiles").iterdir() if path.name != "README"]):
        with pytest.warns(md.DataWarning, match="'labels.tif'"):
            assert sorted(derive_scene_names(md.list_scenes(sources))) == sorted(expected)


def test_scene_names_are_unique_for_equal_file_names():
    paths = ["/a/north/line.img", "/a/south/line.img", "/a/tile.tif", "/a/TILE.img", "/a/other.tif"]
    assert derive_scene_names(paths) == ["north_line", "south_line", "tile_tif", "TILE_img", "other"]


def test_detect_report_omits_input_directories(cube, run_milmd, tmp_path):
    run_milmd(f"detect {tmp_path}/model.zarr {tmp_path}/mosaic.tif map.tif --report page.html")
    page = Path("page.html").read_text()
    assert "model.zarr" in page and tmp_path.name not in page


@pytest.mark.usefixtures("cube")
def test_tiles_are_read_once_for_objects_peaks_and_imagery(run_milmd, monkeypatch):
    def record_read(tiff, window):
        reads.append(Path(tiff.location).stem)
        return read(tiff, window)

    reads = []
    read = UncompressedTiff.__getitem__
    monkeypatch.setattr(UncompressedTiff, "__getitem__", record_read)
    options = "--threshold 0.9 --objects all.csv --library library.csv --detections peaks.csv --report a.html"
    assert run_milmd(f"detect model.zarr tiles maps --min-pixels 7 {options}")["objects"] == 1
    (card_scene,) = pd.read_csv("all.csv")["scene"]
    assert sorted(name for name in reads if name != card_scene) == sorted(TILES.keys() - {card_scene})
    maps, cubes = ({name: f"{directory}/{name}.tif" for name in TILES} for directory in ("maps", "tiles"))
    md.write_report(maps, "b.html", cube=cubes, objects=md.find_objects(maps, min_pixels=7))
    images, expected = (
        re.findall(r"data:image/[^\"]+", Path(name).read_text()) for name in ("a.html", "b.html")
    )
    assert images == expected != []
