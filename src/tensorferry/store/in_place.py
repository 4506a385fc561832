"""`mcreate`: tensors that the caller fills in place, in space reserved in the store."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorferry.arguments import integer, seconds
from tensorferry.errors import TensorferryError
from tensorferry.store import protocol
from tensorferry.store.placement import Placement
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.codec import Blank, blank_header
from tensorferry.tensors.dtypes import Array, carrier, dtype_name, itemsize
from tensorferry.tensors.frameworks import converter


class InPlaceWrite:
    """A Placement whose space the caller gets as tensors, between `begin` and `end`."""

    _placement: Placement  # From `begin` on.

    def __init__(
        self,
        keys: Sequence[str],
        specs: Sequence[tuple[Any, Any]],
        ttl: float | None,
        cache: bool,
        framework: str,
        copies: int,
    ) -> None:
        self._keys = protocol.check_keys(keys)
        if len(self._keys) > protocol.MAX_CREATED:
            raise ValueError(f"mcreate takes at most {protocol.MAX_CREATED:,} keys at once.")
        self._options = seconds("ttl", ttl), bool(cache), protocol.check_copies(copies, cache)
        self._convert = converter(framework)
        if framework == "jax":
            raise ValueError("JAX arrays cannot be filled in place. Use another framework.")
        self._blanks = [
            Blank(_shape(shape), dtype_name(dtype), framework) for shape, dtype in specs
        ]
        if len(self._blanks) != len(self._keys):
            raise ValueError(f"There are {len(self._keys)} keys, but {len(self._blanks)} shapes.")
        self._headers = list(map(blank_header, self._blanks))
        self._sizes = [
            len(header)
            + -(-math.prod(blank.shape) * itemsize(blank.dtype) // ALIGNMENT) * ALIGNMENT
            for header, blank in zip(self._headers, self._blanks, strict=True)
        ]
        if sum(self._sizes) >> 62:
            raise ValueError("The tensors' sizes overflow.")

    def begin(self, session: Session) -> Steps[list[Any]]:
        placement = Placement(session.arena_map, self._keys, self._sizes, *self._options)
        self._placement = placement
        yield from placement.reserve()
        try:
            return list(map(self._tensor, placement.drafts(), self._headers, self._blanks))
        except BaseException:
            yield from self.end(session, commit=False)
            raise

    def end(self, session: Session, commit: bool) -> Steps[None]:
        if commit:
            return (yield from self._placement.commit())
        with contextlib.suppress(TensorferryError):  # It would hide the caller's own exception.
            yield from self._placement.abort()

    def _tensor(self, memory: Array, header: bytes, blank: Blank) -> Any:
        memory[-ALIGNMENT:] = 0  # The padding.
        memory.data[: len(header)] = header
        array = np.ndarray(blank.shape, carrier(blank.dtype), memory, len(header))
        return self._convert(array, blank.dtype)


def _shape(shape: Any) -> tuple[int, ...]:
    axes = [shape] if hasattr(shape, "__index__") and not np.ndim(shape) else shape
    return tuple(integer("a shape's axis", axis, 0) for axis in axes)
