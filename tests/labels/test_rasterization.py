"""Scan conversion of points, lines and polygons, compared with GEOS's predicates at each pixel centre."""

import numpy as np
import pytest
import shapely

import milmd_dask as md
from milmd_dask.io.geo.grid import Grid
from milmd_dask.labels.rasterization import PIXEL_CRS, VectorLabels, make_vector_regions

SHAPE = (40, 50)


def make_shapes():
    rng = np.random.default_rng(0)
    with_holes = md.find_objects(rng.random(SHAPE) < 0.8, 0.5)["geometry"][0]
    stars = [
        shapely.make_valid(shapely.Polygon(rng.uniform(-10, 55, (9, 2))), method="structure")
        for _ in range(4)
    ]
    on_centres = shapely.Polygon([(2.5, 2.5), (20.5, 2.5), (11.5, 11.5), (20.5, 20.5), (2.5, 14.5)])
    nested = shapely.from_wkt(
        "GEOMETRYCOLLECTION (MULTIPOINT (3.1 30.9, 47 2), POLYGON ((30 30, 38 30, 38 36, 30 30)), "
        "LINESTRING (5.5 35.5, 15.5 35.5, 18.5 38.5))"
    )
    return np.array([with_holes, *stars, on_centres, nested, *shapely.points(rng.uniform(0, 40, (5, 2)))])


@pytest.mark.parametrize("radius", [0, 0.4, 3, 7.3])
@pytest.mark.parametrize("scale", [[[1, 0], [0, -1]], [[1.7, 0.6], [-0.3, -0.9]]], ids=["square", "sheared"])
def test_rasterized_windows_match_geos(radius, scale):
    shapes = make_shapes()
    grid = Grid(SHAPE, None, (*scale[0], 0.0, *scale[1], 0.0))
    labels = VectorLabels(shapes, PIXEL_CRS, np.arange(len(shapes)), np.ones(len(shapes)), None, False)
    regions = make_vector_regions(labels, np.ones(len(shapes), bool), grid, radius)

    rows, columns = np.indices(SHAPE)
    to_metres = np.transpose(scale)
    centres = shapely.points((np.dstack([columns, rows]) + 0.5) @ to_metres)
    expected = np.zeros((len(shapes), *SHAPE), bool)
    for mask, shape in zip(expected, shapes, strict=True):
        shapely.prepare(projected := shapely.transform(shape, lambda points: points @ to_metres))
        mask[:] = shapely.dwithin(projected, centres, radius + 1e-10)
        for part in shapely.get_parts(shapely.get_parts(shape)):
            if part.geom_type == "Point":
                mask[int(part.y), int(part.x)] = True
    for window in (np.s_[0:40, 0:50], np.s_[11:12, 0:50], np.s_[7:31, 13:44]):
        coverage = regions.rasterize(window, None)
        expected_regions, expected_pixels = np.nonzero(expected[:, *window].reshape(len(shapes), -1))
        np.testing.assert_array_equal(coverage.regions, expected_regions)
        np.testing.assert_array_equal(coverage.pixels, expected_pixels)
