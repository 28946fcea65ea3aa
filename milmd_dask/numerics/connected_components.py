"""Connected components within a block of pixels and across blocks, with 8-connectivity.

Run-length encoded components are an array of shape (4, run): the component, the row, the first column, and
the column after the last.
"""

import numpy as np
from scipy import sparse

from milmd_dask.types import Ints


def find_component_seeds(codes: Ints) -> Ints:
    """Return each pixel's seed, the flat index of the first pixel of its component; -1 for a negative code.

    A component is a connected set of pixels with equal codes.
    """
    rows, columns = np.nonzero(codes >= 0)
    first_pixels, components, _ = label_pixels(codes[rows, columns], rows, columns)
    seeds = np.full(codes.shape, -1)
    seeds[rows, columns] = (rows[first_pixels] * codes.shape[1] + columns[first_pixels])[components]
    return seeds


def label_pixels(codes: Ints, rows: Ints, columns: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the results of ``merge_components`` for single pixels, which must be in row-major order."""
    runs = encode_runs(codes, rows, columns)
    lengths = runs[3] - runs[2]
    first_runs, components, merged_runs = merge_components(
        runs[0], np.vstack([np.arange(len(lengths)), runs[1:]])
    )
    return (np.cumsum(lengths) - lengths)[first_runs], np.repeat(components, lengths), merged_runs


def find_linked_groups(count: int, links: Ints) -> tuple[Ints, Ints]:
    """Group ``count`` nodes by ``links`` (2, link). Return each group's first node and each node's group."""
    if not links.size:
        return np.arange(count), np.arange(count)
    adjacency = sparse.coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    labels = sparse.csgraph.connected_components(adjacency, directed=False)[1]
    first_nodes, groups = np.unique(np.unique(labels, return_index=True)[1][labels], return_inverse=True)
    return first_nodes, groups


def encode_runs(components: Ints, rows: Ints, columns: Ints) -> Ints:
    """Run-length encode pixels that are in row-major order."""
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (components[1:] != components[:-1]) | (rows[1:] != rows[:-1]) | (np.diff(columns) != 1)
    stops = columns[np.roll(is_first, -1)] + 1
    return np.array([components[is_first], rows[is_first], columns[is_first], stops], np.int64)


def _flatten_runs(runs: Ints) -> tuple[Ints, Ints, int]:
    """Return the starts and stops of sorted runs on one axis, and the stride from a row to the next.

    Empty rows are skipped, so that distant tiles cannot overflow the axis.
    """
    components, rows, starts, stops = runs
    stride = stops.max(initial=0) - starts.min(initial=0) + 2
    steps = np.where(np.diff(components, prepend=-1), 2, np.diff(rows, prepend=0).clip(0, 2))
    offsets = stride * np.cumsum(steps)
    return offsets + starts, offsets + stops, stride


def find_touching_runs(runs: Ints, at_corners: bool) -> Ints:
    """Return the pairs (2, link) of one component's runs that share an edge or, optionally, a corner.

    ``runs`` must be sorted, and those of one row must not touch.
    """
    starts, stops, stride = _flatten_runs(runs)
    first_below = np.searchsorted(stops, starts + stride - at_corners, "right")
    counts = np.searchsorted(starts, stops + stride + at_corners) - first_below
    upper = np.repeat(np.arange(len(starts)), counts)
    return np.array([upper, np.arange(len(upper)) + (first_below - np.cumsum(counts) + counts)[upper]])


def merge_components(codes: Ints, runs: Ints) -> tuple[Ints, Ints, Ints]:
    """Merge components that were labelled separately, where they touch or overlap and have equal ``codes``.

    ``runs`` must cover the pixels where they can meet. Returns the first member of each merged component, the
    merged component of each member, and the runs of the merged components, in row-major order for each.
    """
    runs = runs[:, np.lexsort([runs[2], runs[1], codes[runs[0]]])]
    members = runs[0].copy()
    runs[0] = np.unique(codes, return_inverse=True)[1][members]
    starts, stops, _ = _flatten_runs(runs)
    stops = np.maximum.accumulate(stops)
    is_first = np.ones(len(members), bool)
    is_first[1:] = starts[1:] > stops[:-1]
    fused = runs[:, is_first]
    fused[3] = fused[2] + stops[np.roll(is_first, -1)] - starts[is_first]
    fused_members = members[is_first]
    continuations = np.flatnonzero(~is_first)
    touching = find_touching_runs(fused, at_corners=True)
    links = [members[[continuations - 1, continuations]], fused_members[touching]]
    first_members, groups = find_linked_groups(len(codes), np.hstack(links))
    fused[0] = groups[fused_members]
    return first_members, groups, fused
