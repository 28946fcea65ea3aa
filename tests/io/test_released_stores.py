"""Stores written by released versions open, and give the values that those versions gave."""

import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from data.stores.generate import compute_outputs, flatten_outputs, open_store
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md

ARCHIVES = Path(__file__).parents[1] / "data" / "stores"
VERSIONS = (2, 3)


def list_store_names(version):
    with ZipFile(ARCHIVES / f"format-{version}.zip") as archive:
        return sorted(Path(name).stem for name in archive.namelist() if Path(name).match("expected/*.npz"))


def read_arrays(path):
    with np.load(path) as arrays:
        return dict(arrays)


def assert_outputs_match(stored, root, name):
    actual = flatten_outputs(compute_outputs(stored, read_arrays(root / "inputs.npz")))
    for key, expected in read_arrays(root / "expected" / f"{name}.npz").items():
        if key == "map.attrs/wavelengths" and expected.tolist() == "None":
            assert key not in actual  # NetCDF has no None, so maps omit such attributes
            continue
        assert (actual[key].shape, actual[key].dtype.kind) == (expected.shape, expected.dtype.kind), key
        if expected.dtype.kind == "f":
            # Another CPU or BLAS rounds differently, and the context filter computes in float32.
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            is_filtered = key.startswith("map.")
            tolerance = 1e-4 if is_filtered else 1e-6
            assert_allclose(actual[key], expected, rtol=tolerance, atol=tolerance * scale, err_msg=key)
        else:
            assert_array_equal(actual[key], expected, err_msg=key)


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The unpacked archive of each format."""
    directories = {version: tmp_path_factory.mktemp(f"format-{version}") for version in VERSIONS}
    for version, directory in directories.items():
        shutil.unpack_archive(ARCHIVES / f"format-{version}.zip", directory)
    return directories


@pytest.fixture
def root(roots):
    return roots[2]


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in VERSIONS for name in list_store_names(v)])
def test_released_store_gives_released_values(roots, version, name):
    assert_outputs_match(open_store(roots[version] / "stores" / name), roots[version], name)


@pytest.mark.parametrize(
    "name", [name for name in list_store_names(2) if not name.startswith(("cube", "map", "values"))]
)
def test_released_store_keeps_values_when_saved_again(root, tmp_path, name):
    md.load(root / "stores" / name).save(tmp_path / name)
    assert_outputs_match(md.load(tmp_path / name), root, name)


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("milmd-plain", ["ace"]),
        ("milmd-published", ["smf"]),
        ("milmd-rescoring", ["ace", "rescoring"]),
        ("milmd-context", ["ace", "rescoring", "context"]),
        ("milmd-adapted", ["ace", "rescoring", "context"]),
    ],
)
def test_released_milmd_keeps_its_stages(root, name, stages):
    assert md.load(root / "stores" / name).stages_ == stages


def test_released_milmd_keeps_its_bag_classifier(root):
    assert "whole bags" in md.load(root / "stores" / "milmd-whole-bags").stages_


@pytest.mark.parametrize("name", ["knfst-exact", "knfst-local", "knfst-regional"])
def test_partial_fit_adds_class_to_released_knfst(root, tmp_path, name):
    store = shutil.copytree(root / "stores" / name, tmp_path / name)
    assert (store / "regions").exists() == (name == "knfst-regional")
    inputs = read_arrays(root / "inputs.npz")
    known_samples = inputs["samples"][6:30]
    new_samples = inputs["new_class_samples"]
    model = md.load(store)
    sample_count = model.summary()["samples"]
    expected_classes = model.nearest_class(known_samples)

    model.partial_fit(new_samples, [9] * len(new_samples), store=store, overwrite=True)

    for updated in (model, md.load(store)):
        assert updated.summary()["samples"] == sample_count + len(new_samples)
        assert_array_equal(updated.nearest_class(new_samples), 9)
        assert_array_equal(updated.nearest_class(known_samples), expected_classes)
