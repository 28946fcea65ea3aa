"""The layers of a map of several materials, in memory and in files."""

from xml.etree import ElementTree

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import milmd_dask as md
from milmd_dask.data.inputs import as_pixels
from milmd_dask.io.maps.legend import Legend
from milmd_dask.io.maps.materials import label_materials
from milmd_dask.parallel.blocks import take_column, take_columns
from milmd_dask.pipeline.describe import describe_path

NAMES = np.array(["roof", "tree", "water"])


def make_columns(shape):
    """Return the score, the material index and three material scores. The first pixel is no-data."""
    scores = np.random.default_rng(0).random((*shape, 3), np.float32)
    best = scores.max(axis=-1)
    columns = np.concatenate(
        [np.stack([best, np.where(best > 0.5, scores.argmax(axis=-1), -1)], -1), scores], -1
    )
    columns[(0,) * len(shape)] = np.nan
    return columns.astype(np.float32)


def make_map(columns, materials=NAMES, colors=None, source=None):
    layers = {
        "score": take_column(columns, 0),
        "material": take_column(columns, 1),
        "material_score": take_columns(columns, slice(2, None)),
    }
    pixels = as_pixels(np.ones(columns.shape) if source is None else source)
    return label_materials(pixels.build_dataset(layers, {}, {"threshold": 0.5}), materials, colors)


@pytest.mark.parametrize(
    ("materials", "codes"), [(NAMES, [1, 2, 3]), ([2, 6, 11], [2, 6, 11]), ([0, 4, 9], [1, 2, 3])]
)
def test_material_layer_has_user_codes_and_zero_for_none(materials, codes):
    columns = make_columns((6, 7))
    layers = make_map(columns, np.array(materials))
    expected = np.where(columns[..., 0] > 0.5, np.take(codes, columns[..., 2:].argmax(axis=-1)), 0)
    expected[0, 0] = -1
    np.testing.assert_array_equal(layers["material"], expected)
    np.testing.assert_array_equal(layers["material_score"].sel(material=materials[1]), columns[..., 3])


@pytest.mark.parametrize(
    "operation",
    [
        lambda layers: layers.isel(y=slice(None)),
        lambda layers: layers.chunk().compute(),
        lambda layers: layers.where(layers["material_score"].sel(material="tree") != 2),
        lambda layers: layers.merge(layers["score"].rename("copy")),
        lambda layers: layers.map(np.abs),
        lambda layers: layers * 1,
        lambda layers: layers.assign(material_score=layers["material_score"].clip(0, 1)),
        lambda layers: layers.assign(roof=layers["material_score"].sel(material="roof")),
        lambda layers: xr.concat([layers], "time").isel(time=0),
    ],
)
def test_material_dimension_survives_xarray_operations(operation):
    columns = make_columns((6, 7))
    result = operation(make_map(columns))
    assert result["material"].dims == ("y", "x")
    assert "material_score" in repr(result)
    np.testing.assert_array_equal(result["material_score"].sel(material="tree"), columns[..., 3])


@pytest.mark.parametrize("name", ["map.zarr", "map.tif"])
@pytest.mark.parametrize("materials", [NAMES, np.array([2, 6, 11])])
def test_lazy_material_map_round_trips(tmp_path, name, materials):
    columns = make_columns((40, 30))
    colors = {materials[0]: "purple"}
    md.write_map(make_map(da.from_array(columns, (16, 16, -1)), materials, colors), tmp_path / name)
    expected = make_map(columns, materials, colors)
    actual = md.open_map(tmp_path / name)
    for layer in expected:
        np.testing.assert_array_equal(actual[layer], expected[layer])
    np.testing.assert_array_equal(actual["material_score"]["material"], materials)
    assert actual["material"].attrs == expected["material"].attrs
    assert describe_path(tmp_path / name)["material_codes"][1].endswith(f": {materials[1]}")


def test_xarray_writes_material_map(tmp_path):
    layers = make_map(make_columns((6, 7)), colors={"roof": "#102030"})
    layers.to_netcdf(tmp_path / "map.nc")
    with xr.open_dataset(tmp_path / "map.nc") as stored:
        np.testing.assert_array_equal(stored["material_score"], layers["material_score"])


def test_gdal_reads_material_bands_and_colours(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    md.write_map(make_map(make_columns((6, 7)), colors={"Tree": "#102030"}), tmp_path / "map.tif")
    with pytest.warns(rasterio.errors.NotGeoreferencedWarning), rasterio.open(tmp_path / "map.tif") as raster:
        assert raster.descriptions == ("score", "material", *(f"material_score {name}" for name in NAMES))
    rows = ElementTree.parse(tmp_path / "map.tif.aux.xml").iterfind("PAMRasterBand[@band='2']//Row")
    assert ["2", NAMES[1], "16", "32", "48"] in [[field.text for field in row] for row in rows]


def test_default_colours_follow_class_names():
    names = ["Roofs", "trees", "open water", "tarp", "metal roof"]
    colours = Legend.from_attrs("material", {"names": names}).colours
    assert np.argmax(colours, axis=1).tolist() == [0, 1, 2, 0, 0]
    assert len(set(colours)) == len(names)


@pytest.mark.parametrize(("colors", "message"), [({"rof": "red"}, "rof"), ({"roof": "redd"}, "redd")])
def test_invalid_colors_are_rejected(colors, message):
    with pytest.raises(md.InputError, match=message):
        make_map(make_columns((6, 7)), colors=colors)


def test_scored_table_has_one_column_per_material(tmp_path):
    columns = make_columns((20,))
    pd.DataFrame({"a": np.arange(20.0), "b": 1.0, "id": list("abcdefghijklmnopqrst")}).to_csv(
        tmp_path / "in.csv", index=False
    )
    table = md.read_samples(tmp_path / "in.csv")
    table.write_scores(make_map(columns, source=table.X), tmp_path / "out.csv")
    scored = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(scored["material_score_water"], columns[:, 4], rtol=1e-6)
    expected = [NAMES[int(index)] if index >= 0 else "" for index in columns[:, 1]]
    assert scored["material"].fillna("").tolist() == expected
