"""Evaluation results: a ROC curve or a confusion matrix, and the metrics derived from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from milmd_dask.display import SummaryTable, format_html_table, format_names
from milmd_dask.errors import InputError
from milmd_dask.numerics.stratified import estimate_area_matrix, estimate_class_areas
from milmd_dask.types import Floats, Ints

type RateUnit = Literal["pixel", "m2"]


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The ROC curve and detection metrics that ``evaluate`` returns.

    Attributes
    ----------
    thresholds : The curve's thresholds, descending. A score is a detection if it is at least the threshold.
    hits, false_alarms : The numbers of targets and of background pixels detected at each threshold.
    auc_error : An upper bound on the error of ``auc``: 0 unless targets have over 262,144 distinct scores.
    n_skipped : The number of target and background pixels that are NaN or covered by an earlier map.
    pixel_area : In square metres, or None if the map has no CRS.
    threshold : The threshold in the map's attributes, if any, unless only some of its materials were scored.
    target_classes, background_classes : The names of the label classes in each role. The background's include
        "unlabelled" if the pixels without a label count.

    Examples
    --------
    >>> from milmd_dask import evaluate
    >>> result = evaluate([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
    >>> result.auc, result.nauc(0.5), result.detection_rate(0.5)
    (0.75, 0.5, 1.0)
    """

    thresholds: Floats
    hits: Ints
    false_alarms: Ints
    auc_error: float
    n_skipped: int
    pixel_area: float | None
    threshold: float | None = None
    target_classes: Sequence[str] = ()
    background_classes: Sequence[str] = ()

    @property
    def n_targets(self) -> int:
        """The number of target pixels or, with a halo, of target regions."""
        return int(self.hits[-1])

    @property
    def n_background(self) -> int:
        """The number of background pixels."""
        return int(self.false_alarms[-1])

    @property
    def detection_rates(self) -> Floats:
        """The fraction of targets detected at each threshold."""
        return self.hits / self.n_targets

    @property
    def false_alarm_rates(self) -> Floats:
        """The fraction of background pixels detected at each threshold."""
        return self.false_alarms / self.n_background

    @property
    def auc(self) -> float:
        """The area under the curve: the probability that a target outscores a background pixel."""
        return float(np.trapezoid(self.detection_rates, self.false_alarm_rates))

    @property
    def at_threshold(self) -> tuple[float, float] | None:
        """The fractions of targets and of background pixels that score above ``threshold``."""
        if self.threshold is None:
            return None
        index = max(0, int((self.thresholds > self.threshold).sum()) - 1)
        return float(self.detection_rates[index]), float(self.false_alarm_rates[index])

    def nauc(self, max_false_alarm_rate: float = 0.02, per: RateUnit = "pixel") -> float:
        """Return the area under the curve up to a false alarm rate, normalised to [0, 1].

        Parameters
        ----------
        max_false_alarm_rate : A target contributes 0 if this much background outscores or ties it.
        per : The unit of the rate: false alarms per background pixel, or per square metre of background.

        Returns
        -------
        The mean over targets of ``max(0, 1 - false alarm rate / max_false_alarm_rate)``.
        """
        if max_false_alarm_rate == 0:
            raise InputError("NAUC requires a false alarm rate above 0; got 0.")
        limit = self._convert_rate_to_count(max_false_alarm_rate, per)
        return float(np.diff(self.hits) @ np.maximum(0, 1 - self.false_alarms[1:] / limit) / self.n_targets)

    def detection_rate(self, false_alarm_rate: float = 0.02, per: RateUnit = "pixel") -> float:
        """Return the highest detection rate that any threshold achieves within a false alarm rate.

        Parameters
        ----------
        false_alarm_rate, per : The maximum false alarm rate, and its unit as for ``nauc``.

        Returns
        -------
        A fraction of the targets, in [0, 1].
        """
        limit = self._convert_rate_to_count(false_alarm_rate, per) * (1 + 1e-12)  # 0.29 * 100 < 29 as floats
        return float(self.detection_rates[np.searchsorted(self.false_alarms, limit, "right") - 1])

    def _convert_rate_to_count(self, rate: float, per: RateUnit) -> float:
        """Return a false alarm rate as a number of pixels."""
        if per not in ("pixel", "m2"):
            raise InputError(f"per must be 'pixel' or 'm2', not {per!r}.")
        if not 0 <= rate < math.inf or (per == "pixel" and rate > 1):
            raise InputError(f"The false alarm rate must be 0 or more, and at most 1 per pixel; got {rate}.")
        if per == "pixel":
            return rate * self.n_background
        if self.pixel_area is None:
            raise InputError(
                "per='m2' requires the pixel area. Pass pixel_area, "
                "or use a map that has a CRS, with the geo extra installed."
            )
        return rate * self.n_background * self.pixel_area

    def summary(self, false_alarm_rate: float = 0.02, per: RateUnit = "pixel") -> dict[str, Any]:
        """Return the main metrics.

        Parameters
        ----------
        false_alarm_rate, per : Passed to ``nauc`` and ``detection_rate``.

        Returns
        -------
        The metrics by name, serialisable as strict JSON.
        """
        rates = self.at_threshold
        return {
            "auc": self.auc,
            "auc_error": self.auc_error,
            "nauc": self.nauc(false_alarm_rate, per),
            "detection_rate": self.detection_rate(false_alarm_rate, per),
            "false_alarm_rate": float(false_alarm_rate),
            "per": per,
            "at_threshold": rates and {"threshold": self.threshold, "found": rates[0], "flagged": rates[1]},
            "targets": self.n_targets,
            "background_pixels": self.n_background,
            "skipped_pixels": self.n_skipped,
            "pixel_area_m2": self.pixel_area,
        }

    @property
    def class_roles(self) -> dict[str, list[str]]:
        """``target_classes`` and ``background_classes`` by name, to display beside ``summary``."""
        return {
            "target_classes": list(self.target_classes),
            "background_classes": list(self.background_classes),
        }

    def __repr__(self) -> str:
        return (
            f"Evaluation(auc={self.auc:.4f}, nauc={self.nauc():.4f}, n_targets={self.n_targets}, "
            f"n_background={self.n_background}, n_skipped={self.n_skipped}, "
            f"targets=[{format_names(self.target_classes)}], "
            f"background=[{format_names(self.background_classes)}])"
        )

    def _repr_html_(self) -> str:
        return format_html_table("Evaluation", self.summary() | self.class_roles)


@dataclass(frozen=True, repr=False, eq=False)
class ClassEvaluation:
    """The confusion matrix, accuracy and class areas that ``evaluate_classes`` returns.

    Attributes
    ----------
    confusion : Labelled pixel counts by true class (rows) and mapped class (columns), including unknown.
    pixels : The pixel count of each class in the whole map, labelled or not.
    areas : The area of each class in square metres, or None if the map has no CRS.
    unknown_classes : The label classes that the map does not have. They are counted in the unknown row.
    n_skipped : The number of labelled pixels that are no-data in the map, or have conflicting labels.
    is_random_sample : If true, every accuracy weights a label by the area that it represents.

    Examples
    --------
    >>> from milmd_dask import evaluate_classes
    >>> mapped = np.array(["oak", "oak", "ash", "ash"])
    >>> evaluate_classes(mapped, ["oak", "oak", "oak", "ash"]).by_class["recall"].round(2)
    class
    ash        1.00
    oak        0.67
    unknown     NaN
    Name: recall, dtype: float64
    """

    confusion: pd.DataFrame
    pixels: pd.Series
    areas: pd.Series | None
    unknown_classes: list[str]
    n_skipped: int
    is_random_sample: bool = False

    @property
    def _sizes(self) -> Floats:
        return np.asarray(self.pixels if self.areas is None else self.areas, float)

    @property
    def _matrix(self) -> Floats:
        """The confusion matrix: as counts or, for a random sample, as estimated areas."""
        counts = self.confusion.to_numpy()
        return estimate_area_matrix(counts, self._sizes) if self.is_random_sample else np.asarray(counts)

    @property
    def n_labelled(self) -> int:
        """The number of evaluated pixels."""
        return int(self.confusion.to_numpy().sum())

    @property
    def accuracy(self) -> float:
        """The fraction of labelled pixels mapped correctly. Unknown is correct for an untrained class."""
        return float(np.trace(self._matrix) / self._matrix.sum())

    @property
    def mean_recall(self) -> float:
        """The mean recall over the classes that have labels, which is not biased by class size."""
        return float(self.by_class["recall"].mean())

    @property
    def kappa(self) -> float:
        """Cohen's kappa: 0 for chance agreement and 1 for perfect. NaN if there is only one class."""
        fractions = self._matrix / self._matrix.sum()
        chance = float(fractions.sum(axis=0) @ fractions.sum(axis=1))
        return (self.accuracy - chance) / (1 - chance) if chance < 1 else np.nan

    @property
    def area_table(self) -> pd.DataFrame:
        """The table of ``measure_areas``, which has estimates only for a random sample."""
        table = build_area_table(self.pixels, self.areas)
        if self.is_random_sample:
            unit = "pixels" if self.areas is None else "m2"
            columns = [f"{name}_{unit}" for name in ("estimated", "lower", "upper")]
            table[columns] = np.transpose(estimate_class_areas(self.confusion.to_numpy(), self._sizes))
        return table

    @property
    def by_class(self) -> pd.DataFrame:
        """The areas, ``labelled``, ``recall`` (producer's accuracy) and ``precision`` (user's accuracy)."""
        correct = pd.Series(np.diag(self._matrix), self.pixels.index)
        return self.area_table.drop(columns="fraction").assign(
            labelled=self.confusion.sum(axis=1),
            recall=correct / self._matrix.sum(axis=1),
            precision=correct / self._matrix.sum(axis=0),
        )

    def summary(self) -> dict[str, Any]:
        """Return all metrics.

        Returns
        -------
        The metrics by name, the per-class table and the confusion matrix, serialisable as strict JSON.
        """
        return {
            "accuracy": self.accuracy,
            "mean_recall": self.mean_recall,
            "kappa": None if np.isnan(self.kappa) else self.kappa,
            "labelled_pixels": self.n_labelled,
            "skipped_pixels": self.n_skipped,
            "counted_as_unknown": self.unknown_classes,
            "classes": summarize_frame(self.by_class),
            "confusion": SummaryTable(self.confusion.to_dict("index"), index_label="true \\ mapped"),
        }

    def __repr__(self) -> str:
        return (
            f"ClassEvaluation(accuracy={self.accuracy:.4f}, mean_recall={self.mean_recall:.4f}, "
            f"n_classes={len(self.confusion)}, n_labelled={self.n_labelled})"
        )

    def _repr_html_(self) -> str:
        metrics = {
            name: value for name, value in self.summary().items() if not isinstance(value, SummaryTable)
        }
        tables = (table.to_html(max_rows=60, max_cols=30) for table in (self.by_class, self.confusion))
        return format_html_table("Class evaluation", metrics) + "".join(tables)


def build_area_table(pixels: pd.Series, areas: pd.Series | None) -> pd.DataFrame:
    """Return the columns ``pixels``, ``area_m2`` if it is known, and ``fraction``."""
    sizes = pixels if areas is None else areas
    return pd.concat([pixels, areas], axis=1).assign(fraction=sizes / sizes.sum())


def summarize_frame(frame: pd.DataFrame) -> SummaryTable:
    """Return the rows of ``frame`` by index, with None for missing values."""
    return SummaryTable(frame.astype(object).where(frame.notna(), None).to_dict("index"))
