"""The benchmark replays the very tables that SGLang's own code makes."""

import pytest

from benchmarks.sides.sglang import HEAD_BYTES, HEADS, PAGE, POOL_PAGES, POOLS, Work

pytestmark = pytest.mark.engines

SOURCES, DESTINATIONS = ([start + (n << 32) for n in range(POOLS)] for start in (1 << 40, 1 << 44))


class Prefill:
    """SGLang's sender, with an engine that only records. It is in a process of its own."""

    def __init__(self):
        import tests.engines.sglang_on_cpu  # noqa: F401

        self.calls = []

    def batch_register(self, *_):
        pass

    def batch_transfer_sync(self, session, sources, destinations, lengths, intent):
        self.calls.append([sources, destinations, lengths])
        return 0

    def tables(self, work, seed):
        from concurrent.futures import ThreadPoolExecutor
        from types import SimpleNamespace

        from sglang.srt.disaggregation.base.conn import KVArgs
        from sglang.srt.disaggregation.mooncake import buffers, conn, transport

        ours, theirs = (PAGE * HEADS // tp * HEAD_BYTES for tp in work[:2])
        args = KVArgs()
        vars(args).update(kv_data_ptrs=SOURCES, kv_item_lens=[ours] * POOLS, kv_layer_ids=[])
        vars(args).update(page_size=PAGE, total_kv_head_num=HEADS, engine_rank=0)
        vars(args).update(prefill_start_layer=0, prefill_end_layer=POOLS // 2, num_draft_entries=0)
        keys = buffers.BufferKeys.for_buffers(SOURCES, [], [])
        remote = transport.MooncakeRemoteBuffers("", dict(keys.pair(DESTINATIONS, [], [])))
        manager = object.__new__(conn.MooncakeKVManager)
        vars(manager).update(kv_args=args, attn_tp_size=work.prefill_tp, pp_size=1)
        vars(manager).update(_local_keys=keys, _peers={"": conn.PeerBuffers(remote, keys)})
        vars(manager).update(enable_custom_mem_pool=False, max_transfer_batch_indices=0)
        vars(manager).update(is_mla_backend=False, is_hybrid_mla_backend=False)
        manager.transport = transport.MooncakeTransport(engine=self)
        for key, address in keys.pair(SOURCES, [], []):
            manager.transport.register(key, address, ours * POOL_PAGES, -1)
        conn.get_memory = lambda: SimpleNamespace(enable_unified_memory=False)

        self.calls, (there, here) = [], work.pages(seed)
        common = "", there, DESTINATIONS, here
        with ThreadPoolExecutor(1) as thread:
            if work.prefill_tp == work.decode_tp:
                assert manager.send_kvcache(*common, thread) == 0
            else:
                assert manager.send_kvcache_slice(*common, 0, work.decode_tp, theirs, thread) == 0
        return self.calls


def test_the_benchmarks_tables_are_sglangs(spawn):
    prefill = spawn(Prefill)
    for work in Work(1, 1), Work(1, 1, is_fresh=True), Work(2, 1), Work(1, 4):
        for seed in range(3):
            is_same = prefill.call("tables", work, seed) == work.calls(seed, SOURCES, DESTINATIONS)
            assert is_same, work
