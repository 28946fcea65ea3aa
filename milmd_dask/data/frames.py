"""Feature extraction from pandas, polars, Arrow and Dask frames, and results in the input's frame type.

This does not use narwhals, which rejects duplicate column names, Arrow record batches and Arrow arrays.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed, delayed
from dask.task_spec import DataNode, Task
from dask.typing import Key

from milmd_dask.display import format_names
from milmd_dask.errors import InputError
from milmd_dask.io.maps.schema import MATERIAL_DIM
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.execution import compute_arrays
from milmd_dask.parallel.task_names import make_unique_name, wrap_constant
from milmd_dask.types import Floats, Values

if TYPE_CHECKING:
    import pyarrow as pa
    import xarray as xr

    from milmd_dask.io.tables.features import FeatureWidths

_FRAME_CLASSES = {
    "pandas": ("DataFrame",),
    "polars": ("DataFrame", "LazyFrame"),
    "pyarrow": ("Table", "RecordBatch"),
    "dask.dataframe": ("DataFrame",),
}
_SERIES_CLASSES = dict.fromkeys(_FRAME_CLASSES, ("Series",)) | {"pyarrow": ("Array", "ChunkedArray")}
_HEAD_ROW_COUNT = 1000  # for type inference


def _detect_library(value: object, classes: Mapping[str, Sequence[str]] = _FRAME_CLASSES) -> str | None:
    """Return the module name of the library that ``value`` belongs to, without importing any library."""
    for library, class_names in classes.items():
        if isinstance(value, tuple(getattr(sys.modules.get(library), name, ()) for name in class_names)):
            return library
    return None


def is_frame(value: object) -> bool:
    """Return whether ``value`` is a frame, or a series of vectors, of a supported library."""
    return _detect_library(value) is not None or _is_vector_series(value)


def _is_vector_series(value: Any) -> bool:
    library = _detect_library(value, _SERIES_CLASSES)
    if library is None:
        return False
    type_name = str(value.type if library == "pyarrow" else value.dtype).lower()
    if type_name == "object" and library == "pandas":
        return any(np.ndim(cell) for cell in value.iloc[:_HEAD_ROW_COUNT])
    return type_name == "object" or "list" in type_name or type_name.startswith("array")


@dataclass(frozen=True)
class FrameFeatures:
    """The feature matrix of a frame, and the metadata to convert results back to its type."""

    source: Any
    data: Array  # (row, feature)
    columns: Values | None  # (feature,) names, if all are strings
    wavelengths: Floats | None  # (feature,) nanometres, if the names are wavelengths
    partitions: _DaskPartitions | None

    def wrap_result(self, result: Array, name: str, last_axis: str | None = None) -> Any:
        """Return a series for shape (row,) or a frame for (row, last_axis), with the source's index."""
        library = _detect_library(self.source)
        columns = (
            [f"{last_axis or name}_{index}" for index in range(result.shape[1])] if result.ndim > 1 else None
        )
        if self.partitions is not None:
            return self.partitions.wrap_result(result, name, columns)
        if library == "pandas":
            return _to_pandas(result, self.source.index, name, columns)
        import pyarrow as pa

        if result.dtype == object:  # Arrow needs one type, but a string marker may be among integer classes
            result = np.where(np.equal(result, np.array(None)), result, result.astype(str))
        output = pa.table(list(result.T), columns) if columns else pa.array(result)
        if library == "polars":
            pl = sys.modules[library]
            return pl.DataFrame(output) if columns else pl.Series(name, output)
        return output

    def to_data_arrays(self, layers: dict[str, Array]) -> dict[str, xr.DataArray]:
        """Label (row,) results with the source's index as ``sample``. This computes a Dask frame's index."""
        import xarray as xr

        index = self.source.index if _detect_library(self.source) == "pandas" else None
        if self.partitions is not None:
            arrays, index = self.partitions.align_with_index(list(layers.values()))
            layers = dict(zip(layers, arrays, strict=True))
        coords: Any = None if index is None else {"sample": index.to_flat_index().rename("sample")}
        dims = ("sample", MATERIAL_DIM)
        return {name: xr.DataArray(layer, coords, dims[: layer.ndim]) for name, layer in layers.items()}


def extract_frame_features(
    value: Any, feature_names: Iterable[str] | None = None, for_scoring: bool = False
) -> FrameFeatures:
    """Extract ``feature_names`` from a frame that has all of them, and otherwise the inferred features.

    With ``for_scoring``, the rows of a Dask frame are not counted, so that nothing is computed.
    """
    from milmd_dask.io.tables.columns import parse_wavelength_names
    from milmd_dask.io.tables.features import find_feature_columns, list_feature_names

    frame = value
    if is_series := _detect_library(value) is None:
        frame = (
            value.to_frame() if hasattr(value, "to_frame") else sys.modules["pyarrow"].table([value], [""])
        )
    library = _detect_library(frame)
    if library == "polars" and not hasattr(frame, "to_arrow"):
        raise InputError("A polars LazyFrame must be collected first. Use a Dask frame for lazy evaluation.")
    names = _get_column_names(frame)
    name_counts = Counter(names)
    for name, count in Counter(() if feature_names is None else feature_names).items():
        if name_counts[name] > count:
            raise InputError(f"{name_counts[name]} columns are named {name!r}. Rename all but one.")
    widths = find_feature_columns(names, feature_names) or _infer_features(frame, strict=not for_scoring)
    partitions = None
    if library == "dask.dataframe":
        partitions = _DaskPartitions.from_frame(frame, widths, count_rows=not for_scoring)
    features = list_feature_names(list(map(str, names)), widths)
    bands = {} if any(widths.values()) else parse_wavelength_names(features)
    is_named = all(isinstance(names[index], str) and (names[index] or not is_series) for index in widths)
    return FrameFeatures(
        frame,
        _to_matrix(frame, widths) if partitions is None else partitions.data,
        np.array(features, object) if is_named else None,
        np.array(list(bands.values())) if len(bands) == len(features) else None,
        partitions,
    )


def _infer_features(frame: Any, strict: bool) -> FeatureWidths:
    """Select the vector columns; otherwise the columns named by wavelength; otherwise all numeric columns.

    ``strict`` rejects numbers stored as text, because one typo in a file would silently drop a feature.
    """
    from milmd_dask.io.tables import features
    from milmd_dask.io.tables.cells import is_mostly_numeric
    from milmd_dask.io.tables.columns import find_band_columns, is_identifier_name

    names = _get_column_names(frame)
    head = _get_head(frame)
    columns = [_get_arrow_column(head, index) for index in range(len(names))]
    if vectors := {
        index: width
        for index, column in enumerate(columns)
        if features.is_vector_type(column.type) and (width := features.get_vector_width(column))
    }:
        return vectors
    library = _detect_library(frame)
    index_columns = features.get_index_columns(frame.schema) if library == "pyarrow" else []
    numeric = [
        index
        for index, column in enumerate(columns)
        if features.is_numeric_type(column.type) and names[index] not in index_columns
    ]
    if bands := find_band_columns(list(map(str, names)), numeric):
        return dict.fromkeys(bands, 0)
    for name, column in zip(names, columns, strict=True):
        is_text = str(column.type) in ("string", "large_string", "string_view")
        if (
            strict
            and is_text
            and not is_identifier_name(str(name))
            and is_mostly_numeric(column.cast("string"))
        ):
            raise InputError(f"The column {name!r} stores numbers as text. Convert it, or drop it.")
    if not numeric:
        is_dask = library == "dask.dataframe"
        hint = " Dask converts lists to text unless dataframe.convert-string is off." if is_dask else ""
        raise InputError(f"The frame has no numeric or vector column. It has {format_names(names)}.{hint}")
    return dict.fromkeys(numeric, 0)


def _get_column_names(frame: Any) -> list[object]:
    return list(frame.column_names if _detect_library(frame) == "pyarrow" else frame.columns)


def _get_head(frame: Any) -> Any:
    """Return rows for type inference. A Dask frame is computed only if a column may contain vectors."""
    if (library := _detect_library(frame)) != "dask.dataframe":
        return (frame.iloc if library == "pandas" else frame)[:_HEAD_ROW_COUNT]
    from dask.dataframe.utils import make_meta

    if any(dtype == np.dtype(object) or "list<" in str(dtype) for dtype in frame.dtypes):
        for partition in frame.partitions:
            if len(head := partition.map_partitions(_get_head, meta=make_meta(frame)).compute()):
                return head
    return make_meta(frame)


def _get_arrow_column(frame: Any, index: int) -> pa.Array | pa.ChunkedArray:
    import pyarrow as pa

    if (library := _detect_library(frame)) != "pandas":
        return frame.to_series(index).to_arrow() if library == "polars" else frame.column(index)
    try:
        return pa.array(frame.iloc[:, index])
    except pa.ArrowException, TypeError, OverflowError:  # objects of mixed types, or without an Arrow type
        return pa.array(frame.iloc[:, index].astype(str))


def _to_matrix(frame: Any, widths: FeatureWidths, dtype: type[np.floating] | None = None) -> Floats:
    """Convert the feature columns of an in-memory frame to shape (row, feature)."""
    if _detect_library(frame) == "pandas" and not any(widths.values()):
        selected = frame.iloc[:, list(widths)]
        dtypes = set(selected.dtypes)
        if all(isinstance(column_dtype, np.dtype) and column_dtype.kind in "biuf" for column_dtype in dtypes):
            return np.asarray(selected.to_numpy(dtype or np.result_type(np.float32, *dtypes)))
    import pyarrow as pa

    from milmd_dask.io.tables.features import select_float_dtype, to_feature_matrix

    names = _get_column_names(frame)
    table = pa.table(
        [_get_arrow_column(frame, index) for index in widths], [str(names[index]) for index in widths]
    )
    return to_feature_matrix(table, list(widths.values()), dtype or select_float_dtype(table.schema.types))


@dataclass(frozen=True)
class _DaskPartitions:
    """The features of a Dask frame.

    Dask's optimizer merges partitions differently for each column selection, so values and index must come
    from the same graph. Scoring is therefore traced on one placeholder block, and the traced graph runs
    inside ``map_partitions``.
    """

    frame: Any  # the feature columns only, so that Dask reads no others
    to_matrix: Callable[[Any], Floats]
    data: da.Array  # (row, feature): the placeholder, or one block for each of `counted`
    counted: list[Delayed] | None = None  # the partitions, if their rows were counted

    @classmethod
    def from_frame(cls, frame: Any, widths: FeatureWidths, count_rows: bool) -> Self:
        """Select the feature columns. ``count_rows`` costs one pass over the frame."""
        frame = frame[[frame.columns[index] for index in widths]]
        dtype = np.float32 if set(frame.dtypes) == {np.dtype(np.float32)} else np.float64
        to_matrix = partial(_to_matrix, widths=dict(enumerate(widths.values())), dtype=dtype)
        name = make_unique_name("frame")
        feature_count = sum(width or 1 for width in widths.values())
        task = Task((name, 0, 0), lambda: to_matrix(frame.compute(scheduler="threads")))
        placeholder = da.Array({task.key: task}, name, ((np.nan,), (feature_count,)), dtype)
        if not count_rows:
            return cls(frame, to_matrix, placeholder)
        partitions = frame.to_delayed()
        lengths = compute_arrays(*map(delayed(len), partitions), label="Counting rows")
        data = _concatenate_delayed(map(delayed(to_matrix), partitions), lengths, placeholder)
        return cls(frame, to_matrix, data, partitions)

    def wrap_result(self, result: Array, name: str, columns: list[str] | None) -> Any:
        """Convert ``result`` to a Dask series or frame with the source's index."""
        import dask.dataframe as dd
        from dask.dataframe.utils import make_meta

        empty = np.empty((0, *result.shape[1:]), result.dtype)
        meta = _to_pandas(empty, make_meta(self.frame).index, name, columns)
        if self.counted is None:
            return self.frame.map_partitions(
                _score_partition, self._trace_results([result]), name, columns, meta=meta
            )
        blocks = da.asarray(result).rechunk((self.data.chunks[0], *result.shape[1:])).to_delayed().ravel()
        outputs = [
            delayed(_to_pandas)(block, partition.index, name, columns)
            for block, partition in zip(blocks, self.counted, strict=True)
        ]
        return dd.from_delayed(outputs, meta)

    def align_with_index(self, results: list[Array]) -> tuple[list[Array], Any]:
        """Return ``results`` as lazy arrays of known length, and the computed index of their rows."""
        partitions = self.counted or self.frame.to_delayed()
        indexes = compute_arrays(*(partition.index for partition in partitions), label="Reading the index")
        if self.counted is None:
            outputs = list(map(self._trace_results(results), partitions))
            results = [
                _concatenate_delayed((output[position] for output in outputs), map(len, indexes), result)
                for position, result in enumerate(results)
            ]
        return results, indexes[0].append(list(indexes[1:]))

    def _trace_results(self, results: Sequence[Any]) -> Delayed:
        """Return a function from a partition to its ``results``, wrapped so that a graph stores it once."""
        input_key = (self.data.name, 0, 0)
        graph = {
            key: task
            for result in results
            for key, task in result.__dask_graph__().items()
            if key != input_key
        }
        output_keys: list[Key] = [(result.name, *(0,) * result.ndim) for result in results]
        return wrap_constant(partial(_run_graph, graph, input_key, output_keys, self.to_matrix))


def _run_graph(
    graph: dict[Key, Any],
    input_key: Key,
    output_keys: list[Key],
    to_matrix: Callable[[Any], Floats],
    partition: Any,
) -> list[Values]:
    return list(dask.get(graph | {input_key: DataNode(input_key, to_matrix(partition))}, output_keys))


def _score_partition(
    partition: Any, score: Callable[[Any], list[Values]], name: str, columns: list[str] | None
) -> Any:
    return _to_pandas(score(partition)[0], partition.index, name, columns)


def _to_pandas(result: Array, index: Any, name: str, columns: list[str] | None) -> Any:
    import pandas as pd

    return pd.DataFrame(result, index, columns) if columns else pd.Series(result, index, name=name)


def _concatenate_delayed(blocks: Iterable[Delayed], lengths: Iterable[int], like: Array) -> da.Array:
    """Concatenate row blocks that have the dtype and trailing shape of ``like``."""
    arrays = [
        da.from_delayed(block, (length, *like.shape[1:]), like.dtype)
        for block, length in zip(blocks, lengths, strict=True)
    ]
    concatenated: da.Array = da.concatenate(arrays)
    return concatenated
