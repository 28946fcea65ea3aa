"""A region: up to some tens of thousands of neighbouring training samples, and their local models.

The samples are partitioned into k-means cells. Each cell has an exact model of its own samples and of the
nearest samples outside it. A new sample is scored only by the model of its cell.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import numpy as np

from milmd_dask.numerics.knfst.exact import NO_GROUP, MapFunction, ReferenceSet, fit_exact_model
from milmd_dask.numerics.knfst.kernels import Kernel, PrecomputedKernel, SpectralAngleKernel
from milmd_dask.numerics.knfst.metric import Embedding
from milmd_dask.numerics.knfst.routing import (
    compute_affinities,
    find_nearest_centres,
    fit_k_means,
    group_indices,
)
from milmd_dask.numerics.knfst.scene_density import SceneDensity
from milmd_dask.numerics.rows import find_first_occurrences, normalise_rows
from milmd_dask.types import Bools, Floats, Ints, Values

_MODEL_TO_CELL_RATIO = 3  # of their sample counts


@dataclass(frozen=True)
class KernelConfig:
    """The configuration that all local models of one fit share."""

    kernel: Kernel
    embedding: Embedding
    ridge: float
    has_artificial_class: bool  # the negated samples form a second class
    model_size: int  # samples in one exact model
    seed: int
    density: SceneDensity | None = None

    def to_routing_space(self, points: Floats) -> Floats:
        """Transform embedded samples so that their Euclidean distance follows the kernel's distance."""
        return normalise_rows(points) if isinstance(self.kernel, SpectralAngleKernel) else points

    def embed_for_routing(self, rows: Values) -> Floats:
        """Return raw ``rows`` in the routing space."""
        return self.to_routing_space(self.embedding(rows))

    def embed_training_rows(self, rows: Values) -> Floats:
        """Return the kernel's input for training ``rows``, preceded by any artificial samples."""
        if isinstance(self.kernel, PrecomputedKernel):
            return rows
        return self.embedding(np.vstack([-rows, rows]) if self.has_artificial_class else rows)

    def normalise_distances(self, distances: Floats, points: Floats) -> Floats:
        """Return the nearest-sample ``distances`` of embedded ``points``, relative to any local spacing."""
        return distances if self.density is None else distances / self.density.compute_spacings(points)

    def to_column_indices(self, members: Ints, sample_count: int) -> Ints:
        """Convert sample indices to indices into the result of ``embed_training_rows``."""
        return np.append(members, members + sample_count) if self.has_artificial_class else members


class SampleArrays:
    """The base of a dataclass whose fields are arrays with one entry per sample."""

    def __getitem__(self, selection: Values | slice) -> Self:
        return type(self)(*(array[selection] for array in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class LabelledSamples(SampleArrays):
    """Training rows with their labels, groups and pixel positions."""

    rows: Floats
    labels: Values
    groups: Ints
    positions: Ints  # (sample, 3): scene, row and column; -1 where unknown

    def __len__(self) -> int:
        return len(self.rows)

    def encode_labels(self) -> Ints:
        """Return each label's index among the sorted labels that occur."""
        return np.unique(self.labels, return_inverse=True)[1]

    def find_unique_indices(self) -> Ints:
        """Return the first index of each (row, label) pair. Duplicates make the kernel matrix singular."""
        pair_ids: Ints = find_first_occurrences(self.rows) * len(self) + self.encode_labels()
        return np.sort(np.unique(pair_ids, return_index=True)[1])


class Cell(NamedTuple):
    """One local model."""

    members: Ints  # sample indices, with the cell's own samples last
    own_count: int
    weights: Floats  # (member, class among the members)

    def has_members(self, members: Ints, own_count: int) -> bool:
        """Return whether the cell has the same own and outside samples, in any order."""
        return (own_count, len(members)) == (self.own_count, len(self.members)) and all(
            np.array_equal(np.sort(members[part]), np.sort(self.members[part]))
            for part in (np.s_[:-own_count], np.s_[-own_count:])
        )


@dataclass(frozen=True)
class Region:
    """Samples, their cells, and their leave-one-group-out results."""

    samples: LabelledSamples
    centres: Floats
    # (sample, 3): null-space distance, nearest-neighbour distance, index of a sample of the predicted class
    leave_out_results: Floats
    cell_sizes: Ints  # (cell, 4): member count, own sample count, and the shape of the weights
    cell_members: Ints  # concatenated, like the weights, so that a region is a fixed number of arrays
    cell_weights: Floats

    @classmethod
    def fit(
        cls,
        config: KernelConfig,
        samples: LabelledSamples,
        previous: Self | None = None,
        map_function: MapFunction = map,
    ) -> Self:
        """Fit unique ``samples``. If they start with those of ``previous``, reuse its unchanged cells."""
        points = config.embed_training_rows(samples.rows)
        coordinates = config.to_routing_space(points[-len(samples) :])
        previous_centres = None if previous is None else previous.centres
        centres, assignments = _partition_cells(config, coordinates, previous_centres)
        reference = ReferenceSet.from_points(config.kernel, points)
        codes = samples.encode_labels()
        results = np.empty((len(samples), 3))
        reusable_cells = {}  # by last member
        if previous is not None:
            results[: len(previous.samples)] = previous.leave_out_results
            reusable_cells = {int(cell.members[-1]): cell for cell in previous.cells}
        own_affinities = np.einsum("ij,ij->i", coordinates - centres[assignments] / 2, centres[assignments])

        def fit_cell(index: int) -> Cell:
            margins = own_affinities - compute_affinities(coordinates, centres[index : index + 1])[:, 0]
            members, own_count = _select_members(assignments == index, margins, config.model_size)
            if (cell := reusable_cells.get(int(members[-1]))) and cell.has_members(members, own_count):
                return cell
            columns = config.to_column_indices(members, len(samples))
            artificial_count = len(members) * config.has_artificial_class
            _, class_examples, classes = np.unique(codes[members], return_index=True, return_inverse=True)
            fit = fit_exact_model(
                reference.select(columns, artificial_count),
                points[columns],
                np.append(np.full(artificial_count, len(class_examples)), classes),
                np.append(np.full(artificial_count, NO_GROUP), samples.groups[members]),
                config.ridge,
                own_count,
                map_function if len(centres) == 1 else map,
            )
            own = members[-own_count:]
            distances = config.normalise_distances(fit.neighbour_distances, points[columns[-own_count:]])
            results[own] = np.column_stack([fit.distances, distances, members[class_examples[fit.classes]]])
            return Cell(members, own_count, fit.weights)

        cells = [fit_cell(0)] if len(centres) == 1 else list(map_function(fit_cell, range(len(centres))))
        sizes = np.array([(len(cell.members), cell.own_count, *cell.weights.shape) for cell in cells])
        members = np.concatenate([cell.members for cell in cells], dtype=np.int32)
        weights = np.concatenate([cell.weights for cell in cells], axis=None)
        return cls(samples, centres, results, sizes, members, weights)

    @property
    def cells(self) -> list[Cell]:
        member_counts, own_counts, heights, widths = self.cell_sizes.T
        members = np.split(self.cell_members, member_counts.cumsum()[:-1])
        weights = np.split(self.cell_weights, (heights * widths).cumsum()[:-1])
        return [
            Cell(members[index], int(own_count), weights[index].reshape(heights[index], -1))
            for index, own_count in enumerate(own_counts)
        ]

    @property
    def predicted_labels(self) -> Values:
        """Each sample's predicted label when its group is left out."""
        return self.samples.labels[self.leave_out_results[:, 2].astype(np.intp)]


def _partition_cells(config: KernelConfig, points: Floats, centres: Floats | None) -> tuple[Floats, Ints]:
    """Return cell centres and each point's cell. Existing ``centres`` stay unless their cells overflow."""
    if centres is None or len(points) <= config.model_size:
        centres = points.mean(axis=0, keepdims=True)
    assignments = find_nearest_centres(points, centres)
    cell_size = ceil(config.model_size / _MODEL_TO_CELL_RATIO)
    while len(points) > config.model_size:
        centres_by_cell = [
            fit_k_means(points[indices], ceil(len(indices) / cell_size), config.seed)
            if len(indices) > 2 * cell_size
            else centres[[cell]]
            for cell, indices in group_indices(assignments)
        ]
        centres = np.vstack(centres_by_cell)
        occupied, assignments = np.unique(find_nearest_centres(points, centres), return_inverse=True)
        centres = centres[occupied]
        if len(centres) <= len(centres_by_cell):
            break
    return centres, assignments


def _select_members(is_own: Bools, margins: Floats, model_size: int) -> tuple[Ints, int]:
    """Return a cell's members and own sample count. Outside samples come first, by decreasing margin."""
    own = np.flatnonzero(is_own)
    outside = np.flatnonzero(~is_own)
    capacity = max(0, model_size - len(own))
    if capacity < len(outside):
        outside = outside[np.argpartition(margins[outside], capacity)[:capacity]]
    return np.append(outside[np.argsort(-margins[outside], kind="stable")], own), len(own)
