"""Sensor products in HDF5: EMIT, AVIRIS-3, NEON, and the HDF-EOS5 products PRISMA and Tanager."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.io.cubes.axes import FileVariable, select_variable
from milmd_dask.io.cubes.cf import select_keys, unpack_cf_values
from milmd_dask.io.cubes.formats.envi import parse_map_info
from milmd_dask.io.cubes.formats.hdf5 import read_group_attributes, read_hdf5_windows
from milmd_dask.io.cubes.formats.named_arrays import read_cf_cube
from milmd_dask.io.cubes.lazy_cube import create_lazy_cube, open_layer
from milmd_dask.io.cubes.raw_cube import RawCube, ReadOptions, parse_band_metadata
from milmd_dask.io.files.paths import compute_source_fingerprint
from milmd_dask.io.geo.gdal import convert_epsg_to_wkt
from milmd_dask.io.geo.grid import WGS84, Grid, is_grid_mapping, parse_transform
from milmd_dask.io.geo.swath_lookup import SwathLookup
from milmd_dask.parallel.blocks import Window
from milmd_dask.types import Floats, Values

_EMIT_LOOKUP_TABLES = ("location/glt_y", "location/glt_x")
_AVIRIS_LOOKUP_GROUP = "geolocation_lookup_table"
_AVIRIS_LOOKUP_TABLES = (f"{_AVIRIS_LOOKUP_GROUP}/line", f"{_AVIRIS_LOOKUP_GROUP}/sample")

_NEON_CUBE = "/Reflectance/Reflectance_Data"
_NEON_ABSORPTION_WINDOWS = ("Band_Window_1_Nanometers", "Band_Window_2_Nanometers")

# HCO is the swath in which the two detectors are co-registered.
_PRISMA_CUBE = re.compile(r"HDFEOS/SWATHS/PRS_L(1|2[BCD])_HCO/Data.Fields/(VNIR|SWIR)_Cube")
_PRISMA_DETECTORS = {"vnir_cube": "Vnir", "swir_cube": "Swir"}
_PRISMA_PIXEL_METRES = {"HCO": 30.0, "PCO": 5.0}
_PRISMA_FULL_SCALE = 65535

_TANAGER_CUBE = re.compile(r"HDFEOS/(SWATHS|GRIDS)/HYP/Data.Fields/(surface_reflectance|toa_radiance)")
_TANAGER_BAND_ATTRIBUTES = ("wavelengths", "fwhm", "good_wavelengths")

# The EPSG code of a WGS 84 UTM zone is one of these plus the zone number.
_UTM_NORTH = 32600
_UTM_SOUTH = 32700


def read_hdf5_product(variables: Sequence[FileVariable], options: ReadOptions) -> RawCube | None:
    """Open the file as the sensor product that its variable names identify. Return None for other files."""
    names = {variable.name for variable in variables}
    if names.issuperset(_EMIT_LOOKUP_TABLES):
        return _read_emit(variables, options)
    if names.issuperset(_AVIRIS_LOOKUP_TABLES):
        return _read_aviris(variables, options)
    if any(name.endswith(_NEON_CUBE) for name in names):
        return _read_neon(variables, options)
    if any(map(_PRISMA_CUBE.fullmatch, names)):
        return _read_prisma(variables, options)
    if any(map(_TANAGER_CUBE.fullmatch, names)):
        return _read_tanager(variables, options)
    return None


def _read_emit(variables: Sequence[FileVariable], options: ReadOptions) -> RawCube:
    """Open an EMIT swath. The file's geotransform describes only the grid of its lookup table."""
    cube = read_cf_cube([v for v in variables if v.name not in _EMIT_LOOKUP_TABLES], options)
    tables = {v.name: v for v in variables}
    # The tables are 1-based, with 0 for no-data.
    rows, columns = (tables[name].read().clip(0) - 1 for name in _EMIT_LOOKUP_TABLES)
    attributes = read_group_attributes(options.location)
    transform = parse_transform(attributes["geotransform"], gdal_order=True)
    grid = Grid(rows.shape, attributes.get("spatial_ref", WGS84), transform)
    return replace(cube, coords=cube.coords | SwathLookup(grid, rows, columns).to_coords())


def _read_aviris(variables: Sequence[FileVariable], options: ReadOptions) -> RawCube | None:
    """Open an AVIRIS-3 swath, whose grid mapping describes only its lookup table. None for an ortho image."""
    mappings = [v for v in variables if not v.ndim and is_grid_mapping(v.attrs)]
    table_variables = [v for v in variables if v.group == _AVIRIS_LOOKUP_GROUP]
    tables = [next(v for v in variables if v.name == name) for name in _AVIRIS_LOOKUP_TABLES]
    excluded = {v.name for v in (*mappings, *table_variables)}
    swath = [replace(v, attrs={**v.attrs, "grid_mapping": ""}) for v in variables if v.name not in excluded]
    if set(tables[0].dims) <= set(select_variable(swath, options).dims):
        return None
    cube = read_cf_cube(swath, options)
    others = [FileVariable("crs", v.source, attrs=v.attrs) for v in mappings] + list(variables)
    grid = read_cf_cube(others, ReadOptions(options.location, tables[0].name, "y,x", ndim=2)).grid
    # The tables are 1-based, with 0 for no-data. A negative index marks nearest-neighbour infill.
    indices = (np.abs(np.nan_to_num(unpack_cf_values(v.read(), v.attrs))) - 1 for v in tables)
    rows, columns = (
        np.where(i < n, i, -1).astype(np.int32) for i, n in zip(indices, cube.stored.shape, strict=False)
    )
    lookup = SwathLookup(grid, rows, columns).to_coords() if grid.transform and grid.crs else {}
    return replace(cube, coords=cube.coords | lookup)


def _read_neon(variables: Sequence[FileVariable], options: ReadOptions) -> RawCube:
    """Open the reflectance, or the requested image, of NEON's Airborne Observation Platform."""
    reflectance = next(variable for variable in variables if variable.name.endswith(_NEON_CUBE))
    if options.variable is None and options.ndim == 3:
        options = replace(options, variable=reflectance.name, axes=options.axes or "y,x,band")
    scale = 1 / np.asarray(reflectance.attrs.get("Scale_Factor", 1), float)  # NEON's is a divisor
    scaled = replace(reflectance, attrs={**reflectance.attrs, "scale_factor": scale})
    cube = read_cf_cube([scaled if v is reflectance else v for v in variables], options)
    good_band = cube.bands.good_band
    if (wavelength := cube.bands.wavelength) is not None:
        attributes = read_group_attributes(options.location, reflectance.group)
        for low, high in select_keys(attributes, *_NEON_ABSORPTION_WINDOWS).values():
            good_band = good_band & ((wavelength < low) | (wavelength > high))
    texts = {
        v.base_name: v.read().astype(str).item()
        for v in variables
        if v.base_name in ("map_info", "epsg code")
    }
    grid = parse_map_info(cube.stored.shape[:2], texts.get("map_info"))
    if "epsg code" in texts:
        grid = replace(grid, crs=convert_epsg_to_wkt(texts["epsg code"]))
    return replace(cube, coords=grid.to_coords(), bands=replace(cube.bands, good_band=good_band))


@dataclass(frozen=True)
class _PrismaSource:
    """Selected bands of one or two detector cubes of shape (y, band, x), read as one (y, x, band) array."""

    location: str
    names: tuple[str, ...]
    band_indices: tuple[tuple[int, ...], ...]  # per detector
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, window: Window) -> Values:
        blocks = read_hdf5_windows(self.location, self.names, (window[0], slice(None), window[1]))
        selected = [block.take(bands, axis=1) for block, bands in zip(blocks, self.band_indices, strict=True)]
        return np.concatenate(selected, axis=1).transpose(0, 2, 1)[..., window[2]]


def _read_prisma(variables: Sequence[FileVariable], options: ReadOptions) -> RawCube:
    """Open both detectors of ASI's PRISMA (levels 1 to 2D) as one cube, or the requested image."""
    location = options.location
    attributes = read_group_attributes(location)
    images = [v for v in variables if _PRISMA_CUBE.fullmatch(v.name)]
    images.sort(key=lambda v: v.base_name != "vnir_cube")
    if options.variable is not None or options.ndim == 2:
        requested = [v for v in images if v.base_name == str(options.variable).lower()]
        images = requested or [select_variable(variables, options)]
    image = images[0]
    if image.base_name in _PRISMA_DETECTORS:
        cube = _join_prisma_detectors(location, images, attributes)
    else:
        axes = options.axes or ("y,band,x" if len(image.shape) == 3 else "y,x")
        cube = read_cf_cube([image], replace(options, variable=image.name, axes=axes))
    utm_grid = _parse_prisma_grid(image, cube.stored.shape[:2], attributes)
    grid = utm_grid or _read_swath_grid(location, image, variables, cube.stored)
    return replace(cube, coords=grid.to_coords())


def _join_prisma_detectors(
    location: str, images: Sequence[FileVariable], attributes: Mapping[str, Any]
) -> RawCube:
    """Concatenate the acquired bands of each detector, in ascending wavelength order per detector."""
    try:
        tables = [_parse_prisma_bands(attributes, image) for image in images]
    except KeyError as error:
        raise InputError(f"{location} has PRISMA's layout, but lacks the attribute {error}.") from error
    indices = tuple(tuple(int(i) for i in np.argsort(table[0]) if table[0, i] > 0) for table in tables)
    centres, widths, scale, offset = np.hstack([t[:, i] for t, i in zip(tables, indices, strict=True)])
    first = images[0]
    names = tuple(image.name for image in images)
    source = _PrismaSource(location, names, indices, (*first.shape[::2], len(centres)), first.source.dtype)
    rows, _, columns = first.chunks or (1, *first.shape[1:])
    stored = create_lazy_cube(location, source, (rows, columns), compute_source_fingerprint(location), names)
    bands = parse_band_metadata(
        location, len(centres), wavelength=centres, fwhm=widths, units="nm", scale=scale, offset=offset
    )
    # A 0 in one band is a measurement, as in a water absorption band. No-data is 0 in every band.
    return RawCube(stored, {}, bands, keep=stored.any(axis=2))


def _parse_prisma_bands(attributes: Mapping[str, Any], image: FileVariable) -> Floats:
    """Return an array (4, band) of centres (0 if not acquired), widths, gains and offsets."""
    detector = _PRISMA_DETECTORS[image.base_name]
    if "PRS_L1" in image.name:
        scale = 1 / np.float64(attributes[f"ScaleFactor_{detector}"])
        offset = -attributes[f"Offset_{detector}"]
    else:
        offset = np.float64(attributes[f"L2Scale{detector}Min"])
        scale = (np.float64(attributes[f"L2Scale{detector}Max"]) - offset) / _PRISMA_FULL_SCALE
    is_acquired = np.not_equal(attributes.get(f"List_Cw_{detector}_Flags", 1), 0)
    centres = attributes[f"List_Cw_{detector}"] * is_acquired
    widths = attributes[f"List_Fwhm_{detector}"]
    return np.array(np.broadcast_arrays(centres, widths, scale, offset), np.float64)


def _parse_prisma_grid(
    image: FileVariable, shape: tuple[int, int], attributes: Mapping[str, Any]
) -> Grid | None:
    """Return the UTM grid of a level 2D product, whose corner attributes are pixel centres."""
    swath = re.search(r"PRS_L2D_(HCO|PCO)", image.name)
    keys = ("Product_ULcorner_easting", "Product_ULcorner_northing", "Epsg_Code")
    if swath is None or not all(key in attributes for key in keys):
        return None
    east, north, epsg = (float(np.ravel(attributes[key])[0]) for key in keys)
    size = _PRISMA_PIXEL_METRES[swath[1]]
    return Grid(shape, convert_epsg_to_wkt(epsg), (size, 0.0, east - size / 2, 0.0, -size, north + size / 2))


def _read_tanager(variables: Sequence[FileVariable], options: ReadOptions) -> RawCube:
    """Open the requested image of Planet's Tanager, by default the reflectance or else the radiance."""
    location = options.location
    cubes = [v for v in variables if _TANAGER_CUBE.fullmatch(v.name)]
    main = min(cubes, key=lambda v: v.base_name == "toa_radiance")
    image = main if options.variable is None and options.ndim == 3 else select_variable(variables, options)
    is_cube = len(image.shape) == 3
    keys = [key for key in _TANAGER_BAND_ATTRIBUTES if is_cube and key in main.attrs]
    vectors = [FileVariable(key, np.ravel(main.attrs[key])) for key in keys]
    axes = options.axes or ("band,y,x" if is_cube else "y,x")
    cube = read_cf_cube([image, *vectors], replace(options, variable=image.name, axes=axes))
    if "/SWATHS/" in image.name:  # the "basic" product; "ortho" is on a UTM grid
        grid = _read_swath_grid(location, image, variables, cube.stored)
    else:
        epsg = read_group_attributes(location, "HDFEOS/GRIDS/HYP").get("epsg_code")
        grid = _read_projected_grid(cube.stored.shape[:2], variables, epsg)
    nodata = _find_sibling_field(image, variables, "nodata_pixels")
    if nodata is not None and is_cube:
        cube = replace(cube, keep=open_layer(location, nodata, cube.stored) == 0)
    return replace(cube, coords=grid.to_coords())


def _find_sibling_field(
    image: FileVariable, variables: Sequence[FileVariable], *names: str
) -> FileVariable | None:
    """Return the first of the named fields that is in the same HDF-EOS5 swath or grid as ``image``."""
    group = image.name.rsplit("/", 2)[0]
    fields = {v.base_name: v for v in variables if v.name.startswith(f"{group}/")}
    return next((fields[name] for name in names if name in fields), None)


def _read_swath_grid(
    location: str, image: FileVariable, variables: Sequence[FileVariable], stored: da.Array
) -> Grid:
    """Return a grid with per-pixel longitude and latitude, if the HDF-EOS5 swath has them."""
    shape = stored.shape[:2]
    lon = _find_sibling_field(image, variables, "longitude", "longitude_vnir")
    lat = _find_sibling_field(image, variables, "latitude", "latitude_vnir")
    if lon is None or lat is None or not lon.shape == lat.shape == shape:
        return Grid(shape)
    x, y = (open_layer(location, variable, stored) for variable in (lon, lat))
    is_valid = (abs(x) <= 360) & (abs(y) <= 90)
    return Grid(shape, WGS84, None, (da.where(is_valid, x, np.nan), da.where(is_valid, y, np.nan)))


def _read_projected_grid(shape: tuple[int, int], variables: Sequence[FileVariable], epsg: int | None) -> Grid:
    """Return the HDF-EOS5 grid between the outer corners in ``StructMetadata.0``."""
    texts = (np.ravel(v.read()).astype(str)[0] for v in variables if v.base_name == "structmetadata.0")
    fields = dict(re.findall(r"(\w+)\s*=\s*(\([^)]*\)|\S+)", next(texts, "")))
    if not {"UpperLeftPointMtrs", "LowerRightMtrs"} <= fields.keys():
        return Grid(shape)
    west, north = map(float, fields["UpperLeftPointMtrs"].strip("()").split(","))
    east, south = map(float, fields["LowerRightMtrs"].strip("()").split(","))
    if epsg is None and fields.get("Projection", "").endswith("UTM") and "ZoneCode" in fields:
        zone = int(fields["ZoneCode"])
        epsg = _UTM_NORTH + zone if zone > 0 else _UTM_SOUTH - zone
    transform = ((east - west) / shape[1], 0.0, west, 0.0, (south - north) / shape[0], north)
    return Grid(shape, None if epsg is None else convert_epsg_to_wkt(epsg), transform)
