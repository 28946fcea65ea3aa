"""Zarr v2 and v3 arrays and groups written by other programs."""

import base64
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import zarr

from milmd_dask.io.cubes.axes import FileVariable
from milmd_dask.io.cubes.formats.band_variables import read_named_arrays
from milmd_dask.io.cubes.raw_cube import RawCube, ReadOptions
from milmd_dask.io.files.paths import get_filesystem, read_xml
from milmd_dask.io.geo.attributes import select_georeference
from milmd_dask.io.store.arrays import ZarrArray, open_zarr_store
from milmd_dask.io.store.schema import STORE_ID_ATTRIBUTE

_GDAL_ATTRIBUTES = {"_CRS", "COLOR_INTERPRETATION"}


def read_foreign_zarr(options: ReadOptions) -> RawCube:
    """Open the Zarr array at ``options.location``, or the image among the arrays of the group there."""
    location = options.location
    root = zarr.open(open_zarr_store(location), mode="r")
    nodes = {"": root} | ({} if isinstance(root, zarr.Array) else dict(sorted(root.members(max_depth=None))))
    variables = [
        _to_variable(location, name, node, nodes[name.rpartition("/")[0]].attrs)
        for name, node in nodes.items()
        if isinstance(node, zarr.Array)
    ]
    return read_named_arrays(variables + _read_gdal_grid_mapping(location, variables), options)


def _read_gdal_grid_mapping(location: str, variables: Sequence[FileVariable]) -> list[FileVariable]:
    """Return the CRS in GDAL's ``_CRS`` attribute or ``pam.aux.xml`` as zero or one CF grid mappings."""
    wkt = next((v.attrs["_CRS"].get("wkt") for v in variables if isinstance(v.attrs.get("_CRS"), dict)), None)
    sidecar = f"{location}/pam.aux.xml"
    if wkt is None and get_filesystem(location).isfile(sidecar):
        wkt = read_xml(sidecar).findtext("Array/SRS")
    return [FileVariable("spatial_ref", np.zeros(()), attrs={"crs_wkt": wkt})] if wkt else []


def _to_variable(
    location: str, name: str, array: zarr.Array[Any], group_attributes: Mapping[str, Any]
) -> FileVariable:
    array_location = f"{location}/{name}".rstrip("/")
    attributes: dict[str, Any] = select_georeference(group_attributes) | dict(array.attrs)
    dims = attributes.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None) or ()
    # xarray saves no-data as the fill value in v2, and as an attribute in v3, with floats in base64.
    # GDAL always saves it as the fill value. To other programs, that is only the value of absent chunks.
    is_from_gdal = (
        not _GDAL_ATTRIBUTES.isdisjoint(attributes) or re.fullmatch(r"Band\d+", name) or "Band" in dims
    )
    if ("_ARRAY_DIMENSIONS" in attributes or is_from_gdal) and array.metadata.fill_value is not None:
        attributes.setdefault("_FillValue", array.metadata.fill_value)
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and fill.endswith("=") and array.dtype.kind == "f":
        attributes["_FillValue"] = struct.unpack("<d", base64.b64decode(fill))[0]
    source = ZarrArray(array_location, array.shape, array.dtype, attributes.get(STORE_ID_ATTRIBUTE))
    return FileVariable(name or "array", source, tuple(dims) if all(dims) else (), attributes, array.chunks)
