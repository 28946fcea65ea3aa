"""An exclusive lock on an output, for any fsspec file system. It does not rely on synchronised clocks."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from milmd_dask.errors import StoreError
from milmd_dask.io.files.paths import get_filesystem
from milmd_dask.parallel.execution import is_inline

_HEARTBEAT_SECONDS = 2
_MAX_MISSED_HEARTBEATS = 3
_LEASE_SECONDS = 60
_active_job_ids: set[str] = set()  # in this process


@contextmanager
def hold_lock(lock_path: str, output: str) -> Iterator[Callable[[], None]]:
    """Hold a lease on ``output`` in the file ``lock_path``, and yield a function that raises if it is lost.

    A killed job's lease expires within seconds on its own host, and after ``_LEASE_SECONDS`` on others.
    """
    filesystem = get_filesystem(lock_path)
    job_id = uuid.uuid4().hex
    lease = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "namespace": _get_pid_namespace(),
        "job": job_id,
    }
    released = threading.Event()
    write_lock = threading.Lock()

    def write_lease(mode: str, heartbeat: int) -> None:
        with filesystem.open(lock_path, mode) as file:
            file.write(json.dumps(lease | {"beat": heartbeat}).encode())

    def is_held() -> bool:
        return _read_lease(lock_path).get("job") == job_id

    def confirm_lease() -> None:
        with write_lock:
            if not is_held():
                raise _make_locked_error(lock_path, output)

    def renew_lease() -> None:
        heartbeats = count(1)
        while not released.wait(_HEARTBEAT_SECONDS):
            with write_lock, suppress(OSError):
                if is_held():
                    write_lease("wb", next(heartbeats))

    with suppress(FileNotFoundError):
        if filesystem.exists(lock_path) and _is_stale(lock_path):
            filesystem.rm_file(lock_path)
    _active_job_ids.add(job_id)
    try:
        write_lease("xb", 0)
    except OSError as error:
        _active_job_ids.discard(job_id)
        # S3 may report a lost race as another error, and the other job's lease must not be deleted.
        if isinstance(error, FileExistsError) or (_read_lease(lock_path) and not is_held()):
            raise _make_locked_error(lock_path, output) from None
        with suppress(OSError):
            filesystem.rm_file(lock_path)
        raise
    heartbeat_thread = threading.Thread(target=renew_lease, daemon=True)
    heartbeat_thread.start()
    try:
        yield confirm_lease
    finally:
        released.set()
        heartbeat_thread.join()
        if is_held() or not _read_lease(lock_path):
            with suppress(FileNotFoundError):
                filesystem.rm_file(lock_path)
        _active_job_ids.discard(job_id)


def _make_locked_error(lock_path: str, output: str) -> StoreError:
    lease = _read_lease(lock_path)
    return StoreError(
        f"Another job (process {lease.get('pid')} on {lease.get('host')}) is writing {output}. "
        f"If it has terminated, retry in {_LEASE_SECONDS} s."
    )


def _read_lease(lock_path: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(get_filesystem(lock_path).cat_file(lock_path)))
    return {}


def _get_pid_namespace() -> str | None:
    """Return the PID namespace, which distinguishes containers that share a host name."""
    with suppress(OSError):
        return str(Path("/proc/self/ns/pid").readlink())
    return None


def _is_stale(lock_path: str) -> bool:
    lease = _read_lease(lock_path)
    if lease.get("job") in _active_job_ids:
        return False
    is_same_host = lease.get("host") == socket.gethostname()
    namespace = _get_pid_namespace()
    if is_same_host and lease.get("namespace", namespace) == namespace and _has_exited(lease["pid"]):
        return _read_lease(lock_path) == lease
    timeout: float = _MAX_MISSED_HEARTBEATS * _HEARTBEAT_SECONDS
    if lease and not is_same_host and 0 <= (age := _measure_age(lock_path)) < _LEASE_SECONDS:
        if not is_inline():
            return False
        timeout += _LEASE_SECONDS - age  # a task that is retried after a worker's loss finds its own lease
    # PIDs are reused and clocks jump, but a running job keeps updating its lease.
    deadline = time.monotonic() + timeout
    while _read_lease(lock_path) == lease:
        if time.monotonic() > deadline:
            return True
        time.sleep(_HEARTBEAT_SECONDS / 8)
    return False


def _has_exited(pid: int) -> bool:
    """Return whether the process has exited. This process's PID on another job's lease predates a restart."""
    try:
        return bool(pid == os.getpid() or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _measure_age(lock_path: str) -> float:
    """Return the seconds since the file was written, by the storage's clock."""
    filesystem = get_filesystem(lock_path)
    probe_path = f"{lock_path}-{uuid.uuid4().hex}"
    modified = filesystem.modified(lock_path)
    filesystem.pipe_file(probe_path, b"")
    try:
        return float((filesystem.modified(probe_path) - modified).total_seconds())
    finally:
        filesystem.rm_file(probe_path)
