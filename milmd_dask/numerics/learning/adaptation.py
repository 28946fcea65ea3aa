"""Move a detector to another scene: its radiometry, its thresholds and, for a library, its background."""

from dataclasses import replace

import numpy as np

from milmd_dask.numerics.bilateral import compute_neighbour_maxima
from milmd_dask.numerics.detection.background import compute_whitener
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.detection.scorer import FRACTION, N_LAYERS, SCORE
from milmd_dask.numerics.detection.tail import TailDistribution
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.numerics.moments import Moments
from milmd_dask.numerics.radiometry import SceneAlignment
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.types import Bools, Floats

_MIN_TARGET_SMF = 8.0  # standard deviations of the background
_MIN_BACKGROUND_FRACTION = 0.2
_IMPLANT_COUNT = 500
_MAX_TARGET_FRACTION = 0.05  # with more confident targets than this, fainter ones may fill the scene


def apply_alignment(model: DetectorModel, alignment: SceneAlignment) -> DetectorModel:
    """Return the model that scores a pixel as ``model`` scores its ``alignment.transform``, at equal cost."""
    if not alignment.is_applied:
        return model
    gain = alignment.gain
    return replace(
        model.transform_axes(lambda axes: axes * gain[:, None]),
        mean=(model.mean - alignment.offset) / gain,
        covariance=model.covariance / np.outer(gain, gain),
        whitener=model.whitener * gain[:, None],
        contrasts=model.contrasts / gain,
        spectra=(model.spectra - alignment.offset) / gain,
    )


def adapt_thresholds(model: DetectorModel, sample: PixelSample) -> DetectorModel:
    """Return ``model`` with thresholds from ``sample``, which the sample's targets do not raise."""
    if model.is_scored_by_materials:  # its threshold is a class boundary, whatever the scene's content
        return model
    is_confident, _, is_separable = _find_targets(model, sample)
    is_target_rare = is_separable and is_confident.mean() <= _MAX_TARGET_FRACTION
    return _recalibrate(model, sample[~(is_confident & is_separable)], clip_scores=not is_target_rare)


def refit_background(model: DetectorModel, sample: PixelSample) -> DetectorModel:
    """Return a detector of the same spectra against ``sample``, less targets that whitening would hide."""
    is_confident, is_candidate, is_separable = _find_targets(model, sample)
    moments = Moments.from_rows(sample.rows[~(is_candidate & is_separable)], np.arange(len(model.mean)))
    model = replace(
        model,
        mean=moments.mean,
        covariance=moments.covariance,
        whitener=compute_whitener(moments.mean, moments.covariance),
        contrasts=model.spectra - moments.mean,
    )
    return _recalibrate(model, sample[~(is_confident & is_separable)], clip_scores=False)


def _find_targets(model: DetectorModel, sample: PixelSample) -> tuple[Bools, Bools, bool]:
    """Return dilated masks of confident and of candidate targets, and whether they stand out enough to use.

    A confident target scores like a 50% implant. Only those are excluded from thresholds, since false
    alarms would otherwise exclude themselves.
    """
    hosts = sample.rows[select_evenly_spaced(len(sample.rows), _IMPLANT_COUNT)]
    implant_score = min(
        float(np.quantile(model.scorer.score_pixels((hosts + spectrum) / 2), 0.25))
        for spectrum in model.spectra
    )
    layers = model.scorer(sample.rows)
    scores = layers[:, SCORE]
    is_confident = scores > max(implant_score, float(model.tail.compute_threshold(1e-3)))
    is_likely = (scores > model.tail.compute_threshold(0.01)) & (layers[:, FRACTION] > 0.5)
    is_candidate = _dilate_mask(is_confident | is_likely, sample)
    is_strong = model.scorer.target_smf.min() >= _MIN_TARGET_SMF
    is_separable = bool(is_strong and (~is_candidate).mean() >= _MIN_BACKGROUND_FRACTION)
    return _dilate_mask(is_confident, sample), is_candidate, is_separable


def _dilate_mask(mask: Bools, sample: PixelSample) -> Bools:
    if not sample.has_positions:
        return mask
    return np.asarray(mask | (compute_neighbour_maxima(mask * 1.0, sample.positions) == 1))


def _recalibrate(model: DetectorModel, sample: PixelSample, clip_scores: bool) -> DetectorModel:
    """Set the thresholds from ``sample``. ``clip_scores`` keeps targets in the sample from raising them."""
    layers = model.scorer(sample.rows, with_guides=model.context is not None)
    scores = np.sort(layers[:, SCORE])
    adapted = replace(model, background_scores=_clip_to_tail(scores, model.tail) if clip_scores else scores)
    if model.context is None or not sample.has_positions:
        return adapted
    filtered = model.context.filter_scattered(layers[:, SCORE], layers[:, N_LAYERS:], sample.positions)
    filtered = np.sort(filtered[np.isfinite(filtered)])
    if clip_scores:
        filtered_tail = TailDistribution(model.context.to_filtered_scale(model.background_scores))
        filtered = _clip_to_tail(filtered, filtered_tail)
    return replace(adapted, context=model.context.calibrate(filtered, adapted.tail))


def _clip_to_tail(scores: Floats, reference: TailDistribution) -> Floats:
    """Limit ascending ``scores`` to the quantiles of ``reference``, plus any increase of the median."""
    shift = max(0.0, float(np.median(scores) - reference.compute_threshold(0.5)))
    return np.asarray(np.minimum(scores, reference.compute_threshold(TailDistribution(scores).rates) + shift))
