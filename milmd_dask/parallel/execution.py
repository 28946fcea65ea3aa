"""Execution of task graphs on the active Dask scheduler, and of plain functions on local threads."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import dask
import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from milmd_dask.parallel.dask_internals import (
    get_active_scheduler,
    get_cpu_count,
    get_memory_limit,
    is_worker_task_cancelled,
)
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.parallel.progress import ProgressCallback, track_progress
from milmd_dask.parallel.task_names import make_unique_name

if TYPE_CHECKING:
    from distributed import Client

_thread_state = threading.local()  # in the threads of a local scheduler, ``stop_event`` is that of its graph
_is_inline: ContextVar[bool] = ContextVar("is_inline", default=False)


@contextmanager
def run_inline() -> Iterator[None]:
    """Run the block's graphs in this thread. It is for a task that has a core to itself, among many."""
    with _is_inline.set(True):
        yield


def is_inline() -> bool:
    """Return whether this thread is within ``run_inline``."""
    return _is_inline.get()


def get_active_client() -> Client | None:
    """Return the client that Dask would compute with, if any."""
    if "distributed" not in sys.modules or is_inline():
        return None
    owner = getattr(get_active_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


def get_local_thread_count() -> int:
    """Return the number of worker threads in this process."""
    return 1 if is_inline() else int(dask.config.get("num_workers", None) or get_cpu_count())


def get_worker_memory() -> int:
    """Return the smallest memory limit among the active scheduler's workers, in bytes."""
    if (client := get_active_client()) is None:
        return get_memory_limit()
    limits = (worker["memory_limit"] for worker in client.scheduler_info(n_workers=-1)["workers"].values())
    return int(min(filter(None, limits), default=sys.maxsize))


def get_task_slot_count() -> int:
    """Return the number of tasks that the active scheduler runs concurrently."""
    if (client := get_active_client()) is None:
        return get_local_thread_count()
    from milmd_dask.parallel.cluster import wait_for_workers

    return sum(wait_for_workers(client).values())


def run_graph(
    graph: Mapping[Key, Any], keys: Sequence[Key], label: str, progress_keys: Sequence[Key] = ()
) -> list[Any]:
    """Return the values of ``keys``. The progress bar counts ``progress_keys``, or by default ``keys``."""
    if not keys:
        return []
    with track_progress(label) as report_progress:
        return execute_graph(graph, keys, progress_keys, report_progress)


def execute_graph(
    graph: Mapping[Key, Any],
    keys: Sequence[Key],
    progress_keys: Sequence[Key],
    report_progress: ProgressCallback | None,
    spread_keys: Sequence[Key] = (),
) -> list[Any]:
    """Return the values of ``keys`` like ``run_graph``, and report to an existing progress bar.

    The tasks of ``spread_keys`` share their only input, and are spread over a cluster's workers.
    """
    if is_inline():
        pretask_callback = None, None, lambda *_: raise_if_cancelled(), None, None
        return list(dask.get(graph, list(keys), callbacks=[pretask_callback]))
    if (client := get_active_client()) is None:
        return _run_locally(graph, keys, set(progress_keys or keys), report_progress)
    from milmd_dask.parallel.cluster import gather_results

    # A future of a progress key would pin its value in a worker's memory, so watch an empty dependent.
    name = make_unique_name("progress")
    markers: dict[Key, Any] = {
        (name, index): Task((name, index), _discard_value, TaskRef(key))
        for index, key in enumerate(progress_keys if report_progress else ())
    }
    return gather_results(client, {**graph, **markers}, keys, list(markers), report_progress, spread_keys)


def raise_if_cancelled() -> None:
    """Raise in a task whose graph has failed or was interrupted. Long tasks call it between blocks."""
    stop_event = getattr(_thread_state, "stop_event", None)
    if (stop_event is not None and stop_event.is_set()) or is_worker_task_cancelled():
        raise CancelledError


def _discard_value(_: object) -> None:
    return None


def _run_locally(
    graph: Mapping[Key, Any], keys: Sequence[Key], pending: set[Key], report_progress: ProgressCallback | None
) -> list[Any]:
    total = len(pending)

    def record_completion(key: Key, *_: object) -> None:
        pending.discard(key)
        if report_progress:
            report_progress(1 - len(pending) / total)

    get = get_active_scheduler() or dask.threaded.get
    stop_event = threading.Event()
    pool = ThreadPoolExecutor(
        get_local_thread_count(), initializer=setattr, initargs=(_thread_state, "stop_event", stop_event)
    )
    # Closing the pool waits for running tasks, so that none writes after an exception has propagated.
    with Callback(posttask=record_completion), pool:
        try:
            return list(get(graph, list(keys), **({"pool": pool} if get is dask.threaded.get else {})))
        finally:
            stop_event.set()


def compute_arrays(*arrays: Any, label: str) -> tuple[Any, ...]:
    """Compute like ``dask.compute``, with a progress bar and the checks on the cluster."""
    from dask.delayed import delayed

    (combined,) = dask.optimize(delayed(tuple)(arrays))
    return tuple(run_graph(dict(combined.__dask_graph__()), [combined.key], label)[0])


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map ``function`` over ``items`` on local threads, for in-memory data that a cluster would only copy."""
    return list(iter_in_threads(function, items))


def iter_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int | None = None
) -> Generator[Result]:
    """Yield ``function(item)`` in order from local threads, at most ``buffer_size`` results ahead."""
    with limit_blas_threads():
        if is_inline():
            yield from map(function, items)
            return
        pool = ThreadPoolExecutor(get_local_thread_count())
        try:
            yield from pool.map(function, items, buffersize=buffer_size)
        finally:
            pool.shutdown(cancel_futures=True)


def call_with_serial_blas[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call ``function(*arguments)`` with BLAS limited to one thread."""
    with limit_blas_threads():
        return function(*arguments)
