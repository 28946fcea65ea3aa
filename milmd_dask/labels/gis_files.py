"""Reading of one layer of a GIS file with GDAL."""

import json
import posixpath
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError, StoreError, import_optional
from milmd_dask.io.files.paths import get_filesystem, is_remote
from milmd_dask.types import Values

if TYPE_CHECKING:
    import pandas as pd

VECTOR_SUFFIXES = (
    ".geojson",
    ".json",
    ".gpkg",
    ".shp",
    ".fgb",
    ".kml",
    ".kmz",
    ".gml",
    ".gpx",
    ".sqlite",
    ".geojsonl",
    ".zip",
)

_SIDECAR_SUFFIXES = {".shp": (".shx", ".dbf", ".prj", ".cpg"), ".gml": (".xsd", ".gfs")}


def read_vector_layer(location: str, layer: str | None) -> tuple[Values, pd.DataFrame, str | None]:
    """Return the geometries, attributes and CRS of ``layer``, by default the file's only geometry layer."""
    import pandas as pd

    pyogrio = import_optional("pyogrio", "geo")
    shapely = import_optional("shapely", "geo")
    # GDAL reports an unreadable feature as a warning.
    with _open_local_copy(location) as path, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            meta, ids, wkb, columns = _read_raw_layer(path, _resolve_layer_name(path, layer, location))
        except InputError:
            raise
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, ValueError) as error:
            cause = " ".join(str(error).replace(path, location).partition("; It might help")[0].split())[:200]
            raise StoreError(f"{location} cannot be read as points or polygons: {cause}") from error
        if location.lower().endswith("json"):
            _check_feature_count(path, len(ids), location)
    if warning := next((warning for warning in caught if warning.category is RuntimeWarning), None):
        warnings.warn(f"{location}: {str(warning.message)[:200]}", DataWarning, stacklevel=2)
    frame = pd.DataFrame(dict(zip(meta["fields"], columns, strict=True)), pd.Index(ids, name="feature"))
    with np.errstate(invalid="ignore"):  # the caller reports NaN coordinates
        return shapely.from_wkb(wkb, on_invalid="fix"), frame, meta["crs"]


@contextmanager
def _open_local_copy(location: str) -> Iterator[str]:
    """Yield a local path, downloading a remote file: GDAL would ignore fsspec's endpoint and credentials."""
    if not is_remote(location):
        yield location
        return
    remote = get_filesystem(location)
    stem, suffix = posixpath.splitext(location)
    sidecars = [
        case(name) for name in _SIDECAR_SUFFIXES.get(suffix.lower(), ()) for case in (str.lower, str.upper)
    ]
    with TemporaryDirectory() as directory:
        local_stem = f"{directory}/{posixpath.basename(stem)}"
        for extension in (suffix, *(sidecar for sidecar in sidecars if remote.isfile(stem + sidecar))):
            remote.get_file(stem + extension, local_stem + extension)
        yield local_stem + suffix


def _resolve_layer_name(path: str, layer: str | None, location: str) -> str:
    layers: list[str] = [
        name for name, geometry in import_optional("pyogrio", "geo").list_layers(path) if geometry
    ]
    if layer is None and len(layers) != 1:
        raise InputError(f"{location} has the geometry layers {format_names(layers)}. Select one with layer.")
    if layer is None or layer in layers:
        return layer or layers[0]
    if len(matches := [name for name in layers if name.casefold() == str(layer).casefold()]) != 1:
        raise InputError(f"{location} has no layer {layer!r}. Its layers are {format_names(layers)}.")
    return matches[0]


def _read_raw_layer(path: str, layer: str) -> Any:
    """Read a layer such that an attribute which is not needed cannot fail: an invalid date remains text."""
    pyogrio = import_optional("pyogrio", "geo")
    info = pyogrio.read_info(path, layer)
    types = zip(info["fields"], info["ogr_types"], info["ogr_subtypes"], strict=True)
    # pyogrio cannot convert lists of booleans.
    skipped = [name for name, *field_type in types if field_type == ["OFTIntegerList", "OFSTBoolean"]]
    read = partial(
        pyogrio.raw.read,
        path,
        layer=layer,
        columns=[name for name in info["fields"] if name not in skipped] if skipped else None,
        force_2d=True,
        return_fids=True,
        datetime_as_string=True,
        **({"DATE_AS_STRING": "YES"} if info["driver"] == "GeoJSON" else {}),
    )
    if _is_shapefile_without_cpg(path):  # GDAL would decode UTF-8 as Latin-1
        with suppress(UnicodeError):  # fall back to the encoding in the dBASE header
            return read(encoding="UTF-8")
    return read()


def _is_shapefile_without_cpg(path: str) -> bool:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            suffixes = {Path(name).suffix.lower() for name in archive.namelist()}
        return ".shp" in suffixes and ".cpg" not in suffixes
    file = Path(path)
    sidecars = map(file.with_suffix, (".cpg", ".CPG"))
    return file.suffix.lower() == ".shp" and not any(map(Path.exists, sidecars))


def _check_feature_count(path: str, read_count: int, location: str) -> None:
    """Raise ``InputError`` if GDAL silently skipped GeoJSON features, as it does for a misspelt type."""
    listed_count = read_count
    with suppress(ValueError, KeyError, TypeError, RecursionError):  # not a plain feature collection
        listed_count = len(json.loads(Path(path).read_bytes())["features"])
    if listed_count > read_count:
        raise InputError(
            f'{location} lists {listed_count} features, but only {read_count} have "type": "Feature". '
            "Correct the others."
        )
