"""Child processes from the fork server, which start without the seconds of imports of a new interpreter."""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import dask

_CONTEXT = multiprocessing.get_context("forkserver")


def call_in_process(function, *arguments):
    """Return ``function(*arguments)``, or raise its exception, from a new process."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(function, *arguments).result(timeout=600)


@contextmanager
def start_command(entry_point, arguments, directory):
    """Run ``module:function`` as a command on one Dask thread. Yield the process and its stderr file."""
    with tempfile.NamedTemporaryFile("r") as stderr:
        process = _CONTEXT.Process(target=_run_command, args=(entry_point, arguments, directory, stderr.name))
        process.start()
        try:
            yield process, stderr
        finally:
            process.kill()
            process.join()


def _run_command(entry_point, arguments, directory, stderr_path):
    os.chdir(directory)
    os.dup2(os.open(stderr_path, os.O_WRONLY), sys.stderr.fileno())
    sys.argv[1:] = map(str, arguments)
    with dask.config.set(num_workers=1):
        pkgutil.resolve_name(entry_point)()
