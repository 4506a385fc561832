"""Unequal TP, windows and recurrent states, in SGLang's real servers."""

import collections

import pytest

from tensorferry import Store
from tests.engines.families import TOKENS, greedy
from tests.engines.sglang_families import MODELS
from tests.engines.sglang_servers import Answer, Pair, SGLang, Side, storage

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PROMPTS = TOKENS, TOKENS[::-1][:150], TOKENS[5:42]


def build(name, folder):
    """The model in transformers, and its options."""
    return MODELS[name].build(folder), ["--skip-tokenizer-init", *MODELS[name].options]


@pytest.mark.parametrize(
    ("name", "sizes", "transport"),
    [("llama", (2, 1), "process"), ("gemma3", (1, 2), "tcp"), ("lfm2", (1, 1), "process")],
)
def test_decode_answers_as_transformers_does(closing, tmp_path, name, sizes, transport):
    model, options = build(name, tmp_path)
    expected = [Answer(*greedy(model, prompt)) for prompt in PROMPTS]
    options += "--chunked-prefill-size", "128"
    sides = [
        closing(Side(mode, tmp_path, *options, "--tp-size", str(size), transport=transport))
        for mode, size in zip(("prefill", "decode"), sizes, strict=True)
    ]
    pair = Pair(*(side.ready() for side in sides))
    for answer, wanted in zip(list(map(pair.start, PROMPTS)), expected, strict=True):
        assert answer.result(300).matches(wanted), (answer.result(), wanted)
    assert list(pair.decode.bytes("received")) == [transport]
    assert pair.decode.bytes("received") == pair.prefill.bytes("sent")


@pytest.mark.parametrize(
    ("name", "layout"), [("gemma3", "layer_first"), ("lfm2", "page_first_direct")]
)
def test_a_hybrid_models_prefix_comes_back_from_storage(closing, tmp_path, name, layout):
    (model, options), store = build(name, tmp_path), closing(Store(capacity="256MiB"))
    server = closing(SGLang(tmp_path, *storage(store, layout), *options)).ready()
    longer = [*TOKENS, 1, 2]
    expected = Answer(*greedy(model, longer))

    def is_hit():
        """Whether most of the prompt was stored, and whether the answer is right."""
        server.flush()
        reply = server.reply(longer)
        return reply["meta_info"]["cached_tokens"] > 250, Answer.of(reply).matches(expected)

    server.reply(TOKENS, tokens=1)
    assert is_hit() == (True, True)

    server.flush()
    pools = collections.defaultdict(list)
    for key in store:
        pools[key.rpartition("/")[0]].append(key)
    [further, _] = sorted(pools.values(), key=len)
    for key in further:
        description, data = store[key]
        store[key] = description, data * 0
    assert is_hit() == (True, False)  # So the window or the state does come from the store.
    server.flush()
    store.delete(*further)
    assert is_hit() == (False, True)
