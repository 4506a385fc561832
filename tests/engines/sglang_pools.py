"""SGLang's own host pools, and backends from its factory, with no server."""

import pytest
import torch

from tensorferry import Store

LAYERS, HEADS, DIM, PAGE = 3, 2, 16, 4
KEYS = [f"{number:064x}" for number in range(5)]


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


def state_pool(*side_states):
    from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
    from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost

    device = MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, HEADS, DIM, 4),
        conv=(torch.zeros(LAYERS, 8, DIM, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=side_states,
    )
    pool = MambaPoolHost(device, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")
    for buffer in pool.temporal_buffer, *pool.conv_buffer:
        buffer.view(torch.uint8).random_()
    return pool


@pytest.fixture
def store(closing):
    return closing(Store(capacity="16MiB"))


@pytest.fixture
def backend(store, request):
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
        request.addfinalizer(storage.close)
        storage.register_mem_pool_host(pool)
        return storage

    return make


def slots(pages):
    return torch.cat([torch.arange(PAGE) + page * PAGE for page in pages])


def pages_of(storage, name=None):
    pool = storage.registered_pools[name] if name else storage.mem_pool_host
    firsts = range(0, pool.size, pool.page_size)
    return [pool.get_data_page(first).view(torch.uint8).numpy().tobytes() for first in firsts]


def add_scales(pool):
    from sglang.srt.mem_cache.pool_host.mha_mxfp8 import MHATokenToKVPoolMXFP8Host

    pool.__class__ = MHATokenToKVPoolMXFP8Host  # Its constructor needs a GPU.
    pool.k_sf_page_bytes = pool.v_sf_page_bytes = 8
    pool.k_scale_host, pool.v_scale_host = torch.randint(256, (2, 8, LAYERS * 8)).byte()
    return pool
