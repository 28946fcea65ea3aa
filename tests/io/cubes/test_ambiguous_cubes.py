"""Undeclared fill inside a scene, and arrays whose bands are not on the last axis."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from cube_files import write_envi
from helpers import no_computing
from numpy.testing import assert_array_equal

import milmd_dask as md


def make_scene(shape=(30, 34, 4), dtype="i2"):
    return np.random.default_rng(0).integers(500, 5000, shape).astype(dtype)


def make_spectral_scene(shape):
    """Return pixels that share one spectrum, with random brightness and noise."""
    rng = np.random.default_rng(0)
    spectrum = 2 + np.sin(np.linspace(0, 6, shape[2]))
    return rng.uniform(0.5, 1.5, (*shape[:2], 1)) * spectrum + rng.normal(0, 0.05, shape)


@pytest.mark.parametrize(
    ("fill", "dtype"), [(-9999, "i2"), (-32768, "i2"), (-9999, "f4"), (-(2.0**127), "f4")]
)
def test_undeclared_interior_fill_is_rejected(fill, dtype, tmp_path):
    stored = make_scene(dtype=dtype)
    model = md.RX().fit(stored)
    stored[9, 11, 2] = fill
    path = write_envi(tmp_path, stored)
    for source in (stored, da.from_array(stored, (7, 9, 4)), path):
        with pytest.raises(md.InputError, match=r"not declared.*nodata=-"):
            md.RX().fit(source)
        with pytest.raises(md.InputError, match="not declared"):
            np.asarray(model.decision_function(source))
    assert np.argwhere(md.open_cube(path, nodata=fill).isnull().values).tolist() == [[9, 11, 2]]
    assert_array_equal(md.open_cube(path, nodata=False), stored)


def test_interior_fill_is_checked_only_when_pixels_are_read(tmp_path):
    stored = make_scene()
    stored[9, 11, 2] = -9999
    md.ingest(write_envi(tmp_path, stored), tmp_path / "cube.zarr")
    with no_computing():
        cube = md.open_cube(tmp_path / "cube.zarr")
    with pytest.raises(md.InputError, match="-9999"):
        cube.compute()


def test_fill_in_bad_band_or_masked_pixel_is_accepted(tmp_path):
    stored = make_scene()
    stored[..., 3] = stored[9, 11, 2] = -9999
    keep = stored[..., 2] > 0
    cube = md.open_cube(write_envi(tmp_path, stored, "bbl = {1, 1, 1, 0}"), mask=keep)
    assert_array_equal(cube[..., 0].notnull(), keep)


def test_signed_measurements_may_equal_a_common_fill():
    stored = make_scene() * -4
    stored[9, 11, 2] = -9999
    assert_array_equal(md.open_cube(stored), stored)


def test_border_value_is_fill_in_single_bands():
    stored = make_scene()
    stored[:, :10] = stored[9, 20, 2] = -9999
    with pytest.warns(md.DataWarning, match="border"):
        assert_array_equal(md.open_cube(stored).isnull(), stored == -9999)


@pytest.mark.parametrize(("order", "axes"), [((2, 0, 1), "band,y,x"), ((0, 2, 1), "y,band,x")])
def test_misplaced_band_axis_is_rejected(order, axes, tmp_path):
    scene = make_spectral_scene((50, 70, 40))
    stored = scene.transpose(order)
    np.save(tmp_path / "a.npy", stored)
    for source in (stored, da.from_array(stored), xr.DataArray(stored), tmp_path / "a.npy"):
        for function in (md.open_cube, md.RX().fit):
            with pytest.raises(md.InputError, match=f"axes='{axes}'"):
                function(source)
        assert_array_equal(md.open_cube(source, axes=axes), scene)
        assert_array_equal(md.open_cube(source, axes="y,x,band"), stored)


def test_noise_is_judged_by_its_shape():
    with pytest.raises(md.InputError, match="band,y,x"):
        md.open_cube(make_scene((20, 70, 340)))
    assert md.open_cube(make_scene((20, 60, 80))).shape == (20, 60, 80)


@pytest.mark.parametrize("shape", [(10, 600, 200), (20, 64, 64), (8, 70, 425), (1, 20, 30, 40)])
def test_bands_last_spectra_are_accepted_in_any_shape(shape):
    assert md.open_cube(make_spectral_scene(shape[-3:]).reshape(shape)).shape == shape[-3:]
