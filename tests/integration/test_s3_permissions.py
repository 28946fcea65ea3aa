"""Inputs on a loopback S3 server that denies every listing."""

import numpy as np
import pytest
import s3fs
import xarray as xr
from cube_files import write_envi, write_tiff
from moto.s3.responses import S3Response
from test_s3 import bucket, list_keys, milmd, root, s3  # noqa: F401

import milmd_dask as md


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_inputs_need_no_permission_to_list(milmd, bucket, root, tmp_path, monkeypatch):  # noqa: F811
    values = np.random.default_rng(0).random((9, 8, 4), "float32")
    write_tiff(tmp_path / "a.tif", values)
    write_envi(tmp_path, values)
    md.ingest(values, tmp_path / "c.zarr")
    xr.Dataset({"cube": (("y", "x", "band"), values)}).to_zarr(tmp_path / "d.zarr", zarr_format=2)
    for file in tmp_path.rglob("*"):
        if file.is_file():
            bucket.upload_file(file, file.relative_to(tmp_path).as_posix())
    keys = list_keys(bucket)
    respond = S3Response.key_response
    denial = (403, {}, "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")

    def deny_absent_key(self, request, *arguments):  # as S3 does without s3:ListBucket
        return respond(self, request, *arguments) if request.path.split("/", 2)[2] in keys else denial

    monkeypatch.setattr(S3Response, "key_response", deny_absent_key)
    monkeypatch.setattr(S3Response, "bucket_response", lambda *arguments: denial)
    with pytest.raises(PermissionError):
        s3fs.S3FileSystem().ls(root)
    for name in ("a.tif", "scene.img", "c.zarr", "d.zarr"):
        np.testing.assert_array_equal(md.open_cube(f"{root}/{name}"), values)
    assert milmd(f"info {root}/c.zarr")["kind"] == "cube"
    milmd(f"ingest {root}/d.zarr {tmp_path}/copy.zarr")
    np.testing.assert_array_equal(md.open_cube(tmp_path / "copy.zarr"), values)
    with pytest.raises(md.StoreError, match="Access denied"):
        md.open_cube(f"{root}/absent.tif")
