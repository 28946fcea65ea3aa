"""The library suite of ``material_quality``: a library's classes in a scene, beside NNLS and ACE."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.optimize import nnls
from sklearn.metrics import roc_auc_score

import milmd_dask as md
from benchmarks.tables import print_table

_SPECTRA_PER_CLASS = 10
_MAX_TEST_PIXELS = 10_000

# Spectra, their class numbers from 1, a cube, and its class numbers with 0 for unlabelled pixels.
type LibraryTask = tuple[Any, np.ndarray, Any, np.ndarray]


def iter_library_tasks(tasks: Any) -> Iterator[tuple[str, LibraryTask]]:
    """Yield the tasks by name. Potsdam and Houston guided the design, and the others did not."""
    task = tasks.make_library_task()
    classes = np.array([1 + tasks.POTSDAM_CLASSES.index(name) for name in task.classes])
    yield "Berlin library, Potsdam", (task.spectra, classes, task.cube, task.truth)
    for source, target in (tasks.HOUSTON, tasks.PAVIA, tasks.PAVIA[::-1]):
        cube, labels = tasks.load_labelled_scene(source)
        rng = np.random.default_rng(0)
        numbers = np.unique(labels[labels > 0])
        spectra = np.vstack([rng.choice(cube[labels == n], _SPECTRA_PER_CLASS, False) for n in numbers])
        classes = numbers.repeat(_SPECTRA_PER_CLASS)
        yield f"{source.stem}, {target.stem}", (spectra, classes, *tasks.load_labelled_scene(target))
    reference = loadmat(tasks.DATA / "scenes" / "Jasper_GT.mat")
    scene = loadmat(tasks.DATA / "scenes" / "jasperRidge2_R198.mat")
    cube = scene["Y"].T.reshape(100, 100, -1) / scene["maxValue"].item()
    truth = 1 + reference["A"].argmax(axis=0).reshape(100, 100)
    yield "Jasper Ridge endmembers", (reference["M"].T, np.arange(1, 5), cube, truth)


def measure_library_task(spectra: Any, classes: np.ndarray, cube: Any, truth: np.ndarray) -> list[float]:
    """Return the mean AUC over the classes and the overall accuracy, of each of the three methods."""
    model = md.MixtureRegressor(spectra, classes).fit(cube)
    fractions = model.map(cube)["material_score"].to_numpy()
    labelled = np.argwhere((truth > 0) & np.isfinite(fractions[..., 0]))
    test = tuple(np.random.default_rng(0).permutation(labelled)[:_MAX_TEST_PIXELS].T)
    memberships = classes[:, None] == model.materials_
    endmembers = model.spectra_[:, model.good_bands_].T
    pixels = np.asarray(cube)[test][:, model.good_bands_]
    abundances = np.array([nnls(endmembers, pixel, maxiter=10_000)[0] for pixel in pixels]) @ memberships
    cosines = np.asarray(md.ACE(spectra).fit(cube).transform(cube))[test]
    is_class = truth[test][:, None] == model.materials_
    metrics = []
    for scores in (
        fractions[test],
        abundances / abundances.sum(axis=1, keepdims=True).clip(1e-12),
        np.column_stack([cosines[:, members].max(axis=1) for members in memberships.T]),
    ):
        metrics += [
            roc_auc_score(is_class, scores),
            np.mean(model.materials_[scores.argmax(axis=1)] == truth[test]),
        ]
    return metrics


def benchmark_libraries(tasks: Any) -> None:
    rows = {name: measure_library_task(*task) for name, task in iter_library_tasks(tasks)}
    columns = ["AUC", "Accuracy", "NNLS AUC", "NNLS accuracy", "ACE AUC", "ACE accuracy"]
    print_table("The classes of a library", columns, rows)
