import pytest

from tensorferry import Store
from tests.engines.servers import connector, prompt, vllm

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

LONG = prompt(1, 500)


def test_a_restarted_engine_reuses_a_stored_prefix(closing, smollm):
    store = closing(Store(capacity="1GiB"))
    store.set("weights/version", "step-1")
    options = connector(store=store.address, version_key="weights/version")
    with vllm(smollm, *options, "--max-num-batched-tokens", "200", PYTHONHASHSEED="1") as first:
        reply = first.ready().complete(LONG)
        text, whole = reply["choices"][0]["text"], reply["usage"]["prompt_tokens"] // 32 * 32
        assert (first.figure("saved_tokens"), first.figure("loaded_tokens")) == (whole, 0)

    second = closing(vllm(smollm, *options, PYTHONHASHSEED="2")).ready()
    assert second.text(LONG) == text
    assert (second.figure("saved_tokens"), second.figure("loaded_tokens")) == (0, whole)

    def loaded(**more):
        second.forget()
        before = second.figure("loaded_tokens")
        assert second.text(LONG, **more) == text
        return second.figure("loaded_tokens") - before

    assert [loaded(cache_salt="tenant") for _ in range(2)] == [0, whole]
    store.set("weights/version", "step-2")
    second.forget(external=True)
    assert [loaded(), loaded()] == [0, whole]
    store.close()
    assert loaded() == 0
