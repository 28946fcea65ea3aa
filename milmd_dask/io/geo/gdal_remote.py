"""Remote files for GDAL, read through fsspec like every other input and fetched by byte range."""

import posixpath
import re
from contextlib import suppress
from functools import cache
from typing import Any

from rasterio.abc import FileContainer

from milmd_dask.io.files.paths import get_filesystem, list_sidecar_paths, probe_sidecar_files
from milmd_dask.io.files.remote import is_http
from milmd_dask.io.files.windows import RemoteFile
from milmd_dask.io.geo.tiff_tiles import list_tile_ranges
from milmd_dask.parallel.blocks import Window

# GDAL probes for dozens of vendors' metadata files beside each raster, even if it has a listing.
_VENDOR_METADATA = re.compile(r"(?i)(?<!\.aux)\.(dbf|dim|imd|pass|pvl|rpb|rpc|txt|xml)$")


class RemoteFileContainer(FileContainer):  # type: ignore[misc]
    """The files of a remote raster. ``single_file`` hides sidecar files, which saves a directory listing."""

    def __init__(self, location: str, single_file: bool) -> None:
        self._location = location
        self._single_file = single_file
        self._filesystem = get_filesystem(location)
        self._open_files: dict[str, RemoteFile] = {}
        self._probe_sidecar_files = cache(probe_sidecar_files)
        self._list_names = cache(self.ls)
        self._is_file = cache(self._filesystem.isfile)
        self._get_size = cache(self._filesystem.size)

    def prefetch_blocks(self, raster: Any, window: Window) -> None:
        """Fetch, in one batch, the TIFF tiles or strips that ``window`` intersects."""
        if raster.driver == "GTiff":
            self._open_files[self._location].prefetch(list_tile_ranges(raster, window).values())

    def open(self, path: str, mode: str = "r", **options: Any) -> RemoteFile:
        file = RemoteFile(path)
        if path not in self._open_files or self._open_files[path].closed:
            self._open_files[path] = file
        return file

    def isfile(self, path: str) -> bool:
        directory, name = posixpath.split(path)
        return name in self._list_names(directory) if _VENDOR_METADATA.search(name) else self._is_file(path)

    def isdir(self, path: str) -> bool:
        return False  # GDAL asks this of each absent sidecar file, and rasters are files

    def ls(self, path: str) -> list[str]:
        """Return the names that GDAL searches for sidecar files. Without them it probes for hundreds."""
        if self._single_file:
            return [posixpath.basename(self._location)]
        if not is_http(path):  # an index page may omit files
            with suppress(PermissionError):
                return list(map(posixpath.basename, self._filesystem.ls(path, detail=False)))
        rasters = {self._location, *self._open_files} - set(list_sidecar_paths(self._location))
        files = (name for raster in rasters for name in (raster, *self._probe_sidecar_files(raster)))
        return [posixpath.basename(file) for file in files if posixpath.dirname(file) == path.rstrip("/")]

    def size(self, path: str) -> int:
        return int(self._get_size(path))

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(f"Cannot delete {path}: inputs are read-only.")
