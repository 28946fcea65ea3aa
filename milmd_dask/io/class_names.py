"""The rule by which classes are compared, in tables, arrays and scene labels alike."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.types import Bools

type ClassKey = float | str

_BOOLEAN_KEYS: dict[ClassKey, float] = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_ZERO_WIDTH_CHARACTERS = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
_MAX_EXACT_INTEGER = 2**53
_DECIMAL = re.compile(r"[-+]?\d*\.\d+")


def normalize_text(value: object) -> str:
    """Return ``value`` as text without differences of letter case, Unicode form and whitespace."""
    text = unicodedata.normalize("NFKC", str(value).translate(_ZERO_WIDTH_CHARACTERS))
    return " ".join(text.casefold().split())


def to_class_key(value: Any) -> ClassKey:
    """Return the canonical form of a class, which is equal for 2, 2.0 and "2", or "Road" and "road ".

    A code that would collide with another as a float, such as "1.10" or a 20-digit integer, remains text.
    """
    text = normalize_text(value)
    try:
        number = float(text)
    except ValueError:
        return text
    is_exact = (number.is_integer() and abs(number) < _MAX_EXACT_INTEGER) or repr(number) == text
    return number if is_exact and text != "nan" and "_" not in text else text


def to_class_keys(classes: Any) -> list[ClassKey]:
    """Return the keys of one class or of a collection of classes."""
    is_collection = isinstance(classes, list | tuple | set | range) or np.ndim(classes)
    return [to_class_key(value) for value in (classes if is_collection else [classes])]


def list_class_aliases(value: Any, reserved: Collection[ClassKey] = ()) -> set[ClassKey]:
    """Return the keys that select a class. "true" and "yes" select 1, unless they are in ``reserved``."""
    key = to_class_key(value)
    number = _BOOLEAN_KEYS.get(key, key)
    synonyms = (word for word, meaning in _BOOLEAN_KEYS.items() if meaning == number and word not in reserved)
    return {key, number, *synonyms}


def resolve_class_keys(keys: list[ClassKey], known: set[ClassKey]) -> list[ClassKey]:
    """Replace a key such as "2.50", if it is not ``known`` as text, with its number."""
    return [float(key) if key not in known and _DECIMAL.fullmatch(str(key)) else key for key in keys]


def match_classes(classes: Sequence[Any], requested: Any, parameter: str) -> Bools:
    """Return a mask of the ``classes`` that are ``requested``. Each requested class must be present."""
    aliases = [list_class_aliases(value) for value in classes]
    known = set[ClassKey]().union(*aliases)
    keys = resolve_class_keys(to_class_keys(requested), known)
    if unknown := [key for key in keys if key not in known]:
        raise InputError(
            f"No instance has the label {format_class_key(unknown[0])}. "
            f"Choose {parameter} from {format_names(classes)}."
        )
    warn_similar_names(keys, known)
    return np.array([not class_aliases.isdisjoint(keys) for class_aliases in aliases], bool)


def unify_aliases(names: Sequence[str]) -> list[str]:
    """Replace each name with the first one that differs from it only as ``normalize_text`` allows."""
    first_names: dict[str, str] = {}
    return [first_names.setdefault(normalize_text(name), name) for name in names]


def format_class_key(key: ClassKey) -> str:
    """Return a key as it appears in messages."""
    return repr(key).removesuffix(".0")


def warn_similar_names(keys: list[ClassKey], known: set[ClassKey]) -> None:
    """Warn of a probable typo, such as "tarp." for "tarp", which would make a target negative."""

    def strip_punctuation(key: ClassKey) -> ClassKey:
        return "".join(filter(str.isalnum, key)) if isinstance(key, str) else key

    requested = set(map(strip_punctuation, keys))
    if similar := sorted(str(key) for key in known.difference(keys) if strip_punctuation(key) in requested):
        message = (
            f"Not selected, but differing from a selected class only in punctuation: {format_names(similar)}."
        )
        warnings.warn(message, DataWarning, stacklevel=4)
