"""Parse cube metadata from attributes and sibling arrays, by CF conventions and common variable names.

This serves both files of named arrays and xarray objects. xarray unpacks the small arrays. Pixels keep
their stored values, so that they can be copied compactly and decoded in one pass.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.io.cubes.axes import FileVariable
from milmd_dask.io.cubes.raw_cube import BandMetadata, RawCube, parse_band_metadata
from milmd_dask.numerics.spectral.wavelengths import is_spectral_unit, is_wavelength_axis
from milmd_dask.types import Floats

PACKING_ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
# NetCDF's default fill values by dtype. Its user guide says to assume none for bytes.
NETCDF_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
WAVELENGTH_PATTERN = (
    r"wave?lengths?|wavelength_(?!units?$|widths?$|fwhm$)\w+|(radiation|cent(er|re|ral))_wavelengths?"
    r"|wl|wvl|wvn|lambda|wavenumbers?"
)

_FWHM_PATTERN = r"(wavelength_)?fwhm|band_?widths?|full_width_half_max"
_GOOD_BAND_PATTERN = r"good_wavelengths|good_bands?|bbl"
_BAND_NAME_PATTERN = r"(band_?)?names|band_?name|long_name|descriptions"
_FILL_PATTERN = r"_fillvalue|missing_value|no_?data(_?val(ue)?s?)?|data_ignore_value"


def parse_cf_attributes(
    name: str,
    stored: Any,
    attributes: Mapping[Any, Any],
    others: Sequence[FileVariable],
    band_dim: str | None,
) -> RawCube:
    """Combine ``stored`` of shape (..., band) with its declared bands, scaling and no-data."""
    attrs = {str(key).lower().replace(" ", "_"): value for key, value in attributes.items()}
    fills = [fill for key in attrs if re.fullmatch(_FILL_PATTERN, key) for fill in parse_numbers(attrs[key])]
    bands = _parse_bands(name, stored.shape[-1], attrs, others, band_dim)
    limits = get_stored_range(attrs, stored.dtype, attrs)
    if str(attrs.get("_unsigned")).lower() == "true" and stored.dtype.kind == "i":
        modulus = 256**stored.dtype.itemsize
        stored = stored.astype(f"u{stored.dtype.itemsize}")
        fills = [fill % modulus for fill in fills]
        limits = [limit % modulus if np.isfinite(limit) else limit for limit in limits]
    meanings = str(attrs.get("flag_meanings", "")).split()
    class_names = dict(zip(map(int, parse_numbers(attrs.get("flag_values"))), meanings, strict=False))
    unique_fills = tuple(dict.fromkeys(map(float, fills)))
    return RawCube(
        stored, {}, bands, unique_fills, class_names=class_names, valid_range=(limits[0], limits[1])
    )


def decode_attributes(attributes: Any) -> dict[str, Any]:
    """Return ``attributes`` with byte strings decoded to ``str``, and without those that h5py cannot read."""
    decoded = {}
    for key in attributes:
        with suppress(OSError, TypeError):
            value = attributes[key]
            decoded[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return decoded


def select_keys(attributes: Mapping[Any, Any], *keys: str) -> dict[Any, Any]:
    """Return those of ``keys`` that ``attributes`` has, with their values."""
    return {key: attributes[key] for key in keys if key in attributes}


def get_stored_range(
    attributes: Mapping[Any, Any], dtype: np.dtype[Any], packing: Mapping[Any, Any]
) -> list[float]:
    """Return the valid [min, max] in stored units. CF requires those, but many files use physical units."""
    declared = [attributes.get(key) for key in ("valid_range", "valid_min", "valid_max")]
    limits, low, high = map(parse_numbers, declared)
    if len(limits) != 2:
        limits = np.array([low.max(initial=-np.inf), high.min(initial=np.inf)])
    scale = parse_numbers(packing.get("scale_factor"))
    offset = parse_numbers(packing.get("add_offset"))
    if dtype.kind in "iu" and len(scale) == 1 and any(np.asarray(v).dtype.kind == "f" for v in declared):
        packed = np.sort((limits - offset.sum()) / scale).round()
        if np.abs(packed[np.isfinite(packed)]).max(initial=0) <= 256**dtype.itemsize:
            limits = packed
    return [float(limit) for limit in limits]


def unpack_cf_values(values: Any, attributes: Mapping[Any, Any]) -> Any:
    """Apply CF packing attributes with xarray. A lazy array stays lazy."""
    if not (packing := select_keys(attributes, *PACKING_ATTRIBUTES)):
        return values
    import xarray as xr

    dims = [f"axis{axis}" for axis in range(values.ndim)]
    return xr.decode_cf(xr.Dataset({"values": (dims, values, packing)}))["values"].data


def parse_numbers(value: Any) -> Floats:
    """Parse a numeric attribute, or text such as GDAL's ``{1, 2}``. Other values give an empty array."""
    items = re.findall(r"[^{}\[\](),\s]+", value) if isinstance(value, str) else np.ravel(value).tolist()
    try:
        return np.array([float(item) for item in items if item is not None])
    except TypeError, ValueError:
        return np.empty(0)


def _parse_bands(
    name: str, band_count: int, attrs: Mapping[str, Any], others: Sequence[FileVariable], band_dim: str | None
) -> BandMetadata:
    def read_field(pattern: str) -> tuple[Floats | None, Any]:
        if vector := find_vector(others, pattern, band_count):
            return unpack_cf_values(vector.read(), vector.attrs).ravel(), _get_units(vector)
        # Attributes are not updated when bands are sliced, so one of the wrong length is ignored.
        for key in attrs:
            if re.fullmatch(pattern, key) and len(values := parse_numbers(attrs[key])) == band_count:
                return values, attrs.get(f"{key}_unit") or _get_implied_units(key)
        return None, None

    wavelength, units = read_field(WAVELENGTH_PATTERN)
    fwhm, fwhm_units = read_field(_FWHM_PATTERN)
    good, _ = read_field(_GOOD_BAND_PATTERN)
    if (
        wavelength is None
        and band_dim
        and (coord := find_vector(others, re.escape(band_dim.lower()), band_count))
    ):
        labels = unpack_cf_values(coord.read(), coord.attrs).ravel()
        units = _get_units(coord)
        if is_spectral_unit(units) or (band_dim.lower().startswith("band") and is_wavelength_axis(labels)):
            wavelength = labels
    name_pattern = f"{re.escape(str(band_dim).lower())}|{_BAND_NAME_PATTERN}"
    arrays = [v.read() for v in others if v.dims == (band_dim,) and re.fullmatch(name_pattern, v.base_name)]
    arrays += [np.asarray(attrs[key]) for key in attrs if re.fullmatch(_BAND_NAME_PATTERN, key)]
    texts = next(
        (array for array in arrays if array.shape == (band_count,) and array.dtype.kind in "OSTU"), ()
    )
    names = [text.decode() if isinstance(text, bytes) else str(text) for text in texts]
    divisor = parse_numbers(attrs.get("reflectance_scale_factor")).sum() or 1.0
    if re.search(r"%|percent", str(attrs.get("units", "")).lower()):
        divisor *= 100
    return parse_band_metadata(
        name,
        band_count,
        wavelength=wavelength,
        fwhm=fwhm,
        units=units or attrs.get("wavelength_units") or attrs.get("wavelengths_units"),
        fwhm_units=fwhm_units or attrs.get("fwhm_units"),
        good=good,
        scale=_parse_scaling(name, attrs, "scale_factor", "scales", band_count, 1) / divisor,
        offset=_parse_scaling(name, attrs, "add_offset", "offsets", band_count, 0) / divisor,
        names=names,
    )


def _parse_scaling(
    name: str, attrs: Mapping[str, Any], key: str, per_band_key: str, band_count: int, default: float
) -> Floats:
    """Return CF's attribute ``key``, or else rioxarray's ``per_band_key``, with a value per band."""
    if key in attrs:
        return parse_numbers(attrs[key])
    values = parse_numbers(attrs.get(per_band_key))
    if len(set(values)) < 2:
        return values[:1] if len(values) else np.array([default], np.float64)
    if len(values) != band_count:
        raise InputError(
            f"{name} has {band_count} bands but {len(values)} values in its attribute {per_band_key!r}. "
            "Select the bands after open_cube, or correct the attribute."
        )
    return values


def _get_units(vector: FileVariable) -> str | None:
    if units := vector.attrs.get("units") or vector.attrs.get("Units"):
        return str(units)
    return _get_implied_units(vector.base_name)


def _get_implied_units(name: str) -> str | None:
    return "cm-1" if name.startswith("wavenumber") else None


def find_vector(
    variables: Sequence[FileVariable], pattern: str, length: int | None = None
) -> FileVariable | None:
    for variable in variables:
        is_vector = variable.shape and variable.ndim <= 1 and variable.source.dtype.kind in "biuf"
        if is_vector and re.fullmatch(pattern, variable.base_name) and length in (None, max(variable.shape)):
            return variable
    return None
