"""The connector's hand-off and prefix cache, and the versions of their weights."""

from types import SimpleNamespace

import pytest
import torch

from tensorferry import KVEndpoint, Missing, PrefixCache, Store
from tensorferry.integrations.vllm import lookups, settings, worker
from tensorferry.integrations.vllm.holds import Holds
from tensorferry.integrations.vllm.prompts import BlockHashes
from tests.integrations.vllm_engine import LAYOUT, PROMPT, REMOTE_DECODE, Engine, Pool, request
from tests.support import eventually


@pytest.fixture
def engine(closing):
    return lambda **options: closing(Engine(**options))


@pytest.fixture
def store(closing):
    return closing(Store(capacity="16MiB"))


@pytest.mark.parametrize(("sizes", "split"), [((1, 1), 1), ((1, 2), 2), ((4, 1), 1), ((2, 4), 1)])
def test_decode_fetches_what_it_lacks_even_before_the_offer(engine, sizes, split):
    prefill, decode = engine(tp=sizes[0]), engine(tp=sizes[1], split=split)
    prefill.compute(each := request(params=REMOTE_DECODE))
    assert decode.admit(request(params=prefill.finish(each)), 8) == 9
    decode.step()
    assert list(prefill.pool.held) == prefill.table[:5]
    prefill.end_step()
    assert decode.received() == "done"
    prefill.settle()
    assert decode.holds(8, 17)
    assert decode.counters()["fetches"] == 1


def test_only_a_window_is_held_and_moved_and_its_first_block_is_whole(engine):
    prefill, decode = engine(window=6, split=2), engine(window=6, split=2)
    params = prefill.prefill(request(params=REMOTE_DECODE))
    assert list(prefill.pool.held) == prefill.table[1:3]
    decode.table[0] = 0
    decode.admit(request(params=params))
    assert decode.received() == "done"
    assert decode.holds(8, 17)


@pytest.mark.parametrize("how", ["aborted", "already held"])
def test_a_request_that_will_not_fetch_frees_the_offer(engine, how):
    prefill, decode = engine(tp=2, ttl=600), engine(tp=2)
    each = request(params=prefill.prefill(request(params=REMOTE_DECODE)))
    if how == "aborted":
        decode.scheduler.add(each)
        assert decode.finish(each) is None
    else:
        assert decode.admit(each, 17) == 0
    decode.step()
    prefill.settle()
    assert prefill.counters() == {"offers": 1}


@pytest.mark.parametrize(("status", "ttl"), [("FINISHED_ABORTED", 600), ("FINISHED_STOPPED", 0.05)])
def test_an_offer_that_is_aborted_or_unclaimed_ends(engine, status, ttl):
    prefill, each = engine(ttl=ttl), request(params=REMOTE_DECODE)
    each.status.name = status
    prefill.compute(each)
    assert (prefill.finish(each) is None) == (status == "FINISHED_ABORTED")
    prefill.end_step()
    prefill.settle()
    assert prefill.counters() == {"offers": 1, "unclaimed_offers": 1}


def test_an_offer_is_renewed_while_its_request_runs(engine, monkeypatch):
    prefill, renewed = engine(), []
    monkeypatch.setattr(worker, "renew", renewed.append)
    prefill.compute(request(params=REMOTE_DECODE))
    prefill.end_step()
    prefill.scheduler._handoffs._renewed -= 21
    prefill.step()
    assert len(renewed) == 1
    assert not prefill.scheduler.has_work


def test_a_preempted_request_gives_up_its_offer_and_makes_another(engine):
    prefill, decode = engine(), engine()
    prefill.compute(each := request(params=REMOTE_DECODE))
    prefill.end_step()
    prefill.scheduler.on_preempted(["r"])
    prefill.settle()
    prefill.step({"r": len(PROMPT)})
    decode.admit(request(params=prefill.finish(each)))
    assert decode.received() == "done"


def test_a_hold_lasts_until_every_rank_has_ended_it():
    holds, outcomes = Holds(pool := Pool(), 2), []
    name = holds.take([3], outcomes.append)
    holds.report({name: [False]})
    assert list(pool.held) == [3]
    holds.report({name: [True]})
    assert (list(pool.held), outcomes) == ([], [False])


def test_the_rest_of_a_fetched_block_is_zeroed_where_vllm_would_zero_it(engine):
    prefill, decode = engine(), engine(split=2, needs_zeroing=True)
    for keys in decode.caches[0].keys:
        keys[:] = -1
    decode.admit(request(params=prefill.prefill(request(params=REMOTE_DECODE))))
    assert decode.received() == "done"
    assert decode.holds(0, 17)
    assert all((cell == 0).all() for token, _, cell in decode.cells(24) if token >= 20)


def test_every_worker_passes_a_renewal_to_its_endpoint(engine, monkeypatch):
    renewed = []
    monkeypatch.setattr(KVEndpoint, "renew", lambda _, tickets: renewed.append(tickets))
    decode = engine(tp=2, ttl=1e-9)
    decode.scheduler.add(request(params={"do_remote_prefill": True, "tensorferry_tickets": ["t"]}))
    decode.step()
    assert renewed == [["t"], ["t"]]


@pytest.mark.parametrize("how", ["aborted", "aborted at once", "timed out", "prefill gone"])
def test_a_fetch_that_cannot_end_fails_on_every_rank_and_never_writes(engine, how):
    prefill, decode = engine(), engine(tp=2, timeout=0.05 if how == "timed out" else 600)
    prefill.compute(offered := request(params=REMOTE_DECODE))
    decode.admit(each := request(params=prefill.finish(offered)))
    if how != "aborted at once":
        decode.step()
    if how == "prefill gone":
        prefill.workers[0].close()
    elif how != "timed out":
        decode.finish(each)
    assert decode.received() == "failed"
    if how in ("timed out", "prefill gone"):
        assert decode.available(each) == 0
    if how != "prefill gone":
        prefill.end_step()  # Only now is the offer made, and vLLM has reused decode's blocks.
        prefill.settle()
    assert decode.holds(17, 17)


def test_an_engine_that_slept_is_met_afresh(engine):
    prefill, decode = engine(), engine()
    stale = prefill.prefill(request(params=REMOTE_DECODE))
    [rank] = prefill.workers
    rank.sleep()
    rank.wake()
    prefill.scheduler.engine.ranks = [rank.rank_info]
    prefill.settle()
    for params, outcome in (
        (stale, "failed"),
        (prefill.prefill(request(params=REMOTE_DECODE)), "done"),
    ):
        decode.admit(request(params=params))
        assert decode.received() == outcome


def test_each_rank_listens_at_an_address_of_its_own(engine, tmp_path):
    engine(tp=2, listen=str(tmp_path / "kv.sock"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kv.sock", "kv.sock.1"]
    for given, third in [
        (("0.0.0.0:7000", "pod:8000"), ("0.0.0.0:7002", "pod:8002")),
        (("[::]:7000", "pod"), ("[::]:7002", "pod:0")),
        (("127.0.0.1:0", None), ("127.0.0.1:0", None)),
    ]:
        own = settings.for_rank(settings.Settings(listen=given[0], advertise=given[1]), 2)
        assert (own.listen, own.advertise) == third


@pytest.mark.parametrize("tickets", [["tf1.e30.forged"], [], None, 7, {"a": 1}, [["x"]]])
def test_forged_tickets_are_a_failed_load(engine, tickets):
    decode, params = engine(), {"do_remote_prefill": True, "tensorferry_tickets": tickets}
    decode.scheduler.add(aborted := request("aborted", PROMPT[1:], params))
    decode.finish(aborted)
    decode.admit(request(params=params))
    assert decode.received() == "failed"


def image(name, offset=9):
    return [SimpleNamespace(identifier=name, mm_position=SimpleNamespace(offset=offset, length=5))]


def adapter(name="a", path="/a", number=1, again=False):
    return SimpleNamespace(lora_name=name, lora_path=path, lora_int_id=number, load_inplace=again)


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
    for other in [*OTHERS, {"tokens": [*PROMPT[:-1], 0]}, {}]:
        decode.admit(request(params=params, **other))
        assert decode.received() == ("failed" if other else "done")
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
    assert second.received() == "done"
    assert second.holds(8, 16)
    assert second.available(each) == 0
    second.admit(request())
    store.delete(store.keys()[0])
    assert second.received() == "failed"


def test_chunks_are_saved_as_they_are_computed_and_a_reply_when_it_ends(engine, store):
    one, each, counts = engine(store=store.address), request(tokens=list(PROMPT)), []
    one.admit(each)
    for chunk in (3, 7, 8, *[1] * 7):
        one.step({"r": chunk})
        each.num_computed_tokens += chunk
        each.all_token_ids += [7] * (each.num_computed_tokens >= len(PROMPT))
        each.num_tokens = len(each.all_token_ids)
        one.settle()
        counts.append(len(store.keys()))
    assert counts == [0, 2, *[4] * 8]
    one.finish(each)
    one.settle()
    assert one.matches(tokens=[*each.all_token_ids, 1, 2, 3]) == 24


@pytest.mark.parametrize("loader", ["this connector", "another"])
def test_a_request_that_is_aborted_during_its_load_saves_nothing(engine, store, loader):
    one, tickets = (
        engine(store=store.address),
        {"do_remote_prefill": True, "tensorferry_tickets": []},
    )
    one.admit(each := request(params=tickets if loader == "this connector" else None))
    each.num_computed_tokens = 17  # As vLLM counts them, before they have come.
    one.finish(each)
    one.settle()
    assert store.keys() == []


def test_a_window_whose_blocks_were_freed_is_not_saved(engine, store):
    one = engine(store=store.address, window=6)
    one.table[2] = 0
    one.prefill(request())
    assert (store.keys(), one.counters()) == ([], {})


def test_a_hit_ends_with_one_of_vllms_blocks(engine, store):
    engine(store=store.address).prefill(request())
    assert engine(store=store.address, split=2).matches(tokens=PROMPT[:14]) == 8
    store.delete(max(store.keys(), key=lambda key: store.get(key)[1].view("i4")[0]))
    assert engine(store=store.address, split=2).matches() == 8


def test_a_waiting_request_learns_of_blocks_that_were_stored_meanwhile(engine, store, monkeypatch):
    one, each = engine(store=store.address), request()
    one.scheduler.add(each)
    assert one.available(each) == 0
    engine(store=store.address).prefill(request())
    monkeypatch.setattr(lookups, "_FRESH_SECONDS", 0)
    eventually(lambda: one.scheduler.available(each, 0) == 16)


def test_a_request_that_outlives_a_reset_is_saved_under_the_new_version(engine, store):
    store.set("version", 1)
    one, each = engine(store=store.address, version_key="version"), request()
    one.compute(each)
    one.end_step()
    one.settle()
    store.set("version", 2)
    one.scheduler.reset(is_clean=True)
    one.step({"r": len(PROMPT)})
    one.settle()
    assert one.matches() == 16


def test_a_window_is_saved_at_the_prompts_end_and_where_it_leaves_a_shared_prefix(engine, store):
    one, each = engine(store=store.address, window=3), request()
    each.shared_prefix_boundary = 9
    one.prefill(each)
    found = [one.matches(tokens=[*PROMPT[:same], 0, 0]) for same in (4, 8, 12, 16)]
    assert (found, len(store.keys())) == ([0, 8, 8, 16], 2)


def test_a_model_with_one_kind_of_layer_keeps_its_released_keys(engine, store):
    engine(store=store.address).prefill(request())
    hashes = BlockHashes(request(), 4, 0).up_to(16)
    assert PrefixCache(store, LAYOUT, model="m").match(hashes=hashes) == 16
    assert [each[:4].hex() for each in hashes] == ["43319f1b", "1054441b", "fea2642d", "21317887"]


def test_a_drafters_block_is_keyed_by_the_tokens_and_media_that_it_looks_ahead_to():
    def first(lookahead, **more):
        return BlockHashes(request(**more), 4, lookahead).up_to(4)

    for change in {"tokens": [*PROMPT[:4], 0]}, {"mm_features": image("cat", 4)}:
        assert (first(0) == first(0, **change), first(1) == first(1, **change)) == (True, False)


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
    assert (a.received(), a.matches()) == ("failed", 0)
    b.prefill(request())
    assert a.matches() == 16


def test_an_update_with_no_reset_turns_the_prefix_cache_off_until_one(engine, store):
    store.set("version", 1)
    updated, other = (engine(store=store.address, version_key="version") for _ in range(2))
    updated.prefill(request())
    updated.scheduler.versions.update_weights()
    updated.prefill(request(cache_salt="new"))
    assert (updated.matches(), other.matches(), other.matches(cache_salt="new")) == (0, 16, 0)
    updated.scheduler.reset(is_clean=False)
    updated.prefill(request())
    assert updated.matches() == 0
    store.set("version", 2)
    for each in (updated, other):
        each.scheduler.reset(is_clean=True)
    updated.prefill(request())
    assert other.matches() == 16


@pytest.mark.parametrize(
    ("between", "stored"), [(None, 16), ("request", 0), ("version", 0), ("deletion", 0)]
)
def test_a_reset_just_before_an_update_counts_for_it(engine, store, between, stored):
    store.set("version", 1)
    one = engine(store=store.address, version_key="version")
    store.set("version", 2)
    one.scheduler.reset(is_clean=True)
    if between == "request":
        one.prefill(request())
    elif between == "version":
        store.set("version", 3)
    elif between == "deletion":
        store.delete("version")
    one.scheduler.versions.update_weights()
    one.prefill(request())
    assert one.matches() == stored


@pytest.mark.parametrize("how", ["loaded", "new id", "in place"])
@pytest.mark.parametrize(("files", "stored"), [("same", 16), ("changed", 0), ("unseen", 0)])
def test_a_replaced_adapter_does_not_get_the_old_ones_blocks(
    engine, store, tmp_path, how, files, stored
):
    one, path = engine(store=store.address), "org/adapter" if files == "unseen" else str(tmp_path)
    (weights := tmp_path / "adapter_model.safetensors").write_text("old")
    for _ in range(2):  # Each API server loads it.
        one.scheduler.versions.load_adapter(adapter(path=path))
    for each in (adapter(path=path), None):
        one.prefill(request(lora_request=each))
        assert one.matches(lora_request=each) == 16
    if files == "changed":
        weights.write_text("newer")
    new = adapter(path=path, number=2 if how == "new id" else 1, again=how != "new id")
    if how == "loaded":
        one.scheduler.versions.load_adapter(new)
        new.load_inplace = False
    assert (one.matches(lora_request=new), one.matches()) == (stored, 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stor": "x"}, "unknown field `stor`"), ({"ttl": 0}, "ttl"), ({"version_key": "k"}, "store")],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        settings.parse(options)


def test_settings_work_as_a_template_writes_them():
    written = {"ttl": "90", "timeout": "2.5", "store": " ", "version_key": "", "transport": ""}
    assert settings.parse(written) == settings.Settings(ttl=90, timeout=2.5)


def test_engines_on_a_published_version_share_its_blocks_across_resets(engine, store):
    a, b, behind, busy = (engine(store=store.address) for _ in range(4))
    for each, label in (a, "2"), (b, "2"), (behind, "1"), (busy, "2"):
        each.scheduler.reset(is_clean=True)
        each.scheduler.load_weights(label, is_clean=each is not busy)
    a.prefill(request())
    for is_clean in True, True, False:
        a.scheduler.reset(is_clean=is_clean)
    assert [each.matches() for each in (a, b, behind, busy)] == [16, 16, 0, 0]
    for prefill, outcome in (behind, "failed"), (busy, "failed"), (a, "done"):
        b.admit(request(params=prefill.prefill(request(params=REMOTE_DECODE))))
        assert b.received() == outcome
    busy.scheduler.reset(is_clean=True)
    assert busy.matches() == 16


@pytest.mark.parametrize("is_paused", [True, False])
def test_another_update_ends_the_published_version(engine, store, is_paused):
    updated, other = (engine(store=store.address) for _ in range(2))
    for each in updated, other:
        each.scheduler.load_weights("1", is_clean=True)
    updated.prefill(request())
    if is_paused:
        updated.scheduler.reset(is_clean=True)
    updated.scheduler.update_weights()
    updated.prefill(request(cache_salt="new"))
    assert (updated.matches(), other.matches(), other.matches(cache_salt="new")) == (0, 16, 0)
    other.admit(request(params=updated.prefill(request(params=REMOTE_DECODE))))
    assert other.received() == "failed"
