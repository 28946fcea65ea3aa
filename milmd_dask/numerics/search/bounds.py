"""Lower bounds on the negative term, ``f(S) = sum_n max_{k in S} A[k, n]``, from A rounded down to uint8.

``A`` has a row per candidate and a column per negative pixel. The bounds are additive over blocks of pixels.

Every sum in the kernels is a sum of absolute differences (SAD), which one instruction computes for 32 bytes.
Callers allocate the scratch arrays, because array allocation is slow to compile.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from milmd_dask.numerics.jit import compile_kernel
from milmd_dask.numerics.search.objective import TIE_TOLERANCE
from milmd_dask.numerics.search.state import Branch
from milmd_dask.numerics.vector_code import allocate_aligned
from milmd_dask.types import Floats, Ints, Values

_LANES = 32  # bytes per vector
_BLOCK_ROWS = 3  # the SADs of _BLOCK_ROWS x _BLOCK_ROWS row pairs and their operands fit in 16 registers
_PANEL_ROWS = 2 * _BLOCK_ROWS  # stay in the L1 cache while all later rows are compared with them
_TILE_WIDTH = 2048  # columns
_WIDTH_MULTIPLE = 256  # bytes per iteration of the unrolled kernel loops
_COLUMN_RANGE = 1.25  # the range of one uint8 column, relative to the mean range of a pixel's responses
_ZONE_SAMPLE_SIZE = 96  # candidates from which the zone edges are estimated
_ZONE_SAMPLE_EXPONENT = 8  # of the sample's ranks, to favor the top-ranked candidates
_MAX_ZONES = 12  # a slab in a further zone would span over a third of the uint8 range
_REQUANTIZE_RATIO = 4  # a branch whose magnitudes are this many times below the maximum is requantized


@dataclass(frozen=True)
class PairBounds:
    """The bound ``f(prefix + S) >= constant + sum_k singles[k] - sum_{k<l} overlaps[k, l]``, for free S.

    The maximum is the integral over levels of the indicator that at least one member exceeds the level. If c
    members do, the indicator is at least ``2c / (m + 1) - c (c - 1) / (m (m + 1))`` for any integer m, with
    equality at c = m and c = m + 1 (Dawson and Sankoff, 1967). Up to the prefix's maximum it is 1.

    Above that, each pixel's levels are divided into zones, where m approximates the expected c. A slab is
    m (m + 1) / 2 consecutive levels. It contributes m per member above it, minus 1 per pair of such members.

    This is tight for diverse candidates. Similar candidates mostly exceed a level all together or not at all.
    For them, m is ``len(S) - 1`` at every level, which gives the mean of f over the pairs in S.
    """

    constant: float
    singles: Floats  # (free,)
    overlaps: Floats  # (free, free) undefined for the pairs that the branch has pruned

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.constant + other.constant, self.singles + other.singles, self.overlaps + other.overlaps
        )


@dataclass(frozen=True)
class QuantizedTable:
    """A as uint8 levels, such that ``f(S) >= offset + step * sum_column max_{k in S} levels[k, column]``.

    The error is below one step per pixel. A pixel whose responses span over 255 steps has several columns.
    """

    levels: Values  # (tile, candidate, column)
    step: float
    offset: float

    @classmethod
    def from_table(cls, table: Floats, branch: Branch | None = None) -> Self:
        """Quantize a (candidate, pixel) table. With ``branch``, the result is valid for that branch only."""
        candidates = range(len(table)) if branch is None else branch.free
        responses = table if branch is None else table[branch.free]
        minima = responses.min(axis=0)
        if branch is not None:
            minima = np.maximum(minima, table[branch.prefix].max(axis=0, initial=-np.inf))
        spans = np.maximum(responses.max(axis=0) - minima, 0)
        step = _COLUMN_RANGE * float(spans.sum()) / (255 * max(1, len(spans)))
        if not 1e-300 < step < np.inf:
            step = 1.0
            spans = np.zeros_like(spans)
        column_counts = np.ceil(spans / (255 * step)).astype(np.intp)
        pixels = np.repeat(np.arange(len(spans)), column_counts)  # of each column
        first_columns = column_counts.cumsum() - column_counts
        origins = minima[pixels] + 255 * step * (np.arange(len(pixels)) - first_columns[pixels])

        n_tiles = max(1, math.ceil(len(pixels) / _TILE_WIDTH))
        width = _WIDTH_MULTIPLE * max(1, math.ceil(len(pixels) / (_WIDTH_MULTIPLE * n_tiles)))
        levels = allocate_aligned((n_tiles, len(table), width), np.uint8)
        padded = np.zeros(n_tiles * width)
        for k in candidates:
            np.clip((table[k].take(pixels) - origins) * (1 / step), 0, 255, out=padded[: len(pixels)])
            levels[:, k] = padded.reshape(n_tiles, width)
        return cls(levels, step, float(minima.sum() - TIE_TOLERANCE * (np.abs(minima) + spans).sum()))

    def compute_lower_bounds(self, combinations: Ints) -> Floats:
        """Return a lower bound on f for each combination."""
        sums = np.zeros(len(combinations), np.int64)
        maxima = allocate_aligned((combinations.shape[1] + 1, self.levels.shape[2]), np.uint8)
        _sum_max_levels(self.levels, combinations, maxima, sums)
        return self.offset + self.step * sums

    def compute_pair_bounds(self, branch: Branch, n_targets: int, are_similar: bool) -> PairBounds:
        """Return the pair bounds for the combinations of ``n_targets`` candidates in ``branch``."""
        n_free = len(branch.free)
        n_remaining = max(2, n_targets - len(branch.prefix))
        edges = self._compute_zone_edges(branch, 1 if are_similar else n_remaining - 1)
        member_weight = 2 / n_remaining if are_similar else 1
        pair_weight = 1 / math.comb(n_remaining, 2) if are_similar else 1
        n_padded = _BLOCK_ROWS * math.ceil(n_free / _BLOCK_ROWS)
        width = self.levels.shape[2]
        singles = np.zeros(n_free, np.int64)
        overlaps = np.zeros((n_padded, n_padded))
        scratch = (
            allocate_aligned((3, width), np.uint8),
            allocate_aligned((n_padded, width), np.uint8),
            np.zeros(n_free),
        )
        _count_slabs(self.levels, branch.free, branch.partner_counts, edges, scratch, singles, overlaps)
        overlaps *= pair_weight * self.step
        constant = self.offset + self.step * float(edges[:, -1].sum())
        return PairBounds(constant, member_weight * self.step * singles, overlaps[:n_free, :n_free])

    def _compute_zone_edges(self, branch: Branch, n_zones: int) -> Values:
        """Return (tile, zone, column) levels. About ``m / n_zones`` of the likely members exceed edge m."""
        n_tiles, _, width = self.levels.shape
        edges = allocate_aligned((n_tiles, min(n_zones, _MAX_ZONES) + 1, width), np.uint8)
        edges[:, -1] = self.levels[:, branch.prefix].max(axis=1, initial=0)
        if n_zones == 1:
            return edges
        sample_size = min(_ZONE_SAMPLE_SIZE, len(branch.free))
        positions = np.arange(sample_size)
        gaps = (len(branch.free) - sample_size) * (positions / sample_size) ** _ZONE_SAMPLE_EXPONENT
        sample = branch.free[positions + gaps.astype(np.intp)]
        sorted_levels = allocate_aligned((sample_size, width), np.uint8)
        ranks = np.arange(edges.shape[1] - 1) * sample_size // n_zones
        for tile, tile_edges in zip(self.levels, edges, strict=True):
            tile.take(sample, axis=0, out=sorted_levels, mode="clip")
            _sort_columns(sorted_levels, _build_sorting_network(sample_size))
            tile_edges[:-1] = sorted_levels[ranks]
        for m in range(edges.shape[1] - 1, 1, -1):  # round each zone's height to a multiple of its slab
            thickness = m * (m + 1) // 2
            upper = np.minimum(edges[:, m - 1], 255 - thickness // 2) + thickness // 2
            height = np.maximum(upper, edges[:, m]) - edges[:, m]
            edges[:, m - 1] = edges[:, m] + height // thickness * thickness
        return edges


@dataclass(frozen=True)
class NegativeTable:
    """Columns of A, in float64 and quantized."""

    table: Floats
    quantized: QuantizedTable
    magnitudes: Floats  # (candidate,) sum_n |A[k, n]|, which scales the rounding error

    @classmethod
    def from_table(cls, table: Floats) -> Self:
        return cls(table, QuantizedTable.from_table(table), compute_magnitudes(table))

    def quantize_branch(self, branch: Branch) -> QuantizedTable:
        """Return the shared quantization, unless much larger candidates make it too coarse for ``branch``."""
        is_too_coarse = _REQUANTIZE_RATIO * self.magnitudes[branch.free].max() < self.magnitudes.max()
        return QuantizedTable.from_table(self.table, branch) if is_too_coarse else self.quantized


def compute_magnitudes(table: Floats) -> Floats:
    """Return the sum of absolute values of each row, without copying the table."""
    return np.array([np.abs(row).sum() for row in table])


def _build_sad_intrinsic(side: int) -> Any:
    """Return an intrinsic ``f(rows, i, j)``: the SADs between ``rows[i:i + side]`` and ``rows[j:j + side]``.

    Each group of ``side`` rows is interleaved by vectors, so that the prefetcher sees one stream.
    The auto-vectorizer would use 16 bytes, so the vectors are explicit. LLVM lowers them for any processor.
    """
    byte_vector = ir.VectorType(ir.IntType(8), _LANES)
    int_vector = ir.VectorType(ir.IntType(32), _LANES)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = context.make_array(signature.args[0])(context, builder, arguments[0])
        width = builder.extract_value(rows.shape, 1)

        def call_llvm(name: str, return_type: Any, *operands: Any) -> Any:
            function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
            return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)

        def load_vector(first: Any, row: int, column: Any) -> Any:
            offset = builder.add(builder.mul(first, width), builder.mul(column, column.type(side)))
            offset = builder.add(offset, offset.type(row * _LANES))
            pointer = builder.bitcast(builder.gep(rows.data, [offset]), byte_vector.as_pointer())
            return builder.zext(builder.load(pointer, align=1), int_vector)

        totals = [cgutils.alloca_once_value(builder, int_vector(None)) for _ in range(side**2)]
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(_LANES)) as (column, _):
            left, right = (
                [load_vector(first, row, column) for row in range(side)] for first in arguments[1:]
            )
            for index, total in enumerate(totals):
                difference = builder.sub(left[index // side], right[index % side])
                distance = call_llvm(f"llvm.abs.v{_LANES}i32", int_vector, difference, cgutils.true_bit)
                builder.store(builder.add(builder.load(total), distance), total)
        reduction = f"llvm.vector.reduce.add.v{_LANES}i32"
        sums = [call_llvm(reduction, int_vector.element, builder.load(total)) for total in totals]
        return context.make_tuple(builder, signature.return_type, sums)

    def define_sad(_: Any, rows: Any, i: Any, j: Any) -> Any:
        return types.UniTuple(types.int32, side**2)(rows, types.intp, types.intp), generate

    return intrinsic(define_sad)


def _define_byte_division(_: Any, byte: Any, divisor: Any, reciprocal: Any, factor: Any) -> Any:
    """Define an intrinsic that returns ``byte // divisor``, and that quotient times ``factor``.

    ``reciprocal`` is ``256 // divisor``. The lanes have 16 bits; numba's 64-bit arithmetic would need four
    times as many instructions.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int16 = ir.IntType(16)
        byte, divisor, reciprocal, factor = arguments
        byte = builder.zext(byte, int16)
        quotient = builder.lshr(builder.mul(byte, reciprocal), int16(8))  # exact, or too low by 1
        is_too_low = builder.icmp_unsigned(">=", builder.sub(byte, builder.mul(quotient, divisor)), divisor)
        quotient = builder.add(quotient, builder.zext(is_too_low, int16))
        results = [builder.trunc(value, ir.IntType(8)) for value in (quotient, builder.mul(quotient, factor))]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(types.uint8, 2)(types.uint8, types.uint16, types.uint16, types.uint16), generate


def _define_row_interleaving(_: Any, source: Any, target: Any, row: Any) -> Any:
    """Define an intrinsic that copies ``source[0]`` to ``row`` of the interleaved rows of ``target``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1)
        )
        width = builder.extract_value(source.shape, 1)
        side = width.type(_BLOCK_ROWS)
        position = builder.urem(arguments[2], side)
        start = builder.mul(builder.sub(arguments[2], position), width)
        start = builder.add(start, builder.mul(position, width.type(_LANES)))
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(_LANES)) as (column, _):
            destination = builder.gep(target.data, [builder.add(start, builder.mul(column, side))])
            cgutils.raw_memcpy(
                builder, destination, builder.gep(source.data, [column]), width.type(_LANES), 1
            )

    return types.void(source, target, types.intp), generate


_interleave_row: Any = intrinsic(_define_row_interleaving)
_divide_byte: Any = intrinsic(_define_byte_division)
_compute_sad = _build_sad_intrinsic(1)
_compute_block_sads = _build_sad_intrinsic(_BLOCK_ROWS)


@cache
def _build_sorting_network(count: int) -> Ints:
    """Return the (comparison, 2) index pairs of Batcher's odd-even merge sort of ``count`` values."""
    pairs = [
        (i, i + gap)
        for run in 2 ** np.arange(count.bit_length())
        for gap in run >> np.arange(int(run).bit_length())
        for start in range(gap % run, count - gap, 2 * gap)
        for i in range(start, min(start + gap, count - gap))
        if i // (2 * run) == (i + gap) // (2 * run)
    ]
    return np.array(pairs, np.int64).reshape(-1, 2)


@compile_kernel
def _sort_columns(rows: Values, network: Ints) -> None:
    """Sort each column of ``rows`` in descending order, in place."""
    for comparison in range(len(network)):
        i = network[comparison, 0]
        j = network[comparison, 1]
        for n in range(rows.shape[1]):
            first = rows[i, n]
            second = rows[j, n]
            rows[i, n] = first if first > second else second
            rows[j, n] = second if first > second else first


@compile_kernel
def _count_slabs(
    levels: Values,
    free: Ints,
    partner_counts: Ints,
    edges: Values,
    scratch: tuple[Values, Values, Floats],
    singles: Ints,
    overlaps: Floats,
) -> None:
    """Count the slabs below each ``free`` candidate's level, as ``PairBounds`` defines them.

    ``singles`` receives the weighted counts, where a slab in zone m has weight m, and ``overlaps`` the slabs
    that each pair has in common. Both, and ``scratch``, must start as zeros.
    """
    counts, interleaved, totals = scratch  # `counts` has three rows: plain, weighted and zero
    for tile in range(levels.shape[0]):
        for i in range(len(free)):
            k = free[i]
            for n in range(levels.shape[2]):
                level = levels[tile, k, n]
                edge = edges[tile, 1, n]
                counts[0, n] = counts[1, n] = (level if level > edge else edge) - edge
            for m in range(2, edges.shape[1]):
                thickness = m * (m + 1) // 2
                reciprocal = 256 // thickness
                for n in range(levels.shape[2]):
                    level = levels[tile, k, n]
                    low = edges[tile, m, n]
                    high = edges[tile, m - 1, n]
                    level = level if level < high else high
                    height = np.uint8((level if level > low else low) - low)
                    slab_count, weighted_count = _divide_byte(height, thickness, reciprocal, m)
                    counts[0, n] += slab_count
                    counts[1, n] += weighted_count
            totals[i] += _compute_sad(counts, 0, 2)[0]
            singles[i] += _compute_sad(counts, 1, 2)[0]
            _interleave_row(counts, interleaved, i)
        for panel in range(0, len(free), _PANEL_ROWS):
            for j in range(panel, partner_counts[panel], _BLOCK_ROWS):
                for i in range(panel, min(panel + _PANEL_ROWS, j + 1), _BLOCK_ROWS):
                    block = _compute_block_sads(interleaved, i, j)
                    for row in range(_BLOCK_ROWS):
                        for column in range(_BLOCK_ROWS):
                            overlaps[i + row, j + column] += block[row * _BLOCK_ROWS + column]
    for i in range(len(free)):
        for j in range(i, partner_counts[i]):  # min(a, b) = (a + b - |a - b|) / 2
            overlaps[i, j] = overlaps[j, i] = (totals[i] + totals[j] - overlaps[i, j]) / 2


@compile_kernel
def _sum_max_levels(levels: Values, combinations: Ints, maxima: Values, sums: Ints) -> None:
    """Add each combination's maximum level in every column to ``sums``.

    ``maxima[i]`` caches the maximum of the first i members for the next row, and must start as zeros.
    """
    size = combinations.shape[1]
    for tile in range(levels.shape[0]):
        for row in range(len(combinations)):
            is_new = row == 0
            for position in range(size):
                k = combinations[row, position]
                is_new = is_new or k != combinations[row - 1, position]
                if is_new:
                    for n in range(levels.shape[2]):
                        current = maxima[position, n]
                        level = levels[tile, k, n]
                        maxima[position + 1, n] = current if current > level else level
            sums[row] += _compute_sad(maxima, size, 0)[0]
