"""Time the commands on a small scene, including start-up. ``benchmarks.flight_line`` times a large one."""

import os
import subprocess
import sys
from functools import partial

import numpy as np

import milmd_dask as md
from benchmarks.speed.harness import Timing, time_best_run

# The next commands read the outputs of earlier ones.
COMMANDS = {
    "ingest": "ingest cube.npy out/cube.zarr",
    "bags": "bags cube.zarr labels.npy out/bags.zarr --positive 8,13,16",
    "fit": "fit bags.zarr out/model.zarr -k 3",
    "detect": "detect model.zarr cube.zarr out/map.tif",
    "evaluate": "evaluate map.tif labels.npy --positive 8,13,16",
    "novelty fit": "novelty fit cube.zarr labels.npy out/known.zarr --max-samples 2000",
    "novelty score": "novelty score known.zarr cube.zarr out/novelty.zarr",
    "info": "info cube.zarr",
    "--help": "--help",
}
# The same job as `detect`, in a script.
PEER_SCRIPT = """
import numpy, spectral
cube = numpy.load("cube.npy")
scores = spectral.ace(cube, list(cube[0, :3].astype(float)), spectral.calc_stats(cube[:50]))
numpy.save("out/peer.npy", scores)
"""


def run_benchmarks(benchmark):
    def time_script(name, source):
        command = [sys.executable, "-c", source]
        return benchmark.time_peer(
            name, partial(subprocess.run, command, cwd=benchmark.directory, check=True)
        )

    benchmark.interface = "command"
    for name, array in zip(("cube", "labels"), md.indian_pines(), strict=True):
        np.save(benchmark.directory / f"{name}.npy", array)
    libraries = time_script("importing Dask, xarray and Zarr", "import dask.array, xarray, zarr")
    script = time_script("a Spectral Python script", PEER_SCRIPT)
    for name, arguments in COMMANDS.items():
        baseline = script if name == "detect" else libraries
        benchmark.measure(f"`milmd {name}`", partial(benchmark.run_command, arguments), baseline)
        for path in list(benchmark.output_directory.iterdir()):
            path.rename(benchmark.directory / path.name)

    environment = {**os.environ, "NUMBA_CACHE_DIR": str(benchmark.make_path(""))}
    detect = partial(benchmark.run_command, COMMANDS["detect"], env=environment)
    first_run = Timing("the first run ever, which compiles", time_best_run(detect))
    benchmark.measure("`milmd detect`, compiled", detect, first_run)
