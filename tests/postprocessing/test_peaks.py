"""Local maxima of a map, and their export."""

import csv
import json

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from cube_files import UTM
from numpy.testing import assert_array_equal

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.maps.vector_export import write_detections
from milmd_dask.postprocessing.peaks import find_detections


def make_noise(shape=(23, 17)):
    """Return scores with many ties and 10% NaN."""
    rng = np.random.default_rng(0)
    return np.where(rng.random(shape) < 0.1, np.nan, rng.integers(0, 12, shape))


def find_peaks_naively(scores, separation):
    ranked = sorted((-score, *position) for position, score in np.ndenumerate(scores) if not np.isnan(score))
    return [
        [row, column]
        for rank, (_, row, column) in enumerate(ranked)
        if all(max(abs(row - r), abs(column - c)) > separation for _, r, c in ranked[:rank])
    ]


def get_positions(table):
    return table[["row", "column"]].to_numpy().tolist()


def make_class_map():
    score = np.zeros((9, 9), "f4")
    score[0, 0] = 2
    score[8, 4] = 3
    layers = {
        "score": (("y", "x"), score),
        "class": (("y", "x"), np.where(score == 3, 1, -1), {"names": ["road", "=1+1"]}),
        "novelty": (("y", "x"), np.where(score == 3, 0.5, np.nan)),
    }
    return xr.Dataset(layers, Grid((9, 9), UTM, (30, 0, 499985, 0, -30, 15)).to_coords())


@pytest.mark.parametrize("chunks", [None, (5, 4), (1, 17), ((20, 1, 2), (2, 15))])
@pytest.mark.parametrize("separation", [1, 3, 40])
def test_find_detections_matches_naive_search_for_any_chunks(chunks, separation):
    scores = da.from_array(make_noise(), chunks) if chunks else make_noise()
    assert get_positions(find_detections(scores, separation=separation)) == find_peaks_naively(
        make_noise(), separation
    )


@pytest.mark.parametrize("shape", [(1, 17), (17, 1), (1, 1)])
def test_find_detections_handles_single_row_or_column(shape):
    assert get_positions(find_detections(make_noise(shape))) == find_peaks_naively(make_noise(shape), 3)


def test_find_detections_applies_threshold_and_limit_on_cluster(client):
    scores = da.from_array(make_noise(), 6)
    expected = find_peaks_naively(make_noise(), 1)
    assert get_positions(find_detections(scores, separation=1, limit=5)) == expected[:5]
    above_threshold = find_detections(scores, separation=1, threshold=10, limit=None)
    assert get_positions(above_threshold) == [
        position for position in expected if make_noise()[*position] >= 10
    ]


def test_find_detections_reports_plateau_across_blocks_once():
    scores = np.zeros((20, 20))
    scores[3:17, 4:18] = 1
    assert get_positions(find_detections(da.from_array(scores, 5), threshold=0.5, separation=1)) == [[3, 4]]


def test_find_detections_reports_best_signature():
    scores = np.stack([make_noise(), make_noise()[::-1] + 0.5], axis=2)
    table = find_detections(da.from_array(scores, 7))
    assert get_positions(table) == find_peaks_naively(np.fmax.reduce(scores, 2), 3)
    assert_array_equal(table.signature, np.nanargmax(scores[table.row, table.column], 1))


def test_write_detections_geojson_has_lon_lat_and_all_layers(tmp_path):
    table = find_detections(make_class_map().chunk(4), threshold=1)
    write_detections(table, tmp_path / "found.geojson")
    first, second = json.loads((tmp_path / "found.geojson").read_text())["features"]
    position = {"rank": 1, "row": 8, "column": 4, "x": 500120, "y": -240}
    assert first["properties"] == position | {"score": 3, "class": "=1+1", "novelty": 0.5}
    assert second["geometry"]["coordinates"] == pytest.approx([15, 0])  # the origin of UTM zone 33
    assert second["properties"]["class"] is second["properties"]["novelty"] is None
    with pytest.raises(StoreError, match="already exists"):
        write_detections(table, tmp_path / "found.geojson")


def test_write_detections_escapes_formulas_in_csv(tmp_path):
    write_detections(find_detections(make_class_map(), limit=1), tmp_path / "found.csv")
    (row,) = csv.DictReader((tmp_path / "found.csv").read_text("utf-8-sig").splitlines())
    assert row["class"] == "'=1+1" and float(row["y"]) == -240


def test_write_detections_writes_empty_feature_collection(tmp_path):
    write_detections(find_detections(make_class_map() * np.nan), tmp_path / "found.geojson")
    assert json.loads((tmp_path / "found.geojson").read_text())["features"] == []


@pytest.mark.parametrize(("name", "message"), [("found.geojson", "no CRS"), ("found.shp", r"\.csv")])
def test_write_detections_rejects_unsupported_output(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        write_detections(find_detections(make_noise()), tmp_path / name)


@pytest.mark.parametrize(
    "options", [{"separation": 0}, {"separation": 1.5}, {"limit": 0}, {"threshold": np.nan}]
)
def test_find_detections_rejects_invalid_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        find_detections(make_noise(), **options)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_find_detections_pads_each_axis_by_at_most_its_length(is_lazy):
    scores = np.zeros((2, 300_000), np.float32)  # a square halo would take terabytes
    scores[1, 5] = 1
    image = da.from_array(scores) if is_lazy else scores
    assert get_positions(find_detections(image, threshold=0.5, separation=10**6)) == [[1, 5]]
