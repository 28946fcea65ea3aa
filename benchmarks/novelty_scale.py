"""KNFST at scale: ``python -m benchmarks.novelty_scale RUN [--shrink N]``, where RUN is one of these.

flat    scoring against 4,000, 200,000 and 1,000,000 samples, compared with FAISS
store   a fit of 5,000,000 x 64 from Zarr to Zarr, by workers of 2 GB (5 GB of disk)
line    `milmd novelty score` on a 1.9 GB flight line, and its error against float64
"""

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.array as da
import numpy as np
import xarray as xr
from sklearn.metrics import roc_auc_score

import milmd_dask as md
from benchmarks.flight_line import write_flight_line
from benchmarks.scale import measure_run, start_limited_cluster

N_FEATURES = 64
N_KNOWN = 8
N_MODES = 20
N_QUERIES = 1_000_000
N_FLAT_QUERIES = 20_000


def make_samples(count, seed, n_classes=N_KNOWN):
    """Return overlapping multimodal classes near a 16-D subspace. Labels from N_KNOWN are novel."""
    model_rng = np.random.default_rng(0)
    rng = np.random.default_rng([1, seed])
    y = np.arange(count) % n_classes
    modes = 0.7 * model_rng.normal(size=(N_KNOWN + 2, 1, 16)) + 0.7 * model_rng.normal(
        size=(N_KNOWN + 2, N_MODES, 16)
    )
    latent = modes[y, rng.integers(N_MODES, size=count)] + 0.7 * rng.standard_normal((count, 16), np.float32)
    X = latent.astype(np.float32) @ model_rng.normal(size=(16, N_FEATURES)).astype(np.float32)
    return X + rng.standard_normal(X.shape, np.float32), y


def measure_scoring(score, X, y):
    """Return the microseconds per sample and the AUC as table cells, after a warm-up call."""
    score(X[:20_000])
    start = time.perf_counter()
    scores = score(X)
    return f"{1e6 * (time.perf_counter() - start) / len(X):.2f} | {roc_auc_score(y >= N_KNOWN, scores):.3f}"


def benchmark_scoring(_, shrink):
    """Compare with FAISS nearest-neighbour distances, with 4 sqrt(n) lists as its guide advises."""
    import faiss

    def find_nearest_distances(index, X):
        return index.search(X, 1)[0][:, 0]

    X_test, truth = make_samples(N_QUERIES // shrink, 2, N_KNOWN + 2)
    print("| Training samples | Method | Batch | Microseconds a sample | AUC |\n|--:|---|--:|--:|--:|")
    for count in (4000, 200_000 // shrink, 1_000_000 // shrink):
        X, y = make_samples(count, 1)
        model = md.KNFST().fit(X, y)
        flat_index = faiss.IndexFlatL2(N_FEATURES)
        ivf_index = faiss.IndexIVFFlat(
            faiss.IndexFlatL2(N_FEATURES), N_FEATURES, min(int(4 * count**0.5), count // 40)
        )
        ivf_index.cp.niter = 10
        ivf_index.cp.max_points_per_centroid = 40
        ivf_index.train(X)
        ivf_index.add(X)
        flat_index.add(X)

        def print_row(name, score, batch, count=count):
            cells = measure_scoring(score, X_test[:batch], truth[:batch])
            print(f"| {count:,} | {name} | {batch:,} | {cells} |", flush=True)

        print_row("KNFST", model.novelty_score, len(X_test))
        print_row("KNFST", model.novelty_score, len(X_test) // 10)
        if count == 4000:
            print_row(
                "KNFST, one model", md.KNFST(local_size=None).fit(X, y).novelty_score, len(X_test) // 10
            )
        for ivf_index.nprobe in (1, 8):
            print_row(
                f"FAISS IVF, nprobe {ivf_index.nprobe}",
                partial(find_nearest_distances, ivf_index),
                len(X_test) // 10,
            )
        print_row("FAISS flat", partial(find_nearest_distances, flat_index), N_FLAT_QUERIES // shrink)


def benchmark_store(directory, shrink):
    count = 5_000_000 // shrink
    height = 62_500 // shrink // N_KNOWN * N_KNOWN
    seeds = da.arange(count // height, chunks=1)[:, None]
    X = seeds.map_blocks(
        lambda seed: make_samples(height, 10 + seed.item())[0], chunks=(height, N_FEATURES), dtype="f4"
    )
    md.write_map(xr.DataArray(X), directory / "train.zarr")
    X = md.open_map(directory / "train.zarr")["score"].data
    y = (np.arange(len(X)) % N_KNOWN).astype(np.int8)
    X_test, truth = make_samples(200_000 // shrink, 2, N_KNOWN + 2)
    print("| Run | Seconds | Client MB | Largest worker MB |\n|---|--:|--:|--:|")
    with start_limited_cluster(limit="2GB") as client:
        fit = partial(md.KNFST().fit, X, y, store=directory / "model.zarr")
        model = measure_run(f"KNFST fit, {len(X):,} x {N_FEATURES}, workers of 2 GB", fit, client)
        lazy = model.novelty_score(da.from_array(X_test, (len(X_test) // 8, -1)))
        scores = measure_run(f"Scoring {len(X_test):,} samples from its store", lazy.compute, client)
        add_class = partial(model.partial_fit, X_test[truth == N_KNOWN][:10], [N_KNOWN] * 10)
        false_alarm_rate = np.mean(scores[truth < N_KNOWN] > model.threshold_)
        measure_run("`partial_fit` of 10 samples of a new class", add_class, client)
    auc = roc_auc_score(truth >= N_KNOWN, scores)
    print(f"\nAUC {auc:.3f}; {false_alarm_rate:.1%} of known samples are flagged.")


def benchmark_flight_line(directory, shrink):
    def run_command(arguments):
        start = time.perf_counter()
        command = [sys.executable, "-m", "milmd_dask", *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return time.perf_counter() - start

    write_flight_line(directory, max(1, 28 // shrink), fill=False)
    cube = md.open_cube(directory / "line.hdr")[:145, :145]
    labels = np.load(directory / "labels.npy")[:145, :145]
    model = md.KNFST(max_samples=4000).fit(
        *md.class_samples(cube, labels, classes=[2, 3, 5, 6, 8, 10, 11, 14])
    )
    model.save(directory / "model.zarr")
    for run in ("first", "second"):  # the first may compile
        print(f"{run}: {run_command(f'novelty score model.zarr line.hdr {run}.tif'):.1f} s")
    subset = md.open_cube(directory / "line.hdr")[:145, 145:435].compute()
    auto_map, float64_map = (
        model.set_params(precision=precision).map(subset) for precision in ("auto", "float64")
    )
    errors = np.abs(auto_map["score"] / float64_map["score"] - 1).to_numpy()
    print(f"Relative error against float64: median {np.median(errors):.0e}, largest {errors.max():.0e};")
    print(f"{int((auto_map['class'] != float64_map['class']).sum())} of {errors.size:,} pixels change class.")


if __name__ == "__main__":
    runs = {"flat": benchmark_scoring, "store": benchmark_store, "line": benchmark_flight_line}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this, for a trial")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        runs[options.run](Path(directory), options.shrink)
