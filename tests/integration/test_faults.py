"""Fault tolerance, with real processes that are killed or interrupted."""

import inspect
import json
import logging
import os
import platform
import resource
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections import namedtuple

import dask
import dask.array as da
import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from forked import start_command
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import milmd_dask as md
from milmd_dask.cli import main

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}

Inputs = namedtuple("Inputs", ["cube", "bags", "model"])


class KillOnce(WorkerPlugin):
    """Kills the first worker that starts its ``nth`` task with ``prefix``, and creates ``marker_file``."""

    def __init__(self, prefix, nth, marker_file):
        self.prefix = prefix
        self.remaining = nth
        self.marker_file = marker_file

    def transition(self, key, start, finish, **kwargs):
        if finish == "executing" and self.prefix in str(key):
            self.remaining -= 1
            if not self.remaining:
                try:
                    self.marker_file.touch(exist_ok=False)
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def killable_cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A stored cube and stored bags, both of many chunks, and a fitted model."""
    directory = tmp_path_factory.mktemp("inputs")
    cube, classes = md.simulated_scene(160, bands=30)
    md.ingest(cube, directory / "cube")
    md.make_bags(cube, classes > 6).save(directory / "bags")
    stored = md.load(directory / "bags")
    bags = md.Bags.from_codes(
        stored.X.rechunk((2000, -1)),
        stored.codes.rechunk(2000),
        stored.labels,
        stored.names,
        stored.sizes,
        None,
    )
    return Inputs(md.open_cube(directory / "cube").chunk({"y": 32, "x": 32}), bags, md.MILMD(2).fit(bags))


def run_search(inputs, _):
    candidates = np.random.default_rng(0).normal(size=(36, 30))
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    return md.best_combination(candidates, inputs.bags[::20], 6, alpha=0, lam=0).indices


def fit_streamed(inputs, _):
    with dask.config.set({"milmd.table-memory": 0}):
        return md.MILMD(2).fit(inputs.bags).signatures_


def compute_stored_map(inputs, directory):
    md.write_map(inputs.model.map(inputs.cube), directory / "map", overwrite=True)
    return md.open_map(directory / "map")["score"].to_numpy()


@pytest.mark.parametrize(
    ("run_workload", "prefix", "nth"),
    [(run_search, "search_branches", 2), (fit_streamed, "_bags", 6), (compute_stored_map, "write-map", 5)],
)
def test_killed_worker_does_not_change_result(
    killable_cluster, inputs, run_workload, prefix, nth, tmp_path, monkeypatch
):
    monkeypatch.setattr("milmd_dask.search.solvers._INLINE_SECONDS", 0)
    monkeypatch.setattr("milmd_dask.search.solvers._MIN_ROUND_SECONDS", 0)
    monkeypatch.setattr("milmd_dask.numerics.search.tree._estimate_table_cost", lambda *_: 1000)
    expected = run_workload(inputs, tmp_path)
    with Client(killable_cluster) as client:
        client.wait_for_workers(2, timeout=60)
        client.register_plugin(KillOnce(prefix, nth, tmp_path / "killed"), name="kill")
        result = run_workload(inputs, tmp_path)
    assert (tmp_path / "killed").exists()
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_killed_region_task_does_not_change_map(killable_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 40 * 8 * 4)
    np.save(tmp_path / "cube.npy", values := np.random.default_rng(0).random((64, 40, 8), "f4"))
    model = md.ACE(values[0, 0]).fit(values)
    with Client(killable_cluster) as client:
        client.wait_for_workers(2, timeout=60)
        client.register_plugin(KillOnce("write-map", 3, tmp_path / "killed"), name="kill")
        md.write_map(model.map(md.open_cube(tmp_path / "cube.npy")), tmp_path / "map")
    assert (tmp_path / "killed").exists()
    np.testing.assert_allclose(
        md.open_map(tmp_path / "map")["score"], model.decision_function(values), atol=1e-5
    )


def test_cluster_without_workers_times_out_and_accepts_late_worker(inputs, tmp_path):
    with LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster):
        with (
            dask.config.set({"milmd.worker-timeout": 0.3}),
            pytest.raises(md.ClusterError, match="no workers"),
        ):
            compute_stored_map(inputs, tmp_path)
        cluster.scale(1)
        assert np.isfinite(compute_stored_map(inputs, tmp_path)).all()


def test_workers_at_memory_limit_raise_cluster_error(inputs, tmp_path):
    with (
        dask.config.set({"milmd.worker-timeout": 1, "distributed.worker.memory.pause": 0.001}),
        md.local_cluster(1, memory_limit="4GB"),
        pytest.raises(md.ClusterError, match="memory limit"),
    ):
        compute_stored_map(inputs, tmp_path)


def fragment_heap():
    blocks = [b"x" * 2**16 for _ in range(2**14)]
    sys.live_blocks = blocks[::64]  # fragments the heap, so that glibc does not trim it


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators return freed memory")
@pytest.mark.usefixtures("spawned_workers")  # glibc reads its settings when a process starts
def test_worker_paused_by_freed_memory_resumes(inputs, tmp_path):
    with (
        dask.config.set({"milmd.worker-timeout": 20, "distributed.worker.memory.pause": 0.25}),
        md.local_cluster(1, memory_limit="4GB") as client,
    ):
        client.run(exec, inspect.getsource(fragment_heap) + "import sys; fragment_heap()", {})
        wait_until(lambda: "paused" in client.run(lambda dask_worker: dask_worker.status.name).values())
        assert np.isfinite(compute_stored_map(inputs, tmp_path)).all()


def test_worker_of_other_version_is_rejected(inputs, tmp_path):
    with LocalCluster(n_workers=1, **LOOPBACK) as cluster, Client(cluster) as client:
        client.run(exec, "import milmd_dask; milmd_dask.__version__ = '0.0.1'")
        with pytest.raises(md.ClusterError, match=r"has milmd_dask 0\.0\.1"):
            compute_stored_map(inputs, tmp_path)


def test_connect_to_unreachable_scheduler_raises():
    with socket.socket() as closed, dask.config.set({"milmd.connect-timeout": 0.3}):
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(md.ClusterError, match="Cannot reach"):
            md.connect(f"tcp://127.0.0.1:{closed.getsockname()[1]}")


def test_scheduler_failure_raises_one_error_without_logs(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    file = tmp_path / "scheduler.json"
    options = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    scheduler_options = ["--port", 0, *options]
    with (
        start_command("distributed.cli.dask_scheduler:main", scheduler_options, tmp_path) as (scheduler, _),
        start_command("distributed.cli.dask_worker:main", ["--no-nanny", *options], tmp_path),
    ):
        wait_until(lambda: file.exists() and file.stat().st_size, scheduler)
        pid = scheduler.pid
        killing_array = da.ones((2, 2)).map_blocks(
            lambda block: os.kill(pid, signal.SIGKILL) or time.sleep(60), meta=np.ones((0, 0))
        )
        with (
            dask.config.set({"milmd.connect-timeout": 3}),
            md.connect(str(file)),
            pytest.raises(md.ClusterError),
        ):
            md.write_map(killing_array, tmp_path / "map")
    assert not (tmp_path / "map").exists()
    assert not [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_fit_runs_inside_tasks_on_every_worker_thread(inputs, client, tmp_path):
    inputs.bags[::4].save(path := tmp_path / "bags")
    expected = md.MIACE().fit(md.load(path)).signatures_
    for future in client.map(lambda _: md.MIACE().fit(md.load(path)).signatures_, range(3), pure=False):
        np.testing.assert_allclose(future.result(timeout=120), expected, atol=1e-6)


def test_grid_search_runs_on_joblib_dask_backend(client):
    search = GridSearchCV(
        md.MIACE(), {"alpha": [0, 0.1]}, cv=StratifiedKFold(2), error_score="raise", refit=False
    )
    X = np.random.default_rng(0).normal(size=(600, 6))
    X[:300:10, 0] += 3
    ids = np.arange(600) // 10
    bags = md.Bags(da.from_array(X, (400, -1)), ids < 30, ids)
    expected = search.fit(bags, bags.labels).best_score_
    # scikit-learn copies the warning filters to the shared workers, where concurrent tasks can leak them.
    with warnings.catch_warnings(action="default"), joblib.parallel_config("dask", n_jobs=4):
        assert search.fit(bags, bags.labels).best_score_ == pytest.approx(expected)


def wait_until(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert (process is None or process.is_alive()) and time.monotonic() < deadline
        time.sleep(0.002)


def get_chunk_times(directory, array):
    """Return the modification time of each chunk of ``array``."""
    paths = (path for path in directory.glob(f"**/{array}/c/**/[0-9]") if path.is_file())
    return {str(path).rpartition("/c/")[2]: path.stat().st_mtime_ns for path in paths}


def interrupt_command(arguments, directory, signal_number, condition):
    """Run a command on one thread and signal it once ``condition`` holds. Return its stderr and status."""
    with start_command("milmd_dask.cli:main", arguments, directory) as (process, stderr):
        wait_until(condition, process)
        os.kill(process.pid, signal_number)
        process.join(120)
        return stderr.read(), process.exitcode


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in this process and returns its captured output."""
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def large_cube(tmp_path_factory):
    """The directory, values and scores of a cube of nine blocks, whose jobs can be interrupted midway."""
    directory = tmp_path_factory.mktemp("large")
    values = np.random.default_rng(0).integers(1000, 5000, (880, 400, 200), np.int16)
    np.save(directory / "cube.npy", values)
    (model := md.ACE(values[0, 0]).fit(values[:20])).save(directory / "model")
    return directory, values, model.decision_function(values)


@pytest.mark.parametrize(
    ("command", "array", "signal_number"),
    [("ingest", "cube", signal.SIGKILL), ("detect", "signature", signal.SIGINT)],
)
def test_interrupted_store_write_resumes(large_cube, command, array, signal_number, tmp_path, run_command):
    directory, values, scores = large_cube
    arguments = [
        command,
        *([directory / "model"] if command == "detect" else []),
        directory / "cube.npy",
        "out",
    ]
    stderr, status = interrupt_command(
        arguments, tmp_path, signal_number, lambda: get_chunk_times(tmp_path / "out.partial", array)
    )
    if signal_number == signal.SIGINT:
        assert (status, stderr.strip()) == (130, "Error: Interrupted. Run the same command again to resume.")
    with pytest.raises(md.StoreError, match="has not finished"):
        md.load(tmp_path / "out")
    partial_chunks = get_chunk_times(tmp_path / "out.partial", array)

    rerun = run_command(arguments)
    final_chunks = get_chunk_times(tmp_path / "out", array)
    assert (
        "Resuming" in rerun.err
        and len(partial_chunks) < len(final_chunks)
        and partial_chunks.items() <= final_chunks.items()
    )
    if command == "ingest":
        assert np.array_equal(md.load(tmp_path / "out"), values)
    else:
        np.testing.assert_allclose(md.load(tmp_path / "out")["score"], scores, atol=1e-5)


def test_killed_geotiff_write_resumes(large_cube, tmp_path, run_command):
    directory, _, scores = large_cube
    arguments = ["detect", directory / "model", directory / "cube.npy", "out.tif"]
    interrupt_command(
        arguments, tmp_path, signal.SIGKILL, lambda: list(tmp_path.glob("out.tif.partial/*/part-*"))
    )
    rerun = run_command(arguments)
    assert "Resuming" in rerun.err and [path.name for path in tmp_path.iterdir()] == ["out.tif"]
    np.testing.assert_allclose(md.open_map(tmp_path / "out.tif")["score"], scores, atol=1e-5)


def test_killed_search_resumes(inputs, tmp_path, run_command):
    inputs.bags[::4].save(tmp_path / "bags")
    arguments = [
        "fit",
        "bags",
        "model",
        "-k",
        "7",
        "--candidates",
        "70",
        "--alpha",
        "0.3",
        "--refine",
        "none",
        "--json",
    ]
    interrupt_command(
        arguments, tmp_path, signal.SIGKILL, lambda: list(tmp_path.glob("model.partial/*/*search.npz"))
    )
    assert not (tmp_path / "model").exists()
    rerun = run_command(arguments)
    assert all(f"Resuming with the {step}" in rerun.err for step in ("background", "sample", "search"))
    fresh = md.MILMD(7, n_candidates=70, alpha=0.3, refine="none").fit(md.load(tmp_path / "bags"))
    assert json.loads(rerun.out)["search"]["objective"] == pytest.approx(fresh.search_.objective)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bags", "model"]


def test_full_disk_keeps_previous_output(large_cube, tmp_path):
    md.ingest(np.ones((2, 2, 2)), tmp_path / "out")
    result = subprocess.run(
        [sys.executable, "-m", "milmd_dask", "ingest", large_cube[0] / "cube.npy", "out", "--overwrite"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)),
    )
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Not enough space")
    assert result.stderr.count("\n") == 1
    assert md.load(tmp_path / "out").to_numpy().sum() == 8
