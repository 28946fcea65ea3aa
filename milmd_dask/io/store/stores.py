"""Datasets as Zarr stores that are versioned, checksummed and resumable. The manifest is written last."""

import json
import math
import uuid
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from dask.tokenize import tokenize

from milmd_dask import __version__
from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.files.lazy import choose_pixel_chunks, list_array_sources
from milmd_dask.io.files.paths import compute_source_fingerprint, resolve_input_path
from milmd_dask.io.store.arrays import (
    ZarrArray,
    create_store_array,
    open_store_array,
    read_window,
    wrap_zarr_array_at,
)
from milmd_dask.io.store.chunk_writes import ScoreCounter, write_arrays
from milmd_dask.io.store.integrity import read_nodes, verify_staged_store
from milmd_dask.io.store.manifest import (
    STORE_ATTRIBUTE,
    ZARR_METADATA_FILE,
    StoreKind,
    list_file_sizes,
    read_node_attributes,
    write_group_metadata,
)
from milmd_dask.io.store.schema import FORMAT_VERSION, STORE_ID_ATTRIBUTE
from milmd_dask.io.store.transaction import StagedOutput, compute_fingerprint, open_output
from milmd_dask.parallel.blocks import BLOCK_BYTES
from milmd_dask.parallel.task_names import is_content_addressed
from milmd_dask.parallel.windows import merge_chunks
from milmd_dask.types import PathLike

if TYPE_CHECKING:
    import xarray as xr

# Returns additional variables. Its argument opens one of the arrays that were just written, by name.
type VariableFactory = Callable[[Callable[[str], da.Array]], Mapping[str, xr.Variable[Any, Any]]]
type StoredVariable = tuple[tuple[str, ...], Any, dict[str, Any]]  # dimensions, values and attributes

_MIN_SHARD_COUNT = 1024  # a smaller store has a file for each chunk
_MAX_SHARD_BYTES = 4 * BLOCK_BYTES  # over all arrays; a task holds a few copies


def write_store(
    dataset: xr.Dataset,
    path: PathLike,
    kind: StoreKind,
    *,
    overwrite: bool,
    inputs: Iterable[PathLike] = (),
    derive_variables: VariableFactory | None = None,
    counter: ScoreCounter | None = None,
) -> None:
    """Write ``dataset``. An interrupted write of Dask arrays resumes if their sources are unchanged.

    A variable is stored in its Dask chunks, unless its encoding has ``milmd_chunks``. The manifest gets the
    sum of ``counter`` over all chunks of the array ``score``.
    """
    inputs = [*inputs, *list_array_sources(_list_lazy_arrays(dataset))]
    with open_output(path, kind, fingerprint_dataset(dataset), overwrite=overwrite, inputs=inputs) as output:
        stage_store(output, dataset, kind, derive_variables, counter)


def _is_resumable(dataset: xr.Dataset) -> bool:
    """Return whether ``dataset`` has Dask arrays, and all of them are content-addressed."""
    arrays = _list_lazy_arrays(dataset)
    return bool(arrays) and all(map(is_content_addressed, arrays))


def fingerprint_dataset(dataset: xr.Dataset) -> str | None:
    """Return the fingerprint under which a write of ``dataset`` resumes, or None if it cannot."""
    if not _is_resumable(dataset):
        return None
    variables = {
        name: (variable.dims, variable.data, to_strict_json(variable.attrs))
        for name, variable in dataset.variables.items()
    }
    return compute_fingerprint((variables, to_strict_json(dataset.attrs)))


def to_strict_json(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Return ``attributes`` in JSON types. Raise ``InputError`` for NaN and other invalid values."""
    try:
        text = json.dumps(dict(attributes), allow_nan=False, default=lambda value: value.tolist())
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"The attributes {sorted(attributes)} cannot be stored as JSON: {error}") from error
    return dict(json.loads(text))


def _list_lazy_arrays(dataset: xr.Dataset) -> list[da.Array]:
    return [variable.data for variable in dataset.variables.values() if variable.chunks is not None]


def stage_store(
    output: StagedOutput,
    dataset: xr.Dataset,
    kind: StoreKind,
    derive_variables: VariableFactory | None = None,
    counter: ScoreCounter | None = None,
) -> None:
    """Write ``dataset`` into the directory of an open output, verify it, and add its manifest."""
    directory = output.directory
    if invalid := [name for name in map(str, dataset.variables) if "/" in name or not name.strip(".")]:
        raise InputError(f'A store cannot hold an array named {invalid[0]!r}. Choose a name without "/".')
    attributes = to_strict_json(dataset.attrs)
    if coordinates := sorted(str(name) for name in dataset.coords if name not in dataset.dims):
        attributes["coordinates"] = " ".join(coordinates)
    store_id = tokenize(directory) if _is_resumable(dataset) else uuid.uuid4().hex
    lazy_variables = {}
    counts = []
    for name, variable in dataset.variables.items():
        if variable.chunks is not None and variable.size:
            lazy_variables[f"{directory}/{name}"] = variable
            continue
        _write_in_memory(f"{directory}/{name}", variable, store_id)
        if counter and name == "score":
            counts = counter(variable.to_numpy())
    if lazy_variables:
        counts += _write_lazy(lazy_variables, kind, store_id, counter)

    def open_written_array(name: str) -> da.Array:
        array = open_store_array(f"{directory}/{name}")
        return wrap_zarr_array_at(f"{directory}/{name}", array, array.chunks, None)

    derived = derive_variables(open_written_array) if derive_variables else {}
    for name, variable in derived.items():
        _write_in_memory(f"{directory}/{name}", variable, store_id)
    _write_manifest(output, kind, sorted({*map(str, dataset.variables), *derived}), attributes, counts)


def _write_in_memory(location: str, variable: xr.Variable[Any, Any], store_id: str) -> None:
    options = _build_array_options(variable, store_id)
    create_store_array(location, variable.shape, variable.dtype, **options)[...] = variable.to_numpy()


def _write_lazy(
    variables: Mapping[str, xr.Variable[Any, Any]],
    kind: StoreKind,
    store_id: str,
    counter: ScoreCounter | None,
) -> list[int]:
    """Write each of ``variables`` to the location that is its key, and return the sum of ``counter``."""
    arrays = [
        variable.data.rechunk(_choose_chunks(variable), method="tasks") for variable in variables.values()
    ]
    if kind in ("cube", "map"):  # one task writes each shard
        arrays = merge_chunks(arrays, _MIN_SHARD_COUNT, _MAX_SHARD_BYTES)
    targets = {}
    for (location, variable), array in zip(variables.items(), arrays, strict=True):
        if STORE_ID_ATTRIBUTE not in read_node_attributes(location):  # else an earlier run created the array
            options = _build_array_options(variable, store_id)
            axes = zip(array.chunksize, options["chunks"], strict=True)
            if (shards := tuple(math.ceil(size / step) * step for size, step in axes)) != options["chunks"]:
                options["shards"] = shards
            create_store_array(location, variable.shape, variable.dtype, **options)
        targets[ZarrArray(location, variable.shape, variable.dtype, store_id)] = array
    return write_arrays(targets, counter, kind)


def _write_manifest(
    output: StagedOutput,
    kind: StoreKind,
    array_names: list[str],
    attributes: dict[str, Any],
    counts: list[int],
) -> None:
    """Verify the arrays and write the group's metadata, without which no reader accepts the store."""
    directory = output.directory
    sizes = list_file_sizes(directory)
    sizes.pop(ZARR_METADATA_FILE, None)  # of an earlier run
    nodes = read_nodes(directory, sizes)
    manifest = {
        "kind": kind,
        "format": FORMAT_VERSION,
        "written_by": __version__,
        "complete": True,
        "arrays": array_names,
        "parts": sorted({name.partition("/")[0] for name in sizes if "/" in name} - {*array_names}),
        **verify_staged_store(directory, sizes, {**nodes, "": {"attributes": attributes}}),
        **output.manifest,
        **({"counts": counts} if counts else {}),
    }
    arrays = {name: nodes[name] for name in array_names}
    write_group_metadata(
        directory,
        attributes=attributes | {STORE_ATTRIBUTE: manifest},
        consolidated_metadata={"kind": "inline", "must_understand": False, "metadata": arrays},  # for xarray
    )


def _choose_chunks(variable: xr.Variable[Any, Any]) -> tuple[int, ...]:
    if "milmd_chunks" in variable.encoding:
        return tuple(variable.encoding["milmd_chunks"])
    if variable.chunks is not None:
        chunks = tuple(max(1, *sizes) for sizes in variable.chunks)
        if math.prod(chunks) * variable.dtype.itemsize <= 8 * BLOCK_BYTES:
            return chunks
    dtype = np.dtype("U16") if variable.dtype.hasobject else variable.dtype  # an estimated string length
    return choose_pixel_chunks((*variable.shape, 1), dtype)[:-1] if variable.size else (1,) * variable.ndim


def _build_array_options(variable: xr.Variable[Any, Any], store_id: str) -> dict[str, Any]:
    return {
        "chunks": _choose_chunks(variable),
        "dimension_names": list(map(str, variable.dims)),
        "attributes": {**to_strict_json(variable.attrs), STORE_ID_ATTRIBUTE: store_id},
    }


def read_store(path: PathLike, kind: StoreKind, lazy: Iterable[str] | None = None) -> xr.Dataset:
    """Open a store. The arrays named in ``lazy`` are Dask arrays; by default, all with two or more axes."""
    import xarray as xr

    location = resolve_input_path(path)
    variables, attributes = read_store_variables(location, kind, lazy)
    coordinates = str(attributes.pop("coordinates", "")).split()
    dataset = xr.Dataset(variables, attrs=attributes).set_coords(coordinates)
    dataset.encoding["source"] = location
    return dataset


def read_store_variables(
    location: str, kind: StoreKind, lazy: Iterable[str] | None = None
) -> tuple[dict[str, StoredVariable], dict[str, Any]]:
    """Return the variables and the attributes of ``read_store``, without importing xarray."""
    attributes = read_node_attributes(location)
    manifest = attributes.pop(STORE_ATTRIBUTE, None)
    if not isinstance(manifest, dict) or not manifest.get("complete"):
        raise StoreError(f"{location} is not a complete milmd {kind} store.")
    if manifest["kind"] != kind:
        raise StoreError(f"{location} holds a {manifest['kind']} store, but a {kind} store is needed here.")
    if manifest["format"] > FORMAT_VERSION:
        raise StoreError(
            f"{location} was written by milmd_dask {manifest['written_by']}. Upgrade to read it."
        )
    token = compute_source_fingerprint(location) if lazy is None or lazy else None
    variables = {}
    for name in manifest["arrays"]:
        path = f"{location}/{name}"
        try:
            array = open_store_array(path)
            array_attributes = deepcopy(array.attrs.asdict())  # the array is cached
            del array_attributes[STORE_ID_ATTRIBUTE]
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise StoreError(f"{location} is damaged: its array {name!r} cannot be opened.") from error
        data: Any
        if array.ndim > 1 if lazy is None else name in lazy:
            data = wrap_zarr_array_at(path, array, array.chunks, token)
        else:
            data = read_window(path, array, ())
            data = np.array(data.tolist(), str) if data.dtype.kind == "T" else data
        variables[name] = (
            tuple(getattr(array.metadata, "dimension_names", None) or ()),
            data,
            array_attributes,
        )
    return variables, attributes
