"""The declarations of map layers, and the inference of a map's type."""

import numpy as np
import pytest
import xarray as xr

import milmd_dask as md
from milmd_dask.io.maps.schema import LAYERS, MapType, get_layer_spec, get_map_type


def test_estimator_maps_match_schema():
    cube = np.random.default_rng(0).normal(size=(20, 20, 4))
    novelty = md.KNFST().fit(cube[:3].reshape(-1, 4))
    detector = md.ACE(cube[0, 0]).fit(cube)
    maps = [detector.map(cube), detector.map(cube, novelty), novelty.map(cube), md.RX().fit(cube).map(cube)]
    expected_types = [MapType.TARGETS, MapType.TARGETS, MapType.CLASSES, MapType.ANOMALIES]
    assert list(map(get_map_type, maps)) == expected_types
    for layers in maps:
        for name, layer in layers.items():
            assert get_layer_spec(name, layer.dtype) == LAYERS[name]


@pytest.mark.parametrize(
    ("name", "dtype", "overview"),
    [
        ("detected", "u1", "max"),
        ("class", "f4", "max"),
        ("score", "i2", "nearest"),
        ("custom", "?", "max"),
        ("custom", "i4", "nearest"),
    ],
)
def test_get_layer_spec_selects_overview_by_name_and_dtype(name, dtype, overview):
    assert get_layer_spec(name, np.dtype(dtype)).overview == overview


def test_get_map_type_ignores_foreign_settings_attribute():
    assert get_map_type(xr.Dataset({"score": 0.0}, attrs={"settings": "RX"})) is MapType.TARGETS
