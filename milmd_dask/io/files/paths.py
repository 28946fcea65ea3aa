"""Absolute paths and URLs ("locations"), their sidecar files, and fingerprints of their content."""

import glob
import os
import posixpath
import re
from collections.abc import Buffer, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from itertools import compress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fsspec.implementations.local import LocalFileSystem

from milmd_dask.errors import StoreError
from milmd_dask.io.files.remote import REMOTE_FILESYSTEM, ZARR_METADATA_FILES, is_http
from milmd_dask.io.files.urls import attach_secrets, get_base_url, parse_url, remove_tag
from milmd_dask.types import PathLike

type FileInfo = dict[str, Any]  # as fsspec's ``info`` returns it

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
TIFF_SUFFIXES = (".tif", ".tiff")
ENVI_BINARY_SUFFIXES = ("", ".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin", ".hyspex", ".sli")
# GDAL appends these to a raster's full name, and prefers their content to the raster's own.
GDAL_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk", ".msk.ovr", ".ovr.aux.xml", ".vat.dbf", ".vat.cpg")

# By a file's suffix: the suffixes of the sidecar files that share its stem.
_STEM_SIDECAR_SUFFIXES = {
    ".hdr": ENVI_BINARY_SUFFIXES,
    ".shp": (".dbf", ".shx", ".prj", ".cpg"),
    **dict.fromkeys(TIFF_SUFFIXES, (".tfw", ".tifw", ".wld", ".hdr")),
    ".jp2": (".j2w", ".wld", ".hdr"),
    ".png": (".pgw", ".pngw", ".wld"),
    **dict.fromkeys((*ENVI_BINARY_SUFFIXES, ".h5", ".he5", ".hdf5", ".nc", ".mat", ".npy"), (".hdr",)),
}
_LOCAL_FILESYSTEM = LocalFileSystem()
_PROBE_THREAD_COUNT = 8
_SUFFIX = re.compile(r"\d*[a-z][a-z\d]*")
_DLR_IMAGE = re.compile(r"SPECTRAL_IMAGE\w*\.\w+$", re.IGNORECASE)
_DLR_METADATA = "METADATA.XML"
# The lower-case field names of local disks, S3, Google Cloud Storage, Azure and HTTP.
_VERSION_FIELDS = (
    *("size", "mtime", "created", "etag", "generation", "versionid", "version_id"),
    *("last_modified", "last-modified", "lastmodified", "content-md5", "digest"),
)


def is_remote(location: str) -> bool:
    """Return whether ``location`` is a URL."""
    return "://" in location


def resolve_path(path: PathLike) -> str:
    """Return an absolute path or a URL without secrets, with ``/`` as the separator on every system.

    A worker with another working directory would resolve a relative path differently.
    """
    text = parse_url(os.fspath(path).removeprefix("file://"))
    if not text.strip():
        raise StoreError("The path is empty.")
    if is_remote(text):
        return attach_secrets(text.rstrip("/"))
    return os.path.realpath(os.path.expanduser(text)).replace(os.path.sep, "/")  # noqa: PTH111


def resolve_input_path(path: PathLike) -> str:
    """Return the resolved ``path``, after checking that it exists."""
    location = resolve_path(path)
    filesystem = get_filesystem(location)
    try:
        exists = filesystem.exists(location)
    except PermissionError as error:
        raise StoreError(f"Access denied. Check the path and the credentials. {error}") from error
    except ConnectionError as error:
        raise StoreError(f"The server is unavailable. {error}") from error
    if not exists:
        is_staged = filesystem.exists(get_staging_path(location))
        hint = " A job that writes it has not finished; run it again to resume." if is_staged else ""
        raise StoreError(f"{location} does not exist.{hint}")
    return location


def get_suffix(location: str) -> str:
    """Return the lower-case suffix, or "". A suffix has a letter, so ``run-0.5`` has none."""
    stem, _, suffix = location.rpartition(".")
    suffix = suffix.lower()
    return f".{suffix}" if stem[-1:] not in ("", "/") and _SUFFIX.fullmatch(suffix) else ""


def get_staging_path(location: str) -> str:
    """Return the directory in which the output at ``location`` is built."""
    return f"{location}.partial"


def iter_parents(location: str) -> Iterator[str]:
    """Yield the parent directories, innermost first, without the root."""
    scheme, separator, path = location.rpartition("://")
    while path := path.rpartition("/")[0].rstrip("/"):
        yield scheme + separator + path


def make_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that sorts ``part2`` before ``part10``."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def get_filesystem(location: str) -> Any:
    """Return the fsspec file system of ``location``. The names that it returns are locations."""
    return REMOTE_FILESYSTEM if is_remote(location) else _LOCAL_FILESYSTEM


def get_file_info(location: str) -> FileInfo:
    """Return fsspec's metadata of a file or directory, or {} if it is absent or forbidden."""
    try:
        return dict(get_filesystem(location).info(location))
    except FileNotFoundError, PermissionError:  # without permission to list, storage does not tell which
        return {}


def make_directory(location: str) -> None:
    """Create a local directory and its parents. An object store has none, and would create a bucket."""
    if not is_remote(location):
        Path(location).mkdir(parents=True, exist_ok=True)


def write_atomically(location: str, temporary_path: str, *segments: Buffer) -> None:
    """Write a file that is never seen incomplete. A local one is renamed from ``temporary_path``."""
    if is_remote(location):
        REMOTE_FILESYSTEM.pipe_file(location, b"".join(segments))
        return
    with Path(temporary_path).open("wb") as file:
        file.writelines(segments)
    Path(temporary_path).replace(location)


def is_zarr(directory: str) -> bool:
    """Return whether ``directory`` is an array or group of Zarr version 2 or 3."""
    filesystem = get_filesystem(directory)
    return any(filesystem.isfile(f"{directory}/{name}") for name in ZARR_METADATA_FILES)


def find_first_file(stems: list[str], suffixes: tuple[str, ...]) -> str | None:
    """Return the first existing file with one of ``stems`` and one of ``suffixes``, in either case."""
    paths = (stem + cased for stem in stems for suffix in suffixes for cased in (suffix, suffix.upper()))
    return next(filter(get_filesystem(stems[0]).isfile, paths), None)


def list_sidecar_paths(location: str) -> list[str]:
    """Return the paths that a reader may open along with ``location``, whether or not they exist."""
    own_suffix = get_suffix(location)
    stem = location[: len(location) - len(own_suffix)]
    pairs = [(location, suffix) for suffix in (".hdr", "-wal", *GDAL_SIDECAR_SUFFIXES)]
    pairs += [(stem, suffix) for suffix in _STEM_SIDECAR_SUFFIXES.get(own_suffix, ())]
    paths = {prefix + cased for prefix, suffix in pairs for cased in (suffix, suffix.upper())}
    return sorted(paths.union(list_dlr_metadata_paths(location)) - {location})


def probe_sidecar_files(location: str) -> list[str]:
    """Return the existing sidecar files of a remote file, by concurrent requests in place of a listing."""
    paths = list_sidecar_paths(location)
    with ThreadPoolExecutor(_PROBE_THREAD_COUNT) as pool:
        return list(compress(paths, pool.map(get_filesystem(location).isfile, paths)))


def list_dlr_metadata_paths(image: str) -> list[str]:
    """Return the paths that the metadata file of a DLR (EnMAP, DESIS) image can have."""
    if not _DLR_IMAGE.search(image):
        return []
    return [_DLR_IMAGE.sub(f"METADATA.{suffix}", image) for suffix in ("XML", "xml")]


def list_dlr_image_files(metadata: str) -> list[str]:
    """Return the existing ``SPECTRAL_IMAGE`` files of a DLR metadata file, or [] for any other path."""
    if not metadata.upper().endswith(_DLR_METADATA):
        return []
    directory, stem = posixpath.split(metadata[: -len(_DLR_METADATA)])
    pattern = re.compile(f"{re.escape(stem)}(?i:SPECTRAL_IMAGE)")
    names = map(posixpath.basename, get_filesystem(metadata).ls(directory, detail=False))
    return sorted(f"{directory}/{name}" for name in names if pattern.match(name))


def read_xml(location: str) -> ElementTree.Element:
    """Return the root element of an XML file."""
    return ElementTree.fromstring(get_filesystem(location).cat_file(location))


def resolve_vrt_source(vrt: str, element: ElementTree.Element) -> str:
    """Return the path that a ``SourceFilename`` element of the VRT file at ``vrt`` refers to."""
    name = element.text or ""
    return posixpath.join(posixpath.dirname(vrt), name) if element.get("relativeToVRT") == "1" else name


def is_tiff_header(header: str) -> bool:
    """Return whether the ENVI header at ``header`` declares a TIFF image."""
    return re.search(rb"(?im)^\s*file type\s*=.*tif", get_filesystem(header).cat_file(header)) is not None


def find_envi_image(header: str) -> str | None:
    """Return the flat binary or TIFF that the ENVI header at ``header`` describes."""
    preferred = TIFF_SUFFIXES if is_tiff_header(header) else ()
    return find_first_file([header[:-4]], preferred + ENVI_BINARY_SUFFIXES + TIFF_SUFFIXES)


def list_source_files(location: str) -> list[str]:
    """Return ``location`` and, for a header, metadata file or VRT, the files that hold its pixels."""
    paths = [location]
    with suppress(OSError):
        if get_suffix(location) == ".hdr":
            paths += filter(None, [find_envi_image(location)])
        paths += list_dlr_image_files(location)
    for path in paths:  # grows with the sources of each VRT
        if get_suffix(path) != ".vrt":
            continue
        with suppress(OSError, ElementTree.ParseError):
            root = read_xml(path)
            for element in root.iterfind(".//*[@relativeToVRT]"):
                source = resolve_vrt_source(path, element)
                if source and not source.startswith("/vsi") and (source := resolve_path(source)) not in paths:
                    paths.append(source)
    return paths


def compute_source_fingerprint(*locations: str) -> str | None:
    """Return a digest of the versions of all files at or below ``locations``, and of their sidecar files.

    It is None if the storage reports no version. Results from such a source are never reused.
    """
    digest = sha256()
    for source in dict.fromkeys(path for location in locations for path in list_source_files(location)):
        entries = _list_entries(source)
        if not entries:
            return None
        for name, entry in sorted((entries | _list_sidecar_entries(source)).items()):
            if (version := get_entry_version(entry)) is None:
                return None
            digest.update(repr((source, name, version)).encode())
    return digest.hexdigest()[:32]


def get_entry_version(entry: FileInfo) -> str | None:
    """Return the version fields of a file as a string, or None if there is only a size."""
    fields = {key.lower(): value for key, value in entry.items() if value is not None}
    version = {key: str(fields[key]) for key in _VERSION_FIELDS if key in fields}
    if "etag" in version:  # the only field on which a listing and a single lookup always agree
        version = {"etag": version["etag"].strip('"')}
    return repr(version) if version.keys() - {"size"} else None


def get_modification_time(location: str) -> float:
    """Return the latest modification time at or below ``location`` by the storage's clock, or 0."""
    entries = _list_entries(location).values()
    if not is_remote(location):
        # The removal of a file shows only in the time of its directory.
        directory_times = [Path(directory).stat().st_mtime for directory, _, _ in os.walk(location)]
        return float(max([*(entry["mtime"] for entry in entries), *directory_times], default=0))
    times = (value for entry in entries for value in entry.values() if isinstance(value, datetime))
    # Listings and single lookups of an object store differ in the fraction of a second.
    return max((int(time.timestamp()) for time in times), default=0)


def _list_entries(location: str) -> dict[str, FileInfo]:
    if not (entry := get_file_info(location)):
        return {}
    if entry["type"] != "directory":
        return {location: entry}
    if not is_remote(location):
        return dict(_walk_local_files(location, set()))
    try:  # an HTTP index page has no versions
        return {} if is_http(location) else dict(get_filesystem(location).find(location, detail=True))
    except PermissionError:
        return {}


def _walk_local_files(directory: str, visited: set[str]) -> Iterator[tuple[str, FileInfo]]:
    """Yield the files below ``directory``, following symbolic links and visiting each directory once."""
    if (real_path := os.path.realpath(directory)) in visited:
        return
    visited.add(real_path)
    for child in sorted(Path(directory).iterdir()):
        if child.is_dir():
            yield from _walk_local_files(str(child), visited)
        else:
            with suppress(FileNotFoundError):  # a dangling link
                stat = child.stat()
                yield str(child), {"size": stat.st_size, "mtime": stat.st_mtime, "created": stat.st_ctime}


def _list_sidecar_entries(location: str) -> dict[str, FileInfo]:
    if is_http(location):  # HTTP has no listing, so readers name their files
        return {}
    filesystem = get_filesystem(location)
    paths = list_sidecar_paths(location)
    if not is_remote(location):
        return {path: filesystem.info(path) for path in paths if os.path.isfile(path)}  # noqa: PTH113
    # One listing of the common prefix replaces a request for each path.
    first = paths[0]
    prefix = next((first[:index] for index in range(len(first)) if first[index] != paths[-1][index]), first)
    try:
        entries = {} if glob.has_magic(prefix) else filesystem.glob(f"{prefix}*", detail=True)
    except PermissionError, FileNotFoundError:
        entries = {path: filesystem.info(path) for path in probe_sidecar_files(location)}
    names = set(map(posixpath.basename, paths))
    return {
        path: entry
        for path, entry in entries.items()
        if posixpath.basename(path) in names and entry["type"] == "file"
    }


def identify_file(location: str) -> tuple[str, list[object]]:
    """Return the path of the stored bytes in the form in which paths are compared, and the file's ids.

    These are the path and any (device, inode): mounts and case-insensitive disks give a file many paths.
    """
    path = remove_tag(get_base_url(location)).removeprefix("file://")
    if not is_remote(path):
        path = os.path.normcase(path).replace(os.path.sep, "/")
        with suppress(OSError):
            if (stat := Path(location).stat()).st_ino:
                return path, [path, (stat.st_dev, stat.st_ino)]
    return path, [path]
