"""Zarr arrays that tasks open by location. In a milmd store, a missing or corrupt chunk is an error.

A part is a Zarr group of a few arrays that one task writes into a store. It needs no lock, because its name
is a digest of its content, and writing it twice gives the same bytes.
"""

import asyncio
import json
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.errors import ChunkNotFoundError
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore

from milmd_dask.errors import StoreError
from milmd_dask.io.files.lazy import (
    choose_pixel_chunks,
    make_lazy_array,
    make_source_changed_error,
    make_unshared_error,
)
from milmd_dask.io.files.paths import (
    compute_source_fingerprint,
    get_filesystem,
    get_modification_time,
    is_remote,
    resolve_path,
)
from milmd_dask.io.files.remote import ZARR_METADATA_FILES
from milmd_dask.io.files.urls import attach_secrets
from milmd_dask.io.store.manifest import read_node_attributes, write_group_metadata
from milmd_dask.io.store.schema import STORE_ID_ATTRIBUTE
from milmd_dask.parallel.blocks import BLOCK_BYTES, Window
from milmd_dask.types import Values

CODECS = (BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"), Crc32cCodec())
_PART_STORE_ID = "part"


class _ModificationCheckingStore(WrapperStore[Store]):
    """Rejects chunks newer than ``modification_time``, because other programs' stores have no store id."""

    def __init__(self, store: Store, location: str, modification_time: float) -> None:
        super().__init__(store)
        self.location = location
        self.modification_time = modification_time

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        value = await super().get(key, prototype, byte_range)
        chunk_time = await asyncio.to_thread(_get_chunk_time, f"{self.location}/{key}", value is None)
        if chunk_time > self.modification_time:
            raise make_source_changed_error(self.location)
        return value


def _get_chunk_time(path: str, is_absent: bool) -> float:
    if not is_absent:
        return get_modification_time(path)
    if is_remote(path):
        return 0
    # Zarr deletes a chunk that becomes all fill, which shows only in the mtime of its directory.
    return next(parent for parent in Path(path).parents if parent.exists()).stat().st_mtime


class _RemoteStore(FsspecStore):
    """Needs no permission to list, without which storage reports an absent key as forbidden.

    Zarr probes for the metadata of each format. A forbidden chunk stays an error: it must not read as fill.
    """

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        try:
            return await super().get(key, prototype, byte_range)
        except PermissionError:
            if posixpath.basename(key) in (*ZARR_METADATA_FILES, ".zattrs", ".zmetadata"):
                return None
            raise


def open_zarr_store(location: str, read_only: bool = True) -> Store:
    """Return the Zarr store at a path or URL."""
    if is_remote(location):
        # FsspecStore.from_url would open a session for each thread, and never close it.
        filesystem = AsyncFileSystemWrapper(get_filesystem(location), asynchronous=True)
        return _RemoteStore(filesystem, read_only=read_only, path=location)
    return LocalStore(location, read_only=read_only)


@dataclass(frozen=True)
class ZarrArray:
    """A picklable reference to the Zarr array at ``location``. Only milmd stores have a ``store_id``."""

    location: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    store_id: str | None
    modification_time: float = field(init=False, default=0.0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "location", attach_secrets(self.location))
        if self.store_id is None:
            object.__setattr__(self, "modification_time", get_modification_time(self.location))

    def __getitem__(self, window: Window) -> Values:
        return read_window(self.location, self._open(read_only=True), window)

    def write(self, window: Window, block: Values) -> None:
        """Write one whole chunk or shard. The operation is idempotent."""
        array = self._open(read_only=False)
        try:
            array[window] = block
        except ValueError:
            if not array.shards:
                raise
            # Zarr reads a shard at the array's edge before it writes it, and the old one may be corrupt.
            index = (str(part.start // size) for part, size in zip(window, array.shards, strict=True))
            get_filesystem(self.location).rm_file(posixpath.join(self.location, "c", *index))
            array[window] = block

    def _open(self, read_only: bool) -> zarr.Array[Any]:
        try:
            if self.store_id is None:
                store = open_zarr_store(self.location, read_only)
                if self.modification_time:
                    store = _ModificationCheckingStore(store, self.location, self.modification_time)
                return zarr.open_array(store, mode="r")
            array = open_store_array(self.location, read_only)
        except FileNotFoundError as error:
            raise make_unshared_error(self.location) from error
        if array.attrs.get(STORE_ID_ATTRIBUTE) != self.store_id:
            raise make_source_changed_error(self.location)
        return array


def read_window(location: str, array: zarr.Array[Any], window: Window) -> Values:
    """Return ``array[window]``. Raise ``StoreError`` that names ``location`` if a chunk is unreadable."""
    try:
        return np.asarray(array[window])
    except ChunkNotFoundError as error:  # Zarr's message advises reading the chunk as fill
        chunk = str(error).splitlines()[-1].strip()
        raise StoreError(f"{location} is damaged: {chunk} is missing.") from error
    except (ValueError, RuntimeError) as error:
        raise StoreError(f"{location} is damaged: {error}") from error


def open_store_array(location: str, read_only: bool = True) -> zarr.Array[Any]:
    """Open an array of a milmd store."""
    return _open_cached(location, read_only, get_filesystem(location).cat_file(f"{location}/zarr.json"))


@lru_cache(maxsize=64)
def _open_cached(location: str, read_only: bool, metadata: bytes) -> zarr.Array[Any]:
    """Parse each version of an array's metadata once: that costs as much as reading a small chunk."""
    array = zarr.Array.from_dict(StorePath(open_zarr_store(location, read_only)), json.loads(metadata))
    # Every chunk is written, so a missing one is corruption. Other programs' stores may be sparse.
    return array.with_config({"write_empty_chunks": True, "read_missing_chunks": False})


def wrap_zarr_array(array: zarr.Array[Any], chunks: Any = None) -> da.Array:
    """Return a Dask array over ``array``. The default chunks span the last axis."""
    chunks = chunks or choose_pixel_chunks(array.shape, array.dtype, array.chunks)
    if not isinstance(array.store, LocalStore):
        return make_lazy_array(array, chunks, None)  # type: ignore[arg-type]
    location = resolve_path(array.store.root / array.path)
    return wrap_zarr_array_at(location, array, chunks, compute_source_fingerprint(location))


def wrap_zarr_array_at(location: str, array: zarr.Array[Any], chunks: Any, token: str | None) -> da.Array:
    """Return a Dask array over ``array``, whose tasks open it from ``location``."""
    store_id = array.attrs.get(STORE_ID_ATTRIBUTE)
    source = ZarrArray(location, array.shape, array.dtype, None if store_id is None else str(store_id))
    return make_lazy_array(source, chunks, token and f"{location}-{token}")


def create_store_array(
    location: str, shape: tuple[int, ...], dtype: np.dtype[Any], **options: Any
) -> zarr.Array[Any]:
    """Create an array with checksums, in place of whatever is at ``location``. ``options`` are Zarr's."""
    return zarr.create_array(
        open_zarr_store(location, read_only=False),
        shape=shape,
        # Fixed-width strings truncate, and have no stable Zarr data type.
        dtype=str if dtype.kind in "OUT" else dtype.newbyteorder("="),
        compressors=CODECS,
        fill_value=np.nan if dtype.kind == "f" else None,
        overwrite=True,
        config={"write_empty_chunks": True},
        **options,
    )


def write_array(location: str, values: Values, chunk_bytes: int = BLOCK_BYTES) -> ZarrArray:
    """Write an array with checksums, in chunks of whole rows."""
    row_count = int(np.clip(chunk_bytes // max(1, values[:1].nbytes), 1, max(1, len(values))))
    chunks = (row_count, *values.shape[1:])
    attributes = {STORE_ID_ATTRIBUTE: _PART_STORE_ID}
    array = create_store_array(location, values.shape, values.dtype, chunks=chunks, attributes=attributes)
    array[...] = values
    return ZarrArray(location, values.shape, values.dtype, _PART_STORE_ID)


def write_part(location: str, arrays: Mapping[str, Values]) -> None:
    """Write ``arrays``, and then the group metadata, which marks the part as complete."""
    for name, values in arrays.items():
        write_array(f"{location}/{name}", values)
    layout = {name: [values.shape, values.dtype.str] for name, values in arrays.items()}
    write_group_metadata(location, attributes=layout)


def read_part(location: str) -> dict[str, Values]:
    """Return the arrays of a part. Raise ``StoreError`` if it is absent or incomplete."""
    if not (layout := read_node_attributes(location)):
        raise StoreError(
            f"{location} is missing. Its store was replaced after it was opened, or is damaged, "
            "or this worker does not share that file system with the client."
        )
    arrays = {}
    for name, (shape, dtype) in layout.items():
        values = ZarrArray(f"{location}/{name}", tuple(shape), np.dtype(dtype), _PART_STORE_ID)[()]
        arrays[name] = np.array(values.tolist(), dtype) if values.dtype.kind == "T" else values
    return arrays
