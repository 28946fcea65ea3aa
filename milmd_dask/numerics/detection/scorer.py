"""Block functions that compute the layers of a target map from raw pixels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from milmd_dask.numerics.bag_reductions import BagMaxima, TopRowsPerBag
from milmd_dask.numerics.bilateral import FILTER_RADIUS, filter_image, filter_scattered_pixels
from milmd_dask.numerics.detection.ace_smf import Detector, PixelResponses, compute_row_maxima
from milmd_dask.numerics.detection.rescoring import N_SPECTRAL_GUIDES, Rescoring
from milmd_dask.numerics.detection.tail import TailDistribution, match_quantiles
from milmd_dask.numerics.spectral.stored_rows import Rows, iter_batches
from milmd_dask.types import Floats, Ints, Values

SCORE, SIGNATURE, FRACTION = range(3)  # the first columns of a Scorer's output
N_LAYERS = 3
N_COLUMNS = N_LAYERS + N_SPECTRAL_GUIDES

_SCORE_RANGE_WIDTH = 1.5  # relative to the distance from the background's median to its 99th percentile
_RESCORING_FLOP_COUNT = 30_000
_OTHER_VALUES_PER_ROW = 32  # the layers and the components of rescoring


@dataclass(frozen=True)
class Scorer:
    """Maps rows to their score, best signature and target fraction. No-data gives NaN."""

    detector: Detector
    target_smf: Floats  # (signature,) the SMF of a pure target pixel
    rescoring: Rescoring | None = None

    @classmethod
    def from_spectra(cls, detector: Detector, spectra: Floats, rescoring: Rescoring | None = None) -> Self:
        """Return the scorer for the target ``spectra``, which are in the detector's bands."""
        target_smf = np.einsum("ij,ij->i", spectra - detector.mean, detector.filters)
        return cls(detector, np.maximum(target_smf, 1e-300), rescoring)

    def with_input_bands(self, bands: Ints) -> Self:
        """Return a copy that reads the model's bands from these columns of its input."""
        return replace(self, detector=replace(self.detector, bands=bands))

    @property
    def material_count(self) -> int:
        """The number of per-material columns that end the output."""
        return 0

    @property
    def flop_count(self) -> int:
        """The approximate number of floating-point operations per pixel."""
        return self.detector.flop_count + (0 if self.rescoring is None else _RESCORING_FLOP_COUNT)

    @property
    def _values_per_row(self) -> int:
        """The approximate width of the largest temporary array."""
        return 2 * len(self.target_smf) + _OTHER_VALUES_PER_ROW

    def __call__(self, rows: Rows, with_guides: bool = False) -> Floats:
        """Return (row, layer). ``with_guides`` appends the bilateral filter's unscaled spectral guides."""
        layers = np.empty(((N_COLUMNS if with_guides else N_LAYERS) + self.material_count, len(rows)))
        for indices, batch in iter_batches(rows, self._values_per_row):
            with np.errstate(over="ignore", invalid="ignore"):
                self._fill_layers(batch, layers[:, indices])
        return layers.T

    def score_pixels(self, rows: Rows) -> Floats:
        """Return only the score layer."""
        return self(rows)[:, SCORE] if self.rescoring else compute_row_maxima(self.detector(rows))

    def estimate_fractions(self, rows: Rows) -> Floats:
        """Return only the fraction layer."""
        return replace(self, rescoring=None)(rows)[:, FRACTION]

    def score_signatures(self, rows: Rows) -> Floats:
        """Return the (row, signature) ACE or SMF, without rescoring."""
        return self.detector(rows)

    def compute_responses(self, rows: Rows) -> PixelResponses:
        """Return the detector's responses, with the components that rescoring needs."""
        return self.detector.compute_responses(rows, None if self.rescoring is None else self.rescoring.axes)

    def _fill_layers(self, rows: Rows, layers: Floats) -> None:
        responses = self.compute_responses(rows)
        layers[SCORE] = responses.max_score if self.rescoring is None else self.rescoring(responses)
        if self.rescoring is not None and len(layers) > N_LAYERS:
            layers[N_LAYERS:] = self.rescoring.compute_guides(responses.components).T
        self._complete_layers(responses, layers)

    def _complete_layers(self, responses: PixelResponses, layers: Floats) -> None:
        """Fill the signature and the fraction, and set all layers of no-data to NaN."""
        signatures = responses.best_signatures
        layers[SIGNATURE] = signatures
        layers[FRACTION] = np.clip(responses.max_smf / self.target_smf.take(signatures), 0, 1)
        if not (is_valid := np.isfinite(responses.max_score)).all():
            layers[:, ~is_valid] = np.nan


@dataclass(frozen=True)
class BilateralFilter:
    """The context stage: it filters scores, then maps them to the scale of the unfiltered pixel scores.

    The score is itself a guide, so a strong target is neither attenuated nor spread to its neighbours.
    """

    scales: Floats  # (guide,) of the spectral guides, then of the score
    levels: Floats  # (2, level) filtered and unfiltered scores at equal false alarm rates

    @classmethod
    def from_background(cls, guide_scale: float, pixel_tail: TailDistribution) -> Self:
        """Return an uncalibrated filter for a background whose unfiltered scores follow ``pixel_tail``."""
        spread = max(float(pixel_tail.compute_threshold(0.01) - pixel_tail.compute_threshold(0.5)), 1.0)
        scales = np.append([guide_scale] * N_SPECTRAL_GUIDES, 1 / (_SCORE_RANGE_WIDTH * spread))
        return cls(scales, np.empty((2, 0)))

    def calibrate(self, filtered: Floats, pixel_tail: TailDistribution) -> Self:
        """Return a copy with levels from ``filtered`` background scores, so that one threshold fits both."""
        filtered_tail = TailDistribution(np.sort(filtered[np.isfinite(filtered)]))
        return replace(self, levels=match_quantiles(filtered_tail, pixel_tail))

    def __call__(self, block: Floats) -> Floats:
        """Map a scorer's (y, x, column) output, with guides and a halo, to layers with filtered scores."""
        scores = [SCORE, *range(N_COLUMNS, block.shape[2])]  # of any target, and of each material
        scales = np.append(np.ones(len(scores)), self.scales).astype(block.dtype)
        filtered = filter_image(block[..., [*scores, *range(N_LAYERS, N_COLUMNS), SCORE]] * scales)
        interior = block[FILTER_RADIUS:-FILTER_RADIUS, FILTER_RADIUS:-FILTER_RADIUS]
        layers = np.concatenate([interior[..., :N_LAYERS], filtered[..., 1:]], axis=2)
        layers[..., SCORE] = self.to_pixel_scale(filtered[..., 0])
        return layers

    def filter_scattered(self, scores: Floats, guides: Floats, positions: Ints) -> Floats:
        """Return the filtered scores of a pixel sample, before ``to_pixel_scale``."""
        guides = np.column_stack([guides[:, :N_SPECTRAL_GUIDES], scores]) * self.scales
        return filter_scattered_pixels(scores, guides, positions)

    def to_pixel_scale(self, filtered: Floats) -> Floats:
        return np.asarray(np.interp(filtered, self.levels[0], self.levels[1]))

    def to_filtered_scale(self, scores: Floats) -> Floats:
        return np.asarray(np.interp(scores, self.levels[1], self.levels[0]))


def apply_threshold(threshold: float | Floats, scores: Floats) -> Ints:
    """Return 1 where a score exceeds ``threshold``, and 0 elsewhere, including no-data."""
    return (scores > threshold).astype(np.int64)


def encode_detected(threshold: float, scores: Floats) -> Ints:
    """Return 1 where a score exceeds ``threshold``, 0 where it does not, and -1 for no-data."""
    return np.asarray((scores > threshold).view(np.int8) - np.isnan(scores).view(np.int8))


def encode_signatures(signatures: Floats) -> Ints:
    """Return a scorer's ``SIGNATURE`` column as integers, with -1 for no-data."""
    return np.asarray(np.fmax(signatures, -1).astype(np.int16))


def encode_detection_types(threshold: float, unknown_code: int, scores: Floats, classes: Ints) -> Ints:
    """Return 0 for no detection, 1 for a detection of a known class, 2 for a novel one, -1 for no-data."""
    codes = (scores > threshold) * (1 + (classes == unknown_code))
    return np.where(np.isnan(scores) | (classes < 0), -1, codes).astype(np.int8)


def compute_bag_maxima(scorer: Scorer, _: object, rows: Values, codes: Ints) -> BagMaxima:
    """Return the maximum score of each bag in one block."""
    return BagMaxima.from_rows(codes, scorer.score_pixels(rows)[:, None])


def find_best_pixels(
    scorer: Scorer, labels: Ints, window: tuple[slice, ...], rows: Values, codes: Ints, *positions: Ints
) -> TopRowsPerBag:
    """Return the global row index, signature and any position of each positive bag's best pixel."""
    positives = np.flatnonzero(labels[codes] == 1)
    layers = scorer(rows[positives])
    signatures = encode_signatures(layers[:, SIGNATURE])
    records = np.column_stack([window[0].start + positives, signatures, *(p[positives] for p in positions)])
    return TopRowsPerBag.from_rows(codes[positives], layers[:, SCORE], records, 1)
