"""Accuracy and thresholds with a sampled background: ``python -m benchmarks.background_sampling SHARED``.

SHARED is the directory of the fixed ``transfer_tasks`` module. Each model is tested on another acquisition.
"""

import importlib
import sys
import warnings

import milmd_dask as md

LIMITS = (None, 20_000, 5_000)  # on these scenes: all, a dense sample and a sparse sample


def main(shared_directory):
    sys.path.insert(0, shared_directory)
    suite = importlib.import_module("transfer_tasks").GULFPORT
    print("| Task | Limit | Background pixels | NAUC | False alarm rate: test | training |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in (name for name in suite if name.endswith(("all", "pea green"))):
        task = suite[name]()
        for limit in LIMITS:
            bags = md.make_bags(task.cube, task.labels, max_background_pixels=limit)
            model = md.MILMD().fit(bags)
            test_map = model.map(task.test_cube)
            nauc, _ = task.compute_metrics(test_map["score"])
            test_rate = (test_map["detected"].data[task.background_mask] > 0).mean()
            training_rate = (model.map(task.cube, align=False)["detected"].data[task.labels == 0] > 0).mean()
            print(
                f"| {name} | {limit} | {bags.summary()['negative_pixels']:,} | {nauc:.3f} "
                f"| {test_rate:.2%} | {training_rate:.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore", md.DataWarning)
    main(sys.argv[1])
