"""The schema of a map: its layers, their no-data values, and the map types.

A map is a Dataset with the layer ``score`` and any further layers. A new layer is one entry in ``LAYERS``.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

NODATA_CODE = -1  # in every signed integer layer; floating-point layers use NaN
NO_MATERIAL_CODE = 0
MATERIAL_DIM = "material_label"  # the last axis of ``material_score`` in a Dataset or file


@dataclass(frozen=True)
class LayerSpec:
    """The declaration of one map layer."""

    description: str
    kind: Literal["float", "integer"]  # the precision follows the cube or the number of codes
    overview: Literal["max", "nearest"]  # "max" keeps one detected pixel visible; "nearest" never mixes codes
    code_names: tuple[str, ...] = ()  # of the codes 0, 1, ..., unless they depend on the model
    is_column: bool = True  # whether tables of detections and objects have a column for it


LAYERS: Mapping[Hashable, LayerSpec] = {
    "score": LayerSpec("Target, anomaly or novelty score", "float", "max"),
    "signature": LayerSpec("Index of the best-matching target signature", "integer", "nearest"),
    "detected": LayerSpec("1 if the score exceeds the threshold, else 0", "integer", "max", is_column=False),
    "fraction": LayerSpec("Target abundance, in [0, 1]", "float", "max"),
    "material": LayerSpec("Code of the material, or 0 for none", "integer", "nearest"),
    "material_score": LayerSpec("Score of each material", "float", "max"),
    "novelty": LayerSpec("Novelty score, in a target map", "float", "max"),
    "class": LayerSpec("Code of a known class, or of the unknown class", "integer", "nearest"),
    "detection": LayerSpec(
        "Whether a detection is of a known class", "integer", "nearest", ("none", "known class", "novel")
    ),
    "kind": LayerSpec("Cluster of an unknown pixel, numbered from 1", "integer", "nearest"),
}

_USER_VALUES = LayerSpec("User-defined values", "float", "max")
_USER_CODES = LayerSpec("User-defined codes", "integer", "nearest")


def get_layer_spec(name: Hashable, dtype: np.dtype[Any]) -> LayerSpec:
    """Return a layer's declaration. ``dtype`` decides for an undeclared name, or where the two conflict."""
    default = _USER_CODES if dtype.kind in "iu" else _USER_VALUES
    spec = LAYERS.get(name, default)
    if spec.kind == default.kind:
        return spec
    return replace(spec, kind=default.kind, overview=default.overview)


def get_nodata_value(dtype: np.dtype[Any]) -> float:
    """Return the no-data value of a layer. Unsigned and boolean layers have none, and are filled with 0."""
    return {"f": np.nan, "i": NODATA_CODE}.get(dtype.kind, 0)


class MapType(Enum):
    """What a map shows. A map of unknown origin is treated as a target map."""

    TARGETS = auto()
    ANOMALIES = auto()
    CLASSES = auto()


def get_map_type(layers: xr.Dataset) -> MapType:
    """Return the type of a map. A target map stays one if a novelty model adds a ``class`` layer to it."""
    if "class" in layers and "signature" not in layers:
        return MapType.CLASSES
    settings = layers.attrs.get("settings")
    is_rx = isinstance(settings, Mapping) and settings.get("model") == "RX"
    return MapType.ANOMALIES if is_rx else MapType.TARGETS


def has_class_legend(layers: xr.Dataset) -> bool:
    """Return whether a map of any type has a ``class`` layer with named codes."""
    return "class" in layers and "names" in layers["class"].attrs


def has_material_legend(layers: xr.Dataset) -> bool:
    """Return whether a target map has a ``material`` layer with named codes."""
    return "material" in layers and "names" in layers["material"].attrs


def get_class_layer_name(layers: xr.Dataset) -> str | None:
    """Return the layer that divides a map into classes. ``class`` takes precedence over one material."""
    if has_material_legend(layers) and (len(layers["material"].attrs["names"]) > 1 or "class" not in layers):
        return "material"
    return "class" if "class" in layers else None
