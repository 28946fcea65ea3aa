"""Conversion between the fitted state of KNFST and the values of its store."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.estimators.novelty.legacy import ShardedState
from milmd_dask.estimators.novelty.region_cache import InMemoryRegion, RegionHandle, StoredRegion
from milmd_dask.estimators.novelty.state import FittedState
from milmd_dask.io.store import schema
from milmd_dask.io.store.schema import REGIONS_DIRECTORY
from milmd_dask.io.store.serialization import deserialize_fields, deserialize_optional, serialize_fields
from milmd_dask.numerics.knfst.context_filter import ContextFilter
from milmd_dask.numerics.knfst.metric import Embedding, Metric
from milmd_dask.numerics.knfst.region import KernelConfig, Region
from milmd_dask.numerics.knfst.scene_density import SceneDensity
from milmd_dask.parallel.batches import map_in_batches
from milmd_dask.parallel.execution import map_in_threads

type ModelState = FittedState | ShardedState


def serialize_state(state: ModelState) -> dict[str, Any]:
    """Return the stored values of ``state``. Several regions are only listed, as groups of the store."""
    if isinstance(state, ShardedState):
        return state.stored_values
    embedding = state.config.embedding
    values = (
        {schema.CENTRE_KEY: embedding.centre, schema.MODEL_SIZE_KEY: state.config.model_size}
        | serialize_fields(state, schema.NOVELTY_FIT)
        | serialize_fields(embedding.metric, schema.NOVELTY_METRIC)
        | serialize_fields(state.config.density, schema.NOVELTY_DENSITY)
        | serialize_fields(state.context, schema.NOVELTY_CONTEXT)
    )
    if state.router.is_single_leaf:
        return values | serialize_fields(state.regions[0].load(), schema.SINGLE_REGION)
    index = [[leaf, handle.name, len(handle)] for leaf, handle in state.regions.items()]
    return values | {schema.REGION_INDEX_KEY: index}


def deserialize_state(
    values: Mapping[str, Any], make_config: Callable[[Embedding, int], KernelConfig], location: str | None
) -> ModelState:
    """Return the fitted state in ``values``, which come from the store at ``location``, if any."""
    if ShardedState.is_stored_in(values):
        return ShardedState.from_stored_values(values, make_config)
    centre = values[schema.CENTRE_KEY]
    metric = deserialize_optional(Metric, schema.NOVELTY_METRIC, values)
    config = make_config(Embedding(np.arange(len(centre)), centre, metric), values[schema.MODEL_SIZE_KEY])
    components = {
        "config": replace(config, density=deserialize_optional(SceneDensity, schema.NOVELTY_DENSITY, values)),
        "regions": _deserialize_regions(values, location),
        "context": deserialize_optional(ContextFilter, schema.NOVELTY_CONTEXT, values),
    }
    table = {**schema.NOVELTY_FIT, **{name: name for name in components}}
    return deserialize_fields(FittedState, table, {**values, **components})


def _deserialize_regions(values: Mapping[str, Any], location: str | None) -> dict[int, RegionHandle]:
    if schema.REGION_INDEX_KEY not in values:
        return {0: InMemoryRegion(deserialize_fields(Region, schema.SINGLE_REGION, values))}
    if location is None:
        raise InputError(
            "dataset lacks this model's regions, which are in its store. Open the store with milmd_dask.load."
        )
    index = values[schema.REGION_INDEX_KEY]
    return {leaf: StoredRegion.from_name(location, name, sample_count) for leaf, name, sample_count in index}


def collect_regions(state: ModelState, directory: str, location: str) -> ModelState:
    """Make the staging ``directory`` hold exactly the regions of ``state``.

    Returns the state with its regions under ``location``, where the directory will be published.
    """
    from milmd_dask.io.files.paths import get_filesystem

    retained_names = set()
    if isinstance(state, FittedState) and not state.router.is_single_leaf:
        regions: dict[int, RegionHandle] = {}
        transfers = []
        for leaf, handle in state.regions.items():
            staged = StoredRegion.from_name(directory, handle.name, len(handle))
            regions[leaf] = StoredRegion.from_name(location, staged.name, len(handle))
            retained_names |= {REGIONS_DIRECTORY, staged.name}
            if handle != staged:
                transfers.append((handle, staged))
        # Regions in memory are written from this process, and stored ones are copied by the workers.
        in_memory = [transfer for transfer in transfers if isinstance(transfer[0], InMemoryRegion)]
        stored = [transfer for transfer in transfers if isinstance(transfer[0], StoredRegion)]
        map_in_threads(_copy_region, in_memory)
        map_in_batches(_copy_region, stored, len(stored), "Copying regions")
        state = replace(state, regions=regions)
    filesystem = get_filesystem(directory)
    filesystem.invalidate_cache()
    for parent in filter(filesystem.exists, (directory, f"{directory}/{REGIONS_DIRECTORY}")):
        for name in set(map(posixpath.basename, filesystem.ls(parent, detail=False))) - retained_names:
            filesystem.rm(f"{parent}/{name}", recursive=True)
    return state


def _copy_region(transfer: tuple[RegionHandle, StoredRegion]) -> None:
    """Copy a region through memory, which verifies its checksums."""
    source, destination = transfer
    destination.write(source.load())
