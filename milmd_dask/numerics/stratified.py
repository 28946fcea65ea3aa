"""The stratified estimator of class areas from a random sample, with the mapped classes as strata.

Olofsson et al. (2014), "Good practices for estimating area and assessing accuracy of land change",
Remote Sensing of Environment 148.
"""

import numpy as np

from milmd_dask.types import Floats, Ints

MIN_STRATUM_POINTS = 2  # for a sample variance
_NORMAL_QUANTILE = 1.96  # of a two-sided 95% interval


def estimate_area_matrix(counts: Ints, sizes: Floats) -> Floats:
    """Scale sample ``counts``, of shape (true class, mapped class), to the mapped classes' ``sizes``."""
    return np.asarray(counts * sizes / np.maximum(counts.sum(axis=0), 1))


def estimate_class_areas(counts: Ints, sizes: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each true class's estimated size, and the lower and upper limits of its 95% interval.

    A stratum whose points all agree has a sample variance of 0, so the paper's interval is too narrow for a
    small sample. Each standard error is therefore at least what one dissenting point would give.
    """
    point_counts = counts.sum(axis=0)
    fractions = np.where(point_counts, counts / np.maximum(point_counts, 1), np.eye(len(sizes)))
    variances = fractions * (1 - fractions) / np.maximum(point_counts - 1, 1)
    variances[:, point_counts < MIN_STRATUM_POINTS] = 1
    area_per_point = sizes / np.maximum(point_counts, 1)
    margins = _NORMAL_QUANTILE * np.maximum(np.sqrt(variances @ sizes**2), area_per_point.max())
    estimates = fractions @ sizes
    return estimates, np.maximum(estimates - margins, 0), np.minimum(estimates + margins, sizes.sum())
