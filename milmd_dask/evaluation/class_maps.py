"""Evaluate class maps in one pass: the pixel count and area of each class, and the confusion matrix."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from milmd_dask.data.inputs import as_image, to_numpy
from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError, import_optional
from milmd_dask.evaluation.geometry import compute_row_pixel_areas, mask_overlaps
from milmd_dask.evaluation.results import ClassEvaluation
from milmd_dask.evaluation.scenes import get_maps_by_name
from milmd_dask.io.class_names import list_class_aliases, to_class_key
from milmd_dask.io.cubes.arrays import as_array, is_path
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.maps.legend import UNKNOWN_NAME, Legend, make_class_lookup
from milmd_dask.io.maps.map_io import open_map
from milmd_dask.io.maps.schema import get_class_layer_name
from milmd_dask.io.time_axis import drop_time_axis
from milmd_dask.labels.alignment import GriddedImage, LabelOptions, align_labels, read_label_sets
from milmd_dask.labels.classes import select_marked_classes
from milmd_dask.labels.rasterization import VectorLabels
from milmd_dask.labels.regions import RegionPixels, Strips, split_into_strips
from milmd_dask.numerics.stratified import MIN_STRATUM_POINTS
from milmd_dask.parallel.blocks import Window, add_tuples, map_elementwise, reduce_blocks
from milmd_dask.types import Bools, CrsLike, Floats, Ints, LabelsLike, ScenesLike, Values

type _Aliases = tuple[str, ...]  # of one label class: its name, then its number if it has both

TARGET_NAME = "target"  # the class of the detections in a map that names none

_UNLABELLED = -1
_CONFLICTING = -2
_MAX_CLASSES = 4096


def evaluate_classes(
    class_map: ScenesLike,
    labels: LabelsLike | Sequence[LabelsLike],
    *,
    field: str | None = None,
    crs: CrsLike | None = None,
    layer: str | None = None,
    unknown: int | str | None = None,
    random_sample: bool = False,
) -> ClassEvaluation:
    """Compute the accuracy, confusion matrix and class areas of a class map in one pass with bounded memory.

    Classes are matched by name or number. For a label class that the map does not have, unknown is correct
    or, in a map of materials, "other".

    Parameters
    ----------
    class_map : A map with a ``material`` or ``class`` layer, its path, or the output of ``classify``. For a
        campaign, a list or dict of them, whose overlaps are counted once.
    labels : Any labels that ``class_samples`` accepts, shared or one per map. Unlabelled pixels are not
        evaluated. If ``class_map`` is not two-dimensional, the class of each sample.
    field, crs, layer : As for ``class_samples``.
    unknown : The marker of unknown in an array that has no legend. By default -1 or "unknown".
    random_sample : Whether ``labels`` are a random sample, as for ``measure_areas``. If so, the accuracies
        are weighted by area, and each class's area is estimated with a 95% interval.

    Returns
    -------
    ``accuracy``, ``confusion`` of shape (true class, mapped class), ``areas`` of shape (class,), and more.

    Examples
    --------
    >>> result = evaluate_classes([[1, 1, 2], [2, -1, -1]], [[1, 1, 1], [2, 7, 0]])
    >>> result.accuracy
    0.8
    >>> result.confusion
    mapped   1  2  unknown
    true...
    1        2  1        0
    2        0  1        0
    unknown  0  0        1
    """
    maps = load_class_maps(class_map, unknown)
    options = LabelOptions(field, crs, layer)
    if maps[0].is_2d:
        aliases, truths = _rasterize_labels(labels, maps, options, random_sample)
    else:
        aliases, truths = _encode_labels(labels, maps)
    pixels, areas, all_pairs = count_classes(maps, truths)
    names = list(pixels.index)
    pairs = {pair: count for pair, count in all_pairs.items() if pair[0] >= 0 and pair[1] is not None}
    if not pairs:
        raise InputError(
            "There is nothing to evaluate: no label covers a pixel of class_map that has a class."
        )
    true_names, unknown_classes = _match_classes({label: aliases[label] for label, _ in pairs}, names, maps)
    names = list(dict.fromkeys([*names, *true_names.values()]))
    indices = {name: index for index, name in enumerate(names)}
    confusion = np.zeros((len(names), len(names)), np.int64)
    for (label, mapped_name), count in pairs.items():
        confusion[indices[true_names[label]], indices[mapped_name]] += count
    pixels = pixels.reindex(names, fill_value=0)
    areas = None if areas is None else areas.reindex(names, fill_value=0)
    is_undersampled = (confusion.sum(axis=0) < MIN_STRATUM_POINTS) & (pixels > 0)
    if random_sample and is_undersampled.any():
        message = (
            f"The mapped classes {format_names(pixels.index[is_undersampled])} have fewer than "
            f"{MIN_STRATUM_POINTS} check points, so every interval is widened by their area. Sample them too."
        )
        warnings.warn(message, DataWarning, stacklevel=2)
    return ClassEvaluation(
        pd.DataFrame(confusion, pd.Index(names, name="true"), pd.Index(names, name="mapped")),
        pixels,
        areas,
        unknown_classes,
        all_pairs.total() - int(confusion.sum()),
        bool(random_sample),
    )


@dataclass(frozen=True)
class ClassMap:
    """A class layer and the class name of each of its values."""

    image: GriddedImage  # a single column, unless ``is_2d``
    class_names: dict[Any, str | None]  # any other value is its own name
    legend: Legend | None
    is_2d: bool

    @classmethod
    def from_input(cls, source: Any, unknown: object = None, name: str | None = None) -> Self:
        """Convert a map, its path, its class layer, or an array of classes with the marker ``unknown``."""
        source = open_map(source) if is_path(source) else source
        if isinstance(source, xr.Dataset):
            source = drop_time_axis(source) if "score" in source else source
            layer_name = get_class_layer_name(source)
            if layer_name is None and (len(source) != 1 or "threshold" in source.attrs):
                raise InputError(
                    f"The map has no layer 'class' or 'material', only {list(source)}. "
                    "Use a map of KNFST, or of a model with named materials."
                )
            source = source[layer_name or next(iter(source))]
        attrs = getattr(source, "attrs", {})
        legend = Legend.from_class_layer(getattr(source, "name", None), attrs) if "names" in attrs else None
        if not (values := as_array(source)).size:
            raise InputError(f"class_map is empty; got shape {values.shape}.")
        is_2d = values.ndim == 2
        data, grid = as_image(source) if is_2d else (values.reshape(-1, 1), Grid((values.size, 1)))
        return cls(
            GriddedImage(split_into_strips(data), grid, name),
            make_class_lookup(legend, unknown),
            legend,
            is_2d,
        )

    @property
    def unknown_name(self) -> str | None:
        """The name of the unknown class, or None if the legend has none."""
        if self.legend is None:
            return UNKNOWN_NAME
        return None if self.legend.unknown is None else self.class_names[self.legend.unknown]


def load_class_maps(sources: Any, unknown: object = None) -> list[ClassMap]:
    """Return one map or a campaign's, with no-data wherever an earlier map has data at the same location."""
    maps = [ClassMap.from_input(source, unknown, name) for name, source in get_maps_by_name(sources).items()]
    if len(maps) == 1:
        return maps
    has_data = [map_elementwise(partial(_has_class, scene.class_names), scene.image.data) for scene in maps]
    images = mask_overlaps([scene.image for scene in maps], has_data)
    return [replace(scene, image=image) for scene, image in zip(maps, images, strict=True)]


def _has_class(class_names: dict[Any, str | None], values: Values) -> Bools:
    masks = [values != code for code, name in class_names.items() if name is None]
    return np.asarray(np.all([pd.notna(values), *masks], axis=0))


def count_classes(
    maps: Sequence[ClassMap], truths: Sequence[Strips] = ()
) -> tuple[pd.Series, pd.Series | None, Counter[tuple[int, Any]]]:
    """Return the pixel count and the area of each class, and the count of each label index and mapped class.

    The areas are None unless all ``maps`` have a pixel size. ``truths`` has the label indices of each map.
    """
    row_areas = [compute_row_pixel_areas(scene.image.grid) for scene in maps]
    map_counts = []
    for index, scene in enumerate(maps):
        count_block = partial(_count_block, scene.class_names, row_areas[index])
        arrays = [scene.image.data, *truths[index : index + 1]]
        map_counts.append(reduce_blocks(count_block, add_tuples, *arrays, label="Counting classes"))
    pixels, areas, pairs = reduce(add_tuples, map_counts)
    names = pd.Index(_list_class_names(maps, pixels), name="class")
    area_series = pd.Series([areas[name] for name in names], names, float, "area_m2")
    has_areas = all(map_areas is not None for map_areas in row_areas)
    return (
        pd.Series([pixels[name] for name in names], names, name="pixels"),
        area_series if has_areas else None,
        pairs,
    )


def _list_class_names(maps: Sequence[ClassMap], other_names: Iterable[Any]) -> list[str]:
    """Return the names in the maps' legends, then ``other_names`` in natural order, then unknown."""
    legend_names = [name for scene in maps if scene.legend for name in scene.legend.names]
    others = sorted(
        set(other_names) - {None}, key=lambda name: (len(name) if name.isdigit() else np.inf, name)
    )
    unknown_names = list(dict.fromkeys(scene.unknown_name for scene in maps if scene.unknown_name))
    known_names = [name for name in dict.fromkeys([*legend_names, *others]) if name not in unknown_names]
    return known_names + unknown_names


def _format_class_name(value: object) -> str:
    """Return a class value as a string, so that 2, 2.0 and "2" are one class."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _count_block(
    class_names: dict[Any, str | None],
    row_areas: Floats | None,
    window: Window,
    block: Values,
    labels: Ints | None = None,
) -> tuple[Counter[Any], ...]:
    """Return the counters of ``count_classes``, keyed by the mapped class's name, or None for no-data."""
    native = block.astype(block.dtype.newbyteorder("="), copy=False)  # pandas hashes only native byte order
    codes, values = pd.factorize(native.ravel(), use_na_sentinel=False)
    if len(values) > _MAX_CLASSES or (values.dtype.kind == "f" and (values % 1 > 0).any()):
        raise InputError(
            f"The map's values are not classes: they are fractional, or over {_MAX_CLASSES} are distinct. "
            "For scores, use evaluate."
        )
    names = [
        None if pd.isna(value) else class_names.get(value, _format_class_name(value))
        for value in values.tolist()
    ]
    weights = None if row_areas is None else np.repeat(row_areas[window[0]], block.shape[1])
    areas = np.bincount(codes, weights).tolist()
    counters: tuple[Any, ...] = Counter(), Counter(), Counter()  # Counter's annotations allow no floats
    pixel_counts, class_areas, pair_counts = counters
    for name, count, area in zip(names, np.bincount(codes).tolist(), areas, strict=True):
        pixel_counts[name] += count
        class_areas[name] += area
    if labels is not None:
        has_label = labels.ravel() != _UNLABELLED
        pairs = np.unique_counts(labels.ravel()[has_label].astype(np.int64) * len(names) + codes[has_label])
        for pair, count in zip(pairs.values.tolist(), pairs.counts.tolist(), strict=True):
            pair_counts[pair // len(names), names[pair % len(names)]] += count
    return counters


def _rasterize_labels(
    labels: Any, maps: Sequence[ClassMap], options: LabelOptions, requires_points: bool
) -> tuple[list[_Aliases], list[Strips]]:
    """Return the label classes, and for each map an image of indices into them."""
    images = [scene.image for scene in maps]
    label_sets = read_label_sets(labels, len(images), options, needs_classes=True)
    for label_set in label_sets if isinstance(label_sets, list) else [label_sets]:
        if (
            requires_points
            and isinstance(label_set, VectorLabels)
            and import_optional("shapely", "geo").get_dimensions(label_set.geometries).any()
        ):
            raise InputError(
                "A random sample must consist of points; got lines or polygons, whose pixels are not "
                "independent. Pass one point for each sampled pixel."
            )
    map_regions = align_labels(label_sets, images, None, split_components=False)
    classes: dict[float | str, tuple[int, _Aliases]] = {}
    truths = []
    for image, regions, is_marked in zip(
        images, map_regions, select_marked_classes(map_regions, None), strict=True
    ):
        indices = np.full(len(is_marked), _UNLABELLED, np.int32)
        for code in np.flatnonzero(is_marked):
            value = regions.classes[code]
            aliases = _format_class_name(regions.class_names.get(value, value)), _format_class_name(value)
            indices[code] = classes.setdefault(to_class_key(aliases[0]), (len(classes), aliases))[0]
        truths.append(regions.map_strips(partial(_rasterize_strip, indices[regions.codes]), image.data))
    return [aliases for _, aliases in classes.values()], truths


def _rasterize_strip(region_classes: Ints, _: object, coverage: RegionPixels) -> Ints:
    has_label = region_classes[coverage.regions] != _UNLABELLED
    pixels = coverage.pixels[has_label]
    classes = region_classes[coverage.regions[has_label]]
    truth = np.full(coverage.unmarked.size, _UNLABELLED, np.int32)
    truth[pixels] = classes
    truth[pixels[truth[pixels] != classes]] = _CONFLICTING
    return truth.reshape(coverage.unmarked.shape)


def _encode_labels(labels: Any, maps: Sequence[ClassMap]) -> tuple[list[_Aliases], list[Strips]]:
    """Return the classes of per-sample labels, and each sample's index. Here 0 is an ordinary class."""
    size = maps[0].image.data.size
    if is_path(labels) or len(maps) > 1 or (values := to_numpy(labels)).size != size:
        raise InputError(
            f"class_map is not two-dimensional, so pass one label for each of its {size:,} samples."
        )
    codes, classes = pd.factorize(values.ravel())
    return [(_format_class_name(value),) for value in classes.tolist()], [codes.reshape(-1, 1)]


def _match_classes(
    aliases: dict[int, _Aliases], names: list[str], maps: Sequence[ClassMap]
) -> tuple[dict[int, str], list[str]]:
    """Return each label class's row in the confusion matrix, and the classes that count as unknown."""
    names_by_key = {to_class_key(name): name for name in names}
    if names[:-1] == [TARGET_NAME]:
        names_by_key |= dict.fromkeys(list_class_aliases(True), TARGET_NAME)
    matches = {
        label: next(
            (names_by_key[key] for key in map(to_class_key, label_aliases) if key in names_by_key), None
        )
        for label, label_aliases in sorted(aliases.items())
    }
    unmatched = [aliases[label][0] for label, match in matches.items() if match is None]
    if len(unmatched) == len(matches):
        raise InputError(
            f"The label classes ({format_names(unmatched)}) match none of the map's ({format_names(names)}). "
            "Use the class names from training, or measure the novelty score with evaluate and positive."
        )
    unknown_name = maps[0].unknown_name
    rows = {label: match or unknown_name or aliases[label][0] for label, match in matches.items()}
    return rows, unmatched if unknown_name else []
