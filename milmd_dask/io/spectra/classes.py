"""The classes of a spectral library, from a column of its attribute table."""

import re
import warnings

import numpy as np
import xarray as xr

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.class_names import normalize_text
from milmd_dask.io.files.paths import TEXT_SUFFIXES, get_filesystem
from milmd_dask.io.spectra.text import get_row_names
from milmd_dask.io.tables.columns import find_column_index
from milmd_dask.io.tables.csv import TextTable
from milmd_dask.io.tables.layout import detect_table_layout
from milmd_dask.io.tables.samples import decode_label_column


def find_class_table(location: str) -> str:
    """Return a text library itself, or the .csv file with the stem of any other, as EnMAP-Box writes it."""
    if location.lower().endswith(TEXT_SUFFIXES):
        return location
    table = re.sub(r"(?i)(\.sli)?\.\w+$|$", ".csv", location, count=1)
    if not get_filesystem(table).isfile(table):
        raise InputError(f"class_column needs the table {table}, with a name and a class for each spectrum.")
    return table


def assign_classes(library: xr.DataArray, location: str, column: str) -> xr.DataArray:
    """Return the spectra of ``library`` that have a class in ``column``, with the coordinate ``class``."""
    table = TextTable(detect_table_layout(find_class_table(location), True))
    index = find_column_index(table.names, column)
    assert index is not None
    names = library["spectrum"].to_numpy()
    rows = _match_rows(table, index, names.tolist())
    has_class = np.array(table.get_strings(index))[rows] != ""
    if not has_class.any():
        raise InputError(f"The column {column!r} of {table.location} is empty. Choose another class_column.")
    if not has_class.all():
        message = f"Spectra with no value in the column {column!r} are omitted: "
        warnings.warn(f"{message}{format_names(names[~has_class])}.", DataWarning, stacklevel=3)
    class_rows = np.compress(has_class, rows)
    classes = decode_label_column(
        [table.columns[index].take(class_rows)],
        column,
        lambda row: f"Line {table.line_numbers[class_rows[row]]} of {table.location}",
        table.layout.decimal,
    )
    return library[has_class].assign_coords({"class": ("spectrum", classes)})


def _match_rows(table: TextTable, class_index: int, names: list[str]) -> list[int]:
    """Return the table row of each spectrum: by name, or by position if the table has no other order."""
    keys = list(map(_to_name_key, names))
    row_keys = list(map(_to_name_key, get_row_names(table) or ()))
    classes = table.get_strings(class_index)
    if len(classes) == len(keys) and (row_keys == keys or set(keys).isdisjoint(row_keys)):
        return list(range(len(keys)))
    rows = {key: row for row, key in enumerate(row_keys)}
    if missing := [name for name, key in zip(names, keys, strict=True) if key not in rows]:
        raise InputError(
            f"{table.location} has no row named {format_names(missing)}. Add one for each spectrum."
        )
    for row, key in enumerate(row_keys):
        if classes[row] != classes[rows[key]]:
            raise InputError(
                f"Lines {table.line_numbers[row]} and {table.line_numbers[rows[key]]} of {table.location} "
                "give one name two classes. Make the names unique, or list them in the library's order."
            )
    return [rows[key] for key in keys]


def _to_name_key(name: str) -> str:
    """Ignore punctuation, because an ENVI header cannot store commas or braces."""
    return " ".join(re.findall(r"\w+", normalize_text(name)))
