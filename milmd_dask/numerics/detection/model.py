"""A fitted target detector as plain arrays, restricted to the bands in use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.numerics.detection.ace_smf import Detector, compute_leave_one_out_scores, compute_row_maxima
from milmd_dask.numerics.detection.background import Whitening, compute_whitener
from milmd_dask.numerics.detection.materials import MaterialModel, MaterialScorer
from milmd_dask.numerics.detection.rescoring import Rescoring
from milmd_dask.numerics.detection.scorer import BilateralFilter, Scorer
from milmd_dask.numerics.detection.tail import TailDistribution
from milmd_dask.numerics.rows import normalise_rows
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.types import Bools, Floats, Ints, Values

_SHIFT_SAMPLE_PIXELS = 1000


@dataclass(frozen=True)
class DetectorModel:
    """The background statistics, the targets, and the optional stages that follow ACE or SMF."""

    statistic: str
    mean: Floats
    covariance: Floats
    whitener: Floats  # (band, rank)
    contrasts: Floats  # (signature, band) directions from the mean, of any norm
    spectra: Floats  # (signature, band)
    background_scores: Floats = field(default_factory=lambda: np.empty(0))  # ascending; sets thresholds
    rescoring: Rescoring | None = None
    context: BilateralFilter | None = None
    materials: MaterialModel | None = None

    @property
    def whitening(self) -> Whitening:
        return Whitening(np.arange(len(self.mean)), self.mean, self.whitener)

    @cached_property
    def directions(self) -> Floats:
        """The whitened signatures, with unit norm."""
        directions = normalise_rows(self.contrasts @ self.whitener)
        if not directions.any(axis=1).all():
            raise InputError(
                "A target spectrum does not differ from the background mean in any band with variance. "
                "Remove that spectrum, or use another background."
            )
        return directions

    @cached_property
    def scorer(self) -> Scorer:
        detector = Detector.from_directions(self.statistic, self.directions, self.whitening)
        detector = detector.with_float32_path(self.covariance)
        scorer = Scorer.from_spectra(detector, self.spectra, self.rescoring)
        return scorer if self.materials is None else MaterialScorer(**vars(scorer), materials=self.materials)

    @property
    def is_scored_by_materials(self) -> bool:
        return self.materials is not None and self.materials.replaces_rescoring

    @property
    def tail(self) -> TailDistribution:
        is_plain = self.rescoring is None and not self.is_scored_by_materials
        return TailDistribution(self.background_scores, self.statistic == "ace" and is_plain)

    def transform_axes(self, transform: Callable[[Floats], Floats]) -> Self:
        """Return a copy in which ``transform`` is applied to the (band, axis) matrix of each later stage."""
        return replace(
            self,
            rescoring=self.rescoring and replace(self.rescoring, axes=transform(self.rescoring.axes)),
            materials=self.materials and replace(self.materials, axes=transform(self.materials.axes)),
        )

    def score_leave_one_out(self, count: int, rows: Values) -> Floats:
        """Return the maximum leave-one-out ACE or SMF of ``rows``, which are among ``count`` fitted ones."""
        responses = replace(self.scorer.detector, is_cosine=True).compute_responses(rows)
        return compute_row_maxima(compute_leave_one_out_scores(self.statistic, responses, count))

    def measure_background_shift(self, rows: Values) -> float:
        """Return the median squared Mahalanobis distance of ``rows``, divided by the whitening rank."""
        whitened = (rows[select_evenly_spaced(len(rows), _SHIFT_SAMPLE_PIXELS)] - self.mean) @ self.whitener
        return float(np.median(np.einsum("ij,ij->i", whitened, whitened)) / whitened.shape[1])

    def select_bands(self, selection: Bools | Ints) -> Self:
        """Return the model for a subset or permutation of its bands. Rescoring regresses dropped bands."""
        bands = np.arange(len(self.mean))[selection]
        if np.array_equal(bands, np.arange(len(self.mean))):
            return self
        mean = self.mean[bands]
        covariance = self.covariance[np.ix_(bands, bands)]
        is_permutation = len(bands) == len(self.mean)
        whitener = self.whitener[bands] if is_permutation else compute_whitener(mean, covariance)
        regression = whitener @ (whitener.T @ self.covariance[bands])
        return replace(
            self.transform_axes(lambda axes: axes[bands] if is_permutation else regression @ axes),
            mean=mean,
            covariance=covariance,
            whitener=whitener,
            contrasts=self.contrasts[:, bands],
            spectra=self.spectra[:, bands],
        )
