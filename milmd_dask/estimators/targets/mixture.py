"""The mapping of a spectral library's classes, which may cover the whole scene."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.inputs import Pixels, as_pixels, factorize_values
from milmd_dask.data.scale_check import check_scale
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.estimators.background import estimate_sample_magnitude
from milmd_dask.estimators.base import Model
from milmd_dask.estimators.targets.ace_smf import align_spectra, find_covered_bands
from milmd_dask.estimators.targets.layers import map_scorer
from milmd_dask.estimators.targets.sampling import sample_scene
from milmd_dask.estimators.time_stacks import map_each_date
from milmd_dask.io.store import schema
from milmd_dask.io.store.serialization import deserialize_fields, serialize_fields
from milmd_dask.numerics.detection.scorer import encode_detected
from milmd_dask.numerics.detection.unmixing import FLOP_COUNT, Unmixer
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.numerics.spectral.value_scale import ValueScale
from milmd_dask.parallel.blocks import Array, map_elementwise, take_column, take_columns
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.types import ArrayLike, ArrayResult, Floats, Ints, Values
from milmd_dask.validation import check_seed, check_threshold

if TYPE_CHECKING:
    import xarray as xr

_SAMPLE_SIZE = 2000  # pixels of the scene
_MIN_MODELLED_FRACTION = 0.5  # of the scene, below which ``fit`` warns


class MixtureRegressor(Model):
    """Estimates the fraction of each class of a spectral library in every pixel.

    It suits materials that cover much of a scene, which ``ACE`` suppresses as background. Extremely
    randomised trees learn the fractions from synthetic mixtures of the spectra. A pixel's fractions sum to 1,
    or to less if it resembles no mixture, so the library should have a class for every common material.

    Parameters
    ----------
    spectra : (spectrum, band)
        In the data's units. They are resampled to the data's bands if both have wavelengths.
    classes : (spectrum,), optional
        The class of each spectrum, with at least two classes. By default, the spectra's names.
    random_state : int or None
        The seed of the mixtures, the trees and the pixel sample.

    Attributes
    ----------
    materials_ : (material,)
        The classes, ascending.
    spectra_ : (spectrum, band)
        The spectra in the data's bands.
    modelled_fraction_ : float
        The fraction of the fitted scene that the library explains.

    Examples
    --------
    >>> spectra = np.array([[0.1, 0.1, 0.5, 0.3], [0.3, 0.3, 0.3, 0.3]])
    >>> scene = np.tile(spectra, (8, 4, 1)) + np.random.default_rng(0).normal(0, 0.002, (8, 8, 4))
    >>> layers = MixtureRegressor(spectra, ["grass", "roof"]).fit(scene).map(scene)
    >>> layers["material"].values[0, :2], bool(layers["material_score"].sel(material="roof")[0, 1] > 0.9)
    (array([1, 2], dtype=int32), True)
    """

    materials_: Values
    spectra_: Floats
    modelled_fraction_: float
    _spectrum_classes: Values
    _unmixer: Unmixer

    def __init__(
        self, spectra: ArrayLike, classes: ArrayLike | None = None, *, random_state: int | None = 0
    ) -> None:
        self.spectra = spectra
        self.classes = classes
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Train on mixtures of the spectra, in the bands and with the noise of a scene.

        Parameters
        ----------
        X : (..., band)
            Usually the scene to be mapped. It is read once, for a pixel sample.
        y : ignored

        Returns
        -------
        This model.
        """
        seed = check_seed(self.random_state)
        pixels = as_pixels(X)
        library = as_pixels(self.spectra, "spectra")
        spectra = align_spectra(library, pixels)
        materials, classes = _encode_classes(self.classes, library.row_names, len(spectra))
        bands = np.flatnonzero(find_covered_bands(spectra, pixels))
        sample, has_data = sample_scene(pixels, bands, seed)
        bands = bands[has_data]
        if not spectra[:, bands].any():
            raise InputError("spectra are 0 in every band that the data have. Check their values.")
        check_scale(pixels, bands, ValueScale.from_rows(spectra[:, bands]), "the spectra", sample=sample.rows)
        rows = sample.rows[select_evenly_spaced(len(sample.rows), _SAMPLE_SIZE)]
        band_order = np.argsort(bands if pixels.wavelengths is None else pixels.wavelengths[bands])
        with limit_blas_threads():
            self._unmixer = Unmixer.fit(spectra[:, bands], classes, band_order, rows, seed)
            fractions = self._unmixer.estimate_fractions(np.arange(len(bands)), rows)
        self._record_bands(pixels, np.isin(np.arange(pixels.n_bands), bands))
        self._spectrum_classes = materials[classes]
        self.magnitude_ = estimate_sample_magnitude(rows)
        self.materials_ = materials
        self.spectra_ = spectra
        self.modelled_fraction_ = float(np.nan_to_num(fractions).sum(axis=1).mean())
        if self.modelled_fraction_ < _MIN_MODELLED_FRACTION:
            message = (
                f"Mixtures of the spectra explain only {self.modelled_fraction_:.0%} of the scene. "
                "Check that both have the same units, and add spectra of its other common materials."
            )
            warnings.warn(message, DataWarning, stacklevel=2)
        return self

    @property
    def threshold_(self) -> float:
        """The fraction that a pixel's material must exceed: an equal share with "none" as one more class."""
        check_is_fitted(self)
        return 1 / (len(self.materials_) + 1)

    def predict(self, X: ArrayLike) -> ArrayResult:
        """Estimate each pixel's fractions of ``materials_``.

        Parameters
        ----------
        X : (..., band)

        Returns
        -------
        (..., material), in the input's array type, with NaN for no-data.
        """
        pixels = as_pixels(X, model=self)
        fractions = self._apply_unmixer(pixels, Unmixer.estimate_fractions, np.float64, 0)
        if pixels.source_array is None:
            return pixels.wrap_result(fractions, "fraction")
        return pixels.wrap_result(fractions, "fraction", "material").assign_coords(material=self.materials_)

    @map_each_date
    def map(self, cube: ArrayLike, *, threshold: float | None = None) -> xr.Dataset:
        """Compute all map layers in one pass over a cube.

        Parameters
        ----------
        cube : (y, x, band), or any other (..., band)
        threshold : float, optional
            Overrides ``threshold_``. With 0.5, only pixels that are mostly one material get a class.

        Returns
        -------
        Dataset, lazy if the cube is
            ``material_score``, the fractions, of shape (y, x, material); ``score``, the largest of them;
            ``detected``, 1 where it exceeds the threshold; and ``material``, its class there and 0 elsewhere.
        """
        from milmd_dask.io.maps.materials import label_materials

        source = as_pixels(cube, model=self)
        check_threshold(threshold)
        threshold = self.threshold_ if threshold is None else float(threshold)
        columns = self._apply_unmixer(source, Unmixer.compute_layers, np.float32, 2)
        scores = take_column(columns, 0)
        layers = {
            "score": scores,
            "detected": map_elementwise(partial(encode_detected, threshold), scores),
            "material": map_elementwise(partial(_mask_materials, threshold), take_column(columns, 1), scores),
            "material_score": take_columns(columns, slice(2, None)),
        }
        settings = {"model": type(self).__name__, "random_state": self.random_state}
        dataset = source.build_dataset(layers, {}, {"threshold": threshold, "settings": settings})
        return label_materials(dataset, self.materials_)

    def summary(self) -> dict[str, Any]:
        return {
            **super().summary(),
            "spectra": len(self.spectra_),
            "materials": self.materials_.tolist(),
            "modelled_fraction": self.modelled_fraction_,
            "threshold": self.threshold_,
        }

    def _apply_unmixer(
        self, pixels: Pixels, method: Callable[..., Floats], dtype: DTypeLike, extra_width: int
    ) -> Array:
        check_is_fitted(self)
        pixels, bands = self._prepare_pixels(pixels, "Fit the model on this scene.", targets=self.spectra_)
        width = len(self.materials_) + extra_width
        return map_scorer(partial(method, self._unmixer, bands), pixels, dtype, width, FLOP_COUNT)

    def _serialize_parameters(self) -> dict[str, Any]:
        return super()._serialize_parameters() | {"spectra": self.spectra_, "classes": self._spectrum_classes}

    def _serialize_state(self) -> dict[str, Any]:
        return super()._serialize_state() | serialize_fields(self._unmixer, schema.UNMIXER)

    def _deserialize_state(self, values: Mapping[str, Any], location: str | None) -> None:
        super()._deserialize_state(values, location)
        self._spectrum_classes = values["classes"]
        self._unmixer = deserialize_fields(Unmixer, schema.UNMIXER, values)


def _encode_classes(classes: Any, names: list[str] | None, spectrum_count: int) -> tuple[Values, Ints]:
    """Return the ascending classes, and the index among them of each spectrum's class."""
    from milmd_dask.io.tables.samples import normalize_labels

    if classes is None:
        classes = names or range(1, spectrum_count + 1)
    labels = np.asarray(classes, object)
    if labels.shape != (spectrum_count,):
        raise InputError(
            f"classes must have one entry for each of {spectrum_count} spectra; got {labels.shape}."
        )
    values, indices = factorize_values(labels, "class")
    materials, indices = factorize_values(normalize_labels(values[indices]), "class")
    if len(materials) < 2:
        raise InputError(
            f"classes must have at least two values; got {materials.tolist()}. Add spectra of the scene's "
            "other materials, or use ACE for a single rare one."
        )
    return materials, indices


def _mask_materials(threshold: float, indices: Floats, scores: Floats) -> Floats:
    return np.where(scores > threshold, indices, -1)
