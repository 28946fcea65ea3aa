"""Pixels that stay in their stored type and interleave, and that the projection kernel decodes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np

from milmd_dask.numerics.spectral.decoding import Decoder, get_decoded_dtype, to_kernel_dtype
from milmd_dask.types import Bools, Floats, Values

type Rows = Values | StoredRows  # (pixel, band)

_BATCH_VALUES = 2**21  # in one temporary array; smaller batches lose more to Python than they gain in cache


@dataclass(frozen=True)
class StoredRows:
    """The pixels of a block in row-major order, and the parameters that decode them."""

    lines: Values  # (line, pixel, band), with any strides
    scale: Floats  # (band,), or empty for physical values
    offset: Floats
    nodata: Floats  # (interval, 2)
    is_masked: Bools | None = None  # (line, pixel)

    @classmethod
    def from_block(cls, stored: Values, decoder: Decoder, keep: Bools | None) -> Self:
        """Return the pixels of ``decoder(stored, keep)``."""
        decoder.check_fill(stored, keep)
        is_masked = decoder.find_masked_pixels(stored, keep)
        return cls(
            to_kernel_dtype(stored), decoder.scale, decoder.offset, decoder.nodata_intervals, is_masked
        )

    @classmethod
    def from_physical(cls, rows: Values) -> Self:
        """Return ``rows`` of shape (pixel, band), which need no decoding."""
        empty = np.empty(0, get_decoded_dtype(rows.dtype))
        return cls(rows[None], empty, empty, empty.reshape(0, 2))

    def __len__(self) -> int:
        return int(self.lines.shape[0] * self.lines.shape[1])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.lines.dtype


def iter_batches(rows: Rows, values_per_row: int) -> Iterator[tuple[slice, Rows]]:
    """Yield the indices and the pixels of consecutive batches of ``rows``, sized for their temporaries."""
    size = max(1, _BATCH_VALUES // values_per_row)
    if not isinstance(rows, StoredRows):
        for start in range(0, len(rows), size):
            yield slice(start, start + size), rows[start : start + size]
        return
    height, width, _ = rows.lines.shape
    line_count = max(1, size // max(1, width))
    for top, left in product(range(0, height, line_count), range(0, width, size)):
        window = np.s_[top : top + line_count, left : left + size]
        is_masked = None if rows.is_masked is None else rows.is_masked[window]
        batch = replace(rows, lines=rows.lines[window], is_masked=is_masked)
        yield slice(top * width + left, top * width + left + len(batch)), batch
