"""Access to local and remote rasters with GDAL, through rasterio."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from milmd_dask.errors import import_optional
from milmd_dask.io.files.paths import is_remote
from milmd_dask.io.geo.grid import IDENTITY, Grid
from milmd_dask.parallel.blocks import Window

_SINGLE_FILE_DRIVERS = ("GTiff", "JP2OpenJPEG", "PNG", "JPEG")  # their pixels need no sidecar file
_warning_filter_lock = threading.Lock()  # all threads share the warning filters


class RasterPage(NamedTuple):
    """One image in a file."""

    location: str
    driver: str
    number: int | None = None  # 1-based, in a TIFF of several pages


def open_gdal(location: str, mode: str = "r", **options: Any) -> AbstractContextManager[Any]:
    """Open a rasterio dataset, without a warning if it is not georeferenced."""
    options.setdefault("opener", _make_opener(location))
    return _open_dataset(location, mode, **options)


@contextmanager
def _open_dataset(location: str, mode: str, **options: Any) -> Iterator[Any]:
    rasterio = import_optional("rasterio", "geo")
    with _warning_filter_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        dataset = rasterio.open(location, mode, **options)
    # If AWS keys are set, rasterio's default would start a boto3 session for every block.
    with rasterio.Env.from_defaults(session=rasterio.session.DummySession()), dataset:
        yield dataset


def map_pages[Result](
    function: Callable[[RasterPage, Any], Result],
    pages: Sequence[RasterPage],
    window: Window | None = None,
    needs_sidecars: bool = True,
) -> list[Result]:
    """Return ``function(page, rasterio dataset)`` for each page. A remote ``window`` is prefetched."""
    results = []
    for (location, driver), file_pages in groupby(pages, lambda page: page[:2]):
        opener = _make_opener(location, driver in _SINGLE_FILE_DRIVERS and not needs_sidecars)
        with open_gdal(location, driver=driver, opener=opener) as file:
            for page in file_pages:
                if opener and window and not page.number:
                    opener.prefetch_blocks(file, window)
                name = f"GTIFF_DIR:{page.number}:{file.name}"
                with _open_dataset(name, "r", driver=driver) if page.number else nullcontext(file) as raster:
                    results.append(function(page, raster))
    return results


def _make_opener(location: str, single_file: bool = False) -> Any:
    if not is_remote(location):
        return None
    from milmd_dask.io.geo.gdal_remote import RemoteFileContainer  # imports rasterio

    return RemoteFileContainer(location, single_file)


def to_gdal_window(window: Window) -> Any:
    """Return the row and column slices of ``window`` as a rasterio window."""
    return import_optional("rasterio.windows", "geo").Window.from_slices(*window[:2])


def convert_epsg_to_wkt(code: Any) -> str:
    """Return the WKT of an EPSG code, given as a scalar or an array of one element."""
    return str(import_optional("rasterio.crs", "geo").CRS.from_epsg(int(np.ravel(code)[0])).to_wkt())


def get_raster_grid(raster: Any) -> Grid:
    """Return the grid of a rasterio dataset."""
    transform = tuple(raster.transform)[:6]
    crs = raster.crs.to_wkt() if raster.crs else None
    if transform != IDENTITY:
        return Grid(raster.shape, crs, transform)
    methods = {
        "ground control points": raster.gcps[0],
        "rational polynomial coefficients": raster.rpcs,
        "geolocation arrays": raster.tags(ns="GEOLOCATION"),
    }
    unsupported = next((method for method, metadata in methods.items() if metadata), None)
    return Grid(raster.shape, crs, unsupported_georeference=unsupported)
