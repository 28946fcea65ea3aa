"""Export tables of objects and of detections to GeoPandas, GeoPackage, GeoJSON or CSV."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milmd_dask.errors import InputError, StoreError, import_optional
from milmd_dask.io.cubes.arrays import is_instance_of
from milmd_dask.io.files.paths import get_suffix, resolve_path
from milmd_dask.io.geo.projection import get_crs_code, parse_crs, reproject_points
from milmd_dask.io.store.manifest import check_suffix
from milmd_dask.io.store.transaction import open_output
from milmd_dask.io.tables.csv import write_csv
from milmd_dask.types import PathLike, Values

# With RFC7946, GDAL reprojects to longitude and latitude, orients the rings, and splits at the antimeridian.
_GEOJSON_OPTIONS = {"driver": "GeoJSON", "layer_options": {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}}
# Later versions add nothing that is needed here, and cause warnings in older GIS programs.
_GEOPACKAGE_OPTIONS = {"driver": "GPKG", "dataset_options": {"VERSION": "1.2"}}


def to_geodataframe(table: pd.DataFrame) -> Any:
    """Convert objects or detections to a ``geopandas.GeoDataFrame`` in the CRS of their map.

    Parameters
    ----------
    table : The result of ``find_objects`` or ``find_detections``, or a subset of its rows.

    Returns
    -------
    A polygon for each object or a point for each detection, with every column but ``spectrum``.

    Examples
    --------
    >>> from milmd_dask import find_objects
    >>> to_geodataframe(find_objects(np.eye(3), threshold=0.5)).total_bounds.tolist()
    [0.0, 0.0, 3.0, 3.0]
    """
    geopandas = import_optional("geopandas", "geo")
    if not isinstance(table, pd.DataFrame) or not ("geometry" in table or {"x", "y"} <= set(table)):
        raise InputError(f"table must come from find_objects or find_detections; got {table!r:.40}.")
    geometry = "geometry" if "geometry" in table else geopandas.points_from_xy(table["x"], table["y"])
    columns = table.drop(columns="spectrum", errors="ignore")
    frame = geopandas.GeoDataFrame(columns, geometry=geometry, crs=get_geometry_crs(table))
    frame.attrs = table.attrs
    return frame


def get_geometry_crs(table: pd.DataFrame) -> str | None:
    """Return the CRS of a table's geometries. ``GeoDataFrame.to_crs`` does not update ``attrs["crs"]``."""
    if is_instance_of(table, "geopandas", "GeoDataFrame"):
        return None if table.crs is None else str(table.crs.to_wkt())
    return table.attrs.get("crs")  # type: ignore[no-any-return]


def write_objects(objects: pd.DataFrame, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a table from ``find_objects``, adding an empty ``verdict`` column if it has none.

    Once that column is filled with true, false or class names, ``make_bags`` accepts the file as labels.

    Parameters
    ----------
    objects : The table, or a subset of its rows. Spectra are not written: see ``object_spectra``.
    path : A ``.gpkg`` in the map's CRS, a ``.geojson`` in longitude and latitude, or a ``.csv`` with the
        columns ``crs`` and ``WKT``.
    overwrite : Replace an earlier objects file, unless it was edited since it was written.

    Examples
    --------
    >>> import tempfile
    >>> from milmd_dask import find_objects
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_objects(find_objects(np.eye(3), threshold=0.5), f"{directory}/objects.csv")
    ...     pd.read_csv(f"{directory}/objects.csv")[["id", "verdict", "pixels"]]
       id  verdict  pixels
    0   1      NaN       3
    """
    check_suffix(location := resolve_path(path), "objects")
    if "geometry" not in objects:
        raise InputError("objects has no column 'geometry'. Pass the result of find_objects.")
    shapely = import_optional("shapely", "geo")
    crs = get_geometry_crs(objects)
    check_geojson_crs(location, crs)
    table = objects.drop(columns=["geometry", "spectrum"], errors="ignore")
    outlines = objects["geometry"].to_numpy(object)
    if "verdict" not in table:
        table.insert(min(2, table.shape[1]), "verdict", pd.Series(None, table.index, object))
    if get_suffix(location) == ".csv":
        crs_name = crs and (get_crs_code(crs) or crs)
        write_csv(table.assign(crs=crs_name, WKT=shapely.to_wkt(outlines, 9)), path, overwrite, "objects")
        return
    with open_output(path, "objects", overwrite=overwrite) as output:
        _write_polygon_layer(table, shapely.to_wkb(outlines), crs, output.stage_file())


def write_detections(table: pd.DataFrame, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a table from ``find_detections`` as ``.csv`` or ``.geojson``.

    Parameters
    ----------
    table : The detections, or a subset of them.
    path : The output file. GeoJSON stores points in longitude and latitude, so it requires a map with a CRS.
    overwrite : Replace an earlier detections file.

    Examples
    --------
    >>> import tempfile
    >>> from milmd_dask import find_detections
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_detections(find_detections(np.eye(2)), f"{directory}/peaks.csv")
    ...     list(pd.read_csv(f"{directory}/peaks.csv"))
    ['rank', 'row', 'column', 'x', 'y', 'score']
    """
    check_suffix(location := resolve_path(path), "detections")
    if location.lower().endswith(".csv"):
        write_csv(table, path, overwrite, "detections")
        return
    check_geojson_crs(location, table.attrs.get("crs"))
    records = table.astype(object).where(table.notna() & ~table.isin([np.inf, -np.inf]), None)
    features = [
        {"type": "Feature", "geometry": point, "properties": record}
        for point, record in zip(_make_geojson_points(table), records.to_dict("records"), strict=True)
    ]
    collection = {"type": "FeatureCollection", "features": features}
    with open_output(path, "detections", overwrite=overwrite) as output:
        output.stage_file().write_text(json.dumps(collection, allow_nan=False, default=str))


def check_geojson_crs(location: str, crs: str | None) -> None:
    """Raise InputError if ``location`` is a GeoJSON file and ``crs`` is neither geographic nor projected."""
    if get_suffix(location) in (".geojson", ".json"):
        parsed_crs = crs and parse_crs(crs)
        if not (parsed_crs and (parsed_crs.is_geographic or parsed_crs.is_projected)):
            raise InputError(
                "GeoJSON requires longitudes and latitudes, but the map has no CRS. Write a .csv instead."
            )


def _make_geojson_points(table: pd.DataFrame) -> list[dict[str, Any] | None]:
    """Return RFC 7946 points in WGS 84 longitude and latitude, with None for a pixel without a position."""
    positions = table[["x", "y"]].to_numpy(float, copy=True)
    is_finite = np.isfinite(positions).all(axis=1)
    positions[is_finite] = reproject_points(positions[is_finite], table.attrs["crs"], "OGC:CRS84")
    positions[positions[:, 0] > 180, 0] -= 360
    return [
        {"type": "Point", "coordinates": position.tolist()} if np.isfinite(position).all() else None
        for position in positions
    ]


def _write_polygon_layer(table: pd.DataFrame, wkb_outlines: Values, crs: str | None, path: Path) -> None:
    pyogrio = import_optional("pyogrio", "geo")
    options = _GEOPACKAGE_OPTIONS if path.suffix.lower() == ".gpkg" else _GEOJSON_OPTIONS
    fields = [_convert_to_field(column) for _, column in table.items()]
    buffer = io.BytesIO()  # GDAL does not report every failed write to a file
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            pyogrio.raw.write(
                buffer,
                wkb_outlines,
                fields,
                list(map(str, table.columns)),
                layer="objects",
                geometry_type="MultiPolygon",
                crs=crs,
                **options,
            )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise StoreError(f"{path.name} could not be written: {error}") from error
    path.write_bytes(buffer.getbuffer())


def _convert_to_field(column: pd.Series) -> Values:
    """Return a numeric column with null for non-finite values, and any other column as strings."""
    values: Values = column.to_numpy()
    if values.dtype.kind in "biuf":
        return np.where(np.isfinite(values), values, np.nan) if values.dtype.kind == "f" else values
    return np.array([None if pd.isna(value) else str(value) for value in values], object)
