"""The time axis of a stack of cubes or maps: find it, split along it, and join the dates' maps again."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from milmd_dask.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

BY_DATE_KEY = "by_date"  # a map's attribute: for each date's name, the attributes that differ between dates

_TIME_NAME = re.compile(r"(?i)(t|time|date|datetime|year|season|month|day)s?")


def find_time_dim(data: xr.DataArray | xr.Dataset) -> Hashable | None:
    """Return the dimension that has dates as its coordinate, or a name such as ``time``, beside two more."""
    dims = (
        dim
        for dim in data.sizes
        if _TIME_NAME.fullmatch(str(dim)) or (dim in data.coords and data[dim].dtype.kind == "M")
    )
    return next(dims, None) if len(data.sizes) > 2 else None


def find_date_coord(data: xr.DataArray | xr.Dataset) -> Hashable | None:
    """Return the name of the scalar coordinate that selecting one date of a stack leaves, if any."""
    coords = data.coords.variables
    scalars = [name for name, coord in coords.items() if not coord.dims]
    names = [name for name in scalars if _TIME_NAME.fullmatch(str(name))]
    return next(iter(names or [name for name in scalars if coords[name].dtype.kind == "M"]), None)


def get_date(data: xr.DataArray | xr.Dataset) -> Any:
    """Return the date of one cube or map, or None if it has none."""
    return None if (name := find_date_coord(data)) is None else data[name].to_numpy()[()]


def format_date(date: Any) -> str:
    """Return a date as ISO 8601 text without trailing zeros, and any other label as text."""
    is_date = isinstance(date, np.datetime64)
    return str(np.datetime_as_string(date, unit="auto") if is_date else date)


def split_dates[Data: (xr.DataArray, xr.Dataset)](stack: Data, dim: Hashable) -> dict[str, Data]:
    """Return each date of ``stack`` by name. A repeated date, as of adjacent tiles, gets its index too."""
    if not stack.sizes[dim]:
        raise InputError(f"The axis {dim!r} has length 0. Pass at least one date.")
    stack = stack.assign_coords({dim: stack[dim]})  # an axis without a coordinate is numbered from 0
    attrs = dict(stack.attrs)
    by_date = attrs.pop(BY_DATE_KEY, {})
    dates: dict[str, Data] = {}
    for index, date in enumerate(stack[dim].to_numpy()):
        name = format_date(date)
        name = f"{name}_{index}" if name in dates else name
        dates[name] = stack.isel({dim: index})
        dates[name].attrs = attrs | by_date.get(name, {})
    return dates


def split_map(layers: xr.Dataset) -> dict[str, xr.Dataset]:
    """Return each date of a map by name. A map without a time axis is returned under the name ""."""
    return {"": layers} if (dim := find_time_dim(layers["score"])) is None else split_dates(layers, dim)


def concat_dates(
    maps: Mapping[str, xr.Dataset], stack: xr.DataArray | xr.Dataset, dim: Hashable
) -> xr.Dataset:
    """Join the ``maps`` of the dates of ``stack`` along a first axis ``dim``, with its coordinates."""
    import xarray as xr

    first, *others = maps.values()
    coords = {name: coord.variable for name, coord in stack.coords.items() if dim in coord.dims}
    coords = {name: coord for name, coord in coords.items() if set(coord.dims) <= {dim, *first.sizes}}
    layers = {
        name: xr.concat([xr.DataArray(date.variables[name]) for date in maps.values()], dim).variable
        for name in first.data_vars
    }
    common = {
        key: value
        for key, value in first.attrs.items()
        if all(other.attrs.get(key) == value for other in others)
    }
    by_date = {
        name: {key: value for key, value in date.attrs.items() if key not in common}
        for name, date in maps.items()
    }
    joined = first.drop_vars([*layers, dim, *coords], errors="ignore").assign(layers).assign_coords(coords)
    joined.attrs = common | ({BY_DATE_KEY: by_date} if any(by_date.values()) else {})
    return joined


def drop_time_axis(layers: xr.Dataset) -> xr.Dataset:
    """Return the map of a single date, for the functions that cannot keep several dates apart."""
    if (dim := find_time_dim(layers["score"])) is None:
        return layers
    if layers.sizes[dim] > 1:
        raise InputError(
            f"The map has {layers.sizes[dim]} dates along {dim!r}, but this function takes one. "
            f"Select it, for example with map.isel({dim}=0)."
        )
    return next(iter(split_dates(layers, dim).values()))
