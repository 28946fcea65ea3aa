"""Class fractions from a spectral library, checked against scenes of known mixtures."""

import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from sklearn.base import clone

import milmd_dask as md
from milmd_dask.cli import milmd

WAVELENGTHS = np.linspace(400, 2400, 60)
CLASSES = ["tree", "alunite", "kaolinite", "Tree"]
MATERIALS = ["alunite", "kaolinite", "tree"]


def make_spectra(wavelengths):
    """Return two trees, and two minerals that differ only in the position of a narrow absorption."""
    tree = 0.05 + 0.35 * np.exp(-(((wavelengths - 1000) / 350) ** 2))
    minerals = [0.4 - 0.15 * np.exp(-(((wavelengths - centre) / 30) ** 2)) for centre in (2165, 2230)]
    return np.array([tree, *minerals, 0.8 * tree])


def to_data_array(values, wavelengths, dims):
    return xr.DataArray(values, {"wavelength": ("band", wavelengths)}, (*dims, "band"))


@pytest.fixture(scope="module")
def library():
    wavelengths = np.arange(350.0, 2500, 5)
    spectra = to_data_array(make_spectra(wavelengths), wavelengths, ["spectrum"])
    return spectra.assign_coords(spectrum=["oak", "a1", "k1", "pine"])


@pytest.fixture(scope="module")
def fractions():
    return np.random.default_rng(0).dirichlet([0.4] * 3, (30, 40))


@pytest.fixture(scope="module")
def cube(fractions):
    """The first pixel is no-data, and the second is a material that the library lacks."""
    rng = np.random.default_rng(1)
    values = fractions @ make_spectra(WAVELENGTHS)[[1, 2, 0]] * rng.uniform(0.8, 1.2, (30, 40, 1))
    values += rng.normal(0, 0.002, values.shape)
    values[0, 0, 7] = np.nan
    values[0, 1] = np.where(WAVELENGTHS < 700, 0.8, 0.02)
    return to_data_array(values.astype(np.float32), WAVELENGTHS, "yx")


@pytest.fixture(scope="module")
def model(library, cube):
    return md.MixtureRegressor(library, CLASSES).fit(cube)


def test_map_recovers_fractions_and_classes(model, cube, fractions):
    layers = model.map(cube)
    assert layers["material_score"]["material"].values.tolist() == MATERIALS
    assert np.abs(layers["material_score"][1:] - fractions[1:]).mean() < 0.05
    is_dominated = fractions[1:].max(axis=-1) > 0.6
    assert (layers["material"].values[1:] == 1 + fractions[1:].argmax(axis=-1))[is_dominated].mean() > 0.99
    np.testing.assert_allclose(model.predict(cube), layers["material_score"], atol=1e-6)


def test_map_marks_nodata_and_unmodelled_pixels(model, cube):
    layers = model.map(cube)
    assert layers["material"][0, :2].values.tolist() == [-1, 0]
    assert np.isnan(layers["material_score"][0, 0]).all()
    np.testing.assert_array_equal(layers["detected"], np.sign(layers["material"]))


def test_threshold_removes_the_class_of_mixed_pixels(model, cube):
    layers = model.map(cube, threshold=0.7)
    np.testing.assert_array_equal(layers["material"] > 0, layers["material_score"].max("material") > 0.7)


def test_loaded_model_maps_lazy_cube_with_reversed_bands(model, cube, tmp_path):
    model.save(tmp_path / "model.zarr")
    layers = md.load(tmp_path / "model.zarr").map(cube[..., ::-1].chunk({"y": 7, "x": 16}))
    assert all(isinstance(layer.data, da.Array) for layer in layers.values())
    xr.testing.assert_allclose(layers.compute(), model.map(cube), atol=1e-6)


def test_fit_ignores_units_and_band_order(model, cube):
    order = np.random.default_rng(0).permutation(len(WAVELENGTHS))
    scene = 1e4 * cube[..., order]
    other = clone(model).set_params(spectra=1e4 * model.spectra).fit(scene)
    assert np.abs(other.predict(scene) - model.predict(cube)).mean() < 0.03


def test_fit_warns_if_library_explains_little_of_the_scene(library, cube):
    with pytest.warns(md.DataWarning, match="explain only"):
        md.MixtureRegressor(library[1:3]).fit(cube[1:] * (WAVELENGTHS < 1000))


@pytest.mark.parametrize(
    ("scale", "classes", "message"),
    [
        (1, ["tree"] * 4, "at least two"),
        (1, ["tree", "roof"], "one entry for each of 4"),
        (1, ["tree", "roof", None, "tree"], "no class"),
        (1e4, CLASSES, "units differ"),
    ],
)
def test_fit_rejects_invalid_library(library, cube, scale, classes, message):
    with pytest.raises(md.InputError, match=message):
        md.MixtureRegressor(library * scale, classes).fit(cube)


def test_detect_maps_the_classes_of_a_library(model, library, cube, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    md.write_spectra(library, "library.sli")
    pd.DataFrame({"name": library["spectrum"], "cover": CLASSES}).to_csv("library.csv", index=False)
    md.ingest(cube, "cube.zarr")
    command = "detect library.sli cube.zarr map.zarr --class-column cover --json --colors"
    result = CliRunner().invoke(milmd, [*command.split(), "tree=#102030"], catch_exceptions=False)
    assert json.loads(result.stdout)["no_data"] == 1
    layers = md.open_map("map.zarr")
    assert layers["material"].attrs["colors"] == ["", "", "#102030"]
    np.testing.assert_allclose(layers["material_score"], model.predict(cube), atol=1e-6)
    assert (
        "--adapt does not apply" in CliRunner().invoke(milmd, [*command.split(), "a=red", "--adapt"]).stderr
    )
