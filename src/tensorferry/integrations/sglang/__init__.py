"""A storage backend for SGLang's HiCache. See docs/sglang.md."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Only `storage` imports SGLang at once, so the rest can be tested without it."""
    if name != "TensorferryStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tensorferry.integrations.sglang.storage import TensorferryStorage

    return TensorferryStorage
