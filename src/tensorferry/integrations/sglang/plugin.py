"""The entry point that every SGLang process runs. Without its variable, it does nothing."""

import importlib.metadata
import pkgutil

from tensorferry.errors import TensorferryError, Unavailable
from tensorferry.integrations.sglang.settings import VARIABLE, handoff_options

VERSIONS = ("1.0.1",)  # The hand-off extends SGLang's internals, so each needs a test run.

_ENGINE = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine"
_CONNECTION = "sglang.srt.disaggregation.mooncake.conn"


def register() -> None:
    """SGLang would only log an exception, and go on without the hand-off that was asked for."""
    try:
        if handoff_options():
            _check_version(importlib.metadata.version("sglang"))
            _replace_classes()
    except (TensorferryError, ValueError, ImportError, AttributeError) as error:
        raise SystemExit(f"tensorferry cannot serve SGLang's hand-off. {error}") from error


def _check_version(found: str) -> None:
    if found.partition("+")[0].partition(".post")[0] not in VERSIONS:
        raise Unavailable(
            f"It fits SGLang {' and '.join(VERSIONS)}, but this is {found}. Install that version "
            f"or another tensorferry, or unset {VARIABLE}."
        )


def _replace_classes() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from tensorferry.integrations.sglang import handoff

    handoff.check_fit()
    for target, replacement in {
        f"{_ENGINE}.MooncakeTransferEngine": handoff.Engine,
        f"{_CONNECTION}.MooncakeKVManager": handoff.Manager,
        f"{_CONNECTION}.MooncakeKVReceiver": handoff.Receiver,
    }.items():
        pkgutil.resolve_name(target)
        HookRegistry.register(target, replacement, HookType.REPLACE)
    pkgutil.resolve_name(target := f"{_ENGINE}.maybe_init_shared_mooncake_transfer_engine")
    HookRegistry.register(target, lambda **_: handoff.check_server(), HookType.BEFORE)
