"""Assemble the HTML report from maps, objects and evaluations."""

import datetime
from collections.abc import Mapping
from functools import cache
from typing import Any

import pandas as pd
import xarray as xr

from milmd_dask import __version__
from milmd_dask.data.inputs import to_numpy
from milmd_dask.display import format_html_table, format_names
from milmd_dask.errors import InputError, import_optional
from milmd_dask.evaluation.results import ClassEvaluation, Evaluation
from milmd_dask.evaluation.scenes import get_cubes_by_name, get_maps_by_name, load_map_dataset
from milmd_dask.io.geo.projection import format_crs
from milmd_dask.io.maps.colours import format_colour
from milmd_dask.io.maps.schema import MapType, get_map_type
from milmd_dask.io.store.transaction import open_output
from milmd_dask.postprocessing.clustering import UnknownKinds
from milmd_dask.postprocessing.objects import find_objects
from milmd_dask.types import PathLike, ScenesLike
from milmd_dask.visualization.images import compute_stretch_limits
from milmd_dask.visualization.report import charts, formatting, map_figures, rendering, summaries
from milmd_dask.visualization.report.mosaics import MappedScene
from milmd_dask.visualization.report.weaknesses import list_weaknesses

MAX_OBJECT_CARDS = 10
_OBJECT_COLUMNS = ["id", "scene", "pixels", "area", "x", "y", "score", "geometry"]


def write_report(
    map: ScenesLike,
    path: PathLike,
    *,
    cube: ScenesLike | None = None,
    objects: pd.DataFrame | None = None,
    kinds: UnknownKinds | None = None,
    evaluation: Evaluation | ClassEvaluation | None = None,
    settings: Mapping[str, object] | None = None,
    title: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a self-contained HTML report on a map or a campaign, for readers who need only the findings.

    It has totals, a map with numbered outlines, the area of each class, an image and a spectrum of each top
    object, a non-technical explanation of the accuracy and threshold, and the settings. If the model is weak,
    it says so first. Its size is independent of the map's.

    Parameters
    ----------
    map : Any map, or its path. For a campaign, a list or a dict by scene name.
    path : The output path, ending in ``.html``.
    cube : The cube of each map, in the same form as ``map``. Adds imagery and spectra.
    objects : The result of ``find_objects`` on these maps, in listing order. By default, all objects above
        the maps' thresholds, by descending score. Several materials are listed in turn.
    kinds : The result of ``group_unknowns``. Adds the kinds of unknown, and is the default for ``objects``.
    evaluation : The result of ``evaluate`` or ``evaluate_classes``. Adds its metrics, and its ROC curve or
        confusion matrix. For a random sample, adds the estimated areas with their 95% intervals.
    settings : Further settings, listed after the model's.
    title : The page title. By default, it names the type of map.
    overwrite : Replace an existing report.

    Examples
    --------
    >>> import pathlib, tempfile, numpy as np
    >>> scores = xr.Dataset({"score": (("y", "x"), np.eye(20))}, attrs={"threshold": 0.5})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_report(scores, page := pathlib.Path(directory, "report.html"), title="Survey")
    ...     "<h1>Survey</h1>" in page.read_text("utf-8")
    True
    """
    if not isinstance(evaluation, Evaluation | ClassEvaluation | None):
        raise InputError(f"evaluation must come from evaluate or evaluate_classes; got {evaluation!r:.40}.")
    template = _load_template()
    with open_output(path, "report", overwrite=overwrite) as output:
        scenes = _open_scenes(map, cube, kinds)
        objects = kinds.objects if objects is None and kinds is not None else objects
        declared = {scene: _get_declared_threshold(scene, objects) for scene in scenes}
        thresholds = {
            scene: _estimate_default_threshold(scene) if threshold is None else threshold
            for scene, threshold in declared.items()
        }
        if objects is None:  # without spectra, which are sampled later for the objects that have a card
            objects = find_objects(
                {scene.name: scene.layers.assign_attrs(threshold=thresholds[scene]) for scene in scenes}
            )
        else:
            objects = _check_objects(objects, [scene.name for scene in scenes])
        terms = summaries.select_terms(scenes[0].layers)
        page = template.render(
            title=terms.title if title is None else title,
            date=datetime.date.today(),
            version=__version__,
            terms=terms,
            scenes=scenes,
            **_build_object_context(thresholds, objects, kinds, terms, evaluation),
            is_default_threshold=None in declared.values(),
            **_build_accuracy_context(thresholds, evaluation, settings),
        )
        output.stage_file().write_text(page, "utf-8", errors="replace")


def _build_object_context(
    thresholds: dict[MappedScene, float],
    objects: pd.DataFrame,
    kinds: UnknownKinds | None,
    terms: summaries.ReportTerms,
    evaluation: Evaluation | ClassEvaluation | None,
) -> dict[str, Any]:
    """Return the template variables for the totals, maps and object tables."""
    scenes = list(thresholds)
    layers = scenes[0].layers
    class_result = evaluation if isinstance(evaluation, ClassEvaluation) else None
    surveyed = summaries.SurveyedArea.from_scenes(scenes, class_result)
    if len(formatting.list_known_classes(layers, "signature")) == 1 or terms.has_materials:
        objects = objects.drop(columns="signature", errors="ignore")  # it says nothing new
    numbered = summaries.select_numbered_objects(objects, terms)
    classes_first = terms.has_materials or (
        bool(surveyed.classes) and get_map_type(layers) is MapType.CLASSES
    )
    figures = map_figures.build_map_figures(scenes, thresholds, numbered, MAX_OBJECT_CARDS, classes_first)
    kind_entries, kinds_chart = summaries.summarize_unknown_kinds(kinds) if kinds else ([], None)
    return {
        "crs": format_crs(objects.attrs.get("crs") or scenes[0].grid.crs),
        "surveyed": surveyed,
        "class_result": class_result,
        "object_count": len(objects),
        "object_area": float(objects[surveyed.size_column].sum()),
        "min_pixels": int(objects["pixels"].min()) if len(objects) else 1,
        "figures": figures,
        "objects": summaries.build_object_entries(numbered, scenes, figures, MAX_OBJECT_CARDS),
        "groups": summaries.aggregate_objects(objects, surveyed.size_column),
        "signature_chart": summaries.build_signature_chart(layers),
        "kinds": kind_entries,
        "kinds_chart": kinds_chart,
    }


def _build_accuracy_context(
    thresholds: dict[MappedScene, float],
    evaluation: Evaluation | ClassEvaluation | None,
    settings: Mapping[str, object] | None,
) -> dict[str, Any]:
    """Return the template variables for the threshold, accuracy and settings."""
    scene_attrs = [scene.layers.attrs for scene in thresholds]
    model_settings = scene_attrs[0].get("settings", {})
    # The rates that a model records hold only at its own threshold.
    is_model_threshold = list(thresholds.values()) == [attrs.get("threshold") for attrs in scene_attrs]
    levels = sorted(set(thresholds.values()))
    return {
        "scene_attrs": scene_attrs,
        "thresholds": levels,
        "is_model_threshold": is_model_threshold,
        "false_alarm_rate": model_settings.get("false_alarm_rate") if is_model_threshold else None,
        "weaknesses": list_weaknesses(scene_attrs, evaluation, is_model_threshold),
        "roc_result": evaluation if isinstance(evaluation, Evaluation) else None,
        "settings": format_html_table(
            "Model and inputs", {**model_settings, "threshold": levels, **(settings or {})}
        ),
    }


@cache
def _load_template() -> Any:
    jinja2 = import_optional("jinja2", "plot")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("milmd_dask.visualization.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=formatting.format_number,
        score=formatting.format_score,
        percent=formatting.format_percent,
        area=formatting.format_area,
        interval=formatting.format_interval,
        class_name=formatting.format_class_name,
        class_list=formatting.format_class_list,
        roc_chart=charts.build_roc_chart,
        css=format_colour,
        crs_name=format_crs,
    )
    environment.globals.update(score_colours=rendering.SCORE_COLOURS, flag_colour=rendering.FLAG_COLOUR)
    return environment.get_template("page.html")


def _open_scenes(maps: Any, cubes: Any, kinds: UnknownKinds | None) -> list[MappedScene]:
    """Pair each map with its cube, if any, and add the ``kind`` layer from ``kinds``."""
    maps = get_maps_by_name(maps)
    if cubes is None or (isinstance(cubes, Mapping) and not isinstance(cubes, xr.Dataset)):
        cubes = dict.fromkeys(maps) | dict(cubes or {})  # the cube of any scene is optional
    cubes = get_cubes_by_name(cubes, list(maps))
    datasets = {name: load_map_dataset(source) for name, source in maps.items()}
    if kinds is not None:
        if len(kinds.maps) != len(datasets):
            raise InputError(
                f"kinds was computed from {len(kinds.maps)} maps, but map has {len(datasets)}. "
                "Pass the same maps to group_unknowns."
            )
        for name, kind_map in zip(maps, kinds.maps.values(), strict=True):
            datasets[name] = datasets[name].assign(kind=kind_map["kind"])
    return [MappedScene.from_layers(name, layers, cubes[name]) for name, layers in datasets.items()]


def _get_declared_threshold(scene: MappedScene, objects: pd.DataFrame | None) -> float | None:
    """Return the threshold recorded in ``objects`` or else in the map, or None if neither has one."""
    sources = ({} if objects is None else objects.attrs, scene.layers.attrs, scene.layers["score"].attrs)
    return next((float(attrs["threshold"]) for attrs in sources if attrs.get("threshold") is not None), None)


def _estimate_default_threshold(scene: MappedScene) -> float:
    """Return the 99th percentile of a sample of at most 1000 x 1000 scores."""
    row_stride, column_stride = (-(-length // 1000) for length in scene.grid.shape)
    sample = to_numpy(scene.layers["score"].data[::row_stride, ::column_stride])
    return float(compute_stretch_limits(sample, 99, 100)[0])


def _check_objects(objects: pd.DataFrame, scene_names: list[str]) -> pd.DataFrame:
    """Return ``objects``, and raise if they are from other scenes. A single scene's name may differ."""
    if not isinstance(objects, pd.DataFrame) or not set(_OBJECT_COLUMNS) <= set(objects):
        raise InputError(
            f"objects must be a table from find_objects, with the columns {format_names(_OBJECT_COLUMNS)}."
        )
    if not objects["id"].is_unique:
        raise InputError("objects has duplicate ids. Pass all maps to a single call of find_objects.")
    if len(scene_names) == 1 and objects["scene"].nunique() == 1:
        return objects.assign(scene=scene_names[0])
    if len(unmatched := objects["scene"][~objects["scene"].isin(scene_names)].unique()):
        raise InputError(
            f"objects has the scenes {format_names(unmatched)}, but map has {format_names(scene_names)}. "
            "Pass the same maps to find_objects."
        )
    return objects
