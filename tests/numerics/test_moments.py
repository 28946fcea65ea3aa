"""The float32 products of ``Moments``, compared with NumPy's covariance in whitened coordinates."""

import dask.array as da
import numpy as np
import pytest
import spectral

import milmd_dask as md
from milmd_dask.numerics.moments import Moments


@pytest.fixture(scope="module")
def spectra():
    return md.indian_pines()[0].data[..., ::2].reshape(-1, 100).astype(np.float32)


def test_float32_covariance_whitens_real_spectra(spectra):
    rows = spectra.copy()
    rows[:, 7] = 3
    bands = np.r_[0:40, 45:100]
    moments = Moments.from_rows(rows, bands, allow_float32=True)
    assert not moments.scatter[7].any() and not moments.scatter[:, 7].any()
    np.testing.assert_allclose(moments.mean, rows[:, bands].mean(axis=0, dtype=float), rtol=1e-12)
    is_varying = bands != 7
    whitener = np.linalg.inv(np.linalg.cholesky(np.cov(rows[:, bands[is_varying]].T)))
    whitened = whitener @ moments.covariance[np.ix_(is_varying, is_varying)] @ whitener.T
    assert 1e-9 < np.abs(whitened - np.eye(len(whitened))).max() < 2e-5


@pytest.mark.parametrize(("scale", "collinear"), [(1, True), (2.0**70, False), (2.0**-80, False)])
def test_inaccurate_float32_products_are_replaced(spectra, scale, collinear):
    rows = spectra[:3000] * np.float32(scale)
    if collinear:
        rows[:, 50] = rows[:, 10] + rows[:, 90]
    with np.errstate(over="ignore", invalid="ignore"):
        covariance = Moments.from_rows(rows, np.arange(100), allow_float32=True).covariance
    expected = np.cov(rows.T)
    np.testing.assert_allclose(covariance, expected, atol=1e-13 * expected.max())


def test_rx_of_large_float32_scene_matches_spectral_python(spectra):
    cube = np.tile(spectra[:, ::5].reshape(145, 145, -1), (5, 1, 1))
    expected = spectral.rx(cube[:20].astype(float), spectral.calc_stats(cube.astype(float)))
    for array in (cube, da.from_array(cube, (100, -1, -1))):
        np.testing.assert_allclose(md.RX(window=None).fit(array).decision_function(cube[:20]), expected, 1e-5)


def test_ace_of_large_int16_scene_matches_float64(spectra):
    cube = np.tile(spectra[:, ::5].astype(np.int16), (5, 1))
    target = cube[100].astype(float)
    model, expected = (md.ACE(target).fit(array) for array in (cube, cube.astype(float)))
    np.testing.assert_allclose(model.transform(cube[:500]), expected.transform(cube[:500]), atol=1e-5)
    np.testing.assert_allclose(model.threshold_, expected.threshold_, atol=1e-4)
    assert model.from_dataset(model.to_dataset()).summary() == model.summary()


def test_float32_is_rejected_where_bright_outliers_increase_its_error(shared_data):
    cube = md.open_cube(shared_data / "scenes/abu-beach-2.mat", nodata=False).to_numpy()
    rows = cube.reshape(-1, cube.shape[2])[:5200]
    whitener = np.linalg.inv(np.linalg.cholesky(np.cov(rows.T)))
    covariance = Moments.from_rows(rows, np.arange(cube.shape[2]), allow_float32=True).covariance
    assert np.abs(whitener @ covariance @ whitener.T - np.eye(len(whitener))).max() < 2e-5
