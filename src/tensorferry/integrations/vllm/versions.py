"""Which weights the engine's blocks belong to, across resets, updates and replaced adapters."""

import secrets
from typing import Any

from tensorferry.errors import TensorferryError
from tensorferry.integrations.vllm.adapters import Adapters
from tensorferry.integrations.vllm.prefixes import FailSafePrefixCache, log
from tensorferry.integrations.vllm.settings import Settings
from tensorferry.kv.prefix import PrefixCache
from tensorferry.store.client import Store


class Versions:
    """`stored` is the version of the prefix cache's blocks, and `handed_off` that of hand-offs.

    While the engine has a version that WeightSync published, both are its label.
    """

    def __init__(
        self, settings: Settings, store: Store | None, prefixes: FailSafePrefixCache | None
    ) -> None:
        self._settings, self._store, self._prefixes = settings, store, prefixes
        self._named = self.stored = self.handed_off = self._read()
        self._adapters = Adapters()
        self._is_suspended = False  # vLLM may hold blocks of weights other than the version's.
        self._is_just_reset = False  # Nothing was computed or loaded since a clean reset.
        self._label: str | None = None

    def on_request(self, request: Any) -> None:
        if request.lora_request and self._prefixes:
            self._adapters.requested(request.lora_request)

    def on_allocation(self) -> None:
        self._is_just_reset = False

    def may_share(self, request: Any) -> bool:
        adapter = request.lora_request
        return not (self._is_suspended or (adapter and self._adapters.is_replaced(adapter)))

    def load(self, label: str, *, is_clean: bool) -> None:
        """The weights are now those that WeightSync published under this label."""
        if label != self._label:
            self._adapters.replaced.clear()
        self._label, self._is_suspended, self._is_just_reset = label, not is_clean, is_clean
        self.stored = self.handed_off = label if is_clean else secrets.token_hex(16)

    def reset(self, *, is_clean: bool) -> None:
        """The weights may have changed. `is_clean` says that vLLM holds no block of the old ones.

        Other engines may go on saving under the old version. So unless the new weights have been
        given a name, the version under which this engine stores is its own.
        """
        if self._label:  # Then they have not.
            return self.load(self._label, is_clean=True) if is_clean else None
        old, self.stored = self._named, secrets.token_hex(16)
        self._is_suspended, self._is_just_reset = not is_clean, is_clean
        self._adapters.replaced.clear()
        try:
            self._named = self._read()
        except (TensorferryError, ValueError) as error:
            log.warning("Cannot read the weight version: %s", error)
        self.handed_off = self._named if is_clean else self.stored
        if self._named != old and is_clean:
            self.stored = self._named
        elif self._prefixes:  # A restart brings the old version back, maybe with new weights.
            self._prefixes.attempt(old, PrefixCache.clear)

    def update_weights(self) -> None:
        """The weights are about to change. Trainers reset the caches before that, or after it."""
        if self._label:
            self._label = None
            self.reset(is_clean=self._is_just_reset)
        if self._is_suspended or not self._prefixes or self._was_reset_for_update():
            return
        self._is_suspended = True
        log.warning(
            "The weights are being updated, so the shared prefix cache is off until "
            "/reset_prefix_cache?reset_external=true."
        )

    def load_adapter(self, adapter: Any) -> None:
        if self._prefixes:
            self._adapters.load(adapter, is_announced=self._was_reset_for_update())

    def _read(self) -> str | None:
        if self._store is None or (key := self._settings.version_key) is None:
            return self._settings.version
        version = self._store.get(key)
        if not isinstance(version, str | int):
            raise ValueError(f"The store's {key!r} must be a str or int that names the weights.")
        return str(version)

    def _was_reset_for_update(self) -> bool:
        try:
            return self._is_just_reset and not self._label and self._read() == self._named
        except (TensorferryError, ValueError):
            return False
