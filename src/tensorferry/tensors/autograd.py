"""Tells autograd about writes that bypass the framework.

Incrementing a tensor's version counter makes `backward()` raise if it needs the old values, as it
does after `copy_`. numpy arrays and torch's inference tensors have no counter.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tensorferry.tensors.frameworks import framework_of


class VersionCounters:
    """The counters of some tensors of any framework."""

    def __init__(self, tensors: Iterable[Any] = ()) -> None:
        self._torch: list[Any] = []
        self._paddle: list[Any] = []
        for tensor in tensors:
            framework = framework_of(tensor)
            if framework == "torch" and not tensor.is_inference():
                self._torch.append(tensor)
            elif framework == "paddle":
                self._paddle.append(tensor)

    @classmethod
    def joined(cls, parts: Iterable["VersionCounters"]) -> "VersionCounters":
        return cls(tensor for part in parts for tensor in (*part._torch, *part._paddle))

    def increment(self) -> None:
        if self._torch:
            torch_incrementer()(self._torch)
        for tensor in self._paddle:
            tensor._bump_inplace_version()


@functools.cache
def torch_incrementer() -> Callable[[list[Any]], object]:
    """A function that increments the counters of a list of torch tensors."""
    torch = sys.modules["torch"]
    increment: Callable[[Any], object] = torch.autograd.graph.increment_version
    if torch.__version__ >= (2, 5):  # It takes a list, and passes over inference tensors.
        return increment
    return lambda tensors: [increment(tensor) for tensor in tensors if not tensor.is_inference()]
