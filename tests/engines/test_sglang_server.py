"""SGLang's real server on the CPU, with its weights updated under it."""

import json

import pytest

from tensorferry import Store
from tests.engines import sglang_servers
from tests.engines.checkpoints import negated
from tests.engines.servers import prompt
from tests.store.conftest import serve  # noqa: F401
from tests.store.test_stopped_node import stopped
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

PROMPT = prompt(1, 60)
# What the keys of version 0.1.0 start with, for this server.
RELEASED = "sglang/1/e9caf439ea10f9e62791f3740b7a3476/ebadbe7bf0787202a6c02706de199542"


class SGLang(sglang_servers.SGLang):
    def __init__(self, model, store, *options):
        super().__init__(model, *sglang_servers.storage(store), *options)

    def generate(self):
        """The text, and whether any of the prompt came from a cache."""
        options = {"max_new_tokens": 8, "temperature": 0}
        reply = json.loads(self.call("/generate", {"text": PROMPT, "sampling_params": options}))
        return reply["text"], reply["meta_info"]["cached_tokens"] > 0

    def twice(self):
        first = self.generate()
        self.flush()
        second = self.generate()
        self.flush()
        return [first, second]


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


def test_a_stopped_node_costs_hits_but_no_request(closing, smollm, serve):  # noqa: F811
    node = serve(capacity="64MiB")
    options = sglang_servers.storage(node, store_timeout=1)
    server = closing(SGLang(smollm, node, *options)).ready()
    [(text, _), hit] = server.twice()
    assert hit == (text, True)
    with stopped(node.pid):
        assert server.twice() == [(text, False)] * 2
    eventually(lambda: server.twice() == [hit, hit], 60)


def test_the_hand_off_stops_a_server_that_would_bypass_it(closing, smollm):
    side = sglang_servers.Side("decode", smollm, "--disaggregation-transfer-backend", "nixl")
    with pytest.raises(RuntimeError, match=r"HANDOFF cannot be combined with .*backend nixl"):
        closing(side).ready()
