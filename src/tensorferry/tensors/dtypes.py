"""The one table of dtypes. Inside tensorferry a dtype is a name or a numpy dtype from it."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]
Array = NDArray[Any]

FLOAT4 = "float4_e2m1fn_x2"  # Each element is two values in a byte. Only torch has it.

# Name, as every framework spells it: DLPack type code and bits.
DTYPES = {
    "bool": (6, 8),
    "int8": (0, 8),
    "int16": (0, 16),
    "int32": (0, 32),
    "int64": (0, 64),
    "uint8": (1, 8),
    "uint16": (1, 16),
    "uint32": (1, 32),
    "uint64": (1, 64),
    "float16": (2, 16),
    "float32": (2, 32),
    "float64": (2, 64),
    "bfloat16": (4, 16),
    "complex64": (5, 64),
    "complex128": (5, 128),
    "float8_e3m4": (7, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3b11fnuz": (9, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
    FLOAT4: (17, 8),
}


def itemsize(name: str) -> int:
    return DTYPES[name][1] // 8


@functools.cache
def carrier(name: str) -> DType:
    """A built-in numpy dtype that holds this one's bits: itself, or else an unsigned integer."""
    built_in = name != "bfloat16" and not name.startswith(("float8", "float4"))
    return np.dtype(name if built_in else f"u{itemsize(name)}")


@functools.cache
def numpy_dtype(name: str) -> DType:
    if name == FLOAT4:
        raise lacks("numpy", name)
    if carrier(name).name != name:
        import ml_dtypes  # Imported on demand: it takes most of a second.

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


def lacks(framework: str, name: str) -> TypeError:
    other = "torch" if name == FLOAT4 else "numpy"
    remedy = f"Use framework={other!r} for it" if framework != other else "Upgrade it"
    return TypeError(f"{framework} has no {name}. {remedy}.")


def dtype_name(dtype: object) -> str:
    """The table's name for a name, or for a dtype object of numpy, torch, JAX or Paddle."""
    if isinstance(dtype, type | np.dtype):
        name = numpy_name(np.dtype(dtype))
    elif isinstance(dtype, str) or type(dtype).__module__.partition(".")[0] in ("torch", "paddle"):
        name = str(dtype).removeprefix("torch.").removeprefix("paddle.")
    else:
        raise TypeError(f"dtype must be a name or a framework's dtype, not {dtype!r}.")
    if name not in DTYPES:
        raise ValueError(f"Unsupported dtype {name!r}. Use one of: {', '.join(DTYPES)}.")
    return name


numpy_name = functools.lru_cache(maxsize=64)(np.dtype.__str__)  # numpy builds it in Python.
