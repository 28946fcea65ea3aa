"""The outputs of KNFST's scoring methods, as functions of the measurements, and their batched evaluation."""

import math
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from dask.array.api import normalize_chunks

from milmd_dask.estimators.novelty.legacy import ShardedState
from milmd_dask.estimators.novelty.serialization import ModelState
from milmd_dask.numerics.bilateral import N_GUIDES
from milmd_dask.numerics.knfst.calibration import Calibration
from milmd_dask.numerics.knfst.context_filter import MAX_FILTERED_CLASSES, ContextFilter
from milmd_dask.numerics.knfst.null_space import compute_target_distances
from milmd_dask.numerics.knfst.scores import BATCH_BYTES, Measurements, NoveltyScorer, OutputSpec
from milmd_dask.numerics.radiometry import SceneAlignment
from milmd_dask.parallel.blocks import BLOCK_BYTES, Array, as_rows, map_pixels
from milmd_dask.parallel.execution import get_local_thread_count, map_in_threads
from milmd_dask.parallel.windows import rechunk_image
from milmd_dask.types import Floats, Ints


def make_score_spec(state: ModelState) -> OutputSpec:
    """Specify two columns: the novelty score and the index of the predicted class."""
    return OutputSpec(partial(_stack_score_and_class, state.calibration), 2)


def make_class_scores_spec(state: ModelState) -> OutputSpec:
    """Specify one score per class."""
    return OutputSpec(attrgetter("values"), len(state.classes), len(state.classes), apply_gains=True)


def make_coordinates_spec(state: ModelState) -> OutputSpec:
    """Specify the null-space coordinates in the published basis."""
    basis = state.compute_basis()
    if isinstance(state, ShardedState):
        return OutputSpec(state.project_single_shard, basis.shape[1])
    return OutputSpec(partial(_project_values, basis), basis.shape[1], len(basis))


def make_distance_spec(state: ModelState) -> OutputSpec:
    """Specify the published score: the distance to the nearest target point."""
    if isinstance(state, ShardedState):
        return OutputSpec(attrgetter("distances"), 1)
    basis = state.compute_basis()
    return OutputSpec(partial(_measure_target_distances, basis, len(state.classes)), 1, len(basis))


def make_context_spec(state: ModelState, context: ContextFilter) -> OutputSpec:
    """Specify the input layers of the context filter."""
    value_count = len(state.classes) if 1 < len(state.classes) <= MAX_FILTERED_CLASSES else 0
    function = partial(context.make_layers, state.calibration)
    return OutputSpec(function, 2 + value_count + N_GUIDES, value_count, apply_gains=True, dtype=np.float32)


def compute_output(
    state: ModelState,
    spec: OutputSpec,
    pixels: Array,
    bands: Ints,
    precision: str,
    cache_bytes: int,
    alignment: SceneAlignment | None = None,
) -> Array:
    """Map (..., feature) ``pixels`` to (..., spec.width).

    Batches are as large as the training set, up to BATCH_BYTES, so that each local model gets many rows.
    """
    embedding = replace(state.config.embedding, bands=bands).with_alignment(alignment)
    scorer = NoveltyScorer(embedding, state.get_models(cache_bytes), spec, precision)
    row_bytes = pixels.shape[-1] * pixels.dtype.itemsize
    batch_rows = min(state.sample_count, BATCH_BYTES // row_bytes)
    if batch_rows * row_bytes <= BLOCK_BYTES or not pixels.size > 0:  # the size of a lazy frame is NaN
        operations = min(state.sample_count, state.config.model_size) * (2 * embedding.width + 30)
        return map_pixels(scorer, pixels, spec.dtype, spec.width, operations)
    if isinstance(pixels, np.ndarray):
        height = max(1, batch_rows // math.prod(pixels.shape[1:-1]))
        thread_count = get_local_thread_count()
        batch_count = math.ceil(len(pixels) / height / thread_count) * thread_count
        results = map_in_threads(lambda batch: scorer(as_rows(batch)), np.array_split(pixels, batch_count))
        return np.concatenate(results, dtype=spec.dtype).reshape(*pixels.shape[:-1], -1)
    height = max(1, batch_rows // math.prod(pixels.chunksize[:-1])) * pixels.chunksize[0]
    batches = rechunk_image(pixels, (*normalize_chunks(height, pixels.shape[:1]), *pixels.chunks[1:]))
    output: Any = map_pixels(scorer, batches, spec.dtype, spec.width)
    return rechunk_image(output, (pixels.chunks[0], *output.chunks[1:]))


def _stack_score_and_class(calibration: Calibration, measurements: Measurements) -> Floats:
    return np.column_stack([calibration.compute_scores(measurements), measurements.classes])


def _project_values(basis: Floats, measurements: Measurements) -> Floats:
    return measurements.values @ basis


def _measure_target_distances(basis: Floats, class_count: int, measurements: Measurements) -> Floats:
    return compute_target_distances(basis[:class_count], measurements.values @ basis)
