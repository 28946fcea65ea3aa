"""Wrappers of undocumented Dask functionality. Each has a test that fails if Dask changes it."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Set
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from operator import getitem
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.array.utils import meta_from_array
from dask.base import get_scheduler
from dask.blockwise import Blockwise, blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from numpy.typing import DTypeLike

from milmd_dask.types import Values

type Crop = tuple[slice, ...] | None  # a part of a block along its leading axes; None is the whole block


def get_active_scheduler() -> Callable[..., Any] | None:
    """Return the configured scheduler's ``get`` function, or None if the collection's default applies."""
    if "distributed" not in sys.modules and not dask.config.get("scheduler", None):
        return None  # get_scheduler would import distributed, which is slow
    get: Callable[..., Any] | None = get_scheduler()
    return get


def get_cpu_count() -> int:
    """Return the number of usable cores, within the limit of any container or batch job."""
    return int(CPU_COUNT)


@cache
def get_memory_limit() -> int:
    """Return the usable memory in bytes, within the limit of any container or batch job."""
    # distributed.system needs nothing from its package, whose import would slow down every fit.
    # runpy would swap sys.argv[0] and an entry of sys.modules, which races between threads.
    package: Any = find_spec("distributed")
    spec: Any = spec_from_file_location("system", Path(package.origin).with_name("system.py"))
    spec.loader.exec_module(module := module_from_spec(spec))
    return int(module.MEMORY_LIMIT)


def get_array_meta(array: da.Array) -> Values:
    """Return an empty array of the class of the blocks, such as ``MaskedArray``."""
    meta: Values = meta_from_array(array)
    return meta


def make_block_windows(chunks: tuple[tuple[int, ...], ...]) -> ArraySliceDep:
    """Return an argument for ``da.blockwise(..., align_arrays=False)`` that passes each block's slices."""
    return ArraySliceDep(chunks)


def from_windows(
    make_block: Callable[[tuple[slice, ...]], Values],
    name: str,
    chunks: tuple[tuple[int, ...], ...],
    dtype: DTypeLike,
) -> da.Array:
    """Return an array whose blocks are ``make_block(window)``, as one layer that fuses with later ones."""
    axes = tuple(range(len(chunks)))
    layer = blockwise(make_block, name, axes, make_block_windows(chunks), axes, numblocks={})
    graph = HighLevelGraph.from_collections(name, layer)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(axes), dtype))


class OnDemandLayer(Layer):
    """A graph layer of an array that stores no tasks, and can make the task for any part of a block."""

    has_legacy_tasks = False

    def __init__(self, name: str, block_counts: tuple[int, ...]) -> None:
        super().__init__()
        self.output = name
        self._block_counts = block_counts

    @abstractmethod
    def make_task(self, key: Any, crop: Crop) -> tuple[Task, dict[Key, Crop]]:
        """Return the task for ``crop`` of the block ``key``, and the crop that it takes of each input."""

    def __getitem__(self, key: Key) -> Task:
        if key not in self:
            raise KeyError(key)
        return crop_inputs(*self.make_task(key, None))

    def __contains__(self, key: Any) -> bool:
        return has_key(self, key)

    def __iter__(self) -> Iterator[Key]:
        return ((self.output, *index) for index in np.ndindex(self._block_counts))

    def __len__(self) -> int:
        return math.prod(self._block_counts)

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> Set[Key]:
        return set(self)

    def cull(self, keys: set[Key], all_hlg_keys: Any) -> tuple[Layer, dict[Key, set[Key]]]:
        tasks = {key: self[key] for key in keys if key in self}
        layer = MaterializedLayer(tasks, annotations=self.annotations)
        return layer, {key: set(task.dependencies) for key, task in tasks.items()}


def crop_inputs(task: Task, crops: Mapping[Key, Crop]) -> Task:
    """Return ``task``, which expects cropped inputs, as a task that takes the ``crops`` of whole blocks."""
    return task.substitute(
        {key: Task(None, getitem, TaskRef(key), crop) for key, crop in crops.items() if crop}
    )


def has_key(layer: Layer, key: Any) -> bool:
    """Return whether ``layer`` computes ``key``, without materializing it."""
    if isinstance(layer, Blockwise | OnDemandLayer):
        return isinstance(key, tuple) and len(key) > 0 and isinstance(key[0], str) and key[0] == layer.output
    return key in layer


def expand_layer(layer: Layer, keys: set[Key], all_keys: Container[Key]) -> dict[Key, Any]:
    """Return the tasks of ``keys``, which are in ``layer``."""
    if isinstance(layer, Blockwise):
        return dict(layer.cull(keys, ())[0])
    return dict(convert_legacy_graph({key: layer[key] for key in keys}, all_keys))


def mark_pixelwise(array: da.Array) -> da.Array:
    """Record that ``array``'s task maps a crop of its input blocks to the same crop of its own block."""
    layer = array.dask.layers[array.name]
    layer.collection_annotations = {**layer.collection_annotations, "milmd_pixelwise": True}
    return array


def is_pixelwise(layer: Layer) -> bool:
    """Return whether ``mark_pixelwise`` marked ``layer``. Fusion with another layer removes the mark."""
    return "milmd_pixelwise" in (layer.collection_annotations or {})


def get_source_block_bytes(layer: Layer) -> int:
    """Return the size of the largest block of a layer that reads a file, and 0 for any other layer."""
    if not isinstance(layer, Blockwise) or {name for name, _ in layer.indices} != layer.io_deps.keys():
        return 0
    array = layer.collection_annotations or {}
    return int(math.prod(array.get("chunksize", ())) * np.dtype(array.get("dtype")).itemsize)


def has_stored_blocks(array: da.Array) -> bool:
    """Return whether the graph of ``array`` starts from blocks in memory or futures, not only from tasks."""
    roots = (name for name, dependencies in array.dask.dependencies.items() if not dependencies)
    layers = array.dask.layers
    return not all(
        isinstance(layers[name], Blockwise)
        or name in layers[name]
        or all(isinstance(node, Task) for node in layers[name].values())
        for name in roots
    )


def is_worker_task_cancelled() -> bool:
    """Return whether this thread runs a task of a cluster's worker, which no client needs any longer."""
    if "distributed" not in sys.modules:
        return False
    from distributed.utils import thread_state

    if not hasattr(thread_state, "execution_state"):
        return False
    task = thread_state.execution_state["worker"].state.tasks.get(thread_state.key)
    return task is not None and task.state == "cancelled"
