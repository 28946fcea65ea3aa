"""The georeferencing of a Zarr map: a CF grid mapping, and GeoZarr's ``spatial`` and ``proj`` conventions."""

from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import xarray as xr

from milmd_dask.io.geo.grid import Grid, get_grid, get_spatial_dims, is_grid_mapping
from milmd_dask.io.geo.projection import parse_crs

_CONVENTION_UUIDS = {
    "spatial": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4",
    "proj": "f17cb550-5864-4468-aeb7-f3180cfb622f",
}
_SCHEMA_URL = "https://raw.githubusercontent.com/zarr-conventions/{}/refs/tags/v0.1/schema.json"
_ATTRIBUTE_PREFIXES = ("zarr_conventions", "spatial:", "proj:", "grid_mapping")


def add_georeference_attrs(layers: xr.Dataset) -> xr.Dataset:
    """Return a copy whose attributes state the current grid. Those of a slice describe its parent."""
    layers = drop_georeference_attrs(layers)
    mapping = next((name for name, coord in layers.coords.items() if is_grid_mapping(coord.attrs)), None)
    if mapping is None or layers["score"].ndim < 2:
        return layers
    dims = get_spatial_dims(layers["score"])
    grid = get_grid(layers["score"])
    attrs = {}
    if grid.transform is not None:
        coords = grid.to_coords()
        layers.variables[mapping].attrs["GeoTransform"] = coords["spatial_ref"][2]["GeoTransform"]
        if grid.affine.b or grid.affine.d:  # a rotated grid's coordinates count pixels from its origin
            layers = layers.assign_coords({dims[0]: coords["y"], dims[1]: coords["x"]})
        attrs = _build_convention_attrs(grid, [str(dim) for dim in dims])
    layers.attrs |= attrs
    for name, layer in layers.data_vars.items():
        if set(dims) <= set(layer.dims):
            layers.variables[name].attrs |= attrs | {"grid_mapping": mapping}
    return layers


def drop_georeference_attrs(layers: xr.Dataset) -> xr.Dataset:
    """Return a copy without the attributes of ``add_georeference_attrs``, which slicing would outdate."""
    layers = layers.copy(deep=False)
    nodes: list[Any] = [layers, *(layers.variables[name] for name in layers.data_vars)]
    for node in nodes:
        node.attrs = {
            key: value for key, value in node.attrs.items() if not str(key).startswith(_ATTRIBUTE_PREFIXES)
        }
    return layers


def _build_convention_attrs(grid: Grid, dims: list[str]) -> dict[str, Any]:
    height, width = grid.shape
    corners = [grid.affine @ corner for corner in ((0, 0), (width, 0), (0, height), (width, height))]
    xs, ys = zip(*corners, strict=True)
    crs_attrs = _build_crs_attrs(grid.crs) if grid.crs else {}
    return {
        "zarr_conventions": [
            {"name": name, "uuid": _CONVENTION_UUIDS[name], "schema_url": _SCHEMA_URL.format(name)}
            for name in (("spatial", "proj") if crs_attrs else ("spatial",))
        ],
        "spatial:dimensions": dims,
        "spatial:shape": [height, width],
        "spatial:transform": list(grid.affine)[:6],
        "spatial:bbox": [min(xs), min(ys), max(xs), max(ys)],
        "spatial:registration": "pixel",
        **crs_attrs,
    }


@lru_cache(maxsize=64)
def _build_crs_attrs(wkt: str) -> dict[str, str]:
    """Return the authority code, or else WKT2. A Zarr map must not require the ``geo`` extra."""
    if not find_spec("pyproj"):
        return {}
    crs = parse_crs(wkt)
    authority = crs.to_authority(min_confidence=100)
    return {"proj:code": ":".join(authority)} if authority else {"proj:wkt2": crs.to_wkt("WKT2_2019")}
