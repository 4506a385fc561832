"""SGLang's own backend factory and host pools, with no server."""

# ruff: noqa: F401, F811
import pytest
import torch

from tensorferry import Unavailable
from tests.engines.sglang_pools import KEYS, add_scales, backend, pages_of, slots, state_pool, store

pytestmark = pytest.mark.engines

POOLS = [
    *(("mha", name) for name in ("layer_first", "page_first", "page_first_direct", "page_head")),
    *(("mla", name) for name in ("layer_first", "page_first", "page_first_direct")),
    ("mha", "page_unified"),
    ("mla", "page_unified"),
]


@pytest.mark.parametrize(("kind", "layout"), POOLS)
def test_pages_make_the_round_trip_and_no_other_is_touched(backend, kind, layout):
    writer, reader, source, destination = (
        *(backend(kind, layout) for _ in "wr"),
        [7, 0, 3],
        [2, 9, 4],
    )
    assert writer.batch_set_v1(KEYS[:3], slots(source)) == [True] * 3
    assert reader.batch_exists(KEYS) == 3
    expected = pages_of(reader)
    for there, here in zip(source, destination, strict=True):
        expected[here] = pages_of(writer)[there]
    assert reader.batch_get_v1(KEYS[:4], slots([*destination, 1])) == [True] * 3 + [False]
    assert pages_of(reader) == expected


def test_an_mxfp8_page_is_stored_with_its_scales(backend):
    writer, reader = backend(), backend()
    for pool in (writer.mem_pool_host, reader.mem_pool_host):
        add_scales(pool)
    assert writer.batch_set_v1(KEYS[:2], slots([3, 1])) == [True] * 2
    assert reader.batch_get_v1(KEYS[:2], slots([0, 5])) == [True] * 2
    there, here = writer.mem_pool_host, reader.mem_pool_host
    assert torch.equal(here.k_scale_host[[0, 5]], there.k_scale_host[[3, 1]])
    assert torch.equal(here.v_scale_host[[0, 5]], there.v_scale_host[[3, 1]])
    payloads = (pool.kv_buffer.view(torch.uint8) for pool in (here, there))
    assert torch.equal(next(payloads)[:, slots([0, 5])], next(payloads)[:, slots([3, 1])])


def test_a_later_batch_continues_its_prefix(backend):
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo

    writer, reader, after = backend(), backend(), HiCacheStorageExtraInfo(prefix_keys=KEYS[:2])
    writer.batch_set_v1(KEYS[:2], slots([0, 1]))
    assert writer.batch_set_v1(KEYS[2:], slots([2, 3, 4]), after) == [True] * 3
    assert reader.batch_get_v1(KEYS[3:], slots([0, 1]), after) == [True] * 2
    assert pages_of(reader)[:2] == pages_of(writer)[3:5]


def test_only_the_same_model_pool_and_rank_hit(backend):
    backend().batch_set_v1(KEYS[:1], slots([0]))
    others = [{"model": "n"}, {"version": "2"}, {"rank": 1}, {"kind": "mla"}]
    others += [{"layout": "layer_first"}, {"dtype": torch.float16}, {"kv_cache_dtype": "other"}]
    assert [backend(**other).exists(KEYS[0]) for other in others] == [False] * len(others)
    assert backend().exists(KEYS[0])
    backend("mla", rank=0).batch_set_v1(KEYS[:1], slots([0]))
    assert backend("mla", rank=1).exists(KEYS[0])


def test_clear_keeps_other_keys_and_a_dead_node_is_a_miss(backend, store):
    storage = backend()
    store.set("weights", 1)
    storage.batch_set_v1(KEYS[:2], slots([0, 1]))
    storage.clear()
    assert store.keys() == ["weights"]
    store.close()
    assert storage.batch_exists(KEYS) == 0
    assert storage.batch_set_v1(KEYS[:1], slots([0])) == [False]
    assert storage.batch_get_v1(KEYS[:1], slots([0])) == [False]


def test_what_it_cannot_serve_is_refused_at_the_start(backend):
    with pytest.raises(ValueError, match="interface_v1"):
        backend(interface_v1=0)
    with pytest.raises(ValueError, match="kv_cache_dtype"):
        backend(dtype=torch.uint8)
    assert not backend(dtype=torch.uint8, model="m-dtype_float8_e4m3fn").exists(KEYS[0])
    with pytest.raises(ValueError, match="store_timeout"):
        backend(store_timeout=0)
    with pytest.raises(Unavailable, match=r"mamba pool.* side states"):
        backend().register_mem_host_pool_v2(state_pool(torch.zeros(8, 2)), "mamba")
