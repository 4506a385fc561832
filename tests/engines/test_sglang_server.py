"""SGLang's real server on the CPU, with its weights updated under it."""

import json

import pytest

from tensorferry import Store
from tests.engines.checkpoints import negated
from tests.engines.servers import Server, prompt

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

PAGE = 16
OPTIONS = (
    "--served-model-name m --device cpu --dtype float32 --attention-backend torch_native "
    f"--max-total-tokens 2048 --page-size {PAGE} --admin-api-key key --enable-hierarchical-cache "
    "--hicache-io-backend direct --hicache-mem-layout layer_first "
    "--hicache-storage-prefetch-policy wait_complete --hicache-storage-backend dynamic"
)
PROMPT = prompt(1, 60)
# What the keys of version 0.1.0 start with, for this server.
RELEASED = "sglang/1/e9caf439ea10f9e62791f3740b7a3476/ebadbe7bf0787202a6c02706de199542"


class SGLang(Server):
    HEADERS = (*Server.HEADERS, ("Authorization", "Bearer key"))

    def __init__(self, model, store, *options):
        backend = {
            "backend_name": "tensorferry",
            "module_path": "tensorferry.integrations.sglang",
            "class_name": "TensorferryStorage",
            "interface_v1": 1,
            "store": store.address,
            "prefetch_threshold": PAGE,
        }
        super().__init__(
            *("python", "-m", "tests.engines.sglang_on_cpu", "--model-path", model),
            *("--hicache-storage-backend-extra-config", json.dumps(backend)),
            *OPTIONS.split(),
            *options,
        )

    def generate(self):
        """The text, and whether any of the prompt came from a cache."""
        options = {"max_new_tokens": 8, "temperature": 0}
        reply = json.loads(self.call("/generate", {"text": PROMPT, "sampling_params": options}))
        return reply["text"], reply["meta_info"]["cached_tokens"] > 0

    def flush(self):
        """Empties SGLang's own caches, once its writes to storage have ended."""
        self.call("/flush_cache?timeout=60", {})

    def twice(self):
        first = self.generate()
        self.flush()
        second = self.generate()
        self.flush()
        return [first, second]

    def update(self, model, **more):
        self.call("/update_weights_from_disk", {"model_path": str(model)} | more)


def shares(store):
    return {key.rpartition("/")[0] for key in store.keys()}  # noqa: SIM118


def test_pages_follow_the_weights(closing, smollm, tmp_path):
    store, other = closing(Store(capacity="256MiB")), negated(smollm, tmp_path)
    server = closing(SGLang(smollm, store)).ready()
    [(text, _), _] = first = server.twice()
    miss, hit = (text, False), (text, True)
    assert first == [miss, hit]
    assert shares(store) == {RELEASED}

    server.update(other)
    assert server.twice() == [miss, hit]
    server.update(smollm, weight_version="step-1")
    assert server.twice() == [miss, hit]
    server.update(other, weight_version="step-1")  # A name that stays names nothing.
    assert server.twice() == [miss, hit]
    server.update(smollm, weight_version="step-2", flush_cache=False)  # Flushed beforehand.
    assert server.twice() == [miss, hit]

    # SGLang itself goes on with the old weights' pages here. Nothing built on them is stored.
    server.generate()
    server.update(other, weight_version="step-3", flush_cache=False)
    before = shares(store)
    server.call("/generate", {"text": PROMPT * 2, "sampling_params": {"max_new_tokens": 1}})
    server.flush()
    assert shares(store) == before
    assert server.twice() == [miss, hit]

    # Weights written in a session, by a transport of the trainer's own.
    server.call("/begin_weight_update", {})
    server.call("/end_weight_update", {})
    assert server.twice() == [miss, hit]

    late = closing(SGLang(other, store, "--weight-version", "step-3")).ready()
    assert late.generate() == hit
    late.flush()
    late.update(smollm, weight_version="step-1")
    assert late.generate() == hit


def test_longrope_past_its_original_context_is_refused_at_the_start(closing, smollm):
    rope = {"rope_type": "longrope", "rope_theta": 1e5, "original_max_position_embeddings": 512}
    rope |= {"short_factor": [1] * 32, "long_factor": [4] * 32}
    options = "--json-model-override-args", json.dumps({"rope_parameters": rope})
    with pytest.raises(RuntimeError, match="--context-length 512"):
        closing(SGLang(smollm, closing(Store(capacity="16MiB")), *options)).ready()
