"""Detect a file's format from its content and call the matching reader."""

from collections.abc import Sequence
from dataclasses import replace

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.cubes.formats.array_files import read_classic_netcdf, read_matlab_cube, read_npy_cube
from milmd_dask.io.cubes.formats.band_variables import read_named_arrays
from milmd_dask.io.cubes.formats.cube_store import read_cube_store
from milmd_dask.io.cubes.formats.dlr import apply_dlr_metadata, find_dlr_image
from milmd_dask.io.cubes.formats.envi import apply_sidecar_header, find_envi_header, read_envi_cube
from milmd_dask.io.cubes.formats.gdal_raster import (
    DRIVERS_BY_FILE_TYPE,
    convert_colours_to_classes,
    find_gdal_driver,
    read_band_files,
    read_gdal_raster,
)
from milmd_dask.io.cubes.formats.hdf5 import list_hdf5_variables, read_hdf5_windows
from milmd_dask.io.cubes.formats.hdf5_products import read_hdf5_product
from milmd_dask.io.cubes.raw_cube import RawCube, ReadOptions
from milmd_dask.io.files import file_types
from milmd_dask.io.files.paths import find_envi_image, get_filesystem
from milmd_dask.io.files.windows import translate_read_errors
from milmd_dask.io.geo.gdal import RasterPage
from milmd_dask.io.store.manifest import read_store_metadata

_ERROR_HINTS = {
    file_types.DIRECTORY: (
        "and not a Zarr store. Pass the image file inside it, or a pattern of band files such as B*.tif."
    ),
    file_types.EMPTY: "with no image in it. Copy it again.",
    file_types.BINARY: "with no ENVI header (.hdr) next to it. Copy the header there.",
    **dict.fromkeys((file_types.ZIP, file_types.GZIP, file_types.TAR), "not an image. Unpack it first."),
    **dict.fromkeys(
        (file_types.EXCEL, file_types.OLD_OFFICE), "not an image. If it lists labels, save it as CSV."
    ),
    file_types.NPZ: "not one image. Load it with numpy.load, and pass one of its arrays.",
    file_types.HDF4: "which is not supported. Convert it with gdal_translate or h4toh5.",
    file_types.CDF5: "which is not supported. Convert it with nccopy -k nc4.",
    file_types.GIT_LFS_POINTER: "not the file itself. Fetch that with git lfs pull.",
    file_types.HTML: "not an image. The download may have needed a login; repeat it.",
}
_DEFAULT_HINT = (
    "not a GeoTIFF, ENVI, NetCDF or other supported image. If it is a raster, convert it with gdal_translate."
)


def read_raw_cube(options: ReadOptions) -> RawCube:
    """Open the image at ``options.location``, in any supported format, as a lazy ``RawCube``."""
    location = options.location
    with translate_read_errors(location):
        is_directory = get_filesystem(location).isdir(location)
        store_metadata = read_store_metadata(location) if is_directory else None
        if store_metadata and not (store_metadata["kind"] == "map" and options.ndim == 2):
            return read_cube_store(options)
        file_type = file_types.detect_file_type(location)
        header = location if location.lower().endswith(".hdr") and not is_directory else None
        if header:
            if (image := find_envi_image(header)) is None:
                raise StoreError(f"No binary file is next to the header {header}. Pass the binary's path.")
            location = image
        elif file_type in (file_types.DIRECTORY, file_types.XML):
            location = find_dlr_image(location) or location
        if location != options.location:
            options = replace(options, location=location)
            file_type = file_types.detect_file_type(location)
        return apply_dlr_metadata(_read_image(options, file_type, header), location)


def _read_image(options: ReadOptions, file_type: str, header: str | None) -> RawCube:
    readers = {
        file_types.NPY: read_npy_cube,
        file_types.MATLAB: read_matlab_cube,
        file_types.HDF5: _read_hdf5_cube,
        file_types.NETCDF: read_classic_netcdf,
        file_types.ZARR: _read_zarr_cube,
    }
    location = options.location
    if file_type in readers:
        return apply_sidecar_header(readers[file_type](options), location)
    driver, header = _find_raster_reader(location, file_type, header)
    if header:
        return read_envi_cube(header, options)
    cube = read_gdal_raster(options, driver)
    return convert_colours_to_classes(cube, location, driver) if options.ndim == 2 else cube


def _find_raster_reader(location: str, file_type: str, header: str | None = None) -> tuple[str, str | None]:
    """Return the GDAL driver of a file, and its header if it is an ENVI image. Raise for any other file."""
    if driver := DRIVERS_BY_FILE_TYPE.get(file_type):
        return driver, None
    if file_type != file_types.DIRECTORY:
        header = header or find_envi_header(location)
        is_envi = header and file_types.detect_file_type(header) == file_types.ENVI_HEADER
        if not is_envi and (driver := find_gdal_driver(location, file_type, has_header=bool(header))):
            return driver, None
        if header:
            return "ENVI", header
    raise InputError(f"{location} is {file_type}, {_ERROR_HINTS.get(file_type, _DEFAULT_HINT)}")


def read_band_paths(locations: Sequence[str]) -> RawCube:
    """Open one raster file per band as a lazy ``RawCube``, in the order of ``locations``."""
    pages = []
    for location in locations:
        with translate_read_errors(location):
            driver, header = _find_raster_reader(location, file_types.detect_file_type(location))
        if header:
            raise InputError(f"{location} is an ENVI image. Join such bands with gdalbuildvrt -separate.")
        pages.append(RasterPage(location, driver))
    with translate_read_errors(locations[0]):
        return read_band_files(pages)


def _read_zarr_cube(options: ReadOptions) -> RawCube:
    from milmd_dask.io.cubes.formats.foreign_zarr import read_foreign_zarr  # Zarr is slow to import

    return read_foreign_zarr(options)


def _read_hdf5_cube(options: ReadOptions) -> RawCube:
    variables = list_hdf5_variables(options.location)
    return read_hdf5_product(variables, options) or read_named_arrays(variables, options, read_hdf5_windows)
