"""Target detection accuracy from bag labels, compared with baselines, as Markdown tables.

To run some parts only, name them first: unseen, guiding, set-aside, tiles, tables, clicks, adapting, greedy.
"""

import importlib
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import milmd_dask as md
from benchmarks import unseen_tasks
from benchmarks.tables import load_tasks, print_table
from milmd_dask.estimators.targets import signature_search
from milmd_dask.search.best_combination import search_table

_PARTS = ("unseen", "guiding", "set-aside", "tiles", "tables", "clicks", "adapting", "greedy")

ScoreFunction = Callable[[np.ndarray], np.ndarray]


def make_metric_columns(*names: str) -> list[str]:
    return [f"{name} {metric}" for name in names for metric in ("AUC", "NAUC")]


def fit_forest(bags: md.Bags) -> ScoreFunction:
    """Fit 100 trees with 3 samples per leaf on 4,000 pixels of each bag label."""
    y = bags.labels[bags.codes]
    rng = np.random.default_rng(0)
    selected = np.concatenate([rng.permutation(np.flatnonzero(y == label))[:4000] for label in (0, 1)])
    trees = RandomForestClassifier(100, min_samples_leaf=3, random_state=0, n_jobs=-1)
    trees.fit(bags.X[selected], y[selected])
    return lambda X: trees.predict_proba(X.reshape(-1, X.shape[-1]))[:, 1].reshape(X.shape[:-1])


def map_test_cubes(model: Any, task: Any) -> list[np.ndarray]:
    return [model.map(cube)["score"].to_numpy() for cube in task.test_cubes]


def benchmark_test_areas(title: str, group: unseen_tasks.Tasks) -> None:
    rows = {}
    for name, make_task in group.items():
        task = make_task()
        bags = md.make_bags(task.cubes, task.labels)
        model = md.MILMD().fit(bags)
        trees = list(map(fit_forest(bags), task.test_cubes))
        baseline_maps = [
            map_test_cubes(estimator.fit(bags), task) for estimator in (md.MILMD(plain=True), md.MIACE())
        ]
        baseline_maps += [trees, [ndimage.gaussian_filter(scores, 1) for scores in trees]]
        baseline_metrics = [metric for scores in baseline_maps for metric in task.figures(scores)[:2]]
        rows[name] = [
            *task.figures(map_test_cubes(model, task), model.threshold_),
            *baseline_metrics,
        ]
    columns = [
        "AUC",
        "NAUC",
        "Flagged at 1%",
        *make_metric_columns("Plain", "MI-ACE", "Forest", "Blurred forest"),
    ]
    print_table(title, columns, rows)


def benchmark_tiles(tasks: Any) -> None:
    def measure_task(task: Any) -> list[float]:
        bags = md.Bags(task.X, task.y, task.bags)
        metrics = []
        models = md.MILMD(), md.MILMD(task.n_targets), md.MIACE(task.n_targets)
        for score in (*(model.fit(bags).decision_function for model in models), fit_forest(bags)):
            result = md.evaluate(score(task.X_test), task.y_test)
            metrics += [result.auc, result.nauc()]
        return metrics

    rows = {
        name: np.mean([measure_task(make_task(s)) for s in tasks.SEEDS], axis=0)
        for name, make_task in tasks.DETECTION.items()
    }
    print_table(
        "Random tiles of one scene",
        make_metric_columns("Default", "Told the count", "MI-ACE", "Forest"),
        rows,
    )


def benchmark_tables(tasks: Any) -> None:
    rows = {}
    for path in sorted(tasks.DATA.glob("mil/*.csv")):
        bags = md.read_bags(path)
        folds = list(md.BagKFold(5).split(bags))
        extremes = np.array([np.append(bag.min(axis=0), bag.max(axis=0)) for bag in bags])
        svm = make_pipeline(StandardScaler(), SVC(C=10))
        rows[path.stem] = [
            *(cross_val_score(model, bags, cv=folds).mean() for model in (md.MILMD(), md.MIACE())),
            cross_val_score(svm, extremes, bags.labels, cv=folds, scoring="roc_auc").mean(),
        ]
    print_table("Feature tables: bag AUC over five folds", ["Default", "MI-ACE", "SVM"], rows)


def benchmark_point_labels(scenes: Any) -> None:
    """Train on six random target pixels of the EnMAP test tiles, and evaluate on the other pixels."""

    def measure_task(task: Any, seed: int) -> list[float]:
        cube = np.concatenate(task.test_cubes)
        truth = np.concatenate(task.truths)
        rows, columns = np.random.default_rng(seed).permutation(np.argwhere(truth == 1))[:6].T
        truth[rows, columns] = np.nan
        points = pd.DataFrame({"row": rows, "column": columns})
        target_scores = md.MILMD().fit(md.make_bags(cube, points)).map(cube)["score"].to_numpy()
        one_class = -md.KNFST().fit(cube[rows, columns]).novelty_score(cube)
        return [
            roc_auc_score(truth[truth == truth], scores[truth == truth])
            for scores in (target_scores, one_class)
        ]

    cover_codes = {"water": 6, "trees": 4, "roofs": 1}
    rows = {
        name: np.mean([measure_task(scenes.potsdam(code), s) for s in range(5)], axis=0)
        for name, code in cover_codes.items()
    }
    print_table("Six clicked points: AUC, the mean of five draws", ["Default", "One-class KNFST"], rows)


def benchmark_adaptation(scenes: Any) -> None:
    rows = {}
    for name, make_task in unseen_tasks.make_adaptation_tasks(scenes).items():
        task = make_task()
        model = md.MILMD().fit(md.make_bags(task.cubes, task.labels))
        adapted = model.with_background(np.concatenate(task.test_cubes))
        rows[name] = [
            metric
            for estimator in (model, adapted)
            for metric in task.figures(map_test_cubes(estimator, task), estimator.threshold_)
        ]
    columns = [
        f"{name} {metric}" for name in ("Unadapted", "Adapted") for metric in ("AUC", "NAUC", "flagged")
    ]
    print_table("Adapting to another scene, at a false alarm rate of 0.01", columns, rows)


def benchmark_greedy_search(scenes: Any) -> None:
    """Compare the exact search with one that adds the best candidate by J, one at a time."""
    gaps = []

    def search_greedily(candidates: np.ndarray, objective: Any, table: np.ndarray, time_limit: None) -> Any:
        def compute_objective(members: list[int]) -> float:
            gains = objective.compute_partial_values(np.array([members], np.int32))[0]
            return gains - table[members].max(axis=0).sum()

        exact = search_table(candidates, objective, table, time_limit)
        indices = []
        for _ in range(objective.n_targets):
            indices = max(
                ([*indices, index] for index in range(len(table)) if index not in indices),
                key=compute_objective,
            )
        gaps.append(exact.objective - compute_objective(indices))
        return replace(exact, indices=np.sort(indices), signatures=candidates[np.sort(indices)])

    rows = {}
    for name, make_task in scenes.DETECTION.items():
        task = make_task()
        bags = md.make_bags(task.cubes, task.labels)
        exact = map_test_cubes(md.MILMD().fit(bags), task)
        with patch.object(signature_search, "search_table", search_greedily):
            greedy = map_test_cubes(md.MILMD().fit(bags), task)
        rows[name] = [*task.figures(exact)[:2], *task.figures(greedy)[:2]]
    print_table("The exact search beside a greedy pick", make_metric_columns("Exact", "Greedy"), rows)
    missed = np.greater(gaps, 1e-9)
    print(f"Greedy missed the optimum in {missed.sum()} of {len(missed)}, by {max(gaps):.4f} at most.")


def main() -> None:
    selected = [sys.argv.pop(1) for argument in sys.argv[1:] if argument in _PARTS]
    tasks = load_tasks(__doc__)
    scenes = importlib.import_module("scene_tasks")
    warnings.simplefilter("ignore", md.DataWarning)  # some backgrounds are singular
    parts = {
        "unseen": partial(benchmark_test_areas, "Unseen ground: the fixed tasks", scenes.DETECTION),
        "guiding": partial(
            benchmark_test_areas, "Unseen ground: more tasks", unseen_tasks.make_development_tasks(scenes)
        ),
        "set-aside": partial(
            benchmark_test_areas, "Unseen ground: set aside", unseen_tasks.make_held_out_tasks(scenes)
        ),
        "tiles": partial(benchmark_tiles, tasks),
        "tables": partial(benchmark_tables, tasks),
        "clicks": partial(benchmark_point_labels, scenes),
        "adapting": partial(benchmark_adaptation, scenes),
        "greedy": partial(benchmark_greedy_search, scenes),
    }
    for name in selected or parts:
        parts[name]()


if __name__ == "__main__":
    main()
