"""The base class of all estimators: band matching, input validation and serialization."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import estimator_html_repr
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.inputs import Pixels, as_pixels, match_band_indices
from milmd_dask.data.scale_check import check_scale
from milmd_dask.display import format_html_table
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.store.schema import MODEL_SCHEMAS
from milmd_dask.numerics.spectral.decoding import get_decoded_dtype
from milmd_dask.numerics.spectral.resampling import BandShift
from milmd_dask.numerics.spectral.value_scale import ValueScale
from milmd_dask.numerics.spectral.wavelengths import compute_median_spacing
from milmd_dask.parallel.blocks import map_pixels
from milmd_dask.types import ArrayLike, Bools, Floats, Ints, PathLike, Values

if TYPE_CHECKING:
    import xarray as xr

_WAVELENGTH_TOLERANCE = 0.1  # as a fraction of the band spacing; smaller differences are rounding


class Model(BaseEstimator):  # type: ignore[misc]
    """An estimator that records its training bands, and is stored as arrays and JSON without pickle."""

    n_features_in_: int
    feature_names_in_: Values  # only if the training data had column names
    good_bands_: Bools  # the bands in use
    wavelengths_: Floats | None  # nanometres
    magnitude_: float  # the typical absolute value of the training data

    def summary(self) -> dict[str, Any]:
        """Return a summary of the fitted model in JSON types.

        Returns
        -------
        dict
            The class name ``model``, the counts ``bands`` and ``bands_in_use``, and the subclass's fields.
        """
        check_is_fitted(self)
        bands = {"bands": self.n_features_in_, "bands_in_use": int(self.good_bands_.sum())}
        return {"model": type(self).__name__, **bands}

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a Zarr store that ``milmd_dask.load`` reads. It holds arrays and JSON, and no pickle.

        Parameters
        ----------
        path : path or URL
        overwrite : bool
            Replace an existing model, once the new one is complete.
        """
        from milmd_dask.io.store.stores import write_store

        write_store(self.to_dataset(), path, "model", overwrite=overwrite)

    def to_dataset(self) -> xr.Dataset:
        """Return the model as a Dataset, with arrays as variables and other values as attributes.

        Returns
        -------
        xarray.Dataset
            The content of the store that ``save`` writes, and the input of ``from_dataset``.
        """
        import xarray as xr

        check_is_fitted(self)
        values = {**self._serialize_parameters(), **self._serialize_state()}
        # JSON has no NaN or infinity, so these are stored as scalar arrays.
        arrays = {
            name: (tuple(f"{name}{axis}" for axis in range(np.ndim(value))), value)
            for name, value in values.items()
            if isinstance(value, np.ndarray) or (isinstance(value, float) and not np.isfinite(value))
        }
        json_values = {name: value for name, value in values.items() if name not in arrays}
        return xr.Dataset(arrays, attrs={"estimator": type(self).__name__, "values": json_values})

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Restore a model from the result of ``to_dataset``.

        Parameters
        ----------
        dataset : xarray.Dataset

        Returns
        -------
        A fitted model of this class.
        """
        values = {**dataset.attrs["values"], **{name: array.data[()] for name, array in dataset.items()}}
        parameters = inspect.signature(cls._get_public_class()).parameters
        model = cls(**{name: values[name] for name in parameters if name in values})
        model._deserialize_state(values, dataset.encoding.get("source"))
        return model

    @classmethod
    def _get_public_class(cls) -> type:
        """Return the public estimator that this class is, or derives from."""
        return next(base for base in cls.__mro__ if base.__name__ in MODEL_SCHEMAS)

    def _serialize_parameters(self) -> dict[str, Any]:
        """Return the constructor's parameters in their stored form."""
        return {name: getattr(self, name) for name in inspect.signature(self._get_public_class()).parameters}

    def _serialize_state(self) -> dict[str, Any]:
        """Return the fitted attributes by their stored keys. Subclasses add their components."""
        table = MODEL_SCHEMAS[self._get_public_class().__name__]
        return {key: getattr(self, name) for key, name in table.items() if hasattr(self, name)}

    def _deserialize_state(self, values: Mapping[str, Any], location: str | None) -> None:
        """Set the fitted attributes from ``values``, which come from the store at ``location``, if any."""
        for key, name in MODEL_SCHEMAS[self._get_public_class().__name__].items():
            if key in values:
                setattr(self, name, values[key])
        if hasattr(self, "feature_names_in_"):
            self.feature_names_in_ = self.feature_names_in_.astype(object)

    def _record_bands(self, pixels: Pixels, good_bands: Bools) -> None:
        self.n_features_in_ = pixels.n_bands
        self.good_bands_ = good_bands
        self.wavelengths_ = pixels.wavelengths
        self.__dict__.pop("feature_names_in_", None)
        if pixels.columns is not None:
            self.feature_names_in_ = pixels.columns

    def _prepare_pixels(
        self, X: Any, error_hint: str, *, validate_scale: bool = True, targets: Floats | None = None
    ) -> tuple[Pixels, Ints]:
        """Return ``X`` as validated pixels, and the indices of the model's bands in them.

        ``error_hint`` ends the message about a bad or blank band. The scale check accepts values up to
        those of the spectra ``targets``.
        """
        pixels = as_pixels(X, model=self)
        bands, shift = self._match_bands(pixels)
        if len(bad_bands := bands[~pixels.good_bands[bands]]):
            raise InputError(
                f"The model uses {len(bad_bands)} bands that are bad in this cube, "
                f"from index {bad_bands[0]}. {error_hint}"
            )
        if validate_scale or pixels.data.ndim > 2:
            expected = self._get_value_scale(targets) if validate_scale else None
            pixels = check_scale(pixels, bands, expected, "the model's data", error_hint, defer=True)
        return self._interpolate_bands(pixels, shift) if shift else (pixels, bands)

    def _get_value_scale(self, targets: Floats | None) -> ValueScale:
        maximum = np.nanmax(np.abs(0.0 if targets is None else targets), initial=self.magnitude_)
        return ValueScale(self.magnitude_, float(maximum))

    def _align_bands(self, pixels: Pixels) -> tuple[Pixels, Ints]:
        """Return the pixels, interpolated if their wavelengths are shifted, and the model's band indices."""
        bands, shift = self._match_bands(pixels)
        return self._interpolate_bands(pixels, shift) if shift else (pixels, bands)

    def _match_bands(self, pixels: Pixels) -> tuple[Ints, BandShift | None]:
        """Return the indices of the model's bands in ``pixels``, and the interpolation that they need."""
        wavelengths = getattr(self, "wavelengths_", None)
        if wavelengths is None or pixels.wavelengths is None:
            return self._find_band_indices(pixels), None
        try:
            bands = self._find_band_indices(pixels)
        except InputError:
            shift = BandShift.from_wavelengths(
                wavelengths, self.good_bands_, pixels.wavelengths, pixels.good_bands
            )
            if shift is None:
                raise
            _warn_of_shift(shift.max_shift, "interpolated to the model's wavelengths")
            return shift.bands, shift
        offsets = np.abs(pixels.wavelengths[bands] - wavelengths[self.good_bands_])
        if offsets.any() and np.median(offsets) > _WAVELENGTH_TOLERANCE * compute_median_spacing(wavelengths):
            _warn_of_shift(offsets.max(), "taken for the model's own")
        return bands, None

    def _interpolate_bands(self, pixels: Pixels, shift: BandShift) -> tuple[Pixels, Ints]:
        data = map_pixels(shift, pixels.data, get_decoded_dtype(pixels.data.dtype), self.n_features_in_)
        interpolated = Pixels(
            data,
            self.wavelengths_,
            None,
            pixels.source_array,
            pixels.frame,
            declared_good_bands=self.good_bands_,
        )
        return interpolated, np.flatnonzero(self.good_bands_)

    def _find_band_indices(self, pixels: Pixels) -> Ints:
        """Return the indices of the model's bands in ``pixels``, by wavelength, else name, else position."""
        check_is_fitted(self)
        reference = Pixels(self.good_bands_, self.wavelengths_, getattr(self, "feature_names_in_", None))
        have_wavelengths = reference.wavelengths is not None and pixels.wavelengths is not None
        have_names = reference.columns is not None and pixels.columns is not None
        if pixels.n_bands != reference.n_bands and not (have_wavelengths or have_names):
            raise InputError(  # scikit-learn's estimator checks match this text
                f"X has {pixels.n_bands} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. They must be on the last axis."
            )
        return match_band_indices(reference, pixels, self.good_bands_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        """Return the text and HTML that IPython displays."""
        is_fitted = hasattr(self, "n_features_in_")
        html = format_html_table(repr(self), self.summary()) if is_fitted else estimator_html_repr(self)
        return {"text/plain": repr(self), "text/html": html}


class NamedOutputMixin(TransformerMixin):  # type: ignore[misc]
    """Names the columns of a model's ``transform``, which enables scikit-learn's ``set_output``."""

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Values:
        """Return the column names of ``transform``.

        Parameters
        ----------
        input_features : (band,), optional
            Must have one name per band of the training data, and equal any ``feature_names_in_``.

        Returns
        -------
        (column,)
        """
        check_is_fitted(self)
        if input_features is not None:  # scikit-learn's estimator checks match these messages
            names = np.asarray(input_features, object)
            if not np.array_equal(names, getattr(self, "feature_names_in_", names)):
                raise InputError(f"input_features is not equal to feature_names_in_; got {names[:5]}.")
            if len(names) != self.n_features_in_:
                raise InputError(
                    f"input_features should have length equal to {self.n_features_in_}; got {len(names)}."
                )
        axis, length = self._get_output_axis()
        return np.array([f"{axis}_{index}" for index in range(length)], object)

    def _get_output_axis(self) -> tuple[str, int]:
        """Return the name and length of the last axis of ``transform``."""
        raise NotImplementedError


def _warn_of_shift(max_shift: float, action: str) -> None:
    warnings.warn(
        f"The data's bands lie up to {max_shift:.2g} nm from the model's, and are {action}. Scores rank "
        "pixels much as before, but the model's threshold may not hold: check it on this scene.",
        DataWarning,
        stacklevel=5,
    )
