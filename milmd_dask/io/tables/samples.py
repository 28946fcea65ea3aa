"""``SampleTable``: the features, labels and other columns of a table, independent of its file format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from milmd_dask.errors import InputError
from milmd_dask.io.class_names import match_classes, unify_aliases
from milmd_dask.io.tables.cells import infer_cell_values, is_exact_integer, normalize_names
from milmd_dask.io.tables.columns import Column
from milmd_dask.io.tables.partitions import LazyColumns
from milmd_dask.io.tables.score_writer import write_scored_table
from milmd_dask.parallel.blocks import Array
from milmd_dask.types import PathLike, Values

type Classes = str | float | Sequence[str | float] | Values


@dataclass(frozen=True, eq=False)
class SampleTable:
    """A table with one row per pixel or sample, as returned by ``read_samples``.

    Attributes
    ----------
    X : DataArray of shape (sample, band)
        The features, lazy for a large table. The coordinate ``band`` or ``wavelength`` identifies them.
    labels, bags : array of shape (sample,), or None
    metadata : DataFrame
        The columns that have no role. For a large table they are read on first access.

    Examples
    --------
    >>> import milmd_dask as md
    >>> directory = getfixture("tmp_path")
    >>> rows = pd.DataFrame(np.random.default_rng(0).random((50, 2)), columns=["a", "b"])
    >>> rows.assign(key=range(50)).to_parquet(directory / "rows.parquet")
    >>> table = md.read_samples(directory / "rows.parquet")
    >>> table.write_scores(md.KNFST().fit(table.X).map(table.X), directory / "scored.parquet")["scored"]
    50
    >>> list(pd.read_parquet(directory / "scored.parquet"))
    ['key', 'score', 'class']
    """

    X: xr.DataArray
    labels: Values | None
    bags: Values | None
    others: pa.Table | LazyColumns = field(repr=False)  # all non-feature columns
    _metadata: Sequence[tuple[Column, int]] = field(default=(), repr=False)  # (name, index in `others`)

    @property
    def feature_names(self) -> list[str]:
        """The feature names; empty if the features are unnamed or identified by wavelength."""
        return list(self.X["band"].to_numpy().tolist()) if "band" in self.X.coords else []

    @property
    def metadata_names(self) -> list[Column]:
        """The name of each metadata column, or its index if it is unnamed."""
        return [name for name, _ in self._metadata]

    @cached_property
    def metadata(self) -> pd.DataFrame:
        if not self._metadata:
            return pd.DataFrame(index=range(len(self.X)))
        columns = self.others[:].select([index for _, index in self._metadata])
        return columns.to_pandas(ignore_metadata=True).set_axis(self.metadata_names, axis="columns")

    def of_classes(self, classes: Classes | None) -> tuple[xr.DataArray, Values | None]:
        """Select the samples whose label is in ``classes``.

        Parameters
        ----------
        classes : label, sequence of labels, or None
            None selects all samples.

        Returns
        -------
        X : DataArray of shape (sample, band)
        labels : array of shape (sample,), or None
        """
        if self.labels is None or classes is None or not np.size(classes):
            return self.X, self.labels
        codes, available = pd.factorize(self.labels)
        rows = np.flatnonzero(match_classes(available.tolist(), classes, "classes")[codes])
        return self.X[rows], self.labels[rows]

    def write_scores(
        self, scores: xr.Dataset | xr.DataArray | Array, path: PathLike, *, overwrite: bool = False
    ) -> dict[str, int]:
        """Write the non-feature columns followed by the scores, one partition at a time.

        Parameters
        ----------
        scores : Dataset or array, of shape (sample,)
            The result of ``model.map(table.X)`` or of any scoring method.
        path : path or URL
            A .csv or .parquet file. With a trailing slash or no suffix, a directory of Parquet files.
        overwrite : bool
            Whether to replace an existing scored table.

        Returns
        -------
        dict
            The row counts ``scored`` and, if ``scores`` has a threshold, ``above_threshold``.
        """
        if not isinstance(scores, xr.Dataset):
            layer = scores if isinstance(scores, xr.DataArray) else xr.DataArray(scores).rename("score")
            scores = layer.to_dataset(name=layer.name or "score")
        return write_scored_table(scores, self.X, self.others, path, overwrite)


def build_sample_table(
    location: str,
    X: Array,
    labels: Values | None,
    bags: Values | None,
    others: pa.Table | LazyColumns,
    metadata: Sequence[tuple[Column, int]] = (),
    **band_coords: Values | Sequence[str] | None,
) -> SampleTable:
    """Return a ``SampleTable``. Each of ``band_coords`` has one value per band, or is None."""
    coords = {name: ("band", values) for name, values in band_coords.items() if values is not None}
    features = xr.DataArray(X, coords, ("sample", "band"))
    features.name = None
    features.encoding["source"] = location
    return SampleTable(features, labels, bags, others, metadata)


def decode_label_column(
    chunks: Iterable[pa.Array],
    name: Column,
    describe_row: Callable[[int], str],
    decimal: str | None = None,
    is_bag_id: bool = False,
) -> Values:
    """Return the label or bag id of each row. All spellings of a class become the first.

    With a ``decimal`` mark, ``chunks`` are text cells whose type is inferred.
    """
    # Extension types, such as UUID, can be encoded only through their storage.
    encoded = pa.chunked_array(
        [getattr(chunk, "storage", chunk).dictionary_encode() for chunk in chunks]
    ).combine_chunks()
    unique = encoded.dictionary
    if "binary" in str(unique.type):
        unique = pa.array([value.hex() for value in unique.to_pylist()], pa.string())
    if not (
        pa.types.is_integer(unique.type) or pa.types.is_floating(unique.type) or unique.type == pa.bool_()
    ):
        unique = normalize_names(unique.cast(pa.string()))
        unique = pc.if_else(pc.equal(unique, ""), None, unique)
    values = np.asarray(unique) if decimal is None else infer_cell_values(unique, decimal, is_bag_id)
    codes = encoded.indices.fill_null(len(unique)).to_numpy()
    if (is_missing := np.append(pd.isna(values), True)[codes]).any():
        raise InputError(
            f"{describe_row(int(np.argmax(is_missing)))} has no value in column {name!r}. "
            "Add the value, or ignore that column."
        )
    if values.dtype == object:
        values = values.astype(str)
    return np.asarray((cast_integral_floats(values) if is_bag_id else normalize_labels(values))[codes])


def normalize_labels(labels: Values) -> Values:
    """Return class labels with whole floats as integers, and with one spelling for each class name."""
    if labels.dtype.kind != "U":
        return cast_integral_floats(labels)
    codes, names = pd.factorize(labels)
    return np.asarray(np.array(unify_aliases(names.tolist()))[codes])


def cast_integral_floats(labels: Values) -> Values:
    """Cast float labels to int64 if that is exact. MATLAB files and matrices store labels as floats."""
    is_integral = labels.dtype.kind == "f" and is_exact_integer(labels).all()
    return labels.astype(np.int64) if is_integral else labels
