"""Checks for the kinds of argument that many calls take."""

import numbers
import operator
import re
import threading
from fractions import Fraction
from typing import Any


def refusal(where: str, error: Exception) -> Exception:
    """A TypeError or a ValueError like `error`, which says what it was about."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{where}: {error}")


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int within [low, high]."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {number}.")
    return number


_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def size(name: str, value: Any) -> int:
    """Bytes, from a number or from text such as "4GiB" (powers of 1024) or "4 GB" (of 1000)."""
    if not isinstance(value, str):
        return integer(name, value, 0)
    match = _SIZE.fullmatch(value)
    if not match:
        raise ValueError(f"{name} must be bytes or a size such as '4GiB', not {value!r}.")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def seconds(name: str, value: Any) -> float | None:
    """A time limit. None, like infinity, means for ever."""
    if value is None:
        return None
    if not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}.")
    limit = float(value)
    if not limit >= 0:
        raise ValueError(f"{name} must be at least 0, not {value}.")
    return limit if limit < threading.TIMEOUT_MAX else None
