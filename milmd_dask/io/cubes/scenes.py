"""Expand files, directories and glob patterns to a list of scenes."""

import glob
import os
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError, MilmdError
from milmd_dask.io.cubes.formats.dlr import find_dlr_metadata
from milmd_dask.io.cubes.formats.envi import find_envi_header, has_library_type, read_envi_header
from milmd_dask.io.files import file_types
from milmd_dask.io.files.paths import (
    TIFF_SUFFIXES,
    get_file_info,
    get_filesystem,
    get_suffix,
    is_zarr,
    make_natural_sort_key,
    resolve_input_path,
    resolve_path,
)
from milmd_dask.io.files.tiff import read_tiff_header
from milmd_dask.io.geo.gdal import open_gdal
from milmd_dask.io.store.manifest import TIFF_TAG, read_store_metadata
from milmd_dask.types import PathLike

_BINARY_SUFFIXES = (".img", ".bsq", ".bil", ".bip", ".hyspex")  # images even if the header is missing
_AMBIGUOUS_SUFFIXES = ("", ".dat", ".raw", ".bin")  # images only with a header
_OTHER_SUFFIXES = (".nc", ".nc4", ".h5", ".hdf5", ".he5", ".mat", ".npy", ".vrt", ".jp2", ".hdr", ".zarr")
_BAND_FILE_SUFFIXES = (*TIFF_SUFFIXES, ".jp2", ".png")
_IGNORED_ENTRY = re.compile(r"/\.[^/]*$|\.(partial|zarr)/|-QL_[^/]*$")  # QL: DLR's quality layers, previews
_MIN_IMAGE_BYTES = 256  # a smaller binary file without a header is a marker or a stub
_IMAGE_SUFFIXES = (*TIFF_SUFFIXES, *_BINARY_SUFFIXES, *_AMBIGUOUS_SUFFIXES, *_OTHER_SUFFIXES)


def list_scenes(
    sources: PathLike | Iterable[PathLike], *, leave_out: Iterable[PathLike | None] = ()
) -> list[str]:
    """List the unique scenes in a set of cubes, directories and glob patterns.

    Among several files, sidecars, tables, spectral libraries, one-band rasters, previews, hidden files and
    milmd's outputs are skipped. A missing or damaged file is listed, and raises when it is opened.

    Parameters
    ----------
    sources : One or more paths or URLs. A pattern may contain ``*``, ``?``, ``[...]`` and ``**``.
    leave_out : Files to exclude, such as labels or a mask.

    Returns
    -------
    Absolute paths or URLs. Each directory or pattern is in natural order: ``tile2`` before ``tile10``.

    Examples
    --------
    >>> import tempfile, numpy as np
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     for name in ("line10", "line2"):
    ...         np.save(f"{directory}/{name}.npy", np.ones((4, 4, 9)))
    ...     derive_scene_names(list_scenes(directory))
    ['line2', 'line10']
    """
    excluded = {resolve_path(path) for path in leave_out if path}
    locations = [
        resolve_path(path) for path in ([sources] if isinstance(sources, str | os.PathLike) else sources)
    ]
    expansions = {location: expand_location(location) for location in locations}
    files = [location for location, entries in expansions.items() if entries is None]
    # A shell expands patterns before milmd runs, so several explicit files are filtered like matches.
    present = [file for file in files if len(files) > 1 and get_file_info(file)]
    excluded |= set(present) - set(_filter_scenes([file for file in present if file not in excluded]))
    scenes: dict[str, str] = {}
    for location, entries in expansions.items():
        if entries is None:
            matches = [] if location in excluded and len(files) > 1 else [location]
        elif not (matches := _filter_scenes([entry for entry in entries if entry not in excluded])):
            raise InputError(f"There is no cube in {location}. Pass the image files or their directory.")
        for scene in matches:
            scenes.setdefault(_find_header(scene) or scene, scene)
    if not scenes:
        raise InputError(f"There is no cube among {format_names([*map(posixpath.basename, locations)])}.")
    return list(scenes.values())


def is_single_scene(source: PathLike) -> bool:
    """Return whether ``source`` names one cube, not a directory or a glob pattern."""
    return expand_location(resolve_path(source)) is None


def list_band_files(source: object) -> list[str]:
    """Return the files of a cube with one file per band, or [] for any other source.

    ``source`` is a list of paths, a glob pattern, or a directory whose rasters differ only in a number.
    """
    if isinstance(source, list | tuple) and all(isinstance(item, str | os.PathLike) for item in source):
        return [*map(resolve_input_path, source)]
    if not isinstance(source, str | os.PathLike):
        return []
    location = resolve_path(source)
    entries = [entry for entry in expand_location(location) or () if not _IGNORED_ENTRY.search(entry)]
    files = [entry for entry in entries if get_suffix(entry) in _BAND_FILE_SUFFIXES]
    name_patterns = {re.sub(r"[\d.]", "", posixpath.basename(file)) for file in files}
    is_series = len(name_patterns) == 1 or not get_filesystem(location).isdir(location)
    return files if len(files) > 1 and is_series else []


def derive_scene_names(locations: Sequence[str]) -> list[str]:
    """Return a unique file name per scene: its stem, plus its suffix or directories if stems collide."""

    def format_name(location: str, detail: int) -> str:
        *directories, file = re.split(r"[/\\:]+", location)
        stem, suffix = posixpath.splitext(file)
        if suffix.lower() not in _IMAGE_SUFFIXES:
            stem = file
            suffix = ""
        parents = directories[max(0, len(directories) - detail // 2) :]
        return "_".join(filter(None, [*parents, stem, suffix[1:] * (detail % 2)]))

    names = [format_name(location, 0) for location in locations]
    for detail in range(1, 2 * max(map(len, locations), default=0)):
        counts = Counter(map(str.casefold, names))
        if len(counts) == len(names):
            return names
        longer_names = [format_name(location, detail) for location in locations]
        longer_counts = Counter(map(str.casefold, longer_names))
        names = [
            new if counts[old.casefold()] > longer_counts[new.casefold()] else old
            for old, new in zip(names, longer_names, strict=True)
        ]
    return [f"{name}_{number}" for number, name in enumerate(names, 1)]


def expand_location(location: str) -> list[str] | None:
    """Return the entries of a directory or the matches of a pattern; None for a file or a Zarr store."""
    filesystem = get_filesystem(location)
    if filesystem.isdir(location):
        if is_zarr(location):
            return None
        entries = filesystem.ls(location, detail=False)
    elif glob.has_magic(location) and not location.startswith("http") and not filesystem.exists(location):
        entries = filesystem.glob(location)
    else:
        return None
    return sorted(entries, key=make_natural_sort_key)


def _find_header(location: str) -> str | None:
    may_be_envi = get_suffix(location) in (".hdr", *_BINARY_SUFFIXES, *_AMBIGUOUS_SUFFIXES)
    return find_envi_header(location) if may_be_envi else None


def _filter_scenes(entries: list[str]) -> list[str]:
    images = _add_headerless_images({entry: _list_images(entry) for entry in entries})
    headers = {_find_header(image) for image in images if get_suffix(image) != ".hdr"}
    tiffs = [image for image in images if get_suffix(image) in TIFF_SUFFIXES]
    tiff_stems = {*tiffs, *(posixpath.splitext(tiff)[0] for tiff in tiffs)}
    headers.update(image for image in images if get_suffix(image) == ".hdr" and image[:-4] in tiff_stems)
    images = [image for image in images if image not in headers]
    roles = {image: _classify_image(image) for image in images}
    if skipped := [posixpath.basename(image) for image in images if roles[image] == "raster"]:
        message = f"Skipped as labels, masks or previews, having too few bands: {format_names(skipped)}."
        warnings.warn(message, DataWarning, stacklevel=4)
    return [image for image in images if roles[image] == "cube"]


def _add_headerless_images(images_by_entry: dict[str, list[str]]) -> list[str]:
    """Return all images, with each binary file that has the suffix of an ENVI image but lost its header.

    Opening such a file reports the error. If no image has its suffix, it is skipped with a warning.
    """
    suffixes = {get_suffix(image) for images in images_by_entry.values() for image in images}
    images = []
    skipped = []
    for entry, entry_images in images_by_entry.items():
        if entry_images or not _is_raw_binary(entry):
            images += entry_images
        elif get_suffix(entry) in suffixes:
            images.append(entry)
        else:
            skipped.append(posixpath.basename(entry))
    if skipped:
        message = f"Skipped as binary files without an ENVI header (.hdr): {format_names(skipped)}."
        warnings.warn(message, DataWarning, stacklevel=5)
    return images


def _is_raw_binary(entry: str) -> bool:
    return (
        get_suffix(entry) in _AMBIGUOUS_SUFFIXES
        and not _IGNORED_ENTRY.search(entry)
        and get_file_info(entry).get("size", 0) >= _MIN_IMAGE_BYTES
        and file_types.detect_file_type(entry) == file_types.BINARY
    )


def _list_images(entry: str) -> list[str]:
    """Return ``[entry]`` if it may be a cube, or the images inside it if it is a DLR product directory."""
    if _IGNORED_ENTRY.search(entry):
        return []
    if get_filesystem(entry).isdir(entry):
        if (children := expand_location(entry)) is not None:
            return [child for child in children if find_dlr_metadata(child)]
        return [entry] if (read_store_metadata(entry) or {"kind": "cube"})["kind"] == "cube" else []
    suffix = get_suffix(entry)
    is_image = _find_header(entry) if suffix in _AMBIGUOUS_SUFFIXES else suffix in _IMAGE_SUFFIXES
    return [entry] if is_image else []


def _classify_image(image: str) -> Literal["cube", "raster", "other"]:
    """Classify a file by its header. A damaged file is a "cube", so that opening it reports the error."""
    with suppress(MilmdError, OSError, ValueError):
        if get_suffix(image) in TIFF_SUFFIXES:
            tiff = read_tiff_header(image)
            if tiff.find_item(TIFF_TAG) is not None:
                return "other"
            if tiff.band_count not in (1, 3):
                return "cube"
            with open_gdal(image, driver="GTiff") as raster:
                is_cube = raster.subdatasets or (tiff.band_count == 3 and raster.dtypes[0] != "uint8")
            return "cube" if is_cube else "raster"
        if header := _find_header(image):
            fields = read_envi_header(header)
            if has_library_type(fields):
                return "other"
            return "raster" if fields.get("bands") == "1" else "cube"
    return "cube"
