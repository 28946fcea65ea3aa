import json
import sys
import zipfile

import dask.array as da
import numpy as np
import pytest
import xarray as xr

from milmd_dask.errors import DataWarning, InputError, MissingExtraError, StoreError
from milmd_dask.io.geo.grid import Grid
from milmd_dask.labels.from_scenes import class_samples, make_bags

pyogrio, rasterio, shapely = map(pytest.importorskip, ("pyogrio", "rasterio", "shapely"))
features, warp = map(pytest.importorskip, ("rasterio.features", "rasterio.warp"))

SHAPE = (30, 24)
INDEX = np.arange(30 * 24).reshape(SHAPE)
UTM, LON_LAT = "EPSG:32633", "EPSG:4326"
NORTH_UP = rasterio.Affine(10, 0, 400_000, 0, -10, 5_800_000)
ROTATED = rasterio.Affine(8, 3, 400_000, 6, -4, 5_800_000)


def make_scene(transform=NORTH_UP, crs=UTM, positions=None):
    """Return a lazy cube whose first band is the flat index of each pixel."""
    grid = Grid(
        SHAPE, crs and rasterio.CRS.from_user_input(crs).to_wkt(), transform and transform[:6], positions
    )
    return xr.DataArray(
        da.from_array(INDEX[..., None] + [0, 0.5], (11, 15, 2)), grid.to_coords(), ("y", "x", "band")
    )


def apply_transform(transform, columns, rows):
    a, b, c, d, e, f = transform[:6]
    return a * columns + b * rows + c, d * columns + e * rows + f


def get_centres(transform):
    return apply_transform(transform, INDEX % 24 + 0.5, INDEX // 24 + 0.5)


def transform_shape(transform, shape):
    return shapely.transform(shape, lambda points: np.column_stack(apply_transform(transform, *points.T)))


def write_shapes(path, shapes, crs=UTM, layer=None, **fields):
    reprojected = [shapely.geometry.shape(warp.transform_geom(UTM, crs, shape)) for shape in shapes]
    columns = [np.array(values, object) for values in fields.values()]
    geometry_type = reprojected[0].geom_type
    pyogrio.raw.write(
        path,
        shapely.to_wkb(reprojected),
        columns,
        list(fields),
        crs=crs,
        geometry_type=geometry_type,
        layer=layer,
    )
    return path


def write_table(directory, text):
    (directory / "points.csv").write_text(text)
    return directory / "points.csv"


def get_bag_contents(bags):
    pixels, codes = np.asarray(bags.X)[:, 0].astype(int), np.asarray(bags.codes)
    return {str(name): pixels[codes == i].tolist() for i, name in enumerate(bags.names)}


POLYGONS = [
    shapely.Polygon([(2.2, 3.1), (15.3, 5.2), (9.1, 20.3)], [[(7.1, 7.2), (11.2, 7.3), (9.3, 12.1)]]),
    shapely.box(10.2, 8.1, 27.3, 11.8),  # overlaps the first, and extends outside the scene
]


def rasterize_with_gdal(shape, transform):
    return INDEX[features.rasterize([shape], SHAPE, transform=transform) == 1].tolist()


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED])
@pytest.mark.parametrize(("suffix", "crs"), [("geojson", LON_LAT), ("gpkg", "EPSG:3035"), ("shp", UTM)])
def test_polygon_pixels_match_gdal_rasterization(tmp_path, transform, suffix, crs):
    shapes = [transform_shape(transform, shape) for shape in POLYGONS]
    path = write_shapes(tmp_path / f"labels.{suffix}", shapes, crs, name=["=1+1", "<b>"])
    actual = get_bag_contents(make_bags(make_scene(transform), path, guard=0))
    assert [actual["=1+1"], actual["<b>"]] == [rasterize_with_gdal(shape, transform) for shape in shapes]
    assert actual["background"] == np.setdiff1d(INDEX, actual["=1+1"] + actual["<b>"]).tolist()


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED])
@pytest.mark.parametrize("radius", [None, 1, 33])
def test_point_covers_radius_and_containing_pixel(tmp_path, transform, radius):
    x, y = apply_transform(transform, 7.9, 11.2)
    actual = get_bag_contents(
        make_bags(make_scene(transform), write_table(tmp_path, f"id,x,y\np,{x},{y}"), radius=radius)
    )
    east, north = get_centres(transform)
    assert actual["p"] == INDEX[(np.hypot(east - x, north - y) <= (radius or 0)) | (INDEX == 271)].tolist()


@pytest.mark.parametrize("west", [13.0, 179.999, 250.0])
def test_radius_is_in_metres_on_geographic_grid(tmp_path, west):
    transform = rasterio.Affine(1e-4, 0, west, 0, -1e-4, 60)
    lon, lat = apply_transform(transform, 12.3, 14.6)
    path = write_table(tmp_path, f"Longitude,Latitude\n{(lon + 180) % 360 - 180},{lat}")
    local = f"+proj=aeqd +lon_0={lon} +lat_0={lat} +datum=WGS84"
    metres = np.hypot(*warp.transform(LON_LAT, local, *(axis.ravel() for axis in get_centres(transform))))
    assert (
        get_bag_contents(make_bags(make_scene(transform, LON_LAT), path, radius=40))["line 2"]
        == np.flatnonzero(metres <= 40).tolist()
    )


def test_radius_is_in_metres_on_grid_in_feet(tmp_path):
    bags = make_bags(make_scene(crs="EPSG:2263"), write_table(tmp_path, "row,col\n5,5"), radius=3.1)
    assert bags.sizes[0] == 5


def test_vector_labels_are_aligned_to_swath(tmp_path):
    lon_lat = warp.transform(UTM, LON_LAT, *(axis.ravel() for axis in get_centres(ROTATED)))
    swath = make_scene(None, LON_LAT, tuple(da.from_array(np.reshape(axis, SHAPE), 10) for axis in lon_lat))
    shapes = [
        transform_shape(ROTATED, shape)
        for shape in [*POLYGONS, shapely.Point(3.9, 25.1), shapely.Point(-2, 5)]
    ]
    with pytest.warns(DataWarning, match="off the scene.*'d'"):
        actual = get_bag_contents(
            make_bags(swath, write_shapes(tmp_path / "labels.geojson", shapes, name=list("abcd")))
        )
    assert [actual[name] for name in "abc"] == [
        *(rasterize_with_gdal(shape, ROTATED) for shape in shapes[:2]),
        [INDEX[25, 3]],
    ]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("X;Y\n400035,5;5799945,5", {}),
        ("Easting (m),Northing (m)\n400035,5799945", {"crs": "32633"}),
        ("plot_lat,plot_lon,UTM_X,UTM_Y\n0,0,400035,5799945", {}),
        ("lat,lon\n{lat},{lon}", {}),
        ("x,y\n{lon},{lat}", {"crs": LON_LAT}),
        ("Column,Row\n3,5", {}),
        ("x,y,label\n400035,5799945,1\n400135,5799845,0", {}),
    ],
)
def test_coordinate_columns_are_detected(tmp_path, text, options):
    (lon,), (lat,) = warp.transform(UTM, LON_LAT, [400_035], [5_799_945])
    bags = make_bags(make_scene(), write_table(tmp_path, text.format(lon=lon, lat=lat)), **options)
    assert (get_bag_contents(bags)["line 2"], bags.labels.sum()) == ([INDEX[5, 3]], 1)


def test_radius_is_in_pixels_without_georeferencing(tmp_path):
    bags = make_bags(make_scene().to_numpy(), write_table(tmp_path, "row,column\n5,3"), radius=1)
    assert bags[0][:, 0].tolist() == [99, 122, 123, 124, 147]


def test_positive_class_takes_precedence_in_overlap(tmp_path):
    shapes = [transform_shape(NORTH_UP, shape) for shape in POLYGONS]
    path = write_shapes(tmp_path / "labels.gpkg", shapes, name=["a", "a"], kind=["Roof", "tree"])
    roof, tree = (rasterize_with_gdal(shape, NORTH_UP) for shape in shapes)
    bags = make_bags(make_scene(), path, field="KIND", positive="roof", negative="tree", guard=0)
    assert get_bag_contents(bags) == {"a (feature 1)": roof, "a (feature 2)": sorted({*tree} - {*roof})}
    X, y = class_samples(make_scene(), path, field="kind")
    assert [X.values[y == name, 0].tolist() for name in ("Roof", "tree")] == [roof, tree]
    assert make_bags(make_scene(), path, by="tile", tile=10).labels.tolist() == [1, 1, 1, 1, 1, 1, 0, 0, 0]
    with pytest.raises(InputError, match=r"field.*'name', 'kind'"):
        make_bags(make_scene(), path, positive="roof")


def test_class_zero_is_valid_for_points(tmp_path):
    assert class_samples(make_scene(), write_table(tmp_path, "row,col,crop\n1,1,0\n2,2,1"))[1].tolist() == [
        0,
        1,
    ]


def test_class_name_variants_are_merged_or_reported(tmp_path):
    path = write_table(tmp_path, "row,col,class\n1,1,Tarp\n9,9,TARP \n20,20,tarp.")
    assert class_samples(make_scene(), path)[1].tolist() == ["Tarp", "Tarp", "tarp."]
    with pytest.warns(DataWarning, match=r"punctuation.*'tarp\.'"):
        assert make_bags(make_scene(), path, positive="tarp").labels.tolist() == [1, 1, 0, 0]


def test_unreadable_geojson_features_are_reported(tmp_path):
    def write_collection(*others):
        point = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [400_035, 5_799_945]}}
        text = json.dumps(
            {"type": "FeatureCollection", "features": [point, *(point | item for item in others)]}
        )
        (tmp_path / "labels.geojson").write_text(text)
        return tmp_path / "labels.geojson"

    with pytest.raises(InputError, match="lists 2 features, but only 1"):
        make_bags(make_scene(), write_collection({"type": "FEATURE"}), crs=UTM)
    with pytest.warns(DataWarning, match="no valid coordinates.*'feature 1'"):
        make_bags(make_scene(), write_collection({"geometry": None}), crs=UTM)


def test_excluded_labels_are_listed_in_warnings(tmp_path):
    path = write_table(
        tmp_path, "name,x,y,class\na,400035,5799945,t\nfar,0,0,t\nblank,,,t\nbare,400135,5799845,"
    )
    with pytest.warns(DataWarning) as caught:
        assert make_bags(make_scene(), path).names.tolist() == ["a", "background"]
    assert [str(item.message).split()[-1] for item in caught] == ["'blank'.", "'bare'.", "'far'."]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n13.5,52.3", {}, "None of the 1 labels.*crs"),
        ("lon,lat\n400035,5799945", {}, "not at a longitude and latitude"),
        ("a,b\n1,2", {}, "needs columns named.*'a', 'b'"),
        ("min_x,max_x,y\n1,2,3", {}, "could each be"),
        ("x,y\n400035,5799945\n400035,north", {}, "Line 3.*'north'"),
        ("x,y\n1,2", {"crs": "nowhere"}, "not a known CRS"),
        ("x,y\n1,2", {"field": "kind"}, "no column 'kind'"),
    ],
)
def test_make_bags_rejects_invalid_point_tables(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        make_bags(make_scene(), write_table(tmp_path, text), **options)


def test_projected_geojson_requires_crs(tmp_path):
    path = tmp_path / "labels.json"
    path.write_text(json.dumps({"type": "Point", "coordinates": [400_035, 5_799_945]}))
    with pytest.raises(InputError, match="set crs"):
        make_bags(make_scene(), path)
    with pytest.raises(InputError, match="the scene has none"):
        make_bags(make_scene(crs=None), path, crs=UTM)
    for cube, crs in [(make_scene(), UTM), (make_scene(crs=None), "scene")]:
        assert get_bag_contents(make_bags(cube, path, crs=crs))["feature 0"] == [INDEX[5, 3]]


def test_make_bags_reports_corrupt_file_ambiguous_layer_and_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "cut.geojson").write_text('{"type": "FeatureCollection", "features": [')
    with pytest.raises(StoreError, match="cannot be read as points or polygons"):
        make_bags(make_scene(), tmp_path / "cut.geojson")
    for layer in ("plots", "roads"):
        path = write_shapes(tmp_path / "two.gpkg", POLYGONS, layer=layer)
    with pytest.raises(InputError, match=r"'plots', 'roads'.*layer"):
        make_bags(make_scene(), path)
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    with pytest.raises(MissingExtraError, match="geo"):
        make_bags(make_scene(), path)


def test_raster_with_same_transform_in_other_crs_does_not_overlap():
    with pytest.raises(InputError, match="does not overlap"):
        make_bags(make_scene(), make_scene(crs="EPSG:32632")[..., 0] == 5)


def test_vector_bags_on_cluster_match_in_memory(tmp_path, client):
    path = write_shapes(
        tmp_path / "labels.geojson", [transform_shape(ROTATED, shape) for shape in POLYGONS], LON_LAT
    )
    assert get_bag_contents(make_bags(make_scene(ROTATED), path, radius=7)) == get_bag_contents(
        make_bags(make_scene(ROTATED).load(), path, radius=7)
    )


@pytest.mark.filterwarnings("ignore::milmd_dask.errors.DataWarning")
def test_vector_labels_on_real_files(shared_data):
    formats = shared_data / "formats"
    berlin, polygons = formats / "geotiff/enmap.tif", formats / "vector/testvectordata.4326.geojson"
    assert make_bags(berlin, polygons, guard=0).summary()["negative_pixels"] == 70 - 45
    assert len(class_samples(berlin, polygons, field="level_1")[1]) == 45
    assert (
        len(class_samples(berlin, formats / "vector/testvectordata_multipoint.geojson", field="name")[1])
        == 27
    )
    with pytest.raises(InputError, match="None of the 1 labels"):
        make_bags(berlin, formats / "vector/box.shp")
    points = formats / "enmap/landcover_potsdam_point.gpkg"
    assert len(class_samples(formats / "enmap/tile_96_0.tif", points, field="level_1")[1])
    campus = make_scene(rasterio.Affine(15, 0, 294_550, 0, -12, 3_359_900), "EPSG:32616")
    bags = make_bags(campus, shared_data / "scenes/MUUFL_Gulfport_GroundTruth.csv", guard=0)
    assert bags.names[bags.labels == 1].tolist() == [f"Target_{i}" for i in range(1, 65)]


def test_make_bags_reads_kmz(tmp_path):
    (lon,), (lat,) = warp.transform(UTM, LON_LAT, [400_035], [5_799_975])
    placemark = (
        f"<Placemark><name>tarp</name><Point><coordinates>{lon},{lat}</coordinates></Point></Placemark>"
    )
    with zipfile.ZipFile(tmp_path / "labels.kmz", "w") as archive:
        archive.writestr("doc.kml", f'<kml xmlns="http://www.opengis.net/kml/2.2">{placemark}</kml>')
    bags = make_bags(make_scene(), tmp_path / "labels.kmz")
    assert bags.names[bags.labels == 1].tolist() == ["tarp"]
    assert np.asarray(bags[bags.labels == 1].X)[:, 0].tolist() == [INDEX[2, 3]]


@pytest.mark.parametrize(
    "attribute",
    [{"tag_id": [1, 2]}, {"checks": [True, False]}, {"day": "2024-02-30"}, {"time": "2024-02-30T10:00:00Z"}],
)
def test_make_bags_ignores_unusual_attribute(tmp_path, attribute):
    point = {"type": "Point", "coordinates": [400_035, 5_799_975]}
    feature = {"type": "Feature", "properties": {"class": "tarp", **attribute}, "geometry": point}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    bags = make_bags(make_scene(), tmp_path / "a.geojson", positive="tarp", crs="scene")
    assert np.asarray(bags[bags.labels == 1].X)[:, 0].tolist() == [INDEX[2, 3]]


def test_make_bags_names_bags_by_first_of_duplicate_columns(tmp_path):
    (tmp_path / "a.csv").write_text("row,column,name,name\n2,3,tarp,other\n")
    bags = make_bags(make_scene(), tmp_path / "a.csv")
    assert bags.names[bags.labels == 1].tolist() == ["tarp"]


def test_make_bags_recommends_csv_for_workbook(tmp_path):
    with zipfile.ZipFile(tmp_path / "points.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(InputError, match=r"is an Excel workbook.*CSV"):
        make_bags(make_scene(), tmp_path / "points.xlsx")


def test_isolated_polygon_between_pixel_centres_covers_the_pixel_that_it_lies_in():
    subpixel = transform_shape(NORTH_UP, shapely.box(3.6, 2.6, 4.1, 2.9))
    edge_of_neighbour = transform_shape(NORTH_UP, shapely.box(-5, 10, 0.2, 15))
    with pytest.warns(DataWarning, match="off the scene.*'feature 1'"):
        bags = make_bags(make_scene(), [subpixel, edge_of_neighbour])
    assert np.asarray(bags[bags.labels == 1].X)[:, 0].tolist() == [INDEX[2, 3]]
