"""Resample spectra to another sensor's bands, and correct small wavelength shifts."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from milmd_dask.errors import InputError
from milmd_dask.numerics.spectral.decoding import get_decoded_dtype
from milmd_dask.numerics.spectral.wavelengths import SAME_BAND_TOLERANCE, compute_median_spacing
from milmd_dask.types import Bools, Floats, Ints, Values

_FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
_MIN_BANDS_PER_FWHM = 2.5  # source bands within a new band's width, from which they are averaged
_MIN_RESPONSE_COVERAGE = 0.95  # with less of a response on finite values, the mean would be biased
_MAX_GAP = 3.0  # median spacings between two bands; a wider gap is not interpolated
_MAX_SHIFT = 0.75  # median spacings from a requested band to the nearest available one
_MAX_SPACING_RATIO = 1.6  # sensors whose spacings differ by this factor measure different spectra
_MAX_DETECTORS = 4


def resample(
    spectra: ArrayLike, wavelengths: ArrayLike, new_wavelengths: ArrayLike, new_fwhm: ArrayLike | None = None
) -> Floats:
    """Resample (..., band) to (..., new band), with NaN outside the spectra's coverage and in their gaps.

    A much finer source is averaged under Gaussian responses of width ``new_fwhm``, by default the spacing of
    the new bands. Any other is interpolated linearly. Wavelengths may be in any order.
    """
    values: Floats = np.asarray(spectra, np.float64)
    old: Floats = np.asarray(wavelengths, np.float64)
    new = np.asarray(new_wavelengths, np.float64)
    if old.ndim != 1 or new.ndim != 1 or values.shape[-1:] != old.shape or not (old.size and new.size):
        raise InputError(
            f"Spectra of shape {values.shape} cannot be resampled from {old.size} to {new.size} bands."
        )
    if not (np.isfinite(old).all() and np.isfinite(new).all()):
        raise InputError("wavelengths and new_wavelengths must be finite; got NaN or infinity.")
    if new_fwhm is not None and np.shape(new_fwhm) not in ((), new.shape):
        raise InputError(
            f"new_fwhm has {np.size(new_fwhm)} band widths for {new.size} bands. Pass 1 or {new.size}."
        )
    values = np.where(np.isfinite(values), values, np.nan)
    if old.shape == new.shape and np.allclose(np.sort(old), np.sort(new), rtol=1e-6):
        return values[..., np.argsort(old, kind="stable")[np.argsort(np.argsort(new, kind="stable"))]]
    old, values = _merge_duplicates(old, values)
    if len(old) == 1:
        return np.where(np.isclose(new, old, rtol=1e-6), values, np.nan)
    widths = np.broadcast_to(
        _compute_local_spacing(new) if new_fwhm is None else np.asarray(new_fwhm, float), new.shape
    )
    result = _interpolate(values, old, new)
    is_wide = widths >= _MIN_BANDS_PER_FWHM * np.interp(new, old, _compute_local_spacing(old))
    averaged = _apply_gaussian_responses(values, old, new[is_wide], widths[is_wide])
    result[..., is_wide] = np.where(np.isnan(averaged), result[..., is_wide], averaged)
    return result


def _merge_duplicates(wavelengths: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Return the sorted unique wavelengths, and the mean of the finite values at each."""
    order = np.argsort(wavelengths, kind="stable")
    unique, starts = np.unique(wavelengths[order], return_index=True)
    values = values[..., order]
    counts = np.add.reduceat(np.isfinite(values), starts, axis=-1, dtype=np.int64)
    sums = np.add.reduceat(np.nan_to_num(values), starts, axis=-1)
    return unique, sums / np.where(counts, counts, np.nan)


def _compute_local_spacing(wavelengths: Floats) -> Floats:
    """Return the median step near each band, which is robust to gaps and overlapping detectors."""
    unique, inverse = np.unique(wavelengths, return_inverse=True)
    if len(unique) == 1:
        return np.zeros(len(wavelengths))
    windows = sliding_window_view(np.pad(np.diff(unique), 4, constant_values=np.nan), 8)
    return np.asarray(np.nanmedian(windows, axis=1))[inverse]


def _interpolate(values: Floats, old: Floats, new: Floats) -> Floats:
    right = np.searchsorted(old, new).clip(1, len(old) - 1)
    left = right - 1
    spacing = _compute_local_spacing(old)
    step = old[right] - old[left]
    weight = (new - old[left]) / step
    is_covered = (
        (weight >= 0) & (weight <= 1) & (step <= _MAX_GAP * np.maximum(spacing[left], spacing[right]))
    )
    result = np.where(is_covered, (1 - weight) * values[..., left] + weight * values[..., right], np.nan)
    # Rounding may put a band just outside the coverage, or just inside a gap.
    nearest = np.where(weight < 0.5, left, right)
    is_same_band = np.abs(new - old[nearest]) <= SAME_BAND_TOLERANCE * spacing[nearest]
    return np.where(np.isnan(result) & is_same_band, values[..., nearest], result)


def _apply_gaussian_responses(values: Floats, old: Floats, centres: Floats, widths: Floats) -> Floats:
    # Cap the steps, so that a band next to a gap is not weighted by the gap's width.
    steps = np.minimum(np.gradient(old), _MAX_GAP * _compute_local_spacing(old))
    sigmas = widths / _FWHM_PER_SIGMA
    responses = np.exp(-0.5 * ((old[:, None] - centres) / sigmas) ** 2) / (sigmas * np.sqrt(2 * np.pi))
    weights = responses * steps[:, None]
    coverage = np.isfinite(values) @ weights
    coverage = np.where(coverage >= _MIN_RESPONSE_COVERAGE, coverage, np.nan)
    return np.asarray(np.nan_to_num(values) @ weights / coverage)


@dataclass(frozen=True)
class BandShift:
    """A linear map from the available bands to slightly shifted, requested wavelengths.

    It uses a natural cubic spline, because linear interpolation blurs spectra and costs detection accuracy.
    """

    bands: Ints  # the indices of the input bands
    matrix: Floats  # (input band, requested band); NaN for an unused requested band
    max_shift: float  # nanometres from a requested band to the nearest available one

    @classmethod
    def from_wavelengths(cls, requested: Floats, used: Bools, available: Floats, good: Bools) -> Self | None:
        """Return the map, or None unless each used band is near a good band of similar resolution."""
        from scipy.interpolate import CubicSpline

        if used.sum() < 2 or good.sum() < 2:
            return None
        spacing = compute_median_spacing(requested[used])
        spacing_ratio = compute_median_spacing(available[good]) / spacing
        distances = np.where(good, np.abs(requested[:, None] - available), np.inf)
        max_shift = float(distances.min(axis=1)[used].max())
        if (
            max_shift > _MAX_SHIFT * spacing
            or not 1 / _MAX_SPACING_RATIO < spacing_ratio < _MAX_SPACING_RATIO
        ):
            return None
        nearest = distances.argmin(axis=1)
        if len(requested) == len(available):  # where two detectors overlap, a band keeps its detector
            nearest = np.where(distances.diagonal() <= _MAX_SHIFT * spacing, np.arange(len(nearest)), nearest)
        matrix = np.zeros((len(available), len(requested)))
        for run in _split_band_runs(available, good, _MAX_GAP * spacing):
            outputs = np.flatnonzero(used & np.isin(nearest, run))
            weights = np.ones((1, 1))
            if len(run) > 1:
                spline = CubicSpline(available[run], np.eye(len(run)), bc_type="natural")
                weights = spline(requested[outputs]).T
            matrix[np.ix_(run, outputs)] = weights
        matrix[np.abs(matrix) < 1e-9] = 0  # distant bands are negligible, and subnormal numbers are slow
        bands = np.flatnonzero(matrix.any(axis=1))
        return cls(bands, np.where(used, matrix[bands], np.nan), max_shift)

    def __call__(self, rows: Values) -> Floats:
        """Map ``rows`` of shape (pixel, available band) to (pixel, requested band)."""
        dtype = get_decoded_dtype(rows.dtype)
        inputs = rows.take(self.bands, axis=1).astype(dtype, copy=False)
        with np.errstate(invalid="ignore"):  # infinity is no-data
            return np.asarray(inputs @ self.matrix.astype(dtype))


def _split_band_runs(wavelengths: Floats, good: Bools, max_gap: float) -> list[Ints]:
    """Split the good band indices into ascending runs, each from one detector and without a gap."""
    order = np.flatnonzero(good)
    if (np.diff(wavelengths[order]) <= 0).sum() >= _MAX_DETECTORS:  # the bands are unsorted
        order = order[np.argsort(wavelengths[order], kind="stable")]
    steps = np.diff(wavelengths[order])
    return np.split(order, np.flatnonzero((steps <= 0) | (steps > max_gap)) + 1)
