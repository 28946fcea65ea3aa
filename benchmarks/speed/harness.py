"""Timing, peak memory, hardware limits, and the interfaces through which calls are timed."""

import shutil
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import dask
import numpy as np
import psutil
import xarray as xr

import milmd_dask as md

INTERFACES = ("NumPy", "Zarr", "cluster")
_REPEAT_SECONDS = 0.5
_MAX_REPEATS = 200
_SINGLE_RUN_SECONDS = 15  # a longer run hides the cost of the JIT and of sampling memory


def time_best_run(function, reset=lambda: None):
    """Return the minimum seconds of the runs that fit in ``_REPEAT_SECONDS``. ``reset`` precedes each run."""
    times = []
    while sum(times) < _REPEAT_SECONDS and len(times) < _MAX_REPEATS:
        reset()
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


@contextmanager
def track_peak_memory(interval=0.01):
    """Yield a live ``{pid: [initial, peak]}`` of resident bytes, for this process and its children."""
    peaks = {}
    stop = threading.Event()

    def sample_memory():
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                size = process.memory_info().rss
                entry = peaks.setdefault(process.pid, [size if is_first_sample else 0, 0])
                entry[1] = max(entry[1], size)

    def poll_memory():
        while not stop.wait(interval):
            sample_memory()

    is_first_sample = True
    sample_memory()
    is_first_sample = False
    poller = threading.Thread(target=poll_memory)
    poller.start()
    try:
        yield peaks
    finally:
        stop.set()
        poller.join()
        sample_memory()


@cache
def measure_dense_flops(dtype):
    """Return the floating-point operations per second of a large matrix product."""
    matrix = np.ones((2000, 2000), dtype)
    return 2 * len(matrix) ** 3 / time_best_run(lambda: matrix @ matrix)


@dataclass(frozen=True)
class Timing:
    """The name and duration of a peer, a baseline or a hardware limit."""

    name: str
    seconds: float


def estimate_dense_time(operations, dtype="float64"):
    return Timing("dense", operations / measure_dense_flops(dtype))


def time_read(array):
    """Time one read of every value of ``array``, a lower bound for any pass over it."""
    if isinstance(array, np.ndarray):
        return Timing(
            "read", time_best_run(lambda: array.ravel("K").view(np.uint8).max()) / dask.system.CPU_COUNT
        )
    corners = array.map_blocks(lambda block: block[(slice(1),) * block.ndim].copy(), chunks=(1,) * array.ndim)
    return Timing("read", time_best_run(corners.compute))


class Benchmark(ExitStack):
    """A Markdown table of timings, with one row per measured call."""

    def __init__(self, title, directory):
        super().__init__()
        self.directory = directory
        self.output_directory = directory / "out"
        self.interface = "NumPy"
        self._client = None
        float64_gflops, float32_gflops = (
            measure_dense_flops(dtype) / 1e9 for dtype in ("float64", "float32")
        )
        print(f"\n### {title.replace('_', ' ').capitalize()}\n")
        print(f"Dense products: {float64_gflops:.0f} GFLOP/s in float64, {float32_gflops:.0f} in float32.\n")
        print("| Work | Through | Seconds | Peer | Its seconds | Ratio | Added MB | Share of limit |")
        print("|---|---|--:|---|--:|--:|--:|--:|")

    def iterate_interfaces(self, names=INTERFACES):
        """Activate and yield each interface in ``names``."""
        for self.interface in names:
            if self.interface == "cluster" and self._client is None:
                self._client = self.enter_context(md.local_cluster(2))
                self.enter_context(dask.config.set(scheduler="threads"))
            with dask.config.set(scheduler=self._client if self.interface == "cluster" else "threads"):
                yield self.interface
        self.interface = "NumPy"

    def make_path(self, suffix=".zarr"):
        return self.directory / f"{uuid.uuid4().hex}{suffix}"

    def get_output_path(self, suffix=".zarr"):
        return self.output_directory / f"output{suffix}"

    def delete_outputs(self):
        """Empty ``output_directory``, so that no run is skipped as up to date or slowed by disk writeback."""
        shutil.rmtree(self.output_directory, ignore_errors=True)
        self.output_directory.mkdir()

    def time_peer(self, name, function):
        self.delete_outputs()
        function()
        return Timing(name, time_best_run(function, self.delete_outputs))

    def run_command(self, arguments, **options):
        command = [Path(sys.executable).with_name("milmd"), *arguments.split()]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True, **options)

    def prepare_input(self, data):
        """Return an array or bags in the form of the active interface: in memory, or from a store."""
        if self.interface == "NumPy":
            return data
        path = self.make_path()
        if isinstance(data, md.Bags):
            data.save(path)
            return md.load(path)
        if data.ndim == 3:
            md.ingest(data, path)
            return md.open_cube(path).data
        md.write_map(xr.DataArray(data), path)
        return md.open_map(path)["score"].data

    def measure(self, name, function, baseline=None, limit=None):
        """Time ``function`` and compute its lazy result, then print a row. The first run warms the JIT."""

        def compute_result():
            result = function()
            return result.compute() if dask.is_dask_collection(result) else result

        def measure_memory():
            self.delete_outputs()
            start = time.perf_counter()
            with track_peak_memory() as peaks:
                compute_result()
            return time.perf_counter() - start, sum(peak - initial for initial, peak in peaks.values()) / 1e6

        elapsed, added_megabytes = measure_memory()
        if elapsed < _SINGLE_RUN_SECONDS:
            elapsed = time_best_run(compute_result, self.delete_outputs)
        if elapsed < _REPEAT_SECONDS:  # the JIT's memory would dominate a short call's
            added_megabytes = measure_memory()[1]
        comparison_cells = (
            [baseline.name, _format_number(baseline.seconds), _format_number(baseline.seconds / elapsed)]
            if baseline
            else [""] * 3
        )
        limit_cell = f"{limit.seconds / elapsed:.0%} of {limit.name}" if limit else ""
        cells = name, self.interface, _format_number(elapsed), *comparison_cells, f"{added_megabytes:.0f}"
        print("|", " | ".join([*cells, limit_cell]), "|", flush=True)
        return Timing(name, elapsed)


def _format_number(value):
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else np.format_float_positional(rounded, trim="-")
