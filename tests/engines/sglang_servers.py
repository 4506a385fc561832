"""SGLang's real servers and its router, as processes on loopback."""

import json
import os
import secrets
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tensorferry.integrations.sglang import update_weights
from tests.engines.servers import Server, free_port

PAGE = 16
OPTIONS = (
    "--served-model-name m --device cpu --dtype float32 --attention-backend torch_native "
    f"--max-total-tokens 2048 --page-size {PAGE} --admin-api-key key --sleep-on-idle "
    "--custom-weight-loader tensorferry.integrations.sglang.load_weights"
)


def storage(store, layout="layer_first", **more):
    """The options for HiCache on this store."""
    backend = {
        "backend_name": "tensorferry",
        "module_path": "tensorferry.integrations.sglang",
        "class_name": "TensorferryStorage",
        "interface_v1": 1,
        "store": store.address,
        "prefetch_threshold": PAGE,
    }
    return [
        *("--enable-hierarchical-cache", "--hicache-io-backend", "direct"),
        *("--hicache-mem-layout", layout, "--hicache-storage-backend", "dynamic"),
        *("--hicache-storage-prefetch-policy", "wait_complete"),
        *("--hicache-storage-backend-extra-config", json.dumps(backend | more)),
    ]


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    text: str | None = None

    @classmethod
    def of(cls, reply):
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        return cls(reply["output_ids"], logprobs, reply.get("text"))

    def matches(self, other):
        """A few wrong bytes may leave the text as it is, but not its probabilities."""
        is_close = self.logprobs == pytest.approx(other.logprobs, abs=2e-3)
        return is_close and (self.tokens, self.text) == (other.tokens, other.text)


class Generating(Server):
    HEADERS = (*Server.HEADERS, ("Authorization", "Bearer key"))

    def reply(self, prompt, tokens=8, timeout=300, **more):
        """`prompt` is text or token ids."""
        body = {"text" if isinstance(prompt, str) else "input_ids": prompt}
        body["sampling_params"] = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        try:
            return json.loads(
                self.call("/generate", body | {"return_logprob": True} | more, timeout)
            )
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from None

    def answer(self, prompt, **more):
        return Answer.of(self.reply(prompt, **more))


class SGLang(Generating):
    def __init__(self, model, *options, launcher="sglang_on_cpu", **environment):
        command = "-m", f"tests.engines.{launcher}", "--model-path", model, *OPTIONS.split()
        # Otherwise each check of its health generates a token.
        environment = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"} | environment
        environment["SGLANG_MAMBA_CONV_DTYPE"] = "float32"  # It does not follow --dtype.
        super().__init__("python", *command, *options, **environment)

    def flush(self):
        """Empties SGLang's own caches, once its writes to storage have ended."""
        self.call("/flush_cache?timeout=60", {})

    def update(self, model, **more):
        self.call("/update_weights_from_disk", {"model_path": str(model)} | more)

    def load(self, sync, store, version, **more):
        update_weights(self.url, store.address, sync.name, version, api_key="key", **more)

    def stop(self):
        os.killpg(self.process.pid, signal.SIGSTOP)  # The group that this server leads.

    def resume(self):
        os.killpg(self.process.pid, signal.SIGCONT)


class Side(SGLang):
    """A prefill or a decode server."""

    def __init__(self, mode, model, *options, bootstrap_port=None, transport="1", **more):
        self.bootstrap_port = bootstrap_port or free_port()
        super().__init__(
            model,
            *("--disaggregation-mode", mode, "--max-running-requests", "8", "--enable-metrics"),
            *("--disaggregation-bootstrap-port", str(self.bootstrap_port)),
            *("--disaggregation-decode-retraction-backup", "cpu_tensor") * (mode == "decode"),
            *options,
            TENSORFERRY_SGLANG_HANDOFF=transport,
            **more,
        )

    def bytes(self, direction):
        """By transport."""
        start = f'sglang:tensorferry_{direction}_bytes_total{{transport="'
        lines = (line for line in self.call("/metrics").splitlines() if line.startswith(start))
        return {line.split('"')[1]: int(float(line.split()[-1])) for line in lines}


class Pair:
    """Does a router's part, but never retries, so that each failure shows."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self._threads = ThreadPoolExecutor(32)

    def start(self, prompt, room=None, **more):
        """The future of decode's answer."""
        more |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.prefill.bootstrap_port}
        more["bootstrap_room"] = room or secrets.randbits(62)
        self._threads.submit(self.prefill.reply, prompt, **more)
        return self._threads.submit(self.decode.answer, prompt, **more)

    def answer(self, prompt, **more):
        return self.start(prompt, **more).result(300)

    def answer_once_recovered(self, prompt, seconds=60):
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self.answer(prompt, timeout=20)
            except (RuntimeError, TimeoutError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)


class Router(Generating):
    def __init__(self, prefill, decode):
        super().__init__(
            *("python", "-m", "sglang_router.launch_router", "--pd-disaggregation"),
            *("--prefill", prefill.url, str(prefill.bootstrap_port), "--decode", decode.url),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        )

    def call(self, path, *arguments, **options):
        """It is healthy before it has found its workers."""
        return super().call("/readiness" if path == "/health" else path, *arguments, **options)
