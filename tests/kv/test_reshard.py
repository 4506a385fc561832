"""Any layout to any other, between two processes, against the numpy oracle."""

import dataclasses
import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorferry import KVLayout, LayoutMismatch
from tests.handoff.sides import (
    DESTINATION,
    LAYOUT,
    SOURCE,
    TOKENS,
    Host,
    Side,
    Spec,
    hand_over,
    join,
)

replace = dataclasses.replace


@pytest.mark.parametrize("heads", [1, 2, 4, 8])
def test_every_tp_pair_by_stream_and_by_ticket(spawn, transport, heads):
    prefill, layout = spawn(Host), replace(LAYOUT, kv_heads=heads)
    for senders, receivers in itertools.product([1, 2, 4, 8], repeat=2):
        prefill.call("open", Spec(transport, layout, senders))
        with Side(Spec(transport, layout, receivers)) as decode:
            report = hand_over(*join(prefill, decode), "streamed")
            assert report.transport == transport
            assert report.nbytes == 4 * 2 * TOKENS * max(1, heads // receivers) * 8 * 2
            decode.wipe()
            decode.fetch("streamed", prefill.call("offer", "streamed"))
            decode.wait("streamed")
            prefill.call("wait", "streamed")
            assert decode.has("streamed"), (senders, receivers)


def test_two_heads_reach_four_ranks_as_0_0_1_1(here, there, transport):
    layout = replace(LAYOUT, kv_heads=2)
    prefill, decode = join(here(transport, layout), there(transport, layout, 4))
    hand_over(prefill, decode, "r")
    decode = here(transport, layout, 4)
    hand_over(*join(prefill, decode), "r")
    sent = prefill.pools[0]["keys"][:, SOURCE[0]]
    got = [pool["keys"][:, DESTINATION[0], :, 0].tobytes() for pool in decode.pools]
    assert got == [sent[:, :, head].tobytes() for head in (0, 0, 1, 1)]


@st.composite
def cases(draw):
    heads = draw(st.sampled_from([1, 2, 3, 4, 6]))
    layout = KVLayout(
        layers=draw(st.integers(1, 3)),
        kv_heads=heads,
        head_dim=draw(st.sampled_from([1, 3, 16])),
        block_size=1,
        dtype=draw(st.sampled_from(["float8_e4m3fn", "bfloat16", "float32"])),
        value_dim=draw(st.sampled_from([None, 0, 5])),
    )
    scales, tokens = draw(st.sampled_from([None, "float32"])), draw(st.integers(1, 40))
    sides = []
    for _ in range(2):
        size = draw(st.sampled_from([1, 2, 3, 4, 7, 16]))
        needed = -(-tokens // size)
        tp = draw(st.sampled_from([n for n in (1, 2, 3, 4) if not (heads % n and n % heads)]))
        order = tuple(draw(st.permutations(range(4))))
        spec = Spec(None, replace(layout, block_size=size), tp, needed + 2, order, scales)
        sides.append((spec, draw(st.permutations(range(needed + 2)))[:needed]))
    cuts = sorted({0, tokens} | set(draw(st.lists(st.integers(0, tokens), max_size=3))))
    layers = draw(st.sampled_from([[None], range(layout.layers)]))
    writes = draw(st.permutations(list(itertools.product(itertools.pairwise(cuts), layers))))
    start = draw(st.integers(0, tokens - 1))
    return sides, tokens, writes, start, draw(st.integers(0, len(writes)))


def test_random_layouts_ranges_and_write_orders_match_the_oracle(spawn, transport):
    prefill = spawn(Host)

    @settings(max_examples=80, suppress_health_check=list(HealthCheck))
    @given(cases())
    def check(case):
        [(sender, source), (receiver, destination)], tokens, writes, start, expect_at = case
        prefill.call("open", replace(sender, transport=transport))
        with Side(replace(receiver, transport=transport)) as decode:
            join(prefill, decode)
            prefill.call("compute", "r", source, tokens)
            for write in [*writes[:expect_at], None, *writes[expect_at:]]:
                if write is None:
                    decode.expect("r", destination, tokens, start=start)
                else:
                    (first, end), layer = write
                    prefill.call("write", "r", source, end, start=first, layer=layer)
            decode.wait("r")
            prefill.call("wait", "r")
            assert decode.holds(("r", destination, tokens, start))

    check()


PACKED = replace(LAYOUT, value_dim=0, encoding="kernel-a")


def test_encoded_blocks_move_whole_and_only_once_all_their_tokens_are_ready(here, there, transport):
    prefill, decode = join(there(transport, PACKED, 2), here(transport, PACKED, order=(2, 0, 1, 3)))
    prefill.call("compute", "r", SOURCE, 20)
    decode.expect("r")
    prefill.call("write", "r", start=6)
    prefill.call("wait", "r")
    assert decode.holds(("r", DESTINATION, 20, 8))
    prefill.call("write", "r", tokens=5)
    prefill.call("wait", "r")
    assert not decode.done("r")
    prefill.call("write", "r", tokens=6, start=5)
    assert decode.wait("r")[0].nbytes == 4 * 20 * 4 * 8 * 2
    assert decode.holds(("r", DESTINATION, 20))
    with pytest.raises(ValueError, match="start must be a multiple of 4"):
        decode.expect("s", start=6)


@pytest.mark.parametrize(
    ("sender", "receiver", "cause"),
    [
        ({}, {"layout": replace(LAYOUT, dtype="int16")}, "dtype"),
        ({}, {"layout": replace(LAYOUT, layers=5)}, "layers"),
        ({}, {"layout": replace(LAYOUT, kv_heads=8, head_dim=4)}, "kv_heads"),
        ({}, {"layout": replace(LAYOUT, head_dim=16, value_dim=0)}, "head_dim"),
        ({}, {"layout": replace(LAYOUT, value_dim=4)}, "value_dim"),
        ({}, {"scales": "float32"}, "key_scales"),
        ({"layout": PACKED}, {"layout": replace(PACKED, encoding="kernel-b")}, "encoding"),
        ({"layout": PACKED}, {"layout": replace(PACKED, block_size=8)}, "block_size"),
        ({"layout": PACKED}, {"layout": PACKED, "order": (0, 2, 3, 1)}, "order within"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_both_layouts(
    here, there, transport, sender, receiver, cause
):
    prefill, decode = there(transport, **sender), here(transport, **receiver)
    with pytest.raises(LayoutMismatch, match=f"sender's {cause}") as refusal:
        join(prefill, decode)
    assert str(refusal.value).count("KVLayout(") == 2
    decode.fetch("r", prefill.call("offer", "r"))
    with pytest.raises(LayoutMismatch, match=cause):
        decode.wait("r")
    assert decode.holds()


def test_a_peer_with_other_weights_is_refused(here, there):
    prefill, decode = there(endpoint={"model": "step-1"}), here(endpoint={"model": "step-2"})
    with pytest.raises(LayoutMismatch, match=r"'step-1'.*'step-2'"):
        join(prefill, decode)


@pytest.mark.parametrize("ranks", [[], [0], [0, 0], [0, 1, 1]])
def test_connect_needs_each_decode_rank_once(here, ranks):
    prefill, decode = here(), here(tp=2)
    with pytest.raises(LayoutMismatch, match="one address for each rank"):
        prefill.connect([decode.addresses()[rank] for rank in ranks])
