"""Bounds and branching, compared with exhaustive scoring in NumPy."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from milmd_dask.numerics.search import bounds, tree
from milmd_dask.numerics.search.bounds import QuantizedTable
from milmd_dask.numerics.search.objective import Objective
from milmd_dask.numerics.search.state import Branch, Incumbents
from milmd_dask.numerics.search.table_search import TableSearch


@pytest.mark.parametrize("are_similar", [False, True])
@pytest.mark.parametrize("is_branch_specific", [False, True])
@pytest.mark.parametrize(
    ("size", "depth"), [(1, 0), (2, 0), (2, 1), (3, 0), (4, 1), (5, 3), (6, 0), (7, 2), (9, 0), (15, 0)]
)
def test_bounds_never_exceed_negative_term(size, depth, is_branch_specific, are_similar):
    rng = np.random.default_rng(size)
    count = max(9, size + 2)
    table = rng.normal(size=(count, 3000)) * rng.lognormal(sigma=2, size=3000) + rng.normal(size=3000)
    order = rng.permutation(count).astype(np.int32)
    branch = Branch(
        order[:depth], order[depth:], np.full(count - depth, count - depth, np.int32), np.inf, 1.0
    )
    selections = np.array(list(combinations(range(count - depth), size - depth)))
    sets = np.array([[*branch.prefix, *branch.free[selection]] for selection in selections], np.int32)
    exact = table[sets].max(axis=1).sum(axis=1)
    quantized = QuantizedTable.from_table(table, branch if is_branch_specific else None)
    screened = quantized.compute_lower_bounds(sets)
    pair_bounds = quantized.compute_pair_bounds(branch, size, are_similar)
    paired = pair_bounds.constant + np.array(
        [
            pair_bounds.singles[selection].sum()
            - np.triu(pair_bounds.overlaps[np.ix_(selection, selection)], 1).sum()
            for selection in selections
        ]
    )
    assert (exact - 3000 * quantized.step <= screened).all() and (screened <= exact).all()
    assert (paired <= screened + 1e-7).all()
    if size - depth <= 2:
        np.testing.assert_allclose(paired, screened)


@pytest.mark.parametrize("count", [1, 2, 5, 64, 95, 96])
def test_sorting_network_sorts_columns(count):
    rows = np.random.default_rng(count).integers(256, size=(count, 256), dtype=np.uint8)
    expected = np.sort(rows, axis=0)[::-1]
    bounds._sort_columns(rows, bounds._build_sorting_network(count))
    np.testing.assert_array_equal(rows, expected)


def make_integer_problem(rng, count):
    """Return a problem with duplicate candidates and exact float64 values, so that ties are exact."""
    candidates = rng.integers(-1, 2, (count, rng.integers(2, 7))).astype(float)
    table = candidates @ rng.integers(-2, 3, (candidates.shape[1], rng.integers(1, 40))) / 16
    return candidates, candidates @ rng.integers(0, 2, candidates.shape[1]), table, 0


def make_float_problem(rng, count):
    candidates = rng.normal(size=(count, 12)) * rng.lognormal(sigma=rng.choice([0, 2]), size=(count, 1))
    return (
        candidates,
        rng.normal(size=count) / 9,
        candidates @ rng.normal(size=(12, 150)) / 150,
        rng.random() / 9,
    )


@pytest.mark.parametrize("table_cost", [0, 300, 10**7])
@pytest.mark.parametrize("make_problem", [make_integer_problem, make_float_problem])
def test_ranking_matches_brute_force_at_any_branching_rate(make_problem, table_cost, monkeypatch):
    monkeypatch.setattr(tree, "_estimate_table_cost", lambda *_: table_cost)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        size = int(rng.choice([1, 2, 3, 4, 4, 5, 8]))
        top = int(rng.choice([1, 1, 2, 7, 60]))
        count = int(rng.integers(size, 13))
        candidates, positive_terms, table, alpha = make_problem(rng, count)
        objective = Objective.from_candidates(candidates, positive_terms * size, size, alpha, 0)
        sets = np.array(list(combinations(range(count), size)))
        products = (candidates @ candidates.T * (1 - np.eye(count)))[sets[:, :, None], sets[:, None]]
        values = positive_terms[sets].sum(axis=1) - table[sets].max(axis=1).sum(axis=1)
        values -= alpha * products.sum(axis=(1, 2)) / max(1, size * (size - 1))
        order = np.argsort(-values, kind="stable")[:top]

        search = TableSearch.from_table(candidates, objective, table, top)
        search = replace(search, spec=replace(search.spec, are_similar=seed % 4 > 1))
        if seed % 2:  # a weak initial bound, so that the tree search has to find the best
            initial = sets[-1:].astype(np.int32)
            monkeypatch.setattr(TableSearch, "find_initial_combinations", lambda _, rows=initial: rows)
        state = search.initialize_state()
        while not state.is_done:
            assert max(state.upper_bound, state.incumbents.values.max()) >= values.max() - 1e-9
            state = state.merge_partitions(
                [search.run_search(partition, 0) for partition in state.split_branches(1 + seed % 3)]
            )
        monkeypatch.setattr(TableSearch, "find_initial_combinations", FIND_INITIAL_COMBINATIONS)
        rows, ranked_values = zip(*state.incumbents.rank_combinations(search.spec.originals), strict=True)
        assert list(map(list, rows)) == sets[order].tolist(), seed
        np.testing.assert_allclose(ranked_values, values[order], atol=1e-9)


@pytest.mark.parametrize("size", [3, 4, 5])
def test_child_branches_keep_every_combination_above_lower_bound(size, monkeypatch):
    monkeypatch.setattr(tree, "_estimate_table_cost", lambda *_: -1)  # every first member becomes a child
    candidates, positive_terms, table, alpha = make_float_problem(np.random.default_rng(1), 22)
    objective = Objective.from_candidates(candidates, positive_terms * size, size, alpha, 0)
    search = TableSearch.from_table(candidates, objective, table)
    sets = np.array(list(combinations(range(22), size)), np.int32)
    values = objective.compute_partial_values(sets) - table[sets].max(axis=1).sum(axis=1)
    lower_bound = np.sort(values)[-40]
    root = search._build_tree(search.spec.root, search.responses.quantized)
    children = root.expand(lower_bound, table.shape[1], 1000)[1]
    covered = {
        frozenset([*child.prefix, *child.free[list(indices)]])
        for child in children
        for indices in combinations(range(len(child.free)), size - 1)
        if all(j < child.partner_counts[i] for i, j in combinations(indices, 2))
    }
    assert covered >= set(map(frozenset, sets[values >= lower_bound]))
    assert any(child.partner_counts[-1] < len(child.free) - 1 for child in children)


FIND_INITIAL_COMBINATIONS = TableSearch.find_initial_combinations


@pytest.mark.parametrize("top", [1, 3, 20])
def test_ranking_of_near_ties_is_independent_of_scoring_order(top):
    rng = np.random.default_rng(top)
    rows = np.arange(200, dtype=np.int32)[:, None]
    values = rng.normal(size=200)
    errors = rng.random(200)
    rankings = set()
    for n_parts in (1, 2, 7, 50):
        parts = np.array_split(rng.permutation(200), n_parts)
        merged, *others = (
            Incumbents.from_scores(top, rows[part], values[part], errors[part]) for part in parts
        )
        for other in others:
            merged = merged.merge(other)
        rankings.add(tuple(merged.rank_combinations(rows[:, 0])))
    assert len(rankings) == 1


@pytest.mark.parametrize(("offset", "are_similar"), [(0, False), (30, True)])
def test_table_search_selects_tighter_bound_variant(offset, are_similar):
    """Whitened spectra are diverse. Raw spectra have a common offset and few dominant directions."""
    rng = np.random.default_rng(0)
    rows = (
        rng.normal(size=(2060, 60)) * (np.geomspace(1, 1e-9, 60) if offset else 1) + offset * np.eye(60)[-1]
    )
    candidates, pixels = np.split(rows / np.linalg.norm(rows, axis=1, keepdims=True), [60])
    objective = Objective.from_candidates(candidates, (candidates @ pixels[:25].T).max(axis=1), 6, 0.1, 1)
    search = TableSearch.from_table(candidates, objective, candidates @ pixels.T / 2000)
    state = search.run_search(search.initialize_state(), np.inf)
    assert search.spec.are_similar == are_similar and state.n_tables < 100 and state.n_scored < 50_000
