"""A sample of the unmarked background in square patches, which depends only on the labels and shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from milmd_dask.labels.classes import RegionRoles
from milmd_dask.labels.regions import Rasterizer, RegionPixels, Regions
from milmd_dask.labels.strips import apply_to_strips, collect_strips
from milmd_dask.numerics.sampling import BLOCK_SIDE, select_evenly_spaced
from milmd_dask.parallel.blocks import Array, Window
from milmd_dask.parallel.progress import log_status
from milmd_dask.types import Bools, Ints

SPARSE_RATIO = 8  # a sample is sparse if the scenes have over this many times its pixels

_SPARSE_PATCH_COUNT = 64  # each costs a few chunk reads
_MAX_CELL_SIDE = 128  # pixels
_TARGET_PATCH_FRACTION = 1 / 16
_OVERSAMPLING = 4  # allows for repeated cells, and for cells with few unmarked pixels
_R2_STEPS = 1.324717957244746 ** -np.array([1.0, 2.0])  # Roberts' low-discrepancy sequence in two dimensions


@dataclass(frozen=True)
class _CellGrid:
    """Square cells, numbered in row-major order. A cell's patch consists of the whole blocks inside it."""

    shape: tuple[int, ...]  # of the scene
    cell_side: int
    block_side: int

    @classmethod
    def from_limit(cls, shape: tuple[int, ...], max_pixels: int, tile: int, is_sparse: bool) -> Self:
        """Return cells of one block or, if ``is_sparse``, of a power of two, which few chunk edges cross."""
        block_side = tile * math.ceil(BLOCK_SIDE / tile)
        cell_side = min(_MAX_CELL_SIDE, 2 ** round(math.log2(max_pixels / _SPARSE_PATCH_COUNT) / 2))
        return cls(shape, cell_side if is_sparse and cell_side >= 2 * block_side else block_side, block_side)

    @property
    def has_large_patches(self) -> bool:
        return self.cell_side > self.block_side

    @property
    def patch_fraction(self) -> float:
        """The approximate fraction of a cell that its patch covers."""
        return (1 - (self.block_side - math.gcd(self.block_side, self.cell_side)) / self.cell_side) ** 2

    @property
    def column_count(self) -> int:
        return math.ceil(self.shape[1] / self.cell_side)

    @property
    def cell_count(self) -> int:
        return math.ceil(self.shape[0] / self.cell_side) * self.column_count

    def compute_boxes(self, cells: Ints) -> Ints:
        """Return the left, top, right and bottom of the patch of each of ``cells``."""
        corners = np.column_stack(np.divmod(cells, self.column_count)[::-1]) * self.cell_side
        starts = -(-corners // self.block_side)
        stops = (corners + self.cell_side) // self.block_side
        return np.asarray(np.minimum(np.hstack([starts, stops]) * self.block_side, self.shape[::-1] * 2))

    def locate_pixels(self, window: Window) -> tuple[Ints, list[Ints], Bools]:
        """Return the cells that cover ``window``, its row and column indices into them, and a patch mask."""
        cell_ranges = []
        indices = []
        masks = []
        for part in window:
            pixels = np.arange(part.start, part.stop)
            cells = pixels // self.cell_side
            offsets = pixels // self.block_side * self.block_side - cells * self.cell_side
            cell_ranges.append(np.arange(cells[0], cells[-1] + 1))
            indices.append(cells - cells[0])
            masks.append((offsets >= 0) & (offsets + self.block_side <= self.cell_side))
        return np.add.outer(cell_ranges[0] * self.column_count, cell_ranges[1]), indices, np.outer(*masks)


class _MarkedCounts(NamedTuple):
    """The pixels of a strip or scene that are labelled or unknown."""

    total: int
    cells: Ints  # those whose patch has any such pixel
    counts: Ints  # for each of ``cells``
    target_cells: Ints  # those whose patch has a positive pixel


def sample_background(
    images: Sequence[Array],
    aligned: Sequence[Regions],
    scene_roles: Sequence[RegionRoles],
    max_pixels: int,
    tile: int,
) -> list[Regions]:
    """Return ``aligned`` with at most ``max_pixels`` unmarked negative pixels. The others become unknown.

    Patches consist of whole squares of ``tile`` pixels.
    """
    sampled = list(aligned)
    scenes = [index for index, roles in enumerate(scene_roles) if roles.unmarked_is_negative]
    pixel_count = sum(math.prod(images[index].shape[:2]) for index in scenes)
    if pixel_count <= max_pixels:
        return sampled
    is_sparse = pixel_count > SPARSE_RATIO * max_pixels
    grids = [_CellGrid.from_limit(images[index].shape[:2], max_pixels, tile, is_sparse) for index in scenes]
    marked = [
        _count_marked_pixels(grid, images[index], aligned[index], scene_roles[index])
        for index, grid in zip(scenes, grids, strict=True)
    ]
    unmarked_count = pixel_count - sum(counts.total for counts in marked)
    if unmarked_count <= max_pixels:
        return sampled
    log_status(f"Sampling at most {max_pixels:,} of the {unmarked_count:,} unlabelled background pixels.")
    scene_cells = _select_cells(grids, marked, max_pixels, max_pixels / unmarked_count)
    for index, grid, cells in zip(scenes, grids, scene_cells, strict=True):
        rasterize = partial(_rasterize_sample, aligned[index].rasterize, grid, cells)
        sampled[index] = replace(aligned[index], rasterize=rasterize, sample_boxes=grid.compute_boxes(cells))
    return sampled


def _count_marked_pixels(
    grid: _CellGrid, image: Array, regions: Regions, roles: RegionRoles
) -> _MarkedCounts:
    strips = apply_to_strips(partial(_count_in_strip, grid, roles), regions, image, regions.boxes)
    empty = np.empty(0, np.int64)
    parts = [_MarkedCounts(0, empty, empty, empty), *collect_strips(tuple, strips, "Counting labels")]
    totals, cells, counts, target_cells = zip(*parts, strict=True)
    return _MarkedCounts(sum(totals), *map(np.concatenate, (cells, counts, target_cells)))


def _count_in_strip(
    grid: _CellGrid, roles: RegionRoles, window: Window, labels: RegionPixels
) -> _MarkedCounts:
    cells, indices, in_patch = grid.locate_pixels(window)
    tops, lefts = (np.flatnonzero(np.diff(axis, prepend=-1)) for axis in indices)
    counts, target_counts = (
        np.add.reduceat(np.add.reduceat(mask & in_patch, lefts, 1, np.int32), tops, 0)
        for mask in (~labels.unmarked, labels.to_mask(roles.positive))
    )
    total = int(np.count_nonzero(~labels.unmarked))
    return _MarkedCounts(total, cells[counts > 0], counts[counts > 0], cells[target_counts > 0])


def _select_cells(
    grids: list[_CellGrid], marked: list[_MarkedCounts], max_pixels: int, rate: float
) -> list[Ints]:
    """Return each scene's sampled cells: the longest prefix of a sequence that fits ``max_pixels``."""
    offsets = np.cumsum([0, *(grid.cell_count for grid in grids)])
    sequence = _spread_cells(grids, offsets, math.ceil(rate * offsets[-1] / grids[0].patch_fraction))
    if grids[0].has_large_patches:
        # A few large patches may all fall on no-data, whereas the surroundings of targets have data.
        pairs = zip(marked, offsets, strict=False)
        targets = np.unique(np.concatenate([counts.target_cells + offset for counts, offset in pairs]))
        limit = int(_TARGET_PATCH_FRACTION * max_pixels / grids[0].cell_side ** 2)
        sequence = np.concatenate([targets[select_evenly_spaced(len(targets), limit)], sequence])
    candidates, ranks = np.unique(sequence, return_index=True)
    boundaries = np.searchsorted(candidates, offsets[1:-1])
    scene_cells = list(map(np.subtract, np.split(candidates, boundaries), offsets[:-1], strict=True))
    sizes = np.concatenate(list(map(_count_unmarked_pixels, grids, marked, scene_cells, strict=True)))
    order = np.argsort(ranks)
    order = order[sizes[order] > 0]
    is_selected = np.zeros(len(candidates), bool)
    is_selected[order[: max(1, np.count_nonzero(sizes[order].cumsum() <= max_pixels))]] = True
    return [cells[mask] for cells, mask in zip(scene_cells, np.split(is_selected, boundaries), strict=True)]


def _spread_cells(grids: list[_CellGrid], offsets: Ints, expected_count: int) -> Ints:
    """Return cells, numbered across scenes, that cover the scenes evenly from ``expected_count`` on."""
    down, across = (0.5 + np.outer(_R2_STEPS, np.arange(_OVERSAMPLING * (expected_count + len(grids))))) % 1
    column_counts = np.array([grid.column_count for grid in grids])
    if grids[0].has_large_patches:
        # Patches share rows, as in a square lattice, because the chunks of many files are whole rows.
        row_count = math.ceil(math.sqrt(expected_count * offsets[-1]) / column_counts.mean())
        down[:expected_count] = (np.floor(down[:expected_count] * row_count) + 0.5) / row_count
    cells = (down * offsets[-1]).astype(np.int64)
    scenes = np.searchsorted(offsets, cells, "right") - 1
    widths = column_counts[scenes]
    return np.asarray(cells - (cells - offsets[scenes]) % widths + (across * widths).astype(np.int64))


def _count_unmarked_pixels(grid: _CellGrid, marked: _MarkedCounts, cells: Ints) -> Ints:
    """Return the number of unmarked pixels in the patch of each of the sorted ``cells``."""
    left, top, right, bottom = grid.compute_boxes(cells).T
    sizes = (right - left) * (bottom - top)
    is_listed = np.isin(marked.cells, cells)
    np.subtract.at(sizes, np.searchsorted(cells, marked.cells[is_listed]), marked.counts[is_listed])
    return np.asarray(sizes)


def _rasterize_sample(
    rasterize: Rasterizer, grid: _CellGrid, sampled_cells: Ints, window: Window, layer: Any
) -> RegionPixels:
    labels = rasterize(window, layer)
    cells, (rows, columns), in_patch = grid.locate_pixels(window)
    in_sample = np.isin(cells, sampled_cells)[rows][:, columns] & in_patch
    return replace(labels, unmarked=labels.unmarked & in_sample)
