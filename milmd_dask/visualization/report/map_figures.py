"""The report's overview maps and object chips, with the sampled spectra that are read alongside them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from milmd_dask.errors import import_optional
from milmd_dask.evaluation.geometry import apply_affine_matrix, get_bounding_window
from milmd_dask.io.maps.colours import Colour
from milmd_dask.io.maps.legend import Legend
from milmd_dask.parallel.blocks import Array, Window
from milmd_dask.types import Bools, Floats, Values
from milmd_dask.visualization.images import apply_stretch, compute_stretch_limits
from milmd_dask.visualization.report import rendering
from milmd_dask.visualization.report.charts import format_svg_path
from milmd_dask.visualization.report.formatting import list_known_classes
from milmd_dask.visualization.report.mosaics import Badge, MappedScene, Mosaic, Viewport
from milmd_dask.visualization.report.rendering import RasterRequest

_MAX_MOSAICS = 6
_FULL_WIDTH = 1000  # pixels
_HALF_WIDTH = 520
_CHIP_WIDTH = 240
_SCENE_SAMPLE_SIZE = 24  # maximum rows and columns
_OBJECT_SAMPLE_SIZE = 100
_KNOWN_CLASS_COLOUR = (150, 158, 166)  # the background of the "kind" layer
_VIEW_NAMES = {
    "material": "Materials",
    "class": "Classes",
    "kind": "Kinds of unknown",
    "rgb": "Image",
    "score": "Score",
}

type Thresholds = Mapping[MappedScene, float]
type StretchLimits = dict[tuple[Mosaic, str], Floats]  # by mosaic and layer


@dataclass(frozen=True, eq=False)
class SpectraSample:
    """A bounded, evenly spaced sample of the spectra of a scene or an object."""

    spectra: Array  # (row, column, band)
    is_inside: Bools  # (row, column)
    good_bands: Bools

    @classmethod
    def from_scene(cls, scene: MappedScene) -> Self:
        window = _subsample_window(tuple(slice(0, size) for size in scene.grid.shape), _SCENE_SAMPLE_SIZE)
        return cls._from_window(scene, window, True)

    @classmethod
    def from_outline(cls, scene: MappedScene, outline: Any, transform: Floats) -> Self:
        """Sample inside ``outline``. ``transform`` maps the scene's pixels to the outline's coordinates."""
        shapely = import_optional("shapely", "plot")
        outline = shapely.transform(outline, partial(apply_affine_matrix, np.linalg.inv(transform)))
        bounds = get_bounding_window(np.reshape(outline.bounds, (2, 2)), scene.grid.shape) or np.s_[0:1, 0:1]
        window = _subsample_window(bounds, _OBJECT_SAMPLE_SIZE)
        rows, columns = np.mgrid[window] + 0.5
        return cls._from_window(scene, window, shapely.contains_xy(outline, columns, rows))

    @classmethod
    def _from_window(cls, scene: MappedScene, window: Window, is_inside: Bools | bool) -> Self:
        assert scene.cube is not None
        spectra = scene.cube.data[window]
        return cls(spectra, np.broadcast_to(is_inside, spectra.shape[:2]), scene.cube.good_bands)

    def reduce_spectra(self, values: Values, reducer: Callable[..., Any]) -> Floats:
        """Reduce ``values``, the computed ``spectra``, to shape (band,) with a masked-array ``reducer``."""
        is_valid = self.is_inside[..., None] & self.good_bands & np.isfinite(values)
        rows = np.ma.masked_array(values.astype(float), ~is_valid).reshape(-1, values.shape[2])
        return np.asarray(reducer(rows, axis=0).filled(np.nan))


def _subsample_window(window: Window, max_size: int) -> Window:
    return tuple(slice(span.start, span.stop, -((span.start - span.stop) // max_size)) for span in window)


class LayerView(NamedTuple):
    """One of the layers between which the reader can switch."""

    layer: str
    name: str
    images: list[str]  # data URLs, from the bottom up
    legend: list[tuple[str, Colour]]


class ObjectOutline(NamedTuple):
    id: Any
    path: str
    badge: Badge


@dataclass
class MapFigure:
    """An overview map or an object's chip."""

    viewport: Viewport
    outlines: list[ObjectOutline]
    views: list[LayerView] = field(default_factory=list)
    score_limits: Floats | None = None
    threshold_percent: float | None = None  # the threshold's position between ``score_limits``

    @classmethod
    def from_shapes(cls, viewport: Viewport, shapes: dict[Any, Any]) -> Self:
        """Outline ``shapes``, which are geometries in mosaic coordinates keyed by object id."""
        ring_lists = [viewport.simplify_rings(shape) for shape in shapes.values()]
        paths = ["".join(format_svg_path(ring) + "Z" for ring in rings) for rings in ring_lists]
        badges = viewport.layout_badges(ring_lists)
        return cls(viewport, list(map(ObjectOutline, shapes, paths, badges, strict=True)))


@dataclass(frozen=True)
class MapFigures:
    """All image content of a report."""

    maps: list[MapFigure]
    chips: dict[Any, MapFigure]  # by object id
    scene_medians: dict[str, Floats]  # spectra by scene name
    object_means: dict[Any, Floats]  # spectra by object id, if the object table has none
    omitted_scene_count: int  # scenes that appear on no map


def build_map_figures(
    scenes: Sequence[MappedScene],
    thresholds: Thresholds,
    objects: pd.DataFrame,
    chip_count: int,
    classes_first: bool,
) -> MapFigures:
    """Build maps that outline ``objects``, in the objects' order, and chips of the first ``chip_count``."""
    scenes_by_name = {scene.name: scene for scene in scenes}
    object_scenes = {row.id: scenes_by_name[row.scene] for row in objects[["id", "scene"]].itertuples()}
    chip_scenes = dict(list(object_scenes.items())[:chip_count])
    maps: list[MapFigure] = []
    chips = {}
    scene_samples = {
        scene.name: SpectraSample.from_scene(scene) for scene in chip_scenes.values() if scene.cube
    }
    object_samples = {}
    for mosaic in _group_into_mosaics(scenes, list(object_scenes.values())):
        shapes = _project_objects(objects, mosaic)
        if len(maps) < _MAX_MOSAICS:
            maps.append(MapFigure.from_shapes(Viewport.from_mosaic(mosaic), shapes))
        for object_id, shape in shapes.items():
            if (scene := chip_scenes.get(object_id)) is None:
                continue
            if scene.cube and "spectrum" not in objects:
                object_samples[object_id] = SpectraSample.from_outline(scene, shape, mosaic.transforms[scene])
            chips[object_id] = MapFigure.from_shapes(Viewport.from_outline(mosaic, shape), {object_id: shape})

    samples = [*scene_samples.values(), *object_samples.values()]
    spectra = _render_views(maps, list(chips.values()), samples, thresholds, classes_first)
    medians = {
        key: sample.reduce_spectra(spectra[sample], np.ma.median) for key, sample in scene_samples.items()
    }
    means = {
        key: sample.reduce_spectra(spectra[sample], np.ma.mean) for key, sample in object_samples.items()
    }
    drawn_scenes = {scene for figure in maps for scene in figure.viewport.mosaic.transforms}
    return MapFigures(maps, chips, medians, means, len(scenes) - len(drawn_scenes))


def _group_into_mosaics(scenes: Sequence[MappedScene], required: Sequence[MappedScene]) -> list[Mosaic]:
    """Return the mosaics of all ``required`` scenes, followed by others up to ``_MAX_MOSAICS``."""
    mosaics: list[Mosaic] = []
    remaining = list(scenes)
    for scene in [*required, *scenes]:
        if scene in remaining and (scene in required or len(mosaics) < _MAX_MOSAICS):
            mosaics.append(Mosaic.from_neighbours(scene, remaining))
            remaining = [other for other in remaining if other not in mosaics[-1].transforms]
    return mosaics


def _project_objects(objects: pd.DataFrame, mosaic: Mosaic) -> dict[Any, Any]:
    """Return the geometries of the objects in ``mosaic``, in its coordinates and keyed by object id."""
    is_inside = objects["scene"].isin([scene.name for scene in mosaic.transforms])
    selected = objects[is_inside & objects["geometry"].notna()]
    shapes = mosaic.project_outlines(selected["geometry"].to_numpy(), objects.attrs.get("crs"))
    return dict(zip(selected["id"], shapes, strict=True))


def _render_views(
    maps: list[MapFigure],
    chips: list[MapFigure],
    samples: list[SpectraSample],
    thresholds: Thresholds,
    classes_first: bool,
) -> dict[SpectraSample, Values]:
    """Set the views of ``maps`` and ``chips``, and return the spectra of ``samples`` from the same pass."""
    figure_requests = []
    width = _FULL_WIDTH if len(maps) == 1 else _HALF_WIDTH
    for figure in maps:
        layers = _list_layers(figure.viewport.mosaic, classes_first)
        layers += [] if "material" in layers else ["flagged"]  # materials may cover the whole image
        figure_requests.append([RasterRequest(figure.viewport, layer, width) for layer in layers])
    for figure in chips:
        layer = _list_layers(figure.viewport.mosaic, classes_first=False)[0]
        figure_requests.append([RasterRequest(figure.viewport, layer, _CHIP_WIDTH)])
    all_requests = list(chain.from_iterable(figure_requests))
    rasters, spectra = rendering.render_rasters(all_requests, thresholds, [item.spectra for item in samples])

    limits: StretchLimits = {}
    for request in all_requests:  # maps come first, so a chip reuses the stretch of its map
        key = (request.viewport.mosaic, request.layer)
        if request.layer in ("rgb", "score") and key not in limits:
            limits[key] = _compute_layer_limits(request, rasters[request], thresholds)
    for figure, requests in zip([*maps, *chips], figure_requests, strict=True):
        layer_rasters = {request.layer: rasters[request] for request in requests}
        figure.views = _encode_views(figure.viewport.mosaic, layer_rasters, limits)
    for figure in maps:
        mosaic = figure.viewport.mosaic
        figure.score_limits = limits[mosaic, "score"]
        has_threshold = all(view.layer != "material" for view in figure.views)
        if has_threshold and len(levels := {thresholds[scene] for scene in mosaic.transforms}) == 1:
            figure.threshold_percent = 100 * float(apply_stretch(np.array(levels.pop()), figure.score_limits))
    return dict(zip(samples, spectra, strict=True))


def _list_layers(mosaic: Mosaic, classes_first: bool) -> list[str]:
    """Return the layers that ``mosaic`` can display, starting with the default view."""
    layers = mosaic.first_scene.layers
    categorical = [name for name in ("class", "kind") if name in layers and "names" in layers[name].attrs]
    if len(list_known_classes(layers, "material")) > 1:
        categorical.insert(0, "material")
    continuous = ["rgb", "score"] if any(scene.cube for scene in mosaic.transforms) else ["score"]
    return categorical + continuous if classes_first else continuous + categorical


def _compute_layer_limits(request: RasterRequest, raster: Floats, thresholds: Thresholds) -> Floats:
    """Return the stretch limits of ``raster``. Those of scores are widened to include the thresholds."""
    if request.layer == "rgb":
        return compute_stretch_limits(raster[::2, ::2], 0.5, 99.5)
    low, high = compute_stretch_limits(raster, 2, 99.8)
    scenes = request.viewport.mosaic.transforms
    levels = [thresholds[scene] for scene in scenes if np.isfinite(thresholds[scene])]
    return np.array([min(low, *levels, np.inf), max(high, *levels, -np.inf)])


def _encode_views(mosaic: Mosaic, rasters: dict[str, Floats], limits: StretchLimits) -> list[LayerView]:
    """Encode ``rasters``, keyed by layer. Flagged pixels overlay the RGB view or, without it, the scores."""
    overlay = [rendering.encode_flag_overlay(rasters["flagged"])] if "flagged" in rasters else []
    views = []
    for layer, raster in rasters.items():
        if layer == "flagged":
            continue
        legend_entries = []
        if layer == "rgb":
            images = [rendering.encode_rgb_image(raster, limits[mosaic, layer]), *overlay]
        elif layer == "score":
            images = [rendering.encode_heat_map(raster, limits[mosaic, layer])]
            images += [] if "rgb" in rasters else overlay
        else:
            legend = Legend.from_class_layer(layer, mosaic.first_scene.layers[layer].attrs)
            indices = legend.find_indices(raster)
            if layer == "kind":
                indices[(indices < 0) & ~np.isnan(rasters["score"])] = len(legend.codes)
            images = [rendering.encode_class_image(indices, [*legend.colours, _KNOWN_CLASS_COLOUR])]
            legend_entries = list(zip(legend.names, legend.colours, strict=True))
        views.append(LayerView(layer, _VIEW_NAMES[layer], images, legend_entries))
    return views
