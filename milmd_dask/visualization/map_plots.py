"""The plot of a map, in its own coordinates so that vector layers of the same CRS overlay it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from affine import Affine

from milmd_dask.data.inputs import to_numpy
from milmd_dask.errors import import_optional
from milmd_dask.evaluation.geometry import UNIT_SQUARE
from milmd_dask.evaluation.scenes import as_map_cube, get_2d_layers, load_map_dataset
from milmd_dask.io.geo.grid import Grid, get_grid, get_spatial_dims
from milmd_dask.io.maps.legend import Legend
from milmd_dask.io.maps.schema import MapType, get_map_type, has_material_legend
from milmd_dask.types import CubeLike, Floats
from milmd_dask.validation import check_choice
from milmd_dask.visualization.images import (
    FALSE_COLOUR,
    apply_stretch,
    compute_stretch_limits,
    pool_image,
    select_rgb_bands,
)
from milmd_dask.visualization.plots import add_legend, ensure_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_IMAGE_SIZE = 1000  # pixels
_MAX_LEGEND_CLASSES = 24
_TITLES = {"score": "Scores", "class": "Classes", "material": "Materials"}


def plot_map(
    scores: CubeLike,
    cube: CubeLike | None = None,
    ax: Axes | None = None,
    *,
    threshold: float | None = None,
    layer: str | None = None,
) -> Axes:
    """Plot the scores of a map of any size, or its classes or materials with a legend.

    The axes are the map's x and y, so ``GeoDataFrame.plot(ax=ax)`` overlays shapes of the same CRS. A swath,
    or a map without georeferencing, is drawn by column and row. Tiles that are drawn on the same axes form a
    mosaic. A large map is downsampled. Scores are max-pooled, so that single-pixel targets stay visible.

    Parameters
    ----------
    scores : A map of one date, its path, one of its layers, or an array of shape (y, x).
    cube : Shape (y, x, band). If given, the detections are drawn over its false-colour image.
    ax : The axes to draw on. By default, those of a new figure.
    threshold : By default the map's threshold or, if it has none, its 95th percentile.
    layer : The layer to draw. Without ``threshold``, it is by default ``material`` for a map of several
        materials, and ``class`` for a novelty map with no cube. Otherwise it is ``score``.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> plot_map(np.eye(3000, 30), ax=Figure().subplots()).images[0].get_array().shape
    (1000, 10)
    """
    layers = load_map_dataset(scores)
    if layer is None:
        layer = "score" if threshold is not None else _select_default_layer(layers, cube is not None)
    check_choice("layer", layer, list(map(str, layers)))
    values = layers[layer].transpose(*get_spatial_dims(layers[layer]), ...)
    grid = get_grid(values)
    stride = max(1, math.ceil(max(grid.shape) / _MAX_IMAGE_SIZE))
    background = None if cube is None else _make_false_colour_image(cube, grid.shape, stride)
    ax = ensure_axes(ax)
    previous_corners = [ax.viewLim.corners()] if ax.images and grid.transform else []
    to_axes = _get_pixel_transform(grid) @ Affine.scale(stride)
    if background is not None:
        _draw_image(ax, background, to_axes)
    if "names" in values.attrs:
        name = str(scores.name or layer) if isinstance(scores, xr.DataArray) else layer
        _draw_classes(
            ax, to_numpy(values.data[::stride, ::stride]), Legend.from_attrs(name, values.attrs), to_axes
        )
        ax.set_title(_TITLES.get(name, name.capitalize()))
    else:
        score = get_2d_layers(values.to_dataset(name="score"))["score"]
        image = to_numpy(pool_image(score.data, stride, np.fmax))
        title = _TITLES.get(layer, layer.capitalize())
        if background is not None:
            if threshold is None and layer == "score":
                threshold = layers.attrs.get("threshold")
            cutoff = compute_stretch_limits(image, 95, 100)[0] if threshold is None else threshold
            image = np.where(image > cutoff, image, np.nan)
            title = f"{title} above the threshold"
        artist = _draw_image(ax, image, to_axes, cmap="viridis" if background is None else "summer")
        ax.figure.colorbar(artist, ax=ax, label=layer, shrink=0.8)
        ax.set_title(title)
    _format_axes(ax, grid, previous_corners)
    return ax


def _select_default_layer(layers: xr.Dataset, has_cube: bool) -> str:
    if has_material_legend(layers) and len(layers["material"].attrs["names"]) > 1:
        return "material"
    return "class" if get_map_type(layers) is MapType.CLASSES and not has_cube else "score"


def _get_pixel_transform(grid: Grid) -> Affine:
    """Return the transform from pixel corners to the axes. Without a map grid, pixel centres are integers."""
    return grid.affine if grid.transform else Affine.translation(-0.5, -0.5)


def _draw_image(ax: Axes, image: Any, to_axes: Affine, **style: Any) -> Any:
    """Draw ``image``, whose (column, row) corners ``to_axes`` maps to data coordinates."""
    height, width = image.shape[:2]
    if to_axes.b or to_axes.d:  # an extent cannot rotate
        matrix = import_optional("matplotlib.transforms", "plot").Affine2D(np.array(to_axes).reshape(3, 3))
        style["transform"] = matrix + ax.transData
        to_axes = Affine.identity()
    left, top = to_axes @ (0, 0)
    right, bottom = to_axes @ (width, height)
    return ax.imshow(image, extent=(left, right, bottom, top), interpolation="nearest", **style)


def _format_axes(ax: Axes, grid: Grid, previous_corners: list[Floats]) -> None:
    """Label the axes, and set their limits to the bounds of ``grid`` and of ``previous_corners``."""
    corners = [_get_pixel_transform(grid) @ tuple(corner) for corner in UNIT_SQUARE * grid.shape[::-1]]
    x, y = np.vstack([corners, *previous_corners]).T
    ax.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()), aspect="equal")
    if grid.transform:
        ax.set(xlabel="x", ylabel="y")
        ax.ticklabel_format(style="plain", useOffset=False)
        ax.locator_params(nbins=4)
    else:
        ax.set(xlabel="column", ylabel="row", ylim=(y.max(), y.min()))


def _draw_classes(ax: Axes, codes: Any, legend: Legend, to_axes: Affine) -> None:
    """Draw the ``codes`` that ``legend`` has, and leave the others transparent."""
    indices = legend.find_indices(codes)
    colours = np.array([*((*colour, 255) for colour in legend.colours), (0, 0, 0, 0)]) / 255
    _draw_image(ax, colours[indices], to_axes)
    counts = np.bincount(indices[indices >= 0], minlength=len(legend.codes))
    counts[np.equal(legend.codes, np.array(legend.unknown))] = indices.size  # always in the legend
    legend_indices = np.sort(np.argsort(-counts, kind="stable")[:_MAX_LEGEND_CLASSES])
    patch_class = import_optional("matplotlib.patches", "plot").Patch
    patches = [
        patch_class(facecolor=colours[index], edgecolor="0.4", linewidth=0.5) for index in legend_indices
    ]
    names = [legend.names[index] for index in legend_indices]
    add_legend(ax, patches, names, loc="upper left", bbox_to_anchor=(1, 1))


def _make_false_colour_image(cube: CubeLike, shape: tuple[int, ...], stride: int) -> Floats:
    pixels = as_map_cube(cube, shape)
    bands = select_rgb_bands(pixels, FALSE_COLOUR)
    colours = to_numpy(pixels.data[::stride, ::stride][..., bands]).astype(float)
    limits = compute_stretch_limits(colours, 2, 98)
    dimmed = 0.6 * apply_stretch(colours, limits)  # so that the scores stand out
    return np.asarray(np.nan_to_num(dimmed, nan=1))
