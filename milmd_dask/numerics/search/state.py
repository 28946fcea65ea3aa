"""The state of a branch and bound: open branches and incumbents, compact enough to send and checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from milmd_dask.types import Floats, Ints


class Branch(NamedTuple):
    """The combinations that contain all of ``prefix``, and take their other members from ``free``.

    The pair of ``free[i]`` and ``free[j]`` is pruned if ``j >= partner_counts[i]``.
    """

    prefix: Ints
    free: Ints  # in descending order of potential gain
    partner_counts: Ints  # (free,) in descending order
    upper_bound: float  # on J
    fraction: float  # of the whole search, for progress reports


@dataclass(frozen=True)
class Branches:
    """A sequence of branches, packed into flat arrays."""

    members: Ints  # the prefix, free candidates and partner counts of each branch, concatenated
    offsets: Ints  # (branch + 1,) into `members`
    depths: Ints  # prefix lengths
    upper_bounds: Floats
    fractions: Floats

    @classmethod
    def from_list(cls, branches: Sequence[Branch]) -> Self:
        segments = [
            segment for branch in branches for segment in (branch.prefix, branch.free, branch.partner_counts)
        ]
        return cls(
            np.concatenate([np.empty(0, np.int16), *segments], dtype=np.int16),
            np.cumsum([0, *map(len, segments)])[::3],
            np.array([len(branch.prefix) for branch in branches], np.int64),
            np.array([branch.upper_bound for branch in branches]),
            np.array([branch.fraction for branch in branches]),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.members for part in parts]),
            np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum(),
            np.concatenate([part.depths for part in parts]),
            np.concatenate([part.upper_bounds for part in parts]),
            np.concatenate([part.fractions for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.depths)

    def __getitem__(self, index: int) -> Branch:
        members = self.members[self.offsets[index] : self.offsets[index + 1]].astype(np.int32)
        depth = self.depths[index]
        free, partner_counts = members[depth:].reshape(2, -1)
        return Branch(
            members[:depth],
            free,
            partner_counts,
            float(self.upper_bounds[index]),
            float(self.fractions[index]),
        )

    @property
    def free_counts(self) -> Ints:
        return (np.diff(self.offsets) - self.depths) // 2

    def select(self, indices: Ints) -> Self:
        """Return the branches at ``indices``."""
        lengths = self.offsets[indices + 1] - self.offsets[indices]
        offsets = np.append(0, lengths.cumsum())
        members = self.members[
            np.arange(offsets[-1]) + np.repeat(self.offsets[indices] - offsets[:-1], lengths)
        ]
        return type(self)(
            members, offsets, self.depths[indices], self.upper_bounds[indices], self.fractions[indices]
        )

    def build_queue(self, lower_bound: float) -> Ints:
        """Return the unpruned branch indices: deepest first, to keep few open, then by upper bound."""
        order = np.lexsort((-self.upper_bounds, -self.depths))
        return order[self.upper_bounds[order] >= lower_bound]


@dataclass(frozen=True)
class Incumbents:
    """The scored combinations that can still be among the ``top`` best.

    Each value is known to within its rounding error. The best is the lexicographically first combination that
    no other exceeds beyond that error, and so on for the rest. The ranking is therefore independent of the
    scoring order and the chunking.
    """

    top: int
    combinations: Ints  # (incumbent, n_targets), sorted within and between rows
    values: Floats
    errors: Floats
    lower_bound: float  # on the value of the `top`-th best

    @classmethod
    def from_scores(cls, top: int, combinations: Ints, values: Floats, errors: Floats) -> Self:
        """Select the incumbents among scored ``combinations``, which may contain duplicates."""
        rows = np.sort(combinations, axis=1)
        order = np.lexsort(rows.T[::-1])
        order = order[np.diff(rows[order], axis=0, prepend=-1).any(axis=1)]
        rows = rows[order]
        values = values[order]
        errors = errors[order]

        lower_bound = float(np.partition(values - errors, -top)[-top]) if len(values) >= top else -np.inf
        upper_bounds = values + errors
        is_kept = np.zeros(len(rows), bool)
        is_kept[np.argsort(errors - values, kind="stable")[:top]] = True
        # A row is dominated if `top` earlier rows have an upper bound at least as high. Each iteration keeps
        # the remaining rows that raise the running maximum.
        remaining = np.flatnonzero(upper_bounds >= lower_bound)
        for iterations_left in range(top, 0, -1):
            if len(remaining) <= iterations_left:
                is_kept[remaining] = True
                break
            is_new_maximum = np.diff(np.maximum.accumulate(upper_bounds[remaining]), prepend=-np.inf) > 0
            is_kept[remaining[is_new_maximum]] = True
            remaining = remaining[~is_new_maximum]
        return cls(top, rows[is_kept], values[is_kept], errors[is_kept], lower_bound)

    @property
    def best(self) -> Ints:
        """The combination with the highest value, of shape (1, n_targets)."""
        return self.combinations[[int(self.values.argmax())]]

    def merge(self, *others: Self) -> Self:
        """Return the incumbents of the union of this set and ``others``."""
        parts = self, *others
        return self.from_scores(
            self.top,
            np.concatenate([part.combinations for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.errors for part in parts]),
        )

    def rank_combinations(self, originals: Ints) -> list[tuple[tuple[int, ...], float]]:
        """Return the ``top`` (combination, value) pairs, best first.

        Of combinations that differ only by duplicate candidates, the search scores the first. The others are
        generated here from ``originals``, the index of each candidate's first duplicate.
        """
        grouped = np.argsort(originals, kind="stable").tolist()
        next_duplicate = {k: later for k, later in pairwise(grouped) if originals[k] == originals[later]}
        rows = list(map(tuple, self.combinations.tolist()))
        seen = set(rows)
        values = self.values.copy()
        errors = self.errors
        ranking: list[tuple[tuple[int, ...], float]] = []
        while len(ranking) < min(self.top, len(rows)):
            index = min(np.flatnonzero(values + errors >= (values - errors).max()), key=rows.__getitem__)
            best = rows[index]
            ranking.append((best, float(values[index])))
            swaps = ({*best, next_duplicate[k]} - {k} for k in best if next_duplicate.get(k, k) not in best)
            if equivalents := sorted({tuple(sorted(swap)) for swap in swaps} - seen):
                rows += equivalents
                seen.update(equivalents)
                values = np.append(values, [values[index]] * len(equivalents))
                errors = np.append(errors, [errors[index]] * len(equivalents))
            values[index] = -np.inf
        return ranking


@dataclass(frozen=True)
class SearchState:
    """The best combinations so far, and the open branches that may contain better ones."""

    incumbents: Incumbents
    branches: Branches
    n_scored: int  # combinations that were evaluated against pixels
    n_tables: int  # pair-bound tables that were computed

    @property
    def upper_bound(self) -> float:
        """The highest possible J in any open branch."""
        return float(self.branches.upper_bounds.max(initial=-np.inf))

    @property
    def is_done(self) -> bool:
        return not len(self.branches) or self.upper_bound < self.incumbents.lower_bound

    @property
    def fraction_done(self) -> float:
        return 1 - float(self.branches.fractions.sum())

    def split_branches(self, count: int) -> list[Self]:
        """Distribute the open branches round-robin over up to ``count`` states with zeroed counters."""
        queue = self.branches.build_queue(self.incumbents.lower_bound)
        partitions = (self.branches.select(queue[start::count]) for start in range(min(count, len(queue))))
        return [replace(self, branches=branches, n_scored=0, n_tables=0) for branches in partitions]

    def merge_partitions(self, partitions: Sequence[Self]) -> Self:
        """Merge all the states from ``split_branches``, after tasks have searched them."""
        return type(self)(
            self.incumbents.merge(*(partition.incumbents for partition in partitions)),
            Branches.concatenate([partition.branches for partition in partitions]),
            self.n_scored + sum(partition.n_scored for partition in partitions),
            self.n_tables + sum(partition.n_tables for partition in partitions),
        )
