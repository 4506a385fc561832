import pytest

from tensorferry import Store
from tests.engines.checkpoints import negated, value_adapter
from tests.engines.servers import connector, prompt, vllm
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

LONG = prompt(1, 500)


def test_a_restarted_engine_reuses_a_stored_prefix(closing, smollm):
    store = closing(Store(capacity="1GiB"))
    store.set("weights/version", "step-1")
    options = connector(store=store.address, version_key="weights/version")
    with vllm(smollm, *options, "--max-num-batched-tokens", "200", PYTHONHASHSEED="1") as first:
        reply = first.ready().complete(LONG)
        text = reply["choices"][0]["text"]
        eventually(first.is_idle)
        whole = (reply["usage"]["total_tokens"] - 1) // 32 * 32
        assert (first.counter("saved_tokens"), first.counter("loaded_tokens")) == (whole, 0)

    second = closing(vllm(smollm, *options, PYTHONHASHSEED="2")).ready()
    whole = (reply["usage"]["prompt_tokens"] - 1) // 32 * 32
    assert second.text(LONG) == text
    assert (second.counter("saved_tokens"), second.counter("loaded_tokens")) == (0, whole)

    def loaded(**more):
        second.forget()
        before = second.counter("loaded_tokens")
        assert second.text(LONG, **more) == text
        return second.counter("loaded_tokens") - before

    assert [loaded(cache_salt="tenant") for _ in range(2)] == [0, whole]
    store.set("weights/version", "step-2")
    second.forget(external=True)
    assert [loaded(), loaded()] == [0, whole]
    store.close()
    assert loaded() == 0


def test_blocks_follow_the_weights(closing, smollm, tmp_path):
    store, other = closing(Store(capacity="1GiB")), negated(smollm, tmp_path)
    store.set("weights/version", "step-1")
    options = connector(store=store.address, version_key="weights/version")
    server, short = closing(vllm(smollm, *options)).ready(), prompt(1, 60)
    text = server.text(short)

    def update(model):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
        server.call("/collective_rpc", body)

    def loads():
        server.forget()
        before = server.counter("loaded_tokens")
        assert server.text(short) == text
        return server.counter("loaded_tokens") > before

    assert loads()
    update(other)
    assert [loads(), loads()] == [False, False]
    store.set("weights/version", "step-2")
    server.forget(external=True)
    assert [loads(), loads()] == [False, True]

    store.set("weights/version", "step-3")
    server.call("/pause", {})  # It resets the caches, before the update.
    update(smollm)
    server.call("/resume", {})
    assert [loads(), loads()] == [False, True]


def test_an_adapter_replaced_in_place_gets_no_old_blocks(closing, smollm, tmp_path):
    options = *connector(store=closing(Store(capacity="1GiB")).address), "--enable-lora"
    server = closing(vllm(smollm, *options, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")).ready()

    def load(sign):
        value_adapter(tmp_path, sign)
        body = {"lora_name": "a", "lora_path": str(tmp_path), "load_inplace": True}
        server.call("/v1/load_lora_adapter", body)

    def loads():
        server.forget()
        before = server.counter("loaded_tokens")
        server.text(prompt(1, 60), model="a")
        return server.counter("loaded_tokens") > before

    load(1)
    assert [loads(), loads()] == [False, True]
    load(-1)
    assert [loads(), loads()] == [False, False]
    server.forget(external=True)
    assert [loads(), loads()] == [False, True]
