"""The in-memory representation of a spectral library, independent of its file format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.numerics.spectral.wavelengths import get_nanometre_factor, to_nanometres

if TYPE_CHECKING:
    import xarray as xr

_MIN_VALID_VALUE = -1e30  # the USGS libraries mark a deleted value as -1.23e34


def build_spectral_library(
    location: str,
    values: Any,
    names: Any = None,
    wavelengths: Any = None,
    fwhm: Any = None,
    *,
    units: str | None = None,
) -> xr.DataArray:
    """Return a (spectrum, band) array with wavelengths in nm and NaN for invalid values.

    An unnamed spectrum is named by its one-based index.
    """
    import xarray as xr

    values = np.array(values, np.float64)
    values[~np.isfinite(values) | (values < _MIN_VALID_VALUE)] = np.nan
    names = [""] * len(values) if names is None else names
    for title, coord, axis in (
        ("names", names, 0),
        ("wavelengths", wavelengths, 1),
        ("band widths", fwhm, 1),
    ):
        if coord is not None and len(coord) != values.shape[axis]:
            raise InputError(
                f"{location} has {len(coord)} {title} for {len(values)} spectra of {values.shape[1]} bands."
            )
    coords: dict[str, Any] = {"spectrum": [str(name) or str(number) for number, name in enumerate(names, 1)]}
    if wavelengths is not None:
        if np.asarray(wavelengths).dtype.kind not in "iuf" or not np.isfinite(wavelengths).all():
            raise InputError(f"{location} has a band without a wavelength. Add one, or remove the band.")
        coords["wavelength"] = ("band", to_nanometres(wavelengths, units), {"units": "nm"})
        if fwhm is not None:
            widths = np.asarray(fwhm, np.float64) * get_nanometre_factor(wavelengths, units)
            coords["fwhm"] = ("band", widths, {"units": "nm"})
    library = xr.DataArray(values, coords, ("spectrum", "band"))
    library.encoding["source"] = location
    return library
