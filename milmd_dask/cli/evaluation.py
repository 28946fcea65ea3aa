"""Commands that measure maps: ``evaluate`` and ``areas``."""

from typing import Any

import click

import milmd_dask as md
from milmd_dask.cli import options as shared
from milmd_dask.cli.options import LABEL_OPTIONS, Options, reject_options, select_options
from milmd_dask.cli.outputs import CommandOutput, OutputPlans, check_outputs, strip_directories
from milmd_dask.display import SummaryFields, format_names

_SCORE_OPTIONS = ("positive", "negative", "halo", "pixel_area")
_RATE_OPTIONS = ("false_alarm_rate", "per")


@click.command(short_help="Evaluate maps against labels.")
@click.argument("sources", nargs=-1, required=True, metavar="MAP...")
@click.argument("labels")
@shared.class_options
@click.option("--halo", type=float, help="Score a target by its maximum in this radius: metres, or pixels.")
@click.option("--false-alarm-rate", type=float, help="Rate for NAUC and the detection rate [0.02].")
@click.option("--per", type=click.Choice(["pixel", "m2"]), help="Unit of the false-alarm rate [pixel].")
@click.option("--pixel-area", type=float, metavar="M2", help="Pixel area of a map with no CRS.")
@click.option("--roc", metavar="FILE", help="Write the ROC curve as CSV.")
@click.option("--as-classes", is_flag=True, help="Evaluate a target map, or any raster, as classes.")
@click.option("--random-sample", is_flag=True, help="LABELS are random points: estimate each class's area.")
@click.option("--confusion", metavar="FILE", help="Write a class map's confusion matrix as CSV.")
@shared.report_options
@click.option("--cube", multiple=True, help="Report imagery: a cube, directory or pattern. Repeatable.")
@shared.label_options
@shared.run_as_job()
def evaluate(sources: tuple[str, ...], labels: str, **options: Any) -> SummaryFields:
    """Evaluate MAP against LABELS: a raster, points or polygons. MAP may be a directory or a pattern.

    For a score map, prints AUC, NAUC and the detection rate. For a map of classes or of several materials,
    prints accuracy, a confusion matrix and the area of each class; with --positive, evaluates the novelty
    score or those materials' scores instead.
    """
    if not options["report"]:
        reject_options(options, ("title", "cube"), "without --report")
    map_paths = _list_map_paths(sources)
    cube_paths = md.list_scenes(options["cube"], leave_out=[labels]) if options["cube"] else []
    outputs = [CommandOutput(options[kind], kind) for kind in ("report", "roc", "confusion")]
    pending = check_outputs(outputs, [*map_paths.values(), labels, *cube_paths])
    maps = {name: md.open_map(path) for name, path in map_paths.items()}
    cubes = _match_cubes_to_maps(cube_paths, list(maps))
    if _should_evaluate_classes(next(iter(maps.values())), labels, options):
        result, summary = _evaluate_classes(maps, labels, options, pending)
    else:
        result, summary = _evaluate_scores(maps, labels, options, pending)
    if options["report"] in pending:
        input_names = strip_directories({"map": list(sources), "labels": labels})
        md.write_report(
            maps,
            pending[options["report"]],
            cube=cubes,
            evaluation=result,
            settings=input_names | select_options(options, *_SCORE_OPTIONS, *LABEL_OPTIONS),
            title=options["title"],
        )
    return ({"maps": len(maps)} if len(maps) > 1 else {}) | summary


@click.command(short_help="Tabulate the area of each class, and write its polygons.")
@click.argument("sources", nargs=-1, required=True, metavar="MAP...")
@click.option("--sample", metavar="POINTS", help="Random check points: estimate areas with 95% intervals.")
@click.option("--table", metavar="FILE", help="Write the table as CSV.")
@click.option("--objects", metavar="FILE", help="Write each class's polygons: .gpkg, .geojson or .csv.")
@click.option("--min-pixels", type=shared.COUNT, help="Minimum polygon size in pixels [1].")
@shared.label_options
@shared.run_as_job()
def areas(sources: tuple[str, ...], sample: str | None, **options: Any) -> SummaryFields:
    """Print the area of each material or class in MAP, which may be a directory or a pattern.

    The map's errors bias these areas. --sample corrects them by the stratified estimator. Its points must be
    a random sample of the whole map, simple or stratified by mapped class, with their true classes.
    """
    from milmd_dask.evaluation.results import summarize_frame
    from milmd_dask.io.maps.schema import get_class_layer_name
    from milmd_dask.io.tables.csv import write_csv

    if not sample:
        reject_options(options, LABEL_OPTIONS, "without --sample")
    if not options["objects"]:
        reject_options(options, ("min_pixels",), "without --objects")
    map_paths = _list_map_paths(sources)
    outputs = [
        CommandOutput(options["table"], "areas", ignore=["min_pixels"]),
        CommandOutput(options["objects"], "objects"),
    ]
    pending = check_outputs(outputs, [*map_paths.values(), sample])
    maps = {name: md.open_map(path) for name, path in map_paths.items()}
    table = md.measure_areas(maps, sample, **select_options(options, *LABEL_OPTIONS))
    if options["table"] in pending:
        write_csv(table.reset_index(), pending[options["table"]], kind="areas")
    if options["objects"] in pending:
        by = get_class_layer_name(next(iter(maps.values())))
        objects = md.find_objects(maps, by=by, **select_options(options, "min_pixels"))
        md.write_objects(objects, pending[options["objects"]])
    if table.index.nlevels > 1:
        table.index = [f"{str(date).removesuffix(' 00:00:00')} {name}" for date, name in table.index]
    return select_options(options, "table", "objects") | {"classes": summarize_frame(table)}


def _list_map_paths(sources: tuple[str, ...]) -> dict[str, str]:
    """Return the paths of the maps in ``sources`` by scene name, and raise if they are not comparable."""
    from milmd_dask.io.cubes.scenes import derive_scene_names, is_single_scene
    from milmd_dask.io.maps.metadata import check_maps_comparable, list_maps

    paths = list_maps(sources)
    check_maps_comparable(paths, is_explicit=all(map(is_single_scene, sources)))
    return dict(zip(derive_scene_names(paths), paths, strict=True))


def _should_evaluate_classes(layers: Any, labels: str, options: Options) -> bool:
    """Return whether the options ask for class metrics, or else map and labels both have several classes."""
    from milmd_dask.io.class_names import to_class_key
    from milmd_dask.io.maps.schema import MapType, get_map_type, has_material_legend
    from milmd_dask.labels.alignment import LabelOptions, read_label_sets

    if options["as_classes"] or options["random_sample"]:
        return True
    if get_map_type(layers) is MapType.CLASSES:
        return not select_options(options, "positive", "negative")
    has_materials = has_material_legend(layers) and len(layers["material"].attrs["names"]) > 1
    if not has_materials or select_options(options, *_SCORE_OPTIONS, *_RATE_OPTIONS, "roc"):
        return False
    label_options = LabelOptions(**select_options(options, *LABEL_OPTIONS))
    label_set: Any = read_label_sets(labels, 1, label_options, needs_classes=False)
    classes = set(map(to_class_key, label_set.list_classes()))
    return len(classes - {0.0, -1.0, "true", "false"}) > 1


def _evaluate_scores(
    maps: dict[str, Any], labels: str, options: Options, pending: OutputPlans
) -> tuple[Any, SummaryFields]:
    """Return the evaluation and its summary, and write the ROC curve if its path is in ``pending``."""
    import pandas as pd

    from milmd_dask.io.tables.csv import write_csv

    reject_options(options, ("confusion",), "to scores")
    result = md.evaluate(maps, labels, **select_options(options, *_SCORE_OPTIONS, *LABEL_OPTIONS))
    summary = result.class_roles | result.summary(**select_options(options, *_RATE_OPTIONS))
    if options["roc"] in pending:
        rates = {"false_alarm_rate": result.false_alarm_rates, "detection_rate": result.detection_rates}
        write_csv(
            pd.DataFrame({"threshold": result.thresholds, **rates}), pending[options["roc"]], kind="roc"
        )
    return result, summary


def _evaluate_classes(
    maps: dict[str, Any], labels: str, options: Options, pending: OutputPlans
) -> tuple[Any, SummaryFields]:
    """Return the evaluation and its summary, and write the confusion matrix if its path is in ``pending``."""
    from milmd_dask.io.tables.csv import write_csv

    reason = "to classes. To evaluate a score, pass its target classes as --positive"
    reject_options(options, (*_SCORE_OPTIONS, *_RATE_OPTIONS, "roc"), reason)
    result = md.evaluate_classes(maps, labels, **select_options(options, *LABEL_OPTIONS, "random_sample"))
    if options["confusion"] in pending:
        table = result.confusion.reset_index(names="true \\ mapped")
        write_csv(table, pending[options["confusion"]], kind="confusion")
    return result, result.summary()


def _match_cubes_to_maps(cube_paths: list[str], map_names: list[str]) -> dict[str, str]:
    """Return the cube paths by scene name. A single cube matches a single map regardless of its name."""
    from milmd_dask.io.cubes.scenes import derive_scene_names

    if len(map_names) == len(cube_paths) == 1:
        return {map_names[0]: cube_paths[0]}
    cubes = dict(zip(derive_scene_names(cube_paths), cube_paths, strict=True))
    if cubes and (unmatched := [name for name in map_names if name not in cubes]):
        raise click.UsageError(
            f"--cube needs a scene named like each map; missing {format_names(unmatched)}."
        )
    return cubes
