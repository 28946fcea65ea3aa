"""Writing and opening maps as Zarr stores and GeoTIFFs."""

import json

import dask.array as da
import numpy as np
import pytest
import rasterio
import xarray as xr
from cube_files import EMIT_GEOTRANSFORM, NORTH_UP, ROTATED, UTM, make_values, write_emit, write_tiff
from numpy.testing import assert_allclose, assert_array_equal

from milmd_dask.data.inputs import as_pixels
from milmd_dask.errors import DataWarning, InputError, StoreError
from milmd_dask.io.cubes.open import ingest, open_cube
from milmd_dask.io.geo.grid import Grid, get_grid
from milmd_dask.io.maps.map_io import open_map, write_map
from milmd_dask.postprocessing.peaks import find_detections

parametrize_formats = pytest.mark.parametrize("name", ["map.zarr", "map.tif"])


def make_map(transform=NORTH_UP, shape=(7, 9)):
    score = np.random.default_rng(0).random(shape, "f4")
    score[1, 2] = np.nan
    codes = np.where(np.isnan(score), -1, score > 0.5).astype("i2")
    data = {"score": (("y", "x"), score), "signature": (("y", "x"), codes, {"names": ["<b>", "=A1"]})}
    return xr.Dataset(data, Grid(shape, UTM, transform).to_coords(), {"settings": {"alpha": 0.1, "by": "é"}})


@parametrize_formats
@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED])
@pytest.mark.parametrize("chunks", [None, {"y": (3, 1, 3), "x": 4}])
def test_map_round_trips(tmp_path, name, transform, chunks):
    written = make_map(transform)
    write_map(written.chunk(chunks) if chunks else written, tmp_path / name)
    read = open_map(tmp_path / name)
    xr.testing.assert_equal(read, written)
    assert read.score.chunks and (read.score.dtype, read.signature.dtype) == ("f4", "i2")
    assert (read.attrs, read.signature.names) == (written.attrs, ["<b>", "=A1"])
    assert get_grid(read) == get_grid(written)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_gdal_reads_multi_tile_geotiff(tmp_path):
    written = make_map(ROTATED, (300, 520))
    write_map(written[["signature", "score"]].chunk(170).transpose("x", "y"), tmp_path / "map.TIFF")
    with rasterio.open(tmp_path / "map.TIFF") as raster:
        assert_array_equal(raster.read(), [written.score, written.signature.where(written.signature >= 0)])
        assert (raster.transform[:6], raster.crs.to_epsg()) == (ROTATED, 32633)
        assert raster.descriptions == ("score", "signature") and np.isnan(raster.nodata)
        assert raster.profile["tiled"] and raster.profile["compress"] == "deflate"


@pytest.mark.parametrize("shape", [(6,), (6, 4), (6, 4, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("convert", [np.asarray, da.from_array, xr.DataArray])
def test_xarray_reads_map_store_of_any_shape(tmp_path, shape, convert):
    write_map(convert(make_values("f8", shape)), tmp_path / "map.zarr")
    assert_array_equal(xr.open_zarr(tmp_path / "map.zarr")["score"], make_values("f8", shape))


@parametrize_formats
def test_per_signature_scores_round_trip(tmp_path, name):
    scores = xr.DataArray(
        make_values("f8", (7, 9, 2)) / 7, {"signature": ["a", "b"]}, ("y", "x", "signature")
    )
    write_map(scores.chunk(4), tmp_path / name)
    read = open_map(tmp_path / name).score
    assert_array_equal(read, scores)
    assert read.dims == scores.dims and list(read.signature) == ["a", "b"]


@parametrize_formats
@pytest.mark.parametrize("on_cluster", [False, True])
def test_write_map_computes_each_block_once(tmp_path, name, on_cluster, request):
    def log_call(block):
        with (tmp_path / "log").open("a") as log:
            log.write("x")
        return block

    if on_cluster:
        request.getfixturevalue("client")
    scores = da.from_array(make_values("f4"), (4, 5, 5)).map_blocks(log_call, meta=np.empty((0, 0, 0), "f4"))
    best = xr.Dataset({"score": (("y", "x"), scores.max(2)), "signature": (("y", "x"), scores.argmax(2))})
    write_map(best, tmp_path / name)
    assert (tmp_path / "log").read_text() == "xxxx"
    assert_array_equal(open_map(tmp_path / name).signature, make_values().argmax(2))


@parametrize_formats
@pytest.mark.parametrize("fill", [np.nan, -9999.0])
def test_write_map_drops_inherited_cf_packing(tmp_path, name, fill):
    write_map(make_map().score.fillna(fill).assign_attrs(_FillValue=fill, scale_factor=1e-4), tmp_path / name)
    read = xr.open_zarr(tmp_path / name) if name.endswith("zarr") else open_map(tmp_path / name)
    assert_array_equal(read.score, make_map().score)


def test_map_of_cube_slice_keeps_georeferencing(tmp_path):
    cube = open_cube(write_tiff(tmp_path / "cube.tif", make_values(), ROTATED))[2:, ::2]
    write_map(as_pixels(cube).wrap_result(cube.data.sum(2), "score"), tmp_path / "map.tif")
    with rasterio.open(tmp_path / "cube.tif") as source, rasterio.open(tmp_path / "map.tif") as result:
        assert result.xy(1, 3) == pytest.approx(source.xy(3, 6), abs=1e-6)


@pytest.mark.parametrize("window", [np.s_[:, :], np.s_[2:6, ::2]])
def test_emit_swath_map_is_orthorectified_by_lookup_table(tmp_path, window):
    swath = make_values("f4")
    swath[2, 2] = -9999
    lon, lat = write_emit(tmp_path / "emit.nc", swath)
    ingest(tmp_path / "emit.nc", tmp_path / "cube.zarr")
    (tmp_path / "emit.nc").unlink()
    cube = open_cube(tmp_path / "cube.zarr")[window]
    assert_array_equal(cube, (np.where(swath < 0, np.nan, swath) * [1, 1, 1, np.nan, 1])[window])
    write_map(as_pixels(cube).wrap_result(cube.data[..., 0], "score") * 2, tmp_path / "map.zarr")
    stored = open_map(tmp_path / "map.zarr")
    assert_allclose(get_grid(stored).get_centres(), (lon[window], lat[window]))
    write_map(stored, tmp_path / "map.tif")
    assert find_detections(stored, threshold=1e9).empty
    best = find_detections(stored).iloc[0]
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert (raster.get_transform(), raster.crs.to_epsg()) == (list(EMIT_GEOTRANSFORM), 4326)
        expected = np.full(swath.shape[:2], np.nan)
        expected[window] = 2 * cube[..., 0]
        assert_array_equal(raster.read(1), np.pad(np.rot90(expected), 1, constant_values=np.nan))
        assert next(raster.sample([(best.x, best.y)]))[0] == best.score


def test_swath_geotiff_has_ground_control_points(tmp_path):
    rows, columns = np.indices((7, 9))
    lon = 10 + 0.01 * rows
    lat = 50 + 0.01 * columns
    scores = xr.DataArray(
        make_values()[..., 0], {"lon": (("y", "x"), lon), "lat": (("y", "x"), lat)}, ("y", "x")
    )
    with pytest.warns(DataWarning, match="ground control points"):
        write_map(scores.chunk(), tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as raster:
        points, crs = raster.gcps
        assert_array_equal(raster.read(1), scores)
    assert crs.to_epsg() == 4326
    assert {(p.row, p.col, p.x, p.y) for p in points} == set(
        zip(rows.ravel() + 0.5, columns.ravel() + 0.5, lon.flat, lat.flat, strict=True)
    )


def test_swath_without_lookup_table_warns_not_georeferenced(tmp_path):
    grid = Grid((7, 9), positions=(make_values()[..., 0], make_values()[..., 1]))
    with pytest.warns(DataWarning, match="not georeferenced"):
        write_map(xr.DataArray(make_values()[..., 2], grid.to_coords(), ("y", "x")), tmp_path / "map.tif")


@parametrize_formats
def test_write_map_requires_overwrite_and_protects_source(tmp_path, name):
    write_map(make_map(), tmp_path / name)
    with pytest.raises(StoreError, match="already exists"):
        write_map(make_map(), tmp_path / name)
    with pytest.raises(StoreError, match="overlaps"):
        write_map(open_map(tmp_path / name).score, tmp_path / name, overwrite=True)
    failing = da.ones((7, 9)).map_blocks(json.loads, meta=np.empty((0, 0)))
    with pytest.raises(TypeError):
        write_map(failing, tmp_path / name, overwrite=True)
    xr.testing.assert_equal(open_map(tmp_path / name), make_map())
    write_map(make_map().chunk() + 1, tmp_path / name, overwrite=True)
    assert_array_equal(open_map(tmp_path / name).score, make_map().score + 1)


@pytest.mark.parametrize(
    ("scores", "name", "message"),
    [
        (np.ones(4), "map.tif", r"\.zarr store instead"),
        (np.ones((4, 4)), "map.png", r"\.tif or \.zarr"),
        (make_values("U3"), "map.zarr", "real numbers"),
        (make_map().drop_vars("score"), "map.zarr", "named score"),
        (make_map().assign_attrs(alpha=np.nan), "map.tif", "JSON"),
    ],
)
def test_write_map_rejects_invalid_input(tmp_path, scores, name, message):
    with pytest.raises(InputError, match=message):
        write_map(scores, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_open_map_accepts_only_single_band_foreign_geotiff(tmp_path):
    assert_array_equal(
        open_map(write_tiff(tmp_path / "a.tif", make_values()[..., 0])).score, make_values()[..., 0]
    )
    with pytest.raises(InputError, match="5 bands"):
        open_map(write_tiff(tmp_path / "b.tif", make_values()))
