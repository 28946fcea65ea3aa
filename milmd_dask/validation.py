"""Validation of parameter values. Each check raises an ``InputError`` that names the parameter."""

import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral, Real

from milmd_dask.errors import InputError

MAX_COUNT = 2**31 - 1  # the product of two counts fits in 64 bits
MAX_MAGNITUDE = 1e30  # within the range of float32


def check_rate(name: str, rate: float) -> None:
    """Check that ``rate`` is in the open interval (0, 1)."""
    if not 0 < rate < 1:
        raise InputError(f"{name} must lie between 0 and 1, not {rate!r}.")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Check that ``value`` is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: object, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
    """Return ``value`` as an int, after checking that it is an integer in [minimum, maximum]."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {value!r}.")
    return int(value)


def check_nonnegative(name: str, value: object, *, allow_zero: bool = True) -> float:
    """Return ``value`` as a float, after checking that it is in [0, MAX_MAGNITUDE]."""
    if not isinstance(value, Real) or not 0 <= float(value) <= MAX_MAGNITUDE or not (allow_zero or value):
        lower_bound = "from 0" if allow_zero else "above 0 and up"
        raise InputError(f"{name} must be a number {lower_bound} to {MAX_MAGNITUDE:g}, not {value!r}.")
    return float(value)


def check_threshold(threshold: float | None, *, allow_infinite: bool = False) -> None:
    """Check that ``threshold`` is comparable with float32 scores. A map cannot store an infinite one."""
    if threshold is None or (allow_infinite and math.isinf(threshold)):
        return
    if not abs(threshold) <= MAX_MAGNITUDE:
        raise InputError(
            f"threshold must be a number from {-MAX_MAGNITUDE:g} to {MAX_MAGNITUDE:g}, not {threshold}."
        )


def check_seed(random_state: object) -> int:
    """Return ``random_state`` as an integer seed. None draws a new seed, as in scikit-learn."""
    if random_state is None:
        return secrets.randbits(30)
    return check_count("random_state", random_state, 0, 2**32 - 1)


def check_byte_size(name: str, value: str | float) -> int:
    """Return the positive byte count of ``value``, which is a number or a string such as ``"2GB"``."""
    from dask.utils import parse_bytes

    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        if (byte_count := parse_bytes(value)) > 0:
            return byte_count
    raise InputError(f"{name} must be a size above 0, such as '2GB', not {value!r}.")


def make_overflow_error(subject: str) -> InputError:
    """Return the error for values whose squares overflow. The message starts with ``subject``."""
    return InputError(f"{subject} too large to compute with. Scale them down, or mark them as no-data.")
