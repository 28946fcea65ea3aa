"""The demo: train on part of a scene through Zarr stores, and evaluate on a held-out test area."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

import milmd_dask as md
from milmd_dask.io.store.manifest import OutputKind
from milmd_dask.io.store.overwrite_policy import OutputPlan
from milmd_dask.io.store.transaction import open_output
from milmd_dask.visualization.plots import create_figure

_TILE_SIZE = 5
_SQUARE_SIZE = 25
_TEST_MARGIN = 3  # pixels
_MAX_NOVELTY_SAMPLES = 2000
_NODATA = -1


@dataclass(frozen=True)
class DemoDataset:
    """A labelled scene, with the detector's target classes and the novelty model's known classes."""

    cube: xr.DataArray
    classes: xr.DataArray
    target_classes: list[int]
    known_classes: list[int]

    @classmethod
    def from_name(cls, scene: str, size: int, bands: int, seed: int) -> DemoDataset:
        if scene == "indian-pines":  # hay, wheat and steel towers; the eight largest classes
            return cls(*md.indian_pines(), [8, 13, 16], [2, 3, 5, 6, 8, 10, 11, 14])
        return cls(*md.simulated_scene(size, bands=bands, seed=seed), [7, 8, 9], [1, 2, 3, 4])

    def split_train_test(self) -> tuple[Any, Any]:
        """Return training and test masks: chequerboard squares, with a margin inside each test square."""
        indices = da.indices(self.classes.shape, chunks=self.classes.chunks or -1)
        is_training = (indices // _SQUARE_SIZE).sum(axis=0) % 2 == 0
        is_inner = ((indices + _TEST_MARGIN) % _SQUARE_SIZE >= 2 * _TEST_MARGIN).all(axis=0)
        return is_training, is_inner & ~is_training


def list_demo_outputs(directory: Path) -> list[tuple[str, OutputKind]]:
    """Return the path and kind of each output of ``run_demo``."""
    stores: dict[str, OutputKind] = {"cube": "cube", "bags": "bags"}
    for name in ("detection", "novelty"):
        stores |= {f"{name}-model": "model", f"{name}-map": "map"}
    outputs = [(str(directory / f"{name}.zarr"), kind) for name, kind in stores.items()]
    return [*outputs, (str(directory / "demo.png"), "picture")] if find_spec("matplotlib") else outputs


def run_demo(dataset: DemoDataset, directory: Path, plans: Mapping[str, OutputPlan]) -> dict[str, Any]:
    """Write the outputs of ``list_demo_outputs``, whose ``plans`` are by file name. Return the metrics."""
    md.ingest(dataset.cube, plans["cube.zarr"])
    cube = md.open_cube(directory / "cube.zarr")
    classes = da.asarray(dataset.classes.data)
    is_training, is_test = dataset.split_train_test()

    is_target = np.isin(classes, dataset.target_classes)
    bags = md.make_bags(cube, _make_label_raster(is_target, is_training), tile=_TILE_SIZE)
    bags.save(plans["bags.zarr"])
    bags = md.Bags.open(directory / "bags.zarr")
    detector = md.MILMD().fit(bags)
    detection_map = _write_model_and_map(detector, cube, plans, "detection")
    detection_result = md.evaluate(detection_map, _make_label_raster(is_target, is_test))

    is_known = np.isin(classes, dataset.known_classes)
    samples = md.class_samples(cube, _make_label_raster(classes, is_known & is_training))
    novelty_model = md.KNFST(max_samples=_MAX_NOVELTY_SAMPLES).fit(*samples)
    novelty_map = _write_model_and_map(novelty_model, cube, plans, "novelty")
    novelty_result = md.evaluate(novelty_map, _make_label_raster(~is_known, is_test & (classes > 0)))

    figure_path = None
    if find_spec("matplotlib"):
        figure = create_figure(15, 8.4)
        axes = figure.subplots(2, 3).ravel()
        md.plot_signatures(detector, axes[0]).set_title("Signatures learned from bag labels")
        md.plot_map(detection_map, cube, axes[1]).set_title("Detections over false colour")
        md.plot_roc(detection_result, axes[2]).set_title("Detection, on the test area")
        _plot_ground_truth(axes[3], is_target, is_known, classes)
        log_scores = np.log10(novelty_map["score"].clip(novelty_model.threshold_ / 10))
        md.plot_map(log_scores, None, axes[4]).set_title("KNFST novelty (log10)")
        md.plot_roc(novelty_result, axes[5]).set_title("Novelty, on the test area")
        figure_path = str(directory / "demo.png")
        with open_output(plans["demo.png"], "picture") as output:
            figure.savefig(output.stage_file(), dpi=90)
    return {
        "cube": list(cube.shape),
        "bags": bags.summary(),
        "search": detector.search_.summary(),
        "stages": detector.stages_,
        "detection_auc": detection_result.auc,
        "detection_nauc": detection_result.nauc(),
        "novelty_auc": novelty_result.auc,
        "folder": str(directory),
        "picture": figure_path,
    }


def _make_label_raster(values: Any, is_labelled: Any) -> xr.DataArray:
    """Return ``values`` as an int16 label raster, with no-data outside ``is_labelled``."""
    return xr.DataArray(np.where(is_labelled, values.astype(np.int16), _NODATA), attrs={"nodata": _NODATA})


def _write_model_and_map(
    model: Any, cube: xr.DataArray, plans: Mapping[str, OutputPlan], prefix: str
) -> xr.Dataset:
    """Save ``model`` and its map of ``cube``, and return the reopened map."""
    model.save(plans[f"{prefix}-model.zarr"])
    md.write_map(model.map(cube), plans[f"{prefix}-map.zarr"])
    return md.open_map(plans[f"{prefix}-map.zarr"])


def _plot_ground_truth(ax: Any, is_target: Any, is_known: Any, classes: Any) -> None:
    stride = max(classes.shape) // 1000 + 1
    categories = da.where(classes == 0, 0, da.where(is_known, 1, 2))[::stride, ::stride].compute()
    colours = np.array([[1, 1, 1], [0.75, 0.75, 0.75], [0.95, 0.7, 0.2]])
    ax.imshow(colours[categories], interpolation="nearest")
    rows, columns = np.nonzero(is_target[::stride, ::stride].compute())
    ax.plot(columns, rows, "s", color="tab:blue", markersize=0.9)
    ax.set(title="Truth: targets (blue), known (grey), novel (orange)", xticks=[], yticks=[])
