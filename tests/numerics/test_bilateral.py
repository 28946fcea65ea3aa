"""The joint bilateral filter, checked against a direct implementation of its formula."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from milmd_dask.numerics import bilateral
from milmd_dask.parallel.windows import map_with_margin


def make_image(seed=0):
    rng = np.random.default_rng(seed)
    layers = rng.normal(size=(23, 17, 1 + bilateral.N_GUIDES)).astype(np.float32)
    layers[..., 1:] *= 0.3
    layers[rng.random(layers.shape[:2]) < 0.1] = np.nan
    return layers


def apply_filter(layers):
    return map_with_margin(bilateral.filter_image, layers, bilateral.FILTER_RADIUS, np.float32, 1)[..., 0]


def apply_reference_filter(layers):
    rows, columns = np.indices(layers.shape[:2])
    result = np.full(rows.shape, np.nan)
    for y, x in np.argwhere(~np.isnan(layers[..., 0])):
        squares = ((layers[..., 1:] - layers[y, x, 1:]) ** 2).sum(axis=2)
        weights = np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / 8) * np.maximum(0, 1 - squares / 8) ** 8
        weights[(abs(rows - y) > 4) | (abs(columns - x) > 4)] = 0
        result[y, x] = np.nansum(weights * layers[..., 0]) / np.nansum(weights)
    return result


def test_filter_image_matches_formula_and_ignores_nodata():
    assert_allclose(apply_filter(make_image()), apply_reference_filter(make_image()), atol=1e-5)


@pytest.mark.parametrize("chunks", [(1, 17, 7), (5, 3, 2), (23, 1, 7), (10, 10, 7)])
def test_filter_image_is_invariant_to_chunks(chunks):
    assert_allclose(apply_filter(da.from_array(make_image(), chunks)), apply_filter(make_image()), atol=1e-6)


def test_filter_scattered_pixels_matches_image_filter():
    layers = np.nan_to_num(make_image())
    coordinates = np.random.default_rng(0).permutation(np.argwhere(np.ones(layers.shape[:2])))
    pixels = layers[tuple(coordinates.T)]
    positions = np.insert(coordinates, 0, 3, axis=1)
    actual = np.empty(layers.shape[:2])
    actual[tuple(coordinates.T)] = bilateral.filter_scattered_pixels(pixels[:, 0], pixels[:, 1:], positions)
    assert_allclose(actual[4:-4, 4:-4], apply_reference_filter(layers)[4:-4, 4:-4], atol=1e-5)


def test_filter_scattered_pixels_upweights_sampled_neighbours():
    positions = np.array([[0, 5, 5], [0, 5, 6], [1, 5, 5]])
    guides = np.zeros((3, bilateral.N_GUIDES))
    window = np.exp(-(np.mgrid[-4:5, -4:5] ** 2).sum(axis=0) / 8).sum()
    actual = bilateral.filter_scattered_pixels(np.array([1.0, 0.0, 7.0]), guides, positions)
    assert_allclose(actual, [1 / window, 1 - 1 / window, np.nan], rtol=1e-5)


def apply_maximum_filter(block):
    return ndimage.maximum_filter(np.nan_to_num(block, nan=-np.inf), (3, 3, 1))[1:-1, 1:-1]


def test_map_with_margin_runs_on_cluster(client):
    values = np.random.default_rng(0).random((9, 8, 2))
    lazy = map_with_margin(apply_maximum_filter, da.from_array(values, (4, 3, 2)), 1, float, 2)
    assert_array_equal(lazy.compute(), ndimage.maximum_filter(values, (3, 3, 1)))
