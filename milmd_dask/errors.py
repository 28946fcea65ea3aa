"""The package's exceptions and warnings."""

import re
import sys
from importlib import import_module
from typing import Any

REDACTED = "redacted"  # starts the tag that replaces a URL's secrets
_URL_CREDENTIALS = re.compile(rf"(https?://(?!{REDACTED})|://(?=[^/\s@]*:))[^/\s]*@", re.IGNORECASE)
# Outside HTTP, a "?" without a following "name=" is a wildcard.
_URL_QUERY = re.compile(r"(https?://[^\s?]+|://[^\s?]+(?=\?[\w.-]+=))\?[^\s'\"]*[^\s'\".,:;)]")


def redact_urls(text: str) -> str:
    """Remove the credentials and query string of every URL in ``text``, which may come from any library."""
    return _URL_CREDENTIALS.sub(rf"\1{REDACTED}@", _URL_QUERY.sub(r"\1", text))


class MilmdError(Exception):
    """Base class of the exceptions that this package raises. Its message has no secrets from URLs."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact_urls(value) if isinstance(value, str) else value for value in arguments))


class InputError(MilmdError, ValueError):
    """The data, labels or parameters are invalid."""


class StoreError(MilmdError, OSError):
    """A file or store cannot be read, or must not be written."""


class ClusterError(MilmdError, RuntimeError):
    """The Dask cluster cannot run the job."""


class MissingExtraError(MilmdError, ImportError):
    """An optional dependency is not installed."""


class DataWarning(UserWarning):
    """Part of the data was excluded or converted. The result is valid for the remaining data."""


def import_optional(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an error that names the ``extra`` which installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        remedy = f'Run: pip install {library} (or, in a clone, pip install ".[{extra}]")'
        if library == "h5py" and sys.version_info >= (3, 15):
            remedy = "If pip install h5py finds no build for this Python, use Python 3.14 for HDF5 files."
        raise MissingExtraError(f"This needs {library}. {remedy}") from error
