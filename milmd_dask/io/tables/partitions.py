"""Lazy access to a large table, in partitions of complete rows that tasks read from its files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import dask.array as da
import numpy as np
import pyarrow as pa

from milmd_dask.io.files.lazy import FileSnapshot, make_source_changed_error
from milmd_dask.parallel.blocks import Window
from milmd_dask.parallel.dask_internals import from_windows
from milmd_dask.parallel.task_names import CONTENT_KEY_PREFIX, compute_digest, make_unique_name
from milmd_dask.types import Floats

LAZY_BYTES = 256 * 2**20  # a smaller table is read into memory


@dataclass(frozen=True)
class LazyColumns:
    """Columns that are read as an Arrow table when they are sliced by row."""

    read_rows: Callable[[slice], pa.Table]

    def __getitem__(self, rows: slice) -> pa.Table:
        return self.read_rows(rows)


class _Partition(Protocol):
    @property
    def location(self) -> str: ...

    @property
    def row_count(self) -> int: ...


class TablePartitions[Part: _Partition]:
    """The partitions of a table in row order, and a snapshot of each file from before its first read."""

    def __init__(self, parts: Sequence[Part], snapshots: dict[str, FileSnapshot]) -> None:
        self._parts = parts
        self._snapshots = snapshots
        self.row_offsets = np.cumsum([0, *(part.row_count for part in parts)])
        self.row_count = int(self.row_offsets[-1])

    def find_rows(self, rows: slice) -> tuple[Sequence[Part], slice]:
        """Return the partitions that contain ``rows``, and those rows counted from the first partition."""
        start, stop, _ = rows.indices(self.row_count)
        first = int(np.searchsorted(self.row_offsets, start, "right")) - 1
        end = max(first + 1, int(np.searchsorted(self.row_offsets, stop)))
        offset = int(self.row_offsets[first])
        return self._parts[first:end], slice(start - offset, stop - offset)

    def map_columns(self, reader: Callable[[Part], pa.Table]) -> LazyColumns:
        """Return columns of which a slice reads only the partitions that it overlaps."""
        return LazyColumns(partial(self._read_columns, reader))

    def map_features(
        self, reader: Callable[[Part], Floats], features: Sequence[object], dtype: type
    ) -> da.Array:
        """Return a (row, feature) array with one chunk per partition. ``features`` identify the selection."""
        chunks = tuple(part.row_count for part in self._parts), (len(features),)
        versions = {location: snapshot.version for location, snapshot in self._snapshots.items()}
        name = f"{CONTENT_KEY_PREFIX}read-{compute_digest((versions, features, chunks))}"
        if None in versions.values():
            name = make_unique_name("read")
        return from_windows(partial(self._read_features, reader), name, chunks, dtype)

    def _read_columns(self, reader: Callable[[Part], pa.Table], rows: slice) -> pa.Table:
        parts, relative_rows = self.find_rows(rows)
        return pa.concat_tables(self._read_unchanged(reader, part) for part in parts)[relative_rows]

    def _read_features(self, reader: Callable[[Part], Floats], window: Window) -> Floats:
        (part,), _ = self.find_rows(window[0])
        return self._read_unchanged(reader, part)

    def _read_unchanged[Result](self, reader: Callable[[Part], Result], part: Part) -> Result:
        try:
            return reader(part)
        finally:  # a change takes precedence over the parsing errors that it causes
            if not self._snapshots[part.location].is_current():
                raise make_source_changed_error(part.location)
