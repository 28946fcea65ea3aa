"""Georeferencing in an array's own attributes: GeoZarr's, STAC's, or ``crs`` and ``transform``."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from affine import Affine

from milmd_dask.errors import InputError
from milmd_dask.io.geo.grid import (
    CENTRE_OFFSET_KEY,
    Grid,
    Transform,
    find_named_spatial_dims,
    is_grid_mapping,
    parse_transform,
)
from milmd_dask.types import Floats

if TYPE_CHECKING:
    import xarray as xr

_CRS_KEYS = ("proj:wkt2", "proj:code", "proj:epsg", "proj:projjson", "crs")
_TRANSFORM_KEYS = ("spatial:transform", "proj:transform", "transform")
_CORNER_TOLERANCE = 1e-3  # pixels


def select_georeference(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the georeferencing attributes, which the arrays of a group or Dataset inherit."""
    return {
        key: value
        for key, value in attributes.items()
        if key in ("crs", "transform") or str(key).startswith(("proj:", "spatial:"))
    }


def parse_attribute_grid(shape: tuple[int, int], attributes: Mapping[Any, Any]) -> Grid | None:
    """Return the grid that ``attributes`` declare, or None if they declare none."""
    crs = next((attributes[key] for key in _CRS_KEYS if str(attributes.get(key)) not in ("None", "")), None)
    transform = _read_transform(shape, attributes)
    if crs is None:  # alone, an attribute with the generic name "transform" may mean anything
        transform = None if "transform" in attributes else transform
        return Grid(shape, None, transform) if transform else None
    from milmd_dask.io.geo.projection import parse_crs

    try:
        return Grid(shape, parse_crs(json.dumps(crs) if isinstance(crs, dict) else crs).to_wkt(), transform)
    except InputError:
        return Grid(shape, unsupported_georeference=f"an unknown CRS ({str(crs)[:60]})")


def _read_transform(shape: tuple[int, int], attributes: Mapping[Any, Any]) -> Transform | None:
    is_node_registered = attributes.get("spatial:registration") == "node"  # the origin is a pixel centre
    transforms = (parse_transform(attributes.get(key)) for key in _TRANSFORM_KEYS)
    if transform := next(filter(None, transforms), None):
        affine = Affine(*transform)
        return parse_transform(affine @ Affine.translation(-0.5, -0.5) if is_node_registered else affine)
    if np.shape(bounds := attributes.get("spatial:bbox", ())) != (4,):
        return None
    west, south, east, north = np.array(bounds, np.float64)
    margin = float(is_node_registered)
    width = (east - west) / max(1, shape[1] - margin)
    height = (north - south) / max(1, shape[0] - margin)
    return parse_transform((width, 0, west - margin * width / 2, 0, -height, north + margin * height / 2))


def assign_grid_mapping(array: xr.DataArray) -> xr.DataArray:
    """Copy georeferencing from the attributes to the coordinates, which results inherit."""
    if array.ndim < 2:
        return array
    attributes = array.encoding | array.attrs
    dims = find_named_spatial_dims(array.dims) or array.dims[:2]
    shape = (array.sizes[dims[0]], array.sizes[dims[1]])
    grid = parse_attribute_grid(shape, attributes)
    if grid and all(dim in array.coords and array[dim].dtype.kind in "iuf" for dim in dims):
        # The values stay, so that results align with the input.
        offsets = find_centre_offsets(array[dims[0]].to_numpy(), array[dims[1]].to_numpy(), grid.transform)
        for dim, offset in zip(dims, offsets or (), strict=False):
            array = array.assign_coords({dim: array[dim].assign_attrs({CENTRE_OFFSET_KEY: offset})})
    if any(is_grid_mapping(coord.attrs) for coord in array.coords.values()):
        return array
    has_latitudes = any(str(name).lower().startswith("lat") for name in array.coords)
    if grid is None and "grid_mapping" in attributes and not has_latitudes:
        reason = f"a grid mapping ({attributes['grid_mapping']}) that is not among its coordinates"
        grid = Grid(shape, unsupported_georeference=reason)
    return array.assign_coords(spatial_ref=grid.to_coords()["spatial_ref"]) if grid else array


def find_centre_offsets(y: Floats, x: Floats, transform: Transform | None) -> tuple[float, float] | None:
    """Return the distances to the pixel centres if ``y`` and ``x`` are pixel corners, as stackstac's are."""
    if transform is None or transform[1] or transform[3]:
        return None
    width, _, west, _, height, north = transform
    if _are_pixel_corners((y - north) / height) and _are_pixel_corners((x - west) / width):
        return height / 2, width / 2
    return None


def _are_pixel_corners(positions: Floats) -> bool:
    indices = positions.round()
    if not len(indices) or not (np.abs(positions - indices) < _CORNER_TOLERANCE).all():
        return False
    # The centres of pixels that were coarsened by an even factor lie on corners too.
    step = abs(indices[1] - indices[0]) if len(indices) > 1 else 1
    return bool(step and 2 * (indices[0] % step) != step)
