"""Observing an engine's calls, where its plug-in interface does not report them."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def before(cls: type, method: str, hook: Callable[..., object]) -> None:
    """Call `hook` with the arguments of each call of the method, `self` included."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(cls, method, wrapper)


def around(cls: type, method: str, hook: Callable[..., AbstractContextManager[object]]) -> None:
    """Make each call of the method within the context that `hook` gives for its arguments."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with hook(*args, **kwargs):
            return original(*args, **kwargs)

    setattr(cls, method, wrapper)


def after(cls: type, method: str, hook: Callable[[Any], object]) -> None:
    """Call `hook` with the result of each call of the method that returns."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hook(result := original(*args, **kwargs))
        return result

    setattr(cls, method, wrapper)
