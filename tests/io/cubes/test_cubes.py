"""Format-independent behaviour of open_cube and ingest: options, laziness and resuming."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
import zarr
from cube_files import ROTATED, WAVELENGTHS, format_envi_list, make_values, write_envi, write_tiff
from numpy.testing import assert_array_equal

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.cubes.open import ingest, open_cube
from milmd_dask.io.files.windows import FlatArray
from milmd_dask.io.geo.grid import get_grid
from milmd_dask.parallel.blocks import BLOCK_BYTES
from milmd_dask.parallel.task_names import is_content_addressed

KEEP = make_values()[..., 0] > 30


@pytest.fixture
def scene(tmp_path):
    lines = (
        format_envi_list("wavelength", WAVELENGTHS),
        "data ignore value = 7",
        "reflectance scale factor = 4",
    )
    return write_envi(
        tmp_path,
        make_values(),
        *lines,
        "map info = {UTM, 1, 1, 384342.37, 5818392.35, 30, 30, 33, North, WGS-84}",
    )


@pytest.mark.parametrize("in_file", [False, True])
def test_ingest_preserves_drop_and_mask(scene, tmp_path, in_file):
    mask = (
        write_tiff(tmp_path / "mask.tif", np.where(KEEP, 1, 255).astype("u1"), nodata=255)
        if in_file
        else KEEP
    )
    options = {"drop": [(1340, 1445), (0, 450)], "mask": mask}
    cube = open_cube(scene, **options)
    expected = np.where((make_values() != 7) & KEEP[..., None], make_values() / 4, np.nan) * [
        np.nan,
        1,
        1,
        np.nan,
        1,
    ]
    assert_array_equal(cube, expected)
    assert is_content_addressed(cube.data) and cube.encoding["source"] == str(scene)
    ingest(scene, tmp_path / "cube.zarr", **options)
    xr.testing.assert_identical(open_cube(tmp_path / "cube.zarr"), cube)
    assert_array_equal(zarr.open_array(tmp_path / "cube.zarr" / "cube")[:], make_values(), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": (1340, 1445)}, "low, high"),
        ({"drop": [(0, 3000)]}, "leaves no band"),
        ({"mask": KEEP.T}, r"\(9, 7\)"),
        ({"axes": "band,y,x"}, "known axes"),
    ],
)
def test_open_cube_rejects_invalid_options(scene, options, message):
    with pytest.raises(InputError, match=message):
        open_cube(scene, **options)


def test_open_cube_skips_decoding_for_plain_floats(tmp_path):
    cube = open_cube(write_envi(tmp_path, make_values("f4"), interleave="bip"), nodata=False)
    assert not any("decode" in name for name in cube.data.dask.layers)
    assert "decode" in open_cube(write_envi(tmp_path, make_values("i2"))).data.name


def test_open_cube_changes_task_keys_when_file_changes(scene):
    before = open_cube(scene).data.name
    assert open_cube(scene).data.name == before
    os.utime(scene.with_suffix(".hdr"), (1, 1))
    assert open_cube(scene).data.name != before


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
def test_open_cube_opens_terabyte_file_lazily(tmp_path, interleave):
    lines = "lines = 125000", "samples = 20000", "bands = 200"
    path = write_envi(tmp_path, make_values(), *lines, interleave=interleave)
    os.truncate(path, 10**12)
    cube = open_cube(path, nodata=False).data
    assert cube.chunksize[1:] == (20000, 200) and cube.chunksize[0] * 8e6 <= 1.5 * BLOCK_BYTES
    assert len(pickle.dumps(cube)) < 2e6


def test_ingest_resumes_after_interruption(scene, tmp_path, monkeypatch):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 90)
    read, windows = FlatArray.__getitem__, []

    def fail_once(self, window):
        windows.append(window)
        if len(windows) == 6:
            raise OSError("unplugged")
        return read(self, window)

    monkeypatch.setattr(FlatArray, "__getitem__", fail_once)
    with pytest.raises(StoreError, match="unplugged"):
        ingest(scene, tmp_path / "cube.zarr", nodata=False)
    before = len(windows)
    ingest(scene, tmp_path / "cube.zarr", nodata=False)
    assert len(windows) - before < open_cube(scene).data.npartitions
    xr.testing.assert_identical(open_cube(tmp_path / "cube.zarr"), open_cube(scene, nodata=False))


def test_ingest_requires_overwrite_and_rejects_input_as_output(scene, tmp_path):
    store = tmp_path / "cube.zarr"
    ingest(scene, store)
    with pytest.raises(StoreError, match="already exists"):
        ingest(scene, store)
    with pytest.raises(StoreError, match="overlaps"):
        ingest(store, store, overwrite=True)
    ingest(scene, store, overwrite=True, drop=[(400, 500)])
    assert not open_cube(store).good_band[0]


def test_ingest_runs_on_cluster(client, tmp_path):
    source = write_tiff(tmp_path / "a.tif", make_values(), ROTATED)
    ingest(source, tmp_path / "cube.zarr")
    cube = open_cube(tmp_path / "cube.zarr")
    assert_array_equal(cube, make_values())
    assert get_grid(cube) == get_grid(open_cube(source))


def test_cube_metadata_is_read_without_xarray(tmp_path):
    path = write_envi(tmp_path, make_values(), "map info = {UTM, 1, 1, 5e5, 4e6, 5, 5, 11, North, WGS-84}")
    code = f"""
import sys
sys.modules.update(xarray=None, pandas=None)
from milmd_dask.io.cubes.formats import foreign_zarr
from milmd_dask.io.cubes.open import prepare_cube
assert prepare_cube({str(path)!r}).grid.transform == (5, 0, 5e5, 0, -5, 4e6)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
