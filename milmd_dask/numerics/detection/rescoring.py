"""Second-stage pixel scores. A signature is one direction, so it captures neither brightness nor clusters.

    score = signature term + response forest + shape forest

- Signature term: the pooled score of all signatures, at least -1, plus half the maximum score, at least 1,
  both in standard deviations of the background. Pooling reduces the effect of one inaccurate signature.
- Response forest: the log odds of a positive bag, from principal components and the signatures' responses.
- Shape forest: the log odds of a target, from the brightness and shape of a coarse spectrum. It is not
  whitened, because whitening amplifies narrow features that may not recur in another acquisition.
"""

from dataclasses import dataclass, field

import numpy as np

from milmd_dask.numerics.bilateral import N_GUIDES
from milmd_dask.numerics.detection.ace_smf import PixelResponses
from milmd_dask.numerics.detection.forest import Forest
from milmd_dask.numerics.jit import compile_finite_kernel
from milmd_dask.types import Floats

N_COMPONENTS = 12
N_SPECTRAL_GUIDES = N_GUIDES - 1  # the bilateral filter's last guide is the score itself

_SHAPE_WEIGHT = 2.0  # it offsets the two other terms, which both depend on the signatures


@dataclass(frozen=True)
class Rescoring:
    """The parameters of the terms. Calling it maps a detector's responses to scores."""

    axes: Floats  # (band, axis) to ``N_COMPONENTS`` unit-variance principal components, then coarse bands
    weights: Floats  # (component,) of the guides
    pooling: Floats  # (signature,) coefficients of a unit-norm combination of the signatures
    signature_weight: float
    forest: Forest
    band_means: Floats = field(default_factory=lambda: np.empty(0))  # (coarse band,) of the background
    shape_forest: Forest = field(default_factory=Forest.make_empty)
    # A model from a store without a shape forest has a prototype term and an outlier term instead.
    prototypes: Floats = field(default_factory=lambda: np.empty((0, N_COMPONENTS)))
    distance_scale: float = 0.0
    distance_offset: float = 0.0
    outlier_weight: float = 0.0
    mean_log_norm: float = 0.0

    def __call__(self, responses: PixelResponses) -> Floats:
        max_scores = responses.standardise_scores(responses.max_smf)
        pooled = np.einsum("i,ij->j", self.pooling.astype(responses.smf.dtype), responses.smf.T)
        pooled_scores = responses.standardise_scores(pooled)
        scores = self.signature_weight * (np.maximum(pooled_scores, -1) + np.maximum(max_scores, 1) / 2)
        scores += self.forest.predict_log_odds(build_response_features(responses))
        if len(self.prototypes):
            return np.asarray(scores + self._compute_stored_terms(responses.components))
        shape_features = build_shape_features(responses, self.band_means)
        return np.asarray(scores + _SHAPE_WEIGHT * self.shape_forest.predict_log_odds(shape_features))

    def compute_guides(self, components: Floats) -> Floats:
        """Return the unscaled (pixel, guide) spectral guides of the bilateral filter."""
        return np.asarray(components[:N_SPECTRAL_GUIDES].T * self.weights[:N_SPECTRAL_GUIDES])

    def _compute_stored_terms(self, components: Floats) -> Floats:
        """Return the prototype term plus the outlier term."""
        distances = _compute_prototype_distances(components, self.weights, self.prototypes)
        log_norms = np.log(np.einsum("ij,ij->j", components, components) / N_COMPONENTS + np.float32(0.01))
        prototype_term = np.log1p(self.distance_scale / (distances + self.distance_offset))
        return np.asarray(prototype_term + self.outlier_weight * (log_norms - self.mean_log_norm))


def build_response_features(responses: PixelResponses) -> Floats:
    """Return (feature, pixel): the components, each signature's SMF and ACE, the maximum ACE, and |z|."""
    ace = responses.ace.T
    components = responses.components[:N_COMPONENTS]
    features = components, responses.smf.T, ace, ace.max(axis=0)[None], responses.norms[None]
    return np.concatenate(features, dtype=np.float32)


def build_shape_features(responses: PixelResponses, band_means: Floats) -> Floats:
    """Return (feature, pixel): the coarse spectrum with unit norm, and its norm."""
    spectra = responses.components[N_COMPONENTS:] + band_means[:, None].astype(np.float32)
    norms = np.sqrt(np.einsum("ij,ij->j", spectra, spectra))
    return np.vstack([spectra / np.where(norms > 0, norms, 1), norms])


@compile_finite_kernel
def _compute_prototype_distances(components: Floats, weights: Floats, prototypes: Floats) -> Floats:
    """Return each pixel's weighted squared distance to its nearest prototype."""
    distances = np.full(components.shape[1], np.float32(1e38))
    for k in range(len(prototypes)):
        for i in range(len(distances)):
            total = np.float32(0)
            for axis in range(N_COMPONENTS):
                difference = (components[axis, i] - prototypes[k, axis]) * weights[axis]
                total += difference * difference
            distances[i] = min(distances[i], total)
    return distances
