"""Conversion of Arrow columns to a feature matrix. A column has one scalar or one vector per row."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from milmd_dask.errors import InputError
from milmd_dask.types import Floats

# Maps the index of each feature column to its vector length, or to 0 for a scalar column.
type FeatureWidths = dict[int, int]

_ELEMENT_NAME = re.compile(r"(.*)\[\d+\]", re.DOTALL)
_TILE_SIZE = 2**17  # values; columns are transposed to rows in tiles that fit in the CPU cache


def is_numeric_type(data_type: pa.DataType) -> bool:
    """Return whether an Arrow type is a numeric or boolean scalar."""
    predicates = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(predicate(data_type) for predicate in predicates)


def is_vector_type(data_type: pa.DataType) -> bool:
    """Return whether an Arrow type is a list of floats or 8-bit integers. Other lists are tokens or tags."""
    if not isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return False
    return bool(pa.types.is_floating(data_type.value_type) or data_type.value_type in (pa.int8(), pa.uint8()))


def get_index_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the columns in which pandas stored its index."""
    return [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]


def get_vector_width(column: pa.Array | pa.ChunkedArray) -> int:
    """Return the length of a column's first non-empty vector, or 0 if there is none."""
    lengths = pc.list_value_length(column)
    nonzero = lengths.filter(pc.greater(lengths, 0))
    return int(nonzero[0].as_py()) if len(nonzero) else 0


def list_feature_names(names: Sequence[str], widths: FeatureWidths) -> list[str]:
    """Return one name per feature. Vector elements have names such as ``embedding[0]``."""
    return [
        name
        for index, width in widths.items()
        for name in ([f"{names[index]}[{element}]" for element in range(width)] or [names[index]])
    ]


def find_feature_columns(names: Sequence[object], features: Iterable[str] | None) -> FeatureWidths | None:
    """Invert ``list_feature_names``. Return None unless every feature matches exactly one column."""
    if features is None:
        return None
    indices = {name: index for index, name in enumerate(names)}
    name_counts = Counter(names)
    widths: FeatureWidths = {}
    for feature in features:
        element = None if feature in indices else _ELEMENT_NAME.fullmatch(feature)
        name = element[1] if element else feature
        if name_counts[name] != 1:
            return None
        widths[indices[name]] = widths.get(indices[name], 0) + bool(element)
    return widths


def select_float_dtype(data_types: Iterable[pa.DataType]) -> type[np.floating]:
    """Return float32 if it is lossless for all ``data_types``, which halves the memory, and else float64."""
    value_types = {getattr(data_type, "value_type", data_type) for data_type in data_types}
    return np.float32 if value_types <= {pa.float32(), pa.float16(), pa.int8(), pa.uint8()} else np.float64


def to_feature_matrix(table: pa.Table, widths: Sequence[int], dtype: type[np.floating]) -> Floats:
    """Convert a table to shape (row, feature), with NaN for nulls. A scalar column has the width 0."""
    if not any(widths):
        return _stack_scalars(table, dtype)
    blocks = [
        _stack_vectors(table.field(index).name, table[index], width, dtype)
        if width
        else _stack_scalars(table.select([index]), dtype)
        for index, width in enumerate(widths)
    ]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)


def _stack_scalars(table: pa.Table, dtype: type[np.floating]) -> Floats:
    data_type = pa.from_numpy_dtype(dtype)
    if set(table.schema.types) != {data_type}:
        for field in table.schema:
            if not is_numeric_type(field.type) and not pa.types.is_null(field.type):
                raise InputError(f"The feature {field.name!r} must be numeric; got type {field.type}.")
        table = table.cast(pa.schema([(name, data_type) for name in table.column_names]), safe=False)
    matrix = np.empty(table.shape, dtype)
    start = 0
    for tile in filter(len, table.to_batches(max(1024, _TILE_SIZE // table.num_columns))):
        matrix[start : start + len(tile)] = tile.to_tensor(null_to_nan=True).to_numpy()
        start += len(tile)
    return matrix


def _stack_vectors(name: str, column: pa.ChunkedArray, width: int, dtype: type[np.floating]) -> Floats:
    """Convert a list column to shape (row, width). Null and empty lists become rows of NaN."""
    if column.null_count == len(column):
        return np.full((len(column), width), np.nan, dtype)
    if not is_numeric_type(getattr(column.type, "value_type", pa.null())):
        raise InputError(f"The feature {name!r} must contain lists of numbers; got type {column.type}.")
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if len(mismatched := lengths[(lengths != width) & (lengths > 0)]):
        raise InputError(f"Every vector in column {name!r} must have length {width}; got {mismatched[0]}.")
    values: Floats = pc.list_flatten(column).to_numpy().astype(dtype, copy=False).reshape(-1, width)
    if len(values) == len(column):
        return values
    matrix = np.full((len(column), width), np.nan, dtype)
    matrix[lengths > 0] = values
    return matrix
