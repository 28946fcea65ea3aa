"""The geometry of report maps: grouping scenes into mosaics, and projecting them into SVG viewports."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from milmd_dask.data.inputs import Pixels, as_cube
from milmd_dask.errors import DataWarning, import_optional
from milmd_dask.evaluation.geometry import UNIT_SQUARE, apply_affine_matrix, fit_pixel_to_crs_affine
from milmd_dask.evaluation.scenes import get_2d_layers
from milmd_dask.io.geo.grid import Grid, get_grid
from milmd_dask.io.geo.projection import (
    compute_metres_per_pixel,
    compute_pixel_jacobians,
    load_grid_positions,
    parse_crs,
    reproject_points,
    to_pixel_coordinates,
)
from milmd_dask.numerics.connected_components import find_linked_groups
from milmd_dask.types import Floats, Values
from milmd_dask.visualization.report.charts import Tick, compute_ticks, format_svg_path, round_down
from milmd_dask.visualization.report.formatting import format_length

VIEWPORT_WIDTH = 1000  # in SVG units, as are the sizes below unless noted

_MAX_GAP_RATIO = 2  # scenes share a mosaic if their gap is at most this multiple of the sum of their sizes
_ASPECT_RANGE = (1.1, 2.2)  # of width to height, so that any scene fits the page
_MAP_MARGIN = 1.05  # viewport size over content size
_CHIP_MARGIN = 1.6
_MIN_CHIP_PIXELS = 15
_MIN_OUTLINE_SIZE = 9  # a smaller outline is replaced by a square, to stay visible
_MAX_OUTLINE_VERTICES = 1500
_BADGE_SIZE = 54  # large enough for a phone screen
_BADGE_DISTANCES = (26, 55, 90, 130, 180)
_BADGE_DIRECTIONS = np.array(
    [(math.cos(angle), -math.sin(angle)) for angle in np.radians([45, 135, 315, 225, 0, 90, 180, 270])]
)


@dataclass(frozen=True, eq=False)
class MappedScene:
    """A map, with the cube on the same grid if there is one."""

    name: str
    layers: xr.Dataset  # each of shape (y, x)
    grid: Grid
    cube: Pixels | None

    @classmethod
    def from_layers(cls, name: str, layers: xr.Dataset, cube: Any) -> Self:
        images = xr.Dataset(get_2d_layers(layers), attrs=layers.attrs)
        grid = load_grid_positions(get_grid(images["score"]))
        pixels = None if cube is None else as_cube(cube)
        if pixels is not None and pixels.data.shape[:-1] != grid.shape:
            message = (
                "The report has no image for a cube whose shape differs from its map's. "
                "A swath's GeoTIFF is regridded: to include its image, write the map as .zarr."
            )
            warnings.warn(message, DataWarning, stacklevel=5)
            pixels = None
        return cls(name, images, grid, pixels)


@dataclass(frozen=True, eq=False)
class Mosaic:
    """Neighbouring scenes in one CRS or, if ``crs`` is None, one scene in pixel coordinates."""

    transforms: dict[MappedScene, Floats]  # 3 x 3 affine matrices from pixel to mosaic coordinates
    crs: str | None

    @classmethod
    def from_neighbours(cls, scene: MappedScene, scenes: Sequence[MappedScene]) -> Self:
        """Return the mosaic of ``scene`` and all ``scenes`` connected to it through near neighbours."""
        transforms = _fit_scene_transforms(scenes, scene.grid.crs)
        if scene not in transforms:
            return cls({scene: np.eye(3)}, None)
        shapely = import_optional("shapely", "plot")
        corners = cls(transforms, scene.grid.crs).corners
        padding = _MAX_GAP_RATIO * np.ptp(corners, axis=1).max(axis=1, keepdims=True)
        boxes = shapely.box(*(corners.min(axis=1) - padding).T, *(corners.max(axis=1) + padding).T)
        _, labels = find_linked_groups(len(boxes), shapely.STRtree(boxes).query(boxes))
        groups = dict(zip(transforms, labels, strict=True))
        members = [other for other, group in groups.items() if group == groups[scene]]
        return cls(_fit_scene_transforms(members, members[0].grid.crs), members[0].grid.crs)

    @property
    def first_scene(self) -> MappedScene:
        return next(iter(self.transforms))

    @property
    def corners(self) -> Floats:
        """The corners of the scenes in mosaic coordinates, shape (scene, 4, 2)."""
        sizes = np.array([scene.grid.shape[::-1] for scene in self.transforms])
        matrices = np.array(list(self.transforms.values()))
        return np.asarray(UNIT_SQUARE * sizes[:, None] @ matrices[:, :2, :2].mT + matrices[:, None, :2, 2])

    @cached_property
    def metres_per_unit(self) -> Floats | None:
        """The ground distance of one unit of x and of y, or None if it is unknown."""
        grid = self.first_scene.grid
        if grid.crs is None or (grid.transform is None and grid.positions is None):
            return None
        to_metres = compute_metres_per_pixel(grid)[0]
        if self.crs:
            to_metres = to_metres @ np.linalg.inv(compute_pixel_jacobians(grid, np.zeros((1, 2)))[0])
        lengths = np.hypot(*to_metres)
        return np.asarray(lengths) if (lengths > 0).all() else None

    @property
    def axis_scale(self) -> Floats:
        """The length of one unit of x and of y, in metres if known and otherwise 1."""
        return np.ones(2) if self.metres_per_unit is None else self.metres_per_unit

    def project_outlines(self, outlines: Values, crs: str | None) -> Values:
        """Transform the geometries ``outlines`` from ``crs`` to mosaic coordinates."""
        grid = self.first_scene.grid

        def project_points(points: Floats) -> Floats:
            points = reproject_points(points, crs, grid.crs) if crs and grid.crs else points
            return points if self.crs or not len(points) else to_pixel_coordinates(grid, points)

        return np.asarray(import_optional("shapely", "plot").transform(outlines, project_points))


def _fit_scene_transforms(scenes: Sequence[MappedScene], crs: str | None) -> dict[MappedScene, Floats]:
    return {
        scene: matrix for scene in scenes if (matrix := fit_pixel_to_crs_affine(scene.grid, crs)) is not None
    }


class Badge(NamedTuple):
    """The position of an object's number, and the outline vertex at which its leader line ends."""

    position: Floats
    anchor: Floats


@dataclass(frozen=True, eq=False)
class Viewport:
    """A rectangle of a mosaic, drawn ``VIEWPORT_WIDTH`` by ``height`` with the origin at the top left."""

    mosaic: Mosaic
    to_viewport: Floats  # 3 x 3 affine matrix from mosaic coordinates
    height: float

    @classmethod
    def from_mosaic(cls, mosaic: Mosaic) -> Self:
        return cls._from_points(mosaic, mosaic.corners.reshape(-1, 2), _MAP_MARGIN, 0, _ASPECT_RANGE)

    @classmethod
    def from_outline(cls, mosaic: Mosaic, outline: Any) -> Self:
        pixel_axes = mosaic.transforms[mosaic.first_scene][:2, :2] * mosaic.axis_scale[:, None]
        min_size = _MIN_CHIP_PIXELS * np.linalg.norm(pixel_axes, axis=0).max()
        return cls._from_points(mosaic, np.reshape(outline.bounds, (2, 2)), _CHIP_MARGIN, min_size, (1, 1))

    @classmethod
    def _from_points(
        cls, mosaic: Mosaic, points: Floats, margin: float, min_size: float, aspect_range: Sequence[float]
    ) -> Self:
        low = points.min(axis=0)
        high = points.max(axis=0)
        units = mosaic.axis_scale
        extent = np.maximum(margin * (high - low) * units, min_size)
        width = max(extent[0], extent[1] * aspect_range[0])
        height = max(extent[1], extent[0] / aspect_range[1])
        y_sign = -1 if mosaic.crs else 1  # northings increase upwards, and rows downwards
        scale = VIEWPORT_WIDTH / width * units * (1, y_sign)
        size = VIEWPORT_WIDTH * np.array([1, height / width])
        offset = size / 2 - scale * (low + high) / 2
        return cls(mosaic, np.array([[scale[0], 0, offset[0]], [0, scale[1], offset[1]], [0, 0, 1]]), size[1])

    def compute_axis_ticks(self, axis: int) -> list[Tick]:
        """Return the coordinate ticks along x (``axis=0``) or y (``axis=1``)."""
        corners = np.array([[0, 0], [VIEWPORT_WIDTH, self.height]])
        start, end = apply_affine_matrix(np.linalg.inv(self.to_viewport), corners)[:, axis]
        max_intervals = 5 if axis == 0 else self.height / 170
        ticks = [tick for tick in compute_ticks(start, end, max_intervals) if 7 < tick.position_percent < 93]
        if self.mosaic.crs is None:
            pixel_count = self.mosaic.first_scene.grid.shape[1 - axis]
            return [tick for tick in ticks if 0 <= tick.value <= pixel_count]
        if not parse_crs(self.mosaic.crs).is_geographic:
            return ticks
        letters = ("EW", "NS")[axis]
        return [tick._replace(text=f"{tick.text.lstrip('-')}° {letters[tick.value < 0]}") for tick in ticks]

    def compute_scale_bar(self) -> tuple[float, str]:
        """Return the scale bar's length as a percentage of the width, and its label."""
        full_width = VIEWPORT_WIDTH / self.to_viewport[0, 0] * self.mosaic.axis_scale[0]
        bar_length = round_down(full_width / 3.5)
        label = f"{bar_length:,g} px" if self.mosaic.metres_per_unit is None else format_length(bar_length)
        return 100 * bar_length / full_width, label

    def format_footprints(self) -> str:
        """Return the scenes' boundaries as an SVG path."""
        polygons = apply_affine_matrix(self.to_viewport, self.mosaic.corners)
        return "".join(format_svg_path(polygon) + "Z" for polygon in polygons)

    def simplify_rings(self, outline: Any) -> list[Floats]:
        """Return the rings of ``outline`` in viewport coordinates, simplified to bound the page size."""
        shapely = import_optional("shapely", "plot")
        projected = shapely.transform(outline, lambda points: apply_affine_matrix(self.to_viewport, points))
        if np.ptp(np.reshape(projected.bounds, (2, 2)), axis=0).max() < _MIN_OUTLINE_SIZE:
            projected = projected.envelope.centroid.buffer(_MIN_OUTLINE_SIZE / 2, cap_style="square")
        rings = shapely.get_rings(shapely.get_parts(projected))
        lengths = shapely.length(rings)
        tolerance = 0.5
        while True:
            long_rings = rings[(lengths > 12 * tolerance) | (np.arange(len(rings)) == lengths.argmax())]
            simplified = shapely.simplify(long_rings, tolerance, preserve_topology=False)
            if shapely.get_num_coordinates(simplified).sum() <= _MAX_OUTLINE_VERTICES:
                return [shapely.get_coordinates(ring) for ring in simplified]
            tolerance *= 1.5

    def layout_badges(self, outlines: Sequence[list[Floats]]) -> list[Badge]:
        """Position a badge near each outline, inside the viewport and with minimal overlap."""
        vertices = [np.concatenate(rings) for rings in outlines]
        centres = [points.mean(axis=0) for points in vertices]
        badges: list[Badge] = []
        for points in vertices:
            anchors = points[(points @ _BADGE_DIRECTIONS.T).argmax(axis=0)]
            candidates = np.concatenate(
                [anchors + distance * _BADGE_DIRECTIONS for distance in _BADGE_DISTANCES]
            )
            candidates = candidates.clip(
                _BADGE_SIZE / 2, np.array([VIEWPORT_WIDTH, self.height]) - _BADGE_SIZE / 2
            )
            badge_overlap = 3 * _compute_overlap(
                candidates, [badge.position for badge in badges], _BADGE_SIZE
            )
            best = (badge_overlap + _compute_overlap(candidates, centres, _BADGE_SIZE / 2)).argmin()
            badges.append(Badge(candidates[best], anchors[best % len(anchors)]))
        return badges


def _compute_overlap(positions: Floats, others: Sequence[Floats], clearance: float) -> Floats:
    distances = np.linalg.norm(positions[:, None] - np.reshape(others, (-1, 2)), axis=2)
    return np.asarray(np.maximum(0, clearance - distances).sum(axis=1))
