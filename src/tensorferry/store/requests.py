"""A request's id, and the release of what the node holds under it."""

import itertools
from typing import TypeVar

from tensorferry.store.protocol import Release
from tensorferry.store.steps import Steps

_T = TypeVar("_T")

next_id = itertools.count().__next__


def releasing(number: int, steps: Steps[_T]) -> Steps[_T]:
    """Run the steps, and then release what the request holds, whether or not they fail."""
    try:
        result = yield from steps
    except BaseException as error:
        yield from release_after(error, number)
        raise
    yield Release(number)
    return result


def release_after(error: BaseException, number: int) -> Steps[None]:
    if not isinstance(error, GeneratorExit):  # A generator that is being closed cannot yield.
        yield Release(number)
