"""A model's regions, in memory or in its store, and the measurement of samples by them."""

import posixpath
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from milmd_dask.io.files.urls import attach_secrets
from milmd_dask.io.store import schema
from milmd_dask.io.store.serialization import deserialize_fields, serialize_fields
from milmd_dask.numerics.knfst.region import KernelConfig, Region
from milmd_dask.numerics.knfst.routing import Router, group_indices
from milmd_dask.numerics.knfst.scores import Measurements, OutputSpec, RegionScorer
from milmd_dask.parallel.task_names import compute_digest
from milmd_dask.types import Floats, Values

type ScorerCache = dict[tuple[Any, ...], RegionScorer]

_cache_lock = threading.Lock()
_cache_by_directory: dict[str, ScorerCache] = {}  # holds only the directory that was read last


@dataclass(frozen=True)
class InMemoryRegion:
    """A region in memory. Its cached scorers are not pickled."""

    region: Region
    _scorers: ScorerCache = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.region.samples)

    @property
    def name(self) -> str:
        return compute_digest(serialize_fields(self.region, schema.REGION))

    def load(self) -> Region:
        return self.region

    def get_scorer(self, models: LocalModels, dtype: str) -> RegionScorer:
        if (key := (dtype, models.classes.tobytes())) not in self._scorers:
            self._scorers[key] = RegionScorer.from_region(self.region, models.config, models.classes, dtype)
        return self._scorers[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.region,)


@dataclass(frozen=True)
class StoredRegion:
    """A region in a store."""

    location: str
    sample_count: int

    @classmethod
    def from_name(cls, store: str, name: str, sample_count: int) -> Self:
        return cls(attach_secrets(f"{store}/{schema.REGIONS_DIRECTORY}/{name}"), sample_count)

    def __len__(self) -> int:
        return self.sample_count

    @property
    def name(self) -> str:
        return posixpath.basename(self.location)

    def load(self) -> Region:
        from milmd_dask.io.store.arrays import read_part

        return deserialize_fields(Region, schema.REGION, read_part(self.location))

    def write(self, region: Region) -> None:
        from milmd_dask.io.store.arrays import write_part

        write_part(self.location, serialize_fields(region, schema.REGION))

    def get_scorer(self, models: LocalModels, dtype: str) -> RegionScorer:
        """Return the scorer. A full cache evicts nothing: batches scan regions cyclically, defeating LRU."""
        directory = posixpath.dirname(self.location)
        key = (self.name, dtype, models.classes.tobytes())
        with _cache_lock:
            cache = _cache_by_directory.get(directory)
            if cache is None or any(other[1:] != key[1:] for other in cache):
                _cache_by_directory.clear()
                cache = _cache_by_directory[directory] = {}
        if (scorer := cache.get(key)) is None:
            scorer = RegionScorer.from_region(self.load(), models.config, models.classes, dtype)
            with _cache_lock:
                if scorer.nbytes + sum(other.nbytes for other in cache.values()) <= models.cache_bytes:
                    cache[key] = scorer
        return scorer


type RegionHandle = InMemoryRegion | StoredRegion


@dataclass(frozen=True)
class LocalModels:
    """Measures each embedded sample by the exact model of its cell."""

    config: KernelConfig
    router: Router
    regions: Mapping[int, RegionHandle]  # by leaf
    classes: Values
    cache_bytes: int  # of the stored regions' scorers, in each process

    def __call__(self, embedded: Floats, spec: OutputSpec) -> Measurements:
        count = len(embedded)
        values = np.zeros((count, spec.value_count), embedded.dtype)
        out = Measurements(embedded, np.empty(count), np.empty(count), np.empty(count, np.int32), values)
        points = self.config.to_routing_space(embedded)
        for leaf, indices in group_indices(self.router(points)):
            scorer = self.regions[leaf].get_scorer(self, embedded.dtype.name)
            scorer.measure(
                indices, points if len(indices) == count else points[indices], out, spec.apply_gains
            )
        distances = self.config.normalise_distances(out.neighbour_distances, embedded)
        return replace(out, neighbour_distances=distances)
