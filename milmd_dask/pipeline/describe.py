"""Summaries of files, stores and maps as JSON-compatible values. A cube's needs no import of xarray."""

from typing import Any

import milmd_dask as md
from milmd_dask.display import format_names
from milmd_dask.io.cubes.decoding import describe_border
from milmd_dask.io.cubes.open import prepare_cube
from milmd_dask.io.cubes.scenes import derive_scene_names, expand_location
from milmd_dask.io.files.paths import get_filesystem, resolve_input_path
from milmd_dask.io.geo.grid import Grid, get_grid
from milmd_dask.io.geo.projection import get_wkt_name
from milmd_dask.io.maps.legend import Legend
from milmd_dask.io.maps.metadata import is_map, read_map_counts
from milmd_dask.io.maps.schema import has_class_legend, has_material_legend
from milmd_dask.io.spectra.envi import has_envi_library_header
from milmd_dask.io.store.manifest import read_store_metadata
from milmd_dask.io.tables.identify import is_table
from milmd_dask.labels.gis_files import VECTOR_SUFFIXES, read_vector_layer
from milmd_dask.types import Bools, Floats, PathLike


def describe_path(
    path: PathLike, layer: str | None = None, table_options: dict[str, Any] | None = None, **cube_options: Any
) -> dict[str, Any]:
    """Return a summary of ``path`` from its metadata. A cube's edges are also read, to detect fill."""
    location = resolve_input_path(path)
    metadata = read_store_metadata(location) or {}
    is_file = not get_filesystem(location).isdir(location)
    kind = "map" if is_file and is_map(location) else metadata.get("kind")
    summary = {
        "path": location,
        "kind": kind,
        "format": metadata.get("format"),
        "bytes": get_filesystem(location).du(location),
    }
    if kind in ("bags", "model"):
        return summary | dict(md.load(location).summary())
    if kind == "values":
        values: Any = md.load(location)
        return summary | {"combinations": values.sizes["combination"], **values.attrs}
    if kind == "map":
        return summary | _describe_map(location)
    if is_file and (has_envi_library_header(location) or _is_instrument_spectrum(location)):
        spectra = md.read_spectra(location)
        summary |= {"kind": "spectra", "names": spectra["spectrum"].data.tolist()}
        return summary | _describe_array_bands(spectra)
    if kind is None and is_table(location):
        return summary | _describe_table(location, table_options or {})
    if is_file and location.lower().endswith(VECTOR_SUFFIXES):
        return summary | _describe_vector_layer(location, layer)
    if kind is None and (entries := expand_location(location)):
        maps = list(filter(is_map, entries))
        names = derive_scene_names(maps or md.list_scenes(location))
        return summary | {"kind": "maps" if maps else "scenes", "count": len(names), "names": names}
    cube = prepare_cube(location, **cube_options)
    summary |= {"kind": "cube", "shape": list(cube.stored.shape)}
    summary |= _describe_bands(cube.bands.wavelength, cube.bands.good_band)
    return summary | _describe_grid(cube.grid) | {"border": describe_border(cube)}


def _describe_map(location: str) -> dict[str, Any]:
    layers = md.open_map(location)
    summary: dict[str, Any] = {"shape": list(layers["score"].shape), "layers": list(layers)}
    for name, has_legend in (("class", has_class_legend), ("material", has_material_legend)):
        if has_legend(layers):
            legend = Legend.from_attrs(name, layers[name].attrs)
            entries = zip(legend.codes, legend.names, strict=True)
            summary[f"{name}_codes"] = [f"{code}: {text}" for code, text in entries]
    summary |= _describe_grid(get_grid(layers["score"])) if layers["score"].ndim > 1 else {}
    summary |= dict(zip(("scored", "above_threshold"), read_map_counts(location) or (), strict=False))
    return summary | {name: layers.attrs.get(name) for name in ("threshold", "held_out", "settings")}


def _describe_vector_layer(location: str, layer: str | None) -> dict[str, Any]:
    shapes, fields, crs = read_vector_layer(location, layer)
    return {"kind": "shapes", "count": len(shapes), "fields": list(fields), "crs": get_wkt_name(crs)}


def _is_instrument_spectrum(location: str) -> bool:
    if location.lower().endswith(".sed"):
        return True
    if not location.lower().endswith((".txt", ".sig")):
        return False
    from milmd_dask.io.spectra.text import read_instrument_spectrum

    return read_instrument_spectrum(location) is not None


def _describe_table(location: str, options: dict[str, Any]) -> dict[str, Any]:
    from milmd_dask.io.tables.columns import ColumnOptions
    from milmd_dask.io.tables.read import read_table

    table = read_table(location, ColumnOptions(**options, skip_labels=True))
    has_wavelengths = "wavelength" in table.X.coords
    features = (
        _describe_array_bands(table.X) if has_wavelengths else {"features": format_names(table.feature_names)}
    )
    other_columns = table.others[:1].column_names
    return {"kind": "table", "shape": list(table.X.shape), **features, "other_columns": other_columns}


def _describe_array_bands(array: Any) -> dict[str, Any]:
    from milmd_dask.data.inputs import as_pixels

    pixels = as_pixels(array)
    return _describe_bands(pixels.wavelengths, pixels.good_bands)


def _describe_bands(wavelengths: Floats | None, good_bands: Bools) -> dict[str, Any]:
    span = None if wavelengths is None else f"{wavelengths.min():.1f} to {wavelengths.max():.1f} nm"
    return {"wavelengths": span, "bad_bands": int((~good_bands).sum())}


def _describe_grid(grid: Grid) -> dict[str, Any]:
    return {
        "crs": get_wkt_name(grid.crs),
        "transform": grid.transform and " ".join(f"{coefficient:.12g}" for coefficient in grid.transform),
    }
