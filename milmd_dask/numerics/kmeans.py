"""K-means clustering of spectra that may have missing bands."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.types import Bools, Floats, Ints

_MAX_AUTO_CLUSTERS = 8
_SILHOUETTE_SAMPLE_SIZE = 1000  # the silhouette needs all pairwise distances
_MIN_SILHOUETTE = 0.25  # the conventional limit below which data has no cluster structure


@dataclass(frozen=True)
class SpectrumClusters:
    """Cluster centres, in descending order of cluster size."""

    valid_bands: Bools  # (band,)
    medians: Floats  # (valid band,), imputed for missing values
    centres: Floats  # (cluster, valid band)

    @classmethod
    def from_spectra(cls, spectra: Floats, n_clusters: int | None) -> Self:
        """Cluster spectra. If ``n_clusters`` is None, maximise the silhouette (Rousseeuw, 1987)."""
        from sklearn.cluster import KMeans
        from sklearn.metrics import silhouette_score

        valid_bands = np.asarray(np.isfinite(spectra).any(axis=0))
        if not valid_bands.any():
            return cls(valid_bands, np.empty(0), np.empty((1, 0)))
        medians = np.nanmedian(spectra[:, valid_bands], axis=0)
        features = _compute_features(spectra[:, valid_bands], medians)
        n_distinct = len(np.unique(features, axis=0))

        def fit_labels(count: int) -> Ints:
            return np.asarray(KMeans(count, n_init=3, random_state=0).fit_predict(features))

        def compute_silhouette(labels: Ints) -> float:
            labels = labels[:_SILHOUETTE_SAMPLE_SIZE]
            if not 1 < len(np.unique(labels)) < len(labels):
                return _MIN_SILHOUETTE
            return float(silhouette_score(features[:_SILHOUETTE_SAMPLE_SIZE], labels))

        if n_clusters is None:
            counts = range(1, min(n_distinct, _MAX_AUTO_CLUSTERS) + 1)
            labels = max(map(fit_labels, counts), key=compute_silhouette)
        else:
            labels = fit_labels(min(n_clusters, n_distinct))
        clusters, sizes = np.unique(labels, return_counts=True)
        order = clusters[np.argsort(-sizes, kind="stable")]
        centres = np.array([features[labels == cluster].mean(axis=0) for cluster in order])
        return cls(valid_bands, medians, centres)

    def predict(self, spectra: Floats) -> Ints:
        """Return the index of each spectrum's nearest centre."""
        features = _compute_features(spectra[:, self.valid_bands], self.medians)
        return np.asarray((features @ self.centres.T - (self.centres**2).sum(axis=1) / 2).argmax(axis=1))


def _compute_features(spectra: Floats, medians: Floats) -> Floats:
    """Impute missing values, and divide each spectrum by the square root of its norm.

    Brightness then matters less than shape, without amplifying the noise of dark spectra.
    """
    imputed = np.where(np.isfinite(spectra), spectra, medians).astype(np.float64)
    norms = np.linalg.norm(imputed, axis=1, keepdims=True)
    return np.asarray(imputed / np.sqrt(np.where(norms > 0, norms, 1)))
