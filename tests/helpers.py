"""Small inputs that several test files share."""

from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr

GOLDEN = Path(__file__).parent / "data" / "golden"
KINDS = ["numpy", "dask", "zarr"]


def golden(name):
    with np.load(GOLDEN / f"{name}.npz") as file:
        return {key: file[key][()] for key in file}


def golden_names(prefix):
    return sorted(path.stem for path in GOLDEN.glob(f"{prefix}*.npz"))


def as_kind(kind, array, chunks, directory):
    if kind == "zarr":
        return zarr.create_array(
            directory / f"{len(list(directory.iterdir()))}.zarr", data=array, chunks=chunks
        )
    return da.from_array(array, chunks) if kind == "dask" else array


def ragged_bags(rng, n_bands=6, n_bags=9, largest=12):
    """Return X, y and ids of bags of uneven size, with their rows shuffled."""
    ids = rng.permutation(np.repeat(np.arange(n_bags), rng.integers(1, largest, n_bags)))
    return rng.normal(size=(len(ids), n_bands)), (ids % 3 == 0).astype(int), ids


@contextmanager
def no_computing():
    def raise_on_compute(*args, **kwargs):
        raise AssertionError("this step must stay lazy")

    with dask.config.set(scheduler=raise_on_compute):
        yield
