"""The formatting of numbers, areas and class names in the report."""

import math
from collections.abc import Iterable

import xarray as xr

from milmd_dask.io.maps.legend import Legend

_MAX_LISTED_CLASSES = 8


def list_known_classes(layers: xr.Dataset, layer: str) -> list[str]:
    """Return the names in a layer's legend other than unknown, or none if the map has no such legend."""
    if layer not in layers or "names" not in layers[layer].attrs:
        return []
    legend = Legend.from_attrs(layer, layers[layer].attrs)
    return [name for code, name in zip(legend.codes, legend.names, strict=True) if code != legend.unknown]


def format_class_name(name: object) -> str:
    """Return a class name, with a prefix if it is a number that could be read as a quantity."""
    return f"class {name}" if str(name).isdigit() else str(name)


def format_class_list(names: Iterable[object]) -> str:
    """Join the first ``_MAX_LISTED_CLASSES`` class names as in a sentence."""
    items = list(map(format_class_name, names))
    if len(items) > _MAX_LISTED_CLASSES + 1:
        items[_MAX_LISTED_CLASSES:] = [f"{len(items) - _MAX_LISTED_CLASSES:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_number(value: float) -> str:
    """Format ``value`` with three significant digits, or as an integer from 100 upwards."""
    if not math.isfinite(value):
        return "n/a" if math.isnan(value) else f"{value:g}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def format_score(value: float) -> str:
    """Format ``value`` with trailing zeros, so that a column of scores is aligned."""
    return f"{value:#.3g}" if abs(value) < 99.9 else format_number(value)


def format_percent(fraction: float) -> str:
    """Format ``fraction`` as a percentage that is 0% or 100% only if it is exactly that."""
    if math.isnan(fraction):
        return "n/a"
    if 0 < fraction < 1e-5:
        return "under 0.001%"
    if 0.999 < fraction < 1:
        return "over 99.9%"
    return f"{100 * fraction:.{2 if fraction < 0.1 else 3}g}%"


def format_length(metres: float) -> str:
    return f"{metres / 1000:,g} km" if metres >= 1000 else f"{metres:g} m"


def format_area(size: float, is_metric: bool, reference_size: float | None = None) -> str:
    """Format ``size`` in pixels or, if ``is_metric``, in a unit that also suits ``reference_size`` (m²)."""
    if math.isnan(size):
        return "n/a"
    if not is_metric:
        return f"{size:,.0f}\N{NO-BREAK SPACE}px"
    largest = max(size, reference_size or 0)
    unit, name = (1e6, "km²") if largest >= 1e8 else (1e4, "ha") if largest >= 1e4 else (1, "m²")
    return f"{format_number(size / unit)}\N{NO-BREAK SPACE}{name}"


def format_interval(lower: float, upper: float, is_metric: bool, reference_size: float) -> str:
    """Format a range of areas, with the unit once."""
    lower_text = format_area(lower, is_metric, max(upper, reference_size)).partition("\N{NO-BREAK SPACE}")[0]
    return f"{lower_text} to {format_area(upper, is_metric, reference_size)}"
