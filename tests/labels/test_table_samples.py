import dask.array as da
import numpy as np
import pytest
import scipy.io
import zarr

from milmd_dask.errors import DataWarning, InputError, StoreError
from milmd_dask.io.tables import csv, partitions
from milmd_dask.io.tables.read import read_samples
from milmd_dask.labels.from_tables import read_bags
from milmd_dask.parallel.task_names import is_content_addressed

X = np.random.default_rng(0).random((40, 3))
BAGS = np.arange(40) // 4
LABELS = BAGS % 2
MATRIX = np.column_stack([LABELS, BAGS, X])


@pytest.fixture
def write_table(tmp_path):
    def write(header, *columns):
        rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
        (tmp_path / "table.csv").write_text("\n".join([header, *rows]), "utf-8")
        return tmp_path / "table.csv"

    return write


@pytest.fixture
def make_lazy(monkeypatch):
    def shrink_limits():
        monkeypatch.setattr(partitions, "LAZY_BYTES", 0)
        monkeypatch.setattr(csv, "TEXT_BLOCK_BYTES", 300)

    return shrink_limits


@pytest.mark.parametrize(
    "names",
    [
        "550,450.5,650",
        "550 nm,450.5 nm,650 nm",
        "0.55,0.4505,0.65",
        "0.55 µm,0.4505 µm,0.65 µm",
        "X550,X450.5,X650",
        "wl_550,wl_450_5,wl_650",
    ],
)
def test_read_samples_uses_wavelength_columns_as_features(write_table, names):
    samples = read_samples(write_table(f"Class,Bag ID,lat,{names}", LABELS, BAGS, X[:, 0], *X.T))
    np.testing.assert_array_equal(samples.X, X)
    np.testing.assert_allclose(samples.X.wavelength, [550, 450.5, 650])
    np.testing.assert_array_equal([samples.labels, samples.bags], [LABELS, BAGS])
    np.testing.assert_array_equal(samples.metadata["lat"], X[:, 0])


def test_read_samples_excludes_ids_labels_and_text(write_table):
    path = write_table(",sample_id,label,class,site,weight,X1,X2,X3", *[BAGS] * 4, ["a"] * 40, BAGS, *X.T)
    samples = read_samples(path, ignore=["WEIGHT"])
    assert samples.X.band.values.tolist() == ["X1", "X2", "X3"]
    assert "wavelength" not in samples.X.coords
    assert list(samples.metadata) == [0, "sample_id", "class", "site"]


@pytest.mark.parametrize("header", ["age,2019,2020,2021", "age,X2019,X2020,X2021"])
def test_read_samples_does_not_parse_years_as_wavelengths(write_table, header):
    assert read_samples(write_table(header, BAGS, *X.T)).feature_names == header.split(",")


@pytest.mark.parametrize(("name", "day"), [("day", "14.03.2024"), ("Survey date", 45365)])
def test_read_samples_excludes_dates(write_table, name, day):
    assert read_samples(write_table(f"{name},a", [day] * 40, X[:, 0])).feature_names == ["a"]


def test_read_bags_normalizes_unicode_whitespace(write_table):
    ids = ["plot 1", "plot\xa01", "plot 1\u202f", "\u200bplot 1", "plot 2"]
    bags = read_bags(
        write_table("class,bag,a", ["red\xa0roof", *["red roof"] * 3, "ash"], ids, X[:5, 0]),
        positive="red roof",
    )
    assert (bags.names.tolist(), bags.sizes.tolist()) == (["plot 1", "plot 2"], [4, 1])


def test_read_bags_reads_positive_and_negative_cell_arrays(tmp_path):
    cells = {"pDataBags": np.empty((1, 2), object), "nDataBags": np.empty((3, 1), object)}
    for cell, matrices in zip(cells.values(), ([X[:2], X[2:5]], [X[5:6], X[6:20], X[20:]]), strict=True):
        for i, matrix in enumerate(matrices):
            cell.flat[i] = matrix
    scipy.io.savemat(tmp_path / "bags.mat", cells)
    bags = read_bags(tmp_path / "bags.mat")
    assert (bags.labels.tolist(), bags.sizes.tolist()) == ([1, 1, 0, 0, 0], [2, 3, 1, 14, 20])
    np.testing.assert_array_equal(bags.X, X)
    scipy.io.savemat(tmp_path / "bags.mat", {"pDataBags": cells["pDataBags"]})
    with pytest.raises(InputError, match="no variable nDataBags"):
        read_bags(tmp_path / "bags.mat")


def test_read_samples_does_not_use_y_coordinate_as_label(write_table):
    assert read_samples(write_table("x,y,z", *X.T)).labels is None
    assert read_samples(write_table("a,y", X[:, 0], LABELS)).labels.tolist() == LABELS.tolist()


def test_read_samples_warns_of_label_column_without_header(write_table):
    path = write_table("", *X.T, LABELS)
    with pytest.warns(DataWarning, match="Column 3 .* looks like a label"):
        read_samples(path)
    np.testing.assert_array_equal(read_samples(path, label="-1").X, X)


def test_read_samples_reports_invalid_cells(write_table):
    with pytest.raises(InputError, match=r"Line 4 .*'oops' in column 'b'"):
        read_samples(write_table("a,b", [1, 2, 3], [1, 2, "oops"]))
    with pytest.raises(InputError, match=r"Line 3 .* no value in column 'label'"):
        read_samples(write_table("a,label", [1, 2, 3], [1, "", 0]))


@pytest.mark.parametrize(
    "names", ["450.5?,550,650", "450,green,650", "450,550,1 650", "inf,550,650", ",550,650"]
)
def test_read_samples_rejects_misnamed_band(write_table, names):
    with pytest.raises(InputError, match="among the bands"):
        read_samples(write_table(f"label,{names}", LABELS, *X.T))


def test_read_samples_reads_missing_values_as_nan(write_table):
    samples = read_samples(write_table("450,550,650", [0.1, "NA"], ["", ""], [0.3, 0.4]))
    np.testing.assert_array_equal(samples.X, [[0.1, np.nan, 0.3], [np.nan, np.nan, 0.4]])


@pytest.mark.parametrize(
    ("labels", "count"),
    [(["1.1", "1.10"], 2), (["9" * 19 + "1", "9" * 19 + "2"], 2), (["1", "1.0"], 1), (["inf", "2"], 2)],
)
def test_read_samples_merges_only_equal_integer_labels(write_table, labels, count):
    assert len(set(read_samples(write_table("label,a", labels, [0.5, 0.7])).labels)) == count


def test_write_scores_rejects_duplicate_parquet_columns(write_table, tmp_path):
    samples = read_samples(write_table("note,note,a", "xy", "zw", [0.5, 0.7]))
    with pytest.raises(InputError, match="two columns named 'note'"):
        samples.write_scores(np.zeros(2), tmp_path / "scores.parquet")


def test_read_bags_keeps_numerically_equal_ids_distinct(write_table):
    assert len(read_bags(write_table("label,bag,a", [1, 0], ["1.1", "1.10"], [5, 6]))) == 2


@pytest.mark.parametrize(
    ("no", "yes", "positive"),
    [(0, 1, None), (-1, 1, None), ("FALSE", "TRUE", None), ("road", "=roof", "=roof"), (1, 2.0, "2")],
)
def test_read_bags_accepts_each_label_encoding(write_table, no, yes, positive):
    labels = [(no, yes)[label] for label in LABELS]
    bags = read_bags(write_table("label,bag,a,b,c", labels, BAGS, *X.T), positive=positive)
    assert bags.labels.tolist() == [0, 1] * 5


def test_read_bags_rejects_invalid_tables(write_table):
    with pytest.raises(InputError, match="Bag 'a' has two labels"):
        read_bags(write_table("label,bag,f", [1, 0], "aa", [5, 6]))
    with pytest.raises(InputError, match=r"no bag .*'plot', 'f'"):
        read_bags(write_table("label,plot,f", [1, 0], "ab", [5, 6]))
    with pytest.raises(InputError, match="No instance has the label 'roof'"):
        read_bags(write_table("label,bag,f", [1, 0], "ab", [5, 6]), positive="roof")


def test_lazy_table_matches_eager_table_on_cluster(write_table, make_lazy, client):
    names = [f'"é,\r\n{bag}"' if bag > 5 else bag for bag in BAGS]
    path = write_table("\ufeffSurvey\n\nlabel,bag,a,b,c", LABELS, names, *X.T)
    eager = read_samples(path)
    make_lazy()
    lazy = read_samples(path)
    assert lazy.X.data.numblocks[0] > 3
    assert is_content_addressed(lazy.X.data)
    np.testing.assert_array_equal(lazy.X, X)
    np.testing.assert_array_equal(lazy.bags, eager.bags)
    np.testing.assert_array_equal(read_bags(path)[0], X[:4])


def test_lazy_table_reports_invalid_cells_and_modification(write_table, make_lazy):
    make_lazy()
    with pytest.raises(InputError, match="Line 41"):
        read_samples(write_table("a,b", X[:, 0], [*X[:-1, 1], "oops"])).X.compute()
    lazy = read_samples(write_table("a,b", *X.T[1:])).X
    assert read_samples(write_table("a,b", *X.T[:2])).X.data.name != lazy.data.name
    with pytest.raises(StoreError, match="changed"):
        lazy.compute()


def test_read_bags_gives_same_bags_for_arrays_and_stores(write_table, tmp_path):
    np.save(tmp_path / "a.npy", MATRIX.astype(">f8"))
    np.savez(tmp_path / "a.npz", X=X, y=LABELS, bags=BAGS)
    zarr.create_array(tmp_path / "a.zarr", data=MATRIX)
    read_bags(write_table("", LABELS, BAGS, *X.T)).save(tmp_path / "store")
    for name in ("a.npy", "a.npz", "a.zarr", "store"):
        bags = read_bags(tmp_path / name)
        np.testing.assert_array_equal(bags.X, X)
        assert (bags.labels.tolist(), bags.names.tolist()) == ([0, 1] * 5, list(range(10)))
        assert isinstance(bags.X, da.Array) == (name in ("a.zarr", "store"))


def test_read_samples_rejects_pickles(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(StoreError, match="Object arrays"):
        read_samples(tmp_path / "a.npy")


@pytest.mark.parametrize(("name", "positive", "negative"), [("musk1", 47, 45), ("elephant", 100, 100)])
def test_read_bags_on_real_datasets(shared_data, name, positive, negative):
    path = shared_data / f"mil/{name}.csv"
    bags = read_bags(path)
    assert np.bincount(bags.labels).tolist() == [negative, positive]
    np.testing.assert_array_equal(bags.X, np.loadtxt(path, delimiter=",")[:, 2:])


@pytest.mark.parametrize("name", ["penbased", "satimage"])
def test_read_samples_on_real_datasets(shared_data, name):
    path = shared_data / f"novelty/{name}.dat"
    samples = read_samples(path, label=-1)
    np.testing.assert_array_equal(np.c_[samples.X, samples.labels], np.loadtxt(path, delimiter=","))
    with pytest.warns(DataWarning, match="looks like a label"):
        read_samples(path)


def test_read_samples_on_real_matlab_file(shared_data):
    samples = read_samples(shared_data / "novelty/COIL20.mat")
    assert (samples.X.shape, len(set(samples.labels))) == ((1440, 1024), 20)


@pytest.mark.parametrize("coordinates", ["lat,lon", "Plot_Easting (m),Plot_Northing (m)", "X,Y", "row,col"])
def test_read_samples_excludes_coordinates_from_inferred_features(write_table, coordinates):
    path = write_table(f"{coordinates},red", *X.T)
    assert read_samples(path).feature_names == ["red"]
    assert read_samples(path).metadata_names == coordinates.split(",")
    np.testing.assert_array_equal(read_samples(path, features=[*coordinates.split(","), "red"]).X, X)
    np.testing.assert_array_equal(read_samples(path, ignore="red").X, X[:, :2])
