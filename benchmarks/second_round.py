"""The accuracy gain from 50 reviewed objects on the Potsdam tiles. The ground truth simulates the reviewer.

The first model learns from one part of the city. Its objects are reviewed on half of the other part's tiles,
and both models are evaluated on the other half, and then the halves swap.
"""

import importlib
import warnings
from typing import Any

import numpy as np
import shapely
import xarray as xr

import milmd_dask as md
from benchmarks.tables import load_tasks, print_table

COVER_CODES = {"roofs": 1, "pavement": 2, "low vegetation": 3, "trees": 4, "soil": 5}
COLUMNS = ["AUC before", "AUC after", "NAUC before", "NAUC after", "Reviews", "True"]
REVIEW_COUNT = 50
# Five small tiles hold about six whole objects. For 50, a quarter of the map is detected and split by a grid.
DETECTED_FRACTION = 0.25
CELL_SIZE = 3


def compute_score_maps(model: Any, cubes: list[Any]) -> list[Any]:
    return [model.map(cube)["score"].to_numpy() for cube in cubes]


def simulate_review(model: Any, cubes: list[Any], truths: list[Any]) -> Any:
    """Return the top objects that have a labelled pixel. The verdict is true if any pixel is a target."""
    scores = compute_score_maps(model, cubes)
    rows, columns = np.indices(truths[0].shape) + 0.5
    cells = (rows // CELL_SIZE * rows.size + columns // CELL_SIZE).astype(int)
    maps = [xr.Dataset({"score": (("y", "x"), score), "cell": (("y", "x"), cells)}) for score in scores]
    objects = md.find_objects(maps, np.nanquantile(scores, 1 - DETECTED_FRACTION), by="cell")
    object_truths = [
        truths[int(record.scene) - 1][shapely.contains_xy(record.geometry, columns, rows)]
        for record in objects.itertuples()
    ]
    objects["verdict"] = [(truth == 1).any() for truth in object_truths]
    return objects[[not np.isnan(truth).all() for truth in object_truths]].head(REVIEW_COUNT)


def measure_task(task: Any) -> list[float]:
    first = md.make_bags(task.cubes, task.labels)
    model = md.MILMD().fit(first)
    metrics = []
    for half in (0, 1):
        cubes = task.test_cubes[half::2]
        truths = task.truths[half::2]
        review = simulate_review(model, cubes, truths)
        second = md.MILMD().fit(md.Bags.concat([first, md.make_bags(cubes, review)]))
        test_task = type(task)([], [], task.test_cubes[1 - half :: 2], task.truths[1 - half :: 2])
        before, after = (
            test_task.figures(compute_score_maps(fitted, test_task.test_cubes)) for fitted in (model, second)
        )
        metrics.append([before[0], after[0], before[1], after[1], len(review), review["verdict"].sum()])
    return list(np.mean(metrics, axis=0))


def main() -> None:
    load_tasks(__doc__)
    potsdam = importlib.import_module("scene_tasks").potsdam
    warnings.simplefilter("ignore", md.DataWarning)  # some tiles lack a class
    print_table(
        "A second round", COLUMNS, {name: measure_task(potsdam(cover)) for name, cover in COVER_CODES.items()}
    )


if __name__ == "__main__":
    main()
