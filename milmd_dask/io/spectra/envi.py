"""ENVI spectral libraries, which are single-band images with one line per spectrum."""

from __future__ import annotations

import math
import posixpath
from typing import TYPE_CHECKING, Any

import numpy as np

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.cubes.formats.envi import (
    find_envi_header,
    has_library_type,
    open_envi_binary,
    parse_envi_bands,
    parse_envi_fills,
    read_envi_header,
)
from milmd_dask.io.files.paths import TEXT_SUFFIXES, get_filesystem, resolve_path
from milmd_dask.io.files.windows import translate_read_errors
from milmd_dask.io.spectra.library import build_spectral_library
from milmd_dask.io.store.overwrite_policy import relocate_output
from milmd_dask.io.store.transaction import open_output
from milmd_dask.types import PathLike

if TYPE_CHECKING:
    import xarray as xr

_FILE_TYPE = "ENVI Spectral Library"
_BINARY_SUFFIXES = (".sli", ".SLI", ".esl", ".lib", ".slb", ".spl", "")
_MAX_VALUE_COUNT = 2**27
_HEADER_REPLACEMENTS = str.maketrans(",{}\r\n", ";()  ")  # ENVI headers have no escape syntax


def is_envi_library(location: str) -> bool:
    """Return whether ``location`` is an ENVI header or binary, and not a text table with the same stem."""
    name = location.lower()
    return name.endswith(".sli") or (
        not name.endswith(TEXT_SUFFIXES) and find_envi_header(location) is not None
    )


def has_envi_library_header(location: str) -> bool:
    """Return whether the ENVI header of ``location`` declares a library. A .sli without a header counts."""
    header = find_envi_header(location) if is_envi_library(location) else None
    return _declares_library(read_envi_header(header)) if header else location.lower().endswith(".sli")


def read_envi_library(location: str) -> xr.DataArray:
    """Read a (spectrum, band) library from its header or binary. Fill values are masked before scaling."""
    if (header := find_envi_header(location)) is None:
        raise StoreError(f"No header (.hdr) was found for {location}. Copy it to the same directory.")
    fields = read_envi_header(header)
    if not _declares_library(fields):
        raise InputError(f"{header} describes an image, not a spectral library. Export spectra from it.")
    with translate_read_errors(header):
        raw = _read_raw_values(header, _find_binary(header) if location == header else location, fields)
        bands = parse_envi_bands(header, fields, raw.shape[1])
        fill_values = parse_envi_fills(fields)
    with np.errstate(over="ignore"):  # a fill value outside the dtype's range matches no finite value
        is_valid = (raw != (fill_values or [np.nan])[0]) & bands.good_band
    values = np.where(is_valid, raw * bands.scale + bands.offset, np.nan)
    names = np.ravel(fields["spectra names"]) if "spectra names" in fields else None
    return build_spectral_library(header, values, names, bands.wavelength, bands.fwhm, units="nm")


def _declares_library(fields: dict[str, Any]) -> bool:
    return has_library_type(fields) and fields.get("bands", "1") == "1"


def _find_binary(header: str) -> str:
    candidates = (header[:-4] + suffix for suffix in _BINARY_SUFFIXES)
    if (binary := next(filter(get_filesystem(header).isfile, candidates), None)) is None:
        raise StoreError(f"No binary (.sli) was found for the header {header}. Pass the binary's path.")
    return str(binary)


def _read_raw_values(header: str, binary: str, fields: dict[str, Any]) -> Any:
    image = open_envi_binary(header, binary, fields | {"bands": "1", "interleave": "bsq"}).source
    if image.dtype.kind == "c" or not 0 < math.prod(image.shape) <= _MAX_VALUE_COUNT:
        raise InputError(
            f"{header} describes {image.shape[1:]} {image.dtype.name} values. "
            f"A library must have 1 to {_MAX_VALUE_COUNT:,} real values."
        )
    return image[(slice(None),) * 3][0]


def write_envi_library(library: xr.DataArray, path: PathLike, overwrite: bool) -> None:
    """Write a .sli file and its header. ``path`` may be that of either."""
    location = resolve_path(path)
    binary = location
    if location.lower().endswith(".hdr"):
        binary = posixpath.splitext(location)[0].removesuffix(".sli") + ".sli"
    # Reuse the path of an existing header, which readers would otherwise prefer to the new one.
    header = location if location != binary else find_envi_header(binary) or f"{binary[:-4]}.hdr"
    if (
        overwrite
        and get_filesystem(header).isfile(header)
        and not _declares_library(read_envi_header(header))
    ):
        raise StoreError(
            f"{header} is not the header of a spectral library, so it is kept. Choose another path."
        )
    with (
        open_output(relocate_output(path, header), "spectra", overwrite=overwrite) as header_output,
        open_output(relocate_output(path, binary), "spectra", overwrite=overwrite) as binary_output,
    ):
        binary_output.stage_file().write_bytes(library.to_numpy().astype("<f8").tobytes())
        header_output.stage_file().write_text(_format_header(library), "utf-8")


def _format_header(library: xr.DataArray) -> str:
    def format_list(coord: str) -> str:
        items = (str(item).translate(_HEADER_REPLACEMENTS) for item in library[coord].to_numpy().tolist())
        return "{\n " + ",\n ".join(items) + "}"

    fields = {
        "samples": library.shape[1],
        "lines": library.shape[0],
        "bands": 1,
        "header offset": 0,
        "file type": _FILE_TYPE,
        "data type": 5,  # float64
        "interleave": "bsq",
        "byte order": 0,
        "wavelength units": "Nanometers" if "wavelength" in library.coords else "Unknown",
        "spectra names": format_list("spectrum"),
        **{coord: format_list(coord) for coord in ("wavelength", "fwhm") if coord in library.coords},
    }
    return "ENVI\n" + "".join(f"{key} = {value}\n" for key, value in fields.items())
