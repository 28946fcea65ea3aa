"""The calibration of ``predict_proba`` on bags of feature vectors, over three folds."""

import numpy as np
from sklearn.model_selection import StratifiedKFold

import milmd_dask as md
from benchmarks.tables import load_tasks, print_table
from milmd_dask.types import Floats

_BIN_COUNT = 10


def measure_calibration(probabilities: Floats, labels: Floats) -> tuple[float, float]:
    """Return the Brier score and the expected calibration error."""
    errors = probabilities - labels
    bins = np.minimum(probabilities * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    return float(np.mean(errors**2)), float(np.abs(np.bincount(bins, errors)).sum() / len(labels))


def main() -> None:
    paths = sorted(load_tasks(__doc__).DATA.glob("mil/*.csv"))
    for learner in (md.MILMD, md.MIACE):
        results = {}
        for path in paths:
            bags = md.read_bags(path)
            probabilities = np.empty(len(bags))
            for train, test in StratifiedKFold(3, shuffle=True, random_state=0).split(
                bags.labels, bags.labels
            ):
                probabilities[test] = learner().fit(bags[train]).predict_proba(bags[test])[:, 1]
            results[path.stem] = np.array([probabilities, bags.labels])
        rows = {name: measure_calibration(*result) for name, result in results.items()}
        print_table(learner.__name__, ["Brier score", "Calibration error"], rows)
        brier, error = measure_calibration(*np.hstack(list(results.values())))
        print(f"All bags together: Brier score {brier:.3f}, calibration error {error:.3f}\n")


if __name__ == "__main__":
    main()
