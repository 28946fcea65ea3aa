"""Open cubes and label rasters from any supported file or array as DataArrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import dask.array as da
import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.io.cubes.arrays import (
    BORDER_ATTRIBUTE,
    ORIGIN_KEY,
    CubeOrigin,
    as_array,
    check_array_type,
    is_instance_of,
    is_path,
    parse_array,
    reorder_axes,
    select_dataset_image,
)
from milmd_dask.io.cubes.axes import CUBE_AXES, find_band_axis, squeeze_axes
from milmd_dask.io.cubes.decoding import check_band_axis, decode_cube, describe_border, resolve_nodata
from milmd_dask.io.cubes.dispatch import read_band_paths, read_raw_cube
from milmd_dask.io.cubes.formats.cube_store import to_store_dataset
from milmd_dask.io.cubes.lazy_cube import rechunk_pixels
from milmd_dask.io.cubes.raw_cube import BandMetadata, RawCube, ReadOptions
from milmd_dask.io.cubes.scenes import list_band_files
from milmd_dask.io.files.lazy import choose_pixel_chunks
from milmd_dask.io.files.paths import resolve_input_path, resolve_path
from milmd_dask.io.geo.grid import (
    CENTRE_OFFSET_KEY,
    Grid,
    find_named_spatial_dims,
    get_grid,
    get_spatial_dims,
)
from milmd_dask.io.store.overwrite_policy import check_output
from milmd_dask.numerics.spectral.decoding import UNBOUNDED_RANGE, get_decoded_dtype
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.execution import run_inline
from milmd_dask.parallel.subgraphs import compute_in_thread
from milmd_dask.types import CubeLike, PathLike

if TYPE_CHECKING:
    import xarray as xr


def open_cube(
    path: CubeLike | Sequence[PathLike],
    *,
    variable: str | None = None,
    axes: str | Sequence[str] | None = None,
    drop: Iterable[tuple[float, float]] = (),
    mask: CubeLike | None = None,
    nodata: float | Literal[False] | None = None,
) -> xr.DataArray:
    """Open a cube as a lazy array of physical values, with NaN for no-data.

    Parameters
    ----------
    path : path or array
        ENVI, GeoTIFF, NetCDF, HDF5, MATLAB, ``.npy`` or Zarr; or any array or Dataset. For one file per
        band: a list of paths, a glob pattern or their directory.
    variable : str, optional
        The array to read if the source holds several.
    axes : str, optional
        The axis order, such as ``"band,y,x"``, if the source does not declare it.
    drop : list of (low, high)
        Wavelength ranges to mark as bad bands, in nanometres.
    mask : path or array of shape (y, x), optional
        Pixels are kept where the mask is neither zero nor no-data. A georeferenced mask may use any grid.
    nodata : float or False, optional
        A stored no-data value, in addition to any that the source declares. By default, a spectrum that
        repeats along the image's edge is masked with a warning. An undeclared value such as -9999
        elsewhere is an error when its pixels are read. False disables both checks.

    Returns
    -------
    xarray.DataArray of shape (y, x, band)
        Bands keep the source's order. Bad bands are all NaN, and False in the coordinate ``good_band``.

    Examples
    --------
    >>> stored = np.arange(24, dtype="int16").reshape(4, 2, 3)
    >>> cube = open_cube(stored, axes="band,y,x", nodata=0)
    >>> cube.shape, cube[0, 0].values.tolist()
    ((2, 3, 4), [nan, 6.0, 12.0, 18.0])
    """
    return _to_data_array(prepare_cube(path, variable, axes, drop, mask, nodata), path)


def open_or_load_cube(path: PathLike, max_load_bytes: int, **options: Any) -> xr.DataArray:
    """Open a cube like ``open_cube``, but load it once, in this thread, if it fits in ``max_load_bytes``."""
    return _to_data_array(prepare_cube(path, max_load_bytes=max_load_bytes, **options), path)


def ingest(
    source: CubeLike | Sequence[PathLike],
    path: PathLike,
    *,
    overwrite: bool = False,
    variable: str | None = None,
    axes: str | Sequence[str] | None = None,
    drop: Iterable[tuple[float, float]] = (),
    mask: CubeLike | None = None,
    nodata: float | Literal[False] | None = None,
) -> None:
    """Copy a cube into a Zarr store that is fast to read. An interrupted copy resumes.

    Values keep the source's dtype, so integers stay compact.

    Parameters
    ----------
    source : path or array
        Any input of ``open_cube``.
    path : path
        The Zarr store to write, which ``open_cube`` reads.
    overwrite : bool
        Replace an existing store after the new one is complete.
    variable, axes, drop, mask, nodata
        As in ``open_cube``. Their effect is saved in the store.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     ingest(np.arange(24).reshape(2, 3, 4), f"{directory}/cube.zarr")
    ...     open_cube(f"{directory}/cube.zarr").shape
    (2, 3, 4)
    """
    from milmd_dask.io.store.stores import write_store

    inputs = [location for value in (source, mask) for location in _get_source_encoding(value).values()]
    check_output(path, "cube", overwrite, [*inputs, *list_band_files(source)])
    cube = prepare_cube(source, variable, axes, drop, mask, nodata)
    write_store(to_store_dataset(cube), path, "cube", overwrite=overwrite)


def open_raster(path: CubeLike, variable: str | None = None) -> xr.DataArray:
    """Open a label raster or mask with its stored values.

    Parameters
    ----------
    path : path or array
        Any input of ``open_cube`` that has one band.
    variable : str, optional
        The array to read if the source holds several.

    Returns
    -------
    xarray.DataArray of shape (y, x)
        Lazy unless the input is in memory. No-data that the source declares by a value, a valid range or
        a mask becomes ``attrs["nodata"]`` or NaN. ``attrs["class_names"]`` is {value: name}.

    Examples
    --------
    >>> open_raster(np.ma.masked_equal([[1, 2], [0, 255]], 255)).values.tolist()
    [[1.0, 2.0], [0.0, nan]]
    """
    import xarray as xr

    name = resolve_input_path(path) if is_path(path) else "The raster"  # type: ignore[arg-type]
    options = ReadOptions(name, variable, ndim=2)
    cube = read_raw_cube(options) if is_path(path) else _parse_raster(path, options)
    values = cube.stored
    if values.shape[2] != 1:
        raise InputError(f"{name} has {values.shape[2]} bands, but labels and masks have one. Pass one band.")
    nodata = next((fill for fill in cube.fills if not np.isnan(fill)), None)
    limits = np.iinfo(values.dtype) if values.dtype.kind in "iu" else None
    has_simple_fill = nodata is None or (limits is not None and len(cube.fills) == 1)
    if cube.keep is not None or cube.valid_range != UNBOUNDED_RANGE or not has_simple_fill:
        unscaled = BandMetadata(np.ones(1, bool), np.ones(1), np.zeros(1))
        values = decode_cube(replace(cube, bands=unscaled, border=None))
        if nodata is not None and limits is not None and limits.min <= nodata <= limits.max:
            values = np.where(np.isnan(values), nodata, values).astype(cube.stored.dtype)
    attributes = {"nodata": nodata, "class_names": cube.class_names}
    raster = xr.DataArray(values[..., 0], cube.coords, CUBE_AXES[:2], "raster", attributes)
    raster.encoding = _get_source_encoding(path)
    return raster


def _to_data_array(cube: RawCube, source: Any) -> xr.DataArray:
    import xarray as xr

    coords = cube.coords | {"good_band": ("band", cube.bands.good_band)} | cube.bands.spectral_coords
    if cube.bands.names is not None:
        coords["band"] = cube.bands.names
    array = xr.DataArray(
        decode_cube(cube), coords, CUBE_AXES, "cube", {BORDER_ATTRIBUTE: describe_border(cube)}
    )
    array.encoding = _get_source_encoding(source)
    if array.chunks:
        array.encoding[ORIGIN_KEY] = CubeOrigin(array.data.name, cube)
    return array


def _get_source_encoding(source: Any) -> dict[Any, Any]:
    """Return xarray's encoding for the file that ``source`` names or was read from; empty if none."""
    location = resolve_path(source) if is_path(source) else getattr(source, "encoding", {}).get("source")
    return {"source": location} if location else {}


def prepare_cube(
    source: Any,
    variable: str | None = None,
    axes: str | Sequence[str] | None = None,
    drop: Iterable[tuple[float, float]] = (),
    mask: Any = None,
    nodata: float | None = None,
    max_load_bytes: int = 0,
) -> RawCube:
    """Read ``source`` and apply the options. The result is lazy unless it fits in ``max_load_bytes``."""
    if band_files := list_band_files(source):
        options = ReadOptions(band_files[0], variable, axes)
        options.reject_variable_and_axes()
        cube = read_band_paths(band_files)
    else:
        options = ReadOptions(resolve_input_path(source) if is_path(source) else "The cube", variable, axes)
        cube = read_raw_cube(options) if is_path(source) else _parse_cube(source, options)
    is_small = cube.stored.size * get_decoded_dtype(cube.stored.dtype).itemsize <= max_load_bytes
    if is_small:
        stored, keep = compute_in_thread([cube.stored, cube.keep])
        cube = replace(cube, stored=stored, keep=keep)
    cube = resolve_nodata(replace(cube, bands=_drop_ranges(cube.bands, list(drop))), nodata, options.location)
    if not (isinstance(stored := cube.stored, da.Array) or is_small):
        chunks = choose_pixel_chunks(stored.shape, stored.dtype)
        cube = replace(cube, stored=da.from_array(stored, chunks, name=False))
    if mask is None:
        return cube
    keep = _align_mask(mask, cube)
    return replace(cube, keep=keep if cube.keep is None else keep & cube.keep)


def _select_array(source: Any, options: ReadOptions) -> Any:
    if is_instance_of(source, "xarray", "Dataset"):
        return select_dataset_image(source, options)
    check_array_type(source, options.location)
    if options.variable is not None:
        raise InputError(f"variable={options.variable!r} applies only to a file or a Dataset. Omit it.")
    return source


def _parse_cube(source: Any, options: ReadOptions) -> RawCube:
    source = _select_array(source, options)
    if options.axes:
        source = reorder_axes(source, options.axes)
    elif isinstance(source, np.ndarray | da.Array) and source.ndim > 3:
        source = as_array(source).reshape([source.shape[axis] for axis in squeeze_axes(source.shape, 3)])
    parsed = parse_array(source, options.location)
    cube, array, origin = parsed
    stored = cube.stored
    if stored.ndim != 3 or not stored.size:
        raise InputError(f"A cube must be a non-empty array of shape (y, x, band); got shape {stored.shape}.")
    if parsed.has_assumed_axes and not options.axes:
        check_band_axis(stored, options.location)
    if array is None:
        return replace(cube, coords=Grid(stored.shape[:2]).to_coords())
    spatial = {str(n): c.variable for n, c in array.coords.items() if _is_spatial_coord(c)}
    coords = get_grid(array).to_coords() | {name: c for name, c in spatial.items() if name not in ("y", "x")}
    needs_conversion = {"units", CENTRE_OFFSET_KEY}
    coords |= {
        n: spatial[n] for n in ("y", "x") if n in spatial and needs_conversion.isdisjoint(spatial[n].attrs)
    }
    if array.dims[0] != get_spatial_dims(array)[0]:
        stored = stored.transpose(1, 0, 2)
    elif origin:  # a file's stored values are more compact than their decoded copy
        good_band = cube.bands.good_band & origin.bands.good_band
        bands = replace(cube.bands, good_band=good_band, scale=origin.bands.scale, offset=origin.bands.offset)
        return replace(origin, coords=coords, bands=bands)
    return replace(
        cube, stored=rechunk_pixels(stored) if isinstance(stored, da.Array) else stored, coords=coords
    )


def _is_spatial_coord(coord: xr.DataArray) -> bool:
    """Return whether ``coord`` lacks a band axis and can be stored. STAC's properties may be any object."""
    is_storable = coord.dtype != object or all(isinstance(value, str) for value in coord.to_numpy().flat)
    return set(coord.dims) <= set(CUBE_AXES[:2]) and is_storable


def _parse_raster(source: Any, options: ReadOptions) -> RawCube:
    import xarray as xr

    image = _select_array(source, options)
    image = image if isinstance(image, xr.DataArray) else xr.DataArray(as_array(image))
    if image.ndim > 2:
        spatial_dims = find_named_spatial_dims(image.dims) or ()
        singletons = [dim for dim in image.dims if dim not in spatial_dims and image.sizes[dim] == 1]
        image = image.squeeze(singletons[-(image.ndim - 2) :], drop=True)
    if image.ndim != 2 or find_band_axis(image.dims) is not None or image.dtype.kind not in "biuf":
        raise InputError(
            "Labels and masks must be a file, or a numeric array with rows and columns; "
            f"got {image.dtype} of shape {image.shape}."
        )
    image = image.transpose(*get_spatial_dims(image)).drop_vars("band", errors="ignore")
    cube, array, _ = parse_array(image.expand_dims("band", -1), options.location)
    assert array is not None
    names = image.attrs.get("class_names")
    pairs = names.items() if isinstance(names, dict) else enumerate(() if names is None else names)
    class_names = cube.class_names | {int(code): str(name) for code, name in pairs if name}
    return replace(cube, coords=get_grid(array).to_coords(), class_names=class_names)


def _drop_ranges(bands: BandMetadata, ranges: list[tuple[float, float]]) -> BandMetadata:
    if not ranges:
        return bands
    if bands.wavelength is None:
        raise InputError(f"drop={ranges} cannot be applied: the cube declares no wavelengths. Omit drop.")
    if not all(np.shape(bounds) == (2,) and bounds[0] <= bounds[1] for bounds in ranges):
        raise InputError(
            f"drop must list (low, high) ranges in nanometres, such as [(1340, 1445)]; got {ranges}."
        )
    low, high = np.array(ranges, float).T[..., None]
    if ((low > 0) & (high < 100)).any():  # no band is below 100 nm, so nothing would be dropped
        raise InputError(f"drop is in nanometres, but {ranges} looks like micrometres. Multiply it by 1000.")
    good_band = bands.good_band & ~((low <= bands.wavelength) & (bands.wavelength <= high)).any(axis=0)
    if not good_band.any():
        raise InputError(f"drop={ranges} leaves no band. Use narrower ranges.")
    return replace(bands, good_band=good_band)


def _align_mask(mask: Any, cube: RawCube) -> Array:
    """Return ``mask`` as booleans on the grid of ``cube``, True for the pixels to keep."""
    from milmd_dask.io.geo.regrid import regrid_raster

    raster = open_raster(mask)
    values = raster.data
    chunks = cube.stored.chunks[:2] if isinstance(cube.stored, da.Array) else None
    keep = ~np.isnan(values) & (values != 0) & (values != (raster.attrs["nodata"] or 0))
    with run_inline() if chunks is None else nullcontext():  # a loaded cube may be in a task
        return regrid_raster(keep, get_grid(raster), cube.grid, chunks, False, "The mask")
