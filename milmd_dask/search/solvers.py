"""Distributed branch and bound in rounds. Incumbents are exchanged and checkpointed between rounds.

``solve_in_memory`` sends the (candidate, negative pixel) table to every worker. ``solve_streamed`` recomputes
it from the bags in each round. That pass is expensive, so it serves three pipeline stages at once: it
computes the pair bounds of many branches, screens the last walk's survivors, and scores the last screening's.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from milmd_dask.data.bags import Bags
from milmd_dask.io.store.checkpoint import Checkpoint
from milmd_dask.numerics.bag_reductions import MeanOfMaxima
from milmd_dask.numerics.search.bounds import NegativeTable, PairBounds, compute_magnitudes
from milmd_dask.numerics.search.objective import compute_negative_terms
from milmd_dask.numerics.search.spec import SearchSpec
from milmd_dask.numerics.search.state import Branch, Branches, SearchState
from milmd_dask.numerics.search.table_search import TableSearch
from milmd_dask.numerics.search.tree import Tree
from milmd_dask.parallel.batches import TaskMapper
from milmd_dask.parallel.blocks import Window, add_tuples, reduce_blocks
from milmd_dask.parallel.execution import get_task_slot_count
from milmd_dask.parallel.progress import track_progress
from milmd_dask.parallel.task_names import compute_digest
from milmd_dask.search.problem import BlockScorer
from milmd_dask.types import Floats, Ints, Values

_CHECKPOINT_INTERVAL_SECONDS = 1.0

_INLINE_SECONDS = 0.01  # small searches finish within this, without any task
_MIN_ROUND_SECONDS = 0.05
_MAX_ROUND_SECONDS = 2.0
_ROUND_SECONDS_PER_SLOT = 0.02  # raises the maximum on a large cluster: 10 times the overhead per task
_TARGET_UTILIZATION = 0.85

_SAMPLE_CELLS = 2**21  # of the subsampled table for the initial local search
_CELLS_PER_PASS = 2**21  # of pair bounds, which every block returns
_SURVIVORS_PER_PASS = 2**19
_MIN_SCREENING_COUNT = 512  # fewer survivors are scored without screening


def _run_rounds[State: (SearchState, _Pipeline)](
    state: State,
    run_round: Callable[[State], State],
    deadline: float,
    checkpoint: Checkpoint,
    fingerprint: str,
) -> State:
    """Apply ``run_round`` until the search is done or ``time.monotonic()`` passes ``deadline``."""
    next_checkpoint = 0.0
    with track_progress("Searching") as report_progress:
        while not state.is_done and time.monotonic() < deadline:
            if time.monotonic() >= next_checkpoint:
                checkpoint.save("search", fingerprint, state)
                next_checkpoint = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
            state = run_round(state)
            if report_progress:
                report_progress(state.fraction_done)
    checkpoint.save("search", fingerprint, state)
    return state


def solve_in_memory(
    scorer: BlockScorer, bags: Bags, top: int, deadline: float, checkpoint: Checkpoint
) -> tuple[SearchSpec, SearchState]:
    """Search with the table in memory. Each round redistributes the branches over the current workers."""
    objective, table = scorer.problem.assemble_table(
        reduce_blocks(scorer.summarize_block, add_tuples, bags.X, bags.codes, label="Reading the bags")
    )
    search = TableSearch.from_table(scorer.problem.candidates, objective, table, top)
    fingerprint = (
        "" if checkpoint.directory is None else compute_digest((search.spec, search.responses.quantized))
    )
    state = checkpoint.load("search", fingerprint, SearchState) or search.initialize_state()
    if not state.is_done and time.monotonic() < deadline:
        state = search.run_search(state, _INLINE_SECONDS)
    if state.is_done:
        checkpoint.save("search", fingerprint, state)
        return search.spec, state
    round_seconds = 2 * _MIN_ROUND_SECONDS
    with TaskMapper(partial(search_branches, search), "search_branches") as mapper:

        def run_round(state: SearchState) -> SearchState:
            nonlocal round_seconds
            slots = get_task_slot_count()
            seconds = min(round_seconds, deadline - time.monotonic())
            jobs = [(partition, seconds) for partition in state.split_branches(slots)]
            partitions, busy_seconds = zip(*mapper.map(jobs), strict=True)
            # A task that finishes early leaves its worker idle, so low utilization shortens the next round.
            round_seconds *= 2 if sum(busy_seconds) >= _TARGET_UTILIZATION * slots * seconds else 1 / 4
            max_seconds = max(_MAX_ROUND_SECONDS, _ROUND_SECONDS_PER_SLOT * slots)
            round_seconds = min(max(round_seconds, _MIN_ROUND_SECONDS), max_seconds)
            return state.merge_partitions(partitions)

        return search.spec, _run_rounds(state, run_round, deadline, checkpoint, fingerprint)


def search_branches(search: TableSearch, job: tuple[SearchState, float]) -> tuple[SearchState, float]:
    """Run one task: search a partition for some seconds. Return its new state and the elapsed seconds."""
    start_time = time.monotonic()
    return search.run_search(*job), time.monotonic() - start_time


@dataclass(frozen=True)
class _FirstPass:
    """The result of the first pass of a streamed search."""

    spec: SearchSpec
    initial_combinations: Ints
    response_sums: Floats  # (candidate,) makes the fingerprint depend on the pixel values


@dataclass(frozen=True)
class _Pipeline:
    """The state of a streamed search, and the combinations that are queued for the next pass."""

    state: SearchState
    unscreened: Ints
    unscored: Ints

    @property
    def is_drained(self) -> bool:
        return not len(self.unscreened) and not len(self.unscored)

    @property
    def is_done(self) -> bool:
        return self.is_drained and self.state.is_done

    @property
    def fraction_done(self) -> float:
        return self.state.fraction_done


def solve_streamed(
    scorer: BlockScorer, bags: Bags, top: int, deadline: float, checkpoint: Checkpoint
) -> tuple[SearchSpec, SearchState]:
    """Search without storing the table. Each round is a pass over the bags, then tree-walking tasks."""
    n_pixels = int(scorer.valid_sizes[bags.labels == 0].sum())
    run_first_pass = partial(_run_first_pass, scorer, bags, n_pixels, top)
    first_pass = checkpoint.load_or_compute(
        "bounds", [bags.X, bags.codes], (scorer, top), _FirstPass, run_first_pass
    )
    spec = first_pass.spec
    initial = first_pass.initial_combinations
    empty = initial[:0]
    fingerprint = compute_digest(first_pass)
    with TaskMapper(partial(walk_branches, spec), "walk_branches") as mapper:

        def run_round(pipeline: _Pipeline, expands_branches: bool = True) -> _Pipeline:
            state = pipeline.state
            queue = state.branches.build_queue(state.incumbents.lower_bound)
            batch_size = _choose_batch_size(state.branches, queue) if expands_branches else 0
            branches = [state.branches[index] for index in queue[:batch_size]]
            summarize = partial(
                _bound_block, scorer, spec.are_similar, branches, pipeline.unscreened, pipeline.unscored
            )
            summary_bytes = 8 * (len(pipeline.unscreened) + sum(len(branch.free) ** 2 for branch in branches))
            min_negatives, negatives, *bounds = reduce_blocks(
                summarize, add_tuples, bags.X, bags.codes, label="Bounding", summary_bytes=summary_bytes
            )
            incumbents = state.incumbents.merge(spec.select_incumbents(pipeline.unscored, negatives))
            upper_bounds = spec.compute_upper_bounds(pipeline.unscreened, min_negatives)
            screened = pipeline.unscreened[upper_bounds >= incumbents.lower_bound]

            slots = get_task_slot_count()
            # All workers share a pass, but one walks each table. With few tables, new ones are cheaper.
            effective_pixels = math.ceil(n_pixels * min(1, batch_size / slots))
            max_survivors = max(spec.n_candidates, _SURVIVORS_PER_PASS // max(1, batch_size))
            limits = incumbents.lower_bound, effective_pixels, max_survivors
            tables = list(zip(branches, bounds, strict=True))
            jobs = [(tables[start::slots], limits) for start in range(min(slots, batch_size))]
            results = mapper.map(jobs) if jobs else []
            survivors = np.concatenate([empty, *(combinations for combinations, _ in results)])
            remaining = [state.branches.select(queue[batch_size:]), *(children for _, children in results)]
            new_state = SearchState(
                incumbents,
                Branches.concatenate(remaining),
                state.n_scored + len(survivors),
                state.n_tables + batch_size,
            )
            if incumbents.lower_bound > state.incumbents.lower_bound and not new_state.is_done:
                survivors = np.concatenate([survivors, spec.list_neighbours(incumbents.best)])  # local search
            if len(survivors) < _MIN_SCREENING_COUNT:
                return _Pipeline(new_state, empty, np.concatenate([screened, survivors]))
            return _Pipeline(new_state, survivors, screened)

        if (pipeline := checkpoint.load("search", fingerprint, _Pipeline)) is None:
            no_incumbents = spec.select_incumbents(empty, np.empty(0))
            root = SearchState(no_incumbents, Branches.from_list([spec.root]), len(initial), 0)
            pipeline = run_round(_Pipeline(root, empty, initial))
        pipeline = _run_rounds(pipeline, run_round, deadline, checkpoint, fingerprint)
        while not pipeline.is_drained:  # the gap covers only the open branches, not the queued combinations
            pipeline = run_round(pipeline, expands_branches=False)
    return spec, pipeline.state


def walk_branches(
    spec: SearchSpec, job: tuple[list[tuple[Branch, PairBounds]], tuple[float, int, int]]
) -> tuple[Ints, Branches]:
    """Run one task: expand branches with their pair bounds. Return the survivors and the child branches."""
    tables, limits = job
    results = [Tree.from_bounds(spec, branch, bounds).expand(*limits) for branch, bounds in tables]
    children = Branches.from_list([child for _, branches in results for child in branches])
    return np.concatenate([survivors for survivors, _ in results]), children


def _run_first_pass(scorer: BlockScorer, bags: Bags, n_pixels: int, top: int) -> _FirstPass:
    candidates = scorer.problem.candidates
    summarize = partial(_sample_block, scorer, math.ceil(n_pixels * len(candidates) / _SAMPLE_CELLS))
    maxima, magnitudes, response_sums, samples = reduce_blocks(
        summarize, add_tuples, bags.X, bags.codes, label="Reading the bags"
    )
    objective = scorer.problem.build_objective(maxima)
    sample_search = TableSearch.from_table(candidates, objective, np.concatenate(samples, axis=1), top)
    spec = SearchSpec.from_objective(candidates, objective, magnitudes, top)
    spec = replace(spec, are_similar=sample_search.spec.are_similar)
    return _FirstPass(spec, sample_search.find_initial_combinations(), response_sums)


def _sample_block(
    scorer: BlockScorer, stride: int, window: Window, block: Values, codes: Ints
) -> tuple[MeanOfMaxima, Floats, Floats, list[Floats]]:
    """Return a block's positive maxima, and its table's magnitudes, sums and every ``stride``-th column."""
    table = scorer.compute_table(block, codes)
    sample = table[:, -window[0].start % stride :: stride] * stride
    return scorer.compute_maxima(window, block, codes), compute_magnitudes(table), table.sum(axis=1), [sample]


def _choose_batch_size(branches: Branches, queue: Ints) -> int:
    """Return how many leading branches of ``queue`` fit in ``_CELLS_PER_PASS``; at least one, if any."""
    cells = branches.free_counts[queue] ** 2
    return min(len(queue), max(1, int(np.searchsorted(cells.cumsum(), _CELLS_PER_PASS))))


def _bound_block(
    scorer: BlockScorer,
    are_similar: bool,
    branches: list[Branch],
    unscreened: Ints,
    unscored: Ints,
    _: Window,
    block: Values,
    codes: Ints,
) -> tuple[Any, ...]:
    """Return a block's bounds for ``unscreened``, negative terms for ``unscored``, and pair bounds."""
    table = scorer.compute_table(block, codes)
    negatives = compute_negative_terms(table, unscored)
    if not branches and not len(unscreened):
        return np.empty(0), negatives
    responses = NegativeTable.from_table(table)
    n_targets = int(scorer.problem.n_targets)
    bounds = (
        responses.quantize_branch(branch).compute_pair_bounds(branch, n_targets, are_similar)
        for branch in branches
    )
    return responses.quantized.compute_lower_bounds(unscreened), negatives, *bounds
