"""Checks of a queue's arguments: names, row ids and group ids."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tensorferry.arguments import integer
from tensorferry.queue.protocol import MAX_NAME_BYTES, MAX_ROWS


def check_name(what: str, name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {type(name).__name__}.")
    if not 0 < len(name) <= MAX_NAME_BYTES or len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"{what} must have 1 to {MAX_NAME_BYTES} bytes, unlike {name[:40]!r}.")
    return str.__str__(name)


def check_names(what: str, names: Iterable[str], limit: int) -> tuple[str, ...]:
    checked = tuple(check_name(f"A name in {what}", name) for name in _listed(what, names, limit))
    check_distinct(what, checked)
    return checked


def check_distinct(what: str, items: Sequence[object]) -> None:
    if len(set(items)) != len(items):
        raise ValueError(f"{what} has {Counter(items).most_common(1)[0][0]!r} more than once.")


def check_rows(rows: Iterable[int]) -> list[int]:
    return _integers("row id", _listed("rows", rows, MAX_ROWS))


def check_version(version: int) -> int:
    return integer("version", version, -(1 << 63), (1 << 63) - 1)


def check_groups(groups: Iterable[int | str]) -> list[int | str]:
    return [
        check_name("A group id", label)
        if isinstance(label, str)
        else _integers("group id", [label])[0]
        for label in _listed("groups", groups, MAX_ROWS)
    ]


def _listed(what: str, items: Any, limit: int) -> list[Any]:
    if hasattr(items, "tolist") and getattr(items, "ndim", 0) == 1:
        items = items[: limit + 1].tolist()
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise TypeError(f"{what} must be a sequence, not a single {type(items).__name__}.")
    listed = list(itertools.islice(items, limit + 1))
    if len(listed) > limit:
        raise ValueError(f"{what} has at most {limit:,} entries.")
    return listed


def _integers(what: str, items: list[Any]) -> list[int]:
    for kind in set(map(type, items)):
        if kind is bool or not hasattr(kind, "__index__"):
            raise TypeError(f"A {what} cannot be a {kind.__name__}.")
    numbers = list(map(operator.index, items))
    if numbers and not -(1 << 63) <= min(numbers) <= max(numbers) < 1 << 63:
        raise ValueError(f"A {what} must fit in 64 bits.")
    return numbers
