import numpy as np
import pytest
import xarray as xr
from cube_files import NORTH_UP, ROTATED, UTM
from numpy.testing import assert_allclose

from milmd_dask.io.geo.grid import Grid, get_grid


def make_image(transform):
    return xr.DataArray(np.zeros((7, 9)), Grid((7, 9), UTM, transform).to_coords(), ("y", "x"))


def compute_centres(transform):
    rows, columns = np.indices((7, 9)) + 0.5
    return np.tensordot(np.reshape(transform, (2, 3)), [columns, rows, np.ones((7, 9))], 1)


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED, (0.1, 0, -179.3, 0, -0.1, 33.3), None])
def test_get_grid_round_trips_after_arithmetic(transform):
    assert get_grid(2 * make_image(transform).T + 1) == Grid((7, 9), UTM, transform)


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED])
@pytest.mark.parametrize("window", [np.s_[2:5, ::2], np.s_[::-1, 3:4], np.s_[[0, 1, 5], 1:]])
def test_get_grid_preserves_positions_after_slicing(transform, window):
    assert_allclose(
        get_grid(make_image(transform)[window]).get_centres(),
        compute_centres(transform)[:, *window],
        rtol=1e-13,
    )


def test_get_grid_reads_rioxarray_rotated_coordinates():
    x, y = compute_centres(ROTATED)
    rotated = make_image(ROTATED).drop_vars(["y", "x"]).assign_coords(xc=(("y", "x"), x), yc=(("y", "x"), y))
    grid = get_grid(rotated[2:, 1::3])
    assert grid.transform == pytest.approx((51.75, 5, ROTATED[2] + 10, 30, -8.5, ROTATED[5] - 17), abs=1e-6)


def test_get_grid_prefers_coordinates_to_stale_transform():
    relocated = make_image(NORTH_UP).assign_coords(x=np.arange(9) * 10.0 + 5, y=100 - np.arange(7) * 10.0)
    assert get_grid(relocated).transform == pytest.approx((10, 0, 0, 0, -10, 105), abs=1e-6)
