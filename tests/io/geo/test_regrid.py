import dask.array as da
import numpy as np
import pytest

from milmd_dask.errors import InputError
from milmd_dask.io.geo import regrid
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.geo.projection import compute_metres_per_pixel, to_map_coordinates, to_pixel_coordinates
from milmd_dask.parallel.task_names import is_content_addressed

pyproj, rasterio, warp = map(pytest.importorskip, ("pyproj", "rasterio", "rasterio.warp"))


def make_grid(shape, crs, *transform):
    return Grid(shape, pyproj.CRS(crs).to_wkt(), tuple(map(float, transform)))


SCENE = make_grid((30, 24), 32633, 10, 0, 400_000, 0, -10, 5_800_000)


def make_overlapping_grid(crs, size, shape=(40, 40)):
    x, y = pyproj.Transformer.from_crs(32633, crs, always_xy=True).transform(400_031, 5_800_022)
    return make_grid(shape, crs, size, 0, x, 0, -size, y)


@pytest.mark.parametrize("chunks", [None, ((7, 23), (5, 19))])
@pytest.mark.parametrize(
    "source",
    [
        SCENE,
        make_grid((20, 40), 32633, 10, 0, 400_030, 0, -10, 5_800_040),
        make_grid((9, 9), 32633, 10, 0, 399_970, 0, -10, 5_799_760),
        make_overlapping_grid(32633, 3.7),
        make_overlapping_grid(32632, 10),
        make_overlapping_grid(3857, 41),
        make_overlapping_grid(4326, 1e-4),
    ],
)
def test_regrid_raster_matches_gdal_warp(source, chunks, monkeypatch):
    monkeypatch.setattr(regrid, "_MAX_PATCH_SIDE", 32)
    values = np.arange(np.prod(source.shape), dtype="i4").reshape(source.shape)
    expected = np.full(SCENE.shape, -1, "i4")
    options = {"src_crs": source.crs, "dst_crs": SCENE.crs, "dst_nodata": -1}
    transforms = {
        "src_transform": rasterio.Affine(*source.transform),
        "dst_transform": rasterio.Affine(*SCENE.transform),
    }
    warp.reproject(values, expected, **options, **transforms)
    actual = regrid.regrid_raster(values, source, SCENE, chunks, -1)
    assert (expected >= 0).sum() > 30
    assert (np.asarray(actual) != expected).sum() <= 2  # GDAL interpolates coordinates
    assert chunks is None or (actual.chunks == chunks and is_content_addressed(actual))


def test_regrid_raster_onto_swath():
    lon_lat = pyproj.Transformer.from_crs(32633, 4326, always_xy=True).transform(*SCENE.get_centres())
    swath = Grid(SCENE.shape, pyproj.CRS(4326).to_wkt(), None, tuple(map(da.from_array, lon_lat)))
    source, values = make_overlapping_grid(3857, 23), np.arange(1600).reshape(40, 40)
    expected = regrid.regrid_raster(values, source, SCENE, None, -1)
    np.testing.assert_array_equal(regrid.regrid_raster(values, source, swath, ((30,), (24,)), -1), expected)


def test_regrid_raster_rejects_disjoint_raster():
    with pytest.raises(InputError, match="The mask does not overlap"):
        regrid.regrid_raster(
            np.ones((30, 24)), make_grid((30, 24), 32632, *SCENE.transform), SCENE, None, 0, "The mask"
        )


def test_metres_per_pixel_is_corrected_in_web_mercator_and_nominal_in_utm():
    latitude = np.radians(pyproj.Transformer.from_crs(32633, 4326).transform(400_031, 5_800_022)[0])
    lengths = np.linalg.norm(compute_metres_per_pixel(make_overlapping_grid(3857, 10))[0], axis=0)
    np.testing.assert_allclose(lengths, 10 * np.cos(latitude), 3e-3)
    assert compute_metres_per_pixel(SCENE)[0].tolist() == [[10, 0], [0, -10]]


@pytest.mark.parametrize("size", [0.2, 1, 60])
def test_metres_per_pixel_is_accurate_on_float32_swath(size):
    rows, columns = np.mgrid[:200, :200] * size
    positions = ((-118.2 + columns / 92_170).astype("f4"), (34.2 - rows / 110_920).astype("f4"))
    swath = Grid((200, 200), pyproj.CRS(4326).to_wkt(), None, positions)
    scales = compute_metres_per_pixel(swath, np.random.default_rng(0).uniform(0, 200, (50, 2)))
    np.testing.assert_allclose(scales / size, np.broadcast_to([[1, 0], [0, -1]], scales.shape), atol=0.04)


def test_pixel_and_map_coordinates_round_trip():
    rotated, positions = (
        make_grid((9, 9), 32633, 8, 3, 400_000, 6, -4, 5_800_000),
        np.array([[1.0, 2], [3.5, 7]]),
    )
    assert to_map_coordinates(rotated, positions)[0].tolist() == [400_014, 5_799_998]
    np.testing.assert_array_equal(
        to_pixel_coordinates(rotated, to_map_coordinates(rotated, positions)), positions
    )
