"""The one table of dtypes. Inside tensorferry a dtype is a numpy dtype from this table."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]
Array = NDArray[Any]

# Name, as every framework spells it, and DLPack type code.
_TABLE = {
    "bool": 6,
    "int8": 0,
    "int16": 0,
    "int32": 0,
    "int64": 0,
    "uint8": 1,
    "uint16": 1,
    "uint32": 1,
    "uint64": 1,
    "float16": 2,
    "float32": 2,
    "float64": 2,
    "bfloat16": 4,
    "complex64": 5,
    "complex128": 5,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}

DTYPES: dict[str, DType] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in _TABLE}
NAMES: dict[DType, str] = {dtype: name for name, dtype in DTYPES.items()}
TO_DLPACK = {DTYPES[name]: (code, 8 * DTYPES[name].itemsize) for name, code in _TABLE.items()}
FROM_DLPACK = {key: dtype for dtype, key in TO_DLPACK.items()}


def resolve_dtype(dtype: object) -> DType:
    """The table's entry for a name, or for a dtype object of numpy, torch, JAX or Paddle."""
    if isinstance(dtype, type | np.dtype):
        name = str(np.dtype(dtype))
    elif isinstance(dtype, str) or type(dtype).__module__.partition(".")[0] in ("torch", "paddle"):
        name = str(dtype).removeprefix("torch.").removeprefix("paddle.")
    else:
        raise TypeError(f"dtype must be a name or a framework's dtype, not {dtype!r}.")
    if name not in DTYPES:
        raise ValueError(f"Unsupported dtype {name!r}. Use one of: {', '.join(DTYPES)}.")
    return DTYPES[name]
