"""Map attributes that are dicts and lists in Python, and JSON text in a NetCDF file."""

import json
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from milmd_dask.types import Values


class _JsonArrayMixin:
    """NetCDF writers convert each attribute with ``np.asarray``, which gives the JSON text."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        text = json.dumps(self, default=lambda value: value.tolist())
        return np.array(text.encode() if dtype is None else json.loads(text), dtype)


class JsonDict(_JsonArrayMixin, dict[str, Any]):
    """A dict that ``Dataset.to_netcdf`` stores as JSON."""


class JsonList(_JsonArrayMixin, list[Any]):
    """A nested list that ``Dataset.to_netcdf`` stores as JSON."""


# xarray validates attributes against a list of types, of which only Number accepts virtual subclasses.
Number.register(JsonDict)


def to_netcdf_attrs(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return ``attrs`` with equal values that NetCDF can store. It has no None, so those are omitted."""
    return {name: _wrap_nested_value(value) for name, value in attrs.items() if value is not None}


def is_storable(coord: Any) -> bool:
    """Return whether a store can hold the coordinate ``coord``. STAC's properties may be any object."""
    return coord.dtype != object or all(isinstance(value, str) for value in coord.to_numpy().flat)


def _wrap_nested_value(value: Any) -> Any:
    if isinstance(value, dict):
        return JsonDict(value)
    if isinstance(value, list) and any(isinstance(item, dict | list | None) for item in value):
        return JsonList(value)
    return value
