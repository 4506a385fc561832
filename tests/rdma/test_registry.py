"""On a double of the verbs module: Soft-RoCE cannot be reset while a process has it open."""

import itertools
from types import SimpleNamespace

import numpy as np

from tensorferry.transfer.rdma import registry
from tensorferry.transfer.rdma.nics import Nic
from tensorferry.transfer.regions import region_of


def test_a_device_that_was_reset_is_opened_and_given_the_memory_again(monkeypatch):
    keys, resets = itertools.count(), {"a": 0, "b": 0}

    def open_device(name):
        opened_after = resets[name]
        return SimpleNamespace(is_alive=lambda: resets[name] == opened_after)

    double = SimpleNamespace(
        Device=open_device,
        Rail=lambda device, *_: device,
        Registration=lambda *_: SimpleNamespace(key=next(keys)),
    )
    monkeypatch.setattr(registry, "verbs", lambda: double)
    shared, regions = registry.Registry(), [region_of(np.zeros(64))]

    def key_on(name):
        nic = Nic(name, 1, 0, "fe80::1", "ib fe80::/64", 0, True)
        assert shared.rail(nic, serves=True).is_alive()
        return shared.keys(nic, regions, exposed=True, keep=True).table[0, 2]

    assert list(map(key_on, "abab")) == [0, 1, 0, 1]
    resets["a"] += 1
    assert list(map(key_on, "abab")) == [2, 1, 2, 1]
