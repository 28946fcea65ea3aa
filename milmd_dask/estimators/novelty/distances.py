"""The published scoring function of KNFST, for a model that is given as arrays."""

from functools import partial

import numpy as np

from milmd_dask.data.inputs import to_finite_matrix
from milmd_dask.errors import InputError
from milmd_dask.io.cubes.arrays import as_array
from milmd_dask.io.files.lazy import inherit_sources
from milmd_dask.numerics.knfst.null_space import compute_target_distances
from milmd_dask.parallel.blocks import Array, map_pixels, multiply_transposed
from milmd_dask.parallel.regions import fuse_regions
from milmd_dask.types import ArrayLike


def null_space_distances(Ks: ArrayLike, projection: ArrayLike, target_points: ArrayLike) -> Array:
    """Return the distance from each test sample to its nearest class in the null space.

    Parameters
    ----------
    Ks : (training sample, test sample)
        Kernel values, as a NumPy array, or a Dask or Zarr array chunked on either axis.
    projection : (training sample, dimension)
    target_points : (class, dimension)

    Returns
    -------
    (test sample,)
        Lazy unless ``Ks`` is a NumPy array.

    Examples
    --------
    >>> null_space_distances(np.eye(2), [[1.0], [-3.0]], [[1.0], [-1.0]])
    array([0., 2.])
    """
    matrix = as_array(Ks, whole_last_axis=False)
    projection = to_finite_matrix(projection, "projection")
    targets = to_finite_matrix(target_points, "target_points")
    if matrix.ndim != 2 or matrix.shape[0] != len(projection) or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"Ks must be real numbers of shape ({len(projection)} training samples, test samples); "
            f"got {matrix.dtype} of shape {matrix.shape}."
        )
    if targets.shape[1] != projection.shape[1]:
        raise InputError(
            "projection and target_points must have the same number of columns; "
            f"got {projection.shape[1]} and {targets.shape[1]}."
        )
    points = multiply_transposed(matrix, projection)
    distances = map_pixels(partial(compute_target_distances, targets), points, np.float64)
    if isinstance(distances, np.ndarray):
        return distances
    fused = fuse_regions(distances)
    inherit_sources(fused.name, distances)
    return fused
