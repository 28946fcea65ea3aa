"""Spectra in text files: tables with a column or a row per spectrum, and ENVI, ECOSTRESS and SVC files."""

import posixpath
import re

import numpy as np
import pandas as pd
import xarray as xr

from milmd_dask.display import format_names
from milmd_dask.errors import InputError
from milmd_dask.io.files.paths import get_filesystem
from milmd_dask.io.spectra.field import extract_reflectances
from milmd_dask.io.spectra.library import build_spectral_library
from milmd_dask.io.tables.cells import is_mostly_numeric
from milmd_dask.io.tables.columns import (
    are_optical_wavelengths,
    check_band_names,
    find_column_index,
    parse_wavelength_names,
)
from milmd_dask.io.tables.csv import TextTable, write_csv
from milmd_dask.io.tables.layout import TableLayout, detect_table_layout
from milmd_dask.types import Floats, PathLike

_UNIT = r"[\s_/]*[(\[]?(?:in )?(?P<unit>nm|[uµμ]m|nanomet\w+|micro\w+)?[)\]]?"
_BAND_FIELD_PATTERNS = {  # pandas and R add a suffix to a duplicate name, as in wavelength.1
    field: re.compile(rf"(?:{names}){_UNIT}(\.\d+)?", re.IGNORECASE)
    for field, names in {
        "wavelength": r"wave[\s_]?lengths?|wave|wl|wvl|lambda|λ|(band[\s_]?)?cent(er|re)|(?=[nuµμ]m$)",
        "wavenumber": r"wave[\s_]?numbers?([\s_/]*[(\[]?(1/cm|cm\W*(-1|⁻¹))[)\]]?)?",
        "fwhm": r"fwhm|band[\s_]?width",
        "bbl": "bbl",
        "band": r"(band|channel)s?([\s_]?(number|no\.?|name))?|chan\.?\s?#|index",
    }.items()
}
_PERCENT_SUFFIX = re.compile(r"\s*([(\[](in )?(%|percent(age)?)[)\]]|(?<=[a-z.])[ _]?%)$", re.IGNORECASE)
_NAME_COLUMNS = (
    "name",
    "names",
    "spectrum",
    "spectra_names",
    "spectrum_name",
    "material",
    "label",
    "class",
    "id",
)

_ENVI_PLOT_COLUMN = re.compile(r"(?m)^\s*Column \d+:[ \t]*(.*?)(?:~~\d+)?(?:##[\d,]+)?\s*$")
_INSTRUMENT_HEADER_BYTES = 2**16
_KEY_VALUE_LINE = re.compile(r"\s*([^:=]+?)\s*[:=]\s*(.*?)\s*")
_NUMERIC_LINE = re.compile(rb"\s*[\d.][\d.,]*([ \t]+[-+]?[\d.][-+\d.,eE]*|[ \t]+-?(?i:nan))+\s*")


def read_spectra_table(
    location: str, header: bool | None = None, comments: bool | None = None
) -> xr.DataArray:
    """Read a (spectrum, band) library from a table with one column or one row per spectrum."""
    return _parse_spectra_table(TextTable(detect_table_layout(location, header, comments)))


def _parse_spectra_table(table: TextTable) -> xr.DataArray:
    location = table.location
    names = table.names
    band_fields = {
        field: indices
        for field, pattern in _BAND_FIELD_PATTERNS.items()
        if (indices := [index for index, name in enumerate(names) if pattern.fullmatch(name)])
    }
    if "wavenumber" in band_fields:
        band_fields.setdefault("wavelength", band_fields["wavenumber"])
    if "wavelength" in band_fields and table.is_numeric(band_fields["wavelength"][0]):
        return _read_column_spectra(table, band_fields)
    if bands := parse_wavelength_names(names):
        excluded = (index for index in range(len(names)) if index not in bands and table.is_numeric(index))
        check_band_names(location, names, list(bands), excluded)
        values = table.parse_floats(list(bands))
        return build_spectral_library(
            location, values, get_row_names(table), list(bands.values()), units="nm"
        )
    if "band" in band_fields:
        return _read_column_spectra(table, band_fields)
    if not names[0] and table.is_numeric(0) and _is_wavelength_grid(grid := table.parse_floats([0])[:, 0]):
        unnamed = [index for index, name in enumerate(names) if not name and table.is_numeric(index)]
        is_grid = (grid == table.parse_floats(unnamed).T).all(axis=1)
        return _read_column_spectra(
            table, {**band_fields, "wavelength": np.compress(is_grid, unnamed).tolist()}
        )
    columns = [name or index for index, name in enumerate(names)]
    raise InputError(
        f'{location} has no wavelengths. Name a column "wavelength" (or "band", if they are unknown), or use '
        f'column names such as "450 nm". The columns are {format_names(columns)}.'
    )


def _is_wavelength_grid(column: Floats) -> bool:
    """Return whether a column is nearly monotonic, in the optical range, and exceeds any reflectance."""
    if len(column) < 3 or not are_optical_wavelengths(column) or column.max() <= 1:
        return False
    return bool(abs(np.sign(np.diff(column)).mean()) >= 0.8)


def get_row_names(table: TextTable) -> list[str] | None:
    """Return the column that names each row's spectrum, if there is one."""
    index = find_column_index(table.names, None, _NAME_COLUMNS)
    if index is None and not table.is_numeric(0):
        index = 0
    return None if index is None else table.get_strings(index)


def _read_column_spectra(table: TextTable, band_fields: dict[str, list[int]]) -> xr.DataArray:
    """Read one spectrum per column. ``band_fields`` has the indices of the columns that describe bands."""

    def read_field(field: str) -> Floats | None:
        if field not in band_fields:
            return None
        copies = table.parse_floats(band_fields[field])  # some programs repeat a field for each spectrum
        if (differs := ~np.isclose(copies, copies[:, :1], equal_nan=True).all(axis=1)).any():
            raise InputError(
                f"The {len(band_fields[field])} {field} columns of {table.location} differ, from line "
                f"{table.line_numbers[np.argmax(differs)]}. All spectra in a file must have the same bands."
            )
        return copies[:, 0]

    field_columns = {index for indices in band_fields.values() for index in indices}
    # An unnamed column before the band fields is the row index that pandas and R write.
    value_columns = [
        index
        for index, name in enumerate(table.names)
        if index not in field_columns and (name or index > min(field_columns)) and table.is_numeric(index)
    ]
    if not value_columns:
        raise InputError(f"{table.location} describes bands, but has no numeric column with a spectrum.")
    if (wavelengths := read_field("wavelength")) is not None and np.isnan(wavelengths).any():
        line = table.line_numbers[np.argmax(np.isnan(wavelengths))]
        raise InputError(f"Line {line} of {table.location} has no wavelength. Add one, or remove that line.")
    titles = [table.names[index] for index in value_columns]
    values: Floats = (
        table.parse_floats(value_columns) / [100 if _PERCENT_SUFFIX.search(title) else 1 for title in titles]
    ).T
    if (good_bands := read_field("bbl")) is not None:
        values[:, good_bands == 0] = np.nan
    match = _BAND_FIELD_PATTERNS["wavelength"].fullmatch(table.names[band_fields.get("wavelength", [0])[0]])
    units = match["unit"] if match else "cm-1" if "wavenumber" in band_fields else None
    names = [_PERCENT_SUFFIX.sub("", title) for title in titles]
    if (reflectances := extract_reflectances(names, values)) is not None:
        names, values = reflectances
        if len(names) == 1:  # the column name is the same in every file
            names = [posixpath.splitext(posixpath.basename(table.location))[0]]
    library = build_spectral_library(
        table.location, values, names, wavelengths, read_field("fwhm"), units=units
    )
    if "wavelength" in band_fields or is_mostly_numeric(
        band_names := table.get_strings(band_fields["band"][0])
    ):
        return library
    return library.assign_coords(band=band_names)


def write_spectra_table(library: xr.DataArray, path: PathLike, overwrite: bool) -> None:
    """Write a CSV file with one column per spectrum, and empty cells for NaN."""
    names = library["spectrum"].to_numpy().tolist()
    for name in names:
        if any(pattern.fullmatch(name) for pattern in _BAND_FIELD_PATTERNS.values()):
            raise InputError(f"In CSV, a spectrum named {name!r} would be read as band metadata. Rename it.")
        if _PERCENT_SUFFIX.search(name):
            raise InputError(f"In CSV, a spectrum named {name!r} would be read as percent. Rename it.")
    if extract_reflectances(names, library.to_numpy()) is not None:
        raise InputError(
            f"In CSV, spectra named {format_names(names)} would read as one field measurement. Rename them."
        )
    band_fields = {
        f"{field} (nm)": library[field].to_numpy()
        for field in ("wavelength", "fwhm")
        if field in library.coords
    }
    if not band_fields:
        has_band_names = "band" in library.coords
        band_fields["band"] = (
            library["band"].to_numpy() if has_band_names else 1 + np.arange(library.shape[1])
        )
    spectra = pd.DataFrame(library.to_numpy().T, columns=names)
    write_csv(pd.concat([pd.DataFrame(band_fields), spectra], axis="columns"), path, overwrite, "spectra")


def read_instrument_spectrum(location: str) -> xr.DataArray | None:
    """Read an ENVI plot, ECOSTRESS or SVC file as a (spectrum, band) library. Other files give None."""
    lines = get_filesystem(location).cat_file(location, 0, _INSTRUMENT_HEADER_BYTES).splitlines(keepends=True)
    # Free text in a header is often not UTF-8, and is not used.
    texts = [line.decode("utf-8-sig", "replace") for line in lines]
    if texts and texts[0].lstrip().startswith("ENVI ASCII Plot File"):
        return _read_envi_plot(location, lines)
    fields: dict[str, str] = {}
    field_lines: dict[str, int] = {}
    for index, text in enumerate(texts):
        if match := _KEY_VALUE_LINE.fullmatch(text):
            fields.setdefault(match[1].lower(), match[2])
            field_lines.setdefault(match[1].lower(), index)
    if texts and texts[0].startswith("/*** Spectra Vista") and "data" in fields:
        header_end = field_lines["data"]
        width = 4  # wavelength, reference, target, and their ratio in percent
        units = "nm"
        is_percent = True
    elif "x units" in fields and "y units" in fields:
        header_end = max(field_lines["x units"], field_lines["y units"])
        width = 2
        units = re.sub(r".*[(\[]|[)\]].*|^wavelength\s*", "", fields["x units"].lower())
        is_percent = re.search(r"(?i)percent|%", fields["y units"]) is not None
    else:
        return None
    layout = _locate_numeric_lines(location, lines, header_end)._replace(names=("",) * width)
    wavelengths, values = TextTable(layout).parse_floats([0, width - 1]).T
    name = (fields.get("name") or posixpath.basename(location)).removesuffix(".sig")
    spectra = values[None] / (100 if is_percent else 1)
    return build_spectral_library(location, spectra, [name], wavelengths, units=units or None)


def _read_envi_plot(location: str, lines: list[bytes]) -> xr.DataArray:
    """Read ENVI's ASCII export. Lines such as ``Column 2: roof~~1`` name the columns, the x axis first."""
    layout = _locate_numeric_lines(location, lines, 1)
    header = b"".join(lines)[: layout.data_offset].decode("utf-8", "replace")
    if not (names := _ENVI_PLOT_COLUMN.findall(header)):
        return read_spectra_table(location)
    if not any(pattern.fullmatch(names[0]) for pattern in _BAND_FIELD_PATTERNS.values()):  # such as "X Axis"
        names = ["" if name == names[0] else name for name in names]
    return _parse_spectra_table(TextTable(layout._replace(names=tuple(names))))


def _locate_numeric_lines(location: str, lines: list[bytes], start: int) -> TableLayout:
    """Return the layout, without names, of the space-delimited numbers from line index ``start`` on."""
    numeric_lines = (index for index in range(start, len(lines)) if _NUMERIC_LINE.fullmatch(lines[index]))
    if (first := next(numeric_lines, None)) is None:
        raise InputError(f"{location} has a spectrum header, but no lines of wavelength and value.")
    decimal = "," if b"," in lines[first] else "."
    return TableLayout(location, " ", decimal, (), "", sum(map(len, lines[:first])))
