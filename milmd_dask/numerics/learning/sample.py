"""The bounded pixel sample that a model is trained on, and the block function that draws it."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from milmd_dask.numerics.bag_reductions import TopRowsPerBag, find_run_starts, rank_within_groups
from milmd_dask.numerics.detection.background import Whitening
from milmd_dask.numerics.rows import find_valid_rows
from milmd_dask.numerics.sampling import BLOCK_SIDE, hash_to_uniform, select_evenly_spaced
from milmd_dask.types import Bools, Ints, Values

_TILE_SIDE = 5  # pixels
_MAX_PIXELS = 40_000  # this and the next: per class
_MAX_VALUES = 2**23
_MIN_QUOTA = 256  # whole bags are dropped rather than subsampled to fewer pixels than this
_MAX_UNSPLIT_FRACTION = 0.1  # of the requested negatives; a larger bag is sampled by pixel or by block


@dataclass(frozen=True)
class PixelSample:
    """Pixels sorted by bag, with the positive bags first."""

    rows: Values  # (pixel, band in use)
    bag_codes: Ints
    positions: Ints  # (pixel, 3) scene, row and column; (pixel, 0) if unknown
    classes: Ints  # the material index of a positive pixel, and -1 for a negative one

    @property
    def has_positions(self) -> bool:
        return bool(self.positions.shape[1])

    @property
    def is_positive(self) -> Bools:
        return self.classes >= 0

    @cached_property
    def n_positive(self) -> int:
        return int(self.is_positive.sum())

    @cached_property
    def bag_starts(self) -> Ints:
        return find_run_starts(self.bag_codes)

    @property
    def positive_bag_starts(self) -> Ints:
        return self.bag_starts[self.bag_starts < self.n_positive]

    @property
    def bag_sizes(self) -> Ints:
        return np.diff(self.bag_starts, append=len(self.bag_codes))

    @property
    def bag_indices(self) -> Ints:
        """Each pixel's bag, numbered consecutively in the sample's order."""
        return np.arange(len(self.bag_starts)).repeat(self.bag_sizes)

    def split_large_positive_bags(self) -> Self | None:
        """Split large positive bags into tiles, as if each outlined its target. None if there are none."""
        is_split = self.is_positive & (self.bag_sizes > 2 * _TILE_SIDE**2).repeat(self.bag_sizes)
        if not (self.has_positions and is_split.any()):
            return None
        tiles = compute_block_keys(self.positions, _TILE_SIDE) * is_split
        order = np.lexsort((tiles, self.bag_codes, ~self.is_positive))
        is_bag_start = np.diff(np.stack([self.bag_codes, tiles])[:, order], prepend=-1).any(axis=0)
        return replace(self[order], bag_codes=is_bag_start.cumsum())

    def __getitem__(self, selection: Bools | Ints) -> Self:
        return type(self)(*(getattr(self, field.name)[selection] for field in fields(self)))


def compute_max_sample_size(n_bands: int) -> int:
    """Return the maximum number of pixels per class in a sample."""
    return min(_MAX_PIXELS, _MAX_VALUES // n_bands)


def compute_block_keys(positions: Ints, side: int = BLOCK_SIDE) -> Ints:
    """Return for each (scene, row, column) the key of its square block of ``side`` pixels."""
    scenes, rows, columns = positions.astype(np.int64).T
    return np.asarray((scenes << 44) + (rows // side << 22) + columns // side)


# The raw rows that are sampled from some blocks, which ``add_tuples`` merges: the codes, rows and positions
# of those that are kept, then the best rows of positive bags that exceed the quota, and their positions.
type PartialSample = tuple[list[tuple[Ints, Values, Ints]], TopRowsPerBag, TopRowsPerBag]


@dataclass(frozen=True)
class BagSampler:
    """Block function that returns a ``PartialSample``. Small bags and spatial blocks are sampled whole."""

    positive_sizes: Ints  # (bag,) the size of each selected positive bag, and 0 for the others
    quota: int  # the maximum number of pixels from one positive bag
    is_negative: Bools  # (bag,)
    is_split: Bools  # (bag,)
    negative_rate: float
    seed: int
    whitening: Whitening | None = None  # excludes no-data; required if ``subsamples_positive_bags``

    @classmethod
    def from_limits(
        cls, max_positives: int, max_negatives: int, labels: Ints, materials: Values, sizes: Ints, seed: int
    ) -> Self:
        """Return a sampler of at most about these pixel counts, from bags of these labels and sizes."""
        positive_sizes = sizes * labels
        keys = hash_to_uniform(np.arange(len(sizes)), seed)
        # The materials take turns, so that one with few bags is not dropped.
        order = np.lexsort((keys, rank_within_groups(np.unique(materials, return_inverse=True)[1], -keys)))
        min_totals = np.minimum(positive_sizes[order], _MIN_QUOTA).cumsum()
        positive_sizes[order[min_totals > max(max_positives, _MIN_QUOTA)]] = 0
        # Small bags stay whole, and the others divide the remaining budget equally.
        ascending = np.sort(positive_sizes[positive_sizes > 0])
        quotas = (max_positives - ascending.cumsum() + ascending) // np.arange(len(ascending), 0, -1)
        quota = max(_MIN_QUOTA, int(quotas.max()))
        is_split = sizes > _MAX_UNSPLIT_FRACTION * max_negatives
        negative_rate = max_negatives / int(sizes[labels == 0].sum())
        return cls(positive_sizes, quota, labels == 0, is_split, negative_rate, seed)

    @classmethod
    def from_rate(cls, rate: float, seed: int) -> Self:
        """Return a sampler of the fraction ``rate`` of a scene, whose pixels are all in negative bag 0."""
        return cls(np.zeros(1, int), _MIN_QUOTA, np.ones(1, bool), np.ones(1, bool), rate, seed)

    @property
    def keeps_bags_whole(self) -> bool:
        splits_negatives = self.negative_rate < 1 and self.is_split[self.is_negative].any()
        return not (self.subsamples_positive_bags or splits_negatives)

    @property
    def subsamples_positive_bags(self) -> bool:
        return bool(self.positive_sizes.max() > self.quota)

    def __call__(
        self, window: tuple[slice, ...], rows: Values, codes: Ints, positions: Ints | None = None
    ) -> PartialSample:
        # Pixels with equal keys are sampled together.
        if positions is None:
            positions = np.empty((len(rows), 0), int)
            keys = window[0].start + np.arange(len(rows))
            negative_keys = np.where(self.is_split[codes], keys, -1 - codes)
        else:
            keys = negative_keys = compute_block_keys(positions)
        is_drawn = hash_to_uniform(negative_keys, self.seed) < self.negative_rate
        sizes = self.positive_sizes[codes]
        is_used = np.where(self.is_negative[codes], is_drawn, sizes > 0)
        if self.whitening is not None:
            is_used &= find_valid_rows(rows, self.whitening.bands)
        kept = np.flatnonzero(is_used & (sizes <= self.quota))
        ranked = np.flatnonzero(is_used & (sizes > self.quota))
        # Half the quota is filled at random, for extended targets, and half by whitened norm, for small ones.
        norms = np.inf if self.whitening is None else np.linalg.norm(self.whitening(rows[ranked]), axis=1)
        is_random = hash_to_uniform(keys[ranked], self.seed) * sizes[ranked] < self.quota / 2
        top = TopRowsPerBag.from_rows(codes[ranked], np.where(is_random, np.inf, norms), ranked, self.quota)
        parts = [(codes[kept], rows[kept], positions[kept])]
        return parts, replace(top, rows=rows[top.rows]), replace(top, rows=positions[top.rows])

    def collect_sample(self, partial_sample: PartialSample, bands: Ints) -> PixelSample:
        """Return the pixels that are valid in ``bands``, in an order independent of the input's row order."""
        parts, top, top_positions = partial_sample
        top_part = top.codes, top.rows, top_positions.rows
        codes, rows, positions = map(np.concatenate, zip(top_part, *parts, strict=True))
        if positions.shape[1]:
            sort_keys = positions.T[::-1]
        else:
            sort_keys = rows[:, bands[select_evenly_spaced(len(bands), 8)]].T
        order = np.lexsort((*sort_keys, codes, self.is_negative[codes]))
        order = order[find_valid_rows(rows, bands)[order]]
        rows = rows[order] if len(bands) == rows.shape[1] else rows[order].take(bands, axis=1)
        classes = np.where(self.is_negative[codes[order]], -1, 0)
        return PixelSample(rows, codes[order], positions[order], classes)
