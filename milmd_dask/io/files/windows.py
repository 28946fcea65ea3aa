"""Windowed reads of arrays in local and remote files of other programs' formats."""

import io
import math
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from milmd_dask.errors import InputError, MilmdError, StoreError, redact_urls
from milmd_dask.io.files.lazy import ArraySource, choose_pixel_chunks, make_lazy_array
from milmd_dask.io.files.paths import get_filesystem, is_remote
from milmd_dask.io.files.urls import attach_secrets
from milmd_dask.parallel.blocks import BLOCK_BYTES, Window
from milmd_dask.types import Values

# Reads one window of several named arrays, opening their file once.
type ReadWindows = Callable[[str, Sequence[str], Window], list[Values]]

_MIN_FETCH_BYTES = 2**14  # parsers read headers and indexes a few bytes at a time
_MAX_GAP_BYTES = 64  # ranges this close share a request, as the tiles of a cloud-optimised GeoTIFF do
_get_start = itemgetter(0)


class RemoteFile(io.RawIOBase):
    """A seekable binary file at a URL, which caches the fetched byte ranges until it is closed.

    fsspec either reads tens of megabytes ahead or sends one request for each read. Here the caller declares
    the ranges that it will read with ``prefetch``.
    """

    def __init__(self, location: str) -> None:
        # (start, bytes) in ascending order. Set first, because a file that fails to open is closed too.
        self._segments: list[tuple[int, bytes]] = []
        self._location = location
        self._filesystem = get_filesystem(location)
        self._size: int = self._filesystem.size(location)
        self._position = 0

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch the (start, length) ranges concurrently."""
        spans: list[list[int]] = []
        for start, length in sorted(ranges):
            if spans and start <= spans[-1][1] + _MAX_GAP_BYTES:
                spans[-1][1] = max(spans[-1][1], start + length)
            else:
                spans.append([start, start + length])
        spans = [[start, min(end, self._size)] for start, end in spans]
        spans = [[start, end] for start, end in spans if len(self._get_cached(start)) < end - start]
        if not spans:
            return
        starts, ends = map(list, zip(*spans, strict=True))
        responses = self._filesystem.cat_ranges([self._location] * len(spans), starts, ends)
        for start, response in zip(starts, responses, strict=True):
            # A server without range support returns the whole file.
            insort(self._segments, (0 if len(response) == self._size else start, response), key=_get_start)

    def _get_cached(self, position: int) -> memoryview:
        """Return the cached bytes from ``position`` on. A short segment may lie within an earlier one."""
        index = bisect_right(self._segments, position, key=_get_start)
        candidates = self._segments[max(0, index - 4) : index]
        views = (memoryview(content)[position - start :] for start, content in candidates)
        return max(views, key=len, default=memoryview(b""))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        byte_count = max(0, min(len(target), self._size - self._position))
        offset = 0
        while offset < byte_count:
            if not self._get_cached(self._position):
                self.prefetch([(self._position, max(_MIN_FETCH_BYTES, byte_count - offset))])
            if not (cached := self._get_cached(self._position)[: byte_count - offset]):
                break  # the file was truncated
            target[offset : offset + len(cached)] = cached
            offset += len(cached)
            self._position += len(cached)
        return offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._segments.clear()
        super().close()


def open_ranges(location: str, ranges: Iterable[tuple[int, int]] = ()) -> Any:
    """Open a binary file, and prefetch the (start, length) ranges if it is remote."""
    if not is_remote(location):
        return Path(location).open("rb")
    file = RemoteFile(location)
    file.prefetch(ranges)
    return file


@contextmanager
def translate_read_errors(location: str) -> Iterator[None]:
    """Convert any exception of a parser to a one-line ``StoreError`` that names the file."""
    try:
        yield
    except MilmdError, MemoryError, Warning:
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".") or type(error).__name__
        raise StoreError(
            f"{location} cannot be read: {cause}. Check that it is complete and accessible to every worker."
        ) from (error if redact_urls(cause) == cause else None)  # GDAL quotes the URLs inside a VRT


def make_lazy_file_array(
    location: str, source: ArraySource, chunks: tuple[int, ...], token: str | None, array_key: object = ""
) -> da.Array:
    """Return a Dask array in native byte order. ``token`` identifies the file, ``array_key`` its array."""
    if source.dtype.kind not in "biuf":
        raise InputError(f"{location} holds {source.dtype.name} values, but real numbers are needed.")
    if not all(source.shape):
        raise InputError(f"{location} holds an empty array, of shape {source.shape}.")
    array = _NativeOrderArray(attach_secrets(location), source, source.shape, source.dtype.newbyteorder("="))
    return make_lazy_array(array, chunks, token and f"{token}{array_key}")


def choose_read_chunks(
    shape: tuple[int, ...], dtype: np.dtype[Any], tile: tuple[int, int]
) -> tuple[int, ...]:
    """Return the chunk shape for a (y, x, band) cube whose file is stored in tiles of shape ``tile``."""
    height, width = map(min, tile, shape[:2], strict=True)
    if BLOCK_BYTES < height * width * shape[2] * dtype.itemsize <= 4 * BLOCK_BYTES:
        return height, width, shape[2]  # each chunk of a split tile would decompress the whole tile
    return choose_pixel_chunks(shape, dtype, (height, width, shape[2]))


@dataclass(frozen=True)
class _NativeOrderArray:
    location: str
    source: ArraySource
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, window: Window) -> Values:
        with translate_read_errors(self.location):
            return np.asarray(self.source[window]).astype(self.dtype, casting="same_kind", copy=False)


@dataclass(frozen=True)
class NamedArray:
    """The array ``name`` in a file that holds several."""

    read_windows: ReadWindows
    location: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, window: Window) -> Values:
        return self.read_windows(self.location, [self.name], window)[0]


@dataclass(frozen=True)
class TransposedArray:
    """``source`` with its axes reversed, which reads a column-major array."""

    source: ArraySource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[::-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    def __getitem__(self, window: Window) -> Values:
        return self.source[window[::-1]].T


@dataclass(frozen=True)
class FlatArray:
    """A row-major array that starts at byte ``offset`` of a binary file.

    It is not memory-mapped: mapped pages count as resident memory, and an I/O error would kill the process.
    """

    location: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    padding: tuple[tuple[int, int], ...] = ()  # bytes before and after each item of the leading axes

    def __post_init__(self) -> None:
        if (size := get_filesystem(self.location).size(self.location)) < self.end_offset:
            raise InputError(
                f"{self.location} has {size:,} bytes, but its header describes {self.end_offset:,}. "
                "Copy the file again, or correct the header."
            )

    @property
    def strides(self) -> list[int]:
        """The step of each axis in bytes, including padding."""
        strides = []
        item_bytes = self.dtype.itemsize
        for axis in reversed(range(len(self.shape))):
            strides.append(item_bytes + (sum(self.padding[axis]) if axis < len(self.padding) else 0))
            item_bytes = strides[-1] * self.shape[axis]
        return strides[::-1]

    @property
    def end_offset(self) -> int:
        """The byte offset after the array."""
        return self.offset + (self.shape[0] * self.strides[0] if self.shape else self.dtype.itemsize)

    def __getitem__(self, window: Window) -> Values:
        ranges = [range(*part.indices(length)) for part, length in zip(window, self.shape, strict=True)]
        block = np.empty([len(indices) for indices in ranges], self.dtype)
        # The values are contiguous from the last sliced axis on, provided that no padding lies within.
        sliced_axes = [axis for axis, indices in enumerate(ranges) if len(indices) < self.shape[axis]]
        run_axis = max([0, *sliced_axes, *(axis + 1 for axis, pad in enumerate(self.padding) if any(pad))])
        run_indices = np.ix_(*ranges[:run_axis], *(indices[:1] for indices in ranges[run_axis:]))
        origin = self.offset + sum(before for before, _ in self.padding)
        starts = np.ravel(origin + sum(map(np.multiply, run_indices, self.strides, strict=True))).tolist()
        runs = block.reshape(math.prod(block.shape[:run_axis]), -1).view(np.uint8)
        with open_ranges(self.location, ((start, runs.shape[1]) for start in starts)) as file:
            for start, run in zip(starts, runs, strict=True):
                file.seek(start)
                if file.readinto(run) != len(run):
                    raise EOFError("it was truncated after it was opened")
        return block
