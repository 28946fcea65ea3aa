"""The fitted state of KNFST. It is immutable, so a batch that is rejected leaves the model unchanged."""

import warnings
from dataclasses import dataclass, field
from math import ceil
from typing import Self

import numpy as np

from milmd_dask.errors import DataWarning, InputError
from milmd_dask.estimators.novelty.incremental_fit import (
    RegionJob,
    UpdatePlan,
    fit_regions,
    route_samples,
    split_full_leaves,
)
from milmd_dask.estimators.novelty.region_cache import LocalModels, RegionHandle
from milmd_dask.estimators.novelty.training_set import TrainingSet, WeightedSubset
from milmd_dask.numerics.bilateral import N_GUIDES
from milmd_dask.numerics.knfst.calibration import Calibration, CalibrationSamples, compute_sampling_fractions
from milmd_dask.numerics.knfst.context_filter import ContextFilter
from milmd_dask.numerics.knfst.null_space import compute_target_points, make_indicators
from milmd_dask.numerics.knfst.region import KernelConfig, LabelledSamples, Region
from milmd_dask.numerics.knfst.routing import Router, group_indices
from milmd_dask.types import Floats, Ints, Values

_MAX_CLASSES = 2000
_FLOAT32_MIN_DISTANCE = 1e-4  # about 1,000 times the rounding error of float32
_FLOAT32_MIN_RIDGE = 1e-3


@dataclass(frozen=True)
class ClassStatistics:
    """The sample count and the score bias of each known class."""

    classes: Values
    counts: Ints
    optimism: Floats  # the downward bias of log scores from learning the metric, summed over the samples

    @property
    def mean_optimism(self) -> Floats:
        return self.optimism / self.counts

    def compute_weights(self, labels: Values) -> Floats:
        """Return how many training samples each member of a subset with these ``labels`` represents."""
        codes = np.searchsorted(self.classes, labels)
        return self.counts[codes] / np.bincount(codes)[codes]

    def add_samples(self, batch_classes: Values, batch_codes: Ints) -> Self:
        """Count the indices ``batch_codes`` into ``batch_classes``, which add no optimism."""
        if (self.classes.dtype.kind == "U") != (batch_classes.dtype.kind == "U"):
            raise InputError(
                "y must be of the same kind as the model's classes, all names or all numbers; "
                f"got {batch_classes.dtype} for classes of {self.classes.dtype}."
            )
        classes, codes = np.unique(np.append(self.classes, batch_classes), return_inverse=True)
        batch_counts = np.bincount(batch_codes, minlength=len(batch_classes))
        counts = np.bincount(codes, np.append(self.counts, batch_counts)).astype(np.int64)
        optimism = np.bincount(codes[: len(self.classes)], self.optimism, len(classes)).astype(np.float64)
        return type(self)(classes[counts > 0], counts[counts > 0], optimism[counts > 0])


@dataclass(frozen=True, kw_only=True)
class UncalibratedState:
    """A state without thresholds, to which samples can be added."""

    config: KernelConfig
    class_statistics: ClassStatistics
    guide_axes: Floats  # (embedded feature, guide), for the context filter
    router: Router
    regions: dict[int, RegionHandle] = field(default_factory=dict)  # by leaf
    calibration_samples: CalibrationSamples | None = None
    extent: float = 0.0  # gamma times the largest squared norm of an embedded sample

    @classmethod
    def create_empty(
        cls,
        config: KernelConfig,
        classes: Values,
        optimism: Floats | float = 0.0,
        guide_axes: Floats | None = None,
    ) -> Self:
        statistics = ClassStatistics(
            classes, np.zeros(len(classes), np.int64), np.zeros(len(classes)) + optimism
        )
        width = config.embedding.width
        if guide_axes is None:
            guide_axes = np.zeros((width, N_GUIDES))
        router = Router.create_root(width)
        return cls(config=config, class_statistics=statistics, guide_axes=guide_axes, router=router)

    def add_samples(
        self,
        training: TrainingSet,
        bands: Ints,
        subset: WeightedSubset,
        directory: str | None,
        refit_all: bool = False,
    ) -> FittedState:
        """Return the state with ``training`` added. It refits only affected cells, unless ``refit_all``."""
        config = self.config
        router = split_full_leaves(config, self.router, self.regions, subset)
        leaves, row_ranges = route_samples(config, router, training, bands, directory)
        if invalid_count := int((leaves < 0).sum()):
            message = f"Left out {invalid_count:,} samples that hold NaN, infinity or fill."
            warnings.warn(message, DataWarning, stacklevel=4)
        statistics = self.class_statistics.add_samples(training.classes, training.metadata.codes[leaves >= 0])
        check_class_count(len(statistics.classes), config.has_artificial_class)

        indices_by_leaf = {leaf - 1: indices for leaf, indices in group_indices(leaves + 1) if leaf}
        ancestors = router.find_ancestors(self.regions)
        stale_leaves = {leaf for leaf, ancestor in ancestors.items() if refit_all or leaf != ancestor}
        jobs = []
        for leaf in sorted({*indices_by_leaf, *stale_leaves}):
            indices = indices_by_leaf.pop(leaf, np.empty(0, np.intp))
            rows = row_ranges.get(leaf) or training.read_rows(indices).take(bands, axis=1)
            previous = self.regions.get(ancestors.get(leaf, leaf))
            jobs.append(RegionJob(leaf, previous, leaf in stale_leaves, rows, training.metadata[indices]))
        fractions = compute_sampling_fractions(statistics.counts)
        if router.is_single_leaf:  # a single region is small, and is stored among the model's own arrays
            directory = None
        plan = UpdatePlan(
            config, router, training.classes, statistics.classes, fractions, self.guide_axes, directory
        )
        fitted = fit_regions(plan, jobs)

        unchanged = {
            leaf: self.regions[leaf] for leaf in self.regions if leaf in ancestors and leaf not in fitted
        }
        parts = [result.calibration_samples for result in fitted.values()]
        if (existing := self.calibration_samples) is not None:
            is_drawn = existing.random_keys < fractions[np.searchsorted(statistics.classes, existing.labels)]
            parts.append(existing[is_drawn & np.isin(existing.leaves, list(unchanged))])
        regions = unchanged | {leaf: result.handle for leaf, result in fitted.items()}
        samples = CalibrationSamples.concatenate(parts)
        weights = statistics.compute_weights(samples.labels)
        calibration, log_scores = Calibration.from_samples(
            samples, statistics.classes, weights, statistics.mean_optimism
        )
        points = config.embedding(subset.samples.rows)
        return FittedState(
            config=config,
            class_statistics=statistics,
            guide_axes=self.guide_axes,
            router=router.prune(list(regions)),
            regions=regions,
            calibration_samples=samples,
            extent=max(self.extent, config.kernel.gamma * float(np.einsum("ij,ij->i", points, points).max())),
            calibration=calibration,
            context=ContextFilter.from_samples(samples, log_scores, weights, calibration, self.guide_axes),
        )


@dataclass(frozen=True, kw_only=True)
class FittedState(UncalibratedState):
    """A calibrated state, which can score samples."""

    calibration_samples: CalibrationSamples
    calibration: Calibration
    context: ContextFilter | None

    @property
    def classes(self) -> Values:
        return self.class_statistics.classes

    @property
    def held_out_accuracy(self) -> float | None:
        """The leave-one-group-out classification accuracy, or None for a one-class model."""
        samples = self.calibration_samples
        if len(self.classes) < 2 or not len(samples.labels):
            return None
        weights = self.class_statistics.compute_weights(samples.labels)
        return float(np.average(samples.labels == samples.predicted_labels, weights=weights))

    @property
    def sample_count(self) -> int:
        return sum(map(len, self.regions.values()))

    @property
    def is_exact(self) -> bool:
        """Whether one exact model holds all the samples."""
        return len(self.regions) == 1 and len(self._load_first_region().centres) == 1

    @property
    def is_float32_safe(self) -> bool:
        """Whether the RBF kernel's float32 rounding error is far below the distances between samples.

        A squared distance is computed as ``|x|^2 + |z|^2 - 2 x.z``, so its error is proportional to
        ``extent`` however close the samples are. The weights amplify that error by up to ``1 / ridge``.
        """
        min_distance = _FLOAT32_MIN_DISTANCE * max(1, self.extent)
        is_resolved = self.calibration.median_neighbour_distance >= min_distance
        return is_resolved and self.config.ridge >= _FLOAT32_MIN_RIDGE

    def compute_threshold(self, rate: float) -> float:
        return self.calibration.compute_threshold(rate)

    def get_models(self, cache_bytes: int) -> LocalModels:
        return LocalModels(self.config, self.router, self.regions, self.classes, cache_bytes)

    def load_samples(self, max_count: int | None = None) -> LabelledSamples:
        """Return the unique training samples: all of them, or about ``max_count`` from all regions."""
        step = ceil(self.sample_count / (max_count or self.sample_count))
        return LabelledSamples.concatenate(
            [handle.load().samples[::step] for handle in self.regions.values()]
        )

    def compute_basis(self) -> Floats:
        """Return the published target points as (class, dimension). Local models share a regular simplex."""
        class_count = len(self.classes) + self.config.has_artificial_class
        if not self.is_exact:
            return compute_target_points(np.eye(class_count))
        region = self._load_first_region()
        codes = np.searchsorted(self.classes, region.samples.labels)
        codes = np.append(np.ones(len(codes) * self.config.has_artificial_class, np.intp), codes)
        return compute_target_points(make_indicators(codes, class_count).T @ region.cells[0].weights)

    def compute_projection(self) -> Floats:
        """Return an exact model's projection as (sample, dimension), with any artificial samples last."""
        weights = self._load_first_region().cells[0].weights
        return np.roll(weights, len(weights) - self.sample_count, axis=0) @ self.compute_basis()

    def _load_first_region(self) -> Region:
        return next(iter(self.regions.values())).load()


def check_class_count(count: int, has_artificial_class: bool) -> None:
    """Reject more than _MAX_CLASSES classes, or more than one with an artificial class."""
    if count > _MAX_CLASSES:
        raise InputError(f"y has {count:,} distinct values; the limit is {_MAX_CLASSES:,} classes.")
    if has_artificial_class and count > 1:
        raise InputError(f"artificial_class=True requires one class; y has {count}.")
