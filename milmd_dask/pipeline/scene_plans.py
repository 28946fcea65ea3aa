"""The scenes of a campaign, files or arrays: their names, and the path and plan of each one's map."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from milmd_dask.errors import InputError
from milmd_dask.estimators.time_stacks import split_cubes
from milmd_dask.io.cubes.arrays import is_path
from milmd_dask.io.cubes.scenes import derive_scene_names, list_scenes
from milmd_dask.io.files.paths import TIFF_SUFFIXES, get_suffix, resolve_path
from milmd_dask.io.maps.metadata import describe_origin, resolve_scene_image
from milmd_dask.io.store.overwrite_policy import plan_output
from milmd_dask.io.store.transaction import compute_fingerprint
from milmd_dask.parallel.task_names import is_content_addressed
from milmd_dask.pipeline.scene_mapping import SceneMapper, SceneState
from milmd_dask.types import PathLike
from milmd_dask.validation import check_choice


def name_scenes(cubes: Any, excluded_paths: Sequence[str | None]) -> dict[str, Any]:
    """Return the scenes that ``map_scenes`` takes by unique file name. Each date of a stack is a scene."""
    if is_path(cubes):
        cubes = [cubes]
    elif not (isinstance(cubes, Mapping) or hasattr(cubes, "shape")):
        cubes = list(cubes)
    if isinstance(cubes, list) and all(map(is_path, cubes)):
        paths = list_scenes(cubes, leave_out=excluded_paths)
        return dict(zip(derive_scene_names(paths), paths, strict=True))
    from milmd_dask.evaluation.scenes import get_maps_by_name

    cubes_by_name = get_maps_by_name(cubes)
    is_named = len(cubes_by_name) > 1 or (isinstance(cubes, Mapping) and not isinstance(cubes, xr.Dataset))
    scenes = [
        (f"{name}_{date}" if is_named and date else date or name, scene)
        for name, cube in cubes_by_name.items()
        for date, scene in split_cubes(cube).items()
    ]
    names = derive_scene_names([name.replace(":", "") for name, _ in scenes])
    return {name: scene for name, (_, scene) in zip(names, scenes, strict=True)}


def build_map_paths(directory: PathLike, names: Iterable[str], format: str) -> list[str]:
    """Return the output path in ``directory`` for the map of each scene name."""
    check_choice("format", format, ("tif", "zarr"))
    if get_suffix(location := resolve_path(directory)) in (*TIFF_SUFFIXES, ".zarr", ".csv", ".img", ".hdr"):
        raise InputError(f"Multiple scenes need an output directory; got the file path {location}.")
    return [resolve_path(f"{location}/{name}.{format}") for name in names]


def plan_scenes(
    mapper: SceneMapper,
    sources: Mapping[str, Any],
    outputs: Sequence[str],
    overwrite: bool,
    shard: slice = slice(None),
) -> list[SceneState]:
    """Return the initial state of each scene in ``shard``, and raise if a map is not writable."""
    model = mapper.fingerprint_model()
    settings = model, mapper.fingerprint_options()
    scenes = []
    for (name, source), output in list(zip(sources.items(), outputs, strict=True))[shard]:
        image = resolve_scene_image(os.fspath(source)) if is_path(source) else None
        fingerprint = _fingerprint_scene(settings, image or source) if all(settings) else None
        plan = plan_output(output, "map", fingerprint, overwrite)
        provenance = describe_origin(image, model) if image else {"model": model}
        scenes.append(SceneState(name, source, replace(plan, provenance=provenance)))
    return scenes


def _fingerprint_scene(settings: object, cube: Any) -> str | None:
    """Return None for a user's Dask array, whose name need not change with its content."""
    if is_path(cube):
        return compute_fingerprint(settings, [cube])
    layers = cube.values() if isinstance(cube, xr.Dataset) else [cube]
    arrays = [layer.data if isinstance(layer, xr.DataArray) else layer for layer in layers]
    is_identified = all(isinstance(array, np.ndarray) or is_content_addressed(array) for array in arrays)
    return compute_fingerprint((settings, cube)) if is_identified else None
