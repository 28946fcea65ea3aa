"""Accuracy of maps of several materials from a few rough labels, beside a random forest, as Markdown tables.

To run some suites only, name them first: fixed, development, held-out, alone, gulfport, library.
"""

import importlib
import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score

import milmd_dask as md
from benchmarks.library_tasks import benchmark_libraries
from benchmarks.tables import load_tasks, print_table
from benchmarks.unseen_tasks import Tasks

_SUITES = ("fixed", "development", "held-out", "alone", "gulfport", "library")


def make_extra_tasks(tasks: Any) -> tuple[Tasks, Tasks]:
    """Return further tasks that influenced the design, like the fixed ones, and others that did not."""

    def make_task(source: Any, materials: tuple[int, ...], block_size: int) -> Any:
        load = source if callable(source) else partial(tasks.load_labelled_scene, source)
        return partial(tasks.make_material_task, load, materials, block_size)

    development = {
        "pines 3, 5, 10, 12": make_task(tasks.pines, (3, 5, 10, 12), 20),
        "potsdam 2, 3, 4": make_task(tasks.load_potsdam_mosaic, (2, 3, 4), 32),
        "pavia centre 1, 3, 4, 7": make_task(tasks.PAVIA[1], (1, 3, 4, 7), 25),
        "houston 2013 1, 3, 5, 7": make_task(tasks.HOUSTON[0], (1, 3, 5, 7), 40),
        "salinas 1, 11, 13": make_task(tasks.salinas, (1, 11, 13), 15),
        "pavia university 3, 4, 7": make_task(tasks.PAVIA[0], (3, 4, 7), 20),
        "pines 8, 10, 11, 15": make_task(tasks.pines, (8, 10, 11, 15), 15),
    }
    held_out = {
        "pines 5, 12, 13, 14": make_task(tasks.pines, (5, 12, 13, 14), 30),
        "potsdam 1, 3, 5": make_task(tasks.load_potsdam_mosaic, (1, 3, 5), 16),
        "houston 2013 2, 4, 6": make_task(tasks.HOUSTON[0], (2, 4, 6), 30),
        "pavia centre 2, 5, 6": make_task(tasks.PAVIA[1], (2, 5, 6), 40),
    }
    return development, held_out


def map_with_forest(task: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return blurred scores and classes from 100 trees. As many unlabelled pixels form one more class."""
    is_valid = np.isfinite(task.cube).all(axis=2)
    X, y = task.cube[is_valid], task.labels[is_valid]
    labelled = np.flatnonzero(y > 0)
    unlabelled = np.random.default_rng(0).permutation(np.flatnonzero(y == 0))
    selected = np.append(labelled, unlabelled[: len(labelled) // len(task.materials)])
    forest = RandomForestClassifier(100, random_state=0).fit(X[selected], y[selected])
    scores = np.zeros((*is_valid.shape, len(forest.classes_)))
    scores[is_valid] = forest.predict_proba(X)
    scores = ndimage.gaussian_filter(scores, 1, axes=(0, 1))
    return scores[..., 1:], forest.classes_[scores.argmax(axis=2)]


def benchmark_materials(title: str, group: Tasks) -> None:
    rows = {}
    for name, make_task in group.items():
        task = make_task()
        layers = md.MILMD().fit(md.make_bags(task.cube, task.labels, by="region")).map(task.cube)
        rows[name] = [
            *task.compute_metrics(layers["material_score"], layers["material"]),
            *task.compute_metrics(*map_with_forest(task)),
        ]
    print_table(title, ["AUC", "F1", "Forest AUC", "Forest F1"], rows)


def benchmark_single_materials(tasks: Any) -> None:
    """Label one material only, and compare its mapped and true fractions of the test pixels."""
    rows = {}
    for name, material in [("potsdam", 4), ("potsdam", 6), ("pines", 11), ("pines", 14), ("salinas", 12)]:
        task = tasks.MATERIALS[name]()
        labels = np.where(task.labels == material, 1, 0 * task.labels)
        layers = md.MILMD().fit(md.make_bags(task.cube, labels, by="region")).map(task.cube)
        detected = layers["detected"].to_numpy()[task.truth > 0] == 1
        truth = task.truth[task.truth > 0] == material
        rows[f"{name} {material}"] = [truth.mean(), detected.mean(), f1_score(truth, detected)]
    print_table("One material alone", ["True fraction", "Mapped fraction", "F1"], rows)


def benchmark_gulfport(transfer: Any) -> None:
    """Learn the four cloths on one flight. On the other, a cloth takes the material of its best pixel."""
    counts = np.zeros((len(transfer.CLOTHS), 3))
    for paths in (transfer.FLIGHTS, transfer.FLIGHTS[::-1]):
        task = transfer.make_gulfport_task(*paths, transfer.CLOTHS)
        flight = transfer.load_scene(paths[0])
        indices = np.flatnonzero(np.isin(flight["target_type"], transfer.CLOTHS))
        codes = [transfer.CLOTHS.index(flight["target_type"][index]) + 1 for index in indices]
        for index, code in zip(indices, codes, strict=True):
            task.labels[transfer.get_halo(flight, index, radius=2)] = code
        layers = md.MILMD().fit(md.make_bags(task.cube, task.labels)).map(task.test_cube)
        scores = layers["score"].fillna(-np.inf).to_numpy()
        for halo, code in zip(task.halos, codes, strict=True):
            material = layers["material"].to_numpy()[halo].flat[scores[halo].argmax()]
            counts[code - 1] += [1, material > 0, material == code]
        print(f"{paths[0].stem}: NAUC and false alarm rate", task.compute_metrics(scores, layers.threshold))
    rows = {
        cloth: [detected / total, correct / total, correct / detected]
        for cloth, (total, detected, correct) in zip(transfer.CLOTHS, counts, strict=True)
    }
    print_table("Gulfport cloths", ["Detected", "Detected and named", "Named, of those detected"], rows)


def main() -> None:
    selected = [sys.argv.pop(1) for argument in sys.argv[1:] if argument in _SUITES]
    load_tasks(__doc__)
    tasks = importlib.import_module("material_tasks")
    warnings.simplefilter("ignore", md.DataWarning)  # some scenes have no-data
    development, held_out = make_extra_tasks(tasks)
    suites = {
        "fixed": partial(benchmark_materials, "Several materials: the fixed tasks", tasks.MATERIALS),
        "development": partial(benchmark_materials, "Several materials: more tasks", development),
        "held-out": partial(benchmark_materials, "Several materials: held-out tasks", held_out),
        "alone": partial(benchmark_single_materials, tasks),
        "gulfport": partial(benchmark_gulfport, importlib.import_module("transfer_tasks")),
        "library": partial(benchmark_libraries, tasks),
    }
    for name in selected or suites:
        suites[name]()


if __name__ == "__main__":
    main()
