"""Refuses tensors that are more than an array of elements, such as sparse or quantised ones."""

import contextlib
import sys
from types import MemberDescriptorType
from typing import Any

import numpy as np

from tensorferry.tensors.dtypes import dtype_name
from tensorferry.tensors.frameworks import framework_of

_UNBIND = "Use the list that .unbind() gives."
_WRAPPERS = {
    "AsyncCollectiveTensor": "Use the tensor that .wait() gives.",
    "DTensor": (
        "It is one rank's part of a sharded tensor. Publish weights with WeightSync, which takes "
        "DTensors. Or use .to_local() for this rank's shard, or .full_tensor() on every rank for "
        "all."
    ),
    "FakeTensor": "It has a shape but no values, so make it outside FakeTensorMode.",
    "MaskedTensor": "Use .get_data() and .get_mask() as two tensors.",
    "NestedTensor": _UNBIND,
    "ShardedTensor": "Use the tensors of .local_shards(), or .gather() it.",
}
# Attributes that do not change what the elements mean, by the class that sets them.
_BOOKKEEPING = {
    "memmap": {"_mmap", "filename", "offset", "mode"},
    "matrix": {"_getitem"},
    "Tensor": {"_is_param", "_is_buffer", "persistent"},
}
# Engines hang loaders and the like on their Parameters. These ones are quantisers' scales or codes.
_QUANTIZATION = {"quant_state", "quant_type", "tensor_type", "SCB"}


def check_strided(tensor: Any) -> None:
    """TypeError if the tensor has no strided memory of its own that holds all of its values."""
    framework = framework_of(tensor)
    if framework == "torch":
        _check_torch(tensor, sys.modules["torch"])
    elif framework == "paddle" and tensor.is_dist():
        raise TypeError(
            "it is a distributed Paddle tensor. Use paddle.distributed.unshard_dtensor() on it."
        )
    elif _is_masked_array(tensor) and np.ma.getmask(tensor).any():
        name = "np.ma.masked" if tensor is np.ma.masked else f"a {type(tensor).__name__}"
        raise TypeError(
            f"it is {name}, whose mask would be lost. Use .filled(value), or .data and .mask as "
            "two arrays."
        )


def check_storable(tensor: Any) -> None:
    """`check_strided`, and TypeError for a subclass with attributes, such as a unit or scales."""
    check_strided(tensor)
    kind, framework = type(tensor), framework_of(tensor)
    if _is_masked_array(tensor):
        return check_storable(tensor.data)
    if isinstance(tensor, np.ndarray) and kind is not np.ndarray:
        names, remedy = _attributes(tensor), "np.asarray() of it"
    elif framework == "torch" and kind is not (torch := sys.modules["torch"]).Tensor:
        names, remedy = _attributes(tensor), ".as_subclass(torch.Tensor)"
        if issubclass(kind, torch.nn.Parameter):
            names = set() if kind is torch.nn.Parameter else names & _QUANTIZATION
    else:
        return None
    if names:
        raise TypeError(
            f"it is a {kind.__name__}, whose attributes would be lost "
            f"({', '.join(sorted(names)[:8])}). Use {remedy} for its elements alone."
        )


def is_nested(value: Any) -> bool:
    """Whether it is one of torch's nested tensors. Some wrappers raise when they are asked."""
    return type(value).__name__ in ("Tensor", "NestedTensor") and getattr(value, "is_nested", False)


def _is_masked_array(value: Any) -> bool:
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def _attributes(tensor: Any) -> set[str]:
    names = set(getattr(tensor, "__dict__", ()))
    for base in type(tensor).__mro__:
        if "__slots__" in vars(base):
            names |= {n for n, v in vars(base).items() if isinstance(v, MemberDescriptorType)}
        names -= _BOOKKEEPING.get(base.__name__, set())
    return {name for name in names if getattr(tensor, name, None) is not None}


def _check_torch(tensor: Any, torch: Any) -> None:
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not _has_memory(tensor):
        known = (_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _WRAPPERS)
        remedy = next(known, "Use the plain tensors within it, or convert it to one.")
        raise TypeError(f"it is a {kind.__name__}, which has no memory of its own. {remedy}")
    if tensor.is_meta:
        raise TypeError("it is a meta tensor, which has a shape but no values.")
    if tensor.is_nested:
        raise TypeError(f"it is a nested tensor, not plain strided memory. {_UNBIND}")
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"it is a {tensor.layout} tensor, not plain strided memory. Use .to_dense()."
        )
    if tensor.is_quantized:
        raise TypeError(
            f"it is a quantized tensor ({tensor.dtype}), whose scales would be lost. Use "
            ".dequantize(), or .int_repr() and its scales as separate tensors."
        )
    try:
        dtype_name(tensor.dtype)
    except ValueError:
        raise TypeError(
            f"Unsupported dtype {tensor.dtype}. Use .view(torch.uint8) for its bytes."
        ) from None


def _has_memory(tensor: Any) -> bool:
    with contextlib.suppress(RuntimeError):
        storage = tensor.untyped_storage()
        return bool(storage.device.type != "meta" and storage.data_ptr())
    return False
