"""MIL-MD: diverse target signatures from labelled bags."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, Literal

import numpy as np
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.bags import Bags
from milmd_dask.data.materials import list_materials
from milmd_dask.display import SummaryTable
from milmd_dask.errors import DataWarning
from milmd_dask.estimators.targets.learner import SignatureLearner
from milmd_dask.estimators.targets.signature_search import FitSettings
from milmd_dask.estimators.targets.training import TrainingResult, fit_published_objective, train_detector
from milmd_dask.io.store import schema
from milmd_dask.io.store.checkpoint import Checkpoint
from milmd_dask.io.store.serialization import deserialize_optional, serialize_fields
from milmd_dask.numerics.detection.scorer import apply_threshold
from milmd_dask.numerics.detection.tail import TailDistribution
from milmd_dask.numerics.learning.bag_classifier import BagClassifier, BagSummaries
from milmd_dask.numerics.learning.sample import PixelSample
from milmd_dask.parallel.blocks import apply_to_rows, reduce_blocks
from milmd_dask.parallel.progress import log_status
from milmd_dask.search.best_combination import SearchResult
from milmd_dask.search.plan import Plan, check_feasible
from milmd_dask.types import ArrayLike, Floats, Ints, Values
from milmd_dask.validation import check_choice, check_count

REFINEMENTS = ("anneal", "ascent", "none")
_MAX_AUTO_TARGETS = 8
_MAX_MATERIALS = 32  # more classes than this are probably the identifiers of objects
_MIN_CALIBRATION_BAGS = 20  # negative bags, for an empirical bag threshold


class MILMD(SignatureLearner):
    """Learn a few diverse target signatures from bags, and the later stages that map them best.

    Candidates are refined independently, an exact search selects a subset, and the subset is refined jointly.
    Cross-validation then selects the rescoring and context stages, and sets the thresholds.

    Each of ``bags.materials`` gets its own signatures and its own score in ``map``. Unmarked pixels may
    contain targets: a material that is common among them is mapped at its estimated extent.

    Parameters
    ----------
    n_targets : int or "auto"
        The maximum number of signatures; "auto" tries 1 to 8. One to which no bag is assigned is dropped.
        Materials divide the number equally, but each gets at least 1, or with "auto" tries at least 2.
    detector : "ace" or "smf"
    n_candidates : int
        The number of candidate signatures in the search.
    alpha : float
        The weight of the diversity term in the objective J. Candidates have unit norm, so J's constraint
        term is 0.
    refine : "anneal", "ascent" or "none"
        "none" maximises the published objective over all pixels by the search alone, and "ascent" continues
        with gradient ascent. Both imply ``plain=True``, and merge the materials into one target.
    plain : bool
        Score by ACE or SMF only, without rescoring or context.
    background : "negative", "all" or (..., band)
        The source of the background statistics: the negative bags, all bags, or a scene.
    false_alarm_rate : between 0 and 1
        Sets the threshold of ``predict`` and ``map``.
    time_limit : float, optional
        The seconds after which a search returns its best result so far, with a proven optimality gap.
    random_state : int or None
        The seed of the pixel samples, the folds and the forests.

    Attributes
    ----------
    materials_ : (material,)
        The classes of the positive bags, ascending; ``[True]`` if the labels are only a mask.
    prevalences_ : (material,)
        Each material's estimated fraction of the negative pixels; 0 if it is rare or completely labelled.
    search_ : SearchResult
        The search that initialised the first material's signatures. Its ``signatures`` are whitened.
    history_ : (step,)
        J at the search's result, and after each accepted refinement step.
    held_out_auc_ : (stage,)
        The leave-one-bag-out AUC of the bags at each stage of annealing.
    held_out_ : dict or None
        The cross-validated ``auc`` of the bags, and their ``detection_rate`` at ``false_alarm_rate``.
        None if there is only one positive bag.
    stages_ : list of str
        The stages that compute a score, in order.
    likely_targets_ : int
        The estimated number of negative pixels that are unlabelled targets, and do not count as false alarms.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(2000, 10))
    >>> ids = np.arange(2000) // 20
    >>> X[:600:20, 3] += 8  # one target pixel in each of the first 30 bags
    >>> model = MILMD(n_targets=1).fit(Bags(X, ids < 30, ids))
    >>> int(model.signatures_.argmax())
    3
    """

    search_: SearchResult
    history_: Floats
    held_out_auc_: Floats
    # These keep their defaults unless refine="anneal", and in models from older stores.
    held_out_bag_auc_: float | None = None
    held_out_bag_scores_: Floats | None = None
    negative_bag_neg_log_p_: Floats | None = None
    bag_classifier_: BagClassifier | None = None
    likely_targets_: int = 0

    def __init__(
        self,
        n_targets: int | Literal["auto"] = "auto",
        *,
        detector: Literal["ace", "smf"] = "ace",
        n_candidates: int = 40,
        alpha: float = 0.1,
        refine: Literal["anneal", "ascent", "none"] | None = "anneal",
        plain: bool = False,
        background: Literal["negative", "all"] | ArrayLike = "negative",
        false_alarm_rate: float = 0.01,
        time_limit: float | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.n_targets = n_targets
        self.detector = detector
        self.n_candidates = n_candidates
        self.alpha = alpha
        self.refine = refine
        self.plain = plain
        self.background = background
        self.false_alarm_rate = false_alarm_rate
        self.time_limit = time_limit
        self.random_state = random_state

    def plan(self, bags: Bags) -> Plan:
        """Estimate the maximum cost of a fit, without reading any pixel.

        Parameters
        ----------
        bags : Bags

        Returns
        -------
        Plan
            The number of ``combinations``, the ``passes`` over the bags, and the ``memory`` of a task.
        """
        counts = self._get_target_counts()
        n_candidates = check_count("n_candidates", self.n_candidates)
        check_feasible(n_candidates, counts[0], self.time_limit)
        n_targets = min(counts[-1], n_candidates)
        return Plan.for_fit(bags, n_candidates, n_targets, searches_all_pixels=self.refine != "anneal")

    def _learn(self, bags: Bags, checkpoint: Checkpoint) -> None:
        refine = self.refine or "none"
        check_choice("refine", refine, REFINEMENTS)
        plan = self.plan(bags)
        plan.check_memory()
        log_status(f"Learning signatures in {plan.format_cost()}.")

        training = self._sample_bags(bags, checkpoint, with_negatives=True)
        background = training.background
        is_annealed = refine == "anneal"
        materials, sample = _assign_classes(bags, training.sample, merge=not is_annealed)
        settings = FitSettings(
            statistic=self.detector,
            n_candidates=self.n_candidates,
            target_counts=self._get_target_counts(len(materials)),
            alpha=self.alpha,
            time_limit=self.time_limit,
            is_plain=bool(self.plain) or not is_annealed,
            has_negative_background=isinstance(self.background, str) and self.background == "negative",
            has_whole_bags=training.has_whole_bags,
            unmarked_ratios=_compute_unmarked_ratios(bags, background.valid_sizes, materials),
            has_classes=materials.dtype != bool,
            false_alarm_rate=self.false_alarm_rate,
            seed=self._seed,
        )
        if is_annealed:
            result = train_detector(settings, sample, background.moments)
        else:
            result = fit_published_objective(
                settings, bags, sample, background, refine == "ascent", checkpoint
            )
        model = result.model
        searches = result.searches
        # A search's size depends on the refined candidates, so it is known only now.
        combination_count = sum(search.n_combinations for search in searches)
        signature_count = sum(len(search.indices) for search in searches)
        log_status(f"Searched {combination_count:,} combinations, with n_targets={signature_count}.")
        scores = None if result.held_out is None else result.held_out.labelled_scores
        self._finalize_fit(bags, training, model, scores)
        self.materials_ = materials
        self._record_training(result, int(background.valid_sizes[bags.labels == 0].sum()))
        if model.materials is not None and materials.dtype != bool:
            indices = model.materials.signature_materials
            numbers = np.arange(len(indices)) - np.searchsorted(indices, indices) + 1
            pairs = zip(materials[indices], numbers, strict=True)
            self.signature_names_ = [f"{material} signature {number}" for material, number in pairs]

    @property
    def prevalences_(self) -> Floats:
        check_is_fitted(self)
        materials = self._model.materials
        return np.zeros(len(self.materials_)) if materials is None else materials.prevalences

    @property
    def stages_(self) -> list[str]:
        check_is_fitted(self)
        stages = {
            "rescoring": self._model.rescoring,
            "materials": self._model.is_scored_by_materials or None,
            "context": self._model.context,
            "whole bags": self.bag_classifier_,
        }
        return [self.detector, *(name for name, stage in stages.items() if stage is not None)]

    @property
    def held_out_(self) -> dict[str, float] | None:
        if self.held_out_bag_scores_ is None or self.held_out_bag_auc_ is None:
            return None
        rate = self._effective_rate
        classifier = self.bag_classifier_
        threshold = self.threshold_ if classifier is None else classifier.tail.compute_threshold(rate)
        detection_rate = float((self.held_out_bag_scores_ > threshold).mean())
        return {"auc": self.held_out_bag_auc_, "detection_rate": detection_rate, "false_alarm_rate": rate}

    def summary(self) -> dict[str, Any]:
        return {
            "model": type(self).__name__,
            "held_out": self.held_out_,
            "stages": self.stages_,
            **({} if self.materials_.dtype == bool else {"materials": self._summarize_materials()}),
            "likely_targets_left_out": self.likely_targets_,
            **super().summary(),
            "search": self.search_.summary(),
        }

    @property
    def _reports_material_accuracy(self) -> bool:
        return len(self.materials_) > 1 and self.held_out_ is not None

    def _summarize_materials(self) -> SummaryTable:
        model = self._model.materials
        assert model is not None
        columns = {"signatures": np.bincount(model.signature_materials), "prevalence": model.prevalences}
        if self._reports_material_accuracy:
            columns["held_out_accuracy"] = model.accuracies
        rows = {
            str(material): {name: values[index].item() for name, values in columns.items()}
            for index, material in enumerate(self.materials_)
        }
        return SummaryTable(rows, "material")

    def _get_target_counts(self, material_count: int = 1) -> range:
        """Return the signature counts to try for each material."""
        if isinstance(self.n_targets, str) and self.n_targets == "auto":
            return range(1, max(2, _MAX_AUTO_TARGETS // material_count) + 1)
        count = max(1, check_count("n_targets", self.n_targets) // material_count)
        return range(count, count + 1)

    def _record_training(self, result: TrainingResult, negative_count: int) -> None:
        self.search_ = result.searches[0]
        self.history_ = result.history
        self.held_out_auc_ = result.stage_aucs
        self._reset_held_out_results()
        if (held_out := result.held_out) is not None:
            self.negative_bag_neg_log_p_ = np.sort(held_out.labelled_scores.bag_neg_log_p[1])
            self.bag_classifier_ = held_out.bag_classifier
            if held_out.has_positives:
                self.held_out_bag_auc_ = held_out.auc
                self.held_out_bag_scores_ = held_out.bag_scores
        prevalence = self.prevalences_.sum()
        self.likely_targets_ = round(prevalence * negative_count)
        if self.likely_targets_:
            log_status(
                f"About {self.likely_targets_:,} pixels of the negative bags ({prevalence:.1%}) are "
                "unlabelled targets. They do not count as false alarms."
            )

    def _reset_held_out_results(self) -> None:
        self.held_out_bag_auc_ = None
        self.held_out_bag_scores_ = None
        self.negative_bag_neg_log_p_ = None
        self.bag_classifier_ = None

    def _build_map_metadata(self, threshold: float | None) -> dict[str, Any]:
        metadata = super()._build_map_metadata(threshold)
        if (held_out := self.held_out_) is not None and self.bag_classifier_ is None:
            metadata["held_out"] = held_out if threshold is None else {"auc": held_out["auc"]}
        if self._reports_material_accuracy:
            rows = self._summarize_materials().items()
            metadata["held_out_materials"] = {name: row["held_out_accuracy"] for name, row in rows}
        return metadata

    def _score_bags(self, bags: Bags) -> Floats:
        if (classifier := self.bag_classifier_) is None:
            return super()._score_bags(bags)
        pixels, scorer = self._prepare_scorer(bags.pixels)
        summarise = partial(apply_to_rows, partial(BagSummaries.from_rows, scorer.detector.bands))
        summaries = reduce_blocks(summarise, add, pixels.data, bags.codes, label="Scoring bags")
        scores = np.full(len(bags), np.nan)
        scores[summaries.codes] = classifier(summaries.columns)
        if (is_oversized := bags.sizes > classifier.max_bag_size).any():
            # Such a bag gets the classifier's score at the false alarm rate of its best pixel.
            neg_log_p = self._model.tail.compute_neg_log_p(super()._score_bags(bags), bags.sizes)
            scores[is_oversized] = classifier.tail.compute_threshold(np.exp(-neg_log_p[is_oversized]))
        return scores

    def _predict_bags(self, scores: Floats, sizes: Ints) -> Values:
        if (classifier := self.bag_classifier_) is None:
            return super()._predict_bags(scores, sizes)
        return apply_threshold(classifier.tail.compute_threshold(self._effective_rate), scores)

    def _estimate_bag_probabilities(self, scores: Floats, sizes: Ints) -> Floats:
        if self.bag_classifier_ is None:
            return super()._estimate_bag_probabilities(scores, sizes)
        return self._get_probability_model().classifier(scores)

    def _compute_bag_threshold(self) -> float:
        """Use the held-out negative bags if there are enough, because a bag's pixels may be correlated."""
        neg_log_p = self.negative_bag_neg_log_p_
        if neg_log_p is None or len(neg_log_p) < _MIN_CALIBRATION_BAGS:
            return super()._compute_bag_threshold()
        return float(TailDistribution(neg_log_p).compute_threshold(self._effective_rate))

    def _serialize_state(self) -> dict[str, Any]:
        return (
            super()._serialize_state()
            | serialize_fields(self.bag_classifier_, schema.BAG_CLASSIFIER)
            | {schema.SEARCH_RESULT_KEY: self.search_.to_dict()}
        )

    def _deserialize_state(self, values: Mapping[str, Any], location: str | None) -> None:
        super()._deserialize_state(values, location)
        self.bag_classifier_ = deserialize_optional(BagClassifier, schema.BAG_CLASSIFIER, values)
        self.search_ = SearchResult.from_dict(values[schema.SEARCH_RESULT_KEY])


def _assign_classes(bags: Bags, sample: PixelSample, merge: bool) -> tuple[Values, PixelSample]:
    """Return the materials that have pixels in ``sample``, and ``sample`` with the class of each pixel."""
    pixel_materials = sample.is_positive if merge else bags.materials[sample.bag_codes]
    if len(materials := list_materials(pixel_materials)) > _MAX_MATERIALS:
        message = (
            f"Merged {len(materials):,} classes into one target, because a model has at most "
            f"{_MAX_MATERIALS} materials. Select fewer classes with positive."
        )
        warnings.warn(message, DataWarning, stacklevel=4)
        return np.array([True]), sample
    classes = np.where(sample.is_positive, np.searchsorted(materials, pixel_materials), -1)
    return materials, replace(sample, classes=classes)


def _compute_unmarked_ratios(bags: Bags, sizes: Ints, materials: Values) -> Floats:
    """Return the number of unmarked pixels per labelled pixel of each material, for bags of ``sizes``."""
    bag_materials = bags.labels == 1 if materials.dtype == bool else bags.materials
    counts = np.array([sizes[bag_materials == material].sum() for material in materials])
    return np.asarray(sizes[bags.is_unmarked].sum() / counts)
