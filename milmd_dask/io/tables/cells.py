"""Parsing of text cells: missing values, numbers, names and spreadsheet formulas."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from milmd_dask.errors import InputError
from milmd_dask.types import Bools, Floats, Values

type Cells = Sequence[str] | pa.Array | pa.ChunkedArray

MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
FORMULA_PREFIX = r"^('*\s*[=+\-@])"  # a spreadsheet evaluates text that starts with this
# Matches number-like text, including formats that `cast_cells` rejects.
NUMERAL = re.compile(
    "(?i)^\\s*([-+\u2212]?[.,]?\\d[\\d.,'\u2019\\s\xa0\u202f]*(e[-+]?\\d+)?\\s*%?|[-+]?inf(inity)?)\\s*$"
)
_ACCOUNTING_NEGATIVE = r"^(\(\d[\d.,]*\)|\d[\d.,]*-)$"  # (1.5) and 1.5-
_NUMBER_LIST = r"^\d+((, ?\d+){2,}|(\.\d+){2,}|( \d+){2,})$"  # such as an RGB triple, a date or a version
_THOUSANDS = r"^[1-9]\d{0,2}([,. ]\d{3})+$"
_MIN_NUMERAL_FRACTION = 0.1


def is_word(cell: str) -> bool:
    """Return whether a stripped cell is neither number-like nor a missing value."""
    return not NUMERAL.match(cell) and cell.lower() not in MISSING_VALUES


def strip_cells(cells: Cells) -> pa.Array:
    """Strip whitespace and the apostrophe that escapes a formula. Blank cells become null."""
    texts = pc.utf8_trim_whitespace(pa.array(cells, pa.string()) if isinstance(cells, Sequence) else cells)
    if pc.any(pc.starts_with(texts, "'")).as_py():
        texts = pc.replace_substring_regex(texts, f"^'{FORMULA_PREFIX[1:]}", r"\1")
    return pc.if_else(pc.equal(texts, ""), None, texts)


def normalize_names(cells: Cells) -> pa.Array:
    """Remove zero-width characters, convert Unicode spaces to ASCII and strip whitespace."""
    visible = pc.replace_substring_regex(cells, "[\u200b\u2060\ufeff]", "")
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(visible, r"\p{Zs}", " "))


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate. Other values are unchanged."""
    return re.sub(FORMULA_PREFIX, r"'\1", value) if isinstance(value, str) else value


def _mask_missing(cells: Cells) -> pa.Array:
    texts = strip_cells(cells)
    return pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING_VALUES)), None, texts)


def _match_numerals(texts: pa.Array) -> pa.Array:
    """Return a mask of the number-like texts. Beside a list such as 210,180,7, 210,180,140 is a list too."""
    is_numeral = pc.match_substring_regex(texts, f"{NUMERAL.pattern}|{_ACCOUNTING_NEGATIVE}")
    is_list = pc.match_substring_regex(texts, _NUMBER_LIST)
    has_lists = pc.any(pc.and_not(is_list, pc.match_substring_regex(texts, _THOUSANDS))).as_py()
    return pc.and_not(is_numeral, is_list) if has_lists else is_numeral


def is_mostly_numeric(cells: Cells) -> bool | None:
    """Return whether half of the non-missing cells are number-like, or None if there are none."""
    fraction = pc.mean(_match_numerals(_mask_missing(cells))).as_py()
    return None if fraction is None else bool(fraction >= 0.5)


def is_numeric_column(cells: pa.Array) -> bool:
    """Return whether a column must parse as numbers. An empty column is numeric: it is a bad band.

    A minority of numbers suffices if the words vary less than they do, as markers such as "n.d." would.
    """
    with suppress(pa.ArrowInvalid):  # fast path for plain numbers
        return cells.cast(pa.float64()) is not None
    texts = _mask_missing(cells).drop_null()
    numerals = texts.filter(_match_numerals(texts))
    if 2 * len(numerals) >= len(texts):
        return True
    is_varied = 2 * len(numerals.unique()) >= len(texts.unique())
    return is_varied and len(numerals) >= _MIN_NUMERAL_FRACTION * len(texts)


def cast_cells(cells: Cells, decimal: str, *data_types: pa.DataType) -> pa.Array:
    """Cast to the first of ``data_types`` that fits every cell, or return None. Missing numbers are null."""
    texts = pc.replace_substring(pc.utf8_ltrim(_mask_missing(cells), "+"), "\u2212", "-")
    # These must fail the cast: Arrow reads 0x10 as 16, and with decimal commas a point separates thousands.
    for character in "xX." if decimal == "," else "xX":
        texts = pc.replace_substring(texts, character, " ")
    if decimal == ",":
        texts = pc.replace_substring(texts, ",", ".")
    for data_type in data_types:
        with suppress(pa.ArrowInvalid):
            return strip_cells(cells) if data_type == pa.string() else pc.cast(texts, data_type)
    return None


def cast_floats(cells: Cells, decimal: str) -> Floats | None:
    """Return the cells as float64 with NaN for missing values, or None if one is not a number."""
    texts = pa.array(cells, pa.string())
    with suppress(pa.ArrowInvalid):  # fast path for plain numbers
        if decimal == ".":
            return np.asarray(texts.cast(pa.float64()))
    numbers = cast_cells(texts, decimal, pa.float64())
    return None if numbers is None else np.asarray(numbers)


def parse_float_cells(
    cells: Sequence[str], decimal: str, columns: Sequence[object], describe_row: Callable[[int], str]
) -> Floats:
    """Parse the row-major cells of ``columns``, or raise an InputError that locates the first invalid one."""
    if (numbers := cast_floats(cells, decimal)) is not None:
        return numbers
    suspects = range(len(cells))
    while half := len(suspects) // 2:
        is_first_half_valid = cast_floats(cells[suspects[0] : suspects[half]], decimal) is not None
        suspects = suspects[half:] if is_first_half_valid else suspects[:half]
    row, column = divmod(suspects[0], len(columns))
    raise InputError(
        f"{describe_row(row)}: {cells[suspects[0]][:40]!r} in column {columns[column]!r} is not a number. "
        f"Use the format 1234{decimal}5, leave the cell empty, or exclude the column."
    )


def infer_cell_values(cells: pa.Array, decimal: str, is_id: bool = False) -> Values:
    """Convert a column to the first of int64, float64, bool and string that fits every cell.

    It remains text if conversion would merge codes such as 1.1 and 1.10 or, with ``is_id``, 1 and 01.
    """
    column = cast_cells(cells, decimal, pa.int64(), pa.float64(), pa.bool_(), pa.string())
    values = np.asarray(column)
    if not is_id and values.dtype.kind != "f":
        return values
    is_present = ~np.asarray(column.is_null(nan_is_null=True))
    is_code = is_present if is_id else is_present & ~is_exact_integer(values)
    texts = pc.if_else(is_present, strip_cells(cells), None)
    is_lossy = len(texts.filter(is_code).unique()) > len(set(values[is_code]))
    return np.asarray(texts) if is_lossy else values


def is_exact_integer(values: Floats) -> Bools:
    """Return a mask of the whole floats that are small enough to stand for only one integer."""
    return np.asarray((values == values.round()) & (np.abs(values) < 2**53))
