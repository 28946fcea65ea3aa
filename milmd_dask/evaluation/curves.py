"""Compute a ROC curve in two passes: collect the targets' scores as thresholds, then count all scores.

Workers import this module to run its tasks, so it must not import xarray.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.labels.classes import RegionRoles
from milmd_dask.labels.regions import RegionPixels, Regions, Strips, warn_excluded
from milmd_dask.numerics.detection.roc import compute_roc_points, count_exceedances, select_roc_thresholds
from milmd_dask.parallel.blocks import Array, Window, reduce_blocks
from milmd_dask.types import Bools, Floats, Ints, Values


@dataclass(frozen=True)
class LabelledScores:
    """One map's scores and its labelled regions."""

    scores: Array
    regions: Regions
    roles: RegionRoles

    @property
    def masks(self) -> Strips:
        """The target mask and the background mask of each strip."""
        return self.regions.map_strips(partial(_get_role_masks, self.roles), self.scores)


def count_roc_scores(
    maps: Sequence[LabelledScores], target_ids: Sequence[Ints] | None, map_threshold: float | None
) -> tuple[tuple[Floats, Ints, Ints, float], int, Ints]:
    """Return the result of ``compute_roc_points``, the NaN count, and each map's background pixel count.

    A target is a positive pixel or, with ``target_ids``, the positive regions that have one id.
    """
    if target_ids is None:
        collect = partial(
            reduce_blocks, _collect_target_scores, select_roc_thresholds, label="Finding targets"
        )
        target_scores = np.concatenate([collect(scene.scores, scene.masks) for scene in maps])
    else:
        target_scores = _find_target_maxima(maps, target_ids)
    if not len(target_scores):
        raise InputError("There is no target: no positive label in truth covers a pixel that has a score.")
    thresholds = np.union1d(
        select_roc_thresholds(target_scores), [] if map_threshold is None else [map_threshold]
    )
    count_block = partial(_count_block, thresholds)
    total = np.zeros((2, 2 * len(thresholds) + 3), np.int64)
    n_background = []
    for scene in maps:
        counts = reduce_blocks(count_block, add, scene.scores, scene.masks, label="Counting false alarms")
        total += counts
        n_background.append(counts[1, -2])
    if not any(n_background):
        raise InputError(
            "There is no background: every labelled pixel that has a score is a target or in a halo. "
            "Select the target classes with positive."
        )
    hits = total[0, :-1] if target_ids is None else count_exceedances(target_scores, thresholds)
    return (
        compute_roc_points(thresholds, hits, total[1, :-1]),
        int(total[:, -1].sum()),
        np.array(n_background),
    )


def _find_target_maxima(maps: Sequence[LabelledScores], target_ids: Sequence[Ints]) -> Floats:
    """Return the maximum score of each target that has one, and warn of the others."""
    id_count = 1 + max(ids.max(initial=0) for ids in target_ids)
    max_scores = np.full(id_count, np.nan)
    is_target = np.zeros(id_count, bool)
    names = np.empty(id_count, object)
    for scene, ids in zip(maps, target_ids, strict=True):
        is_target[ids[scene.roles.positive]] = True
        names[ids] = scene.regions.names
        halos = scene.regions.map_strips(partial(_get_halo_pixels, scene.roles), scene.scores)
        for regions, maxima in reduce_blocks(
            _find_region_maxima, add, scene.scores, halos, label="Finding targets"
        ):
            np.fmax.at(max_scores, ids[regions], maxima)
    target_scores = _drop_nan(max_scores)
    if len(target_scores):
        warn_excluded("targets whose scores are all NaN", names[is_target & np.isnan(max_scores)])
    return target_scores


def _get_role_masks(roles: RegionRoles, _: object, coverage: RegionPixels) -> tuple[Bools, Bools]:
    return roles.to_masks(coverage)


def _get_halo_pixels(roles: RegionRoles, _: object, coverage: RegionPixels) -> tuple[Ints, Ints]:
    is_positive = roles.positive[coverage.regions]
    return coverage.pixels[is_positive], coverage.regions[is_positive]


def _drop_nan(scores: Values) -> Values:
    return scores[~np.isnan(scores)]


def _collect_target_scores(_: Window, block: Values, masks: tuple[Bools, Bools]) -> Floats:
    return select_roc_thresholds(_drop_nan(block[masks[0]]))


def _find_region_maxima(_: Window, block: Values, halos: tuple[Ints, Ints]) -> list[tuple[Ints, Floats]]:
    pixels, pixel_regions = halos
    regions, inverse = np.unique(pixel_regions, return_inverse=True)
    maxima = np.full(len(regions), np.nan)
    np.fmax.at(maxima, inverse, block.ravel()[pixels])
    return [(regions, maxima)]


def _count_block(thresholds: Floats, _: Window, block: Values, masks: tuple[Bools, Bools]) -> Ints:
    """Return a row for the targets and one for the background: the cumulative counts, then the NaN count."""
    subsets = [block[mask] for mask in masks]
    counts = [count_exceedances(_drop_nan(scores), thresholds) for scores in subsets]
    return np.column_stack([counts, [np.isnan(scores).sum() for scores in subsets]])
