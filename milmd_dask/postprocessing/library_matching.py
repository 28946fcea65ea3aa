"""The mean spectra of objects, and their nearest entries in a spectral library."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from milmd_dask.data.inputs import as_pixels, to_numpy
from milmd_dask.errors import InputError
from milmd_dask.io.cubes.arrays import is_path
from milmd_dask.io.spectra.files import read_spectra
from milmd_dask.numerics.spectral.resampling import resample
from milmd_dask.parallel.blocks import BLOCK_BYTES
from milmd_dask.types import Floats, PathLike

_MATCH_COUNT = 3
# Any two spectra are similar over a few bands, so an entry needs this fraction of the largest band overlap.
_MIN_OVERLAP_FRACTION = 0.5


def object_spectra(objects: pd.DataFrame) -> xr.DataArray:
    """Return the mean spectra in a table of objects, for ``write_spectra``, ``plot_signatures`` or ``ACE``.

    Parameters
    ----------
    objects : The result of ``find_objects`` with ``cubes``, or a subset of its rows.

    Returns
    -------
    Spectra of shape (spectrum, band), named ``object <id>``, with a ``wavelength`` coordinate if known.

    Examples
    --------
    >>> from milmd_dask import find_objects
    >>> cube = np.arange(12.0).reshape(2, 2, 3)
    >>> object_spectra(find_objects(cube[..., 0], threshold=5, cubes=cube)).to_numpy().tolist()
    [[7.5, 8.5, 9.5]]
    """
    if "spectrum" not in objects:
        raise InputError("objects has no column 'spectrum'. Pass cubes to find_objects.")
    wavelengths = objects.attrs.get("wavelengths")
    coords: dict[str, Any] = {"spectrum": [f"object {object_id}" for object_id in objects["id"]]}
    if wavelengths is not None:
        coords["wavelength"] = ("band", wavelengths, {"units": "nm"})
    values = np.stack(objects["spectrum"].tolist()) if len(objects) else np.empty((0, len(wavelengths or ())))
    return xr.DataArray(values, coords, ("spectrum", "band"))


def match_library_entries(spectra: xr.DataArray, library: PathLike | xr.DataArray) -> pd.DataFrame:
    """Return each spectrum's nearest entries (``match_1``, ...) and angles in degrees (``angle_1``, ...).

    A spectral angle is computed over the bands that both spectra have, and is independent of their units.
    """
    queries = as_pixels(spectra, "The spectra")
    references = as_pixels(read_spectra(library) if is_path(library) else library, "library")
    entries: Floats = np.atleast_2d(to_numpy(references.data)).astype(np.float64)
    names = np.array([*(references.row_names or map(str, range(1, len(entries) + 1))), None], object)
    values = np.atleast_2d(to_numpy(queries.data))
    entries = convert_to_bands(
        entries, references.wavelengths, queries.wavelengths, queries.n_bands, queries.band_widths
    )
    valid_bands = np.isfinite(values).any(axis=0)
    if valid_bands.any() and np.isfinite(entries[:, valid_bands]).sum(axis=1).max() < 2:
        raise InputError(
            "library covers fewer than 2 of the cube's bands. Check their wavelengths and units."
        )
    matches = np.full((len(values), _MATCH_COUNT), -1)
    match_angles = np.full(matches.shape, np.nan)
    batch_size = max(1, BLOCK_BYTES // (8 * len(entries)))
    for start in range(0, len(values), batch_size):
        angles = _compute_spectral_angles(values[start : start + batch_size].astype(np.float64), entries)
        order = np.argsort(angles, axis=1, kind="stable")[:, :_MATCH_COUNT]
        batch = np.s_[start : start + batch_size, : order.shape[1]]
        matches[batch] = order
        match_angles[batch] = np.take_along_axis(angles, order, axis=1)
    matches[np.isnan(match_angles)] = -1
    columns: dict[str, Any] = {}
    for index in range(_MATCH_COUNT):
        columns[f"match_{index + 1}"] = names[matches[:, index]]
        columns[f"angle_{index + 1}"] = match_angles[:, index]
    return pd.DataFrame(columns)


def _compute_spectral_angles(spectra: Floats, entries: Floats) -> Floats:
    """Return angles in degrees, of shape (spectrum, entry), with NaN where too few bands overlap."""
    spectrum_mask, entry_mask = (np.isfinite(values).astype(np.float64) for values in (spectra, entries))
    spectra, entries = (np.nan_to_num(values, posinf=0, neginf=0) for values in (spectra, entries))
    overlaps = spectrum_mask @ entry_mask.T
    min_overlaps = np.maximum(2, _MIN_OVERLAP_FRACTION * overlaps.max(axis=1, keepdims=True))
    norms = np.sqrt((spectra**2 @ entry_mask.T) * (spectrum_mask @ (entries**2).T))
    is_valid = (norms > 0) & (overlaps >= min_overlaps)
    return np.degrees(np.arccos(np.clip(spectra @ entries.T / np.where(is_valid, norms, np.nan), -1, 1)))


def convert_to_bands(
    spectra: Floats,
    wavelengths: Floats | None,
    new_wavelengths: Floats | None,
    n_bands: int,
    new_widths: Floats | None = None,
) -> Floats:
    """Resample spectra (spectrum, band) to ``n_bands`` bands. Without wavelengths, bands match by index."""
    if wavelengths is not None and new_wavelengths is not None:
        if not len(spectra):
            return np.empty((0, n_bands))
        return resample(spectra, wavelengths, new_wavelengths, new_widths)
    if spectra.shape[1] != n_bands:
        raise InputError(
            f"Spectra of {spectra.shape[1]} and of {n_bands} bands cannot be compared. "
            "Provide wavelengths for both, so that they can be resampled."
        )
    return spectra
