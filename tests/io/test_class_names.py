import numpy as np
import pandas as pd
import pytest

import milmd_dask as md

X = np.random.default_rng(0).random((3, 2))
SPELLINGS = [
    (["roof", "Roof", "grass"], "ROOF"),
    (["for\u00eat", "fore\u0302t", "eau"], "for\u00eat"),
    (["red roof", "red\xa0 roof", "roof"], "\u200bred roof "),
    (["Stra\u00dfe", "STRASSE", "Weg"], "strasse"),
]


@pytest.fixture(params=["csv", "parquet", "npz"])
def write_labels(request, tmp_path):
    def write(labels):
        path = tmp_path / f"table.{request.param}"
        if request.param == "npz":
            np.savez(path, X=X, labels=labels, bags=[1, 2, 3])
        else:
            frame = pd.DataFrame({"label": labels, "bag": [1, 2, 3], "a": X[:, 0], "b": X[:, 1]})
            getattr(frame, f"to_{request.param}")(path, index=False)
        return path

    return write


@pytest.mark.parametrize(("labels", "requested"), SPELLINGS)
def test_tables_merge_spellings_of_a_class(write_labels, labels, requested):
    path = write_labels(labels)
    assert md.read_bags(path, positive=requested).labels.tolist() == [1, 1, 0]
    table = md.read_samples(path)
    assert table.labels.tolist() == [labels[0], labels[0], labels[2]]
    np.testing.assert_array_equal(table.of_classes(requested)[0], X[:2])


@pytest.mark.parametrize(
    ("labels", "requested"),
    [
        *SPELLINGS,
        ([2, 2, 1], "2"),
        (["2", "2.0", "1"], 2),
        ([True, True, False], 1),
        ([1, 1, 0], True),
        ([2.5, 2.5, 1.5], "2.50"),
        (["1.1", "1.1", "1.10"], "1.1"),
        (["9" * 20, "9" * 20, "9" * 19 + "8"], "9" * 20),
    ],
)
def test_arrays_and_scenes_select_the_same_classes(labels, requested):
    assert md.Bags(X, labels, [1, 2, 3], positive=requested).labels.tolist() == [1, 1, 0]
    points = pd.DataFrame({"row": [0, 1, 2], "column": 0, "class": labels, "name": list("abc")})
    bags = md.make_bags(np.stack([X, X], axis=1), points, positive=requested, guard=0)
    assert bags.names[bags.labels == 1].tolist() == ["a", "b"]


def test_bags_warns_of_class_that_differs_only_in_punctuation():
    with pytest.warns(md.DataWarning, match="only in punctuation: 'tarp.'"):
        md.Bags(X, ["tarp", "tarp.", "grass"], [1, 2, 3], positive="tarp")
