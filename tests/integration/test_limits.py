"""Small files that declare enormous content are refused, in a process whose memory is capped."""

import resource
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import shapely
import zarr
from forked import call_in_process

import milmd_dask as md

DEPTH = 100_000
SIDE = 10**9


def open_with_memory_cap(directory):
    """Return the error message for each file in ``directory``, or None if it is accepted."""
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
    cube = np.random.default_rng(0).random((30, 30, 4))
    messages = dict.fromkeys(path.name for path in directory.iterdir())
    for name in messages:
        try:
            md.make_bags(cube, directory / name) if "labels" in name else md.open_cube(directory / name)
        except md.MilmdError as error:
            messages[name] = str(error)
    return messages


def get_refusals(directory):
    """Return the error message for each file in ``directory``, all of which must be refused."""
    messages = call_in_process(open_with_memory_cap, directory)
    assert all(messages.values()), messages
    return messages


def nest(opening, core, closing_text):
    return opening * DEPTH + core + closing_text * DEPTH


def write_nested_geopackage(path):
    point = shapely.to_wkb(shapely.Point(20, 20))
    options = {"geometry_type": "Unknown", "crs": "EPSG:32633", "layer_options": {"SPATIAL_INDEX": "NO"}}
    pyogrio.raw.write(path, np.array([point], object), [], [], layer="labels", **options)
    blob = b"GP\0\1" + struct.pack("<i", 32633) + nest(struct.pack("<BII", 1, 7, 1), point, b"")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE labels SET geom = ?", [blob])


def test_deeply_nested_geometries_are_refused(tmp_path):
    (tmp_path / "labels.csv").write_text(
        f'class,WKT\n1,"{nest("GEOMETRYCOLLECTION(", "POINT(20 20)", ")")}"\n'
    )
    point = '{"type": "Point", "coordinates": [20, 20]}'
    geometry = nest('{"type": "GeometryCollection", "geometries": [', point, "]}")
    feature = f'{{"type": "Feature", "properties": {{}}, "geometry": {geometry}}}'
    (tmp_path / "labels.geojson").write_text(f'{{"type": "FeatureCollection", "features": [{feature}]}}')
    (tmp_path / "labels.json").write_text(geometry)
    geometry = nest("<MultiGeometry>", "<Point><coordinates>20,20</coordinates></Point>", "</MultiGeometry>")
    (tmp_path / "labels.kml").write_text(
        f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document><Placemark>{geometry}</Placemark></Document></kml>'
    )
    write_nested_geopackage(tmp_path / "labels.gpkg")
    assert "100,001 levels deep" in get_refusals(tmp_path)["labels.csv"]


def test_headers_that_declare_a_billion_pixels_a_side_are_refused(tmp_path):
    h5py = pytest.importorskip("h5py")
    shape = (SIDE, SIDE, 4)
    zarr.create_array(tmp_path / "cube.zarr", shape=shape, chunks=(256, 256, 4), dtype="i2")
    with h5py.File(tmp_path / "cube.h5", "w") as file:
        file.create_dataset("cube", shape, "i2", chunks=(256, 256, 4))
    band = '<VRTRasterBand dataType="Int16" band="1"/>'
    (tmp_path / "cube.vrt").write_text(
        f'<VRTDataset rasterXSize="{SIDE}" rasterYSize="{SIDE}">{band}</VRTDataset>'
    )
    with (tmp_path / "cube.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i2", "fortran_order": False, "shape": shape})
    messages = get_refusals(tmp_path)
    assert all("on each axis" in messages[f"cube.{suffix}"] for suffix in ("zarr", "h5", "vrt"))
    assert "header describes" in messages["cube.npy"]


def test_local_size_beyond_memory_budget_is_refused():
    X = np.random.default_rng(0).random((40, 3))
    with pytest.raises(md.InputError, match=r"local_size=101 .* memory_budget='80kB' .* at most 100 "):
        md.KNFST(local_size=101, memory_budget="80kB").fit(X)
