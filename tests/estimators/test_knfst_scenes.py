"""KNFST on pixels of a scene: brightness, the unlabelled pixels, and the threshold for a new area."""

import numpy as np
import pytest
from novelty_samples import compute_flagged_fraction
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import milmd_dask as md
from milmd_dask.numerics.knfst.scene_density import SceneDensity

LAWN, TREE, ROOF, NEW_MATERIAL = 1 + 0.2 * np.random.default_rng(0).normal(size=(4, 12))


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def town():
    """Return uniform lawns and trees beside varied roofs, their classes, and a model that lacks trees."""
    rng = np.random.default_rng(2)
    classes = np.tile(np.repeat([0, 1, 2], 20), (60, 1))
    cube = np.array([LAWN, 0.9 * LAWN + 0.1 * TREE, ROOF])[classes]
    cube += np.array([0.005, 0.005, 0.08])[classes, None] * rng.normal(size=cube.shape)
    labels = np.where((classes != 1) & (rng.random(classes.shape) < 0.2), classes + 1, 0)
    return cube, classes, md.KNFST().fit(*md.class_samples(cube, labels))


def test_score_ranks_a_uniform_novel_class_above_a_varied_known_class(town):
    cube, classes, model = town
    assert roc_auc_score(classes.ravel() == 1, model.novelty_score(cube).ravel()) > 0.99


def test_predict_flags_a_material_that_the_training_scene_lacks(town, rng):
    assert compute_flagged_fraction(town[2], NEW_MATERIAL + 0.005 * rng.normal(size=(100, 12))) == 1


def test_stored_model_keeps_scene_density_through_partial_fit(town, tmp_path):
    cube, classes, model = town
    model.save(tmp_path / "model.zarr")
    loaded = md.load(tmp_path / "model.zarr")
    np.testing.assert_array_equal(loaded.novelty_score(cube), model.novelty_score(cube))
    loaded.partial_fit(cube[:3, 0] + 1e-3, [1, 1, 1])
    assert roc_auc_score(classes.ravel() == 1, loaded.novelty_score(cube).ravel()) > 0.99


def test_partial_fit_aligns_the_pixels_of_another_acquisition():
    cube, classes = md.simulated_scene(60, bands=30)
    later = 1.3 * cube + 0.02
    model = md.KNFST(max_samples=200).fit(*md.class_samples(cube, classes.where(classes <= 4, 0)))
    model.partial_fit(*md.class_samples(later, classes.where(classes == 5, 0)))
    for scene in (cube, later):
        assert (model.map(scene)["class"].data[classes == 5] == 5).mean() > 0.9


def test_compute_spacings_matches_brute_force(rng):
    density = SceneDensity.from_points(rng.normal(size=(400, 5)), 0)
    points = rng.normal(size=(1500, 5)) * rng.choice([1, 5], (1500, 1))
    spacings = cdist(points, density.centres, "sqeuclidean") + density.variances
    expected = np.minimum(spacings.min(axis=1), density.max_spacings[spacings.argmin(axis=1)])
    np.testing.assert_allclose(density.compute_spacings(points), expected / density.unit)
    assert SceneDensity.from_points(points[:20].repeat(100, axis=0), 0) is None


def test_nearest_class_holds_in_shade(rng):
    classes = np.tile(np.repeat([0, 1], 15), (20, 1))
    cube = np.array([LAWN, 0.6 * TREE])[classes] + 0.02 * rng.normal(size=(20, 30, 12))
    model = md.KNFST().fit(*md.class_samples(cube, classes + 1))
    assert model.summary()["metric"] == "spectral"
    assert (model.nearest_class(0.6 * cube[classes == 0]) == 1).all()
    assert md.KNFST().fit(cube - cube.mean(), classes).summary()["metric"] == "spread"


def test_false_alarm_rate_holds_for_a_new_area(rng):
    def simulate_areas(count):
        offsets = 0.05 * rng.normal(size=(count, count, 12)).repeat(60, axis=0).repeat(60, axis=1)
        return offsets + 0.02 * rng.normal(size=offsets.shape)

    cube = simulate_areas(2)
    X, y = md.class_samples(cube, (rng.random(cube.shape[:2]) < 0.05).astype(int))
    test_pixels = simulate_areas(8)[::10, ::10].reshape(-1, 12)
    assert compute_flagged_fraction(md.KNFST().fit(X, y, groups=X["group"].data), test_pixels) > 0.9
    assert compute_flagged_fraction(md.KNFST().fit(X, y), test_pixels) < 0.3
