"""Reading of raster or vector labels, and their alignment to the grids of one or more scenes."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import PurePath
from typing import Any

import numpy as np

from milmd_dask.data.inputs import as_image
from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.cubes.arrays import is_path
from milmd_dask.io.cubes.open import open_raster
from milmd_dask.io.cubes.scenes import derive_scene_names
from milmd_dask.io.files.paths import resolve_input_path
from milmd_dask.io.files.urls import detach_secrets, parse_url
from milmd_dask.io.geo.grid import Grid, SceneInfo
from milmd_dask.io.geo.projection import is_same_crs
from milmd_dask.io.geo.regrid import NoOverlapError
from milmd_dask.labels.raster import LabelRaster, make_raster_regions, make_unknown_regions
from milmd_dask.labels.rasterization import PIXEL_CRS, SCENE_CRS, VectorLabels, make_vector_regions
from milmd_dask.labels.regions import Regions, warn_excluded
from milmd_dask.labels.vector import is_vector_source, read_vector_labels
from milmd_dask.parallel.blocks import Array
from milmd_dask.types import Bools

type LabelSet = LabelRaster | VectorLabels


@dataclass(frozen=True)
class GriddedImage:
    """An image with its grid."""

    data: Array  # (row, column, ...), chunked into strips
    grid: Grid
    source: str | None = None  # path or URL

    def __post_init__(self) -> None:
        if self.source:  # xarray records a URL with its secrets
            object.__setattr__(self, "source", detach_secrets(parse_url(self.source)))

    @property
    def info(self) -> SceneInfo:
        name = self.source and PurePath(self.source).name
        return SceneInfo(name, self.grid.shape, self.grid.crs, self.grid.transform, self.source)


@dataclass(frozen=True)
class LabelOptions:
    """The options for reading points and polygons, as in ``make_bags``."""

    field: str | None = None
    crs: Any = None
    layer: str | None = None


def read_label_sets(
    labels: Any, scene_count: int, options: LabelOptions, needs_classes: bool
) -> LabelSet | list[LabelSet]:
    """Read one label set for all scenes or, from a list, one per scene. Each file is read once."""
    read = partial(_read_label_set, options=options, needs_classes=needs_classes)
    if not isinstance(labels, list | tuple) or is_vector_source(labels) or _is_nested_list_raster(labels):
        return read(labels)
    if len(labels) != scene_count:
        raise InputError(
            f"There are {scene_count} cubes and {len(labels)} sets of labels. "
            "Pass one set for all cubes, or one per cube."
        )
    by_path = {path: read(path) for path in dict.fromkeys(map(resolve_input_path, filter(is_path, labels)))}
    return [by_path[resolve_input_path(source)] if is_path(source) else read(source) for source in labels]


def _read_label_set(labels: Any, options: LabelOptions, needs_classes: bool) -> LabelSet:
    if is_path(labels):
        labels = resolve_input_path(labels)
    if is_vector_source(labels):
        return read_vector_labels(labels, options.field, options.crs, options.layer, needs_classes)
    if any(value is not None for value in vars(options).values()):
        raise InputError("field, crs and layer apply to points and polygons. Omit them for a label raster.")
    raster = open_raster(labels)
    return LabelRaster(*as_image(raster), raster.attrs["nodata"], raster.attrs["class_names"])


def _is_nested_list_raster(labels: Sequence[Any]) -> bool:
    row = labels[0] if labels else None
    return isinstance(row, list | tuple | np.ndarray) and len(row) > 0 and isinstance(row[0], Real | np.bool_)


def get_scene_titles(images: Sequence[GriddedImage]) -> list[str]:
    """Return a short name for each scene, from its file name or else its number."""
    return derive_scene_names([image.source or f"scene {number}" for number, image in enumerate(images, 1)])


@contextmanager
def prefix_scene_errors(title: str, scene_count: int) -> Iterator[None]:
    """Prefix the message of an ``InputError`` with ``title`` if there are several scenes."""
    try:
        yield
    except InputError as error:
        if scene_count == 1:
            raise
        raise InputError(f"{title}: {error}") from error


def align_labels(
    labels: LabelSet | list[LabelSet],
    images: Sequence[GriddedImage],
    radius: float | None,
    split_components: bool,
) -> list[Regions]:
    """Return each scene's regions, dilated by ``radius``. A label set must overlap at least one scene.

    A raster has one region per class or, with ``split_components``, one per connected component.
    """
    if radius is not None and not (isinstance(radius, Real) and 0 <= radius < math.inf):
        raise InputError(f"radius or halo must be a finite distance of 0 or more; got {radius!r}.")
    titles = get_scene_titles(images)
    scene_indices: dict[LabelSet, list[int]] = {}
    for index, label_set in enumerate(labels if isinstance(labels, list) else [labels] * len(images)):
        scene_indices.setdefault(label_set, []).append(index)
    rasters = [label_set for label_set in scene_indices if isinstance(label_set, LabelRaster)]
    is_multiclass = len(rasters) > 1 and any(len(raster.list_classes()) > 1 for raster in rasters)
    aligned: dict[int, Regions] = {}
    for label_set, indices in scene_indices.items():
        group = _SceneGroup(
            [images[index] for index in indices],
            [titles[index] for index in indices],
            total_count=len(images),
            is_implicit=not isinstance(labels, list),
        )
        if isinstance(label_set, VectorLabels):
            regions = group.align_vectors(label_set, radius or 0.0)
        else:
            if is_multiclass and len(label_set.list_classes()) == 1:
                label_set = replace(label_set, can_be_mask=False)  # the scene has one class by chance
            regions = group.align_raster(label_set, radius or 0.0, split_components)
        aligned.update(zip(indices, regions, strict=True))
    return [aligned[index] for index in range(len(images))]


@dataclass(frozen=True)
class _SceneGroup:
    """The scenes that share one label set."""

    images: list[GriddedImage]
    titles: list[str]
    total_count: int  # of scenes in all groups
    is_implicit: bool  # the label set was passed once for all scenes, and not in a list

    def align_raster(self, raster: LabelRaster, radius: float, split_components: bool) -> list[Regions]:
        """Return the regions of ``raster`` in each scene."""
        is_georeferenced = raster.grid.transform and all(map(_is_georeferenced, self.images))
        if self.is_implicit and len(self.images) > 1 and not is_georeferenced:
            raise InputError(
                "One label raster can label several scenes only if it and they are georeferenced. "
                "Pass a list with the labels of each scene."
            )
        aligned = []
        outside = []
        for image, title in zip(self.images, self.titles, strict=True):
            with prefix_scene_errors(title, self.total_count):
                try:
                    regions = make_raster_regions(raster, image.grid, image.data, radius, split_components)
                except NoOverlapError:
                    regions = make_unknown_regions()
                    outside.append(title)
            aligned.append(regions)
        if len(outside) == len(self.images):
            raise InputError(f"The label raster does not overlap {self._name}. Check its CRS and position.")
        warn_excluded("scenes that the label raster does not overlap", outside)
        return aligned

    def align_vectors(self, labels: VectorLabels, radius: float) -> list[Regions]:
        """Return the regions of the points and polygons ``labels`` in each scene."""
        aligned = []
        is_used = np.zeros(len(labels.names), bool)
        for image, title, selected in zip(
            self.images, self.titles, self._select_features(labels), strict=True
        ):
            with prefix_scene_errors(title, self.total_count):
                aligned.append(make_vector_regions(labels, selected, image.grid, radius))
            is_used[aligned[-1].feature_indices] = True
        if len(is_used) and not is_used.any():
            raise InputError(
                f"None of the {len(is_used):,} labels covers a pixel of {self._name}. Check their CRS and "
                "the order of x and y, and set the CRS with crs. Lines need a radius."
            )
        scope = "the scene" if len(aligned) == 1 else "every scene"
        warn_excluded(f"labels that are off {scope} or cover no pixel centre", labels.names[~is_used])
        empty = [title for title, regions in zip(self.titles, aligned, strict=True) if not len(regions.names)]
        if empty and is_used.any() and not labels.is_review:
            message = f"Scenes with no label, treated as unmarked ({len(empty):,}): {format_names(empty)}."
            warnings.warn(message, DataWarning, stacklevel=5)
        return aligned

    @property
    def _name(self) -> str:
        return "the scene" if self.total_count == 1 else format_names(self.titles)

    def _select_features(self, labels: VectorLabels) -> list[Bools]:
        """Return each scene's candidate features, by the column ``scene`` if coordinates are ambiguous."""
        scene_count = len(self.images)
        all_features = [np.ones(len(labels.names), bool)] * scene_count
        crs = self.images[0].grid.crs
        have_same_crs = all(
            _is_georeferenced(image)
            and (image.grid.crs == crs or (crs and image.grid.crs and is_same_crs(image.grid.crs, crs)))
            for image in self.images
        )
        if labels.crs != PIXEL_CRS and (labels.crs != SCENE_CRS or have_same_crs):
            return all_features
        if labels.scenes is not None:
            masks = [np.isin(labels.scenes, self._list_aliases(index)) for index in range(scene_count)]
            if np.any(masks):
                return masks
            if labels.is_review and (scene_count > 1 or len(set(labels.scenes)) > 1):
                raise InputError(
                    f"The labels belong to the scenes {format_names(np.unique(labels.scenes))}, "
                    f"but the cubes are {format_names(self.titles)}."
                )
        if self.is_implicit and scene_count > 1:
            raise InputError(
                "The coordinates of the labels do not determine which scene they are in. Add a column scene "
                f"with names such as {self.titles[0]!r}, set crs, or pass the labels of each scene."
            )
        return all_features

    def _list_aliases(self, index: int) -> list[str]:
        source = self.images[index].source
        return [self.titles[index], *([source, PurePath(source).name] if source else [str(index + 1)])]


def _is_georeferenced(image: GriddedImage) -> bool:
    return bool(image.grid.transform or image.grid.positions)
