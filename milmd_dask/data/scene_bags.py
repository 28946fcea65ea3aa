"""Bags extracted from scenes, whose no-data pixels can be found in the same pass that writes them.

A band that is not finite in any selected pixel of a scene is a bad band, and invalidates no pixel.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import add
from typing import Any, NamedTuple

import numpy as np

from milmd_dask.data.bags import Bags, warn_excluded_pixels
from milmd_dask.data.rows import PackedRows, drop_row_ranges, mask_bands, renumber_codes
from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.store.schema import BAG_ARRAYS
from milmd_dask.parallel.blocks import Array, Window, reduce_blocks
from milmd_dask.types import Bools, Ints, PathLike, Values

_DEFERRED_FIELDS = ("X", "codes", "positions", *BAG_ARRAYS, "good_bands")


@dataclass(frozen=True)
class NoDataSummary:
    """The rows and bands that have no data."""

    ranges: Ints  # (range, 2) start and stop of each run of rows that are not finite in a good band
    counts: Ints  # (code,) the number of such rows
    good_bands: Bools
    partial_bands: Bools  # good in some scenes only


class _RowRuns(NamedTuple):
    ranges: Ints  # (range, 2) start and stop
    code_counts: Ints  # (2, code) each code that occurs, and its row count


class _SegmentSummary(NamedTuple):
    """Consecutive rows of one scene in one block."""

    scene: int
    band_bits: Values  # a bit per band, set if it is finite in any row
    all_rows: _RowRuns
    incomplete_rows: _RowRuns  # not finite in one of those bands


def pack_finite_mask(_: None, rows: Values) -> Values:
    """Return ``isfinite(rows)``, packed into bits along the band axis."""
    return np.packbits(np.isfinite(rows), axis=1)


@dataclass(frozen=True)
class UnfilteredPixels:
    """The selected pixels of one or more scenes, ordered by scene, including those with no data."""

    X: Array  # (pixel, band)
    codes: Array  # (pixel,)
    positions: Array  # (pixel, 3) scene, row and column
    sizes: Ints  # (code,)
    declared_good_bands: Bools
    finite: Array | None  # pack_finite_mask of X; None if the cubes cannot contain no-data
    packed: PackedRows | None

    def find_nodata(self) -> NoDataSummary:
        """Find the no-data pixels in one pass, if there can be any, and warn of their number."""
        if self.finite is None:
            good = self.declared_good_bands
            return NoDataSummary(np.empty((0, 2), int), np.zeros_like(self.sizes), good, np.zeros_like(good))
        segments = reduce_blocks(
            _summarize_block, add, self.finite, self.codes, self.positions[:, 0], label="Counting pixels"
        )
        nodata = _combine_segments(segments, len(self.sizes), self.X.shape[1])
        if (count := int(nodata.counts.sum())) == self.sizes.sum():
            raise InputError(f"All {count:,} labelled pixels are no-data.")
        if not nodata.good_bands.any():
            raise InputError("No band has data in every scene.")
        warn_excluded_pixels(count)
        return nodata

    def drop_nodata(self, nodata: NoDataSummary) -> UnfilteredPixels:
        """Return a copy without the no-data pixels, and with NaN in each band that is bad in any scene."""
        X, codes, positions = (
            drop_row_ranges(nodata.ranges, rows) for rows in (self.X, self.codes, self.positions)
        )
        if (packed := self.packed) is not None:
            scale = np.where(nodata.good_bands, packed.scale, np.nan)
            packed = PackedRows(drop_row_ranges(nodata.ranges, packed.stored), scale, packed.offset)
        X = mask_bands(X, nodata.partial_bands)
        sizes = self.sizes - nodata.counts
        return UnfilteredPixels(X, codes, positions, sizes, nodata.good_bands, None, packed)


def _summarize_block(window: Window, bits: Values, codes: Ints, scenes: Ints) -> list[_SegmentSummary]:
    def find_runs(rows: slice, mask: Bools) -> _RowRuns:
        bounds = np.flatnonzero(np.diff(mask, prepend=False, append=False)) + window[0].start + rows.start
        return _RowRuns(bounds.reshape(-1, 2), np.array(np.unique(codes[rows][mask], return_counts=True)))

    segments = []
    for start, stop in pairwise(np.flatnonzero(np.diff(scenes, prepend=-1, append=-1))):
        rows = slice(start, stop)
        band_bits = np.bitwise_or.reduce(bits[rows])
        all_rows = find_runs(rows, np.ones(stop - start, bool))
        incomplete_rows = find_runs(rows, (bits[rows] != band_bits).any(axis=1))
        segments.append(_SegmentSummary(int(scenes[start]), band_bits, all_rows, incomplete_rows))
    return segments


def _combine_segments(segments: list[_SegmentSummary], code_count: int, band_count: int) -> NoDataSummary:
    scene_bits: dict[int, Values] = {}
    for segment in segments:
        scene_bits[segment.scene] = segment.band_bits | scene_bits.get(segment.scene, 0)
    # If a segment lacks a band that another segment of its scene has, all its rows are no-data.
    missing = [
        segment.incomplete_rows
        if segment.band_bits.any() and (segment.band_bits == scene_bits[segment.scene]).all()
        else segment.all_rows
        for segment in segments
    ]
    ranges = np.concatenate([runs.ranges for runs in missing])
    codes, row_counts = np.concatenate([runs.code_counts for runs in missing], axis=1)
    counts = np.bincount(codes, row_counts, code_count).astype(np.int64)
    has_band = np.unpackbits([*scene_bits.values()], axis=1, count=band_count).astype(bool)
    good_bands = np.asarray(has_band[has_band.any(axis=1)].all(axis=0))
    return NoDataSummary(ranges, counts, good_bands, has_band.any(axis=0) & ~good_bands)


class SceneBags(Bags):
    """The result of ``make_bags``. No-data pixels are removed on the first access to a deferred field."""

    _unfiltered: UnfilteredPixels
    _candidates: tuple[dict[str, Values], bool]  # the bag_arrays and require_both of from_pixels
    _filtered: tuple[Array, PackedRows | None]  # X after the removal of no-data, and its packed form

    @classmethod
    def from_pixels(
        cls, pixels: UnfilteredPixels, bag_arrays: dict[str, Values], require_both: bool, **attributes: Any
    ) -> SceneBags:
        """Create bags with ``bag_arrays`` indexed by code. ``require_both`` requires both labels."""
        if require_both:
            _check_both_labels(bag_arrays["labels"])
        bags = cls.__new__(cls)
        vars(bags).update(attributes, _unfiltered=pixels, _candidates=(bag_arrays, require_both))
        return bags

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFERRED_FIELDS or "_unfiltered" not in vars(self):
            raise AttributeError(f"'Bags' object has no attribute {name!r}")
        self.remove_nodata()
        return vars(self)[name]

    def remove_nodata(self) -> None:
        """Find and remove the no-data pixels, which sets the deferred fields."""
        self._set_deferred_fields(self._unfiltered.find_nodata())

    def _set_deferred_fields(self, nodata: NoDataSummary) -> None:
        rows = self._unfiltered.drop_nodata(nodata)
        bag_arrays, require_both = self._candidates
        kept = rows.sizes > 0
        if len(empty := bag_arrays["names"][~kept]):
            message = f"Left out bags that contain only no-data ({len(empty):,}): {format_names(empty)}."
            warnings.warn(message, DataWarning, stacklevel=4)
        if require_both:
            _check_both_labels(bag_arrays["labels"][kept])
        fields = {
            "X": rows.X,
            "codes": renumber_codes(rows.codes, kept),
            "positions": rows.positions,
            **{name: array[kept] for name, array in bag_arrays.items()},
            "sizes": rows.sizes[kept],
            "good_bands": nodata.good_bands,
        }
        vars(self).update(fields | vars(self))  # a field that the user has assigned keeps its value
        self._filtered = rows.X, rows.packed
        del self._unfiltered, self._candidates

    def save(self, path: PathLike, *, overwrite: bool = False, inputs: Sequence[PathLike] = ()) -> None:
        """Write like ``Bags.save``, and find any no-data pixels in the same pass."""
        from milmd_dask.data.bag_store import write_bags

        if vars(self).keys() & _DEFERRED_FIELDS:
            fields = self._get_fields()
            X, packed = self._filtered
            return write_bags(fields, path, overwrite, inputs, packed if self.X is X else None)
        pixels = self._unfiltered

        def finalize(read: Callable[[str], Array]) -> dict[str, Any]:
            stored = replace(pixels, finite=read("finite"), codes=read("codes"), positions=read("positions"))
            nodata = stored.find_nodata()
            self._set_deferred_fields(nodata)
            arrays = {name: getattr(self, name) for name in (*BAG_ARRAYS, "good_bands")}
            return arrays | {"gaps": nodata.ranges, "kept": pixels.sizes > nodata.counts}

        rows = {name: getattr(pixels, name) for name in ("X", "codes", "positions", "finite")}
        return write_bags(vars(self) | rows, path, overwrite, inputs, pixels.packed, finalize)


def _check_both_labels(labels: Ints) -> None:
    if not labels.any():
        raise InputError("There is no positive bag: the labels mark no target on a pixel that has data.")
    if labels.all():
        raise InputError(
            "There is no negative bag: every known pixel is in or near a positive one. "
            "Select the target classes with positive, or use a smaller tile, radius or guard."
        )
