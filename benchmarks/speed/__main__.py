"""Run the named groups, or ``GROUPS``, each in a fresh process, and print Markdown tables.

The groups in ``LARGE_GROUPS`` run only if they are named.
"""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path

GROUPS = ("search", "learners", "detectors", "novelty", "files", "table_files", "commands", "campaigns")
LARGE_GROUPS = {"best_7": 7, "best_8": 8}  # the best K of 1,000 candidates


def run_group(name):
    from benchmarks.speed.harness import Benchmark
    from benchmarks.speed.search import measure_large_search

    if name in LARGE_GROUPS:
        run_benchmarks = partial(measure_large_search, size=LARGE_GROUPS[name])
    else:
        run_benchmarks = import_module(f"benchmarks.speed.{name}").run_benchmarks
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory, Benchmark(name, Path(directory)) as benchmark:
        run_benchmarks(benchmark)


if __name__ == "__main__":
    groups = sys.argv[1:] or GROUPS
    if len(groups) == 1:
        run_group(groups[0])
    else:
        for group in groups:
            subprocess.run([sys.executable, "-m", "benchmarks.speed", group], check=True)
