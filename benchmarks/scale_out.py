"""Measure jobs at scale: a 100 TB cube, many tiles, objects that span tiles, and the number of workers.

python -m benchmarks.scale_out start [map.zarr | map.tif]
python -m benchmarks.scale_out rerun [TILE_COUNT]
python -m benchmarks.scale_out tiles [ACE | MILMD]
python -m benchmarks.scale_out objects
python -m benchmarks.scale_out workers [GIGABYTES [WORKER_COUNT...]]

``start`` and ``workers`` need no optional dependency.
"""

import resource
import shutil
import subprocess
import sys
import time
import timeit
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import zarr

import milmd_dask as md
from benchmarks.task_costs import make_cube_chunks, measure_times, write_repeated_array

MILMD = [sys.executable, "-m", "milmd_dask"]
TIMEOUT_SECONDS = 300
TILE_SIZE = 100
TILES_PER_SIDE = 10
WORKER_COUNTS = (1, 2, 4, 8, 16)


def fit_model(name, scene, classes):
    if name == "ACE":
        return md.ACE(scene[0, :3]).fit(scene)
    return md.MILMD().fit(md.make_bags(scene, classes, positive=[7, 8, 9]))


def time_command(directory, arguments):
    start = time.perf_counter()
    subprocess.run([*MILMD, *arguments.split()], cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start


def measure_start(directory, scene, classes, output="map.zarr"):
    """Print the time and peak memory of ``milmd detect`` until it writes its first chunk."""
    fit_model("ACE", scene, classes).save(directory / "model.zarr")
    shape = (500_000, 500_000, scene.shape[2])
    cube = zarr.create_array(directory / "cube.zarr", shape=shape, chunks=(200, 200, 200), dtype=np.int16)
    cube[: scene.shape[0], : scene.shape[1]] = scene
    command = [*MILMD, "detect", "model.zarr", "cube.zarr", output]
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=directory) as process:
        try:
            while not any(
                directory.glob("*.partial/*/score/c" if output.endswith("zarr") else "*/*/bands-*")
            ):
                if process.poll() is not None or time.perf_counter() - start > TIMEOUT_SECONDS:
                    raise SystemExit("Nothing was written.")
                time.sleep(0.1)
            seconds = time.perf_counter() - start
            cpu_seconds = sum(psutil.Process(process.pid).cpu_times()[:2])
        finally:
            process.kill()
    megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3  # Linux reports kB
    print(f"First write after {seconds:.1f} s ({cpu_seconds:.1f} CPU s), with a peak of {megabytes:.0f} MB.")


def measure_rerun(directory, scene, classes, tile_count="1000"):
    """Print the time of ``milmd detect`` on a directory of tiles, and of the same command again."""
    from benchmarks.speed.campaigns import write_tile

    fit_model("MILMD", scene, classes).save(directory / "model.zarr")
    (directory / "tiles").mkdir()
    write_tile(directory / "tile.tif", scene[:TILE_SIZE, :TILE_SIZE])
    time_command(directory, "detect model.zarr tile.tif compiled.tif")
    for index in range(int(tile_count)):
        (directory / "tiles" / f"{index}.tif").hardlink_to(directory / "tile.tif")
    first, second = (time_command(directory, "detect model.zarr tiles maps") for _ in range(2))
    print(f"First run {first:.1f} s, rerun {second:.1f} s, ratio {second / first:.2f}.")


def measure_tiles(directory, scene, classes, name="MILMD"):
    """Print the best of two runs of ``milmd detect`` on 100 tiles, and on their mosaic."""
    from benchmarks.speed.campaigns import write_tile

    def time_source(source, output):
        shutil.rmtree(directory / "out", ignore_errors=True)
        return time_command(directory, f"detect model.zarr {source} {output} --objects out/objects.gpkg")

    fit_model(name, scene, classes).save(directory / "model.zarr")
    padding = TILES_PER_SIDE * TILE_SIZE - len(scene)
    cube = np.pad(scene, ((0, padding), (0, padding), (0, 0)), "wrap")
    write_tile(directory / "mosaic.tif", cube)
    (directory / "tiles").mkdir()
    for top, left in TILE_SIZE * np.argwhere(np.ones((TILES_PER_SIDE, TILES_PER_SIDE))):
        tile = cube[top : top + TILE_SIZE, left : left + TILE_SIZE]
        write_tile(directory / "tiles" / f"{top}_{left}.tif", tile, top, left)
    jobs = ("mosaic.tif", "out/map.tif"), ("tiles", "out")
    mosaic, tiles = (min(time_source(*job) for _ in range(2)) for job in jobs)
    print(f"Mosaic {mosaic:.1f} s, tiles {tiles:.1f} s, ratio {tiles / mosaic:.2f}.")


def measure_objects(*_):
    """Print the time of ``find_objects`` on 16 tiles and on their mosaic, for a large object with holes."""
    import pyproj
    import xarray as xr
    from scipy.ndimage import gaussian_filter

    from milmd_dask.io.geo.grid import Grid

    side = 1200
    step = side // 4
    smooth, noise = np.random.default_rng(0).standard_normal((2, side, side))
    smooth = gaussian_filter(smooth, 25)
    grid = Grid((side, side), pyproj.CRS(32616).to_wkt(), (20, 0, 5e5, 0, -20, 4.48e6))
    scores = xr.DataArray(smooth / smooth.std() + noise / 2, grid.to_coords(), ("y", "x"))
    parts = [
        scores[top : top + step, left : left + step] for top, left in step * np.argwhere(np.ones((4, 4)))
    ]
    mosaic, tiles = (
        min(timeit.repeat(lambda maps=maps: md.find_objects(maps, -0.3), number=1, repeat=2))
        for maps in (scores, parts)
    )
    print(f"Mosaic {mosaic:.2f} s, tiles {tiles:.2f} s, ratio {tiles / mosaic:.2f}.")


def measure_workers(directory, scene, classes, gigabytes="17", *worker_counts):
    """Print the time of a learned model's map of a Zarr cube, on workers of one thread."""
    model = fit_model("MILMD", scene, classes)
    array = write_repeated_array(directory / "cube.zarr", make_cube_chunks(scene), float(gigabytes))
    cube = md.open_cube(directory / "cube.zarr")

    def write_map(rows):
        md.write_map(model.map(cube[:rows] if rows else cube), directory / "map.zarr")

    columns = "Seconds | GB/s | Efficiency | Workers, CPU s | Client, CPU s"
    print(f"| Workers, on {array.nbytes / 1e9:.1f} GB | {columns} |\n{'|--:' * 6}|")
    baseline = None
    for worker_count in map(int, worker_counts or WORKER_COUNTS):
        with md.local_cluster(worker_count, threads=1, memory_limit="1GB") as client:
            write_map(8 * worker_count * array.chunks[0])  # imports and compilation
            shutil.rmtree(directory / "map.zarr")
            seconds, workers, caller = measure_times(client, lambda: write_map(None))
            shutil.rmtree(directory / "map.zarr")
        baseline = baseline or seconds * worker_count
        rates = f"{array.nbytes / 1e9 / seconds:.2f} | {baseline / worker_count / seconds:.0%}"
        print(f"| {worker_count} | {seconds:.1f} | {rates} | {workers:.1f} | {caller:.2f} |", flush=True)


if __name__ == "__main__":
    measurements = measure_start, measure_rerun, measure_tiles, measure_objects, measure_workers
    measure = {function.__name__: function for function in measurements}[f"measure_{sys.argv[1]}"]
    warnings.simplefilter("ignore", md.DataWarning)
    reflectance, labels = (layer.to_numpy() for layer in md.simulated_scene(145, bands=200))
    with TemporaryDirectory() as temporary_directory:
        measure(Path(temporary_directory), (10_000 * reflectance).astype(np.int16), labels, *sys.argv[2:])
