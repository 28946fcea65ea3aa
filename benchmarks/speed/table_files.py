"""Time reading wide CSV tables and Parquet embeddings against pandas."""

from functools import partial

import numpy as np
import pandas as pd

import milmd_dask as md
from benchmarks.speed.workloads import make_class_samples


def run_benchmarks(benchmark, count=50_000):
    for row_count, width in ((4 * count, 32), (count, 200)):
        X, y = make_class_samples(row_count, width, 0)
        keys = pd.DataFrame({"doc_key": [f"doc {i}" for i in range(row_count)], "label": y})
        frame = pd.concat([keys, pd.DataFrame(X.round(4)).add_prefix("feature ")], axis="columns")
        frame.to_csv(csv_path := benchmark.make_path(".csv"), index=False)
        baseline = benchmark.time_peer("`pandas.read_csv`", partial(pd.read_csv, csv_path))
        benchmark.measure(
            f"`read_samples`, CSV, {row_count:,} x {width:,}", partial(_read_features, csv_path), baseline
        )
        keys.assign(embedding=list(X.astype("f4"))).to_parquet(
            parquet_path := benchmark.make_path(".parquet")
        )
        baseline = benchmark.time_peer(
            "`pandas.read_parquet`, stacked", partial(_read_stacked_embeddings, parquet_path)
        )
        benchmark.measure(
            f"`read_samples`, Parquet, {row_count:,} x {width:,}",
            partial(_read_features, parquet_path),
            baseline,
        )


def _read_features(path):
    return md.read_samples(path).X


def _read_stacked_embeddings(path):
    return np.stack(pd.read_parquet(path)["embedding"])
