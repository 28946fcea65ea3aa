"""Parquet input and scored table output, in memory and lazy."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import milmd_dask as md
from milmd_dask.io.tables import csv, parquet, partitions
from milmd_dask.io.tables.identify import is_table

X = np.random.default_rng(0).random((120, 3)).astype("f4")
ROWS = pd.DataFrame(
    {
        "id": [f"{i:04d}" for i in range(120)],
        "class": np.repeat(["oak", "=ash"], 60),
        "count": 2**60 + np.arange(120),
        "weight": -X[:, 0].astype("f8").round(3),
    }
)
TABLE = pd.concat([ROWS, pd.DataFrame(X, columns=list("abc"))], axis=1)


@pytest.fixture(params=["in memory", "lazy"])
def is_lazy(request, monkeypatch):
    if request.param == "lazy":
        monkeypatch.setattr(partitions, "LAZY_BYTES", 0)
        monkeypatch.setattr(csv, "TEXT_BLOCK_BYTES", 2000)
        monkeypatch.setattr(parquet, "MAX_PARTITION_BYTES", 300)
    return request.param == "lazy"


def make_layers(table):
    score = table.X[:, 0].drop_vars("band")
    classes = ((score > 0.5) * 248 + 7).assign_attrs(names=["7", "unknown"], codes=[7, 255])
    return xr.Dataset({"score": score, "class": classes}, attrs={"threshold": 0.5})


def test_read_samples_matches_source_frame(tmp_path, is_lazy):
    TABLE.astype({"class": "category"}).to_parquet(tmp_path / "a.parquet", row_group_size=50)
    table = md.read_samples(tmp_path / "a.parquet", ignore=["count", "weight"])
    assert isinstance(table, md.SampleTable) and isinstance(table.X.data, da.Array) == is_lazy
    assert (table.X.dtype, table.feature_names) == (np.float32, list("abc"))
    np.testing.assert_array_equal(table.X, X)
    assert (table.labels.tolist(), table.bags.tolist()) == (ROWS["class"].tolist(), ROWS["id"].tolist())


def test_read_samples_uses_vector_column_as_features(tmp_path, is_lazy):
    ROWS.assign(embedding=[None, *X[1:]], tags=[[1, 2]] * 120).to_parquet(tmp_path / "a.parquet")
    table = md.read_samples(tmp_path / "a.parquet")
    np.testing.assert_array_equal(table.X, [[np.nan] * 3, *X[1:]])
    assert list(table.metadata) == ["count", "weight", "tags"]
    assert table.metadata["count"].tolist() == ROWS["count"].tolist()
    assert md.read_samples(tmp_path / "a.parquet", features=["weight"]).X.shape == (120, 1)
    with pytest.raises(md.InputError, match="no feature named 'height'"):
        md.read_samples(tmp_path / "a.parquet", features=["weight", "height"])


def test_read_samples_orders_files_naturally_and_matches_columns_by_name(tmp_path, is_lazy):
    for part in range(12):
        rows = TABLE[10 * part : 10 * part + 10]
        (rows.iloc[:, ::-1].astype({"a": "f8"}) if part % 2 else rows).to_parquet(
            tmp_path / f"part.{part}.parquet"
        )
    TABLE[:0].to_parquet(tmp_path / "part.12.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "._part.0.parquet").write_text("macOS resource fork")
    np.testing.assert_array_equal(md.read_samples(tmp_path, features=list("abc")).X, X)
    TABLE.drop(columns="b").to_parquet(tmp_path / "part.13.parquet")
    with pytest.raises(md.InputError, match="has the column 'b'"):
        md.read_samples(tmp_path)


def test_is_table_rejects_directory_with_scenes(tmp_path):
    TABLE.to_parquet(tmp_path / "labels.parquet")
    (tmp_path / "README.md").touch()
    assert is_table(str(tmp_path))
    np.save(tmp_path / "scene.npy", np.ones((2, 2, 2)))
    assert not is_table(str(tmp_path)) and not is_table(str(tmp_path / "scene.npy"))


def test_read_bags_reads_hive_partition_columns(tmp_path):
    TABLE.assign(bag=np.arange(120) // 30).to_parquet(tmp_path / "parts", partition_cols=["class", "bag"])
    bags = md.read_bags(tmp_path / "parts", positive="=ash", ignore=["count", "weight"])
    assert (bags.names.tolist(), bags.labels.tolist()) == ([0, 1, 2, 3], [0, 0, 1, 1])
    np.testing.assert_array_equal(bags[2], X[60:90])


def test_read_samples_converts_uuid_ids_to_hex(tmp_path):
    ids = pa.array([bytes([i // 60] * 16) for i in range(120)], pa.uuid())
    pq.write_table(pa.table({"id": ids, "a": X[:, 0]}), tmp_path / "a.parquet")
    assert set(md.read_samples(tmp_path / "a.parquet").bags) == {"00" * 16, "01" * 16}


def test_read_samples_reports_missing_label_and_truncated_file(tmp_path):
    TABLE.assign(label=[1, 0, None] * 40).to_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(md.InputError, match=r"Row 2 .* no value in column 'label'"):
        md.read_samples(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(md.StoreError, match="not a complete Parquet file"):
        md.read_samples(path)


@pytest.mark.parametrize("source", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("output", ["b.csv", "b.parquet", "b.parquet/", "parts"])
def test_write_scores_preserves_non_feature_columns(tmp_path, is_lazy, source, output):
    TABLE.to_csv(tmp_path / source, index=False) if source == "a.csv" else TABLE.to_parquet(tmp_path / source)
    table = md.read_samples(tmp_path / source, features=list("abc"))
    with pytest.warns(md.DataWarning, match="the new 'class' is 'milmd_class'"):
        counts = table.write_scores(make_layers(table), f"{tmp_path}/{output}")
    assert counts == {"scored": 120, "above_threshold": (X[:, 0] > 0.5).sum()}
    expected = ROWS.assign(score=X[:, 0], milmd_class=np.where(X[:, 0] > 0.5, "unknown", "7"))
    if output == "b.csv":
        written = pd.read_csv(tmp_path / output, dtype={"id": str})
        expected = expected.replace("=ash", "'=ash")
    else:
        written = pd.read_parquet(tmp_path / output)
        assert pl.read_parquet(tmp_path / output).shape == written.shape
    pd.testing.assert_frame_equal(written, expected, check_dtype=False)
    assert written["count"].tolist() == ROWS["count"].tolist()
    assert (tmp_path / output).is_dir() == (output in ("b.parquet/", "parts"))


def test_write_scores_uses_widest_column_type_of_all_blocks(tmp_path, is_lazy):
    keys = [*map(str, range(119)), "A7"]
    TABLE[list("abc")].assign(code=keys, part_id="1.10").to_csv(tmp_path / "a.csv", index=False)
    table = md.read_samples(tmp_path / "a.csv", ignore="code")
    table.write_scores(table.X[:, 0], tmp_path / "b.parquet")
    assert pd.read_parquet(tmp_path / "b.parquet")[["code", "part_id"]].to_dict("list") == {
        "code": keys,
        "part_id": ["1.10"] * 120,
    }


@pytest.mark.parametrize(
    "index", [pd.Index(ROWS["count"]), pd.Index(np.arange(120) ** 2), pd.RangeIndex(5, 125)]
)
def test_write_scores_preserves_pandas_index(tmp_path, is_lazy, index):
    pd.DataFrame(X, index, list("abc")).to_parquet(tmp_path / "a.parquet")
    table = md.read_samples(tmp_path / "a.parquet")
    assert table.X.shape == X.shape
    table.write_scores(make_layers(table), tmp_path / "b.parquet")
    pd.testing.assert_index_equal(pd.read_parquet(tmp_path / "b.parquet").index, index)


@pytest.mark.filterwarnings("ignore:The table's own columns")
def test_write_scores_writes_one_part_per_partition_on_cluster(tmp_path, is_lazy, client):
    TABLE.to_parquet(tmp_path / "a.parquet")
    table = md.read_samples(tmp_path / "a.parquet", features=list("abc"))
    table.write_scores(make_layers(table), tmp_path / "parts")
    assert len(list((tmp_path / "parts").iterdir())) == (5 if is_lazy else 1)
    assert pd.read_parquet(tmp_path / "parts")["id"].tolist() == ROWS["id"].tolist()


@pytest.mark.filterwarnings("ignore:The table's own columns")
def test_write_scores_overwrites_only_unmodified_scored_table(tmp_path):
    (tmp_path / "unmanaged").mkdir()
    for path in ("a.parquet", "unmanaged/a.parquet"):
        TABLE.to_parquet(tmp_path / path)
    table = md.read_samples(tmp_path / "a.parquet", features=list("abc"))

    def write_scores(name, overwrite=True):
        table.write_scores(make_layers(table), tmp_path / name, overwrite=overwrite)

    for name, reason in {
        "a.parquet": "input",
        "unmanaged": "is not a",
        "unmanaged/a.parquet": "is not a",
    }.items():
        with pytest.raises(md.StoreError, match=reason):
            write_scores(name)
    write_scores("managed")
    write_scores("managed")
    (tmp_path / "directory.parquet").mkdir()
    write_scores("directory.parquet", overwrite=False)
    write_scores("directory.parquet")
    assert (tmp_path / "directory.parquet").is_dir()
    assert len(pd.read_parquet(tmp_path / "directory.parquet")) == len(TABLE)
    with pytest.raises(md.StoreError, match="already exists"):
        write_scores("managed", overwrite=False)
    (tmp_path / "managed/notes.txt").write_text("user data")
    with pytest.raises(md.StoreError, match="edited"):
        write_scores("managed")
