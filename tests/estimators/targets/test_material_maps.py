"""Several materials in one model, and their prevalence among unlabelled pixels, on seeded scenes."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md

SPECTRA = 0.1 + 0.4 * np.random.default_rng(1).random((6, 20))
TREE, WATER, TARP = 4, 2, 5  # class codes, and indices into SPECTRA
ROWS, COLUMNS = np.indices((60, 60))


def make_scene(seed):
    """Return a cube and its classes: 40% trees, 20% water, and subpixel tarps on a mixed background."""
    rng = np.random.default_rng(seed)
    truth = np.select([COLUMNS < 24, COLUMNS >= 48], [TREE, WATER])
    mixture = rng.random((60, 60, 1))
    cube = np.where(truth[..., None] > 0, SPECTRA[truth], mixture * SPECTRA[0] + (1 - mixture) * SPECTRA[1])
    truth[3::7, [28, 42]] = TARP
    cube[truth == TARP] += 0.3 * (SPECTRA[TARP] - cube[truth == TARP])
    return cube + rng.normal(0, 0.01, cube.shape), truth


def make_labels(*materials):
    """Mark nine squares of 3 x 3 pixels for each material, and leave the rest of it unlabelled."""
    labels = np.zeros((60, 60), int)
    for material in materials:
        for row in range(3, 60, 7):
            column = {TREE: 3 + row % 17, WATER: 51 + row % 6, TARP: 28}[material]
            labels[row - 1 : row + 2, column - 1 : column + 2] = material
    return labels


def fit_model(labels, **parameters):
    return md.MILMD(**parameters).fit(md.make_bags(make_scene(0)[0], labels, by="region"))


@pytest.fixture(scope="module")
def model():
    return fit_model(make_labels(TREE, WATER, TARP))


def test_common_and_rare_materials_are_mapped_at_their_extent(model):
    cube, truth = make_scene(1)
    layers = model.map(cube)
    materials = layers["material"].values
    assert model.materials_.tolist() == [WATER, TREE, TARP]
    for material in model.materials_:
        assert (materials[truth == material] == material).mean() > 0.9
        assert layers["material_score"].sel(material=material).values[truth == material].mean() > 0.5
    assert (materials[truth == 0] > 0).mean() < 0.03
    assert_array_equal(materials > 0, layers["detected"])
    assert_array_equal(model.map(cube, threshold=1e30)["material"], 0)


def test_prevalences_match_unmarked_fractions(model):
    bags = md.make_bags(make_scene(0)[0], make_labels(TREE, WATER, TARP), by="region")
    _, rows, columns = bags.positions[bags.labels[bags.codes] == 0].T
    truth = make_scene(0)[1][rows, columns]
    assert_allclose(model.prevalences_, [(truth == WATER).mean(), (truth == TREE).mean(), 0], atol=0.02)
    assert model.summary()["materials"]["4"]["prevalence"] == model.prevalences_[1]


@pytest.mark.parametrize("material", [TREE, TARP])
def test_only_class_is_mapped_at_its_extent(material):
    cube, truth = make_scene(1)
    detected = fit_model(make_labels(material) > 0).map(cube)["detected"].values
    assert detected[truth == material].mean() > 0.9 and detected[truth != material].mean() < 0.03


def test_plain_model_leaves_unlabelled_targets_out_of_its_background():
    cube, truth = make_scene(1)
    detected = fit_model(make_labels(TREE) > 0, plain=True).map(cube)["detected"].values
    assert detected[truth == TREE].mean() > 0.9 and detected[truth != TREE].mean() < 0.03


def test_held_out_accuracy_reveals_two_names_for_one_material():
    labels = make_labels(TREE, WATER)
    labels[(labels == TREE) & (ROWS // 7 % 2 == 0)] = 1
    layers = fit_model(labels).map(make_scene(1)[0])
    accuracies = layers.attrs["held_out_materials"]
    assert accuracies[str(WATER)] == 1 and min(accuracies["1"], accuracies[str(TREE)]) < 0.7


def test_declared_negatives_have_no_prevalence():
    labels = np.where(make_labels(TREE) > 0, 1, 2)
    bags = md.make_bags(make_scene(0)[0], labels, positive=1, negative=2, by="region")
    assert md.MILMD(1).fit(bags).prevalences_.tolist() == [0]


def test_stored_model_maps_chunks_with_nodata_identically(model, tmp_path):
    cube = make_scene(2)[0]
    cube[20:23, 10:50] = np.nan
    model.save(tmp_path / "model.zarr")
    loaded = md.load(tmp_path / "model.zarr")
    expected = model.map(cube)
    actual = loaded.map(da.from_array(cube, (17, 25, -1))).compute()
    assert loaded.summary() == model.summary() and (expected["material"][21, 10:50] == -1).all()
    assert_array_equal(actual["material"], expected["material"])
    assert_allclose(actual["material_score"], expected["material_score"], atol=1e-4)


def test_materials_survive_alignment_and_band_loss(model):
    cube, truth = make_scene(3)
    cube = cube * np.linspace(1.2, 1.5, 20) + 0.05
    aligned = model.map(cube, align=True)
    cube[..., 7] = np.nan
    for layers in (aligned, model.with_background(cube).map(cube)):
        assert (layers["material"].values == truth).mean() > 0.95


@pytest.mark.parametrize("plain", [False, True])
def test_table_bags_learn_a_signature_for_each_name(plain):
    X = np.random.default_rng(0).normal(size=(2000, 8))
    ids = np.arange(2000) // 20
    X[:300:20, 2] += 9
    X[300:600:20, 5] += 9
    y = np.select([ids < 15, ids < 30], ["tin", "lead"], "none")
    model = md.MILMD(2, plain=plain).fit(md.Bags(X, y, ids, positive=["tin", "lead"]))
    assert model.signature_names_ == ["lead signature 1", "tin signature 1"]
    assert model.signatures_.argmax(axis=1).tolist() == [5, 2]
    assert model.map(X[:600:20])["material"].values.tolist() == [2] * 15 + [1] * 15


def test_object_identifiers_are_merged_into_one_target():
    X = np.random.default_rng(0).normal(size=(1000, 5))
    ids = np.arange(1000) // 10
    X[:400:10, 2] += 9
    with pytest.warns(md.DataWarning, match="Merged 40 classes"):
        model = md.MILMD(1).fit(md.Bags(X, ids + 1, ids, positive=range(1, 41)))
    assert "material" not in model.map(X)
