"""Ranks, engines and nodes that die or stop half-way."""

import os
import signal

import pytest

from tensorferry import Store, Unavailable, WeightSync
from tensorferry.files import weights as weights_module
from tensorferry.weights import packing, publishing, versions
from tests.support import eventually, resume
from tests.weights.models import loads_right, publish
from tests.weights.test_versions import LARGE, stored

_MOMENTS = {
    "copying": (packing, "copy_boxes"),
    "listing": (versions, "merge"),
    "loading": (weights_module, "copy_boxes"),
}


class Process:
    def __init__(self, address, transport):
        self.sync = WeightSync(Store(address, transport=transport), "policy")

    def signal_while(self, moment, number):
        module, name = _MOMENTS[moment]
        original = getattr(module, name)
        setattr(module, name, lambda *args: (os.kill(os.getpid(), number), original(*args))[1])

    def publish(self, version, rank):
        publish(self.sync, version, only=[rank], **LARGE)

    def open(self):
        self.weights = self.sync.open()

    def load(self):
        return loads_right(self.weights, **LARGE)


@pytest.fixture
def other(store, transport, spawn):
    return spawn(Process, store.address, transport)


@pytest.mark.parametrize("moment", ["copying", "listing"])
@pytest.mark.parametrize("returns", [True, False], ids=["restarts", "goes on"])
def test_a_rank_that_is_killed_leaves_only_whole_versions(store, sync, other, moment, returns):
    publish(sync, 1, **LARGE)
    publish(sync, 2, only=[0], **LARGE)
    other.call("signal_while", moment, signal.SIGKILL)
    with pytest.raises(ChildProcessError):
        other.call("publish", 2, 1)
    assert (sync.versions(), sync.open().version) == ([1], 1)
    version = 2 if returns else 3
    publish(sync, version, only=[1] if returns else None, **LARGE)
    assert sync.versions() == [1, version]
    assert loads_right(sync.open(), **LARGE)
    eventually(lambda: 2 < stored(store) < 2.1)


def test_a_stopped_rank_holds_up_no_other_and_is_not_overtaken(sync, other, monkeypatch):
    other.call("signal_while", "copying", signal.SIGSTOP)
    other.start("publish", 1, 1)
    os.waitpid(other.process.pid, os.WUNTRACED)
    publish(sync, 1, only=[0], **LARGE)
    monkeypatch.setattr(publishing, "_LOCK_SECONDS", 0.05)
    with pytest.raises(Unavailable, match="by another process as rank 1"):
        publish(sync, 1, only=[1], **LARGE)
    assert sync.versions() == []
    resume(other)
    other.result()
    assert loads_right(sync.open(), **LARGE)


def test_the_version_of_a_killed_engine_is_freed(store, sync, other, transport):
    publish(sync, 1, **LARGE)
    other.call("open")
    for version in 2, 3:
        publish(sync, version, **LARGE)
    assert stored(store) > 3
    other.call("signal_while", "loading", signal.SIGKILL)
    with pytest.raises(ChildProcessError):
        other.call("load")
    if transport == "tcp":
        publish(sync, 4, **LARGE)
    eventually(lambda: 2 < stored(store) < 2.1)


def test_a_killed_node_comes_back_with_whole_versions(serve, tmp_path, closing):
    """Its memory is too small for the three, so packs spill between the flushes."""
    arguments = {"listen": str(tmp_path / "socket"), "capacity": "4MiB"}
    node = serve("--dir", tmp_path / "disk", **arguments)
    sync = WeightSync(store := closing(Store(node.address)), "policy")
    publish(sync, 1, **LARGE)
    publish(sync, 2, only=[0], **LARGE)
    store.flush()
    publish(sync, 2, only=[1], **LARGE)
    for version in 3, 4:
        publish(sync, version, **LARGE)
    node.kill()
    node.wait(30)
    serve("--dir", tmp_path / "disk", **arguments)
    assert sync.versions()
    for version in sync.versions():
        assert loads_right(sync.open(version), 1, 2, **LARGE)
    publish(sync, 5, **LARGE)
    assert loads_right(sync.open(5), **LARGE)
