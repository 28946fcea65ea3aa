"""Resuming an interrupted command, and errors for invalid settings."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import milmd_dask as md
from milmd_dask.cli import main


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    cube = np.random.default_rng(0).random((30, 30, 6))
    labels = np.zeros((30, 30), int)
    labels[5:15, 5:15] = 1
    cube[labels == 1, 2] += 2
    for name, values in {
        "cube": cube,
        "labels": labels,
        "huge": cube * 1e200,
        "spectrum": cube[7, 7:8],
    }.items():
        np.save(directory / f"{name}.npy", values)
    md.ACE(cube[7, 7]).fit(cube).save(directory / "model.zarr")
    return directory


@pytest.fixture(autouse=True)
def inputs(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path, dirs_exist_ok=True))
    monkeypatch.delenv("MILMD_DEBUG", raising=False)


@pytest.fixture
def run_milmd(capsys):
    """Return a function that runs a command and returns its exit status and stderr."""

    def run(command_line):
        try:
            main(command_line.split())
        except SystemExit as exit_info:
            return exit_info.code, capsys.readouterr().err
        return 0, capsys.readouterr().err

    return run


@pytest.mark.parametrize("name", ["map.tif", "map.zarr"])
@pytest.mark.parametrize("flag", ["", "--overwrite"])
def test_rerun_after_interrupt_writes_only_missing_output(run_milmd, name, flag):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    command_line = f"detect model.zarr cube.npy {name} --detections found.csv {flag}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(md, "write_detections", raise_interrupt)
        assert run_milmd(command_line)[0] == 130
    initial_stat = Path(name).stat()
    assert run_milmd(command_line)[0] == 0 and Path("found.csv").exists()
    assert (Path(name).stat().st_ino, Path(name).stat().st_mtime_ns) == (
        initial_stat.st_ino,
        initial_stat.st_mtime_ns,
    )


@pytest.mark.parametrize("name", ["map.tif", "map.zarr"])
@pytest.mark.parametrize("change", ["input", "setting", "output"])
def test_changed_input_setting_or_output_invalidates_map(run_milmd, name, change):
    command_line = f"detect model.zarr cube.npy {name}"
    assert run_milmd(command_line)[0] == 0
    if change == "input":
        np.save("cube.npy", np.load("cube.npy")[:20])
    elif change == "setting":
        command_line += " --false-alarm-rate 0.2"
    else:
        file = Path(name) if name == "map.tif" else Path(name, "score/c/0/0")
        file.write_bytes(file.read_bytes()[:-9])
    status, stderr = run_milmd(command_line)
    assert status == 1 and "--overwrite" in stderr
    assert run_milmd(f"{command_line} --overwrite") == (0, "")
    assert md.open_map(name)["score"].notnull().all() and "Already up to date" in run_milmd(command_line)[1]


def test_report_path_cannot_overwrite_input(run_milmd):
    before = Path("cube.npy").read_bytes()
    assert run_milmd("detect model.zarr cube.npy map.tif --report cube.npy --overwrite")[0] == 1
    assert Path("cube.npy").read_bytes() == before and not Path("map.tif").exists()


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("detect spectrum.npy cube.npy map.tif --spectra-scale 0", "--spectra-scale"),
        ("detect spectrum.npy cube.npy map.tif --spectra-scale -1", "--spectra-scale"),
        ("detect model.zarr cube.npy out.nc", ".tif or .zarr"),
        ("fit bags.zarr out --alpha -1", "alpha"),
        ("fit bags.zarr out --alpha 1e200 --method miace", "alpha"),
        ("novelty fit cube.npy labels.npy out --memory-budget -1GB", "memory_budget"),
        ("novelty fit cube.npy labels.npy out --ridge 1e200", "ridge"),
        ("bags cube.npy labels.npy out --tile 99999999999999999999", "tile"),
        ("bags cube.npy labels.npy out --guard 2000000000", "guard"),
        ("info cube.npy --workers 1 --memory-limit 0", "memory_limit"),
        ("anomalies huge.npy map.tif", "overflow float64"),
        ("novelty fit huge.npy labels.npy out", "too large"),
    ],
)
def test_invalid_setting_prints_one_error_line(run_milmd, command_line, message):
    if "bags.zarr" in command_line:
        run_milmd("bags cube.npy labels.npy bags.zarr")
    status, stderr = run_milmd(command_line)
    assert status and stderr.count("\n") == 1 and message in stderr and "MILMD_DEBUG" not in stderr
