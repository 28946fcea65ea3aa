"""Detection of tables by path and file header, without importing the libraries that read them."""

import json
import re
from contextlib import suppress

from milmd_dask.io.files.file_types import read_npy_header
from milmd_dask.io.files.paths import TEXT_SUFFIXES, get_filesystem, is_zarr, make_natural_sort_key

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_DATASET_SUFFIXES = (*PARQUET_SUFFIXES, ".json", ".md", ".txt", ".yaml")  # allowed in a Parquet directory


def is_table(location: str) -> bool:
    """Return whether ``location`` has one row per sample: text, Parquet, or a 2-D array."""
    if location.lower().endswith((*TEXT_SUFFIXES, *PARQUET_SUFFIXES, ".npz")):
        return True
    if not get_filesystem(location).exists(location):
        return False
    return _is_matrix(location) or (not _contains_other_data(location) and bool(list_parquet_files(location)))


def _contains_other_data(location: str) -> bool:
    """Return whether a directory has non-Parquet data, such as scenes. This stops at the first such file."""
    filesystem = get_filesystem(location)
    directories = filesystem.walk(location) if filesystem.isdir(location) else ()
    names = (name for *_, file_names in directories for name in file_names)
    return any(name[0] not in "._" and not name.lower().endswith(_DATASET_SUFFIXES) for name in names)


def _is_matrix(location: str) -> bool:
    filesystem = get_filesystem(location)
    if location.lower().endswith(".npy"):
        with suppress(OSError, ValueError):
            return len(read_npy_header(location).shape) == 2
    for name in ("zarr.json", ".zarray"):
        with suppress(OSError, ValueError, KeyError):
            return len(json.loads(filesystem.cat_file(f"{location}/{name}"))["shape"]) == 2
    return False


def list_parquet_files(location: str) -> list[str]:
    """Return the Parquet files at ``location`` in natural order, except names that start with . or _."""
    filesystem = get_filesystem(location)
    if not filesystem.isdir(location):
        is_parquet = (
            location.lower().endswith(PARQUET_SUFFIXES) or filesystem.cat_file(location, 0, 5) == b"PAR1\x15"
        )
        return [location] if is_parquet else []
    if is_zarr(location):
        return []
    paths = sorted(filesystem.find(location), key=make_natural_sort_key)
    return [
        path
        for path in paths
        if path.lower().endswith(PARQUET_SUFFIXES) and not re.search("/[._]", path.removeprefix(location))
    ]
