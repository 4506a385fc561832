"""Published tensors that are read only as far as a model's loader copies them.

A rank's loader narrows each tensor to its share, and copies that into a parameter. Those two steps
become one `copy_to` here. Any other use reads the whole tensor, and works on that.
"""

import threading
from collections.abc import Iterator
from typing import Any

import torch

from tensorferry.files.header import tensor_form
from tensorferry.files.weights import Weights
from tensorferry.tensors.sharded import Shard

_T = torch.Tensor
_FACTS = {_T.size, _T.dim, _T.numel, _T.element_size, _T.is_floating_point, _T.__len__}
_FACTS |= {_T.shape.__get__, _T.ndim.__get__, _T.dtype.__get__}


def named_tensors(weights: Weights) -> Iterator[tuple[str, Any]]:
    lock = threading.Lock()  # Some models load on several threads.
    for name in weights:
        dtype, shape = tensor_form(weights.info(name))
        if len(shape) < 2 or not hasattr(torch, dtype):
            with lock:
                tensor = weights[name]
        else:
            source = _Source(weights, name, shape, lock)
            tensor = _Part.of(source, (0,) * len(shape), shape, getattr(torch, dtype))
        yield name, tensor


class _Source:
    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, ...], lock: threading.Lock
    ) -> None:
        self._weights, self._name, self._shape, self._lock = weights, name, shape, lock
        self.whole: Any = None  # Once it has been read. The loader may have changed it since.

    def read(self) -> Any:
        with self._lock:
            if self.whole is None:
                self.whole = self._weights[self._name]
            return self.whole

    def copy_to(self, destination: Any, start: tuple[int, ...]) -> None:
        with self._lock:
            self._weights.copy_to({self._name: Shard(destination, self._shape, start)})


class _Part(torch.Tensor):
    """A box of a source, with no memory of its own."""

    source: _Source
    start: tuple[int, ...]

    @classmethod
    def of(cls, source: _Source, start: tuple[int, ...], shape: Any, dtype: Any) -> "_Part":
        part: _Part = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        part.source, part.start = source, start
        return part

    @classmethod
    def __torch_function__(cls, call: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        with torch._C.DisableTorchFunctionSubclass():
            if call in _FACTS:
                return call(*args, **options)
            if call in (_T.narrow, torch.narrow) and len(args) == 4:
                return args[0]._narrow(*map(int, args[1:]))
            if call is _T.__getitem__ and (part := args[0]._slice(args[1])) is not None:
                return part
            if call is _T.copy_ and isinstance(args[1], cls) and args[1]._copy_to(args[0]):
                return args[0]
            args, options = torch.utils._pytree.tree_map_only(cls, cls._read, (args, options))
        return call(*args, **options)

    def _narrow(self, axis: int, start: int, length: int) -> "_Part":
        shape = _T.narrow(self, axis, start, length).shape  # It checks the arguments.
        offset = list(self.start)
        offset[axis] += start if start >= 0 else start + self.shape[axis]
        return self.of(self.source, tuple(offset), shape, self.dtype)

    def _slice(self, index: Any) -> "_Part | None":
        part, slices = self, index if isinstance(index, tuple) else (index,)
        for axis, each in enumerate(slices):
            if not isinstance(each, slice) or each.step not in (None, 1) or axis >= self.ndim:
                return None
            taken = range(self.shape[axis])[each]
            part = part._narrow(axis, taken.start, len(taken))
        return part

    def _copy_to(self, destination: Any) -> bool:
        """False if this is no plain copy of the published bytes."""
        is_plain = type(destination) in (_T, torch.nn.Parameter) and not destination.is_meta
        if not is_plain or destination.shape != self.shape or self.source.whole is not None:
            return False
        if destination.dtype == self.dtype:
            self.source.copy_to(destination.detach(), self.start)
        else:
            uncast = torch.empty(self.shape, dtype=self.dtype, device=destination.device)
            self.source.copy_to(uncast, self.start)
            destination.copy_(uncast)
        return True

    def _read(self) -> Any:
        box = (slice(at, at + size) for at, size in zip(self.start, self.shape, strict=True))
        return self.source.read()[tuple(box)]
