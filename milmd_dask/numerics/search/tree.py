"""Depth-first branch and bound within one branch, using its pair bounds and no pixels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.numerics.jit import compile_finite_kernel
from milmd_dask.numerics.search.bounds import PairBounds
from milmd_dask.numerics.search.objective import TIE_TOLERANCE
from milmd_dask.numerics.search.spec import SearchSpec
from milmd_dask.numerics.search.state import Branch
from milmd_dask.types import Bools, Floats, Ints

# The unit of cost is one candidate visited by `_walk_subtree`, which takes about 2 ns.
_TREE_BUDGET = 2 * 10**7  # the minimum per tree; it grows with the cost of the tree's table
_STEP_COST = 12  # per node, in addition to the candidates visited
_TABLE_BASE_COST = 3 * 10**5
_CELL_COST = 1 / 800  # per pair of candidates and pixel
_CELLS_PER_CANDIDATE = 30  # preparing a table's row costs as much as this many pairs
_CELLS_PER_SURVIVOR = 8  # screening a combination costs as much as this many pairs
_FILTER_PASSES = 2
_MAX_ABORTED_WALKS = 2  # after this many consecutive walks exceed their budget, the rest are not attempted


@dataclass(frozen=True)
class Tree:
    """The bound ``J <= constant + sum_k gains[k] - sum_{k<l} penalties[k, l]`` for one branch.

    ``branch.free`` and all arrays are ordered by rank, which is descending potential gain.
    """

    branch: Branch  # its partner counts are expressed as infinite penalties
    n_remaining: int  # members that are still to be selected
    constant: float
    gains: Floats
    penalties: Floats
    pair_slack: Floats  # [r, k] bounds candidate k's part of the pair terms among r members
    is_duplicate: Bools  # of the preceding candidate

    @classmethod
    def from_bounds(cls, spec: SearchSpec, branch: Branch, bounds: PairBounds) -> Self:
        objective = spec.objective
        prefix = branch.prefix
        free = branch.free
        n_remaining = objective.n_targets - len(prefix)
        max_gains = objective.gains + 4 * spec.errors
        prefix_diversity = objective.diversity[prefix]
        penalties = objective.diversity.take(free, 0).take(free, 1)
        penalties -= bounds.overlaps
        # Each member is in n_remaining - 1 pairs, so its mean penalty can be shifted into its gain.
        np.fill_diagonal(penalties, 0)
        is_pruned = np.arange(len(free), dtype=np.int32) >= branch.partner_counts[:, None]
        np.copyto(penalties, 0, where=is_pruned)
        shifts = penalties.sum(axis=1) / np.maximum(1, branch.partner_counts - 1)
        shifts -= shifts.mean() / 2
        gains = (max_gains - prefix_diversity.sum(axis=0))[free] - bounds.singles - (n_remaining - 1) * shifts
        # Half of each gain is then shifted into its pairs, so that low-gain partners cannot widen the slack.
        pair_gains = gains / (2 * max(1, n_remaining - 1))
        shifts += pair_gains
        gains -= (n_remaining - 1) * pair_gains
        penalties -= shifts[:, None]
        penalties -= shifts
        scale = abs(bounds.constant) + bounds.singles.max() + np.abs(shifts).max()
        constant = max_gains[prefix].sum() - prefix_diversity[:, prefix].sum() / 2 - bounds.constant
        constant += 4 * objective.n_targets**2 * TIE_TOLERANCE * scale

        np.fill_diagonal(penalties, np.inf)
        np.copyto(penalties, np.inf, where=is_pruned)
        pair_slack = np.zeros((n_remaining + 1, len(free)))
        pair_slack[2:] = (
            _find_best_partners(penalties, np.zeros(len(free)), n_remaining - 1).cumsum(axis=1).T / 2
        )

        originals = spec.originals[free]
        potentials = np.empty(spec.n_candidates)
        potentials[originals] = gains + pair_slack[n_remaining]
        order = np.lexsort((free, originals, -potentials[originals]))
        return cls(
            branch._replace(free=free[order]),
            n_remaining,
            float(constant),
            gains[order],
            penalties.take(order, 0).take(order, 1),
            pair_slack.take(order, 1),
            np.append(False, np.diff(originals[order]) == 0),
        )

    @property
    def looseness(self) -> float:
        """The mean upper bound of the better half of the first members, to compare variants of the bound."""
        upper_bounds = np.sort(self._bound_first_members(0)[0])
        return self.constant + float(upper_bounds[len(upper_bounds) // 2 :].mean())

    def expand(self, lower_bound: float, n_pixels: int, max_survivors: int) -> tuple[Ints, list[Branch]]:
        """Return the combinations and child branches that together cover all that can attain ``lower_bound``.

        A first member becomes a child branch if walking its subtree would cost more than a new table.
        """
        required = lower_bound - self.constant
        n_free = len(self.gains)
        if self.n_remaining == 1:
            return self._to_combinations(
                np.flatnonzero((self.gains >= required) & ~self.is_duplicate)[:, None]
            ), []
        upper_bounds, min_potentials = self._bound_first_members(required)
        max_potentials = self.gains + self.pair_slack[self.n_remaining - 1]
        survivors = np.empty((max_survivors, self.n_remaining), np.int32)
        free = np.empty((self.n_remaining, n_free), np.uint32)
        gains = np.empty((self.n_remaining, n_free))
        stack = np.empty((self.n_remaining, 3), np.int64)
        scratch = free, gains, stack, np.empty((2, self.n_remaining))
        walk_inputs = self.penalties, self.pair_slack, self.is_duplicate, scratch, required
        budget = max(_TREE_BUDGET, 4 * n_pixels * _CELL_COST * n_free**2 / 2)
        survivor_cost = _CELLS_PER_SURVIVOR * _CELL_COST * n_pixels
        n_survivors = n_aborted = 0
        children = []
        # Later first members have fewer and worse partners, so this order runs the shortest walks first.
        for first in np.flatnonzero((upper_bounds >= required) & ~self.is_duplicate[: len(upper_bounds)])[
            ::-1
        ]:
            potentials = max_potentials[first + 1 :] - self.penalties[first, first + 1 :]
            partners = first + 1 + np.flatnonzero(potentials >= min_potentials[first])
            if n_aborted < _MAX_ABORTED_WALKS:
                members = np.append(first, partners)
                stack[0, 0] = len(members)
                free[0, : len(members)] = members
                gains[0, : len(members)] = self.gains[members]
                limit = float(min(budget, _estimate_table_cost(len(partners), n_pixels)))
                count, unspent = _walk_subtree(*walk_inputs, limit, survivor_cost, survivors[n_survivors:])
                budget -= limit - unspent
                n_survivors += max(count, 0)
                n_aborted = n_aborted + 1 if count < 0 else 0
            if n_aborted:
                children.append(self._build_child(first, partners, required))
        children = [child for child in children if len(child.free) >= self.n_remaining - 1]
        children = [child._replace(fraction=self.branch.fraction / len(children)) for child in children]
        return self._to_combinations(survivors[:n_survivors]), children

    def _bound_first_members(self, required: float) -> tuple[Floats, Floats]:
        """Return the upper bound of each first member's subtree, and the minimum potential of its partners.

        A partner with a lower potential cannot be in a set whose sum attains ``required``.
        """
        n_partners = self.n_remaining - 1
        n_firsts = len(self.gains) - n_partners
        potentials = self.gains + self.pair_slack[n_partners]
        best = _find_best_partners(self.penalties, potentials, n_partners, is_ordered=True)[:n_firsts]
        all_but_one = self.gains[:n_firsts] + best[:, :-1].sum(axis=1)
        # The minimum ensures that, despite rounding, an unpruned first member keeps n_partners partners.
        return all_but_one + best[:, -1], np.minimum(required - all_but_one, best[:, -1])

    def _build_child(self, first: int, partners: Ints, required: float) -> Branch:
        """Return the branch of ``first``, with those ``partners`` whose sets can attain ``required``.

        Each partner is bounded as if it were selected second, which costs far less than its row of a table.
        """
        n_others = self.n_remaining - 2
        for _ in range(_FILTER_PASSES):
            gains = self.gains[partners] - self.penalties[first, partners]
            slack = _find_best_partners(self.penalties, np.zeros(len(partners)), n_others - 1, partners)
            potentials = gains + slack.sum(axis=1) / 2
            best = _find_best_partners(self.penalties, potentials, n_others, partners)
            upper_bounds = self.gains[first] + gains + best.sum(axis=1)
            kept = np.argsort(-upper_bounds, kind="stable")[: (upper_bounds >= required).sum()]
            partners = partners[kept]
        min_potentials = required - self.gains[first] - (gains + best[:, :-1].sum(axis=1))[kept]
        partner_counts = np.zeros(len(partners), np.int32)
        _count_partners(self.penalties, potentials[kept], min_potentials, partners, partner_counts)
        parent = self.branch
        upper_bound = min(parent.upper_bound, self.constant + float(upper_bounds.max(initial=-np.inf)))
        prefix = np.append(parent.prefix, parent.free[first])
        return Branch(prefix, parent.free[partners], partner_counts, upper_bound, parent.fraction)

    def _to_combinations(self, ranks: Ints) -> Ints:
        prefix = self.branch.prefix
        combinations = np.empty((len(ranks), len(prefix) + self.n_remaining), np.int32)
        combinations[:, : len(prefix)] = prefix
        combinations[:, len(prefix) :] = self.branch.free.take(ranks)
        return combinations


def _estimate_table_cost(n_free: int, n_pixels: int) -> float:
    return _TABLE_BASE_COST + n_pixels * _CELL_COST * n_free * (n_free / 2 + _CELLS_PER_CANDIDATE)


def _find_best_partners(
    penalties: Floats, potentials: Floats, count: int, members: Ints | None = None, is_ordered: bool = False
) -> Floats:
    """Return each member's ``count`` highest values of a partner's potential minus the pair's penalty.

    The rows are in descending order, padded with -inf. With ``is_ordered``, only later members are partners.
    """
    best = np.full((len(potentials), max(count, 0)), -np.inf)
    if count > 0:
        indices = np.arange(len(potentials)) if members is None else members
        _insert_best_partners(penalties, potentials, indices.astype(np.uint32), is_ordered, best)
    return best


@compile_finite_kernel
def _insert_best_partners(
    penalties: Floats, potentials: Floats, members: Ints, is_ordered: bool, best: Floats
) -> None:
    last = best.shape[1] - 1
    for i in range(len(members)):
        member = members[i]
        threshold = best[i, last]
        for j in range(i + 1 if is_ordered else 0, len(members)):
            value = potentials[np.uint32(j)] - penalties[member, members[np.uint32(j)]]
            if value > threshold:
                for slot in range(last + 1):
                    current = best[i, slot]
                    best[i, slot] = max(current, value)
                    value = min(current, value)
                threshold = best[i, last]


@compile_finite_kernel
def _count_partners(
    penalties: Floats, potentials: Floats, min_potentials: Floats, members: Ints, counts: Ints
) -> None:
    """Fill ``counts`` with the lowest descending values that cover every unpruned pair of ``members``.

    A pair is pruned if either member's potential, less the penalty, is below the other's minimum.
    """
    count = 0
    for i in range(len(members) - 1, -1, -1):
        for j in range(len(members) - 1, count - 1, -1):
            penalty = penalties[members[i], members[j]]
            if potentials[j] - penalty >= min_potentials[i] and potentials[i] - penalty >= min_potentials[j]:
                count = j + 1
                break
        counts[i] = count


@compile_finite_kernel
def _walk_subtree(
    penalties: Floats,
    pair_slack: Floats,
    is_duplicate: Bools,
    scratch: tuple[Ints, Floats, Ints, Floats],
    lower_bound: float,
    budget: float,
    survivor_cost: float,
    survivors: Ints,
) -> tuple[int, float]:
    """Fill ``survivors`` with the sets that contain the first candidate and can attain ``lower_bound``.

    Returns their count, which is -1 if ``budget`` or ``survivors`` is exhausted, and the unspent budget.
    A duplicate is selected only after the candidate before it, since the other sets have the same values.

    At each depth, ``free`` has the selectable candidates and ``gains`` their marginal gains. ``stack`` has
    their count, the position of the next one and the selected one. The caller initializes depth 0.
    """
    free, gains, stack, sums = scratch
    size = survivors.shape[1]
    required_row = 0  # of `sums`: the gain that is still required at each depth
    best_row = 1  # of `sums`: the highest potential gains, in descending order
    sums[required_row, 0] = lower_bound
    stack[0, 1] = 0
    depth = n_survivors = 0
    while depth > 0 or stack[0, 1] == 0:
        count = stack[depth, 0]
        position = stack[depth, 1]
        remaining = size - depth - 1
        if position >= count - remaining:
            if depth == 0:
                break
            depth -= 1
            continue
        stack[depth, 1] = position + 1
        selected = stack[depth, 2] = free[depth, position]
        if depth > 0 and is_duplicate[selected] and stack[depth - 1, 2] != selected - 1:
            continue
        if budget < 0 or n_survivors == len(survivors):
            return -1, budget
        if remaining == 0:
            for member in range(size):
                survivors[n_survivors, member] = stack[member, 2]
            n_survivors += 1
            budget -= survivor_cost
            continue

        budget -= count - position + _STEP_COST
        required = sums[required_row, depth + 1] = sums[required_row, depth] - gains[depth, position]
        if remaining > 1:
            for slot in range(remaining):
                sums[best_row, slot] = -1e308
            for i in range(position + 1, count):
                k = free[depth, i]
                potential = gains[depth, i] - penalties[selected, k] + pair_slack[remaining, k]
                if potential > sums[best_row, remaining - 1]:
                    slot = remaining - 1
                    while slot > 0 and potential > sums[best_row, slot - 1]:
                        sums[best_row, slot] = sums[best_row, slot - 1]
                        slot -= 1
                    sums[best_row, slot] = potential
            for slot in range(remaining - 1):
                required -= sums[best_row, slot]
            if sums[best_row, remaining - 1] < required:
                continue
        n_kept = 0
        for i in range(position + 1, count):
            k = free[depth + 1, n_kept] = free[depth, i]
            gain = gains[depth + 1, n_kept] = gains[depth, i] - penalties[selected, k]
            n_kept += gain + pair_slack[remaining, k] >= required
        depth += 1
        stack[depth, 0] = n_kept
        stack[depth, 1] = 0
    return n_survivors, budget
