"""A joint bilateral filter (Petschnigg et al., 2004), which averages a score over similar neighbours.

A neighbour at a distance of r pixels, whose guides differ by d, has the weight
``exp(-r^2 / 8) max(0, 1 - d^2 / 8)^8``. The last factor approximates ``exp(-d^2)`` at a much lower cost.
The guides are leading principal components. Their scale is fixed at fit time, so chunking has no effect.
"""

from collections.abc import Callable

import numpy as np

from milmd_dask.numerics.jit import compile_finite_kernel
from milmd_dask.types import Floats, Ints, Values

FILTER_RADIUS = 4  # pixels
N_GUIDES = 6

_SPATIAL_SIGMA = 2.0  # pixels
_RANGE_WIDTH = 4.0  # in median squared guide differences between pixels that are two apart
_NODATA_GUIDE = 1e6  # so far from any valid guide that the pixel's weight is 0
_OFFSETS = np.arange(-FILTER_RADIUS, FILTER_RADIUS + 1)
_SPATIAL_KERNEL = np.exp(-np.add.outer(_OFFSETS**2, _OFFSETS**2) / (2 * _SPATIAL_SIGMA**2)).astype(np.float32)


def compute_weighted_axes(covariance: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the (band, count) projection to unit-variance principal components, and their guide weights.

    The weights give a metric halfway between Euclidean and Mahalanobis. Components beyond the rank are 0.
    """
    variances, directions = (array[..., ::-1][..., :count] for array in np.linalg.eigh(covariance))
    nonzero = np.flatnonzero(variances > 1e-12 * variances[0])
    axes = np.zeros((len(covariance), count))
    axes[:, nonzero] = directions[:, nonzero] / np.sqrt(variances[nonzero])
    weights = np.zeros(count)
    weights[nonzero] = (variances[nonzero] / variances[0]) ** 0.25
    return axes, weights


def compute_guide_axes(covariance: Floats) -> Floats:
    """Return the (band, guide) projection from centred pixels to guides."""
    axes, weights = compute_weighted_axes(covariance, N_GUIDES)
    return axes * weights


def estimate_guide_scale(guides: Floats, positions: Ints) -> float:
    """Return the factor that scales ``guides`` for the filter, from pixels at (scene, row, column).

    The result is NaN if no two pixels are two apart and have different guides.
    """
    neighbours = _find_neighbours(positions, np.array([[0, 2], [2, 0]]))
    pixels, offsets = np.nonzero(neighbours >= 0)
    squares = ((guides[pixels] - guides[neighbours[pixels, offsets]]) ** 2).sum(axis=1)
    return float((_RANGE_WIDTH * np.median(squares[squares > 0])) ** -0.5) if (squares > 0).any() else np.nan


def filter_image(block: Floats) -> Floats:
    """Filter a (y, x, layer) block with a halo of ``FILTER_RADIUS``, guided by its last ``N_GUIDES`` layers.

    Return the other layers without the halo. A pixel with a non-finite layer has weight 0 and is unchanged.
    """
    planes = np.array(np.moveaxis(block, 2, 0), np.float32, order="C")
    is_nodata = np.asarray(~np.isfinite(planes).all(axis=0))
    planes[:, is_nodata] = 0
    planes[-1, is_nodata] = _NODATA_GUIDE
    interior = np.s_[FILTER_RADIUS:-FILTER_RADIUS, FILTER_RADIUS:-FILTER_RADIUS]
    sums = np.zeros((len(planes) - N_GUIDES + 1, *is_nodata[interior].shape), np.float32)
    weights = np.empty(sums.shape[2], np.float32)
    _add_neighbours(planes[:-N_GUIDES], planes[-N_GUIDES:], _SPATIAL_KERNEL, weights, sums)
    result: Floats = np.moveaxis(sums[:-1] / sums[-1], 0, 2)
    result[is_nodata[interior]] = block[interior][is_nodata[interior], :-N_GUIDES]
    return result


def filter_scattered_pixels(values: Floats, guides: Floats, positions: Ints) -> Floats:
    """Filter one value per pixel of a sample at (scene, row, column), using neighbours from that sample.

    Sampled neighbours are upweighted to compensate for missing ones. A pixel without any gives NaN.
    """
    return _average_neighbours(values, lambda neighbours: values[neighbours], guides, positions)


def measure_label_mixing(labels: Values, guides: Floats, positions: Ints) -> Floats:
    """Return the fraction of each sampled pixel's filter weight that lies on other labels, or NaN."""
    return _average_neighbours(
        np.zeros(len(labels)), lambda neighbours: labels[neighbours] != labels[:, None], guides, positions
    )


def _average_neighbours(
    own_values: Floats, get_values: Callable[[Ints], Values], guides: Floats, positions: Ints
) -> Floats:
    """Return the filter's average of ``own_values`` and ``get_values`` of (pixel, neighbour) indices."""
    weighted_sums, weight_sums, spatial_sums = np.zeros((3, len(own_values)))
    guides = guides.astype(np.float32)
    for dy, kernel_row in zip(_OFFSETS, _SPATIAL_KERNEL, strict=True):
        neighbours = _find_neighbours(positions, np.column_stack([np.full_like(_OFFSETS, dy), _OFFSETS]))
        spatial = np.where(neighbours >= 0, kernel_row * ((dy != 0) | (_OFFSETS != 0)), 0)
        differences = guides.take(neighbours, axis=0) - guides[:, None]
        weights = spatial * np.maximum(0, 1 - np.einsum("ijk,ijk->ij", differences, differences) / 8) ** 8
        weighted_sums += (weights * get_values(neighbours)).sum(axis=1)
        weight_sums += weights.sum(axis=1)
        spatial_sums += spatial.sum(axis=1)
    correction = (_SPATIAL_KERNEL.sum() - 1) / np.where(spatial_sums > 0, spatial_sums, np.nan)
    return np.asarray((own_values + correction * weighted_sums) / (1 + correction * weight_sums))


def compute_neighbour_maxima(values: Floats, positions: Ints) -> Floats:
    """Return the maximum over each pixel's 8-connected neighbours in a sample, or NaN if it has none."""
    neighbours = _find_neighbours(positions, np.delete(np.mgrid[-1:2, -1:2].reshape(2, -1).T, 4, axis=0))
    return np.asarray(np.fmax.reduce(np.where(neighbours >= 0, values[neighbours], np.nan), axis=1))


def _find_neighbours(positions: Ints, offsets: Ints) -> Ints:
    """Return the (pixel, offset) indices of the pixels at each (dy, dx) offset, or -1 where there is none."""
    scenes, rows, columns = positions.astype(np.int64).T
    width = columns.max() + 2 * FILTER_RADIUS
    height = rows.max() + 2 * FILTER_RADIUS
    keys = (scenes * height + rows) * width + columns
    order = np.argsort(keys, kind="stable")
    queries = keys[:, None] + offsets @ [width, 1]
    matches = order[np.searchsorted(keys[order], queries).clip(max=len(keys) - 1)]
    return np.where(keys[matches] == queries, matches, -1)


@compile_finite_kernel
def _add_neighbours(
    values: Floats, guides: Floats, spatial_kernel: Floats, weights: Floats, out: Floats
) -> None:
    """Add the weighted ``values`` to ``out``, and the weights to its last layer. ``weights`` is a buffer."""
    _, height, width = out.shape
    for y in range(height):
        for dy in range(len(spatial_kernel)):
            for dx in range(len(spatial_kernel)):
                spatial_weight = spatial_kernel[dy, dx]
                shift = np.uint64(dx)
                for x in range(np.uint64(width)):  # unsigned indices vectorise
                    square = np.float32(0)
                    for guide in range(N_GUIDES):
                        centre = guides[guide, y + FILTER_RADIUS, x + np.uint64(FILTER_RADIUS)]
                        difference = guides[guide, y + dy, x + shift] - centre
                        square += difference * difference
                    range_weight = max(np.float32(1) - square / np.float32(8), np.float32(0))
                    for _ in range(3):
                        range_weight *= range_weight
                    weights[x] = spatial_weight * range_weight
                    out[-1, y, x] += weights[x]
                for layer in range(len(values)):
                    for x in range(np.uint64(width)):
                        out[layer, y, x] += weights[x] * values[layer, y + dy, x + shift]
