"""Addition of samples to a model's regions, with one task per region. A first fit starts from no regions.

With a staging directory, workers sort the rows by region into Zarr arrays there, and write the regions too.
A region's name is a digest of its inputs, so an interrupted fit reuses the regions that it had finished.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from milmd_dask import __version__
from milmd_dask.errors import StoreError
from milmd_dask.estimators.novelty.region_cache import InMemoryRegion, RegionHandle, StoredRegion
from milmd_dask.estimators.novelty.training_set import (
    SampleMetadata,
    TrainingSet,
    WeightedSubset,
    check_magnitude,
)
from milmd_dask.numerics.knfst.calibration import CalibrationSamples
from milmd_dask.numerics.knfst.exact import MapFunction
from milmd_dask.numerics.knfst.region import KernelConfig, LabelledSamples, Region
from milmd_dask.numerics.knfst.routing import Router, group_indices
from milmd_dask.numerics.rows import find_valid_rows
from milmd_dask.parallel.batches import map_in_batches
from milmd_dask.parallel.blocks import Window, as_rows, reduce_blocks
from milmd_dask.parallel.execution import map_in_threads
from milmd_dask.parallel.progress import log_status
from milmd_dask.parallel.task_names import compute_digest
from milmd_dask.types import Floats, Ints, Values

if TYPE_CHECKING:
    from milmd_dask.io.store.arrays import ZarrArray

_SORTED_DIRECTORY = "sorted"  # in the staging directory, until the fit ends
_REGION_TO_MODEL_RATIO = 27  # of their sample counts
_MAX_REGION_BYTES = 2**26
_SORT_BLOCK_BYTES = 2**26
_SORTED_CHUNK_BYTES = 2**18
_ROUTING_BATCH_ROWS = 8192

type RowRange = tuple[ZarrArray, slice]  # a sorted block, and some of its rows


def compute_region_size(model_size: int, feature_count: int) -> int:
    """Return the target sample count of a region. A region is split at twice this count."""
    max_count = _MAX_REGION_BYTES // (8 * feature_count)
    return max(4 * model_size, min(_REGION_TO_MODEL_RATIO * model_size, max_count))


def split_full_leaves(
    config: KernelConfig, router: Router, regions: Mapping[int, RegionHandle], subset: WeightedSubset
) -> Router:
    """Return ``router`` with the leaves split that the samples represented by ``subset`` would overfill."""
    all_points = config.embed_for_routing(subset.samples.rows)
    region_size = compute_region_size(config.model_size, subset.samples.rows.shape[1])
    for leaf, indices in list(group_indices(router(all_points))):
        points = all_points[indices]
        weights = subset.weights[indices]
        if weights.sum() + len(regions.get(leaf, ())) > 2 * region_size:
            if leaf in regions:
                region = regions[leaf].load()
                points = np.vstack([points, region.centres])
                weights = np.append(weights, [cell.own_count for cell in region.cells])
            router = router.split_leaf(leaf, points, weights, region_size, config.seed)
    return router


def route_samples(
    config: KernelConfig, router: Router, training: TrainingSet, bands: Ints, directory: str | None
) -> tuple[Ints, dict[int, list[RowRange]]]:
    """Return each row's leaf, or -1 for no-data; and for lazy rows, their sorted ranges by leaf."""
    X = training.X
    output_directory = None
    if not isinstance(X, np.ndarray):
        output_directory = f"{directory}/{_SORTED_DIRECTORY}/{uuid.uuid4().hex}"
        height = max(1, _SORT_BLOCK_BYTES // (X.shape[1] * np.dtype(training.dtype).itemsize))
        X = X.rechunk({0: max(1, height // X.chunksize[0]) * X.chunksize[0]}, method="tasks")
    sort_block = partial(_sort_block, config, router, bands, training.dtype, output_directory)
    blocks = reduce_blocks(sort_block, add, X, label="Sorting the samples")
    row_ranges: dict[int, list[RowRange]] = {}
    for _, ranges in blocks:
        for leaf, row_range in ranges.items():
            row_ranges.setdefault(leaf, []).append(row_range)
    return np.concatenate([leaves for leaves, _ in blocks]), row_ranges


def _sort_block(
    config: KernelConfig,
    router: Router,
    bands: Ints,
    dtype: type,
    output_directory: str | None,
    window: Window,
    block: Values,
) -> list[tuple[Ints, dict[int, RowRange]]]:
    """Return each row's leaf, and the valid rows' ranges if they are sorted into ``output_directory``."""
    rows = as_rows(block)
    leaves = np.full(len(block), -1, np.int32)
    valid = np.flatnonzero(find_valid_rows(rows, bands))
    for start in range(0, len(valid), _ROUTING_BATCH_ROWS):
        indices = valid[start : start + _ROUTING_BATCH_ROWS]
        batch = rows[indices].take(bands, axis=1)
        check_magnitude(batch)
        leaves[indices] = 0 if router.is_single_leaf else router(config.embed_for_routing(batch))
    if output_directory is None or not len(valid):
        return [(leaves, {})]
    from milmd_dask.io.store.arrays import write_array

    order = valid[np.argsort(leaves[valid], kind="stable")]
    sorted_rows = rows[np.ix_(order, bands)].astype(dtype, copy=False)
    array = write_array(f"{output_directory}/{window[0].start}", sorted_rows, _SORTED_CHUNK_BYTES)
    ranges = {leaf: (array, slice(run[0], run[-1] + 1)) for leaf, run in group_indices(leaves[order])}
    return [(leaves, ranges)]


@dataclass(frozen=True)
class UpdatePlan:
    """The inputs that all region tasks share."""

    config: KernelConfig
    router: Router
    batch_classes: Values  # of the new samples
    classes: Values  # of the updated model
    sampling_fractions: Floats  # of each class, for calibration
    guide_axes: Floats
    directory: str | None  # None keeps the regions in memory


@dataclass(frozen=True)
class RegionJob:
    """A leaf's previous region and its new samples."""

    leaf: int
    previous: RegionHandle | None
    is_stale: bool  # ``previous`` belongs to an ancestor of the leaf, or has another ridge
    rows: Floats | list[RowRange]
    metadata: SampleMetadata


class FittedRegion(NamedTuple):
    """The result of a ``RegionJob``."""

    handle: RegionHandle
    calibration_samples: CalibrationSamples
    is_reused: bool  # from an interrupted fit


def fit_regions(plan: UpdatePlan, jobs: list[RegionJob]) -> dict[int, FittedRegion]:
    """Run ``jobs``, and return their regions by leaf. Leaves without samples are omitted."""
    if len(jobs) == 1 and not isinstance(jobs[0].rows, list):
        results = [_fit_region(plan, jobs[0], map_in_threads)]
    else:
        results = map_in_batches(
            partial(_fit_region, plan), jobs, len(jobs), f"Fitting {len(jobs):,} regions"
        )
    regions = {job.leaf: result for job, result in zip(jobs, results, strict=True) if result is not None}
    if reused_count := sum(region.is_reused for region in regions.values()):
        log_status(f"Resumed: {reused_count:,} of {len(jobs):,} regions were already fitted.")
    return regions


def _fit_region(plan: UpdatePlan, job: RegionJob, map_function: MapFunction = map) -> FittedRegion | None:
    """Fit a leaf's previous and new samples, unless the staging directory already has that region."""
    config = plan.config
    rows = job.rows
    if isinstance(rows, list):
        rows = np.concatenate([array[(span,)] for array, span in rows])
    samples = job.metadata.to_samples(rows, plan.batch_classes)
    previous = None if job.previous is None else job.previous.load()
    if previous is not None:
        previous_samples = previous.samples
        if job.is_stale:
            leaves = plan.router(config.embed_for_routing(previous_samples.rows))
            previous_samples = previous_samples[leaves == job.leaf]
            previous = None  # its cells cannot be reused
        samples = LabelledSamples.concatenate([previous_samples, samples])
    if not len(samples):
        return None
    samples = samples[samples.find_unique_indices()]

    def make_result(handle: RegionHandle, region: Region, is_reused: bool = False) -> FittedRegion:
        calibration_samples = CalibrationSamples.from_region(
            region, config, job.leaf, plan.classes, plan.sampling_fractions, plan.guide_axes
        )
        return FittedRegion(handle, calibration_samples, is_reused)

    if plan.directory is None:
        region = Region.fit(config, samples, previous, map_function)
        return make_result(InMemoryRegion(region), region)
    name = compute_digest((__version__, config, samples, previous and previous.centres))
    handle = StoredRegion.from_name(plan.directory, name, len(samples))
    with suppress(StoreError):
        return make_result(handle, handle.load(), is_reused=True)
    region = Region.fit(config, samples, previous, map_function)
    handle.write(region)
    return make_result(handle, region)
