"""The reader of KNFST stores of format 1, which average the distances of exact models of random shards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any, Self

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.estimators.novelty.training_set import SampleMetadata, TrainingSet
from milmd_dask.numerics.knfst.calibration import LOG_ODDS, Calibration
from milmd_dask.numerics.knfst.exact import ReferenceSet
from milmd_dask.numerics.knfst.metric import Embedding, Metric
from milmd_dask.numerics.knfst.region import KernelConfig, LabelledSamples
from milmd_dask.numerics.knfst.routing import group_indices
from milmd_dask.numerics.knfst.scores import Measurements, OutputSpec
from milmd_dask.types import Floats, Ints, Values

_SHARD_KEYS = ("classes_", "samples_", "sample_classes_", "sample_shards_", "projection_", "shard_targets_")
_OTHER_KEYS = ("centre_", "metric_", "sample_counts_", "score_offset_", "threshold_")


@dataclass(frozen=True)
class ShardedState:
    """The counterpart of ``FittedState`` for format 1. It has one threshold."""

    stored_values: dict[str, Any]
    config: KernelConfig
    calibration: Calibration  # only the score offset: the allowances are 0, and the thresholds are NaN
    classes: Values
    samples: Floats
    sample_classes: Ints
    sample_shards: Ints
    projection: Floats  # (sample, dimension), with any artificial samples last
    targets: Floats  # (shard, class, dimension); a shard may lack a rare class
    context: None = None

    @staticmethod
    def is_stored_in(values: Mapping[str, Any]) -> bool:
        return "shard_targets_" in values

    @classmethod
    def from_stored_values(
        cls, values: Mapping[str, Any], make_config: Callable[[Embedding, int], KernelConfig]
    ) -> Self:
        stored = {key: values[key] for key in _SHARD_KEYS + _OTHER_KEYS}
        stored["threshold_rate_"] = values.get("threshold_rate_", values["false_alarm_rate"])
        centre = stored["centre_"]
        matrix = stored["metric_"]
        metric = None if matrix is None else Metric(centre, matrix[:, 0], matrix[:, 1:])
        config = make_config(Embedding(np.arange(len(centre)), centre, metric), len(stored["samples_"]))
        calibration = Calibration(
            stored["score_offset_"], np.zeros(len(stored["classes_"])), LOG_ODDS * np.nan
        )
        return cls(stored, config, calibration, *(stored[key] for key in _SHARD_KEYS))

    @property
    def sample_count(self) -> int:
        return len(self.samples)

    @property
    def is_exact(self) -> bool:
        return len(self.targets) == 1

    def get_training_set(self) -> TrainingSet:
        return TrainingSet(self.samples, self.classes, SampleMetadata(self.sample_classes, None, None))

    def compute_threshold(self, rate: float) -> float:
        if rate != (stored_rate := self.stored_values["threshold_rate_"]):
            raise InputError(
                f"This model was stored by version 0.1, with a threshold only for false_alarm_rate="
                f"{stored_rate}; got {rate}. Fit it again to use other rates."
            )
        return float(self.stored_values["threshold_"])

    def get_models(self, cache_bytes: int) -> Self:
        return self

    def load_samples(self, max_count: int | None = None) -> LabelledSamples:
        step = ceil(self.sample_count / (max_count or self.sample_count))
        return self.get_training_set().metadata.to_samples(self.samples, self.classes)[::step]

    def compute_basis(self) -> Floats:
        if not self.is_exact:
            raise InputError(
                f"This model has {len(self.targets)} shards, each with its own null space. "
                "Fit it again to get a common one."
            )
        return np.asarray(self.targets[0])

    def compute_projection(self) -> Floats:
        return self.projection

    def __call__(self, embedded: Floats, spec: OutputSpec) -> Measurements:
        from scipy.spatial.distance import cdist

        class_count = self.targets.shape[1]
        class_distances = np.zeros((class_count, len(embedded)))
        shard_counts = np.zeros((class_count, 1))
        distances = np.zeros(len(embedded))
        neighbour_distances = np.full(len(embedded), np.inf)
        for shard, members in group_indices(self.sample_shards):
            shard_classes = np.unique(self.sample_classes[members])
            points, member_distances = self._project(embedded, members)
            target_distances = cdist(self.targets[shard, shard_classes], points)
            class_distances[shard_classes] += target_distances
            shard_counts[shard_classes] += 1
            distances += target_distances.min(axis=0) / len(self.targets)
            neighbour_distances = np.minimum(neighbour_distances, member_distances)
        class_distances /= shard_counts
        values = -class_distances[: spec.value_count].T
        return Measurements(embedded, distances, neighbour_distances, class_distances.argmin(axis=0), values)

    def project_single_shard(self, measurements: Measurements) -> Floats:
        """Return null-space coordinates, for an ensemble of one shard."""
        return self._project(measurements.embedded, np.arange(len(self.samples)))[0]

    def _project(self, embedded: Floats, members: Ints) -> tuple[Floats, Floats]:
        """Return coordinates in the null space of the shard of ``members``, and nearest-member distances."""
        points = self.config.embed_training_rows(self.samples[members])
        dtype = embedded.dtype.name
        reference = ReferenceSet.from_points(self.config.kernel, points, len(points) - len(members), dtype)
        if self.config.has_artificial_class:
            members = np.append(members + len(self.samples), members)
        return reference.project(embedded, self.projection[members].astype(dtype))
