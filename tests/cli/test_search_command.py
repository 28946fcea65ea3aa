"""``milmd search`` against the naive reference implementation."""

import json
import shlex
from pathlib import Path

import dask
import naive
import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr
from helpers import ragged_bags

import milmd_dask as md
from milmd_dask import cli
from milmd_dask.io.store.arrays import ZarrArray

pytestmark = pytest.mark.filterwarnings("default::milmd_dask.errors.DataWarning")

WAVELENGTHS = 400.0 + 100 * np.arange(6)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    X, y, ids = ragged_bags(rng)
    md.Bags(X, y, ids, wavelengths=WAVELENGTHS).save("bags.zarr")
    np.save("candidates.npy", candidates := rng.normal(size=(9, 6)))
    return candidates, X, y, ids


@pytest.fixture
def run_milmd(capsys):
    def run_milmd(command_line):
        cli.main([*shlex.split(command_line), "--json"])
        captured = capsys.readouterr()
        return json.loads(captured.out) | {"stderr": captured.err}

    return run_milmd


def write_library(candidates, path, shift=0):
    coords = {"spectrum": list("abcdefghi"), "wavelength": ("band", WAVELENGTHS + shift)}
    md.write_spectra(xr.DataArray(candidates, coords, ("spectrum", "band")), path)


WRITERS = {
    "columns.npy": lambda candidates, path: np.save(path, candidates.T),
    "bare.csv": lambda candidates, path: np.savetxt(path, candidates, delimiter=","),
    "columns.txt": lambda candidates, path: np.savetxt(path, candidates.T),
    "named.csv": lambda candidates, path: pd.DataFrame(candidates, columns=list("uvwxyz")).to_csv(path),
    "frame.parquet": lambda candidates, path: pd.DataFrame(candidates, columns=list("uvwxyz")).to_parquet(
        path
    ),
    "library.csv": write_library,
    "library.sli": write_library,
    "any.mat": lambda candidates, path: scipy.io.savemat(path, {"centres": candidates}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_search_reads_every_candidate_format(data, run_milmd, name):
    WRITERS[name](data[0], name)
    indices, value = naive.best_combination(*data, 3)
    summary = run_milmd(f"search {name} bags.zarr -k 3")
    assert summary["indices"] == indices and summary["objective"] == pytest.approx(value, rel=1e-6)
    assert summary.get("names") == (["abcdefghi"[k] for k in indices] if "library" in name else None)


def test_search_reads_matlab_workspace_with_parameters(data, run_milmd):
    candidates, X, y, ids = data
    cells = {
        name: np.fromiter((X[ids == bag] for bag in np.unique(ids[y == label])), object)
        for name, label in (("pDataBags", 1), ("nDataBags", 0))
    }
    parameters = {"numTargets": 2.0, "alpha": 0.3, "lambda": 0.0}
    scipy.io.savemat("all.mat", {"Ctargets": candidates, "parameters": parameters, **cells})
    for options, settings in (("", (2, 0.3, 0)), ("-k 4 --alpha 0", (4, 0, 0))):
        indices, value = naive.best_combination(*data, *settings)
        summary = run_milmd(f"search all.mat all.mat {options}")
        assert summary["indices"] == indices and summary["objective"] == pytest.approx(value)


@pytest.mark.parametrize("table_memory", ["1GB", 0])
def test_search_writes_ranking_and_resumes_values_after_write_error(
    data, run_milmd, table_memory, monkeypatch
):
    command_line = "search candidates.npy bags.zarr best.csv -k 3 --top 5 --values values.zarr"
    monkeypatch.setattr("milmd_dask.search.objective_values._MAX_CHUNK_SIZE", 12)
    write = ZarrArray.write
    written_windows = []

    def write_or_fail_once(self, window, block):
        written_windows.append(window)
        if len(written_windows) == 5:
            raise OSError("The disk went away.")
        write(self, window, block)

    monkeypatch.setattr(ZarrArray, "write", write_or_fail_once)
    with dask.config.set({"milmd.table-memory": table_memory, "num_workers": 1}):
        with pytest.raises(SystemExit):
            run_milmd(command_line)
        run_milmd(command_line)
    assert len(written_windows) == 84 // 12 + 1
    combinations, expected = naive.objective_values(*data, 3)
    np.testing.assert_allclose(md.load("values.zarr")["objective"], expected, atol=1e-12)
    ranking = pd.read_csv("best.csv")
    order = np.argsort(-expected)[:5]
    assert ranking.filter(like="index").to_numpy().tolist() == np.array(combinations)[order].tolist()
    np.testing.assert_allclose(ranking["objective"], expected[order], atol=1e-12)
    assert (
        "Already up to date" in run_milmd(command_line)["stderr"]
        and run_milmd("info values.zarr")["combinations"] == 84
    )
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("table_memory", ["1GB", 0])
def test_search_resumes_after_time_limit(data, run_milmd, table_memory, monkeypatch):
    monkeypatch.setattr("milmd_dask.numerics.search.tree._estimate_table_cost", lambda *_: -1)
    command_line = "search candidates.npy bags.zarr best.csv -k 4 --top 20 --overwrite"
    with dask.config.set({"milmd.table-memory": table_memory}):
        assert (
            run_milmd(f"{command_line} --time-limit 0")["gap"] > 0
            and pd.read_csv("best.csv")["gap"].iloc[-1] > 0
        )
        summary = run_milmd(command_line)
    assert "Resuming with the search" in summary["stderr"] and summary["gap"] == 0
    expected = -np.sort(-naive.objective_values(*data, 4)[1])[:20]
    np.testing.assert_allclose(pd.read_csv("best.csv")["objective"], expected, atol=1e-12)
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("candidates.npy bags.zarr", "--n-targets"),
        ("candidates.npy bags.zarr -k 10", "only 9 candidates"),
        ("candidates.npy bags.zarr -k 2 --top 20000", "limit is 10,000"),
        ("candidates.npy bags.zarr best.zarr -k 2", "End its name in .csv"),
        ("narrow.npy bags.zarr -k 2", "have 5 bands, and the bags have 6"),
        ("shifted.csv bags.zarr -k 2", "30 nm"),
    ],
)
def test_search_rejects_invalid_arguments(data, capsys, command_line, message):
    np.save("narrow.npy", data[0][:, :5])
    write_library(data[0], "shifted.csv", 30)
    with pytest.raises(SystemExit):
        cli.main(["search", *command_line.split()])
    assert message in capsys.readouterr().err


def test_search_matches_table_columns_by_name(data, run_milmd):
    candidates, X, y, ids = data
    names = list("uvwxyz")
    pd.DataFrame(X, columns=names).assign(label=y, bag=ids).to_csv("pixels.csv", index=False)
    pd.DataFrame(candidates, columns=names)[names[::-1]].to_csv("reversed.csv", index=False)
    assert run_milmd("search reversed.csv pixels.csv -k 3")["objective"] == pytest.approx(
        naive.best_combination(*data, 3)[1]
    )


@pytest.mark.parametrize("source", ["scene.zarr", "pixels.npz"])
def test_search_excludes_empty_band(data, run_milmd, source):
    cube = np.random.default_rng(1).normal(size=(20, 20, 6))
    targets = np.zeros((20, 20), int)
    cube[..., 2] = np.nan
    targets[3, 3] = 1
    (bags := md.make_bags(cube, targets)).save("scene.zarr")
    X = np.asarray(bags.X)
    ids = np.asarray(bags.codes)
    is_good_band = np.arange(6) != 2
    np.savez("pixels.npz", X=X, y=bags.labels[ids], bags=ids)
    indices, value = naive.best_combination(
        data[0][:, is_good_band], X[:, is_good_band].astype(float), bags.labels[ids], ids, 3
    )
    summary = run_milmd(f"search candidates.npy {source} -k 3")
    assert summary["indices"] == indices and summary["objective"] == pytest.approx(value)
