"""A georeferenced map of several materials, built from given scores."""

import numpy as np
import pyproj
import xarray as xr

from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.maps.materials import label_materials
from milmd_dask.io.maps.schema import MATERIAL_DIM


def make_material_map(scores, materials, colors=None):
    """Return a map with 2 m pixels, each of the material whose score is highest and above 0.5."""
    grid = Grid(scores.shape[:2], pyproj.CRS(32633).to_wkt(), (2.0, 0.0, 400_000.0, 0.0, -2.0, 5_800_000.0))
    layers = {
        "score": (("y", "x"), scores.max(axis=2)),
        "material": (("y", "x"), np.where(scores.max(axis=2) > 0.5, scores.argmax(axis=2), -1)),
        "material_score": (("y", "x", MATERIAL_DIM), scores),
    }
    return label_materials(
        xr.Dataset(layers, grid.to_coords(), {"threshold": 0.5}), np.array(materials), colors
    )
