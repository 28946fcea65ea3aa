"""Train MIL-MD on a sample of the bags. Each step of ``train_detector`` is a Dask task.

1. Refine each candidate of each material independently.
2. For each material and signature count, find the candidates that maximise J exactly, and anneal them.
3. Keep the count and stage with the highest selection score, polish the signatures, and fit the rescoring.
4. Repeat without each fold, to obtain held-out scores.
5. From those, estimate the materials' prevalences, and select the stages and thresholds.

``fit_published_objective`` instead maximises J over all pixels, with unrefined candidates.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from dask.delayed import delayed

from milmd_dask.data.bags import Bags
from milmd_dask.estimators.background import Background, calibrate_thresholds
from milmd_dask.estimators.targets.signature_search import CandidateFit, FitSettings, MaterialCandidates
from milmd_dask.io.store.checkpoint import Checkpoint
from milmd_dask.numerics.detection.ace_smf import Detector
from milmd_dask.numerics.detection.background import Whitening, compute_robust_whitener, compute_whitener
from milmd_dask.numerics.detection.materials import score_material
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.detection.tail import TailDistribution, match_quantiles
from milmd_dask.numerics.learning.cross_validation import N_FOLDS, assign_sample_folds, select_training_pixels
from milmd_dask.numerics.learning.instances import StandardisedInstances, estimate_target_spectra
from milmd_dask.numerics.learning.materials import fit_materials
from milmd_dask.numerics.learning.prevalence import MIN_UNLABELLED_RATIO
from milmd_dask.numerics.learning.refinement import (
    ascend_objective,
    compute_objective_and_gradient,
    find_active_set,
    polish_signatures,
)
from milmd_dask.numerics.learning.rescoring import fit_rescoring
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.numerics.learning.stage_selection import HeldOutResults, select_stages
from milmd_dask.numerics.moments import Moments
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.numerics.search.objective import compute_negative_weights
from milmd_dask.parallel.blocks import add_tuples, apply_to_rows, reduce_blocks
from milmd_dask.parallel.execution import call_with_serial_blas, map_in_threads, run_graph
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.parallel.task_names import make_unique_name
from milmd_dask.search.best_combination import SearchResult, search_bags
from milmd_dask.search.problem import SearchProblem
from milmd_dask.types import Floats, Ints

_MAX_NEGATIVES = 10_000  # for a robust whitener, and for matching quantiles
_MIN_RETRAINED_FRACTION = 0.25  # of the negatives
_MIN_MATCHED_RATE = 0.005


@dataclass(frozen=True)
class TrainingResult:
    """A calibrated model, and how it was found. J's history and the AUCs are those of the first material."""

    model: DetectorModel
    searches: list[SearchResult]  # (material,)
    history: Floats
    stage_aucs: Floats
    held_out: HeldOutResults | None = None


@dataclass(frozen=True)
class TrainingData:
    """A sample with its whitening and its standardised instances, which all materials share."""

    settings: FitSettings
    sample: PixelSample
    moments: Moments
    whitening: Whitening
    instances: StandardisedInstances

    @classmethod
    def from_sample(cls, settings: FitSettings, sample: PixelSample, moments: Moments | None) -> Self:
        """Prepare ``sample``. If ``moments`` is None, the sample's negatives are the background."""
        bands = np.arange(sample.rows.shape[1])
        moments = moments or Moments.from_rows(sample.rows[sample.n_positive :], bands)
        whitener = compute_whitener(moments.mean, moments.covariance, moments.count)
        whitening = Whitening(bands, moments.mean, whitener)
        # With a signature for each whitened axis, a detector whitens in float32 where that is accurate.
        detector = Detector.from_directions("ace", np.eye(whitener.shape[1]), whitening)
        responses = detector.with_float32_path(moments.covariance).compute_responses(sample.rows, None, False)
        instances = StandardisedInstances.from_whitened(
            settings.statistic, responses.smf, sample.bag_indices[: sample.n_positive], moments.count
        )
        return cls(settings, sample, moments, whitening, instances)

    @property
    def bag_materials(self) -> Ints:
        return self.sample.classes[self.instances.bag_starts]

    @cached_property
    def folds(self) -> Ints:
        return assign_sample_folds(self.sample, self.settings.seed)

    def find_candidates(self, material: int) -> MaterialCandidates:
        instances = self.instances.select_bags(self.bag_materials == material)
        return MaterialCandidates.from_instances(self.settings, instances)

    def fit_detector(self, fits: list[CandidateFit]) -> DetectorModel:
        """Return the model of all ``fits``, with polished signatures and rescoring, but no thresholds."""
        instances = self.instances
        bag_signatures = np.empty(len(instances.bag_starts), int)
        first_signatures = np.searchsorted(list_signature_materials(fits), range(len(fits)))
        for material, (fit, first) in enumerate(zip(fits, first_signatures, strict=True)):
            bag_signatures[self.bag_materials == material] = first + fit.stage.bag_signatures
        targets = np.vstack([fit.stage.targets for fit in fits])
        directions = instances.to_whitened(polish_signatures(targets, instances.negatives))
        model = self.build_plain_model(directions, bag_signatures)
        if self.settings.is_plain:
            return model
        rescoring = fit_rescoring(model, self.sample.rows, instances, bag_signatures, self.settings.seed)
        return replace(model, rescoring=rescoring)

    def to_plain_model(self, model: DetectorModel) -> DetectorModel:
        """Return ``model`` without rescoring. ACE on its own gets a robust whitener of the negatives."""
        model = replace(model, rescoring=None)
        if not (model.statistic == "ace" and self.settings.has_negative_background):
            return model
        negatives = self.sample.rows[self.sample.n_positive :]
        negatives = negatives[select_evenly_spaced(len(negatives), _MAX_NEGATIVES)]
        return replace(model, whitener=compute_robust_whitener(self.whitening, negatives))

    def build_plain_model(self, directions: Floats, bag_signatures: Ints | None = None) -> DetectorModel:
        """Return the model of whitened ``directions``, without later stages or thresholds."""
        positives = self.sample.rows[: self.sample.n_positive]
        smf = Detector.from_directions("smf", directions, self.whitening)(positives)
        return DetectorModel(
            self.settings.statistic,
            self.whitening.mean,
            self.moments.covariance,
            self.whitening.matrix,
            contrasts=self.whitening.unwhiten(directions),
            spectra=estimate_target_spectra(self.instances, positives, smf, bag_signatures),
        )


def list_signature_materials(fits: list[CandidateFit]) -> Ints:
    """Return the material index of each signature of the model that combines ``fits``."""
    return np.arange(len(fits)).repeat([len(fit.stage.targets) for fit in fits])


def train_detector(settings: FitSettings, sample: PixelSample, moments: Moments) -> TrainingResult:
    """Train on the active scheduler. If many targets are labelled but not all, retrain without the others."""
    result = _run_training_graph(settings, sample, moments)
    materials = result.model.materials
    if materials is None or not (materials.prevalences.any() and settings.has_negative_background):
        return result
    prevalences = materials.prevalences
    # With that many labels, rescoring ranks mixed pixels better than the materials' log odds do. A plain
    # model cannot use those, and its whitening would suppress the unlabelled targets.
    if (prevalences * settings.unmarked_ratios).max() >= MIN_UNLABELLED_RATIO and not settings.is_plain:
        return result
    log_odds_model = replace(result.model, materials=replace(materials, replaces_rescoring=True))
    is_kept = sample.is_positive | (log_odds_model.scorer.score_pixels(sample.rows) <= 0)
    if is_kept[sample.n_positive :].mean() < _MIN_RETRAINED_FRACTION:
        return result
    settings = replace(settings, has_classes=True, unmarked_ratios=np.zeros_like(prevalences))
    result = _run_training_graph(settings, sample[is_kept], None)
    assert result.model.materials is not None
    materials = replace(result.model.materials, prevalences=prevalences)
    return replace(result, model=replace(result.model, materials=materials))


def _run_training_graph(
    settings: FitSettings, sample: PixelSample, moments: Moments | None
) -> TrainingResult:
    def fit_material(data: Any, material: int) -> Any:
        candidates = _make_task(TrainingData.find_candidates)(data, material)
        fit_candidates = _make_task(MaterialCandidates.fit_candidates)
        return _make_task(_select_best_fit)([fit_candidates(candidates, n) for n in settings.target_counts])

    # A large positive bag either contains a target or outlines one. The selection score decides which.
    samples = [variant for variant in (sample, sample.split_large_positive_bags()) if variant is not None]
    variants = [_make_task(TrainingData.from_sample)(settings, variant, moments) for variant in samples]
    materials = range(sample.classes.max() + 1)
    variant_fits = [[fit_material(data, material) for material in materials] for data in variants]
    data = variants[0]  # the folds of a single variant need not wait for its fits
    fits = variant_fits[0]
    if len(variants) > 1:
        data, fits = _make_task(_select_best_variant, nout=2)(variants, variant_fits)
    model = _make_task(TrainingData.fit_detector)(data, fits)
    fold_scores = []
    for fold in range(N_FOLDS):
        fold_models = _make_task(_fit_fold, nout=3)(fits, *_make_task(_prepare_fold, nout=2)(data, fold))
        fold_scores.append(_make_task(_score_fold)(data, model, fold, *fold_models))
    task = _make_task(_calibrate_model)(data, fits, model, fold_scores)
    graph = dict(task.dask)
    result: TrainingResult = run_graph(graph, [task.key], "Learning", list(graph))[0]
    return result


def _make_task(function: Callable[..., Any], nout: int | None = None) -> Callable[..., Any]:
    """Wrap ``function`` so that each call is a delayed task with a unique key and single-threaded BLAS."""
    task = delayed(call_with_serial_blas, pure=False, nout=nout)
    return lambda *arguments: task(function, *arguments, dask_key_name=make_unique_name(function.__name__))


def _select_best_fit(fits: list[CandidateFit]) -> CandidateFit:
    return max(fits, key=lambda fit: fit.stage.selection_score)


def _select_best_variant(
    variants: list[TrainingData], variant_fits: list[list[CandidateFit]]
) -> tuple[TrainingData, list[CandidateFit]]:
    best = np.argmax([sum(fit.stage.selection_score for fit in fits) for fits in variant_fits])
    return variants[best], variant_fits[best]


def _prepare_fold(data: TrainingData, fold: int) -> tuple[TrainingData, list[MaterialCandidates]]:
    """Return ``data`` without ``fold``, and its candidates for each material."""
    moments = None if data.settings.has_negative_background else data.moments
    sample = data.sample[select_training_pixels(data.sample, data.folds == fold)]
    fold_data = TrainingData.from_sample(data.settings, sample, moments)
    return fold_data, list(map(fold_data.find_candidates, range(sample.classes.max() + 1)))


def _fit_fold(
    fits: list[CandidateFit], fold_data: TrainingData, materials: list[MaterialCandidates]
) -> tuple[DetectorModel, DetectorModel, Ints]:
    """Return a model with the signature counts of ``fits``, its plain form, and its signatures' materials."""
    fits = [material.fit_candidates(fit.n_targets) for material, fit in zip(materials, fits, strict=True)]
    model = fold_data.fit_detector(fits)
    return model, fold_data.to_plain_model(model), list_signature_materials(fits)


def _score_fold(
    data: TrainingData,
    full_model: DetectorModel,
    fold: int,
    fold_model: DetectorModel,
    plain_model: DetectorModel,
    signature_materials: Ints,
) -> Floats:
    """Return for each pixel of the fold its held-out plain score, rescored score and score per material."""
    sample = data.sample
    rows = sample.rows[data.folds == fold]
    rescored = fold_model.scorer.score_pixels(rows)
    responses = plain_model.scorer.compute_responses(rows)
    material_scores = [
        score_material(responses, signature_materials == i) for i in np.unique(signature_materials)
    ]
    # Rescored values have no common scale, so match their quantiles on negatives that trained both models.
    negatives = np.flatnonzero(select_training_pixels(sample, data.folds == fold) & ~sample.is_positive)
    rows = sample.rows[negatives[select_evenly_spaced(len(negatives), _MAX_NEGATIVES)]]
    fold_tail, full_tail = (
        TailDistribution(np.sort(model.scorer.score_pixels(rows))) for model in (fold_model, full_model)
    )
    levels = match_quantiles(fold_tail, full_tail, _MIN_MATCHED_RATE)
    return np.column_stack([responses.max_score, np.interp(rescored, *levels), *material_scores])


def _calibrate_model(
    data: TrainingData, fits: list[CandidateFit], model: DetectorModel, fold_scores: list[Floats]
) -> TrainingResult:
    sample = data.sample
    settings = data.settings
    folds = data.folds
    scores = np.empty((len(folds), 2 + len(fits)))
    scores[np.argsort(folds, kind="stable")] = np.concatenate(fold_scores)
    plain, staged = scores.T[:2]
    target_log_odds = None
    if settings.has_classes or settings.unmarked_ratios.any():
        evidence = scores.T[2:], list_signature_materials(fits), settings.unmarked_ratios
        materials, log_odds = fit_materials(sample, data.moments, folds, *evidence, settings.false_alarm_rate)
        if materials.prevalences.any():
            target_log_odds = log_odds.max(axis=0)
        if target_log_odds is not None and not settings.is_plain:
            staged = target_log_odds  # the forests have learned a common material as background
            model = replace(model, rescoring=None, materials=replace(materials, replaces_rescoring=True))
        elif target_log_odds is not None or settings.has_classes:
            model = replace(model, materials=materials)
    model, held_out = select_stages(
        model,
        partial(data.to_plain_model, model),
        sample,
        folds,
        plain,
        None if settings.is_plain else staged,
        target_log_odds,
        settings.has_whole_bags,
        settings.seed,
    )
    return TrainingResult(model, [fit.search for fit in fits], fits[0].history, fits[0].stage_aucs, held_out)


@limit_blas_threads()  # makes the candidates independent of the core count, so that a search can resume
def fit_published_objective(
    settings: FitSettings,
    bags: Bags,
    sample: PixelSample,
    background: Background,
    with_ascent: bool,
    checkpoint: Checkpoint,
) -> TrainingResult:
    """Maximise J over all pixels among the unrefined candidates, and optionally ascend from there."""
    data = TrainingData.from_sample(settings, sample, background.moments)
    material = data.find_candidates(0)
    n_targets = settings.target_counts[0]
    if len(settings.target_counts) > 1:  # J is not comparable across signature counts
        fits = map_in_threads(material.fit_candidates, settings.target_counts)
        n_targets = len(_select_best_fit(fits).stage.targets)
    candidates = data.instances.to_whitened(material.candidates)
    whitening = replace(data.whitening, bands=np.flatnonzero(background.good_bands))
    detector = Detector.from_directions(settings.statistic, candidates, whitening)
    problem = SearchProblem(candidates, detector, n_targets, settings.alpha, 1.0)
    search = search_bags(problem, bags, background.valid_sizes, settings.time_limit, checkpoint)
    weights = compute_negative_weights(bags.labels, background.valid_sizes)

    def evaluate_objective(signatures: Floats) -> tuple[float, Floats]:
        function = partial(find_active_set, settings.statistic, whitening, weights, signatures)
        scan = partial(apply_to_rows, function)
        active_set = reduce_blocks(scan, add_tuples, bags.X, bags.codes, label="Computing the gradient")
        return compute_objective_and_gradient(signatures, settings.alpha, *active_set)

    directions = search.signatures
    history = np.array([search.objective])
    if with_ascent:
        directions, history = ascend_objective(directions, evaluate_objective)
    model = calibrate_thresholds(data.build_plain_model(directions), background)
    return TrainingResult(model, [search], history, np.empty(0))
