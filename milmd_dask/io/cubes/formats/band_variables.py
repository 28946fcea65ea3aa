"""NetCDF, HDF5, Zarr and Datasets with one variable per band, as GDAL, SNAP and ACOLITE write them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import InputError
from milmd_dask.io.cubes.axes import FileVariable
from milmd_dask.io.cubes.cf import NETCDF_FILLS, parse_cf_attributes, select_keys
from milmd_dask.io.cubes.formats.named_arrays import read_cf_cube
from milmd_dask.io.cubes.raw_cube import (
    BandMetadata,
    RawCube,
    ReadOptions,
    concatenate_band_metadata,
    merge_band_metadata,
    parse_band_metadata,
)
from milmd_dask.io.files.paths import make_natural_sort_key
from milmd_dask.io.files.windows import ReadWindows
from milmd_dask.io.geo.attributes import select_georeference
from milmd_dask.numerics.spectral.decoding import Decoder, get_decoded_dtype
from milmd_dask.numerics.spectral.wavelengths import extract_wavelengths
from milmd_dask.parallel.blocks import Window
from milmd_dask.types import Values

_GDAL_LAYER_NAME = re.compile(r"Band(\d+)")


@dataclass(frozen=True)
class _BandStack:
    """Arrays of shape (y, x), after any axes of length one, read as one array of shape (band, y, x)."""

    location: str
    names: tuple[str, ...]
    sources: tuple[Any, ...]
    read_windows: ReadWindows | None
    leading_axis_count: int
    stored_dtypes: tuple[np.dtype[Any], ...]  # per band; unsigned where ``_Unsigned`` declares it
    nodata_decoders: tuple[Decoder, ...]  # per band, if their no-data differs; it then becomes NaN
    bottom_up: bool
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, window: Window) -> Values:
        bands, rows, columns = window
        if self.bottom_up:
            top, bottom, _ = rows.indices(self.shape[1])
            rows = slice(self.shape[1] - bottom, self.shape[1] - top)
        layer_window = (*[slice(0, 1)] * self.leading_axis_count, rows, columns)
        if self.read_windows:
            layers = self.read_windows(self.location, self.names[bands], layer_window)
        else:
            layers = [source[layer_window] for source in self.sources[bands]]
        layers = [*map(np.asarray, layers, self.stored_dtypes[bands], strict=True)]
        block = np.stack([layer.reshape(layer.shape[-2:]) for layer in layers], dtype=self.dtype)
        for band, decoder in zip(block, self.nodata_decoders[bands], strict=False):
            band[~decoder.is_valid(band)] = np.nan
        return block[:, ::-1] if self.bottom_up else block


def read_named_arrays(
    variables: Sequence[FileVariable], options: ReadOptions, read_windows: ReadWindows | None = None
) -> RawCube:
    """Open the image among ``variables``: one array, or one array per band."""
    layers = _find_band_variables(variables, options)
    if not layers:
        return _read_single_array(variables, options)
    metadata = [parse_layer_attributes(layer) for layer in layers]
    layer_names = {layer.name for layer in layers}
    others = [variable for variable in variables if variable.name not in layer_names]
    image = _stack_layers(options.location, layers, metadata, others, read_windows)
    axes = options.axes or (None if image.dims else "band,y,x")
    cube = read_cf_cube([image, *others], replace(options, variable=image.name, axes=axes))
    names = [layer.name.rpartition("/")[2] for layer in layers]
    bands = concatenate_band_metadata(options.location, [layer.bands for layer in metadata], names)
    if all(map(_GDAL_LAYER_NAME.fullmatch, names)):
        numbers = [int(name.removeprefix("Band")) for name in names]
        bands = merge_band_metadata(_parse_name_attributes(options.location, layers[0].attrs, numbers), bands)
    return replace(cube, bands=bands)


def _find_band_variables(variables: Sequence[FileVariable], options: ReadOptions) -> list[FileVariable]:
    images = [v for v in variables if v.ndim > 1 and v.source.dtype.kind in "biuf" and not v.is_geolocation]
    images.sort(key=lambda image: make_natural_sort_key(image.name))
    gdal_layers = [image for image in images if _GDAL_LAYER_NAME.fullmatch(image.name) and image.ndim == 2]
    if gdal_layers := [v for v in gdal_layers if (options.variable or v.name).lower() == v.name.lower()]:
        return gdal_layers
    if options.ndim == 2 or (options.variable is None and any(image.ndim > 2 for image in images)):
        return []
    layers = select_band_layers([v for v in images if v.ndim == 2 and min(v.shape[-2:]) > 1], options)
    # Without dimension names, only numbered names show that the arrays belong together.
    return layers if all(layer.dims or re.search(r"\d", layer.base_name) for layer in layers) else []


def select_band_layers(layers: Sequence[FileVariable], options: ReadOptions) -> list[FileVariable]:
    """Return the bands among ``layers``, or [] if they are not the bands of one cube.

    ``options.variable`` may name a series by its prefix, such as "rhot" for ``rhot_443`` and ``rhot_560``.
    By default the bands are the layers that have wavelengths, or else all layers.
    """
    series = defaultdict(list)
    for layer in layers:
        series[re.sub(r"[\W_]*\d[^/]*$", "", layer.name)].append(layer)
    if options.variable is None:
        selected = _select_spectral_layers(series, options.location) or list(layers)
    else:
        name = options.variable.strip("/_").lower()
        selected = [v for key in series if f"/{key.lower()}".endswith(f"/{name}") for v in series[key]]
    grids = {(layer.shape, layer.dims) if layer.dims else tuple(sorted(layer.shape)) for layer in selected}
    return selected if len(selected) > 1 and len(grids) == 1 else []


def parse_layer_attributes(layer: FileVariable) -> RawCube:
    """Return the metadata in the attributes of ``layer``, as an empty cube of one band."""
    return parse_cf_attributes(layer.name, np.empty((0, 0, 1), layer.source.dtype), layer.attrs, [], None)


def _select_spectral_layers(series: dict[str, list[FileVariable]], location: str) -> list[FileVariable]:
    """Return the layers with a wavelength in their attributes or names. Raise if wavelengths repeat."""
    wavelengths: dict[str, float] = {}
    for layers in series.values():
        from_names = extract_wavelengths([layer.base_name for layer in layers])
        for index, layer in enumerate(layers):
            if (declared := parse_layer_attributes(layer).bands.wavelength) is not None:
                wavelengths[layer.name] = declared[0]
            elif from_names is not None:
                wavelengths[layer.name] = from_names[index]
    prefixes = [key for key in series if len(series[key]) > 1 and series[key][0].name in wavelengths]
    if len(prefixes) > 1 and len(set(wavelengths.values())) < len(wavelengths):
        raise InputError(
            f"{location} holds several series of bands. "
            f"Set --variable (variable=) to one of: {format_names(prefixes)}."
        )
    return [layer for layers in series.values() for layer in layers if layer.name in wavelengths]


def _read_single_array(variables: Sequence[FileVariable], options: ReadOptions) -> RawCube:
    cube = read_cf_cube(variables, options)
    # Newer versions of GDAL put all bands in one Zarr array.
    image = next((v for v in variables if "Band" in v.dims and "Band_1" in v.attrs), None)
    if image is None:
        return cube
    bands = _parse_name_attributes(options.location, image.attrs, range(1, cube.stored.shape[2] + 1))
    return replace(cube, bands=merge_band_metadata(bands, cube.bands))


def _stack_layers(
    location: str,
    layers: Sequence[FileVariable],
    metadata: Sequence[RawCube],
    others: Sequence[FileVariable],
    read_windows: ReadWindows | None,
) -> FileVariable:
    """Return one variable with the grid of ``layers``, and with their no-data if they share it."""
    first = layers[0]
    attributes = select_georeference(first.attrs)
    attributes |= select_keys(first.attrs, "grid_mapping", "flag_values", "flag_meanings")
    stored_dtypes = tuple(layer.stored.dtype for layer in metadata)
    dtype = np.result_type(*stored_dtypes)
    decoders = []
    if len({repr((layer.fills, layer.valid_range, layer.stored.dtype)) for layer in metadata}) == 1:
        attributes |= {"missing_value": metadata[0].fills, "valid_range": metadata[0].valid_range}
        attributes |= select_keys(first.attrs, "_FillValue")
    else:
        dtype = get_decoded_dtype(dtype)
        for layer in metadata:
            default_fill = NETCDF_FILLS.get(layer.stored.dtype.str[1:]) if read_windows else None
            fills = layer.fills or tuple(filter(None, [default_fill]))
            decoders.append(Decoder.from_metadata(dtype, np.ones(1), np.zeros(1), fills, layer.valid_range))
    # GDAL writes NetCDF rows bottom-up, which a file without coordinates does not record.
    is_netcdf = str(first.attrs.get("long_name")).startswith("GDAL Band")
    bottom_up = is_netcdf and not any(other.name in first.dims for other in others)
    stack = _BandStack(
        location,
        tuple(layer.name for layer in layers),
        () if read_windows else tuple(layer.source for layer in layers),
        read_windows,
        len(first.shape) - 2,
        stored_dtypes,
        tuple(decoders),
        bottom_up,
        (len(layers), *first.shape[-2:]),
        dtype,
    )
    dims = first.dims and ("band", *first.dims[-2:])
    chunks = first.chunks and (1, *first.chunks[-2:])
    return FileVariable(f"{first.name}-{layers[-1].base_name}", stack, dims, attributes, chunks)


def _parse_name_attributes(
    location: str, attributes: Mapping[str, Any], numbers: Sequence[int]
) -> BandMetadata:
    """Return the metadata in the ENVI band names that GDAL copies to ``Band_1``, ``Band_2``, ..."""
    return parse_band_metadata(location, len(numbers), names=[attributes.get(f"Band_{n}") for n in numbers])
