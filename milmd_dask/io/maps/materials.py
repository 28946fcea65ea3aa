"""The layers of a map of several materials: ``material`` and ``material_score``."""

from collections.abc import Mapping
from functools import partial
from typing import Any, override

import numpy as np
import xarray as xr

from milmd_dask.errors import InputError
from milmd_dask.io.maps.colours import select_colours
from milmd_dask.io.maps.legend import Legend
from milmd_dask.io.maps.schema import MATERIAL_DIM, NO_MATERIAL_CODE, NODATA_CODE
from milmd_dask.parallel.blocks import map_elementwise
from milmd_dask.types import Floats, Ints, Values


class MaterialMap(xr.Dataset):  # type: ignore[no-untyped-call]
    """A Dataset whose ``["material_score"]`` has a dimension named ``material``, like one of its layers.

    A Dataset cannot hold a layer and an index of one name, so it stores that dimension as ``material_label``.
    """

    __slots__ = ()

    def __init__(self, data_vars: Any = None, coords: Any = None, attrs: Any = None) -> None:
        layers = {name: _restore_dimension(value) for name, value in (data_vars or {}).items()}
        super().__init__(layers, coords, attrs)

    @override
    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        is_layer = isinstance(item, xr.DataArray) and item.name not in self.coords
        return item.rename({MATERIAL_DIM: "material"}) if is_layer and MATERIAL_DIM in item.coords else item

    @property
    @override
    def data_vars(self) -> Any:
        # xarray builds the results of its methods from these, so they must have the stored dimension.
        return _cast_dataset(self, xr.Dataset).data_vars

    @override
    def update(self, other: Any) -> None:
        if not isinstance(other, xr.Dataset):
            other = {name: _restore_dimension(value) for name, value in other.items()}
        super().update(other)

    @override
    def where(self, cond: Any, *args: Any, **kwargs: Any) -> Any:
        return as_public_map(super().where(_restore_dimension(cond), *args, **kwargs))


def _restore_dimension(value: Any) -> Any:
    """Undo the renaming of ``MaterialMap.__getitem__``."""
    if isinstance(value, xr.Variable) and "material" in value.dims:
        return _restore_dimension(xr.DataArray(value)).variable
    if not isinstance(value, xr.DataArray):
        return value
    if "material" in value.dims:
        return value.rename(material=MATERIAL_DIM)
    return value.drop_vars("material", errors="ignore")


def label_materials(
    layers: xr.Dataset, materials: Values, colors: Mapping[Any, str] | None = None
) -> xr.Dataset:
    """Return a map whose material layers have the codes, names and colours of the classes ``materials``.

    In ``layers``, ``material_score`` has one entry per material on its last axis, and ``material`` is the
    index of each pixel's material, negative for none, in any numeric type. No-data follows ``score``.
    """
    legend = Legend.from_materials(materials)
    attrs = {"names": legend.names, "codes": legend.codes}
    encode = partial(_encode_materials, np.array([*legend.codes, NO_MATERIAL_CODE], np.int32))
    indices = layers.variables["material"]
    codes = map_elementwise(encode, indices.data, layers.variables["score"].data)
    material = xr.Variable(indices.dims, codes, attrs, indices.encoding)
    layers = layers.assign({"material": material, MATERIAL_DIM: (MATERIAL_DIM, np.array(materials.tolist()))})
    if colors:
        set_class_colours(layers, colors)
    return as_public_map(layers)


def set_class_colours(layers: xr.Dataset, colors: Mapping[Any, str]) -> None:
    """Store the colours of some classes in the legend of a map's materials, or else its classes."""
    if (name := next((name for name in ("material", "class") if name in layers), None)) is None:
        raise InputError(f"colors needs a map with classes; this one has the layers {list(layers)}.")
    attrs = layers.variables[name].attrs
    attrs["colors"] = select_colours(attrs["names"], colors)


def as_public_map(layers: xr.Dataset) -> xr.Dataset:
    """Return a map of materials as a ``MaterialMap``, and any other map unchanged."""
    return _cast_dataset(layers, MaterialMap) if MATERIAL_DIM in layers.coords else layers


def as_plain_dataset(layers: xr.Dataset) -> xr.Dataset:
    """Return a shallow copy of a map, whose layers all have their stored dimensions."""
    return _cast_dataset(layers, xr.Dataset)


def _cast_dataset(layers: xr.Dataset, cls: type[xr.Dataset]) -> xr.Dataset:
    layers = layers.copy(deep=False)
    layers.__class__ = cls
    return layers


def _encode_materials(codes: Ints, indices: Values, scores: Floats) -> Ints:
    encoded = codes[np.where(indices >= 0, indices, -1).astype(np.intp)]
    return np.where(np.isnan(scores), np.int32(NODATA_CODE), encoded)
