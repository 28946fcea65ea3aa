"""The cloud-optimised GeoTIFF writer, verified with GDAL."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr
from cube_files import NORTH_UP, UTM
from helpers import no_computing
from numpy.testing import assert_array_equal

import milmd_dask as md
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.maps.metadata import read_map_counts
from milmd_dask.io.maps.pyramid import Pyramid

VALIDATOR = "osgeo_utils.samples.validate_cloud_optimized_geotiff"


def make_target_map(shape, dtype="f4"):
    rng = np.random.default_rng(0)
    score = rng.random(shape).astype(dtype)
    score[rng.random(shape) < 0.2] = np.nan
    signature, detected = (
        np.where(np.isnan(score), -1, v) for v in (rng.integers(3, size=shape), score > 0.99)
    )
    layers = {
        "score": (("y", "x"), score),
        "signature": (("y", "x"), signature.astype("i2"), {"names": ["a", "b", "c"]}),
        "detected": (("y", "x"), detected.astype("i1")),
    }
    return xr.Dataset(layers, Grid(shape, UTM, NORTH_UP).to_coords(), {"threshold": 0.99})


def as_band(layer):
    return layer.where(layer != -1).to_numpy()


def compute_block_maxima(band, side):
    padded = np.pad(band, [(0, -length % side) for length in band.shape], constant_values=np.nan)
    return np.fmax.reduce(padded.reshape(len(padded) // side, side, -1, side), axis=(1, 3))


@pytest.mark.parametrize(
    ("shape", "chunks", "levels"),
    [
        ((1, 1), None, 0),
        ((257, 3), 100, 1),
        ((1101, 1031), (90, 700), 3),
        ((5, 8200), None, 6),
        ((4101, 2), 999, 5),
    ],
)
def test_overviews_keep_score_maxima_and_nearest_codes(tmp_path, shape, chunks, levels, monkeypatch):
    monkeypatch.setattr("milmd_dask.io.maps.pyramid._CELL_BYTES", 0)
    layers = make_target_map(shape)
    chunk_sizes = chunks and dict(zip("yx", np.broadcast_to(chunks, 2).tolist(), strict=True))
    md.write_map(layers.chunk(chunk_sizes) if chunk_sizes else layers, tmp_path / "map.tif")
    score, signature, detected = map(as_band, layers.values())
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert_array_equal(raster.read(), [score, signature, detected])
        assert len(raster.overviews(1)) == levels
        assert not levels or raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
    for level in range(levels):
        side = 2 ** (level + 1)
        with rasterio.open(tmp_path / "map.tif", overview_level=level) as raster:
            expected = (
                compute_block_maxima(score, side),
                signature[::side, ::side],
                compute_block_maxima(detected, side),
            )
            assert_array_equal(raster.read(), expected)


@pytest.mark.parametrize("is_bigtiff", [False, True])
@pytest.mark.parametrize(("names", "side"), [(["score"], 530), (["score", "signature"], 530), (["score"], 9)])
def test_geotiff_passes_gdal_cog_validator(tmp_path, is_bigtiff, names, side, monkeypatch):
    if is_bigtiff:
        monkeypatch.setattr("milmd_dask.io.maps.cog._MAX_CLASSIC_TIFF_BYTES", 0)
    layers = make_target_map((side + 70, side), "f8")[names]
    md.write_map(layers, tmp_path / "map.tif")
    assert (tmp_path / "map.tif").read_bytes()[:3] == (b"II+" if is_bigtiff else b"II*")
    xr.testing.assert_equal(md.open_map(tmp_path / "map.tif"), layers)
    command = ["/usr/bin/python3", "-m", VALIDATOR, "--full-check=yes", tmp_path / "map.tif"]
    result = subprocess.run(command, capture_output=True, text=True) if Path(command[0]).exists() else None
    if result is None or "No module named" in result.stderr:
        pytest.skip("the system has no GDAL for Python")
    assert (
        result.returncode == 0
        and "is a valid cloud optimized" in result.stdout
        and "warning" not in result.stdout
    )


def make_class_map(codes):
    classes = np.resize([*codes, 255, -1], (4, 6)).astype("i4")
    attrs = {"names": ["<water>", "forêt\x01"], "codes": codes, "unknown": 255}
    return xr.Dataset({"score": (("y", "x"), np.ones((4, 6), "f4")), "class": (("y", "x"), classes, attrs)})


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_class_geotiff_has_legend_and_colour_table(tmp_path):
    md.write_map(make_class_map([1, 5]), path := tmp_path / "map.tif")
    with rasterio.open(path) as raster:
        assert raster.descriptions == ("class", "score") and raster.tags(1)["CLASS_1"] == "<water>"
        colours = raster.colormap(1)
        assert len({colours[code] for code in (1, 5, 255)}) == 3 and colours[2][3] == 0
    assert list(md.open_map(path)) == ["score", "class"]
    if not shutil.which("gdalinfo"):
        pytest.skip("gdalinfo is not installed")
    categories = json.loads(subprocess.check_output(["gdalinfo", "-json", path]))["bands"][0]["categories"]
    assert [categories[code].strip() for code in (1, 5, 255)] == ["<water>", "forêt", "unknown"]


def test_class_codes_beyond_float32_are_exact(tmp_path):
    md.write_map(layers := make_class_map([-7, 20_240_101]), tmp_path / "map.tif")
    assert_array_equal(md.open_map(tmp_path / "map.tif")["class"], layers["class"])


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_overwriting_geotiff_removes_sidecars(tmp_path):
    md.write_map(make_class_map([1, 5]), tmp_path / "map.tif")
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(tmp_path / "map.tif", "r+") as raster:
        raster.build_overviews([2])
    shutil.copy(tmp_path / "map.tif.ovr", tmp_path / "map.tif.msk")
    md.write_map(np.ones((4, 6)), tmp_path / "map.tif", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["map.tif"]


def test_in_memory_geotiff_needs_no_scheduler(tmp_path):
    with no_computing():
        md.write_map(make_target_map((600, 9)), tmp_path / "map.tif")
    assert md.open_map(tmp_path / "map.tif")["score"].shape == (600, 9)


@pytest.mark.parametrize("name", ["map.tif", "map.zarr"])
@pytest.mark.parametrize("chunks", [None, 200])
def test_write_map_records_score_counts(tmp_path, name, chunks):
    score = (layers := make_target_map((600, 30)))["score"]
    md.write_map(layers.chunk(chunks) if chunks else layers, tmp_path / name)
    assert read_map_counts(tmp_path / name) == [score.notnull().sum(), (score > 0.99).sum()]


@pytest.mark.parametrize("damage", [None, b"", b"not the tiles that were written"])
def test_interrupted_geotiff_rewrites_only_damaged_parts(tmp_path, damage, monkeypatch):
    np.save(tmp_path / "cube.npy", values := np.random.default_rng(0).random((1536, 8, 3), "f4"))
    written_cells = []
    write_part = Pyramid.write_part

    def run_job():
        md.write_map(md.open_cube(tmp_path / "cube.npy", axes="y,x,band").max("band"), tmp_path / "map.tif")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pyramid, "iter_tile_rows", raise_interrupt)
        run_job()
    if damage is not None:
        next(tmp_path.glob("*/*/part-0-1-0")).write_bytes(damage)
    monkeypatch.setattr(
        Pyramid,
        "write_part",
        lambda self, cell, *rest: written_cells.append(cell) or write_part(self, cell, *rest),
    )
    run_job()
    assert written_cells == ([] if damage is None else [(0, 1, 0)])
    assert_array_equal(md.open_map(tmp_path / "map.tif")["score"], values.max(2))
    assert read_map_counts(tmp_path / "map.tif") == [1536 * 8, 0]
