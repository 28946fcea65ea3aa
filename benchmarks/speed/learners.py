"""Time signature learning, and the operations on bags and fitted models."""

from functools import partial

import milmd_dask as md
from benchmarks.speed import peers
from benchmarks.speed.harness import estimate_dense_time
from benchmarks.speed.workloads import load_pines_tiles, make_tile_bags


def run_benchmarks(benchmark):
    X, y, ids = load_pines_tiles()
    bags = md.Bags(X, y, ids)
    baseline = benchmark.time_peer("MI-ACE in NumPy", partial(peers.fit_mi_ace, X, y, ids))
    # Three triangular products with the negatives, and the positives' Gram matrix in float32.
    band_count = X.shape[1]
    limit = estimate_dense_time(3 * (y == 0).sum() * band_count**2 + y.sum() ** 2 * band_count)
    for _ in benchmark.iterate_interfaces():
        data = benchmark.prepare_input(bags)
        benchmark.measure("`MIACE().fit`, Indian Pines", partial(md.MIACE().fit, data), baseline, limit)
        benchmark.measure("`MILMD(3).fit`, Indian Pines", partial(md.MILMD(3).fit, data))
    cube, classes = md.simulated_scene(700, bands=30)
    many_bags = md.Bags(*make_tile_bags(cube, classes.to_numpy() > 6))
    for _ in benchmark.iterate_interfaces(["NumPy"]):
        benchmark.measure("`MILMD(3).fit`, 19,600 bags, 30 bands", partial(md.MILMD(3).fit, many_bags))
        model = md.MILMD()
        benchmark.measure("`MILMD().fit`, Indian Pines", partial(model.fit, bags))
        benchmark.measure("`decision_function` of bags", partial(model.decision_function, bags))
        benchmark.measure("`with_background`", partial(model.with_background, X))
        benchmark.measure("`save`", partial(model.save, benchmark.get_output_path()))
        model.save(path := benchmark.make_path())
        benchmark.measure("`load`", partial(md.load, path))
