"""Connected components of a class raster, labelled strip by strip and merged across strips.

A component is identified by its seed: the flat index of its first pixel in the whole raster.
"""

from functools import partial
from operator import add

import numpy as np

from milmd_dask.numerics.connected_components import encode_runs, find_component_seeds, merge_components
from milmd_dask.parallel.blocks import Array, Window, reduce_blocks
from milmd_dask.parallel.windows import map_patches
from milmd_dask.types import Ints


def label_raster_components(codes: Array) -> tuple[Array, Ints, Ints]:
    """Return a raster of component indices, and the seed and class of each. Negative codes are unchanged."""
    full_window = (slice(0, len(codes)),)
    if isinstance(codes, np.ndarray):
        summaries = _summarize_strip(full_window, codes)
    else:
        summaries = reduce_blocks(_summarize_strip, add, codes, label="Finding regions")
    seeds, classes = np.hstack([components for components, _ in summaries])
    runs = np.hstack([edge_runs for _, edge_runs in summaries])
    runs[0] = np.searchsorted(seeds, runs[0])
    roots, merged_indices, _ = merge_components(classes, runs)
    relabel = partial(_relabel_strip, seeds, merged_indices)
    if isinstance(codes, np.ndarray):
        raster: Array = relabel(full_window, codes)
    else:
        raster = map_patches(relabel, codes.chunks, codes, None, codes.dtype, "regions")
    return raster, seeds[roots], classes[roots]


def _find_strip_seeds(rows: slice, codes: Ints) -> Ints:
    """Return the seed of each pixel's component within the strip, or -1."""
    seeds = find_component_seeds(codes)
    return np.where(seeds < 0, -1, seeds + rows.start * codes.shape[1])


def _summarize_strip(window: Window, codes: Ints) -> list[tuple[Ints, Ints]]:
    """Return a strip's seeds and classes, as (2, component), and the runs of its first and last rows."""
    seeds = _find_strip_seeds(window[0], codes)
    unique_seeds = np.unique(seeds[seeds >= 0])
    components = np.stack([unique_seeds, codes.ravel()[unique_seeds - window[0].start * codes.shape[1]]])
    edge_rows = np.unique([0, len(codes) - 1])
    edges, columns = np.nonzero(seeds[edge_rows] >= 0)
    rows = edge_rows[edges]
    return [(components, encode_runs(seeds[rows, columns], rows + window[0].start, columns))]


def _relabel_strip(seeds: Ints, merged_indices: Ints, window: Window, codes: Ints) -> Ints:
    raster = codes.copy()
    is_marked = codes >= 0
    raster[is_marked] = merged_indices[np.searchsorted(seeds, _find_strip_seeds(window[0], codes)[is_marked])]
    return raster
