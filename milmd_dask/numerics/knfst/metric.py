"""Feature metrics for the RBF kernel, learned from the training samples.

Each divides a feature by a measure of its range. Only the spectral metric depends on the features' units.
"""

from dataclasses import dataclass, replace

import numpy as np

from milmd_dask.numerics.radiometry import SceneAlignment
from milmd_dask.numerics.rows import centre_rows, find_band_runs
from milmd_dask.types import Floats, Ints, Values

_RANGE_QUANTILE = 0.99  # measures a feature's range, robustly against outliers
_MIN_NONZERO_FRACTION = 0.02  # a sparser feature has too few values to estimate its range
_MIN_SPREAD = 0.35  # fraction of the range added to the within-class spread, lest a sparse feature dominate
_SHRINKAGE = 30.0  # of the within-class covariance, times features per sample
_MAX_COVARIANCE_FEATURES = 4096
_COMPONENT_COUNT = 48
_MIN_EXPLAINED_VARIANCE = 0.9
_MIN_SAMPLES_PER_FEATURE = 5
_LENGTH_TOLERANCE = 3.0  # standard deviations of the log length
_MIN_LOG_LENGTH_SPREAD = 0.05
_BRIGHTNESS_EXPONENT = 0.8  # below 1, since some materials differ mainly in brightness
_MIN_BRIGHTNESS = 0.05  # of the mean spectrum; dividing by less would amplify only noise


@dataclass(frozen=True)
class Metric:
    """A transform from samples to the coordinates in which the kernel compares them.

    Attributes
    ----------
    origin : (feature,)
        Subtracted from each sample first.
    scale : (feature,)
        The factor of each feature.
    directions : (feature, direction)
        Discriminant directions of the scaled features, appended as further coordinates.
    components : (feature, component) or None
        Principal components that, with the norm of the residual, replace the scaled features.
    log_length : (2,) or None
        The mean and standard deviation of the log length, if samples are compared by direction.
    brightness_weights : (feature,) or None
        If samples are spectra, the projection to their brightness, most of which is divided out first.

    Examples
    --------
    >>> import milmd_dask as md
    >>> X = np.random.default_rng(0).normal(size=(60, 2))
    >>> md.KNFST().fit(X).metric_.scale.shape
    (2,)
    """

    origin: Floats
    scale: Floats
    directions: Floats
    components: Floats | None = None
    log_length: Floats | None = None
    brightness_weights: Floats | None = None

    @property
    def name(self) -> str:
        """The kind of metric: "spread", "spectral" or "direction"."""
        if self.log_length is not None:
            return "direction"
        return "spread" if self.brightness_weights is None else "spectral"

    @property
    def width(self) -> int:
        """The number of output coordinates."""
        if self.components is not None:
            return int(self.components.shape[1] + 1 + self.directions.shape[1])
        return int(len(self.scale) + self.directions.shape[1] + (self.log_length is not None))

    @property
    def embedding(self) -> Embedding:
        """The function from raw samples to their coordinates."""
        return Embedding(np.arange(len(self.origin)), self.origin, self)

    def transform_centred(self, centred: Floats) -> Floats:
        """Return (sample, coordinate) for (sample, feature) less ``origin``. Overwrites ``centred``."""
        if self.brightness_weights is not None:
            centred += self.origin
            centred *= _compute_brightness_gains(centred, self.brightness_weights)
            centred -= self.origin
        scaled = np.multiply(centred, self.scale, out=centred)
        if self.log_length is not None:
            return _to_direction_coordinates(scaled, *self.log_length)
        if self.components is None:
            return np.hstack([scaled, scaled @ self.directions]) if self.directions.size else scaled
        points: Floats = scaled @ np.column_stack([self.components, self.directions, 0 * self.scale])
        principal = points[:, : self.components.shape[1]]
        points[:, -1] = np.sqrt(np.maximum(_sum_squares(scaled) - _sum_squares(principal), 0))
        return points


@dataclass(frozen=True)
class Embedding:
    """Selects ``bands`` of raw rows, centres them, and applies the metric if there is one."""

    bands: Ints
    centre: Floats
    metric: Metric | None
    gain: Floats | None = None  # of each band, applied after centring

    @property
    def width(self) -> int:
        return len(self.centre) if self.metric is None else self.metric.width

    def with_alignment(self, alignment: SceneAlignment | None) -> Embedding:
        """Return the embedding of ``alignment.transform`` of the rows."""
        if alignment is None or not alignment.is_applied:
            return self
        return replace(self, centre=(self.centre - alignment.offset) / alignment.gain, gain=alignment.gain)

    def __call__(self, rows: Values) -> Floats:
        centred = centre_rows(rows, find_band_runs(self.bands), self.centre)
        if self.gain is not None:
            centred *= self.gain
        return centred if self.metric is None else self.metric.transform_centred(centred)


def fit_spread_metric(samples: Floats, classes: Ints, allow_reduction: bool = False) -> Metric:
    """Return a metric that scales by the within-class spread and emphasises discriminant directions.

    With ``allow_reduction``, principal components replace many features if they explain enough variance.
    """
    sample_count, feature_count = samples.shape
    centre = samples.mean(axis=0)
    scale = 1 / _estimate_ranges(samples - np.median(samples, axis=0))
    means, residuals = compute_class_residuals((samples - centre) * scale, classes)
    weights = (residuals.var(axis=0) + _MIN_SPREAD**2) ** -0.5
    directions: Floats = np.zeros((feature_count, 0))
    components = None
    if feature_count <= _MAX_COVARIANCE_FEATURES:
        within = residuals.T @ residuals / sample_count
        total = within + (means.T * np.bincount(classes) / sample_count) @ means
        weights *= _compute_correlation_weights(total) ** 0.25
        within *= np.outer(weights, weights)
        total *= np.outer(weights, weights)
        if len(means) > 1 and np.trace(within) > 1e-12 * np.trace(total):
            directions = _compute_discriminants(within, means * weights, sample_count)
        if (
            allow_reduction
            and 1.5 * _COMPONENT_COUNT < feature_count < sample_count / _MIN_SAMPLES_PER_FEATURE
        ):
            variances, axes = np.linalg.eigh(total)
            if variances[-_COMPONENT_COUNT:].sum() > _MIN_EXPLAINED_VARIANCE * variances.sum():
                components = np.ascontiguousarray(axes[:, -_COMPONENT_COUNT:])
    return Metric(centre, scale * weights, directions, components)


def fit_spectral_metric(samples: Floats, classes: Ints, allow_reduction: bool = False) -> Metric:
    """Return the spread metric of spectra whose brightness, which varies with illumination, is compressed."""
    mean = samples.mean(axis=0)
    weights = mean / (mean @ mean or 1)
    metric = fit_spread_metric(
        samples * _compute_brightness_gains(samples, weights), classes, allow_reduction
    )
    return replace(metric, brightness_weights=weights)


def fit_direction_metric(samples: Floats, classes: Ints) -> Metric:
    """Return a metric that compares unit vectors, which suits embeddings and images."""
    feature_count = samples.shape[1]
    scale = 1 / _estimate_ranges(samples)
    lengths = np.sqrt(_sum_squares(samples * scale))
    log_lengths = np.log(lengths[lengths > 0]) if lengths.any() else np.zeros(1)
    moments = np.array([log_lengths.mean(), max(log_lengths.std(), _MIN_LOG_LENGTH_SPREAD)])
    return Metric(np.zeros(feature_count), scale, np.zeros((feature_count, 0)), None, moments)


def compute_class_residuals(samples: Floats, classes: Ints) -> tuple[Floats, Floats]:
    """Return the class means, and each sample less its class mean. Every class index must occur."""
    counts = np.bincount(classes)
    order = np.argsort(classes, kind="stable")
    means = np.add.reduceat(samples[order], np.cumsum(counts) - counts) / counts[:, None]
    return means, samples - means[classes]


def _compute_brightness_gains(spectra: Floats, weights: Floats) -> Floats:
    """Return the (sample, 1) factors that compress the brightness ``spectra @ weights``."""
    return np.asarray(np.abs(spectra @ weights).clip(_MIN_BRIGHTNESS)[:, None] ** -_BRIGHTNESS_EXPONENT)


def _estimate_ranges(deviations: Floats) -> Floats:
    """Return a high quantile of each column's non-zero magnitudes."""
    magnitudes = np.sort(np.abs(deviations.T), axis=1)
    nonzero_counts = np.count_nonzero(magnitudes, axis=1)
    ranges = magnitudes[np.arange(len(magnitudes)), -1 - ((1 - _RANGE_QUANTILE) * nonzero_counts).astype(int)]
    is_sparse = nonzero_counts < _MIN_NONZERO_FRACTION * len(deviations)
    default_range = np.median(ranges[~is_sparse]) if not is_sparse.all() else ranges.max() or 1.0
    return np.asarray(np.where(is_sparse, np.maximum(ranges, default_range), ranges))


def _compute_correlation_weights(covariance: Floats) -> Floats:
    """Return each feature's sum of squared correlations, scaled to at most 1. It is low for a noise band."""
    deviations = np.sqrt(np.diag(covariance))
    deviations = np.where(deviations > 0, deviations, np.inf)
    sums = np.maximum(((covariance / np.outer(deviations, deviations)) ** 2).sum(axis=1), 1)
    return np.asarray(sums / sums.max())


def _compute_discriminants(within: Floats, means: Floats, sample_count: int) -> Floats:
    """Return Fisher's directions under a shrunk covariance, with the same total variance as the features."""
    from scipy.linalg import cholesky, solve_triangular

    feature_count = len(within)
    variance = np.trace(within)
    shrinkage = (1 + _SHRINKAGE * feature_count / sample_count) * variance / feature_count / 2
    factor = cholesky(within + shrinkage * np.eye(feature_count))
    whitened = solve_triangular(factor, (means - means.mean(axis=0)).T, trans="T").T
    _, singular_values, axes = np.linalg.svd(whitened, full_matrices=False)
    directions = solve_triangular(factor, axes[singular_values > 3e-5 * max(1, singular_values[0])].T)
    projected_variance = max(np.trace(directions.T @ within @ directions), 1e-3 * variance / feature_count)
    return np.asarray(directions * np.sqrt(variance / projected_variance))


def _to_direction_coordinates(scaled: Floats, log_mean: float, log_spread: float) -> Floats:
    """Return unit vectors with one more coordinate, which is 0 unless the length is an outlier."""
    points = np.empty((len(scaled), scaled.shape[1] + 1))
    lengths = np.sqrt(_sum_squares(scaled))
    np.divide(scaled, np.where(lengths > 0, lengths, 1)[:, None], out=points[:, :-1])
    z_scores = (np.log(np.maximum(lengths, 1e-30)) - log_mean) / log_spread
    points[:, -1] = (z_scores - z_scores.clip(-_LENGTH_TOLERANCE, _LENGTH_TOLERANCE)) / 4
    return points


def _sum_squares(rows: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))
