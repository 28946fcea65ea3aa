"""Real third-party files, compared with their reference readers."""

import numpy as np
import pytest
import rasterio
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal

from milmd_dask.errors import InputError
from milmd_dask.io.cubes.open import open_cube, open_raster
from milmd_dask.io.geo.grid import get_grid

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.mark.parametrize("pattern", ["envi/*", "geotiff/*.tif", "enmap/*.tif"])
def test_open_cube_matches_gdal(shared_data, pattern):
    for path in (path for path in (shared_data / "formats").glob(pattern) if path.suffix != ".hdr"):
        cube = open_cube(path, nodata=False)
        with rasterio.open(path) as raster:
            stored = raster.read(masked=True).astype(float).filled(np.nan).transpose(1, 2, 0)
            expected = np.where(cube.good_band, stored * raster.scales + raster.offsets, np.nan)
            assert_allclose(cube, expected, 1e-6, err_msg=path.name)
            assert (get_grid(cube).transform or (1, 0, 0, 0, 1, 0)) == raster.transform[:6]
            assert get_grid(cube).crs == (raster.crs.to_wkt() if raster.crs else None)


def test_geotiff_and_envi_copies_are_equal(shared_data):
    tiff, envi = (open_cube(shared_data / "formats" / name) for name in ("geotiff/enmap.tif", "envi/envi"))
    assert_array_equal(tiff, envi)
    assert get_grid(tiff).transform == get_grid(envi).transform
    assert envi.wavelength[0] == 460


def test_open_cube_reads_real_band_metadata(shared_data):
    formats = shared_data / "formats"
    enmap = open_cube(formats / "enmap/tile_96_0.tif")
    assert_array_equal(np.flatnonzero(~enmap.good_band), np.arange(129, 135))
    assert (enmap.wavelength[0], enmap.fwhm[0]) == (418.24, 6.99561)
    emit = open_cube(formats / "envi/emit20250324t221005_jpl_unmix_ex.hdr")
    assert not emit.good_band.all() and not (emit == np.float32(-0.01)).any()
    for name in ("geotiff/gdal_wl_fwhm.tif", "envi/envi_wl_implicit_um.hdr"):
        assert_allclose(open_cube(formats / name).wavelength, [400, 500])


def test_open_cube_reads_real_neon_file(shared_data):
    import h5py

    cube = open_cube(shared_data / "formats/hdf5/ex.h5")
    with h5py.File(shared_data / "formats/hdf5/ex.h5") as file:
        assert_allclose(cube, file["SJER/Reflectance/Reflectance_Data"][:] / 1e4)
    assert get_grid(cube).transform == (1, 0, 257000, 0, -1, 4112000)
    assert rasterio.CRS.from_wkt(get_grid(cube).crs).to_epsg() == 32611


def test_open_cube_reads_real_gdal_netcdf(shared_data):
    path = shared_data / "formats/hdf5/RGB.nc"
    cube = open_cube(path)[::-1]  # the file's rows run south to north; GDAL flips them
    with rasterio.open(f"netcdf:{path}:Band2") as raster:
        assert_array_equal(cube[..., 1].fillna(0), raster.read(1))
        assert get_grid(cube).transform == pytest.approx(raster.transform[:6])
    assert cube.shape[2] == 3 and "UTM zone 18N" in get_grid(cube).crs


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("formats/mat/test3dmatrix_6.1_SOL2", "test3dmatrix"),
        ("scenes/indian_pines", "cube"),
        ("scenes/SalinasA_corrected", "salinasA_corrected"),
        ("scenes/SalinasA_gt", "salinasA_gt"),
        ("scenes/HYDICE-urban", "data"),
        ("scenes/abu-airport-1", "data"),
        ("scenes/abu-beach-2", "data"),
        ("scenes/an_hsi_image_sub_for_demo", "hsi_img_sub"),
        ("scenes/an_hsi_img_for_class_demo", "hsi_sub"),
        ("scenes/an_hsi_img_for_tgt_det_demo", "hsi_sub"),
    ],
)
def test_open_cube_matches_loadmat(shared_data, name, variable):
    path = shared_data / f"{name}.mat"
    cube = open_cube(path, nodata=False)
    assert_array_equal(cube, np.atleast_3d(scipy.io.loadmat(path)[variable]))
    assert ("wavelength" in cube.coords) == ("an_hsi" in name)


def test_open_cube_reads_real_matlab_layouts(shared_data):
    jasper, pines = shared_data / "scenes/jasperRidge2_R198.mat", shared_data / "scenes/indian_pines.mat"
    assert_array_equal(open_cube(jasper), scipy.io.loadmat(jasper)["Y"].T.reshape(100, 100, 198, order="F"))
    assert_array_equal(open_raster(pines), scipy.io.loadmat(pines)["labels"])
    h5py = pytest.importorskip("h5py")
    with h5py.File(shared_data / "formats/mat/testfile14.mat") as file:
        assert_array_equal(open_cube(file.filename), file["data"][:].T.squeeze())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("formats/library/library_berlin.sli", "spectral library"),
        ("formats/library/optimized.sli.hdr", "spectral library"),
        ("formats/library/library_berlin.csv", "not a GeoTIFF"),
        ("formats/vector/box.shp", "not a GeoTIFF"),
        ("formats/envi", "is a directory"),
        ("scenes/Jasper_GT.mat", r"M \(198, 4\), A"),
        ("scenes/tgt_img_spectra.mat", "no numeric array"),
    ],
)
def test_open_cube_error_explains_non_cube_file(shared_data, name, reason):
    with pytest.raises(InputError, match=reason):
        open_cube(shared_data / name)
