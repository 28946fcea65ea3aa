"""Detection of a text table's delimiter, decimal mark, preamble and header from its first rows."""

import csv
import io
import re
from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from milmd_dask.display import format_names
from milmd_dask.errors import InputError
from milmd_dask.io.files import file_types
from milmd_dask.io.files.paths import TEXT_SUFFIXES, get_filesystem
from milmd_dask.io.tables.cells import (
    MISSING_VALUES,
    NUMERAL,
    is_mostly_numeric,
    is_word,
    normalize_names,
    strip_cells,
)
from milmd_dask.io.tables.header import are_column_numbers, is_header_row

COMMENT_PREFIXES = ("#", "@", "%", "//")
MAX_LINE_BYTES = 16 * 2**20
NOT_UTF8 = '{} is not UTF-8 text. Save the table as "CSV UTF-8".'

_DELIMITERS = "\t;,| "  # the first wins a tie, because commas and spaces also occur inside cells
_SAMPLE_BYTES = 2**16
_MAX_SAMPLE_BYTES = 2**22
_MIN_SAMPLE_ROWS = 20
_COMMENT_LINE = re.compile(r"[\ufeff\s]*(#+|%+|//) ")
_KEY_VALUE_LINE = re.compile(r'[\ufeff\s"]*[^\W\d][^:=,;|\t]*(=|:([\s,;"]|$))')

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))  # a cell may contain a whole document


class TableLayout(NamedTuple):
    """The parameters that a task needs to parse any block of a text table."""

    location: str
    delimiter: str
    decimal: str
    names: tuple[str, ...]  # blank for an unnamed column
    header: str  # verbatim, to skip its repetitions in concatenated files
    data_offset: int  # bytes
    padding: int = 0  # the number of trailing empty cells in most rows
    numeric_columns: tuple[int, ...] = ()  # as seen in the first rows
    comments: bool | None = None  # whether lines with a comment prefix are skipped; None decides by content


class Row(NamedTuple):
    """A non-empty row of text cells."""

    cells: list[str]
    width: int  # the cell count without trailing empty cells
    lines: slice
    first_line: str

    @property
    def has_comment_prefix(self) -> bool:
        """Whether the row starts like a comment. Data cells such as ``#12`` and ``@name`` also do."""
        return self.cells[0].startswith(COMMENT_PREFIXES) and self.cells[0].lower() not in MISSING_VALUES

    @property
    def has_comment_syntax(self) -> bool:
        """Whether the row starts with an unquoted comment prefix and a space."""
        return _COMMENT_LINE.match(self.first_line) is not None

    @property
    def is_key_value(self) -> bool:
        """Whether the row has the form ``Key: value`` or ``key=value``."""
        return _KEY_VALUE_LINE.match(self.first_line) is not None

    def has_width(self, width: int) -> bool:
        """Return whether the row has ``width`` cells, apart from empty ones after them."""
        return self.width <= width <= len(self.cells)

    def is_valid_data(self, width: int, numeric_columns: tuple[int, ...]) -> bool:
        """Return whether the row has ``width`` cells, and no word in any of ``numeric_columns``."""
        return self.has_width(width) and not any(is_word(self.cells[index]) for index in numeric_columns)


def is_comment_row(row: Row, layout: TableLayout) -> bool | None:
    """Return whether a row among the data is a comment, or None if it is valid as both."""
    if not row.has_comment_prefix:
        return False
    if layout.comments is not None:
        return layout.comments and not row.first_line.lstrip().startswith('"')
    width = len(layout.names)
    if row.is_valid_data(width, layout.numeric_columns):
        return None if row.has_comment_syntax else False
    if row.has_comment_syntax or row.width == 1 < width:
        return True
    # Other rows with numbers are malformed data, such as one that starts with #VALUE!, and must be reported.
    return not row.has_width(width) and not is_mostly_numeric(row.cells[1:])


def split_rows(lines: list[str], delimiter: str) -> list[Row]:
    """Split lines into rows of stripped cells, and skip empty rows."""
    cleaned = (line.lstrip("\ufeff").rstrip("\x1a") for line in lines)
    if delimiter == " ":
        cleaned = (line.replace("\t", " ").strip() + "\n" for line in cleaned)
    reader = csv.reader(cleaned, delimiter=delimiter, skipinitialspace=True)
    rows = []
    start = 0
    for cells in reader:
        if width := next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0):
            rows.append(Row(list(map(str.strip, cells)), width, slice(start, reader.line_num), lines[start]))
        start = reader.line_num
    return rows


def detect_table_layout(
    location: str, header: bool | None = None, comments: bool | None = None
) -> TableLayout:
    """Return the layout of a text table, or raise InputError if it is ambiguous. See ``read_samples``."""
    for name, value in {"header": header, "comments": comments}.items():
        if not isinstance(value, bool | None):  # for pandas, header=0 means that there is one
            raise InputError(f"{name} must be True, False or None; got {value!r}.")
    lines = _read_first_lines(location)
    splits = {delimiter: split_rows(lines, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(splits, key=lambda candidate: _score_delimiter(splits[candidate], candidate)[0])
    if not (rows := splits[delimiter]):
        raise InputError(f"{location} contains no table: it is empty, or starts with an unclosed quote.")
    _, cell_count = _score_delimiter(rows, delimiter)
    width = max(row.width for row in rows if len(row.cells) == cell_count)
    numeric_columns = _find_numeric_columns(rows, width)
    start = _find_table_start(rows, width, numeric_columns)
    body = [row for row in rows[start + 1 :] if not row.has_comment_syntax]
    decimal = _detect_decimal_mark(location, body or [rows[start]], delimiter)
    layout = TableLayout(location, delimiter, decimal, ("",) * width, "", 0, 0, numeric_columns, comments)
    names, header_row = _find_header(layout, rows[: start + 1], body, header)
    if header_row is None:
        data_line = _find_first_data_row(layout, rows[: start + 1], header).lines.start
        header_text = ""
    else:
        data_line = header_row.lines.stop
        # A data row may equal a header of column numbers, and is then no repetition of it.
        may_be_data = are_column_numbers(names) and not is_header_row(names, _list_cells(body), decimal)
        header_text = "" if may_be_data else "".join(lines[header_row.lines])
    names = normalize_names(strip_cells(names)).fill_null("").to_pylist() + [""] * (width - len(names))
    return layout._replace(
        names=tuple(names),
        header=header_text.strip("\ufeff\r\n"),
        data_offset=len("".join(lines[:data_line]).encode()),
        padding=max(0, cell_count - len(names)),
    )


def _list_cells(rows: list[Row]) -> list[list[str]]:
    return [row.cells for row in rows]


def _find_header(
    layout: TableLayout, head: list[Row], body: list[Row], header: bool | None
) -> tuple[list[str], Row | None]:
    """Return the column names and their row, if any. ``head`` is the preamble and the table's first row."""
    if header is False:
        return [], None
    *preamble, first = head
    names = first.cells[: first.width]
    is_header = is_header_row(names, _list_cells(body), layout.decimal)
    comment_names = _parse_comment_header(layout, preamble[-1], [first, *body]) if preamble else []
    if comment_names and not is_header:
        return comment_names, preamble[-1]
    if header or is_header:
        return names, first
    if preamble and not (preamble[-1].has_comment_prefix or preamble[-1].is_key_value):
        _reject_short_header(layout, preamble[-1])
    if is_header is None:
        raise InputError(
            f"Line {first.lines.stop} of {layout.location} ({format_names(names)}) may be a header or data. "
            'Pass header=True or header=False (--header or --no-header), or use names such as "450 nm".'
        )
    return [], None


def _reject_short_header(layout: TableLayout, row: Row) -> None:
    if max(1, len(layout.names) // 2) < row.width < len(layout.names):
        raise InputError(
            f"Line {row.lines.stop} of {layout.location} names {row.width} columns, but the rows have "
            f"{len(layout.names)}. Name every column, or pass header=False (--no-header) to skip that line."
        )


def _find_first_data_row(layout: TableLayout, head: list[Row], header: bool | None) -> Row:
    """Return the first row of a table without a header. It may be one that looked like preamble."""
    *preamble, first = head
    for row in reversed(preamble):
        if not row.is_valid_data(len(layout.names), layout.numeric_columns):
            break
        if header is None and not row.has_comment_prefix:
            raise InputError(
                f"Line {row.lines.stop} of {layout.location} ({row.cells[0][:30]!r}) may be a title or data. "
                "Remove it, or pass header=False (--no-header) to read it as data."
            )
        first = row
    return first


def _read_first_lines(location: str) -> list[str]:
    file_type = file_types.detect_file_type(location)
    starts_with_markup = file_type == file_types.XML and location.lower().endswith(TEXT_SUFFIXES)
    if file_type not in (file_types.TEXT, file_types.EMPTY) and not starts_with_markup:
        if file_type == file_types.BINARY:
            file_type += ", or text with NUL characters"
        raise InputError(f'{location} is {file_type}, not a text table. Save the table as "CSV UTF-8".')
    lines = []
    size = data_line_count = 0
    try:
        with io.TextIOWrapper(get_filesystem(location).open(location, "rb"), "utf-8", newline="") as file:
            while line := file.readline(MAX_LINE_BYTES):
                lines.append(line)
                size += len(line)
                data_line_count += not line.startswith(COMMENT_PREFIXES)
                if size >= (_SAMPLE_BYTES if data_line_count >= _MIN_SAMPLE_ROWS else _MAX_SAMPLE_BYTES):
                    break
    except UnicodeError:
        raise InputError(NOT_UTF8.format(location)) from None
    return lines


def _exclude_annotations(rows: list[Row]) -> list[Row]:
    """Return the rows that resemble neither comments nor metadata, or all rows if there are none."""
    return [row for row in rows if not (row.has_comment_prefix or row.is_key_value)] or rows


def _score_delimiter(rows: list[Row], delimiter: str) -> tuple[float, int]:
    """Return the fraction of rows that have the most common cell count, and that count."""
    rows = _exclude_annotations(rows)
    histogram = Counter(len(row.cells) for row in rows)
    cell_count = max(histogram, key=lambda count: (histogram[count], count), default=0)
    # Spaces also occur between words, and after other delimiters.
    if cell_count < 2 or (delimiter == " " and not _are_space_delimited_numbers(rows[-1].cells)):
        return 0.0, cell_count
    return histogram[cell_count] / len(rows), cell_count


def _are_space_delimited_numbers(cells: list[str]) -> bool:
    return not any(cell.endswith(tuple(";,|")) for cell in cells) and bool(is_mostly_numeric(cells))


def _find_numeric_columns(rows: list[Row], width: int) -> tuple[int, ...]:
    """Return the columns that are mostly numeric in the last of ``rows``, which are below any header."""
    complete = [row.cells[:width] for row in _exclude_annotations(rows) if row.has_width(width)]
    columns = zip(*complete[len(complete) // 2 :][-_MIN_SAMPLE_ROWS:], strict=True)
    return tuple(
        index
        for index, cells in enumerate(columns)
        if sum(map(is_word, cells)) < sum(NUMERAL.match(cell) is not None for cell in cells)
    )


def _find_table_start(rows: list[Row], width: int, numeric_columns: tuple[int, ...]) -> int:
    """Return the index of the header, or of the first data row if there is no header."""
    leading = takewhile(lambda row: row.is_key_value or _is_preamble(row, width), rows)
    metadata_end = max(
        (end for end, row in enumerate(leading, 1) if row.is_key_value and not row.has_width(width)),
        default=0,
    )
    start = next(
        (index for index in range(metadata_end, len(rows)) if not _is_preamble(rows[index], width)), 0
    )
    valid = (
        index
        for index, row in enumerate(rows[start:], start)
        if not row.is_key_value and row.is_valid_data(width, numeric_columns)
    )
    if (last := next(valid, start) - 1) <= start:
        return start
    # Metadata may be as wide as the table. The header is then the row of names directly above the data,
    # unless it continues the row before it, as a row of units does.
    previous, row = rows[last - 1 : last + 1]
    is_separate = previous.lines.stop < row.lines.start or previous.is_key_value or previous.width != width
    has_names = row.width == width and not any(NUMERAL.match(row.cells[index]) for index in numeric_columns)
    return last if is_separate and has_names and not row.has_comment_prefix else start


def _is_preamble(row: Row, width: int) -> bool:
    """Return whether a leading row is a comment, a title or metadata. Spreadsheets pad these with cells."""
    first = row.cells[0]
    if row.has_comment_prefix:
        is_column_name = first in COMMENT_PREFIXES  # "#" for row numbers, "%" for percentages
        is_table_row = row.width == width and (is_column_name or is_mostly_numeric(row.cells[1:]))
        return row.has_comment_syntax or not is_table_row
    if row.is_key_value and (not row.has_width(width) or (row.width == 2 and first.endswith((":", "=")))):
        return True
    return is_word(first) and (len(row.cells) < width or 2 * row.width <= width)


def _detect_decimal_mark(location: str, rows: list[Row], delimiter: str) -> str:
    if delimiter != ";" and not any("," in "".join(row.cells) for row in rows):
        return "."
    numerals = [(row.lines.stop, cell) for row in rows for cell in filter(NUMERAL.match, row.cells)]
    commas, points = ([(line, cell) for line, cell in numerals if cell.count(mark) == 1] for mark in ",.")
    mark = "," if len(commas) > len(points) else "."
    examples = commas if mark == "," else points
    # Semicolons imply decimal commas, other delimiters points. The other mark may separate thousands.
    may_be_thousands = all(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) for _, cell in examples)
    if examples and (mark == ",") != (delimiter == ";") and may_be_thousands:
        line, cell = examples[0]
        raise InputError(
            f"Line {line} of {location}: {cell!r} may be {cell.replace(mark, '')} or a decimal fraction. "
            "Save the table with comma delimiters, decimal points and no thousands separators."
        )
    return mark


def _parse_comment_header(layout: TableLayout, row: Row, body: list[Row]) -> list[str]:
    """Return the column names in a comment-like header, such as numpy.savetxt's or ``@time,...``, if any."""
    first, *rest = row.cells[: row.width]
    names = rest if first in COMMENT_PREFIXES else [first.lstrip("# "), *rest]
    if not row.has_comment_prefix or len(names) != len(layout.names):
        return []
    is_header = is_header_row(names, _list_cells(body), layout.decimal)
    if is_header is None:
        is_header = not row.is_valid_data(len(names), layout.numeric_columns)
    return names if is_header else []
