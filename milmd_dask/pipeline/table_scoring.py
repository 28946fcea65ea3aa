"""Score the rows of a table, and its bags, into a table or a store."""

import warnings
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any

import numpy as np
import xarray as xr

from milmd_dask.data.bags import Bags
from milmd_dask.data.rows import map_row_blocks
from milmd_dask.display import SummaryFields, format_names
from milmd_dask.errors import DataWarning
from milmd_dask.io.files.paths import get_suffix, resolve_input_path
from milmd_dask.io.maps.map_io import write_map
from milmd_dask.io.maps.metadata import read_map_counts
from milmd_dask.io.maps.schema import NODATA_CODE
from milmd_dask.io.store.manifest import OutputKind
from milmd_dask.io.store.overwrite_policy import OutputPlan
from milmd_dask.io.tables.columns import ColumnOptions
from milmd_dask.io.tables.identify import list_parquet_files
from milmd_dask.io.tables.read import read_table
from milmd_dask.numerics.bag_reductions import BagMaxima
from milmd_dask.parallel.blocks import apply_to_rows, reduce_blocks
from milmd_dask.pipeline.scene_mapping import SceneMapper, summarize_score_counts
from milmd_dask.types import Floats, Ints, Values


def infer_output_kind(source: str, output: str) -> OutputKind:
    """Return "map" for a store, which is .zarr or a bare name unless ``source`` is Parquet; else "table"."""
    suffix = get_suffix(output.rstrip("/"))
    location = resolve_input_path(source)
    is_store = suffix == ".zarr" or not (suffix or output.endswith("/") or list_parquet_files(location))
    return "map" if is_store else "table"


def score_table(
    mapper: SceneMapper, source: str, plan: OutputPlan, kind: OutputKind, column_options: dict[str, Any]
) -> SummaryFields:
    """Write the scores of the table ``source`` to a store, or to a table with its non-feature columns."""
    features = getattr(mapper.model, "feature_names_in_", None)
    columns = ColumnOptions(**column_options, features=features, skip_labels=True)
    table = read_table(resolve_input_path(source), columns)
    mapper = replace(mapper, model=mapper.prepare_model(table.X), adapt=False)
    layers = mapper.compute_layers(table.X)
    if "bag" in column_options and table.bags is not None:
        bags = Bags(table.X, None, table.bags)
        layers = _add_bag_layers(layers, mapper.model, bags, mapper.map_options.get("threshold"))
    if kind == "map":
        if dropped := table.others[:1].column_names:
            message = f"A Zarr store omits the columns {format_names(dropped)}. "
            warnings.warn(f"{message}To keep them, write .parquet or .csv.", DataWarning, stacklevel=2)
        write_map(layers, plan)
        stored_counts = read_map_counts(plan)
        assert stored_counts is not None
        scored_count, flagged_count = stored_counts
    else:
        counts = table.write_scores(layers, plan)
        scored_count = counts["scored"]
        flagged_count = counts["above_threshold"]
    return summarize_score_counts(layers, scored_count, flagged_count)


def _add_bag_layers(layers: xr.Dataset, model: Any, bags: Bags, threshold: float | None) -> xr.Dataset:
    """Add ``bag_score``, ``bag_detected`` and any ``bag_probability`` to the map of the rows of ``bags``.

    Target detectors score bags as ``decision_function`` does, and other models by their highest row.
    ``threshold`` applies to ``bag_score``; by default the model decides.
    """
    is_target_detector = hasattr(model, "_score_bags")
    scores = model._score_bags(bags) if is_target_detector else _compute_maxima(layers, bags)
    if is_target_detector and threshold is None:
        is_detected = model._predict_bags(scores, bags.sizes)
    else:
        is_detected = scores > layers.attrs["threshold"]
    columns: dict[str, Values] = {
        "bag_score": scores,
        "bag_detected": np.where(np.isnan(scores), NODATA_CODE, is_detected),
    }
    if getattr(model, "_probability_model", None) is not None:
        columns["bag_probability"] = model._estimate_bag_probabilities(scores, bags.sizes)[:, 1]
    dims = layers["score"].dims
    return layers.assign(
        {
            name: (dims, map_row_blocks(np.take, values, bags.codes, values.dtype))
            for name, values in columns.items()
        }
    )


def _compute_maxima(layers: xr.Dataset, bags: Bags) -> Floats:
    arrays = layers["score"].data[:, None], bags.codes
    maxima: BagMaxima = reduce_blocks(
        partial(apply_to_rows, _summarise_rows), add, *arrays, label="Scoring bags"
    )
    return maxima.values[:, 0]


def _summarise_rows(_: object, scores: Floats, codes: Ints) -> BagMaxima:
    return BagMaxima.from_rows(codes, scores)
