"""Options shared by several commands, and the decorator that runs a command on a scheduler."""

import functools
import json
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import click

import milmd_dask as md
from milmd_dask.display import SummaryFields, format_text_table, sanitize_line

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
type Options = dict[str, Any]  # a command's parsed options by parameter name

CUBE_OPTIONS = ("variable", "axes", "drop", "mask", "nodata")
LABEL_OPTIONS = ("field", "crs", "layer")
BAG_OPTIONS = ("negative", "by", "tile", "radius", "guard", "max_background_pixels", *LABEL_OPTIONS)
TABLE_OPTIONS = ("label", "bag", "ignore", "header", "comments")
RATE = click.FloatRange(0, 1, min_open=True, max_open=True)
COUNT = click.IntRange(min=1)
DETECTORS = click.Choice(["ace", "smf"], case_sensitive=False)


def compose_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator equivalent to ``decorators`` stacked in this order."""
    return lambda command: functools.reduce(
        lambda decorated, decorate: decorate(decorated), reversed(decorators), command
    )


def _parse_list(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [item.strip() for value in values for item in value.split(",")] or None


def make_list_option(name: str, metavar: str | None, help: str) -> Decorator:
    """Return an option that is repeatable and accepts comma-separated values."""
    return click.option(name, multiple=True, callback=_parse_list, metavar=metavar, help=help)


def make_count_parser(
    max_count: int | None = None, keyword: str = "auto"
) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """Return a click callback that accepts ``keyword`` or an integer from 1 to ``max_count``."""
    count_type = click.IntRange(1, max_count)
    return lambda context, parameter, value: (
        value if value in (None, keyword) else count_type.convert(value, parameter, context)
    )


def _parse_ranges(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[Any]:
    try:
        pairs = [item.split("-") for item in _parse_list(context, parameter, values) or ()]
        return [(float(low), float(high)) for low, high in pairs]
    except ValueError:
        raise click.BadParameter(
            f"expected ranges in nanometres, such as 1340-1445,1790-1955; got {','.join(values)!r}."
        ) from None


def _parse_nodata(text: str) -> float | bool:
    try:
        return text.lower() not in ("none", "false", "off") and float(text)
    except ValueError:
        raise ValueError(
            f"expected a number such as -9999, or 'none' to disable border detection; got {text!r}."
        ) from None


radius_option = click.option(
    "--radius", type=float, help="Buffer labels by this distance: metres, or pixels if not georeferenced."
)
report_options = compose_decorators(
    click.option("--report", metavar="FILE", help="Write an HTML report."),
    click.option("--title", help="Title of the report."),
)
cube_options = compose_decorators(
    click.option("--variable", help="Name of the cube's array, in a file that has several."),
    click.option("--axes", metavar="ORDER", help="Axis order of the cube, such as band,y,x."),
    click.option(
        "--drop", multiple=True, callback=_parse_ranges, metavar="LOW-HIGH", help="Bad wavelengths, in nm."
    ),
    click.option("--mask", metavar="RASTER", help="Keep only the pixels where this raster is nonzero."),
    click.option(
        "--nodata", type=_parse_nodata, metavar="VALUE", help="Fill value, or 'none' [border spectrum]."
    ),
)
label_options = compose_decorators(
    click.option("--field", help="Attribute or column with the class of points and polygons."),
    click.option("--crs", help="CRS of points and polygons, such as EPSG:4326, or 'scene'."),
    click.option("--layer", help="Layer of points and polygons, in a file that has several."),
)
class_options = compose_decorators(
    make_list_option("--positive", "CLASSES", "Target classes [all labelled]."),
    make_list_option("--negative", "CLASSES", "Background classes [all others]."),
)
bag_options = compose_decorators(
    class_options,
    click.option(
        "--by",
        type=click.Choice(["tile", "region"]),
        help="Bag shape [tile for rasters, region for vectors].",
    ),
    click.option("--tile", type=COUNT, help="Tile size in pixels [5]."),
    radius_option,
    click.option(
        "--guard", type=click.IntRange(min=0), help="Pixels to exclude around targets [2; tiles, reviews: 0]."
    ),
    click.option(
        "--max-background-pixels",
        callback=make_count_parser(keyword="all"),
        metavar="N",
        help="Size of the sample of unlabelled pixels, or 'all' [1000000].",
    ),
    label_options,
    cube_options,
)
table_options = compose_decorators(
    click.option("--label", metavar="COLUMN", help="Label column of a table, by name or 0-based index."),
    click.option("--bag", metavar="COLUMN", help="Bag id column of a table."),
    make_list_option("--ignore", "COLUMNS", "Columns to exclude from the features."),
    click.option(
        "--header/--no-header", default=None, help="Whether a table's first row has the column names."
    ),
    click.option(
        "--comments/--no-comments", default=None, help="Whether to skip a table's lines that start with #."
    ),
)


def run_as_job(default_workers: int | None = None, has_outputs: bool = True) -> Decorator:
    """Return a decorator that adds scheduler options and progress bars, and prints warnings and result."""
    overwrite_option = click.option(
        "--overwrite", is_flag=True, help="Replace existing outputs once the new ones are complete."
    )

    def decorate(command: Callable[..., SummaryFields]) -> Callable[..., Any]:
        @click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster (or scheduler file).")
        @click.option(
            "--workers", type=click.IntRange(min=0), help="Number of local worker processes; 0 uses threads."
        )
        @click.option("--memory-limit", metavar="SIZE", help="Memory per worker process, such as 2GB.")
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @functools.wraps(command)
        def run_command(
            scheduler: str | None, workers: int | None, memory_limit: str | None, as_json: bool, **kwargs: Any
        ) -> None:
            if scheduler and workers is not None:
                raise click.UsageError("Pass either --scheduler or --workers, not both.")
            workers = default_workers if workers is None else workers
            if memory_limit and (scheduler or not workers):
                raise click.UsageError("--memory-limit applies only to local processes: pass --workers N.")
            notes: list[str] = []
            with warnings.catch_warnings(), md.progress():
                warnings.showwarning = functools.partial(_print_warning, notes)
                with _open_scheduler(scheduler, workers, memory_limit):
                    summary = command(**kwargs)
            click.echo(_format_json({**summary, "notes": notes}) if as_json else format_text_table(summary))

        return overwrite_option(run_command) if has_outputs else run_command

    return decorate


def _format_json(summary: SummaryFields) -> str:
    """Return strict JSON, with null in place of NaN and infinity."""
    return json.dumps(json.loads(json.dumps(summary, default=str), parse_constant=lambda _: None), indent=2)


def _open_scheduler(
    address: str | None, workers: int | None, memory_limit: str | None
) -> AbstractContextManager[Any]:
    if address:
        return md.connect(address)
    return md.local_cluster(workers, memory_limit=memory_limit) if workers else nullcontext()


def _print_warning(notes: list[str], message: Warning | str, *_: Any, **__: Any) -> None:
    """Print ``message`` to stderr and append it to ``notes``, unless it is a duplicate."""
    if (text := sanitize_line(message)) not in notes:
        notes.append(text)
        click.echo(f"Note: {text}", err=True)


def select_options(options: Options, *names: str) -> Options:
    """Return the options in ``names`` that have a value."""
    return {name: options[name] for name in names if options.get(name) not in (None, [], ())}


def reject_options(options: Options, names: tuple[str, ...], reason: str) -> None:
    """Raise a usage error if an option in ``names`` is set, since it would have no effect."""
    for name, value in select_options(options, *names).items():
        if value is not False:
            raise click.UsageError(f"--{name.replace('_', '-')} does not apply {reason}.")
