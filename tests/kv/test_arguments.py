"""Layouts, caches and block tables are checked before any byte moves."""

import dataclasses
import importlib
import multiprocessing

import numpy as np
import pytest

from tensorferry import KVEndpoint, KVLayout, PagedCache, Unavailable
from tensorferry.tensors.bits import to_numpy
from tests.handoff.sides import LAYOUT, join
from tests.support import FRAMEWORKS, facts, random_bits

SHAPE = (4, 6, 4, 4, 8)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"layers": 0}, "layers must be at least 1"),
        ({"head_dim": 1.5}, "head_dim must be an integer"),
        ({"tp_size": 3}, "4 KV heads cannot be split"),
        ({"tp_rank": 1}, "tp_rank must be from 0 to 0"),
        ({"value_dim": -1}, "value_dim"),
        ({"dtype": "half"}, "Unsupported dtype 'half'"),
        ({"encoding": 3}, "encoding"),
    ],
)
def test_an_impossible_layout_is_refused(change, error):
    with pytest.raises((ValueError, TypeError), match=error):
        dataclasses.replace(LAYOUT, **change)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"keys": np.zeros(SHAPE[1:], "f2")[None]}, "keys has 1 layers"),
        ({"values": np.zeros((4, 5, 4, 4, 8), "f2")}, r"values\[0\] has shape"),
        ({"values": np.zeros(SHAPE, "i2")}, r"values\[0\] is int16"),
        ({"values": None}, "value_dim=0"),
        ({"key_scales": np.zeros(SHAPE, "f4")}, r"key_scales\[0\] has shape"),
        ({"keys": [[1]] * 4}, "not list"),
    ],
)
def test_tensors_that_do_not_fit_the_layout_are_refused(change, error):
    tensors = {"keys": np.zeros(SHAPE, "f2"), "values": np.zeros(SHAPE, "f2")}
    with pytest.raises((ValueError, TypeError), match=error):
        PagedCache(LAYOUT, **tensors | change)


def test_read_only_or_overlapping_tensors_cannot_receive(closing):
    own, frozen = np.zeros(SHAPE, "f2"), np.zeros(SHAPE, "f2")
    frozen.flags.writeable = False
    broadcast = np.lib.stride_tricks.as_strided(own.copy(), SHAPE, (*own.strides[:3], 0, 2))
    for values, cause in ((frozen, "read-only"), (own, "overlap"), (broadcast, "overlap")):
        endpoint = closing(KVEndpoint(PagedCache(LAYOUT, own, values)))
        with pytest.raises(ValueError, match=cause):
            endpoint.expect("r", [0], 4)


@pytest.mark.host_only("it makes its own pools, with numpy")
def test_keys_and_values_may_interleave_in_one_tensor(closing, transport):
    source, fused = PagedCache.allocate(LAYOUT, 6), np.zeros((*SHAPE[:4], 16), "f2")
    for layer in range(4):
        source.keys[layer][...], source.values[layer][...] = layer + 1, -layer - 1
    decode = closing(KVEndpoint(PagedCache(LAYOUT, fused[..., :8], fused[..., 8:])))
    prefill = closing(KVEndpoint(source, transport=transport))
    decode.fetch([prefill.offer("r", range(6), 24).ticket], range(6), 24).wait()
    assert np.array_equal(fused, np.concatenate([source.keys, source.values], -1))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_allocated_cache_is_shared_memory_in_every_framework(closing, framework):
    layout = KVLayout(layers=2, kv_heads=2, head_dim=3, block_size=5, dtype="bfloat16")
    a, b = (
        PagedCache.allocate(layout, 3, framework=framework, scale_dtype="float32") for _ in "ab"
    )
    assert type(a.keys[0]).__module__.startswith(framework)
    assert to_numpy(a.keys[1]).strides == (60, 6, 30, 2)
    sent = [random_bits((3, 5, 2, 3), to_numpy(a.values[1]).dtype), random_bits((3, 5, 2), "f4")]
    to_numpy(a.values[1])[...], to_numpy(a.key_scales[0])[...] = sent
    prefill, decode = closing(KVEndpoint(a)), closing(KVEndpoint(b))
    table = getattr(importlib.import_module(framework), "numpy", importlib.import_module(framework))
    report = decode.fetch([prefill.offer("r", table.arange(3), 15).ticket], (0, 1, 2), 15).wait()
    assert report.transport == "shm"
    assert [facts(b.values[1]), facts(b.key_scales[0])] == list(map(facts, sent))


@pytest.mark.parametrize(
    ("table", "options", "error"),
    [
        ([0, -1], {}, "Block id -1 is outside"),
        ([16, 0], {}, "Block id 16 is outside"),
        ([0], {}, "8 tokens need 2 blocks"),
        ([0.0, 1.0], {}, "integers"),
        ([[0, 1]], {}, "flat sequence"),
        ([0, 1], {"start": 9}, "start must be from 0 to 8"),
        ([0, 1], {"start": -1}, "start"),
        ([0, 1], {"digest": 5}, "digest"),
        ([0, 1], {"digest": "x" * 1025}, "at most 1024"),
    ],
)
def test_bad_blocks_are_refused_by_all_four_calls(here, table, options, error):
    prefill, decode = join(here(), here())
    tickets = prefill.offer("offered")
    for call in (prefill.write, prefill.offer, decode.expect):
        with pytest.raises((ValueError, TypeError), match=error):
            call("r", table, 8, **options)
    with pytest.raises((ValueError, TypeError), match=error):
        decode.fetch("r", tickets, table, 8, **options)
    assert decode.holds()


def test_a_destination_block_may_not_repeat_even_in_the_skipped_prefix(here):
    decode = here()
    for table, start in (([3, 3, 4], 0), ([3, 4, 3], 4)):
        with pytest.raises(ValueError, match="Block id 3 is repeated"):
            decode.expect("r", table, 12, start=start)
    decode.expect("r", [0, 0, 4, -1], 12, start=8)  # A null block, and padding.
    assert not decode.done("r")


def test_other_wrong_arguments_are_named(here):
    prefill, _ = join(here(), here())
    for call, error in [
        (lambda: prefill.write(""), "request_id"),
        (lambda: prefill.write(7), "request_id"),
        (lambda: prefill.write("r" * 1025), "request_id"),
        (lambda: prefill.write("r", layer=4), "layer must be from 0 to 3"),
        (lambda: prefill.write("r", tokens=1 << 40), "num_tokens"),
        (lambda: prefill.write("r", timeout=-1), "timeout"),
        (lambda: prefill.offer("r", ttl=float("nan")), "ttl"),
        (lambda: here("carrier-pigeon"), "Unknown transport"),
        (lambda: KVEndpoint(LAYOUT), "Expected a PagedCache"),
    ]:
        with pytest.raises((ValueError, TypeError), match=error):
            call()
    with pytest.raises(ValueError, match="name its framework"):
        PagedCache.allocate(LAYOUT, 1, device="npu:0")
    with pytest.raises(Unavailable, match="RDMA"):
        here(endpoint={"nics": ["mlx5_0"]})


@pytest.mark.parametrize("advertise", ["127.0.0.1 ", "localhost\n", "", "0.0.0.0"])
def test_a_padded_empty_or_wildcard_advertise_gives_an_address_that_works(closing, advertise):
    source, destination = (PagedCache.allocate(LAYOUT, 1) for _ in "ab")
    source.keys[0][...] = 7
    prefill = closing(KVEndpoint(source, listen=" 127.0.0.1:0\n", advertise=advertise))
    assert prefill.address.rpartition(":")[0] in ("127.0.0.1", "localhost")
    closing(KVEndpoint(destination)).fetch([prefill.offer("r", [0], 4).ticket], [0], 4).wait()
    assert (destination.keys[0] == 7).all()


@pytest.mark.parametrize(
    "option", [{"listen": ""}, {"listen": 7001}, {"advertise": "a b"}, {"nics": 0}], ids=str
)
def test_an_endpoints_wrong_address_is_named(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))} must be"):
        KVEndpoint(PagedCache.allocate(LAYOUT, 1), **option)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_endpoint_advertises_the_same_host(closing):
    endpoint = closing(KVEndpoint(PagedCache.allocate(LAYOUT, 1), advertise="localhost"))
    context = multiprocessing.get_context("fork")
    ours, theirs = map(closing, context.Pipe())
    child = context.Process(target=lambda: theirs.send(endpoint.address), daemon=True)
    child.start()
    assert ours.poll(30)
    address = ours.recv()
    child.join(30)
    assert address.startswith("localhost:")
    assert address != endpoint.address
