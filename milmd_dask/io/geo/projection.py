"""Conversions between coordinate reference systems, pixel coordinates and metres.

``points`` are map coordinates (x, y), and ``positions`` are pixel coordinates (column, row) measured from
the outer corner of the grid. Both have the shape (n, 2).
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from affine import Affine

from milmd_dask.errors import InputError, import_optional
from milmd_dask.io.geo.grid import Grid
from milmd_dask.types import Floats

RADIUS_TOLERANCE = 1 + 1e-9  # a pixel centre at exactly one radius is inside

_SCALE_TOLERANCE = 0.01  # UTM and national grids distort less, and users expect their nominal metres
_NEIGHBOUR_OFFSETS = np.mgrid[-2:3, -2:3].reshape(2, -1).T  # the pixels to which a local plane is fitted
_MIN_SPACING_ULPS = 8  # the distance between those pixels, in float32 ULPs, for an error under 1%


def parse_crs(crs: Any) -> Any:
    """Return a ``pyproj.CRS`` for an EPSG code, WKT, a PROJ string or another library's CRS."""
    return _parse_crs_text(crs.to_wkt() if hasattr(crs, "to_wkt") else str(crs))


@lru_cache(maxsize=64)
def _parse_crs_text(text: str) -> Any:
    pyproj = import_optional("pyproj", "geo")
    try:
        return pyproj.CRS(int(text) if text.isdigit() else text)
    except pyproj.exceptions.CRSError as error:
        raise InputError(f"{text[:60]!r} is not a known CRS. Use a code such as EPSG:32633.") from error


def get_crs_code(crs: str) -> str | None:
    """Return the authority code of ``crs``, such as "EPSG:32633", or None if it has none."""
    return ":".join(parse_crs(crs).to_authority() or ()) or None


def format_crs(crs: str | None) -> str | None:
    """Return the name of ``crs``, followed by its authority code if it has one."""
    if crs is None:
        return None
    code = get_crs_code(crs)
    # Prefer the authority's name: ENVI calls every CRS "unnamed".
    return f"{parse_crs(code).name} ({code})" if code else str(parse_crs(crs).name)


def get_wkt_name(crs: str | None) -> str | None:
    """Return the first quoted string of WKT, or any other text unchanged. It does not need pyproj."""
    return crs and (crs.partition('"')[2].partition('"')[0] or crs)


def is_same_crs(first: Any, second: Any) -> bool:
    """Return whether two CRS definitions are equivalent, ignoring axis order."""
    return str(first) == str(second) or bool(
        parse_crs(first).equals(parse_crs(second), ignore_axis_order=True)
    )


def reproject_points(points: Floats, source: Any, target: Any) -> Floats:
    """Return ``points`` in the CRS ``target``, non-finite outside its domain. Longitude is always x."""
    if not len(points) or is_same_crs(source, target):
        return points
    axes = points.T if len(points) > 1 else points[0]  # pyproj treats an array of length 1 as a scalar
    return np.column_stack(_get_transformer(parse_crs(source), parse_crs(target)).transform(*axes))


@lru_cache(maxsize=64)
def _get_transformer(source: Any, target: Any) -> Any:
    pyproj = import_optional("pyproj", "geo")
    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise InputError(
            f"There is no transformation from the CRS {source.name!r} to {target.name!r}. "
            "Set the CRS of the labels with crs."
        ) from error


def to_pixel_coordinates(grid: Grid, points: Floats) -> Floats:
    """Return the pixel coordinates of ``points``, which are in the CRS of ``grid``."""
    points = _unwrap_longitudes(grid, points)
    if grid.positions is not None:
        return _locate_in_swath(load_grid_positions(grid), points)
    affine = grid.affine
    # Subtract the origin first and round, so that a point on a pixel edge always falls in the same pixel.
    linear = Affine.translation(-affine.xoff, -affine.yoff) @ affine
    return np.column_stack(~linear @ tuple((points - (affine.xoff, affine.yoff)).T)).round(9)


def to_map_coordinates(grid: Grid, positions: Floats) -> Floats:
    """Return the map coordinates of ``positions``: the inverse of ``to_pixel_coordinates``."""
    if grid.positions is None:
        return np.column_stack(grid.affine @ tuple(positions.T))
    nearest = np.clip(positions, 0, np.array(grid.shape[::-1]) - 1).astype(int)
    offsets = compute_pixel_jacobians(grid, positions) @ (positions - nearest - 0.5)[..., None]
    points = np.column_stack(grid.get_centres_at(nearest[:, 1], nearest[:, 0])) + offsets[..., 0]
    return _unwrap_longitudes(grid, points)


def load_grid_positions(grid: Grid) -> Grid:
    """Return ``grid`` with the positions of a swath loaded into memory."""
    return grid if grid.positions is None else replace(grid, positions=grid.get_centres())


def _locate_in_swath(grid: Grid, points: Floats) -> Floats:
    """Return pixel coordinates, extrapolated linearly from the nearest pixel, also outside the swath."""
    from scipy.spatial import KDTree

    centres = _unwrap_longitudes(grid, np.stack(grid.get_centres(), axis=-1).reshape(-1, 2))
    scale = np.ones(2)
    if _is_geographic(grid):
        scale[0] = np.cos(np.radians(_get_midpoint(grid)[1]))
    finite = np.flatnonzero(np.isfinite(centres).all(axis=1))
    nearest = finite[KDTree(centres[finite] * scale, balanced_tree=False).query(points * scale)[1]]
    origins = np.column_stack(np.divmod(nearest, grid.shape[1])[::-1]) + 0.5
    offsets = np.linalg.pinv(compute_pixel_jacobians(grid, origins)) @ (points - centres[nearest])[..., None]
    return np.asarray(origins + offsets[..., 0])


def compute_pixel_jacobians(grid: Grid, positions: Floats) -> Floats:
    """Return the derivative of (x, y) with respect to (column, row) at each position, as (n, 2, 2)."""
    if grid.positions is None:
        return np.broadcast_to(np.transpose(grid.affine.column_vectors[:2]), (len(positions), 2, 2))
    if min(grid.shape) < 2:
        raise InputError(f"Labels need a swath of at least 2 rows and 2 columns; got the shape {grid.shape}.")
    if not len(positions):
        return np.empty((0, 2, 2))
    # float32 positions are rounded by up to a metre, so small pixels are measured with a larger stride.
    max_stride = max(1, min(grid.shape) // 5)
    middle = np.array([grid.shape[::-1]]) / 2
    pixel_size = np.linalg.norm(_fit_local_planes(grid, middle, max_stride)[0], axis=0).min()
    midpoint = _get_midpoint(grid)
    is_float32 = (midpoint == midpoint.astype(np.float32)).all()
    ulp = np.spacing(np.abs(midpoint).max().astype(np.float32)) if is_float32 else 0
    stride = np.clip(np.ceil(_MIN_SPACING_ULPS * ulp / pixel_size), 1, max_stride) if pixel_size else 1
    return _fit_local_planes(grid, positions, int(stride))


def _fit_local_planes(grid: Grid, positions: Floats, stride: int) -> Floats:
    """Return least-squares Jacobians from the swath pixels around each position; 0 if none is finite."""
    last = np.array(grid.shape[::-1]) - 1
    pixels = np.clip(np.clip(positions, 0, last).astype(int)[:, None] + stride * _NEIGHBOUR_OFFSETS, 0, last)
    points = np.column_stack(grid.get_centres_at(pixels[..., 1].ravel(), pixels[..., 0].ravel()))
    points = _unwrap_longitudes(grid, points).reshape(pixels.shape)
    finite = np.isfinite(points).all(axis=2, keepdims=True)

    def subtract_mean(values: Any) -> Any:
        mean = np.sum(values, axis=1, keepdims=True, where=finite) / finite.sum(axis=1, keepdims=True).clip(1)
        return np.where(finite, values - mean, 0)

    return np.asarray((np.linalg.pinv(subtract_mean(pixels)) @ subtract_mean(points)).mT)


def compute_metres_per_pixel(grid: Grid, positions: Floats | None = None) -> Floats:
    """Return the pixel Jacobians in metres, as (n, 2, 2), by default for the middle of ``grid``.

    Without a CRS they are in the grid's units. A projection that distorts by under 1% counts as exact.
    """
    if positions is None:
        positions = np.array([grid.shape[::-1]]) / 2
    jacobians = compute_pixel_jacobians(grid, positions)
    crs = None if grid.crs is None else parse_crs(grid.crs)
    if crs is None or not (crs.is_geographic or crs.is_projected) or not len(positions):
        return jacobians
    columns, rows = np.clip(positions, 0, np.array(grid.shape[::-1]) - 1).astype(int).T
    points = np.column_stack(grid.get_centres_at(rows, columns))
    unit = 1.0 if crs.is_geographic else crs.axis_info[0].unit_conversion_factor
    scale = _compute_metres_per_unit(crs, points, 1e-5 if crs.is_geographic else 1.0)
    scale[~np.isfinite(scale).all(axis=(1, 2))] = np.eye(2) * (unit if crs.is_projected else 0)
    if crs.is_projected:
        distortion = np.linalg.svd(scale, compute_uv=False) / unit
        scale[(np.abs(distortion - 1) < _SCALE_TOLERANCE).all(axis=1)] = np.eye(2) * unit
    return np.asarray(scale @ jacobians)


def _compute_metres_per_unit(crs: Any, points: Floats, step: float) -> Floats:
    """Return the metres east and north per unit of x and of y, as (n, 2, 2), by finite differences."""
    samples = np.concatenate([points, points + np.array([step, 0]), points + np.array([0, step])])
    degrees_per_unit = crs.geodetic_crs.axis_info[0].unit_conversion_factor * 180 / np.pi  # some use grads
    starts, *ends = (reproject_points(samples, crs, crs.geodetic_crs) * degrees_per_unit).reshape(3, -1, 2)
    azimuths, _, metres = np.array(crs.get_geod().inv(*np.tile(starts, (2, 1)).T, *np.concatenate(ends).T))
    east_north = np.stack([np.sin(np.radians(azimuths)), np.cos(np.radians(azimuths))]) * metres / step
    return np.asarray(east_north.reshape(2, 2, -1).transpose(2, 0, 1))


def compute_pixel_radii(metres_per_pixel: Floats, radius: float) -> Floats:
    """Return the numbers of columns and rows that ``radius`` spans, as (..., 2), for (..., 2, 2) scales."""
    return np.asarray(radius * RADIUS_TOLERANCE * np.linalg.norm(np.linalg.pinv(metres_per_pixel), axis=-1))


def _is_geographic(grid: Grid) -> bool:
    return grid.crs is not None and bool(parse_crs(grid.crs).is_geographic)


def _get_midpoint(grid: Grid) -> Floats:
    midpoint: Floats = np.nan_to_num(np.concatenate(grid.get_centres_at(*np.array(grid.shape)[:, None] // 2)))
    return midpoint


def _unwrap_longitudes(grid: Grid, points: Floats) -> Floats:
    """On a geographic grid, shift longitudes to within 180 degrees of its midpoint.

    A scene may cross the antimeridian, or use longitudes from 0 to 360.
    """
    if not _is_geographic(grid):
        return points
    longitude = _get_midpoint(grid)[0]
    with np.errstate(invalid="ignore"):  # a point outside a projection's domain is infinite
        turns = np.round((points[:, 0] - longitude) / 360)
        return np.column_stack([points[:, 0] - 360 * turns, points[:, 1]])
