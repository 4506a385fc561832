"""Tensors on accelerators other than CUDA's, which only their own framework can copy."""

import sys
from typing import Any

import numpy as np

from tensorferry.errors import Unavailable


def is_host(device: object) -> bool:
    return device is None or str(device) in ("cpu", "cpu:0", "Place(cpu)")


def to_host(tensor: Any, framework: str | None) -> Any:
    if framework == "jax":
        return np.asarray(tensor)
    if framework in ("torch", "paddle"):
        return tensor.detach().cpu()
    raise Unavailable(
        f"This {type(tensor).__name__} is on an accelerator that only its own framework can read. "
        "Move it to the CPU first."
    )


def to_device(tensor: Any, framework: str, device: Any) -> Any:
    if framework == "jax":
        jax = sys.modules["jax"]
        with jax.enable_x64(True):
            return jax.device_put(tensor, device)
    return tensor.to(device)


def check_device(device: Any, framework: str) -> None:
    """Find out now whether the framework can put tensors there."""
    if framework == "numpy":
        raise ValueError(f"device={device!r} is not the CPU or a CUDA GPU, so name its framework.")
    module = sys.modules[framework]
    try:
        to_device(np.zeros(1) if framework == "jax" else module.zeros([1]), framework, device)
    except (AssertionError, ImportError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise Unavailable(f"{framework} cannot use device={device!r}: {reason}") from error


def assign(out: Any, values: Any, framework: str) -> None:
    """Copy a host tensor into one of the same framework, shape and dtype."""
    if framework == "paddle":
        sys.modules["paddle"].assign(values, out.detach())
    else:
        out.detach().copy_(values)
