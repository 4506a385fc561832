"""The connector's two halves, with real endpoints and a real store, driven as vLLM drives them."""

import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tensorferry import KVLayout, LayoutMismatch, Missing, PagedCache, Store
from tensorferry.integrations.vllm import model, settings
from tensorferry.integrations.vllm.scheduler import Scheduler
from tensorferry.integrations.vllm.worker import Worker
from tests.support import eventually

LAYOUT = KVLayout(2, 2, 4, 4, "int32", value_dim=0, encoding="packed")
PROMPT = list(range(100, 118))
REMOTE_DECODE = {"do_remote_decode": True}


def request(name="r", tokens=PROMPT, params=None, **more):
    facts = {"lora_request": None, "cache_salt": None, "mm_features": [], "prompt_embeds": None}
    return SimpleNamespace(
        request_id=name,
        all_token_ids=tokens,
        num_prompt_tokens=len(tokens),
        num_computed_tokens=0,
        kv_transfer_params=params,
        resumable=False,
        status=SimpleNamespace(name="FINISHED_LENGTH_CAPPED"),
        **facts | more,
    )


class Engine:
    """A token's keys are its id, plus 1,000 times the head."""

    def __init__(self, tp=1, split=1, **options):
        config, self.split = settings.parse(options), split
        layouts = [dataclasses.replace(LAYOUT, tp_size=tp, tp_rank=rank) for rank in range(tp)]
        self.caches = [PagedCache.allocate(layout, 16) for layout in layouts]
        self.workers = [Worker(config, "m", cache) for cache in self.caches]
        cards = [worker.card for worker in self.workers]
        self.scheduler = Scheduler(config, "m", cards, 4 * split, produces=True, consumes=True)
        self.table = [5, 1, 3, 7, 0][: -(-5 // split)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for half in (self.scheduler, *self.workers):
            half.close()

    def cells(self, count):
        for rank, cache in enumerate(self.caches):
            for token in range(count):
                block, slot = divmod(token, 4 * self.split)
                for keys in cache.keys:
                    for head, cell in enumerate(
                        keys[self.table[block] * self.split + slot // 4, slot % 4]
                    ):
                        yield token, 1000 * (head + rank * 2 // len(self.caches)), cell

    def holds(self, start, stop):
        return all(
            (cell == (PROMPT[token] + head if token >= start else 0)).all()
            for token, head, cell in self.cells(stop)
        )

    def step(self, scheduled=None):
        orders = pickle.loads(
            pickle.dumps(self.scheduler.step(scheduled or {}, lambda _: self.table))
        )
        for worker in self.workers:
            worker.start(orders)
            worker.save(orders)

    def results(self, kind, finished=()):
        """Waits for each rank to report request r, and says whether any has failed."""
        found = [[] for _ in self.workers]

        def all_reported():
            for seen, worker in zip(found, self.workers, strict=True):
                result = worker.poll(set(finished))
                seen += [name in result.failed for name in getattr(result, kind)]
            return all(found)

        eventually(all_reported, 30)
        assert list(map(len, found)) == [1] * len(found)
        return "failed" if [True] in found else "done"

    def admit(self, each, computed=0):
        self.scheduler.add(each)
        count = self.scheduler.available(each, computed)
        assert self.scheduler.available(each, computed) == count
        self.scheduler.allocated(each, self.table, count)
        return count

    def prefill(self, each):
        """Returns the parameters for decode. Its workers have not offered yet."""
        self.admit(each, len(PROMPT) - 1)
        for token, head, cell in self.cells(len(PROMPT)):
            cell[:] = PROMPT[token] + head
        self.step({each.request_id: len(PROMPT)})
        return self.scheduler.finish(each, self.table)

    def matches(self, **more):
        self.scheduler.add(each := request("probe", **more))
        count = self.scheduler.available(each, 0)
        self.scheduler.finish(each, [])
        return count


@pytest.fixture
def engine(closing):
    return lambda **options: closing(Engine(**options))


@pytest.fixture
def store(closing):
    return closing(Store(capacity="16MiB"))


@pytest.mark.parametrize(("sizes", "split"), [((1, 1), 1), ((1, 2), 2), ((4, 1), 1), ((2, 4), 1)])
def test_decode_fetches_what_it_lacks_even_before_the_offer(engine, sizes, split):
    prefill, decode = engine(tp=sizes[0]), engine(tp=sizes[1], split=split)
    params = prefill.prefill(request(params=REMOTE_DECODE))
    assert decode.admit(request(params=params), 8) == 9
    decode.step()
    prefill.step()
    assert (decode.results("received"), prefill.results("sent")) == ("done", "done")
    assert decode.holds(8, 17)
    assert decode.workers[0].take_figures()["fetches"] == 1


@pytest.mark.parametrize("how", ["aborted", "already held"])
def test_a_request_that_will_not_fetch_frees_the_offer(engine, how):
    prefill, decode = engine(tp=2, ttl=600), engine(tp=2)
    each = request(params=prefill.prefill(request(params=REMOTE_DECODE)))
    prefill.step()
    if how == "aborted":
        decode.scheduler.add(each)
        assert decode.scheduler.finish(each, []) is None
    else:
        assert decode.admit(each, 17) == 0
    decode.step()
    assert prefill.results("sent") == "done"


def test_an_aborted_prefill_offers_nothing_and_an_unclaimed_offer_expires(engine):
    prefill, aborted = engine(ttl=0.05), request(params=REMOTE_DECODE)
    aborted.status.name = "FINISHED_ABORTED"
    assert prefill.prefill(aborted) is None
    assert prefill.prefill(request()) is None
    prefill.prefill(request(params=REMOTE_DECODE))
    prefill.step()
    prefill.results("sent")
    assert prefill.workers[0].take_figures() == {"offers": 1, "unclaimed_offers": 1}


def test_a_waiting_request_renews_its_offer(engine):
    decode = engine(ttl=1e-9)
    decode.scheduler.add(request(params={"do_remote_prefill": True, "tensorferry_tickets": ["t"]}))
    assert decode.scheduler.step({}, None).renewals == [["t"]]


@pytest.mark.parametrize("how", ["aborted", "timed out", "prefill gone"])
def test_a_fetch_that_cannot_end_is_reported_and_not_tried_again(engine, how):
    prefill, decode = engine(), engine(timeout=0.05 if how == "timed out" else 600)
    each = request(params=prefill.prefill(request(params=REMOTE_DECODE)))
    decode.admit(each)
    decode.step()
    if how == "prefill gone":
        prefill.workers[0].close()
    assert decode.results("received", ["r"] if how == "aborted" else []) == "failed"
    assert decode.scheduler.available(each, 0) == 0


@pytest.mark.parametrize("tickets", [["tf1.e30.forged"], [], None, 7, {"a": 1}, [["x"]]])
def test_forged_tickets_are_a_failed_load(engine, tickets):
    decode, params = engine(), {"do_remote_prefill": True, "tensorferry_tickets": tickets}
    decode.scheduler.add(aborted := request("aborted", PROMPT[1:], params))
    decode.scheduler.finish(aborted, [])
    decode.admit(request(params=params))
    decode.step()
    assert decode.results("received") == "failed"


def image(name, offset=9):
    return [SimpleNamespace(identifier=name, mm_position=SimpleNamespace(offset=offset, length=5))]


def adapter(name="a", path="/a"):
    return SimpleNamespace(lora_name=name, lora_path=path)


OTHERS = [
    {"tokens": [0, *PROMPT[1:]]},
    {"cache_salt": "tenant"},
    {"lora_request": adapter()},
    {"lora_request": adapter(path="/b")},
    {"lora_request": adapter(name="b")},
    {"mm_features": image("cat", 0)},
    {"mm_features": image("dog", 0)},
    {"mm_features": image("dog", 1)},
    {"prompt_embeds": torch.zeros(18, 2)},
    {"prompt_embeds": torch.ones(18, 2)},
]


def test_genuine_tickets_serve_only_their_own_prompt(engine):
    prefill, decode = engine(), engine()
    params = prefill.prefill(request(params=REMOTE_DECODE))
    prefill.step()
    for other in [*OTHERS, {"tokens": [*PROMPT[:-1], 0]}, {}]:
        decode.admit(request(params=params, **other))
        decode.step()
        assert decode.results("received") == ("failed" if other else "done")
        assert decode.holds(0 if not other else 17, 17)
    assert decode.admit(request("another sample", params=params)) == 0


def test_adapters_media_and_salts_never_share_entries(engine, store):
    one = engine(store=store.address)
    for other in [{}, *OTHERS]:
        assert one.matches(**other) == 0
        one.prefill(request(**other))
        assert one.matches(**other) == 16
    assert one.matches(mm_features=image("cat")) == 8


def test_a_stored_prefix_is_loaded_once_and_its_eviction_is_reported(engine, store):
    engine(tp=2, store=store.address).prefill(request())
    second = engine(tp=2, split=2, store=store.address)
    assert second.admit(each := request(), 8) == 8
    second.step()
    assert second.results("received") == "done"
    assert second.holds(8, 16)
    assert second.scheduler.available(each, 0) == 0
    second.admit(request())
    store.delete(store.keys()[0])
    second.step()
    assert second.results("received") == "failed"


def test_each_chunk_saves_the_blocks_that_it_completes(engine, store):
    one, each, counts = engine(store=store.address), request(), []
    one.admit(each)
    for chunk in (3, 7, 8, 1, 1):
        one.step({"r": chunk})
        each.num_computed_tokens += chunk
        counts.append(len(store.keys()))
    assert counts == [0, 2, 4, 4, 4]


def test_after_a_reset_an_engine_shares_only_a_newly_named_version(engine, store):
    with pytest.raises(Missing):
        engine(store=store.address, version_key="version")
    store.set("version", 1)
    a, b, stale, busy = (engine(store=store.address, version_key="version") for _ in range(4))
    a.prefill(request())
    a.scheduler.reset(is_clean=True)
    assert store.keys() == ["version"]
    stale.prefill(request())
    assert (a.matches(), b.matches()) == (0, 16)
    store.set("version", 2)
    for each in (a, b, busy):
        each.scheduler.reset(is_clean=each is not busy)
    a.admit(request(params=busy.prefill(request(params=REMOTE_DECODE))))
    busy.step()
    a.step()
    assert (a.results("received"), a.matches()) == ("failed", 0)
    b.prefill(request())
    assert a.matches() == 16


def test_a_dead_node_costs_only_hits(engine, store):
    one = engine(store=store.address)
    store.close()
    one.prefill(request())
    assert one.matches() == 0
    assert one.workers[0].take_figures() == {"failed_saves": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stor": "x"}, "unknown field `stor`"), ({"ttl": 0}, "ttl"), ({"version_key": "k"}, "store")],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        settings.parse(options)


def configs(
    kind="AttentionSpec", manager="FullAttentionManager", groups=1, stages=1, causal=True, **more
):
    facts = {"tokens_per_state": 1, "cache_role": None, "num_head_slots": None}
    facts |= {"num_kv_heads": 1, "page_size_bytes": 64, "dtype": "half"}
    specs = [type("AttentionSpec", (), facts)(), type(kind, (), facts | more)()]
    group = SimpleNamespace(
        manager_cls=type(manager, (), {}),
        kv_cache_specs=dict(enumerate(specs)),
        distinct_specs=specs,
    )
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            model="m",
            use_mla=False,
            get_total_num_kv_heads=lambda: 4,
            is_prefix_caching_supported=causal,
        ),
        cache_config=SimpleNamespace(cache_dtype="auto"),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=2,
            pipeline_parallel_size=stages,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
    )
    return config, SimpleNamespace(kv_cache_groups=[group] * groups)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"stages": 2}, "pipeline parallelism"),
        ({"causal": False}, "cached prefix"),
        ({"groups": 2}, "2 kinds of KV cache"),
        ({"manager": "SlidingWindowManager"}, "SlidingWindowManager"),
        ({"kind": "MambaSpec"}, "MambaSpec"),
        ({"tokens_per_state": 4}, "compressed"),
        ({"num_head_slots": 2}, "packs several heads"),
        ({"page_size_bytes": 32}, "do not all cache alike"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(change, reason):
    model.check(*configs())
    with pytest.raises(LayoutMismatch, match=reason):
        model.check(*configs(**change))


@pytest.mark.parametrize(("rope", "identities"), [("default", 1), ("longrope", 2)])
def test_the_longest_context_counts_where_it_changes_the_keys(rope, identities):
    text = SimpleNamespace(rope_parameters={"rope_type": rope})
    facts = {"model": "m", "revision": None, "dtype": "half", "quantization": None}
    models = (SimpleNamespace(**facts, hf_text_config=text, max_model_len=n) for n in (4096, 8192))
    found = {model.identity(SimpleNamespace(model_config=each), None) for each in models}
    assert len(found) == identities


def test_the_layout_follows_the_engines_tensors():
    config, tensors = configs()[0], [torch.zeros(5, 2, 8, 6)]
    cache = model.paged_cache(config, tensors, 1, ["FLASH_ATTN"], "v1")
    assert cache.layout == KVLayout(
        1, 4, 6, 8, np.float32, tp_size=2, tp_rank=1, value_dim=0, encoding="v1 auto FLASH_ATTN"
    )
    assert "tp2" in model.paged_cache(config, tensors, 1, ["UNKNOWN"], "v1").layout.encoding
    config.model_config.use_mla = True
    assert model.paged_cache(config, [tensors[0][:, :1]], 1, ["MLA"], "v1").layout.kv_heads == 1
    with pytest.raises(LayoutMismatch, match="not its share"):
        model.paged_cache(config, tensors, 1, ["MLA"], "v1")
