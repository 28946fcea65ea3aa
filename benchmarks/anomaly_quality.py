"""Pixel AUC of unsupervised anomaly detection: RX compared with Spectral Python and scikit-learn."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import spectral
from scipy import ndimage
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import milmd_dask as md
from benchmarks.tables import load_tasks, print_table

DEVELOPMENT_SCENES = (
    "Sandiego.mat",
    "Sandiego2.mat",
    "HYDICE-urban.mat",
    "abu-airport-1.mat",
    "abu-beach-2.mat",
)


def reduce_to_components(cube: Any) -> Any:
    return spectral.principal_components(cube).reduce(num=12).transform(cube)


def score_isolation_forest(cube: Any) -> Any:
    rows = cube.reshape(-1, cube.shape[2])
    return -IsolationForest(random_state=0).fit(rows).score_samples(rows)


METHODS: dict[str, Callable[[Any], Any]] = {
    "RX": lambda cube: md.RX().fit(cube).map(cube)["score"],
    "RX(window=None)": lambda cube: md.RX(window=None).fit(cube).map(cube)["score"],
    "Spectral Python, global": spectral.rx,
    "The same, local, 12 components": lambda cube: spectral.rx(reduce_to_components(cube), window=(5, 15)),
    "Isolation forest": score_isolation_forest,
}


def implant_targets(cube: Any, materials: Any, side: int, fill_fraction: float) -> tuple[Any, Any]:
    """Return the cube with squares of ``materials`` mixed into about 0.5% of its pixels, and their mask.

    A pixel keeps its noise, because attenuating that would lower its score under a global detector.
    """
    rng = np.random.default_rng(0)
    cube = cube.astype(float)
    truth = np.zeros(cube.shape[:2], bool)
    background = ndimage.uniform_filter(cube, (3, 3, 1))
    for index in range(max(4, truth.size // (200 * side**2))):
        top, left = rng.integers(np.array(truth.shape) - side)
        square = np.s_[top : top + side, left : left + side]
        cube[square] += fill_fraction * (materials[index % len(materials)] - background[square])
        truth[square] = True
    return cube, truth


def make_held_out_tasks(tasks: Any) -> dict[str, tuple[Any, Any]]:
    """Return the tasks that influenced no design choice."""
    pines, classes = (tasks.scene("indian_pines.mat", name) for name in ("cube", "labels"))
    salinas = tasks.scene("SalinasA_corrected.mat", "salinasA_corrected")
    jasper = tasks.scene("jasperRidge2_R198.mat", "Y").T.reshape(100, 100, -1)
    road = jasper[tasks.scene("Jasper_GT.mat", "A")[3].reshape(100, 100) > 0.9].mean(axis=0)
    cloths = tasks.scene("an_hsi_img_for_class_demo.mat", "train_data")[0]
    backgrounds = {
        "steel in Indian Pines": (pines[55:], [pines[classes == 16].mean(axis=0)]),
        "one crop in another, Salinas": (salinas[20:], [salinas[:6, :6].mean(axis=(0, 1))]),
        "road in Jasper Ridge": (jasper, [road]),
        "cloth in Gulfport": (
            tasks.scene("an_hsi_image_sub_for_demo.mat", "hsi_img_sub")[:29],
            [cloths[i]["Spectra"].mean(axis=1) for i in (0, 1)],
        ),
    }
    return {
        f"{name}, {side} x {side} at {fill_fraction:.0%}": implant_targets(
            cube, materials, side, fill_fraction
        )
        for name, (cube, materials) in backgrounds.items()
        for side, fill_fraction in ((1, 0.25), (3, 0.5))
    }


def main() -> None:
    tasks = load_tasks(__doc__)
    warnings.simplefilter("ignore", md.DataWarning)  # some backgrounds are singular
    spectral.settings.show_progress = False
    development = {
        name[:-4]: (tasks.scene(name, "data"), tasks.scene(name, "map") > 0) for name in DEVELOPMENT_SCENES
    }
    for title, scenes in (
        ("Scenes that guided the design", development),
        ("Implants", make_held_out_tasks(tasks)),
    ):
        rows = {
            name: [
                roc_auc_score(truth.ravel(), np.ravel(method(cube.astype(float))))
                for method in METHODS.values()
            ]
            for name, (cube, truth) in scenes.items()
        }
        print_table(title, list(METHODS), rows)


if __name__ == "__main__":
    main()
