"""Scenes that are combined for training must have the same value scale."""

import dask
import dask.array as da
import numpy as np
import pytest

import milmd_dask as md

LAND = np.random.default_rng(0).uniform(0.1, 0.5, (30, 30, 6))
LABELS = np.zeros((30, 30), int)
LABELS[4:7, 4:7] = 1
COMBINERS = {
    "make_bags": lambda cubes: md.make_bags(cubes, [LABELS] * len(cubes)),
    "class_samples": lambda cubes: md.class_samples(cubes, [LABELS] * len(cubes))[1],
    "concat": lambda cubes: md.Bags.concat([md.make_bags(cube, LABELS) for cube in cubes]),
}


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("factor", [0.01, 255, 10_000])
@pytest.mark.parametrize("convert", [np.asarray, lambda cube: da.from_array(cube, (7, 30, 6))])
def test_combining_scenes_rejects_scale_mismatch(combiner, factor, convert):
    with pytest.raises(md.InputError, match=r" 3: The units differ"):
        COMBINERS[combiner]([convert(LAND), convert(LAND * 2), convert(LAND * factor)])


@pytest.mark.parametrize("combiner", COMBINERS)
def test_combining_scenes_accepts_dark_sea_with_land(combiner):
    sea = LAND / 50
    sea[4:7, 4:7] = LAND[4:7, 4:7]
    assert (
        len(COMBINERS[combiner]([LAND, sea]))
        == len(COMBINERS[combiner]([sea, LAND]))
        == 2 * len(COMBINERS[combiner]([LAND]))
    )


def test_check_scale_setting_disables_check():
    with dask.config.set({"milmd.check_scale": False}):
        assert len(COMBINERS["make_bags"]([LAND, LAND * 100])) == 72


def test_concat_skips_scale_check_for_non_spectral_features():
    rows, ids = LAND.reshape(-1, 6), np.arange(900) // 450
    assert len(md.Bags.concat([md.Bags(rows, ids, ids), md.Bags(rows * 1000, ids, ids)])) == 4
