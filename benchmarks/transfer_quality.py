"""Accuracy on another acquisition, with default parameters and beside the peers, as Markdown tables.

To run some suites only, name them first: gulfport, detection, classes, open-set.
"""

import importlib
import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import milmd_dask as md
from benchmarks.detection_quality import fit_forest
from benchmarks.tables import load_tasks, print_table

_SUITES = ("gulfport", "detection", "classes", "open-set")


def measure_map(model: Any, task: Any, **options: Any) -> tuple[float, ...]:
    layers = model.map(task.test_cube, **options)
    return task.compute_metrics(layers["score"].to_numpy(), layers.attrs["threshold"])


def benchmark_gulfport(tasks: Any) -> None:
    """The peers are told the number of cloths. The published search gets two signatures for one cloth."""
    rows = {}
    for name, make_task in tasks.GULFPORT.items():
        task = make_task()
        bags = md.make_bags(task.cube, task.labels)
        cloth_count = len(tasks.CLOTHS) if name.endswith("all") else 1
        model = md.MILMD().fit(bags)
        published = [md.MILMD(max(2, cloth_count), refine=refine).fit(bags) for refine in ("none", "ascent")]
        rows[name] = [
            *measure_map(model, task),
            *measure_map(model, task, align=False),
            *measure_map(md.MIACE(cloth_count).fit(bags), task, align=False),
            *(measure_map(peer, task, align=False)[0] for peer in published),
        ]
    columns = [f"{name}{metric}" for name in ("", "Unaligned ", "MI-ACE ") for metric in ("NAUC", "FAR")]
    print_table("Gulfport", [*columns, '`refine="none"` NAUC', '`"ascent"` NAUC'], rows)


def benchmark_detection(tasks: Any) -> None:
    rows = {}
    for name, make_task in tasks.DETECTION.items():
        task = make_task()
        bags = md.make_bags(task.cube, task.labels)
        model = md.MILMD().fit(bags)
        adapted_auc, _, adapted_rate = measure_map(model.with_background(task.test_cube), task)
        rows[name] = [
            *measure_map(model, task),
            *measure_map(model, task, align=False)[:2],
            adapted_auc,
            adapted_rate,
            *measure_map(md.MIACE().fit(bags), task, align=False)[:2],
            *task.compute_metrics(ndimage.gaussian_filter(fit_forest(bags)(task.test_cube), 1))[:2],
        ]
    columns = ["AUC", "NAUC", "FAR", "Unaligned AUC", "Unaligned NAUC", "Adapted AUC", "Adapted FAR"]
    columns += [f"{name} {metric}" for name in ("MI-ACE", "Forest") for metric in ("AUC", "NAUC")]
    print_table("Detection in scene pairs", columns, rows)


def benchmark_classes(tasks: Any) -> None:
    rows = {}
    for name, make_task in tasks.CLASSES.items():
        task = make_task()
        X, y = md.class_samples(task.cube, task.labels)
        model = md.KNFST().fit(X, y)
        maps = [model.map(task.test_cube, threshold=1e30, align=align)["class"] for align in ("auto", False)]
        is_labelled = ~np.isnan(task.truth)
        svm = make_pipeline(StandardScaler(), SVC(C=10)).fit(X.to_numpy(), y)
        svm_accuracy = svm.score(task.test_cube[is_labelled], task.truth[is_labelled])
        rows[name.removesuffix(", ()")] = [*map(task.compute_accuracy, maps), svm_accuracy]
    print_table("Class maps: overall accuracy", ["KNFST", "Unaligned", "SVM"], rows)


def benchmark_open_set(tasks: Any) -> None:
    rows = {}
    for name, make_task in tasks.OPEN_SET.items():
        task = make_task()
        X, y = md.class_samples(task.cube, task.labels)
        model = md.KNFST().fit(X, y)
        scaler = StandardScaler().fit(X.to_numpy())
        neighbours = NearestNeighbors(n_neighbors=1).fit(scaler.transform(X.to_numpy()))
        distances = neighbours.kneighbors(scaler.transform(task.test_cube.reshape(-1, X.shape[1])))[0]
        blurred = ndimage.gaussian_filter(distances.reshape(task.truth.shape), 1)
        rows[name] = [
            *measure_map(model, task)[::2],
            *measure_map(model, task, align=False)[::2],
            task.compute_metrics(blurred)[0],
        ]
    columns = ["AUC", "Known flagged", "Unaligned AUC", "Unaligned flagged", "Blurred nearest neighbour AUC"]
    print_table("Unknown classes", columns, rows)


def main() -> None:
    selected = [sys.argv.pop(1) for argument in sys.argv[1:] if argument in _SUITES]
    load_tasks(__doc__)
    tasks = importlib.import_module("transfer_tasks")
    warnings.simplefilter("ignore", md.DataWarning)  # the flights have no-data borders
    functions = benchmark_gulfport, benchmark_detection, benchmark_classes, benchmark_open_set
    suites = {name: partial(function, tasks) for name, function in zip(_SUITES, functions, strict=True)}
    for name in selected or suites:
        suites[name]()


if __name__ == "__main__":
    main()
