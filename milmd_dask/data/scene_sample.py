"""A bounded pixel sample of whole scenes, labelled or not, for scene alignment."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import dask.array as da
import numpy as np

from milmd_dask.data.inputs import Pixels
from milmd_dask.data.rows import stack_rows
from milmd_dask.io.cubes.decoding import decode_cube
from milmd_dask.numerics.radiometry import MAX_SCENES, pool_samples
from milmd_dask.parallel.regions import compute_samples
from milmd_dask.types import Ints, Values

SAMPLE_ENCODING_KEY = "scene_sample"  # in the ``encoding`` of the result of ``class_samples``

_WINDOW_SIDE = 60  # pixels
_PIXELS_PER_SIDE = 12  # of a window. Together they give twice SAMPLE_SIZE, which allows for no-data.


def sample_scenes(scenes: Sequence[Pixels], bands: Sequence[Ints]) -> Values:
    """Return at most ``SAMPLE_SIZE`` rows (pixel, band) of the images ``scenes``, in each one's ``bands``.

    About ``MAX_SCENES`` windows are read in all, at positions that depend only on the shapes.
    """
    step = math.ceil(len(scenes) / MAX_SCENES)
    windows_per_side = max(1, math.isqrt(MAX_SCENES // len(scenes)))
    pairs = zip(scenes[::step], bands[::step], strict=True)
    return pool_samples([_sample_image(scene, indices, windows_per_side) for scene, indices in pairs])


def get_training_sample(pixels: Pixels) -> Values | None:
    """Return a sample of the scenes behind the training ``pixels``: an image, or from ``class_samples``."""
    if pixels.data.ndim == 3:
        return sample_scenes([pixels], [np.arange(pixels.n_bands)])
    sample = None if pixels.source_array is None else pixels.source_array.encoding.get(SAMPLE_ENCODING_KEY)
    return sample if sample is not None and sample.shape[1] == pixels.n_bands else None


def _sample_image(image: Pixels, bands: Ints, windows_per_side: int) -> Values:
    windows = list(product(*(_list_slices(length, windows_per_side) for length in image.data.shape[:2])))
    # Decoding only the sampled values is much cheaper than decoding their blocks.
    cube = image.stored_image
    arrays = [image.data] if cube is None else [cube.stored, *([] if cube.keep is None else [cube.keep])]
    parts: list[Any] = [array[window] for array in arrays for window in windows]
    if isinstance(image.data, da.Array):
        parts = compute_samples(parts, "Sampling the scene")
    rows = stack_rows([part.reshape(-1, image.n_bands) for part in parts[: len(windows)]])
    if cube is not None:
        keep = None if cube.keep is None else np.concatenate(parts[len(windows) :], axis=None)
        rows = np.asarray(decode_cube(replace(cube, stored=rows, keep=keep)))
    is_good = image.good_bands[bands]
    has_data = np.isfinite(rows[:, bands[is_good][:1]]).any(axis=1)  # one band decides most pixels
    has_data[~has_data] = np.isfinite(rows[~has_data][:, bands[is_good]]).any(axis=1)
    indices = pool_samples([np.flatnonzero(has_data)])
    return np.where(is_good, rows[indices].take(bands, axis=1), np.nan)


def _list_slices(length: int, count: int) -> list[slice]:
    """Return ``count`` strided slices that are spread over ``range(length)``, or one that spans it."""
    if length <= count * _WINDOW_SIDE:
        return [slice(0, length, max(1, length // (count * _PIXELS_PER_SIDE)))]
    starts = (np.arange(count) + 0.5) * length / count - _WINDOW_SIDE / 2
    return [
        slice(int(start), int(start) + _WINDOW_SIDE, _WINDOW_SIDE // _PIXELS_PER_SIDE) for start in starts
    ]
