"""Undocumented Dask functionality, tested so that a Dask release which changes it fails here."""

import os
import sys

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client
from numpy.testing import assert_array_equal

from milmd_dask.parallel.dask_internals import (
    from_windows,
    get_active_scheduler,
    get_array_meta,
    get_cpu_count,
    get_memory_limit,
    make_block_windows,
)
from milmd_dask.parallel.execution import get_active_client

VALUES = np.arange(15).reshape(3, 5)
CHUNKS = ((2, 1), (3, 2))
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def test_make_block_windows_passes_slices_to_each_task():
    def add_window(block, window):
        return block + VALUES[window]

    zeros = da.zeros(VALUES.shape, chunks=CHUNKS)
    result = da.blockwise(
        add_window, "ij", zeros, "ij", make_block_windows(CHUNKS), "ij", meta=zeros, align_arrays=False
    )
    assert_array_equal(result, VALUES)
    assert make_block_windows(CHUNKS)[1, 0] == (slice(2, 3), slice(0, 3))


def test_from_windows_fuses_with_later_layers():
    (doubled,) = dask.optimize(2 * from_windows(VALUES.__getitem__, "read", CHUNKS, VALUES.dtype))
    assert len(doubled.dask) == doubled.npartitions
    assert_array_equal(doubled, 2 * VALUES)


def test_get_array_meta_detects_masked_blocks_lazily():
    plain = da.from_array(VALUES, CHUNKS).map_blocks(lambda _: 1 / 0, meta=VALUES)
    assert type(get_array_meta(plain)) is np.ndarray
    assert isinstance(get_array_meta(da.ma.masked_equal(plain, 3)), np.ma.MaskedArray)


def test_get_active_client_finds_current_client():
    assert get_active_client() is None
    with Client(n_workers=0, **LOOPBACK) as client:
        assert get_active_client() is client


def test_get_active_scheduler_follows_config():
    assert get_active_scheduler() is None
    with dask.config.set(scheduler="synchronous"):
        assert get_active_scheduler() is dask.get


def test_get_cpu_count_is_within_machine_limit():
    assert 1 <= get_cpu_count() <= os.cpu_count()


def test_get_memory_limit_is_in_bytes_and_within_machine_limit():
    assert psutil.Process().memory_info().rss < get_memory_limit() <= psutil.virtual_memory().total


def test_get_memory_limit_does_not_swap_process_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", tuple(sys.argv))  # immutable, since a swap would race between threads
    assert get_memory_limit.__wrapped__() == get_memory_limit()
