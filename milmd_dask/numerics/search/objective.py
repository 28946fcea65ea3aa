"""The MIL-MD objective (Zhong, Gong and Shan, 2020, equation 15).

    J(S) = positive(S) - negative(S) - diversity(S) - constraint(S)

The negative term is ``f(S) = sum_n max_{k in S} A[k, n]``, where the table ``A`` has the weighted response
of each candidate to each negative pixel. The other terms are sums over members and pairs, and need no pixels.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.numerics.jit import compile_finite_kernel, compile_kernel
from milmd_dask.types import Bools, Floats, Ints, Values

TIE_TOLERANCE = 2.0**-47  # relative to the magnitude of the terms

_MAX_NUMPY_COMBINATIONS = 256  # most searches score no more per call, and so never compile the kernels
_PREFIX_BATCH_SIZE = 2048
_BLOCKED_SPEEDUP = 2  # of `_sum_extensions` over `_sum_combinations`, per combination
_TILE_WIDTH = 512  # pixels; four rows of running maxima fit in the L1 cache


@dataclass(frozen=True)
class Objective:
    """The terms of J other than the negative term, for combinations of ``n_targets`` candidates."""

    n_targets: int
    positive: Floats  # (candidate,)
    constraint: Floats  # (candidate,)
    diversity: Floats  # (candidate, candidate)
    magnitudes: Floats  # (candidate,) the summed absolute contributions, which scale the rounding error

    @classmethod
    def from_candidates(
        cls, candidates: Floats, bag_maxima: Floats, n_targets: int, alpha: float, lam: float
    ) -> Self:
        """Build the terms. ``bag_maxima`` is each candidate's mean maximum response per positive bag."""
        if not np.isfinite([alpha, lam]).all():
            raise InputError(f"alpha and lam must be finite; got {alpha} and {lam}.")
        gram = candidates @ candidates.T
        squared_norms = np.diag(gram)
        magnitudes = (
            np.abs(bag_maxima) + abs(lam) * (squared_norms + 1) + abs(alpha) * squared_norms
        ) / n_targets
        diversity = gram * compute_pair_weight(alpha, n_targets)
        np.fill_diagonal(diversity, 0)
        constraint = lam * np.abs(squared_norms - 1) / n_targets
        return cls(n_targets, bag_maxima / n_targets, constraint, diversity, magnitudes)

    @property
    def gains(self) -> Floats:
        """The linear part of J, of shape (candidate,)."""
        return self.positive - self.constraint

    def compute_partial_values(self, combinations: Ints, margins: Floats | float = 0.0) -> Floats:
        """Return J without its negative term for each combination, plus the ``margins`` of its members."""
        values = np.zeros(len(combinations))
        _add_quadratic(self.gains + margins, self.diversity, combinations, values)
        return values

    def compute_terms(self, combination: Ints, negative: float) -> dict[str, float]:
        """Return the four terms of J for one combination, whose ``negative`` term is known."""
        return {
            "positive": float(self.positive[combination].sum()),
            "negative": negative,
            "diversity": float(self.diversity[np.ix_(combination, combination)].sum() / 2),
            "constraint": float(self.constraint[combination].sum()),
        }


def compute_negative_weights(labels: Ints, sizes: Ints) -> Floats:
    """Return each bag's pixel weight in the mean of the negative bags' means; 0 for a positive bag."""
    is_negative = (labels == 0) & (sizes > 0)
    return np.asarray(is_negative / (is_negative.sum() * np.maximum(sizes, 1)))


def compute_pair_weight(alpha: float, n_targets: int) -> float:
    """Return the weight of one pair's dot product in the diversity term, which is 0 for a single target."""
    return 2 * alpha / (n_targets * (n_targets - 1)) if n_targets > 1 else 0.0


def compute_negative_terms(table: Floats, combinations: Ints) -> Floats:
    """Return f for each combination. It is fastest if consecutive rows differ in an ascending last member."""
    if len(combinations) <= _MAX_NUMPY_COMBINATIONS:
        return np.array([table[members].max(axis=0).sum() for members in combinations])
    if combinations.shape[1] == 1:
        return np.asarray(table.sum(axis=1)[combinations[:, 0]])
    last_members = combinations[:, -1]
    is_run_start = np.append(True, last_members[1:] < last_members[:-1])
    for members in combinations.T[:-1]:
        is_run_start[1:] |= members[1:] != members[:-1]
    run_starts = np.flatnonzero(is_run_start)
    extension_count = (len(table) - last_members[run_starts]).sum()
    if extension_count > _BLOCKED_SPEEDUP * len(combinations):
        return _sum_combinations(table, combinations, is_run_start)
    run_edges = np.append(run_starts, len(combinations))
    sums = np.empty(len(combinations))
    for batch in range(0, len(run_starts), _PREFIX_BATCH_SIZE):
        starts = run_starts[batch : batch + _PREFIX_BATCH_SIZE]
        edges = run_edges[batch : batch + _PREFIX_BATCH_SIZE + 1]
        order = np.argsort(last_members[starts], kind="stable")
        extensions = _sum_extensions(table, combinations[starts[order], :-1], last_members[starts[order]])
        rows = slice(edges[0], edges[-1])
        sums[rows] = extensions[np.argsort(order).repeat(np.diff(edges)), last_members[rows]]
    return sums


@compile_kernel
def _add_quadratic(gains: Floats, penalties: Floats, combinations: Ints, values: Floats) -> None:
    """Add each combination's member gains minus its pair penalties to ``values``."""
    for row in range(len(combinations)):
        for i in range(combinations.shape[1]):
            values[row] += gains[combinations[row, i]]
            for j in range(i):
                values[row] -= penalties[combinations[row, j], combinations[row, i]]


@compile_finite_kernel
def _sum_extensions(table: Floats, prefixes: Ints, first_candidates: Ints) -> Floats:
    """Return f of each prefix extended by each candidate, of shape (prefix, candidate).

    Entries before ``first_candidates`` are undefined. It is fastest if consecutive prefixes share that value.
    """
    n_candidates, n_pixels = table.shape
    sums = np.zeros((len(prefixes) + 3, n_candidates + 1))
    maxima = np.zeros((4, _TILE_WIDTH))
    for start in range(0, n_pixels, _TILE_WIDTH):
        tile = np.ascontiguousarray(table[:, start : start + _TILE_WIDTH])
        for group in range(0, len(prefixes), 4):
            first = n_candidates
            for row in range(group, min(group + 4, len(prefixes))):
                first = min(first, first_candidates[row])
                _fill_maxima(tile, prefixes, row, maxima, row - group)
            for candidate in range(first, n_candidates, 2):
                _add_four_by_two(maxima, tile, candidate, sums, group)
    return sums[: len(prefixes), :n_candidates]


@compile_finite_kernel
def _fill_maxima(tile: Values, combinations: Ints, row: int, out: Values, out_row: int) -> None:
    """Set ``out[out_row]`` to the per-pixel maximum over the members of ``combinations[row]``."""
    width = tile.shape[1]
    length = combinations.shape[1]
    first = combinations[row, 0]
    second = combinations[row, min(1, length - 1)]
    last = combinations[row, length - 1]
    for n in range(width):
        out[out_row, n] = max(max(tile[first, n], tile[second, n]), tile[last, n])
    for position in range(2, length - 1):
        k = combinations[row, position]
        for n in range(width):
            out[out_row, n] = max(out[out_row, n], tile[k, n])


@compile_finite_kernel
def _add_four_by_two(maxima: Floats, tile: Floats, left: int, sums: Floats, group: int) -> None:
    """Add the sums of four prefixes by two candidates. Eight accumulators fit in the vector registers."""
    right = min(left + 1, len(tile) - 1)
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
    for n in range(tile.shape[1]):
        a = tile[left, n]
        b = tile[right, n]
        a0 += max(maxima[0, n], a)
        b0 += max(maxima[0, n], b)
        a1 += max(maxima[1, n], a)
        b1 += max(maxima[1, n], b)
        a2 += max(maxima[2, n], a)
        b2 += max(maxima[2, n], b)
        a3 += max(maxima[3, n], a)
        b3 += max(maxima[3, n], b)
    for offset, (a, b) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
        sums[group + offset, left] += a
        sums[group + offset, left + 1] += b


@compile_finite_kernel
def _sum_combinations(table: Floats, combinations: Ints, is_run_start: Bools) -> Floats:
    """Return f for each combination. The rows of a run share a prefix, and reuse its maxima."""
    sums = np.zeros(len(combinations))
    maxima = np.empty((1, _TILE_WIDTH))
    prefixes = np.ascontiguousarray(combinations[:, :-1])
    for start in range(0, table.shape[1], _TILE_WIDTH):
        tile = np.ascontiguousarray(table[:, start : start + _TILE_WIDTH])
        for row in range(len(combinations)):
            if is_run_start[row]:
                _fill_maxima(tile, prefixes, row, maxima, 0)
            last = combinations[row, -1]
            total = 0.0
            for n in range(tile.shape[1]):
                total += max(maxima[0, n], tile[last, n])
            sums[row] += total
    return sums
