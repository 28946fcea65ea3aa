"""Scene alignment in a campaign: one transform for all scenes of an acquisition, so tiles have no seams."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

from milmd_dask.data.inputs import as_pixels
from milmd_dask.estimators.alignment import AlignableModel
from milmd_dask.numerics.radiometry import (
    MAX_CALIBRATION_ERROR,
    ReferenceSample,
    SceneAlignment,
    pool_samples,
)
from milmd_dask.parallel.execution import map_in_threads
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.types import Values

_SCREENING_ROW_COUNT = 150


def sample_cube(model: AlignableModel, cube: Any) -> Values:
    """Return the alignment sample of ``cube``, in the bands that ``model`` uses."""
    pixels, bands = model._align_bands(as_pixels(cube, "The scene", model=model))
    return model._sample_scenes([pixels], [bands])


@dataclass(frozen=True)
class Acquisitions:
    """The alignment of each acquisition that a sample of a campaign's scenes shows, for one model."""

    reference: ReferenceSample
    alignments: tuple[SceneAlignment, ...]

    @classmethod
    def from_samples(cls, model: AlignableModel, samples: Sequence[Values], force: bool) -> Self:
        """Group the scenes of ``samples`` by their radiometry, and align each group's pooled sample."""
        reference = model._build_reference()
        scenes = [_SceneSample(reference, sample) for sample in samples]
        with limit_blas_threads():
            pooled = reference.estimate_alignment(pool_samples(samples), force)
            candidates = [pooled, pooled.to_identity()] if pooled.is_applied and not force else [pooled]
            map_in_threads(lambda scene: scene.measure_errors(candidates), scenes)  # the scenes cache them
            for scene in scenes:
                if (alignment := scene.select_alignment(candidates)) not in candidates:
                    candidates.append(alignment)
            groups: dict[SceneAlignment, list[Values]] = {}
            for scene in scenes:
                groups.setdefault(scene.select_alignment(candidates), []).append(scene.rows)
            if list(groups) == [pooled]:
                return cls(reference, (pooled,))
            pooled_groups = map(pool_samples, groups.values())
            return cls(reference, tuple(reference.estimate_alignment(rows, force) for rows in pooled_groups))

    def select_alignment(self, sample: Values) -> SceneAlignment:
        """Return the alignment of the acquisition of ``sample``, or its own if it belongs to none."""
        with limit_blas_threads():
            return _SceneSample(self.reference, sample).select_alignment(self.alignments)


class _SceneSample:
    """The sampled ``rows`` of one scene. It caches their calibration errors and their own alignment."""

    def __init__(self, reference: ReferenceSample, rows: Values) -> None:
        self.rows = rows
        self._measure_error = cache(partial(_measure_error, reference, rows))
        self._estimate_alignment = cache(partial(reference.estimate_alignment, rows))

    def measure_errors(self, candidates: Sequence[SceneAlignment]) -> list[float]:
        return [self._measure_error(candidate, len(candidates) == 1) for candidate in candidates]

    def select_alignment(self, candidates: Sequence[SceneAlignment]) -> SceneAlignment:
        """Return the candidate with the lowest calibration error, or the scene's own if none fits."""
        errors = self.measure_errors(candidates)
        if min(errors) > MAX_CALIBRATION_ERROR and (own := self._estimate_alignment()).is_applied:
            return own
        return candidates[errors.index(min(errors))]


def _measure_error(
    reference: ReferenceSample, rows: Values, candidate: SceneAlignment, is_only: bool
) -> float:
    """Return the calibration error under ``candidate``. A few rows suffice to confirm the only candidate."""
    if not len(rows):
        return 0
    rows = candidate.transform(rows) if candidate.is_applied else rows
    error = reference.measure_calibration_error(rows, _SCREENING_ROW_COUNT) if is_only else math.inf
    return error if error <= MAX_CALIBRATION_ERROR else reference.measure_calibration_error(rows)
