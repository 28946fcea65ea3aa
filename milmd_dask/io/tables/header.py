"""Classification of a text table's first row as a header, as data, or as ambiguous."""

import re
from collections.abc import Sequence

import numpy as np

from milmd_dask.io.tables.cells import NUMERAL, cast_floats, is_mostly_numeric, is_word
from milmd_dask.io.tables.columns import OPTICAL_RANGE_NM, are_optical_wavelengths
from milmd_dask.types import Bools, Floats

_HEADER_WORD = re.compile(
    r"(?i)(bag|band|class|label|name|id|spectr(um|a)|sample|species)s?([ _]?id)?|wavel.*"
)
_MIN_SEQUENCE_LENGTH = 6  # a shorter increasing or consecutive sequence may be a coincidence
_MIN_INCREASING_FRACTION = 0.9  # below 1, because wavelengths decrease where two detectors overlap
_MIN_CAMERA_WAVELENGTH_NM = 350
_MAX_PERCENTAGE = 100


def is_header_row(cells: list[str], body: list[list[str]], decimal: str) -> bool | None:
    """Return whether ``cells`` name the columns of the ``body`` rows, or None if that is ambiguous."""
    numeric = [index for index, cell in enumerate(cells) if NUMERAL.match(cell)]
    rows = [row for row in body if len(row) >= len(cells) and row[: len(cells)] != cells]
    columns = list(zip(*rows, strict=False)) or [()] * len(cells)
    words = [index for index, cell in enumerate(cells) if is_word(cell)]
    unique_words = [index for index in words if cells[index] not in columns[index]]
    if not numeric or any(_HEADER_WORD.fullmatch(cells[index]) for index in unique_words):
        return bool(words)
    numerals = [cells[index] for index in numeric]
    if not cells[0] and numerals[0] == "0" and are_column_numbers(numerals):  # pandas, with its index
        return True
    are_names = _are_numeric_names(numerals, [[row[index] for index in numeric] for row in rows], decimal)
    if name_count := sum(bool(is_mostly_numeric(columns[index])) for index in unique_words):
        # A single word above numbers may be a typo in the first data row.
        return name_count > 1 or are_names is not False or None
    names_class_column = any(0 < 2 * len(set(columns[index])) <= len(rows) for index in unique_words)
    is_ordered = len(numerals) > 1 and bool(_is_increasing(_parse_numerals(numerals)))
    return None if are_names is False and names_class_column and is_ordered else are_names


def are_column_numbers(cells: Sequence[str]) -> bool:
    """Return whether the numbers in ``cells`` count from 0, as pandas names columns, or as 1, 2, 3."""
    numerals = list(filter(NUMERAL.match, cells))
    start = int(numerals[:3] == ["1", "2", "3"])
    return bool(numerals) and numerals == [str(start + index) for index in range(len(numerals))]


def _parse_numerals(numerals: list[str]) -> Floats:
    """Parse with either decimal mark, because a header's may differ from the data's. Failure gives NaN."""
    parsed = cast_floats([re.sub(r"\s", "", cell).replace(",", ".") for cell in numerals], ".")
    return np.full(len(numerals), np.nan) if parsed is None else parsed


def _are_numeric_names(numerals: list[str], rows: list[list[str]], decimal: str) -> bool | None:
    """Return whether ``numerals`` are column numbers or wavelengths above ``rows``, or None if ambiguous."""
    values = _parse_numerals(numerals)
    cells = [cell for row in rows for cell in row]
    parsed = cast_floats(cells, decimal)
    data = None if parsed is None or np.isnan(parsed).all() else parsed.reshape(len(rows), -1)
    are_only_integers = all(map(str.isdigit, numerals)) and bool(cells) and not any(map(str.isdigit, cells))
    if are_column_numbers(numerals):
        if len(numerals) < _MIN_SEQUENCE_LENGTH:
            return (are_only_integers and len(numerals) > 2) or None
        return data is None or not (np.diff(data[0]) == 1).all() or None
    if data is not None and _are_plausible_wavelengths(values):
        return _is_wavelength_header(values, data)
    return None if are_only_integers and len(values) > 1 and (np.diff(values) > 0).all() else False


def _are_plausible_wavelengths(values: Floats) -> bool:
    """Return whether unitless numbers are in the optical range and nearly all distinct."""
    min_unique_count = max(1, _MIN_INCREASING_FRACTION * len(values))
    return are_optical_wavelengths(values) and len(np.unique(values)) > min_unique_count


def _is_wavelength_header(values: Floats, data: Floats) -> bool | None:
    """Return whether plausible wavelengths differ from the (row, column) ``data``, or None if ambiguous."""
    if values.min() > max(_MAX_PERCENTAGE, 2 * float(np.nanmax(data))):
        return True
    if len(values) > 2 and values[0] > values[-1] >= OPTICAL_RANGE_NM[0]:  # such as red, green, blue
        values = values[::-1]
        data = data[:, ::-1]
    if not _is_increasing(values):
        return False
    if len(values) < _MIN_SEQUENCE_LENGTH:
        return None if _are_camera_bands(values, data[:, 0]) else False
    step_variations = _measure_step_variation(data[_is_increasing(data)])
    return bool(_measure_step_variation(values) < np.nanmin(step_variations / 2, initial=0.1)) or None


def _is_increasing(rows: Floats) -> Bools:
    return np.asarray((np.diff(rows) > 0).mean(axis=-1) >= _MIN_INCREASING_FRACTION)


def _measure_step_variation(rows: Floats) -> Floats:
    """Return each row's median absolute second difference, divided by its median first difference."""
    return np.asarray(np.median(np.abs(np.diff(rows, 2)), axis=-1) / np.median(np.diff(rows), axis=-1))


def _are_camera_bands(values: Floats, first_column: Floats) -> bool:
    """Return whether a few numbers resemble multispectral bands, rather than a (wavelength, value) row."""
    is_micrometres = _MIN_CAMERA_WAVELENGTH_NM / 1000 <= values[0] < 1 and np.array_equal(
        values, values.round(4)
    )
    starts_band_grid = len(first_column) > 2 and _is_increasing(np.abs(first_column - values[0]))
    return bool((is_micrometres or values[0] >= _MIN_CAMERA_WAVELENGTH_NM) and not starts_band_grid)
