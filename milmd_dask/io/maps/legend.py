"""Legends of integer layers: class codes, names and colours, and the markers of unknown and no-data."""

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Self
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.io.maps.colours import REMAINDER_COLOUR, UNKNOWN_COLOUR, Colour, assign_colours
from milmd_dask.io.maps.schema import NO_MATERIAL_CODE, NODATA_CODE
from milmd_dask.types import Ints, Values

# The default markers in the output of ``classify``, for string classes and for numeric classes.
UNKNOWN_NAME = "unknown"
NODATA_NAME = "no data"
UNKNOWN_LABEL = -1
NODATA_LABEL = -2

_REMAINDER_NAME = "other"
_MAX_CLASS_CODE = 2**30
_MAX_COLOUR_TABLE_SIZE = 2**16  # GDAL's categories and colour tables have an entry for every code from 0
# The name, GDAL field type and GDAL field usage of each column.
_ATTRIBUTE_TABLE_COLUMNS = (("Value", 0, 5), ("Class", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8))


@dataclass(frozen=True)
class Legend:
    """The codes of an integer layer and their names, including the ``unknown`` code if there is one."""

    codes: list[int]
    names: list[str]
    unknown: int | None
    declared_colours: Sequence[str] = ()  # "#rrggbb" for each code, or "" for the default

    @classmethod
    def from_attrs(cls, name: Hashable, attrs: Mapping[Any, Any]) -> Self:
        """Parse the attributes of the layer ``name``, which must contain ``names``."""
        names = list(map(str, attrs["names"]))
        codes = list(map(int, _get_codes(attrs)))
        # Class maps of version 0.1 number their names from 0, and the last one is unknown.
        unknown = attrs.get("unknown", codes[-1] if name == "class" and "codes" not in attrs else None)
        if unknown is not None and unknown not in codes:
            codes.append(int(unknown))
            names.append(UNKNOWN_NAME)
        return cls(codes, names, None if unknown is None else int(unknown), tuple(attrs.get("colors", ())))

    @classmethod
    def from_classes(cls, classes: Values) -> Self:
        """Build a ``class`` layer's legend. Integer labels are their own codes; other labels get 1 to n."""
        labels = classes.tolist()
        are_codes = classes.dtype.kind in "biuf" and all(
            abs(label) < _MAX_CLASS_CODE and label == int(label) != NODATA_CODE for label in labels
        )
        codes = list(map(int, labels) if are_codes else range(1, len(labels) + 1))
        unknown = next(2**bits - 1 for bits in count(8) if 2**bits - 1 not in codes)
        names = list(map(str, labels))
        return cls([*codes, unknown], [*names, _make_unique(UNKNOWN_NAME, names)], unknown)

    @classmethod
    def from_materials(cls, materials: Values) -> Self:
        """Build a ``material`` layer's legend, like ``from_classes``. It omits the code of no material."""
        legend = cls.from_classes(np.array(materials.tolist()))
        codes = legend.codes[:-1]
        if NO_MATERIAL_CODE in codes:
            codes = list(range(1, len(codes) + 1))
        return cls(codes, legend.names[:-1], None)

    @classmethod
    def from_class_layer(cls, name: Hashable, attrs: Mapping[Any, Any]) -> Self:
        """Like ``from_attrs``, but with an entry for "no material", which takes the role of unknown."""
        legend = cls.from_attrs(name, attrs)
        if name != "material":
            return legend
        names = [*legend.names, _make_unique(_REMAINDER_NAME, legend.names)]
        return cls([*legend.codes, NO_MATERIAL_CODE], names, NO_MATERIAL_CODE, legend.declared_colours)

    def to_attrs(self) -> dict[str, Any]:
        """Return the layer attributes that store this legend."""
        return {"names": self.names, "codes": self.codes, "unknown": self.unknown}

    def to_code_table(self) -> Ints:
        """Return the codes followed by the no-data code, as an int32 lookup table."""
        return np.array([*self.codes, NODATA_CODE], np.int32)

    @property
    def colours(self) -> list[Colour]:
        """The colour of each code."""
        colours = assign_colours(self.names, self.declared_colours)
        entries = zip(self.codes, colours, strict=True)
        unknown_colour = REMAINDER_COLOUR if self.unknown == NO_MATERIAL_CODE else UNKNOWN_COLOUR
        return [unknown_colour if code == self.unknown else colour for code, colour in entries]

    def find_indices(self, values: Values) -> Ints:
        """Return the index of each value in ``codes``, or -1 for no-data and other missing values."""
        order = np.argsort(self.codes)
        sorted_codes = np.asarray(self.codes)[order]
        nearest = np.searchsorted(sorted_codes, values).clip(max=len(order) - 1)
        return np.where(sorted_codes[nearest] == values, order[nearest], -1)


def _get_codes(attrs: Mapping[Any, Any]) -> Any:
    return attrs.get("codes", range(len(attrs["names"])))


def _make_unique(name: str, existing_names: Container[str]) -> str:
    return _make_unique(f"({name})", existing_names) if name in existing_names else name


def decode_layer(values: Values, attrs: Mapping[Any, Any]) -> Values:
    """Replace each code by its entry in ``attrs["names"]``, if any. No-data and no material become None."""
    if "names" not in attrs:
        return values
    names = {NO_MATERIAL_CODE: None, NODATA_CODE: None} | dict(
        zip(_get_codes(attrs), attrs["names"], strict=True)
    )
    return np.array([names.get(code, code) for code in values.tolist()], object)


def make_label_table(classes: Values, unknown: object = None, nodata: object = None) -> Values:
    """Return the class labels followed by markers of unknown and no-data that differ from all of them."""
    labels = classes.tolist()
    has_names = classes.dtype.kind == "U"
    markers = ((unknown, UNKNOWN_NAME, UNKNOWN_LABEL), (nodata, NODATA_NAME, NODATA_LABEL))
    for marker, default_name, default_label in markers:
        if marker is None and has_names:
            marker = _make_unique(default_name, labels)
        elif marker is None and default_label in labels:
            marker = min(label for label in labels if not isinstance(label, str)) - 1
        elif marker is None:
            marker = default_label
        elif marker in classes.tolist():
            raise InputError(
                f"{marker!r} is one of the classes, so it cannot be a marker. Pass another value."
            )
        labels.append(marker)
    is_homogeneous = all(isinstance(label, str) == has_names for label in labels)
    return np.array(labels, None if is_homogeneous else object)


def make_class_lookup(legend: Legend | None, unknown: object = None) -> dict[Any, str | None]:
    """Return the class name of each code or marker, with None for no-data.

    Without a ``legend``, the markers are those of ``classify``, unless ``unknown`` is given.
    """
    if legend is not None:
        return {NODATA_CODE: None} | dict(zip(legend.codes, legend.names, strict=True))
    if unknown is None:
        return {UNKNOWN_LABEL: UNKNOWN_NAME, NODATA_LABEL: None, NODATA_NAME: None}
    return {NODATA_CODE: None, NODATA_NAME: None, unknown: UNKNOWN_NAME}


def format_legend_tags(legend: Legend) -> dict[str, str]:
    """Return a legend as band tags, which unlike a sidecar are stored inside the GeoTIFF."""
    entries = zip(legend.codes, legend.names, strict=True)
    return {f"CLASS_{code}": _replace_control_characters(name) for code, name in entries}


def format_legend_xml(legends: Mapping[int, Legend]) -> bytes:
    """Return a GeoTIFF's ``.aux.xml`` sidecar for the legends of its bands, which are numbered from 1."""
    dataset = Element("PAMDataset")
    for band_number, legend in legends.items():
        band = SubElement(dataset, "PAMRasterBand", band=str(band_number))
        entries = zip(map(_replace_control_characters, legend.names), legend.colours, strict=True)
        rows = dict(sorted(zip(legend.codes, entries, strict=True)))
        table = SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
        for index, column in enumerate(_ATTRIBUTE_TABLE_COLUMNS):
            field = SubElement(table, "FieldDefn", index=str(index))
            for tag, value in zip(("Name", "Type", "Usage"), column, strict=True):
                SubElement(field, tag).text = str(value)
        for index, (code, (name, colour)) in enumerate(rows.items()):
            row = SubElement(table, "Row", index=str(index))
            for value in (code, name, *colour):
                SubElement(row, "F").text = str(value)
        if not rows or min(rows) < 0 or max(rows) >= _MAX_COLOUR_TABLE_SIZE:
            continue
        categories = SubElement(band, "CategoryNames")
        for code in range(max(rows) + 1):
            SubElement(categories, "Category").text = rows[code][0] if code in rows else ""
        if band_number == 1:  # GDAL ignores a colour table on any other band of a GeoTIFF
            SubElement(band, "ColorInterp").text = "Palette"
            colours = SubElement(band, "ColorTable")
            for code in range(max(rows) + 1):
                rgba = (*rows[code][1], 255) if code in rows else (0, 0, 0, 0)
                SubElement(colours, "Entry", {f"c{i}": str(channel) for i, channel in enumerate(rgba, 1)})
    return tostring(dataset, "unicode").encode()


def _replace_control_characters(name: str) -> str:
    """Replace the characters that XML cannot represent by spaces."""
    return "".join(character if character.isprintable() else " " for character in name)
