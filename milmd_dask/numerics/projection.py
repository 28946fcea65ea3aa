"""Decode and centre pixels, project them on filters, and compute their whitened norms, in one pass.

BLAS would need a decoded copy of the pixels, and would store every whitened value. Here one vector of pixels
at a time is decoded into the L1 cache, and its products stay in registers. A pixel's result does not depend
on its position, and so not on the chunks.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from milmd_dask.numerics.jit import compile_strict_kernel
from milmd_dask.numerics.spectral.stored_rows import Rows, StoredRows
from milmd_dask.numerics.vector_code import (
    VECTOR_BYTES,
    VectorArray,
    allocate_aligned,
    define_intrinsic,
    make_index,
    multiply_add,
)
from milmd_dask.types import Floats, Ints, Values

# The accumulators of one block of filters and one vector of pixels fill most of the registers.
_BLOCK_FILTERS = 6
_PREFETCH_VECTORS = 2
# The largest on seven real scenes, rounded up. Whitening amplifies it, and more bands average it out.
_FLOAT32_ERROR = 5e-7


def project_rows(
    rows: Rows, bands: Ints, mean: Floats, filters: Floats, root: Floats
) -> tuple[Floats, Floats]:
    """Return ``filters @ x`` as (filter, row) and ``|root @ x|^2`` as (row,), for x = ``row[bands] - mean``.

    ``root`` is upper triangular, of shape (rank, band). The arithmetic is in float64, unless ``root`` is a
    result of ``to_difference_filters``.
    """
    dtype = root.dtype
    if dtype == np.float32:
        mean = -np.diff(mean, append=0)
        filters = to_difference_filters(filters)
    split_mean = np.array([mean, mean - mean.astype(dtype)], dtype)  # the second row is the rounding error
    source = rows if isinstance(rows, StoredRows) else StoredRows.from_physical(rows)
    lane_count = VECTOR_BYTES // dtype.itemsize
    padded = np.empty((len(filters) + 1, len(rows) + lane_count), dtype)  # whole vectors are stored
    weights = np.ascontiguousarray(filters, dtype), np.ascontiguousarray(root)
    tile = allocate_aligned((len(bands), lane_count), dtype)
    _project_lines(
        source.lines, bands, source.scale, source.offset, source.nodata, split_mean, *weights, tile, padded
    )
    products = padded[:, : len(rows)]
    if source.is_masked is not None:
        products[:, source.is_masked.ravel()] = np.nan
    return products[:-1], products[-1]


def to_difference_filters(filters: Floats) -> Floats:
    """Return the float32 filters that give the same products from the differences of adjacent bands.

    These differences are small in a spectrum, and so cause little cancellation.
    """
    return filters.cumsum(axis=1).astype(np.float32)


def estimate_float32_error(root: Floats, covariance: Floats) -> float:
    """Return the maximum error of a cosine in ``project_rows``' float32, for rows of this ``covariance``."""
    differences = np.diff(np.diff(covariance, axis=0, append=0), axis=1, append=0)
    amplification = np.linalg.norm(root.cumsum(axis=1) * np.sqrt(np.abs(differences.diagonal())))
    return float(_FLOAT32_ERROR * amplification / len(covariance) ** 0.75)


@compile_strict_kernel
def _project_lines(
    lines: Values,
    bands: Ints,
    scale: Floats,
    offset: Floats,
    nodata: Floats,
    mean: Floats,
    filters: Floats,
    root: Floats,
    tile: Floats,
    out: Floats,
) -> None:
    """Fill ``out``, whose last row is the squared norm, from ``lines`` of shape (line, pixel, band)."""
    line_count, width, _ = lines.shape
    for line in range(line_count):
        for pixel in range(0, width, tile.shape[1]):
            _load_tile(tile, lines, bands, scale, offset, nodata, mean, line, pixel)
            _multiply_tile(tile, filters, root, out, line * width + pixel)


@define_intrinsic
def _load_tile(
    builder: Any,
    tile: VectorArray,
    lines: VectorArray,
    bands: VectorArray,
    scale: VectorArray,
    offset: VectorArray,
    nodata: VectorArray,
    mean: VectorArray,
    line: Any,
    pixel: Any,
) -> None:
    """Decode and centre the pixels of ``line`` from ``pixel``. Lanes past its end repeat its last pixel."""
    last_pixel = builder.sub(lines.shape[1], make_index(1))
    pixels = [builder.add(pixel, make_index(lane)) for lane in range(tile.lane_count)]
    is_contiguous = builder.and_(
        builder.icmp_signed("<=", pixels[-1], last_pixel),
        builder.icmp_signed("==", builder.extract_value(lines.struct.strides, 1), lines.struct.itemsize),
    )
    pixels = [builder.select(builder.icmp_signed("<", i, last_pixel), i, last_pixel) for i in pixels]
    later_pixel = builder.add(pixel, make_index(_PREFETCH_VECTORS * tile.lane_count))
    stored = cgutils.alloca_once(builder, lines.vector_type)
    next_values = cgutils.alloca_once_value(builder, tile.make_constant(0))
    with cgutils.for_range(builder, bands.shape[0]) as loop:
        index = builder.sub(builder.sub(bands.shape[0], make_index(1)), loop.index)
        band = bands.get_item(index)
        # One lane for each band reaches every cache line of a later vector, in any interleave.
        lines.prefetch(line, builder.add(later_pixel, builder.urem(index, make_index(tile.lane_count))), band)
        with builder.if_else(is_contiguous) as (contiguous, strided):
            with contiguous:
                builder.store(lines.load(line, pixel, band), stored)
            with strided:
                builder.store(lines.gather([(line, i, band) for i in pixels]), stored)
        values = _decode_vector(
            builder, scale.convert(builder.load(stored), lines), band, scale, offset, nodata
        )
        values = tile.convert(values, scale)
        centred = builder.fsub(values, builder.load(next_values))
        if tile.kind.dtype == types.float32:
            builder.store(values, next_values)
        for part in range(2):
            centred = builder.fsub(centred, mean.broadcast(part, index))
        tile.store(centred, index, 0)


def _decode_vector(
    builder: Any, stored: Any, band: Any, scale: VectorArray, offset: VectorArray, nodata: VectorArray
) -> Any:
    """Return the physical values of ``stored``. The arrays are those of ``StoredRows``."""
    values = cgutils.alloca_once_value(builder, stored)
    with builder.if_then(cgutils.is_not_null(builder, scale.shape[0])):
        # Not fused, so that it rounds as ``Decoder`` does.
        scaled = builder.fmul(stored, scale.broadcast(band))
        builder.store(builder.fadd(scaled, offset.broadcast(band)), values)
    with cgutils.for_range(builder, nodata.shape[0]) as loop:
        is_nodata = builder.and_(
            builder.fcmp_ordered(">=", stored, nodata.broadcast(loop.index, 0)),
            builder.fcmp_ordered("<=", stored, nodata.broadcast(loop.index, 1)),
        )
        builder.store(builder.select(is_nodata, scale.make_constant(np.nan), builder.load(values)), values)
    return builder.load(values)


@define_intrinsic
def _multiply_tile(
    builder: Any, tile: VectorArray, filters: VectorArray, root: VectorArray, out: VectorArray, column: Any
) -> None:
    """Store the products of ``filters`` and ``tile``, then the squared norm of those of ``root``."""
    for row, products in _iter_products(builder, filters, tile, is_triangular=False):
        out.store(products, row, column)
    squares = cgutils.alloca_once_value(builder, tile.make_constant(0))
    for _, products in _iter_products(builder, root, tile, is_triangular=True):
        builder.store(multiply_add(builder, products, products, builder.load(squares)), squares)
    out.store(builder.load(squares), filters.shape[0], column)


def _iter_products(
    builder: Any, matrix: VectorArray, tile: VectorArray, is_triangular: bool
) -> Iterator[tuple[Any, Any]]:
    """Emit a loop over the rows of ``matrix``. Its body gets each index and product with ``tile``."""
    row_count, band_count = matrix.shape
    with cgutils.for_range_slice(builder, make_index(0), row_count, make_index(_BLOCK_FILTERS)) as (first, _):
        # An incomplete block repeats its first row, and discards those products.
        rows = [builder.add(first, make_index(offset)) for offset in range(_BLOCK_FILTERS)]
        in_range = [builder.icmp_signed("<", row, row_count) for row in rows]
        rows = [builder.select(*pair, first) for pair in zip(in_range, rows, strict=True)]
        totals = [cgutils.alloca_once_value(builder, tile.make_constant(0)) for _ in rows]
        with cgutils.for_range(builder, band_count, first if is_triangular else None) as loop:
            values = tile.load(loop.index, 0)
            for row, total in zip(rows, totals, strict=True):
                weights = matrix.broadcast(row, loop.index)
                builder.store(multiply_add(builder, values, weights, builder.load(total)), total)
        for row, total, is_used in zip(rows, totals, in_range, strict=True):
            with builder.if_then(is_used, likely=True):
                yield row, builder.load(total)
