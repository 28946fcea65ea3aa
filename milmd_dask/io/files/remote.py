"""The fsspec file system of every remote location, which delegates to the backend of its protocol.

It takes and returns whole locations, keeps secrets out of errors, and lists only when it is asked to.
"""

import atexit
import posixpath
import re
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache
from typing import Any

import fsspec
from fsspec.spec import AbstractBufferedFile

from milmd_dask.errors import MilmdError, MissingExtraError, StoreError, import_optional, redact_urls
from milmd_dask.io.files.urls import (
    CACHE_PROTOCOLS,
    HTTP_SCHEMES,
    Link,
    Url,
    attach_secrets,
    get_base_url,
    split_chain,
)

ZARR_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_PRESERVED_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, ConnectionError)
_S3_PROTOCOLS = ("s3", "s3a")
_ARCHIVE_BLOCK_BYTES = 2**20
_cache_lock = threading.RLock()  # fsspec's caches are not thread-safe


class RemoteFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Files at URLs. It has no state: each call finds the backend from its location."""

    protocol = "milmd"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return path

    def unstrip_protocol(self, name: str) -> str:
        return name

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        try:
            entry = _to_entries(path, [_call_backend("info", path) | {"name": ""}])[path]
        except OSError as error:
            if not (_may_be_unlisted(path, error) and self._has_zarr_metadata(path)):
                raise
        else:
            if entry.get("mimetype") != "text/html" or not self._has_zarr_metadata(path):
                return entry
        # Without a listing, only its metadata shows that a store exists.
        return {"name": path, "size": 0, "type": "directory"}

    def _has_zarr_metadata(self, path: str) -> bool:
        is_metadata = posixpath.basename(path) in ZARR_METADATA_FILES
        return not is_metadata and any(self.isfile(f"{path}/{name}") for name in ZARR_METADATA_FILES)

    def exists(self, path: str, **options: Any) -> bool:
        """Return whether ``path`` exists. Raise ``PermissionError`` if the storage does not tell."""
        try:
            return bool(self.info(path))
        except FileNotFoundError:
            return False

    def isfile(self, path: str) -> bool:
        """Return whether ``path`` is a readable file. A lost connection raises, or it would hide sidecars."""
        try:
            return bool(_call_backend("info", path)["type"] == "file")
        except ConnectionError, StoreError:
            raise
        except OSError:  # without permission to list, an absent file is reported as forbidden
            return False

    def size(self, path: str) -> int:
        return int(_call_backend("info", path)["size"])

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        try:
            entries = _call_backend("ls", path, detail=True)
        except OSError as error:
            if not (_may_be_unlisted(path, error) and self._has_zarr_metadata(path)):
                raise
            raise PermissionError(
                f"{path} cannot be listed, so its arrays are unknown. Pass the URL of one array, or run "
                "zarr.consolidate_metadata on the store"
            ) from None
        entries = _to_entries(path, entries)
        return list(entries.values() if detail else entries)

    def find(self, path: str, *arguments: Any, detail: bool = False, **options: Any) -> Any:
        entries = _to_entries(path, _call_backend("find", path, *arguments, detail=True, **options).values())
        return entries if detail else list(entries)

    def glob(self, path: str, detail: bool = False, **options: Any) -> Any:
        directory = re.split(r"[*?\[]", path)[0].rpartition("/")[0] + "/"
        entries = _to_entries(directory, _call_backend("glob", path, detail=True, **options).values())
        return entries if detail else list(entries)

    def du(self, path: str, **options: Any) -> int | None:
        """Return the size of all files at or below ``path``, or None if they cannot be listed."""
        if (entry := self.info(path))["type"] == "file":
            return int(entry["size"])
        with suppress(PermissionError):
            return sum(entry["size"] or 0 for entry in self.find(path, detail=True).values()) or None
        return None

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        link = split_chain(path)
        if mode == "rb" and link and link.protocol in CACHE_PROTOCOLS:
            with _cache_lock:
                return _get_cache(link.protocol).open(link.target)
        if mode == "rb" and not link and is_http(path):  # its reads call ``cat_file``, which converts errors
            return AbstractBufferedFile(self, path, size=self.size(path), **options)
        return _call_backend("open", path, mode, **options)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> Any:
        if split_chain(path):
            return super().cat_file(path, start, end)
        # To plan concurrent reads, s3fs first requests the size. Files that are read whole are small.
        options = {"max_concurrency": 1} if path.partition("://")[0] in _S3_PROTOCOLS else {}
        return _call_backend("cat_file", path, start=start, end=end, **options)

    def cat_ranges(
        self, paths: Sequence[str], starts: Sequence[int], ends: Sequence[int], **options: Any
    ) -> list[bytes]:
        """Return byte ranges of files on one backend. The first failure is raised."""
        if not paths:
            return []
        if not split_chain(paths[0]):
            return list(_call_backend("cat_ranges", paths, starts, ends, on_error="raise"))
        if len(set(paths)) > 1:
            return list(map(self.cat_file, paths, starts, ends, strict=True))
        with self.open(paths[0]) as file:  # once, because each opening decompresses from the start
            return [file.read(end - file.seek(start)) for start, end in zip(starts, ends, strict=True)]

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        _call_backend("pipe_file", path, value, **options)

    def put_file(self, lpath: str, rpath: str, **options: Any) -> None:
        _run_on_backend(rpath, lambda backend: backend.put_file(lpath, _to_backend_path(rpath), **options))

    def copy(self, path1: Sequence[str], path2: Sequence[str], **options: Any) -> None:
        _call_backend("copy", path1, _to_backend_path(path2), **options)

    def rm(self, path: str | Sequence[str], recursive: bool = False, **options: Any) -> None:
        _call_backend("rm", path, recursive=recursive, **options)

    def rm_file(self, path: str) -> None:
        _call_backend("rm_file", path)

    def modified(self, path: str) -> datetime:
        time: datetime = _call_backend("modified", path)
        return time


REMOTE_FILESYSTEM = RemoteFileSystem()


def is_http(location: str) -> bool:
    """Return whether ``location`` is a resource of a web server, and not a member of an archive there."""
    return not _find_archive_link(location) and get_base_url(location).partition("://")[0] in HTTP_SCHEMES


def _may_be_unlisted(location: str, error: OSError) -> bool:
    """Return whether storage that gives no listings would report a directory with ``error``."""
    return isinstance(error, PermissionError) or (isinstance(error, FileNotFoundError) and is_http(location))


def _call_backend(method: str, location: str | Sequence[str], *arguments: Any, **options: Any) -> Any:
    """Call a method of the backend, whose first argument is one or several paths."""
    return _run_on_backend(
        location if isinstance(location, str) else location[0],
        lambda backend: getattr(backend, method)(_to_backend_path(location), *arguments, **options),
    )


def _run_on_backend(location: str, operation: Callable[[Any], Any]) -> Any:
    """Return ``operation(backend)``. An error that may hold a secret is replaced, with all of its causes."""
    url = Url.from_text(get_base_url(location))
    try:
        backend = _get_backend(location)
        backend.invalidate_cache()  # other processes write too
        return operation(backend)
    except MilmdError, MemoryError:
        raise
    except Exception as error:
        if _find_archive_link(location):  # it reads the archive through this file system
            raise
        if url.scheme in HTTP_SCHEMES:
            from milmd_dask.io.files.http import convert_http_error

            cause: Exception = convert_http_error(error)
        elif url.credentials or url.query:
            cause = error
        else:
            raise
    error_type = next((base for base in _PRESERVED_ERRORS if isinstance(cause, base)), OSError)
    raise error_type(redact_urls(f"{location}: {cause}"))


def _find_archive_link(location: str) -> Link | None:
    """Return the first link that is not a cache. A cache affects only where the content is read from."""
    link = split_chain(location)
    return _find_archive_link(link.target) if link and link.protocol in CACHE_PROTOCOLS else link


def _get_backend(location: str) -> Any:
    if link := _find_archive_link(location):
        version = repr(REMOTE_FILESYSTEM.info(link.target))
        return _open_archive(link.protocol, link.target, version, threading.get_ident())
    url = Url.from_text(get_base_url(location))
    backend_class = _import_backend(url.scheme)
    return backend_class(**backend_class._get_kwargs_from_urls(url.reveal()))


def _import_backend(protocol: str) -> Any:
    if protocol in _S3_PROTOCOLS:
        import_optional("s3fs", "s3")
    try:
        backend_class = fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        module = getattr(error.__cause__, "name", protocol)
        raise MissingExtraError(f"{protocol}:// URLs need {module}, which is missing. {error}") from error
    except ValueError:
        raise StoreError(f"No file system has the protocol {protocol!r}. Check the URL.") from None
    if protocol not in HTTP_SCHEMES:
        return backend_class
    from milmd_dask.io.files.http import HttpFileSystem

    return HttpFileSystem


@lru_cache(maxsize=32)
def _open_archive(protocol: str, location: str, *_cache_key: object) -> Any:
    """Open an archive once for each version and thread, because its members share one file position."""
    archive_class = _import_backend(protocol)
    file = REMOTE_FILESYSTEM.open(location, block_size=_ARCHIVE_BLOCK_BYTES)
    try:
        return archive_class(fo=file, skip_instance_cache=True)
    except (zipfile.BadZipFile, tarfile.TarError) as error:
        raise StoreError(f"{location} cannot be read as a {protocol} archive: {error}.") from error


atexit.register(_open_archive.cache_clear)  # an archive cannot close once its module is finalised


@cache
def _get_cache(protocol: str) -> Any:
    """Return a cache of whole files. Unlike fsspec's simplecache, it never returns an outdated copy."""
    options = fsspec.config.conf.get(protocol, {}) | {"check_files": True}
    return fsspec.filesystem("filecache", fs=REMOTE_FILESYSTEM, **options)


def _to_backend_path(location: str | Sequence[str]) -> Any:
    if not isinstance(location, str):
        return list(map(_to_backend_path, location))
    if link := _find_archive_link(location):
        return link.member
    url = Url.from_text(base := get_base_url(location))
    return base if url.scheme in HTTP_SCHEMES else url.address + url.query


def _to_entries(directory: str, entries: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Key the ``entries`` at or below ``directory`` by location. A member has its archive's version."""
    link = _find_archive_link(directory)
    archive = REMOTE_FILESYSTEM.info(link.target) if link else None
    protocol = link.protocol if link else get_base_url(directory).partition("://")[0]
    prefix = _import_backend(protocol)._strip_protocol(_to_backend_path(directory)).strip("/")
    by_location = {}
    for entry in entries:
        name = entry["name"].lstrip("/").removeprefix(prefix).strip("/")
        location = attach_secrets(posixpath.join(directory, name) if name else directory)
        metadata = archive | {key: entry[key] for key in ("size", "type")} if archive else entry
        by_location[location] = metadata | {"name": location}
    return by_location
