"""Detection of a file's type from its first bytes. A type is a noun phrase for use in messages."""

import re
from typing import Any, NamedTuple

import numpy as np

from milmd_dask.io.files.paths import get_filesystem, is_zarr

_HEADER_BYTES = 4096
_TEXT_START = rb"(\xef\xbb\xbf)?\s*"
_signatures: dict[str, bytes] = {}


def _define_type(name: str, signature: bytes) -> str:
    """Register the pattern of a type's first bytes, and return its name. The first match applies."""
    _signatures[name] = signature
    return name


ZARR = "a Zarr store"
DIRECTORY = "a directory"
TIFF = _define_type("a TIFF image", rb"II[*+]\0|MM\0[*+]")
JPEG_2000 = _define_type("a JPEG 2000 image", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51")
NPY = _define_type("a NumPy array", rb"\x93NUMPY")
MATLAB = _define_type("a MATLAB file", rb"MATLAB( \d\.\d MAT-file|\Z)")
HDF5 = _define_type("an HDF5 or NetCDF-4 file", rb"(.{512}|.{1024}|.{2048})?\x89HDF")  # after any user block
NETCDF = _define_type("a classic NetCDF file", rb"CDF[\x01\x02]")
CDF5 = _define_type("a CDF-5 NetCDF file", rb"CDF\x05")
HDF4 = _define_type("an HDF4 file", rb"\x0e\x03\x13\x01")
ERDAS_IMAGINE = _define_type("an ERDAS Imagine image", rb"EHFA_HEADER_TAG")
PNG = _define_type("a PNG image", rb"\x89PNG")
JPEG = _define_type("a JPEG image", rb"\xff\xd8\xff[\xdb\xe0-\xef]")
PDF = _define_type("a PDF document", rb"%PDF-")
PARQUET = _define_type("a Parquet table", rb"PAR1\x15")
ARROW = _define_type("an Arrow table", rb"ARROW1")
GEOPACKAGE = _define_type("a GeoPackage", rb"SQLite format 3\0.{52}GP")
SQLITE = _define_type("an SQLite database", rb"SQLite format 3\0")
SHAPEFILE = _define_type("a shapefile", rb"\0\0\x27\x0a\0{20}")
EXCEL = _define_type("an Excel workbook", rb"PK\x03\x04.*xl/(workbook|worksheets|_rels)")
OLD_OFFICE = _define_type("an old Excel workbook or Office document", rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1")
NPZ = _define_type("a NumPy archive", rb"PK\x03\x04.{26}[^\0]{1,255}\.npy")
ZIP = _define_type("a ZIP archive", rb"PK\x03\x04")
GZIP = _define_type("a gzip archive", rb"\x1f\x8b\x08")
TAR = _define_type("a tar archive", rb".{257}ustar[\0 ]")
GIT_LFS_POINTER = _define_type("a pointer to a file in Git LFS", rb"version https://git-lfs")
ENVI_HEADER = _define_type("an ENVI header", _TEXT_START + rb"ENVI[ \t]*[\r\n]")
VRT = _define_type("a GDAL virtual raster", _TEXT_START + rb"(<\?xml[^>]*>\s*)?<VRTDataset")
HTML = _define_type("a web page", _TEXT_START + rb"(?i:<!doctype html|<html)")
XML = _define_type("an XML document", _TEXT_START + rb"<(\?xml|\w+[ >].*</)")
JSON = _define_type("a JSON document", _TEXT_START + rb"(\[\s*)?\{\s*\"")
EMPTY = _define_type("an empty file", rb"\Z")
# Text has a UTF-16 byte order mark, or no control characters.
TEXT = _define_type("a text file", rb"\xff\xfe|\xfe\xff|[^\0-\x08\x0e-\x19]*\Z")
BINARY = _define_type("a binary file", b"")


def detect_file_type(location: str) -> str:
    """Return the type of a file or directory. An unrecognised file is ``TEXT`` or ``BINARY``."""
    filesystem = get_filesystem(location)
    if filesystem.isdir(location):
        return ZARR if is_zarr(location) else DIRECTORY
    with filesystem.open(location, "rb", cache_type="none") as file:
        header = file.read(_HEADER_BYTES)
    return next(name for name, pattern in _signatures.items() if re.match(pattern, header, re.DOTALL))


class NpyHeader(NamedTuple):
    """The header of a ``.npy`` file."""

    shape: tuple[int, ...]
    column_major: bool
    dtype: np.dtype[Any]
    offset: int  # of the first value, in bytes


def read_npy_header(location: str) -> NpyHeader:
    """Read the header of a ``.npy`` file. Raise ``ValueError`` for any other file."""
    npy = np.lib.format
    with get_filesystem(location).open(location, "rb") as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        return NpyHeader(*read_header(file), file.tell())
