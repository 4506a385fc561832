"""Finds the LoRA adapters that were replaced, whose name and path no longer identify them."""

import os
from typing import Any, NamedTuple

from tensorferry.integrations.vllm.prefixes import log


class _Loaded(NamedTuple):
    number: int  # vLLM's id.
    files: list[tuple[str, int, int]] | None


class Adapters:
    """Each `adapter` is one of vLLM's LoRARequests."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, str], _Loaded] = {}
        self.replaced: set[tuple[str, str]] = set()

    def is_replaced(self, adapter: Any) -> bool:
        return _name(adapter) in self.replaced

    def requested(self, adapter: Any) -> None:
        """A request makes vLLM read the adapter if its id is new, or if it asks for that."""
        known = self._loaded.get(_name(adapter))
        if known is None or known.number != adapter.lora_int_id or adapter.load_inplace:
            self.load(adapter, is_announced=False)

    def load(self, adapter: Any, *, is_announced: bool) -> None:
        """`is_announced` says that the version has changed already, for this adapter's sake."""
        name, now = _name(adapter), _Loaded(adapter.lora_int_id, _files(adapter.lora_path))
        known, self._loaded[name] = self._loaded.get(name), now
        if known is None or is_announced or name in self.replaced:
            return
        is_reread = known.number != now.number or adapter.load_inplace
        if known.files != now.files or (now.files is None and is_reread):
            self.replaced.add(name)
            log.warning(
                "Adapter %r was replaced under the same path, so its requests do not use the "
                "shared prefix cache until /reset_prefix_cache?reset_external=true.",
                adapter.lora_name,
            )


def _name(adapter: Any) -> tuple[str, str]:
    return adapter.lora_name, adapter.lora_path


def _files(path: str) -> list[tuple[str, int, int]] | None:
    """None if it is no folder here: an adapter from a hub, or one that a trainer sends."""
    try:
        with os.scandir(os.path.expanduser(path)) as entries:
            stats = [(entry.name, entry.stat()) for entry in entries]
    except OSError:
        return None
    return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)
