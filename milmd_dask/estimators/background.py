"""Estimate the background of a scene or of bags, in one streamed pass."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, Self

import numpy as np
from dask.utils import format_bytes

from milmd_dask.data.bags import Bags, require_both_labels, warn_excluded_pixels
from milmd_dask.data.inputs import Pixels, match_band_indices
from milmd_dask.data.scale_check import check_scale
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.numerics.detection.background import (
    BackgroundScan,
    BackgroundStats,
    Whitening,
    compute_whitener,
)
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.moments import Moments
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.numerics.spectral.value_scale import ValueScale
from milmd_dask.parallel.blocks import BLOCK_BYTES, apply_to_rows, map_pixels, reduce_blocks
from milmd_dask.parallel.execution import get_worker_memory
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.types import Bools, Floats, Ints, Values

type BlockReducer = Callable[..., BackgroundStats]

MAX_COVARIANCE_BANDS = 10_000
COVARIANCE_COPIES = 8  # held in memory while the moments of several blocks are merged
_SAMPLE_PIXELS = 20_000
_SAMPLE_VALUES = 2**23
_MAGNITUDE_PIXELS = 256
_MIN_FLOAT32_PIXELS = 100_000  # fewer are fast anyway, and their rounding errors average out less


@dataclass(frozen=True)
class Background:
    """The moments of the background, and a bounded random sample of it."""

    good_bands: Bools  # the bands that have data
    moments: Moments
    sample: Floats  # (pixel, good band)
    valid_sizes: Ints  # the valid pixel count of each bag

    @classmethod
    def from_scene(cls, pixels: Pixels, seed: int, allowed_bands: Bools, exact: bool = False) -> Self:
        """Estimate the background from all valid pixels of a scene, in ``allowed_bands``.

        Unless ``exact``, a large scene may use float32, whose rounding depends on the chunks.
        """
        if pixels.data.ndim < 2:
            raise make_background_shape_error(pixels)
        sizes = np.array([math.prod(pixels.data.shape[:-1])])
        is_large = sizes[0] >= _MIN_FLOAT32_PIXELS
        allow_float32 = not exact and is_large and np.can_cast(pixels.data.dtype, np.float32)
        all_bags = np.ones(1, bool)
        bands = allowed_bands & pixels.good_bands
        scan = BackgroundScan(pixels.data.shape[:-1], all_bags, all_bags, bands, seed, allow_float32)
        stats = _scan_blocks(scan, [pixels.data], sizes, reduce_blocks)
        return cls._from_stats(stats, sizes, np.float32 if allow_float32 else np.float64)

    @classmethod
    def from_bags(
        cls,
        bags: Bags,
        seed: int,
        include_positives: bool = False,
        allowed_bands: Bools | None = None,
        reducer: BlockReducer = reduce_blocks,
    ) -> Self:
        """Estimate the background from the negative bags, or from all. The sample has only negatives.

        ``reducer`` runs each pass over the bags, so a caller can add other work to the same pass.
        """
        is_negative = bags.labels == 0
        bands = bags.pixels.good_bands if allowed_bands is None else allowed_bands
        scan = BackgroundScan(bags.X.shape[:-1], is_negative | include_positives, is_negative, bands, seed)
        stats = _scan_blocks(scan, [bags.X, bags.codes], bags.sizes, reducer)
        require_both_labels(bags.labels, stats.invalid_counts.subtract_from(bags.sizes))
        return cls._from_stats(stats, bags.sizes, np.float64)

    @classmethod
    def from_bags_and_scene(cls, bags: Bags, scene: Pixels, seed: int) -> Self:
        """Combine the moments of ``scene`` with a sample of the negative bags, in their common bands."""
        scene_bands = match_band_indices(bags.pixels, scene)
        # A learner makes discrete choices, which would amplify rounding errors.
        from_scene = cls.from_scene(scene, seed, np.isin(np.arange(scene.n_bands), scene_bands), exact=True)
        from_bags = cls.from_bags(bags, seed, allowed_bands=from_scene.good_bands[scene_bands])
        common_bands = scene_bands[from_bags.good_bands]
        indices = (from_scene.good_bands.cumsum() - 1)[common_bands]
        expected = ValueScale.from_rows(from_bags.sample)
        check_scale(scene, common_bands, expected, "the bags", sample=from_scene.sample[:, indices])
        moments = from_scene.moments
        moments = Moments(moments.count, moments.mean[indices], moments.scatter[np.ix_(indices, indices)])
        return replace(from_bags, moments=moments)

    @classmethod
    def _from_stats(cls, stats: BackgroundStats, sizes: Ints, sample_dtype: type) -> Self:
        assert stats.moments is not None
        if (count := stats.moments.count) < 2:
            raise InputError(
                f"The background has {count} sample(s) without NaN or infinity. It needs at least 2."
            )
        warn_excluded_pixels(int(stats.invalid_counts.counts.sum()))
        valid_sizes = stats.invalid_counts.subtract_from(sizes)
        return cls(stats.finite_bands, stats.moments, stats.collect_sample(sample_dtype), valid_sizes)

    @property
    def magnitude(self) -> float:
        return estimate_sample_magnitude(self.sample)

    def compute_whitening(self, regularise: bool = False) -> Whitening:
        """Return the whitening of the subspace that the pixels span. Warn if it is rank-deficient."""
        moments = self.moments
        with limit_blas_threads():  # the idle threads of SciPy's BLAS would spin against NumPy's
            matrix = compute_whitener(moments.mean, moments.covariance, moments.count if regularise else None)
        if matrix.shape[1] < len(matrix):
            warnings.warn(
                f"The background spans {matrix.shape[1]} of {len(matrix)} dimensions (bands are constant or "
                "collinear, or there are too few pixels), so the model is fitted in that subspace.",
                DataWarning,
                stacklevel=3,
            )
        return Whitening(np.flatnonzero(self.good_bands), moments.mean, matrix)


def calibrate_thresholds(model: DetectorModel, background: Background) -> DetectorModel:
    """Return a plain ``model`` with thresholds from the leave-one-out scores of the background's sample."""
    score = partial(model.score_leave_one_out, background.moments.count)
    return replace(model, background_scores=np.sort(map_pixels(score, background.sample, np.float64)))


def estimate_sample_magnitude(rows: Values) -> float:
    """Return the typical magnitude of the values in ``rows``, from an evenly spaced subset."""
    return ValueScale.from_rows(rows[select_evenly_spaced(len(rows), _MAGNITUDE_PIXELS)]).median


def make_background_shape_error(pixels: Pixels) -> InputError:
    """Return the error for ``pixels`` whose shape cannot be that of a background."""
    return InputError(
        f"The background must have shape (..., band); got {pixels.data.shape}. Reshape your data."
    )


def _check_covariance_size(n_bands: int, matrix_bytes: int) -> None:
    if n_bands > MAX_COVARIANCE_BANDS:
        raise InputError(
            f"{n_bands:,} bands need a covariance matrix of {format_bytes(matrix_bytes)}. The limit is "
            f"{MAX_COVARIANCE_BANDS:,} bands. Check that the bands are on the last axis, or use fewer."
        )
    required_bytes = COVARIANCE_COPIES * matrix_bytes
    if matrix_bytes > BLOCK_BYTES and required_bytes > (worker_bytes := get_worker_memory()):
        raise InputError(
            f"Estimating the covariance of {n_bands:,} bands needs about {format_bytes(required_bytes)}, but "
            f"a worker has {format_bytes(worker_bytes)}. Give the workers more memory, or use fewer bands."
        )


def _scan_blocks(
    scan: BackgroundScan, arrays: list[Any], sizes: Ints, reducer: BlockReducer
) -> BackgroundStats:
    """Reduce ``scan`` over ``arrays``: the pixels, then their bag codes if there are any."""
    n_bands = len(scan.allowed_bands)
    matrix_bytes = 8 * n_bands**2
    _check_covariance_size(n_bands, matrix_bytes)
    if not sizes.sum():
        raise InputError(f"Found array with 0 sample(s) (shape={arrays[0].shape}).")

    def run_scan(**changes: Any) -> BackgroundStats:
        summarise = partial(apply_to_rows, replace(scan, **changes))
        return reducer(summarise, add, *arrays, label="Learning the background", summary_bytes=matrix_bytes)

    sample_size = min(_SAMPLE_PIXELS, _SAMPLE_VALUES // n_bands)
    rate = sample_size / max(1, int(sizes[scan.is_sampled].sum()))
    stats = run_scan(sample_rate=rate)
    scan = replace(scan, allowed_bands=stats.finite_bands, has_fixed_bands=True)
    if stats.moments is None:  # a band is empty in some blocks only, which makes their pixels invalid
        stats = run_scan(sample_rate=rate)
    valid_count = int(stats.invalid_counts.subtract_from(sizes)[scan.is_sampled].sum())
    if rate < 1 and 0 < valid_count * rate < sample_size / 10:  # most sampled pixels were no-data
        stats = run_scan(sample_rate=sample_size / valid_count)
    return stats
