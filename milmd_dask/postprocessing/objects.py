"""Find the connected regions of detections or classes in each scene, and merge them into one table."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.estimators.time_stacks import split_cubes
from milmd_dask.evaluation.scenes import (
    as_map_cube,
    get_2d_layers,
    get_cubes_by_name,
    get_maps_by_name,
    load_map_stack,
)
from milmd_dask.io.geo.grid import get_grid
from milmd_dask.io.maps.legend import decode_layer
from milmd_dask.io.maps.schema import (
    NO_MATERIAL_CODE,
    NODATA_CODE,
    MapType,
    get_map_type,
    has_material_legend,
)
from milmd_dask.io.time_axis import get_date, split_map
from milmd_dask.postprocessing.library_matching import convert_to_bands, match_library_entries, object_spectra
from milmd_dask.postprocessing.object_statistics import (
    ObjectRule,
    ObjectStatistics,
    compute_object_statistics,
)
from milmd_dask.postprocessing.scene_objects import SceneObjects, georeference_objects, merge_scenes
from milmd_dask.types import ArrayLike, CubeLike, Floats, Ints, PathLike
from milmd_dask.validation import check_count, check_threshold

type MapLike = PathLike | ArrayLike
type _CodeTables = dict[str, dict[Any, int]]  # for each integer layer, the campaign-wide code of each value


def find_objects(
    map: MapLike | Sequence[MapLike] | Mapping[str, MapLike],
    threshold: float | None = None,
    min_pixels: int = 1,
    *,
    cubes: CubeLike | Sequence[CubeLike] | Mapping[str, CubeLike] | None = None,
    library: PathLike | xr.DataArray | None = None,
    by: str | None = None,
) -> pd.DataFrame:
    """Return the connected regions of a map that score above a threshold, by descending score.

    Pixels that touch at a corner are connected, and so are regions of two georeferenced scenes that touch
    or overlap, unless their dates differ. The map is read once, block by block, and the result is
    independent of its chunks.

    Parameters
    ----------
    map : A map or its path. For several scenes, a list of them or a dict keyed by scene name.
    threshold : By default each map's ``attrs["threshold"]``. In a map of materials, the default objects are
        the regions of each material instead.
    min_pixels : The minimum pixel count of an object.
    cubes : The cube of each map, in the same form. Adds the column ``spectrum``, each object's mean.
    library : Spectra or their path. Adds each object's three nearest entries as ``match_1`` to ``match_3``,
        and their spectral angles in degrees as ``angle_1`` to ``angle_3``. For matching, an object's pixels
        are normalised to equal brightness before they are averaged.
    by : An integer layer, such as ``"signature"``; by default ``"material"``, if the map has it. Pixels with
        different codes in it are never merged. For a novelty map, ``"class"`` gives the regions of every
        class, known or not, unless ``threshold`` is set.

    Returns
    -------
    One row per object: ``id``; ``scene``; any ``time``; ``pixels``; ``area`` in square metres (in pixels
    without georeferencing); the centroid ``x``, ``y``; the peak pixel's ``row`` and ``column`` in that scene;
    ``mean_score`` and the maximum ``score``; the mean or mode of each other layer; and the outline as a
    shapely ``geometry``. ``attrs["crs"]`` is the CRS of the first scene that has one.

    Examples
    --------
    >>> scores = np.zeros((6, 8))
    >>> scores[1:3, 1:4] = 0.7
    >>> scores[4, 6] = 0.9
    >>> find_objects(scores, threshold=0.5)[["id", "pixels", "x", "y", "score"]]
       id  pixels    x    y  score
    0   1       1  6.5  4.5    0.9
    1   2       6  2.5  2.0    0.7
    """
    if library is not None and cubes is None:
        raise InputError("library requires the objects' spectra; got cubes=None. Pass the cubes too.")
    maps = get_maps_by_name(map)
    scene_cubes = dict.fromkeys(maps) if cubes is None else get_cubes_by_name(cubes, list(maps))
    scenes = {}
    for name, source in maps.items():
        date_cubes = split_cubes(scene_cubes[name])
        for date, layers in split_map(load_map_stack(source)).items():
            if cubes is not None and date not in date_cubes:
                raise InputError(f"cubes must have the dates of the map; got none for {date or name!r}.")
            scene = f"{name} {date}".rstrip() if len(maps) > 1 else date or name
            scenes[scene] = find_scene_objects(layers, date_cubes.get(date), threshold, min_pixels, by)
    return merge_scene_objects(scenes, library)


def find_scene_objects(
    dataset: xr.Dataset, cube: Any, threshold: float | None = None, min_pixels: int = 1, by: str | None = None
) -> SceneObjects:
    """Find the objects of one map. The parameters are as for ``find_objects``."""
    layers = get_2d_layers(dataset)
    rule = _resolve_rule(dataset, threshold, check_count("min_pixels", min_pixels), by)
    if by is not None and (by not in layers or layers[by].dtype.kind == "f"):
        raise InputError(
            f"by must name an integer layer; got {by!r}. The map has {format_names(list(layers))}."
        )
    grid = get_grid(layers["score"])
    pixels = None if cube is None else as_map_cube(cube, grid.shape)
    arrays = {name: layer.data for name, layer in layers.items()}
    return SceneObjects(
        georeference_objects(compute_object_statistics(arrays, pixels, rule), grid),
        replace(grid, positions=None),
        rule,
        {name: layer.attrs for name, layer in layers.items()},
        pixels.wavelengths if pixels else None,
        get_date(dataset),
    )


def _resolve_rule(
    dataset: xr.Dataset, threshold: float | None, min_pixels: int, by: str | None
) -> ObjectRule:
    """Apply the defaults of ``find_objects``. The regions of a map's own classes have no minimum score."""
    if by is None and has_material_legend(dataset):
        by = "material"
    if threshold is None and by == "material":
        return ObjectRule(-np.inf, min_pixels, by, NO_MATERIAL_CODE)
    if threshold is None and by == "class" and get_map_type(dataset) is MapType.CLASSES:
        return ObjectRule(-np.inf, min_pixels, by)
    if threshold is None:
        threshold = dataset.attrs.get("threshold", dataset["score"].attrs.get("threshold"))
    if threshold is None:
        raise InputError("The map has no threshold attribute. Pass threshold.")
    check_threshold(threshold, allow_infinite=True)
    return ObjectRule(float(threshold), min_pixels, by)


def merge_scene_objects(
    scenes: dict[str, SceneObjects], library: PathLike | xr.DataArray | None = None
) -> pd.DataFrame:
    """Return the table of ``find_objects`` from each scene's objects, keyed by scene name."""
    first = next(iter(scenes.values()))
    crs = next((scene.grid.crs for scene in scenes.values() if scene.grid.crs), None)
    if crs and (names := [name for name, scene in scenes.items() if not scene.grid.crs]):
        message = (
            f"The objects of {format_names(names)} have no outline or area, because their maps have no CRS."
        )
        warnings.warn(message, DataWarning, stacklevel=3)
    code_tables: _CodeTables = {}
    aligned = [_align_scene(scene, index, first, code_tables) for index, scene in enumerate(scenes.values())]
    statistics = merge_scenes(aligned, crs)
    is_listed = statistics.sums["distinct pixels"] > first.rule.min_pixels - 0.5
    order = statistics.sort_by_score(np.flatnonzero(is_listed))
    table = _build_table(statistics, order, scenes, code_tables)
    thresholds = {scene.rule.threshold for scene in scenes.values()}
    table.attrs.update(
        crs=crs, threshold=None if len(thresholds) > 1 or -np.inf in thresholds else thresholds.pop()
    )
    if "spectrum" in table:
        table.attrs["wavelengths"] = None if first.wavelengths is None else first.wavelengths.tolist()
    if library is not None:
        spectra = object_spectra(table.assign(spectrum=list(statistics.sums["normalised spectrum"][order])))
        for name, column in match_library_entries(spectra, library).items():
            table.insert(table.columns.get_loc("spectrum"), name, column.to_numpy())
    return table


def _align_scene(
    scene: SceneObjects, index: int, first: SceneObjects, code_tables: _CodeTables
) -> SceneObjects:
    """Convert a scene's objects to the bands of ``first``, and to ``code_tables``, which it extends."""
    sums = dict(scene.statistics.sums)
    if "spectrum" in sums and scene is not first:
        n_bands = first.statistics.sums["spectrum"].shape[1]
        for name in ("spectrum", "normalised spectrum"):
            sums[name] = convert_to_bands(sums[name], scene.wavelengths, first.wavelengths, n_bands)
    peak = scene.statistics.peak | {"scene": np.full(len(scene.statistics), index)}
    histograms = {}
    for name, (objects, codes, counts) in scene.statistics.histograms.items():
        scene_codes, inverse = np.unique(codes, return_inverse=True)
        values = decode_layer(scene_codes, scene.layer_attrs[name]).tolist()
        table = code_tables.setdefault(name, {})
        new_codes = np.array(
            [-1 if value in (None, NODATA_CODE) else table.setdefault(value, len(table)) for value in values],
            int,
        )
        histograms[name] = np.array([objects, new_codes[inverse], counts])
        if name == scene.rule.by:
            peak["code"] = new_codes[np.searchsorted(scene_codes, peak["code"])]
    return replace(scene, statistics=ObjectStatistics(sums, peak, histograms, scene.statistics.runs))


def _build_table(
    statistics: ObjectStatistics, order: Ints, scenes: dict[str, SceneObjects], code_tables: _CodeTables
) -> pd.DataFrame:
    """Return a row for each object index in ``order``."""
    sums = {name: values[order] for name, values in statistics.sums.items()}
    peak = {name: values[order] for name, values in statistics.peak.items()}
    x, y = sums["centre"].T / sums["pixels"]
    columns: dict[str, Any] = {
        "id": np.arange(len(order)) + 1,
        "scene": np.array(list(scenes), object)[peak["scene"]],
        "pixels": np.rint(sums["distinct pixels"]).astype(np.int64),
        "area": sums["area"],
        "x": x,
        "y": y,
        "row": peak["row"],
        "column": peak["column"],
        "mean_score": _compute_means(sums["layer score"]),
        "score": peak["score"].astype(np.float64),
    }
    for name in list(next(iter(scenes.values())).layer_attrs)[1:]:
        column = f"{name}_layer" if name in (*columns, "spectrum", "geometry", "verdict") else name
        if name in statistics.histograms:
            modes = np.array([*code_tables[name], None], object)[statistics.compute_modes(name)[order]]
            columns[column] = pd.Series(modes).infer_objects()
        elif f"layer {name}" in sums:
            columns[column] = _compute_means(sums[f"layer {name}"])
    if "spectrum" in sums:
        spectra = (sums["spectrum"] / sums["pixels"][:, None]).astype(np.float32)
        columns["spectrum"] = pd.Series(list(spectra), dtype=object)
    table = pd.DataFrame(columns | {"geometry": peak["outline"]})
    if (dates := pd.Series([scene.date for scene in scenes.values()])).notna().any():
        table.insert(2, "time", dates.to_numpy()[peak["scene"]])
    return table


def _compute_means(sums_and_counts: Floats) -> Floats:
    sums, counts = sums_and_counts.T
    return np.asarray(sums / np.where(counts, counts, np.nan))
