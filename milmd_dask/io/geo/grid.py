"""The georeferencing of a scene, stored as xarray coordinates so that slicing and arithmetic preserve it.

``y`` and ``x`` hold the map coordinates of pixel centres on a north-up grid, and pixel coordinates on any
other. The scalar ``spatial_ref`` has the attributes of CF and rioxarray. A swath has ``lon`` and ``lat``.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import dask
import dask.array as da
import numpy as np
from affine import Affine

from milmd_dask.errors import DataWarning, InputError, import_optional
from milmd_dask.parallel.blocks import Array, Window
from milmd_dask.types import Floats, Ints

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# x = a column + b row + c and y = d column + e row + f, measured from the outer corner of the first pixel
type Transform = tuple[float, float, float, float, float, float]

type XarrayObject = xr.DataArray | xr.Dataset

IDENTITY: Transform = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
WGS84 = (
    'GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],'
    'PRIMEM["Greenwich",0],UNIT["degree",0.0174532925199433],AUTHORITY["EPSG","4326"]]'
)
CENTRE_OFFSET_KEY = "offset_to_pixel_centre"  # the attribute of a coordinate whose values are pixel corners
GEOGRAPHIC_AXES = (("lat", "lon"), ("latitude", "longitude"))

_SPATIAL_DIMS = (
    *(("y", "x"), *GEOGRAPHIC_AXES, ("northing", "easting"), ("row", "column"), ("row", "col")),
    *(("line", "sample"), ("downtrack", "crosstrack"), ("height", "width")),
)
_UNSUPPORTED_KEY = "place_lost"  # the stored attribute for Grid.unsupported_georeference
_GRID_MAPPING_KEYS = {"crs_wkt", "spatial_ref", "GeoTransform", "grid_mapping_name", _UNSUPPORTED_KEY}
_KILOMETRE_UNITS = ("km", "kilometer", "kilometers", "kilometre", "kilometres")
_SPACING_TOLERANCE = 0.05  # pixels; many files store coordinates as float32
_ROUNDING_TOLERANCE = 1e-6  # pixels


class _Coordinate(NamedTuple):
    """The parts of an xarray Variable from which a grid is inferred."""

    dims: tuple[Hashable, ...]
    data: Any
    attrs: Mapping[Any, Any] = {}


@dataclass(frozen=True)
class Grid:
    """The pixel grid of a scene. Without ``transform`` and ``positions``, it is not georeferenced."""

    shape: tuple[int, int]
    crs: str | None = None  # WKT
    transform: Transform | None = None
    positions: tuple[Array, Array] | None = field(default=None, compare=False)  # x and y of a swath's pixels
    # A description of the source's georeferencing, if the fields above cannot represent it.
    unsupported_georeference: str | None = field(default=None, compare=False)

    @property
    def affine(self) -> Affine:
        """The transform from (column, row), measured from the outer corner, to (x, y)."""
        return Affine(*(self.transform or IDENTITY))

    def get_centres(self, window: Window = (slice(None), slice(None))) -> tuple[Floats, Floats]:
        """Return the map x and y of the pixel centres in ``window``, each of shape (row, column)."""
        if self.positions is not None:
            return _load_xy(*(axis[window[:2]] for axis in self.positions))
        rows, columns = (np.arange(*part.indices(n)) for part, n in zip(window, self.shape, strict=False))
        return self.get_centres_at(rows[:, None], columns)

    def get_centres_at(self, rows: Ints, columns: Ints) -> tuple[Floats, Floats]:
        """Return the map x and y of the pixel centres at the indices ``rows`` and ``columns``."""
        if self.positions is not None:
            indexers = (axis.vindex if isinstance(axis, da.Array) else axis for axis in self.positions)
            return _load_xy(*(indexer[rows, columns] for indexer in indexers))
        return _apply_affine(self.affine, columns + 0.5, rows + 0.5)

    def to_coords(self) -> dict[str, Any]:
        """Return the xarray coordinates from which ``get_grid`` recovers this grid."""
        y, x = (np.arange(length) + 0.5 for length in self.shape)
        if _is_axis_aligned(self.affine):
            y = _apply_affine(self.affine, 0.0, y)[1]
            x = _apply_affine(self.affine, x, 0.0)[0]
        coords: dict[str, Any] = {"y": y, "x": x}
        mapping = {"crs_wkt": self.crs, "spatial_ref": self.crs} if self.crs else {}
        if self.transform:
            mapping["GeoTransform"] = " ".join(repr(float(term)) for term in self.affine.to_gdal())
        if self.unsupported_georeference:
            mapping[_UNSUPPORTED_KEY] = self.unsupported_georeference
        if mapping:
            coords["spatial_ref"] = ((), 0, mapping)
        if self.positions is not None:
            coords["lon"], coords["lat"] = ((("y", "x"), axis) for axis in self.positions)
        return coords


@dataclass(frozen=True)
class SceneInfo:
    """The identity and georeferencing of a scene from which bags were extracted.

    Attributes
    ----------
    name : str or None
        The file name, or None for an array.
    shape : (rows, columns)
    crs : str or None
        As WKT.
    transform : (a, b, c, d, e, f) or None
        ``x = a column + b row + c`` and ``y = d column + e row + f``. None for a swath.
    source : str or None
        The path or URL, which distinguishes scenes with the same name.

    Examples
    --------
    >>> import numpy as np, milmd_dask as md
    >>> cube = np.random.default_rng(0).random((20, 20, 3))
    >>> md.make_bags(cube, np.eye(20, dtype=int), tile=5).scenes[0].shape
    (20, 20)
    """

    name: str | None
    shape: tuple[int, int]
    crs: str | None = None
    transform: Transform | None = None
    source: str | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Create an instance from its fields as decoded from JSON, converting lists to tuples.

        Returns
        -------
        SceneInfo
        """
        tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return cls(**{**fields, **tuples})


def build_position_table(positions: Ints, scenes: Sequence[SceneInfo]) -> pd.DataFrame:
    """Return the scene name, row, column, x and y of each (scene index, row, column) in ``positions``."""
    import pandas as pd

    scene_indices, rows, columns = positions.T
    centres = np.full((2, len(positions)), np.nan)
    for index in np.unique(scene_indices):
        if scenes[index].transform is not None:
            grid = Grid(scenes[index].shape, transform=scenes[index].transform)
            in_scene = scene_indices == index
            centres[:, in_scene] = grid.get_centres_at(rows[in_scene], columns[in_scene])
    names = np.array([scene.name or f"scene {number}" for number, scene in enumerate(scenes, 1)], object)
    return pd.DataFrame(
        {"scene": names[scene_indices], "row": rows, "column": columns, "x": centres[0], "y": centres[1]}
    )


def parse_transform(terms: Any, gdal_order: bool = False) -> Transform | None:
    """Return the transform for 6 or 9 terms, as numbers or as one string; None if they are malformed."""
    try:
        numbers = [*map(float, re.findall(r"[^\s,()\[\]]+", terms) if isinstance(terms, str) else terms)]
    except TypeError, ValueError:
        return None
    if len(numbers) not in (6, 9) or not np.isfinite(numbers).all():
        return None
    affine = (Affine.from_gdal if gdal_order else Affine)(*numbers[:6])
    return None if affine.is_degenerate else _to_transform(affine)


def parse_grid_mapping(shape: tuple[int, int], mapping: Mapping[Any, Any]) -> Grid:
    """Return the grid declared by the attributes of a CF grid mapping, as WKT or as CF parameters."""
    crs = mapping.get("crs_wkt") or mapping.get("spatial_ref") or None
    unsupported = mapping.get(_UNSUPPORTED_KEY)
    if crs is None and (name := mapping.get("grid_mapping_name")):
        pyproj = import_optional("pyproj", "geo")
        parameters = {
            key: value if np.size(value) > 1 else np.asarray(value).item() for key, value in mapping.items()
        }
        try:
            crs = pyproj.CRS.from_cf(parameters).to_wkt()
        except pyproj.exceptions.CRSError, KeyError:
            unsupported = f"a grid mapping ({name}) that is unknown or incomplete"
    transform = parse_transform(mapping.get("GeoTransform"), gdal_order=True)
    return Grid(shape, crs, transform, unsupported_georeference=unsupported)


def is_grid_mapping(attributes: Mapping[Any, Any]) -> bool:
    """Return whether ``attributes`` are those of a grid mapping variable."""
    return not _GRID_MAPPING_KEYS.isdisjoint(attributes)


def to_crs_units(coordinates: Any, units: object, crs: str | None) -> Floats:
    """Return map ``coordinates`` as float64, converted to the units of ``crs`` if they are in kilometres."""
    values = np.asarray(coordinates, np.float64)
    if str(units).lower() not in _KILOMETRE_UNITS:
        return values
    metres_per_unit = (
        import_optional("pyproj", "geo").CRS(crs).axis_info[0].unit_conversion_factor if crs else 1.0
    )
    return values * (1000 / float(metres_per_unit))


def warn_unsupported_georeference(data: XarrayObject) -> None:
    """Warn if the source of ``data`` was georeferenced in a way that a map cannot represent."""
    if method := parse_grid_mapping(
        (0, 0), _get_grid_mapping(data.coords.variables)
    ).unsupported_georeference:
        warnings.warn(
            f"The map is not georeferenced, because its source is located by {method}. Warp the source to "
            "a regular grid with a CRS first, for example with gdalwarp.",
            DataWarning,
            stacklevel=3,
        )


def find_named_spatial_dims(dims: Sequence[Hashable]) -> tuple[Hashable, Hashable] | None:
    """Return the row and column dimensions if their names identify them, ignoring case and plurals."""
    by_name = {str(dim).lower().removesuffix("s"): dim for dim in dims}
    return next(((by_name[y], by_name[x]) for y, x in _SPATIAL_DIMS if y in by_name and x in by_name), None)


def get_spatial_dims(data: XarrayObject) -> tuple[Hashable, Hashable]:
    """Return the row and column dimensions: those identified by name, or else the first two."""
    dims = tuple(data.sizes)
    if len(dims) < 2:
        raise InputError(f"Expected an image with rows and columns; got data with the dimensions {dims}.")
    return find_named_spatial_dims(dims) or (dims[0], dims[1])


def get_grid(data: XarrayObject) -> Grid:
    """Return the grid of a cube or map from its current coordinates, which accounts for any slicing."""
    dims = get_spatial_dims(data)
    return parse_coords(dims, (data.sizes[dims[0]], data.sizes[dims[1]]), data.coords.variables)


def parse_coords(dims: Sequence[Hashable], shape: tuple[int, int], coords: Mapping[Any, Any]) -> Grid:
    """Return the grid along ``dims``. As in xarray, ``coords`` holds Variables, tuples or 1-D arrays."""
    coords = {name: ((name,), c) if isinstance(c, np.ndarray) else c for name, c in coords.items()}
    coords = {name: _Coordinate(*c) if isinstance(c, tuple) else c for name, c in coords.items()}
    declared = parse_grid_mapping(shape, _get_grid_mapping(coords))
    crs = declared.crs

    def get_positions(y_name: str, x_name: str) -> tuple[Array, Array] | None:
        if all(name in coords and set(coords[name].dims) == set(dims) for name in (y_name, x_name)):
            x, y = (c.data if c.dims[0] == dims[0] else c.data.T for c in (coords[x_name], coords[y_name]))
            return x, y
        return None

    is_projected = crs is not None and crs.startswith("PROJ")
    if not (declared.transform or is_projected):
        for names in GEOGRAPHIC_AXES:
            if positions := get_positions(*names):
                return Grid(shape, crs or WGS84, None, positions)
    if declared.transform and (positions := get_positions("yc", "xc")):  # rioxarray's rotated grid
        return Grid(shape, crs, _infer_rotated_transform(Grid(shape, positions=positions), declared.affine))
    if not all(shape) or not all(dim in coords and coords[dim].data.dtype.kind in "iuf" for dim in dims):
        return declared
    y, x = (
        to_crs_units(axis.data, axis.attrs.get("units"), crs) + axis.attrs.get(CENTRE_OFFSET_KEY, 0)
        for axis in (coords[dims[0]], coords[dims[1]])
    )
    crs = crs or (WGS84 if tuple(str(dim).lower() for dim in dims) in GEOGRAPHIC_AXES else None)
    grid = _infer_grid(y, x, crs, declared.affine)
    return replace(grid, unsupported_georeference=declared.unsupported_georeference)


def _get_grid_mapping(coords: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return next((coord.attrs for coord in coords.values() if is_grid_mapping(coord.attrs)), {})


def _infer_grid(y: Floats, x: Floats, crs: str | None, declared: Affine) -> Grid:
    """Return the grid with the 1-D coordinates ``y`` and ``x``: a swath if they are unevenly spaced."""
    shape = (len(y), len(x))
    if _is_axis_aligned(declared):  # convert map coordinates to pixel coordinates
        y = _apply_affine(~declared, declared.c, y)[1]
        x = _apply_affine(~declared, x, declared.f)[0]
    if (row_spacing := _find_spacing(y)) is None or (column_spacing := _find_spacing(x)) is None:
        return Grid(shape, crs, None, _apply_affine(declared, da.asarray(x), da.asarray(y)[:, None]))
    transform = _slice_transform(declared, row_spacing, column_spacing)
    return Grid(shape, crs, None if transform == IDENTITY else transform)


def _infer_rotated_transform(grid: Grid, declared: Affine) -> Transform:
    """Return the transform of a slice of a rotated grid, from the positions of its first pixels."""
    columns, rows = _apply_affine(~declared, *grid.get_centres((slice(2), slice(2))))
    row_spacing = _find_spacing(rows[:, 0]) or (0, 1)
    return _slice_transform(declared, row_spacing, _find_spacing(columns[0]) or (0, 1))


def _find_spacing(centres: Floats) -> tuple[float, float] | None:
    """Return the outer edge and the step of pixel centres, or None if they are unevenly spaced."""
    snapped = np.floor(centres) + 0.5
    if np.abs(centres - snapped).max() < _ROUNDING_TOLERANCE:  # so that a transform round-trips exactly
        centres = snapped
    step = float(centres[-1] - centres[0]) / (len(centres) - 1) if len(centres) > 1 else 1.0
    errors = np.abs(centres - centres[0] - step * np.arange(len(centres)))
    return (float(centres[0]) - step / 2, step) if errors.max() < _SPACING_TOLERANCE * abs(step) else None


def _slice_transform(affine: Affine, rows: tuple[float, float], columns: tuple[float, float]) -> Transform:
    top, row_step = rows
    left, column_step = columns
    return _to_transform(affine @ Affine.translation(left, top) @ Affine.scale(column_step, row_step))


def _load_xy(x: Array, y: Array) -> tuple[Floats, Floats]:
    x, y = da.compute(x, y, scheduler=dask.get)  # synchronous, because the caller may be a task
    return np.asarray(x, np.float64), np.asarray(y, np.float64)


def _apply_affine(affine: Affine, x: Any, y: Any) -> tuple[Any, Any]:
    """Transform scalars or arrays; ``Affine`` is annotated for scalars only."""
    return affine @ (x, y)


def _is_axis_aligned(affine: Affine) -> bool:
    return not (affine.b or affine.d)


def _to_transform(affine: Affine) -> Transform:
    return affine.a, affine.b, affine.c, affine.d, affine.e, affine.f
