"""Partitioning of samples by k-means, and routing of new samples to their partition."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np

from milmd_dask.numerics.rows import find_first_occurrences
from milmd_dask.numerics.sampling import hash_to_uniform
from milmd_dask.types import Floats, Ints

_POINTS_PER_CENTRE = 100
_MAX_ITERATIONS = 20
_MAX_CHILDREN = 256
_BATCH_ROWS = 1024
_NO_PARENT = -1


def fit_k_means(points: Floats, count: int, seed: int, weights: Floats | None = None) -> Floats:
    """Return ``count`` centres of a subsample of ``points``, or fewer if it has fewer unique points."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    subset = np.argsort(hash_to_uniform(np.arange(len(points)), seed))[: _POINTS_PER_CENTRE * count]
    subset = subset[np.unique(find_first_occurrences(points[subset]))]
    model = KMeans(min(count, len(subset)), n_init=1, max_iter=_MAX_ITERATIONS, random_state=seed % 2**32)
    with threadpool_limits(1, "openmp"):  # threads sum in any order, and resuming needs a deterministic fit
        model.fit(points[subset], sample_weight=None if weights is None else weights[subset])
    return np.asarray(model.cluster_centers_)


def compute_affinities(points: Floats, centres: Floats, variances: Floats | float = 0.0) -> Floats:
    """Return minus half the squared distances as (point, centre), up to a constant for each point."""
    products = points @ centres.T
    products -= (np.einsum("ij,ij->i", centres, centres) + variances) / 2
    return np.asarray(products)


def find_nearest_centres(points: Floats, centres: Floats, variances: Floats | float = 0.0) -> Ints:
    """Return the index of each point's nearest centre, with ``variances`` added to the squared distances."""
    indices = np.zeros(len(points), np.int32)
    if len(centres) > 1:
        for start in range(0, len(points), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            indices[batch] = compute_affinities(points[batch], centres, variances).argmax(axis=1)
    return indices


def group_indices(codes: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each value of the non-negative ``codes``, with the ascending indices at which it occurs."""
    counts = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")  # a radix sort
    for code, stop in zip(np.flatnonzero(counts).tolist(), counts.cumsum()[counts > 0].tolist(), strict=True):
        yield code, order[stop - counts[code] : stop]


@dataclass(frozen=True)
class Router:
    """A tree of centres with root 0. A sample descends to the nearest child until it reaches a leaf."""

    centres: Floats
    parents: Ints

    @classmethod
    def create_root(cls, width: int) -> Self:
        """Return a tree with a single node, for points of ``width`` coordinates."""
        return cls(np.zeros((1, width)), np.array([_NO_PARENT]))

    @property
    def is_single_leaf(self) -> bool:
        return len(self.parents) == 1

    def __call__(self, points: Floats) -> Ints:
        """Return the leaf of each point."""
        nodes = np.zeros(len(points), np.int32)
        for parent in np.unique(self.parents[self.parents != _NO_PARENT]):  # parents precede their children
            indices = np.flatnonzero(nodes == parent) if parent else slice(None)
            children = np.flatnonzero(self.parents == parent)
            nodes[indices] = children[find_nearest_centres(points[indices], self.centres[children])]
        return nodes

    def split_leaf(self, leaf: int, points: Floats, weights: Floats, leaf_size: int, seed: int) -> Self:
        """Split ``leaf`` into leaves of about ``leaf_size`` samples. ``weights`` are samples per point."""
        centres = fit_k_means(points, min(ceil(weights.sum() / leaf_size), _MAX_CHILDREN), seed, weights)
        if len(centres) < 2:
            return self
        router = type(self)(
            np.vstack([self.centres, centres]), np.append(self.parents, [leaf] * len(centres))
        )
        for child, indices in group_indices(find_nearest_centres(points, centres)):
            if weights[indices].sum() > 2 * leaf_size and len(indices) < len(points):
                node = len(self.parents) + child
                router = router.split_leaf(node, points[indices], weights[indices], leaf_size, seed)
        return router

    def find_ancestors(self, previous_leaves: Container[int]) -> dict[int, int]:
        """Map each leaf to the one of ``previous_leaves`` that it equals or descends from."""
        ancestors: dict[int, int] = {}
        for node, parent in enumerate(self.parents.tolist()):
            if node in previous_leaves or parent in ancestors:
                ancestors[node] = ancestors.get(parent, node)
        return {node: ancestor for node, ancestor in ancestors.items() if node not in self.parents}

    def prune(self, leaves: list[int]) -> Self:
        """Return the tree with the nodes detached that lead to none of ``leaves``."""
        is_used = np.isin(np.arange(len(self.parents)), leaves)
        for node in range(len(self.parents) - 1, 0, -1):
            if is_used[node]:
                is_used[self.parents[node]] = True
        return type(self)(self.centres, np.where(is_used, self.parents, _NO_PARENT))
