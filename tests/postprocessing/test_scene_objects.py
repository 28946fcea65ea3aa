"""Objects that span tiles, compared with the same objects of the mosaic."""

import numpy as np
import pytest
import shapely
import xarray as xr
from cube_files import NORTH_UP, ROTATED, UTM

import milmd_dask as md
from milmd_dask.io.geo.grid import Grid


@pytest.mark.parametrize("overlap", [0, 7])
@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED], ids=["north up", "rotated"])
def test_outlines_with_holes_and_islands_match_mosaic(transform, overlap):
    scores = np.random.default_rng(0).random((60, 60))
    mosaic = xr.DataArray(scores, Grid(scores.shape, UTM, transform).to_coords(), ("y", "x"))
    spans = slice(30 + overlap), slice(30, None)
    expected = md.find_objects(mosaic, 0.38)
    objects = md.find_objects([mosaic[rows, columns] for rows in spans for columns in spans], 0.38)
    assert objects["pixels"].tolist() == expected["pixels"].tolist()
    assert shapely.is_valid(objects["geometry"]).all()
    errors = shapely.area(shapely.symmetric_difference(objects["geometry"], expected["geometry"]))
    assert errors.max() < 0.1 * expected["area"].min()


def make_map(scores, transform):
    return xr.DataArray(scores, Grid(scores.shape, UTM, transform).to_coords(), ("y", "x"))


@pytest.mark.parametrize(
    "transform",
    [(10, 0, 500_300, 0, -10, 4e6), (20, 0, 500_207, 0, -20, 4e6 + 3), (16, 12, 500_100, 12, -16, 4e6)],
    ids=["finer", "shifted", "rotated"],
)
def test_outlines_of_different_lattices_match_union_of_scenes(transform):
    scores = np.random.default_rng(0).random((2, 15, 15))
    maps = [make_map(scores[0], (20, 0, 5e5, 0, -20, 4e6)), make_map(scores[1], transform)]
    expected = shapely.union_all(
        [*md.find_objects(maps[0], 0.4).geometry, *md.find_objects(maps[1], 0.4).geometry]
    )
    outlines = md.find_objects(maps, 0.4)["geometry"]
    assert shapely.is_valid(outlines).all()
    assert shapely.STRtree(outlines).query(outlines, "intersects").shape[1] == len(outlines)
    assert shapely.union_all(outlines).symmetric_difference(expected).area < 1e-3


def test_distant_tiles_of_one_lattice_keep_their_outlines():
    scores = np.random.default_rng(0).random((200, 200))
    maps = [make_map(scores, (2**-9, 0, x, 0, -(2**-9), y)) for x, y in [(8e5, 1e5), (2e5, 9e6)]]
    objects = md.find_objects(maps, 0.8)
    assert len(objects) == 2 * len(md.find_objects(scores, 0.8))
    np.testing.assert_allclose(shapely.area(objects["geometry"]), objects["pixels"] * 2.0**-18)
