"""The outputs derived from the maps of a campaign: objects, their spectra, detections and the report."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import xarray as xr

import milmd_dask as md
from milmd_dask.display import SummaryFields, SummaryTable
from milmd_dask.io.files.paths import get_filesystem, get_suffix, resolve_path
from milmd_dask.io.store.manifest import OutputKind
from milmd_dask.io.store.overwrite_policy import OutputPlan, check_replaceable, relocate_output
from milmd_dask.pipeline.scene_mapping import BatchConfig, SceneMapper, SceneState, is_regridded

_MAX_IMAGERY_BYTES = 2**28  # of all scenes; beyond it the report reads their cubes again


@dataclass
class DerivedOutputs:
    """The plans of the derived outputs that are not up to date, by kind, and their settings."""

    mapper: SceneMapper
    plans: dict[OutputKind, list[OutputPlan]]
    library: xr.DataArray | None
    peak_options: dict[str, Any]  # for ``find_detections``
    min_pixels: int = 1
    kinds: int | Literal["auto"] | None = None  # the number of clusters of unknown pixels
    title: str | None = None

    @property
    def needs_objects(self) -> bool:
        return any(self.plans[kind] for kind in ("objects", "spectra", "report"))

    def build_batch_config(self, scene_count: int, with_spectra: bool) -> BatchConfig:
        """Return the configuration with which each scene collects its part of these outputs."""
        peak_options = self.peak_options if self.plans["detections"] else None
        if self.kinds or not self.needs_objects:  # clustering finds its objects after all scenes are mapped
            return BatchConfig(self.mapper, peak_options)
        imagery_bytes = _MAX_IMAGERY_BYTES // scene_count if self.plans["report"] else 0
        return BatchConfig(self.mapper, peak_options, self.min_pixels, with_spectra, imagery_bytes)

    def write_detections(self, scenes: list[SceneState], is_single_map: bool) -> SummaryFields:
        from milmd_dask.postprocessing.peaks import merge_detections

        tables = {scene.name: scene.peaks for scene in scenes if scene.peaks is not None}
        limit = self.peak_options["limit"]
        detections = tables[scenes[0].name] if is_single_map else merge_detections(tables, limit)
        for plan in self.plans["detections"]:
            md.write_detections(detections, plan)
        return {"detections_listed": len(detections)}

    def write_objects(self, scenes: list[SceneState], report_settings: SummaryFields) -> SummaryFields:
        """Join the objects of ``scenes``, and write them, their spectra and the report."""
        from milmd_dask.postprocessing.objects import merge_scene_objects

        cubes, maps = self._open_maps(scenes) if self.plans["report"] or self.kinds else ({}, {})
        kinds = None
        if self.kinds:
            kind_count = None if self.kinds == "auto" else self.kinds
            kinds = md.group_unknowns(
                maps, cubes, kind_count, library=self.library, min_pixels=self.min_pixels
            )
            objects = kinds.objects
        else:
            objects_by_scene = {scene.name: scene.objects for scene in scenes if scene.objects}
            objects = merge_scene_objects(objects_by_scene, self.library)
        for plan in self.plans["objects"]:
            md.write_objects(objects, plan)
        for plan in self.plans["spectra"]:
            if len(objects):
                spectra = [*([kinds.spectra] if kinds else []), md.object_spectra(objects)]
                md.write_spectra(xr.concat(spectra, "spectrum"), plan)
            else:
                _remove_stale_spectra(plan)
        for plan in self.plans["report"]:
            cubes |= self._open_card_cubes(scenes, objects)
            md.write_report(
                maps,
                plan,
                cube=cubes,
                objects=objects,
                kinds=kinds,
                settings=report_settings,
                title=self.title,
            )
        return _summarize_objects(objects) | (kinds.summary() if kinds else {})

    def _open_maps(self, scenes: list[SceneState]) -> tuple[dict[str, xr.DataArray], dict[str, xr.Dataset]]:
        """Return each scene's ``imagery`` or else its cube, and its map on the same grid."""
        cubes = {}
        maps = {}
        for scene in scenes:
            cube = cubes[scene.name] = self._open_cube(scene) if scene.imagery is None else scene.imagery
            if is_regridded(cube, scene):
                maps[scene.name] = self.mapper.compute_layers(cube).compute()
            else:
                maps[scene.name] = md.open_map(scene.output)
        return cubes, maps

    def _open_card_cubes(self, scenes: list[SceneState], objects: Any) -> dict[str, xr.DataArray]:
        """Open the scenes that have only RGB ``imagery``, and whose spectra the report's cards may show."""
        from milmd_dask.visualization.report.page import MAX_OBJECT_CARDS

        groups = objects.groupby("material", dropna=False) if "material" in objects else objects
        names = set(groups.head(MAX_OBJECT_CARDS)["scene"])
        return {
            scene.name: self._open_cube(scene)
            for scene in scenes
            if scene.name in names and scene.imagery is not None and not scene.imagery.chunks
        }

    def _open_cube(self, scene: SceneState) -> xr.DataArray:
        return md.open_cube(scene.source, **self.mapper.cube_options)


def _summarize_objects(objects: Any) -> SummaryFields:
    """Return the count and the area of ``objects``, in total and, if there are several, by material."""

    def compute_totals(table: Any) -> SummaryFields:
        area = {"area_m2": round(float(table["area"].sum()))} if objects.attrs["crs"] else {}
        return {"objects": len(table), **area}

    groups = objects.groupby("material") if "material" in objects else ()
    rows = {name: compute_totals(table) for name, table in groups}
    return compute_totals(objects) | ({"objects_by_material": SummaryTable(rows)} if len(rows) > 1 else {})


def _remove_stale_spectra(path: OutputPlan) -> None:
    """Delete an earlier run's spectra at ``path``, since an empty library cannot be written over them."""
    location = resolve_path(path)
    filesystem = get_filesystem(location)
    stem = location[:-4]
    for name in [location] if get_suffix(location) == ".csv" else [f"{stem}.sli", f"{stem}.hdr"]:
        if filesystem.exists(name):
            with suppress(md.StoreError):  # it is not an output that this job may replace
                check_replaceable(relocate_output(path, name), "spectra", overwrite=False)
                filesystem.rm(name)
    warnings.warn(f"No objects were found, so {path} is not written.", md.DataWarning, stacklevel=2)
