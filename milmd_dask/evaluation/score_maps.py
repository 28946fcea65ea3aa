"""Evaluate score maps against labels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from milmd_dask.data.inputs import as_image
from milmd_dask.errors import InputError
from milmd_dask.evaluation.curves import LabelledScores, count_roc_scores
from milmd_dask.evaluation.geometry import assign_target_ids, compute_row_pixel_areas, mask_overlaps
from milmd_dask.evaluation.results import Evaluation
from milmd_dask.evaluation.scenes import get_maps_by_name
from milmd_dask.io.class_names import ClassKey, to_class_key
from milmd_dask.io.cubes.arrays import as_array, is_data_array, is_path
from milmd_dask.io.maps.map_io import open_map
from milmd_dask.io.maps.materials import as_public_map
from milmd_dask.io.maps.schema import has_material_legend
from milmd_dask.io.time_axis import drop_time_axis
from milmd_dask.labels.alignment import GriddedImage, LabelOptions, align_labels, read_label_sets
from milmd_dask.labels.classes import assign_roles
from milmd_dask.labels.regions import Regions, split_into_strips
from milmd_dask.types import Bools, ClassesLike, CrsLike, LabelsLike, ScenesLike


def evaluate(
    scores: ScenesLike,
    truth: LabelsLike | Sequence[LabelsLike],
    *,
    positive: ClassesLike | None = None,
    negative: ClassesLike | None = None,
    field: str | None = None,
    halo: float | None = None,
    crs: CrsLike | None = None,
    layer: str | None = None,
    pixel_area: float | None = None,
) -> Evaluation:
    """Compute the ROC curve of scores in two passes with bounded memory. NaN scores are skipped and counted.

    Parameters
    ----------
    scores : An array of any shape, a map or its path; higher is more like a target. For a campaign, a list
        or dict of maps, whose overlaps are counted once.
    truth : An array of the same shape, or any labels that ``make_bags`` accepts, shared or one per map.
    positive : The target classes. By default the map's materials if the labels have other classes too, and
        otherwise all classes. If they are only some of the map's materials, their own scores are evaluated.
    negative : The background classes; "unmarked" selects the pixels without a label. By default all other
        classes, and also those pixels unless points or polygons have other classes and there is no ``halo``.
    field, crs, layer : As for ``make_bags``.
    halo : If set, each point, polygon or connected region is one target, with the highest score within this
        distance: in metres, or in pixels if the map is not georeferenced. No pixel in a halo is a false
        alarm.
    pixel_area : In square metres, for rates per square metre on a map that has no CRS.

    Returns
    -------
    The curve, as arrays of shape (threshold,), and the metrics derived from it.

    Examples
    --------
    >>> evaluate([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]).auc
    0.75
    """
    if pixel_area is not None and not 0 < pixel_area < math.inf:
        raise InputError(f"pixel_area must be above 0, not {pixel_area}.")
    # With one stacked truth array, a list of images is one array of scores and not a campaign.
    is_stack = isinstance(scores, list | tuple) and getattr(truth, "ndim", 0) > 2 and not is_data_array(truth)
    sources: dict[str, Any] = {"": scores} if is_stack else get_maps_by_name(scores)
    maps = [open_map(source) if is_path(source) else source for source in sources.values()]
    if getattr(truth, "ndim", 2) == 2:  # such labels belong to one date
        maps = [drop_time_axis(layers) if _is_map_dataset(layers) else layers for layers in maps]
    arrays = list(map(_extract_scores, maps))
    if other_shapes := [array.shape for array in arrays if array.ndim != 2]:
        if is_path(truth) or halo is not None or len(arrays) > 1:
            raise InputError(
                "Label files, halos and campaigns require scores with rows and columns; "
                f"got shape {other_shapes[0]}."
            )
        arrays[0], truth = _reshape_to_columns(arrays[0], truth)
    images = _build_images(list(sources), arrays)
    needs_classes = positive is not None or negative is not None
    labels = read_label_sets(truth, len(images), LabelOptions(field, crs, layer), needs_classes)
    regions = align_labels(labels, images, halo, split_components=halo is not None)
    materials = _list_materials(maps) if not other_shapes else []
    if positive is None and negative is None:
        positive = _select_material_classes(regions, materials)
    roles = assign_roles(regions, positive, negative)
    has_check_classes = any(
        role.negative.any() and not scene.is_raster for scene, role in zip(regions, roles, strict=True)
    )
    if negative is None and not halo and has_check_classes:
        roles = [replace(role, unmarked_is_negative=False) for role in roles]
    targets = _list_classes(regions, [role.positive for role in roles])
    threshold = _get_common_threshold(maps)
    indices = _find_material_indices(targets, materials)
    # A mask marks any target, even if its class 1 has the name of a material.
    if 0 < len(indices) < len(materials) and (positive is not None or list(targets) != ["1"]):
        arrays = [
            layers["material_score"].isel(material=indices).max("material")
            for layers in map(as_public_map, maps)
        ]
        images = _build_images(list(sources), arrays)
        threshold = None
    labelled_maps = list(map(LabelledScores, (image.data for image in images), regions, roles, strict=True))
    grids = [image.grid for image in images]
    target_ids = None if halo is None else assign_target_ids(regions, grids, not isinstance(labels, list))
    points, n_skipped, n_background = count_roc_scores(labelled_maps, target_ids, threshold)
    row_areas: list[Any] = list(map(compute_row_pixel_areas, grids))
    if pixel_area is None and all(areas is not None for areas in row_areas):
        pixel_area = float(np.average(list(map(np.mean, row_areas)), weights=n_background))
    background = list(_list_classes(regions, [role.negative for role in roles]))
    if any(role.unmarked_is_negative for role in roles):
        background.append("unlabelled")
    return Evaluation(
        *points, n_skipped, pixel_area and float(pixel_area), threshold, list(targets), background
    )


def _build_images(names: list[str], arrays: list[Any]) -> list[GriddedImage]:
    """Return the scores of each map, with NaN wherever an earlier map has a score."""
    images = [
        GriddedImage(split_into_strips(data), grid, name or None)
        for name, (data, grid) in zip(names, map(as_image, arrays), strict=True)
    ]
    return mask_overlaps(images, [~np.isnan(image.data) for image in images]) if len(images) > 1 else images


def _list_materials(maps: Sequence[Any]) -> list[ClassKey]:
    """Return the materials that all ``maps`` score, or none if they differ."""
    names = [
        layers["material"].attrs["names"]
        for layers in maps
        if _is_map_dataset(layers) and has_material_legend(layers) and "material_score" in layers
    ]
    return list(map(to_class_key, names[0])) if names and names == [names[0]] * len(maps) else []


def _list_classes(map_regions: Sequence[Regions], masks: Sequence[Bools]) -> dict[str, Any]:
    """Return the classes of the regions that ``masks`` select, by name. A raster's 0 is no class."""
    classes = {}
    for regions, mask in zip(map_regions, masks, strict=True):
        for code in np.unique(regions.codes[mask]):
            value = regions.classes[code]
            if not (regions.is_raster and value == 0):
                classes[str(regions.class_names.get(value, value))] = value
    return classes


def _find_material_indices(classes: dict[str, Any], materials: list[ClassKey]) -> list[int]:
    """Return the indices of the ``materials`` that have the name or number of one of ``classes``."""
    keys = set(map(to_class_key, [*classes, *classes.values()]))
    return [index for index, material in enumerate(materials) if material in keys]


def _select_material_classes(map_regions: Sequence[Regions], materials: list[ClassKey]) -> list[Any] | None:
    """Return the label classes that are materials, or None unless that is a proper subset of them."""
    classes = _list_classes(map_regions, [np.ones(len(regions.names), bool) for regions in map_regions])
    selected = [value for name, value in classes.items() if _find_material_indices({name: value}, materials)]
    is_mask = set(map(to_class_key, classes)) <= {-1.0, 0.0, 1.0}
    return selected if 0 < len(selected) < len(classes) and not is_mask else None


def _is_map_dataset(source: Any) -> bool:
    return isinstance(source, xr.Dataset) and "score" in source


def _extract_scores(scores: Any) -> Any:
    if isinstance(scores, xr.Dataset):
        if "score" not in scores:
            raise InputError(f"The dataset has no variable 'score'. Pass one of {list(scores.data_vars)}.")
        scores = scores["score"]
    if not is_data_array(scores):
        scores = as_array(scores)
    if scores.dtype.kind not in "biuf" or not scores.ndim or not scores.size:
        raise InputError(
            f"scores must be a non-empty array of real numbers; got {scores.dtype} of shape {scores.shape}."
        )
    return scores


def _reshape_to_columns(scores: Any, truth: Any) -> tuple[Any, Any]:
    """Return scores that are not two-dimensional, and their truth, as single-column images."""
    if is_data_array(scores) and is_data_array(truth) and set(scores.dims) == set(truth.dims):
        truth = truth.transpose(*scores.dims)
    values = as_array(scores)
    classes = as_array(truth)
    if values.shape != classes.shape:
        raise InputError(f"scores and truth must have one shape; got {values.shape} and {classes.shape}.")
    attrs = truth.attrs if is_data_array(truth) else None
    return values.reshape(-1, 1), xr.DataArray(classes.reshape(-1, 1), attrs=attrs)


def _get_common_threshold(maps: Sequence[Any]) -> float | None:
    thresholds: set[Any] = {getattr(layers, "attrs", {}).get("threshold") for layers in maps}
    return None if len(thresholds) > 1 or None in thresholds else float(thresholds.pop())
