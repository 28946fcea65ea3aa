"""Conversion of user input to ``Pixels``, matching of their bands, and results in the input's type."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from milmd_dask.data.frames import FrameFeatures, extract_frame_features, is_frame
from milmd_dask.errors import InputError
from milmd_dask.io.cubes.arrays import as_array, is_data_array, is_path, parse_array, to_numeric_array
from milmd_dask.io.cubes.decoding import (
    check_band_axis,
    check_physical_cube,
    decode_blocks,
    decode_cube,
    is_costly_to_sample,
    needs_border_check,
    resolve_nodata,
    sample_edges,
)
from milmd_dask.io.cubes.raw_cube import RawCube
from milmd_dask.io.geo.grid import Grid, get_grid, get_spatial_dims
from milmd_dask.io.maps.attributes import to_netcdf_attrs
from milmd_dask.io.maps.schema import MATERIAL_DIM
from milmd_dask.numerics.spectral.decoding import Decoder, get_decoded_dtype
from milmd_dask.numerics.spectral.wavelengths import match_wavelengths
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.execution import compute_arrays, run_inline
from milmd_dask.parallel.progress import progress
from milmd_dask.parallel.task_names import make_unique_name, wrap_constant
from milmd_dask.types import Bools, Floats, Ints, Values

_SAMPLE_SIZE = 256  # pixels


def to_numpy(value: Any) -> Values:
    """Load a small array of any supported type as NumPy."""
    array = as_array(value)
    return array if isinstance(array, np.ndarray) else np.asarray(compute_arrays(array, label="Reading")[0])


def to_finite_matrix(value: Any, name: str) -> Floats:
    """Load a small array as a C-contiguous float64 matrix. Raise unless it is 2-D, non-empty and finite."""
    matrix = to_numeric_array(to_numpy(value), name)
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"{name} must be a non-empty two-dimensional array; got shape {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise InputError(f"{name} holds NaN or infinity. Remove or replace those values.")
    return np.ascontiguousarray(matrix, np.float64)


def factorize_values(values: Values, name: str) -> tuple[Values, Ints]:
    """Return the sorted unique values and each value's index among them, using little memory."""
    import pandas as pd

    if values.dtype.kind in "iuf":
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
    codes, uniques = pd.factorize(values, sort=True)
    if (codes < 0).any():
        raise InputError(f"Instance {np.argmin(codes)} has no {name}.")
    return np.array(uniques.tolist()), codes.astype(np.int32)


@dataclass(frozen=True)
class Pixels:
    """Spectra or feature rows of shape (..., band) in physical values, with their metadata."""

    data: Array  # NaN for no-data; a Dask array has one chunk along the band axis
    wavelengths: Floats | None = None  # nanometres
    columns: Values | None = None  # feature or band names
    source_array: Any = None  # the input if it is a DataArray, with its band axis last
    frame: FrameFeatures | None = None  # the input if it is a data frame
    band_widths: Floats | None = None  # full widths at half maximum, in nanometres
    declared_good_bands: Bools | None = None
    raw_cube: RawCube | None = None  # the stored values that decode to ``data``
    deferred_cube: RawCube | None = None  # replaces ``raw_cube`` if border detection runs at compute time

    @property
    def n_bands(self) -> int:
        return int(self.data.shape[-1])

    @property
    def good_bands(self) -> Bools:
        """False for the bands that the source declares bad."""
        return np.ones(self.n_bands, bool) if self.declared_good_bands is None else self.declared_good_bands

    @property
    def stored_image(self) -> RawCube | None:
        """The stored image that computing ``data`` would read and decode. None once ``data`` is persisted."""
        stored = self.raw_cube.stored if self.raw_cube else None
        if not (isinstance(self.data, da.Array) and isinstance(stored, da.Array)) or stored.ndim != 3:
            return None
        return self.raw_cube if self.data is not stored and stored.name in self.data.dask.layers else None

    @property
    def row_names(self) -> list[str] | None:
        """The labels along the first axis of a DataArray with at most two dimensions."""
        array = self.source_array
        if array is None or self.data.ndim > 2:
            return None
        dim = array.dims[0] if self.data.ndim == 2 else "spectrum"
        return list(map(str, np.atleast_1d(array[dim]))) if dim in array.coords else None

    @property
    def grid(self) -> Grid:
        """The spatial grid of a cube."""
        return Grid(self.data.shape[:2]) if self.source_array is None else get_grid(self.source_array)

    @property
    def source(self) -> str | None:
        """The path of the source file."""
        return None if self.source_array is None else self.source_array.encoding.get("source")

    def wrap_result(self, result: Array, name: str, last_axis: str | None = None) -> Any:
        """Return ``result`` of shape (...) or (..., last_axis) in the input's array type."""
        if self.frame is not None:
            return self.frame.wrap_result(result, name, last_axis)
        if self.source_array is None:
            return result
        import xarray as xr

        *dims, band_dim = self.source_array.dims
        coords = {key: coord for key, coord in self.source_array.coords.items() if band_dim not in coord.dims}
        array = xr.DataArray(result, coords, [*dims, last_axis] if last_axis else dims, name)
        if self.source:
            array.encoding["source"] = self.source
        return array

    def build_dataset(
        self, layers: dict[str, Array], names: dict[str, list[str]], attrs: dict[str, Any]
    ) -> Any:
        """Return ``layers`` of shape (...) or (..., material) as a Dataset. ``names`` labels their codes."""
        import xarray as xr

        arrays: Any = self.frame and self.frame.to_data_arrays(layers)
        if not arrays:  # only the score carries coordinates, which avoids aligning all layers
            if self.source_array is None:
                score = xr.DataArray(layers["score"], dims=("y", "x") if self.data.ndim == 3 else None)
            else:
                score = self.wrap_result(layers["score"], "score")
            dims = (*score.dims, MATERIAL_DIM)
            arrays = {
                name: score
                if name == "score"
                else xr.Variable(dims[: layer.ndim], layer, encoding=score.encoding)
                for name, layer in layers.items()
            }
        for name, code_names in names.items():
            arrays[name].attrs["names"] = code_names
        dataset = xr.Dataset(arrays, attrs=to_netcdf_attrs(attrs))
        dataset.encoding.update(arrays["score"].encoding)
        return dataset


def as_pixels(value: Any, name: str = "X", model: Any = None) -> Pixels:
    """Convert an array or data frame of shape (..., band), or the path of a cube.

    A DataArray may have its band axis anywhere. If the scoring ``model`` is passed, it selects a frame's
    columns, and no part of a user's Dask graph is computed.
    """
    if isinstance(value, Pixels):
        return value
    if is_frame(value):
        frame = extract_frame_features(
            value, getattr(model, "feature_names_in_", None), for_scoring=model is not None
        )
        return Pixels(frame.data, frame.wavelengths, frame.columns, frame=frame)
    if is_path(value):
        from milmd_dask.io.cubes.open import open_cube

        value = open_cube(value)
    parsed = parse_array(value, name)
    cube, source_array, origin = parsed
    if model is None and parsed.has_assumed_axes:  # a model checks the number of bands instead
        check_band_axis(cube.stored, name)
    bands = cube.bands
    columns = None if bands.names is None else bands.names.astype(object)
    pixels = Pixels(cube.stored, bands.wavelength, columns, source_array, None, bands.fwhm, bands.good_band)
    if model is not None and needs_border_check(cube) and is_costly_to_sample(cube.stored):
        return defer_inspection(replace(pixels, deferred_cube=cube), None)[0]
    cube = resolve_nodata(cube, None, name)
    # Estimators skip bad bands and accept integers, so neither requires a decoded copy.
    if cube.is_physical:
        return replace(pixels, data=check_physical_cube(cube), raw_cube=origin or cube)
    return replace(pixels, data=decode_cube(cube), raw_cube=cube)


def as_cube(cube: Any, name: str = "The cube") -> Pixels:
    """Convert a path or any array to pixels with the axis order (y, x, band)."""
    pixels = as_pixels(cube, name)
    if pixels.data.ndim != 3 or not pixels.data.size:
        raise InputError(f"A cube must have rows, columns and bands; got shape {pixels.data.shape}.")
    array = pixels.source_array
    if array is None or array.dims[:2] == (dims := get_spatial_dims(array)):
        return pixels
    data = pixels.data.transpose(1, 0, 2)
    return replace(
        pixels, data=data, source_array=array.transpose(*dims, ...), raw_cube=None, deferred_cube=None
    )


def as_image(image: Any) -> tuple[Array, Grid]:
    """Return ``image`` as an array of shape (y, x, ...), and its grid."""
    if is_data_array(image):
        return as_array(image.transpose(*get_spatial_dims(image), ...)), get_grid(image)
    array = as_array(image)
    return array, Grid((array.shape[0], array.shape[1]))


def match_band_indices(reference: Pixels, other: Pixels, used: Bools | None = None) -> Ints:
    """Return the index in ``other`` of each ``used`` reference band: by wavelength, name or position."""
    used = np.ones(reference.n_bands, bool) if used is None else used
    if reference.wavelengths is not None and other.wavelengths is not None:
        return match_wavelengths(reference.wavelengths[used], other.wavelengths)
    if reference.columns is not None and other.columns is not None:
        indices = {name: index for index, name in enumerate(other.columns)}
        if missing := [name for name in reference.columns[used] if name not in indices]:
            raise InputError(f"The data lack {len(missing)} of the features needed, such as {missing[0]!r}.")
        if len(indices) == other.n_bands:
            return np.array([indices[name] for name in reference.columns[used]])
    if other.n_bands != reference.n_bands:
        raise InputError(
            f"There are different numbers of bands: {other.n_bands} bands against {reference.n_bands}, "
            "and no wavelengths or names on both sides to match them by. The bands must be on the last axis."
        )
    return np.flatnonzero(used)


def sample_pixel_rows(pixels: Pixels, bands: Ints) -> Values:
    """Return a small sample (pixel, band) from the edge and middle. An opened file is not read again."""
    cube = pixels.raw_cube
    if cube is not None and (sample := cube.edge_sample):
        step = 1 + len(sample.pixels) // _SAMPLE_SIZE
        rows = decode_cube(replace(cube, stored=sample.pixels[::step].copy(), keep=None))[sample.keep[::step]]
    else:
        rows = sample_edges(pixels.data).pixels
        rows = rows[:: 1 + len(rows) // _SAMPLE_SIZE]
    return np.asarray(rows[:, bands])


def defer_inspection(pixels: Pixels, inspect: Callable[[Pixels], Any] | None) -> tuple[Pixels, Delayed]:
    """Make every block depend on one task that detects the border and computes ``inspect(pixels)``.

    That task reads its own copy of the blocks that it needs, so no block waits in memory for it.
    """
    cube = pixels.deferred_cube
    stored: Any = cube.stored if cube else pixels.data
    run = partial(_inspect_scene, cube, None if cube else stored, inspect)
    decoder, result = dask.delayed(call, nout=2)(
        wrap_constant(run, by_content=False), dask_key_name=make_unique_name("check-scene")
    )
    dtype = get_decoded_dtype(stored.dtype) if cube else stored.dtype
    return replace(pixels, data=decode_blocks(decoder, stored, None, dtype), raw_cube=None), result


def _inspect_scene(
    cube: RawCube | None, data: Any, inspect: Callable[[Pixels], Any] | None
) -> tuple[Decoder | None, Any]:
    with run_inline(), progress(False):
        cube = cube and resolve_nodata(cube, None, "The scene")
        result = inspect and inspect(Pixels(decode_cube(cube) if cube else data, raw_cube=cube))
    return cube.decoder if cube else None, result
