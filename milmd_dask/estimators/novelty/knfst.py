"""Novelty detection in the kernel null space: the scoring methods of the estimator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.inputs import Pixels, as_pixels
from milmd_dask.estimators.alignment import AlignOption
from milmd_dask.estimators.base import NamedOutputMixin
from milmd_dask.estimators.novelty import outputs
from milmd_dask.estimators.novelty.cross_validation import compute_left_out_scores, compute_novelty_auc
from milmd_dask.estimators.novelty.fitting import NullSpaceModel
from milmd_dask.estimators.novelty.serialization import ModelState
from milmd_dask.estimators.novelty.state import FittedState
from milmd_dask.estimators.novelty.training_set import check_has_rows
from milmd_dask.estimators.time_stacks import map_each_date
from milmd_dask.io.maps.legend import Legend, make_label_table
from milmd_dask.numerics.knfst.context_filter import CONTEXT_HALO
from milmd_dask.numerics.knfst.metric import Metric
from milmd_dask.numerics.knfst.scores import OutputSpec, assign_open_set_labels, predict_inliers
from milmd_dask.numerics.radiometry import SceneAlignment
from milmd_dask.parallel.blocks import Array, map_elementwise, take_column
from milmd_dask.parallel.windows import map_with_margin
from milmd_dask.types import ArrayLike, ArrayResult, CubeLike, Floats, Ints
from milmd_dask.validation import check_rate, check_threshold

if TYPE_CHECKING:
    import xarray as xr


class KNFST(NamedOutputMixin, NullSpaceModel):
    """Flags samples that belong to none of the known classes (Bodesheim et al., CVPR 2013).

    The scoring methods take X of shape (..., feature), and return the input's array type: NumPy, Dask,
    a DataArray or a data frame. A sample with a missing value scores NaN.

    Parameters
    ----------
    kernel : str or callable, default "rbf"
        "rbf", "linear", "polynomial", "intersection", "exp_intersection", "chi2", "spectral_angle",
        "precomputed" (X is then (sample, training sample)), or ``function(A, B)`` returning a kernel matrix.
    gamma : float, optional
        The kernel's scale. By default it is estimated from the data, and "rbf" also learns a feature metric.
    ridge : float, default 0.01
        Regularisation, relative to the mean of the kernel's diagonal. 0 is the published method.
    false_alarm_rate : float, default 0.05
        The fraction of known samples that ``predict`` flags. Changing it needs no new fit.
    degree : int, default 3
    coef0 : float, default 1.0
        The degree and constant term of the polynomial kernel.
    metric : Metric, optional
        The ``metric_`` of another model, to use instead of raw features or a newly learned metric.
    artificial_class : bool, default False
        Separate a single class from its negation, instead of from the origin.
    context : bool, default True
        Whether ``map`` filters over spectrally similar neighbours, if the training samples had positions.
    local_size : int, "auto" or None, default "auto"
        The sample count of one exact model. A larger training set is fitted in local models of this size,
        of which one scores each sample. None keeps a single model while ``memory_budget`` allows.
        "auto" is 1,200, or None if a kernel, a gamma or ``ridge=0`` is set.
    memory_budget : int or str, default "1GB"
        The size of the largest kernel matrix. Each process caches up to half as much of a stored model.
    max_samples : int, optional
        Train on a stratified sample of at most this size.
    precision : "auto", "float64" or "float32", default "auto"
        The precision of scoring. "auto" uses float32 for float32 data in cubes or with local models,
        unless its rounding error would be significant. "float32" skips that check.
    random_state : int or None, default 0
        Seeds the sampling and the cells. With None, each fit draws a new seed.

    Attributes
    ----------
    classes_ : (class,)
        The sorted class labels.
    gamma_ : float
        The gamma in use.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0, 0], [9, 9]], 100, axis=0)
    >>> model = KNFST().fit(X, np.repeat(["grass", "road"], 100))
    >>> model.classify([[0, 0], [9, 9], [0, 30]]).tolist()
    ['grass', 'road', 'unknown']
    >>> model.predict([[0, 0], [0, 30], [0, np.nan]]).tolist()
    [1, -1, 0]
    """

    @property
    def metric_(self) -> Metric | None:
        """The feature metric in use."""
        return self._state.config.embedding.metric

    @property
    def samples_(self) -> Floats:
        """The unique training samples, of shape (sample, feature in use)."""
        return self._state.load_samples().rows

    @property
    def target_points_(self) -> Floats:
        """The point of each class in the null space, of shape (class, dimension)."""
        return self._state.compute_basis()[: len(self.classes_)]

    @property
    def projection_(self) -> Floats:
        """The published model's projection onto the null space, of shape (sample, dimension)."""
        if not self._state.is_exact:
            raise AttributeError("Local models have no common projection_. Fit with local_size=None.")
        return self._state.compute_projection()

    @property
    def threshold_(self) -> float:
        """The threshold for the current ``false_alarm_rate``."""
        return self.threshold(self.false_alarm_rate)

    def threshold(self, rate: float) -> float:
        """Return the score, also in ``map``, that the fraction ``rate`` of known samples exceeds."""
        check_is_fitted(self)
        check_rate("false_alarm_rate", rate)
        return self._state.compute_threshold(rate)

    def novelty_score(self, X: ArrayLike) -> ArrayResult:
        """Return each sample's score, of shape (...). Higher is more novel, with no upper bound."""
        pixels, scores = self._compute_scores(X)
        return pixels.wrap_result(scores, "score")

    def score_samples(self, X: ArrayLike) -> ArrayResult:
        """Return the negated ``novelty_score``: lower is more novel, as in scikit-learn."""
        pixels, scores = self._compute_scores(X)
        return pixels.wrap_result(-scores, "score")

    def decision_function(self, X: ArrayLike) -> ArrayResult:
        """Return ``threshold_`` minus ``novelty_score``: negative for a novel sample, as in scikit-learn."""
        pixels, scores = self._compute_scores(X)
        return pixels.wrap_result(self.threshold_ - scores, "score")

    def predict(self, X: ArrayLike) -> ArrayResult:
        """Return +1 for a known sample, -1 for one that scores above ``threshold_``, and 0 for no-data."""
        pixels, scores = self._compute_scores(X)
        return pixels.wrap_result(map_elementwise(partial(predict_inliers, self.threshold_), scores), "known")

    def fit_predict(
        self, X: ArrayLike, y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> ArrayResult:
        """Fit as ``fit`` does, and ``predict`` each sample with its group left out, which finds outliers."""
        pixels, bands = self.fit(X, y, groups)._prepare_samples(as_pixels(X))
        assert isinstance(self._state, FittedState)
        scores = compute_left_out_scores(self._state, pixels.data, bands, self._compute_scores(pixels)[1])
        return pixels.wrap_result(map_elementwise(partial(predict_inliers, self.threshold_), scores), "known")

    def classify(self, X: ArrayLike, unknown: object = None, nodata: object = None) -> ArrayResult:
        """Return the open-set class of each sample.

        Parameters
        ----------
        X : (..., feature)
        unknown : optional
            The label of a novel sample. By default "unknown" for named classes, and -1 for numbered ones.
        nodata : optional
            The label of a sample with a missing value. By default "no data", or -2.

        Returns
        -------
        (...)
            Entries of ``classes_``, ``unknown`` or ``nodata``.
        """
        return self._assign_labels(X, self.threshold_, unknown, nodata)

    def nearest_class(self, X: ArrayLike, nodata: object = None) -> ArrayResult:
        """Return the best known class of each sample, however novel. ``nodata`` is as in ``classify``."""
        return self._assign_labels(X, np.inf, None, nodata)

    def class_scores(self, X: ArrayLike) -> ArrayResult:
        """Return a score for each of ``classes_``, as (..., class). The highest is ``nearest_class``."""
        pixels, values = self._compute_output(X, outputs.make_class_scores_spec)
        return pixels.wrap_result(values, "class_scores", "class")

    def transform(self, X: ArrayLike) -> ArrayResult:
        """Return coordinates in the null space of ``target_points_``, of shape (..., dimension)."""
        pixels, points = self._compute_output(X, outputs.make_coordinates_spec)
        return pixels.wrap_result(points, "null_space", "dimension")

    def fit_transform(
        self, X: ArrayLike, y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> ArrayResult:
        """Fit as ``fit`` does, and return ``transform(X)``."""
        return self.fit(X, y, groups).transform(X)

    def null_space_distance(self, X: ArrayLike) -> ArrayResult:
        """Return the published score, the null-space distance to the nearest class, of shape (...)."""
        pixels, distances = self._compute_output(X, outputs.make_distance_spec)
        return pixels.wrap_result(take_column(distances, 0), "score")

    def score(self, X: ArrayLike, y: ArrayLike | None = None) -> float:
        """Return the AUC of novelty detection on held-out samples, for use by ``GridSearchCV``.

        Classes in ``y`` that the model does not know are the novel ones. If there are none, the model is
        refitted three times, each time without a third of its classes. For a one-class model, the novel
        samples are made by shuffling each column of X.

        Parameters
        ----------
        X : (sample, feature)
            Samples that were not used for training.
        y : (sample,), optional
            Their classes.
        """
        check_is_fitted(self)
        return compute_novelty_auc(self, self._state.load_samples, *self._prepare_samples(X), y)

    @map_each_date
    def map(
        self, cube: CubeLike, threshold: float | None = None, *, align: AlignOption = "auto"
    ) -> xr.Dataset:
        """Return the novelty ``score`` and the open-set ``class`` of each pixel, from one pass.

        Parameters
        ----------
        cube : (y, x, band), a stack of cubes along ``time``, or a table
        threshold : float, optional
            The score above which a pixel is unknown. By default ``threshold_``.
        align : "auto", bool or SceneAlignment
            Move the cube to the training scene's radiometry, from a sample that is read at once. "auto" does
            so for another acquisition only. For tiles, pass their common ``estimate_alignment``.

        Returns
        -------
        Dataset of (y, x), lazy if the cube is
            Numbered classes keep their numbers, and named ones are 1 to n. In the ``class`` layer,
            ``attrs["unknown"]`` is the code of novel pixels, and -1 is no-data.
        """
        check_threshold(threshold)
        pixels, bands = self._prepare_samples(cube)
        alignment = self._resolve_alignment(pixels, bands, align)
        state = self._state
        context = state.context if self.context and pixels.data.ndim == 3 else None
        if context is None:
            result = self._evaluate_spec(outputs.make_score_spec(state), pixels, bands, alignment)
        else:
            image = self._evaluate_spec(outputs.make_context_spec(state, context), pixels, bands, alignment)
            result = map_with_margin(context, image, CONTEXT_HALO, np.float64, 2, "novelty-context")
        settings = self.summary() | {"context": context is not None}
        if threshold is not None:
            del settings["false_alarm_rate"]
            settings["threshold"] = threshold
        legend = Legend.from_classes(self.classes_)
        assign_codes = partial(assign_open_set_labels, legend.to_code_table(), settings["threshold"])
        layers = {
            "score": take_column(result, 0),
            "class": map_elementwise(assign_codes, take_column(result, 0), take_column(result, 1)),
        }
        attrs = {"threshold": settings["threshold"], "settings": settings}
        if alignment is not None:
            attrs["alignment"] = alignment.summary()
        dataset: xr.Dataset = pixels.build_dataset(layers, {}, attrs)
        dataset["class"].attrs.update(legend.to_attrs())
        if isinstance(state, FittedState) and (accuracy := state.held_out_accuracy) is not None:
            dataset.attrs["held_out_accuracy"] = accuracy
        return dataset

    def summary(self) -> dict[str, Any]:
        """Return the bands, classes, sample counts, kernel, metric and threshold as plain values."""
        common = super().summary()
        metric = self.metric_
        return common | {
            "classes": self.classes_.tolist(),
            "samples": self._state.sample_count,
            "samples_per_model": min(self._state.sample_count, self._state.config.model_size),
            "kernel": self.kernel if isinstance(self.kernel, str) else "function",
            "metric": "none" if metric is None else metric.name,
            "gamma": self.gamma_,
            "ridge": self.ridge,
            "false_alarm_rate": self.false_alarm_rate,
            "threshold": self.threshold_,
        }

    def _get_output_axis(self) -> tuple[str, int]:
        return "dimension", self.target_points_.shape[1]

    def _assign_labels(self, X: ArrayLike, threshold: float, unknown: object, nodata: object) -> ArrayResult:
        pixels, result = self._compute_output(X, outputs.make_score_spec)
        assign = partial(assign_open_set_labels, make_label_table(self.classes_, unknown, nodata), threshold)
        return pixels.wrap_result(
            map_elementwise(assign, take_column(result, 0), take_column(result, 1)), "class"
        )

    def _compute_scores(self, X: ArrayLike | Pixels) -> tuple[Pixels, Array]:
        pixels, result = self._compute_output(X, outputs.make_score_spec)
        return pixels, take_column(result, 0)

    def _compute_output(
        self, X: ArrayLike | Pixels, make_spec: Callable[[ModelState], OutputSpec]
    ) -> tuple[Pixels, Array]:
        pixels, bands = self._prepare_samples(X)
        return pixels, self._evaluate_spec(make_spec(self._state), pixels, bands)

    def _prepare_samples(self, X: CubeLike | Pixels) -> tuple[Pixels, Ints]:
        """Return ``X`` as validated pixels, and the indices of the model's bands in them."""
        check_is_fitted(self)
        pixels = as_pixels(X, model=self)
        check_has_rows(pixels.data)
        # A table row on another scale is novel, but a whole scene on another scale is in other units.
        is_scene = pixels.data.ndim > 2 and self.kernel not in ("precomputed", "spectral_angle")
        return self._prepare_pixels(pixels, "Fit it without them.", validate_scale=is_scene)

    def _evaluate_spec(
        self, spec: OutputSpec, pixels: Pixels, bands: Ints, alignment: SceneAlignment | None = None
    ) -> Array:
        precision = self._choose_precision(pixels.data)
        cache_bytes = self._get_budget_bytes() // 2
        return outputs.compute_output(
            self._state, spec, pixels.data, bands, precision, cache_bytes, alignment
        )

    def _choose_precision(self, data: Array) -> str:
        if self.precision != "auto":
            return self.precision
        state = self._state
        is_safe = isinstance(state, FittedState) and self._is_default_kernel and state.is_float32_safe
        is_expensive = data.ndim > 2 or state.sample_count > state.config.model_size
        return "float32" if is_safe and is_expensive and np.can_cast(data.dtype, np.float32) else "float64"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags
