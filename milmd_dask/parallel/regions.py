"""Region tasks: each reads, computes and summarizes many blocks, and only its summary leaves the worker.

A region is a subtree of the merge tree of ``batches``, so the result does not depend on the region size.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from milmd_dask.parallel.batches import (
    Merge,
    TaskMapper,
    add_merge_tasks,
    get_batch_size,
    map_in_batches,
    merge_pairwise,
    reduce_batches,
)
from milmd_dask.parallel.dask_internals import has_stored_blocks, make_block_windows
from milmd_dask.parallel.execution import (
    call_with_serial_blas,
    compute_arrays,
    execute_graph,
    get_active_client,
    get_task_slot_count,
)
from milmd_dask.parallel.progress import ProgressCallback
from milmd_dask.parallel.subgraphs import LayeredGraph, compute_in_thread
from milmd_dask.parallel.task_names import (
    CONTENT_KEY_PREFIX,
    is_content_addressed,
    make_unique_name,
    measure_cached_bytes,
    wrap_constant,
)
from milmd_dask.types import Values

REGION_BYTES = 2**29  # of source blocks, at most

_MIN_REGIONS_PER_SLOT = 4  # so that the last region leaves the other cores idle only briefly
_MIN_FUSED_REGIONS = 32
_TRANSFER_BYTES_PER_SLOT = 2**25
_MAX_REPEATED_FRACTION = 0.15  # of the work of two adjacent regions that both of them do
_MAX_REGION_GROWTH = 16
_SAMPLED_BLOCK_COUNT = 8
_PANEL_WIDTH = 4  # in blocks


@dataclass(frozen=True)
class BlockReduction[Summary]:
    """Merges ``summarize(window, *blocks)`` over the blocks of arrays.

    ``recover(window)`` returns the summary of a block that an earlier run completed, or else None.
    Unless ``is_ordered``, which means C order, a region is compact in space, so that its halo is small.
    """

    summarize: Callable[..., Summary]
    merge: Merge[Summary]
    recover: Callable[[tuple[slice, ...]], Summary | None] | None = None
    is_ordered: bool = True

    def run(self, arrays: Sequence[da.Array], label: str, name: str) -> Summary:
        """Reduce ``arrays``, which have equal chunks on their leading axes, in tasks prefixed by ``name``.

        Blocks that are held in memory, or that share most of their inputs, get one task each.
        """
        job = _RegionJob(self, arrays) if all(map(_is_from_files, arrays)) else None
        if job is None or not (region_size := job.choose_region_size(get_task_slot_count())):
            return self._run_block_tasks(arrays, label, name)

        def get_batch_block_count() -> int:
            return region_size * _floor_power_of_two(get_batch_size())

        def run_batch(batch: range, report_progress: ProgressCallback | None) -> Summary:
            regions = (batch[start : start + region_size] for start in range(0, len(batch), region_size))
            return mapper.reduce(regions, self.merge, report_progress)

        with TaskMapper(job.summarize_region, name) as mapper:
            return reduce_batches(run_batch, self.merge, job.block_count, get_batch_block_count, label)

    def _run_block_tasks(self, arrays: Sequence[da.Array], label: str, name: str) -> Summary:
        graph, leaves = build_block_graph(self.summarize, arrays, name)
        if self.recover is not None:
            windows = map(make_block_windows(arrays[0].chunks).__getitem__, np.ndindex(arrays[0].numblocks))
            summaries = map_in_batches(self.recover, windows, len(leaves), "Verifying earlier work")
            pairs = zip(leaves, summaries, strict=True)
            graph |= {key: DataNode(key, summary) for key, summary in pairs if summary is not None}

        def run_batch(batch: range, report_progress: ProgressCallback | None) -> Any:
            keys = leaves[batch.start : batch.stop]
            root = add_merge_tasks(graph, keys, self.merge)
            return execute_graph(cull(graph, [root])[0], [root], keys, report_progress)[0]

        size = choose_transfer_size(len(leaves), max(map(measure_cached_bytes, arrays)))
        return reduce_batches(run_batch, self.merge, len(leaves), lambda: size, label)


def choose_transfer_size(block_count: int, byte_count: int) -> int:
    """Return the blocks per batch for an array of ``byte_count`` that moves between client and workers."""
    if not byte_count or get_active_client() is None:
        return block_count
    return _floor_power_of_two(block_count * _TRANSFER_BYTES_PER_SLOT * get_task_slot_count() / byte_count)


def fuse_regions(array: da.Array) -> da.Array:
    """Return ``array``, a small result of shape (n,), with one task for each region of its source files.

    It is returned unchanged if it has other sources, or if so few tasks could leave cores idle.
    """
    block_count = array.npartitions
    if block_count < _MIN_FUSED_REGIONS or not _is_from_files(array):
        return array
    graph = LayeredGraph([array])
    block_bytes = max(1, graph.estimate_cost([(array.name, 0)]))
    size = max(1, int(min(REGION_BYTES / block_bytes, block_count / _MIN_FUSED_REGIONS)))
    key = f"{CONTENT_KEY_PREFIX}graph-{array.name}"
    shared = Delayed(key, {key: DataNode(key, graph)})
    name = f"regions-{array.name}"
    tasks: dict[Key, Any] = {
        (name, index): Task((name, index), _concatenate_blocks, TaskRef(key), array.name, list(region))
        for index, region in enumerate(batched(range(block_count), size, strict=False))
    }
    chunks = tuple(map(sum, batched(array.chunks[0], size, strict=False)))
    return da.Array(HighLevelGraph.from_collections(name, tasks, [shared]), name, (chunks,), array.dtype)


def _concatenate_blocks(graph: LayeredGraph, name: str, indices: list[int]) -> Values:
    return np.concatenate([block for (block,) in graph.iter_values([[(name, index)] for index in indices])])


class _RegionJob[Summary]:
    """The state that all region tasks share. A region is a range of positions in the block order."""

    def __init__(self, reduction: BlockReduction[Summary], arrays: Sequence[da.Array]) -> None:
        self.reduction = reduction
        self.block_count = math.prod(arrays[0].numblocks)
        self._graph = LayeredGraph(arrays)
        self._names = [(array.name, array.numblocks) for array in arrays]
        self._grid_shape = arrays[0].numblocks
        self._windows = make_block_windows(arrays[0].chunks)

    def choose_region_size(self, slot_count: int) -> int | None:
        """Return the number of blocks per region, a power of two; None if regions would repeat much work."""
        if self.block_count == 1:
            return 1
        is_large = self._estimate_cost(self._get_middle(1)) > 2 * REGION_BYTES  # as the source of a shard is
        sample_size = 1 if is_large else _floor_power_of_two(min(_SAMPLED_BLOCK_COUNT, self.block_count))
        block_bytes = max(1, self._estimate_cost(self._get_middle(sample_size)) / sample_size)
        balanced_size = self.block_count / (_MIN_REGIONS_PER_SLOT * slot_count)
        size = _floor_power_of_two(min(REGION_BYTES / block_bytes, balanced_size))
        max_size = min(size * _MAX_REGION_GROWTH, max(1, self.block_count / max(2, slot_count)))
        while size <= max_size:
            pair = self._get_middle(2 * size)
            separate_cost = self._estimate_cost(pair[:size]) + self._estimate_cost(pair[size:])
            if separate_cost <= (1 + _MAX_REPEATED_FRACTION) * self._estimate_cost(pair):
                return size
            size *= 2
        return None

    def summarize_region(self, region: range) -> Summary:
        """Return the merged summaries of the blocks in ``region``."""
        return merge_pairwise(self.reduction.merge, self._iter_summaries(list(map(self._get_index, region))))

    def _iter_summaries(self, indices: list[tuple[int, ...]]) -> Iterator[Summary]:
        recover = self.reduction.recover
        recovered = [recover(self._windows[index]) if recover else None for index in indices]
        missing = [index for index, summary in zip(indices, recovered, strict=True) if summary is None]
        blocks = self._graph.iter_values(list(map(self._list_keys, missing)))
        for index, summary in zip(indices, recovered, strict=True):
            yield (
                self.reduction.summarize(self._windows[index], *next(blocks)) if summary is None else summary
            )

    def _get_middle(self, size: int) -> range:
        """Return an aligned range of ``size`` positions in the middle of the block order."""
        start = (self.block_count // size - 1) // 2 * size
        return range(start, start + size)

    def _estimate_cost(self, region: range) -> float:
        indices = map(self._get_index, region)
        return self._graph.estimate_cost([key for index in indices for key in self._list_keys(index)])

    def _list_keys(self, index: tuple[int, ...]) -> list[Key]:
        """Return each array's key. An axis of one block is broadcast."""
        return [
            (name, *(i if count > 1 else 0 for i, count in zip(index, counts, strict=False)))
            for name, counts in self._names
        ]

    def _get_index(self, position: int) -> tuple[int, ...]:
        """Return the block at ``position``: in C order, or else in C order within vertical panels."""
        shape = self._grid_shape
        if self.reduction.is_ordered or len(shape) < 2:
            return tuple(map(int, np.unravel_index(position, shape)))
        panel, position = divmod(position, _PANEL_WIDTH * self.block_count // shape[1])
        left = panel * _PANEL_WIDTH
        panel_shape = shape[0], min(_PANEL_WIDTH, shape[1] - left), *shape[2:]
        row, column, *others = map(int, np.unravel_index(position, panel_shape))
        return row, left + column, *others


def _floor_power_of_two(value: float) -> int:
    return 1 << (max(1, int(value)).bit_length() - 1)


def compute_samples(samples: Sequence[da.Array], label: str) -> list[Values]:
    """Compute small parts of large arrays. On a cluster, those of files take one task for each thread."""
    if get_active_client() is None or not all(map(_is_from_files, samples)):
        return list(compute_arrays(*samples, label=label))
    groups = list(batched(samples, math.ceil(len(samples) / get_task_slot_count()), strict=False))
    return list(chain.from_iterable(map_in_batches(compute_in_thread, groups, len(groups), label)))


def _is_from_files(array: da.Array) -> bool:
    return is_content_addressed(array) and not has_stored_blocks(array)


def build_block_graph(
    function: Callable[..., Any] | Delayed, arrays: Sequence[da.Array], name: str
) -> tuple[dict[Key, Any], list[Key]]:
    """Return a graph that calls ``function(window, *blocks)`` on each block, and its keys in C order."""
    axes = tuple(range(arrays[0].ndim))
    calls = da.blockwise(
        call_with_serial_blas,
        axes,
        *(function if isinstance(function, Delayed) else wrap_constant(function), None),
        *(make_block_windows(arrays[0].chunks), axes),
        *(argument for array in arrays for argument in (array, axes[: array.ndim])),
        align_arrays=False,
        meta=np.empty((0,) * len(axes), object),
        name=make_unique_name(name),
    )
    (fused,) = dask.optimize(calls)
    return dict(fused.__dask_graph__()), list(flatten(fused.__dask_keys__()))
