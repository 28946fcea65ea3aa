"""Sensor products, tested on files generated to their published layouts."""

import numpy as np
import pytest
import rasterio
import scipy.io
from cube_files import WAVELENGTHS, format_envi_list, make_values, write_envi, write_matlab_73, write_tiff
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md
from milmd_dask.io.files.paths import compute_source_fingerprint
from milmd_dask.io.geo.grid import get_grid

LON, LAT = 9 + np.mgrid[:7, :9][::-1] / 3000


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 80)


def get_epsg_and_transform(image):
    grid = get_grid(image)
    return rasterio.CRS.from_wkt(grid.crs).to_epsg(), grid.transform


def write_prisma(path, level):
    """Write a product with descending and unacquired bands. Return its stored values by wavelength."""
    import h5py

    centres_by_detector = {"Vnir": [0, 960.0, 500, 400], "Swir": [2200.0, 1600, 950, 0, 0]}
    stored = {}
    with h5py.File(path, "w") as file:
        swath = file.create_group(f"HDFEOS/SWATHS/PRS_L{level}_HCO")
        for detector, centres in centres_by_detector.items():
            cube = make_values("u2", (7, len(centres), 9)) * 600
            cube[0, :, 0] = cube[3, 1, 3] = 0
            stored |= dict(zip(centres, cube.transpose(1, 0, 2), strict=True))
            swath[f"Data Fields/{detector.upper()}_Cube"] = cube
            swath[f"Data Fields/{detector.upper()}_PIXEL_L2_ERR_MATRIX"] = np.zeros_like(cube, "u1")
            file[f"HDFEOS/SWATHS/PRS_L1_HRC/Data Fields/{detector.upper()}_Cube"] = cube + 1
            file.attrs[f"List_Cw_{detector}"] = np.float32(centres)
            file.attrs[f"List_Cw_{detector}_Flags"] = np.uint8(np.sign(centres))
            file.attrs[f"List_Fwhm_{detector}"] = np.float32(centres) / 100
        suffix = "_VNIR" if level == "1" else ""
        swath[f"Geolocation Fields/Longitude{suffix}"] = LON
        swath[f"Geolocation Fields/Latitude{suffix}"] = LAT
        swath["Data Fields/Cloud_Mask"] = make_values("u1", (7, 9)) % 2
        if level == "1":
            file.attrs.update(
                ScaleFactor_Vnir=100.0, Offset_Vnir=1.0, ScaleFactor_Swir=200.0, Offset_Swir=2.0
            )
        else:
            file.attrs.update(L2ScaleVnirMin=0.1, L2ScaleVnirMax=0.9, L2ScaleSwirMin=0.0, L2ScaleSwirMax=0.5)
        corner = {"Product_ULcorner_easting": 545022.75, "Product_ULcorner_northing": 2501422.5}
        file.attrs.update(
            {key: np.float32(value) for key, value in corner.items()}, Epsg_Code=np.uint32(32642)
        )
    return stored


@pytest.mark.parametrize("level", ["1", "2B", "2C", "2D"])
def test_prisma_detectors_are_joined(tmp_path, level):
    stored = write_prisma(tmp_path / "a.he5", level)
    cube, order = md.open_cube(tmp_path / "a.he5"), [400, 500, 960, 950, 1600, 2200]
    vnir, swir = np.split(np.dstack([stored[centre] for centre in order]), 2, axis=2)
    if level == "1":
        expected = np.dstack([vnir / 100 - 1, swir / 200 - 2])
    else:
        expected = np.dstack([0.1 + 0.8 * vnir / 65535, 0.5 * swir / 65535])
    expected[0, 0] = np.nan
    assert_allclose(cube, expected, 1e-5)
    assert_array_equal(cube.wavelength, order)
    assert_allclose(cube.fwhm, np.divide(order, 100), 1e-6)
    assert_array_equal(md.open_cube(tmp_path / "a.he5", variable="SWIR_Cube"), cube[..., 3:])
    for image in (cube, md.open_raster(tmp_path / "a.he5", "Cloud_Mask")):
        if level == "2D":
            assert get_epsg_and_transform(image) == (32642, (30, 0, 545007.75, 0, -30, 2501437.5))
        else:
            assert_allclose([image.lon, image.lat], [LON, LAT])


@pytest.mark.parametrize("layout", ["GRIDS", "SWATHS"])
@pytest.mark.parametrize("quantity", ["surface_reflectance", "toa_radiance"])
def test_tanager_reads_bands_mask_and_grid(tmp_path, layout, quantity):
    import h5py

    expected, missing = make_values("f4"), np.zeros((7, 9), "u1")
    expected[1, 1], missing[2, 3] = -9999, 1
    with h5py.File(tmp_path / "a.h5", "w") as file:
        scene = file.create_group(f"HDFEOS/{layout}/HYP")
        cube = scene.create_dataset(f"Data Fields/{quantity}", data=expected.transpose(2, 0, 1))
        cube.attrs.update(wavelengths=WAVELENGTHS, fwhm=[6.0] * 5, good_wavelengths=[1, 1, 1, 0, 1])
        cube.attrs["_FillValue"] = np.float32(-9999)
        scene["Data Fields/surface_reflectance_uncertainty"] = np.ones((5, 7, 9))
        scene["Data Fields/nodata_pixels"] = missing
        scene["Geolocation Fields/Longitude"], scene["Geolocation Fields/Latitude"] = LON, LAT
        scene.attrs["epsg_code"] = 32613
        file["HDFEOS INFORMATION/StructMetadata.0"] = np.bytes_(
            "GROUP=GRID_1\n\t\tXDim=9\n\t\tYDim=7\n\t\tUpperLeftPointMtrs=(570300.00,3555450.00)\n"
            "\t\tLowerRightMtrs=(570570.00,3555240.00)\n\t\tProjection=HE5_GCTP_UTM\n\t\tZoneCode=13\n"
        )
    cube = md.open_cube(tmp_path / "a.h5")
    expected[1, 1] = expected[2, 3] = expected[..., 3] = np.nan
    assert_array_equal(cube, expected)
    assert_array_equal([cube.wavelength, cube.fwhm], [WAVELENGTHS, [6] * 5])
    for image in (cube, md.open_raster(tmp_path / "a.h5", "nodata_pixels")):
        if layout == "GRIDS":
            assert get_epsg_and_transform(image) == (32613, (30, 0, 570300, 0, -30, 3555450))
        else:
            assert_allclose([image.lon, image.lat], [LON, LAT])


def write_dlr_metadata(path, centres, sensor):
    tags = {
        "EnMAP": ("bandID", "FWHMOfBand", "GainOfBand", "OffsetOfBand"),
        "DESIS": ("band", "wavelengthWidthOfBand", "gainOfBand", "offsetOfBand"),
    }
    band = "<{0}><wavelengthCenterOfBand>{4}</wavelengthCenterOfBand>"
    band += "<{1}>7</{1}><{2}>{5}</{2}><{3}>1</{3}></{0}>"
    bands = "".join(band.format(*tags[sensor], centre, 1 / centre) for centre in centres)
    fields = f"<backgroundValue>3</backgroundValue><bandCharacterisation>{bands}</bandCharacterisation>"
    path.write_text(f'<?xml version="1.0"?><product><specific>{fields}</specific></product>')


def compute_calibrated_values(centres):
    return np.where(make_values() == 3, np.nan, make_values() / centres + 1)


@pytest.mark.parametrize("opened_name", ["D-SPECTRAL_IMAGE.tif", "D-METADATA.xml", ""])
def test_desis_opens_by_image_metadata_or_directory(tmp_path, opened_name):
    write_dlr_metadata(tmp_path / "D-METADATA.xml", WAVELENGTHS, "DESIS")
    write_tiff(tmp_path / "D-SPECTRAL_IMAGE.tif", make_values())
    write_tiff(tmp_path / "D-QL_QUALITY.tif", make_values())
    cube = md.open_cube(tmp_path / opened_name)
    assert_allclose(cube, compute_calibrated_values(WAVELENGTHS), 1e-6)
    assert_array_equal([cube.wavelength, cube.fwhm], [WAVELENGTHS, [7] * 5])


@pytest.mark.parametrize("opened_name", ["D-METADATA.xml", "D-SPECTRAL_IMAGE.hdr"])
def test_sidecar_fingerprint_changes_with_image(tmp_path, opened_name):
    write_dlr_metadata(tmp_path / "D-METADATA.xml", WAVELENGTHS, "DESIS")
    (tmp_path / "D-SPECTRAL_IMAGE.hdr").write_text("ENVI\nfile type = TIFF\n")
    write_tiff(tmp_path / "D-SPECTRAL_IMAGE.tif", make_values())
    before = compute_source_fingerprint(str(tmp_path / opened_name))
    write_tiff(tmp_path / "D-SPECTRAL_IMAGE.tif", make_values("f4"))
    assert before != compute_source_fingerprint(str(tmp_path / opened_name))


def test_enmap_level_1b_has_image_per_detector(tmp_path):
    write_dlr_metadata(tmp_path / "E-METADATA.XML", [*WAVELENGTHS / 2, *WAVELENGTHS], "EnMAP")
    vnir = write_tiff(tmp_path / "E-SPECTRAL_IMAGE_VNIR_COG.TIF", make_values())
    swir = write_envi(
        tmp_path,
        make_values(),
        format_envi_list("data gain values", [9] * 5),
        name="E-SPECTRAL_IMAGE_SWIR.BSQ",
    )
    (tmp_path / "scene.hdr").rename(swir.with_suffix(".HDR"))
    for path, centres in ((vnir, WAVELENGTHS / 2), (swir, WAVELENGTHS)):
        assert_allclose(md.open_cube(path), compute_calibrated_values(centres), 1e-6)
        assert_array_equal(md.open_cube(path).wavelength, centres)
    with pytest.raises(md.InputError, match=r"SWIR\.BSQ.*VNIR_COG"):
        md.open_cube(tmp_path / "E-METADATA.XML")


def test_dlr_rejects_metadata_with_other_band_count(tmp_path):
    write_dlr_metadata(tmp_path / "E-METADATA.XML", WAVELENGTHS[:4], "EnMAP")
    with pytest.raises(md.InputError, match="lists 4 bands"):
        md.open_cube(write_tiff(tmp_path / "E-SPECTRAL_IMAGE.TIF", make_values()))


@pytest.mark.parametrize("version", ["v5", "v7.3"])
def test_matlab_reads_cube_in_struct(tmp_path, version):
    path, labels = tmp_path / "a.mat", make_values("u1")[..., 0]
    fields = {"Data": make_values("f8"), "RGB": make_values()[..., :3], "labels": labels}
    if version == "v5":
        scipy.io.savemat(path, {"hsi": fields | {"info": {"wavelength": WAVELENGTHS, "site": "campus"}}})
    else:
        write_matlab_73(
            path, **{f"hsi/{k}": v for k, v in (fields | {"info/wavelength": WAVELENGTHS}).items()}
        )
    assert_array_equal(md.open_cube(path), make_values())
    assert_array_equal(md.open_cube(path).wavelength, WAVELENGTHS)
    assert_array_equal(md.open_cube(path, variable="hsi.RGB"), make_values()[..., :3])
    assert_array_equal(md.open_raster(path), labels)
