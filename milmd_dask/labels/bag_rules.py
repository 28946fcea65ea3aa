"""Rules that assign the pixels of a strip to bags. A bag has the same integer key in every strip."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from milmd_dask.labels.classes import RegionRoles
from milmd_dask.labels.regions import RegionPixels, crop_pixel_indices, format_positions
from milmd_dask.parallel.blocks import Window
from milmd_dask.parallel.windows import make_relative_window
from milmd_dask.types import Bools, Ints, Values


class StripSelection(NamedTuple):
    """The selected pixels of a strip, as sorted flat indices, and the key of each pixel's group."""

    window: Window
    pixels: Ints
    keys: Ints


# For each bag: the class index, or -1 if it is negative; its name; and whether its pixels are unmarked.
type BagDescriptions = tuple[Ints, Values, Bools]


@dataclass(frozen=True)
class _GuardedRule:
    roles: RegionRoles
    guard: int
    region_classes: Ints  # (region,) class index

    @property
    def margin(self) -> int:
        return self.guard

    @property
    def selects_unmarked(self) -> bool:
        return self.roles.unmarked_is_negative

    def _find_negatives(self, labels: RegionPixels) -> Bools:
        """Return a mask of the negative pixels that are more than ``guard`` pixels from any positive one."""
        positive, negative = self.roles.to_masks(labels)
        if self.guard and positive.any():
            from scipy import ndimage

            size = 2 * min(self.guard, max(positive.shape)) + 1
            negative &= ~ndimage.maximum_filter(positive, size, mode="constant")
        return negative


@dataclass(frozen=True)
class TileRule(_GuardedRule):
    """One bag per square tile. The key encodes its first pixel's flat index and its target class."""

    size: int
    scene_width: int

    @property
    def margin(self) -> int:
        return max(self.guard, self.size - 1)

    @property
    def _key_stride(self) -> int:
        return int(self.region_classes.max(initial=0)) + 2

    def __call__(self, window: Window, labels: RegionPixels) -> StripSelection:
        inner = make_relative_window(window, labels.window)
        tile_rows, tile_columns = (np.arange(part.start, part.stop) // self.size for part in labels.window)
        tops, rows = np.unique(tile_rows * self.size, return_inverse=True)
        lefts, columns = np.unique(tile_columns * self.size, return_inverse=True)
        classes = self._find_tile_classes(labels, rows, columns)
        keys = self._key_stride * (tops[:, None] * self.scene_width + lefts) + classes + 1
        rows = rows[inner[0]]
        columns = columns[inner[1]]
        in_positive_tile = (classes >= 0).take(columns, axis=1)[rows]
        pixels = np.flatnonzero(in_positive_tile | self._find_negatives(labels)[inner])
        return StripSelection(window, pixels, keys.take(columns, axis=1)[rows].take(pixels))

    def _find_tile_classes(self, labels: RegionPixels, rows: Ints, columns: Ints) -> Ints:
        """Return each tile's commonest positive class or -1, given the tile of each row and column."""
        classes = np.full((rows[-1] + 1, columns[-1] + 1), -1)
        is_positive = self.roles.positive[labels.regions]
        y, x = np.divmod(labels.pixels[is_positive], len(columns))
        tiles = rows[y] * classes.shape[1] + columns[x]
        pair_ids = tiles * self._key_stride + self.region_classes[labels.regions[is_positive]]
        pair_ids, counts = np.unique(pair_ids, return_counts=True)
        tiles, pair_classes = np.divmod(pair_ids[np.argsort(-counts, kind="stable")], self._key_stride)
        tiles, commonest = np.unique(tiles, return_index=True)
        classes.flat[tiles] = pair_classes[commonest]
        return classes

    def describe_bags(self, keys: Ints, _: Values) -> BagDescriptions:
        """Describe the bag for each key."""
        corners, classes = np.divmod(keys, self._key_stride)
        names = format_positions(*np.divmod(corners, self.scene_width))
        return classes - 1, names, (classes == 0) & self.selects_unmarked


class RegionRule(_GuardedRule):
    """One bag per region, keyed by its index, and a last one for the unmarked pixels."""

    def __call__(self, window: Window, labels: RegionPixels) -> StripSelection:
        negative = self._find_negatives(labels)
        in_negative_bag = self.roles.negative[labels.regions] & negative.ravel()[labels.pixels]
        kept = self.roles.positive[labels.regions] | in_negative_bag
        marked, inside = crop_pixel_indices(labels.pixels[kept], labels.window, window)
        unmarked = np.flatnonzero((negative & labels.unmarked)[make_relative_window(window, labels.window)])
        pixels = np.concatenate([marked, unmarked])
        keys = np.append(labels.regions[kept][inside], np.full(len(unmarked), len(self.region_classes)))
        order = np.argsort(pixels, kind="stable")
        return StripSelection(window, pixels[order], keys[order])

    def describe_bags(self, keys: Ints, names: Values) -> BagDescriptions:
        """Describe the bag for each key, given the ``names`` of the regions."""
        classes = np.append(np.where(self.roles.positive, self.region_classes, -1), -1)
        return classes[keys], np.append(names, "background")[keys], keys == len(names)


@dataclass(frozen=True)
class ClassRule:
    """Each pixel once per class, keyed by the first region of that class that contains it."""

    classes: Ints  # (region,) class index, or -1 to exclude the region
    margin = 0
    selects_unmarked = False

    def __call__(self, window: Window, labels: RegionPixels) -> StripSelection:
        selected = self.classes[labels.regions] >= 0
        pixels = labels.pixels[selected]
        regions = labels.regions[selected]
        pair_ids = pixels * (self.classes.max(initial=0) + 1) + self.classes[regions]
        first = np.unique(pair_ids, return_index=True)[1]
        return StripSelection(window, pixels[first], regions[first])


type BagRule = TileRule | RegionRule
