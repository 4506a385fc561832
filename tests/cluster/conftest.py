import contextlib
import os
import sys

import pytest

from tests.cluster.rig import SERVER, Cluster
from tests.hosts import NEW_HOST
from tests.support import can_run, eventually


def require_hosts():
    lacks = None
    if not SERVER:
        lacks = "needs valkey-server or redis-server: run tools/install-directory"
    elif not can_run(*NEW_HOST, "ip", "link", "add", "type", "bridge"):
        lacks = "needs root and iproute2, to make hosts in network namespaces"
    elif not can_run(*NEW_HOST, "nft", "add", "table", "trial"):
        lacks = "needs nftables, to make partitions: run tools/install-directory"
    if lacks:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(lacks)


@pytest.fixture(scope="package")
def shared():
    require_hosts()
    with contextlib.closing(Cluster()) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    """Three nodes, of which the last has no disk. Each test finds them whole and empty."""
    yield shared
    shared.mend()
    store = shared.stores[0]
    store.delete(*store.keys(), *store.keys(".queue"), *store.keys(".weights"))
    eventually(lambda: not any(store.stats()["keys"] for store in shared.stores), 30)


@pytest.fixture
def on_host(spawn):
    """Makes an object in a process of a node's host, with that node's address."""

    def start(node, kind, *args):
        return spawn(kind, node.socket, *args, python=[*node.host.enter, sys.executable])

    return start
