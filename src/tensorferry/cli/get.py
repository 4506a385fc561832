"""`tensorferry get`"""

import base64
import functools
import math
from typing import Annotated, Any

import numpy as np
import typer

from tensorferry.cli.options import JsonFlag, NodeAddress
from tensorferry.cli.output import print_json, printable
from tensorferry.store import calls
from tensorferry.store.client import Store, run_on
from tensorferry.store.protocol import check_key
from tensorferry.store.values import Source
from tensorferry.tensors import codec, known_classes, registry
from tensorferry.tensors.dtypes import FLOAT4, numpy_dtype

_SHOWN_ELEMENTS = 12
_NUMPYS_OWN = ".ndarray", ".str_", ".bytes_", ".time"


def get(
    address: NodeAddress,
    key: Annotated[str, typer.Argument(help="The key, as `ls` lists it.")],
    as_json: JsonFlag = False,
) -> None:
    """Print a value. A long tensor is cut short, unless --json is given."""
    with Store(address) as store:
        [source], _ = run_on(store, calls.fetch, [check_key(key)], 0, True)
    assert source is not None
    value = codec.map_frames(codec.outline(source), functools.partial(_Tensor, source), _instance)
    if as_json:
        return print_json({"key": key, "value": _jsonable(value)})
    print(printable(value, lines=True) if type(value) is str else printable(repr(value)))


class _Tensor:
    """Of any framework, which need not be installed."""

    def __init__(self, source: Source, frame: codec.Frame) -> None:
        self.dtype, bits = frame.dtype, frame.view(source)
        self.array = bits if self.dtype == FLOAT4 else bits.view(numpy_dtype(self.dtype))

    def __repr__(self) -> str:
        first = ", ".join(map(str, self.array.flat[:_SHOWN_ELEMENTS]))
        rest = ", ..." if self.array.size > _SHOWN_ELEMENTS else ""
        return f"<{self.dtype} {list(self.array.shape)}: {first}{rest}>"


class _Instance:
    """Of a class that this process need not know."""

    def __init__(self, name: str, state: Any) -> None:
        self.name, self.state = name.removeprefix("."), state

    def __repr__(self) -> str:
        return f"<{self.name}: {self.state!r}>"


def _instance(name: str, state: Any) -> Any:
    return registry.build(name, state) if name in _NUMPYS_OWN else _Instance(name, state)


def _jsonable(value: Any) -> Any:
    """What JSON has no form for becomes an object that says what it is, or else text."""
    if isinstance(value, _Tensor | np.ndarray):
        array = value.array if isinstance(value, _Tensor) else value
        return {"dtype": str(value.dtype), "shape": array.shape, "data": _jsonable(array.tolist())}
    if isinstance(value, _Instance):
        return {"class": value.name, "state": _jsonable(value.state)}
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: _jsonable(item) for key, item in value.items()}
        return {"items": _jsonable(list(value.items()))}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, np.generic) and value.dtype.kind not in known_classes.OTHER_KINDS:
        return _jsonable(value.item())
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)
