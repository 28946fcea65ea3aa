"""Per-material scores: each material's log odds against the background, and their softmax.

The log odds are the sum of two terms, of which a material may lack one:

- A kernel logistic regression on a few components. It needs a material that fills most of its bags.
- The score of the material's own signatures. It needs a rare material, since whitening suppresses others.
"""

from dataclasses import dataclass, replace
from typing import override

import numpy as np

from milmd_dask.numerics.detection.ace_smf import PixelResponses
from milmd_dask.numerics.detection.rescoring import N_SPECTRAL_GUIDES
from milmd_dask.numerics.detection.scorer import N_LAYERS, SCORE, Scorer
from milmd_dask.numerics.spectral.stored_rows import Rows
from milmd_dask.types import Bools, Floats, Ints


@dataclass(frozen=True)
class MaterialModel:
    """The parameters of each material's log odds."""

    signature_materials: Ints  # (signature,) index of each signature's material
    uses_signatures: Bools  # (material,)
    prevalences: Floats  # (material,) estimated fraction of the negative pixels; 0 for a rare material
    axes: Floats  # (band, axis) to the bilateral filter's spectral guides, then to the kernel's components
    centres: Floats  # (centre, component) of the kernel
    weights: Floats  # (material, centre)
    biases: Floats  # (material,)
    accuracies: Floats  # (material,) the fraction of its held-out bags in which it was the likeliest material
    replaces_rescoring: bool = False  # the score of any target is then the highest log odds

    def compute_log_odds(self, responses: PixelResponses, components: Floats) -> Floats:
        """Return (material, pixel), from the responses and the (axis, pixel) projections on ``axes``."""
        log_odds: Floats = self.weights @ compute_kernel(self.centres, components[N_SPECTRAL_GUIDES:])
        for material in np.flatnonzero(self.uses_signatures):
            log_odds[material] += score_material(responses, self.signature_materials == material)
        log_odds += self.biases[:, None]
        return log_odds


def score_material(responses: PixelResponses, is_own_signature: Bools) -> Floats:
    """Return the best ACE or SMF of one material's signatures, in standard deviations of the background."""
    return responses.standardise_scores(responses.smf.T[is_own_signature].max(axis=0))


def compute_kernel(centres: Floats, components: Floats) -> Floats:
    """Return the (centre, pixel) Cauchy kernel ``1 / (1 + d^2)``, which needs no exponential."""
    kernel = (-2 * centres) @ components
    kernel += np.einsum("ij,ij->j", components, components)
    kernel += 1 + np.einsum("ij,ij->i", centres, centres)[:, None]
    return np.asarray(np.reciprocal(np.maximum(kernel, 1, out=kernel), out=kernel))


def combine_log_odds(log_odds: Floats) -> tuple[Floats, Floats]:
    """Return the (pixel,) highest log odds, and the (material, pixel) softmax with the background at 0."""
    maxima = log_odds.max(axis=0)
    odds = np.exp(log_odds - maxima)
    with np.errstate(over="ignore"):
        return maxima, odds / (odds.sum(axis=0) + np.exp(-maxima))


@dataclass(frozen=True, kw_only=True)
class MaterialScorer(Scorer):
    """A scorer whose output ends with the probability of each material."""

    materials: MaterialModel

    @property
    @override
    def material_count(self) -> int:
        return len(self.materials.biases)

    @property
    @override
    def _values_per_row(self) -> int:
        return super()._values_per_row + len(self.materials.centres)

    @override
    def score_pixels(self, rows: Rows) -> Floats:
        return self(rows)[:, SCORE] if self.materials.replaces_rescoring else super().score_pixels(rows)

    @override
    def _fill_layers(self, rows: Rows, layers: Floats) -> None:
        materials = self.materials
        axes = np.hstack([materials.axes, *([] if self.rescoring is None else [self.rescoring.axes])])
        # Whitening is most of the work, and common materials do without it.
        with_norms = materials.uses_signatures.any() or not materials.replaces_rescoring
        responses = self.detector.compute_responses(rows, axes, bool(with_norms))
        components, others = np.split(responses.components, [materials.axes.shape[1]])
        first_material = len(layers) - self.material_count
        scores, layers[first_material:] = combine_log_odds(materials.compute_log_odds(responses, components))
        if self.rescoring is not None:
            scores = self.rescoring(replace(responses, components=others))
        elif not materials.replaces_rescoring:
            scores = responses.max_score
        layers[SCORE] = scores
        layers[N_LAYERS:first_material] = components[: first_material - N_LAYERS]
        self._complete_layers(responses, layers)


def select_materials(threshold: float, layers: Floats) -> Ints:
    """Return the index of each pixel's likeliest material if its score exceeds ``threshold``, else -1."""
    return np.where(layers[:, SCORE] > threshold, layers[:, N_LAYERS:].argmax(axis=1), -1).astype(np.int16)
