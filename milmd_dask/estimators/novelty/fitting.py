"""Fitting and saving of KNFST. The scoring methods are in knfst.py."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from dask.utils import format_bytes
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.inputs import Pixels, as_pixels, to_finite_matrix
from milmd_dask.data.scene_sample import get_training_sample
from milmd_dask.errors import InputError
from milmd_dask.estimators.novelty.legacy import ShardedState
from milmd_dask.estimators.novelty.parameters import NullSpaceParameters
from milmd_dask.estimators.novelty.serialization import (
    ModelState,
    collect_regions,
    deserialize_state,
    serialize_state,
)
from milmd_dask.estimators.novelty.state import FittedState, UncalibratedState, check_class_count
from milmd_dask.estimators.novelty.training_set import TrainingSet, WeightedSubset
from milmd_dask.numerics.bilateral import compute_guide_axes
from milmd_dask.numerics.knfst.metric import Embedding, Metric
from milmd_dask.numerics.knfst.metric_selection import choose_kernel_width, learn_metric
from milmd_dask.numerics.knfst.region import KernelConfig, LabelledSamples
from milmd_dask.numerics.knfst.scene_density import SceneDensity
from milmd_dask.numerics.rows import find_finite_bands, find_first_occurrences, select_finite_rows
from milmd_dask.numerics.spectral.value_scale import ValueScale
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.types import ArrayLike, Floats, Ints, PathLike, Values
from milmd_dask.validation import check_seed


class NullSpaceModel(NullSpaceParameters):
    """The methods of ``KNFST`` that create, update and store its fitted state."""

    classes_: Values
    _state: ModelState

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        store: PathLike | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Learn the known classes.

        Parameters
        ----------
        X : (sample, feature)
            In memory or lazy.
        y : (sample,), optional
            Class numbers or names. By default there is one class.
        groups : (sample,), optional
            The field, subject or document of each sample. The threshold then holds for new groups. By
            default, the spatial quadrants of each class of pixels, or else groups of near-duplicates.
        store : path or URL, optional
            Fit into this Zarr store on the workers, so that X may be larger than memory. Repeating the
            call resumes an interrupted fit.
        overwrite : bool
            Whether ``store`` may replace an existing model.

        Returns
        -------
        self
        """
        self._check_parameters()
        with self._update_atomically(store, overwrite) as (model, directory):
            model.seed_ = check_seed(self.random_state)
            pixels = as_pixels(X)
            if self.kernel == "precomputed":
                model._fit_kernel_matrix(pixels, y, groups)
            else:
                model._fit_features(pixels, y, groups, directory)
        return self

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        store: PathLike | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Add samples of known or new classes, refit only the affected local models, and return ``self``.

        The kernel, metric, gamma and seed of the first fit are kept. Pixels of another acquisition are
        aligned as by ``map``. The parameters are those of ``fit``, and ``store`` may be the current store.
        """
        if not hasattr(self, "_state"):
            return self.fit(X, y, groups, store=store, overwrite=overwrite)
        self._check_parameters()
        if self.kernel == "precomputed":
            raise InputError("partial_fit does not support kernel='precomputed'. Use fit instead.")
        if y is None and len(self.classes_) > 1:
            raise InputError(
                "partial_fit requires y for a multiclass model; "
                f"got y=None with {len(self.classes_)} classes."
            )
        fitted = self._state.config
        if (self._make_kernel(), bool(self.artificial_class)) != (fitted.kernel, fitted.has_artificial_class):
            raise InputError("partial_fit cannot change kernel, degree or artificial_class. Use fit instead.")
        with self._update_atomically(store, overwrite) as (model, directory):
            pixels = as_pixels(X)
            bands = self._find_band_indices(pixels)
            training = self._make_training_set(pixels, y, groups, self.classes_, directory)
            training = self._align_training_set(training, get_training_sample(pixels), bands)
            if y is None:
                training = replace(training, classes=self.classes_)
            state = self._state
            model_size = self._compute_model_size(state.sample_count + len(training))
            config = replace(fitted, ridge=float(self.ridge), model_size=model_size)
            if isinstance(state, ShardedState):
                state = self._fit_with_config(config, state.get_training_set())
            subset = self._draw_subset(training).select_valid(bands)
            state = replace(state, config=config)
            model._set_state(
                state.add_samples(training, bands, subset, directory, self.ridge != fitted.ridge)
            )
        return self

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a Zarr store that ``milmd_dask.load`` reads.

        Parameters
        ----------
        path : path or URL
        overwrite : bool
            Replace an existing model, once the new store is complete.
        """
        with copy(self)._write_on_exit(path, overwrite):
            check_is_fitted(self)

    def _make_training_set(
        self, pixels: Pixels, y: Any, groups: Any, known_classes: Values, directory: str | None
    ) -> TrainingSet:
        in_memory = directory is None
        training = TrainingSet.from_pixels(pixels, y, groups, self.max_samples, self._seed, in_memory)
        check_class_count(len(training.classes), bool(self.artificial_class))
        if in_memory or self._is_small_training_set(len(training), pixels.n_bands):
            training = training.load()
        return training.split_single_group_classes(known_classes)

    def _align_training_set(self, training: TrainingSet, sample: Values | None, bands: Ints) -> TrainingSet:
        """Return ``training`` in the first fit's radiometry, from a ``sample`` of its scenes, if any."""
        if sample is None or self.scene_sample_ is None:
            return training
        with limit_blas_threads():
            alignment = self._build_reference().estimate_alignment(
                select_finite_rows(sample[:, bands]), False
            )
        if not alignment.is_applied:
            return training
        gain: Floats = np.ones(sample.shape[1], training.dtype)
        offset = np.zeros_like(gain)
        gain[bands] = alignment.gain
        offset[bands] = alignment.offset
        return replace(training, X=training.X * gain + offset)

    def _draw_subset(self, training: TrainingSet) -> WeightedSubset:
        return training.draw_subset(self._compute_subset_size(len(training), training.X.shape[1]), self._seed)

    def _fit_features(self, pixels: Pixels, y: Any, groups: Any, directory: str | None) -> None:
        training = self._make_training_set(pixels, y, groups, np.empty(0), directory)
        subset = self._draw_subset(training)
        good_bands = find_finite_bands(subset.samples.rows) & pixels.good_bands
        bands = np.flatnonzero(good_bands)
        subset = subset.select_valid(bands)
        self._record_bands(pixels, good_bands)
        scene_sample = get_training_sample(pixels)
        self._set_scene_sample(None if scene_sample is None else scene_sample[:, bands])
        unlabelled_rows = self.scene_sample_ if pixels.data.ndim == 2 else None  # an image has none
        with limit_blas_threads():  # NumPy's idle BLAS threads would spin, and slow down SciPy's
            state = self._initialize_state(
                subset.samples[subset.samples.find_unique_indices()], len(training), unlabelled_rows
            )
        self._set_state(state.add_samples(training, bands, subset, directory))

    def _initialize_state(
        self, samples: LabelledSamples, total_count: int, unlabelled_rows: Values | None
    ) -> UncalibratedState:
        """Choose the metric and gamma from unique ``samples``, a subset of ``total_count`` samples."""
        model_size = self._compute_model_size(total_count)
        rows = samples.rows.astype(np.float64)
        is_rbf = self.kernel == "rbf"
        is_image = bool((samples.positions >= 0).any())
        classes, codes = np.unique(samples.labels, return_inverse=True)
        centre = rows.mean(axis=0) if is_rbf else np.zeros(rows.shape[1])
        metric = _parse_metric(self.metric, centre)
        optimism: Floats = np.zeros(len(classes))
        if is_rbf and self.gamma is None and metric is None:
            metric, optimism = learn_metric(
                rows, codes, samples.groups, is_image, total_count > model_size, self._seed
            )
        embedding = Embedding(np.arange(len(centre)), centre, None) if metric is None else metric.embedding
        points = embedding(rows)
        self.gamma_ = float(self.gamma or 1)
        self.coef0_ = float(self.coef0)
        if self.gamma is None:
            self.gamma_ = self._make_kernel().estimate_gamma(
                points, choose_kernel_width(len(classes), metric)
            )
        self.magnitude_ = ValueScale.from_rows(rows[:: len(rows) // 1000 + 1]).median
        has_guides = len(rows) > 1 and is_image and points.var(axis=0).any()
        guide_axes = compute_guide_axes(np.atleast_2d(np.cov(points.T))) if has_guides else None
        config = self._make_config(embedding, model_size)
        if self._is_default_kernel and unlabelled_rows is not None:
            config = replace(config, density=SceneDensity.from_points(embedding(unlabelled_rows), self._seed))
        return UncalibratedState.create_empty(config, classes, optimism * np.bincount(codes), guide_axes)

    def _fit_kernel_matrix(self, pixels: Pixels, y: Any, groups: Any) -> None:
        shape = pixels.data.shape
        if len(shape) != 2 or shape[0] != shape[1] or self.artificial_class or self.metric is not None:
            raise InputError(
                "kernel='precomputed' requires a square matrix, metric=None and artificial_class=False; "
                f"got X of shape {shape}."
            )
        if (matrix_bytes := 8 * shape[0] ** 2) > self._get_max_matrix_bytes():
            raise InputError(
                f"The kernel matrix takes {format_bytes(matrix_bytes)}, more than memory_budget="
                f"{self.memory_budget!r} or half the memory. Raise memory_budget, or pass features and a "
                "kernel, which can be fitted in local models."
            )
        training = TrainingSet.from_pixels(pixels, y, groups, max_samples=None, seed=0, in_memory=False)
        training = training.split_single_group_classes(np.empty(0))
        check_class_count(len(training.classes), has_artificial_class=False)
        matrix = to_finite_matrix(training.X, "The kernel matrix")
        if not np.allclose(matrix[:100], matrix[:, :100].T, atol=1e-6 * np.abs(matrix[:100]).max()):
            raise InputError(
                "The kernel matrix X is not symmetric. Pass k(x, z) for all training sample pairs."
            )
        count = len(matrix)
        self._record_bands(Pixels(pixels.data), np.ones(count, bool))
        self._set_scene_sample(None)
        self.gamma_ = 1.0
        self.magnitude_ = np.nan
        # coef0_ is k(x, x) of a new sample, which is known only if all training samples share one value.
        diagonal = np.diag(matrix)
        self.coef0_ = float(diagonal.max()) if np.ptp(diagonal) <= 1e-6 * diagonal.max() else np.nan
        config = self._make_config(Embedding(np.arange(count), np.zeros(count), None), count)
        # Each sample is fitted as one feature: the index of its first row in the matrix.
        training = replace(training, X=find_first_occurrences(matrix)[:, None])
        embedding = Embedding(np.arange(1), np.zeros(1), None)
        lookup = replace(
            config, kernel=replace(config.kernel, function=matrix.__getitem__), embedding=embedding
        )
        self._set_state(replace(self._fit_with_config(lookup, training), config=config))

    def _fit_with_config(self, config: KernelConfig, training: TrainingSet) -> FittedState:
        state = UncalibratedState.create_empty(config, training.classes)
        return state.add_samples(training, config.embedding.bands, self._draw_subset(training), None)

    def _set_state(self, state: FittedState) -> None:
        self._state = state
        self.classes_ = state.classes

    @contextmanager
    def _update_atomically(
        self, store: PathLike | None, overwrite: bool
    ) -> Iterator[tuple[Self, str | None]]:
        """Yield a copy to fit and its staging directory. On success, the copy's state replaces this one's."""
        model = copy(self)
        if store is None:
            yield model, None
        else:
            with model._write_on_exit(store, overwrite) as directory:
                yield model, directory
        self.__dict__ = model.__dict__

    @contextmanager
    def _write_on_exit(self, path: PathLike, overwrite: bool) -> Iterator[str]:
        """Yield the staging directory of a store, and complete the store with the model's final state."""
        from milmd_dask.io.store.stores import stage_store
        from milmd_dask.io.store.transaction import open_output

        self._serialize_parameters()  # rejects a kernel function before any work is done
        # Regions are named by their content, so any fit can resume with them.
        with open_output(path, "model", "novelty", overwrite=overwrite) as output:
            yield output.directory
            self._state = collect_regions(self._state, output.directory, output.location)
            stage_store(output, self.to_dataset(), "model")

    def _serialize_parameters(self) -> dict[str, Any]:
        if callable(self.kernel):
            raise InputError(
                "A model whose kernel is a function cannot be stored, since stores hold no code. "
                "Use a named kernel."
            )
        parameters = super()._serialize_parameters()
        if isinstance(self.metric, Metric):  # its arrays are stored with the fitted state
            parameters["metric"] = "as fitted"
        return parameters

    def _serialize_state(self) -> dict[str, Any]:
        return super()._serialize_state() | serialize_state(self._state)

    def _deserialize_state(self, values: Mapping[str, Any], location: str | None) -> None:
        super()._deserialize_state(values, location)
        self._state = deserialize_state(values, self._make_config, location)
        if isinstance(self.metric, str):
            self.metric = self._state.config.embedding.metric


def _parse_metric(metric: Any, centre: Floats) -> Metric | None:
    """Convert the ``metric`` parameter. A matrix has the feature scales in column 0, then any directions."""
    if metric is None:
        return None
    if isinstance(metric, Metric):
        parsed = metric
    else:
        matrix = to_finite_matrix(metric, "metric")
        parsed = Metric(centre, matrix[:, 0], matrix[:, 1:])
    if len(parsed.scale) != len(centre):
        raise InputError(f"metric is for {len(parsed.scale)} features, but X has {len(centre)}.")
    return parsed
