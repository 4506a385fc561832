"""Host memory that every framework can view."""

import math
from typing import Any

import numpy as np

from tensorferry._native import address_of
from tensorferry.tensors.dtypes import Array

ALIGNMENT = 64  # JAX copies whatever is less aligned.


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An uninitialised array that every framework can view."""
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
