"""Clusters whose worker count changes with the load."""

import time

import dask
import numpy as np
from distributed import Client, LocalCluster

import milmd_dask as md


def test_adaptive_cluster_scales_up_from_zero_workers_for_each_job(tmp_path):
    values = np.random.default_rng(0).random((30, 30, 4), "float32")
    np.save(tmp_path / "scene.npy", values)
    network = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, processes=False, threads_per_worker=1, **network) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        with Client(cluster) as client, dask.config.set({"milmd.worker-timeout": "20s"}):
            for name in ("first.zarr", "second.zarr"):
                deadline = time.monotonic() + 20
                while client.nthreads():
                    assert time.monotonic() < deadline, "the cluster did not scale down"
                    time.sleep(0.1)
                md.ingest(tmp_path / "scene.npy", tmp_path / name)
    np.testing.assert_array_equal(md.open_cube(tmp_path / "second.zarr"), values)
