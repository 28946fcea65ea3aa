import numpy as np
import pytest
import xarray as xr
from spectral.io import envi

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.spectra.files import read_spectra, write_spectra

VALUES = np.array([[0.1, np.nan, 0.3], [0.4, 0.5, 0.6]])
WAVELENGTHS = [450.0, 550.0, 650.0]
HEADER = """ENVI
; a comment = 1
SAMPLES = 3
lines = 2
bands = 1
header offset = 4
file type = ENVI Spectral Library
data type = 2
byte order = 1
description =
reflectance scale factor = 10000
data ignore value = -9999
spectra names = {
 grass, red roof}
wavelength = {0.45, 0.55,
 0.65}
fwhm = {0.01, 0.01, 0.02}
bbl = {1.0, 1.0, 0.0}
"""


def make_spectra(names=("grass", "roof")):
    coords = {"spectrum": list(names), "wavelength": ("band", WAVELENGTHS), "fwhm": ("band", [9.0, 10, 11])}
    return xr.DataArray(VALUES, coords, ("spectrum", "band"))


@pytest.fixture
def library(tmp_path):
    (tmp_path / "a.hdr").write_text(HEADER, newline="\r\n")
    (tmp_path / "a.sli").write_bytes(b"skip" + np.array([1000, -9999, 3, 4000, 5000, 6], ">i2").tobytes())
    return tmp_path / "a.sli"


@pytest.mark.parametrize("suffix", [".sli", ".hdr"])
def test_read_spectra_masks_envi_fill_before_scaling(library, suffix):
    actual = read_spectra(library.with_suffix(suffix))
    np.testing.assert_allclose(actual, [[0.1, np.nan, np.nan], [0.4, 0.5, np.nan]])
    np.testing.assert_allclose([actual.wavelength, actual.fwhm], [WAVELENGTHS, [10, 10, 20]])
    assert actual.spectrum.values.tolist() == ["grass", "red roof"]


def test_read_spectra_reports_sizes_of_truncated_binary(library):
    library.write_bytes(bytes(10))
    with pytest.raises(InputError, match=r"10 bytes.* 16"):
        read_spectra(library)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("bands = 1", "bands = 2", "image"), ("grass, ", "", "1 names"), ("0.55,", "", "wavelength")],
)
def test_read_spectra_rejects_inconsistent_header(library, old, new, message):
    library.with_suffix(".hdr").write_text(HEADER.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_spectra(library)


@pytest.mark.parametrize("container", [list, np.array])
def test_read_spectra_selects_by_name(library, container):
    selected = read_spectra(library, names=container(["RED roof", "grass"]))
    assert selected.spectrum.values.tolist() == ["red roof", "grass"]
    with pytest.raises(InputError, match=r"no spectrum 'roof'. It has 'red roof', 'grass'"):
        read_spectra(library, names=["roof"])


@pytest.mark.parametrize(
    "text",
    [
        "wavelength,grass,roof\n450,0.1,0.4\n550,,0.5\n650,0.3,0.6",
        "Band;Wavelength (µm);grass;roof\n1;0,45;0,1;0,4\n2;0,55;-1,23e34;0,5\n3;0,65;0,3;0,6",
        ",wl,grass,roof\n0,450,0.1,0.4\n1,550,NaN,0.5\n2,650,0.3,0.6",
        "nm,grass,roof,remarks\n450,0.1,0.4,ok\n550,,0.5,\n650,0.3,0.6,ok",
        ",grass,roof\n450,0.1,0.4\n550,,0.5\n650,0.3,0.6",
        "Wavelength\tgrass\tWavelength\troof\n450\t0.1\t450\t0.4\n550\t\t550\t0.5\n650\t0.3\t650\t0.6",
        "wl,grass,wl.1,roof\n450,0.1,450,0.4\n550,,550,0.5\n650,0.3,650,0.6",
        "wavelength,grass (%),roof [percent]\n450,10,40\n550,,50\n650,30,60",
        "File: a.asd\nDetector: gain 256, offset 2, on\nPanel: white\n\n"
        "wl,grass,roof\n450,0.1,0.4\n550,,0.5\n650,0.3,0.6",
        "ENVI ASCII Plot File [Mon]\nColumn 1: Wavelength\nColumn 2: grass~~1\nColumn 3: roof~~2##255,0,0\n"
        "  450.0  0.1  0.4\n  550.0  NaN  0.5\n  650.0  0.3  0.6",
        "ENVI ASCII Plot File\r\nColumn 1: X Axis\r\nColumn 2: grass\r\nColumn 3: roof\r\n"
        "  450.0  0.1  0.4\r\n  550.0  NaN  0.5\r\n  650.0  0.3  0.6",
        "Wavenumber (cm-1),grass,roof\n22222.222,0.1,0.4\n18181.818,,0.5\n15384.615,0.3,0.6",
        "depth,Name,450,550,650\n1,grass,0.1,,0.3\n2,roof,0.4,0.5,0.6",
        "wavelength,0.45,0.55,0.65\ngrass,0.1,,0.3\nroof,0.4,0.5,0.6",
    ],
)
def test_read_spectra_accepts_row_and_column_layouts(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    xr.testing.assert_allclose(read_spectra(tmp_path / "a.csv"), make_spectra().drop_vars("fwhm"))


def test_read_spectra_requires_equal_repeated_wavelengths(tmp_path):
    np.savetxt(tmp_path / "a.txt", np.c_[WAVELENGTHS, VALUES[0], WAVELENGTHS, VALUES[1]])
    np.testing.assert_array_equal(read_spectra(tmp_path / "a.txt"), VALUES)
    (tmp_path / "a.txt").write_text("wavelength,grass,wavelength,roof\n450,0.1,450,0.4\n550,0.2,560,0.5")
    with pytest.raises(InputError, match=r"2 wavelength columns .* differ, from line 3"):
        read_spectra(tmp_path / "a.txt")


ECOSTRESS = """Name: roof
Description: Dried at 40 °C, ground; 5" sieve.
12 samples
X Units: Wavelength (micrometers)
Y Units: Reflectance (percent)
First X Value: 0.65
Additional Information: none

 0.6500\t60.0000
 0.5500\t50.0000
 0.4500\t40.0000
"""
SVC = """/*** Spectra Vista SIG Data ***/
name= roof.sig
integration= 50, 50, 25, 25, 10, 10
units= Radiance, Radiance
data=
450.0  2000.00  800.00  40.00
550.0  3000.00  1500.00  50.00
650.0  1000.00  600.00  60.00
"""


@pytest.mark.parametrize(
    "text",
    [
        ECOSTRESS,
        ECOSTRESS.replace(" (percent)", "").replace("\t", "\t0.").replace("0.0000", "0"),
        SVC,
        SVC.replace(".0", ",0"),
    ],
    ids=["ECOSTRESS", "not in percent", "SVC", "decimal commas"],
)
def test_read_spectra_reads_instrument_files(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, "latin-1", newline="\r\n")
    expected = make_spectra().drop_vars("fwhm")[1:]
    xr.testing.assert_allclose(read_spectra(tmp_path / "a.txt").sortby("wavelength"), expected)


def test_read_spectra_uses_first_headerless_column_as_wavelengths(tmp_path):
    np.savetxt(tmp_path / "a.txt", np.c_[WAVELENGTHS, VALUES.T])
    np.testing.assert_array_equal(read_spectra(tmp_path / "a.txt"), VALUES)
    np.savetxt(tmp_path / "a.txt", VALUES.T)
    with pytest.raises(InputError, match="no wavelengths"):
        read_spectra(tmp_path / "a.txt")


@pytest.mark.parametrize("suffix", [".csv", ".sli", ".hdr"])
@pytest.mark.parametrize("names", [("=1+1", "<b>é</b>"), ("7", "3"), ("a", "a"), ("; x", "#y")])
@pytest.mark.parametrize("dropped_coords", [[], ["wavelength", "fwhm"]])
def test_write_spectra_round_trips(tmp_path, suffix, names, dropped_coords):
    expected = make_spectra(names).drop_vars(dropped_coords)
    write_spectra(expected, tmp_path / f"a{suffix}")
    xr.testing.assert_equal(read_spectra(tmp_path / f"a{suffix}"), expected)


def test_write_spectra_sanitizes_names_for_spectral_python(tmp_path):
    write_spectra(make_spectra(["a, b}\nlines = 9", "{c"]), tmp_path / "a.sli")
    opened = envi.open(str(tmp_path / "a.hdr"))
    np.testing.assert_array_equal(opened.spectra, VALUES)
    assert (opened.names, opened.bands.centers) == (["a; b) lines = 9", "(c"], WAVELENGTHS)


def test_write_spectra_overwrites_only_managed_library(library):
    with pytest.raises(StoreError, match="is not a milmd spectral library"):
        write_spectra(make_spectra(), library, overwrite=True)
    write_spectra(make_spectra() + 1, library := library.with_name("managed.sli"))
    with pytest.raises(StoreError, match="already exists"):
        write_spectra(make_spectra(), library)
    write_spectra(make_spectra(), library, overwrite=True)
    xr.testing.assert_equal(read_spectra(library), make_spectra())
    library.with_suffix(".hdr").write_text("ENVI\nfile type = ENVI Standard\n")
    with pytest.raises(StoreError, match="not the header of a spectral library"):
        write_spectra(make_spectra(), library, overwrite=True)


@pytest.mark.parametrize(
    ("binary", "header"),
    [("library_berlin.sli", "library_berlin.hdr"), ("optimized.sli", "optimized.sli.hdr")],
)
def test_read_spectra_matches_spectral_python_on_real_libraries(shared_data, binary, header):
    directory = shared_data / "formats/library"
    expected = envi.open(str(directory / header))
    for name in (binary, header):
        actual = read_spectra(directory / name)
        np.testing.assert_array_equal(actual, expected.spectra)
        np.testing.assert_allclose(actual.wavelength, np.multiply(expected.bands.centers, 1000))
        assert actual.spectrum.values.tolist() == expected.names
    with pytest.raises(InputError, match="no wavelengths"):
        read_spectra(directory / "library_berlin.csv")


@pytest.mark.parametrize(
    "columns",
    [
        {"Rad. (Ref.)": 2, "Rad. (Target)": 0.5, "Reflect. %": 25},
        {"Chan.#": 7, "Norm. DN (Ref.)": 2, "Norm. DN (Target)": 0.5, "Reflect. [1.0]": 0.25},
        {"Irrad. (Ref.)": 2, "Irrad. (Target)": 0.5, "Tgt./Ref. %": 25},
        {"Tgt./Ref. %": 26, "Reflect. %": 25},
        {"Rad. (Ref.)": 2, "Rad. (Target)": 0.5},
        {"White reference": 2, "Dark current": 0.1, "Radiance (W/m2/sr)": 0.5, "Reflectance": 0.25},
        {"plot1_reference": 2, "plot1_target": 0.5, "plot1_reflectance": 0.25, "plot1_reflectance_std": 0.1},
    ],
    ids=" ".join,
)
def test_read_spectra_returns_only_reflectance_of_field_measurement(tmp_path, columns):
    keys = ["Comment: ", "Version: 2.2", "Detectors: 512,256,256", "Date: 06/01/2024,06/01/2024", "Data:"]
    rows = [["Wvl", *columns], *([wavelength, *columns.values()] for wavelength in WAVELENGTHS)]
    (tmp_path / "leaf.sed").write_text("\n".join([*keys, *("\t".join(map(str, row)) for row in rows)]))
    actual = read_spectra(tmp_path / "leaf.sed")
    np.testing.assert_allclose(actual, [[0.25] * 3])
    assert (actual.spectrum.values.tolist(), actual.wavelength.values.tolist()) == (["leaf"], WAVELENGTHS)


@pytest.mark.parametrize("names", [("white roof", "roof reflectance"), ("reference", "target")])
def test_read_spectra_keeps_materials_named_like_measurements(tmp_path, names):
    write_spectra(make_spectra(names), tmp_path / "a.csv")
    xr.testing.assert_equal(read_spectra(tmp_path / "a.csv"), make_spectra(names))


def test_write_spectra_rejects_names_of_field_measurement(tmp_path):
    with pytest.raises(InputError, match="one field measurement"):
        write_spectra(make_spectra(["reference", "reflectance"]), tmp_path / "a.csv")


@pytest.mark.parametrize("delimiter", " ,\t;")
def test_read_spectra_skips_metadata_above_headerless_columns(tmp_path, delimiter):
    header = "Instrument: model 4, serial 17\nIntegration time=17 ms\nUnits: nm"
    np.savetxt(tmp_path / "a.txt", np.c_[WAVELENGTHS, VALUES[1]], "%g", delimiter, header=header, comments="")
    np.testing.assert_array_equal(read_spectra(tmp_path / "a.txt"), VALUES[1:])


def test_read_spectra_applies_header_option(tmp_path):
    (tmp_path / "a.csv").write_text("490,560,665\n410,720,530\n")
    with pytest.raises(InputError, match="header=True"):
        read_spectra(tmp_path / "a.csv")
    assert read_spectra(tmp_path / "a.csv", header=True).wavelength.values.tolist() == [490, 560, 665]
