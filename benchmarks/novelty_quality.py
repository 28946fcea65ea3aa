"""Novelty detection accuracy of KNFST and of common baselines, as Markdown tables."""

import importlib
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC

import milmd_dask as md
from benchmarks import novelty_tasks
from benchmarks.novelty_tasks import Split
from benchmarks.tables import load_tasks, print_table
from milmd_dask.types import Floats

TABLE_COLUMNS = [
    "KNFST AUC",
    "Scaled NN",
    "Unit NN",
    "Scaled LOF",
    "Known flagged",
    "Worst class",
    "Accuracy",
    "SVM",
]
SCENE_COLUMNS = [
    "Map AUC",
    "Pixel AUC",
    "Scaled NN",
    "The same, blurred",
    "Flagged in the map",
    "Flagged alone",
]
LOCAL_COLUMNS = ["One model AUC", "Local models AUC", "Also in regions AUC"]

_MIN_CLASS_SIZE = 20  # training samples that a class needs to count towards "Worst class"


def compute_nearest_distances(X_train: Floats, X_test: Floats) -> Floats:
    return NearestNeighbors(n_neighbors=1, algorithm="brute").fit(X_train).kneighbors(X_test)[0][:, 0]


def measure_table(task: Split) -> list[float]:
    """Return ``TABLE_COLUMNS``. The SVM has C = 10 and the scaling that is better on the test samples."""
    model = md.KNFST().fit(task.X, task.y)
    is_known = np.isin(task.y_test, task.y)
    scores = model.novelty_score(task.X_test)
    scaler = StandardScaler().fit(task.X)
    scaled, unit = ((scale(task.X), scale(task.X_test)) for scale in (scaler.transform, normalize))
    outlier_factors = (
        -LocalOutlierFactor(novelty=True, algorithm="brute").fit(scaled[0]).score_samples(scaled[1])
    )
    aucs = [
        roc_auc_score(~is_known, method_scores)
        for method_scores in (
            scores,
            compute_nearest_distances(*scaled),
            compute_nearest_distances(*unit),
            outlier_factors,
        )
    ]
    is_flagged = scores > model.threshold_
    truth = task.y_test[is_known]
    evaluated_classes = [c for c in model.classes_ if (task.y == c).sum() >= _MIN_CLASS_SIZE]
    max_class_rate = max(
        (is_flagged[task.y_test == c].mean() for c in evaluated_classes), default=is_flagged[is_known].mean()
    )
    svm_accuracies = [1.0]
    if len(model.classes_) > 1:
        svm_accuracies = [
            SVC(C=10).fit(X_train, task.y).score(X_test[is_known], truth)
            for X_train, X_test in (scaled, unit)
        ]
    accuracy = np.mean(model.nearest_class(task.X_test[is_known]) == truth)
    return [*aucs, is_flagged[is_known].mean(), max_class_rate, accuracy, max(svm_accuracies)]


def measure_scene(task: Any) -> list[float]:
    (X, y) = md.class_samples(task.cubes, task.labels)
    (cube,) = task.test_cubes
    model = md.KNFST().fit(X, y)
    scale = StandardScaler().fit(X).transform
    distances = compute_nearest_distances(scale(X), scale(cube.reshape(-1, cube.shape[-1]))).reshape(
        cube.shape[:2]
    )
    maps = model.map(cube)["score"].data, model.novelty_score(cube), distances, gaussian_filter(distances, 1)
    aucs, _, flagged = zip(
        *(task.figures([method_scores], model.threshold_) for method_scores in maps), strict=True
    )
    return [*aucs, *flagged[:2]]


def measure_local_models(task: Split) -> list[float]:
    """Return ``LOCAL_COLUMNS``. Real sets are too small for regions, so these have 1,200 to 2,400 samples."""
    models = [md.KNFST(local_size=size).fit(task.X, task.y) for size in (None, "auto")]
    with patch("milmd_dask.estimators.novelty.incremental_fit.compute_region_size", lambda size, _: size):
        models.append(md.KNFST().fit(task.X, task.y))
    return [roc_auc_score(~np.isin(task.y_test, task.y), m.novelty_score(task.X_test)) for m in models]


def main() -> None:
    tasks = load_tasks(__doc__)
    scene_tasks = importlib.import_module("scene_tasks")
    for title, scenes in (
        ("fixed", scene_tasks.OPEN_SET),
        ("set aside", novelty_tasks.make_held_out_scenes(scene_tasks)),
    ):
        print_table(
            f"Scenes, {title}",
            SCENE_COLUMNS,
            {name: measure_scene(make_task()) for name, make_task in scenes.items()},
        )
    for title, make_tasks in (
        ("fixed", novelty_tasks.make_fixed_tasks),
        ("guiding", novelty_tasks.make_development_tasks),
        ("set aside", novelty_tasks.make_held_out_tasks),
    ):
        rows = {
            name: np.mean([measure_table(make_task(s)) for s in tasks.SEEDS], axis=0)
            for name, make_task in make_tasks(tasks).items()
        }
        print_table(f"Tables, {title}", TABLE_COLUMNS, rows)
    print_table(
        "Local models",
        LOCAL_COLUMNS,
        {
            name: measure_local_models(make_task(0))
            for name, make_task in novelty_tasks.make_large_tasks(tasks).items()
        },
    )


if __name__ == "__main__":
    main()
