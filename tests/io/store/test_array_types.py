"""The data types and codecs of a store's arrays."""

import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import milmd_dask as md
from milmd_dask.io.store.stores import read_store, write_store

NUMBERS = np.arange(600).reshape(20, 30) % 7
ARRAYS = [
    *(NUMBERS.astype(dtype) for dtype in ("?", "u1", "i2", ">i4", "u8", "f2", "f4")),
    NUMBERS.T / 3,
    np.array(np.nan),
    np.empty((0, 3)),
    np.array([["żółw", ""], ["a", "b c"]]),
    np.array(["a", "bc"], object),
    np.array("text"),
    np.array([], str),
]


@pytest.mark.parametrize("values", ARRAYS, ids=lambda values: f"{values.dtype}{values.shape}")
def test_store_restores_array(tmp_path, values):
    write_store(
        xr.Dataset({"a": (("y", "x")[: values.ndim], values)}), tmp_path / "store", "model", overwrite=False
    )
    restored = read_store(tmp_path / "store", "model", lazy=())["a"].data
    assert restored.flags.writeable
    dtype = values.dtype.newbyteorder("=") if values.dtype != object else str
    assert_array_equal(restored, values.astype(dtype), strict=True)


def test_read_store_verifies_checksums_and_accepts_other_codecs(tmp_path):
    dates = np.array(["2024-01-01"], "M8[s]")
    dataset = xr.Dataset({"a": (("y", "x"), NUMBERS), "dates": ("time", dates)})
    write_store(dataset, tmp_path / "store", "model", overwrite=False)
    assert read_store(tmp_path / "store", "model", lazy=()).identical(dataset)
    chunk = tmp_path / "store/a/c/0/0"
    chunk.write_bytes(chunk.read_bytes()[:-4] + bytes(4))
    with pytest.raises(md.StoreError, match="damaged"):
        read_store(tmp_path / "store", "model", lazy=())
    attributes = zarr.open_array(tmp_path / "store/a").attrs.asdict()
    options = {"attributes": attributes, "dimension_names": ["y", "x"], "overwrite": True}
    zarr.create_array(tmp_path / "store/a", data=NUMBERS, **options)
    assert read_store(tmp_path / "store", "model", lazy=()).identical(dataset)
