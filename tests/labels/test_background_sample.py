"""Sampling of the unmarked background, and the cost of a fit on a scene that is mostly unlabelled."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr

import milmd_dask as md
from milmd_dask.io.files.lazy import list_array_sources
from milmd_dask.labels import from_scenes, regions
from milmd_dask.parallel.task_names import is_content_addressed

SHAPE = (403, 617)
CUBE = np.random.default_rng(0).random((*SHAPE, 2), "float32")
POINTS = pd.DataFrame(np.random.default_rng(1).integers(400, size=(20, 2)), columns=["row", "column"])


def make_label_raster():
    labels = np.zeros(SHAPE)
    labels[POINTS["row"], POINTS["column"]] = 1
    labels[100:140, 450:600] = 2
    labels[300:, 500:] = np.nan
    return labels


def to_pixel_labels(bags, shape=SHAPE):
    """Return an image of each pixel's bag label, with -1 for the pixels in no bag."""
    image = np.full(shape, -1)
    _, rows, columns = np.asarray(bags.positions).T
    image[rows, columns] = bags.labels[np.asarray(bags.codes)]
    return image


@pytest.mark.parametrize("limit", [10_000, 100_000])
@pytest.mark.parametrize("by", ["tile", "region"])
def test_sample_keeps_labelled_pixels_and_whole_blocks_spread_over_scene(by, limit):
    labels = make_label_raster()
    full, sampled = (
        to_pixel_labels(md.make_bags(CUBE, labels, positive=1, by=by, max_background_pixels=value))
        for value in (None, limit)
    )
    is_background = (full == 0) & (labels == 0)
    np.testing.assert_array_equal(sampled[~is_background], full[~is_background])
    is_sampled = is_background & (sampled == 0)
    assert 0.97 * limit < is_sampled.sum() <= limit
    blocks = np.add.outer(np.arange(SHAPE[0]) // 10 * 100, np.arange(SHAPE[1]) // 10)
    np.testing.assert_array_equal(is_background & np.isin(blocks, blocks[is_sampled]), is_sampled)
    for area in (np.s_[:200, :200], np.s_[200:, :200], np.s_[:200, 200:400], np.s_[200:, 400:]):
        rate = is_sampled[area].sum() / is_background[area].sum()
        assert rate == pytest.approx(limit / is_background.sum(), rel=0.25)


def test_background_within_limit_is_kept_in_larger_scene():
    labels = np.full(SHAPE, np.nan)
    labels[:50, :60] = 0
    labels[5, 5] = 1
    assert md.make_bags(CUBE, labels, max_background_pixels=3000).sizes.sum() == 3000


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("labels", [POINTS, make_label_raster() == 1], ids=["points", "raster"])
def test_sample_is_independent_of_chunks(monkeypatch, labels, is_cached):
    monkeypatch.setattr(regions, "_MAX_PANEL_BYTES", 8 * 70 * 200)
    monkeypatch.setattr(from_scenes, "_MAX_CACHED_BYTES", np.inf if is_cached else 0)
    cube = np.tile(CUBE, (2, 2, 1))
    labels = labels if labels is POINTS else np.pad(labels, [(0, length) for length in SHAPE])
    expected, bags = (
        md.make_bags(source, labels, radius=2, max_background_pixels=40_000)
        for source in (cube, da.from_array(cube, (70, 45, 2)))
    )
    positions, codes, X = da.compute(bags.positions, bags.codes, bags.X)
    order = slice(None) if is_cached else np.lexsort(positions.T[::-1])
    np.testing.assert_array_equal(positions[order], expected.positions)
    np.testing.assert_array_equal(codes[order], expected.codes)
    np.testing.assert_array_equal(X, cube[positions[:, 1], positions[:, 2]])


def test_limit_is_shared_by_scenes_in_proportion_to_area():
    labels = make_label_raster() == 1
    bags = md.make_bags([CUBE, CUBE[:100]], [labels, labels[:100]], max_background_pixels=20_000)
    counts = np.bincount(bags.positions[bags.labels[bags.codes] == 0, 0])
    np.testing.assert_allclose(counts, [16_000, 4000], rtol=0.1)


@pytest.mark.parametrize("limit", [0, 99, 1.5, "all"])
def test_invalid_limit_is_rejected(limit):
    with pytest.raises(md.InputError, match="max_background_pixels"):
        md.make_bags(CUBE, POINTS, max_background_pixels=limit)


@pytest.mark.parametrize(
    "chunks", [((150,) * 75, (150,) * 80), ((8,) * 1500, (12_000,))], ids=["tiles", "whole rows"]
)
def test_fit_from_twenty_points_reads_at_most_400_blocks(chunks):
    reads = []

    def read_block(block_id=None):
        reads.append(block_id)
        return np.random.default_rng(block_id).random((chunks[0][0], chunks[1][0], 4), "float32")

    cube = da.map_blocks(read_block, chunks=(*chunks, (4,)), meta=np.empty((0, 0, 0), "float32"))
    bags = md.make_bags(cube, POINTS * 28, radius=2)
    md.MIACE(n_targets=1).fit(bags)
    assert 950_000 < bags.summary()["negative_pixels"] <= 1_000_000
    assert len(reads) <= 400


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_sparse_cube_of_50_terabytes_has_background_around_its_labels(tmp_path):
    path = tmp_path / "cube.zarr"
    shape = (500_000, 500_000, 50)
    array = zarr.create_array(path, shape=shape, chunks=(256, 256, 50), dtype="f4", fill_value=np.nan)
    array[256_000:256_256, :256] = np.random.default_rng(0).random((256, 256, 50), "float32")
    points = pd.DataFrame({"row": [256_020], "column": [20]})
    bags = md.make_bags(path, points, max_background_pixels=200_000)
    assert bags.labels.tolist() == [1, 0]
    assert bags.sizes[1] > 1000
    assert is_content_addressed(bags.X)
    assert list_array_sources([bags.X]) == [str(path)]
