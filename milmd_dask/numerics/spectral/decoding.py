"""Decode stored values to physical values in one pass, and detect undeclared fill borders.

A border is one spectrum that repeats exactly along the edge of an image. Noise makes adjacent real pixels
differ. Resampling and coarse quantization do repeat them, but all along the edge, so a border's run must
also be much longer than every other run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.numerics.jit import compile_strict_kernel
from milmd_dask.types import Bools, Floats, Values

UNBOUNDED_RANGE = (-np.inf, np.inf)

_MAX_MEASUREMENT = 1e30  # a value of larger magnitude can only be fill
_COMMON_FILLS = (-9999, -32767, -32768, -99999)
_MIN_MEASUREMENT = -5000  # without other values below this, a common fill value is no measurement
_BATCH_PIXELS = 16
_MIN_KERNEL_VALUES = 2**21  # for fewer, the kernel does not repay its compilation or numba's import

_MIN_BORDER_BANDS = 3  # with fewer bands, real pixels repeat by chance
_MIN_RUN_LENGTH = 8  # pixels; capped at the image's shorter side
_MIN_SIDE_LENGTH = 4
_MIN_RUN_RATIO = 4  # of a border's run to the longest run of any other spectrum
_SATURATED_VALUE = 65535


def get_decoded_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 if it can represent the ``stored`` dtype exactly, else float64."""
    return np.dtype(np.float32 if np.can_cast(stored, np.float32) else np.float64)


def can_hold_fill(stored: np.dtype[Any]) -> bool:
    """Return whether the ``stored`` dtype can represent the common fill values, which are negative."""
    return stored.kind in "if" and stored.itemsize > 1


@dataclass(frozen=True)
class Decoder:
    """Computes ``stored * scale + offset`` per band, with NaN for no-data. Fields have the output dtype."""

    scale: Floats  # NaN for a bad band
    offset: Floats
    fills: Floats
    limits: Floats  # the minimum and maximum valid stored values
    border: Floats  # (spectrum, band) stored spectra that mean no-data
    rejects_fill: bool = False  # whether undeclared fill is an error

    @classmethod
    def from_metadata(
        cls,
        stored: np.dtype[Any],
        scale: Floats,
        offset: Floats,
        fills: Sequence[float] = (),
        valid_range: tuple[float, float] = UNBOUNDED_RANGE,
        border: Values | None = None,
        rejects_fill: bool = False,
    ) -> Self:
        """Build a decoder from declared metadata, whose fill values are often rounded or in another dtype."""
        dtype = get_decoded_dtype(stored)
        low, high = valid_range
        border = np.empty((0, len(scale))) if border is None else border
        # A border of a common fill value declares that value for single bands too.
        is_common = (border == border[:, :1]).all(axis=1) & _is_common_fill(border[:, 0])
        fills = [*fills, *border[is_common, 0]]
        exact_fills = [fill for fill in fills if abs(fill) < _MAX_MEASUREMENT]
        if stored.kind == "f":
            exact_fills += [float(np.float32(fill)) for fill in exact_fills]
            # A range test matches a huge fill such as -3.4e38 however it was rounded.
            if any(fill <= -_MAX_MEASUREMENT for fill in fills):
                low = max(low, -_MAX_MEASUREMENT)
            if any(fill >= _MAX_MEASUREMENT for fill in fills):
                high = min(high, _MAX_MEASUREMENT)
        with np.errstate(over="ignore"):
            return cls(
                np.array(scale, dtype),
                np.array(offset, dtype),
                np.unique(np.array(exact_fills, dtype)),
                np.array([low, high], dtype),
                np.array(border[~is_common], dtype),
                rejects_fill,
            )

    @property
    def is_identity(self) -> bool:
        """Whether decoding leaves every value unchanged."""
        has_masks = len(self.fills) or len(self.border) or np.isfinite(self.limits).any()
        return bool(not has_masks and (self.scale == 1).all() and not self.offset.any())

    @property
    def nodata_intervals(self) -> Floats:
        """The closed intervals of stored values that mean no-data, of shape (interval, 2)."""
        infinities = np.array(UNBOUNDED_RANGE, self.limits.dtype)
        outside = np.sort([np.nextafter(self.limits, infinities), infinities], axis=0).T
        return np.array(
            [*zip(self.fills, self.fills, strict=True), *outside[np.isfinite(self.limits)]], outside.dtype
        ).reshape(-1, 2)

    def is_valid(self, stored: Values) -> Bools:
        """Return False for declared no-data and for bad bands, in an array of shape (..., band)."""
        values = stored.astype(self.scale.dtype)
        in_range = (self.limits[0] <= values) & (values <= self.limits[1])
        return np.asarray(in_range & ~np.isin(values, self.fills) & np.isfinite(self.scale))

    def find_masked_pixels(self, stored: Values, keep: Bools | None) -> Bools | None:
        """Return a mask of the border and of the pixels outside ``keep``; None if there are neither."""
        masks = [match_spectrum(spectrum, stored, np.isfinite(self.scale)) for spectrum in self.border]
        masks += [] if keep is None else [~keep]
        return np.asarray(np.any(masks, axis=0)) if masks else None

    def check_fill(self, stored: Values, keep: Bools | None = None) -> None:
        """If ``rejects_fill``, raise for an undeclared value such as -9999 far below the rest of a block."""
        if not (self.rejects_fill and stored.size and np.fmin.reduce(stored, axis=None) < _MIN_MEASUREMENT):
            return
        is_low = stored < _MIN_MEASUREMENT
        for fill in self.fills:
            is_low &= stored != fill
        pixels = (is_low & np.isfinite(self.scale)).any(axis=-1)
        is_masked = self.find_masked_pixels(stored, keep)
        rows = stored[pixels if is_masked is None else pixels & ~is_masked]
        values = rows[self.is_valid(rows) & np.isfinite(rows) & (rows < _MIN_MEASUREMENT)]
        if len(values) and _is_common_fill(values).all():
            raise InputError(
                f"The scene holds {values[0]:g}, which looks like no-data but is not declared as such. "
                f"Open it with nodata={values[0]:g} (--nodata={values[0]:g}) to mask that value, or with "
                "nodata=False (--nodata none) to keep it."
            )

    def __call__(self, stored: Values, keep: Bools | None = None) -> Floats:
        """Decode a block of shape (..., band). Pixels become NaN where ``keep`` is False."""
        self.check_fill(stored, keep)
        if stored.size < _MIN_KERNEL_VALUES:
            values = stored.astype(self.scale.dtype, order="C")
            if np.isfinite(self.limits).any():
                values[(values < self.limits[0]) | (values > self.limits[1])] = np.nan
            for fill in self.fills:
                values[values == fill] = np.nan
            with np.errstate(over="ignore", invalid="ignore"):
                values *= self.scale
                values += self.offset
        else:
            values = np.empty(stored.shape, self.scale.dtype)
            image = to_kernel_dtype(stored).reshape(-1, *(1, *stored.shape)[-2:])
            nodata = tuple(np.concatenate([self.limits, self.fills, [np.nan] * 2], dtype=values.dtype)[:4])
            batch = np.empty((_BATCH_PIXELS, image.shape[2]), image.dtype)
            _decode_pixels(image, nodata, self.scale, self.offset, batch, values.reshape(image.shape))
            for fill in self.fills[2:]:  # the kernel handles the first two
                values[stored == fill] = np.nan
        if (is_masked := self.find_masked_pixels(stored, keep)) is not None:
            values[is_masked] = np.nan
        return values


def to_kernel_dtype(stored: Values) -> Values:
    """Return ``stored``, converted to floats if numba does not support its dtype."""
    is_supported = stored.dtype.isnative and stored.dtype.char not in "?eg"
    return stored if is_supported else stored.astype(get_decoded_dtype(stored.dtype))


def _is_common_fill(values: Values) -> Bools:
    numbers = values.astype(np.float64)
    return np.asarray(np.isin(numbers, _COMMON_FILLS) | (numbers <= -_MAX_MEASUREMENT))


@compile_strict_kernel
def _decode_pixels(
    raw: Values, nodata: tuple[float, ...], scale: Floats, offset: Floats, batch: Values, out: Floats
) -> None:
    """``batch`` is a contiguous buffer of pixels, on which the arithmetic vectorises."""
    low, high, fill, other_fill = nodata
    for row in range(raw.shape[0]):
        for left in range(0, raw.shape[1], _BATCH_PIXELS):
            count = np.uint64(min(_BATCH_PIXELS, raw.shape[1] - left))
            first = np.uint64(left)  # unsigned indices need no wraparound check
            for i in range(count):
                for band in range(len(scale)):
                    batch[i, band] = raw[row, first + i, band]
            for i in range(count):
                for band in range(len(scale)):
                    value = batch[i, band]
                    is_nodata = (value == fill) | (value == other_fill) | (value < low) | (value > high)
                    physical = value * scale[band] + offset[band]
                    out[row, first + i, band] = np.float32(np.nan) if is_nodata else physical


def has_repeated_pixels(edge: Values) -> bool:
    """Return whether adjacent pixels of ``edge`` (pixel, band) match in a few bands; a cheap pretest."""
    values = edge[:, :: max(1, edge.shape[1] // 3)]
    return bool(((values[1:] == values[:-1]) | (values[1:] != values[1:])).all(axis=1).any())


def find_border(edge: Values, is_valid: Bools, shorter_side: int) -> Values:
    """Return the fill spectra (spectrum, band) among ``edge`` (pixel, band), ordered around the image.

    ``is_valid`` has the shape of ``edge`` and is False for declared no-data.
    """
    bands = is_valid.any(axis=0)
    if bands.sum() < _MIN_BORDER_BANDS or shorter_side < _MIN_SIDE_LENGTH:
        return edge[:0]
    values = edge[:, bands]
    valid_pixels = np.asarray(is_valid[:, bands].all(axis=1))
    changes = (values != np.roll(values, 1, axis=0)).any(axis=1) | (valid_pixels != np.roll(valid_pixels, 1))
    starts = np.flatnonzero(changes) if changes.any() else np.zeros(1, int)
    lengths = np.diff(starts, append=starts[0] + len(edge)) * valid_pixels[starts]
    longest_first = np.argsort(-lengths, kind="stable")
    starts = starts[longest_first]
    lengths = lengths[longest_first]
    spectra = values[starts]
    is_long = lengths >= min(_MIN_RUN_LENGTH, shorter_side)
    # No real spectrum is flat. In RGB images grey is flat and sky may repeat, so both tests must pass.
    is_flat = (spectra == spectra[:, :1]).all(axis=1)
    is_rgb = bands.sum() == _MIN_BORDER_BANDS
    is_fill = is_long & is_flat & ~is_rgb
    if len(candidates := np.flatnonzero(is_long & ~is_fill)) and (is_flat[candidates[0]] or not is_rgb):
        longest = candidates[0]
        other_runs = ~is_fill & (spectra != spectra[longest]).any(axis=1)
        is_fill[longest] = lengths[longest] >= _MIN_RUN_RATIO * lengths[other_runs].max(initial=0)
    start_by_spectrum = {spectra[run].tobytes(): starts[run] for run in np.flatnonzero(is_fill)}
    return edge[list(start_by_spectrum.values())]


def is_constant_scene(spectrum: Values, sample: Values) -> bool:
    """Return whether all of ``sample`` is ``spectrum``, and that is not zero, negative or saturated fill."""
    dtype_max = np.iinfo(sample.dtype).max if sample.dtype.kind in "iu" else _SATURATED_VALUE
    is_common_fill = not ((spectrum > 0) & (spectrum < min(dtype_max, _SATURATED_VALUE))).any()
    return not is_common_fill and bool(match_spectrum(spectrum, sample, np.ones(len(spectrum), bool)).all())


def match_spectrum(spectrum: Values, pixels: Values, bands: Bools) -> Bools:
    """Return which ``pixels`` (..., band) equal ``spectrum`` in those ``bands`` where it is not NaN."""
    bands = bands & (spectrum == spectrum)
    probe = np.flatnonzero(bands)[bands.sum() // 2] if bands.any() else 0
    is_equal = np.asarray(pixels[..., probe] == spectrum[probe])  # one band excludes nearly all real pixels
    is_equal[is_equal] = ((pixels[is_equal] == spectrum) | ~bands).all(axis=-1)
    return is_equal
