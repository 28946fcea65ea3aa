"""Signed ACE and SMF, for all signatures in one pass.

For a whitened pixel z and a whitened unit-norm signature s, SMF is ``s.z`` and ACE is ``s.z / |z|``.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from milmd_dask.numerics.detection.background import Whitening
from milmd_dask.numerics.projection import estimate_float32_error, project_rows, to_difference_filters
from milmd_dask.numerics.rows import centre_and_project, find_band_runs, normalise_rows
from milmd_dask.numerics.spectral.stored_rows import Rows
from milmd_dask.types import Floats, Ints, Values

STATISTICS = ("ace", "smf")

_MAX_FUSED_FILTERS = 8  # up to this count, products without norms are faster row by row
_MAX_FLOAT32_ERROR = 1e-5
_FLOAT32_MIN_BANDS = 16


@dataclass(frozen=True)
class PixelResponses:
    """The intermediate values of a detector for a batch of pixels."""

    is_cosine: bool  # True for ACE, False for SMF
    smf: Floats  # (pixel, signature), with each signature contiguous
    norms: Floats  # (pixel,) |z|, with 1 in place of 0, so that the background mean scores 0
    components: Floats  # (axis, pixel)
    rank: int

    @cached_property
    def max_smf(self) -> Floats:
        return np.asarray(self.smf.T.max(axis=0))

    @property
    def best_signatures(self) -> Ints:
        """The first signature with ``max_smf``, several times as fast as by ``argmax``."""
        count = self.smf.shape[1]
        ranks = np.arange(count, dtype=np.min_scalar_type(count))[::-1, None]
        return np.asarray(count - 1 - (ranks * (self.max_smf == self.smf.T)).max(axis=0))

    @cached_property
    def max_score(self) -> Floats:
        """Each pixel's ACE or SMF, maximised over signatures."""
        return self.max_smf / self.norms if self.is_cosine else self.max_smf

    @property
    def ace(self) -> Floats:
        return self.smf / self.norms[:, None]

    def standardise_scores(self, smf: Floats) -> Floats:
        """Convert one ``smf`` value per pixel to the statistic, in standard deviations of the background."""
        return smf / self.norms * self.rank**0.5 if self.is_cosine else smf


@dataclass(frozen=True)
class Detector:
    """Maps raw pixels to a score for each signature. A pixel with NaN or infinity scores NaN."""

    bands: Ints  # indices into the input rows
    mean: Floats
    filters: Floats  # (signature, band), applied to centred pixels
    is_cosine: bool = False  # True for ACE, False for SMF
    root: Floats | None = None  # (rank, band), upper triangular, with |z| = |root @ centred pixel|
    float32_root: Floats | None = None  # ``root`` as difference filters, if float32 is accurate enough

    @classmethod
    def from_vectors(cls, vectors: Floats, bands: Ints) -> Self:
        """Return a detector of dot products with ``vectors``, without whitening."""
        return cls(bands, np.zeros(len(bands)), np.ascontiguousarray(vectors))

    @classmethod
    def from_directions(cls, statistic: str, directions: Floats, whitening: Whitening) -> Self:
        """Return the "ace" or "smf" detector for whitened unit-norm ``directions``."""
        matrix = whitening.matrix
        is_triangular = not np.triu(matrix, 1).any()
        root = np.ascontiguousarray(matrix.T if is_triangular else np.linalg.qr(matrix.T, mode="r"))
        filters = np.ascontiguousarray(directions @ matrix.T)
        return cls(whitening.bands, whitening.mean, filters, statistic == "ace", root)

    def with_float32_path(self, covariance: Floats) -> Self:
        """Enable float32 whitening, unless pixels of this ``covariance`` risk an error of 1e-5."""
        root = self.root
        if root is None or len(covariance) < _FLOAT32_MIN_BANDS or not 1e-15 < np.abs(root).max() < 1e15:
            return self
        is_accurate = estimate_float32_error(root, covariance) < _MAX_FLOAT32_ERROR
        return replace(self, float32_root=to_difference_filters(root) if is_accurate else None)

    @property
    def flop_count(self) -> int:
        """The approximate number of floating-point operations per pixel."""
        return 8 * self.filters.size + self.is_cosine * len(self.mean) ** 2

    def __call__(self, rows: Rows) -> Floats:
        """Return (row, signature) scores. Input that float32 represents exactly may use the float32 path."""
        responses = self.compute_responses(rows)
        with np.errstate(invalid="ignore"):
            scores = np.ascontiguousarray(responses.ace if self.is_cosine else responses.smf, np.float64)
        scores[np.isinf(scores)] = np.nan
        return scores

    def score_in_float64(self, rows: Values) -> Floats:
        """Return (row, signature) scores without the float32 path."""
        return replace(self, float32_root=None)(rows)

    def compute_responses(
        self, rows: Rows, axes: Floats | None = None, with_norms: bool = True
    ) -> PixelResponses:
        """Return the SMF, the centred components along ``axes`` (band, axis), and the whitened norms or 1."""
        count = len(self.filters)
        is_plain_smf = not self.is_cosine and axes is None
        is_narrow_smf = is_plain_smf and count <= _MAX_FUSED_FILTERS
        if is_narrow_smf and isinstance(rows, np.ndarray) and rows.flags.c_contiguous:
            smf = np.empty((len(rows), count))
            runs = find_band_runs(self.bands)
            centre_and_project(rows, runs, self.mean, self.filters, smf, np.empty((0, 0)))
            return PixelResponses(
                False, np.asfortranarray(smf), np.ones(len(rows)), np.empty((0, len(rows))), 0
            )
        filters = self.filters if axes is None else np.vstack([self.filters, axes.T])
        root = filters[:0] if self.root is None or is_plain_smf else self.root
        if self.float32_root is not None and len(root) and np.can_cast(rows.dtype, np.float32):
            root = self.float32_root
        root = root if with_norms else root[:0]
        products, squared_norms = project_rows(rows, self.bands, self.mean, filters, root)
        norms = np.sqrt(np.where(squared_norms == 0, 1, squared_norms))
        components = products[count:].astype(np.float32, copy=False)
        return PixelResponses(self.is_cosine, products[:count].T, norms, components, len(root))


def compute_row_maxima(scores: Floats) -> Floats:
    """Return the maximum of each row of a narrow array. NaN propagates."""
    return np.asarray(np.ascontiguousarray(scores.T).max(axis=0))


def normalise_for_statistic(statistic: str, whitened: Floats) -> Floats:
    """Scale whitened pixels so that ``statistic`` is their dot product with a signature."""
    return normalise_rows(whitened) if statistic == "ace" else whitened


def compute_leverage_complement(squared_norms: Floats, count: int) -> Floats:
    """Return 1 - leverage: the Sherman-Morrison denominator for removing one of ``count`` whitened pixels."""
    return np.maximum(1 - squared_norms / count, 1e-3)


def compute_leave_one_out_scores(statistic: str, responses: PixelResponses, count: int) -> Floats:
    """Score some of ``count`` background pixels as if each were excluded from the covariance.

    Whitening removes a pixel's own contribution, so in-sample scores would bias the thresholds low.
    """
    products = responses.smf
    squared_norms = responses.norms[:, None] ** 2
    complement = compute_leverage_complement(squared_norms, count)
    smf = products / complement / np.sqrt(1 + products**2 / (count * complement))
    if statistic == "ace":
        return np.asarray(smf * np.sqrt(complement / squared_norms))
    return np.asarray(smf)
