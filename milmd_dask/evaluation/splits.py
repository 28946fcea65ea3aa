"""Cross-validation that never splits a bag."""

from collections.abc import Iterator

import numpy as np
from sklearn.model_selection import BaseCrossValidator, StratifiedKFold

from milmd_dask.data.bags import Bags
from milmd_dask.errors import InputError
from milmd_dask.types import Ints


class BagKFold(BaseCrossValidator):  # type: ignore[misc]
    """Shuffled k-fold cross-validation of bags, stratified by the bags' own labels.

    Parameters
    ----------
    n_splits : The number of folds. There must be at least this many positive and negative bags.
    random_state : The seed of the shuffle.

    Examples
    --------
    >>> bags = Bags(np.eye(4), y=[1, 1, 0, 0], ids=range(4))
    >>> [bags.labels[test].tolist() for _, test in BagKFold(2).split(bags)]
    [[1, 0], [1, 0]]
    """

    def __init__(self, n_splits: int = 5, random_state: int | np.random.RandomState | None = 0) -> None:
        if not isinstance(n_splits, int | np.integer) or n_splits < 2:
            raise InputError(f"n_splits must be an integer of at least 2; got {n_splits!r}.")
        self.n_splits = n_splits
        self.random_state = random_state

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        """Return the number of folds. The arguments are ignored, and exist for scikit-learn's API."""
        return self.n_splits

    def split(self, X: Bags, y: object = None, groups: object = None) -> Iterator[tuple[Ints, Ints]]:
        """Split bags into folds.

        Parameters
        ----------
        X : The bags.
        y, groups : Ignored.

        Returns
        -------
        For each fold, the indices of the training bags and of the test bags, each of shape (bag,).
        """
        if not isinstance(X, Bags):
            raise InputError(f"BagKFold requires Bags as X; got {type(X).__name__}. Use Bags(X, y, ids).")
        n_negative, n_positive = np.bincount(X.labels, minlength=2)
        if min(n_negative, n_positive) < self.n_splits:
            raise InputError(
                f"n_splits={self.n_splits} requires that many bags of each label; got {n_positive} "
                f"positive and {n_negative} negative. Use fewer folds, or make the bags by tile."
            )
        folds = StratifiedKFold(self.n_splits, shuffle=True, random_state=self.random_state)
        return ((train, test) for train, test in folds.split(X.labels, X.labels))
