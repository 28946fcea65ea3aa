"""Benchmark inputs, which need only the package's extras."""

from functools import cache

import numpy as np
from sklearn.cluster import KMeans

import milmd_dask as md


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def make_tile_bags(cube, is_target, side=5):
    """Return X, y and bag ids for square tiles. A tile is positive if it contains a target."""
    rows, columns = np.indices(is_target.shape) // side
    ids = (rows * is_target.shape[1] + columns).ravel()
    return (
        np.asarray(cube, float).reshape(len(ids), -1),
        np.isin(ids, ids[np.ravel(is_target)]).astype(int),
        ids,
    )


CORN = (2, 3, 4)
SOYBEANS = (10, 11, 12)
GRASSES = (5, 6, 7)


@cache
def load_pines_tiles(positive=CORN):
    """Return the tile bags of Indian Pines, with the classes in ``positive`` as targets."""
    cube, classes = md.indian_pines()
    return make_tile_bags(cube.data, np.isin(classes, positive))


@cache
def make_whitened_pines_bags(positive=CORN):
    X, y, ids = load_pines_tiles(positive)
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(X[y == 0].T))
    return md.Bags(normalize_rows((X - X[y == 0].mean(axis=0)) @ eigenvectors / np.sqrt(eigenvalues)), y, ids)


@cache
def select_pines_candidates(count, positive=CORN):
    """Return the positive pixels nearest to ``count`` k-means centres."""
    bags = make_whitened_pines_bags(positive)
    positives = bags.X[bags.labels[bags.codes] == 1]
    return positives[
        KMeans(count, n_init=1, random_state=0).fit(positives).transform(positives).argmin(axis=0)
    ]


def make_sensor_cube(height, width, band_count, dtype):
    """Tile Indian Pines to the given shape, and add noise so that no pixel repeats."""
    spectra = md.indian_pines()[0].data[..., np.linspace(0, 199, band_count).astype(int)].astype(np.int16)
    cube = np.tile(spectra, (height // 145 + 1, width // 145 + 1, 1))[:height, :width]
    return (cube + np.random.default_rng(0).integers(-3, 4, cube.shape, np.int16)).astype(dtype)


def make_class_samples(count, feature_count, seed, n_classes=8):
    """Return X and y for overlapping Gaussian classes with non-negative features."""
    y = np.arange(count) % n_classes
    centres = np.random.default_rng(0).normal(8, 1, (n_classes, feature_count))
    return np.abs(centres[y] + np.random.default_rng(seed).normal(size=(count, feature_count))), y
