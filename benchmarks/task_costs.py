"""Count the tasks and CPU time of passes over large Zarr arrays, on two workers of one thread.

python -m benchmarks.task_costs [--gigabytes 4.3] [JOB...]

The scheduler runs in the client's process. The workers' CPU time divided by that process's, less the idle
load of each, is the number of workers that one client and scheduler can keep busy.
"""

import argparse
import math
import shutil
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import dask
import numpy as np
import zarr
from distributed import get_task_stream

import milmd_dask as md
from milmd_dask.io.store.arrays import CODECS
from milmd_dask.parallel.regions import BlockReduction

COPIES_ACROSS = 16
CHUNK_ROWS = 18  # 16 MiB
UNIQUE_CHUNK_COUNT = 8
IDLE_SECONDS = 5
WARM_UP_GIGABYTES = 0.13
MAP_JOBS = ("ACE", "ACE-GeoTIFF", "MILMD", "RX", "KNFST")
JOBS = (*MAP_JOBS, "ingest", "table", "distances", "RX-fit", "MIACE-fit", "search")


def write_repeated_array(path, chunks, gigabytes, axis=0):
    """Write a Zarr array that repeats ``chunks`` along ``axis``. The repeats are hard links."""
    count = round(gigabytes * 1e9 / chunks[0].nbytes)
    shape = [length * (count if index == axis else 1) for index, length in enumerate(chunks[0].shape)]
    array = zarr.create_array(path, shape=shape, chunks=chunks[0].shape, dtype="i2", compressors=CODECS)
    for position in range(count):
        index = [position * (other == axis) for other in range(array.ndim)]
        if position < len(chunks):
            array.blocks[*index] = chunks[position]
            continue
        link = Path(path, "c", *map(str, index))
        link.parent.mkdir(parents=True, exist_ok=True)
        index[axis] %= len(chunks)
        link.hardlink_to(Path(path, "c", *map(str, index)))
    return array


def make_cube_chunks(scene):
    """Return chunks of the int16 ``scene``, tiled across and with noise of 8 counts."""
    strip = np.tile(scene[: UNIQUE_CHUNK_COUNT * CHUNK_ROWS], (1, COPIES_ACROSS, 1))
    strip += np.rint(8 * np.random.default_rng(0).standard_normal(strip.shape, np.float32)).astype(np.int16)
    return np.split(strip, UNIQUE_CHUNK_COUNT)


def write_inputs(directory, chunks, gigabytes):
    """Write the same values as a cube, as a table of rows and as a kernel matrix."""
    band_count = chunks[0].shape[2]
    write_repeated_array(directory / "cube.zarr", chunks, gigabytes)
    write_repeated_array(
        directory / "rows.zarr", [part.reshape(-1, band_count) for part in chunks], gigabytes
    )
    write_repeated_array(directory / "kernel.zarr", [chunks[0].reshape(1000, -1)], gigabytes, axis=1)


def open_bags(directory):
    """Return the table as bags: 20 small positive ones, and one negative one."""
    rows = zarr.open_array(directory / "rows.zarr", mode="r")
    ids = np.minimum(np.arange(rows.shape[0], dtype=np.int32) // 25, 20)
    return md.Bags(rows, ids < 20, ids)


def make_job(name, scene, classes):
    """Return a function that runs the job ``name`` on the inputs in a directory, and writes into out/."""
    spectra = scene[0, :3]
    rng = np.random.default_rng(0)
    other_jobs = {
        "ingest": lambda directory: md.ingest(directory / "cube.zarr", directory / "out/copy.zarr"),
        "distances": lambda directory: md.null_space_distances(
            zarr.open_array(directory / "kernel.zarr", mode="r"), rng.random((1000, 4)), rng.random((5, 4))
        ).compute(),
        "RX-fit": lambda directory: md.RX(window=None).fit(directory / "cube.zarr"),
        "MIACE-fit": lambda directory: md.MIACE().fit(open_bags(directory)),
        "search": lambda directory: md.best_combination(scene[::15, 0] / 1e5, open_bags(directory), 2),
    }
    if name in other_jobs:
        return other_jobs[name]
    if name == "MILMD":
        model = md.MILMD().fit(md.make_bags(scene, classes, positive=[2, 3, 4]))
    elif name == "KNFST":
        model = md.KNFST(max_samples=300).fit(*md.class_samples(scene, classes))
    else:
        model = (md.RX() if name == "RX" else md.ACE(spectra)).fit(scene)

    def score_table(directory):
        table = md.read_samples(directory / "rows.zarr")
        table.write_scores(model.map(table.X), directory / "out/scores")

    path = "out/map.tif" if name.endswith("GeoTIFF") else "out/map.zarr"
    if name == "table":
        return score_table
    return lambda directory: md.write_map(model.map(directory / "cube.zarr"), directory / path)


def measure_times(client, function):
    """Return the wall time of ``function()``, the workers' CPU time and this process's CPU time."""

    def read_clocks():
        return time.perf_counter(), sum(client.run(time.process_time).values()), time.process_time()

    before = read_clocks()
    function()
    return np.subtract(read_clocks(), before)


def count_passes(reductions, gigabytes):
    """Return how many of the calls of ``BlockReduction.run`` cover the input, and at least 1."""
    sizes = (call.args[1][0].nbytes for call in reductions.call_args_list)
    return max(1, sum(size > gigabytes * 1e9 / 2 for size in sizes))


def main(directory, gigabytes, names):
    scene, classes = (array.to_numpy() for array in md.indian_pines())
    scene = scene.astype(np.int16)
    chunks = make_cube_chunks(scene)
    write_inputs(directory / "small", chunks, WARM_UP_GIGABYTES)
    write_inputs(directory, chunks, gigabytes)
    jobs = {name: make_job(name, scene, classes) for name in names}
    columns = "Seconds | Tasks | Passes | Tasks per GB and pass | Workers, CPU s | Client, CPU s | Ratio"
    print(f"| Job on {gigabytes:.1f} GB | {columns} |\n|---{'|--:' * 7}|")
    with md.local_cluster(2, threads=1, memory_limit="1GB") as client:
        idle = None
        for name, run_job in jobs.items():
            run_job(directory / "small")  # imports and compilation
            if idle is None:
                idle = measure_times(client, lambda: time.sleep(IDLE_SECONDS))
            with (
                patch.object(BlockReduction, "run", autospec=True, side_effect=BlockReduction.run) as runs,
                get_task_stream(client) as stream,
            ):
                times = measure_times(client, lambda run_job=run_job: run_job(directory))
            _, workers, caller = times - idle * times[0] / idle[0]
            pass_count = count_passes(runs, gigabytes)
            counts = f"{len(stream.data)} | {pass_count} | {len(stream.data) / pass_count / gigabytes:.1f}"
            ratio = workers / caller if caller > 0 else math.inf
            print(
                f"| {name} | {times[0]:.1f} | {counts} | {workers:.1f} | {caller:.2f} | {ratio:.0f} |",
                flush=True,
            )
            for parent in (directory, directory / "small"):
                shutil.rmtree(parent / "out", ignore_errors=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=JOBS)
    parser.add_argument("--gigabytes", type=float, default=4.3, help="The size of each input.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", md.DataWarning)
    dask.config.set({"milmd.table-memory": "1MiB"})  # so that the search is streamed at any size
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), arguments.gigabytes, arguments.jobs or JOBS)
