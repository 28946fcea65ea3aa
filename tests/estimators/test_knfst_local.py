"""KNFST's local models: accuracy, cost, and distributed fits into a store."""

import pickle
import tracemalloc
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from helpers import as_kind
from novelty_samples import compute_flagged_fraction, make_blobs
from scipy.linalg import lapack
from sklearn.metrics import roc_auc_score

import milmd_dask as md
from milmd_dask.errors import StoreError
from milmd_dask.estimators.novelty import incremental_fit, outputs, parameters
from milmd_dask.estimators.novelty.region_cache import StoredRegion
from milmd_dask.numerics.knfst.kernels import RbfKernel

X_TEST, Y_TEST = make_blobs(600, 2, n_classes=5)


@pytest.fixture
def factorised_sizes(monkeypatch):
    """Record the size of every matrix passed to the Cholesky factorisation."""
    sizes = []
    original = lapack.dpotrf
    monkeypatch.setattr(lapack, "dpotrf", lambda a, **options: sizes.append(len(a)) or original(a, **options))
    return sizes


@pytest.fixture
def small_regions(monkeypatch):
    """Use models of 90 samples and regions of 360, so that small lazy inputs are not loaded."""
    monkeypatch.setattr(incremental_fit, "_REGION_TO_MODEL_RATIO", 4)
    monkeypatch.setattr(parameters, "_DEFAULT_LOCAL_SIZE", 90)
    monkeypatch.setattr(incremental_fit, "_SORT_BLOCK_BYTES", 20_000)


def list_region_names(store):
    return {path.name for path in (store / "regions").iterdir()}


@pytest.mark.parametrize(
    "options", [{}, {"kernel": "spectral_angle"}, {"kernel": "chi2"}, {"kernel": "linear"}]
)
def test_local_models_match_exact_model_auc(options, small_regions):
    X, y = make_blobs(1500, 1)
    exact, local = (md.KNFST(local_size=size, **options).fit(X, y) for size in (None, 90))
    aucs = [roc_auc_score(Y_TEST > 2, model.novelty_score(X_TEST)) for model in (exact, local)]
    assert aucs[1] > aucs[0] - 0.01 and 0.02 < compute_flagged_fraction(local, make_blobs(2000, 3)[0]) < 0.09
    assert local.summary()["samples_per_model"] == 90 and not hasattr(local, "projection_")


def test_novelty_score_evaluates_one_local_model_per_sample(small_regions, monkeypatch):
    model = md.KNFST().fit(*make_blobs(3000, 1))
    tile_sizes = []
    original = RbfKernel.fill_tile
    monkeypatch.setattr(
        RbfKernel,
        "fill_tile",
        lambda self, *arrays: tile_sizes.append(arrays[2].size) or original(self, *arrays),
    )
    model.novelty_score(X_TEST)
    assert sum(tile_sizes) == 90 * len(X_TEST)


@pytest.mark.parametrize("lazy", [False, True])
def test_novelty_score_is_independent_of_batch_size(lazy, monkeypatch):
    model = md.KNFST(local_size=60).fit(*make_blobs(300, 1))
    expected = model.novelty_score(X_TEST)
    monkeypatch.setattr(outputs, "BLOCK_BYTES", 100)
    scores = model.novelty_score(da.from_array(X_TEST, 70) if lazy else X_TEST)
    assert not lazy or scores.chunksize == (70,)
    np.testing.assert_allclose(scores, expected, rtol=1e-9)


def test_distributed_fit_into_store_matches_fit_in_memory(tmp_path, client):
    X, y = make_blobs(33_000, 1, n_features=2)
    in_memory = md.KNFST(local_size=150).fit(X, y)
    distributed = md.KNFST(local_size=150).fit(
        as_kind("zarr", X, (5000, 2), tmp_path), y, store=tmp_path / "model.zarr"
    )
    X_test = make_blobs(600, 2, 5, 2)[0]
    assert sorted(path.name for path in tmp_path.glob("model.zarr*")) == ["model.zarr"]
    assert (
        len(list_region_names(tmp_path / "model.zarr")) > 4
        and not (tmp_path / "model.zarr" / "sorted").exists()
    )
    for model in (distributed, md.load(tmp_path / "model.zarr")):
        scores = model.decision_function(da.from_array(X_test, 300))
        assert len(pickle.dumps(dict(scores.dask))) < 20_000  # the samples are not in the graph
        np.testing.assert_allclose(scores.compute(), in_memory.decision_function(X_test), rtol=1e-7)


def test_interrupted_fit_resumes_and_rewrites_corrupt_region(tmp_path, small_regions, monkeypatch):
    X, y = make_blobs(2000, 1)
    store = tmp_path / "model.zarr"
    written = []
    original = StoredRegion.write

    def write_until_limit(handle, region):
        if len(written) >= limit:
            raise KeyboardInterrupt
        original(handle, region)
        written.append(handle.location)

    monkeypatch.setattr(StoredRegion, "write", write_until_limit)
    limit = 3
    model = md.KNFST()
    with pytest.raises(KeyboardInterrupt):
        model.fit(da.from_array(X, 300), y, store=store)
    assert not store.exists() and not hasattr(model, "classes_")
    corrupted = written.pop()
    with Path(corrupted, "weights/c/0").open("r+b") as chunk:
        chunk.write(b"\0" * 40)
    limit = 99
    model.fit(da.from_array(X, 300), y, store=store)
    assert len(written) == len(list_region_names(store)) and corrupted in written
    np.testing.assert_allclose(
        model.decision_function(X_TEST), md.KNFST().fit(X, y).decision_function(X_TEST)
    )


def test_partial_fit_refits_only_affected_cells(tmp_path, small_regions, factorised_sizes):
    store = tmp_path / "model.zarr"
    model = md.KNFST().fit(*make_blobs(2000, 1), store=tmp_path / "model.zarr")
    initial_names = list_region_names(store)
    cell_count = factorised_sizes.count(90)
    new_samples = X_TEST[Y_TEST == 4][:8]
    factorised_sizes.clear()
    model.partial_fit(new_samples, [-5] * 8, store=store, overwrite=True)
    assert 0 < len(factorised_sizes) < cell_count / 5 and list_region_names(store) & initial_names
    for updated in (model, md.load(store)):
        assert updated.classify(np.vstack([new_samples, X_TEST[:3]])).tolist() == [-5] * 8 + [0, 1, 2]


def test_partial_fit_applies_a_new_ridge_to_all_regions(small_regions):
    X, y = make_blobs(1000, 1)
    model = md.KNFST().fit(X, y)
    assert len(model._state.regions) > 1 and np.median(model.null_space_distance(X)) < 0.1
    model.set_params(ridge=1e6).partial_fit(X[:1] + 0.1, y[:1])
    assert len(model.samples_) == 1001 and np.abs(model.class_scores(X)).max() < 1e-3


@pytest.mark.parametrize("stored", [False, True])
def test_partial_fit_splits_full_regions(stored, tmp_path, small_regions):
    X, y = make_blobs(3000, 1)
    model = md.KNFST()
    options = {"store": tmp_path / "model.zarr", "overwrite": True} if stored else {}
    for indices in np.split(np.arange(3000), [50, 700, 730, 1500]):
        model.partial_fit(da.from_array(X[indices], 400), y[indices], **options)
    np.testing.assert_array_equal(np.sort(model.samples_, axis=0), np.sort(X, axis=0))
    assert max(map(len, model._state.regions.values())) <= 720 and model.novelty_score(X).max() < 1e-9
    assert 0.02 < compute_flagged_fraction(model, make_blobs(2000, 3)[0]) < 0.09


def test_fit_and_partial_fit_write_to_remote_store(small_regions):
    X, y = make_blobs(1000, 1)
    store = "memory://bucket/knfst.zarr"
    model = md.KNFST().fit(da.from_array(X, 300), y, store=store)
    np.testing.assert_allclose(
        md.load(store).novelty_score(X_TEST), md.KNFST().fit(X, y).novelty_score(X_TEST)
    )
    model.partial_fit(X_TEST[Y_TEST == 4], [4] * 120, store=store, overwrite=True)
    assert md.load(store).classify(X_TEST[[0, 4]]).tolist() == [0, 4]


def test_novelty_score_raises_after_store_is_replaced(tmp_path, small_regions):
    store = tmp_path / "model.zarr"
    md.KNFST().fit(*make_blobs(1000, 1)).save(store)
    stale = md.load(store)
    stale.save(tmp_path / "copy.zarr")
    md.KNFST().fit(*make_blobs(1000, 5)).save(store, overwrite=True)
    with pytest.raises(StoreError, match="replaced"):
        stale.novelty_score(X_TEST)
    assert md.load(tmp_path / "copy.zarr").classify(X_TEST[:3]).tolist() == [0, 1, 2]


def test_auto_precision_uses_float32_only_when_accurate():
    X, y = make_blobs(1500, 1, n_features=8)
    X_test = make_blobs(600, 2, 5, 8)[0].astype(np.float32)
    model = md.KNFST().fit(X, y)
    errors = np.abs(model.novelty_score(X_test) / model.novelty_score(X_test.astype(float)) - 1)
    assert 0 < errors.max() < 0.02
    dense = md.KNFST().fit(X[:, :1], y)  # its samples are too close for float32
    np.testing.assert_array_equal(
        dense.novelty_score(X_test[:, :1]), dense.novelty_score(X_test[:, :1].astype(float))
    )


def test_auto_precision_avoids_float32_after_adding_distant_class(tmp_path):
    distant_samples = make_blobs(300, 3, 1, 8)[0] + 1000
    X_test = (make_blobs(2000, 4, 1, 8)[0] + 1000).astype(np.float32)
    model = md.KNFST().fit(*make_blobs(1500, 1, n_features=8)).partial_fit(distant_samples, [9] * 300)
    model.partial_fit(*make_blobs(30, 5, n_features=8)).save(tmp_path / "known.zarr")
    expected = model.novelty_score(X_test.astype(float))
    for updated in (model, md.load(tmp_path / "known.zarr")):
        np.testing.assert_allclose(updated.novelty_score(X_test), expected, rtol=1e-6)


def test_fit_with_many_classes_has_bounded_memory():
    rng = np.random.default_rng(0)
    y = np.arange(2400) % 2000
    X = 3 * rng.normal(size=(2000, 16))[y] + rng.normal(size=(2400, 16))
    tracemalloc.start()
    predicted = md.KNFST().fit(X, y).nearest_class(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 250e6 and (predicted == y).mean() > 0.95
