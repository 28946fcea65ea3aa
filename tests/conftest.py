"""Shared fixtures, and settings that keep parallel test processes from wasting each other's cores."""

import gc
import os
from importlib.util import find_spec
from pathlib import Path

import dask
import pytest

# These also apply to subprocesses, including the workers of pytest-xdist, which start after this import.
os.environ |= {
    "OPENBLAS_NUM_THREADS": "1",  # idle BLAS threads spin
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
}
# No process may find real credentials, or ask the cloud's metadata service for them.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
}
dask.config.refresh()
gc.set_threshold(100_000)

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test that imports h5py, directly or not, on a Python for which it has no build."""
    try:
        return (yield)
    except ImportError as error:
        if "h5py" in str(error) and find_spec("h5py") is None:
            pytest.skip("h5py is not installed")
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Start all workers from a fork server. They do not see later changes to os.environ."""
    from distributed.utils import get_mp_context

    gc.freeze()  # the collected modules and tests
    settings = {
        "distributed.worker.multiprocessing-method": "forkserver",
        # Dask would export it to every later subprocess, where it causes page faults.
        "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    }
    with dask.config.set(settings):
        get_mp_context().set_forkserver_preload(["preload"])
        yield


@pytest.fixture
def spawned_workers():
    """Start workers as new interpreters with the current environment, which is Dask's default."""
    with dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}):
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Real third-party files, which are not part of this repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the real sample data is not available")
    return SHARED_DATA


@pytest.fixture(scope="session")
def two_workers():
    from distributed import LocalCluster

    # The cluster is idle for most of the session.
    intervals = {
        "distributed.worker.memory.monitor-interval": "5s",
        "distributed.admin.system-monitor.interval": "5s",
    }
    with dask.config.set(intervals):
        cluster = LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        )
    with cluster:
        yield cluster


@pytest.fixture
def client(two_workers):
    """A client of two worker processes, as the active scheduler."""
    from distributed import Client

    with Client(two_workers) as active_client:
        yield active_client
