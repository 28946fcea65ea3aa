"""The RX anomaly detector, with a local or a global background."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.inputs import Pixels, as_pixels
from milmd_dask.errors import InputError
from milmd_dask.estimators.background import Background
from milmd_dask.estimators.base import Model
from milmd_dask.estimators.time_stacks import find_stack_dim, map_each_date
from milmd_dask.io.time_axis import split_dates
from milmd_dask.numerics.anomalies import (
    ComponentProjection,
    compute_local_distances,
    compute_local_residuals,
    compute_local_scores,
    compute_principal_axes,
    estimate_spreads,
)
from milmd_dask.numerics.detection.scorer import apply_threshold, encode_detected
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.parallel.blocks import Array, map_elementwise, map_pixels, take_column
from milmd_dask.parallel.execution import compute_arrays
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.parallel.windows import map_with_margin
from milmd_dask.types import ArrayLike, ArrayResult, Floats, Values
from milmd_dask.validation import check_count, check_rate, check_seed, check_threshold

if TYPE_CHECKING:
    import xarray as xr

_MAX_WINDOW = 101  # the work per pixel grows with its square
_STRIP_COUNT = 8  # sampled from a long scene, to estimate the local spread and the threshold
_STRIP_ROWS = 16
_MAX_SAMPLED_PIXELS = 1_000_000
_MAX_SAMPLED_DATES = 8
_STORED_SCORE_COUNT = 50_000
_BACKGROUND_RATES = 0.25, 0.05  # the score quantiles at these rates are barely affected by anomalies
_CHANCE_RATE = 1e-4


class RX(Model):
    """Detects pixels that differ from their neighbourhood, without labels.

    A pixel's leading principal components are compared with their medians in a window around it, and that
    distance is divided by its own local median. ``RX(window=None)`` is the standard detector of Reed and Yu
    (1990): the squared Mahalanobis distance from the scene's mean, in all bands.

    Parameters
    ----------
    window : int or None, default 15
        The side of the local background in pixels: odd, at most 101, and over twice the anomalies' width.
    n_components : int, default 12
        The number of principal components. The residual outside them counts as one more.
    false_alarm_rate : float, optional
        The fraction of the fitted scene's pixels that the threshold flags. By default only scores far above
        the background's are flagged, so a scene of pure noise has almost no detections.
    random_state : int or None, default 0
        Seeds the pixel sample that sets the threshold of ``predict``.

    Attributes
    ----------
    mean_ : (band in use,)
        The scene's mean.
    axes_ : (band in use, component)
        Projects a centred pixel onto components of unit variance.

    Examples
    --------
    >>> scene = np.random.default_rng(0).normal(size=(40, 40, 8))
    >>> scene[12, 30] += 5
    >>> score = RX().fit(scene).map(scene)["score"]
    >>> divmod(int(np.argmax(score.data)), 40)
    (12, 30)
    """

    mean_: Floats
    axes_: Floats
    variances_: Floats | None
    window_: int | None  # also None if the fitted pixels were not an image
    spreads_: Floats | None  # of each component about its local median
    pixel_scores_: Floats  # a sorted sample of global scores
    map_scores_: Floats  # a sorted sample of the scores of ``map``

    def __init__(
        self,
        *,
        window: int | None = 15,
        n_components: int = 12,
        false_alarm_rate: float | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.window = window
        self.n_components = n_components
        self.false_alarm_rate = false_alarm_rate
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Estimate the background in one pass, then the local spread and threshold from a few strips.

        Parameters
        ----------
        X : (y, x, band), or any (..., band)
            In memory or lazy. The dates of a time stack share one background.
        y : None
            Ignored.

        Returns
        -------
        self
        """
        self.check_settings()
        pixels = as_pixels(X)
        background = Background.from_scene(pixels, check_seed(self.random_state), pixels.good_bands)
        covariance = background.moments.covariance
        if self.window is None or not covariance.any():
            self.axes_ = background.compute_whitening().matrix
            self.variances_ = None
        else:
            with limit_blas_threads():
                self.axes_, self.variances_ = compute_principal_axes(covariance, self.n_components)
        self._record_bands(pixels, background.good_bands)
        self.mean_ = background.moments.mean
        self.magnitude_ = background.magnitude
        images = _list_images(X, pixels)
        self.window_ = self.window if images else None
        projection = self._make_projection(np.arange(len(self.mean_)))
        self.pixel_scores_ = np.sort(map_pixels(projection.compute_global_scores, background.sample, float))
        self.map_scores_ = self.pixel_scores_
        self.spreads_ = None
        if self.window_:
            self._fit_local_background(images, self.window_)
        return self

    def decision_function(self, X: ArrayLike) -> ArrayResult:
        """Return the global score of each pixel of (..., band). Higher is more anomalous; NaN is no-data."""
        pixels, projection = self._prepare_scoring(X)
        return pixels.wrap_result(_map_global_scores(projection, pixels.data), "score")

    def predict(self, X: ArrayLike) -> ArrayResult:
        """Return 1 where ``decision_function`` exceeds the threshold for global scores, and 0 elsewhere."""
        pixels, projection = self._prepare_scoring(X)
        threshold = _compute_threshold(self.pixel_scores_, self.false_alarm_rate)
        scores = _map_global_scores(projection, pixels.data)
        return pixels.wrap_result(map_elementwise(partial(apply_threshold, threshold), scores), "anomaly")

    @map_each_date
    def map(self, cube: ArrayLike, *, threshold: float | None = None) -> xr.Dataset:
        """Return each pixel's anomaly score against its neighbourhood, and the detections.

        Parameters
        ----------
        cube : (y, x, band), or a stack of cubes along ``time``
            Pixels of any other shape get the scores of ``decision_function``.
        threshold : float, optional
            By default ``threshold_``.

        Returns
        -------
        Dataset of (y, x), lazy if the cube is
            ``score``, and ``detected``: 1 above the threshold, 0 otherwise, and -1 for no-data.
        """
        pixels, projection = self._prepare_scoring(cube)
        if self.window_ and self.spreads_ is not None and pixels.data.ndim == 3:
            scores = take_column(_map_local_scores(projection, self.window_, self.spreads_, pixels.data), 0)
            fitted_scores = self.map_scores_
        else:
            scores = _map_global_scores(projection, pixels.data)
            fitted_scores = self.pixel_scores_
        settings = {"model": "RX", **self.get_params()}
        if threshold is None:
            threshold = _compute_threshold(fitted_scores, self.false_alarm_rate)
        else:
            check_threshold(threshold)
            del settings["false_alarm_rate"]
        layers = {"score": scores, "detected": map_elementwise(partial(encode_detected, threshold), scores)}
        dataset: xr.Dataset = pixels.build_dataset(layers, {}, {"threshold": threshold, "settings": settings})
        return dataset

    def threshold(self, false_alarm_rate: float | None) -> float:
        """Return the ``map`` score that this fraction of the fitted pixels exceeds; for None, the default."""
        check_is_fitted(self)
        return _compute_threshold(self.map_scores_, false_alarm_rate)

    @property
    def threshold_(self) -> float:
        """The threshold of ``map``."""
        return self.threshold(self.false_alarm_rate)

    def summary(self) -> dict[str, Any]:
        """Return the bands, window, component count and threshold as plain values."""
        return super().summary() | {
            "window": self.window_ or "the whole scene",
            "components": self.axes_.shape[1],
            "false_alarm_rate": self.false_alarm_rate,
            "threshold": self.threshold_,
        }

    def check_settings(self) -> None:
        """Raise InputError if a parameter is invalid. It needs no data."""
        if self.false_alarm_rate is not None:
            check_rate("false_alarm_rate", self.false_alarm_rate)
        check_count("n_components", self.n_components)
        if self.window is not None and (
            check_count("window", self.window, 3) % 2 == 0 or self.window > _MAX_WINDOW
        ):
            raise InputError(f"window must be odd and at most {_MAX_WINDOW}; got {self.window}.")

    def _make_projection(self, bands: Values) -> ComponentProjection:
        return ComponentProjection(bands, self.mean_, self.axes_, self.variances_)

    def _prepare_scoring(self, X: ArrayLike) -> tuple[Pixels, ComponentProjection]:
        check_is_fitted(self)
        pixels, bands = self._prepare_pixels(X, "Fit RX on this scene.")
        if pixels.data.ndim < 2:
            raise InputError(
                f"X must have the shape (..., band); got {pixels.data.shape}. "
                "Reshape your data: pass a single spectrum as X[None]."
            )
        return pixels, self._make_projection(bands)

    def _fit_local_background(self, images: list[Array], window: int) -> None:
        projection = self._make_projection(np.flatnonzero(self.good_bands_))
        map_residuals = partial(_map_local_residuals, projection, window)
        residuals = np.concatenate([_sample_output(map_residuals, image, window) for image in images])
        if len(residuals):
            self.spreads_ = estimate_spreads(residuals)
            map_scores = partial(_map_local_scores, projection, window, self.spreads_)
            scores = np.concatenate([_sample_output(map_scores, image, window) for image in images])
            self.map_scores_ = np.sort(scores[:, 0])[select_evenly_spaced(len(scores), _STORED_SCORE_COUNT)]


def _list_images(X: Any, pixels: Pixels) -> list[Array]:
    """Return the (y, x, band) images of ``X``, whose values are ``pixels``: a few dates of a time stack."""
    if (dim := find_stack_dim(X)) is None:
        return [pixels.data] if pixels.data.ndim == 3 else []
    dates = list(split_dates(X, dim).values())
    return [as_pixels(dates[index]).data for index in select_evenly_spaced(len(dates), _MAX_SAMPLED_DATES)]


def _map_global_scores(projection: ComponentProjection, pixels: Array) -> Array:
    return map_pixels(projection.compute_global_scores, pixels, np.float64, operations=projection.axes.size)


def _map_components(projection: ComponentProjection, cube: Array) -> Array:
    return map_pixels(projection, cube, np.float32, projection.axes.shape[1] + 1, projection.axes.size)


def _map_local_residuals(projection: ComponentProjection, window: int, cube: Array) -> Array:
    components = _map_components(projection, cube)
    compute_residuals = partial(compute_local_residuals, window)
    return map_with_margin(compute_residuals, components, window // 2, np.float32, projection.axes.shape[1])


def _map_local_scores(projection: ComponentProjection, window: int, spreads: Floats, cube: Array) -> Array:
    """Return the local scores, of shape (y, x, 1)."""
    halo = window // 2
    components = _map_components(projection, cube)
    compute_distances = partial(compute_local_distances, window, spreads)
    distances = map_with_margin(compute_distances, components, halo, np.float32, 1, "distance")
    compute_scores = partial(compute_local_scores, window, len(spreads))
    return map_with_margin(compute_scores, distances, halo, float, 1, "contrast")


def _sample_output(map_cube: Callable[[Array], Array], cube: Array, window: int) -> Floats:
    """Return valid pixels of ``map_cube(cube)`` as rows: from a few strips, unless they lack data."""
    height, width = cube.shape[:2]
    halo = window - 1  # of two successive windows
    strip_height = _STRIP_ROWS + 2 * halo
    if height > 2 * _STRIP_COUNT * strip_height:
        starts = ((np.arange(_STRIP_COUNT) + 0.5) * height / _STRIP_COUNT - strip_height / 2).astype(int)
        strips = [map_cube(cube[start : start + strip_height])[halo:-halo] for start in starts]
        rows = _collect_valid_rows(strips)
        if len(rows) >= _STRIP_COUNT * _STRIP_ROWS * width / 10:
            return rows
    return _collect_valid_rows([map_cube(cube)[:: math.ceil(height * width / _MAX_SAMPLED_PIXELS)]])


def _collect_valid_rows(images: list[Array]) -> Floats:
    if not isinstance(images[0], np.ndarray):
        images = list(compute_arrays(*images, label="Sampling the local background"))
    rows = np.concatenate([image.reshape(-1, image.shape[2]) for image in images])
    return np.asarray(rows[~np.isnan(rows[:, 0])])


def _compute_threshold(scores: Floats, false_alarm_rate: float | None) -> float:
    """Return a quantile of ``scores``; for None, extrapolate an exponential background tail to _CHANCE_RATE.

    The extrapolation ignores the highest scores, since they may be anomalies.
    """
    if false_alarm_rate is None:
        high_rate, low_rate = _BACKGROUND_RATES
        low, high = np.quantile(scores, [1 - high_rate, 1 - low_rate])
        return float(high + (high - low) * math.log(low_rate / _CHANCE_RATE) / math.log(high_rate / low_rate))
    check_rate("false_alarm_rate", false_alarm_rate)
    return float(np.quantile(scores, 1 - false_alarm_rate, method="weibull"))
