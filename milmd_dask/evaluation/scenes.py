"""The maps and cubes of a campaign: loading them, naming them, and selecting their image layers."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from milmd_dask.data.inputs import Pixels, as_cube
from milmd_dask.display import format_names
from milmd_dask.errors import InputError
from milmd_dask.io.cubes.arrays import is_path
from milmd_dask.io.cubes.scenes import derive_scene_names
from milmd_dask.io.files.urls import parse_url
from milmd_dask.io.geo.grid import get_spatial_dims
from milmd_dask.io.maps.map_io import as_map_dataset, open_map
from milmd_dask.io.maps.schema import get_layer_spec
from milmd_dask.io.time_axis import drop_time_axis


def load_map_stack(source: Any) -> xr.Dataset:
    """Return a map of any number of dates as a Dataset, from its path or from scores of any array type."""
    return open_map(source) if is_path(source) else as_map_dataset(source)


def load_map_dataset(source: Any) -> xr.Dataset:
    """Return a map as ``load_map_stack`` does. It must have one date at most."""
    return drop_time_axis(load_map_stack(source))


def get_2d_layers(layers: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the layers of shape (y, x), score first. Per-signature scores become their max and argmax."""
    axes = get_spatial_dims(layers["score"])
    score = layers["score"].transpose(*axes, ...)
    if score.ndim > 3 or not score.size:
        raise InputError(f"map must have shape (y, x) or (y, x, signature); got {score.shape}.")
    score = score.astype(np.result_type(score.dtype, np.float32), copy=False)
    images = {"score": score}
    if score.ndim == 3:
        axis = score.dims[2]
        filled = score.fillna(-np.inf)
        images["score"] = filled.max([axis]).where(score.notnull().any([axis]))
        names = score[axis].to_numpy().tolist()
        images[str(axis)] = filled.reduce(np.argmax, [axis]).assign_attrs(names=names)
    for name, layer in layers.items():
        if name != "score" and set(layer.dims) == set(axes) and get_layer_spec(name, layer.dtype).is_column:
            images[str(name)] = layer.transpose(*axes)
    return images


def as_map_cube(cube: Any, map_shape: tuple[int, ...]) -> Pixels:
    """Convert ``cube`` to the axis order (y, x, band). It must have a spectrum for each pixel of its map."""
    pixels = as_cube(cube)
    if pixels.data.shape[:-1] != map_shape:
        raise InputError(f"The map has shape {map_shape}, but its cube has {pixels.data.shape}.")
    return pixels


def get_maps_by_name(maps: Any) -> dict[str, Any]:
    """Return one map, or a list or dict of maps, keyed by scene name."""
    if isinstance(maps, Mapping) and not isinstance(maps, xr.Dataset):
        maps_by_name = {str(name): scene_map for name, scene_map in maps.items()}
    else:
        maps = maps if _is_map_sequence(maps) else [maps]
        sources = [_get_source_path(scene_map) or str(number) for number, scene_map in enumerate(maps, 1)]
        maps_by_name = dict(zip(derive_scene_names(sources), maps, strict=True))
    if not maps_by_name:
        raise InputError(f"There is no map in {maps!r}. Pass at least one.")
    return maps_by_name


def get_cubes_by_name(cubes: Any, names: list[str]) -> dict[str, Any]:
    """Return one cube, a list in the order of ``names``, or a dict of cubes, keyed by scene name."""
    if isinstance(cubes, Mapping) and not isinstance(cubes, xr.Dataset):
        cubes_by_name = {str(name): cube for name, cube in cubes.items()}
        if missing := [name for name in names if name not in cubes_by_name]:
            raise InputError(
                f"There is no cube for the scenes {format_names(missing)}. Pass one for each map."
            )
        return cubes_by_name
    cubes = cubes if isinstance(cubes, list | tuple) else [cubes]
    if len(cubes) != len(names):
        raise InputError(f"There are {len(names)} maps but {len(cubes)} cubes. Pass one cube for each map.")
    return dict(zip(names, cubes, strict=True))


def _is_map_sequence(value: object) -> bool:
    """Return whether ``value`` is a sequence of maps. A list of rows of numbers is one map."""
    if not isinstance(value, list | tuple):
        return False
    return not value or isinstance(value[0], str | os.PathLike | xr.Dataset) or np.ndim(value[0]) > 1


def _get_source_path(scene_map: Any) -> str | None:
    if isinstance(scene_map, str | os.PathLike):
        return parse_url(os.fspath(scene_map))
    source: str | None = getattr(scene_map, "encoding", {}).get("source")
    return source and parse_url(source)
