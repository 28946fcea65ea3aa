"""Example scenes. Each function returns a cube (y, x, band) and its class raster (y, x)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from dask.array.api import normalize_chunks

from milmd_dask.errors import import_optional
from milmd_dask.io.files.lazy import choose_pixel_chunks
from milmd_dask.numerics.sampling import hash_to_uniform
from milmd_dask.parallel.blocks import Window
from milmd_dask.parallel.dask_internals import from_windows
from milmd_dask.parallel.task_names import CONTENT_KEY_PREFIX, compute_digest
from milmd_dask.types import Floats, Ints
from milmd_dask.validation import check_count

_INDIAN_PINES_CLASSES = (
    "alfalfa, corn-notill, corn-mintill, corn, grass-pasture, grass-trees, grass-pasture-mowed, "
    "hay-windrowed, oats, soybean-notill, soybean-mintill, soybean-clean, wheat, woods, "
    "buildings-grass-trees-drives, stone-steel-towers"
)

_FIELD_CLASS_COUNT = 6
_TARGET_CLASS_COUNT = 3
_FIELD_SIDE = 25  # pixels
_TARGET_PIXEL_FRACTION = 0.006
_VARIATION_RANK = 6  # of the spectral variation within a field
_NOISE_STD = 0.004


def indian_pines() -> tuple[xr.DataArray, xr.DataArray]:
    """Load the 1992 AVIRIS scene of farmland: 145 x 145 x 200, with 16 classes and 0 for unlabelled pixels.

    Baumgardner, Biehl and Landgrebe (2015), doi:10.4231/R7RX991C, CC BY 3.0, as distributed in ``tensorly``.
    It needs the ``demo`` extra, and downloads nothing.

    Returns
    -------
    cube : uint16 of shape (y, x, band), in memory, with the coordinate ``wavelength`` in nanometres.
    classes : Integers of shape (y, x). ``attrs["class_names"]`` names the classes 1 to 16.

    Examples
    --------
    >>> cube, classes = indian_pines()
    >>> cube.shape, classes.attrs["class_names"][14]
    ((145, 145, 200), 'woods')
    """
    scene = import_optional("tensorly.datasets", "demo").load_indian_pines()
    classes, wavelengths = scene.ticks
    cube = np.asarray(scene.tensor, np.uint16, order="C")
    names = dict(enumerate(_INDIAN_PINES_CLASSES.split(", "), 1))
    return _to_data_arrays(cube, wavelengths, classes, {"class_names": names})


def simulated_scene(
    height: int = 300, width: int | None = None, bands: int = 100, seed: int = 0
) -> tuple[xr.DataArray, xr.DataArray]:
    """Simulate a lazy scene of any size: fields of classes 1 to 6, with sub-pixel targets of classes 7 to 9.

    Parameters
    ----------
    height : The number of rows.
    width : The number of columns. By default the scene is square.
    bands : The number of bands, evenly spaced from 400 to 2,500 nm.
    seed : The random seed. The same seed and shape give the same scene.

    Returns
    -------
    cube : Lazy float32 reflectance of shape (y, x, band), with the coordinate ``wavelength``.
    classes : Lazy int16 of shape (y, x). A target fills a quarter to a half of its pixel.

    Examples
    --------
    >>> cube, classes = simulated_scene(100, 150, bands=20)
    >>> cube.shape, int(classes.max())
    ((100, 150, 20), 9)
    """
    width = height if width is None else width
    shape = check_count("height", height), check_count("width", width), check_count("bands", bands)
    simulation = _Simulation(shape, seed)
    chunks = normalize_chunks(choose_pixel_chunks(shape, np.dtype(np.float32)), shape)
    name = f"{CONTENT_KEY_PREFIX}read-{compute_digest((simulation, chunks))}"
    cube = from_windows(simulation.generate_reflectance, f"{name}-cube", chunks, np.float32)
    classes = from_windows(simulation.generate_classes, f"{name}-classes", chunks[:2], np.int16)
    return _to_data_arrays(cube, np.linspace(400, 2500, bands), classes, {})


def _to_data_arrays(
    cube: Any, wavelengths: Any, classes: Any, class_attrs: dict[str, Any]
) -> tuple[xr.DataArray, xr.DataArray]:
    coords = {"wavelength": ("band", np.asarray(wavelengths, np.float64), {"units": "nm"})}
    return (
        xr.DataArray(cube, coords, ("y", "x", "band"), "cube"),
        xr.DataArray(classes, dims=("y", "x"), name="classes", attrs=class_attrs),
    )


@dataclass(frozen=True)
class _Simulation:
    """A generator of windows of the scene that ``simulated_scene`` returns."""

    shape: tuple[int, int, int]
    seed: int

    def generate_classes(self, window: Window) -> Ints:
        """Return the class of each pixel: that of its target if it has one, else that of its field."""
        rows, columns = np.ogrid[window[:2]]
        uniform = hash_to_uniform(rows * self.shape[1] + columns, self.seed + 1) / _TARGET_PIXEL_FRACTION
        targets = 1 + _FIELD_CLASS_COUNT + np.minimum(uniform, 1) * _TARGET_CLASS_COUNT
        return np.where(uniform < 1, targets, self._generate_fields(window)).astype(np.int16)

    def generate_reflectance(self, window: Window) -> Floats:
        """Return float32 reflectance of shape (row, column, band)."""
        materials, variations = self._generate_spectra()
        fields = self._generate_fields(window)
        classes = self.generate_classes(window)
        rng = np.random.default_rng([self.seed, window[0].start, window[1].start])
        pixels = rng.standard_normal((*fields.shape, self.shape[2]), np.float32) * np.float32(_NOISE_STD)
        pixels += rng.standard_normal((*fields.shape, _VARIATION_RANK), np.float32) @ variations
        pixels += materials[fields - 1]
        is_target = classes != fields
        fractions = rng.uniform(0.25, 0.5, (is_target.sum(), 1))
        pixels[is_target] += fractions * (
            materials[classes[is_target] - 1] - materials[fields[is_target] - 1]
        )
        return pixels

    def _generate_fields(self, window: Window) -> Ints:
        rows, columns = np.ogrid[window[:2]]
        cells = rows // _FIELD_SIDE * self.shape[1] + (columns + rows // _FIELD_SIDE * 7) // _FIELD_SIDE
        return (1 + hash_to_uniform(cells, self.seed) * _FIELD_CLASS_COUNT).astype(np.int16)

    def _generate_spectra(self) -> tuple[Any, Any]:
        """Return the class spectra, which differ in a few absorption features, and the variation basis."""
        rng = np.random.default_rng(self.seed)
        axis = np.linspace(0, 1, self.shape[2])

        def sum_gaussians(count: int, width: float) -> Floats:
            centres = rng.random((count, 4, 1))
            heights = rng.normal(size=(count, 4, 1))
            return np.asarray((heights * np.exp(-(((axis - centres) / width) ** 2))).sum(axis=1))

        count = _FIELD_CLASS_COUNT + _TARGET_CLASS_COUNT
        depths = np.where(np.arange(count) < _FIELD_CLASS_COUNT, 0.006, 0.03)[:, None]
        continuum = 0.2 + 0.15 * np.sin(3 * axis) + 0.02 * sum_gaussians(count, 0.25)
        materials = continuum + depths * sum_gaussians(count, 0.03)
        return materials.astype(np.float32), (0.008 * sum_gaussians(_VARIATION_RANK, 0.3)).astype(np.float32)
