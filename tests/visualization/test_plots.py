"""The content of the Matplotlib plots."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from matplotlib.backends.backend_agg import FigureCanvasAgg

import milmd_dask as md
from milmd_dask.io.geo.grid import Grid
from milmd_dask.io.maps.colours import UNKNOWN_COLOUR
from milmd_dask.io.maps.legend import Legend
from milmd_dask.io.maps.materials import label_materials
from milmd_dask.visualization.images import pool_image
from milmd_dask.visualization.plots import create_figure

WAVELENGTHS = [400, 410, 420, 430, 440, 900, 910, 920]
MARKUP = "<script>alert($x^$)</script>"


@pytest.fixture
def ax():
    return create_figure(4, 3).subplots()


@pytest.fixture
def cube():
    values = np.random.default_rng(0).normal(5, 1, (30, 40, 8))
    values[..., 2] = np.nan
    return xr.DataArray(values, {"wavelength": ("band", WAVELENGTHS)}, ("y", "x", "band"))


@pytest.fixture
def model(cube):
    return md.ACE(cube[7, 9].expand_dims(spectrum=[MARKUP]).fillna(0)).fit(cube)


def test_plot_signatures_breaks_lines_at_bad_and_missing_bands(cube, model, ax):
    x, y = md.plot_signatures(model, ax).lines[0].get_data()
    np.testing.assert_array_equal(x, [400, 410, 420, 430, 440, np.nan, 900, 910, 920])
    np.testing.assert_allclose(y, np.insert(cube[7, 9].to_numpy(), 5, np.nan))


def test_plot_map_overlays_only_detections_on_false_colour(cube, model, ax):
    background, overlay = md.plot_map(model.map(cube), cube, ax).images
    assert background.get_array().std(axis=(0, 1)).all()  # no colour comes from the blank band
    np.testing.assert_array_equal(~overlay.get_array().mask, model.predict(cube))


@pytest.mark.parametrize("as_array", [np.asarray, lambda array: da.from_array(array, (700, 11))])
def test_plot_map_downsampling_keeps_single_pixel_target(as_array, ax):
    scores = np.zeros((2500, 30))
    scores[1234, 17] = 1
    image = md.plot_map(as_array(scores), None, ax).images[0].get_array()
    assert len(image) <= 1000
    assert np.argwhere(image == 1).tolist() == [[1234 // 3, 17 // 3]]


@pytest.mark.parametrize("chunks", [-1, (2, 3), (7, 10), ((4, 0, 19), (31,))])
@pytest.mark.parametrize("stride", [1, 2, 5, 40])
def test_pool_image_is_independent_of_chunks(chunks, stride):
    image = np.random.default_rng(0).integers(9, size=(23, 31)).astype(float)
    sums = [
        [image[row : row + stride, column : column + stride].sum() for column in range(0, 31, stride)]
        for row in range(0, 23, stride)
    ]
    np.testing.assert_array_equal(pool_image(da.from_array(image, chunks), stride, np.add), sums)
    np.testing.assert_array_equal(pool_image(image, stride, np.add), sums)


@pytest.mark.parametrize(
    ("codes", "attrs"),
    [([7, 3, 255], {"codes": [7, 3, 255], "unknown": 255}), ([0, 1, 2], {})],
    ids=["with codes", "format 0.1"],
)
def test_plot_map_draws_class_legend_in_map_colours(codes, attrs, ax):
    names = ["water", MARKUP, "unknown"]
    classes = xr.DataArray([[*codes, -1]], dims=("y", "x"), attrs={"names": names, **attrs})
    md.plot_map(xr.Dataset({"score": classes * 1.0, "class": classes}), ax=ax).figure.draw_without_rendering()
    drawn_colours = ax.images[0].get_array()[0]
    legend = ax.get_legend()
    assert [text.get_text() for text in legend.get_texts()] == names
    np.testing.assert_allclose([patch.get_facecolor() for patch in legend.legend_handles], drawn_colours[:3])
    np.testing.assert_allclose(drawn_colours[2, :3] * 255, UNKNOWN_COLOUR)
    assert drawn_colours[3, 3] == 0


@pytest.mark.parametrize(
    "transform",
    [(10, 0, 5e5, 0, -10, 4e6), (10, 0, 5e5, 0, 10, 4e6), (8, 6, 5e5, 6, -8, 4e6)],
    ids=["north up", "south up", "rotated"],
)
def test_plot_map_renders_a_material_under_its_outline(transform, ax):
    indices = np.full((12, 20), -1)
    indices[1:4, 2:6] = 0
    indices[7:11, 12:19] = 1
    layers = xr.Dataset(
        {"score": (("y", "x"), indices + 1.0), "material": (("y", "x"), indices)},
        Grid(indices.shape, transform=transform).to_coords(),
    )
    layers = label_materials(layers, np.array(["roof", "water"]), {"roof": "#ff0000", "water": "#0000ff"})
    objects = md.to_geodataframe(md.find_objects(layers))
    for tile in (np.s_[:10], np.s_[10:]):
        md.plot_map(layers.isel(x=tile), ax=ax)
    objects.boundary.plot(ax=ax)
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    columns, rows = ax.transData.transform(objects.centroid.get_coordinates()).astype(int).T
    colours = np.asarray(canvas.buffer_rgba())[::-1][rows, columns, :3].tolist()
    assert dict(zip(objects["material"], colours, strict=True)) == {"roof": [255, 0, 0], "water": [0, 0, 255]}
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["roof", "water"]


def test_legend_colours_are_unique_for_250_classes():
    assert len(set(Legend.from_attrs("class", {"names": range(250)}).colours)) == 250


def test_plot_map_rejects_cube_of_different_shape(cube, model, ax):
    with pytest.raises(md.InputError, match="shape"):
        md.plot_map(model.map(cube), cube[:9], ax)


def test_plot_history_rejects_model_without_history(model):
    for estimator in (model, md.MILMD(), md.KNFST()):
        with pytest.raises(md.InputError, match="no history"):
            md.plot_history(estimator)


def test_plot_roc_draws_evaluation_curve(ax):
    result = md.evaluate(np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1]))
    (line,) = md.plot_roc(result, ax).lines
    assert line.get_label() == "AUC 0.750"
    np.testing.assert_array_equal(line.get_ydata(), result.detection_rates)


@pytest.mark.parametrize(("refine", "attribute"), [("ascent", "history_"), ("anneal", "held_out_auc_")])
def test_plot_history_draws_attribute_of_refinement(refine, attribute, ax):
    ids = np.arange(600) // 20
    fitted = md.MILMD(2, refine=refine).fit(
        md.Bags(np.random.default_rng(0).normal(size=(600, 5)), ids < 9, ids)
    )
    np.testing.assert_array_equal(
        md.plot_history(fitted, ax).lines[0].get_ydata(), getattr(fitted, attribute)
    )
