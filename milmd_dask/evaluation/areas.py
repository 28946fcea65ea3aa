"""The table of class areas, for a map of materials, of classes or of one target."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from milmd_dask.errors import InputError
from milmd_dask.evaluation.class_maps import TARGET_NAME, count_classes, evaluate_classes, load_class_maps
from milmd_dask.evaluation.results import build_area_table
from milmd_dask.evaluation.scenes import get_maps_by_name
from milmd_dask.io.cubes.arrays import is_path
from milmd_dask.io.maps.map_io import open_map
from milmd_dask.io.maps.schema import NODATA_CODE, get_class_layer_name
from milmd_dask.io.time_axis import get_date, split_map
from milmd_dask.parallel.blocks import map_elementwise
from milmd_dask.types import CrsLike, Floats, Ints, LabelsLike, ScenesLike


def measure_areas(
    map: ScenesLike,
    sample: LabelsLike | Sequence[LabelsLike] | None = None,
    *,
    field: str | None = None,
    crs: CrsLike | None = None,
    layer: str | None = None,
) -> pd.DataFrame:
    """Return the area of each material or class of a map and, from check points, its 95% interval.

    The mapped area counts pixels, so the map's errors bias it. With ``sample``, the stratified estimator of
    Olofsson et al. (2014) removes that bias.

    Parameters
    ----------
    map : A map or its path. For a campaign, a list or dict of them, whose overlaps are counted once. A map
        without classes has the class "target" above its threshold.
    sample : Check points with their true classes. They must be a random sample of the whole map, either
        simple or stratified by mapped class. The estimate from points chosen by eye is not valid.
    field, crs, layer : As for ``class_samples``.

    Returns
    -------
    One row per class, and "other" for the pixels of no material: the mapped ``pixels``, ``area_m2`` and
    ``fraction``. With ``sample``, also ``estimated_m2``, ``lower_m2`` and ``upper_m2``. For a map without a
    CRS there is no ``area_m2``, and the estimates end in ``_pixels``. Several dates have their own rows,
    indexed by ``time`` and ``class``.

    Examples
    --------
    >>> measure_areas([[1, 1, 2], [1, 2, 1]]).round(2)
             pixels  fraction
    class...
    1             4      0.67
    2             2      0.33
    unknown       0      0.00
    """
    dates = _group_by_date(get_maps_by_name(map))
    if sample is None:
        tables = {
            date: build_area_table(*count_classes(load_class_maps(maps))[:2]) for date, maps in dates.items()
        }
        return pd.concat(tables, names=["time"]) if len(tables) > 1 else tables.popitem()[1]
    if len(dates) > 1:
        raise InputError(
            f"sample applies to one date, but map has {len(dates)}. Select the date of the sample."
        )
    maps = dates.popitem()[1]
    return evaluate_classes(maps, sample, field=field, crs=crs, layer=layer, random_sample=True).area_table


def _group_by_date(sources: dict[str, Any]) -> dict[Any, dict[str, Any]]:
    """Return the class maps by date, which is None if unknown, and then by name."""
    dates: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, source in sources.items():
        stack = open_map(source) if is_path(source) else source
        if not (isinstance(stack, xr.Dataset) and "score" in stack):
            dates[None][name] = stack
            continue
        for date_name, layers in split_map(stack).items():
            dates[get_date(layers)][f"{name} {date_name}".rstrip()] = _ensure_class_layer(layers)
    return dates


def _ensure_class_layer(layers: xr.Dataset) -> xr.Dataset | xr.DataArray:
    """Return a map that has classes unchanged, and otherwise a layer of its detections as one material."""
    if get_class_layer_name(layers) or "threshold" not in layers.attrs:
        return layers
    scores = layers["score"]
    codes = map_elementwise(partial(_encode_target, layers.attrs["threshold"]), scores.data)
    return scores.copy(data=codes).rename("material").assign_attrs(names=[TARGET_NAME], codes=[1])


def _encode_target(threshold: float, scores: Floats) -> Ints:
    return np.where(np.isnan(scores), np.int8(NODATA_CODE), scores > threshold)
