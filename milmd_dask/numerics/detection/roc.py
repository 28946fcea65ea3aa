"""ROC curves from counts that add across blocks.

A curve has a corner only at a target's score, so those scores are the only thresholds needed. The background,
which is nearly all of a map, is counted against them and is never held in memory.
"""

import numpy as np

from milmd_dask.types import Floats, Ints, Values

MAX_THRESHOLDS = 2**18
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio: Knuth's multiplicative hash


def select_roc_thresholds(*scores: Values) -> Floats:
    """Return the distinct scores, ascending; above ``MAX_THRESHOLDS``, a sample independent of chunking."""
    distinct: Floats = np.unique(np.concatenate(scores)).astype(np.float64) + 0.0  # -0 becomes 0
    if len(distinct) <= MAX_THRESHOLDS:
        return distinct
    hashes = distinct.view(np.uint64) * _HASH_MULTIPLIER
    return np.sort(distinct[np.argpartition(hashes, MAX_THRESHOLDS)[:MAX_THRESHOLDS]])


def count_exceedances(scores: Values, thresholds: Floats) -> Ints:
    """Return 0, the counts of scores ``> t`` and ``>= t`` for each threshold t descending, and the total."""
    ordered = np.sort(scores)
    below = np.column_stack([np.searchsorted(ordered, thresholds, side) for side in ("left", "right")])
    return np.concatenate([[0], len(scores) - below.ravel()[::-1], [len(scores)]])


def compute_roc_points(
    thresholds: Floats, hits: Ints, false_alarms: Ints
) -> tuple[Floats, Ints, Ints, float]:
    """Return the curve's distinct points, from ``count_exceedances`` of the targets and of the background.

    These are the descending thresholds, the two counts at each, and an upper bound on the error of the AUC.
    """
    with np.errstate(over="ignore"):
        levels = np.column_stack([thresholds, np.nextafter(thresholds, np.inf)]).ravel()[::-1]
    levels = np.concatenate([[np.inf], levels, [-np.inf]])
    y_steps = np.diff(hits) / hits[-1]
    x_steps = np.diff(false_alarms) / false_alarms[-1]
    # Every second step lies between two thresholds, where the order of the scores is unknown.
    auc_error = float(y_steps[::2] @ x_steps[::2]) / 2
    is_distinct = np.concatenate([[True], (y_steps > 0) | (x_steps > 0)])
    return levels[is_distinct], hits[is_distinct], false_alarms[is_distinct], auc_error
