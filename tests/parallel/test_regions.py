"""Region tasks, compared with in-memory results and with Dask's own evaluation of the same arrays."""

import threading
import tracemalloc
from collections import Counter
from operator import add

import cloudpickle
import dask
import dask.array as da
import naive
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback
from distributed import get_task_stream
from numpy.testing import assert_allclose, assert_array_equal

import milmd_dask as md
from milmd_dask.io.files.lazy import make_lazy_array
from milmd_dask.labels.strips import cache_rows
from milmd_dask.parallel import batches, cluster, regions
from milmd_dask.parallel.blocks import map_pixels, reduce_blocks, take_column
from milmd_dask.parallel.regions import BlockReduction
from milmd_dask.parallel.windows import map_with_margin, merge_chunks


class RecordingSource:
    """An array that counts the reads of each block, as a file would be read."""

    def __init__(self, values):
        self.values = values
        self.shape = values.shape
        self.dtype = values.dtype
        self.reads = []

    def __getitem__(self, window):
        self.reads.append(window)
        return self.values[window]

    def to_array(self, chunks):
        return make_lazy_array(self, chunks, dask.tokenize.tokenize(self.values))


class TaskCounter(Callback):
    def __init__(self):
        self.counts = Counter()

    def _pretask(self, key, *_):
        self.counts[dask.utils.key_split(key)] += 1


def describe_block(window, block):
    return window[0].start


def pair_up(left, right):
    return left, right


def sum_block(window, block):
    return block.sum()


def sum_neighbours(padded):
    return np.nansum([np.roll(padded, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)], 0)[1:-1, 1:-1]


@pytest.fixture(scope="module")
def scene():
    cube, classes = md.simulated_scene(120, bands=12)
    return np.asarray(cube, np.float32), np.asarray(classes)


@pytest.mark.parametrize("block_count", [1, 2, 7, 100])
def test_merge_order_does_not_depend_on_workers_or_source(block_count, monkeypatch):
    monkeypatch.setattr(batches, "TASKS_PER_SLOT", 2)
    values = np.arange(block_count)
    expected = list(range(block_count))
    while len(expected) > 1:
        pairs = [tuple(expected[start : start + 2]) for start in range(0, len(expected), 2)]
        expected = [pair if len(pair) == 2 else pair[0] for pair in pairs]
    for array in (RecordingSource(values).to_array(1), da.from_array(values, 1)):
        for thread_count in (1, 3, 40):
            with dask.config.set(num_workers=thread_count):
                assert reduce_blocks(describe_block, pair_up, array, label="Testing") == expected[0]


def test_merge_order_is_kept_when_workers_join(monkeypatch):
    monkeypatch.setattr(batches, "TASKS_PER_SLOT", 1)
    array = RecordingSource(np.arange(100)).to_array(1)
    expected = reduce_blocks(describe_block, pair_up, array, label="Testing")
    slot_counts = iter([8, 1, 2, 8, 1, 4] + [16] * 10)
    for module in (regions, batches):
        monkeypatch.setattr(module, "get_task_slot_count", slot_counts.__next__)
    assert reduce_blocks(describe_block, pair_up, array, label="Testing") == expected


@pytest.mark.parametrize(("thread_count", "task_count"), [(2, 8), (64, 256)])
def test_regions_read_each_block_once_and_use_every_thread(thread_count, task_count):
    source = RecordingSource(np.arange(512).reshape(256, 2))
    with dask.config.set(num_workers=thread_count), TaskCounter() as counter:
        total = reduce_blocks(sum_block, add, 2 * source.to_array((1, 2)), label="Summing")
    assert (total, len(source.reads), counter.counts["summing"]) == (511 * 512, 256, task_count)


def test_blocks_with_a_common_input_do_not_compute_it_for_each_region():
    source = RecordingSource(np.arange(64.0))
    array = source.to_array(1)
    assert reduce_blocks(sum_block, add, array[8:40] - array[8:40].mean(), label="Summing") == 0
    assert len(source.reads) == 32


@pytest.mark.parametrize("chunks", [(4, 5, 2), (1, 50, 2), (32, 1, 2)])
def test_successive_halos_match_in_memory_result_and_score_only_edges(chunks):
    values = np.random.default_rng(0).random((96, 50, 2))
    row_counts = []

    def double_rows(rows):
        row_counts.append(len(rows))
        return 2 * rows

    def filter_twice(image):
        once = map_with_margin(sum_neighbours, map_pixels(double_rows, image, float, 2), 1, float, 2)
        return take_column(map_with_margin(sum_neighbours, once, 1, float, 2), 1)

    expected = filter_twice(values)
    lazy = filter_twice(RecordingSource(values).to_array(chunks))
    assert_allclose(lazy, expected)
    row_counts.clear()
    result = np.zeros_like(expected)
    job = regions._RegionJob(BlockReduction(result.__setitem__, pair_up, is_ordered=False), [lazy])
    middle = job.block_count // 2
    job.summarize_region(range(middle))
    job.summarize_region(range(middle, job.block_count))
    assert_allclose(result, expected)
    assert 96 * 50 < sum(row_counts) < 1.2 * 96 * 50


def test_merge_chunks_depends_only_on_blocks():
    values = np.arange(6000).reshape(100, 60)
    small = da.from_array(values, 20)
    assert merge_chunks([small])[0] is small
    (merged,) = merge_chunks([da.from_array(values, 4)[1:]])
    assert merged.chunksize == (8, 8)
    assert_array_equal(merged, values[1:])


def test_failure_stops_running_regions():
    has_started = threading.Event()
    has_failed = threading.Event()

    def fail_in_one_region(window, block):
        if threading.current_thread() is first_thread.setdefault("thread", threading.current_thread()):
            has_started.wait(60)
            raise ZeroDivisionError
        has_started.set()
        has_failed.wait(0.01)
        return 0

    first_thread = {}
    source = RecordingSource(np.arange(8192))
    with dask.config.set(num_workers=2), pytest.raises(ZeroDivisionError):
        reduce_blocks(fail_in_one_region, add, source.to_array(1), label="Testing")
    assert len(source.reads) < 1024  # the size of one region


@pytest.mark.parametrize("name", ["map.zarr", "map.tif"])
@pytest.mark.parametrize("model_name", ["MILMD", "RX", "KNFST"])
def test_map_of_file_takes_few_tasks_and_matches_in_memory_map(scene, model_name, name, tmp_path):
    cube, classes = scene
    model = {
        "MILMD": lambda: md.MILMD(1).fit(md.make_bags(cube, classes > 6)),
        "RX": lambda: md.RX(window=5).fit(cube),
        "KNFST": lambda: md.KNFST().fit(cube[::8, ::8].reshape(-1, 12), classes[::8, ::8].ravel() % 2),
    }[model_name]()
    layers = model.map(RecordingSource(cube).to_array((10, 10, 12)))
    with dask.config.set(num_workers=2), TaskCounter() as counter:
        md.write_map(layers, tmp_path / name)
    assert counter.counts.total() < 30
    written = md.open_map(tmp_path / name)
    for layer_name, expected in model.map(cube).items():
        assert np.isclose(written[layer_name], expected, 1e-3, 1e-4, equal_nan=True).mean() > 0.999


def test_cluster_runs_regions_on_every_worker(scene, client, tmp_path, monkeypatch):
    monkeypatch.setattr("milmd_dask.io.files.lazy.BLOCK_BYTES", 120 * 12 * 4)
    np.save(tmp_path / "cube.npy", scene[0])
    cube = md.open_cube(tmp_path / "cube.npy")
    with get_task_stream(client) as stream:
        md.ingest(cube, tmp_path / "cube.zarr")
    writes = [task for task in stream.data if "write-cube" in str(task["key"])]
    assert cube.data.npartitions == 120 and len(writes) == 15
    assert len({task["worker"] for task in writes}) == 2
    assert_array_equal(md.open_cube(tmp_path / "cube.zarr"), scene[0])


@pytest.mark.parametrize("name", ["map.zarr", "map.tif"])
def test_huge_cube_starts_in_bounded_memory(scene, name, tmp_path, monkeypatch):
    def interrupt_region(*_):
        raise InterruptedError

    shape = (500_000, 500_000, 12)
    zarr.create_array(
        tmp_path / "cube.zarr", shape=shape, chunks=(500, 500, 12), dtype="f4", fill_value=np.nan
    )
    model = md.RX(window=5).fit(scene[0])
    tracemalloc.start()
    try:
        layers = model.map(md.open_cube(tmp_path / "cube.zarr"))
        monkeypatch.setattr(regions._RegionJob, "summarize_region", interrupt_region)
        with dask.config.set(num_workers=1), pytest.raises(InterruptedError):
            md.write_map(layers, tmp_path / name)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 200e6  # the keys alone of one layer's million blocks take 100 MB


def test_null_space_distances_take_one_task_for_each_region():
    rng = np.random.default_rng(0)
    source = RecordingSource(rng.random((12, 130)))
    projection = rng.random((12, 2))
    targets = rng.random((3, 2))
    with TaskCounter() as counter:
        distances = md.null_space_distances(source.to_array((4, 2)), projection, targets).compute()
    assert_allclose(distances, naive.null_space_distances(source.values, projection, targets))
    assert len(source.reads) == 3 * 65
    assert counter.counts.total() < 40


def test_cached_rows_pass_to_and_from_cluster_in_batches(client, monkeypatch):
    def record_graph(client, graph, *arguments):
        graph_sizes.append(len(cloudpickle.dumps(graph)))
        return gather_results(client, graph, *arguments)

    graph_sizes = []
    gather_results = cluster.gather_results
    monkeypatch.setattr(cluster, "gather_results", record_graph)
    monkeypatch.setattr(regions, "_TRANSFER_BYTES_PER_SLOT", 2**18)
    lazy = da.random.default_rng(0).random((7000, 32), chunks=(1000, 32))
    cached = cache_rows(lazy, np.arange(7000)[::-1], 1000)
    assert len(graph_sizes) == 4
    assert_array_equal(cached.compute(scheduler="synchronous"), lazy.compute(scheduler="synchronous")[::-1])
    tree = reduce_blocks(
        lambda window, _: window[0].start // 1000, lambda *pair: pair, cached, label="Testing"
    )
    assert tree == (((0, 1), (2, 3)), ((4, 5), 6))
    assert max(graph_sizes) < lazy.nbytes / 3


@pytest.mark.parametrize("data_rows", [slice(100, 900), slice(5, 10)])
def test_scale_check_reads_few_blocks_and_still_rejects_other_units(scene, data_rows):
    values = np.full((1000, 30, 12), np.nan, np.float32)
    values[data_rows, 5:25] = 10_000 * scene[0][0, :20]
    values[500] = np.nan
    source = RecordingSource(values)
    model = md.ACE(scene[0][0, 0]).fit(scene[0])
    with pytest.raises(md.InputError, match="units differ"):
        layers = model.map(source.to_array((5, 30, 12)))
        assert len({window[0].start for window in source.reads}) < 130
        layers.compute()


def test_fit_rejects_other_units_without_another_pass_if_sampled_blocks_are_empty(scene):
    values = np.full((1000, 30, 12), np.nan, np.float32)
    values[5:10, 5:25] = 10_000 * scene[0][:5, :20]
    source = RecordingSource(values)
    with pytest.warns(md.DataWarning), pytest.raises(md.InputError, match="units differ"):
        md.ACE(scene[0][0, 0]).fit(source.to_array((5, 30, 12)))
    assert len(source.reads) < 3 * 200  # the background takes two passes, since most pixels are no-data


def test_deferred_scale_check_rejects_other_units_if_sampled_blocks_are_empty(scene):
    values = np.full((200, 30, 12), np.nan, np.float32)
    values[10:15, 5:25] = 10_000 * scene[0][:5, :20]
    scores = md.ACE(scene[0][0, 0]).fit(scene[0]).decision_function(da.from_array(values, (5, 30, 12)))
    assert np.isnan(scores[:5].compute()).all()
    with pytest.raises(md.InputError, match="units differ"):
        scores.compute()
