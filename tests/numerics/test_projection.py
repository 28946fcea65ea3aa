"""The fused projection kernel, against plain matrix products."""

import numpy as np
import pytest

from milmd_dask.numerics.projection import project_rows, to_difference_filters
from milmd_dask.numerics.spectral.decoding import Decoder
from milmd_dask.numerics.spectral.stored_rows import StoredRows, iter_batches


@pytest.mark.parametrize(
    ("band_count", "rank", "filter_count"), [(1, 1, 1), (7, 5, 6), (20, 20, 13), (13, 12, 0)]
)
@pytest.mark.parametrize("row_count", [0, 1, 17, 1000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
def test_project_rows_equals_matrix_products(band_count, rank, filter_count, row_count, dtype, tolerance):
    rng = np.random.default_rng(0)
    rows = rng.normal(1000, 1, (row_count, band_count + 3)).astype(dtype)
    bands = rng.permutation(band_count + 3)[:band_count]
    mean = rng.normal(1000, 1, band_count)
    filters = rng.normal(size=(filter_count, band_count))
    root = np.triu(rng.normal(size=(rank, band_count)))
    kernel_root = to_difference_filters(root) if dtype == np.float32 else root
    products, squared_norms = project_rows(rows, bands, mean, filters, kernel_root)
    centred = rows[:, bands] - mean
    np.testing.assert_allclose(products, filters @ centred.T, atol=tolerance)
    np.testing.assert_allclose(squared_norms, ((centred @ root.T) ** 2).sum(axis=1), rtol=tolerance)


def test_project_rows_is_independent_of_position_and_memory_order():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(700, 30)).astype(np.float32)
    rows[300, 29] = np.nan
    arguments = np.arange(30), np.zeros(30), rng.normal(size=(2, 30)), to_difference_filters(np.eye(30))
    products, squared_norms = project_rows(rows, *arguments)
    shifted_products, shifted_norms = project_rows(np.asfortranarray(rows[5:]), *arguments)
    np.testing.assert_array_equal(products[:, 5:], shifted_products)
    np.testing.assert_array_equal(squared_norms[5:], shifted_norms)
    assert np.flatnonzero(np.isnan(squared_norms)).tolist() == [300]


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1), (2, 0, 1)], ids=["bip", "bil", "bsq"])
@pytest.mark.parametrize(("height", "width"), [(9, 1001), (2, 8200), (40, 3)])
@pytest.mark.parametrize("dtype", ["<i2", ">i2"])
def test_stored_rows_project_exactly_as_decoded_rows(axes, height, width, dtype):
    rng = np.random.default_rng(0)
    stored = rng.integers(-300, 300, (height, width, 5)).astype(dtype)
    stored[0, :2] = border = [7, 8, 9, 10, 11]
    stored = np.ascontiguousarray(stored.transpose(axes)).transpose(np.argsort(axes))
    keep = rng.random((height, width)) > 0.1
    scale = np.array([0.1, np.nan, 0.3, 0.7, 1e-4])
    decoder = Decoder.from_metadata(
        stored.dtype, scale, rng.random(5), [0, 1, 2], (-290, 280), np.array([border])
    )
    bands = np.array([4, 0, 2, 3])
    arguments = bands, rng.random(4), rng.normal(size=(2, 4)), to_difference_filters(np.eye(4))
    actual = np.zeros((3, height * width), np.float32)
    for indices, batch in iter_batches(StoredRows.from_block(stored, decoder, keep), 256):
        actual[:, indices] = np.vstack(project_rows(batch, *arguments))
    np.testing.assert_array_equal(
        actual, np.vstack(project_rows(decoder(stored, keep).reshape(-1, 5), *arguments))
    )
    used = stored[..., bands]
    is_nodata = (np.isin(used, [0, 1, 2]) | (used < -290) | (used > 280)).any(axis=2) | ~keep
    is_nodata[0, :2] = True
    np.testing.assert_array_equal(np.isnan(actual[0]), is_nodata.ravel())


@pytest.mark.parametrize("dtype", ["i2", ">f8"])
def test_decoder_gives_equal_values_for_large_and_small_blocks(dtype):
    rng = np.random.default_rng(0)
    stored = rng.integers(-300, 300, (2, 105_001, 10)).astype(dtype)
    scale = np.append(rng.random(9), np.nan)
    decoder = Decoder.from_metadata(stored.dtype, scale, rng.random(10), [0, 1, 2], (-290, 280))
    np.testing.assert_array_equal(decoder(stored), [decoder(line) for line in stored])
