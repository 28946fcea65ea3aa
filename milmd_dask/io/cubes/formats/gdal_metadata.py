"""Read a raster's band metadata, no-data, mask and class names through GDAL."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import dask.array as da
import numpy as np

from milmd_dask.io.cubes.axes import FileVariable
from milmd_dask.io.cubes.lazy_cube import open_layer
from milmd_dask.io.cubes.raw_cube import BandMetadata, RawCube, parse_band_metadata
from milmd_dask.io.files.paths import is_remote, read_xml
from milmd_dask.io.geo.gdal import RasterPage, get_raster_grid, open_gdal, to_gdal_window
from milmd_dask.io.geo.grid import Grid
from milmd_dask.numerics.spectral.wavelengths import extract_wavelengths
from milmd_dask.parallel.blocks import Window
from milmd_dask.types import Values

_ALPHA_SAMPLE_RADIUS = 128  # pixels around the image's centre


@dataclass(frozen=True)
class _MaskSource:
    location: str
    driver: str
    shape: tuple[int, ...]
    dtype = np.dtype(bool)

    def __getitem__(self, window: Window) -> Values:
        with open_gdal(self.location, driver=self.driver) as raster:
            return np.asarray(raster.read_masks(1, window=to_gdal_window(window)) > 0)


@dataclass(frozen=True)
class RasterInfo:
    """The layout of one raster, and the metadata of its bands other than alpha."""

    page: RasterPage
    files: list[str]  # all that GDAL associates with the raster
    grid: Grid
    dtype: np.dtype[Any]
    tile_shape: tuple[int, int]
    indexes: list[int]  # of the bands, 1-based
    alpha: int | None  # the 1-based index of the alpha band
    bands: BandMetadata
    fills: tuple[float, ...]  # the no-data value, if it is the same in all bands
    has_mask: bool  # one for all bands
    is_per_band: bool  # the bands differ in dtype, no-data or mask
    class_names: dict[int, str]

    def build_cube(self, stored: da.Array) -> RawCube:
        """Return the raster's pixels ``stored`` with this metadata and their mask."""
        location, driver, _ = self.page
        mask = FileVariable("mask", _MaskSource(location, driver, self.grid.shape))
        keep = open_layer(location, mask, stored) if self.has_mask else None
        return RawCube(stored, self.grid.to_coords(), self.bands, self.fills, keep, self.class_names)


def describe_raster(page: RasterPage, raster: Any) -> RasterInfo:
    """Read the metadata of the open rasterio dataset ``raster``."""
    location = page.location
    prefix = raster.files[0].removesuffix(location) if is_remote(location) else ""  # rasterio's
    files = [name.removeprefix(prefix) for name in raster.files]
    alpha = None if page.driver == "ENVI" else _find_alpha_band(raster)
    indexes = [index for index in raster.indexes if index != alpha]
    flags = _select_bands(raster.mask_flag_enums, indexes)
    fills = _select_bands(raster.nodatavals, indexes)
    has_one_fill = len(set(map(repr, fills))) == 1
    has_band_masks = not all(flags)
    is_per_dataset = {flag.name for flag in flags[0]} - {"nodata"} == {"per_dataset"}
    has_mask = is_per_dataset or (has_band_masks and len(indexes) == 1)
    xml_files = [name for name in files if name.endswith(".aux.xml")] + [location] * (raster.driver == "VRT")
    return RasterInfo(
        page,
        files,
        get_raster_grid(raster),
        np.result_type(*set(raster.dtypes)),
        raster.block_shapes[0],
        indexes,
        alpha,
        parse_band_metadata(location, len(indexes), **_read_band_fields(raster, indexes)),
        (fills[0],) if has_one_fill and fills[0] is not None else (),
        has_mask,
        not has_one_fill or (has_band_masks and not has_mask) or len(set(raster.dtypes)) > 1,
        _read_category_names(xml_files),
    )


def _find_alpha_band(raster: Any) -> int | None:
    """Return the 1-based index of the alpha band, or None."""
    roles = [role.name for role in raster.colorinterp]
    if "alpha" not in roles or raster.count == 1:
        return None
    if roles == ["red", "green", "blue", "alpha"] and (raster.driver, raster.dtypes[0]) == ("GTiff", "uint8"):
        # GDAL labels the last of any four uint8 bands as alpha, even if it is near infrared.
        radius = _ALPHA_SAMPLE_RADIUS
        centre = tuple(slice(max(0, n // 2 - radius), min(n, n // 2 + radius)) for n in raster.shape)
        sample = raster.read(4, window=to_gdal_window(centre))
        if 2 * np.count_nonzero(sample == 255) < np.count_nonzero(sample):
            return None
    return roles.index("alpha") + 1


def _select_bands(values: Sequence[Any], indexes: Sequence[int]) -> list[Any]:
    return [values[index - 1] for index in indexes]


def _read_band_fields(raster: Any, indexes: Sequence[int]) -> dict[str, Any]:
    @cache  # lazily, since the first band shows that most keys are absent
    def read_tags(band: int) -> dict[str, str]:
        domains = (None, "IMAGERY", "ENVI") if band else (None, "ENVI")
        items = (item for domain in domains for item in raster.tags(band, ns=domain).items())
        return {key.lower().replace(" ", "_"): value for key, value in items}

    image_tags = read_tags(0)

    def get_values(key: str) -> list[str] | None:
        if all(key in read_tags(band) for band in indexes):
            return [read_tags(band)[key] for band in indexes]
        values = re.findall(r"[^{}\[\],\s]+", image_tags.get(key, ""))
        return values if len(values) == len(indexes) else None  # a band subset keeps the original list

    fields = {
        "good": get_values("bbl"),
        "scale": _select_bands(raster.scales, indexes),
        "offset": _select_bands(raster.offsets, indexes),
    }
    if wavelength := get_values("wavelength") or get_values("wavelengths"):
        tags = image_tags | read_tags(indexes[0])
        units = tags.get("wavelength_units") or tags.get("wavelength_unit")
        return fields | {"wavelength": wavelength, "fwhm": get_values("fwhm"), "units": units}
    if wavenumbers := get_values("wavenumber"):
        return fields | {"wavelength": wavenumbers, "units": "cm-1"}
    if wavelength := get_values("central_wavelength_um"):
        return fields | {"wavelength": wavelength, "fwhm": get_values("fwhm_um"), "units": "um"}
    descriptions = _select_bands(raster.descriptions, indexes)
    envi_names = [image_tags.get(f"band_{index}") for index in indexes]
    uses_envi_names = (
        extract_wavelengths(envi_names) is not None and extract_wavelengths(descriptions) is None
    )
    return fields | {"names": envi_names if uses_envi_names else descriptions}


def _read_category_names(xml_files: list[str]) -> dict[int, str]:
    """Read GDAL's category names, which rasterio does not expose."""
    lists = (read_xml(name).findall("*[@band='1']/CategoryNames/Category") for name in xml_files)
    return {value: name.text for names in lists for value, name in enumerate(names) if name.text}
