"""Check a command's outputs before any computation, and skip those that are up to date."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from milmd_dask.display import SummaryFields, format_names

if TYPE_CHECKING:
    from milmd_dask.io.store.manifest import OutputKind
    from milmd_dask.io.store.overwrite_policy import OutputPlan

type OutputPlans = dict[str, OutputPlan]  # by the path that the user gave

# These parameters do not affect the content of any output.
_EXECUTION_PARAMETERS = ("overwrite", "scheduler", "workers", "memory_limit", "as_json")


class CommandOutput(NamedTuple):
    """An output of a command. It depends on every input, and on every parameter not in ``ignore``."""

    path: str | None
    kind: OutputKind
    ignore: Collection[str] = ()


def check_outputs(outputs: Iterable[CommandOutput], inputs: Sequence[str | None]) -> OutputPlans:
    """Return the plans of ``plan_outputs`` that are not up to date. Pass each to its writer as the path."""
    plans = plan_outputs(outputs, inputs)
    log_up_to_date([path for path, plan in plans.items() if plan.is_up_to_date])
    return {path: plan for path, plan in plans.items() if not plan.is_up_to_date}


def plan_outputs(outputs: Iterable[CommandOutput], inputs: Sequence[str | None]) -> OutputPlans:
    """Return the plan of each requested output of the current command, and raise if one is not writable."""
    from milmd_dask.io.store.overwrite_policy import check_paths_disjoint, plan_output
    from milmd_dask.io.store.transaction import compute_fingerprint

    requested = [(path, kind, ignore) for path, kind, ignore in outputs if path is not None]
    if not requested:
        return {}
    sources = list(filter(None, inputs))
    paths = [path for path, _, _ in requested]
    check_paths_disjoint(paths, sources)
    context = click.get_current_context()
    settings = _get_command_settings(context, {*inputs, *paths})
    overwrite = context.params["overwrite"] or context.params.get("dry_run", False)
    version = compute_fingerprint(list(map(bool, inputs)), sources)
    plans = {}
    for path, kind, ignore in requested:
        relevant = {name: value for name, value in settings.items() if name not in ignore}
        fingerprint = version and compute_fingerprint((kind, version, relevant))
        plans[path] = plan_output(path, kind, fingerprint, overwrite)
    return plans


def log_up_to_date(names: list[str]) -> None:
    """Log the outputs that are skipped, if there are any."""
    from milmd_dask.parallel.progress import log_status

    if names:
        log_status(f"Already up to date for these inputs and settings: {format_names(names)}.")


def _get_command_settings(context: click.Context, paths: set[str | None]) -> dict[str, str]:
    """Return the command and the repr of its parameters, except those that only name ``paths``."""
    settings = {"command": context.command_path}
    for name, value in sorted(context.params.items()):
        items = value if isinstance(value, tuple | list) else [value]
        is_path = all(isinstance(item, str | None) and item in paths for item in items)
        if value is not None and not is_path and name not in _EXECUTION_PARAMETERS:
            settings[name] = repr(value)
    return settings


def strip_directories(settings: SummaryFields) -> SummaryFields:
    """Reduce paths to file names, so that a shared report reveals no directories."""

    def strip_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(strip_value, value))
        return PurePath(value).name if isinstance(value, str) else value

    return {name: strip_value(value) for name, value in settings.items()}
