"""The block scan that accumulates the background's moments, and their whitening."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import lapack

from milmd_dask.errors import InputError
from milmd_dask.numerics.bag_reductions import BagCounts
from milmd_dask.numerics.moments import Moments
from milmd_dask.numerics.rows import (
    centre_rows,
    find_band_runs,
    find_finite_bands,
    find_valid_rows,
    normalise_rows,
)
from milmd_dask.numerics.sampling import hash_to_uniform
from milmd_dask.types import Bools, Floats, Ints, Values

_TILE_ROWS = 1024
# Relative to the correlation matrix's largest eigenvalue. Real scenes reach 1e-9; float32 rounding is lower.
_RANK_TOLERANCE = 1e-11
_MIN_PIXELS_PER_DIMENSION = 10
_TYLER_STEPS = 2


@dataclass(frozen=True)
class BackgroundStats:
    """The result of scanning some blocks. Adding two merges them."""

    finite_bands: Bools
    invalid_counts: BagCounts
    moments: Moments | None  # None if the blocks have different finite bands
    samples: list[tuple[Ints, Values]]  # flat pixel indices, and raw rows

    def __add__(self, other: Self) -> Self:
        both_have_data = self.finite_bands.any() and other.finite_bands.any()
        is_consistent = np.array_equal(self.finite_bands, other.finite_bands) or not both_have_data
        return type(self)(
            self.finite_bands | other.finite_bands,
            self.invalid_counts + other.invalid_counts,
            self.moments + other.moments if is_consistent and self.moments and other.moments else None,
            self.samples + other.samples,
        )

    def collect_sample(self, dtype: type) -> Floats:
        """Return the sampled rows as ``dtype``, in the order of the input."""
        indices, rows = zip(*(sample for sample in self.samples if len(sample[0])), strict=True)
        positions = np.concatenate(indices)
        sample: Floats = np.concatenate(rows, dtype=dtype)
        return sample if (np.diff(positions) > 0).all() else sample[np.argsort(positions)]


@dataclass(frozen=True)
class BackgroundScan:
    """Block function that returns ``BackgroundStats``. Without ``codes``, all pixels are in bag 0."""

    shape: tuple[int, ...]  # of the whole input, without the band axis
    is_background: Bools  # (bag,)
    is_sampled: Bools  # (bag,)
    allowed_bands: Bools
    seed: int
    allow_float32: bool = False
    sample_rate: float = 1.0
    has_fixed_bands: bool = False  # use every allowed band, even one without a finite value in the block

    def __call__(self, window: tuple[slice, ...], rows: Values, codes: Ints | None = None) -> BackgroundStats:
        is_used = self.allowed_bands if self.has_fixed_bands else self.allowed_bands & find_finite_bands(rows)
        bands = np.flatnonzero(is_used)
        codes = np.zeros(len(rows), np.int32) if codes is None else codes
        is_valid = find_valid_rows(rows, bands)
        is_background = is_valid & self.is_background[codes]
        with np.errstate(over="ignore", invalid="ignore"):
            background_rows = rows if is_background.all() else rows[is_background]
            moments = Moments.from_rows(background_rows, bands, self.allow_float32)
        if moments.count and not np.isfinite(moments.scatter.trace()):
            raise InputError(
                "The background has values whose squares overflow float64. "
                "Rescale the data, or mark those values as no-data."
            )
        indices = np.ravel_multi_index(tuple(np.ogrid[window[:-1]]), self.shape).ravel()
        is_drawn = hash_to_uniform(indices, self.seed) < self.sample_rate
        sampled = np.flatnonzero(is_valid & self.is_sampled[codes] & is_drawn)
        sample = indices[sampled], rows[sampled] if is_used.all() else rows[np.ix_(sampled, bands)]
        return BackgroundStats(is_used, BagCounts.from_codes(codes[~is_valid]), moments, [sample])


@dataclass(frozen=True)
class Whitening:
    """The affine map from raw rows to coordinates in which the background has mean 0 and unit covariance."""

    bands: Ints
    mean: Floats
    matrix: Floats  # (band, rank)

    def __call__(self, rows: Values) -> Floats:
        runs = find_band_runs(self.bands)
        whitened = np.empty((len(rows), self.matrix.shape[1]))
        for start in range(0, len(rows), _TILE_ROWS):
            tile = slice(start, start + _TILE_ROWS)
            np.matmul(centre_rows(rows[tile], runs, self.mean), self.matrix, out=whitened[tile])
        return whitened

    def whiten_selected_bands(self, rows: Floats) -> Floats:
        """Whiten rows that are already restricted to ``bands``."""
        return replace(self, bands=np.arange(len(self.bands)))(rows)

    def unwhiten(self, whitened: Floats) -> Floats:
        """Return the differences from the mean, in the data's units, that whiten to these rows."""
        basis, upper = np.linalg.qr(self.matrix)
        return np.asarray((basis @ np.linalg.solve(upper.T, whitened.T)).T)


def compute_whitener(mean: Floats, covariance: Floats, n_pixels: int | None = None) -> Floats:
    """Return W of shape (band, rank), where ``W W'`` is the pseudo-inverse of ``covariance``.

    If ``n_pixels``, the covariance's sample size, is passed and is small, the covariance is regularised.
    """
    has_variance = np.sqrt(np.maximum(np.diag(covariance), 0)) > 1e-13 * np.abs(mean)
    if not has_variance.any():
        raise InputError("The background has no variance: it needs at least two different pixels.")
    covariance = covariance[np.ix_(has_variance, has_variance)]
    if n_pixels is not None:
        covariance = _regularise_covariance(covariance, n_pixels)
    # The rank is that of the correlation matrix, so that it does not depend on the features' units.
    scale = np.sqrt(np.diag(covariance))[:, None]
    correlation = covariance / scale / scale.T
    root = _compute_cholesky_whitener(correlation)
    directions = _compute_subspace_whitener(correlation, scale) if root is None else root / scale
    whitener = np.zeros((len(mean), directions.shape[1]))
    whitener[has_variance] = directions
    return whitener


def compute_robust_whitener(whitening: Whitening, rows: Values) -> Floats:
    """Return the matrix of ``whitening`` after steps of Tyler's estimator, which normalises each of ``rows``.

    ACE ignores a pixel's norm, whereas the sample covariance is dominated by the pixels of large norm.
    """
    matrix = whitening.matrix
    rank = matrix.shape[1]
    prior_count = _MIN_PIXELS_PER_DIMENSION * rank
    for _ in range(_TYLER_STEPS):
        directions = normalise_rows(replace(whitening, matrix=matrix)(rows))
        scatter = rank * (directions.T @ directions) + prior_count * np.eye(rank)
        matrix = matrix @ compute_whitener(np.zeros(rank), scatter / (len(rows) + prior_count))
    return matrix


def _compute_cholesky_whitener(correlation: Floats) -> Floats | None:
    """Return a lower triangular whitener, at a tenth of the cost of ``eigh``; None if it may be singular."""
    upper, status = lapack.dpotrf(correlation[::-1, ::-1])
    if status:
        return None
    root = lapack.dtrtri(upper)[0][::-1, ::-1]
    condition_bound = len(root) * np.einsum("ij,ij", root, root)
    return root if condition_bound < 1 / _RANK_TOLERANCE else None


def _compute_subspace_whitener(correlation: Floats, scale: Floats) -> Floats:
    values, vectors = np.linalg.eigh(correlation)
    is_nonzero = values > _RANK_TOLERANCE * values[-1]
    directions = vectors[:, is_nonzero] / scale / np.sqrt(values[is_nonzero])
    basis = np.linalg.qr(vectors[:, is_nonzero] * scale).Q
    return np.asarray(directions if is_nonzero.all() else basis @ (basis.T @ directions))


def _regularise_covariance(covariance: Floats, n_pixels: int) -> Floats:
    """Add a ridge, within the span, equal to the largest eigenvalue that ``n_pixels`` cannot estimate."""
    reliable_count = n_pixels // _MIN_PIXELS_PER_DIMENSION
    if reliable_count >= len(covariance):
        return covariance
    values, vectors = np.linalg.eigh(covariance)
    span = vectors[:, values > 1e-12 * values[-1]]
    if reliable_count >= span.shape[1]:
        return covariance
    return np.asarray(covariance + values[-1 - reliable_count] * span @ span.T)
