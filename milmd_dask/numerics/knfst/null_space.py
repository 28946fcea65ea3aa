"""The kernel null Foley-Sammon transform (Bodesheim et al., CVPR 2013), by one Cholesky factorisation.

With E the class indicators, the weights are ``Z = (K + ridge I)^-1 E``. They map every training sample to
the unit vector of its class, so they span the null space. The published basis follows from ``G = E'Z``: its
target points are a basis B of ``{b : 1'G b = 0}`` with ``B'G B = I``, and its projection is ``Z B``. A
one-class model keeps its single direction.

With ``A = (K + ridge I)^-1``, a model fitted without the group g maps that group to ``E_g - (A_gg)^-1 Z_g``.
"""

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.types import Floats, Ints

# A larger exponent would cost accuracy where rare training classes are also rare in the test data.
_CLASS_BALANCE_EXPONENT = 0.3


def factorise_kernel_matrix(matrix: Floats, relative_ridge: float) -> Floats:
    """Add the ridge to ``matrix`` and return its upper Cholesky factor, computed in place."""
    from scipy.linalg import lapack

    scale = float(np.trace(matrix)) / len(matrix)
    matrix.flat[:: len(matrix) + 1] += relative_ridge * scale
    factor, status = lapack.dpotrf(matrix.T, overwrite_a=True)
    if not status and np.diag(factor).min() ** 2 > 8 * len(matrix) * np.finfo(float).eps * scale:
        return np.asarray(factor)
    if relative_ridge:
        raise InputError(
            f"The kernel matrix is not positive definite with ridge={relative_ridge}. "
            "Use a positive semi-definite kernel or a larger ridge."
        )
    raise InputError(
        "The kernel matrix is singular, so with ridge=0 there is no null space. Causes include one "
        "sample in two classes, a linear kernel with more samples than features, and a very small gamma. "
        "Use a ridge above 0."
    )


def make_indicators(classes: Ints, class_count: int) -> Floats:
    """Return E, of shape (sample, class)."""
    return np.asarray(classes[:, None] == np.arange(class_count), np.float64)


def solve_class_weights(factor: Floats, classes: Ints) -> Floats:
    """Return Z, of shape (sample, class), from the upper Cholesky ``factor``."""
    from scipy.linalg import cho_solve

    indicators = make_indicators(classes, classes.max() + 1)
    return np.ascontiguousarray(cho_solve((factor, False), indicators, check_finite=False))


def project_left_out(factor: Floats, weights: Floats, classes: Ints, groups: Ints, count: int) -> Floats:
    """Return the leave-one-group-out projections of the last ``count`` samples. Overwrites ``factor``."""
    from scipy.linalg import lapack

    # The trailing block of the inverse depends only on the trailing block of the factor.
    is_needed = np.isin(groups, groups[-count:])
    start = int(np.argmax(is_needed))
    inverse_factor = lapack.dtrtri(factor[start:, start:], overwrite_c=True)[0]
    groups = groups[start:]
    weights = weights[start:]
    residuals = weights / np.einsum("ij,ij->i", inverse_factor, inverse_factor)[:, None]
    for group in np.flatnonzero(np.bincount(groups[is_needed[start:]]) > 1):
        indices = np.flatnonzero(groups == group)
        block = inverse_factor[indices, indices[0] :]
        residuals[indices] = np.linalg.solve(block @ block.T, weights[indices])
    return np.asarray(make_indicators(classes[-count:], weights.shape[1]) - residuals[-count:])


def compute_target_points(gram: Floats) -> Floats:
    """Return B, of shape (class, dimension), from G."""
    from scipy.linalg import null_space

    basis = null_space(gram.sum(axis=0, keepdims=True)) if len(gram) > 1 else np.eye(1)
    return np.linalg.solve(np.linalg.cholesky(basis.T @ gram @ basis), basis.T).T


def compute_class_gains(classes: Ints) -> Floats:
    """Return a factor for each class. It compensates small classes, whose projections are lower."""
    counts = np.bincount(classes)
    return np.asarray((counts.max() / counts) ** _CLASS_BALANCE_EXPONENT)


def find_nearest_class(projections: Floats, gains: Floats) -> tuple[Ints, Floats]:
    """Return the best real class after ``gains``, and the distance to the nearest real class."""
    real = projections[:, : len(gains)]
    residuals = projections.astype(np.float64)
    residuals[np.arange(len(real)), real.argmax(axis=1)] -= 1
    return (real * gains).argmax(axis=1), np.sqrt(np.einsum("ij,ij->i", residuals, residuals))


def compute_target_distances(targets: Floats, points: Floats) -> Floats:
    """Return the published novelty score: each point's distance to its nearest target point."""
    from scipy.spatial.distance import cdist

    return np.asarray(cdist(targets, points).min(axis=0))
