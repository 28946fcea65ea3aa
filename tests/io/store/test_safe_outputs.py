"""The overwrite policy, the detection of changed sources, and the output lock."""

import json
import ntpath
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import rasterio.shutil
import zarr
from cube_files import write_tiff
from numpy.testing import assert_array_equal

import milmd_dask as md
from milmd_dask.io.files import paths
from milmd_dask.io.store import lock, stores
from milmd_dask.io.store.manifest import OUTPUT_FORMATS
from milmd_dask.io.store.overwrite_policy import check_output, check_paths_disjoint
from milmd_dask.io.store.transaction import open_output

CUBE = np.random.default_rng(0).random((12, 10, 4), "f4")
KINDS_AND_SUFFIXES = [(kind, suffix) for kind in OUTPUT_FORMATS for suffix in OUTPUT_FORMATS[kind].suffixes]


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_output(path, kind, content=b"a,b\r\n1,2\r\n", overwrite=True):
    with open_output(path, kind, overwrite=overwrite) as output:
        output.stage_file().write_bytes(content)


@pytest.mark.parametrize(("kind", "suffix"), KINDS_AND_SUFFIXES)
def test_check_output_rejects_foreign_file(kind, suffix):
    Path(f"foreign{suffix}").write_text("x,y,score\n1,2,3\n")
    with pytest.raises(md.StoreError, match="is not a milmd"):
        check_output(f"foreign{suffix}", kind, overwrite=True)


@pytest.mark.parametrize("kind", OUTPUT_FORMATS)
def test_check_output_rejects_wrong_suffix_and_path_inside_store(kind):
    with pytest.raises(md.InputError, match="End its name in"):
        check_output("out.dbf", kind, overwrite=True)
    zarr.create_group("foreign", zarr_format=2)
    with pytest.raises(md.StoreError, match="inside the store"):
        check_output(f"foreign/deep/out{OUTPUT_FORMATS[kind].suffixes[0]}", kind, overwrite=True)


@pytest.mark.parametrize("derive", [lambda cube: cube.mean("band"), lambda cube: (cube * 1.0).values[..., 0]])
def test_write_map_never_replaces_source_cube(derive):
    before = write_tiff(Path("cube.tif"), CUBE).read_bytes()
    with pytest.raises(md.StoreError):
        md.write_map(derive(md.open_cube("cube.tif")), "cube.tif", overwrite=True)
    assert Path("cube.tif").read_bytes() == before


def test_overwrite_rejects_output_that_is_also_input():
    md.write_map(CUBE[..., 0], "map.tif")
    md.ingest(CUBE, "cube.zarr")
    with pytest.raises(md.StoreError, match="overlaps the input"):
        md.write_map(md.open_map("map.tif")["score"].data * 2, "map.tif", overwrite=True)
    with pytest.raises(md.StoreError, match="overlaps the input"):
        md.ingest(md.open_cube("cube.zarr") * 2, "cube.zarr", overwrite=True)


@pytest.mark.parametrize(
    ("output", "source"), [("a.hdr", "a.img"), ("a.sli", "a.hdr"), ("a.dbf", "a.shp"), ("a.tif", "a.tif.msk")]
)
def test_check_paths_disjoint_covers_sidecar_files(output, source):
    with pytest.raises(md.StoreError, match="overlaps the input"):
        check_paths_disjoint([output], [source])


def test_overwrite_rejects_edited_text_file():
    write_output("found.csv", "objects")
    write_output("found.csv", "objects", b"a,verdict\r\n1,\r\n")
    assert list(pd.read_csv("found.csv")) == ["a", "verdict"]
    with pytest.raises(md.StoreError, match="holds a list of objects"):
        write_output("found.csv", "roc")
    Path("found.csv").write_bytes(b"a,verdict\r\n1,true\r\n")
    with pytest.raises(md.StoreError, match="was edited"):
        write_output("found.csv", "objects")
    Path("found.csv").unlink()
    write_output("found.csv", "roc", overwrite=False)


def test_overwrite_rejects_text_file_without_manifest_file():
    Path("roc.csv").write_bytes(b"threshold,false_alarm_rate,detection_rate\r\ninf,0.0,0.0\r\n")
    with pytest.raises(md.StoreError, match="is not a milmd"):
        write_output("roc.csv", "roc")


@pytest.mark.parametrize("added", ["notes.txt", "score/c/0/notes", "2024", "old/zarr.json", "old/c/0"])
def test_overwrite_rejects_store_with_foreign_file(added):
    md.write_map(CUBE[..., 0], "map.zarr")
    (file := Path("map.zarr", added)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("user data")
    with pytest.raises(md.StoreError, match=f"did not write.*{added}"):
        md.write_map(CUBE[..., 1], "map.zarr", overwrite=True)
    assert file.read_text() == "user data"
    file.unlink()
    md.write_map(CUBE[..., 1], "map.zarr", overwrite=True)


def test_overwrite_rejects_file_added_during_write():
    def add_file(block):
        Path("map.zarr/notes.txt").touch()
        return block

    md.write_map(scores := CUBE[..., 0], "map.zarr")
    with pytest.raises(md.StoreError, match="did not write"):
        md.write_map(da.from_array(scores).map_blocks(add_file, meta=scores), "map.zarr", overwrite=True)


def test_overwrite_rejects_edited_store_but_replaces_corrupt_one():
    md.write_map(CUBE[..., 0], "map.zarr")
    zarr.open_array("map.zarr/score")[:6] = 0
    with pytest.raises(md.StoreError, match="was edited"):
        md.write_map(CUBE[..., 1], "map.zarr", overwrite=True)
    Path("map.zarr/score/c/0/0").unlink()
    md.write_map(CUBE[..., 1], "map.zarr", overwrite=True)


def test_overwrite_detects_edit_of_equal_size():
    md.write_map(np.random.default_rng(0).random((2, 2), np.float32), "map.zarr")
    size = Path("map.zarr/score/c/0/0").stat().st_size
    zarr.open_array("map.zarr/score")[0, 0] = np.nan
    assert Path("map.zarr/score/c/0/0").stat().st_size == size
    with pytest.raises(md.StoreError, match="was edited"):
        md.write_map(CUBE[..., 1], "map.zarr", overwrite=True)


@pytest.mark.parametrize("ignored_file", [".DS_Store", "._zarr.json", "score/Thumbs.db", "pam.aux.xml"])
def test_overwrite_ignores_file_browser_metadata(ignored_file):
    md.write_map(CUBE[..., 0], "map.zarr")
    Path("map.zarr", ignored_file).write_text("metadata")
    md.write_map(CUBE[..., 1], "map.zarr", overwrite=True)
    assert_array_equal(md.open_map("map.zarr")["score"], CUBE[..., 1])


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("size", [20, 300])
@pytest.mark.parametrize(
    "edit",
    [
        lambda raster: raster.write(np.zeros((1, 1, 1), "f4"), window=((3, 4), (3, 4))),
        lambda raster: raster.write(np.zeros((1, *raster.shape), "f4")),
        lambda raster: raster.update_tags(checked_by="me"),
        lambda raster: setattr(raster, "crs", "EPSG:32633"),
    ],
)
def test_overwrite_rejects_geotiff_edited_in_place(edit, size):
    md.write_map(scores := np.random.default_rng(0).random((size, size), "f4"), "map.tif")
    with rasterio.open("map.tif") as raster:
        raster.stats()  # as a GIS does, in an .aux.xml
    md.write_map(scores, "map.tif", overwrite=True)
    with rasterio.open("map.tif", "r+", IGNORE_COG_LAYOUT_BREAK="YES") as raster:
        edit(raster)
    edited = Path("map.tif").read_bytes()
    with pytest.raises(md.StoreError, match="was edited"):
        md.write_map(scores, "map.tif", overwrite=True)
    assert Path("map.tif").read_bytes() == edited and md.open_map("map.tif")["score"].shape == scores.shape


def test_check_output_accepts_format_1_maps_and_stores():
    shutil.unpack_archive(Path(__file__).parents[2] / "data" / "stores" / "format-1.zip")
    with rasterio.open(write_tiff(Path("map.tif"), CUBE[..., :1]), "r+") as raster:
        raster.update_tags(
            MILMD='{"attrs": {}, "layers": [{"name": "score", "dtype": "float32", "attrs": {}}]}'
        )
    kinds = {
        "map.tif": "map",
        "map": "map",
        "cube": "cube",
        "bags": "bags",
        "MILMD": "model",
        "KNFST": "model",
    }
    for name, kind in kinds.items():
        assert check_output(name, kind, overwrite=True) == paths.resolve_path(name)


def test_path_functions_handle_windows_paths(monkeypatch):
    monkeypatch.setattr(paths, "os", SimpleNamespace(path=ntpath, fspath=os.fspath))
    location = paths.resolve_path(r"C:\Data\out\..\map.tif")
    assert (location, list(paths.iter_parents(location))) == ("C:/Data/map.tif", ["C:/Data", "C:"])
    for output in (r"c:\data\CUBE.zarr\map", r"C:\Data", "C:/Data/cube.zarr"):
        with pytest.raises(md.StoreError, match="overlaps the input"):
            check_paths_disjoint([output], [r"C:\Data\cube.zarr"])
    check_paths_disjoint([r"C:\Data\cube.zarr2", r"D:\Data\cube.zarr"], [r"C:\Data\cube.zarr"])


def test_fingerprint_covers_sidecar_files_and_linked_directories():
    Path("real").mkdir()
    Path("store").mkdir()
    Path("a.img").touch()
    Path("real/0").touch()
    Path("store/c").symlink_to("../real")
    Path("real/loop").symlink_to("../store")
    for source, other in [("a.img", "a.hdr"), ("a.img", "a.img.aux.xml"), ("store", "real/0")]:
        before = paths.compute_source_fingerprint(paths.resolve_path(source))
        Path(other).write_text("changed")
        assert paths.compute_source_fingerprint(paths.resolve_path(source)) not in (before, None)


@pytest.mark.parametrize(
    "field", ["ETag", "etag", "Last-Modified", "last_modified", "generation", "VersionId"]
)
def test_get_entry_version_reads_each_storage_field(field):
    assert paths.get_entry_version({"size": 1, field: "a"}) != paths.get_entry_version(
        {"size": 1, field: "b"}
    )
    assert paths.get_entry_version({"size": 1, field: None}) is None


def test_fingerprint_of_vrt_covers_its_sources():
    write_tiff(Path("tile.tif"), CUBE)
    Path("in").mkdir()
    rasterio.shutil.copy("tile.tif", "in/all.vrt", driver="VRT")
    cube = md.open_cube("in/all.vrt")
    before = paths.compute_source_fingerprint(paths.resolve_path("in/all.vrt"))
    write_tiff(Path("new.tif"), CUBE + 1).replace("tile.tif")
    assert paths.compute_source_fingerprint(paths.resolve_path("in/all.vrt")) not in (before, None)
    with pytest.raises(md.StoreError, match="changed or replaced"):
        cube.compute()


@pytest.mark.parametrize("versioned", [True, False])
def test_fingerprint_of_url_requires_version_header(tmp_path, versioned):
    pytest.importorskip("aiohttp")

    class Handler(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if name != "Last-Modified":
                super().send_header(name, value)
            elif versioned:
                super().send_header("ETag", str(Path("a.bin").stat().st_mtime_ns))

    Path("a.bin").write_text("old")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        before = paths.compute_source_fingerprint(url := f"http://127.0.0.1:{server.server_port}/a.bin")
        os.utime("a.bin", (1, 1))
        after = paths.compute_source_fingerprint(url)
        server.shutdown()
    assert None not in (before, after) and before != after if versioned else before is after is None


@pytest.mark.parametrize("name", ["cube.npy", "cube.tif", "cube.zarr"])
def test_read_fails_if_source_changed_after_opening(name):
    save = {
        ".npy": np.save,
        ".tif": write_tiff,
        ".zarr": lambda path, data: zarr.create_array(path, data=data, chunks=(4, 10, 4)),
    }
    save[Path(name).suffix](Path(name), CUBE)
    cube = md.open_cube(name)
    time.sleep(0.02)  # a tick of the file system's clock
    if name.endswith(".zarr"):
        zarr.open_array(name)[4:8] = 0
    else:
        save[Path(name).suffix](Path(f"new-{name}"), CUBE + 1)
        Path(f"new-{name}").replace(name)
    with pytest.raises(md.StoreError, match="changed or replaced"):
        cube.compute()


METADATA_CHANGES = [lambda name: os.link(name, "link"), lambda name: Path(name).chmod(0o600)]


@pytest.mark.parametrize("change_metadata", METADATA_CHANGES)
def test_read_accepts_new_link_or_mode(change_metadata):
    np.save("cube.npy", CUBE)
    cube = md.open_cube("cube.npy")
    time.sleep(0.02)
    change_metadata("cube.npy")
    assert_array_equal(cube, CUBE)


@pytest.mark.parametrize("change_metadata", METADATA_CHANGES)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_lazy_table_read_accepts_new_link_or_mode(change_metadata, suffix, monkeypatch):
    monkeypatch.setattr("milmd_dask.io.tables.partitions.LAZY_BYTES", 0)
    getattr(pd.DataFrame({"a": [1.5], "b": [2.5]}), f"to_{suffix}")(f"rows.{suffix}", index=False)
    table = md.read_samples(f"rows.{suffix}")
    time.sleep(0.02)
    change_metadata(f"rows.{suffix}")
    assert_array_equal(table.X, [[1.5, 2.5]])


@pytest.mark.parametrize("change_metadata", [str, *METADATA_CHANGES])
@pytest.mark.parametrize("written", ["cube.npy", "new.npy"])
def test_read_detects_replacement_with_equal_size_and_mtime(change_metadata, written):
    np.save("cube.npy", CUBE)
    cube = md.open_cube("cube.npy")
    old = Path("cube.npy").stat()
    time.sleep(0.02)
    np.save(written, CUBE + 1)
    os.utime(written, ns=(old.st_atime_ns, old.st_mtime_ns))
    Path(written).replace("cube.npy")
    change_metadata("cube.npy")
    with pytest.raises(md.StoreError, match="changed or replaced"):
        cube.compute()


@pytest.mark.parametrize("damaged", ["score/c/1/0", "score/zarr.json"])
def test_resumed_write_verifies_existing_chunks(damaged):
    np.save("cube.npy", CUBE)

    def run_job():
        md.write_map(md.open_cube("cube.npy").chunk(y=4).max("band"), "map.zarr")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stores, "write_group_metadata", lambda *_, **__: 1 / 0)
        run_job()
    next(Path().glob(f"map.zarr.partial/*/{damaged}")).write_bytes(b"")
    run_job()
    assert_array_equal(md.open_map("map.zarr")["score"], CUBE.max(2))


@pytest.fixture
def fast_heartbeat(monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.1)


@pytest.mark.parametrize(
    ("lease", "clock_skew"),
    [
        ({"pid": os.getpid()}, 0),
        ({"pid": os.getpid(), "namespace": "another container"}, 0),
        ({"pid": os.getppid()}, 0),
        ({"host": "elsewhere"}, -3600),
        ({"host": "elsewhere"}, 3600),
    ],
)
def test_hold_lock_takes_over_stale_lock(fast_heartbeat, lease, clock_skew):
    Path("lock").write_text(json.dumps({"host": socket.gethostname(), "pid": 1, "job": "old"} | lease))
    os.utime("lock", (time.time() + clock_skew,) * 2)
    with lock.hold_lock(paths.resolve_path("lock"), "out") as confirm_lease:
        confirm_lease()
    assert not list(Path().iterdir())


@pytest.mark.parametrize("host", ["elsewhere", socket.gethostname()])
def test_hold_lock_respects_live_lock_despite_clock_skew(host, monkeypatch):
    script = (
        "import socket, sys; from milmd_dask.io.store import lock; lock._HEARTBEAT_SECONDS = 0.1\n"
        f"socket.gethostname = lambda: {host!r}; lock._get_pid_namespace = lambda: 'another container'\n"
        f"with lock.hold_lock({paths.resolve_path('lock')!r}, 'out'): print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        monkeypatch.setattr(lock, "_measure_age", lambda _: 3600)
        with (
            pytest.raises(md.StoreError, match="Another job"),
            lock.hold_lock(paths.resolve_path("lock"), "out"),
        ):
            pass
