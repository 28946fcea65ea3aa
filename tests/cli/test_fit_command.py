"""``milmd fit`` from cubes and labels, with no bags store."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

import milmd_dask as md
from milmd_dask.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")


@pytest.fixture(autouse=True)
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cube = np.random.default_rng(0).normal(3000, 100, (60, 50, 12))
    labels = np.zeros((60, 50), np.uint8)
    labels[4::20, 6::24] = 1
    cube[labels == 1, 8] += 1200
    for name, values in (("cube", cube), ("labels", labels)):
        np.save(f"{name}.npy", values)
        savemat(f"{name}.mat", {name: values})
    return cube, labels


@pytest.mark.parametrize("suffix", ["npy", "mat"])
def test_fit_from_cube_and_labels_equals_library_fit(scene, suffix):
    options = "--method miace --by region --radius 1 --max-background-pixels 1000"
    main(f"fit cube.{suffix} labels.{suffix} model.zarr {options}".split())
    expected = md.MIACE().fit(md.make_bags(*scene, by="region", radius=1, max_background_pixels=1000))
    np.testing.assert_allclose(md.load("model.zarr").signatures_, expected.signatures_, atol=1e-6)
    assert [path.name for path in Path().glob("*.zarr")] == ["model.zarr"]


def test_fit_applies_nodata_to_background_cube(scene):
    np.save("holed.npy", np.where(scene[1][..., None], -1.0, scene[0]))
    options = "--method miace --background holed.npy --nodata -1"
    main(f"fit cube.npy labels.npy model.zarr {options}".split())
    expected = md.MIACE(background=scene[0][scene[1] == 0]).fit(md.make_bags(*scene))
    np.testing.assert_allclose(md.load("model.zarr").signatures_, expected.signatures_, atol=1e-6)


@pytest.mark.parametrize(("limit", "minimum", "maximum"), [("all", 2850, 2850), ("1000", 900, 1000)])
def test_max_background_pixels_option_limits_negative_pixels(capsys, limit, minimum, maximum):
    main(f"bags cube.npy labels.npy bags.zarr --max-background-pixels {limit} --json".split())
    assert minimum <= json.loads(capsys.readouterr().out)["negative_pixels"] <= maximum


def test_fit_rejects_scene_option_for_bags(scene, capsys):
    md.make_bags(*scene).save("bags.zarr")
    with pytest.raises(SystemExit):
        main(["fit", "bags.zarr", "bags.zarr", "model.zarr", "--radius", "2"])
    assert "--radius does not apply to bags" in capsys.readouterr().err
