"""Output of a table's non-feature columns with its scores. Each task writes one part file."""

import json
import os
import shutil
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xarray as xr
from pyarrow import csv

from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.files.paths import get_filesystem, get_suffix, resolve_path
from milmd_dask.io.store.transaction import open_output
from milmd_dask.io.tables.cells import FORMULA_PREFIX, escape_formula
from milmd_dask.io.tables.partitions import LazyColumns
from milmd_dask.parallel.blocks import Window, add_tuples, as_lazy, reduce_blocks
from milmd_dask.types import PathLike, Values


def write_scored_table(
    layers: xr.Dataset, X: xr.DataArray, others: pa.Table | LazyColumns, path: PathLike, overwrite: bool
) -> dict[str, int]:
    """Write the columns ``others`` and then ``layers``, for the rows of ``X``. See ``write_scores``."""
    location = resolve_path(path)
    suffix = ".csv" if get_suffix(location) == ".csv" else ".parquet"
    layers = _split_columns(layers)
    for name, layer in layers.items():
        if layer.shape != X.shape[:1]:
            raise InputError(
                f"The table has {len(X):,} rows, but {name!r} in scores has shape {layer.shape}."
            )
    names = _name_columns(others[:1].column_names, list(map(str, layers)), suffix)
    names_directory = os.fspath(path).endswith("/") or not get_suffix(location)
    is_directory = suffix != ".csv" and (names_directory or get_filesystem(location).isdir(location))
    arrays = [layer.data for layer in layers.values()]
    if isinstance(X.data, da.Array):  # align the chunks, so that each task reads one partition of `others`
        arrays = as_lazy(X.data[:, 0], *arrays)[1:]
    layer_attrs = {str(name): layer.attrs for name, layer in layers.items()}
    threshold = layers.attrs.get("threshold")
    with open_output(path, "table", overwrite=overwrite, inputs=[X.encoding["source"]]) as output:
        write_part = _PartWriter(
            output.directory,
            suffix,
            others,
            names,
            layer_attrs,
            np.inf if threshold is None else threshold,
            is_directory,
        )
        if isinstance(X.data, da.Array) or isinstance(arrays[0], da.Array):
            scored_count, above_count = reduce_blocks(write_part, add_tuples, *arrays, label="Scoring")
        else:
            scored_count, above_count = write_part((slice(0, len(X)),), *arrays)
        if not is_directory:
            filesystem = get_filesystem(location)
            _concatenate_parts(filesystem, sorted(filesystem.find(output.directory)), output.stage_file())
    return {"scored": scored_count} | ({} if threshold is None else {"above_threshold": above_count})


def _split_columns(layers: xr.Dataset) -> xr.Dataset:
    """Replace each layer of shape (row, label), such as the materials' scores, with one for each label."""
    columns: dict[str, xr.Variable[Any, Any]] = {}
    for name, layer in layers.data_vars.items():
        if layer.ndim == 2 and layer.dims[1] in layer.coords:
            labels = enumerate(layer[layer.dims[1]].to_numpy())
            columns |= {f"{name}_{label}": layer.variable[:, index] for index, label in labels}
        else:
            columns[str(name)] = layer.variable
    return xr.Dataset(columns, attrs=layers.attrs)


def _name_columns(column_names: list[str], layer_names: list[str], suffix: str) -> list[str]:
    """Return the output's column names. A layer gets the prefix ``milmd_`` until its name is unique."""
    names = list(column_names)
    renames = []
    for layer_name in layer_names:
        name = layer_name
        while name in column_names:
            name = f"milmd_{name}"
        names.append(name)
        if name != layer_name:
            renames.append(f"{layer_name!r} is {name!r}")
    if renames:
        message = f"The table's own columns keep their names, so the new {' and '.join(renames)}."
        warnings.warn(message, DataWarning, stacklevel=4)
    ((name, count),) = Counter(names).most_common(1)
    if count > 1 and suffix != ".csv":
        raise InputError(f"Parquet cannot store two columns named {name!r}. Rename one, or write CSV.")
    return names


@dataclass(frozen=True)
class _PartWriter:
    directory: str
    suffix: str
    others: pa.Table | LazyColumns
    column_names: list[str]
    layer_attrs: dict[str, dict[str, Any]]
    threshold: float
    keeps_parts: bool  # the parts remain separate files, for which the table's RangeIndex would be wrong

    def __call__(self, window: Window, *blocks: Values) -> tuple[int, int]:
        """Write the rows in ``window``. Return how many have a score, and how many exceed the threshold."""
        rows = window[0]
        table = self._build_table(self.others[rows], blocks)
        location = f"{self.directory}/part-{rows.start:012d}{self.suffix}"
        with get_filesystem(location).open(location, "wb") as file:
            if self.suffix != ".csv":
                pq.write_table(table, file)
            else:
                if rows.start == 0:
                    header = pd.DataFrame(columns=list(map(escape_formula, table.column_names)))
                    file.write(header.to_csv(index=False, lineterminator="\n").encode())
                csv.write_csv(_escape_for_csv(table), file, csv.WriteOptions(include_header=False))
        scores = dict(zip(self.layer_attrs, blocks, strict=True)).get("score", np.zeros(len(table)))
        return int((~np.isnan(scores)).sum()), int((scores > self.threshold).sum())

    def _build_table(self, others: pa.Table, blocks: tuple[Values, ...]) -> pa.Table:
        columns = list(map(_decode_layer, blocks, self.layer_attrs.values(), strict=True))
        table = pa.table([*others.columns, *columns], self.column_names)
        if metadata := others.schema.pandas_metadata:  # pandas restores its index and dtypes from this
            retained = set(others.column_names)
            metadata["columns"] = [
                column for column in metadata["columns"] if column["field_name"] in retained
            ]
            metadata["index_columns"] = [
                index
                for index in metadata["index_columns"]
                if (index in retained if isinstance(index, str) else not self.keeps_parts)
            ]
            table = table.replace_schema_metadata({"pandas": json.dumps(metadata)})
        return table


def _decode_layer(block: Values, attrs: dict[str, Any]) -> pa.Array:
    """Convert a layer to a column, with class names for codes and null for no-data."""
    column = pa.array(block, from_pandas=True)
    if "names" not in attrs:
        return column
    codes = pa.array(attrs.get("codes", range(len(attrs["names"]))), column.type)
    return pa.array(list(map(str, attrs["names"])), pa.string()).take(pc.index_in(column, codes))


def _escape_for_csv(table: pa.Table) -> pa.Table:
    """Escape spreadsheet formulas in the text columns, and reject types that CSV cannot represent."""
    columns = []
    for field, column in zip(table.schema, table.columns, strict=True):
        data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if (
            pa.types.is_nested(data_type)
            or "binary" in str(data_type)
            or isinstance(data_type, pa.BaseExtensionType)
        ):
            raise InputError(
                f"CSV cannot store the column {field.name!r} of type {data_type}. Write a .parquet file."
            )
        if "string" in str(data_type):
            column = pc.replace_substring_regex(column.cast(pa.string()), FORMULA_PREFIX, r"'\1")
        columns.append(column)
    return pa.table(columns, table.column_names)


def _concatenate_parts(filesystem: Any, parts: list[str], destination: Path) -> None:
    """Concatenate the part files into ``destination``, with at most one of them in memory."""
    if len(parts) == 1 or parts[0].endswith(".csv"):
        with destination.open("wb") as output:
            for part in parts:
                with filesystem.open(part, "rb") as file:
                    shutil.copyfileobj(file, output)
        return
    with filesystem.open(parts[0], "rb") as file:
        schema = pq.read_schema(file)
    with pq.ParquetWriter(destination, schema) as writer:
        for part in parts:
            with filesystem.open(part, "rb") as file:
                writer.write_table(pq.ParquetFile(file).read())
