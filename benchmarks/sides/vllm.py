"""A real vLLM server on the CPU. This runs in the environment of `make test-engines`."""

from huggingface_hub import snapshot_download

from benchmarks.sides import Side, timed
from tensorferry import Store
from tests.engines.servers import connector, vllm

TOKENS = [100 + 37 * number % 40_000 for number in range(1900)]


class Server(Side):
    def __init__(self, stored):
        patterns = ["*.json", "*.safetensors", "*.txt"]
        model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
        self.store, self.loaded = Store(capacity="1GiB") if stored else None, 0
        options = connector(store=self.store.address) if stored else []
        self.server = vllm(model, *options, OMP_NUM_THREADS="2").ready()
        if stored:
            self.server.text(TOKENS, max_tokens=1)

    def prepare(self, job):
        self.server.forget()

    def run(self, job):
        seconds, self.text = timed(self.server.text, TOKENS, max_tokens=1)
        return [seconds]

    def verify(self, job):
        """Returns the token."""
        if self.store:
            before, self.loaded = self.loaded, self.server.counter("loaded_tokens")
            if self.loaded == before:
                raise ValueError("vLLM loaded nothing from the store.")
        return self.text
