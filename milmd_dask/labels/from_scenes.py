"""Bags and class samples from scenes and their labels."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from milmd_dask.data.bags import Bags
from milmd_dask.data.inputs import Pixels, as_cube, to_numpy
from milmd_dask.data.materials import encode_materials
from milmd_dask.data.rows import match_common_bands
from milmd_dask.data.scale_check import check_same_scale
from milmd_dask.data.scene_bags import SceneBags
from milmd_dask.data.scene_sample import SAMPLE_ENCODING_KEY, sample_scenes
from milmd_dask.errors import InputError
from milmd_dask.io.class_names import to_class_key
from milmd_dask.io.cubes.arrays import is_path
from milmd_dask.io.cubes.scenes import is_single_scene, list_scenes
from milmd_dask.labels.alignment import (
    GriddedImage,
    LabelOptions,
    align_labels,
    get_scene_titles,
    prefix_scene_errors,
    read_label_sets,
)
from milmd_dask.labels.background import SPARSE_RATIO, sample_background
from milmd_dask.labels.bag_rules import BagRule, ClassRule, RegionRule, TileRule
from milmd_dask.labels.classes import assign_roles, select_marked_classes
from milmd_dask.labels.extraction import PixelSelection, extract_pixels, select_labelled_pixels
from milmd_dask.labels.raster import LabelRaster
from milmd_dask.labels.rasterization import VectorLabels
from milmd_dask.labels.regions import Regions, warn_excluded
from milmd_dask.numerics.sampling import BLOCK_SIDE
from milmd_dask.parallel.blocks import BLOCK_BYTES, map_elementwise
from milmd_dask.types import Bools, ClassesLike, CrsLike, CubeLike, Ints, LabelsLike, Values
from milmd_dask.validation import check_count

_DEFAULT_REGION_GUARD = 2  # pixels
_GROUP_SIDE = 20  # pixels; with 10, the rest of a block's field still biases held-out scores
_MAX_EAGER_BYTES = 16 * BLOCK_BYTES  # a larger cube is not read until its bags are saved or used
_MAX_CACHED_BYTES = 2**30


def make_bags(
    cube: CubeLike | Sequence[CubeLike],
    labels: LabelsLike | Sequence[LabelsLike],
    *,
    positive: ClassesLike | None = None,
    negative: ClassesLike | None = None,
    field: str | None = None,
    by: Literal["tile", "region"] | None = None,
    tile: int = 5,
    radius: float | None = None,
    guard: int | None = None,
    max_background_pixels: int | None = 1_000_000,
    crs: CrsLike | None = None,
    layer: str | None = None,
) -> Bags:
    """Group the pixels of scenes into labelled bags. A ``DataWarning`` reports anything excluded.

    Parameters
    ----------
    cube : path or (row, column, band); or a list, directory or glob pattern of them
    labels : path, (row, column), frame or geometries; or a list with one per cube
        A raster of classes, in which 0 is unmarked; or points or polygons. Objects with a column
        ``verdict`` are a review: true ones are positive, false ones negative, and no other pixel is used.
        A true object keeps its ``material``, and a verdict may instead name another material.
    positive : optional
        The target classes, by number or name. By default, all but those such as "no" or "background".
        Each is a material. A tile with several takes the commonest.
    negative : optional
        The background classes, with 0 or "unmarked" for unmarked pixels. By default, all the rest.
    field : optional
        The attribute or column that holds the classes of points and polygons.
    by : "tile" or "region", optional
        By default, tiles for a raster and regions for points and polygons.
    tile : int
        The side of a tile, in pixels.
    radius : optional
        The distance by which each label is dilated: metres, or pixels if the scene is not georeferenced.
    guard : optional
        The width in pixels of the ring around positive labels that is excluded from negative bags.
        By default 2 for regions, and 0 for tiles and reviews.
    max_background_pixels : int or None
        The maximum number of unmarked pixels in negative bags, over all scenes. If there are more, square
        patches that are spread over the scenes are sampled. None keeps all. Labelled pixels are always kept.
    crs : optional
        The CRS of points and polygons, if they declare none or a wrong one.
    layer : optional
        The layer to read from a file that has several.

    Returns
    -------
    Bags
        With ``X`` of shape (pixel, band), lazy if a cube is, and the position of each pixel.

    Examples
    --------
    >>> make_bags(np.arange(48).reshape(4, 4, 3), np.eye(4), tile=2).labels
    array([1, 0, 0, 1])
    """
    if by not in (None, "tile", "region"):
        raise InputError(f"by must be 'tile' or 'region'; got {by!r}.")
    check_count("tile", tile)
    check_count("guard", guard or 0, minimum=0)
    if max_background_pixels is not None:
        check_count("max_background_pixels", max_background_pixels, BLOCK_SIDE**2, sys.maxsize)
    scenes = _open_scenes(cube, labels)
    needs_classes = positive is not None or negative is not None
    parsed = read_label_sets(labels, len(scenes.images), LabelOptions(field, crs, layer), needs_classes)
    label_sets = parsed if isinstance(parsed, list) else [parsed]
    are_rasters = all(isinstance(label_set, LabelRaster) for label_set in label_sets)
    use_tiles = by == "tile" or (by is None and are_rasters)
    aligned = align_labels(parsed, scenes.images, radius, split_components=not use_tiles)
    scene_roles = assign_roles(aligned, positive, negative)
    rules: list[BagRule] = []
    for roles, regions, image in zip(scene_roles, aligned, scenes.images, strict=True):
        if use_tiles:
            rules.append(TileRule(roles, guard or 0, regions.codes, tile, image.grid.shape[1]))
        else:
            default_guard = 0 if regions.is_review else _DEFAULT_REGION_GUARD
            rules.append(RegionRule(roles, default_guard if guard is None else guard, regions.codes))
    if max_background_pixels is not None:
        arrays = [image.data for image in scenes.images]
        tile_side = tile if use_tiles else 1
        aligned = sample_background(arrays, aligned, scene_roles, max_background_pixels, tile_side)
    selections = list(map(select_labelled_pixels, scenes.cubes, aligned, rules, strict=True))
    if any(regions.sample_boxes is not None for regions in aligned) and _should_cache(selections):
        selections = [selection.with_cache() for selection in selections]
    merge_features = isinstance(parsed, VectorLabels) and not use_tiles
    codes, bag_arrays = _assign_bag_codes(selections, aligned, rules, merge_features)
    pixels = extract_pixels(selections, scenes.band_indices, codes)
    bags = SceneBags.from_pixels(
        pixels,
        bag_arrays,
        require_both=not any(regions.is_review for regions in aligned),
        wavelengths=scenes.reference.wavelengths,
        columns=scenes.reference.columns,
        scenes=tuple(image.info for image in scenes.images),
        scene_sample=sample_scenes(scenes.cubes, scenes.band_indices),
    )
    if pixels.finite is None or sum(selection.bytes_to_read for selection in selections) <= _MAX_EAGER_BYTES:
        bags.remove_nodata()
    return bags


def _should_cache(selections: list[PixelSelection]) -> bool:
    """Return whether the pixels fit in memory and are so sparse that each pass would mostly read others."""
    selected_count = sum(int(selection.sizes.sum()) for selection in selections)
    scene_pixel_count = sum(selection.cube.data.size // selection.cube.n_bands for selection in selections)
    byte_count = sum(selection.stored_bytes for selection in selections)
    return scene_pixel_count > SPARSE_RATIO * selected_count and byte_count <= _MAX_CACHED_BYTES


def _assign_bag_codes(
    selections: list[PixelSelection], aligned: list[Regions], rules: list[BagRule], merge_features: bool
) -> tuple[list[Ints], dict[str, Values]]:
    """Return the bag code for each key of each scene, and the attributes of each bag by name.

    With ``merge_features``, a polygon that spans scenes is one bag, since any part may hold the target.
    """
    classes: list[Any] = []
    tables = []
    guarded_names: list[str] = []
    for number, (selection, regions, rule) in enumerate(zip(selections, aligned, rules, strict=True), 1):
        class_indices, names, is_unmarked = rule.describe_bags(selection.keys, regions.names)
        prefix = f"scene {number}: " if len(selections) > 1 else ""
        features = np.full(len(names), -1)
        if merge_features and regions.feature_indices is not None:
            features = np.append(regions.feature_indices, -1)[selection.keys]
        if prefix:
            names = np.where(features < 0, prefix + names, names)
        if isinstance(rule, RegionRule):
            empty = np.setdiff1d(np.flatnonzero(rule.roles.positive | rule.roles.negative), selection.keys)
            guarded_names += [name if merge_features else prefix + name for name in regions.names[empty]]
        class_indices = np.where(class_indices < 0, -1, class_indices + len(classes))
        tables.append((features, class_indices, names, is_unmarked))
        classes += regions.class_labels
    features, *columns = map(np.concatenate, zip(*tables, strict=True))
    # A merged feature has the same negative id in every scene; all other ids are unique.
    ids = np.where(features < 0, np.arange(len(features)), -1 - features)
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    first, codes = np.unique(first[inverse], return_inverse=True)
    class_indices, names, is_unmarked = (column[first] for column in columns)
    if guarded_names:
        warn_excluded("bags that contain only pixels near a target", np.setdiff1d(guarded_names, names))
    return np.split(codes, np.cumsum([len(selection.keys) for selection in selections])[:-1]), {
        "labels": (class_indices >= 0).astype(np.int64),
        "names": names,
        "materials": encode_materials(classes, class_indices),
        "is_unmarked": is_unmarked,
    }


def class_samples(
    cube: CubeLike | Sequence[CubeLike],
    labels: LabelsLike | Sequence[LabelsLike],
    *,
    field: str | None = None,
    classes: ClassesLike | None = None,
    radius: float | None = None,
    crs: CrsLike | None = None,
    layer: str | None = None,
) -> tuple[xr.DataArray, Values]:
    """Return the spectra of the labelled pixels of scenes, and the class of each.

    Parameters
    ----------
    cube, labels, field, radius, crs, layer
        As for ``make_bags``.
    classes : optional
        The classes to extract, by number or name. By default, all marked classes.

    Returns
    -------
    X : DataArray of (sample, band)
        Lazy if a cube is. Its coordinates ``scene``, ``row`` and ``column`` locate each sample, and
        ``group`` identifies its point or polygon, or in a raster its block of 20 x 20 pixels.
    y : (sample,)
        Numbers, or names as an array of objects.

    Examples
    --------
    >>> X, y = class_samples(np.arange(12).reshape(2, 2, 3), [[0, 4], [7, 7]])
    >>> X.shape, y
    ((3, 3), array([4, 7, 7]))
    """
    scenes = _open_scenes(cube, labels)
    parsed = read_label_sets(labels, len(scenes.images), LabelOptions(field, crs, layer), needs_classes=True)
    aligned = align_labels(parsed, scenes.images, radius, split_components=False)
    class_table: dict[Any, tuple[int, Any]] = {}  # the index and first spelling for each class key
    rules = []
    for regions, class_mask in zip(aligned, select_marked_classes(aligned, classes), strict=True):
        class_indices = [
            class_table.setdefault(to_class_key(name), (len(class_table), name))[0] if is_selected else -1
            for name, is_selected in zip(regions.class_labels, class_mask, strict=True)
        ]
        rules.append(ClassRule(np.array(class_indices, int)[regions.codes]))
    selections = list(map(select_labelled_pixels, scenes.cubes, aligned, rules, strict=True))
    offsets = np.cumsum([0, *(len(selection.keys) for selection in selections)])
    pixels = extract_pixels(selections, scenes.band_indices, [np.arange(*pair) for pair in pairwise(offsets)])
    pixels = pixels.drop_nodata(pixels.find_nodata())
    code_classes = np.concatenate(
        [rule.classes[selection.keys] for rule, selection in zip(rules, selections, strict=True)]
    )
    names = np.array([name for _, name in class_table.values()])
    names = names.astype(object) if names.dtype.kind == "U" else names  # samples share one copy of a name
    warn_excluded("classes that have no data in the scene", np.delete(names, code_classes[pixels.sizes > 0]))
    feature_ids = np.arange(offsets[-1])
    if isinstance(parsed, VectorLabels):  # a feature is one group in all scenes
        pairs = zip(aligned, selections, strict=True)
        feature_ids = np.hstack([np.asarray(regions.feature_indices)[part.keys] for regions, part in pairs])
    has_features = np.array([regions.feature_indices is not None for regions in aligned])
    scene_shape = np.array([image.grid.shape for image in scenes.images], int).max(axis=0)
    compute_groups = partial(_compute_group_ids, has_features, feature_ids, scene_shape)
    coords: dict[str, Any] = {
        "group": ("sample", map_elementwise(compute_groups, pixels.codes, *pixels.positions.T)),
        **{name: ("sample", pixels.positions[:, i]) for i, name in enumerate(("scene", "row", "column"))},
    }
    if scenes.reference.wavelengths is not None:
        coords["wavelength"] = ("band", scenes.reference.wavelengths, {"units": "nm"})
    if scenes.reference.columns is not None:
        coords["band"] = scenes.reference.columns
    X = xr.DataArray(pixels.X, coords, ("sample", "band"), "spectra")
    # xarray drops the encoding when the values change, and the sample would then be stale.
    X.encoding[SAMPLE_ENCODING_KEY] = sample_scenes(scenes.cubes, scenes.band_indices)
    return X, names[code_classes][to_numpy(pixels.codes)]


def _compute_group_ids(
    has_features: Bools, feature_ids: Ints, scene_shape: Ints, codes: Ints, scenes: Ints, *positions: Ints
) -> Ints:
    """Return each sample's group id: one per point or polygon, or per block of pixels for a raster."""
    block_counts = len(has_features), *(scene_shape // _GROUP_SIDE + 1)
    blocks = np.ravel_multi_index((scenes, *(axis // _GROUP_SIDE for axis in positions)), block_counts)
    first_feature = 0 if has_features.all() else math.prod(block_counts)
    return np.where(has_features[scenes], first_feature + feature_ids[codes], blocks)


class _Scenes(NamedTuple):
    cubes: list[Pixels]
    images: list[GriddedImage]
    reference: Pixels  # defines the bands of the result
    band_indices: list[Ints]  # of those bands in each cube


def _open_scenes(cube: Any, labels: Any) -> _Scenes:
    """Open each cube, expanding directories and patterns without the label files, and match their bands."""
    label_paths = list(filter(is_path, labels if isinstance(labels, list | tuple) else [labels]))
    sources: list[Any] = []
    for entry in cube if isinstance(cube, list | tuple) else [cube]:
        is_collection = is_path(entry) and not is_single_scene(entry)
        sources += list_scenes(entry, leave_out=label_paths) if is_collection else [entry]
    if not sources:
        raise InputError("cube must contain at least one scene; got 0 cubes.")
    cubes = []
    images = []
    for number, source in enumerate(sources, 1):
        # The errors of a file already include its path.
        with prefix_scene_errors(f"scene {number}", 1 if is_path(source) else len(sources)):
            cubes.append(pixels := as_cube(source))
        images.append(GriddedImage(pixels.data, pixels.grid, pixels.source))
    titles = get_scene_titles(images)
    reference, band_indices = match_common_bands(cubes, titles)
    good_bands = [bands[pixels.good_bands[bands]] for pixels, bands in zip(cubes, band_indices, strict=True)]
    check_same_scale(cubes, good_bands, titles)
    return _Scenes(cubes, images, reference, band_indices)
