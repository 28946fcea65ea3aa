"""Extremely randomised trees (Geurts, Ernst and Wehenkel, 2006), stored as three arrays.

Every tree is padded to full depth, so that node n has the children 2n + 1 and 2n + 2. Traversal is then
branch-free, and the processor can overlap the traversals of many samples.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba.core import cgutils

from milmd_dask.numerics.jit import compile_finite_kernel
from milmd_dask.numerics.vector_code import (
    VECTOR_BYTES,
    VectorArray,
    allocate_aligned,
    define_intrinsic,
    make_index,
)
from milmd_dask.types import Bools, Floats, Ints, Values

_DEPTH = 9  # deeper trees were no more accurate
_VECTORISED_DEPTH = 5  # to here, testing every node for all samples is faster than following each sample
_MIN_PROBABILITY = 0.01  # of either class, which bounds the log odds
_LANE_COUNT = VECTOR_BYTES // 4
_INTERLEAVED_SAMPLES = 8  # whose nodes fit in registers
_TILE_SAMPLES = 9 * _LANE_COUNT  # whose features fit in the L1 cache; an odd factor uses all of its sets


@dataclass(frozen=True)
class Forest:
    """A classifier or regressor. A sample goes right if its feature exceeds the node's threshold."""

    features: Ints  # (tree, inner node)
    thresholds: Floats  # (tree, inner node)
    leaves: Floats  # (tree, leaf) the mean target, or the fraction of positives with balanced class weights

    @classmethod
    def fit(cls, columns: Floats, is_positive: Bools, n_trees: int, min_samples_leaf: int, seed: int) -> Self:
        """Fit a binary classifier to ``columns`` of shape (feature, sample)."""
        from sklearn.tree import ExtraTreeClassifier

        weights = np.where(is_positive, (~is_positive).mean(), is_positive.mean())
        trees = (
            ExtraTreeClassifier(max_depth=_DEPTH, min_samples_leaf=min_samples_leaf, random_state=tree_seed)
            for tree_seed in np.random.default_rng(seed).integers(2**31, size=n_trees).tolist()
        )
        return cls._fit_trees(columns, ((tree, is_positive) for tree in trees), weights)

    @classmethod
    def fit_regressor(
        cls, columns: Floats, targets: Floats, n_trees: int, min_samples_leaf: int, seed: int
    ) -> Self:
        """Fit ``n_trees`` consecutive trees to each row of ``targets``, of shape (output, sample)."""
        from sklearn.tree import ExtraTreeRegressor

        tree = ExtraTreeRegressor(
            max_depth=_DEPTH,
            min_samples_leaf=min_samples_leaf,
            max_features=1 / 3,  # Breiman's default for regression
            random_state=np.random.RandomState(seed),
        )
        return cls._fit_trees(columns, ((tree, target) for target in targets.repeat(n_trees, axis=0)), None)

    @classmethod
    def _fit_trees(cls, columns: Floats, pairs: Iterable[tuple[Any, Values]], weights: Floats | None) -> Self:
        """Fit each scikit-learn tree of ``pairs`` to its targets."""
        from sklearn import config_context

        rows = np.asfortranarray(columns.T, np.float32)
        with config_context(skip_parameter_validation=True):  # validation would take as long as fitting
            padded = [_pad_tree(tree.fit(rows, y, weights, check_input=False).tree_) for tree, y in pairs]
        return cls(*map(np.array, zip(*padded, strict=True)))

    @classmethod
    def make_empty(cls) -> Self:
        """Return a forest without trees, which cannot predict."""
        return cls(np.empty((0, 0), np.uint32), np.empty((0, 0)), np.empty((0, 0)))

    def predict_log_odds(self, columns: Floats) -> Floats:
        """Return the log odds of the positive class for ``columns`` of shape (feature, sample)."""
        (votes,) = self.sum_votes(columns, 1)
        probability = _MIN_PROBABILITY + votes * np.float32((1 - 2 * _MIN_PROBABILITY) / len(self.leaves))
        return np.asarray(np.log(probability / (1 - probability)))

    def sum_votes(self, columns: Floats, output_count: int) -> Floats:
        """Return the (output, sample) sums of each output's trees, for ``columns`` (feature, sample)."""
        votes = np.zeros((output_count, columns.shape[1]), np.float32)
        columns = np.ascontiguousarray(columns, np.float32)
        n_trees = len(self.leaves) // output_count
        offsets = self.features * np.uint32(_TILE_SAMPLES)
        tile = allocate_aligned((len(columns) * _TILE_SAMPLES,), np.float32)
        nodes = allocate_aligned((_TILE_SAMPLES,), np.uint32)
        for output, total in enumerate(votes):
            trees = slice(output * n_trees, (output + 1) * n_trees)
            _add_votes(
                columns, offsets[trees], self.thresholds[trees], self.leaves[trees], tile, nodes, total
            )
        return votes


def _pad_tree(tree: Any) -> tuple[Ints, Floats, Floats]:
    """Return the arrays of a scikit-learn tree at full depth, where a shallow leaf is its own children."""
    is_leaf = tree.children_left < 0
    children = np.where(is_leaf, np.arange(tree.node_count), [tree.children_left, tree.children_right]).T
    levels = [np.zeros(1, int)]
    for _ in range(_DEPTH):
        levels.append(children[levels[-1]].ravel())
    inner_nodes = np.concatenate(levels[:-1])
    exact = tree.threshold[inner_nodes]
    rounded = exact.astype(np.float32)
    return (
        tree.feature[inner_nodes].clip(0).astype(np.uint32),
        np.where(rounded > exact, np.nextafter(rounded, -np.inf), rounded),  # rounded down
        tree.value[levels[-1], 0, -1].astype(np.float32),
    )


@compile_finite_kernel
def _add_votes(
    columns: Floats,
    offsets: Ints,
    thresholds: Floats,
    leaves: Floats,
    tile: Floats,
    nodes: Ints,
    votes: Floats,
) -> None:
    """Add the trees' leaves to ``votes``. ``offsets`` has the start in ``tile`` of each node's feature."""
    for start in range(0, len(votes), _TILE_SAMPLES):
        count = np.uint64(min(_TILE_SAMPLES, len(votes) - start))
        first = np.uint64(start)  # unsigned indices need no wraparound check
        for row in range(len(columns)):
            for i in range(count):
                tile[np.uint64(row * _TILE_SAMPLES) + i] = columns[row, first + i]
        for tree in range(len(leaves)):
            for sample in range(0, np.int64(count), _LANE_COUNT):
                _find_leaves(tile, offsets, thresholds, nodes, tree, sample)
            for i in range(count):
                votes[first + i] += leaves[tree, nodes[i]]


@define_intrinsic
def _find_leaves(
    builder: Any,
    tile: VectorArray,
    offsets: VectorArray,
    thresholds: VectorArray,
    nodes: VectorArray,
    tree: Any,
    sample: Any,
) -> None:
    """Set ``nodes`` to the index of the leaf in ``tree``, for the vector of samples from ``sample``."""

    def find_value(node: Any, sample: Any) -> Any:
        return builder.add(builder.zext(offsets.get_item(tree, node), cgutils.intp_t), sample)

    def select_descendants(node: int, depth: int) -> Any:
        if not depth:
            return nodes.make_constant(node)
        is_right = builder.fcmp_ordered(
            ">", tile.load(find_value(node, sample)), thresholds.broadcast(tree, node)
        )
        left, right = (select_descendants(2 * node + side, depth - 1) for side in (1, 2))
        return builder.select(is_right, right, left)

    def select_child(node: Any, sample: Any) -> Any:
        is_right = builder.fcmp_ordered(
            ">", tile.get_item(find_value(node, sample)), thresholds.get_item(tree, node)
        )
        left = builder.add(builder.add(node, node), make_index(1))
        return builder.add(left, builder.zext(is_right, cgutils.intp_t))

    nodes.store(select_descendants(0, _VECTORISED_DEPTH), sample)
    stop = builder.add(sample, make_index(_LANE_COUNT))
    with cgutils.for_range_slice(builder, sample, stop, make_index(_INTERLEAVED_SAMPLES)) as (first, _):
        samples = [builder.add(first, make_index(i)) for i in range(_INTERLEAVED_SAMPLES)]
        current = [builder.zext(nodes.get_item(i), cgutils.intp_t) for i in samples]
        for _ in range(_VECTORISED_DEPTH, _DEPTH):
            current = list(map(select_child, current, samples, strict=True))
        for node, i in zip(current, samples, strict=True):
            nodes.store(builder.trunc(builder.sub(node, make_index(2**_DEPTH - 1)), cgutils.int32_t), i)
