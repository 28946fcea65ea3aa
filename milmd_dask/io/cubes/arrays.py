"""Convert NumPy, Dask, Zarr and xarray inputs to ``RawCube``, the type that file readers return."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import dask.array as da
import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.io.cubes.axes import CUBE_AXES, FileVariable, find_band_axis, parse_axes, select_variable
from milmd_dask.io.cubes.cf import PACKING_ATTRIBUTES, decode_attributes, parse_cf_attributes, select_keys
from milmd_dask.io.cubes.data_arrays import (
    decode_coords,
    move_bands_last,
    parse_data_array,
    squeeze_extra_dims,
)
from milmd_dask.io.cubes.decoding import BORDER_NOT_CHECKED, decode_cube
from milmd_dask.io.cubes.formats.band_variables import parse_layer_attributes, select_band_layers
from milmd_dask.io.cubes.lazy_cube import rechunk_pixels
from milmd_dask.io.cubes.raw_cube import RawCube, ReadOptions, concatenate_band_metadata, parse_band_metadata
from milmd_dask.io.files.lazy import ArraySource, choose_pixel_chunks
from milmd_dask.io.geo.attributes import assign_grid_mapping, select_georeference
from milmd_dask.io.store.schema import CUBE_BANDS, STORE_ID_ATTRIBUTE
from milmd_dask.io.time_axis import find_time_dim
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.dask_internals import get_array_meta

if TYPE_CHECKING:
    import xarray as xr

BORDER_ATTRIBUTE = "border"  # describes the border that ``open_cube`` detected
ORIGIN_KEY = "milmd_opened"  # the key of ``CubeOrigin`` in a cube's encoding


@dataclass(frozen=True)
class CubeOrigin:
    """The stored values of an opened cube. It is valid while the cube's Dask array is named ``name``."""

    name: str
    cube: RawCube

    def __deepcopy__(self, _: object) -> Self:
        return self


class ParsedArray(NamedTuple):
    """The result of converting a user's array at the public boundary."""

    cube: RawCube  # the array's own values, with the metadata of its attributes and coordinates
    source_array: xr.DataArray | None = None  # the input with its band axis last, if it is a DataArray
    origin: RawCube | None = None  # the stored values that ``open_cube`` decoded to ``cube.stored``

    @property
    def has_assumed_axes(self) -> bool:
        """Whether the last axis is taken for the bands with no name or wavelengths to confirm it."""
        dims = () if self.source_array is None else self.source_array.dims
        return self.cube.bands.wavelength is None and find_band_axis(dims) is None


def is_instance_of(value: object, module: str, class_name: str) -> bool:
    """Check ``isinstance`` without importing ``module``: a class that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def is_data_array(value: object) -> bool:
    """Return whether ``value`` is an xarray DataArray."""
    return is_instance_of(value, "xarray", "DataArray")


def is_path(value: object) -> bool:
    """Return whether ``value`` is a string or a path-like object."""
    return isinstance(value, str | os.PathLike)


def check_array_type(value: object, name: str) -> None:
    """Raise for an object that holds or opens arrays without being one, such as another library's file."""
    is_array = any(hasattr(value, key) for key in ("__array__", "__array_interface__", "toarray"))
    if (is_array or isinstance(value, Sequence | Number)) and not is_instance_of(value, "xarray", "DataTree"):
        return
    raise InputError(
        f"{name} must be an array or the path of a file; got {type(value).__module__}."
        f"{type(value).__qualname__}. Pass the file's path, or one of its arrays."
    )


def as_array(value: Any, whole_last_axis: bool = True) -> Array:
    """Convert in-memory input to NumPy and lazy input to Dask. Masked values become NaN."""
    if is_data_array(value):
        value = value.data
    if is_instance_of(value, "zarr", "Array"):
        from milmd_dask.io.store.arrays import wrap_zarr_array

        chunks = choose_pixel_chunks(
            value.shape, value.dtype, value.chunks, -1 if whole_last_axis else "auto"
        )
        return wrap_zarr_array(value, chunks)
    if isinstance(value, da.Array):
        if isinstance(meta := get_array_meta(value), np.ma.MaskedArray):
            value = value.map_blocks(_fill_masked, meta=_fill_masked(meta))
        return value.compute_chunk_sizes() if np.isnan(value.size) else value  # type: ignore[no-any-return]
    if is_instance_of(value, "scipy.sparse", "sparray") or is_instance_of(value, "scipy.sparse", "spmatrix"):
        raise InputError("Sparse matrices are not supported. Convert to a dense array with .toarray().")
    try:
        return _fill_masked(value) if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"Expected a rectangular array: {error} For bags, use Bags.from_list.") from error


def _fill_masked(masked: Any) -> Any:
    if masked.dtype.kind not in "biuf":
        return np.where(np.ma.getmaskarray(masked), np.array(None), np.ma.getdata(masked))
    return np.ma.filled(masked.astype(np.result_type(masked.dtype, np.float32)), np.nan)


def to_numeric_array(array: Array, name: str) -> Array:
    """Return ``array`` with a real dtype, or raise an ``InputError`` that names the parameter ``name``."""
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} must hold real numbers; got {array.dtype}.")
    try:
        return array.astype(np.float64)
    except ValueError as error:
        raise InputError(f"{name} must hold numbers: {error}") from error


def select_dataset_image(dataset: xr.Dataset, options: ReadOptions) -> xr.DataArray:
    """Return a Dataset's cube with the other variables as coordinates, or else its layers as named bands."""
    if "cube" in dataset and "fills" in dataset and STORE_ID_ATTRIBUTE in dataset["cube"].attrs:
        return _select_store_cube(dataset)
    dataset = squeeze_extra_dims(dataset)
    variables = {
        name: FileVariable(str(name), cast(ArraySource, layer.variable), (), layer.attrs)
        for name, layer in dataset.items()
    }
    layers = {
        name: v for name, v in variables.items() if v.source.dtype.kind in "biuf" and not v.is_geolocation
    }
    ndim = max((len(layer.shape) for layer in layers.values()), default=0)
    dataset = dataset.set_coords(
        [n for n in dataset if n not in layers or len(layers[n].shape) < min(ndim, 2)]
    )
    keys = {layer.name: key for key, layer in layers.items() if len(layer.shape) == ndim}
    bands = [layers[key] for key in keys.values()]
    # The variables of a time stack are bands too, with one image per date.
    time_dim = find_time_dim(dataset[list(keys.values())]) if ndim == 3 else None
    axes = [[dim for dim in dataset[key].dims if dim != time_dim] for key in keys.values()]
    if options.ndim == 2 or any(len(dims) > 2 or find_band_axis(dims) is not None for dims in axes):
        bands = []
    elif ndim > 1:
        bands = select_band_layers(bands, options)
    if len(bands) > 1:
        image = _stack_layers(dataset, [keys[band.name] for band in bands], bands)
    else:
        image = dataset[select_variable(list(layers.values()), options).name].copy(deep=False)
    image.attrs = (
        select_georeference(dataset.attrs) | select_keys(dataset.attrs, BORDER_ATTRIBUTE) | image.attrs
    )
    image.encoding = select_keys(dataset.encoding, "source") | image.encoding
    return image


def _select_store_cube(dataset: xr.Dataset) -> xr.DataArray:
    """Return the cube of a store that xarray opened, with the metadata that older stores keep beside it."""
    image = dataset.set_coords([name for name in (*CUBE_BANDS, "keep") if name in dataset])["cube"]
    attributes: dict[str, Any] = (
        {BORDER_ATTRIBUTE: BORDER_NOT_CHECKED} if dataset.attrs.get("keeps_border") else {}
    )
    if "scale_factor" not in image.encoding:  # the values are still in stored units
        attributes |= {"nodata": dataset["fills"].to_numpy()}
        attributes |= {"valid_range": dataset["valid_range"].to_numpy()} if "valid_range" in dataset else {}
    image = image.assign_attrs(attributes)
    image.encoding = select_keys(dataset.encoding, "source") | image.encoding
    return image


def _stack_layers(dataset: xr.Dataset, keys: list[Any], layers: Sequence[FileVariable]) -> xr.DataArray:
    """Return the decoded variables ``keys`` as named bands, with the wavelengths in their attributes."""
    packing = select_keys(dataset.attrs, *PACKING_ATTRIBUTES)
    decoded = dataset.assign({key: _decode_layer(dataset[key], packing) for key in keys})
    image = decoded[keys].to_dataarray("band").drop_attrs(deep=False)
    bands = concatenate_band_metadata("The Dataset", [parse_layer_attributes(v).bands for v in layers], None)
    return image.assign_coords(bands.spectral_coords).assign_attrs(select_georeference(layers[0].attrs))


def _decode_layer(layer: xr.DataArray, packing: dict[Any, Any]) -> tuple[Any, Array]:
    band = layer.assign_attrs(packing | layer.attrs).expand_dims("band", -1)
    return layer.dims, decode_cube(parse_array(band, str(layer.name)).cube)[..., 0]


def reorder_axes(value: Any, axes: str | Sequence[str]) -> Any:
    """Transpose and reshape an array from the order that ``axes`` names to (y, x, band)."""
    array: Any = value if is_data_array(value) else as_array(value)
    layout = parse_axes(axes, array.shape)
    order = layout.order
    if is_data_array(array) and len(order) == array.ndim:
        names = {dim: role for dim, role in zip(array.dims, order, strict=True) if dim != role}
        return array.rename(names).transpose("y", "x", ...)
    array = as_array(array).reshape([layout.sizes[role] for role in order])
    return array.transpose([order.index(role) for role in CUBE_AXES if role in order])


def parse_array(value: Any, name: str) -> ParsedArray:
    """Convert an array of shape (..., band), or a DataArray with its band axis anywhere."""
    if is_instance_of(value, "xarray", "Dataset"):
        value = select_dataset_image(value, ReadOptions(name))
    check_array_type(value, name)
    array = move_bands_last(decode_coords(squeeze_extra_dims(value))) if is_data_array(value) else None
    stored = to_numeric_array(as_array(value if array is None else array), name)
    if stored.ndim == 0:
        raise InputError(f"{name} must have the shape (..., band); got a scalar.")
    if stored.shape[-1] == 0:
        raise InputError(f"{name} has 0 feature(s) (shape={stored.shape}) while a minimum of 1 is required.")
    if isinstance(stored, da.Array) and stored.numblocks[-1] > 1:
        stored = rechunk_pixels(stored)
    if array is None:
        if is_instance_of(value, "zarr", "Array") or is_instance_of(value, "h5py", "Dataset"):
            return ParsedArray(parse_cf_attributes(name, stored, decode_attributes(value.attrs), [], None))
        return ParsedArray(RawCube(stored, {}, parse_band_metadata(name, stored.shape[-1])))
    if STORE_ID_ATTRIBUTE in array.attrs and "keep" in array.coords:  # the mask of an ingested store
        stored = np.where(
            as_array(array["keep"].transpose(*array.dims[:-1]))[..., None], stored, np.float32("nan")
        )
        array = array.drop_vars("keep")
    cube = parse_data_array(array, stored, name)
    origin: CubeOrigin | None = value.encoding.get(ORIGIN_KEY)
    opened = origin.cube if origin and origin.name == getattr(value.data, "name", None) else None
    keeps_border = str(array.attrs.get(BORDER_ATTRIBUTE)) == BORDER_NOT_CHECKED
    if keeps_border or opened:  # border detection is disabled or has already run
        cube = replace(cube, border=np.empty((0, stored.shape[-1])), keeps_border=keeps_border)
    is_unchanged = opened and cube.stored is value.data and cube.is_physical
    return ParsedArray(cube, assign_grid_mapping(array), opened if is_unchanged else None)
