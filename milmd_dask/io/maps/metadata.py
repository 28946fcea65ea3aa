"""Find maps, and read their pixel counts and origin (scene and model) without opening their layers."""

import posixpath
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256

import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.cubes.scenes import expand_location
from milmd_dask.io.files.paths import TIFF_SUFFIXES, find_envi_image, get_filesystem, get_suffix, resolve_path
from milmd_dask.io.store.manifest import Manifest, read_manifest, read_store_metadata, read_tiff_metadata
from milmd_dask.types import PathLike, Values


def count_scores(threshold: float | None, scores: Values) -> list[int]:
    """Return the number of scores that are not NaN, and the number above ``threshold`` (0 if it is None)."""
    above_count = 0 if threshold is None else np.count_nonzero(scores > threshold)
    return [scores.size - int(np.count_nonzero(np.isnan(scores))), int(above_count)]


def read_map_counts(path: PathLike) -> list[int] | None:
    """Return the ``count_scores`` totals that were recorded when a map was written, if any."""
    return (read_manifest(resolve_path(path)) or {}).get("counts")


def list_maps(sources: Iterable[PathLike]) -> list[str]:
    """Return each file in ``sources`` and the milmd maps in each directory or pattern, without duplicates."""
    maps = []
    for location in map(resolve_path, sources):
        if (entries := expand_location(location)) is None:
            maps.append(location)
            continue
        matches = [path for path in entries if not posixpath.basename(path).startswith(".") and is_map(path)]
        if not matches:
            raise InputError(f"There is no map in {location}. Pass the maps or their output directory.")
        maps += matches
    return list(dict.fromkeys(maps))


def is_map(location: str) -> bool:
    """Return whether a store or GeoTIFF is a map written by milmd."""
    return bool(read_map_metadata(location))


def read_map_metadata(location: str) -> Manifest:
    """Return the manifest of a milmd map, even an edited one, or {} for anything else."""
    if get_suffix(location) in TIFF_SUFFIXES:
        return read_tiff_metadata(location) or {}
    manifest = read_store_metadata(location) or {}
    return manifest if manifest.get("kind") == "map" else {}


def resolve_scene_image(source: str) -> str:
    """Return the image of an ENVI header, so that either file identifies the same scene."""
    return resolve_path((get_suffix(source) == ".hdr" and find_envi_image(source)) or source)


def describe_origin(image: str, model_fingerprint: str | None) -> dict[str, str | None]:
    """Return the manifest entries of a map of ``image``. They reveal no directory."""
    return {
        "model": model_fingerprint,
        "scene_directory": _digest_directory(image),
        "scene": posixpath.basename(image),
    }


def list_stale_maps(
    directory: str, current_maps: Sequence[str], sources: Sequence[str], model_fingerprint: str | None
) -> list[str]:
    """Return the names of the other maps in ``directory`` that a run over ``sources`` has made obsolete.

    Such a map is of another model, of one of ``sources``, or of a scene that left the directory of one.
    The maps of other scenes, such as those of the other jobs of an array, are not stale.
    """
    images = set(map(resolve_scene_image, sources))
    source_directories = {_digest_directory(image): posixpath.dirname(image) for image in images}
    stale = []
    for location in sorted(set(expand_location(directory) or ()) - set(current_maps)):
        if not (manifest := read_map_metadata(location)):
            continue
        is_stale = manifest.get("model") != model_fingerprint
        if not is_stale and (parent := source_directories.get(manifest.get("scene_directory", ""))):
            image = f"{parent}/{manifest['scene']}"
            with suppress(PermissionError):  # a forbidden scene may still exist
                is_stale = image in images or not get_filesystem(image).exists(image)
        if is_stale:
            stale.append(posixpath.basename(location))
    return stale


def check_maps_comparable(locations: Sequence[str], is_explicit: bool) -> None:
    """Raise if maps are of different models, or two are of one scene. Warn if the user named each map."""
    names_by_model: dict[str | None, list[str]] = {}
    names_by_scene: dict[tuple[str, str], list[str]] = {}
    for location in locations:
        manifest = read_map_metadata(location)
        name = posixpath.basename(location)
        names_by_model.setdefault(manifest.get("model"), []).append(name)
        if "scene" in manifest:
            names_by_scene.setdefault((manifest["scene_directory"], manifest["scene"]), []).append(name)
    if len(names_by_model) > 1:
        groups = "; ".join(map(format_names, names_by_model.values()))
        problem = f"The maps come from {len(names_by_model)} different models or versions ({groups})"
    elif duplicates := next((names for names in names_by_scene.values() if len(names) > 1), None):
        problem = f"The maps {format_names(duplicates)} show the same scene"
    else:
        return
    if not is_explicit:
        raise InputError(f"{problem}. Delete the stale maps, or pass each map by its name.")
    warnings.warn(f"{problem}, so some may be stale.", DataWarning, stacklevel=2)


def _digest_directory(image: str) -> str:
    return sha256(posixpath.dirname(image).encode()).hexdigest()[:16]
