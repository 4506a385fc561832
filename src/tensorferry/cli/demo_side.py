"""One of the demo's two processes. Only they import torch and transformers."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from tensorferry.handoff.job import Report
from tensorferry.integrations.transformers import SendingCache, layouts_of, received_cache
from tensorferry.kv.cache import Cache, PagedCache, StateCache
from tensorferry.kv.endpoint import KVEndpoint
from tensorferry.kv.layout import KVLayout
from tensorferry.tensors.accelerators import check_device

_REQUEST = "demo"


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load the model {name!r}: {error}") from None


class _TimedCache(SendingCache):
    last_update = 0.0

    def update(self, *args: Any, **kwargs: Any) -> Any:
        self.last_update = time.monotonic()
        return super().update(*args, **kwargs)

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        self.last_update = time.monotonic()
        return super().update_recurrent_state(*args, **kwargs)

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        self.last_update = time.monotonic()
        return super().update_conv_state(*args, **kwargs)


class Side:
    def __init__(
        self, name: str, prompt: str, new_tokens: int, transport: str | None, device: str
    ) -> None:
        check_device(device, "torch")
        torch.set_grad_enabled(False)
        transformers.logging.disable_progress_bar()
        with _loading(name):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self._prompt = self._tokenizer(prompt, verbose=False).input_ids
            config = transformers.AutoConfig.from_pretrained(name)
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        if not self._prompt:
            raise ValueError("The prompt is empty.")
        if context and len(self._prompt) + new_tokens > context:
            raise ValueError(
                f"A prompt of {len(self._prompt):,} tokens and {new_tokens:,} new ones do not fit "
                f"this model's context of {context:,}."
            )
        self._new_tokens = new_tokens
        with _loading(name):  # After the checks, since the weights may take minutes to download.
            self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        self._model.to(device)
        self._pool: dict[str, Cache] = {}
        self._blocks = {}
        for group, layout in layouts_of(self._model).items():
            is_paged = isinstance(layout, KVLayout)
            blocks = -(-len(self._prompt) // layout.block_size) if is_paged else 1
            kind: Any = PagedCache if is_paged else StateCache
            self._pool[group] = kind.allocate(layout, blocks, framework="torch", device=device)
            self._blocks[group] = np.random.default_rng().permutation(blocks)  # This side's own.
        self._endpoint = KVEndpoint(self._pool, model=name, transport=transport)

    def address(self) -> str:
        return self._endpoint.address

    def connect(self, address: str) -> int:
        self._link = self._endpoint.connect([address])
        return len(self._prompt)

    def prefill(self) -> tuple[int, float]:
        """The first new token, and when the last layer's keys or state were computed."""
        cache = _TimedCache(self._model, self._pool, self._link, _REQUEST, self._blocks)
        token = self._next_token(self._prompt, cache)
        cache.wait()
        return token, cache.last_update

    def receive(self) -> tuple[float, Report]:
        tokens = len(self._prompt)
        report = self._endpoint.expect(_REQUEST, self._blocks, tokens).wait(timeout=None)
        self._cache = received_cache(self._model, self._pool, self._blocks, tokens)
        return time.monotonic(), report

    def decode(self, first_token: int) -> tuple[list[int], str]:
        tokens = self._continue(first_token, self._cache)
        return tokens, self._tokenizer.decode(tokens, skip_special_tokens=True)

    def recompute(self) -> tuple[list[int], float]:
        """The tokens with no hand-off, and the seconds that prefill took."""
        cache = transformers.DynamicCache(config=self._model.config)
        started = time.monotonic()
        first_token = self._next_token(self._prompt, cache)
        seconds = time.monotonic() - started
        return self._continue(first_token, cache), seconds

    def _next_token(self, tokens: list[int], cache: Any) -> int:
        inputs = torch.tensor([tokens], device=self._model.device)
        output = self._model(inputs, cache=cache, use_cache=True, logits_to_keep=1)
        return int(output.logits[0, -1].argmax())

    def _continue(self, first_token: int, cache: Any) -> list[int]:
        stops = np.ravel(self._model.generation_config.eos_token_id).tolist()
        tokens = [first_token]
        while len(tokens) < self._new_tokens and tokens[-1] not in stops:
            tokens.append(self._next_token(tokens[-1:], cache))
        return tokens
