"""The store that ``ingest`` writes: the source's stored values, with decoding and grid metadata."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from milmd_dask.io.cubes.axes import CUBE_AXES
from milmd_dask.io.cubes.cf import select_keys
from milmd_dask.io.cubes.lazy_cube import rechunk_pixels
from milmd_dask.io.cubes.raw_cube import BandMetadata, RawCube, ReadOptions
from milmd_dask.io.store.schema import CUBE_BANDS
from milmd_dask.io.store.serialization import deserialize_fields, serialize_fields
from milmd_dask.numerics.spectral.decoding import UNBOUNDED_RANGE, can_hold_fill
from milmd_dask.parallel.blocks import BLOCK_BYTES

if TYPE_CHECKING:
    import xarray as xr


def to_store_dataset(cube: RawCube) -> xr.Dataset:
    """Convert ``cube`` to the Dataset that is written to a cube store."""
    import xarray as xr

    stored = cube.stored
    if math.prod(stored.chunksize) * stored.itemsize > 1.5 * BLOCK_BYTES:
        stored = rechunk_pixels(stored)
    # Interleave the bands in parallel tasks; Zarr would do it on its single thread.
    stored = stored.map_blocks(np.ascontiguousarray, meta=np.empty((0, 0, 0), stored.dtype))
    fields = serialize_fields(cube.bands, CUBE_BANDS)
    bands = {key: ("band", values) for key, values in fields.items() if values is not None}
    dataset = xr.Dataset(
        {"cube": (CUBE_AXES, stored, _build_cf_attributes(cube, list(bands))), **bands}, cube.coords
    )
    dataset["fills"] = ("fill", np.array(cube.fills, np.float64))
    if cube.valid_range != UNBOUNDED_RANGE:
        dataset["valid_range"] = ("limit", np.array(cube.valid_range, np.float64))
    if cube.border is not None and len(cube.border):
        dataset["border"] = (("border_spectrum", "band"), cube.border)
    if cube.keep is not None:
        dataset["keep"] = (CUBE_AXES[:2], cube.keep.rechunk(stored.chunks[:2], method="tasks"))
    return dataset.assign_attrs(class_names=list(cube.class_names.items()), keeps_border=cube.keeps_border)


def _build_cf_attributes(cube: RawCube, band_fields: list[str]) -> dict[str, Any]:
    """Return the attributes by which other programs decode the pixels. ``read_cube_store`` needs none."""
    attributes: dict[str, Any] = {}
    coordinates = [*band_fields, *["keep"] * (cube.keep is not None)]
    scale = cube.bands.scale
    offset = cube.bands.offset
    if np.ptp(scale) == np.ptp(offset) == 0:  # CF has no per-band packing, so that stays in coordinates
        coordinates = [name for name in coordinates if name not in ("scale", "offset")]
        if scale[0] != 1 or offset[0]:
            attributes |= {"scale_factor": scale[0], "add_offset": offset[0]}
    dtype = cube.stored.dtype
    with np.errstate(all="ignore"):
        fills = np.array(cube.fills).astype(dtype)
    if len(fills := fills[np.isfinite(fills) & np.isclose(fills, cube.fills, rtol=1e-6)]):
        attributes["missing_value"] = fills if len(fills) > 1 else fills[0]
    for key, limit in zip(("valid_min", "valid_max"), cube.valid_range, strict=True):
        if np.isfinite(limit):
            attributes[key] = limit if dtype.kind == "f" else int(limit)
    return attributes | {"coordinates": " ".join(coordinates)}


def read_cube_store(options: ReadOptions) -> RawCube:
    """Open a store that ``ingest`` wrote."""
    from milmd_dask.io.store.stores import read_store_variables

    options.reject_variable_and_axes()
    variables, attributes = read_store_variables(options.location, "cube")
    arrays = {name: data for name, (_, data, _) in variables.items()}
    coord_names = ["y", "x", *str(attributes.get("coordinates", "")).split()]
    stored = arrays["cube"]
    # A store without "keeps_border" predates border detection, which must then run on opening.
    no_border = np.empty((0, stored.shape[2])) if "keeps_border" in attributes else None
    keeps_border = attributes.get("keeps_border", False)
    return RawCube(
        stored,
        select_keys(variables, *coord_names),
        deserialize_fields(BandMetadata, CUBE_BANDS, select_keys(arrays, *CUBE_BANDS)),
        tuple(arrays["fills"].tolist()),
        arrays.get("keep"),
        dict(attributes["class_names"]),
        tuple(arrays["valid_range"].tolist()) if "valid_range" in arrays else UNBOUNDED_RANGE,
        np.asarray(arrays["border"]) if "border" in arrays else no_border,
        keeps_border,
        rejects_fill=not keeps_border and can_hold_fill(stored.dtype),
    )
