"""The base class of target detectors, whose signatures are either learned or measured."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from operator import add
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.bags import Bags
from milmd_dask.data.inputs import Pixels, as_pixels, sample_pixel_rows
from milmd_dask.data.scale_check import check_scale
from milmd_dask.estimators.alignment import AlignableModel, AlignOption
from milmd_dask.estimators.background import estimate_sample_magnitude
from milmd_dask.estimators.base import NamedOutputMixin
from milmd_dask.estimators.targets.layers import add_novelty_layers, build_target_layers, map_scorer
from milmd_dask.estimators.targets.sampling import sample_scene
from milmd_dask.estimators.time_stacks import map_each_date
from milmd_dask.io.store import schema
from milmd_dask.io.store.serialization import deserialize_optional, serialize_fields
from milmd_dask.numerics.bag_reductions import BagMaxima
from milmd_dask.numerics.detection.materials import MaterialModel
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.detection.rescoring import Rescoring
from milmd_dask.numerics.detection.scorer import BilateralFilter, Scorer, apply_threshold, compute_bag_maxima
from milmd_dask.numerics.learning.adaptation import adapt_thresholds, apply_alignment
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.numerics.radiometry import ReferenceSample, pool_samples
from milmd_dask.numerics.rows import normalise_rows, select_finite_rows
from milmd_dask.numerics.spectral.stored_rows import Rows
from milmd_dask.parallel.blocks import Array, apply_to_rows, as_rows, map_elementwise, reduce_blocks
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.types import ArrayLike, ArrayResult, Bools, Floats, Ints, Values
from milmd_dask.validation import check_rate, check_seed, check_threshold

if TYPE_CHECKING:
    import xarray as xr

    from milmd_dask.estimators.novelty.knfst import KNFST

_ADAPT_HINT = "Adapt the model to this scene with with_background (--adapt)."


def detect_bags(X: Any) -> Bags | None:
    """Return ``X`` as bags if it is ``Bags`` or a list of 2-D arrays, whatever their sizes; else None."""
    if isinstance(X, list | tuple) and X and all(getattr(item, "ndim", None) == 2 for item in X):
        return Bags.from_list(X)
    return X if isinstance(X, Bags) else None


def _score_pixels(scorer: Scorer, rows: Rows) -> Floats:
    return scorer.score_pixels(rows)  # a subclass may override it


class TargetDetector(NamedOutputMixin, AlignableModel):
    """A fitted detector. Scoring takes X of shape (..., band) and returns the input's array type.

    Attributes
    ----------
    spectra_ : (signature, band)
        The target spectra in the data's units, with NaN in unused bands.
    signatures_ : (signature, band)
        The unit-norm directions from the background mean that the detector matches.
    mean_, covariance_
        The background statistics, in the bands in use.
    """

    detector: str
    false_alarm_rate: float | None
    random_state: int | None

    spectra_: Floats
    signatures_: Floats
    signature_names_: list[str]
    materials_: Values = np.array([True])  # one target without a class
    _model: DetectorModel

    @property
    def mean_(self) -> Floats:
        check_is_fitted(self)
        return self._model.mean

    @property
    def covariance_(self) -> Floats:
        check_is_fitted(self)
        return self._model.covariance

    @property
    def whitener_(self) -> Floats:
        check_is_fitted(self)
        return self._model.whitener

    @property
    def threshold_(self) -> float:
        """The threshold of ``predict`` and ``map``."""
        return self.threshold(self._effective_rate)

    def decision_function(self, X: ArrayLike | Bags) -> ArrayResult:
        """Score each pixel without its neighbours, or each bag. A higher score is more like a target.

        Parameters
        ----------
        X : (..., band); or Bags, or a list with one (instance, band) array per bag

        Returns
        -------
        (...), with NaN for no-data; for bags, (bag,).
        """
        if (bags := detect_bags(X)) is not None:
            return self._score_bags(bags)
        pixels = as_pixels(X, model=self)
        return pixels.wrap_result(self._apply_scorer(pixels, _score_pixels), "score")

    def transform(self, X: ArrayLike) -> ArrayResult:
        """Compute each signature's ACE or SMF, without rescoring.

        Parameters
        ----------
        X : (..., band)

        Returns
        -------
        (..., signature)
        """
        pixels = as_pixels(X, model=self)
        scores = self._apply_scorer(pixels, Scorer.score_signatures, len(self.signatures_))
        return pixels.wrap_result(scores, "score", "signature")

    def fraction(self, X: ArrayLike) -> ArrayResult:
        """Estimate each pixel's target fraction, as a linear mixture of its best spectrum and background.

        Parameters
        ----------
        X : (..., band)

        Returns
        -------
        (...), from 0 to 1. It is meaningful only where a target is detected.
        """
        pixels = as_pixels(X, model=self)
        return pixels.wrap_result(self._apply_scorer(pixels, Scorer.estimate_fractions), "fraction")

    def predict(self, X: ArrayLike | Bags) -> ArrayResult:
        """Return 1 for a detection, else 0. Background pixels or bags are flagged at ``false_alarm_rate``.

        Parameters
        ----------
        X : (..., band); or Bags, or a list with one (instance, band) array per bag

        Returns
        -------
        (...); for bags, (bag,). A larger bag needs a higher score.
        """
        check_is_fitted(self)
        if (bags := detect_bags(X)) is not None:
            return self._predict_bags(self._score_bags(bags), bags.sizes)
        pixels = as_pixels(X, model=self)
        classify = partial(apply_threshold, self.threshold_)
        labels = map_elementwise(classify, self._apply_scorer(pixels, _score_pixels))
        return pixels.wrap_result(labels, "target")

    def threshold(self, false_alarm_rate: float) -> float:
        """Return the threshold for a false alarm rate. It applies to both ``decision_function`` and ``map``.

        Parameters
        ----------
        false_alarm_rate : between 0 and 1
            The fraction of background pixels above the threshold. A rate below the resolution of the
            training sample is extrapolated from the sample's tail.

        Returns
        -------
        float
        """
        check_rate("false_alarm_rate", false_alarm_rate)
        check_is_fitted(self)
        return float(self._model.tail.compute_threshold(false_alarm_rate))

    @map_each_date
    def map(
        self,
        cube: ArrayLike,
        novelty: KNFST | None = None,
        *,
        threshold: float | None = None,
        align: AlignOption = "auto",
    ) -> xr.Dataset:
        """Compute all map layers in one pass over a cube. The scores may use each pixel's neighbours.

        Parameters
        ----------
        cube : (y, x, band), or a stack of cubes along ``time``, which is mapped date by date
            The pixels of any other (..., band) have no neighbours.
        novelty : KNFST, optional
            Adds that model's ``novelty`` score and ``class``, and a ``detection`` layer that separates
            detections of a known class from novel ones.
        threshold : float, optional
            Overrides ``threshold_``.
        align : "auto", bool or SceneAlignment
            Move the cube to the training scene's radiometry, from a sample that is read at once. "auto" does
            so for another acquisition only. For tiles, pass their common ``estimate_alignment``.

        Returns
        -------
        Dataset of (y, x), lazy if the cube is
            ``score``; the best ``signature``; ``detected``, 1 or 0; and the target ``fraction``.
            A model of named or numbered classes adds ``material_score`` (y, x, material), from 0 to 1,
            and ``material``, the code of a detected pixel's likeliest material, with 0 for none.
        """
        source = as_pixels(cube, model=self)
        check_threshold(threshold)
        check_is_fitted(self)
        pixels, bands = self._prepare_pixels(source, _ADAPT_HINT, targets=self.spectra_)
        metadata = self._build_map_metadata(threshold)
        model = self._model
        if alignment := self._resolve_alignment(pixels, bands, align):
            model = apply_alignment(model, alignment)
            metadata["alignment"] = alignment.summary()
        scorer = model.scorer.with_input_bands(bands)
        has_materials = self.materials_.dtype != bool
        layers = build_target_layers(pixels, scorer, model.context, metadata["threshold"], has_materials)
        target_map: xr.Dataset = source.build_dataset(layers, {"signature": self.signature_names_}, metadata)
        if has_materials:
            from milmd_dask.io.maps.materials import label_materials

            target_map = label_materials(target_map, self.materials_)
        if novelty is not None:
            add_novelty_layers(target_map, novelty.map(cube, align="auto" if align else False))
        return target_map

    def with_background(self, scene: ArrayLike) -> Self:
        """Return a copy of this model for another scene, with thresholds from that scene.

        A learned model is aligned to the scene's radiometry. A library takes the scene's background, without
        the pixels that resemble its targets. Bands that are bad or empty in the scene are dropped.

        Parameters
        ----------
        scene : (..., band)

        Returns
        -------
        A fitted model of the same class.
        """
        pixels, bands = self._align_bands(as_pixels(scene, "The scene", model=self))
        sample, has_data = sample_scene(pixels, bands, self._seed)
        expected = self._get_value_scale(self.spectra_)
        check_scale(pixels, bands[has_data], expected, "the model's data", sample=sample.rows)
        order = np.argsort(bands[has_data])
        model_bands = np.flatnonzero(has_data)[order]
        sample = replace(sample, rows=sample.rows.take(order, axis=1))
        adapted = copy(self)
        with limit_blas_threads():
            model = adapted._adapt_model(self._model.select_bands(model_bands), model_bands, sample, pixels)
        adapted._set_model(model, pixels, np.isin(np.arange(pixels.n_bands), bands[has_data]), sample.rows)
        adapted._reset_held_out_results()
        return adapted

    def unlikeness(self, scene: ArrayLike) -> float:
        """Measure how much a scene differs from the model's background, from a sample of its pixels.

        Parameters
        ----------
        scene : (..., band)

        Returns
        -------
        float
            The median squared Mahalanobis distance, divided by the whitening rank. It is about 1 if the
            backgrounds match.
        """
        rows = as_rows(sample_pixel_rows(*self._align_bands(as_pixels(scene, "The scene", model=self))))
        rows = select_finite_rows(rows)
        with limit_blas_threads():
            return self._model.measure_background_shift(rows) if len(rows) else np.nan

    def named_spectra(self) -> xr.DataArray:
        """Return ``spectra_`` with names and wavelengths, for ``write_spectra`` or ``ACE``.

        Returns
        -------
        DataArray of (spectrum, band)
        """
        import xarray as xr

        check_is_fitted(self)
        coords: dict[str, Any] = {"spectrum": self.signature_names_}
        if self.wavelengths_ is not None:
            coords["wavelength"] = ("band", self.wavelengths_, {"units": "nm"})
        return xr.DataArray(self.spectra_, coords, ("spectrum", "band"))

    def summary(self) -> dict[str, Any]:
        return {
            **super().summary(),
            "detector": self.detector,
            "signatures": len(self.signatures_),
            "rank": self.whitener_.shape[1],
            "false_alarm_rate": self._effective_rate,
            "threshold": self.threshold_,
        }

    @property
    def _effective_rate(self) -> float:
        """The false alarm rate of ``threshold_``."""
        assert self.false_alarm_rate is not None
        return self.false_alarm_rate

    @property
    def _seed(self) -> int:
        return check_seed(self.random_state)

    def _get_output_axis(self) -> tuple[str, int]:
        return "signature", len(self.signatures_)

    def _build_map_metadata(self, threshold: float | None) -> dict[str, Any]:
        """Return the map's attributes, which let a report describe the model without loading it."""
        settings = {
            name: value if not isinstance(value, float) or np.isfinite(value) else None
            for name, value in self._serialize_parameters().items()
            if name not in ("spectra", "false_alarm_rate")
        }
        if threshold is None:
            settings["false_alarm_rate"] = self._effective_rate
        return {
            "threshold": self.threshold_ if threshold is None else float(threshold),
            "settings": {"model": type(self).__name__, "detector": self.detector, **settings},
            "spectra": np.where(self.good_bands_, self.spectra_.astype(object), np.array(None)).tolist(),
            "wavelengths": None if self.wavelengths_ is None else self.wavelengths_.tolist(),
        }

    def _set_model(self, model: DetectorModel, pixels: Pixels, good_bands: Bools, sample: Values) -> None:
        """Set the fitted state. ``model`` and the background ``sample`` use ``good_bands`` of ``pixels``."""
        self._record_bands(pixels, good_bands)
        self.magnitude_ = estimate_sample_magnitude(sample)
        self.spectra_, self.signatures_ = np.full((2, len(model.spectra), pixels.n_bands), np.nan)
        self.spectra_[:, good_bands] = model.spectra
        self.signatures_[:, good_bands] = normalise_rows(model.contrasts)
        # Score with the values that are stored, so that a loaded model gives identical results.
        contrasts = self.signatures_[:, good_bands]
        self._model = replace(model, contrasts=contrasts, spectra=self.spectra_[:, good_bands])

    def _adapt_model(
        self, model: DetectorModel, model_bands: Ints, sample: PixelSample, scene: Pixels
    ) -> DetectorModel:
        """Return ``model`` for ``scene``, and update the related state. Both use ``model_bands`` of this."""
        if self.scene_sample_ is not None:
            reference = ReferenceSample(self.scene_sample_[:, model_bands])
            model = apply_alignment(model, reference.estimate_alignment(pool_samples([sample.rows])))
        self._set_scene_sample(sample.rows)
        return adapt_thresholds(model, sample)

    def _reset_held_out_results(self) -> None:
        """Discard any cross-validation results, which are valid only for the training background."""

    def _serialize_state(self) -> dict[str, Any]:
        return (
            super()._serialize_state()
            | serialize_fields(self._model, schema.DETECTOR_BACKGROUND)
            | serialize_fields(self._model.rescoring, schema.RESCORING)
            | serialize_fields(self._model.materials, schema.MATERIAL_MODEL)
            | serialize_fields(self._model.context, schema.DETECTOR_CONTEXT)
        )

    def _deserialize_state(self, values: Mapping[str, Any], location: str | None) -> None:
        super()._deserialize_state(values, location)
        self._model = DetectorModel(
            statistic=self.detector,
            contrasts=self.signatures_[:, self.good_bands_],
            spectra=self.spectra_[:, self.good_bands_],
            rescoring=deserialize_optional(Rescoring, schema.RESCORING, values),
            materials=deserialize_optional(MaterialModel, schema.MATERIAL_MODEL, values),
            context=deserialize_optional(BilateralFilter, schema.DETECTOR_CONTEXT, values),
            **{name: values[key] for key, name in schema.DETECTOR_BACKGROUND.items()},
        )

    def _prepare_scorer(self, pixels: Pixels) -> tuple[Pixels, Scorer]:
        """Return the validated pixels, and a scorer that reads the model's bands from them."""
        check_is_fitted(self)
        pixels, bands = self._prepare_pixels(pixels, _ADAPT_HINT, targets=self.spectra_)
        return pixels, self._model.scorer.with_input_bands(bands)

    def _apply_scorer(
        self, pixels: Pixels, method: Callable[[Scorer, Rows], Floats], width: int | None = None
    ) -> Array:
        pixels, scorer = self._prepare_scorer(pixels)
        return map_scorer(partial(method, scorer), pixels, np.float64, width, scorer.flop_count)

    def _score_bags(self, bags: Bags) -> Floats:
        pixels, scorer = self._prepare_scorer(bags.pixels)
        summarise = partial(apply_to_rows, partial(compute_bag_maxima, scorer))
        maxima: BagMaxima = reduce_blocks(summarise, add, pixels.data, bags.codes, label="Scoring bags")
        return maxima.values[:, 0]

    def _predict_bags(self, scores: Floats, sizes: Ints) -> Values:
        neg_log_p = self._model.tail.compute_neg_log_p(scores, sizes)
        return apply_threshold(self._compute_bag_threshold(), neg_log_p)

    def _compute_bag_threshold(self) -> float:
        """Return the -log p above which a bag is flagged, assuming independent pixels."""
        return float(-np.log(self._effective_rate))
