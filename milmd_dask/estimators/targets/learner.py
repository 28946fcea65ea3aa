"""The base class of MILMD and MIACE: validating and sampling the bags, and explaining the fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from operator import add
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.bags import Bags, require_bags
from milmd_dask.data.inputs import Pixels, as_pixels
from milmd_dask.errors import InputError
from milmd_dask.estimators.targets.detector import TargetDetector, detect_bags
from milmd_dask.estimators.targets.layers import map_scorer
from milmd_dask.estimators.targets.sampling import TrainingSample
from milmd_dask.io.geo.grid import build_position_table
from milmd_dask.io.store import schema
from milmd_dask.io.store.checkpoint import Checkpoint
from milmd_dask.io.store.serialization import deserialize_optional, serialize_fields
from milmd_dask.numerics.bag_reductions import TopRowsPerBag
from milmd_dask.numerics.detection.ace_smf import STATISTICS
from milmd_dask.numerics.detection.model import DetectorModel
from milmd_dask.numerics.detection.scorer import Scorer, find_best_pixels
from milmd_dask.numerics.detection.tail import TailDistribution
from milmd_dask.numerics.learning.cross_validation import compute_positive_ranks
from milmd_dask.numerics.learning.probability import LabelledScores, ProbabilityModel
from milmd_dask.numerics.radiometry import SAMPLE_SIZE
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.parallel.blocks import apply_to_rows, reduce_blocks
from milmd_dask.types import ArrayLike, ArrayResult, Floats, Ints, PathLike, Values
from milmd_dask.validation import check_choice, check_nonnegative, check_rate

if TYPE_CHECKING:
    import pandas as pd

_BEST_PIXEL_FIELDS = ("name", "size", "score", "pixel", "signature")
_LOCATION_COLUMNS = ("scene", "row", "column", "x", "y")
_SCENE_PLACEHOLDER = "scene"  # the stored ``background`` of a model whose background was a scene


class SignatureLearner(ClassifierMixin, TargetDetector):  # type: ignore[misc]
    """A detector whose signatures are learned from bags. In scikit-learn it is a classifier of bags."""

    n_targets: int | str
    alpha: float
    false_alarm_rate: float
    background: str | ArrayLike

    # One entry for each positive training bag.
    bag_names_: Values
    bag_sizes_: Ints
    bag_signatures_: Ints
    bag_pixels_: Ints
    bag_scores_: Floats
    _probability_model: ProbabilityModel | None  # None in older stores

    @property
    def classes_(self) -> Ints:
        check_is_fitted(self)
        return np.array([0, 1])

    def fit(
        self,
        X: Bags | ArrayLike,
        y: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Learn signatures, any later stages and thresholds from bags.

        Parameters
        ----------
        X : Bags, or (instance, band) with ``y`` and ``groups``, as in a ``Pipeline``
        y, groups : (instance,), optional
            The label and id of each instance's bag. With ``Bags``, any ``y`` must match their labels.
        checkpoint : path of a directory, optional
            An interrupted fit resumes from it.

        Returns
        -------
        This model.
        """
        if isinstance(X, Bags) and groups is not None:
            raise InputError("groups applies only to an array of instances; got Bags as X. Omit groups.")
        bags: Any = X if groups is None else Bags(X, y, groups)
        require_bags(bags)
        if groups is None and y is not None and not np.array_equal(np.asarray(y) > 0, bags.labels == 1):
            raise InputError("y differs from the labels of the bags. Omit y, or pass y=bags.labels.")
        check_choice("detector", self.detector, STATISTICS)
        check_rate("false_alarm_rate", self.false_alarm_rate)
        check_nonnegative("alpha", self.alpha)
        previous_state = vars(self).copy()
        try:
            self._learn(bags, Checkpoint(checkpoint))
        except BaseException:  # the last pass over the bags runs after some fitted attributes are set
            self.__dict__ = previous_state
            raise
        return self

    def predict_proba(self, X: ArrayLike | Bags) -> ArrayResult:
        """Estimate the probability that each pixel is a target, or that each bag contains one.

        This is Platt scaling of ``decision_function``, for targets as common as in the training data.
        ``MILMD`` calibrates it on held-out scores. ``MIACE``, and ``MILMD`` without annealing, use their
        training scores, and are overconfident if there are few bags for the number of bands.

        Parameters
        ----------
        X : (..., band); or Bags, or a list with one (instance, band) array per bag

        Returns
        -------
        (..., 2), with NaN for no-data; for bags, (bag, 2). The columns are background and target.
        """
        probability_model = self._get_probability_model()
        if (bags := detect_bags(X)) is not None:
            return self._estimate_bag_probabilities(self._score_bags(bags), bags.sizes)
        source = as_pixels(X, model=self)
        pixels, scorer = self._prepare_scorer(source)
        estimate = partial(_estimate_pixel_probabilities, probability_model, self._model.tail, scorer)
        return source.wrap_result(
            map_scorer(estimate, pixels, np.float64, 2, scorer.flop_count), "probability", "class"
        )

    def score(self, X: Bags, y: ArrayLike | None = None) -> float:
        """Return the area under the ROC curve of the bags' scores.

        Parameters
        ----------
        X : Bags
        y : ignored

        Returns
        -------
        float
        """
        require_bags(X)
        scores = self._score_bags(X)
        is_valid = ~np.isnan(scores)
        return float(compute_positive_ranks(scores[is_valid], X.labels[is_valid] == 1).mean())

    def explain(self, bags: Bags | Sequence[ArrayLike] | None = None) -> pd.DataFrame:
        """List the best pixel and signature of each bag.

        Parameters
        ----------
        bags : Bags, or a list with one (instance, band) array per bag, optional
            Listed in their order. By default the positive training bags, with the lowest score first.

        Returns
        -------
        DataFrame with a row for each bag
            ``pixel`` is the best pixel's row in ``bags.X``. ``chance`` is the probability that a background
            bag of the same size scores as high, so it is high for a mislabelled bag. Bags from scenes
            also have that pixel's ``scene``, ``row``, ``column``, ``x`` and ``y``.
        """
        import pandas as pd

        check_is_fitted(self)
        if bags is None:
            names = (*_BEST_PIXEL_FIELDS, *_LOCATION_COLUMNS)
            fields = {n: getattr(self, f"bag_{n}s_") for n in names if hasattr(self, f"bag_{n}s_")}
        elif (new_bags := detect_bags(bags)) is not None:
            pixels, scorer = self._prepare_scorer(new_bags.pixels)
            fields = _find_best_pixels(pixels, scorer, new_bags, np.ones(len(new_bags), int), new_bags.sizes)
        else:
            raise InputError(f"bags must be Bags or a list of 2-D arrays; got {type(bags).__name__}.")
        table = pd.DataFrame(
            {
                "bag": fields["name"],
                "signature": np.array([*self.signature_names_, None])[fields["signature"]],
                "pixel": fields["pixel"],
                "score": fields["score"],
                "chance": np.exp(-self._model.tail.compute_neg_log_p(fields["score"], fields["size"])),
                **{name: fields[name] for name in _LOCATION_COLUMNS if name in fields},
            }
        )
        if bags is not None:
            return table
        return table.sort_values("score", na_position="first", kind="stable", ignore_index=True)

    def _learn(self, bags: Bags, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def _sample_bags(self, bags: Bags, checkpoint: Checkpoint, *, with_negatives: bool) -> TrainingSample:
        source: Any = self.background
        if not isinstance(source, str):
            source = as_pixels(source, "background")
        elif source == _SCENE_PLACEHOLDER:
            raise InputError(
                "This model's background is a scene, which is not stored with the model. "
                "To fit again, call set_params(background=scene) first."
            )
        else:
            check_choice("background", source, ("negative", "all"))
        return TrainingSample.from_bags(bags, source, self._seed, checkpoint, with_negatives=with_negatives)

    def _finalize_fit(
        self, bags: Bags, training: TrainingSample, model: DetectorModel, scores: LabelledScores | None = None
    ) -> None:
        """Set the fitted state from ``model`` and any held-out ``scores``, and find the bags' best pixels."""
        background = training.background
        self._set_model(model, bags.pixels, background.good_bands, background.sample)
        if bags.scene_sample is None:
            self._set_scene_sample(
                background.sample[select_evenly_spaced(len(background.sample), SAMPLE_SIZE)]
            )
        else:
            self._set_scene_sample(bags.scene_sample[:, background.good_bands])
        self.signature_names_ = [f"signature {i + 1}" for i in range(len(model.spectra))]
        scorer = self._model.scorer.with_input_bands(np.flatnonzero(background.good_bands))
        fields = _find_best_pixels(bags.pixels, scorer, bags, bags.labels, background.valid_sizes)
        for name in _LOCATION_COLUMNS:
            self.__dict__.pop(f"bag_{name}s_", None)  # from an earlier fit
        for name, values in fields.items():
            setattr(self, f"bag_{name}s_", values)
        if scores is None:
            sample = training.sample
            positive_scores = model.scorer.score_pixels(sample.rows[: sample.n_positive])
            scores = LabelledScores.from_training(model.tail, sample, positive_scores)
        negative_count, positive_count = np.bincount(bags.labels, background.valid_sizes)
        prevalence = 0.0 if model.materials is None else float(model.materials.prevalences.sum())
        self._probability_model = ProbabilityModel.fit(
            scores, model.tail, negative_count / positive_count, prevalence
        )

    def _get_probability_model(self) -> ProbabilityModel:
        check_is_fitted(self)
        if self._probability_model is None:
            raise InputError("This model is from a version without predict_proba. Fit it again.")
        return self._probability_model

    def _estimate_bag_probabilities(self, scores: Floats, sizes: Ints) -> Floats:
        return self._get_probability_model().predict_bags(self._model.tail, scores, sizes)

    def _serialize_state(self) -> dict[str, Any]:
        return super()._serialize_state() | serialize_fields(
            self._probability_model, schema.PROBABILITY_MODEL
        )

    def _deserialize_state(self, values: Mapping[str, Any], location: str | None) -> None:
        super()._deserialize_state(values, location)
        self._probability_model = deserialize_optional(ProbabilityModel, schema.PROBABILITY_MODEL, values)

    def _serialize_parameters(self) -> dict[str, Any]:
        """Replace a background scene with a placeholder. Only its statistics are stored."""
        background = self.background if isinstance(self.background, str) else _SCENE_PLACEHOLDER
        return {**super()._serialize_parameters(), "background": background}


def _estimate_pixel_probabilities(
    model: ProbabilityModel, tail: TailDistribution, scorer: Scorer, rows: Values
) -> Floats:
    return model.predict_pixels(tail, scorer.score_pixels(rows))


def _find_best_pixels(
    pixels: Pixels, scorer: Scorer, bags: Bags, labels: Ints, sizes: Ints
) -> dict[str, Values]:
    """Return the ``_BEST_PIXEL_FIELDS``, and any location, of each bag that is 1 in ``labels``."""
    summarise = partial(apply_to_rows, partial(find_best_pixels, scorer, labels))
    arrays = pixels.data, bags.codes, *([] if bags.positions is None else [bags.positions])
    best: TopRowsPerBag = reduce_blocks(summarise, add, *arrays, label="Scoring bags")
    values = bags.names[best.codes], sizes[best.codes], best.priorities, *best.rows.T[:2]
    fields = dict(zip(_BEST_PIXEL_FIELDS, values, strict=True))
    if bags.positions is not None:
        locations = build_position_table(best.rows[:, 2:], bags.scenes)
        fields |= {name: np.array(locations[name].tolist()) for name in _LOCATION_COLUMNS}
    return fields
