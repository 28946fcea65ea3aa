import numpy as np
import pytest

from milmd_dask.errors import InputError
from milmd_dask.numerics.spectral.resampling import resample

FINE = np.arange(400.0, 901)
COARSE = np.arange(400.0, 901, 10)


def test_resample_keeps_identical_bands_in_any_order():
    wavelengths, values = np.array([500.0, 400, 500, 600]), np.array([1, 2, 3, np.nan])
    np.testing.assert_array_equal(resample(values, wavelengths, wavelengths, 300), values)
    np.testing.assert_array_equal(resample(COARSE, COARSE, COARSE[::-1]), COARSE[::-1])


def test_resample_sorts_and_averages_duplicates():
    result = resample([[3, 1, 5], [3, 1, np.nan]], [410, 400, 410], [410, 405])
    np.testing.assert_allclose(result, [[4, 2.5], [3, 2]])


@pytest.mark.parametrize("fwhm", [None, 20.0])
def test_resample_averages_fine_source_under_response(fwhm):
    # The mean of a parabola under a Gaussian exceeds its value by the variance.
    result = resample((FINE - 600) ** 2, FINE, COARSE[9:-9], fwhm)
    np.testing.assert_allclose(result - (COARSE[9:-9] - 600) ** 2, (fwhm or 10) ** 2 / (8 * np.log(2)))


@pytest.mark.parametrize("source", [FINE, COARSE])
@pytest.mark.parametrize("gap_is_nan", [False, True])
def test_resample_returns_nan_outside_coverage_and_in_gaps(source, gap_is_nan):
    kept = (source <= 600) | (source >= 700)
    values, old = (np.where(kept, source, np.nan), source) if gap_is_nan else (source[kept], source[kept])
    new = np.arange(355.0, 950, 10)
    covered = ((new > 400) & (new < 600)) | ((new > 700) & (new < 900))
    np.testing.assert_allclose(resample(values, old, new), np.where(covered, new, np.nan), atol=0.5)


def test_resample_interpolates_across_spacing_change():
    old = np.r_[400:800:1.0, 800:2400:16.0]
    assert np.isfinite(resample(old, old, np.arange(405.0, 2300, 7))).all()


def test_resample_keeps_rounded_end_bands():
    np.testing.assert_allclose(resample([1, 2, 3], [400.01, 410, 419.99], [400, 420]), [1, 3])


def test_resample_rejects_mismatched_shapes():
    with pytest.raises(InputError, match="shape"):
        resample([1, 2, 3], [400, 410], [405])
    with pytest.raises(InputError, match="2 band widths"):
        resample([1, 2], [400, 410], [405], [1, 2])
