"""`mcreate`: tensors that the caller fills in place, in space reserved in the store."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.arguments import integer, seconds
from tensorferry.errors import TensorferryError
from tensorferry.store import protocol
from tensorferry.store.calls import next_id, releasing, write
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps
from tensorferry.tensors.aligned import ALIGNMENT, aligned_empty
from tensorferry.tensors.codec import Blank, Encoded, blank_header
from tensorferry.tensors.dtypes import Array, carrier, dtype_name, itemsize
from tensorferry.tensors.frameworks import converter


class Creation:
    """A remote client fills memory of its own, which is sent at the commit."""

    def __init__(
        self,
        keys: Sequence[str],
        specs: Sequence[tuple[Any, Any]],
        ttl: float | None,
        cache: bool,
        framework: str,
    ) -> None:
        self._keys = protocol.check_keys(keys)
        if len(self._keys) > protocol.MAX_CREATED:
            raise ValueError(f"mcreate takes at most {protocol.MAX_CREATED:,} keys at once.")
        self._ttl, self._cache = seconds("ttl", ttl), bool(cache)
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
        self._number = next_id()
        self._offsets: list[int] = []
        self._memory: list[Array] = []

    def begin(self, session: Session) -> Steps[list[Any]]:
        return releasing(self._number, self._begin(session), on_success=False)

    def end(self, session: Session, commit: bool) -> Steps[None]:
        try:
            yield from releasing(self._number, self._end(session, commit), on_success=not commit)
        except TensorferryError:
            if commit:  # Otherwise it would hide the caller's own exception.
                raise

    def _end(self, session: Session, commit: bool) -> Steps[None]:
        memory, self._memory = self._memory, []
        if session.attachment:
            self._seal(session)
            del memory
            if commit:
                yield protocol.Commit(self._number, self._ttl, self._cache)
        elif commit:
            encoded = [Encoded([each], len(each)) for each in memory]
            yield from write(session, self._keys, encoded, self._ttl, self._cache)

    def _begin(self, session: Session) -> Steps[list[Any]]:
        try:
            if attachment := session.attachment:
                self._offsets = (
                    yield protocol.Reserve(self._number, self._keys, self._sizes)
                ).numbers
                for offset, size in zip(self._offsets, self._sizes, strict=True):
                    pin: _native.Pin = attachment.lookup.pin(attachment, offset, size, 1)
                    self._memory.append(attachment.map_draft(pin))
            else:
                self._memory = [aligned_empty((size,), np.dtype(np.uint8)) for size in self._sizes]
            return list(map(self._tensor, self._memory, self._headers, self._blanks))
        except BaseException:
            self._seal(session)
            self._memory = []
            raise

    def _tensor(self, memory: Array, header: bytes, blank: Blank) -> Any:
        memory[-ALIGNMENT:] = 0  # The padding.
        memory.data[: len(header)] = header
        array = np.ndarray(blank.shape, carrier(blank.dtype), memory, len(header))
        return self._convert(array, blank.dtype)

    def _seal(self, session: Session) -> None:
        for offset in self._offsets:
            assert session.attachment
            session.attachment.seal(offset)


def _shape(shape: Any) -> tuple[int, ...]:
    axes = [shape] if hasattr(shape, "__index__") and not np.ndim(shape) else shape
    return tuple(integer("a shape's axis", axis, 0) for axis in axes)
