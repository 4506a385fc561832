"""A write into a caller's tensor counts for autograd as `copy_` does."""

import asyncio

import numpy as np
import pytest
import torch

from tensorferry import KVEndpoint, KVLayout, Missing, PagedCache, PrefixCache, Store

LAYOUT = KVLayout(2, 1, 2, 2, "float32")
STALE = "modified by an inplace operation"


@pytest.fixture(scope="module")
def store():
    with Store(capacity="16MiB") as store:
        store.mset(["w", "all"], [np.full(3, 5, "f4"), {"w": [np.full(3, 5, "f4")], "step": 1}])
        yield store


def needing(tensor):
    """A loss whose gradient is the tensor's values as they are now."""
    return (torch.ones(tensor.shape, requires_grad=True) * tensor).sum()


READS = {
    "detached": lambda store, p: store.get("w", out=p.detach()),
    "parameter": lambda store, p: store.get("w", out=p),
    "nested": lambda store, p: store.get("all", out={"w": [p.detach()], "step": None}),
    "mget": lambda store, p: store.mget(["w", "no"], out=[p.detach(), None], default=None),
    "aio": lambda store, p: asyncio.run(store.aio.get("w", out=p.detach())),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_backward_raises_after_out_was_written(store, read, step):
    parameter = torch.nn.Parameter(torch.ones(3 * step)[::step])
    loss = needing(parameter)
    READS[read](store, parameter)
    assert parameter.tolist() == [5, 5, 5]
    with pytest.raises(RuntimeError, match=STALE):
        loss.backward()


def test_a_tensor_that_was_not_written_keeps_its_version(store):
    tensor = torch.ones(3)
    with pytest.raises(Missing):
        store.get("no", out=tensor)
    with pytest.raises(ValueError, match="shape"):
        store.mget(["w", "w"], out=[tensor, torch.ones(4)])
    store.mget(["no"], out=[tensor], default=None)
    store.set("read", tensor)
    assert tensor._version == 0


def test_inference_tensors_have_no_version_and_others_count_in_inference_mode(store):
    normal = torch.ones(3)
    with torch.inference_mode():
        inside, outside = torch.ones(3), torch.ones(3)
        store.mget(["w", "w"], out=[inside, normal])
    store.get("w", out=outside)
    assert (inside.tolist(), outside.tolist(), normal._version) == ([5] * 3, [5] * 3, 1)


def test_paddle_counts_too(store):
    import paddle

    tensor = paddle.ones([3])
    tensor.stop_gradient = False
    loss = (tensor * tensor).sum()
    store.get("w", out=tensor.detach())
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("how", ["expect", "fetch", "prefix"])
def test_a_cache_counts_when_it_receives_but_not_when_it_sends(store, closing, how):
    sent, keys, values = torch.ones(2, 1, 2, 1, 2), torch.zeros(2, 1, 2, 1, 2), []
    values += [torch.zeros(1, 2, 1, 2) for _ in range(2)]
    source, destination = PagedCache(LAYOUT, sent, sent), PagedCache(LAYOUT, keys, values)
    losses = [needing(keys), needing(values[1])]
    if how == "prefix":
        PrefixCache(store, source, model="m").save([1, 2], [0])
        assert PrefixCache(store, destination, model="m").load([1, 2], [0]) == 2
    else:
        prefill, decode = closing(KVEndpoint(source)), closing(KVEndpoint(destination))
        if how == "expect":
            incoming = decode.expect("r", [0], 2)
            closing(prefill.connect([decode.address])).write_cache("r", [0], 2)
        else:
            incoming = decode.fetch([closing(prefill.offer("r", [0], 2)).ticket], [0], 2)
        incoming.wait(timeout=30)
    assert (keys.sum(), values[1].sum(), sent._version) == (8, 4, 0)
    for loss in losses:
        with pytest.raises(RuntimeError, match=STALE):
            loss.backward()
