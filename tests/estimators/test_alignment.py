"""Scene alignment, on simulated acquisitions whose radiometry and content are known."""

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import milmd_dask as md

BAND_COUNT = 24
TARGET = 5
NEW_MATERIAL = 6
_rng = np.random.default_rng(0)
MATERIALS = 0.4 + 0.5 * ndimage.gaussian_filter1d(_rng.normal(size=(7, BAND_COUNT)), 3, axis=1)
GAIN = 1.25 + 0.1 * np.sin(np.arange(BAND_COUNT) / 3) + _rng.normal(0, 0.02, BAND_COUNT)
OFFSET = _rng.normal(0.03, 0.01, BAND_COUNT)


def make_scene(seed, dominant=None, fraction=0.8):
    """Return a cube of 6 x 6 pixel fields and their classes. ``dominant`` fills a ``fraction`` of them."""
    rng = np.random.default_rng(seed)
    fields = rng.choice(6, (16, 16), p=[0.25, 0.25, 0.2, 0.15, 0.1, 0.05])
    if dominant is not None:
        fields[rng.random(fields.shape) < fraction] = dominant
    classes = np.kron(fields, np.ones((6, 6), int))
    illumination = rng.uniform(0.9, 1.1, (*classes.shape, 1))
    return MATERIALS[classes] * illumination + rng.normal(0, 0.005, (*classes.shape, BAND_COUNT)), classes


def reacquire(cube):
    return cube * GAIN + OFFSET


@pytest.fixture(scope="module")
def detector():
    cube, classes = make_scene(1)
    return md.MILMD(1).fit(md.make_bags(cube, classes == TARGET, tile=6))


@pytest.fixture(scope="module")
def classifier():
    cube, classes = make_scene(1)
    is_labelled = np.random.default_rng(0).random(classes.shape) < 0.06
    return md.KNFST().fit(*md.class_samples(cube, np.where(is_labelled, classes + 1, 0)))


@pytest.fixture(params=["detector", "classifier"])
def model(request):
    return request.getfixturevalue(request.param)


def test_estimate_alignment_recovers_the_transform(model):
    cube, _ = make_scene(2)
    alignment = model.estimate_alignment(reacquire(cube))
    assert np.abs(alignment.transform(reacquire(cube)) - cube).mean() < 0.005


def test_estimate_alignment_recovers_a_gain_common_to_all_bands(detector):
    np.testing.assert_allclose(detector.estimate_alignment(2 * make_scene(2)[0]).gain, 0.5, rtol=0.05)


@pytest.mark.parametrize(("size", "gain"), [(80, 1.3), (120, 0.7), (120, 1.3)])
def test_estimate_alignment_prefers_a_complete_match_to_a_nearer_partial_one(size, gain):
    cube, classes = md.simulated_scene(size)
    model = md.MIACE().fit(md.make_bags(cube, classes, positive=7))
    np.testing.assert_allclose(model.estimate_alignment(gain * cube).gain, 1 / gain, rtol=0.01)


def test_detector_map_equals_map_of_transformed_cube(detector):
    cube = reacquire(make_scene(2)[0])
    layers = detector.map(cube)
    record = layers.attrs["alignment"]
    expected = detector.map(cube * record["gain"] + record["offset"], align=False)
    for name in ("score", "fraction"):
        assert np.quantile(np.abs(layers[name] - expected[name]), 0.99) < 1e-3


def test_detector_threshold_holds_in_another_acquisition(detector):
    cube, classes = make_scene(2)
    detected = detector.map(reacquire(cube))["detected"].values
    assert detected[classes == TARGET].mean() > 0.95
    assert detected[classes != TARGET].mean() < 0.03


def test_knfst_classes_hold_in_another_acquisition(classifier):
    cube, classes = make_scene(2)
    assert (classifier.map(reacquire(cube))["class"] == classes + 1).mean() > 0.85
    assert (classifier.map(reacquire(cube), align=False)["class"] == classes + 1).mean() < 0.2


@pytest.mark.parametrize("dominant", [None, TARGET, NEW_MATERIAL])
def test_map_leaves_the_training_acquisition_unchanged(model, dominant):
    cube, _ = make_scene(3, dominant)
    layers = model.map(cube)
    assert layers.attrs["alignment"]["status"] == "same radiometry"
    np.testing.assert_array_equal(layers["score"], model.map(cube, align=False)["score"])


def test_alignment_keeps_a_target_that_fills_most_of_the_scene(detector):
    cube, classes = make_scene(3, TARGET)
    detected = detector.map(reacquire(cube))["detected"].values
    assert detected[classes == TARGET].mean() > 0.95
    assert detected[classes != TARGET].mean() < 0.1


@pytest.mark.parametrize("fraction", [0.55, 0.9])
def test_alignment_keeps_a_new_class_that_fills_most_of_the_scene(classifier, fraction):
    cube, classes = make_scene(3, NEW_MATERIAL, fraction)
    predicted = classifier.map(reacquire(cube))["class"].values
    assert (predicted[classes == NEW_MATERIAL] == 255).mean() > 0.95


def test_alignment_recovers_known_classes_beside_a_dominant_new_class(classifier):
    cube, classes = make_scene(3, NEW_MATERIAL, 0.55)
    predicted = classifier.map(reacquire(cube), threshold=1e30)["class"].values
    assert (predicted == classes + 1)[classes != NEW_MATERIAL].mean() > 0.9


def test_alignment_refuses_a_scene_of_one_unknown_material(classifier):
    cube = MATERIALS[NEW_MATERIAL] + np.random.default_rng(0).normal(0, 0.005, (60, 60, BAND_COUNT))
    layers = classifier.map(cube)
    assert layers.attrs["alignment"]["status"] == "too little in common"
    assert (layers["class"] == 255).all()
    assert classifier.map(cube, align=True).attrs["alignment"]["status"] == "aligned"


def test_alignment_is_independent_of_chunks_and_reads_few_blocks(detector):
    cube = np.tile(reacquire(make_scene(2)[0]), (30, 1, 1))
    blocks_read = set()

    def record_block(block, block_id):
        blocks_read.add(block_id)
        return block

    lazy = da.from_array(cube, (48, 48, -1)).map_blocks(record_block, meta=cube[:0])
    np.testing.assert_array_equal(
        detector.estimate_alignment(lazy).gain, detector.estimate_alignment(cube).gain
    )
    assert 0 < len(blocks_read) < lazy.npartitions / 2


def test_scene_sample_survives_stores_of_bags_and_models(tmp_path, classifier):
    cube, classes = make_scene(1)
    labels = np.where(np.indices(classes.shape)[0] < 48, classes == TARGET, np.nan)
    bags = md.make_bags(cube, labels, tile=6)
    bags.save(tmp_path / "bags.zarr")
    np.testing.assert_array_equal(md.load(tmp_path / "bags.zarr").scene_sample, bags.scene_sample)
    assert np.isin(bags.scene_sample[:, 0], cube[48:, :, 0]).mean() > 0.4  # unlabelled pixels
    scene = reacquire(make_scene(2)[0])
    for index, model in enumerate([md.MIACE().fit(bags), classifier]):
        model.save(tmp_path / f"{index}.zarr")
        assert (
            md.load(tmp_path / f"{index}.zarr").map(scene).attrs["alignment"]
            == model.map(scene).attrs["alignment"]
        )


def test_map_scenes_shares_one_transform_per_acquisition(tmp_path, detector):
    flights = {"same": make_scene(4)[0], "later": reacquire(make_scene(2)[0])}
    for name, cube in flights.items():
        for index, tile in enumerate(np.split(cube, 3)):
            np.save(tmp_path / f"{name}{index}.npy", tile)
    campaign = md.map_scenes(detector, tmp_path, tmp_path / "maps", format="zarr")
    records = {name: md.open_map(path).attrs["alignment"] for name, path in campaign.maps.items()}
    assert {records[f"same{index}"]["status"] for index in range(3)} == {"same radiometry"}
    assert records["later0"] == records["later1"] == records["later2"]
    np.testing.assert_allclose(records["later0"]["gain"], 1 / GAIN, rtol=0.1)


def test_map_scenes_shares_one_transform_among_persisted_arrays(tmp_path, detector, client):
    tiles = [da.from_array(tile).persist() for tile in np.split(reacquire(make_scene(2)[0]), 2)]
    first, second = md.map_scenes(detector, tiles, tmp_path, threshold=0.5, format="zarr").maps.values()
    assert md.open_map(first).attrs["alignment"] == md.open_map(second).attrs["alignment"]


def test_map_scenes_accepts_a_kernel_function(tmp_path):
    cube = np.random.default_rng(0).normal(size=(30, 30, 4))
    np.save(tmp_path / "cube.npy", cube)
    model = md.KNFST(kernel=lambda A, B: np.exp(-((A[:, None] - B) ** 2).sum(axis=2) / 8)).fit(cube[0])
    campaign = md.map_scenes(model, tmp_path / "cube.npy", tmp_path / "maps", format="zarr")
    np.testing.assert_allclose(
        md.open_map(campaign.maps["cube"])["score"], model.map(cube)["score"], rtol=1e-5
    )


def test_with_background_aligns_pixel_scores_once(detector):
    cube, classes = make_scene(2)
    adapted = detector.with_background(reacquire(cube))
    flagged = adapted.predict(reacquire(cube))
    assert flagged[classes == TARGET].mean() > 0.95
    assert flagged[classes != TARGET].mean() < 0.03
    assert adapted.map(reacquire(cube)).attrs["alignment"]["status"] == "same radiometry"


def test_with_background_recomputes_the_default_threshold_of_a_library():
    rng = np.random.default_rng(0)
    spectrum = np.full(8, 9.0)
    scene = rng.standard_t(4, size=(100, 100, 8))
    adapted = md.SMF(spectrum).fit(rng.normal(size=(100, 100, 8))).with_background(scene)
    assert adapted.threshold_ == pytest.approx(md.SMF(spectrum).fit(scene).threshold_, rel=0.15)


def test_map_rejects_invalid_align(detector):
    cube, _ = make_scene(2)
    with pytest.raises(md.InputError, match="align must be"):
        detector.map(cube, align="yes")
    with pytest.raises(md.InputError, match="requires a cube"):
        detector.map(cube[0], align=True)
    with pytest.raises(md.InputError, match="no sample of a training scene"):
        md.ACE(MATERIALS[TARGET]).fit(cube).map(cube, align=True)


def test_map_leaves_single_real_tiles_of_the_training_acquisition_unchanged(shared_data):
    cubes = np.load(shared_data / "scenes" / "enmap_potsdam_tiles.npz")["cubes"]
    cubes = cubes[..., (cubes != -32768).all(axis=(0, 1, 2))].astype(float)
    for training, others in (np.split(cubes, 2), np.split(cubes[::-1], 2)):
        model = md.MIACE().fit(md.make_bags(list(training), [np.eye(32)] * len(training)))
        assert not any(model.estimate_alignment(tile).is_applied for tile in others)
