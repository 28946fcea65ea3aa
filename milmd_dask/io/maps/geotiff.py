"""Write and read a map as a cloud-optimised GeoTIFF, with a band for each layer, signature and date."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from isal import isal_zlib

from milmd_dask.errors import DataWarning, InputError, import_optional
from milmd_dask.io.geo.grid import Grid, get_grid, get_spatial_dims
from milmd_dask.io.geo.swath_lookup import get_swath_lookup
from milmd_dask.io.maps.cells import CellWriter, write_parts
from milmd_dask.io.maps.cog import TileLayout, encode_geo_fields
from milmd_dask.io.maps.legend import Legend, format_legend_tags, format_legend_xml
from milmd_dask.io.maps.pyramid import Pyramid
from milmd_dask.io.maps.schema import (
    MapType,
    get_layer_spec,
    get_map_type,
    get_nodata_value,
    has_class_legend,
)
from milmd_dask.io.store.manifest import (
    CHECKSUM_PLACEHOLDER,
    TIFF_TAG,
    add_header_checksum,
    read_tiff_metadata,
)
from milmd_dask.io.store.stores import fingerprint_dataset, to_strict_json
from milmd_dask.io.store.transaction import open_output
from milmd_dask.io.time_axis import concat_dates, find_date_coord, find_time_dim, format_date, split_map
from milmd_dask.parallel.blocks import Array, take_column
from milmd_dask.types import PathLike

_MAX_EXACT_FLOAT32_INTEGER = 2**24


def write_geotiff(stack: xr.Dataset, path: PathLike, overwrite: bool, inputs: Iterable[PathLike]) -> None:
    """Write a map, whose bands repeat for each date. A swath is orthorectified with its lookup table."""
    dates = {date: _order_layers(layers) for date, layers in split_map(stack).items()}
    layers = next(iter(dates.values()))
    lookup = get_swath_lookup(layers)
    grid = lookup.grid if lookup else get_grid(layers["score"])
    _warn_if_swath(grid)
    bands = [
        replace(band, name=f"{band.name} {date}".rstrip())
        for date, date_layers in dates.items()
        for layer in date_layers.values()
        for band in _split_into_bands(layer)
    ]
    description = _describe_layers(layers) | to_strict_json({"attrs": stack.attrs, **_describe_dates(stack)})
    dtype = np.result_type(*map(_select_float_dtype, layers.values()))
    score_bands = tuple(index for index, band in enumerate(bands) if band.layer == "score")
    with open_output(path, "map", fingerprint_dataset(stack), overwrite=overwrite, inputs=inputs) as output:
        pyramid = Pyramid(output.directory, grid.shape, dtype, tuple(band.uses_max for band in bands))
        writer = CellWriter(pyramid, score_bands, layers.attrs.get("threshold"))
        parts = write_parts(writer, [band.values for band in bands], lookup)
        counts = np.sum([part.counts for part in parts.values() if part.counts], axis=0).tolist()
        metadata = description | output.manifest | {"counts": counts, "seal": CHECKSUM_PLACEHOLDER}
        band_tags = [(band.name, format_legend_tags(band.legend) if band.legend else {}) for band in bands]
        geo_fields = encode_geo_fields(grid, band_tags, {TIFF_TAG: json.dumps(metadata)})
        tile_sizes = pyramid.collect_tile_sizes(parts)
        header = TileLayout(grid.shape, dtype, tile_sizes, geo_fields).encode_header()
        with output.stage_file().open("wb") as file:
            checksum = 0
            file.seek(len(header))
            for tiles in pyramid.iter_tile_rows(parts):
                checksum = isal_zlib.crc32(tiles, checksum)
                file.write(tiles)
            header = add_header_checksum(header, file.tell(), checksum)
            file.seek(0)
            file.write(header)
        if any(band.legend and band.layer in ("class", "material") for band in bands):
            legends = {number: band.legend for number, band in enumerate(bands, 1) if band.legend}
            output.stage_file(".aux.xml").write_bytes(format_legend_xml(legends))


def _order_layers(layers: xr.Dataset) -> xr.Dataset:
    """Return the validated layers of one date as (y, x, ...), in the order of their bands."""
    _check_layers(layers)
    layers = layers.transpose(*get_spatial_dims(layers["score"]), ...)
    first_layer = _select_first_layer(layers)
    return layers[sorted(layers, key=lambda name: (name != first_layer, name != "score"))]


def _select_first_layer(layers: xr.Dataset) -> str:
    """Return the layer that a GIS displays. GDAL allows a colour table on the first band only."""
    has_classes = has_class_legend(layers) and "class" in layers.data_vars and layers["class"].ndim == 2
    return "class" if has_classes and get_map_type(layers) is MapType.CLASSES else "score"


def _check_layers(layers: xr.Dataset) -> None:
    """Reject a map that a GeoTIFF cannot store, before computing anything."""
    import_optional("rasterio", "geo")
    axes = get_spatial_dims(layers["score"]) if layers["score"].ndim > 1 else ("y", "x")
    for name, layer in layers.items():
        if not set(axes) <= set(layer.dims) or layer.ndim > 3 or not layer.size:
            raise InputError(
                f"A GeoTIFF requires layers of shape (y, x) or (y, x, signature); layer {name!r} has shape "
                f"{layer.shape}. Write a .zarr store instead."
            )


def _warn_if_swath(grid: Grid) -> None:
    if grid.positions is not None:
        warnings.warn(
            "The map is a swath with no lookup table, so the GeoTIFF is not georeferenced by a transform. If "
            "the swath has a CRS, the file has ground control points, which gdalwarp -tps orthorectifies.",
            DataWarning,
            stacklevel=2,
        )


@dataclass(frozen=True)
class _Band:
    layer: str
    name: str
    values: Array
    uses_max: bool
    legend: Legend | None


def _split_into_bands(layer: xr.DataArray) -> list[_Band]:
    name = str(layer.name)
    uses_max = get_layer_spec(name, layer.dtype).overview == "max"
    if layer.ndim == 2:
        legend = Legend.from_attrs(name, layer.attrs) if "names" in layer.attrs else None
        return [_Band(name, name, layer.data, uses_max, legend)]
    labels = enumerate(layer[layer.dims[2]].to_numpy())
    values = layer.data.rechunk({2: -1}) if layer.chunks else layer.data
    return [
        _Band(name, f"{name} {label}", take_column(values, index), uses_max, None) for index, label in labels
    ]


def _select_float_dtype(layer: xr.DataArray) -> np.dtype[Any]:
    """Return the smallest float type that represents a layer exactly. All TIFF bands share one type."""
    if layer.dtype.kind in "iu" and "names" in layer.attrs:
        max_code = max(map(abs, Legend.from_attrs(layer.name, layer.attrs).codes), default=0)
        return np.dtype(np.float32 if max_code <= _MAX_EXACT_FLOAT32_INTEGER else np.float64)
    return np.dtype(np.float32 if np.can_cast(layer.dtype, np.float32) else np.float64)


def _describe_layers(layers: xr.Dataset) -> dict[str, Any]:
    """Return the metadata from which ``read_geotiff`` restores the layers."""
    descriptions = [
        {"name": name, "dtype": layer.dtype.name, "attrs": layer.attrs}
        | ({"axis": layer.dims[2], "labels": layer[layer.dims[2]].to_numpy()} if layer.ndim == 3 else {})
        for name, layer in layers.items()
    ]
    return to_strict_json({"layers": descriptions})


def _describe_dates(stack: xr.Dataset) -> dict[str, Any]:
    """Return the time axis, or the scalar date, as text. ``read_geotiff`` parses it with its dtype."""
    if (name := find_time_dim(stack["score"]) or find_date_coord(stack)) is None:
        return {}
    dates = stack[name].to_numpy()
    labels = list(map(format_date, dates.flat))
    return {"time": {"axis": name, "dtype": dates.dtype.str, "labels": labels, "shape": dates.shape}}


def read_geotiff(location: str) -> xr.Dataset:
    """Open the layers of a GeoTIFF written by milmd, or the only band of any other image as ``score``."""
    from milmd_dask.io.cubes.open import open_cube

    bands = open_cube(location, nodata=False).drop_attrs(deep=False)
    bands = bands.drop_vars(["band", "good_band", "wavelength", "fwhm"], errors="ignore")
    bands.encoding = {}
    if (metadata := read_tiff_metadata(location)) is None:
        if bands.shape[2] != 1:
            raise InputError(
                f"{location} has {bands.shape[2]} bands and is not a milmd map. "
                "Save the score band as a single-band file."
            )
        return bands[..., 0].to_dataset(name="score")
    time = metadata.get("time")
    coords = {time["axis"]: np.reshape(time["labels"], time["shape"]).astype(time["dtype"])} if time else {}
    if not (time and time["shape"]):
        return (
            _restore_layers(bands, metadata["layers"]).assign_coords(coords).assign_attrs(metadata["attrs"])
        )
    band_count = bands.shape[2] // len(time["labels"])
    maps = [
        _restore_layers(bands[..., start : start + band_count], metadata["layers"])
        for start in range(0, bands.shape[2], band_count)
    ]
    stack = concat_dates(
        {str(index): layers for index, layers in enumerate(maps)}, xr.Dataset(coords=coords), time["axis"]
    )
    return stack.assign_attrs(metadata["attrs"])


def _restore_layers(bands: xr.DataArray, descriptions: list[dict[str, Any]]) -> xr.Dataset:
    """Return the layers of one date from its (y, x, band) ``bands``."""
    layers = xr.Dataset()
    first_band = 0
    for description in descriptions:
        if labels := description.get("labels"):
            layer = bands[..., first_band : first_band + len(labels)].assign_coords(band=labels)
            layer = layer.rename(band=description["axis"])
        else:
            layer = bands[..., first_band]
        first_band += len(labels) if labels else 1
        dtype = np.dtype(description["dtype"])
        layer = layer if dtype.kind == "f" else layer.fillna(get_nodata_value(dtype))
        layers[description["name"]] = layer.astype(dtype).assign_attrs(description["attrs"])
    return layers[sorted(layers, key=lambda name: name != "score")]
