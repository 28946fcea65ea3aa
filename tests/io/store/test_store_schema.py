"""The schema's tables match the classes whose attributes they store."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import milmd_dask as md
from milmd_dask.estimators.novelty.state import FittedState
from milmd_dask.io.cubes.raw_cube import BandMetadata
from milmd_dask.io.geo.grid import SceneInfo
from milmd_dask.io.store import schema
from milmd_dask.io.store.checkpoint import derive_field_table
from milmd_dask.io.store.serialization import deserialize_fields, deserialize_optional, serialize_fields
from milmd_dask.numerics.detection.materials import MaterialModel
from milmd_dask.numerics.detection.rescoring import Rescoring
from milmd_dask.numerics.detection.scorer import BilateralFilter
from milmd_dask.numerics.detection.unmixing import Unmixer
from milmd_dask.numerics.knfst.context_filter import ContextFilter
from milmd_dask.numerics.knfst.metric import Metric
from milmd_dask.numerics.knfst.region import Region
from milmd_dask.numerics.knfst.scene_density import SceneDensity
from milmd_dask.numerics.learning.bag_classifier import BagClassifier

TABLE_CLASSES = {
    "CUBE_BANDS": BandMetadata,
    "SCENE_INFO": SceneInfo,
    "RESCORING": Rescoring,
    "MATERIAL_MODEL": MaterialModel,
    "DETECTOR_CONTEXT": BilateralFilter,
    "BAG_CLASSIFIER": BagClassifier,
    "UNMIXER": Unmixer,
    "SEARCH_RESULT": md.SearchResult,
    "NOVELTY_METRIC": Metric,
    "NOVELTY_DENSITY": SceneDensity,
    "NOVELTY_CONTEXT": ContextFilter,
    "REGION": Region,
}


@pytest.mark.parametrize(("table_name", "cls"), TABLE_CLASSES.items())
def test_table_lists_every_dataclass_field_once(table_name, cls):
    assert sorted(getattr(schema, table_name).values()) == sorted(derive_field_table(cls))


def test_novelty_table_lists_every_field_but_the_components():
    components = ("config", "regions", "context")
    paths = [path for path in derive_field_table(FittedState) if path.split(".")[0] not in components]
    assert sorted(schema.NOVELTY_FIT.values()) == sorted(paths)


def fit_model(name):
    """Return a small fitted model that has every optional attribute."""
    cube = np.random.default_rng(0).normal(size=(30, 30, 4))
    frame = pd.DataFrame(cube.reshape(-1, 4)[:100], columns=list("abcd"))
    if name in ("ACE", "SMF"):
        return getattr(md, name)(cube[0, 0]).fit(frame)
    if name == "MixtureRegressor":
        return md.MixtureRegressor(frame[:40].to_numpy(), np.arange(40) % 2).fit(frame[:40])
    if name in ("KNFST", "RX"):
        return getattr(md, name)().fit(frame)
    labels = np.zeros((30, 30), int)
    labels[2, 2::5] = 1
    cube[labels == 1] += 8
    model = getattr(md, name)(1).fit(md.make_bags(cube, labels, tile=5))
    model.feature_names_in_ = frame.columns.to_numpy()
    return model


@pytest.mark.parametrize("name", schema.MODEL_SCHEMAS)
def test_model_schema_covers_parameters_and_fitted_attributes(name):
    model = fit_model(name)
    dataset = model.to_dataset()
    assert model.get_params(deep=False).keys() <= {*dataset.attrs["values"], *dataset}
    assert set(schema.MODEL_SCHEMAS[name].values()) <= set(vars(model))
    assert vars(type(model).from_dataset(dataset)).keys() == vars(model).keys()


@dataclass
class Interval:
    start: float
    stop: float = 1.0


def test_deserialize_uses_default_for_absent_key():
    table = {"low_": "start", "high_": "stop"}
    assert serialize_fields(Interval(0.5, 2.0), table) == {"low_": 0.5, "high_": 2.0}
    assert deserialize_fields(Interval, table, {"low_": np.array(0.5)}) == Interval(0.5, 1.0)
    assert deserialize_optional(Interval, table, serialize_fields(None, table)) is None
