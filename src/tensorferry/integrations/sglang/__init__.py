"""SGLang's transfer engine, HiCache storage backend and weight loader. See docs/sglang.md."""

import importlib
from typing import Any

_HOMES = {"TensorferryStorage": "storage", "load_weights": "loader", "update_weights": "update"}


def __getattr__(name: str) -> Any:
    """Some modules import SGLang, which a trainer and most tests do without."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
