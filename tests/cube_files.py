"""Writers of small image files for tests, independent of the package."""

import h5netcdf
import numpy as np
import rasterio

NORTH_UP = (30.0, 0.0, 384342.37, 0.0, -30.0, 5818392.35)
ROTATED = (17.25, 5.0, 384342.37, 10.0, -8.5, 5818392.35)
UTM = rasterio.CRS.from_epsg(32633).to_wkt()
WAVELENGTHS = np.array([450.0, 550.0, 650.0, 1400.0, 2200.0])
EMIT_GEOTRANSFORM = (10.0, 0.001, 0.0, 50.0, 0.0, -0.001)


def make_values(dtype="int16", shape=(7, 9, 5)):
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def write_envi(directory, cube, *lines, interleave="bsq", offset=0, name="scene.img", reformat=str):
    order = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}[interleave]
    code = {"u1": 1, "i2": 2, "i4": 3, "f4": 4, "f8": 5, "c8": 6, "u2": 12}[cube.dtype.str[1:]]
    header = [
        "ENVI",
        *(f"{key} = {length}" for key, length in zip(("lines", "samples", "bands"), cube.shape, strict=True)),
        f"data type = {code}",
        f"interleave = {interleave}",
        f"byte order = {int(cube.dtype.byteorder == '>')}",
        f"header offset = {offset}",
        *lines,
    ]
    (directory / "scene.hdr").write_bytes(reformat("\n".join(header) + "\n").encode())
    (directory / name).write_bytes(bytes(offset) + cube.transpose(order).tobytes())
    return directory / name


def format_envi_list(key, numbers):
    return f"{key} = {{{', '.join(map(str, numbers))}}}"


def write_tiff(path, cube, transform=NORTH_UP, **options):
    height, width, count = np.atleast_3d(cube).shape
    georeference = {"crs": UTM, "transform": rasterio.Affine(*transform)}
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=cube.dtype, **georeference, **options
    ) as raster:
        raster.write(np.atleast_3d(cube).transpose(2, 0, 1))
    return path


def write_matlab_73(path, **arrays):
    import h5py

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            matlab_class = {"float64": "double", "float32": "single"}.get(array.dtype.name, array.dtype.name)
            file.create_dataset(name, data=np.atleast_2d(array).T).attrs["MATLAB_class"] = np.bytes_(
                matlab_class
            )
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def write_emit(path, cube):
    """Write a swath rotated by 90 degrees against its padded map grid. Return its lon and lat."""
    rows, columns = np.indices(cube.shape[:2])
    glt_y, glt_x = (np.pad(np.rot90(index + 1), 1).astype("int32") for index in (rows, columns))
    lon, lat = 10 + 0.001 * (rows + 1.5), 50 - 0.001 * (cube.shape[1] - columns + 0.5)
    swath, ortho = ("downtrack", "crosstrack"), ("ortho_y", "ortho_x")
    with h5netcdf.File(path, "w") as file:
        file.dimensions = dict(zip((*swath, "bands", *ortho), (*cube.shape, *glt_x.shape), strict=True))
        file.attrs["geotransform"] = EMIT_GEOTRANSFORM
        file.attrs["spatial_ref"] = rasterio.CRS.from_epsg(4326).to_wkt()
        file.create_variable("reflectance", (*swath, "bands"), data=cube, fillvalue=-9999)
        for name, data in {"lon": lon, "lat": lat, "elev": lat * 0}.items():
            file.create_variable(f"/location/{name}", swath, data=data, fillvalue=-9999)
        for name, data in {"glt_x": glt_x, "glt_y": glt_y}.items():
            file.create_variable(f"/location/{name}", ortho, data=data, fillvalue=0)
        good = np.array([1, 1, 1, 0, 1], "u1")
        for name, data in {
            "wavelengths": WAVELENGTHS,
            "fwhm": np.full(5, 8.5),
            "good_wavelengths": good,
        }.items():
            file.create_variable(f"/sensor_band_parameters/{name}", ("bands",), data=data)
    return lon, lat
