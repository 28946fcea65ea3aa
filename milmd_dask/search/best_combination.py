"""The exact search for the combination of candidates with the highest objective."""

import time
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any

import numpy as np

from milmd_dask.data.bags import Bags, warn_excluded_pixels
from milmd_dask.data.inputs import to_numpy
from milmd_dask.display import format_html_table
from milmd_dask.io.store import schema
from milmd_dask.io.store.checkpoint import Checkpoint
from milmd_dask.io.store.serialization import deserialize_fields, serialize_fields
from milmd_dask.numerics.search.objective import Objective
from milmd_dask.numerics.search.spec import SearchSpec
from milmd_dask.numerics.search.state import SearchState
from milmd_dask.numerics.search.table_search import TableSearch
from milmd_dask.parallel.blocks import reduce_blocks
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.parallel.progress import log_status
from milmd_dask.search.plan import Plan, can_hold_table, check_feasible, check_top
from milmd_dask.search.problem import BlockScorer, SearchProblem
from milmd_dask.search.solvers import solve_in_memory, solve_streamed
from milmd_dask.types import ArrayLike, Floats, Ints, PathLike


@dataclass(frozen=True)
class RunnerUp:
    """A combination that ranks below the best.

    Attributes
    ----------
    indices : int64 of shape (n_targets,)
        The ascending candidate indices.
    objective : float

    Examples
    --------
    >>> bags = Bags.from_list([[[1.0, 0.0]], [[0.0, 1.0]]], labels=[1, 0])
    >>> best_combination(np.eye(2), bags, n_targets=1, top=2).runners_up
    [RunnerUp(indices=array([1]), objective=-1.0)]
    """

    indices: Ints
    objective: float


@dataclass(frozen=True, repr=False)
class SearchResult:
    """The best combination, and the statistics of its search.

    Attributes
    ----------
    indices : int64 of shape (n_targets,)
        The ascending candidate indices.
    signatures : array of shape (n_targets, band)
        The candidates at ``indices``.
    objective : float
    terms : dict of str to float
        ``objective = positive - negative - diversity - constraint``.
    n_combinations, n_scored : int
        The number of combinations, and the number that the pair bounds did not prune.
    gap : float
        0 unless a time limit stopped the search. No unlisted combination exceeds the objective of the last
        listed one by more than this.
    seconds : float
        The elapsed time.
    runners_up : list of RunnerUp
        The ``top - 1`` next best combinations, in order.

    Examples
    --------
    >>> bags = Bags.from_list([[[1.0, 0.0]], [[0.0, 1.0]]], labels=[1, 0])
    >>> best = best_combination(np.eye(2), bags, n_targets=1)
    >>> best.indices, best.objective, best.is_optimal
    (array([0]), 1.0, True)
    """

    indices: Ints
    signatures: Floats
    objective: float
    terms: dict[str, float]
    n_combinations: int
    n_scored: int
    gap: float
    seconds: float
    runners_up: list[RunnerUp] = field(default_factory=list)

    @property
    def is_optimal(self) -> bool:
        """Whether the best combination and the runners-up are proven optimal."""
        return self.gap == 0

    @property
    def pruned(self) -> float:
        """The fraction of the combinations that were not scored."""
        return 1 - self.n_scored / self.n_combinations

    def summary(self) -> dict[str, Any]:
        """Summarize the search.

        Returns
        -------
        dict
            The indices, the objective and its terms, the counts, the gap and the seconds, as built-in types.
        """
        solution = {"indices": self.indices.tolist(), "objective": self.objective, **self.terms}
        counts = {"combinations": self.n_combinations, "scored": self.n_scored, "pruned": self.pruned}
        return {**solution, **counts, "gap": self.gap, "seconds": self.seconds}

    def to_dict(self) -> dict[str, Any]:
        """Convert to a JSON-serializable dict.

        Returns
        -------
        dict
            Every field by name, with arrays as lists.
        """
        values = serialize_fields(self, schema.SEARCH_RESULT)
        fields = {key: np.asarray(value).tolist() for key, value in values.items()}
        return fields | {"runners_up": [[row.indices.tolist(), row.objective] for row in self.runners_up]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> SearchResult:
        """Invert ``to_dict``.

        Parameters
        ----------
        fields : dict
            ``runners_up`` may be missing, as in stores of format 1.

        Returns
        -------
        SearchResult
        """
        parsed: dict[str, Any] = {name: np.array(fields[name]) for name in ("indices", "signatures")}
        parsed["runners_up"] = [RunnerUp(np.array(row), value) for row, value in fields.get("runners_up", ())]
        return deserialize_fields(cls, schema.SEARCH_RESULT, fields | parsed)

    def __repr__(self) -> str:
        status = "optimal" if self.is_optimal else f"within {self.gap:.3g} of the optimum"
        return (
            f"SearchResult(indices={self.indices.tolist()}, objective={self.objective:.6g}, {status}, "
            f"scored {self.n_scored:,} of {self.n_combinations:,} combinations)"
        )

    def _repr_html_(self) -> str:
        return format_html_table("Best combination", self.summary())


def best_combination(
    candidates: ArrayLike,
    bags: Bags,
    n_targets: int,
    alpha: float = 1.0,
    lam: float = 1.0,
    *,
    top: int = 1,
    time_limit: float | None = None,
    checkpoint: PathLike | None = None,
) -> SearchResult:
    """Find the ``n_targets`` candidates with the highest MIL-MD objective. The data are not whitened.

    The result is the float64 optimum. Of values that tie within rounding, the lexicographically first wins.

    Parameters
    ----------
    candidates : array of shape (candidate, band)
        At most 4,000. A band that is NaN in all candidates, or bad in the bags, is dropped.
    bags : Bags
        In memory or lazy.
    n_targets : int
        The number of candidates in a combination.
    alpha, lam : float
        The weights of the diversity and constraint terms.
    top : int
        The number of best combinations to find, at most 10,000. All of them are exact.
    time_limit : float, optional
        The seconds after which the best combination so far is returned, with its proven ``gap``.
    checkpoint : path or URL, optional
        A directory for the search state, from which the same call resumes on any number of workers.

    Returns
    -------
    SearchResult
        With ``indices`` of shape (n_targets,), and the ``top - 1`` next best as ``runners_up``.

    References
    ----------
    Zhong, Gong and Shan, 2020, equation 15.

    Examples
    --------
    >>> bags = Bags.from_list([[[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]], [[0.0, 1.0, 0.0]]], labels=[1, 0])
    >>> best = best_combination(np.eye(3), bags, n_targets=2, top=2)
    >>> best.indices.tolist(), best.objective, best.runners_up
    ([0, 2], 1.0, [RunnerUp(indices=array([0, 1]), objective=-0.5)])
    """
    start_time = time.monotonic()
    problem = SearchProblem.from_candidates(candidates, bags, n_targets, alpha, lam)
    check_feasible(len(problem.candidates), int(n_targets), time_limit)
    top = check_top(top)
    log_status(str(Plan.for_search(bags, len(problem.candidates), int(n_targets), other_passes=1)))
    invalid = reduce_blocks(problem.count_invalid, add, bags.X, bags.codes, label="Checking the bags")
    result = search_bags(
        problem, bags, invalid.subtract_from(bags.sizes), time_limit, Checkpoint(checkpoint), top
    )
    warn_excluded_pixels(int(invalid.counts.sum()))
    signatures = to_numpy(candidates)[result.indices]
    return replace(result, signatures=signatures, seconds=time.monotonic() - start_time)


def search_bags(
    problem: SearchProblem,
    bags: Bags,
    valid_sizes: Ints,
    time_limit: float | None,
    checkpoint: Checkpoint,
    top: int = 1,
) -> SearchResult:
    """Solve ``problem`` on the active scheduler. ``valid_sizes`` counts each bag's valid pixels."""
    start_time = time.monotonic()
    deadline = start_time + (np.inf if time_limit is None else time_limit)
    solve = solve_in_memory if can_hold_table(bags, len(problem.candidates)) else solve_streamed
    scorer = BlockScorer.from_problem(problem, bags.labels, valid_sizes)
    # The checkpoint's fingerprint covers the tables, so rounding must not vary by machine.
    with limit_blas_threads():
        spec, state = solve(scorer, bags, top, deadline, checkpoint)
    return _build_result(problem.candidates, spec, state, start_time)


def search_table(
    candidates: Floats, objective: Objective, table: Floats, time_limit: float | None
) -> SearchResult:
    """Solve a small problem in this thread, from its weighted (candidate, negative pixel) ``table``."""
    start_time = time.monotonic()
    search = TableSearch.from_table(candidates, objective, table)
    state = search.initialize_state()
    if not state.is_done:
        state = search.run_search(state, np.inf if time_limit is None else time_limit)
    return _build_result(candidates, search.spec, state, start_time)


def _build_result(
    candidates: Floats, spec: SearchSpec, state: SearchState, start_time: float
) -> SearchResult:
    ranking = [
        RunnerUp(np.array(row, np.int64), value)
        for row, value in state.incumbents.rank_combinations(spec.originals)
    ]
    best = ranking[0]
    negative = (
        float(spec.objective.compute_partial_values(best.indices[None].astype(np.int32))[0]) - best.objective
    )
    gap = state.upper_bound - ranking[-1].objective
    return SearchResult(
        indices=best.indices,
        signatures=candidates[best.indices],
        objective=best.objective,
        terms=spec.objective.compute_terms(best.indices, negative),
        n_combinations=spec.n_combinations,
        n_scored=min(state.n_scored, spec.n_combinations),
        gap=0.0 if state.is_done else max(gap, float(state.incumbents.errors.max())),
        seconds=time.monotonic() - start_time,
        runners_up=ranking[1:],
    )
