"""The geometry of a campaign's maps: pixel areas, overlaps, and the targets that span several maps."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import add

import numpy as np

from milmd_dask.errors import InputError, MissingExtraError
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.geo.projection import compute_metres_per_pixel, reproject_points, to_map_coordinates
from milmd_dask.io.geo.regrid import NoOverlapError, regrid_raster
from milmd_dask.labels.alignment import GriddedImage
from milmd_dask.labels.regions import Regions
from milmd_dask.numerics.connected_components import find_linked_groups
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.parallel.blocks import Array, Window, map_elementwise, reduce_blocks
from milmd_dask.types import Bools, Floats, Ints, Values

UNIT_SQUARE = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])

_AREA_SAMPLE_ROWS = 65  # the pixel area varies slowly, so it is interpolated between these
_NEIGHBOUR_CENTRES = np.mgrid[-1:2, -1:2].reshape(2, -1).T + 0.5  # of a pixel and its eight neighbours


def compute_row_pixel_areas(grid: Grid) -> Floats | None:
    """Return the pixel area of each row in square metres, or None if it cannot be determined."""
    if grid.crs is None:
        return None
    rows = select_evenly_spaced(grid.shape[0], _AREA_SAMPLE_ROWS)
    points = np.column_stack([np.full(len(rows), grid.shape[1] / 2), rows + 0.5])
    try:
        areas = np.abs(np.linalg.det(compute_metres_per_pixel(grid, points)))
    except MissingExtraError:
        return None
    return np.interp(np.arange(grid.shape[0]), rows[areas > 0], areas[areas > 0]) if areas.any() else None


def fit_pixel_to_crs_affine(grid: Grid, crs: str | None) -> Floats | None:
    """Return the least-squares 3 x 3 matrix from (column, row, 1) to ``crs``; None if not georeferenced."""
    if not (crs and grid.crs and grid.transform):
        return None
    corners = UNIT_SQUARE * grid.shape[::-1]
    try:
        points = reproject_points(to_map_coordinates(grid, corners), grid.crs, crs)
    except InputError:
        return None
    if not np.isfinite(points).all():
        return None
    coefficients = np.linalg.lstsq(np.column_stack([corners, np.ones(4)]), points, rcond=None)[0]
    return np.vstack([coefficients.T, [0, 0, 1]])


def apply_affine_matrix(matrix: Floats, points: Floats) -> Floats:
    """Transform points of shape (..., 2) by a 3 x 3 affine matrix."""
    return np.asarray(points @ matrix[:2, :2].T + matrix[:2, 2])


def get_bounding_window(points: Floats, shape: Sequence[int]) -> tuple[slice, slice] | None:
    """Return the window of an image that the bounding box of (column, row) points overlaps, if any."""
    size = np.array(shape[1::-1])
    points = points.round(6)
    left, top = np.floor(points.min(axis=0)).clip(0, size).astype(int).tolist()
    right, bottom = np.ceil(points.max(axis=0)).clip(0, size).astype(int).tolist()
    return np.s_[top:bottom, left:right] if left < right and top < bottom else None


def mask_overlaps(images: Sequence[GriddedImage], has_data: Sequence[Array]) -> list[GriddedImage]:
    """Return the images with NaN wherever an earlier image has data at the same location."""
    masked_images = list(images)
    boxes = np.full((len(images), 2, 2), np.nan)  # a NaN box intersects no other
    for index, matrix in _fit_campaign_affines([image.grid for image in images]).items():
        image = images[index]
        corners = apply_affine_matrix(matrix, UNIT_SQUARE * image.grid.shape[::-1])
        boxes[index] = corners.min(axis=0), corners.max(axis=0)
        intersects = ((boxes[:index, 0] < boxes[index, 1]) & (boxes[index, 0] < boxes[:index, 1])).all(axis=1)
        chunks = getattr(image.data, "chunks", None)
        for earlier in np.flatnonzero(intersects).tolist():
            with suppress(NoOverlapError):
                mask = regrid_raster(has_data[earlier], images[earlier].grid, image.grid, chunks, False)
                image = replace(image, data=map_elementwise(_mask_values, image.data, mask))
        masked_images[index] = image
    return masked_images


def _mask_values(values: Values, mask: Bools) -> Values:
    return np.where(mask, np.float32(np.nan), values.astype(object) if values.dtype.kind == "U" else values)


def _fit_campaign_affines(grids: Sequence[Grid]) -> dict[int, Floats]:
    """Return the matrix to the first CRS of each georeferenced grid, by index."""
    crs = next((grid.crs for grid in grids if grid.crs), None)
    matrices = (fit_pixel_to_crs_affine(grid, crs) for grid in grids)
    return {index: matrix for index, matrix in enumerate(matrices) if matrix is not None}


def assign_target_ids(map_regions: Sequence[Regions], grids: Sequence[Grid], is_shared: bool) -> list[Ints]:
    """Return an id for each region of each map.

    A feature of a shared label file has one id in all maps, and so has a connected patch of a label raster.
    """
    features = [regions.feature_indices for regions in map_regions if regions.feature_indices is not None]
    if is_shared and features:
        return features
    starts = np.cumsum([0, *(len(regions.names) for regions in map_regions)])
    links = _link_patches(map_regions, grids, starts)
    return np.split(find_linked_groups(starts[-1], links)[1], starts[1:-1])


def _link_patches(map_regions: Sequence[Regions], grids: Sequence[Grid], starts: Ints) -> Ints:
    """Return the pairs (2, link) of raster patches of one class that touch or overlap in different maps."""
    scenes = [
        (layer, starts[index], matrix)
        for index, matrix in _fit_campaign_affines(grids).items()
        if (layer := map_regions[index].layer) is not None
    ]
    links = [np.empty((2, 0), int)]
    if len(scenes) < 2:
        return links[0]
    probe_ids = []
    probe_points = []
    for layer, start, matrix in scenes:
        probes = np.hstack(reduce_blocks(partial(_find_probes, layer.shape), add, layer, label="Joining"))
        probe_ids.append(np.repeat(start + probes[0], len(_NEIGHBOUR_CENTRES)))
        probe_points.append(apply_affine_matrix(matrix, probes[1:].T[:, None] + _NEIGHBOUR_CENTRES))
    ids = np.concatenate(probe_ids)
    points = np.concatenate(probe_points).reshape(-1, 2)
    for layer, start, matrix in scenes:
        pixels = np.floor(apply_affine_matrix(np.linalg.inv(matrix), points)).astype(int)
        is_inside = ((pixels >= 0) & (pixels < layer.shape[::-1])).all(axis=1)
        look_up = partial(_look_up_patches, ids[is_inside], pixels[is_inside], start)
        links += reduce_blocks(look_up, add, layer, label="Joining")
    classes = np.concatenate([np.array(regions.classes, object)[regions.codes] for regions in map_regions])
    pairs = np.hstack(links)
    return pairs[:, classes[pairs[0]] == classes[pairs[1]]]


def _find_probes(shape: tuple[int, ...], window: Window, patches: Ints) -> list[Ints]:
    """Return the patch, column and row of each patch's first pixel, and of its pixels on the map's edge.

    A patch that continues in another map either reaches an edge of one, or lies wholly in their overlap.
    """
    rows, columns = np.nonzero(patches >= 0)
    probes = np.array([patches[rows, columns], columns + window[1].start, rows + window[0].start])
    is_probe = np.isin(probes[1], (0, shape[1] - 1)) | np.isin(probes[2], (0, shape[0] - 1))
    is_probe[np.unique(probes[0], return_index=True)[1]] = True
    return [probes[:, is_probe]]


def _look_up_patches(ids: Ints, pixels: Ints, start: int, window: Window, patches: Ints) -> list[Ints]:
    """Return the links from ``ids`` to the patches at ``pixels``, whose ids begin at ``start``."""
    offsets = pixels - (window[1].start, window[0].start)
    is_inside = ((offsets >= 0) & (offsets < patches.shape[::-1])).all(axis=1)
    found = patches[offsets[is_inside, 1], offsets[is_inside, 0]]
    return [np.array([ids[is_inside], start + found])[:, found >= 0]]
