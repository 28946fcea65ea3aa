"""Delimited text: parsing in blocks of complete rows, and reading and writing of small tables.

Arrow parses a block where it can. Python's reader takes those with comments, padding or invalid rows.
"""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, takewhile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from milmd_dask.errors import InputError
from milmd_dask.io.files.paths import get_filesystem, resolve_input_path
from milmd_dask.io.store.manifest import OutputKind
from milmd_dask.io.store.transaction import open_output
from milmd_dask.io.tables.cells import (
    escape_formula,
    infer_cell_values,
    is_numeric_column,
    normalize_names,
    parse_float_cells,
    strip_cells,
)
from milmd_dask.io.tables.features import to_feature_matrix
from milmd_dask.io.tables.layout import (
    COMMENT_PREFIXES,
    MAX_LINE_BYTES,
    NOT_UTF8,
    Row,
    TableLayout,
    detect_table_layout,
    is_comment_row,
    split_rows,
)
from milmd_dask.types import Floats, PathLike

TEXT_BLOCK_BYTES = 8 * 2**20
_MAX_TABLE_BYTES = 128 * 2**20  # for a TextTable
_ARROW_BYTES_PER_COLUMN = 4096  # amortizes Arrow's overhead per column and block
# Arrow tests every cell against each of these. One that starts like a number would slow parsing by 20%.
_ARROW_NULL_VALUES = ("", "NA", "N/A", "#N/A", "null", "NULL", "None", "?")
_STARTS_WITH_WORD = re.compile(rb'[\s",;|]*[\w\xc3-\xf4]')  # the byte range has UTF-8's lead bytes of letters


def iter_text_blocks(layout: TableLayout, block_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield (byte offset, text) for blocks of complete data rows, of about ``block_bytes`` each."""
    filesystem = get_filesystem(layout.location)
    file_size = filesystem.size(layout.location)
    offset = layout.data_offset
    while offset < file_size:
        text = filesystem.cat_file(layout.location, offset, min(file_size, offset + block_bytes))
        length = _find_last_row_end(text, layout.delimiter, is_last_block=offset + block_bytes >= file_size)
        if offset + length == file_size:
            _reject_total_row(layout, offset, text.splitlines())
        if length:
            yield offset, text[:length]
        elif block_bytes < min(MAX_LINE_BYTES, file_size - offset):
            block_bytes *= 2
        else:
            raise InputError(
                f"{format_line_location(layout, offset, 0)} is unterminated. Check its quotation marks."
            )
        offset += length


def _find_last_row_end(text: bytes, delimiter: str, is_last_block: bool) -> int:
    """Return the end offset of the last complete row. Quoted cells may span lines; inner quotes are text."""
    opening_quote = rf'(?:(?<![^\r\n{delimiter}])|(?<=[\r\n{delimiter}] ))"'
    balanced = re.compile(rf'(?:[^"]++|{opening_quote}(?:[^"]++|"")*+"|(?!{opening_quote})")*+'.encode())

    def find_line_start(position: int) -> int:  # a trailing CR may be the first half of a CRLF
        line_feed = text.rfind(b"\n", 0, position)
        return 1 + max(line_feed, text.rfind(b"\r", line_feed + 1, min(position, len(text) - 1)))

    end = len(text) if is_last_block else find_line_start(len(text))
    while b'"' in text and (match := balanced.match(text, 0, end)) and match.end() < end:
        end = find_line_start(match.end())
    return end


def _reject_total_row(layout: TableLayout, offset: int, lines: list[bytes]) -> None:
    last = next((index for index in reversed(range(len(lines))) if _STARTS_WITH_WORD.match(lines[index])), 0)
    if re.match(rf'(?i)\s*"?((grand )?totals?|sum):?"?\s*([{layout.delimiter}]|$)'.encode(), lines[last]):
        raise InputError(f"{format_line_location(layout, offset, last)} looks like a total row. Remove it.")


def get_line_number(layout: TableLayout, offset: int) -> int:
    """Return the one-based number of the line at a byte offset. This scans the file up to ``offset``."""
    with io.TextIOWrapper(
        get_filesystem(layout.location).open(layout.location), "latin-1", newline=""
    ) as lines:
        line_ends = accumulate(map(len, lines))
        return 1 + sum(1 for _ in takewhile(lambda end: end <= offset, line_ends))


def format_line_location(layout: TableLayout, offset: int, line_index: int) -> str:
    """Return "Line N of FILE" for a zero-based line of the block at a byte offset."""
    return f"Line {get_line_number(layout, offset) + line_index} of {layout.location}"


def parse_text_block(
    layout: TableLayout, offset: int, text: bytes, float_columns: Iterable[int], text_columns: Iterable[int]
) -> tuple[Floats, dict[int, pa.Array]]:
    """Return a block's ``float_columns`` in shape (row, column), and its ``text_columns`` by index."""
    float_columns = list(float_columns)
    text_columns = sorted(text_columns)
    if _can_arrow_parse(layout, text):
        with suppress(pa.ArrowInvalid):
            return _parse_with_arrow(layout, text, float_columns, text_columns)
    rows = split_data_rows(layout, offset, text)
    floats = parse_float_cells(
        [row.cells[index] for row in rows for index in float_columns],
        layout.decimal,
        [layout.names[index] or index for index in float_columns],
        lambda row: format_line_location(layout, offset, rows[row].lines.start),
    )
    texts = {index: pa.array([row.cells[index] for row in rows], pa.string()) for index in text_columns}
    return floats.reshape(len(rows), len(float_columns)).copy(), texts


def _parse_with_arrow(
    layout: TableLayout, text: bytes, float_columns: list[int], text_columns: list[int]
) -> tuple[Floats, dict[int, pa.Array]]:
    width = len(layout.names)
    types = dict.fromkeys(map(str, float_columns), pa.float64())
    types |= dict.fromkeys(map(str, text_columns), pa.string())
    types = types or {"0": pa.string()}  # with no column selected, Arrow would infer and convert all
    types |= dict.fromkeys(map(str, range(width, width + layout.padding)), pa.null())
    table = csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(
            column_names=list(map(str, range(width + layout.padding))),
            block_size=2**20 + _ARROW_BYTES_PER_COLUMN * width,
            use_threads=False,
        ),
        csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=b'"' in text),
        csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            decimal_point=layout.decimal,
            null_values=_ARROW_NULL_VALUES,
        ),
    )
    floats: Floats = np.empty((len(table), 0))
    if float_columns:
        floats = to_feature_matrix(table.select(list(map(str, float_columns))), (), np.float64)
    return floats, {index: table[str(index)].combine_chunks() for index in text_columns}


def _can_arrow_parse(layout: TableLayout, text: bytes) -> bool:
    """Return whether a block has no non-data lines and no space padding, which Arrow would misread."""
    blank = f'[ \t"\xa0\x1a{layout.delimiter}]'
    prefixes = "|".join(map(re.escape, filter(None, [*COMMENT_PREFIXES, "\ufeff", layout.header[:200]])))
    non_data_line = f"({blank}+([\r\n]|$)|{blank}*({prefixes}))"
    # The regex engine is fastest with a single first character, so each line start has its own pattern.
    patterns = [line_start + non_data_line for line_start in "^\n\r"]
    if b'"' in text:
        patterns.append(' "')
    if layout.delimiter == " ":
        patterns.append("(^|[\r\n ]) | ([\r\n]|$)|\t")
    buffers = [None, pa.py_buffer(np.array([0, len(text)], np.int32)), pa.py_buffer(text)]
    block = pa.Array.from_buffers(pa.string(), 1, buffers)
    return not any(pc.match_substring_regex(block, pattern)[0].as_py() for pattern in patterns)


def split_data_rows(layout: TableLayout, offset: int, text: bytes) -> list[Row]:
    """Return the rows of a block, without comments and repeated headers. A wrong cell count is an error."""
    try:
        lines = io.StringIO(text.decode(), newline="").readlines()
    except UnicodeError:
        raise InputError(NOT_UTF8.format(layout.location)) from None
    rows = []
    width = len(layout.names)
    for row in split_rows(lines, layout.delimiter):
        is_comment = is_comment_row(row, layout)
        if is_comment or (row_text := "".join(lines[row.lines]).strip("\ufeff\r\n")) == layout.header:
            continue
        if is_comment is None:
            raise InputError(
                f"{format_line_location(layout, offset, row.lines.start)} ({row_text[:30]!r}) may be a "
                "comment or data. Pass comments=True to skip such lines or comments=False to read them "
                "(--comments or --no-comments), or else remove the line or quote its first cell."
            )
        if not row.has_width(width):
            raise InputError(
                f"{format_line_location(layout, offset, row.lines.start)} ({row_text[:30]!r}) has "
                f"{len(row.cells)} cells, but the table has {width} columns. Correct or remove that line."
            )
        rows.append(row)
    return rows


class TextTable:
    """An in-memory text table of labels, spectra or results. ``columns`` has every column as strings."""

    def __init__(self, layout: TableLayout) -> None:
        self.layout = layout
        self.location = layout.location
        self.names = layout.names
        if (size := get_filesystem(self.location).size(self.location)) > _MAX_TABLE_BYTES:
            raise InputError(
                f"{self.location} is {size / 2**20:,.0f} MiB, but a label or spectra table may be at most "
                f"{_MAX_TABLE_BYTES // 2**20} MiB. Split it, or remove columns."
            )
        self._text = b"".join(text for _, text in iter_text_blocks(layout, size))
        _, self.columns = parse_text_block(layout, layout.data_offset, self._text, (), range(len(self.names)))
        if not len(self.columns[0]):
            raise InputError(f"{self.location} has no rows of data.")

    @cached_property
    def line_numbers(self) -> list[int]:
        """The one-based line on which each row starts."""
        offset = self.layout.data_offset
        first_line = get_line_number(self.layout, offset)
        return [first_line + row.lines.start for row in split_data_rows(self.layout, offset, self._text)]

    def is_numeric(self, index: int) -> bool:
        """Return whether a column must parse as numbers."""
        return is_numeric_column(self.columns[index])

    def get_strings(self, index: int) -> list[str]:
        """Return a column as normalized strings."""
        return list(normalize_names(strip_cells(self.columns[index])).fill_null("").to_pylist())

    def parse_floats(self, indices: Iterable[int]) -> Floats:
        """Return the columns at ``indices`` as float64, of shape (row, column)."""
        return parse_text_block(self.layout, self.layout.data_offset, self._text, indices, ())[0]


def read_text_frame(path: PathLike) -> pd.DataFrame:
    """Read a small table into a frame indexed by line number. Unnamed columns are named by their index."""
    layout = detect_table_layout(resolve_input_path(path))
    table = TextTable(layout)
    columns = {
        index: infer_cell_values(normalize_names(cells), layout.decimal)
        for index, cells in table.columns.items()
    }
    frame = pd.DataFrame(columns, pd.Index(table.line_numbers, name="line"))
    frame.attrs.update(source=layout.location, decimal=layout.decimal)
    return frame.rename(columns=lambda index: layout.names[index] or index)


def get_numeric_column(frame: pd.DataFrame, name: object) -> Floats:
    """Return a ``read_text_frame`` column as float64, or raise an InputError that locates an invalid cell."""
    if (column := frame[name]).dtype.kind in "biuf":
        return np.asarray(column, np.float64)
    cells = column.fillna("").astype(str).tolist()
    source = frame.attrs["source"]
    return parse_float_cells(
        cells, frame.attrs["decimal"], [name], lambda row: f"Line {frame.index[row]} of {source}"
    )


def write_csv(
    frame: pd.DataFrame, path: PathLike, overwrite: bool = False, kind: OutputKind = "table"
) -> None:
    """Write a frame without its index, and escape text that a spreadsheet would evaluate."""
    escaped = frame.rename(columns=escape_formula).apply(
        lambda column: column if column.dtype.kind in "biufmM" else column.astype(object).map(escape_formula)
    )
    with open_output(path, kind, overwrite=overwrite) as output:
        # With CRLF as the terminator, cells that contain either CR or LF are quoted.
        escaped.to_csv(output.stage_file(), index=False, compression=None, lineterminator="\r\n")
