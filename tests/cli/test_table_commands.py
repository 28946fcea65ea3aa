"""Commands on tables, whose scores are written next to the key columns."""

import json

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner

import milmd_dask as md
from milmd_dask.cli import milmd
from milmd_dask.io.tables import csv, partitions

X = np.random.default_rng(0).normal(size=(200, 4))
X[:100:5, 0] += 8
KEYS = [f"doc {i}" for i in range(200)]
ROWS = pd.DataFrame({"doc_key": KEYS, "label": np.repeat([1, 0], 100), "bag": np.arange(200) // 10})


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_milmd(command):
    result = CliRunner().invoke(milmd, [*command.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("source", ["rows.parquet", "parts"])
def test_commands_fit_and_score_parquet_embeddings(tmp_path, source):
    table = ROWS.assign(embedding=list(X))
    table.to_parquet("rows.parquet")
    (tmp_path / "parts").mkdir()
    for part in range(2):
        table[100 * part : 100 * part + 100].to_parquet(f"parts/{part}.parquet")
    summary = run_milmd(f"info {source}")
    assert (summary["kind"], summary["shape"], summary["other_columns"]) == ("table", [200, 4], list(ROWS))
    run_milmd(f"bags {source} bags.zarr")
    np.testing.assert_array_equal(md.load("bags.zarr").X, X)
    run_milmd(f"fit {source} targets.zarr --method miace")
    run_milmd(f"novelty fit {source} known.zarr")
    for command, model, output in (
        ("detect", "targets.zarr", "a.parquet"),
        ("novelty score", "known.zarr", "b/"),
    ):
        summary = run_milmd(f"{command} {model} {source} {output}")
        scored = pd.read_parquet(output)
        expected = md.load(model).map(X)["score"]
        pd.testing.assert_frame_equal(scored[list(ROWS)], ROWS)
        np.testing.assert_allclose(scored["score"], expected, rtol=1e-6)
        assert (summary["scored"], summary["above_threshold"]) == (
            200,
            (expected > summary["threshold"]).sum(),
        )
        assert run_milmd(f"{command} {model} {source} {output}")["output"] == output  # up to date


@pytest.mark.filterwarnings("always::milmd_dask.errors.DataWarning")
def test_lazy_csv_scoring_keeps_key_columns_and_selects_features(monkeypatch):
    monkeypatch.setattr(partitions, "LAZY_BYTES", 0)
    monkeypatch.setattr(csv, "TEXT_BLOCK_BYTES", 4000)
    table = pd.DataFrame(X, columns=["y", "group", "c", "d"])
    model = md.KNFST().fit(table)
    model.save("model.zarr")
    extra_columns = {"id": KEYS, "year": 2024, "label": [None, "oak"] * 100}
    table.iloc[:, ::-1].assign(**extra_columns).to_csv("new.csv", index=False)
    run_milmd("novelty score model.zarr new.csv scored.csv")
    scored = pd.read_csv("scored.csv")
    pd.testing.assert_frame_equal(scored[list(extra_columns)], pd.DataFrame(extra_columns))
    np.testing.assert_allclose(scored["score"], model.novelty_score(X), rtol=1e-6)
    assert "'id', 'year', 'label'" in run_milmd("novelty score model.zarr new.csv scored.zarr")["notes"][0]


@pytest.mark.parametrize("source", ["rows.zarr", "rows.npy"])
def test_novelty_score_writes_matrix_scores_to_zarr(source):
    zarr.create_array("rows.zarr", data=X, chunks=(64, 4))
    np.save("rows.npy", X)
    run_milmd(f"novelty fit {source} model.zarr --one-class")
    assert run_milmd(f"novelty score model.zarr {source} scores.zarr")["scored"] == 200
    np.testing.assert_allclose(
        md.open_map("scores.zarr")["score"], md.load("model.zarr").novelty_score(X), rtol=1e-6
    )


def test_novelty_score_keeps_ignored_matrix_column():
    zarr.create_array("rows.zarr", data=np.c_[np.arange(200), X], chunks=(64, 5))
    md.KNFST().fit(X).save("model.zarr")
    run_milmd("novelty score model.zarr rows.zarr scored.parquet --ignore 0")
    assert pd.read_parquet("scored.parquet")["0"].tolist() == list(range(200))


@pytest.mark.parametrize(
    "table", [pd.DataFrame(X[:, :3], columns=list("abc")), pd.DataFrame({"e": list(X[:, :3])})]
)
def test_feature_mismatch_error_uses_table_terms(table):
    md.KNFST().fit(pd.DataFrame(X, columns=list("abcd"))).save("named.zarr")
    md.KNFST().fit(X).save("bare.zarr")
    table.to_parquet("new.parquet")
    for model in ("named.zarr", "bare.zarr"):
        with pytest.raises(md.InputError, match="feature") as error:
            run_milmd(f"novelty score {model} new.parquet scored.parquet")
        assert not {"cube", "band", "bands", "pixel"} & set(error.value.args[0].split())


@pytest.mark.filterwarnings("always::milmd_dask.errors.DataWarning")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("novelty score known.zarr blank.npy scored.zarr", "No row has a score"),
        ("novelty score known.zarr blank.npy scored.csv", "No row has a score"),
        ("novelty score known.zarr blank.npy blank.npy scored", "one table at a time"),
        ("novelty fit blank.npy other.zarr --radius 2", "does not apply to a table."),
        ("bags blank.npy bags.zarr --radius 2", "does not apply to a table."),
    ],
)
def test_table_errors_and_warnings_omit_cube_terms(command, message):
    np.save("blank.npy", X * np.nan)
    md.KNFST().fit(X).save("known.zarr")
    output_lines = CliRunner().invoke(milmd, command.split()).output.splitlines()
    (line,) = (line for line in output_lines if line.startswith(("Note", "Error")))
    assert message in line and not any(word in line for word in ("cube", "band", "pixel"))


def test_novelty_fit_on_table_prints_features_not_bands():
    ROWS.assign(embedding=list(X)).to_parquet("rows.parquet")
    stdout = CliRunner().invoke(milmd, ["novelty", "fit", "rows.parquet", "known.zarr"]).stdout
    assert "features in use" in stdout and "band" not in stdout


def test_header_and_comments_options_settle_ambiguous_table(tmp_path):
    (tmp_path / "rows.csv").write_text("0,1,2\n1,2,40\n1,2,50\n0,3,60\n")
    with pytest.raises(md.InputError, match="--header or --no-header"):
        run_milmd("bags rows.csv refused.zarr")
    assert run_milmd("bags rows.csv a.zarr --no-header")["negative_bags"] == 2
    assert run_milmd("bags rows.csv b.zarr --header --label 0 --bag 1")["negative_bags"] == 1
    (tmp_path / "rows.csv").write_text("bag,label,a\nx,1,5\n# y,0,6\nz,0,7\n")
    assert run_milmd("bags rows.csv c.zarr --comments")["negative_bags"] == 1
    assert run_milmd("bags rows.csv d.zarr --no-comments")["negative_bags"] == 2
    assert run_milmd("info rows.csv --comments")["shape"] == [2, 1]


def test_fit_applies_table_options():
    ROWS.assign(label=np.repeat(["Roof", "grass"], 100), a=X[:, 0], b=X[:, 1], c=X[:, 2]).to_csv("rows.csv")
    summary = run_milmd("fit rows.csv model.zarr --positive roof --ignore c --header --dry-run")
    assert (summary["positive_bags"], summary["bands"]) == (10, 2)
