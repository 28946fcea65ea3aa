"""ACE and SMF, checked against MATLAB and the naive formulas."""

import dask.array as da
import naive
import numpy as np
import pytest
import xarray as xr
from helpers import KINDS, as_kind, golden, no_computing

import milmd_dask as md

DETECTORS = [(md.ACE, naive.ace), (md.SMF, naive.smf)]


@pytest.fixture
def scene():
    rng = np.random.default_rng(0)
    return 5 + rng.normal(size=(30, 40, 7)) @ rng.normal(size=(7, 7))


def to_rows(cube):
    return cube.reshape(-1, cube.shape[-1])


def to_data_array(cube, wavelengths, **coords):
    return xr.DataArray(cube, {"wavelength": ("band", wavelengths), **coords}, ("y", "x", "band"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["ace", "smf"])
def test_detector_matches_matlab(name, kind, tmp_path):
    case = golden("detectors")
    model = getattr(md, name.upper())(case["spectra"]).fit(
        as_kind(kind, case["background"], (9, 4), tmp_path)
    )
    X = as_kind(kind, case["X_test"], (7, 10), tmp_path)
    with no_computing():
        signature_scores = model.transform(X)
        max_scores = model.decision_function(X)
    assert isinstance(signature_scores, np.ndarray if kind == "numpy" else da.Array)
    np.testing.assert_allclose(signature_scores, case[name], rtol=0, atol=1e-9)
    np.testing.assert_allclose(max_scores, case[name].max(axis=1), rtol=0, atol=1e-9)


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize(("detector", "oracle"), DETECTORS)
def test_transform_accepts_any_shape_and_layout(scene, detector, oracle, count):
    spectra = scene[0, :count] + 1
    model = detector(spectra).fit(scene)
    expected = oracle(scene, spectra, to_rows(scene))
    for layout in (scene, np.asfortranarray(scene), scene.astype(">f8"), da.from_array(scene, (7, 9, 2))):
        np.testing.assert_allclose(model.transform(layout), expected, atol=1e-10)
    np.testing.assert_allclose(model.transform(scene[3, 4]), expected[3, 4], atol=1e-10)
    np.testing.assert_allclose(model.transform(scene[::-2, 3]), expected[::-2, 3], atol=1e-10)
    assert model.decision_function(scene[:0]).shape == (0, 40)


def test_transform_of_large_array_matches_oracle_on_cluster(client, tmp_path):
    cube = np.random.default_rng(1).normal(size=(300, 200, 40))
    expected = naive.ace(cube, cube[0, :2], to_rows(cube))
    for array in (cube, as_kind("zarr", cube, (128, 64, 40), tmp_path)):
        np.testing.assert_allclose(md.ACE(cube[0, :2]).fit(array).transform(array), expected, atol=1e-10)


@pytest.mark.parametrize("dtype", ["float32", "int16", "uint16"])
@pytest.mark.parametrize("noise", [300, 30, 10, 3, 0.3])
@pytest.mark.parametrize("bands", [5, 20, 60, 200])
def test_float32_path_stays_within_1e_5_of_float64(dtype, noise, bands):
    rng = np.random.default_rng(2)
    smooth_spectra = rng.normal(size=(4, bands)).cumsum(axis=1) / bands**0.5
    signal = rng.normal(size=(4000, 4)) @ smooth_spectra * 1000
    X = (15_000 + signal + noise * rng.normal(size=signal.shape)).astype(dtype)
    model = md.ACE(X[:3]).fit(X)
    np.testing.assert_allclose(model.transform(X), model.transform(X.astype(float)), atol=1e-5)


def test_transform_keeps_data_array_coordinates(scene):
    cube = to_data_array(scene, 400 + 10 * np.arange(7), y=np.arange(30) * -30.0).transpose("band", "y", "x")
    scores = md.ACE(scene[0, :2]).fit(cube).transform(cube.chunk(8))
    assert scores.dims == ("y", "x", "signature") and scores.chunks and scores["y"].equals(cube["y"])
    np.testing.assert_allclose(scores, naive.ace(scene, scene[0, :2], to_rows(scene)), atol=1e-10)


SINGULAR_CASES = {
    "constant band": lambda X: np.insert(X, 2, 0.1, axis=1),
    "collinear bands": lambda X: np.column_stack([X, X[:, 0] - 3 * X[:, 1]]),
    "fewer pixels than bands": lambda X: X[:5],
}


@pytest.mark.parametrize("case", SINGULAR_CASES)
@pytest.mark.parametrize(("detector", "oracle"), DETECTORS)
def test_fit_uses_subspace_of_singular_background(scene, detector, oracle, case):
    background = SINGULAR_CASES[case](to_rows(scene))
    test_pixels = np.random.default_rng(3).normal(5, 2, (20, background.shape[1]))
    with pytest.warns(md.DataWarning, match="subspace"):
        model = detector(test_pixels[:2]).fit(background)
    np.testing.assert_allclose(
        model.transform(test_pixels), oracle(test_pixels, test_pixels[:2], background), atol=1e-8
    )


def test_ace_is_invariant_to_band_units(scene):
    units = np.array([1e-7, 1, 1, 1, 1, 1, 1e7])
    scaled = md.ACE(scene[0, 0] * units).fit(scene * units).decision_function(scene * units)
    np.testing.assert_allclose(scaled, naive.ace(scene, scene[0, :1], to_rows(scene))[..., 0], atol=1e-9)


@pytest.mark.parametrize("chunks", [None, (10, 10, 7)])
@pytest.mark.parametrize(("detector", "oracle"), DETECTORS)
def test_fit_drops_empty_bands_and_invalid_pixels_score_nan(scene, detector, oracle, chunks):
    corrupted = np.insert(scene, 3, np.nan, axis=2)
    corrupted[:10, :10, 0] = np.nan  # a whole block, in which the band then has no finite value
    corrupted[20:, 30:] = np.nan
    corrupted[15, 15, 5] = np.inf
    corrupted[16, 16, 1] = -np.inf
    is_valid = np.isfinite(np.delete(corrupted, 3, axis=2)).all(axis=2)
    cube = corrupted if chunks is None else da.from_array(corrupted, (*chunks[:2], -1))
    with pytest.warns(md.DataWarning, match="Left out 202 pixels"):
        model = detector(np.insert(scene[12, :2], 3, 0, axis=1)).fit(cube)
    scores = np.asarray(model.transform(cube))
    assert model.good_bands_.tolist() == [True] * 3 + [False] + [True] * 4
    assert np.isnan(scores[~is_valid]).all()
    np.testing.assert_allclose(
        scores[is_valid], oracle(scene[is_valid], scene[12, :2], scene[is_valid]), atol=1e-10
    )


def test_masked_values_score_nan(scene):
    model = md.ACE(scene[0, 0]).fit(scene)
    assert np.isnan(model.decision_function(np.ma.masked_equal(scene, scene[2, 2, 2]))).sum() == 1


def test_background_mean_scores_zero_and_is_rejected_as_target(scene):
    model = md.ACE(scene[0, 0]).fit(scene)
    assert model.decision_function(model.mean_) == 0
    with pytest.raises(md.InputError, match="does not differ"):
        md.ACE(model.mean_).fit(scene)


def test_scale_check_rejects_other_units_and_accepts_undeclared_fill(scene):
    model = md.ACE(scene[0, 0]).fit(scene)
    with pytest.raises(md.InputError, match="units differ: the data"):
        model.decision_function(scene * 10_000)
    with pytest.raises(md.InputError, match=r"units differ.*the spectra"):
        md.ACE(scene[0, 0] * 10_000).fit(scene)
    assert np.isfinite(model.decision_function(np.full((50, 7), -9999))).all()


def test_scoring_matches_bands_by_wavelength(scene):
    nanometres = 400 + 10.0 * np.arange(7)
    order = [3, 0, 6, 1, 5, 2, 4]
    model = md.ACE(scene[0, 0]).fit(to_data_array(scene, nanometres))
    shuffled = to_data_array(scene[..., order], nanometres[order] / 1000)
    np.testing.assert_allclose(model.decision_function(shuffled), model.decision_function(scene))
    with pytest.raises(md.InputError, match="wavelengths differ"):
        model.decision_function(to_data_array(scene, nanometres + 35))
    with pytest.raises(md.InputError, match="6 features"):
        model.decision_function(scene[..., :6])


def test_fit_uses_only_bands_that_spectra_cover(scene):
    library_wavelengths = np.arange(400.0, 441)
    spectrum = xr.DataArray(
        [3 + library_wavelengths / 100],
        {"wavelength": ("band", library_wavelengths), "spectrum": ["tarp"]},
        ("spectrum", "band"),
    )
    with pytest.warns(md.DataWarning, match="cover 5 of the data's 7 bands"):
        model = md.SMF(spectrum).fit(to_data_array(scene, 400 + 10.0 * np.arange(7)))
    assert model.signature_names_ == ["tarp"]
    np.testing.assert_allclose(model.spectra_[0, 1:4], [7.1, 7.2, 7.3], atol=1e-3)
    expected = naive.smf(scene[..., :5], model.spectra_[:, :5], to_rows(scene[..., :5]))
    np.testing.assert_allclose(model.transform(scene), expected, atol=1e-10)


def test_with_background_drops_bad_bands_of_new_scene(scene):
    model = md.ACE(scene[0, :2]).fit(scene)
    other_scene = scene[::-1] * np.linspace(1, 2, 7) + 1
    cube = xr.DataArray(other_scene.copy(), {"good_band": ("band", np.arange(7) > 0)}, ("y", "x", "band"))
    cube[..., 0] = np.nan
    with pytest.raises(md.InputError, match="with_background"):
        model.transform(cube)
    expected = naive.ace(other_scene[..., 1:], scene[0, :2, 1:], to_rows(other_scene[..., 1:]))
    np.testing.assert_allclose(model.with_background(cube).transform(cube), expected, atol=1e-10)
    assert model.good_bands_.all()


@pytest.mark.parametrize("detector", [md.ACE, md.SMF])
@pytest.mark.parametrize("n_pixels", [1500, 60_000])
def test_predict_holds_false_alarm_rate_on_new_pixels(detector, n_pixels):
    rng = np.random.default_rng(4)
    model = detector(rng.normal(size=(2, 150)), false_alarm_rate=0.05).fit(rng.normal(size=(n_pixels, 150)))
    assert model.predict(rng.normal(size=(20_000, 150))).mean() == pytest.approx(0.05, rel=0.25)


def test_map_with_novelty_separates_known_and_novel_detections(scene):
    novelty = md.KNFST().fit(to_rows(scene)[:400])
    scene[5, 5] = 5 + 6 * (scene[0, 0] - 5)
    scene[9, 9] = np.nan
    with pytest.warns(md.DataWarning):
        maps = md.ACE(scene[[1, 0], 0]).fit(scene).map(da.from_array(scene, (8, 8, 7)), novelty).compute()
    detection_types = np.array([*maps["detection"].attrs["names"], "no data"])[maps["detection"].values]
    assert detection_types[[0, 5, 9], [0, 5, 9]].tolist() == ["known class", "novel", "no data"]
    assert maps["signature"].values[[1, 0, 9], [0, 0, 9]].tolist() == [0, 1, -1]


def test_fit_rejects_too_many_bands_before_computing():
    with no_computing(), pytest.raises(md.InputError, match="covariance matrix of 74"):
        md.ACE(np.ones(10**5)).fit(da.zeros((10, 10**5)))
