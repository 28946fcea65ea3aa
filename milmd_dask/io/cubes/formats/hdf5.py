"""List and read the arrays of an HDF5 file: NetCDF-4, a sensor product or MATLAB v7.3."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from milmd_dask.errors import import_optional
from milmd_dask.io.cubes.axes import FileVariable
from milmd_dask.io.cubes.cf import decode_attributes
from milmd_dask.io.files.paths import is_remote
from milmd_dask.io.files.windows import FlatArray, NamedArray, RemoteFile
from milmd_dask.parallel.blocks import Window
from milmd_dask.types import Values

_DIMENSION_ONLY_MARKER = "This is a netCDF dimension but not a netCDF variable"


@contextmanager
def _open_hdf5(location: str) -> Iterator[tuple[Any, Any]]:
    """Yield a read-only ``h5py.File``, and its path or ``RemoteFile``."""
    opened: Any = RemoteFile(location) if is_remote(location) else nullcontext(location)
    with opened as source, import_optional("h5py", "hdf5").File(source, "r") as file:
        yield file, source


def read_group_attributes(location: str, group: str = "/") -> dict[str, Any]:
    """Return the attributes of a group, by default the root."""
    with _open_hdf5(location) as (file, _):
        return decode_attributes(file[group].attrs)


def read_hdf5_windows(location: str, names: Sequence[str], window: Window) -> list[Values]:
    """Read ``window`` from each named array. From a remote file, fetch only the bytes that hold it."""
    with _open_hdf5(location) as (file, source):
        arrays = [file[name] for name in names]
        if not is_remote(location):
            return [np.asarray(array[window]) for array in arrays]
        source.prefetch([extent for array in arrays for extent in _iter_chunk_extents(array, window)])
        return [np.asarray((_open_contiguous(location, array) or array)[window]) for array in arrays]


def _iter_chunk_extents(array: Any, window: Window) -> Iterator[tuple[int, int]]:
    """Yield the byte offset and length of each chunk that intersects ``window``."""
    if array.chunks is None:
        return
    bounds = (part.indices(length)[:2] for part, length in zip(window, array.shape, strict=True))
    starts = (range(a - a % n, b, n) for (a, b), n in zip(bounds, array.chunks, strict=True))
    for corner in itertools.product(*starts):
        if (chunk := array.id.get_chunk_info_by_coord(corner)).size:
            yield chunk.byte_offset, chunk.size


def _open_contiguous(location: str, array: Any) -> FlatArray | None:
    """Bypass HDF5 for a contiguous array, which it would read in many small sequential requests."""
    if not array.ndim or array.dtype.kind not in "iuf" or not array.id.get_storage_size():
        return None
    offset = array.id.get_offset()
    return None if offset is None else FlatArray(location, array.shape, array.dtype, offset)


def list_hdf5_variables(location: str) -> list[FileVariable]:
    """Return every array in the file, named by its path."""
    h5py = import_optional("h5py", "hdf5")
    variables = []

    def add_variable(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or item.shape is None:
            return
        attributes = decode_attributes(item.attrs)
        if not str(attributes.get("NAME")).startswith(_DIMENSION_ONLY_MARKER):
            dims = tuple(axis[0].name.rpartition("/")[2] if len(axis) else axis.label for axis in item.dims)
            source = NamedArray(read_hdf5_windows, location, name, item.shape, item.dtype)
            variables.append(FileVariable(name, source, dims if all(dims) else (), attributes, item.chunks))

    with _open_hdf5(location) as (file, _):
        file.visititems(add_variable)
    return variables
