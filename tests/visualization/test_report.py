"""The text and images of the HTML report."""

import base64
import io
import re
from html.parser import HTMLParser

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from material_maps import make_material_map

import milmd_dask as md
from milmd_dask.io.geo.grid import Grid

pyproj = pytest.importorskip("pyproj")
Image = pytest.importorskip("PIL.Image")

MARKUP = "<script>alert($x^$)</script>"
NORTH_UP = (2.0, 0.0, 400_000.0, 0.0, -2.0, 5_800_000.0)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source = path.read_text("utf-8")
        self.elements = []
        self.texts = []
        self.feed(re.sub(r"(?s)<style>.*</style>", "", self.source))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self.texts.append(data)

    def find_elements(self, **attributes):
        return [element for element in self.elements if attributes.items() <= element.items()]

    def decode_image(self, alt):
        content = base64.b64decode(self.find_elements(alt=alt)[0]["src"].partition(",")[2])
        return np.asarray(Image.open(io.BytesIO(content)).convert("RGBA"))

    def parse_ticks(self, axis):
        """Return (fraction along the axis, value) for each tick of the first map."""
        figure = self.source.partition('class="map"')[2].partition("</figure>")[0]
        matches = re.findall(rf'class="{axis}" style="\w+: ([\d.]+)%">([\d,.]+)', figure)
        return np.array(
            [(float(position) / 100, float(value.replace(",", ""))) for position, value in matches]
        )

    def interpolate_coordinates(self, x_fraction, y_fraction):
        """Return the coordinates of a position in the first map, interpolated from its ticks."""
        lines = (np.polyfit(*self.parse_ticks(axis).T, 1) for axis in "xy")
        return tuple(map(np.polyval, lines, (x_fraction, y_fraction), strict=True))


@pytest.fixture
def render_report(tmp_path):
    def write(*maps, **options):
        md.write_report(*maps, tmp_path / "report.html", overwrite=True, **options)
        return ParsedPage(tmp_path / "report.html")

    return write


def georeference(values, epsg=32633, transform=NORTH_UP):
    grid = Grid(values.shape[:2], pyproj.CRS.from_epsg(epsg).to_wkt(), transform)
    return xr.DataArray(values, grid.to_coords(), ("y", "x", "band")[: values.ndim])


def make_map(scores, threshold=0.5, **georeferencing):
    return xr.Dataset({"score": georeference(scores, **georeferencing)}, attrs={"threshold": threshold})


@pytest.fixture
def scores():
    """Return scores with objects of 12 and 2 pixels, and one peak that does not exceed the threshold."""
    values = np.zeros((60, 90))
    values[10:13, 20:24] = 0.9
    values[40, 70:72] = 0.7
    values[30, 30] = 0.5
    return values


def test_report_lists_and_totals_only_objects_above_threshold(render_report, scores):
    scores[50:] = np.nan
    page = render_report(make_map(scores))
    assert [card["id"] for card in page.find_elements(tag="article")] == ["object-1", "object-2"]
    assert "2 objects 56 m² their total area 1.8 ha surveyed" in page.text
    assert "EPSG:32633" in page.text and "400044.0, 5799977.0" in page.text
    assert page.text.rindex("Settings") > page.text.rindex("Accuracy")
    empty_page = render_report(make_map(scores, threshold=0.9))
    assert not empty_page.find_elements(tag="article") and "No object was found" in empty_page.text


@pytest.mark.parametrize(
    "georeferencing",
    [
        {},
        {"transform": (1.6, 1.2, 400_000.0, 1.2, -1.6, 5_800_000.0)},
        {"transform": (2.0, 0.0, 400_000.0, 0.0, 2.0, 5_800_000.0)},
        {"epsg": 4326, "transform": (1e-4, 0.0, 13.0, 0.0, -1e-4, 60.0)},
    ],
    ids=["north up", "rotated", "south up", "degrees"],
)
def test_report_ticks_outline_and_scale_bar_match_georeferencing(render_report, scores, georeferencing):
    scores[40] = 0
    layers = make_map(scores, **georeferencing)
    page = render_report(layers)
    objects = md.find_objects(layers)
    centre = objects[["x", "y"]].to_numpy()[0]
    pixel = np.hypot(*georeferencing.get("transform", NORTH_UP)[:2])
    is_flagged = page.decode_image("Flagged pixels")[..., 3] > 0
    y_fraction, x_fraction = (np.argwhere(is_flagged).mean(axis=0) + 0.5) / is_flagged.shape
    np.testing.assert_allclose(page.interpolate_coordinates(x_fraction, y_fraction), centre, 0, pixel / 4)
    corners = np.array(
        re.findall(r"([\d.]+) ([\d.]+)", page.find_elements(**{"class": "outline"})[0]["d"]), float
    )
    middle = (corners.min(axis=0) + corners.max(axis=0)) / 2 / is_flagged.shape[::-1]
    np.testing.assert_allclose(page.interpolate_coordinates(*middle), centre, 0, pixel / 4)
    assert page.interpolate_coordinates(0, 0)[1] > page.interpolate_coordinates(0, 1)[1]  # north is up

    bar_percent, metres = map(float, re.search(r'width: ([\d.]+)%"></i><span>(\d+) m', page.source).groups())
    to_degrees = pyproj.Transformer.from_crs(
        georeferencing.get("epsg", 32633), 4326, always_xy=True
    ).transform
    ends = [to_degrees(*page.interpolate_coordinates(position, 0.5)) for position in (0, bar_percent / 100)]
    assert pyproj.Geod(ellps="WGS84").inv(*ends[0], *ends[1])[2] == pytest.approx(metres, 0.01)


def test_report_is_self_contained_and_escapes_markup(render_report):
    values = np.random.default_rng(0).normal(5, 1, (30, 40, 8))
    values[..., 2] = np.nan
    cube = xr.DataArray(values, {"wavelength": ("band", np.arange(400, 800, 50))}, ("y", "x", "band"))
    library = cube[7, 9].expand_dims(spectrum=[MARKUP]).fillna(0)
    layers = md.ACE(library).fit(cube).map(cube)
    objects = md.find_objects({MARKUP: layers}, cubes=[cube], library=library)
    result = md.evaluate(layers, np.eye(30, 40, dtype=int))
    page = render_report(
        layers, cube=cube, objects=objects, evaluation=result, settings={MARKUP: MARKUP}, title=MARKUP
    )
    assert not page.find_elements(tag="script")
    assert page.text.count(MARKUP) == 6 + len(objects)  # title, setting and signature twice, and each match
    assert all(element["src"].startswith("data:image/") for element in page.elements if "src" in element)
    assert {element["href"][1:] for element in page.find_elements(tag="a")} <= {
        element.get("id") for element in page.elements
    }


def test_report_shows_object_chip_and_spectrum(render_report, scores):
    cube = np.random.default_rng(0).uniform(0.1, 0.2, (*scores.shape, 3))
    cube[scores > 0.8] = 0.1, 0.1, 0.9  # red
    cube = georeference(cube).assign_coords(wavelength=("band", [470, 550, 640])).chunk(y=11)
    layers = make_map(scores).chunk(y=25)
    page = render_report(layers, cube=cube)
    chip = page.decode_image("Object 1 and its surroundings").astype(int)
    is_red = (chip[..., 0] > 200) & (chip[..., 1] < 60)
    assert is_red[110:130, 95:145].all() and is_red.mean() < 0.1
    with_spectra = render_report(layers, cube=cube, objects=md.find_objects(layers, cubes=cube))
    assert len(page.find_elements(**{"class": "line"})) == 4
    assert page.find_elements(**{"class": "line"}) == with_spectra.find_elements(**{"class": "line"})


def test_report_size_is_bounded_for_large_lazy_map(render_report):
    noise = da.random.default_rng(0).random((1500, 2100, 3), np.float32, chunks=(400, 900, 3))
    scores = noise[..., 0].map_blocks(lambda block: np.where(block > 0.9995, block, block / 2))
    scores[700:1100, 300:800] = noise[700:1100, 300:800, 1] * 5  # one object, with thousands of holes
    page = render_report(make_map(scores, 0.6), cube=georeference(noise))
    assert len(page.source) < 2e6
    assert (len(page.find_elements(tag="article")), len(page.find_elements(tag="a"))) == (10, 20)


def test_report_mosaics_adjacent_scenes_and_separates_distant_ones(render_report, scores):
    mosaic = make_map(scores)
    tiles = {"west": mosaic.isel(x=slice(0, 22)), "east": mosaic.isel(x=slice(21, None))}
    page = render_report(tiles)
    assert "2 objects 56 m² their total area 2.16 ha surveyed" in page.text
    np.testing.assert_array_equal(
        page.decode_image("Score map"), render_report(mosaic).decode_image("Score map")
    )
    page = render_report(tiles | {"far": make_map(scores, epsg=32617)})
    assert (
        len(page.find_elements(**{"class": "map"})) == 2
        and "EPSG:32617" in page.text
        and "3 scenes" in page.text
    )
    with pytest.raises(md.InputError, match="'west'"):
        render_report([mosaic, mosaic], objects=md.find_objects(tiles))


def test_report_omits_model_rates_for_other_threshold(render_report, scores):
    layers = make_map(scores)
    layers.attrs["settings"] = {"false_alarm_rate": 0.01}
    layers.attrs["held_out"] = {"auc": 0.93, "detection_rate": 0.85, "false_alarm_rate": 0.012}
    result = md.evaluate(layers, scores >= 0.5)
    default_text = render_report(layers, evaluation=result).text
    overridden_text = render_report(layers, evaluation=result, objects=md.find_objects(layers, 0.8)).text
    for fragment in ("1 in 100 ", "85%", "1.2%", "finds 93.3% of the targets"):
        assert fragment in default_text and fragment not in overridden_text
    assert "AUC 0.930" in default_text and "AUC 0.930" in overridden_text and "above 0.8" in overridden_text
    assert "No accuracy was measured" in render_report(make_map(scores)).text


def test_novelty_report_has_classes_kinds_and_confusion_matrix(render_report, scores):
    legend = {"names": ["oak", MARKUP, "unknown"], "codes": [1, 2, 255], "unknown": 255}
    codes = np.where(scores > 0.5, 255, 1 + (np.arange(90) >= 45))
    layers = make_map(scores).assign({"class": georeference(codes).assign_attrs(legend)})
    cube = georeference(1 + np.dstack([scores == 0.9, scores == 0.7, scores == 0]) * 5.0)
    labels = georeference(np.minimum(codes, 3)).assign_attrs(class_names={1: "oak", 2: MARKUP, 3: "tarp"})
    page = render_report(
        layers,
        cube=cube,
        kinds=md.group_unknowns(layers, cube),
        evaluation=md.evaluate_classes(layers, labels),
    )
    for fragment in (
        "2 unknown objects",
        "oak 1.08 ha 49.8%",
        "kind 1 1 48 m² kind 2 1 8 m²",
        "unknown 0 0 14",
        "tarp",
    ):
        assert fragment in page.text
    assert (
        len(np.unique(page.decode_image("Classes map").reshape(-1, 4), axis=0)) == 4
    )  # three classes and the transparent margin


def test_report_leads_with_weakness_and_headlines_no_area(render_report, scores):
    layers = make_map(scores).assign_attrs(held_out={"auc": 0.53})
    opening = render_report(layers).text.partition(" Map ")[0]
    assert "Do not rely" in opening and "AUC is 0.53" in opening and "56 m²" not in opening
    assert "Do not rely" not in render_report(layers, evaluation=md.evaluate(layers, scores > 0.6)).text
    confused = make_map(scores).assign_attrs(held_out_materials={"roof": 0.4, "water": 1})
    assert "often takes roof for another" in render_report(confused).text.partition(" Map ")[0]
    misaligned = make_map(scores).assign_attrs(alignment={"status": "too little in common"})
    assert "too unlike the training imagery" in render_report(misaligned).text.partition(" Map ")[0]


def test_material_report_has_names_colours_and_estimated_areas(render_report):
    indices = np.repeat([0, 1, 2], [10, 20, 30])[:, None].repeat(90, axis=1)
    layers = make_material_map(np.eye(3)[indices, :2], ["roof", MARKUP], {"roof": "#102030"})
    page = render_report(layers)
    assert f"Searched for roof and {MARKUP}" in page.text and not page.find_elements(tag="script")
    assert "roof 3,600 m² 16.7%" in page.text and "other 1.08 ha 50%" in page.text
    assert (page.decode_image("Materials map") == (16, 32, 48, 255)).all(axis=2).any()

    classes = np.array(["roof", MARKUP, "soil"])[indices[:, 0]]
    classes[-3:] = "roof"  # a tenth of the pixels of no material
    points = pd.DataFrame({"row": range(60), "column": 0, "class": classes})
    page = render_report(layers, evaluation=md.evaluate_classes(layers, points, random_sample=True))
    margin = 1.96 * 10_800 * np.sqrt(0.1 * 0.9 / 29)
    assert f"4,680 m² roof 95%: {4680 - margin:,.0f} to {4680 + margin:,.0f} m²" in page.text


def make_swath(scores):
    rows, columns = np.indices(scores.shape)
    lon = 13 + 1e-3 * columns + 2e-4 * rows
    lat = 52 - 1e-3 * rows
    return xr.DataArray(scores, {"lon": (("y", "x"), lon), "lat": (("y", "x"), lat)}, ("y", "x"))


@pytest.mark.parametrize(
    ("make_input", "n_objects"),
    [
        (np.asarray, 3),
        (make_swath, 3),
        (lambda scores: np.dstack([scores, scores / 2]), 3),
        (lambda scores: make_map(scores).transpose("x", "y"), 2),
        (lambda scores: make_map(scores[10:11]), 1),
        (lambda scores: make_map(scores[10:11, 20:21]), 1),
        (lambda scores: make_map(np.where(scores > 0.8, np.inf, scores)), 2),
        (lambda scores: make_map(scores * np.nan), 0),
        (lambda scores: np.zeros_like(scores), 0),
        (
            lambda scores: [
                make_map(scores),
                xr.Dataset({"score": (("y", "x"), scores)}, attrs={"threshold": 1}),
            ],
            2,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The objects of")
def test_report_accepts_any_map_layout(render_report, scores, make_input, n_objects):
    page = render_report(make_input(scores))
    assert len(page.find_elements(tag="article")) == n_objects
    assert not re.search(r"\bnan\b", re.sub(r"base64,[^\"]*", "", page.source))


def test_report_rejects_inconsistent_inputs(render_report, scores):
    layers = make_map(scores)
    objects = md.find_objects(layers)
    for options, message in [
        ({"objects": objects.assign(id=1)}, "duplicate ids"),
        ({"objects": md.find_detections(layers)}, "from find_objects"),
        ({"evaluation": {"auc": 1}}, "from evaluate"),
        ({"cube": [np.ones((60, 90, 3))] * 2}, "2 cubes"),
    ]:
        with pytest.raises(md.InputError, match=message):
            render_report(layers, **options)
    with pytest.warns(md.DataWarning, match="no image"):
        assert render_report(layers, cube=np.random.default_rng(0).random((9, 9, 3))).find_elements(
            alt="Score map"
        )
