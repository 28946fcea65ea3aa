"""Detectors for known target spectra."""

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.inputs import Pixels, as_pixels, match_band_indices, to_numpy
from milmd_dask.data.scale_check import check_scale
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.estimators.background import Background, calibrate_thresholds
from milmd_dask.estimators.targets.detector import TargetDetector
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.learning.adaptation import refit_background
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.numerics.spectral.resampling import resample
from milmd_dask.numerics.spectral.value_scale import ValueScale
from milmd_dask.parallel.blocks import map_pixels
from milmd_dask.types import ArrayLike, Bools, Floats, Ints, Values
from milmd_dask.validation import check_rate

_EXPECTED_FALSE_ALARMS = 0.1  # in all the fitted pixels, at the default threshold


class SpectrumDetector(TargetDetector):
    """A detector whose signatures are measured spectra."""

    chance_rate_: float = 0.01  # applies if false_alarm_rate is None, which it never is in older stores

    def __init__(
        self, spectra: ArrayLike, *, false_alarm_rate: float | None = None, random_state: int | None = 0
    ) -> None:
        self.spectra = spectra
        self.false_alarm_rate = false_alarm_rate
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Estimate the background and the thresholds.

        Parameters
        ----------
        X : (..., band)
            The background pixels, usually the scene to be scored.
        y : ignored

        Returns
        -------
        This model.
        """
        if self.false_alarm_rate is not None:
            check_rate("false_alarm_rate", self.false_alarm_rate)
        pixels = as_pixels(X)
        library = as_pixels(self.spectra, "spectra")
        spectra = align_spectra(library, pixels)
        background = Background.from_scene(pixels, self._seed, find_covered_bands(spectra, pixels))
        spectra = spectra[:, background.good_bands]
        bands = np.flatnonzero(background.good_bands)
        check_scale(pixels, bands, ValueScale.from_rows(spectra), "the spectra", sample=background.sample)
        moments = background.moments
        whitener = background.compute_whitening().matrix
        contrasts = spectra - moments.mean
        model = DetectorModel(self.detector, moments.mean, moments.covariance, whitener, contrasts, spectra)
        self._set_model(
            calibrate_thresholds(model, background), pixels, background.good_bands, background.sample
        )
        self._set_chance_threshold(model, background.sample, moments.count, moments.count)
        self.signature_names_ = library.row_names or [f"spectrum {i + 1}" for i in range(len(spectra))]
        return self

    @property
    def threshold_(self) -> float:
        """The threshold of ``predict`` and ``map``."""
        check_is_fitted(self)
        return self.chance_threshold_ if self.false_alarm_rate is None else super().threshold_

    @property
    def _effective_rate(self) -> float:
        return self.chance_rate_ if self.false_alarm_rate is None else self.false_alarm_rate

    def _adapt_model(
        self, model: DetectorModel, model_bands: Ints, sample: PixelSample, scene: Pixels
    ) -> DetectorModel:
        model = refit_background(model, sample)
        self._set_chance_threshold(model, sample.rows, len(sample.rows), math.prod(scene.data.shape[:-1]))
        return model

    def _set_chance_threshold(
        self, model: DetectorModel, sample: Values, fitted_count: int, scene_count: int
    ) -> None:
        """Set the default threshold for ``scene_count`` pixels. ``sample`` is among the fitted ones."""
        # No target has the negated contrast, so its scores estimate the null distribution.
        null_model = replace(model, contrasts=-model.contrasts)
        scores = map_pixels(partial(null_model.score_leave_one_out, fitted_count), sample, np.float64)
        null_tail = replace(null_model, background_scores=np.sort(scores)).tail
        self.chance_rate_ = _EXPECTED_FALSE_ALARMS / scene_count
        self.chance_threshold_ = float(null_tail.compute_threshold(self.chance_rate_))

    def _serialize_parameters(self) -> dict[str, Any]:
        return {**super()._serialize_parameters(), "spectra": self.spectra_}


class ACE(SpectrumDetector):
    """The signed adaptive cosine estimator: the cosine between a whitened pixel and a whitened target.

    Parameters
    ----------
    spectra : (band,) or (spectrum, band)
        The targets, in the data's units. They are resampled to the data's bands if both have wavelengths.
    false_alarm_rate : between 0 and 1, optional
        The fraction of the fitted scene to flag. By default, the threshold is the score at which the negated
        targets, which no scene contains, would give 0.1 detections in that scene.
    random_state : int or None
        The seed of the pixel sample that sets the thresholds.

    Examples
    --------
    >>> scene = np.random.default_rng(0).normal(size=(50, 50, 8))
    >>> scores = ACE(scene[3, 4]).fit(scene).decision_function(scene)
    >>> scores.shape, round(float(scores[3, 4]), 6)
    ((50, 50), 1.0)
    """

    detector = "ace"


class SMF(SpectrumDetector):
    """The spectral matched filter, in standard deviations of the background.

    Parameters
    ----------
    spectra : (band,) or (spectrum, band)
        The targets, in the data's units. They are resampled to the data's bands if both have wavelengths.
    false_alarm_rate : between 0 and 1, optional
        The fraction of the fitted scene to flag. By default, the threshold is the score at which the negated
        targets, which no scene contains, would give 0.1 detections in that scene.
    random_state : int or None
        The seed of the pixel sample that sets the thresholds.

    Examples
    --------
    >>> scene = np.random.default_rng(0).normal(size=(50, 50, 8))
    >>> round(float(SMF(np.ones(8)).fit(scene).decision_function(scene).std()), 2)
    1.0
    """

    detector = "smf"


def align_spectra(library: Pixels, pixels: Pixels) -> Floats:
    """Return the spectra of ``library`` in the bands of ``pixels``: by wavelength, name or position."""
    spectra = np.atleast_2d(to_numpy(library.data)).astype(np.float64)
    if spectra.ndim > 2 or not len(spectra):
        raise InputError(f"spectra must have shape (band,) or (spectrum, band); got {spectra.shape}.")
    if library.wavelengths is not None and pixels.wavelengths is not None:
        return resample(spectra, library.wavelengths, pixels.wavelengths, pixels.band_widths)
    if library.columns is not None and pixels.columns is not None:
        return spectra[:, match_band_indices(pixels, library)]
    if library.n_bands != pixels.n_bands:
        raise InputError(
            f"The spectra have {library.n_bands} bands and the data have {pixels.n_bands}. "
            "To resample the spectra, provide wavelengths for both."
        )
    return spectra


def find_covered_bands(spectra: Floats, pixels: Pixels) -> Bools:
    """Return a mask of the bands in which all spectra are finite. Warn if it omits a good band."""
    is_covered = np.asarray(np.isfinite(spectra).all(axis=0))
    covered_count = int((is_covered & pixels.good_bands).sum())
    good_count = int(pixels.good_bands.sum())
    if not covered_count:
        raise InputError("The spectra cover none of the data's bands. Check their wavelengths and units.")
    if covered_count < good_count:
        message = (
            f"The spectra cover {covered_count} of the data's {good_count} bands, so only those are used."
        )
        warnings.warn(message, DataWarning, stacklevel=3)
    return is_covered
