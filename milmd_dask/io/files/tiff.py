"""Read a few tags from a TIFF header, in a fraction of the time that GDAL takes."""

import io
import re
import struct
from typing import Literal, NamedTuple

from milmd_dask.io.files.windows import open_ranges

# By a file's first bytes: the formats of its header, of a directory's entry count, and of an entry.
_LAYOUTS = {
    b"II*\0": ("<4xI", "<H", "<HHI4s"),
    b"MM\0*": (">4xI", ">H", ">HHI4s"),
    b"II+\0": ("<8xQ", "<Q", "<HHQ8s"),
    b"MM\0+": (">8xQ", ">Q", ">HHQ8s"),
}
_FILL_ORDER_TAG = 266
_SAMPLES_PER_PIXEL_TAG = 277
_GDAL_METADATA_TAG = 42112
_SHORT_TYPE = 3
_XML_ENTITIES = {"&quot;": '"', "&lt;": "<", "&gt;": ">", "&amp;": "&"}  # "&amp;" must be replaced last


class TiffHeader(NamedTuple):
    """The layout and metadata of a TIFF's first image."""

    byte_order: Literal["little", "big"]
    has_reversed_bits: bool  # in each byte of the pixels
    band_count: int
    metadata: str  # GDAL's XML

    def find_item(self, name: str) -> str | None:
        """Return the text of GDAL's metadata item ``name``, or None."""
        item = re.search(f'<Item name="{name}">([^<]*)<', self.metadata)
        return _unescape(_unescape(item[1])) if item else None  # GDAL escapes twice


def read_tiff_header(location: str) -> TiffHeader:
    """Read the first directory. Raise ``ValueError`` if the file has no valid TIFF header."""
    with open_ranges(location) as file:
        file_size = file.seek(0, io.SEEK_END)

        def read_range(start: int, length: int) -> bytes:
            if start + length > file_size:
                raise ValueError(f"{location} ends within its TIFF header.")
            file.seek(start)
            return bytes(file.read(length))

        if (layout := _LAYOUTS.get(read_range(0, 4))) is None:
            raise ValueError(f"{location} is not a TIFF file.")
        header, count, entry = map(struct.Struct, layout)
        (offset,) = header.unpack(read_range(0, header.size))
        (entry_count,) = count.unpack(read_range(offset, count.size))
        entries = read_range(offset + count.size, entry_count * entry.size)
        byte_order: Literal["little", "big"] = "little" if entry.format[0] == "<" else "big"
        integers = dict.fromkeys((_FILL_ORDER_TAG, _SAMPLES_PER_PIXEL_TAG), 1)  # their defaults
        metadata = ""
        for tag, field_type, length, value in entry.iter_unpack(entries):
            if tag in integers:
                integers[tag] = int.from_bytes(value[: 2 if field_type == _SHORT_TYPE else 4], byte_order)
            elif tag == _GDAL_METADATA_TAG and length > len(value):
                metadata = read_range(int.from_bytes(value, byte_order), length).decode(errors="replace")
    return TiffHeader(byte_order, integers[_FILL_ORDER_TAG] == 2, integers[_SAMPLES_PER_PIXEL_TAG], metadata)


def _unescape(text: str) -> str:
    for entity, character in _XML_ENTITIES.items():
        text = text.replace(entity, character)
    return text
