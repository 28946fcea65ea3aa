"""Cost estimates and size limits of a search, which need no pixel data."""

import sys
from dataclasses import dataclass, replace
from math import comb
from typing import Self

import dask
from dask.utils import format_bytes, parse_bytes

from milmd_dask.data.bags import Bags
from milmd_dask.errors import InputError
from milmd_dask.numerics.learning.sample import compute_max_sample_size
from milmd_dask.parallel.blocks import get_block_row_count
from milmd_dask.parallel.execution import get_worker_memory
from milmd_dask.validation import check_count

MAX_SEARCH_CANDIDATES = 4000  # the pair tables then use about 1 GB
MAX_TOP = 10_000
_MAX_COMBINATIONS = 10**20  # without a time limit; this takes years at the best measured pruning rate
_MIN_TABLE_BYTES = 2**27  # this and the next bound the default limit; every worker gets a copy
_MAX_TABLE_BYTES = 2**30
_BYTES_PER_PAIR = 64  # over all (candidate, candidate) tables
_FIT_PASSES = 2  # one for the background and the sample, one for the best pixel of each positive bag
_BYTES_PER_SAMPLE_VALUE = 24  # raw, whitened and standardized copies, and one for a fold
_COVARIANCE_COUNT = 10  # (band, band) matrices in memory at once, including their factors


@dataclass(frozen=True)
class Plan:
    """The estimated cost of a job, as returned by ``MILMD.plan``.

    Attributes
    ----------
    combinations : int
        An upper bound on the search space. A default fit drops duplicate candidates, and searches far fewer.
    passes : int
        The number of passes over the bags. A hard streamed search makes more.
    bytes_per_pass : int
    memory : int
        The approximate bytes per task.
    is_streamed : bool
        Whether the (candidate, negative pixel) table exceeds ``milmd.table-memory``.

    Examples
    --------
    >>> bags = Bags.from_list([[[1.0, 0.0]], [[0.0, 1.0]]], labels=[1, 0])
    >>> Plan.for_search(bags, n_candidates=200, n_targets=3, other_passes=0).combinations
    1313400
    """

    combinations: int
    passes: int
    bytes_per_pass: int
    memory: int
    is_streamed: bool

    @classmethod
    def for_search(cls, bags: Bags, n_candidates: int, n_targets: int, other_passes: int) -> Self:
        """Estimate the cost of a search.

        Parameters
        ----------
        bags : Bags
        n_candidates, n_targets : int
        other_passes : int
            The passes that the job makes in addition to those of the search.

        Returns
        -------
        Plan
        """
        block_bytes = get_block_row_count(bags.X) * (
            2 * bags.X.shape[1] * bags.X.dtype.itemsize + 24 * n_candidates
        )
        is_streamed = not can_hold_table(bags, n_candidates)
        table_bytes = 0 if is_streamed else 2 * _compute_table_bytes(bags, n_candidates)
        memory = block_bytes + _BYTES_PER_PAIR * n_candidates**2 + table_bytes
        passes = other_passes + (4 if is_streamed else 1)
        return cls(comb(n_candidates, n_targets), passes, int(bags.X.nbytes), memory, is_streamed)

    @classmethod
    def for_fit(cls, bags: Bags, n_candidates: int, n_targets: int, searches_all_pixels: bool) -> Self:
        """Estimate the cost of fitting ``MILMD``.

        Parameters
        ----------
        bags : Bags
        n_candidates, n_targets : int
        searches_all_pixels : bool
            Whether the search reads every pixel, rather than a sample.

        Returns
        -------
        Plan
        """
        search = cls.for_search(bags, n_candidates, n_targets, _FIT_PASSES)
        n_bands = bags.X.shape[1]
        n_sampled = sum(
            min(int(bags.sizes[bags.labels == label].sum()), compute_max_sample_size(n_bands))
            for label in (0, 1)
        )
        training_bytes = _BYTES_PER_SAMPLE_VALUE * n_sampled * n_bands + _COVARIANCE_COUNT * 8 * n_bands**2
        if searches_all_pixels:
            return replace(search, memory=max(search.memory, training_bytes))
        block_bytes = 3 * get_block_row_count(bags.X) * n_bands * bags.X.dtype.itemsize
        return cls(
            search.combinations, _FIT_PASSES, search.bytes_per_pass, block_bytes + training_bytes, False
        )

    def check_memory(self) -> None:
        """Check that each task fits in a worker's memory.

        Raises
        ------
        InputError
            If ``memory`` exceeds the limit of the smallest worker.
        """
        if self.memory > (limit := get_worker_memory()):
            raise InputError(
                f"Each task needs about {format_bytes(self.memory)}, but the limit is {format_bytes(limit)}. "
                "Give the workers more memory, or use fewer bands or candidates."
            )

    def format_cost(self) -> str:
        """Return the passes and the memory as a phrase."""
        return (
            f"about {self.passes} passes over {format_bytes(self.bytes_per_pass)} of bags, "
            f"with {format_bytes(self.memory)} for each task"
        )

    def __str__(self) -> str:
        return f"Searching up to {self.combinations:,} combinations, in {self.format_cost()}."


def _compute_table_bytes(bags: Bags, n_candidates: int) -> int:
    """Return the size of the float64 (candidate, negative pixel) table."""
    return 8 * n_candidates * int(bags.sizes[bags.labels == 0].sum())


def can_hold_table(bags: Bags, n_candidates: int) -> bool:
    """Return whether the (candidate, negative pixel) table is within ``milmd.table-memory``."""
    table_bytes = _compute_table_bytes(bags, n_candidates)
    if (limit := dask.config.get("milmd.table-memory", None)) is not None:
        return table_bytes <= parse_bytes(limit)
    # The memory is sys.maxsize if it is unknown.
    return table_bytes <= _MIN_TABLE_BYTES or (
        table_bytes <= _MAX_TABLE_BYTES and 8 * table_bytes <= get_worker_memory() < sys.maxsize
    )


def check_search_sizes(n_candidates: int, n_targets: int) -> None:
    """Raise InputError unless ``n_targets <= n_candidates <= MAX_SEARCH_CANDIDATES``."""
    if n_targets > n_candidates:
        raise InputError(f"n_targets is {n_targets}, but there are only {n_candidates} candidates.")
    if n_candidates > MAX_SEARCH_CANDIDATES:
        raise InputError(
            f"{n_candidates:,} candidates need {format_bytes(_BYTES_PER_PAIR * n_candidates**2)} of tables. "
            f"The limit is {MAX_SEARCH_CANDIDATES:,}: cluster them first."
        )


def check_top(top: int) -> int:
    """Return ``top`` as an int, or raise InputError unless it is between 1 and ``MAX_TOP``."""
    if check_count("top", top) > MAX_TOP:
        raise InputError(
            f"top is {top:,}, but the limit is {MAX_TOP:,}. Use objective_values to list all values."
        )
    return int(top)


def check_feasible(n_candidates: int, n_targets: int, time_limit: float | None) -> None:
    """Raise InputError for invalid sizes or ``time_limit``, or for an intractable search without a limit."""
    check_search_sizes(n_candidates, n_targets)
    if time_limit is not None and not time_limit >= 0:
        raise InputError(f"time_limit must be a number of seconds, at least 0; got {time_limit!r}.")
    if time_limit is None and (total := comb(n_candidates, n_targets)) > _MAX_COMBINATIONS:
        raise InputError(
            f"{n_targets} of {n_candidates} candidates make about 1e{len(str(total)) - 1} combinations, too "
            "many for a complete search. Use fewer, or set a time limit to get the best found and its gap."
        )
