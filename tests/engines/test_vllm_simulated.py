"""What needs a GPU, on vLLM's real scheduler: drafters, sparse attention, DCP, sleep and events."""

import random

import pytest
import torch

from tensorferry import Store
from tests.engines.families import FAMILIES, TOKENS
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(300)]

PROMPT, REMOTE_DECODE = TOKENS[:150], {"do_remote_decode": True}


def models():
    from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager as DFlash
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager as Full
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager as Sliding
    from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec, SparseCacheRole

    from tests.engines.simulated_gpu import BLOCK_SIZE, Layer

    def heads(count, size=BLOCK_SIZE):
        return AttentionSpec(size, num_kv_heads=count, head_size=8, dtype=torch.float16)

    def latent(width, dtype, **more):
        facts = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": width, "dtype": dtype}
        return Full.layer_config(MLAAttentionSpec(BLOCK_SIZE, **facts, **more))

    plain = Layer(Full.layer_config(heads(2)), "FLASH_ATTN")
    indexer = latent(132, torch.uint8, cache_role=SparseCacheRole.INDEXER)
    sliding = Sliding.layer_config(heads(4), sliding_window=40)
    return {
        "plain": {"0": plain, "1": plain},
        "drafter": {"0": plain, "1": Layer(Full.layer_config(heads(4)), "FLASH_ATTN", 1)},
        "drafter of three": {"0": plain, "1": plain._replace(lookahead=3)},
        "sparse": {
            "0": Layer(latent(576, torch.bfloat16), "FLASHMLA_SPARSE"),
            "0.indexer": Layer(indexer, "DEEPSEEK_V32_INDEXER"),
        },
        "latent": {"0": Layer(latent(576, torch.bfloat16), "FLASH_ATTN_MLA")},
        "dflash": {
            "0": plain,
            "1": Layer(DFlash.layer_config(heads(2), sliding_window=32), "FLASH_ATTN"),
        },
        "unequal pages": {"0": plain, "1": Layer(sliding, "FLASH_ATTN")},
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    FAMILIES["llama"].build(path := tmp_path_factory.mktemp("model"))
    return path


@pytest.fixture
def engine(closing, folder):
    from tests.engines.simulated_gpu import Engine

    return lambda model="plain", **options: closing(Engine(folder, models()[model], **options))


@pytest.fixture
def store(closing):
    return closing(Store(capacity="64MiB"))


def hand_off(prefill, decode, prompt=PROMPT):
    decode.generate(prompt, 4, prefill.generate(prompt, params=REMOTE_DECODE)[1])
    assert decode.take("fetched_bytes") == prefill.take("sent_bytes") > 0


CASES = [
    ("drafter", {}),
    ("drafter of three", {}),
    ("sparse", {}),
    ("sparse", {"tp": 2}),
    ("latent", {"tp": 2, "dcp": 2}),
    ("plain", {"tp": 2, "dcp": 2}),
    ("unequal pages", {}),
    ("dflash", {}),
]


@pytest.mark.parametrize(("model", "parallel"), CASES)
def test_every_entry_is_right_after_a_hand_off_and_after_a_load(engine, store, model, parallel):
    prefill, decode, other = (engine(model, store=store.address, **parallel) for _ in range(3))
    hand_off(prefill, decode)
    ranks = parallel.get("tp", 1)
    reply, _ = other.generate(PROMPT, 50)
    assert other.take("loaded_tokens") >= 128 * ranks
    decode.generate([*reply, 1, 2, 3])
    assert decode.take("loaded_tokens") >= 32 * ranks


def test_the_double_notices_a_wrong_entry(engine):
    prefill, decode = engine("sparse"), engine("sparse")
    _, params = prefill.generate(PROMPT, params=REMOTE_DECODE)
    prefill.ranks[0].tensors["0.indexer"].zero_()
    with pytest.raises(AssertionError, match=r"0\.indexer"):
        decode.generate(PROMPT, params=params)


@pytest.mark.parametrize(("same", "loaded"), [(64, 48), (65, 64)])
def test_a_drafters_block_serves_only_prompts_with_the_same_next_token(engine, store, same, loaded):
    first, second = (engine("drafter", store=store.address) for _ in range(2))
    first.generate(PROMPT)
    first.settle()
    second.generate(PROMPT[:same] + [1] * 20)
    assert second.take("loaded_tokens") == loaded


def test_engines_that_slept_hand_off_and_share_again(engine, store):
    store.set("version", 1)
    settings = {"store": store.address, "version_key": "version"}
    prefill, decode = engine(**settings), engine(**settings)
    hand_off(prefill, decode)
    prefill.generate(TOKENS[5:])  # Its saves are still held.
    store.set("version", 2)
    for each in prefill, decode:
        each.core.sleep(1)
        each.core.wake_up()
    hand_off(prefill, decode)
    (late := engine(**settings)).generate(PROMPT)
    assert late.take("loaded_tokens") == 144


def test_a_reset_straight_after_a_request_succeeds(engine, store):
    one = engine(store=store.address)
    one.generate(PROMPT, 30)
    assert one.core.scheduler.kv_cache_manager.usage > 0
    assert one.core.reset_prefix_cache()
    one.generate(PROMPT)
    assert one.take("loaded_tokens") == 144


def test_a_reset_that_preempts_an_offered_request_succeeds_and_it_is_offered_again(engine):
    prefill, decode = engine(), engine()
    prefill.add(PROMPT, 8, REMOTE_DECODE)
    for _ in range(3):
        prefill.step()
    assert prefill.core.reset_prefix_cache(reset_running_requests=True)
    finished = []
    eventually(lambda: finished.extend(prefill.step()) or finished)
    decode.generate(PROMPT, params=finished[0].kv_transfer_params)
    assert decode.take("fetches") == 1


def test_offered_requests_that_go_on_decoding_can_be_preempted(engine):
    prefill, decode, finished = engine(blocks=40), engine(), {}
    prompts = {prefill.add(TOKENS[n : n + 190], 100, REMOTE_DECODE): n for n in range(3)}
    for _ in range(2000):
        finished |= {each.request_id: each.kv_transfer_params for each in prefill.step()}
        for request in [each for each in prompts if each.request_id in finished]:
            decode.generate(TOKENS[prompts.pop(request) :][:190], 1, finished[request.request_id])
    assert (prompts, decode.take("fetches")) == ({}, 3)


@pytest.mark.parametrize("mode", ["keep", "abort"])
def test_an_engine_with_a_running_offer_becomes_idle_and_sleeps(engine, mode):
    prefill = engine()
    prefill.add(PROMPT, 50, REMOTE_DECODE)
    for _ in range(3):
        prefill.step()
    assert not prefill.core.scheduler.connector.has_pending_push_work()
    prefill.core.sleep(1, mode)
    assert prefill.core.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("model", ["plain", "unequal pages"])
def test_requests_that_crowd_a_small_cache_store_only_right_blocks(engine, store, model):
    prompts = [TOKENS[:40] + TOKENS[number : number + 90] for number in range(8)]
    for blocks in 48, 96:
        one = engine(model, store=store.address, blocks=blocks)
        requests = [one.add(prompt, 60) for prompt in prompts]
        while not all(request.is_finished() for request in requests):
            one.step()
        one.settle()
        assert one.core.scheduler.kv_cache_manager.usage == 0
        prompts = [list(request.all_token_ids) for request in requests]
    assert one.take("loaded_tokens") > 0


@pytest.mark.parametrize("model", ["unequal pages", "drafter", "dflash"])
def test_random_traffic_with_aborts_resets_and_evictions_meets_no_wrong_entry(engine, store, model):
    choose, texts, running, offered = random.Random(1), [TOKENS[:200]], {}, {}
    engines = prefill, decode = [engine(model, store=store.address, blocks=90, ttl=1) for _ in "pd"]
    for _ in range(1000):
        if choose.random() < 0.12 and len(running) < 8:
            prompt = choose.choice(texts)[: choose.choice([1, 16, 17, 32, 49, 97, 220])]
            prompt += choose.choices(range(500), k=choose.choice([0, 1, 15, 40]))
            if choose.random() < 0.5:
                offered[prefill.add(prompt, 1, REMOTE_DECODE).request_id] = prompt
            else:
                one = choose.choice(engines)
                running[one.add(prompt, choose.randrange(1, 40))] = one
        if running and choose.random() < 0.04:
            request = choose.choice(list(running))
            running[request].core.abort_requests([request.request_id])
        if choose.random() < 0.01:
            choose.choice(engines).core.reset_prefix_cache()
            store.delete(*store.keys()[::4])
        for output in prefill.step():
            if prompt := offered.pop(output.request_id, None):
                running[decode.add(prompt, 20, output.kv_transfer_params)] = decode
        decode.step()
        for request in [each for each in running if each.is_finished()]:
            texts.append(list(request.all_token_ids))
            del running[request]
    assert min(decode.take("fetches"), prefill.take("loaded_tokens")) > 0
    assert [each.core.scheduler.kv_cache_manager.usage for each in engines] == [0, 0]


def test_routers_hear_of_stored_and_evicted_blocks(engine, store):
    one = engine(store=store.address, events=True)

    def blocks(medium, kind="BlockStored"):
        events = (e for e in one.events if e.medium == medium and type(e).__name__ == kind)
        return [each for event in events for each in event.block_hashes]

    tokens, _ = one.generate(PROMPT, 30)
    one.settle()
    assert blocks("CPU") == blocks("GPU") != []
    ours = [event for event in one.events if event.medium == "CPU"]
    assert [token for event in ours for token in event.token_ids] == tokens[:176]
    assert ours[1].parent_block_hash == ours[0].block_hashes[-1]
    store.delete(*store.keys())
    eventually(lambda: one.generate([1]) and blocks("CPU", "BlockRemoved") == blocks("CPU"))
