"""Resumable searches that write a ranking or all objective values."""

import csv
from contextlib import suppress
from typing import Any

import xarray as xr

from milmd_dask.data.bags import Bags
from milmd_dask.io.files.paths import get_filesystem, get_staging_path, resolve_path
from milmd_dask.io.store.stores import write_store
from milmd_dask.io.store.transaction import open_output
from milmd_dask.search.best_combination import SearchResult, best_combination
from milmd_dask.search.objective_values import build_objective_values
from milmd_dask.search.problem import SearchProblem
from milmd_dask.types import PathLike, Values


def write_search_ranking(
    candidates: Values, bags: Bags, path: PathLike, **search_options: Any
) -> SearchResult:
    """Run ``best_combination`` and write its ranking as CSV. The checkpoint remains until it is optimal."""
    location = resolve_path(path)
    checkpoint = f"{get_staging_path(location)}/search"
    with open_output(path, "ranking") as output:
        best = best_combination(candidates, bags, checkpoint=checkpoint, **search_options)
        ranking = [(best.objective, best.indices), *((row.objective, row.indices) for row in best.runners_up)]
        # `gap` is relative to the last row, so each earlier row has a smaller gap.
        upper_bound = ranking[-1][0] + best.gap
        with output.stage_file().open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(
                ["rank", "objective", "gap", *(f"index_{i + 1}" for i in range(len(best.indices)))]
            )
            for rank, (value, indices) in enumerate(ranking, 1):
                writer.writerow([rank, value, max(0.0, upper_bound - value) if best.gap else 0.0, *indices])
        if best.is_optimal:
            with suppress(FileNotFoundError):
                get_filesystem(location).rm(checkpoint, recursive=True)
        else:
            output.manifest.clear()  # the same command must resume, not treat the output as up to date
    return best


def write_objective_values(problem: SearchProblem, bags: Bags, path: PathLike) -> None:
    """Write the objective of every combination to a store, as the array ``objective``."""
    values = build_objective_values(problem, bags, is_resumable=True)
    attrs = {
        "n_candidates": len(problem.candidates),
        "n_targets": problem.n_targets,
        "alpha": problem.alpha,
        "lam": problem.lam,
    }
    write_store(
        xr.Dataset({"objective": ("combination", values)}, attrs=attrs), path, "values", overwrite=False
    )
