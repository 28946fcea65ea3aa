"""Real scheduler and worker processes, started by the scripts in deploy/ and bound to loopback."""

import json
import os
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, Security

import milmd_dask as md
from milmd_dask.cli import main

DEPLOY = Path(__file__).parents[2] / "deploy"


def make_certificates(directory):
    subprocess.run([DEPLOY / "make-certificates.sh", directory], check=True, capture_output=True)
    return directory


def build_environment(tls):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "DASK_CONFIG": str(tls), "DASK_MILMD__CONNECT_TIMEOUT": "3s"}


@contextmanager
def start_dask_process(role, tls, directory, *options):
    command = [DEPLOY / "start-dask.sh", role, "--host", "127.0.0.1", *options]
    with subprocess.Popen(command, cwd=directory, env=build_environment(tls)) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("keys") / "tls")


@pytest.fixture(scope="module")
def scheduler_file(tls):
    return tls.parent / "scheduler.json"


@pytest.fixture(scope="module")
def processes(tls, scheduler_file, tmp_path_factory):
    """Start a scheduler and a worker in separate working directories."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                start_dask_process(
                    role, tls, tmp_path_factory.mktemp(role), "--scheduler-file", scheduler_file, *options
                )
            )
            for role, *options in (("scheduler", "--port", "0"), ("worker", "--nthreads", "1"))
        ]


@pytest.fixture(scope="module")
def address(tls, scheduler_file, processes):
    """Return the scheduler's address once the worker has connected."""
    deadline = time.monotonic() + 60
    while not scheduler_file.exists():
        assert time.monotonic() < deadline, "the scheduler did not start"
        time.sleep(0.1)
    member = Security(tls_ca_file=str(tls / "ca.pem"), tls_client_cert=str(tls / "member.pem"))
    with Client(scheduler_file=scheduler_file, security=member) as client:
        client.wait_for_workers(1, timeout=60)
        return client.scheduler.address


def run_milmd(command, tls, directory):
    arguments = ["milmd", *command.split(), "--json"]
    return subprocess.run(
        arguments, cwd=directory, env=build_environment(tls), capture_output=True, text=True
    )


def test_make_certificates_writes_private_keys_and_never_overwrites(tls):
    assert {path.name for path in tls.iterdir()} == {".gitignore", "ca.pem", "member.pem", "dask.yaml"}
    assert not any(path.stat().st_mode & 0o077 for path in (tls, *tls.iterdir()))
    with pytest.raises(subprocess.CalledProcessError):
        make_certificates(tls)


def test_commands_with_relative_paths_run_over_tls(tls, address, scheduler_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cube, classes = md.simulated_scene(80, bands=12)
    np.save("scene.npy", cube)
    np.save("labels.npy", classes)
    assert address.startswith("tls://")
    result = run_milmd(f"ingest scene.npy cube.zarr --scheduler {scheduler_file}", tls, tmp_path)
    assert result.returncode == 0, result.stderr
    with dask.config.set(dask.config.merge(dask.config.config, dask.config.collect([tls], env={}))):
        for command in (
            "bags cube.zarr labels.npy bags.zarr --positive 7,8,9",
            "fit bags.zarr model.zarr -k 3 --refine none",
            "detect model.zarr cube.zarr map.zarr",
        ):
            main([*command.split(), "--scheduler", address])
    expected = md.load(tmp_path / "model.zarr").decision_function(cube.values)
    np.testing.assert_allclose(md.open_map(tmp_path / "map.zarr")["score"], expected, atol=1e-5)


@pytest.mark.parametrize("has_certificate", [False, True], ids=["none", "another cluster's"])
def test_scheduler_rejects_client_without_cluster_certificate(tls, address, tmp_path, has_certificate):
    class UntrustedSecurity(Security):
        """Trusts the scheduler's certificate, so that only the scheduler can reject the connection."""

        def get_connection_args(self, role):
            context = ssl.create_default_context(cafile=tls / "ca.pem")
            context.check_hostname = False
            context.verify_flags = ssl.VERIFY_DEFAULT
            if has_certificate:
                context.load_cert_chain(make_certificates(tmp_path / "other") / "member.pem")
            return {"ssl_context": context}

    with pytest.raises(OSError):
        Client(address, security=UntrustedSecurity(), timeout=2)


def test_connection_error_mentions_certificates(address, tmp_path):
    result = run_milmd(f"info cube.zarr --scheduler {address}", tmp_path, tmp_path)
    assert result.returncode == 1
    assert "the certificates in Dask's configuration" in result.stderr


def test_http_server_binds_loopback_and_has_no_routes(address, scheduler_file, processes):
    all_processes = [
        member for process in processes for member in (process, *process.children(recursive=True))
    ]
    sockets = [socket for member in all_processes for socket in member.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    port = json.loads(scheduler_file.read_text())["services"]["dashboard"]
    with pytest.raises(HTTPError, match="404"):
        build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/json/identity.json")


@pytest.mark.parametrize(
    ("slurm_variables", "options"),
    [
        ({"SLURM_CPUS_PER_TASK": "2", "SLURM_MEM_PER_CPU": "500"}, "--nthreads 2 --memory-limit 1000MiB"),
        (
            {"SLURM_MEM_PER_NODE": "8000", "SLURM_TASKS_PER_NODE": "2(x3),4"},
            "--nthreads 1 --memory-limit 2000MiB",
        ),
        ({"SLURM_MEM_PER_NODE": "0"}, "--nthreads 1 --memory-limit auto"),
        ({}, "--nthreads 1 --memory-limit auto"),
    ],
)
def test_batch_script_sizes_workers_from_slurm_variables(tmp_path, slurm_variables, options):
    """Stubs replace srun, dask and milmd, and the srun stub records its arguments."""
    stubs = {
        "srun": 'echo "$@" > arguments.new && mv arguments.new arguments',
        "dask": 'echo {} > "$3"; exec sleep 60',
        "milmd": "for _ in $(seq 100); do [ -e arguments ] && break; sleep 0.1; done",
    }
    for name, script in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "MILMD_DEPLOY": str(DEPLOY)}
    variables |= {"HOME": str(tmp_path), **slurm_variables}
    subprocess.run(["bash", DEPLOY / "slurm" / "job.sbatch"], cwd=tmp_path, env=variables, check=True)
    assert (tmp_path / "arguments").read_text().strip().endswith(options)


def test_batch_script_has_no_memory_directive():
    """sbatch rejects --mem if a directive sets --mem-per-cpu, and the reverse."""
    lines = (DEPLOY / "slurm" / "job.sbatch").read_text().splitlines()
    directives = [line for line in lines if line.startswith("#SBATCH")]
    assert directives
    assert not [line for line in directives if "--mem" in line]
