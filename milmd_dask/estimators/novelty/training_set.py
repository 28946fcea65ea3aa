"""The training samples of a novelty model: rows that may stay on disk, and their metadata."""

from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, NamedTuple, Self

import numpy as np
from dask.utils import format_bytes

from milmd_dask.data.inputs import Pixels, factorize_values, to_numpy
from milmd_dask.errors import InputError
from milmd_dask.numerics.knfst.calibration import CALIBRATION_BLOCK_SIZE
from milmd_dask.numerics.knfst.exact import NO_GROUP
from milmd_dask.numerics.knfst.region import LabelledSamples
from milmd_dask.numerics.knfst.routing import group_indices
from milmd_dask.numerics.rows import find_valid_rows, take_block_rows
from milmd_dask.numerics.sampling import draw_stratified_order, hash_to_uniform
from milmd_dask.parallel.blocks import Array, reduce_blocks
from milmd_dask.parallel.dask_internals import get_memory_limit
from milmd_dask.types import Floats, Ints, Values
from milmd_dask.validation import make_overflow_error

_PEAK_COPY_COUNT = 5  # of the samples, during a fit in memory
_POSITION_COORDINATES = ("scene", "row", "column")
_MIN_SUBSET_SAMPLES_PER_CLASS = 200  # lower if there are too many classes for the subset's size
_MAX_MAGNITUDE = 1e100  # its square, times any practical gamma, is still finite


@dataclass(frozen=True)
class SampleMetadata:
    """The class index of each sample, and its group and pixel position if they are known."""

    codes: Ints
    groups: Ints | None
    positions: Ints | None

    def __getitem__(self, selection: Values) -> Self:
        groups = None if self.groups is None else self.groups[selection]
        positions = None if self.positions is None else self.positions[selection]
        return type(self)(self.codes[selection], groups, positions)

    def merge_groups_by_quadrant(self) -> Self:
        """Merge each class's groups into at most four, by the quadrant of the class that they lie in.

        Adjacent blocks or polygons resemble each other more than those of a new area do.
        """
        if self.groups is None or self.positions is None:
            return self
        groups = np.empty_like(self.groups)
        for code, indices in group_indices(self.codes):
            ids, members = np.unique(self.groups[indices], return_inverse=True)
            sums = np.column_stack([np.bincount(members, axis) for axis in self.positions[indices, 1:].T])
            centroids = sums / np.bincount(members)[:, None]
            quadrants = _find_quadrants(centroids)[members]
            groups[indices] = ids[0] ^ ((4 * code + quadrants) << 3)  # the low bits are for later splits
        return replace(self, groups=groups)

    def to_samples(self, rows: Floats, classes: Values) -> LabelledSamples:
        """Return ``rows`` with this metadata. ``codes`` are indices into ``classes``."""
        groups = np.full(len(rows), NO_GROUP) if self.groups is None else self.groups
        positions = np.full((len(rows), 3), -1, np.int32) if self.positions is None else self.positions
        return LabelledSamples(rows, classes[self.codes], groups, positions)


class WeightedSubset(NamedTuple):
    """A random subset of the training samples, from which the metric and the regions are estimated."""

    samples: LabelledSamples
    weights: Floats  # the number of training samples that each one represents

    def select_valid(self, bands: Ints) -> WeightedSubset:
        """Return only ``bands``, and only the rows that are finite in all of them."""
        is_valid = find_valid_rows(self.samples.rows, bands)
        if not is_valid.any():
            raise InputError("No training sample is valid: every row of X holds NaN or infinity.")
        samples = replace(self.samples, rows=self.samples.rows.take(bands, axis=1))[is_valid]
        check_magnitude(samples.rows)
        return WeightedSubset(samples, self.weights[is_valid])


@dataclass(frozen=True)
class TrainingSet:
    """Rows of shape (sample, feature), in memory or lazy, with their classes and metadata."""

    X: Array
    classes: Values
    metadata: SampleMetadata

    @classmethod
    def from_pixels(
        cls, pixels: Pixels, y: Any, groups: Any, max_samples: int | None, seed: int, in_memory: bool
    ) -> Self:
        """Return all rows, or load a stratified sample of ``max_samples``.

        Raises InputError if rows that are sampled, or are to be fitted ``in_memory``, exceed the memory.
        """
        X = pixels.data
        check_has_rows(X)
        if not (total_count := X.size // pixels.n_bands):
            raise InputError(
                f"Found array with 0 sample(s) (shape={X.shape}) while a minimum of 1 is required."
            )
        count = min(total_count, max_samples or total_count)
        required_bytes = _PEAK_COPY_COUNT * 8 * count * pixels.n_bands
        if (in_memory or count < total_count) and required_bytes > get_memory_limit():
            raise InputError(
                f"Fitting {count:,} samples of {pixels.n_bands:,} features in memory needs about "
                f"{format_bytes(required_bytes)}. Pass store= to fit into a store, or lower max_samples."
            )
        if y is None:
            classes = np.array([0])
            codes: Ints = np.zeros(total_count, np.int8)
        else:
            classes, codes = factorize_values(_flatten_labels(y, X, "y"), "class")
        compact_codes = codes.astype(np.min_scalar_type(-len(classes)))
        metadata = SampleMetadata(compact_codes, *_find_groups_and_positions(pixels, groups))
        if groups is None:
            metadata = metadata.merge_groups_by_quadrant()
        training = cls(X.reshape(total_count, -1), classes, metadata)
        if count == total_count:
            return training
        indices = np.sort(draw_stratified_order(codes, seed)[:count])
        return cls(training.read_rows(indices), classes, metadata[indices])

    def __len__(self) -> int:
        return len(self.metadata.codes)

    @property
    def dtype(self) -> type:
        """The narrowest float type that represents the rows exactly."""
        return np.float32 if np.can_cast(self.X.dtype, np.float32) else np.float64

    def read_rows(self, indices: Ints) -> Floats:
        """Return the rows at the ascending ``indices``."""
        if not len(indices):
            return np.empty((0, self.X.shape[1]), self.dtype)
        if isinstance(self.X, np.ndarray):
            return self.X[indices].astype(self.dtype, copy=False)
        blocks = reduce_blocks(partial(take_block_rows, indices), add, self.X, label="Reading the samples")
        return np.concatenate(blocks, dtype=self.dtype)

    def load(self) -> Self:
        """Return this training set with its rows in memory."""
        return self if isinstance(self.X, np.ndarray) else replace(self, X=to_numpy(self.X))

    def draw_subset(self, count: int, seed: int) -> WeightedSubset:
        """Return about ``count`` samples, oversampling small classes."""
        codes = self.metadata.codes
        class_counts = np.bincount(codes).clip(1)
        min_per_class = min(_MIN_SUBSET_SAMPLES_PER_CLASS, count / len(class_counts) + 1)
        fractions = np.clip(min_per_class / class_counts, min(1, count / len(self)), 1)
        indices = np.flatnonzero(hash_to_uniform(np.arange(len(self)), seed) < fractions[codes])
        samples = self.metadata[indices].to_samples(self.read_rows(indices), self.classes)
        return WeightedSubset(samples, 1 / fractions[codes[indices]])

    def split_single_group_classes(self, known_classes: Values) -> Self:
        """Split the group of each new single-group class into spatial quadrants, or else remove it.

        Leaving that group out would remove the whole class, and inflate the threshold.
        """
        codes = self.metadata.codes
        groups = self.metadata.groups
        positions = self.metadata.positions
        if groups is None:
            return self
        class_groups = np.zeros(len(self.classes), np.int64)  # any one group of each class
        class_groups[codes] = groups
        is_single_group = np.bincount(codes, groups != class_groups[codes], len(class_groups)) == 0
        is_single_group &= ~np.isin(self.classes, known_classes)
        groups = np.where(is_single_group[codes], NO_GROUP, groups)
        for code in np.flatnonzero(is_single_group):
            if positions is not None and len(coordinates := positions[codes == code, 1:]):
                quadrants = _find_quadrants(coordinates)
                groups[codes == code] = class_groups[code] ^ (quadrants << 1)  # group ids stay odd
        return replace(self, metadata=replace(self.metadata, groups=groups))


def check_has_rows(X: Array) -> None:
    """Reject a one-dimensional ``X``, with the message that scikit-learn's estimator checks expect."""
    if X.ndim < 2:
        raise InputError(f"Expected a 2D array of (sample, feature); got {X.shape}. Reshape your data.")


def check_magnitude(rows: Floats) -> None:
    """Reject training values whose squares would overflow."""
    if rows.size and (magnitude := max(float(rows.max()), -float(rows.min()))) > _MAX_MAGNITUDE:
        raise make_overflow_error(f"The training samples hold values such as {magnitude:.3g}, which are")


def _find_quadrants(coordinates: Values) -> Ints:
    """Return the quadrant, from 0 to 3, of each (row, column) about their median."""
    return np.asarray((coordinates > np.median(coordinates, axis=0)) @ [1, 2])


def _flatten_labels(values: Any, X: Array, name: str) -> Values:
    array = to_numpy(values)
    if array.shape not in (X.shape[:-1], (X.size // X.shape[-1], 1)):
        raise InputError(f"X has the shape {X.shape}, so {name} must be {X.shape[:-1]}; got {array.shape}.")
    return array.reshape(-1)


def _find_groups_and_positions(pixels: Pixels, groups: Any) -> tuple[Ints | None, Ints | None]:
    """Return group ids and positions, from ``groups``, ``class_samples`` coordinates, or image axes."""
    import pandas as pd

    X = pixels.data
    coords = pixels.source_array.coords if pixels.source_array is not None and X.ndim == 2 else {}
    coords = {name: coord for name, coord in coords.items() if coord.shape == X.shape[:1]}
    positions = None
    if all(name in coords and coords[name].dtype.kind in "iu" for name in _POSITION_COORDINATES):
        positions = np.stack([coords[name].data for name in _POSITION_COORDINATES], axis=1)
        positions = to_numpy(positions).astype(np.int32)
    elif X.ndim == 3:
        positions = np.indices((1, *X.shape[:2]), np.int32).reshape(3, -1).T
    if (groups := coords.get("group") if groups is None else groups) is not None:
        names, codes = factorize_values(_flatten_labels(groups, X, "groups"), "group")
    elif X.ndim == 3 and positions is not None:
        names, codes = factorize_values(positions // CALIBRATION_BLOCK_SIZE @ [0, X.shape[1], 1], "group")
    else:
        return None, positions
    # Ids are hashes, so that they are stable across batches, and odd, so that none equals NO_GROUP.
    return (pd.util.hash_array(names).view(np.int64) | 1)[codes], positions
