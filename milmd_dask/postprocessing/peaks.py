"""Find and rank the local maxima of a map, block by block with a halo."""

from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from milmd_dask.evaluation.scenes import get_2d_layers
from milmd_dask.io.geo.grid import get_grid
from milmd_dask.io.geo.projection import reproject_points
from milmd_dask.io.maps.legend import decode_layer
from milmd_dask.io.maps.map_io import as_map_dataset
from milmd_dask.io.time_axis import split_map
from milmd_dask.numerics.detection.peaks import mark_local_maxima, rank_peaks
from milmd_dask.parallel.blocks import Window, reduce_blocks, take_column
from milmd_dask.parallel.windows import map_with_margin
from milmd_dask.types import ArrayLike, Bools, Values
from milmd_dask.validation import check_count, check_threshold

type _Peaks = list[Values]  # rows, columns, then the values of each layer


def find_detections(
    map: ArrayLike, *, threshold: float | None = None, separation: int = 3, limit: int | None = 1000
) -> pd.DataFrame:
    """Return a map's local maxima by descending score. For targets wider than a pixel, see ``find_objects``.

    Parameters
    ----------
    map : Scores of shape (y, x) or (y, x, signature), or a Dataset with ``score`` and further layers.
    threshold : The minimum score of a peak.
    separation : A peak is the maximum within this many rows and columns. Ties go to the first pixel in
        row-major order.
    limit : The maximum number of peaks, or None for all.

    Returns
    -------
    One row per peak: ``rank``, ``row``, ``column``, ``x``, ``y``, ``score`` and each other layer.
    The CRS of x and y is in ``attrs["crs"]``. For a map with a time axis, ``scene`` names each peak's date.

    Examples
    --------
    >>> scores = np.zeros((9, 9))
    >>> scores[2, 2:4] = 0.6, 0.8
    >>> scores[7, 8] = 0.7
    >>> find_detections(scores, threshold=0.5)[["rank", "row", "column", "score"]]
       rank  row  column  score
    0     1    2       3    0.8
    1     2    7       8    0.7
    """
    check_count("separation", separation)
    if limit is not None:
        check_count("limit", limit)
    check_threshold(threshold, allow_infinite=True)
    dates = split_map(as_map_dataset(map))
    tables = {date: _find_image_detections(dates[date], threshold, separation, limit) for date in dates}
    return tables[""] if "" in tables else merge_detections(tables, limit)


def _find_image_detections(
    dataset: xr.Dataset, threshold: float | None, separation: int, limit: int | None
) -> pd.DataFrame:
    layers = get_2d_layers(dataset)
    arrays = [layer.data for layer in layers.values()]
    height, width = arrays[0].shape
    radii = min(separation, height), min(separation, width)
    mark_peaks = partial(mark_local_maxima, radii, -np.inf if threshold is None else float(threshold))
    is_peak = take_column(map_with_margin(mark_peaks, arrays[0][..., None], radii, bool, 1, "peaks"), 0)
    rows, columns, *layer_values = reduce_blocks(
        partial(_list_block_peaks, limit),
        partial(_merge_peaks, limit),
        is_peak,
        *arrays,
        label="Finding detections",
    )
    grid = get_grid(layers["score"])
    x, y = grid.get_centres_at(rows, columns)
    table = {"rank": np.arange(len(rows)) + 1, "row": rows, "column": columns, "x": x, "y": y}
    for (name, layer), values in zip(layers.items(), layer_values, strict=True):
        table[name] = decode_layer(values, layer.attrs)
    detections = pd.DataFrame(table)
    detections.attrs["crs"] = grid.crs
    return detections


def merge_detections(tables: dict[str, pd.DataFrame], limit: int | None) -> pd.DataFrame:
    """Return the top ``limit`` peaks of several scenes, with a ``scene`` column, in the first CRS found."""
    crs = next((table.attrs["crs"] for table in tables.values() if table.attrs["crs"]), None)
    scene_tables = []
    for name, table in tables.items():
        points = table[["x", "y"]].to_numpy(float)
        if crs:
            points = (
                reproject_points(points, table.attrs["crs"], crs) if table.attrs["crs"] else points * np.nan
            )
        scene_tables.append(table.assign(x=points[:, 0], y=points[:, 1]))
        scene_tables[-1].insert(1, "scene", name)
    merged = pd.concat(scene_tables).sort_values("score", ascending=False, kind="stable", ignore_index=True)
    merged = merged.assign(rank=merged.index + 1)[:limit]
    merged.attrs["crs"] = crs
    return merged


def _list_block_peaks(limit: int | None, window: Window, is_peak: Bools, *blocks: Values) -> _Peaks:
    rows, columns = np.nonzero(is_peak)
    values = [block[rows, columns] for block in blocks]
    return _merge_peaks(limit, [rows + window[0].start, columns + window[1].start, *values])


def _merge_peaks(limit: int | None, *peak_lists: _Peaks) -> _Peaks:
    rows, columns, scores, *_ = peaks = [np.concatenate(parts) for parts in zip(*peak_lists, strict=True)]
    order = rank_peaks(scores, rows, columns, limit)
    return [values[order] for values in peaks]
