"""The layers of a target map, computed in one pass over the pixels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from milmd_dask.data.inputs import Pixels
from milmd_dask.io.maps.schema import LAYERS
from milmd_dask.numerics.bilateral import FILTER_RADIUS
from milmd_dask.numerics.detection.materials import select_materials
from milmd_dask.numerics.detection.scorer import (
    FRACTION,
    N_COLUMNS,
    N_LAYERS,
    SCORE,
    SIGNATURE,
    BilateralFilter,
    Scorer,
    encode_detected,
    encode_detection_types,
    encode_signatures,
)
from milmd_dask.numerics.spectral.decoding import Decoder, get_decoded_dtype
from milmd_dask.numerics.spectral.stored_rows import Rows, StoredRows
from milmd_dask.parallel.blocks import (
    Array,
    map_blocks,
    map_elementwise,
    map_pixels,
    take_column,
    take_columns,
)
from milmd_dask.parallel.windows import map_with_margin
from milmd_dask.types import Bools, Floats, Values

if TYPE_CHECKING:
    import xarray as xr


def map_scorer(
    function: Callable[[Rows], Floats], pixels: Pixels, dtype: DTypeLike, width: int | None, flop_count: int
) -> Array:
    """Map a method of a ``Scorer`` over ``pixels``. A file is scored in its stored type and interleave."""
    if (cube := pixels.stored_image) is None:
        return map_pixels(function, pixels.data, dtype, width, flop_count)
    score_block = partial(_score_stored_block, function, cube.decoder, np.dtype(dtype), width or 1)
    return map_blocks(score_block, cube.stored, cube.keep, dtype, width)


def _score_stored_block(
    function: Callable[[Rows], Floats],
    decoder: Decoder,
    dtype: DTypeLike,
    width: int,
    stored: Values,
    keep: Bools | None,
) -> Floats:
    result = function(StoredRows.from_block(stored, decoder, keep))
    return result.astype(dtype, copy=False).reshape(*stored.shape[:2], width)


def build_target_layers(
    pixels: Pixels, scorer: Scorer, context: BilateralFilter | None, threshold: float, with_materials: bool
) -> dict[str, Array]:
    """Return the layers by name, in the precision of ``pixels``. ``context`` applies only to an image."""
    dtype = get_decoded_dtype(pixels.data.dtype)
    material_count = scorer.material_count
    width = N_LAYERS + material_count
    if context is None or pixels.data.ndim != 3:
        columns = map_scorer(scorer, pixels, dtype, width, scorer.flop_count)
    else:
        unfiltered = map_scorer(
            partial(scorer, with_guides=True), pixels, dtype, N_COLUMNS + material_count, scorer.flop_count
        )
        columns = map_with_margin(context, unfiltered, FILTER_RADIUS, np.dtype(dtype), width, "context")
    scores = take_column(columns, SCORE)
    layers = {
        "score": scores,
        "signature": map_elementwise(encode_signatures, take_column(columns, SIGNATURE)),
        "detected": map_elementwise(partial(encode_detected, threshold), scores),
        "fraction": take_column(columns, FRACTION),
    }
    if material_count and with_materials:
        layers["material"] = map_pixels(partial(select_materials, threshold), columns, np.int16)
        layers["material_score"] = take_columns(columns, slice(N_LAYERS, None))
    return layers


def add_novelty_layers(target_map: xr.Dataset, novelty_map: xr.Dataset) -> None:
    """Add the layers ``novelty``, ``class`` and ``detection`` to ``target_map``, in place."""
    scores = target_map["score"]
    classes = novelty_map["class"]
    encode = partial(encode_detection_types, target_map.attrs["threshold"], classes.attrs["unknown"])
    codes = map_elementwise(encode, scores.data, classes.data)
    target_map["novelty"] = novelty_map["score"]
    target_map["class"] = classes
    target_map["detection"] = (scores.dims, codes, {"names": list(LAYERS["detection"].code_names)})
    target_map.attrs["novelty_threshold"] = novelty_map.attrs["threshold"]
