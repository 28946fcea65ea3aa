"""Dask arrays whose tasks open their source file, and fail if it has changed. The graph holds no pixels."""

import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol, Self

import dask.array as da
import numpy as np
from dask.array.api import normalize_chunks
from dask.tokenize import tokenize

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.files.paths import FileInfo, get_entry_version, get_file_info, is_remote, list_source_files
from milmd_dask.parallel.blocks import BLOCK_BYTES, Window
from milmd_dask.parallel.dask_internals import from_windows
from milmd_dask.parallel.task_names import CONTENT_KEY_PREFIX, make_unique_name
from milmd_dask.types import Values

_ACCESS_FIELDS = ("nlink", "mode", "uid", "gid")  # changing these updates the ctime, but not the content
_SAMPLED_PAGE_COUNT = 16
_PAGE_BYTES = 2**14
_MAX_AXIS_LENGTH = 2**25  # coordinates and chunk sizes take memory in proportion to it

# The source of each graph layer that reads a file. Unlike xarray's encoding, a layer survives arithmetic.
_locations_by_layer: dict[str, list[str]] = {}


class ArraySource(Protocol):
    """A small, picklable reference to an array in a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, window: Window, /) -> Values: ...


@dataclass(frozen=True)
class FileSnapshot:
    """The state of a file when it was opened on ``host``."""

    path: str
    entry: FileInfo  # empty if the file did not exist
    page_digest: bytes  # of evenly spaced pages of a local file
    host: str

    @classmethod
    def from_path(cls, path: str) -> Self:
        entry = get_file_info(path)
        page_digest = b"" if is_remote(path) or not entry else _digest_pages(path)
        return cls(path, entry, page_digest, socket.gethostname())

    @property
    def version(self) -> str | None:
        """The file's version, or None if the storage reports none."""
        return get_entry_version(self.entry)

    def is_current(self) -> bool:
        """Return whether the file's content is unchanged.

        A rewrite that restores the size and mtime shows only in the ctime (fsspec's "created"). A new ctime
        is accepted if a new link, mode or owner, or another host's copy, explains it and the pages match.
        """
        entry = get_file_info(self.path)
        if get_entry_version(entry) == self.version:
            return True
        if get_entry_version(entry | {"created": self.entry.get("created")}) != self.version:
            return False
        has_access_changed = any(entry.get(key) != self.entry.get(key) for key in _ACCESS_FIELDS)
        is_same_inode = entry.get("ino") == self.entry.get("ino")
        is_explained = (is_same_inode and has_access_changed) or socket.gethostname() != self.host
        return is_explained and not is_remote(self.path) and _digest_pages(self.path) == self.page_digest


def _digest_pages(path: str) -> bytes:
    digest = sha256()
    size = Path(path).stat().st_size
    with Path(path).open("rb", buffering=0) as file:
        for start in range(0, size, max(_PAGE_BYTES, size // _SAMPLED_PAGE_COUNT)):
            file.seek(start)
            digest.update(file.read(_PAGE_BYTES))
    return digest.digest()


def make_lazy_array(source: ArraySource, chunks: Any, token: str | None) -> da.Array:
    """Return a Dask array over ``source``. ``token`` identifies the content; None prevents any reuse.

    If ``source`` has a ``location``, a read fails once that file changes, so no result mixes two versions.
    """
    read_window: Callable[[Window], Values] = source.__getitem__
    if (location := getattr(source, "location", None)) is not None:
        snapshots = _take_snapshots(location)
        if snapshots and all(snapshot.version for snapshot in snapshots):
            read_window = partial(_read_unchanged, source, location, snapshots)
        else:
            token = None
    name = f"{CONTENT_KEY_PREFIX}read-{tokenize(token, chunks)}" if token else make_unique_name("read")
    if location is not None:
        _locations_by_layer[name] = [location]
    return from_windows(read_window, name, normalize_chunks(chunks, source.shape), source.dtype)


def list_array_sources(arrays: Iterable[object]) -> list[str]:
    """Return the files and stores that the Dask arrays among ``arrays`` read."""
    layers = {name for array in arrays if isinstance(array, da.Array) for name in array.dask.layers}
    return sorted({location for name in layers for location in _locations_by_layer.get(name, ())})


def inherit_sources(name: str, array: da.Array) -> None:
    """Record that the graph layer ``name`` holds values from the sources of ``array``."""
    _locations_by_layer[name] = list_array_sources([array])


def make_source_changed_error(location: str) -> StoreError:
    """Return the error for a source that changed after it was opened."""
    return StoreError(f"{location} was changed or replaced after it was opened. Open it again.")


def make_unshared_error(location: str) -> StoreError:
    """Return the error for a path that a task does not find."""
    return StoreError(
        f"{location} was not found from {socket.gethostname()}. It was removed, "
        "or this worker does not share that file system with the client."
    )


def _take_snapshots(location: str) -> list[FileSnapshot]:
    """Return snapshots of the files that a source reads; for a Zarr array, of its metadata."""
    is_directory = get_file_info(location).get("type") == "directory"
    paths = [f"{location}/zarr.json", f"{location}/.zarray"] if is_directory else list_source_files(location)
    return [snapshot for snapshot in map(FileSnapshot.from_path, paths) if snapshot.entry]


def _read_unchanged(
    source: ArraySource, location: str, snapshots: list[FileSnapshot], window: Window
) -> Values:
    block = source[window]
    if not all(snapshot.is_current() for snapshot in snapshots):
        raise make_source_changed_error(location)
    return block


def choose_pixel_chunks(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    storage_chunks: tuple[float, ...] | None = None,
    last_axis_chunk: Any = -1,
) -> tuple[int, ...]:
    """Return a chunk shape of about ``BLOCK_BYTES``, aligned with ``storage_chunks`` where possible.

    A chunk holds whole spectra, unless ``last_axis_chunk`` is "auto".
    """
    if len(shape) == 3 and max(shape) > _MAX_AXIS_LENGTH:
        raise InputError(
            f"The image declares the shape {shape}, and the limit is {_MAX_AXIS_LENGTH:,} on each axis. "
            "Correct its header, or split it into several scenes."
        )
    if len(shape) == 3 and last_axis_chunk == -1 and all(shape):
        # Prefer wide chunks: bags take pixels in row-major order, so they hold a whole row of chunks at once.
        height, width = storage_chunks[:2] if storage_chunks else (1, 1)
        chunks_per_block = max(1, BLOCK_BYTES // (height * width * shape[2] * dtype.itemsize))
        storage_chunks = height, min(shape[1], width * chunks_per_block), shape[2]
    requested = (*("auto",) * (len(shape) - 1), last_axis_chunk)
    chunks = normalize_chunks(
        requested, shape, limit=BLOCK_BYTES, dtype=dtype, previous_chunks=storage_chunks
    )
    return tuple(max(1, sizes[0]) for sizes in chunks)
