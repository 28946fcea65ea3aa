"""Additional novelty tasks. Each is a function from a seed to a ``Split``.

The development tasks influenced the defaults. The held-out tasks did not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.io import loadmat
from sklearn import datasets

from benchmarks.novelty_data import load_embeddings, load_mnist
from milmd_dask.types import Floats, Ints

Source = Callable[[], tuple[Floats, Ints]]

_MAX_TEST_SAMPLES = 2500


@dataclass(frozen=True)
class Split:
    """Samples of the known classes, and test samples of all classes."""

    X: Floats
    y: Ints
    X_test: Floats
    y_test: Ints


def make_split(
    source: Source,
    known_classes: Sequence[int],
    size: int | list[int],
    seed: int,
    max_test_samples: int = _MAX_TEST_SAMPLES,
) -> Split:
    """Train on ``size`` samples but at most half of the known ones, or on a given number of each class."""
    (X, y) = source()
    rng = np.random.default_rng(seed)
    pool = rng.permutation(np.flatnonzero(np.isin(y, known_classes)))
    if isinstance(size, int):
        train = pool[: min(size, len(pool) // 2)]
    else:
        train = np.concatenate([pool[y[pool] == c][:n] for c, n in zip(known_classes, size, strict=True)])
    test = rng.permutation(np.setdiff1d(np.arange(len(y)), train))[:max_test_samples]
    return Split(X[train].astype(float), y[train], X[test].astype(float), y[test])


@cache
def get_sources(tasks: Any) -> dict[str, Source]:
    def load_pixels(cube: tuple[str, str], labels: tuple[str, str]) -> tuple[Floats, Ints]:
        classes = tasks.scene(*labels)
        return tasks.scene(*cube)[classes > 0], classes[classes > 0]

    def load_table(name: str) -> tuple[Floats, Ints]:
        rows = np.loadtxt(tasks.DATA / "novelty" / name, delimiter=",", comments="@")
        return rows[:, :-1], rows[:, -1].astype(int)

    def load_coil() -> tuple[Floats, Ints]:
        images = loadmat(tasks.DATA / "novelty" / "COIL20.mat")
        return images["X"], images["Y"].ravel()

    def load_jasper() -> tuple[Floats, Ints]:
        abundances = tasks.scene("Jasper_GT.mat", "A")
        is_pure = abundances.max(axis=0) > 0.5
        return tasks.scene("jasperRidge2_R198.mat", "Y").T[is_pure], abundances.argmax(axis=0)[is_pure]

    def load_unit_embeddings() -> tuple[Floats, Ints]:
        X, y = load_embeddings()
        return X / np.linalg.norm(X, axis=1, keepdims=True), y

    loaders = {
        "pines": partial(load_pixels, ("indian_pines.mat", "cube"), ("indian_pines.mat", "labels")),
        "salinas": partial(
            load_pixels, ("SalinasA_corrected.mat", "salinasA_corrected"), ("SalinasA_gt.mat", "salinasA_gt")
        ),
        "satimage": partial(load_table, "satimage.dat"),
        "pendigits": partial(load_table, "penbased.dat"),
        "coil20": load_coil,
        "jasper": load_jasper,
        "mnist": load_mnist,
        "embeddings": load_embeddings,
        "unit embeddings": load_unit_embeddings,
        **{
            name: partial(getattr(datasets, f"load_{name}"), return_X_y=True)
            for name in ("digits", "wine", "iris", "breast_cancer")
        },
    }
    return {name: cache(source) for name, source in loaders.items()}


def _make_tasks(
    tasks: Any, rows: list[tuple[str, Any, Any]], max_test_samples: int = _MAX_TEST_SAMPLES
) -> dict[str, Callable[[int], Split]]:
    return {
        name: partial(
            make_split,
            get_sources(tasks)[name.partition(",")[0]],
            list(known_classes),
            size,
            max_test_samples=max_test_samples,
        )
        for name, known_classes, size in rows
    }


def make_fixed_tasks(tasks: Any) -> dict[str, Callable[[int], Split]]:
    """Return the splits of ``tasks.NOVELTY``, with the classes of their test samples added."""

    def add_test_classes(name: str, seed: int) -> Split:
        task = tasks.NOVELTY[name](seed)
        (X, y) = get_sources(tasks)[name]()
        classes = {row.tobytes(): int(label) for row, label in zip(X.astype(float), y, strict=True)}
        y_test = np.where(task.is_novel, -1, [classes[row.tobytes()] for row in task.X_test])
        assert (np.isin(y_test, task.y) != task.is_novel).all()
        return Split(task.X, task.y, task.X_test, y_test)

    return {name: partial(add_test_classes, name) for name in tasks.NOVELTY}


def make_development_tasks(tasks: Any) -> dict[str, Callable[[int], Split]]:
    return _make_tasks(
        tasks,
        [
            ("pines, 7 classes", [2, 4, 6, 11, 12, 13, 15], 1000),
            ("pines, 150 samples", [3, 5, 10, 12, 14], 150),
            ("jasper", [0, 1, 3], 600),
            ("satimage, 3 classes", [1, 4, 5], 800),
            ("digits", [0, 2, 3, 5, 7], 2000),
            ("wine", [0, 2], 2000),
            ("iris", [0, 1], 2000),
            ("embeddings", range(0, 19, 2), 2000),
            ("embeddings, 5 a class", range(0, 19, 2), [5] * 10),
            ("embeddings, one class", [2], 2000),
            ("mnist", range(5), 2000),
            ("mnist, 6 classes", [0, 2, 5, 6, 8, 9], 600),
            ("embeddings, imbalanced", range(8), [180, 180, 180, 80, 40, 20, 20, 20]),
            ("mnist, imbalanced", [3, 4, 5, 6, 7, 1], [350, 300, 100, 50, 20, 20]),
            ("pines, imbalanced", [11, 2, 14, 10, 3, 6, 12, 5], [600, 300, 150, 80, 40, 20, 20, 20]),
            ("satimage, imbalanced", [1, 7, 3, 4, 5], [600, 400, 100, 20, 20]),
        ],
    )


def make_held_out_tasks(tasks: Any) -> dict[str, Callable[[int], Split]]:
    return _make_tasks(
        tasks,
        [
            ("breast_cancer, one class", [1], 2000),
            ("pines, 6 classes", [3, 6, 8, 11, 12, 14], 1500),
            ("pendigits, 6 classes", [0, 2, 4, 6, 7, 9], 900),
            ("coil20, 7 classes", range(1, 21, 3), 2000),
            ("unit embeddings", [1, 4, 5, 8, 11, 13, 15, 17], 2000),
            ("unit embeddings, 5 a class", range(9, 19), [5] * 10),
            ("embeddings, two classes", [3, 14], 2000),
            ("mnist, 5 classes", [1, 3, 6, 7, 8], 1000),
            ("unit embeddings, imbalanced", range(11, 19), [170, 170, 120, 60, 40, 25, 20, 20]),
            ("mnist, imbalanced", [0, 9, 2, 8, 5], [400, 200, 60, 30, 20]),
            ("pendigits, imbalanced", [9, 8, 7, 5, 3, 1], [700, 400, 150, 50, 25, 20]),
        ],
    )


def make_large_tasks(tasks: Any) -> dict[str, Callable[[int], Split]]:
    """Return tasks near the maximum training size of one exact model."""
    return _make_tasks(
        tasks,
        [
            ("pines", [2, 3, 5, 6, 8, 10, 11, 14], 5000),
            ("pendigits", range(8), 5000),
            ("satimage", [1, 2, 3, 7], [1400, 600, 1200, 1400]),
            ("mnist", range(8), [450] * 8),
            ("embeddings", range(16), [220] * 16),
        ],
    )


def make_held_out_scenes(scene_tasks: Any) -> dict[str, Callable[[], Any]]:
    """Return scene tasks with other known classes and blocks, and one scene not used in development."""

    def load_jasper() -> Any:
        cube = scene_tasks.scene("jasperRidge2_R198.mat", "Y").T.reshape(100, 100, -1)
        abundances = scene_tasks.scene("Jasper_GT.mat", "A").reshape(4, 100, 100)
        return scene_tasks.open_set(
            cube, (abundances.argmax(axis=0) + 1) * (abundances.max(axis=0) > 0.6), [1, 2, 3], 0
        )

    return {
        "pines, 6 classes": lambda: scene_tasks.open_set(*scene_tasks.pines(), [2, 6, 10, 11, 12, 14], 0, 18),
        "pines, 9 classes": lambda: scene_tasks.open_set(
            *scene_tasks.pines(), [2, 3, 4, 6, 8, 10, 11, 13, 14], 1, 28
        ),
        "salinas, 4 classes": lambda: scene_tasks.open_set(*scene_tasks.salinas(), [1, 10, 12, 13], 1, 28),
        "jasper": load_jasper,
    }
