"""Dask clusters: starting or connecting with safe defaults, and running graphs with timeouts.

Any other ``distributed.Client`` can be used in place of those that this module returns.
"""

import asyncio
import ctypes
import logging
import os
import pkgutil
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import cycle
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import dask
import distributed
from dask.typing import Key
from dask.utils import parse_timedelta
from distributed import Client
from distributed.comm import CommClosedError

from milmd_dask import __version__
from milmd_dask.errors import ClusterError
from milmd_dask.parallel.dask_internals import get_cpu_count
from milmd_dask.parallel.progress import ProgressCallback
from milmd_dask.parallel.task_names import make_unique_name
from milmd_dask.types import PathLike
from milmd_dask.validation import check_byte_size, check_count

_LOOPBACK = "127.0.0.1"
_MAX_WORKERS = 1024
_POLL_SECONDS = 0.25
_HEALTH_CHECK_SECONDS = 2.0
_CONNECTION_LOGGERS = ("distributed.client", "distributed.batched", "distributed.core", "tornado.application")
# By default Dask makes glibc return each freed block to the system, which halves the read throughput.
_TRIM_THRESHOLD_SETTING = "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_"
_verified_workers: WeakKeyDictionary[Client, set[str]] = WeakKeyDictionary()


def local_cluster(workers: int = 2, *, memory_limit: str | None = None, threads: int | None = None) -> Client:
    """Start worker processes that listen on the loopback interface only. Closing the client stops them.

    Parameters
    ----------
    workers : int
        The number of processes.
    memory_limit : str, optional
        The limit of each worker, such as ``"2GB"``. By default the machine's memory is divided evenly.
    threads : int, optional
        The thread count of each worker. By default the cores are divided evenly.

    Returns
    -------
    distributed.Client
        The active scheduler until it is closed.

    Examples
    --------
    >>> with local_cluster(1, memory_limit="1GB", threads=1) as client:
    ...     list(client.nthreads().values())
    [1]
    """
    check_count("workers", workers, maximum=_MAX_WORKERS)
    if threads is None:
        threads = max(1, get_cpu_count() // workers)
    else:
        threads = check_count("threads", threads, maximum=_MAX_WORKERS)
    limit = "auto" if memory_limit is None else check_byte_size("memory_limit", memory_limit)
    # A client without an address starts its own cluster, unless the configuration names a scheduler.
    with _restore_environment(), dask.config.set({"scheduler-address": None, _TRIM_THRESHOLD_SETTING: None}):
        return Client(
            n_workers=workers,
            threads_per_worker=threads,
            memory_limit=limit,
            host=_LOOPBACK,
            dashboard_address=f"{_LOOPBACK}:0",  # it ignores host, and would listen on every interface
            silence_logs=logging.CRITICAL,  # errors reach the caller as exceptions
        )


@contextmanager
def _restore_environment() -> Iterator[None]:
    """Undo the workers' thread limits that Dask sets in ``os.environ``, which child processes inherit."""
    original = {name: os.environ.get(name) for name in dask.config.get("distributed.nanny.pre-spawn-environ")}
    try:
        yield
    finally:
        for name, value in original.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def connect(scheduler: PathLike) -> Client:
    """Connect to a running scheduler. The TLS settings come from Dask's configuration.

    Parameters
    ----------
    scheduler : str or path
        An address such as ``"tls://HOST:8786"``, or the ``.json`` file that the scheduler wrote.

    Returns
    -------
    distributed.Client
        The active scheduler until it is closed.

    Examples
    --------
    >>> connect("missing.json")
    Traceback (most recent call last):
    milmd_dask.errors.ClusterError: The scheduler file missing.json does not exist.
    """
    scheduler = os.fspath(scheduler)
    timeout = parse_timedelta(dask.config.get("milmd.connect-timeout", "10s"))
    is_file = scheduler.endswith(".json")
    if is_file and not Path(scheduler).is_file():  # Dask would wait for the file indefinitely
        raise ClusterError(f"The scheduler file {scheduler} does not exist.")
    for name in _CONNECTION_LOGGERS:
        logging.getLogger(name).addFilter(_should_log)
    try:
        return Client(**{"scheduler_file" if is_file else "address": scheduler}, timeout=timeout)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot reach a Dask scheduler at {scheduler}: {error}. "
            "Check the address and, for tls://, the certificates in Dask's configuration."
        ) from error


def _should_log(record: logging.LogRecord) -> bool:
    """Return False for the records of a lost connection, which the caller gets as one ``ClusterError``."""
    error = record.exc_info[1] if record.exc_info else None
    is_disconnection = isinstance(error, CommClosedError | ConnectionError | asyncio.CancelledError)
    return not is_disconnection and not str(record.msg).startswith("Failed to reconnect")


def gather_results(
    client: Client,
    graph: Mapping[Key, Any],
    keys: Sequence[Key],
    progress_keys: Sequence[Key],
    report_progress: ProgressCallback | None,
    spread_keys: Sequence[Key],
) -> list[Any]:
    """Return the values of ``keys``, or raise ``ClusterError`` if the cluster cannot finish the graph."""
    _secede_if_in_task()
    with _spread_tasks(spread_keys, wait_for_workers(client)), _ignore_large_graph_warning():
        futures = client.get(graph, [*keys, *progress_keys], sync=False)
    result_futures = futures[: len(keys)]
    progress_futures = futures[len(keys) :] or futures
    last_activity = last_check = time.monotonic()
    try:
        for future in result_futures:
            while not _poll_future(future):
                for failed in (other for other in futures if other.status == "error"):
                    failed.result()
                if time.monotonic() - last_check > _HEALTH_CHECK_SECONDS:
                    wait_for_workers(client)
                    last_activity = _resume_paused_workers(client, last_activity)
                    last_check = time.monotonic()
                if report_progress:
                    report_progress(sum(other.done() for other in progress_futures) / len(progress_futures))
            if future.status != "finished":
                future.result()
        return list(client.gather(result_futures))
    except distributed.KilledWorker as error:
        raise ClusterError(
            "Workers died repeatedly on one task, most likely out of memory. "
            "Give each worker more memory or fewer threads."
        ) from error
    except distributed.client.FutureCancelledError as error:
        raise ClusterError("The scheduler disconnected or cancelled the job.") from error
    finally:
        for future in futures:
            future.release()


def _secede_if_in_task() -> None:
    """Release the worker's thread slot, or a task that waits for other tasks could deadlock."""
    with suppress(ValueError, KeyError, AttributeError):  # not in a task, or already seceded
        distributed.get_worker()
        distributed.secede()


def submit_value(client: Client, value: object) -> Any:
    """Return a future of ``value``. Unlike scattered data, it survives the loss of its worker."""
    wait_for_workers(client)
    with _ignore_large_graph_warning():  # Dask would traverse and rebuild an argument, but not a closure
        return client.submit(lambda: value, key=make_unique_name("shared"))


@contextmanager
def _ignore_large_graph_warning() -> Iterator[None]:
    """Suppress Dask's advice to scatter large values."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def _poll_future(future: distributed.Future[Any]) -> bool:
    """Wait for at most ``_POLL_SECONDS``, and return whether ``future`` is done."""
    if not future.done():
        with suppress(TimeoutError):
            future.exception(timeout=_POLL_SECONDS)
    return bool(future.done())


def _resume_paused_workers(client: Client, last_activity: float) -> float:
    """Trim the memory of paused workers, and return the time of the last activity. Raise on a timeout."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    paused = [address for address, worker in workers.items() if worker["status"] == "paused"]
    if paused:
        client.run(_release_freed_memory, workers=paused, on_error="ignore")
    if not paused or any(worker["metrics"]["task_counts"].get("executing") for worker in workers.values()):
        return time.monotonic()
    if time.monotonic() - last_activity > (timeout := _get_worker_timeout()):
        raise ClusterError(
            f"Worker {paused[0]} is at its memory limit, and no task ran for {timeout:g} s. "
            "Give each worker more memory or fewer threads."
        )
    return last_activity


def _release_freed_memory() -> None:
    """Return glibc's freed blocks to the system, because Dask counts them against the worker's limit."""
    ctypes.CDLL("libc.so.6").malloc_trim(0)


def _get_worker_timeout() -> float:
    return float(parse_timedelta(dask.config.get("milmd.worker-timeout", "60s")))


def _spread_tasks(keys: Sequence[Key], thread_counts: Mapping[str, int]) -> AbstractContextManager[None]:
    """Assign few ``keys`` to workers round-robin. Dask would run them where their shared input is."""
    if not 0 < len(keys) <= 2 * sum(thread_counts.values()):  # Dask queues more for whichever worker is free
        return nullcontext()
    slots = [
        worker
        for thread_index in range(max(thread_counts.values()))
        for worker, thread_count in thread_counts.items()
        if thread_index < thread_count
    ]
    preferred_workers = {key: [worker] for key, worker in zip(keys, cycle(slots), strict=False)}
    # The graph may also have other tasks, and the scheduler rejects None as their workers.
    return dask.annotate(workers=lambda key: preferred_workers.get(key, []), allow_other_workers=True)


def wait_for_workers(client: Client) -> dict[str, int]:
    """Wait until the timeout for a worker, check all workers' versions, and return their thread counts."""
    thread_counts = _get_thread_counts(client) or _request_worker(client)
    _check_worker_versions(client, set(thread_counts))
    return thread_counts


def _request_worker(client: Client) -> dict[str, int]:
    """Wait for a first worker with a task pending, because an adaptive cluster starts none otherwise."""
    timeout = _get_worker_timeout()
    deadline = time.monotonic() + timeout
    # The task outlasts a poll, so that its worker cannot be retired before it is seen.
    placeholder = client.submit(time.sleep, 2 * _POLL_SECONDS, pure=False)
    try:
        while not (thread_counts := _get_thread_counts(client)):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The cluster had no workers for {timeout:g} s. Start some, or increase "
                    "the Dask setting milmd.worker-timeout (DASK_MILMD__WORKER_TIMEOUT=10m)."
                )
            time.sleep(_POLL_SECONDS)
    finally:
        placeholder.release()
    return thread_counts


def _get_thread_counts(client: Client) -> dict[str, int]:
    if client.status == "running":
        with suppress(OSError):
            return dict(client.nthreads())
    raise ClusterError("The connection to the scheduler was lost.")


def _check_worker_versions(client: Client, workers: set[str]) -> None:
    verified = _verified_workers.setdefault(client, set())
    if not (unverified := sorted(workers - verified)):
        return
    # A standard library function also runs on a worker where this package is not installed.
    versions = client.run(
        pkgutil.resolve_name, "milmd_dask:__version__", workers=unverified, on_error="return"
    )
    for worker, version in versions.items():
        if isinstance(version, OSError):  # the worker has disconnected
            continue
        if version != __version__:
            installed = f"milmd_dask {version}" if isinstance(version, str) else "no milmd_dask"
            raise ClusterError(
                f"Worker {worker} has {installed}, and this client has {__version__}. "
                "Install the same version on the client and all workers."
            )
        verified.add(worker)
