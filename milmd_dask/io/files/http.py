"""fsspec's HTTP file system on locations. Its errors, logs and metadata contain no secrets."""

import logging
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from milmd_dask.errors import redact_urls
from milmd_dask.io.files.urls import Url

_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class HttpFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """Adds a location's credentials and query to each request."""

    def encode_url(self, url: str) -> yarl.URL:
        parts = Url.from_text(url)
        if not parts.query:
            return yarl.URL(parts.reveal(), encoded=self.encoded)
        # A signature covers the URL as written, and yarl would normalise its escapes.
        return yarl.URL(quote(parts.reveal(), safe="!#$%&'()*+,/:;=?@[]"), encoded=True)

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        entry: dict[str, Any] = await super()._info(url, **options)
        final_path = urlsplit(entry.pop("url")).path  # after redirects, which may lead to a signed URL
        if final_path.endswith("/") and entry.get("mimetype") == "text/html":
            return {"name": url, "size": 0, "type": "directory"}
        if entry["size"] is None:  # a generated response
            entry["size"] = len(await self._cat_file(url))
        return entry


def convert_http_error(error: BaseException) -> OSError:
    """Return an error without the request, whose URL and headers hold the secrets."""
    if isinstance(error, FileNotFoundError) and error.__cause__:  # fsspec's ``info`` reports any failure so
        error = error.__cause__
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError("HTTP 404 Not Found")
    if not isinstance(error, aiohttp.ClientResponseError):
        return ConnectionError(redact_urls(f"{type(error).__name__} {error}".strip()))
    message = redact_urls(f"HTTP {error.status} {error.message}")
    if error.status == HTTPStatus.NOT_FOUND:
        return FileNotFoundError(message)
    is_denied = 400 <= error.status < 500 and error.status not in _TRANSIENT_STATUSES
    return PermissionError(message) if is_denied else ConnectionError(message)


def _redact_record(record: logging.LogRecord) -> bool:
    """Redact the URLs and exceptions that fsspec logs, as it does when it retries a request."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            convert_http_error(value) if isinstance(value, BaseException) else value for value in record.args
        )
    record.msg = redact_urls(record.getMessage())
    record.args = None
    record.exc_info = None
    return True


logging.getLogger("fsspec.http").addFilter(_redact_record)
