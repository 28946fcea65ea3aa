"""RX, compared with Spectral Python and with a NumPy reference implementation."""

import dask.array as da
import numpy as np
import pytest
import spectral
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.utils.estimator_checks import parametrize_with_checks

import milmd_dask as md


def simulate_scene(shape=(37, 44), bands=20, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(*shape, bands)) @ rng.normal(size=(bands, bands)) + 50


def compute_separable_median(image, window):
    """Take medians down the columns, then along the rows. Of two middle values, use the lower."""
    halo = window // 2
    image = np.pad(image, [(halo, halo), (halo, halo), (0, 0)], constant_values=np.nan)
    for axis in (0, 1):
        ordered = np.sort(sliding_window_view(image, window, axis), axis=-1)
        middle = (np.isfinite(ordered).sum(axis=-1, keepdims=True) - 1) // 2
        image = np.take_along_axis(ordered, middle, axis=-1)[..., 0]
    return image


def test_global_rx_matches_spectral_python():
    cube = simulate_scene()
    model = md.RX(window=None).fit(cube)
    np.testing.assert_allclose(model.map(cube)["score"], spectral.rx(cube), rtol=1e-8)
    np.testing.assert_allclose(model.decision_function(cube), spectral.rx(cube), rtol=1e-8)


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
@pytest.mark.parametrize("window", [3, 15])
def test_local_rx_matches_reference_for_any_chunks(window):
    cube = simulate_scene()
    cube[:18, :9] = np.nan
    cube[25, 30, 3] = np.nan
    cube[30, 5, 1] = np.inf
    valid = np.isfinite(cube).all(axis=2)
    variances, axes = np.linalg.eigh(np.cov(cube[valid].T))
    components = np.where(valid[..., None], cube - cube[valid].mean(axis=0), np.nan) @ axes
    z = components[..., -12:] / variances[-12:] ** 0.5
    q = (components[..., :-12] ** 2).sum(2) / variances[:-12].sum()
    model = md.RX(window=window).fit(cube)
    z *= np.sign((axes[:, -12:] * model.axes_[:, ::-1]).sum(axis=0))  # "lower" depends on an axis's sign
    residuals = z - compute_separable_median(z, window)
    distance = ((residuals / np.abs(residuals[valid]).mean(axis=0)) ** 2).sum(axis=2) * 2 / np.pi + q
    expected = distance / (compute_separable_median(distance[..., None], window)[..., 0] + 6)
    np.testing.assert_allclose(model.decision_function(cube), (z**2).sum(axis=2) + q, rtol=1e-7)
    for array in (cube, da.from_array(cube, (5, 13, -1))):
        layers = md.RX(window=window).fit(array).map(array).compute()
        np.testing.assert_allclose(layers["score"], expected, rtol=1e-4)
        flags = np.where(valid, layers["score"] > layers.attrs["threshold"], -1)
        np.testing.assert_array_equal(layers["detected"], flags)


def test_local_rx_detects_local_anomaly():
    cube = np.random.default_rng(0).normal(size=(40, 40, 6))
    cube[:, 20:] += 30
    cube[10, 5] = cube[10, 30]
    assert np.argmax(md.RX().fit(cube).map(cube)["score"].data) == 10 * 40 + 5
    assert np.argmax(md.RX(window=None).fit(cube).map(cube)["score"].data) != 10 * 40 + 5


def test_local_rx_detects_anomaly_outside_principal_components():
    rng = np.random.default_rng(0)
    cube = rng.normal(size=(40, 40, 30)) * np.where(np.arange(30) < 12, 100, 1)
    cube[7, 9, 20] += 60
    assert np.argmax(md.RX().fit(cube).map(cube)["score"].data) == 7 * 40 + 9


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
@pytest.mark.parametrize(
    ("shape", "valid_row_count"), [((90, 90), 90), ((1500, 60), 1500), ((1500, 200), 40)]
)
def test_threshold_matches_false_alarm_rate(shape, valid_row_count):
    cube = simulate_scene(shape, 6)
    cube[valid_row_count:] = np.nan
    model = md.RX(false_alarm_rate=0.02).fit(da.from_array(cube, (400, -1, -1)))
    assert model.map(cube)["detected"][:valid_row_count].mean() == pytest.approx(0.02, abs=0.005)
    assert model.predict(cube)[:valid_row_count].mean() == pytest.approx(0.02, abs=0.005)


@pytest.mark.parametrize("window", [None, 15])
def test_default_threshold_ignores_noise_and_flags_frequent_anomalies(window):
    rng = np.random.default_rng(0)
    cube = rng.normal(size=(100, 100, 20))
    is_anomaly = rng.random((100, 100)) < 0.02
    assert md.RX(window=window).fit(cube).map(cube)["detected"].sum() <= 1
    cube[is_anomaly] += rng.normal(0, 6, (is_anomaly.sum(), 20))
    model = md.RX(window=window).fit(cube)
    assert (model.map(cube)["detected"] != is_anomaly).sum() <= 3 and (
        model.predict(cube) != is_anomaly
    ).sum() <= 3


@pytest.mark.parametrize("window", [None, 9])
def test_loaded_model_keeps_map(tmp_path, window):
    cube = simulate_scene()
    (model := md.RX(window=window).fit(cube)).save(tmp_path / "rx.zarr")
    assert md.load(tmp_path / "rx.zarr").map(cube).identical(model.map(cube))


@pytest.mark.parametrize(
    "parameters", [{"window": 4}, {"window": 1}, {"window": 10**20 + 1}, {"n_components": 0}]
)
def test_fit_names_invalid_parameter(parameters):
    with pytest.raises(md.InputError, match=next(iter(parameters))):
        md.RX(**parameters).fit(simulate_scene())


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_fit_rejects_constant_scene():
    with pytest.raises(md.InputError):
        md.RX().fit(np.ones((9, 9, 4)))


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
@parametrize_with_checks([md.RX()])
def test_rx_passes_scikit_learn_checks(estimator, check):
    check(estimator)
