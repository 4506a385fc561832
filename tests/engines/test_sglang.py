"""SGLang's own backend factory and host pools, with no server."""

import pytest
import torch

from tensorferry import Store, Unavailable

pytestmark = pytest.mark.engines

LAYERS, HEADS, DIM, PAGE = 3, 2, 16, 4
KEYS = [f"{number:064x}" for number in range(5)]
POOLS = [
    *(("mha", name) for name in ("layer_first", "page_first", "page_first_direct", "page_head")),
    *(("mla", name) for name in ("layer_first", "page_first", "page_first_direct")),
    ("mha", "page_unified"),
    ("mla", "page_unified"),
]


def host_pool(kind, layout, dtype=torch.bfloat16):
    from sglang.srt.mem_cache import device_pool_info as info
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

    heads, cpu = HEADS if kind == "mha" else 1, torch.device("cpu")
    rows = tuple(torch.zeros(32, heads, DIM, dtype=dtype) for _ in range(LAYERS))
    pointers = torch.tensor([row.data_ptr() for row in rows], dtype=torch.uint64)
    common = {"page_size": PAGE, "dtype": dtype, "device": cpu}
    sizes = {"device_capacity_tokens": 32, "start_layer": 0, "end_layer": LAYERS}
    if kind == "mha":
        buffers = info.KVBuffers(
            k=rows,
            v=rows,
            k_data_ptrs=pointers,
            v_data_ptrs=pointers,
            layout=info.KVBufferLayout.NHD,
        )
        device = info.MHABufferInfo(
            buffers=buffers, head_num=HEADS, head_dim=DIM, v_head_dim=DIM, **common
        )
        return MHATokenToKVPoolHost(device, 2, 0, PAGE, layout, False, **sizes)
    device = info.MLABufferInfo(
        buffers=rows,
        data_ptrs=pointers,
        layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS,
        kv_lora_rank=DIM - 4,
        qk_rope_head_dim=4,
        kv_cache_dim=DIM,
        **common,
    )
    return MLATokenToKVPoolHost(device, 2, 0, PAGE, layout, False, target_layer_num=LAYERS, **sizes)


@pytest.fixture
def store(closing):
    return closing(Store(capacity="16MiB"))


@pytest.fixture
def backend(store):
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

    def make(kind="mha", layout="page_first", dtype=torch.bfloat16, rank=0, model="m", **more):
        extra = {
            "backend_name": "tensorferry",
            "module_path": "tensorferry.integrations.sglang",
            "class_name": "TensorferryStorage",
            "interface_v1": 1,
            "store": store.address,
        }
        config = HiCacheStorageConfig(
            *(rank, 2, 0, 1, 0, 1, kind == "mla", False, layout == "page_first", model),
            extra_config=extra | more,
        )
        pool = host_pool(kind, layout, dtype)
        pool.kv_buffer.view(torch.uint8).random_()
        storage = StorageBackendFactory.create_backend("dynamic", config, pool)
        storage.register_mem_pool_host(pool)
        return storage

    return make


def slots(pages):
    return torch.cat([torch.arange(PAGE) + page * PAGE for page in pages])


def pages_of(storage):
    pool = storage.mem_pool_host
    firsts = range(0, pool.size, PAGE)
    return [pool.get_data_page(first).view(torch.uint8).numpy().tobytes() for first in firsts]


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
    from sglang.srt.mem_cache.pool_host.mha_mxfp8 import MHATokenToKVPoolMXFP8Host

    writer, reader = backend(), backend()
    for pool in (writer.mem_pool_host, reader.mem_pool_host):
        pool.__class__ = MHATokenToKVPoolMXFP8Host  # Its constructor needs a GPU.
        pool.k_sf_page_bytes = pool.v_sf_page_bytes = 8
        pool.k_scale_host, pool.v_scale_host = torch.randint(256, (2, 8, LAYERS * 8)).byte()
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
    with pytest.raises(Unavailable, match="mamba pool"):
        backend().register_mem_host_pool_v2(None, "mamba")
