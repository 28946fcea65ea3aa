"""Fit the rescoring stage to a detector's responses on a sample."""

import numpy as np

from milmd_dask.numerics.bilateral import compute_weighted_axes
from milmd_dask.numerics.detection.forest import Forest
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.detection.rescoring import (
    N_COMPONENTS,
    Rescoring,
    build_response_features,
    build_shape_features,
)
from milmd_dask.numerics.learning.instances import Instances, find_target_pixels
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.types import Floats, Ints, Values

_N_TREES = 16  # per forest
_MIN_SAMPLES_LEAF = 10
_MAX_TREE_SAMPLES = 3000  # per class
_N_COARSE_BANDS = 8


def fit_rescoring(
    model: DetectorModel, rows: Values, instances: Instances, bag_signatures: Ints, seed: int
) -> Rescoring:
    """Fit the stage to ``rows``, which are the positive ``instances`` followed by the negative ones."""
    principal_axes, weights = compute_weighted_axes(model.covariance, N_COMPONENTS)
    coarse_axes = _compute_coarse_band_axes(model.covariance)
    axes = np.hstack([principal_axes, coarse_axes])
    band_means = model.mean @ coarse_axes
    n_positive = len(instances.positives)
    negative_rows = rows[n_positive + select_evenly_spaced(len(rows) - n_positive, _MAX_TREE_SAMPLES)]
    responses = model.scorer.detector.compute_responses(np.vstack([rows[:n_positive], negative_rows]), axes)
    negatives = n_positive + np.arange(len(negative_rows))
    # With only a few point labels, each must generalise to a large region of the feature space.
    min_samples_leaf = max(_MIN_SAMPLES_LEAF, len(negatives) // (2 * n_positive))

    def fit_forest(features: Floats, positives: Ints) -> Forest:
        selected = np.append(positives[select_evenly_spaced(len(positives), _MAX_TREE_SAMPLES)], negatives)
        return Forest.fit(features[:, selected], selected < n_positive, _N_TREES, min_samples_leaf, seed)

    is_target = find_target_pixels(instances, responses.smf[:n_positive], bag_signatures).any(axis=1)
    bag_counts = np.bincount(bag_signatures)
    return Rescoring(
        axes=axes,
        weights=weights,
        pooling=bag_counts / max(float(np.linalg.norm(bag_counts @ model.directions)), 1e-9),
        signature_weight=1.0,
        forest=fit_forest(build_response_features(responses), np.arange(n_positive)),
        band_means=band_means,
        shape_forest=fit_forest(build_shape_features(responses, band_means), np.flatnonzero(is_target)),
    )


def _compute_coarse_band_axes(covariance: Floats) -> Floats:
    """Return the (band, coarse band) means of adjacent bands, in units of the background's spread."""
    n_bands = len(covariance)
    count = min(_N_COARSE_BANDS, n_bands)
    members = (np.arange(n_bands) * count // n_bands)[:, None] == np.arange(count)
    return np.asarray(members / members.sum(axis=0) / np.sqrt(covariance.trace()))
