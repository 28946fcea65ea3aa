"""Time the combination search.

``python -m benchmarks.speed.search [C K]`` instead prints the cluster costs of one hard search.
"""

import pickle
import sys
import time
from functools import partial
from math import comb
from unittest.mock import patch

import dask
import numpy as np
from distributed import get_task_stream

import milmd_dask as md
from benchmarks.speed import peers
from benchmarks.speed.harness import Timing, estimate_dense_time, time_best_run
from benchmarks.speed.workloads import (
    CORN,
    GRASSES,
    SOYBEANS,
    make_whitened_pines_bags,
    select_pines_candidates,
)
from milmd_dask.numerics.search.bounds import QuantizedTable
from milmd_dask.numerics.search.state import Branch, SearchState
from milmd_dask.numerics.search.table_search import TableSearch

WORKLOADS = {"easy": (CORN, 1.0), "hard": (SOYBEANS, 0.1), "hard, grasses": (GRASSES, 0.1)}


def run_benchmarks(benchmark):
    bags = make_whitened_pines_bags()
    candidates = select_pines_candidates(50)
    baseline = benchmark.time_peer("NumPy", partial(peers.compute_objective_values, candidates, bags, 4))
    np.testing.assert_allclose(
        md.objective_values(candidates[:20], bags, 4),
        peers.compute_objective_values(candidates[:20], bags, 4),
        atol=1e-12,
    )
    cell_count = comb(50, 4) * _count_negatives(bags)
    measure_search = partial(_measure_search, benchmark, seconds_per_cell=baseline.seconds / cell_count)
    for _ in benchmark.iterate_interfaces(["NumPy", "cluster"]):
        function = partial(md.objective_values, candidates, benchmark.prepare_input(bags), 4)
        limit = estimate_dense_time(2 * cell_count)  # a maximum and an addition
        benchmark.measure("`objective_values` C = 50, K = 4", function, baseline, limit)
        measure_search("hard", 200, 6)
    for _ in benchmark.iterate_interfaces(["NumPy"]):
        measure_search("easy", 200, 6)
        measure_search("hard, grasses", 200, 6)
        measure_search("hard", 200, 6, top=10)
        measure_search("hard", 200, 8)
        measure_search("hard", 1000, 6)
        _measure_pair_bounds(benchmark)
        _measure_tied_values(benchmark)
    for _ in benchmark.iterate_interfaces(["Zarr"]):
        with dask.config.set({"milmd.table-memory": 0}):
            measure_search("hard", 200, 6, note=", streamed")


def measure_large_search(benchmark, size):
    _measure_search(benchmark, "hard, grasses", 1000, size)


def _count_negatives(bags):
    return int(bags.sizes[bags.labels == 0].sum())


def _measure_search(benchmark, name, count, size, top=1, note="", seconds_per_cell=0):
    classes, alpha = WORKLOADS[name]
    bags = make_whitened_pines_bags(classes)
    baseline = Timing("NumPy, extrapolated", seconds_per_cell * comb(count, size) * _count_negatives(bags))
    arguments = select_pines_candidates(count, classes), benchmark.prepare_input(bags), size, alpha
    note += f", top {top}" if top > 1 else ""
    benchmark.measure(
        f"`best_combination` C = {count:,}, K = {size}, {name}{note}",
        partial(md.best_combination, *arguments, top=top),
        baseline if seconds_per_cell else None,
    )


def _measure_pair_bounds(benchmark, count=1000):
    """Time the kernel that dominates a hard search, on one thread."""
    quantized = QuantizedTable.from_table(np.random.default_rng(0).normal(size=(count, 16_000)))
    free = np.arange(count, dtype=np.int32)
    branch = Branch(free[:0], free, np.full_like(free, count), np.inf, 1.0)
    # A vector's SAD and addition take as long as a multiply-add: 4 bytes for 2 float32 operations.
    operations = comb(count, 2) * quantized.levels[:, 0].size / 2
    benchmark.measure(
        f"One table of pair bounds, C = {count:,}, on one thread",
        partial(quantized.compute_pair_bounds, branch, 7, are_similar=False),
        limit=estimate_dense_time(operations * dask.system.CPU_COUNT, "float32"),
    )


def _measure_tied_values(benchmark):
    """Time the worst case. Each axis is the highest in as many pixels as any other, so nothing is pruned."""
    ids = np.arange(10_000) // 25
    candidates = np.eye(60)
    pixels = candidates[np.arange(10_000) % 60] * (np.arange(10_000) >= 40)[:, None]
    bags = md.Bags(pixels, ids == 0, ids)
    benchmark.measure(
        "`best_combination` C = 60, K = 4, all values tied",
        partial(md.best_combination, candidates, bags, 4),
        benchmark.time_peer("`objective_values`", md.objective_values(candidates, bags, 4).argmax().compute),
    )


def print_cluster_costs(count=200, size=9):
    """Search on two workers, and print the costs from which larger clusters are extrapolated."""
    classes, alpha = WORKLOADS["hard"]
    arguments = select_pines_candidates(count, classes), make_whitened_pines_bags(classes)
    with md.local_cluster(2) as client:
        md.best_combination(*arguments, min(size, 7), alpha)  # loads the kernels everywhere
        with (
            patch.object(
                TableSearch, "initialize_state", autospec=True, side_effect=TableSearch.initialize_state
            ) as start,
            patch.object(
                SearchState, "split_branches", autospec=True, side_effect=SearchState.split_branches
            ) as split,
            get_task_stream(client) as stream,
        ):
            start_time = time.time()
            wall_seconds = md.best_combination(*arguments, size, alpha).seconds
    tasks = [task for task in stream.data if "search_branches" in str(task["key"])]
    spans = np.array(
        [(s["start"], s["stop"]) for t in tasks for s in t["startstops"] if s["action"] == "compute"]
    )
    task_seconds = np.diff(spans).sum()
    setup_seconds = spans.min() - start_time
    table_search = start.call_args.args[0]
    print(
        f"C = {count}, K = {size}, 2 workers: {wall_seconds:.2f} s, "
        f"{split.call_count} rounds, {len(tasks)} tasks"
    )
    print(f"In tasks: {task_seconds:.2f} s in all, {np.diff(spans).max():.2f} s at most")
    print(f"Serial, before the first task: {setup_seconds:.2f} s")
    idle_seconds = wall_seconds - setup_seconds - task_seconds / 2
    print(f"Idle between and within rounds: {idle_seconds / split.call_count:.3f} s a round")
    print(f"Sent once to each worker: {len(pickle.dumps(table_search)):,} bytes")

    # The client's part of a round grows with the workers, so it is timed on as many real partitions.
    state = table_search.initialize_state()
    ramp_up_rounds = 0
    for workers in (10, 100, 1000):
        while 0 < len(state.branches) < workers:
            state = state.merge_partitions(
                [table_search.run_search(partition, 0) for partition in state.split_branches(workers)]
            )
            ramp_up_rounds = ramp_up_rounds + 1
        if len(partitions := state.split_branches(workers)) < workers:
            print(f"{workers} workers: this search never has as many open branches")
            break
        merge_seconds = time_best_run(
            lambda state=state, workers=workers: state.merge_partitions(state.split_branches(workers))
        )
        print(
            f"{workers} workers: all busy after {ramp_up_rounds} rounds; "
            f"{merge_seconds:.4f} s a round to split and merge; "
            f"{len(pickle.dumps(partitions[0])):,} bytes a task each way; "
            f"rounds up to {max(2, workers / 50):g} s"
        )


if __name__ == "__main__":
    print_cluster_costs(*map(int, sys.argv[1:]))
