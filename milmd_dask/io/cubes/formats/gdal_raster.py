"""Rasters whose pixels GDAL reads: GeoTIFF, JPEG 2000, VRT, PNG and others, alone or stacked as bands."""

import math
import posixpath
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from xml.etree import ElementTree

import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError, StoreError
from milmd_dask.io.cubes.formats.dlr import find_dlr_metadata, read_dlr_bands
from milmd_dask.io.cubes.formats.envi import (
    apply_envi_header,
    apply_sidecar_header,
    find_raster_header,
    parse_envi_grid,
    read_envi_header,
)
from milmd_dask.io.cubes.formats.gdal_metadata import RasterInfo, describe_raster
from milmd_dask.io.cubes.lazy_cube import create_lazy_cube
from milmd_dask.io.cubes.raw_cube import (
    RawCube,
    ReadOptions,
    concatenate_band_metadata,
    merge_band_metadata,
    parse_band_metadata,
)
from milmd_dask.io.files import file_types
from milmd_dask.io.files.paths import compute_source_fingerprint, get_filesystem, resolve_vrt_source
from milmd_dask.io.geo.gdal import RasterPage, map_pages, open_gdal, to_gdal_window
from milmd_dask.io.geo.projection import is_same_crs
from milmd_dask.io.geo.tiff_tiles import UncompressedTiff, verify_deflate_tiles
from milmd_dask.io.store.manifest import TIFF_TAG
from milmd_dask.parallel.blocks import Window
from milmd_dask.parallel.subgraphs import compute_in_thread
from milmd_dask.types import Values

DRIVERS_BY_FILE_TYPE = {
    file_types.TIFF: "GTiff",
    file_types.JPEG_2000: "JP2OpenJPEG",
    file_types.VRT: "VRT",
    file_types.PNG: "PNG",
    file_types.JPEG: "JPEG",
    file_types.ERDAS_IMAGINE: "HFA",
}
# Drivers are listed, because others would fetch the URLs that a file names.
_HEADER_DRIVERS = ("EHdr", "GenBin")  # for a .hdr file that is not ENVI's
_OTHER_DRIVERS = (
    *("BMP", "GIF", "WEBP", "PNM", "NITF", "PCIDSK", "ERS", "LAN"),
    *("ISIS3", "PDS4", "PDS", "VICAR", "AAIGrid", "RST", "SAGA", "RRASTER"),
)
_PICTURE_DRIVERS = ("PNG", "BMP", "WEBP")  # lossless formats in which paint programs save labels
_MAX_LABEL_COLOURS = 256


@dataclass(frozen=True)
class _RasterSource:
    """The bands of one or more pages, read as (y, x, band)."""

    location: str  # of the first page
    pages: tuple[RasterPage, ...]
    indexes: dict[RasterPage, list[int]]  # of each page's bands, 1-based
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    masked: bool  # the bands differ in dtype or no-data, so each is read separately with no-data as NaN
    is_map: bool = False  # written by milmd, so its tiles are verified

    def __getitem__(self, window: Window) -> Values:
        blocks = map_pages(partial(self._read_page, window), self.pages, window, needs_sidecars=self.masked)
        block = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return block.transpose(1, 2, 0)[..., window[2]]

    def _read_page(self, window: Window, page: RasterPage, raster: Any) -> Values:
        if self.is_map:
            verify_deflate_tiles(raster, page.location, window)
        read = partial(raster.read, window=to_gdal_window(window), masked=self.masked)
        if not self.masked:
            return np.asarray(read(self.indexes[page]), self.dtype)
        return np.stack([read(index).astype(self.dtype).filled(np.nan) for index in self.indexes[page]])


def find_gdal_driver(location: str, file_type: str, has_header: bool) -> str | None:
    """Return the name of the GDAL driver that opens a file whose type has no fixed driver, or None."""
    is_unidentified = file_type in (file_types.BINARY, file_types.TEXT, file_types.XML)
    for driver in _HEADER_DRIVERS * has_header + _OTHER_DRIVERS * is_unidentified:
        with suppress(OSError, ImportError), open_gdal(location, driver=driver):
            return driver
    return None


def convert_colours_to_classes(cube: RawCube, location: str, driver: str) -> RawCube:
    """Return RGB labels as one band: the grey level if all pixels are grey, else 0xRRGGBB named "#rrggbb"."""
    if driver == "JPEG":
        raise InputError(f"{location} is a JPEG image, whose compression alters labels. Save them as PNG.")
    if driver not in _PICTURE_DRIVERS or cube.stored.shape[2] != 3 or cube.stored.dtype != np.uint8:
        return cube
    rgb, keep = compute_in_thread([cube.stored, cube.keep])
    cube = replace(cube, keep=keep, bands=parse_band_metadata(location, 1))
    if (rgb == rgb[..., :1]).all():
        return replace(cube, stored=rgb[..., :1])
    codes = rgb @ np.array([[0x10000], [0x100], [1]], np.int32)
    if len(colours := np.unique(codes)) > _MAX_LABEL_COLOURS:
        raise InputError(
            f"{location} has {len(colours):,} colours, but labels have one for each class. "
            "Draw them without antialiasing, on an empty layer."
        )
    names = {int(colour): f"#{colour:06x}" for colour in colours if colour}
    return replace(cube, stored=codes, class_names=names)


def read_gdal_raster(options: ReadOptions, driver: str) -> RawCube:
    """Open all bands of a raster. An alpha band becomes the mask."""
    location = options.location
    with open_gdal(location, driver=driver) as raster:
        if driver == "GTiff" and raster.subdatasets:
            return apply_sidecar_header(_read_tiff_pages(options, len(raster.subdatasets)), location)
        options.reject_variable_and_axes()
        info = _describe_file(location, raster)
        source = (not info.is_per_band and UncompressedTiff.from_raster(raster, location)) or _RasterSource(
            location,
            (info.page,),
            {info.page: list(raster.indexes)},
            (*raster.shape, raster.count),
            np.result_type(info.dtype, *[np.float32] * info.is_per_band),
            info.is_per_band,
            is_map=driver == "GTiff" and TIFF_TAG in raster.tags(),
        )
    token = compute_source_fingerprint(*(name for name in info.files if not name.startswith("/vsi")))
    stored = create_lazy_cube(location, source, info.tile_shape, token)
    cube = info.build_cube(stored)
    if not info.alpha:
        return cube
    opaque = stored[..., info.alpha - 1] > 0
    chunks = (*stored.chunks[:2], (len(info.indexes),))
    meta = np.empty((0, 0, 0), stored.dtype)
    stored = stored.map_blocks(np.delete, info.alpha - 1, 2, chunks=chunks, meta=meta)
    return replace(cube, stored=stored, keep=opaque if cube.keep is None else cube.keep & opaque)


def _describe_file(location: str, raster: Any) -> RasterInfo:
    """Return the metadata of an open file, with that of its ENVI header or, for a VRT, of its sources."""
    info = describe_raster(RasterPage(location, raster.driver), raster)
    if raster.driver == "VRT":
        return _add_vrt_sources(info, raster)
    if (header := find_raster_header(location, (*raster.shape, len(info.indexes)), info.dtype)) is None:
        return info
    fields = read_envi_header(header)
    if info.grid.transform is None and (header_grid := parse_envi_grid(fields, raster.shape)).transform:
        info = replace(info, grid=header_grid)
    return apply_envi_header(replace(info, files=[*info.files, header]), header, fields)


def _add_vrt_sources(vrt: RasterInfo, raster: Any) -> RasterInfo:
    """Add each band's wavelength, width and bad-band flag from its first source, as gdalbuildvrt does not."""
    location = vrt.page.location
    band_count = len(vrt.indexes)
    band_sources = [_list_band_sources(raster, location, index) for index in vrt.indexes]
    names = dict.fromkeys(name for sources in band_sources for name, _ in sources)
    infos = {name: _describe_vrt_source(name, location) for name in names}
    first_sources = [(infos[name].bands, band - 1) for sources in band_sources for name, band in sources[:1]]
    fields: dict[str, Any] = {}
    for parameter, attribute in (("wavelength", "wavelength"), ("fwhm", "fwhm"), ("good", "good_band")):
        declared = [(getattr(bands, attribute), band) for bands, band in first_sources]
        if len(declared) == band_count and all(v is not None and band < len(v) for v, band in declared):
            fields[parameter] = [values[band] for values, band in declared]
    return replace(
        vrt,
        files=[file for info in (vrt, *infos.values()) for file in info.files],
        tile_shape=next(iter(infos.values()), vrt).tile_shape,
        bands=merge_band_metadata(parse_band_metadata(location, band_count, units="nm", **fields), vrt.bands),
    )


def _list_band_sources(raster: Any, location: str, index: int) -> list[tuple[str, int]]:
    """Return the (path, 1-based band) of each regular file that a VRT band reads."""
    sources = []
    for text in raster.tags(index, ns="vrt_sources").values():
        element = ElementTree.fromstring(text)
        file = element.find("SourceFilename")
        band = element.findtext("SourceBand", "1")
        name = (file is not None and file.text) or ""
        if file is None or not band.isdigit() or name.startswith("/vsi") or ":" in name[2:]:
            continue  # a mask, or a name that only GDAL can open
        sources.append((resolve_vrt_source(location, file), int(band)))
    return sources


def _describe_vrt_source(location: str, vrt: str) -> RasterInfo:
    if not get_filesystem(location).exists(location):
        raise StoreError(f"{vrt} refers to {location}, which does not exist. Move the files together.")
    with open_gdal(location) as raster:
        info = _describe_file(location, raster)
    if (dlr_path := find_dlr_metadata(location)) is None:
        return info
    dlr_bands = read_dlr_bands(dlr_path, location, len(info.indexes))
    return replace(info, bands=merge_band_metadata(info.bands, dlr_bands))


def _read_tiff_pages(options: ReadOptions, page_count: int) -> RawCube:
    """Open the largest pages of a TIFF as bands, or the page whose number is ``options.variable``."""
    location = options.location
    replace(options, variable=None).reject_variable_and_axes()
    pages = [RasterPage(location, "GTiff", number) for number in range(1, page_count + 1)]
    pages = [page for page in pages if options.variable in (None, str(page.number))]
    if not pages:
        raise InputError(
            f"{location} has {page_count} pages. Set --variable (variable=) to a page number from 1, "
            f"or omit it; got {options.variable!r}."
        )
    infos = map_pages(_describe_page, pages)
    shape = max((info.grid.shape for info in infos), key=math.prod)
    if skipped := [str(info.page.number) for info in infos if info.grid.shape != shape]:
        warnings.warn(
            f"Skipped the pages of {location} whose shape is not {shape}: {format_names(skipped)}. "
            "To open one, set --variable (variable=) to its number.",
            DataWarning,
            stacklevel=2,
        )
    return _stack_pages([info for info in infos if info.grid.shape == shape], None)


def read_band_files(pages: Sequence[RasterPage]) -> RawCube:
    """Open rasters on one grid as one cube. A file's stem names its band, and may hold a wavelength."""
    infos = map_pages(_describe_page, pages)
    first = infos[0].grid
    for info in infos:
        if len(info.indexes) > 1:  # several cubes are scenes, which must not be stacked
            raise InputError(f"{info.page.location} has {len(info.indexes)} bands, not one. Open it alone.")
        grid = info.grid
        is_aligned = grid.shape == first.shape and grid.affine.almost_equals(first.affine, 1e-9)
        if not is_aligned or (grid.crs and first.crs and not is_same_crs(grid.crs, first.crs)):
            raise InputError(
                f"{info.page.location} of shape {grid.shape} is not on the grid of {pages[0].location} of "
                f"shape {first.shape}. Omit it, or resample the bands with gdalbuildvrt -separate."
            )
    return _stack_pages(infos, [posixpath.splitext(posixpath.basename(page.location))[0] for page in pages])


def _describe_page(page: RasterPage, raster: Any) -> RasterInfo:
    if raster.subdatasets and not page.number:
        raise InputError(f"{page.location} holds several images, so it is not one band. Open it alone.")
    return describe_raster(page, raster)


def _stack_pages(infos: Sequence[RasterInfo], names: Sequence[str] | None) -> RawCube:
    first = infos[0]
    location = first.page.location
    masked = any(
        info.alpha or info.has_mask or info.is_per_band or repr(info.fills) != repr(first.fills)
        for info in infos
    )
    dtype = np.result_type(*{info.dtype for info in infos}, *[np.float32] * masked)
    pages = tuple(info.page for info in infos)
    indexes = {info.page: info.indexes for info in infos}
    shape = (*first.grid.shape, sum(len(info.indexes) for info in infos))
    source = _RasterSource(location, pages, indexes, shape, dtype, masked)
    token = compute_source_fingerprint(*(page.location for page in pages))
    stored = create_lazy_cube(location, source, first.tile_shape, token, pages)
    bands = concatenate_band_metadata(location, [info.bands for info in infos], names)
    fills = () if masked else first.fills
    return RawCube(stored, first.grid.to_coords(), bands, fills, class_names=first.class_names)
