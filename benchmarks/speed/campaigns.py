"""Time commands on 100 tiles against their mosaic, and RX against Spectral Python."""

from functools import partial

import numpy as np
import rasterio
import spectral

import milmd_dask as md
from benchmarks.speed.harness import estimate_dense_time
from benchmarks.speed.workloads import make_sensor_cube

TILES_PER_SIDE = 10
TILE_SIZE = 64
JOBS = ("detect model.zarr", "novelty score known.zarr")


def write_tile(path, cube, top=0, left=0):
    height, width, count = cube.shape
    georeferencing = {
        "crs": "EPSG:32616",
        "transform": rasterio.Affine(20, 0, 20 * left + 5e5, 0, -20, 4.48e6 - 20 * top),
    }
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=cube.dtype, **georeferencing
    ) as raster:
        raster.write(np.moveaxis(cube, 2, 0))


def run_benchmarks(benchmark):
    def make_command_call(arguments):
        return partial(benchmark.run_command, f"{arguments} --objects out/objects.gpkg")

    pines, classes = (array.to_numpy() for array in md.indian_pines())
    md.MILMD().fit(md.make_bags(pines, classes, positive=[8, 13, 16])).save(
        benchmark.directory / "model.zarr"
    )
    md.KNFST(max_samples=1000).fit(*md.class_samples(pines, classes)).save(benchmark.directory / "known.zarr")
    benchmark.interface = "command"
    cube = make_sensor_cube(TILES_PER_SIDE * TILE_SIZE, TILES_PER_SIDE * TILE_SIZE, 200, np.int16)
    write_tile(benchmark.directory / "mosaic.tif", cube)
    (benchmark.directory / "tiles").mkdir()
    for top, left in TILE_SIZE * np.argwhere(np.ones((TILES_PER_SIDE, TILES_PER_SIDE))):
        tile = cube[top : top + TILE_SIZE, left : left + TILE_SIZE]
        write_tile(benchmark.directory / "tiles" / f"{top}_{left}.tif", tile, top, left)
    for job in JOBS:
        mosaic = benchmark.time_peer("their mosaic", make_command_call(f"{job} mosaic.tif out/map.tif"))
        name = f"`milmd {job.split()[0]}`, {TILES_PER_SIDE**2} tiles of {TILE_SIZE} x {TILE_SIZE} x 200"
        benchmark.measure(name, make_command_call(f"{job} tiles out"), mosaic)

    benchmark.interface = "NumPy"
    spectral.settings.show_progress = False
    cube = make_sensor_cube(580, 580, 200, np.float32)
    baseline = benchmark.time_peer("Spectral Python, global", partial(spectral.rx, cube))
    limit = estimate_dense_time(1.5 * cube.size * 200)  # the covariance, and a float32 triangular product
    for model in (md.RX(window=None), md.RX()):
        benchmark.measure(
            f"`{model}`, 580 x 580 x 200", lambda model=model: model.fit(cube).map(cube), baseline, limit
        )
