"""vLLM's tensors as groups of caches."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tensorferry import KVEndpoint, KVLayout, LayoutMismatch
from tensorferry.integrations.vllm.attention_layers import Backend, attention_layer
from tensorferry.integrations.vllm.caches import RankCaches
from tensorferry.integrations.vllm.state_layers import state_layer


def config(tp=2, dcp=1, heads=4, drafter_heads=None, **text):
    drafter = drafter_heads and SimpleNamespace(get_total_num_kv_heads=lambda: drafter_heads)
    return SimpleNamespace(
        model_config=SimpleNamespace(
            model="m", hf_text_config=SimpleNamespace(**text), get_total_num_kv_heads=lambda: heads
        ),
        cache_config=SimpleNamespace(cache_dtype="auto"),
        speculative_config=SimpleNamespace(draft_model_config=drafter),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=tp, decode_context_parallel_size=dcp, cp_kv_cache_interleave_size=1
        ),
    )


def group(block_size=8, reach=0):
    manager = SimpleNamespace(params=SimpleNamespace(enable_prefix_caching=True))
    facts = {"dcp_sharded": True, "sliding_window_reach": reach, "manager_config": manager}
    return SimpleNamespace(block_size=block_size, **facts)


def attention(tensor, backend="FLASH_ATTN", kind="AttentionSpec", engine=None, table=0, **more):
    facts = {"num_kv_heads": tensor.shape[1], "quantisation": "NONE", "in_group": group()} | more
    facts["kv_quant_mode"] = SimpleNamespace(name=facts["quantisation"])
    unset = dict.fromkeys(["num_head_slots", "max_tp_shards", "state_content_bytes", "cache_role"])
    spec, engine = type(kind, (), unset | facts)(), engine or config()
    rank = engine.parallel_config.tensor_parallel_size - 1
    return attention_layer(engine, table, spec.in_group, spec, tensor, Backend(backend, "v1"), rank)


def test_stored_layouts_are_those_of_the_release():
    tensor = torch.zeros(5, 2, 8, 6)
    assert attention(tensor).kind.stored == KVLayout(
        1, 4, 6, 8, np.float32, tp_size=2, tp_rank=1, value_dim=0, encoding="v1 auto FLASH_ATTN"
    )
    assert attention(tensor, "OTHER").kind.stored.encoding == "v1 auto OTHER tp2 (48, 6, 1)"
    latent = attention(tensor[:, :1], "MLA", "MLAAttentionSpec").kind.stored
    assert (latent.kv_heads, latent.encoding) == (1, "v1 auto MLA")


@pytest.mark.parametrize(
    ("facts", "is_whole"),
    [
        ({"backend": "FLEX_ATTENTION"}, False),
        ({"quantisation": "FP8_PER_TENSOR"}, False),
        ({"backend": "OTHER"}, True),
        ({"quantisation": "NVFP4"}, True),
        ({"state_content_bytes": 24}, True),
        ({"num_head_slots": 2}, True),
        ({"engine": config(dcp=2)}, True),
    ],
)
def test_tokens_move_singly_only_where_their_place_is_known(facts, is_whole):
    layout = attention(torch.zeros(5, 2, 8, 6), **facts).kind.handed_off
    assert (layout.encoding is not None) == is_whole


@pytest.mark.parametrize(
    ("facts", "heads"), [({}, 2), ({"drafter_heads": 4}, 4), ({"num_global_key_value_heads": 1}, 4)]
)
def test_ranks_are_taken_to_share_a_head_only_if_that_is_certain(facts, heads):
    layer = attention(torch.zeros(5, 1, 8, 6), engine=config(tp=4, heads=2, **facts))
    assert layer.kind.stored.kv_heads == heads


def test_a_page_that_is_not_in_one_piece_cannot_be_moved_whole():
    with pytest.raises(LayoutMismatch, match="in one piece"):
        attention(torch.zeros(5, 2, 2, 8, 6)[:, :, 0], engine=config(dcp=2))


def test_blocks_that_a_transfer_fills_in_part_are_zeroed_first():
    full, windowed = torch.ones(12, 2, 4, 6), torch.ones(6, 2, 8, 6)
    layers = {"0": attention(full), "1": attention(windowed, table=1, in_group=group(reach=5))}
    caches = RankCaches(layers, lambda stage: [stage], needs_zeroing=True)
    caches.clear_partial_blocks({0: [1, 2, 3], 1: [0, 4, 5]}, 0, 19)
    zeroed = [
        (tensor == 0).flatten(1).all(1).nonzero().flatten().tolist() for tensor in (full, windowed)
    ]
    assert zeroed == [[6, 7], [5]]


def test_stages_agree_on_their_groups_even_where_one_has_no_layer():
    shapes = {"0": 6, "1": 6, "2": 6, "draft": 4}
    layers = {name: attention(torch.zeros(5, 2, 8, width)) for name, width in shapes.items()}
    stages = [{name: layers[name] for name in names} for names in (["0", "1"], ["2", "draft"])]
    kinds = [{name: layer.kind for name, layer in stage.items()} for stage in stages]
    first, second = (
        RankCaches(stage, lambda _: kinds, False).handed_off.layouts for stage in stages
    )
    assert list(first) == list(second)
    assert [each.stage for each in first.values()] == [range(2), range(0)]
    assert [each.stage for each in second.values()] == [range(2, 3), None]


def recurrent(kind, tp, rank, parts, **text):
    """A rank whose channels are `parts`, with heads of 3 and a state size of 2."""
    heads, channels = 4 // tp, torch.cat(parts)
    shapes, dtypes = ((1, len(channels)), (heads, 3, 2)), (torch.int8, torch.int8)
    spec = SimpleNamespace(shapes=shapes, dtypes=dtypes, state_alignment=1, tp_replicated=False)
    spec.mamba_type = SimpleNamespace(name=kind)
    page = torch.cat([channels, torch.arange(24).chunk(tp)[rank]]).to(torch.int8)
    pages = torch.stack([page * 0, page, page * 0])[:, None, None]
    layer = state_layer(config(tp, **text), 0, group(), spec, pages, 1, rank, "")
    return RankCaches({"0": layer}, lambda stage: [stage], False).handed_off, pages


@pytest.mark.parametrize(
    ("kind", "widths", "text"),
    [
        ("GDN_ATTN", (4, 4, 12), {}),
        ("MAMBA2", (12, 4, 4), {}),
        ("MAMBA2", (12, 2, 2), {"n_groups": 1}),
    ],
)
def test_a_state_is_split_between_ranks_as_vllm_splits_it(closing, kind, widths, text):
    parts = torch.arange(1, 1 + sum(widths)).split(widths)
    whole, _ = recurrent(kind, 1, 0, parts, **text)
    offer = closing(KVEndpoint(whole.caches)).offer("r", whole.block_ids({0: [1]}), 5)
    for rank in range(2):
        ours = [part if len(part) == 2 else part.chunk(2)[rank] for part in parts]
        half, pages = recurrent(kind, 2, rank, ours, **text)
        closing(KVEndpoint(half.caches)).fetch([offer.ticket], half.block_ids({0: [2]}), 5).wait()
        assert torch.equal(pages[2], pages[1])
