"""Conversion between objects and flat dictionaries of stored values, by the tables of ``schema``."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, get_type_hints

import numpy as np

from milmd_dask.io.store.schema import FieldTable


def serialize_fields(instance: object, table: FieldTable) -> dict[str, Any]:
    """Return the attributes of ``instance`` by their stored keys, or no keys if it is None."""
    if instance is None:
        return {}
    return {key: attrgetter(attribute)(instance) for key, attribute in table.items()}


def deserialize_fields[Instance](
    cls: type[Instance], table: FieldTable, values: Mapping[str, Any]
) -> Instance:
    """Return an instance of the dataclass ``cls``. A field whose key is absent gets its default."""
    arguments: dict[str, Any] = {}
    nested_tables: dict[str, dict[str, str]] = {}
    for key, attribute in table.items():
        if key not in values:
            continue
        name, _, nested_attribute = attribute.partition(".")
        if nested_attribute:
            nested_tables.setdefault(name, {})[key] = nested_attribute
        else:
            arguments[name] = _unwrap_scalar(values[key])
    for name, nested_table in nested_tables.items():
        arguments[name] = deserialize_fields(get_type_hints(cls)[name], nested_table, values)
    return cls(**arguments)


def deserialize_optional[Instance](
    cls: type[Instance], table: FieldTable, values: Mapping[str, Any]
) -> Instance | None:
    """Return the result of ``deserialize_fields``, or None if ``values`` has no key of ``table``."""
    return None if values.keys().isdisjoint(table) else deserialize_fields(cls, table, values)


def _unwrap_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
