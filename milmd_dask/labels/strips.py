"""The strips of a scene that intersect given boxes. Nothing here costs more for a larger scene."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, product
from operator import add, call
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef

from milmd_dask.io.files.lazy import inherit_sources
from milmd_dask.labels.regions import Regions, StripRule, compute_panel_chunks
from milmd_dask.parallel.blocks import Array, Window, reduce_blocks
from milmd_dask.parallel.execution import map_in_threads, run_graph
from milmd_dask.parallel.regions import choose_transfer_size
from milmd_dask.parallel.task_names import (
    CACHED_KEY_INFIX,
    CONTENT_KEY_PREFIX,
    compute_digest,
    is_content_addressed,
    wrap_constant,
)
from milmd_dask.parallel.windows import Chunks, list_edges
from milmd_dask.types import Ints, Values

# A rule's result for each strip: a list, or for a lazy scene a 1-D Dask array with an object in each block.
type StripResults = list[Any] | da.Array


def apply_to_strips(
    rule: StripRule, regions: Regions, image: Array, boxes: Ints | None, margin: int = 0
) -> StripResults:
    """Apply ``rule`` to the strips of ``image`` within ``margin`` of ``boxes``, or to all for None.

    The strips are ordered by panel, so that the chunks of one panel are released before the next is read.
    """
    height, width = image.shape[:2]
    boxes = np.array([[0, 0, width, height]]) if boxes is None else boxes + margin * np.array([-1, -1, 1, 1])
    # Tasks need no class table, which refers to the whole label set.
    evaluate = partial(replace(regions, list_all_classes=list).apply_rule, rule, margin, (height, width))
    chunks = compute_panel_chunks(image)
    windows = _find_windows(chunks, boxes)
    if not (isinstance(image, da.Array) and windows):
        return map_in_threads(evaluate, windows.values())
    chunk_rows = np.searchsorted(np.cumsum(image.chunks[0]), np.cumsum(chunks[0]))
    indices = sorted(windows, key=lambda index: (chunk_rows[index[0]], index[1], index[0]))
    source: Any = regions.map_chunks(rule, chunks, margin) if regions.is_raster else wrap_constant(evaluate)
    name = f"strips-{compute_digest((source.__dask_layers__(), chunks, indices))}"
    nodes = [
        Alias((name, number), (source.name, *index))
        if regions.is_raster
        else Task((name, number), call, TaskRef(source.key), windows[index])
        for number, index in enumerate(indices)
    ]
    return stack_nodes(name, nodes, [source], [1] * len(nodes), np.empty(0, object))


def _find_windows(chunks: Chunks, boxes: Ints) -> dict[tuple[int, int], Window]:
    """Return the window of each block that a box intersects, by block index and in row-major order."""
    row_edges, column_edges = map(list_edges, chunks)
    ranges = np.column_stack(
        [
            np.searchsorted(row_edges[1:], boxes[:, 1], "right"),
            np.searchsorted(row_edges[:-1], boxes[:, 3]),
            np.searchsorted(column_edges[1:], boxes[:, 0], "right"),
            np.searchsorted(column_edges[:-1], boxes[:, 2]),
        ]
    )
    indices = {
        index
        for top, bottom, left, right in np.unique(ranges, axis=0).tolist()
        for index in product(range(top, bottom), range(left, right))
    }
    return {
        (row, column): (slice(*row_edges[row : row + 2]), slice(*column_edges[column : column + 2]))
        for row, column in sorted(indices)
    }


def collect_strips[Summary](
    summarize: Callable[[Any], Summary], strips: StripResults, label: str
) -> list[Summary]:
    """Return ``summarize(result)`` for each of ``strips``."""
    if isinstance(strips, list):
        return map_in_threads(summarize, strips)
    return reduce_blocks(partial(_summarize_block, summarize), add, strips, label=label)


def _summarize_block[Summary](summarize: Callable[[Any], Summary], _: Window, result: Any) -> list[Summary]:
    return [summarize(result)]


def stack_nodes(
    name: str, nodes: Sequence[GraphNode], inputs: list[Any], row_counts: Iterable[int], meta: Values
) -> da.Array:
    """Return an array with a block of rows for each node. Their keys are ``(name, index, 0, ...)``."""
    graph = HighLevelGraph.from_collections(name, {node.key: node for node in nodes}, inputs)
    return da.Array(graph, name, (tuple(row_counts), *((length,) for length in meta.shape[1:])), meta=meta)


def cache_rows(rows: da.Array, ranks: Ints, block_rows: int) -> da.Array:
    """Compute ``rows``, and return them as a Dask array of in-memory blocks, with row i at ``ranks[i]``.

    Unlike the result of ``persist``, it outlives a cluster, and a job that reads it can resume.
    """
    (optimized,) = dask.optimize(rows)
    keys = list(flatten(optimized.__dask_keys__()))
    graph = dict(optimized.__dask_graph__())
    part_ranks = dict(zip(keys, np.split(ranks, np.cumsum(rows.chunks[0][:-1], dtype=int)), strict=True))
    values = np.empty(rows.shape, rows.dtype)
    for batch in batched(keys, choose_transfer_size(len(keys), values.nbytes), strict=False):
        parts = run_graph(cull(graph, list(batch))[0], batch, "Reading pixels")
        for key in reversed(batch):
            values[part_ranks[key]] = parts.pop()
    blocks = np.split(values, range(block_rows, len(values), block_rows))
    name = f"{CONTENT_KEY_PREFIX * is_content_addressed(rows)}{CACHED_KEY_INFIX}{rows.name}"
    nodes = [DataNode((name, index, 0)[: 1 + rows.ndim], block) for index, block in enumerate(blocks)]
    inherit_sources(name, rows)
    return stack_nodes(name, nodes, [], map(len, blocks), np.empty((0, *rows.shape[1:]), rows.dtype))
