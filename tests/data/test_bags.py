import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import KINDS, as_kind, ragged_bags

import milmd_dask as md


@pytest.mark.parametrize(
    ("labels", "positive"),
    [
        ([1, 0, 1], None),
        ([1, -1, 1], None),
        ([True, False, True], None),
        (["car", "road", "van"], ["car", "van"]),
    ],
)
def test_bags_accepts_each_label_encoding(labels, positive):
    assert md.Bags(np.eye(3), labels, [5, 6, 7], positive=positive).labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("y", "ids", "positive", "message"),
    [
        ([1, 0, 0], ["a", "a", "b"], None, "Bag 'a' has two labels"),
        ([1, 0, 0], pd.to_datetime(["2024-03-01"] * 3).date, None, r"Bag .*2024.* has two labels"),
        ([1, 2, 2], [0, 1, 1], None, "name the positive one"),
        (["x", "y", "y"], [0, 1, 1], "z", "No instance has the label 'z'"),
        ([1, 0, np.nan], [0, 1, 2], None, "Instance 2 has no label"),
        ([1, 0, 0], [0, None, 2], None, "Instance 1 has no bag id"),
        ([1, 0], [0, 1, 2], None, "one label and one bag id per instance"),
    ],
)
def test_bags_rejects_invalid_labels(y, ids, positive, message):
    with pytest.raises(md.InputError, match=message):
        md.Bags(np.eye(3), y, ids, positive=positive)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.eye(3), np.eye(2)], "numbers of bands"),
        ([np.eye(3), np.eye(3)[:0]], "Bag 1 is empty"),
        ([np.eye(3)], "2 labels"),
    ],
)
def test_from_list_rejects_invalid_arrays(arrays, message):
    with pytest.raises(md.InputError, match=message):
        md.Bags.from_list(arrays, [1, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_getitem_keeps_rows_and_index_order(kind, tmp_path):
    X, y, ids = ragged_bags(np.random.default_rng(0))
    subset = md.Bags(as_kind(kind, X, (10, 6), tmp_path), y, ids)[[7, 0, 3]]
    assert subset.names.tolist() == [7, 0, 3] and subset.labels.tolist() == [0, 1, 1]
    for name, rows in zip(subset.names, subset, strict=True):
        np.testing.assert_array_equal(rows, X[ids == name])


@pytest.mark.parametrize("kind", KINDS)
def test_iter_yields_each_bag_in_row_order(kind, tmp_path):
    X, y, ids = ragged_bags(np.random.default_rng(0))
    bags = md.Bags(as_kind(kind, X, (10, 4), tmp_path), y, ids)
    for name, rows in zip(bags.names, bags, strict=True):
        np.testing.assert_array_equal(rows, X[ids == name], strict=True)
    assert list(bags[:0]) == []


def test_iter_computes_lazy_codes_once():
    codes = np.arange(40, dtype=np.int32) // 4
    block_starts = []

    def record_block(block):
        block_starts.append(block[0])
        return block

    bags = md.Bags(da.ones((40, 3), chunks=(20, 3)), codes % 2, codes)
    bags.codes = bags.codes.map_blocks(record_block, meta=codes[:0])
    with dask.config.set(scheduler="synchronous"):
        assert [rows.chunks[0] for rows in bags] == [(4,)] * 10
    assert sorted(block_starts) == [0, 5]


def test_from_list_accepts_mixed_array_types(tmp_path):
    patch = np.arange(24.0).reshape(2, 4, 3)
    bags = md.Bags.from_list(
        [patch, da.ones((5, 3)), as_kind("zarr", np.eye(3), (2, 2), tmp_path)], [1, 0, 0]
    )
    assert bags.sizes.tolist() == [8, 5, 3]
    np.testing.assert_array_equal(bags[0], patch.reshape(8, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_save_round_trips_names_wavelengths_and_dtype(kind, tmp_path):
    X, names = np.arange(12, dtype=np.int16).reshape(4, 3), ["é" * 300, "<b>", "=1", "<b>"]
    md.Bags(as_kind(kind, X, (3, 3), tmp_path), [1, 0, 0, 0], names, wavelengths=[0.4, 0.5, 0.6]).save(
        tmp_path / "bags"
    )
    bags = md.load(tmp_path / "bags")
    assert bags.names.tolist() == sorted(set(names)) and bags.wavelengths.tolist() == [400, 500, 600]
    assert isinstance(bags.X, da.Array) and bags.X.dtype == np.int16
    np.testing.assert_array_equal(bags[0], X[[1, 3]])
    assert "positive pixels" in bags._repr_html_()


def test_memmap_bags_are_saved_on_cluster(tmp_path, client):
    X = np.random.default_rng(1).normal(size=(60, 4))
    np.save(tmp_path / "X.npy", X)
    bags = md.Bags(np.load(tmp_path / "X.npy", mmap_mode="r"), np.arange(60) < 20, np.arange(60) // 10)
    bags.save(tmp_path / "bags")
    np.testing.assert_array_equal(md.load(tmp_path / "bags").X, X)


def make_position_scene(lazy, shape=(12, 10)):
    """Return a cube whose first two bands are each pixel's row and column, and its labels."""
    cube = np.stack([*np.indices(shape), np.ones(shape)], axis=-1)
    labels = np.zeros(shape, int)
    labels[7, 3] = 1
    return da.from_array(cube, (5, 4, 3)) if lazy else cube, labels


@pytest.mark.parametrize("lazy", [False, True])
def test_positions_survive_indexing_concat_and_save(lazy, tmp_path):
    original = md.make_bags(*make_position_scene(lazy))
    original.save(tmp_path / "bags")
    combined = md.Bags.concat([md.load(tmp_path / "bags")[[3, 2]], original[[0]], original[[2]]])
    for bags in (original, original[[4, 1]], combined):
        np.testing.assert_array_equal(bags.positions[:, 1:], bags.X[:, :2])
        assert bags.positions.dtype == np.int32
    assert combined.positions.chunks[0] == combined.codes.chunks[0] == combined.X.chunks[0]
    assert (
        np.bincount(np.asarray(combined.positions[:, 0])).tolist() == [50, 50] and len(combined.scenes) == 2
    )
    assert combined.labels.tolist() == [0, 1, 0, 1] and combined.names[3] == "set 3: row 5 column 0"
    np.testing.assert_array_equal(combined[3], original[2])
    assert original.locate([73, 2])[["row", "column"]].to_numpy().tolist() == [[7, 3], [0, 2]]


def test_columns_are_matched_by_name_and_saved(tmp_path):
    table = pd.DataFrame(np.arange(6.0).reshape(2, 3), columns=list("abc"))
    from_list = md.Bags.from_list([table, table.iloc[:, ::-1]], [1, 0])
    md.Bags.concat([from_list, md.Bags(table[list("bca")], [0, 0], [7, 7])]).save(tmp_path / "bags")
    bags = md.load(tmp_path / "bags")
    assert bags.columns.tolist() == list("abc") and bags.positions is None
    np.testing.assert_array_equal(bags.X, np.tile(table, (3, 1)))
    with pytest.raises(md.InputError, match=r"Bag 1 .* 'c'"):
        md.Bags.from_list([table, table.rename(columns={"c": "d"})], [1, 0])


def test_from_list_matches_bands_by_wavelength():
    spectrum = xr.DataArray([[1.0, 2, 3]], {"wavelength": ("band", [450.0, 550, 650])}, ("pixel", "band"))
    np.testing.assert_array_equal(md.Bags.from_list([spectrum, spectrum[:, ::-1]], [1, 0]).X, [[1, 2, 3]] * 2)
    with pytest.raises(md.InputError, match="wavelengths differ"):
        md.Bags.from_list([spectrum, spectrum.assign_coords(wavelength=spectrum.wavelength + 1000)], [1, 0])


def test_concat_masks_band_missing_from_one_set():
    combined = md.Bags.concat([md.Bags([[1, 2]], [1], [0]), md.Bags([[3, np.nan]], [0], [1])])
    np.testing.assert_array_equal(combined.X, [[1, np.nan], [3, np.nan]])


@pytest.mark.parametrize("lazy", [False, True])
def test_class_samples_has_position_and_group_coordinates(lazy, tmp_path):
    cube, labels = make_position_scene(lazy, (22, 10))
    labels[[19, 20], [9, 9]] = 2
    (tmp_path / "points.csv").write_text("row,column,class\n1,1,2\n2,2,2\n")
    X, y = md.class_samples([cube, cube], [labels, tmp_path / "points.csv"])
    assert y.tolist() == [1, 2, 2, 2, 2] and X["scene"].to_numpy().tolist() == [0, 0, 0, 1, 1]
    np.testing.assert_array_equal(X[:, :2].T, [X["row"], X["column"]])
    assert pd.factorize(X["group"].to_numpy())[0].tolist() == [0, 0, 1, 2, 3]
