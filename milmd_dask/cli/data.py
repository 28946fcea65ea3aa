"""Commands that create and inspect data: ``ingest``, ``bags``, ``demo`` and ``info``."""

from itertools import count
from pathlib import Path
from typing import Any

import click

import milmd_dask as md
from milmd_dask.cli import options as shared
from milmd_dask.cli.inputs import explain_single_input, parse_labelled_files
from milmd_dask.cli.options import BAG_OPTIONS, CUBE_OPTIONS, TABLE_OPTIONS, reject_options, select_options
from milmd_dask.cli.outputs import CommandOutput, check_outputs, log_up_to_date, plan_outputs
from milmd_dask.display import SummaryFields

_DEMO_DIRECTORY = "milmd-demo"


@click.command(short_help="Copy a cube into a store that is fast to read.")
@click.argument("source")
@click.argument("cube")
@shared.cube_options
@shared.run_as_job()
def ingest(source: str, cube: str, **options: Any) -> SummaryFields:
    """Copy SOURCE (ENVI, GeoTIFF, NetCDF, HDF5, MATLAB, .npy or Zarr) into the Zarr store CUBE."""
    from milmd_dask.pipeline.describe import describe_path

    inputs = [source, options["mask"]]
    if pending := check_outputs([CommandOutput(cube, "cube")], inputs):
        md.ingest(source, pending[cube], **select_options(options, *CUBE_OPTIONS))
    return describe_path(cube)


@click.command(short_help="Make labelled bags from scenes or a table.")
@click.argument("sources", nargs=-1, required=True, metavar="CUBE... LABELS")
@click.argument("output", metavar="BAGS")
@shared.bag_options
@shared.table_options
@shared.run_as_job()
def bags(sources: tuple[str, ...], output: str, **options: Any) -> SummaryFields:
    """Write the store BAGS from cubes and their LABELS: a raster, points or polygons.

    CUBE may be a directory or a pattern. For one label file per cube, pass CUBE LABELS CUBE LABELS ...
    LABELS may be an object list from detect, with true or false in its verdict column.

    Alternatively, pass one table with a row per instance (.csv, .parquet or a directory of parts),
    or a MATLAB file with dataBags, or with pDataBags and nDataBags.
    """
    files = parse_labelled_files(sources, options["mask"]) if len(sources) > 1 else None
    inputs = [*(files.paths if files else sources), options["mask"]]
    if not (pending := check_outputs([CommandOutput(output, "bags")], inputs)):
        return {"output": output, **md.load(output).summary()}
    if files is None:
        reject_options(options, BAG_OPTIONS + CUBE_OPTIONS, explain_single_input(sources[0], "BAGS"))
        result = md.read_bags(sources[0], **select_options(options, *TABLE_OPTIONS, "positive"))
    else:
        reject_options(options, TABLE_OPTIONS, "to a cube")
        result = files.make_bags(options)
    result.save(pending[output])
    return {"output": output, **result.summary()}


@click.command(short_help="Run the whole workflow on a sample scene.")
@click.argument("directory", required=False, metavar="[DIRECTORY]")
@click.option("--scene", type=click.Choice(["simulated", "indian-pines"]), default="simulated")
@click.option("--size", type=click.IntRange(min=80), default=300, help="Simulated scene size in pixels.")
@click.option(
    "--bands", type=click.IntRange(min=10), default=100, help="Simulated bands; targets need about 30."
)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0)
@shared.run_as_job(default_workers=2)
def demo(
    directory: str | None, scene: str, size: int, bands: int, seed: int, overwrite: bool
) -> SummaryFields:
    """Learn targets from bag labels and classes from samples, map both, and evaluate on a test area.

    Runs on a local cluster, and writes stores and a figure to DIRECTORY, by default a new milmd-demo.
    """
    from milmd_dask.pipeline.demo import DemoDataset, list_demo_outputs, run_demo

    names = (_DEMO_DIRECTORY if number == 1 else f"{_DEMO_DIRECTORY}-{number}" for number in count(1))
    directory = directory or next(name for name in names if overwrite or not Path(name).exists())
    outputs = [CommandOutput(path, kind, ["directory"]) for path, kind in list_demo_outputs(Path(directory))]
    plans = {Path(path).name: plan for path, plan in plan_outputs(outputs, []).items()}
    if all(plan.is_up_to_date for plan in plans.values()):
        log_up_to_date([directory])
        return {"scene": scene, "folder": directory}
    # The metrics need every step, so the outputs of an interrupted run are recomputed.
    dataset = DemoDataset.from_name(scene, size, bands, seed)
    return {"scene": scene, **run_demo(dataset, Path(directory), plans)}


@click.command(short_help="Describe a store, a file or a directory of scenes.")
@click.argument("path")
@click.option("--layer", help="Layer of a vector file that has several.")
@shared.cube_options
@shared.table_options
@shared.run_as_job(has_outputs=False)
def info(path: str, **options: Any) -> SummaryFields:
    """Describe PATH: a store, cube, map, library, table or GIS file, or a directory of scenes or maps."""
    from milmd_dask.pipeline.describe import describe_path

    table_options = select_options(options, *TABLE_OPTIONS)
    return describe_path(path, table_options=table_options, **select_options(options, "layer", *CUBE_OPTIONS))
