"""Each file format, tested on generated files."""

import numpy as np
import pytest
import rasterio
import scipy.io
import xarray as xr
import zarr
from cube_files import (
    NORTH_UP,
    ROTATED,
    UTM,
    WAVELENGTHS,
    format_envi_list,
    make_values,
    write_envi,
    write_matlab_73,
    write_tiff,
)
from numpy.testing import assert_allclose, assert_array_equal

from milmd_dask.errors import InputError, MilmdError
from milmd_dask.io.cubes.open import open_cube, open_raster
from milmd_dask.io.geo.grid import get_grid
from milmd_dask.parallel.task_names import is_content_addressed


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    """Shrink blocks so that read windows split both the rows and the columns of these small files."""
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 80)


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
@pytest.mark.parametrize("dtype", ["u1", "<i2", ">i2", ">f4", "<f8"])
def test_envi_reads_every_interleave_and_byte_order(tmp_path, interleave, dtype):
    cube = open_cube(write_envi(tmp_path, make_values(dtype), interleave=interleave, offset=13))
    assert cube.dims == ("y", "x", "band") and cube.data.npartitions > 1 and is_content_addressed(cube.data)
    assert cube.dtype == ("f8" if dtype == "<f8" else "f4")
    assert_array_equal(cube, make_values())


@pytest.mark.parametrize(
    "reformat",
    [
        str.upper,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text + "; bands = 99\nfwhm =\ndata ignore value = \nmap info = {}\ndescription = {µm}\n",
        lambda text: text.replace(", ", ",\n "),
    ],
)
@pytest.mark.parametrize(("binary", "opened_name"), [("scene", "scene.hdr"), ("scene.bsq", "scene.bsq")])
def test_envi_accepts_header_formatting_variants(tmp_path, reformat, binary, opened_name):
    lines = format_envi_list("bbl", [1.0, 0.0, 1.0, 1.0, 1.0]), format_envi_list("wavelength", WAVELENGTHS)
    write_envi(tmp_path, make_values(), *lines, name=binary, reformat=reformat)
    cube = open_cube(tmp_path / opened_name)
    assert_array_equal(cube, make_values() * [1, np.nan, 1, 1, 1])
    assert_array_equal(cube.good_band, [True, False, True, True, True])
    assert_array_equal(cube.wavelength, WAVELENGTHS)


def test_envi_masks_fill_before_scaling(tmp_path):
    raw, gains = make_values(), np.array([1, 2, 3, 4, 0.5])
    raw[0, 0], raw[1, 1, 1], raw[..., 3] = -100, -50, -100  # -50 scales to the fill, and is data
    lines = (
        format_envi_list("data gain values", gains),
        format_envi_list("data offset values", [0, 0, 1, 1, 1]),
    )
    path = write_envi(tmp_path, raw, *lines, "data ignore value = -100", "reflectance scale factor = 10")
    assert_allclose(open_cube(path), np.where(raw == -100, np.nan, raw * gains + [0, 0, 1, 1, 1]) / 10, 1e-6)


@pytest.mark.parametrize(
    ("divisor", "units"), [(1e3, "Micrometers"), (1e3, ""), (1, "Unknown"), (1e9, "Meters")]
)
def test_envi_wavelengths_are_nanometres_in_file_order(tmp_path, divisor, units):
    lines = (
        format_envi_list("wavelength", WAVELENGTHS[::-1] / divisor),
        format_envi_list("fwhm", [10 / divisor] * 5),
    )
    cube = open_cube(write_envi(tmp_path, make_values(), *lines, f"wavelength units = {units}"))
    assert_allclose(cube.wavelength, WAVELENGTHS[::-1])
    assert_allclose(cube.fwhm, 10)


def test_envi_rotated_grid_matches_gdal(tmp_path):
    path = write_envi(
        tmp_path, make_values(), "map info = {UTM, 1, 1, 5e5, 4e6, 5, 5, 11, North, WGS-84, rotation=30}"
    )
    grid = get_grid(open_cube(path))
    with rasterio.open(path) as raster:
        assert grid.transform == raster.transform[:6] and grid.transform[1] != 0
    assert rasterio.CRS.from_wkt(grid.crs).to_epsg() == 32611


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lines = 8", "630 bytes.*720"),
        ("wavelength = {1, 2}", "5 bands but 2 wavelength"),
        ("interleave = zigzag", "unknown interleave"),
        ("samples =", "does not declare samples"),
        ("bbl = {1, 1", "close every brace"),
        ("file compression = 1", "compressed"),
        ("bbl = {1, yes, 1, 1, 1}", "yes"),
    ],
)
def test_envi_rejects_invalid_header_on_open(tmp_path, line, message):
    with pytest.raises(MilmdError, match=message):
        open_cube(write_envi(tmp_path, make_values(), line))


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED])
def test_geotiff_reads_band_metadata_and_mask(tmp_path, transform):
    raw = make_values()
    path = write_tiff(tmp_path / "a.tif", raw, transform, nodata=int(raw[0, 0, 0]))
    with rasterio.open(path, "r+") as raster:
        raster.scales = [0.5] * 5
        raster.write_mask(raw[..., 0] > 10)
        for band, wavelength in enumerate(WAVELENGTHS, 1):
            raster.update_tags(band, wavelength=wavelength / 1000, bbl=int(band != 5))
    cube = open_cube(path)
    expected = np.where((raw == raw[0, 0, 0]) | (raw[..., :1] <= 10), np.nan, raw / 2) * [1, 1, 1, 1, np.nan]
    assert_array_equal(cube, expected)
    assert_allclose(cube.wavelength, WAVELENGTHS)
    assert get_grid(cube).transform == transform


def test_enmap_reads_bands_from_metadata_file(tmp_path):
    bands = "".join(
        f"<bandID><wavelengthCenterOfBand>{centre}</wavelengthCenterOfBand><FWHMOfBand>7</FWHMOfBand>"
        "<GainOfBand>0.0001</GainOfBand><OffsetOfBand>0</OffsetOfBand></bandID>"
        for centre in WAVELENGTHS
    )
    text = f"<level_X><specific><bandCharacterisation>{bands}</bandCharacterisation></specific></level_X>"
    (tmp_path / "L2A-METADATA.XML").write_text(text)
    cube = open_cube(write_tiff(tmp_path / "L2A-SPECTRAL_IMAGE.TIF", make_values()))
    assert_allclose(cube, make_values() / 1e4, 1e-6)
    assert_array_equal(cube.wavelength, WAVELENGTHS)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("form", ["scipy", "h5netcdf", 2, 3])
def test_open_cube_reads_xarray_netcdf_and_zarr(tmp_path, form, dtype):
    expected = make_values() * 0.5 + 1
    expected[2, 3] = np.nan
    coords = {
        "wavelength": ("wavelength", WAVELENGTHS / 1000, {"units": "um"}),
        "x": 105 + 10.0 * np.arange(9),
        "y": 495 - 10.0 * np.arange(7),
        "crs": ((), 0, {"crs_wkt": UTM}),
    }
    stored = expected.transpose(2, 1, 0)[None]
    dataset = xr.Dataset({"rho": (("time", "wavelength", "x", "y"), stored, {"grid_mapping": "crs"})}, coords)
    dataset["rho"].encoding = {"dtype": dtype, "scale_factor": 0.5, "add_offset": 1.0, "_FillValue": -9}
    path = tmp_path / "scene"
    dataset.to_netcdf(path, engine=form) if isinstance(form, str) else dataset.to_zarr(path, zarr_format=form)
    cube = open_cube(path)
    assert_array_equal(cube, expected)
    assert_allclose(cube.wavelength, WAVELENGTHS)
    assert (get_grid(cube).transform, get_grid(cube).crs) == ((10, 0, 100, 0, -10, 500), UTM)


@pytest.mark.parametrize("version", [2, 3])
def test_sparse_zarr_fill_value_is_data(tmp_path, version):
    array = zarr.create_array(tmp_path, shape=(7, 9, 5), chunks=(2, 2, 2), dtype="i2", zarr_format=version)
    array[:2] = make_values()[:2]
    assert_array_equal(open_cube(tmp_path, nodata=False), array[:])


def test_neon_applies_scale_fill_and_absorption_windows(tmp_path):
    import h5py

    raw = make_values()
    raw[0, 0] = -9999
    with h5py.File(tmp_path / "neon.h5", "w") as file:
        group = file.create_group("SJER/Reflectance")
        group.attrs["Band_Window_1_Nanometers"] = [1340, 1445]
        group["Reflectance_Data"] = raw
        group["Reflectance_Data"].attrs.update(Scale_Factor=10000.0, Data_Ignore_Value=-9999.0)
        group["Metadata/Spectral_Data/Wavelength"] = WAVELENGTHS
        group["Metadata/Ancillary_Imagery/Weather_Quality_Indicator"] = raw[..., :3]
        group["Metadata/Coordinate_System/EPSG Code"] = "32611"
        group["Metadata/Coordinate_System/Map_Info"] = "UTM, 1, 1, 257000, 4112000, 1, 1, 11, North, WGS-84"
    cube = open_cube(tmp_path / "neon.h5")
    assert_allclose(cube, np.where(raw < 0, np.nan, raw / 1e4) * [1, 1, 1, np.nan, 1], 1e-6)
    assert get_grid(cube).transform == (1, 0, 257000, 0, -1, 4112000)


@pytest.fixture(params=["v5", "v7.3"])
def write_matlab(request, tmp_path):
    def write(**arrays):
        if request.param == "v7.3":
            return write_matlab_73(tmp_path / "a.mat", **arrays)
        scipy.io.savemat(tmp_path / "a.mat", arrays)
        return tmp_path / "a.mat"

    return write


def test_matlab_selects_only_candidate(write_matlab):
    path = write_matlab(cube=make_values(), labels=make_values()[..., 0], wavelengths=WAVELENGTHS)
    assert_array_equal(open_cube(path), make_values())
    assert_array_equal(open_cube(path).wavelength, WAVELENGTHS)
    assert_array_equal(open_raster(path), make_values()[..., 0])


def test_matlab_error_lists_several_cubes(write_matlab):
    path = write_matlab(raw=make_values(), clean=make_values() + 1)
    with pytest.raises(InputError, match=r"--variable.*clean \(7, 9, 5\)"):
        open_cube(path)
    with pytest.raises(InputError, match=r"'other'.*raw"):
        open_cube(path, variable="other")
    assert_array_equal(open_cube(path, variable="clean"), make_values() + 1)


@pytest.mark.parametrize("hint", [{"wavelength": WAVELENGTHS}, {"truth": make_values()[..., 0]}])
def test_matlab_infers_bands_first_from_other_variables(write_matlab, hint):
    assert_array_equal(open_cube(write_matlab(cube=make_values().transpose(2, 0, 1), **hint)), make_values())


def test_matlab_error_lists_ambiguous_axis_orders(write_matlab):
    path = write_matlab(cube=make_values(shape=(5, 8, 8)))
    with pytest.raises(InputError, match=r"band,y,x \(5 bands\) or y,x,band \(8 bands\)"):
        open_cube(path)
    assert_array_equal(open_cube(path, axes="band,y,x"), make_values(shape=(5, 8, 8)).transpose(1, 2, 0))


def test_matlab_reads_bands_by_pixels_matrix(write_matlab):
    matrix = make_values().reshape(63, 5, order="F").T
    assert_array_equal(
        open_cube(write_matlab(Y=matrix, nRow=np.array(7.0), nCol=np.array(9.0))), make_values()
    )
    assert_array_equal(open_cube(write_matlab(Y=matrix), axes="band,x,y=7"), make_values())
    assert_array_equal(
        open_cube(write_matlab(Y=make_values().reshape(63, 5)), axes=["y", "x=9", "band"]), make_values()
    )


@pytest.mark.parametrize("axes", ["band,x,y", "band,x,y=8", "y,band,x=9", "y,y", "rows,columns", "y=6,x"])
def test_open_cube_rejects_axes_that_mismatch_shape(tmp_path, axes):
    np.save(tmp_path / "a.npy", np.ones((5, 63)))
    with pytest.raises(InputError, match="do not fit"):
        open_cube(tmp_path / "a.npy", axes=axes)


def test_matlab_v5_rejects_large_variable_on_open(tmp_path, monkeypatch):
    monkeypatch.setattr("milmd_dask.io.cubes.formats.array_files.MAX_WHOLE_READ_BYTES", 100)
    scipy.io.savemat(tmp_path / "a.mat", {"cube": make_values()})
    with pytest.raises(InputError, match=r"-v7\.3"):
        open_cube(tmp_path / "a.mat")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "f2", ">u2", "i8"])
@pytest.mark.parametrize("shape", [(7, 9, 5), (7, 9), (1, 9, 5)])
def test_npy_reads_every_order_dtype_and_shape(tmp_path, order, dtype, shape):
    np.save(tmp_path / "a.npy", np.asarray(make_values(dtype, shape), order=order))
    assert_array_equal(open_cube(tmp_path / "a.npy"), np.atleast_3d(make_values(dtype, shape)))


@pytest.mark.parametrize(
    "array",
    [
        np.ones(4),
        np.ones((2, 3, 4, 5)),
        np.ones((0, 3, 4)),
        make_values("c8"),
        make_values("O"),
        make_values("U3"),
    ],
)
def test_npy_rejects_non_cube_array(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=r"a\.npy"):
        open_cube(tmp_path / "a.npy")


@pytest.mark.parametrize(
    "start", [b"", b"text", b"II*\0", b"\x89HDF\r\n\x1a\n", b"CDF\x01", b"\x93NUMPY", b"MATLAB"]
)
def test_damaged_file_raises_one_line_error(tmp_path, start):
    if b"HDF" in start:
        pytest.importorskip("h5py")
    (tmp_path / "broken").write_bytes(start)
    with pytest.raises(MilmdError, match="broken") as raised:
        open_cube(tmp_path / "broken")
    assert "\n" not in str(raised.value)


def test_open_cube_reads_urls(tmp_path):
    write_envi(tmp_path, make_values(), interleave="bil")
    write_tiff(tmp_path / "a.tif", make_values())
    write_matlab_73(tmp_path / "a.mat", cube=make_values())
    for name in ("scene.hdr", "a.tif", "a.mat"):
        assert_array_equal(open_cube(f"local://{tmp_path}/{name}"), make_values())


def test_open_raster_keeps_values_and_class_names(tmp_path):
    labels = make_values("u1", (7, 9, 1)) % 3
    envi = write_envi(tmp_path, labels, "class names = {none, road, =roof}", "data ignore value = 0")
    tiff = write_tiff(tmp_path / "a.tif", labels, nodata=0)
    names = "".join(f"<Category>{name}</Category>" for name in ("none", "road", "=roof"))
    band = f'<PAMRasterBand band="1"><CategoryNames>{names}</CategoryNames></PAMRasterBand>'
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    for raster in map(open_raster, (envi, tiff)):
        assert_array_equal(raster.data.compute(), labels[..., 0], strict=True)
        assert raster.attrs == {"nodata": 0, "class_names": {0: "none", 1: "road", 2: "=roof"}}
    with pytest.raises(InputError, match="5 bands"):
        open_raster(write_tiff(tmp_path / "b.tif", make_values()))
