"""One scene gives the same result in every supported input type."""

import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
import zarr
from cube_files import NORTH_UP, UTM, format_envi_list, write_envi, write_tiff
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md
from milmd_dask.data.inputs import as_cube, as_pixels
from milmd_dask.io.geo.grid import Grid, get_grid

FILL, GAIN = -9999, 1e-4


class Scene:
    """Random stored counts with scattered fill values, and their physical values."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.shape = (int(rng.integers(12, 20)), int(rng.integers(21, 28)), int(rng.integers(4, 9)))
        self.stored = rng.integers(500, 5000, self.shape).astype("i2")
        self.stored[rng.random(self.shape) < 0.01] = FILL
        self.values = np.where(self.stored == FILL, np.nan, self.stored * GAIN)
        self.nanometres = 450.5 + 50 * np.arange(self.shape[2])
        self.target = rng.uniform(0.05, 0.5, self.shape[2])
        self.chunks = tuple(int(rng.integers(3, length)) for length in self.shape)
        self.coords = Grid(self.shape[:2], rasterio.CRS.from_user_input(UTM).to_wkt(), NORTH_UP).to_coords()

    def compute_reference_ace(self):
        rows = self.values[np.isfinite(self.values).all(axis=2)]
        inverse, z, d = np.linalg.inv(np.cov(rows.T)), self.values - rows.mean(0), self.target - rows.mean(0)
        return z @ inverse @ d / np.sqrt(d @ inverse @ d * np.einsum("...i,ij,...j", z, inverse, z))

    def to_data_array(self, values=None, **attrs):
        coords = self.coords | {"wavelength": ("band", self.nanometres)}
        return xr.DataArray(self.values if values is None else values, coords, ("y", "x", "band"), "r", attrs)

    def to_packed_array(self):
        return self.to_data_array(self.stored, _FillValue=np.int16(FILL), scale_factor=GAIN)

    def to_envi(self, directory):
        lines = format_envi_list("wavelength", self.nanometres / 1e3), f"data ignore value = {FILL}"
        interleave = self.rng.choice(["bsq", "bil", "bip"])
        return write_envi(
            directory, self.stored, *lines, "reflectance scale factor = 10000", interleave=interleave
        )

    def to_netcdf(self, directory):
        self.to_packed_array().transpose("band", ...).to_netcdf(directory / "a.nc", engine="h5netcdf")
        return directory / "a.nc"

    def to_geotiff(self, directory):
        with rasterio.open(write_tiff(directory / "a.tif", self.stored, nodata=FILL), "r+") as file:
            file.scales = [GAIN] * file.count
        return directory / "a.tif"

    def to_zarr(self, directory):
        return zarr.create_array(
            directory / "z", data=self.stored, attributes={"_FillValue": FILL, "scale_factor": GAIN}
        )


def to_masked_array(scene):
    return np.ma.masked_array(scene.stored * GAIN, scene.stored == FILL)


def assign_band_coord(scene, name, values, units):
    return scene.to_data_array().drop_vars("wavelength").assign_coords({name: ("band", values, units)})


WITHOUT_WAVELENGTHS = {
    "numpy": lambda scene, _: scene.values,
    "masked": lambda scene, _: to_masked_array(scene),
    "dask": lambda scene, _: da.from_array(scene.values, scene.chunks),
    "masked dask": lambda scene, _: da.from_array(to_masked_array(scene), scene.chunks),
    "zarr": Scene.to_zarr,
    "geotiff": Scene.to_geotiff,
    "layers": lambda scene, _: scene.to_packed_array().drop_vars("wavelength").to_dataset("band"),
}
WITH_WAVELENGTHS = {
    "envi": Scene.to_envi,
    "netcdf": Scene.to_netcdf,
    "opened": lambda scene, directory: md.open_cube(scene.to_envi(directory)),
    "by xarray": lambda scene, directory: xr.open_dataset(scene.to_netcdf(directory), engine="h5netcdf"),
    "undecoded": lambda scene, directory: xr.open_dataset(
        scene.to_netcdf(directory), decode_cf=False, chunks={}
    ),
    "packed": lambda scene, _: scene.to_packed_array(),
    "packed and lazy": lambda scene, _: scene.to_packed_array().chunk(
        dict(zip(("y", "x", "band"), scene.chunks, strict=True))
    ),
    "bands first": lambda scene, _: scene.to_data_array().transpose("band", ...).rename(band="layer"),
    "columns first": lambda scene, _: scene.to_data_array().transpose("x", "band", "y"),
    "metadata as variables": lambda scene, _: scene.to_data_array().to_dataset().reset_coords(),
    "percent": lambda scene, _: scene.to_data_array(100 * scene.values, units="%"),
    "valid range": lambda scene, _: scene.to_data_array(scene.stored, valid_min=0, scale_factor=GAIN),
    "band coordinate": lambda scene, _: assign_band_coord(scene, "band", scene.nanometres, {}),
    "metres": lambda scene, _: assign_band_coord(scene, "wavelength", scene.nanometres / 1e9, {"units": "m"}),
    "wavenumbers": lambda scene, _: assign_band_coord(
        scene, "band", 1e7 / scene.nanometres, {"units": "cm-1"}
    ),
}
FORMS = WITHOUT_WAVELENGTHS | WITH_WAVELENGTHS


def to_image(scores):
    return np.asarray(scores.transpose("y", "x") if isinstance(scores, xr.DataArray) else scores)


@pytest.fixture(autouse=True)
def _ignore_nodata_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Left out")
        yield


@pytest.mark.parametrize(("seed", "form"), list(enumerate(FORMS)))
def test_every_input_type_gives_reference_result(seed, form, tmp_path):
    scene = Scene(seed)
    source, expected = FORMS[form](scene, tmp_path), scene.compute_reference_ace()
    model = md.ACE(scene.target).fit(source)
    assert_allclose(to_image(model.decision_function(source)), expected, atol=1e-4)
    if form in WITH_WAVELENGTHS:
        assert_allclose(model.wavelengths_, scene.nanometres)
        assert_allclose(
            to_image(model.decision_function(scene.to_data_array()[..., ::-1])), expected, atol=1e-4
        )

    md.ingest(source, tmp_path / "cube.zarr")
    stored, direct = md.open_cube(tmp_path / "cube.zarr"), as_cube(source)
    assert_allclose(stored, scene.values, 1e-6)
    assert_allclose(direct.data, scene.values, 1e-6)
    assert get_grid(stored) == direct.grid
    assert (direct.grid.transform == NORTH_UP) == (
        form not in ("envi", "opened", *list(WITHOUT_WAVELENGTHS)[:5])
    )

    labels = np.zeros(scene.shape[:2], "u1")
    labels[2:4, 3:9] = 1
    assert_allclose(md.make_bags(source, labels).X, md.make_bags(scene.values, labels).X, 1e-6)


@pytest.mark.parametrize("seed", range(2))
def test_bags_are_equal_for_every_row_input_type(seed):
    scene = Scene(seed)
    height, width, bands = scene.shape
    ids, labels = np.repeat(np.arange(height), width), np.arange(height) % 2
    rows, packed = scene.values.reshape(-1, bands), scene.to_packed_array()
    frame = pd.DataFrame(rows, columns=[f"{centre} nm" for centre in scene.nanometres])
    for bags in (
        md.Bags(frame, labels[ids], ids),
        md.Bags(packed.stack(pixel=("y", "x")), labels[ids], ids),
        md.Bags(
            to_masked_array(scene).reshape(-1, bands), labels[ids], ids, wavelengths=scene.nanometres / 1e3
        ),
        md.Bags.from_list([row if i % 2 == 0 else row[:, ::-1] for i, row in enumerate(packed)], labels),
    ):
        assert_allclose(bags.X, rows, 1e-6)
        assert_allclose(bags.wavelengths, scene.nanometres)


def test_mask_and_raster_are_equal_for_every_input_type(tmp_path):
    scene = Scene(0)
    unknown = scene.rng.random(scene.shape[:2]) < 0.2
    codes = np.where(unknown, 200, scene.rng.integers(0, 2, unknown.shape)).astype("u1")
    with rasterio.open(write_tiff(tmp_path / "masked.tif", codes), "r+") as file:
        file.write_mask(~unknown)
    data_array = xr.DataArray(codes, scene.coords, ("y", "x"), "codes")
    data_array.assign_attrs(valid_range=[0, 1]).to_netcdf(tmp_path / "range.nc", engine="h5netcdf")
    reference = np.where(unknown, np.nan, codes)
    for raster in (
        reference,
        np.ma.masked_array(codes, unknown),
        da.ma.masked_equal(da.from_array(codes, 5), 200),
        data_array.assign_attrs(_FillValue=200).T,
        data_array.assign_attrs(nodata=200).expand_dims("band"),
        data_array.assign_attrs(valid_max=1).to_dataset(),
        write_tiff(tmp_path / "declared.tif", codes, nodata=200),
        tmp_path / "masked.tif",
        tmp_path / "range.nc",
    ):
        cube = md.open_cube(scene.to_data_array(), mask=raster)
        assert_array_equal(cube, np.where(reference[..., None] == 1, scene.values, np.nan))
        opened = md.open_raster(raster)
        assert_array_equal(opened.where(opened != opened.attrs["nodata"]), reference)


def test_opened_cube_keeps_stored_values_until_modified(tmp_path):
    scene = Scene(1)
    cube = md.open_cube(scene.to_envi(tmp_path))
    assert_array_equal(as_pixels(cube).raw_cube.stored, scene.stored, strict=True)
    for changed in (cube * 2, cube[1:], cube.where(cube > 0.1)):
        pixels = as_pixels(changed)
        assert_array_equal(pixels.raw_cube.decoder(np.asarray(pixels.raw_cube.stored)), changed)
    md.ingest(cube, tmp_path / "cube.zarr")
    assert zarr.open_array(tmp_path / "cube.zarr" / "cube").dtype == "i2"
