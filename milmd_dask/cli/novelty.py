"""The ``novelty fit`` and ``novelty score`` commands."""

from typing import Any

import click

import milmd_dask as md
from milmd_dask.cli import options as shared
from milmd_dask.cli.inputs import explain_single_input, parse_labelled_files
from milmd_dask.cli.mapping import align_option, colors_option, mapping_options, run_mapping
from milmd_dask.cli.options import CUBE_OPTIONS, LABEL_OPTIONS, TABLE_OPTIONS, reject_options, select_options
from milmd_dask.cli.outputs import CommandOutput, check_outputs
from milmd_dask.display import SummaryFields

_KERNELS = ["rbf", "linear", "polynomial", "intersection", "exp_intersection", "chi2", "spectral_angle"]
_SCENE_OPTIONS = ("radius", *LABEL_OPTIONS)
_MODEL_OPTIONS = (
    "kernel",
    "gamma",
    "ridge",
    "false_alarm_rate",
    "artificial_class",
    "local_size",
    "memory_budget",
    "max_samples",
)


@click.group(short_help="Flag samples that belong to no known class.")
def novelty() -> None:
    """Learn the known classes with KNFST, and flag samples that belong to none of them."""


@novelty.command(short_help="Learn the known classes.")
@click.argument("sources", nargs=-1, required=True, metavar="CUBE... LABELS")
@click.argument("model")
@shared.make_list_option("--classes", None, "Known classes [all labelled].")
@click.option("--one-class", is_flag=True, help="Treat all samples as one class.")
@click.option("--artificial-class", is_flag=True, help="Separate a single class from its negated samples.")
@click.option("--kernel", type=click.Choice(_KERNELS), default="rbf")
@click.option("--gamma", type=float, help="Kernel coefficient [estimated from the data].")
@click.option("--ridge", type=float, help="Regularisation; 0 is the published method [0.01].")
@click.option("--false-alarm-rate", type=shared.RATE, help="Fraction of known samples to flag [0.05].")
@click.option("--local-size", type=shared.COUNT, help="Samples per local exact model [1,200].")
@click.option("--memory-budget", metavar="SIZE", help="Maximum size of a matrix to factorise [1GB].")
@click.option("--max-samples", type=shared.COUNT, help="Maximum number of training samples.")
@shared.radius_option
@shared.label_options
@shared.cube_options
@shared.table_options
@shared.run_as_job()
def fit(sources: tuple[str, ...], model: str, one_class: bool, **options: Any) -> SummaryFields:
    """Learn the classes that LABELS mark in CUBE, and write the store MODEL.

    Cubes and labels are passed as for milmd bags.

    \b
    For a table with a row per sample:  milmd novelty fit TABLE MODEL
    TABLE is .csv, .parquet, a directory of Parquet parts, or a 2-D array.
    Its --label column has the classes. Its --bag column groups correlated
    samples, such as those of one field or subject.
    """
    import numpy as np

    files = parse_labelled_files(sources, options["mask"]) if len(sources) > 1 else None
    inputs = [*(files.paths if files else sources), options["mask"]]
    if not (pending := check_outputs([CommandOutput(model, "model")], inputs)):
        return _summarize_fit(md.load(model), model, is_table=files is None)
    y: Any
    groups = None
    if files is None:
        reject_options(options, _SCENE_OPTIONS + CUBE_OPTIONS, explain_single_input(sources[0], "MODEL"))
        samples = md.read_samples(sources[0], **select_options(options, *TABLE_OPTIONS))
        if samples.labels is None and (options["classes"] or not one_class):
            raise click.UsageError(f"{sources[0]} has no label column. Pass --label COLUMN, or --one-class.")
        X, y = samples.of_classes(options["classes"])
        groups = samples.bags
        if groups is not None and samples.labels is not None:
            groups = groups[np.isin(samples.labels, np.unique(y))]
    else:
        reject_options(options, TABLE_OPTIONS, "to a cube")
        settings = select_options(options, *_SCENE_OPTIONS, "classes")
        X, y = md.class_samples(files.open_cubes(options), files.labels, **settings)
    estimator = md.KNFST(**select_options(options, *_MODEL_OPTIONS))
    estimator.fit(X, None if one_class else y, groups, store=pending[model])
    return _summarize_fit(estimator, model, is_table=files is None)


def _summarize_fit(estimator: Any, output: str, is_table: bool) -> SummaryFields:
    """Return the estimator's summary. For a table, text output says "features"; JSON keys never change."""
    summary = {"output": output, **estimator.summary()}
    if is_table and not click.get_current_context().params["as_json"]:
        return {key.replace("bands", "features"): value for key, value in summary.items()}
    return summary


@novelty.command(short_help="Map novelty and the open-set class.")
@click.argument("model")
@click.argument("sources", nargs=-1, required=True, metavar="CUBE...")
@click.argument("output", metavar="MAP")
@click.option(
    "--precision", type=click.Choice(["float64", "float32"]), help="[float32 for data of that precision]"
)
@click.option("--false-alarm-rate", type=shared.RATE, help="Rate that sets the threshold [the model's].")
@click.option("--no-context", is_flag=True, help="Disable spatial context, for faint isolated pixels.")
@click.option(
    "--kinds",
    callback=shared.make_count_parser(max_count=50),
    metavar="N|auto",
    help="Cluster the unknown pixels, and their objects, into this many kinds.",
)
@colors_option
@align_option
@mapping_options
def score(model: str, sources: tuple[str, ...], output: str, **options: Any) -> SummaryFields:
    """Score CUBE with MODEL, and write the novelty score and the class to MAP, as .tif or .zarr.

    With several cubes, a directory or a pattern, MAP is a directory.

    \b
    For a table with a row per sample:  milmd novelty score MODEL TABLE SCORED
    TABLE is .csv, .parquet, a directory of Parquet parts, or a 2-D array.
    SCORED is .csv, .parquet or DIRECTORY/, with the other columns, or .zarr.
    """
    from milmd_dask.pipeline.persistence import load_model

    settings = select_options(options, "precision", "false_alarm_rate")
    if options["no_context"]:
        settings["context"] = False
    estimator = load_model(model, md.KNFST).set_params(**settings)
    return run_mapping(estimator, {"model file": model}, sources, output, options)
