"""Time KNFST against scikit-learn's kernels and the published eigendecompositions."""

from copy import copy
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise

import milmd_dask as md
from benchmarks.speed import peers
from benchmarks.speed.harness import (
    Timing,
    estimate_dense_time,
    time_best_run,
    time_read,
)
from benchmarks.speed.workloads import make_class_samples

KERNELS = {
    "linear": lambda A, B, _: pairwise.linear_kernel(A, B),
    "polynomial": lambda A, B, gamma: pairwise.polynomial_kernel(A, B, 3, gamma),
    "intersection": lambda A, B, _: (A.sum(1)[:, None] + B.sum(1) - pairwise.manhattan_distances(A, B)) / 2,
    "exp_intersection": pairwise.laplacian_kernel,
    "chi2": pairwise.chi2_kernel,
    "spectral_angle": lambda A, B, gamma: np.exp(
        -gamma * np.arccos(pairwise.cosine_similarity(A, B).clip(-1, 1))
    ),
}


def time_peer_scores(benchmark, model, kernel, X):
    arrays = X, model.samples_, model.projection_, model.target_points_
    return benchmark.time_peer(
        "scikit-learn", partial(peers.score_knfst, lambda A, B: kernel(A, B, model.gamma_), *arrays)
    )


def run_benchmarks(benchmark):
    for features, count in ((200, 100_000), (32, 100_000)):
        model, exact = (
            md.KNFST(local_size=size).fit(*make_class_samples(2000, features, 1)) for size in ("auto", None)
        )
        X = make_class_samples(count, features, 2, 10)[0]
        baseline = time_peer_scores(benchmark, exact, pairwise.rbf_kernel, X)
        name = f"{count:,} x 2,000, {features} features"
        for _ in benchmark.iterate_interfaces(["NumPy", "cluster"]):
            benchmark.measure(
                f"`novelty_score`, {name}",
                partial(model.novelty_score, benchmark.prepare_input(X)),
                baseline,
                estimate_dense_time(2400 * X.size),
            )
        benchmark.measure(
            "The same by one model",
            partial(exact.novelty_score, X),
            baseline,
            estimate_dense_time(4000 * X.size),
        )
        float32_model = copy(model).set_params(precision="float32")
        scores = model.novelty_score(X[:5000])
        error = np.abs(float32_model.novelty_score(X[:5000]) - scores).max() / scores.max()
        benchmark.measure(
            f"The same in float32 (error {error:.0e} of the top score)",
            partial(float32_model.novelty_score, X),
            baseline,
            estimate_dense_time(2400 * X.size, "float32"),
        )

    X, y = make_class_samples(2000, 32, 1)
    X_test = make_class_samples(10_000, 32, 2, 10)[0]
    for name, kernel in KERNELS.items():
        kernel_model = md.KNFST(name).fit(X, y)
        benchmark.measure(
            f"`novelty_score`, 10,000 x 2,000, 32 features, {name}",
            partial(kernel_model.novelty_score, X_test),
            time_peer_scores(benchmark, kernel_model, kernel, X_test),
            estimate_dense_time(2400 * X_test.size),
        )

    Ks = pairwise.rbf_kernel(X, X_test)
    arrays = (exact.projection_, exact.target_points_)
    numpy_baseline = benchmark.time_peer(
        "NumPy and `cdist`", lambda: cdist(Ks.T @ arrays[0], arrays[1]).min(axis=1)
    )
    for _ in benchmark.iterate_interfaces(["NumPy", "Zarr"]):
        data = benchmark.prepare_input(Ks)
        benchmark.measure(
            "`null_space_distances`, 2,000 x 10,000",
            partial(md.null_space_distances, data, *arrays),
            numpy_baseline,
            time_read(data),
        )

    X, y = make_class_samples(3000, 200, 1)
    seconds = time_best_run(lambda: peers.fit_knfst_by_eigenvectors(pairwise.rbf_kernel(X), y))
    benchmark.measure(
        "`fit` with threshold, 3,000 x 200",
        partial(md.KNFST().fit, X, y),
        Timing("eigendecompositions", seconds),
    )
    X, y = make_class_samples(4100, 32, 1)
    initial_model = md.KNFST().fit(X[:4000], y[:4000])
    refit_baseline = benchmark.time_peer("a fresh `fit`", partial(md.KNFST().fit, X, y))
    benchmark.measure(
        "`partial_fit`, 100 more on 4,000",
        lambda: copy(initial_model).partial_fit(X[4000:], y[4000:]),
        refit_baseline,
    )
