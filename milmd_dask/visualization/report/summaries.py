"""The report's terms, totals, object tables and spectral charts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from milmd_dask.data.inputs import Pixels
from milmd_dask.evaluation.class_maps import count_classes, load_class_maps
from milmd_dask.evaluation.results import ClassEvaluation
from milmd_dask.io.geo.projection import parse_crs
from milmd_dask.io.maps.colours import Colour, format_colour, get_class_colour
from milmd_dask.io.maps.legend import Legend
from milmd_dask.io.maps.schema import MapType, get_class_layer_name, get_map_type, has_material_legend
from milmd_dask.postprocessing.clustering import UnknownKinds
from milmd_dask.visualization.report.charts import (
    PRIMARY_COLOUR,
    SECONDARY_COLOUR,
    Chart,
    SpectrumSeries,
    build_spectra_chart,
)
from milmd_dask.visualization.report.formatting import format_class_list, list_known_classes
from milmd_dask.visualization.report.map_figures import MapFigure, MapFigures
from milmd_dask.visualization.report.mosaics import MappedScene

_MAX_NUMBERED_OBJECTS = 20
_MAX_CHART_SIGNATURES = 12


class ReportTerms(NamedTuple):
    """The title and terms that depend on the type of map."""

    title: str
    subject: str  # what was sought
    score_meaning: str
    nouns: tuple[str, str] = ("object", "objects")
    background_name: str | None = "background"  # the labelled pixels on which the threshold was calibrated
    has_materials: bool = False  # several, so that the result is their areas and not a list of detections


def select_terms(layers: xr.Dataset) -> ReportTerms:
    if get_map_type(layers) is MapType.CLASSES:
        classes = format_class_list(list_known_classes(layers, "class")) or "The known classes"
        subject = f"{classes}; and anything unlike them"
        meaning = "how unlike every known class it is"
        nouns = "unknown object", "unknown objects"
        return ReportTerms("Land cover report", subject, meaning, nouns, "known classes")
    if get_map_type(layers) is MapType.ANOMALIES:
        subject = "Anything unlike the background"
        meaning = "how far its spectrum stands out from the background"
        return ReportTerms("Anomaly report", subject, meaning, ("anomaly", "anomalies"), None)
    if len(names := list_known_classes(layers, "material")) > 1:
        meaning = "how closely it resembles each material"
        return ReportTerms("Material report", format_class_list(names), meaning, has_materials=True)
    signatures = list_known_classes(layers, "signature")
    names = names or [name for name in signatures if not re.fullmatch(r"(signature )?\d+", name)]
    default = (
        "The target marked in the training labels" if "held_out" in layers.attrs else "An unnamed target"
    )
    subject = format_class_list(names) or default
    return ReportTerms("Detection report", subject, "how closely it resembles the target")


class ClassArea(NamedTuple):
    name: str
    colour: Colour
    size: float
    is_remainder: bool  # unknown, or no material
    estimate: list[float] | None  # from a random sample: the size and the limits of its 95% interval


@dataclass(frozen=True)
class SurveyedArea:
    """The area of the scored pixels, counted once where scenes overlap."""

    is_metric: bool
    size: float  # square metres, or else pixels
    classes: list[ClassArea]

    @classmethod
    def from_scenes(cls, scenes: Sequence[MappedScene], evaluation: ClassEvaluation | None) -> Self:
        """Count the pixels of each class, and add the estimates of ``evaluation`` if it has any."""
        layer = get_class_layer_name(scenes[0].layers) or "class"
        has_classes = all(list_known_classes(scene.layers, layer) for scene in scenes)
        layers = {
            scene.name: scene.layers[layer] if has_classes else -scene.layers["score"].isnull().astype("i1")
            for scene in scenes
        }
        maps = load_class_maps(layers, unknown=1)
        pixels, areas, _ = count_classes(maps)
        sizes = pixels if areas is None else areas
        legends = [scene.legend for scene in maps[::-1] if scene.legend]
        colours = {
            name: colour
            for legend in legends
            for name, colour in zip(legend.names, legend.colours, strict=True)
        }
        estimates = {}
        if evaluation and evaluation.is_random_sample:
            estimates = evaluation.area_table.filter(regex="^(estimated|lower|upper)_").T.to_dict("list")
        classes = [
            ClassArea(name, colours[name], size, name == maps[0].unknown_name, estimates.get(name))
            for name, size in sizes.items()
            if name in colours
        ]
        return cls(areas is not None, float(sizes.sum()), classes)

    @property
    def size_column(self) -> str:
        """The column of an object table that is in the same unit as ``size``."""
        return "area" if self.is_metric else "pixels"


class ObjectEntry(NamedTuple):
    """One numbered object."""

    row: dict[str, Any]  # without missing values
    position: str
    matches: list[tuple[str, float]]
    has_card: bool
    chip: MapFigure | None
    chart: Chart | None


def select_numbered_objects(objects: pd.DataFrame, terms: ReportTerms) -> pd.DataFrame:
    """Return the first objects. Several materials take turns: the first object of each, then the second."""
    if terms.has_materials and "material" in objects:
        ranks = objects.groupby("material", dropna=False).cumcount().to_numpy()
        objects = objects.iloc[np.argsort(ranks, stable=True)]
    return objects.head(_MAX_NUMBERED_OBJECTS)


def build_object_entries(
    objects: pd.DataFrame, scenes: Sequence[MappedScene], figures: MapFigures, card_count: int
) -> list[ObjectEntry]:
    """Return an entry per object. The first ``card_count`` are shown as cards, with a chip and a chart."""
    cubes = {scene.name: scene.cube for scene in scenes}
    crs = objects.attrs.get("crs")
    decimals = 6 if crs and parse_crs(crs).is_geographic else 1
    entries = []
    for index, row in enumerate(map(_drop_missing_values, objects.to_dict("records"))):
        position = ", ".join(f"{row[axis]:.{decimals}f}" for axis in "xy" if axis in row) or "n/a"
        chip = figures.chips.get(row["id"])
        chart = None
        if has_card := index < card_count:
            chart = _build_object_chart(row, objects.attrs.get("wavelengths"), cubes[row["scene"]], figures)
        entries.append(ObjectEntry(row, position, _get_library_matches(row), has_card, chip, chart))
    return entries


def _build_object_chart(
    row: dict[str, Any], wavelengths: Any, cube: Pixels | None, figures: MapFigures
) -> Chart | None:
    """Chart an object's spectrum, from ``row`` or else sampled from ``cube``, with its scene's median."""
    if "spectrum" in row:
        series = [SpectrumSeries(row["spectrum"], wavelengths, "this object", PRIMARY_COLOUR)]
    elif cube and row["id"] in figures.object_means:
        mean = figures.object_means[row["id"]]
        series = [SpectrumSeries(mean, cube.wavelengths, "this object", PRIMARY_COLOUR)]
    else:
        return None
    if cube and row["scene"] in figures.scene_medians:
        median = figures.scene_medians[row["scene"]]
        series.append(SpectrumSeries(median, cube.wavelengths, "scene median", SECONDARY_COLOUR))
    return build_spectra_chart(series)


def _drop_missing_values(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): value for name, value in row.items() if np.ndim(value) or not pd.isna(value)}


def _get_library_matches(row: Mapping[str, Any]) -> list[tuple[str, float]]:
    """Return the name and spectral angle, in degrees, of each library match in ``row``."""
    return [(row[f"match_{rank}"], row[f"angle_{rank}"]) for rank in (1, 2, 3) if f"match_{rank}" in row]


def aggregate_objects(objects: pd.DataFrame, size_column: str) -> dict[str, list[tuple[Any, ...]]]:
    """Return (value, count, size, best score) rows for each column that varies, by descending size."""
    aggregations = {"count": ("id", "size"), "size": (size_column, "sum"), "best": ("score", "max")}
    return {
        column: list(objects.groupby(column).agg(**aggregations).nlargest(len(objects), "size").itertuples())
        for column in ("material", "signature", "detection", "scene")
        if column in objects and objects[column].nunique() > 1
    }


def build_signature_chart(layers: xr.Dataset) -> Chart | None:
    """Chart the target spectra recorded in a map, or return None if it has none."""
    spectra = (layers.attrs.get("spectra") or [])[:_MAX_CHART_SIGNATURES]
    names = list_known_classes(layers, "signature")
    names = [*names, *(f"signature {number + 1}" for number in range(len(names), len(spectra)))]
    colours = list(map(get_class_colour, range(len(names))))
    if has_material_legend(layers):
        legend = Legend.from_attrs("material", layers["material"].attrs)
        material_colours = dict(zip(legend.names, legend.colours, strict=True))
        for index, name in enumerate(names):  # such as "roof signature 2" or "material 5 signature 1"
            material = name.rpartition(" signature ")[0].removeprefix("material ")
            colours[index] = material_colours.get(material, colours[index])
    return _build_coloured_chart(spectra, layers.attrs.get("wavelengths"), names, colours)


class KindEntry(NamedTuple):
    """One cluster of unknown pixels."""

    row: dict[str, Any]  # without missing values
    colour: Colour
    matches: list[tuple[str, float]]


def summarize_unknown_kinds(kinds: UnknownKinds) -> tuple[list[KindEntry], Chart | None]:
    """Return an entry per kind, and the chart of their mean spectra."""
    names = next(iter(kinds.maps.values()))["kind"].attrs["names"]
    colours = [get_class_colour(names.index(name)) for name in kinds.table["kind"]]
    rows = map(_drop_missing_values, kinds.table.to_dict("records"))
    wavelengths = kinds.spectra.coords.get("wavelength")
    chart = _build_coloured_chart(kinds.spectra.to_numpy(), wavelengths, kinds.table["kind"], colours)
    entries = [
        KindEntry(row, colour, _get_library_matches(row)) for row, colour in zip(rows, colours, strict=True)
    ]
    return entries, chart


def _build_coloured_chart(spectra: Any, wavelengths: Any, names: Any, colours: list[Colour]) -> Chart | None:
    series = [
        SpectrumSeries(values, wavelengths, name, format_colour(colour))
        for values, name, colour in zip(spectra, names, colours, strict=False)
    ]
    return build_spectra_chart(series)
