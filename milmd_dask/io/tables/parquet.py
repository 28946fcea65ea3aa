"""Samples from a Parquet file or a directory of them, with optional Hive partitions such as ``year=2024``.

This does not use ``pyarrow.dataset``, whose scanner buffers a whole row group and reads ``bag=007`` as 7.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import call
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.files.lazy import FileSnapshot
from milmd_dask.io.files.paths import get_filesystem
from milmd_dask.io.tables import features, partitions
from milmd_dask.io.tables.columns import ColumnOptions, assign_column_roles
from milmd_dask.io.tables.samples import SampleTable, build_sample_table, decode_label_column
from milmd_dask.parallel.blocks import BLOCK_BYTES, Array
from milmd_dask.parallel.execution import map_in_threads
from milmd_dask.types import Floats, Values

MAX_PARTITION_BYTES = 256 * 2**20  # of features; a larger row group is split between tasks
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

type _HiveValues = dict[str, str | None]  # the constant columns that a file's directory names declare


class _FileMetadata(NamedTuple):
    location: str
    schema: pa.Schema
    row_group_sizes: list[int]
    hive_values: _HiveValues


class _RowRange(NamedTuple):
    """``row_count`` rows from ``start``, which counts from the first of ``row_groups``."""

    location: str
    hive_values: _HiveValues
    row_groups: list[int]
    start: int
    row_count: int


def read_parquet_samples(location: str, file_locations: Sequence[str], options: ColumnOptions) -> SampleTable:
    """Read the files at ``location`` as one table. Of a large one, only labels and bags are read eagerly."""
    snapshots = {name: FileSnapshot.from_path(name) for name in file_locations}
    all_files = (_read_metadata(name, name.removeprefix(location)) for name in file_locations)
    files = [file for file in all_files if any(file.row_group_sizes)]
    schema = _unify_schemas(location, files)
    names = schema.names

    excluded = (*features.get_index_columns(schema), *files[0].hive_values)
    is_numeric = [features.is_numeric_type(field.type) and field.name not in excluded for field in schema]
    requested = features.find_feature_columns(names, options.features)
    vectors = [index for index, field in enumerate(schema) if features.is_vector_type(field.type)]
    roles = assign_column_roles(names, is_numeric, options, requested or vectors)
    widths = {
        index: _read_vector_width(files, schema, index) if index in vectors else 0 for index in roles.features
    }
    feature_names = features.list_feature_names(names, widths)

    dtype = features.select_float_dtype(schema.types[index] for index in widths)
    row_bytes = len(feature_names) * np.dtype(dtype).itemsize
    ranges = [rows for file in files for rows in _split_file(file, row_bytes)]
    table = partitions.TablePartitions(ranges, snapshots)
    read_features = partial(
        _read_features, _select_fields(schema, list(widths)), list(widths.values()), dtype
    )
    is_lazy = table.row_count * row_bytes > partitions.LAZY_BYTES

    def read_labels(index: int) -> Values:
        return decode_label_column(
            (_read_columns(_select_fields(schema, [index]), rows)[0].combine_chunks() for rows in ranges),
            names[index],
            lambda row: f"Row {row} (zero-based) of {location}",
            is_bag_id=index == roles.bag,
        )

    def read_non_features() -> tuple[Values | None, Values | None, pa.Table | partitions.LazyColumns]:
        labels, bags = (None if index is None else read_labels(index) for index in roles.decoded)
        others = table.map_columns(partial(_read_columns, _select_fields(schema, roles.others)))
        return labels, bags, others if is_lazy else others[:]

    X: Array
    tasks: list[Callable[[], Any]] = [read_non_features]
    if is_lazy:
        X = table.map_features(read_features, feature_names, dtype)
    else:
        X = np.empty((table.row_count, len(feature_names)), dtype)
        outputs = np.split(X, table.row_offsets[1:-1])
        tasks += [partial(read_features, *pair) for pair in zip(ranges, outputs, strict=True)]
    labels, bags, others = map_in_threads(call, tasks)[0]
    return build_sample_table(
        location,
        X,
        labels,
        bags,
        others,
        roles.metadata,
        wavelength=roles.wavelengths,
        band=feature_names if requested or roles.wavelengths is None else None,
    )


def _read_metadata(location: str, relative_path: str) -> _FileMetadata:
    try:
        with get_filesystem(location).open(location, "rb") as file:
            reader = pq.ParquetFile(file)
            schema = reader.schema_arrow
            footer = reader.metadata
    except (pa.ArrowInvalid, OSError) as error:
        raise StoreError(f"{location} is not a complete Parquet file: {error}") from error
    sizes = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
    pairs = (map(unquote, pair) for pair in re.findall(r"/([^/=]+)=([^/]*)(?=/)", relative_path))
    hive_values = {
        name: None if value == _HIVE_NULL else value for name, value in pairs if name not in schema.names
    }
    return _FileMetadata(location, schema, sizes, hive_values)


def _unify_schemas(location: str, files: Sequence[_FileMetadata]) -> pa.Schema:
    """Return the common schema of the non-empty ``files``, followed by their Hive columns."""
    if not files:
        raise InputError(f"{location} has no rows of data.")
    first = files[0]
    for file in files:
        if mismatched := {*file.schema.names, *file.hive_values} ^ {*first.schema.names, *first.hive_values}:
            raise InputError(
                f"Only one of {first.location} and {file.location} has the column {min(mismatched)!r}. "
                "All files must have the same columns."
            )
    try:
        schema = pa.unify_schemas([file.schema for file in files], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The files in {location} have incompatible schemas: {error}") from error
    for name in first.hive_values:
        is_integer = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", file.hive_values[name] or "0") for file in files)
        schema = schema.append(pa.field(name, pa.int64() if is_integer else pa.string()))
    # pandas restores its index from this metadata, but a RangeIndex describes only one file.
    pandas_metadata = schema.pandas_metadata
    if pandas_metadata and len(files) > 1:
        pandas_metadata["index_columns"] = features.get_index_columns(schema)
    return schema.with_metadata({"pandas": json.dumps(pandas_metadata)} if pandas_metadata else {})


def _split_file(file: _FileMetadata, row_bytes: int) -> Iterator[_RowRange]:
    """Yield row ranges that combine small row groups up to ``BLOCK_BYTES`` and split large ones."""
    row_groups = []
    row_count = 0
    for group, size in enumerate(file.row_group_sizes):
        row_groups.append(group)
        row_count += size
        if row_count and (row_count * row_bytes >= BLOCK_BYTES or group == len(file.row_group_sizes) - 1):
            step = math.ceil(row_count / math.ceil(row_count * row_bytes / MAX_PARTITION_BYTES))
            for start in range(0, row_count, step):
                yield _RowRange(
                    file.location, file.hive_values, row_groups, start, min(step, row_count - start)
                )
            row_groups = []
            row_count = 0


def _select_fields(schema: pa.Schema, indices: Sequence[int]) -> pa.Schema:
    return pa.schema([schema.field(index) for index in indices], schema.metadata)


def _read_vector_width(files: Sequence[_FileMetadata], schema: pa.Schema, index: int) -> int:
    for location, _, sizes, hive_values in files:
        all_rows = _RowRange(location, hive_values, list(range(len(sizes))), 0, sum(sizes))
        for batch in _iter_batches(_select_fields(schema, [index]), all_rows, 256):
            if width := features.get_vector_width(batch[0]):
                return width
    raise InputError(f"Every vector in column {schema.names[index]!r} is empty. Add the column to ignore.")


def _iter_batches(schema: pa.Schema, rows: _RowRange, batch_size: int) -> Iterator[pa.Table]:
    """Yield ``rows`` in batches cast to ``schema``, so that a large row group is never fully in memory."""
    stored_names = [name for name in schema.names if name not in rows.hive_values]
    stop = rows.start + rows.row_count
    position = 0
    with get_filesystem(rows.location).open(rows.location, "rb") as file:
        reader = pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False)
        for batch in reader.iter_batches(batch_size, rows.row_groups, stored_names, use_threads=False):
            selected = batch[max(0, rows.start - position) : stop - position]
            position += len(batch)
            if selected.schema.equals(schema):
                yield pa.Table.from_batches([selected], schema)
            elif len(selected):
                columns = [
                    pa.repeat(rows.hive_values[name], len(selected))
                    if name in rows.hive_values
                    else selected[name]
                    for name in schema.names
                ]
                yield pa.table(columns, schema.names).cast(schema)
            if position >= stop:
                return


def _read_columns(schema: pa.Schema, rows: _RowRange) -> pa.Table:
    return pa.concat_tables(_iter_batches(schema, rows, 2**16)) if len(schema) else schema.empty_table()


def _read_features(
    schema: pa.Schema, widths: list[int], dtype: type[np.floating], rows: _RowRange, out: Floats | None = None
) -> Floats:
    feature_count = sum(width or 1 for width in widths)
    matrix = np.empty((rows.row_count, feature_count), dtype) if out is None else out
    start = 0
    for batch in _iter_batches(schema, rows, max(1024, 2**20 // feature_count)):
        matrix[start : start + len(batch)] = features.to_feature_matrix(batch, widths, dtype)
        start += len(batch)
    return matrix
