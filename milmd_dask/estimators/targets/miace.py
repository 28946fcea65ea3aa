"""MI-ACE, MI-SMF and their multi-target forms."""

from functools import partial
from operator import add
from typing import Literal

import numpy as np

from milmd_dask.data.bags import Bags
from milmd_dask.estimators.background import calibrate_thresholds
from milmd_dask.estimators.targets.learner import SignatureLearner
from milmd_dask.io.store.checkpoint import Checkpoint
from milmd_dask.numerics.detection.ace_smf import Detector, normalise_for_statistic
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.learning.candidates import (
    MAX_RESPONSES,
    compute_bag_responses,
    compute_kmeans_centres,
    select_greedy_cover,
)
from milmd_dask.numerics.learning.instances import Instances, estimate_target_spectra, optimise_miace
from milmd_dask.numerics.learning.refinement import sum_negatives
from milmd_dask.numerics.rows import normalise_rows
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.numerics.search.objective import compute_negative_weights
from milmd_dask.parallel.blocks import apply_to_rows, reduce_blocks
from milmd_dask.parallel.execution import map_in_threads
from milmd_dask.types import ArrayLike, Floats
from milmd_dask.validation import check_count

_MAX_PROBES = 5000
_PROBES_PER_BATCH = 1000
_MIN_CLUSTERS = 40


class MIACE(SignatureLearner):
    """Learn signatures from the best pixel of each positive bag.

    One signature gives MI-ACE or MI-SMF (Zare, Jiao and Glenn, 2018), initialised with the best positive
    pixel. Several give the multi-target forms (Meerdink et al., 2022), initialised with cluster centres.

    Parameters
    ----------
    n_targets : int
        The maximum number of signatures. A signature to which no bag is assigned is dropped.
    detector : "ace" or "smf"
    alpha : float
        The weight of the penalty on similar signatures.
    background : "negative", "all" or (..., band)
        The source of the background statistics: the negative bags, all bags, or a scene.
    false_alarm_rate : between 0 and 1
        Sets the threshold of ``predict`` and ``map``.
    random_state : int or None
        The seed of the pixel samples.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(2000, 10))
    >>> ids = np.arange(2000) // 20
    >>> X[:600:20, 3] += 8  # one target pixel in each of the first 30 bags
    >>> int(MIACE().fit(Bags(X, ids < 30, ids)).signatures_.argmax())
    3
    """

    def __init__(
        self,
        n_targets: int = 1,
        *,
        detector: Literal["ace", "smf"] = "ace",
        alpha: float = 0.1,
        background: Literal["negative", "all"] | ArrayLike = "negative",
        false_alarm_rate: float = 0.01,
        random_state: int | None = 0,
    ) -> None:
        self.n_targets = n_targets
        self.detector = detector
        self.alpha = alpha
        self.background = background
        self.false_alarm_rate = false_alarm_rate
        self.random_state = random_state

    def _learn(self, bags: Bags, checkpoint: Checkpoint) -> None:
        n_targets = check_count("n_targets", self.n_targets)
        training = self._sample_bags(bags, checkpoint, with_negatives=False)
        background = training.background
        whitening = training.whitening
        rows = training.sample.rows
        weights = compute_negative_weights(bags.labels, background.valid_sizes)
        normaliser = Detector.from_directions(self.detector, whitening.matrix[:0], whitening)
        summarise = partial(apply_to_rows, partial(sum_negatives, normaliser, weights))
        negative_sum = reduce_blocks(summarise, add, bags.X, bags.codes, label="Reading negative bags")
        negative_mean = negative_sum @ whitening.matrix

        whitened = whitening.whiten_selected_bands(rows)
        positives = normalise_for_statistic(self.detector, whitened)
        data = Instances(positives, training.sample.bag_indices)
        initial = self._initialise_signatures(data, negative_mean, n_targets)
        directions, bag_signatures = optimise_miace(data, initial, negative_mean, self.alpha)
        model = DetectorModel(
            self.detector,
            whitening.mean,
            background.moments.covariance,
            whitening.matrix,
            contrasts=whitening.unwhiten(directions),
            spectra=estimate_target_spectra(data, rows, whitened @ directions.T, bag_signatures),
        )
        self._finalize_fit(bags, training, calibrate_thresholds(model, background))

    def _initialise_signatures(self, data: Instances, negative_mean: Floats, count: int) -> Floats:
        def compute_responses(probes: Floats) -> Floats:
            return np.asarray(compute_bag_responses(data, probes) - probes @ negative_mean)

        if count == 1:
            probes = normalise_rows(data.positives[select_evenly_spaced(len(data.positives), _MAX_PROBES)])
            batch_size = min(_PROBES_PER_BATCH, MAX_RESPONSES // len(data.bag_starts))
            batches = np.split(probes, range(batch_size, len(probes), batch_size))
            scores = map_in_threads(lambda batch: compute_responses(batch).mean(axis=0), batches)
            return probes[[np.concatenate(scores).argmax()]]
        probes = normalise_rows(compute_kmeans_centres(data.positives, max(count, _MIN_CLUSTERS)))
        return probes[select_greedy_cover(compute_responses(probes), probes, count, self.alpha)]
