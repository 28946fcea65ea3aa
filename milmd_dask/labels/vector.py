"""Reading of points and polygons, with their names and classes, from a file, a frame or geometries."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from milmd_dask.display import format_names
from milmd_dask.errors import InputError, import_optional
from milmd_dask.io.cubes.arrays import is_instance_of
from milmd_dask.io.files.paths import TEXT_SUFFIXES
from milmd_dask.io.geo.projection import parse_crs
from milmd_dask.io.tables.columns import find_column_index
from milmd_dask.io.tables.csv import get_numeric_column, read_text_frame
from milmd_dask.labels.classes import is_undecided, parse_verdict
from milmd_dask.labels.gis_files import VECTOR_SUFFIXES, read_vector_layer
from milmd_dask.labels.rasterization import PIXEL_CRS, SCENE_CRS, VectorLabels
from milmd_dask.labels.regions import warn_excluded
from milmd_dask.types import Floats, Values

# These are tables, so the text reader rejects them with their type and the remedy.
_BINARY_TABLE_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".parquet")
# Names for x, names for y, and the implied CRS. Map coordinates come first: tables often round degrees.
_COORDINATE_COLUMNS = (
    (("easting", "utmx", "utme"), ("northing", "utmy", "utmn"), SCENE_CRS),
    (("x",), ("y",), SCENE_CRS),
    (("longitude", "lon", "long", "lng"), ("latitude", "lat"), "EPSG:4326"),
    (("column", "col", "sample"), ("row", "line"), PIXEL_CRS),
)
_CLASS_COLUMNS = ("class", "label", "classname", "category")
_GEOMETRY_COLUMNS = ("geometry", "wkt", "geom")
_VERDICT_COLUMN = "verdict"
_MAX_WKT_DEPTH = 32  # as in GDAL


def is_vector_source(labels: Any) -> bool:
    """Return whether ``labels``, an object or a location, holds points and polygons rather than a raster."""
    if isinstance(labels, str):
        return labels.lower().endswith(TEXT_SUFFIXES + VECTOR_SUFFIXES + _BINARY_TABLE_SUFFIXES)
    if isinstance(labels, pd.DataFrame):
        return any(isinstance(name, str) for name in labels.columns)
    is_array = isinstance(labels, np.ndarray | pd.Series) and labels.ndim == 1 and labels.dtype.kind == "O"
    return any(map(_is_geometry, labels if is_array or isinstance(labels, list | tuple) else [labels]))


def _is_geometry(value: object) -> bool:
    return is_instance_of(value, "shapely", "Geometry")


def read_vector_labels(
    labels: Any, field: str | None, crs: Any, layer: str | None, needs_classes: bool
) -> VectorLabels:
    """Read any source that ``is_vector_source`` accepts. ``crs`` overrides the CRS that it declares."""
    source = labels if isinstance(labels, str) else "the labels"
    if isinstance(labels, str) and labels.lower().endswith(VECTOR_SUFFIXES):
        geometries, frame, declared_crs = read_vector_layer(labels, layer)
    elif layer is not None:
        raise InputError(
            f"layer={layer!r} applies only to a GIS file with several layers. Omit it for {source}."
        )
    else:
        table = read_text_frame(labels) if isinstance(labels, str) else _to_frame(labels)
        geometries, frame, declared_crs = _extract_geometries(table, source)
    if crs is None or declared_crs is PIXEL_CRS:
        crs = SCENE_CRS if declared_crs is None else declared_crs
    if not (isinstance(crs, str) and crs in (SCENE_CRS, PIXEL_CRS)):
        crs = parse_crs(crs).to_wkt()
    classes, is_review = _read_classes(frame, field, needs_classes and len(frame) > 0, source)
    names = _make_feature_names(frame, is_review)
    has_class = classes.notna().to_numpy()
    if is_review and not has_class.any():
        raise InputError(f"No object in {source} has a {classes.name}. Mark some as true or false.")
    is_valid = _validate_coordinates(geometries, crs, names, source)
    warn_excluded("labels that have no valid coordinates", names[~is_valid & (has_class | (not is_review))])
    if not is_review:  # in a review, most objects have no verdict
        warn_excluded(f"labels that have no {classes.name!r}", names[is_valid & ~has_class])
    kept = is_valid & has_class
    scene_column = _find_column(frame, None, ["scene"])
    scenes = None if scene_column is None else _to_strings(scene_column).fillna("").to_numpy(str)[kept]
    kept_classes = classes[kept].convert_dtypes().to_numpy(object)
    return VectorLabels(geometries[kept], crs, names[kept], kept_classes, scenes, is_review)


def _validate_coordinates(geometries: Values, crs: str, names: Values, source: str) -> Values:
    """Return a mask of the features with finite coordinates. Raise if there is none, or on bad degrees."""
    bounds = import_optional("shapely", "geo").bounds(geometries)
    is_valid: Values = np.isfinite(bounds).all(axis=1)
    in_degrees = crs not in (SCENE_CRS, PIXEL_CRS) and parse_crs(crs).is_geographic
    if in_degrees and len(outside := names[is_valid & (np.abs(bounds) > (360, 90, 360, 90)).any(axis=1)]):
        raise InputError(
            f"In {source}, {format_names(outside[:1])} is not at a longitude and latitude. "
            "Check their order, or set crs, for example to EPSG:32633."
        )
    if len(is_valid) and not is_valid.any():
        raise InputError(f"No label in {source} has valid coordinates. They must be finite numbers.")
    return is_valid


def _to_frame(labels: Any) -> pd.DataFrame:
    """Return a pandas frame, with any geometries in the column ``geometry`` and their CRS in ``attrs``."""
    has_crs = is_instance_of(labels, "geopandas", "GeoDataFrame") or is_instance_of(
        labels, "geopandas", "GeoSeries"
    )
    if not isinstance(labels, pd.DataFrame):
        frame = pd.DataFrame({"geometry": [labels] if _is_geometry(labels) else list(labels)})
    elif has_crs:
        frame = pd.DataFrame(labels.drop(columns=labels.geometry.name))
        frame = frame.assign(geometry=np.array(labels.geometry))
    else:
        frame = labels.copy(deep=False)
    frame.attrs = {"crs": labels.crs if has_crs else frame.attrs.get("crs")}
    has_unique_index = frame.index.nlevels == 1 and frame.index.is_unique
    return (frame if has_unique_index else frame.reset_index(drop=True)).rename_axis("feature")


def _extract_geometries(frame: pd.DataFrame, source: str) -> tuple[Values, pd.DataFrame, Any]:
    """Return geometries, other columns and CRS, from a geometry or WKT column or two coordinate columns."""
    shapely = import_optional("shapely", "geo")
    crs = frame.attrs.get("crs")
    if (column := _find_column(frame, None, ["crs"])) is not None:
        if len(declared := _to_strings(column).dropna().unique()) > 1:
            raise InputError(f"The column crs of {source} must have one value; got {format_names(declared)}.")
        frame = frame.drop(columns=column.name)
        crs = declared[0] if len(declared) else crs
    if (column := _find_column(frame, None, _GEOMETRY_COLUMNS)) is not None:
        cells = column.to_numpy(object)
        wkt = [cell if isinstance(cell, str) else None for cell in cells]
        for text in filter(None, wkt):
            _check_wkt_depth(text, source)
        shapes = np.where(shapely.is_geometry(cells), cells, shapely.from_wkt(wkt, on_invalid="ignore"))
        if shapely.is_geometry(shapes).any() or not len(shapes):
            return shapes, frame.drop(columns=column.name), crs
    names, implied_crs = _find_coordinate_columns(frame, source)
    points = np.column_stack([_to_floats(frame, name) for name in names]) + 0.5 * (implied_crs == PIXEL_CRS)
    crs = crs if crs and implied_crs == SCENE_CRS else implied_crs
    return shapely.points(points), frame.drop(columns=names), crs


def _check_wkt_depth(text: str, source: str) -> None:
    """Raise ``InputError`` for deeply nested WKT, which would overflow the stack of GEOS's parser."""
    if text.count("(") <= _MAX_WKT_DEPTH:
        return
    steps = (1 if match[0] == "(" else -1 for match in re.finditer(r"[()]", text))
    if (depth := max(accumulate(steps))) > _MAX_WKT_DEPTH:
        raise InputError(
            f"A WKT geometry in {source} is nested {depth:,} levels deep, and the limit is {_MAX_WKT_DEPTH}. "
            "Flatten its geometry collections."
        )


def _to_floats(frame: pd.DataFrame, name: str) -> Floats:
    if "source" in frame.attrs:
        return get_numeric_column(frame, name)
    try:
        return np.asarray(pd.to_numeric(frame[name]).to_numpy(np.float64, na_value=np.nan))
    except (ValueError, TypeError) as error:
        raise InputError(f"The column {name!r} of the labels must be numeric: {error}") from error


def _find_coordinate_columns(frame: pd.DataFrame, source: str) -> tuple[list[str], str]:
    """Return the names of the x and y columns, and the CRS that they imply."""
    # For detected objects, prefer the best pixel's row and column: the centroid may be outside the object.
    conventions = reversed(_COORDINATE_COLUMNS) if _is_object_table(frame) else _COORDINATE_COLUMNS
    for x_aliases, y_aliases, implied_crs in conventions:
        matches = [_match_columns(frame, x_aliases), _match_columns(frame, y_aliases)]
        if not all(matches):
            continue
        if len(duplicates := max(matches, key=len)) > 1:
            raise InputError(
                f"In {source}, {format_names(duplicates)} could each be the coordinate. Rename all but one."
            )
        return [name for (name,) in matches], implied_crs
    raise InputError(
        f"{source} needs columns named x and y, easting and northing, lon and lat, or row and column. "
        f"Its columns are {format_names(frame.columns)}."
    )


def _match_columns(frame: pd.DataFrame, aliases: tuple[str, ...]) -> list[str]:
    """Return the columns named by an alias, else those that end in one, ignoring units in brackets."""
    words = {
        name: re.findall(r"[^\W_]+", re.sub(r"[(\[].*", "", name).casefold())
        for name in frame.columns
        if isinstance(name, str)
    }
    exact = [name for name, parts in words.items() if "".join(parts) in aliases]
    return exact or [name for name, parts in words.items() if parts and parts[-1] in aliases]


def _make_feature_names(frame: pd.DataFrame, is_review: bool) -> Values:
    """Return each feature's name or id, with its feature or line number if that is absent or repeated."""
    numbers = pd.Series([f"{frame.index.name} {number}" for number in frame.index], dtype=str)
    frame = frame.loc[:, ~frame.columns.duplicated()]
    name_columns = [name for name in frame.columns if str(name).casefold() == "name"]
    id_columns = [name for name in frame.columns if re.search(r"(?i)(^|[\W_])f?id$", str(name))]
    # An id column with repeated values holds class ids.
    unique_columns = [name for name in id_columns if _to_strings(frame[name]).is_unique]
    columns = name_columns or unique_columns or [name for name in id_columns if name.casefold() == "id"]
    if not columns:
        return np.array(numbers, str)
    prefix = "object " if is_review and not name_columns else ""
    names = prefix + _to_strings(frame[columns[0]]).reset_index(drop=True)
    names = names.mask(names.duplicated(keep=False), names + " (" + numbers + ")")
    return np.array(names.fillna(numbers), str)


def _to_strings(column: pd.Series) -> pd.Series:
    return column.convert_dtypes().astype("string").str.strip().replace("", None)


def _find_column(frame: pd.DataFrame, name: str | None, default_names: Sequence[str]) -> pd.Series | None:
    index = find_column_index(list(frame.columns), name, default_names)
    return None if index is None else frame.iloc[:, index]


def _is_object_table(frame: pd.DataFrame) -> bool:
    """Return whether ``frame`` lists detected objects with their verdicts."""
    return all(_find_column(frame, None, [name]) is not None for name in (_VERDICT_COLUMN, "pixels"))


def _read_classes(
    frame: pd.DataFrame, field: str | None, required: bool, source: str
) -> tuple[pd.Series, bool]:
    """Return the class of each feature, and whether the classes are verdicts on detections."""
    is_object_table = _is_object_table(frame)
    default_names = (_VERDICT_COLUMN,) if is_object_table else (*_CLASS_COLUMNS, _VERDICT_COLUMN)
    column = _find_column(frame, field, default_names) if len(frame) else None
    if column is None and required:
        if frame.shape[1] != 1:
            raise InputError(
                f"Set field to the column of {source} that holds the classes. "
                f"The columns are {format_names(frame.columns)}."
            )
        column = frame.iloc[:, 0]
    if column is None:
        return pd.Series(1, frame.index), is_object_table
    classes = column.astype(object).map(
        lambda value: value.strip() or None if isinstance(value, str) else value
    )
    if not is_object_table and str(column.name).strip().casefold() != _VERDICT_COLUMN:
        return classes, False
    verdicts = classes.map(
        lambda value: None if pd.isna(value) or is_undecided(value) else parse_verdict(value) or value
    )
    if (materials := _find_column(frame, None, ["material"])) is not None:
        numbers = pd.to_numeric(classes, errors="coerce")
        is_code = (numbers >= 1) & (numbers.max() > 1)  # among other class codes, 1 does not mean true
        is_confirmed = (verdicts == "true") & materials.notna() & ~materials.isin([0, "", "none"])
        verdicts = verdicts.astype(object).mask(is_confirmed, materials).mask(is_code, classes)
    return verdicts, True
