"""Type aliases. At run time this module imports only NumPy."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import dask.array as da
    import numpy.typing as npt
    import pandas as pd
    import pyproj
    import shapely
    import xarray as xr
    import zarr

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]
type Values = NDArray[Any]

type PathLike = str | os.PathLike[str]
# Pixels or samples of shape (..., band), in memory or lazy.
type ArrayLike = npt.ArrayLike | da.Array | zarr.Array[Any] | xr.DataArray | xr.Dataset | pd.DataFrame
# A result in the input's array type.
type ArrayResult = Values | da.Array | xr.DataArray | pd.Series | pd.DataFrame
type CubeLike = PathLike | ArrayLike
# One cube or map, or a list or mapping of several.
type ScenesLike = CubeLike | Sequence[CubeLike] | Mapping[str, CubeLike]
type LabelsLike = PathLike | ArrayLike | shapely.Geometry | Sequence[shapely.Geometry]
# One or several label classes, by number or name.
type ClassesLike = str | float | Sequence[str | float] | Values
# An EPSG code, a WKT or PROJ string, or "scene" for the scene's own coordinates.
type CrsLike = str | int | pyproj.CRS


class CubeOptions(TypedDict, total=False):
    """The options of ``open_cube``."""

    variable: str | None
    axes: str | Sequence[str] | None
    drop: Iterable[tuple[float, float]]
    mask: CubeLike | None
    nodata: float | Literal[False] | None
