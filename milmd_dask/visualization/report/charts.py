"""Line charts, as SVG paths and axis ticks for the report's templates."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from milmd_dask.evaluation.results import Evaluation
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.types import Floats
from milmd_dask.visualization.images import insert_band_gaps

PRIMARY_COLOUR = "#14507d"
SECONDARY_COLOUR = "#9aa5b1"

_MAX_POINTS = 500  # per line
_MAX_MULTISPECTRAL_BANDS = 20  # such bands are far apart by design, so their line does not break


class Tick(NamedTuple):
    position_percent: float  # along the axis
    value: float
    text: str


class Line(NamedTuple):
    path: str  # SVG path in a 1000 x 1000 box, with the origin at the top left
    name: str
    colour: str


class SpectrumSeries(NamedTuple):
    values: Any  # (band,)
    wavelengths: Any  # (band,) or None
    name: str
    colour: str


class Chart(NamedTuple):
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    x_title: str


def round_down(value: float) -> float:
    """Return the largest number of the form {1, 2, 5} x 10**n that does not exceed ``value``."""
    power = 10.0 ** math.floor(math.log10(value))
    return power * max(step for step in (1, 2, 5) if step * power <= value * (1 + 1e-9))


def compute_ticks(start: float, end: float, max_intervals: float) -> list[Tick]:
    """Return ticks at round values, which split ``start`` to ``end`` into at most ``max_intervals``."""
    span = abs(end - start)
    step = round_down(span / max_intervals)
    while span / step > max_intervals:
        step = round_down(2.5 * step)
    values = step * np.arange(math.ceil(min(start, end) / step), math.floor(max(start, end) / step) + 1)
    decimals = max(0, -math.floor(math.log10(step)))
    format_spec = f",.{decimals}f" if 1e-8 < step < 1e8 else ".3g"
    return [
        Tick(100 * (value - start) / (end - start), value, f"{value:{format_spec}}")
        for value in values.tolist()
    ]


def format_svg_path(points: Floats) -> str:
    """Return an SVG path through ``points``, shape (n, 2). It breaks at NaN; isolated points are dots."""
    is_finite = np.asarray(np.isfinite(points).all(axis=1))
    continues_line = np.append(False, is_finite[:-1])[is_finite]
    pairs = (f"{x:g} {y:g}" for x, y in points[is_finite].round(1).tolist())
    return "".join(
        f"L{pair}" if is_continued else f"M{pair}h0"
        for pair, is_continued in zip(pairs, continues_line, strict=True)
    )


def build_spectra_chart(spectra: Sequence[SpectrumSeries]) -> Chart | None:
    """Chart ``spectra`` by wavelength or band index, omitting those that lack the first one's axis."""
    if not spectra:
        return None
    uses_band_index = spectra[0].wavelengths is None
    curves = []
    for series in spectra:
        values = np.array(series.values, float)
        if np.isfinite(values).any() and (series.wavelengths is None) == uses_band_index:
            x_values = np.arange(len(values)) if uses_band_index else np.asarray(series.wavelengths, float)
            indices = select_evenly_spaced(len(values), _MAX_POINTS)
            curve = np.column_stack(insert_band_gaps(x_values[indices], values[None, indices]))
            curves.append(
                (curve if len(values) > _MAX_MULTISPECTRAL_BANDS else curve[np.isfinite(curve[:, 1])], series)
            )
    if not curves:
        return None
    points = np.concatenate([curve for curve, _ in curves])
    points = points[np.isfinite(points).all(axis=1)]
    low = np.minimum(points.min(axis=0), (np.inf, 0))
    high = points.max(axis=0)
    # Clip noise spikes near the water bands, which would otherwise compress the y range of the curves.
    high[1] = min(high[1], 1.3 * max(np.nanpercentile(curve[:, 1], 98) for curve, _ in curves) - 0.3 * low[1])
    span = np.where(high > low, high - low, 1) * (1, 1.05)
    lines = [
        Line(_format_unit_path((curve - low) / span), series.name, series.colour) for curve, series in curves
    ]
    x_ticks = compute_ticks(low[0], low[0] + span[0], 6)
    y_ticks = compute_ticks(low[1], low[1] + span[1], 4)
    x_ticks = [tick._replace(text=tick.text.replace(",", "")) for tick in x_ticks]
    return Chart(lines, x_ticks, y_ticks, "band" if uses_band_index else "wavelength (nm)")


def build_roc_chart(evaluation: Evaluation) -> Chart:
    """Chart the ROC curve, with the false-alarm rate on a logarithmic axis."""
    decades = min(max(1, math.ceil(math.log10(evaluation.n_background))), 5)
    x_values = 1 + np.log10(np.maximum(evaluation.false_alarm_rates, 10.0**-decades)) / decades
    points = np.column_stack([x_values, evaluation.detection_rates])
    _, indices = np.unique((points.sum(axis=1) * _MAX_POINTS).round(), return_index=True)
    x_ticks = [
        Tick(100 * (1 - decade / decades), -decade, f"{100 * 10.0**-decade:g}%")
        for decade in range(decades + 1)
    ]
    y_ticks = [Tick(percent, percent, f"{percent}%") for percent in range(0, 101, 25)]
    line = Line(_format_unit_path(points[indices]), "targets found", PRIMARY_COLOUR)
    return Chart([line], x_ticks, y_ticks, "background flagged")


def _format_unit_path(unit_points: Floats) -> str:
    """Return the SVG path of points in the unit square, scaled to 1000 and with y flipped."""
    return format_svg_path(np.round(1000 * (unit_points * (1, -1) + (0, 1))))
