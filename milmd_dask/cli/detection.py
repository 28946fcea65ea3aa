"""Commands that map targets and anomalies: ``detect`` and ``anomalies``."""

from typing import Any

import click

import milmd_dask as md
from milmd_dask.cli import options as shared
from milmd_dask.cli.mapping import align_option, colors_option, mapping_options, run_mapping
from milmd_dask.cli.options import CUBE_OPTIONS, Options, reject_options, select_options
from milmd_dask.display import SummaryFields


@click.command(short_help="Map learned signatures or library spectra over cubes.")
@click.argument("model")
@click.argument("sources", nargs=-1, required=True, metavar="CUBE...")
@click.argument("output", metavar="MAP")
@click.option("--spectrum", multiple=True, metavar="NAME", help="Use only this library entry. Repeatable.")
@click.option("--class-column", metavar="NAME", help="Map a library's classes, from the .csv beside it.")
@click.option(
    "--spectra-scale",
    type=click.FloatRange(1e-30, 1e30),
    metavar="FACTOR",
    help="Scale factor for a library, such as 1e-4.",
)
@click.option("--detector", type=shared.DETECTORS, help="Detector for a library [ace].")
@colors_option
@align_option
@click.option("--adapt", is_flag=True, help="Align each cube, and take the thresholds from it.")
@click.option("--false-alarm-rate", type=shared.RATE, help="Rate that sets the threshold [the model's].")
@click.option("--novelty", metavar="MODEL", help="Mark the detections that match no class of this model.")
@click.option("--detections", multiple=True, metavar="FILE", help="Peak list: .geojson or .csv. Repeatable.")
@click.option("--limit", type=shared.COUNT, default=1000, help="Maximum number of peaks.")
@click.option("--separation", type=shared.COUNT, default=3, help="Minimum distance between peaks in pixels.")
@mapping_options
def detect(model: str, sources: tuple[str, ...], output: str, **options: Any) -> SummaryFields:
    """Score CUBE with MODEL, and write MAP as .tif or .zarr.

    MODEL is a fitted model, or spectra (an ENVI library or CSV) whose background is fitted on each CUBE.
    With --class-column, MAP has each class's fraction, which suits materials that are common in CUBE.
    With several cubes, a directory or a pattern, MAP is a directory.

    \b
    For a table with a row per sample:  milmd detect MODEL TABLE SCORED
    TABLE is .csv, .parquet, a directory of Parquet parts, or a 2-D array.
    SCORED is .csv, .parquet or DIRECTORY/, with the other columns, or .zarr.
    With --bag, each row also gets the score of its bag.
    """
    from milmd_dask.io.files.paths import resolve_input_path
    from milmd_dask.pipeline.persistence import load_model

    model_files = {"model file": model} | select_options(options, "novelty")
    detector = _load_target_detector(model, options)
    if options["class_column"]:
        from milmd_dask.io.spectra.classes import find_class_table

        model_files["class table"] = find_class_table(resolve_input_path(model))
    if not hasattr(detector, "false_alarm_rate"):
        reject_options(
            options, ("detector", "adapt", "false_alarm_rate", "novelty"), "to a library's classes"
        )
    detector.set_params(**select_options(options, "false_alarm_rate"))
    novelty = options["novelty"] and load_model(options["novelty"], md.KNFST)
    return run_mapping(detector, model_files, sources, output, options | {"novelty": novelty})


def _load_target_detector(path: str, options: Options) -> Any:
    """Return the model stored at ``path``, or an unfitted model of the library at ``path``."""
    from milmd_dask.estimators.targets.detector import TargetDetector
    from milmd_dask.io.files.paths import get_filesystem, resolve_input_path
    from milmd_dask.pipeline.persistence import load_model

    location = resolve_input_path(path)
    if get_filesystem(location).isdir(location):
        reject_options(
            options, ("spectrum", "class_column", "spectra_scale", "detector"), "to a fitted model"
        )
        return load_model(location, TargetDetector, md.MixtureRegressor)
    spectra = md.read_spectra(location, names=options["spectrum"], class_column=options["class_column"])
    spectra = spectra * (options["spectra_scale"] or 1)
    if options["class_column"]:
        return md.MixtureRegressor(spectra, spectra["class"].to_numpy())
    return (md.SMF if options["detector"] == "smf" else md.ACE)(spectra)


@click.command(short_help="Map anomalies, without labels.")
@click.argument("sources", nargs=-1, required=True, metavar="CUBE...")
@click.argument("output", metavar="MAP")
@click.option("--window", type=int, help="Size of the local background window in pixels [15].")
@click.option("--components", type=shared.COUNT, help="Number of principal components [12].")
@click.option("--global", "global", is_flag=True, help="Use global RX: all bands, against the whole scene.")
@click.option("--background", metavar="CUBE", help="Fit on this cube instead of on each scene.")
@click.option("--model", metavar="MODEL", help="Use this stored RX instead of fitting one.")
@click.option("--false-alarm-rate", type=shared.RATE, help="Fraction to flag [only extreme outliers].")
@mapping_options
def anomalies(sources: tuple[str, ...], output: str, **options: Any) -> SummaryFields:
    """Score each pixel of CUBE against its surroundings with RX, and write MAP as .tif or .zarr.

    With several cubes, a directory or a pattern, MAP is a directory.

    \b
    For a table with a row per sample:  milmd anomalies TABLE SCORED
    TABLE is .csv, .parquet, a directory of Parquet parts, or a 2-D array.
    SCORED is .csv, .parquet or DIRECTORY/, with the other columns, or .zarr.
    """
    model_files = select_options(options, "model", "background")
    return run_mapping(_build_anomaly_detector(options), model_files, sources, output, options)


def _build_anomaly_detector(options: Options) -> md.RX:
    """Return the stored RX, one fitted on ``--background``, or an unfitted one."""
    from milmd_dask.pipeline.persistence import load_model

    settings = select_options(options, "false_alarm_rate")
    if options["model"]:
        reject_options(options, ("window", "components", "global", "background"), "to a stored model")
        return load_model(options["model"], md.RX).set_params(**settings)  # type: ignore[no-any-return]
    if options["global"]:
        reject_options(options, ("window", "components"), "with --global")
    settings |= {"window": None} if options["global"] else select_options(options, "window")
    if options["components"]:
        settings["n_components"] = options["components"]
    detector = md.RX(**settings)
    detector.check_settings()
    if options["background"]:
        cube_options = select_options(options, *(name for name in CUBE_OPTIONS if name != "mask"))
        detector.fit(md.open_cube(options["background"], **cube_options))
    return detector
