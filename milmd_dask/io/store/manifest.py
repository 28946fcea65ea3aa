"""The kinds of output, and the manifests that identify an output and the job that wrote it.

A store has its manifest in an attribute, and a GeoTIFF in a tag. Other formats must stay plain, so theirs is
in a hidden manifest file in the same directory. Each manifest has a digest that reveals later edits.
"""

import hashlib
import json
import posixpath
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from milmd_dask.errors import InputError
from milmd_dask.io.files.paths import TIFF_SUFFIXES, FileInfo, get_filesystem, get_suffix, write_atomically

type StoreKind = Literal["cube", "bags", "model", "map", "values"]
OutputKind = (
    StoreKind
    | Literal["table", "detections", "objects", "areas", "report"]
    | Literal["roc", "confusion", "ranking", "spectra", "picture"]
)

STORE_SUFFIXES = (".zarr", "")
_UNLISTED_SUFFIXES = ("", ".tiff", ".htm", ".json", ".hdr")  # valid, but not suggested in messages


@dataclass(frozen=True)
class OutputFormat:
    """The name of a kind of output in messages, and its valid suffixes."""

    name: str
    suffixes: tuple[str, ...]

    @property
    def has_manifest_file(self) -> bool:
        """Whether the manifest is in a file of its own. Stores and GeoTIFF maps hold their own."""
        return ".zarr" not in self.suffixes


OUTPUT_FORMATS: dict[OutputKind, OutputFormat] = {
    "cube": OutputFormat("cube store", STORE_SUFFIXES),
    "bags": OutputFormat("bags store", STORE_SUFFIXES),
    "model": OutputFormat("model store", STORE_SUFFIXES),
    "values": OutputFormat("store of objective values", STORE_SUFFIXES),
    "map": OutputFormat("map", (*TIFF_SUFFIXES, *STORE_SUFFIXES)),
    "table": OutputFormat("scored table", (".csv", ".parquet", "")),
    "detections": OutputFormat("list of detections", (".geojson", ".csv", ".json")),
    "objects": OutputFormat("list of objects", (".gpkg", ".geojson", ".csv", ".json")),
    "areas": OutputFormat("table of areas", (".csv",)),
    "report": OutputFormat("report", (".html", ".htm")),
    "roc": OutputFormat("ROC curve", (".csv",)),
    "confusion": OutputFormat("confusion matrix", (".csv",)),
    "ranking": OutputFormat("ranking of combinations", (".csv",)),
    "spectra": OutputFormat("spectral library", (".csv", ".sli", ".hdr")),
    "picture": OutputFormat("picture", (".png",)),
}


def check_suffix(location: str, kind: OutputKind) -> None:
    """Check that the suffix of ``location`` is valid for ``kind``."""
    suffixes = OUTPUT_FORMATS[kind].suffixes
    if get_suffix(location) not in suffixes:
        *others, last = (suffix for suffix in suffixes if suffix not in _UNLISTED_SUFFIXES)
        choices = f"{', '.join(others)} or {last}" if others else last
        raise InputError(
            f"A {OUTPUT_FORMATS[kind].name} cannot be written to {location}. End its name in {choices}."
        )


type Manifest = dict[str, Any]  # has "kind", and may have "job", the fingerprint of its inputs and settings

STORE_ATTRIBUTE = "milmd"
ZARR_METADATA_FILE = "zarr.json"
TIFF_TAG = "MILMD"
# As long as the checksum that replaces it, so that no offset in the header changes.
CHECKSUM_PLACEHOLDER = "to-be-sealed".ljust(57, "-")

# Files that file browsers and GDAL create, and the temporary file of a chunk whose writer was killed.
_IGNORED_FILE = re.compile(
    r"(^|/)(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini|\.directory)$|\.(aux\.xml|ovr|[\da-f]{32}\.partial)$"
)


def read_manifest(location: str) -> Manifest | None:
    """Return the manifest of an output, or None for another program's file and for an edited file."""
    if get_filesystem(location).isdir(location):
        if manifest := read_store_metadata(location):
            return manifest
    elif get_suffix(location) in TIFF_SUFFIXES:
        return _read_tiff_manifest(location)
    manifests = read_json(get_manifest_path(location))  # by the digest of their content
    return manifests.get(digest_content(location)) if manifests else None


def has_stale_manifest(location: str) -> bool:
    """Return whether a file has a manifest although ``read_manifest`` gives None, and so was edited."""
    is_tiff = get_suffix(location) in TIFF_SUFFIXES
    return bool(read_json(get_manifest_path(location)) or (is_tiff and read_tiff_metadata(location)))


def read_store_metadata(location: str) -> Manifest | None:
    """Return the manifest of a store, with its kind and format, or None if it is not a milmd store."""
    with suppress(OSError, KeyError, TypeError, ValueError):  # a server may fail on a path below a file
        return dict(read_node_attributes(location)[STORE_ATTRIBUTE])
    return None


def read_node_attributes(location: str) -> dict[str, Any]:
    """Return the attributes of a Zarr group or array, or {} if its metadata is absent or corrupt."""
    attributes = read_json(f"{location}/{ZARR_METADATA_FILE}").get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def write_group_metadata(location: str, **fields: Any) -> None:
    """Write the metadata of a Zarr group in one step. ``fields`` are its optional entries."""
    path = f"{location}/{ZARR_METADATA_FILE}"
    content = json.dumps({"zarr_format": 3, "node_type": "group", **fields}, indent=2)
    write_atomically(path, f"{location}/zarr.{uuid.uuid4().hex}.partial", content.encode())


def list_files(directory: str) -> dict[str, FileInfo]:
    """Return the metadata of each file below ``directory`` by its relative path, except ignored files."""
    prefix_length = len(directory) + 1
    entries = get_filesystem(directory).find(directory, detail=True).items()
    return {path[prefix_length:]: entry for path, entry in entries if not _IGNORED_FILE.search(path)}


def list_file_sizes(directory: str) -> dict[str, int]:
    """Return the size of each file of ``list_files``."""
    return {name: entry["size"] for name, entry in list_files(directory).items()}


def read_tiff_metadata(location: str) -> Manifest | None:
    """Return the tag that maps a GeoTIFF's bands to layers, or None if it is not a milmd map."""
    from milmd_dask.io.files.tiff import read_tiff_header

    with suppress(OSError, ValueError, KeyError):
        header = read_tiff_header(location)
        metadata = json.loads(header.find_item(TIFF_TAG) or "{}")
        # Other programs keep the tag when they select bands.
        date_band_count = sum(len(layer.get("labels", [0])) for layer in metadata["layers"])
        if date_band_count * len(metadata.get("time", {}).get("labels", [0])) == header.band_count:
            return dict(metadata)
    return None


def add_header_checksum(header: bytes, file_size: int, tiles_crc32: int) -> bytes:
    """Replace ``CHECKSUM_PLACEHOLDER`` in a GeoTIFF header by the sizes and checksums of the file's parts."""
    checksum = f"{len(header):015d}-{file_size:015d}-{_digest_header(header)}-{tiles_crc32:08x}"
    return header.replace(CHECKSUM_PLACEHOLDER.encode(), checksum.encode())


def _digest_header(header: bytes) -> str:
    return hashlib.sha256(header).hexdigest()[:16]


def _read_tiff_manifest(location: str) -> Manifest | None:
    """Return the manifest if the header, which has all tags and tile sizes, is unedited.

    A truncated file keeps its manifest, so that it can be replaced.
    """
    if (metadata := read_tiff_metadata(location)) is None:
        return None
    if (checksum := metadata.get("seal")) is None:  # written by version 0.1
        return {"kind": "map"} | metadata
    filesystem = get_filesystem(location)
    header_size, file_size, digest, *tiles_crc32 = checksum.split("-")  # version 0.2 has no CRC
    header = filesystem.cat_file(location, start=0, end=int(header_size))
    template = header.replace(checksum.encode(), CHECKSUM_PLACEHOLDER[: len(checksum)].encode())
    if _digest_header(template) != digest or filesystem.size(location) > int(file_size):
        return None
    content = {"header_bytes": int(header_size), "crc32": int(tiles_crc32[0], 16)} if tiles_crc32 else {}
    return {"kind": "map"} | content | metadata


def digest_content(location: str) -> str:
    """Return the SHA-256 of a file; for a directory, which may be too large to read, of names and sizes."""
    filesystem = get_filesystem(location)
    if filesystem.isdir(location):
        return hashlib.sha256(repr(sorted(list_file_sizes(location).items())).encode()).hexdigest()
    with filesystem.open(location, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_manifest_path(location: str) -> str:
    """Return the path of the hidden file that holds the manifest of a plain file."""
    directory, name = posixpath.split(location)
    return posixpath.join(directory, f".{name}.milmd")


def read_json(location: str) -> dict[str, Any]:
    """Return the object in a JSON file, or {} if the file is absent, forbidden or corrupt."""
    try:
        return dict(json.loads(get_filesystem(location).cat_file(location)))
    except FileNotFoundError, NotADirectoryError, PermissionError, ValueError, TypeError:
        return {}
