"""Imported once by the fork server, so that each process that it starts saves seconds of imports."""

import gc
import importlib
import pkgutil

import numba

import milmd_dask

LIBRARIES = [
    "matplotlib.figure",
    "pyogrio",
    "pytest",
    "rasterio",
    "sklearn.cluster",
    "sklearn.tree",
    "xarray",
    "zarr",
]

for name in [
    *LIBRARIES,
    *(module.name for module in pkgutil.walk_packages(milmd_dask.__path__, "milmd_dask.")),
]:
    importlib.import_module(name)
numba.njit(lambda: 0)()  # loads numba's registries
gc.freeze()
