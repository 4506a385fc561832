"""Most batches hold tensors of one shape and dtype, so what follows from those is found once."""

from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


def all_equal(items: list[Any]) -> bool:
    """Of one or more."""
    return items.count(items[0]) == len(items)


def map_repeats(function: Callable[[_T], _R], items: list[_T]) -> list[_R]:
    """A pure function's result for each of one or more items."""
    return [function(items[0])] * len(items) if all_equal(items) else list(map(function, items))
