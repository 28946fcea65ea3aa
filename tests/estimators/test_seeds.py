"""Every estimator validates ``random_state``, and stores a model fitted with None exactly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import milmd_dask as md

CUBE = np.random.default_rng(0).normal(size=(30, 30, 6))
CUBE[5, 5] = CUBE[20, 12] = 6
BAGS = md.make_bags(CUBE, CUBE[..., 0] == 6, tile=5)
FIT_FUNCTIONS = {
    "ACE": lambda seed: md.ACE(CUBE[5, 5], random_state=seed).fit(CUBE),
    "SMF": lambda seed: md.SMF(CUBE[5, 5], random_state=seed).fit(CUBE),
    "MIACE": lambda seed: md.MIACE(random_state=seed).fit(BAGS),
    "MILMD": lambda seed: md.MILMD(random_state=seed).fit(BAGS),
    "RX": lambda seed: md.RX(random_state=seed).fit(CUBE),
    "KNFST": lambda seed: md.KNFST(local_size=40, random_state=seed).fit(CUBE[:5].reshape(-1, 6)),
}


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")  # only two positive bags
@pytest.mark.parametrize("name", FIT_FUNCTIONS)
def test_unseeded_model_keeps_scores_after_save_and_load(name, tmp_path):
    model = FIT_FUNCTIONS[name](None)
    model.save(tmp_path / "model.zarr")
    loaded = md.load(tmp_path / "model.zarr")
    assert loaded.random_state is None
    assert_allclose(loaded.map(CUBE)["score"], model.map(CUBE)["score"], equal_nan=False)


@pytest.mark.parametrize("name", FIT_FUNCTIONS)
def test_fit_rejects_non_numeric_random_state(name):
    with pytest.raises(md.InputError, match="random_state"):
        FIT_FUNCTIONS[name]("seven")
