"""Trace polygon outlines directly from run-length encoded components, without a dense raster."""

import numpy as np

from milmd_dask.numerics.connected_components import find_linked_groups, find_touching_runs
from milmd_dask.numerics.jit import compile_kernel
from milmd_dask.types import Ints


def trace_outlines(runs: Ints) -> tuple[Ints, tuple[Ints, Ints, Ints]]:
    """Return a valid multipolygon for each component 0, 1, ..., as GeoArrow ragged arrays.

    These are the vertices as (column, row), and the offsets of the rings, polygons and components.
    ``runs`` must be as ``merge_components`` returns them.
    """
    runs = runs[:, np.argsort(runs[0], kind="stable")]
    # Pixels that touch only at a corner must be separate polygons.
    first_runs, polygons = find_linked_groups(runs.shape[1], find_touching_runs(runs, at_corners=False))
    order = np.argsort(polygons, kind="stable")
    # Each run has two directed vertical edges: the left one points up, and the right one down.
    x = runs[2:, order].T.ravel()
    is_right = np.tile([0, 1], len(order))
    polygons = polygons[order].repeat(2)
    rows = runs[1, order].repeat(2)
    tails = rows + 1 - is_right
    heads = rows + is_right
    # On each grid line, the ends of a polygon's edges pair up from left to right: one head with one tail.
    # Sorting left edges first where two coincide prevents a ring from touching itself.
    keys = [np.tile(is_right, 2), np.tile(x, 2), np.append(heads, tails), np.tile(polygons, 2)]
    incoming, outgoing = np.sort(np.lexsort(keys).reshape(-1, 2), axis=1).T
    successors = np.empty_like(outgoing)
    successors[incoming] = outgoing - len(x)
    edges, ring_ids = _find_cycles(successors)
    turns = edges[x[edges] != x[successors[edges]]]
    vertices = np.column_stack([x[turns], heads[turns], x[successors[turns]], heads[turns]]).reshape(-1, 2)
    first_turns = np.flatnonzero(np.diff(ring_ids[turns], prepend=-1))
    ring_ends = 2 * np.append(first_turns[1:], len(turns))
    closed_vertices = np.insert(vertices, ring_ends, vertices[2 * first_turns], axis=0)
    ring_offsets = np.append(0, ring_ends + np.arange(1, len(ring_ends) + 1))
    polygon_offsets = _compute_offsets(polygons[turns[first_turns]])
    return closed_vertices, (ring_offsets, polygon_offsets, _compute_offsets(runs[0, first_runs]))


def _compute_offsets(parents: Ints) -> Ints:
    return np.append(0, np.cumsum(np.bincount(parents)))


@compile_kernel
def _find_cycles(successors: Ints) -> tuple[Ints, Ints]:
    """Return the edges in ring order, and each edge's ring. A polygon's first edge is on its exterior."""
    edges = np.empty_like(successors)
    ring_ids = np.full_like(successors, -1)
    edge_count = 0
    for first_edge in range(len(successors)):
        edge = first_edge
        while ring_ids[edge] < 0:
            ring_ids[edge] = first_edge
            edges[edge_count] = edge
            edge = successors[edge]
            edge_count += 1
    return edges, ring_ids
