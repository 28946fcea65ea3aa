"""The per-scene steps of a campaign: open the cube, write its map, and find its objects."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import xarray as xr
from sklearn.base import clone

from milmd_dask.data.inputs import as_pixels
from milmd_dask.errors import ClusterError, DataWarning, InputError, MilmdError, MissingExtraError
from milmd_dask.estimators.alignment import AlignableModel, AlignOption
from milmd_dask.estimators.base import Model
from milmd_dask.estimators.targets.layers import add_novelty_layers
from milmd_dask.io.cubes.arrays import is_path
from milmd_dask.io.cubes.open import open_or_load_cube
from milmd_dask.io.files.paths import TIFF_SUFFIXES, get_suffix, resolve_path
from milmd_dask.io.geo.swath_lookup import get_swath_lookup
from milmd_dask.io.maps.map_io import as_map_dataset, open_map, write_map
from milmd_dask.io.maps.materials import set_class_colours
from milmd_dask.io.maps.metadata import count_scores, read_map_counts
from milmd_dask.io.store.overwrite_policy import OutputPlan
from milmd_dask.io.store.transaction import compute_fingerprint
from milmd_dask.parallel.blocks import BLOCK_BYTES
from milmd_dask.parallel.execution import get_active_client, is_inline, run_inline
from milmd_dask.parallel.process_state import capture_data_warnings
from milmd_dask.pipeline.acquisitions import Acquisitions, sample_cube
from milmd_dask.types import Values
from milmd_dask.validation import check_threshold

if TYPE_CHECKING:
    import pandas as pd

    from milmd_dask.postprocessing.scene_objects import SceneObjects

# A scene up to this size is loaded whole, unless a cluster reads it, since graph overhead would dominate.
SMALL_SCENE_BYTES = 2 * BLOCK_BYTES
_MAX_VARIANCE_RATIO = 1.5  # see ``TargetDetector.unlikeness``
_MAX_EXCESS_FLAGGED_FRACTION = 0.1  # above the false-alarm rate


@dataclass(frozen=True)
class SceneMapper:
    """A model with the options for opening and mapping scenes. An unfitted model is fitted per scene."""

    model: Model
    adapt: bool = False
    map_options: dict[str, Any] = field(default_factory=dict)
    cube_options: dict[str, Any] = field(default_factory=dict)
    align: Literal["auto"] | bool = "auto"
    acquisitions: dict[str, Acquisitions] = field(default_factory=dict)  # by key of ``alignable_models``

    def __post_init__(self) -> None:
        check_threshold(self.map_options.get("threshold"))
        if self.align != "auto" and not isinstance(self.align, bool):
            raise InputError(f"align must be 'auto', True or False; got {self.align!r:.40}.")
        if self.align != "auto" and self.adapt:
            raise InputError(f"adapt=True aligns each scene by itself. Omit it or align={self.align}.")
        if self.align is True and not self.alignable_models:
            raise InputError("align=True requires a model that was fitted on scenes. Use align='auto'.")

    @property
    def alignable_models(self) -> dict[str, AlignableModel]:
        """The models whose maps are aligned, under the keys "model" and "novelty"."""
        models = {"model": None if self.adapt else self.model, "novelty": self.map_options.get("novelty")}
        return {
            key: model
            for key, model in models.items()
            if self.align and isinstance(model, AlignableModel) and model.scene_sample_ is not None
        }

    def _select_alignment(self, key: str, pixels: Any) -> AlignOption:
        if (model := self.alignable_models.get(key)) is None:
            return False
        if (acquisitions := self.acquisitions.get(key)) is None:
            return self.align
        return acquisitions.select_alignment(sample_cube(model, pixels))

    def prepare_model(self, pixels: Any) -> Any:
        """Return the model that scores ``pixels``: fitted on them, adapted to them, or unchanged."""
        model: Any = self.model
        if not _is_fitted(model):
            return clone(model).fit(pixels)
        return model.with_background(pixels) if self.adapt else model

    def compute_layers(self, pixels: Any) -> xr.Dataset:
        """Return the map of ``pixels``, and warn if they differ from the training background."""
        if pixels.ndim == 3:  # convert and validate once; each model selects its own columns of a table
            pixels = as_pixels(pixels, "The scene")
        model = self.prepare_model(pixels)
        options = dict(self.map_options)
        novelty = options.pop("novelty", None)
        colors = options.pop("colors", None)
        if isinstance(model, AlignableModel):
            options["align"] = self._select_alignment("model", pixels)
        layers: xr.Dataset = model.map(pixels, **options)
        if novelty is not None:
            add_novelty_layers(layers, novelty.map(pixels, align=self._select_alignment("novelty", pixels)))
        if colors:
            set_class_colours(layers, colors)
        is_aligned = layers.attrs.get("alignment", {}).get("status") == "aligned"
        is_image = layers["score"].ndim == 2
        if (
            self.uses_training_background
            and is_image
            and not is_aligned
            and (ratio := model.unlikeness(pixels)) > _MAX_VARIANCE_RATIO
        ):
            _warn_background_mismatch(
                f"The scene is unlike the training background, with {ratio:.1f} times its variance"
            )
        return layers

    @property
    def uses_training_background(self) -> bool:
        """Whether the model is a fitted target detector that is not adapted to each scene."""
        return _is_fitted(self.model) and hasattr(self.model, "with_background") and not self.adapt

    def fingerprint_model(self) -> str | None:
        """Return the fingerprint of what makes scores comparable, or None for a kernel function."""
        models = self.model, self.map_options.get("novelty")
        if any(callable(getattr(model, "kernel", None)) for model in models):
            return None
        states = [None if model is None else _get_model_state(model) for model in models]
        return compute_fingerprint((states, self.adapt))

    def fingerprint_options(self) -> str | None:
        """Return the fingerprint of all other settings, or None if the mask file has none."""
        options = self.cube_options | self.map_options | {"novelty": None, "align": self.align}
        if self.mask_path:
            return compute_fingerprint(options | {"mask": None}, [self.mask_path])
        return compute_fingerprint(options)

    @property
    def mask_path(self) -> str | None:
        mask: Any = self.cube_options.get("mask")
        return resolve_path(mask) if is_path(mask) else None


def _warn_background_mismatch(reason: str) -> None:
    warnings.warn(
        f"{reason}. The threshold may not hold: pass --adapt to recalibrate it.", DataWarning, stacklevel=3
    )


def _is_fitted(model: Model) -> bool:
    return hasattr(model, "n_features_in_")


def _get_model_state(model: Model) -> object:
    """Return the fitted arrays of ``model``, or its class name and parameters if it is unfitted."""
    return model.to_dataset() if _is_fitted(model) else (type(model).__name__, model.get_params())


@dataclass
class SceneState:
    """The paths of one scene, and its results so far."""

    name: str
    source: Any  # a path, or an array
    plan: OutputPlan  # of the map
    counts: Sequence[int] | None = None  # of scored and flagged pixels; set once the map is complete
    summary: dict[str, Any] | None = None  # set if the map was opened
    objects: SceneObjects | None = None
    peaks: pd.DataFrame | None = None
    imagery: xr.DataArray | None = None  # for the report: the lazy cube, or the RGB bands of a loaded one
    error: Exception | None = None
    warning_messages: list[str] = field(default_factory=list)

    @property
    def output(self) -> str:
        return self.plan.path

    @property
    def is_up_to_date(self) -> bool:
        return self.plan.is_up_to_date

    @contextmanager
    def capture_diagnostics(self) -> Iterator[None]:
        """Record warnings and any exception on this scene, so that the other scenes continue."""
        with capture_data_warnings() as messages:
            try:
                yield
            except ClusterError, MissingExtraError:  # these would fail every scene
                raise
            except Exception as error:
                self.error = error
        self.warning_messages = list(dict.fromkeys(self.warning_messages + messages))


@dataclass(frozen=True)
class BatchConfig:
    """The settings shared by all scenes."""

    mapper: SceneMapper
    peak_options: dict[str, Any] | None = None  # for ``find_detections``; None finds no peaks
    min_pixels: int | None = None  # of an object; None finds no objects
    with_spectra: bool = False  # of the objects
    max_imagery_bytes: int = 0  # of each scene's ``imagery`` in memory; 0 keeps none

    def is_done(self, scene: SceneState) -> bool:
        has_objects = self.min_pixels is None or scene.objects is not None
        has_peaks = self.peak_options is None or scene.peaks is not None
        return scene.error is not None or (scene.counts is not None and has_objects and has_peaks)

    def finalize_scene(self, scene: SceneState, layers: xr.Dataset, cube: xr.DataArray | None) -> None:
        """Set the results of ``scene`` from its written map ``layers``, and any opened ``cube``."""
        scores = layers["score"]
        stored_counts = read_map_counts(scene.output) if scores.chunks else None
        scene.counts = stored_counts or count_scores(layers.attrs["threshold"], scores.to_numpy())
        scene.summary = summarize_score_counts(layers, *scene.counts)
        flagged_fraction = scene.counts[1] / max(1, scene.counts[0])
        rate = layers.attrs.get("settings", {}).get("false_alarm_rate")
        # The extent of common materials varies between scenes, so it says nothing about the background.
        prevalence = sum(getattr(self.mapper.model, "prevalences_", ()))
        if (
            self.mapper.uses_training_background
            and rate
            and prevalence < _MAX_EXCESS_FLAGGED_FRACTION < flagged_fraction - rate - prevalence
        ):
            _warn_background_mismatch(
                f"{flagged_fraction:.0%} is flagged, so targets are common or the background differs"
            )
        if self.max_imagery_bytes and cube is not None:
            scene.imagery = self._select_imagery(cube, scene)
        if self.peak_options is not None:
            from milmd_dask.postprocessing.peaks import find_detections

            scene.peaks = find_detections(layers, threshold=layers.attrs["threshold"], **self.peak_options)
        if self.min_pixels is None:
            return
        from milmd_dask.postprocessing.objects import find_scene_objects

        if not self.with_spectra:
            cube = None
        elif cube is not None and is_regridded(cube, scene):
            layers = self.mapper.compute_layers(cube)  # spectra need a map on the cube's grid
        scene.objects = find_scene_objects(as_map_dataset(layers), cube, min_pixels=self.min_pixels)

    def _select_imagery(self, cube: xr.DataArray, scene: SceneState) -> xr.DataArray | None:
        from milmd_dask.visualization.images import extract_rgb_cube

        if cube.chunks:
            return cube
        is_small = 3 * cube.nbytes // cube.shape[2] <= self.max_imagery_bytes
        return extract_rgb_cube(cube) if is_small and not is_regridded(cube, scene) else None


def is_regridded(cube: xr.DataArray, scene: SceneState) -> bool:
    """Return whether the map is the GeoTIFF of a swath, and so not on the grid of ``cube``."""
    return get_suffix(scene.output) in TIFF_SUFFIXES and get_swath_lookup(cube) is not None


def summarize_score_counts(layers: xr.Dataset, scored_count: int, flagged_count: int) -> dict[str, Any]:
    """Return the summary of the map ``layers`` from its counts of samples, and warn if none has a score."""
    if not scored_count:
        for_rows = "No row has a score: every row is missing a feature that the model uses."
        for_pixels = "No pixel has a score: every pixel is no-data in a band that the model uses."
        warnings.warn(for_rows if layers["score"].ndim == 1 else for_pixels, DataWarning, stacklevel=2)
    return {
        "shape": list(layers["score"].shape),
        "layers": list(layers),
        "scored": scored_count,
        "no_data": int(layers["score"].size) - scored_count,
        "threshold": layers.attrs["threshold"],
        "above_threshold": flagged_count,
        **({"alignment": layers.attrs["alignment"]["status"]} if "alignment" in layers.attrs else {}),
    }


def sample_for_alignment(mapper: SceneMapper, source: Any) -> dict[str, Values]:
    """Return the alignment sample of ``source`` for each model. Errors surface when the scene is mapped."""
    with capture_data_warnings(), suppress(Exception):
        load_bytes = SMALL_SCENE_BYTES if is_path(source) else 0  # an array may be on a cluster's workers
        cube = open_or_load_cube(source, load_bytes, **mapper.cube_options)
        return {key: sample_cube(model, cube) for key, model in mapper.alignable_models.items()}
    return {}


def map_scene(config: BatchConfig, scene: SceneState, max_bytes: float = math.inf) -> None:
    """Write the map of ``scene`` and find its objects, unless its cube or map exceeds ``max_bytes``."""
    with scene.capture_diagnostics():
        cube = None
        if config.with_spectra or config.max_imagery_bytes or not scene.is_up_to_date:
            load_bytes = SMALL_SCENE_BYTES if get_active_client() is None else 0
            cube = open_or_load_cube(scene.source, load_bytes, **config.mapper.cube_options)
            if cube.nbytes > max_bytes:
                return
        if cube is not None and not scene.is_up_to_date:
            layers = config.mapper.compute_layers(cube)
            write_map(layers, scene.plan)
        if cube is None or cube.chunks or scene.is_up_to_date or is_regridded(cube, scene):
            if (layers := open_map(scene.output)).nbytes > max_bytes:
                return
            if is_inline() and layers.nbytes <= SMALL_SCENE_BYTES:
                layers = layers.compute(scheduler="synchronous")
        config.finalize_scene(scene, layers, cube)


def map_scene_in_task(config: BatchConfig, max_bytes: float, scene: SceneState) -> SceneState:
    """Run ``map_scene`` in this thread, and return ``scene`` in a form that can be pickled."""
    with run_inline():
        map_scene(config, scene, max_bytes)
    if (error := scene.error) is not None:  # its traceback references the pixels, and it may not pickle
        is_milmd_error = isinstance(error, MilmdError)
        scene.error = (
            type(error)(str(error)) if is_milmd_error else MilmdError(f"{type(error).__name__}: {error}")
        )
    return scene
