"""Reading and writing of spectral libraries and search candidates, with dispatch on the file format."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

import numpy as np
import xarray as xr

from milmd_dask.display import format_names
from milmd_dask.errors import InputError
from milmd_dask.io.class_names import normalize_text
from milmd_dask.io.files.matlab import VARIABLE_FILE_SUFFIXES, NamedArrays, read_named_arrays
from milmd_dask.io.files.paths import get_filesystem, resolve_input_path, resolve_path
from milmd_dask.io.spectra.classes import assign_classes
from milmd_dask.io.spectra.envi import is_envi_library, read_envi_library, write_envi_library
from milmd_dask.io.spectra.library import build_spectral_library
from milmd_dask.io.spectra.text import read_instrument_spectrum, read_spectra_table, write_spectra_table
from milmd_dask.io.tables.identify import is_table
from milmd_dask.io.tables.read import has_header, read_samples
from milmd_dask.types import PathLike, Values

_DIMS = ("spectrum", "band")
_CANDIDATE_VARIABLES = ("Ctargets", "candidates", "spectra", "signatures")
_MATLAB_PARAMETERS = {"n_targets": "numTargets", "alpha": "alpha", "lam": "lambda"}


def read_spectra(
    path: PathLike,
    *,
    names: Sequence[str] | None = None,
    class_column: str | None = None,
    header: bool | None = None,
    comments: bool | None = None,
) -> xr.DataArray:
    """Read a spectral library.

    Parameters
    ----------
    path : path or URL
        An ENVI spectral library or ASCII plot, a text table, an ECOSTRESS, SVC or Spectral Evolution
        spectrum, or .npy, .npz or .mat.
    names : sequence of str, optional
        The spectra to select, in this order. Matching ignores letter case if there is no exact match.
    class_column : str, optional
        A column of the .csv table beside the library, or of a library with a row per spectrum. It becomes the
        coordinate ``class``. Rows are matched by name, and spectra without a class are omitted.
    header, comments : bool, optional
        As for ``read_samples``.

    Returns
    -------
    DataArray of shape (spectrum, band)
        Invalid values are NaN, and values declared as percent are divided by 100. The coordinates
        ``wavelength`` and ``fwhm``, if known, are in nanometres.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "field.csv"
    >>> _ = path.write_text("wavelength (um),roof (%)\\n0.45,21\\n0.55,25")
    >>> roof = read_spectra(path).sel(spectrum="roof")
    >>> roof.values, roof["wavelength"].values
    (array([0.21, 0.25]), array([450., 550.]))
    """
    location = resolve_input_path(path)
    if location.lower().endswith(VARIABLE_FILE_SUFFIXES):
        library = _read_library_variables(read_named_arrays(location))
    elif is_envi_library(location):
        library = read_envi_library(location)
    elif (
        get_filesystem(location).isfile(location)
        and (spectrum := read_instrument_spectrum(location)) is not None
    ):
        library = spectrum
    else:
        library = read_spectra_table(location, header, comments)
    if class_column is not None:
        library = assign_classes(library, location, class_column)
    if names is None or not len(names):
        return library
    available = library["spectrum"].to_numpy().tolist()
    requested = [names] if isinstance(names, str) else names
    return library[[index for name in requested for index in _find_spectra(location, available, name)]]


def _find_spectra(location: str, available: list[str], name: str) -> list[int]:
    """Return the indices of all spectra named ``name``: a material may have several measurements."""
    for normalize in (str, normalize_text):
        if indices := [
            index for index, other in enumerate(available) if normalize(other) == normalize(name.strip())
        ]:
            return indices
    suggestions = sorted(available, key=lambda other: name.strip().casefold() not in other.casefold())
    raise InputError(f"{location} has no spectrum {name!r}. It has {format_names(suggestions)}.")


def _read_library_variables(variables: NamedArrays) -> xr.DataArray:
    """Read one spectrum per row, unless the wavelengths, the names or a single column imply the transpose."""
    coord_names = [
        variables.find_name(aliases)
        for aliases in (("names",), ("wavelength", "wavelengths", "wl"), ("fwhm",))
    ]
    names, wavelengths, fwhm = (variables.get_vector(name) if name else None for name in coord_names)
    values = variables.get_matrix(
        variables.find_main_name(("spectra", "signatures", "spectrum"), coord_names)
    )
    if wavelengths is not None:
        is_transposed = values.shape[0] == len(wavelengths)
    else:
        is_transposed = values.shape[1] == (1 if names is None else len(names))
    if is_transposed and values.shape[0] == values.shape[1] > 1:
        raise InputError(f"The spectra in {variables.location} may be rows or columns. Save them as CSV.")
    values = values.T if is_transposed else values
    return build_spectral_library(variables.location, values, names, wavelengths, fwhm)


def write_spectra(spectra: xr.DataArray, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a spectral library.

    Parameters
    ----------
    spectra : DataArray of shape (spectrum, band)
        The first axis' coordinate has the names. The coordinates ``wavelength`` and ``fwhm`` are optional.
    path : path or URL
        A .csv file, with one column per spectrum, or an ENVI .sli file, which also gets a .hdr.
    overwrite : bool
        Whether to replace a library that this package wrote.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "roofs.csv"
    >>> coords = {"spectrum": ["tile"], "wavelength": ("band", [450, 550])}
    >>> write_spectra(xr.DataArray([[0.21, 0.25]], coords, ("spectrum", "band")), path)
    >>> path.read_text().splitlines()
    ['wavelength (nm),tile', '450.0,0.21', '550.0,0.25']
    """
    location = resolve_path(path)
    suffix = PurePosixPath(location).suffix.lower()
    if suffix not in (".csv", ".sli", ".hdr"):
        raise InputError(f"The path of a spectral library must end in .csv or .sli; got {location}.")
    if spectra.ndim != 2 or not spectra.size:
        raise InputError(f"spectra must be non-empty, of shape (spectrum, band); got {spectra.shape}.")
    spectra = spectra.transpose(..., "band") if "band" in spectra.dims else spectra
    coords = {name: coord.to_numpy() for name, coord in spectra.coords.items()}
    units = spectra["wavelength"].attrs.get("units") if "wavelength" in coords else None
    library = build_spectral_library(
        location,
        spectra,
        coords.get(spectra.dims[0]),
        coords.get("wavelength"),
        coords.get("fwhm"),
        units=units,
    )
    if "band" in coords:
        library = library.assign_coords(band=coords["band"])
    write_library = write_spectra_table if suffix == ".csv" else write_envi_library
    write_library(library, path, overwrite)


def read_candidates(
    path: PathLike, n_bands: int, columns: Values | None, variable: str | None
) -> xr.DataArray:
    """Read search candidates of shape (spectrum, band) from a library, or a matrix in either orientation.

    A table that has all the bags' ``columns`` is reordered to match them. The attributes of the result are
    the search parameters in a MATLAB ``parameters`` struct, if there is one.
    """
    location = resolve_input_path(path)
    if location.lower().endswith(VARIABLE_FILE_SUFFIXES):
        candidates = _read_candidate_variables(read_named_arrays(location), variable)
    elif variable:
        raise InputError(f"{location} is not a MATLAB or NumPy file, so it has no variable {variable}.")
    else:
        candidates = _read_library_or_table(location, n_bands, columns)
    if candidates.shape[1] == n_bands:
        return candidates
    if candidates.shape[0] == n_bands and not candidates.coords:
        return xr.DataArray(candidates.data.T, dims=_DIMS, attrs=candidates.attrs)
    raise InputError(
        f"The candidates in {location} have {candidates.shape[1]} bands, and the bags have {n_bands}."
    )


def _read_candidate_variables(variables: NamedArrays, variable: str | None) -> xr.DataArray:
    matrix = variables.get_matrix(
        variables.require_name([variable]) if variable else variables.find_main_name(_CANDIDATE_VARIABLES)
    )
    parameters = {
        parameter: variables.get_matrix(name).flat[0].item()
        for parameter, field in _MATLAB_PARAMETERS.items()
        if (name := variables.find_name([f"parameters.{field}"]))
    }
    if "n_targets" in parameters and float(parameters["n_targets"]).is_integer():  # MATLAB stores doubles
        parameters["n_targets"] = int(parameters["n_targets"])
    return xr.DataArray(matrix, dims=_DIMS, attrs=parameters)


def _read_library_or_table(location: str, n_bands: int, columns: Values | None) -> xr.DataArray:
    """Read a spectral library, which has names and wavelengths, and fall back to a table of samples."""
    if not is_table(location):
        return read_spectra(location).drop_attrs(deep=False)
    with suppress(InputError):
        library = read_spectra(location).drop_attrs(deep=False)
        if library.shape[1] == n_bands or has_header(location):
            return library
    table = read_samples(location)
    if not has_header(location):
        return xr.DataArray(np.asarray(table.X), dims=_DIMS)
    candidates = xr.DataArray(np.asarray(table.X), {"band": table.feature_names}, _DIMS)
    has_all_columns = columns is not None and {*columns} <= {*table.feature_names}
    return candidates.sel(band=columns) if has_all_columns else candidates
