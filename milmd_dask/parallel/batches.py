"""Tasks that share one function, submitted in batches so that the scheduler's state stays bounded.

Results merge in a binary tree over the item order. A batch is a subtree of it, so the result does not depend
on the batch sizes, which follow the number of workers.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from itertools import batched, islice
from operator import add
from typing import Any

from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key

from milmd_dask.parallel.execution import (
    call_with_serial_blas,
    execute_graph,
    get_active_client,
    get_task_slot_count,
)
from milmd_dask.parallel.progress import ProgressCallback, track_progress
from milmd_dask.parallel.task_names import make_unique_name

type Merge[Result] = Callable[[Result, Result], Result]

TASKS_PER_SLOT = 32  # in one batch
_FAN_IN = 4  # a power of two


class TaskMapper[Item, Result](AbstractContextManager["TaskMapper[Item, Result]", None]):
    """Runs ``function(item)`` as one task ``name`` for each item. A cluster receives ``function`` once."""

    def __init__(self, function: Callable[[Item], Result], name: str) -> None:
        self._name = name
        self._function: Any = DataNode(None, function)
        if (client := get_active_client()) is not None:
            from milmd_dask.parallel.cluster import submit_value

            self._function = submit_value(client, function)

    def __exit__(self, *_: object) -> None:
        if not isinstance(self._function, DataNode):
            self._function.release()

    def map(self, items: Iterable[Item], report_progress: ProgressCallback | None = None) -> list[Result]:
        """Return the result for each of ``items``."""
        graph = self._build_graph(items)
        return execute_graph(graph, list(graph), (), report_progress, list(graph))

    def reduce(
        self, items: Iterable[Item], merge: Merge[Result], report_progress: ProgressCallback | None
    ) -> Result:
        """Return the results for ``items``, merged on the workers."""
        graph = self._build_graph(items)
        leaves = list(graph)
        root = add_merge_tasks(graph, leaves, merge)
        result: Result = execute_graph(graph, [root], leaves, report_progress, leaves)[0]
        return result

    def _build_graph(self, items: Iterable[Item]) -> dict[Key, Any]:
        return {
            key: Task(key, call_with_serial_blas, self._function, DataNode(None, item))
            for key, item in _name_items(self._name, items)
        }


def get_batch_size() -> int:
    """Return the number of tasks to submit at a time, which changes in an adaptive cluster."""
    return TASKS_PER_SLOT * get_task_slot_count()


def map_in_batches[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], item_count: int, label: str
) -> list[Result]:
    """Return ``function(item)`` from one task for each item, submitting one batch of tasks at a time."""
    iterator = iter(items)

    def map_batch(batch: range, report_progress: ProgressCallback | None) -> list[Result]:
        return mapper.map(islice(iterator, len(batch)), report_progress)

    with TaskMapper(function, label.lower().replace(" ", "_")) as mapper:
        return reduce_batches(map_batch, add, item_count, get_batch_size, label) if item_count else []


def reduce_batches[Result](
    run_batch: Callable[[range, ProgressCallback | None], Result],
    merge: Merge[Result],
    item_count: int,
    get_size: Callable[[], int],
    label: str,
) -> Result:
    """Merge ``run_batch(indices, report_progress)`` over consecutive batches of up to ``get_size()`` items.

    The order of merges is that of ``merge_pairwise`` over the items if each size is a power of two.
    """

    def iter_subtrees() -> Iterator[tuple[int, Result]]:
        pending = range(item_count)
        while pending:
            size = math.gcd(get_size(), pending.start)  # a subtree starts at a multiple of its size
            yield (
                size,
                run_batch(pending[:size], _scale_progress(report_progress, pending[:size], item_count)),
            )
            pending = pending[size:]

    with track_progress(label) as report_progress:
        return _merge_subtrees(merge, iter_subtrees())


def _scale_progress(report: ProgressCallback | None, batch: range, total: int) -> ProgressCallback | None:
    """Return a callback that takes the completed fraction of ``batch``, a part of ``range(total)``."""
    if report is None:
        return None
    return lambda fraction: report((batch.start + fraction * len(batch)) / total)


def merge_pairwise[Result](merge: Merge[Result], results: Iterable[Result]) -> Result:
    """Merge ``results`` in a binary tree, holding at most one for each level."""
    return _merge_subtrees(merge, ((1, result) for result in results))


def _merge_subtrees[Result](merge: Merge[Result], subtrees: Iterable[tuple[int, Result]]) -> Result:
    """Merge (leaf count, result) pairs: each with its left neighbour of equal size, then from the right."""
    sizes: list[int] = []
    results: list[Result] = []
    for size, result in subtrees:
        sizes.append(size)
        results.append(result)
        while len(sizes) > 1 and sizes[-2] == sizes[-1]:
            sizes[-2:] = [2 * sizes[-1]]
            results[-2:] = [merge(*results[-2:])]
    return reduce(lambda right, left: merge(left, right), reversed(results))


def add_merge_tasks(graph: dict[Key, Any], leaves: Sequence[Key], merge: Merge[Any]) -> Key:
    """Add tasks to ``graph`` that merge ``leaves`` like ``merge_pairwise``, and return the root key."""
    while len(leaves) > 1:
        groups = _name_items("merge", batched(leaves, _FAN_IN, strict=False))
        graph |= {key: Task(key, merge_pairwise, merge, List(*map(TaskRef, group))) for key, group in groups}
        leaves = [key for key, _ in groups]
    return leaves[0]


def _name_items[Item](prefix: str, items: Iterable[Item]) -> list[tuple[Key, Item]]:
    name = make_unique_name(prefix)
    return [((name, index), item) for index, item in enumerate(items)]
