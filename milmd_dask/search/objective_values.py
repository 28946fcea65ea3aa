"""The objective of every combination, as a lazy array."""

from collections.abc import Callable
from functools import partial
from math import ceil, comb
from operator import add
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed, delayed

from milmd_dask.data.bags import Bags, warn_excluded_pixels
from milmd_dask.errors import InputError
from milmd_dask.numerics.bag_reductions import BagCounts
from milmd_dask.numerics.search.combinations import list_combinations, unrank_combinations
from milmd_dask.numerics.search.objective import Objective, compute_negative_terms
from milmd_dask.parallel.batches import Merge
from milmd_dask.parallel.blocks import (
    Window,
    add_tuples,
    as_lazy,
    get_block_row_count,
    reduce_blocks,
    reduce_blocks_lazily,
)
from milmd_dask.parallel.dask_internals import make_block_windows
from milmd_dask.parallel.execution import call_with_serial_blas
from milmd_dask.parallel.task_names import wrap_constant
from milmd_dask.search.plan import can_hold_table, check_search_sizes
from milmd_dask.search.problem import BlockScorer, SearchProblem
from milmd_dask.types import ArrayLike, Floats, Ints, Values
from milmd_dask.validation import check_count

_COST_PER_TASK = 2**29  # combinations times pixels
_MAX_CHUNK_SIZE = 2**20
_MAX_CHUNK_COUNT = 2**20

type _Chunks = tuple[tuple[int, ...], ...]


def objective_values(
    candidates: ArrayLike, bags: Bags, n_targets: int, alpha: float = 1.0, lam: float = 1.0
) -> da.Array:
    """Return the MIL-MD objective of every combination of ``n_targets`` candidates, in lexicographic order.

    The data are not whitened.

    Parameters
    ----------
    candidates : array of shape (candidate, band)
        A band that is NaN in all candidates, or bad in the bags, is dropped.
    bags : Bags
        In memory or lazy.
    n_targets : int
        The number of candidates in a combination.
    alpha, lam : float
        The weights of the diversity and constraint terms.

    Returns
    -------
    lazy float64 array of shape (C choose K,)
        Each chunk can be computed independently. ``combination_indices`` maps a position to its combination.

    Examples
    --------
    >>> bags = Bags.from_list([[[1.0, 0.0]], [[0.0, 1.0]]], labels=[1, 0])
    >>> objective_values(np.eye(2), bags, n_targets=1).compute()
    array([ 1., -1.])
    """
    problem = SearchProblem.from_candidates(candidates, bags, n_targets, alpha, lam)
    is_lazy = not (isinstance(bags.X, np.ndarray) and can_hold_table(bags, len(problem.candidates)))
    return build_objective_values(problem, bags, is_lazy=is_lazy)


def build_objective_values(
    problem: SearchProblem, bags: Bags, *, is_lazy: bool = False, is_resumable: bool = False
) -> da.Array:
    """Return lazy objective values. Unless ``is_lazy``, the summary passes over the bags run at once.

    With ``is_resumable``, the array is named by the content of the summaries, so that a write can resume.
    """

    def summarize_bags(summarize: Any, merge: Merge[Any], finalize: Callable[[Any], Any]) -> Any:
        if is_lazy:
            return delayed(finalize)(reduce_blocks_lazily(summarize, merge, bags.X, bags.codes))
        return finalize(reduce_blocks(summarize, merge, bags.X, bags.codes, label="Reading the bags"))

    def share_value(value: Any) -> Delayed:
        return value if isinstance(value, Delayed) else wrap_constant(value, is_resumable)

    _choose_chunks(problem, 1)  # rejects too many combinations before any pixel is read
    scorer = summarize_bags(
        problem.count_invalid, add, partial(_build_scorer, problem, bags.labels, bags.sizes)
    )
    if not can_hold_table(bags, len(problem.candidates)):
        objective = summarize_bags(scorer.compute_maxima, add, problem.build_objective)
        return _map_tiles(share_value(scorer), share_value(objective), problem, bags)
    objective_and_table = summarize_bags(scorer.summarize_block, add_tuples, problem.assemble_table)
    chunks = _choose_chunks(problem, int(bags.sizes[bags.labels == 0].sum()))
    return _map_chunks(_compute_values, share_value(objective_and_table), chunks)


def combination_indices(positions: ArrayLike, n_candidates: int, n_targets: int) -> Ints:
    """Return the combinations at ``positions`` in the result of ``objective_values``.

    Parameters
    ----------
    positions : integer array of any shape
        Zero-based; negative counts from the end. A lazy array, such as ``values.argmax()``, is computed.
    n_candidates, n_targets : int
        The same as in the call to ``objective_values``.

    Returns
    -------
    int64 array of shape (..., n_targets)
        The ascending candidate indices for each position.

    Examples
    --------
    >>> combination_indices([0, 1, 9], n_candidates=5, n_targets=3).tolist()
    [[0, 1, 2], [0, 1, 3], [2, 3, 4]]
    """
    n_candidates = check_count("n_candidates", n_candidates)
    n_targets = check_count("n_targets", n_targets)
    check_search_sizes(n_candidates, n_targets)
    ranks = np.asarray(positions)
    total = comb(n_candidates, n_targets)
    if ranks.dtype.kind not in "iu" and not all(type(rank) is int for rank in ranks.flat):
        raise InputError(f"positions must be integers; got {ranks.dtype}.")
    if ranks.size and not -total <= int(ranks.min()) <= int(ranks.max()) < total:
        raise InputError(
            f"{n_targets} of {n_candidates} candidates make {total:,} combinations, "
            f"but positions range from {ranks.min():,} to {ranks.max():,}."
        )
    ranks = np.asarray(ranks.astype(np.int64 if total < 2**63 else object) % total)
    return unrank_combinations(ranks, n_candidates, n_targets)


def _build_scorer(problem: SearchProblem, labels: Ints, sizes: Ints, invalid: BagCounts) -> BlockScorer:
    scorer = BlockScorer.from_problem(problem, labels, invalid.subtract_from(sizes))
    warn_excluded_pixels(int(invalid.counts.sum()))
    return scorer


def _choose_chunks(problem: SearchProblem, n_pixels: int) -> _Chunks:
    """Return the chunks along the combinations, for tasks that each process ``n_pixels``."""
    total = comb(len(problem.candidates), int(problem.n_targets))
    if total > (limit := _MAX_CHUNK_SIZE * _MAX_CHUNK_COUNT):
        raise InputError(
            f"There are {total:,} combinations, but at most {limit:,} can be listed. "
            "Use best_combination, which finds the best one without listing them."
        )
    size = min(max(_COST_PER_TASK // max(1, n_pixels), 1024, total // 2**16), _MAX_CHUNK_SIZE)
    return tuple(da.core.normalize_chunks(ceil(total / ceil(total / size)), (total,)))


def _map_tiles(scorer: Delayed, objective: Delayed, problem: SearchProblem, bags: Bags) -> da.Array:
    """Build the values with one task per (chunk of combinations, block of pixels), without a whole table."""
    X, codes = as_lazy(bags.X, bags.codes)
    chunks = _choose_chunks(problem, get_block_row_count(X))
    tiles = da.blockwise(
        partial(call_with_serial_blas, _compute_tile_negatives),
        "cpb",
        *(scorer, None, make_block_windows(chunks), "c", X, "pb", codes, "p"),
        new_axes={"c": chunks[0]},
        adjust_chunks={"p": 1, "b": 1},
        align_arrays=False,
        meta=np.empty((0, 0, 0)),
        token="negative-term",
    )
    negatives = tiles.sum(axis=(1, 2), split_every=4)
    values: da.Array = _map_chunks(_compute_partial_values, objective, chunks) - negatives
    return values


def _map_chunks(function: Any, shared: Delayed, chunks: _Chunks) -> da.Array:
    """Return the array whose chunk at each window is ``function(shared, window)``."""
    values: da.Array = da.blockwise(
        function,
        "c",
        *(shared, None, make_block_windows(chunks), "c"),
        new_axes={"c": chunks[0]},
        align_arrays=False,
        meta=np.empty(0),
        token="objective",
    )
    return values


def _list_window(window: Window, n_candidates: int, n_targets: int) -> Ints:
    return list_combinations(window[0].start, window[0].stop, n_candidates, n_targets)


def _compute_values(objective_and_table: tuple[Objective, Floats], window: Window) -> Floats:
    objective, table = objective_and_table
    combinations = _list_window(window, len(table), objective.n_targets)
    return objective.compute_partial_values(combinations) - compute_negative_terms(table, combinations)


def _compute_partial_values(objective: Objective, window: Window) -> Floats:
    return objective.compute_partial_values(
        _list_window(window, len(objective.positive), objective.n_targets)
    )


def _compute_tile_negatives(scorer: BlockScorer, window: Window, block: Values, codes: Ints) -> Floats:
    combinations = _list_window(window, len(scorer.problem.candidates), int(scorer.problem.n_targets))
    return compute_negative_terms(scorer.compute_table(block, codes), combinations)[:, None, None]
