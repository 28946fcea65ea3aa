"""The inputs of a search, and the block functions that score its candidates against bags."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.data.bags import Bags, require_bags, require_both_labels
from milmd_dask.data.inputs import to_finite_matrix, to_numpy
from milmd_dask.errors import InputError
from milmd_dask.numerics.bag_reductions import BagCounts, MeanOfMaxima
from milmd_dask.numerics.detection.ace_smf import Detector
from milmd_dask.numerics.rows import find_valid_rows
from milmd_dask.numerics.search.objective import Objective, compute_negative_weights
from milmd_dask.parallel.blocks import Window, as_rows
from milmd_dask.search.plan import check_search_sizes
from milmd_dask.types import ArrayLike, Floats, Ints, Values
from milmd_dask.validation import check_count


@dataclass(frozen=True)
class SearchProblem:
    """Candidates, the detector that computes their responses to raw pixels, and the parameters of J."""

    candidates: Floats
    detector: Detector
    n_targets: int
    alpha: float
    lam: float

    def __post_init__(self) -> None:
        check_search_sizes(len(self.candidates), check_count("n_targets", self.n_targets))

    @classmethod
    def from_candidates(
        cls, candidates: ArrayLike, bags: Bags, n_targets: int, alpha: float, lam: float
    ) -> Self:
        """Use plain dot products as responses. Drop bad bands, and those that are NaN in all candidates."""
        require_bags(bags)
        matrix = to_numpy(candidates)
        if matrix.ndim != 2 or matrix.shape[1] != bags.X.shape[1]:
            raise InputError(
                f"candidates must have shape (candidate, {bags.X.shape[1]} bands); got {matrix.shape}."
            )
        is_good = True if bags.good_bands is None else bags.good_bands
        bands = np.flatnonzero((matrix == matrix).any(axis=0) & is_good)
        vectors = to_finite_matrix(matrix[:, bands], "candidates")
        return cls(vectors, Detector.from_vectors(vectors, bands), n_targets, alpha, lam)

    def build_objective(self, maxima: MeanOfMaxima) -> Objective:
        """Return the objective, from the candidates' maximum responses in the positive bags."""
        objective = Objective.from_candidates(
            self.candidates, maxima.mean, int(self.n_targets), self.alpha, self.lam
        )
        if not np.isfinite(objective.magnitudes).all():
            raise InputError("The dot products of the candidates and pixels overflow float64. Rescale them.")
        return objective

    def assemble_table(self, summary: tuple[MeanOfMaxima, list[Floats]]) -> tuple[Objective, Floats]:
        """Return the objective and the whole table, from the sum of ``BlockScorer.summarize_block``."""
        maxima, tables = summary
        return self.build_objective(maxima), np.concatenate(tables, axis=1)

    def count_invalid(self, _: Window, block: Values, codes: Ints) -> BagCounts:
        """Count the pixels of a block that contain NaN or infinity, per bag."""
        return BagCounts.from_codes(codes[~find_valid_rows(as_rows(block), self.detector.bands)])


@dataclass(frozen=True)
class BlockScorer:
    """Functions of a block of pixels and their bag codes, whose results are additive over blocks."""

    problem: SearchProblem
    weights: Floats  # (bag,) of each pixel in the negative term; 0 for a positive bag
    valid_sizes: Ints  # (bag,) pixel counts

    @classmethod
    def from_problem(cls, problem: SearchProblem, labels: Ints, valid_sizes: Ints) -> Self:
        require_both_labels(labels, valid_sizes)
        return cls(problem, compute_negative_weights(labels, valid_sizes), valid_sizes)

    def compute_table(self, block: Values, codes: Ints) -> Floats:
        """Return the block's weighted responses, of shape (candidate, valid negative pixel)."""
        weights = self.weights[codes]
        responses = self.problem.detector.score_in_float64(
            as_rows(block if weights.all() else block[weights > 0])
        )
        responses *= weights[weights > 0, None]
        is_valid = ~np.isnan(responses[:, 0])
        return np.ascontiguousarray((responses if is_valid.all() else responses[is_valid]).T)

    def compute_maxima(self, _: Window, block: Values, codes: Ints) -> MeanOfMaxima:
        """Return each candidate's maximum response in each positive bag of the block."""
        is_positive = self.weights[codes] == 0
        responses = self.problem.detector.score_in_float64(as_rows(block[is_positive]))
        return MeanOfMaxima.from_rows(codes[is_positive], responses, self.valid_sizes)

    def summarize_block(
        self, window: Window, block: Values, codes: Ints
    ) -> tuple[MeanOfMaxima, list[Floats]]:
        """Return the block's maxima and table, which suffice to score any combination."""
        return self.compute_maxima(window, block, codes), [self.compute_table(block, codes)]
