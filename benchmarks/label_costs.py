"""Block reads, time and memory of a fit from 20 points, by scene size: ``python -m benchmarks.label_costs``.

Each cube is a sparse Zarr store of 200 int16 bands. Its reads are counted and answered with simulated pixels.
"""

import resource
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import zarr

import milmd_dask as md
from milmd_dask.io.store.arrays import ZarrArray

BAND_COUNT = 200
CHUNK_SIDE = 200  # pixels; a chunk is one block of 16 MB
POINT_COUNT = 20
SIDES = (15_600, 500_000)  # 6,084 and 6.25 million blocks


def measure_fit(path, side):
    """Print the costs of ``make_bags`` and ``fit`` on a cube of ``side`` x ``side`` pixels."""
    shape = (side, side, BAND_COUNT)
    zarr.create_array(path, shape=shape, chunks=(CHUNK_SIDE, CHUNK_SIDE, BAND_COUNT), dtype="int16")
    rng = np.random.default_rng(0)
    background = rng.integers(1000, 3000, (CHUNK_SIDE, CHUNK_SIDE, BAND_COUNT), dtype="int16")
    target = rng.integers(1000, 5000, BAND_COUNT)
    points = rng.integers(side, size=(POINT_COUNT, 2))
    reads = []

    def read_block(_, window):
        reads.append(window)
        origin = [part.start for part in window[:2]]
        block = background[: window[0].stop - origin[0], : window[1].stop - origin[1]].copy()
        for row, column in points - origin:
            if 0 <= row < block.shape[0] and 0 <= column < block.shape[1]:
                block[row, column] = (block[row, column] + target) // 2
        return block

    with patch.object(ZarrArray, "__getitem__", read_block):
        start = time.perf_counter()
        bags = md.make_bags(path, pd.DataFrame(points, columns=["row", "column"]), radius=2)
        bags_end = time.perf_counter()
        md.MILMD().fit(bags)
        fit_end = time.perf_counter()
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(
        f"| {side:,} | {(side // CHUNK_SIDE) ** 2:,} | {len(reads)} | {bags.summary()['negative_pixels']:,} "
        f"| {bags_end - start:.1f} | {fit_end - bags_end:.1f} | {peak_megabytes:,.0f} |"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", md.DataWarning)
    print("| Side | Blocks | Block reads | Background pixels | make_bags, s | fit, s | Peak so far, MB |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as directory:
        for cube_side in list(map(int, sys.argv[1:])) or SIDES:
            measure_fit(Path(directory) / f"{cube_side}.zarr", cube_side)
