"""Read the axes, coordinates and attributes of an xarray DataArray."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from milmd_dask.io.cubes.axes import FileVariable, find_band_axis
from milmd_dask.io.cubes.cf import (
    NETCDF_FILLS,
    PACKING_ATTRIBUTES,
    WAVELENGTH_PATTERN,
    get_stored_range,
    parse_cf_attributes,
    parse_numbers,
    unpack_cf_values,
)
from milmd_dask.io.cubes.raw_cube import RawCube
from milmd_dask.io.geo.grid import find_named_spatial_dims
from milmd_dask.io.store.schema import STORE_ID_ATTRIBUTE
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.execution import compute_arrays
from milmd_dask.types import Floats

if TYPE_CHECKING:
    import xarray as xr


_PER_BAND_SCALING = ("scales", "offsets")  # rioxarray's attributes


def squeeze_extra_dims[Data: (xr.DataArray, xr.Dataset)](data: Data) -> Data:
    """Drop dimensions of length one, such as time, that are not an image's rows, columns or bands."""
    dims = list(data.sizes)
    if not (spatial_dims := find_named_spatial_dims(dims)):
        return data
    extra_dims = [
        d for d in dims if data.sizes[d] == 1 and d not in spatial_dims and find_band_axis([d]) is None
    ]
    if not hasattr(data, "data_vars"):  # a DataArray keeps three dimensions
        extra_dims = extra_dims[: max(0, len(dims) - 3)]
    return data.squeeze(extra_dims) if extra_dims else data


def parse_data_array(array: xr.DataArray, stored: Array, name: str) -> RawCube:
    """Combine ``stored`` with the metadata of ``array``, whose band axis is last."""
    band_dim = array.dims[-1]
    vectors = [
        FileVariable(str(key), coord.to_numpy(), (str(band_dim),), coord.attrs)
        for key, coord in array.coords.variables.items()
        if coord.dims == (band_dim,)
    ]
    cube = parse_cf_attributes(name, stored, _get_unapplied_attributes(array), vectors, str(band_dim))
    if band_dim in array.coords and array[band_dim].dtype.kind in "OUT":
        # String labels are a table's column names, so even placeholders such as "Band 1" are kept.
        return replace(cube, bands=replace(cube.bands, names=np.asarray(array[band_dim], str)))
    return cube


def move_bands_last(array: xr.DataArray) -> xr.DataArray:
    """Transpose the axis with a band-like name, or with the wavelengths, to the end."""
    axis = find_band_axis(array.dims)
    wavelength_dims = [
        coord.dims[0]
        for key, coord in array.coords.variables.items()
        if coord.ndim == 1 and re.fullmatch(WAVELENGTH_PATTERN, str(key).lower())
    ]
    dims = wavelength_dims[:1] if axis is None else [array.dims[axis]]
    return array.transpose(..., *dims) if dims and dims[0] != array.dims[-1] else array


def decode_coords(array: xr.DataArray) -> xr.DataArray:
    """Unpack CF-packed coordinates and load the band coordinates, which ``chunk`` also makes lazy."""
    band_dims = move_bands_last(array).dims[-1:]
    lazy = {name: c for name, c in array.coords.variables.items() if c.dims == band_dims and c.chunks}
    if lazy:
        values = compute_arrays(*(coord.data for coord in lazy.values()), label="Reading")
        array = array.assign_coords(
            {n: c.copy(data=v) for (n, c), v in zip(lazy.items(), values, strict=True)}
        )
    unpacked = {}
    for name, coord in array.coords.variables.items():
        attributes = {key: value for key, value in coord.attrs.items() if key not in PACKING_ATTRIBUTES}
        if coord.dims and len(attributes) < len(coord.attrs):
            unpacked[name] = (coord.dims, unpack_cf_values(coord.data, coord.attrs), attributes)
    return array.assign_coords(unpacked) if unpacked else array


def _get_unapplied_attributes(array: xr.DataArray) -> dict[Any, Any]:
    """Return the attributes still to apply. xarray decodes neither valid ranges nor NetCDF's default fill."""
    attributes = dict(array.attrs)
    encoding = array.encoding
    dtype = np.dtype(encoding.get("dtype", array.dtype))
    for key in ("valid_range", "valid_min", "valid_max") if dtype.kind == "f" else ():
        if np.asarray(attributes.get(key)).dtype.char in "bBhH":  # stale: it describes the packed values
            del attributes[key]
    uses_default_fill = "original_shape" in encoding and "_FillValue" not in encoding | attributes
    fill = NETCDF_FILLS.get(dtype.str[1:]) if uses_default_fill else None
    if not encoding.keys() & {"scale_factor", "add_offset"}:
        attributes |= _select_band_scaling(array)
        return attributes if fill is None else attributes | {"_FillValue": fill}
    attributes = {key: value for key, value in attributes.items() if key not in _PER_BAND_SCALING}
    low, high = get_stored_range(attributes, dtype, encoding)
    if fill is not None and fill < 0:  # a default fill is at one end of its dtype's range
        low = max(low, fill + 1)
    elif fill is not None:
        high = min(high, fill - 1)
    tolerance = np.array([-0.5, 0.5]) * (dtype.kind in "iu")  # for rounding in unpacking
    limits = np.add(tolerance, [low, high]) * np.mean(encoding.get("scale_factor", 1))
    return attributes | {"valid_range": np.sort(limits + np.mean(encoding.get("add_offset", 0)))}


def _select_band_scaling(array: xr.DataArray) -> dict[str, Floats]:
    """Return the scaling of the bands that remain after slicing: an ingested store's, or rioxarray's."""
    if STORE_ID_ATTRIBUTE in array.attrs and "scale" in array.coords and "offset" in array.coords:
        return {"scales": array["scale"].to_numpy(), "offsets": array["offset"].to_numpy()}
    numbers = array.coords.variables.get(array.dims[-1])
    if numbers is None or numbers.dtype.kind not in "iu":
        return {}
    scaling = {key: parse_numbers(array.attrs[key]) for key in _PER_BAND_SCALING if key in array.attrs}
    indices = numbers.to_numpy() - 1
    return {
        key: values[indices]
        for key, values in scaling.items()
        if 0 <= indices.min() <= indices.max() < len(values)
    }
