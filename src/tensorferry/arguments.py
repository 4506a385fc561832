"""One check for each kind of argument. docs/operations.md lists the forms that they take."""

import contextlib
import datetime
import numbers
import operator
import os
import re
import threading
from fractions import Fraction
from typing import Any


def refusal(where: str, error: Exception) -> Exception:
    """A TypeError or a ValueError like `error`, which says what it was about."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{where}: {error}")


def is_blank(value: object) -> bool:
    """Whether an optional setting is left out. Scripts and templates do that with empty text."""
    return value is None or (isinstance(value, str) and not value.strip())


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int within [low, high]. A whole float, such as 1e6, counts as one."""
    number = value if type(value) is int else _whole(value)
    if number is None:
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if number < low or (high is not None and number > high):
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {number}.")
    return number


def _whole(value: Any) -> int | None:
    if isinstance(value, bool):
        return None
    with contextlib.suppress(TypeError):
        return operator.index(value)
    is_whole = isinstance(value, numbers.Real) and float(value).is_integer()
    return int(value) if is_whole else None


# The bounds on the digits keep the number cheap to compute.
_SIZE = re.compile(
    r"((?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:e[+-]?\d{1,2})?)\s*(?:([kmgtp])(i?))?(?:b|bytes?)?"
)


def size(name: str, value: Any) -> int:
    """Bytes, from a number or from text such as "4GiB" (powers of 1024), "4 GB" or "4e9"."""
    if _whole(value) is not None:
        return integer(name, value, 0)
    wrong = f"{name} must be bytes or a size such as '4GiB', not {value!r}."
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(wrong)
    if not (match := _SIZE.fullmatch(str(value).strip().lower().replace("_", ""))):
        raise ValueError(wrong)
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    nbytes = Fraction(number) * (1024 if binary else 1000) ** power
    # 0.8 * total is bytes, but 0.8 or 1.5 alone is a share, or lacks its unit.
    if not prefix and nbytes < 1024 and nbytes % 1:
        raise ValueError(wrong)
    return int(nbytes)


def seconds(name: str, value: Any) -> float | None:
    """A time limit, from a number or a timedelta. None, like infinity, means for ever."""
    if value is None:
        return None
    if type(value) is int and 0 <= value < threading.TIMEOUT_MAX:  # This runs for each write.
        return float(value)
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}.")
    if value < 0 or value != value:
        raise ValueError(f"{name} must be at least 0, not {value}.")
    return float(value) if value < threading.TIMEOUT_MAX else None


def path(name: str, value: Any) -> str:
    """A local path, with `~` expanded and no whitespace around it, unless it exists as given."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}.")
    text = os.fsdecode(value)
    if os.path.lexists(exact := os.path.expanduser(text)):
        return exact
    if not (text := text.strip()):
        raise ValueError(f"{name} is empty. It must be a path.")
    if "\0" in text or re.match(r"\w+://", text):
        raise ValueError(f"{name} must be a path on this host, not {text!r}.")
    return os.path.expanduser(text)


def path_variable(name: str) -> str | None:
    """The absolute path in an environment variable, or None if that is unset or blank."""
    value = os.environ.get(name)
    return None if is_blank(value) else os.path.abspath(path(name, value))


def size_variable(name: str, default: int) -> int:
    """The size in an environment variable, or `default` if that is unset or blank."""
    text = os.environ.get(name)
    return default if is_blank(text) else integer(name, size(name, text), 1)


def integer_variable(name: str, default: int, low: int, high: int) -> int:
    """The integer in an environment variable, or `default` if that is unset or blank."""
    text = os.environ.get(name, "").strip() or str(default)
    if not (text.isdecimal() and low <= int(text) <= high):
        raise ValueError(f"{name} must be a number from {low} to {high}, not {text!r}.")
    return int(text)
