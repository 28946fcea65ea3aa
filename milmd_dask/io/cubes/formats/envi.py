"""ENVI images: a flat binary file with a text header."""

import posixpath
import re
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from milmd_dask.errors import InputError, import_optional
from milmd_dask.io.cubes.axes import FileVariable, parse_axes
from milmd_dask.io.cubes.cf import parse_numbers
from milmd_dask.io.cubes.formats.gdal_metadata import RasterInfo, describe_raster
from milmd_dask.io.cubes.lazy_cube import open_variable
from milmd_dask.io.cubes.raw_cube import (
    BandMetadata,
    RawCube,
    ReadOptions,
    merge_band_metadata,
    parse_band_metadata,
)
from milmd_dask.io.files.file_types import ENVI_HEADER, detect_file_type
from milmd_dask.io.files.paths import (
    ENVI_BINARY_SUFFIXES,
    TIFF_SUFFIXES,
    compute_source_fingerprint,
    find_first_file,
    get_filesystem,
    get_suffix,
    is_tiff_header,
)
from milmd_dask.io.files.windows import FlatArray
from milmd_dask.io.geo.gdal import RasterPage, get_raster_grid, map_pages, open_gdal
from milmd_dask.io.geo.grid import Grid
from milmd_dask.numerics.spectral.wavelengths import is_spectral_unit

_INTERLEAVE_AXES = {"bsq": ("band", "y", "x"), "bil": ("y", "band", "x"), "bip": ("y", "x", "band")}
_SIZE_FIELDS = {"y": "lines", "x": "samples", "band": "bands"}
_UNSUPPORTED_FIELDS = {"geo points": "ground control points", "rpc info": "rational polynomial coefficients"}
_DTYPES = {"1": "u1", "2": "i2", "3": "i4", "4": "f4", "5": "f8", "6": "c8", "9": "c16"}
_DTYPES |= {"12": "u2", "13": "u4", "14": "i8", "15": "u8"}
_FIELD_PATTERN = re.compile(r"^([^=\n]*)=[^\S\n]*(?:\{(.*?)\}$|([^\n]*))", re.MULTILINE | re.DOTALL)
_MAX_TRAILING_FRACTION = 0.25  # of the declared size: a binary may end with padding or a trailer


def find_envi_header(location: str) -> str | None:
    """Return ``location`` if it is a header, else the header of the binary file at ``location``."""
    if location.lower().endswith(".hdr"):
        return location
    stem, suffix = posixpath.splitext(location)
    # A table or a preview may have the image's stem, but the header is not theirs.
    may_be_binary = suffix.lower() in ENVI_BINARY_SUFFIXES or not find_first_file(
        [stem], ENVI_BINARY_SUFFIXES
    )
    return find_first_file([location, stem] if may_be_binary else [location], (".hdr",))


def find_raster_header(location: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str | None:
    """Return the sidecar header of a non-ENVI image (y, x, band), unless it describes another file."""
    header = find_first_file([location, posixpath.splitext(location)[0]], (".hdr",))
    if header is None or detect_file_type(header) != ENVI_HEADER:
        return None
    is_for_tiff = is_tiff_header(header) and get_suffix(location) in TIFF_SUFFIXES
    if not is_for_tiff and header != find_envi_header(location):
        return None
    fields = read_envi_header(header)
    declared = tuple(int(fields.get(key, n)) for key, n in zip(_SIZE_FIELDS.values(), shape, strict=True))
    if is_for_tiff and declared != shape:
        raise InputError(f"{header} declares the shape {declared}, but {location} has {shape}. Correct it.")
    is_match = is_for_tiff or (declared == shape and _get_dtype_code(fields) in (None, dtype.str[1:]))
    return header if is_match else None


def read_envi_header(location: str) -> dict[str, Any]:
    """Return the non-empty fields of a header by lower-case name, as strings or lists of strings."""
    # GDAL would drop long lists of wavelengths.
    text = get_filesystem(location).cat_file(location).decode("utf-8-sig", errors="replace")
    lines = [line.strip() for line in re.split(r"[\r\n]+", text) if not line.startswith(";")]
    fields = {}
    for match in _FIELD_PATTERN.finditer("\n".join(lines)):
        key, items, value = match.groups()
        if value and value.startswith("{"):
            raise InputError(f"{location} is not an ENVI header: it does not close every brace.")
        fields[key.strip().lower()] = value if items is None else [item.strip() for item in items.split(",")]
    if not text.lstrip().startswith("ENVI"):
        raise InputError(f"{location} is not an ENVI header: it must start with ENVI.")
    return {key: value for key, value in fields.items() if any(value)}


def has_library_type(fields: dict[str, Any]) -> bool:
    """Return whether the header's ``file type`` is a spectral library."""
    return "library" in str(fields.get("file type")).lower()


def read_envi_cube(header: str, options: ReadOptions) -> RawCube:
    """Open the binary file at ``options.location``, using ``header`` and any GDAL sidecars."""
    options.reject_variable_and_axes()
    binary = options.location
    fields = read_envi_header(header)
    if has_library_type(fields):
        raise InputError(f"{binary} is a spectral library, not an image. Use it as target spectra.")
    image = open_envi_binary(header, binary, fields)
    gdal = None
    if find_first_file([binary], (".aux.xml", ".msk")):  # GDAL's mask, and what a header cannot hold
        (gdal,) = map_pages(describe_raster, [RasterPage(binary, "ENVI")])
    token = compute_source_fingerprint(header, binary, *(gdal.files if gdal else ()))
    stored = open_variable(binary, image, parse_axes(image.dims, image.shape), token)
    bands = parse_band_metadata(header, stored.shape[2])
    cube = gdal.build_cube(stored) if gdal else RawCube(stored, {}, bands)
    coords = parse_envi_grid(fields, stored.shape[:2]).to_coords()
    return apply_envi_header(replace(cube, coords=coords), header, fields)


def apply_envi_header[Cube: (RawCube, RasterInfo)](cube: Cube, header: str, fields: dict[str, Any]) -> Cube:
    """Return ``cube`` with the band metadata, fill value and class names in the header's ``fields``."""
    return replace(
        cube,
        bands=merge_band_metadata(cube.bands, parse_envi_bands(header, fields, len(cube.bands.scale))),
        fills=tuple(dict.fromkeys(parse_envi_fills(fields) + cube.fills)),
        class_names=dict(enumerate(fields.get("class names", ()))) or cube.class_names,
    )


def apply_sidecar_header(cube: RawCube, location: str) -> RawCube:
    """Return ``cube`` with the metadata of the ENVI header beside its file, if it has no wavelengths."""
    if cube.bands.wavelength is not None:
        return cube
    header = find_raster_header(location, cube.stored.shape, cube.stored.dtype)
    return apply_envi_header(cube, header, read_envi_header(header)) if header else cube


def parse_envi_grid(fields: dict[str, Any], shape: tuple[int, int]) -> Grid:
    """Return the grid that the header's ``fields`` declare."""
    if "map info" not in fields:
        reason = next((text for key, text in _UNSUPPORTED_FIELDS.items() if key in fields), None)
        return Grid(shape, unsupported_georeference=reason)
    grid = parse_map_info(
        shape,
        _get_text(fields, "map info"),
        projection_info=_get_text(fields, "projection info"),
        coordinate_system_string=_get_text(fields, "coordinate system string"),
    )
    return grid if grid.transform or grid.crs else Grid(shape, unsupported_georeference="malformed map info")


def parse_map_info(shape: tuple[int, int], map_info: str | None, **fields: str | None) -> Grid:
    """Parse ENVI's ``map info`` with GDAL, which handles its datums, tie points and rotation."""
    if map_info is None:
        return Grid(shape)
    declared = {"map_info": map_info} | {key: value for key, value in fields.items() if value}
    lines = ["ENVI", "samples = 2", "lines = 2", "bands = 1", "data type = 1"]
    lines += [f"{key.replace('_', ' ')} = {{{value}}}" for key, value in declared.items()]
    open_in_memory = partial(import_optional("rasterio", "envi").MemoryFile, dirname=uuid.uuid4().hex)
    with (
        open_in_memory("\n".join([*lines, ""]).encode(), filename="stub.hdr"),
        open_in_memory(bytes(4), filename="stub") as binary,
        open_gdal(binary.name, driver="ENVI") as stub,
    ):
        return replace(get_raster_grid(stub), shape=shape)


def parse_envi_bands(header: str, fields: dict[str, Any], band_count: int) -> BandMetadata:
    """Return the header's band metadata, with ``reflectance scale factor`` applied to gains and offsets."""
    # The first plot title labels the spectral axis, as in "Wavenumber (cm-1)".
    titles = [_get_text(fields, "wavelength units"), *(_get_list(fields, "z plot titles") or ())[:1]]
    bands = parse_band_metadata(
        header,
        band_count,
        wavelength=_get_list(fields, "wavelength"),
        units=next(filter(is_spectral_unit, titles), titles[0]),
        fwhm=_get_list(fields, "fwhm"),
        names=_get_list(fields, "band names"),
        good=_get_list(fields, "bbl"),
        scale=_get_list(fields, "data gain values"),
        offset=_get_list(fields, "data offset values"),
    )
    divisor = float(_get_text(fields, "reflectance scale factor") or 1) or 1.0
    return replace(bands, scale=bands.scale / divisor, offset=bands.offset / divisor)


def parse_envi_fills(fields: dict[str, Any]) -> tuple[float, ...]:
    """Return the header's ``data ignore value`` as a tuple of zero or one values."""
    return tuple(parse_numbers(_get_list(fields, "data ignore value")).tolist())[:1]


def open_envi_binary(header: str, binary: str, fields: dict[str, Any]) -> FileVariable:
    """Validate the header's layout against ``binary``, and return its unread array with named axes."""
    if missing := [key for key in (*_SIZE_FIELDS.values(), "data type") if key not in fields]:
        raise InputError(f"{header} does not declare {' or '.join(missing)}. Correct the header.")
    if fields.get("file compression", "0") != "0":
        raise InputError(f"{binary} is compressed. Unpack it, and remove file compression from its header.")
    if "interleave" not in fields and int(fields["bands"]) > 1:
        raise InputError(
            f"{header} does not declare its interleave, so the band order is unknown. "
            "Add a line such as: interleave = bsq (or bil, or bip)."
        )
    axes = _INTERLEAVE_AXES.get(fields.get("interleave", "bsq").lower())
    dtype_code = _get_dtype_code(fields)
    if axes is None or dtype_code is None:
        key = "interleave" if axes is None else "data type"
        raise InputError(f"{header} declares an unknown {key}, {fields[key]}. Correct the header.")
    dtype = np.dtype(dtype_code).newbyteorder(">" if int(fields.get("byte order", 0)) else "<")
    shape = tuple(int(fields[_SIZE_FIELDS[axis]]) for axis in axes)
    padding = tuple(_parse_frame_offsets(header, fields, frame) for frame in ("major", "minor"))
    image = FlatArray(binary, shape, dtype, int(fields.get("header offset", 0)), padding)
    _check_trailing_bytes(header, image)
    return FileVariable("image", image, axes)


def _get_dtype_code(fields: dict[str, Any]) -> str | None:
    return _DTYPES.get(str(fields.get("data type")))


def _get_list(fields: dict[str, Any], key: str) -> list[str] | None:
    if (value := fields.get(key)) is None:
        return None
    return [value] if isinstance(value, str) else [item for item in value if item]


def _get_text(fields: dict[str, Any], key: str) -> str | None:
    value = fields.get(key)
    return ",".join(value) if isinstance(value, list) else value


def _parse_frame_offsets(header: str, fields: dict[str, Any], frame: str) -> tuple[int, int]:
    """Return the bytes before and after a frame. A minor frame spans the last axis, a major the last two."""
    counts = [int(count) for count in _get_list(fields, f"{frame} frame offsets") or ()]
    if not any(counts):
        return 0, 0
    if len(counts) != 2 or min(counts) < 0:
        raise InputError(
            f"{frame} frame offsets in {header} must be {{bytes before, bytes after}}; got {counts}."
        )
    return counts[0], counts[1]


def _check_trailing_bytes(header: str, image: FlatArray) -> None:
    """Reject a header whose dtype or shape is too small for the file, which would be read as noise."""
    file_bytes = get_filesystem(image.location).size(image.location)
    declared_bytes = image.end_offset - image.offset
    trailing_bytes = file_bytes - image.end_offset
    is_whole_slices = declared_bytes and any(trailing_bytes * n % declared_bytes == 0 for n in image.shape)
    if trailing_bytes and (is_whole_slices or trailing_bytes > _MAX_TRAILING_FRACTION * declared_bytes):
        raise InputError(
            f"{image.location} has {file_bytes:,} bytes, but {header} describes only {image.end_offset:,}. "
            "Correct its data type, lines, samples, bands or header offset."
        )
