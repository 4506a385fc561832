"""`KVBuffer`: a consume-once mailbox for a request's whole K, V and hidden states."""

from typing import Any

import numpy as np

from tensorferry.arguments import refusal, seconds
from tensorferry.cuda.copies import on_host
from tensorferry.errors import LayoutMismatch, Missing
from tensorferry.handoff.messages import check_request_id
from tensorferry.kv.selection import integers
from tensorferry.store import calls
from tensorferry.store.client import Store, run_on
from tensorferry.store.values import Source, unpack
from tensorferry.tensors.bits import readable_bits
from tensorferry.tensors.dtypes import Array
from tensorferry.tensors.frameworks import framework_of, from_numpy
from tensorferry.tensors.kinds import check_storable

_PREFIX = "kvbuffer/"


class KVBuffer:
    """Entries are values of `store`, under "kvbuffer/" and the request id, for `ttl` seconds."""

    def __init__(self, store: Store, *, ttl: float | None = 300) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"Expected a Store, not {type(store).__name__}.")
        self._store = store
        self._ttl = seconds("ttl", ttl)

    def __repr__(self) -> str:
        return f"<KVBuffer in {self._store.address!r}>"

    def insert(
        self, input_tokens: Any, roi: Any, key: Any, value: Any, hidden: Any, request_id: str
    ) -> None:
        """K and V are [layers, tokens, heads, dim]. `roi` masks the valid tokens; None is all."""
        tokens = _tokens(input_tokens)
        for name, tensor in (("key", key), ("value", value)):
            try:
                check_storable(tensor)
            except TypeError as error:
                raise refusal(f"Cannot insert {name}", error) from None
            shape = tuple((tensor if framework_of(tensor) else readable_bits(tensor).array).shape)
            if len(shape) != 4 or shape[1] != len(tokens):
                raise ValueError(
                    f"{name} has shape {shape}, not [layers, {len(tokens)} tokens, heads, dim]."
                )
        entry = tokens, _mask(roi, len(tokens)), framework_of(roi), key, value, hidden
        self._store.set(_PREFIX + check_request_id(request_id), entry, ttl=self._ttl)

    def drop_select(
        self, input_tokens: Any, roi: Any, request_id: str, *, timeout: float | None = 0
    ) -> tuple[Any, Any, Any, Any]:
        """Take the entry: K, V, hidden states, and the mask of tokens both valid and wanted.

        If the tokens differ from those inserted, it raises LayoutMismatch and the entry stays.
        """
        tokens = _tokens(input_tokens)
        wanted = _mask(roi, len(tokens))

        def accept(source: Source) -> tuple[Any, Any, Any, Any]:
            inserted, valid, framework, key, value, hidden = unpack(source, None, None)
            if not np.array_equal(inserted, tokens):
                raise LayoutMismatch(
                    f"Request {request_id!r} was inserted with other tokens "
                    f"({len(inserted)} of them, against {len(tokens)} here)."
                )
            masks = [mask for mask in (valid, wanted) if mask is not None]
            if not masks:
                return key, value, hidden, None
            framework = framework_of(roi) or framework or "numpy"
            return key, value, hidden, from_numpy(np.logical_and.reduce(masks), framework)

        name = _PREFIX + check_request_id(request_id)
        try:
            return run_on(self._store, calls.take, name, timeout, accept)
        except Missing:
            raise Missing(
                f"Request {request_id!r} has not been inserted, or was taken or has expired."
            ) from None


def _tokens(input_tokens: Any) -> Array:
    return integers("input_tokens", input_tokens, error=ValueError).astype(np.int64)


def _mask(roi: Any, tokens: int) -> Array | None:
    if roi is None:
        return None
    mask = on_host(roi) if hasattr(roi, "__dlpack__") else np.asarray(roi)
    if mask.shape != (tokens,) or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"roi must be a mask with a true or false for each of {tokens} tokens.")
    return mask.astype(bool)
