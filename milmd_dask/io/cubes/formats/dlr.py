"""DLR's EnMAP and DESIS products: ``*-SPECTRAL_IMAGE`` in any format, described by ``*-METADATA.XML``."""

import posixpath
import re
from dataclasses import replace
from typing import Any

from milmd_dask.display import format_names
from milmd_dask.errors import InputError
from milmd_dask.io.cubes.raw_cube import BandMetadata, RawCube, merge_band_metadata, parse_band_metadata
from milmd_dask.io.files.paths import get_filesystem, list_dlr_image_files, list_dlr_metadata_paths, read_xml
from milmd_dask.io.geo.grid import Grid

_IMAGE_NAME = re.compile(r"SPECTRAL_IMAGE(_VNIR|_SWIR)?(_COG)?\.(tiff?|geotiff|bsq|bil|bip|jp2)$", re.I)
_BAND_TAGS = {  # the XML tags of EnMAP and DESIS, in lower case
    "wavelength": ("wavelengthcenterofband",),
    "fwhm": ("fwhmofband", "wavelengthwidthofband"),
    "scale": ("gainofband",),
    "offset": ("offsetofband",),
}


def find_dlr_metadata(image: str) -> str | None:
    """Return the path of the metadata file if ``image`` belongs to a DLR product."""
    if not _IMAGE_NAME.search(image):
        return None
    return next(filter(get_filesystem(image).isfile, list_dlr_metadata_paths(image)), None)


def find_dlr_image(location: str) -> str | None:
    """Return the path of the image if ``location`` is a DLR product's directory or metadata file."""
    filesystem = get_filesystem(location)
    is_directory = filesystem.isdir(location)
    entries = filesystem.ls(location, detail=False) if is_directory else list_dlr_image_files(location)
    images = sorted(filter(_IMAGE_NAME.search, entries))
    if len(images) > 1:
        names = format_names([posixpath.basename(image) for image in images])
        raise InputError(
            f"{location} matches several images: {names}. "
            "Pass one of them. EnMAP's two detectors are co-registered only from level 1C on."
        )
    return next(iter(images), None)


def apply_dlr_metadata(cube: RawCube, image: str) -> RawCube:
    """Return ``cube`` with the wavelengths, gains and fill value of its metadata file, if it has one."""
    if (metadata_path := find_dlr_metadata(image)) is None:
        return cube
    background = read_xml(metadata_path).findtext(".//backgroundValue")
    if "spatial_ref" not in cube.coords:  # level 1B
        grid = Grid(cube.stored.shape[:2], unsupported_georeference="its sensor's geometry")
        cube = replace(cube, coords=grid.to_coords())
    fills = tuple(dict.fromkeys([*cube.fills, *([float(background)] if background else [])]))
    bands = merge_band_metadata(cube.bands, read_dlr_bands(metadata_path, image, cube.stored.shape[2]))
    return replace(cube, bands=bands, fills=fills)


def read_dlr_bands(metadata_path: str, image: str, band_count: int) -> BandMetadata:
    """Read the band metadata of one image. Level 1B lists both detectors together, VNIR first."""
    elements = read_xml(metadata_path).findall("specific/bandCharacterisation/*")
    bands = [{child.tag.lower(): child.text for child in element} for element in elements]
    bands = [band for band in bands if _BAND_TAGS["wavelength"][0] in band]
    detector = match[1] if (match := _IMAGE_NAME.search(image)) else None
    if detector:
        bands = bands[:band_count] if detector.upper() == "_VNIR" else bands[-band_count:]
    if len(bands) != band_count:
        raise InputError(
            f"{metadata_path} lists {len(bands)} bands, but {image} has {band_count}. Rename one of them."
        )
    fields: dict[str, Any] = {
        name: [band[tag] for band in bands]
        for name, tags in _BAND_TAGS.items()
        for tag in tags
        if tag in bands[0]
    }
    return parse_band_metadata(metadata_path, band_count, units="nm", **fields)
