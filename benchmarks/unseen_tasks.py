"""Additional tasks with separate test areas, made with the builders of the fixed ``scene_tasks`` module.

The development tasks, like the fixed ones, influenced the design. The held-out tasks did not.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Tasks = dict[str, Callable[[], Any]]


def make_development_tasks(scenes: Any) -> Tasks:
    return {
        "soy": lambda: scenes.fields(scenes.pines, [10, 12], 0),
        "buildings": lambda: scenes.fields(scenes.pines, [15, 16], 1),
        "lettuce": lambda: scenes.fields(scenes.salinas, [11, 13], 0),
        "dirt": lambda: scenes.jasper(2),
        "potsdam-trees": lambda: scenes.potsdam(4),
        "airport-planes": lambda: _split_at_median_target(scenes, "abu-airport-1.mat"),
        "corn-half-outlined": lambda: scenes.incomplete(scenes.fields(scenes.pines, [2, 3, 4], 1)),
        "urban-specks": lambda: _implant_subpixel_targets(scenes, "HYDICE-urban.mat", np.s_[:], 0.2, 1),
    }


def make_held_out_tasks(scenes: Any) -> Tasks:
    return {
        "grass": lambda: scenes.fields(scenes.pines, [5, 6], 1),
        "soy-mintill": lambda: scenes.fields(scenes.pines, [11], 1),
        "salinas-corn": lambda: scenes.fields(scenes.salinas, [10, 14], 1),
        "jasper-trees": lambda: scenes.jasper(0),
        "potsdam-pavement": lambda: scenes.potsdam(2),
        "potsdam-low-vegetation": lambda: scenes.potsdam(3),
        "oak-virginia-to-florida": lambda: scenes.across(
            scenes.crowns("virginia", "QU"), scenes.crowns("florida", "QU")
        ),
        "beach-objects": lambda: _split_at_median_target(scenes, "abu-beach-2.mat"),
        "woods-half-outlined": lambda: scenes.incomplete(scenes.fields(scenes.pines, [14], 1)),
        "airfield-specks": lambda: _implant_subpixel_targets(scenes, "Sandiego.mat", np.s_[:], 0.25, 2),
    }


def make_adaptation_tasks(scenes: Any) -> Tasks:
    """Return the tasks that train on one scene and test on another. They influenced scene adaptation."""
    fixed_names = (
        "planes-1-to-2",
        "planes-2-to-1",
        "potsdam-roofs",
        "potsdam-soil",
        "pine-florida-to-virginia",
        "vehicles",
    )
    development = make_development_tasks(scenes)
    return {name: scenes.DETECTION[name] for name in fixed_names} | {
        name: development[name] for name in ("potsdam-trees", "airport-planes")
    }


def _split_at_median_target(scenes: Any, name: str) -> Any:
    """Train on the rows above the median target row, and test on those below."""
    ((cube, truth),) = scenes.objects(name)
    median_row = int(np.median(np.nonzero(truth)[0]))
    return scenes.across(
        [(cube[:median_row], truth[:median_row])], [(cube[median_row + 3 :], truth[median_row + 3 :])]
    )


def _implant_subpixel_targets(scenes: Any, name: str, rows: slice, fill_fraction: float, seed: int) -> Any:
    """Mix two of a scene's target pixels into a background from which the targets are removed."""
    ((cube, truth),) = scenes.objects(name)
    materials = cube[truth == 1][[0, 10]]
    background = np.where(truth[..., None] == 1, np.median(cube, axis=(0, 1)), cube)
    return scenes.specks(background[rows], materials, fill_fraction, seed)
