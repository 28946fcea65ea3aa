"""Per-bag reductions over rows. Adding two partial results merges them across blocks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.types import Floats, Ints, Values


def find_run_starts(sorted_codes: Ints) -> Ints:
    """Return the index at which each run of equal codes starts."""
    return np.flatnonzero(np.diff(sorted_codes, prepend=-1))


def rank_within_groups(codes: Ints, priorities: Floats) -> Ints:
    """Return each row's rank among the rows of the same code, where 0 is the highest priority."""
    order = np.lexsort((-priorities, codes))
    starts = find_run_starts(codes[order])
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
    return ranks


@dataclass(frozen=True)
class BagMaxima:
    """The maximum of each column in each bag that has rows. NaN is ignored."""

    codes: Ints
    values: Floats  # (bag, column)

    @classmethod
    def from_rows(cls, codes: Ints, values: Floats) -> Self:
        order = np.argsort(codes, kind="stable")
        starts = find_run_starts(codes[order])
        return cls(codes[order[starts]], np.fmax.reduceat(values[order], starts))

    def __add__(self, other: Self) -> Self:
        codes = np.concatenate([self.codes, other.codes])
        return self.from_rows(codes, np.concatenate([self.values, other.values]))


@dataclass(frozen=True)
class MeanOfMaxima:
    """The mean over bags of each column's maximum. Only incomplete bags are held in memory."""

    codes: Ints  # of the incomplete bags
    values: Floats  # (incomplete bag, column)
    seen_counts: Ints  # rows reduced so far
    sizes: Ints
    complete_sum: Floats | float = 0.0  # of the maxima of complete bags
    complete_count: int = 0

    @classmethod
    def from_rows(cls, codes: Ints, values: Floats, valid_sizes: Ints) -> Self:
        """Reduce one block. Rows of NaN are ignored, and ``valid_sizes`` must not count them."""
        is_valid = ~np.isnan(values[:, 0])
        codes = codes[is_valid]
        return cls(codes, values[is_valid], np.ones(len(codes), int), valid_sizes[codes])._reduce()

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.concatenate([self.codes, other.codes]),
            np.concatenate([self.values, other.values]),
            np.concatenate([self.seen_counts, other.seen_counts]),
            np.concatenate([self.sizes, other.sizes]),
            self.complete_sum + other.complete_sum,
            self.complete_count + other.complete_count,
        )._reduce()

    def _reduce(self) -> Self:
        """Merge the entries of each bag, and move complete bags into the running sum."""
        maxima = BagMaxima.from_rows(self.codes, self.values).values
        codes, first_indices, inverse = np.unique(self.codes, return_index=True, return_inverse=True)
        seen_counts = np.bincount(inverse, self.seen_counts).astype(int)
        sizes = self.sizes[first_indices]
        is_incomplete = seen_counts < sizes
        return type(self)(
            codes[is_incomplete],
            maxima[is_incomplete],
            seen_counts[is_incomplete],
            sizes[is_incomplete],
            self.complete_sum + maxima[~is_incomplete].sum(axis=0),
            self.complete_count + int((~is_incomplete).sum()),
        )

    @property
    def mean(self) -> Floats:
        bag_count = self.complete_count + len(self.codes)
        return np.asarray((self.complete_sum + self.values.sum(axis=0)) / bag_count)


@dataclass(frozen=True)
class BagCounts:
    """The row count of each bag that has rows."""

    codes: Ints
    counts: Ints

    @classmethod
    def from_codes(cls, codes: Ints) -> Self:
        return cls(*np.unique(codes, return_counts=True))

    def __add__(self, other: Self) -> Self:
        codes, inverse = np.unique(np.concatenate([self.codes, other.codes]), return_inverse=True)
        counts = np.bincount(inverse, np.concatenate([self.counts, other.counts]))
        return type(self)(codes, counts.astype(np.int64))

    def subtract_from(self, sizes: Ints) -> Ints:
        """Return ``sizes``, which has an entry for every bag, minus these counts."""
        remaining = sizes.copy()
        remaining[self.codes] -= self.counts
        return remaining


@dataclass(frozen=True)
class TopRowsPerBag:
    """The ``quota`` rows of highest priority in each bag, sorted by code. The earlier row wins a tie."""

    codes: Ints
    priorities: Floats
    rows: Values
    quota: int

    @classmethod
    def from_rows(cls, codes: Ints, priorities: Floats, rows: Values, quota: int) -> Self:
        selected = np.flatnonzero(rank_within_groups(codes, priorities) < quota)
        selected = selected[np.argsort(codes[selected], kind="stable")]
        return cls(codes[selected], priorities[selected], rows[selected], quota)

    def __add__(self, other: Self) -> Self:
        if not (len(self.codes) and len(other.codes)):
            return self if len(self.codes) else other
        return self.from_rows(
            np.concatenate([self.codes, other.codes]),
            np.concatenate([self.priorities, other.priorities]),
            np.concatenate([self.rows, other.rows]),
            self.quota,
        )
