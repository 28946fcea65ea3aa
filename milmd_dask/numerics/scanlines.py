"""Scan conversion of points, lines and polygons, in time linear in their perimeter plus their pixels.

A shape covers the pixels whose centres are inside it, on its boundary, or within a radius of it. The covered
pixels are runs of shape (4, run): the shape, the row, the first column, and the column after the last.
"""

from dataclasses import dataclass

import numpy as np

from milmd_dask.types import Bools, Floats, Ints

_BOUNDARY_TOLERANCE = 1e-10  # in pixels: a centre this close to an edge is on it


@dataclass(frozen=True)
class Edges:
    """The line segments of shapes, in pixel coordinates. A point is a segment of zero length."""

    ends: Floats  # (4, edge) column and row of the upper end, then of the lower end
    shapes: Ints  # (edge,)
    polygons: Ints  # (edge,) index of the polygon that the edge bounds, or -1

    def select_shapes(self, is_selected: Bools) -> Edges:
        """Return the edges of the selected shapes, which are renumbered from 0."""
        indices = np.flatnonzero(is_selected[self.shapes])
        new_shapes = np.cumsum(is_selected) - 1
        return Edges(self.ends[:, indices], new_shapes[self.shapes[indices]], self.polygons[indices])

    def compute_runs(self, window: tuple[slice, ...], scales: Floats, radius: float) -> Ints:
        """Return the runs in ``window``, which may overlap.

        ``scales`` has shape (shape, 2, 2), and converts column and row offsets to the unit of ``radius``.
        """
        parts = [self._fill_polygons(window[0]), self._cover_points(window[0])]
        parts.append(self._buffer_edges(window[0], scales, radius))
        shapes, rows, left, right = np.hstack(parts)
        starts, stops = np.clip([np.ceil(left - 0.5), np.floor(right + 0.5)], window[1].start, window[1].stop)
        return np.array([shapes, rows, starts, stops])[:, starts < stops].astype(np.int64)

    def _fill_polygons(self, rows: slice) -> Floats:
        """Return the shape, row, left and right of each span inside a polygon, by the even-odd rule."""
        first_rows, end_rows = np.ceil(self.ends[1::2] - 0.5)
        indices, span_rows = _list_rows(first_rows, np.where(self.polygons < 0, first_rows, end_rows), rows)
        x0, y0, x1, y1 = self.ends[:, indices]
        crossings = x0 + (span_rows + 0.5 - y0) * (x1 - x0) / (y1 - y0)
        entering, leaving = np.lexsort([crossings, span_rows, self.polygons[indices]]).reshape(-1, 2).T
        shapes = self.shapes[indices[entering]]
        return np.array([shapes, span_rows[entering], crossings[entering], crossings[leaving]])

    def _cover_points(self, rows: slice) -> Floats:
        """Return a span for the pixel of each point, wherever in the pixel it lies."""
        is_point = (self.polygons < 0) & (self.ends[:2] == self.ends[2:]).all(axis=0)
        x, y = np.floor(self.ends[:2, is_point])
        return np.array([self.shapes[is_point], y, x + 0.5, x + 0.5])[:, (y >= rows.start) & (y < rows.stop)]

    def _buffer_edges(self, rows: slice, scales: Floats, radius: float) -> Floats:
        """Return the span of each row within ``radius`` of each edge. The buffer of an edge is convex."""
        if not radius:
            scales = np.broadcast_to(np.eye(2), scales.shape)
            radius = _BOUNDARY_TOLERANCE
        # In the coordinates u = x + shear * y and v = aspect * y, distances are isotropic and rows are level.
        widths = np.hypot(*scales[:, :, 0].T)
        shears = (scales[:, :, 0] * scales[:, :, 1]).sum(axis=1) / widths**2
        aspects = np.abs(np.linalg.det(scales)) / widths**2
        radii = radius / widths
        margins = (radii / aspects)[self.shapes]
        first_rows = np.ceil(self.ends[1] - margins - 0.5)
        indices, span_rows = _list_rows(first_rows, np.floor(self.ends[3] + margins + 0.5), rows)
        shapes = self.shapes[indices]
        x0, y0, x1, y1 = self.ends[:, indices]
        offsets = span_rows + 0.5 - y0
        du = x1 - x0 + shears[shapes] * (y1 - y0)
        dv = aspects[shapes] * (y1 - y0)
        v = aspects[shapes] * offsets
        limits = []
        for side in (-1, 1):
            # The fraction along the edge of the point whose disc reaches farthest to this side in the row.
            fractions = (side * du > 0).astype(float)
            is_sloped = dv > 0
            shifts = side * (radii[shapes] * du)[is_sloped] / np.hypot(du, dv)[is_sloped]
            fractions[is_sloped] = np.clip((v[is_sloped] + shifts) / dv[is_sloped], 0, 1)
            half_chords = np.sqrt(np.maximum(0, radii[shapes] ** 2 - (v - fractions * dv) ** 2))
            limits.append(x0 + fractions * du + side * half_chords - shears[shapes] * offsets)
        return np.array([shapes, span_rows, *limits])


def _list_rows(first_rows: Floats, end_rows: Floats, rows: slice) -> tuple[Ints, Ints]:
    """Return each row of each half-open range that is in ``rows``, after the index of its range."""
    starts, stops = np.clip([first_rows, end_rows], rows.start, rows.stop).astype(np.int64)
    lengths = np.maximum(stops - starts, 0)
    return np.repeat(np.arange(len(starts)), lengths), _expand_ranges(starts, lengths)


def _expand_ranges(starts: Ints, lengths: Ints) -> Ints:
    return np.asarray(np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum()))


def expand_runs(runs: Ints, shape: tuple[int, ...]) -> tuple[Ints, Ints]:
    """Return each region's pixels once, as flat indices into an image of ``shape``, and their regions."""
    height, width = shape
    # All runs are mapped onto one axis, ordered by region, so that one sweep removes every overlap.
    starts, stops = (runs[0] * height + runs[1]) * width + runs[2:]
    order = np.argsort(starts)
    stops = np.maximum.accumulate(stops[order])
    starts = np.maximum(starts[order], np.append(0, stops)[:-1])
    regions, pixels = np.divmod(_expand_ranges(starts, np.maximum(stops - starts, 0)), height * width)
    return pixels, regions
