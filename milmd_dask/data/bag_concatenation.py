"""Concatenation of sets of bags, whose bands, names, materials and scenes may differ."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from milmd_dask.data.materials import concat_materials
from milmd_dask.data.rows import map_row_blocks, match_common_bands, scan_finite_bands, stack_rows, take_bands
from milmd_dask.data.scale_check import check_same_scale
from milmd_dask.errors import InputError
from milmd_dask.io.geo.grid import SceneInfo
from milmd_dask.numerics.radiometry import pool_samples
from milmd_dask.parallel.blocks import Array
from milmd_dask.types import Ints, Values

if TYPE_CHECKING:
    from milmd_dask.data.bags import Bags


def concat_fields(parts: Sequence[Bags]) -> dict[str, Any]:
    """Return the attributes of the concatenation of ``parts``."""
    pixels = [part.pixels for part in parts]
    titles = [f"Set {index + 1}" for index in range(len(parts))]
    reference, band_indices = match_common_bands(pixels, titles)
    band_masks = [
        (scan_finite_bands(part.X) if part.good_bands is None else part.good_bands)[bands]
        for part, bands in zip(parts, band_indices, strict=True)
    ]
    # A band that only some parts have would make every pixel of the others no-data.
    good_bands = np.all([mask for mask in band_masks if mask.any()] or band_masks, axis=0)
    if not good_bands.any():
        raise InputError("No band has data in every set of bags in parts.")
    # Features other than spectra may have any scale.
    if reference.wavelengths is not None or all(part.scenes for part in parts):
        check_same_scale(pixels, [bands[good_bands] for bands in band_indices], titles)
    inputs = zip(parts, band_indices, band_masks, strict=True)
    X = stack_rows([take_bands(part.X, bands, mask & ~good_bands) for part, bands, mask in inputs])
    offsets = np.cumsum([0, *map(len, parts)]).tolist()
    pairs = zip(parts, band_indices, strict=True)
    samples = [part.scene_sample[:, bands] for part, bands in pairs if part.scene_sample is not None]
    return {
        "X": X,
        "codes": stack_rows([part.codes + offset for part, offset in zip(parts, offsets, strict=False)], X),
        "labels": np.concatenate([part.labels for part in parts]),
        "materials": concat_materials([part.materials for part in parts]),
        "is_unmarked": np.concatenate([part.is_unmarked for part in parts]),
        "names": _concat_names(parts),
        "sizes": np.concatenate([part.sizes for part in parts]),
        "wavelengths": reference.wavelengths,
        "columns": reference.columns,
        "good_bands": good_bands,
        "scene_sample": pool_samples(samples) if samples else None,
        **_concat_positions(parts, X),
    }


def _concat_names(parts: Sequence[Bags]) -> Values:
    names = np.concatenate([part.names for part in parts])
    if len(set(names.tolist())) == len(names):
        return names
    return np.concatenate(
        [np.strings.add(f"set {number}: ", part.names.astype(str)) for number, part in enumerate(parts, 1)]
    )


def _concat_positions(parts: Sequence[Bags], X: Array) -> dict[str, Any]:
    """Return ``positions`` and ``scenes``. Parts from one file share a scene, which preserves adjacency."""
    scenes: dict[object, tuple[int, SceneInfo]] = {}
    positions = []
    for part in parts:
        if part.positions is None:
            return {}
        scene_map = [
            scenes.setdefault(scene if scene.source else id(scene), (len(scenes), scene))[0]
            for scene in part.scenes
        ]
        positions.append(map_row_blocks(_renumber_scenes, np.array(scene_map), part.positions, np.int32))
    return {"positions": stack_rows(positions, X), "scenes": tuple(scene for _, scene in scenes.values())}


def _renumber_scenes(scene_map: Ints, positions: Ints) -> Ints:
    renumbered = positions.copy()
    renumbered[:, 0] = scene_map[positions[:, 0]]
    return renumbered
