import concurrent.futures
import time

import numpy as np
import pytest
import torch

from tensorferry import KVBuffer, LayoutMismatch, Missing, Store
from tests.support import facts

TOKENS = [5, 6, 7]
KEY, VALUE = (torch.randn(2, 3, 4, dim).to(torch.bfloat16) for dim in (8, 6))
HIDDEN = torch.randn(3, 16)


class Prefill:
    def __init__(self, store, requests):
        for request in requests:
            KVBuffer(store).insert(torch.tensor(TOKENS), None, KEY, VALUE, len(request), request)


@pytest.fixture(params=["shm", "tcp"])
def store(closing, request):
    return closing(Store(transport=request.param))


def test_an_entry_travels_whole_and_is_taken_once(store):
    buffer = KVBuffer(store)
    buffer.insert(torch.tensor(TOKENS, dtype=torch.int32), None, KEY, VALUE, HIDDEN, "r")
    *tensors, roi = buffer.drop_select(TOKENS, None, "r")
    assert list(map(facts, tensors)) == list(map(facts, (KEY, VALUE, HIDDEN)))
    assert (roi, type(tensors[0])) == (None, torch.Tensor)
    with pytest.raises(Missing, match="'r' has not been inserted, or was taken"):
        buffer.drop_select(TOKENS, None, "r")


@pytest.mark.parametrize(
    ("valid", "wanted", "expected"),
    [
        (torch.tensor([True, True, False]), None, torch.tensor([True, True, False])),
        (None, [0, 1, 1], np.array([False, True, True])),
        ([1, 1, 0], torch.tensor([False, True, True]), torch.tensor([False, True, False])),
    ],
)
def test_masks_combine_and_never_compact_the_tensors(store, valid, wanted, expected):
    KVBuffer(store).insert(TOKENS, valid, KEY, VALUE, None, "r")
    key, _, hidden, roi = KVBuffer(store).drop_select(TOKENS, wanted, "r")
    assert (facts(roi), type(roi)) == (facts(expected), type(expected))
    assert (key.shape, hidden) == (KEY.shape, None)


def test_other_tokens_are_refused_and_the_entry_stays(store):
    buffer = KVBuffer(store)
    buffer.insert(TOKENS, None, KEY, VALUE, HIDDEN, "r")
    for tokens in ([5, 6, 8], TOKENS[:2], [*TOKENS, 8]):
        with pytest.raises(LayoutMismatch, match="other tokens"):
            buffer.drop_select(tokens, None, "r")
    with pytest.raises(ValueError, match="roi must be a mask"):
        buffer.drop_select(TOKENS, [True], "r")
    with pytest.raises(ValueError, match=r"value has shape \(3, 4, 6\)"):
        buffer.insert(TOKENS, None, KEY, VALUE[0], HIDDEN, "r")
    assert torch.equal(buffer.drop_select(TOKENS, None, "r")[1], VALUE)


def test_waiting_consumers_get_each_entry_of_another_process_once(store, spawn):
    requests = ["req120", "req201", "r"]

    def consume(request):
        try:
            return request, KVBuffer(store).drop_select(TOKENS, None, request, timeout=3)[2]
        except Missing:
            return None

    producer = spawn(Prefill, store, [])
    producer.start("__init__", store, requests)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        taken = list(filter(None, threads.map(consume, requests * 2)))
    assert sorted(taken) == sorted((request, len(request)) for request in requests)


def test_an_unclaimed_entry_expires(store):
    KVBuffer(store, ttl=0.05).insert(TOKENS, None, KEY, VALUE, HIDDEN, "r")
    time.sleep(0.06)
    with pytest.raises(Missing):
        KVBuffer(store).drop_select(TOKENS, None, "r")
    assert store.stats()["used"] == 0
