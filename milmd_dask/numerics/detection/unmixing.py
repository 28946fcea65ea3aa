"""Class fractions by regression on synthetic mixtures of a spectral library (Okujeni et al., 2013).

The trees see the brightness and shape of a coarse spectrum, which carry over between sensors, and one linear
estimate of each fraction, which retains narrow absorption features. A regression assigns all of every pixel
to the library's classes, so the fractions fall to 0 where no mixture resembles the pixel.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from milmd_dask.numerics.detection.ace_smf import Detector
from milmd_dask.numerics.detection.forest import Forest
from milmd_dask.numerics.spectral.stored_rows import Rows, iter_batches
from milmd_dask.types import Floats, Ints, Values

FLOP_COUNT = 50_000  # per pixel

_MIXTURE_COUNT = 6000
_SPECTRA_PER_MIXTURE = 3
_CONCENTRATION = 0.3  # of the Dirichlet weights; below 1, nearly pure pixels are common
_TREES_PER_CLASS = 10
_MIN_SAMPLES_LEAF = 3
_N_COARSE_BANDS = 16
# Standard deviations of the differences between a library and a scene. Offset and noise, like all values
# below, are relative to the library's mean absolute value.
_LOG_BRIGHTNESS_STD = 0.2  # illumination and shade
_LOG_GAIN_STD = 0.05  # calibration, smooth in wavelength
_OFFSET_STD = 0.03  # path radiance, smooth in wavelength
_NOISE_STD = 0.01
_DARK_LEVEL = 0.05  # below it, the shape of a spectrum is noise
_PROTOTYPE_COUNT = 256  # of the mixtures; the library's spectra are prototypes too
_MAX_BRIGHTNESS_RATIO = 3  # between a pixel and its prototype; shade and water depth change little else
_RESIDUAL_FLOOR = 0.5  # the least level to which a residual is relative
_MAX_RESIDUAL = 0.15  # it halves the fractions; an RMSE of about 0.025 at a reflectance of 0.15
_MAX_VALUE = 1e15  # whose square is finite in float32
_TILE_VALUES = 2**16  # whose temporaries fit in the L2 cache


@dataclass(frozen=True)
class Unmixer:
    """Estimates the fraction of each class in a pixel."""

    axes: Floats  # (coarse band + class, band) the coarse bands, then the linear estimates
    prototypes: Floats  # (prototype, coarse band)
    forest: Forest

    @classmethod
    def fit(cls, spectra: Floats, classes: Ints, band_order: Ints, scene_rows: Values, seed: int) -> Self:
        """Fit to ``spectra`` (spectrum, band) and their class indices. ``band_order`` sorts by wavelength."""
        rng = np.random.default_rng(seed)
        level = np.abs(spectra).mean()
        band_ranks = np.argsort(band_order)
        coarse_axes = _compute_coarse_axes(band_ranks)
        mixtures, fractions = _draw_mixtures(spectra / level, classes, rng)
        prototypes = np.vstack([spectra / level, mixtures[:_PROTOTYPE_COUNT]])
        residuals = _compute_scene_residuals(scene_rows / level, prototypes, coarse_axes)
        mixtures = _perturb_spectra(mixtures, band_ranks, rng)
        # Least squares with the scene's residuals as further noise avoids its bad bands and artefacts.
        shapes = mixtures / _compute_brightness(coarse_axes @ mixtures.T)[:, None]
        shapes -= shapes.mean(axis=0)
        covariance = shapes.T @ shapes / len(shapes) + residuals.T @ residuals / max(1, len(residuals))
        axes = np.vstack([coarse_axes, np.linalg.solve(covariance, shapes.T @ fractions / len(shapes)).T])
        features = _build_features(axes @ mixtures.T)
        forest = Forest.fit_regressor(features, fractions.T, _TREES_PER_CLASS, _MIN_SAMPLES_LEAF, seed)
        return cls(axes / level, (prototypes @ coarse_axes.T).astype(np.float32), forest)

    @property
    def class_count(self) -> int:
        return len(self.axes) - _N_COARSE_BANDS

    def estimate_fractions(self, bands: Ints, rows: Rows) -> Floats:
        """Return (row, class) from the columns ``bands`` of ``rows``. No-data gives NaN."""
        project = Detector.from_vectors(self.axes, bands).compute_responses
        fractions = np.full((self.class_count, len(rows)), np.nan, np.float32)
        for indices, batch in iter_batches(rows, 2 * len(self.axes)):
            with np.errstate(over="ignore", invalid="ignore"):
                projections = np.ascontiguousarray(project(batch).smf.T, np.float32)
            is_valid = (np.abs(projections) < _MAX_VALUE).all(axis=0)
            projections = projections.compress(is_valid, axis=1)
            votes = self.forest.sum_votes(_build_features(projections), self.class_count)
            residuals = _measure_residuals(projections[:_N_COARSE_BANDS], self.prototypes)
            totals = np.maximum(votes.sum(axis=0), 1e-6) * (1 + (residuals / _MAX_RESIDUAL) ** 8)
            fractions[:, indices][:, is_valid] = votes / totals
        return fractions.T

    def compute_layers(self, bands: Ints, rows: Rows) -> Floats:
        """Return (row, 2 + class): the largest fraction, the index of its class, and all fractions."""
        fractions = self.estimate_fractions(bands, rows).T
        return np.vstack([fractions.max(axis=0), fractions.argmax(axis=0), fractions], dtype=np.float32).T


def _compute_coarse_axes(band_ranks: Ints) -> Floats:
    """Return the (coarse band, band) means of adjacent bands. With few bands, each is repeated."""
    edges = np.linspace(0, len(band_ranks), _N_COARSE_BANDS + 1)[:, None]
    overlaps = np.minimum(edges[1:], band_ranks + 1) - np.maximum(edges[:-1], band_ranks)
    return np.asarray(overlaps.clip(0) / edges[1])


def _draw_mixtures(spectra: Floats, classes: Ints, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return linear mixtures and their class fractions. All classes are equally likely."""
    counts = np.bincount(classes)
    size = _MIXTURE_COUNT, _SPECTRA_PER_MIXTURE
    indices = rng.choice(len(spectra), size, p=1 / counts[classes] / len(counts))
    weights = rng.dirichlet(np.full(_SPECTRA_PER_MIXTURE, _CONCENTRATION), _MIXTURE_COUNT)
    memberships = np.eye(len(counts))[classes[indices]]
    return np.einsum("ij,ijk->ik", weights, spectra[indices]), np.einsum("ij,ijk->ik", weights, memberships)


def _perturb_spectra(spectra: Floats, band_ranks: Ints, rng: np.random.Generator) -> Floats:
    """Apply random brightness, smooth gains and offsets, and noise."""
    orders = np.arange(5)[:, None]
    cosines = np.cos(np.pi * orders * (band_ranks + 0.5) / len(band_ranks)) / orders.clip(1)
    gains, offsets = rng.normal(size=(2, len(spectra), len(orders)))
    gains *= np.where(orders.T == 0, _LOG_BRIGHTNESS_STD, _LOG_GAIN_STD)
    noise = rng.normal(0, _NOISE_STD, spectra.shape)
    return np.asarray(spectra * np.exp(gains @ cosines) + _OFFSET_STD * offsets @ cosines + noise)


def _compute_scene_residuals(rows: Floats, prototypes: Floats, coarse_axes: Floats) -> Floats:
    """Return the differences from their scaled prototypes of those ``rows`` that resemble one."""
    coarse = coarse_axes @ rows.T
    coarse_prototypes = prototypes @ coarse_axes.T
    scales, explained = _match_prototypes(coarse, coarse_prototypes)
    nearest = explained.argmax(axis=0)
    differences = rows - scales[nearest, np.arange(len(rows)), None] * prototypes[nearest]
    return np.asarray(differences[_measure_residuals(coarse, coarse_prototypes) < _MAX_RESIDUAL])


def _compute_brightness(coarse: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij->j", coarse, coarse) / _N_COARSE_BANDS) + _DARK_LEVEL)


def _build_features(projections: Floats) -> Floats:
    """Return (feature, pixel): the coarse spectrum, then all ``projections`` divided by its brightness."""
    coarse = projections[:_N_COARSE_BANDS]
    return np.vstack([coarse, projections / _compute_brightness(coarse)])


def _match_prototypes(coarse: Floats, prototypes: Floats) -> tuple[Floats, Floats]:
    """Return (prototype, pixel): the best allowed scale, and the squared norm that it explains."""
    squares = np.maximum((prototypes * prototypes).sum(axis=1, keepdims=True), 1e-12)
    optima = (prototypes / squares) @ coarse
    scales = optima.clip(1 / _MAX_BRIGHTNESS_RATIO, _MAX_BRIGHTNESS_RATIO)
    optima += optima - scales
    optima *= scales
    optima *= squares
    return scales, optima


def _measure_residuals(coarse: Floats, prototypes: Floats) -> Floats:
    """Return each pixel's relative RMS difference from its nearest scaled prototype."""
    tiles = np.array_split(coarse, 1 + coarse.shape[1] * len(prototypes) // _TILE_VALUES, axis=1)
    explained = np.concatenate([_match_prototypes(tile, prototypes)[1].max(axis=0) for tile in tiles])
    totals = np.einsum("ij,ij->j", coarse, coarse)
    return np.asarray(np.sqrt((totals - explained).clip(0) / (totals + _N_COARSE_BANDS * _RESIDUAL_FLOOR**2)))
