"""Select and anneal the signatures of one material, from its bags and the shared negatives."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from milmd_dask.numerics.learning.candidates import average_top_bags, initialise_candidates, refine_candidates
from milmd_dask.numerics.learning.instances import StandardisedInstances
from milmd_dask.numerics.learning.refinement import AnnealingStage, anneal_signatures
from milmd_dask.numerics.rows import normalise_rows
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.numerics.search.objective import Objective
from milmd_dask.search.best_combination import SearchResult, search_table
from milmd_dask.types import Floats, Ints

_SEARCH_NEGATIVES = 2000


@dataclass(frozen=True)
class FitSettings:
    """The parameters of one fit."""

    statistic: str
    n_candidates: int
    target_counts: range  # of each material
    alpha: float
    time_limit: float | None
    is_plain: bool
    has_negative_background: bool  # its moments are those of the negatives, so each fold re-estimates them
    has_whole_bags: bool  # no bag of the sample was subsampled
    unmarked_ratios: Floats  # (material,) unmarked pixels per pixel of its bags
    has_classes: bool  # the labels are not only a mask
    false_alarm_rate: float
    seed: int


@dataclass(frozen=True)
class CandidateFit:
    """The search result for one signature count, and its best annealing stage."""

    n_targets: int
    search: SearchResult
    stage: AnnealingStage
    history: Floats  # J at the search's result, and at each stage up to the selected one
    stage_aucs: Floats  # the leave-one-bag-out AUC of every stage


@dataclass(frozen=True)
class MaterialCandidates:
    """The standardised instances of one material, with its initial and refined candidates."""

    settings: FitSettings
    instances: StandardisedInstances
    candidates: Floats
    refined: tuple[Ints, Floats, Floats]  # from ``refine_candidates``
    search_negatives: Floats

    @classmethod
    def from_instances(cls, settings: FitSettings, instances: StandardisedInstances) -> Self:
        candidates = initialise_candidates(instances, settings.n_candidates)
        refined = refine_candidates(instances, candidates)
        negatives = instances.negatives[select_evenly_spaced(len(instances.negatives), _SEARCH_NEGATIVES)]
        return cls(settings, instances, candidates, refined, negatives.astype(np.float64))

    def fit_candidates(self, n_targets: int) -> CandidateFit:
        """Search for the best ``n_targets`` refined candidates, and anneal those."""
        instances = self.instances
        indices, signatures, positive_terms = self.refined
        problem = self._build_problem(signatures, positive_terms, min(n_targets, len(indices)))
        search = search_table(*problem, self.settings.time_limit)
        stages = anneal_signatures(instances, search.signatures)
        best = int(np.argmax([stage.selection_score for stage in stages]))
        history = [search.objective, *map(self._evaluate_stage, stages[: best + 1])]
        signatures = instances.to_whitened(search.signatures)
        search = replace(search, indices=indices[search.indices], signatures=signatures)
        stage_aucs = np.array([stage.held_out_auc for stage in stages])
        return CandidateFit(n_targets, search, stages[best], np.array(history), stage_aucs)

    def _build_problem(
        self, signatures: Floats, positive_terms: Floats, n_targets: int
    ) -> tuple[Floats, Objective, Floats]:
        """Return unit-norm signatures, J, and J's (signature, negative) table, on the scale of a cosine."""
        signatures = normalise_rows(signatures.astype(np.float64))
        negatives = self.search_negatives
        scale = negatives.shape[1] ** -0.5
        objective = Objective.from_candidates(
            signatures, positive_terms * scale, n_targets, self.settings.alpha, 0.0
        )
        return signatures, objective, signatures @ negatives.T * (scale / len(negatives))

    def _evaluate_stage(self, stage: AnnealingStage) -> float:
        """Return J for the signatures of ``stage``."""
        positive_terms = average_top_bags(stage.bag_scores)
        _, objective, table = self._build_problem(stage.targets, positive_terms, len(positive_terms))
        combination = np.arange(len(table), dtype=np.int32)[None]
        return float(objective.compute_partial_values(combination)[0] - table.max(axis=0).sum())
