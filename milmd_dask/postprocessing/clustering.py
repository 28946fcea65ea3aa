"""Cluster the unknown pixels of a map or campaign by their spectra. The public API calls a cluster a kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from milmd_dask.data.inputs import Pixels
from milmd_dask.display import format_html_table
from milmd_dask.errors import InputError
from milmd_dask.evaluation.results import summarize_frame
from milmd_dask.evaluation.scenes import as_map_cube, get_cubes_by_name, get_maps_by_name, load_map_dataset
from milmd_dask.io.geo.grid import get_spatial_dims
from milmd_dask.io.maps.legend import Legend
from milmd_dask.io.maps.schema import NODATA_CODE, has_class_legend
from milmd_dask.numerics.kmeans import SpectrumClusters
from milmd_dask.numerics.sampling import hash_to_uniform
from milmd_dask.parallel.blocks import Array, Window, as_lazy, map_blocks, reduce_blocks
from milmd_dask.postprocessing.library_matching import convert_to_bands, match_library_entries, object_spectra
from milmd_dask.postprocessing.objects import find_objects
from milmd_dask.types import Bools, Floats, Ints, PathLike, ScenesLike, Values
from milmd_dask.validation import check_count

type _Aligner = Callable[[Values], Floats]  # converts a scene's spectra to the bands of the first scene
type _Sample = tuple[Floats, Floats]  # random keys and spectra

_MAX_KINDS = 50
_SAMPLE_SIZE = 4000  # unknown pixels to which the clusters are fitted


@dataclass(frozen=True, repr=False, eq=False)
class UnknownKinds:
    """The clusters of unknown pixels that ``group_unknowns`` returns.

    Attributes
    ----------
    table : One row per kind, the largest first: ``kind``, ``objects``, ``pixels``, ``area`` and, with a
        library, ``match_1`` to ``match_3`` and ``angle_1`` to ``angle_3``.
    spectra : The mean of each kind, of shape (spectrum, band), for ``write_spectra`` or ``ACE``.
    objects : As from ``find_objects``, with a ``kind`` column. Each object has a single kind.
    maps : By scene, the novelty ``score`` and a ``kind`` layer, numbered from 1 with -1 elsewhere.

    Examples
    --------
    >>> cube = np.ones((4, 6, 3))
    >>> cube[:2, :3] = 9, 1, 1
    >>> scores = xr.Dataset({"score": (("y", "x"), cube[..., 0])}, attrs={"threshold": 2})
    >>> group_unknowns(scores, cube).spectra.values.tolist()
    [[9.0, 1.0, 1.0]]
    """

    table: pd.DataFrame
    spectra: xr.DataArray
    objects: pd.DataFrame
    maps: dict[str, xr.Dataset]

    def summary(self) -> dict[str, Any]:
        """Return the table with only each kind's nearest library match.

        Returns
        -------
        Under ``kinds``, each kind's row keyed by its name, serialisable as strict JSON.
        """
        table = self.table.set_index("kind").filter(regex="^(?!(match|angle)_[23])")
        return {"kinds": summarize_frame(table)}

    def __repr__(self) -> str:
        return f"UnknownKinds(n_kinds={len(self.table)}, n_objects={len(self.objects)})"

    def _repr_html_(self) -> str:
        header = format_html_table("Kinds of unknown", {"objects": len(self.objects)})
        return header + str(self.table.to_html(index=False))


def group_unknowns(
    map: ScenesLike,
    cubes: ScenesLike,
    n_kinds: int | None = None,
    *,
    library: PathLike | xr.DataArray | None = None,
    min_pixels: int = 1,
) -> UnknownKinds:
    """Cluster the unknown pixels into kinds, each with its objects, mean spectrum and library matches.

    The cubes are read twice, block by block, and the result is independent of their chunks.

    Parameters
    ----------
    map : A novelty map or its path, or a list or dict of them, which are clustered together. In a map
        without classes, such as an anomaly map, every pixel above the threshold is unknown.
    cubes : The cube of each map, in the same form.
    n_kinds : The maximum number of kinds. By default, the number from 1 to 8 with the best silhouette.
    library : Spectra or their path, to match each kind and object to its nearest entries.
    min_pixels : The minimum pixel count of an object. Smaller ones are also excluded from the kinds' totals
        and spectra.

    Returns
    -------
    ``table`` with one row per kind, ``spectra`` of shape (kind, band), ``objects`` and ``maps``.

    Examples
    --------
    >>> cube = np.ones((4, 6, 3))
    >>> cube[:2, :3] = 9, 1, 1
    >>> cube[:2, 3:5] = 1, 1, 9
    >>> scores = xr.Dataset({"score": (("y", "x"), cube.max(axis=2))}, attrs={"threshold": 2})
    >>> group_unknowns(scores, cube).table[["kind", "objects", "pixels"]]
         kind  objects  pixels
    0  kind 1        1       6
    1  kind 2        1       4
    """
    if n_kinds is not None and check_count("n_kinds", n_kinds) > _MAX_KINDS:
        raise InputError(f"n_kinds must be at most {_MAX_KINDS}; got {n_kinds}.")
    check_count("min_pixels", min_pixels)
    maps = get_maps_by_name(map)
    cubes_by_name = get_cubes_by_name(cubes, list(maps))
    layers = {name: _load_unknown_pixels(source) for name, source in maps.items()}
    pixels = {name: as_map_cube(cubes_by_name[name], layers[name]["score"].shape) for name in maps}
    reference = next(iter(pixels.values()))
    aligners = {name: _make_band_aligner(cube, reference) for name, cube in pixels.items()}
    sample: _Sample = np.empty(0), np.empty((0, reference.n_bands))
    for seed, name in enumerate(maps):
        arrays = pixels[name].data, layers[name]["is_unknown"].data
        sample_block = partial(_sample_block, aligners[name], seed, arrays[0].shape[1])
        sample = _merge_samples(
            sample, reduce_blocks(sample_block, _merge_samples, *arrays, label="Sampling the unknown")
        )
    clusters = SpectrumClusters.from_spectra(sample[1], n_kinds)
    names = [f"kind {index + 1}" for index in range(len(clusters.centres))]
    for name, scene_map in layers.items():
        kinds = _map_kinds(
            partial(_assign_kinds, aligners[name], clusters), pixels[name].data, scene_map["is_unknown"].data
        )
        del scene_map["is_unknown"]
        scene_map["kind"] = (
            scene_map["score"].dims,
            kinds,
            {"names": names, "codes": list(range(1, len(names) + 1))},
        )
    objects = find_objects(layers, -np.inf, min_pixels, cubes=pixels, library=library, by="kind")
    objects.attrs["threshold"] = None  # instead of -inf, so that a report uses each map's threshold
    return _summarize_kinds(objects, layers, names, library)


def _load_unknown_pixels(source: Any) -> xr.Dataset:
    """Return a map's novelty as ``score``, and the mask ``is_unknown``."""
    layers = load_map_dataset(source)
    layers = layers.transpose(*get_spatial_dims(layers["score"]), ...)
    has_novelty = "novelty" in layers
    score = layers["novelty" if has_novelty else "score"]
    threshold = layers.attrs.get("novelty_threshold" if has_novelty else "threshold")
    if has_class_legend(layers):
        is_unknown = layers["class"].data == Legend.from_attrs("class", layers["class"].attrs).unknown
    elif threshold is None:
        raise InputError(
            "The map has no class layer and no threshold attribute, so no pixel is unknown. "
            "Pass a novelty or anomaly map."
        )
    else:
        is_unknown = score.data > threshold
    return xr.Dataset(
        {"score": score, "is_unknown": (score.dims, is_unknown)}, attrs={"threshold": threshold}
    )


def _make_band_aligner(cube: Pixels, reference: Pixels) -> _Aligner:
    is_aligned = np.array_equal(cube.wavelengths, reference.wavelengths)  # type: ignore[arg-type]
    bands = None if is_aligned else cube.wavelengths, reference.wavelengths, reference.n_bands
    return partial(_align_bands, cube.good_bands, bands)


def _align_bands(good_bands: Bools, bands: tuple[Any, Any, int], spectra: Values) -> Floats:
    return convert_to_bands(np.where(good_bands, spectra, np.float32(np.nan)), *bands)


def _sample_block(
    aligner: _Aligner, seed: int, width: int, window: Window, block: Values, is_unknown: Bools
) -> _Sample:
    """Return the pixels with the lowest random keys: a uniform sample that is independent of the chunks."""
    rows, columns = np.nonzero(is_unknown)
    random_keys = hash_to_uniform((rows + window[0].start) * width + columns + window[1].start, seed)
    selected = np.argsort(random_keys)[:_SAMPLE_SIZE]
    return random_keys[selected], aligner(block[rows[selected], columns[selected]])


def _merge_samples(left: _Sample, right: _Sample) -> _Sample:
    random_keys, spectra = map(np.concatenate, zip(left, right, strict=True))
    selected = np.argsort(random_keys)[:_SAMPLE_SIZE]
    return random_keys[selected], spectra[selected]


def _map_kinds(assign_kinds: Callable[[Values, Bools], Ints], cube: Array, is_unknown: Array) -> Array:
    """Return the ``kind`` layer, which is lazy if the cube or the mask is."""
    if isinstance(cube, da.Array) or isinstance(is_unknown, da.Array):
        lazy_cube, lazy_mask = as_lazy(*as_lazy(cube), is_unknown)
        return map_blocks(assign_kinds, lazy_cube, lazy_mask, np.int8, None)
    return np.stack(list(map(assign_kinds, cube, is_unknown, strict=True)))[..., 0]


def _assign_kinds(aligner: _Aligner, clusters: SpectrumClusters, block: Values, is_unknown: Bools) -> Ints:
    kinds = np.full(is_unknown.shape, NODATA_CODE, np.int8)
    if is_unknown.any():
        kinds[is_unknown] = 1 + clusters.predict(aligner(block[is_unknown]))
    return kinds[..., None]


def _summarize_kinds(
    objects: pd.DataFrame, maps: dict[str, xr.Dataset], names: Sequence[str], library: Any
) -> UnknownKinds:
    masks = {name: mask for name in names if (mask := (objects["kind"] == name).to_numpy()).any()}
    pixels = objects["pixels"].to_numpy()
    areas = objects["area"].to_numpy()
    totals = [(name, mask.sum(), pixels[mask].sum(), np.nansum(areas[mask])) for name, mask in masks.items()]
    table = pd.DataFrame(totals, columns=["kind", "objects", "pixels", "area"])
    spectra = object_spectra(objects)
    values = np.ma.masked_invalid(spectra.to_numpy())
    means = [np.ma.filled(np.ma.average(values[mask], 0, pixels[mask]), np.nan) for mask in masks.values()]
    mean_spectra = spectra[: len(table)].copy(data=np.reshape(means, (len(table), spectra.shape[1])))
    mean_spectra = mean_spectra.assign_coords(spectrum=list(masks))
    if library is not None and len(table):
        table = table.join(match_library_entries(mean_spectra, library))
    return UnknownKinds(table, mean_spectra, objects, maps)
