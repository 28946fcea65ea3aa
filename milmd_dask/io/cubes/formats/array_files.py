"""General-purpose array files: ``.npy``, classic NetCDF and MATLAB. NetCDF-4 is read as HDF5."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy  # it loads scipy.io on first use
from numpy.typing import DTypeLike

from milmd_dask.errors import InputError
from milmd_dask.io.cubes.axes import FileVariable, select_variable
from milmd_dask.io.cubes.cf import decode_attributes
from milmd_dask.io.cubes.formats.band_variables import read_named_arrays
from milmd_dask.io.cubes.formats.hdf5 import list_hdf5_variables
from milmd_dask.io.cubes.formats.named_arrays import read_cf_cube
from milmd_dask.io.cubes.lazy_cube import MAX_WHOLE_READ_BYTES
from milmd_dask.io.cubes.raw_cube import RawCube, ReadOptions
from milmd_dask.io.files.file_types import read_npy_header
from milmd_dask.io.files.matlab import read_v5_fields
from milmd_dask.io.files.paths import get_filesystem, is_remote
from milmd_dask.io.files.windows import FlatArray, NamedArray, TransposedArray, open_ranges
from milmd_dask.parallel.blocks import Window
from milmd_dask.types import Values

_MATLAB_DTYPES = {"double": "float64", "single": "float32", "logical": "uint8"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_MAX_CACHED_SIZE = 2**16  # a vector up to this size stays in memory, to avoid reloading its struct


@dataclass(frozen=True)
class _V5Source:
    """A MATLAB v5 array. Every read loads its whole top-level variable."""

    location: str
    name: str  # including struct fields, as in hsi/info/wavelength
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, window: Window) -> Values:
        values = _load_v5_arrays(self.location, self.name.partition("/")[0])[self.name]
        if values.dtype.kind == "c":  # ``whosmat`` does not report this
            raise InputError(f"{self.name} in {self.location} is complex, but real numbers are required.")
        return values[window].astype(self.dtype, copy=False)


def read_npy_cube(options: ReadOptions) -> RawCube:
    """Open the array in a ``.npy`` file."""
    location = options.location
    shape, column_major, dtype, offset = read_npy_header(location)
    if dtype.hasobject:
        raise InputError(f"{location} holds pickled objects, which are never loaded. Save a numeric array.")
    source = FlatArray(location, shape[::-1] if column_major else shape, dtype, offset)
    variable = FileVariable(
        "array", TransposedArray(source) if column_major else source, column_major=column_major
    )
    return read_cf_cube([variable], options)


def read_classic_netcdf(options: ReadOptions) -> RawCube:
    """Open the image among the variables of a local classic NetCDF file."""
    import xarray as xr  # deferred, because workers do not need it

    location = options.location
    if is_remote(location):
        raise InputError(f"{location} is classic NetCDF, which is read from disk only. Download it first.")
    with xr.open_dataset(location, engine="scipy", decode_cf=False) as file:
        variables = [
            _to_netcdf_variable(location, str(name), variable) for name, variable in file.variables.items()
        ]
    return read_named_arrays(variables, options, _read_netcdf_windows)


def _read_netcdf_windows(location: str, names: Sequence[str], window: Window) -> list[Values]:
    with scipy.io.netcdf_file(location, mmap=True) as file:
        return [np.array(file.variables[name].data[window]) for name in names]  # copies, so the map can close


def _to_netcdf_variable(location: str, name: str, variable: Any) -> FileVariable:
    source = NamedArray(_read_netcdf_windows, location, name, variable.shape, variable.dtype)
    return FileVariable(name, source, variable.dims, decode_attributes(variable.attrs))


def read_matlab_cube(options: ReadOptions) -> RawCube:
    """Open the image among the numeric variables and struct fields of a MATLAB file."""
    location = options.location
    with open_ranges(location) as file:
        is_hdf5 = scipy.io.matlab.matfile_version(file)[0] == 2
    variables = _list_v73_variables(location) if is_hdf5 else _list_v5_variables(location)
    name = options.variable and options.variable.replace(".", "/")
    candidates = variables if name else _filter_candidates(variables, options.ndim)
    image = select_variable(candidates, replace(options, variable=name))
    if not is_hdf5:
        _check_v5_size(f"{image.name} in {location}", math.prod(image.shape) * image.source.dtype.itemsize)
    return read_cf_cube(variables, replace(options, variable=image.name))


def _filter_candidates(variables: list[FileVariable], ndim: int) -> list[FileVariable]:
    """Prefer top-level images, then struct fields other than RGB previews."""
    images = [v for v in variables if v.ndim == ndim]
    top_level = [v for v in images if "/" not in v.name]
    fields = [v for v in images if v.shape[2:] != (3,)] or images
    return top_level or fields or [v for v in variables if "/" not in v.name]


def _check_v5_size(description: str, byte_count: int) -> None:
    if byte_count > MAX_WHOLE_READ_BYTES:
        raise InputError(
            f"{description} takes {byte_count / 2**30:.1f} GiB. This MATLAB format must be read "
            f"whole, so the limit is {MAX_WHOLE_READ_BYTES / 2**30:g} GiB. Save it again with -v7.3."
        )


def _list_v5_variables(location: str) -> list[FileVariable]:
    filesystem = get_filesystem(location)
    with filesystem.open(location, "rb") as file:
        entries = scipy.io.whosmat(file)
    variables = [
        _create_v5_variable(location, name, shape, _MATLAB_DTYPES[matlab_class])
        for name, shape, matlab_class in entries
        if matlab_class in _MATLAB_DTYPES
    ]
    structs = [
        name for name, shape, matlab_class in entries if matlab_class == "struct" and math.prod(shape) == 1
    ]
    if structs and not variables:
        _check_v5_size(location, filesystem.size(location))
    if filesystem.size(location) > MAX_WHOLE_READ_BYTES:
        return variables
    for struct in structs:  # a struct must be loaded to list its fields
        for name, array in _load_v5_arrays(location, struct).items():
            if array.size <= _MAX_CACHED_SIZE and min(array.shape) == 1:
                variables.append(FileVariable(name, array))
            else:
                variables.append(_create_v5_variable(location, name, array.shape, array.dtype))
    return variables


def _create_v5_variable(location: str, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> FileVariable:
    return FileVariable(name, _V5Source(location, name, shape, np.dtype(dtype)), chunks=shape)


def _load_v5_arrays(location: str, name: str) -> dict[str, Values]:
    """Load the numeric arrays in the variable ``name``, keyed like ``struct/field``."""
    with get_filesystem(location).open(location, "rb") as file:
        fields = read_v5_fields(file, [name])
    return {
        key.replace(".", "/"): value
        for key, value in fields.items()
        if type(value) is np.ndarray and value.dtype.kind in "biufc"
    }


def _list_v73_variables(location: str) -> list[FileVariable]:
    return [
        FileVariable(v.name, TransposedArray(v.source), chunks=v.chunks and v.chunks[::-1], column_major=True)
        for v in list_hdf5_variables(location)
        if v.attrs.get("MATLAB_class") in _MATLAB_DTYPES
        and "MATLAB_empty" not in v.attrs  # an empty array stores its shape as its data
        and not v.name.startswith("#")  # "#refs#" holds the items of cell arrays
    ]
