"""Reading and writing of bags stores.

If ``X`` holds the cubes' own integers, its values are ``X * scale + offset``. If no-data was found while
saving, ``finite`` has a bit for each finite value, ``gaps`` the (start, stop) runs of rows to skip, and
``kept`` the codes that still have rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from milmd_dask.data.rows import PackedRows, drop_row_ranges, mask_bands, renumber_codes
from milmd_dask.io.files.lazy import choose_pixel_chunks
from milmd_dask.io.geo.grid import SceneInfo
from milmd_dask.io.store.schema import BAG_ARRAYS, BAGS_DIMENSIONS, SCENE_INFO
from milmd_dask.io.store.serialization import serialize_fields
from milmd_dask.io.store.stores import read_store, write_store
from milmd_dask.types import PathLike

_INSTANCE_ARRAYS = ("X", "codes", "positions", "finite")


def write_bags(
    fields: Mapping[str, Any],
    path: PathLike,
    overwrite: bool,
    inputs: Sequence[PathLike],
    packed: PackedRows | None = None,
    finalize: Callable[[Any], Mapping[str, Any]] | None = None,
) -> None:
    """Write the ``fields`` of bags. ``finalize`` computes the remaining arrays from those just written."""
    arrays = {**fields, "wavelength": fields["wavelengths"]}
    if packed is not None:
        arrays |= {"X": packed.stored, "scale": packed.scale, "offset": packed.offset}
    attrs = {"scenes": [serialize_fields(scene, SCENE_INFO) for scene in fields["scenes"]]}
    dataset = xr.Dataset(_to_variables(arrays), attrs=attrs)
    chunk_rows = choose_pixel_chunks(fields["X"].shape, fields["X"].dtype)[0]
    for name in dataset.keys() & _INSTANCE_ARRAYS:
        dataset[name].encoding["milmd_chunks"] = (chunk_rows, *dataset[name].shape[1:])
    derive = None if finalize is None else lambda read: _to_variables(finalize(read))
    write_store(dataset, path, "bags", overwrite=overwrite, inputs=inputs, derive_variables=derive)


def _to_variables(arrays: Mapping[str, Any]) -> dict[str, Any]:
    names = (name for name in BAGS_DIMENSIONS if arrays.get(name) is not None)
    return {name: xr.Variable(BAGS_DIMENSIONS[name], arrays[name]) for name in names}


def read_bag_fields(path: PathLike) -> dict[str, Any]:
    """Return the attributes of the bags stored at ``path``. Per-instance arrays are lazy."""
    dataset = read_store(path, "bags", lazy=_INSTANCE_ARRAYS)
    arrays: dict[str, Any] = {
        name: dataset[name].data if name in dataset else None for name in BAGS_DIMENSIONS
    }
    X, codes, positions = (arrays[name] for name in ("X", "codes", "positions"))
    scenes = tuple(map(SceneInfo.from_json, dataset.attrs.get("scenes", ())))
    if (gaps := arrays["gaps"]) is not None:
        X, codes, positions = (drop_row_ranges(gaps, rows) for rows in (X, codes, positions))
        codes = renumber_codes(codes, arrays["kept"])
    if arrays["scale"] is not None:
        X = PackedRows(X, np.where(arrays["good_bands"], arrays["scale"], np.nan), arrays["offset"]).unpack()
    elif gaps is not None and len(scenes) > 1:  # a band may be bad in only some scenes
        X = mask_bands(X, ~arrays["good_bands"])
    return {name: arrays[name] for name in (*BAG_ARRAYS, "good_bands", "scene_sample")} | {
        "X": X,
        "codes": codes,
        "positions": positions,
        "wavelengths": arrays["wavelength"],
        "columns": None if arrays["columns"] is None else arrays["columns"].astype(object),
        "scenes": scenes,
    }
