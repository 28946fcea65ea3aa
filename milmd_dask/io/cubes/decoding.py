"""Detect undeclared fill borders, and decode a ``RawCube`` to physical values."""

import sys
import warnings
from dataclasses import replace
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.cubes.axes import insert_band_axis
from milmd_dask.io.cubes.raw_cube import EdgeSample, RawCube
from milmd_dask.numerics.spectral.band_axis import find_misplaced_band_axis, list_candidate_axes
from milmd_dask.numerics.spectral.decoding import (
    Decoder,
    can_hold_fill,
    find_border,
    has_repeated_pixels,
    is_constant_scene,
)
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.dask_internals import mark_pixelwise
from milmd_dask.parallel.execution import compute_arrays, get_active_client
from milmd_dask.parallel.subgraphs import compute_in_thread
from milmd_dask.parallel.task_names import is_content_addressed, wrap_constant
from milmd_dask.types import Bools, Values

BORDER_NOT_CHECKED = "not looked for"

_SAMPLED_VALUES = 2**22  # in the rows sampled at the top and at the bottom; about one block each
_MIN_SAMPLED_ROWS = 8
_AXIS_SAMPLE_SHAPE = (8, 16, 16)
_CORNER_LENGTH = 256  # pixels sampled along the edge from each corner
_CENTRE_LENGTH = 2048  # columns of the middle row; enough to cross a curved flight line


def sample_edges(stored: Array, keep: Array | None = None) -> EdgeSample:
    """Sample the edge and the middle row of an image, or both ends and the middle of any other array.

    A large image is sampled only near its corners, because its sides intersect every block.
    """
    if isinstance(stored, da.Array) and stored.npartitions == 1 and _is_read_locally(stored):
        stored, keep = compute_in_thread([stored, keep])  # slicing the graph would take longer
    edge, interior = _list_sample_windows(stored.shape)
    windows = [*edge, *interior]
    parts = [array[window] for array in (stored, keep) if array is not None for window in windows]
    parts = _load_parts(stored, parts)
    rows = [part.reshape(-1, stored.shape[-1]) for part in parts[: len(windows)]]
    pixels = np.concatenate(rows)
    kept = np.ones(len(pixels), bool) if keep is None else np.concatenate(parts[len(windows) :], axis=None)
    return EdgeSample(pixels, kept, sum(map(len, rows[: len(edge)])))


def _load_parts(stored: Array, parts: list[Any]) -> list[Values]:
    """Compute small ``parts`` of ``stored``, in this thread if this process can read its file."""
    if _is_read_locally(stored):
        return compute_in_thread(parts)
    return list(compute_arrays(*parts, label="Sampling the scene")) if isinstance(stored, da.Array) else parts


def check_band_axis(stored: Array, name: str) -> None:
    """Raise if a sample shows that the bands of an array without axis names are not on its last axis."""
    if not list_candidate_axes(stored.shape):
        return
    steps = (max(1, length // count) for length, count in zip(stored.shape, _AXIS_SAMPLE_SHAPE, strict=True))
    (sample,) = _load_parts(stored, [stored[tuple(slice(step // 2, None, step) for step in steps)]])
    if (axis := find_misplaced_band_axis(stored.shape, sample)) is not None:
        order = ",".join(insert_band_axis(axis))
        raise InputError(
            f"{name} has the shape {stored.shape}, and its bands appear to be on axis {axis}. Open it with "
            f"open_cube and axes={order!r} (--axes {order}), or with axes='y,x,band' if the bands are last."
        )


def _list_sample_windows(shape: tuple[int, ...]) -> tuple[list[Any], list[Any]]:
    """Return the indexers of the edge segments, clockwise, and of the other sampled segments."""

    def slice_ends(start: int, stop: int, length: int) -> list[slice]:
        if stop - start <= 2 * length:
            return [slice(start, stop)]
        return [slice(start, start + length), slice(stop - length, stop)]

    def reverse_slices(parts: list[slice]) -> list[slice]:
        return [slice(part.stop - 1, part.start - 1 if part.start else None, -1) for part in reversed(parts)]

    width = shape[-2]
    span = min(width, _CENTRE_LENGTH)
    middle_row = tuple(length // 2 for length in shape[:-2])
    centre = (*middle_row, slice((width - span) // 2, (width + span) // 2, max(1, span // _CORNER_LENGTH)))
    columns = slice_ends(0, width, _CORNER_LENGTH)
    if len(shape) != 3 or min(shape[:2]) < 3:
        return [], [centre, *((*middle_row, part) for part in columns)]
    row_count = min(_CORNER_LENGTH, max(_MIN_SAMPLED_ROWS, _SAMPLED_VALUES // (width * shape[2])))
    rows = slice_ends(1, shape[0] - 1, row_count)
    edge: list[Any] = [(0, part) for part in columns] + [(part, -1) for part in rows]
    edge += [(-1, part) for part in reverse_slices(columns)] + [(part, 0) for part in reverse_slices(rows)]
    return edge, [centre]


def needs_border_check(cube: RawCube) -> bool:
    """Return whether ``cube`` is a spectral image, not a table, on which border detection has not run."""
    stored = cube.stored
    return cube.border is None and stored.ndim == 3 and min(stored.shape) >= 3 and stored.dtype != bool


def is_costly_to_sample(array: Array) -> bool:
    """Return whether sampling ``array`` would compute a user's graph instead of reading a file or memory."""
    return isinstance(array, da.Array) and not (is_content_addressed(array) or _is_on_cluster(array))


def _is_read_locally(array: Array) -> bool:
    return is_content_addressed(array) and not _is_on_cluster(array)


def _is_on_cluster(array: Array) -> bool:
    return get_active_client() is not None and bool(sys.modules["distributed"].futures_of(array))


def resolve_nodata(cube: RawCube, nodata: float | bool | None, name: str) -> RawCube:
    """Add undeclared no-data to ``cube``: the value ``nodata``, nothing if False, or a border if None."""
    no_border = np.empty((0, cube.stored.shape[-1]))
    if nodata is False:
        return replace(cube, border=no_border, keeps_border=True, rejects_fill=False)
    if nodata is not None:
        if nodata is True or not isinstance(nodata, Real):
            raise InputError(f"nodata must be the stored value that means no data, or False; got {nodata!r}.")
        return replace(
            cube, fills=(*cube.fills, float(nodata)), border=no_border, keeps_border=True, rejects_fill=False
        )
    if not needs_border_check(cube):
        return replace(cube, border=no_border) if cube.border is None else cube
    cube = replace(cube, rejects_fill=can_hold_fill(cube.stored.dtype))
    sample = sample_edges(cube.stored, cube.keep)
    edge = sample.pixels[: sample.edge_count]
    if not has_repeated_pixels(edge):
        return replace(cube, border=no_border, edge_sample=sample)
    is_valid = cube.decoder.is_valid(edge) & sample.keep[: sample.edge_count, None]
    border = find_border(edge, is_valid, min(cube.stored.shape[:2]))
    if len(border) and is_constant_scene(border[0], sample.pixels):
        border = border[:0]
    cube = replace(cube, border=border.astype(np.float64), edge_sample=sample)
    if (description := describe_border(cube)) != "none":
        warnings.warn(
            f"{name} has an undeclared border, so pixels that hold {description} are masked as no-data. "
            "To keep them, open it with nodata=False (--nodata none).",
            DataWarning,
            stacklevel=4,
        )
    return cube


def describe_border(cube: RawCube) -> str:
    """Format the detected border spectra, such as "0 in every band", or return "none"."""

    def format_spectrum(spectrum: Values) -> str:
        values = spectrum[cube.bands.good_band & ~np.isnan(spectrum)]
        if len(set(values)) == 1:
            return f"{values[0]:g} in every band"
        return f"the spectrum {', '.join(f'{value:g}' for value in values[:3])}, ..."

    if cube.keeps_border:
        return BORDER_NOT_CHECKED
    return " or ".join(map(format_spectrum, () if cube.border is None else cube.border)) or "none"


def decode_cube(cube: RawCube) -> Array:
    """Return physical values as floats with NaN for no-data. The result is lazy if ``cube.stored`` is."""
    decoder = cube.decoder
    if not isinstance(cube.stored, da.Array):
        return _decode_block(decoder, cube.stored, cube.keep)
    if _is_decoded(decoder, cube.stored, cube.keep) and not cube.rejects_fill:
        return cube.stored
    return decode_blocks(wrap_constant(decoder), cube.stored, cube.keep, decoder.scale.dtype)


def check_physical_cube(cube: RawCube) -> Array:
    """Return the values of a cube that needs no decoding, checked for undeclared fill. Dask's stay lazy."""
    if cube.rejects_fill and isinstance(cube.stored, da.Array):
        return decode_cube(cube)
    if cube.rejects_fill:
        cube.decoder.check_fill(cube.stored)
    return cube.stored  # type: ignore[no-any-return]


def decode_blocks(
    decoder: Delayed, stored: da.Array, keep: da.Array | None, dtype: np.dtype[Any]
) -> da.Array:
    """Decode ``stored`` lazily. If the delayed ``decoder`` evaluates to None, blocks pass unchanged."""
    axes = tuple(range(stored.ndim))
    values: da.Array = da.blockwise(
        _decode_block,
        axes,
        *(decoder, None, stored, axes, keep, None if keep is None else axes[:-1]),
        meta=np.empty((0,) * stored.ndim, dtype),
        token="decode",
    )
    return mark_pixelwise(values) if values.ndim == 3 else values


def _decode_block(decoder: Decoder | None, stored: Values, keep: Bools | None) -> Values:
    if decoder is None:
        return stored
    if not _is_decoded(decoder, stored, keep):
        return decoder(stored, keep)
    decoder.check_fill(stored)
    return stored


def _is_decoded(decoder: Decoder, stored: Array, keep: Array | None) -> bool:
    return keep is None and decoder.is_identity and stored.dtype == decoder.scale.dtype
