"""Parsing and redaction of URLs. No test here sends a request."""

import pickle
from pathlib import Path

import pytest
from fsspec.registry import known_implementations

import milmd_dask as md
from milmd_dask.errors import MissingExtraError, redact_urls
from milmd_dask.io.files import urls
from milmd_dask.io.files.paths import get_suffix, resolve_path
from milmd_dask.io.files.urls import Url
from milmd_dask.io.store.overwrite_policy import check_paths_disjoint


@pytest.mark.parametrize(
    ("url", "revealed_header"),
    [
        ("https://user:SECRET@127.0.0.1/a.tif", "https://user:SECRET@127.0.0.1/a.hdr"),
        ("https://SECRET@127.0.0.1/a.tif", "https://SECRET@127.0.0.1/a.hdr"),
        ("https://user:a/b?SECRET@127.0.0.1/a.tif", "https://user:a%2Fb%3FSECRET@127.0.0.1/a.hdr"),
        ("https://user:a@SECRET@127.0.0.1/a.tif", "https://user:a@SECRET@127.0.0.1/a.hdr"),
        ("HTTP://[::1]:80/a.tif?SECRET", "http://[::1]:80/a.hdr?SECRET"),
        ("http://127.0.0.1:80/a.tif?to=a@b&sig=SECRET/", "http://127.0.0.1:80/a.hdr?to=a@b&sig=SECRET/"),
        (Path("https://127.0.0.1/a.tif?sig=SECRET"), "https://127.0.0.1/a.hdr?sig=SECRET"),
        ("sftp://user:SECRET@127.0.0.1:22/a.tif", "sftp://user:SECRET@127.0.0.1:22/a.hdr"),
        ("abfs://container@account/a.tif?sig=SECRET", "abfs://container@account/a.hdr?sig=SECRET"),
    ],
)
def test_location_ends_with_its_path_and_has_no_secret(url, revealed_header):
    location = resolve_path(url)
    assert "SECRET" not in f"{location!r} {Url.from_text(location)!r}"
    assert get_suffix(location) == ".tif"
    assert resolve_path(location) == location
    assert Url.from_text(location.replace(".tif", ".hdr")).reveal() == revealed_header


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/tile?.tif",
        "s3://bucket/a::b@2.tif",
        "http://127.0.0.1:80/a@2.tif",
        "sftp://me@127.0.0.1/a",
    ],
)
def test_url_without_secrets_is_unchanged(url):
    assert resolve_path(url) == url == redact_urls(url)


def test_tag_depends_on_query_but_not_on_password():
    assert resolve_path("http://127.0.0.1/a?id=1") != resolve_path("http://127.0.0.1/a?id=2")
    assert resolve_path("http://user:1@127.0.0.1/a") == resolve_path("http://user:2@127.0.0.1/a")


def test_only_a_pickled_location_works_in_another_process(monkeypatch):
    location = resolve_path("http://127.0.0.1/a?sig=SECRET")
    pickled = pickle.dumps(location)
    monkeypatch.setattr(urls, "_urls_by_origin", {})
    with pytest.raises(md.StoreError, match="Pass the original URL"):
        Url.from_text(location)
    assert Url.from_text(pickle.loads(pickled)).query == "?sig=SECRET"
    with pytest.raises(md.StoreError, match="Pass the original URL"):  # secrets never go to another host
        Url.from_text(location.replace("127.0.0.1", "127.0.0.2"))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("zip://d/a.tif::s3://bucket/a.zip", "zip::s3://bucket/a.zip!/d/a.tif"),
        ("zip://::s3://bucket/a.zip", "zip::s3://bucket/a.zip!"),
        ("tar://a.tif::zip://b.tar::s3://bucket/a.zip", "tar::zip::s3://bucket/a.zip!/b.tar!/a.tif"),
        ("simplecache::s3://bucket/a.tif", "simplecache::s3://bucket/a.tif"),
    ],
)
def test_chained_location_ends_with_its_member(url, expected):
    assert resolve_path(url) == expected == resolve_path(expected)


@pytest.mark.parametrize("source", ["simplecache::memory://a/b.zarr", "memory://user:SECRET@a/b.zarr"])
def test_output_overlap_ignores_caches_and_credentials(source):
    with pytest.raises(md.StoreError, match="overlaps"):
        check_paths_disjoint(["memory://a/b.zarr"], [source])


def test_exception_message_is_redacted():
    error = md.InputError("Cannot open '/vsicurl/https://user:SECRET@127.0.0.1/a.tif?sig=SECRET': denied.")
    assert error.args == ("Cannot open '/vsicurl/https://redacted@127.0.0.1/a.tif': denied.",)


def test_missing_file_system_package_is_named(monkeypatch):
    implementation = {"class": "absentfs.FileSystem", "err": "Install absentfs."}
    monkeypatch.setitem(known_implementations, "absent", implementation)
    with pytest.raises(MissingExtraError, match="absent:// URLs need absentfs"):
        md.open_cube("zip://a.tif::absent://bucket/a.zip")


@pytest.mark.parametrize(
    ("url", "message"),
    [("htp://127.0.0.1/a.tif", "protocol 'htp'"), ("gzip::memory://a.gz", "cannot start with 'gzip'")],
)
def test_unknown_protocol_is_named(url, message):
    with pytest.raises(md.StoreError, match=message):
        md.open_cube(url)
