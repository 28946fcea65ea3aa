"""The options and steps that ``detect``, ``anomalies`` and ``novelty score`` share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import milmd_dask as md
from milmd_dask.cli import options as shared
from milmd_dask.cli.inputs import is_table_job
from milmd_dask.cli.options import CUBE_OPTIONS, TABLE_OPTIONS, Options, reject_options, select_options
from milmd_dask.cli.outputs import CommandOutput, check_outputs, log_up_to_date, strip_directories
from milmd_dask.display import SummaryFields, sanitize_line

if TYPE_CHECKING:
    from milmd_dask.io.store.manifest import OutputKind
    from milmd_dask.pipeline.campaign import Campaign
    from milmd_dask.pipeline.scene_mapping import SceneMapper, SceneState

# The parameters on which each derived output depends, in addition to those of the maps.
_DERIVED_OUTPUTS: dict[OutputKind, set[str]] = {
    "objects": {"min_pixels", "kinds"},
    "spectra": {"min_pixels", "kinds"},
    "detections": {"limit", "separation"},
    "report": {"min_pixels", "kinds", "title"},
}
_SCENE_OPTIONS = ("align", "colors", "min_pixels", "library", "title", "format", "shard", "kinds")


def _parse_shard(text: str) -> slice:
    """Return the indices of the scenes that ``INDEX/COUNT`` selects."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ValueError(f"expected INDEX/COUNT with 0 <= INDEX < COUNT, such as 0/8; got {text!r}.")
    return slice(int(index), None, int(count))


def _parse_colors(text: str) -> dict[str, str]:
    """Return the colour of each class in ``CLASS=COLOR,...``."""
    pairs = [item.rpartition("=")[::2] for item in text.split(",")]
    if not all(map(all, pairs)):
        raise ValueError(f"expected CLASS=COLOR pairs, such as roof=red,tree=#116633; got {text!r}.")
    return dict(pairs)


colors_option = click.option(
    "--colors", type=_parse_colors, metavar="CLASS=COLOR,...", help="CSS names or #rrggbb [by class name]."
)
align_option = click.option(
    "--align/--no-align", default=None, help="Match the training radiometry [for other acquisitions]."
)
mapping_options = shared.compose_decorators(
    click.option("--threshold", type=float, help="Flag scores above this [from the false-alarm rate]."),
    click.option(
        "--objects", multiple=True, metavar="FILE", help="Object list: .gpkg, .geojson or .csv. Repeatable."
    ),
    click.option("--min-pixels", type=shared.COUNT, help="Minimum object size in pixels [1]."),
    click.option("--library", metavar="SPECTRA", help="Match each object to its three nearest entries."),
    click.option("--spectra", metavar="FILE", help="Write each object's mean spectrum, as .csv or .sli."),
    shared.report_options,
    click.option("--format", type=click.Choice(["tif", "zarr"]), help="Format of maps in a directory [tif]."),
    click.option("--shard", type=_parse_shard, metavar="I/N", help="Map the scenes I, I + N, ..., from 0."),
    shared.cube_options,
    shared.table_options,
    shared.run_as_job(),
)


def run_mapping(
    model: Any, model_files: dict[str, str], sources: Sequence[str], output: str, options: Options
) -> SummaryFields:
    """Score the scenes or the table in ``sources``, and write the requested derived outputs.

    ``model_files`` has the paths of the model's inputs, keyed by their label in the report. An unfitted
    ``model`` is fitted on each scene.
    """
    from milmd_dask.pipeline.scene_mapping import SceneMapper

    if options["threshold"] is not None:
        reject_options(options, ("false_alarm_rate",), "with --threshold")
    map_options = select_options(options, "threshold", "novelty", "colors")
    cube_options = select_options(options, *CUBE_OPTIONS)
    align = select_options(options, "align")
    mapper = SceneMapper(model, bool(options.get("adapt")), map_options, cube_options, **align)
    if len(sources) > 1 and all(map(is_table_job, sources)):
        raise click.UsageError(
            f"Got {len(sources)} tables. Pass one table at a time, or a directory of Parquet parts."
        )
    if len(sources) == 1 and is_table_job(sources[0], output):
        reject_options(options, (*_DERIVED_OUTPUTS, *_SCENE_OPTIONS, *CUBE_OPTIONS), "to a table")
        return _score_table(mapper, model_files, sources[0], output, options)
    reject_options(options, TABLE_OPTIONS, "to a cube")
    if options["shard"]:
        reason = "with --shard. When all shards have finished, run the command again without --shard"
        reject_options(options, (*_DERIVED_OUTPUTS, "kinds"), reason)
    if not options["report"]:
        reject_options(options, ("title",), "without --report")
        if not options["objects"] and not options.get("kinds"):
            unused = ("library",) if options["spectra"] else ("library", "min_pixels")
            reject_options(options, unused, "without --objects or --report")
    return _map_scenes(mapper, model_files, sources, output, options)


def _score_table(
    mapper: SceneMapper, model_files: dict[str, str], source: str, output: str, options: Options
) -> SummaryFields:
    from milmd_dask.pipeline.table_scoring import infer_output_kind, score_table

    kind = infer_output_kind(source, output)
    if not (pending := check_outputs([CommandOutput(output, kind)], [source, *model_files.values()])):
        return {"output": output}
    column_options = select_options(options, *TABLE_OPTIONS)
    return {"output": output, **score_table(mapper, source, pending[output], kind, column_options)}


def _map_scenes(
    mapper: SceneMapper, model_files: dict[str, str], sources: Sequence[str], output: str, options: Options
) -> SummaryFields:
    """Write the maps and derived outputs that are not up to date, and return the summary."""
    from milmd_dask.io.files.paths import resolve_path
    from milmd_dask.io.store.overwrite_policy import INCOMPLETE, check_paths_disjoint
    from milmd_dask.pipeline.campaign import Campaign, run_scenes, warn_stale_maps
    from milmd_dask.pipeline.derived_outputs import DerivedOutputs
    from milmd_dask.pipeline.scene_plans import build_map_paths, name_scenes, plan_scenes

    other_inputs = list(filter(None, [*model_files.values(), options["mask"], options["library"]]))
    cubes_by_name = name_scenes(sources, other_inputs)
    cubes = list(cubes_by_name.values())
    inputs = [*cubes, *other_inputs]
    if is_single_map := _is_single_map(sources, cubes, output):
        reject_options(options, ("format",), "to a single map, whose suffix sets the format")
        reject_options(options, ("shard",), "to a single map")
        map_paths = [resolve_path(output)]
    else:
        map_paths = build_map_paths(output, cubes_by_name, options["format"] or "tif")
    requested = _list_derived_outputs(options)
    check_paths_disjoint([*map_paths, *(str(derived.path) for derived in requested)], inputs)
    scenes = plan_scenes(
        mapper, cubes_by_name, map_paths, options["overwrite"], options["shard"] or slice(None)
    )
    pending = check_outputs(requested, inputs)
    log_up_to_date([output if is_single_map else scene.name for scene in scenes if scene.is_up_to_date])

    derived = DerivedOutputs(
        mapper,
        {
            kind: [pending[path] for path in _list_paths(options, kind) if path in pending]
            for kind in _DERIVED_OUTPUTS
        },
        options["library"] and md.read_spectra(options["library"]),
        select_options(options, "limit", "separation"),
        **select_options(options, "min_pixels", "kinds", "title"),
    )
    config = derived.build_batch_config(len(cubes), bool(options["library"] or options["spectra"]))
    scenes = run_scenes(config, scenes, cubes) if scenes else []
    if not (is_single_map or options["shard"]):
        warn_stale_maps(scenes)
    campaign = Campaign.from_scenes(scenes)
    if campaign.failures:
        if is_single_map:
            raise campaign.failures[scenes[0].name]
        _report_failures(scenes)
        for plans in derived.plans.values():
            plans[:] = [replace(plan, fingerprint=INCOMPLETE) for plan in plans]

    summary = {"output": output, **((scenes[0].summary or {}) if is_single_map else campaign.summary())}
    summary |= _summarize_flagged(campaign, is_single_map)
    if completed := [scene for scene in scenes if scene.name in campaign.maps]:
        if derived.plans["detections"]:
            summary |= derived.write_detections(completed, is_single_map)
        if derived.needs_objects or (derived.kinds and not requested):
            settings: SummaryFields = model_files | ({"cube": sources[0]} if is_single_map else {})
            settings |= {"scenes that failed": list(campaign.failures)} if campaign.failures else {}
            settings |= select_options(options, "min_pixels", "library")
            summary |= derived.write_objects(completed, strip_directories(settings))
    return summary


def _is_single_map(sources: Sequence[str], cubes: list[str], output: str) -> bool:
    """Return whether ``output`` is one map rather than a directory of maps."""
    from milmd_dask.io.cubes.scenes import expand_location, is_single_scene
    from milmd_dask.io.files.paths import get_suffix, resolve_path

    location = resolve_path(output)
    if len(cubes) > 1 or not (len(sources) == 1 and is_single_scene(sources[0])):
        return len(cubes) == 1 and get_suffix(location) in (".tif", ".tiff", ".zarr")
    is_directory = output.endswith(("/", "\\")) or bool(expand_location(location))
    return not is_directory or get_suffix(location) == ".zarr"


def _list_derived_outputs(options: Options) -> list[CommandOutput]:
    """Return the requested derived outputs, each ignoring the parameters of the others."""
    ignored = {"sources", "output", "format", *_DERIVED_OUTPUTS}.union(*_DERIVED_OUTPUTS.values())
    return [
        CommandOutput(path, kind, ignored - parameters)
        for kind, parameters in _DERIVED_OUTPUTS.items()
        for path in _list_paths(options, kind)
    ]


def _list_paths(options: Options, name: str) -> Sequence[str]:
    value = options.get(name) or ()
    return [value] if isinstance(value, str) else value


def _report_failures(scenes: list[SceneState]) -> None:
    """Print the scenes' errors, and fail when the command ends."""
    from milmd_dask.pipeline.campaign import format_failures

    for message in format_failures(scenes):
        click.echo(f"Error: {sanitize_line(message)}", err=True)
    failed_count = sum(scene.error is not None for scene in scenes)
    click.get_current_context().call_on_close(partial(_raise_scene_failures, failed_count, len(scenes)))


def _raise_scene_failures(failed_count: int, scene_count: int) -> None:
    hint = " Fix or remove them, and run the same command again." if failed_count < scene_count else ""
    raise click.ClickException(f"{failed_count:,} of {scene_count:,} scenes failed.{hint}")


def _summarize_flagged(campaign: Campaign, is_single_map: bool) -> SummaryFields:
    """Return the flagged fraction of all scored pixels and, for a directory, of the most flagged scene."""
    fractions = {name: campaign.flagged[name] / count for name, count in campaign.scored.items() if count}
    if not fractions:
        return {}
    summary = {"flagged": f"{sum(campaign.flagged.values()) / sum(campaign.scored.values()):.2%}"}
    name = max(fractions, key=fractions.__getitem__)
    return summary if is_single_map else summary | {"most_flagged": f"{fractions[name]:.2%} of {name}"}
