"""Time writing a flight line's map as a cloud-optimised GeoTIFF."""

import numpy as np
import rasterio
import xarray as xr

import milmd_dask as md


def make_target_map(height, width):
    rng = np.random.default_rng(0)
    score = rng.normal(size=(height, width)).astype(np.float32)
    layers = {
        "score": score,
        "signature": rng.integers(3, size=score.shape, dtype=np.int16),
        "detected": (score > 2.33).astype(np.int8),
        "fraction": (score / 10).clip(0, 1),
    }
    return xr.Dataset(
        {name: (("y", "x"), values) for name, values in layers.items()}, attrs={"threshold": 2.33}
    )


def run_benchmarks(benchmark, height=4060, width=1160):
    layers = make_target_map(height, width)

    def write_peer_cog():
        profile = {"height": height, "width": width, "count": len(layers), "dtype": "float32"}
        options = {"compress": "deflate", "level": 1, "resampling": "nearest", "num_threads": "all_cpus"}
        with rasterio.open(benchmark.get_output_path(".tif"), "w", "COG", **profile, **options) as raster:
            raster.write(np.array([layer.data for layer in layers.values()], np.float32))

    baseline = benchmark.time_peer("GDAL's COG driver", write_peer_cog)
    for name, data in (("in memory", layers), ("in blocks of 36 rows", layers.chunk(y=36))):
        benchmark.measure(
            f"`write_map` to GeoTIFF, {height} x {width} x 4, {name}",
            lambda data=data: md.write_map(data, benchmark.get_output_path(".tif")),
            baseline,
        )
