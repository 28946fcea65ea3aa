"""Time jobs that are larger than memory: ``python -m benchmarks.scale [--directory DIR] [RUN ...]``.

They need 30 GB of disk.
"""

import argparse
import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import spectral
import xarray as xr

import milmd_dask as md
from benchmarks.speed.files import write_with_store_layout
from benchmarks.speed.harness import track_peak_memory
from benchmarks.speed.workloads import (
    SOYBEANS,
    make_class_samples,
    make_sensor_cube,
    make_whitened_pines_bags,
    select_pines_candidates,
)

BANDS = 200


def measure_run(name, function, client=None):
    """Call ``function``, and print its time and the peak resident memory of client and workers."""
    workers = client.run(os.getpid) if client else {}
    start = time.perf_counter()
    with track_peak_memory(0.05) as peaks:
        result = function()
    elapsed = time.perf_counter() - start
    client_peak = peaks.pop(os.getpid())[1]
    assert not client or client.run(os.getpid) == workers, "a worker was restarted"
    worker_peak = f"{max(peak for _, peak in peaks.values()) / 1e6:.0f}" if peaks else ""
    print(f"| {name} | {elapsed:.1f} | {client_peak / 1e6:.0f} | {worker_peak} |", flush=True)
    return result


def start_limited_cluster(workers=2, limit="1GB"):
    return md.local_cluster(workers, memory_limit=limit, threads=1)


def simulate_scene(gigabytes):
    return md.simulated_scene(round(math.sqrt(gigabytes * 1e9 / (4 * BANDS))), bands=BANDS)


def fit_warmup_model():
    """Fit a small model and load its kernels on the workers, so that no timing includes that."""
    cube, labels = simulate_scene(0.1)
    model = md.MILMD(3).fit(md.make_bags(cube, labels > 6))
    model.decision_function(cube).compute()
    return model


def evict_from_page_cache(store):
    """Evict ``store`` from the page cache, so that small and large stores are both read from disk."""
    os.sync()
    for path in filter(Path.is_file, store.rglob("*")):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def store_bags(gigabytes, path):
    cube, labels = simulate_scene(gigabytes)
    with start_limited_cluster():
        md.make_bags(cube, labels > 6).save(path, overwrite=True)


def fit_stored_bags(gigabytes, path):
    with start_limited_cluster() as client:
        fit_warmup_model()
        function = partial(md.MILMD(4, n_candidates=100).fit, md.load(path))
        assert measure_run(
            f"MIL-MD, C = 100, K = 4, {gigabytes} GB of bags", function, client
        ).search_.is_optimal


def run_fit(directory):
    for gigabytes, step in product((0.8, 8), (store_bags, fit_stored_bags)):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:  # to isolate its peak memory
            executor.submit(step, gigabytes, directory / "bags").result()


def run_detect(directory):
    for gigabytes, worker_counts in ((1.6, [2]), (16, [2, 1])):
        with start_limited_cluster():
            md.ingest(simulate_scene(gigabytes)[0], directory / "cube", overwrite=True)
        for count in worker_counts:
            with start_limited_cluster(count) as client:
                maps = fit_warmup_model().map(md.open_cube(directory / "cube"))
                evict_from_page_cache(directory / "cube")
                function = partial(md.write_map, maps, directory / "map", overwrite=True)
                measure_run(f"ACE map, {gigabytes} GB cube, {count} of 2 workers", function, client)


def store_samples(count, path):
    blocks = da.random.default_rng(0).normal(8, 1.4, (count, 64), chunks=(2**15, -1))
    md.write_map(xr.DataArray(blocks), path, overwrite=True)
    return md.open_map(path)["score"].data


def run_novelty(directory):
    model = md.KNFST().fit(*make_class_samples(2000, 64, 1))
    for count, worker_counts in ((10**6, [2]), (10**7, [2, 1])):
        with start_limited_cluster():
            X = store_samples(count, directory / "samples")
        for workers in worker_counts:
            with start_limited_cluster(workers) as client:
                model.novelty_score(X[: 2**17]).compute()
                function = partial(md.write_map, model.novelty_score(X), directory / "scores", overwrite=True)
                measure_run(
                    f"KNFST scores, {count:,} x 2,000, 64 features, {workers} of 2 workers", function, client
                )


def run_search(_):
    candidates = select_pines_candidates(500, SOYBEANS)
    bags = make_whitened_pines_bags(SOYBEANS)
    for workers in (1, 2):
        with start_limited_cluster(workers) as client:
            md.best_combination(candidates[:200], bags, 6, 0.1)
            function = partial(md.best_combination, candidates, bags, 7, 0.1)
            measure_run(f"Hard search, C = 500, K = 7, {workers} of 2 workers", function, client)


def run_graph(directory):
    side = round(math.sqrt(1e12 / (4 * BANDS)))
    np.lib.format.open_memmap(
        directory / "huge.npy", "w+", np.float32, (side, side, BANDS)
    )  # sparse: no disk
    sample = simulate_scene(0.01)[0].to_numpy()
    model = md.ACE(sample[0, 0]).fit(sample)

    def build_graph():
        scores = model.decision_function(md.open_cube(directory / "huge.npy")).data
        return len(pickle.dumps(scores)), len(dict(dask.optimize(scores)[0].dask))

    size, tasks = measure_run("The graph of an ACE map of 1 TB, optimised", build_graph)
    print(f"| It has {tasks:,} tasks, and pickles to {size / 1e6:.1f} MB | | | |")


def run_ingest(directory):
    cube = make_sensor_cube(2500, 2000, BANDS, np.int16)
    for interleave in ("bsq", "bil", "bip"):
        spectral.envi.save_image(str(directory / "cube.hdr"), cube, interleave=interleave, force=True)
        os.sync()
        command = [sys.executable, "-m", "milmd_dask", "ingest", directory / "cube.hdr", directory / "cube"]
        measure_run(
            f"`milmd ingest`, 2 GB ENVI {interleave} (as a worker)",
            partial(subprocess.run, command, check=True, capture_output=True),
        )
        os.sync()
        measure_run(
            "The same layout from memory, with Zarr alone",
            partial(write_with_store_layout, directory / "cube", cube, directory / "plain"),
        )
        shutil.rmtree(directory / "cube")
        shutil.rmtree(directory / "plain")


RUNS = {
    "fit": run_fit,
    "detect": run_detect,
    "novelty": run_novelty,
    "search": run_search,
    "graph": run_graph,
    "ingest": run_ingest,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help=", ".join(RUNS))
    parser.add_argument("--directory", help="parent directory of the temporary stores")
    options = parser.parse_args()
    if len(options.runs) == 1:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            RUNS[options.runs[0]](Path(directory))
    else:  # each in a fresh process, to isolate its peak memory
        print("| Run | Seconds | Client MB | Largest worker MB |\n|---|--:|--:|--:|", flush=True)
        for name in options.runs or RUNS:
            arguments = ["--directory", options.directory] if options.directory else []
            subprocess.run([sys.executable, "-m", "benchmarks.scale", name, *arguments], check=True)
