"""Plots of models and curves. Each function draws on ``ax`` or a new figure, and returns the axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from milmd_dask.data.inputs import as_pixels, to_numpy
from milmd_dask.errors import InputError, import_optional
from milmd_dask.evaluation.results import Evaluation
from milmd_dask.types import ArrayLike
from milmd_dask.visualization.images import insert_band_gaps

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from milmd_dask.estimators.targets.detector import TargetDetector
    from milmd_dask.estimators.targets.milmd import MILMD

_MAX_LEGEND_LINES = 12


def plot_signatures(model: TargetDetector | ArrayLike, ax: Axes | None = None) -> Axes:
    """Plot a model's signatures, or any spectra, by wavelength. Lines break at bad and missing bands.

    Parameters
    ----------
    model : A fitted detector, or spectra of shape (spectrum, band).
    ax : The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> len(plot_signatures(np.eye(3), create_figure(4, 3).subplots()).lines)
    3
    """
    source: Any = model
    has_background = hasattr(source, "named_spectra")
    spectra = as_pixels(source.named_spectra() if has_background else source)
    values = np.atleast_2d(to_numpy(spectra.data))
    names = spectra.row_names or [f"spectrum {i + 1}" for i in range(len(values))]
    positions = np.arange(spectra.n_bands) if spectra.wavelengths is None else spectra.wavelengths
    ax = ensure_axes(ax)
    lines = ax.plot(*insert_band_gaps(positions, values), linewidth=1.2)
    if has_background:
        mean = np.full((1, spectra.n_bands), np.nan)
        mean[0, source.good_bands_] = source.mean_
        lines += ax.plot(*insert_band_gaps(positions, mean), color="0.3", linestyle=":", linewidth=1.2)
        names = [*names, "background"]
    if len(lines) <= _MAX_LEGEND_LINES:
        add_legend(ax, lines, names)
    x_label = "band" if spectra.wavelengths is None else "wavelength (nm)"
    ax.set(xlabel=x_label, ylabel="value", title="Signatures")
    return ax


def plot_roc(evaluation: Evaluation, ax: Axes | None = None, *, label: str = "") -> Axes:
    """Plot the detection rate against the false-alarm rate, on a logarithmic x axis.

    Parameters
    ----------
    evaluation : The result of ``evaluate``.
    ax : The axes to draw on. By default, those of a new figure.
    label : The curve's name in the legend.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> from milmd_dask import evaluate
    >>> result = evaluate([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
    >>> plot_roc(result, create_figure(4, 3).subplots(), label="ACE").lines[0].get_label()
    'ACE AUC 0.750'
    """
    if not isinstance(evaluation, Evaluation):
        raise InputError(f"evaluation must be the result of evaluate; got {type(evaluation).__name__}.")
    ax = ensure_axes(ax)
    min_rate = 1 / evaluation.n_background
    rates = np.maximum(evaluation.false_alarm_rates, min_rate / 2)
    ax.plot(rates, evaluation.detection_rates, label=f"{label} AUC {evaluation.auc:.3f}".strip())
    ax.set(xscale="log", xlim=(min(min_rate, 0.1), 1), ylim=(0, 1.02), title="ROC")
    ax.set(xlabel="false alarm rate", ylabel="detection rate")
    ax.legend(frameon=False, loc="lower right")
    return ax


def plot_history(model: MILMD, ax: Axes | None = None) -> Axes:
    """Plot the held-out bag AUC per annealing stage or, without annealing, the objective J per step.

    Parameters
    ----------
    model : A fitted ``MILMD``.
    ax : The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> from milmd_dask import MILMD
    >>> plot_history(MILMD())
    Traceback (most recent call last):
    milmd_dask.errors.InputError: model must be a fitted MILMD; this MILMD has no history.
    """
    stage_aucs, objectives = (getattr(model, name, ()) for name in ("held_out_auc_", "history_"))
    is_annealed = np.size(stage_aucs) > 0
    if not is_annealed and not np.size(objectives):
        raise InputError(f"model must be a fitted MILMD; this {type(model).__name__} has no history.")
    ax = ensure_axes(ax)
    ax.plot(stage_aucs if is_annealed else objectives, marker=".")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="stage" if is_annealed else "step", title="History")
    ax.set(ylabel="held-out bag AUC" if is_annealed else "objective J")
    return ax


def create_figure(width: float, height: float) -> Figure:
    """Return a figure, sized in inches, that needs no display and is not registered with pyplot."""
    figure_class = import_optional("matplotlib.figure", "plot").Figure
    figure: Figure = figure_class((width, height), layout="constrained")
    return figure


def ensure_axes(ax: Axes | None) -> Axes:
    """Return ``ax``, or the axes of a new pyplot figure."""
    if ax is None:
        ax = import_optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    return ax


def add_legend(ax: Axes, handles: list[Any], names: list[str], **legend_options: Any) -> None:
    """Add a legend whose ``names`` are plain text, even if they contain dollar signs."""
    for text in ax.legend(handles, names, frameon=False, **legend_options).get_texts():
        text.set_parse_math(False)
