"""Map many scenes with one model, skipping up-to-date maps and continuing after failed scenes."""

from __future__ import annotations

import posixpath
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack

from milmd_dask.display import format_html_table, format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.estimators.base import Model
from milmd_dask.io.cubes.arrays import is_path
from milmd_dask.io.maps.metadata import list_stale_maps
from milmd_dask.io.store.overwrite_policy import check_paths_disjoint
from milmd_dask.io.time_axis import get_date
from milmd_dask.numerics.radiometry import MAX_SCENES
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.parallel.batches import map_in_batches
from milmd_dask.parallel.execution import get_task_slot_count
from milmd_dask.parallel.process_state import capture_data_warnings
from milmd_dask.parallel.regions import REGION_BYTES
from milmd_dask.pipeline.acquisitions import Acquisitions
from milmd_dask.pipeline.scene_mapping import (
    SMALL_SCENE_BYTES,
    BatchConfig,
    SceneMapper,
    SceneState,
    map_scene,
    map_scene_in_task,
    sample_for_alignment,
)
from milmd_dask.pipeline.scene_plans import build_map_paths, name_scenes, plan_scenes
from milmd_dask.types import CubeLike, CubeOptions, PathLike

if TYPE_CHECKING:
    from milmd_dask.estimators.novelty.knfst import KNFST

_MAX_SIMILAR_WARNINGS = 3
_MAX_REGIONS_PER_SCENE_TASK = 8


@dataclass(frozen=True)
class Campaign:
    """The result of ``map_scenes``. Each attribute is a dict keyed by scene name.

    Attributes
    ----------
    maps, cubes : The map and the path or array of each completed scene, for ``find_objects``.
    scored, flagged : The number of pixels that have a score, and the number above the threshold.
    failures : The exception of each failed scene.

    Examples
    --------
    >>> import numpy as np, milmd_dask as md
    >>> directory = getfixture("tmp_path")
    >>> np.save(directory / "line.npy", np.random.default_rng(0).random((30, 40, 8)))
    >>> campaign = map_scenes(md.RX(), directory, directory / "maps", format="zarr")
    >>> list(campaign.maps), campaign.summary()["scored"]
    (['line'], 1200)
    """

    maps: dict[str, str]
    cubes: dict[str, CubeLike]
    scored: dict[str, int]
    flagged: dict[str, int]
    failures: dict[str, Exception]

    @classmethod
    def from_scenes(cls, scenes: Sequence[SceneState]) -> Campaign:
        """Collect the paths, pixel counts and errors of processed ``scenes``."""
        completed = [(scene, scene.counts) for scene in scenes if scene.counts and scene.error is None]
        return cls(
            {scene.name: scene.output for scene, _ in completed},
            {scene.name: scene.source for scene, _ in completed},
            {scene.name: scored_count for scene, (scored_count, _) in completed},
            {scene.name: flagged_count for scene, (_, flagged_count) in completed},
            {scene.name: scene.error for scene in scenes if scene.error is not None},
        )

    def summary(self) -> dict[str, Any]:
        """Return the total counts of scenes and pixels, and under ``failed`` the failed scenes' names."""
        return {
            "scenes": len(self.maps),
            "failed": list(self.failures) or None,
            "scored": sum(self.scored.values()),
            "above_threshold": sum(self.flagged.values()),
        }

    def __repr__(self) -> str:
        return f"<Campaign of {len(self.maps):,} maps, and {len(self.failures):,} scenes that failed>"

    def _repr_html_(self) -> str:
        return format_html_table("Campaign", self.summary())


def map_scenes(
    model: Model,
    cubes: CubeLike | Iterable[CubeLike] | Mapping[str, CubeLike],
    folder: PathLike,
    *,
    adapt: bool = False,
    align: Literal["auto"] | bool = "auto",
    threshold: float | None = None,
    novelty: KNFST | None = None,
    format: Literal["tif", "zarr"] = "tif",
    overwrite: bool = False,
    **cube_options: Unpack[CubeOptions],
) -> Campaign:
    """Write one map per scene into the directory ``folder``, named after the scene.

    An existing map from the same scene, model and settings is not recomputed. A failed scene is reported in
    a warning and in the result, and does not stop the others.

    Parameters
    ----------
    model : A fitted model, or an unfitted ``RX``, ``ACE`` or ``SMF`` to fit on each scene.
    cubes : Files, directories or patterns, as for ``list_scenes``; or an array, or a list or dict of arrays.
        Each date of a time stack is a scene.
    folder : The output directory.
    adapt : Adapt a target detector to each scene with ``with_background``.
    align : As for the model's ``map``. All scenes of one acquisition get the same transform.
    threshold, novelty : As for the model's ``map``.
    format : The file format of the maps.
    overwrite : Replace maps that were computed from other scenes, models or settings.
    cube_options : As for ``open_cube``.

    Returns
    -------
    The paths and pixel counts of the completed scenes, and the errors of the failed ones.

    Examples
    --------
    >>> import tempfile, numpy as np, milmd_dask as md
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     for seed in (1, 2):
    ...         np.save(f"{directory}/line{seed}.npy", np.random.default_rng(seed).random((30, 40, 8)))
    ...     map_scenes(md.RX(), directory, f"{directory}/maps", format="zarr").scored
    {'line1': 1200, 'line2': 1200}
    """
    if adapt and not hasattr(model, "with_background"):
        raise InputError(f"adapt=True requires a target detector; got model of type {type(model).__name__}.")
    map_options = {"threshold": threshold, "novelty": novelty}
    map_options = {name: value for name, value in map_options.items() if value is not None}
    mapper = SceneMapper(model, adapt, map_options, dict(cube_options), align)
    sources = name_scenes(cubes, [mapper.mask_path])
    outputs = build_map_paths(folder, sources, format)
    check_paths_disjoint(
        outputs, [str(path) for path in (*sources.values(), mapper.mask_path) if is_path(path)]
    )
    scenes = plan_scenes(mapper, sources, outputs, overwrite)
    scenes = run_scenes(BatchConfig(mapper), scenes, list(sources.values()))
    warn_stale_maps(scenes)
    for message in format_failures(scenes):
        warnings.warn(message, DataWarning, stacklevel=2)
    return Campaign.from_scenes(scenes)


def warn_stale_maps(scenes: Sequence[SceneState]) -> None:
    """Warn about the maps in the output directory of ``scenes`` that this run has made obsolete."""
    completed = [scene.output for scene in scenes if scene.error is None]
    sources = [str(scene.source) for scene in scenes if is_path(scene.source)]
    directory = posixpath.dirname(scenes[0].output)
    if stale := list_stale_maps(directory, completed, sources, scenes[0].plan.provenance["model"]):
        warnings.warn(
            f"{directory} also holds stale maps, of another model or of a scene that was renamed, removed or "
            f"failed: {format_names(stale)}. Delete them before you use the directory as a whole.",
            DataWarning,
            stacklevel=3,
        )


def run_scenes(config: BatchConfig, scenes: list[SceneState], sources: Sequence[Any]) -> list[SceneState]:
    """Compute missing maps and objects, then emit the warnings, with scene names if there are several.

    ``sources`` are all scenes of the campaign, so a shard or a resumed run gets the same alignments.
    """
    with capture_data_warnings() as job_warnings:
        if len(sources) > 1 and not all(scene.is_up_to_date for scene in scenes):
            config = replace(config, mapper=_find_acquisitions(config.mapper, sources))
        if len(scenes) > 1 and all(map(is_path, sources)):  # an array is not copied to a task
            scenes = _map_scenes_in_tasks(config, scenes)
        for scene in scenes:
            if not config.is_done(scene):
                map_scene(config, scene)
    scene_warnings = [(scene.name, text) for scene in scenes for text in scene.warning_messages]
    messages = _merge_similar_warnings(scene_warnings) if len(sources) > 1 else scenes[0].warning_messages
    for message in (*job_warnings, *messages):
        warnings.warn(message, DataWarning, stacklevel=3)
    return scenes


def _find_acquisitions(mapper: SceneMapper, sources: Sequence[Any]) -> SceneMapper:
    """Return ``mapper`` with the alignments that the scenes of ``sources`` share. Dates share none."""
    dates = {get_date(source) for source in sources if hasattr(source, "coords")}
    if not mapper.alignable_models or len(dates) > 1:
        return mapper
    sampled = [sources[index] for index in select_evenly_spaced(len(sources), MAX_SCENES)]
    sample_scene = partial(sample_for_alignment, mapper)
    if all(map(is_path, sampled)):
        results = map_in_batches(sample_scene, sampled, len(sampled), "Sampling scenes")
    else:
        results = list(map(sample_scene, sampled))
    acquisitions = {
        key: Acquisitions.from_samples(model, samples, mapper.align is True)
        for key, model in mapper.alignable_models.items()
        if (samples := [result[key] for result in results if result])
    }
    return replace(mapper, acquisitions=acquisitions)


def _map_scenes_in_tasks(config: BatchConfig, scenes: list[SceneState]) -> list[SceneState]:
    """Process each scene in one task, except those so large that their task would leave other cores idle."""
    for scene in scenes:
        scene.counts = (scene.plan.manifest or {}).get("counts")
    if not (pending := [scene for scene in scenes if not config.is_done(scene)]):
        return scenes
    region_count = min(len(pending) / get_task_slot_count(), _MAX_REGIONS_PER_SCENE_TASK)
    map_task = partial(map_scene_in_task, config, max(SMALL_SCENE_BYTES, region_count * REGION_BYTES))
    results = {
        scene.name: scene for scene in map_in_batches(map_task, pending, len(pending), "Mapping scenes")
    }
    return [results.get(scene.name, scene) for scene in scenes]


def format_failures(scenes: Sequence[SceneState]) -> list[str]:
    """Return one line per distinct error, with the names of the affected scenes."""
    errors = [(scene.name, str(scene.error) or repr(scene.error)) for scene in scenes if scene.error]
    return _format_scene_messages(errors, " failed")


def _merge_similar_warnings(messages: list[tuple[str, str]]) -> list[str]:
    """Format (scene name, text) pairs, collapsing many texts that differ only in numbers into the first."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for name, text in messages:
        groups.setdefault(re.sub(r"\d[\d,.]*", "", text), []).append((name, text))
    merged = []
    for group in groups.values():
        lines = _format_scene_messages(group)
        if len(lines) > _MAX_SIMILAR_WARNINGS:
            other_names = [name for name, text in group if text != group[0][1]]
            lines = [f"{lines[0]} Likewise {format_names(other_names)}."]
        merged += lines
    return merged


def _format_scene_messages(messages: list[tuple[str, str]], verb: str = "") -> list[str]:
    """Return one line per distinct text of the (scene name, text) pairs, prefixed with its scenes."""
    names_by_text: dict[str, list[str]] = {}
    for name, text in messages:
        names_by_text.setdefault(text, []).append(name)
    return [
        f"Scene{'s' * (len(names) > 1)} {format_names(names)}{verb}: {text}"
        for text, names in names_by_text.items()
    ]
