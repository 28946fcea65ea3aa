"""Open the image among the named arrays of a file, by CF's and GeoZarr's conventions."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da

from milmd_dask.io.cubes.axes import AxisRoles, FileVariable, infer_axis_roles, select_variable
from milmd_dask.io.cubes.cf import (
    NETCDF_FILLS,
    WAVELENGTH_PATTERN,
    find_vector,
    parse_cf_attributes,
    unpack_cf_values,
)
from milmd_dask.io.cubes.decoding import check_band_axis
from milmd_dask.io.cubes.lazy_cube import open_layer, open_variable
from milmd_dask.io.cubes.raw_cube import RawCube, ReadOptions
from milmd_dask.io.files.paths import compute_source_fingerprint, get_filesystem
from milmd_dask.io.geo.attributes import find_centre_offsets, parse_attribute_grid
from milmd_dask.io.geo.grid import GEOGRAPHIC_AXES, WGS84, Grid, parse_grid_mapping, to_crs_units


def read_cf_cube(variables: Sequence[FileVariable], options: ReadOptions) -> RawCube:
    """Open the image among ``variables``, with the metadata in its attributes and the other variables."""
    location = options.location
    token = compute_source_fingerprint(location)
    image = select_variable(variables, options)
    others = _list_in_scope(image, variables)
    wavelengths = find_vector(others, WAVELENGTH_PATTERN)
    layout = infer_axis_roles(image, others, options, max(wavelengths.shape) if wavelengths else None)
    stored = open_variable(location, image, layout, token)
    if layout.is_assumed:
        check_band_axis(open_variable(location, image, layout, token, by_row=True), location)
    attributes = dict(image.attrs)
    if image.dims and stored.dtype.str[1:] in NETCDF_FILLS and not get_filesystem(location).isdir(location):
        attributes.setdefault("_FillValue", NETCDF_FILLS[stored.dtype.str[1:]])
    band_axis = layout.find_axis("band")
    band_dim = image.dims[band_axis] if image.dims and band_axis is not None else None
    coords = _read_spatial_coords(location, image, others, layout, stored)
    return replace(parse_cf_attributes(location, stored, attributes, others, band_dim), coords=coords)


def _list_in_scope(image: FileVariable, variables: Sequence[FileVariable]) -> list[FileVariable]:
    """Return the other variables in CF's search order: the image's group, its ancestors, then the rest.

    A group that holds a cube like ``image`` describes that cube, so it is left out.
    """

    def is_within(group: str, ancestor: str) -> bool:
        return not ancestor or f"{group}/".startswith(f"{ancestor}/")

    def measure_distance(variable: FileVariable) -> tuple[bool, int]:
        common_path = posixpath.commonpath([variable.group, image.group])
        return not is_within(image.group, variable.group), -len(common_path)

    excluded_groups = {
        v.group
        for v in variables
        if not is_within(image.group, v.group)
        and (v.base_name == image.base_name or (v.ndim > 2 and v.dims and v.dims == image.dims))
    }
    others = [
        v for v in variables if v is not image and not any(is_within(v.group, g) for g in excluded_groups)
    ]
    return sorted(others, key=measure_distance)


def _read_spatial_coords(
    location: str, image: FileVariable, others: Sequence[FileVariable], layout: AxisRoles, stored: da.Array
) -> dict[str, Any]:
    """Return the coordinates of ``image`` from its grid mapping, axis vectors or lon/lat arrays.

    ``others`` are in the order in which names are resolved.
    """
    shape = (layout.sizes["y"], layout.sizes["x"])
    attribute_grid = parse_attribute_grid(shape, image.attrs)
    grid = _read_grid_mapping(image, others, shape, attribute_grid)
    y = layout.find_axis("y")
    x = layout.find_axis("x")
    if y is None or x is None or not image.dims:
        return grid.to_coords()
    dims = (image.dims[y], image.dims[x])
    rows, columns = (_find_axis_vector(others, dim, length) for dim, length in zip(dims, shape, strict=True))
    if not (grid.transform or (grid.crs and rows and columns)):
        lat, lon = (
            _find_geolocation(others, names, dims, shape) for names in zip(*GEOGRAPHIC_AXES, strict=True)
        )
        if lat and lon:
            east, north = (
                unpack_cf_values(open_layer(location, v, stored, v.dims == dims[::-1]), v.attrs)
                for v in (lon, lat)
            )
            return Grid(shape, WGS84, None, (east, north)).to_coords()
    if not (rows and columns):
        if grid.crs and not grid.transform:
            grid = Grid(shape, unsupported_georeference="a CRS, with no coordinates for its rows and columns")
        return grid.to_coords()
    if grid.crs is None and (rows.base_name, columns.base_name) in GEOGRAPHIC_AXES:
        grid = replace(grid, crs=WGS84, unsupported_georeference=None)
    if grid is attribute_grid:  # the vectors are map coordinates, and remain right after slicing
        grid = replace(grid, transform=None)
    ys, xs = (
        to_crs_units(unpack_cf_values(vector.read(), vector.attrs), vector.attrs.get("units"), grid.crs)
        for vector in (rows, columns)
    )
    transform = None if attribute_grid is None else attribute_grid.transform
    y_offset, x_offset = find_centre_offsets(ys, xs, transform) or (0, 0)
    return grid.to_coords() | {"y": ys + y_offset, "x": xs + x_offset}


def _read_grid_mapping(
    image: FileVariable, others: Sequence[FileVariable], shape: tuple[int, int], default: Grid | None
) -> Grid:
    """Return the grid of the CF grid mapping of ``image``, or else ``default``."""
    # CF's extended form lists coordinates after the name, as in "crs: x y". The name may be a path.
    name = str(image.attrs.get("grid_mapping", "")).partition(":")[0].strip()
    path = posixpath.normpath(posixpath.join("/", image.group, name))[1:]
    base_names = (posixpath.basename(name).lower(), "spatial_ref", "crs")
    candidates = [v for v in others if v.name == path]
    candidates += [v for base_name in base_names for v in others if v.base_name == base_name]
    if candidates:
        return parse_grid_mapping(shape, candidates[0].attrs)
    reason = f"a grid mapping ({name}) that the file does not hold" if name else None
    return default or Grid(shape, unsupported_georeference=reason)


def _find_axis_vector(others: Sequence[FileVariable], dim: str, length: int) -> FileVariable | None:
    vectors = (v for v in others if v.shape == (length,) and v.source.dtype.kind in "iuf")
    return next((vector for vector in vectors if vector.base_name == dim.lower()), None)


def _find_geolocation(
    others: Sequence[FileVariable], names: tuple[str, ...], dims: tuple[str, str], shape: tuple[int, int]
) -> FileVariable | None:
    """Return the array with a value for each pixel. Its dimensions may have other names, as in PACE."""
    for variable in others:
        is_named = variable.base_name in names or str(variable.attrs.get("standard_name")) in names
        if is_named and variable.shape == (shape[::-1] if variable.dims == dims[::-1] else shape):
            return variable
    return None
