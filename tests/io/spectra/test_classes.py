"""The classes of a spectral library, from its attribute table."""

import numpy as np
import pytest
import xarray as xr

import milmd_dask as md


def read_classes(directory, table, name="library.sli"):
    coords = {"spectrum": ["oak, old", "tile", "lake"], "wavelength": ("band", [450, 550])}
    md.write_spectra(xr.DataArray(np.ones((3, 2)), coords, ("spectrum", "band")), directory / "library.sli")
    if table:
        (directory / "library.csv").write_text(table)
    return md.read_spectra(directory / name, class_column="cover")["class"].values.tolist()


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            'spectra names,Cover\nlake,water\nTile, roof\n"oak, old",tree\nextra,soil\n',
            ["tree", "roof", "water"],
        ),
        ("cover\n4\n2\n4\n", [4, 2, 4]),
        ("cover\n1.1\n1.10\n2\n", ["1.1", "1.10", "2"]),
        ("id,cover\n1,tree\n2,roof\n3,Tree\n", ["tree", "roof", "tree"]),
    ],
)
@pytest.mark.parametrize("name", ["library.sli", "library.hdr"])
def test_rows_are_matched_by_name_or_else_by_position(tmp_path, table, expected, name):
    assert read_classes(tmp_path, table, name) == expected


def test_library_with_row_per_spectrum_is_its_own_table(tmp_path):
    (tmp_path / "rows.csv").write_text("name,cover,450,550\noak,tree,0.1,0.2\noak,,0.1,0.3\nt,roof,0.3,0.3\n")
    with pytest.warns(md.DataWarning, match="omitted: .?oak"):
        spectra = md.read_spectra(tmp_path / "rows.csv", class_column="cover")
    assert spectra["class"].values.tolist() == ["tree", "roof"]
    assert spectra.values[:, 1].tolist() == [0.2, 0.3]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, "needs the table"),
        ("name,level\ntile,roof\n", "no column 'cover'"),
        ("name,cover\ntile,roof\nlake,water\nelm,tree\n", "no row named .?oak"),
        ("name,cover\noak old,tree\ntile,roof\nlake,water\ntile,road\n", "two classes"),
    ],
)
def test_invalid_class_table_is_rejected(tmp_path, table, message):
    with pytest.raises(md.InputError, match=message):
        read_classes(tmp_path, table)
