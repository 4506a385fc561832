"""A vLLM KV connector, for prefill/decode hand-off and a shared prefix cache. See docs/vllm.md."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Few modules import vLLM, so the rest can be used and tested without it."""
    if name != "TensorferryConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tensorferry.integrations.vllm.connector import TensorferryConnector

    return TensorferryConnector
