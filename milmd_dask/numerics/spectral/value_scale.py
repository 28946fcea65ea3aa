"""Test whether two sets of pixels share a value scale, such as reflectance in 0-1 or in percent.

A pixel's magnitude is its largest absolute value.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.types import Bools, Floats, Ints, Values

_CLOSE_RATIO = 8  # median magnitudes within this factor need no further check
_DISTINCT_RATIO = 30  # scales differ by 100 or more, and land is seldom over 20 times as bright as water
_SUBPIXEL_RATIO = 12  # a bright target may fill as little as a twelfth of a pixel
_MAX_REFLECTANCE = 2.0  # on the 0-1 scale, including glint and snow

_BINS_PER_OCTAVE = 8
_OCTAVES = 128  # on either side of 1


def _compute_magnitudes(rows: Values) -> Floats:
    """Return the magnitudes of the finite rows, except constant ones, which are fill."""
    low = rows.min(axis=1).astype(np.float64)
    high = rows.max(axis=1).astype(np.float64)
    return np.asarray(np.maximum(-low, high)[np.isfinite(low) & np.isfinite(high) & (low < high)])


@dataclass(frozen=True)
class ValueScale:
    """The median and maximum magnitude of a set of pixels. Both are NaN if no pixel is usable."""

    median: float
    maximum: float

    @classmethod
    def from_rows(cls, rows: Values) -> Self:
        """Measure pixels or spectra of shape (pixel, band)."""
        magnitudes = _compute_magnitudes(rows)
        if not len(magnitudes):
            return cls(np.nan, np.nan)
        return cls(float(np.median(magnitudes)), float(magnitudes.max()))

    def is_close_to(self, other: Self) -> bool:
        """Return whether this sample is so close to ``other`` that the full scene need not be read."""
        ratio = self.median / other.median
        return 1 / _CLOSE_RATIO < ratio < _CLOSE_RATIO and self.maximum < _DISTINCT_RATIO * other.maximum

    def exceeds(self, other: Self) -> bool:
        """Return whether this must be a larger scale than ``other``. Dark pixels occur on any scale."""
        if other.maximum <= _MAX_REFLECTANCE < self.median and other.median <= 1:
            return self.median > _CLOSE_RATIO * other.median and self.median > 2 * other.maximum
        return self.median > _DISTINCT_RATIO * other.median and self.median > _SUBPIXEL_RATIO * other.maximum


@dataclass(frozen=True)
class ScaleHistogram:
    """Additive magnitude statistics of a scene's blocks. Their sum does not depend on the chunking."""

    histogram: Ints  # of the log magnitudes
    maximum: float
    has_data: Bools  # (band,) True if any pixel is finite

    @classmethod
    def from_block(cls, bands: Ints, _: object, rows: Values) -> Self:
        """Summarize ``bands`` of one block of shape (pixel, band)."""
        rows = rows[:, bands]
        magnitudes = _compute_magnitudes(rows)
        octaves = np.log2(magnitudes).clip(-_OCTAVES, _OCTAVES) + _OCTAVES
        bins = (_BINS_PER_OCTAVE * octaves).round().astype(int)
        histogram = np.bincount(bins, minlength=2 * _BINS_PER_OCTAVE * _OCTAVES + 1)
        return cls(histogram, float(magnitudes.max(initial=0)), np.asarray(np.isfinite(rows).any(axis=0)))

    def __add__(self, other: Self) -> Self:
        maximum = max(self.maximum, other.maximum)
        return type(self)(self.histogram + other.histogram, maximum, self.has_data | other.has_data)

    @property
    def value_scale(self) -> ValueScale:
        if not (count := self.histogram.sum()):
            return ValueScale(np.nan, np.nan)
        median_bin = int(np.searchsorted(self.histogram.cumsum(), count / 2))
        return ValueScale(2 ** (median_bin / _BINS_PER_OCTAVE - _OCTAVES), self.maximum)


def check_scales_match(actual: ValueScale, expected: ValueScale, reference_name: str) -> None:
    """Raise if the scales differ. ``reference_name`` describes ``expected``, such as "the spectra"."""
    if actual.exceeds(expected) or expected.exceeds(actual):
        raise InputError(
            f"The units differ: the data have values around {actual.median:.3g}, but {reference_name} around "
            f"{expected.median:.3g}. Scale one to match the other, for instance percent or 0-10000 to 0-1; "
            "in milmd detect, --spectra-scale scales the library. "
            "If the scales do agree, set DASK_MILMD__CHECK_SCALE=False."
        )
