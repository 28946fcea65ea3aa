"""``read_samples``: dispatch on a table's format, and the readers of Zarr, NumPy and MATLAB matrices."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import dask
import numpy as np
import pyarrow as pa

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.files.matlab import VARIABLE_FILE_SUFFIXES, NamedArrays, read_named_arrays
from milmd_dask.io.files.paths import get_filesystem, resolve_input_path
from milmd_dask.io.tables.columns import (
    BAG_NAMES,
    LABEL_NAMES,
    Column,
    ColumnOptions,
    assign_column_roles,
    warn_if_label_like,
)
from milmd_dask.io.tables.identify import list_parquet_files
from milmd_dask.io.tables.layout import detect_table_layout
from milmd_dask.io.tables.parquet import read_parquet_samples
from milmd_dask.io.tables.partitions import LazyColumns
from milmd_dask.io.tables.samples import (
    SampleTable,
    build_sample_table,
    cast_integral_floats,
    normalize_labels,
)
from milmd_dask.io.tables.text import read_text_samples
from milmd_dask.numerics.spectral.wavelengths import to_nanometres
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.execution import compute_arrays
from milmd_dask.types import PathLike, Values

_MATRIX_NAMES = ("X", "data", "features", "fea", "spectra")
_HEAD_ROW_COUNT = 1000


def read_samples(
    path: PathLike,
    *,
    label: Column | None = None,
    bag: Column | None = None,
    ignore: Sequence[Column] = (),
    features: Sequence[str] | None = None,
    header: bool | None = None,
    comments: bool | None = None,
) -> SampleTable:
    """Read a table with one row per sample.

    Parameters
    ----------
    path : path or URL
        Delimited text, a Parquet file or directory, .npy, .npz, .mat, or a 2-D Zarr array.
    label, bag : name or zero-based index (negative from the end), optional
        By default, a column with a conventional name such as ``class`` or ``bag``, if there is one.
    ignore : names or indices
        Columns to exclude from the features.
    features : names, optional
        The exact features, such as a model's ``feature_names_in_``. By default, the vector columns;
        otherwise the columns named by wavelength; otherwise the remaining numeric columns.
    header : bool, optional
        Whether a text table's first row has the column names. Required where that is ambiguous: ``0,1,2``.
    comments : bool, optional
        Whether lines that start with ``#``, ``%``, ``@`` or ``//`` are skipped. Required where such a line
        is also a valid row.

    Returns
    -------
    SampleTable
        ``X`` has shape (sample, band), and is lazy for a table above 256 MiB and for Zarr.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "plots.csv"
    >>> _ = path.write_text("site,class,height,cover\\nnorth,oak,21.5,0.8\\nsouth,ash,14.0,0.6")
    >>> table = read_samples(path)
    >>> table.X.shape, table.labels.tolist(), list(table.metadata)
    ((2, 2), ['oak', 'ash'], ['site'])
    """
    location = resolve_input_path(path)
    requested = None if features is None else np.atleast_1d(features).tolist()
    ignore = [ignore] if isinstance(ignore, str | int) else ignore
    table = read_table(
        location, ColumnOptions(label, bag, ignore, requested, header=header, comments=comments)
    )
    available = {*table.feature_names, *(name.rpartition("[")[0] for name in table.feature_names)}
    if missing := sorted({*(requested or ())} - available):
        raise InputError(f"{location} has no feature named {missing[0]!r}.")
    return table


def read_table(location: str, options: ColumnOptions) -> SampleTable:
    """Read a table. Missing ``options.features`` are not an error, so that a model can match the bands."""
    if files := list_parquet_files(location):
        return read_parquet_samples(location, files, options)
    if get_filesystem(location).isdir(location):
        return _read_matrix_samples(location, _open_zarr_matrix(location), options)
    if location.lower().endswith(VARIABLE_FILE_SUFFIXES):
        return read_variable_samples(read_named_arrays(location), options)
    return read_text_samples(detect_table_layout(location, options.header, options.comments), options)


def has_header(location: str, header: bool | None = None) -> bool:
    """Return whether the table at ``location`` has column names."""
    if list_parquet_files(location):
        return True
    is_matrix = get_filesystem(location).isdir(location) or location.lower().endswith(VARIABLE_FILE_SUFFIXES)
    return not is_matrix and any(detect_table_layout(location, header).names)


def read_variable_samples(variables: NamedArrays, options: ColumnOptions) -> SampleTable:
    """Read the matrix of a NumPy or MATLAB file. Labels and bags are other variables, or columns by index."""
    location = variables.location
    label_name = _find_variable(variables, options.label, (*LABEL_NAMES, "gnd"))
    bag_name = _find_variable(variables, options.bag, (*BAG_NAMES, "ids"))
    band_name = variables.find_name(("wavelength", "wavelengths"))
    matrix = variables.get_matrix(variables.find_main_name(_MATRIX_NAMES, (label_name, bag_name, band_name)))
    if label_name and options.bag is None and not options.ignore:
        table = build_sample_table(location, matrix, None, None, pa.table({}))
    else:
        label = None if label_name else options.label
        bag = None if bag_name else options.bag
        table = _read_matrix_samples(location, matrix, replace(options, label=label, bag=bag))

    def read_vector(name: str, dimension: str) -> Values:
        if len(vector := variables.get_vector(name)) != table.X.sizes[dimension]:
            raise InputError(
                f"{name} in {location} has {len(vector)} values for {table.X.sizes[dimension]} "
                f"{dimension}s. The matrix must have a row per sample."
            )
        return vector

    vectors = {
        name: cast_integral_floats(read_vector(name, "sample")) for name in (label_name, bag_name) if name
    }
    others = table.others[:]
    return build_sample_table(
        location,
        table.X.data,
        normalize_labels(vectors[label_name]) if label_name else table.labels,
        vectors[bag_name] if bag_name else table.bags,
        pa.table(dict(zip(others.column_names, others.columns, strict=True)) | vectors),
        wavelength=to_nanometres(read_vector(band_name, "band")) if band_name else None,
    )


def _find_variable(variables: NamedArrays, column: Column | None, aliases: Sequence[str]) -> str | None:
    """Return the variable that ``column`` names, or else the first alias. A column index gives None."""
    if column is None:
        return variables.find_name(aliases)
    return None if str(column).removeprefix("-").isdigit() else variables.require_name([str(column)])


def _read_array_rows(columns: dict[str, Array], rows: slice) -> pa.Table:
    """Compute synchronously, because the caller may be a task."""
    slices = {name: column[rows] for name, column in columns.items()}
    return pa.table(dask.compute(slices, scheduler="synchronous")[0])


def _read_matrix_samples(location: str, matrix: Array, options: ColumnOptions) -> SampleTable:
    """Interpret a (sample, column) matrix as a table without a header."""
    width = matrix.shape[1]
    roles = assign_column_roles([""] * width, [True] * width, options)
    X = matrix if len(roles.features) == width else matrix[:, roles.features]
    role_names = {
        index: name for index, name in ((roles.label, "label"), (roles.bag, "bag")) if index is not None
    }
    arrays = X[:_HEAD_ROW_COUNT], *(matrix[:, index] for index in role_names)
    head, *role_columns = (
        arrays if isinstance(matrix, np.ndarray) else compute_arrays(*arrays, label="Reading")
    )
    warn_if_label_like(location, roles, head)
    labels = dict(zip(role_names.values(), map(cast_integral_floats, role_columns), strict=True))
    ignored = {str(index): matrix[:, index] for index in roles.others if index not in role_names}
    others = LazyColumns(partial(_read_array_rows, ignored | labels))
    return build_sample_table(location, X, labels.get("label"), labels.get("bag"), others)


def _open_zarr_matrix(location: str) -> Array:
    """Open a 2-D Zarr array lazily."""
    import zarr

    from milmd_dask.io.store.arrays import open_zarr_store, wrap_zarr_array

    try:
        array = zarr.open_array(open_zarr_store(location), mode="r")
    except (OSError, ValueError) as error:
        raise StoreError(
            f"{location} is neither a Zarr array of (sample, feature) nor a directory of Parquet files."
        ) from error
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.size:
        raise InputError(
            f"{location} must be a non-empty 2-D numeric array; got {array.dtype} of shape {array.shape}."
        )
    return wrap_zarr_array(array)
