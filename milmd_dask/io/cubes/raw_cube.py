"""The input and output types shared by all cube readers."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.geo.grid import Grid, parse_coords
from milmd_dask.numerics.spectral.decoding import UNBOUNDED_RANGE, Decoder
from milmd_dask.numerics.spectral.wavelengths import (
    convert_band_widths,
    extract_wavelengths,
    get_nanometre_factor,
    is_spectral_unit,
    to_nanometres,
)
from milmd_dask.types import Bools, Floats, Values


@dataclass(frozen=True)
class ReadOptions:
    """A file and the options that select an array and its axis order."""

    location: str
    variable: str | None = None
    axes: str | Sequence[str] | None = None
    ndim: int = 3  # of the preferred array: 3 for a cube, 2 for labels

    def reject_variable_and_axes(self) -> None:
        """Raise if ``variable`` or ``axes`` is set, for formats that hold one image with fixed axes."""
        if self.variable is not None or self.axes is not None:
            raise InputError(
                f"{self.location} holds one image with known axes; got variable={self.variable!r} and "
                f"axes={self.axes!r}. Omit both."
            )


@dataclass(frozen=True)
class BandMetadata:
    """Arrays of shape (band,). Physical values are ``stored * scale + offset``."""

    good_band: Bools
    scale: Floats
    offset: Floats
    wavelength: Floats | None = None  # nanometres
    fwhm: Floats | None = None  # nanometres
    names: Values | None = None

    @property
    def spectral_coords(self) -> dict[str, Any]:
        """The declared wavelengths and widths, as xarray coordinates."""
        fields = {"wavelength": self.wavelength, "fwhm": self.fwhm}
        return {
            name: ("band", values, {"units": "nm"}) for name, values in fields.items() if values is not None
        }


@dataclass(frozen=True)
class EdgeSample:
    """A small sample of stored pixels whose positions depend only on the array's shape."""

    pixels: Values  # (pixel, band)
    keep: Bools  # (pixel,)
    edge_count: int  # the first ``edge_count`` pixels follow the image's edge clockwise


@dataclass(frozen=True)
class RawCube:
    """Stored pixel values, with the metadata needed to decode and georeference them."""

    stored: Any  # (y, x, band), or (..., band) from an array; NumPy, or Dask with one chunk along band
    coords: dict[str, Any]  # the coordinates along y and x
    bands: BandMetadata
    fills: tuple[float, ...] = ()  # stored values that mean no-data
    keep: Any = None  # (y, x), chunked like ``stored``; False for masked pixels
    class_names: dict[int, str] = field(default_factory=dict)
    valid_range: tuple[float, float] = UNBOUNDED_RANGE  # in stored units
    border: Values | None = None  # (spectrum, band) undeclared fill spectra; None before border detection
    keeps_border: bool = False  # the user disabled border detection
    edge_sample: EdgeSample | None = None  # the pixels that border detection read
    rejects_fill: bool = False  # decoding a block raises if it holds undeclared fill

    @property
    def grid(self) -> Grid:
        return parse_coords(("y", "x"), self.stored.shape[:2], self.coords)

    @property
    def decoder(self) -> Decoder:
        """The decoder for blocks of ``stored`` and ``keep``. It sets bad bands to NaN."""
        return self._build_decoder(np.where(self.bands.good_band, self.bands.scale, np.nan))

    @property
    def is_physical(self) -> bool:
        """Whether ``stored`` already holds physical values in its good bands."""
        return self.keep is None and self._build_decoder(self.bands.scale).is_identity

    def _build_decoder(self, scale: Floats) -> Decoder:
        return Decoder.from_metadata(
            self.stored.dtype,
            scale,
            self.bands.offset,
            self.fills,
            self.valid_range,
            self.border,
            self.rejects_fill,
        )


def parse_band_metadata(
    location: str,
    band_count: int,
    *,
    wavelength: Any = None,
    fwhm: Any = None,
    units: str | None = None,
    fwhm_units: str | None = None,
    good: Any = None,
    scale: Any = None,
    offset: Any = None,
    names: Sequence[str | None] | None = None,
) -> BandMetadata:
    """Validate and convert per-band fields. Each is numbers, numeric strings, or None if undeclared.

    Without ``wavelength``, the wavelengths are taken from ``names`` if these hold any.
    """

    def to_band_array(name: str, declared: Any, default: float | None = None) -> Any:
        if declared is None:
            return None if default is None else np.full(band_count, default)
        values = np.asarray(declared, np.float64).ravel()
        if len(values) != band_count and (len(values) != 1 or name == "wavelength"):
            raise InputError(
                f"{location} has {band_count} bands but {len(values)} {name} values. Correct its metadata."
            )
        return values if len(values) == band_count else np.full(band_count, values[0])

    if wavelength is not None and not _is_numeric(wavelength):  # such as "450 nm" or "N/A"
        texts = [*map(str, np.ravel(wavelength))]
        names = names if extract_wavelengths(texts) is None else texts
        wavelength = None
    if wavelength is None and names is not None and len(names) == band_count:
        wavelength = extract_wavelengths(names)
        fwhm_units = fwhm_units or units
        units = "nm"
    if fwhm is not None and not (_is_numeric(fwhm) and np.size(fwhm) in (1, band_count)):
        message = f"Ignored the fwhm of {location}: it is not one number for each of the {band_count} bands."
        warnings.warn(message, DataWarning, stacklevel=2)
        fwhm = None
    centres = to_band_array("wavelength", wavelength)
    widths = to_band_array("fwhm", fwhm)
    if centres is None or str(units).lower() == "index" or not np.isfinite(centres).all():
        centres = widths = None
    else:
        nanometres = to_nanometres(centres, units)
        if widths is not None and (width_units := next(filter(is_spectral_unit, (fwhm_units, units)), None)):
            widths = convert_band_widths(widths, nanometres, width_units)
        elif widths is not None:
            widths = widths * get_nanometre_factor(centres)
        centres = nanometres
    return BandMetadata(
        good_band=to_band_array("bad band", good, 1.0) != 0,
        scale=to_band_array("gain", scale, 1.0),
        offset=to_band_array("offset", offset, 0.0),
        wavelength=centres,
        fwhm=widths,
        names=_parse_band_names(names, band_count) if centres is None else None,
    )


def _is_numeric(values: Any) -> bool:
    try:
        np.asarray(values, np.float64)
    except TypeError, ValueError:
        return False
    return True


def concatenate_band_metadata(
    location: str, parts: Sequence[BandMetadata], names: Sequence[str] | None
) -> BandMetadata:
    """Join the metadata of consecutive bands. ``names`` replaces their names if it has one for each band."""

    def concatenate_field(name: str) -> Any:
        arrays = [getattr(part, name) for part in parts]
        return None if any(array is None for array in arrays) else np.concatenate(arrays)

    good = concatenate_field("good_band")
    return parse_band_metadata(
        location,
        len(good),
        good=good,
        units="nm",
        names=names if names and len(names) == len(good) else concatenate_field("names"),
        **{name: concatenate_field(name) for name in ("wavelength", "fwhm", "scale", "offset")},
    )


def merge_band_metadata(base: BandMetadata, override: BandMetadata) -> BandMetadata:
    """Return the fields of ``override``, falling back to ``base`` for those that it does not declare."""
    scaling = override if (override.scale != 1).any() or override.offset.any() else base
    wavelength = base.wavelength if override.wavelength is None else override.wavelength
    names = base.names if override.names is None else override.names
    return BandMetadata(
        good_band=base.good_band & override.good_band,
        scale=scaling.scale,
        offset=scaling.offset,
        wavelength=wavelength,
        fwhm=base.fwhm if override.fwhm is None else override.fwhm,
        names=names if wavelength is None else None,
    )


def _parse_band_names(names: Sequence[str | None] | None, band_count: int) -> Values | None:
    """Return the names if they are unique and not the placeholders "Band 1", "Band 2", ..."""
    if names is None or len(set(filter(None, names))) != band_count or len(names) != band_count:
        return None
    numbered = (re.fullmatch(rf"(band|layer)[ _]?0*{i}", str(n), re.I) for i, n in enumerate(names, 1))
    return None if all(numbered) else np.array(names, str)
