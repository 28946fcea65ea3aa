"""Shared by the quality benchmarks: loading the fixed tasks, and printing Markdown tables."""

import argparse
import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def load_tasks(description: str | None) -> Any:
    """Import and return the module ``tasks`` from the ``--shared`` directory."""
    parser = argparse.ArgumentParser(description=description)
    default_directory = Path(__file__).parents[2] / "shared"
    parser.add_argument(
        "--shared", type=Path, default=default_directory, help="the directory of tasks.py and data/"
    )
    directory = parser.parse_args().shared
    if not (directory / "tasks.py").is_file():
        parser.error(f"There is no tasks.py in {directory}. Pass its directory as --shared.")
    sys.path.insert(0, str(directory))
    return importlib.import_module("tasks")


def print_table(title: str, columns: Sequence[str], rows: Mapping[str, Iterable[float]]) -> None:
    """Print a row of metrics for each task, and a row of their means."""
    metrics = {name: list(row) for name, row in rows.items()}
    metrics["**mean**"] = np.mean(list(metrics.values()), axis=0).tolist()
    lines = [["Task", *columns], ["---", *["---:"] * len(columns)]]
    lines += [[name, *(f"{value:.3f}" for value in row)] for name, row in metrics.items()]
    print(f"### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)
