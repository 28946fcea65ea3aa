"""Scoring a file in its stored type and interleave gives the same result as scoring its decoded values."""

import numpy as np
import pytest
import spectral

import milmd_dask as md

FILL = -9999


def compute_reference_ace(cube, model):
    inverse = np.linalg.inv(model.covariance_)
    centred = cube - model.mean_
    targets = model.spectra_ - model.mean_
    norms = np.sqrt(np.einsum("yxi,ij,yxj->yx", centred, inverse, centred))[..., None]
    return centred @ inverse @ targets.T / norms / np.sqrt(np.diag(targets @ inverse @ targets.T))


@pytest.mark.parametrize("interleave", ["bil", "bsq", "bip"])
@pytest.mark.parametrize("shape", [(70, 150, 20), (3, 8300, 17), (40, 1, 5)])
@pytest.mark.parametrize("n_spectra", [2, 9])
def test_envi_scores_match_formula_for_every_interleave(tmp_path, interleave, shape, n_spectra):
    rng = np.random.default_rng(0)
    stored = rng.integers(100, 4000, shape).astype(np.int16)
    stored[1, 0, 3] = FILL
    gains = rng.uniform(0.5, 2, shape[2])
    header = {"data ignore value": FILL, "data gain values": gains.tolist()}
    spectral.envi.save_image(str(tmp_path / "a.hdr"), stored, interleave=interleave, metadata=header)
    mask = rng.random(shape[:2]) < 0.9
    physical = np.where((stored == FILL) | ~mask[..., None], np.nan, stored * gains)
    cube = md.open_cube(tmp_path / "a.hdr", mask=mask)
    spectra = rng.uniform(100, 4000, (n_spectra, shape[2]))
    with pytest.warns(md.DataWarning):
        model = md.ACE(spectra).fit(cube)
    expected = compute_reference_ace(physical, model)
    np.testing.assert_allclose(model.transform(cube), expected, atol=2e-5)
    np.testing.assert_allclose(model.map(cube)["score"], expected.max(axis=2), atol=2e-5)


def test_persisted_cube_is_not_read_again(tmp_path):
    stored = np.random.default_rng(0).integers(100, 4000, (30, 40, 6)).astype(np.int16)
    spectral.envi.save_image(str(tmp_path / "a.hdr"), stored, interleave="bil")
    cube = md.open_cube(tmp_path / "a.hdr").persist()
    model = md.ACE(stored[3, 4]).fit(cube)
    (tmp_path / "a.img").unlink()
    np.testing.assert_allclose(model.transform(cube), compute_reference_ace(stored, model), atol=2e-5)
