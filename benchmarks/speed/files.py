"""Time reading, labelling, evaluation and writing."""

from functools import partial

import numpy as np
import pandas as pd
import rasterio
import spectral
import xarray as xr
import zarr
from scipy.ndimage import maximum_filter
from sklearn.metrics import roc_auc_score

import milmd_dask as md
from benchmarks.speed import geotiff
from benchmarks.speed.harness import time_read
from benchmarks.speed.workloads import make_sensor_cube


def write_with_store_layout(store, values, path):
    """Write ``values`` with plain Zarr, using the chunks and codecs of the cube in ``store``."""
    template = zarr.open_array(store / "cube", mode="r")
    zarr.create_array(path, data=values, chunks=template.chunks, compressors=template.compressors)


def run_benchmarks(benchmark):
    _measure_cubes(benchmark)
    _measure_maps(benchmark)
    _measure_vector_labels(benchmark)
    geotiff.run_benchmarks(benchmark)


def _measure_cubes(benchmark):
    cube = make_sensor_cube(870, 580, 200, np.int16)
    md.ingest(cube, store := benchmark.make_path())
    from_memory = benchmark.time_peer(
        "Zarr, from memory", lambda: write_with_store_layout(store, cube, benchmark.get_output_path())
    )
    read_limit = time_read(cube)
    sources = {"npy": benchmark.make_path(".npy"), "GeoTIFF": benchmark.make_path(".tif")}
    np.save(sources["npy"], cube)
    with rasterio.open(sources["GeoTIFF"], "w", height=870, width=580, count=200, dtype="int16") as raster:
        raster.write(np.moveaxis(cube, 2, 0))
    for interleave in ("bsq", "bil"):
        sources[f"ENVI {interleave}"] = header = benchmark.make_path(".hdr")
        spectral.envi.save_image(str(header), cube, interleave=interleave)
    for _ in benchmark.iterate_interfaces(["Zarr"]):
        for name, source in sources.items():
            benchmark.measure(
                f"`ingest`, 200 MB of {name}",
                lambda source=source: md.ingest(source, benchmark.get_output_path()),
                from_memory,
                read_limit,
            )
        baseline = benchmark.time_peer(
            "`spectral.open_image`", lambda: spectral.open_image(str(sources["ENVI bil"])).load()
        )
        benchmark.measure(
            "`open_cube`, computed, ENVI bil",
            partial(md.open_cube, sources["ENVI bil"]),
            baseline,
            read_limit,
        )
    labels = np.tile(md.indian_pines()[1], (6, 4))
    for _ in benchmark.iterate_interfaces(["Zarr"]):
        lazy = md.open_cube(store)
        limit = time_read(lazy.data)
        for by in ("tile", "region"):
            function = partial(_make_and_save_bags, benchmark, lazy, labels, by)
            benchmark.measure(f"`make_bags` by {by} and `save`", function, None, limit)
        benchmark.measure(
            "`class_samples`",
            lambda lazy=lazy: md.class_samples(lazy, labels, classes=[8, 13])[0],
            None,
            limit,
        )


def _make_and_save_bags(benchmark, cube, labels, by):
    md.make_bags(cube, labels, positive=[8], by=by).save(benchmark.get_output_path())


def _measure_maps(benchmark):
    rng = np.random.default_rng(0)
    truth = rng.random((2000, 2000)) < 0.01
    scores = (rng.normal(size=truth.shape) + 2 * truth).astype(np.float32)
    baseline = benchmark.time_peer("`roc_auc_score`", partial(roc_auc_score, truth.ravel(), scores.ravel()))
    peak_baseline = benchmark.time_peer(
        "`maximum_filter`", lambda: np.sort(scores[maximum_filter(scores, 7) == scores])[-1000:]
    )
    for _ in benchmark.iterate_interfaces(["NumPy", "cluster"]):
        data = benchmark.prepare_input(scores)
        limit = time_read(data) if benchmark.interface == "NumPy" else None
        evaluate = partial(md.evaluate, data, benchmark.prepare_input(truth))
        benchmark.measure("`evaluate`, 2,000 x 2,000", evaluate, baseline, limit)
        benchmark.measure(
            "`find_detections`, 2,000 x 2,000", partial(md.find_detections, data), peak_baseline, limit
        )
    _measure_map_files(benchmark, scores, truth)


def _measure_map_files(benchmark, scores, truth):
    benchmark.measure("`evaluate` with a halo, 40,000 targets", partial(md.evaluate, scores, truth, halo=2))
    to_zarr = benchmark.time_peer(
        "`xarray.to_zarr`",
        lambda: xr.Dataset({"score": (("y", "x"), scores)}).to_zarr(benchmark.get_output_path()),
    )
    benchmark.measure(
        "`write_map` to Zarr", lambda: md.write_map(scores, benchmark.get_output_path()), to_zarr
    )
    result = md.evaluate(scores, truth)
    benchmark.measure(
        "`write_report`, with its plots",
        lambda: md.write_report(scores, benchmark.get_output_path(".html"), evaluation=result),
    )


def _measure_vector_labels(benchmark):
    """Time inputs of growing size. Each time should be proportional to the size."""
    rng = np.random.default_rng(0)
    scores = rng.random((1900, 1900), np.float32)
    for count in (5000, 50_000):
        points = pd.DataFrame(rng.integers(len(scores), size=(count, 2)), columns=["row", "column"])
        benchmark.measure(
            f"`evaluate` with a halo, {count:,} points", partial(md.evaluate, scores, points, halo=2)
        )
    for side in (316, 1000, 1900):
        is_detected = np.ones((side, side))
        is_detected[1:-1:4, 1:-1:4] = 0
        outline = md.find_objects(is_detected, 0.5)["geometry"][0]
        benchmark.measure(
            f"`make_bags`, one object of {side**2 / 1e6:.1f} million pixels with a hole in every 16",
            partial(md.make_bags, scores[:side, :side, None], outline, guard=0),
        )
