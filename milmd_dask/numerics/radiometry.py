"""Scene alignment: the gain and offset per band that move a scene to the training scene's radiometry.

Two acquisitions differ in radiometry and in content, and only the first may be removed. So the transform is
fitted on mutual nearest neighbours of the two pixel samples (as Haghverdi et al., 2018, do for batches of
single-cell data), alternating with the search for them. A material that only one scene has gets no partner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from milmd_dask.numerics.rows import compute_squared_distances
from milmd_dask.numerics.sampling import hash_to_uniform, select_evenly_spaced
from milmd_dask.types import Floats, Ints, Values

SAMPLE_SIZE = 2500  # pixels of each scene
MIN_SAMPLE_SIZE = 200
MAX_SCENES = 36  # that contribute to one sample
# In standard deviations. Halves of one image gave up to 0.21, and separate flights 0.56 or more.
MAX_CALIBRATION_ERROR = 0.35

_MATCHED_FRACTION = 0.4  # of a sample, kept by subsampling
_NEIGHBOUR_FRACTION = 0.016
_COMPONENT_COUNT = 16
_VARIANCE_FLOOR = 0.006  # of the total variance; components below it count less in the search
_DENSITY_PROBES = 500
_DENSITY_FRACTION = 0.05  # of the probes; the radius that holds them measures sparsity
_RANGE_QUANTILES = (0.02, 0.98)
_STEP_COUNT = 5
_MAX_JUMP = 0.5  # standard deviations
_MIN_OVERLAP = 0.5
_MAX_SAME_OVERLAP = 0.85  # two samples of one scene exceed this

type Status = Literal["aligned", "same radiometry", "too little in common"]


@dataclass(frozen=True, eq=False)
class SceneAlignment:
    """The transform ``gain * pixel + offset`` from a scene's radiometry to that of the training scene.

    Attributes
    ----------
    status : str
        "aligned", or why the transform is the identity: "same radiometry" or "too little in common".
    gain, offset : (band in use,)
    overlap : float
        The number of matched pixel pairs, relative to that of two samples of the training scene.
    calibration_error : float
        The root mean square offset between matched pixels before alignment, in standard deviations.
    sample : (pixel, band in use)
        The pixels that it was estimated from, before alignment.

    Examples
    --------
    >>> import milmd_dask as md
    >>> cube, classes = md.simulated_scene(80)
    >>> model = md.MIACE().fit(md.make_bags(cube, classes, positive=7))
    >>> model.estimate_alignment(cube).status, model.estimate_alignment(1.3 * cube).status
    ('same radiometry', 'aligned')
    """

    status: Status
    gain: Floats = field(repr=False)
    offset: Floats = field(repr=False)
    overlap: float
    calibration_error: float
    sample: Values = field(repr=False)

    @property
    def is_applied(self) -> bool:
        """Whether the transform differs from the identity."""
        return self.status == "aligned"

    def transform(self, rows: Values) -> Floats:
        """Return ``rows`` of shape (..., band in use) in the training scene's radiometry."""
        return np.asarray(rows * self.gain + self.offset)

    def to_identity(self) -> Self:
        """Return a copy that leaves pixels unchanged."""
        return replace(self, status="same radiometry", gain=self.gain**0, offset=self.offset * 0)

    def summary(self) -> dict[str, Any]:
        """Return the attributes but ``sample`` in JSON types, with the transform only if it is applied."""
        summary = {
            "status": self.status,
            "overlap": round(self.overlap, 3),
            "calibration_error": round(self.calibration_error, 3),
        }
        transform = {"gain": self.gain.tolist(), "offset": self.offset.tolist()}
        return summary | transform if self.is_applied else summary


def pool_samples(samples: Sequence[Values]) -> Values:
    """Return at most ``SAMPLE_SIZE`` evenly spaced rows of the concatenated ``samples``."""
    rows = np.concatenate(samples)
    return np.asarray(rows[select_evenly_spaced(len(rows), SAMPLE_SIZE)])


class _Match(NamedTuple):
    """A transform of standardised bands, and the pairs of rows that it makes mutual neighbours."""

    gain: Floats
    offset: Floats
    scene_indices: Ints
    reference_indices: Ints

    @property
    def pair_count(self) -> int:
        return len(self.scene_indices)

    def measure_distance(self, other: _Match, rows: Floats) -> float:
        """Return the root mean square difference of ``rows`` under the two transforms."""
        return float(np.sqrt(np.mean((rows * (self.gain - other.gain) + self.offset - other.offset) ** 2)))


class ReferenceSample:
    """A pixel sample (pixel, band) of the training scene, to which other scenes are aligned."""

    def __init__(self, rows: Values) -> None:
        self._mean = rows.mean(axis=0, dtype=np.float64)
        deviations = rows.std(axis=0, dtype=np.float64)
        self._scale = np.where(deviations > 0, deviations, 1)
        self._rows = self._standardise(rows)
        variances, self._axes = np.linalg.eigh(self._rows.T @ self._rows / len(rows))
        weights = (variances + _VARIANCE_FLOOR * len(variances)) ** -0.5
        self._projection = (self._axes * weights)[:, -_COMPONENT_COUNT:]

    def estimate_alignment(self, sample: Values, force: bool = False) -> SceneAlignment:
        """Estimate the alignment of the scene of ``sample``. With ``force``, it is applied in any case."""
        identity = np.ones(sample.shape[1]), np.zeros(sample.shape[1])
        if min(len(sample), len(self._rows)) < MIN_SAMPLE_SIZE:
            return SceneAlignment("too little in common", *identity, 0.0, 0.0, sample)
        count = int(_MATCHED_FRACTION * min(len(sample), len(self._rows)))
        rows = self._subsample(self._standardise(sample))[:count]
        reference = self._subsampled_rows[:count]
        halves = self._subsampled_rows[: 2 * count : 2], self._subsampled_rows[1 : 2 * count : 2]
        full_pair_count = self._match(*halves, *identity).pair_count

        unaligned = self._match(rows, reference, *identity)
        error = self._measure_error(rows, reference, unaligned)
        initial_overlap = unaligned.pair_count / full_pair_count
        is_calibrated = error <= MAX_CALIBRATION_ERROR
        if is_calibrated and initial_overlap > _MAX_SAME_OVERLAP and not force:
            return SceneAlignment("same radiometry", *identity, initial_overlap, error, sample)

        if is_calibrated:
            # Only a gain that is equal in all bands leaves no calibration error.
            match = self._refine(rows, reference, *self._match_brightness(rows, reference))
        else:
            match = self._search(rows, reference, full_pair_count)
        overlap = match.pair_count / full_pair_count
        explains_mismatch = overlap > max(_MAX_SAME_OVERLAP, (1 + initial_overlap) / 2)
        if is_calibrated and not (explains_mismatch or force):
            return SceneAlignment("same radiometry", *identity, initial_overlap, error, sample)
        # Unshared content also raises the error, so a smaller overlap needs a larger error as evidence.
        is_evident = is_calibrated or error * overlap > MAX_CALIBRATION_ERROR
        if not ((overlap >= _MIN_OVERLAP and is_evident) or force):
            return SceneAlignment("too little in common", *identity, initial_overlap, error, sample)
        offset = self._mean * (1 - match.gain) + match.offset * self._scale
        return SceneAlignment("aligned", match.gain, offset, overlap, error, sample)

    def measure_calibration_error(self, sample: Values, row_count: int = _DENSITY_PROBES) -> float:
        """Return the ``calibration_error`` of ``row_count`` rows of ``sample``. Few rows bias it up."""
        rows = self._standardise(sample[select_evenly_spaced(len(sample), row_count)])
        reference = self._rows[select_evenly_spaced(len(self._rows), 2 * row_count)]
        return self._measure_error(rows, reference, self._match(rows, reference, np.ones(1), np.zeros(1)))

    def _standardise(self, rows: Values) -> Floats:
        return np.asarray((rows - self._mean) / self._scale)

    @cached_property
    def _subsampled_rows(self) -> Floats:
        return self._subsample(self._rows)

    def _subsample(self, rows: Floats) -> Floats:
        """Shuffle ``rows`` so that rare spectra come early: how common a material is must not matter."""
        points = (rows @ self._projection).astype(np.float32)
        distances = compute_squared_distances(
            points, points[select_evenly_spaced(len(rows), _DENSITY_PROBES)]
        )
        rank = int(_DENSITY_FRACTION * distances.shape[1])
        sparsity = _find_ranked_values(distances, rank).clip(1e-12).astype(np.float64) ** 2
        weights = np.minimum(sparsity, np.quantile(sparsity, 0.9))  # outliers must not take over
        return rows[np.argsort(-np.log1p(-hash_to_uniform(np.arange(len(rows)), 0)) / weights)]

    def _match(self, rows: Floats, reference: Floats, gain: Floats, offset: Floats) -> _Match:
        """Find the pairs in which each row is among the other's nearest neighbours."""
        points = ((part @ self._projection).astype(np.float32) for part in (rows * gain + offset, reference))
        distances = compute_squared_distances(*points)
        rank = min(len(rows) - 1, max(3, int(_NEIGHBOUR_FRACTION * len(rows))))
        row_radii, column_radii = (_find_ranked_values(table, rank) for table in (distances, distances.T))
        pairs = np.flatnonzero(distances <= np.minimum(row_radii[:, None], column_radii))
        return _Match(gain, offset, *np.divmod(pairs, len(reference)))

    def _match_brightness(self, rows: Floats, reference: Floats) -> tuple[Floats, Floats]:
        """Return the transform that equates the mean brightness by one gain, about the data's zero."""
        zero = -self._mean / self._scale
        gain = np.abs(reference - zero).mean() / max(np.abs(rows - zero).mean(), 1e-12)
        return np.full_like(zero, gain), (1 - gain) * zero

    def _refine(self, rows: Floats, reference: Floats, gain: Floats, offset: Floats) -> _Match:
        """Alternate between matching rows and equating their moments, from the given transform."""
        match = self._match(rows, reference, gain, offset)
        for _ in range(_STEP_COUNT):
            match = self._match(rows, reference, *_match_moments(rows, reference, match))
        return match

    def _search(self, rows: Floats, reference: Floats, full_pair_count: int) -> _Match:
        """Return the best of the refinements from the identity, from equal moments and from equal ranges."""
        local = self._refine(rows, reference, np.ones(1), np.zeros(1))
        starts = _match_moments(rows, reference), _match_ranges(rows, reference)
        matches = [local, *(self._refine(rows, reference, *start) for start in starts)]
        best = max(matches, key=attrgetter("pair_count"))
        is_complete = best.pair_count > _MAX_SAME_OVERLAP * full_pair_count
        if is_complete or local.pair_count < _MIN_OVERLAP * full_pair_count:
            return best
        # A distant, partial match gains its pairs by moving a dominant target or new material onto another.
        matches = [match for match in matches if match.measure_distance(local, rows) < _MAX_JUMP]
        return max(matches, key=attrgetter("pair_count"))

    def _measure_error(self, rows: Floats, reference: Floats, match: _Match) -> float:
        """Return the offset of matched pixels, as a root mean square over all principal components.

        Content differs in a few leading components, but a calibration in nearly all.
        """
        mean, variance = _compute_moments(rows @ self._axes, match.scene_indices)
        reference_mean, reference_variance = _compute_moments(reference @ self._axes, match.reference_indices)
        variances = np.maximum((variance + reference_variance) / 2, 1e-10)
        return float(np.sqrt(np.mean((mean - reference_mean) ** 2 / variances)))


def _find_ranked_values(table: Floats, rank: int) -> Floats:
    """Return the value of each row that has the 0-based ``rank`` in ascending order."""
    values = table.copy()  # in C order, which partitions fastest
    values.partition(rank)
    return values[:, rank].copy()


def _match_moments(rows: Floats, reference: Floats, match: _Match | None = None) -> tuple[Floats, Floats]:
    """Return the gain and offset that equate each band's mean and variance, over matched rows or all."""
    mean, variance = _compute_moments(rows, match and match.scene_indices)
    reference_mean, reference_variance = _compute_moments(reference, match and match.reference_indices)
    has_variance = np.minimum(variance, reference_variance) > 1e-12
    gain = np.sqrt(np.divide(reference_variance, variance, out=np.ones_like(variance), where=has_variance))
    return gain, reference_mean - gain * mean


def _match_ranges(rows: Floats, reference: Floats) -> tuple[Floats, Floats]:
    """Return the gain and offset that equate each band's range, which a dominant material hardly moves."""
    low, high = np.quantile(rows, _RANGE_QUANTILES, axis=0)
    reference_low, reference_high = np.quantile(reference, _RANGE_QUANTILES, axis=0)
    has_range = (high > low) & (reference_high > reference_low)
    gain = np.divide(reference_high - reference_low, high - low, out=np.ones_like(low), where=has_range)
    return gain, reference_low - gain * low


def _compute_moments(rows: Floats, indices: Ints | None) -> tuple[Floats, Floats]:
    """Return the mean and variance of each column of ``rows[indices]``, without gathering those rows."""
    weights = np.ones(len(rows)) if indices is None else np.bincount(indices, minlength=len(rows))
    weights = weights / weights.sum()
    mean = weights @ rows
    return mean, weights @ (rows - mean) ** 2
