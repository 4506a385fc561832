"""Checks for the kinds of argument that many calls take."""

import numbers
import operator
import threading
from typing import Any


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int within [low, high]."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {number}.")
    return number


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
