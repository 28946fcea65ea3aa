"""Rasterize and encode the report's images. All are read in one pass, and downsampled in the read tasks."""

import base64
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from milmd_dask.errors import import_optional
from milmd_dask.evaluation.geometry import UNIT_SQUARE, apply_affine_matrix, get_bounding_window
from milmd_dask.io.maps.colours import UNKNOWN_COLOUR, Colour
from milmd_dask.parallel.blocks import Array, Window
from milmd_dask.parallel.execution import compute_arrays
from milmd_dask.types import Floats, Ints, Values
from milmd_dask.visualization.images import apply_stretch, pool_image, select_rgb_bands
from milmd_dask.visualization.report.mosaics import VIEWPORT_WIDTH, MappedScene, Viewport

FLAG_COLOUR = UNKNOWN_COLOUR  # magenta, which is rare in natural scenes
SCORE_COLOURS: list[Colour] = [(16, 22, 48), (33, 78, 128), (40, 150, 160), (160, 215, 170), (255, 255, 235)]

_MAX_OVERLAP_DEPTH = 4  # scenes that overlap more deeply are read at a coarser stride, to bound memory
_PIXEL_CENTRE = 0.5003  # slightly off 0.5, so that rounding never decides between two tiles
_HEAT_LEVELS = 1024  # adjacent levels differ by less than 1 in each channel
_GAMMA = 0.7  # brightens the shadows of linear reflectance
_MAX_PNG_BYTES_PER_PIXEL = 0.3  # above this, lossy WebP is used if it is smaller


class RasterRequest(NamedTuple):
    """A raster of ``layer``: "rgb" from the cube, "score", the "flagged" fraction, or an integer layer."""

    viewport: Viewport
    layer: str
    width: int


@dataclass(frozen=True)
class _Patch:
    """The downsampled part of one scene that is visible in a raster."""

    values: Array
    to_values: Floats  # 3 x 3 affine matrix from raster pixels to indices of ``values``
    extent: Floats  # the columns and rows of ``values`` that the scene covers


def render_rasters(
    requests: Sequence[RasterRequest], thresholds: Mapping[MappedScene, float], extra_arrays: Sequence[Array]
) -> tuple[dict[RasterRequest, Floats], Sequence[Values]]:
    """Return each raster as (row, column, ...), NaN where empty, and the computed ``extra_arrays``."""
    scenes = {scene for request in requests for scene in request.viewport.mosaic.transforms}
    bands = {scene: select_rgb_bands(scene.cube) for scene in scenes if scene.cube}
    patches = [
        (request, patch) for request in requests for patch in _iterate_patches(request, bands, thresholds)
    ]
    computed = compute_arrays(*(patch.values for _, patch in patches), *extra_arrays, label="Drawing")
    rasters = {request: np.full(_get_raster_shape(request), np.nan) for request in requests}
    for (request, patch), values in zip(patches, computed, strict=False):
        _paste_patch(rasters[request], patch, values)
    return rasters, computed[len(patches) :]


def _get_raster_shape(request: RasterRequest) -> tuple[int, ...]:
    height = max(1, round(request.width * request.viewport.height / VIEWPORT_WIDTH))
    return (height, request.width, 3) if request.layer == "rgb" else (height, request.width)


def _iterate_patches(
    request: RasterRequest, bands: Mapping[MappedScene, Ints], thresholds: Mapping[MappedScene, float]
) -> Iterator[_Patch]:
    viewport = request.viewport
    layer = request.layer
    height, width, *_ = _get_raster_shape(request)
    raster_to_viewport = np.diag([VIEWPORT_WIDTH / width, viewport.height / height, 1])
    visible = []
    for scene, transform in viewport.mosaic.transforms.items():
        to_scene = np.linalg.solve(viewport.to_viewport @ transform, raster_to_viewport)
        corners = apply_affine_matrix(to_scene, UNIT_SQUARE * (width, height))
        window = get_bounding_window(corners, scene.grid.shape)
        if window and (scene.cube if layer == "rgb" else layer in ("flagged", *scene.layers)):
            start, stop = np.array([[span.start, span.stop] for span in window[::-1]]).T
            to_scene[:2, 2] -= start
            visible.append((scene, window, to_scene, stop - start, np.hypot(*to_scene[:2, :2]).max()))
    depth = sum(size.prod() / max(1, reduction) ** 2 for *_, size, reduction in visible) / (height * width)
    for scene, window, to_scene, size, reduction in visible:
        reduction = max(1, reduction) * max(1, depth / _MAX_OVERLAP_DEPTH) ** 0.5
        if layer in ("score", "flagged"):  # round up, so that resampling skips no pooled cell
            stride = math.ceil(reduction)
            values = _pool_scores(scene, window, stride, thresholds[scene] if layer == "flagged" else None)
        else:
            stride = math.floor(reduction)
            strided_window = tuple(slice(span.start, span.stop, stride) for span in window)
            values = _subsample_layer(scene, layer, strided_window, bands)
        yield _Patch(values, np.diag([1 / stride, 1 / stride, 1]) @ to_scene, size / stride)


def _pool_scores(scene: MappedScene, window: Window, stride: int, threshold: float | None) -> Array:
    """Return each cell's maximum score or, with ``threshold``, its fraction above it (NaN for zero)."""
    scores = scene.layers["score"].data[window]
    if threshold is None:
        return pool_image(scores, stride, np.fmax)
    counts = pool_image((scores > threshold).astype(np.float32), stride, np.add)
    return np.where(counts > 0, counts / stride**2, np.nan)


def _subsample_layer(
    scene: MappedScene, layer: str, window: Window, bands: Mapping[MappedScene, Ints]
) -> Array:
    if layer == "rgb" and scene.cube:
        return scene.cube.data[window][..., bands[scene]]
    codes = scene.layers[layer].data[window]
    return np.where(codes == -1, np.nan, codes)


def _paste_patch(raster: Floats, patch: _Patch, values: Values) -> None:
    """Fill the NaN pixels of ``raster`` from the computed ``values`` of ``patch``, by nearest neighbour."""
    corners = apply_affine_matrix(np.linalg.inv(patch.to_values), UNIT_SQUARE * patch.extent)
    window = get_bounding_window(corners, raster.shape)
    if window is None:
        return
    y, x = (axis + _PIXEL_CENTRE for axis in np.ogrid[window])
    columns, rows = (a * x + b * y + c for a, b, c in patch.to_values[:2])
    region = raster[window]
    is_inside = (columns >= 0) & (columns < patch.extent[0]) & (rows >= 0) & (rows < patch.extent[1])
    is_selected = _is_nodata(np.atleast_3d(region)) & is_inside
    region[is_selected] = values[rows[is_selected].astype(int), columns[is_selected].astype(int)]


def _is_nodata(raster: Floats) -> Values:
    return np.asarray(
        np.isnan(np.einsum("ijk->ij", raster))
    )  # several times faster than ``sum`` over 3 channels


def encode_rgb_image(colours: Floats, limits: Floats) -> str:
    """Return a data URL of ``colours``, shape (row, column, 3), stretched to ``limits``."""
    fractions = np.fmax(apply_stretch(colours, limits), 0, dtype=np.float32)  # NaN becomes 0
    return _encode_data_url(255 * fractions**_GAMMA, ~_is_nodata(colours))


def encode_heat_map(scores: Floats, limits: Floats) -> str:
    """Return a data URL of ``scores``, stretched to ``limits`` and coloured from dark to light."""
    levels = np.linspace(0, len(SCORE_COLOURS) - 1, _HEAT_LEVELS)
    channels = [
        np.interp(levels, range(len(SCORE_COLOURS)), channel) for channel in np.transpose(SCORE_COLOURS)
    ]
    indices = np.rint((_HEAT_LEVELS - 1) * np.fmax(apply_stretch(scores, limits), 0)).astype(np.intp)
    return _encode_data_url(_round_to_bytes(np.transpose(channels)).take(indices, axis=0), ~np.isnan(scores))


def encode_flag_overlay(fractions: Floats) -> str:
    """Return a data URL whose opacity rises with the flagged fraction, quantised to compress well."""
    opacity = 0.8 * np.round(4 * np.sqrt(2 * np.fmax(fractions, 0))).clip(max=4) / 4
    return _encode_data_url(np.broadcast_to(np.array(FLAG_COLOUR, np.uint8), (*fractions.shape, 3)), opacity)


def encode_class_image(legend_indices: Ints, colours: Sequence[Colour]) -> str:
    """Return a data URL of ``colours[legend_indices]``, transparent where the index is -1."""
    return _encode_data_url(np.array(colours, np.uint8).take(legend_indices, axis=0), legend_indices >= 0)


def _round_to_bytes(values: Values) -> Values:
    return values.round().astype(np.uint8)


def _encode_data_url(colours: Values, opacity: Values) -> str:
    rgba = np.dstack([_round_to_bytes(colours), _round_to_bytes(255 * opacity)])
    image = import_optional("PIL.Image", "plot").fromarray(rgba)

    def encode_image(image_format: str, **options: Any) -> bytes:
        image.save(buffer := io.BytesIO(), image_format, **options)
        return buffer.getvalue()

    encodings = {"png": encode_image("png")}
    if len(encodings["png"]) > _MAX_PNG_BYTES_PER_PIXEL * opacity.size:
        encodings["webp"] = encode_image("webp", quality=70, method=2)
    image_format, content = min(encodings.items(), key=lambda item: len(item[1]))
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
