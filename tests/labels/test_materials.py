"""The material of each positive bag, from scenes, tables, reviews, stores and concatenation."""

import numpy as np
import pandas as pd
import pytest

import milmd_dask as md

CUBE = np.random.default_rng(0).normal(size=(10, 20, 3))
LABELS = np.zeros((10, 20), int)
LABELS[:2, :2] = 7
LABELS[4, 4] = 3  # a minority of its tile
LABELS[7:9, 16:18] = 3


def get_positive_materials(bags):
    return bags.materials[bags.labels == 1].tolist()


def make_review(verdicts, materials):
    table = {"row": [1, 5, 8], "column": [1, 9, 17], "pixels": 1, "verdict": verdicts, "material": materials}
    return pd.DataFrame(table)


@pytest.mark.parametrize(("by", "expected"), [("tile", [7, 3]), ("region", [7, 3, 3])])
def test_bags_keep_raster_classes(by, expected, tmp_path):
    md.make_bags(CUBE, LABELS, by=by).save(tmp_path / "bags")
    bags = md.load(tmp_path / "bags")
    assert sorted(get_positive_materials(bags)) == sorted(expected)
    assert bags.summary()["materials"] == {"3": expected.count(3), "7": 1}
    assert bags.is_unmarked.tolist() == (bags.labels == 0).tolist()
    assert bags[::-1].materials.tolist() == bags.materials.tolist()[::-1]


def test_mask_has_no_named_material():
    bags = md.make_bags(CUBE, (LABELS > 0) * 1.0)
    assert bags.materials.dtype == bool and "materials" not in bags.summary()


def test_declared_negatives_are_not_unmarked():
    assert not md.make_bags(CUBE, LABELS, positive=7, negative=3).is_unmarked.any()


def test_concat_unifies_spellings_and_extends_one_material_to_a_mask():
    first = md.Bags(np.eye(3), ["Roof", "grass", "water"], range(3), positive=["roof", "water"])
    second = md.Bags(np.eye(3), ["grass", "roof", "grass"], range(3), positive="roof")
    mask = md.Bags(np.eye(3), [1, 0, 0], range(3))
    assert md.Bags.concat([first, second]).materials.tolist() == ["Roof", "", "water", "", "Roof", ""]
    assert get_positive_materials(md.Bags.concat([mask, second])) == ["roof", "roof"]
    with pytest.warns(md.DataWarning, match="Merged the materials 'Roof', 'water'"):
        assert md.Bags.concat([first, mask]).materials.dtype == bool


@pytest.mark.parametrize("positive", [None, "true"])
@pytest.mark.parametrize(
    ("verdicts", "materials", "expected"),
    [
        (["yes", "water", "false"], ["roof", "roof", "water"], ["roof", "water"]),
        ([1, 4, 0], [4, 6, 6], [1, 4]),
        ([1, 1, 0], [4, 6, 6], [4, 6]),
    ],
)
def test_verdict_confirms_or_corrects_the_material(verdicts, materials, expected, positive):
    bags = md.make_bags(CUBE, make_review(verdicts, materials), positive=positive)
    assert get_positive_materials(bags) == expected and bags.labels.tolist() == [1, 1, 0]


def test_misspelt_verdict_is_not_a_material():
    with pytest.raises(md.InputError, match="'flase' are neither"):
        md.make_bags(CUBE, make_review(["true", "flase", "roof"], "roof"))
