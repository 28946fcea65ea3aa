"""Georeference the objects of each scene, and merge those that touch or overlap across scenes.

Scenes whose pixels coincide share a lattice, in which objects merge as runs of pixels, like those of blocks.
Only the objects of different lattices need a polygon overlay, which is many times slower.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from milmd_dask.errors import import_optional
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.geo.projection import (
    compute_metres_per_pixel,
    load_grid_positions,
    reproject_points,
    to_map_coordinates,
)
from milmd_dask.numerics.connected_components import find_linked_groups
from milmd_dask.numerics.outlines import trace_outlines
from milmd_dask.postprocessing.object_statistics import ObjectRule, ObjectStatistics
from milmd_dask.types import Floats, Ints, Values

_SNAP_TOLERANCE = 1e-5  # in pixels: the edges of two scenes coincide if they are this close


@dataclass(frozen=True)
class SceneObjects:
    """The objects of one scene in its own CRS, before they are merged with those of other scenes."""

    statistics: ObjectStatistics  # from ``georeference_objects``
    grid: Grid  # without a swath's positions
    rule: ObjectRule
    layer_attrs: dict[str, dict[str, Any]]
    wavelengths: Floats | None
    date: Any


def georeference_objects(statistics: ObjectStatistics, grid: Grid) -> ObjectStatistics:
    """Convert the centroids to map coordinates, and add the areas and, without a lattice, the outlines."""
    pixel_counts = statistics.sums["pixels"]
    sums = {"area": pixel_counts}
    if len(statistics):
        grid = load_grid_positions(grid)
        centres = statistics.sums["centre"] / pixel_counts[:, None]
        (a, b), (c, d) = compute_metres_per_pixel(grid, centres).T
        sums["area"] = pixel_counts * np.abs(a * d - b * c)
        sums["centre"] = to_map_coordinates(grid, centres) * pixel_counts[:, None]
    statistics = replace(statistics, sums=statistics.sums | sums)
    return statistics if grid.transform else _add_outlines(statistics, grid)


def _add_outlines(statistics: ObjectStatistics, grid: Grid) -> ObjectStatistics:
    """Replace the runs by a multipolygon for each object, and by the count of its distinct pixels."""
    shapely = import_optional("shapely", "geo")
    objects, _, starts, stops = statistics.runs
    outlines = np.empty(0, object)
    if len(statistics):
        vertices, offsets = trace_outlines(statistics.runs)
        points = to_map_coordinates(replace(grid, positions=None), vertices.astype(float))
        outlines = shapely.from_ragged_array(shapely.GeometryType.MULTIPOLYGON, points, offsets)
        if grid.positions is not None:  # a swath's rows and columns are curved
            outlines = _transform_outlines(shapely.segmentize(outlines, 1), partial(to_map_coordinates, grid))
    pixel_counts = np.bincount(objects, stops - starts)
    sums = {
        "distinct pixels": pixel_counts,
        "area": statistics.sums["area"] * (pixel_counts / statistics.sums["pixels"]),
    }
    peak = statistics.peak | {"outline": outlines}
    return replace(statistics, sums=statistics.sums | sums, peak=peak, runs=np.empty((4, 0), np.int64))


def _transform_outlines(outlines: Values, transform: Callable[[Floats], Floats]) -> Values:
    """Apply a nonlinear ``transform``, and repair the outlines. One with a non-finite vertex becomes None."""
    shapely = import_optional("shapely", "geo")
    vertices, outline_indices = shapely.get_coordinates(outlines, return_index=True)
    vertices = transform(vertices)
    transformed = shapely.set_coordinates(outlines.copy(), np.nan_to_num(vertices))
    transformed[outline_indices[~np.isfinite(vertices).all(axis=1)]] = None
    repaired = shapely.make_valid(transformed, method="structure", keep_collapsed=False)
    polygons, outline_indices = shapely.get_parts(repaired, return_index=True)
    multipolygons = np.full(len(outlines), None)
    if len(polygons):
        shapely.multipolygons(polygons, indices=outline_indices, out=multipolygons)
    return multipolygons


def merge_scenes(scenes: Sequence[SceneObjects], crs: str | None) -> ObjectStatistics:
    """Return the objects of all scenes, outlined in ``crs``. Those of different dates are never merged."""
    lattices: dict[tuple[Hashable, Any], list[tuple[SceneObjects, Ints]]] = defaultdict(list)
    for index, scene in enumerate(scenes):
        lattice, origin = _locate_in_lattice(scene.grid) or (index, np.zeros(2, np.int64))
        lattices[lattice, scene.date].append((scene, origin))
    parts = [_merge_lattice(members, crs) for members in lattices.values()]
    statistics = ObjectStatistics.concat(parts)
    if crs is None or len(parts) == 1:
        return statistics
    date_codes = {date: code for code, (_, date) in enumerate(lattices)}
    lattice_dates = np.array([date_codes[date] for _, date in lattices])
    lattice_indices = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    return _merge_touching_outlines(statistics, lattice_indices, lattice_dates[lattice_indices])


def _locate_in_lattice(grid: Grid) -> tuple[Hashable, Ints] | None:
    """Return the key of a grid's lattice, and the column and row of its first pixel there, if it has one."""
    if not (grid.crs and grid.transform):
        return None
    a, b, c, d, e, f = grid.transform
    steps = np.rint(np.linalg.solve([[a, b], [d, e]], [c, f]) / _SNAP_TOLERANCE).astype(np.int64)
    origin, phase = np.divmod(steps, round(1 / _SNAP_TOLERANCE))
    return (grid.crs, a, b, d, e, *phase), origin


def _merge_lattice(members: list[tuple[SceneObjects, Ints]], crs: str | None) -> ObjectStatistics:
    """Merge the objects of the scenes of one lattice, given their origins, and reproject them to ``crs``."""
    first, first_origin = members[0]
    parts = []
    for scene, origin in members:
        column, row = origin - first_origin
        parts.append(replace(scene.statistics, runs=scene.statistics.runs + np.c_[[0, row, column, column]]))
    statistics = ObjectStatistics.merge_adjacent(parts)
    if first.grid.transform:
        statistics = _add_outlines(statistics, first.grid)
    if first.grid.crs == crs:
        return statistics
    sums = dict(statistics.sums)
    if first.grid.crs is None:
        sums |= {name: sums[name] * np.nan for name in ("centre", "area")}
        outlines = np.full(len(statistics), None)
    else:
        transform = partial(reproject_points, source=first.grid.crs, target=crs)
        pixel_counts = sums["pixels"][:, None]
        sums["centre"] = transform(sums["centre"] / pixel_counts) * pixel_counts
        outlines = _transform_outlines(statistics.peak["outline"], transform)
    return replace(statistics, sums=sums, peak=statistics.peak | {"outline": outlines})


def _merge_touching_outlines(statistics: ObjectStatistics, lattices: Ints, dates: Ints) -> ObjectStatistics:
    """Merge the objects that touch or overlap, and have different ``lattices`` but equal ``dates``."""
    shapely = import_optional("shapely", "geo")
    outlines = statistics.peak["outline"]
    codes = statistics.peak["code"]
    areas = shapely.area(outlines)
    pixel_size = np.sqrt(np.min(areas / statistics.sums["distinct pixels"], initial=1e9, where=areas > 0))
    decimals = -int(np.floor(np.log10(_SNAP_TOLERANCE * pixel_size)))
    tolerance = 10.0**-decimals
    boxes = shapely.box(*(shapely.bounds(outlines) + tolerance * np.array([-1, -1, 1, 1])).T)
    left, right = pairs = shapely.STRtree(outlines).query(boxes)
    pairs = pairs[
        :, (lattices[left] < lattices[right]) & (codes[left] == codes[right]) & (dates[left] == dates[right])
    ]
    shapely.prepare(outlines[pairs[0]])
    links = pairs[:, shapely.dwithin(*outlines[pairs], tolerance)]
    groups = find_linked_groups(len(statistics), links)[1]
    merged = statistics.merge_groups(groups)
    group_members = defaultdict(list)
    for index in np.unique(links):
        group_members[groups[index]].append(index)
    for group, members in group_members.items():
        union = merged.peak["outline"][group] = _unite_outlines(outlines[members], boxes[members], decimals)
        if (distinct_fraction := union.area / areas[members].sum()) < 1 - 10 * _SNAP_TOLERANCE:
            for name in ("distinct pixels", "area"):
                merged.sums[name][group] *= distinct_fraction
    return merged


def _unite_outlines(outlines: Values, boxes: Values, decimals: int) -> Any:
    """Return the union of multipolygons as a multipolygon, with coordinates rounded to ``decimals``.

    The overlay is slow, so it gets only the rings that another outline's bounding box intersects.
    """
    shapely = import_optional("shapely", "geo")
    rounded = shapely.transform(outlines, partial(np.round, decimals=decimals))
    polygons, outline_indices = shapely.get_parts(rounded, return_index=True)
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    ring_indices, box_indices = shapely.STRtree(boxes).query(rings)
    is_near = np.zeros(len(rings), bool)
    is_near[ring_indices[outline_indices[polygon_indices[ring_indices]] != box_indices]] = True
    near_indices, inverse = np.unique(polygon_indices[is_near], return_inverse=True)
    near_polygons = shapely.polygons(rings[is_near], indices=inverse)
    united = shapely.get_parts(shapely.union_all(near_polygons))

    # The other holes of a near polygon go to the part of the union that contains that polygon.
    targets = np.arange(len(polygons)) + len(united)
    parts, sources = shapely.STRtree(shapely.point_on_surface(near_polygons)).query(united, "intersects")
    targets[near_indices[sources]] = parts
    united_rings, united_indices = shapely.get_rings(united, return_index=True)
    indices = np.unique(np.append(united_indices, targets[polygon_indices[~is_near]]), return_inverse=True)[1]
    order = np.argsort(indices, kind="stable")
    united_rings = np.append(united_rings, rings[~is_near])[order]
    return shapely.multipolygons(shapely.polygons(united_rings, indices=indices[order]))
