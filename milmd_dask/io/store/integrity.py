"""Comparison of an output's content with its manifest, which tells an edit from corruption."""

import hashlib
import json
import math
import posixpath
import re
import struct
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

import google_crc32c
from dask.array.core import normalize_chunks, slices_from_chunks
from isal import isal_zlib

from milmd_dask.errors import StoreError
from milmd_dask.io.files.paths import get_filesystem
from milmd_dask.io.store.manifest import STORE_ATTRIBUTE, ZARR_METADATA_FILE, Manifest, list_files
from milmd_dask.parallel.blocks import BLOCK_BYTES

type FileSizes = Mapping[str, int]  # by path, relative to the store
type NodeMetadata = Mapping[str, Mapping[str, Any]]  # of each array and group, by its path in the store

_CHUNK_FILE = re.compile(r"/c(/\d+)*$")
_CHECKSUM_BYTES = 4  # each chunk ends with its CRC-32C
_INDEX_ENTRY = struct.Struct("<QQ")  # the offset and size of a chunk in its shard
_ABSENT_OFFSET = 2**64 - 1
_MAX_VERIFIED_BYTES = 2**30  # of a store, which may be too large for the client to read


def verify_staged_store(directory: str, sizes: FileSizes, nodes: NodeMetadata) -> Manifest:
    """Check that every array has all its chunks, and return the manifest entries that describe them."""
    chunk_counts = _count_chunk_files(sizes)
    chunks_per_shard = {}
    for name, node in nodes.items():
        if node.get("node_type") != "array":
            continue
        if (codec := node["codecs"][0])["name"] == "sharding_indexed":
            shard_size = math.prod(node["chunk_grid"]["configuration"]["chunk_shape"])
            chunks_per_shard[name] = shard_size // math.prod(codec["configuration"]["chunk_shape"])
        axes = zip(node["shape"], node["chunk_grid"]["configuration"]["chunk_shape"], strict=True)
        if chunk_counts[name] < (expected := math.prod(math.ceil(length / step) for length, step in axes)):
            raise StoreError(
                f"{directory}/{name} has {chunk_counts[name]:,} of its {expected:,} chunks, so it is not "
                "published. Check that all workers share that file system, and run the job again."
            )
    sharding = {"chunks_per_shard": chunks_per_shard} if chunks_per_shard else {}
    return sharding | {
        "bytes": _sum_chunk_bytes(sizes),
        "digest": _digest_chunk_checksums(directory, sizes, sharding),
        "metadata_digest": _digest_nodes(nodes),
    }


def is_intact(location: str, manifest: Manifest) -> bool:
    """Return whether a store or GeoTIFF has the recorded size and valid checksums.

    Of a large store, only the chunks that were modified last are read.
    """
    filesystem = get_filesystem(location)
    if "crc32" in manifest:
        checksum = 0
        with filesystem.open(location, "rb") as file:
            file.seek(manifest["header_bytes"])
            while block := file.read(BLOCK_BYTES):
                checksum = isal_zlib.crc32(block, checksum)
        return bool(checksum == manifest["crc32"])
    if "arrays" not in manifest:  # a manifest file, which is found by the digest of the content
        return True
    chunks = {name: entry for name, entry in list_files(location).items() if _CHUNK_FILE.search(name)}
    sizes = {name: entry["size"] for name, entry in chunks.items()}
    if manifest.get("bytes") != _sum_chunk_bytes(sizes):
        return False
    times = {name: entry.get("mtime") or entry.get("LastModified") or 0 for name, entry in chunks.items()}
    verified_bytes = 0
    for name in sorted(times, key=times.__getitem__, reverse=True):
        if (verified_bytes := verified_bytes + sizes[name]) > _MAX_VERIFIED_BYTES:
            break
        content = filesystem.cat_file(f"{location}/{name}")
        index = content[-_get_index_bytes(name, manifest) :]  # of a shard, or else the whole chunk
        spans = _parse_shard_index(index) if _get_index_bytes(name, manifest) else []
        if not all(map(_has_valid_checksum, [index, *(content[start:end] for start, end in spans)])):
            return False
    return all(filesystem.isfile(f"{location}/{name}/{ZARR_METADATA_FILE}") for name in manifest["arrays"])


def list_foreign_files(sizes: FileSizes, manifest: Manifest) -> list[str]:
    """Return the files in ``sizes`` that belong to none of the manifest's arrays and groups of parts."""
    nodes = [
        *map(re.escape, manifest["arrays"]),
        *(f"{re.escape(group)}(/\\w+)*" for group in manifest.get("parts", ())),
    ]
    managed_file = re.compile(rf"zarr\.json|({'|'.join(nodes)})/(zarr\.json|c(/\d+)*)")
    return sorted(name for name in sizes if not managed_file.fullmatch(name))


def is_edited(location: str, sizes: FileSizes, manifest: Manifest) -> bool:
    """Return whether the store's metadata or chunks differ from the manifest, and are not merely corrupt."""
    if "metadata_digest" in manifest:  # since version 0.3
        with suppress(ValueError):
            nodes = read_nodes(location, sizes)
            if (
                nodes.keys() >= set(manifest["arrays"])
                and _digest_nodes(nodes) != manifest["metadata_digest"]
            ):
                return True
    if "bytes" not in manifest:  # format 1
        return False
    has_same_size = manifest["bytes"] == _sum_chunk_bytes(sizes)
    if has_same_size and manifest.get("digest") in (None, _digest_chunk_checksums(location, sizes, manifest)):
        return False
    from milmd_dask.io.store.arrays import open_store_array

    try:
        for name in {*manifest["arrays"], *_count_chunk_files(sizes)}:
            array = open_store_array(f"{location}/{name}")
            for window in slices_from_chunks(normalize_chunks(array.shards or array.chunks, array.shape)):
                array[window]
    except FileNotFoundError, ValueError, RuntimeError:
        return False
    return True


def _count_chunk_files(sizes: FileSizes) -> Counter[str]:
    return Counter(_CHUNK_FILE.sub("", name) for name in sizes if _CHUNK_FILE.search(name))


def _sum_chunk_bytes(sizes: FileSizes) -> int:
    return sum(size for name, size in sizes.items() if _CHUNK_FILE.search(name))


def _has_valid_checksum(content: bytes) -> bool:
    """Return whether a chunk, or the index of a shard, ends with its checksum."""
    checksum: int = google_crc32c.value(content[:-_CHECKSUM_BYTES])
    return checksum == int.from_bytes(content[-_CHECKSUM_BYTES:], "little")


def _get_index_bytes(name: str, manifest: Manifest) -> int:
    """Return the size of the index at the end of the file ``name``, or 0 if it is not a shard."""
    chunk_count: int = manifest.get("chunks_per_shard", {}).get(_CHUNK_FILE.sub("", name), 0)
    return chunk_count and chunk_count * _INDEX_ENTRY.size + _CHECKSUM_BYTES


def _parse_shard_index(index: bytes) -> list[tuple[int, int]]:
    """Return the start and end of each chunk of a shard; none if its ``index`` is corrupt."""
    if len(index) % _INDEX_ENTRY.size != _CHECKSUM_BYTES or not _has_valid_checksum(index):
        return []
    entries = _INDEX_ENTRY.iter_unpack(index[:-_CHECKSUM_BYTES])
    return [(offset, offset + size) for offset, size in entries if offset != _ABSENT_OFFSET]


def _digest_chunk_checksums(directory: str, sizes: FileSizes, manifest: Manifest) -> str:
    """Return a digest of the checksums of all chunks, which detects an edit that preserves their size."""
    names = sorted(filter(_CHUNK_FILE.search, sizes))
    paths = [f"{directory}/{name}" for name in names]
    index_sizes = [_get_index_bytes(name, manifest) for name in names]
    ends = [sizes[name] for name in names]
    starts = [max(0, end - (size or _CHECKSUM_BYTES)) for end, size in zip(ends, index_sizes, strict=True)]
    read_ranges = partial(get_filesystem(directory).cat_ranges, on_error="raise")
    tails = read_ranges(paths, starts, ends)
    digest = hashlib.sha256(b"".join(tails))
    for path, index in compress(zip(paths, tails, strict=True), index_sizes):
        ends = [end for _, end in _parse_shard_index(index)]
        starts = [end - _CHECKSUM_BYTES for end in ends]
        digest.update(b"".join(read_ranges([path] * len(ends), starts, ends)))
    return digest.hexdigest()[:32]


def read_nodes(directory: str, sizes: FileSizes) -> NodeMetadata:
    """Return the metadata of each array and group among the files ``sizes``."""
    names = [name for name in sizes if posixpath.basename(name) == ZARR_METADATA_FILE]
    paths = [f"{directory}/{name}" for name in names]
    contents = get_filesystem(directory).cat_ranges(paths, 0, [*map(sizes.get, names)], on_error="raise")
    return dict(zip(map(posixpath.dirname, names), map(json.loads, contents), strict=True))


def _digest_nodes(nodes: NodeMetadata) -> str:
    editable = {}
    for name, node in nodes.items():
        attributes = {
            key: value for key, value in node.get("attributes", {}).items() if key != STORE_ATTRIBUTE
        }
        if attributes or "shape" in node:  # Zarr may create a parent group implicitly
            editable[name] = attributes, node.get("shape"), node.get("dimension_names")
    return hashlib.sha256(json.dumps(editable, sort_keys=True).encode()).hexdigest()[:32]
