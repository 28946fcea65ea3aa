"""The notebooks run from top to bottom against a live cluster."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def has_images(notebook):
    return any("image/png" in output.get("data", {}) for output in list_outputs(notebook))


@pytest.fixture(scope="module")
def kernel_manager(two_workers):
    """One kernel for all notebooks, because its imports cost as much as a notebook."""
    environment = os.environ | {
        "DASK_SCHEDULER_ADDRESS": two_workers.scheduler_address,
        "MILMD_SCENE_SIDE": "260",
    }
    environment.pop("MPLBACKEND", None)
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    manager.start_kernel(env=environment)
    yield manager
    manager.shutdown_kernel(now=True)


@parametrize_notebooks
def test_notebook_runs_on_cluster(path, two_workers, kernel_manager, tmp_path):
    notebook = nbformat.read(path, 4)
    setup = f"%reset -f\n%cd -q {tmp_path}\n__import__('gc').set_threshold(100_000)"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    tasks_before = two_workers.scheduler.n_tasks
    client = NotebookClient(notebook, kernel_manager, timeout=120)
    try:
        client.execute()  # raises at a cell's error
    finally:
        client.kc.stop_channels()
    assert has_images(notebook)
    assert [output.text for output in list_outputs(notebook) if output.get("name") == "stderr"] == []
    assert two_workers.scheduler.n_tasks > tasks_before
    assert not any(tmp_path.iterdir())


@parametrize_notebooks
def test_stored_notebook_has_images_and_no_local_paths_or_addresses(path):
    assert has_images(nbformat.read(path, 4))
    assert path.stat().st_size < 400_000
    assert not re.search(r"\d+\.\d+\.\d+\.\d+:\d+|[ '\"]/(home|Users|root|tmp)/", path.read_text())
