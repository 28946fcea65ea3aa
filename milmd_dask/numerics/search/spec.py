"""The specification of a search, which evaluates combinations from exact or bounded negative terms."""

from dataclasses import dataclass
from math import comb
from typing import Self

import numpy as np

from milmd_dask.numerics.rows import find_first_occurrences
from milmd_dask.numerics.search.objective import TIE_TOLERANCE, Objective
from milmd_dask.numerics.search.state import Branch, Incumbents
from milmd_dask.types import Floats, Ints


@dataclass(frozen=True)
class SearchSpec:
    """A search for the ``top`` combinations with the highest ``objective``."""

    objective: Objective
    top: int
    errors: Floats  # (candidate,) each candidate's contribution to the rounding error of J
    originals: Ints  # (candidate,) the index of the first identical candidate
    are_similar: bool = False  # selects the variant of `PairBounds`

    @classmethod
    def from_objective(cls, candidates: Floats, objective: Objective, magnitudes: Floats, top: int) -> Self:
        """Build a spec. ``magnitudes`` is each candidate's summed absolute response to negative pixels."""
        errors = TIE_TOLERANCE * (objective.magnitudes + magnitudes)
        return cls(objective, top, errors, find_first_occurrences(candidates))

    @property
    def n_candidates(self) -> int:
        return len(self.errors)

    @property
    def n_combinations(self) -> int:
        return comb(self.n_candidates, self.objective.n_targets)

    @property
    def root(self) -> Branch:
        """The branch that contains every combination."""
        order = np.argsort(-self.objective.gains, kind="stable").astype(np.int32)
        return Branch(order[:0], order, np.full_like(order, len(order)), np.inf, 1.0)

    def compute_upper_bounds(self, combinations: Ints, min_negatives: Floats) -> Floats:
        """Return an upper bound on J for each combination, from a lower bound on its negative term."""
        return self.objective.compute_partial_values(combinations, 4 * self.errors) - min_negatives

    def select_incumbents(
        self, combinations: Ints, negatives: Floats, lower_bound: float = -np.inf
    ) -> Incumbents:
        """Return the best of the combinations that can attain ``lower_bound``, from exact negative terms."""
        values = self.objective.compute_partial_values(combinations) - negatives
        errors = self.errors[combinations].sum(axis=1)
        is_kept = values + errors >= lower_bound
        return Incumbents.from_scores(self.top, combinations[is_kept], values[is_kept], errors[is_kept])

    def extend_prefixes(self, prefixes: Ints) -> Ints:
        """Append each unused candidate to each (n_targets - 1) prefix, giving (prefix, option, n_targets)."""
        n_targets = self.objective.n_targets
        is_unused = np.ones((len(prefixes), self.n_candidates), bool)
        np.put_along_axis(is_unused, prefixes, False, axis=1)
        options = np.empty((len(prefixes), self.n_candidates - n_targets + 1, n_targets), np.int32)
        options[..., :-1] = prefixes[:, None]
        options[..., -1] = np.nonzero(is_unused)[1].reshape(options.shape[:2])
        return options

    def list_neighbours(self, combinations: Ints) -> Ints:
        """Return the combinations that differ from an input row in at most one member, with duplicates."""
        n_targets = self.objective.n_targets
        prefixes = np.vstack([np.delete(combinations, position, axis=1) for position in range(n_targets)])
        return self.extend_prefixes(prefixes).reshape(-1, n_targets)
