"""Commands that learn and export target signatures: ``fit``, ``export`` and ``search``."""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import milmd_dask as md
from milmd_dask.cli import options as shared
from milmd_dask.cli.inputs import is_bags_file, parse_labelled_files
from milmd_dask.cli.options import BAG_OPTIONS, CUBE_OPTIONS, TABLE_OPTIONS, reject_options, select_options
from milmd_dask.cli.outputs import CommandOutput, check_outputs
from milmd_dask.display import SummaryFields

if TYPE_CHECKING:
    import xarray as xr

_SCENE_OPTIONS = (*BAG_OPTIONS, *CUBE_OPTIONS)
_BAGS_FILE_OPTIONS = ("positive", *TABLE_OPTIONS)
_SEARCH_OPTIONS = ("n_candidates", "refine", "time_limit", "plain")
_MODEL_OPTIONS = ("n_targets", "detector", "alpha", "background", "false_alarm_rate", *_SEARCH_OPTIONS)
_LEADING_SUMMARY_KEYS = ("held_out", "stages", "materials", "likely_targets_left_out")
_WEAKEST_BAG_COUNT = 3
_WAVELENGTH_TOLERANCE = 1.0  # nanometres


@click.command(short_help="Learn target signatures from labelled scenes or bags.")
@click.argument("sources", nargs=-1, required=True, metavar="{CUBE... LABELS | BAGS...}")
@click.argument("model")
@click.option(
    "--n-targets",
    "--targets",
    "-k",
    callback=shared.make_count_parser(),
    metavar="N",
    help="Number of signatures [auto].",
)
@click.option("--method", type=click.Choice(["milmd", "miace"]), default="milmd")
@click.option("--detector", type=shared.DETECTORS, help="Detection statistic [ace].")
@click.option("--n-candidates", "--candidates", type=shared.COUNT, help="Number of search candidates [40].")
@click.option("--alpha", type=float, help="Weight of the diversity term [0.1].")
@click.option(
    "--refine", type=click.Choice(["anneal", "ascent", "none"]), help="Refinement after the search [anneal]."
)
@click.option("--plain", is_flag=True, default=None, help="Score with ACE or SMF only, with no later stage.")
@click.option("--background", metavar="WHICH", help="Background pixels: negative, all, or a cube [negative].")
@click.option("--false-alarm-rate", type=shared.RATE, help="Rate that sets the model's threshold [0.01].")
@click.option("--time-limit", type=float, metavar="SECONDS", help="Stop the search, with its optimality gap.")
@click.option("--dry-run", is_flag=True, help="Print the estimated cost without fitting.")
@shared.bag_options
@shared.table_options
@shared.run_as_job()
def fit(sources: tuple[str, ...], model: str, method: str, **options: Any) -> SummaryFields:
    """Learn signatures from cubes and their LABELS, as in the command bags, and write the store MODEL.

    Alternatively, pass BAGS: a store, a table or a MATLAB file. Several BAGS are concatenated, such as a
    first round and the objects reviewed after it.
    """
    from milmd_dask.pipeline.persistence import fit_into_store

    background_path = options["background"] if options["background"] not in ("negative", "all") else None
    files = None
    if len(sources) > 1 and (options["variable"] or options["axes"] or not is_bags_file(sources[0])):
        files = parse_labelled_files(sources, options["mask"])
        reject_options(options, TABLE_OPTIONS, "to a cube")
    else:
        reject_options(options, _SCENE_OPTIONS, "to bags. Pass CUBE... LABELS before MODEL")
    inputs = [*(files.paths if files else sources), options["mask"], background_path]
    if not (pending := check_outputs([CommandOutput(model, "model")], inputs)):
        return _summarize_fit(md.load(model), model)
    if method == "miace":
        reject_options(options, (*_SEARCH_OPTIONS, "dry_run"), "to miace, which has no search")
    settings = select_options(options, *_MODEL_OPTIONS)
    if background_path:
        settings["background"] = md.open_cube(background_path, nodata=options["nodata"])
    estimator: Any = (md.MILMD if method == "milmd" else md.MIACE)(**settings)
    read_bags = partial(md.read_bags, **select_options(options, *_BAGS_FILE_OPTIONS))
    data = files.make_bags(options) if files else md.Bags.concat(map(read_bags, sources))
    if options["dry_run"]:
        return {**data.summary(), **vars(estimator.plan(data))}
    fit_into_store(estimator, data, pending[model])
    if (held_out := getattr(estimator, "held_out_", None)) and held_out["detection_rate"] < 0.5:
        warnings.warn(
            f"Only {held_out['detection_rate']:.0%} of held-out positive bags exceed the threshold. "
            "Add labels, or raise --false-alarm-rate.",
            md.DataWarning,
            stacklevel=1,
        )
    return _summarize_fit(estimator, model)


def _summarize_fit(estimator: Any, output: str) -> SummaryFields:
    """Return the estimator's summary, with held-out accuracy and the weakest bags first."""
    summary = estimator.summary()
    leading = {key: summary[key] for key in _LEADING_SUMMARY_KEYS if key in summary}
    weakest = estimator.explain().head(_WEAKEST_BAG_COUNT).dropna(axis=1, how="all")
    return {"output": output, **leading, "weakest_bags": weakest.to_dict("records"), **summary}


@click.command(short_help="Write a model's signatures as a spectral library.")
@click.argument("model")
@click.argument("spectra")
@shared.run_as_job()
def export(model: str, spectra: str, **_: Any) -> SummaryFields:
    """Write the signatures of MODEL, in the data's units, to SPECTRA: .csv or an ENVI .sli."""
    from milmd_dask.estimators.targets.detector import TargetDetector
    from milmd_dask.pipeline.persistence import load_model

    detector = load_model(model, TargetDetector)
    if pending := check_outputs([CommandOutput(spectra, "spectra")], [model]):
        md.write_spectra(detector.named_spectra(), pending[spectra])
    return {"output": spectra, "spectra": detector.signature_names_}


@click.command(short_help="Find the best combination of your own candidates.")
@click.argument("candidates")
@click.argument("bags")
@click.argument("ranking", required=False)
@click.option("--n-targets", "--targets", "-k", type=shared.COUNT, help="Candidates per combination.")
@click.option("--alpha", type=float, help="Weight of the diversity term [1].")
@click.option("--lam", "--lambda", type=float, help="Weight of the unit-norm constraint [1].")
@click.option("--top", type=shared.COUNT, default=1, help="Number of best combinations to find.")
@click.option("--values", metavar="STORE", help="Also write the objective of every combination, as .zarr.")
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="Stop with an optimality gap; run again to resume."
)
@click.option("--variable", help="Name of the candidates' array, in a file that has several [Ctargets].")
@shared.make_list_option("--positive", "LABELS", "Labels of the positive bags.")
@shared.table_options
@shared.run_as_job()
def search(
    candidates: str, bags: str, ranking: str | None, values: str | None, **options: Any
) -> SummaryFields:
    """Search CANDIDATES exactly for the combination with the highest MIL-MD objective on BAGS.

    Neither input is whitened or normalised. CANDIDATES is a spectral library, a table, or a NumPy or MATLAB
    matrix. BAGS is a store, a table or a MATLAB file, which may be the same file. A MATLAB struct
    `parameters` in the candidates' file supplies defaults.

    RANKING (.csv) receives the best combinations as 0-based indices, and lets an interrupted search resume.
    """
    import numpy as np

    from milmd_dask.data.rows import scan_finite_bands
    from milmd_dask.io.spectra.files import read_candidates
    from milmd_dask.search.outputs import write_objective_values, write_search_ranking
    from milmd_dask.search.problem import SearchProblem

    outputs = [
        CommandOutput(ranking, "ranking", ignore=["time_limit"]),
        CommandOutput(values, "values", ignore=["top", "time_limit"]),
    ]
    pending = check_outputs(outputs, [candidates, bags])
    summary = select_options({"output": ranking, "values": values}, "output", "values")
    if summary and not pending:
        return summary
    data = md.read_bags(bags, **select_options(options, *TABLE_OPTIONS, "positive"))
    library = read_candidates(candidates, data.X.shape[1], data.columns, options["variable"])
    _check_wavelengths(library, data)
    if data.good_bands is None:  # a table does not declare its empty columns
        library = library.copy(data=np.where(scan_finite_bands(data.X), library.data, np.nan))
    settings: dict[str, Any] = {"alpha": 1.0, "lam": 1.0, **library.attrs}
    settings |= select_options(options, "n_targets", "alpha", "lam")
    if "n_targets" not in settings:
        raise click.UsageError("Missing option --n-targets, the number of candidates per combination.")
    summary |= {"n_candidates": len(library), **settings}
    if values in pending:
        problem = SearchProblem.from_candidates(library.data, data, **settings)
        write_objective_values(problem, data, pending[values])
    settings |= select_options(options, "top", "time_limit")
    if ranking is None:
        return summary | _summarize_search(md.best_combination(library.data, data, **settings), library)
    if ranking in pending:
        result = write_search_ranking(library.data, data, pending[ranking], **settings)
        if not result.is_optimal:
            message = "The search reached --time-limit. To resume, run it again with --overwrite."
            warnings.warn(message, md.DataWarning, stacklevel=1)
        summary |= _summarize_search(result, library)
    return summary


def _check_wavelengths(library: xr.DataArray, bags: md.Bags) -> None:
    if "wavelength" not in library.coords or bags.wavelengths is None:
        return
    if (max_offset := abs(library["wavelength"].data - bags.wavelengths).max()) > _WAVELENGTH_TOLERANCE:
        raise md.InputError(
            f"The wavelengths of CANDIDATES and BAGS differ by up to {max_offset:g} nm. "
            "The search does not resample, so resample the candidates first."
        )


def _summarize_search(result: md.SearchResult, library: xr.DataArray) -> SummaryFields:
    summary = result.summary()
    if "spectrum" in library.coords:
        summary["names"] = library["spectrum"].data[result.indices].tolist()
    if result.runners_up:
        summary["runners_up"] = [
            {"indices": entry.indices.tolist(), "objective": entry.objective} for entry in result.runners_up
        ]
    return summary
