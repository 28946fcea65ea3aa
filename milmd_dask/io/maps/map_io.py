"""Write and open score maps as Zarr stores or GeoTIFFs."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from milmd_dask.errors import InputError
from milmd_dask.io.files.lazy import list_array_sources
from milmd_dask.io.files.paths import (
    TIFF_SUFFIXES,
    get_filesystem,
    get_suffix,
    resolve_input_path,
    resolve_path,
)
from milmd_dask.io.geo.grid import warn_unsupported_georeference
from milmd_dask.io.maps.attributes import is_storable, to_netcdf_attrs
from milmd_dask.io.maps.geotiff import read_geotiff, write_geotiff
from milmd_dask.io.maps.geozarr import add_georeference_attrs, drop_georeference_attrs
from milmd_dask.io.maps.materials import as_plain_dataset, as_public_map
from milmd_dask.io.maps.metadata import count_scores
from milmd_dask.parallel.windows import merge_chunks
from milmd_dask.types import ArrayLike, PathLike

_CF_PACKING_ATTRS = ("_FillValue", "scale_factor", "add_offset")
_DEFAULT_DIMS = {1: ("sample",), 2: ("y", "x"), 3: ("y", "x", "signature")}


def write_map(scores: ArrayLike, path: PathLike, *, overwrite: bool = False) -> None:
    """Write scores as a cloud-optimised GeoTIFF or a Zarr store. An interrupted write resumes.

    Parameters
    ----------
    scores : array of shape (y, x) or (y, x, signature), or Dataset
        In memory or lazy. A Dataset has ``score`` and any further layers. An integer layer uses -1 for
        no-data, and may name its codes in ``attrs["names"]``. Layers may have a ``time`` axis, which
        a GeoTIFF stores as further bands. A store also accepts other shapes.
    path : path or URL
        Ends in ``.tif`` or ``.tiff`` for a GeoTIFF, and in ``.zarr`` or no suffix for a store.
    overwrite : bool
        Replace a map written by milmd, once the new one is complete. No other file is ever replaced.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_map(np.eye(3), f"{directory}/map.zarr")
    ...     float(open_map(f"{directory}/map.zarr")["score"].sum())
    3.0
    """
    layers = as_map_dataset(scores)
    sources = [encoding["source"] for encoding in _get_encodings(layers) if "source" in encoding]
    sources += list_array_sources(layer.data for layer in layers.values())
    warn_unsupported_georeference(layers)
    if get_suffix(resolve_path(path)) in TIFF_SUFFIXES:
        write_geotiff(layers, path, overwrite, sources)
        return
    from milmd_dask.io.store.stores import write_store

    layers = layers.drop_vars([name for name, coord in layers.coords.items() if not is_storable(coord)])
    lazy_names = [name for name, layer in layers.items() if layer.chunks]
    merged_arrays = merge_chunks([layers[name].data for name in lazy_names])
    for name, merged in zip(lazy_names, merged_arrays, strict=True):
        layers.variables[name].data = merged
    counter = partial(count_scores, layers.attrs.get("threshold"))
    write_store(
        add_georeference_attrs(layers), path, "map", overwrite=overwrite, inputs=sources, counter=counter
    )


def open_map(path: PathLike) -> xr.Dataset:
    """Open a map lazily. Any single-band GeoTIFF is also accepted.

    Parameters
    ----------
    path : path or URL
        A store or GeoTIFF.

    Returns
    -------
    Dataset
        ``score``, usually of shape (y, x), and any further layers, with coordinates and attributes.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_map(np.zeros((2, 3)), f"{directory}/map.zarr")
    ...     open_map(f"{directory}/map.zarr")["score"].shape
    (2, 3)
    """
    location = resolve_input_path(path)
    if get_filesystem(location).isdir(location):
        from milmd_dask.io.store.stores import read_store

        layers = drop_georeference_attrs(read_store(location, "map"))
    else:
        layers = read_geotiff(location)
    layers.attrs = to_netcdf_attrs(layers.attrs)
    for encoding in _get_encodings(layers):
        encoding["source"] = location
    return as_public_map(layers)


def _get_encodings(layers: xr.Dataset) -> list[dict[Any, Any]]:
    return [layers.encoding, *(layers.variables[name].encoding for name in layers.data_vars)]


def as_map_dataset(scores: Any) -> xr.Dataset:
    """Convert scores of any array type to a Dataset with a ``score`` layer."""
    if not isinstance(scores, xr.Dataset | xr.DataArray):
        values = scores if isinstance(scores, da.Array) else np.asanyarray(scores)
        if np.isnan(values.size):
            values = values.compute_chunk_sizes()
        scores = xr.DataArray(values, dims=_DEFAULT_DIMS.get(values.ndim))
    layers: xr.Dataset = scores if isinstance(scores, xr.Dataset) else scores.to_dataset(name="score")
    if "score" not in layers:
        raise InputError(f"A map requires a layer named score; got the layers {list(layers)}.")
    layers = as_plain_dataset(layers)
    for name in layers.data_vars:
        if (layer := layers.variables[name]).dtype.kind not in "biuf":
            raise InputError(f"Layer {name!r} must contain real numbers; got dtype {layer.dtype.name}.")
        _remove_cf_packing(layer)
    return layers


def _remove_cf_packing(layer: xr.Variable[Any, Any]) -> None:
    """Remove the CF packing attributes inherited from a cube, which a reader would apply to the layer."""
    if layer.dtype.kind == "f" and np.isfinite(fill_value := layer.attrs.get("_FillValue", np.nan)):
        layer.data = np.where(layer.data == fill_value, np.nan, layer.data)
    layer.attrs = {key: value for key, value in layer.attrs.items() if key not in _CF_PACKING_ATTRS}
