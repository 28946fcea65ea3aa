"""The geometry lookup table of a swath: the index of the swath pixel at each cell of a map grid.

The table's dimensions are not the swath's, so it is serialized into one scalar coordinate. Any operation
that preserves coordinates preserves it, and a map can be orthorectified without the source file.
"""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from milmd_dask.io.geo.grid import Grid, XarrayObject
from milmd_dask.types import Ints

_COORDINATE_NAME = "lookup"


@dataclass(frozen=True)
class SwathLookup:
    """``rows`` and ``columns`` have the shape of ``grid``, and are -1 outside the swath."""

    grid: Grid
    rows: Ints
    columns: Ints

    def to_coords(self) -> dict[str, Any]:
        """Return the xarray coordinate from which ``get_swath_lookup`` recovers this table."""
        # Adjacent entries are similar, so their differences compress much better than the table.
        deltas = np.diff(np.array([self.rows, self.columns], np.int32), prepend=np.int32(0))
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer, steps=deltas, crs=str(self.grid.crs), transform=np.array(self.grid.transform)
        )
        return {_COORDINATE_NAME: ((), np.array(base64.b64encode(buffer.getvalue()).decode(), object))}


def get_swath_lookup(data: XarrayObject) -> SwathLookup | None:
    """Return the lookup table of ``data``, adjusted for any slicing, or None if it has none."""
    if _COORDINATE_NAME not in data.coords:
        return None
    with np.load(io.BytesIO(base64.b64decode(data[_COORDINATE_NAME].item()))) as arrays:
        rows, columns = arrays["steps"].cumsum(axis=-1, dtype=np.int32)
        grid = Grid(rows.shape, arrays["crs"].item(), tuple(arrays["transform"].tolist()))
    return SwathLookup(grid, _reindex(rows, data["y"].to_numpy()), _reindex(columns, data["x"].to_numpy()))


def _reindex(table: Ints, centres: Any) -> Ints:
    """Convert indices into the whole swath to indices into the slice with the pixel ``centres``."""
    kept = centres.astype(int)
    new_indices = np.full(max(table.max(), kept.max()) + 2, -1, np.int32)  # the extra entry maps -1 to -1
    new_indices[kept] = np.arange(len(kept))
    return new_indices[table]
