"""A time stack is mapped date by date, with every stage."""

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from affine import Affine
from numpy.testing import assert_allclose

import milmd_dask as md
from milmd_dask.visualization.plots import create_figure

DATES = pd.to_datetime(["2022-07-24", "2022-08-24 10:30"], format="ISO8601")
TRANSFORM = Affine(10, 0, 500_000, 0, -10, 4_000_000)


@pytest.fixture(scope="module")
def scene():
    cube, classes = md.simulated_scene(60, bands=12)
    return cube.compute(), classes.compute()


@pytest.fixture(scope="module")
def stack(scene):
    """Two acquisitions of one scene, in the form that stackstac.stack returns."""
    cube = scene[0].drop_vars("wavelength")
    stack = xr.concat([cube, 1.2 * cube + 0.02], pd.Index(DATES, name="time"))
    coords = {
        "x": 500_000 + 10.0 * np.arange(60),
        "y": 4_000_000 - 10.0 * np.arange(60),
        "band": [f"B{index:02d}" for index in range(12)],
        "id": ("time", ["S2A_1", "S2B_2"]),
        "eo:cloud_cover": ("time", np.array([3.5, None])),
        "proj:shape": np.array({60}),
        "epsg": 32616,
    }
    attrs = {"crs": "epsg:32616", "transform": TRANSFORM, "resolution": 10}
    return stack.assign_coords(coords).assign_attrs(attrs).transpose("time", "band", "y", "x")


@pytest.fixture(scope="module")
def models(scene, stack):
    cube = stack.isel(time=0)
    classes = scene[1].to_numpy()
    fields = np.where((classes < 7) & (np.indices(classes.shape)[0] % 6 == 0), classes, 0)
    return {
        "RX": md.RX().fit(cube),
        "ACE": md.ACE(scene[0].data[classes == 7][0]).fit(cube),
        "KNFST": md.KNFST().fit(*md.class_samples(cube, fields)),
        "MIACE": md.MIACE().fit(md.make_bags(cube, (classes == 7).astype(int), tile=5)),
    }


@pytest.mark.parametrize("name", ["RX", "ACE", "KNFST", "MIACE"])
@pytest.mark.parametrize("form", ["array", "dataset", "single date"])
def test_stack_has_the_map_of_each_date(models, stack, name, form):
    source = {"array": stack, "dataset": stack.to_dataset("band"), "single date": stack[1:].chunk()}[form]
    layers = models[name].map(source)
    assert layers["score"].dims == ("time", "y", "x")
    assert bool(layers["score"].chunks) == (form == "single date")
    assert layers["id"].values.tolist() == source["id"].values.tolist()
    for date in source["time"].values:
        expected = models[name].map(stack.sel(time=date))
        for layer in expected:
            assert_allclose(layers[layer].sel(time=date), expected[layer], rtol=1e-4, atol=1e-5)
            assert layers[layer].attrs == expected[layer].attrs


def test_each_date_has_its_own_alignment(models, stack):
    by_date = models["MIACE"].map(stack).attrs["by_date"]
    is_aligned = {name: attrs["alignment"]["status"] == "aligned" for name, attrs in by_date.items()}
    assert is_aligned == {"2022-07-24": False, "2022-08-24T10:30": True}


def test_date_without_data_is_no_data(models, stack):
    layers = models["MIACE"].map(stack.where(stack["time"] == DATES[0]))
    assert layers["score"].isnull().mean(["y", "x"]).values.tolist() == [0, 1]


def test_rx_fitted_on_a_stack_keeps_its_window(stack):
    repeated = stack.isel(time=[0, 0]).to_dataset("band")
    expected = md.RX().fit(stack.isel(time=0)).map(stack.isel(time=0))["score"]
    assert_allclose(md.RX().fit(repeated).map(repeated)["score"][1], expected, rtol=0.01)


def test_dataset_of_bands_is_scored_pixelwise(models, stack):
    scores = models["ACE"].decision_function(stack.to_dataset("band"))
    assert_allclose(scores, models["ACE"].decision_function(stack), atol=1e-5)


def test_dates_of_a_three_dimensional_array_are_its_bands(stack):
    series = stack.isel(time=0, drop=True).rename(band="time")
    assert md.RX(window=None).fit(series).map(series)["score"].dims == ("y", "x")


@pytest.mark.parametrize("suffix", ["tif", "zarr"])
@pytest.mark.parametrize("unit", ["us", "ns", "number"])
def test_written_stack_is_restored(models, stack, suffix, unit, tmp_path):
    times = [7, 8] if unit == "number" else DATES.as_unit(unit)
    layers = models["MIACE"].map(stack.assign_coords(time=times).chunk())
    md.write_map(layers, path := tmp_path / f"map.{suffix}")
    restored = md.open_map(path)
    assert restored["time"].variable.identical(layers["time"].variable)
    assert restored.attrs["by_date"] == layers.attrs["by_date"]
    for name in layers:
        assert restored[name].dims == layers[name].dims
        assert_allclose(restored[name], layers[name])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_other_programs_read_the_dates(models, stack, tmp_path):
    layers = models["RX"].map(stack)
    md.write_map(layers, tmp_path / "map.zarr")
    assert xr.open_zarr(tmp_path / "map.zarr")["time"].to_index().equals(DATES)
    md.write_map(layers, tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert (raster.transform, raster.crs.to_epsg()) == (TRANSFORM, 32616)
        assert_allclose(
            raster.read(raster.descriptions.index("score 2022-08-24T10:30") + 1), layers["score"][1]
        )


@pytest.mark.parametrize("form", ["stack", "list", "files"])
def test_objects_of_two_dates_stay_apart(models, stack, form, tmp_path):
    cubes = stack.isel(time=[0, 0]).assign_coords(time=DATES)
    maps = models["ACE"].map(cubes)
    expected = md.find_objects(maps.isel(time=0, drop=True), 0.5)
    if form != "stack":
        cubes = list(cubes)
        maps = [maps.isel(time=index) for index in range(2)]
    if form == "files":
        paths = [tmp_path / "first.tif", tmp_path / "second.zarr"]
        for layers, path in zip(maps, paths, strict=True):
            md.write_map(layers, path)
        maps = paths
    objects = md.find_objects(maps, 0.5, cubes=cubes)
    assert len(expected)
    for date in DATES:
        assert list(objects["area"][objects["time"] == date]) == list(expected["area"])


@pytest.mark.parametrize("form", ["array", "dataset"])
def test_map_scenes_writes_a_map_for_each_date(models, stack, form, tmp_path):
    campaign = md.map_scenes(
        models["MIACE"], stack if form == "array" else stack.to_dataset("band"), tmp_path
    )
    assert list(campaign.maps) == ["2022-07-24", "2022-08-24T1030"]
    expected = models["MIACE"].map(stack)
    assert_allclose(
        [md.open_map(path)["score"] for path in campaign.maps.values()], expected["score"], atol=1e-4
    )
    objects = md.find_objects(campaign.maps, cubes=campaign.cubes)
    assert objects["time"].value_counts().equals(md.find_objects(expected)["time"].value_counts())


def test_map_scenes_reuses_only_maps_of_unchanged_arrays(scene, tmp_path):
    cube = scene[0].to_numpy()
    model = md.ACE(cube[0, 0])
    first = md.map_scenes(model, [cube, cube[:30]], tmp_path)
    assert first.scored == {"1": 3600, "2": 1800}
    assert md.map_scenes(model, [cube.copy(), cube[:30]], tmp_path).maps == first.maps
    with pytest.raises(md.StoreError, match="overwrite"):
        md.map_scenes(model, {"1": cube[::-1]}, tmp_path)


def test_detections_name_their_date(models, stack):
    detections = md.find_detections(models["RX"].map(stack))
    assert set(detections["scene"]) == {"2022-07-24", "2022-08-24T10:30"}


def test_plot_requires_one_date(models, stack):
    ax = create_figure(4, 3).subplots()
    with pytest.raises(md.InputError, match=r"2 dates.*isel\(time=0\)"):
        md.plot_map(models["RX"].map(stack), ax=ax)
    assert md.plot_map(models["RX"].map(stack[:1]), stack[:1], ax).get_xlim() == (500_000, 500_600)


def test_materials_of_a_stack_are_written_and_selected(scene, stack, tmp_path):
    bags = md.make_bags(stack.isel(time=0), scene[1].to_numpy(), positive=[7, 8], tile=5)
    model = md.MILMD(2, n_candidates=4).fit(bags)
    layers = model.map(stack)
    md.write_map(layers, tmp_path / "map.tif")
    expected = model.map(stack.isel(time=1))
    for actual in (layers, md.open_map(tmp_path / "map.tif")):
        assert_allclose(actual["material"][1], expected["material"])
        assert_allclose(actual["material_score"].sel(material=8)[1], expected["material_score"][..., 1])
