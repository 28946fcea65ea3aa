"""Time ACE, SMF and background statistics against Spectral Python."""

from functools import partial

import dask.array as da
import numpy as np
import spectral

import milmd_dask as md
from benchmarks.speed.harness import estimate_dense_time, time_read
from benchmarks.speed.workloads import make_sensor_cube


def score_peer_ace(cube, spectra, stats):
    return spectral.ace(cube, spectra[0] if len(spectra) == 1 else list(spectra), stats)


def run_benchmarks(benchmark):
    cube = make_sensor_cube(870, 580, 200, np.int16)
    spectra = cube[[20, 60, 120], [45, 130, 30]].astype(float)
    stats = spectral.calc_stats(cube)
    for dtype, count in (("float64", 1), ("float32", 1), ("int16", 3)):
        _measure_ace(benchmark, cube.astype(dtype), spectra[:count], stats)
    for shape in ((1400, 1400, 30), (25, 40, 200)):
        other_cube = make_sensor_cube(*shape, np.float32)
        _measure_ace(benchmark, other_cube, other_cube[0, :1].astype(float), spectral.calc_stats(other_cube))
    _measure_statistics_and_smf(benchmark, cube.astype(np.float32), stats)

    model = md.ACE(spectra[:1]).fit(cube)
    benchmark.measure("ACE `map`, 1 spectrum", partial(model.map, cube), limit=_estimate_ace_time(cube))
    md.ingest(cube, source := benchmark.make_path())
    for _ in benchmark.iterate_interfaces(["Zarr", "cluster"]):
        _measure_store_to_store(benchmark, source, model, spectra[:1], stats)


def _estimate_ace_time(cube):
    """Return the time of the triangular product that whitens ``cube``."""
    return estimate_dense_time(
        cube.size * cube.shape[2], "float64" if cube.dtype == np.float64 else "float32"
    )


def _measure_ace(benchmark, cube, spectra, stats):
    model = md.ACE(spectra).fit(cube)
    np.testing.assert_allclose(
        model.transform(cube[:50]), model.transform(cube[:50].astype(float)), atol=1e-5
    )
    targets = "1 spectrum" if len(spectra) == 1 else f"{len(spectra)} spectra"
    benchmark.measure(
        f"ACE, {targets}, {' x '.join(map(str, cube.shape))} {cube.dtype}",
        partial(model.transform, cube),
        benchmark.time_peer("`spectral.ace`", partial(score_peer_ace, cube, spectra, stats)),
        _estimate_ace_time(cube),
    )


def _measure_statistics_and_smf(benchmark, cube, stats):
    name = " x ".join(map(str, cube.shape))
    target = cube[3, 4].astype(float)
    statistics_baseline = benchmark.time_peer(
        "`calc_stats`, inverted", lambda: spectral.calc_stats(cube).sqrt_inv_cov
    )
    smf_baseline = benchmark.time_peer(
        "`matched_filter`", partial(spectral.matched_filter, cube, target, stats)
    )
    for _ in benchmark.iterate_interfaces():
        data = benchmark.prepare_input(cube)
        model = md.SMF(target)
        benchmark.measure(
            f"Background (`fit`), {name}",
            partial(model.fit, data),
            statistics_baseline,
            estimate_dense_time(cube.size * cube.shape[2]),
        )
        benchmark.measure(
            f"SMF, {name}", partial(model.decision_function, data), smf_baseline, time_read(data)
        )


def _measure_store_to_store(benchmark, source, model, spectra, stats):
    def run_peer():
        blocks = da.from_zarr(source / "cube")
        scores = blocks.map_blocks(_score_max_ace, spectra, stats, drop_axis=2, dtype=float)
        scores.to_zarr(benchmark.get_output_path())

    def run_milmd():
        md.write_map(model.decision_function(md.open_cube(source)), benchmark.get_output_path())

    baseline = benchmark.time_peer("`spectral.ace` in `map_blocks`", run_peer)
    benchmark.measure(
        "Store to store, ACE, 1 spectrum",
        run_milmd,
        baseline,
        time_read(da.from_zarr(source / "cube")),
    )


def _score_max_ace(block, spectra, stats):
    return np.atleast_3d(score_peer_ace(block, spectra, stats)).max(axis=2)
