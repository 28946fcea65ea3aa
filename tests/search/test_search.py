import json
import os
import sys
from contextlib import nullcontext
from functools import partial
from itertools import combinations
from math import comb

import dask
import dask.array as da
import naive
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream
from helpers import KINDS, as_kind, golden, golden_names, no_computing, ragged_bags
from threadpoolctl import threadpool_limits

import milmd_dask as md
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.numerics.bag_reductions import MeanOfMaxima
from milmd_dask.numerics.search.combinations import list_combinations
from milmd_dask.numerics.search.state import SearchState
from milmd_dask.parallel.batches import TaskMapper
from milmd_dask.search import plan


def set_table_memory(streamed):
    return dask.config.set({"milmd.table-memory": 0}) if streamed else nullcontext()


def get_combinations(*position_and_sizes):
    return md.combination_indices(*position_and_sizes).tolist()


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", golden_names("objective"))
def test_search_matches_matlab(name, streamed):
    case = golden(name)
    settings = int(case["n_targets"]), case["alpha"], case["lam"]
    bags = md.Bags(case["X"], case["y"], case["bags"])
    with set_table_memory(streamed):
        values = md.objective_values(case["candidates"], bags, *settings).compute()
        best = md.best_combination(case["candidates"], bags, *settings)
    np.testing.assert_allclose(values, case["values"], rtol=0, atol=1e-9)
    assert best.objective == pytest.approx(case["values"].max(), abs=1e-9)
    first = np.flatnonzero(case["values"] > case["values"].max() - 1e-13)[0]
    assert best.indices.tolist() == get_combinations(first, len(case["candidates"]), settings[0])
    if "tied" not in name:
        np.testing.assert_allclose(best.signatures, case["best_signatures"], atol=1e-9)


CANDIDATES = {
    "unit": lambda rng, c: normalize_rows(c),
    "any scale": lambda rng, c: c * 10.0 ** rng.uniform(-4, 4, (len(c), 1)),
    "one outlier": lambda rng, c: normalize_rows(c) * np.where(np.arange(len(c)) == 2, 1e7, 1)[:, None],
    "duplicates": lambda rng, c: normalize_rows(c)[rng.integers(0, 4, len(c))],
    "near ties": lambda rng, c: (
        normalize_rows(c)[rng.integers(0, 3, len(c))] + 1e-9 * rng.normal(size=c.shape)
    ),
    "clusters": lambda rng, c: normalize_rows(c[rng.integers(0, 2, len(c))] + 0.1 * rng.normal(size=c.shape)),
}


@pytest.mark.parametrize("family", CANDIDATES)
@pytest.mark.parametrize("seed", range(12))
def test_best_combination_matches_exhaustive_search(family, seed):
    rng = np.random.default_rng(seed)
    X, y, ids = ragged_bags(rng)
    candidates = CANDIDATES[family](rng, rng.normal(size=(10, X.shape[1])))
    settings = 1 + seed % 6, [0.0, 0.1, 1.0, -0.5][seed % 4], [1.0, 0.0, 2.0][seed // 4]
    indices, value = naive.best_combination(candidates, X, y, ids, *settings)
    for streamed in (False, True):
        with set_table_memory(streamed):
            best = md.best_combination(candidates, md.Bags(X, y, ids), *settings)
        assert best.indices.tolist() == indices
        assert best.objective == pytest.approx(value, rel=1e-12, abs=1e-12)
        assert best.is_optimal


@pytest.fixture(scope="module")
def hard_problem():
    """A problem with weak bounds that needs several rounds, and its optimum from exhaustive scoring."""
    rng = np.random.default_rng(1)
    X, y, ids = ragged_bags(rng, n_bands=40, n_bags=60, largest=20)
    X[y == 1] *= 0.01
    candidates = normalize_rows(rng.normal(size=(44, 40)))
    values = md.objective_values(candidates, md.Bags(X, y, ids), 5, alpha=0.0).compute()
    return candidates, (X, y, ids), get_combinations(int(values.argmax()), 44, 5), values.max()


@pytest.fixture
def short_rounds(monkeypatch):
    for name in ("_INLINE_SECONDS", "_MIN_ROUND_SECONDS"):
        monkeypatch.setattr(f"milmd_dask.search.solvers.{name}", 0)
    monkeypatch.setattr("milmd_dask.search.solvers._CELLS_PER_PASS", 10_000)
    monkeypatch.setattr("milmd_dask.numerics.search.tree._estimate_table_cost", lambda *_: 3000)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("on_cluster", [False, True])
def test_best_combination_finds_optimum_over_many_rounds(
    hard_problem, short_rounds, streamed, on_cluster, tmp_path, request
):
    candidates, (X, y, ids), indices, value = hard_problem
    if on_cluster:
        request.getfixturevalue("client")
    with set_table_memory(streamed):
        best = md.best_combination(
            candidates, md.Bags(as_kind("zarr", X, (90, 40), tmp_path), y, ids), 5, 0.0
        )
    assert best.indices.tolist() == indices
    assert best.objective == pytest.approx(value, abs=1e-12)
    assert 0 < best.pruned < 1


@pytest.mark.parametrize("streamed", [False, True])
def test_time_limit_returns_valid_gap(hard_problem, short_rounds, streamed):
    candidates, data, _, value = hard_problem
    with set_table_memory(streamed):
        best = md.best_combination(candidates, md.Bags(*data), 5, 0.0, time_limit=0)
    assert not best.is_optimal
    assert best.objective - 1e-12 <= value <= best.objective + best.gap
    assert best.objective == pytest.approx(naive.objective(best.signatures, *data, 0.0, 1.0))


def test_checkpoint_resumes_only_identical_search(hard_problem, short_rounds, tmp_path, capsys):
    candidates, (X, y, ids), indices, _ = hard_problem
    with threadpool_limits(1):  # simulates a node with a different core count
        first = md.best_combination(candidates, md.Bags(X, y, ids), 5, 0.0, checkpoint=tmp_path)
    with md.progress(), threadpool_limits(2):
        resumed = md.best_combination(
            candidates, md.Bags(X, y, ids), 5, 0.0, checkpoint=tmp_path, time_limit=0
        )
        assert "Resuming" in capsys.readouterr().err
        changed = X.copy()
        changed[np.flatnonzero(y == 0)[0], 0] += 1e-6
        other = md.best_combination(
            candidates, md.Bags(changed, y, ids), 5, 0.0, checkpoint=tmp_path, time_limit=0
        )
        assert "Resuming" not in capsys.readouterr().err
    assert resumed.is_optimal and not other.is_optimal
    assert resumed.indices.tolist() == indices and resumed.n_scored == first.n_scored


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("chunks", [(7, 6), (1000, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_search_is_independent_of_array_type_and_chunks(kind, chunks, streamed, tmp_path):
    rng = np.random.default_rng(5)
    X, y, ids = ragged_bags(rng)
    candidates = normalize_rows(rng.normal(size=(8, 6)))
    sets, expected = naive.objective_values(candidates, X, y, ids, 3)
    bags = md.Bags(as_kind(kind, X, chunks, tmp_path), y, ids)
    with set_table_memory(streamed):
        with no_computing():
            values = md.objective_values(candidates, bags, 3)
        best = md.best_combination(candidates, bags, 3)
    assert isinstance(values, da.Array)
    np.testing.assert_allclose(values.compute(), expected, atol=1e-12)
    assert tuple(best.indices) == sets[expected.argmax()]
    assert best.terms == pytest.approx(naive.objective_terms(best.signatures, X, y, ids, 1.0, 1.0))


@pytest.mark.parametrize("streamed", [False, True])
def test_objective_values_computes_on_cluster(client, streamed, tmp_path):
    rng = np.random.default_rng(6)
    X, y, ids = ragged_bags(rng)
    candidates = rng.normal(size=(7, 6))
    md.Bags(X, y, ids).save(tmp_path / "bags")
    with set_table_memory(streamed):
        values = md.objective_values(candidates, md.load(tmp_path / "bags"), 3).compute()
    np.testing.assert_allclose(values, naive.objective_values(candidates, X, y, ids, 3)[1], atol=1e-12)


def test_objective_values_computes_single_chunk_independently():
    rng = np.random.default_rng(7)
    X, y, ids = ragged_bags(rng)
    candidates = normalize_rows(rng.normal(size=(200, 6)))
    values = md.objective_values(candidates, md.Bags(X, y, ids), 5)
    assert values.shape == (comb(200, 5),)
    expected = naive.objective(candidates[get_combinations(2 * 10**9, 200, 5)], X, y, ids, 1.0, 1.0)
    assert values[2 * 10**9].compute() == pytest.approx(expected)


@pytest.mark.parametrize("streamed", [False, True])
def test_search_for_one_target_among_hundreds_of_candidates(streamed):
    rng = np.random.default_rng(7)
    X, y, ids = ragged_bags(rng)
    candidates = normalize_rows(rng.normal(size=(300, 6)))
    expected = naive.objective_values(candidates, X, y, ids, 1)[1]
    with set_table_memory(streamed):
        values = md.objective_values(candidates, md.Bags(X, y, ids), 1).compute()
        best = md.best_combination(candidates, md.Bags(X, y, ids), 1)
    np.testing.assert_allclose(values, expected, atol=1e-12)
    assert best.indices.tolist() == [expected.argmax()]


def test_best_combination_prunes_duplicate_candidates():
    rng = np.random.default_rng(8)
    X, y, ids = ragged_bags(rng)
    distinct = normalize_rows(rng.normal(size=(3, 6)))
    best = md.best_combination(np.tile(distinct, (100, 1)), md.Bags(X, y, ids), 6)
    assert best.n_scored < 1000
    assert (
        best.indices.tolist()
        == md.best_combination(np.tile(distinct, (6, 1)), md.Bags(X, y, ids), 6).indices.tolist()
    )


def test_best_combination_excludes_and_counts_invalid_pixels():
    rng = np.random.default_rng(9)
    X, y, ids = ragged_bags(rng)
    candidates = normalize_rows(rng.normal(size=(6, 6)))
    is_invalid = (ids == 1) | (ids == 3) | (np.arange(len(X)) % 7 == 0)
    X[is_invalid, 2] = np.resize([np.nan, np.inf, -np.inf], is_invalid.sum())
    with pytest.warns(DataWarning, match=f"Left out {is_invalid.sum()} pixels"):
        best = md.best_combination(candidates, md.Bags(X, y, ids), 2)
    assert best.objective == pytest.approx(
        naive.best_combination(candidates, X[~is_invalid], y[~is_invalid], ids[~is_invalid], 2)[1]
    )


@pytest.mark.parametrize("dtype", [">f8", "float16", "int16", ">i2"])
def test_objective_values_accepts_narrow_and_big_endian_dtypes(dtype):
    rng = np.random.default_rng(10)
    X, y, ids = ragged_bags(rng)
    X = (X * 5000).astype(dtype)
    candidates = (rng.normal(size=(5, 6)) * 5000).astype(dtype)
    expected = naive.objective_values(candidates.astype(float), X.astype(float), y, ids, 2)[1]
    np.testing.assert_allclose(md.objective_values(candidates, md.Bags(X, y, ids), 2), expected, rtol=1e-12)


def test_combination_order_matches_itertools():
    expected = [list(s) for s in combinations(range(7), 3)]
    assert list_combinations(4, 35, 7, 3).tolist() == expected[4:]
    assert (
        get_combinations(np.arange(35, dtype=np.uint8), 7, 3)
        == expected
        == get_combinations(da.arange(-35, 0), 7, 3)
    )
    assert md.combination_indices(np.zeros((2, 0), int), 7, 3).shape == (2, 0, 3)
    assert get_combinations(1, 100, 99) == [*range(98), 99]
    assert get_combinations([comb(3999, 11), -1], 4000, 12) == [list(range(1, 13)), list(range(3988, 4000))]


@pytest.mark.parametrize(("positions", "message"), [(35, "35 comb"), (-36, "35 comb"), ([1.5], "integers")])
def test_combination_indices_rejects_invalid_positions(positions, message):
    with pytest.raises(InputError, match=message):
        md.combination_indices(positions, 7, 3)


@pytest.mark.parametrize("streamed", [False, True])
def test_runners_up_match_sorted_objective_values(hard_problem, short_rounds, streamed):
    candidates = hard_problem[0][:25]
    data = hard_problem[1]
    values = md.objective_values(candidates, md.Bags(*data), 5, 0.0).compute()
    order = np.argsort(-values)[:300]
    with set_table_memory(streamed):
        best = md.best_combination(candidates, md.Bags(*data), 5, 0.0, top=300)
    best = md.SearchResult.from_dict(json.loads(json.dumps(best.to_dict())))
    assert [result.indices.tolist() for result in (best, *best.runners_up)] == get_combinations(order, 25, 5)
    np.testing.assert_allclose(
        [result.objective for result in best.runners_up], values[order[1:]], atol=1e-12
    )


def test_workers_added_during_search_receive_branches(hard_problem, short_rounds, monkeypatch):
    candidates, data, indices, _ = hard_problem
    original_split = SearchState.split_branches
    sizes = []

    def split_after_scaling(state, count):
        if len(sizes) == 1:
            cluster.scale(3)
            client.wait_for_workers(3, timeout=60)
        sizes.append(len(partitions := original_split(state, count)))
        return partitions

    monkeypatch.setattr(SearchState, "split_branches", split_after_scaling)
    monkeypatch.setattr("milmd_dask.search.solvers._ROUND_SECONDS_PER_SLOT", 0)
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
        get_task_stream(client) as stream,
    ):
        assert md.best_combination(candidates, md.Bags(*data), 5, 0.0).indices.tolist() == indices
    assert sizes[:3] == [1, 1, 3]
    assert len({task["worker"] for task in stream.data if "search_branches" in str(task["key"])}) == 3


@pytest.mark.parametrize("function", [md.best_combination, md.objective_values])
@pytest.mark.parametrize(
    ("candidates", "labels", "size", "message"),
    [
        (np.eye(3), [1, 0], 4, "only 3 candidates"),
        (np.eye(3), [1, 0], 0, "at least 1"),
        (np.eye(3), [1, 0], 1.5, "an integer"),
        (np.eye(3), [1, 1], 2, "no negative bag"),
        (np.eye(3), [0, 0], 2, "no positive bag"),
        (np.eye(4), [1, 0], 2, "3 bands"),
        (np.diag([1, np.nan, 1]), [1, 0], 2, "NaN"),
        (np.ones((3000, 3)), [1, 0], 12, "combinations"),
        (np.ones((50_000, 3)), [1, 0], 2, "cluster them"),
    ],
)
def test_search_rejects_invalid_input(function, candidates, labels, size, message):
    with pytest.raises(InputError, match=message):
        function(candidates, md.Bags.from_list([np.eye(3), np.eye(3)], labels), size)


def _get_process_id(_shared, _item):
    return os.getpid()


def test_shared_value_tasks_run_on_all_workers(client):
    with TaskMapper(partial(_get_process_id, np.zeros(10**6)), "search") as mapper:
        for _ in range(3):
            assert len(set(mapper.map(range(2)))) == 2


def test_mean_of_maxima_retains_only_incomplete_bags():
    codes = np.arange(100) // 10
    values = np.random.default_rng(0).normal(size=(100, 3))
    first, rest = (
        MeanOfMaxima.from_rows(codes[part], values[part], np.full(10, 10)) for part in np.s_[:45, 45:]
    )
    assert (first.codes.tolist(), (first + rest).codes.tolist()) == ([4], [])
    np.testing.assert_allclose((first + rest).mean, values.reshape(10, 10, 3).max(axis=1).mean(axis=0))


@pytest.mark.parametrize(("memory", "is_streamed"), [(2**30, True), (2**33, False), (sys.maxsize, True)])
def test_large_table_is_held_only_by_workers_of_known_ample_memory(memory, is_streamed, monkeypatch):
    monkeypatch.setattr(plan, "get_worker_memory", lambda: memory)
    ids = np.minimum(np.arange(30_000), 1)
    bags = md.Bags(np.ones((30_000, 2)), ids == 0, ids)
    assert plan.Plan.for_search(bags, 1000, 3, 0).is_streamed == is_streamed
