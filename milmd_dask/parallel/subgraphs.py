"""Evaluation of a few blocks of Dask arrays in one thread, without building the arrays' whole graph."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import chain
from typing import Any, NamedTuple

import dask.array as da
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key
from dask.utils import ndeepmap

from milmd_dask.parallel.dask_internals import (
    Crop,
    OnDemandLayer,
    expand_layer,
    get_source_block_bytes,
    has_key,
    is_pixelwise,
)
from milmd_dask.parallel.execution import raise_if_cancelled

_CROPPED_READ_COST = 0.25  # of a block that is read for its edge only, relative to one that is also scored


class _Step(NamedTuple):
    """A task, the part of each input block that it takes, and the part of its own block that it returns."""

    task: Any
    inputs: Mapping[Key, Crop]
    crop: Crop


class LayeredGraph:
    """The graph layers of some arrays. Its size does not depend on their number of blocks.

    Pixelwise layers are evaluated only on the part of a block that is needed, so a halo costs little.
    """

    def __init__(self, arrays: Sequence[da.Array]) -> None:
        graph = HighLevelGraph.merge(*(array.dask for array in arrays))
        names = list(TopologicalSorter(graph.dependencies).static_order())
        self._layers = [graph.layers[name] for name in reversed(names)]  # each before its dependencies

    def __contains__(self, key: object) -> bool:
        return any(has_key(layer, key) for layer in self._layers)

    def estimate_cost(self, keys: Sequence[Key]) -> float:
        """Return the bytes of source blocks that ``keys`` need, with a discount for cropped blocks."""
        return self._plan_steps(keys)[1]

    def iter_values(self, key_groups: Sequence[Sequence[Key]]) -> Iterator[list[Any]]:
        """Yield the values of each group of keys. No block is computed twice, or kept after its last use."""
        outputs = list(chain.from_iterable(key_groups))
        evaluation = _Evaluation(self._plan_steps(outputs)[0], outputs)
        for keys in key_groups:
            yield list(map(evaluation.pop_output, keys))

    def _plan_steps(self, keys: Sequence[Key]) -> tuple[dict[Key, _Step], float]:
        steps: dict[Key, _Step] = {}
        requests: dict[Key, Crop] = dict.fromkeys(keys)
        cost = 0.0
        for layer in self._layers:
            # A layer may also refer to its own keys.
            while crops := {key: requests.pop(key) for key in list(requests) if has_key(layer, key)}:
                weights = (1 if crop is None else _CROPPED_READ_COST for crop in crops.values())
                cost += math.fsum(weights) * get_source_block_bytes(layer)
                new_steps = self._make_steps(layer, crops)
                steps |= new_steps
                for key, crop in chain.from_iterable(step.inputs.items() for step in new_steps.values()):
                    if key not in steps:
                        requests[key] = _merge_crops(requests.get(key, crop), crop)
        return steps, cost

    def _make_steps(self, layer: Any, crops: Mapping[Key, Crop]) -> dict[Key, _Step]:
        if isinstance(layer, OnDemandLayer):
            return {key: _Step(*layer.make_task(key, crop), crop) for key, crop in crops.items()}
        steps = {}
        for key, task in expand_layer(layer, set(crops), self).items():
            crop = crops[key] if is_pixelwise(layer) else None
            # A block's key is a tuple, and a constant's key is a string.
            inputs = {other: crop if isinstance(other, tuple) else None for other in task.dependencies}
            steps[key] = _Step(task, inputs, crop)
        return steps


def compute_in_thread(arrays: Sequence[Any]) -> list[Any]:
    """Compute the Dask arrays among ``arrays`` without a scheduler, whose cost exceeds a small read."""
    lazy = [array for array in arrays if isinstance(array, da.Array)]
    keys = [key for array in lazy for key in flatten(array.__dask_keys__())]
    blocks = dict(zip(keys, next(LayeredGraph(lazy).iter_values([keys])), strict=True))

    def join_blocks(array: da.Array) -> Any:
        finalize, arguments = array.__dask_postcompute__()
        return finalize(ndeepmap(max(1, array.ndim), blocks.get, array.__dask_keys__()), *arguments)

    return [join_blocks(array) if isinstance(array, da.Array) else array for array in arrays]


def _merge_crops(first: Crop, second: Crop) -> Crop:
    """Return the smallest crop that contains both."""
    if first is None or second is None:
        return None
    return tuple(
        slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


class _Evaluation:
    """Runs steps depth first. A step runs as soon as its inputs exist, which frees large inputs early."""

    def __init__(self, steps: Mapping[Key, _Step], outputs: Sequence[Key]) -> None:
        self._steps = steps
        self._values: dict[Key, Any] = {}
        self._pending = set(steps)
        self._sorter = TopologicalSorter({key: step.inputs for key, step in steps.items()})
        self._sorter.prepare()
        self._use_counts = Counter(chain(outputs, *(step.inputs for step in steps.values())))
        for key in self._sorter.get_ready():
            if isinstance(key, str):  # a constant; other steps without inputs run only on demand
                self._compute_key(key)

    def pop_output(self, key: Key) -> Any:
        self._compute_key(key)
        return self._take_value(key, None)

    def _compute_key(self, target: Key) -> None:
        stack = [target]
        while stack:
            if (key := stack.pop()) not in self._pending:
                continue
            if inputs := self._steps[key].inputs:
                stack += reversed(list(inputs))
            else:
                self._run_steps(key)

    def _run_steps(self, source: Key) -> None:
        """Run ``source``, which has no inputs, and every step that this makes ready."""
        ready = [source]
        while ready:
            raise_if_cancelled()
            key = ready.pop()
            task, inputs, _ = self._steps[key]
            self._values[key] = task({other: self._take_value(other, crop) for other, crop in inputs.items()})
            self._pending.remove(key)
            self._sorter.done(key)
            ready += self._sorter.get_ready()

    def _take_value(self, key: Key, crop: Crop) -> Any:
        self._use_counts[key] -= 1
        value = self._values[key] if self._use_counts[key] else self._values.pop(key)
        if crop is None:
            return value
        origins = [part.start for part in self._steps[key].crop or ()] or [0] * len(crop)
        axes = zip(crop, origins, strict=True)
        return value[tuple(slice(part.start - origin, part.stop - origin) for part, origin in axes)]
