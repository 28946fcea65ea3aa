"""Regions from points and polygons. A shape covers the pixels whose centres are in it or within a radius."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from milmd_dask.errors import InputError, import_optional
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.geo.projection import (
    RADIUS_TOLERANCE,
    compute_metres_per_pixel,
    compute_pixel_jacobians,
    compute_pixel_radii,
    load_grid_positions,
    reproject_points,
    to_pixel_coordinates,
)
from milmd_dask.labels.regions import RegionPixels, Regions
from milmd_dask.numerics.scanlines import Edges, expand_runs
from milmd_dask.parallel.blocks import Window
from milmd_dask.parallel.windows import get_window_shape
from milmd_dask.types import Bools, Floats, Ints, Values

SCENE_CRS = "scene"  # the coordinates are in the scene's CRS
PIXEL_CRS = "pixels"  # the coordinates are (column, row), measured from the outer corner


@dataclass(frozen=True, eq=False)
class VectorLabels:
    """Labels as points and polygons. Each array has one entry per feature."""

    geometries: Values  # shapely geometries
    crs: str  # WKT, SCENE_CRS or PIXEL_CRS
    names: Values
    classes: Values
    scenes: Values | None  # scene names, if the source has them
    is_review: bool
    _reprojected: dict[str, Values] = field(default_factory=dict)

    def list_classes(self) -> list[Any]:
        """Return the unique classes, in order of first occurrence."""
        return list(dict.fromkeys(self.classes.tolist()))

    def reproject(self, crs: str) -> Values:
        """Return the geometries in ``crs``. The result is cached, because many scenes may share a CRS."""
        if crs not in self._reprojected:
            self._reprojected[crs] = import_optional("shapely", "geo").transform(
                self.geometries, lambda points: reproject_points(points, self.crs, crs)
            )
        return self._reprojected[crs]


def make_vector_regions(labels: VectorLabels, selected: Bools, grid: Grid, radius: float) -> Regions:
    """Return a region for each ``selected`` feature that covers a pixel of ``grid``."""
    shapely = import_optional("shapely", "geo")
    if selected.any() and (radius or labels.crs != PIXEL_CRS):
        grid = load_grid_positions(grid)
    shapes = _project_to_pixels(labels, selected, grid)
    boxes, scales = _compute_extents(shapes, grid, radius)
    nearby = np.flatnonzero((boxes[:, :2] < boxes[:, 2:]).all(axis=1))
    shapes = shapes[nearby]
    has_pixels = _covers_centroid_pixel(shapes, grid)
    untested = np.flatnonzero(~has_pixels)
    candidates = _ShapeRasterizer(
        _list_edges(shapes[untested]), boxes[nearby[untested]], scales[nearby[untested]], radius
    )
    has_pixels[untested[candidates.compute_runs(tuple(slice(0, size) for size in grid.shape))[0]]] = True
    # A subpixel target would otherwise be lost, and its pixel would become background.
    is_subpixel = _find_isolated_subpixel_polygons(shapes, has_pixels, grid)
    shapes[is_subpixel] = shapely.point_on_surface(shapes[is_subpixel])
    has_pixels |= is_subpixel
    kept = nearby[has_pixels]
    feature_indices = np.flatnonzero(selected)[kept]
    classes = labels.classes[feature_indices].tolist()
    class_codes = {value: code for code, value in enumerate(dict.fromkeys(classes))}
    return Regions(
        labels.names[feature_indices],
        np.array([class_codes[value] for value in classes], int),
        list(class_codes),
        _ShapeRasterizer(_list_edges(shapes[has_pixels]), boxes[kept], scales[kept], radius),
        list_all_classes=labels.list_classes,
        feature_indices=feature_indices,
        is_review=labels.is_review,
        boxes=boxes[kept],
    )


def _project_to_pixels(labels: VectorLabels, selected: Bools, grid: Grid) -> Values:
    """Return the ``selected`` geometries in the pixel coordinates of ``grid``."""
    shapely = import_optional("shapely", "geo")
    shapes: Values = labels.geometries[selected]
    if labels.crs == PIXEL_CRS or not len(shapes):
        return shapes
    if labels.crs != SCENE_CRS:
        if grid.crs is None:
            raise InputError(
                f"The labels have a CRS and the scene has none. Use rows and columns, or crs={SCENE_CRS!r} "
                "if the labels are in the scene's coordinates."
            )
        shapes = labels.reproject(grid.crs)[selected]
    shapes = np.where(np.isfinite(shapely.bounds(shapes)).all(axis=1), shapes, shapely.Point())
    if grid.positions is not None:  # an edge that is straight on the map is curved in a swath
        pixel_size = np.linalg.norm(compute_pixel_jacobians(grid, np.array([grid.shape[::-1]]) / 2))
        shapes = shapely.segmentize(shapes, np.fmax(pixel_size / 2, shapely.length(shapes) / 1e4))
    return np.asarray(shapely.transform(shapes, lambda points: to_pixel_coordinates(grid, points)))


@dataclass(frozen=True)
class _ShapeRasterizer:
    """Rasterizes all shapes of a scene at once."""

    edges: Edges
    boxes: Ints  # (shape, 4) left, top, right and bottom of the pixels that it may cover
    scales: Floats  # (shape, 2, 2) metres per column and row at the shape
    radius: float

    def __call__(self, window: Window, _: None) -> RegionPixels:
        unmarked = np.ones(get_window_shape(window), bool)
        top, left = (part.start for part in window)
        runs = self.compute_runs(window) - np.array([0, top, left, left])[:, None]
        pixels, regions = expand_runs(runs, unmarked.shape)
        unmarked.flat[pixels] = False
        return RegionPixels(window, pixels, regions, unmarked)

    def compute_runs(self, window: Window) -> Ints:
        """Return the runs of pixels that the shapes cover in ``window``."""
        rows, columns = window
        left, top, right, bottom = self.boxes.T
        is_near = (left < columns.stop) & (right > columns.start) & (top < rows.stop) & (bottom > rows.start)
        edges = self.edges.select_shapes(is_near)
        runs = edges.compute_runs(window, self.scales[is_near], self.radius * RADIUS_TOLERANCE)
        runs[0] = np.flatnonzero(is_near)[runs[0]]
        return runs


def _list_edges(shapes: Values) -> Edges:
    """Return the segments of the points, lines and polygon rings in ``shapes``."""
    shapely = import_optional("shapely", "geo")
    parts = shapes
    shape_indices = np.arange(len(shapes))
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():  # collections may be nested
        parts, parents = shapely.get_parts(parts, return_index=True)
        shape_indices = shape_indices[parents]
    rings, polygons = shapely.get_rings(parts, return_index=True)
    others = np.flatnonzero(shapely.get_dimensions(parts) < 2)
    paths = np.append(rings, parts[others])
    vertices, path_indices = shapely.get_coordinates(paths, return_index=True)
    is_point = (shapely.get_dimensions(paths) == 0)[path_indices]
    starts = np.flatnonzero(is_point | (np.diff(path_indices, append=-1) == 0))
    ends = np.vstack([vertices[starts].T, vertices[starts + ~is_point[starts]].T])
    return Edges(
        np.where(ends[1] <= ends[3], ends, ends[[2, 3, 0, 1]]),
        shape_indices[np.append(polygons, others)][path_indices[starts]],
        np.append(polygons, np.full(len(others), -1))[path_indices[starts]],
    )


def _compute_extents(shapes: Values, grid: Grid, radius: float) -> tuple[Ints, Floats]:
    """Return the ``boxes`` and ``scales`` of a ``_ShapeRasterizer``."""
    bounds = import_optional("shapely", "geo").bounds(shapes)
    low, high = np.hsplit(np.nan_to_num(bounds, nan=-1e18), 2)  # puts an empty geometry outside the scene
    if radius and len(shapes):
        scales = compute_metres_per_pixel(grid, (low + high) / 2)
        # Where the pixel size is undefined, as at a pole, the radius is half a pixel.
        scales = np.where(np.linalg.det(scales)[:, None, None] != 0, scales, 2 * radius * np.eye(2))
    else:
        scales = np.zeros((len(shapes), 2, 2))
    radii = compute_pixel_radii(scales, radius) if radius else 0
    boxes = np.clip(np.floor(np.hstack([low - radii, high + radii + 1])), 0, grid.shape[::-1] * 2)
    return boxes.astype(int), scales


def _find_isolated_subpixel_polygons(shapes: Values, has_pixels: Bools, grid: Grid) -> Bools:
    """Return which polygons lie wholly in ``grid``, cover no pixel centre, and adjoin no shape that does.

    The others are fragments of a land cover map, or edges of shapes in the next tile.
    """
    shapely = import_optional("shapely", "geo")
    low, high = np.hsplit(shapely.bounds(shapes), 2)
    is_within = ((low >= 0) & (high <= grid.shape[::-1])).all(axis=1)
    mask: Bools = ~has_pixels & is_within & (shapely.area(shapes) > 0)
    indices = np.flatnonzero(mask)
    adjacent, _ = shapely.STRtree(shapes[has_pixels]).query(shapes[indices], "dwithin", np.sqrt(2))
    mask[indices[adjacent]] = False
    return mask


def _covers_centroid_pixel(shapes: Values, grid: Grid) -> Bools:
    """Return which shapes cover the pixel at their centroid: a fast, sufficient test for any pixel."""
    shapely = import_optional("shapely", "geo")
    pixels = np.floor(shapely.bounds(shapely.centroid(shapes))[:, :2])
    is_point = shapely.get_type_id(shapes) == shapely.GeometryType.POINT
    in_scene = ((pixels >= 0) & (pixels < grid.shape[::-1])).all(axis=1)
    return np.asarray(in_scene & (is_point | shapely.intersects_xy(shapes, *(pixels + 0.5).T)))
