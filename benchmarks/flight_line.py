"""Time end-to-end jobs on a 1.9 GB int16 flight line, against a plain NumPy script.

python -m benchmarks.flight_line [--repeats 28] [--fill]
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import milmd_dask as md

COPIES_ACROSS = 8
FILL = -9999
ROUND_COUNT = 3


def write_flight_line(directory, repeats, fill):
    """Write Indian Pines, tiled and with noise of 8 counts, as ENVI BIL, and its tiled labels as .npy."""
    cube, classes = md.indian_pines()
    strip = np.tile(np.asarray(cube).astype(np.int16), (1, COPIES_ACROSS, 1))
    rng = np.random.default_rng(0)
    with (directory / "line.img").open("wb") as file:
        for _ in range(repeats):
            lines = strip + np.rint(8 * rng.standard_normal(strip.shape, np.float32)).astype(np.int16)
            lines[:, : 30 * fill] = FILL
            np.ascontiguousarray(lines.transpose(0, 2, 1)).tofile(file)
    (directory / "line.hdr").write_text(
        f"ENVI\nlines = {repeats * len(strip)}\nsamples = {strip.shape[1]}\nbands = {strip.shape[2]}\n"
        "data type = 2\ninterleave = bil\nbyte order = 0\n"
        "map info = {UTM, 1, 1, 500000, 4400000, 20, 20, 16, North, WGS-84}\n"
        + f"data ignore value = {FILL}\n"
        * fill
    )
    labels = np.tile(np.asarray(classes, np.uint8), (repeats, COPIES_ACROSS))
    np.save(directory / "labels.npy", labels)
    np.save(directory / "mask.npy", np.isin(labels, [2, 3, 4]))


def run_numpy_script(directory, model, shape):
    """Score the memory-mapped file line by line in float32, reusing the whitening of ``model``."""
    whitener = model.whitener_.T.astype(np.float32)
    mean = model.mean_[:, None].astype(np.float32)
    signatures = (model.spectra_ - model.mean_) @ model.whitener_
    signatures = (signatures / np.linalg.norm(signatures, axis=1, keepdims=True)).astype(np.float32)
    lines = np.memmap(directory / "line.img", "<i2", "r", shape=(shape[0], shape[2], shape[1]))
    scores = np.empty(shape[:2], np.float32)
    for i, line in enumerate(lines):
        whitened = whitener @ (line - mean)
        scores[i] = (signatures @ whitened).max(axis=0) / np.linalg.norm(whitened, axis=0)
    np.save(directory / "script.npy", scores)


def time_run(function, output):
    """Return the seconds of one run. ``output`` is removed first, so that the run is not skipped."""
    shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
    shutil.rmtree(output.with_name("cache"), ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def list_jobs(directory):
    """Return the function and the output of each job by its label, starting with the NumPy script."""

    def make_command(arguments, **environment):
        command = [sys.executable, "-m", "milmd_dask", *arguments.split()]
        options = {"cwd": directory, "check": True, "capture_output": True, "env": os.environ | environment}
        return partial(subprocess.run, command, **options), command[-1]

    def make_library_call(name):
        def write_map():
            model = md.load(directory / f"{name}.zarr")
            md.write_map(model.map(md.open_cube(directory / "line.hdr")), directory / f"{name}.tif")

        return write_map, f"{name}.tif"

    cube = md.open_cube(directory / "line.hdr")
    ace = md.ACE(cube[[20, 60, 120], [45, 130, 50]].to_numpy()[range(3), range(3)]).fit(cube)
    ace.save(directory / "ace.zarr")
    detect = "detect model.zarr line.hdr map.tif"
    return {
        "The script: ACE with three spectra, to .npy": (
            partial(run_numpy_script, directory, ace, cube.shape),
            "script.npy",
        ),
        "The same to a GeoTIFF, in the library": make_library_call("ace"),
        "The same by `milmd detect`": make_command("detect ace.zarr line.hdr map.tif"),
        "`milmd fit`, from the scene and a mask to a model": make_command("fit line.hdr mask.npy model.zarr"),
        "That model's map, in the library": make_library_call("model"),
        "That map by `milmd detect`": make_command(detect),
        "That map on a new machine, which compiles": make_command(detect, NUMBA_CACHE_DIR="cache"),
        "`milmd fit` of four materials": make_command(
            "fit --positive 2,6,11,14 line.hdr labels.npy four.zarr"
        ),
        "Their map, in the library": make_library_call("four"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=28, help="copies of the scene along the line")
    parser.add_argument("--fill", action="store_true", help="give the line a declared border of no-data")
    options = parser.parse_args()
    warnings.simplefilter("ignore", md.DataWarning)
    compileall.compile_dir(Path(md.__file__).parent, quiet=1)  # as pip does when it installs
    with TemporaryDirectory() as name:
        directory = Path(name)
        write_flight_line(directory, options.repeats, options.fill)
        jobs = list_jobs(directory)
        # The jobs alternate, so that a change in the machine's load affects all of them.
        rounds = [
            [time_run(function, directory / output) for function, output in jobs.values()]
            for _ in range(ROUND_COUNT)
        ]
        scores = md.open_map(directory / "ace.tif")["score"].to_numpy()
        assert np.nanmax(np.abs(scores - np.load(directory / "script.npy"))) < 1e-3
        for model in (md.load(directory / "model.zarr"), md.load(directory / "four.zarr")):
            print(f"{len(model.spectra_)} signatures; stages: {', '.join(model.stages_)}")
    print("| Work | Seconds | Times the script's |\n|---|--:|--:|")
    times = np.min(rounds, axis=0)
    for label, seconds in zip(jobs, times, strict=True):
        print(f"| {label} | {seconds:.2f} | {seconds / times[0]:.2f} |")


if __name__ == "__main__":
    main()
