"""Version 2 of HiCache's interface, on SGLang's own host pools."""

# ruff: noqa: F401, F811
import json
from pathlib import Path

import pytest
import torch

from tests.engines.sglang_pools import (
    KEYS,
    PAGE,
    add_scales,
    backend,
    host_pool,
    pages_of,
    slots,
    state_pool,
    store,
)

pytestmark = pytest.mark.engines

FIXTURE = Path(__file__).with_name("fixtures") / "sglang-pools-1.json"


@pytest.fixture
def hybrid(backend):
    def make(kind="mha", draft="mha", **options):
        storage = backend(kind, **options)
        pools = {"kv": storage.mem_pool_host, "mamba": state_pool()}
        for name, each in {"swa": kind, "draft": draft}.items():
            pools[name] = host_pool(each, "page_first")
            pools[name].kv_buffer.view(torch.uint8).random_()
        for name, pool in pools.items():
            storage.register_mem_host_pool_v2(pool, name)
        return storage

    return make


def transfer(name, keys=None, pages=None):
    from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer

    policy = PoolHitPolicy("all_pages" if name == "draft" else "trailing_pages")
    indices = pages and (torch.tensor(pages) if name == "mamba" else slots(pages))
    return PoolTransfer(name, host_indices=indices, keys=keys, hit_policy=policy)


def save(storage, name, places):
    keys, pages = [KEYS[n] for n in places], list(places)
    if name == "kv":
        assert all(storage.batch_set_v1(keys, slots(pages)))
    else:
        assert storage.batch_set_v2([transfer(name, keys, pages)]) == {name: [True] * len(keys)}


def test_each_pools_pages_make_the_round_trip_and_no_other_is_touched(hybrid):
    writer, reader, names = hybrid(), hybrid(), ("swa", "mamba", "draft")
    saved = writer.batch_set_v2([transfer(name, KEYS[:2], [7, 3]) for name in names])
    assert saved == {name: [True, True] for name in names}
    expected = {name: pages_of(reader, name) for name in ("kv", *names)}
    for name in names:
        expected[name][2], expected[name][9] = (pages_of(writer, name)[n] for n in (7, 3))
    loaded = reader.batch_get_v2([transfer(name, KEYS[:3], [2, 9, 1]) for name in names])
    assert loaded == {name: [True, True, False] for name in names}
    assert {name: pages_of(reader, name) for name in expected} == expected


def test_a_prefix_ends_only_where_every_pool_can_go_on(hybrid):
    storage = hybrid()

    def stops(*names):
        windows = {"swa": ["", ""], "mamba": [""], "draft": None}
        found = storage.batch_exists_v2(KEYS, [transfer(name, windows[name]) for name in names])
        assert found.kv_hit_pages == max(found.restorable_prefix_pages, default=0)
        return found.restorable_prefix_pages, found.extra_pool_hit_pages

    save(storage, "mamba", [0, 2, 3, 4])
    assert stops("mamba") == ([], {})
    save(storage, "kv", range(4))
    assert stops("mamba") == ([1, 3, 4], {"kv": 4, "mamba": 4})
    assert stops("swa") == ([], {"kv": 4})
    save(storage, "swa", [0, 2, 3])
    assert stops("swa", "mamba") == ([1, 4], {"kv": 4, "swa": 4, "mamba": 4})
    save(storage, "draft", [0, 1, 3])
    assert stops("draft") == ([1, 2], {"kv": 4, "draft": 2})
    assert stops("swa", "mamba", "draft")[0] == [1]


@pytest.mark.parametrize(("draft", "shared"), [("mha", ["swa"]), ("mla", ["swa", "draft"])])
def test_beside_mla_each_rank_has_its_own_state_and_mha_draft(hybrid, draft, shared):
    first, second = (hybrid("mla", draft, rank=rank) for rank in (0, 1))
    assert first.rank_keyed_mha_drafts is True
    names = "swa", "mamba", "draft"
    for name in names:
        save(first, name, [0])
    loaded = second.batch_get_v2([transfer(name, KEYS[:1], [0]) for name in names])
    assert [name for name in names if loaded[name] == [True]] == shared


def test_an_mxfp8_window_is_stored_with_its_scales(backend):
    storages, pools = [backend(), backend()], [host_pool("mha", "page_first") for _ in "wr"]
    for storage, pool in zip(storages, pools, strict=True):
        storage.register_mem_host_pool_v2(add_scales(pool), "swa")
    save(storages[0], "swa", [3])
    assert storages[1].batch_get_v2([transfer("swa", KEYS[3:4], [5])]) == {"swa": [True]}
    assert torch.equal(pools[1].k_scale_host[5], pools[0].k_scale_host[3])
    assert torch.equal(pools[1].v_scale_host[5], pools[0].v_scale_host[3])


def test_a_main_pool_without_bytes_leaves_the_hit_to_the_others(backend, store):
    from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

    storage = backend()
    storage.register_mem_pool_host(LogicalHostPool(8 * PAGE, PAGE))
    storage.register_mem_host_pool_v2(host_pool("mla", "page_first"), "draft")
    save(storage, "kv", range(5))
    assert (store.keys(), storage.batch_exists(KEYS)) == ([], 0)
    save(storage, "draft", range(3))
    assert storage.batch_exists_v2(KEYS, [transfer("draft")]).kv_hit_pages == 3
    assert storage.batch_get_v1(KEYS[:3], slots([0, 1, 2])) == [True] * 3


def test_the_keys_and_values_of_further_pools_stay_as_released(hybrid, store):
    storage, released = hybrid(), json.loads(FIXTURE.read_text())
    for name, page in released.items():
        data = torch.arange(page["nbytes"]).byte()
        store.set(page["key"], (bytes.fromhex(page["description"]), data.numpy()))
        assert storage.batch_get_v2([transfer(name, KEYS[:1], [1])]) == {name: [True]}
        assert pages_of(storage, name)[1] == data.numpy().tobytes()
    assert list(released) == ["swa", "mamba", "draft"]
