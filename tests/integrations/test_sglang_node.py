"""A slow or stopped node is a miss, and never touches pages that SGLang has taken back."""

import contextlib
import threading

import numpy as np
import pytest

from tensorferry.integrations import outages
from tensorferry.integrations.sglang import hits
from tensorferry.integrations.sglang.node import Node
from tensorferry.integrations.sglang.pages import Pages
from tensorferry.store import calls, chains
from tests.store.conftest import serve  # noqa: F401
from tests.store.test_stopped_node import stopped
from tests.support import eventually


class Pool:
    """One page."""

    def __init__(self, value):
        self.page = np.full(256, value, np.uint8)

    def get_page_buffer_meta(self, _):
        return [self.page.ctypes.data], [self.page.nbytes]


def move(node, call, key, pool, delay=lambda: contextlib.nullcontext()):
    pages = Pages(pool, None, 1, 0)

    def copy(*arguments):
        with delay():
            (pages.gather if call is chains.save else pages.scatter)(*arguments)

    return node.attempt(call, [key], 0, pages.form, copy, gate=pages.gate)


@pytest.fixture
def node(serve, closing, monkeypatch):  # noqa: F811
    monkeypatch.setattr(outages, "_PROBE_SECONDS", 0.02)
    daemon = serve()
    node = closing(contextlib.closing(Node(daemon.address, 0.5)))
    node.pid = daemon.pid
    eventually(lambda: move(node, chains.save, "stored", Pool(1)) is not None)
    return node


def test_a_stopped_node_is_a_miss_until_it_runs_again(node):
    pool = Pool(0)
    with stopped(node.pid):
        assert move(node, chains.load, "stored", pool) is None
        # Its index can still be read, so only knowing that it is down makes this a miss.
        assert node.attempt(hits.look_up, [("", None)], ["stored"]) is None
    assert not pool.page.any()
    eventually(lambda: move(node, chains.load, "stored", pool) == 1)
    assert pool.page.all()


def test_a_copy_that_comes_too_late_neither_writes_nor_stores_a_page(node):
    pool = Pool(0)
    for call, key in (chains.load, "stored"), (chains.save, "new"):
        may_copy, has_ended = threading.Event(), threading.Event()

        @contextlib.contextmanager
        def late(may_copy=may_copy, has_ended=has_ended):
            assert may_copy.wait(30)
            try:
                yield
            finally:
                has_ended.set()

        assert move(node, call, key, pool, late) is None
        may_copy.set()
        assert has_ended.wait(30)
        eventually(lambda: node.attempt(calls.keys, "") is not None)
    assert (pool.page.any(), node.store.keys()) == (False, ["stored"])


@pytest.mark.parametrize(
    ("window", "stops"),
    [(None, {1, 2}), (1, {1, 2, 4, 6, 7, 8}), (2, {1, 2, 7, 8}), (3, {1, 2, 8})],
)
def test_a_request_can_go_on_where_its_window_is_stored(window, stops):
    assert hits.stops([letter == "x" for letter in "xx-x-xxx"], window) == stops
