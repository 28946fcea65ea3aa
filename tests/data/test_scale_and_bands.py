"""A model and the data that it scores must agree on scale and on bands."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

import milmd_dask as md
from milmd_dask.numerics.spectral.resampling import BandShift

CENTRES = 450 + 20.0 * np.arange(24)


def make_scene(centres=CENTRES):
    """Return reflectance mixed from three smooth materials, with a fourth in the first five pixels."""
    rng = np.random.default_rng(0)
    materials = 0.3 + 0.15 * np.sin(centres / np.array([[150], [110], [90], [45]]))
    abundances = np.concatenate([rng.dirichlet([1, 1, 1], (40, 30)), np.zeros((40, 30, 1))], axis=2)
    abundances[0, :5] = 0.2, 0.2, 0.2, 0.4
    values = abundances @ materials + 0.002 * rng.normal(size=(40, 30, len(centres)))
    return xr.DataArray(values, {"wavelength": ("band", centres)}, ("y", "x", "band"))


def fit_scorer(model_name):
    scene = make_scene()
    if model_name == "ace":
        return md.ACE(scene[0, :5].mean("x")).fit(scene).decision_function
    return md.KNFST().fit(scene[5:9].stack(pixel=("y", "x"))).novelty_score


@pytest.mark.parametrize("model_name", ["ace", "knfst"])
@pytest.mark.parametrize("factor", [100, 255, 1 / 100, 1 / 255])
def test_scoring_rejects_scene_on_other_scale(model_name, factor):
    score, scene = fit_scorer(model_name), make_scene() * factor
    for source in (scene, scene.chunk(y=7), md.open_cube(scene)):
        with pytest.raises(md.InputError, match="units differ"):
            score(source).compute()
    with dask.config.set({"milmd.check_scale": False}):
        assert np.isfinite(score(scene)).all()


@pytest.mark.parametrize("factor", [100, 255, 1 / 100, 100 / 6])  # the last: a dark target in percent
def test_fit_rejects_library_on_other_scale(factor):
    with pytest.raises(md.InputError, match="units differ"):
        md.ACE(make_scene()[0, 0] * factor).fit(make_scene())


def test_fit_converts_library_in_percent():
    scene = make_scene()
    model = md.ACE((100 * scene[0, 0]).assign_attrs(units="percent")).fit(scene)
    assert_allclose(model.spectra_[0], scene[0, 0])


@pytest.mark.parametrize("scale", [1, 10_000])
@pytest.mark.parametrize("fraction", [1, 0.2])
def test_scale_check_accepts_bright_target_on_dark_sea(fraction, scale):
    target, sea = scale * 2 * make_scene()[0, 0].values, scale * make_scene().values / 100
    sea[13, 17] += fraction * target
    for scene in (sea, da.from_array(sea, (7, 7, -1))):
        assert np.argmax(np.asarray(md.SMF(target).fit(scene).decision_function(scene))) == 13 * 30 + 17


@pytest.mark.parametrize("dark_rows", [13, 37])
def test_scale_check_is_independent_of_chunks(dark_rows):
    score, scene = fit_scorer("ace"), make_scene()
    bright = scene[25:27, 5:9].copy()
    scene[:dark_rows] /= 1000
    scene[25:27, 5:9] = bright
    assert_allclose(score(scene.chunk(y=10)), score(scene), atol=1e-6)


@pytest.mark.parametrize("model_name", ["ace", "knfst"])
def test_scoring_rejects_empty_band_but_not_gap_or_empty_tile(model_name):
    score, scene = fit_scorer(model_name), make_scene()
    scene[..., 2] = np.nan
    for source in (scene, scene.chunk(y=7)):
        with pytest.raises(md.InputError, match="hold no data here, from index 2"):
            score(source).compute()
    with pytest.warns(md.DataWarning), pytest.raises(md.InputError, match="hold no data"):
        score(scene.assign_coords(wavelength=scene.wavelength + 9))
    scene[7, 7] = make_scene()[7, 7]
    assert np.isfinite(score(scene.chunk(y=7))).sum() == 1
    assert np.isnan(score(scene * np.nan)).all()


@pytest.mark.parametrize("learner", [md.MILMD, md.MIACE])
def test_learners_match_columns_by_name(learner, tmp_path):
    rows, ids = np.random.default_rng(0).normal(size=(600, 6)), np.arange(600) // 20
    rows[:200:20, 3] += 8
    table = pd.DataFrame(rows, columns=list("abcdef"))
    md.Bags(table, ids < 10, ids).save(tmp_path / "bags.zarr")
    model = learner(1).fit(md.load(tmp_path / "bags.zarr"))
    assert_allclose(model.decision_function(table.iloc[:, ::-1]), model.decision_function(rows))


def test_bags_reject_different_wavelengths():
    with pytest.raises(md.InputError, match="wavelengths differ"):
        md.Bags.from_list([make_scene()[0], make_scene(CENTRES + 1000)[0]], [1, 0])


@pytest.mark.parametrize("model_name", ["ace", "knfst"])
@pytest.mark.parametrize("shift", [-9, 7])
def test_shifted_bands_are_interpolated_with_warning(model_name, shift):
    score, shifted = fit_scorer(model_name), make_scene(CENTRES + shift)
    with pytest.warns(md.DataWarning, match=f"{abs(shift)} nm.*interpolated"):
        scores, lazy_scores = score(shifted), score(shifted.chunk(y=7))
    spline = CubicSpline(CENTRES + shift, shifted, axis=2, bc_type="natural")
    assert_allclose(scores, score(spline(CENTRES)), atol=1e-5)
    assert_allclose(lazy_scores, scores, atol=1e-6)
    assert sorted(np.argsort(-scores.values, axis=None)[:5]) == [0, 1, 2, 3, 4]


def test_small_shift_is_matched_and_other_sensor_rejected():
    score, scene = fit_scorer("ace"), make_scene()
    assert_allclose(score(scene.assign_coords(wavelength=scene.wavelength + 0.5)), score(scene))
    with pytest.warns(md.DataWarning, match="4 nm.*taken for"):
        assert_allclose(score(scene.assign_coords(wavelength=scene.wavelength + 4)), score(scene))
    for centres in (CENTRES + 30, CENTRES[::2] + 10):
        with pytest.raises(md.InputError, match="wavelengths differ"):
            score(make_scene(centres))


def test_band_shift_does_not_cross_gap_or_detector_boundary():
    requested = np.concatenate([np.arange(900, 1000, 10.0), np.arange(963, 1200, 10.0)])
    good = (requested < 1050) | (requested > 1100)
    level = np.select([np.arange(len(requested)) < 10, requested < 1050, good], [0, 500, -500], np.nan)
    shift = BandShift.from_wavelengths(requested, good, requested + 4, good)
    assert_allclose(shift((requested + 4 + level)[None])[0], requested + level)


def test_open_cube_rejects_drop_in_micrometres():
    cube = xr.DataArray(
        np.eye(6)[None], {"wavelength": ("band", np.linspace(1200, 1700, 6))}, ("y", "x", "band")
    )
    with pytest.raises(md.InputError, match="micrometres"):
        md.open_cube(cube, drop=[(1.34, 1.445)])
    assert md.open_cube(cube, drop=[(1340, 1445)]).good_band.sum() == 5
