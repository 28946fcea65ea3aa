"""Fit each material's log odds, and estimate its prevalence among the unmarked pixels.

Unmarked pixels are a mixture of all materials (positive-unlabelled learning). A logistic regression of the
materials against them, with equal class weights, estimates each material's density ratio to the scene. The
ratio is about 1 / prevalence inside the material and 0 outside, so the area where it exceeds 1 is the extent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg

from milmd_dask.numerics.bilateral import compute_guide_axes
from milmd_dask.numerics.detection.materials import MaterialModel, combine_log_odds, compute_kernel
from milmd_dask.numerics.detection.rescoring import N_SPECTRAL_GUIDES
from milmd_dask.numerics.learning.cross_validation import N_FOLDS, select_training_pixels
from milmd_dask.numerics.learning.prevalence import classify_material
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.numerics.moments import Moments
from milmd_dask.numerics.rows import compute_squared_distances
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.types import Floats, Ints, Values

_N_COMPONENTS = 12
_NOISE_RIDGE = 0.02  # of the mean noise variance; it bounds the weight of bands with little noise
_MIN_SIGNAL_FRACTION = 0.1
_N_CENTRES = 64
_PENALTY = 0.15  # of the squared weights, relative to the loss of one material's pixels
_MAX_EFFECTIVE_SAMPLES = 100  # per material, because the pixels of a bag are correlated
_MAX_CLASS_SAMPLES = 3000


@dataclass(frozen=True)
class KernelRegression:
    """A logistic regression of the materials against the negatives, on Nystroem features."""

    centres: Floats
    weights: Floats
    biases: Floats

    @classmethod
    def fit(cls, components: Floats, classes: Ints) -> Self:
        """Fit (component, pixel) values. ``classes`` is the material index, or -1 for a negative."""
        from sklearn.linear_model import LogisticRegression

        members = [np.flatnonzero(classes == value) for value in range(-1, classes.max() + 1)]
        material_count = len(members) - 1
        centre_counts = [_N_CENTRES // 2] + [max(8, _N_CENTRES // 2 // material_count)] * material_count
        sample_counts = [_MAX_CLASS_SAMPLES] + [_MAX_CLASS_SAMPLES // material_count] * material_count
        centres = components.T[_subsample(members, centre_counts)]
        selected = _subsample(members, sample_counts)
        values, vectors = np.linalg.eigh(compute_kernel(centres, centres.T).astype(np.float64))
        basis = vectors / np.sqrt(values.clip(0) + 1e-4)
        labels = classes[selected] + 1
        counts = np.bincount(labels)
        weights = min(np.median(counts[1:]), _MAX_EFFECTIVE_SAMPLES) / (
            _PENALTY * len(counts) * counts[labels]
        )
        features = compute_kernel(centres, components[:, selected]).T @ basis
        regression = LogisticRegression(tol=1e-3, max_iter=1000).fit(features, labels, weights)
        coefficients = np.column_stack([regression.coef_ @ basis.T, regression.intercept_])
        if len(coefficients) > 1:  # a binary regression is already relative to its first class
            coefficients = coefficients[1:] - coefficients[0]
        coefficients = coefficients.astype(np.float32)
        return cls(centres, coefficients[:, :-1], coefficients[:, -1])

    def __call__(self, components: Floats) -> Floats:
        return np.asarray(self.weights @ compute_kernel(self.centres, components) + self.biases[:, None])


def _subsample(groups: Sequence[Ints], limits: list[int]) -> Ints:
    pairs = zip(groups, limits, strict=True)
    return np.concatenate([group[select_evenly_spaced(len(group), limit)] for group, limit in pairs])


def _compute_component_axes(sample: PixelSample, covariance: Floats) -> Floats:
    """Return the (band, component) projection on minimum noise fractions (Green et al., 1988).

    The noise is the difference between adjacent pixels. The median squared distance between pixels is 2.
    """
    noise = np.diag(np.diag(covariance))
    if sample.has_positions:
        pairs = np.flatnonzero((np.diff(sample.positions, axis=0) == (0, 0, 1)).all(axis=1))
        pairs = pairs[select_evenly_spaced(len(pairs), 2 * _MAX_CLASS_SAMPLES)]
        differences = np.subtract(sample.rows[pairs + 1], sample.rows[pairs], dtype=np.float64)
        noise = differences.T @ differences / (2 * len(pairs)) if differences.any() else noise
    noise += _NOISE_RIDGE * np.diag(noise).mean() * np.eye(len(noise))
    variances, axes = (array[..., -_N_COMPONENTS:] for array in linalg.eigh(covariance, noise))
    axes *= np.maximum(variances, 1e-12 * variances[-1]) ** -0.25  # halfway to unit variance
    axes *= np.maximum(1 - 1 / np.maximum(variances, 1), _MIN_SIGNAL_FRACTION)  # a Wiener filter
    groups = np.split(np.arange(len(sample.rows)), [sample.n_positive])
    points = sample.rows[_subsample(groups, [_N_CENTRES] * 2)] @ axes
    squares = compute_squared_distances(points, points)
    return np.asarray(axes * np.sqrt(2 / np.median(squares[squares >= 1e-9 * squares.max()])))


def fit_materials(
    sample: PixelSample,
    moments: Moments,
    folds: Ints,
    signature_scores: Floats,
    signature_materials: Ints,
    unmarked_ratios: Floats,
    false_alarm_rate: float,
) -> tuple[MaterialModel, Floats]:
    """Return the model, and the (material, pixel) held-out log odds.

    ``signature_scores`` are the (material, pixel) held-out scores of each material's own signatures.
    ``unmarked_ratios`` are the (material,) numbers of unmarked pixels per pixel of that material's bags.
    """
    axes = _compute_component_axes(sample, moments.covariance)
    components = compute_components(sample.rows, moments.mean, axes)
    regression = KernelRegression.fit(components, sample.classes)
    log_odds = np.empty(signature_scores.shape)
    for fold in range(N_FOLDS):
        is_training = select_training_pixels(sample, folds == fold)
        fold_regression = KernelRegression.fit(components[:, is_training], sample.classes[is_training])
        log_odds[:, folds == fold] = fold_regression(components[:, folds == fold])
    negative_log_odds = regression(components[:, sample.n_positive :])
    evidence = zip(
        log_odds, signature_scores, _measure_extents(negative_log_odds), unmarked_ratios, strict=True
    )
    types = [classify_material(sample, material, *values) for material, values in enumerate(evidence)]
    is_common, uses_regression, uses_signatures, bounds = map(np.array, zip(*types, strict=True))
    log_odds = log_odds * uses_regression[:, None] + signature_scores * uses_signatures[:, None]
    # A rare material reaches even odds at half the false alarm rate, since the threshold adds its own share.
    # If one material has unlabelled pixels, the others have some too, and those are not false alarms.
    rates = np.minimum(false_alarm_rate / 2 + bounds * is_common.any(), 1)
    offsets = (
        np.array(list(map(np.quantile, log_odds[:, sample.n_positive :], 1 - rates, strict=True)))
        * ~is_common
    )
    log_odds -= offsets[:, None]
    model = MaterialModel(
        signature_materials,
        uses_signatures,
        _measure_extents(negative_log_odds * is_common[:, None]),
        np.hstack([compute_guide_axes(moments.covariance)[:, :N_SPECTRAL_GUIDES], axes]),
        regression.centres,
        regression.weights * uses_regression[:, None],
        regression.biases * uses_regression - offsets,
        _measure_accuracies(sample, log_odds),
    )
    return model, log_odds


def _measure_accuracies(sample: PixelSample, log_odds: Floats) -> Floats:
    """Return the fraction of each material's bags in which its probabilities have the highest sum."""
    starts = sample.positive_bag_starts
    _, probabilities = combine_log_odds(log_odds[:, : sample.n_positive])
    materials = sample.classes[starts]
    is_right = np.add.reduceat(probabilities, starts, axis=1).argmax(axis=0) == materials
    return np.asarray(np.bincount(materials, is_right) / np.bincount(materials))


def _measure_extents(log_odds: Floats) -> Floats:
    """Return the fraction of the pixels in which each material has the highest log odds, above 0."""
    counts = np.bincount(log_odds.argmax(axis=0), log_odds.max(axis=0) > 0, len(log_odds))
    return np.asarray(counts / log_odds.shape[1])


def compute_components(rows: Values, mean: Floats, axes: Floats) -> Floats:
    """Return the (axis, pixel) projections of the centred ``rows``."""
    return np.asarray(axes.T.astype(np.float32) @ np.subtract(rows, mean, dtype=np.float32).T)
