"""Draw a bounded pixel sample: from bags for training, or from a scene for adaptation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from milmd_dask.data.bags import Bags
from milmd_dask.data.inputs import Pixels
from milmd_dask.errors import InputError
from milmd_dask.estimators.background import Background, make_background_shape_error
from milmd_dask.io.store.checkpoint import Checkpoint
from milmd_dask.numerics.detection.background import Whitening
from milmd_dask.numerics.learning.sample import (
    BagSampler,
    PartialSample,
    PixelSample,
    compute_max_sample_size,
)
from milmd_dask.numerics.rows import find_finite_bands
from milmd_dask.parallel.blocks import Array, Window, add_tuples, apply_to_rows, as_rows, reduce_blocks
from milmd_dask.types import Bools, Ints, Values

# Most of a fit's time is linear in the positives, and adjacent pixels are near-duplicates.
_MAX_SCENE_POSITIVES = 12_000
_RETRY_FACTOR = 30  # a scene is sampled again, at this multiple of the rate, if no-data removes as much


@dataclass(frozen=True)
class TrainingSample:
    """The background of some bags, and a bounded sample of their pixels.

    One pass computes both, unless no-data or large positive bags make the sample depend on the background.
    """

    background: Background
    whitening: Whitening
    sample: PixelSample
    has_whole_bags: bool  # no sampled bag was subsampled

    @classmethod
    def from_bags(
        cls, bags: Bags, source: str | Pixels, seed: int, checkpoint: Checkpoint, *, with_negatives: bool
    ) -> Self:
        """Read ``bags``. The background's ``source`` is "negative", "all" or a scene.

        ``with_negatives`` includes negative pixels in the sample, and regularises the whitening.
        """
        arrays = [bags.X, bags.codes, *([] if bags.positions is None else [bags.positions])]
        size = compute_max_sample_size(bags.X.shape[1])
        is_redundant = with_negatives and bags.positions is not None
        max_positives = min(size, _MAX_SCENE_POSITIVES) if is_redundant else size
        prefetched: list[Any] = []

        def make_sampler(bag_sizes: Ints) -> BagSampler:
            return BagSampler.from_limits(
                max_positives, size if with_negatives else 0, bags.labels, bags.materials, bag_sizes, seed
            )

        def reduce_and_prefetch(
            summarise: Callable[..., Any], merge: Any, *inputs: Array, **options: Any
        ) -> Any:
            if prefetched or (sampler := make_sampler(bags.sizes)).subsamples_positive_bags:
                return reduce_blocks(summarise, merge, *inputs, **options)
            function = partial(_summarise_and_sample, summarise, sampler)
            summary, *partial_sample = reduce_blocks(function, add_tuples, *arrays, **options)
            prefetched.append(partial_sample)
            return summary

        if isinstance(source, Pixels):
            background = Background.from_bags_and_scene(bags, source, seed)
        else:
            estimate = partial(Background.from_bags, bags, seed, source == "all", reducer=reduce_and_prefetch)
            settings = seed, source, bags.labels
            background = checkpoint.load_or_compute("background", arrays[:2], settings, Background, estimate)
        whitening = background.compute_whitening(regularise=with_negatives)
        sampler = replace(make_sampler(background.valid_sizes), whitening=whitening)

        def draw_sample() -> PixelSample:
            if not (prefetched and np.array_equal(background.valid_sizes, bags.sizes)):
                prefetched.clear()
                function = partial(apply_to_rows, sampler)
                prefetched.append(reduce_blocks(function, add_tuples, *arrays, label="Sampling the bags"))
            return sampler.collect_sample(prefetched.pop(), whitening.bands)

        sample = checkpoint.load_or_compute("sample", arrays, sampler, PixelSample, draw_sample)
        return cls(background, whitening, sample, sampler.keeps_bags_whole)


def _summarise_and_sample(
    summarise: Callable[..., Any], sampler: BagSampler, window: Window, *blocks: Values
) -> tuple[Any, ...]:
    return summarise(window, *blocks[:2]), *apply_to_rows(sampler, window, *blocks)


def sample_scene(pixels: Pixels, bands: Ints, seed: int) -> tuple[PixelSample, Bools]:
    """Return whole blocks of a scene's valid pixels, in those ``bands`` that have data, and their mask."""
    if pixels.data.ndim < 2 or not (pixel_count := math.prod(pixels.data.shape[:-1])):
        raise make_background_shape_error(pixels)
    data = pixels.data if pixels.data.ndim <= 3 else pixels.data.reshape(pixel_count, pixels.n_bands)
    size = compute_max_sample_size(pixels.n_bands)
    for rate in (size / pixel_count, _RETRY_FACTOR * size / pixel_count):
        sampler = BagSampler.from_rate(rate, seed)
        function = partial(_sample_scene_block, sampler)
        partial_sample: PartialSample = reduce_blocks(function, add_tuples, data, label="Sampling the scene")
        is_finite = find_finite_bands(np.concatenate([rows for _, rows, _ in partial_sample[0]]))
        has_data = (is_finite & pixels.good_bands)[bands]
        if has_data.any():
            sample = sampler.collect_sample(partial_sample, bands[has_data])
            if len(sample.rows) > size / _RETRY_FACTOR or rate >= 1:
                break
    if not has_data.any() or len(sample.rows) < 2:
        raise InputError(
            "The scene has too few pixels without NaN or infinity: estimating a background needs at least 2."
        )
    return sample, has_data


def _sample_scene_block(sampler: BagSampler, window: Window, block: Values) -> PartialSample:
    rows = as_rows(block)
    positions = np.insert(np.mgrid[window[:2]].reshape(2, -1), 0, 0, axis=0).T if block.ndim == 3 else None
    return sampler(window, rows, np.zeros(len(rows), np.int32), positions)
