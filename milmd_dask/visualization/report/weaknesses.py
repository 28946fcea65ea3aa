"""The reasons not to rely on a map. A report states them first, and then does not headline an area."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from milmd_dask.evaluation.results import ClassEvaluation, Evaluation
from milmd_dask.visualization.report.formatting import format_class_list, format_percent

_MIN_AUC = 0.8
_MIN_ACCURACY = 0.7
_MIN_RATE = 0.5  # of detection, recall and precision: below it, the map is more often wrong than right
_MIN_CLASS_LABELS = 5  # fewer say too little about a class


def list_weaknesses(
    scene_attrs: Sequence[Mapping[Any, Any]],
    evaluation: Evaluation | ClassEvaluation | None,
    is_model_threshold: bool,
) -> list[str]:
    """Return a sentence for each weakness. An evaluation of the map supersedes the evidence from training."""
    if isinstance(evaluation, ClassEvaluation):
        return list(_assess_classes(evaluation))
    if evaluation is not None:
        rates = evaluation.at_threshold if is_model_threshold else None
        return list(_assess_detection("Against the check labels", evaluation.auc, rates and rates[0]))
    return list(_assess_training(scene_attrs, is_model_threshold))


def _assess_detection(test: str, auc: float | None, detection_rate: float | None) -> Iterator[str]:
    if auc is not None and auc < _MIN_AUC:
        yield (
            f"{test}, the model separates target from background poorly: its AUC is {auc:.2f}, where "
            "guessing gives 0.5 and a perfect model 1."
        )
    elif detection_rate is not None and detection_rate < _MIN_RATE:
        yield f"{test}, the threshold finds only {format_percent(detection_rate)} of the targets."


def _assess_classes(result: ClassEvaluation) -> Iterator[str]:
    if result.accuracy < _MIN_ACCURACY:
        yield f"Against the check labels, only {format_percent(result.accuracy)} of the map is right."
    table = result.by_class
    is_missed = (table["recall"] < _MIN_RATE) & (table["labelled"] >= _MIN_CLASS_LABELS)
    is_wrong = (table["precision"] < _MIN_RATE) & (result.confusion.sum() >= _MIN_CLASS_LABELS)
    if is_missed.any():
        yield f"The map misses more than half of the {format_class_list(table.index[is_missed])} pixels."
    if is_wrong.any():
        yield f"Most of what is mapped as {format_class_list(table.index[is_wrong])} is something else."


def _assess_training(scene_attrs: Sequence[Mapping[Any, Any]], is_model_threshold: bool) -> Iterator[str]:
    test = "On labelled areas that were withheld from training"
    held_out = scene_attrs[0].get("held_out") or {}
    detection_rate = held_out.get("detection_rate") if is_model_threshold else None
    yield from _assess_detection(test, held_out.get("auc"), detection_rate)
    if (accuracy := scene_attrs[0].get("held_out_accuracy")) is not None and accuracy < _MIN_ACCURACY:
        yield f"{test}, only {format_percent(accuracy)} of the pixels got the right class."
    accuracies = scene_attrs[0].get("held_out_materials") or {}
    if confused := [name for name, accuracy in accuracies.items() if accuracy < _MIN_ACCURACY]:
        yield f"{test}, the model often takes {format_class_list(confused)} for another material."
    statuses = [(attrs.get("alignment") or {}).get("status") for attrs in scene_attrs]
    if count := statuses.count("too little in common"):
        scenes = "The scene is" if len(statuses) == 1 else f"{count:,} of the {len(statuses):,} scenes are"
        yield f"{scenes} too unlike the training imagery to correct for differences in lighting and sensor."
