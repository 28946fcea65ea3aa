"""Branch and bound over an in-memory (candidate, negative pixel) table."""

import time
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from milmd_dask.numerics.search.bounds import NegativeTable, QuantizedTable
from milmd_dask.numerics.search.objective import Objective, compute_negative_terms
from milmd_dask.numerics.search.spec import SearchSpec
from milmd_dask.numerics.search.state import Branch, Branches, Incumbents, SearchState
from milmd_dask.numerics.search.tree import Tree
from milmd_dask.types import Floats, Ints

_BATCH_COST = 2**31  # combinations times pixels, between two deadline checks
_MAX_STARTS = 32  # of the local search
_SWEEP_BUDGET = 10**8  # member pairs in one sweep of all starts
_MAX_SWEEPS = 4
_FIRST_BATCH_SIZE = 16  # screened combinations that are scored first, to raise the lower bound for the rest


@dataclass(frozen=True)
class TableSearch:
    """The data with which one task bounds, walks, screens and scores any branch."""

    spec: SearchSpec
    responses: NegativeTable

    @classmethod
    def from_table(cls, candidates: Floats, objective: Objective, table: Floats, top: int = 1) -> Self:
        """Build a search that uses the variant of the pair bounds that is tighter at the root."""
        responses = NegativeTable.from_table(table)
        spec = SearchSpec.from_objective(candidates, objective, responses.magnitudes, top)
        variants = [cls(replace(spec, are_similar=are_similar), responses) for are_similar in (False, True)]
        if objective.n_targets < 3:  # both variants are exact
            return variants[0]
        return min(
            variants, key=lambda variant: variant._build_tree(spec.root, responses.quantized).looseness
        )

    def initialize_state(self) -> SearchState:
        """Find incumbents by local search, and expand the root."""
        initial = self.find_initial_combinations()
        root = Branches.from_list([self.spec.root])
        return self.run_search(
            SearchState(self._score_combinations(initial, -np.inf), root, len(initial), 0), 0
        )

    def run_search(self, state: SearchState, seconds: float) -> SearchState:
        """Expand open branches depth first, at least one, until none remain or ``seconds`` have passed."""
        deadline = time.monotonic() + seconds
        incumbents = state.incumbents
        n_scored = state.n_scored
        n_tables = state.n_tables
        pending = state.branches.build_queue(incumbents.lower_bound)[::-1].tolist()
        stack: list[Branch] = []
        while stack or pending:
            branch = stack.pop() if stack else state.branches[pending.pop()]
            if branch.upper_bound < incumbents.lower_bound:
                continue
            best_value = incumbents.values.max()
            incumbents, children, n_survivors = self._expand_branch(branch, incumbents)
            if incumbents.values.max() > best_value:  # a new best often has better neighbours
                incumbents = self._update_incumbents(incumbents, self._run_local_search(incumbents.best))
            stack += children
            n_scored += n_survivors
            n_tables += 1
            if time.monotonic() >= deadline:
                break
        remaining = [state.branches.select(np.array(pending, np.intp)), Branches.from_list(stack)]
        return SearchState(incumbents, Branches.concatenate(remaining), n_scored, n_tables)

    def _build_tree(self, branch: Branch, quantized: QuantizedTable) -> Tree:
        bounds = quantized.compute_pair_bounds(branch, self.spec.objective.n_targets, self.spec.are_similar)
        return Tree.from_bounds(self.spec, branch, bounds)

    def _expand_branch(self, branch: Branch, incumbents: Incumbents) -> tuple[Incumbents, list[Branch], int]:
        """Return the updated incumbents, the child branches, and the number of combinations screened."""
        quantized = self.responses.quantize_branch(branch)
        n_pixels = self.responses.table.shape[1]
        max_survivors = np.clip(_BATCH_COST // n_pixels, 2**12, 2**17)
        survivors, children = self._build_tree(branch, quantized).expand(
            incumbents.lower_bound, n_pixels, max_survivors
        )
        upper_bounds = self.spec.compute_upper_bounds(survivors, quantized.compute_lower_bounds(survivors))
        unpruned = np.flatnonzero(upper_bounds >= incumbents.lower_bound)
        if len(unpruned) > (batch_size := _FIRST_BATCH_SIZE + self.spec.top):
            batch = unpruned[np.argpartition(upper_bounds[unpruned], -batch_size)[-batch_size:]]
            incumbents = self._update_incumbents(incumbents, survivors[batch])
            upper_bounds[batch] = np.nan
            unpruned = np.flatnonzero(upper_bounds >= incumbents.lower_bound)
        if len(unpruned):
            incumbents = self._update_incumbents(incumbents, survivors[unpruned])
        return incumbents, children, len(survivors)

    def _score_combinations(self, combinations: Ints, lower_bound: float) -> Incumbents:
        negatives = compute_negative_terms(self.responses.table, combinations)
        return self.spec.select_incumbents(combinations, negatives, lower_bound)

    def _update_incumbents(self, incumbents: Incumbents, combinations: Ints) -> Incumbents:
        return incumbents.merge(self._score_combinations(combinations, incumbents.lower_bound))

    def find_initial_combinations(self) -> Ints:
        """Return up to ``top`` combinations from a multi-start local search, to set the first lower bound."""
        n_targets = self.spec.objective.n_targets
        n_candidates = self.spec.n_candidates
        n_starts = min(_MAX_STARTS, 2 + n_candidates // 6, 1 + _SWEEP_BUDGET // (n_candidates * n_targets**3))
        # The top-ranked candidates may all be similar, so successive starts add more noise to the ranks.
        noise = np.random.default_rng(0).random((n_starts, n_candidates))
        ranks = (
            np.arange(n_candidates) + noise * np.geomspace(2 * n_targets, 8 * n_candidates, n_starts)[:, None]
        )
        return self._run_local_search(self.spec.root.free[ranks.argsort(axis=1)[:, :n_targets]])

    def _run_local_search(self, combinations: Ints) -> Ints:
        """Swap one member at a time. Return the ``top`` best local optima and neighbours, by quantized J."""

        def estimate_values(rows: Ints) -> Floats:
            return self.spec.compute_upper_bounds(rows, self.responses.quantized.compute_lower_bounds(rows))

        n_targets = self.spec.objective.n_targets
        top = self.spec.top
        visited = []
        for _ in range(_MAX_SWEEPS):
            previous = combinations
            for _ in range(n_targets):
                options = self.spec.extend_prefixes(combinations[:, 1:])
                values = estimate_values(options.reshape(-1, n_targets)).reshape(len(options), -1)
                combinations = options[np.arange(len(options)), values.argmax(axis=1)]
            visited.append(combinations)
            if not len(combinations := combinations[(combinations != previous).any(axis=1)]):
                break
        best = np.unique(np.sort(np.vstack(visited)), axis=0)
        best = best[np.argsort(-estimate_values(best))[: 1 + top // self.spec.n_candidates]]
        if top > 1:
            best = np.unique(np.sort(self.spec.list_neighbours(best)), axis=0)
        return best[np.argsort(-estimate_values(best))[:top]]
