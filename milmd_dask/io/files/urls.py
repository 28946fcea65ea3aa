"""Parsing of URLs into locations: strings that end with the file's path and contain no secret.

Credentials and the query string stay in this module, and a tag takes their place:

    https://user:password@host/a.tif?signature=1  ->  https://redacted-0123456789ab@host/a.tif
    zip://a.tif::s3://bucket/scenes.zip           ->  zip::s3://bucket/scenes.zip!/a.tif

So any code may print or store a location, and append a suffix or a child's name to it. Only the file system
calls ``Url.reveal``, when it sends a request.
"""

import os
import re
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from milmd_dask.errors import REDACTED, StoreError

HTTP_SCHEMES = ("http", "https")
CACHE_PROTOCOLS = ("simplecache", "filecache")
_ARCHIVE_PROTOCOLS = ("zip", "tar", "libarchive")
_IGNORED_PROTOCOLS = ("blockcache", "cached")  # readers fetch and cache byte ranges themselves

_LINK = re.compile(
    rf"({'|'.join(CACHE_PROTOCOLS + _ARCHIVE_PROTOCOLS + _IGNORED_PROTOCOLS)})(?:://(.*?))?::(.+)", re.DOTALL
)
_UNSUPPORTED_LINK = re.compile(r"(\w+)(://[^:]*)?::\w+://")
_ARCHIVE_MEMBER = re.compile(r"(.*)!(?:/(.*))?", re.DOTALL)
_TAGGED_ORIGIN = re.compile(rf"([\w+.-]+://){REDACTED}-[\da-f]{{12}}@([^/]*)")
# The second form is a password with an unescaped "/", "?" or "#": its ":" is not followed by a port.
_CREDENTIALS = re.compile(r"([^/?#]*|[^/?#:@\[]*:(?!\d*[/?#])[^@]*)@")
_HTTP_QUERY = re.compile(r"[?#]")
_OTHER_QUERY = re.compile(r"\?[\w.-]+=")  # any other "?" is a wildcard


@dataclass(frozen=True)
class Url:
    """The parts of a URL that is not chained. ``credentials`` and ``query`` include their delimiters."""

    scheme: str
    host: str
    path: str
    credentials: str = field(repr=False)
    query: str = field(repr=False)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a URL, or a location that this process has resolved or unpickled."""
        if tagged := _TAGGED_ORIGIN.match(text):
            if (url := _urls_by_origin.get(tagged[0])) is None:
                raise StoreError(f"{text} lacks its credentials or query string. Pass the original URL.")
            return cls(url.scheme, url.host, text[tagged.end() :], url.credentials, url.query)
        scheme, _, rest = text.partition("://")
        scheme = scheme.strip().lower()
        match = _CREDENTIALS.match(rest)
        # Over HTTP a user name may be a token. Elsewhere it may be part of the address, as in abfs://.
        credentials = match[0] if match and (scheme in HTTP_SCHEMES or ":" in match[0]) else ""
        rest = rest.removeprefix(credentials)
        match = (_HTTP_QUERY if scheme in HTTP_SCHEMES else _OTHER_QUERY).search(rest)
        query = rest[match.start() :] if match else ""
        host, slash, path = rest.removesuffix(query).partition("/")
        return cls(scheme, host, slash + path, credentials, query)

    @property
    def address(self) -> str:
        """The URL without credentials, query and tag."""
        return f"{self.scheme}://{self.host}{self.path}"

    def to_location(self) -> str:
        """Return the location, and register the secrets that it stands for."""
        if not (self.credentials or self.query):
            return self.address
        # The query may select the file, so it must change the tag. A password's digest could be cracked.
        identity = f"{self.credentials.partition(':')[0]} {self.host} {self.query}"
        origin = f"{self.scheme}://{REDACTED}-{sha256(identity.encode()).hexdigest()[:12]}@{self.host}"
        _urls_by_origin[origin] = replace(self, path="")
        return origin + self.path

    def reveal(self) -> str:
        """Return the URL with its secrets, for a request."""
        credentials = quote(self.credentials, safe="!$%&'()*+,:;=@")
        return f"{self.scheme}://{credentials}{self.host}{self.path}{self.query}"


_urls_by_origin: dict[str, Url] = {}


class _TaggedLocation(str):
    """A location whose pickle includes its secrets, so that a task can open it on a worker."""

    __slots__ = ()

    def __str__(self) -> str:
        return self  # click converts each argument with ``str``

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_location, (detach_secrets(self), replace(Url.from_text(get_base_url(self)), path=""))


def _unpickle_location(location: str, url: Url) -> str:
    url.to_location()
    return _TaggedLocation(location)


def attach_secrets(location: str) -> str:
    """Return an equal string that works on a worker. A task needs one if it has only derived locations."""
    return _TaggedLocation(location) if _TAGGED_ORIGIN.search(location) else location


def detach_secrets(location: str) -> str:
    """Return an equal string whose pickle has no secrets, for metadata that is never opened."""
    return str.__str__(location)


def parse_url(text: str) -> str:
    """Return the location of a URL, which may be chained. Any other text is returned unchanged."""
    text = re.sub(r"^(https?):[/\\](?=[^/])", r"\1://", text)  # pathlib collapses the two slashes
    if link := _LINK.match(text):
        protocol, member, rest = link.groups()
        target = parse_url(rest.removeprefix("file://"))
        if "://" not in target:
            target = f"file://{Path(os.path.realpath(Path(target).expanduser())).as_posix()}"
        if protocol in _IGNORED_PROTOCOLS:
            return target
        if protocol in _ARCHIVE_PROTOCOLS and (member is not None or not _ARCHIVE_MEMBER.fullmatch(rest)):
            target = f"{target}!/{(member or '').lstrip('/')}"
        return attach_secrets(f"{protocol}::{target}")
    if link := _UNSUPPORTED_LINK.match(text):
        supported = ", ".join(_ARCHIVE_PROTOCOLS + CACHE_PROTOCOLS)
        raise StoreError(f"A chained URL cannot start with {link[1]!r}. Use one of {supported}.")
    return attach_secrets(Url.from_text(text).to_location()) if "://" in text else text


class Link(NamedTuple):
    """The first link of a chained location: a cache of ``target``, or a ``member`` of the archive there."""

    protocol: str
    target: str
    member: str


def split_chain(location: str) -> Link | None:
    """Return the first link of ``location``, or None if it is not chained."""
    if (link := _LINK.match(location)) is None:
        return None
    protocol, _, target = link.groups()
    match = _ARCHIVE_MEMBER.fullmatch(target) if protocol in _ARCHIVE_PROTOCOLS else None
    return Link(protocol, match[1], match[2] or "") if match else Link(protocol, target, "")


def get_base_url(location: str) -> str:
    """Return the location at the end of a chain, which holds the bytes."""
    return get_base_url(link.target) if (link := split_chain(location)) else location


def remove_tag(location: str) -> str:
    """Return ``location`` without its tag, to compare paths regardless of credentials."""
    return _TAGGED_ORIGIN.sub(r"\1\2", location)
