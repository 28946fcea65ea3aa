"""Convert wavelength units, and match the bands of two sensors."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from milmd_dask.errors import InputError
from milmd_dask.types import Floats, Ints

SAME_BAND_TOLERANCE = 0.25  # in median band spacings

# Unit pattern: factor, where nanometres = value * factor.
_LENGTH_UNITS = {
    r"nm|nano.*": 1.0,
    r"[uµμ]m|mum|micr.*": 1e3,
    r"mm|milli.*": 1e6,
    r"cm|centi.*": 1e7,
    r"m|met(er|re)s?": 1e9,
    r"å|[aå]ngs.*": 0.1,
}
# Wavenumbers and frequencies, where nanometres = factor / value.
_RECIPROCAL_UNITS = {
    r"(cm|centimet\w+)\W*(\W1|⁻¹)\W*|wave ?numbers?": 1e7,
    r"(1? ?/ ?|(per|inverse|reciprocal) )(cm|centimet\w+)": 1e7,
    r"thz": 299_792.458,
    r"ghz": 299_792_458.0,
    r"mhz": 299_792_458e3,
}
_WAVELENGTH_IN_NAME = re.compile(
    r"(\d+\.?\d*)[ _]?[(\[]?(nanomet|micromet|micron|[nuµμ]m(?![a-z])|cm\^?(?:-1|⁻¹)|1/cm)", re.I
)
_LAST_NUMBER = re.compile(r"(.*?)(\d+\.?\d*)\D*")
_SPECTRAL_PREFIX = re.compile(
    r"\W*((b|band|r|rho|ref|rrs|rad|w|wl|wvl|wave|lambda)[a-z]*[\W_]*(\d+\W+)?)?", re.I
)
_OPTICAL_RANGE = (300, 20_000)  # nanometres
_YEAR_RANGE = (1800, 2100)
_MAX_MICROMETRES = 100  # no imaging spectrometer measures at 100 nm or at 100 µm
_MAX_METRES = 1e-4


def _find_factor(table: dict[str, float], units: str | None) -> float | None:
    text = str(units or "").strip().lower()
    parts = map(str.strip, [text, *re.split(r"[()\[\]]", text)])  # as in "Wavenumber (cm-1)"
    return next(
        (factor for part in parts for unit, factor in table.items() if re.fullmatch(unit, part)), None
    )


def is_spectral_unit(units: str | None) -> bool:
    """Return whether ``units`` is a unit of wavelength, wavenumber or frequency."""
    return bool(_find_factor(_LENGTH_UNITS, units) or _find_factor(_RECIPROCAL_UNITS, units))


def get_nanometre_factor(wavelengths: ArrayLike, units: str | None = None) -> float:
    """Return nanometres per unit: from ``units`` if it is a known length, else from the values' magnitude."""
    if factor := _find_factor(_LENGTH_UNITS, units):
        return factor
    longest = np.nanmax(np.asarray(wavelengths, np.float64))
    return 1e9 if longest < _MAX_METRES else 1e3 if longest < _MAX_MICROMETRES else 1.0


def to_nanometres(wavelengths: ArrayLike, units: str | None = None) -> Floats:
    """Convert wavelengths, wavenumbers or frequencies to wavelengths in nanometres."""
    values = np.asarray(wavelengths, np.float64)
    if factor := _find_factor(_RECIPROCAL_UNITS, units):
        return factor / np.where(values > 0, values, np.nan)
    return values * get_nanometre_factor(values, units)


def convert_band_widths(widths: ArrayLike, centres: Floats, units: str | None) -> Floats:
    """Convert ``widths`` from ``units`` to nanometres, for bands whose ``centres`` are in nanometres."""
    values = np.asarray(widths, np.float64)
    if factor := _find_factor(_RECIPROCAL_UNITS, units):
        return np.asarray(values * centres**2 / factor)
    return values * (_find_factor(_LENGTH_UNITS, units) or 1.0)


def extract_wavelengths(names: Sequence[str | None]) -> Floats | None:
    """Return nanometres from names such as ``Band 1 (450.5 nm)`` or ``Band_450``; None if one has none."""
    texts = [name for name in names if name]
    if len(texts) < len(names):
        return None
    matches = [match for text in texts if (match := _WAVELENGTH_IN_NAME.search(text))]
    if matches and len(matches) == len(texts):
        return np.array([to_nanometres(float(match[1]), match[2]) for match in matches])
    return _extract_unitless_wavelengths(texts)


def _extract_unitless_wavelengths(names: Sequence[str]) -> Floats | None:
    """Return the last number of each name, if the names differ only in numbers and these are optical."""
    matches = [match for name in names if (match := _LAST_NUMBER.fullmatch(name))]
    if not len(matches) == len(names) > 1 or len({re.sub(r"[\d.]", "", name) for name in names}) > 1:
        return None
    numbers = np.array([float(match[2]) for match in matches])
    if not is_wavelength_axis(numbers) or len(set(numbers)) < len(numbers):
        return None
    nanometres = to_nanometres(numbers)
    is_optical = _OPTICAL_RANGE[0] <= nanometres.min() and nanometres.max() <= _OPTICAL_RANGE[1]
    are_years = _YEAR_RANGE[0] <= numbers.min() and numbers.max() <= _YEAR_RANGE[1]
    # Small decimals may be any quantity, so micrometres need a prefix such as "band".
    is_spectral = numbers.max() >= _MAX_MICROMETRES or _SPECTRAL_PREFIX.fullmatch(matches[0][1])
    return nanometres if is_optical and is_spectral and not are_years else None


def is_wavelength_axis(labels: Floats) -> bool:
    """Return whether the unitless ``labels`` of a band axis are wavelengths rather than band numbers."""
    if (labels != np.round(labels)).any():
        return bool(labels.min() >= 0.2)
    # Optical wavelengths start near 300 nm; no sensor's band numbers start there and also exceed 500.
    return bool(labels.min() >= 300 and labels.max() > 500)


def compute_median_spacing(wavelengths: Floats) -> float:
    """Return the median step between the unique wavelengths, or 1 if there is only one."""
    return float(np.median(np.diff(np.unique(wavelengths)))) if np.ptp(wavelengths) else 1.0


def match_wavelengths(requested: Floats, available: Floats) -> Ints:
    """Return the index in ``available`` of each requested wavelength. Raise if one has no match."""
    if len(requested) == len(available) and np.allclose(requested, available, rtol=1e-6):
        return np.arange(len(requested))
    from scipy.optimize import linear_sum_assignment

    spacing = compute_median_spacing(requested)
    distances = np.abs(requested[:, None] - available)
    too_far = distances > SAME_BAND_TOLERANCE * spacing
    # Match one to one, because overlapping detectors may have two bands at nearly the same wavelength.
    rows, matches = linear_sum_assignment(np.where(too_far, spacing**2 * len(requested), distances**2))
    missing = np.delete(requested, rows[~too_far[rows, matches]])
    if len(missing):
        raise InputError(
            f"The wavelengths differ: {len(missing)} of the {len(requested)} bands needed, the first at "
            f"{missing[0]:g} nm, are not among the data's {len(available)} bands from {available.min():g} "
            f"to {available.max():g} nm."
        )
    return np.asarray(matches)
