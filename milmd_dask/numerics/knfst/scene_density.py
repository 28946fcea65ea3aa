"""The local spacing of the training scene's spectra, which is the unit of a pixel's distance to the samples.

Roofs differ from each other far more than lawns do. In one unit for all, an unseen roof would outscore a
tree beside a known lawn. The unlabelled pixels show how much spectra vary in each part of the feature space.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.numerics.knfst.routing import find_nearest_centres, fit_k_means
from milmd_dask.types import Floats

_PIXELS_PER_CLUSTER = 10
_MIN_CLUSTER_COUNT = 20
_NEIGHBOUR_COUNT = 3  # clusters whose distance bounds the spacing


@dataclass(frozen=True)
class SceneDensity:
    """K-means clusters of an embedded pixel sample. All distances are squared."""

    centres: Floats  # (cluster, coordinate)
    variances: Floats  # (cluster,)
    max_spacings: Floats  # (cluster,): without a bound, a material that the scene lacks would seem ordinary
    unit: float  # the spacing at which a distance is unchanged

    @classmethod
    def from_points(cls, points: Floats, seed: int) -> Self | None:
        """Return the clusters of (pixel, coordinate) ``points``, or None if too few of them are distinct."""
        from scipy.spatial.distance import cdist

        points = np.unique(points, axis=0)
        if len(points) < _MIN_CLUSTER_COUNT * _PIXELS_PER_CLUSTER:
            return None
        centres = fit_k_means(points, len(points) // _PIXELS_PER_CLUSTER, seed)
        clusters = find_nearest_centres(points, centres)
        squares = np.bincount(clusters, ((points - centres[clusters]) ** 2).sum(axis=1), len(centres))
        counts = np.bincount(clusters, minlength=len(centres))
        gaps = np.sort(cdist(centres, centres, "sqeuclidean"))[:, 1 : 1 + _NEIGHBOUR_COUNT].mean(axis=1)
        variances = np.where(counts > 1, squares / counts.clip(1), gaps)
        return cls(centres, variances, variances + gaps, float(np.median(variances + gaps)))

    def compute_spacings(self, points: Floats) -> Floats:
        """Return each point's mean squared distance to the pixels of its nearest cluster, over ``unit``."""
        centres = self.centres.astype(points.dtype)
        clusters = find_nearest_centres(points, centres, self.variances.astype(points.dtype))
        residuals = centres[clusters]
        residuals -= points
        spacings: Floats = np.einsum("ij,ij->i", residuals, residuals)
        return np.fmin(spacings + self.variances[clusters], self.max_spacings[clusters]) / self.unit
