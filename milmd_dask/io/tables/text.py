"""Samples from delimited text, read in one pass. The features of a large file are parsed lazily."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from milmd_dask.errors import InputError
from milmd_dask.io.files.lazy import FileSnapshot
from milmd_dask.io.files.paths import get_filesystem
from milmd_dask.io.tables import csv, partitions
from milmd_dask.io.tables.cells import cast_cells, is_numeric_column, strip_cells
from milmd_dask.io.tables.columns import (
    ColumnOptions,
    ColumnRoles,
    assign_column_roles,
    check_band_names,
    is_identifier_name,
    warn_if_label_like,
)
from milmd_dask.io.tables.features import find_feature_columns
from milmd_dask.io.tables.layout import TableLayout
from milmd_dask.io.tables.samples import SampleTable, build_sample_table, decode_label_column
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.execution import get_local_thread_count, iter_in_threads, map_in_threads
from milmd_dask.types import Floats, Values

_HEAD_BYTES = 2**20
_OVERALLOCATION = 1.2  # relative to the estimated row count; unwritten pages use no memory
_TYPE_ORDER = (pa.int64(), pa.float64(), pa.string())  # from narrowest to widest

type _ColumnTypes = dict[int, pa.DataType]  # of the non-feature columns, by index


class _ByteRange(NamedTuple):
    location: str
    start: int
    stop: int
    row_count: int

    def read(self) -> bytes:
        return bytes(get_filesystem(self.location).cat_file(self.location, self.start, self.stop))


class _Block(NamedTuple):
    """The non-feature data of a parsed block."""

    byte_range: _ByteRange
    types: _ColumnTypes
    cells: dict[int, pa.Array]


def read_text_samples(layout: TableLayout, options: ColumnOptions) -> SampleTable:
    """Read a text table. Its first rows determine which columns are numeric, and later rows must agree."""
    location = layout.location
    names = layout.names
    snapshot = FileSnapshot.from_path(location)
    file_size = get_filesystem(location).size(location)
    is_lazy = file_size > partitions.LAZY_BYTES
    roles, head_types = _infer_columns(layout, options)
    float_columns = [] if is_lazy else roles.features

    def parse_block(offset_and_text: tuple[int, bytes]) -> tuple[_Block, Floats]:
        offset, text = offset_and_text
        features, cells = csv.parse_text_block(layout, offset, text, float_columns, roles.others)
        types = {index: _widen_type(layout, index, head_types[index], cells[index]) for index in cells}
        if is_lazy:
            cells = {index: cells[index] for index in roles.decoded if index is not None}
        return _Block(_ByteRange(location, offset, offset + len(text), len(features)), types, cells), features

    texts = csv.iter_text_blocks(layout, csv.TEXT_BLOCK_BYTES)
    parsed = iter_in_threads(parse_block, texts, get_local_thread_count() + 1)  # bounds the text in memory
    blocks, matrix = _collect_blocks(parsed, len(float_columns), file_size)
    types = {
        index: max((block.types[index] for block in blocks), key=_TYPE_ORDER.index) for index in head_types
    }
    table = partitions.TablePartitions([block.byte_range for block in blocks], {location: snapshot})

    def describe_row(row: int) -> str:
        (byte_range,), relative_rows = table.find_rows(slice(row, row + 1))
        (data_row,) = csv.split_data_rows(layout, byte_range.start, byte_range.read())[relative_rows]
        return csv.format_line_location(layout, byte_range.start, data_row.lines.start)

    def decode_labels(index: int) -> Values:
        chunks = (block.cells[index] for block in blocks)
        return decode_label_column(
            chunks, names[index] or index, describe_row, layout.decimal, index == roles.bag
        )

    X: Array = matrix
    if is_lazy:
        X = table.map_features(partial(_read_features, layout, roles.features), roles.features, float)
        others = table.map_columns(partial(_read_non_features, layout, types))
    else:
        others = pa.concat_tables(
            map_in_threads(lambda block: _cast_columns(layout, types, block.cells), blocks)
        )
    labels, bags = (None if index is None else decode_labels(index) for index in roles.decoded)
    has_feature_names = any(names) and (
        roles.wavelengths is None or find_feature_columns(names, options.features)
    )
    return build_sample_table(
        location,
        X,
        labels,
        bags,
        others,
        roles.metadata,
        wavelength=roles.wavelengths,
        band=[names[index] for index in roles.features] if has_feature_names else None,
    )


def _collect_blocks(
    parsed: Iterator[tuple[_Block, Floats]], feature_count: int, file_size: int
) -> tuple[list[_Block], Floats]:
    """Return the non-empty blocks and their (row, feature) matrix, filled in place to save memory."""
    blocks = []
    matrix = np.empty((0, feature_count))
    start = 0
    for block, features in parsed:
        stop = start + block.byte_range.row_count
        if stop == start:
            continue
        blocks.append(block)
        if stop > len(matrix):
            estimated_row_count = stop * file_size / block.byte_range.stop
            resized = np.empty((int(_OVERALLOCATION * estimated_row_count), feature_count))
            resized[:start] = matrix[:start]
            matrix = resized
        matrix[start:stop] = features
        start = stop
    return blocks, matrix[:start]


def _infer_columns(layout: TableLayout, options: ColumnOptions) -> tuple[ColumnRoles, _ColumnTypes]:
    """Infer the column roles and the types of the non-feature columns from the first non-empty block."""
    names = layout.names
    for offset, text in csv.iter_text_blocks(layout, min(_HEAD_BYTES, csv.TEXT_BLOCK_BYTES)):
        _, head = csv.parse_text_block(layout, offset, text, (), range(len(names)))
        if len(head[0]):
            break
    else:
        raise InputError(f"{layout.location} has no rows of data.")
    is_numeric = list(map(is_numeric_column, head.values()))
    requested = find_feature_columns(names, options.features)
    roles = assign_column_roles(names, is_numeric, options, requested or ())
    if roles.wavelengths is not None and not requested:
        metadata = (roles.others[position] for _, position in roles.metadata)
        check_band_names(layout.location, names, roles.features, filter(is_numeric.__getitem__, metadata))
    if not any(names):
        first_rows, _ = csv.parse_text_block(layout, offset, text, roles.features, ())
        warn_if_label_like(layout.location, roles, first_rows)
    return roles, {index: _widen_type(layout, index, _TYPE_ORDER[0], head[index]) for index in roles.others}


def _widen_type(layout: TableLayout, index: int, data_type: pa.DataType, cells: pa.Array) -> pa.DataType:
    """Return the narrowest type from ``data_type`` on that preserves keys: 007, +44 and id 1.10 are text."""

    def has_match(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(cells, rf"^\s*{pattern}\s*$")).as_py())

    if data_type == pa.string():
        return data_type
    cells = cells.unique()
    data_type = cast_cells(cells, layout.decimal, *_TYPE_ORDER[_TYPE_ORDER.index(data_type) :]).type
    is_lossy = data_type != pa.int64() and (is_identifier_name(layout.names[index]) or has_match(r"\d{16,}"))
    return pa.string() if is_lossy or has_match(r"(\+|-?0)\d+") else data_type


def _cast_columns(layout: TableLayout, types: _ColumnTypes, cells: dict[int, pa.Array]) -> pa.Table:
    def cast_column(index: int) -> pa.Array:
        if types[index] == pa.string():
            return strip_cells(cells[index])
        encoded = cells[index].dictionary_encode()  # so that each distinct cell is parsed once
        return cast_cells(encoded.dictionary, layout.decimal, types[index]).take(encoded.indices)

    return pa.table(list(map(cast_column, types)), [layout.names[index] or str(index) for index in types])


def _read_features(layout: TableLayout, columns: list[int], byte_range: _ByteRange) -> Floats:
    return csv.parse_text_block(layout, byte_range.start, byte_range.read(), columns, ())[0]


def _read_non_features(layout: TableLayout, types: _ColumnTypes, byte_range: _ByteRange) -> pa.Table:
    _, cells = csv.parse_text_block(layout, byte_range.start, byte_range.read() if types else b"", (), types)
    return _cast_columns(layout, types, cells)
