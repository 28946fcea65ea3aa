"""Nearest-neighbour resampling of labels and masks onto a scene's grid, from any CRS, resolution or extent.

Coordinates in this module are (row, column) in the raster, measured from its outer corner.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.api import normalize_chunks
from dask.tokenize import tokenize

from milmd_dask.errors import InputError
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.geo.projection import (
    is_same_crs,
    load_grid_positions,
    reproject_points,
    to_pixel_coordinates,
)
from milmd_dask.parallel.blocks import Array, Window
from milmd_dask.parallel.execution import compute_arrays, map_in_threads
from milmd_dask.parallel.task_names import CONTENT_KEY_PREFIX
from milmd_dask.parallel.windows import (
    Chunks,
    expand_window,
    get_window_shape,
    list_chunk_windows,
    make_relative_window,
    map_patches,
    rechunk_image,
)
from milmd_dask.types import Floats, Ints, Values

_ALIGNMENT_TOLERANCE = 0.05  # pixels
_SAMPLES_PER_SIDE = 33  # enough to follow the curvature of a map grid in another CRS
_MAX_PATCH_SIDE = 2048  # pixels of the raster, and of the scene, in one task
_TILE_HALO = (2, 2)  # scene pixels


class NoOverlapError(InputError):
    """A raster has no pixel on the scene."""


def regrid_raster(
    values: Array, grid: Grid, scene: Grid, chunks: Chunks | None, fill: Any, name: str = "The raster"
) -> Array:
    """Return the raster's value at each pixel centre of ``scene``, and ``fill`` outside the raster.

    The result is a NumPy array if ``chunks`` is None. ``name`` identifies the raster in errors.
    """
    overlap = find_overlap(grid, scene, name)
    return overlap.resample(values[overlap.window], chunks, fill)


@dataclass(frozen=True)
class GridOverlap:
    """The geometric relation between a raster and a scene."""

    raster: Grid
    scene: Grid
    window: Window  # the part of the raster that covers the scene
    shift: tuple[int, int] | None  # if the grids are aligned, the raster index of the scene's first pixel
    scale: float = 1.0  # raster pixels per side of a scene pixel

    def resample(
        self, values: Array, chunks: Chunks | None, fill: Any, keep_small_regions: bool = False
    ) -> Array:
        """Resample ``values``, the raster's ``window``, onto the scene.

        With ``keep_small_regions``, values are class codes from 0, or -1 for unmarked pixels. A connected
        region that contains no scene pixel centre is then assigned to the unmarked pixels that it lies in.
        """
        values = match_array_type(values, chunks)
        sample_tile = partial(self._sample_tile, np.array(fill, values.dtype), keep_small_regions)
        if self.shift is None:
            side = int(np.clip(_MAX_PATCH_SIDE / self.scale, 4, _MAX_PATCH_SIDE / 4))
            tiles = normalize_chunks(side, self.scene.shape)
        else:
            tiles = chunks or normalize_chunks(-1, self.scene.shape)
        if chunks is None:
            result = np.empty(self.scene.shape, values.dtype)
            map_in_threads(
                lambda tile: np.copyto(result[tile], sample_tile(tile, values[self._find_patch(tile)])),
                list_chunk_windows(tiles),
            )
            return result
        assert isinstance(values, da.Array)
        lazy = map_patches(sample_tile, tiles[:2], values, self._find_patch, values.dtype, "regrid")
        return rechunk_image(lazy, chunks[:2])

    def _find_patch(self, tile: Window) -> Window:
        """Return the part of the raster's window that ``tile`` needs."""
        if self.shift:
            return expand_window(self._shift_tile(tile), (0, 0), get_window_shape(self.window))
        samples = _sample_window(self.scene, expand_window(tile, _TILE_HALO, self.scene.shape))
        coordinates = self._to_window_coordinates(*samples)
        return _compute_bounding_window(coordinates, self.scale, get_window_shape(self.window))

    def _sample_tile(
        self, fill: Values, keep_small_regions: bool, tile: Window, patch: Values | None
    ) -> Values:
        if patch is None or not patch.size:
            return np.full(get_window_shape(tile), fill)
        if self.shift:
            offsets = [max(0, -part.start) for part in self._shift_tile(tile)]
            padding = np.column_stack([offsets, np.subtract(get_window_shape(tile), patch.shape) - offsets])
            return np.pad(patch, padding, constant_values=fill) if padding.any() else patch
        padded_tile = expand_window(tile, _TILE_HALO, self.scene.shape)
        patch_origin = [part.start for part in self._find_patch(tile)]
        coordinates = self._to_window_coordinates(*np.ogrid[padded_tile]) - patch_origin
        inside = ((coordinates >= 0) & (coordinates < patch.shape)).all(axis=-1)
        values = np.full(inside.shape, fill)
        if keep_small_regions and inside.any():
            values[inside] = _sample_with_small_regions(patch, coordinates[inside], self.scale)
        else:
            values[inside] = patch[tuple(coordinates[inside].astype(int).T)]
        return values[make_relative_window(tile, padded_tile)]

    def _shift_tile(self, tile: Window) -> Window:
        """Return ``tile`` relative to the raster's window, for aligned grids."""
        pairs = zip(tile, self.shift or (), strict=True)
        shifted = tuple(slice(part.start + offset, part.stop + offset) for part, offset in pairs)
        return make_relative_window(shifted, self.window)

    def _to_window_coordinates(self, rows: Ints, columns: Ints) -> Floats:
        coordinates = _to_raster_coordinates(self.raster, self.scene, rows, columns)
        return np.asarray(coordinates - [part.start for part in self.window])


def match_array_type(raster: Array, chunks: Chunks | None) -> Array:
    """Return ``raster`` as a NumPy array if the scene's ``chunks`` are None, and else as a Dask array."""
    if chunks is None:
        return (
            np.asarray(compute_arrays(raster, label="Reading")[0]) if isinstance(raster, da.Array) else raster
        )
    if isinstance(raster, da.Array):
        return raster
    name = f"{CONTENT_KEY_PREFIX}raster-{tokenize(raster)}"
    lazy: da.Array = da.from_array(raster, ("auto", -1), name=name)
    return lazy


def find_overlap(raster: Grid, scene: Grid, name: str) -> GridOverlap:
    """Return the overlap of two grids, or raise ``NoOverlapError``. ``name`` identifies the raster."""
    full_window = (slice(0, scene.shape[0]), slice(0, scene.shape[1]))
    is_georeferenced_swath = scene.positions is not None and raster.crs and scene.crs
    if raster.transform is None or not (scene.transform or is_georeferenced_swath):
        if raster.shape != scene.shape:
            raise InputError(
                f"{name} has the shape {raster.shape} and the scene has {scene.shape}. "
                "They must be equal unless both are on a map grid."
            )
        if _has_swath_mismatch(raster, scene):
            raise InputError(
                f"{name} is a swath whose pixels differ from the scene's. Warp it to a map grid."
            )
        return GridOverlap(raster, replace(scene, positions=None), full_window, (0, 0))
    scene = load_grid_positions(scene)
    rows, columns = _sample_window(scene, full_window)
    coordinates = _to_raster_coordinates(raster, scene, rows, columns)
    shifts = coordinates - np.stack(np.broadcast_arrays(rows, columns), axis=-1) - 0.5
    shift = None
    scale = 1.0
    if (np.abs(shifts - shifts[0, 0].round()) < _ALIGNMENT_TOLERANCE).all() and min(scene.shape) > 1:
        shift = int(shifts[0, 0, 0].round()), int(shifts[0, 0, 1].round())
    else:
        scale = _estimate_scale(raster, scene, rows, columns, coordinates)
    window = _compute_bounding_window(coordinates, 0 if shift else scale, raster.shape)
    if not all(get_window_shape(window)):
        raise NoOverlapError(f"{name} does not overlap the scene. Check its CRS and position.")
    return GridOverlap(raster, scene, window, shift, scale)


def _has_swath_mismatch(raster: Grid, scene: Grid) -> bool:
    """Return whether two georeferenced grids of one shape, one of them a swath, differ at their corners."""
    if not (raster.crs and scene.crs) or (raster.positions is None and scene.positions is None):
        return False
    corners = np.array([[0, 0, 1, 1], [0, 1, 0, 1]]) * (np.array(raster.shape)[:, None] - 1)
    points = reproject_points(np.column_stack(raster.get_centres_at(*corners)), raster.crs, scene.crs)
    return not np.allclose(points, np.column_stack(scene.get_centres_at(*corners)), 1e-7, equal_nan=True)


def _sample_window(scene: Grid, window: Window) -> tuple[Ints, Ints]:
    """Return broadcastable row and column indices in ``window``: a subsample, or all for a swath."""
    max_count = math.inf if scene.positions is not None else _SAMPLES_PER_SIDE
    rows, columns = (
        np.linspace(part.start, part.stop - 1, int(min(max_count, part.stop - part.start))).round()
        for part in window
    )
    return rows.astype(int)[:, None], columns.astype(int)


def _to_raster_coordinates(raster: Grid, scene: Grid, rows: Ints, columns: Ints) -> Floats:
    """Return the raster coordinates of scene pixel centres, as (row, column, 2)."""
    centres = np.stack(scene.get_centres_at(rows, columns), axis=-1)
    points = centres.reshape(-1, 2)
    if not (raster.crs and scene.crs) or (scene.positions is None and is_same_crs(raster.crs, scene.crs)):
        raster = replace(raster, crs=None)
    else:
        points = reproject_points(points, scene.crs, raster.crs)
    positions = to_pixel_coordinates(raster, np.where(np.isfinite(points), points, np.nan))
    return positions[:, ::-1].reshape(centres.shape)


def _estimate_scale(raster: Grid, scene: Grid, rows: Ints, columns: Ints, coordinates: Floats) -> float:
    """Return the median distance between adjacent scene pixels, in raster pixels, along the coarser axis."""
    if scene.positions is None:
        steps = [
            _to_raster_coordinates(raster, scene, rows + offset, columns + 1 - offset) - coordinates
            for offset in (0, 1)
        ]
    else:
        steps = [np.diff(coordinates, axis=axis) for axis in (0, 1)]
    lengths = (np.linalg.norm(step, axis=-1) for step in steps)
    return max(
        (float(np.median(length[length > 0])) for length in lengths if (length > 0).any()), default=1.0
    )


def _compute_bounding_window(coordinates: Floats, margin: float, shape: tuple[int, int]) -> Window:
    """Return the window that holds all finite ``coordinates``, plus ``margin``, clipped to ``shape``."""
    finite = coordinates[np.isfinite(coordinates).all(axis=-1)]
    if not len(finite):
        return slice(0, 0), slice(0, 0)
    bounds = np.floor([finite.min(axis=0) - margin, finite.max(axis=0) + margin + 1])
    return tuple(slice(*pair) for pair in np.clip(bounds, 0, shape).astype(int).T.tolist())


def _sample_with_small_regions(patch: Values, centres: Floats, scale: float) -> Values:
    """Sample ``patch`` at ``centres``, and assign each unsampled region to the nearest unmarked centres."""
    from scipy.spatial import KDTree

    from milmd_dask.numerics.connected_components import find_component_seeds

    indices = tuple(centres.astype(int).T)
    values = patch[indices]
    regions = find_component_seeds(patch)
    unsampled = np.argwhere((regions >= 0) & ~np.isin(regions, regions[indices]))
    if len(unsampled):
        distances, nearest = KDTree(centres).query(unsampled + 0.5)
        assigned = (distances <= scale * math.sqrt(0.5)) & (values[nearest] == -1)
        values[nearest[assigned]] = patch[tuple(unsampled[assigned].T)]
    return np.asarray(values)
