"""Write an archive of small stores with the installed release, for tests/io/test_released_stores.py.

    python tests/data/stores/generate.py tests/data/stores/format-N.zip

Run it once for each store format, and never regenerate a committed archive. An archive holds:

    stores/NAME        a store or a GeoTIFF map
    inputs.npz         the synthetic data that the models score
    expected/NAME.npz  what `compute_outputs` returned for that store, in the release that wrote it
"""

import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter

import milmd_dask as md

BAND_COUNT = 10
WAVELENGTHS = np.linspace(400, 1300, BAND_COUNT)
ENDMEMBERS = np.random.default_rng(7).uniform(0.1, 0.6, (5, BAND_COUNT))
TARGET_SPECTRUM = np.random.default_rng(8).uniform(0.1, 0.9, BAND_COUNT)
FIELD_MASK = (np.indices((60, 60)) // 12).sum(axis=0) % 4 == 0
FALSE_ALARM_RATES = (0.1, 0.01, 1e-5)
BAG_SIZE = 15
CLASS_NAMES = np.array(["grass", "road", "water"])

BAGS_ATTRIBUTES = (
    "X",
    "codes",
    "positions",
    "labels",
    "names",
    "sizes",
    "wavelengths",
    "columns",
    "good_bands",
)
DETECTOR_METHODS = ("decision_function", "predict", "transform", "fraction")
KNFST_METHODS = (
    "novelty_score",
    "predict",
    "classify",
    "nearest_class",
    "class_scores",
    "null_space_distance",
)


def simulate_scene(seed, target_mask, fraction):
    """Return a (y, x, band) mixture of endmembers, with `fraction` of the target where `target_mask`."""
    rng = np.random.default_rng(seed)
    abundances = np.exp(8 * gaussian_filter(rng.normal(size=(*target_mask.shape, 5)), (3, 3, 0)))
    abundances /= abundances.sum(axis=2, keepdims=True)
    scene = abundances @ ENDMEMBERS + rng.normal(0, 0.005, (*target_mask.shape, BAND_COUNT))
    scene[target_mask] += fraction * (TARGET_SPECTRUM - scene[target_mask])
    return scene


def simulate_samples(seed, count):
    """Return (count, band) samples of three well-separated classes, and their class indices."""
    codes = np.arange(count) % 3
    return ENDMEMBERS[codes] + np.random.default_rng(seed).normal(0, 0.03, (count, BAND_COUNT)), codes


def to_cube(values):
    """Return (y, x, band) `values` as a georeferenced DataArray with wavelengths."""
    attrs = {"crs": "EPSG:32616", "transform": (2, 0, 500_000, 0, -2, 4_000_000)}
    return xr.DataArray(values, {"wavelength": ("band", WAVELENGTHS)}, ("y", "x", "band"), attrs=attrs)


def to_bags(instances):
    """Group consecutive rows into bags of BAG_SIZE, of which the first half are positive."""
    bag_ids = np.arange(len(instances)) // BAG_SIZE
    return md.Bags(instances, bag_ids < len(instances) // BAG_SIZE // 2, bag_ids)


def simulate_instances(seed, count):
    """Return instances for `to_bags` whose positive bags differ only in their variance."""
    instances = np.random.default_rng(seed).normal(size=(count, BAND_COUNT))
    instances[: count // 2, :3] *= 0.45
    return instances


def simulate_inputs():
    """Return the arrays that `compute_outputs` scores."""
    scene = simulate_scene(1, FIELD_MASK, 0.1)[4:18, 4:20]
    scene[2, 3] = np.nan
    samples = simulate_samples(1, 40)[0]
    samples[30:] += np.linspace(0.02, 0.3, 10)[:, None]
    samples[5, 2] = np.nan
    return {
        "scene": scene,
        "samples": samples,
        "instances": simulate_instances(1, 8 * BAG_SIZE),
        "new_class_samples": simulate_samples(2, 60)[0][::3] + 1,
    }


def fit_target_detectors():
    """Return fitted target detectors and RX models by store name."""
    scene = simulate_scene(0, FIELD_MASK, 0.05)
    bags = md.make_bags(to_cube(scene), FIELD_MASK)
    with_bad_band = to_cube(np.where(np.arange(BAND_COUNT) == 4, np.nan, scene))
    spectra = np.stack([TARGET_SPECTRUM, TARGET_SPECTRUM[::-1]])
    models = {
        "ace": md.ACE(spectra).fit(with_bad_band),
        "smf": md.SMF(spectra, false_alarm_rate=0.02).fit(scene),
        "miace": md.MIACE().fit(bags),
        "rx-local": md.RX(window=5, n_components=4).fit(to_cube(scene)),
        "rx-global": md.RX(window=None, false_alarm_rate=0.02).fit(scene),
        "milmd-plain": md.MILMD(2, plain=True).fit(bags),
        "milmd-published": md.MILMD(2, detector="smf", n_candidates=8, refine="ascent").fit(bags),
        "milmd-context": md.MILMD().fit(bags),
        "milmd-whole-bags": md.MILMD(1, false_alarm_rate=0.1).fit(to_bags(simulate_instances(0, 3000))),
    }
    models["milmd-adapted"] = models["milmd-context"].with_background(
        to_cube(1.1 * simulate_scene(2, FIELD_MASK, 0.05))
    )
    material_labels = FIELD_MASK * (1 + (np.arange(60) >= 24))
    models["milmd-materials"] = md.MILMD().fit(md.make_bags(to_cube(scene), material_labels))
    models["mixture"] = md.MixtureRegressor(ENDMEMBERS, CLASS_NAMES[[0, 0, 1, 1, 2]]).fit(scene)
    without_positions = md.Bags(bags.X, bags.labels[bags.codes], bags.codes)
    models["milmd-rescoring"] = md.MILMD().fit(without_positions)
    return models


def write_novelty_models(directory):
    """Write a KNFST store of each form into `directory`."""
    X, codes = simulate_samples(0, 90)
    many_X, many_codes = simulate_samples(0, 900)
    scene = simulate_scene(0, FIELD_MASK, 0.1)[:24, :24]
    frame = pd.DataFrame(X, columns=[f"feature_{index}" for index in range(BAND_COUNT)])
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(150, 40)) @ rng.normal(size=(40, 60))
    low_rank = np.round(10 * many_X[:420] @ rng.normal(size=(BAND_COUNT, 80))).astype(np.int16)
    exact = md.KNFST().fit(X, codes + 1)
    models = {
        "knfst-exact": exact,
        "knfst-published": md.KNFST(gamma=5.0, ridge=0).fit(X, codes),
        "knfst-polynomial": md.KNFST("polynomial", degree=2, coef0=0.5).fit(X, codes),
        "knfst-precomputed": md.KNFST("precomputed").fit(X @ X.T, codes),
        "knfst-named": md.KNFST().fit(frame, CLASS_NAMES[codes], groups=np.arange(90) // 9),
        "knfst-one-class": md.KNFST().fit(X),
        "knfst-artificial-class": md.KNFST("intersection", artificial_class=True).fit(np.abs(X)),
        "knfst-given-metric": md.KNFST(metric=exact.metric_).fit(X, codes),
        "knfst-direction": md.KNFST().fit(embeddings, embeddings[:, 0] > 0),
        "knfst-components": md.KNFST(local_size=200).fit(low_rank, many_codes[:420]),
        "knfst-context": md.KNFST().fit(*md.class_samples(to_cube(scene), 1 + FIELD_MASK[:24, :24])),
        "knfst-local": md.KNFST(local_size=60).fit(many_X[:240], many_codes[:240]),
    }
    for name, model in models.items():
        model.save(directory / name)
    md.KNFST(local_size=12).fit(many_X, many_codes, store=directory / "knfst-regional")


def write_data_stores(directory):
    """Write cubes, bags and objective values into `directory`."""
    target_mask = FIELD_MASK[4:24, 4:24]
    scene = simulate_scene(0, target_mask, 0.1)
    packed = to_cube((scene * 10_000).astype(np.int16))
    packed.attrs |= {"scale_factor": 1e-4, "_FillValue": -9999}
    packed[3, 4] = -9999
    md.ingest(packed, directory / "cube-packed", drop=[(590, 610)])
    md.ingest(scene[:6, :7], directory / "cube-float")
    md.make_bags(md.open_cube(packed.chunk()), target_mask).save(directory / "bags-packed")

    # Above 256 MiB, no-data rows are found while saving, and the store lists them as gaps.
    large = to_cube(da.tile(da.from_array(np.tile(packed.values, (20, 110, 1))), (20, 1, 1)))
    large.attrs |= packed.attrs
    labels = np.zeros(large.shape[:2], np.int8)
    labels[::200, 2:6] = labels[3::200, 2:6] = 1
    labels[3::200, 43:47] = 2
    md.make_bags(large, labels, positive=1, negative=2).save(directory / "bags-gaps")

    instances = simulate_instances(0, 6 * BAG_SIZE)
    to_bags(instances).save(directory / "bags-memory")
    frame = pd.DataFrame(instances[:, :3], columns=["a", "b", "c"])
    bag_names = np.repeat(["north", "south", "east"], 2 * BAG_SIZE)
    md.Bags(frame, bag_names == "north", bag_names).save(directory / "bags-named")

    candidates = directory.parent / "candidates.npy"
    np.save(candidates, instances[:6])
    arguments = ["search", candidates, directory / "bags-memory", "-k", "2", "--values", directory / "values"]
    subprocess.run(["milmd", *arguments], check=True)
    candidates.unlink()


def write_maps(directory, scene):
    """Write the maps of `scene` by the models in `directory`, as Zarr stores and as GeoTIFFs."""
    cube = to_cube(scene)
    detector = md.load(directory / "milmd-context")
    novelty = md.load(directory / "knfst-context")
    maps = {
        "map-target": detector.map(cube),
        "map-target-novelty": detector.map(cube, novelty),
        "map-materials": md.load(directory / "mixture").map(cube),
        "map-novelty": novelty.map(cube),
        "map-novelty-named": md.load(directory / "knfst-named").map(cube),
        "map-anomaly": md.load(directory / "rx-local").map(cube),
        "map-signatures": md.load(directory / "ace").transform(cube),
    }
    for name, layers in maps.items():
        md.write_map(layers, directory / name)
        md.write_map(layers, directory / f"{name}.tif")


def open_store(path):
    """Open a store or a GeoTIFF map."""
    return md.open_map(path) if path.suffix == ".tif" else md.load(path)


def compute_outputs(stored, inputs):
    """Return what the public API gives for an opened store, as arrays and JSON values by name."""
    if isinstance(stored, xr.DataArray):
        return _read_dataset(stored.to_dataset(name="cube"))
    if isinstance(stored, xr.Dataset):
        return _read_dataset(stored)
    if isinstance(stored, md.Bags):
        scenes = [asdict(scene) for scene in stored.scenes]
        return {name: getattr(stored, name) for name in BAGS_ATTRIBUTES} | {"scenes": scenes}
    if isinstance(stored, md.MixtureRegressor):
        return {"summary": stored.summary(), **_read_dataset(stored.map(inputs["scene"]), "map.")}
    outputs = {
        "summary": stored.summary(),
        "thresholds": [stored.threshold_, *map(stored.threshold, FALSE_ALARM_RATES)],
    }
    if isinstance(stored, md.KNFST):
        return outputs | _compute_novelty_outputs(stored, inputs)
    scene = inputs["scene"]
    outputs |= _read_dataset(stored.map(scene), "map.")
    if isinstance(stored, md.RX):
        return outputs | _call_methods(stored, ("decision_function", "predict"), scene)
    outputs |= _call_methods(stored, DETECTOR_METHODS, scene)
    outputs |= _call_methods(stored, ("decision_function", "predict"), to_bags(inputs["instances"]), "bags.")
    outputs |= {"spectra_": stored.spectra_, "signatures_": stored.signatures_}
    if isinstance(stored, md.MILMD):
        outputs |= {"history_": stored.history_, "search_.indices": stored.search_.indices}
    if isinstance(stored, md.MILMD | md.MIACE):
        outputs["explain"] = stored.explain().to_dict("list")
    return outputs


def _compute_novelty_outputs(model, inputs):
    if model.n_features_in_ == BAND_COUNT:
        outputs = _read_dataset(model.map(inputs["scene"]), "map.")
        return outputs | _call_methods(model, KNFST_METHODS, inputs["samples"])
    # Any matrix of the right width serves for wide features and for a precomputed kernel.
    return _call_methods(model, KNFST_METHODS, np.resize(inputs["instances"], (12, model.n_features_in_)))


def _call_methods(model, names, X, prefix=""):
    return {prefix + name: getattr(model, name)(X) for name in names}


def _read_dataset(dataset, prefix=""):
    outputs = {f"{prefix}attrs": dataset.attrs}
    for name, variable in dataset.variables.items():
        outputs[f"{prefix}{name}"] = variable.values
        outputs[f"{prefix}{name}.attrs"] = {"dims": variable.dims, **variable.attrs}
    return outputs


def flatten_outputs(outputs, prefix=""):
    """Return nested `outputs` as one flat dict of numeric or string arrays, keyed by path."""
    arrays = {}
    for name, value in outputs.items():
        key = f"{prefix}{name}"
        if isinstance(value, list | tuple) and any(isinstance(item, dict | list) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            arrays |= flatten_outputs(value, f"{key}/")
        else:
            array = np.asarray(value)
            arrays[key] = array.astype(str) if array.dtype == object else array
    return arrays


def write_archive(archive):
    """Write every store, the inputs and the expected outputs to the zip file `archive`."""
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        stores = root / "stores"
        stores.mkdir()
        (root / "expected").mkdir()
        inputs = simulate_inputs()
        np.savez(root / "inputs.npz", **inputs)
        for name, model in fit_target_detectors().items():
            model.save(stores / name)
        write_novelty_models(stores)
        write_data_stores(stores)
        write_maps(stores, inputs["scene"])
        for path in sorted(stores.iterdir()):
            if path.suffix != ".xml":
                outputs = flatten_outputs(compute_outputs(open_store(path), inputs))
                np.savez(root / "expected" / f"{path.name}.npz", **outputs)
        with ZipFile(archive, "w", ZIP_DEFLATED, compresslevel=9) as output:
            for path in sorted(filter(Path.is_file, root.rglob("*"))):
                output.write(path, path.relative_to(root))


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]).absolute())
