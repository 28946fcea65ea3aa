"""Per-object statistics of one map. One reduction merges pixels within a block, and objects across blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, Self

import dask.array as da
import numpy as np
from scipy import sparse

from milmd_dask.data.inputs import Pixels
from milmd_dask.io.maps.schema import NODATA_CODE
from milmd_dask.numerics.connected_components import label_pixels, merge_components
from milmd_dask.parallel.blocks import Array, Window, reduce_blocks
from milmd_dask.types import Floats, Ints, Values

_CUBE_KEY = ""  # cannot collide with a layer name


@dataclass(frozen=True)
class ObjectStatistics:
    """Mergeable statistics of sets of pixels."""

    sums: dict[str, Floats]  # each (object,) or (object, value)
    peak: dict[str, Values]  # each (object,): values of the top-scoring member, such as its row and column
    histograms: dict[str, Ints]  # for each integer layer, (3, entry): object, code and pixel count
    runs: Ints  # the pixels, run-length encoded

    def __len__(self) -> int:
        return len(self.peak["score"])

    @classmethod
    def concat(cls, items: Sequence[Self]) -> Self:
        """Concatenate statistics, keeping only the sums and histograms that all of them have."""
        first = items[0]
        sum_names = [name for name in first.sums if all(name in item.sums for item in items)]
        layer_names = [name for name in first.histograms if all(name in item.histograms for item in items)]
        offsets = np.cumsum([0, *map(len, items[:-1])])

        def concat_entries(tables: list[Ints]) -> Ints:
            entries = np.hstack(tables)
            entries[0] += np.repeat(offsets, [table.shape[1] for table in tables])
            return entries

        return cls(
            {name: np.concatenate([item.sums[name] for item in items]) for name in sum_names},
            {name: np.concatenate([item.peak[name] for item in items]) for name in first.peak},
            {name: concat_entries([item.histograms[name] for item in items]) for name in layer_names},
            concat_entries([item.runs for item in items]),
        )

    @classmethod
    def merge_adjacent(cls, items: Sequence[Self]) -> Self:
        """Merge the objects that touch or overlap across blocks, or across the scenes of one lattice."""
        if len(items) == 1:
            return items[0]
        statistics = cls.concat(items)
        _, groups, runs = merge_components(statistics.peak["code"], statistics.runs)
        return replace(statistics.merge_groups(groups), runs=runs)

    def sort_by_score(self, indices: Ints) -> Ints:
        """Return ``indices`` by descending score, with ties by scene and then in row-major order."""
        keys = [self.peak[name][indices] for name in ("column", "row", "scene")]
        return indices[np.lexsort([*keys, -self.peak["score"][indices]])]

    def merge_groups(self, groups: Ints) -> Self:
        """Merge the objects of each group into one. ``groups`` numbers them from 0; -1 drops an object."""
        members = np.flatnonzero(groups >= 0)
        shape = (groups.max(initial=-1) + 1, len(self))
        membership = sparse.csr_array((np.ones(len(members)), (groups[members], members)), shape)
        scores = self.peak["score"][members]
        max_scores = np.full(shape[0], -np.inf, scores.dtype)
        np.maximum.at(max_scores, groups[members], scores)
        order = self.sort_by_score(members[scores == max_scores[groups[members]]])
        top_members = order[np.unique(groups[order], return_index=True)[1]]

        def renumber_entries(entries: Ints) -> Ints:
            renumbered = np.vstack([groups[entries[0]], entries[1:]])
            return renumbered[:, renumbered[0] >= 0]

        return type(self)(
            {name: membership @ values for name, values in self.sums.items()},
            {name: values[top_members] for name, values in self.peak.items()},
            {name: _sum_duplicates(*renumber_entries(entries)) for name, entries in self.histograms.items()},
            renumber_entries(self.runs),
        )

    def compute_modes(self, layer: str) -> Ints:
        """Return each object's most frequent code in an integer layer. Ties go to the lowest code."""
        objects, codes, counts = self.histograms[layer]
        order = np.lexsort([codes, -counts, codes < 0, objects])
        return np.asarray(codes[order[np.unique(objects[order], return_index=True)[1]]])


def _sum_duplicates(objects: Ints, codes: Ints, counts: Ints) -> Ints:
    """Return histogram entries in which each pair of object and code occurs once."""
    order = np.lexsort([codes, objects])
    pairs = np.array([objects, codes], np.int64)[:, order]
    starts = np.flatnonzero(np.diff(pairs, prepend=-2).any(axis=0))
    return np.vstack([pairs[:, starts], np.add.reduceat(counts[order], starts)])


@dataclass(frozen=True)
class ObjectRule:
    """The criteria by which pixels form an object."""

    threshold: float
    min_pixels: int = 1
    by: str | None = None  # an integer layer; pixels with different codes in it are never merged
    excluded_code: int = NODATA_CODE  # of ``by``; like no-data, it is in no object


def compute_object_statistics(
    layers: dict[str, Array], cube: Pixels | None, rule: ObjectRule
) -> ObjectStatistics:
    """Return the objects in layers of shape (y, x), reading each block once.

    Objects below ``min_pixels`` are kept if they touch the map's edge, since another scene may extend them.
    """
    # The reduction uses the chunks of its first array, and the cube is the most expensive to rechunk.
    arrays = layers if cube is None else {_CUBE_KEY: cube.data, **layers}
    if lazy_arrays := [array for array in arrays.values() if isinstance(array, da.Array)]:
        chunks = (*lazy_arrays[0].chunks[:2], -1)
        arrays = {name: _rechunk(array, chunks[: array.ndim]) for name, array in arrays.items()}
    find_in_block = partial(_find_block_objects, rule, cube and cube.good_bands, list(arrays))
    blocks = reduce_blocks(find_in_block, add, *arrays.values(), label="Finding objects")
    window = tuple(slice(0, length) for length in layers["score"].shape)
    return _drop_small_interior_objects(ObjectStatistics.merge_adjacent(blocks), rule.min_pixels, window)


def _rechunk(array: Array, chunks: tuple[Any, ...]) -> da.Array:
    if isinstance(array, da.Array):
        return array.rechunk(chunks, method="tasks")  # type: ignore[no-any-return]
    return da.from_array(array, chunks, name=False)  # type: ignore[no-any-return]


def _find_block_objects(
    rule: ObjectRule, good_bands: Any, names: list[str], window: Window, *blocks: Values
) -> list[ObjectStatistics]:
    layers = dict(zip(names, blocks, strict=True))
    is_detected = layers["score"] > rule.threshold
    if rule.by:
        is_detected &= (layers[rule.by] != NODATA_CODE) & (layers[rule.by] != rule.excluded_code)
    indices = np.nonzero(is_detected)
    rows = indices[0] + window[0].start
    columns = indices[1] + window[1].start
    pixel_values = {name: block[indices] for name, block in layers.items()}
    codes = pixel_values[rule.by].astype(np.int64) if rule.by else np.zeros(len(rows), np.int64)
    _, components, runs = label_pixels(codes, rows, columns)
    peak = {"score": pixel_values["score"], "scene": 0 * rows, "row": rows, "column": columns, "code": codes}
    sums: dict[str, Values] = {"pixels": np.ones(len(rows)), "centre": np.column_stack([columns, rows]) + 0.5}
    histograms: dict[str, Ints] = {}
    for name, values in pixel_values.items():
        if name == _CUBE_KEY:
            sums["spectrum"] = np.where(good_bands, values, np.float32(np.nan))
            sums["normalised spectrum"] = _normalize_brightness(sums["spectrum"])
        elif values.dtype.kind == "f":
            is_valid = ~np.isnan(values)
            sums[f"layer {name}"] = np.column_stack([np.where(is_valid, values, 0), is_valid])
        else:
            histograms[name] = np.array([np.arange(len(rows)), values, np.ones(len(rows))], np.int64)
    statistics = replace(
        ObjectStatistics(sums, peak, histograms, runs[:, :0]).merge_groups(components), runs=runs
    )
    return [_drop_small_interior_objects(statistics, rule.min_pixels, window)]


def _normalize_brightness(spectra: Floats) -> Floats:
    """Scale spectra to unit RMS. Otherwise a few bright shore pixels would dominate a dark lake's mean."""
    is_finite = np.isfinite(spectra)
    energy = np.square(spectra, dtype=float).sum(axis=1, where=is_finite, keepdims=True)
    brightness = np.sqrt(energy / np.maximum(1, is_finite.sum(axis=1, keepdims=True)))
    return np.asarray(spectra / np.where(brightness > 0, brightness, 1))


def _drop_small_interior_objects(
    statistics: ObjectStatistics, min_pixels: int, window: Window
) -> ObjectStatistics:
    """Drop the objects below ``min_pixels`` that do not touch the edge of ``window``."""
    objects, rows, starts, stops = statistics.runs
    is_at_edge = (rows == window[0].start) | (rows == window[0].stop - 1)
    is_at_edge |= (starts == window[1].start) | (stops == window[1].stop)
    is_kept = statistics.sums["pixels"] >= min_pixels
    is_kept[objects[is_at_edge]] = True
    return (
        statistics
        if is_kept.all()
        else statistics.merge_groups(np.where(is_kept, np.cumsum(is_kept) - 1, -1))
    )
